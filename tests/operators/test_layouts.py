"""A result depends on the values and the parameters alone: not on length, position, strides or threads."""

import itertools

import numpy as np
import pytest

import quantal as qt

import oracle
from samples import (
    assert_call_and_plan,
    generate_codes,
    generate_params,
    generate_tensor,
    generate_values,
    get_array,
    make_tensor,
)
from support import assert_same

f32 = np.float32
FOUR_VECTORS_LENGTH = 256  # Of bytes, in the widest instruction set.
# Around each width at which an inner axis is tiled, staged, merged or split into segments.
INNER_LENGTHS = (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 23, 24, 32, 33, 47, 48, 64, 95, 96, 129, 1023, 1025, 2049)
VIEWS = {
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "every third": lambda x: x[:, :, 1::3],
    "cropped": lambda x: x[1:, 1:-1, 3:-2],
    "channels first": lambda x: x.transpose(2, 0, 1),
    "fortran": lambda x: np.asfortranarray(x),
    "one column": lambda x: x[:, :, 5],
    "new axes": lambda x: x[None, :, None, 2],
    "one element": lambda x: x[1, 2, 3, ...],
}


def check_quantize_and_dequantize(rng, name, shape, device, **granularity):
    params, x = generate_params(rng, name, shape, **granularity), generate_values(rng, shape)
    codes = generate_codes(rng, name, shape)
    assert_same(qt.quantize(x, params, device=device).codes, oracle.encode(x, params))
    assert_same(qt.dequantize(make_tensor(codes, params), device=device), oracle.dequantize(codes, params))


@pytest.mark.parametrize("name", ["int8", "uint16", "int4"])
def test_every_length_up_to_four_vectors(name, device):
    rng = np.random.default_rng(0)
    for length in range(FOUR_VECTORS_LENGTH + 2):
        check_quantize_and_dequantize(rng, name, (length,), device)


def test_every_length_through_a_table_and_a_verified_approximation(device):
    rng = np.random.default_rng(1)
    (t, values), to = generate_tensor(rng, "uint8", (FOUR_VECTORS_LENGTH + 1,)), qt.QParams("uint8", 0.1, 100)
    for length in [*range(67), *range(67, FOUR_VECTORS_LENGTH + 2, 19)]:
        part, x = t[:length], values[:length]
        hard_swish = oracle.EXACT_ACTIVATIONS["hard_swish"](x)
        assert_call_and_plan(oracle.quantize(hard_swish, to), qt.hard_swish, part, to=to, device=device)
        assert_call_and_plan(oracle.quantize(x + x[::-1], to), qt.add, part, part[::-1], to=to, device=device)


@pytest.mark.parametrize("length", [1, 31, 200, 4099])
@pytest.mark.parametrize("step", [1, -1, 3])
def test_offsets_and_strides_preserve_the_bytes_between_elements(step, length, device):
    rng = np.random.default_rng(2)
    params, x = generate_params(rng, "int8"), generate_values(rng, 3 * length + 70)
    for source_offset, out_offset in [*zip(range(9), range(8, -1, -1), strict=True), (0, 33), (63, 63)]:
        source, buffer = x[source_offset:][: length * abs(step)][::step], np.full(x.size, 77, np.int8)
        expected = buffer.copy()
        expected[out_offset:][: length * abs(step)][::step] = oracle.quantize(source, params)

        qt.quantize(source, params, out=buffer[out_offset:][: length * abs(step)][::step], device=device)

        assert_same(buffer, expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_scale_for_each_channel_at_each_inner_length(axis, device):
    rng = np.random.default_rng(3)
    for length in INNER_LENGTHS:
        for shape in [(7, 3, length), (2, length, 3), (length, 5, 1)]:
            check_quantize_and_dequantize(rng, "int8", shape, device, axis=axis)


@pytest.mark.parametrize("name", ["int8", "uint4"])
@pytest.mark.parametrize("block", [(1, 32), (1, 2), (1, 128), (3, 7), (4, 1), (2, 5000)], ids=str)
def test_a_scale_for_each_block(name, block, device):
    rng = np.random.default_rng(4)
    for length in (2, 6, 32, 70, 256, 1090) if name == "int8" else (33, 64, 1090):
        check_quantize_and_dequantize(rng, name, (5, length), device, block=block)


@pytest.mark.parametrize("block_length", [8, 48])
def test_a_long_slice_that_starts_inside_a_block(block_length, device):
    rng, shape = np.random.default_rng(14), (70_001,)
    params, codes = generate_params(rng, "int8", shape, block=(block_length,)), generate_codes(rng, "int8", shape)

    assert_same(qt.dequantize(make_tensor(codes, params)[3:], device=device), oracle.dequantize(codes, params)[3:])


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_as_the_input_and_as_out(view, device):
    rng = np.random.default_rng(5)
    x = view(generate_values(rng, (4, 6, 75)))
    params = generate_params(rng, "uint8", x.shape, axis=-1 if x.ndim else None)
    codes = oracle.quantize(x, params)

    assert_same(qt.quantize(x, params, device=device).codes, codes)
    out = view(np.zeros((4, 6, 75), f32))
    assert qt.dequantize(qt.QTensor(codes.copy(), params), out=out, device=device) is out
    assert_same(out, oracle.dequantize(codes, params))


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_transposed_inputs_at_the_edges_of_tiles(dtype, device):
    rng = np.random.default_rng(12)
    for shape in [(16, 40), (17, 33), (67, 259), (130, 513), (65, 32), (3, 35, 70)]:
        a, b = (rng.integers(-60, 60, extents).astype(dtype) for extents in (shape[::-1], shape))
        expected = a.T + b
        assert_same(qt.add(a.T, b, out=b, device=device), expected)


def test_a_transposed_input_on_threads(device, set_threads):
    x, params = generate_values(np.random.default_rng(13), (1301, 1103)).T, qt.QParams("int8", 0.25, 1)
    set_threads(3)

    t = qt.quantize(x, params, out=np.empty(x.shape, np.int8), device=device)

    assert_same(t.codes, oracle.quantize(x, params))


def test_a_result_has_the_memory_order_of_its_input(device):
    x, params = np.zeros((2, 3, 4), f32), qt.QParams("int8", 1)

    assert qt.quantize(x[:, ::2], params, device=device).codes.flags.c_contiguous
    assert qt.quantize(x.T, params, device=device).codes.flags.f_contiguous


def test_the_stride_of_an_axis_of_length_one_is_ignored(device):
    x, params = np.ones((1, 8), f32), qt.QParams("int8", 1)
    for out in (np.zeros((1, 8), np.int8), np.zeros((3, 20), np.int8)[:1, :8]):
        t = qt.quantize(x, params, out=out)
        assert_same(qt.add(t, x.astype(">f4"), device=device), 2 * x)


@pytest.mark.parametrize("last_extent", [3, 70])
def test_broadcasting_on_any_axes_of_either_input(last_extent, device):
    rng, full_shape = np.random.default_rng(6), (4, 5, last_extent)
    shapes = [*itertools.product(*((1, extent) for extent in full_shape)), (last_extent,), ()]
    for shape, other in [*((shape, full_shape) for shape in shapes), *zip(shapes, shapes[::-1], strict=True)]:
        (a, x), (b, y) = generate_tensor(rng, "uint8", shape), generate_tensor(rng, "uint8", other)
        to = qt.QParams("uint8", 0.5, 128)
        assert_call_and_plan(oracle.quantize(x - y, to), qt.subtract, a, b, to=to, device=device)


def test_a_broadcast_input_keeps_its_own_axis_of_scales(device):
    rng = np.random.default_rng(7)
    (a, x), (b, y) = generate_tensor(rng, "int8", (5, 1), axis=0), generate_tensor(rng, "int8", (3, 5, 40), axis=0)
    to = generate_params(rng, "int8", (3, 5, 40), axis=2)

    assert_same(qt.multiply(a, b, to=to, device=device).codes, oracle.quantize(x * y, to))


def test_one_value_quantizes_under_many_scales(device):
    params = generate_params(np.random.default_rng(8), "int8", (3, 70), axis=1)
    for x in (np.broadcast_to(f32(0.75), (3, 70)), np.broadcast_to(f32([[0.5], [1], [np.nan]]), (3, 70))):
        assert_same(qt.quantize(x, params, device=device).codes, oracle.quantize(x, params))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (0, 3, 2), (1,) * 40, (2,) * 11], ids=str)
@pytest.mark.parametrize("name", ["int8", "int4"])
def test_unusual_shapes(name, shape, device):
    rng = np.random.default_rng(9)
    check_quantize_and_dequantize(rng, name, shape, device)
    if shape:
        check_quantize_and_dequantize(rng, name, shape, device, axis=-1)


@pytest.mark.parametrize("length", [5, 67, 4099])
def test_out_may_be_an_input(length, device):
    rng = np.random.default_rng(10)
    (t, values), to = generate_tensor(rng, "int8", (length,)), qt.QParams("int8", 0.75, 1)

    result = qt.add(t, t, to=to, out=t.codes, device=device)

    assert result.codes is t.codes
    assert_same(t.codes, oracle.quantize(values + values, to))


@pytest.mark.parametrize(
    "shape, name, granularity",
    [
        ((5_400_011,), "int8", {}),
        ((1801, 1001, 3), "int8", {"axis": 2}),
        ((601, 1001, 3, 3), "int8", {"axis": 0}),
        ((1401, 4102), "uint4", {"block": (1, 32)}),
    ],
    ids=str,
)
def test_large_tensors_with_streaming_stores_on_any_number_of_threads(shape, name, granularity, device, set_threads):
    rng = np.random.default_rng(11)
    params, x = generate_params(rng, name, shape, **granularity), np.resize(generate_values(rng, 10007), shape)
    steps = np.rint(x / oracle.broadcast_grid(params.scale, params, shape))  # The oracle takes seconds at this size.
    codes = np.clip(steps + oracle.broadcast_grid(params.zero_point, params, shape), params.qmin, params.qmax)
    codes = codes.astype(oracle.get_code_type(name))
    values = oracle.dequantize(codes, params)
    for threads in (1, 2, 5):
        set_threads(threads)
        t = qt.quantize(x, params, rounding="half_even", device=device)
        assert_same(get_array(t), oracle.pack_codes(codes, name))
        unaligned = np.zeros(4 * x.size + 8, np.uint8)[threads:][: 4 * x.size].view(f32).reshape(shape)
        assert_same(qt.dequantize(t, out=None if threads == 1 else unaligned, device=device), values)


def test_a_large_tensor_in_place_on_threads(device, set_threads):
    x = np.arange(4_000_037, dtype=f32)
    set_threads(3)

    qt.add(x[1:], 1, out=x[1:], device=device)

    assert_same(x[1:], np.arange(2, 4_000_038, dtype=f32))

"""No byte outside an array is accessed, and no unusual array gives a wrong result."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import quantal as qt

import oracle
from guard_pages import GuardPages, needs_mprotect
from samples import generate_codes, generate_params, generate_values
from support import assert_same, import_peer

f32 = np.float32
P = qt.QParams("int8", 0.5, 1)
LENGTHS = [*range(1, 131), 255, 256, 257, 1023, 1024, 1025, 2047, 2048, 2049, 4133]


@pytest.fixture(params=["before", "after"])
def guard_pages(request):
    return GuardPages(request.param)


def check_round_trip(guard_pages, rng, name, shape, step=1, **granularity):
    guard_pages.release_regions()
    params = guard_pages.relocate_params(generate_params(rng, name, shape, **granularity))
    buffer_shape = (*shape[:-1], (shape[-1] - 1) * abs(step) + 1)
    x = guard_pages.copy_array(generate_values(rng, buffer_shape))[..., ::step]
    codes = oracle.quantize(x, params)
    out = guard_pages.copy_array(oracle.pack_codes(np.zeros(buffer_shape, codes.dtype), name))[..., ::step]

    t = qt.quantize(x, params, out=out)
    qt.dequantize(t, out=x)

    assert_same(out, oracle.pack_codes(codes, name))
    assert_same(x, oracle.dequantize(codes, params))


@needs_mprotect
@pytest.mark.parametrize("name, step", [("int8", 1), ("int16", 1), ("int4", 1), ("int8", -1), ("int8", 2), ("int8", 3)])
def test_no_out_of_bounds_access_at_any_length(name, step, guard_pages):
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        check_round_trip(guard_pages, rng, name, (length,), step)


@needs_mprotect
@pytest.mark.parametrize(
    "name, granularity",
    [
        *(("int8", {"axis": axis}) for axis in (0, 1)),
        *(("int8", {"block": block}) for block in [(1, 2), (1, 128), (2, 7)]),
        ("uint4", {"block": (1, 32)}),
    ],
    ids=str,
)
def test_no_out_of_bounds_access_to_scales(name, granularity, guard_pages):
    rng = np.random.default_rng(1)
    for length in LENGTHS:
        check_round_trip(guard_pages, rng, name, (3 if length > 9 else 37, length), **granularity)


@needs_mprotect
@pytest.mark.parametrize("side", ["before", "after"])
def test_no_out_of_bounds_access_at_any_alignment(side):
    rng, guard_pages = np.random.default_rng(2), GuardPages(side)
    for guard_pages.gap in range(1, 64):
        for length in (3, 67, 2049):
            check_round_trip(guard_pages, rng, "int8", (length,))


@needs_mprotect
@pytest.mark.parametrize("dtype", [np.int8, f32])
def test_transposed_inputs_stay_in_bounds(dtype, guard_pages):
    for shape in [(33, 17), (40, 65), (259, 19)]:
        x = guard_pages.copy_array(np.arange(np.prod(shape)).reshape(shape).astype(dtype)).T
        assert_same(qt.dequantize(x, out=guard_pages.copy_array(np.zeros(x.shape, f32))), x.astype(f32))


@needs_mprotect
def test_tables_and_verified_approximations_stay_in_bounds(guard_pages):
    rng = np.random.default_rng(3)
    for length in LENGTHS[::3]:
        guard_pages.release_regions()
        codes, out = (
            guard_pages.copy_array(generate_codes(rng, "int8", length)),
            guard_pages.copy_array(np.zeros(length, np.int8)),
        )
        t, x = qt.QTensor(codes, P), oracle.dequantize(codes, P)
        hard_swish = oracle.EXACT_ACTIVATIONS["hard_swish"](x)
        assert_same(qt.plan(qt.hard_swish, t, to=P, out=out)().codes, oracle.quantize(hard_swish, P))
        assert_same(qt.plan(qt.multiply, t, t, to=P, out=out)().codes, oracle.quantize(x * x, P))


@needs_mprotect
def test_slices_of_packed_codes_stay_in_bounds(guard_pages):
    rng = np.random.default_rng(4)
    codes, params = (
        generate_codes(rng, "int4", (140,)),
        guard_pages.relocate_params(generate_params(rng, "int4", (140,), block=(32,))),
    )
    values = oracle.dequantize(codes, params)
    t = qt.QTensor(guard_pages.copy_array(oracle.pack_codes(codes, "int4")), params, shape=codes.shape)
    for boundary in range(140):
        for index in np.s_[boundary:, :boundary, boundary::-1, boundary::3]:
            assert_same(qt.dequantize(t[index]), values[index])


@needs_mprotect
@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K"])
def test_gguf_blocks_stay_in_bounds(name, guard_pages):
    blocks = qt.BlockFormat(name)
    data, shape = generate_codes(np.random.default_rng(5), "uint8", 3 * blocks.block_bytes), (3 * blocks.block_size,)
    values, t = qt.dequantize(qt.QTensor(data, blocks, shape)), qt.QTensor(guard_pages.copy_array(data), blocks, shape)
    for index in np.s_[:, 1:, :-1, -5:, :5, ::-1, -32:, -33:]:
        assert_same(qt.dequantize(t[index]), values[index])


@pytest.mark.parametrize("length", [3, 200, 5000])
@pytest.mark.parametrize("source, target", [("float32", "int8"), ("int8", "float32"), ("int8", "int8")])
def test_an_out_at_any_byte_offset_from_the_input(source, target, length):
    sizes = [length * np.dtype(name).itemsize for name in (source, target)]
    for shift in {*range(-9, 10), -65, 64, 1 - sizes[1], sizes[0] - 1}:
        memory, start = np.zeros(16 * length + 200, np.uint8), 4 * length + 100
        x, out = memory[start:][: sizes[0]].view(source), memory[start + shift :][: sizes[1]].view(target)
        x[:] = np.arange(length) % 101
        expected = (x + 3).astype(target)
        assert_same(qt.add(x, 3, to=target, out=out), expected)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::-1, ::-1], lambda x: x[0], lambda x: x[:, :1], lambda x: x[0, 0, ...]]
)
def test_an_input_that_is_another_view_of_out(view):
    x = generate_values(np.random.default_rng(6), (70, 70))
    expected = x - view(x)

    assert_same(qt.subtract(x, view(x), out=x), expected)


def test_an_out_that_overlaps_an_input_of_another_library():
    as_tensor = import_peer("torch").from_numpy
    for wrap_input, wrap_out in [(as_tensor, np.asarray), (np.asarray, as_tensor)]:
        x = np.arange(100, dtype=np.float32)
        qt.add(wrap_input(x[:-1]), 2, out=wrap_out(x[1:]))
        assert x.tolist() == [0, *range(2, 101)]


@pytest.mark.parametrize("length", [6, 7, 301, 4100])
def test_packed_codes_may_overwrite_their_input(length):
    x, int4 = generate_values(np.random.default_rng(7), length), qt.QParams("int4", 0.25)
    codes, coarser = oracle.quantize(x, int4), qt.QParams("int4", 0.75)

    t = qt.quantize(x, int4, out=x.view(np.uint8)[: (length + 1) // 2])
    assert_same(t.codes, oracle.pack_codes(codes, "int4"))
    qt.requantize(t, coarser, out=t.codes)
    assert_same(t.codes, oracle.encode(oracle.dequantize(codes, int4), coarser))


@pytest.mark.parametrize(
    "operation",
    [lambda t: t[1:], copy.copy, pickle.dumps, lambda t: qt.error(np.ones(t.shape), t)],
    ids=["slice", "copy", "pickle", "error"],
)
@pytest.mark.parametrize("name, shape, size", [("uint8", (8,), 800), ("uint4", (16,), 2)])
def test_codes_resized_after_wrapping_are_rejected(name, shape, size, operation):
    codes = np.zeros(8, np.uint8)
    t = qt.QTensor(codes, qt.QParams(name, np.ones(shape), axis=0), shape)
    codes.resize(size, refcheck=False)

    with pytest.raises(qt.QuantalError, match="when it was wrapped"):
        operation(t)


def copy_to_record_field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


ARRAY_VARIANTS = {
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "big-endian and strided": lambda x: np.repeat(x, 2, 1).astype(x.dtype.newbyteorder(">"))[:, ::2],
    "a field of records": copy_to_record_field,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "with metadata": lambda x: x.view(np.dtype(x.dtype, metadata={"unit": "m"})),
    "a subclass": lambda x: x.view(np.recarray),
    "a memoryview": memoryview,
}


@pytest.mark.parametrize("convert_array", ARRAY_VARIANTS.values(), ids=ARRAY_VARIANTS)
def test_unusual_arrays_give_the_same_result(convert_array):
    x, params = generate_values(np.random.default_rng(8), (3, 70)), qt.QParams("int16", 0.01, 3)
    codes = oracle.quantize(x, params)
    for _ in range(2):  # The second time, the call is cached.
        assert_same(qt.quantize(x, params).codes, codes)
        assert_same(qt.quantize(convert_array(x), params).codes, codes)
        assert_same(qt.plan(qt.quantize, convert_array(x), params, out=np.empty_like(codes))().codes, codes)
        assert_same(qt.dequantize(qt.QTensor(convert_array(codes), params)), oracle.dequantize(codes, params))


@pytest.mark.parametrize("name", ["pickled", "with metadata", "a subclass", "a memoryview"])
def test_unusual_arrays_as_out(name):
    for _ in range(2):
        out = ARRAY_VARIANTS[name](np.zeros((1, 2), np.int16))
        t = qt.quantize([[1, 2]], qt.QParams("int16", 0.5), out=out)
        assert out.tolist() == [[2, 4]] and qt.dequantize(t).tolist() == [[1, 2]]


def test_memory_mapped_files(tmp_path):
    np.arange(100, dtype=f32).tofile(tmp_path / "values")
    out = np.memmap(tmp_path / "codes", np.int8, "w+", shape=100)

    qt.quantize(np.memmap(tmp_path / "values", f32, "r"), qt.QParams("int8", 1), out=out)
    out.flush()

    assert (tmp_path / "codes").read_bytes() == bytes(range(100))


def test_a_plan_keeps_its_arrays_and_its_code_alive():
    plan = qt.plan(qt.logistic, qt.QTensor(np.ones(10**6, np.int8), P), to=P, out=np.empty(10**6, np.int8))
    for length in range(1100):  # Exceeds the capacity of the dispatch caches.
        qt.dequantize(np.zeros(length, f32))
    gc.collect()

    assert (plan().codes == 2).all()


RESIZES = {
    "shrunk": lambda array: array.resize(2, refcheck=False),
    "grown": lambda array: array.resize(10**6, refcheck=False),
    "reshaped": lambda array: array.resize((10, 10), refcheck=False),
}


@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES)
@pytest.mark.parametrize("slot", [0, 1], ids=["input", "out"])
def test_a_plan_rejects_arrays_that_have_changed(slot, resize):
    arrays = np.zeros(100, f32), np.zeros(100, np.int8)
    plan = qt.plan(qt.quantize, arrays[0], P, out=arrays[1])
    resize(arrays[slot])

    with pytest.raises(qt.QuantalError, match="when it was wrapped or planned"):
        plan()


@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES)
def test_a_tensor_whose_codes_have_changed_is_rejected(resize):
    t = qt.QTensor(np.zeros(100, np.int8), P)
    resize(t.codes)

    with pytest.raises(qt.QuantalError, match="when it was wrapped or planned"):
        qt.dequantize(t)


def test_a_plan_reads_the_new_address_of_a_reallocated_array():
    x = np.ones(100, f32)
    plan = qt.plan(qt.quantize, x, P, out=np.zeros(100, np.int8))
    x.resize(10**6, refcheck=False)
    x.resize(100, refcheck=False)
    x[:] = 2

    assert (plan().codes == 5).all()


def test_a_call_keeps_no_array_alive(set_threads):
    set_threads(2)
    x = np.zeros(2**23, f32)
    references = [weakref.ref(x), weakref.ref(qt.quantize(x, P).codes)]
    del x

    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int8", "uint4"])
def test_more_than_2_to_the_31_elements(name):
    """Pages of zeros that are only read take no memory, so this needs 2 GiB for the result."""
    size, indices = 2**31 + 64, np.array([0, 1, 2**31 - 2, 2**31 - 1, 2**31, 2**31 + 1, 2**31 + 62, 2**31 + 63])
    x, block = np.zeros(size, np.int8), 2**30
    x[indices] = 12
    params = qt.QParams(name, [1, 2, 4], block=(block,))

    t = qt.quantize(x, params)

    expected = [12, 12, 6, 6, 3, 3, 3, 3]
    if name == "uint4":
        indices, expected = indices[::2] // 2, [17 * code for code in expected[::2]]
    assert t.codes[indices].tolist() == expected
    assert np.count_nonzero(t.codes) == len(indices)
    assert qt.dequantize(t[2**31 - 3 : 2**31 + 3]).tolist() == [0, 12, 12, 12, 12, 0]
    assert qt.dequantize(t[:: 2**31 + 63]).tolist() == [12, 12]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: qt.conv2d(x, x, padding=10**8 // 2, to=P),
        lambda x: qt.max_pool2d(x, 3, padding=10**8, to=P),
    ],
)
def test_a_result_beyond_the_address_space_fails_before_any_table_is_built(call):
    with pytest.raises(qt.OutOfMemoryError, match="cannot be allocated"):
        call(qt.QTensor(np.ones((1, 8, 8, 4), np.int8), P))

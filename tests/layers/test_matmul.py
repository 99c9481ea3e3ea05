"""matmul equals its definition for every shape and type, never overflows silently, and works in plans."""

import gc
import weakref

import numpy as np
import pytest

import quantal as qt
from quantal.ops.integer_layer import IntegerLayer
from quantal.ops.layer_overflow import OverflowCheck

import oracle
from convolution_oracle import Operand, generate_operand, rescale_by_default
from guard_pages import GuardPages, needs_mprotect
from support import assert_same, import_peer

TYPE_PAIRS = [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"), ("int16", "uint8"), ("int8", "int4")]
EXTENTS = [1, 2, 3, 4, 7, 8, 9, 16, 24, 31, 49, 64, 65, 130, 257]


@pytest.mark.parametrize(
    "a_dtype, b_dtype",
    [pytest.param(*pair, marks=[pytest.mark.slow] * (index > 0)) for index, pair in enumerate(TYPE_PAIRS)],
)
def test_sums_equal_the_definition(a_dtype, b_dtype, device):
    rng = np.random.default_rng(TYPE_PAIRS.index((a_dtype, b_dtype)))
    for _ in range(25 if a_dtype == b_dtype == "int8" else 10):
        row_count, depth, column_count = rng.choice(EXTENTS, 3)
        a = generate_operand(rng, a_dtype, (row_count, depth), None, False, rng.choice(["uniform", "extreme"]))
        distribution, is_transposed = rng.choice(["uniform", "extreme", "normal"]), rng.random() < 0.5
        shape, axis = ((column_count, depth), 0) if is_transposed else ((depth, column_count), 1)
        b = generate_operand(rng, b_dtype, shape, axis, rng.random() < 0.5, distribution)
        tensors = a.to_tensor(), b.to_tensor().T if is_transposed else b.to_tensor()
        expected = a.center_codes() @ (b.center_codes().T if is_transposed else b.center_codes())
        expected = expected.astype(np.int64 if a_dtype == "int16" else np.int32)

        assert_same(qt.matmul(*tensors, to="accumulator", device=device).codes, expected)
        assert_same(qt.plan(qt.matmul, *tensors, to="accumulator", device=device)().codes, expected)


@pytest.mark.parametrize(
    "a_shape, b_shape",
    [
        ((9,), (9,)),
        ((9,), (9, 20)),
        ((6, 9), (9,)),
        ((9,), (3, 9, 20)),
        ((3, 6, 9), (9,)),
        ((2, 3, 6, 9), (9, 20)),
        ((6, 9), (3, 9, 20)),
        ((2, 1, 6, 9), (3, 9, 20)),
        ((2, 3, 1, 9), (2, 1, 9, 20)),
        ((0, 9), (9, 20)),
        ((6, 0), (0, 20)),
        ((6, 9), (9, 0)),
    ],
    ids=str,
)
def test_plain_arrays_follow_the_shapes_of_numpy(a_shape, b_shape, rng, device):
    a, b = rng.integers(0, 256, a_shape, np.uint8), rng.integers(-128, 128, b_shape, np.int8)

    assert_same(qt.matmul(a, b, device=device), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("to", ["accumulator", "float32", qt.QParams("int8", 0.2, 3)], ids=str)
@pytest.mark.parametrize("granularity", [{"axis": 1}, {"block": (1, 1, 40)}], ids=["axis", "block"])
def test_scales_and_zero_points_for_each_row(granularity, to, rng, device):
    grid = (7,) if "axis" in granularity else (3, 7, 1)
    params = qt.QParams("uint8", 2 ** rng.uniform(-7, -5, grid), rng.integers(0, 256, grid), **granularity)
    a, b = Operand(rng.integers(0, 256, (3, 7, 40), np.uint8), params), generate_operand(rng, "int8", (40, 19), axis=1)
    bias, scales = rng.normal(size=19).astype(np.float32), a.broadcast(params.scale)[..., :1] * b.params.scale
    sums = a.center_codes() @ b.center_codes() + oracle.convert(bias / scales, "int64")

    actual = qt.matmul(a.to_tensor(), b.to_tensor(), bias, to=to, device=device)

    if to == "accumulator":
        assert_same(actual.codes, sums.astype(np.int32))
        actual, to = qt.dequantize(actual), "float32"
    assert_same(actual if to == "float32" else actual.codes, rescale_by_default(sums, scales, to))


@pytest.mark.parametrize(
    "a_code, b_code, depth",
    [
        (np.int8(-128), np.int8(-128), 131_071),
        (np.uint8(255), np.int8(-128), 65_793),
        (np.uint8(255), np.uint8(255), 33_025),
    ],
)
def test_sums_reach_the_limit_of_int32_and_are_rejected_beyond_it(a_code, b_code, depth, device):
    a, b = np.full((2, depth + 1), a_code), np.full((depth + 1, 8), b_code)
    product = int(a_code) * int(b_code)

    assert_same(qt.matmul(a[:, 1:], b[1:], device=device), np.full((2, 8), product * depth, np.int32))
    assert_same(qt.plan(qt.matmul, a[:, 1:], b[1:], device=device)(), np.full((2, 8), product * depth, np.int32))
    with pytest.raises(qt.QuantalError, match=f"can reach {product * (depth + 1)}, which overflows int32"):
        qt.matmul(a, b, device=device)
    assert_same(qt.matmul(a, b, to="int64", device=device), np.full((2, 8), product * (depth + 1), np.int64))


def test_long_sums_are_widened_for_the_default_result(device):
    a = qt.QTensor(np.full((2, 70_000), 127, np.int8), qt.QParams("int8", 1, -128))
    b = qt.QTensor(np.full((70_000, 8), -128, np.int8), qt.QParams("int8", 1, 127))

    assert_same(qt.matmul(a, b, device=device), np.full((2, 8), -255 * 255 * 70_000, np.float32))


def test_int16_extremes_have_int64_sums(device):
    a = qt.QTensor(np.full((2, 1000), -32768, np.int16), qt.QParams("int16", 1, 32767))
    b = qt.QTensor(np.full((1000, 8), 255, np.uint8), qt.QParams("uint8", 1))

    sums = qt.matmul(a, b, np.full(8, -(2**40)), to="accumulator", device=device)

    assert_same(sums.codes, np.full((2, 8), -65535 * 255 * 1000 - 2**40))


@pytest.mark.parametrize("bias_dtype", [np.int32, np.int64])
def test_a_bias_is_checked_on_every_call(bias_dtype, device):
    a, b, bias = np.full((1, 2), 127, np.int8), np.ones((2, 8), np.int8), np.full(8, 2**31 - 255, bias_dtype)
    assert_same(qt.matmul(a, b, bias, device=device), np.full((1, 8), 2**31 - 1, np.int32))

    bias[5] += 1

    with pytest.raises(qt.QuantalError, match="can reach 2147483648"):
        qt.matmul(a, b, bias, device=device)


def test_a_python_scalar_bias_equals_an_array_bias_of_its_type(device):
    a = qt.QTensor(np.int8([[2]]), qt.QParams("int8", 0.5))

    assert qt.matmul(a, a, 8, device=device).tolist() == [[3]]
    assert qt.matmul(a, a, 8.0, device=device).tolist() == [[9]]
    assert qt.matmul(a.codes, a.codes, 8, device=device).tolist() == [[12]]


def test_a_float_bias_beyond_int32_is_widened_or_rejected(device):
    a, b = (qt.QTensor(np.ones((2, 2), np.int8), qt.QParams("int8", 2**-20)) for _ in range(2))

    assert_same(qt.matmul(a, b, np.float32([1, -3]), device=device), np.float32([[1, -3]] * 2))
    with pytest.raises(qt.QuantalError, match="overflows int32"):
        qt.matmul(a, b, np.float32([1, -3]), to="accumulator", device=device)


def test_scales_for_each_matrix_of_a_batch(rng, device):
    a, b = generate_operand(rng, "int8", (3, 5, 20), axis=0), generate_operand(rng, "int8", (3, 20, 9), axis=0)
    scales, to = (a.params.scale * b.params.scale)[:, None, None], qt.QParams("int8", 0.5)

    actual = qt.matmul(a.to_tensor(), b.to_tensor(), to=to, device=device)

    assert_same(actual.codes, rescale_by_default(a.center_codes() @ b.center_codes(), scales, to))
    with pytest.raises(qt.QuantalError, match="b has scales along a batch axis"):
        qt.matmul(a.to_tensor()[0], b.to_tensor(), to=to, runtime="xnnpack")


def test_a_plain_call_reads_updated_weights_and_scales(rng, device):
    a, b = generate_operand(rng, "int8", (5, 30)), generate_operand(rng, "int8", (30, 17))
    for _ in range(3):
        b.codes[...] = rng.permutation(b.codes)
        a = a._replace(params=qt.QParams("int8", rng.random(), rng.integers(-9, 9)))
        expected = rescale_by_default(a.center_codes() @ b.center_codes(), a.params.scale * b.params.scale, "float32")
        assert_same(qt.matmul(a.to_tensor(), b.to_tensor(), device=device), expected)


@needs_mprotect
@pytest.mark.parametrize("is_transposed", [False, True], ids=["adjacent channels", "adjacent taps"])
@pytest.mark.parametrize("a_dtype, b_dtype", [("uint8", "int8"), ("int8", "uint8")])
def test_few_rows_read_the_weights_in_place(a_dtype, b_dtype, is_transposed, rng, set_threads):
    set_threads(3)
    to, guard_pages = qt.QParams("int8", 0.7, 3), GuardPages("after", region_size=2**22)
    for row_count, depth, column_count in (1, 32, 64), (2, 33, 65), (8, 95, 127), (3, 1001, 2100):
        a = generate_operand(rng, a_dtype, (row_count, depth), 0, False, "extreme")
        shape, axis = ((column_count, depth), 0) if is_transposed else ((depth, column_count), 1)
        b, bias = generate_operand(rng, b_dtype, shape, axis), rng.integers(-9999, 9999, column_count, np.int32)
        x, weights = (qt.QTensor(guard_pages.copy_array(t.codes), t.params) for t in (a, b))
        weights = weights.T if is_transposed else weights
        sums = a.center_codes() @ (b.center_codes().T if is_transposed else b.center_codes()) + bias
        out = guard_pages.copy_array(np.zeros(sums.shape, np.int8))

        qt.matmul(x, weights, bias, to=to, out=out)

        assert_same(out, rescale_by_default(sums, a.params.scale[:, None] * b.params.scale, to))
        assert_same(qt.matmul(x, weights, bias, to="accumulator").codes, sums.astype(np.int32))


@pytest.mark.parametrize("runtime", ["xnnpack", "litert_reference", "acl"])
def test_few_rows_equal_a_plan_under_a_profile(runtime, rng):
    a = qt.QTensor(rng.integers(-128, 128, (3, 2, 70), np.int8), qt.QParams("int8", 0.1, -7))
    b = qt.QTensor(rng.integers(-127, 128, (3, 70, 99), np.int8), qt.QParams("int8", 0.01))
    options = {"to": qt.QParams("int8", 1.1, 5), "runtime": runtime}

    assert qt.matmul(a, b, **options) == qt.plan(qt.matmul, a, b, **options)()


def test_new_scales_of_the_weights_are_not_lowered_again(rng, monkeypatch):
    a, lower, calls = generate_operand(rng, "int8", (3, 21)), IntegerLayer.lower, []
    monkeypatch.setattr(IntegerLayer, "lower", lambda layer: calls.append(layer.shape) or lower(layer))
    for _ in range(4):
        # The zero points have the same bounds, in another order.
        b = Operand(
            rng.integers(0, 256, (21, 13), np.uint8), qt.QParams("uint8", rng.random(13), rng.permutation(13), axis=1)
        )
        expected = rescale_by_default(a.center_codes() @ b.center_codes(), a.params.scale * b.params.scale, "float32")
        assert_same(qt.matmul(a.to_tensor(), b.to_tensor()), expected)

    assert len(calls) == 1


def test_overflow_is_checked_with_the_current_zero_points():
    a, codes, bias = create_tensor((1, 2)), np.int8([[0, 9], [0, 9]]), np.int32([2**31 - 1, 0])
    assert qt.matmul(a, qt.QTensor(codes, qt.QParams("int8", [1, 1], [0, 9], axis=1)), bias).tolist() == [[2**30, 0]]

    with pytest.raises(qt.QuantalError, match="overflows int32"):
        qt.matmul(a, qt.QTensor(codes, qt.QParams("int8", [1, 1], [9, 0], axis=1)), bias)


def test_an_integer_bias_is_widened_on_a_gpu_and_not_downloaded(device, monkeypatch):
    if device == "cpu":
        pytest.skip("The CPU checks the bias instead.")
    monkeypatch.delattr(OverflowCheck, "run")
    a, bias = create_tensor((2, 3), 1), np.int32([2**31 - 1, -(2**31), 2**24 + 2, -7])

    actual = qt.matmul(a, create_tensor((3, 4), 1), bias, device=device)

    assert_same(actual, np.float32([bias.astype(np.int64) + 3] * 2))


@pytest.mark.parametrize("row_count, runtime", [(0, None), (2, "armnn")])
def test_a_plan_that_packs_nothing_takes_the_input_alone(row_count, runtime):
    a, b, to = create_tensor((row_count, 2)), create_tensor((2, 4)), qt.QParams("int8", 0.25)

    step = qt.plan(qt.matmul, a, b, np.ones(4, np.int32), to=to, runtime=runtime)

    assert_same(step(a).codes, np.full((row_count, 4), 3, np.int8))


def test_a_plan_takes_new_inputs_and_other_weights(rng, device):
    first, second = (rng.integers(-128, 128, (5, 30), np.int8) for _ in range(2))
    weights, other_weights = (rng.integers(-128, 128, (30, 17), np.int8) for _ in range(2))
    step = qt.plan(qt.matmul, first, weights, device=device)

    assert_same(step(second), second.astype(np.int32) @ weights)
    assert_same(step(second, other_weights), second.astype(np.int32) @ other_weights)
    assert_same(step(), first.astype(np.int32) @ weights)


def test_a_plan_from_specs_packs_on_every_run(rng, device):
    step = qt.plan(qt.matmul, qt.Spec((5, 30), "int8"), qt.Spec((30, 17), "int8"), device=device)
    for _ in range(2):
        a, b = rng.integers(-128, 128, (5, 30), np.int8), rng.integers(-128, 128, (30, 17), np.int8)
        assert_same(step(a, b), a.astype(np.int32) @ b)


def test_threads_do_not_change_the_result(rng, device, set_threads):
    a, b = rng.integers(-128, 128, (301, 700), np.int8), rng.integers(-128, 128, (700, 403), np.int8)
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int32)
    for thread_count in (1, 3):
        set_threads(thread_count)
        assert_same(qt.matmul(a, b, device=device), expected)


def test_a_call_keeps_no_array_alive():
    arrays = np.ones((3, 11), np.int8), np.ones((11, 8), np.int8), np.ones(8, np.int32)
    references = list(map(weakref.ref, arrays))

    qt.matmul(*arrays)
    del arrays
    gc.collect()

    assert [reference() for reference in references] == [None] * 3


@pytest.mark.slow
def test_pytorch_tensors_give_a_pytorch_tensor(rng):
    torch = import_peer("torch")
    arrays = (
        rng.integers(-128, 128, (5, 30), np.int8),
        rng.integers(-128, 128, (30, 17), np.int8),
        np.ones(17, np.int32),
    )

    actual = qt.matmul(*map(torch.from_numpy, arrays))

    assert_same(actual.numpy(), arrays[0].astype(np.int32) @ arrays[1] + 1)


def create_tensor(shape, scale=0.5, **options):
    return qt.QTensor(np.ones(shape, np.int8), qt.QParams("int8", scale, **options))


@pytest.mark.parametrize(
    "a, b, message",
    [
        (create_tensor((2, 4)), create_tensor((3, 4)), "4 columns of a must equal the rows of b.* pass b.T"),
        (create_tensor((2, 2, 4)), create_tensor((3, 4, 3)), "do not broadcast"),
        (create_tensor(()), create_tensor(3), "vectors and matrices"),
        (create_tensor((1, 2), [1, 2], axis=1), create_tensor((2, 3)), "a of shape .* per tensor or per row"),
        (create_tensor((1, 4)), create_tensor((4, 1), [[1], [2]], block=(2, 1)), r"b of shape .* block=\(2, 1\)"),
        (create_tensor((1, 32)), qt.QTensor(bytes(34), qt.BlockFormat("Q8_0"), (32,)), "block format Q8_0"),
        (np.ones((2, 2), np.int32), np.ones((2, 2), np.int8), "a has type int32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(a, b, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.matmul(a, b)

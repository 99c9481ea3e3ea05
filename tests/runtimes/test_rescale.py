"""fixed_point and rescale, against Python's exact numbers."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest

import quantal as qt

from peers.runtime_calls import bind_runtime_call
from support import assert_same, import_peer

HALF = Fraction(1, 2)
SUMS, TO = np.int32([[10, 20, 30], [-10, -20, -30]]), qt.QParams("int8", 0.5, 1)


def compute_exact_rescale(x, multiplier, shift, rule):
    if rule == "single_16bit":
        multiplier = min(floor(Fraction(multiplier, 2**16) + HALF), 2**15 - 1) * 2**16
    if rule == "truncate":
        return floor(x * multiplier * Fraction(2) ** (shift - 31))
    if rule.startswith("single"):
        return floor(x * multiplier * Fraction(2) ** (shift - 31) + HALF)
    high_half = floor(Fraction(x * 2 ** max(shift, 0) * multiplier, 2**31) + HALF)
    value = Fraction(high_half, 2 ** max(-shift, 0))
    if rule == "double_truncate":
        return floor(value)
    return -floor(HALF - value) if rule == "double" and value < 0 else floor(value + HALF)


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (0.25, (2**30, -1)),
        (1, (2**30, 1)),
        (0.75, (3 << 29, 0)),
        (0.5 + 2**-32, (2**30 + 1, 0)),  # A tie.
        (0.5 + 2**-32 - 2**-53, (2**30, 0)),
        (1 - 2**-33, (2**30, 1)),  # The multiplier would be 2**31.
        (2**-32, (2**30, -31)),
        (2**-32 * (1 - 2**-40), (2**30, -31)),
        (2**-32 * 0.999, (0, 0)),
        (0, (0, 0)),
        (2**30 - 0.5, (2**31 - 1, 30)),
        (np.float16(0.75), (3 << 29, 0)),
    ],
)
def test_fixed_point(real, expected):
    assert qt.fixed_point(real) == expected


def test_fixed_point_of_an_array_is_the_nearest():
    reals = 2 ** np.random.default_rng(0).uniform(-31, 29, 500)

    multipliers, shifts = qt.fixed_point(reals)

    assert multipliers.dtype == shifts.dtype == np.int32 and multipliers.min() >= 2**30
    for real, multiplier, shift in zip(reals, multipliers.tolist(), shifts.tolist(), strict=True):
        assert abs(Fraction(real) / Fraction(2) ** (shift - 31) - multiplier) <= HALF


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (None, [1, 2, -1]),
        ("double", [1, 2, -1]),
        ("double_up", [1, 2, 0]),
        ("single", [0, 1, 0]),
        ("float32", [0, 1, 0]),
        ("float64", [0, 1, -1]),
        ("truncate", [0, 1, -1]),
    ],
)
def test_each_rule_on_known_ties(rule, expected, device):
    assert qt.rescale([1, 5, -2], 0.25, to="int8", rounding=rule, device=device).tolist() == expected


@pytest.mark.parametrize("rule", ["double", "double_up", "single", "single_16bit", "truncate", "double_truncate"])
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("max_shift", [0, 30])
def test_every_shift_at_ties_and_extremes(rule, bits, max_shift, device):
    rng = np.random.default_rng(max_shift)
    shifts = np.tile(np.arange(-31, max_shift + 1), 3)
    multipliers = np.repeat([2**30, 2**31 - 1, rng.integers(2**30, 2**31)], shifts.size // 3)
    ties = np.rint((rng.integers(-4, 4, (8, 1)) + 0.5) / np.ldexp(multipliers, shifts - 31))
    limits = np.iinfo(f"int{bits}")
    extremes = np.array([[limits.min], [limits.max], [2**30 + 5], [0]]).repeat(shifts.size, axis=1)
    random_sums = rng.integers(limits.min, limits.max, (8, shifts.size)) >> rng.integers(0, bits - 1, (8, shifts.size))
    ties = ties.astype(np.int64)
    sums = (
        np.vstack([ties - 1, ties, ties + 1, extremes, random_sums]).clip(limits.min, limits.max).astype(limits.dtype)
    )
    rounded = np.frompyfunc(compute_exact_rescale, 4, 1)(
        sums.astype(object), multipliers.astype(object), shifts.astype(object), rule
    )

    for to, dtype, zero_point in (("int32", "int32", 0), (qt.QParams("int8", 1, -7), "int8", -7)):
        result = qt.rescale(sums, (multipliers, shifts), to=to, rounding=rule, device=device)
        expected = (rounded + zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        assert_same(getattr(result, "codes", result), expected)


def test_litert_reference_rounds_matmul_unlike_convolution(device):
    options = {"to": qt.QParams("int8", 1), "runtime": "litert_reference", "device": device}

    assert qt.rescale([1, -2, 10], 0.25, operator="matmul", **options).codes.tolist() == [0, -1, 3]
    assert qt.rescale([1, -2, 10], 0.25, **options).codes.tolist() == [1, -1, 3]


def test_fixed_point_of_a_layer_is_computed_in_float64(rng):
    source, to, weights = qt.QParams("int8", 0.02), qt.QParams("int8", 0.07), qt.QParams("int8", rng.random(50), axis=0)

    multipliers, shifts = qt.fixed_point((source, weights), to=to)

    for scale, multiplier, shift in zip(weights.scale.tolist(), multipliers.tolist(), shifts.tolist(), strict=True):
        real = Fraction(float(source.scale)) * Fraction(scale) / Fraction(float(to.scale))
        assert abs(real / Fraction(2) ** (shift - 31) - multiplier) <= HALF


def test_each_form_of_multiplier_on_either_axis(device):
    reals = [0.25, 0.5, 4]
    layer = qt.QParams("int8", 0.25), qt.QParams("int8", [0.5, 1, 8], axis=0)
    expected = np.int8([[4, 11, 121], [-2, -9, -119]])

    for multiplier in (reals, qt.fixed_point(reals), tuple(qt.fixed_point(reals)), layer):
        assert_same(qt.rescale(SUMS, multiplier, to=TO, device=device).codes, expected)
        assert_same(qt.rescale(SUMS.T, multiplier, to=TO, axis=0, device=device).codes, expected.T)


@pytest.mark.parametrize("multiplier", [0.5, [0.5] * 3])
@pytest.mark.parametrize("runtime", [None, "litert_reference", "xnnpack"])
def test_plans_and_out(multiplier, runtime, device):
    sums, out = SUMS.copy(), np.zeros((2, 3), np.int8)
    options = {"to": TO, "runtime": runtime, "device": device}
    plan = qt.plan(qt.rescale, sums, multiplier, out=out, **options)
    sums *= 2

    assert plan().codes is out and out.tolist() == (SUMS + 1).tolist()
    assert plan(-sums).codes.tolist() == (1 - SUMS).tolist()
    assert qt.plan(qt.rescale, qt.Spec((2, 3), "int32"), multiplier, **options)(sums).codes.tolist() == out.tolist()
    assert qt.rescale(-sums, multiplier, out=out, **options).codes is out and out.tolist() == (1 - SUMS).tolist()


def test_a_torch_tensor_gives_a_torch_tensor():
    torch = import_peer("torch")

    result = qt.rescale(torch.from_numpy(SUMS), [0.25, 0.5, 4], to=TO)

    assert isinstance(result.codes, torch.Tensor) and result.codes.tolist() == [[4, 11, 121], [-2, -9, -119]]


INVALID_CALLS = {
    "multiplier of -1": lambda: qt.fixed_point(-1),
    "multiplier of nan": lambda: qt.fixed_point([1, np.nan]),
    "multiplier of 1073741823.75": lambda: qt.fixed_point(2**30 - 0.25),
    "Pass a real number": lambda: qt.rescale(SUMS, "half", to=TO),
    "array of int16": lambda: qt.rescale(SUMS.astype(np.int16), 0.5, to=TO),
    "accumulators is a QTensor": lambda: qt.rescale(qt.QTensor(SUMS, qt.QParams("int32", 1)), 0.5, to=TO),
    "requires `to`": lambda: qt.rescale(SUMS, 0.5),
    "the type float32": lambda: qt.rescale(SUMS, 0.5, to="float32"),
    "fractional": lambda: qt.rescale(SUMS, 0.5, to=qt.QParams("int8", 1, 0.5)),
    "one multiplier for each channel": lambda: qt.rescale(SUMS, [0.5, 0.5], to=TO),
    "for axis 2": lambda: qt.rescale(SUMS, [0.5] * 3, to=TO, axis=2),
    "as a list or an array": lambda: qt.rescale(SUMS, (0.5, 0.25), to=TO, axis=0),
    "from -31 to 30": lambda: qt.rescale(SUMS, (2**30, 31), to=TO),
    "is the tuple": lambda: qt.rescale(SUMS, (0.5, 0.5, 0.5), to=TO),
    "per-tensor QParams for both": lambda: qt.rescale(SUMS, (TO, TO), to="int8"),
    "rounding='half_even'": lambda: qt.rescale(SUMS, 0.5, to=TO, rounding="half_even"),
    "Omit one of them": lambda: qt.rescale(SUMS, 0.5, to=TO, rounding="single", runtime="xnnpack"),
    "two sets of kernels": lambda: qt.rescale(SUMS, 0.5, to=TO, runtime="tflite"),
    "has no verified conv2d. Use": lambda: qt.rescale(SUMS, 0.5, to=TO, runtime="torch"),
    "int32 sums and to=": lambda: qt.rescale(SUMS, 0.5, to=qt.QParams("int16", 1), runtime="onnxruntime"),
    "operator='dense'": lambda: qt.rescale(SUMS, 0.5, to=TO, operator="dense"),
    "Omit to": lambda: qt.fixed_point(0.5, to=TO),
    "but it is 256": lambda: qt.rescale(SUMS, 256, to=TO, runtime="xnnpack"),
    "multiplier is float64": lambda: qt.rescale(SUMS, 0.1, to=TO, runtime="xnnpack"),
    "multiplier is float32": lambda: qt.rescale(SUMS, np.float32(0.1), to=TO, runtime="litert_reference"),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message):
    with pytest.raises(qt.QuantalError, match=message):
        INVALID_CALLS[message]()


def test_double_up_matches_litert_optimized_requantize():
    import_peer("ai_edge_litert")
    for scale in (0.25, 0.03, 0.0625):
        t = qt.QTensor(np.arange(256).astype(np.int8), qt.QParams("int8", scale, 5))
        expected = bind_runtime_call("litert_optimized", "requantize", [t], TO).get_result()

        result = qt.rescale(t.codes.astype(np.int32) - 5, float(t.params.scale) / 0.5, to=TO, rounding="double_up")

        assert_same(result.codes, expected)


@pytest.mark.parametrize("rule", ["double", "double_up", "single", "float32", "float64"])
def test_a_product_beyond_int32_is_clipped_only_after_its_zero_point_is_added(rule, device):
    def rescale_sums(sums, to):
        return qt.rescale(np.int32(sums), [4, 4, 0.5], to=to, rounding=rule, device=device).codes.tolist()

    assert rescale_sums([2**29 + 64, -(2**30), 6], qt.QParams("int32", 1, -300)) == [2**31 - 44, -(2**31), -297]
    assert rescale_sums([2**30, -(2**30), 6], qt.QParams("int32", 1, 3)) == [2**31 - 1, -(2**31), 6]
    assert rescale_sums([2**29, 2**30, 6], qt.QParams("qasymm8", 1, 5 - 2**31)) == [5, 255, 0]

"""Bugs that users of other libraries have reported, each with the correct result."""

import numpy as np
import pytest

import quantal as qt

from samples import assert_call_and_plan, generate_all_codes
from support import assert_same

f32 = np.float32
TIES = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 2.7]
SUBNORMAL = f32(1e-40)
UNIT_PARAMS = qt.QParams("int8", 1)

QUANTIZE_CASES = {
    "ties away": (TIES, UNIT_PARAMS, "half_away", [1, 2, 3, -1, -2, -3, 3]),
    "ties to even": (TIES, UNIT_PARAMS, "half_even", [0, 2, 2, 0, -2, -2, 3]),
    "zero point added before rounding": (TIES, qt.QParams("int8", 1, 1), "half_even", [1, 3, 3, 1, -1, -1, 4]),
    "adding one half to round": (f32([0.49999997]), UNIT_PARAMS, "half_away", [0]),
    "reciprocal in place of division": ([-2.5], qt.QParams("int8", f32(5) / f32(255)), None, [-127]),
    "one input type takes another path": (np.float16([0.75, -0.75, 2.7, 5.5]), UNIT_PARAMS, None, [1, -1, 3, 6]),
    "vector loop and remainder loop disagree": (np.full(67, f32(0.5)), qt.QParams("int8", 1, 1), None, [2] * 67),
    "huge values wrap": (
        [np.inf, -np.inf, 2**32, -(2**32), np.nan],
        qt.QParams("uint8", 1, 133),
        None,
        [255, 0, 255, 0, 133],
    ),
    "subnormal scale": (f32([0, 1, 2, -3]) * SUBNORMAL, qt.QParams("int8", SUBNORMAL), None, [0, 1, 2, -3]),
    "odd count of 4-bit codes": ([1, -2, 3, -8, 7], qt.QParams("int4", 1), None, [0xE1, 0x83, 0x07]),
    "odd rows of 4-bit codes": (
        np.arange(-4, 5).reshape(3, 3),
        qt.QParams("int4", 1),
        None,
        [0xDC, 0xFE, 0x10, 0x32, 0x04],
    ),
    "strided view read as dense": (
        np.arange(12).reshape(3, 4)[::2, ::2],
        qt.QParams("int8", 0.5),
        None,
        [[0, 4], [16, 20]],
    ),
    "fp8 overflow becomes NaN": (
        [448, 464, 465, 1000, -1000, np.inf],
        qt.QParams("float8_e4m3fn", 1),
        None,
        [448, 448, 448, 448, -448, 448],
    ),
}
DEQUANTIZE_CASES = {
    "zero point subtracted in 8 bits": ([0, 127, 255], qt.QParams("uint8", 0.5, 128), [-64, -0.5, 63.5]),
    "a fixed channel axis": (
        [[[[10] * 3, [20] * 3]]],
        qt.QParams("int8", [0.5, 1, 2], axis=3),
        [[[[5, 10, 20], [10, 20, 40]]]],
    ),
    "partial last block": ([1] * 5, qt.QParams("int8", [1, 10], block=(4,)), [1, 1, 1, 1, 10]),
    "fractional zero point": ([0, 100, 255], qt.QParams("uint8", 0.25, 12.5), [-3.125, 21.875, 60.625]),
}


@pytest.mark.parametrize("x, params, rule, expected", QUANTIZE_CASES.values(), ids=QUANTIZE_CASES)
def test_quantize(x, params, rule, expected, device):
    assert qt.quantize(x, params, rounding=rule, device=device).codes.tolist() == expected


@pytest.mark.parametrize("codes, params, expected", DEQUANTIZE_CASES.values(), ids=DEQUANTIZE_CASES)
def test_dequantize(codes, params, expected, device):
    assert_same(qt.dequantize(qt.QTensor(codes, params), device=device), f32(expected))


def test_requantizing_to_the_same_parameters_changes_no_code(device):
    codes = generate_all_codes("uint8")
    for scale in (0.010688383, *np.random.default_rng(0).uniform(0.001, 1, 40)):
        params = qt.QParams("uint8", scale, 115)
        assert_call_and_plan(codes, qt.requantize, qt.QTensor(codes, params), to=params, device=device)


def test_requantize_rounds_once(device):
    t, to = qt.QTensor([1, 5, 9, -1, -5, 2, 6, -2], UNIT_PARAMS), qt.QParams("int8", 4)

    assert_call_and_plan(
        np.int8([0, 1, 2, 0, -1, 0, 2, 0]), qt.requantize, t, to=to, rounding="half_even", device=device
    )


def test_a_multiplier_of_exactly_one(device):
    params = qt.QParams("uint8", 1)

    assert_call_and_plan(
        np.uint8([255]), qt.multiply, qt.QTensor([100], params), qt.QTensor([3], params), to=params, device=device
    )


def test_a_negative_product_at_one_255th(device):
    assert qt.multiply(np.int16([-255]), np.int16([1]), scale=1 / 255, device=device).tolist() == [-1]


def test_a_scale_of_zero_is_rejected():
    with pytest.raises(qt.QuantalError, match="not quantized"):
        qt.QParams("int8", 0.0)

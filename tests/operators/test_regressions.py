"""Regression tests for cache keys, tie inputs, and the codes that pad and concatenate keep."""

import numpy as np
import pytest

import quantal as qt

WEIGHTS = np.ones((1, 1, 1, 1), np.int8)


@pytest.mark.parametrize(
    ("operator", "invalid", "valid", "expected_shape"),
    [
        (qt.resize, (7.0, 13.0), (7, 13), (1, 7, 13, 1)),
        (qt.resize, [7.0, 11.0], [7, 11], (1, 7, 11, 1)),
        (qt.max_pool2d, 13.0, 13, (1, 2, 2, 1)),
        (qt.pad, ((0, 0), (0, 7.0), (0, 0), (0, 0)), ((0, 0), (0, 7), (0, 0), (0, 0)), (1, 33, 26, 1)),
        (lambda x, stride: qt.conv2d(x, WEIGHTS, stride=stride), (13.0, 26.0), (13, 26), (1, 2, 1, 1)),
    ],
)
def test_rejected_float_option_does_not_affect_equal_integer(operator, invalid, valid, expected_shape):
    x = np.zeros((1, 26, 26, 1), np.int8)
    with pytest.raises(qt.QuantalError, match="integer"):
        operator(x, invalid)
    assert operator(x, valid).shape == expected_shape


@pytest.mark.parametrize("dtype", ["nf4", "bnb_fp4"])
def test_tie_inputs_lie_between_adjacent_codebook_values(dtype):
    params = qt.QParams(dtype, scale=2.0)
    all_codes = qt.QTensor(np.arange(0x10, 0x100, 0x22, dtype=np.uint8), params, shape=(16,))
    values = np.unique(qt.dequantize(all_codes))
    distances = np.abs(qt.tie_inputs(params)[:, None] - (values[:-1] + values[1:]) / 2)
    assert distances.min(axis=0).max() < 1e-6
    assert distances.min(axis=1).max() < 1e-6


@pytest.mark.parametrize(
    "params",
    [
        qt.QParams("int8", [1, 2], [1, -2], axis=0, qmin=-7),
        qt.QParams("int8", [1, 0], [1, -2], axis=0),
        qt.QParams("int4", [1, 2], [1, -2], axis=0, qmin=-7),
        qt.QParams("int4", 1, 3, qmin=-7),
    ],
)
def test_pad_keeps_codes_that_requantizing_would_change(params):
    codes, zero_points = [[-8, 5, 0], [3, -8, 7]], np.broadcast_to(params.zero_point, 2).tolist()
    expected = [[zero, *row, zero] for zero, row in zip(zero_points, codes, strict=True)]
    assert qt.pad(qt.QTensor(codes, params), ((0, 0), (1, 1))) == qt.QTensor(expected, params)


def test_concatenate_accepts_equal_scales_with_negative_and_positive_axis():
    a, b = (qt.QTensor(np.int8([[1, 5]]), qt.QParams("int8", [1, 2], axis=axis)) for axis in (-1, 1))
    assert qt.dequantize(qt.concatenate([a, b])).tolist() == [[1, 10], [1, 10]]

"""qt.fake_quantize against the NumPy oracle. tests/gpu/test_torch_operators.py has its gradients."""

import numpy as np
import pytest

import quantal as qt

import oracle
from samples import generate_params, generate_values
from support import assert_same

SHAPE = (6, 70)


@pytest.mark.parametrize(
    "name, granularity, dtype",
    [
        ("uint8", {}, np.float32),
        ("int4", {"axis": 0}, np.float16),
        ("uint4", {"block": (2, 32)}, np.float32),
        ("int16", {"axis": 1}, np.float64),
        ("float8_e4m3fn", {"block": (4, 16)}, np.float32),
        ("float4_e2m1fn", {}, np.float32),
    ],
)
def test_equals_dequantize_of_quantize(name, granularity, dtype, device, rng):
    with np.errstate(over="ignore"):
        x, params = generate_values(rng, SHAPE).astype(dtype), generate_params(rng, name, SHAPE, **granularity)
    expected = oracle.dequantize(oracle.quantize(x.astype(np.float32), params), params).astype(dtype)

    assert_same(qt.fake_quantize(x, params, device=device), expected)
    assert_same(qt.plan(qt.fake_quantize, np.zeros_like(x), params, device=device)(x), expected)


def test_lists_and_codes_give_float32():
    params = qt.QParams("int8", 2)

    assert_same(qt.fake_quantize([1, 3, 999], params, rounding="half_even"), np.float32([0, 4, 254]))
    assert_same(qt.fake_quantize([2.9], params, runtime="torch"), np.float32([2]))
    assert_same(qt.fake_quantize(qt.QTensor(np.int8([3]), qt.QParams("int8", 1)), params), np.float32([4]))


def test_out_may_be_the_input(device):
    x = np.float32([0.3, -0.75, 99])

    assert qt.fake_quantize(x, qt.QParams("int4", 0.5), out=x, device=device) is x
    assert x.tolist() == [0.5, -1, 3.5]


def test_in_a_fused_function_parameters_follow_the_axes_of_their_own_argument(device, rng):
    weights, x = rng.standard_normal(SHAPE, np.float32), rng.standard_normal((3, *SHAPE), np.float32)
    rows, tiles = qt.calibrate(weights, "int4", axis=0), qt.calibrate(x, "int8", block=(2, 4, 32))

    @qt.fuse
    def multiply_quantized(x, weights):
        return qt.fake_quantize(x * qt.fake_quantize(weights * 2, rows), tiles, rounding="floor") + 1

    product = x * qt.dequantize(qt.quantize(weights * 2, rows))
    expected = qt.dequantize(qt.quantize(product, tiles, rounding="floor")) + 1
    assert_same(multiply_quantized(x, weights, device=device), expected)


@pytest.mark.parametrize(
    "params, options, message",
    [
        ("int8", {}, "qt.QParams"),
        (qt.BlockFormat("Q8_0"), {}, "qt.QParams"),
        (qt.QParams("int64", 1), {}, "int64"),
        (qt.QParams("int8", [1, 2, 3], axis=0), {}, "3 scales"),
        (qt.QParams("int8", 1), {"rounding": "up"}, "rounding"),
        (qt.QParams("int8", 1), {"runtime": "xnnpack"}, "no verified fake_quantize"),
        (qt.QParams("float8_e5m2", 1), {"runtime": "torch"}, "no verified fake_quantize"),
    ],
)
def test_invalid_arguments_raise(params, options, message):
    x = np.float32([1, 2])

    for function in (
        qt.fake_quantize,
        lambda x, *_, **__: qt.fuse(lambda x: qt.fake_quantize(x, params, **options))(x),
    ):
        with pytest.raises(qt.QuantalError, match=message):
            function(x, params, **options)

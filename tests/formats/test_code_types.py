"""4-bit and 8-bit-float codes against ml_dtypes, and blocks of them in irregular shapes."""

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

import oracle
from samples import generate_params, generate_tensor, generate_values
from support import assert_same

f32 = np.float32
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
TYPES = ["int4", "uint4", *FLOATS]
EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)


def list_codes(name):
    return np.arange(256 if "8" in name else 16, dtype=np.uint8).view(getattr(ml_dtypes, name))


def compute_nearest_codes(x, name):
    """ml_dtypes' codes, except that overflow saturates, and that NaN is 0 if the type has no NaN code."""
    finite = list_codes(name).astype(f32)[np.isfinite(list_codes(name).astype(f32))]
    with np.errstate(invalid="ignore"):
        x = np.clip(x.astype(f32), finite.min(), finite.max())
        x = x if "8" in name else np.where(np.isnan(x), f32(0), x)
        return oracle.pack_codes((x if name in FLOATS else np.rint(x)).astype(getattr(ml_dtypes, name)), name)


def assert_encodes(x, name, device):
    actual = qt.quantize(x, qt.QParams(name, scale=1), rounding="half_even", device=device).codes
    assert_same(actual, compute_nearest_codes(x, name))


@pytest.mark.parametrize("name", TYPES)
def test_every_code_decodes_as_in_ml_dtypes(name, device):
    codes = np.concatenate([np.roll(list_codes(name), shift) for shift in range(9)])  # In both halves of a byte.
    t = qt.QTensor(oracle.pack_codes(codes, name), qt.QParams(name, scale=1), shape=codes.shape)
    assert_same(qt.dequantize(t, device=device), codes.astype(f32))
    assert_same(qt.dequantize(qt.QTensor(codes, t.params), device=device), codes.astype(f32))


@pytest.mark.parametrize("name", TYPES)
def test_every_float16_encodes_to_the_nearest_code(name, device):
    assert_encodes(EVERY_FLOAT16, name, device)


@pytest.mark.parametrize("name", TYPES)
def test_every_midpoint_and_the_float32_on_either_side(name, device):
    values = np.unique(list_codes(name).astype(f32))
    values = values[np.isfinite(values)]
    midpoints = (values[1:] + values[:-1]) / 2
    below, above = (np.nextafter(midpoints, f32(direction)) for direction in (-np.inf, np.inf))
    for x in (below, midpoints, above):
        assert_encodes(x, name, device)
    for x, expected in [(below, values[:-1]), (above, values[1:])]:
        np.testing.assert_array_equal(qt.dequantize(qt.quantize(x, qt.QParams(name, scale=1), device=device)), expected)


@pytest.mark.parametrize(
    "name, low, high",
    [
        ("int4", -8, 7),
        ("uint4", 0, 15),
        *((name, -limit, limit) for name, limit in zip(FLOATS, (448, 57344, 6), strict=True)),
    ],
)
def test_overflow_saturates(name, low, high, device):
    x = f32([high * 1.1 + 1, 1e10, 3e38, np.inf])
    for scale in (1, 2.0**-100):
        t = qt.quantize(np.stack([-x, x]), qt.QParams(name, scale), device=device)
        assert (qt.dequantize(t) / f32(scale)).tolist() == [[low] * 4, [high] * 4]


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize(
    "shape, block",
    [((1,), (32,)), ((3, 77), (1, 32)), ((130, 257), (128, 128)), ((37, 5), (16, 1)), ((3, 7, 11), (2, 3, 4))],
)
def test_odd_counts_and_partial_blocks(name, shape, block, device):
    rng = np.random.default_rng(0)
    x, params = generate_values(rng, shape), generate_params(rng, name, shape, block=block)
    codes = oracle.quantize(x, params)
    t = qt.quantize(x, params, device=device)
    assert_same(t.codes, oracle.pack_codes(codes, name))
    assert_same(qt.dequantize(t, device=device), oracle.dequantize(codes, params))


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_slices_from_inside_a_byte_and_a_block(name, device):
    t, values = generate_tensor(np.random.default_rng(1), name, (5, 201), block=(2, 32))
    for start in (1, 2, 31, 33):
        index = np.s_[1:, start : start + 131]
        assert_same(qt.dequantize(t[index], device=device), values[index])
        assert_same(qt.multiply(t[index], t[1:, :131], device=device), values[index] * values[1:, :131])

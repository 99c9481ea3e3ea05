"""MXFP4, MXFP8, NVFP4, NF4 and signed scales, against their definitions in NumPy and their reference libraries."""

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from support import assert_same, import_peer

f32 = np.float32
NF4_VALUES = f32([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
])  # fmt: skip
NVFP4 = {"dtype": "float4_e2m1fn", "block": (1, 16), "scale_dtype": "float8_e4m3fn"}


def create_weights(row_count=48):
    """bfloat16 values, which often tie, with rows of different magnitudes and one block of zeros."""
    x = np.random.default_rng(0).standard_t(4, (row_count, 256)) * np.geomspace(1e-4, 3, row_count)[:, None]
    x[3, :64] = 0
    return x.astype(ml_dtypes.bfloat16).astype(f32)


def compute_max_magnitudes(x, block_size):
    return abs(x).reshape(len(x), -1, block_size).max(axis=-1)


def unpack_nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).ravel()


def test_e8m0_converts_every_code():
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu)
    values = qt.dequantize(codes)
    assert_same(values, codes.astype(f32))
    assert_same(qt.dequantize(values, "float8_e8m0fnu").view(np.uint8), codes.view(np.uint8))
    rounded = qt.dequantize(f32([1.49, 1.5, 0, -0.0, np.inf, -1]), "float8_e8m0fnu")
    assert rounded.view(np.uint8).tolist() == [127, 128, 0, 0, 254, 255]


def test_nf4_decodes_every_code_and_encodes_around_every_midpoint(device):
    params = qt.QParams("nf4", scale=2)
    tensor = qt.QTensor(np.uint8([0x10 + 0x22 * index for index in range(8)]), params, shape=(16,))
    assert_same(qt.dequantize(tensor, device=device), NF4_VALUES * 2)
    midpoints = NF4_VALUES[:-1] + NF4_VALUES[1:]
    x = np.concatenate([midpoints, np.nextafter(midpoints, f32(9)), f32([np.nan, np.inf, -np.inf, 0])])
    assert unpack_nibbles(qt.quantize(x, params, device=device).codes).tolist() == [
        *range(15),
        *range(1, 16),
        7,
        15,
        0,
        7,
    ]


def test_bnb_fp4_round_trips_every_value():
    values = f32([0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3]) / f32(12)
    tensor = qt.quantize(values, qt.QParams("bnb_fp4", scale=1))
    assert unpack_nibbles(tensor.codes).tolist() == [*range(8), 0, *range(9, 16)]
    assert_same(qt.dequantize(tensor), values)


@pytest.mark.parametrize("dtype, max_exponent", [("float4_e2m1fn", 2), ("float8_e4m3fn", 8), ("float8_e5m2", 15)])
def test_mx_scales_are_powers_of_two(dtype, max_exponent):
    x = create_weights()
    significands, exponents = np.frexp(compute_max_magnitudes(x, 32))
    expected = np.where(significands == 0, -127, exponents - (significands < 0.875) - max_exponent)
    assert_same(qt.calibrate(x, dtype, block=(1, 32), scale_dtype="float8_e8m0fnu").scale, np.ldexp(f32(1), expected))


def test_nvfp4_scales_are_e4m3_values_divided_by_the_global_scale():
    x = create_weights()
    default = qt.calibrate_global_scale(x)
    assert default == f32(1) / abs(x).max() * f32(2688)
    assert qt.calibrate_global_scale([x[:5], x[5:].ravel()]) == default
    for requested_scale, global_scale in [(None, default), (default / 3, default / 3)]:
        stored = (compute_max_magnitudes(x, 16) / f32(6) * global_scale).astype(ml_dtypes.float8_e4m3fn).astype(f32)
        expected = np.where(stored == 0, f32(0.125), stored) / global_scale
        for data in (x, [x, x / 2]):
            assert_same(qt.calibrate(data, global_scale=requested_scale, **NVFP4).scale, expected)


@pytest.mark.parametrize("scale_dtype", ["float8_e4m3fn", "float8_e8m0fnu"])
@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "nf4", "int4"])
def test_extreme_magnitudes_decode_to_nearby_finite_values(dtype, scale_dtype):
    for magnitude in (0, 1e-36, 1e30, 1e38):
        x = np.resize(f32([magnitude, -magnitude]), (2, 16))
        params = qt.calibrate(x, dtype, block=(1, 16), scale_dtype=scale_dtype, symmetric=True)
        np.testing.assert_allclose(qt.dequantize(qt.quantize(x, params)), x, rtol=0.45)


@pytest.mark.slow
@pytest.mark.parametrize("options", [NVFP4, {"dtype": "nf4", "block": (1, 64)}], ids=["nvfp4", "nf4"])
def test_mse_improves_on_minmax(options):
    x = create_weights()
    minmax, searched = (qt.calibrate(x, method=method, **options) for method in ("minmax", "mse"))
    assert qt.error(x, qt.quantize(x, searched)).sqnr > qt.error(x, qt.quantize(x, minmax)).sqnr + 0.2


@pytest.mark.parametrize("dtype, zero_point, scale_dtype", [("int4", 0, "float32"), ("uint4", 8, "float16")])
def test_signed_scales_map_the_maximum_magnitude_to_the_minimum_code(dtype, zero_point, scale_dtype):
    x = create_weights()
    blocks = x.reshape(len(x), -1, 32)
    low, high = blocks.min(axis=-1), blocks.max(axis=-1)
    scale = np.where(high > -low, high, np.where(low == 0, f32(-8), low)) / f32(-8)
    expected = qt.QParams(dtype, scale.astype(scale_dtype), zero_point, block=(1, 32))
    for data in (x, [x / 2, x]):
        assert qt.calibrate(data, dtype, block=(1, 32), method="signed", scale_dtype=scale_dtype) == expected


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["MXFP4A16", "MXFP8A16", "NVFP4A16"])
def test_scales_and_codes_equal_compressed_tensors(scheme):
    torch, quantization = import_peer("torch"), import_peer("compressed_tensors.quantization")
    helpers = import_peer("compressed_tensors.quantization.utils")
    arguments, x = quantization.preset_name_to_scheme(scheme, ["Linear"]).weights, create_weights()
    blocks = torch.from_numpy(x).reshape(len(x), -1, arguments.group_size)
    global_scale = helpers.generate_gparam(blocks.min(), blocks.max()) if scheme == "NVFP4A16" else None
    scale, zero_point = helpers.calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, global_scale)
    with torch.compiler.set_stance("force_eager"):
        expected = quantization.fake_quantize(
            torch.from_numpy(x), scale, zero_point, arguments, global_scale=global_scale
        )

    dtype = "float8_e4m3fn" if scheme == "MXFP8A16" else "float4_e2m1fn"
    options = NVFP4 if scheme == "NVFP4A16" else {"dtype": dtype, "block": (1, 32), "scale_dtype": "float8_e8m0fnu"}
    params = qt.calibrate(x, **options)
    assert_same(params.scale, (scale if global_scale is None else scale / global_scale).numpy())
    np.testing.assert_array_equal(qt.dequantize(qt.quantize(x, params)), expected.numpy())

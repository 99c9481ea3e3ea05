"""The encoders of GGUF's block formats against the gguf package, llama.cpp, and their own guarantees."""

import hashlib

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from guard_pages import GuardPages, needs_mprotect
from peers import ggml
from support import assert_same, import_peer, require

f32 = np.float32
FORMULA_NAMES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"]
# The SQNR in dB that llama.cpp's encoder reaches on `create_weights()`, rounded up.
SEARCH_SQNR = {
    "Q2_K": 9.62,
    "Q3_K": 15.05,
    "Q4_K": 21.66,
    "Q5_K": 27.51,
    "Q6_K": 33.39,
    "IQ4_NL": 21.05,
    "IQ4_XS": 20.97,
}


def create_weights(row_count=67):
    return (np.random.default_rng(0).standard_t(5, (row_count, 768)) * 0.02).astype(f32)


def create_edge_cases():
    """Rows at many magnitudes with ties, equal maximum magnitudes of both signs, constant blocks, and zeros."""
    rng = np.random.default_rng(1)
    magnitudes = np.geomspace(1e-12, 5e3, 41)[:, None]
    below_powers_of_two = (f32(2) ** rng.integers(-40, 14, (8, 1))).astype(f32).view(np.int32) - np.arange(768) // 32
    rows = [
        (rng.standard_normal((41, 768)) * magnitudes).astype(ml_dtypes.bfloat16).astype(f32),
        rng.integers(-32, 33, (8, 768)) / 4,
        rng.integers(-254, 255, (8, 768)) / 2,
        below_powers_of_two.astype(np.int32).view(f32),
        abs(rng.standard_normal((2, 768))) + f32([[3], [-9]]),
        np.ones((4, 768)) * [[0], [-0.0], [1], [-2.5]],
        np.eye(2, 768) * [[1], [-1]],
    ]
    return np.concatenate(rows).astype(f32)


def decode_with_gguf_package(tensor):
    gguf = import_peer("gguf")
    return gguf.dequantize(tensor.codes.reshape(len(tensor), -1), gguf.GGMLQuantizationType[tensor.params.name])


def compute_sqnr(x, decoded):
    return 10 * np.log10(np.sum(x.astype(np.float64) ** 2) / np.sum((decoded.astype(np.float64) - x) ** 2))


@pytest.mark.parametrize("name", FORMULA_NAMES)
def test_formula_encoders_are_byte_identical_to_the_gguf_package(name, device):
    gguf, x = import_peer("gguf"), np.concatenate([create_weights(), create_edge_cases()])
    expected = gguf.quantize(x, gguf.GGMLQuantizationType[name]).ravel()
    assert_same(qt.quantize(x, qt.BlockFormat(name), device=device).codes, expected)


@pytest.mark.parametrize("name", SEARCH_SQNR)
def test_search_encoders_reach_the_recorded_sqnr_of_llama_cpp(name):
    x = create_weights()
    assert compute_sqnr(x, decode_with_gguf_package(qt.quantize(x, qt.BlockFormat(name)))) > SEARCH_SQNR[name]


@pytest.mark.parametrize("name", SEARCH_SQNR)
def test_search_encoders_have_less_error_than_llama_cpp(name):
    require(ggml.has_library(), "ggml", "QUANTAL_GGML does not name llama.cpp's libggml-base")
    import_peer("gguf")
    rng, weights = np.random.default_rng(2), create_weights(16)
    distributions = {
        "heavy tails": weights,
        "normal": rng.standard_normal(weights.shape),
        "uniform": rng.uniform(-1, 1, weights.shape),
        "positive": abs(weights),
        "subnormal block scales": weights * 1e-3,
        "outlier columns": weights * np.where(np.arange(768) % 97, 1, 30),
    }
    for label, values in distributions.items():
        x = values.astype(f32)
        actual = decode_with_gguf_package(qt.quantize(x, qt.BlockFormat(name)))
        expected = ggml.dequantize(ggml.quantize(x, name), name, np.empty_like(x))
        assert compute_sqnr(x, actual) >= compute_sqnr(x, expected), label


@pytest.mark.parametrize("name", [*FORMULA_NAMES, *SEARCH_SQNR])
def test_degenerate_blocks_decode_to_nearby_finite_values(name):
    block_format, x = qt.BlockFormat(name), create_edge_cases()
    decoded = qt.dequantize(qt.quantize(x, block_format))
    max_magnitudes = abs(x).max(axis=1)
    assert (abs(decoded - x).max(axis=1) <= 0.45 * max_magnitudes + 1e-5).all()
    assert not decoded[max_magnitudes == 0].any()

    special = np.resize(f32([np.inf, -np.inf, np.nan, 3e38, 1e-44, 0, 0, 0]), (3, 256))
    special[1], special[2] = np.nan, 1e-44
    decoded = qt.dequantize(qt.quantize(special, block_format))
    assert np.isfinite(decoded).all() and not decoded[1:].any()
    assert decoded[0, 0] > 5e4 and decoded[0, 1] < -5e4


@pytest.mark.parametrize(
    "name", ["Q5_1", "Q4_K", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Q6_K", "IQ4_XS"))]
)
def test_bytes_depend_on_neither_device_nor_threads_nor_position(name, device, set_threads):
    block_format, x = qt.BlockFormat(name), np.concatenate([create_edge_cases(), create_weights(600)])
    set_threads(1)
    expected = qt.quantize(x, block_format).codes.reshape(len(x), -1)
    set_threads(3)
    for rows in (np.s_[:], np.s_[5:6], np.s_[1:12], np.s_[:0]):
        assert_same(qt.quantize(x[rows], block_format, device=device).codes, expected[rows].ravel())


@pytest.mark.arm64
@pytest.mark.parametrize(
    "name, expected",
    [
        ("Q5_0", "56d87aeedaf30f14"),
        ("Q3_K", "3c79b6ee179774dc"),
        ("Q5_K", "fc655a44e3cbff55"),
        ("IQ4_NL", "052da1b92e51c3ee"),
    ],
)
def test_bytes_are_the_same_on_every_instruction_set(name, expected):
    """The checksums were recorded with AVX2. Update them when a search changes."""
    x = ((np.arange(19 * 256) ** 3 % 1009 - 500) * (np.arange(19 * 256) % 7)).astype(f32)
    assert hashlib.sha256(qt.quantize(x, qt.BlockFormat(name)).codes).hexdigest()[:16] == expected


@needs_mprotect
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", ["MXFP4", "Q8_0", "Q3_K"])
def test_no_out_of_bounds_access_at_any_block_count(name, side):
    block_format, guard_pages = qt.BlockFormat(name), GuardPages(side)
    for block_count in range(1, 18):
        guard_pages.release_regions()
        x = create_weights(6).ravel()[: block_count * block_format.block_size]
        expected = qt.quantize(x, block_format).codes
        out = guard_pages.copy_array(np.zeros_like(expected))
        assert_same(qt.quantize(guard_pages.copy_array(x), block_format, out=out).codes, expected)


def test_inputs_of_any_type_and_layout_are_encoded_as_float32(device):
    block_format, x = qt.BlockFormat("Q4_0"), (create_weights(5) * 900).round().clip(-127, 127)
    expected = qt.quantize(x, block_format).codes
    inputs = [x.astype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float64, np.int8)]
    inputs += [np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2], qt.quantize(x, qt.QParams("int8", 1))]
    for values in inputs:
        assert_same(qt.quantize(values, block_format, device=device).codes, expected)


def test_out_and_plan_write_only_the_result():
    block_format, x = qt.BlockFormat("Q5_0"), create_weights(1)[:, :96].copy()
    expected, buffer = qt.quantize(x, block_format).codes, np.full(68, 0xAA, np.uint8)
    qt.quantize(x, block_format, out=buffer[1:-1])
    assert buffer.tolist() == [0xAA, *expected, 0xAA]
    assert_same(qt.plan(qt.quantize, x, block_format)(x).codes, expected)


@pytest.mark.parametrize(
    "shape, name, options, message",
    [
        ((2, 48), "Q4_0", {}, "multiple of 32"),
        ((), "Q4_0", {}, "multiple of 32"),
        ((256,), "IQ2_XS", {}, "only be decoded"),
        ((32,), "Q8_0", {"rounding": "floor"}, "Omit rounding"),
        ((32,), "Q8_0", {"runtime": "torch"}, "Omit runtime"),
    ],
)
def test_invalid_arguments_raise(shape, name, options, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.quantize(np.zeros(shape, f32), qt.BlockFormat(name), **options)

"""The decoders of block formats against the gguf package, and against llama.cpp if QUANTAL_GGML names its library."""

import numpy as np
import pytest

import quantal as qt
from quantal.formulas.block_formats import BLOCK_CODECS

import oracle
import samples
from guard_pages import GuardPages, needs_mprotect
from peers import ggml
from support import assert_same, import_peer, require

GGUF_NAMES = [name for name, codec in BLOCK_CODECS.items() if codec.gguf_type is not None]
PACKAGE_NAMES = [name for name in GGUF_NAMES if name != "Q1_0"]  # Those that the gguf package decodes.


def create_random_blocks(name, row_count, column_count):
    """Random bytes, so that the scales include subnormals, infinities and NaN."""
    block_format = qt.BlockFormat(name)
    shape = row_count, column_count // block_format.block_size * block_format.block_bytes
    blocks = np.random.default_rng(block_format.block_bytes).integers(0, 256, shape, np.uint8)
    return qt.QTensor(blocks, block_format, shape=(row_count, column_count))


def create_random_tensor(name, row_count, column_count):
    """A tensor, and its values according to the gguf package."""
    gguf, tensor = import_peer("gguf"), create_random_blocks(name, row_count, column_count)
    with np.errstate(all="ignore"):
        return tensor, gguf.dequantize(tensor.codes, gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("name", PACKAGE_NAMES)
def test_random_bytes_decode_as_in_the_gguf_package(name, device):
    tensor, expected = create_random_tensor(name, 256, 768)
    assert_same(qt.dequantize(tensor, device=device), expected)


@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "Q6_K", "IQ4_XS", "NVFP4", "IQ2_XXS", "IQ1_M", "TQ1_0"])
def test_slices_may_start_and_end_inside_blocks(name, device):
    tensor, expected = create_random_tensor(name, 5, 768)
    for index in [np.s_[1:, 5:700], np.s_[::2, 256:293], np.s_[:, 767:3:-7], np.s_[3, 300]]:
        assert_same(qt.dequantize(tensor[index], device=device), expected[index])


@pytest.mark.parametrize("name", ["Q3_K", pytest.param("IQ3_S", marks=pytest.mark.slow)])
def test_blocks_are_inputs_to_other_operators(name, device):
    tensor, values = create_random_tensor(name, 6, 512)
    factors = np.linspace(-2, 2, 512, dtype=np.float32)
    with np.errstate(all="ignore"):
        assert_same(qt.multiply(tensor, factors, device=device), values * factors)
        other, other_values = create_random_tensor("Q4_1", 6, 512)
        assert_same(qt.add(tensor, other, device=device), values + other_values)
    rng = np.random.default_rng(0)
    for dtype, block in [("int8", None), ("uint8", (1, 5)), ("int4", (1, 32)), ("int8", (2, 128))]:
        to = samples.generate_params(rng, dtype, tensor.shape, block=block)
        expected = oracle.pack_codes(oracle.quantize(values, to), dtype)
        assert_same(qt.requantize(tensor, to, device=device).codes, expected)
        other, other_values = samples.generate_tensor(rng, dtype, tensor.shape, block=block)
        with np.errstate(all="ignore"):
            assert_same(qt.multiply(tensor, other, device=device), values * other_values)


@pytest.mark.parametrize("name", GGUF_NAMES)
def test_random_bytes_decode_as_in_llama_cpp(name):
    require(ggml.has_library(), "ggml", "QUANTAL_GGML does not name llama.cpp's libggml-base")
    import_peer("gguf")
    tensor = create_random_blocks(name, 256, 768)
    assert_same(qt.dequantize(tensor), ggml.dequantize(tensor.codes, name, np.empty(tensor.shape, np.float32)))


@needs_mprotect
@pytest.mark.parametrize("name", ["IQ3_S", "IQ1_M", "TQ1_0", "Q1_0", "NVFP4", "AFFINE3"])
def test_decoding_reads_nothing_after_the_last_block(name):
    import_peer("gguf")
    tensor = create_random_blocks(name, 256, 768)
    guarded = qt.QTensor(GuardPages("after", region_size=2**18).copy_array(tensor.codes), tensor.params, tensor.shape)
    assert_same(qt.dequantize(guarded), qt.dequantize(tensor))


def test_sizes_and_type_numbers_equal_those_of_the_gguf_package():
    gguf = import_peer("gguf")
    for name in GGUF_NAMES:
        codec, expected = BLOCK_CODECS[name], gguf.GGMLQuantizationType[name]
        assert (codec.gguf_type, codec.block_size, codec.block_bytes) == (expected, *gguf.GGML_QUANT_SIZES[expected])


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_affine_blocks_hold_a_bit_stream(bits, device):
    tensor = create_random_blocks(f"AFFINE{bits}", 50, 32)
    stream, parameters = np.hsplit(tensor.codes, [4 * bits])
    codes = np.unpackbits(stream, axis=1, bitorder="little").reshape(50, 32, bits) @ (1 << np.arange(bits))
    scale, offset = np.hsplit(parameters.copy().view(np.float32), 2)
    with np.errstate(all="ignore"):
        assert_same(qt.dequantize(tensor, device=device), codes.astype(np.float32) * scale + offset)


@pytest.mark.parametrize("name", ["Q8_1", "Q8_K"])
def test_unknown_format_raises_with_its_name(name):
    with pytest.raises(qt.QuantalError, match=name):
        qt.BlockFormat(name)

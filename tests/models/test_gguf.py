"""GGUF files, against the gguf package."""

import shutil
import struct
import subprocess

import numpy as np
import pytest

import quantal as qt
from quantal.formulas.block_formats import BLOCK_CODECS, codebook_formats
from quantal.models.gguf_types import TENSOR_TYPES

from model_files import build_gguf_bytes, write_gguf
from support import assert_same, import_peer, require

RNG = np.random.default_rng(0)


def assert_equals_the_gguf_package(path):
    gguf, model = import_peer("gguf"), qt.load(path)
    tensors = gguf.GGUFReader(path).tensors
    assert list(model) == [tensor.name for tensor in tensors]
    for tensor in tensors:
        with np.errstate(all="ignore"):
            assert_same(qt.dequantize(model[tensor.name]), gguf.dequantize(tensor.data, tensor.tensor_type))
    return {tensor.tensor_type.name for tensor in tensors}


def test_type_ids_match_the_gguf_package():
    plain = {"F32": "float32", "F16": "float16", "F64": "float64", "BF16": "bfloat16"}
    plain |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
    expected = {
        tensor_type.value: plain.get(tensor_type.name, tensor_type.name)
        for tensor_type in import_peer("gguf").GGMLQuantizationType
    }
    assert TENSOR_TYPES.items() <= expected.items()


@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_every_block_format_and_metadata_type(tmp_path, alignment):
    def add_metadata(writer):
        writer.add_token_list(["a", "", "é"])
        writer.add_token_scores([1.0, 2.0, 3.0])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)
        writer.add_float64("wide", 0.5)
        if alignment:
            writer.add_custom_alignment(alignment)

    tensors = {
        name: (RNG.integers(0, 256, (2, 3, 2 * codec.block_bytes), np.uint8), name)
        for name, codec in BLOCK_CODECS.items()
        if codec.gguf_type is not None and name != "Q1_0"
    }
    tensors |= {"f32": np.float32([1, 2, 3]), "f16": np.float16([[1, 2, 3]]), "bf16": (np.uint8([0, 64]), "BF16")}
    assert_equals_the_gguf_package(write_gguf(tmp_path / "m.gguf", tensors, add_metadata))
    assert dict(qt.load(tmp_path / "m.gguf").metadata) == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": ["a", "", "é"],
        "tokenizer.ggml.scores": [1.0, 2.0, 3.0],
        "nested": [[1, 2], [3]],
        "flag": True,
        "wide": 0.5,
    } | ({"general.alignment": alignment} if alignment else {})


def test_a_large_vocabulary_is_read_across_buffer_boundaries(tmp_path):
    tokens = [str(index) * (index % 9) for index in range(30_000)]
    path = write_gguf(tmp_path / "m.gguf", {"a": np.float32([7])}, lambda writer: writer.add_token_list(tokens))
    model = qt.load(path)
    assert model.metadata["tokenizer.ggml.tokens"] == tokens and model["a"].tolist() == [7]


def test_a_weight_is_multiplied_by_its_scale_tensor(tmp_path):
    block = np.concatenate([np.float16([0.5]).view(np.uint8), np.arange(32, dtype=np.uint8)])
    tensors = {
        "dense.weight": (block[None], "Q8_0"),
        "dense.scale": np.float32([0.25]),
        "experts.weight": np.ones((2, 1, 3), np.float16),
        "experts.scale": np.float32([2, 3]),
        "invalid.weight": np.ones((2, 3), np.float32),
        "invalid.scale": np.float32([2, 3, 4]),
    }
    model = qt.load(write_gguf(tmp_path / "m.gguf", tensors))
    assert list(model) == ["dense.weight", "experts.weight", "invalid.weight", "invalid.scale"]
    assert_same(model["dense.weight"], np.arange(32, dtype=np.float32)[None] / 8)
    assert_same(model["experts.weight"], np.float32([[[2, 2, 2]], [[3, 3, 3]]]))
    assert "'invalid.scale' is float32 of shape (3,)" in model.problems["invalid.weight"]


def test_a_codebook_format_is_a_problem_without_the_gguf_package(tmp_path, monkeypatch):
    monkeypatch.setattr(codebook_formats, "find_spec", lambda name: None)
    (path := tmp_path / "m.gguf").write_bytes(build_gguf_bytes([(b"a", [256], 16, 0)]))
    assert "quantal[gguf]" in qt.load(path).problems["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset, expected", [("Q4_K_M", {"Q4_K", "Q6_K"}), ("Q2_K", {"Q2_K", "Q3_K"}), ("IQ4_XS", {"IQ4_XS"})]
)
def test_files_from_llama_quantize(tmp_path, preset, expected):
    require(tool := shutil.which("llama-quantize"), "llama.cpp", "llama-quantize is not on the PATH")

    def add_metadata(writer):
        for key, value in {
            "block_count": 1,
            "context_length": 8,
            "embedding_length": 256,
            "feed_forward_length": 256,
        }.items():
            writer.add_uint32(f"llama.{key}", value)
        writer.add_head_count(4)
        writer.add_layer_norm_rms_eps(1e-5)

    names = ["token_embd", "output", *(f"blk.0.{part}" for part in ("attn_q", "attn_v", "ffn_up", "ffn_down"))]
    tensors = {f"{name}.weight": RNG.normal(size=(256, 256)).astype(np.float16) for name in names}
    source = write_gguf(tmp_path / "f16.gguf", tensors, add_metadata)
    subprocess.run([tool, source, tmp_path / "m.gguf", preset, "1"], check=True, capture_output=True)
    assert assert_equals_the_gguf_package(tmp_path / "m.gguf") >= expected


def test_the_first_shard_of_a_split_model_loads_all_shards(tmp_path):
    write_gguf(
        tmp_path / "m.gguf", {name: np.float32([index]) for index, name in enumerate("abc")}, split_max_tensors=2
    )
    first = tmp_path / "m-00001-of-00002.gguf"
    assert {name: array.item() for name, array in qt.load(first).items()} == {"a": 0, "b": 1, "c": 2}
    assert list(qt.load(tmp_path / "m-00002-of-00002.gguf")) == ["c"]
    with pytest.raises(qt.QuantalError, match="first of 2 parts"):
        qt.load(shutil.copy(first, tmp_path / "renamed.gguf"))
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    with pytest.raises(qt.QuantalError, match="No such file or directory: 'm-00002"):
        qt.load(first)


def test_a_type_without_a_decoder_affects_only_its_tensor(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(
        build_gguf_bytes([(b"a", [32], 9, 0), (b"b", [3, 2], 0, 96), (b"c", [1], 99, 128)])
    )
    model = qt.load(path)
    assert model["b"].tolist() == [[24, 25, 26], [27, 28, 29]]
    for name, tensor_type in (("a", "Q8_1"), ("c", "GGML type 99")):
        with pytest.raises(qt.QuantalError, match=f"no decoder for {tensor_type}"):
            model[name]


def pack_entry(key, layout, *numbers):
    return struct.pack(f"<Q{len(key)}s{layout}", len(key), key, *numbers)


INVALID_FILES = {
    "declares bytes": build_gguf_bytes([(b"a", [2**40], 0, 0)]),
    "outside the valid range": build_gguf_bytes([(b"a", [1], 0, 2**64 - 32)]),
    "invalid shape": build_gguf_bytes([(b"a", [0, 2**63], 0, 0)]),
    "40 axes": build_gguf_bytes([(b"a", [1] * 40, 0, 0)]),
    "overlaps": build_gguf_bytes([(b"a", [9], 0, 0), (b"b", [1], 0, 32)]),
    "not aligned": build_gguf_bytes([(b"a", [1], 0, 4)]),
    "two tensors named": build_gguf_bytes([(b"a", [1], 0, 0), (b"a", [1], 0, 32)]),
    "whole blocks of 32": build_gguf_bytes([(b"a", [33], 8, 0)]),
    "the limit is 500,000": struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0),
    "declares 1,000,000 values": build_gguf_bytes([], values=10**6),
    "declares 100,002 values": build_gguf_bytes([], pack_entry(b"k", "IIQ", 9, 9, 10**5), 1),
    "nested more than 32": build_gguf_bytes([], pack_entry(b"k", "I", 9) + struct.pack("<IQ", 9, 1) * 10**4, 1),
    "header declares 9,": build_gguf_bytes([], pack_entry(b"k", "IIQ", 9, 8, 2**60), 1),
    "header declares 18,": build_gguf_bytes([], pack_entry(b"k", "IIQQ", 9, 8, 2, 2**64 - 1), 1),
    "unknown type 77": build_gguf_bytes([], pack_entry(b"k", "I", 77), 1),
    "not a power of two": build_gguf_bytes([], pack_entry(b"general.alignment", "II", 4, 0), 1),
    "big-endian": struct.pack(">4sIQQ", b"GGUF", 3, 0, 0),
    "version 1": struct.pack("<4sIQQ", b"GGUF", 1, 0, 0),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_an_invalid_header_raises(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(INVALID_FILES[cause])
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(path)

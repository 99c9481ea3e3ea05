"""`quantal quantize` for GGUF files, against the gguf package and llama-quantize."""

import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main
from quantal.conversion.gguf_presets import GGUF_PRESETS, select_formats
from quantal.conversion.gguf_quantization import quantize_gguf

from model_files import write_gguf
from support import assert_same, import_peer, require

RNG = np.random.default_rng(0)


def create_weight(*shape):
    return RNG.normal(size=shape).astype(np.float16)


def read_tensors(path):
    return {tensor.name: tensor for tensor in import_peer("gguf").GGUFReader(path).tensors}


def read_metadata(path):
    fields = import_peer("gguf").GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


@pytest.mark.parametrize("alignment", [None, 256])
def test_output_has_all_metadata_and_is_byte_identical_to_the_gguf_package(tmp_path, alignment):
    def add_metadata(writer):
        writer.add_token_list(["a", "", "é"])
        writer.add_int8("small", -3)
        writer.add_file_type(1)
        if alignment:
            writer.add_custom_alignment(alignment)

    gguf = import_peer("gguf")
    weights = {"blk.0.ffn_up.weight": create_weight(1100, 992), "blk.0.ffn_up_exps.weight": create_weight(2, 3, 32)}
    copied = {
        "blk.0.attn_norm.weight": np.float32([1, 2, 3]),
        "blk.0.ffn_gate_inp.weight": create_weight(4, 32),
        "blk.0.attn_q.weight": create_weight(3, 48),
        "blk.0.attn_k.weight": create_weight(3, 32),
        "blk.0.ffn_up.scale": np.float32([0.5]),
    }
    source, output = write_gguf(tmp_path / "f16.gguf", copied | weights, add_metadata), tmp_path / "q.gguf"
    assert not main(["quantize", str(source), str(output), "--to", "Q4_0", "--skip", "*attn_k*"])

    actual = read_tensors(output)
    assert list(actual) == [*copied, *weights]
    for name, weight in weights.items():
        assert_same(actual[name].data, gguf.quantize(weight.astype(np.float32), gguf.GGMLQuantizationType.Q4_0))
    for name, tensor in copied.items():
        assert_same(actual[name].data, tensor)
    assert read_metadata(output) == read_metadata(source) | {
        "general.file_type": ([gguf.GGUFValueType.UINT32], gguf.LlamaFileType.MOSTLY_Q4_0),
        "general.quantization_version": ([gguf.GGUFValueType.UINT32], gguf.GGML_QUANT_VERSION),
    }


def test_file_types_are_those_of_the_gguf_package():
    file_types = import_peer("gguf").LlamaFileType
    assert all(preset.file_type == file_types[f"MOSTLY_{name}"] for name, preset in GGUF_PRESETS.items())


def test_a_split_and_quantized_source_becomes_one_file(tmp_path):
    gguf = import_peer("gguf")
    blocks = gguf.quantize(create_weight(2, 64).astype(np.float32), gguf.GGMLQuantizationType.Q5_0)
    write_gguf(tmp_path / "m.gguf", {f"{name}.weight": (blocks, "Q5_0") for name in "abc"}, split_max_tensors=2)
    quantize_gguf(qt.load(tmp_path / "m-00001-of-00002.gguf"), tmp_path / "q.gguf", "Q8_0")
    expected = gguf.quantize(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q5_0), gguf.GGMLQuantizationType.Q8_0)
    assert [tensor.data.tobytes() for tensor in read_tensors(tmp_path / "q.gguf").values()] == [expected.tobytes()] * 3
    assert not [key for key in read_metadata(tmp_path / "q.gguf") if key.startswith("split.")]
    with pytest.raises(qt.QuantalError, match="Pass the first part"):
        quantize_gguf(qt.load(tmp_path / "m-00002-of-00002.gguf"), tmp_path / "q.gguf", "Q8_0")


@pytest.mark.parametrize(
    "tensor, message",
    [
        (np.float16([[0] * 32, [np.nan] * 32]), "'a.weight' contains NaN"),
        (np.float16([[-1] * 32, [np.inf] * 32]), "'a.weight' contains NaN"),
        (np.float32([[1] * 32, [-np.inf] * 32]), "'a.weight' contains NaN"),
        (np.float32([[1] * 32, [-1e7] * 32]), "Q8_0 holds at most 8.319e+06. Pass --skip a.weight"),
        (np.zeros((2, 33), np.float32), "no tensor to convert"),
        ((np.zeros((2, 292), np.uint8), "Q8_K"), "no decoder for Q8_K"),
    ],
)
def test_an_invalid_source_writes_nothing(tmp_path, capsys, tensor, message):
    source = write_gguf(tmp_path / "m.gguf", {"a.weight": tensor})
    assert main(["quantize", str(source), str(tmp_path / "q.gguf"), "--to", "Q8_0"])
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    model = qt.load(write_gguf(tmp_path / "m.gguf", {"a.weight": np.ones((4096, 4096), np.float16)}))
    quantize_gguf(model, tmp_path / "q.gguf", "Q8_0")  # Compiles.
    tracemalloc.start()
    quantize_gguf(model, tmp_path / "q.gguf", "Q8_0")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 << 20  # The tensor takes 32 MiB.


@pytest.mark.slow
@pytest.mark.parametrize("key_value_heads, expert_count, row_length", [(4, 0, 256), (1, 0, 288), (1, 8, 256)])
def test_presets_select_the_formats_of_llama_quantize(tmp_path, key_value_heads, expert_count, row_length):
    require(tool := shutil.which("llama-quantize"), "llama.cpp", "llama-quantize is not on the PATH")

    def add_metadata(writer):
        writer.add_block_count(17)
        writer.add_context_length(8)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(4)
        writer.add_head_count_kv(key_value_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        if expert_count:
            writer.add_expert_count(expert_count)
            writer.add_expert_used_count(2)

    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down", "ffn_gate_inp", "ffn_norm")
    names = ["token_embd", *(f"blk.{index}.{layer}" for index in range(17) for layer in layers)]
    names += ["output"] * (key_value_heads == 4)
    tensors = {f"{name}.weight": create_weight(2, row_length) for name in names}
    source = write_gguf(tmp_path / "f16.gguf", tensors, add_metadata)
    shapes, metadata = {name: tensor.shape for name, tensor in tensors.items()}, qt.load(source).metadata
    for name, preset in GGUF_PRESETS.items():
        subprocess.run([tool, source, tmp_path / "q.gguf", name, "1"], check=True, capture_output=True)
        assert select_formats(preset, shapes, metadata) == dict(qt.load(tmp_path / "q.gguf").params), name

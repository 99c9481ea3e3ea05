"""safetensors files and checkpoints, against the compressed-tensors package and hand-computed values."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import quantal as qt

from model_files import build_compressed_config, write_checkpoint, write_raw_safetensors
from support import assert_same, import_peer

WORD = np.uint32([[0xFCBA9870]]).view(np.int32)
PACKED = {"l.weight_packed": WORD, "l.weight_scale": np.float32([[0.5]]), "l.weight_shape": np.int64([1, 8])}
PACKED_VALUES = [[-4, -0.5, 0, 0.5, 1, 1.5, 2, 3.5]]


def test_plain_tensors_of_every_type(tmp_path):
    types = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]
    tensors = {np.dtype(dtype).name: np.arange(6).reshape(2, 3).astype(dtype) for dtype in types}
    tensors |= {"scalar": np.array(2, np.float32), "empty": np.zeros((0, 3), np.float32)}
    save_file(tensors, tmp_path / "m.safetensors")
    model = qt.load(tmp_path / "m.safetensors")
    assert set(model) == set(tensors) and not model.params
    for name, array in tensors.items():
        assert_same(model[name], array)


@pytest.mark.parametrize("bits", [4, 4.0, "4"])
def test_packed_int4_word_decodes(tmp_path, bits):
    model = qt.load(write_checkpoint(tmp_path, PACKED, build_compressed_config(num_bits=bits)))
    assert list(model) == ["l.weight_packed"]
    assert qt.dequantize(model["l.weight_packed"]).tolist() == PACKED_VALUES


def test_group_index_selects_the_scale_of_each_column(tmp_path):
    tensors = PACKED | {"l.weight_scale": np.float32([[1, 10]]), "l.weight_g_idx": np.int32([0, 1] * 4)}
    model = qt.load(write_checkpoint(tmp_path, tensors, build_compressed_config(group_size=4)))
    assert qt.dequantize(model["l.weight_packed"]).tolist() == [[-8, -10, 0, 10, 2, 30, 4, 70]]


SCHEMES = [
    *(("pack-quantized", {"num_bits": bits, "strategy": "group", "group_size": 10}) for bits in (2, 3, 4, 6, 8)),
    *(
        ("pack-quantized", {"num_bits": bits, "strategy": strategy})
        for bits in (4, 8)
        for strategy in ("channel", "tensor")
    ),
    *(("int-quantized", {"num_bits": 8, "strategy": strategy}) for strategy in ("channel", "tensor")),
    ("int-quantized", {"num_bits": 4, "strategy": "group", "group_size": 10}),
    *(("float-quantized", {"type": "float", "strategy": strategy}) for strategy in ("channel", "tensor")),
    ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [4, 16]}),
]


@pytest.mark.parametrize(
    "layout, weights",
    [(layout, weights | {"symmetric": s}) for layout, weights in SCHEMES for s in {True, "type" in weights}],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_values_equal_those_of_compressed_tensors(tmp_path, layout, weights):
    torch, package = import_peer("torch"), import_peer("compressed_tensors")
    quantization, generator = import_peer("compressed_tensors.quantization"), torch.Generator().manual_seed(0)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**weights))
    grid = {"tensor": (1,), "channel": (11, 1), "group": (11, 3), "block": (3, 2)}[weights["strategy"]]
    state = {"weight": torch.randn(11, 30, generator=generator), "weight_scale": torch.rand(grid, generator=generator)}
    if not weights["symmetric"]:
        state["weight_zero_point"] = torch.randint(-2, 2, grid, dtype=torch.int8, generator=generator)
    compressor = package.BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    write_checkpoint(tmp_path, {}, build_compressed_config(**scheme.weights.model_dump(mode="json")))
    import_peer("safetensors.torch").save_file(
        {f"l.{k}": v.contiguous() for k, v in stored.items()}, tmp_path / "model.safetensors"
    )
    (tensor,) = qt.load(tmp_path).values()
    np.testing.assert_array_equal(
        qt.dequantize(tensor), compressor.decompress(stored, scheme)["weight"].numpy(), strict=True
    )


def write_fp8_checkpoint(directory, scales, config, leaf="weight_scale_inv"):
    """Ones, in shape (130, 3)."""
    header = {"l.weight": {"dtype": "F8_E4M3", "shape": [130, 3], "data_offsets": [0, 390]}}
    header[f"l.{leaf}"] = {"dtype": "F32", "shape": scales.shape, "data_offsets": [390, 390 + scales.nbytes]}
    if config:
        (directory / "config.json").write_text(json.dumps({"quantization_config": config}))
    return write_raw_safetensors(directory / "model.safetensors", header, b"\x38" * 390 + scales.tobytes())


@pytest.mark.parametrize(
    "config, rows",
    [({"quant_method": "fp8", "weight_block_size": [100, 100]}, 100), ({"quant_method": "fp8"}, 128), (None, 128)],
)
def test_fp8_with_a_partial_block(tmp_path, config, rows):
    (tensor,) = qt.load(write_fp8_checkpoint(tmp_path, np.float32([[2], [3]]), config)).values()
    assert qt.dequantize(tensor).tolist() == [[2] * 3] * rows + [[3] * 3] * (130 - rows)


def test_fp8_with_one_scale(tmp_path):
    (tensor,) = qt.load(write_fp8_checkpoint(tmp_path, np.float32(2), {"quant_method": "fp8"}, "weight_scale")).values()
    assert tensor.params == qt.QParams("float8_e4m3fn", 2)


CODES, UINT8_CODES, SCALES = np.ones((2, 2), np.int32), np.ones((2, 2), np.uint8), np.ones((2, 2), np.float16)
UNREADABLE_CODES = [
    ("qzeros' is missing", {"l.qweight": CODES, "l.scales": SCALES}, {"quant_method": "gptq"}),
    ("GPTQ or AWQ", {"l.qweight": CODES, "l.scales": SCALES}, None),
    ("bitsandbytes", {"l.weight": UINT8_CODES, "l.weight.absmax": SCALES}, None),
    ("bitsandbytes", {"l.weight": SCALES, "l.weight.absmax": SCALES}, None),  # Its codes may be stored as floats.
    ("SCB has shape", {"l.weight": UINT8_CODES.view(np.int8), "l.SCB": SCALES}, None),
    ("MLX", {"l.weight": CODES.view(np.uint32), "l.scales": SCALES, "l.biases": SCALES}, None),
    ("bitnet", {"l.weight": UINT8_CODES, "l.weight_scale": SCALES}, {"quant_method": "bitnet"}),
    ("up_blocks has shape", {"l.up_blocks": UINT8_CODES, "l.up_scales": UINT8_CODES}, {"quant_method": "mxfp4"}),
    ("unheard-of", {"l.w": UINT8_CODES}, {"quant_method": "unheard-of"}),
    ("Keep config.json", {"l.weight": UINT8_CODES.view(np.int8), "l.weight_scale": SCALES}, None),
    ("Keep config.json", PACKED, None),
    ("no quant_method is configured", {"l.up_proj": UINT8_CODES, "l.up_proj_scale_inv": SCALES}, None),
    ("no quant_method is configured", {"w": UINT8_CODES.view(np.int8), "w.scale": SCALES}, None),
    ("weight_scale' is missing", {"l.weight_packed": WORD}, build_compressed_config()["quantization_config"]),
    (
        "scale tensor has dtype",
        PACKED | {"l.weight_global_scale": SCALES},
        build_compressed_config()["quantization_config"],
    ),
    (
        "complex64",
        PACKED | {"l.weight_zero_point": np.complex64([[1j]])},
        build_compressed_config()["quantization_config"],
    ),
    ("0 of the schemes", PACKED, build_compressed_config(num_bits=8)["quantization_config"]),
]


@pytest.mark.parametrize("cause, tensors, config", UNREADABLE_CODES, ids=[row[0] for row in UNREADABLE_CODES])
def test_codes_are_never_returned_as_values(tmp_path, cause, tensors, config):
    model = qt.load(write_checkpoint(tmp_path, tensors | {"norm.weight": SCALES}, {"quantization_config": config}))
    assert_same(model["norm.weight"], SCALES)
    with pytest.raises(qt.QuantalError, match=cause):
        model[next(iter(tensors))]


@pytest.fixture
def sharded_directory(tmp_path):
    """The codes and their scales are stored in different shards."""
    weight_map = {name: f"part-{int('scale' in name)}.safetensors" for name in PACKED}
    for shard in set(weight_map.values()):
        save_file({name: PACKED[name] for name in PACKED if weight_map[name] == shard}, tmp_path / shard, {shard: "é"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "config.json").write_text(json.dumps(build_compressed_config()))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", [".", "model.safetensors.index.json"])
def test_json_files_in_any_unicode_encoding(sharded_directory, name, encoding):
    for path in sharded_directory.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert qt.dequantize(qt.load(sharded_directory / name)["l.weight_packed"]).tolist() == PACKED_VALUES


def test_shards_may_be_symbolic_links(sharded_directory):
    files, snapshot = list(sharded_directory.iterdir()), sharded_directory / "snapshot"
    snapshot.mkdir()
    for number, path in enumerate(files):
        (snapshot / path.name).symlink_to(path.rename(sharded_directory / str(number)))
    assert qt.dequantize(qt.load(snapshot)["l.weight_packed"]).tolist() == PACKED_VALUES


@pytest.mark.parametrize(
    "index, cause",
    [
        ('{"weight_map": {"a": "missing.safetensors"}}', "No such file or directory: 'missing"),
        ('{"weight_map": {"a": "part-0.safetensors"}}', "which lacks it"),
        ('{"weight_map": {"a": "../part-0.safetensors"}}', "not inside the model's directory"),
        ('{"weight_map": {"a": 1}}', "no weight_map"),
        ('{"weight_map": ', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "not a JSON object"),
    ],
)
def test_invalid_index_is_rejected(sharded_directory, index, cause):
    (sharded_directory / "model.safetensors.index.json").write_text(index)
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(sharded_directory)


def test_shards_without_an_index_are_rejected(sharded_directory):
    (sharded_directory / "model.safetensors.index.json").unlink()
    with pytest.raises(qt.QuantalError, match="no index"):
        qt.load(sharded_directory)


@pytest.mark.parametrize(
    "shape, offsets, cause",
    [
        ([2**40], [0, 4], "has 4 bytes, but float32"),
        ([2**30], [0, 2**32], "declares bytes"),
        ([1], [4, 0], "declares bytes"),
        ([1], [-4, 0], "overlap or leave a gap"),
        ([0], [4, 4], "overlap or leave a gap"),
        ([0], [0, 0], "header describes"),
        ([-1], [0, 4], "invalid shape"),
        ([1.0], [0, 4], "no valid"),
        ([1], [0, "4"], "no valid"),
        (None, [0, 4], "no valid"),
    ],
)
def test_inconsistent_header_is_rejected(tmp_path, shape, offsets, cause):
    header = {"a": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(write_raw_safetensors(tmp_path / "m.safetensors", header, bytes(4)))


def test_metadata_of_a_file_and_of_all_shards(sharded_directory):
    assert qt.load(sharded_directory / "part-0.safetensors").metadata == {"part-0.safetensors": "é"}
    assert qt.load(sharded_directory).metadata == {"part-0.safetensors": "é", "part-1.safetensors": "é"}


def test_block_structure_may_be_text(tmp_path):
    groups = {"g": {"weights": {"type": "float", "strategy": "block", "block_structure": "100x100"}}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    (tensor,) = qt.load(write_fp8_checkpoint(tmp_path, np.float32([[2], [3]]), config, "weight_scale")).values()
    assert qt.dequantize(tensor).tolist() == [[2] * 3] * 100 + [[3] * 3] * 30

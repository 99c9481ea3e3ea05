"""Checkpoints in other libraries' layouts: their values, their conversion, and their errors."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import (
    E2M1,
    E4M3,
    LAYER,
    PACKERS,
    pack_bitsandbytes_4bit,
    pack_bitsandbytes_int8,
    pack_gptq,
    pack_layer,
)
from safetensors.numpy import load_file

import quantal as qt
from quantal.cli import main
from quantal.models import streaming

from model_files import build_compressed_config, write_checkpoint
from support import assert_same, import_peer, require

FAMILIES = ["gptq-3-reordered", "awq", "bnb-nf4-nested-bfloat16", "bnb-int8", "mlx-6", "modelopt-nvfp4", "fp8-scale"]


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.parametrize("kind", PACKERS)
def test_weights_decode_exactly_whole_and_in_chunks(tmp_path, monkeypatch, kind):
    layer = pack_layer(kind)
    model = qt.load(layer.write(tmp_path / "in"))
    assert list(model) == [layer.codes_name]
    assert_same(qt.dequantize(model[layer.codes_name]), layer.expected)

    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 1100)
    assert run_command("dequantize", model.path, tmp_path / "out") == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"model_type": "llama", "dtype": "float32"}
    ((name, actual),) = load_file(tmp_path / "out" / "model.safetensors").items()
    assert name == f"{LAYER}.weight"
    assert_same(actual, layer.expected)


@pytest.mark.parametrize("kind", FAMILIES)
def test_quantized_source_works_in_every_command(tmp_path, capsys, kind):
    layer = pack_layer(kind)
    source = layer.write(tmp_path / "in")
    floats = write_checkpoint(tmp_path / "floats", {f"{LAYER}.weight": layer.expected}, {"model_type": "llama"})
    assert run_command("inspect", source, "--json") == 0
    (tensor,) = json.loads(capsys.readouterr().out)["tensors"]
    assert (tensor["shape"], tensor["problem"]) == (list(layer.expected.shape), None)
    assert run_command("compare", floats, source, "--json") == 0
    assert [row["max_error"] for row in json.loads(capsys.readouterr().out)["tensors"]] == [0]

    for directory in (source, floats):
        assert run_command("quantize", directory, f"{directory}-int8", "--to", "int8") == 0
    actual, expected = (Path(f"{directory}-int8", "model.safetensors").read_bytes() for directory in (source, floats))
    assert actual == expected
    assert list(qt.load(f"{source}-int8").params) == [f"{LAYER}.weight_packed"]


# With a single group, half of the codes are a valid narrower layer.
@pytest.mark.parametrize("kind", [kind for kind in PACKERS if kind != "gptq-one-group"])
def test_missing_or_truncated_tensor_is_a_problem(tmp_path, kind):
    layer = pack_layer(kind)
    for index, (leaf, array) in enumerate(layer.tensors.items()):
        variants = [{name: other for name, other in layer.tensors.items() if name != leaf}] if index else []
        if array.size > 1:
            variants.append(layer.tensors | {leaf: array[: len(array) // 2]})
        for tensors in variants:
            model = qt.load(layer._replace(tensors=tensors).write(tmp_path / "in"))
            assert layer.codes_name in model.problems, leaf


@pytest.mark.parametrize(
    "kind, changes, cause",
    [
        ("gptq_v2-4", {"bits": 8}, r"qzeros has shape \[3, 8\], expected \[3, 16\]"),
        ("gptq_v2-4", {"bits": 5}, "GPTQ with bits=5"),
        ("gptq_v2-4", {"group_size": 128}, "3 groups of scales for 96 inputs and group_size=128"),
        ("gptq_v2-4", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq_v2-4", {"desc_act": True}, "g_idx' is missing"),
        ("gptq_v2-4", {"quant_method": "awq"}, "scales has shape"),
        ("awq", {"version": "gemv"}, "AWQ with version='gemv'"),
        ("fp8-weight_scale_inv", {"weight_scale_semantics": "inverse"}, "scales that divide"),
        ("fp8-scale", {"weight_block_size": [8, 8]}, r"blocks of \[8, 8\]"),
    ],
)
def test_inconsistent_config_names_the_cause(tmp_path, kind, changes, cause):
    layer = pack_layer(kind)
    layer.config["quantization_config"] |= changes
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(layer.write(tmp_path))[layer.codes_name]


@pytest.mark.parametrize(
    "kind, leaf, value, cause",
    [
        ("gptq-4-reordered", "g_idx", 3, "groups outside 0 to 2"),
        ("bnb-nf4", "weight.quant_map", 0.5, "non-standard quant_map"),
        ("mlx-mxfp4", "scales", 255, "finite"),
    ],
)
def test_invalid_parameter_value_names_the_cause(tmp_path, kind, leaf, value, cause):
    layer = pack_layer(kind)
    layer.tensors[leaf] = np.full_like(layer.tensors[leaf], value)
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(layer.write(tmp_path))[layer.codes_name]


def test_gptq_embedding_is_not_read_transposed(tmp_path):
    layer = pack_layer("gptq_v2-4")
    tensors = {f"model.embed_tokens.{leaf}": array for leaf, array in layer.tensors.items()}
    assert "embedding" in qt.load(write_checkpoint(tmp_path, tensors, layer.config)).problems[next(iter(tensors))]


def test_gptq_layer_overrides_follow_the_shapes(tmp_path):
    layer = pack_layer("gptq-8-reordered")
    layer.config["quantization_config"] |= {"bits": 4, "group_size": 128, "dynamic": {".*down": {"bits": 8}}}
    assert_same(qt.dequantize(qt.load(layer.write(tmp_path))[layer.codes_name]), layer.expected)


@pytest.mark.parametrize(
    "kind, file_name, settings",
    [
        ("gptq-4-reordered", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_quantization_config_in_a_separate_file(tmp_path, kind, file_name, settings):
    layer = pack_layer(kind)
    source = layer._replace(config={}).write(tmp_path / "in")
    (source / file_name).write_text(json.dumps(settings))
    assert run_command("dequantize", source, tmp_path / "out") == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert_same(qt.load(tmp_path / "out")[f"{LAYER}.weight"], layer.expected)


def test_gpt_oss_experts_are_transposed_only_in_a_checkpoint(tmp_path, rng, capsys):
    blocks, exponents = rng.integers(0, 256, (2, 5, 3, 16), np.uint8), rng.integers(120, 130, (2, 5, 3), np.uint8)
    values = E2M1[np.stack([blocks & 15, blocks >> 4], axis=-1)].reshape(2, 5, 3, 32)
    expected = (values * np.float32(2.0 ** (exponents[..., None] - 127.0))).reshape(2, 5, 96)
    tensors = {"l.0.experts.up_blocks": blocks, "l.0.experts.up_scales": exponents}
    source = write_checkpoint(tmp_path / "in", tensors, {"quantization_config": {"quant_method": "mxfp4"}})
    assert (
        run_command("dequantize", source, tmp_path / "o.npz") == run_command("dequantize", source, tmp_path / "o") == 0
    )
    assert_same(np.load(tmp_path / "o.npz")["l.0.experts.up.weight"], expected)
    assert_same(qt.load(tmp_path / "o")["l.0.experts.up"], expected.swapaxes(1, 2))
    assert run_command("compare", tmp_path / "o", source) == 0
    assert "0 tensors differ and 1 are equal" in capsys.readouterr().out


@pytest.mark.parametrize(
    "scales, block, expected",
    [
        (np.float32([2, 3]), None, [[2, 2], [3, 3]]),
        (np.float32([[[2], [3]], [[4], [5]]]), [1, 32], [[2, 3], [4, 5]]),
        (np.uint8([[[128], [126]], [[127], [130]]]), [1, 32], [[2, 0.5], [1, 8]]),
    ],
)
def test_stacked_fp8_experts(tmp_path, scales, block, expected):
    tensors = {"experts.up_proj": np.ones((2, 2, 32), E4M3), "experts.up_proj_scale_inv": scales}
    write_checkpoint(tmp_path, tensors, {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}})
    assert_same(qt.dequantize(qt.load(tmp_path)["experts.up_proj"]), np.float32(expected)[..., None].repeat(32, axis=2))


PACKED = {"weight_packed": np.int32([[0]]), "weight_scale": np.float32([[1]]), "weight_shape": np.int64([1, 8])}


@pytest.mark.parametrize(
    "weights, leaf",
    [({"symmetric": False}, "zero_point"), ({"symmetric": "false"}, "zero_point"), ({"actorder": "group"}, "g_idx")],
)
def test_parameter_that_the_config_declares_is_required(tmp_path, weights, leaf):
    tensors = {f"l.{name}": array for name, array in PACKED.items()}
    model = qt.load(write_checkpoint(tmp_path, tensors, build_compressed_config(**weights)))
    assert f"'l.weight_{leaf}' is missing" in model.problems["l.weight_packed"]


@pytest.mark.parametrize(
    "target, unreadable", [("re:.*up$", ["m.up"]), ("m.down", ["m.down"]), ("re:(a+)+$", ["m.down", "m.up"])]
)
def test_targets_select_the_layers_that_require_zero_points(tmp_path, target, unreadable):
    config = build_compressed_config()
    asymmetric = {"targets": [target], "weights": {"num_bits": 4, "symmetric": False}}
    config["quantization_config"]["config_groups"]["group_1"] = asymmetric
    tensors = {f"{module}.{name}": array for module in ("m.up", "m.down") for name, array in PACKED.items()}
    model = qt.load(write_checkpoint(tmp_path, tensors, config))
    assert [name for name in ("m.down", "m.up") if f"{name}.weight_packed" in model.problems] == unreadable


@pytest.mark.parametrize("dtype", [np.int64, np.bool_, np.float16, np.uint8])
@pytest.mark.parametrize("name, shape", [("l.dense_weights", (4,)), ("l.weight", (2, 2))])
def test_unknown_method_marks_codes_of_any_dtype_as_unreadable(tmp_path, name, shape, dtype):
    values = {"norm.weight": np.ones(2, np.float16), "embed_tokens.weight": np.ones((2, 2), np.float16)}
    config = {"quantization_config": {"quant_method": "spqr"}}
    model = qt.load(write_checkpoint(tmp_path / "in", values | {name: np.ones(shape, dtype)}, config))
    assert list(model.problems) == [name] and "spqr" in model.problems[name]
    assert run_command("dequantize", model.path, tmp_path / "out", "--skip", name) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["dequantize", "quantize --to int8"])
@pytest.mark.parametrize(
    "extra_name, settings, cause",
    [
        (f"{LAYER}.pre_quant_scale", {}, "pre_quant_scale"),
        (f"{LAYER}.lora_A", {}, "lora_A"),
        ("model.layers.0.mlp.act.scales", {}, "act.scales"),
        ("float_layer.weight_scale", {}, "float_layer.weight_scale"),
        ("norm.weight", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated"),
        ("norm.weight", {"rotation": "hadamard"}, "rotated"),
    ],
)
def test_config_is_never_dropped_unless_applied(tmp_path, capsys, command, extra_name, settings, cause):
    layer = pack_layer("awq")
    layer.config["quantization_config"] |= settings
    source = layer.write(tmp_path / "in", **{extra_name: np.float32([2])})
    assert run_command(*command.split(), source, tmp_path / "out") == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert run_command("dequantize", source, tmp_path / "stored.safetensors") == 0


@pytest.mark.parametrize(
    "layer",
    [pack_gptq(4, "gptq", False, shape=(64, 64)), pack_bitsandbytes_4bit("nf4", False), pack_bitsandbytes_int8()],
)
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_bigcode"])
def test_conv1d_weights_are_transposed_back_in_a_float_checkpoint(tmp_path, capsys, layer, model_type):
    tensors = {f"h.0.attn.c_proj.{leaf}": array for leaf, array in layer.tensors.items()}
    tensors["h.0.attn.bias"] = np.tri(4, dtype=np.uint8)[None, None]
    source = write_checkpoint(tmp_path / "in", tensors, layer.config | {"model_type": model_type})
    for name, is_transposed in (("out", model_type == "gpt2"), ("stored.safetensors", False)):
        assert run_command("dequantize", source, tmp_path / name) == 0
        actual = qt.load(tmp_path / name)["h.0.attn.c_proj.weight"]
        assert_same(actual, layer.expected.T if is_transposed else layer.expected)
        assert run_command("compare", tmp_path / name, source) == 0
        assert "0 tensors differ and 2 are equal" in capsys.readouterr().out


def list_sample_checkpoints():
    """Directories with an expected.npz from the library that wrote them, under QUANTAL_CHECKPOINTS."""
    root = os.environ.get("QUANTAL_CHECKPOINTS", "")
    paths = sorted(Path(root).glob("*/expected.npz")) if root else []
    require(paths, "checkpoints", "QUANTAL_CHECKPOINTS is not set to a directory of sample checkpoints")
    return [path.parent for path in paths]


def test_sample_checkpoints_decode_to_their_libraries_values(tmp_path):
    for source in list_sample_checkpoints():
        output = tmp_path / f"{source.name}.npz"
        assert run_command("dequantize", source, output) == 0
        for name, expected in np.load(source / "expected.npz").items():
            actual = np.load(output)[name]
            if source.name == "nvfp4-compressed-tensors":  # That package decodes to bfloat16 only.
                actual = actual.astype(ml_dtypes.bfloat16).astype(np.float32)
            np.testing.assert_array_equal(actual, expected, err_msg=source.name, strict=True)


@pytest.mark.slow
def test_sample_checkpoints_load_in_transformers_as_floats(tmp_path):
    sources, transformers = list_sample_checkpoints(), import_peer("transformers")
    for source in sources:
        output = tmp_path / source.name
        assert run_command("dequantize", source, output) == 0
        _, report = transformers.AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(report.values()), source.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode, bits, group_size",
    [
        *(("affine", bits, group_size) for bits in (2, 3, 4, 5, 6, 8) for group_size in (32, 64, 128)),
        *(("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)),
    ],
)
def test_values_equal_those_of_mlx(tmp_path, rng, mode, bits, group_size):
    mlx = import_peer("mlx.core", "packers")
    settings = {"mode": mode, "bits": bits, "group_size": group_size}
    codes, *parameters = mlx.quantize(mlx.array(rng.normal(size=(3, 8, 256))).astype(mlx.bfloat16), **settings)
    names = ("l.weight", "l.scales", "l.biases")
    mlx.save_safetensors(str(tmp_path / "model.safetensors"), dict(zip(names, (codes, *parameters), strict=False)))
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings}))
    parameters = [array.astype(mlx.float32) if mode == "affine" else array for array in parameters]
    expected = np.array(mlx.dequantize(codes, *parameters, **settings, dtype=mlx.float32))
    np.testing.assert_array_equal(qt.dequantize(qt.load(tmp_path)["l.weight"]), expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(
    "storage, is_nested, block_size, shape",
    [("uint8", True, 64, (300, 128)), ("bfloat16", False, 128, (24, 96)), ("float32", True, 256, (40, 50))],
)
def test_values_equal_those_of_bitsandbytes(tmp_path, rng, quant_type, storage, is_nested, block_size, shape):
    torch, functional = import_peer("torch"), import_peer("bitsandbytes.functional", "packers")
    codes, state = functional.quantize_4bit(
        torch.from_numpy(rng.standard_normal(shape, np.float32)),
        blocksize=block_size,
        compress_statistics=is_nested,
        quant_type=quant_type,
        quant_storage=getattr(torch, storage),
    )
    tensors = {"l.weight": codes} | {f"l.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    import_peer("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors")
    expected = functional.dequantize_4bit(codes, state).numpy()
    np.testing.assert_array_equal(qt.dequantize(qt.load(tmp_path)["l.weight"]), expected, strict=True)


def test_compare_sums_the_error_over_chunks(tmp_path, monkeypatch, capsys, rng):
    layer = pack_layer("gptq-4-reordered")
    reference = layer.expected + rng.standard_normal(layer.expected.shape, np.float32) * np.float32(0.01)
    write_checkpoint(tmp_path / "floats", {f"{LAYER}.weight": reference}, {})
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 1100)
    assert run_command("compare", tmp_path / "floats", layer.write(tmp_path / "in"), "--json") == 0
    (actual,) = json.loads(capsys.readouterr().out)["tensors"]
    errors = np.abs(reference.astype(np.float64) - layer.expected)
    expected = 20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(errors)), errors.max(), errors.mean()
    # The differences are computed in float32.
    assert (actual["sqnr"], actual["max_error"], actual["mean_error"]) == pytest.approx(expected, rel=1e-5)

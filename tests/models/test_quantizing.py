"""`quantal quantize`: its files against NumPy's arithmetic, and its checkpoints in transformers."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import quantal as qt
from quantal.cli import main
from quantal.models import streaming
from quantal.models.writers import checkpoint

from model_files import TINY_MODEL, write_checkpoint, write_float_checkpoint
from support import assert_same, import_peer

LINEAR_LAYERS = [f"model.layers.{block}.{name}" for block in (0, 1) for name in ("attn.q_proj", "mlp.down_proj")]
SCHEMES = [
    *("--to int8", "--to fp8", "--to int4", "--to int4 --group-size 32 --asymmetric", "--to int8 --asymmetric"),
    *(
        "--to int4 --group-size 0 --asymmetric --method mse",
        "--to int8 --group-size 16 --method signed",
        "--to fp8 --group-size 16",
    ),
]


def run_quantize(source, options, name="out"):
    destination = source.parent / name if source.name == "in" else name
    assert main(["quantize", str(source), str(destination), *options.split()]) == 0
    return destination


def unpack_words(words, bits, count):
    """compressed-tensors' words, as signed codes."""
    fields = words.view(np.uint32)[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & 2**bits - 1
    return fields.reshape(len(words), -1)[:, :count].astype(np.int32) - 2 ** (bits - 1)


@pytest.mark.parametrize(
    "options, dtype, width",
    [(options, np.float32, 64) for options in SCHEMES if "fp8" not in options]
    + [("--to int4 --asymmetric", ml_dtypes.bfloat16, 32), ("--to int8", np.float16, 7)]
    + [("--to int4 --group-size 0", np.float32, 7), ("--to int4 --group-size 3 --asymmetric", np.float32, 9)],
)
def test_codes_are_the_weights_rounded_with_the_stored_scales(tmp_path, options, dtype, width):
    source = write_float_checkpoint(tmp_path / "in", dtype, width)
    destination, bits = run_quantize(tmp_path / "in", options), 4 if "int4" in options else 8
    stored, model = load_file(destination / "model.safetensors"), qt.load(destination)
    for layer in LINEAR_LAYERS:
        weight, scale = source.pop(f"{layer}.weight").astype(np.float32), stored.pop(f"{layer}.weight_scale")
        assert scale.dtype == dtype and tuple(stored.pop(f"{layer}.weight_shape")) == weight.shape
        zero_points = np.zeros(scale.shape)
        if "asymmetric" in options:
            zero_points = unpack_words(stored.pop(f"{layer}.weight_zero_point").T.copy(), bits, len(weight)).T
        scale, zero_points = (
            grid.astype(np.float32).repeat(weight.shape[1] // scale.shape[1], 1) for grid in (scale, zero_points)
        )
        codes = np.clip(np.rint(weight / scale) + zero_points, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        np.testing.assert_array_equal(unpack_words(stored.pop(f"{layer}.weight_packed"), bits, weight.shape[1]), codes)
        np.testing.assert_array_equal(qt.dequantize(model[f"{layer}.weight_packed"]), (codes - zero_points) * scale)
        assert np.linalg.norm((codes - zero_points) * scale - weight) < np.linalg.norm(weight) * 2.0 ** (1.5 - bits)
    assert set(stored) == set(source)
    for name, array in source.items():
        assert_same(stored[name], array)


def test_signed_scales_keep_each_maximum_magnitude_exact(tmp_path):
    weight = np.float32([[8, -3, 0.4, -7.6], [-4, 1, 0, 3.9], [0, 0, 0, 0], [2, 1, 1, 0.25]])
    source = write_checkpoint(tmp_path / "in", {"m.layers.0.q_proj.weight": weight}, {"model_type": "m"})
    (tensor,) = qt.load(run_quantize(source, "--to int4 --group-size 0 --method signed")).values()
    assert qt.dequantize(tensor).tolist() == [[8, -3, 0, -7], [-4, 1, 0, 3.5], [0, 0, 0, 0], [2, 1, 1, 0.25]]


def test_scales_have_the_type_in_which_the_model_loads(tmp_path):
    write_float_checkpoint(tmp_path / "in")
    (tmp_path / "in" / "config.json").write_text('{"model_type": "m", "torch_dtype": "bfloat16"}', "utf-8-sig")
    stored = load_file(run_quantize(tmp_path / "in", "--to int8") / "model.safetensors")
    assert stored[f"{LINEAR_LAYERS[0]}.weight_scale"].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(
    "pattern, skipped_layers",
    [("q_proj", LINEAR_LAYERS[::2]), ("layers.0", LINEAR_LAYERS[:2]), ("*1.mlp*", LINEAR_LAYERS[3:])],
)
def test_skipped_layers_are_unquantized_and_listed_in_ignore(tmp_path, pattern, skipped_layers):
    source = write_float_checkpoint(tmp_path / "in")
    destination = run_quantize(tmp_path / "in", f"--to fp8 --skip {pattern}")
    assert set(qt.load(destination).params) == {
        f"{layer}.weight" for layer in LINEAR_LAYERS if layer not in skipped_layers
    }
    ignore = json.loads((destination / "config.json").read_text())["quantization_config"]["ignore"]
    modules = [name.removesuffix(".weight") for name, array in source.items() if array.ndim == 2]
    for prefix in ("model.", "", "wrapper.model."):  # A loader may add or drop one.
        prefixed_names = {module: prefix + module.removeprefix("model.") for module in modules}
        ignored = {m for m in modules if any(re.match(p.removeprefix("re:"), prefixed_names[m]) for p in ignore)}
        assert set(modules) - ignored == set(LINEAR_LAYERS) - set(skipped_layers)


def test_large_checkpoint_is_sharded(tmp_path, monkeypatch):
    write_float_checkpoint(source := tmp_path / "in")
    unsharded = qt.load(run_quantize(source, "--to int8", "unsharded"))
    monkeypatch.setattr(checkpoint, "MAX_SHARD_BYTES", 30_000)
    destination = run_quantize(source, "--to int8")
    shards = {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)} | {"model.safetensors.index.json"}
    auxiliary_files = {"config.json", "tokenizer.json"}
    assert {path.name for path in destination.iterdir()} == shards | auxiliary_files
    assert main(["dequantize", str(destination), str(tmp_path / "floats")]) == 0
    sharded = qt.load(destination)
    assert set(sharded) == set(unsharded)
    for name in unsharded:
        assert_same(qt.dequantize(sharded[name]), qt.dequantize(unsharded[name]))


WEIGHT = np.ones((4, 48), np.float32)
EXPERTS = {f"m.layers.0.experts.{index}.up_proj.weight": WEIGHT for index in (0, 1)}
ATTENTION = {f"m.layers.{index}.{name}_proj.weight": WEIGHT for index in (0, 1) for name in "qkvo"}
UNSUPPORTED_MODELS = [
    ("nothing to quantize in a 'gpt2'", {"h.0.mlp.c_fc.weight": WEIGHT}, {"model_type": "gpt2"}),
    ("nothing to quantize", {"d.h.0.mlp.c_fc.weight": WEIGHT}, {"decoder": {"model_type": "gpt2"}}),
    ("applies to none of its tensors", ATTENTION, {"quantization_config": {"quant_method": "gptq"}}),
    ("weight_scale' exists already", ATTENTION | {"m.layers.0.q_proj.weight_scale": WEIGHT}, {}),
    ("splits or shares", ATTENTION, {"model_type": "nomic_bert"}),
    ("'llama4_text' model", ATTENTION, {"model_type": "llama4_text"}),
    ("no model_type", ATTENTION, {"model_type": None, "architecture": "vit_base"}),
    ("Cannot quantize 'm.layers.0.q_proj'", ATTENTION | {"m.layers.0.q_proj.weight": WEIGHT * np.nan}, {}),
]


@pytest.mark.parametrize("cause, tensors, config", UNSUPPORTED_MODELS, ids=[row[0] for row in UNSUPPORTED_MODELS])
def test_unsupported_model_is_rejected(tmp_path, capsys, cause, tensors, config):
    source = write_checkpoint(tmp_path / "in", tensors, {"model_type": "m"} | config)
    assert main(["quantize", str(source), str(tmp_path / "out"), "--to", "int8"]) == 1
    assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


INVALID_OPTIONS = [
    ("every Linear layer", ATTENTION, "m", "int8 --skip *"),
    ("Pass --group-size 0", ATTENTION, "m", "int4 --group-size 32"),
    ("Groups of -16", ATTENTION, "m", "int4 --group-size -16"),
    ("Groups of 32", ATTENTION, "m", "MXFP4"),
    ("symmetric integer codes", ATTENTION, "m", "fp8 --method signed"),
    ("fp8 has no zero point", ATTENTION, "m", "fp8 --asymmetric --method signed --group-size 5"),
    ("its own group size", ATTENTION, "m", "W8A8 --group-size 16"),
    ("its own scales", ATTENTION, "m", "NVFP4A16 --method mse"),
    ("renames the layers", ATTENTION, "vit", "int8 --skip o_proj"),
    ("Pass --skip q_proj --skip k_proj --skip v_proj.", ATTENTION, "m", "int8 --skip q_proj"),
    ("Servers fuse", ATTENTION, "m", "int8 --skip 1.k_proj --skip o_proj"),
    ("zero points of this model's experts", EXPERTS, "m", "int4 --asymmetric"),
    ("float experts", EXPERTS, "m", "int4 --skip experts.0"),
    ("fp8 in groups", EXPERTS, "m", "fp8 --group-size 16"),
    *((f"experts as {scheme}", EXPERTS, "m", scheme) for scheme in ("FP8_BLOCK", "W8A8", "NVFP4A16")),
]


@pytest.mark.parametrize(
    "cause, tensors, model_type, options", INVALID_OPTIONS, ids=[row[0] for row in INVALID_OPTIONS]
)
def test_options_suggested_by_an_error_succeed(tmp_path, capsys, cause, tensors, model_type, options):
    source = write_checkpoint(tmp_path / "in", tensors, {"model_type": model_type})
    assert main(["quantize", str(source), str(tmp_path / "out"), "--to", *options.split()]) == 1
    message = capsys.readouterr().err
    assert cause in message and list(tmp_path.iterdir()) == [source]
    options = f"--to {options}"
    for suggestion in message.strip(".\n").rpartition(". ")[2].split(", and "):
        verb, flag, *values = suggestion.split()
        options = re.sub(rf"{flag}( (?!--)\S+)?", "", options)
        options += f" {flag} {' '.join(values)}" if verb.lower() == "pass" else ""
    assert qt.load(run_quantize(source, options)).params


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("out.GGUF --to Q4_K_M", "convert_hf_to_gguf.py"),
        ("out.safetensors --to int8", "Remove its suffix"),
        ("out --to Q4_K_M", "Use one of int8, int4"),
        ("out --to int8 --skip w_proj", "matches no tensor"),
    ],
)
def test_invalid_destination_scheme_or_pattern_is_rejected(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "in", ATTENTION, {"model_type": "m"})
    assert main(["quantize", "in", *arguments.split()]) == 1
    assert cause in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("options", ["int4 --group-size -1", "fp8 --group-size 48"])
def test_whole_rows_are_suggested_for_a_negative_group_size_and_for_fp8(tmp_path, capsys, options):
    write_float_checkpoint(source := tmp_path / "in")
    assert main(["quantize", str(source), str(tmp_path / "out"), "--to", *options.split()]) == 1
    assert "Pass --group-size 0." in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out", "out.tflite", "out.gguf"])
def test_source_in_another_format_is_rejected_for_any_destination(tmp_path, capsys, name):
    assert main(["quantize", str(TINY_MODEL), str(tmp_path / name), "--to", "Q8_0"]) == 1
    assert "is not a Hugging Face checkpoint" in capsys.readouterr().err


def read_settings(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


def is_ignored(module, settings):
    return any(re.match(pattern.removeprefix("re:"), module) for pattern in settings["ignore"])


@pytest.mark.parametrize(
    "scheme, model_type, width, layout, group_size",
    [
        *(("int4", "m", width, "pack-quantized", size) for width, size in ((256, 128), (96, 32), (48, None))),
        ("int8", "gemma3", 64, "pack-quantized", None),
        ("fp8", "m", 64, "float-quantized", None),
    ],
)
def test_default_output_is_one_that_servers_accept(tmp_path, scheme, model_type, width, layout, group_size):
    write_float_checkpoint(tmp_path / "in", width=width, model_type=model_type)
    destination = run_quantize(tmp_path / "in", f"--to {scheme}")
    (group,) = read_settings(destination)["config_groups"].values()
    assert (group["format"], group["weights"].get("group_size")) == (layout, group_size)
    assert ("input_activations" in group) == (scheme == "fp8")
    assert all(params.scale.min() > 0 for params in qt.load(destination).params.values())


@pytest.mark.parametrize("experts", ["mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"])
def test_vision_towers_and_stacked_experts_are_unquantized_and_reported(tmp_path, capsys, rng, experts):
    layer, tower_layer = "model.language_model.layers.0.self_attn.o_proj", "model.visual.blocks.0.attn.o_proj"
    stack = f"model.language_model.layers.0.{experts}"
    shapes = {f"{layer}.weight": (8, 256), f"{tower_layer}.weight": (8, 48), stack: (2, 8, 256)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    destination = run_quantize(write_checkpoint(tmp_path / "in", tensors, {"model_type": "m"}), "--to int4")
    assert {name: params.block for name, params in qt.load(destination).params.items()} == {
        f"{layer}.weight_packed": (1, 128)
    }
    settings, module, report = read_settings(destination), stack.rpartition(".")[0], capsys.readouterr().out
    server_name = f"language_model.model.layers.0.{experts.partition('.')[0]}.experts.0.gate_proj"
    assert all(is_ignored(name, settings) for name in (tower_layer, module, server_name))
    assert not is_ignored(layer, settings) and module in report and "model.visual" in report


PRESETS = ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4A16", "MXFP4A16", "MXFP4"]


@pytest.mark.parametrize("options", [*PRESETS[1:5], "int4 --asymmetric"])
def test_output_and_sqnr_do_not_depend_on_the_chunk_size(tmp_path, monkeypatch, capsys, options):
    weights = write_float_checkpoint(tmp_path / "in", ml_dtypes.bfloat16, width=160)
    expected = (run_quantize(tmp_path / "in", f"--to {options}", "unchunked") / "model.safetensors").read_bytes()
    capsys.readouterr()
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 320 * 64)
    destination = run_quantize(tmp_path / "in", f"--to {options}")
    assert (destination / "model.safetensors").read_bytes() == expected
    (tensor,) = (tensor for name, tensor in qt.load(destination).items() if name.startswith(LINEAR_LAYERS[1]))
    weight = weights[f"{LINEAR_LAYERS[1]}.weight"].astype(np.float64)
    sqnr = 20 * np.log10(np.linalg.norm(weight) / np.linalg.norm(qt.dequantize(tensor) - weight))
    assert sqnr > 17 and re.search(rf"{LINEAR_LAYERS[1]} +{sqnr:.1f}", capsys.readouterr().out)


@pytest.mark.parametrize(
    "scheme, width, dtype, expected",
    [
        ("FP8_BLOCK", 128, np.float32, False),
        ("FP8_BLOCK", 64, np.float32, True),
        ("MXFP4", 64, ml_dtypes.bfloat16, False),
        ("MXFP4", 64, np.float16, True),
    ],
)
def test_preset_is_dequantized_on_load_only_if_it_cannot_run_compressed(tmp_path, scheme, width, dtype, expected):
    write_float_checkpoint(tmp_path / "in", dtype, width)
    assert read_settings(run_quantize(tmp_path / "in", f"--to {scheme}")).get("dequantize", False) == expected


def test_fused_layers_share_their_global_scale(tmp_path):
    tensors = {name: WEIGHT * 2**index for index, name in enumerate(ATTENTION)}
    destination = run_quantize(write_checkpoint(tmp_path / "in", tensors, {"model_type": "m"}), "--to nvfp4a16")
    with safe_open(destination / "model.safetensors", "numpy") as file:
        actual = [file.get_tensor(f"{name}_global_scale").item() for name in ATTENTION]
    assert actual == [448 * 6 / maximum for maximum in (4, 4, 4, 8, 64, 64, 64, 128)]


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_config_equals_the_preset_of_compressed_tensors(tmp_path, preset):
    package = import_peer("compressed_tensors.quantization")
    write_float_checkpoint(tmp_path / "in")
    settings = read_settings(run_quantize(tmp_path / "in", f"--to {preset}"))
    (actual,) = package.QuantizationConfig.model_validate(settings).config_groups.values()
    expected = package.preset_name_to_scheme(preset, ["Linear"])
    assert (actual.weights, actual.input_activations) == (expected.weights, expected.input_activations)


@pytest.mark.parametrize("command", ["quantize --to int8", "dequantize"])
@pytest.mark.parametrize("source", [".", "model-00001-of-00002.safetensors"])
def test_single_shard_is_rejected_as_a_source(tmp_path, capsys, command, source):
    write_float_checkpoint(directory := tmp_path / "in")
    (directory / "model.safetensors").rename(directory / "model-00001-of-00002.safetensors")
    assert main([*command.split(), str(directory / source), str(tmp_path / "out")]) == 1
    assert "one shard" in capsys.readouterr().err


def compute_outputs(model_class, directory, **options):
    """The model's first output, for fixed inputs, after checking that every weight was loaded."""
    torch = import_peer("torch")
    model, report = model_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    tokens = torch.arange(3, 19)[None]
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16)}
    with torch.no_grad():
        return model(**inputs)[0].float().numpy()


SMALL_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 64,
}
DECODER_CONFIG = SMALL_CONFIG | {"num_key_value_heads": 2, "tie_word_embeddings": True}
PRESET_OPTIONS = [f"--to {preset}" for preset in PRESETS]
ARCHITECTURES = {
    "LlamaForCausalLM": (DECODER_CONFIG | {"hidden_size": 128, "intermediate_size": 256}, SCHEMES + PRESET_OPTIONS),
    "MixtralForCausalLM": (
        DECODER_CONFIG | {"num_local_experts": 4},
        [*SCHEMES[:3], "--to FP8_DYNAMIC", "--to MXFP4A16"],
    ),
    "BertForMaskedLM": (SMALL_CONFIG, ["--to int8", "--to int4 --skip layer.0"]),
    "ViTModel": (SMALL_CONFIG | {"image_size": 16, "patch_size": 8}, SCHEMES[:3]),
    "T5ForConditionalGeneration": (
        {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 64},
        [*SCHEMES[:5], "--to W8A8", "--to NVFP4A16"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name, options", [(name, o) for name, (_, schemes) in ARCHITECTURES.items() for o in schemes])
def test_transformers_outputs_equal_those_of_the_dequantized_checkpoint(tmp_path, name, options):
    import_peer("compressed_tensors")
    model_class = getattr(import_peer("transformers"), name)
    import_peer("torch").manual_seed(0)
    model_class(model_class.config_class(**ARCHITECTURES[name][0])).save_pretrained(tmp_path / "in")
    quantized = run_quantize(tmp_path / "in", options)
    assert main(["dequantize", str(quantized), str(tmp_path / "floats")]) == 0
    expected = compute_outputs(model_class, tmp_path / "floats")
    assert 0 < np.linalg.norm(expected - compute_outputs(model_class, tmp_path / "in")) < 0.3 * np.linalg.norm(expected)
    # In compressed form a model is built from `ignore`, as servers build it. transformers cannot do that for T5 with
    # packed weights, or for fp4 in a float32 model.
    (group,) = read_settings(quantized)["config_groups"].values()
    needs_dequantizing = "fp4" in group["format"] or (name.startswith("T5") and "pack" in group["format"])
    for dequantizes in (True,) if needs_dequantizing else (True, False):
        quantization_config = import_peer("transformers").CompressedTensorsConfig(dequantize=dequantizes)
        actual = compute_outputs(model_class, quantized, quantization_config=quantization_config)
        # The order of a product's sums depends on alignment, and that package decodes fp4 to bfloat16.
        tolerance = 0.02 if "FP4" in options else 1e-5
        if "input_activations" in group and not dequantizes:
            tolerance = 0.3  # The activations are quantized too.
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, task, prompt, expected",
    [
        ("google-t5/t5-small", "Seq2SeqLM", "translate English to German: The house is small.", "Das Haus ist klein"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "The capital of France is", "Paris"),
        ("google-bert/bert-base-uncased", "MaskedLM", "The capital of France is [MASK].", "paris"),
    ],
)
def test_real_models_work_with_default_options(download, tmp_path, name, task, prompt, expected):
    import_peer("compressed_tensors")
    transformers, directory = import_peer("transformers"), run_quantize(download(name), "--to int8", tmp_path / "out")
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model(**inputs).logits.argmax(-1) if task == "MaskedLM" else model.generate(**inputs, max_new_tokens=6)
    assert expected in tokenizer.decode(tokens[0])

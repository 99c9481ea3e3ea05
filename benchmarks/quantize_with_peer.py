"""What `quantal quantize` does for a Llama-like checkpoint, with the compressed-tensors package's min/max scales.

It works on the tensors and never builds the model, which is the package's fastest method.
"""

from __future__ import annotations

import argparse
import json
import shutil
from pathlib import Path

import torch
from compressed_tensors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

FUSED_LAYERS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("o_proj",), ("down_proj",))


def create_scheme(options: argparse.Namespace) -> QuantizationScheme:
    if options.to not in ("int8", "int4", "fp8"):
        return preset_name_to_scheme(options.to, ["Linear"])
    weights = QuantizationArgs(
        num_bits=int(options.to[-1]),
        type="float" if options.to == "fp8" else "int",
        symmetric=not options.asymmetric,
        strategy="group" if options.group_size else "channel",
        group_size=options.group_size,
    )
    return QuantizationScheme(targets=["Linear"], weights=weights)


def compute_ranges(weight: torch.Tensor, weights: QuantizationArgs) -> tuple[torch.Tensor, torch.Tensor]:
    """The minimum and the maximum of each group or block."""
    row_count, column_count = weights.block_structure or (1, weights.group_size or weight.shape[1])
    if weights.block_structure:
        weight = torch.nn.functional.pad(weight, (0, -weight.shape[1] % column_count, 0, -weight.shape[0] % row_count))
    blocks = weight.unflatten(1, (-1, column_count)).unflatten(0, (-1, row_count))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def compute_global_scale(name: str, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    leaf = name.split(".")[-2]
    (group,) = (group for group in FUSED_LAYERS if leaf in group)
    maximum = max(tensors[name.replace(leaf, member)].abs().max() for member in group).float()
    return generate_gparam(-maximum, maximum)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--to", required=True, help="int8, int4, fp8, or one of the package's presets")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--asymmetric", action="store_true")
    options = parser.parse_args(arguments)

    scheme = create_scheme(options)
    scheme.format = layout = "float-quantized" if options.to == "fp8" else infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(layout)
    source = load_file(options.source / "model.safetensors")
    tensors = {name: tensor for name, tensor in source.items() if not name.endswith("_proj.weight")}
    for name in source.keys() - tensors.keys():
        state = {"weight": source[name]}
        if scheme.weights.strategy == "tensor_group":
            state["weight_global_scale"] = compute_global_scale(name, source)
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            *compute_ranges(source[name], scheme.weights), scheme.weights, state.get("weight_global_scale")
        )
        stored = compressor.compress(state, scheme)
        tensors |= {name.removesuffix("weight") + leaf: tensor.contiguous() for leaf, tensor in stored.items()}

    shutil.copytree(options.source, options.destination, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, options.destination / "model.safetensors", {"format": "pt"})
    settings = QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed", ignore=["lm_head"]
    )
    config = json.loads((options.source / "config.json").read_bytes())
    config["quantization_config"] = settings.model_dump(mode="json")
    (options.destination / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()

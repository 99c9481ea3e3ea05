"""Check the choice of Linear layers against the architectures in transformers, and record the exceptions.

Builds each architecture without weights, so it needs torch but no download. It takes a few minutes:

    python tools/survey_architectures.py > src/quantal/conversion/architectures.json

Arguments restrict it to those model types.
"""

import json
import re
import sys
import warnings
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.utils.match import match_name
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.models.auto import modeling_auto
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from quantal import QuantalError
from quantal.conversion.layer_selection import (
    EXPERT,
    IN_BLOCK,
    ArchitectureOverrides,
    build_ignore_patterns,
    find_block_matrices,
    is_linear,
    select_layers,
)
from quantal.conversion.recipes import Recipe, build_quantization_config

TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")
REBUILT_MODULES = {
    name
    for name, patch in MODULES_TO_PATCH_FOR_QUANTIZATION.items()
    if "compressed-tensors" in patch["quantization_methods"]
}
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Architecture(NamedTuple):
    shapes: dict  # Of a saved checkpoint's tensors.
    destinations: dict  # The parameter that each of those is loaded into.
    converted: set  # Those that are split, merged or permuted during loading.
    linear: set  # The names of the Linear modules.
    is_packable: bool
    is_rebuilt: bool  # Whether it is built with other modules when it is quantized.
    is_loadable: bool  # Whether the loader's step that decodes every `.weight` can run.


def build_model(model_type):
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    name = next(table[model_type] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if model_type in table)
    model_class = getattr(transformers, name if isinstance(name, str) else name[0])
    config = model_class.config_class()
    for part in (config, config.get_text_config()):
        for field in EXPERT_COUNTS:
            if isinstance(vars(part).get(field), int):
                setattr(part, field, min(getattr(part, field), 2))
    with torch.device("meta"):
        return model_class(config)


def describe_architecture(model_type):
    model = build_model(model_type)
    tied = model.all_tied_weights_keys
    saved = revert_weight_conversion(model, {k: v for k, v in model.state_dict().items() if k not in tied})
    rules = get_model_conversion_mapping(model)
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    state = model.state_dict()
    mappings = {name: rename_source_key(name, renamings, converters, model.base_model_prefix, state) for name in saved}
    linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    buffers = {name for name, _ in model.named_buffers()}  # As in a frozen batch norm.
    weights = [mapping[0] for name, mapping in mappings.items() if name.endswith(".weight")]
    return Architecture(
        shapes={name: tuple(tensor.shape) for name, tensor in saved.items()},
        destinations={name: mapping[0] for name, mapping in mappings.items()},
        converted={name for name, mapping in mappings.items() if mapping[1] is not None},
        linear=set(linear),
        is_packable=initializes_without_weights(model, [m for name, m in linear.items() if re.match(IN_BLOCK, name)]),
        is_rebuilt=any(type(module).__name__ in REBUILT_MODULES for module in model.modules()),
        is_loadable=converts_when_quantized(model) and buffers.isdisjoint(weights),
    )


def converts_when_quantized(model):
    """A rule that splits a weight cannot split its scales, and fails the load even where it matches no tensor."""
    config = transformers.CompressedTensorsConfig(
        **build_quantization_config(Recipe("int8"), [], dequantizes_on_load=True)
    )
    quantizer = CompressedTensorsHfQuantizer(config, pre_quantized=True)
    quantizer.validate_environment()
    try:
        get_model_conversion_mapping(model, hf_quantizer=quantizer)
    except ValueError:
        return False
    return True


def initializes_without_weights(model, layers):
    """A packed layer has no `.weight`, which some architectures read during loading."""
    for layer in layers:
        del layer.weight
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError:
        return False
    return True


def generate_architectures(model_types):
    """Each architecture that its default configuration can build."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for model_type in model_types:
        try:
            yield model_type, describe_architecture(model_type)
        except Exception as error:
            print(f"{model_type}: not built: {error!r:.100}", file=sys.stderr)


def survey_architectures(architectures):
    result = {"transformers": transformers.__version__, "surveyed": 0, "not_linear": {}}
    result |= {category: [] for category in ("unsupported", "unpackable", "renamed")}
    for model_type, architecture in architectures:
        result["surveyed"] += 1
        matrices = find_block_matrices(architecture.shapes)
        loaded_as = {
            module: architecture.destinations[f"{module}.weight"].removesuffix(".weight") for module in matrices
        }
        converted = {name.removesuffix(".weight") for name in architecture.converted if name.endswith(".weight")}
        experts = {module for module in converted if EXPERT.search(module)}
        misclassified = [
            module
            for module in matrices
            if is_linear(module, ArchitectureOverrides())
            and module not in converted
            and loaded_as[module] not in architecture.linear
        ]
        overrides = ArchitectureOverrides(not_linear=frozenset(module.rpartition(".")[2] for module in misclassified))
        try:
            selection = select_layers(architecture.shapes, overrides)
            selected, ignored = set(selection.layers), selection.ignore
        except QuantalError:  # There is nothing to quantize.
            selected, ignored = set(), build_ignore_patterns([], matrices)
        matched = {name for name in architecture.linear if not any(match_name(name, pattern) for pattern in ignored)}

        if overrides.not_linear:
            result["not_linear"][model_type] = sorted(overrides.not_linear)
        for category, applies in {
            "unsupported": architecture.is_rebuilt
            or not architecture.is_loadable
            or matched != {loaded_as[module] for module in selected - experts}
            or converted - (selected & experts),  # Of converted weights, only quantized experts are decoded.
            "unpackable": not architecture.is_packable,
            "renamed": any(module != loaded_as[module] for module in selected - experts),
        }.items():
            result[category] += [model_type] if applies else []
    return result


if __name__ == "__main__":
    result = survey_architectures(generate_architectures(sys.argv[1:] or sorted(modeling_auto.MODEL_MAPPING_NAMES)))
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
    print("{", ",\n".join(lines), "}", sep="\n")

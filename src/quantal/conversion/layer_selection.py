"""Selects a checkpoint's Linear layers by name, and builds the `ignore` patterns that tell a loader the selection.

A loader builds the model first and then finds the layers that the config names. If those differ from the quantized
ones, it may read codes as values without an error. So the selection is conservative, and
tools/survey_architectures.py checks it against every architecture in transformers.
"""

from __future__ import annotations

import glob
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from quantal.errors import QuantalError
from quantal.models.configs import Config, find_model_types
from quantal.models.names import match_names
from quantal.models.option_errors import OptionError

type Shapes = Mapping[str, tuple[int, ...]]

# Embeddings, poolers and heads are outside the numbered blocks. They are often tied, absent, or sensitive.
IN_BLOCK = r".*\.\d+\."
LINEAR_NAME = re.compile(
    r"proj|dense|linear|pwconv|(^|_)(lin|fc|ffn?)(_|\d|$)|qkv|query|key|value|receptance|^to_|_out$"
    r"|^w?[qkvoi](_\w+)?$|^w_?\d$",
    re.IGNORECASE,
)
EXPERT = re.compile(r"\.experts\.\d+\.")  # transformers decodes and stacks these as it loads.
STACKED_EXPERT = re.compile(r"expert|moe|switch_mlp")
EMBEDDING_OR_ROUTER = re.compile(r"emb|router|(^|\.)gate\.")
# The name of an image or audio encoder, up to which no component is a block number.
TOWER = re.compile(r"(?:[^\d.][^.]*\.)*?(?:vision|visual|vit|image|video|audio|speech)(?:_\w+)?(?=\.)")
# Sibling layers that vLLM and SGLang concatenate into one matrix.
FUSED_LAYERS = (
    *(("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("wq", "wk", "wv")),
    *(("gate_proj", "up_proj"), ("w1", "w3"), ("c_fc_0", "c_fc_1")),
    *(("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)
_FUSED_GROUP_BY_LEAF = {leaf: group for group in FUSED_LAYERS for leaf in group}


@dataclass(frozen=True)
class ArchitectureOverrides:
    """The exceptions that an architecture needs."""

    not_linear: frozenset[str] = frozenset()  # Other modules with a Linear layer's name, such as GPT-2's Conv1D.
    is_unsupported: bool = False  # Its layers are split, merged or shared during loading.
    is_unpackable: bool = False  # It reads `.weight` during loading, which a packed layer lacks.
    is_renamed: bool = False  # Its layers are renamed during loading.

    @classmethod
    def from_config(cls, config: Config) -> ArchitectureOverrides:
        """The overrides of the model and of the models nested in it."""
        survey = json.loads(files(__package__).joinpath("architectures.json").read_bytes())
        model_types = set(find_model_types(config))
        return cls(
            frozenset(name for model_type in model_types for name in survey["not_linear"].get(model_type, ())),
            *(not model_types.isdisjoint(survey[key]) for key in ("unsupported", "unpackable", "renamed")),
        )


class LayerSelection(NamedTuple):
    layers: list[str]  # The modules to quantize.
    towers: list[str]  # Image and audio encoders of a language model, which stay in float.
    stacked_experts: list[str]  # Modules with three-dimensional expert weights, which stay in float.
    ignore: list[str]  # The entry of that name in the quantization config.


def select_layers(
    shapes: Shapes, overrides: ArchitectureOverrides, skip: Sequence[str] = (), model_type: str = ""
) -> LayerSelection:
    """`shapes` has the float tensors, and `skip` the patterns of those to keep in float."""
    description = f"a {model_type!r:.80} model"
    if overrides.is_unsupported:
        raise QuantalError(
            f"transformers splits or shares the layers of {description} as it loads them, so it would misread "
            "quantized ones. Use a tool that runs the model, such as llm-compressor."
        )
    matrices = find_block_matrices(shapes)
    linear = [module for module in matrices if is_linear(module, overrides) and 0 not in shapes[f"{module}.weight"]]
    if not linear:
        raise QuantalError(
            f"There is nothing to quantize in {description}: its blocks have no Linear layers, and compressed-tensors "
            "holds no others, such as convolutions or GPT-2's Conv1D. Keep it as it is, or export it to another format."
        )
    towers = _find_towers(linear, shapes)
    candidates = [module for module in linear if not module.startswith(tuple(f"{tower}." for tower in towers))]
    skipped = match_names(shapes, skip, "tensor")
    layers = [module for module in candidates if f"{module}.weight" not in skipped]
    _check_skipped_layers(layers, candidates, skip, overrides, description)

    stacked_experts = _find_stacked_experts(shapes)
    # Servers look a stack up as PARENT.experts.0.gate_proj, whatever its name in the checkpoint.
    server_names = [f"{module.rpartition('.')[0]}.experts" for module in stacked_experts]
    unquantized = sorted(set(matrices) - set(layers) - (set(linear) - set(candidates)))
    ignore = build_ignore_patterns(layers, unquantized, [*towers, *stacked_experts, *server_names])
    return LayerSelection(layers, towers, stacked_experts, ignore)


def find_block_matrices(shapes: Shapes) -> list[str]:
    """The modules in numbered blocks that have a two-dimensional weight."""
    modules = (
        name.removesuffix(".weight") for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2
    )
    return [module for module in modules if re.match(IN_BLOCK, module)]


def is_linear(module: str, overrides: ArchitectureOverrides) -> bool:
    """Whether the name `module` identifies a Linear layer.

    >>> overrides = ArchitectureOverrides()
    >>> [is_linear(f"layers.0.{name}", overrides) for name in ("mlp.up_proj", "mlp.gate", "attn.distance_embedding")]
    [True, False, False]
    """
    leaf, name_in_block = module.rpartition(".")[2], re.sub(IN_BLOCK, "", module)
    is_excluded = EMBEDDING_OR_ROUTER.search(name_in_block) or leaf in overrides.not_linear
    return bool(LINEAR_NAME.search(leaf)) and not is_excluded


def _find_towers(linear: list[str], shapes: Shapes) -> list[str]:
    """There are none in a model that consists of encoders, such as ViT, or CLIP with its `logit_scale`."""
    matches = [TOWER.match(module) for module in linear]
    if all(matches) or "logit_scale" in shapes:
        return []
    return list(dict.fromkeys(match[0] for match in matches if match))


def _find_stacked_experts(shapes: Shapes) -> list[str]:
    names = (name for name, shape in shapes.items() if len(shape) == 3 and re.match(IN_BLOCK, name))
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names if STACKED_EXPERT.search(name)))


def group_fused_layers(layers: Iterable[str]) -> list[list[str]]:
    """Group the `layers` that servers concatenate into one matrix.

    >>> group_fused_layers(["0.gate_proj", "0.down_proj", "0.up_proj", "1.up_proj"])
    [['0.gate_proj', '0.up_proj'], ['0.down_proj'], ['1.up_proj']]
    """
    groups = defaultdict(list)
    for layer in layers:
        parent, _, leaf = layer.rpartition(".")
        groups[parent, _FUSED_GROUP_BY_LEAF.get(leaf, leaf)].append(layer)
    return list(groups.values())


def _check_skipped_layers(
    layers: list[str], candidates: list[str], skip: Sequence[str], overrides: ArchitectureOverrides, description: str
) -> None:
    if not (skipped := set(candidates) - set(layers)):
        return
    if not layers:
        raise OptionError("There is nothing to quantize, since every Linear layer is skipped.", skip=None)
    if overrides.is_renamed:
        raise OptionError(
            f"transformers renames the layers of {description} as it loads them, so it would not find skipped ones.",
            skip=None,
        )
    if any(map(EXPERT.search, skipped)):
        raise OptionError("transformers cannot load float experts in a quantized checkpoint.", skip=None)
    split_groups = [group for group in group_fused_layers(candidates) if 0 < len(skipped & set(group)) < len(group)]
    if split_groups:
        missing = {layer for group in split_groups for layer in group} - skipped
        # The leaf name is the pattern if all layers with that name are to be skipped.
        kept_leaves = {layer.rpartition(".")[2] for layer in layers if layer not in missing}
        patterns = {layer if (leaf := layer.rpartition(".")[2]) in kept_leaves else leaf for layer in missing}
        raise OptionError(
            f"Servers fuse {' and '.join(map(repr, split_groups[0]))} into one matrix, so either all or none of them "
            "can be skipped.",
            skip=[*skip, *map(glob.escape, sorted(patterns))],
        )


def build_ignore_patterns(
    quantized: Collection[str], unquantized: Collection[str], subtrees: Collection[str] = ()
) -> list[str]:
    r"""compressed-tensors' `ignore` for every Linear layer but the `quantized` ones, and for all of each subtree.

    A loader may add or remove a prefix, so each pattern is the shortest suffix that matches no quantized layer.

    >>> build_ignore_patterns(["bert.layer.1.query"], ["bert.layer.0.query", "bert.layer.0.key"])[2:]
    ['re:(.*\\.)?0\\.query$', 're:(.*\\.)?key$']
    """
    ancestors = {module[: match.start()] for module in quantized if subtrees for match in re.finditer(r"\.|$", module)}
    patterns = [
        *_build_suffix_patterns(unquantized, quantized, "$"),
        *_build_suffix_patterns([module for module in subtrees if module not in ancestors], ancestors, r"($|\.)"),
    ]
    return ["lm_head", f"re:(?!{IN_BLOCK})", *dict.fromkeys(patterns)]


def _build_suffix_patterns(modules: Iterable[str], excluded: Iterable[str], terminator: str) -> Iterator[str]:
    excluded_suffixes = {suffix for module in excluded for suffix in _generate_suffixes(module)}
    for module in modules:
        suffix = next((suffix for suffix in _generate_suffixes(module) if suffix not in excluded_suffixes), None)
        yield rf"re:(.*\.)?{re.escape(suffix)}{terminator}" if suffix else module


def _generate_suffixes(module: str) -> Iterator[str]:
    components = module.split(".")
    return (".".join(components[start:]) for start in reversed(range(len(components))))

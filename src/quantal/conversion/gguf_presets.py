"""llama.cpp's quantization presets, such as Q4_K_M: which tensors are quantized, and to which block format."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from quantal.params import BlockFormat

# Matrices that llama.cpp reads as floats, or that are too small or too sensitive to quantize.
_UNQUANTIZED_NAME = re.compile(
    r"_norm\.weight|ffn_gate_(inp|tid2eid)\.weight|altup|laurel|per_layer_model_proj|position_embd|token_types\."
    r"|ssm_conv1d|shortconv\.conv\.|indexer\.[kq]_proj|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\."
    r"|attn_rel_b\.|sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_(embd|merger)|rvq\.codebook|\.code_embd"
)
_ATTENTION_VALUE_NAME = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_LAYER_INDEX = re.compile(r"blk\.(\d{1,9})\.")
_EMBEDDING_NAMES = ("token_embd.weight", "per_layer_token_embd.weight")
# The substitutes for rows whose length is not a multiple of 256.
_FALLBACK_FORMATS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


class LayerContext(NamedTuple):
    """The position of a tensor among the model's layers."""

    layer_index: int
    layer_count: int
    query_group_size: int  # Query heads for each key-value head.

    @property
    def is_in_first_eighth(self) -> bool:
        return self.layer_index < self.layer_count // 8

    @property
    def uses_more_bits(self) -> bool:
        """True for the first and the last eighth of the layers, and for every third one in between."""
        is_in_last_eighth = self.layer_index >= 7 * self.layer_count // 8
        return self.is_in_first_eighth or is_in_last_eighth or (self.layer_index - self.layer_count // 8) % 3 == 2


type FormatRule = Callable[[LayerContext], str | None]  # None selects the preset's default format.


class Preset(NamedTuple):
    """A default format, and the exceptions for the tensors that are most sensitive to quantization."""

    file_type: int  # The value of general.file_type.
    default: str
    attention_value: FormatRule = lambda layer: None
    feed_forward_down: FormatRule = lambda layer: None
    attention_output: str | None = None


def _select_q6_k(layer: LayerContext) -> str | None:
    return "Q6_K" if layer.uses_more_bits else None


def _select_early_q5_k(layer: LayerContext) -> str | None:
    return "Q5_K" if layer.is_in_first_eighth else None


def _select_grouped_q5_k(layer: LayerContext) -> str | None:
    return "Q5_K" if layer.query_group_size >= 4 else None


GGUF_PRESETS = {
    "Q2_K": Preset(
        10, "Q2_K", lambda layer: "Q4_K" if layer.query_group_size >= 4 else "Q3_K", lambda _: "Q3_K", "Q3_K"
    ),
    "Q3_K_S": Preset(11, "Q3_K"),
    "Q3_K_M": Preset(
        12,
        "Q3_K",
        lambda layer: "Q5_K" if layer.layer_index < 2 else "Q4_K",
        lambda layer: "Q5_K" if layer.layer_index < layer.layer_count // 16 else "Q4_K",
        "Q4_K",
    ),
    "IQ4_XS": Preset(30, "IQ4_XS", _select_grouped_q5_k, _select_early_q5_k),
    "IQ4_NL": Preset(25, "IQ4_NL", _select_grouped_q5_k, _select_early_q5_k),
    "Q4_0": Preset(2, "Q4_0"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q4_K_S": Preset(14, "Q4_K", lambda layer: "Q5_K" if layer.layer_index < 4 else None, _select_early_q5_k),
    "Q4_K_M": Preset(15, "Q4_K", _select_q6_k, _select_q6_k),
    "Q5_0": Preset(8, "Q5_0"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q5_K_S": Preset(16, "Q5_K"),
    "Q5_K_M": Preset(17, "Q5_K", _select_q6_k, _select_q6_k),
    "Q6_K": Preset(18, "Q6_K"),
    "Q8_0": Preset(7, "Q8_0"),
}


def select_formats(
    preset: Preset, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, Any]
) -> dict[str, BlockFormat]:
    """The block format of each tensor in `shapes` that is to be quantized."""

    def get_hyperparameter(key: str) -> int:
        value = metadata.get(f"{metadata.get('general.architecture')!s:.80}.{key}")
        value = value[0] if isinstance(value, list) and value else value  # Some models have one for each layer.
        return value if isinstance(value, int) else 0

    layer_indices = {name: int(match[1]) if (match := _LAYER_INDEX.search(name)) else 0 for name in shapes}
    layer_count = get_hyperparameter("block_count") or max(layer_indices.values(), default=0) + 1
    head_count = get_hyperparameter("attention.head_count")
    query_group_size = head_count // (get_hyperparameter("attention.head_count_kv") or head_count or 1)
    has_eight_experts = get_hyperparameter("expert_count") == 8
    # Hybrid models have attention in only some layers, so value projections are counted separately.
    value_names = sorted(filter(_ATTENTION_VALUE_NAME.search, shapes), key=layer_indices.__getitem__)
    value_indices = {name: index for index, name in enumerate(value_names)}
    output_names = ("output.weight",) if "output.weight" in shapes else _EMBEDDING_NAMES

    def select_name(name: str) -> str | None:
        if name in output_names:
            return "Q8_0" if preset.default == "Q8_0" else "Q6_K"
        if has_eight_experts and (name in value_indices or "attn_k.weight" in name):
            return "Q8_0"
        if name in value_indices:
            return preset.attention_value(LayerContext(value_indices[name], len(value_names), query_group_size))
        if "ffn_down" in name:
            return preset.feed_forward_down(LayerContext(layer_indices[name], layer_count, query_group_size))
        if "attn_output.weight" in name:
            is_low_precision = preset.default in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if has_eight_experts and is_low_precision else preset.attention_output
        return None

    formats = {}
    for name, shape in shapes.items():
        is_matrix = math.prod(shape[:-1]) > 1 and shape[-1] > 0
        if is_matrix and name.endswith("weight") and not _UNQUANTIZED_NAME.search(name) and shape[-1] % 32 == 0:
            selected = select_name(name) or preset.default
            formats[name] = BlockFormat(_FALLBACK_FORMATS.get(selected, selected) if shape[-1] % 256 else selected)
    return formats

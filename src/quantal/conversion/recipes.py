"""The quantization schemes that `quantal quantize` writes, their options, and their compressed-tensors config."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from quantal.conversion.layer_selection import EXPERT, Shapes
from quantal.errors import QuantalError
from quantal.models.configs import COMPRESSED_TENSORS, Config
from quantal.models.option_errors import OptionError

type Method = Literal["minmax", "mse", "signed"]

SERVER_GROUP_SIZES = (128, 64, 32)  # Those that the Marlin kernels of vLLM and SGLang accept.
E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"


class CheckpointScheme(NamedTuple):
    code_type: str  # Packed integer codes are offset by half their range, which makes them unsigned.
    bits: int
    format: str  # compressed-tensors' name for the tensor layout.
    block: tuple[int, int] | None = None  # The elements that share a scale, if the scheme fixes them.
    scale_dtype: str | None = None  # None for the model's dtype.
    activation_group_size: int | None = None  # Of dynamic activation scales: 0 for one per token, None for no scales.
    is_preset: bool = True  # One of compressed-tensors' named schemes, which has no options.
    expert_alternative: str | None = None  # Set if transformers cannot load this scheme for a mixture of experts.

    @property
    def is_float(self) -> bool:
        return self.code_type.startswith("float")

    @property
    def has_packed_words(self) -> bool:
        return self.format == "pack-quantized"

    @property
    def has_global_scale(self) -> bool:
        return self.scale_dtype == E4M3


SCHEMES = {
    "int8": CheckpointScheme("uint8", 8, "pack-quantized", is_preset=False),
    "int4": CheckpointScheme("uint4", 4, "pack-quantized", is_preset=False),
    "fp8": CheckpointScheme(E4M3, 8, "float-quantized", activation_group_size=0, is_preset=False),
    "FP8_DYNAMIC": CheckpointScheme(E4M3, 8, "float-quantized", activation_group_size=0),
    "FP8_BLOCK": CheckpointScheme(
        E4M3, 8, "float-quantized", (128, 128), activation_group_size=128, expert_alternative="FP8_DYNAMIC"
    ),
    "W8A8": CheckpointScheme("int8", 8, "int-quantized", activation_group_size=0, expert_alternative="int8"),
    "NVFP4A16": CheckpointScheme("float4_e2m1fn", 4, "nvfp4-pack-quantized", (1, 16), E4M3, expert_alternative="int4"),
    "MXFP4A16": CheckpointScheme("float4_e2m1fn", 4, "mxfp4-pack-quantized", (1, 32), E8M0),
    "MXFP4": CheckpointScheme("float4_e2m1fn", 4, "mxfp4-pack-quantized", (1, 32), E8M0, activation_group_size=32),
}


@dataclass(frozen=True)
class Recipe:
    """The options of a quantization. None selects the default."""

    to: str  # A key of SCHEMES.
    method: Method | None = None
    asymmetric: bool | None = None
    group_size: int | None = None  # 0 for one scale per row.
    skip: list[str] | None = None

    @property
    def scheme(self) -> CheckpointScheme:
        if self.to not in SCHEMES:
            raise QuantalError(f"to is {self.to!r}, which is not a checkpoint scheme. Use one of {', '.join(SCHEMES)}.")
        scheme = SCHEMES[self.to]
        if self.group_size and not scheme.is_preset:  # No server has activation scales for fp8 weights in groups.
            return scheme._replace(block=(1, self.group_size), activation_group_size=None)
        return scheme

    def __str__(self) -> str:
        match self.scheme.block:
            case (1, group_size):
                granularity = f"in groups of {group_size}"
            case (row_count, column_count):
                granularity = f"in blocks of {row_count}x{column_count}"
            case _:
                granularity = "per channel"
        return f"{self.to} {granularity}, {'asymmetric' if self.asymmetric else 'symmetric'}, {self.method}"


def resolve_recipe(recipe: Recipe, shapes: Shapes) -> Recipe:
    """`recipe` with its defaults filled in for layers of these `shapes`. Raises OptionError if it is invalid."""
    _check_options(recipe)
    if any(map(EXPERT.search, shapes)):
        _check_expert_support(recipe)
    common_divisor = math.gcd(*(shape[1] for shape in shapes.values()))
    default_size = next((size for size in SERVER_GROUP_SIZES if common_divisor % size == 0), 0)
    if recipe.group_size is None and recipe.to == "int4":
        recipe = replace(recipe, group_size=default_size)
    block = recipe.scheme.block
    if block and (block[1] < 0 or common_divisor % block[1]):
        layer, shape = next(item for item in shapes.items() if block[1] < 0 or item[1][1] % block[1])
        cause = f"Groups of {block[1]} do not divide the {shape[1]} columns of {layer!r}."
        if not recipe.scheme.is_preset:
            # Other libraries use -1 for a whole row, and servers accept fp8 only by rows.
            raise OptionError(cause, group_size=0 if block[1] < 0 or recipe.scheme.is_float else default_size)
        if block[0] == 1:  # Two-dimensional blocks may be partial.
            raise OptionError(cause, to="int4")
    # These defaults have the lowest perplexity in benchmarks/perplexity.py among methods with positive scales.
    return replace(recipe, method=recipe.method or ("mse" if recipe.to == "int4" and recipe.asymmetric else "minmax"))


def _check_options(recipe: Recipe) -> None:
    scheme = recipe.scheme
    if recipe.asymmetric and (scheme.is_float or scheme.is_preset):
        raise OptionError(f"{recipe.to} has no zero point.", asymmetric=None)
    if scheme.is_preset and recipe.group_size is not None:
        raise OptionError(f"{recipe.to} defines its own group size.", group_size=None)
    if recipe.method == "signed" and (not scheme.has_packed_words or recipe.asymmetric):
        raise OptionError("The signed method is for symmetric integer codes without activation scales.", method=None)
    if recipe.method == "mse" and scheme.scale_dtype:
        raise OptionError(f"{recipe.to} defines its own scales.", method=None)


def _check_expert_support(recipe: Recipe) -> None:
    if recipe.asymmetric:
        raise OptionError("transformers would ignore the zero points of this model's experts.", asymmetric=None)
    if alternative := recipe.scheme.expert_alternative:
        raise OptionError(f"transformers cannot load this model's experts as {recipe.to}.", to=alternative)
    if recipe.to == "fp8" and recipe.group_size:
        raise OptionError("transformers cannot load this model's experts as fp8 in groups.", group_size=None)


def build_quantization_config(recipe: Recipe, ignore: list[str], dequantizes_on_load: bool) -> Config:
    scheme = recipe.scheme
    codes: dict[str, Any] = {"num_bits": scheme.bits, "type": "float" if scheme.is_float else "int"}
    codes["symmetric"] = not recipe.asymmetric
    if scheme.scale_dtype:
        stored_dtype = "uint8" if scheme.scale_dtype == E8M0 else scheme.scale_dtype
        codes |= dict.fromkeys(("scale_dtype", "zp_dtype"), f"torch.{stored_dtype}")
    match scheme.block:
        case (1, group_size):
            weights = codes | {"strategy": "tensor_group" if scheme.has_global_scale else "group"}
            weights["group_size"] = group_size
        case (row_count, column_count):
            weights = codes | {"strategy": "block", "block_structure": [row_count, column_count]}
        case _:
            weights = codes | {"strategy": "channel"}
    group = {"targets": ["Linear"], "format": scheme.format, "weights": weights}
    if (size := scheme.activation_group_size) is not None:
        granularity: dict[str, Any] = {"strategy": "group", "group_size": size} if size else {"strategy": "token"}
        group["input_activations"] = codes | granularity | {"dynamic": True}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": scheme.format,
        "quantization_status": "compressed",  # Without it, a loader reads the codes as values.
        **({"dequantize": True} if dequantizes_on_load else {}),
        "ignore": ignore,
        "config_groups": {"group_0": group},
    }

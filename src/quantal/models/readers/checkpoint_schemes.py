"""Classifies a checkpoint's tensors: quantized weights, their parameters, plain values, and unreadable codes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial

from quantal.models.configs import COMPRESSED_TENSORS, Config
from quantal.models.readers.quant_methods import (
    Decoder,
    StoredWeight,
    bitsandbytes,
    compressed_tensors,
    create_unsupported_error,
    float_codes,
    gptq,
    mlx,
)
from quantal.models.tensor_records import FLOATS, RawTensor, TensorRecord

DECODERS: dict[str, Callable[[Config], Decoder]] = {
    COMPRESSED_TENSORS: compressed_tensors.create_decoder,
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8"), float_codes.create_fp8_decoder),
    "modelopt": float_codes.create_modelopt_decoder,
    "mxfp4": float_codes.create_gpt_oss_decoder,
    "gptq": gptq.create_gptq_decoder,
    "awq": gptq.create_awq_decoder,
    "bitsandbytes": bitsandbytes.create_decoder,
    "mlx": mlx.create_decoder,
}
# Tensors that identify a method without a config. Each is a sibling or a child of the codes.
METHOD_MARKERS = {
    "qweight": "GPTQ or AWQ",
    **dict.fromkeys(("absmax", "quant_map", "SCB"), "bitsandbytes"),
    "W_q": "HQQ",
    "_data": "Quanto",
    "codebooks": "AQLM",
    "biases": "MLX",
    "bitmask": "a sparse bitmask",
}
CODE_NAMES = re.compile(r"weight|blocks|codes|W_q|_data|compressed")
SCALE_SUFFIXES = [separator + word for separator in "._" for word in ("scale", "scales", "scale_inv", "scales_inv")]
UNQUANTIZED_MODULES = re.compile(r"embed|lm_head|norm$|(^|\.)w[tp]e$")
# These architectures have Conv1D layers, whose float weights are [in, out]. The methods quantize them as [out, in].
CONV1D_MODEL_TYPES = {"clvp", "decision_transformer", "gpt2", "imagegpt", "openai-gpt"}
CONV1D_METHODS = ("bitsandbytes", "gptq")
CONV1D_MODULES = (".c_attn", ".c_fc", ".c_proj", ".q_attn")


def create_records(tensors: dict[str, RawTensor], config: Config, model_types: set[str]) -> dict[str, TensorRecord]:
    """`config` is the quantization config, which is empty if there is none."""
    method = config.get("quant_method")
    leaves_by_module: dict[str, set[str]] = defaultdict(set)
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        leaves_by_module[module].add(leaf)
    if method and method not in DECODERS:
        return _classify_unknown_method(tensors, leaves_by_module, method)

    records: dict[str, TensorRecord] = {}
    decoders = [DECODERS[method](config)] if method else [DECODERS[name]({}) for name in ("fp8", "bitsandbytes")]
    parameter_names: set[str] = set()
    has_conv1d = method in CONV1D_METHODS and not model_types.isdisjoint(CONV1D_MODEL_TYPES)
    for weight in (StoredWeight(name, tensors) for name in tensors):
        if decoder := next((decoder for decoder in decoders if decoder.holds_codes(weight)), None):
            record = TensorRecord.try_decode(weight.codes, partial(decoder.create_record, weight))
            origin = f"{weight.prefix}weight" if weight.leaf in ("qweight", "weight_packed") else weight.name
            is_conv1d = has_conv1d and weight.module.endswith(CONV1D_MODULES) and len(record.raw.shape) == 2
            records[weight.name] = record if record.origin else replace(record, origin=origin, is_transposed=is_conv1d)
            parameter_names |= set() if record.problem else weight.parameter_names
    names = [name for name in tensors if name not in parameter_names]
    records |= _classify_by_name([name for name in names if name not in records], tensors, leaves_by_module, method)
    return {name: records[name] for name in names}


def _classify_unknown_method(
    tensors: dict[str, RawTensor], leaves_by_module: dict[str, set[str]], method: str
) -> dict[str, TensorRecord]:
    """Any dtype may hold codes. Only float vectors, norms, embeddings and heads without parameters are values."""
    problem = str(create_unsupported_error(f"quantized with {method}"))

    def holds_values(name: str, raw: RawTensor) -> bool:
        module = name.rpartition(".")[0]
        if raw.dtype not in FLOATS or name in leaves_by_module or not leaves_by_module[module] <= {"weight", "bias"}:
            return False
        return len(raw.shape) < 2 or bool(UNQUANTIZED_MODULES.search(module))

    return {
        name: TensorRecord(raw, problem=None if holds_values(name, raw) else problem) for name, raw in tensors.items()
    }


def _classify_by_name(
    names: list[str], tensors: dict[str, RawTensor], leaves_by_module: dict[str, set[str]], method: str | None
) -> dict[str, TensorRecord]:
    """The records of tensors that no decoder recognizes: a problem wherever the names suggest codes."""
    suggest_method = cache(lambda module: _suggest_method(leaves_by_module[module]))
    records = {}
    for name in names:
        raw, (module, _, leaf) = tensors[name], name.rpartition(".")
        if name in leaves_by_module and suggest_method(name) and raw.size:  # Such codes may be stored as floats.
            suggestion = suggest_method(name)
        elif raw.dtype in (*FLOATS, "bool", "int64") and leaf not in ("compressed", "qweight"):
            suggestion = None
        elif CODE_NAMES.search(leaf) and suggest_method(module) is not None:
            suggestion = suggest_method(module)
        else:
            has_scale = any(name + suffix in tensors for suffix in SCALE_SUFFIXES)
            is_mask = leaf == "bias" and raw.shape[:2] == (1, 1)  # Older GPT models store their causal mask.
            is_codes = leaf == "weight_packed" or has_scale or (method and len(raw.shape) > 1 and not is_mask)
            suggestion = "" if is_codes else None
        problem = None if suggestion is None else _describe_problem(method, suggestion)
        records[name] = TensorRecord(raw, problem=problem) if problem else TensorRecord.create_plain(raw)
    return records


def _suggest_method(leaves: Collection[str]) -> str | None:
    """The method that a module's tensor names suggest; "" if they only show that it is quantized."""
    known = next((method for leaf, method in METHOD_MARKERS.items() if leaf in leaves), None)
    return known or ("" if any("scale" in leaf.lower() for leaf in leaves) else None)


def _describe_problem(method: str | None, suggestion: str) -> str:
    if method:
        return (
            f"It holds {suggestion or method} codes without their scales, or in a layout that Quantal does not decode "
            f"under quant_method {method!r}. Load the whole directory, or use the library that wrote it."
        )
    codes = f"{suggestion} codes" if suggestion else "codes"
    return f"It holds {codes}, but no quant_method is configured. Keep config.json in the file's directory."

"""compressed-tensors: packed and unpacked integers, fp8, MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from quantal.errors import QuantalError
from quantal.models.configs import Config, parse_flag, parse_size
from quantal.models.packing import count_packed_words, view_as_bytes
from quantal.models.readers.layouts import regroup_scales, unpack_rows
from quantal.models.readers.quant_methods import (
    Decoder,
    StoredWeight,
    check_tensor,
    create_mismatch_error,
    create_unsupported_error,
)
from quantal.models.readers.quant_methods.float_codes import (
    E4M3,
    E8M0,
    FP8_DTYPES,
    Block,
    Granularity,
    decode_scale_bytes,
    match_granularity,
    parse_block,
    view_as_fp4,
)
from quantal.models.tensor_records import BITS, FLOATS, LazyQParams, RawTensor, TensorRecord, is_integer, parse_shape

MAX_PATTERN_LENGTH = 256


class WeightScheme(NamedTuple):
    """The `weights` entry of one of the config's groups."""

    kind: str  # "int" or "float".
    bits: int
    block: Block | None  # None for one scale per tensor or row.
    is_symmetric: bool
    has_group_index: bool
    has_global_scale: bool


def create_decoder(config: Config) -> Decoder:
    return Decoder(_holds_codes, partial(_create_record, _parse_schemes(config)))


def _holds_codes(weight: StoredWeight) -> bool:
    if weight.leaf == "weight":
        return weight.codes.dtype not in FLOATS and weight.has_parameter("weight_scale", "weight_scale_inv")
    return weight.leaf == "weight_packed"


def _parse_schemes(config: Config) -> dict[WeightScheme, list[str]]:
    """Each scheme with its targets."""
    groups = config.get("config_groups")
    schemes: dict[WeightScheme, list[str]] = {}
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(weights := group.get("weights"), dict):
            scheme = WeightScheme(
                kind=str(weights.get("type", "int")).lower(),
                bits=parse_size(weights.get("num_bits", 8)),
                block=parse_block(weights.get("block_structure")) or parse_block([1, weights.get("group_size")]),
                is_symmetric=parse_flag(weights.get("symmetric"), default=True),
                has_group_index=str(weights.get("actorder")).lower() in ("group", "dynamic", "true"),
                has_global_scale=str(weights.get("strategy")).lower() == "tensor_group",
            )
            targets = group.get("targets")
            schemes.setdefault(scheme, []).extend(map(str, targets) if isinstance(targets, list) else ["Linear"])
    return schemes


def _create_record(schemes: dict[WeightScheme, list[str]], weight: StoredWeight) -> TensorRecord:
    codes = weight.codes
    scale = weight.find_parameter("weight_scale_inv") or weight.get_parameter("weight_scale")
    is_packed_integer = weight.leaf == "weight_packed" and codes.dtype != "uint8"
    if weight.leaf == "weight_packed" and not is_packed_integer:
        codes = view_as_fp4(codes)
    shape = _read_packed_shape(weight) if is_packed_integer else codes.shape
    weight.find_parameter("weight_shape")

    def has_matching_codes(scheme: WeightScheme) -> bool:
        if scheme.kind == "float":
            return "float" in codes.dtype and BITS.get(codes.dtype) == scheme.bits
        if scheme.kind != "int" or not 1 <= scheme.bits <= 8 or codes.dtype in FP8_DTYPES:
            return False
        if is_packed_integer:
            return codes.shape == (*shape[:-1], count_packed_words(shape[-1], scheme.bits))
        return is_integer(codes.dtype)

    # Targets may name module classes, which the file does not record, so the shapes select the scheme.
    candidates = {
        scheme: granularity
        for scheme in filter(has_matching_codes, schemes)
        if (granularity := match_granularity(shape, scale.shape, scheme.block))
    }
    if len(candidates) > 1:
        candidates = _narrow_by_targets(candidates, schemes, weight.module)
    if (
        len(layouts := {(scheme.bits * is_packed_integer, granularity) for scheme, granularity in candidates.items()})
        != 1
    ):
        raise create_mismatch_error(
            f"{len(layouts)} of the schemes in config.json match its {weight.codes.dtype} codes of shape "
            f"{list(weight.codes.shape)} and its scales of shape {list(scale.shape)}"
        )
    ((bits, granularity),) = layouts

    # A parameter is required if any scheme that may apply has it.
    zero_point: RawTensor | int | None = weight.find_parameter("weight_zero_point")
    if not all(scheme.is_symmetric for scheme in candidates):
        zero_point = weight.get_parameter("weight_zero_point")
    if any(scheme.has_group_index for scheme in candidates):
        weight.get_parameter("weight_g_idx")
    if any(scheme.has_global_scale for scheme in candidates) or weight.has_parameter("weight_global_scale"):
        scale = decode_scale_bytes(scale, E4M3, weight.get_parameter("weight_global_scale"), np.divide)
    elif scale.dtype in ("uint8", E8M0) and "float" in codes.dtype:
        scale = decode_scale_bytes(scale, E8M0)
    if is_packed_integer:
        codes = unpack_rows(codes, f"uint{bits}", shape)
        zero_point = _offset_zero_point(zero_point if isinstance(zero_point, RawTensor) else None, bits, scale)

    grid, axis, block = granularity
    scaling = LazyQParams(codes.dtype, scale.reshape(*grid), zero_point or 0, axis, block)
    group_index = weight.find_parameter("weight_g_idx")
    if group_index and group_index.size:
        check_tensor(group_index, "weight_g_idx", ("int32", "int64"), shape[-1:])
        if (group_index.read_array() != -1).all():  # -1 means unset.
            scaling = regroup_scales(scaling, group_index)
    return TensorRecord.create_quantized(codes, scaling)


def _narrow_by_targets(
    candidates: dict[WeightScheme, Granularity], targets: dict[WeightScheme, list[str]], module: str
) -> dict[WeightScheme, Granularity]:
    """The schemes that name `module`, or if none does, those that may apply to it."""
    results = {scheme: {_match_target(target, module) for target in targets[scheme]} for scheme in candidates}
    named = {scheme: candidates[scheme] for scheme, result in results.items() if True in result}
    return named or {scheme: candidates[scheme] for scheme, result in results.items() if None in result} or candidates


def _match_target(target: str, module: str) -> bool | None:
    """None if undecided: for a class name, and for a pattern that could backtrack for too long."""
    if not target.startswith("re:"):
        return target == module if "." in target or target == module else None
    repetition_count, branch_count = (sum(map(target.count, characters)) for characters in ("*+", "(?"))
    is_bounded = repetition_count <= 3 and branch_count <= 4 and not re.search(r"\)[*+]|\{", target)
    if not is_bounded or max(len(target), len(module)) > MAX_PATTERN_LENGTH:
        return None
    try:
        return bool(re.match(target.removeprefix("re:"), module))
    except re.error:
        return None


def _read_packed_shape(weight: StoredWeight) -> tuple[int, ...]:
    if weight.codes.dtype != "int32":
        raise create_unsupported_error(f"packed in {weight.codes.dtype} words")
    stored = weight.get_parameter("weight_shape", ("int64", "int32"), (-1,))
    return parse_shape(stored.buffer_reads().read_array(), "weight_shape")


def _offset_zero_point(stored: RawTensor | None, bits: int, scale: RawTensor) -> RawTensor | int:
    """Packed codes are offset by half their range. So are packed zero points, which are packed along the columns."""
    offset = 1 << bits - 1
    if stored is None:
        return offset
    if stored.dtype != "int32":  # Older versions, and per-tensor schemes, store them unpacked and signed.
        if stored.dtype not in BITS or stored.dtype.startswith("complex"):
            raise create_unsupported_error(f"quantized with {stored.dtype} zero points")
        return RawTensor.from_callable(
            "float32", stored.shape, stored.nbytes, lambda: stored.read_array().astype(np.float32) + offset
        )
    if len(scale.shape) < 2:
        raise QuantalError(f"Its zero points of shape {stored.shape} do not match scales of shape {scale.shape}.")
    *batch, row_count, group_count = scale.shape
    check_tensor(stored, "weight_zero_point", shape=(*batch, count_packed_words(row_count, bits), group_count))
    packed_columns = replace(stored, fetch=lambda: view_as_bytes(stored.read_array().swapaxes(-1, -2)))
    columns = unpack_rows(packed_columns, f"uint{bits}", (*batch, group_count, row_count))
    return RawTensor.from_callable("uint8", scale.shape, stored.nbytes, lambda: columns.read_array().swapaxes(-1, -2))

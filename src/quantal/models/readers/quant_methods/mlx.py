"""MLX: affine codes of 2 to 8 bits, MXFP4, MXFP8 and NVFP4, each as a bit stream in uint32 words."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from quantal.models.configs import Config, parse_size
from quantal.models.readers.quant_methods import Decoder, StoredWeight, create_mismatch_error, create_unsupported_error
from quantal.models.readers.quant_methods.float_codes import E4M3, E8M0, FP4, create_grouped_record, decode_scale_bytes
from quantal.models.readers.quant_methods.interleaved import create_block_record
from quantal.models.tensor_records import BITS, FLOATS, TensorRecord

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
# The dtype of the codes, the dtype of the scales, and the group size.
FLOAT_MODES = {"mxfp4": (FP4, E8M0, 32), "mxfp8": (E4M3, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


def create_decoder(config: Config) -> Decoder:
    return Decoder(_holds_codes, partial(_create_record, config))


def _holds_codes(weight: StoredWeight) -> bool:
    return weight.leaf == "weight" and (weight.codes.dtype == "uint32" or weight.has_parameter("scales"))


def _create_record(config: Config, weight: StoredWeight) -> TensorRecord:
    # A module's own entry replaces all the settings, including the mode.
    settings = override if isinstance(override := config.get(weight.module), dict) else config
    mode, codes = str(settings.get("mode") or "affine"), weight.codes
    if codes.dtype != "uint32" or len(codes.shape) < 2 or not codes.size:
        raise create_mismatch_error(f"Its codes are {codes.dtype} {list(codes.shape)}, expected a matrix of uint32")
    if mode in FLOAT_MODES:
        dtype, scale_dtype, group_size = FLOAT_MODES[mode]
        shape = (*codes.shape[:-1], codes.shape[-1] * 32 // BITS[dtype])
        scale = decode_scale_bytes(weight.get_parameter("scales"), scale_dtype)
        return create_grouped_record(replace(codes, dtype=dtype, shape=shape), scale, group_size)

    bits, group_size = parse_size(settings.get("bits", 4)), parse_size(settings.get("group_size", 64))
    if mode != "affine" or bits not in AFFINE_BITS or not group_size or group_size % 32:
        raise create_unsupported_error(f"MLX with mode={mode!r:.40}, bits={bits} and group_size={group_size}")
    group_count, remainder = divmod(codes.shape[-1] * 32, bits * group_size)
    if remainder:
        raise create_mismatch_error(
            f"Its rows of {codes.shape[-1]} words are not groups of {group_size} {bits}-bit codes"
        )
    scales, biases = (
        weight.get_parameter(leaf, FLOATS, (*codes.shape[:-1], group_count)) for leaf in ("scales", "biases")
    )
    shape = (*codes.shape[:-1], group_count * group_size)
    return create_block_record(f"AFFINE{bits}", shape, (codes, scales, biases), codes)

"""bitsandbytes: NF4 and FP4 with optional double quantization, and LLM.int8."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import resolve_dtype
from quantal.models.configs import Config, parse_flag, parse_size
from quantal.models.files import Bytes, CorruptFileError, parse_json_object
from quantal.models.readers.quant_methods import Decoder, StoredWeight, check_tensor, create_unsupported_error
from quantal.models.readers.quant_methods.interleaved import create_block_record
from quantal.models.tensor_records import FLOATS, LazyQParams, RawTensor, TensorRecord, count_bytes, parse_shape
from quantal.params import BlockFormat

CODE_TYPES = {"nf4": "nf4", "fp4": "bnb_fp4"}
STATE_SUFFIXES = tuple(f".quant_state.bitsandbytes__{quant_type}" for quant_type in CODE_TYPES)
MAX_STATE_BYTES = 2**16


def create_decoder(config: Config) -> Decoder:
    return Decoder(partial(_holds_codes, config), _create_record)


def _holds_codes(config: Config, weight: StoredWeight) -> bool:
    if weight.has_parameter(*(weight.leaf + suffix for suffix in (*STATE_SUFFIXES, ".absmax"))):
        return True
    if weight.leaf != "weight":
        return False
    # 4-bit codes may be stored as a column of floats, and their state may be in another shard.
    is_column = parse_flag(config.get("load_in_4bit"), default=False) and weight.codes.shape[1:] == (1,)
    storage_dtype = str(config.get("bnb_4bit_quant_storage", "uint8"))
    return weight.has_parameter("SCB") or (is_column and weight.codes.dtype == storage_dtype)


def _create_record(weight: StoredWeight) -> TensorRecord:
    return _create_int8_record(weight) if weight.has_parameter("SCB") else _create_4bit_record(weight)


def _create_int8_record(weight: StoredWeight) -> TensorRecord:
    """value = (code * SCB) * float32(1 / 127)."""
    codes = check_tensor(weight.codes, "weight", ("int8",), (-1, -1))
    row_maxima = weight.get_parameter("SCB", FLOATS, codes.shape[:1])
    if (layout := weight.find_parameter("weight_format")) and layout.fetch().any():
        raise create_unsupported_error("bitsandbytes int8 with a weight_format other than row-major")
    if codes.shape[1] % BlockFormat("BNB_INT8").block_size == 0:
        return create_block_record("BNB_INT8", codes.shape, (row_maxima, codes), codes)
    # Such rows are not whole blocks. Rounding the scale first changes a value by at most 2 units in the last place.
    scale = RawTensor.from_callable(
        "float32", row_maxima.shape, row_maxima.nbytes, lambda: _read_floats(row_maxima) * np.float32(1 / 127)
    )
    return TensorRecord.create_quantized(codes, LazyQParams("int8", scale, axis=0))


def _create_4bit_record(weight: StoredWeight) -> TensorRecord:
    """value = quant_map[code] * absmax, in blocks of the flattened weight, with the high nibble first."""
    codes, leaf = weight.codes, weight.leaf
    suffix = next((suffix for suffix in STATE_SUFFIXES if weight.has_parameter(leaf + suffix)), STATE_SUFFIXES[0])
    stored_state = weight.get_parameter(leaf + suffix, ("uint8",))
    if stored_state.nbytes > MAX_STATE_BYTES:
        raise CorruptFileError(f"Its quant_state has {stored_state.nbytes:,} bytes")
    state = parse_json_object(stored_state.fetch().tobytes(), "Its quant_state")
    dimensions, block_size = state.get("shape"), parse_size(state.get("blocksize"))
    if not block_size or not isinstance(dimensions, list) or not dimensions or not all(map(parse_size, dimensions)):
        raise CorruptFileError("Its quant_state has no valid shape and blocksize")
    shape, dtype = parse_shape([*map(parse_size, dimensions)], weight.name), CODE_TYPES[suffix[-3:]]
    if codes.nbytes != count_bytes(dtype, shape):
        raise CorruptFileError(f"It has {codes.nbytes:,} bytes, but its quant_state says shape {list(shape)}")
    quant_map = weight.get_parameter(f"{leaf}.quant_map", FLOATS, (16,))
    if not np.array_equal(_read_floats(quant_map), np.array(resolve_dtype(dtype).codebook, np.float32)):
        raise create_unsupported_error(f"bitsandbytes {suffix[-3:]} with a non-standard quant_map")
    absmax = _get_absmax(weight, state, -(-math.prod(shape) // block_size))

    # A block may span rows, so it is split into groups that do not.
    group_size = math.gcd(shape[-1], block_size)
    grid = (*shape[:-1], shape[-1] // group_size)

    def compute_scales() -> NDArray[np.float32]:
        if group_size == block_size:
            return _read_floats(absmax)
        return _read_floats(absmax)[np.arange(math.prod(grid)) // (block_size // group_size)]

    def swap_nibbles() -> Bytes:
        stored = codes.fetch()
        return stored * np.uint8(16) | stored >> 4

    scale = RawTensor.from_callable("float32", grid, absmax.nbytes, compute_scales)
    scaling = LazyQParams(dtype, scale, block=(*[1] * (len(shape) - 1), group_size))
    return TensorRecord.create_quantized(RawTensor(dtype, shape, codes.nbytes, swap_nibbles), scaling)


def _get_absmax(weight: StoredWeight, state: dict[str, Any], block_count: int) -> RawTensor:
    """Under double quantization, absmax = nested_quant_map[code] * nested_absmax + nested_offset."""
    if "nested_blocksize" not in state:
        return weight.get_parameter(f"{weight.leaf}.absmax", FLOATS, (block_count,))
    block_size, offset = parse_size(state["nested_blocksize"]), state.get("nested_offset")
    if not block_size or not isinstance(offset, int | float) or not abs(offset) < 2**127:
        raise CorruptFileError("Its quant_state has no valid nested_blocksize and nested_offset")
    codes = weight.get_parameter(f"{weight.leaf}.absmax", ("uint8",), (block_count,))
    table = weight.get_parameter(f"{weight.leaf}.nested_quant_map", FLOATS, (256,))
    maxima = weight.get_parameter(f"{weight.leaf}.nested_absmax", FLOATS, (-(-block_count // block_size),))

    def compute_absmax() -> NDArray[Any]:
        repeated = np.repeat(_read_floats(maxima), min(block_size, block_count))[:block_count]
        with np.errstate(all="ignore"):
            absmax: NDArray[Any] = _read_floats(table).take(codes.read_array()) * repeated + np.float32(offset)
        return absmax

    return RawTensor.from_callable("float32", codes.shape, codes.nbytes + maxima.nbytes + table.nbytes, compute_absmax)


def _read_floats(raw: RawTensor) -> NDArray[np.float32]:
    return raw.read_array().astype(np.float32, copy=False)

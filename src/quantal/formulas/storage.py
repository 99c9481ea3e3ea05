"""The memory representation of each scalar type, and conversions between stored elements and numbers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache

import numpy as np

from quantal.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E8M0FNU,
    FLOAT16,
    FLOAT32,
    INT4,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from quantal.graph.expr import Expr, choose, from_half, is_nan, join, literal, maximum, minimum, to_half, where
from quantal.graph.floats import narrow_float, round_to_bfloat16, widen_float
from quantal.graph.program import StorageBlock, StorageFormat, get_plain_storage

PACKED_NIBBLES = StorageFormat(UINT8, size=1, count=2)
_E8M0_NAN = 0xFF
_E8M0_MIN_BITS = 0x00400000  # The float32 bits of 2**-127, which is subnormal.


def get_storage_dtype(dtype: DType) -> DType:
    """The graph type of a stored element. Floats narrower than 32 bits are represented by their bits."""
    if dtype is BOOL or dtype.is_packed or (dtype.is_float and dtype.bits < 32):
        return UINT16 if dtype.bits == 16 else UINT8
    return dtype


@cache
def get_input_storage(dtype: DType) -> StorageFormat:
    """The storage format of an input. 4-bit elements are loaded as int32."""
    if not dtype.is_packed:
        return get_plain_storage(get_storage_dtype(dtype))

    def load_nibble(block: StorageBlock, index: Expr) -> Expr:
        byte, low_bit = block.load(UINT8).cast(INT32), (index * 4).cast(INT32)
        return byte << 28 - low_bit >> 28 if dtype is INT4 else byte >> low_bit & 0xF

    return StorageFormat(INT32, size=1, count=2, fetch=load_nibble)


def get_output_storage(dtype: DType) -> StorageFormat:
    """The storage format of an output. 4-bit elements are stored from the low half of a uint8."""
    return PACKED_NIBBLES if dtype.is_packed else get_plain_storage(get_storage_dtype(dtype))


def decode_element(element: Expr, dtype: DType) -> Expr:
    """The exact value of a stored element: an integer, a float32 or a float64."""
    if dtype is BOOL:
        return element.cast(BOOL).cast(UINT8)
    if dtype is BFLOAT16:
        return (element.cast(UINT32) << 16).bitcast(FLOAT32)
    if dtype is FLOAT16:
        return from_half(element)
    if dtype is FLOAT8_E8M0FNU:
        exponent = element.cast(INT32)
        return where(exponent.equals(_E8M0_NAN), 0x7FC00000, maximum(exponent << 23, _E8M0_MIN_BITS)).bitcast(FLOAT32)
    if dtype.codebook:
        return _look_up_codebook(element.cast(UINT8), dtype.codebook)
    return widen_float(element, dtype) if dtype.is_float and dtype.bits <= 8 else element


def _look_up_codebook(index: Expr, codebook: Sequence[float]) -> Expr:
    """codebook[index] as a float32, assembled from four byte shuffles, which are faster than one gather."""
    byte_tables = np.array(codebook, "<f4").view(np.uint8).reshape(-1, 4).T
    first, second, third, fourth = (choose(index, table.tolist()) for table in byte_tables)
    return join(join(first, second), join(third, fourth)).bitcast(FLOAT32)


def encode_float_element(x: Expr, dtype: DType) -> Expr:
    """The element of a float type that is nearest to x, ties to even. Types of 8 bits and fewer saturate."""
    if dtype.bits >= 32:
        return x.cast(dtype)
    x = x.cast(FLOAT32)
    if dtype is FLOAT16:
        return to_half(x)
    if dtype is BFLOAT16:
        return round_to_bfloat16(x)
    if dtype is FLOAT8_E8M0FNU:
        return _encode_e8m0(x).cast(UINT8)
    if dtype.codebook:
        levels = sorted(set(dtype.codebook))
        index = find_nearest_index(where(is_nan(x), 0, x), levels).cast(UINT8)
        codes = [dtype.codebook.index(level) for level in levels]
        return index if codes == sorted(codes) else choose(index, codes + [0] * (16 - len(codes)))
    return narrow_float(x, dtype, saturating=True).cast(UINT8)


def _encode_e8m0(x: Expr) -> Expr:
    """The biased exponent of the power of two nearest to x. Ties round up; a negative x gives NaN."""
    exponent = minimum(x.to_bits() + 0x00400000 >> 23, _E8M0_NAN - 1)
    return where(x >= 0, where(x < 1.5 * 2.0**-127, 0, exponent), _E8M0_NAN)


def find_nearest_index(x: Expr, levels: Sequence[float]) -> Expr:
    """The int32 index of the entry nearest to x in the ascending `levels`. Ties round down."""
    index = literal(0, INT32)
    for below, above in itertools.pairwise(levels):
        index += (x > (below + above) / 2).cast(INT32)
    return index

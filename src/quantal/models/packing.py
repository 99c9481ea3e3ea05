"""Byte views, bit fields narrower than a byte, and transposition."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.models.files import Bytes

TRANSPOSE_TILE_ROWS = 64


def view_as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def unpack_bits(data: Bytes, bits: int, count: int) -> Bytes:
    """The first `count` fields of each row of bytes, least significant bit first.

    >>> unpack_bits(np.uint8([0b11100100]), bits=2, count=3).tolist()
    [0, 1, 2]
    """
    # Eight fields fill `bits` bytes. Each such group is loaded as a word, and expanded to one field per byte.
    group_count, leading_shape = -(-count // 8), data.shape[:-1]
    padded = np.zeros((*leading_shape, group_count * bits + 8), np.uint8)
    size = min(data.shape[-1], group_count * bits)
    padded[..., :size] = data[..., :size]
    words = np.ndarray((*leading_shape, group_count), "<u8", padded, strides=(*padded.strides[:-1], bits))
    for field_count in (4, 2, 1):
        mask = sum((1 << field_count * bits) - 1 << shift for shift in range(0, 64, 16 * field_count))
        words = words & mask | (words >> field_count * bits & mask) << 8 * field_count
    return view_as_bytes(words).reshape(*leading_shape, group_count * 8)[..., :count]


def pack_bits(fields: NDArray[Any], bits: int, word_bytes: int = 1) -> Bytes:
    """The inverse of `unpack_bits`, with each row padded to whole words."""
    digits = np.unpackbits(fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    data = np.packbits(digits.reshape(*fields.shape[:-1], fields.shape[-1] * bits), axis=-1, bitorder="little")
    return np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % word_bytes)])


def count_packed_words(count: int, bits: int) -> int:
    """The number of int32 words that hold `count` packed codes."""
    return -(-count * bits // 32)


def transpose_matrix(matrix: NDArray[Any]) -> NDArray[Any]:
    """`matrix.T` in C order. Copying in tiles avoids a cache miss for each element."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), TRANSPOSE_TILE_ROWS):
        result[:, start : start + TRANSPOSE_TILE_ROWS] = matrix[start : start + TRANSPOSE_TILE_ROWS].T
    return result

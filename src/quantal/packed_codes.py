"""The bytes of formats whose elements share them: 4-bit codes, and GGUF's blocks."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Layout
from quantal.dtypes import INT8, UINT8
from quantal.errors import QuantalError
from quantal.params import BlockFormat, Scheme
from quantal.slicing import View

Packing = tuple[int, int]  # The number of elements and of bytes in a storage block.
NIBBLES = 2, 1


def get_packing(scheme: Scheme | BlockFormat | None) -> Packing | None:
    """The storage block of a format whose elements share bytes, or else None."""
    if isinstance(scheme, BlockFormat):
        return scheme.block_size, scheme.block_bytes
    return NIBBLES if scheme is not None and scheme.dtype.is_packed else None


def compute_packed_size(shape: tuple[int, ...], packing: Packing = NIBBLES) -> int:
    """The size in bytes of a packed tensor."""
    element_count, byte_count = packing
    return -(-math.prod(shape) // element_count) * byte_count


def check_packed_shape(
    layout: Layout, scheme: Scheme | BlockFormat, packing: Packing, shape: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Check that an array holds exactly the bytes of a packed tensor. Returns `shape`."""
    name = scheme.name if isinstance(scheme, BlockFormat) else scheme.dtype.name
    if layout.dtype not in (UINT8, INT8) or shape is None:
        raise QuantalError(
            f"Got an array of {layout.dtype} with shape={shape}, but {name} codes are packed. "
            "Pass their bytes as uint8, and the tensor's shape as shape=."
        )
    check_whole_blocks(scheme, shape)
    if (expected_size := compute_packed_size(shape, packing)) != math.prod(layout.shape):
        raise QuantalError(f"Got {math.prod(layout.shape)} bytes, but {name} of shape {shape} takes {expected_size}.")
    return shape


def check_whole_blocks(scheme: Scheme | BlockFormat | None, shape: tuple[int, ...]) -> None:
    if isinstance(scheme, BlockFormat) and (not shape or shape[-1] % scheme.block_size):
        raise QuantalError(
            f"Got shape={shape}, but rows of {scheme.name} are whole blocks of {scheme.block_size}. "
            "Make the last dimension a multiple of that."
        )


def pack_nibbles(nibbles: NDArray[Any]) -> NDArray[Any]:
    """The low 4 bits of each byte, two to a byte."""
    flat = nibbles.reshape(-1)
    packed: NDArray[Any] = flat[::2] & 0xF
    packed[: flat.size // 2] |= flat[1::2] << 4
    return packed


def repack_view(data: NDArray[Any], view: View, packing: Packing) -> NDArray[Any]:
    """The bytes of a contiguous tensor with the elements that `view` selects from the contiguous bytes in `data`."""
    element_count, byte_count = packing
    if 0 in view.shape:
        return np.empty(0, np.uint8)
    *row_strides, inner_stride = view.strides or (0,)
    row_starts = [view.offset, *(stride for stride, n in zip(row_strides, view.shape, strict=False) if n > 1)]
    if inner_stride == 1 and not any(index % element_count for index in (*row_starts, view.shape[-1])):
        shape = *view.shape[:-1], view.shape[-1] // element_count * byte_count
        offset, *strides = (index // element_count * byte_count for index in (view.offset, *row_strides))
        return np.ndarray(shape, np.uint8, data, offset, (*strides, 1)).flatten()
    if packing != NIBBLES:
        raise QuantalError(
            f"This view splits blocks of {element_count} elements, so it has no bytes of its own. Dequantize it."
        )
    return pack_nibbles(_unpack_nibbles(data, view))


def _unpack_nibbles(data: NDArray[Any], view: View) -> NDArray[np.uint8]:
    """A byte for each element. Along an axis with an odd stride, every other element is in the same half of a byte."""
    nibbles = np.empty(view.shape, np.uint8)
    steps = [1 + (stride % 2 and extent > 1) for extent, stride in zip(view.shape, view.strides, strict=True)]
    byte_strides = [step * stride // 2 for step, stride in zip(steps, view.strides, strict=True)]
    for starts in itertools.product(*map(range, steps)):
        index: Any = *(slice(start, None, step) for start, step in zip(starts, steps, strict=True)), ...
        target = nibbles[index]
        offset, half = divmod(view.offset + int(math.sumprod(starts, view.strides)), 2)
        np.right_shift(np.ndarray(target.shape, np.uint8, data, offset, byte_strides), 4 * half, out=target)
    return nibbles

"""Large results reuse the memory of the last ones that were freed.

The system zeroes new pages as they are first written, which takes longer than dequantizing into them.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Bytes. malloc already reuses smaller blocks, and larger ones would retain too much memory.
POOLED_SIZES = range(24 << 20, (128 << 20) + 1)
_free_buffers: deque[NDArray[np.uint8]] = deque(maxlen=1)


class _PooledBuffer:
    """The base of an array and of all its views. It returns their memory to the pool when it is destroyed."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory, self._release, self.__array_interface__ = memory, _free_buffers.append, memory.__array_interface__

    def __del__(self) -> None:
        self._release(self._memory)


def allocate_pooled(size: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: list[int]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.asarray(_PooledBuffer(_acquire_memory(size))), strides=strides)


def _acquire_memory(size: int) -> NDArray[np.uint8]:
    try:
        if (buffer := _free_buffers.pop()).size == size:
            return buffer
        del buffer  # Freed before the allocation, so that it does not add to the peak.
    except IndexError:
        pass
    return np.empty(size, np.uint8)

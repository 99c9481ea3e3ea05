"""Arrays next to inaccessible pages, so that an out-of-bounds access crashes the process."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mprotect")


class GuardPages:
    """Copies arrays to `gap` bytes from a guard page, which is on the `side` "before" or "after" them."""

    def __init__(self, side, gap=0, region_size=2**16):
        self.side, self.gap, self._region_size = side, gap, region_size
        self._regions, self._used_count = [], 0

    def _allocate_region(self):
        size = self._region_size
        memory = np.frombuffer(mmap.mmap(-1, 3 * size), np.uint8)
        for guard in (memory[:size], memory[2 * size :]):
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(size), 0)
        return memory[size : 2 * size]

    def copy_array(self, array):
        if self._used_count == len(self._regions):
            self._regions.append(self._allocate_region())
        region = self._regions[self._used_count]
        self._used_count += 1
        start = self.gap if self.side == "before" else self._region_size - array.nbytes - self.gap
        copy = region[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def relocate_params(self, params):
        """QParams copies the arrays that it is given, so they are replaced after construction."""
        object.__setattr__(params, "arrays", tuple(map(self.copy_array, params.arrays)))
        return params

    def release_regions(self):
        """Reuse the memory of all earlier copies."""
        self._used_count = 0

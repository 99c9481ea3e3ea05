"""NumPy's arrays, and whatever NumPy can convert: lists, scalars, buffers."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import (
    AddressGetter,
    Array,
    ArrayAdapter,
    Layout,
    MismatchError,
    ReadOnlyError,
    compute_dense_strides,
)
from quantal.arrays.buffer_pool import POOLED_SIZES, allocate_pooled
from quantal.dtypes import DType, resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError

_resolve_dtype = lru_cache(maxsize=64)(resolve_dtype)  # NumPy takes microseconds to name a type.


class NumPyAdapter(ArrayAdapter):
    name, device = "NumPy", "cpu"

    def normalize_array(self, array: Array) -> NDArray[Any]:
        plain = self.to_numpy(array)
        dtype = plain.dtype if (resolved := _resolve_dtype(plain.dtype)).is_packed else to_numpy_dtype(resolved)
        if plain.dtype != dtype or not (plain.flags.aligned or not any(s % plain.itemsize for s in plain.strides)):
            return plain.astype(dtype)
        return plain if plain.dtype is dtype else plain.view(dtype)  # Kernels compare dtype objects by identity.

    def get_layout(self, array: NDArray[Any]) -> Layout:
        return _compute_layout(array.dtype, array.shape, array.strides)

    def create_layout(self, dtype: DType, shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> Layout:
        """Where a stride is irrelevant it is set to the dense one, so that it does not distinguish two layouts."""
        if 0 in shape:
            return Layout(self, dtype, shape, compute_dense_strides(shape))
        item_size = dtype.size
        strides = [stride // item_size for stride in byte_strides]
        if 1 in shape:
            triples = zip(shape, strides, compute_dense_strides(shape), strict=True)
            strides = [dense if extent == 1 else stride for extent, stride, dense in triples]
        return Layout(self, dtype, shape, tuple(strides))

    def create_allocator(self, layout: Layout) -> Callable[[], NDArray[Any]]:
        dtype = to_numpy_dtype(layout.dtype)
        strides = [stride * dtype.itemsize for stride in layout.strides]
        if (size := math.prod(layout.shape) * dtype.itemsize) in POOLED_SIZES:
            return partial(allocate_pooled, size, layout.shape, dtype, strides)
        if layout.strides == compute_dense_strides(layout.shape):
            return partial(np.empty, layout.shape, dtype)
        return lambda: np.ndarray(layout.shape, dtype, strides=strides)

    def create_flat_allocator(self, dtype: DType, shape: tuple[int, ...]) -> Callable[[], NDArray[Any]]:
        return partial(np.empty, shape, to_numpy_dtype(dtype))

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        def get_address(array: NDArray[Any]) -> int:
            if self.normalize_array(array).ctypes.data != array.ctypes.data or self.get_layout(array) != layout:
                raise MismatchError
            if writes and not array.flags.writeable:
                raise ReadOnlyError
            return array.ctypes.data

        return get_address

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if type(array) is np.ndarray:
            return array
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise QuantalError("Got a masked array, whose mask would be lost. Pass array.filled(value) or array.data.")
        if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
            from quantal.arrays.dlpack import import_host_array  # It imports this module.

            return import_host_array(array)
        try:
            return np.asarray(array)
        except (TypeError, ValueError) as error:
            raise QuantalError(f"Got a {type(array).__name__} that is not an array of numbers: {error}") from None

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array


NUMPY = NumPyAdapter()


@lru_cache(maxsize=1024)
def _compute_layout(dtype: np.dtype[Any], shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> Layout:
    return NUMPY.create_layout(_resolve_dtype(dtype), shape, byte_strides)

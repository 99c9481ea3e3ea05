"""CuPy's arrays. Imported only once a caller has passed one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import cupy
from numpy.typing import NDArray

from quantal.arrays.adapter import (
    AddressGetter,
    Array,
    ArrayAdapter,
    Layout,
    MismatchError,
    create_layout,
    create_out_of_memory_error,
)
from quantal.dtypes import resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError

_resolve_dtype = cache(resolve_dtype)


def get_adapter(array: Array) -> ArrayAdapter:
    return _get_cached_adapter(array.data.device_id)


class CuPyAdapter(ArrayAdapter):
    name = "CuPy"

    def __init__(self, index: int) -> None:
        self.index, self.device = index, f"cuda:{index}"

    def get_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.index).ptr

    def normalize_array(self, array: Array) -> Array:
        return array

    def get_layout(self, array: Array) -> Layout:
        return create_layout(self, _resolve_dtype(array.dtype), array.shape, array.strides)

    def create_allocator(self, layout: Layout) -> Callable[[], Array]:
        dtype, size = to_numpy_dtype(layout.dtype), layout.span[1]
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)

        def allocate() -> Array:
            try:
                with cupy.cuda.Device(self.index):
                    return cupy.ndarray(layout.shape, dtype, cupy.cuda.alloc(size), strides)
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise create_out_of_memory_error(self.device, size) from error
            except ValueError as error:
                raise QuantalError(
                    f"The result's dtype is {dtype}, which this CuPy does not support ({error}). "
                    "Choose another type, or pass a uint8 array as out for 8-bit floats."
                ) from error

        return allocate

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        dtype = to_numpy_dtype(layout.dtype)
        expected = dtype, layout.shape, tuple(stride * dtype.itemsize for stride in layout.strides), self.index

        def get_address(array: Array) -> int:
            if (array.dtype, array.shape, array.strides, array.data.device_id) != expected:
                raise MismatchError
            address: int = array.data.ptr
            return address

        return get_address

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with cupy.cuda.Device(self.index):
            values: NDArray[Any] = array.view(f"u{array.itemsize}").get().view(array.dtype)
        return values

    def from_numpy(self, array: NDArray[Any]) -> Array:
        with cupy.cuda.Device(self.index):
            return cupy.asarray(array)

    def assign(self, target: Array, source: Array) -> None:
        with cupy.cuda.Device(self.index):
            target.view(f"u{target.itemsize}")[...] = source.view(f"u{source.itemsize}")


_get_cached_adapter = cache(CuPyAdapter)

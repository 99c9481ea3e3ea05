"""Arrays in GPU memory that a back end has allocated, for callers that have no array library on that device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import AddressGetter, ArrayAdapter, Layout, MismatchError, view_memory
from quantal.arrays.host import NUMPY
from quantal.dtypes import DType, to_numpy_dtype


class DeviceMemory(Protocol):
    """The part of a GPU back end that manages memory."""

    name: str

    def allocate(self, size: int) -> int: ...
    def offset_address(self, address: int, byte_offset: int) -> int: ...
    def upload_to(self, address: int, data: NDArray[np.uint8]) -> None: ...
    def download(self, address: int, data: NDArray[np.uint8]) -> None: ...
    def get_own_stream(self) -> Any: ...


@dataclass(frozen=True, eq=False, slots=True)
class DeviceArray:
    layout: Layout
    address: int  # Of the first element. It keeps the allocation alive.

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


def get_adapter(array: DeviceArray) -> ArrayAdapter:
    return array.layout.adapter


@dataclass(unsafe_hash=True)
class DeviceArrayAdapter(ArrayAdapter):
    """All kernels and copies run in order, on the back end's own stream."""

    memory: DeviceMemory
    name = "Quantal"

    def __post_init__(self) -> None:
        self.device = self.memory.name

    def get_stream(self) -> Any:
        return self.memory.get_own_stream()

    def is_compatible_with(self, other: ArrayAdapter) -> bool:
        return other == self

    def normalize_array(self, array: DeviceArray) -> DeviceArray:
        return array

    def get_layout(self, array: DeviceArray) -> Layout:
        return array.layout

    def create_allocator(self, layout: Layout) -> Callable[[], DeviceArray]:
        memory, (start, stop) = self.memory, layout.span
        return lambda: DeviceArray(layout, memory.offset_address(memory.allocate(max(stop - start, 1)), -start))

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        def get_address(array: DeviceArray) -> int:
            if array.layout != layout:
                raise MismatchError
            return array.address

        return get_address

    def create_view(self, base: DeviceArray, byte_offset: int, like: NDArray[Any]) -> DeviceArray:
        """An array with the layout of `like`, whose first element is `byte_offset` after that of `base`."""
        layout = NUMPY.get_layout(like)._replace(adapter=self)
        return DeviceArray(layout, self.memory.offset_address(base.address, byte_offset))

    def upload_span(self, array: DeviceArray, source: NDArray[Any]) -> None:
        """Copy a host array with the same layout, including any bytes between its elements."""
        self._copy_span(self.memory.upload_to, array, source)

    def download_span(self, array: DeviceArray, target: NDArray[Any]) -> None:
        """The reverse of `upload_span`."""
        self._copy_span(self.memory.download, array, target)

    def _copy_span(
        self, copy: Callable[[int, NDArray[np.uint8]], None], array: DeviceArray, host: NDArray[Any]
    ) -> None:
        start, stop = array.layout.span
        if stop > start:
            copy(self.memory.offset_address(array.address, start), view_memory(host.ctypes.data + start, stop - start))

    def to_numpy(self, array: DeviceArray) -> NDArray[Any]:
        start, stop = array.layout.span
        host = array.layout.view(np.empty(stop - start, np.uint8)).view(to_numpy_dtype(array.dtype))
        self.download_span(array, host)
        return host

    def from_numpy(self, array: NDArray[Any]) -> DeviceArray:
        """The result has the same strides."""
        array = NUMPY.normalize_array(array)
        result = self.create_allocator(NUMPY.get_layout(array)._replace(adapter=self))()
        self.upload_span(result, array)
        return result

"""pyopencl's arrays. Each has its own queue, and the events that must complete before it is read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import (
    AddressGetter,
    Array,
    ArrayAdapter,
    Layout,
    MismatchError,
    ReadOnlyError,
    create_layout,
    create_out_of_memory_error,
)
from quantal.dtypes import resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError

if TYPE_CHECKING:
    cl: Any
else:
    import pyopencl as cl
    import pyopencl.array

_resolve_dtype, _get_first_process_id = cache(resolve_dtype), cache(os.getpid)


class BufferAddress(int):
    """A surrogate address, since OpenCL exposes none. It preserves an array's alignment and overlap with others."""

    buffer: Any
    offset: int
    array: Array | None  # The array whose events order accesses to the buffer.

    def __new__(cls, buffer: Any, offset: int = 0, array: Array | None = None) -> BufferAddress:
        address = super().__new__(cls, _get_buffer_address(buffer) + offset)
        address.buffer, address.offset, address.array = buffer, offset, array
        return address


def _get_buffer_address(buffer: Any) -> int:
    if not isinstance(buffer, cl.MemoryObjectHolder):
        return int(buffer.svm_ptr)
    if buffer.flags & cl.mem_flags.USE_HOST_PTR:
        return int(buffer.get_host_array((1,), np.uint8).ctypes.data)
    parent = buffer.associated_memobject
    return int(buffer.int_ptr << 64 if parent is None else _get_buffer_address(parent) + buffer.offset)


@cache
def list_devices() -> list[Any]:
    """Return the devices of every platform, GPUs first."""
    devices = []
    try:
        platforms = cl.get_platforms()
    except cl.LogicError:  # No driver is installed.
        platforms = []
    for platform in platforms:
        devices += platform.get_devices()
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)


def check_process() -> None:
    """A driver's threads do not exist after a fork, so a call would wait forever."""
    if _get_first_process_id() != os.getpid():
        raise QuantalError(
            'OpenCL was used before this process was forked. Use the "spawn" start method, or compute on the CPU.'
        )


@contextmanager
def guard_driver_call(device: str, size: int | None) -> Iterator[None]:
    """Check the process, and translate a memory error. `size` is the number of bytes that the call allocates."""
    check_process()
    try:
        yield
    except cl.Error as error:
        if not (error.args[0].is_out_of_memory() or error.code == cl.status_code.INVALID_BUFFER_SIZE):
            raise
        raise create_out_of_memory_error(device, size) from error


def view_as_bytes(array: Array, span: tuple[int, int], queue: Any) -> Array:
    """A view of the bytes in an array's span, which waits for the same events."""
    start, stop = span
    memory = {"data": array.base_data, "offset": array.offset + start, "allocator": array.allocator}
    return cl.array.Array(queue, stop - start, np.uint8, events=array.events, **memory)


def get_adapter(array: Array) -> ArrayAdapter:
    if array.queue is None:
        raise QuantalError("The pyopencl array's queue is None. Pass array.with_queue(queue).")
    return _get_cached_adapter(array.queue, array.allocator)


class PyOpenCLAdapter(ArrayAdapter):
    name = "pyopencl"

    def __init__(self, queue: Any, allocator: Any) -> None:
        self.queue, self._allocator = queue, allocator
        root_device = queue.device
        while root_device not in list_devices():
            root_device = root_device.parent_device
        self.device = f"opencl:{list_devices().index(root_device)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyOpenCLAdapter) and (self.queue, self._allocator) == (other.queue, other._allocator)

    def __hash__(self) -> int:
        return hash(self.queue)

    def get_stream(self) -> Any:
        return self.queue

    def is_compatible_with(self, other: ArrayAdapter) -> bool:
        return isinstance(other, PyOpenCLAdapter) and other.queue.context == self.queue.context

    def normalize_array(self, array: Array) -> Array:
        return array

    def get_layout(self, array: Array) -> Layout:
        if not array.dtype.isnative:
            raise QuantalError(
                f"The pyopencl array's dtype {array.dtype} is not in native byte order. Swap its bytes first."
            )
        return create_layout(
            self, _resolve_dtype(array.dtype), tuple(map(int, array.shape)), tuple(map(int, array.strides))
        )

    def create_allocator(self, layout: Layout) -> Callable[[], Array]:
        dtype, size = to_numpy_dtype(layout.dtype), layout.span[1]
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)

        def allocate() -> Array:
            with guard_driver_call(self.device, size):
                return cl.array.Array(self.queue, layout.shape, dtype, strides=strides, allocator=self._allocator)

        return allocate

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        dtype = to_numpy_dtype(layout.dtype)
        strides = tuple(stride * dtype.itemsize for stride in layout.strides)
        expected = dtype, layout.shape, strides, self.queue, self._allocator

        def get_address(array: Array) -> int:
            if (array.dtype, array.shape, array.strides, array.queue, array.allocator) != expected:
                raise MismatchError
            buffer = array.base_data
            if writes and isinstance(buffer, cl.MemoryObjectHolder) and buffer.flags & cl.mem_flags.READ_ONLY:
                raise ReadOnlyError
            return BufferAddress(buffer, array.offset, array)

        return get_address

    def to_numpy(self, array: Array) -> NDArray[Any]:
        layout = self.get_layout(array)
        values: NDArray[Any] = layout.view(view_as_bytes(array, layout.span, self.queue).get()).view(array.dtype)
        return values

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return cl.array.to_device(self.queue, array, self._allocator)

    def select(self, array: Array, entries: tuple[int | slice | None, ...]) -> Array:
        """pyopencl treats a slice whose stop precedes its start as non-empty, so empty slices are normalized."""
        extents = iter(array.shape)
        axes = [(entry, range(0 if entry is None else next(extents))) for entry in entries]
        return array[(*(slice(0) if isinstance(e, slice) and not indices[e] else e for e, indices in axes), ...)]


_get_cached_adapter = lru_cache(maxsize=16)(PyOpenCLAdapter)

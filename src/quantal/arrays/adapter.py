"""What Quantal needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import DType
from quantal.errors import OutOfMemoryError, QuantalError

Array = Any  # An array of any library, on any device.
AddressGetter = Callable[[Array], int]  # Gives the address of an array's first element.


MIN_ADDRESS = 4096  # An array with a lower one has no memory.


class MismatchError(Exception):
    """An array does not match its expected layout."""


class ReadOnlyError(Exception):
    """An array cannot be written to."""


class Layout(NamedTuple):
    """An array without its data."""

    adapter: ArrayAdapter
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.

    @property
    def is_contiguous(self) -> bool:
        triples = zip(self.shape, self.strides, compute_dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(extent == 1 or stride == dense for extent, stride, dense in triples)

    @property
    def span(self) -> tuple[int, int]:
        """The start and stop byte offsets of the array's memory, relative to its first element."""
        if 0 in self.shape:
            return 0, 0
        low = high = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low * self.dtype.size, (high + 1) * self.dtype.size

    def view(self, span: Any) -> NDArray[Any]:
        """The elements as unsigned integers, in a host buffer that holds the bytes of `span`."""
        size = self.dtype.size
        return np.ndarray(self.shape, f"u{size}", span, -self.span[0], [stride * size for stride in self.strides])


class NativeExport(NamedTuple):
    """A library's implementation of DLPack's C exchange API, for one element type."""

    array_type: type
    function_address: int  # Of `dltensor_from_py_object_no_sync`.
    dtype_word: int  # The bytes of the DLDataType.
    rejects: Callable[[Array], bool] | None  # Called on each array first, for the state that DLPack does not describe.


class ArrayAdapter(ABC):
    """One array library on one device. There is one instance for each pair."""

    name: str
    device: str  # As `device=` names it: "cpu", "cuda:0", "opencl:1".
    has_streams = True  # Whether it orders its own later work after a kernel enqueued on `get_stream()`.

    def get_stream(self) -> Any:
        """The current CUDA stream handle or OpenCL queue."""
        return 0

    def is_compatible_with(self, other: ArrayAdapter) -> bool:
        """Whether a kernel on this library's stream may read the other's arrays, on the same GPU."""
        return other is self

    @abstractmethod
    def normalize_array(self, array: Array) -> Array:
        """The same values in a form that kernels can read: `array` itself wherever possible."""

    @abstractmethod
    def get_layout(self, array: Array) -> Layout:
        """The layout of a normalized array."""

    @abstractmethod
    def create_allocator(self, layout: Layout) -> Callable[[], Array]:
        """A function that returns a new array with this layout, which must be dense."""

    def create_flat_allocator(self, dtype: DType, shape: tuple[int, ...]) -> Callable[[], Array]:
        """`create_allocator` for a small array in C order."""
        return self.create_allocator(Layout(self, dtype, shape, compute_dense_strides(shape)))

    @abstractmethod
    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        """A function that validates an array and returns its address. It raises MismatchError or ReadOnlyError."""

    def create_unchecked_address_getter(self, layout: Layout) -> AddressGetter:
        """Like `create_address_getter`, for an array that `create_allocator` has just made."""
        return self.create_address_getter(layout, writes=True)

    def get_native_export(self, dtype: DType, writes: bool, is_new: bool) -> NativeExport | None:
        """How native code can validate a host array, which is faster than an address getter. None if it cannot."""
        return None

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """The array's values on the host."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Array:
        """The array's values in this library."""

    def select(self, array: Array, entries: tuple[int | slice | None, ...]) -> Array:
        """array[entries], with NumPy's semantics, with one entry for each axis and None for a new one."""
        return array[(*entries, ...)]

    def transpose(self, array: Array, permutation: tuple[int, ...]) -> Array:
        """A view with permuted axes."""
        return array.transpose(permutation)

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        """The same elements in C order with another shape."""
        return array.reshape(shape)

    def assign(self, target: Array, source: Array) -> None:
        """Copy an array into another of the same shape and type."""
        target[...] = source


def compute_dense_strides(shape: tuple[int, ...], order: list[int] | None = None) -> tuple[int, ...]:
    """The strides of a dense array whose axes, outermost first, are in `order`. The default is C order."""
    if len(shape) == 1:
        return (1,)
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis] or 1
    return tuple(strides)


def view_memory(address: int, byte_count: int, is_read_only: bool = False, owner: object = None) -> NDArray[np.uint8]:
    """Host memory as an array, which keeps `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (byte_count,), "data": (address, is_read_only)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def create_layout(adapter: ArrayAdapter, dtype: DType, shape: tuple[int, ...], byte_strides: tuple[int, ...]) -> Layout:
    """For libraries that count strides in bytes, and whose arrays cannot be copied to align them."""
    if 0 in shape:
        return Layout(adapter, dtype, shape, compute_dense_strides(shape))
    if any(stride % dtype.size for stride in byte_strides):
        raise QuantalError(
            f"Got a {adapter.name} array of {dtype} with strides of {byte_strides} bytes. "
            "They must be multiples of the element size. Pass a copy of it."
        )
    return Layout(adapter, dtype, shape, tuple([stride // dtype.size for stride in byte_strides]))


def create_out_of_memory_error(device: str, size: int | None) -> OutOfMemoryError:
    amount = "more memory" if size is None else f"another {size:,} bytes of memory"
    return OutOfMemoryError(
        f"The call needs {amount}, but {device} is out of memory. "
        "Release other arrays, pass out=, or process one slice at a time."
    )

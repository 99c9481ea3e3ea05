"""Any other library that exports arrays through DLPack and makes them through the array API standard, such as JAX."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import (
    AddressGetter,
    Array,
    ArrayAdapter,
    Layout,
    MismatchError,
    NativeExport,
    ReadOnlyError,
    compute_dense_strides,
    view_memory,
)
from quantal.arrays.host import NUMPY
from quantal.dtypes import DType, resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError

CPU_DEVICE = 1
_HOST_DEVICES, _CUDA_DEVICES = (CPU_DEVICE, 3), (2, 13)  # Plain and pinned memory; device and managed memory.
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_NAMES |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DEFAULT_STREAM, _READ_ONLY = 1, 1


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_ = [("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", DLTensor)]


class _ExchangeApi(ctypes.Structure):
    _fields_ = [("version", c_uint32 * 2), ("other_fields", c_void_p * 4), ("export_tensor", c_void_p)]


_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export(NamedTuple):
    layout: Layout
    address: int
    is_read_only: bool
    capsule: object  # Keeps the memory alive.


def get_adapter(array: Array) -> ArrayAdapter:
    try:
        kind, index = array.__dlpack_device__()
    except (BufferError, TypeError, AttributeError) as error:
        raise _create_export_error(array, error) from error
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else None
    if kind in _HOST_DEVICES and namespace is None:
        return NUMPY
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise QuantalError(
            f"Got a {type(array).__name__} on a device of DLPack's kind {int(kind)}, where Quantal cannot run. "
            "Move it to the CPU or to CUDA."
        )
    device = "cpu" if kind in _HOST_DEVICES else f"cuda:{index}"
    return _get_cached_adapter(namespace, device, array.device if namespace else None)


def _create_export_error(array: Array, error: Exception) -> QuantalError:
    return QuantalError(f"Got a {type(array).__name__} that DLPack cannot export ({error}). Pass a concrete array.")


class DLPackAdapter(ArrayAdapter):
    has_streams = False  # The protocol orders a kernel after the producer's work, but not the reverse.

    def __init__(self, namespace: Any, device: str, library_device: object) -> None:
        self.name = namespace.__name__.partition(".")[0] if namespace else "DLPack"
        self.namespace, self.device, self._library_device = namespace, device, library_device

    def export_array(self, array: Array) -> _Export:
        stream = None if self.device == "cpu" else _DEFAULT_STREAM
        try:
            try:
                capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
            except TypeError:  # The protocol specifies this test for a producer older than version 1.
                capsule = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError) as error:
            raise _create_export_error(array, error) from error
        name = _get_capsule_name(capsule)
        if name == b"dltensor":
            tensor, flags = DLTensor.from_address(_get_capsule_pointer(capsule, name)), 0
        else:
            versioned = _VersionedTensor.from_address(_get_capsule_pointer(capsule, name))
            tensor, flags = versioned.tensor, versioned.flags
        dtype = resolve_dtype(
            _TYPE_NAMES.get(tensor.type_code, f"DLPack's type {tensor.type_code}").format(tensor.bits)
        )
        shape = tuple(tensor.shape[: tensor.rank])
        strides = tensor.strides[: tensor.rank] if tensor.strides and 0 not in shape else compute_dense_strides(shape)
        layout = Layout(self, dtype, shape, tuple(strides))
        return _Export(layout, (tensor.data or 0) + tensor.byte_offset, bool(flags & _READ_ONLY), capsule)

    def normalize_array(self, array: Array) -> Array:
        return array

    def get_layout(self, array: Array) -> Layout:
        return self.export_array(array).layout

    def _get_library_dtype(self, dtype: DType) -> Any:
        if not hasattr(self.namespace, dtype.name):
            raise QuantalError(f"Cannot allocate a {self.name} array: its namespace has no dtype {dtype}. Pass out=.")
        return getattr(self.namespace, dtype.name)

    def create_allocator(self, layout: Layout) -> Callable[[], Array]:
        order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
        is_permuted = not layout.is_contiguous
        shape = tuple(layout.shape[axis] for axis in order) if is_permuted else layout.shape

        def allocate() -> Array:
            dtype = self._get_library_dtype(layout.dtype)
            array = self.namespace.empty(shape, dtype=dtype, device=self._library_device)
            if is_permuted:
                array = self.namespace.permute_dims(array, tuple(map(order.index, range(len(order)))))
            if not _is_equivalent(actual := self.get_layout(array), layout):
                raise QuantalError(
                    f"Got a result of {layout.dtype} with strides {layout.strides}, but {self.name} makes "
                    f"{actual.dtype} with {actual.strides}. Choose another `to`, or pass out=."
                )
            return array

        return allocate

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        def get_address(array: Array) -> int:
            export = self.export_array(array)
            if not _is_equivalent(export.layout, layout):
                raise MismatchError
            if writes and export.is_read_only:
                raise ReadOnlyError
            return export.address

        return get_address

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if hasattr(array, "__array__"):
            return np.asarray(array)
        return np.from_dlpack(array, device="cpu")

    def transpose(self, array: Array, permutation: tuple[int, ...]) -> Array:
        return self.namespace.permute_dims(array, permutation)

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        return self.namespace.reshape(array, shape)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return self.namespace.asarray(
            array, dtype=self._get_library_dtype(resolve_dtype(array.dtype)), device=self._library_device
        )


def find_native_export(array_type: type, dtype: DType) -> NativeExport | None:
    """None unless `array_type` has version 1 of the C exchange API, and DLPack has `dtype`."""
    capsule, bits = getattr(array_type, "__dlpack_c_exchange_api__", None), 8 * dtype.size
    type_code = next((code for code, name in _TYPE_NAMES.items() if name.format(bits) == dtype.name), None)
    if capsule is None or type_code is None:
        return None
    api = _ExchangeApi.from_address(_get_capsule_pointer(capsule, b"dlpack_exchange_api"))
    if api.version[0] != 1 or not api.export_tensor:
        return None
    return NativeExport(array_type, api.export_tensor, type_code | bits << 8 | 1 << 16, None)


def import_host_array(array: Array) -> NDArray[Any]:
    """A NumPy view of a CPU array that only exports DLPack. Unlike `np.from_dlpack`, it takes bfloat16 and fp8."""
    if array.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise QuantalError(f"Got a {type(array).__name__} on a GPU in place of a host array. Move it to the CPU.")
    layout, address, is_read_only, capsule = _get_cached_adapter(None, "cpu", None).export_array(array)
    dtype, (low, high) = to_numpy_dtype(layout.dtype), layout.span
    if low == high:
        return np.empty(layout.shape, dtype)
    return layout.view(view_memory(address + low, high - low, is_read_only, capsule)).view(dtype)


def _is_equivalent(a: Layout, b: Layout) -> bool:
    """Libraries differ on the stride of an axis of one element."""
    strides = zip(a.shape, a.strides, b.strides, strict=False)
    return a[:3] == b[:3] and (
        0 in a.shape or all(extent == 1 or a_stride == b_stride for extent, a_stride, b_stride in strides)
    )


_get_cached_adapter = cache(DLPackAdapter)

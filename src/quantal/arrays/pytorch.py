"""PyTorch's tensors, on the CPU and on CUDA devices. Imported only once a caller has passed one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import (
    MIN_ADDRESS,
    AddressGetter,
    Array,
    ArrayAdapter,
    Layout,
    MismatchError,
    NativeExport,
    compute_dense_strides,
    create_out_of_memory_error,
)
from quantal.arrays.dlpack import find_native_export
from quantal.dtypes import DType, resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError

if TYPE_CHECKING:
    torch: Any
else:
    import torch

SHAPE_TYPE = torch.Size
_resolve_dtype, _find_native_export = cache(resolve_dtype), cache(find_native_export)


@lru_cache(maxsize=64)
def _find_private(path: str, public_function: Callable[..., Any]) -> Callable[..., Any]:
    """The function at `path` in `torch._C`, or its slower public equivalent in a release that lacks it."""
    try:
        function: Callable[..., Any] = operator.attrgetter(path)(torch._C)
    except AttributeError:
        return public_function
    return function


def _reject_tensor(tensor: Array) -> bool:
    return False


def _create_no_guards(*args: Any, **kwargs: Any) -> None:
    return None


def _create_tensor_matcher(example: Array) -> Callable[[Array], bool]:
    """One native call that compares a tensor's type, device, shape and strides with those of `example`."""
    guards = _find_private("_dynamo.guards.TensorGuards", _create_no_guards)
    return getattr(guards(example, dynamic_dims_sizes=None, dynamic_dims_strides=None), "check", _reject_tensor)


def _create_write_recorder() -> Callable[[Array], None]:
    """A function that marks a tensor as modified, so that autograd rejects a backward pass through its old values."""
    increment_version = _find_private("_increment_version", torch.autograd.graph.increment_version)

    def record_write(tensor: Array) -> None:
        if tensor.requires_grad:
            raise QuantalError("out requires a gradient, but this call records none. Pass out.detach().")
        increment_version((tensor,))

    return record_write


def _create_output_check() -> Callable[[Array], bool]:
    record_write = _create_write_recorder()
    return lambda tensor: record_write(tensor) or tensor.is_neg()


def get_adapter(tensor: Array) -> ArrayAdapter:
    return _get_cached_adapter(tensor.device)


@cache
def _get_cached_adapter(device: Any) -> ArrayAdapter:
    if device.type not in ("cpu", "cuda"):
        raise QuantalError(
            f"Got a PyTorch tensor on {device}, where Quantal cannot run. Move it to the CPU or to CUDA."
        )
    return PyTorchAdapter(device)


class PyTorchAdapter(ArrayAdapter):
    """Uses the private functions that torch.compile's code calls. The public ones take microseconds longer."""

    name = "PyTorch"

    def __init__(self, device: Any) -> None:
        self._device, self.device = device, "cpu" if device.type == "cpu" else str(device)
        self._allocator_path = f"_dynamo.guards._empty_strided_{device.type}"
        if device.type == "cuda":
            get_stream = _find_private(
                "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
            )
            self.get_stream = partial(get_stream, device.index)  # type: ignore[method-assign]

    def normalize_array(self, array: Array) -> Array:
        if array.is_quantized:
            raise QuantalError(
                f"Got a tensor of {array.dtype}, whose codes are not directly accessible. "
                "Pass qt.QTensor(tensor.int_repr(), params), with its scales and zero points in a qt.QParams."
            )
        is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if array.layout is not torch.strided or array.is_nested or is_wrapper:
            raise QuantalError(
                f"Got a sparse, nested or wrapped {type(array).__name__}, which has no strided storage. "
                "Pass a plain, dense tensor."
            )
        return array.resolve_neg() if array.is_neg() else array

    def get_layout(self, array: Array) -> Layout:
        shape = tuple(array.shape)
        return Layout(
            self, _resolve_dtype(array.dtype), shape, compute_dense_strides(shape) if 0 in shape else array.stride()
        )

    def _allocate_public(self, shape: Any, strides: Any, dtype: Any) -> Array:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def create_allocator(self, layout: Layout) -> Callable[[], Array]:
        shape, strides, dtype = layout.shape, layout.strides, getattr(torch, layout.dtype.name)
        allocate_public = self._allocate_public
        allocate_on_current_device = _find_private(self._allocator_path, allocate_public)
        if self.device == "cpu":
            return partial(allocate_on_current_device, shape, strides, dtype)
        get_current_device = _find_private("_cuda_getDevice", torch.cuda.current_device)
        has_several_devices = torch.cuda.device_count() > 1

        def allocate() -> Array:
            try:
                if has_several_devices and get_current_device() != self._device.index:
                    return allocate_public(shape, strides, dtype)
                return allocate_on_current_device(shape, strides, dtype)
            except torch.OutOfMemoryError as error:
                raise create_out_of_memory_error(self.device, math.prod(shape) * layout.dtype.size) from error

        return allocate

    def create_address_getter(self, layout: Layout, writes: bool) -> AddressGetter:
        dtype, shape, strides = getattr(torch, layout.dtype.name), layout.shape, layout.strides
        device, is_contiguous, is_cpu = self._device, layout.is_contiguous, self.device == "cpu"
        record_write = _create_write_recorder() if writes else None
        matches_example: Callable[[Array], bool] = _reject_tensor

        def check_layout(tensor: Array) -> None:
            nonlocal matches_example
            try:
                has_strides = tensor.is_contiguous() if is_contiguous else tensor.stride() == strides
            except RuntimeError:  # A sparse tensor has no strides.
                has_strides = False
            if not has_strides or tensor.dtype is not dtype or tensor.shape != shape or tensor.is_neg():
                raise MismatchError
            if not (tensor.is_cpu if is_cpu else tensor.device == device):
                raise MismatchError
            if matches_example is _reject_tensor:
                matches_example = _create_tensor_matcher(tensor)

        def get_address(tensor: Array) -> int:
            if not matches_example(tensor):
                check_layout(tensor)
            if record_write:
                record_write(tensor)
            try:
                address: int = tensor.data_ptr()
            except RuntimeError:  # As under torch.vmap.
                address = 0
            if address < MIN_ADDRESS:
                raise QuantalError(f"Got a {type(tensor).__name__} that has no memory. Pass a plain, dense tensor.")
            return address

        return get_address

    def get_native_export(self, dtype: DType, writes: bool, is_new: bool) -> NativeExport | None:
        export = _find_native_export(torch.Tensor, dtype)
        if export is None or is_new:
            return export
        return export._replace(rejects=_create_output_check() if writes else torch.Tensor.is_neg)

    def create_unchecked_address_getter(self, layout: Layout) -> AddressGetter:
        data_ptr: AddressGetter = torch.Tensor.data_ptr
        return data_ptr

    def to_numpy(self, array: Array) -> NDArray[Any]:
        tensor = self.normalize_array(array)
        dtype = to_numpy_dtype(_resolve_dtype(tensor.dtype))
        if dtype.isbuiltin != 1:  # One of ml_dtypes, which PyTorch does not convert to.
            tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
        bits: NDArray[Any] = tensor.numpy(force=True)
        return bits.view(dtype)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        bits = torch.from_numpy(np.array(array.view(f"i{array.itemsize}")))
        return bits.view(getattr(torch, array.dtype.name)).to(self._device)

    def transpose(self, array: Array, permutation: tuple[int, ...]) -> Array:
        return array.permute(permutation)

    def select(self, array: Array, entries: tuple[int | slice | None, ...]) -> Array:
        """PyTorch has no negative strides, so a slice with a negative step is a copy."""
        extents, forward_entries, backward_axes = iter(array.shape), list(entries), []
        for position, entry in enumerate(entries):
            indices = range(0 if entry is None else next(extents))
            if isinstance(entry, slice) and indices[entry].step < 0:
                indices = indices[entry][::-1]
                forward_entries[position] = slice(indices.start, indices.stop, indices.step) if indices else slice(0)
                backward_axes.append(sum(other is None or isinstance(other, slice) for other in entries[:position]))
        view = array[(*forward_entries, ...)]
        if not backward_axes:
            return view
        return view.view(getattr(torch, f"int{8 * view.itemsize}")).flip(backward_axes).view(view.dtype)

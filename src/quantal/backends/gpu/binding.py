"""Binds kernels to operand layouts: converts each array to a kernel argument, and launches on the right stream."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Array, Layout
from quantal.arrays.adapter import MismatchError, ReadOnlyError, view_memory
from quantal.backends.base import BoundKernel, Status, get_error_status
from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES
from quantal.backends.gpu.builder import Kernel, KernelSignature
from quantal.dtypes import UINT8, to_numpy_dtype
from quantal.errors import QuantalError

if TYPE_CHECKING:
    from quantal.backends.gpu.device import GpuBackend

type Argument = Any  # A device address, which is an int, or a value as a zero-dimensional ndarray.
type ArgumentConverter = Callable[[Array], Argument]
type Launcher = Callable[[list[Argument], Any], int]  # Takes the operands and a stream; returns a Status.
type KernelFactory = Callable[[KernelSignature], Sequence[Kernel]]


class _Variant(NamedTuple):
    """The compiled kernels for one signature."""

    launch: Launcher
    alignment_masks: list[tuple[int, int]]  # An operand's slot, and the bits that must be clear in its address.


class _OverlapCheck(NamedTuple):
    """An input overlaps an output if `min_distance < input address - output address < max_distance`."""

    input_slot: int
    output_slot: int
    min_distance: int
    max_distance: int
    allows_same_address: bool


class KernelBinding:
    """A sequence of kernels that all take the same operands: the inputs, the outputs, and then the temporaries.

    If the outputs are host arrays, each call uploads the inputs and downloads the outputs. Otherwise the kernels run
    on the arrays in place, on their library's current stream. A zero-dimensional host input is passed by value.

    Args:
        build_kernels: Called with an aligned signature, and again with an unaligned one if an address requires it.
        layouts: Those of the inputs and then the outputs.
        constant_slots: NumPy inputs that never change, such as scales and packed weights. Each array is uploaded once.
            If the outputs are on the device, this holds for every NumPy input.
        temporary_sizes: The bytes of each uninitialized device buffer that a call allocates.
        outputs_are_new: Whether the outputs come directly from their allocator, and so need no validation.
        in_place_slots: Inputs that may be the last output itself. Any other overlap is never seen by a kernel.
    """

    def __init__(
        self,
        backend: GpuBackend,
        build_kernels: KernelFactory,
        layouts: Sequence[Layout],
        *,
        output_count: int = 1,
        constant_slots: Collection[int] = (),
        temporary_sizes: Sequence[int] = (),
        outputs_are_new: bool = False,
        in_place_slots: Collection[int] = (),
    ) -> None:
        self._backend, self._build_kernels, self._layouts = backend, build_kernels, layouts
        self._temporary_sizes, self._outputs_are_new = temporary_sizes, outputs_are_new
        self._input_count, self._in_place_slots = len(layouts) - output_count, in_place_slots
        self._outputs = list(enumerate(layouts))[self._input_count :]
        inputs, is_staged = layouts[: self._input_count], layouts[-1].adapter.device == "cpu"
        self._value_types = [*map(_get_value_type, inputs), *[None] * (output_count + len(temporary_sizes))]
        self._converters = [
            (slot, converter)
            for slot, layout in enumerate(inputs)
            if (converter := self._create_converter(slot, layout, not is_staged or slot in constant_slots))
        ]
        self._aligned_variant = self._compile_variant(is_aligned=True)
        self.run = self._bind_host_arrays() if is_staged else self._bind_device_arrays()

    def _compile_variant(self, is_aligned: bool) -> _Variant:
        alignments = [MAX_ACCESS_BYTES if is_aligned else layout.dtype.size for layout in self._layouts]
        alignments += [MAX_ACCESS_BYTES] * len(self._temporary_sizes)
        value_sizes = tuple(0 if dtype is None else dtype.itemsize for dtype in self._value_types)
        kernels = self._build_kernels(
            KernelSignature(self._backend.dialect, tuple(alignments), value_sizes, is_aligned)
        )
        launchers = [self._backend.bind_kernel(kernel, self._value_types, self._input_count) for kernel in kernels]
        required = map(max, zip(*(kernel.required_alignments for kernel in kernels), strict=True))
        masks = [(slot, alignment - 1) for slot, alignment in enumerate(required) if alignment > 1]

        def launch_all(arguments: list[Argument], stream: Any) -> int:
            for launch in launchers:
                if status := launch(arguments, stream):
                    return status
            return Status.DONE

        return _Variant(launchers[0] if len(launchers) == 1 else launch_all, masks)

    @cached_property
    def _unaligned_variant(self) -> _Variant:
        return self._compile_variant(is_aligned=False)

    def _select_launcher(self, arguments: list[Argument]) -> Launcher:
        for slot, mask in self._aligned_variant.alignment_masks:
            if arguments[slot] & mask:
                break
        else:
            return self._aligned_variant.launch
        for slot, mask in self._unaligned_variant.alignment_masks:
            if arguments[slot] & mask:
                raise QuantalError(
                    f"The address of an array of {self._layouts[slot].dtype} is not a multiple of its element size. "
                    "Pass a copy of it."
                )
        return self._unaligned_variant.launch

    def _create_converter(self, slot: int, layout: Layout, is_constant: bool) -> ArgumentConverter | None:
        """Return None for an input that needs no conversion."""
        backend, value_type = self._backend, self._value_types[slot]
        if layout.adapter is NUMPY and (value_type is not None or (is_constant and layout.is_contiguous)):
            return backend.upload_constant if value_type is None else None
        get_address, start = layout.adapter.create_address_getter(layout, writes=False), layout.span[0]
        if layout.adapter.device != "cpu":
            return get_address
        if value_type is not None:
            return lambda array: _view_host_bytes(get_address(array), layout).view(value_type).reshape(())
        return lambda array: backend.offset_address(
            backend.upload(_view_host_bytes(get_address(array), layout)), -start
        )

    def _list_overlap_checks(self) -> list[_OverlapCheck]:
        return [
            _OverlapCheck(
                slot,
                output_slot,
                output.span[0] - layout.span[1],
                output.span[1] - layout.span[0],
                slot in self._in_place_slots and output_slot == len(self._layouts) - 1,
            )
            for slot, layout in enumerate(self._layouts[: self._input_count])
            if layout.adapter.device != "cpu" and not self._outputs_are_new
            for output_slot, output in self._outputs
        ]

    def _bind_device_arrays(self) -> BoundKernel:
        backend, layouts, adapter = self._backend, self._layouts, self._layouts[-1].adapter
        converters, overlap_checks = list(self._converters), self._list_overlap_checks()
        for slot, output in self._outputs:
            if self._outputs_are_new:
                converters.append((slot, output.adapter.create_unchecked_address_getter(output)))
            else:
                converters.append((slot, output.adapter.create_address_getter(output, writes=True)))
        # The library's allocator orders reuse on the stream, and is valid during CUDA graph capture.
        temporaries = [Layout(adapter, UINT8, (max(size, 1),), (1,)) for size in self._temporary_sizes]
        allocators = [adapter.create_allocator(layout) for layout in temporaries]
        converters += enumerate(map(adapter.create_unchecked_address_getter, temporaries), len(layouts))
        get_stream, synchronizes, select_launcher = adapter.get_stream, not adapter.has_streams, self._select_launcher

        def run(*arrays: Array) -> int:
            if allocators:
                arrays = (*arrays, *[allocate() for allocate in allocators])
            arguments = list(arrays)
            try:
                for slot, convert in converters:
                    arguments[slot] = convert(arrays[slot])
            except (MismatchError, ReadOnlyError) as error:
                return get_error_status(error)
            stream = get_stream()
            for slot, output_slot, min_distance, max_distance, allows_same_address in overlap_checks:
                distance = arguments[slot] - arguments[output_slot]
                if min_distance < distance < max_distance and (distance or not allows_same_address):
                    arguments[slot] = backend.copy_input(arguments[slot], layouts[slot].span, stream)
                    if arguments[slot] is None:
                        return Status.OVERLAP
            status = select_launcher(arguments)(arguments, stream)
            if synchronizes:
                backend.synchronize_stream(stream)
            return status

        return run

    def _bind_host_arrays(self) -> BoundKernel:
        backend = self._backend
        outputs = [
            (slot, layout, layout.adapter.create_address_getter(layout, writes=True)) for slot, layout in self._outputs
        ]

        def upload_and_run(arrays: Sequence[Array]) -> int:
            arguments = list(arrays)
            targets = [_view_host_bytes(get_address(arrays[slot]), layout) for slot, layout, get_address in outputs]
            for slot, convert in self._converters:
                arguments[slot] = convert(arrays[slot])
            # A kernel may write only part of an existing output, such as one input of a concatenation.
            buffers = [
                backend.allocate(target.size) if self._outputs_are_new else backend.upload(target) for target in targets
            ]
            for (slot, layout, _), buffer in zip(outputs, buffers, strict=True):
                arguments[slot] = backend.offset_address(buffer, -layout.span[0])
            arguments += [backend.allocate(max(size, 1)) for size in self._temporary_sizes]
            if status := self._select_launcher(arguments)(arguments, backend.get_own_stream()):
                return status
            for (_, layout, _), buffer, target in zip(outputs, buffers, targets, strict=True):
                if self._outputs_are_new or layout.is_contiguous:
                    backend.download(buffer, target)
                else:  # Another thread may be writing between the elements of a view.
                    backend.download(buffer, downloaded := np.empty_like(target))
                    layout.view(target)[...] = layout.view(downloaded)
            return Status.DONE

        def run(*arrays: Array) -> int:
            try:
                return upload_and_run(arrays)
            except (MismatchError, ReadOnlyError) as error:
                return get_error_status(error)
            finally:
                backend.release_unused_resources()

        return run


def _get_value_type(layout: Layout) -> np.dtype[Any] | None:
    """Return the type in which an input is passed by value, or None if it is passed as a pointer."""
    if layout.adapter.device != "cpu" or layout.shape:
        return None
    return to_numpy_dtype(layout.dtype) if layout.adapter is NUMPY else np.dtype(f"u{layout.dtype.size}")


def _view_host_bytes(address: int, layout: Layout) -> NDArray[np.uint8]:
    start, stop = layout.span
    return view_memory(address + start, stop - start)

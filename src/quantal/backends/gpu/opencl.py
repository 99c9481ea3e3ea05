"""OpenCL 1.2, through pyopencl."""

from __future__ import annotations

import struct
import threading
import warnings
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.opencl import BufferAddress, check_process, cl, guard_driver_call, list_devices, view_as_bytes
from quantal.backends.base import Status
from quantal.backends.gpu.binding import Argument, Launcher
from quantal.backends.gpu.builder import KERNEL_NAME, Kernel
from quantal.backends.gpu.device import GpuBackend, ValueTypes
from quantal.backends.gpu.dialects import NVIDIA_OPENCL, OPENCL, Dialect
from quantal.errors import QuantalError

_pack_int64 = struct.Struct("q").pack


def select_dialect(device: Any, is_minimal: bool = False) -> Dialect:
    """With `is_minimal`, use only standard OpenCL and divide in software, as on Arm's Mali."""
    float_flags, config = device.single_fp_config, cl.device_fp_config
    required_flags = config.DENORM | config.INF_NAN | config.ROUND_TO_NEAREST
    has_ptx = "cl_nv_device_attribute_query" in device.extensions and device.compute_capability_major_nv >= 8
    return (NVIDIA_OPENCL if has_ptx and not is_minimal else OPENCL)._replace(
        group_size=min(OPENCL.group_size, device.max_work_group_size),
        max_group_size=min(256, device.max_work_group_size),  # Larger groups may exceed a kernel's register limit.
        max_parameter_bytes=device.max_parameter_size,
        has_float64="cl_khr_fp64" in device.extensions,
        has_ieee_floats=float_flags & required_flags == required_flags,
        has_exact_division=bool(float_flags & config.CORRECTLY_ROUNDED_DIVIDE_SQRT) and not is_minimal,
    )


def describe_devices() -> list[str]:
    """Return each device's name, memory size and missing capabilities."""
    lines = []
    for device in list_devices():
        dialect = select_dialect(device)
        properties = {
            f"{device.name.strip()} ({device.platform.name}), {device.global_mem_size / 2**30:.1f} GiB": True,
            "division in software": not dialect.has_exact_division,
            "no float64": not dialect.has_float64,
            "integers only, since its floats are not exact": not dialect.has_ieee_floats,
        }
        lines.append(", ".join(description for description, applies in properties.items() if applies))
    if not lines:
        raise QuantalError(
            "No OpenCL device was found. Install your GPU's OpenCL driver, or pocl-opencl-icd to run it on the CPU."
        )
    return lines


class OpenCLBackend(GpuBackend):
    def __init__(self, name: str, context: Any, device: Any, divides_in_software: bool) -> None:
        super().__init__(name, select_dialect(device, divides_in_software))
        self.context, self.device = context, device
        if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in device.extensions:
            raise QuantalError(f"Device {name} lacks the 64-bit integers that kernels need. Use another device.")

    @cached_property
    def _queue(self) -> Any:
        return cl.CommandQueue(self.context, self.device)

    def get_own_stream(self) -> Any:
        return self._queue

    def compile(self, source: str) -> Any:
        options = ["-cl-std=CL1.2", "-w"] + ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.dialect.has_exact_division
        check_process()
        # Some drivers always produce a build log.
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self.context, source).build(options, [self.device])

    def create_launcher(
        self,
        compiled_kernel: Any,
        kernel: Kernel,
        value_types: ValueTypes,
        input_count: int,
        fixed_arguments: Sequence[int | bytes],
    ) -> Launcher:
        instance, lock = cl.Kernel(compiled_kernel, KERNEL_NAME), threading.Lock()
        global_size, local_size = (max(kernel.group_count, 1) * kernel.group_size,), (kernel.group_size,)
        value_slots = [(slot, dtype) for slot, dtype in enumerate(value_types) if dtype is not None]

        def set_arguments(first_index: int, arguments: Sequence[Argument]) -> None:
            pairs = ((a,) if type(a) is bytes else (a.buffer, _pack_int64(a.offset)) for a in arguments)
            for index, value in enumerate(chain.from_iterable(pairs), first_index):
                instance.set_arg(index, value)

        def launch(operands: list[Argument], queue: Any) -> int:
            arguments = list(operands)
            for slot, dtype in value_slots:
                if arguments[slot].dtype != dtype or arguments[slot].shape:
                    return Status.MISMATCH
                arguments[slot] = arguments[slot].tobytes()
            arrays = [a.array for a in arguments if type(a) is BufferAddress and a.array is not None]
            events = [event for array in arrays for event in array.events]
            # Some drivers allocate a buffer only when it is first used.
            with lock, guard_driver_call(self.name, None):
                set_arguments(0, arguments)
                event = cl.enqueue_nd_range_kernel(queue, instance, global_size, local_size, None, events)
            for output in arguments[input_count:]:
                if output.array is not None:
                    output.array.add_event(event)
            return Status.DONE

        set_arguments(2 * len(value_types) - len(value_slots), fixed_arguments)
        launch.owners = fixed_arguments  # type: ignore[attr-defined]  # A kernel does not keep its buffers alive.
        return launch

    def allocate(self, size: int) -> int:
        with guard_driver_call(self.name, size):
            return BufferAddress(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size))

    def upload(self, data: NDArray[np.uint8]) -> int:
        with guard_driver_call(self.name, data.size):
            return BufferAddress(
                cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
            )

    def upload_to(self, address: Any, data: NDArray[np.uint8]) -> None:
        with guard_driver_call(self.name, data.size):
            cl.enqueue_copy(self._queue, address.buffer, data, dst_offset=address.offset)

    def download(self, address: Any, data: NDArray[np.uint8]) -> None:
        with guard_driver_call(self.name, data.size):
            cl.enqueue_copy(self._queue, data, address.buffer, src_offset=address.offset)

    def offset_address(self, address: Any, byte_offset: int) -> int:
        return BufferAddress(address.buffer, address.offset + byte_offset)

    def synchronize_stream(self, stream: Any) -> None:
        stream.finish()

    def copy_input(self, address: Any, span: tuple[int, int], stream: Any) -> int:
        """pyopencl cannot assign between arrays with different strides, so the input is copied, and not the result."""
        start, stop = span
        with guard_driver_call(self.name, stop - start):
            copy = view_as_bytes(address.array, span, stream).copy()
        return BufferAddress(copy.base_data, -start, copy)


@cache
def _get_own_context(index: int) -> Any:
    return cl.Context([list_devices()[index]])


_get_cached_backend = lru_cache(maxsize=16)(OpenCLBackend)


def get_backend(index: int, queue: Any, divides_in_software: bool) -> GpuBackend:
    """Return the back end for the arrays on `queue`, or for host arrays if it is None."""
    context, device = (queue.context, queue.device) if queue else (_get_own_context(index), list_devices()[index])
    return _get_cached_backend(f"opencl:{index}", context, device, divides_in_software)

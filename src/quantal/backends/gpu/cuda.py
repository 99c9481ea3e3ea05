"""CUDA: NVRTC through cuda-core, and the driver through cuda-bindings.

All work is in a device's primary context, which PyTorch, CuPy and JAX use too.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import create_out_of_memory_error
from quantal.backends.base import Status
from quantal.backends.gpu.binding import Argument, Launcher
from quantal.backends.gpu.builder import KERNEL_NAME, Kernel
from quantal.backends.gpu.cuda_launch import CAPTURED, DRIVER_FUNCTIONS, OTHER_CONTEXT, create_native_launcher
from quantal.backends.gpu.device import GpuBackend, ValueTypes
from quantal.backends.gpu.dialects import CUDA
from quantal.backends.kernel_cache import load_or_compile
from quantal.errors import QuantalError

if TYPE_CHECKING:
    core: Any
    driver: Any
    nvrtc: Any
else:
    from cuda import core
    from cuda.bindings import driver, nvrtc

_OUT_OF_MEMORY = 2
# Freeing waits for the whole device, so it is deferred until this many bytes, or 1024 resources, are queued.
_RELEASE_THRESHOLD = 64 << 20


def _check_status(status: Any, *results: Any) -> Any:
    if status == _OUT_OF_MEMORY:
        raise create_out_of_memory_error("the CUDA device", None)
    if status:
        raise QuantalError(
            f"The CUDA driver returned {driver.CUresult(status).name}. "
            "If an earlier kernel of this process failed, restart it. Otherwise check the driver with nvidia-smi."
        )
    return results[0] if results else None


def _call_driver(name: str, *arguments: Any) -> Any:
    return _check_status(*getattr(driver, name)(*arguments))


def describe_devices() -> list[str]:
    try:
        status = driver.cuInit(0)[0]
    except RuntimeError as error:
        raise QuantalError("NVIDIA's driver is missing. Install it, if this machine has an NVIDIA GPU.") from error
    if status:
        raise QuantalError(f"NVIDIA's driver returned {status.name}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    lines = []
    for index in range(_call_driver("cuDeviceGetCount")):
        device, memory = core.Device(index), _call_driver("cuDeviceTotalMem", _call_driver("cuDeviceGet", index))
        lines.append(f"{device.name} (sm_{device.arch}), {memory / 2**30:.1f} GiB")
    return lines


def _check_nvrtc(architecture: str) -> str:
    """Return NVRTC's version. Raise a QuantalError if it is missing or cannot compile for `architecture`."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise QuantalError(f"NVRTC is missing ({error}). Install quantal[cuda13], or quantal[cuda12].") from error
    supported = nvrtc.nvrtcGetSupportedArchs()[1]
    if int(architecture) in supported:
        return f"{major}.{minor}"
    if int(architecture) > min(supported):
        advice = "Install a newer NVRTC with `pip install --upgrade quantal[cuda13] nvidia-cuda-nvrtc`."
    elif major > 12 and int(architecture) >= 50:
        advice = "Install quantal[cuda12] instead of quantal[cuda13]."
    else:
        advice = 'Install quantal[opencl], and pass device="opencl".'
    raise QuantalError(
        f"The GPU's architecture is sm_{architecture}, but NVRTC {major}.{minor} compiles only for "
        f"{', '.join(f'sm_{number}' for number in supported)}. {advice}"
    )


def compile_cubin(source: str, architecture: str) -> bytes:
    """Compile CUDA C for an architecture such as "90", or load the result from the disk cache."""
    target = "90a" if architecture == "90" else architecture  # Only sm_90a has wgmma.
    options = {"arch": f"sm_{target}", "fma": False, "ftz": False, "prec_div": True, "prec_sqrt": True}

    def run_nvrtc() -> bytes:
        return bytes(core.Program(source, "c++", core.ProgramOptions(**options)).compile("cubin").code)

    return load_or_compile([source, repr(options), f"NVRTC {_check_nvrtc(architecture)}"], run_nvrtc)


class _OwningHandle(int):
    """An address or a handle that keeps its owner alive."""

    owner: object

    def __new__(cls, value: int, owner: object) -> _OwningHandle:
        handle = super().__new__(cls, value)
        handle.owner = owner
        return handle


class _ReleaseQueue(deque[tuple[str, Any]]):
    """The driver function and the handle for each resource that is no longer referenced."""

    size = 0  # In bytes. It is approximate, since threads update it without a lock.


class _DeviceResource:
    """Memory or a module. Kernels may still use it when it is garbage-collected, so its release is queued."""

    def __init__(self, release_queue: _ReleaseQueue, release_function: str, handle: Any, size: int) -> None:
        self._release_queue, self._entry, self._size = (
            release_queue,
            (release_function, handle),
            max(size, _RELEASE_THRESHOLD // 1024),
        )

    def __del__(self) -> None:
        self._release_queue.append(self._entry)
        self._release_queue.size += self._size


class CudaBackend(GpuBackend):
    def __init__(self, index: int) -> None:
        self._architecture = core.Device(index).arch
        super().__init__(f"cuda:{index}", CUDA._replace(compute_capability=int(self._architecture)))
        self._context = _call_driver("cuDevicePrimaryCtxRetain", _call_driver("cuDeviceGet", index))
        self._release_queue = _ReleaseQueue()
        self._captured_resources: set[object] = set()  # CUDA graphs use these; their lifetime is unknown.
        self._driver_functions = [
            int(_call_driver("cuGetProcAddress", name.encode(), 12000, 0)) for name in DRIVER_FUNCTIONS
        ]
        self._release_lock = threading.Lock()
        with self._enter_context():
            self._stream = int(_call_driver("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    @contextmanager
    def _enter_context(self) -> Iterator[None]:
        """Make this device's context current, and exclude driver calls from any graph capture by the caller."""
        _call_driver("cuCtxPushCurrent", self._context)
        mode = _call_driver(
            "cuThreadExchangeStreamCaptureMode", driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            yield
        finally:
            _call_driver("cuThreadExchangeStreamCaptureMode", mode)
            _call_driver("cuCtxPopCurrent")

    def release_unused_resources(self) -> None:
        if self._release_queue.size < _RELEASE_THRESHOLD:
            return
        with self._release_lock, self._enter_context():
            self._release_queue.size, entries = (
                0,
                [self._release_queue.popleft() for _ in range(len(self._release_queue))],
            )
            _call_driver("cuCtxSynchronize")
            for release_function, handle in entries:
                _call_driver(release_function, handle)

    def get_own_stream(self) -> Any:
        return self._stream

    def compile(self, source: str) -> Any:
        code = compile_cubin(source, self._architecture)
        with self._enter_context():
            module = _call_driver("cuModuleLoadData", code)
            function = _call_driver("cuModuleGetFunction", module, KERNEL_NAME.encode())
        return _OwningHandle(int(function), _DeviceResource(self._release_queue, "cuModuleUnload", module, len(code)))

    def create_launcher(
        self,
        compiled_kernel: Any,
        kernel: Kernel,
        value_types: ValueTypes,
        input_count: int,
        fixed_arguments: Sequence[int | bytes],
    ) -> Launcher:
        if kernel.dynamic_shared_bytes:  # The default limit is 48 KiB.
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self._enter_context():
                _call_driver("cuFuncSetAttribute", int(compiled_kernel), attribute, kernel.dynamic_shared_bytes)
        geometry = max(kernel.group_count, 1), kernel.group_size, kernel.dynamic_shared_bytes
        header = [*self._driver_functions, int(self._context), compiled_kernel, *geometry]
        launch_natively = create_native_launcher(header, value_types, fixed_arguments)
        release_queue = self._release_queue

        def launch(arguments: list[Argument], stream: int) -> int:
            status = launch_natively(stream, *arguments)
            if not status and release_queue.size < _RELEASE_THRESHOLD:
                return 0
            if status == OTHER_CONTEXT:
                with self._enter_context():
                    status = launch_natively(stream, *arguments)
            if status == CAPTURED:
                handles = compiled_kernel, *arguments, *fixed_arguments
                self._captured_resources.update(handle.owner for handle in handles if type(handle) is _OwningHandle)
                return Status.DONE
            _check_status(max(-status, 0))
            if not status:
                self.release_unused_resources()
            return status

        return launch

    def allocate(self, size: int) -> int:
        with self._enter_context():
            status, address = driver.cuMemAlloc(size)
        if status == _OUT_OF_MEMORY:
            raise create_out_of_memory_error(self.name, size)
        return _OwningHandle(
            int(_check_status(status, address)), _DeviceResource(self._release_queue, "cuMemFree", address, size)
        )

    def upload(self, data: NDArray[np.uint8]) -> int:
        self.upload_to(address := self.allocate(data.size), data)
        return address

    def upload_to(self, address: int, data: NDArray[np.uint8]) -> None:
        with self._enter_context():
            _call_driver("cuMemcpyHtoDAsync", int(address), data.ctypes.data, data.size, self._stream)
            _call_driver("cuStreamSynchronize", self._stream)

    def download(self, address: int, data: NDArray[np.uint8]) -> None:
        with self._enter_context():
            _call_driver("cuMemcpyDtoHAsync", data.ctypes.data, int(address), data.size, self._stream)
            _call_driver("cuStreamSynchronize", self._stream)

    def offset_address(self, address: int, byte_offset: int) -> int:
        return _OwningHandle(address + byte_offset, address)

    def synchronize_stream(self, stream: int) -> None:
        with self._enter_context():
            _call_driver("cuStreamSynchronize", stream)

    def copy_input(self, address: int, span: tuple[int, int], stream: int) -> None:
        """The array's library allocates a temporary output, which is stream-ordered and valid in a CUDA graph."""


get_backend = cache(CudaBackend)

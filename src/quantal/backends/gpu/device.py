"""The base class of the CUDA and OpenCL back ends: kernel and constant caches, and the driver operations they need."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Layout
from quantal.backends.base import Backend, BoundKernel, list_aliasable_inputs
from quantal.backends.gpu.binding import KernelBinding, Launcher
from quantal.backends.gpu.builder import Kernel
from quantal.backends.gpu.dialects import Dialect
from quantal.backends.gpu.nest_kernels import build_nest_kernel, render_nest_source
from quantal.caches import BoundedCache
from quantal.dtypes import INT32, DType
from quantal.graph.expr import Expr, rewrite_graph, to_integer
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program

type ValueTypes = Sequence[np.dtype[Any] | None]  # For each operand, its type if it is passed by value.


class GpuBackend(Backend):
    merge_threshold = 2**62  # Division is cheap here, and one long loop keeps every access wide.
    min_inner_extent = 0
    speed = 256
    is_gpu = True
    template_package = f"{__package__}.templates"
    min_specialization_size = 2**16

    def __init__(self, name: str, dialect: Dialect) -> None:
        self.name, self.dialect = name, dialect
        self._compiled_kernels: BoundedCache[Any] = BoundedCache(512)
        self.uploaded_constants: dict[int, tuple[object, int]] = {}  # By the host array's id.

    @abstractmethod
    def compile(self, source: str) -> Any: ...

    @abstractmethod
    def create_launcher(
        self,
        compiled_kernel: Any,
        kernel: Kernel,
        value_types: ValueTypes,
        input_count: int,
        fixed_arguments: Sequence[int | bytes],
    ) -> Launcher:
        """`fixed_arguments` follow the operands. Each is an address, or the bytes of a value."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Return the address of new device memory, as an int that owns the allocation."""

    @abstractmethod
    def upload(self, data: NDArray[np.uint8]) -> int:
        """Copy `data` to new device memory that any stream may read. Does not wait for the caller's streams."""

    @abstractmethod
    def upload_to(self, address: int, data: NDArray[np.uint8]) -> None:
        """Copy `data` into device memory, after the kernels on `get_own_stream()`."""

    @abstractmethod
    def download(self, address: int, data: NDArray[np.uint8]) -> None:
        """Copy device memory into `data`, after the kernels on `get_own_stream()`."""

    @abstractmethod
    def get_own_stream(self) -> Any:
        """Return the stream for calls on host arrays."""

    @abstractmethod
    def offset_address(self, address: int, byte_offset: int) -> int:
        """Return `address + byte_offset`, as an int that keeps the allocation alive."""

    @abstractmethod
    def synchronize_stream(self, stream: Any) -> None: ...

    @abstractmethod
    def copy_input(self, address: int, span: tuple[int, int], stream: Any) -> int | None:
        """Copy an input that an output overlaps. Return None if the caller should use a temporary output instead."""

    def release_unused_resources(self) -> None:
        """Free device memory that is no longer referenced, if the driver does not do so itself."""

    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        """A lookup is a load, which takes one cycle for each cache line that the 32 threads of a warp access."""
        return 4 * entry.size if index.bits == 8 else 64

    def emulate_on_cpu(self, value: Expr) -> Expr:
        def saturate_nearest(node: Expr) -> Expr | None:
            return to_integer(node.args[0], "half_even", INT32) if node.op == "nearest" else None

        return rewrite_graph([value], saturate_nearest)[0]

    def get_kernel_source(self, program: Program, nest: LoopNest) -> str:
        return render_nest_source(program, nest, self.dialect)

    def bind_kernel(self, kernel: Kernel, value_types: ValueTypes, input_count: int) -> Launcher:
        """Compile `kernel` unless it is cached, and fix every argument but the operands."""
        if (compiled_kernel := self._compiled_kernels.get(kernel.source)) is None:
            compiled_kernel = self._compiled_kernels.put(kernel.source, self.compile(kernel.source))
        fixed = [self.upload_constant(array) if array.ndim else array.tobytes() for array in kernel.constants]
        fixed += [np.array(value, dtype.name).tobytes() for dtype, value in kernel.integers.values()]
        return self.create_launcher(compiled_kernel, kernel, value_types, input_count, fixed)

    def upload_constant(self, array: NDArray[Any]) -> int:
        """Return the device copy of an array that never changes. It is freed together with `array`."""
        constants, key = self.uploaded_constants, id(array)
        if (entry := constants.get(key)) is None:
            address = self.upload(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            entry = constants.setdefault(key, (weakref.ref(array, lambda _: constants.pop(key, None)), address))
        return entry[1]

    def bind(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel:
        inputs = zip(program.inputs, nest.accesses, strict=False)
        return KernelBinding(
            self,
            lambda signature: [build_nest_kernel(program, nest, signature)],
            layouts,
            output_count=len(program.outputs),
            constant_slots=[
                slot for slot, (storage, access) in enumerate(inputs) if not access.is_tensor and storage.count == 1
            ],
            outputs_are_new=nest.output_is_new,
            in_place_slots=list_aliasable_inputs(program, nest),
        ).run

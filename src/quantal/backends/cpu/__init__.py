"""The CPU back end: explicit vector code through LLVM, on a pool of threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

from quantal.arrays import Layout
from quantal.backends.base import Backend, BoundKernel, list_aliasable_inputs
from quantal.backends.cpu.accessors.transposed import MAX_TILE_ROWS
from quantal.backends.cpu.kernel import KernelConfig, configure_kernel, generate_kernel_ir, is_long_program
from quantal.backends.cpu.launch_descriptor import (
    MAY_FLUSH,
    Parameter,
    Partition,
    build_launch_descriptor,
)
from quantal.backends.cpu.launcher import CHUNKS_PER_THREAD, generate_launcher_ir
from quantal.backends.cpu.outer_loops import COLUMN_ALIGNMENT, encode_loop_nest, generate_outer_loops_ir
from quantal.backends.cpu.reciprocal import ignores_subnormals
from quantal.backends.cpu.reciprocal_hoisting import ProgramBinder, ReciprocalHoisting
from quantal.backends.cpu.target import Target
from quantal.backends.llvm.jit import MachineCode, emit_assembly
from quantal.backends.llvm.native_function import NativeFunction
from quantal.caches import BoundedCache
from quantal.dtypes import DType
from quantal.graph.cost import estimate_arithmetic_cost
from quantal.graph.loop_nest import BROADCAST, FLAT, FLAT_EXTENT, IndexMap, LoopNest
from quantal.graph.program import Program

_COST_PER_MICROSECOND = 90_000  # Elements times their cost, on one core.
_MIN_LONG_CALL_MICROSECONDS = 1  # A shorter call takes less time than another thread needs to return the GIL.
_MIN_THREAD_MICROSECONDS = 25  # Less work for each thread does not offset its wake-up and its cold cache.
_MIN_ELEMENTWISE_THREAD_MICROSECONDS = 50  # These kernels are limited by memory, so they gain less from threads.
_MIN_LONG_CALL_SIZE = 8192  # In elements.


class CpuBackend(Backend):
    min_inner_extent = 16
    template_package = f"{__name__}.templates"

    def __init__(self, target: Target) -> None:
        self.target, self.merge_threshold = target, target.vector_bytes * 5 // 2
        self.fma_cost = 1 if target.has_fma else 30
        self.kernels: BoundedCache[MachineCode] = BoundedCache(512)

    @cached_property
    def _launcher(self) -> NativeFunction:
        return NativeFunction(self.target.machine, generate_launcher_ir(self.target), "launch")

    @cached_property
    def _outer_loops(self) -> MachineCode:
        return MachineCode(generate_outer_loops_ir(), "run_outer_loops", self.target.machine, optimization_level=1)

    def compile_kernel(self, key: Hashable, generate_ir: Callable[[], str], optimizes: bool = True) -> MachineCode:
        """The function "kernel" of the module that `generate_ir` returns. Equal keys must imply equal modules."""
        return self.kernels.get(key) or self.kernels.put(
            key, MachineCode(generate_ir(), "kernel", self.target.machine, optimization_level=2 if optimizes else 0)
        )

    def bind_kernel(
        self,
        code: MachineCode,
        layouts: Sequence[Layout],
        item_count: int,
        microseconds: float,
        parameters: Sequence[Parameter] = (),
        scratch_size: int = 0,
        chunk_size: int = 0,
    ) -> BoundKernel:
        """Bind a compiled TemplateFunction.

        Args:
            code: The result of `compile_kernel`.
            layouts: The layouts of the inputs, and last that of the output, which must not overlap an input.
            item_count: The number of independent work items.
            microseconds: An estimate of the time for all items on one core. It sets the number of threads.
            parameters: Integers, and contiguous ndarrays, which are passed by address and kept alive.
            scratch_size: The bytes of scratch memory that each thread needs.
            chunk_size: The number of items that a thread claims at a time, or 0 to derive it from `microseconds`.
        """
        items_per_microsecond = item_count / max(microseconds, 1e-3)
        min_items_per_thread = max(math.ceil(_MIN_THREAD_MICROSECONDS * items_per_microsecond), chunk_size, 1)
        min_long_call_items = math.ceil(_MIN_LONG_CALL_MICROSECONDS * items_per_microsecond)
        partition = Partition(item_count, chunk_size, min_items_per_thread, min_long_call_items)
        return self._launcher.bind_descriptor(
            build_launch_descriptor(code, layouts, len(layouts) - 1, partition, parameters, scratch_size=scratch_size)
        )

    def bind(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel:
        return ReciprocalHoisting(program, nest, self.target).bind(self._create_binder(program, nest), layouts)

    def bind_batch(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel | None:
        hoisting = ReciprocalHoisting(program, nest, self.target)
        return None if hoisting.depends_on_batch_size else hoisting.bind(self._create_binder(program, nest), layouts)

    def _create_binder(self, program: Program, nest: LoopNest) -> ProgramBinder:
        may_flush = nest.size >= _MIN_LONG_CALL_SIZE and _allows_flushing(program)

        def bind_program(program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel:
            return self._bind_config(program, nest, configure_kernel(program, nest, self.target), layouts, may_flush)

        return bind_program

    def bind_flat(self, program: Program, layouts: Sequence[Layout], output_is_new: bool) -> BoundKernel:
        accesses = tuple(FLAT if layout.shape else IndexMap((BROADCAST,)) for layout in layouts)
        nest = LoopNest((FLAT_EXTENT,), accesses, output_is_new=output_is_new)
        config = configure_kernel(program, nest, self.target)._replace(is_streaming=False)
        return self._bind_config(program, nest, config, layouts, _allows_flushing(program))

    def _bind_config(
        self,
        program: Program,
        nest: LoopNest,
        config: KernelConfig,
        layouts: Sequence[Layout],
        may_flush: bool,
    ) -> BoundKernel:
        kernel = self.compile_kernel(
            (program.structure, config),
            lambda: generate_kernel_ir(program, config, self.target),
            optimizes=not is_long_program(program),
        )
        descriptor = build_launch_descriptor(
            self._outer_loops,
            layouts,
            len(program.inputs),
            _partition_nest(program, nest, config),
            encode_loop_nest(kernel, program, nest),
            flags=MAY_FLUSH * may_flush,
            aliasable_slots=list_aliasable_inputs(program, nest),
            nest=nest,
        )
        return self._launcher.bind_descriptor(descriptor)

    def get_kernel_source(self, program: Program, nest: LoopNest) -> str:
        return emit_assembly(generate_program_ir(program, nest, self.target), self.target.machine)

    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        return self.target.estimate_lookup_cost(index, entry)


def _allows_flushing(program: Program) -> bool:
    return all(ignores_subnormals(output.value) for output in program.outputs)


def _partition_nest(program: Program, nest: LoopNest, config: KernelConfig) -> Partition:
    min_size_per_thread = _MIN_LONG_CALL_SIZE
    if nest.size >= 2 * min_size_per_thread:
        element_cost = max(estimate_arithmetic_cost(program.nodes), config.count_element_bytes(program), 1)
        min_size = int(_MIN_ELEMENTWISE_THREAD_MICROSECONDS * _COST_PER_MICROSECOND / element_cost)
        band_size = 2 * MAX_TILE_ROWS * nest.shape[-1] if config.is_tiled else 0  # So that chunks hold full tiles.
        min_size_per_thread = max(min_size_per_thread, min_size, band_size)
    min_size_per_thread += -min_size_per_thread % (CHUNKS_PER_THREAD * COLUMN_ALIGNMENT)  # It aligns the chunks.
    item_count = 1 if nest.size == FLAT_EXTENT else nest.size // (nest.batch_size or 1)
    return Partition(item_count, nest.chunk, max(min_size_per_thread, nest.chunk), _MIN_LONG_CALL_SIZE)


def generate_program_ir(program: Program, nest: LoopNest, target: Target) -> str:
    """The IR of the kernel that `bind` compiles, for any target."""
    hoisting = ReciprocalHoisting(program, nest, target)
    return generate_kernel_ir(hoisting.program, configure_kernel(hoisting.program, hoisting.nest, target), target)

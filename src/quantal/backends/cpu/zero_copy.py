"""Runs the CPU back end on the host memory of other array libraries."""

from __future__ import annotations

from collections.abc import Sequence

from quantal.arrays import NUMPY, Array, Layout
from quantal.arrays.adapter import MismatchError, ReadOnlyError
from quantal.backends.base import Backend, BoundKernel, get_error_status
from quantal.dtypes import DType
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program
from quantal.graph.templates import Template


def _needs_address(layout: Layout) -> bool:
    """Whether the launcher cannot read such an array's layout itself."""
    return layout.adapter is not NUMPY and not layout.adapter.get_native_export(layout.dtype, False, is_new=True)


def _wrap_kernel(kernel: BoundKernel, layouts: Sequence[Layout], input_count: int, output_is_new: bool) -> BoundKernel:
    """A kernel that checks each such array against its layout, and passes `kernel` its address."""
    address_getters = [
        (slot, layout.adapter.create_unchecked_address_getter(layout))
        if output_is_new and slot == len(layouts) - 1
        else (slot, layout.adapter.create_address_getter(layout, slot >= input_count))
        for slot, layout in enumerate(layouts)
        if _needs_address(layout)
    ]

    def run_on_addresses(*arrays: Array) -> int:
        operands = list(arrays)
        try:
            for slot, get_address in address_getters:
                operands[slot] = get_address(arrays[slot])
        except (MismatchError, ReadOnlyError) as error:
            return get_error_status(error)
        return kernel(*operands)

    return run_on_addresses if address_getters else kernel


class ZeroCopyCpuBackend(Backend):
    def __init__(self, cpu: Backend) -> None:
        self.cpu, self.merge_threshold, self.min_inner_extent = cpu, cpu.merge_threshold, cpu.min_inner_extent
        self.fma_cost = cpu.fma_cost

    def bind(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel:
        kernel = self.cpu.bind(program, nest, layouts)
        return _wrap_kernel(kernel, layouts, len(program.inputs), nest.output_is_new)

    def bind_flat(self, program: Program, layouts: Sequence[Layout], output_is_new: bool) -> BoundKernel | None:
        return None if any(map(_needs_address, layouts)) else self.cpu.bind_flat(program, layouts, output_is_new)

    def bind_batch(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel | None:
        return None if any(map(_needs_address, layouts)) else self.cpu.bind_batch(program, nest, layouts)

    def bind_template(self, template: Template, layouts: Sequence[Layout]) -> BoundKernel:
        kernel = self.cpu.bind_template(template, layouts)
        return _wrap_kernel(kernel, layouts, len(layouts) - 1, output_is_new=False)

    def compute_workspace_size(self, template: Template) -> int:
        return self.cpu.compute_workspace_size(template)

    def get_kernel_source(self, program: Program, nest: LoopNest) -> str:
        return self.cpu.get_kernel_source(program, nest)

    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        return self.cpu.estimate_lookup_cost(index, entry)

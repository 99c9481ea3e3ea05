"""A program together with its operands, its loops and its device: all of an elementwise launch but the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from quantal.arrays import Layout
from quantal.backends.base import Backend, BoundKernel, Status
from quantal.engine.loops import build_elementwise_nest
from quantal.engine.operands import KernelOperand
from quantal.graph.expr import literal
from quantal.graph.loop_nest import FLAT, Axis, LoopNest
from quantal.graph.program import Output, Program, get_plain_storage, read_input

MAX_FLAT_SIZE = 1 << 21  # In elements. Larger calls may need non-temporal stores, or a pooled output buffer.


class ScheduledProgram:
    """With `prefers_flat`, contiguous arrays get a kernel that takes any shape, and `is_flat` is then true. Other
    arrays may get one that takes a range of extents of the first axis, and `batch_nest` is then set.

    `allocates` is true if the output comes directly from its allocator, and so needs no checks.
    """

    def __init__(
        self,
        program: Program,
        operands: Sequence[KernelOperand],
        shape: tuple[int, ...],
        backend: Backend,
        allocates: bool,
        prefers_flat: bool = False,
    ) -> None:
        self.program, self.operands, self.backend, self.size = program, operands, backend, math.prod(shape)
        self.layouts = [operand.layout for operand in operands]
        nest = build_elementwise_nest(shape, [operand.access for operand in operands], program.storages, backend)
        self.nest = nest._replace(output_is_new=allocates)
        may_vary = prefers_flat and bool(shape) and 0 < self.size < MAX_FLAT_SIZE and not backend.is_gpu
        self.is_flat = may_vary and all(_is_contiguous(operand, shape) for operand in operands)
        self.batch_nest = self._build_batch_nest(shape) if may_vary and not self.is_flat else None

    def _build_batch_nest(self, shape: tuple[int, ...]) -> LoopNest | None:
        """The loops for the power of two below the first extent, if the outermost one can simply be extended."""
        multiples = [_compute_batch_multiple(operand, shape) for operand in self.operands]
        if None in multiples or shape[0] == 1 or not _is_contiguous(self.operands[-1], shape):
            return None
        batch_size = 1 << shape[0].bit_length() - 1
        accesses = [x.access._replace(batch_multiple=n or 0) for x, n in zip(self.operands, multiples, strict=True)]
        nest = build_elementwise_nest((batch_size, *shape[1:]), accesses, self.program.storages, self.backend)
        if nest.shape[0] * nest.accesses[-1].axes[0].stride != nest.size:
            return None
        return nest._replace(output_is_new=self.nest.output_is_new, batch_size=batch_size)

    def bind(self, program: Program) -> BoundKernel:
        """Bind `self.program`, or another program with the same results."""
        if not self.size:
            return _do_nothing
        if self.is_flat:
            if kernel := self.backend.bind_flat(program, self.layouts, self.nest.output_is_new):
                return kernel
            self.is_flat = False
        if self.batch_nest:
            if kernel := self.backend.bind_batch(program, self.batch_nest, self.layouts):
                return kernel
            self.batch_nest = None
        if self.nest.shape[-1] % program.outputs[0].storage.count:
            return self._bind_with_separate_packing(program)
        return self.backend.bind(program, self.nest, self.layouts)

    def _bind_with_separate_packing(self, program: Program) -> BoundKernel:
        """If rows end inside a byte, two of them would write to it. So each code gets a byte, and is packed later."""
        value, packed, output = program.outputs[0].value, program.outputs[0].storage, self.layouts[-1]
        even_size, unpacked = self.size + self.size % 2, get_plain_storage(packed.dtype)
        scratch = Layout(output.adapter, packed.dtype, (even_size,), (1,))
        allocate = output.adapter.create_allocator(scratch)
        computation = Program(program.inputs, [Output(value, unpacked)])
        compute = self.backend.bind(computation, self.nest, [*self.layouts[:-1], scratch])
        packing = Program([unpacked], [Output(read_input(0, unpacked), packed)])
        pack = self.backend.bind(packing, LoopNest((even_size,), (FLAT, FLAT)), [scratch, output])
        pad: BoundKernel = _do_nothing
        if self.size % 2:
            padding = Program([], [Output(literal(0, packed.dtype), unpacked)])
            pad = self.backend.bind(padding, LoopNest((1,), (FLAT._replace(offset=even_size - 1),)), [scratch])

        def run_kernels(*arrays: Any) -> int:
            codes = allocate()
            return compute(*arrays[:-1], codes) or pad(codes) or pack(codes, arrays[-1])

        return run_kernels


def _do_nothing(*arrays: Any) -> int:
    return Status.DONE


def _is_contiguous(operand: KernelOperand, shape: tuple[int, ...]) -> bool:
    """Whether an operand is a scalar, or a whole contiguous array of `shape` with unpacked elements."""
    layout = operand.layout
    if operand.storage.count > 1:
        return False
    return not layout.shape or (operand.access.is_tensor and layout.shape == shape and layout.is_contiguous)


def _compute_batch_multiple(operand: KernelOperand, shape: tuple[int, ...]) -> int | None:
    """The operand's `IndexMap.batch_multiple`, or None if its array does not show which batch sizes are valid."""
    storage, layout, access = operand
    axis = access.axes[0]
    if not axis.stride:
        is_repeated = access.is_tensor and layout.shape[:1] == shape[:1] and len(layout.shape) == len(shape)
        return None if is_repeated else 0
    multiple, remainder = divmod(layout.shape[0], shape[0])
    row_bytes = multiple * layout.strides[0] * layout.dtype.size
    is_regular = axis == Axis(abs(axis.stride)) and row_bytes * storage.count == axis.stride * storage.size
    return multiple if is_regular and not (remainder or access.offset) else None

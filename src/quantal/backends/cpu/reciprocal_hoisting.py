"""Computes reciprocals before the main loop, for a small array of divisors that vary between lanes (channels last)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from quantal.arrays import NUMPY, Array, Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu.kernel import configure_kernel
from quantal.backends.cpu.reciprocal import find_divisors
from quantal.backends.cpu.target import Target
from quantal.dtypes import FLOAT32
from quantal.graph.expr import Expr, walk_graph
from quantal.graph.loop_nest import FLAT, IndexMap, LoopNest
from quantal.graph.program import Output, Program, get_plain_storage, read_input

type ProgramBinder = Callable[[Program, LoopNest, Sequence[Layout]], BoundKernel]

_FLOAT_STORAGE = get_plain_storage(FLOAT32)
_MIN_HOISTING_SIZE = 2**15  # Elements.


class ReciprocalHoisting:
    """`program` and `nest` have an extra input for each hoisted reciprocal. If there is none, they are unchanged."""

    def __init__(self, program: Program, nest: LoopNest, target: Target) -> None:
        self.program, self.nest, self._target, self._input_count = program, nest, target, len(program.inputs)
        self._spans = _find_hoistable_divisors(program, nest, target)
        if self._spans:
            outputs = target.speculate_divisions(program, self._read_reciprocal).outputs
            self.program = Program((*program.inputs, *[_FLOAT_STORAGE] * len(self._spans)), outputs)
            self.nest = nest._replace(
                accesses=self._insert_reciprocals(nest.accesses, [nest.accesses[slot] for slot in self._spans])
            )

    @property
    def depends_on_batch_size(self) -> bool:
        return any(self.nest.accesses[slot].batch_multiple for slot in self._spans)

    def _read_reciprocal(self, divisor: Expr) -> Expr:
        if divisor.op == "input" and divisor.slot in self._spans:
            return read_input(self._input_count + list(self._spans).index(divisor.slot), _FLOAT_STORAGE)
        return self._target.compute_reciprocal(divisor)

    def _insert_reciprocals[T](self, operands: Sequence[T], reciprocals: Sequence[T]) -> tuple[T, ...]:
        return *operands[: self._input_count], *reciprocals, *operands[self._input_count :]

    def bind(self, bind: ProgramBinder, layouts: Sequence[Layout]) -> BoundKernel:
        """A kernel that takes the original program's arrays, and computes the reciprocals on each call."""
        buffers = [Layout(NUMPY, FLOAT32, (span,), (1,)) for span in self._spans.values()]
        kernel = bind(self.program, self.nest, self._insert_reciprocals(layouts, buffers))
        if not buffers:
            return kernel
        reciprocal_program = Program(
            [_FLOAT_STORAGE], [Output(self._target.compute_reciprocal(read_input(0, _FLOAT_STORAGE)), _FLOAT_STORAGE)]
        )
        reciprocal_kernels = [
            (
                slot,
                bind(reciprocal_program, LoopNest(buffer.shape, (FLAT, FLAT)), [layouts[slot], buffer]),
                NUMPY.create_allocator(buffer),
            )
            for slot, buffer in zip(self._spans, buffers, strict=True)
        ]

        def run_with_reciprocals(*arrays: Array) -> int:
            reciprocals = []
            for slot, compute_reciprocals, allocate in reciprocal_kernels:
                reciprocals.append(allocate())
                if status := compute_reciprocals(arrays[slot], reciprocals[-1]):
                    return status
            return kernel(*arrays[:-1], *reciprocals, arrays[-1])

        return run_with_reciprocals


def _find_hoistable_divisors(program: Program, nest: LoopNest, target: Target) -> dict[int, int]:
    """The number of elements that each such divisor spans, by slot. Empty unless all varying divisors qualify."""
    if nest.size < _MIN_HOISTING_SIZE or len(program.outputs) > 1 or not target.has_fma:
        return {}
    spans = {}
    for divisor in find_divisors(program.outputs[0].value):
        value_counts = configure_kernel(program, nest, target).count_input_values(program)
        if any(node.op == "input" and value_counts[node.slot] > 1 for node in walk_graph([divisor])):
            if divisor.op != "input" or program.inputs[divisor.slot] is not _FLOAT_STORAGE:
                return {}
            spans[divisor.slot] = span = _count_spanned_elements(nest.accesses[divisor.slot], nest.shape)
            if not 0 < span <= nest.size // 8:
                return {}
    return spans


def _count_spanned_elements(access: IndexMap, shape: tuple[int, ...]) -> int:
    """The number of elements from the operand's first to its last, or 0 if it has a negative stride."""
    if any(axis.stride < 0 for axis in access.axes):
        return 0
    axes = zip(access.axes, shape, strict=True)
    return 1 + sum(
        axis.stride * (axis.period - 1 if axis.period else (extent - 1 + axis.start) // axis.block)
        for axis, extent in axes
    )

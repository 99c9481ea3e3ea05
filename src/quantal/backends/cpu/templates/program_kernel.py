"""The base class of the window and row-reduction kernels: named parameters, and emitters for subgraphs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from quantal.backends.cpu.target import Target
from quantal.backends.cpu.template_function import ProgramEmitter, TemplateFunction
from quantal.backends.llvm.builder import Value, Variable
from quantal.graph.expr import Expr
from quantal.graph.program import Output, Program, get_plain_storage

type Parameters = Mapping[str, int | NDArray[Any]]


class ProgramKernel(TemplateFunction):
    """A kernel from array 0 to array 1. Its parameters are the values of `parameters`, then the program's constants."""

    def __init__(self, target: Target, program: Program, parameters: Parameters) -> None:
        super().__init__(target)
        self.target, self.program = target, program
        self.parameters = {
            name: self.get_parameter(index) if isinstance(value, int) else self.get_parameter_address(index)
            for index, (name, value) in enumerate(parameters.items())
        }
        self.input_address = self.get_address(0) + self.parameters["input_offset"]
        self.output_address = self.get_address(1) + self.parameters["output_offset"]
        self._constant_indices = {
            id(array): index for index, array in enumerate(program.constant_arrays, len(parameters))
        }

    def create_emitter(
        self, values: Sequence[Expr], lane_count: int, vector_slots: Collection[int], inputs: Sequence[Expr] = ()
    ) -> ProgramEmitter:
        """Return an emitter of `values`. `inputs` are further "input" nodes, whose slots follow the program's."""
        storages = [*self.program.inputs, *(get_plain_storage(node.dtype) for node in inputs)]
        part = Program(storages, [Output(value, get_plain_storage(value.dtype)) for value in values])
        used_slots = {node.slot for node in part.nodes if node.op == "input" and node.slot in vector_slots}
        return ProgramEmitter(
            self.f,
            self.target,
            part,
            lane_count,
            [lane_count if slot in used_slots else 1 for slot in range(len(storages))],
            lambda index: self.get_parameter_address(self._constant_indices[id(part.constant_arrays[index])]),
        )

    def iterate_items(self, inner_count: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
        """Emit the loops over this thread's items: yield item // inner_count, and a loop over item % inner_count."""
        outer, first = Variable(self.begin // inner_count), Variable(self.begin % inner_count)
        with self.f.emit_loop() as continue_if:
            remaining = self.end - outer.get() * inner_count
            continue_if(remaining > 0)
            yield outer.get(), self.iterate_range(remaining.minimum(inner_count), first.get())
            outer.set(outer.get() + 1)
            first.set(self.f.constant(0))

    def iterate_range(self, stop: Value, start: Value | None = None) -> Iterator[Value]:
        """Emit a loop around the body of a Python `for` statement, which runs once."""
        with self.f.emit_for_range(stop, start) as index:
            yield index

    def iterate_vectors(self, length: Value, lane_count: int) -> Iterator[Value]:
        """Emit a loop over vectors that cover `length` >= `lane_count` elements. The last overlaps its predecessor."""
        with self.f.emit_for_vectors(self.f.constant(0), length, lane_count) as position:
            yield position


def round_down_to_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1

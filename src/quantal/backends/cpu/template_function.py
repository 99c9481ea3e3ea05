"""Base classes for the code generators of loop templates: the function's signature, and the lowering of programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from quantal.backends.cpu.launch_descriptor import RANGE_FUNCTION_PARAMETERS
from quantal.backends.cpu.lowering import Lowering
from quantal.backends.cpu.target import Target
from quantal.backends.llvm.builder import Function, Value
from quantal.graph.program import Program


class TemplateFunction:
    """A range function under construction, which processes the work items from `begin` to `end`.

    `scratch` points to the calling thread's own memory, which is aligned to 64 bytes and persists between the
    chunks of one call. Its first 8 bytes start as zero, and the rest is uninitialized.
    """

    def __init__(self, target: Target) -> None:
        self.f = Function("kernel", None, RANGE_FUNCTION_PARAMETERS, target.attributes)
        self._parameters, self._addresses, self.scratch, self.begin, self.end, _ = self.f.parameters

    def get_address(self, slot: int) -> Value:
        """The address of the first element of the array in `slot`."""
        return self._addresses.load_pointer(slot)

    def get_parameter(self, index: int) -> Value:
        """An integer parameter, as an int64."""
        return self._parameters[index]

    def get_parameter_address(self, index: int) -> Value:
        """The address of the data of an ndarray parameter."""
        return self._parameters.load_pointer(index)


class ProgramEmitter:
    """Emits a program on vectors that the caller has computed or loaded, as in the epilogue of a template.

    Construct it before the loops, since it emits everything that depends only on constants and `invariant_inputs`.

    Args:
        lane_count: Narrowing to bytes is fastest if it is `target.vector_bytes`.
        input_lane_counts: `lane_count` for each input that varies between lanes, and 1 for a scalar.
        get_constant_address: Maps an index in `program.constant_arrays` to the address of that array.
        invariant_inputs: The inputs, by slot, that are the same in every call of `emit`.
    """

    def __init__(
        self,
        f: Function,
        target: Target,
        program: Program,
        lane_count: int,
        input_lane_counts: Sequence[int],
        get_constant_address: Callable[[int], Value],
        invariant_inputs: Mapping[int, Value] | None = None,
    ) -> None:
        self._program, self._lane_count = target.prepare(program, input_lane_counts, lane_count), lane_count
        self._inputs: Sequence[Value] | Mapping[int, Value] = invariant_inputs or {}
        addresses = {id(array): get_constant_address(index) for index, array in enumerate(program.constant_arrays)}
        self._lowering = Lowering(
            f,
            target,
            lane_count,
            lambda node: self._inputs[node.slot] if node.op == "input" else addresses[id(node.array)].load(node.dtype),
            lambda node: addresses[id(node.array)],
        )
        self._lowering.load_tables(self._program.nodes)
        self._lowering.hoist_invariants(self._program.nodes, invariant_inputs or ())
        self._lowering.broadcast_invariants(self._program.nodes)

    def emit(self, inputs: Sequence[Value] | Mapping[int, Value]) -> list[Value]:
        """The program's outputs, each with `lane_count` lanes. It may be called any number of times."""
        self._inputs, invariants = inputs, dict(self._lowering.known)
        values = [self._lowering.emit(output.value) for output in self._program.outputs]
        self._lowering.known = invariants
        return [value.broadcast_lanes(self._lane_count) for value in values]

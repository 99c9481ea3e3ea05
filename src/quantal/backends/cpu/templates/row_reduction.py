"""The row-reduction template on the CPU.

In contiguous rows the lanes are adjacent elements of a row, and each reduction ends by combining the lanes. Otherwise
each lane processes a separate row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu import CpuBackend
from quantal.backends.cpu.lowering import emit_min_max
from quantal.backends.cpu.target import Target, resize_integer
from quantal.backends.cpu.templates.program_kernel import Parameters, ProgramKernel, round_down_to_power_of_two
from quantal.backends.llvm.builder import Value, Variable, concatenate, mangle_type
from quantal.dtypes import INT16, INT32, INT64, UINT8, UINT16, DType
from quantal.graph.expr import Expr, find_dependents, walk_graph
from quantal.graph.program import Output, get_plain_storage, get_reduction_identity, read_input
from quantal.graph.templates.row_reduction import (
    ELEMENT_SLOT,
    FIRST_RESULT_SLOT,
    INDEX_SLOT,
    RowReductionTemplate,
    find_element_dependents,
    is_ordered_sum,
)

_MIN_ROW_LANES = 8  # Shorter contiguous rows share a vector with other rows, if there are enough of those.
_MAX_GATHER_LANES = 8
_BYTES_PER_INT16_SUM = 256  # The sum of this many bytes always fits 16 bits.
_MAX_CACHE_BYTES = 1 << 20
_ELEMENTS_PER_MICROSECOND, _LOOKUPS_PER_MICROSECOND = 25_000, 1_000


class _Schedule(NamedTuple):
    """All that the code depends on, besides the program."""

    lane_count: int
    lanes: Literal["along_row", "adjacent_rows", "strided_rows"]
    caches_lookup: bool  # Whether the last reduction keeps its table entries in scratch memory for the result.


def bind_template(backend: CpuBackend, template: RowReductionTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    program, (outer_count, length, inner_count) = template.program, template.input.shape
    input_size, output_size = program.inputs[ELEMENT_SLOT].size, program.outputs[-1].storage.size
    input_strides, output_strides = template.input.strides, template.output.strides
    outer_axis, inner_axis = (0, 2) if inner_count > 1 else (2, 0)
    outer_count, inner_count = template.input.shape[outer_axis], template.input.shape[inner_axis]
    lookup = _find_shared_lookup(template)
    is_contiguous = input_strides[1] == 1 and (output_strides[1] == 1 or not template.stores_each_element)
    max_lane_count = backend.target.vector_bytes
    if is_contiguous and (length >= _MIN_ROW_LANES or inner_count < _MAX_GATHER_LANES or len(program.outputs) == 1):
        lanes, lane_count = "along_row", min(round_down_to_power_of_two(length), max_lane_count)
    elif input_strides[inner_axis] == output_strides[inner_axis] == 1:
        lanes, lane_count = "adjacent_rows", min(round_down_to_power_of_two(inner_count), max_lane_count)
    else:
        lanes, lane_count = "strided_rows", min(round_down_to_power_of_two(inner_count), _MAX_GATHER_LANES)
    row_lane_count = 1 if lanes == "along_row" else lane_count
    cache_size = lookup.dtype.size * length * row_lane_count if lookup is not None else 0
    schedule = _Schedule(lane_count, lanes, 0 < cache_size <= _MAX_CACHE_BYTES)  # type: ignore[arg-type]
    parameters = {
        "input_offset": template.input.offset * input_size,
        "output_offset": template.output.offset * output_size,
        "length": length,
        "inner_count": inner_count,
        "vector_count": -(-inner_count // row_lane_count),
    }
    for name, axis in (("outer", outer_axis), ("element", 1), ("inner", inner_axis)):
        parameters[f"input_{name}_stride"] = input_strides[axis] * input_size
        parameters[f"output_{name}_stride"] = output_strides[axis] * output_size
    code = backend.compile_kernel(
        (template.kind, program.structure, schedule),
        lambda: _RowKernel(backend.target, template, schedule, parameters).generate(),
    )
    elements_per_microsecond = (
        _ELEMENTS_PER_MICROSECOND if lookup is None and lanes != "strided_rows" else _LOOKUPS_PER_MICROSECOND
    )
    return backend.bind_kernel(
        code,
        layouts,
        item_count=outer_count * parameters["vector_count"],
        microseconds=outer_count * inner_count * (length / elements_per_microsecond + 0.003 / row_lane_count),
        parameters=[*parameters.values(), *program.constant_arrays],
        scratch_size=cache_size * schedule.caches_lookup,
    )


def _find_shared_lookup(template: RowReductionTemplate) -> Expr | None:
    """Return a lookup that both the last reduction and the result read for each element."""
    *reductions, result = template.program.outputs
    shared = find_element_dependents(template.program).intersection(walk_graph([result.value]))
    terms = [reduction.value for reduction in reductions[-1:]]
    return next((node for node in walk_graph(terms) if node.op == "lookup" and node in shared), None)


def _replace_nodes(root: Expr, replacements: dict[Expr, Expr]) -> Expr:
    rebuilt = dict(replacements)
    for node in walk_graph([root], replacements.__contains__):
        rebuilt[node] = node.with_args(tuple(rebuilt[arg] for arg in node.args))
    return rebuilt[root]


class _RowKernel(ProgramKernel):
    def __init__(
        self, target: Target, template: RowReductionTemplate, schedule: _Schedule, parameters: Parameters
    ) -> None:
        super().__init__(target, template.program, parameters)
        self._schedule, self._is_along_row = schedule, schedule.lanes == "along_row"
        self._row_lane_count = 1 if self._is_along_row else schedule.lane_count
        self._stores_each_element = template.stores_each_element
        self._cached_lookup = _find_shared_lookup(template) if schedule.caches_lookup else None
        self._element_dependents = find_element_dependents(self.program)
        self._result_slots = range(FIRST_RESULT_SLOT, len(self.program.inputs))

    def generate(self) -> str:
        parameters = self.parameters
        *reductions, result = self.program.outputs
        passes = [self._prepare_reduction(reduction, reduction is reductions[-1]) for reduction in reductions]
        emit_result = self._prepare_result(result.value)
        last_inner = parameters["inner_count"] - self._row_lane_count
        for outer, vectors in self.iterate_items(parameters["vector_count"]):
            source = self.input_address + outer * parameters["input_outer_stride"]
            destination = self.output_address + outer * parameters["output_outer_stride"]
            for vector in vectors:
                inner = vector if self._is_along_row else (vector * self._row_lane_count).minimum(last_inner)
                self._source = source + inner * parameters["input_inner_stride"]
                self._destination = destination + inner * parameters["output_inner_stride"]
                self._inputs = [self.f.constant(0, storage.dtype) for storage in self.program.inputs]
                for slot, emit_reduction in zip(self._result_slots, passes, strict=True):
                    self._inputs[slot] = emit_reduction()
                emit_result()
        self.f.ret()
        return str(self.f)

    def _prepare_elementwise(
        self, values: Sequence[Expr], lane_count: int, reads_cache: bool = False
    ) -> Callable[[], Callable[[Value], list[Value]]]:
        """Return a function that emits the row invariants of `values`, and returns an emitter for each index."""
        per_row = find_dependents(self.program.nodes, lambda node: node.op == "input") - self._element_dependents
        lookups = [self._cached_lookup] if reads_cache and self._cached_lookup is not None else []
        consumers = [node for node in walk_graph(values, lookups.__contains__) if node in self._element_dependents]
        row_values = list(dict.fromkeys(arg for node in consumers for arg in node.args if arg in per_row))
        first_slot = len(self.program.inputs)
        replacements = {
            node: read_input(slot, get_plain_storage(node.dtype))
            for slot, node in enumerate([*lookups, *row_values], first_slot)
        }
        vector_slots = [ELEMENT_SLOT, INDEX_SLOT] if self._is_along_row else [ELEMENT_SLOT]
        vector_slots += range(first_slot, first_slot + len(lookups if self._is_along_row else replacements))
        row_emitter = self.create_emitter(row_values, self._row_lane_count, self._result_slots)
        emitter = self.create_emitter(
            [_replace_nodes(value, replacements) for value in values],
            lane_count,
            vector_slots,
            [*replacements.values()],
        )

        def start_row() -> Callable[[Value], list[Value]]:
            row_inputs = row_emitter.emit(self._inputs)

            def emit_values(index: Value) -> list[Value]:
                cached = [self._get_cache_address(index).load(node.dtype, lane_count) for node in lookups]
                element_inputs = [self._load_elements(index, lane_count), self._get_indices(index, lane_count)]
                return emitter.emit([*element_inputs, *self._inputs[FIRST_RESULT_SLOT:], *cached, *row_inputs])

            return emit_values

        return start_row

    def _prepare_reduction(self, output: Output, is_last: bool) -> Callable[[], Value]:
        """Return a function that emits one pass over the row, and returns its result."""
        term, reduction, dtype = output.value, str(output.reduction), output.value.dtype
        lookups = [self._cached_lookup] if is_last and self._cached_lookup is not None else []
        lane_count = 1 if self._is_along_row and is_ordered_sum(output) else self._schedule.lane_count
        if lookups and self._is_along_row:
            lane_count = min(lane_count, _MAX_GATHER_LANES)
        sums_bytes = (
            reduction == "add" and term.op == "cast" and term.args[0].dtype.bits == 8 and dtype in (INT32, INT64)
        )
        if sums_bytes:
            term = term.args[0].cast(UINT16 if term.args[0].dtype is UINT8 else INT16)
        start_row = self._prepare_elementwise([term, *lookups], lane_count)
        step = lane_count if self._is_along_row else 1

        def create_accumulator(dtype: DType) -> Variable:
            return Variable(
                self.f.constant(get_reduction_identity(reduction, dtype), dtype).broadcast_lanes(lane_count)
            )

        def accumulate(accumulator: Variable, value: Value) -> None:
            total = accumulator.get()
            value = resize_integer(value, total.dtype) if sums_bytes else value
            accumulator.set(total + value if reduction == "add" else emit_min_max(reduction, total, value))

        def emit_reduction() -> Value:
            emit_values, accumulator, length = start_row(), create_accumulator(dtype), self.parameters["length"]

            def emit_term(index: Value) -> Value:
                value, *entries = emit_values(index)
                for entry in entries:
                    self._get_cache_address(index).store(entry)
                return value

            whole_length = length & -step
            if sums_bytes:
                for first in self._iterate_steps(self.f.constant(0), whole_length, step * _BYTES_PER_INT16_SUM):
                    partial_sum = create_accumulator(term.dtype)
                    stop = (first + step * _BYTES_PER_INT16_SUM).minimum(whole_length)
                    for index in self._iterate_steps(first, stop, step):
                        accumulate(partial_sum, emit_term(index))
                    accumulate(accumulator, partial_sum.get())
            else:
                for index in self._iterate_steps(self.f.constant(0), whole_length, step):
                    accumulate(accumulator, emit_term(index))
            if step == 1:
                return accumulator.get()
            last = emit_term(length - step)  # It overlaps the previous vector, whose elements a sum must not repeat.
            if reduction == "add":
                overlap = resize_integer(whole_length + step - length, last.dtype)
                last = (self.f.constant_vector(range(step), last.dtype) < overlap).select(last.coerce(0), last)
            accumulate(accumulator, last)
            name = reduction if reduction == "add" else ("s" if dtype.kind == "int" else "u") + reduction
            return self.f.call(f"llvm.vector.reduce.{name}.{mangle_type(dtype, step)}", dtype, accumulator.get())

        return emit_reduction

    def _prepare_result(self, value: Expr) -> Callable[[], None]:
        if not self._stores_each_element:
            emitter = self.create_emitter([value], self._row_lane_count, self._result_slots)
            return lambda: self._store_elements(self._destination, emitter.emit(self._inputs)[0])
        lane_count, length = self._schedule.lane_count, self.parameters["length"]
        start_row = self._prepare_elementwise([value], lane_count, reads_cache=True)

        def emit_result() -> None:
            emit_values = start_row()
            stride = value.dtype.size if self._is_along_row else self.parameters["output_element_stride"]
            for index in self.iterate_vectors(length, lane_count if self._is_along_row else 1):
                self._store_elements(self._destination + index * stride, emit_values(index)[0])

        return emit_result

    def _iterate_steps(self, start: Value, stop: Value, step: int) -> Iterator[Value]:
        """Emit a loop over range(start, stop, step), which is not empty."""
        position = Variable(start)
        with self.f.emit_loop() as continue_if:
            yield (current := position.get())
            position.set(current + step)
            continue_if(position.get() < stop)

    def _get_cache_address(self, index: Value) -> Value:
        assert self._cached_lookup is not None
        return self.scratch + index * (self._cached_lookup.dtype.size * self._row_lane_count)

    def _get_indices(self, index: Value, lane_count: int) -> Value:
        first = resize_integer(index, self.program.inputs[INDEX_SLOT].dtype)
        return first + self.f.constant_vector(range(lane_count), first.dtype) if self._is_along_row else first

    def _load_elements(self, index: Value, lane_count: int) -> Value:
        dtype = self.program.inputs[ELEMENT_SLOT].dtype
        address = self._source + index * (dtype.size if self._is_along_row else self.parameters["input_element_stride"])
        if self._schedule.lanes != "strided_rows":
            return address.load(dtype, lane_count)
        stride = self.parameters["input_inner_stride"]
        return concatenate([(address + stride * lane).load(dtype) for lane in range(lane_count)])

    def _store_elements(self, address: Value, elements: Value) -> None:
        if self._schedule.lanes != "strided_rows":
            return address.store(elements)
        for lane, element in enumerate(elements.split(1)):
            (address + self.parameters["output_inner_stride"] * lane).store(element)

"""The loops that every elementwise kernel shares: over rows, over the segments of a row, and over vectors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from quantal.backends.cpu.accessors.base import AccessPattern, IndexRange, OperandDescriptor, Segment
from quantal.backends.cpu.accessors.direct import DenseAccessor, UniformAccessor
from quantal.backends.cpu.accessors.patterns import classify_input, classify_output
from quantal.backends.cpu.accessors.transposed import TILE_COLUMNS, TransposedAccessor
from quantal.backends.cpu.launch_descriptor import IN_PLACE
from quantal.backends.cpu.lowering import DeferredShuffle, Lowering
from quantal.backends.cpu.outer_loops import AXIS_WORDS
from quantal.backends.cpu.target import Target
from quantal.backends.llvm.builder import POINTER, Function, Value, Variable
from quantal.dtypes import BOOL, INT64, INT128
from quantal.graph.cost import estimate_arithmetic_cost
from quantal.graph.expr import Expr
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program

_REDUCTION_LANE_COUNT = 16  # The same on every target, since it determines the order of a sum.
# The minimum `segment.length` for peeling one iteration to align accesses. Misaligned stores cost more than loads.
_MIN_PEELING_LENGTH, _MIN_STORE_PEELING_LENGTH = 2048, 256
_MAX_UNROLLED_COST = 128  # A larger loop body runs out of registers.
_MAX_OPTIMIZED_NODE_COUNT = 2000
_MIN_UNALIASED_DISTANCE = 160  # In bytes.
_MIN_STREAMING_BYTES = 24 << 20  # Above the last-level cache's size, reading a line before overwriting it is wasteful.


class KernelConfig(NamedTuple):
    """Everything about a loop nest that a kernel's code depends on."""

    lane_count: int
    patterns: tuple[AccessPattern, ...]
    is_streaming: bool  # Whether to prefetch the inputs, and to bypass the cache with the outputs.

    @property
    def is_tiled(self) -> bool:
        return any(pattern.accessor_type is TransposedAccessor for pattern in self.patterns)

    def count_input_values(self, program: Program) -> list[int]:
        """The number of distinct values that one iteration reads from each input."""
        return [pattern.count_values_per_iteration(self.lane_count) for pattern in self.patterns[: len(program.inputs)]]

    def count_element_bytes(self, program: Program) -> float:
        """The memory traffic for each element."""
        operands = zip(program.storages, self.patterns, strict=True)
        return sum(
            storage.size / storage.count for storage, pattern in operands if pattern.streams_memory(self.lane_count)
        )


def is_long_program(program: Program) -> bool:
    """Whether to compile `program` without LLVM's optimizations, whose time is superlinear in the size of a loop."""
    return len(program.nodes) > _MAX_OPTIMIZED_NODE_COUNT


def configure_kernel(program: Program, nest: LoopNest, target: Target) -> KernelConfig:
    lane_count = _select_lane_count(program, nest, target)
    inputs = [
        classify_input(storage, access, nest, lane_count)
        for storage, access in zip(program.inputs, nest.accesses, strict=False)
    ]
    outputs = map(classify_output, program.outputs, nest.accesses[len(inputs) :])
    config = KernelConfig(lane_count, (*inputs, *outputs), is_streaming=False)
    if nest.size * config.count_element_bytes(program) >= _MIN_STREAMING_BYTES and not config.is_tiled:
        return config._replace(is_streaming=True)
    return config


def _select_lane_count(program: Program, nest: LoopNest, target: Target) -> int:
    if any(output.reduction for output in program.outputs):
        return _REDUCTION_LANE_COUNT
    if is_long_program(program):
        return 16
    if any(
        node.dtype is INT128 or (node.op == "lookup" and node.args[0].dtype.bits + node.dtype.bits > 16)
        for node in program.nodes
    ):
        return 16  # These operations are scalar, so more lanes only make more code.
    if counts := [storage.count for storage in program.inputs if storage.count > 2]:
        # An iteration locates its GGUF block and unpacks the scales once. Other operands' scales must fit a register.
        has_blocked_operand = any(access.axes[-1].block > 1 for access in nest.accesses)
        return min(*counts, target.vector_bytes if has_blocked_operand else 64)
    inner_axes = [access.axes[-1] for access in nest.accesses]
    if target.max_unroll_factor == 1 or any(axis.block.bit_count() > 1 or axis.start for axis in inner_axes):
        return target.vector_bytes  # A PermutedAccessor loads one register of scales in an iteration.
    unroll_factor, cost = target.max_unroll_factor, estimate_arithmetic_cost(program.nodes)
    while unroll_factor > 1 and (
        cost * unroll_factor > _MAX_UNROLLED_COST or nest.shape[-1] < 8 * unroll_factor * target.vector_bytes
    ):
        unroll_factor //= 2
    return unroll_factor * target.vector_bytes


def generate_kernel_ir(program: Program, config: KernelConfig, target: Target) -> str:
    """A module whose function "kernel" processes a range of columns in a number of rows."""
    prepared = target.prepare(program, config.count_input_values(program), config.lane_count)
    constant_slots = {id(array): slot for slot, array in enumerate(program.constant_arrays)}
    return str(_KernelBuilder(prepared, config, target, constant_slots).f)


class _KernelBuilder:
    def __init__(self, program: Program, config: KernelConfig, target: Target, constant_slots: dict[int, int]) -> None:
        self.program, self.config, self.target, self.lane_count = program, config, target, config.lane_count
        self.f = f = Function("kernel", None, [POINTER] * 5 + [INT64] * 4, target.attributes)
        addresses, positions, row_axes, axes, constants, row_count, begin, end, flags = f.parameters
        self.accessors = []
        for slot, (pattern, storage) in enumerate(zip(config.patterns, program.storages, strict=True)):
            axis = [axes[slot * AXIS_WORDS + word] for word in range(AXIS_WORDS)]
            # The outer loops never pass rows from more than one block.
            row_stride = (row_axes[slot * AXIS_WORDS + 1] > 1).select(f.constant(0), row_axes[slot * AXIS_WORDS])
            descriptor = OperandDescriptor(addresses.load_pointer(slot), positions[slot], row_stride, *axis)
            self.accessors.append(pattern.accessor_type(target, self.lane_count, storage, descriptor, pattern))
        self.constants = {node: constants.load_pointer(constant_slots[id(node.array)]) for node in program.constants}
        self.constants |= {
            node: address.load(node.dtype) for node, address in self.constants.items() if node.op == "argument"
        }
        self.index = f.constant(0)
        self.lowering = Lowering(f, target, self.lane_count, self._read_leaf, self.constants.__getitem__)
        self.lowering.load_tables(program.nodes)
        # Processing an element twice is harmless, unless its result has replaced its input.
        allows_any_start = all(accessor.allows_any_start() for accessor in self.accessors)
        self.may_overlap = (flags & IN_PLACE).equals(0) & int(allows_any_start)
        with self._emit_tiles(IndexRange(f.constant(0), row_count), IndexRange(begin, end)) as (rows, columns):
            first_segment = self._compute_segment(columns.begin, columns)
            with f.emit_for_range(rows.end, rows.begin) as row:
                self._emit_row(row, columns, first_segment)
        if config.is_streaming and target.has_streaming_stores:
            f.call("llvm.x86.sse.sfence", None)
        f.ret()

    def _read_leaf(self, node: Expr) -> Value | DeferredShuffle:
        return self.accessors[node.slot].read(self.index) if node.op == "input" else self.constants[node]

    @contextmanager
    def _emit_tiles(self, rows: IndexRange, columns: IndexRange) -> Iterator[tuple[IndexRange, IndexRange]]:
        """Repeat the body for each tile. Without a transposed operand, there is only one."""
        if not self.config.is_tiled:
            yield rows, columns
            return
        row_count = min(accessor.tile_rows for accessor in self.accessors if isinstance(accessor, TransposedAccessor))
        with (
            self.f.emit_for_range(rows.end, rows.begin, row_count) as row,
            self.f.emit_for_range(columns.end, columns.begin, TILE_COLUMNS) as column,
        ):
            tile_rows = IndexRange(row, (row + row_count).minimum(rows.end))
            tile_columns = IndexRange(column, (column + TILE_COLUMNS).minimum(columns.end))
            for accessor in self.accessors:
                accessor.start_tile(tile_rows, tile_columns)
            yield tile_rows, tile_columns

    def _emit_row(self, row: Value, columns: IndexRange, first_segment: Segment) -> None:
        for accessor in self.accessors:
            accessor.start_row(row, columns)
        uniform_slots = [slot for slot, accessor in enumerate(self.accessors) if isinstance(accessor, UniformAccessor)]
        self.lowering.hoist_invariants(self.program.nodes, uniform_slots)
        segment_fields = [Variable(field) for field in first_segment]
        with self.f.emit_loop() as continue_if:
            segment = Segment(*(field.get() for field in segment_fields))
            for accessor in self.accessors:
                accessor.start_segment(segment)
            self._emit_vector_loop(segment)
            for accessor in self.accessors:
                accessor.end_segment(segment)
            continue_if((next_column := segment.first + segment.length) < columns.end)
            for field, value in zip(segment_fields, self._compute_segment(next_column, columns), strict=True):
                field.set(value)
        for accessor in self.accessors:
            accessor.end_row()

    def _compute_segment(self, first: Value, columns: IndexRange) -> Segment:
        length = columns.end - first
        if limits := [accessor.max_segment_length for accessor in self.accessors if accessor.max_segment_length]:
            length = length.minimum(min(limits))
        is_tail = length < self.lane_count
        return Segment(first, (is_tail | self.may_overlap).select(length, length & -self.lane_count), is_tail)

    def _emit_vector_loop(self, segment: Segment) -> None:
        """Up to three passes of one loop: a peeled iteration, the aligned bulk, and an overlapping final iteration."""
        f, last_index = self.f, segment.length - self.lane_count
        index, limit, second_start = Variable(f.constant(0)), Variable(last_index), Variable(last_index)
        if dense := [accessor for accessor in reversed(self.accessors) if isinstance(accessor, DenseAccessor)]:
            # Non-temporal stores must be aligned. Otherwise, align the operand with the widest elements.
            aligned = dense[0] if self.config.is_streaming else max(dense, key=lambda other: other.storage.size)
            is_store_bound = aligned is self.accessors[-1] and all(other.storage.size < 4 for other in dense[1:])
            min_length = (
                _MIN_STORE_PEELING_LENGTH if is_store_bound and aligned.storage.size >= 4 else _MIN_PEELING_LENGTH
            )
            with f.emit_if((segment.length >= min_length) & self.may_overlap):
                second_start.set(aligned.count_elements_to_alignment())
                limit.set((second_start.get() > 0).select(f.constant(0), last_index))
        may_bypass_cache = self._check_cache_bypass()
        with f.emit_loop() as continue_passes_if:
            with f.emit_loop() as continue_if:
                self.index = index.get()
                self._emit_iteration(may_bypass_cache)
                index.set(self.index + self.lane_count)
                continue_if(index.get() <= limit.get())
            continue_passes_if(index.get() < segment.length)
            index.set((limit.get() < last_index).select(second_start.get(), last_index))
            limit.set(last_index)

    def _check_cache_bypass(self) -> Value | None:
        """Whether to use non-temporal stores in the current segment. None if the kernel never does.

        They take twice as long if the output is slightly ahead of an input modulo the page size, since the processor
        then falsely detects a dependency of the next loads on the pending stores (4K aliasing).
        """
        output = self.accessors[-1]
        if not (self.config.is_streaming and self.target.has_streaming_stores and isinstance(output, DenseAccessor)):
            return None
        may_bypass_cache = self.f.constant(1, BOOL)
        for accessor in self.accessors[: len(self.program.inputs)]:
            if type(accessor) is DenseAccessor and accessor.storage.size == output.storage.size:
                distance = (output.window.to_integer() - accessor.window.to_integer()) & 4095
                may_bypass_cache &= distance.equals(0) | (distance >= _MIN_UNALIASED_DISTANCE)
        return may_bypass_cache

    def _emit_iteration(self, may_bypass_cache: Value | None) -> None:
        input_count = len(self.program.inputs)
        if self.config.is_streaming:
            for accessor in self.accessors[:input_count]:
                accessor.prefetch(self.index)
        values = [self.lowering.emit(output.value).broadcast_lanes(self.lane_count) for output in self.program.outputs]
        for accessor, value in zip(self.accessors[input_count:], values, strict=True):
            accessor.write(self.index, value, may_bypass_cache)

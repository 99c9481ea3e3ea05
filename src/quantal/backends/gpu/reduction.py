"""The kernel of a loop nest whose outputs are sums, minima or maxima. It adds floats in the same order as the CPU.

Each result belongs to a subgroup of work items. They share the iterations of the parallel loops, and then combine
their accumulators in a tree. The sequential loops repeat that, and add each tree's total to the result in turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from quantal.backends.gpu.builder import IntegerArguments, KernelBuilder
from quantal.backends.gpu.dialects import WARP_SIZE, Dialect
from quantal.backends.gpu.indexing import (
    NestEmitter,
    NestPattern,
    classify_lanes,
    classify_nest,
    compute_nest_arguments,
)
from quantal.backends.gpu.lowering import format_c_literal, format_c_type, format_from_bits, format_to_bits
from quantal.backends.gpu.schedule import compute_vector_length, list_dense_slots
from quantal.dtypes import UINT32, DType
from quantal.graph.expr import maximum, minimum
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Output, Program, get_reduction_identity, read_input

_SUM_LANE_COUNT = 16  # As on the CPU, since it fixes the order of a float sum.
_MIN_ITEM_ITERATIONS = 4
_FULL_ITEM_COUNT = 2**16  # Work items that keep a large GPU busy.


class ReductionSchedule(NamedTuple):
    pattern: NestPattern
    result_loops: tuple[int, ...]
    sequential_loops: tuple[int, ...]
    parallel_loops: tuple[int, ...]
    subgroup_size: int


def select_reduction_schedule(
    program: Program, nest: LoopNest, dialect: Dialect, is_aligned: bool
) -> ReductionSchedule:
    shape, result_axes = nest.shape, nest.accesses[-1].axes
    result_loops = tuple(loop for loop, axis in enumerate(result_axes) if axis.stride)
    reduced_loops = tuple(loop for loop, axis in enumerate(result_axes) if not axis.stride)
    tile, reduces_rows = [1] * len(shape), not result_axes[-1].stride
    if any(output.reduction == "add" and output.value.dtype.is_float for output in program.outputs):
        pattern = classify_nest(nest, tile)
        if reduces_rows:
            return ReductionSchedule(pattern, result_loops, reduced_loops[:-1], reduced_loops[-1:], _SUM_LANE_COUNT)
        return ReductionSchedule(pattern, result_loops, reduced_loops, (), 1)
    if reduces_rows and is_aligned and (dense_slots := list_dense_slots(nest)):
        lane_count = math.gcd(shape[-1], compute_vector_length(program, dense_slots))
        if all(classify_lanes(nest.accesses[slot], -1, lane_count) == "contiguous" for slot in dense_slots):
            tile[-1] = lane_count
    max_size = math.prod(shape[loop] for loop in reduced_loops) // (tile[-1] * _MIN_ITEM_ITERATIONS)
    if not reduces_rows:  # Adjacent results have adjacent inputs, so subgroups only make up for too few results.
        max_size = min(max_size, _FULL_ITEM_COUNT // math.prod(shape[loop] for loop in result_loops))
    subgroup_size = 1 << max(min(max_size, dialect.group_size), 1).bit_length() - 1
    return ReductionSchedule(classify_nest(nest, tile), result_loops, (), reduced_loops, subgroup_size)


def compute_reduction_geometry(
    nest: LoopNest, schedule: ReductionSchedule, group_size: int
) -> tuple[IntegerArguments, int]:
    """Return every integer argument that the kernel may name, and the number of work groups."""
    pattern, *loop_sets, subgroup_size = schedule
    counts = [math.prod(nest.shape[loop] // pattern.tile[loop] for loop in loops) for loops in loop_sets]
    arguments = compute_nest_arguments(nest, pattern)
    for name, count in zip(("result_count", "sequential_count", "parallel_count"), counts, strict=True):
        arguments[name] = pattern.counter_dtype, count
    return arguments, -(-counts[0] // (group_size // subgroup_size))


class Accumulator:
    """A C variable that holds a partial result of `output`."""

    def __init__(self, builder: KernelBuilder, output: Output, initial_value: str | None = None) -> None:
        self._builder, self.dtype = builder, output.value.dtype
        assert output.reduction in ("add", "min", "max")
        identity = format_c_literal(get_reduction_identity(output.reduction, self.dtype), self.dtype)
        self.name = builder.declare(self.dtype, initial_value or identity)
        value, total = read_input(0, output.storage), read_input(1, output.storage)
        self._combined = {"add": total + value, "min": minimum(value, total), "max": maximum(value, total)}[
            output.reduction
        ]

    def combine(self, values: Sequence[str]) -> str:
        """Return the statement that accumulates `values` in order."""
        total = self.name
        for value in values:
            total = self._builder.evaluate(self._combined, [value, total])
        return f"{self.name} = {total};"


def emit_subgroup_reduction(builder: KernelBuilder, accumulators: Sequence[Accumulator], subgroup_size: int) -> None:
    """Give each work item its subgroup's totals, by a tree that halves the subgroup. The whole group must call it."""
    buffers: list[str] = []
    for distance in (subgroup_size >> shift for shift in range(1, subgroup_size.bit_length())):
        if builder.dialect.has_ptx and distance < WARP_SIZE:
            others = [_emit_shuffle(builder, total.name, total.dtype, distance) for total in accumulators]
            builder.emit(*[total.combine([other]) for total, other in zip(accumulators, others, strict=True)])
            continue
        buffers = buffers or [builder.declare_local_array(total.dtype, builder.group_size) for total in accumulators]
        pairs = list(zip(accumulators, buffers, strict=True))
        builder.emit(*[f"{buffer}[LOCAL_ID] = {total.name};" for total, buffer in pairs], "BARRIER;")
        others = [builder.define(total.dtype, f"{buffer}[LOCAL_ID ^ {distance}]") for total, buffer in pairs]
        builder.emit(*[total.combine([other]) for total, other in zip(accumulators, others, strict=True)], "BARRIER;")


def _emit_shuffle(builder: KernelBuilder, name: str, dtype: DType, distance: int) -> str:
    bits = format_to_bits(name, dtype)
    words = [f"(u32)({bits} >> {shift})" for shift in range(0, dtype.bits, 32)]
    shuffled = [builder.define(UINT32, f"shuffle_xor({word}, {distance})") for word in words]
    return builder.define(dtype, format_from_bits(" | (u64)".join(shuffled) + " << 32" * (len(words) > 1), dtype))


def emit_reduction_kernel(builder: KernelBuilder, program: Program, schedule: ReductionSchedule) -> None:
    pattern, result_loops, sequential_loops, parallel_loops, subgroup_size = schedule
    emitter, counter = NestEmitter(builder, pattern), format_c_type(pattern.counter_dtype)
    # Work items beyond the last result repeat it, so that all of them reach each barrier.
    builder.emit(
        f"{counter} group = GROUP_ID;",
        f"{counter} subgroup = group * {builder.group_size // subgroup_size} + LOCAL_ID / {subgroup_size};",
        f"{counter} result = min(subgroup, result_count - 1), member = LOCAL_ID % {subgroup_size};",
    )
    indices = emitter.unravel_tile_index("result", result_loops)
    outputs = list(enumerate(program.outputs, len(program.inputs)))
    positions = [emitter.compute_position(slot, indices, {}) for slot, _ in outputs]
    is_writer = "member == 0 && subgroup < result_count"
    totals = [Accumulator(builder, output) for output in program.outputs]
    with builder.open_scope(f"if ({is_writer})"):
        for (slot, output), position, total in zip(outputs, positions, totals, strict=True):
            builder.emit(f"{total.name} = {builder.load(slot, output.storage, position)};")
    builder.emit(*["#pragma unroll 4"] * (not parallel_loops))
    with builder.open_scope(
        f"for ({counter} outer = 0; outer < {'sequential_count' if sequential_loops else 1}; outer++)"
    ):
        indices |= emitter.unravel_tile_index("outer", sequential_loops)
        partials = [Accumulator(builder, output) for output in program.outputs]
        builder.emit("#pragma unroll 4")
        limit = "parallel_count" if parallel_loops else 1
        with builder.open_scope(f"for ({counter} inner = member; inner < {limit}; inner += {subgroup_size})"):
            indices |= emitter.unravel_tile_index("inner", parallel_loops)
            inner_loop, lanes = len(pattern.tile) - 1, range(pattern.tile[-1])
            inputs = [emitter.load_inputs(program.inputs, indices, {inner_loop: lane}) for lane in lanes]
            values = [[builder.evaluate(output.value, names) for names in inputs] for output in program.outputs]
            builder.emit(*map(Accumulator.combine, partials, values))
        emit_subgroup_reduction(builder, partials, subgroup_size)
        builder.emit(*[total.combine([partial.name]) for total, partial in zip(totals, partials, strict=True)])
    with builder.open_scope(f"if ({is_writer})"):
        for (slot, output), position, total in zip(outputs, positions, totals, strict=True):
            builder.store(slot, output.storage, position, [total.name])

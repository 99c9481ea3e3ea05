"""Emits the index arithmetic of a loop nest: from a flat index to each loop's, and on to each operand's position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from quantal.backends.gpu.basic_block import Index, create_constant_index
from quantal.backends.gpu.builder import IntegerArguments, KernelBuilder, compute_divisor_arguments
from quantal.dtypes import INT64, UINT32, UINT64, DType
from quantal.graph.loop_nest import Axis, IndexMap, LoopNest
from quantal.graph.program import StorageFormat

type LaneLayout = Literal["uniform", "contiguous", "strided"]  # Contiguous implies aligned.


class AxisPattern(NamedTuple):
    """The compile-time properties of an Axis."""

    stride: Literal[0, 1] | None  # None if it is a run-time argument.
    has_block: bool
    has_period: bool
    lane_layout: LaneLayout  # Of the elements that one work item accesses along this loop.


class OperandPattern(NamedTuple):
    """The compile-time properties of an IndexMap."""

    axes: tuple[AxisPattern, ...]
    has_offset: bool
    index_slot: int  # The first operand with the same IndexMap, whose positions are reused.


class NestPattern(NamedTuple):
    """The compile-time properties of a LoopNest."""

    operands: tuple[OperandPattern, ...]
    tile: tuple[int, ...]  # The consecutive iterations of each loop that one work item processes together.
    counter_dtype: DType


def classify_lanes(access: IndexMap, loop: int, lane_count: int) -> LaneLayout:
    """Return how `lane_count` iterations of `loop` are laid out, if the first one's index is a multiple of that."""
    stride, block, start, period = access.axes[loop]
    if not stride or (block > 1 and not math.gcd(block, start) % lane_count):
        return "uniform"
    other_strides = [axis.stride for other, axis in enumerate(access.axes) if other != loop % len(access.axes)]
    is_aligned = not math.gcd(period, access.offset, *other_strides) % lane_count
    return "contiguous" if stride == block == 1 and is_aligned else "strided"


def classify_nest(nest: LoopNest, tile: Sequence[int]) -> NestPattern:
    def classify_axis(access: IndexMap, loop: int) -> AxisPattern:
        axis, lane_layout = access.axes[loop], classify_lanes(access, loop, tile[loop])
        if not axis.stride:
            return AxisPattern(0, False, False, lane_layout)
        has_unit_stride = axis.stride == 1 and (loop == len(tile) - 1 or tile[loop] > 1)
        return AxisPattern(1 if has_unit_stride else None, axis.block > 1, axis.period > 0, lane_layout)

    operands = tuple(
        OperandPattern(
            tuple(classify_axis(access, loop) for loop in range(len(tile))),
            bool(access.offset),
            nest.accesses.index(access),
        )
        for access in nest.accesses
    )
    max_index = nest.size + max(axis.block for access in nest.accesses for axis in access.axes)
    return NestPattern(operands, tuple(tile), UINT32 if max_index < 2**31 else UINT64)


def compute_nest_arguments(nest: LoopNest, pattern: NestPattern) -> IntegerArguments:
    """Return every argument that a NestEmitter may name. `tile_count0` is the number of tiles in loop 0."""
    arguments: IntegerArguments = {}
    divisors = {f"tile_count{loop}": extent // pattern.tile[loop] for loop, extent in enumerate(nest.shape)}
    for slot, access in enumerate(nest.accesses):
        arguments[f"offset{slot}"] = INT64, access.offset
        for loop, axis in enumerate(access.axes):
            arguments[f"stride{slot}_{loop}"] = INT64, axis.stride
            if axis != Axis(axis.stride):
                arguments[f"start{slot}_{loop}"] = pattern.counter_dtype, axis.start
                divisors |= {f"block{slot}_{loop}": axis.block, f"period{slot}_{loop}": axis.period}
    for name, divisor in divisors.items():
        arguments |= compute_divisor_arguments(name, divisor, pattern.counter_dtype)
    return arguments


class NestEmitter:
    """Emits positions and loads. `indices` name the index in each loop of a tile's first element."""

    def __init__(self, builder: KernelBuilder, pattern: NestPattern) -> None:
        self._builder, self._pattern = builder, pattern

    def define_counter(self, expression: str) -> str:
        return self._builder.define(self._pattern.counter_dtype, expression)

    def unravel_index(self, flat_index: str, divisors: Sequence[str]) -> list[str]:
        """Split a C-order index into one for each of `divisors`, which name the extents."""
        flat_index, indices = self.define_counter(flat_index), []
        for divisor in reversed(divisors[1:]):
            indices.append(self._builder.compute_remainder(flat_index, divisor))
            flat_index = self._builder.divide(flat_index, divisor)
        return [flat_index, *reversed(indices)][: len(divisors)]

    def unravel_tile_index(self, flat_index: str, loops: Sequence[int]) -> dict[int, str]:
        """Return the index in each of `loops` of the first element of a tile, which are counted in C order."""
        indices = self.unravel_index(flat_index, [f"tile_count{loop}" for loop in loops])
        return {
            loop: self.define_counter(f"{index} * {self._pattern.tile[loop]}")
            for loop, index in zip(loops, indices, strict=True)
        }

    def compute_position(self, slot: int, indices: dict[int, str], lanes: dict[int, int]) -> Index:
        """Return the position of the element that is `lanes[loop]` iterations into the tile in each loop."""
        builder, operand = self._builder, self._pattern.operands[slot]
        terms, alignment, offset = [f"offset{operand.index_slot}"] * operand.has_offset, 1, 0
        for loop, axis in enumerate(operand.axes):
            if axis.stride == 0:
                continue
            suffix, index, lane = f"{operand.index_slot}_{loop}", indices[loop], lanes.get(loop)
            if lane is not None and axis.lane_layout == "contiguous" and self._pattern.tile[loop] > 1:
                alignment, offset = self._pattern.tile[loop], lane
            elif lane and axis.lane_layout == "strided":
                index = self.define_counter(f"{index} + {lane}")
            if axis.has_block:
                index = builder.divide(self.define_counter(f"{index} + start{suffix}"), f"block{suffix}")
            if axis.has_period:
                index = builder.compute_remainder(index, f"period{suffix}")
            terms.append(f"(i64){index}" + f" * stride{suffix}" * (axis.stride is None))
        return Index(builder.define(INT64, " + ".join(terms)), alignment, offset) if terms else create_constant_index(0)

    def load_inputs(
        self, storages: Sequence[StorageFormat], indices: dict[int, str], lanes: dict[int, int]
    ) -> list[str]:
        return [
            self._builder.load(slot, storage, self.compute_position(slot, indices, lanes))
            for slot, storage in enumerate(storages)
        ]

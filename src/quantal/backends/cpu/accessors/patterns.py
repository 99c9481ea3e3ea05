"""Selects the accessor for each operand."""

from __future__ import annotations

import math

from quantal.backends.cpu.accessors.base import AccessPattern
from quantal.backends.cpu.accessors.direct import (
    MAX_PERMUTED_BLOCK,
    BlockedAccessor,
    DenseAccessor,
    DenseOutputAccessor,
    PermutedAccessor,
    ReusedAccessor,
    UniformAccessor,
)
from quantal.backends.cpu.accessors.reducing import DenseReductionAccessor, HistogramAccessor, RowReductionAccessor
from quantal.backends.cpu.accessors.staged import (
    MAX_PERIOD_LENGTH,
    PeriodicAccessor,
    RepeatedAccessor,
    StridedAccessor,
    StridedOutputAccessor,
)
from quantal.backends.cpu.accessors.transposed import TransposedAccessor
from quantal.graph.loop_nest import Axis, IndexMap, LoopNest
from quantal.graph.program import Output, StorageFormat

_PERMUTED_BLOCKS = range(5, MAX_PERMUTED_BLOCK + 1)
_SHUFFLED_STRIDES = (-1, 2, 3, 4)  # A contiguous load and a shuffle are faster than scalar loads.


def classify_input(storage: StorageFormat, access: IndexMap, nest: LoopNest, lane_count: int) -> AccessPattern:
    *outer, inner = access.axes
    if inner.stride == 0:
        return AccessPattern(UniformAccessor)
    if inner.period:
        assert inner.block * inner.period <= MAX_PERIOD_LENGTH
        return AccessPattern(PeriodicAccessor)
    if inner.block > 1:
        return _classify_blocked_input(storage, inner, nest.shape[-1], lane_count)
    if inner.stride != 1 and storage.fetch is None:
        # Tiles change the order of the elements, on which the result of a reduction may depend.
        if outer and outer[-1] == Axis(1) and nest.shape[-2] * storage.size >= 16 > storage.size and not nest.chunk:
            return AccessPattern(TransposedAccessor)
        if inner.stride in _SHUFFLED_STRIDES:
            return AccessPattern(StridedAccessor, stride=inner.stride)
    is_aligned = math.gcd(access.offset, *(axis.stride for axis in outer)) % min(storage.count, lane_count) == 0
    if inner.stride != 1 or not is_aligned:
        return AccessPattern(StridedAccessor)
    return AccessPattern(ReusedAccessor if outer and not access.is_tensor and not outer[-1].stride else DenseAccessor)


def _classify_blocked_input(storage: StorageFormat, axis: Axis, width: int, lane_count: int) -> AccessPattern:
    if axis.stride == 1 and not axis.start and axis.block.bit_count() == 1:
        if axis.block >= lane_count:
            return AccessPattern(BlockedAccessor)
        return AccessPattern(DenseAccessor, repeat=axis.block)
    fills_register = axis.stride == 1 and storage.size == 4 and width >= 16 * axis.block
    return AccessPattern(PermutedAccessor if fills_register and axis.block in _PERMUTED_BLOCKS else RepeatedAccessor)


def classify_output(output: Output, access: IndexMap) -> AccessPattern:
    stride = access.axes[-1].stride
    if output.reduction == "count":
        return AccessPattern(HistogramAccessor)
    if output.reduction:
        assert stride in (0, 1)
        return AccessPattern(DenseReductionAccessor if stride else RowReductionAccessor, reduction=output.reduction)
    return AccessPattern(DenseOutputAccessor if stride == 1 else StridedOutputAccessor)

"""Outputs that combine many elements into one."""

from __future__ import annotations

from quantal.backends.cpu.accessors.base import IndexRange, OperandAccessor, Segment
from quantal.backends.cpu.accessors.direct import DenseAccessor, DenseOutputAccessor
from quantal.backends.cpu.accessors.staged import StridedOutputAccessor
from quantal.backends.cpu.lowering import emit_min_max
from quantal.backends.llvm.builder import Value, Variable
from quantal.dtypes import UINT8
from quantal.graph.program import get_reduction_identity


class DenseReductionAccessor(DenseOutputAccessor):
    """Each column is combined into its own output element."""

    _load_tail = DenseAccessor._load_tail

    def write(self, index: Value, value: Value, may_bypass_cache: Value | None) -> None:
        (self.window + index * self.dtype.size).store(_combine_values(self.pattern.reduction, value, self.read(index)))


class RowReductionAccessor(OperandAccessor):
    """A row is reduced to one result: first lane by lane, and then across the lanes in a fixed order."""

    @staticmethod
    def count_values_per_iteration(lane_count: int) -> int:
        return 1

    def start_row(self, row: Value, columns: IndexRange) -> None:
        super().start_row(row, columns)
        assert self.pattern.reduction is not None
        self.total = Variable(
            self.f.constant(get_reduction_identity(self.pattern.reduction, self.dtype), self.dtype).broadcast_lanes(
                self.lane_count
            )
        )

    def start_segment(self, segment: Segment) -> None:
        self.previous_total = self.total.get()

    def write(self, index: Value, value: Value, may_bypass_cache: Value | None) -> None:
        self.total.set(_combine_values(self.pattern.reduction, value, self.total.get()))

    def end_segment(self, segment: Segment) -> None:
        with self.f.emit_if(segment.is_tail, is_rare=True):
            is_valid_lane = self.f.constant_vector(range(self.lane_count), UINT8) < segment.length.convert(
                "trunc", UINT8
            )
            self.total.set(is_valid_lane.select(self.total.get(), self.previous_total))

    def end_row(self) -> None:
        total, address = self.total.get(), self.descriptor.address + self.position * self.dtype.size
        while total.lane_count > 1:
            total = _combine_values(self.pattern.reduction, *total.split(total.lane_count // 2))
        address.store(_combine_values(self.pattern.reduction, total, address.load(self.dtype)))


class HistogramAccessor(StridedOutputAccessor):
    """Each element increments the counter that it indexes, relative to the output's position."""

    def end_segment(self, segment: Segment) -> None:
        with self.f.emit_for_range(segment.length) as index:
            first = self.position + (segment.first + index) * self.descriptor.stride
            counter = (
                self.descriptor.address + (first + self._get_scratch_address(index).load(self.dtype)) * self.dtype.size
            )
            counter.store(counter.load(self.dtype) + 1)


def _combine_values(reduction: str | None, value: Value, total: Value) -> Value:
    assert reduction is not None
    return total + value if reduction == "add" else emit_min_max(reduction, value, total)

"""The interface between the kernel's loops and its operands."""

from __future__ import annotations

from typing import NamedTuple

from quantal.backends.cpu.lowering import DeferredShuffle, Ramp, emit_element_load
from quantal.backends.cpu.target import Target
from quantal.backends.llvm.builder import Value
from quantal.graph.program import ReductionKind, StorageFormat


class OperandDescriptor(NamedTuple):
    """An operand's run-time address and strides. The last four fields are its Axis in the innermost loop."""

    address: Value
    position: Value  # Of the first row.
    row_stride: Value
    stride: Value
    block: Value
    start: Value
    period: Value


class IndexRange(NamedTuple):
    begin: Value
    end: Value


class Segment(NamedTuple):
    """Consecutive columns of one row."""

    first: Value
    length: Value  # A multiple of the lane count, unless it is a tail or the last iteration may overlap another.
    is_tail: Value  # Whether `length` is less than the lane count.


class AccessPattern(NamedTuple):
    """Everything about an operand's index map that the kernel's code depends on."""

    accessor_type: type[OperandAccessor]
    repeat: int = 1  # The number of consecutive lanes that share an element.
    reduction: ReductionKind | None = None
    stride: int = 0  # A small stride that is compiled in, or 0.

    def count_values_per_iteration(self, lane_count: int) -> int:
        return self.accessor_type.count_values_per_iteration(lane_count) // self.repeat

    def streams_memory(self, lane_count: int) -> bool:
        """Whether the operand contributes to the memory traffic."""
        return not self.accessor_type.stays_in_cache and self.count_values_per_iteration(lane_count) > 4


class OperandAccessor:
    """Emits one operand's code. The kernel calls the hooks in the order of their definition."""

    max_segment_length: int | None = None
    stays_in_cache = False

    def __init__(
        self,
        target: Target,
        lane_count: int,
        storage: StorageFormat,
        descriptor: OperandDescriptor,
        pattern: AccessPattern,
    ) -> None:
        self.target, self.lane_count, self.storage, self.descriptor = target, lane_count, storage, descriptor
        self.f, self.dtype, self.pattern = descriptor.address.f, storage.dtype, pattern

    @staticmethod
    def count_values_per_iteration(lane_count: int) -> int:
        return lane_count

    def allows_any_start(self) -> bool:
        """Whether an iteration may start at any element, including one that an earlier iteration has processed."""
        return self.pattern.reduction != "add"

    def start_tile(self, rows: IndexRange, columns: IndexRange) -> None:
        """Called only in a kernel with a transposed operand."""

    def start_row(self, row: Value, columns: IndexRange) -> None:
        self.position = self.descriptor.position + row * self.descriptor.row_stride

    def start_segment(self, segment: Segment) -> None:
        """Prepare for the iterations over `segment`."""

    def prefetch(self, index: Value) -> None:
        """Prefetch the memory that a later iteration will access."""

    def read(self, index: Value) -> Value | DeferredShuffle:
        """The elements from `index` on, relative to the segment."""
        raise NotImplementedError

    def write(self, index: Value, value: Value, may_bypass_cache: Value | None) -> None:
        """Store from `index` on. `may_bypass_cache` is None in a kernel without non-temporal stores."""
        raise NotImplementedError

    def end_segment(self, segment: Segment) -> None:
        """Store what the iterations over `segment` have staged."""

    def end_row(self) -> None:
        """Store what the row has accumulated."""

    def _load_element(self, position: Value | Ramp) -> Value:
        return emit_element_load(self.target, self.storage, self.descriptor.address, position)

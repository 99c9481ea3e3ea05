"""Accessors that copy their operand through a scratch buffer, one segment at a time."""

from __future__ import annotations

from quantal.backends.cpu.accessors.base import IndexRange, OperandAccessor, Segment
from quantal.backends.cpu.lowering import Ramp
from quantal.backends.llvm.builder import Value, Variable, concatenate

SEGMENT_LENGTH = 1024  # Elements staged at a time: a few such buffers fit the first-level cache.
MAX_PERIOD_LENGTH = 160
_GROUP_LENGTH = 16  # The number of elements that are staged together.


class StagedAccessor(OperandAccessor):
    max_segment_length = SEGMENT_LENGTH

    def start_row(self, row: Value, columns: IndexRange) -> None:
        super().start_row(row, columns)
        self.scratch = self.window = self.f.allocate_scratch(
            (SEGMENT_LENGTH + MAX_PERIOD_LENGTH + max(self.lane_count, _GROUP_LENGTH)) * self.dtype.size
        )

    def _get_scratch_address(self, index: Value) -> Value:
        return self.scratch + index * self.dtype.size

    def _fill_scratch(self, first: Value, stop: Value, value: Value) -> None:
        """Set the elements from `first` to `stop` to `value`. Some after `stop` may be overwritten too."""
        index = Variable(first)
        with self.f.emit_loop() as continue_if:
            self._get_scratch_address(index.get()).store(value.broadcast_lanes(_GROUP_LENGTH))
            index.set(index.get() + _GROUP_LENGTH)
            continue_if(index.get() < stop)

    def read(self, index: Value) -> Value:
        return (self.window + index * self.dtype.size).load(self.dtype, self.lane_count)


class StridedAccessor(StagedAccessor):
    """Elements at any stride, and packed elements whose start is not aligned to an iteration."""

    def start_segment(self, segment: Segment) -> None:
        f, stride, counter = self.f, self.descriptor.stride, Variable(self.f.constant(0))
        origin = self.position + segment.first * stride
        alignment = min(self.storage.count, self.lane_count)
        is_vector_load = self.storage.count > 1 or self.pattern.stride != 0
        group_length = self.lane_count if self.storage.count > 1 else _GROUP_LENGTH
        with f.emit_loop() as continue_if:
            index = counter.get()
            continue_if(index < segment.length)
            position, is_full_group = origin + index * stride, index + group_length <= segment.length
            if self.storage.count > 1:
                is_full_group &= stride.equals(1) & (position % alignment).equals(0)
            with f.emit_if(is_full_group) as otherwise:
                if is_vector_load:
                    offsets = tuple(lane * (self.pattern.stride or 1) for lane in range(group_length))
                    self._get_scratch_address(index).store(self._load_element(Ramp(position, offsets, alignment)))
                else:
                    elements = [self._load_element(position + stride * lane) for lane in range(group_length)]
                    store_length = 16 // self.dtype.size
                    for first in range(0, group_length, store_length):
                        vector = concatenate(elements[first : first + store_length])
                        self._get_scratch_address(index + first).store(vector)
                counter.set(index + group_length)
                otherwise()
                self._get_scratch_address(index).store(self._load_element(position))
                counter.set(index + 1)


class StridedOutputAccessor(StagedAccessor):
    def write(self, index: Value, value: Value, may_bypass_cache: Value | None) -> None:
        self._get_scratch_address(index).store(value)

    def end_segment(self, segment: Segment) -> None:
        stride = self.descriptor.stride * self.dtype.size
        origin = self.descriptor.address + self.position * self.dtype.size + segment.first * stride
        with self.f.emit_for_range(segment.length) as index:
            (origin + index * stride).store(self._get_scratch_address(index).load(self.dtype))


class RepeatedAccessor(StagedAccessor):
    """One element for each block of any size: the scales of short rows, or of a slice that starts inside a block."""

    def start_segment(self, segment: Segment) -> None:
        block, stride, origin = self.descriptor.block, self.descriptor.stride, segment.first + self.descriptor.start
        position = Variable(self.position + origin // block * stride)
        first, stop = Variable(self.f.constant(0)), Variable(block - origin % block)
        with self.f.emit_loop() as continue_if:
            self._fill_scratch(first.get(), stop.get().minimum(segment.length), self._load_element(position.get()))
            continue_if(stop.get() < segment.length)
            position.set(position.get() + stride)
            first.set(stop.get())
            stop.set(stop.get() + block)


class PeriodicAccessor(StagedAccessor):
    """A short pattern that repeats, such as the scales of three channels that come last. It is staged once."""

    stays_in_cache = True

    def start_row(self, row: Value, columns: IndexRange) -> None:
        super().start_row(row, columns)
        block, period = self.descriptor.block, self.descriptor.period
        self.period_length = block * period
        with self.f.emit_if(block.equals(1) & self.descriptor.stride.equals(1)) as otherwise:
            self.f.copy_memory(
                self.scratch, self.descriptor.address + self.position * self.dtype.size, period * self.dtype.size
            )
            otherwise()
            with self.f.emit_for_range(period) as index:
                element = self._load_element(self.position + index * self.descriptor.stride)
                self._fill_scratch(index * block, index * block + block, element)
        filled_count = Variable(self.period_length)
        required_count = (columns.end - columns.begin).minimum(SEGMENT_LENGTH) + self.period_length
        with self.f.emit_loop() as continue_if:
            continue_if(filled_count.get() < required_count)
            copy_count = filled_count.get().minimum(required_count - filled_count.get())
            self.f.copy_memory(
                self._get_scratch_address(filled_count.get()), self.scratch, copy_count * self.dtype.size
            )
            filled_count.set(filled_count.get() + copy_count)

    def start_segment(self, segment: Segment) -> None:
        self.window = self._get_scratch_address(segment.first % self.period_length)

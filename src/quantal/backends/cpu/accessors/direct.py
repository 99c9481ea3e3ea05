"""Accessors that load from and store to an operand's memory directly."""

from __future__ import annotations

from quantal.backends.cpu.accessors.base import IndexRange, OperandAccessor, Segment
from quantal.backends.cpu.lowering import DeferredShuffle, Ramp, emit_element_load, pack_nibbles
from quantal.backends.cpu.target import resize_integer
from quantal.backends.llvm.builder import Value, Variable
from quantal.dtypes import INT16, INT32

MAX_PERMUTED_BLOCK = 63  # n * ceil(2**16 / block) >> 16 is n // block for all n < 16 * block.
_CACHE_LINE_BYTES = 64
_PREFETCH_DISTANCE = 4096  # In bytes. Hardware prefetchers do not cross page boundaries.


class UniformAccessor(OperandAccessor):
    """One element for the whole row."""

    @staticmethod
    def count_values_per_iteration(lane_count: int) -> int:
        return 1

    def start_row(self, row: Value, columns: IndexRange) -> None:
        super().start_row(row, columns)
        self.value = self._load_element(self.position)

    def read(self, index: Value) -> Value:
        return self.value


class BlockedAccessor(OperandAccessor):
    """One element for each block of 2**k columns, where 2**k is at least the lane count."""

    @staticmethod
    def count_values_per_iteration(lane_count: int) -> int:
        return 1

    def allows_any_start(self) -> bool:
        return False

    def start_segment(self, segment: Segment) -> None:
        self.first_column, self.shift = segment.first, self.f.call_intrinsic("ctpop", self.descriptor.block - 1)

    def read(self, index: Value) -> Value:
        return self._load_element(self.position + (self.first_column + index >> self.shift))


class DenseAccessor(OperandAccessor):
    """Contiguous elements, which may be packed, or may each apply to `pattern.repeat` consecutive columns."""

    def allows_any_start(self) -> bool:
        return self.storage.count == self.pattern.repeat == 1 and super().allows_any_start()

    def start_segment(self, segment: Segment) -> None:
        count, size = self.storage.count, self.storage.size
        position = self.position + segment.first // self.pattern.repeat
        self.index_in_block, self.memory = position % count, self.descriptor.address + position // count * size
        element_count = self.index_in_block + (segment.length + (self.pattern.repeat - 1)) // self.pattern.repeat
        self.tail_size = (element_count + (count - 1)) // count * size
        self.scratch = self.f.allocate_scratch((self.lane_count // count + 2) * size)
        window = Variable(self.memory)
        with self.f.emit_if(segment.is_tail, is_rare=True):
            window.set(self.scratch)
            self._load_tail()
        self.window = window.get()

    def count_elements_to_alignment(self) -> Value:
        return -self.window.to_integer() % _CACHE_LINE_BYTES // self.storage.size % self.lane_count

    def prefetch(self, index: Value) -> None:
        if self.storage.count == self.pattern.repeat == 1:
            for line in range(0, self.lane_count * self.storage.size, _CACHE_LINE_BYTES):
                address = self.window + (index * self.storage.size + (_PREFETCH_DISTANCE + line))
                self.f.prefetch_data(address)

    def _load_tail(self) -> None:
        self.f.copy_memory(self.scratch, self.memory, self.tail_size)

    def read(self, index: Value) -> Value:
        offsets = tuple(lane // self.pattern.repeat for lane in range(self.lane_count))
        positions = Ramp(
            self.index_in_block + index // self.pattern.repeat, offsets, min(self.storage.count, self.lane_count)
        )
        return emit_element_load(self.target, self.storage, self.window, positions)


class ReusedAccessor(DenseAccessor):
    """Contiguous elements that every row reads again, as with channels last."""

    stays_in_cache = True

    def prefetch(self, index: Value) -> None:
        pass


class DenseOutputAccessor(DenseAccessor):
    def _load_tail(self) -> None:
        pass

    def write(self, index: Value, value: Value, may_bypass_cache: Value | None) -> None:
        if self.storage.count == 2:
            value = pack_nibbles(value)
        address = self.window + index // self.storage.count * self.storage.size
        if may_bypass_cache is None or value.lane_count * value.dtype.size < 16:
            address.store(value)
            return
        with self.f.emit_if((address.to_integer() & 15).equals(0) & may_bypass_cache) as otherwise:
            self.f.emit_statement(f"store {value}, {address}, align 16, !nontemporal !{{i32 1}}")
            otherwise()
            address.store(value)

    def end_segment(self, segment: Segment) -> None:
        with self.f.emit_if(segment.is_tail, is_rare=True):
            self.f.copy_memory(self.memory, self.scratch, self.tail_size)


class PermutedAccessor(OperandAccessor):
    """One 32-bit element for each block of 5 or more columns. An iteration loads and permutes one register of them."""

    max_segment_length = 2**16  # Bounds `index`, so that multiplying by `reciprocal` divides exactly.

    @staticmethod
    def count_values_per_iteration(lane_count: int) -> int:
        return lane_count // 4

    def start_row(self, row: Value, columns: IndexRange) -> None:
        super().start_row(row, columns)
        block, self.width = self.descriptor.block, self.target.vector_bytes // 4
        self.last_window = ((columns.end - 1 + self.descriptor.start) // block - (self.width - 1)).maximum(0)
        self.reciprocal = (block + (2**32 - 1)) // block
        # Entry i is i // block. An iteration's shuffle mask is a window of it.
        self.block_indices = self.f.allocate_scratch(4 * (self.width * MAX_PERMUTED_BLOCK + 2 * self.lane_count))
        short_reciprocal = resize_integer((block + (2**16 - 1)) // block, INT16)
        with self.f.emit_for_range(block * self.width + self.lane_count, step=self.lane_count) as first:
            indices = resize_integer(first, INT16) + self.f.constant_vector(range(self.lane_count), INT16)
            quotients = self.target.mul_high(indices, short_reciprocal)
            (self.block_indices + first * 4).store(resize_integer(quotients, INT32))

    def start_segment(self, segment: Segment) -> None:
        origin = segment.first + self.descriptor.start
        self.first_block, self.phase = origin // self.descriptor.block, origin % self.descriptor.block

    def read(self, index: Value) -> DeferredShuffle:
        block = self.first_block + ((self.phase + index) * self.reciprocal >> 32)
        window = block.minimum(self.last_window)
        elements = (self.descriptor.address + (self.position + window) * 4).load(self.dtype, self.width)
        phase = self.phase + index - (window - self.first_block) * self.descriptor.block
        return DeferredShuffle(elements, (self.block_indices + phase * 4).load(INT32, self.lane_count))

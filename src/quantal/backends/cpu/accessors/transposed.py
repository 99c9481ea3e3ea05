"""An input that is contiguous across rows and not along them. Each tile is transposed in registers into a buffer."""

from __future__ import annotations

from collections.abc import Sequence

from quantal.backends.cpu.accessors.base import IndexRange, OperandAccessor, Segment
from quantal.backends.cpu.target import interleave_in_lane
from quantal.backends.llvm.builder import Value, concatenate

TILE_COLUMNS = 256
MAX_TILE_ROWS = 64


class TransposedAccessor(OperandAccessor):
    @property
    def tile_rows(self) -> int:
        """Enough rows to use all of each cache line that a tile reads."""
        return max(MAX_TILE_ROWS // self.dtype.size, 16)

    def start_tile(self, rows: IndexRange, columns: IndexRange) -> None:
        f, size, descriptor = self.f, self.dtype.size, self.descriptor
        # The padding holds the excess lanes of a tail, and spreads the rows over the cache's sets.
        self._pitch = (TILE_COLUMNS + self.lane_count) * size
        self._buffer, self._rows, self._columns = f.allocate_scratch(self.tile_rows * self._pitch), rows, columns
        row_count, column_count = rows.end - rows.begin, columns.end - columns.begin
        stride = descriptor.stride * size
        source = descriptor.address + ((descriptor.position + rows.begin) * size + columns.begin * stride)
        block_rows = 16 // size
        block_columns = min(self.target.vector_bytes, 32) // size
        with f.emit_if((row_count >= block_rows) & (column_count >= block_columns)) as otherwise:
            # The last block in each direction overlaps the previous one.
            with (
                f.emit_for_range((column_count + (block_columns - 1)) // block_columns) as column_block,
                f.emit_for_range((row_count + (block_rows - 1)) // block_rows) as row_block,
            ):
                column = (column_block * block_columns).minimum(column_count - block_columns)
                row = (row_block * block_rows).minimum(row_count - block_rows)
                address, chunks = source + (column * stride + row * size), []
                for _ in range(block_columns):
                    chunks.append(address.load(self.dtype, block_rows))
                    address += stride
                destination = self._buffer + (row * self._pitch + column * size)
                registers = [concatenate(chunks[first::block_rows]) for first in range(block_rows)]
                for offset, register in enumerate(_transpose_in_lane(registers)):
                    (destination + offset * self._pitch).store(register)
            otherwise()
            with f.emit_for_range(row_count) as row, f.emit_for_range(column_count) as column:
                element = (source + (column * stride + row * size)).load(self.dtype)
                (self._buffer + (row * self._pitch + column * size)).store(element)

    def start_row(self, row: Value, columns: IndexRange) -> None:
        self._row_buffer = self._buffer + (row - self._rows.begin) * self._pitch

    def start_segment(self, segment: Segment) -> None:
        self._window = self._row_buffer + (segment.first - self._columns.begin) * self.dtype.size

    def read(self, index: Value) -> Value:
        return (self._window + index * self.dtype.size).load(self.dtype, self.lane_count)


def _transpose_in_lane(registers: Sequence[Value]) -> Sequence[Value]:
    """Transpose the square matrix that the registers hold in each 128-bit lane, by repeated perfect shuffles."""
    half = len(registers) // 2
    for _ in range(half.bit_length()):
        pairs = zip(registers[:half], registers[half:], strict=True)
        registers = [register for low, high in pairs for register in interleave_in_lane(low, high)]
    return registers

"""The fields of a block. One description of a field serves both to read it and to write it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from quantal.dtypes import FLOAT32, INT8, INT32, UINT8, UINT16, UINT32, DType
from quantal.graph.expr import Expr, from_half, where
from quantal.graph.program import StorageBlock


class BitSlice(NamedTuple):
    """`width` consecutive bits of an entry, and their position in the block. A slice lies within one byte."""

    entry_bit: int
    block_bit: int
    width: int


class Field(ABC):
    """An array of integer entries in a block."""

    @abstractmethod
    def read(self, block: StorageBlock, index: Expr) -> Expr:
        """The entry at an int64 index, as an integer."""

    @abstractmethod
    def locate(self, index: int) -> Iterator[BitSlice]:
        """The position of each bit of the entry at `index`."""

    def read_float(self, block: StorageBlock, index: Expr, bias: int = 0) -> Expr:
        """float32(entry - bias)."""
        entry = self.read(block, index)
        return (entry.cast(INT32) - bias if bias else entry).cast(FLOAT32)


def read_half(block: StorageBlock, offset: int) -> Expr:
    """The float16 at a byte offset, as a float32."""
    return from_half(block.load(UINT16, offset))


@dataclass(frozen=True)
class SignedBytes(Field):
    """An int8 array."""

    offset: int

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        return block.load(INT8, index + self.offset)

    def locate(self, index: int) -> Iterator[BitSlice]:
        yield BitSlice(0, (self.offset + index) * 8, 8)


@dataclass(frozen=True)
class Bits(Field):
    """Unsigned entries of `width` bits. They fill the lowest bits of `run` bytes, then the next bits of those bytes.

    When the bytes are full, the next `run` bytes follow. `first_shift` skips low bits that another field uses.
    """

    offset: int
    width: int
    run: int = 1
    first_shift: int = 0
    dtype: DType = INT32  # The type in which entries are extracted.

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        per_byte, row = 8 // self.width, index >> self.run.bit_length() - 1
        byte = block.load(UINT8, (index & self.run - 1) + (row >> per_byte.bit_length() - 1) * self.run + self.offset)
        shift = (row & per_byte - 1) * self.width + self.first_shift
        return byte.cast(self.dtype) >> shift.cast(self.dtype) & (1 << self.width) - 1

    def locate(self, index: int) -> Iterator[BitSlice]:
        row, column = divmod(index, self.run)
        run_index, shift = divmod(row * self.width + self.first_shift, 8)
        yield BitSlice(0, (self.offset + run_index * self.run + column) * 8 + shift, self.width)


class WordBits(Bits):
    """32 entries of one bit, read with one load."""

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        return (block.load(UINT32, self.offset) >> index.cast(UINT32) & 1).cast(self.dtype)


class ByteBits(Bits):
    """256 entries of one bit in runs of 32, read in 8-bit lanes with one shift count for each 64 entries."""

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        pair = block.load(UINT8, (index & 31) + self.offset) >> ((index >> 6) * 2).cast(UINT8)
        return where((index >> 5 & 1).equals(0), pair, pair >> 1) & 1


@dataclass(frozen=True)
class SplitBits(Field):
    """Unsigned entries whose low and high bits are stored in separate arrays."""

    low: Bits
    high: Bits

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        return self.low.read(block, index) | self.high.read(block, index) << self.low.width

    def locate(self, index: int) -> Iterator[BitSlice]:
        yield from self.low.locate(index)
        yield from (bits._replace(entry_bit=self.low.width) for bits in self.high.locate(index))


@dataclass(frozen=True)
class SixBitEntries(Field):
    """The 8 group scales or group offsets of Q4_K and Q5_K.

    Entries 0 to 3 are the low 6 bits of the 4 bytes at `offset`. Entries 4 to 7 have their high 2 bits above those,
    and their low 4 bits at bit `nibble_shift` of the 4 bytes at `nibble_offset`.
    """

    offset: int
    nibble_offset: int
    nibble_shift: int

    def read(self, block: StorageBlock, index: Expr) -> Expr:
        first_half, nibbles = block.load(INT32, self.offset), block.load(INT32, self.nibble_offset)
        second_half = nibbles >> self.nibble_shift & 0x0F0F0F0F | first_half >> 2 & 0x30303030
        return where((index >> 2).equals(0), first_half, second_half) >> ((index & 3) * 8).cast(INT32) & 63

    def locate(self, index: int) -> Iterator[BitSlice]:
        if index < 4:
            yield BitSlice(0, (self.offset + index) * 8, 6)
        else:
            yield BitSlice(0, (self.nibble_offset + index - 4) * 8 + self.nibble_shift, 4)
            yield BitSlice(4, (self.offset + index - 4) * 8 + 6, 2)

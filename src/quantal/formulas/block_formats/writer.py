"""Assembles the bytes of a block from the values of its fields."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import batched

from quantal.dtypes import UINT32
from quantal.formulas.block_formats.fields import Field
from quantal.graph.expr import Expr, to_half
from quantal.graph.templates.block_map import BlockBuilder, Write


def pack_bytes(entries: Sequence[Expr]) -> list[Expr]:
    """Little-endian uint32 words of four int32 `entries` each. The entries must be in [0, 255]."""
    return [(a | b << 8 | c << 16 | d << 24).bitcast(UINT32) for a, b, c, d in batched(entries, 4)]


class BlockWriter:
    """Collects bit ranges. Those that move from one word to another by the same shift share one operation."""

    def __init__(self, block_bytes: int, codes: Field) -> None:
        self._block_bytes = block_bytes
        # Output words are aligned with the codes, the largest field. Any bytes before the first form a short word.
        self._head_bytes = next(codes.locate(0)).block_bit // 8 % 4
        self._masks: dict[int, dict[tuple[Expr, int], int]] = defaultdict(lambda: defaultdict(int))

    def write_bytes(self, offset: int, value: Expr) -> None:
        """Store an unsigned integer of at most 32 bits at a byte offset."""
        word = value.cast(UINT32)
        for byte in range(value.dtype.size):
            self._copy_bits(word, 8 * byte, 8 * (offset + byte), 8)

    def write_half(self, offset: int, value: Expr) -> None:
        """Store a float32 as a float16."""
        self.write_bytes(offset, to_half(value))

    def write_field(self, field: Field, words: Sequence[Expr]) -> None:
        """Store all entries of `field`, given as `pack_bytes` returns them."""
        for index in range(4 * len(words)):
            for entry_bit, block_bit, width in field.locate(index):
                self._copy_bits(words[index // 4], index % 4 * 8 + entry_bit, block_bit, width)

    def _copy_bits(self, source: Expr, source_bit: int, block_bit: int, width: int) -> None:
        byte = block_bit // 8
        word_offset = max(byte - (byte - self._head_bytes) % 4, 0)
        word_bit = block_bit - 8 * word_offset
        self._masks[word_offset][source, word_bit - source_bit] |= (1 << width) - 1 << word_bit

    def _build_word(self, offset: int) -> Expr:
        terms = []
        for (source, shift), mask in self._masks[offset].items():
            shifted = source << shift if shift > 0 else source >> -shift if shift else source
            terms.append(shifted if mask == UINT32.high else shifted & mask)
        word: Expr = reduce(operator.or_, terms)
        return word

    def flush(self, builder: BlockBuilder) -> None:
        """Emit the statements that store the block."""
        for start, stop in [(0, self._head_bytes), (self._head_bytes, self._block_bytes)]:
            if words := [self._build_word(offset) for offset in range(start, stop, 4)]:
                builder.statements.append(Write(start, stop - start, words))

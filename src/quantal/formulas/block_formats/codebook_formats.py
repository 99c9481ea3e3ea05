"""Decoders for GGUF's formats of 1 to 3 bits: IQ1 to IQ3, TQ1_0, TQ2_0 and Q1_0.

The IQ formats store one codebook index for each vector of 4 or 8 values. The codebooks come from the gguf package.
Each decoder's docstring lists the fields of a block in order; d is a float16 scale.
In IQ1_S and IQ1_M, a sign selects +0.125 or -0.125, which is added to the vector.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from quantal.dtypes import FLOAT32, INT32, UINT8, UINT16
from quantal.errors import QuantalError
from quantal.formulas.block_formats.base import BlockCodec
from quantal.formulas.block_formats.fields import Bits, read_half
from quantal.graph.expr import Expr, choose, from_half, where
from quantal.graph.program import StorageBlock

_POWERS_OF_THREE = (1, 3, 9, 27, 81, *[0] * 11)


@cache
def _load_codebook(format_name: str) -> tuple[int, ...]:
    """The codebook's int8 values in C order, four to an int32."""
    source = getattr(import_module("gguf.quants"), format_name)
    source.init_grid()
    return tuple(source.grid.astype(np.int8).reshape(-1).view("<i4").tolist())


class _CodebookCodec(BlockCodec):
    vector_length = 8

    def check_dependencies(self) -> None:
        if find_spec("gguf") is None:
            raise QuantalError(f'The codebook of {self.name} is in the gguf package. Run: pip install "quantal[gguf]"')

    def look_up_level(self, vector_index: Expr, index: Expr) -> Expr:
        """The float32 component of a codebook vector for the value at `index`."""
        self.check_dependencies()
        word_index = vector_index.cast(INT32)
        if self.vector_length == 8:
            word_index = word_index * 2 + (index >> 2 & 1).cast(INT32)
        word = choose(word_index, _load_codebook(self.name))
        return (word << 24 - ((index & 3) * 8).cast(INT32) >> 24).cast(FLOAT32)


def _apply_sign(value: Expr, sign_bits: Expr, index: Expr) -> Expr:
    """`value`, negated if the bit for `index` is set in the int32 `sign_bits`, which serves 8 values."""
    return (value.to_bits() ^ sign_bits >> (index & 7).cast(INT32) << 31).bitcast(FLOAT32)


def _append_parity(sign_bits: Expr) -> Expr:
    """Seven sign bits, and an eighth that makes their count even."""
    parity = sign_bits ^ sign_bits >> 4
    parity ^= parity >> 2
    return sign_bits | (parity ^ parity >> 1) << 7


def _scale_by_half_integer(block: StorageBlock, group_scale: Expr, factor: float) -> Expr:
    return read_half(block, 0) * (group_scale.cast(FLOAT32) + 0.5) * factor


def _scale_by_odd_integer(scale: Expr, group_scale: Expr) -> Expr:
    return scale * (group_scale * 2 + 1).cast(FLOAT32)


def _decode_with_sign_word(block: StorageBlock, index: Expr, word: Expr, level: Expr, factor: float) -> Expr:
    """For an int32 `word` with four times 7 sign bits, and a 4-bit group scale above them."""
    sign_bits = _append_parity(word >> ((index >> 3 & 3) * 7).cast(INT32) & 127)
    return _apply_sign(_scale_by_half_integer(block, word >> 28 & 15, factor) * level, sign_bits, index)


def _read_byte(block: StorageBlock, offset: Expr) -> Expr:
    return block.load(UINT8, offset).cast(INT32)


class _Iq2xxs(_CodebookCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; for each 32 values, four 8-bit vector indices and a word of signs and scale."""
        group_offset = (index >> 5) * 8
        level = self.look_up_level(_read_byte(block, group_offset + (index >> 3 & 3) + 2), index)
        return _decode_with_sign_word(block, index, block.load(INT32, group_offset + 6), level, 0.25)


class _Iq2xs(_CodebookCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; a 9-bit vector index and 7 sign bits for each 8 values; a 4-bit scale for each 16."""
        entry = block.load(UINT16, (index >> 3) * 2 + 2).cast(INT32)
        scale = _scale_by_half_integer(block, Bits(66, 4).read(block, index >> 4), 0.25)
        return _apply_sign(scale * self.look_up_level(entry & 511, index), _append_parity(entry >> 9), index)


class _Iq2s(_CodebookCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; the vector indices' low 8 bits; sign bits; the indices' high 2 bits; a 4-bit scale for each 16 values."""
        vector_index = _read_byte(block, (index >> 3) + 2) | Bits(66, 2).read(block, index >> 3) << 8
        scale = _scale_by_half_integer(block, Bits(74, 4).read(block, index >> 4), 0.25)
        return _apply_sign(scale * self.look_up_level(vector_index, index), _read_byte(block, (index >> 3) + 34), index)


class _Iq3xxs(_CodebookCodec):
    vector_length = 4

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; 8-bit vector indices; a word of signs and scale for each 32 values."""
        level = self.look_up_level(_read_byte(block, (index >> 2) + 2), index)
        return _decode_with_sign_word(block, index, block.load(INT32, (index >> 5) * 4 + 66), level, 0.5)


class _Iq3s(_CodebookCodec):
    vector_length = 4

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; the vector indices' low 8 bits; their high bits; sign bits; a 4-bit scale for each 32 values."""
        vector_index = _read_byte(block, (index >> 2) + 2) | Bits(66, 1).read(block, index >> 2) << 8
        scale = _scale_by_odd_integer(read_half(block, 0), Bits(106, 4).read(block, index >> 5))
        return _apply_sign(scale * self.look_up_level(vector_index, index), _read_byte(block, (index >> 3) + 74), index)


class _Iq1s(_CodebookCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; the vector indices' low 8 bits; for each 32 values, their high 3 bits, a 3-bit scale and a sign."""
        word = block.load(UINT16, (index >> 5) * 2 + 34).cast(INT32)
        vector_index = _read_byte(block, (index >> 3) + 2) | (word >> ((index >> 3 & 3) * 3).cast(INT32) & 7) << 8
        level = self.look_up_level(vector_index, index) + where(word < 0x8000, 0.125, -0.125)
        return _scale_by_odd_integer(read_half(block, 0), word >> 12 & 7) * level


class _Iq1m(_CodebookCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """The vector indices' low 8 bits; their high 3 bits and a sign; four words of 3-bit scales.

        The high 4 bits of those words together are d.
        """
        words = [block.load(UINT16, 48 + 2 * word_index) for word_index in range(4)]
        scale = from_half(words[0] >> 12 | words[1] >> 8 & 0xF0 | words[2] >> 4 & 0xF00 | words[3] & 0xF000)
        group_scale = block.load(UINT16, (index >> 6) * 2 + 48).cast(INT32) >> ((index >> 4 & 3) * 3).cast(INT32) & 7
        nibble = Bits(32, 4).read(block, index >> 3)
        level = self.look_up_level(_read_byte(block, index >> 3) | (nibble & 7) << 8, index)
        return _scale_by_odd_integer(scale, group_scale) * (level + where(nibble < 8, 0.125, -0.125))


class _Tq1(BlockCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """Runs of 32, 16 and 4 bytes, each byte a base-3 fraction with 5, 5 and 4 digits; d."""
        byte, digit_index = block.load(UINT8, index & 31), (index >> 5).cast(UINT8)
        for first_index, offset, run_bits in [(160, 32, 4), (240, 48, 2)]:
            is_earlier = (index >> 4).cast(UINT8) < first_index >> 4
            byte = where(is_earlier, byte, block.load(UINT8, (index & (1 << run_bits) - 1) + offset))
            digit_index = where(is_earlier, digit_index, (index >> run_bits).cast(UINT8) - (first_index >> run_bits))
        digit = (byte * choose(digit_index, _POWERS_OF_THREE)).cast(INT32) * 3 >> 8
        return read_half(block, 52) * (digit - 1).cast(FLOAT32)


class _Tq2(BlockCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """2-bit codes; d."""
        return read_half(block, 64) * Bits(0, 2, run=32).read_float(block, index, bias=1)


class _Q1(BlockCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """d; one bit for each value, which is set for +d and clear for -d."""
        return _apply_sign(read_half(block, 0), ~_read_byte(block, (index >> 3) + 2), index)


CODECS = (
    _Iq1s("IQ1_S", 19, 256, 50),
    _Iq1m("IQ1_M", 29, 256, 56),
    _Iq2xxs("IQ2_XXS", 16, 256, 66),
    _Iq2xs("IQ2_XS", 17, 256, 74),
    _Iq2s("IQ2_S", 22, 256, 82),
    _Iq3xxs("IQ3_XXS", 18, 256, 98),
    _Iq3s("IQ3_S", 21, 256, 110),
    _Tq1("TQ1_0", 34, 256, 54),
    _Tq2("TQ2_0", 35, 256, 66),
    _Q1("Q1_0", 41, 128, 18),
)

"""GGUF's formats with a single level of scales: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4 and NVFP4.

The encoders follow llama.cpp's formulas and give the same bytes, except for IQ4_NL, which searches for its scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from quantal.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
from quantal.formulas.block_formats.base import BlockCodec, EncodableCodec
from quantal.formulas.block_formats.fields import Bits, Field, SignedBytes, SplitBits, WordBits, read_half
from quantal.formulas.block_formats.levels import NonlinearLevels
from quantal.formulas.block_formats.search import (
    Group,
    Sweep,
    compute_reciprocal,
    encode_codes,
    find_peak,
    round_to_half,
)
from quantal.formulas.block_formats.writer import BlockWriter, pack_bytes
from quantal.graph.expr import Expr, choose, maximum, minimum, round_float, where
from quantal.graph.program import StorageBlock
from quantal.graph.templates.block_map import Array, BlockBuilder

_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ4_PEAK_WEIGHT = 4
IQ4_PEAK_LEVELS = (Sweep(-136, -100, 13), Sweep(92, 122, 11))


@dataclass(frozen=True, eq=False)
class _FlatCodec(EncodableCodec):
    """A block starts with its scale."""

    codes: Field

    def _write_block(self, builder: BlockBuilder, halves: Sequence[Expr], codes: Sequence[Expr]) -> None:
        writer = BlockWriter(self.block_bytes, self.codes)
        for index, value in enumerate(halves):
            writer.write_half(2 * index, value)
        writer.write_field(self.codes, pack_bytes(codes))
        writer.flush(builder)


@dataclass(frozen=True, eq=False)
class _SignedScale(_FlatCodec):
    """value = (code - zero_point) * d, for a float16 d. The value with the greatest magnitude gets the code 0."""

    zero_point: int

    @property
    def max_magnitude(self) -> float:
        return FLOAT16.largest * self.zero_point

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        return self.codes.read_float(block, index, self.zero_point) * read_half(block, 0)

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        x = values.load_range()
        scale = find_peak(x) * (-1 / self.zero_point)
        reciprocal, max_code = compute_reciprocal(scale), 2 * self.zero_point - 1
        codes = [minimum((value * reciprocal + (self.zero_point + 0.5)).cast(INT32), max_code) for value in x]
        self._write_block(builder, [scale], codes)


@dataclass(frozen=True, eq=False)
class _ScaleAndMinimum(_FlatCodec):
    """value = code * d + m, for float16 d and m. The codes span the block's range."""

    max_code: int
    max_magnitude = FLOAT16.largest

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        return self.codes.read_float(block, index) * read_half(block, 0) + read_half(block, 2)

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        x = values.load_range()
        low, high = reduce(minimum, x), reduce(maximum, x)
        scale = (high - low) / self.max_code
        reciprocal = compute_reciprocal(scale)
        self._write_block(builder, [scale, low], [((value - low) * reciprocal + 0.5).cast(INT32) for value in x])


class _Symmetric(_FlatCodec):
    """value = code * d, for int8 codes from -127 to 127 and a float16 d."""

    max_magnitude = FLOAT16.largest * 127

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        return self.codes.read_float(block, index) * read_half(block, 0)

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        x = values.load_range()
        scale = reduce(maximum, map(abs, x)) / 127
        reciprocal = compute_reciprocal(scale)
        codes = [round_float(value * reciprocal, "half_away").cast(INT32) & 255 for value in x]
        self._write_block(builder, [scale], codes)


class _Nonlinear(_FlatCodec):
    """value = d * levels[code], for a float16 d."""

    levels = NonlinearLevels()
    max_magnitude = FLOAT16.largest * 127

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        return read_half(block, 0) * self.levels.decode(self.codes.read(block, index))

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        group = Group(values, 0, self.block_size, self.levels, IQ4_PEAK_WEIGHT)
        scale = round_to_half(group.search_scale(IQ4_PEAK_LEVELS))
        writer = BlockWriter(self.block_bytes, self.codes)
        writer.write_half(0, scale)
        writer.write_field(self.codes, encode_codes(builder, values, self.levels, lambda _: (scale, None), 32))
        writer.flush(builder)


def _decode_twice_e2m1(code: Expr) -> Expr:
    return choose(code.bitcast(INT8), _TWICE_E2M1).cast(FLOAT32)


class _Microscaling(_FlatCodec):
    """value = float4_e2m1fn code * 2**(e - 127), for a uint8 e."""

    max_magnitude = 6 * 2.0**125

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        # Twice the code times 2**(e - 128) stays finite for small codes at e = 255.
        exponent = block.load(UINT8).cast(INT32)
        half_scale = where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).bitcast(FLOAT32)
        return half_scale * _decode_twice_e2m1(self.codes.read(block, index))

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        x = values.load_range()
        exponent = maximum(_compute_floor_log2(reduce(maximum, map(abs, x))) + 125, 0)
        reciprocal = (254 - exponent << 23).bitcast(FLOAT32)
        writer = BlockWriter(self.block_bytes, self.codes)
        writer.write_bytes(0, exponent.cast(UINT8))
        writer.write_field(self.codes, pack_bytes([_encode_e2m1(value * reciprocal) for value in x]))
        writer.flush(builder)


def _compute_floor_log2(x: Expr) -> Expr:
    """floor(log2(x)) as int32, where the logarithm is rounded to float32: just below 2**k it rounds up to k."""
    upper = (x.to_bits() >> 23) - 126
    significand = (x.to_bits() & 0x7FFFFF | 0x3F000000).bitcast(FLOAT32)  # In [0.5, 1).
    logarithm = upper.cast(FLOAT32) + (significand - 1) * math.log2(math.e)  # The tangent at 2**upper.
    return where(logarithm.equals(upper.cast(FLOAT32)), upper, upper - 1)


def _encode_e2m1(x: Expr) -> Expr:
    """The int32 code of the nearest float4_e2m1fn value. Ties round toward zero, and -0 is not used."""
    magnitude = abs(x)
    below_one = where(magnitude > 0.25, 1, 0.0).cast(INT32)
    code = where(magnitude > 0.75, minimum(maximum((magnitude.to_bits() + (2**21 - 1) >> 22) - 252, 2), 7), below_one)
    return code | (x < -0.25).cast(INT32) << 3


class _Nvfp4(BlockCodec):
    """An unsigned float8_e4m3 scale for each 16 values, of which 0x7F counts as 0; float4_e2m1fn codes."""

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        byte = block.load(UINT8, index >> 4).cast(INT32)
        bits = byte & 0x7F
        half_scale = where(bits < 8, bits.cast(FLOAT32) * 2.0**-10, ((bits << 20) + (119 << 23)).bitcast(FLOAT32))
        code = Bits(4, 4, run=8, dtype=UINT8).read(block, index)
        return where(byte.equals(0x7F), 0, half_scale) * _decode_twice_e2m1(code)


CODECS = (
    _SignedScale("Q4_0", 2, 32, 18, codes=Bits(2, 4, run=16), zero_point=8),
    _ScaleAndMinimum("Q4_1", 3, 32, 20, codes=Bits(4, 4, run=16), max_code=15),
    _SignedScale("Q5_0", 6, 32, 22, codes=SplitBits(Bits(6, 4, run=16), WordBits(2, 1)), zero_point=16),
    _ScaleAndMinimum("Q5_1", 7, 32, 24, codes=SplitBits(Bits(8, 4, run=16), WordBits(4, 1)), max_code=31),
    _Symmetric("Q8_0", 8, 32, 34, codes=SignedBytes(2)),
    _Nonlinear("IQ4_NL", 20, 32, 18, codes=Bits(2, 4, run=16, dtype=UINT8)),
    _Microscaling("MXFP4", 39, 32, 17, codes=Bits(1, 4, run=16, dtype=UINT8)),
    _Nvfp4("NVFP4", 40, 64, 36),
)

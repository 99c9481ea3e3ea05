"""GGUF's formats with two levels of scales: Q2_K to Q6_K, and IQ4_XS.

A block of 256 values has a float16 scale, and a small integer multiplier for each group of 16 or 32 values. An encoder
searches for each group's ideal scale, derives the block's scale from the greatest of them, and then evaluates the
multipliers on either side of each ideal one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from quantal.dtypes import FLOAT16, FLOAT32, INT32, UINT8
from quantal.formulas.block_formats.base import EncodableCodec
from quantal.formulas.block_formats.fields import (
    Bits,
    ByteBits,
    Field,
    SignedBytes,
    SixBitEntries,
    SplitBits,
    read_half,
)
from quantal.formulas.block_formats.flat_formats import IQ4_PEAK_LEVELS, IQ4_PEAK_WEIGHT
from quantal.formulas.block_formats.levels import IntegerLevels, Levels, NonlinearLevels
from quantal.formulas.block_formats.search import (
    Group,
    Sweep,
    compute_reciprocal,
    encode_codes,
    find_peak,
    minimize,
    round_to_half,
)
from quantal.formulas.block_formats.writer import BlockWriter, pack_bytes
from quantal.graph.expr import Expr, from_half, literal, maximum, minimum, to_half, where
from quantal.graph.program import StorageBlock
from quantal.graph.templates.block_map import Array, BlockBuilder


@dataclass(frozen=True, eq=False, kw_only=True)
class _GroupedCodec(EncodableCodec):
    group_size: int
    scale_position: int  # The byte offset of the float16 scale, d.
    codes: Field
    levels: Levels
    multipliers: Field
    multiplier_levels: IntegerLevels
    peak_weight: float  # See `Group`.

    @property
    def group_count(self) -> int:
        return self.block_size // self.group_size

    def _get_group_index(self, index: Expr) -> Expr:
        return index >> self.group_size.bit_length() - 1

    def _load_group(self, values: Array, group_index: Expr) -> Group:
        return Group(values, group_index * self.group_size, self.group_size, self.levels, self.peak_weight)

    def _select_adjacent_multiplier(self, ideal: Expr, side: Expr) -> Expr:
        """The multiplier below `ideal` if the integer `side` is 0, and the one above if it is 1."""
        return self.multiplier_levels.round(ideal + (side.cast(INT32).cast(FLOAT32) - 0.5))


def _compute_block_scale(ideal: Expr) -> Expr:
    """The float16 nearest to `ideal`. A subnormal one is rounded away from zero, so that no multiplier is clipped."""
    nearest = round_to_half(ideal)
    is_too_small = (abs(nearest) < abs(ideal)) & (abs(ideal) < 2.0**-14)
    return where(is_too_small, from_half(to_half(ideal) + 1), nearest)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Symmetric(_GroupedCodec):
    """value = d * multiplier * level. Both integers are signed."""

    peak_levels: Sequence[Sweep]

    @property
    def max_magnitude(self) -> float:
        return FLOAT16.largest * self.multiplier_levels.low * self.levels.low

    @property
    def _multiplier_bias(self) -> int:
        return 0 if isinstance(self.multipliers, SignedBytes) else -self.multiplier_levels.low

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        multiplier = self.multipliers.read_float(block, self._get_group_index(index), self._multiplier_bias)
        return read_half(block, self.scale_position) * multiplier * self.levels.decode(self.codes.read(block, index))

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        ideal_scales, multipliers = (builder.allocate(FLOAT32, self.group_count) for _ in range(2))
        with builder.loop(self.group_count) as index:
            ideal_scales[index] = self._load_group(values, index).search_scale(self.peak_levels)
        scale = _compute_block_scale(find_peak(ideal_scales.load_range()) / self.multiplier_levels.low)

        with builder.loop(self.group_count) as index:
            group, ideal = self._load_group(values, index), ideal_scales[index] * compute_reciprocal(scale)

            def evaluate_candidate(side: Expr) -> Sequence[Expr]:
                multiplier = self._select_adjacent_multiplier(ideal, side)
                return group.compute_error(scale * multiplier), multiplier

            multipliers[index] = minimize(builder, 2, [literal(0, FLOAT32)], evaluate_candidate)[0]

        writer = BlockWriter(self.block_bytes, self.codes)
        writer.write_half(self.scale_position, scale)
        entries = [multiplier.cast(INT32) + self._multiplier_bias & 255 for multiplier in multipliers.load_range()]
        writer.write_field(self.multipliers, pack_bytes(entries))
        codes = encode_codes(builder, values, self.levels, lambda i: (scale * multipliers[i], None), self.group_size)
        writer.write_field(self.codes, codes)
        writer.flush(builder)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Asymmetric(_GroupedCodec):
    """value = d * multiplier * code - dmin * offset_multiplier. The float16 dmin follows d."""

    offset_multipliers: Field
    margins: Sweep

    @property
    def max_magnitude(self) -> float:
        return FLOAT16.largest * self.multiplier_levels.high

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        group_index = self._get_group_index(index)
        scale = read_half(block, self.scale_position) * self.multipliers.read_float(block, group_index)
        offset = read_half(block, self.scale_position + 2) * self.offset_multipliers.read_float(block, group_index)
        return scale * self.codes.read_float(block, index) - offset

    def encode(self, builder: BlockBuilder, values: Array) -> None:
        ideal_scales, ideal_offsets, multipliers, offset_multipliers = (
            builder.allocate(FLOAT32, self.group_count) for _ in range(4)
        )
        with builder.loop(self.group_count) as index:
            group = self._load_group(values, index)
            ideal_scales[index], ideal_offsets[index] = group.search_scale_and_offset(self.margins)
        scale, offset_scale = (
            _compute_block_scale(reduce(maximum, ideal.load_range()) / self.multiplier_levels.high)
            for ideal in (ideal_scales, ideal_offsets)
        )

        with builder.loop(self.group_count) as index:
            group, ideal_scale, ideal_offset = (
                self._load_group(values, index),
                ideal_scales[index],
                ideal_offsets[index],
            )
            ideal_multiplier, offset_reciprocal = (
                ideal_scale * compute_reciprocal(scale),
                compute_reciprocal(offset_scale),
            )
            # The level that represents 0 is kept at 0 when the scale is rounded, since most values are near it.
            zero_level = minimum(ideal_offset * compute_reciprocal(ideal_scale), self.levels.high)

            def evaluate_candidate(sides: Expr) -> Sequence[Expr]:
                multiplier = self._select_adjacent_multiplier(ideal_multiplier, sides & 1)
                offset = ideal_offset + (scale * multiplier - ideal_scale) * zero_level
                offset_multiplier = self._select_adjacent_multiplier(offset * offset_reciprocal, sides >> 1)
                error = group.compute_error(scale * multiplier, offset_scale * offset_multiplier)
                return error, multiplier, offset_multiplier

            multipliers[index], offset_multipliers[index] = minimize(
                builder, 4, [literal(0, FLOAT32)] * 2, evaluate_candidate
            )

        def load_parameters(index: Expr) -> tuple[Expr, Expr]:
            return scale * multipliers[index], offset_scale * offset_multipliers[index]

        writer = BlockWriter(self.block_bytes, self.codes)
        writer.write_half(self.scale_position, scale)
        writer.write_half(self.scale_position + 2, offset_scale)
        for field, entries in [(self.multipliers, multipliers), (self.offset_multipliers, offset_multipliers)]:
            writer.write_field(field, pack_bytes([entry.cast(INT32) for entry in entries.load_range()]))
        writer.write_field(self.codes, encode_codes(builder, values, self.levels, load_parameters, self.group_size))
        writer.flush(builder)


CODECS = (
    _Asymmetric(
        *("Q2_K", 10, 256, 84),
        group_size=16,
        multipliers=Bits(0, 4, run=16),
        offset_multipliers=Bits(0, 4, run=16, first_shift=4),
        codes=Bits(16, 2, run=32),
        scale_position=80,
        levels=IntegerLevels(0, 3),
        multiplier_levels=IntegerLevels(0, 15),
        margins=Sweep(-0.1, 0.6, 3),
        peak_weight=2,
    ),
    _Symmetric(
        *("Q3_K", 11, 256, 110),
        group_size=16,
        codes=SplitBits(Bits(32, 2, run=32), Bits(0, 1, run=32)),
        multipliers=SplitBits(Bits(96, 4, run=8), Bits(104, 2, run=4)),
        scale_position=108,
        levels=IntegerLevels(-4, 3),
        multiplier_levels=IntegerLevels(-32, 31),
        peak_levels=[Sweep(-4.4, -3.2, 4)],
        peak_weight=4,
    ),
    _Asymmetric(
        *("Q4_K", 12, 256, 144),
        group_size=32,
        scale_position=0,
        multipliers=SixBitEntries(4, nibble_offset=12, nibble_shift=0),
        offset_multipliers=SixBitEntries(8, nibble_offset=12, nibble_shift=4),
        codes=Bits(16, 4, run=32),
        levels=IntegerLevels(0, 15),
        multiplier_levels=IntegerLevels(0, 63),
        margins=Sweep(-0.6, 0.45, 4),
        peak_weight=2,
    ),
    _Asymmetric(
        *("Q5_K", 13, 256, 176),
        group_size=32,
        scale_position=0,
        multipliers=SixBitEntries(4, nibble_offset=12, nibble_shift=0),
        offset_multipliers=SixBitEntries(8, nibble_offset=12, nibble_shift=4),
        codes=SplitBits(Bits(48, 4, run=32, dtype=UINT8), ByteBits(16, 1, run=32)),
        levels=IntegerLevels(0, 31),
        multiplier_levels=IntegerLevels(0, 63),
        margins=Sweep(-0.8, 0.4, 4),
        peak_weight=2,
    ),
    _Symmetric(
        *("Q6_K", 14, 256, 210),
        group_size=16,
        codes=SplitBits(Bits(0, 4, run=64), Bits(128, 2, run=32)),
        multipliers=SignedBytes(192),
        scale_position=208,
        levels=IntegerLevels(-32, 31),
        multiplier_levels=IntegerLevels(-128, 127),
        peak_levels=[Sweep(-32, -27, 6)],
        peak_weight=16,  # Q6_K stores output layers, whose greatest weights often multiply the greatest activations.
    ),
    _Symmetric(
        *("IQ4_XS", 23, 256, 136),
        group_size=32,
        scale_position=0,
        multipliers=SplitBits(Bits(4, 4), Bits(2, 2)),
        codes=Bits(8, 4, run=16, dtype=UINT8),
        levels=NonlinearLevels(),
        multiplier_levels=IntegerLevels(-32, 31),
        peak_levels=IQ4_PEAK_LEVELS,
        peak_weight=IQ4_PEAK_WEIGHT,
    ),
)

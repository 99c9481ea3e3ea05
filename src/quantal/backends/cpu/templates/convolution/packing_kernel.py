"""The kernel that packs weights. It arranges the steps so that a dot product of bytes always gives the exact sum.

A weight minus its zero point may not fit int8, and pmaddubsw saturates unless each pair of weights sums to at most 128
in magnitude. With adjacent inputs, such a step is split: the excess goes into further steps at the same offset. With
shuffled inputs, each tap is paired with a nearby one that saturates in no channel of the panel, or with zero.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import reduce
from operator import add, or_
from typing import NamedTuple

from quantal.backends.cpu.lowering import Ramp, emit_element_load
from quantal.backends.cpu.target import resize_integer
from quantal.backends.cpu.template_function import TemplateFunction
from quantal.backends.cpu.templates.convolution.microkernel_selection import Microkernel, StepInputs
from quantal.backends.cpu.templates.convolution.packed_layout import (
    SUMS_OFFSET,
    PackingItem,
    PackingParameters,
    Tap,
    align_address,
    get_step_entry_size,
    get_step_table_offset,
)
from quantal.backends.cpu.templates.convolution.staging import store_interleaved
from quantal.backends.llvm.builder import Value, Variable, concatenate
from quantal.dtypes import BOOL, INT8, INT16, INT32, INT64, UINT8, DType
from quantal.graph.program import StorageFormat

TRANSPOSE_WIDTH = 16  # In taps.
_MAX_PAIR_SUM = 128  # 255 * 128 fits int16.
_SHUFFLE_WIDTH = 16


class WeightsOrder(Enum):
    """Which weights are adjacent in memory, and so are loaded as vectors."""

    CHANNELS = auto()  # One tap's weights for the channels of a panel.
    TAPS = auto()  # All weights of one channel. A panel is first transposed into scratch memory.
    NEITHER = auto()


class PackingVariant(NamedTuple):
    """All that the code of a packing kernel depends on."""

    microkernel: Microkernel
    storage: StorageFormat
    accumulator_dtype: DType
    weights_order: WeightsOrder


def generate_packing_ir(variant: PackingVariant) -> str:
    """A kernel whose operands are the weights, their zero points and the workspace, and whose items are panels."""
    kernel = TemplateFunction(variant.microkernel.target)
    with kernel.f.emit_for_range(kernel.end, kernel.begin) as index:
        _PanelPacker(variant, kernel, index).pack()
    kernel.f.ret()
    return str(kernel.f)


def _load_table_row(table: Value, index: Value, field_count: int) -> list[Value]:
    row = table.index_word(index * field_count)
    return [row[field] for field in range(field_count)]


def _is_any_lane_set(mask: Value) -> Value:
    return mask.reinterpret(DType("mask", "uint", mask.lane_count)).not_equals(0)


def _count_trailing_zeros(bits: Value) -> Value:
    return bits.f.call("llvm.cttz.i64", INT64, bits, bits.f.constant(0, BOOL))


class _PanelPacker:
    """Emits the packing of the panel with one index."""

    def __init__(self, variant: PackingVariant, kernel: TemplateFunction, index: Value) -> None:
        self.f, self._variant, self._microkernel, self._kernel = kernel.f, variant, variant.microkernel, kernel
        parameter_count = len(PackingParameters._fields)
        self._parameters = parameters = PackingParameters(*map(kernel.get_parameter, range(parameter_count)))
        items, self._tap_table = (kernel.get_parameter_address(parameter_count + table) for table in (0, 1))
        self._item = item = PackingItem(*_load_table_row(items, index, len(PackingItem._fields)))
        self._weights = kernel.get_address(0)
        self._panel = align_address(kernel.get_address(2)) + index * parameters.panel_bytes
        channels = [item.last_lane.minimum(channel) for channel in self._microkernel.channel_order]
        self._positions = [item.position + channel * parameters.channel_stride for channel in channels]
        zero_points = kernel.get_address(1) + item.zero_point_position * INT32.size
        zero_point_stride = parameters.zero_point_stride * INT32.size
        self._zero_points = concatenate([(zero_points + c * zero_point_stride).load(INT32) for c in channels])
        self._zero_points = resize_integer(self._zero_points, INT16)
        self._sums = Variable(self.f.constant(0, variant.accumulator_dtype).broadcast_lanes(len(channels)))
        self._step_count = Variable(self.f.constant(0))

    def pack(self) -> None:
        microkernel, parameters = self._microkernel, self._parameters
        if self._variant.weights_order is WeightsOrder.TAPS:
            self._transpose_panel()
        with self.f.emit_for_range(parameters.run_count) as run:
            first_tap = run * parameters.run_step_count * microkernel.dot_product.group_size
            with self._read_steps(first_tap) as (step, taps, weights):
                offset_count = 2 if microkernel.step_inputs is StepInputs.GATHERED else 1
                entry = concatenate([resize_integer(tap.staged_offset, INT32) for tap in taps[:offset_count]])
                if microkernel.step_inputs is StepInputs.SHUFFLED:
                    self._get_buffered_weights_address(step * len(taps)).store(concatenate(weights))
                elif microkernel.splits_weights and microkernel.dot_product.weights_dtype is INT8:
                    self._split_step(entry, weights)
                else:
                    self._append_step(entry, weights)
            if microkernel.step_inputs is StepInputs.SHUFFLED:
                self._pair_taps(self._load_tap(first_tap).staged_offset)
        self._panel.store(self._step_count.get())
        (self._panel + SUMS_OFFSET).store(self._sums.get())

    def _transpose_panel(self) -> None:
        """Copy the panel's codes into scratch memory, as bytes with the axes [position, lane]."""
        microkernel, tap_count = self._microkernel, self._parameters.run_count * self._parameters.run_length
        row_count = math.gcd(microkernel.panel_width, TRANSPOSE_WIDTH)
        masks = [[lane + row for lane in range(half, half + 8) for row in (0, 16)] for half in (0, 8)]
        for first_lane in range(0, microkernel.panel_width, row_count):
            with self.f.emit_for_range((tap_count + (TRANSPOSE_WIDTH - 1)) // TRANSPOSE_WIDTH) as index:
                first = (index * TRANSPOSE_WIDTH).minimum(tap_count - TRANSPOSE_WIDTH)
                rows = [
                    self._load_codes(position + first, TRANSPOSE_WIDTH)
                    for position in self._positions[first_lane : first_lane + row_count]
                ]
                for _ in range(row_count.bit_length() - 1):
                    pairs = zip(rows[: row_count // 2], rows[row_count // 2 :], strict=True)
                    rows = [upper.shuffle(mask, lower) for upper, lower in pairs for mask in masks]
                target = self._kernel.scratch + (first * microkernel.panel_width + first_lane)
                for tap, codes in enumerate(column for row in rows for column in row.split(row_count)):
                    (target + tap * microkernel.panel_width).store(codes)

    def _load_codes(self, position: Value, count: int) -> Value:
        """Adjacent codes as bytes. Where several packed codes are loaded, the first starts a byte."""
        storage = self._variant.storage
        if storage.count == 1:
            return (self._weights + position).load(storage.dtype, count)
        positions = Ramp(position, tuple(range(count)), storage.count) if count > 1 else position
        return resize_integer(emit_element_load(self._microkernel.target, storage, self._weights, positions), INT8)

    def _load_tap(self, index: Value) -> Tap[Value]:
        return Tap(*_load_table_row(self._tap_table, index, len(Tap._fields)))

    @contextmanager
    def _read_steps(self, first_tap: Value) -> Iterator[tuple[Value, list[Tap[Value]], list[Value]]]:
        """Loop over the steps of a run, and add their weights to the sums. Yields a step's index, taps and weights."""
        group_size = self._microkernel.dot_product.group_size
        with self.f.emit_for_range(self._parameters.run_step_count) as step:
            taps = [self._load_tap(first_tap + step * group_size + tap) for tap in range(group_size)]
            weights = list(map(self._load_weights, taps))
            self._sums.set(self._sums.get() + resize_integer(reduce(add, weights), self._variant.accumulator_dtype))
            yield step, taps, weights

    def _load_weights(self, tap: Tap[Value]) -> Value:
        """One tap's weights minus their zero points, as int16."""
        microkernel, width = self._microkernel, self._microkernel.panel_width
        match self._variant.weights_order:
            case WeightsOrder.CHANNELS:
                codes = self._load_codes(self._item.position + tap.position, width)
                codes = resize_integer(codes, INT16).shuffle(microkernel.channel_order)
            case WeightsOrder.TAPS:
                dtype = UINT8 if self._variant.storage.dtype is UINT8 else INT8
                codes = (self._kernel.scratch + tap.position * width).load(dtype, width)
            case WeightsOrder.NEITHER:
                codes = concatenate([self._load_codes(position + tap.position, 1) for position in self._positions])
        weight_factor, zero_point_factor = (
            resize_integer(x, INT16) for x in (tap.weight_factor, tap.zero_point_factor)
        )
        return resize_integer(codes, INT16) * weight_factor - self._zero_points * zero_point_factor

    def _append_step(self, entry: Value, weights: Sequence[Value]) -> None:
        microkernel, index = self._microkernel, self._step_count.get()
        table_offset = get_step_table_offset(microkernel, self._variant.accumulator_dtype)
        (self._panel + (index * get_step_entry_size(microkernel) + table_offset)).store(entry)
        narrowed = [resize_integer(x, microkernel.dot_product.weights_dtype) for x in weights]
        step_bytes = microkernel.panel_width * microkernel.dot_product.group_bytes
        address = self._panel + (self._parameters.weights_offset + index * step_bytes)
        store_interleaved(address, narrowed)
        self._step_count.set(index + 1)

    def _split_step(self, entry: Value, weights: Sequence[Value]) -> None:
        remainders = list(map(Variable, weights))
        with self.f.emit_loop() as continue_if:
            parts = [remainder.get().maximum(INT8.low).minimum(INT8.high) for remainder in remainders]
            if self._microkernel.dot_product.saturates_pairs:
                for second in range(1, len(parts), 2):
                    first = parts[second - 1]
                    parts[second] = parts[second].maximum(-first - _MAX_PAIR_SUM).minimum(-first + _MAX_PAIR_SUM)
            self._append_step(entry, parts)
            for remainder, part in zip(remainders, parts, strict=True):
                remainder.set(remainder.get() - part)
            continue_if(_is_any_lane_set(reduce(or_, [remainder.get() for remainder in remainders]).not_equals(0)))

    def _get_buffered_weights_address(self, tap: Value) -> Value:
        """In scratch memory, after the transposed panel."""
        tap_count = self._parameters.run_count * self._parameters.run_length
        return self._kernel.scratch + (tap_count + tap * INT16.size) * self._microkernel.panel_width

    def _pair_taps(self, run_offset: Value) -> None:
        """Append steps until all taps of the buffered run are used. Each step starts at the first unused tap.

        Bit i of a mask represents tap `first + i`. The index `_SHUFFLE_WIDTH` represents no tap, whose weights are 0.
        """
        f, run_length, one = self.f, self._parameters.run_length, self.f.constant(1)
        next_first, used_taps = Variable(f.constant(0)), Variable(f.constant(0))
        with f.emit_loop() as continue_if:
            first = next_first.get()
            window = one.emit_binary("shl", (run_length - first).minimum(_SHUFFLE_WIDTH)) - 1

            def load_weights(index: Value) -> Value:
                address = self._get_buffered_weights_address((first + index).minimum(run_length - 1))
                return (index < _SHUFFLE_WIDTH).select(address.load(INT16, self._microkernel.panel_width), 0)

            def claim_tap(paired_weights: Value | None) -> Value:
                """Mark as used the first unused tap, or the first whose weights can be paired with `paired_weights`."""
                candidates = Variable(window & ~used_taps.get() | 1 << _SHUFFLE_WIDTH)
                if paired_weights is not None:
                    with f.emit_loop() as continue_search_if:
                        sums = paired_weights + load_weights(_count_trailing_zeros(candidates.get()))
                        continue_search_if(_is_any_lane_set((sums > _MAX_PAIR_SUM) | (sums < -_MAX_PAIR_SUM)))
                        candidates.set(candidates.get() & candidates.get() - 1)
                index = _count_trailing_zeros(candidates.get())
                used_taps.set(used_taps.get() | one.emit_binary("shl", index) & window)
                return index

            indices = []
            for _ in range(2):
                indices.append(claim_tap(None))
                indices.append(claim_tap(load_weights(indices[-1])))
            mask = reduce(or_, [index % _SHUFFLE_WIDTH * 256**byte for byte, index in enumerate(indices)])
            entry = concatenate([resize_integer(word, INT32) for word in (run_offset + first, mask)])
            self._append_step(entry, list(map(load_weights, indices)))
            used_count = _count_trailing_zeros(~used_taps.get())
            used_taps.set(used_taps.get() >> used_count)
            next_first.set(first + used_count)
            continue_if(next_first.get() < run_length)

"""Copies the input of a block into scratch memory, in the layout that `Blocking` describes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantal.backends.cpu.target import resize_integer
from quantal.backends.cpu.templates.convolution.blocking import Blocking, WorkItem
from quantal.backends.cpu.templates.convolution.microkernel_selection import Microkernel
from quantal.backends.llvm.builder import Value, Variable, concatenate
from quantal.dtypes import INT8, UINT8, UINT64, DType

SCRATCH_SLACK_BYTES = 256  # Filling a block, and steps whose last weights are 0, may access memory past its end.


class StagingParameters[T](NamedTuple):
    """Run-time parameters. Strides and sizes are in bytes."""

    input_row_stride: T  # Between staged rows.
    input_column_stride: T
    input_channel_stride: T
    input_channel_count: T  # In a group.
    depth_multiplier: T
    row_step: T
    row_bytes: T
    pixel_bytes: T


def compute_staging_parameters(blocking: Blocking) -> StagingParameters[int]:
    template = blocking.template
    row_stride, column_stride, channel_stride = (s * template.input_dtype.size for s in template.input.strides[-3:])
    channel_count = template.weights.shape[-1]
    return StagingParameters(
        row_stride * blocking.rows.input_step,
        column_stride * blocking.columns.input_step,
        channel_stride if template.input.shape[-1] > 1 else template.input_dtype.size,
        channel_count,
        template.output.shape[-1] // template.group_count,
        blocking.row_step,
        blocking.row_bytes,
        blocking.pixel_bytes,
    )


class _CopyLoop(NamedTuple):
    extent: Value
    source_stride: Value
    target_stride: Value


class BlockStager:
    """Emits the staging of work items into `block`."""

    def __init__(
        self, microkernel: Microkernel, input_dtype: DType, parameters: StagingParameters[Value], block: Value
    ) -> None:
        self.f, self._microkernel, self._input_dtype = block.f, microkernel, input_dtype
        self._parameters, self._block = parameters, block
        self._padding_row = self.f.allocate_scratch(microkernel.panel_width * input_dtype.size)
        self._staged_dtype = microkernel.dot_product.input_dtype
        # Staging adds this to each code where the dot product takes bytes of the other signedness.
        byte_dtype = UINT8 if microkernel.dot_product.saturates_pairs else self._staged_dtype
        self.code_offset = byte_dtype.low - input_dtype.low if byte_dtype.bits == 8 else 0

    def _convert_codes(self, codes: Value) -> Value:
        if self.code_offset:
            codes = codes.emit_binary("xor", INT8.low).reinterpret(UINT8 if self.code_offset > 0 else INT8)
        return resize_integer(codes, self._staged_dtype)

    def fill_padding(self, item: WorkItem[Value], zero_point: Value) -> None:
        """Write the zero point to the block's padding, and possibly to elements that staging will then overwrite."""
        f, parameters, microkernel = self.f, self._parameters, self._microkernel
        with f.emit_if(item.has_padding > 0):
            zero_point = resize_integer(zero_point, self._input_dtype)
            vector_bytes = microkernel.lane_count * microkernel.dot_product.group_bytes
            vector = self._convert_codes(zero_point).broadcast_lanes(vector_bytes // self._staged_dtype.size)
            with f.emit_for_range(item.staged_row_count) as row:
                left, right = (c * parameters.pixel_bytes for c in (item.valid_column_start, item.valid_column_stop))
                if not microkernel.is_depthwise:
                    right = ((row >= item.valid_row_start) & (row < item.valid_row_stop)).select(right, 0)
                for start, stop in ((f.constant(0), left), (right, parameters.row_bytes)):
                    target = self._block + (row * parameters.row_bytes + start)
                    with f.emit_for_range((stop - start + (vector_bytes - 1)) // vector_bytes) as index:
                        (target + index * vector_bytes).store(vector)

    def stage_dense(self, item: WorkItem[Value], source: Value) -> None:
        """Copy the valid part of a block as runs of adjacent elements: whole rows if possible, or else pixels."""
        f, parameters, element_size = self.f, self._parameters, self._input_dtype.size
        column_count = item.valid_column_stop - item.valid_column_start
        has_unit_stride = parameters.input_channel_stride.equals(element_size)
        is_row_adjacent = parameters.input_column_stride.equals(
            parameters.input_channel_count * parameters.input_channel_stride
        )
        source += item.valid_column_start * parameters.input_column_stride
        target = self._block + item.valid_column_start * parameters.pixel_bytes
        columns = _CopyLoop(column_count, parameters.input_column_stride, parameters.pixel_bytes)
        staged_size = f.constant(self._staged_dtype.size)
        channels = _CopyLoop(parameters.input_channel_count, parameters.input_channel_stride, staged_size)
        run_count = is_row_adjacent.select(column_count.minimum(1), column_count)
        run_length = is_row_adjacent.select(column_count, 1) * parameters.input_channel_count

        def copy_runs(runs: _CopyLoop, elements: _CopyLoop, lane_count: int) -> None:
            with (
                f.emit_for_range(item.valid_row_stop, item.valid_row_start) as row,
                f.emit_for_range(runs.extent) as run,
            ):
                run_source = source + (row * parameters.input_row_stride + run * runs.source_stride)
                run_target = target + (row * parameters.row_bytes + run * runs.target_stride)

                def copy_vector(index: Value) -> None:
                    codes = (run_source + index * elements.source_stride).load(self._input_dtype, lane_count)
                    (run_target + index * elements.target_stride).store(self._convert_codes(codes))

                last, index = elements.extent - lane_count, Variable(f.constant(0))
                with f.emit_loop() as continue_if:
                    continue_if(index.get() < last)
                    copy_vector(index.get())
                    index.set(index.get() + lane_count)
                copy_vector(last)  # It overlaps the previous vector, and ends at the run's last element.

        adjacent_loops = (
            columns._replace(extent=run_count),
            _CopyLoop(run_length, f.constant(element_size), staged_size),
        )
        with f.emit_if(has_unit_stride & (run_length >= 32)) as otherwise:
            copy_runs(*adjacent_loops, lane_count=32)
            otherwise()
            with f.emit_if(has_unit_stride & (run_length >= 8)) as otherwise:
                copy_runs(*adjacent_loops, lane_count=8)
                otherwise()
                # Scalar copies. The inner loop is over the columns, contiguous in NCHW, unless there are few.
                is_wide = column_count >= channels.extent.minimum(8)
                outer, inner = (
                    _CopyLoop(*map(is_wide.select, *pair)) for pair in ((channels, columns), (columns, channels))
                )
                copy_runs(outer, inner, lane_count=1)

    def stage_depthwise(
        self, item: WorkItem[Value], source: Value, channels: Sequence[Value], zero_point: Value
    ) -> None:
        """Interleave successive rows of one panel. `channels` has its first output channel, or one for each lane."""
        f, parameters, panel_width = self.f, self._parameters, self._microkernel.panel_width
        dot_product = self._microkernel.dot_product
        pixel_bytes = panel_width * dot_product.group_bytes
        source += item.valid_column_start * parameters.input_column_stride
        target = self._block + item.valid_column_start * pixel_bytes
        column_count = item.valid_column_stop - item.valid_column_start
        self._padding_row.store(resize_integer(zero_point, self._input_dtype).broadcast_lanes(panel_width))
        if self._microkernel.is_contiguous:
            source += channels[0] * self._input_dtype.size
        else:
            lane_offsets = [c // parameters.depth_multiplier * parameters.input_channel_stride for c in channels]

        def load_panel(address: Value, is_valid: Value) -> Value:
            if self._microkernel.is_contiguous:
                return address.load(self._input_dtype, panel_width)
            return concatenate([(address + is_valid.select(o, 0)).load(self._input_dtype) for o in lane_offsets])

        valid_row_count = resize_integer(item.valid_row_stop - item.valid_row_start, UINT64)
        with f.emit_for_range(item.staged_row_count) as staged_row:
            rows = [staged_row * parameters.row_step + tap for tap in range(dot_product.group_size)]
            masks = [resize_integer(row - item.valid_row_start, UINT64) < valid_row_count for row in rows]
            next_sources = [
                Variable(is_valid.select(source + row * parameters.input_row_stride, self._padding_row))
                for row, is_valid in zip(rows, masks, strict=True)
            ]
            strides = [is_valid.select(parameters.input_column_stride, 0) for is_valid in masks]
            row_target = target + staged_row * parameters.row_bytes
            with f.emit_for_range(column_count) as column:
                taps = []
                for next_source, is_valid, stride in zip(next_sources, masks, strides, strict=True):
                    taps.append(self._convert_codes(load_panel(next_source.get(), is_valid)))
                    next_source.set(next_source.get() + stride)
                store_interleaved(row_target + column * pixel_bytes, taps, self._microkernel.interleave_bytes)


def store_interleaved(address: Value, taps: Sequence[Value], part_bytes: int = 16) -> None:
    """Store 1, 2 or 4 vectors so that the elements of each lane are adjacent.

    It interleaves parts of `part_bytes` within their 16-byte blocks, as x86's unpack instructions do. So only parts of
    at most 16 bytes keep the lanes in order.
    """
    element_size = taps[0].dtype.size
    part_length = math.gcd(taps[0].lane_count, part_bytes // element_size)
    block_length = min(part_length, 16 // element_size)

    def interleave_units(first: Value, second: Value, unit_length: int) -> list[Value]:
        units = np.arange(2 * part_length).reshape(2, -1, 2, block_length // 2 // unit_length, unit_length)
        return [first.shuffle(half.ravel().tolist(), second) for half in units.transpose(2, 1, 3, 0, 4)]

    for parts in zip(*(tap.split(part_length) for tap in taps), strict=True):
        results = list(parts) if len(parts) == 1 else interleave_units(parts[0], parts[1], 1)
        if len(parts) == 4:
            pairs = zip(results, interleave_units(parts[2], parts[3], 1), strict=True)
            results = [result for pair in pairs for result in interleave_units(*pair, 2)]
        for result in results:
            address.store(result)
            address += part_length * element_size

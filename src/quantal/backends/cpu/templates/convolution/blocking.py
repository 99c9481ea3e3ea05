"""Divides a convolution into blocks of pixels and panels of channels, and lists the work items.

A work item copies the input of one block into scratch memory ("staging"), with its padding and in the type that the
dot product takes. The microkernel then finds each operand at a pixel's offset plus a step's offset, both from tables,
so one compiled kernel serves every shape, stride and dilation.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.backends.cpu.templates.convolution.microkernel_selection import Microkernel, count_group_channels
from quantal.graph.templates.convolution import Convolution

_MAX_DENSE_PIXEL_COUNT = 240  # A multiple of each tile's pixel count.
_MAX_DENSE_BLOCK_BYTES = 192 << 10  # It stays in the second-level cache while all panels are applied to it.
# A depthwise block shares the first-level cache with the lines of its input and output.
_MIN_DEPTHWISE_BLOCK_BYTES, _MAX_DEPTHWISE_BLOCK_BYTES = 9 << 10, 24 << 10
_DEPTHWISE_PIXELS_PER_WINDOW_ROW = 48
_MAX_ITEM_PANEL_BYTES = 2 << 20  # Successive items reuse these panels from the last-level cache.
_MIN_ITEM_CYCLES = 30_000  # This much work amortizes staging a block again.
_PREFERRED_ITEM_COUNT = 32  # Enough to balance threads.


class WorkItem[T](NamedTuple):
    """A row of the table of work items, in which an offset for each output operand follows. Offsets are in bytes."""

    input_offset: T  # Of the block's first staged element, which may be padding.
    packed_offset: T  # Of the group's first panel.
    panel_start: T
    panel_stop: T
    pixel_table_offset: T
    row_count: T  # Of outputs.
    column_count: T
    has_padding: T
    staged_row_count: T
    valid_row_start: T  # The staged rows and columns that are not padding.
    valid_row_stop: T
    valid_column_start: T
    valid_column_stop: T


class BlockAxis(NamedTuple):
    """One spatial axis in the coordinates of a staged block, in which the dilation is 1.

    A block has every `output_step`th output, whose windows read only every `input_step`th input.
    """

    input_size: int
    output_size: int
    window: int
    padding: int
    input_step: int
    output_step: int
    stride: int  # In staged elements.

    def compute_extent(self, output_count: int) -> int:
        """The number of staged elements for a block of `output_count` outputs."""
        return (output_count - 1) * self.stride + self.window

    def list_blocks(self, block_size: int) -> list[tuple[int, int, int, int, int]]:
        """For each block: its first output, output count, first input, and the range of its valid elements."""
        blocks = []
        for phase in range(min(self.output_step, self.output_size)):
            for first in range(phase, self.output_size, block_size * self.output_step):
                count = min(block_size, _divide_up(self.output_size - first, self.output_step))
                origin = first * self.stride * self.input_step // self.output_step - self.padding
                start = max(0, _divide_up(-origin, self.input_step))
                stop = min(self.compute_extent(count), _divide_up(self.input_size - origin, self.input_step))
                blocks.append((first, count, origin, *((start, stop) if start < stop else (0, 0))))
        return blocks


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _split_evenly(extent: int, max_count: int, max_bytes: int, compute_bytes: Callable[[int], int]) -> int:
    """The size of the fewest equal parts of `extent` that stay within both limits."""
    count = max(1, bisect.bisect(range(1, min(extent, max_count) + 1), max_bytes, key=compute_bytes))
    return _divide_up(extent, _divide_up(extent, count))


def _create_block_axis(template: Convolution, axis: int) -> BlockAxis:
    window, stride = template.window[axis], template.stride[axis]
    dilation = template.dilation[axis] if window > 1 else stride
    divisor = math.gcd(stride, dilation)
    sizes = template.input.shape[axis - 3], template.output.shape[axis - 3]
    return BlockAxis(*sizes, window, template.padding[axis], dilation, dilation // divisor, stride // divisor)


class Blocking:
    """The shape and the memory layout of a staged block.

    A dense block is an image of one group's channels. A depthwise block has one panel's channels, and holds for each
    channel the elements of `group_size` successive rows side by side. Every `row_step`th such row is staged.
    """

    def __init__(self, template: Convolution, microkernel: Microkernel) -> None:
        self.template, self.microkernel = template, microkernel
        self.rows, self.columns = (_create_block_axis(template, axis) for axis in (0, 1))
        dot_product = microkernel.dot_product
        self.channel_count = count_group_channels(template, microkernel.is_depthwise)
        self.group_count = template.output.shape[-1] // self.channel_count
        self.panel_count = _divide_up(self.channel_count, microkernel.panel_width)
        if microkernel.is_depthwise:
            self._row_group_size = dot_product.group_size
            self.pixel_bytes = microkernel.panel_width * dot_product.group_bytes
        else:
            self._row_group_size = 1
            self.pixel_bytes = template.weights.shape[-1] * dot_product.input_dtype.size
        has_one_row_group = microkernel.is_depthwise and self.rows.window <= self._row_group_size
        self.row_step = self.rows.stride if has_one_row_group else math.gcd(self.rows.stride, self._row_group_size)
        self.block_shape = self._select_block_shape()
        self.row_bytes = self.columns.compute_extent(self.block_shape[1]) * self.pixel_bytes
        self.block_bytes = self._compute_block_bytes(*self.block_shape)

    def _count_staged_rows(self, row_count: int) -> int:
        last_tap = (self.rows.window - 1) // self._row_group_size * self._row_group_size
        return ((row_count - 1) * self.rows.stride + last_tap) // self.row_step + 1

    def _compute_block_bytes(self, row_count: int, column_count: int) -> int:
        return self._count_staged_rows(row_count) * self.columns.compute_extent(column_count) * self.pixel_bytes

    def _select_block_shape(self) -> tuple[int, int]:
        """The number of output rows and columns in a block."""
        height, width = (_divide_up(axis.output_size, axis.output_step) for axis in (self.rows, self.columns))
        tile_size = self.microkernel.pixel_count
        if self.microkernel.is_depthwise:
            # Adjacent blocks both stage their common halo, whose size grows with the window.
            pixel_count = _DEPTHWISE_PIXELS_PER_WINDOW_ROW * self.rows.window
            min_bytes = _MIN_DEPTHWISE_BLOCK_BYTES * (2 if self.channel_count < 64 else 1)  # Such pixels share lines.
            max_bytes = min(max(pixel_count * self.pixel_bytes, min_bytes), _MAX_DEPTHWISE_BLOCK_BYTES)
            max_column_count, max_pixel_count = math.isqrt(max_bytes // self.pixel_bytes) + 5, max_bytes
        else:
            max_bytes, max_column_count, max_pixel_count = _MAX_DENSE_BLOCK_BYTES, *[_MAX_DENSE_PIXEL_COUNT] * 2
        max_bytes = max(max_bytes, 2 * tile_size * self._compute_block_bytes(1, 1))
        column_count = _split_evenly(width, max_column_count, max_bytes, partial(self._compute_block_bytes, 1))
        get_size = partial(self._compute_block_bytes, column_count=column_count)
        row_count = _split_evenly(height, max_pixel_count // column_count, max_bytes, get_size)
        if row_count == 1 and tile_size < column_count < width:
            column_count = _divide_up(column_count, tile_size) * tile_size
        return row_count, column_count

    def build_tables(
        self, operand_strides: Sequence[Sequence[int]], packed_strides: Sequence[int], panel_bytes: int, cycles: float
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The table of work items, and the pixel tables to which they refer.

        A pixel table has a row for each pixel of a block: its offset in the staged block, and then its offset in each
        operand that varies between pixels. The last row is repeated to fill the last tile.

        Args:
            operand_strides: For each output operand, its strides in bytes along the axes of the output.
            packed_strides: The strides in bytes of the packed weights along each batch axis, and then between groups.
            panel_bytes: The size of one packed panel.
            cycles: The estimated time of the whole convolution.
        """
        template = self.template
        input_strides = [stride * template.input_dtype.size for stride in template.input.strides]
        row_blocks, column_blocks = map(BlockAxis.list_blocks, (self.rows, self.columns), self.block_shape)
        row_counts, column_counts = (sorted({block[1] for block in blocks}) for blocks in (row_blocks, column_blocks))
        pixel_tables = self._build_pixel_tables(row_counts, column_counts, operand_strides)
        empty_item = WorkItem(*[0] * len(WorkItem._fields))

        def create_row(axis: int, index: int, **fields: int) -> list[int]:
            return [*empty_item._replace(**fields), *(index * strides[axis] for strides in operand_strides)]

        # An item is the sum of one row for each axis.
        batch_axes = [
            np.outer(range(extent), create_row(axis, 1, input_offset=input_strides[axis], packed_offset=stride))
            for axis, (extent, stride) in enumerate(zip(template.output.shape[:-3], packed_strides, strict=False))
            if extent > 1
        ]
        input_group_bytes = template.weights.shape[-1] * input_strides[-1]
        group_row = create_row(-1, self.channel_count, input_offset=input_group_bytes, packed_offset=packed_strides[-1])
        row_axis = [
            create_row(
                -3,
                first,
                input_offset=origin * input_strides[-3],
                pixel_table_offset=row_counts.index(count) * pixel_tables.strides[0],
                row_count=count,
                has_padding=stop - start < self.rows.compute_extent(count),
                staged_row_count=self._count_staged_rows(count),
                valid_row_start=start,
                valid_row_stop=stop,
            )
            for first, count, origin, start, stop in row_blocks
        ]
        column_axis = [
            create_row(
                -2,
                first,
                input_offset=origin * input_strides[-2],
                pixel_table_offset=column_counts.index(count) * pixel_tables.strides[1],
                column_count=count,
                has_padding=stop - start < self.columns.compute_extent(count),
                valid_column_start=start,
                valid_column_stop=stop,
            )
            for first, count, origin, start, stop in column_blocks
        ]
        axes: list[Any] = [*batch_axes, row_axis, column_axis]
        if self.group_count > 1:
            axes.append(np.outer(range(self.group_count), group_row))
        range_size = self._select_panel_range_size(math.prod(map(len, axes)), panel_bytes, cycles)
        panel_axis = [
            create_row(-1, 0, panel_start=start, panel_stop=min(start + range_size, self.panel_count))
            for start in range(0, self.panel_count, range_size)
        ]
        axes.insert(len(axes) if self.microkernel.is_depthwise else len(batch_axes), panel_axis)
        items = reduce(lambda rows, axis: rows[..., None, :] + axis, (np.asarray(axis, np.int64) for axis in axes))
        return items.reshape(-1, items.shape[-1]), pixel_tables

    def _select_panel_range_size(self, block_count: int, panel_bytes: int, cycles: float) -> int:
        range_count = min(_divide_up(_PREFERRED_ITEM_COUNT, block_count), int(cycles / block_count / _MIN_ITEM_CYCLES))
        # Each range stages its block again, which costs about as much as computing a few channels.
        min_size = 1 if self.microkernel.is_depthwise else _divide_up(96, self.microkernel.panel_width)
        size = max(min_size, min(self.panel_count // max(range_count, 1), _MAX_ITEM_PANEL_BYTES // panel_bytes))
        return _divide_up(self.panel_count, _divide_up(self.panel_count, size))

    def _build_pixel_tables(
        self, row_counts: Sequence[int], column_counts: Sequence[int], operand_strides: Sequence[Sequence[int]]
    ) -> NDArray[np.int64]:
        steps = [(self.rows.stride // self.row_step * self.row_bytes, self.columns.stride * self.pixel_bytes)]
        steps += [
            (strides[-3] * self.rows.output_step, strides[-2] * self.columns.output_step)
            for strides in operand_strides
            if varies_between_pixels(strides)
        ]
        pixels = np.arange(row_counts[-1] * column_counts[-1] + self.microkernel.pixel_count - 1)
        widths = np.array(column_counts)[:, None]
        pixel_counts: NDArray[np.int64] = np.array(row_counts)[:, None, None] * widths
        last_pixels: NDArray[np.int64] = pixel_counts - 1
        indices: NDArray[np.int64] = np.minimum(pixels, last_pixels)
        rows, columns = np.divmod(indices, widths)
        row_steps, column_steps = np.array(steps, np.int64).T
        tables: NDArray[np.int64] = rows[..., None] * row_steps + columns[..., None] * column_steps
        return np.ascontiguousarray(tables)


def varies_between_pixels(strides: Sequence[int]) -> bool:
    return bool(strides[-3] or strides[-2])

"""An implicit matrix product: a work group copies each step's taps to local memory, and multiplies them there.

With x and w the codes in local memory, zx and zw their zero points, and padding filled with zx, a sum is
sum(x * w) - zw * sum(x) - zx * sum(w - zw). Packing has computed the last sum.
"""

import math
from abc import abstractmethod
from typing import NamedTuple

from quantal.backends.gpu.builder import Kernel, KernelSignature
from quantal.backends.gpu.templates.convolution.layer_kernel import (
    INPUT_SLOT,
    WORKSPACE_SLOT,
    ZERO_POINT_SLOT,
    Indices,
    LayerKernel,
)
from quantal.backends.gpu.templates.convolution.schedule import (
    CHUNK_BYTES,
    Schedule,
    compute_channel_alignment,
    count_tiles,
)
from quantal.dtypes import BOOL, UINT32

_MAX_LANE_COUNT = 4
_DECLARATIONS = """\
#ifdef __OPENCL_VERSION__
#define LOCAL_AT(type, offset) (*(__local type *)((__local u8 *)tiles + (offset)))
#else
#define LOCAL_AT(type, offset) (*(type *)((u8 *)tiles + (offset)))
#endif
"""


class OperandTile(NamedTuple):
    """The taps of one step in local memory, with a row for each pixel or channel."""

    start: int  # The byte offset within a stage.
    row_count: int
    row_bytes: int  # 64 or 128.

    @property
    def chunk_count(self) -> int:
        return self.row_bytes // CHUNK_BYTES

    @property
    def stop(self) -> int:
        return self.start + self.row_count * self.row_bytes

    def format_offset(self, row: str, chunk: str) -> str:
        """Chunks are swizzled as wgmma expects, so that the same chunk of 8 adjacent rows covers all banks."""
        swizzle = f"(({row}) / {128 // self.row_bytes} % {self.chunk_count})"
        return f"{self.start} + ({row}) * {self.row_bytes} + (({chunk}) ^ {swizzle}) * {CHUNK_BYTES}"


class _InputRow(NamedTuple):
    """The C variables for a row of the input tile that a work item copies."""

    tile_row: str
    offset: str  # This and the coordinates are those of its first tap in the input.
    top: str
    left: str


class TiledKernel(LayerKernel):
    """A subclass declares the local array `tiles`, and multiplies the operands in it."""

    def __init__(self, schedule: Schedule, signature: KernelSignature) -> None:
        super().__init__(schedule, signature)
        template, self.tile = self.template, schedule.tile
        tile, element_size = self.tile, template.input_dtype.size
        self.input_tile = OperandTile(0, tile.pixel_count, tile.tap_count * element_size)
        self.weights_tile = OperandTile(self.input_tile.stop, tile.channel_count, tile.tap_count)
        self.stage_bytes = self.weights_tile.stop
        self.step_count = self.add_size("step_count", -(-schedule.tap_count // tile.tap_count))

        self._is_pointwise = schedule.is_specialized and template.is_pointwise
        self._pixel_axes = schedule.pixel_axes
        if self._is_pointwise:
            self._pixel_axes = [axis for axis in self._pixel_axes if template.output.shape[axis] > 1]
        self._pixel_count = math.prod(template.output.shape[axis] for axis in self._pixel_axes)
        self._access_bytes, self._lane_count = element_size, 1
        if self.may_vectorize:
            max_count = CHUNK_BYTES // element_size
            width = element_size * compute_channel_alignment(template.input, template.weights.shape[-1], max_count)
            self._access_bytes = width if width == CHUNK_BYTES else min(width, 4)
            self._lane_count = compute_channel_alignment(template.output, self.group_output_count, _MAX_LANE_COUNT)
        # The padding avoids bank conflicts, and its first element holds the row's sum(x).
        self._sums_pitch = tile.channel_count + (8 if self._lane_count > 1 else 1)
        sums_bytes = tile.pixel_count * self._sums_pitch * self.sum_dtype.size
        self.local_bytes = max(tile.stage_count * self.stage_bytes, sums_bytes)
        self.declarations.append(_DECLARATIONS)

    @abstractmethod
    def multiply_tiles(self) -> None:
        """Call `copy_step` for each step and multiply. Then assign each sum(x * w) and sum(x) to `format_sum`."""

    @abstractmethod
    def format_chunk_copy(self, local_offset: str, source: str) -> str:
        """Return a statement that copies a chunk from the global address `source`."""

    def format_sum(self, pixel: str, channel: str | int) -> str:
        """Return an element of the tile of sums, which overwrites the operands."""
        return f"LOCAL_AT({self.sum_type}, (({pixel}) * {self._sums_pitch} + {channel}) * {self.sum_dtype.size})"

    def generate(self) -> Kernel:
        template, tile = self.template, self.tile
        tile_counts = count_tiles(template, tile)
        rest, channel_tile = self.split_index(self.define_index("GROUP_ID"), "channel_tile_count", tile_counts[2])
        product, pixel_tile = self.split_index(rest, "pixel_tile_count", tile_counts[1])
        batch, self._group = self.split_index(product, "group_count", template.group_count)
        self._batch_indices = self.unravel_index(batch, self.schedule.weights_batch_axes)
        self._first_pixel = self.define_index(f"{pixel_tile} * {tile.pixel_count}")
        output_count = self.add_size("group_output_count", self.group_output_count)
        skipped_count = self.define_index(f"{channel_tile} * {tile.channel_count}")
        self._first_channel = self.define_index(f"{self._group} * {output_count} + {skipped_count}")
        self._first_filter = self.define_index(f"{product} * {output_count} + {skipped_count}")
        self._remaining_channel_count = self.define_index(f"{output_count} - {skipped_count}")
        self._remaining_pixel_count = self.define_index(
            f"{self.add_size('pixel_count', self._pixel_count)} - {self._first_pixel}"
        )
        self._locate_input_rows()
        self.multiply_tiles()
        self.emit("BARRIER;")
        self._emit_epilogue()
        return self.build(math.prod(tile_counts))

    def _locate_pixel(self, tile_row: str) -> Indices:
        pixel = self.define_index(f"{self._first_pixel} + {tile_row}")
        return self._batch_indices | self.unravel_index(pixel, self._pixel_axes)

    def _assign_items(self, column_count: int, row_count: int, is_transposed: bool) -> tuple[str, str]:
        """Return the work item's column and row. Adjacent items have adjacent columns, or rows if `is_transposed`."""
        divisor = row_count if is_transposed else column_count
        quotient, remainder = (self.define(UINT32, f"LOCAL_ID {operator} {divisor}") for operator in "/%")
        return (quotient, remainder) if is_transposed else (remainder, quotient)

    def _locate_input_rows(self) -> None:
        template, chunk_count = self.template, self.input_tile.chunk_count
        row_step = self.group_size // chunk_count
        is_planar = self.schedule.is_specialized and template.input.strides[-1] != 1
        self._input_chunk, first_row = self._assign_items(chunk_count, row_step, is_planar)
        first_channel = f"{self._group} * {self.add_size('group_input_count', template.weights.shape[-1])}"
        self._input_rows = []
        for row in range(0, self.tile.pixel_count, row_step):
            tile_row = self.define(UINT32, f"{first_row} + {row}")
            # Rows after the last pixel repeat it.
            valid_row = f"min(({self.index_type}){tile_row}, {self._remaining_pixel_count} - 1)"
            indices = {**self._locate_pixel(valid_row), self.channel_axis: first_channel}
            if self._is_pointwise:
                offset = self.compute_offset("input", template.input.strides, indices, template.input.offset)
                self._input_rows.append(_InputRow(tile_row, offset, "0", "0"))
            else:
                self._input_rows.append(_InputRow(tile_row, *self.locate_window(indices)))
        # The zero point differs between pixels only where there is no padding.
        zero_point = self.load_parameters([ZERO_POINT_SLOT], self._batch_indices)[ZERO_POINT_SLOT]
        bits = template.input_dtype.bits
        self._padding_word = self.define(UINT32, f"(u{bits}){zero_point} * {hex(UINT32.high // (2**bits - 1))}u")

    def copy_step(self, step: str, stage_offset: str) -> None:
        """Copy the operands of `step` to the stage at a byte offset of local memory."""
        self._copy_inputs(step, stage_offset)
        tile, row_step = self.weights_tile, self.group_size // self.weights_tile.chunk_count
        chunk, first_row = self._assign_items(tile.chunk_count, row_step, False)
        tap = self.define_index(f"{step} * {self.tile.tap_count} + {chunk} * {CHUNK_BYTES}")
        pitch = self.add_size("padded_tap_count", self.schedule.padded_tap_count)
        # A chunk that is not copied is multiplied by inputs of 0, or belongs to a channel that is not stored.
        for row in (f"{first_row} + {row}" for row in range(0, tile.row_count, row_step)):
            source = f"a{WORKSPACE_SLOT} + (({self._first_filter} + {row}) * {pitch} + {tap})"
            copy = self.format_chunk_copy(f"{stage_offset} + {tile.format_offset(row, chunk)}", source)
            self.emit(f"if ({tap} < {pitch} && {row} < {self._remaining_channel_count}) {copy}")

    def _copy_inputs(self, step: str, stage_offset: str) -> None:
        element_size, width = self.template.input_dtype.size, self._access_bytes
        self.require_alignment(INPUT_SLOT, width)
        first_tap = f"{step} * {self.tile.tap_count} + {self._input_chunk} * {CHUNK_BYTES // element_size}"
        targets = [
            f"{stage_offset} + {self.input_tile.format_offset(row.tile_row, self._input_chunk)}"
            for row in self._input_rows
        ]
        if width == CHUNK_BYTES:
            accesses = self._locate_accesses(self.define_index(first_tap))
            for target, (condition, source, fill) in zip(targets, accesses, strict=True):
                self.emit(
                    f"if ({condition}) {self.format_chunk_copy(target, source)}",
                    f"else LOCAL_AT(uint4, {target}) = make_uint4({', '.join([fill] * 4)});",
                )
            return
        words, field_type = self.block.create_name("words"), f"u{8 * width}"
        self.emit(f"u32 {words}[{len(targets)}][4] = {{{{0}}}};")
        with self.open_scope(self.format_unrolled_loop("byte", CHUNK_BYTES, width)):
            accesses = self._locate_accesses(self.define_index(f"{first_tap} + byte / {element_size}"))
            for row, (condition, source, fill) in enumerate(accesses):
                field = f"{condition} ? *(GLOBAL {field_type} *)({source}) : ({field_type}){fill}"
                self.emit(f"{words}[{row}][byte / 4] |= (u32)({field}) << byte % 4 * 8;")
        for row, target in enumerate(targets):
            self.emit(f"LOCAL_AT(uint4, {target}) = make_uint4({', '.join(f'{words}[{row}][{i}]' for i in range(4))});")

    def _locate_accesses(self, tap: str) -> list[tuple[str, str, str]]:
        """Return for each input row whether `tap` is in the input, its address, and the word to use if it is not."""
        exists = self.define(BOOL, f"{tap} < {self.add_size('tap_count', self.schedule.tap_count)}")
        if self._is_pointwise:
            offset, conditions, fill = tap, [exists] * len(self._input_rows), "0u"
            if self.template.input.strides[-1] != 1:
                offset = self.compute_offset("input", self.template.input.strides, {self.channel_axis: tap})
        else:
            offset, y, x = self.locate_tap(*self.split_tap(tap))
            conditions = [
                f"{exists} && {self.format_bounds_check(f'{row.top} + {y}', f'{row.left} + {x}')}"
                for row in self._input_rows
            ]
            fill = self.define(UINT32, f"{exists} ? {self._padding_word} : 0u")
        size = self.template.input_dtype.size
        return [
            (condition, f"a{INPUT_SLOT} + (i64){self.format_signed(f'{row.offset} + {offset}')} * {size}", fill)
            for condition, row in zip(conditions, self._input_rows, strict=True)
        ]

    def _emit_epilogue(self) -> None:
        """A work item loads the parameters of a few channels, and then loops over pixels."""
        tile, lanes, sum_type = self.tile, range(self._lane_count), self.sum_type
        is_planar = self.schedule.is_specialized and self.template.output.strides[-1] != 1
        column_count = max(self.group_size // 32, 1) if is_planar else min(tile.channel_count // len(lanes), 32)
        column_count = min(column_count, self.group_size)
        row_count = self.group_size // column_count
        column, row = self._assign_items(column_count, row_count, is_planar)
        channel_stop, pixel_stop = (
            self.define(UINT32, f"min({remaining_count}, ({self.index_type}){count})")
            for remaining_count, count in (
                (self._remaining_channel_count, tile.channel_count),
                (self._remaining_pixel_count, tile.pixel_count),
            )
        )
        first, step = f"{column} * {len(lanes)}", column_count * len(lanes)
        with self.open_scope(f"for (u32 channel = {first}; channel < {channel_stop}; channel += {step})"):
            indices = {**self._batch_indices, self.channel_axis: self.define_index(f"{self._first_channel} + channel")}
            channel_parameters = [self.load_parameters(self.list_parameter_slots(False), indices, i) for i in lanes]
            terms = [self._load_filter_terms(f"channel + {lane}") for lane in lanes]
            self.emit("#pragma unroll 4" if self.schedule.is_specialized else "#pragma unroll 1")
            with self.open_scope(f"for (u32 pixel = {row}; pixel < {pixel_stop}; pixel += {row_count})"):
                indices = {**indices, **self._locate_pixel("pixel")}
                parameters = [
                    values | self.load_parameters(self.list_parameter_slots(True), indices, lane)
                    for lane, values in enumerate(channel_parameters)
                ]
                sums = []
                for lane, (weights_sum, weights_zero_point) in enumerate(terms):
                    value = self.format_sum("pixel", f"channel + {lane}")
                    value += f" - ({sum_type}){parameters[lane][ZERO_POINT_SLOT]} * {weights_sum}"
                    if not self.schedule.is_centered:
                        value += f" - {weights_zero_point} * {self.format_sum('pixel', tile.channel_count)}"
                    sums.append(self.define(self.sum_dtype, value))
                self.store_results(indices, sums, parameters)

    def _load_filter_terms(self, tile_channel: str) -> list[str]:
        """Return sum(w - zw) and zw."""
        terms = f"(GLOBAL u64 *)(a{WORKSPACE_SLOT} + {self.add_size('terms_offset', self.schedule.terms_offset)})"
        return [
            self.define(self.sum_dtype, f"({terms})[2 * ({self._first_filter} + {tile_channel}) + {index}]")
            for index in range(2)
        ]

"""The convolution kernel: loops over work items, panels and tiles, around the microkernel and the epilogue."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantal.backends.cpu.target import resize_integer
from quantal.backends.cpu.template_function import ProgramEmitter, TemplateFunction
from quantal.backends.cpu.templates.convolution.blocking import WorkItem
from quantal.backends.cpu.templates.convolution.microkernel_selection import Microkernel, StepInputs
from quantal.backends.cpu.templates.convolution.packed_layout import (
    SUMS_OFFSET,
    align_address,
    get_step_entry_size,
    get_step_table_offset,
)
from quantal.backends.cpu.templates.convolution.staging import BlockStager, StagingParameters
from quantal.backends.llvm.builder import Value, Variable, concatenate
from quantal.dtypes import INT32, INT64, UINT8, DType, resolve_dtype
from quantal.graph.program import Program

SPILL_BYTES = 32 * 128  # Scratch memory starts with 32 vectors of spilled sums. The staged block follows.
_ZERO_POINT, _BIAS, _OUTPUT = 0, 1, -1  # Indices of output operands. The epilogue's inputs lie between the last two.
_FIRST_OPERAND_SLOT = 2  # After the input and the packed weights.
_EPILOGUE_VECTOR_COUNT = 4  # Their results fill one register of bytes.
_PREFETCH_BYTES = 512  # For each tile.
_MAX_INT32_PRODUCT_COUNT = 256  # 256 * 32768 * 255 < 2**31

type Cell = tuple[int, int]  # A pixel of a tile, and a vector of its panel.


class OperandPattern(NamedTuple):
    """An operand that is indexed like the output."""

    dtype: DType
    varies_between_pixels: bool
    varies_between_channels: bool


class KernelVariant(NamedTuple):
    """Everything that the code of a convolution kernel depends on, except its epilogue."""

    microkernel: Microkernel
    input_dtype: DType
    accumulator_dtype: DType
    operands: tuple[OperandPattern, ...]  # The input's zero point, the bias, the epilogue's inputs, and the output.


class KernelParameters[T](NamedTuple):
    """Run-time parameters.

    They are followed by `StagingParameters`, each operand's channel stride in bytes, and the addresses of the item
    table, the pixel tables and the epilogue's constants.
    """

    input_offset: T
    output_offset: T
    channel_count: T  # In a group.
    panel_bytes: T
    weights_offset: T  # In a panel.


def generate_convolution_ir(variant: KernelVariant, epilogue: Program) -> str:
    return str(_ConvolutionBuilder(variant, epilogue).f)


class _OperandPanel:
    """Emits accesses to one operand, for the channels of one panel."""

    def __init__(
        self, pattern: OperandPattern, microkernel: Microkernel, start: Value, channels: Sequence[Value], stride: Value
    ) -> None:
        self.pattern, self._lane_count, self._order = pattern, microkernel.lane_count, microkernel.channel_order
        self._lane_offsets: list[Value] | None = None
        if pattern.varies_between_channels and microkernel.is_contiguous:
            start += channels[0] * pattern.dtype.size
        elif pattern.varies_between_channels:
            self._lane_offsets = [channel * stride for channel in channels]
        self._start = start

    def _get_pixel_address(self, pixel_offset: Value | None) -> Value:
        return self._start if pixel_offset is None else self._start + pixel_offset

    def load(self, pixel_offset: Value | None, vector: int) -> Value:
        """One vector of the panel, or a scalar if the operand is the same for all channels."""
        address, dtype = self._get_pixel_address(pixel_offset), self.pattern.dtype
        channels = self._order[vector * self._lane_count : (vector + 1) * self._lane_count]
        if not self.pattern.varies_between_channels:
            return address.load(dtype)
        if self._lane_offsets is None:
            return address.load(dtype, len(self._order)).shuffle(channels)
        return concatenate([(address + self._lane_offsets[channel]).load(dtype) for channel in channels])

    def store(self, pixel_offset: Value | None, first_channel: int, values: Value) -> None:
        """Store the values of successive channels."""
        address = self._get_pixel_address(pixel_offset)
        if not self.pattern.varies_between_channels:
            address.store(values.shuffle([0]))
        elif self._lane_offsets is None:
            (address + first_channel * self.pattern.dtype.size).store(values)
        else:
            for offset, value in zip(self._lane_offsets[first_channel:], values.split(1), strict=False):
                (address + offset).store(value)


class _ConvolutionBuilder:
    def __init__(self, variant: KernelVariant, epilogue: Program) -> None:
        self._variant, self._microkernel, self._epilogue = variant, variant.microkernel, epilogue
        self._kernel = kernel = TemplateFunction(variant.microkernel.target)
        self.f = f = kernel.f
        indices = itertools.count()
        self._parameters = KernelParameters(*(kernel.get_parameter(next(indices)) for _ in KernelParameters._fields))
        staging = StagingParameters(*(kernel.get_parameter(next(indices)) for _ in StagingParameters._fields))
        self._channel_strides = [kernel.get_parameter(next(indices)) for _ in variant.operands]
        items, self._pixel_tables = (kernel.get_parameter_address(next(indices)) for _ in range(2))
        self._first_constant_index = next(indices)
        self._block = kernel.scratch + SPILL_BYTES
        self._stager = BlockStager(variant.microkernel, variant.input_dtype, staging, self._block)
        varying = [index for index, pattern in enumerate(variant.operands) if pattern.varies_between_pixels]
        self._pixel_columns = {operand: column for column, operand in enumerate(varying, start=1)}
        self._cells = list(
            itertools.product(range(self._microkernel.pixel_count), range(self._microkernel.vector_count))
        )

        with f.emit_for_range(kernel.end, kernel.begin) as index:
            field_count = len(WorkItem._fields)
            row = items.index_word(index * (field_count + len(variant.operands)))
            starts = [
                kernel.get_address(_FIRST_OPERAND_SLOT + operand) + row[field_count + operand]
                for operand in range(len(variant.operands))
            ]
            starts[_OUTPUT] += self._parameters.output_offset
            self._emit_item(WorkItem(*(row[field] for field in range(field_count))), starts)
        f.ret()

    def _emit_item(self, item: WorkItem[Value], operand_starts: Sequence[Value]) -> None:
        microkernel, parameters = self._microkernel, self._parameters
        source = self._kernel.get_address(0) + (item.input_offset + parameters.input_offset)
        zero_point = operand_starts[_ZERO_POINT].load(INT32)
        panels = align_address(self._kernel.get_address(1)) + item.packed_offset
        self._stager.fill_padding(item, zero_point)
        if not microkernel.is_depthwise:
            self._stager.stage_dense(item, source)
        with self.f.emit_for_range(item.panel_stop, item.panel_start) as panel_index:
            # The last panel overlaps the previous one or repeats the last channel, so some outputs are written twice.
            first = panel_index * microkernel.panel_width
            if microkernel.is_contiguous:
                channels = [first.minimum(parameters.channel_count - microkernel.panel_width)]
            else:
                last = parameters.channel_count - 1
                channels = [(first + lane).minimum(last) for lane in range(microkernel.panel_width)]
            if microkernel.is_depthwise:
                self._stager.stage_depthwise(item, source, channels, zero_point)
            operands = [
                _OperandPanel(pattern, microkernel, start, channels, stride)
                for pattern, start, stride in zip(
                    self._variant.operands, operand_starts, self._channel_strides, strict=True
                )
            ]
            self._emit_panel(item, panels + panel_index * parameters.panel_bytes, operands)

    def _emit_panel(self, item: WorkItem[Value], panel: Value, operands: Sequence[_OperandPanel]) -> None:
        f, microkernel = self.f, self._microkernel
        epilogues = [(cells, self._create_epilogue(cells, operands)) for cells in self._group_cells()]
        has_uniform_start = not any(operands[index].pattern.varies_between_pixels for index in (_ZERO_POINT, _BIAS))
        if has_uniform_start:
            starts = [self._emit_initial_sums(panel, operands, None, v) for v in range(microkernel.vector_count)]
        step_count, column_count = panel[0], 1 + len(self._pixel_columns)
        table = self._pixel_tables + item.pixel_table_offset
        table_end = table.index_word(item.row_count * item.column_count * column_count)
        next_tile = Variable(table)
        next_weights = panel + (self._parameters.panel_bytes + self._parameters.weights_offset)
        prefetch_end = next_weights + step_count * (microkernel.panel_width * microkernel.dot_product.group_bytes)
        next_line = Variable(next_weights)
        with f.emit_loop() as continue_if:
            tile = next_tile.get()
            if microkernel.pixel_count > 1 and not microkernel.is_depthwise:
                self._prefetch_weights(next_line, prefetch_end)
            pixels = [tile.index_word(pixel * column_count) for pixel in range(microkernel.pixel_count)]
            initial_sums = [
                starts[vector] if has_uniform_start else self._emit_initial_sums(panel, operands, pixels[pixel], vector)
                for pixel, vector in self._cells
            ]
            inputs = [self._block + pixel[0] for pixel in pixels]
            sums = dict(zip(self._cells, self._emit_sums(panel, step_count, inputs, initial_sums), strict=True))
            spilled = self._spill_sums(sums)
            for cells, emitter in epilogues:
                sums |= {c: spilled[c].load(sums[c].dtype, microkernel.lane_count) for c in cells if c in spilled}
                self._emit_epilogue(emitter, cells, sums, pixels, operands)
            next_tile.set(tile.index_word(microkernel.pixel_count * column_count))
            continue_if(next_tile.get() < table_end)

    def _prefetch_weights(self, next_line: Variable, end: Value) -> None:
        """Prefetch more cache lines of the next panel, since a model's weights exceed the second-level cache."""
        f, start = self.f, next_line.get()
        with f.emit_if(start < end):
            for offset in range(0, _PREFETCH_BYTES, 64):
                f.prefetch_data(start + offset, locality=2)
            next_line.set(start + _PREFETCH_BYTES)

    def _spill_sums(self, sums: dict[Cell, Value]) -> dict[Cell, Value]:
        """Store all but the first group of sums if the epilogue branches, and return their addresses.

        A speculative epilogue needs so many registers that LLVM would otherwise spill each intermediate result.
        """
        if not any(node.op in ("guarded", "div") for node in self._epilogue.nodes):
            return {}
        size = self._microkernel.lane_count * self._variant.accumulator_dtype.size
        cells = self._cells[_EPILOGUE_VECTOR_COUNT:]
        addresses = {cell: self._kernel.scratch + index * size for index, cell in enumerate(cells)}
        for cell, address in addresses.items():
            address.store(sums[cell])
        return addresses

    def _load_pixel_offset(self, pixel: Value | None, operand: int) -> Value | None:
        column = self._pixel_columns.get(operand % len(self._variant.operands))
        return None if pixel is None or column is None else pixel[column]

    def _emit_initial_sums(
        self, panel: Value, operands: Sequence[_OperandPanel], pixel: Value | None, vector: int
    ) -> Value:
        """bias - zero point * sum of weights, since the steps multiply raw input codes."""
        dtype, lane_count = self._variant.accumulator_dtype, self._microkernel.lane_count
        zero_point, bias = (
            resize_integer(operands[index].load(self._load_pixel_offset(pixel, index), vector), dtype)
            for index in (_ZERO_POINT, _BIAS)
        )
        weight_sums = (panel + (SUMS_OFFSET + vector * lane_count * dtype.size)).load(dtype, lane_count)
        return bias - weight_sums * (zero_point + self._stager.code_offset)

    def _emit_sums(self, panel: Value, step_count: Value, inputs: Sequence[Value], sums: list[Value]) -> list[Value]:
        """Run all steps of a panel. int64 sums are the totals of int32 sums over a limited number of steps."""
        f = self.f
        if self._variant.accumulator_dtype is INT32:
            return self._emit_steps(panel, f.constant(0), step_count, inputs, sums)
        totals, next_step = list(map(Variable, sums)), Variable(f.constant(0))
        zeros = [f.constant(0, INT32).broadcast_lanes(self._microkernel.lane_count)] * len(sums)
        with f.emit_loop() as continue_if:
            start = next_step.get()
            stop = (start + _MAX_INT32_PRODUCT_COUNT // self._microkernel.dot_product.group_size).minimum(step_count)
            for total, part in zip(totals, self._emit_steps(panel, start, stop, inputs, zeros), strict=True):
                total.set(total.get() + resize_integer(part, INT64))
            next_step.set(stop)
            continue_if(stop < step_count)
        return [total.get() for total in totals]

    def _emit_steps(
        self, panel: Value, start: Value, stop: Value, inputs: Sequence[Value], sums: Sequence[Value]
    ) -> list[Value]:
        """The microkernel: add the products of the steps from `start` to `stop`, at least one, to `sums`."""
        microkernel = self._microkernel
        dot_product, entry_bytes = microkernel.dot_product, get_step_entry_size(microkernel)
        vector_bytes = microkernel.lane_count * dot_product.group_bytes
        step_bytes = microkernel.vector_count * vector_bytes
        step_table = panel + get_step_table_offset(microkernel, self._variant.accumulator_dtype)
        accumulators = dict(zip(self._cells, map(Variable, sums), strict=True))
        next_entry, table_end = Variable(step_table + start * entry_bytes), step_table + stop * entry_bytes
        next_weights = Variable(panel + (self._parameters.weights_offset + start * step_bytes))
        self.f.start_block(loop := self.f.create_label())
        entry, step_weights = next_entry.get(), next_weights.get()
        weights = [
            (step_weights + offset).load(dot_product.weights_dtype, microkernel.lane_count * dot_product.group_size)
            for offset in range(0, step_bytes, vector_bytes)
        ]
        for (cell, accumulator), codes in zip(accumulators.items(), self._load_inputs(entry, inputs), strict=True):
            accumulator.set(dot_product.emit(accumulator.get(), codes, weights[cell[1]]))
        next_entry.set(entry + entry_bytes)
        next_weights.set(step_weights + step_bytes)
        self.f.branch_if(next_entry.get().not_equals(table_end), loop)
        return [accumulator.get() for accumulator in accumulators.values()]

    def _load_inputs(self, entry: Value, inputs: Sequence[Value]) -> Iterator[Value]:
        """The inputs of the step with this table entry, for each cell."""
        microkernel, dot_product = self._microkernel, self._microkernel.dot_product
        lane_count, dtype = microkernel.lane_count, dot_product.input_dtype
        offset = resize_integer(entry.load(INT32), INT64)
        if microkernel.step_inputs is not StepInputs.ADJACENT:
            second_word = (entry + INT32.size).load(INT32)
        for pixel in inputs:
            address = pixel + offset
            if microkernel.is_depthwise:
                for vector in range(microkernel.vector_count):
                    vector_address = address + vector * lane_count * dot_product.group_bytes
                    yield vector_address.load(dtype, lane_count * dot_product.group_size)
                continue
            group_dtype = resolve_dtype(f"int{8 * dot_product.group_bytes}")
            match microkernel.step_inputs:
                case StepInputs.ADJACENT:
                    groups = address.load(group_dtype).broadcast_lanes(lane_count)
                case StepInputs.SHUFFLED:
                    mask = second_word.broadcast_lanes(lane_count).reinterpret(UINT8)
                    groups = microkernel.target.shuffle_bytes(address.load(UINT8, 16), mask)
                case StepInputs.GATHERED:
                    pair = concatenate([address.load(dtype), (pixel + resize_integer(second_word, INT64)).load(dtype)])
                    groups = pair.reinterpret(group_dtype).broadcast_lanes(lane_count)
            yield from [groups.reinterpret(dtype)] * microkernel.vector_count

    def _group_cells(self) -> Iterator[tuple[Cell, ...]]:
        """The accumulators that the epilogue processes together."""
        return itertools.batched(self._cells, _EPILOGUE_VECTOR_COUNT)

    def _concatenate_cells(self, vectors: Sequence[Value]) -> Value:
        """One operand of the epilogue. A short group repeats its last vector."""
        padded = [*vectors, *[vectors[-1]] * (_EPILOGUE_VECTOR_COUNT - len(vectors))]
        return concatenate([vector.broadcast_lanes(self._microkernel.lane_count) for vector in padded])

    def _create_epilogue(self, cells: Sequence[Cell], operands: Sequence[_OperandPanel]) -> ProgramEmitter:
        """Emit the part of the epilogue that is the same for all tiles of a panel."""
        lane_count = _EPILOGUE_VECTOR_COUNT * self._microkernel.lane_count
        invariant_inputs: dict[int, Value] = {}
        for slot, operand in enumerate(operands[_BIAS + 1 : _OUTPUT], start=1):
            if operand.pattern.varies_between_pixels:
                continue
            if operand.pattern.varies_between_channels:
                invariant_inputs[slot] = self._concatenate_cells([operand.load(None, vector) for _, vector in cells])
            else:
                invariant_inputs[slot] = operand.load(None, 0)
        input_lane_counts = [
            invariant_inputs[slot].lane_count if slot in invariant_inputs else lane_count
            for slot in range(len(self._epilogue.inputs))
        ]
        return ProgramEmitter(
            self.f,
            self._microkernel.target,
            self._epilogue,
            lane_count,
            input_lane_counts,
            lambda index: self._kernel.get_parameter_address(self._first_constant_index + index),
            invariant_inputs,
        )

    def _emit_epilogue(
        self,
        emitter: ProgramEmitter,
        cells: Sequence[Cell],
        sums: dict[Cell, Value],
        pixels: Sequence[Value],
        operands: Sequence[_OperandPanel],
    ) -> None:
        inputs = {0: self._concatenate_cells([sums[cell] for cell in cells])}
        for slot, operand in enumerate(operands[_BIAS + 1 : _OUTPUT], start=1):
            if operand.pattern.varies_between_pixels:
                inputs[slot] = self._concatenate_cells(
                    [operand.load(self._load_pixel_offset(pixels[p], _BIAS + slot), vector) for p, vector in cells]
                )
        (results,) = emitter.emit(inputs)
        lane_count, order = self._microkernel.lane_count, self._microkernel.channel_order
        outputs = [(pixel, order[vector * lane_count + lane]) for pixel, vector in cells for lane in range(lane_count)]
        # One shuffle of the whole result merges with the permutation that follows x86's narrowing.
        results = results.shuffle(sorted(range(len(outputs)), key=outputs.__getitem__))
        for pixel, run in itertools.groupby(enumerate(sorted(outputs)), key=lambda entry: entry[1][0]):
            lanes, ((_, first_channel), *_) = zip(*run, strict=True)
            offset = self._load_pixel_offset(pixels[pixel], _OUTPUT)
            operands[_OUTPUT].store(offset, first_channel, results.shuffle(lanes))

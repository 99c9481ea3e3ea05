"""The window template on the CPU. A work item is one output row.

Where the channels are contiguous and fill a vector, the lanes are channels. In every other layout the lanes are 16
adjacent elements of the output row, and each tap's elements are gathered with 16-byte loads and byte shuffles.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu import CpuBackend
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.templates.program_kernel import Parameters, ProgramKernel, round_down_to_power_of_two
from quantal.backends.llvm.builder import Value, Variable, concatenate
from quantal.dtypes import FLOAT32, UINT8
from quantal.graph.program import Program
from quantal.graph.templates.window import MAX_UNROLLED_TAPS, TapOrder, WindowInput, WindowTemplate

_MIN_CHANNEL_LANES = 8
_SHUFFLE_BYTES = 16  # Also the number of lanes where they are gathered by shuffles.
_ZERO_BYTE = 0x80  # The shuffle index that gives 0 on every target.
_TAP_BYTES_PER_MICROSECOND = 60_000

type _Tap = tuple[Any, Value]  # The address or loads of its elements, and its weight.


class _Schedule(NamedTuple):
    """All that the code depends on, besides the program."""

    lane_count: int
    row_tap_count: int  # The number of unrolled taps, or 0 for a loop. Likewise for the columns.
    column_tap_count: int
    tap_order: TapOrder
    is_single_vector: bool = False  # Whether one vector holds all channels.
    loads_per_shuffle: int = 0  # For each 16 bytes of elements. 0 where the lanes are channels.
    store_length: int = 0  # The lanes that one store writes.
    has_short_rows: bool = False  # Whether a load may extend beyond the end of an input row.


def bind_template(backend: CpuBackend, template: WindowTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    program, rows, columns = template.program, template.rows, template.columns
    input_size, output_size = program.inputs[WindowInput.ELEMENT].size, program.outputs[-1].storage.size
    batch_size, height, width, channel_count = template.output.shape
    input_strides = [stride * input_size for stride in template.input.strides]
    output_strides = [stride * output_size for stride in template.output.strides]
    row_weights, row_divisors = template.get_typed_tables(rows)
    plane_count = 1 if template.is_channels_last else channel_count
    parameters: dict[str, int | NDArray[Any]] = {
        "input_offset": template.input.offset * input_size,
        "output_offset": template.output.offset * output_size,
        "height": height,
        "plane_count": plane_count,
        "input_batch_stride": input_strides[0],
        "input_plane_stride": input_strides[3],
        "output_batch_stride": output_strides[0],
        "output_plane_stride": output_strides[3],
        "output_row_stride": output_strides[1],
        "row_tap_count": rows.tap_count,
        "row_offsets": rows.indices * input_strides[1],
        "row_weights": row_weights,
        "row_divisors": row_divisors,
        "column_tap_count": columns.tap_count,
    }
    tap_counts = [taps.tap_count * (taps.tap_count <= MAX_UNROLLED_TAPS) for taps in (rows, columns)]
    schedule = _Schedule(_SHUFFLE_BYTES, tap_counts[0], tap_counts[1], template.tap_order)
    is_contiguous = template.input.strides[3] == template.output.strides[3] == 1
    builder: type[_WindowKernel]
    if template.is_channels_last and is_contiguous and channel_count >= _MIN_CHANNEL_LANES:
        lane_count = _select_channel_lanes(channel_count, program, backend.target)
        schedule = schedule._replace(lane_count=lane_count, is_single_vector=lane_count == channel_count)
        builder, (column_weights, column_divisors) = _ChannelKernel, template.get_typed_tables(columns)
        parameters |= {
            "width": width,
            "channel_count": channel_count,
            "output_column_stride": output_strides[2],
            "column_offsets": columns.indices * input_strides[2],
            "column_weights": column_weights,
            "column_divisors": column_divisors,
        }
    else:
        builder, (schedule, tables) = _ShuffleKernel, _plan_shuffles(template, schedule)
        low, high = layouts[0].span
        parameters |= {**tables, "input_end": high, "tail_size": min(high - low, _SHUFFLE_BYTES)}
    code = backend.compile_kernel(
        (template.kind, program.structure, schedule),
        lambda: builder(backend.target, template, schedule, parameters).generate(),
    )
    tap_bytes = (rows.tap_count * columns.tap_count + 2) * program.inputs[0].size * (1 + schedule.loads_per_shuffle)
    return backend.bind_kernel(
        code,
        layouts,
        item_count=batch_size * plane_count * height,
        microseconds=math.prod(template.output.shape) * tap_bytes / _TAP_BYTES_PER_MICROSECOND,
        parameters=[*parameters.values(), *program.constant_arrays],
    )


def _select_channel_lanes(channel_count: int, program: Program, target: Target) -> int:
    accumulator_size, result = program.inputs[WindowInput.ACCUMULATOR].size, program.outputs[-1].value
    if accumulator_size == 1 and channel_count % target.vector_bytes == 0 and result.op == "input":
        return math.gcd(channel_count, 4 * target.vector_bytes)  # Amortizes each tap's address computation.
    lane_count = min(round_down_to_power_of_two(channel_count), target.vector_bytes)
    # A shorter vector repeats fewer channels in the overlap. That is faster if the accumulator still fills a register.
    while lane_count * accumulator_size > target.vector_bytes and -channel_count % lane_count > channel_count / 4:
        lane_count //= 2
    return lane_count


def _plan_shuffles(template: WindowTemplate, schedule: _Schedule) -> tuple[_Schedule, Parameters]:
    """Return the loads, shuffle masks and stores for every vector of an output row."""
    program, columns = template.program, template.columns
    input_size, output_size = program.inputs[WindowInput.ELEMENT].size, program.outputs[-1].storage.size
    (_, _, width, channel_count), (_, _, column_stride, channel_stride) = template.output.shape, template.output.strides
    channel_count = channel_count if template.is_channels_last else 1
    length = width * channel_count
    is_dense = (channel_count == 1 or channel_stride == 1) and (width == 1 or column_stride == channel_count)
    store_length = min(round_down_to_power_of_two(length), _SHUFFLE_BYTES) if is_dense else 1
    vector_count = -(-length // _SHUFFLE_BYTES)
    store_starts = np.minimum(np.arange(0, vector_count * _SHUFFLE_BYTES, store_length), length - store_length)
    lane_positions = (store_starts[:, None] + np.arange(store_length)).reshape(vector_count, _SHUFFLE_BYTES)
    lane_columns, lane_channels = np.divmod(lane_positions, channel_count)

    # The offset of each byte from the start of the input row, by vector, tap and byte of the loaded vector.
    element_offsets = columns.indices[lane_columns] * template.input.strides[2]
    element_offsets += lane_channels[..., None] * template.input.strides[3]
    byte_offsets = element_offsets.transpose(0, 2, 1)[..., None] * input_size + np.arange(input_size)
    low, high = int(byte_offsets.min()), int(byte_offsets.max()) + 1
    for load_count in (1, 2, 4, 8, 16):
        groups = byte_offsets.reshape(-1, load_count, _SHUFFLE_BYTES // load_count)
        load_offsets = np.minimum(groups.min(axis=2), max(low, high - _SHUFFLE_BYTES))
        if (shuffle_indices := groups - load_offsets[..., None]).max() < _SHUFFLE_BYTES:
            break
    masks = np.full((len(groups), load_count, *groups.shape[1:]), _ZERO_BYTE, np.uint8)
    masks[:, range(load_count), range(load_count)] = shuffle_indices
    weights, divisors = template.get_typed_tables(columns)
    store_offsets = (lane_columns * column_stride + lane_channels * channel_stride)[:, ::store_length] * output_size
    schedule = schedule._replace(
        loads_per_shuffle=load_count, store_length=store_length, has_short_rows=high - low < _SHUFFLE_BYTES
    )
    return schedule, {
        "vector_count": vector_count,
        "row_start": low,
        "load_offsets": np.ascontiguousarray(load_offsets - low),
        "shuffle_masks": masks,
        "store_offsets": np.ascontiguousarray(store_offsets),
        "column_weights": np.ascontiguousarray(weights[lane_columns].transpose(0, 2, 1)),
        "column_divisors": np.ascontiguousarray(divisors[lane_columns]),
    }


class _WindowKernel(ProgramKernel):
    """The loops over planes and rows, and the reduction. A subclass loops over the vectors of one row."""

    vector_slots: tuple[int, ...] = (WindowInput.ACCUMULATOR, WindowInput.ELEMENT)

    def __init__(self, target: Target, template: WindowTemplate, schedule: _Schedule, parameters: Parameters) -> None:
        super().__init__(target, template.program, parameters)
        self.schedule, self.output_size = schedule, self.program.outputs[-1].storage.size
        self.element_dtype = self.program.inputs[WindowInput.ELEMENT].dtype
        self.weight_dtype = self.program.inputs[WindowInput.ROW_WEIGHT].dtype
        self._initial_emitter, self._step_emitter, self._final_emitter = (
            self.create_emitter([output.value], schedule.lane_count, self.vector_slots)
            for output in self.program.outputs
        )

    def generate(self) -> str:
        parameters = self.parameters
        for plane_index, rows in self.iterate_items(parameters["height"]):
            batch, plane = plane_index // parameters["plane_count"], plane_index % parameters["plane_count"]
            source = self.input_address + batch * parameters["input_batch_stride"]
            source += plane * parameters["input_plane_stride"]
            destination = self.output_address + batch * parameters["output_batch_stride"]
            destination += plane * parameters["output_plane_stride"]
            for row in rows:
                self._emit_row(source, destination + row * parameters["output_row_stride"], row)
        self.f.ret()
        return str(self.f)

    def _emit_row(self, source: Value, destination: Value, row: Value) -> None:
        def load_tap(index: Value) -> _Tap:
            address = self.adjust_row_address(source + self.parameters["row_offsets"][index])
            return address, self.load_weights("row_weights", index, 1)

        row_taps = self.prepare_taps(self.schedule.row_tap_count, self.parameters["row_tap_count"], row, load_tap)
        self.emit_vectors(destination, row_taps, (self.parameters["row_divisors"] + row * 4).load(FLOAT32))

    def adjust_row_address(self, address: Value) -> Value:
        return address

    def emit_vectors(self, destination: Value, row_taps: Callable[[], Iterable[_Tap]], row_divisor: Value) -> None:
        raise NotImplementedError

    def load_weights(self, table_name: str, index: Value, lane_count: int) -> Value:
        address = self.parameters[table_name] + index * (lane_count * self.weight_dtype.size)
        return address.load(self.weight_dtype, lane_count)

    def prepare_taps(
        self, unrolled_count: int, tap_count: Value, output_index: Value, load_tap: Callable[[Value], _Tap]
    ) -> Callable[[], Iterable[_Tap]]:
        """Return a function that iterates over taps. Unrolled taps are loaded now, outside the inner loops."""
        if unrolled_count:
            taps = [load_tap(output_index * unrolled_count + tap) for tap in range(unrolled_count)]
            return lambda: taps
        first = output_index * tap_count
        stop = first + tap_count
        return lambda: map(load_tap, self.iterate_range(stop, first))

    def emit_reduction(
        self,
        row_taps: Callable[[], Iterable[_Tap]],
        column_taps: Callable[[], Iterable[_Tap]],
        load_elements: Callable[[Value, Any], Value],
        divisors: tuple[Value, Value],
    ) -> Value:
        """Return the output elements of one vector."""
        accumulator = Variable(self._initial_emitter.emit([])[0])
        pairs: Iterator[tuple[_Tap, _Tap]] = ((row, column) for row in row_taps() for column in column_taps())
        if self.schedule.tap_order:
            pairs = (([*row_taps()][row], [*column_taps()][column]) for row, column in self.schedule.tap_order)
        for (row_address, row_weight), (column, column_weight) in pairs:
            inputs = [accumulator.get(), load_elements(row_address, column), row_weight, column_weight]
            accumulator.set(self._step_emitter.emit(inputs)[0])
        return self._final_emitter.emit([accumulator.get()] * WindowInput.ROW_DIVISOR + list(divisors))[0]


class _ChannelKernel(_WindowKernel):
    def emit_vectors(self, destination: Value, row_taps: Callable[[], Iterable[_Tap]], row_divisor: Value) -> None:
        parameters, lane_count = self.parameters, self.schedule.lane_count

        def load_tap(index: Value) -> _Tap:
            return parameters["column_offsets"][index], self.load_weights("column_weights", index, 1)

        def load_elements(row_address: Value, column_offset: Value) -> Value:
            address = row_address + column_offset + channel * self.element_dtype.size
            return address.load(self.element_dtype, lane_count)

        for column in self.iterate_range(parameters["width"]):
            taps = self.prepare_taps(self.schedule.column_tap_count, parameters["column_tap_count"], column, load_tap)
            divisors = row_divisor, (parameters["column_divisors"] + column * 4).load(FLOAT32)
            pixel = destination + column * parameters["output_column_stride"]
            channels = self.iterate_vectors(parameters["channel_count"], lane_count)
            for channel in [self.f.constant(0)] if self.schedule.is_single_vector else channels:
                (pixel + channel * self.output_size).store(self.emit_reduction(row_taps, taps, load_elements, divisors))


class _ShuffleKernel(_WindowKernel):
    vector_slots = (*_WindowKernel.vector_slots, WindowInput.COLUMN_WEIGHT, WindowInput.COLUMN_DIVISOR)

    def generate(self) -> str:
        if self.schedule.has_short_rows:  # Loads near the end of the input read this copy of its last bytes.
            self._input_end, size = self.get_address(0) + self.parameters["input_end"], self.parameters["tail_size"]
            self._copy_end = self.f.allocate_scratch(2 * _SHUFFLE_BYTES) + _SHUFFLE_BYTES
            self.f.copy_memory(self._copy_end + -size, self._input_end + -size, size)
        return super().generate()

    def adjust_row_address(self, address: Value) -> Value:
        address += self.parameters["row_start"]
        if not self.schedule.has_short_rows:
            return address
        distance = address.to_integer() - self._input_end.to_integer()
        return (distance > -_SHUFFLE_BYTES).select(self._copy_end + distance, address)

    def emit_vectors(self, destination: Value, row_taps: Callable[[], Iterable[_Tap]], row_divisor: Value) -> None:
        parameters, schedule = self.parameters, self.schedule
        load_count = schedule.loads_per_shuffle * self.element_dtype.size
        store_count = schedule.lane_count // schedule.store_length

        def load_tap(index: Value) -> _Tap:
            entries = [index * load_count + load for load in range(load_count)]
            masks = [(parameters["shuffle_masks"] + i * _SHUFFLE_BYTES).load(UINT8, _SHUFFLE_BYTES) for i in entries]
            loads = [(parameters["load_offsets"][entry], mask) for entry, mask in zip(entries, masks, strict=True)]
            return loads, self.load_weights("column_weights", index, schedule.lane_count)

        for vector in self.iterate_range(parameters["vector_count"]):
            taps = self.prepare_taps(schedule.column_tap_count, parameters["column_tap_count"], vector, load_tap)
            divisors = (parameters["column_divisors"] + vector * 4 * schedule.lane_count).load(
                FLOAT32, schedule.lane_count
            )
            result = self.emit_reduction(row_taps, taps, self._gather_elements, (row_divisor, divisors))
            for store, lanes in enumerate(result.split(schedule.store_length)):
                (destination + parameters["store_offsets"][vector * store_count + store]).store(lanes)

    def _gather_elements(self, row_address: Value, loads: Sequence[tuple[Value, Value]]) -> Value:
        parts = [
            self.target.shuffle_bytes((row_address + offset).load(UINT8, _SHUFFLE_BYTES), mask)
            for offset, mask in loads
        ]
        count = self.schedule.loads_per_shuffle
        merged = [reduce(operator.or_, parts[first : first + count]) for first in range(0, len(parts), count)]
        return concatenate(merged).reinterpret(self.element_dtype)

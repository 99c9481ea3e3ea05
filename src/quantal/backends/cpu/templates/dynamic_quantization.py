"""Dynamic quantization in one kernel. It finds the parameters of a batch of blocks, and encodes them while cached.

A batch has one block for each 32-bit lane, so that its parameters are computed as one vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu.lowering import emit_min_max, pack_nibbles
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.template_function import ProgramEmitter, TemplateFunction
from quantal.backends.llvm.builder import Value, Variable
from quantal.graph.expr import argument
from quantal.graph.program import Program, get_reduction_identity
from quantal.graph.templates.dynamic_quantization import DynamicQuantizationTemplate

if TYPE_CHECKING:
    from quantal.backends.cpu import CpuBackend

_MAX_BATCH_BYTES = 256 << 10  # Half of a second-level cache.
_MAX_STREAMED_BATCH_BYTES = 16 << 10  # From memory, short batches overlap better with the next one's prefetches.
_MIN_STREAMED_BYTES = 8 << 20
_MAX_PREFETCH_DISTANCE = 128 << 10  # In bytes. This batch and the next must both fit in the L2 cache.
_CACHE_LINE_BYTES = 64
_ELEMENTS_PER_MICROSECOND = 8000

_emit_max = partial(emit_min_max, "max")


class _Parameter(IntEnum):
    """The addresses of the programs' constants follow."""

    ROW_COUNT = 0
    WIDTH = 1
    BLOCK_HEIGHT = 2
    BLOCK_WIDTH = 3
    GRID_WIDTH = 4
    BLOCK_COUNT = 5
    PREFETCH_DISTANCE = 6


class _Schedule(NamedTuple):
    lane_count: int
    batch_size: int
    is_flat: bool  # Whether the blocks are equally long runs of one row.
    is_single_vector: bool  # Whether, in addition, each is one vector long.
    shared_parameters: tuple[bool, ...]  # For each parameter, whether all blocks share one element.


class _KernelBuilder:
    def __init__(self, template: DynamicQuantizationTemplate, schedule: _Schedule, target: Target) -> None:
        self._template, self._schedule, self._target = template, schedule, target
        self._function = function = TemplateFunction(target)
        self.f = f = function.f
        self._sizes = {parameter: function.get_parameter(parameter) for parameter in _Parameter}
        self._constant_addresses = {
            id(array): function.get_parameter_address(index)
            for index, array in enumerate(_list_constants(template), len(_Parameter))
        }
        self._input_address, batch_size = function.get_address(0), schedule.batch_size
        statistics, parameters = template.statistics, template.parameters
        self._statistics = self._create_emitter(statistics, schedule.lane_count, [schedule.lane_count])
        lane_counts = [batch_size] * len(statistics.outputs) + [1] * len(template.scalar_slots)
        parameter_emitter = self._create_emitter(parameters, batch_size, lane_counts)
        scalars = [
            function.get_address(slot).load(storage.dtype)
            for slot, storage in zip(template.scalar_slots, parameters.inputs[len(statistics.outputs) :], strict=True)
        ]
        with f.emit_for_range(function.end, function.begin) as batch:
            # The last batch overlaps the previous one, and ends at the last block.
            first_block = (batch * batch_size).minimum(self._sizes[_Parameter.BLOCK_COUNT] - batch_size)
            values = parameter_emitter.emit([*self._emit_statistics(first_block), *scalars])
            self._store_parameters(first_block, values)
            if template.encoder is not None:
                self._emit_encoder(template.encoder, first_block, values)
        f.ret()

    def _create_emitter(self, program: Program, lane_count: int, input_lane_counts: Sequence[int]) -> ProgramEmitter:
        addresses = [self._constant_addresses[id(array)] for array in program.constant_arrays]
        return ProgramEmitter(self.f, self._target, program, lane_count, input_lane_counts, addresses.__getitem__)

    @contextmanager
    def _iterate_vectors(self, block: Value) -> Iterator[Value]:
        """Repeat the body with the position of each vector. A row's last vector overlaps the previous one."""
        sizes, lane_count = self._sizes, self._schedule.lane_count
        block_width = sizes[_Parameter.BLOCK_WIDTH]
        if self._schedule.is_single_vector:
            yield block * lane_count
        elif self._schedule.is_flat:
            with self.f.emit_for_vectors(start := block * block_width, start + block_width, lane_count) as position:
                yield position
        else:
            width, grid_width = sizes[_Parameter.WIDTH], sizes[_Parameter.GRID_WIDTH]
            first_row, first_column = (
                block // grid_width * sizes[_Parameter.BLOCK_HEIGHT],
                block % grid_width * block_width,
            )
            length = block_width.minimum(width - first_column)
            with (
                self.f.emit_for_range(
                    (first_row + sizes[_Parameter.BLOCK_HEIGHT]).minimum(sizes[_Parameter.ROW_COUNT]), first_row
                ) as row,
                self.f.emit_for_vectors(start := row * width + first_column, start + length, lane_count) as position,
            ):
                yield position

    def _load_vector(self, position: Value) -> Value:
        storage = self._template.statistics.inputs[0]
        return (self._input_address + position * storage.size).load(storage.dtype, self._schedule.lane_count)

    def _emit_statistics(self, first_block: Value) -> list[Value]:
        """Return each statistic as a vector with one lane for each block of the batch."""
        f, outputs, batch_size = self.f, self._template.statistics.outputs, self._schedule.batch_size
        register_bytes = self._target.vector_bytes
        register_lanes = register_bytes // 4
        buffers = [f.allocate_scratch(batch_size * register_bytes) for _ in outputs]
        with f.emit_for_range(f.constant(batch_size)) as index:
            identities = [
                f.constant(get_reduction_identity("max", out.value.dtype), out.value.dtype) for out in outputs
            ]
            maxima = [Variable(identity.broadcast_lanes(register_lanes)) for identity in identities]
            with self._iterate_vectors(first_block + index) as position:
                for maximum, value in zip(maxima, self._statistics.emit([self._load_vector(position)]), strict=True):
                    maximum.set(_emit_max(reduce(_emit_max, value.split(register_lanes)), maximum.get()))
            for buffer, maximum in zip(buffers, maxima, strict=True):
                (buffer + index * register_bytes).store(maximum.get())
        return [
            _reduce_registers(
                [
                    (buffer + index * register_bytes).load(output.value.dtype, register_lanes)
                    for index in range(batch_size)
                ]
            )
            for buffer, output in zip(buffers, outputs, strict=True)
        ]

    def _store_parameters(self, first_block: Value, values: Sequence[Value]) -> None:
        for slot, is_shared, value in zip(
            self._template.parameter_slots, self._schedule.shared_parameters, values, strict=True
        ):
            address = self._function.get_address(slot)
            if is_shared:
                with self.f.emit_if(first_block.equals(0), is_rare=True):
                    address.store(value.shuffle([0]))
            else:
                (address + first_block * 4).store(value)

    def _emit_encoder(self, encoder: Program, first_block: Value, parameters: Sequence[Value]) -> None:
        f, lane_count = self.f, self._schedule.lane_count
        buffers = [f.allocate_scratch(4 * value.lane_count) for value in parameters]
        for buffer, value in zip(buffers, parameters, strict=True):
            buffer.store(value)
        # As run-time constants, the parameters and whatever derives from them are computed outside a block's loop.
        constants = [argument(0, value.dtype) for value in parameters]
        program = encoder.rewrite(lambda node: constants[node.slot - 1] if node.op == "input" and node.slot else None)
        output_address, storage = (
            self._function.get_address(self._template.parameter_slots.stop),
            encoder.outputs[0].storage,
        )
        with f.emit_for_range(f.constant(self._schedule.batch_size)) as index:
            self._constant_addresses |= {
                id(node.array): buffer + index * 4 for node, buffer in zip(constants, buffers, strict=True)
            }
            emitter = self._create_emitter(Program(encoder.inputs[:1], program.outputs), lane_count, [lane_count])
            with self._iterate_vectors(first_block + index) as position:
                self._prefetch_next_batch(position)
                (codes,) = emitter.emit([self._load_vector(position)])
                if storage.count == 2:
                    codes = pack_nibbles(codes)
                (output_address + position // storage.count * storage.size).store(codes)

    def _prefetch_next_batch(self, position: Value) -> None:
        """Use the memory bandwidth that is otherwise idle while cached elements are encoded."""
        size = self._template.statistics.inputs[0].size
        address = self._input_address + (position * size + self._sizes[_Parameter.PREFETCH_DISTANCE])
        for offset in range(0, self._schedule.lane_count * size, _CACHE_LINE_BYTES):
            self.f.prefetch_data(address + offset)


def _reduce_registers(registers: list[Value]) -> Value:
    """Return a vector with the maximum of each register. There is one register, or one for each lane."""
    lane_count = registers[0].lane_count
    if len(registers) == 1:
        (value,) = registers
        while value.lane_count > 1:
            value = _emit_max(*value.split(value.lane_count // 2))
        return value
    # Pairs of lanes are combined within each 128 bits, which is cheap, and then pairs of 128-bit units.
    within_units = [
        first + lane + source for first in range(0, lane_count, 4) for source in (0, lane_count) for lane in (0, 2)
    ]
    across_units = [first + lane for first in range(0, 2 * lane_count, 8) for lane in range(4)]
    while len(registers) > 1:
        mask, distance = (within_units, 1) if len(registers) > lane_count // 4 else (across_units, 4)
        registers = [
            _emit_max(a.shuffle(mask, b), a.shuffle([lane + distance for lane in mask], b))
            for a, b in zip(registers[::2], registers[1::2], strict=True)
        ]
    return registers[0]


def _list_programs(template: DynamicQuantizationTemplate) -> list[Program]:
    return [template.statistics, template.parameters, *filter(None, [template.encoder])]


def _list_constants(template: DynamicQuantizationTemplate) -> list[NDArray[Any]]:
    return [array for program in _list_programs(template) for array in program.constant_arrays]


def bind_template(backend: CpuBackend, template: DynamicQuantizationTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    (row_count, width), (block_height, block_width), target = template.shape, template.block, backend.target
    block_count, element_size = math.prod(template.grid), template.statistics.inputs[0].size
    block_bytes, register_lanes = block_height * block_width * element_size, target.vector_bytes // 4
    is_streamed = block_count * block_bytes >= _MIN_STREAMED_BYTES
    max_batch_bytes = _MAX_STREAMED_BATCH_BYTES if is_streamed else _MAX_BATCH_BYTES
    is_batched = block_count >= register_lanes and register_lanes * block_bytes <= max_batch_bytes
    batch_size = register_lanes if is_batched else 1
    lane_count = min(target.vector_bytes, 1 << (width % block_width or block_width).bit_length() - 1)
    is_flat = row_count == 1 and not width % block_width
    shared_parameters = tuple(not layouts[slot].shape for slot in template.parameter_slots)
    schedule = _Schedule(lane_count, batch_size, is_flat, is_flat and block_width == lane_count, shared_parameters)
    key = template.kind, schedule, *(program.structure for program in _list_programs(template))
    code = backend.compile_kernel(key, lambda: str(_KernelBuilder(template, schedule, target).f))
    batch_row_bytes = batch_size * block_width * element_size
    prefetch_distance = max(batch_row_bytes, 4096 * is_flat) if block_bytes <= _MAX_PREFETCH_DISTANCE else 1024
    sizes = [row_count, width, block_height, block_width, template.grid[1], block_count, prefetch_distance]
    microseconds = row_count * width / _ELEMENTS_PER_MICROSECOND / 2
    return backend.bind_kernel(
        code, layouts, math.ceil(block_count / batch_size), microseconds, [*sizes, *_list_constants(template)]
    )

"""The CPU's generator for matrix products that read their weights in place.

A work item is one row of the input and one tile of output channels. It stages the row as int16 without its zero point,
sums its products with the raw weights in scratch memory, and then corrects for the weights' zero points.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu.target import Target, resize_integer
from quantal.backends.cpu.template_function import ProgramEmitter, TemplateFunction
from quantal.backends.cpu.templates.convolution.dot_product import select_dot_products
from quantal.backends.llvm.builder import Value, Variable, concatenate
from quantal.dtypes import INT16, INT32, DType, resolve_dtype
from quantal.graph.program import Program
from quantal.graph.templates.convolution import UnpackedProduct

if TYPE_CHECKING:
    from quantal.backends.cpu import CpuBackend

_INPUT, _WEIGHTS, _INPUT_ZERO_POINT, _WEIGHTS_ZERO_POINT, _BIAS = range(5)  # The epilogue's inputs follow.
_MAX_TILE_WIDTHS = {True: 128, False: 1024}  # In channels, by whether the taps of one channel are adjacent.
_PRODUCTS_PER_MICROSECOND = 30_000


class _Variant(NamedTuple):
    """All that the kernel's code depends on, except its epilogue."""

    has_adjacent_taps: bool  # Otherwise the weights of one tap are adjacent.
    dtypes: tuple[DType, ...]  # Of each operand.
    varies_between_channels: tuple[bool, ...]


class _Parameters[T](NamedTuple):
    """Run-time parameters. The addresses of the row table and of the epilogue's constants follow them."""

    row_count: T
    tap_count: T
    channel_count: T
    tile_width: T
    weights_stride: T  # Along the axis whose weights are not adjacent.


def bind_template(backend: CpuBackend, template: UnpackedProduct, layouts: Sequence[Layout]) -> BoundKernel:
    convolution, vector_bytes = template.convolution, backend.target.vector_bytes
    x, weights, output, epilogue = convolution.input, convolution.weights, convolution.output, convolution.epilogue
    operands = [
        (convolution.input_dtype, (*x.strides[:-1], 0), x.offset),
        (convolution.weights_storage.dtype, (*weights.strides[:-4], 0, 0, weights.strides[-4]), weights.offset),
        (INT32, convolution.input_zero_point_strides, 0),
        (INT32, convolution.weights_zero_point_strides, 0),
        (convolution.bias_dtype, convolution.bias_strides, 0),
        *((s.dtype, strides, 0) for s, strides in zip(epilogue.inputs[1:], convolution.epilogue_strides, strict=True)),
        (epilogue.storages[-1].dtype, output.strides, output.offset),
    ]
    dtypes, strides, offsets = zip(*operands, strict=True)
    variant = _Variant(weights.strides[-1] == 1, dtypes, tuple(s[-1] != 0 for s in strides))
    code = backend.compile_kernel(
        (variant, epilogue.structure), lambda: str(_ProductBuilder(backend.target, variant, epilogue).f)
    )
    # For each row, its byte offset in each operand.
    indices = np.indices(output.shape[:-1], np.int64).reshape(len(output.shape) - 1, -1).T
    row_table = (indices.dot(np.array(strides)[:, :-1].T) + offsets) * [dtype.size for dtype in dtypes]
    tap_count, channel_count = weights.shape[-1], output.shape[-1]
    max_width = min(_MAX_TILE_WIDTHS[variant.has_adjacent_taps], channel_count // vector_bytes * vector_bytes)
    tile_count = math.ceil(channel_count / max_width)
    tile_width = math.ceil(channel_count / tile_count / vector_bytes) * vector_bytes
    weights_stride = weights.strides[-4 if variant.has_adjacent_taps else -1]
    parameters = _Parameters(len(indices), tap_count, channel_count, tile_width, weights_stride)
    return backend.bind_kernel(
        code,
        layouts,
        tile_count * len(indices),
        len(indices) * tap_count * channel_count / _PRODUCTS_PER_MICROSECOND,
        [*parameters, np.ascontiguousarray(row_table), *epilogue.constant_arrays],
        scratch_size=tile_width * INT32.size + tap_count * INT16.size + vector_bytes,
    )


class _ProductBuilder:
    """Taps are processed in chunks of one dot product's inputs.

    The last chunk ends at the last tap, and its staged inputs are 0 where it overlaps the previous one.
    """

    def __init__(self, target: Target, variant: _Variant, epilogue: Program) -> None:
        self._target, self._variant, self._epilogue = target, variant, epilogue
        self._kernel = kernel = TemplateFunction(target)
        self.f = f = kernel.f
        self._dot_product, self._lane_count = select_dot_products(target)[0], target.vector_bytes // INT32.size
        self._chunk_size = self._lane_count * self._dot_product.group_size
        self._parameters = parameters = _Parameters(*map(kernel.get_parameter, range(len(_Parameters._fields))))
        self._sums, self._staged = kernel.scratch, kernel.scratch + parameters.tile_width * INT32.size
        self._zeros = f.constant(0, INT32).broadcast_lanes(self._lane_count)
        with f.emit_for_range(kernel.end, kernel.begin) as item:
            table = kernel.get_parameter_address(len(parameters))
            row = table.index_word(item % parameters.row_count * len(variant.dtypes))
            first = item // parameters.row_count * parameters.tile_width
            first = first.minimum(parameters.channel_count - parameters.tile_width)
            starts = [kernel.get_address(slot) + row[slot] for slot in range(len(variant.dtypes))]
            input_sum = self._stage_row(starts[_INPUT], starts[_INPUT_ZERO_POINT].load(INT32))
            if variant.has_adjacent_taps:
                self._sum_adjacent_taps(starts[_WEIGHTS] + first * parameters.weights_stride)
            else:
                self._sum_adjacent_channels(starts[_WEIGHTS] + first)
            self._emit_epilogue(starts, first, input_sum)
        f.ret()

    def _get_chunk_start(self, tap: Value) -> Value:
        return tap.minimum(self._parameters.tap_count - self._chunk_size)

    def _load_codes(self, address: Value, slot: int, count: int) -> Value:
        return resize_integer(address.load(self._variant.dtypes[slot], count), INT16)

    def _add_lanes(self, sums: Value) -> Value:
        return self.f.call(f"llvm.vector.reduce.add.v{self._lane_count}i32", INT32, sums)

    def _stage_row(self, source: Value, zero_point: Value) -> Value:
        """Returns the sum of the staged inputs."""
        f, size, total = self.f, self._chunk_size, Variable(self._zeros)
        with f.emit_for_range(self._parameters.tap_count, step=size) as tap:
            start = self._get_chunk_start(tap)
            inputs = self._load_codes(source + start, _INPUT, size) - resize_integer(zero_point, INT16)
            inputs = (f.constant_vector(range(size), INT16) >= resize_integer(tap - start, INT16)).select(inputs, 0)
            (self._staged + tap * INT16.size).store(inputs)
            total.set(self._dot_product.emit(total.get(), inputs, inputs.coerce(1).broadcast_lanes(size)))
        return self._add_lanes(total.get())

    def _sum_adjacent_taps(self, weights: Value) -> None:
        """Each accumulator holds partial sums of one channel."""
        f, parameters, size, accumulator_count = self.f, self._parameters, self._chunk_size, 8
        with f.emit_for_range(parameters.tile_width, step=accumulator_count) as first:
            rows = [weights + (first + index) * parameters.weights_stride for index in range(accumulator_count)]
            accumulators = [Variable(self._zeros) for _ in rows]
            with f.emit_for_range(parameters.tap_count, step=size) as tap:
                start, inputs = self._get_chunk_start(tap), (self._staged + tap * INT16.size).load(INT16, size)
                for row, accumulator in zip(rows, accumulators, strict=True):
                    codes = self._load_codes(row + start, _WEIGHTS, size)
                    accumulator.set(self._dot_product.emit(accumulator.get(), inputs, codes))
            (self._sums + first * INT32.size).store(concatenate([self._add_lanes(a.get()) for a in accumulators]))

    def _sum_adjacent_channels(self, weights: Value) -> None:
        """Each chunk's rows of the weights are read sequentially, and added to the sums in memory."""
        f, parameters, group_size = self.f, self._parameters, self._dot_product.group_size
        width, group_dtype = self._target.vector_bytes, resolve_dtype(f"int{16 * group_size}")
        interleave_mask = [lane + row * width for lane in range(width) for row in range(group_size)]
        with f.emit_for_range(parameters.tile_width, step=self._lane_count) as channel:
            (self._sums + channel * INT32.size).store(self._zeros)
        with f.emit_for_range(parameters.tap_count, step=self._chunk_size) as tap:
            rows = weights + self._get_chunk_start(tap) * parameters.weights_stride
            with f.emit_for_range(parameters.tile_width, step=width) as channel:
                address = self._sums + channel * INT32.size
                sums = address.load(INT32, width).split(self._lane_count)
                for group in itertools.batched(range(self._chunk_size), group_size):
                    inputs = (self._staged + (tap + group[0]) * INT16.size).load(group_dtype)
                    inputs = inputs.broadcast_lanes(self._lane_count).reinterpret(INT16)
                    codes = [
                        (rows + (parameters.weights_stride * row + channel)).load(self._variant.dtypes[_WEIGHTS], width)
                        for row in group
                    ]
                    parts = concatenate(codes).shuffle(interleave_mask).split(self._chunk_size)
                    sums = [
                        self._dot_product.emit(total, inputs, resize_integer(part, INT16))
                        for total, part in zip(sums, parts, strict=True)
                    ]
                address.store(concatenate(sums))

    def _emit_epilogue(self, starts: Sequence[Value], first: Value, input_sum: Value) -> None:
        variant, width = self._variant, self._target.vector_bytes
        lane_counts = [width if varies else 1 for varies in variant.varies_between_channels]
        slots = dict(enumerate(range(_BIAS + 1, len(starts) - 1), start=1))  # By the epilogue's input.
        emitter = ProgramEmitter(
            self.f,
            self._target,
            self._epilogue,
            width,
            [width, *(lane_counts[slot] for slot in slots.values())],
            lambda index: self._kernel.get_parameter_address(len(self._parameters) + 1 + index),
            {index: starts[slot].load(variant.dtypes[slot]) for index, slot in slots.items() if lane_counts[slot] == 1},
        )
        with self.f.emit_for_range(self._parameters.tile_width, step=width) as channel:

            def get_address(slot: int) -> Value:
                return starts[slot] + (first + channel) * (variant.dtypes[slot].size * (lane_counts[slot] > 1))

            def load_operand(slot: int) -> Value:
                return get_address(slot).load(variant.dtypes[slot], lane_counts[slot])

            sums = (self._sums + channel * INT32.size).load(INT32, width)
            sums += resize_integer(load_operand(_BIAS), INT32) - load_operand(_WEIGHTS_ZERO_POINT) * input_sum
            inputs = {index: load_operand(slot) for index, slot in slots.items() if lane_counts[slot] > 1}
            get_address(-1).store(emitter.emit({0: sums} | inputs)[0])

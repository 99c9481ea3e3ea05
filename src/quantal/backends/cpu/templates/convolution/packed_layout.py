"""The format of packed weights, and the tables from which the packing kernel builds it.

A panel holds the number of its steps, the sum of each channel's weights, a table with each step's offset in the staged
block, and each step's weights minus their zero point.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.backends.cpu.templates.convolution.blocking import Blocking
from quantal.backends.cpu.templates.convolution.microkernel_selection import (
    Microkernel,
    StepInputs,
    compute_max_split,
    compute_run_shape,
)
from quantal.backends.llvm.builder import Value
from quantal.dtypes import INT32, DType

ALIGNMENT = 64
SUMS_OFFSET = ALIGNMENT  # In a panel, whose first word is its step count.


def align_address(address: Value) -> Value:
    return address + (-address.to_integer() & ALIGNMENT - 1)


def _align_size(size: int) -> int:
    return size + -size % ALIGNMENT


def get_step_table_offset(microkernel: Microkernel, accumulator_dtype: DType) -> int:
    """The byte offset of the step table in a panel."""
    return SUMS_OFFSET + microkernel.panel_width * accumulator_dtype.size


def get_step_entry_size(microkernel: Microkernel) -> int:
    """The bytes of a step's entry in the table: one int32 offset, and a shuffle mask or a second offset."""
    return INT32.size * (1 if microkernel.step_inputs is StepInputs.ADJACENT else 2)


class Tap[T](NamedTuple):
    """One weight of a step, which is packed as `weight * weight_factor - zero_point * zero_point_factor`."""

    position: T  # In the weights of one output channel.
    weight_factor: T
    zero_point_factor: T
    staged_offset: T


class PackingParameters[T](NamedTuple):
    """Run-time parameters. The addresses of the item table and the tap table follow them."""

    run_count: T
    run_length: T  # In taps.
    run_step_count: T
    channel_stride: T  # In elements.
    zero_point_stride: T
    weights_offset: T  # In a panel, in bytes.
    panel_bytes: T


class PackingItem[T](NamedTuple):
    """One panel."""

    position: T  # Of its first channel's weights.
    zero_point_position: T
    last_lane: T  # Later lanes repeat this one.


class PackedLayout:
    """The packed weights: for each distinct matrix of the batch and each group, a list of panels."""

    def __init__(self, blocking: Blocking) -> None:
        self._blocking, template, microkernel = blocking, blocking.template, blocking.microkernel
        self.run_count, self.run_length = compute_run_shape(template, microkernel.is_depthwise)
        extra_step_count = 0
        if microkernel.step_inputs is StepInputs.GATHERED:
            self.run_count, self.run_length = 1, self.run_count * self.run_length
            extra_step_count = self.run_length * template.has_weights_zero_point
        self.run_step_count = math.ceil(self.run_length / microkernel.dot_product.group_size) + extra_step_count
        self.step_count = self.run_count * self.run_step_count
        capacity = self.step_count * (
            compute_max_split(template, microkernel.dot_product) if microkernel.splits_weights else 1
        )
        table_offset = get_step_table_offset(microkernel, template.accumulator_dtype)
        self.weights_offset = _align_size(table_offset + capacity * get_step_entry_size(microkernel))
        self.step_bytes = microkernel.panel_width * microkernel.dot_product.group_bytes
        self.panel_bytes = _align_size(self.weights_offset + capacity * self.step_bytes)
        batch_axes = zip(
            template.weights.shape[:-4], template.weights.strides, template.weights_zero_point_strides, strict=False
        )
        self._shape = [extent if stride or other else 1 for extent, stride, other in batch_axes]
        self._shape += [blocking.group_count, blocking.panel_count]
        self.size = math.prod(self._shape) * self.panel_bytes + ALIGNMENT
        # In bytes, along each batch axis and then between groups.
        self.strides = [
            math.prod(self._shape[axis + 1 :]) * self.panel_bytes * (extent > 1)
            for axis, extent in enumerate(self._shape[:-1])
        ]

    def build_tap_table(self) -> NDArray[np.int64]:
        """A `Tap` for each weight of each step."""
        blocking, template, microkernel = self._blocking, self._blocking.template, self._blocking.microkernel
        dot_product, run_count, run_step_count = microkernel.dot_product, self.run_count, self.run_step_count
        rows, columns, channels = np.indices(template.weights.shape[-3:], sparse=True)
        row_stride, column_stride, channel_stride = template.weights.strides[-3:]
        taps = np.ones((*template.weights.shape[-3:], len(Tap._fields)), np.int64)
        fields = Tap(*np.moveaxis(taps, -1, 0))
        fields.position[...] = rows * row_stride + columns * column_stride + channels * channel_stride
        fields.staged_offset[...] = (
            rows // blocking.row_step * blocking.row_bytes
            + columns * blocking.pixel_bytes
            + channels * dot_product.input_dtype.size
        )
        runs = (taps.swapaxes(0, 1) if microkernel.is_depthwise else taps).reshape(run_count, -1, taps.shape[-1])
        table = np.zeros((run_count, run_step_count * dot_product.group_size, taps.shape[-1]), np.int64)
        tap_count = runs.shape[1]
        table[:, :tap_count] = runs
        if microkernel.step_inputs is StepInputs.GATHERED and template.has_weights_zero_point:
            # Raw weights saturate in pairs. Each product with the zero point gets a step of its own, which cannot.
            table[0, -2 * tap_count :: 2] = runs[0] * Tap(1, 0, 1, 1)
            table[0, :tap_count] = runs[0] * Tap(1, 1, 0, 1)
        return table

    def build_item_table(self) -> NDArray[np.int64]:
        """A `PackingItem` for each panel."""
        blocking, template, microkernel = self._blocking, self._blocking.template, self._blocking.microkernel
        *batch_indices, groups, panels = np.indices(self._shape, sparse=True)
        starts = panels * microkernel.panel_width
        if microkernel.is_contiguous:
            starts = np.minimum(starts, blocking.channel_count - microkernel.panel_width)
        indices = [*batch_indices, groups * blocking.channel_count + starts]
        zero_point_strides = *template.weights_zero_point_strides[:-3], template.weights_zero_point_strides[-1]
        table = np.empty((*self._shape, len(PackingItem._fields)), np.int64)
        table[..., 0] = sum(map(np.multiply, indices, template.weights.strides), template.weights.offset)
        table[..., 1] = sum(map(np.multiply, indices, zero_point_strides))
        table[..., 2] = blocking.channel_count - 1 - starts
        return table.reshape(-1, table.shape[-1])

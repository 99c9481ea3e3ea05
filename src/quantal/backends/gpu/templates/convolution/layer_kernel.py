"""What the convolution kernels share: index arithmetic, and the epilogue."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from quantal.backends.gpu.basic_block import Index
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.lowering import format_c_type
from quantal.backends.gpu.rewrites import optimize_output
from quantal.backends.gpu.templates.convolution.schedule import Schedule
from quantal.dtypes import INT32, INT64, UINT32, UINT64
from quantal.graph.program import get_plain_storage
from quantal.graph.templates.convolution import Convolution

INPUT_SLOT, WORKSPACE_SLOT, ZERO_POINT_SLOT, BIAS_SLOT = range(4)

type Indices = Mapping[int, str]  # The C variable that holds the index along each axis. Other axes have index 0.
type Parameters = dict[int, str]  # The C variable that holds an element of each operand, by slot.


def _compute_max_index(template: Convolution) -> int:
    """Return a bound on the magnitude of every element offset, coordinate and count."""
    views = template.input, template.weights, template.output
    spans = [
        abs(view.offset) + sum(abs(stride) * extent for stride, extent in zip(view.strides, view.shape, strict=True))
        for view in views
    ]
    spans.append(abs(template.bias_strides[-1]) * template.output.shape[-1])
    geometry = template.output.shape[-3:-1], template.stride, template.window, template.dilation, template.padding
    coordinates = [
        extent * stride + size * dilation + padding
        for extent, stride, size, dilation, padding in zip(*geometry, strict=True)
    ]
    return max(*spans, *coordinates, *(math.prod(view.shape) for view in views[::2]))


class IndexingKernel(KernelBuilder):
    """Computes indices in an unsigned type, which has 32 bits if they suffice. A negative value wraps around."""

    def __init__(self, schedule: Schedule, signature: KernelSignature, group_size: int) -> None:
        super().__init__(signature, group_size)
        self.schedule, self.template = schedule, schedule.template
        # The margin is for the indices in a partial tile.
        is_small = max(_compute_max_index(self.template), schedule.workspace_size) < 2**31 - 2**16
        self.index_dtype = UINT32 if is_small else UINT64
        self.index_type = format_c_type(self.index_dtype)
        self.row_axis, self.column_axis, self.channel_axis = range(len(self.template.output.shape))[-3:]

    def add_size(self, name: str, value: int) -> str:
        """Add a run-time parameter of the index type."""
        return self.add_integer(name, value % 2**self.index_dtype.bits, self.index_dtype)

    def define_index(self, expression: str) -> str:
        return self.define(self.index_dtype, expression)

    def format_signed(self, offset: str) -> str:
        return f"(i{self.index_dtype.bits})({offset})"

    def format_unrolled_loop(self, name: str, stop: int, step: int = 1) -> str:
        """Return a loop's header. For a small layer, unrolling is not worth the time that OpenCL compilers need."""
        pragma = "unroll" if self.schedule.is_specialized or self.dialect.has_ptx else "unroll 1"
        return f'_Pragma("{pragma}") for (u32 {name} = 0; {name} < {stop}; {name} += {step})'

    def split_index(self, index: str, name: str, extent: int) -> tuple[str, str]:
        """Return the quotient and the remainder of the variable `index` by `extent`, a parameter called `name`."""
        divisor = self.add_divisor(name, extent, self.index_dtype)
        return self.divide(index, divisor), self.compute_remainder(index, divisor)

    def unravel_index(self, index: str, axes: Sequence[int]) -> dict[int, str]:
        """Convert a flat index in C order to one for each of the output's `axes`."""
        indices = {}
        for axis in reversed(axes[1:]):
            index, indices[axis] = self.split_index(index, f"extent{axis}", self.template.output.shape[axis])
        return indices | dict.fromkeys(axes[:1], index)

    def split_tap(self, tap: str) -> tuple[str, str, str]:
        """Return the row and the column in the window, and the input channel within the group."""
        position, channel = self.split_index(tap, "group_input_count", self.template.weights.shape[-1])
        return *self.split_index(position, "window_width", self.template.window[1]), channel

    def compute_offset(self, name: str, strides: Sequence[int], indices: Indices, start: int | None = None) -> str:
        """Return `start` plus the sum of each index times its stride. `name` is the prefix of their parameters."""
        terms = [] if start is None else [self.add_size(f"{name}_start", start)]
        terms += [
            f"{index} * {self.add_size(f'{name}_stride{axis}', strides[axis])}" for axis, index in indices.items()
        ]
        return self.define_index(" + ".join(terms) or "0")


class LayerKernel(IndexingKernel, ABC):
    """Sums are unsigned, since they may wrap around."""

    def __init__(self, schedule: Schedule, signature: KernelSignature) -> None:
        super().__init__(schedule, signature, schedule.tile.group_size)
        template = self.template
        self.sum_dtype = UINT64 if template.accumulator_dtype is INT64 else UINT32
        self.sum_type = format_c_type(self.sum_dtype)
        self.may_vectorize = schedule.is_specialized and signature.is_aligned
        self.group_output_count = template.output.shape[-1] // template.group_count
        epilogue_inputs = zip(template.epilogue.inputs[1:], template.epilogue_strides, strict=True)
        self._parameter_operands = {
            ZERO_POINT_SLOT: (get_plain_storage(INT32), template.input_zero_point_strides),
            BIAS_SLOT: (get_plain_storage(template.bias_dtype), template.bias_strides),
            **dict(enumerate(epilogue_inputs, BIAS_SLOT + 1)),
        }
        varying_inputs = [0, *(slot for slot, strides in enumerate(template.epilogue_strides, 1) if any(strides))]
        self._stored_value = optimize_output(template.epilogue.outputs[0], varying_inputs, self.dialect)

    @abstractmethod
    def generate(self) -> Kernel: ...

    def list_parameter_slots(self, varies_by_pixel: bool) -> list[int]:
        """Return the slots of the zero point, bias and epilogue inputs that do, or do not, differ between pixels."""
        shape, axes = self.template.output.shape, self.schedule.pixel_axes
        return [
            slot
            for slot, (_, strides) in self._parameter_operands.items()
            if any(strides[axis] and shape[axis] > 1 for axis in axes) == varies_by_pixel
        ]

    def load_parameters(self, slots: Iterable[int], indices: Indices, lane: int = 0) -> Parameters:
        """Load the element of each operand for the output that is `lane` channels after `indices`."""
        parameters = {}
        for slot in slots:
            storage, strides = self._parameter_operands[slot]
            # With a run-time channel stride, per-tensor and per-channel parameters share a kernel.
            used_indices = {
                axis: f"({index} + {lane})" if axis == self.channel_axis else index
                for axis, index in indices.items()
                if strides[axis] or (axis == self.channel_axis and not self.schedule.is_specialized)
            }
            offset = self.compute_offset(f"a{slot}", strides, used_indices)
            parameters[slot] = self.load(slot, storage, self.format_signed(offset))
        return parameters

    def store_results(self, indices: Indices, sums: Sequence[str], parameters: Sequence[Parameters]) -> None:
        """Add the bias to the sums of adjacent channels, apply the epilogue, and store from `indices` on."""
        template, results = self.template, []
        output_slot = BIAS_SLOT + len(template.epilogue.inputs)
        for lane_sum, values in zip(sums, parameters, strict=True):
            accumulator = self.define(template.accumulator_dtype, f"{lane_sum} + ({self.sum_type}){values[BIAS_SLOT]}")
            inputs = [accumulator, *(values[slot] for slot in range(BIAS_SLOT + 1, output_slot))]
            results.append(self.evaluate(self._stored_value.value, inputs))
        offset = self.compute_offset("output", template.output.strides, indices, template.output.offset)
        position = Index(self.define(INT64, self.format_signed(offset)), len(results))
        storage = template.epilogue.outputs[0].storage
        self.store(output_slot, storage, position, results, self._stored_value.pack_function)

    def locate_window(self, indices: Indices) -> tuple[str, str, str]:
        """Return the input offset, row and column of the first tap. The channel in `indices` is the input's."""
        template, axes = self.template, (self.row_axis, self.column_axis)
        coordinates = {
            axis: self.define_index(
                f"{indices[axis]} * {self.add_size(f'stride{axis}', stride)} - {self.add_size(f'pad{axis}', padding)}"
            )
            for axis, stride, padding in zip(axes, template.stride, template.padding, strict=True)
        }
        offset = self.compute_offset("input", template.input.strides, {**indices, **coordinates}, template.input.offset)
        return offset, coordinates[self.row_axis], coordinates[self.column_axis]

    def locate_tap(self, row: str, column: str, channel: str) -> tuple[str, str, str]:
        """Return the input offset, row and column of a tap, relative to the first tap."""
        row, column = (
            self.define_index(f"{index} * {self.add_size(f'{name}_dilation', dilation)}")
            for index, name, dilation in zip((row, column), ("row", "column"), self.template.dilation, strict=True)
        )
        indices = {self.row_axis: row, self.column_axis: column, self.channel_axis: channel}
        return self.compute_offset("input", self.template.input.strides, indices), row, column

    def format_bounds_check(self, row: str, column: str) -> str:
        """Return the condition that input coordinates are not in the padding."""
        height, width = self.template.input.shape[-3:-1]
        return f"{row} < {self.add_size('input_height', height)} && {column} < {self.add_size('input_width', width)}"

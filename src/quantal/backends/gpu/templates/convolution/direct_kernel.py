"""Depthwise and other narrow convolutions. A work item computes adjacent channels of one pixel, or else one element."""

import math

from quantal.backends.gpu.basic_block import Index
from quantal.backends.gpu.builder import Kernel
from quantal.backends.gpu.templates.convolution.layer_kernel import (
    INPUT_SLOT,
    WORKSPACE_SLOT,
    ZERO_POINT_SLOT,
    Indices,
    LayerKernel,
)
from quantal.backends.gpu.templates.convolution.schedule import compute_channel_alignment
from quantal.dtypes import INT16, INT64
from quantal.graph.program import get_plain_storage

_MAX_LANE_COUNT = 8  # Their weights are one uint4.


class DirectKernel(LayerKernel):
    def generate(self) -> Kernel:
        template, lane_count = self.template, self._select_lane_count()
        item_count = math.prod(template.output.shape) // lane_count
        item = self.define_index(f"({self.index_type})GROUP_ID * {self.group_size} + LOCAL_ID")
        with self.open_scope(f"if ({item} < {self.add_size('item_count', item_count)})"):
            batch, indices = self._locate_output(item, lane_count)
            slots = [*self.list_parameter_slots(False), *self.list_parameter_slots(True)]
            zero_point = self.load_parameters([ZERO_POINT_SLOT], indices)[ZERO_POINT_SLOT]
            sums = [self.declare(self.sum_dtype, "0") for _ in range(lane_count)]
            self._accumulate(batch, indices, zero_point, sums)
            self.store_results(indices, sums, [self.load_parameters(slots, indices, i) for i in range(lane_count)])
        return self.build(-(-item_count // self.group_size))

    def _select_lane_count(self) -> int:
        template = self.template
        channel_count = template.output.shape[-1]
        if not (self.may_vectorize and template.is_depthwise and template.group_count == channel_count):
            return 1
        views = template.input, template.output
        return min(compute_channel_alignment(view, channel_count, _MAX_LANE_COUNT) for view in views)

    def _locate_output(self, item: str, lane_count: int) -> tuple[str, Indices]:
        """Return the flat index of the weights batch, and the indices of the work item's first output."""
        shape, strides, _, _ = self.template.output
        pixel_axes, vector_count = self.schedule.pixel_axes, shape[-1] // lane_count
        pixel_count = math.prod(shape[axis] for axis in pixel_axes)
        if self.schedule.is_specialized and abs(strides[-2]) == 1 and lane_count == 1:
            rest, pixel = self.split_index(item, "pixel_count", pixel_count)
            batch, vector = self.split_index(rest, "vector_count", vector_count)
        else:
            rest, vector = self.split_index(item, "vector_count", vector_count)
            batch, pixel = self.split_index(rest, "pixel_count", pixel_count)
        indices = self.unravel_index(batch, self.schedule.weights_batch_axes) | self.unravel_index(pixel, pixel_axes)
        return batch, indices | {self.channel_axis: self.define_index(f"{vector} * {lane_count}")}

    def _accumulate(self, batch: str, indices: Indices, zero_point: str, sums: list[str]) -> None:
        template, index_type, channel = self.template, self.index_type, indices[self.channel_axis]
        names = "window_height", "window_width", "group_input_count"
        height, width, input_count = map(self.add_size, names, template.weights.shape[-3:])
        if self.schedule.is_specialized:  # Constant trip counts let the compiler unroll the loops.
            height, width, input_count = map(str, template.weights.shape[-3:])
        channel_count = self.add_size("channel_count", template.output.shape[-1])
        group, _ = self.split_index(channel, "group_output_count", self.group_output_count)
        start, top, left = self.locate_window({**indices, self.channel_axis: f"{group} * {input_count}"})
        with (
            self.open_scope(f"for ({index_type} row = 0; row < {height}; row++)"),
            self.open_scope(f"for ({index_type} column = 0; column < {width}; column++)"),
            self.open_scope(f"for ({index_type} channel = 0; channel < {input_count}; channel++)"),
        ):
            offset, row, column = self.locate_tap("row", "column", "channel")
            with self.open_scope(f"if ({self.format_bounds_check(f'{top} + {row}', f'{left} + {column}')})"):
                tap = f"(({batch} * {height} + row) * {width} + column) * {input_count} + channel"
                weights_start = self.define(INT64, f"({tap}) * {channel_count} + {channel}")
                input_start = self.define(INT64, self.format_signed(f"{start} + {offset}"))
                updates = []
                for lane, lane_sum in enumerate(sums):
                    x = self.load(
                        INPUT_SLOT, get_plain_storage(template.input_dtype), Index(input_start, len(sums), lane)
                    )
                    weight = self.load(WORKSPACE_SLOT, get_plain_storage(INT16), Index(weights_start, len(sums), lane))
                    updates.append(f"{lane_sum} += ({self.sum_type})(({x} - {zero_point}) * {weight});")
                self.emit(*updates)

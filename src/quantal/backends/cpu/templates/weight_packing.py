"""The CPU's generator for the template that packs a convolution's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu.templates.convolution import CYCLES_PER_MICROSECOND, create_schedule
from quantal.backends.cpu.templates.convolution.microkernel_selection import Microkernel
from quantal.backends.cpu.templates.convolution.packed_layout import PackingParameters
from quantal.backends.cpu.templates.convolution.packing_kernel import (
    TRANSPOSE_WIDTH,
    PackingVariant,
    WeightsOrder,
    generate_packing_ir,
)
from quantal.graph.templates.convolution import Convolution, WeightPacking

if TYPE_CHECKING:
    from quantal.backends.cpu import CpuBackend


_CYCLES_PER_WEIGHT = {WeightsOrder.CHANNELS: 0.4, WeightsOrder.TAPS: 0.5, WeightsOrder.NEITHER: 2}


def _classify_weights(convolution: Convolution, microkernel: Microkernel) -> WeightsOrder:
    shape, strides, offset, _ = convolution.weights
    codes_per_byte, channel_stride = convolution.weights_storage.count, strides[-4]
    if channel_stride == codes_per_byte == 1 and microkernel.is_contiguous:
        return WeightsOrder.CHANNELS
    tap_count = 1
    for stride, extent in sorted(zip(strides[-3:], shape[-3:], strict=True)):
        if extent > 1 and stride != tap_count:
            return WeightsOrder.NEITHER
        tap_count *= extent
    is_byte_aligned = all(position % codes_per_byte == 0 for position in (offset, tap_count, *strides[:-3]))
    return WeightsOrder.TAPS if is_byte_aligned and tap_count >= TRANSPOSE_WIDTH else WeightsOrder.NEITHER


def bind_template(backend: CpuBackend, template: WeightPacking, layouts: Sequence[Layout]) -> BoundKernel:
    convolution = template.convolution
    blocking, packed, _ = create_schedule(convolution, backend.target)
    microkernel = blocking.microkernel._replace(pixel_count=1)  # Tiles of any height share one packed format.
    weights_order = _classify_weights(convolution, microkernel)
    variant = PackingVariant(microkernel, convolution.weights_storage, convolution.accumulator_dtype, weights_order)
    code = backend.compile_kernel(variant, lambda: generate_packing_ir(variant))
    items = packed.build_item_table()
    parameters = PackingParameters(
        packed.run_count,
        packed.run_length,
        packed.run_step_count,
        convolution.weights.strides[-4],
        convolution.weights_zero_point_strides[-1],
        packed.weights_offset,
        packed.panel_bytes,
    )
    panel_weight_count = packed.step_count * microkernel.dot_product.group_size * microkernel.panel_width
    microseconds = len(items) * panel_weight_count * _CYCLES_PER_WEIGHT[weights_order] / CYCLES_PER_MICROSECOND
    scratch_size = 3 * panel_weight_count  # The transposed panel as bytes, and one run as int16.
    tables = items, packed.build_tap_table()
    return backend.bind_kernel(code, layouts, len(items), microseconds, [*parameters, *tables], scratch_size)

"""Dynamic quantization in one kernel: a subgroup of work items keeps a block in registers between its two uses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES, Index
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.reduction import Accumulator, emit_subgroup_reduction
from quantal.backends.gpu.rewrites import optimize_output
from quantal.dtypes import INT64, UINT32
from quantal.graph.templates.dynamic_quantization import DynamicQuantizationTemplate

_VECTOR_BYTES = MAX_ACCESS_BYTES
_ELEMENTS_PER_ITEM = 32  # They amortize the computation of the parameters, and still fit in registers.
_GROUP_SIZE = 128


class _Schedule(NamedTuple):
    lane_count: int  # The elements of a vector.
    vectors_per_item: int
    subgroup_size: int  # The work items that share a block.


def _select_schedule(template: DynamicQuantizationTemplate, signature: KernelSignature) -> _Schedule:
    max_lane_count = _VECTOR_BYTES // template.statistics.inputs[0].size
    lane_count = math.gcd(template.shape[1], template.block[1], max(max_lane_count, 2))
    vector_count = math.prod(template.block) // lane_count
    item_count = math.ceil(math.prod(template.block) / _ELEMENTS_PER_ITEM)
    subgroup_size = min(1 << (item_count - 1).bit_length(), signature.dialect.max_group_size)
    return _Schedule(lane_count, math.ceil(vector_count / subgroup_size), subgroup_size)


def _emit_vector_positions(
    builder: KernelBuilder, template: DynamicQuantizationTemplate, schedule: _Schedule
) -> list[str]:
    """Return the position of each of a work item's vectors.

    An index beyond the block or the matrix is clamped, so some vectors are processed twice. That changes no maximum,
    and stores the same codes again.
    """
    (row_count, width), (block_height, block_width), lane_count = template.shape, template.block, schedule.lane_count
    last_vector = builder.add_integer("last_vector", block_height * block_width // lane_count - 1, UINT32)
    builder.add_integer("block_width", block_width, UINT32)
    vectors = [
        builder.define(UINT32, f"member + {step * schedule.subgroup_size}") for step in range(schedule.vectors_per_item)
    ]
    vectors[-1] = builder.define(UINT32, f"min({vectors[-1]}, {last_vector})")
    if row_count == 1 and not width % block_width:
        return [builder.define(INT64, f"(i64)block * block_width + {vector} * {lane_count}") for vector in vectors]
    builder.add_divisor("grid_width", template.grid[1])
    builder.add_divisor("row_vectors", block_width // lane_count)
    builder.add_integer("block_height", block_height, UINT32)
    builder.add_integer("last_row", row_count - 1, UINT32)
    builder.add_integer("width", width, UINT32)
    first_row = f"{builder.divide('block', 'grid_width')} * block_height"
    first_column = f"{builder.compute_remainder('block', 'grid_width')} * block_width"
    positions = []
    for vector in vectors:
        row = f"min({first_row} + {builder.divide(vector, 'row_vectors')}, last_row)"
        column = f"{first_column} + {builder.compute_remainder(vector, 'row_vectors')} * {lane_count}"
        positions.append(builder.define(INT64, f"(i64){row} * width + min({column}, width - {lane_count})"))
    return positions


def build_kernel(
    template: DynamicQuantizationTemplate, layouts: Sequence[Layout], signature: KernelSignature
) -> Kernel:
    schedule, statistics, encoder = _select_schedule(template, signature), template.statistics, template.encoder
    lane_count, _, subgroup_size = schedule
    builder = KernelBuilder(signature, max(subgroup_size, min(_GROUP_SIZE, signature.dialect.max_group_size)))
    blocks_per_group, block_count = builder.group_size // subgroup_size, math.prod(template.grid)
    builder.add_integer("last_block", block_count - 1, UINT32)
    builder.emit(
        f"u32 block = min((u32)GROUP_ID * {blocks_per_group} + LOCAL_ID / {subgroup_size}, last_block);",
        f"u32 member = LOCAL_ID % {subgroup_size};",
    )
    maxima = [Accumulator(builder, output) for output in statistics.outputs]
    positions = _emit_vector_positions(builder, template, schedule)
    vectors = [
        [builder.load(0, statistics.inputs[0], Index(position, lane_count, lane)) for lane in range(lane_count)]
        for position in positions
    ]
    values = [
        [builder.evaluate(output.value, [element]) for vector in vectors for element in vector]
        for output in statistics.outputs
    ]
    builder.emit(*map(Accumulator.combine, maxima, values))
    emit_subgroup_reduction(builder, maxima, subgroup_size)

    inputs = [maximum.name for maximum in maxima]
    scalar_storages = template.parameters.inputs[len(maxima) :]
    inputs += [
        builder.load(slot, storage, "0") for slot, storage in zip(template.scalar_slots, scalar_storages, strict=True)
    ]
    parameters = [builder.evaluate(output.value, inputs) for output in template.parameters.outputs]
    for slot, output, value in zip(template.parameter_slots, template.parameters.outputs, parameters, strict=True):
        with builder.open_scope("if (member == 0)" if layouts[slot].shape else "if (member == 0 && block == 0)"):
            builder.store(slot, output.storage, "block", [value])

    if encoder is not None:
        (output,) = encoder.outputs
        code, pack_function = optimize_output(output, [0], builder.dialect)
        for position, vector in zip(positions, vectors, strict=True):
            codes = [builder.evaluate(code, [element, *parameters]) for element in vector]
            builder.store(len(layouts) - 1, output.storage, Index(position, lane_count), codes, pack_function)
    return builder.build(math.ceil(block_count / blocks_per_group))


def bind_template(backend: GpuBackend, template: DynamicQuantizationTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    return KernelBinding(
        backend,
        lambda signature: [build_kernel(template, layouts, signature)],
        layouts,
        output_count=len(layouts) - template.parameter_slots.start,
        outputs_are_new=template.has_new_outputs,
    ).run

"""The elementwise kernel: each work item computes its indices, loads its elements, evaluates the program and stores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from quantal.backends.gpu.builder import IntegerArguments, KernelBuilder, compute_divisor_arguments
from quantal.backends.gpu.indexing import NestEmitter, compute_nest_arguments
from quantal.backends.gpu.lowering import format_c_type
from quantal.backends.gpu.rewrites import optimize_output
from quantal.backends.gpu.schedule import Schedule, get_store_unit
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program


def compute_elementwise_geometry(
    program: Program, nest: LoopNest, schedule: Schedule, group_size: int
) -> tuple[IntegerArguments, int]:
    """Return every integer argument that the kernel may name, and the number of work groups."""
    (_, tile, counter_dtype), arguments = schedule.pattern, compute_nest_arguments(nest, schedule.pattern)
    if (transposed_loop := schedule.transposed_loop) is not None:
        counts = [extent // size for extent, size in zip(nest.shape, tile, strict=True)]
        counts[-1] = math.ceil(counts[-1] / schedule.group_columns)
        counts[transposed_loop] = math.ceil(counts[transposed_loop] / (group_size // schedule.group_columns))
        for loop, count in enumerate(counts):
            arguments |= compute_divisor_arguments(f"group_count{loop}", count, counter_dtype)
        return arguments, math.prod(counts)
    store_unit, vector_items = get_store_unit(program), nest.size // tile[-1]
    if schedule.unroll > 1:
        vector_items = vector_items // (schedule.unroll * group_size) * group_size
    vectorized_units = vector_items * schedule.unroll * tile[-1] // store_unit
    item_count = vector_items + nest.size // store_unit - vectorized_units
    scalars = {"vector_items": vector_items, "item_count": item_count, "tail_offset": vectorized_units - vector_items}
    arguments |= {name: (counter_dtype, count) for name, count in scalars.items()}
    arguments |= compute_divisor_arguments("row_units", nest.shape[-1] // store_unit, counter_dtype)
    return arguments, -(-item_count // group_size)


class ElementwiseEmitter(NestEmitter):
    def __init__(self, builder: KernelBuilder, program: Program, schedule: Schedule) -> None:
        super().__init__(builder, schedule.pattern)
        self._program, self._schedule, self._loops = program, schedule, range(len(schedule.pattern.tile))
        operands = enumerate(schedule.pattern.operands)
        varying_slots = [slot for slot, operand in operands if operand.axes[-1].lane_layout != "uniform"]
        self._stored_values = [optimize_output(output, varying_slots, builder.dialect) for output in program.outputs]

    def emit_kernel(self) -> None:
        self._builder.emit(f"{format_c_type(self._pattern.counter_dtype)} group = GROUP_ID;")
        if self._schedule.transposed_loop is None:
            self._emit_vectors()
        else:
            self._emit_transposed_tile(self._schedule.transposed_loop)

    def _emit_vectors(self) -> None:
        """The first `vector_items` work items process vectors. The others process the remainder, a store unit each."""
        builder, unroll, lane_count = self._builder, self._schedule.unroll, self._pattern.tile[-1]
        item = self.define_counter(f"group * {builder.group_size} + LOCAL_ID")
        with builder.open_scope(f"if ({item} < vector_items)"):
            first = f"group * {builder.group_size * unroll} + LOCAL_ID"
            vectors = [f"{first} + {builder.group_size * step}" for step in range(unroll)]
            self._emit_rows([(self.unravel_tile_index(vector, self._loops), {}) for vector in vectors], lane_count)
        if lane_count * unroll > (store_unit := get_store_unit(self._program)):
            with builder.open_scope(f"else if ({item} < item_count)"):
                divisors = [*(f"tile_count{loop}" for loop in self._loops[:-1]), "row_units"]
                *indices, column = self.unravel_index(f"{item} + tail_offset", divisors)
                indices.append(self.define_counter(f"{column} * {store_unit}"))
                self._pattern = self._pattern._replace(tile=(*self._pattern.tile[:-1], store_unit))
                self._emit_rows([(dict(enumerate(indices)), {})], store_unit)

    def _emit_transposed_tile(self, transposed_loop: int) -> None:
        """A work group covers a rectangle of tiles, so that a warp both reads and writes whole cache sectors."""
        builder, columns, tile = self._builder, self._schedule.group_columns, self._pattern.tile
        indices = dict(enumerate(self.unravel_index("group", [f"group_count{loop}" for loop in self._loops])))
        conditions = []
        for loop, count, local_index in (
            (transposed_loop, builder.group_size // columns, f"LOCAL_ID / {columns}"),
            (self._loops[-1], columns, f"LOCAL_ID % {columns}"),
        ):
            tile_index = self.define_counter(f"{indices[loop]} * {count} + {local_index}")
            conditions.append(f"{tile_index} < tile_count{loop}")
            indices[loop] = self.define_counter(f"{tile_index} * {tile[loop]}")
        with builder.open_scope(f"if ({' && '.join(conditions)})"):
            self._emit_rows([(indices, {transposed_loop: row}) for row in range(tile[transposed_loop])], tile[-1])

    def _emit_rows(self, rows: Sequence[tuple[dict[int, str], dict[int, int]]], lane_count: int) -> None:
        """Process `lane_count` iterations of the innermost loop from each pair of tile indices and outer lanes."""
        builder, program, inner_loop = self._builder, self._program, self._loops[-1]
        inputs = [
            [self.load_inputs(program.inputs, indices, lanes | {inner_loop: lane}) for lane in range(lane_count)]
            for indices, lanes in rows
        ]
        outputs = list(enumerate(zip(program.outputs, self._stored_values, strict=True), len(program.inputs)))
        for (indices, lanes), row_inputs in zip(rows, inputs, strict=True):
            for slot, (output, (value, pack_function)) in outputs:
                results = [builder.evaluate(value, lane_inputs) for lane_inputs in row_inputs]
                position = self.compute_position(slot, indices, lanes | {inner_loop: 0})
                if output.reduction == "count":
                    (bin_index,) = results
                    counter_index = f"{builder.block.format_index(position)} + {bin_index}"
                    builder.emit(f"increment_counter((GLOBAL u32 *)a{slot} + 2 * ({counter_index}));")
                else:
                    builder.store(slot, output.storage, position, results, pack_function)

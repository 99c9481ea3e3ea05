"""Distributes an elementwise loop nest over work items.

A work item processes tiles. Usually a tile is one vector: consecutive iterations of the innermost loop, so that tensors
move up to 16 bytes per access. If an input is contiguous along another loop, a tile extends along both, and is
transposed in registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES
from quantal.backends.gpu.indexing import NestPattern, classify_lanes, classify_nest
from quantal.graph.loop_nest import Axis, LoopNest
from quantal.graph.program import Program

_MIN_UNROLLED_SIZE = 2**20  # Fewer elements do not fill a large GPU even with one vector for each work item.
_UNROLL = 2  # More loads in flight gain nothing, and more stores are slower.
_MAX_STATEMENTS = 2048  # Longer kernels are compute-bound, and only take longer to compile.
_MAX_LOAD_BYTES = 16  # Of one operand in a vector.
_MIN_TRANSPOSED_EXTENT = 16
_MAX_TRANSPOSED_TILE_SIZE = 64  # The elements that one work item holds in registers.
_TRANSPOSED_GROUP_COLUMNS = 8


class Schedule(NamedTuple):
    pattern: NestPattern
    unroll: int = 1  # The tiles that a work item processes, with no branch between their loads.
    transposed_loop: int | None = None  # The outer loop along which an input is contiguous.
    group_columns: int = 0  # With a transposed loop: the tiles of a work group along the innermost loop.


def get_store_unit(program: Program) -> int:
    """Return the fewest elements that one work item may store: 2 if an output is packed, else 1."""
    return max(output.storage.count for output in program.outputs)


def list_dense_slots(nest: LoopNest, loop: int = -1) -> list[int]:
    """Return the tensor operands whose elements are adjacent along `loop`."""
    return [slot for slot, access in enumerate(nest.accesses) if access.is_tensor and access.axes[loop] == Axis(1)]


def compute_vector_length(program: Program, slots: list[int], vector_bytes: int = MAX_ACCESS_BYTES) -> int:
    """Return the largest power of two of elements that fit in `vector_bytes` for each operand in `slots`."""
    element_sizes = [storage.size / storage.count for storage in map(program.storages.__getitem__, slots)]
    return 1 << int(math.log2(vector_bytes / max([1, *element_sizes])))


def select_schedule(program: Program, nest: LoopNest, is_aligned: bool) -> Schedule:
    """`is_aligned` tells whether the arrays' addresses allow wide accesses."""
    dense_slots, output_slot = list_dense_slots(nest), len(nest.accesses) - 1
    has_dense_output = output_slot in dense_slots and not program.outputs[0].reduction
    if has_dense_output and (schedule := _select_transposed_schedule(program, nest)):
        return schedule
    max_elements = 1 << max(_MAX_STATEMENTS // len(program.nodes), 1).bit_length() - 1
    lane_count = min(
        compute_vector_length(program, dense_slots, _MAX_LOAD_BYTES),
        compute_vector_length(program, [output_slot]),
        max_elements,
    )
    is_vectorized = (
        is_aligned
        and has_dense_output
        and (len(nest.shape) == 1 or not nest.shape[-1] % lane_count)
        and all(classify_lanes(nest.accesses[slot], -1, lane_count) != "strided" for slot in dense_slots)
    )
    lane_count = max(lane_count if is_vectorized else 1, get_store_unit(program))
    unroll = min(_UNROLL if is_vectorized else 2 * _UNROLL, max_elements // lane_count)
    tile = (1,) * (len(nest.shape) - 1) + (lane_count,)
    return Schedule(classify_nest(nest, tile), max(unroll, 1) if nest.size >= _MIN_UNROLLED_SIZE else 1)


def _select_transposed_schedule(program: Program, nest: LoopNest) -> Schedule | None:
    shape, output_slot = nest.shape, len(nest.accesses) - 1
    for loop in range(len(shape) - 1):
        slots = [slot for slot in list_dense_slots(nest, loop) if abs(nest.accesses[slot].axes[-1].stride) > 1]
        if slots and min(shape[loop], shape[-1]) >= _MIN_TRANSPOSED_EXTENT:
            max_size = max(min(_MAX_TRANSPOSED_TILE_SIZE, 4 * _MAX_STATEMENTS // len(program.nodes)), 4)
            tile = [1] * len(shape)
            tile[loop] = math.gcd(shape[loop], compute_vector_length(program, slots))
            tile[-1] = math.gcd(shape[-1], compute_vector_length(program, [output_slot]))
            while tile[loop] * tile[-1] > max_size:
                tile[loop if tile[loop] > tile[-1] else -1] //= 2
            return Schedule(classify_nest(nest, tile), 1, loop, _TRANSPOSED_GROUP_COLUMNS)
    return None

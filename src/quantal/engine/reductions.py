"""Divides a reduction over the blocks of a shape into loop nests that back ends can run in parallel.

Each block has one result, in a flat grid. For float sums the nests depend only on the shape and the block, so a sum
has the same bits on every device, with any number of threads and for any layout of its inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from quantal.arrays import compute_dense_strides
from quantal.engine.loops import Loop, build_loop_nest, build_loops, merge_loops
from quantal.graph.loop_nest import BROADCAST, Axis, IndexMap, LoopNest
from quantal.graph.program import Program
from quantal.params import compute_grid_shape

_MIN_ROW_LENGTH = 16  # A shorter inner loop does not fill a vector.
_TILE_LENGTH = 1024  # A strided loop of this length leaves its cache lines for the next iteration of the outer loop.
_CHUNK_SIZE = 2**18  # The elements that a CPU thread claims at a time. A smaller nest needs no partial results.
# The maximum element count of a partial result. A GPU needs many results, and a CPU only enough for its threads.
_PARTIAL_SUM_SIZE = 2**12
_GPU_PARTIAL_SIZE = 2**14
_CPU_PARTIAL_SIZE = 2**20
_MIN_PARTIAL_SIZE = 256  # Keeps the partial results small relative to the input.


class ReductionPass(NamedTuple):
    """A nest that accumulates into the results or, if `partial_count` is not 0, into that many copies of their grid."""

    nest: LoopNest
    partial_count: int


def create_grid_index_map(shape: tuple[int, ...], block: tuple[int, ...], bin_count: int = 1) -> IndexMap:
    """Return the index map of a flat grid with `bin_count` elements for each block."""
    counts = compute_grid_shape(shape, block)
    axes = zip(counts, compute_dense_strides(counts), block, strict=True)
    return IndexMap(tuple(Axis(stride * bin_count, size) if count > 1 else BROADCAST for count, stride, size in axes))


class _Region(NamedTuple):
    """A part of the shape that is one loop nest. The last operand is a result."""

    loops: list[Loop]
    offsets: tuple[int, ...]

    def split_loop(self, index: int, size: int, outer_index: int) -> Iterator[_Region]:
        """Split a loop into one over runs of `size` iterations, at `outer_index`, and one within a run.

        The remaining iterations are a second region, without the outer loop.
        """
        (extent, axes), others = self.loops[index], self.loops[:index] + self.loops[index + 1 :]
        outer = tuple(Axis(axis.stride * size // axis.block) for axis in axes)
        inner = tuple(BROADCAST if axis.block == size and not axis.start else axis for axis in axes)
        run_count, remainder = divmod(extent, size)
        loops = [*others[:index], Loop(size, inner), *others[index:]]
        yield _Region([*loops[:outer_index], Loop(run_count, outer), *loops[outer_index:]], self.offsets)
        if remainder:
            offsets = tuple(offset + run_count * axis.stride for offset, axis in zip(self.offsets, outer, strict=True))
            yield _Region([*others[:index], Loop(remainder, inner), *others[index:]], offsets)


def _is_reduced(loop: Loop) -> bool:
    return not loop.axes[-1].stride


def _split_blocks(region: _Region) -> Iterator[_Region]:
    """Yield regions in which each loop either stays on one result, or moves to another with each iteration."""
    index = next((index for index, loop in enumerate(region.loops) if loop.axes[-1].block > 1), None)
    if index is None:
        yield region._replace(loops=[loop for loop in region.loops if loop.extent > 1])
        return
    for part in region.split_loop(index, region.loops[index].axes[-1].block, index):
        yield from _split_blocks(part)


def _select_inner_loop(region: _Region, bin_count: int) -> Iterator[_Region]:
    """Yield regions whose inner loop fills vectors if any loop can, and has either one result or adjacent ones."""
    loops = region.loops
    candidates = [index for index, loop in enumerate(loops) if loop.axes[-1].stride in (0, bin_count)]
    if not candidates:
        yield region._replace(loops=[*loops, Loop(1, (Axis(1),) * len(region.offsets))])
        return
    index = max(candidates, key=lambda index: (min(loops[index].extent, _MIN_ROW_LENGTH), index))
    row = loops[index]
    region = region._replace(loops=[*loops[:index], *loops[index + 1 :], row])
    is_strided = index < len(loops) - 1
    if is_strided and row.extent > 2 * _TILE_LENGTH and not any(_TILE_LENGTH % axis.block for axis in row.axes):
        yield from region.split_loop(len(loops) - 1, _TILE_LENGTH, index)
    else:
        yield region


def _compute_span(loops: Sequence[Loop]) -> int:
    """Return the length of the runs of iterations within which the elements of one result lie."""
    outermost = next((index for index, loop in enumerate(loops) if _is_reduced(loop)), len(loops))
    return math.prod(loop.extent for loop in loops[outermost:])


def _split_partial_results(
    region: _Region, max_size: int, result_count: int, output_count: int
) -> Iterator[tuple[_Region, int]]:
    """Yield regions and their numbers of partial results, each of about `max_size` elements at most."""
    loops, size = region.loops, 1
    for index in reversed(range(len(loops))):
        if _is_reduced(loops[index]):
            if size * loops[index].extent > max_size:
                break
            size *= loops[index].extent
    else:
        yield region, 0
        return
    block = math.lcm(*(axis.block for axis in loops[index].axes))
    run_length = max(max_size // size // block, 1) * block
    if run_length > loops[index].extent:  # Only an input's blocks can be this long.
        yield region, 0
        return
    for part, inner_index in zip(region.split_loop(index, run_length, index), (index + 1, index), strict=False):
        outer_loops, partial_count = part.loops[:inner_index], 1
        for outer_index, loop in reversed(list(enumerate(outer_loops))):
            if _is_reduced(loop):
                axes = (*loop.axes[:-output_count], *[Axis(partial_count * result_count)] * output_count)
                outer_loops[outer_index], partial_count = Loop(loop.extent, axes), partial_count * loop.extent
        yield part._replace(loops=outer_loops + part.loops[inner_index:]), partial_count if partial_count > 1 else 0


def plan_reduction(
    program: Program,
    input_maps: Sequence[IndexMap],
    shape: tuple[int, ...],
    block: tuple[int, ...],
    *,
    follows_memory: bool,
    bin_count: int,
    is_gpu: bool,
) -> Iterator[ReductionPass]:
    """Yield the passes that reduce each output of `program` over each block, in the order in which they must run.

    Args:
        follows_memory: Whether the loops follow the first input's strides. That is valid for results that do not
            depend on the order, and for inputs that always have the same layout.
        bin_count: The number of results for each block of a "count" output, and otherwise 1.
    """
    output_count, result_count = len(program.outputs), math.prod(compute_grid_shape(shape, block))
    index_maps = [*input_maps, *[create_grid_index_map(shape, block, bin_count)] * output_count]
    is_float_sum = any(output.reduction == "add" and output.value.dtype.is_float for output in program.outputs)
    is_cpu_specific = not (is_float_sum or is_gpu)
    chunk_size = _CPU_PARTIAL_SIZE if is_cpu_specific else _CHUNK_SIZE
    for region in _split_blocks(_Region(build_loops(shape, index_maps), tuple(index.offset for index in index_maps))):
        if follows_memory:
            loops = sorted(region.loops, key=lambda loop: -abs(loop.axes[0].stride))
            region = region._replace(loops=merge_loops(loops, program.storages, 0))
        for part in _select_inner_loop(region, bin_count):
            parts: Iterable[tuple[_Region, int]] = [(part, 0)]
            if math.prod(loop.extent for loop in part.loops) > chunk_size and program.outputs[0].reduction != "count":
                # A span holds this many results. Partial results make it shorter than a chunk if they can.
                interleaved_count = _compute_span(part.loops) // math.prod(
                    loop.extent for loop in filter(_is_reduced, part.loops)
                )
                max_size = chunk_size // interleaved_count
                if not is_cpu_specific:
                    row_size = _PARTIAL_SUM_SIZE if is_float_sum else _GPU_PARTIAL_SIZE
                    max_size = min(max_size, row_size * _is_reduced(part.loops[-1]))
                parts = _split_partial_results(part, max(max_size, _MIN_PARTIAL_SIZE), result_count, output_count)
            for (loops, offsets), partial_count in parts:
                span = _compute_span(loops)
                nest = build_loop_nest(loops, [IndexMap((), offset) for offset in offsets])
                yield ReductionPass(nest._replace(chunk=span * max(1, _CHUNK_SIZE // span)), partial_count)

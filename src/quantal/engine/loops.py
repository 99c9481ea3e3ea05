"""Builds the fewest and longest loops that the operands' shapes and strides allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from quantal.backends.base import Backend
from quantal.graph.loop_nest import BROADCAST, Axis, IndexMap, LoopNest
from quantal.graph.program import StorageFormat


class Loop(NamedTuple):
    extent: int
    axes: tuple[Axis, ...]  # One for each operand.


def build_loops(shape: tuple[int, ...], accesses: Sequence[IndexMap]) -> list[Loop]:
    """One loop for each dimension that has more than one index."""
    axes = zip(*(access.axes for access in accesses), strict=True)
    return [Loop(extent, operand_axes) for extent, operand_axes in zip(shape, axes, strict=True) if extent > 1]


def build_loop_nest(loops: Sequence[Loop], accesses: Sequence[IndexMap], chunk: int = 0) -> LoopNest:
    operands = zip(accesses, zip(*(loop.axes for loop in loops), strict=True), strict=True)
    return LoopNest(
        tuple(loop.extent for loop in loops), tuple(IndexMap(axes, *old[1:]) for old, axes in operands), chunk
    )


def build_elementwise_nest(
    shape: tuple[int, ...], accesses: Sequence[IndexMap], storages: Sequence[StorageFormat], backend: Backend
) -> LoopNest:
    """The loops of an operation whose elements are independent, in the memory order of the last operand."""
    loops = sorted(build_loops(shape, accesses), key=lambda loop: -abs(loop.axes[-1].stride))
    loops = merge_loops(loops, storages, backend.merge_threshold) or [_create_unit_loop(accesses)]
    if loops[-1].extent < backend.min_inner_extent and storages[-1].count == 1:
        longest = max(reversed(loops), key=lambda loop: loop.extent)
        if longest.extent >= 2 * loops[-1].extent:
            loops.append(loops.pop(loops.index(longest)))
    _move_transposed_loop(loops, accesses)
    return build_loop_nest(loops, accesses)


def _move_transposed_loop(loops: list[Loop], accesses: Sequence[IndexMap]) -> None:
    """Move the contiguous loop of a transposed input next to the innermost one, so that a kernel can use tiles."""
    for slot, access in enumerate(accesses[:-1]):
        if access.is_tensor and abs(loops[-1].axes[slot].stride) > 1:
            for index, loop in enumerate(loops[:-1]):
                if loop.axes[slot] == Axis(1):
                    del loops[index]
                    loops.insert(-1, loop)
                    return


def _create_unit_loop(accesses: Sequence[IndexMap]) -> Loop:
    """The loop over one element, with the strides that longer tensors have, so that it runs their kernel."""
    return Loop(1, tuple(Axis(1) if access.is_tensor else BROADCAST for access in accesses))


def merge_loops(loops: Sequence[Loop], storages: Sequence[StorageFormat], merge_threshold: int) -> list[Loop]:
    """Merge adjacent loops. An innermost loop shorter than `merge_threshold` is merged even if that adds a division."""
    merged: list[Loop] = []
    for outer in reversed(loops):
        if merged:
            inner = merged[-1]
            is_short = len(merged) == 1 and inner.extent < merge_threshold
            operands = zip(outer.axes, inner.axes, storages, strict=True)
            axes = [_merge_axes(o, i, inner.extent, is_short and storage.count == 1) for o, i, storage in operands]
            if None not in axes:
                merged[-1] = Loop(outer.extent * inner.extent, tuple(axis for axis in axes if axis))
                continue
        merged.append(outer)
    return merged[::-1]


def _merge_axes(outer: Axis, inner: Axis, extent: int, may_divide: bool) -> Axis | None:
    """One axis that is equivalent to two nested ones, or None. With `may_divide`, it may gain a block or a period."""
    if inner.stride == 0:
        if outer.stride == 0:
            return BROADCAST
        return Axis(outer.stride, outer.block * extent, outer.start * extent) if may_divide else None
    if inner.start or extent % inner.block:
        return None
    if inner.period:
        return inner if outer.stride == 0 else None
    if outer.stride == 0:
        return inner._replace(period=extent // inner.block) if may_divide else None
    return inner if outer == Axis(inner.stride * extent // inner.block) else None

"""What an index selects from a tensor, and which bytes and scales belong to the selection."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Array, compute_dense_strides
from quantal.errors import OutOfRangeError, QuantalError
from quantal.params import BlockFormat, QParams, Scheme, assemble, create_params, replace_granularity

_FULL_SLICE = slice(None)


class View(NamedTuple):
    """The shape, strides and offset of a tensor within its array, in elements of the tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    is_slice: bool = False  # For packed codes: the bytes may hold other elements too, or these in another order.


class Selection(NamedTuple):
    """What one entry of an index selects from one axis."""

    axis: int | None  # None for a new axis.
    indices: range
    keeps_axis: bool
    entry: int | slice | None  # As an array library takes it.


_NEW_AXIS = Selection(None, range(1), True, None)


def parse_index(index: Any, shape: tuple[int, ...]) -> list[Selection]:
    """One Selection for each axis of `shape`, and for each new axis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, entry in enumerate(entries) if entry is Ellipsis]
    omitted_count = len(shape) + len(ellipses) - len([entry for entry in entries if entry is not None])
    if omitted_count < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"Got the index {index!r:.80}, which has too many entries for shape {shape}.")
    position = ellipses[0] if ellipses else len(entries)
    entries[position : position + 1] = [_FULL_SLICE] * omitted_count
    axes = enumerate(shape)
    return [_NEW_AXIS if entry is None else _parse_entry(entry, *next(axes)) for entry in entries]


def _parse_entry(entry: Any, axis: int, extent: int) -> Selection:
    try:
        if isinstance(entry, slice):
            if len(indices := range(extent)[entry]) < 2:  # Its step is irrelevant, and may overflow a stride.
                indices = range(indices.start, indices.start + 1) if indices else range(0)
                entry = slice(indices.start, indices.stop)
            return Selection(axis, indices, True, entry)
        if isinstance(entry, bool) or getattr(entry, "ndim", 0) > 0:  # A mask, or an array of a single index.
            raise TypeError
        index = range(extent)[operator.index(entry)]
    except IndexError:
        raise OutOfRangeError(f"Got index {entry} for axis {axis}, which has {extent} elements.") from None
    except (TypeError, ValueError):
        raise QuantalError(
            f"Got {entry!r:.80} as an index. A QTensor takes integers, slices, None and '...'."
        ) from None
    return Selection(axis, range(index, index + 1), False, index)


def slice_packed(array: Array, view: View, packing: tuple[int, int], selections: list[Selection]) -> tuple[Array, View]:
    """The bytes that a slice touches, and its view of them."""
    shape, strides, offset = [], [], view.offset
    for selection in selections:
        stride = 0 if selection.axis is None else view.strides[selection.axis]
        offset += selection.indices.start * stride
        if selection.keeps_axis:
            shape.append(len(selection.indices))
            strides.append(selection.indices.step * stride if len(selection.indices) > 1 else 0)
    if 0 in shape:
        return array.reshape(-1)[:0], View(tuple(shape), compute_dense_strides(tuple(shape)))
    last_offsets = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    element_count, byte_count = packing
    first = (offset + sum(min(last_offset, 0) for last_offset in last_offsets)) // element_count
    last = (offset + sum(max(last_offset, 0) for last_offset in last_offsets)) // element_count
    new_view = View(tuple(shape), tuple(strides), offset - first * element_count, is_slice=True)
    return array.reshape(-1)[first * byte_count : (last + 1) * byte_count], new_view


def slice_params(
    params: QParams, starts: tuple[int, ...] | None, selections: list[Selection]
) -> tuple[QParams, tuple[int, ...] | None]:
    """The parameters of a slice, and the offset of each of its axes within its first block."""
    scheme = params.scheme
    if scheme.axis is not None:
        return _slice_channels(params, scheme.axis, selections), None
    if scheme.block is None:
        return params, None
    grid_index: list[Any] = []
    block, new_starts = [], []
    for axis, indices, keeps_axis, _ in selections:
        size, start = (1, 0) if axis is None else (scheme.block[axis], starts[axis] if starts else 0)
        first, last = ((indices[0] + start) // size, (indices[-1] + start) // size) if indices else (0, 0)
        if indices and (indices.step == 1 or first == last):
            entry: Any = slice(first, last + 1)
            start = 0 if first == last else (indices.start + start) % size
        else:
            entry, size, start = (np.arange(indices.start, indices.stop, indices.step) + start) // size, 1, 0
        grid_index.append(None if axis is None else entry if keeps_axis else first)
        if keeps_axis:
            block.append(size)
            new_starts.append(start)
    return index_params(params, grid_index, None, tuple(block) or None), tuple(new_starts) if any(new_starts) else None


def _slice_channels(params: QParams, axis: int, selections: list[Selection]) -> QParams:
    axes = [selection.axis for selection in selections]
    position = axes.index(axis % (len(axes) - axes.count(None)))
    channels = selections[position]
    new_axis = sum([selection.keeps_axis for selection in selections[:position]]) if channels.keeps_axis else None
    if new_axis is not None and channels.indices == range(params.scheme.grid[0]):
        if new_axis == axis:
            return params
        return create_params(replace_granularity(params.scheme, new_axis, None, params.scheme.grid), *params.arrays)
    return index_params(params, [channels.entry], new_axis, None)


def align_blocks(params: QParams, starts: tuple[int, ...], shape: tuple[int, ...]) -> QParams:
    """The same scales in blocks small enough that a slice with these `starts` begins at the start of one."""
    sizes = params.block or ()
    block = tuple(map(math.gcd, sizes, starts))
    axes = zip(shape, block, starts, sizes, strict=True)
    grid_index = [(np.arange(0, extent, step) + start) // size for extent, step, start, size in axes]
    return index_params(params, grid_index, None, block)


def index_params(params: QParams, grid_index: list[Any], axis: int | None, block: tuple[int, ...] | None) -> QParams:
    """New parameters from an index into the grid. Each array in the index selects along its own axis."""
    scheme, (scale, zero_point) = params.scheme, params.arrays
    scale = _index_grid(scale, grid_index)
    if zero_point.ndim:
        zero_point = _index_grid(zero_point, grid_index)
    if scheme.holds_for_subsets and scale.size:
        return create_params(replace_granularity(scheme, axis, block, scale.shape), scale, zero_point)
    return assemble(scheme.dtype, scale, zero_point, axis, block, scheme.code_range)


def _index_grid(grid: NDArray[Any], grid_index: list[Any]) -> NDArray[Any]:
    if np.ndarray not in map(type, grid_index):
        return np.asarray(grid[*grid_index, ...], order="C")
    grid = grid[*[_FULL_SLICE if type(entry) is np.ndarray else entry for entry in grid_index], ...]
    for axis, entry in enumerate([entry for entry in grid_index if type(entry) is not int]):
        if type(entry) is np.ndarray:
            grid = grid.take(entry, axis)
    return np.asarray(grid, order="C")


def create_row_selector(
    scheme: Scheme | BlockFormat, shape: tuple[int, ...], row_size: int
) -> tuple[Scheme | BlockFormat, Callable[[Array, Any, int], tuple[Array, Any]]] | None:
    """For indexing the first axis: a row's scheme, and a function from (codes, params, index) to its codes and params.

    `row_size` is the size in bytes of a packed row, or else 0. None if the scheme depends on the row's values.
    """
    row_scheme, row_count, rows_per_scale = scheme, shape[0], 0
    if isinstance(scheme, Scheme):
        if scheme.adapter or (scheme.grid and not scheme.holds_for_subsets):
            return None
        if scheme.block:
            row_scheme = replace_granularity(scheme, None, scheme.block[1:] or None, scheme.grid[1:])
            rows_per_scale = scheme.block[0]
        elif scheme.axis is not None and (axis := scheme.axis % len(shape)):
            row_scheme = replace_granularity(scheme, axis - 1, None, scheme.grid)
        elif scheme.axis is not None:
            row_scheme, rows_per_scale = replace_granularity(scheme, None, None, ()), 1

    def select_row(codes: Array, params: Any, index: int) -> tuple[Array, Any]:
        row = codes.reshape(row_count, row_size)[index] if row_size else codes[index, ...]
        if row_scheme is scheme:
            return row, params
        scale, zero_point = params.arrays
        if rows_per_scale:
            grid_index = index % row_count // rows_per_scale, ...
            scale, zero_point = scale[grid_index], zero_point[grid_index] if zero_point.ndim else zero_point
        return row, create_params(row_scheme, scale, zero_point)  # type: ignore[arg-type]

    return row_scheme, select_row

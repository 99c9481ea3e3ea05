"""A tensor as a kernel's operands: its elements, its scales and its zero points, each with its index map."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from quantal.arrays import NUMPY, Layout, compute_dense_strides
from quantal.dtypes import FLOAT32
from quantal.errors import QuantalError
from quantal.graph.loop_nest import BROADCAST, Axis, IndexMap
from quantal.graph.program import StorageFormat, get_plain_storage
from quantal.params import BlockFormat, Scheme
from quantal.tensor import TensorDescriptor


class KernelOperand(NamedTuple):
    storage: StorageFormat
    layout: Layout
    access: IndexMap


def broadcast_shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    extents = [set(column) - {1} for column in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(choices) > 1 for choices in extents):
        raise QuantalError(
            f"Got the shapes {' and '.join(map(str, shapes))}, which do not broadcast. "
            "Counted from the last axis, their dimensions must be equal or 1."
        )
    return tuple(min(choices, default=1) for choices in extents)


def create_element_operand(descriptor: TensorDescriptor, storage: StorageFormat, rank: int) -> KernelOperand:
    """The elements of a tensor that is broadcast to `rank` dimensions."""
    view = descriptor.view
    axes = [Axis(stride) if extent > 1 else BROADCAST for extent, stride in zip(view.shape, view.strides, strict=True)]
    return KernelOperand(storage, descriptor.layout, IndexMap(_pad_axes(axes, rank), view.offset, is_tensor=bool(axes)))


def create_parameter_operands(descriptor: TensorDescriptor, rank: int) -> list[KernelOperand]:
    """The scales and the zero points, if the tensor has any outside its elements."""
    scheme = descriptor.scheme
    if not isinstance(scheme, Scheme):
        return []
    return [_create_grid_operand(descriptor, scheme, layout, rank) for layout in get_parameter_layouts(scheme)]


@lru_cache(maxsize=1024)
def get_parameter_layouts(scheme: Scheme | BlockFormat) -> tuple[Layout, ...]:
    """The layouts of the scales and the zero points. A block format has neither."""
    if not isinstance(scheme, Scheme):
        return ()
    grids = (FLOAT32, scheme.grid), (scheme.zero_point_dtype, scheme.zero_point_grid)
    return tuple(Layout(scheme.adapter or NUMPY, dtype, grid, compute_dense_strides(grid)) for dtype, grid in grids)


def _create_grid_operand(descriptor: TensorDescriptor, scheme: Scheme, layout: Layout, rank: int) -> KernelOperand:
    grid, strides, axes = layout.shape, layout.strides, [BROADCAST] * len(descriptor.view.shape)
    if grid and scheme.block:
        blocks = zip(grid, strides, scheme.block, descriptor.starts or (0,) * len(grid), strict=True)
        axes = [Axis(stride, size, start) if count > 1 else BROADCAST for count, stride, size, start in blocks]
    elif grid and scheme.axis is not None and grid[0] > 1:
        axes[scheme.axis] = Axis(1)
    return KernelOperand(get_plain_storage(layout.dtype), layout, IndexMap(_pad_axes(axes, rank), is_tensor=False))


def _pad_axes(axes: list[Axis], rank: int) -> tuple[Axis, ...]:
    return (BROADCAST,) * (rank - len(axes)) + tuple(axes)

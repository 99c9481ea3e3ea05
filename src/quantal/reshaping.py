"""How the scales of a tensor follow a transposition or a new shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quantal.errors import QuantalError
from quantal.params import (
    BlockFormat,
    QParams,
    Scheme,
    assemble,
    compute_grid_shape,
    create_params,
    parse_integer,
    replace_granularity,
)


def parse_permutation(axes: Sequence[Any], rank: int) -> tuple[int, ...]:
    """The arguments of `transpose` as non-negative axes."""
    if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])):
        axes = () if axes[0] is None else tuple(axes[0])
    order = [parse_integer(axis, "an axis") for axis in axes] or list(reversed(range(rank)))
    permutation = tuple(axis + rank if axis < 0 else axis for axis in order)
    if sorted(permutation) != list(range(rank)):
        raise QuantalError(f"Got axes={tuple(order)} for a tensor with {rank} axes. Name each axis once.")
    return permutation


def parse_new_shape(extents: Sequence[Any], old_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The arguments of `reshape` as a shape without -1."""
    if len(extents) == 1 and np.iterable(extents[0]):
        extents = tuple(extents[0])
    shape, size = tuple(parse_integer(extent, "a dimension") for extent in extents), math.prod(old_shape)
    known_size = math.prod(extent for extent in shape if extent != -1)
    if shape.count(-1) == 1 and known_size > 0:
        new_shape = tuple(size // known_size if extent == -1 else extent for extent in shape)
    else:
        new_shape = shape
    if math.prod(new_shape) != size or min(new_shape, default=0) < 0:
        raise QuantalError(f"Got shape={shape}, which does not hold the {size} elements of shape {old_shape}.")
    return new_shape


def transpose_params(params: QParams, permutation: tuple[int, ...]) -> QParams:
    """The parameters of a tensor whose axes are permuted."""
    scheme = params.scheme
    if scheme.axis is not None:
        axis = permutation.index(scheme.axis % len(permutation))
        return create_params(replace_granularity(scheme, axis, None, scheme.grid), *params.arrays)
    if scheme.block is None:
        return params
    scale, zero_point = (array.transpose(permutation) if array.ndim else array for array in params.to_host().arrays)
    block = tuple(scheme.block[axis] for axis in permutation)
    return assemble(scheme.dtype, scale, zero_point, None, block, scheme.code_range)


class _IndexFactor(NamedTuple):
    """One or more merged axes, along which the scale changes after every `block_size` indices."""

    extent: int
    block_size: int

    @property
    def is_uniform(self) -> bool:
        return self.block_size >= self.extent


def reshape_params(params: QParams, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> QParams:
    """The parameters of a reshaped tensor. The scales keep their order, so only their grid's shape changes."""
    scheme = params.scheme
    if not scheme.grid or new_shape == old_shape:
        return params
    if 0 in old_shape:
        return _reshape_empty_params(params, new_shape)
    block = _find_block(_factorize_index(old_shape, _get_block(scheme, old_shape)), new_shape)
    if block is None:
        granularity = f"axis={scheme.axis}" if scheme.block is None else f"block={scheme.block}"
        raise QuantalError(
            f"The scales for {granularity} of shape {old_shape} describe no axis or blocks of shape {new_shape}. "
            "Choose a shape that keeps those axes, or dequantize first."
        )
    grid = compute_grid_shape(new_shape, block)
    channel_axes = [axis for axis, extent in enumerate(new_shape) if extent == grid[axis] == math.prod(grid)]
    if scheme.axis is not None and channel_axes:
        return create_params(replace_granularity(scheme, channel_axes[0], None, scheme.grid), *params.arrays)
    return _reshape_grid(params, block, new_shape)


def _reshape_empty_params(params: QParams, shape: tuple[int, ...]) -> QParams:
    """Any scales describe a tensor without elements. Those of channels are kept if an axis has their number."""
    scheme = params.scheme
    if scheme.axis is not None and scheme.grid[0] in shape:
        axis = shape.index(scheme.grid[0])
        return create_params(replace_granularity(scheme, axis, None, scheme.grid), *params.arrays)
    scale, zero_point = np.empty(shape, np.float32), np.zeros((), np.int32)
    return assemble(scheme.dtype, scale, zero_point, None, (1,) * len(shape), scheme.code_range)


def _get_block(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the elements that share a scale, for any granularity."""
    block = scheme.block or [1 if scheme.axis in (axis, axis - len(shape)) else n for axis, n in enumerate(shape)]
    return tuple([max(1, min(size, extent)) for size, extent in zip(block, shape, strict=True)])


def are_params_equivalent(a: QParams | BlockFormat, b: QParams | BlockFormat, shape: tuple[int, ...]) -> bool:
    """Whether both give the same blocks of `shape` the same values, as axis=-1, axis=1 and block=(n, 1) may."""
    if not isinstance(a, QParams) or not isinstance(b, QParams):
        return a == b
    if 0 in shape:
        return (a.dtype, a.qmin, a.qmax) == (b.dtype, b.qmin, b.qmax)
    return _convert_to_blocks(a, shape) == _convert_to_blocks(b, shape)


def _convert_to_blocks(params: QParams, shape: tuple[int, ...]) -> QParams:
    return _reshape_grid(params, _get_block(params.scheme, shape), shape)


def _reshape_grid(params: QParams, block: tuple[int, ...], shape: tuple[int, ...]) -> QParams:
    """The same scales in the same order, as those of the blocks `block` of `shape`."""
    scheme, grid, (scale, zero_point) = params.scheme, compute_grid_shape(shape, block), params.to_host().arrays
    zero_point = zero_point.reshape(grid) if zero_point.ndim else zero_point
    return assemble(scheme.dtype, scale.reshape(grid), zero_point, None, block or None, scheme.code_range)


def _factorize_index(shape: tuple[int, ...], block: tuple[int, ...]) -> list[_IndexFactor]:
    """The axes, innermost first, with neighbours merged wherever one block size describes both."""
    factors: list[_IndexFactor] = []
    for extent, size in zip(reversed(shape), reversed(block), strict=True):
        if extent == 1:
            continue
        factor = _IndexFactor(extent, min(size, extent))
        if factors and factors[-1].is_uniform:
            inner = factors.pop()
            factor = _IndexFactor(extent * inner.extent, factor.block_size * inner.extent)
        elif factors and size == 1 and factors[-1].extent % factors[-1].block_size == 0:
            inner = factors.pop()
            factor = _IndexFactor(extent * inner.extent, inner.block_size)
        factors.append(factor)
    return factors


def _find_block(factors: list[_IndexFactor], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The block sizes along the axes of `shape`, each of which must lie within one factor. None if there are none."""
    block = []
    for extent in reversed(shape):
        if extent == 1:
            block.append(1)
            continue
        factor = factors.pop(0)
        if factor.extent % extent:
            return None
        block.append(min(factor.block_size, extent))
        if factor.extent > extent:
            if factor.block_size % extent and extent % factor.block_size:
                return None
            factors.insert(0, _IndexFactor(factor.extent // extent, max(1, factor.block_size // extent)))
    return tuple(reversed(block))

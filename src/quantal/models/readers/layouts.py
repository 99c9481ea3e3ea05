"""Storage layouts that several formats share: padded rows, sparse tensors and reordered groups."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.models.files import Bytes, CorruptFileError
from quantal.models.packing import unpack_bits, view_as_bytes
from quantal.models.tensor_records import BITS, LazyQParams, RawTensor, count_bytes, is_integer

MAX_SPARSITY = 1024  # Dense elements per stored element, in a tensor of more than SMALL_TENSOR_ELEMENTS.
SMALL_TENSOR_ELEMENTS = 2**24


def unpack_rows(packed: RawTensor, dtype: str, shape: tuple[int, ...]) -> RawTensor:
    """The codes of a tensor of words in which each row of `shape` is packed, and possibly padded, separately."""
    rows, bits = math.prod(shape[:-1]), BITS[dtype]
    row_bytes = packed.nbytes // rows if rows else 0
    if not shape or not rows or packed.nbytes != rows * row_bytes or row_bytes * 8 < shape[-1] * bits:
        raise QuantalError(f"Its {packed.nbytes:,} bytes are not rows of {dtype} {shape}. Export it again.")
    if row_bytes * 8 == shape[-1] * bits:
        return replace(packed, dtype=dtype, shape=shape)
    return RawTensor.from_callable(
        dtype, shape, packed.nbytes, lambda: unpack_bits(packed.fetch().reshape(rows, -1), bits, shape[-1])
    )


def densify_sparse(values: RawTensor, shape: tuple[int, ...], positions: Callable[[], NDArray[Any]]) -> RawTensor:
    """The dense form of a sparse tensor: `values` at their flat `positions`, and zeros elsewhere."""
    size = math.prod(shape)
    if size > max(SMALL_TENSOR_ELEMENTS, MAX_SPARSITY * values.size):
        raise QuantalError(
            f"It is sparse, with {values.size:,} of {size:,} elements stored. Past {SMALL_TENSOR_ELEMENTS:,} "
            f"elements the limit is 1 in {MAX_SPARSITY}. Export it dense."
        )
    if values.dtype not in BITS or (BITS[values.dtype] < 8 and not is_integer(values.dtype)):
        raise QuantalError(f"It is sparse and holds {values.dtype}, which Quantal does not decode. Export it dense.")

    def compute_dense() -> NDArray[Any]:
        stored, indices = values.read_array().reshape(-1), positions()
        is_complete = count_bytes(values.dtype, indices.shape) == count_bytes(values.dtype, stored.shape)
        if not is_complete or (indices.size and not 0 <= indices.min() <= indices.max() < size):
            raise CorruptFileError(f"Its sparse indices do not position {stored.size:,} values in shape {shape}")
        dense = np.zeros(size, stored.dtype)
        dense[indices] = stored[: indices.size]  # The last byte of packed values may be padded.
        return dense

    return RawTensor.from_callable(values.dtype, shape, values.nbytes, compute_dense)


@dataclass(frozen=True)
class _GatheredColumns(RawTensor):
    """`grid[..., group_index]`. It is as large as the weight, so slices and ranges are taken from `grid`."""

    grid: RawTensor
    group_index: RawTensor

    @classmethod
    def create(cls, grid: RawTensor, group_index: RawTensor) -> RawTensor:
        def fetch() -> Bytes:
            return view_as_bytes(grid.read_array().take(_read_group_index(group_index, grid.shape[-1]), axis=-1))

        if BITS.get(grid.dtype, 8) < 8:
            return cls.create(RawTensor.from_callable("int16", grid.shape, grid.nbytes, grid.read_array), group_index)
        return cls(grid.dtype, (*grid.shape[:-1], group_index.size), grid.nbytes, fetch, grid, group_index)

    def prefetch(self) -> RawTensor:
        grid = self.grid.read_array()
        # QParams converts scales to float32, which is cheaper before the columns are repeated.
        if self.dtype in ("float16", "bfloat16"):
            grid = grid.astype(np.float32)
        return self.create(RawTensor.from_array(grid), self.group_index.prefetch())

    def slice_rows(self, start: int, stop: int) -> RawTensor:
        return self.create(self.grid.slice_rows(start, stop), self.group_index)

    def compute_min_max(self) -> tuple[float, float]:
        _read_group_index(self.group_index, self.grid.shape[-1])
        return self.grid.compute_min_max()


def _read_group_index(group_index: RawTensor, group_count: int) -> NDArray[np.intp]:
    index = group_index.read_array().reshape(-1)
    if not is_integer(group_index.dtype) or (index.size and not 0 <= index.min() <= index.max() < group_count):
        raise CorruptFileError(f"Its g_idx names groups outside 0 to {group_count - 1}")
    return index.astype(np.intp)


def regroup_scales(scaling: LazyQParams, group_index: RawTensor) -> LazyQParams:
    """The parameters of a matrix whose column k belongs to group `group_index[k]`, as under GPTQ's activation order."""
    if scaling.block is None:
        return scaling
    zero_point = scaling.zero_point
    if isinstance(zero_point, RawTensor):
        zero_point = _GatheredColumns.create(zero_point.reshape(*scaling.scale.shape), group_index)
    scale = _GatheredColumns.create(scaling.scale, group_index)
    return replace(scaling, scale=scale, zero_point=zero_point, block=(*scaling.block[:-1], 1))

"""Converts the arguments of a custom operator to a QParams or a QTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantal.arrays import get_adapter
from quantal.caches import BoundedCache
from quantal.dtypes import FLOAT32, INT32, resolve_dtype
from quantal.errors import QuantalError
from quantal.params import (
    BlockFormat,
    QParams,
    create_params,
    intern_scheme,
    parse_code_range,
    parse_granularity,
    resolve_code_type,
)

# By the address of the scales, with a copy of the values. A GPU uploads the arrays of each QParams only once.
_host_params: BoundedCache[tuple[QParams, bytes, bytes]] = BoundedCache(256)


def build_params(
    scale: Any,
    zero_point: Any,
    dtype: str,
    axis: int | None,
    block: Sequence[int] | None,
    qmin: int | None = None,
    qmax: int | None = None,
) -> Any:
    """Return a QParams, or without `scale` the BlockFormat `dtype`. Values on a GPU are neither read nor checked."""
    if scale is None:
        return BlockFormat(dtype)
    axis, block = parse_granularity(axis, block)
    if scale.device.type != "cpu":
        _check_device_arrays(scale, zero_point, rank=len(block) if block else int(axis is not None))
        code_type, grids = resolve_code_type(dtype), (tuple(scale.shape), tuple(zero_point.shape))
        code_range = parse_code_range(code_type, qmin, qmax)
        scheme = intern_scheme(code_type, axis, block, *grids, INT32, True, code_range, True, False, get_adapter(scale))
        return create_params(scheme, scale.contiguous(), zero_point.contiguous())
    arrays = [get_adapter(tensor).to_numpy(tensor) for tensor in (scale, zero_point)]
    key = scale.data_ptr(), dtype, axis, block, qmin, qmax, *((array.dtype, array.shape) for array in arrays)
    contents, entry = tuple(map(np.ndarray.tobytes, arrays)), _host_params.get(key)
    if entry is None or entry[1:] != contents:
        params = QParams(dtype, arrays[0], arrays[1], axis=axis, block=block, qmin=qmin, qmax=qmax)
        entry = _host_params.put(key, (params, contents[0], contents[1]))
    return entry[0]


def _check_device_arrays(scale: Any, zero_point: Any, rank: int) -> None:
    has_types = (resolve_dtype(scale.dtype), resolve_dtype(zero_point.dtype)) == (FLOAT32, INT32)
    has_shapes = scale.ndim == rank and zero_point.shape in ((), scale.shape)
    if not (has_types and has_shapes and zero_point.device == scale.device):
        raise QuantalError(
            f"scale is {scale.dtype} of shape {tuple(scale.shape)} on {scale.device}, and zero_point is "
            f"{zero_point.dtype} of shape {tuple(zero_point.shape)} on {zero_point.device}. Pass float32 scales with "
            f"{rank} axes, and on the same device int32 zero points with the same shape or with none."
        )

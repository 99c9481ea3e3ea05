"""Parameters that an operator implies, for the TFLite and ONNX readers: those of a bias, and broadcast ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.models.tensor_records import LazyQParams, RawTensor
from quantal.params import compute_grid_shape, parse_block_sizes


def create_bias_params(dtype: str, input_scale: RawTensor, weight_scale: RawTensor, alpha: float = 1) -> LazyQParams:
    """The parameters of a layer's accumulator: alpha * input_scale * weight_scale, in float32."""
    input_params = LazyQParams.create_per_axis(dtype, input_scale, 0, None)
    weight_params = LazyQParams.create_per_axis(dtype, weight_scale, 0, -1)

    def multiply_scales() -> NDArray[Any]:
        first, second = (params.scale.read_array().astype(np.float32) for params in (input_params, weight_params))
        with np.errstate(all="ignore"):  # QParams rejects a scale that is not finite.
            return np.asarray(np.float32(alpha) * first * second)

    scale = RawTensor.from_callable("float32", weight_params.scale.shape, 0, multiply_scales)
    return replace(weight_params, scale=scale)


def create_broadcast_params(
    dtype: str, scale: RawTensor, zero_point: RawTensor | int, shape: tuple[int, ...], block: tuple[int, ...]
) -> LazyQParams:
    """Parameters for each `block` of `shape`. An axis of extent 1 in `scale` or `zero_point` applies to all blocks."""
    grid = compute_grid_shape(shape, parse_block_sizes(block))
    if isinstance(zero_point, RawTensor):
        zero_point = _broadcast_to_grid(zero_point, grid)
    return LazyQParams(dtype, _broadcast_to_grid(scale, grid), zero_point, block=block)


def _broadcast_to_grid(parameter: RawTensor, grid: tuple[int, ...]) -> RawTensor:
    if parameter.size == np.prod(grid) and (parameter.shape == grid or len(parameter.shape) < len(grid)):
        return parameter.reshape(*grid)
    padded = (1,) * (len(grid) - len(parameter.shape)) + parameter.shape
    if len(padded) != len(grid) or any(extent not in (1, count) for extent, count in zip(padded, grid, strict=True)):
        raise QuantalError(f"Its parameters have shape {parameter.shape} for {grid} blocks. Export it again.")
    return RawTensor.from_callable(
        parameter.dtype, grid, parameter.nbytes, lambda: np.broadcast_to(parameter.read_array(), grid)
    )

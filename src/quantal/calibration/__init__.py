"""`calibrate`: selection of quantization parameters from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantal.arrays import to_numpy
from quantal.calibration.batches import (
    accumulate_statistics,
    calibrate_batches,
    compute_default_global_scale,
    is_batches,
    normalize_data,
)
from quantal.calibration.config import CalibrationConfig, Method, get_config
from quantal.calibration.selection import create_block_lowering, launch_selection
from quantal.dispatch.array_cache import run_on_array
from quantal.dispatch.call import Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.signature import TensorOperand
from quantal.dtypes import FLOAT32, INT32
from quantal.params import QParams


def _lower_calibrate(
    lowering: Lowering, x: TensorOperand, *global_scale: TensorOperand, config: CalibrationConfig
) -> tuple[TensorOperand, TensorOperand]:
    blocks, scheme = create_block_lowering(lowering, x, config), config.create_dynamic_scheme(x.shape)
    scale, zero_point = (
        lowering.create_output(scheme.grid, FLOAT32),
        lowering.create_output(scheme.zero_point_grid, INT32),
    )
    launch_selection(blocks, x, config, global_scale, [scale.data, zero_point.data])
    return scale, zero_point


_get_operator = Operator("calibrate", _lower_calibrate).create_configurer("config")


def calibrate(
    data: Any,
    dtype: object = "int8",
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool | None = None,
    method: Method = "minmax",
    percentile: float | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    scale_dtype: object = "float32",
    global_scale: float | np.floating[Any] | None = None,
) -> QParams:
    """Choose scales and zero points for `data`. Zero is always exactly representable.

    Args:
        data: An array, a QTensor, or an iterable of batches. One on a GPU is read there.
        dtype: The code type.
        axis: Gives each index of this axis its own scale.
        block: Gives each block of this shape its own scale. Without `axis` or `block`, the tensor has one scale.
        symmetric: Fixes the zero point. Integer codes are asymmetric by default.
        method: "minmax" covers every value, "percentile" clips the tails, and "mse" minimizes the squared error.
            "signed" maps the value with the greatest magnitude to `qmin`, so a scale may be negative.
        percentile: For method="percentile", from 50 to 100. The default is 99.99.
        qmin: The minimum integer code.
        qmax: The maximum integer code.
        scale_dtype: A type that stores every scale exactly: "float32", "float16", "bfloat16", "float8_e8m0fnu" (the
            MX formats), or "float8_e4m3fn" (NVFP4), whose values are divided by `global_scale`.
        global_scale: For scale_dtype="float8_e4m3fn". The default is `calibrate_global_scale(data, dtype)`.

    Returns:
        The parameters to pass to `quantize`.

    Raises:
        QuantalError: If `data` is empty or not finite, or an option is invalid.

    >>> calibrate([-1, 0, 4.1], "uint8")
    QParams('uint8', scale=0.02, zero_point=50)
    >>> batches = [np.float32([[1, -14]]), np.float32([[7, 0], [2, 3]])]
    >>> calibrate(batches, "int4", axis=1, symmetric=True).scale.tolist()
    [1.0, 2.0]
    """
    config = get_config(axis, block, method, percentile, dtype, symmetric, qmin, qmax, scale_dtype)
    if global_scale is not None:
        global_scale = config.parse_global_scale(global_scale)
    if type(data) is not np.ndarray:
        if is_batches(data):
            return calibrate_batches(data, config, global_scale)
        data = normalize_data(data)
    if type(data) is np.ndarray and global_scale is None and (result := run_on_array(_get_operator(config), data)):
        return config.build_params(*result[1][1:3])
    inputs = (data,) if global_scale is None else (data, global_scale)
    scale, zero_point = run_operator(_get_operator(config), inputs, None, None)
    if type(scale) is not np.ndarray:
        scale, zero_point = to_numpy(scale), to_numpy(zero_point)
    return config.build_params(scale, zero_point)


def calibrate_global_scale(data: Any, dtype: object = "float4_e2m1fn") -> np.float32:
    """Choose NVFP4's float32 scale for a whole tensor: 448 * qmax / max(abs(data)).

    Args:
        data: An array, a QTensor, or an iterable of them that share the result, such as fused layers.
        dtype: The code type.

    Returns:
        The `global_scale` for `calibrate`. Each of that call's scales is a float8_e4m3fn value divided by it.

    Raises:
        QuantalError: If `data` is empty or not finite.

    >>> float(calibrate_global_scale([np.float32([1, -4]), np.float32([[2]])]))
    672.0
    """
    config = get_config(None, None, "minmax", None, dtype, True, None, None, "float8_e4m3fn")
    _, extremes, _ = accumulate_statistics(data if is_batches(data) else [normalize_data(data)], config)
    return compute_default_global_scale(extremes, config)

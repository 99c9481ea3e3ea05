"""`quantize_dynamic`: calibration and quantization in one call, which never waits for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Array
from quantal.backends.base import Status
from quantal.calibration.config import CalibrationConfig, Method, get_config
from quantal.calibration.selection import create_block_lowering, launch_selection
from quantal.dispatch.array_cache import run_on_array
from quantal.dispatch.call import Call, Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.elementwise import resolve_rounding
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.public_functions import bind_arguments
from quantal.dispatch.signature import TensorOperand
from quantal.graph.expr import Rounding
from quantal.operator_types import Input, ResultArray
from quantal.tensor import QTensor


def _lower_quantize_dynamic(
    lowering: Lowering, x: TensorOperand, *global_scale: TensorOperand, config: CalibrationConfig, rounding: Any
) -> TensorOperand:
    blocks = create_block_lowering(lowering, x, config)
    params = lowering.create_params(config.create_dynamic_scheme(x.shape))
    output = lowering.create_output(x.shape, params, like=[x])
    launch_selection(blocks, x, config, global_scale, params.slots, output, resolve_rounding(rounding, output))
    if params.scale.layout.adapter is NUMPY:
        lowering.launch(partial(_check_host_scales, config), params.scale)
    return output


def _check_host_scales(config: CalibrationConfig, scale: NDArray[np.float32]) -> int:
    config.check_scales(scale)
    return Status.DONE


_QUANTIZE_DYNAMIC = Operator("quantize_dynamic", _lower_quantize_dynamic)
_CALL_WITHOUT_OUT = Call(_QUANTIZE_DYNAMIC, ())
_get_operator = _QUANTIZE_DYNAMIC.create_configurer("config", "rounding", "device")


def quantize_dynamic(
    x: Input[ResultArray],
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
    rounding: Rounding | None = None,
    device: str | None = None,
    out: Array | None = None,
) -> QTensor[ResultArray]:
    """Compute `quantize(x, calibrate(x, dtype, ...))`, with the same codes and parameters.

    With method="minmax" or "signed", a contiguous `x` is read from memory once if a block fits the cache. For an array
    on a GPU, the parameters stay there and the call does not wait for them.

    Args:
        x: An array or a QTensor.
        dtype: The code type.
        axis, block, symmetric, method, percentile, qmin, qmax, scale_dtype, global_scale: As for `calibrate`.
        rounding: The rule for integer codes. By default, ties round away from zero.
        device: Where to compute, for an array on the host.
        out: The array for the codes.

    Returns:
        The codes and their parameters.

    Raises:
        QuantalError: If `x` is empty or not finite, or an option is invalid. On a GPU, a block that is not finite gets
            a scale of NaN, and reading the parameters raises the error instead.

    >>> t = quantize_dynamic([[1, -127], [5, 254]], "int8", axis=0, symmetric=True)
    >>> t.codes.tolist(), t.params.scale.tolist()
    ([[1, -127], [3, 127]], [1.0, 2.0])
    """
    config = get_config(axis, block, method, percentile, dtype, symmetric, qmin, qmax, scale_dtype)
    operator = _get_operator(config, rounding, device)
    if type(x) is np.ndarray and out is global_scale is None and (result := run_on_array(operator, x)):
        return result[0].build_result(_CALL_WITHOUT_OUT, result[1])  # type: ignore[no-any-return]
    inputs = (x,) if global_scale is None else (x, config.parse_global_scale(global_scale))
    return run_operator(operator, inputs, None, out)  # type: ignore[no-any-return]


def _build_call(*args: Any, **kwargs: Any) -> Call:
    """The call that `qt.plan` compiles."""
    options = bind_arguments(quantize_dynamic, args, kwargs)
    x, global_scale, rounding, device, out = map(options.pop, ("x", "global_scale", "rounding", "device", "out"))
    config = CalibrationConfig(**options)
    inputs = (x,) if global_scale is None else (x, config.parse_global_scale(global_scale))
    return Call(_get_operator(config, rounding, device), inputs, None, out, input_count=1)


vars(quantize_dynamic)["build_call"] = _build_call

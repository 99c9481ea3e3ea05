"""quantize, dequantize and requantize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack, overload

import numpy as np

from quantal.dispatch.elementwise import create_elementwise_operator
from quantal.dispatch.inline_cache import run_unary
from quantal.dispatch.public_functions import forwards_to
from quantal.dispatch.type_promotion import promote_scalar
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import convert_tensor
from quantal.formulas.codec import Format, Tensor
from quantal.graph.expr import Expr, Rounding
from quantal.operator_types import Input, Options, PlainType, ResultArray, TensorLike, complete_docstring
from quantal.params import BlockFormat, QParams
from quantal.tensor import QTensor


def _quantize_element(x: Tensor, *, to: Format, rule: Rounding) -> Expr:
    if to.scheme is None:
        raise QuantalError(f"Got to={to.dtype}, which has no scale. Pass a qt.QParams, or get one from qt.calibrate.")
    return convert_tensor(x, to=to, rule=rule)


def _requantize_element(x: Tensor, *, to: Format, rule: Rounding) -> Expr:
    if not x.is_quantized:
        raise QuantalError("Got a plain array to requantize. Wrap codes in a qt.QTensor, or use qt.quantize on values.")
    return _quantize_element(x, to=to, rule=rule)


def _reject_missing_params(inputs: Sequence[object]) -> Any:
    raise QuantalError("Got no parameters to quantize to. Pass a qt.QParams, or get one from qt.calibrate.")


_QUANTIZE = create_elementwise_operator(
    "quantize", _quantize_element, infer_dtype=_reject_missing_params, has_profiles=True, encodes_blocks=True
)
_REQUANTIZE = create_elementwise_operator(
    "requantize", _requantize_element, infer_dtype=_reject_missing_params, has_profiles=True, encodes_blocks=True
)
_DEQUANTIZE = create_elementwise_operator(
    "dequantize", convert_tensor, convert_scalar=promote_scalar, has_profiles=True
)
_configure_quantize, _configure_requantize, _configure_dequantize = (
    operator.create_configurer("rounding", "runtime", "device") for operator in (_QUANTIZE, _REQUANTIZE, _DEQUANTIZE)
)


@forwards_to(_QUANTIZE)
def quantize(
    x: Input[ResultArray],
    to: QParams | BlockFormat | None = None,
    *,
    rounding: Rounding | None = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> QTensor[ResultArray]:
    """q = clip(round(x / s) + z), with a true float32 division. Ties go away from zero unless `rounding` is given.

    `to` is required. A `BlockFormat` as `to` selects the encoder of that format.

    >>> quantize([-0.25, 0.25, 99], QParams("int8", scale=0.5, zero_point=1)).codes.tolist()
    [0, 2, 127]
    """
    operator = _QUANTIZE if rounding is runtime is device is None else _configure_quantize(rounding, runtime, device)
    return run_unary(operator, x, to, out)  # type: ignore[no-any-return]


@overload
def dequantize(t: Input[ResultArray], to: PlainType = None, **options: Unpack[Options]) -> ResultArray: ...
@overload
def dequantize(t: Input[ResultArray], to: QParams, **options: Unpack[Options]) -> QTensor[ResultArray]: ...
@forwards_to(_DEQUANTIZE)
def dequantize(
    t: TensorLike,
    to: QParams | PlainType = None,
    *,
    rounding: Rounding | None = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Any:
    """x = float32(q - z) * s, rounded once more for a narrower `to`. A plain array is converted by value.

    >>> dequantize(QTensor(np.uint8([0, 127, 255]), QParams("uint8", scale=0.5, zero_point=128))).tolist()
    [-64.0, -0.5, 63.5]
    """
    operator = (
        _DEQUANTIZE if rounding is runtime is device is None else _configure_dequantize(rounding, runtime, device)
    )
    return run_unary(operator, t, to, out)


@forwards_to(_REQUANTIZE)
def requantize(
    t: QTensor[ResultArray],
    to: QParams | BlockFormat | None = None,
    *,
    rounding: Rounding | None = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> QTensor[ResultArray]:
    """quantize(dequantize(t), to), in one pass.

    >>> requantize(quantize([1, 6], QParams("int8", scale=1)), QParams("uint8", scale=4)).codes.tolist()
    [0, 2]
    """
    operator = (
        _REQUANTIZE if rounding is runtime is device is None else _configure_requantize(rounding, runtime, device)
    )
    return run_unary(operator, t, to, out)  # type: ignore[no-any-return]


quantize.__doc__ = complete_docstring(quantize.__doc__, "x: An array or a number. A QTensor is requantized.")
dequantize.__doc__ = complete_docstring(dequantize.__doc__, "t: A QTensor, or an array to convert.")
requantize.__doc__ = complete_docstring(requantize.__doc__, "t: A QTensor.")


def requantization_params(source: QParams, target: QParams) -> tuple[float, int]:
    """The (scale, offset) with which Arm's header quantizes the codes of `source` to get those of `target`.

    The offset is truncated, which changes about a third of all results by one. `requantize` does not use it.

    Args:
        source: The per-tensor parameters of the input codes.
        target: The per-tensor parameters of the result.

    Returns:
        The scale, and the integer offset.

    Raises:
        QuantalError: If either has several scales or a fractional zero point, or the ratio of the scales overflows.

    >>> requantization_params(QParams("uint8", scale=0.5, zero_point=3), QParams("uint8", scale=2, zero_point=10))
    (4.0, 10)
    """
    for params in (source, target):
        if not isinstance(params, QParams) or params.scale.ndim or not isinstance(params.zero_point, int):
            raise QuantalError(f"Got {params!r:.80}. Pass per-tensor QParams with integer zero points.")
    with np.errstate(all="ignore"):
        scale, shift = target.scale / source.scale, np.float32(source.zero_point) * source.scale / target.scale
    if not (0 < abs(scale) < np.inf and abs(shift) < 2**31):
        raise QuantalError(f"Got the scales {source.scale} and {target.scale}, whose ratio overflows. Use requantize.")
    return float(scale), target.zero_point - int(shift)

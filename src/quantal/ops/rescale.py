"""fixed_point and rescale: the last step of an integer convolution or matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantal.arrays import to_numpy
from quantal.caches import BoundedCache
from quantal.dispatch import Call, Constant, operator_function
from quantal.dispatch.call import Operator
from quantal.dispatch.elementwise import create_elementwise_operator
from quantal.dtypes import INT32, INT64, DType
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor
from quantal.formulas.fixed_point import MAX_SHIFT, MIN_SHIFT, FixedPoint, to_fixed_point
from quantal.formulas.rescaling import (
    RescaleFormula,
    Rescaling,
    check_runtime_multipliers,
    compute_layer_multipliers,
    create_rescaling,
    find_layer_spec,
)
from quantal.formulas.runtimes import get_profile
from quantal.formulas.runtimes.profile import LAYER_OPERATORS, Precision, RescaleRule
from quantal.graph.expr import Expr
from quantal.operator_types import Input, PlainType, ResultArray
from quantal.params import QParams, parse_integer
from quantal.tensor import QTensor

LayerOperator = Literal["conv2d", "depthwise_conv2d", "matmul"]
type Multiplier = ArrayLike | FixedPoint | tuple[QParams, QParams]
RESCALE_RULES: tuple[RescaleRule, ...] = get_args(RescaleRule)


def fixed_point(real: ArrayLike | tuple[QParams, QParams], *, to: QParams | None = None) -> FixedPoint:
    """The int32 `multiplier` and the `shift` with real ≈ multiplier * 2**(shift - 31), as LiteRT computes them.

    Args:
        real: A number or an array in [0, 2**30), or the QParams of a layer's (input, weights). For a layer, the
            multiplier si * sw / so is computed in float64.
        to: The layer's output parameters.

    Returns:
        Two ints, or two arrays for an array or per-channel weights. Values under 2**-32 give (0, 0).

    Raises:
        QuantalError: If a value is negative, too large or not finite.

    >>> fixed_point(0.1)
    FixedPoint(multiplier=1717986918, shift=-3)
    >>> fixed_point((QParams("int8", 0.5), QParams("int8", 0.25)), to=QParams("int8", 0.5))
    FixedPoint(multiplier=1073741824, shift=-1)
    """
    if isinstance(real, tuple) and any(isinstance(part, QParams) for part in real):
        real = compute_real_multipliers(real, to)
    elif to is not None:
        raise QuantalError(f"to={to!r:.80} applies only where real is the QParams of (input, weights). Omit to.")
    multiplier, shift = to_fixed_point(_parse_reals(real).astype(np.float64))
    return FixedPoint(multiplier, shift) if multiplier.ndim else FixedPoint(int(multiplier), int(shift))


class _RescaleOptions(TypedDict, total=False):
    axis: int
    operator: LayerOperator
    rounding: RescaleRule | None
    runtime: str | None
    device: str | None
    out: Any


@overload
def rescale(
    accumulators: Input[ResultArray], multiplier: Multiplier, *, to: QParams, **options: Unpack[_RescaleOptions]
) -> QTensor[ResultArray]: ...
@overload
def rescale(
    accumulators: Input[ResultArray], multiplier: Multiplier, *, to: PlainType, **options: Unpack[_RescaleOptions]
) -> ResultArray: ...
@operator_function
def rescale(
    accumulators: Any,
    multiplier: Any,
    *,
    to: Any = None,
    axis: int = -1,
    operator: LayerOperator = "conv2d",
    rounding: RescaleRule | None = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """clip(round(accumulators * multiplier) + z).

    Args:
        accumulators: A plain int32 or int64 array of sums, with their bias added.
        multiplier: A real number, the (multiplier, shift) of `fixed_point`, or the QParams of a layer's
            (input, weights). Each holds one value, or one for each index of `axis`.
        to: The result's QParams or integer type. Its scale is used only with a layer's QParams.
        axis: The axis of the output channels.
        operator: The layer whose rounding `runtime` selects.
        rounding: "double" (the default), "double_up", "double_truncate", "single", "single_16bit", "truncate",
            "float32" or "float64".
        runtime: The profile whose bytes to produce, in place of `rounding`.
        device: The device to run on. The default is that of `accumulators`.
        out: An array to write the result to.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: If the types or shapes do not match, or if `runtime` is not verified for them.

    >>> sums = np.int32([1, 5, -2])
    >>> rescale(sums, 0.25, to="int8").tolist(), rescale(sums, 0.25, to="int8", rounding="single").tolist()
    ([1, 2, -1], [0, 1, 0])
    """
    if isinstance(accumulators, list | tuple | int):
        accumulators = QTensor(accumulators, QParams("int32", scale=1)).codes
    shape, dtype = getattr(accumulators, "shape", ()), getattr(accumulators, "dtype", None)
    key: object = (
        _make_multiplier_key(multiplier),
        to,
        shape,
        dtype,
        type(axis),
        axis,
        operator,
        rounding,
        runtime,
        device,
    )
    try:
        resolved = _resolved_calls.get(key)
    except TypeError:  # An unhashable option, which the validation below names.
        key, resolved = None, None
    if resolved is None:
        sum_type = INT64 if str(dtype).endswith("64") else INT32
        rescaling = _resolve_rescaling(multiplier, to, operator, rounding, runtime, sum_type)
        factors = [Constant(_align_factors(tuple(shape), factor, axis)) for factor in rescaling.factors]
        resolved = _RESCALE.with_options(formula=rescaling.formula, device=device), factors
        if key:
            _resolved_calls.put(key, resolved)
    return Call(resolved[0], (accumulators, *resolved[1]), to, out)


def _make_multiplier_key(multiplier: Any) -> object:
    """A hashable value that is equal only for multipliers of the same form and value."""
    if isinstance(multiplier, tuple):
        return tuple(map(_make_multiplier_key, multiplier))
    if isinstance(multiplier, QParams) or type(multiplier) is float:
        return multiplier
    array = to_numpy(multiplier)
    return array.dtype, array.shape, array.tobytes()


def _trace_rescale(sums: Tensor, *factors: Tensor, to: Format, rule: object, formula: RescaleFormula) -> Expr:
    if sums.is_quantized or sums.format.dtype not in (INT32, INT64):
        actual = "a QTensor" if sums.is_quantized else f"an array of {sums.format.dtype}"
        raise QuantalError(f"accumulators is {actual}. Pass a plain int32 or int64 array.")
    is_fractional = to.scheme is not None and to.zero_point.dtype.is_float
    if not to.dtype.is_integer or to.dtype.high > INT32.high or is_fractional:
        actual = "a fractional zero point" if is_fractional else f"the type {to.dtype}"
        raise QuantalError(f"to has {actual}, but rescale's results are integers that fit int32. Pass integer codes.")
    return formula.apply(sums.number, [factor.number for factor in factors], to)


def _raise_missing_target(inputs: Sequence[object]) -> Any:
    raise QuantalError('rescale requires `to`. Pass a qt.QParams, or a type such as "int8".')


_RESCALE = create_elementwise_operator("rescale", _trace_rescale, infer_dtype=_raise_missing_target)
_resolved_calls: BoundedCache[tuple[Operator, list[Constant]]] = BoundedCache(256)


def _resolve_rescaling(
    multiplier: Any, to: Any, operator: str, rounding: Any, runtime: object, sum_type: DType
) -> Rescaling:
    if operator not in LAYER_OPERATORS:
        raise QuantalError(
            f"operator={operator!r:.80} is not a layer operator. Use one of {', '.join(LAYER_OPERATORS)}."
        )
    precision: Precision
    if runtime is None:
        if rounding is not None and not (isinstance(rounding, str) and rounding in RESCALE_RULES):
            raise QuantalError(
                f"rounding={rounding!r:.80} is not a rescaling rule. Use one of {', '.join(RESCALE_RULES)}."
            )
        rule, precision = rounding or "double", "float32" if rounding == "float32" else "float64"
    else:
        profile, layer = get_profile(runtime, rounding), _parse_layer(multiplier, to)
        spec = find_layer_spec(profile, operator, to, sum_type, layer)
        rule, precision = spec.rule, spec.precision
    reals = compute_real_multipliers(multiplier, to, precision)
    has_exact_parts = _is_fixed_point(multiplier) and not rule.startswith("float")
    if runtime is not None:
        check_runtime_multipliers(profile.name, reals)
        if not has_exact_parts:
            _check_precision(reals, precision, profile.name)
    return create_rescaling(rule, _parse_fixed_point(*multiplier) if has_exact_parts else reals)


def compute_real_multipliers(multiplier: Any, to: Any, precision: Precision = "float64") -> NDArray[Any]:
    """The values of a multiplier in any of its forms."""
    if layer := _parse_layer(multiplier, to):
        return _parse_reals(compute_layer_multipliers(*layer, to, precision))
    if _is_fixed_point(multiplier):
        multipliers, shifts = _parse_fixed_point(*multiplier)
        return _parse_reals(np.ldexp(multipliers, shifts - 31))
    return _parse_reals(multiplier)


def _is_fixed_point(multiplier: object) -> bool:
    return isinstance(multiplier, tuple) and len(multiplier) == 2 and not isinstance(multiplier[0], QParams)


def _parse_layer(multiplier: Any, to: object) -> tuple[QParams, QParams] | None:
    """The parameters of (input, weights), or None for a multiplier in another form."""
    if not isinstance(multiplier, tuple) or _is_fixed_point(multiplier):
        return None
    if len(multiplier) != 2 or not isinstance(multiplier[1], QParams) or multiplier[1].block:
        raise QuantalError(
            f"multiplier is the tuple {multiplier!r:.80}. Pass (multiplier, shift), or the QParams of "
            "(input, weights) with weights per tensor or per channel. Pass real multipliers as a list or an array."
        )
    if not all(isinstance(params, QParams) and not params.scale.ndim for params in (multiplier[0], to)):
        raise QuantalError(
            f"The layer's input has {multiplier[0]!r:.80} and to is {to!r:.80}. Pass per-tensor QParams for both."
        )
    return multiplier[0], multiplier[1]


def _parse_reals(values: object) -> NDArray[Any]:
    reals = to_numpy(values)
    if reals.dtype.kind not in "iuf":
        raise QuantalError(f"multiplier is {values!r:.80}. Pass a real number, or an array of them.")
    # At 2**MAX_SHIFT - 0.25 and above, the multiplier rounds up to the next power of two.
    is_in_range = (reals >= 0) & (reals < np.float64(2**MAX_SHIFT - 0.25))
    if not is_in_range.all():
        raise QuantalError(f"A multiplier of {reals[~is_in_range][0]} is out of range. Pass values in [0, 2^30).")
    return reals


def _parse_fixed_point(multiplier: Any, shift: Any) -> FixedPoint:
    parts = [to_numpy(multiplier), to_numpy(shift)]
    for part, low, high in zip(parts, (0, MIN_SHIFT), (INT32.high, MAX_SHIFT), strict=True):
        if part.dtype.kind not in "iu" or part.shape != parts[0].shape or ((part < low) | (part > high)).any():
            raise QuantalError(
                f"(multiplier, shift) is ({multiplier!r:.40}, {shift!r:.40}). Pass integers of one shape, from 0 "
                f"to 2^31 - 1 and from {MIN_SHIFT} to {MAX_SHIFT}. Pass real multipliers as a list or an array."
            )
    return FixedPoint(*(part.astype(np.int32) for part in parts))


def _check_precision(reals: NDArray[Any], precision: Precision, runtime: str) -> None:
    """A multiplier that was computed in another precision differs in its last bits, and so do a few results."""
    with np.errstate(under="ignore"):
        matches = (reals.astype(np.float32) == reals).all() if precision == "float32" else reals.dtype != np.float32
    if not matches:
        actual, expected = ("float64", "float32") if precision == "float32" else ("float32", "float64")
        raise QuantalError(
            f"multiplier is {actual}, but {runtime} computes si * sw / so in {expected}, which changes a few "
            f"results. Pass the QParams of (input, weights) as multiplier, or values computed in {expected}."
        )


def _align_factors(shape: tuple[int, ...], factors: NDArray[Any], axis: int) -> Any:
    """Multipliers or shifts, shaped to broadcast along the channel axis."""
    axis = parse_integer(axis, "axis")
    if factors.ndim:
        if factors.ndim > 1 or not -len(shape) <= axis < len(shape) or factors.size not in (1, shape[axis]):
            raise QuantalError(
                f"multiplier has shape {factors.shape} for axis {axis} of accumulators of shape {shape}. "
                "Pass one multiplier for each channel, and set axis= to the channel axis."
            )
        factors = factors.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    return factors.copy()

"""The operators that only models need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dispatch import Call, operator_function
from quantal.dispatch.elementwise import create_elementwise_operator
from quantal.dtypes import FLOAT64, INT32, UINT8
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, round_to_code
from quantal.formulas.fixed_point import FixedRounding
from quantal.formulas.rescaling import create_rescaling
from quantal.formulas.runtimes import xnnpack
from quantal.graph.expr import Expr, argument, lookup
from quantal.ops.fuse import elementwise
from quantal.params import QParams


def _define_operator(formula: Callable[..., Expr]) -> Callable[..., Any]:
    """An elementwise operator whose keyword arguments reach `formula` as they are."""
    operator = create_elementwise_operator(
        formula.__name__, lambda *tensors, rule, **options: formula(*tensors, **options)
    )

    def build_call(x: Any, *, to: Any, out: Any = None, **options: Any) -> Call:
        return Call(operator.with_options(**options), (x,), to, out)

    build_call.__name__ = formula.__name__
    return operator_function(build_call)


@_define_operator
def look_up(x: Tensor, *, to: Format, table: bytes) -> Expr:
    """table[x], for the 256 bit patterns of an 8-bit input."""
    return lookup(np.frombuffer(table, to.dtype.name), x.number.bitcast(UINT8))


@_define_operator
def floor_divide(x: Tensor, *, to: Format, divisor: int) -> Expr:
    """floor(x / divisor), for integers and a positive divisor."""
    quotient = x.number / divisor
    return quotient - (x.number < quotient * divisor).cast(quotient.dtype)


@_define_operator
def requantize_in_fixed_point(x: Tensor, *, to: Format, multiplier: float, rule_name: FixedRounding) -> Expr:
    """clip(round((x - zi) * multiplier) + zo), by a rule of `qt.rescale`."""
    rescaling = create_rescaling(rule_name, np.array(multiplier))
    factors = [argument(int(factor), INT32) for factor in rescaling.factors]
    return clip_code(rescaling.apply(x.number.cast(INT32) - x.format.zero_point, factors, to), to)


@_define_operator
def quantize_in_float64(x: Tensor, *, to: Format) -> Expr:
    """clip(round(x / s) + z), with a float64 quotient."""
    return round_to_code(x.number.cast(FLOAT64) / to.scale.cast(FLOAT64), to, "half_away")


@_define_operator
def square_by_table(x: Tensor, *, to: Format, input_params: QParams, output_params: QParams) -> Expr:
    """XNNPACK's x * x. Its table depends on the values of the parameters."""
    return xnnpack.square(x._replace(format=x.format._replace(params=input_params)), to._replace(params=output_params))


@elementwise
def divide(a: Expr, b: Expr) -> Expr:
    """a / b, in float32."""
    return a / b


def gather(data: NDArray[Any], indices: NDArray[Any], *, axis: int, out: NDArray[Any]) -> None:
    """Copy the slices of `data` that `indices` select along `axis`. A negative index counts from the end."""
    _check_indices(indices, -data.shape[axis], data.shape[axis])
    np.take(data, indices, axis, out, mode="wrap")


def gather_nd(data: NDArray[Any], indices: NDArray[Any], *, out: NDArray[Any]) -> None:
    """Copy the slices of `data` whose leading indices are the last axis of `indices`."""
    _check_indices(indices, 0, data.shape[: indices.shape[-1]])
    out[...] = data[tuple(np.moveaxis(indices, -1, 0))]


def _check_indices(indices: NDArray[Any], low: Any, high: Any) -> None:
    if (is_invalid := (indices < low) | (indices >= high)).any():
        raise QuantalError(f"A gather has the index {indices[is_invalid][0]}, but its data has the extent {high}.")

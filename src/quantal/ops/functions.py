"""Activations and the other functions of real values. Each is defined by its formula in float32."""

from __future__ import annotations

import math

from quantal.dtypes import BOOL, FLOAT32, INT32
from quantal.errors import QuantalError
from quantal.formulas import transcendental
from quantal.graph import expr
from quantal.graph.expr import Expr
from quantal.ops.fuse import elementwise


@elementwise
def relu(x: Expr) -> Expr:
    """max(x, 0)

    >>> relu([-1, 2]).tolist()
    [0.0, 2.0]
    """
    return expr.maximum(0, x)


@elementwise
def relu6(x: Expr) -> Expr:
    """clip(x, 0, 6)"""
    return expr.clip(x, 0, 6)


@elementwise
def leaky_relu(x: Expr, alpha: Expr | float = 0.01) -> Expr:
    """x if x > 0 else x * alpha. alpha, 0.01 by default, may be an array.

    >>> leaky_relu([-1, 2], alpha=0.25).tolist()
    [-0.25, 2.0]
    """
    return expr.where(x > 0, x, x * alpha)


@elementwise
def hard_swish(x: Expr) -> Expr:
    """x * (clip(x + 3, 0, 6) * float32(1/6))"""
    return x * (expr.clip(x + 3, 0, 6) * (1 / 6))


@elementwise
def logistic(x: Expr) -> Expr:
    """1 / (1 + exp(-x))"""
    return 1 / transcendental.compute_logistic_denominator(x)


@elementwise
def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent, within 4 ulp."""
    return transcendental.tanh(x)


@elementwise
def silu(x: Expr) -> Expr:
    """x / (1 + exp(-x))"""
    return _clamp_negative_infinity(x) / transcendental.compute_logistic_denominator(x)


@elementwise
def gelu(x: Expr, approximate: str = "none") -> Expr:
    """x/2 * (1 + erf(x * sqrt(1/2))).

    With approximate="tanh", x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 * x**3))).
    """
    if approximate not in ("none", "tanh"):
        raise QuantalError(f'Got approximate={approximate!r:.80}. Use "none" or "tanh".')
    if approximate == "none":
        return _clamp_negative_infinity(x) * 0.5 * (1 + transcendental.erf(x * math.sqrt(0.5)))
    return (
        _clamp_negative_infinity(x)
        * 0.5
        * (1 + transcendental.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    )


@elementwise
def exp(x: Expr) -> Expr:
    """e**x, within 4 ulp."""
    return transcendental.exp(x)


@elementwise
def erf(x: Expr) -> Expr:
    """The error function, within 4 ulp."""
    return transcendental.erf(x)


@elementwise
def sqrt(x: Expr) -> Expr:
    """The square root, correctly rounded."""
    return expr.sqrt(x)


@elementwise
def where(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """if_true where the condition is not 0, and if_false elsewhere."""
    return expr.where(condition.cast(BOOL), if_true, if_false)


@elementwise
def minimum(a: Expr, b: Expr) -> Expr:
    """The smaller value, or NaN if either is."""
    return expr.where(expr.is_nan(b), b, expr.minimum(b, a))


@elementwise
def maximum(a: Expr, b: Expr) -> Expr:
    """The larger value, or NaN if either is."""
    return expr.where(expr.is_nan(b), b, expr.maximum(b, a))


@elementwise
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    """minimum(maximum(x, low), high)"""
    nan_bits = -(expr.is_nan(low) | expr.is_nan(high)).cast(INT32)  # For scalar bounds, it is outside the loop.
    return (expr.clip(x, low, high).to_bits() | nan_bits).bitcast(FLOAT32)


def _clamp_negative_infinity(x: Expr) -> Expr:
    """Keeps -infinity times a factor of 0 from giving NaN."""
    return expr.maximum(-FLOAT32.largest, x)

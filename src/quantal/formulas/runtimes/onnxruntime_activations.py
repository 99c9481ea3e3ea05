"""ONNX Runtime's float32 activations, which it applies between DequantizeLinear and QuantizeLinear or in a table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from quantal.dtypes import FLOAT32
from quantal.graph.expr import Expr, argument, clip, fma, literal, maximum, where

# Coefficients of rational approximations in x**2, highest power first.
_LOGISTIC_NUMERATOR = (
    4.37031012579801e-11,
    1.15627324459942e-07,
    6.08574864600143e-05,
    8.51377133304701e-03,
    2.48287947061529e-01,
)
_LOGISTIC_DENOMINATOR = (
    6.10247389755681e-13,
    5.76102136993427e-09,
    6.29106785017040e-06,
    1.70198817374094e-03,
    1.16817656904453e-01,
    9.93151921023180e-01,
)
_TANH_NUMERATOR = (
    -2.76076847742355e-16,
    2.00018790482477e-13,
    -8.60467152213735e-11,
    5.12229709037114e-08,
    1.48572235717979e-05,
    6.37261928875436e-04,
    4.89352455891786e-03,
)
_TANH_DENOMINATOR = (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03)


def relu(x: Expr) -> Expr:
    return maximum(x, 0)


def relu6(x: Expr) -> Expr:
    return clip(x, 0, 6)


def leaky_relu(x: Expr, alpha: Expr | float) -> Expr:
    return where(x > 0, x, x * (alpha if isinstance(alpha, Expr) else argument(alpha, FLOAT32)))


def hard_swish(x: Expr) -> Expr:
    return x * clip(x * (1 / 6) + 0.5, 0, 1)


def logistic(x: Expr) -> Expr:
    return maximum(_evaluate_odd_rational(clip(x, -18, 18), _LOGISTIC_NUMERATOR, _LOGISTIC_DENOMINATOR) + 0.5, 0)


def tanh(x: Expr) -> Expr:
    return _evaluate_odd_rational(clip(x, -9, 9), _TANH_NUMERATOR, _TANH_DENOMINATOR)


def _evaluate_odd_rational(x: Expr, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    square = x * x

    def evaluate_polynomial(coefficients: Sequence[float]) -> Expr:
        return reduce(lambda total, term: fma(total, square, term), coefficients[1:], literal(coefficients[0], FLOAT32))

    return evaluate_polynomial(numerator) * x / evaluate_polynomial(denominator)

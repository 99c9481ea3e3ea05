"""exp, tanh and erf from the graph's primitives, so that every device gives the same bits.

Each is within 4 ulp of the true value, and exact at 0 and in the limits. The coefficients are minimax fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from quantal.dtypes import FLOAT32
from quantal.graph.expr import Expr, clip, copysign, fma, literal, minimum

_LOG2_E = 1.442695
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068e-06
_ROUNDING_OFFSET = 1.5 * 2**23  # A sum with this has no fraction, and holds the rounded integer in its low bits.
_EXPONENT_BIAS = 127
# (e**r - 1 - r) / r**2 for |r| <= ln(2) / 2, lowest power first.
_EXP_TAIL = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
# -ln(erfc(x)) / x for 0 <= x <= 4.
_LOG_ERFC = (1.1283792, 0.63661516, 0.10282924, -0.01937993, 0.00030921327, 0.0011614636, -0.0003435189, 3.4820587e-05)


def exp(x: Expr) -> Expr:
    # Outside this range the result is 0 or infinite. 2**n may be out of range where the result is not, so it is split.
    exponent, excess = _split_exp(clip(x, -104, 89), 2 * _EXPONENT_BIAS)
    first_power = _to_power_of_two(exponent >> 1)
    return fma(excess, first_power, first_power) * _to_power_of_two(exponent - (exponent >> 1))


def compute_logistic_denominator(x: Expr) -> Expr:
    """1 + exp(-x), with the same bits in fewer operations: a small exp(-x) does not affect the sum."""
    exponent, negated_excess = _split_exp(clip(x, -89, 30), _EXPONENT_BIAS - 1, factor=-1)
    half_power = _to_power_of_two(exponent)
    return fma(fma(-negated_excess, half_power, half_power), 2, 1)


def tanh(x: Expr) -> Expr:
    """t / (t + 1) for t = (e**2x - 1) / 2."""
    exponent, half_excess = _split_exp(minimum(10, abs(x)), _EXPONENT_BIAS, factor=2)
    power = _to_power_of_two(exponent)
    t = fma(power, half_excess, fma(power, 0.5, -0.5))
    return copysign(t / (t + 1), x)


def erf(x: Expr) -> Expr:
    """1 - e**ln(erfc(x))."""
    magnitude = minimum(4, abs(x))
    log_erfc = -magnitude * _evaluate_polynomial(magnitude, _LOG_ERFC)
    exponent, excess = _split_exp(log_erfc, _EXPONENT_BIAS)
    power = _to_power_of_two(exponent)
    return copysign(abs(fma(power, excess, power - 1)), x)


def _split_exp(x: Expr, bias: int, factor: int = 1) -> tuple[Expr, Expr]:
    """`exponent` and `excess` such that e**(factor * x) = 2**n * (1 + factor * excess).

    The low 16 bits of the int32 `exponent` are n + bias. `factor` is plus or minus a power of two, so that folding it
    into the constants changes no rounding.
    """
    rounded = fma(x, _LOG2_E * factor, _ROUNDING_OFFSET + bias)
    n = rounded - (_ROUNDING_OFFSET + bias)
    r = fma(n, -_LN2_LOW / factor, fma(n, -_LN2_HIGH / factor, x))
    coefficients = [value * factor**power for power, value in enumerate(_EXP_TAIL, 1)]
    return rounded.to_bits(), fma(r * r, _evaluate_polynomial(r, coefficients), r)


def _to_power_of_two(biased_exponent: Expr) -> Expr:
    return (biased_exponent << 23).bitcast(FLOAT32)


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    *lower, highest = coefficients
    return reduce(lambda total, coefficient: fma(total, x, coefficient), reversed(lower), literal(highest, FLOAT32))

"""exp and log for constant tables, from IEEE 754 arithmetic only, so that no table depends on the host's libm."""

import math
from decimal import Context, Decimal
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CONTEXT = Context(prec=40)
_LN2 = _CONTEXT.ln(2)
_LN2_HIGH = round(float(_LN2) * 2**32) / 2**32  # Its product with any exponent of a float64 is exact.
_LN2_LOW = float(_CONTEXT.subtract(_LN2, Decimal(_LN2_HIGH)))
_TABLE_SIZE = 32
# The cubic with which glibc's expf approximates 2**r for |r| <= 1/64, highest power first.
_EXPF_COEFFICIENTS = tuple(map(float.fromhex, ("0x1.c6af84b912394p-5", "0x1.ebfce50fac4f3p-3", "0x1.62e42ff0c52d6p-1")))


def compute_exp(x: NDArray[Any]) -> NDArray[np.float64]:
    """Return e**x in float64, within 1 ulp, for x <= 700. Results under e**-700 are e**-700."""
    x = np.maximum(x.astype(np.float64), -700)
    exponent = np.rint(x / float(_LN2))
    remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = np.zeros_like(x)
    for power in range(14, -1, -1):
        series = series * remainder + 1 / math.factorial(power)
    result: NDArray[np.float64] = np.ldexp(series, exponent.astype(np.int32))
    return result


def compute_expf(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return what `expf` of glibc 2.28 and later returns for x <= 0. That is not always the nearest float32."""
    scaled = np.maximum(x.astype(np.float64), -200) * float(_CONTEXT.divide(_TABLE_SIZE, _LN2))
    steps = np.rint(scaled).astype(np.int32)
    remainder = (scaled - steps) / _TABLE_SIZE
    cubic, square, linear = _EXPF_COEFFICIENTS
    polynomial = (cubic * remainder + square) * (remainder * remainder) + (linear * remainder + 1)
    power = np.ldexp(_get_fractional_powers_of_two()[steps % _TABLE_SIZE], steps // _TABLE_SIZE)
    return round_to_float32(polynomial * power)


def compute_logf(x: float) -> float:
    """Return the float32 nearest to ln(x)."""
    return float(np.float32(_CONTEXT.ln(Decimal(x))))


def round_to_float32(x: NDArray[np.float64]) -> NDArray[np.float32]:
    """Round magnitudes to nearest even, and keep subnormals even if another library has set flush-to-zero."""
    subnormal_bits = np.rint(np.minimum(x, 2.0**-126) * 2.0**149).astype(np.int32)
    normal_bits = np.maximum(x, 2.0**-126).astype(np.float32).view(np.int32)
    return np.where(x < 2.0**-126, subnormal_bits, normal_bits).view(np.float32)


def round_half_away(x: NDArray[Any]) -> NDArray[Any]:
    """Round to the nearest integer, ties away from zero. The result has the float type of `x`."""
    rounded: NDArray[Any] = np.trunc(x.astype(np.float64) + np.copysign(0.5, x))
    return rounded.astype(x.dtype)


@cache
def _get_fractional_powers_of_two() -> NDArray[np.float64]:
    return np.array([float(_CONTEXT.power(2, Decimal(step / _TABLE_SIZE))) for step in range(_TABLE_SIZE)])

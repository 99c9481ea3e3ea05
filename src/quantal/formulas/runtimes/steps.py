"""The steps that several runtimes share."""

from __future__ import annotations

from quantal.dtypes import FLOAT32, INT16, INT32
from quantal.formulas.codec import Format, Tensor, clip_code, decode, to_plain_element
from quantal.formulas.fixed_point import multiply_fixed_point, to_fixed_point
from quantal.graph.expr import Expr, argument, minimum, round_to_int32


def subtract_zero_point(x: Tensor) -> Expr:
    """q - z, as an int32."""
    return x.number.cast(INT32) - x.format.zero_point


def multiply_double_rounded(x: Expr, real: float) -> Expr:
    """D(x, real), as LiteRT computes it in int32."""
    multiplier, shift = map(int, to_fixed_point(real))
    left, right = (argument(bits, INT32) for bits in (max(shift, 0), min(shift, 0)))
    return multiply_fixed_point(x << left, argument(multiplier, INT32), right, "double", amplifies=False)


def multiply_centered_codes(a: Tensor, b: Tensor) -> Expr:
    """(a - za) * (b - zb), which float32 holds exactly for codes of 8 bits."""
    return subtract_zero_point(a).cast(FLOAT32) * subtract_zero_point(b).cast(FLOAT32)


def dequantize(x: Tensor, to: Format) -> Expr:
    """(q - z) * s, which is the same in every runtime."""
    return to_plain_element(decode(x), to.dtype, "half_even")


def round_to_nearest_code(steps: Expr, to: Format) -> Expr:
    """clip(E(steps) + z), for steps that fit int32."""
    return clip_code(round_to_int32(steps) + to.zero_point, to)


def clamp_nan_to_max(steps: Expr) -> Expr:
    """Limit `steps` to a bound above all 8-bit codes. As in x86's minimum, NaN becomes the bound."""
    return minimum(steps, INT16.high)

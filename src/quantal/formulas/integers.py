"""Exact arithmetic on plain integers, each operation in the narrowest type that holds it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from quantal.dtypes import FLOAT64, INT16, INT32, INT64, INT128, UINT16, UINT32, UINT64, DType
from quantal.errors import QuantalError
from quantal.graph.approximation import round_to_nearest
from quantal.graph.expr import Expr, Rounding, argument, literal, round_float, to_integer, where


class BoundedInteger(NamedTuple):
    """An integer and the range that it is known to lie in."""

    value: Expr
    low: int
    high: int

    @staticmethod
    def from_expr(value: Expr) -> BoundedInteger:
        return BoundedInteger(value, value.dtype.low, value.dtype.high)

    def __add__(self, other: BoundedInteger) -> BoundedInteger:  # type: ignore[override]
        low, high = self.low + other.low, self.high + other.high
        dtype = _select_integer_type(low, high)
        return BoundedInteger(self.value.cast(dtype) + other.value.cast(dtype), low, high)

    def __sub__(self, other: BoundedInteger) -> BoundedInteger:
        low, high = self.low - other.high, self.high - other.low
        dtype = _select_integer_type(low, high)
        return BoundedInteger(self.value.cast(dtype) - other.value.cast(dtype), low, high)

    def __mul__(self, other: BoundedInteger) -> BoundedInteger:  # type: ignore[override]
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        dtype = _select_integer_type(min(corners), max(corners))
        return BoundedInteger(self.value.cast(dtype) * other.value.cast(dtype), min(corners), max(corners))


def _select_integer_type(low: int, high: int) -> DType:
    for dtype in (INT16, UINT16, INT32, UINT32, INT64, INT128):
        if dtype.low <= low and high <= dtype.high:
            return dtype
    raise QuantalError(
        f"The exact result ranges from {low} to {high}, which exceeds 128 bits. Convert the inputs to a narrower type."
    )


def scale_integer(bounded: BoundedInteger, scale: float, rule: Rounding, wraps: bool) -> Expr:
    """round(bounded * scale). Exact for 1/2**n and 1/255; any other scale is applied in float64."""
    fraction, exponent = math.frexp(scale)
    if scale == 1:
        return bounded.value
    if fraction == 0.5 and scale < 1:
        # Larger shifts give the same result.
        shift = min(1 - exponent, max(-bounded.low, bounded.high).bit_length() + 1)
        return shift_right(
            bounded.value.cast(_select_integer_type(bounded.low, max(bounded.high, 1 << shift))), shift, rule
        )
    if scale < 1 and np.float32(scale) == np.float32(1 / 255):
        return _divide_by_255(bounded, rule)
    real = _round_to_float64(bounded.value) * argument(scale, FLOAT64)
    if max(-bounded.low, bounded.high) * scale < INT32.high:
        return (
            round_to_nearest(rule, real) if rule in ("half_away", "half_even") else round_float(real, rule).cast(INT32)
        )
    if wraps:  # Multiples of 2**64 do not affect a wrapped result.
        real = round_float(real, rule)
        return to_integer(real - round_float(real * 2.0**-64, "half_up") * 2.0**64, rule, INT64)
    return round_float(real, rule)


def shift_right(x: Expr, bits: int, rule: Rounding) -> Expr:
    """round(x / 2**bits) for bits >= 1, with no intermediate overflow."""
    mask = argument((1 << bits) - 1, x.dtype)
    floor = x >> argument(bits, x.dtype)
    if rule == "floor":
        return floor
    below_half = mask >> 1
    max_remainder_rounded_down = {
        "half_up": below_half,
        "half_away": below_half + (x < 0).cast(x.dtype),
        "half_even": below_half + (~floor & 1),
        "toward_zero": where(x < 0, 0, mask),
    }[rule]
    return floor + (x & mask > max_remainder_rounded_down).cast(x.dtype)


def _divide_by_255(bounded: BoundedInteger, rule: Rounding) -> Expr:
    """An odd divisor has no ties, so all three round-to-nearest rules agree."""
    x = bounded.value.cast(_select_integer_type(bounded.low and bounded.low - 255, bounded.high + 255))
    if rule != "toward_zero":
        if_positive, if_negative = (0, -254) if rule == "floor" else (127, -127)
        x += where(x < 0, literal(if_negative, x.dtype), if_positive) if bounded.low < 0 else if_positive
    if x.dtype is UINT16:  # The type was chosen so that this sum cannot overflow.
        successor = x + 1
        return successor + (successor >> 8) >> 8
    if x.dtype is not INT128:
        return x / 255
    # No device has a 128-bit division. Since 2**64 = 255 k + 1, high * 2**64 + low = 255 k high + (high + low).
    magnitude = where(x < 0, -x, x)
    high, low = (magnitude >> 64).cast(UINT64), magnitude.cast(UINT64)
    partial_quotient = high / 255 + low / 255
    quotient = high.cast(INT128) * (2**64 // 255) + (
        partial_quotient + (high + low - partial_quotient * 255) / 255
    ).cast(INT128)
    return where(x < 0, -quotient, quotient)


def _round_to_float64(x: Expr) -> Expr:
    """No device converts int128 to float. Two 52-bit parts are exact, so their sum rounds once."""
    if x.dtype is not INT128:
        return x.cast(FLOAT64)
    is_long = (x < -(2**104)) | (x >= 2**104)
    x = where(is_long, x >> 24 | (x & 2**24 - 1).not_equals(0).cast(INT128), x)  # The last bit is a sticky bit.
    high, low = (part.cast(INT64).cast(FLOAT64) for part in (x >> 52, x & 2**52 - 1))
    return (high * 2.0**52 + low) * where(is_long, literal(2**24, FLOAT64), 1)

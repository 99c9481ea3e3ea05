"""Multiplication of integers by a real number in integer arithmetic, as in gemmlowp, LiteRT and most NPUs."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from quantal.dtypes import INT32, INT64
from quantal.graph.expr import Expr, clip, literal, maximum, saturate, where

FixedRounding = Literal["double", "double_up", "single", "truncate", "double_truncate"]
MIN_SHIFT, MAX_SHIFT = -31, 30


class FixedPoint(NamedTuple):
    """The number multiplier * 2**(shift - 31), or an array of them."""

    multiplier: Any
    shift: Any


def to_fixed_point(real: Any) -> FixedPoint:
    """Convert non-negative float64 values. Multipliers lie in [2**30, 2**31), or are 0 with a shift of 0."""
    fraction, shift = np.frexp(real)
    multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carry = multiplier >> 31
    is_representable = shift + carry >= MIN_SHIFT
    parts = multiplier >> carry, shift + carry
    return FixedPoint(*(np.where(is_representable, part, 0).astype(np.int32) for part in parts))


def round_multiplier_to_int16(multiplier: Any) -> Any:
    """The upper 16 bits of an int32 multiplier, rounded and saturated."""
    return np.minimum((np.asarray(multiplier, np.int64) + 2**15) >> 16, 2**15 - 1).astype(np.int32)


def multiply_fixed_point(x: Expr, multiplier: Expr, shift: Expr, rule: FixedRounding, *, amplifies: bool) -> Expr:
    """round(x * multiplier * 2**(shift - 31)) in x's type, int32 or int64. A positive shift requires `amplifies`.

    "single" rounds the exact product, ties up, and "truncate" rounds it down. The "double" rules round it to its high
    half, ties up, and then round again in the shift: ties away from zero, ties up, or down.
    """
    right_shift = maximum(-shift, 0)
    if x.dtype is INT64:
        rounds_high_half = {"single": shift >= 0, "truncate": shift > MAX_SHIFT}.get(rule)
        high_half = _multiply_high_int64(x, multiplier, maximum(shift, 0) if amplifies else None, rounds_high_half)
        return shift_right_rounded(high_half, right_shift.cast(INT64), rule)
    narrow = saturate if amplifies else Expr.cast
    if rule == "single":
        return narrow(_multiply_rounded(x, multiplier, shift), INT32)
    if rule == "truncate":
        return narrow(x.cast(INT64) * multiplier.cast(INT64) >> (31 - shift).cast(INT64), INT32)
    high_half = narrow(_multiply_rounded(x, multiplier, maximum(shift, 0) if amplifies else None), INT32)
    return shift_right_rounded(high_half, right_shift, rule)


def shift_right_rounded(x: Expr, bits: Expr, rule: FixedRounding) -> Expr:
    """x / 2**bits without overflow: ties away from zero for "double", down for the truncating rules, else ties up."""
    if rule.endswith("truncate"):
        return x >> bits
    mask = (literal(1, x.dtype) << bits) - 1
    max_rounded_down = (mask >> 1) - (x >> x.dtype.bits - 1) if rule == "double" else mask >> 1
    return (x >> bits) + (x & mask > max_rounded_down).cast(x.dtype)


def _multiply_rounded(x: Expr, multiplier: Expr, shift: Expr | None) -> Expr:
    """x * multiplier * 2**(shift - 31) in int64, ties up. The product is at most 2**62, so the added half fits."""
    bits = (literal(31, INT32) if shift is None else 31 - shift).cast(INT64)
    return x.cast(INT64) * multiplier.cast(INT64) + (literal(1, INT64) << bits - 1) >> bits


def _multiply_high_int64(x: Expr, multiplier: Expr, left_shift: Expr | None, is_rounded: Expr | None) -> Expr:
    """(x << left_shift) * multiplier / 2**31, ties up, or rounded down where `is_rounded` is false."""
    if left_shift is not None:
        # Any x beyond this limit gives a result beyond 2**32, and so saturates either way.
        limit = literal(INT64.high, INT64) >> left_shift.cast(INT64)
        x = clip(x, -limit, limit) << left_shift.cast(INT64)
    half = literal(2**30, INT64) if is_rounded is None else where(is_rounded, literal(2**30, INT64), 0)
    wide_multiplier = multiplier.cast(INT64)
    return (x >> 31) * wide_multiplier + ((x & 2**31 - 1) * wide_multiplier + half >> 31)

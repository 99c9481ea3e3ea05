"""Conversions between float32 and narrower floats, in integer arithmetic parameterized by the format's fields."""

from __future__ import annotations

import math

from quantal.dtypes import FLOAT32, INT32, UINT16, UINT32, DType
from quantal.graph.expr import Expr, is_nan, literal, maximum, minimum, where

_EXPONENT_MASK = 0x7F800000


def widen_float(code: Expr, dtype: DType) -> Expr:
    """The float32 that the low bits of `code` encode in `dtype`."""
    code, extra_bits = code.cast(INT32), 23 - dtype.mantissa_bits
    magnitude = code & (1 << dtype.bits - 1) - 1
    normal = ((magnitude << extra_bits) + (127 - dtype.bias << 23)).bitcast(FLOAT32)
    subnormal = magnitude.cast(FLOAT32) * 2.0 ** (1 - dtype.bias - dtype.mantissa_bits)
    value = where(magnitude < 1 << dtype.mantissa_bits, subnormal, normal)
    if dtype.has_nan:
        special = literal(math.nan, FLOAT32)
        if dtype.has_infinity:
            special = ((magnitude << extra_bits) | _EXPONENT_MASK).bitcast(FLOAT32)
        value = where(magnitude > dtype.largest_code, special, value)
    return (value.to_bits() | (code >> dtype.bits - 1 << 31)).bitcast(FLOAT32)


def round_to_bfloat16(x: Expr) -> Expr:
    """The uint16 bits of the bfloat16 nearest to a float32, ties to even."""
    bits = x.bitcast(UINT32)
    return where(is_nan(x), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).cast(UINT16)


def narrow_float(x: Expr, dtype: DType, *, saturating: bool) -> Expr:
    """The int32 code of the `dtype` nearest to a float32, ties to even. NaN gives 0 where the format has none."""
    extra_bits, min_normal = 23 - dtype.mantissa_bits, 128 - dtype.bias << 23
    magnitude = minimum(abs(x), dtype.largest if saturating else 2.0 ** (dtype.bias + 1))
    exponent = maximum(magnitude.to_bits() & _EXPONENT_MASK, min_normal)
    # The ulp of `rounding_term` is the format's ulp, so adding it rounds, and leaves the significand in the low bits.
    rounding_term = exponent + (extra_bits << 23)
    significand = (magnitude + rounding_term.bitcast(FLOAT32)).to_bits() - rounding_term
    sign = (x.to_bits() >> 31) & 1 << dtype.bits - 1
    code = significand + (exponent - min_normal >> extra_bits) | sign
    return where(is_nan(x), (1 << dtype.bits - 1) - 1 if dtype.has_nan else 0, code)

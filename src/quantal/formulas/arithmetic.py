"""Conversion, multiply, add and subtract."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from quantal.dtypes import FLOAT32, FLOAT64
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, decode, encode, to_plain_element
from quantal.formulas.integers import BoundedInteger, scale_integer
from quantal.graph.expr import Expr, Rounding, argument


def convert_tensor(x: Tensor, *, to: Format, rule: Rounding) -> Expr:
    """encode(decode(x)). Between plain arrays, values stay exact wherever the new type holds them."""
    return encode(decode(x) if x.is_quantized else x.number, to, rule)


def combine_tensors(
    operation: Callable[[Any, Any], Any], a: Tensor, b: Tensor, *, to: Format, rule: Rounding, scale: float, wraps: bool
) -> Expr:
    """operation(a, b) * scale: exact for plain integers, else in float32, or float64 where plain arrays need it."""
    is_plain = not (a.is_quantized or b.is_quantized or to.scheme)
    has_integer_inputs = is_plain and not (a.format.dtype.is_float or b.format.dtype.is_float)
    if has_integer_inputs and not to.dtype.is_float:
        result = scale_integer(
            operation(BoundedInteger.from_expr(a.number), BoundedInteger.from_expr(b.number)), scale, rule, wraps
        )
        return result.cast(to.dtype) if wraps and to.dtype.is_integer else to_plain_element(result, to.dtype, rule)
    if wraps:
        raise QuantalError('overflow is "wrap", but only plain integers wrap. Omit it, or pass the codes.')
    exceeds_float32 = has_integer_inputs and max(a.format.dtype.bits, b.format.dtype.bits) > 24
    if exceeds_float32 or (is_plain and FLOAT64 in (a.format.dtype, b.format.dtype, to.dtype)):
        return encode(operation(a.number.cast(FLOAT64), b.number.cast(FLOAT64)), to, rule, argument(scale, FLOAT64))
    return encode(operation(decode(a), decode(b)), to, rule, None if scale == 1 else argument(scale, FLOAT32))

"""The Neon kernels of Arm's Compute Library 24.11. Where its compiler fuses a product into a sum, so do these."""

from __future__ import annotations

import numbers
import operator
from functools import partial
from typing import Any

import numpy as np

from quantal.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import combine_tensors
from quantal.formulas.codec import Format, Tensor, clip_code, decode, get_zero_point, round_to_code, to_plain_element
from quantal.formulas.runtimes.profile import (
    CONVOLUTIONS,
    DEFAULT_ADVICE,
    LAYER_OPERATORS,
    LayerSpec,
    Profile,
    RuntimeKernelSpec,
    create_same_type_kernels,
    get_scale,
    require_codes,
    require_plain,
)
from quantal.formulas.runtimes.steps import dequantize, round_to_nearest_code, subtract_zero_point
from quantal.graph.expr import Expr, argument, fma, from_half, round_to_int32, to_half, to_integer

_PIXEL_FACTOR = np.float32(1 / 255)
_SWAPPED_SCALES_REASON = "then swaps the two scales"


def quantize(x: Tensor, to: Format) -> Expr:
    """E(x * (1 / s)) + z"""
    return round_to_code(x.number * (1 / to.scale), to, "half_even")


def requantize(x: Tensor, to: Format) -> Expr:
    """E(q * r + (zo - zi * si / so)) for r = 1 / (so / si). To 16 bits, E(q * r) + zo - E(zi * si / so)."""
    q, ratio = x.number.cast(FLOAT32), 1 / (to.scale / x.format.scale)
    source_zero = x.format.zero_point.cast(FLOAT32) * x.format.scale / to.scale
    if to.dtype is UINT16:
        return clip_code(round_to_int32(q * ratio) + (to.zero_point - round_to_int32(source_zero)), to)
    return clip_code(round_to_int32(q * ratio + (to.zero_point.cast(FLOAT32) - source_zero)), to)


def multiply_codes(a: Tensor, b: Tensor, to: Format, *, scale: Any, overflow: str) -> Expr:
    """With 18 fraction bits where 14 hold the rest, else E(a' * sa * b' * sb * (1 / (so / k))) + zo."""
    factor = _parse_factor(scale, overflow)
    if to.dtype is INT16 and _is_broadcast_along_rows(a, b) != _is_broadcast_along_rows(b, a):
        raise _create_unsupported_error("int16 codes that broadcast along the last axis", "does not multiply them")
    gain = get_scale(a.format) * get_scale(b.format) / get_scale(to) * factor
    if to.dtype is INT16 or gain * 2**16 + get_zero_point(to) > 8191:
        return round_to_code(decode(a) * decode(b) * argument(1 / (get_scale(to) / factor), FLOAT32), to, "half_even")
    total = subtract_zero_point(a) * subtract_zero_point(b) * argument(int(gain * 2**18), INT32) + (to.zero_point << 18)
    return clip_code((total >> 15) + 5 >> 3, to)  # It rounds at bit 16 and again at bit 18, adding 1/8 + 1/2 in all.


def multiply_integers(a: Tensor, b: Tensor, to: Format, *, scale: Any, overflow: str) -> Expr:
    """trunc(a * b / 2**n), or trunc(float32(a * b) * float32(1 / 255) + 0.5): one too high for negative products."""
    factor, wraps = _parse_factor(scale, overflow, may_wrap=True), overflow == "wrap"
    if to.dtype is not INT32 and _is_broadcast_along_rows(a, b) != _is_broadcast_along_rows(b, a):
        raise _create_unsupported_error("integers that broadcast along the last axis", "multiplies only int32 so")
    if factor != _PIXEL_FACTOR:
        return combine_tensors(operator.mul, a, b, to=to, rule="toward_zero", scale=float(factor), wraps=wraps)
    if to.dtype is INT32:
        raise _create_unsupported_error("scale=1/255 for int32", "has only 1/2**n there")
    product = (a.number.cast(INT32) * b.number.cast(INT32)).cast(FLOAT32)
    result = (product * float(_PIXEL_FACTOR) + 0.5).cast(INT32)
    return result.cast(to.dtype) if wraps else to_plain_element(result, to.dtype, "toward_zero")


def multiply_floats(a: Tensor, b: Tensor, to: Format, *, scale: Any, overflow: str) -> Expr:
    """(a * b) * k, each of the four in the operands' own type."""
    product, factor = a.number * b.number, argument(_parse_factor(scale, overflow), FLOAT32)
    if to.dtype is FLOAT16:
        return to_half(from_half(to_half(product)) * from_half(to_half(factor)))
    return product * factor


def combine_8bit(sign: int, a: Tensor, b: Tensor, to: Format) -> Expr:
    """a * ra ± b * rb + (zo - ra * za ∓ rb * zb): with 11 fraction bits for ratios up to 15, else in float32."""
    ratios = get_scale(a.format) / get_scale(to), sign * get_scale(b.format) / get_scale(to)
    ra, rb = (argument(ratio, FLOAT32) for ratio in ratios)
    za, zb, zo = (operand.zero_point.cast(FLOAT32) for operand in (a.format, b.format, to))
    offset = fma(-rb, zb, fma(-ra, za, zo))
    if max(map(abs, ratios)) > 15:
        if _is_broadcast_along_rows(a, b):
            raise _create_unsupported_error(
                "a ratio of scales over 15, with the first operand repeated along rows", _SWAPPED_SCALES_REASON
            )
        qa, qb = a.number.cast(FLOAT32), b.number.cast(FLOAT32)
        total = fma(qb, rb, offset) + qa * ra if _is_broadcast_along_rows(b, a) else offset + qa * ra + qb * rb
        return clip_code(round_to_int32(total), to)

    def convert_to_q11(real: Expr) -> Expr:
        return to_integer(real * 2**11, "half_away", INT32)

    def scale_operand(x: Tensor, other: Tensor, ratio: Expr) -> Expr:
        if _is_broadcast_along_rows(x, other):
            return convert_to_q11(x.number.cast(FLOAT32) * ratio)
        return x.number.cast(INT32) * convert_to_q11(ratio).cast(INT16).cast(INT32)

    # It rounds at bit 3 and again at bit 11.
    return clip_code(
        scale_operand(a, b, ra) + scale_operand(b, a, rb) + (convert_to_q11(offset) + (2**2 + 2**10)) >> 11, to
    )


def combine_int16(sign: int, a: Tensor, b: Tensor, to: Format) -> Expr:
    """E((a * sa ± b * sb) * (1 / so)). Fuses a's product in a sum and b's in a difference, unless it is broadcast."""
    terms = [(a.number.cast(FLOAT32), a.format.scale), (b.number.cast(FLOAT32), b.format.scale * sign)]
    if sign > 0 and _is_broadcast_along_rows(a, b):
        raise _create_unsupported_error(
            "int16 codes with the first operand repeated along rows", _SWAPPED_SCALES_REASON
        )
    fused, (other, other_scale) = terms if sign > 0 or _is_broadcast_along_rows(b, a) else terms[::-1]
    return round_to_nearest_code(fma(*fused, other * other_scale) * (1 / to.scale), to)


def _is_broadcast_along_rows(x: Tensor, other: Tensor) -> bool:
    return (1, *x.shape)[-1] < (1, *other.shape)[-1]


def _parse_factor(scale: Any, overflow: str, may_wrap: bool = False) -> Any:
    if overflow != "saturate" and not (may_wrap and overflow == "wrap"):
        raise _create_unsupported_error(f"overflow={overflow!r}", 'has "saturate", and "wrap" for plain integers')
    is_small = isinstance(scale, numbers.Real) and 0 < float(scale) <= 1
    if not (is_small and np.float32(scale) in (_PIXEL_FACTOR, *(2.0**-n for n in range(16)))):
        raise _create_unsupported_error(f"scale={scale!r}", "has only 1/255, and 1/2**n for n from 0 to 15")
    return np.float32(scale)


def _create_unsupported_error(operands: str, reason: str) -> QuantalError:
    return QuantalError(f"The call has {operands}, but acl {reason}. {DEFAULT_ADVICE}")


_BYTES, _WORDS, _FLOATS = (
    require_codes(INT8, UINT8),
    require_codes(INT16, symmetric=True),
    require_plain(FLOAT32, FLOAT16),
)
_TARGETS = require_codes(INT8, UINT8, UINT16)

PROFILE = Profile(
    "acl",
    [
        RuntimeKernelSpec("quantize", quantize, (_FLOATS, _TARGETS)),
        *(
            RuntimeKernelSpec("dequantize", dequantize, (constraint, _FLOATS))
            for constraint in (_BYTES, _WORDS, require_codes(INT8, per="axis", symmetric=True))
        ),
        RuntimeKernelSpec("requantize", requantize, (_BYTES, _TARGETS)),
        *create_same_type_kernels("multiply", multiply_codes, _BYTES, takes_options=True),
        *create_same_type_kernels("multiply", multiply_codes, _WORDS, takes_options=True),
        *create_same_type_kernels("multiply", multiply_floats, _FLOATS, takes_options=True),
        *create_same_type_kernels("multiply", multiply_integers, require_plain(UINT8, INT32), takes_options=True),
        RuntimeKernelSpec(
            "multiply",
            multiply_integers,
            (require_plain(UINT8, INT16),) * 2 + (require_plain(INT16),),
            takes_options=True,
        ),
        *create_same_type_kernels("add", partial(combine_8bit, 1), _BYTES),
        *create_same_type_kernels("add", partial(combine_int16, 1), _WORDS),
        *create_same_type_kernels("subtract", partial(combine_8bit, -1), _BYTES),
        *create_same_type_kernels("subtract", partial(combine_int16, -1), _WORDS),
    ],
    [
        *(
            LayerSpec(
                LAYER_OPERATORS,
                dtype,
                (dtype,),
                "double",
                "float32",
                allows_per_channel=False,
                allows_weight_zero_point=True,
            )
            for dtype in (INT8, UINT8)
        ),
        LayerSpec(CONVOLUTIONS, INT8, (INT8,), "double", "float32"),
    ],
)

"""Decoders and encoders. An operator is encode(f(decode(a), decode(b))), so every format works in every one."""

from __future__ import annotations

from typing import NamedTuple

from quantal.dtypes import BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT64, DType
from quantal.formulas.storage import decode_element, encode_float_element
from quantal.graph.expr import (
    Expr,
    Rounding,
    add_saturating,
    argument,
    clip,
    divide_by_bounded,
    is_nan,
    round_float,
    saturate,
    to_integer,
    where,
)
from quantal.params import QParams, Scheme


class Format(NamedTuple):
    """A type and, where it holds codes, the scale and zero point that apply to the current element."""

    dtype: DType
    scheme: Scheme | None = None
    parameters: tuple[Expr, ...] = ()
    params: QParams | None = None  # Only under `runtime=`, whose formulas may depend on per-tensor values.

    @property
    def scale(self) -> Expr:
        return self.parameters[0]

    @property
    def zero_point(self) -> Expr:
        """An int32, or a float32 where it may be fractional."""
        return self.parameters[1]

    def with_whole_zero_point(self) -> Format:
        """This format with int32 zero points, for the integer-valued entries of a float32 zero point array."""
        return self._replace(parameters=(self.scale, self.zero_point.cast(INT32)))


class Tensor(NamedTuple):
    """An operator's input in the expression graph."""

    element: Expr
    format: Format
    shape: tuple[int, ...]
    is_quantized: bool  # Also true for GGUF blocks, whose elements are loaded as float32.

    @property
    def number(self) -> Expr:
        """A plain array's value, or a quantized tensor's code."""
        return decode_element(self.element, self.format.dtype)


def get_zero_point(operand: Format) -> int:
    """Return the per-tensor zero point, or 0 for a plain array."""
    return int(operand.params.zero_point) if operand.params else 0


def decode(tensor: Tensor) -> Expr:
    """x = float32(q - z) * s, the subtraction being exact. A plain array's values are converted to float32."""
    code, scheme = tensor.number, tensor.format.scheme
    if scheme is None:
        return code.cast(FLOAT32)
    steps = code if scheme.dtype.is_float else _subtract_zero_point(code, tensor.format)
    return steps * tensor.format.scale


def _subtract_zero_point(code: Expr, source: Format) -> Expr:
    scheme, zero_point = source.scheme, source.zero_point
    assert scheme is not None
    if zero_point.dtype.is_float:
        if scheme.dtype.bits < 32:
            return code.cast(FLOAT32) - zero_point
        steps = (code.cast(FLOAT64) - zero_point.cast(FLOAT64)).cast(FLOAT32)
        return where(_is_integer(zero_point), _subtract_zero_point(code, source.with_whole_zero_point()), steps)
    if scheme.dtype is INT64:
        return add_saturating(code, -zero_point.cast(INT64)).cast(FLOAT32)
    code = code.cast(INT32)
    if scheme.dtype.bits < 32 and scheme.zero_point_fits:
        return (code - zero_point).cast(FLOAT32)
    # The difference may need 33 bits. Each half of it is exact in float32, so their sum rounds once.
    high, low = (code >> 16) - (zero_point >> 16), (code & 0xFFFF) - (zero_point & 0xFFFF)
    return high.cast(FLOAT32) * 65536 + low.cast(FLOAT32)


def _is_integer(x: Expr) -> Expr:
    return x.equals(round_float(x, "floor"))


def encode(x: Expr, to: Format, rule: Rounding, factor: Expr | None = None) -> Expr:
    """q = clip(round(x / s) + z), with a true float32 division. A plain type stores x itself, rounded and clipped.

    NaN gives z, as does every x where s is 0. A `factor` multiplies x or, as in Arm's kernels, divides s.
    """
    if to.scheme is None:
        return to_plain_element(x if factor is None else x * factor, to.dtype, rule)
    x, step = x.cast(FLOAT32), to.scale if factor is None else to.scale / factor
    if to.scheme.has_zero_scale:
        x, step = where(to.scale.equals(0), 0, x), where(to.scale.equals(0), 1, step)
    if to.dtype.codebook:  # bitsandbytes, which defines nf4, multiplies by the reciprocal.
        prescale = where(abs(step) < 2.0**-126, 2.0**64, 1)  # Keeps the reciprocal of a subnormal finite.
        return encode_float_element(x * prescale * (1 / (step * prescale)), to.dtype)
    # `has_bounded_scales` describes the scheme's own scales, and not values that are computed from them.
    steps = divide_by_bounded(x, step) if to.scheme.has_bounded_scales and step.op == "input" else x / step
    return encode_float_element(steps, to.dtype) if to.dtype.is_float else round_to_code(steps, to, rule)


def round_to_code(steps: Expr, to: Format, rule: Rounding) -> Expr:
    """clip(round(steps) + z). A fractional z is added before rounding."""
    assert to.scheme is not None
    zero_point = to.zero_point
    if zero_point.dtype.is_float:
        code = clip_code(
            to_plain_element(where(is_nan(steps), 0, steps) + zero_point, _get_unpacked_dtype(to.dtype), rule), to
        )
        if not to.scheme.zero_point_grid:
            return code
        return where(_is_integer(zero_point), round_to_code(steps, to.with_whole_zero_point(), rule), code)
    if to.dtype.bits <= 8 and to.scheme.zero_point_fits:
        code = add_saturating(to_integer(steps, rule, INT16), zero_point.cast(INT16))
    elif to.dtype.bits <= 16 and to.scheme.zero_point_fits:
        code = clip(to_integer(steps, rule, INT32), -(2**16), 2**16) + zero_point
    else:
        # round(steps) may need 33 bits, so what does not fit int32 is added in a second step.
        excess = to_integer(steps - clip(steps, -(2.0**31), 2.0**31), "half_even", INT32)
        code = add_saturating(to_integer(steps, rule, INT32), zero_point)
        code = add_saturating(add_saturating(code, (steps >= 2.0**31).cast(INT32)), excess)
    return clip_code(code, to)


def clip_code(code: Expr, to: Format) -> Expr:
    """An integer of any width, clipped to the range of the codes and ready to store."""
    assert to.scheme is not None
    code = saturate(code, _get_unpacked_dtype(to.dtype))
    if to.scheme.code_range or to.dtype.is_packed:
        low, high = to.scheme.code_range or (to.dtype.low, to.dtype.high)
        code = clip(code, argument(low, code.dtype), argument(high, code.dtype))
    return code.bitcast(UINT8) if to.dtype.is_packed else code


def _get_unpacked_dtype(dtype: DType) -> DType:
    return INT8 if dtype.is_packed else dtype


def to_plain_element(x: Expr, dtype: DType, rule: Rounding) -> Expr:
    """A number of any type as an element of a plain array. Integers stay exact where they fit; NaN gives 0."""
    if dtype.is_float:
        return encode_float_element(x, dtype)
    if dtype is BOOL:
        return x.cast(BOOL).cast(UINT8)
    if x.dtype.is_float and dtype is UINT64:
        rounded = round_float(x, rule)
        upper_half = to_integer(rounded - 2.0**63, rule, INT64).cast(UINT64) + 2**63
        return where(rounded >= 2.0**63, upper_half, saturate(to_integer(rounded, rule, INT64), UINT64))
    if x.dtype.is_float:
        x = to_integer(x, rule, next(wide for wide in (INT16, INT32, INT64) if dtype.high <= wide.high))
    return saturate(x, dtype)

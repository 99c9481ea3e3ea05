"""Formulas that map a range of values to a scale and a zero point, and that measure the resulting error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from quantal.dtypes import FLOAT8_E4M3FN, FLOAT8_E8M0FNU, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from quantal.formulas.codec import Format, Tensor, decode
from quantal.formulas.fake_quantization import compute_round_trip
from quantal.formulas.statistics import BIN_SHIFT, create_reduction_output
from quantal.formulas.storage import decode_element, encode_float_element
from quantal.graph.expr import Expr, argument, clip, maximum, minimum, round_float, to_integer, where
from quantal.graph.program import Output
from quantal.params import Scheme

RangeFactors = tuple[float, float]  # Multipliers for the low and the high end of a range.
_MIN_IMPROVEMENT = 2.0**-16  # Relative, and far above the rounding error of the sums that are compared.
_E4M3_UNDERFLOW_SCALE = 0.125  # Replaces a float8_e4m3fn scale that rounds to 0, as in compressed-tensors.


class QuantizedRange(NamedTuple):
    """The codes that a range of values is mapped onto, and the constraints on its scale."""

    dtype: DType
    low: float
    high: float
    fixed_zero_point: int | None  # None for asymmetric codes.
    scale_dtype: DType
    has_signed_scale: bool = False  # Maps the value with the greatest magnitude to the code `low`.
    global_scale: Expr | None = None  # Each scale is a float8_e4m3fn value divided by this.

    @property
    def half_range(self) -> float:
        """The number of steps from the zero point to the code of the greatest magnitude in a symmetric range."""
        if self.fixed_zero_point is None:
            return (self.high - self.low) / 2
        if self.has_signed_scale:
            return self.fixed_zero_point - self.low
        return min(self.high - self.fixed_zero_point, self.fixed_zero_point - self.low or math.inf)


def _create_float_argument(value: float) -> Expr:
    return argument(value, FLOAT32)


def compute_parameters(codes: QuantizedRange, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """The scale and the zero point for a range that includes 0. The scale is NaN if the range is not finite."""
    scale, zero_point = _fit_range(codes, low, high)
    if codes.has_signed_scale:
        scale = where(high > -low, -scale, scale)
    return scale + (low * 0 + high * 0), zero_point


def compute_global_scale(codes: QuantizedRange, max_magnitude: Expr) -> Expr:
    """The factor that maps the greatest block scale to 448, rounded as in compressed-tensors. 1 for all zeros."""
    factor = 1 / max_magnitude * _create_float_argument(FLOAT8_E4M3FN.largest * codes.half_range)
    return where(max_magnitude.equals(0), 1, minimum(FLOAT32.largest, factor))


def _fit_range(codes: QuantizedRange, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """The positive scale and the zero point for a finite range. The scale is infinite if it overflows float16.

    Symmetric: s = max(-low, high) / half_range.
    Asymmetric: s = (high - low) / (qmax - qmin) and z = round(qmin - low / s).
    """
    scale = _compute_scale(codes, low, high)
    if codes.fixed_zero_point is None:
        qmin, qmax = argument(codes.low, INT32), argument(codes.high, INT32)
        wide = FLOAT64 if codes.dtype is INT32 else FLOAT32
        zero_point = clip(to_integer(qmin.cast(wide) - (low / scale).cast(wide), "half_even", INT32), qmin, qmax)
    else:
        zero_point = argument(codes.fixed_zero_point, INT32)
    if codes.scale_dtype in (FLOAT16, FLOAT8_E4M3FN):
        return scale, zero_point
    # Cap the scale so that no code decodes to infinity.
    zero = zero_point.cast(FLOAT32)
    max_steps = maximum(_create_float_argument(codes.high) - zero, zero - _create_float_argument(codes.low))
    max_scale = _round_scale(FLOAT32.largest * (1 - 2.0**-22) / max_steps, codes.scale_dtype, "down")
    return minimum(max_scale, scale), zero_point


def _compute_scale(codes: QuantizedRange, low: Expr, high: Expr) -> Expr:
    is_symmetric, dtype = codes.fixed_zero_point is not None, codes.dtype
    width = maximum(-low, high) if is_symmetric else high - low
    if codes.scale_dtype is FLOAT8_E8M0FNU and dtype.is_float and not dtype.codebook:
        return _compute_microscaling_scale(width, dtype)
    step_count = _create_float_argument(codes.half_range * (1 if is_symmetric else 2))
    scale = width / step_count
    if codes.global_scale is not None:
        global_scale = codes.global_scale
        stored = decode_element(encode_float_element(global_scale * scale, FLOAT8_E4M3FN), FLOAT8_E4M3FN)
        return where(stored.equals(0), _E4M3_UNDERFLOW_SCALE, stored) / global_scale
    if not is_symmetric:
        scale = where(width < math.inf, scale, high / step_count - low / step_count)
    # Round a subnormal quotient up, since rounding it down may remove most of its value.
    scale = where(scale < 2.0**-126, (scale.to_bits() + 1).bitcast(FLOAT32), scale)
    direction: Literal["up", "nearest"] = "nearest" if codes.has_signed_scale else "up"
    return _round_scale(where(width.equals(0), 1, scale), codes.scale_dtype, direction)


def _compute_microscaling_scale(max_magnitude: Expr, dtype: DType) -> Expr:
    """The power of two that moves `max_magnitude` into the top binade of `dtype`.

    A significand of 1.75 or more counts as the next power of two, so at most half a step is clipped.
    """
    exponent = (max_magnitude.to_bits() + (1 << 21) >> 23) - math.floor(math.log2(dtype.largest))
    return decode_element(clip(exponent, 0, FLOAT8_E8M0FNU.largest_code), FLOAT8_E8M0FNU)


def _round_scale(scale: Expr, dtype: DType, direction: Literal["up", "down", "nearest"]) -> Expr:
    """A positive float32 rounded to a value of `dtype`. "nearest" never returns 0."""
    if dtype is FLOAT32:
        return scale
    bits = encode_float_element(scale, dtype)
    rounded = decode_element(bits, dtype)
    if direction == "nearest":
        return decode_element(maximum(bits, 1), dtype)
    if direction == "up":
        is_too_small = rounded < scale
        if dtype is FLOAT8_E8M0FNU:  # The code after the largest one is NaN.
            is_too_small &= rounded < dtype.largest
        return decode_element(bits + is_too_small.cast(bits.dtype), dtype)
    return decode_element(bits - (rounded > scale).cast(bits.dtype), dtype)


def _multiply_range(factors: RangeFactors, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    new_low, new_high = low * _create_float_argument(factors[0]), high * _create_float_argument(factors[1])
    return maximum(new_low, -FLOAT32.largest), minimum(new_high, FLOAT32.largest)


def compute_candidates(
    codes: QuantizedRange, candidate_factors: tuple[RangeFactors, ...], low: Expr, high: Expr
) -> Sequence[Expr]:
    """The reciprocal scale of each candidate range, followed by their zero points if `codes` is asymmetric."""
    pairs = [_fit_range(codes, *_multiply_range(factors, low, high)) for factors in candidate_factors]
    zero_points = [zero_point.cast(FLOAT32) for _, zero_point in pairs if codes.fixed_zero_point is None]
    return [*(1 / scale for scale, _ in pairs), *zero_points]


def _compute_unrounded_codes(codes: QuantizedRange, x: Expr, candidates: Sequence[Expr]) -> list[Expr]:
    if codes.fixed_zero_point is not None:
        return [x * reciprocal for reciprocal in candidates]
    count = len(candidates) // 2
    return [x * reciprocal + zero for reciprocal, zero in zip(candidates[:count], candidates[count:], strict=True)]


def _round_to_codes(codes: QuantizedRange, unrounded: Sequence[Expr]) -> list[Expr]:
    dtype = codes.dtype
    if dtype.codebook:
        return [decode_element(encode_float_element(value, dtype), dtype) for value in unrounded]
    low, high = (_create_float_argument(limit - (codes.fixed_zero_point or 0)) for limit in (codes.low, codes.high))
    clipped = [minimum(maximum(value, low), high) for value in unrounded]
    if not dtype.is_float:
        return [round_float(value, "half_even") for value in clipped]
    # Adding and subtracting 2**k times a value's leading bit rounds off k bits of its significand.
    min_normal, factor = 2.0 ** (1 - dtype.bias), 2.0 ** (23 - dtype.mantissa_bits)
    leading_bits = [(value.to_bits() & 0x7F800000).bitcast(FLOAT32) for value in clipped]
    addends = [maximum(bit, min_normal) * factor for bit in leading_bits]
    return [value + addend - addend for value, addend in zip(clipped, addends, strict=True)]


def _compute_squared_errors(codes: QuantizedRange, x: Expr, candidates: Sequence[Expr]) -> list[Expr]:
    has_sign_bit = codes.dtype.is_float and not codes.dtype.codebook
    unrounded = _compute_unrounded_codes(codes, abs(x) if has_sign_bit else x, candidates)
    errors = [value - code for value, code in zip(unrounded, _round_to_codes(codes, unrounded), strict=True)]
    return [error * error for error in errors]


def compute_candidate_errors(codes: QuantizedRange, x: Tensor, *candidates: Expr) -> Sequence[Output]:
    """Each candidate's squared error in units of its scale: an estimate that is much cheaper than encoding."""
    return [create_reduction_output("add", error) for error in _compute_squared_errors(codes, decode(x), candidates)]


def compute_binned_candidate_errors(
    codes: QuantizedRange, counts: Tensor, bins: Tensor, first_bin: Expr, low: Expr, high: Expr, *candidates: Expr
) -> Sequence[Output]:
    """`compute_candidate_errors` for a histogram. Each element of `bins` holds a bin index and a sign bit.

    Values are assumed to be uniform within a bin. Those in the first bin count as 0, and those in the last one as
    `low` or `high`, so that the clipping error is never underestimated.
    """
    index, sign = bins.number & INT32.high, bins.number & INT32.low
    inner, outer = (
        clip(where(index > 0, index + first_bin + side << BIN_SHIFT | sign, 0).bitcast(FLOAT32), low, high)
        for side in (0, 1)
    )
    inner = where(outer.equals(low) | outer.equals(high), outer, inner)
    if codes.dtype.is_float:  # One step spans many bins, so the midpoint represents a bin.
        errors = _compute_squared_errors(codes, inner * 0.5 + outer * 0.5, candidates)
    else:
        starts, ends = (_compute_unrounded_codes(codes, edge, candidates) for edge in (inner, outer))
        first_codes, last_codes = _round_to_codes(codes, starts), _round_to_codes(codes, ends)
        errors = list(map(_integrate_squared_error, starts, ends, first_codes, last_codes))
    return [create_reduction_output("add", error * counts.number.cast(FLOAT32)) for error in errors]


def _integrate_squared_error(start: Expr, end: Expr, first_code: Expr, last_code: Expr) -> Expr:
    """The mean of (u - code(u))² from `start` to `end`. Its antiderivative is code / 12 + (u - code)³ / 3."""
    a, b, step_count = start - first_code, end - last_code, last_code - first_code
    across_codes = (step_count / 4 + b * b * b - a * a * a) / (end - start)
    return where(step_count.equals(0), a * a + a * b + b * b, across_codes) / 3


def select_best_candidate(
    candidate_factors: tuple[RangeFactors, ...], low: Expr, high: Expr, *values: Expr
) -> Sequence[Expr]:
    """The best range and its error.

    `values` holds the previous best range and its error, the data's range, the candidates' reciprocal scales, and
    the candidates' errors.
    """
    best_low, best_high, min_error, data_low, data_high, *candidates = values
    max_magnitude, count = maximum(-data_low, data_high), len(candidate_factors)
    for factors, reciprocal, error in zip(candidate_factors, candidates[:count], candidates[count:], strict=True):
        step_count = reciprocal * max_magnitude
        error = error / (step_count * step_count)
        new_low, new_high = _multiply_range(factors, low, high)
        is_better = error < min_error
        best_low, best_high = where(is_better, new_low, best_low), where(is_better, new_high, best_high)
        min_error = minimum(error, min_error)
    return best_low, best_high, min_error


def compute_exact_errors(scheme: Scheme, x: Tensor, *parameter_pairs: Expr) -> Sequence[Output]:
    """The squared error of dequantize(quantize(x)), for each scale and zero point."""
    value, outputs = decode(x), []
    for pair in zip(parameter_pairs[::2], parameter_pairs[1::2], strict=True):
        error = (compute_round_trip(value, Format(scheme.dtype, scheme, pair), "half_away") - value).cast(FLOAT64)
        outputs.append(create_reduction_output("add", error * error))
    return outputs


def select_better_parameters(minmax_error: Expr, search_error: Expr, *parameter_pairs: Expr) -> Sequence[Expr]:
    """The second pair of a scale and a zero point if its error is clearly smaller, and otherwise the first."""
    is_better = search_error < minmax_error * (1 - _MIN_IMPROVEMENT)
    return [where(is_better, new, old) for old, new in zip(parameter_pairs[:2], parameter_pairs[2:], strict=True)]

"""Each runtime's softmax. docs/pooling.md has the formulas side by side."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, clip_code, get_zero_point
from quantal.formulas.fixed_point import MIN_SHIFT, multiply_fixed_point, to_fixed_point
from quantal.formulas.portable_math import compute_exp, compute_expf, compute_logf, round_half_away, round_to_float32
from quantal.formulas.runtimes.layers.selection import BYTES, LITERT, ONNXRUNTIME, LayerKernel
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE, check_range, get_scale
from quantal.formulas.softmax import SoftmaxFormula, SoftmaxOptions, list_distances, look_up_distance
from quantal.graph.expr import Expr, argument, literal, lookup, maximum, minimum, round_float, saturate
from quantal.graph.templates.row_reduction import RowProgramBuilder

# gemmlowp's constants, with 31 fraction bits for exp and 29 for the reciprocal's first estimate.
_EXP_MINUS_ONE_EIGHTH, _ONE_THIRD = 1895147668, 715827883
_48_OVER_17, _MINUS_32_OVER_17 = 1515870810, -1010580540
_MAX_ONNXRUNTIME_ROW_LENGTH = 60_000  # Up to here, glibc's logf(FLT_MAX / length) is correctly rounded.


def _compute_softmax_litert_reference(row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions) -> Expr:
    """gemmlowp's fixed-point exp from a table, and its reciprocal by three Newton steps."""
    _check_fixed_output(to)
    gain = float(np.float32(options.beta)) * float(get_scale(x))
    check_range(options.runtime, "beta * x's scale", gain, -25, 60)
    term = look_up_distance(row, _build_fixed_point_exp_table(gain)).bitcast(UINT32)
    total = row.reduce("add", (term + 2**11 >> 12).cast(INT32 if options.row_length < 2**12 else INT64))
    total = saturate(total, INT32)
    leading_zero_count = _count_leading_zeros(total)
    half_divisor = ((total << leading_zero_count).bitcast(UINT32) >> 1).cast(INT64)
    estimate = _multiply_high(half_divisor, _MINUS_32_OVER_17) + _48_OVER_17
    for _ in range(3):
        estimate += _multiply_high(estimate, 2**29 - _multiply_high(half_divisor, estimate)) << 2
    reciprocal = minimum(estimate << 1, INT32.high).cast(UINT32)
    # Both roundings of R(H(reciprocal, term), shift) in one addition. Any shift from 32 on gives 0.
    shift = minimum(43 - to.dtype.bits - leading_zero_count, 32).cast(UINT64)
    rounding = (literal(2**30, UINT64) << shift) + 2**30
    steps = (reciprocal.cast(UINT64) * term.cast(UINT64) + rounding >> shift + 31).cast(INT32)
    return clip_code(steps + to.dtype.low, to)


def _build_fixed_point_exp_table(gain: float) -> NDArray[np.int32]:
    """Return exp(-gain * distance) with 31 fraction bits, for each distance between 8-bit codes."""
    multiplier, shift = map(int, to_fixed_point(min(gain * 2**26, 2.0**31 - 1)))
    distances = np.arange(256)
    is_in_range = distances <= (31 << 26) >> shift
    exponent = _multiply_high(-distances * is_in_range << shift, multiplier)  # It has 26 fraction bits.
    remainder = exponent % 2**24 - 2**24
    offset = 32 * remainder + 2**28
    square = _multiply_high(offset, offset)
    higher_terms = _shift_right(_multiply_high(square, square), 2) + _multiply_high(square, offset)
    series = offset + _shift_right(_multiply_high(higher_terms, _ONE_THIRD) + square, 1)
    result = _EXP_MINUS_ONE_EIGHTH + _multiply_high(series, _EXP_MINUS_ONE_EIGHTH)
    factors = np.rint(compute_exp(-np.ldexp(0.25, np.arange(7))) * 2**31).astype(np.int64)
    for bit, factor in enumerate(factors, 24):
        result = np.where(remainder - exponent >> bit & 1, _multiply_high(result, factor), result)
    table: NDArray[np.int32] = (np.where(exponent == 0, INT32.high, result) * is_in_range).astype(np.int32)
    return table


def _compute_softmax_litert_float(row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions) -> Expr:
    """A(t * (1 / (S * so))) + zo, for t = expf(si * beta * d) and their float32 sum S. uint8 adds 1/2 and truncates."""
    term = look_up_distance(row, _build_expf_table(x, to, options))
    steps = term * (1 / (row.reduce("add", term) * to.scale))
    # For values that are not negative, adding the float32 just under 1/2 and truncating rounds ties away from zero.
    return clip_code((steps + (0.5 if to.dtype is UINT8 else 0.5 - 2**-25)).cast(INT32) + to.zero_point, to)


def _compute_softmax_litert_arm64(row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions) -> Expr:
    """D(t, 1 / (float32(S) * so)) + zo, for t = A(65535 * expf(si * beta * d)) and their integer sum S."""
    if options.row_length > 2**15:
        raise QuantalError(
            f"The rows have {options.row_length} elements, but LiteRT's int32 sum may overflow beyond 32768. "
            + DEFAULT_ADVICE
        )
    table = _build_expf_table(x, to, options) * np.float32(65535)
    term = look_up_distance(row, (table.astype(np.float64) + 0.5).astype(np.int32))
    factor_bits = (1 / (row.reduce("add", term).cast(FLOAT32) * to.scale)).to_bits()
    multiplier, shift = (factor_bits & 2**23 - 1 | 2**23) << 7, maximum((factor_bits >> 23) - 126, MIN_SHIFT)
    return clip_code(multiply_fixed_point(term, multiplier, shift, "double_up", amplifies=False) + to.zero_point, to)


def _build_expf_table(x: Format, to: Format, options: SoftmaxOptions) -> NDArray[np.float32]:
    """Validate the parameters of LiteRT's optimized 8-bit softmax, and return expf(si * beta * -distance)."""
    if to.dtype is INT8:
        _check_fixed_output(to)
    elif get_zero_point(to):
        raise QuantalError(f"to is {to.params!r}, but LiteRT's uint8 softmax assumes zero point 0. {DEFAULT_ADVICE}")
    check_range(options.runtime, "beta * x's scale", options.beta * float(get_scale(x)), -60, 60)
    check_range(options.runtime, "to's scale", get_scale(to), -15, 0)
    return compute_expf(-get_scale(x) * np.float32(options.beta) * np.arange(256, dtype=np.float32))


def _compute_softmax_litert_int16(
    row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions, *, table_type: type = np.float64
) -> Expr:
    """exp and 1 / (1 + x) by linear interpolation in two tables of 513 entries, which are built in `table_type`."""
    _check_fixed_output(to, step_count=2**15, zero_point=0)
    if get_zero_point(x) or options.row_length > 2**16:
        raise QuantalError(
            f"x has zero point {get_zero_point(x)} and rows of {options.row_length} elements, but LiteRT's "
            f"int16 softmax requires zero point 0 and at most 65536 elements. {DEFAULT_ADVICE}"
        )
    gain = float(get_scale(x)) * float(np.float32(options.beta))
    check_range(options.runtime, "beta * x's scale", gain, -40, 2)
    multiplier, shift = map(int, to_fixed_point(gain / (10 / 65535)))
    exponent = _shift_right(_multiply_high(-list_distances(x) << max(shift, 0), multiplier), max(-shift, 0))
    exp_table, reciprocal_table = _get_int16_tables(table_type)
    term = look_up_distance(row, exp_table[np.maximum(exponent + 65535, 0)]).cast(INT32)
    total = row.reduce("add", term)
    leading_zero_count = _count_leading_zeros(total)
    fraction = ((total << leading_zero_count - 1).bitcast(UINT32) + 2**13 >> 14).bitcast(INT32) - 2**16
    reciprocal = lookup(reciprocal_table, saturate(fraction, UINT16)).cast(INT32)
    rounding = literal(1, INT32) << 30 - leading_zero_count
    return clip_code(term * reciprocal + rounding >> 31 - leading_zero_count, to)


@cache
def _get_int16_tables(float_type: type) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """Return the tables of exp on [-10, 0] and of 1 / (1 + x) on [0, 1]."""
    positions = np.arange(1025, dtype=float_type) / 1024
    exp: Callable[[Any], NDArray[Any]] = compute_expf if float_type is np.float32 else compute_exp
    return _interpolate_int16_table(32768 * exp(10 * positions - 10)), _interpolate_int16_table(32768 / (1 + positions))


def _interpolate_int16_table(samples: NDArray[Any]) -> NDArray[np.int16]:
    """Return LiteRT's interpolation at 65536 positions, from `samples` at its 513 knots and between them."""
    knots, rounded_knots = samples[::2], round_half_away(samples[::2])
    midpoints: NDArray[Any] = (knots[1:] + rounded_knots[:-1]) / 2
    midpoint_errors: NDArray[Any] = round_half_away(midpoints) - round_half_away(samples[1::2])
    corrections: NDArray[Any] = round_half_away(midpoint_errors / 2)
    entries: NDArray[Any] = rounded_knots.astype(np.int64)
    entries[:-1] -= corrections.astype(np.int64)
    entries = entries.clip(max=INT16.high)
    table: NDArray[np.int16] = (entries[:-1, None] + (np.diff(entries)[:, None] * np.arange(128) + 64 >> 7)).astype(
        np.int16
    )
    return table.ravel()


def _compute_softmax_onnxruntime(row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions) -> Expr:
    """QLinearSoftmax: E(t * floor(1 / so) / S) + zo in float64, for float32 terms t scaled to just avoid overflow."""
    if options.beta != 1:
        raise QuantalError(f"beta is {options.beta}, but onnxruntime's softmax has no beta. {DEFAULT_ADVICE}")
    if options.row_length > _MAX_ONNXRUNTIME_ROW_LENGTH:
        raise QuantalError(
            f"The rows have {options.row_length} elements, but beyond {_MAX_ONNXRUNTIME_ROW_LENGTH} "
            f"onnxruntime's softmax depends on the C library's logf. {DEFAULT_ADVICE}"
        )
    check_range(options.runtime, "to's scale", get_scale(to), -24, 24)
    scale = float(get_scale(x))
    offset = (compute_logf(float(np.finfo(np.float32).max / np.float32(options.row_length))) - 5) / scale
    term = look_up_distance(row, round_to_float32(compute_exp((offset - np.arange(256)) * scale)))
    total, step_count = row.reduce("add", term), argument(np.floor(1 / get_scale(to)), FLOAT64)
    steps = round_float(term.cast(FLOAT64) * step_count / total.cast(FLOAT64), "half_even")
    return clip_code(steps.cast(INT32) + to.zero_point, to)


def _check_fixed_output(to: Format, step_count: int | None = None, zero_point: int | None = None) -> None:
    """LiteRT's kernels assume the output's parameters. By default those map [0, 1) to all codes."""
    step_count, zero_point = step_count or 2**to.dtype.bits, to.dtype.low if zero_point is None else zero_point
    if abs(float(get_scale(to)) * step_count - 1) > 0.001 or get_zero_point(to) != zero_point:
        raise QuantalError(
            f"to is {to.params!r}, but LiteRT's softmax has scale 1/{step_count} and zero point {zero_point}. "
            f"Pass those parameters. {DEFAULT_ADVICE}"
        )


def _count_leading_zeros(x: Expr) -> Expr:
    """For a positive int32. Clearing the bit under the highest keeps the float32 below the next power of two."""
    return 158 - ((x & ~(x >> 1)).cast(FLOAT32).to_bits() >> 23)


def _multiply_high(a: Any, b: Any) -> Any:
    """H(a, b), for int32 values held in int64 expressions or arrays."""
    return a * b + 2**30 >> 31


def _shift_right(x: NDArray[np.int64], bit_count: int) -> NDArray[np.int64]:
    """R(x, bit_count): ties away from zero."""
    return x + 2 ** (bit_count - 1) - (x < 0) >> bit_count if bit_count else x


SOFTMAX_KERNELS: tuple[LayerKernel[SoftmaxFormula], ...] = (
    LayerKernel(("litert_reference",), BYTES, _compute_softmax_litert_reference, output_dtypes={INT8: (INT8, INT16)}),
    LayerKernel(("tflite_micro",), (INT8,), _compute_softmax_litert_reference, output_dtypes={INT8: (INT8, INT16)}),
    LayerKernel(("xnnpack",), BYTES, _compute_softmax_litert_float),
    LayerKernel(("xnnpack_arm64",), BYTES, _compute_softmax_litert_arm64),
    LayerKernel(LITERT, (INT16,), _compute_softmax_litert_int16),
    LayerKernel(("tflite_micro",), (INT16,), partial(_compute_softmax_litert_int16, table_type=np.float32)),
    LayerKernel(ONNXRUNTIME, BYTES, _compute_softmax_onnxruntime),
)

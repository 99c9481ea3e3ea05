"""The activations of LiteRT's builtin kernels and of XNNPACK."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import INT16, INT32, UINT8, UINT16
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, get_zero_point
from quantal.formulas.fixed_point import round_multiplier_to_int16, shift_right_rounded, to_fixed_point
from quantal.formulas.portable_math import round_half_away
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE, check_range, get_scale
from quantal.formulas.runtimes.steps import multiply_double_rounded, subtract_zero_point
from quantal.graph.expr import Expr, argument, clip, lookup, maximum, minimum, where

RealFunction = Callable[[NDArray[Any]], NDArray[Any]]


def relu(x: Tensor, to: Format) -> Expr:
    """max(D(x', si / so), 0) + zo"""
    return clip_code(_rescale_non_negative(x, to) + to.zero_point, to)


def relu6(x: Tensor, to: Format) -> Expr:
    """clip(D(x', si / so), 0, A(6 / so)) + zo"""
    limit = argument(min(int(round_half_away(6 / get_scale(to))), INT16.high), INT32)
    return clip_code(minimum(_rescale_non_negative(x, to), limit) + to.zero_point, to)


def _rescale_non_negative(x: Tensor, to: Format) -> Expr:
    return maximum(multiply_double_rounded(subtract_zero_point(x), _compute_gain(x, to)), 0)


def _compute_gain(x: Tensor, to: Format, factor: Any = 1) -> float:
    """si * factor / so, in float64."""
    return float(get_scale(x.format)) * float(factor) / float(get_scale(to))


def leaky_relu(x: Tensor, to: Format, *, alpha: float) -> Expr:
    """D(x', si / so) + zo, or D(x', si * alpha / so) + zo below zero."""
    check_range("litert_reference", "alpha", alpha, -31, 8)
    steps = subtract_zero_point(x)
    positive = multiply_double_rounded(steps, _compute_gain(x, to))
    negative = multiply_double_rounded(steps, _compute_gain(x, to, np.float32(alpha)))
    return clip_code(where(steps < 0, negative, positive) + to.zero_point, to)


def prelu(x: Tensor, alpha: Tensor, to: Format) -> Expr:
    """D(x', si / so) + zo, or D(x' * alpha', si * sa / so) + zo below zero."""
    steps = subtract_zero_point(x)
    positive = multiply_double_rounded(steps, _compute_gain(x, to))
    negative_gain = _compute_gain(x, to, get_scale(alpha.format))
    check_range("litert_reference", "the ratio si * sa / so", negative_gain, -np.inf, 14)
    negative = multiply_double_rounded(steps * subtract_zero_point(alpha), negative_gain)
    return clip_code(where(steps < 0, negative, positive) + to.zero_point, to)


def hard_swish(x: Tensor, to: Format) -> Expr:
    """x times a gate in [0, 1], in saturating int16 arithmetic on 128 * x'."""
    fine_scale, fine_steps = get_scale(x.format) / 128, subtract_zero_point(x) * 128
    check_range("litert_reference", "the ratio si / so", 128 * fine_scale / get_scale(to), -8, 7)
    check_range("litert_reference", "the input scale", 128 * fine_scale, -20, 8)
    output_multiplier, output_shift = to_fixed_point(float(fine_scale / get_scale(to)))
    gate_multiplier, gate_shift = to_fixed_point(float(fine_scale / np.float32(3 / 32768)))

    def multiply_high(steps: Expr, multiplier: Any) -> Expr:
        return steps * argument(int(round_multiplier_to_int16(multiplier)), INT32) + 2**14 >> 15

    def shift_left_saturating(steps: Expr, bits: int) -> Expr:
        return clip(steps << argument(bits, INT32), INT16.low, INT16.high)

    gate = multiply_high(shift_left_saturating(fine_steps, max(gate_shift - 1, 0)), gate_multiplier)
    gate = shift_left_saturating(gate, int(gate_shift > 0))
    gate = shift_right_rounded(gate, argument(max(-gate_shift, 0), INT32), "double") + 2**15 >> 1
    product = gate * multiply_high(fine_steps, output_multiplier) / 2**15
    return clip_code(shift_right_rounded(product, argument(-output_shift, INT32), "double") + to.zero_point, to)


def logistic(x: Tensor, to: Format) -> Expr:
    """A(1 / (1 + expf(-x)) * (1 / so)) + zo"""
    if get_scale(to) != 1 / 256:
        raise QuantalError(f"to has the scale {get_scale(to)!s}, but LiteRT's logistic needs 1/256. {DEFAULT_ADVICE}")
    with np.errstate(over="ignore", under="ignore"):
        values = 1 / (1 + _evaluate_on_all_codes(np.exp, x, sign=-1))
    return _look_up_code(x, round_half_away(values * (1 / get_scale(to))) + get_zero_point(to), to)


def tanh(x: Tensor, to: Format) -> Expr:
    """A(tanhf(x) * (1 / so)) + zo"""
    steps = _evaluate_on_all_codes(np.tanh, x) * (1 / get_scale(to))
    return _look_up_code(x, round_half_away(steps) + get_zero_point(to), to)


def logistic_int16(x: Tensor, to: Format) -> Expr:
    """The logistic table, interpolated with 9 fraction bits."""
    steps = _scale_to_table(x, to, "logistic", max_exact_shift=0)
    value = _interpolate_logistic(steps, 9, INT16.high << 10)
    return clip_code(where(steps < 0, 2**25 - 1 - value, value) + 2**9 >> 10, to)


def tanh_int16(x: Tensor, to: Format) -> Expr:
    """2 * logistic(2 * x) - 1, from the same table with 8 fraction bits."""
    steps = _scale_to_table(x, to, "tanh", max_exact_shift=1)
    value = _interpolate_logistic(steps, 8, UINT16.high << 8) - 2**23
    return clip_code(where(steps < 0, -1 - value, value) + 2**7 >> 8, to)


def find_exact_shift(x: Tensor, max_shift: int) -> int | None:
    """The n from 0 to `max_shift` for which LiteRT takes the input scale as 2**(n - 12), if there is one."""
    exponent = math.log2(get_scale(x.format)) + 12
    return round(exponent) if abs(math.remainder(exponent, 1)) < 1e-3 and 0 <= round(exponent) <= max_shift else None


def _scale_to_table(x: Tensor, to: Format, name: str, max_exact_shift: int) -> Expr:
    """x * 3 * 4096 as an integer, through a multiplier of 15 bits."""
    if get_scale(to) != 2**-15:
        raise QuantalError(
            f"to has the scale {get_scale(to)!s}, but LiteRT's int16 {name} needs 1/32768. {DEFAULT_ADVICE}"
        )
    check_range("litert_reference", "the input scale", get_scale(x.format), -29, 1)
    if (shift := find_exact_shift(x, max_exact_shift)) is not None:
        return x.number.cast(INT32) * argument(3 << shift, INT32)
    multiplier, shift = float(get_scale(x.format)) * 3 * 4096, 0
    while multiplier <= INT16.high / 2:
        multiplier, shift = 2 * multiplier, shift + 1
    product = x.number.cast(INT32) * argument(int(multiplier), INT32)
    return product + argument(2**shift // 2, INT32) >> argument(shift, INT32)


@cache
def _build_logistic_table() -> NDArray[np.int32]:
    """65536 * logistic(i / 24), plus half of the error that interpolation has in the middle of the next interval."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(256) + offset) / 24)) for offset in (0, 0.5, 1))
    table: NDArray[np.int32] = np.rint(start + (middle - (start + end) / 2) / 2).astype(np.int32)
    table[-1] = UINT16.high
    return table


def _interpolate_logistic(steps: Expr, fraction_bits: int, saturated: int) -> Expr:
    table, magnitude = _build_logistic_table(), maximum(steps, -steps)
    index = minimum(magnitude >> fraction_bits, 255)
    base, slope = (lookup(values, index.cast(UINT8)) for values in (table, np.diff(table, append=table[-1:])))
    return where(index < 255, (base << fraction_bits) + (magnitude & 2**fraction_bits - 1) * slope, saturated)


def apply_xnnpack_table(function: RealFunction, x: Tensor, to: Format) -> Expr:
    """E(f(x) * (1 / so) + zo), with f computed in float64."""
    codes = _evaluate_on_all_codes(function, x) * (1 / get_scale(to)) + np.float32(get_zero_point(to))
    return _look_up_code(x, np.rint(codes), to)


def apply_xnnpack_leaky_relu(x: Tensor, to: Format, *, alpha: float) -> Expr:
    """((x' * k + 128) >> 8) + zo, for k = E(256 * si / so), or E(256 * (si / so * alpha)) below zero."""
    ratio = get_scale(x.format) / get_scale(to)
    ratios = ratio, ratio * np.float32(alpha)
    check_range("xnnpack", "the ratio si / so", ratios[0], -8, 7)
    check_range("xnnpack", "the magnitude of si / so * alpha", abs(ratios[1]), -8, 7)
    steps, (positive, negative) = subtract_zero_point(x), (argument(round(256 * r), INT32) for r in ratios)
    return clip_code((steps * where(steps < 0, negative, positive) + 128 >> 8) + to.zero_point, to)


def _evaluate_on_all_codes(function: RealFunction, x: Tensor, sign: int = 1) -> NDArray[np.float32]:
    """A runtime builds such a table from the parameters once, as it computes its multipliers."""
    codes = np.arange(256, dtype=np.uint8).view(x.format.dtype.name).astype(np.int32)
    values = (sign * (codes - get_zero_point(x.format))).astype(np.float32) * get_scale(x.format)
    with np.errstate(over="ignore", under="ignore"):
        return function(values.astype(np.float64)).astype(np.float32)


def _look_up_code(x: Tensor, codes: NDArray[Any], to: Format) -> Expr:
    table = codes.clip(to.dtype.low, to.dtype.high).astype(to.dtype.name)
    return clip_code(lookup(table, x.number.bitcast(UINT8)), to)

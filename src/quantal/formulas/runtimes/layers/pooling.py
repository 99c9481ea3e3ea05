"""Each runtime's pooling and mean. docs/pooling.md has the formulas side by side."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from quantal.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, decode, get_zero_point
from quantal.formulas.fixed_point import multiply_fixed_point, to_fixed_point
from quantal.formulas.pooling import WeightedSum
from quantal.formulas.runtimes.layers.selection import (
    BYTES,
    BYTES_AND_INT16,
    LITERT,
    ONNXRUNTIME,
    SIGNED,
    LayerKernel,
    multiply_add,
)
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE, get_scale
from quantal.graph.expr import Expr, argument, clip, literal, round_float, round_to_int32
from quantal.graph.templates.window import WindowReduction


class Averaging(NamedTuple):
    """What a runtime's choice of formula depends on, besides the formats."""

    element_count: int  # In a whole window, or in one mean.
    is_global: bool = True  # Whether one window without padding covers the image.
    count_include_pad: bool = False


type MeanFormula = Callable[[Format, Format, Averaging], WeightedSum]
type AverageFormula = Callable[[Format, Format, Averaging], WeightedSum | WindowReduction]


def _create_litert_average(x: Format, to: Format, averaging: Averaging) -> WeightedSum:
    """A(sum of q / n), over the elements inside the image."""
    if averaging.count_include_pad:
        raise QuantalError(f"count_include_pad is True, but LiteRT never counts the padding. {DEFAULT_ADVICE}")
    max_sum = _check_int32_sum(x, averaging)

    def divide_sum(total: Expr, count: Expr) -> Expr:
        if max_sum <= 2**19:
            # The bias of 2**-21 exceeds both rounding errors, so ties move away from zero. It changes a quotient by
            # less than 1 / (2 n), which is the minimum distance of any other quotient from a tie.
            return clip_code(round_to_int32(total.cast(FLOAT32) * ((1 + 2**-21) / count)), to)
        dtype = FLOAT32 if max_sum < 2**23 else FLOAT64
        return clip_code(round_float(total.cast(dtype) / count.cast(dtype), "half_away").cast(INT32), to)

    return WeightedSum(divide_sum)


def _create_litert_mean(x: Format, to: Format, averaging: Averaging) -> WeightedSum:
    """D(sum of x', (floor(m * 2**h / n), e - h)) + zo, for (m, e) of si / so and h = min(floor(log2 n), 31 + e)."""
    _check_int32_sum(x, averaging)
    multiplier, shift = map(int, to_fixed_point(float(get_scale(x)) / float(get_scale(to))))
    extra_shift = min(averaging.element_count.bit_length() - 1, 31 + shift)
    multiplier, shift = (multiplier << extra_shift) // averaging.element_count, shift - extra_shift

    def rescale_sum(total: Expr, _: Expr) -> Expr:
        shifted = total.cast(INT32) << argument(max(shift, 0), INT32)
        factor = argument(multiplier, INT32), argument(min(shift, 0), INT32)
        return clip_code(multiply_fixed_point(shifted, *factor, "double", amplifies=False) + to.zero_point, to)

    return WeightedSum(rescale_sum, get_zero_point(x))


def _create_xnnpack_mean(x: Format, to: Format, averaging: Averaging, *, is_fused: bool = False) -> WeightedSum:
    """E(sum of q * r + (zo - (n * zi) * r)), for r = (si / so) * (1 / n)."""
    _check_int32_sum(x, averaging)
    ratio = get_scale(x) / get_scale(to) * (np.float32(1) / np.float32(averaging.element_count))
    factor, zero_sum = argument(ratio, FLOAT32), argument(averaging.element_count * get_zero_point(x), FLOAT32)
    offset = multiply_add(-zero_sum, factor, to.zero_point.cast(FLOAT32), is_fused)
    return WeightedSum(
        lambda total, _: clip_code(round_to_int32(multiply_add(total.cast(FLOAT32), factor, offset, is_fused)), to)
    )


def _create_onnxruntime_mean(x: Format, to: Format, averaging: Averaging) -> WeightedSum:
    """QLinearGlobalAveragePool: E(sum of x' * (si / (so * n))) + zo"""
    _check_int32_sum(x, averaging)
    ratio = get_scale(x) / (get_scale(to) * np.float32(averaging.element_count))
    if not 2.0**-32 <= ratio < 256:
        raise QuantalError(
            f"si / (so * n) is {ratio:.7g}, but onnxruntime is verified for [2^-32, 2^8). {DEFAULT_ADVICE}"
        )

    def rescale_sum(total: Expr, _: Expr) -> Expr:
        steps = clip(total.cast(FLOAT32) * argument(ratio, FLOAT32), -256, 256)
        return clip_code(round_to_int32(steps) + to.zero_point, to)

    return WeightedSum(rescale_sum, get_zero_point(x))


def _create_onnxruntime_average(x: Format, to: Format, averaging: Averaging) -> WeightedSum | WindowReduction:
    """QLinearAveragePool: E((sum of x' * si / n) / so + zo), added in float32 in row-major order."""
    if averaging.is_global:
        return _create_onnxruntime_mean(x, to, averaging)

    def add_tap(total: Expr, code: Expr, row_weight: Expr, column_weight: Expr) -> Expr:
        return total + decode(Tensor(code, x, (), is_quantized=True)) * (row_weight * column_weight)

    def quantize(total: Expr, count: Expr) -> Expr:
        # It also counts the taps that ceil_mode puts beyond the padding.
        divisor = argument(averaging.element_count, FLOAT32) if averaging.count_include_pad else count
        return clip_code(round_to_int32(total / divisor / to.scale + to.zero_point.cast(FLOAT32)), to)

    return WindowReduction(literal(0, FLOAT32), add_tap, quantize)


def _check_int32_sum(x: Format, averaging: Averaging) -> int:
    """Return the largest magnitude of a sum of codes."""
    max_sum = averaging.element_count * max(-x.dtype.low, x.dtype.high)
    if max_sum >= 2**30:
        raise QuantalError(
            f"The runtime's int32 sum of {averaging.element_count} {x.dtype} codes may overflow. {DEFAULT_ADVICE}"
        )
    return max_sum


MAX_POOL_KERNELS = (
    LayerKernel(LITERT, BYTES_AND_INT16, None, rescales=False),
    LayerKernel(("tflite_micro",), SIGNED, None, rescales=False),
    LayerKernel(ONNXRUNTIME, BYTES, None, rescales=False),
)
AVERAGE_POOL_KERNELS: tuple[LayerKernel[AverageFormula], ...] = (
    LayerKernel(LITERT, BYTES_AND_INT16, _create_litert_average, rescales=False),
    LayerKernel(("tflite_micro",), SIGNED, _create_litert_average, rescales=False),
    LayerKernel(ONNXRUNTIME, BYTES, _create_onnxruntime_average, ratio_exponent=14),
)
MEAN_KERNELS: tuple[LayerKernel[MeanFormula], ...] = (
    LayerKernel(("litert_reference",), BYTES, _create_litert_mean, ratio_exponent=14),
    LayerKernel(("tflite_micro",), (INT8,), _create_litert_mean, ratio_exponent=14),
    LayerKernel((*LITERT, "tflite_micro"), (INT16,), _create_litert_mean, ratio_exponent=8),
    LayerKernel(("xnnpack",), BYTES, _create_xnnpack_mean, ratio_exponent=14),
    LayerKernel(("xnnpack_arm64",), BYTES, partial(_create_xnnpack_mean, is_fused=True), ratio_exponent=14),
    LayerKernel(ONNXRUNTIME, BYTES, _create_onnxruntime_mean, ratio_exponent=14),
)

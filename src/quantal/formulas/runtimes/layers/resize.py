"""Each runtime's resize. docs/pooling.md has the formulas side by side."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, clip_code
from quantal.formulas.pooling import WeightedSum
from quantal.formulas.resampling import AxisSampling, ImageSampling, Interpolation, create_linear_taps
from quantal.formulas.runtimes.layers.selection import (
    BYTES,
    BYTES_AND_INT16,
    LITERT,
    LITERT_DEFAULT,
    ONNXRUNTIME,
    ONNXRUNTIME_X86,
    SIGNED,
    LayerKernel,
    multiply_add,
)
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE
from quantal.graph.expr import Expr, literal
from quantal.graph.templates.window import AxisTaps, WindowReduction

type NearestFormula = Callable[[AxisSampling], NDArray[np.int64]]
type BilinearFormula = Callable[[Format, Format, ImageSampling], Interpolation]  # x, to, image

LITERT_NEAREST_MODES = {"asymmetric": "floor", "half_pixel": "round_prefer_ceil", "align_corners": "round_prefer_ceil"}
_ONNXRUNTIME_TIE_TOLERANCE = np.float32(1e-6)


def _get_litert_ratio(sampling: AxisSampling) -> np.float32:
    if LITERT_NEAREST_MODES.get(sampling.coordinate_mode) != sampling.nearest_mode or sampling.scale is not None:
        raise QuantalError(
            f"LiteRT has no resize with coordinate_mode={sampling.coordinate_mode!r}, "
            f"nearest_mode={sampling.nearest_mode!r} and scale={sampling.scale}. {DEFAULT_ADVICE}"
        )
    numerator, denominator = sampling.ratio_terms
    return np.float32(numerator) / np.float32(denominator)


def _list_output_positions(sampling: AxisSampling) -> NDArray[np.float32]:
    return np.arange(sampling.output_size, dtype=np.float32) + np.float32(0.5 * sampling.has_half_pixel_centers)


def _compute_nearest_litert_reference(sampling: AxisSampling) -> NDArray[np.int64]:
    """floor((i {+ 1/2}) * ratio), or A(i * ratio) with aligned corners."""
    positions = (_list_output_positions(sampling) * _get_litert_ratio(sampling)).astype(np.float64)
    return np.floor(positions + 0.5 * (sampling.coordinate_mode == "align_corners")).astype(np.int64)


def _compute_nearest_litert_optimized(sampling: AxisSampling) -> NDArray[np.int64]:
    """Without either option, the ratio has 16 fraction bits and is rounded up."""
    indices = _compute_nearest_litert_reference(sampling)
    if sampling.coordinate_mode != "asymmetric":
        return indices
    return np.arange(sampling.output_size) * ((sampling.input_size << 16) // sampling.output_size + 1) >> 16


def _create_bilinear_litert_integer(x: Format, to: Format, image: ImageSampling) -> Interpolation:
    """R(weighted sum, 20), with positions in units of 1/1024."""

    def compute_taps(sampling: AxisSampling) -> AxisTaps:
        _get_litert_ratio(sampling)
        numerator, denominator = sampling.ratio_terms
        step = (1024 * numerator + denominator // 2) // denominator
        positions = np.arange(sampling.output_size) * step + (step // 2 - 512) * sampling.has_half_pixel_centers
        if positions[-1] >= 1024 * sampling.input_size:
            raise QuantalError(
                f"LiteRT's integer resize from {sampling.input_size} to {sampling.output_size} reads outside its "
                f"input, so its result is undefined. {DEFAULT_ADVICE}"
            )
        positions = np.maximum(positions, 0)
        return create_linear_taps(sampling, positions >> 10, positions & 1023, 1024)

    def round_sum(total: Expr, _: Expr) -> Expr:
        return clip_code((total + 2**19 + (total >> total.dtype.bits - 1) >> 20).cast(INT32), to)

    return Interpolation(compute_taps, WeightedSum(round_sum))


def _create_bilinear_litert_float(x: Format, to: Format, image: ImageSampling) -> Interpolation:
    """trunc(sum of (q * wy) * wx + 1/2), added in float32 in column-major order."""

    def compute_taps(sampling: AxisSampling) -> AxisTaps:
        positions = _list_output_positions(sampling) * _get_litert_ratio(sampling)
        positions -= np.float32(0.5 * sampling.has_half_pixel_centers)
        first = np.maximum(np.floor(positions), 0)
        indices = np.clip(np.stack([first, np.ceil(positions)], axis=1), 0, sampling.input_size - 1).astype(np.int64)
        return create_linear_taps(sampling, first, positions - first, 1)._replace(indices=indices)

    reduction = WindowReduction(
        literal(0, FLOAT32),
        lambda total, code, row_weight, column_weight: total + code.cast(FLOAT32) * row_weight * column_weight,
        lambda total, _: clip_code((total + 0.5).cast(INT32), to),
        tap_order=((0, 0), (1, 0), (0, 1), (1, 1)),
    )
    return Interpolation(compute_taps, reduction)


def _create_bilinear_xnnpack(x: Format, to: Format, image: ImageSampling, *, is_fused: bool = False) -> Interpolation:
    """(weighted sum + 2**21) >> 22, with weights in units of 1/2048."""

    def compute_taps(sampling: AxisSampling) -> AxisTaps:
        ratio, half = _get_litert_ratio(sampling), np.float32(0.5 * sampling.has_half_pixel_centers)
        products = np.arange(sampling.output_size, dtype=np.float64 if is_fused else np.float32) * ratio
        positions = (products + (half * ratio - half)).astype(np.float32)  # In float64, neither step rounds.
        fractions, first = np.modf(np.clip(positions, 0, sampling.input_size - 1))
        return create_linear_taps(sampling, first, np.rint(2048 * fractions).astype(np.int64), 2048)

    return Interpolation(compute_taps, WeightedSum(lambda total, _: clip_code(total + 2**21 >> 22, to)))


def _get_onnxruntime_scale(sampling: AxisSampling) -> np.float32:
    return np.float32(sampling.scale or np.float32(sampling.output_size) / np.float32(sampling.input_size))


def _compute_onnxruntime_positions(sampling: AxisSampling) -> NDArray[np.float32]:
    """Return the positions in float32, clamped to the input."""
    positions = np.arange(sampling.output_size, dtype=np.float32)
    scale = _get_onnxruntime_scale(sampling)
    if scale == 1:
        return positions
    if sampling.coordinate_mode == "align_corners":
        positions = positions * np.float32(sampling.input_size - 1) / np.float32(max(sampling.output_size - 1, 1))
    else:
        positions = _list_output_positions(sampling) / scale - np.float32(0.5 * sampling.has_half_pixel_centers)
    return np.clip(positions, 0, sampling.input_size - 1)


def _compute_nearest_onnxruntime(sampling: AxisSampling) -> NDArray[np.int64]:
    fractions, first = np.modf(_compute_onnxruntime_positions(sampling))
    is_tie = abs(fractions - np.float32(0.5)) <= _ONNXRUNTIME_TIE_TOLERANCE
    rounds_up = {
        "floor": np.zeros_like(is_tie),
        "ceil": fractions > 0,
        "round_prefer_floor": (fractions > 0.5) & ~is_tie,
        "round_prefer_ceil": (fractions > 0.5) | is_tie,
    }[sampling.nearest_mode]
    indices: NDArray[np.int64] = first.astype(np.int64) + rounds_up
    return indices


def _create_bilinear_onnxruntime(
    x: Format, to: Format, image: ImageSampling, *, is_fused: bool = False
) -> Interpolation:
    """trunc(sum of (wx * wy) * q) in row-major order: in float32 for NCHW, and in units of 1/1024 for NHWC."""

    def compute_taps(sampling: AxisSampling, unit: int) -> AxisTaps:
        fractions, first = np.modf(_compute_onnxruntime_positions(sampling))
        fractions[first == sampling.input_size - 1] = 0.5
        return create_linear_taps(sampling, first, fractions if unit == 1 else (fractions * unit).astype(int), unit)

    if image.layout == "NHWC":
        if _get_onnxruntime_scale(image.rows) == 1 != _get_onnxruntime_scale(image.columns):
            raise QuantalError(
                f"The height stays {image.rows.input_size}, so onnxruntime takes these NHWC images for NCHW. "
                f'Pass layout="NCHW" and size=({image.columns.output_size}, the channel count) for its result.'
            )
        return Interpolation(
            partial(compute_taps, unit=1024), WeightedSum(lambda total, _: clip_code(total / 2**20, to))
        )

    def add_tap(total: Expr, code: Expr, row_weight: Expr, column_weight: Expr) -> Expr:
        return multiply_add(row_weight * column_weight, code.cast(FLOAT32), total, is_fused)

    # The Arm build rounds the product of the second tap, and fuses the others.
    tap_order = ((0, 1), (0, 0), (1, 0), (1, 1)) if is_fused else ()
    reduction = WindowReduction(
        literal(0, FLOAT32), add_tap, lambda total, _: clip_code(total.cast(INT32), to), tap_order
    )
    return Interpolation(partial(compute_taps, unit=1), reduction)


NEAREST_KERNELS: tuple[LayerKernel[NearestFormula], ...] = (
    LayerKernel(("litert_reference",), BYTES_AND_INT16, _compute_nearest_litert_reference, rescales=False),
    LayerKernel(("tflite_micro",), SIGNED, _compute_nearest_litert_reference, rescales=False),
    LayerKernel(LITERT_DEFAULT, BYTES, _compute_nearest_litert_optimized, rescales=False),
    LayerKernel(LITERT_DEFAULT, (INT16,), _compute_nearest_litert_reference, rescales=False),
    LayerKernel(ONNXRUNTIME, BYTES, _compute_nearest_onnxruntime, rescales=False),
)
BILINEAR_KERNELS: tuple[LayerKernel[BilinearFormula], ...] = (
    LayerKernel(("litert_reference", "tflite_micro"), (INT8,), _create_bilinear_litert_integer, rescales=False),
    LayerKernel(("litert_reference",), (UINT8,), _create_bilinear_litert_float, rescales=False),
    LayerKernel(("xnnpack",), BYTES, _create_bilinear_xnnpack, rescales=False),
    LayerKernel(("xnnpack_arm64",), BYTES, partial(_create_bilinear_xnnpack, is_fused=True), rescales=False),
    LayerKernel(LITERT, (INT16,), _create_bilinear_litert_integer, rescales=False),
    LayerKernel(ONNXRUNTIME_X86, BYTES, _create_bilinear_onnxruntime, rescales=False),
    LayerKernel(("onnxruntime_arm64",), BYTES, partial(_create_bilinear_onnxruntime, is_fused=True), rescales=False),
)

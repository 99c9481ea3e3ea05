"""The sample positions of resize: Quantal's definition, in exact rational arithmetic."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.formulas.codec import Format
from quantal.formulas.pooling import WeightedSum, create_average
from quantal.graph.templates.window import AxisTaps, WindowReduction

CoordinateMode = Literal["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
NearestMode = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

_MAX_SCALE_DENOMINATOR = 4096


class AxisSampling(NamedTuple):
    """How one axis is resized. The modes have the meanings that ONNX's Resize gives them."""

    input_size: int
    output_size: int
    coordinate_mode: CoordinateMode
    nearest_mode: NearestMode
    scale: float | None = None  # Replaces output_size / input_size in the coordinates.

    @property
    def has_half_pixel_centers(self) -> bool:
        is_pytorch_half_pixel = self.coordinate_mode == "pytorch_half_pixel" and self.output_size > 1
        return self.coordinate_mode == "half_pixel" or is_pytorch_half_pixel

    @property
    def ratio_terms(self) -> tuple[int, int]:
        """The numerator and denominator of the distance between samples, ignoring `scale`."""
        if self.coordinate_mode == "align_corners" and self.output_size > 1:
            return self.input_size - 1, self.output_size - 1
        return self.input_size, self.output_size


class ImageSampling(NamedTuple):
    rows: AxisSampling
    columns: AxisSampling
    layout: str


class Interpolation(NamedTuple):
    """A definition of bilinear resizing."""

    compute_taps: Callable[[AxisSampling], AxisTaps]
    formula: WeightedSum | WindowReduction


def create_interpolation(x: Format, to: Format, image: ImageSampling) -> Interpolation:
    """The average of the four neighbours, with exact integer weights."""
    return Interpolation(_compute_exact_taps, create_average(x, to))


def compute_nearest_indices(sampling: AxisSampling) -> NDArray[np.int64]:
    numerators, denominator = _compute_exact_positions(sampling)
    offset = {
        "floor": 0,
        "ceil": denominator - 1,
        "round_prefer_floor": (denominator - 1) // 2,
        "round_prefer_ceil": denominator // 2,
    }[sampling.nearest_mode]
    return (numerators + offset) // denominator


def create_linear_taps(
    sampling: AxisSampling, first_indices: NDArray[Any], second_weights: NDArray[Any], unit: int
) -> AxisTaps:
    """Return taps at `first_indices` and at the next index, with weights that add up to `unit`."""
    indices = np.minimum(first_indices.astype(np.int64)[:, None] + [0, 1], sampling.input_size - 1)
    weights = np.stack([unit - second_weights, second_weights], axis=1)
    return AxisTaps(indices, weights, np.full(sampling.output_size, unit))


def _compute_exact_taps(sampling: AxisSampling) -> AxisTaps:
    numerators, denominator = _compute_exact_positions(sampling)
    return create_linear_taps(sampling, numerators // denominator, numerators % denominator, denominator)


def _compute_exact_positions(sampling: AxisSampling) -> tuple[NDArray[np.int64], int]:
    """Return the positions, clamped to the input, as numerators over their least common denominator."""
    ratio = Fraction(*sampling.ratio_terms)
    if sampling.scale is not None and sampling.coordinate_mode != "align_corners":
        ratio = (1 / Fraction(sampling.scale)).limit_denominator(_MAX_SCALE_DENOMINATOR)
    start = (ratio - 1) / 2 if sampling.has_half_pixel_centers else Fraction(0)
    denominator = math.lcm(ratio.denominator, start.denominator)
    numerators = np.arange(sampling.output_size) * int(ratio * denominator) + int(start * denominator)
    numerators = np.clip(numerators, 0, (sampling.input_size - 1) * denominator)
    common_factor = math.gcd(int(np.gcd.reduce(numerators)), denominator)
    return numerators // common_factor, denominator // common_factor

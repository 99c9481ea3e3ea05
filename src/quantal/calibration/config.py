"""Validation of the options of `calibrate`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import to_numpy
from quantal.dispatch.reductions import get_channel_block
from quantal.dtypes import BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E8M0FNU, FLOAT16, FLOAT32, INT32, INT64, DType, resolve_dtype
from quantal.errors import QuantalError
from quantal.formulas.calibration import QuantizedRange
from quantal.params import (
    ARM_SYMMETRIC,
    QParams,
    Scheme,
    assemble,
    check_axis,
    compute_grid_shape,
    create_params,
    intern_scheme,
    is_bounded_scale,
    parse_code_range,
    parse_granularity,
    resolve_code_type,
)

Method = Literal["minmax", "percentile", "mse", "signed"]
_METHODS = get_args(Method)
_SCALE_DTYPES = (FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E8M0FNU, FLOAT8_E4M3FN)
_DEFAULT_PERCENTILE = 99.99
# Within these limits, every float8_e4m3fn value divided by the global scale is a finite, nonzero float32.
_MIN_GLOBAL_SCALE, _MAX_GLOBAL_SCALE = 2.0**-119, FLOAT32.largest


class CalibrationConfig:
    """The validated options of one `calibrate` call."""

    def __init__(
        self,
        axis: Any,
        block: Any,
        method: Method,
        percentile: Any,
        dtype: object,
        symmetric: bool | None,
        qmin: int | None,
        qmax: int | None,
        scale_dtype: object,
    ) -> None:
        self.method, self.tail_fraction = method, _compute_tail_fraction(method, percentile)
        self.codes, self._code_range = _parse_codes(dtype, symmetric, qmin, qmax, resolve_dtype(scale_dtype), method)
        self.axis, self.block = parse_granularity(axis, block)
        self.is_symmetric = self.codes.fixed_zero_point is not None
        self.needs_global_scale = self.codes.scale_dtype is FLOAT8_E4M3FN
        self.uses_extremes_only = method in ("minmax", "signed")
        self._fixed_zero_point = np.array(self.codes.fixed_zero_point or 0, np.int32)
        # Every per-tensor result with a bounded scale has this scheme.
        unit_scale = np.ones((), np.float32)
        self.scheme = assemble(
            self.codes.dtype, unit_scale, self._fixed_zero_point, None, None, self._code_range
        ).scheme

    def compute_grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the scales for a tensor of `shape`."""
        if self.block is not None:
            return compute_grid_shape(shape, self.block)
        if self.axis is None:
            return ()
        check_axis(shape, self.axis)
        return (shape[self.axis],)

    def get_block(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the elements that share a scale."""
        self.compute_grid(shape)
        return get_channel_block(shape, self.axis) if self.block is None else tuple(map(min, self.block, shape))

    def create_dynamic_scheme(self, shape: tuple[int, ...]) -> Scheme:
        """Return a scheme that holds for whichever parameters are selected for a tensor of `shape`."""
        grid = self.compute_grid(shape)
        zero_point_grid = () if self.is_symmetric else grid
        return intern_scheme(
            self.codes.dtype, self.axis, self.block, grid, zero_point_grid, INT32, True, self._code_range
        )

    def bind_formula[T](self, formula: Callable[..., T], *settings: object) -> Callable[..., T]:
        """Bind the codes and `settings` as the first arguments. The result takes any global scale as its first."""
        if not self.needs_global_scale:
            return partial(formula, self.codes, *settings)
        return lambda global_scale, *values: formula(self.codes._replace(global_scale=global_scale), *settings, *values)

    def parse_global_scale(self, global_scale: object) -> np.float32:
        if not self.needs_global_scale:
            raise QuantalError(
                f"global_scale is {global_scale!r:.80}, but scale_dtype={self.codes.scale_dtype} has no global scale. "
                'Pass scale_dtype="float8_e4m3fn", or omit global_scale.'
            )
        return _parse_global_scale(global_scale)

    def check_scales(self, scale: NDArray[np.float32]) -> None:
        """Raise a QuantalError unless the selected scales are finite."""
        magnitudes = np.abs(scale) if self.codes.has_signed_scale else scale
        max_scale: float = magnitudes.item(magnitudes.argmax() if scale.ndim else 0)
        if math.isnan(max_scale):
            raise create_non_finite_error()
        if max_scale == math.inf:
            raise QuantalError(
                'The data needs a scale above 65504, the limit of scale_dtype="float16". Pass "bfloat16" or "float32".'
            )

    def build_params(self, scale: NDArray[np.float32], zero_point: NDArray[np.int32]) -> QParams:
        """Return the QParams for the selected scales and zero points."""
        if not scale.ndim and is_bounded_scale(abs(scale.item())):
            return create_params(self.scheme, scale, zero_point)
        self.check_scales(scale)
        zero_point = self._fixed_zero_point if self.is_symmetric else zero_point
        return assemble(self.codes.dtype, scale, zero_point, self.axis, self.block, self._code_range)


_get_cached_config = lru_cache(maxsize=256, typed=True)(CalibrationConfig)


def get_config(axis: Any, block: Any, *options: Any) -> CalibrationConfig:
    """Return the CalibrationConfig for these arguments. Equal ones give the same object, which keys other caches."""
    try:
        return _get_cached_config(axis, tuple(block) if type(block) is list else block, *options)
    except TypeError:  # An option is not hashable.
        return CalibrationConfig(axis, block, *options)


def create_non_finite_error() -> QuantalError:
    return QuantalError("The data contains NaN, or values that are infinite in float32. Remove or replace them first.")


def _parse_codes(
    name: object, symmetric: bool | None, qmin: int | None, qmax: int | None, scale_dtype: DType, method: Method
) -> tuple[QuantizedRange, tuple[int, int] | None]:
    """The target codes, and (qmin, qmax) if they are narrower than the type."""
    dtype, has_signed_scale = resolve_code_type(name), method == "signed"
    if dtype is INT64:
        raise QuantalError('dtype is int64, but int64 codes can only be decoded. Pass "int32".')
    if scale_dtype not in _SCALE_DTYPES:
        raise QuantalError(f"scale_dtype is {scale_dtype}. Pass one of {', '.join(map(str, _SCALE_DTYPES))}.")
    if has_signed_scale and (dtype.is_float or scale_dtype.bits < 16):
        raise QuantalError(
            f'method="signed" needs integer codes and scales of 16 or 32 bits, but dtype is {dtype} and scale_dtype '
            f'is {scale_dtype}. Pass method="minmax" or "mse".'
        )
    if not isinstance(symmetric, bool | np.bool_ | None):
        raise QuantalError(f"symmetric is {symmetric!r:.80}. Pass True or False.")
    symmetric_options = {
        f"dtype={name}": dtype.is_float or str(name).lower() in ARM_SYMMETRIC,
        'method="signed"': has_signed_scale,
        f"scale_dtype={scale_dtype}": scale_dtype is FLOAT8_E4M3FN,
    }
    if symmetric_option := next((option for option, applies in symmetric_options.items() if applies), None):
        if symmetric is not None and not symmetric:
            raise QuantalError(f"symmetric is False, but {symmetric_option} has no zero point. Omit symmetric.")
        symmetric = True
    code_range = parse_code_range(dtype, qmin, qmax)
    if dtype.is_float:
        return QuantizedRange(dtype, -dtype.largest, dtype.largest, 0, scale_dtype), None
    low, high = code_range or (dtype.low, dtype.high)
    zero_point = (0 if dtype.kind == "int" else (low + high + 1) // 2) if symmetric else None
    codes = QuantizedRange(dtype, low, high, zero_point, scale_dtype, has_signed_scale)
    if codes.half_range <= 0 or (zero_point is not None and zero_point > high):
        around = "" if zero_point is None else f" around the zero point, {zero_point}"
        raise QuantalError(f"qmin={low} and qmax={high} leave no step{around}. Widen the range.")
    return codes, code_range


def _parse_global_scale(global_scale: Any) -> np.float32:
    values = to_numpy(global_scale)
    if (
        values.size != 1
        or values.dtype.kind not in "iuf"
        or not _MIN_GLOBAL_SCALE <= values.item() <= _MAX_GLOBAL_SCALE
    ):
        raise QuantalError(
            f"global_scale is {global_scale!r:.80}. Pass one finite float32 of at least 2**-119, "
            "such as the result of qt.calibrate_global_scale."
        )
    return np.float32(float(values.item()))


def _compute_tail_fraction(method: Method, percentile: float | None) -> float:
    """The fraction of values that may be clipped at each end."""
    if not isinstance(method, str) or method not in _METHODS:
        raise QuantalError(f"method is {method!r:.80}. Pass one of {', '.join(_METHODS)}.")
    if method != "percentile":
        if percentile is not None:
            raise QuantalError(
                f'percentile is {percentile!r:.80}, but method="{method}" does not use it. Pass method="percentile".'
            )
        return 0
    percentile = _DEFAULT_PERCENTILE if percentile is None else percentile
    if not isinstance(percentile, numbers.Real) or not 50 <= percentile <= 100:
        raise QuantalError(f"percentile is {percentile!r:.80}. Pass a number from 50 to 100, such as 99.9.")
    # The margin makes percentile=99.9 exclude 1 of 1,000 values, where rounding would give 0.999.
    return round(100 - float(percentile), 10) / 100 * (1 + 2**-40)

"""Fixed-point linear fits of a table of 256 bytes. A line takes four instructions on 16-bit lanes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import INT8, INT16, UINT8, DType, resolve_dtype
from quantal.graph.expr import Expr, add_saturating, argument, join, maximum, minimum, mul_high, saturate, where

_SLOPE_DELTAS = np.arange(-48, 49)  # The slopes to try, relative to the least-squares fit, in fixed-point units.
_KNEE_DELTAS = (0, 1, -1, 2, -2, 3, -3)
_CODES = np.arange(-128, 128)


def generate_linear_fits(table: NDArray[Any], index: Expr, code_type: DType) -> Iterator[Expr]:
    """Candidates for table[index] that are one line or two, clipped to the range of the table's entries."""
    if table.itemsize != 1:
        return
    dtype, sign_flip = resolve_dtype(table.dtype), 0 if code_type is INT8 else 0x80
    signed_index = index ^ sign_flip if sign_flip else index
    y = table[_CODES & 0xFF ^ sign_flip].astype(np.int64)  # In the order of the signed index.
    # Saturation already clips to the type's range. A narrower range, as after a ReLU, takes up to two instructions.
    ranges = dict.fromkeys([(dtype.low, dtype.high), (int(y.min()), int(y.max()))])
    for knee, (low, high) in product([None, *_find_knees(y)], ranges):
        if (value := _fit_lines(y, knee, low, high, signed_index, dtype)) is not None:
            value = maximum(value, argument(low, dtype)) if low > dtype.low else value
            yield minimum(value, argument(high, dtype)) if high < dtype.high else value


def _fit_lines(y: NDArray[np.int64], knee: int | None, low: int, high: int, index: Expr, dtype: DType) -> Expr | None:
    """One line if `knee` is None, or else two that meet at that index of `y`."""
    if (left := _fit_line(_CODES[:knee], y[:knee], low, high, index)) is None:
        return None
    if knee is None:
        return saturate(left, dtype)
    if (right := _fit_line(_CODES[knee:], y[knee:], low, high, index)) is None:
        return None
    return where(index.bitcast(INT8) < argument(knee - 128, INT8), saturate(left, dtype), saturate(right, dtype))


def _find_knees(y: NDArray[np.int64]) -> list[int]:
    """The indices near which `y` changes from one line to another. Empty unless it is close to two lines."""
    inner = np.flatnonzero((y != y[0]) & (y != y[-1]))
    if inner.size < 2:
        return []
    first, last = max(int(inner[0]) - 1, 0), int(inner[-1])
    span = np.arange(first, last + 1)
    knee = first + int(np.argmax(abs(y[span] - np.interp(span, [first, last], y[[first, last]]))))
    breakpoints = [first, knee, last]
    if abs(y[span] - np.interp(span, breakpoints, y[breakpoints])).max() > 2:
        return []
    return [knee + delta for delta in _KNEE_DELTAS if 0 < knee + delta < y.size]


def _fit_line(x: NDArray[np.int64], y: NDArray[np.int64], low: int, high: int, signed_index: Expr) -> Expr | None:
    """The int16 (((256 x + fine) * slope >> 16) + offset) >> shift that gives `y` when clipped to [low, high]."""
    has_lower_bound, has_upper_bound = y > low, y < high
    is_unclipped = has_lower_bound & has_upper_bound
    if y.size < 2 or not (has_lower_bound.any() and has_upper_bound.any()):
        return None
    if np.count_nonzero(is_unclipped) < 2 or np.ptp(y[is_unclipped]) < 2:
        is_unclipped = np.ones_like(is_unclipped)  # With so few levels, the slope depends on the clipped entries.
    centered = x[is_unclipped] - x[is_unclipped].mean()
    gain = float(centered @ y[is_unclipped] / (centered @ centered))
    shift = min(7, 6 - int(np.floor(np.log2(abs(gain) or 1))))
    if shift < 0:
        return None
    slopes = (round(gain * 2 ** (8 + shift)) + _SLOPE_DELTAS).clip(-INT16.high, INT16.high)
    # Each entry bounds fine * slope + (offset << 16) from below, from above, or both.
    bounds = (y << 16 + shift) - 256 * x * slopes[:, None]
    lower = bounds[:, has_lower_bound].max(axis=1)
    upper = bounds[:, has_upper_bound].min(axis=1) + (1 << 16 + shift)
    best_index = int(np.argmax(upper - lower))
    fine_terms = np.arange(256) * slopes[best_index]
    offsets = -((fine_terms - lower[best_index]) // 2**16)
    is_exact = (fine_terms + (offsets << 16) < upper[best_index]) & (abs(offsets) <= INT16.high)
    if not is_exact.any():
        return None
    fine = int(np.argmax(is_exact))
    scaled = mul_high(join(argument(fine, UINT8), signed_index), argument(slopes[best_index], INT16))
    return add_saturating(scaled, argument(offsets[fine], INT16)) >> argument(shift, INT16)

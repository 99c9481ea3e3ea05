"""`error`: the distance between a quantized tensor and the values that it represents."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Array, normalize_array, to_numpy
from quantal.dispatch.call import Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.reductions import BlockLowering, can_reduce_on_gpu, get_channel_block
from quantal.dispatch.signature import TensorOperand
from quantal.dtypes import FLOAT64, INT32, INT64, DType, to_numpy_dtype
from quantal.errors import QuantalError
from quantal.formulas.statistics import compute_error_sums
from quantal.params import Scheme, parse_integer
from quantal.tensor import QTensor

if TYPE_CHECKING:
    import typing_extensions  # Type checkers include it. TypeVar has no defaults before Python 3.13.

    Figure = typing_extensions.TypeVar("Figure", default=float)
else:
    Figure = TypeVar("Figure")

_FLOAT_ROW_COUNT = 4  # Of the results of `compute_error_sums`. The integer counts of clipped values follow.


@dataclass(frozen=True, eq=False)
class ErrorFigures(Generic[Figure]):  # noqa: UP046
    """Floats for a whole tensor. In `channels`, each field is an array with one element for each channel."""

    sqnr: Figure  # 10 log10(signal_energy / noise_energy), in dB. Infinite if there is no error.
    max_error: Figure
    mean_error: Figure  # The mean of the errors' magnitudes.
    clipped: Figure | None  # The fraction of values more than half a step beyond the last code. None without a QParams.
    channels: ErrorFigures[NDArray[np.float64]] | None = field(default=None, repr=False)
    signal_energy: Any = field(default=None, repr=False)  # The sum of the squared reference values.
    noise_energy: Any = field(default=None, repr=False)  # The sum of the squared errors.


def _get_count_dtype(size: int) -> DType:
    return INT32 if size <= INT32.high else INT64


def _lower_error(lowering: Lowering, reference: TensorOperand, t: TensorOperand, *, axis: int | None) -> TensorOperand:
    if reference.shape != t.shape:
        raise QuantalError(f"reference has shape {reference.shape}, but t has {t.shape}. Pass tensors of one shape.")
    if 0 in t.shape:
        raise QuantalError(f"The tensors are empty: their shape is {t.shape}. Pass at least one value.")
    blocks = BlockLowering(lowering, t.shape, get_channel_block(t.shape, axis))
    row_count = _FLOAT_ROW_COUNT + isinstance(t.descriptor.scheme, Scheme)
    output = lowering.create_output((row_count, blocks.block_count), FLOAT64)
    blocks.launch_reduction(
        partial(compute_error_sums, _get_count_dtype(math.prod(t.shape))),
        [reference, t],
        into=[output.data],
        follows_memory=False,
    )
    return output


_get_operator = Operator("error", _lower_error).create_configurer("axis")


def error(reference: Array | QTensor, t: Array | QTensor, *, axis: int | None = None) -> ErrorFigures:
    """Compare `t` with `reference` in one pass, on their GPU if both are on the same one.

    Args:
        reference: The exact values, as an array or a QTensor.
        t: Their approximation, of the same shape.
        axis: The axis whose indices get their own figures in `.channels`. By default, that of the scales of `t`.

    Returns:
        The figures. They have the same bits on every device.

    Raises:
        QuantalError: If the shapes differ, or the tensors are empty or not finite.

    >>> import quantal as qt
    >>> x = [0.25, 1, 2, 9]
    >>> figures = error(x, qt.quantize(x, qt.QParams("int4", scale=1)))
    >>> round(figures.sqnr, 1), figures.max_error, figures.mean_error, figures.clipped
    (13.3, 2.0, 0.5625, 0.25)
    """
    if axis is not None:
        axis = parse_integer(axis, "axis")
    elif type(t) is QTensor:
        axis = getattr(t.descriptor.scheme, "axis", None)
    if type(reference) is not np.ndarray or type(getattr(t, "storage", t)) is not np.ndarray:
        reference, t = _normalize_pair(reference, t)
    sums = to_numpy(run_operator(_get_operator(axis), (reference, t), None, None))
    size, channel_count = math.prod(t.shape), sums.shape[1]
    rows, counts = sums[:_FLOAT_ROW_COUNT], None
    if len(sums) > _FLOAT_ROW_COUNT:
        counts = sums[_FLOAT_ROW_COUNT].view(to_numpy_dtype(_get_count_dtype(size)))[:channel_count]
    if axis is None:
        return _build_figures(size, None, None if counts is None else counts.item(), *rows.ravel().tolist())
    channels = _build_channel_figures(size // channel_count, counts, *rows)
    totals = *rows[:-1].sum(axis=1).tolist(), rows[-1].max().item()
    return _build_figures(size, channels, None if counts is None else int(counts.sum()), *totals)


def _normalize_pair(*tensors: Any) -> list[Any]:
    """Return both as they are if one GPU can reduce them, and otherwise in NumPy arrays."""
    pairs = [(x, x.descriptor.layout) if isinstance(x, QTensor) else normalize_array(x) for x in tensors]
    (_, first), (_, second) = pairs
    if can_reduce_on_gpu(first) and first.adapter.is_compatible_with(second.adapter):
        return [x for x, _ in pairs]
    return [x.to_host() if isinstance(x, QTensor) else to_numpy(x) for x, _ in pairs]


def _build_figures(
    count: int,
    channels: ErrorFigures[NDArray[np.float64]] | None,
    clipped_count: int | None,
    signal: float,
    noise: float,
    error_sum: float,
    max_error: float,
) -> ErrorFigures:
    if not math.isfinite(signal + noise):
        raise QuantalError("reference or t holds NaN, or values whose squares are infinite. Replace those first.")
    ratio = signal / noise if noise else math.inf
    sqnr = 10 * math.log10(ratio) if ratio else -math.inf
    clipped = None if clipped_count is None else clipped_count / count
    return ErrorFigures(sqnr, max_error, error_sum / count, clipped, channels, signal, noise)


def _build_channel_figures(
    count: int, clipped_counts: NDArray[Any] | None, *sums: NDArray[np.float64]
) -> ErrorFigures[Any]:
    signal, noise, error_sum, max_error = sums
    with np.errstate(all="ignore"):
        sqnr = np.where(noise > 0, 10 * np.log10(signal / noise), np.inf)
    clipped = None if clipped_counts is None else clipped_counts / count
    return ErrorFigures(sqnr, max_error, error_sum / count, clipped, None, signal, noise)

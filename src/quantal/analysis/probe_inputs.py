"""Generates inputs that distinguish the formulas for one operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import normalize_array
from quantal.dtypes import INT32, DType, resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError
from quantal.params import QParams
from quantal.tensor import QTensor, pack_nibbles

_ULPS = np.arange(-3, 4, dtype=np.int32)
_VECTOR_MULTIPLE = 64  # Some runtimes use another formula for the remainder after their last full vector.
_MAX_AXIS = 62  # NumPy has 64 dimensions.
_MAX_ELEMENTS, _RANDOM_ELEMENTS = 2**24, 2**20


def tie_inputs(params: QParams) -> NDArray[np.float32]:
    """The float32 values halfway between neighbouring codes, each with its neighbours within 3 ulp.

    Almost all differences between quantizers occur at these values. The result has a shape that `params` fits, and
    without blocks a multiple of 64 values for each scale. Beyond 2**24 elements or a block, the ties are sampled.

    Args:
        params: The parameters that the values will be quantized to.

    Returns:
        A float32 array.

    Raises:
        QuantalError: If `params` is not a QParams, or if its blocks cover more than 2**24 elements.

    >>> x = tie_inputs(QParams("int8", scale=0.5))
    >>> x.shape, x[2:5].tolist()
    ((1792,), [-63.749996185302734, -63.75, -63.750003814697266])
    """
    if not isinstance(params, QParams):
        raise QuantalError(f"params is {params!r:.80}, which has no ties. Pass the qt.QParams that you quantize to.")
    if params.block is None:
        scales, zero_points = np.reshape(params.scale, (-1, 1)), np.reshape(params.zero_point, (-1, 1))
        ties, ulps = _list_ties_and_offsets(params, _ULPS, scales.size)
        return _move_channel_axis(_offset_by_ulps((ties - zero_points) * scales, ulps), params.axis)
    shape = tuple(count * size for count, size in zip(params.scale.shape, params.block, strict=True))
    if math.prod(shape) > _MAX_ELEMENTS:
        raise QuantalError(f"The blocks cover {shape}, but the limit is 2^24 elements. Pass those of a slice.")
    blocks = np.ix_(*(np.arange(extent) // size for extent, size in zip(shape, params.block, strict=True)))
    ties, ulps = _list_ties_and_offsets(params, _ULPS, 1)
    indices = np.resize(np.random.default_rng(0).permutation(ties.size), shape)
    return _offset_by_ulps((ties[indices] - params.zero_point[blocks]) * params.scale[blocks], ulps[indices])


def _list_ties_and_offsets(
    params: QParams, offsets: NDArray[Any], scale_count: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each midpoint of two adjacent codes, paired with each of `offsets`."""
    dtype = resolve_dtype(params.dtype)
    if dtype.codebook:
        values = np.unique(dtype.codebook)
        ties = (values[:-1] + values[1:]) / 2
    elif dtype.is_float:
        exponents, mantissas = np.divmod(np.arange(dtype.largest_code + 1), 1 << dtype.mantissa_bits)
        values = np.ldexp(mantissas / 2**dtype.mantissa_bits + (exponents > 0), np.maximum(exponents, 1) - dtype.bias)
        ties = np.outer([1, -1], values[:-1] + values[1:]).ravel() / 2
    else:
        # At most 2**16 codes are used.
        first_code = min(max(params.qmin, -(2**15)), max(params.qmin, params.qmax + 1 - 2**16))
        ties = np.arange(first_code, min(params.qmax + 1, first_code + 2**16)) + 0.5
    stride = ties.size * offsets.size * scale_count // _MAX_ELEMENTS + 1 | 1  # Odd, to sample both even and odd codes.
    pairs = np.broadcast_arrays(ties[::stride, None], offsets)
    length = -(-pairs[0].size // _VECTOR_MULTIPLE) * _VECTOR_MULTIPLE
    return np.resize(pairs[0], length), np.resize(pairs[1], length)


def _offset_by_ulps(values: NDArray[Any], ulps: NDArray[Any]) -> NDArray[np.float32]:
    largest = np.finfo(np.float32).max
    with np.errstate(under="ignore"):
        magnitudes = np.abs(values).clip(max=largest).astype(np.float32)
    bits = (magnitudes.view(np.int32) + ulps).clip(0, largest.view(np.int32))
    result: NDArray[np.float32] = np.where(values < 0, -bits.view(np.float32), bits.view(np.float32))
    return result


def _move_channel_axis(rows: NDArray[Any], axis: int | None) -> NDArray[Any]:
    """A row for each channel, in a shape whose `axis` counts the channels."""
    if axis is None:
        return rows.reshape(-1)
    if abs(axis) > _MAX_AXIS:
        raise QuantalError(f"params has axis={axis}, but the limit is {_MAX_AXIS}. Name the axis of your channels.")
    if axis < 0:
        return np.ascontiguousarray(rows.T).reshape(*rows.T.shape, *[1] * (-1 - axis))
    return rows.reshape(*[1] * axis, *rows.shape)


def generate_tie_accumulators(multipliers: NDArray[Any], to: Any, axis: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return the int32 accumulators whose products with `multipliers` are nearest to a tie between two codes.

    Where `to` has several scales it may fit only the call's own `shape`, which then holds a sample of them.
    """
    if not isinstance(to, QParams):
        dtype = resolve_dtype(to)
        to = QParams("int32", scale=1, qmin=dtype.low, qmax=dtype.high)
    ties, offsets = _list_ties_and_offsets(to, np.arange(-1, 3), multipliers.size)
    zero_point = np.max(to.zero_point, initial=INT32.low)
    sums = np.floor((ties - zero_point) / multipliers.reshape(-1, 1).clip(min=2.0**-32)) + offsets
    rows: NDArray[Any] = sums.clip(INT32.low, INT32.high).astype(np.int32)
    if not to.scale.ndim:
        return _move_channel_axis(rows, axis if multipliers.ndim else None)
    channels = np.indices(shape, sparse=True)[axis] if len(rows) > 1 else 0
    return np.asarray(rows[channels, np.random.default_rng(0).integers(rows.shape[1], size=shape)])


def generate_probe_inputs(inputs: Sequence[Any], to: Any) -> list[Any]:
    """Inputs of the same types that broadcast alike: every tie, every code or every pair, or else random ones."""
    tensors = [x for x in inputs if not isinstance(x, int | float)]
    dtypes = [_get_element_type(x) for x in tensors]
    is_quantize = len(inputs) == 1 and isinstance(to, QParams) and not isinstance(inputs[0], QTensor)
    if is_quantize and all(dtype.bits > 16 for dtype in dtypes):
        return [tie_inputs(to)]
    rng, shapes = (
        np.random.default_rng(0),
        [(x if isinstance(x, QTensor) else normalize_array(x)[1]).shape for x in tensors],
    )
    if any(isinstance(p, QParams) and p.scale.ndim for p in (to, *(getattr(x, "params", None) for x in tensors))):
        arrays = [_generate_random_values(rng, dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    else:
        arrays = _generate_grid(rng, dtypes, shapes)
    remaining = iter(arrays)
    return [x if isinstance(x, int | float) else _wrap_like(x, next(remaining)) for x in inputs]


def generate_random_like(x: Any) -> Any:
    """Random elements in the shape, type and parameters of an array or a QTensor."""
    shape = (x if isinstance(x, QTensor) else normalize_array(x)[1]).shape
    return _wrap_like(x, _generate_random_values(np.random.default_rng(0), _get_element_type(x), shape))


def _generate_grid(rng: np.random.Generator, dtypes: list[DType], shapes: list[tuple[int, ...]]) -> list[NDArray[Any]]:
    """For two operands, a column and a row if one is repeated along the last axis, and else two square matrices."""
    side = _RANDOM_ELEMENTS if len(dtypes) == 1 else math.isqrt(_RANDOM_ELEMENTS)
    vectors = [
        _generate_all_values(dtype) if 2**dtype.bits <= side else _generate_random_values(rng, dtype, (side,))
        for dtype in dtypes
    ]
    if len(vectors) < 2:
        return vectors
    first, second = ((1, *shape)[-1] for shape in shapes)
    if first == second:
        return list(np.meshgrid(*vectors, indexing="ij"))
    return [vectors[0][:, None], vectors[1]] if first < second else [vectors[0], vectors[1][:, None]]


def _generate_all_values(dtype: DType) -> NDArray[Any]:
    patterns = np.resize(np.arange(2**dtype.bits, dtype=f"u{dtype.size}"), max(2**dtype.bits, _VECTOR_MULTIPLE))
    values = patterns.view(to_numpy_dtype(dtype))
    if dtype.is_float:
        values[~np.isfinite(values)] = 0  # Runtimes differ on non-finite values for reasons other than rounding.
    return values


def _generate_random_values(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """Values wider than a byte have log-uniform magnitudes, since uniform ones would mostly be clipped."""
    if dtype.bits <= 8:
        return rng.choice(_generate_all_values(dtype), shape)
    exponents: NDArray[Any] = rng.uniform(-8, 12, shape) if dtype.is_float else rng.uniform(0, dtype.bits - 1, shape)
    signs: NDArray[Any] = rng.choice([1] if dtype.kind == "uint" else [1, -1], shape)
    values: Any = 2**exponents * signs
    return np.asarray(values, to_numpy_dtype(dtype))


def _get_element_type(x: Any) -> DType:
    if isinstance(x, QTensor) and not isinstance(x.params, QParams):
        raise QuantalError("An input holds GGUF blocks, which no runtime's profile reads. Dequantize them first.")
    return resolve_dtype(x.params.dtype) if isinstance(x, QTensor) else normalize_array(x)[1].dtype


def _wrap_like(x: Any, array: NDArray[Any]) -> Any:
    if not isinstance(x, QTensor):
        return array
    if resolve_dtype(x.params.dtype).is_packed:
        return QTensor(pack_nibbles(array), x.params, shape=array.shape)
    return QTensor(array, x.params)

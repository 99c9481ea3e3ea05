"""The operands of matmul and conv2d: their validation, and their strides along the axes of the convolution template."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from quantal.arrays import compute_dense_strides, to_numpy
from quantal.dispatch import Lowering, ParamsOperand, TensorOperand
from quantal.dtypes import INT4, INT8, INT16, INT32, INT64, UINT4, UINT8, DType
from quantal.engine.operands import create_parameter_operands
from quantal.errors import QuantalError
from quantal.params import QParams, Scheme
from quantal.slicing import View

INPUT_DTYPES = (INT8, UINT8, INT16)
WEIGHTS_DTYPES = (INT8, UINT8, INT4, UINT4)
_MIN_TRANSPOSED_SIZE = 4096  # In elements. Below it, another launch costs more than it saves.
_BIAS_SCALE_TOLERANCE = 1e-4  # Converters compute the scale in float32 or float64, and some print it in decimal.


class LayerTensor(NamedTuple):
    """A tensor whose axes are mapped to those of the convolution template."""

    name: str  # The parameter name, for error messages.
    operand: TensorOperand
    axes: tuple[int | None, ...]  # For each axis of the template, the tensor's axis, or None where it has none.

    def reorder_axes(self, values: Sequence[int], default: int) -> tuple[int, ...]:
        """Values for each of the tensor's axes, in the order of the template's axes."""
        return tuple([default if axis is None else values[axis] for axis in self.axes])

    @property
    def view(self) -> View:
        """Its stride is 0 along each axis of extent 1."""
        view = self.operand.descriptor.view
        strides = [stride if extent > 1 else 0 for extent, stride in zip(view.shape, view.strides, strict=True)]
        return View(self.reorder_axes(view.shape, 1), self.reorder_axes(strides, 0), view.offset)

    def compute_parameter_strides(self) -> list[tuple[int, ...]] | None:
        """The strides of the scales and of the zero points, or None if a scale covers only part of an axis."""
        descriptor = self.operand.descriptor
        accesses = [operand.access for operand in create_parameter_operands(descriptor, len(descriptor.view.shape))]
        if any(axis.block > 1 for access in accesses for axis in access.axes):
            return None
        strides = [self.reorder_axes([axis.stride for axis in access.axes], 0) for access in accesses]
        return strides or [(0,) * len(self.axes)] * 2


def is_transposition_faster(lowering: Lowering, tensor: LayerTensor, min_channel_count: int) -> bool:
    """Whether a copy with adjacent channels is faster than the CPU kernel's scalar accesses to this tensor."""
    shape, strides, *_ = tensor.view
    is_large = shape[-1] >= min_channel_count and math.prod(shape) >= _MIN_TRANSPOSED_SIZE
    return is_large and strides[-1] != 1 and not (lowering.backend.is_gpu or tensor.operand.dtype.is_packed)


def create_channels_last(lowering: Lowering, tensor: LayerTensor, target: ParamsOperand | DType) -> LayerTensor:
    """A temporary with the tensor's shape, whose axes are in the template's order in memory."""
    shape, order = tensor.operand.shape, [axis for axis in tensor.axes if axis is not None]
    like = tensor.operand.with_view(View(shape, compute_dense_strides(shape, order)))
    return tensor._replace(operand=lowering.create_temporary(shape, target, like=[like]))


def check_codes(tensor: LayerTensor, dtypes: Sequence[DType], operator_name: str) -> None:
    """Reject a tensor unless it has one of `dtypes`, and whole zero points in that type's range."""
    operand = tensor.operand
    scheme = operand.descriptor.scheme
    names = ", ".join(map(str, dtypes))
    if scheme is not None and not isinstance(scheme, Scheme):
        raise QuantalError(
            f"{tensor.name} has the block format {scheme.name}, but {operator_name} takes codes of {names}. "
            "Convert it with qt.requantize."
        )
    if operand.dtype not in dtypes or (operand.dtype.is_packed and scheme is None):
        advice = "Quantize it with qt.quantize." if operand.dtype.is_float else "Convert it to one of those."
        raise QuantalError(f"{tensor.name} has type {operand.dtype}, but {operator_name} takes {names}. {advice}")
    if scheme and (scheme.zero_point_dtype is not INT32 or not scheme.zero_point_fits):
        raise QuantalError(
            f"{tensor.name} has a zero point that is fractional or outside the range of {operand.dtype}, "
            f"but {operator_name} sums integers. Requantize it with a zero point that is a code."
        )


def check_bias(bias: TensorOperand, channel_count: int, is_quantized: bool) -> None:
    """Reject a bias whose shape or type does not match a layer with `channel_count` output channels."""
    if math.prod(bias.shape[:-1]) != 1 or math.prod(bias.shape[-1:]) not in (1, channel_count):
        raise QuantalError(
            f"bias has shape {bias.shape}, but the result has {channel_count} channels. Pass one value for each."
        )
    if bias.quantization:
        is_valid = is_quantized and bias.dtype in (INT32, INT64)
    else:
        is_valid = is_quantized if bias.dtype.is_float else bias.dtype.is_integer and not bias.dtype.is_packed
    if not is_valid:
        expected = "int32 or int64 codes in the accumulator's scale, or floats" if is_quantized else "plain integers"
        kind = "a QTensor" if bias.quantization else "an array"
        raise QuantalError(f"bias is {kind} of {bias.dtype}, but these operands take {expected}.")


def check_bias_params(params: QParams, accumulator_scales: NDArray[np.float32]) -> None:
    """Reject a quantized bias unless it has the accumulator's scales, whose last axis is that of the channels."""
    actual, expected = np.broadcast_arrays(np.ravel(params.scale), accumulator_scales)
    if (differs := np.abs(actual - expected) > _BIAS_SCALE_TOLERANCE * np.abs(expected)).any():
        raise QuantalError(
            f"bias has the scale {actual[differs][0]!s}, but the accumulator's, which is the product of the other two "
            f"operands' scales, is {expected[differs][0]!s}. Pass qt.dequantize(bias), which is then quantized to it."
        )
    if np.any(params.zero_point):
        raise QuantalError("bias has a zero point other than 0. Subtract it from the codes.")


def read_parameter(array: NDArray[Any], strides: Sequence[int], shape: Sequence[int]) -> NDArray[Any]:
    """A view of scales or zero points with the given strides. Axes with a stride of 0 have extent 1."""
    extents = [extent if stride else 1 for extent, stride in zip(shape, strides, strict=True)]
    return as_strided(array, extents, [stride * array.itemsize for stride in strides], writeable=False)


class WeightsReader(NamedTuple):
    """Reads weights on the host, with the template's axes. It refers to none of a call's arrays."""

    dtype: DType
    axes: tuple[int | None, ...]
    view: View
    zero_point_strides: tuple[int, ...]

    def read(self, storage: Any, zero_points: Any, index: tuple[int | slice, ...] = ()) -> NDArray[np.int16]:
        """weights - zero point at `index`, for weights whose data is in `storage`."""
        array, (shape, strides, offset, _) = to_numpy(storage), self.view
        if self.dtype.is_packed:
            nibbles = np.stack([array.reshape(-1) & 0xF, array.reshape(-1) >> 4 & 0xF], axis=-1).view(np.int8)
            nibbles = (nibbles.reshape(-1) - self.dtype.low) % 16 + self.dtype.low
            codes = as_strided(nibbles[offset:], shape, strides)
        else:
            codes = array.transpose([axis for axis in self.axes if axis is not None]).reshape(shape)
        zero_points = np.broadcast_to(read_parameter(to_numpy(zero_points), self.zero_point_strides, shape), shape)
        centered: NDArray[np.int16] = codes[index].astype(np.int16)
        centered -= zero_points[index]
        return centered

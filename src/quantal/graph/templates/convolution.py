"""The integer convolution template. A matrix product is a 1 x 1 convolution whose weights may have batch axes.

It runs as two kernels. `WeightPacking` rearranges the weights into a workspace whose format and size belong to the
back end (`Backend.compute_workspace_size`), and `Convolution` reads that workspace.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from quantal.dtypes import DType
from quantal.graph.program import Program, StorageFormat
from quantal.slicing import View

type Strides = tuple[int, ...]
"""An operand's stride, in elements, along each axis of the output. It is 0 where the operand is broadcast."""


@dataclass(frozen=True, eq=False)
class Convolution:
    """output = epilogue(bias + the sum of (input - input zero point) * (weights - weights zero point), ...)

    The kernel's operands are the input, the packed weights, the input's int32 zero points, the bias, each input of
    `epilogue` after the first, and the output. The first input of `epilogue` is the accumulator.

    Tap k of output i reads the input at `i * stride - padding + k * dilation`. Taps outside the input add nothing.
    Every final sum fits `accumulator_dtype`, so partial sums may wrap. No axis is empty.
    """

    kind: ClassVar[str] = "convolution"

    input: View  # Axes: (*batch, height, width, channel). All views have the same batch shape.
    weights: View  # Axes: (*batch, output channel, height, width, input channel within the group).
    output: View  # Axes: (*batch, height, width, channel).
    input_dtype: DType  # int8, uint8 or int16.
    weights_storage: StorageFormat
    accumulator_dtype: DType  # int32 or int64.
    bias_dtype: DType
    input_zero_point_strides: Strides  # It varies between pixels only if `is_pointwise`, and never between channels.
    weights_zero_point_strides: Strides  # It never varies between pixels.
    bias_strides: Strides
    epilogue: Program
    epilogue_strides: tuple[Strides, ...]  # For each input after the accumulator.
    weights_range: tuple[int, int]  # Inclusive bounds of weights - zero point, within [-255, 255].
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # Top and left.
    group_count: int = 1
    # Reproduces pmaddubsw. Taps are ordered by row, column and channel, and padding holds the zero point. Each sum of
    # two consecutive products of an unsigned input code and a raw int8 weight is clipped to int16.
    saturates_pairs: bool = False
    has_weights_zero_point: bool = True
    # Constant weights - zero point of some adjacent output channels, as [channel, tap]. It only guides tuning.
    weights_sample: NDArray[Any] | None = None

    @property
    def window(self) -> tuple[int, int]:
        return self.weights.shape[-3], self.weights.shape[-2]

    @property
    def is_depthwise(self) -> bool:
        return self.group_count > 1 and self.weights.shape[-1] == 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel depends only on the input pixel at the same position."""
        has_same_size = self.input.shape[:-1] == self.output.shape[:-1]
        return has_same_size and self.window == self.stride == (1, 1) and self.padding == (0, 0)

    def merge_pixel_axes(self) -> Self:
        """The same convolution with as many rows and batch axes as the strides allow merged into the width."""
        if not self.is_pointwise:
            return self
        shape = list(self.output.shape)
        weights_strides = (*self.weights.strides[:-4], 0, 0)
        pixel_strides = [
            list(strides)
            for strides in (
                self.input.strides,
                self.output.strides,
                self.input_zero_point_strides,
                self.bias_strides,
                *self.epilogue_strides,
            )
        ]
        for axis in reversed(range(len(shape) - 2)):
            if shape[axis] == 1 or weights_strides[axis] or self.weights_zero_point_strides[axis]:
                continue
            if shape[-2] == 1:
                for strides in pixel_strides:
                    strides[-2] = strides[axis]
            elif any(strides[axis] != strides[-2] * shape[-2] for strides in pixel_strides):
                continue
            shape[-2], shape[axis] = shape[-2] * shape[axis], 1
        input_strides, output_strides, zero_point_strides, bias_strides, *epilogue_strides = map(tuple, pixel_strides)
        return replace(
            self,
            input=View((*shape[:-1], self.input.shape[-1]), input_strides, self.input.offset),
            weights=self.weights._replace(shape=(*shape[:-3], *self.weights.shape[-4:])),
            output=View(tuple(shape), output_strides, self.output.offset),
            input_zero_point_strides=zero_point_strides,
            bias_strides=bias_strides,
            epilogue_strides=tuple(epilogue_strides),
        )


@dataclass(frozen=True, eq=False)
class WeightPacking:
    """Packs the weights of a convolution. Its operands are the weights, their int32 zero points and the workspace."""

    kind: ClassVar[str] = "weight_packing"

    convolution: Convolution


@dataclass(frozen=True, eq=False)
class UnpackedProduct:
    """A pointwise convolution in one kernel, which reads the weights in place. Only the CPU has it.

    Its operands are the input, the weights, the input's and the weights' int32 zero points, the bias, each input of
    the epilogue after the first, and the output.
    """

    kind: ClassVar[str] = "unpacked_product"

    convolution: Convolution

    @property
    def is_supported(self) -> bool:
        """It needs 8-bit operands, and unit strides along axes that fill the widest vector."""
        layer = self.convolution
        channel_count, _, _, tap_count = layer.weights.shape[-4:]
        operand_strides = layer.weights_zero_point_strides, layer.bias_strides, *layer.epilogue_strides
        return (
            layer.is_pointwise
            and layer.group_count == 1
            and not layer.saturates_pairs
            and (layer.input_dtype.bits, layer.weights_storage.count, layer.accumulator_dtype.bits) == (8, 1, 32)
            and channel_count >= 64
            and tap_count >= 32
            and layer.input.strides[-1] == layer.output.strides[-1] == 1
            and 1 in (layer.weights.strides[-1], layer.weights.strides[-4])
            and all(strides[-1] in (0, 1) for strides in operand_strides)
        )

    @property
    def is_faster_than_packing(self) -> bool:
        """Whether each run would pack the weights, for too few rows to amortize that."""
        weights, output = self.convolution.weights, self.convolution.output
        batch_axes = zip(output.shape[:-3], weights.strides, strict=False)
        row_count = math.prod(output.shape[:-1]) // math.prod(extent for extent, stride in batch_axes if stride)
        return self.convolution.weights_sample is None and row_count <= (16 if weights.strides[-1] == 1 else 8)

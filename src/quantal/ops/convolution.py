"""conv2d: exact two-dimensional integer convolution, and its rescaling."""

from typing import Any, Literal, Unpack, overload

from quantal.dispatch import Call, Lowering, Operator, TensorOperand, operator_function
from quantal.errors import QuantalError
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.integer_layer import IntegerLayer, convert_layer_scalar, create_layer_call
from quantal.ops.layer_operands import LayerTensor
from quantal.ops.window_geometry import (
    ImageLayout,
    PaddingLike,
    PairLike,
    compute_window_geometry,
    parse_image_shape,
    reorder_to_nhwc,
)
from quantal.params import QParams, parse_integer
from quantal.tensor import QTensor

_WEIGHTS_AXES = {"NHWC": "[out, height, width, in / groups]", "NCHW": "[out, in / groups, height, width]"}


class ConvolutionOptions(LayerOptions, total=False):
    stride: PairLike
    padding: PaddingLike
    dilation: PairLike
    groups: int
    layout: ImageLayout


def _lower_conv2d(
    lowering: Lowering,
    x: TensorOperand,
    weights: TensorOperand,
    *others: TensorOperand,
    stride: PairLike,
    padding: PaddingLike,
    dilation: PairLike,
    groups: int,
    layout: ImageLayout,
    **options: Any,
) -> TensorOperand:
    channel_count = parse_image_shape(x.shape, layout)[-1]
    weights_description = f"weights has shape {weights.shape}, which for layout {layout} means {_WEIGHTS_AXES[layout]}"
    if len(weights.shape) != 4:
        raise QuantalError(f"{weights_description} and must have 4 axes.")
    output_channel_count, height, width, group_channel_count = reorder_to_nhwc(weights.shape, layout)
    group_count = parse_integer(groups, "groups")
    if group_count < 1 or channel_count % group_count:
        raise QuantalError(f"groups is {groups}, but must be a positive divisor of the {channel_count} channels of x.")
    if group_channel_count * group_count != channel_count:
        is_litert_depthwise = layout == "NHWC" and output_channel_count == 1 and group_count == channel_count
        hint = " For LiteRT's depthwise weights, pass weights.transpose(3, 1, 2, 0)." if is_litert_depthwise else ""
        raise QuantalError(
            f"{weights_description}, but x has {channel_count} channels and groups is {groups}, so in / groups must be "
            f"{channel_count // group_count}.{hint}"
        )
    if output_channel_count % group_count:
        raise QuantalError(f"{weights_description}, but groups is {groups}, which does not divide out.")
    if not height or not width:
        raise QuantalError(f"{weights_description}, but height and width must be at least 1.")
    geometry = compute_window_geometry(x.shape, (height, width), stride, padding, dilation, layout)
    rows, columns, axes = geometry.rows, geometry.columns, reorder_to_nhwc(range(4), layout)
    layer = IntegerLayer(
        lowering,
        "conv2d",
        LayerTensor("x", x, axes),
        LayerTensor("weights", weights, (None, *axes)),
        others,
        geometry.get_output_shape(output_channel_count),
        axes,
        stride=(rows.stride, columns.stride),
        dilation=(rows.dilation, columns.dilation),
        padding=(rows.pad_before, columns.pad_before),
        group_count=group_count,
        **options,
    )
    return layer.lower()


_CONV2D = Operator("conv2d", _lower_conv2d, convert_layer_scalar)


@overload
def conv2d(  # type: ignore[overload-overlap]  # "accumulator" is a str, as the names of types are.
    x: Input[ResultArray],
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    to: QParams | Literal["accumulator"],
    **options: Unpack[ConvolutionOptions],
) -> QTensor[ResultArray]: ...
@overload
def conv2d(
    x: Input[ResultArray],
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    to: PlainType = None,
    **options: Unpack[ConvolutionOptions],
) -> ResultArray: ...
@operator_function
def conv2d(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: PairLike = 1,
    padding: PaddingLike = "valid",
    dilation: PairLike = 1,
    groups: int = 1,
    layout: ImageLayout = "NHWC",
    to: QParams | Literal["accumulator"] | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Convolve quantized images: the exact sum of (x - zx) * (weights - zw) plus the bias, rescaled to `to`.

    Args:
        x: An int8, uint8 or int16 QTensor with one scale, and four axes in the order of `layout`.
        weights: An int8, uint8, int4 or uint4 QTensor with scales per tensor or per output channel. Its axes are
            [out, height, width, in / groups] for "NHWC", and [out, in / groups, height, width] for "NCHW".
            If `x` and `weights` are plain integer arrays, the result has their plain sums.
        bias: One value for each output channel: integers in the accumulator's scale, or floats, which are quantized.
        stride: The distance between windows, as an integer or (height, width).
        padding: "valid", "same", an integer, (height, width) or ((top, bottom), (left, right)). Its value is 0.
        dilation: The distance between taps, as an integer or (height, width).
        groups: The number of channel groups. For a depthwise convolution, the number of channels of `x`.
        layout: "NHWC" or "NCHW", for `x` and the result.
        to: A QParams, a float type (float32 by default), or "accumulator" for the sums as a QTensor.
        runtime: The profile whose rescaling to reproduce, such as "xnnpack".
        device: The device to run on, such as "cuda". The default is that of the operands.
        out: An array to write the result's codes or values to.

    Returns:
        A QTensor for a QParams or "accumulator", and otherwise an array.

    Raises:
        QuantalError: The shapes, types or scales are incompatible, or a sum could overflow the accumulator.

    >>> import numpy as np
    >>> conv2d(np.int8([1, 2, 3]).reshape(1, 1, 3, 1), np.int8([10, 1]).reshape(1, 1, 2, 1)).ravel().tolist()
    [12, 23]
    """
    return create_layer_call(
        _CONV2D,
        (x, weights),
        bias,
        to,
        out,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout=layout,
        runtime=runtime,
        device=device,
    )

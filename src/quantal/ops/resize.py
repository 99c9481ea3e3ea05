"""resize: bilinear and nearest-neighbour resampling of images."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, get_args, overload

import numpy as np

from quantal.dispatch import Call, Lowering, Operator, TensorOperand, operator_function
from quantal.dtypes import FLOAT32
from quantal.errors import QuantalError
from quantal.formulas.pooling import create_copy_reduction
from quantal.formulas.resampling import (
    AxisSampling,
    CoordinateMode,
    ImageSampling,
    NearestMode,
    compute_nearest_indices,
    create_interpolation,
)
from quantal.formulas.runtimes.layers.resize import (
    BILINEAR_KERNELS,
    LITERT_NEAREST_MODES,
    NEAREST_KERNELS,
    BilinearFormula,
    NearestFormula,
)
from quantal.formulas.runtimes.layers.selection import select_formula
from quantal.formulas.storage import get_input_storage
from quantal.graph.templates.window import create_single_taps
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.layer_lowering import (
    NARROW_INTEGERS,
    LayerOutput,
    Window,
    check_target,
    get_input_format,
    launch_weighted_sum,
    launch_window,
)
from quantal.ops.window_geometry import ImageLayout, PairLike, build_image_shape, parse_image_shape, parse_pair
from quantal.params import QParams
from quantal.tensor import QTensor

ResizeMode = Literal["bilinear", "nearest"]

_MAX_SIZE = 2**22  # Positions up to here are exact in float32, and products of weights fit int64.


def _lower_resize(
    lowering: Lowering,
    x: TensorOperand,
    *,
    size: PairLike,
    mode: ResizeMode,
    coordinate_mode: CoordinateMode,
    nearest_mode: NearestMode,
    scales: tuple[float, float] | None,
    layout: str,
    runtime: str | None,
) -> TensorOperand:
    for name, value, choices in (
        ("mode", mode, get_args(ResizeMode)),
        ("coordinate_mode", coordinate_mode, get_args(CoordinateMode)),
        ("nearest_mode", nearest_mode, get_args(NearestMode)),
    ):
        if value not in choices:
            raise QuantalError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
    batch_size, *input_sizes, channel_count = parse_image_shape(x.shape, layout)
    height, width = parse_pair("size", size)
    if min(input_sizes) < 1 or max(*input_sizes, height, width) > _MAX_SIZE:
        raise QuantalError(f"x has size {tuple(input_sizes)} and size is {size}, but both must be 1 to {_MAX_SIZE}.")
    if scales is not None and not (len(scales) == 2 and all(1 / _MAX_SIZE <= scale <= _MAX_SIZE for scale in scales)):
        raise QuantalError(f"scales is {scales}, but must be two numbers from 1/{_MAX_SIZE} to {_MAX_SIZE}.")
    if runtime is not None and [height, width] == input_sizes:
        scales = None  # ONNX Runtime then copies its input, whatever the scales.
    samplings = [
        AxisSampling(input_size, output_size, coordinate_mode, nearest_mode, scale)
        for input_size, output_size, scale in zip(input_sizes, (height, width), scales or (None, None), strict=True)
    ]
    is_nearest, name = mode == "nearest", f"{mode} resize"
    source = get_input_format(name, x, None if is_nearest else NARROW_INTEGERS)
    check_target(lowering, [x])
    shape = build_image_shape(layout, batch_size, height, width, channel_count)
    y = LayerOutput(lowering, shape, [x], x.dtype if is_nearest and not x.quantization else FLOAT32, runtime)
    if is_nearest:
        compute_indices: NearestFormula = compute_nearest_indices
        if runtime is not None:
            compute_indices = select_formula(NEAREST_KERNELS, name, runtime, source, y.format)
        rows, columns = (
            create_single_taps(np.minimum(compute_indices(axis), axis.input_size - 1)) for axis in samplings
        )
        reduction = create_copy_reduction(get_input_storage(x.dtype).dtype, source, y.format)
        launch_window(lowering, reduction, x, Window(rows, columns, layout), y.destination)
    else:
        create_formula: BilinearFormula = create_interpolation
        if runtime is not None:
            create_formula = select_formula(BILINEAR_KERNELS, name, runtime, source, y.format)
        compute_taps, formula = create_formula(source, y.format, ImageSampling(samplings[0], samplings[1], layout))
        rows, columns = map(compute_taps, samplings)
        launch_weighted_sum(lowering, formula, x, Window(rows, columns, layout), y.destination)
    return y.finish()


_configure_resize = Operator("resize", _lower_resize).create_configurer(
    "size", "mode", "coordinate_mode", "nearest_mode", "scales", "layout", "runtime", "device"
)


@overload
def resize(
    x: Input[ResultArray],
    size: PairLike,
    mode: ResizeMode = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    layout: ImageLayout = "NHWC",
    to: QParams,
    **options: Unpack[LayerOptions],
) -> QTensor[ResultArray]: ...
@overload
def resize(
    x: Input[ResultArray],
    size: PairLike,
    mode: ResizeMode = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    layout: ImageLayout = "NHWC",
    to: PlainType = None,
    **options: Unpack[LayerOptions],
) -> ResultArray: ...
@operator_function
def resize(
    x: TensorLike,
    size: PairLike,
    mode: ResizeMode = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    layout: ImageLayout = "NHWC",
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Resample images to another height and width, without antialiasing.

    Output index i samples the input at i * input size / output size, unless one of the two options is set.

    Args:
        x: A batch of images: a per-tensor QTensor or a plain array, of 8-bit or 16-bit integers.
            "nearest" takes any other plain array too.
        size: The result's (height, width), or an integer for both.
        mode: "bilinear" or "nearest".
        align_corners: The first and last samples of the result and of x coincide.
        half_pixel_centers: Samples lie at the centres of the pixels, as in OpenCV and PyTorch.
        layout: The order of the axes of x and of the result: "NHWC" or "NCHW".
        to: The result's QParams or type. It defaults to float32, but "nearest" keeps the type of a plain array.
        runtime: The profile whose formula to use. Every runtime requires x's scale and zero point in `to`.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: An argument is invalid, both options are set, or the profile does not cover the call.

    >>> resize(np.uint8([0, 10])[None, None, :, None], (1, 5), align_corners=True).ravel().tolist()
    [0.0, 2.5, 5.0, 7.5, 10.0]
    """
    if align_corners and half_pixel_centers:
        raise QuantalError("align_corners and half_pixel_centers are both True, but they exclude each other.")
    coordinate_mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return Call(
        _configure_resize(
            size, mode, coordinate_mode, LITERT_NEAREST_MODES[coordinate_mode], None, layout, runtime, device
        ),
        (x,),
        to,
        out,
        1,
    )


@operator_function
def resize_onnx(
    x: TensorLike,
    size: PairLike,
    mode: ResizeMode = "nearest",
    *,
    coordinate_mode: CoordinateMode = "half_pixel",
    nearest_mode: NearestMode = "round_prefer_floor",
    scales: Sequence[float] | None = None,
    layout: ImageLayout = "NCHW",
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Internal: `resize` with the attributes of ONNX's Resize. `scales` are those of the height and the width."""
    return Call(
        _configure_resize(size, mode, coordinate_mode, nearest_mode, scales, layout, runtime, device), (x,), to, out, 1
    )

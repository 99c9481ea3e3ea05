"""max_pool2d, avg_pool2d, mean and arg_max."""

import math
from collections.abc import Sequence
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from quantal.dispatch import Call, Lowering, Operator, TensorOperand, operator_function
from quantal.dtypes import FLOAT32, INT32, INT64, DType
from quantal.errors import QuantalError
from quantal.formulas.pooling import (
    WeightedSum,
    create_average,
    create_maximum_reduction,
    select_sum_dtype,
    trace_arg_max,
)
from quantal.formulas.runtimes.layers.pooling import AVERAGE_POOL_KERNELS, MAX_POOL_KERNELS, MEAN_KERNELS, Averaging
from quantal.formulas.runtimes.layers.selection import select_formula
from quantal.graph.expr import argument
from quantal.graph.templates.row_reduction import RowProgramBuilder
from quantal.graph.templates.window import AxisTaps
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.layer_lowering import (
    NARROW_INTEGERS,
    LayerOutput,
    Window,
    check_target,
    get_input_format,
    launch_row_reduction,
    launch_separable_window,
    launch_weighted_sum,
    parse_axes,
    restore_axes,
)
from quantal.ops.window_geometry import (
    ImageLayout,
    PaddingLike,
    PairLike,
    WindowAxis,
    WindowGeometry,
    compute_window_geometry,
)
from quantal.params import QParams
from quantal.slicing import View
from quantal.tensor import QTensor

type Axes = int | Sequence[int] | None

# Thresholds for computing a mean in two launches, the first of which stores several partial sums for each row.
_MIN_SPLIT_COUNT = 2048
_MIN_CPU_ROW_COUNT = 32  # Adjacent in memory.
_MIN_GPU_ROW_COUNT = 1024
_MAX_PART_COUNT = 256


def _count_taps_before(axis: WindowAxis, outputs: NDArray[Any], index: int) -> Any:
    """For each of `outputs`, the number of taps of its window that precede the input's `index`."""
    return np.clip(-((outputs * axis.stride - axis.pad_before - index) // axis.dilation), 0, axis.window)


def _count_input_taps(axis: WindowAxis, outputs: NDArray[Any]) -> Any:
    counts = _count_taps_before(axis, outputs, axis.input_size) - _count_taps_before(axis, outputs, 0)
    if counts.min() == 0:
        raise QuantalError(
            f"With padding ({axis.pad_before}, {axis.pad_after}), window {axis.window} and dilation {axis.dilation}, "
            f"window {outputs[counts.argmin()]} holds no element of x. Pass less padding than the window."
        )
    return counts


def _compute_taps(axis: WindowAxis, count_include_pad: bool = False) -> AxisTaps:
    _count_input_taps(axis, np.array([0, axis.output_size - 1]))  # Excessive padding fails before any large table.
    outputs = np.arange(axis.output_size)
    counts, first_taps = _count_input_taps(axis, outputs), _count_taps_before(axis, outputs, 0)
    taps, starts = np.arange(counts.max()), outputs * axis.stride - axis.pad_before
    indices = starts[:, None] + (first_taps[:, None] + np.minimum(taps, counts[:, None] - 1)) * axis.dilation
    divisors = _count_taps_before(axis, outputs, axis.input_size + axis.pad_after) if count_include_pad else counts
    return AxisTaps(indices, (taps < counts[:, None]).astype(np.int64), divisors)


def _compute_geometry(x: TensorOperand, window: PairLike, stride: PairLike | None, **options: Any) -> WindowGeometry:
    return compute_window_geometry(x.shape, window, window if stride is None else stride, **options)


def _lower_max_pool(lowering: Lowering, x: TensorOperand, *, runtime: str | None, **options: Any) -> TensorOperand:
    geometry, source = _compute_geometry(x, **options), get_input_format("max_pool2d", x, (*NARROW_INTEGERS, INT32))
    check_target(lowering, [x])
    y = LayerOutput(lowering, geometry.get_output_shape(), [x], FLOAT32 if x.quantization else x.dtype, runtime)
    if runtime is not None:
        select_formula(MAX_POOL_KERNELS, "max_pool2d", runtime, source, y.format)
    window = Window(_compute_taps(geometry.rows), _compute_taps(geometry.columns), geometry.layout)
    reduction = create_maximum_reduction(source, y.format)
    launch_separable_window(lowering, reduction, reduction, x, window, y.destination)
    return y.finish()


def _lower_average_pool(
    lowering: Lowering, x: TensorOperand, *, count_include_pad: bool, runtime: str | None, **options: Any
) -> TensorOperand:
    geometry, source = _compute_geometry(x, **options), get_input_format("avg_pool2d", x)
    check_target(lowering, [x])
    y = LayerOutput(lowering, geometry.get_output_shape(), [x], runtime=runtime)
    axes = geometry.rows, geometry.columns
    is_padded = any(axis.pad_before or axis.pad_after for axis in axes)
    is_global = not is_padded and all(axis.window == axis.input_size for axis in axes)
    averaging = Averaging(geometry.rows.window * geometry.columns.window, is_global, count_include_pad)
    formula = (
        create_average(source, y.format)
        if runtime is None
        else select_formula(AVERAGE_POOL_KERNELS, "avg_pool2d", runtime, source, y.format)(source, y.format, averaging)
    )
    if is_global and isinstance(formula, WeightedSum):
        _launch_mean(lowering, formula, x, [geometry.layout.index(name) for name in "HW"], y.destination)
    else:
        rows, columns = (_compute_taps(axis, count_include_pad) for axis in axes)
        launch_weighted_sum(lowering, formula, x, Window(rows, columns, geometry.layout), y.destination)
    return y.finish()


def _lower_mean(
    lowering: Lowering, x: TensorOperand, *, axis: Any, keepdims: bool, runtime: str | None
) -> TensorOperand:
    axes, source = parse_axes(axis, x.shape, allows_several=True), get_input_format("mean", x)
    check_target(lowering, [x])
    y = LayerOutput(lowering, _compute_reduced_shape("mean", x.shape, axes, keepdims), runtime=runtime)
    averaging = Averaging(math.prod(x.shape[index] for index in axes))
    formula = (
        create_average(source, y.format)
        if runtime is None
        else select_formula(MEAN_KERNELS, "mean", runtime, source, y.format)(source, y.format, averaging)
    )
    _launch_mean(lowering, formula, x, axes, y.destination if keepdims else restore_axes(y.destination, axes))
    return y.finish()


def _launch_mean(
    lowering: Lowering, formula: WeightedSum, x: TensorOperand, axes: Sequence[int], y: TensorOperand
) -> None:
    count = math.prod(x.shape[axis] for axis in axes)
    dtype = select_sum_dtype(x.dtype, count)
    x = _launch_partial_sums(lowering, x, axes, dtype)
    row = RowProgramBuilder(x.dtype)
    total = row.reduce("add", row.element.cast(dtype)) - argument(count * formula.zero_point, dtype)
    launch_row_reduction(lowering, row.build(formula.finish(total, argument(count, FLOAT32))), x, axes, y)


def _launch_partial_sums(lowering: Lowering, x: TensorOperand, axes: Sequence[int], dtype: DType) -> TensorOperand:
    """Return x, or a smaller tensor with the same sums if its rows are too few to fill the vectors or a GPU."""
    shape, strides, offset, _ = x.descriptor.view
    count = math.prod(shape[axis] for axis in axes)
    if count < _MIN_SPLIT_COUNT:
        return x
    axis = min((axis for axis in axes if shape[axis] > 1), key=lambda axis: abs(strides[axis]))
    if lowering.backend.is_gpu:
        has_few_rows = math.prod(shape) // count < _MIN_GPU_ROW_COUNT
    else:
        has_few_rows = 1 < abs(strides[axis]) < _MIN_CPU_ROW_COUNT
    part_count = next(n for n in range(min(_MAX_PART_COUNT, math.isqrt(count)), 0, -1) if shape[axis] % n == 0)
    if not has_few_rows or part_count == 1:
        return x
    # The axis becomes two. Its inner part moves to a new last axis, which is not reduced yet.
    split = View(
        (*shape[:axis], shape[axis] // part_count, *shape[axis + 1 :], part_count),
        (*strides[:axis], strides[axis] * part_count, *strides[axis + 1 :], strides[axis]),
        offset,
    )
    partial_shape = tuple(part_count if index == axis else 1 if index in axes else n for index, n in enumerate(shape))
    partial_sums = lowering.create_temporary(partial_shape, dtype, like=[x.with_view(View(partial_shape, strides))])
    partial_strides = partial_sums.descriptor.view.strides
    destination = View(
        (*partial_shape[:axis], 1, *partial_shape[axis + 1 :], part_count), (*partial_strides, partial_strides[axis])
    )
    row = RowProgramBuilder(x.dtype)
    program = row.build(row.reduce("add", row.element.cast(dtype)))
    launch_row_reduction(lowering, program, x.with_view(split), axes, partial_sums.with_view(destination))
    return partial_sums


def _lower_arg_max(
    lowering: Lowering, x: TensorOperand, *, axis: int, keepdims: bool, select_last_index: bool
) -> TensorOperand:
    axes, source = parse_axes(axis, x.shape), get_input_format("arg_max", x, (*NARROW_INTEGERS, INT32))
    dtype, row_length = lowering.to or INT64, x.shape[axes[0]]
    if not isinstance(dtype, DType) or dtype not in (INT32, INT64) or row_length > INT32.high:
        raise QuantalError(f"arg_max gives int32 or int64 indices below 2**31, but to is {dtype} for {x.shape}.")
    y = lowering.create_output(_compute_reduced_shape("arg_max", x.shape, axes, keepdims), dtype)
    program = trace_arg_max(source, row_length, dtype, select_last_index)
    launch_row_reduction(lowering, program, x, axes, y if keepdims else restore_axes(y, axes))
    return y


def _compute_reduced_shape(name: str, shape: tuple[int, ...], axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    if any(shape[axis] == 0 for axis in axes):
        raise QuantalError(f"x has shape {shape}, so its {name} over the axes {tuple(axes)} has no elements to reduce.")
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape) if keepdims or axis not in axes)


_configure_max_pool = Operator("max_pool2d", _lower_max_pool).create_configurer(
    "window", "stride", "padding", "layout", "dilation", "ceil_mode", "runtime", "device"
)
_configure_average_pool = Operator("avg_pool2d", _lower_average_pool).create_configurer(
    "window", "stride", "padding", "layout", "count_include_pad", "ceil_mode", "runtime", "device"
)
_configure_mean = Operator("mean", _lower_mean).create_configurer("axis", "keepdims", "runtime", "device")
_configure_arg_max = Operator("arg_max", _lower_arg_max).create_configurer(
    "axis", "keepdims", "select_last_index", "device"
)


@overload
def max_pool2d(
    x: Input[ResultArray],
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    to: QParams,
    **options: Unpack[LayerOptions],
) -> QTensor[ResultArray]: ...
@overload
def max_pool2d(
    x: Input[ResultArray],
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    to: PlainType = None,
    **options: Unpack[LayerOptions],
) -> ResultArray: ...
@operator_function
def max_pool2d(
    x: TensorLike,
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    dilation: PairLike = 1,
    ceil_mode: bool = False,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """The largest value in each window. Padding is ignored.

    Args:
        x: A batch of images: a per-tensor QTensor or a plain array, of 8-bit, 16-bit or int32 integers.
        window: Its size, as an integer or (height, width).
        stride: The distance between windows. It defaults to `window`.
        padding: "valid", "same", an integer, (height, width) or ((top, bottom), (left, right)).
        layout: The order of the axes of x and of the result: "NHWC" or "NCHW".
        dilation: The distance between the taps of a window.
        ceil_mode: Round the output size up, as ONNX and PyTorch can.
        to: The result's QParams or type. By default a QTensor gives float32, and a plain array keeps its type.
        runtime: The profile to reproduce. Every runtime requires x's scale and zero point in `to`.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: An argument is invalid, a window holds no element of x, or the profile does not cover the call.

    >>> max_pool2d(np.int8([[1, 5, 2, 0], [3, 4, 9, 7]])[None, :, :, None], 2).ravel().tolist()
    [5, 9]
    """
    return Call(
        _configure_max_pool(window, stride, padding, layout, dilation, ceil_mode, runtime, device), (x,), to, out, 1
    )


@overload
def avg_pool2d(
    x: Input[ResultArray],
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    count_include_pad: bool = False,
    ceil_mode: bool = False,
    to: QParams,
    **options: Unpack[LayerOptions],
) -> QTensor[ResultArray]: ...
@overload
def avg_pool2d(
    x: Input[ResultArray],
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    count_include_pad: bool = False,
    ceil_mode: bool = False,
    to: PlainType = None,
    **options: Unpack[LayerOptions],
) -> ResultArray: ...
@operator_function
def avg_pool2d(
    x: TensorLike,
    window: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = "valid",
    layout: ImageLayout = "NHWC",
    *,
    count_include_pad: bool = False,
    ceil_mode: bool = False,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """The mean of each window: (float32(sum of (q - z)) / n) * s, quantized to `to`. Equal scales cancel.

    Args:
        x: A batch of images: a per-tensor QTensor or a plain array, of 8-bit or 16-bit integers.
        window: Its size, as an integer or (height, width).
        stride: The distance between windows. It defaults to `window`.
        padding: "valid", "same", an integer, (height, width) or ((top, bottom), (left, right)).
        layout: The order of the axes of x and of the result: "NHWC" or "NCHW".
        count_include_pad: Whether n counts the padding, whose value is 0. PyTorch's default is True.
        ceil_mode: Round the output size up, as ONNX and PyTorch can.
        to: The result's QParams or type. It defaults to float32.
        runtime: The profile whose formula to use.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: An argument is invalid, a window holds no element of x, or the profile does not cover the call.

    >>> avg_pool2d(np.int8([[1, 5, 2, 0], [3, 4, 9, 7]])[None, :, :, None], 2).ravel().tolist()
    [3.25, 4.5]
    """
    return Call(
        _configure_average_pool(window, stride, padding, layout, count_include_pad, ceil_mode, runtime, device),
        (x,),
        to,
        out,
        1,
    )


@overload
def mean(
    x: Input[ResultArray], axis: Axes = (1, 2), keepdims: bool = False, *, to: QParams, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def mean(
    x: Input[ResultArray],
    axis: Axes = (1, 2),
    keepdims: bool = False,
    *,
    to: PlainType = None,
    **options: Unpack[LayerOptions],
) -> ResultArray: ...
@operator_function
def mean(
    x: TensorLike,
    axis: Axes = (1, 2),
    keepdims: bool = False,
    *,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """The mean over some axes: (float32(sum of (q - z)) / n) * s, quantized to `to`. Equal scales cancel.

    Args:
        x: A per-tensor QTensor or a plain array, of 8-bit or 16-bit integers.
        axis: The axes to reduce, or None for all. The default is the height and the width of NHWC images.
        keepdims: Whether the reduced axes stay in the result, with extent 1.
        to: The result's QParams or type. It defaults to float32.
        runtime: The profile whose formula to use. For ONNX Runtime that is QLinearGlobalAveragePool's.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: An argument is invalid, a reduced axis is empty, or the profile does not cover the call.

    >>> mean(np.uint8([[1, 2], [250, 255]]), axis=1).tolist()
    [1.5, 252.5]
    """
    return Call(_configure_mean(axis, keepdims, runtime, device), (x,), to, out, 1)


@operator_function
def arg_max(
    x: TensorLike,
    axis: int = -1,
    keepdims: bool = False,
    *,
    select_last_index: bool = False,
    to: QParams | PlainType = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Internal: the index of the largest value along `axis`, as int64 or, with `to`, int32. All runtimes agree."""
    return Call(_configure_arg_max(axis, keepdims, select_last_index, device), (x,), to, out, 1)

"""What pooling, softmax and resize share: their operands' formats, and the launches of the two loop templates."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quantal.arrays import compute_dense_strides
from quantal.dispatch import Lowering, ParamsOperand, TensorOperand
from quantal.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, DType
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import convert_tensor
from quantal.formulas.codec import Format, Tensor
from quantal.formulas.pooling import WeightedSum, create_sum_reduction, replace_division, select_sum_dtype
from quantal.formulas.storage import get_input_storage
from quantal.graph.expr import Expr, argument
from quantal.graph.program import Program
from quantal.graph.templates.row_reduction import RowProgramBuilder, RowReductionTemplate
from quantal.graph.templates.window import AxisTaps, WindowReduction, WindowTemplate, create_single_taps
from quantal.ops.window_geometry import reorder_to_nhwc
from quantal.params import BlockFormat, Scheme
from quantal.slicing import View

NARROW_INTEGERS = (INT8, UINT8, INT16, UINT16)

_MIN_TWO_PASS_SIZE = 4096  # Output elements. Below it, a second launch costs more than it saves.
_MIN_FLAT_ROW_LENGTH = 16


def parse_axes(axis: Any, shape: tuple[int, ...], allows_several: bool = False) -> tuple[int, ...]:
    """Return the non-negative axes that the argument `axis` names, in ascending order."""
    if allows_several and axis is None:
        return tuple(range(len(shape)))
    try:
        axes = list(map(operator.index, axis if allows_several and isinstance(axis, tuple) else [axis]))
    except TypeError:
        expected = "an integer, a tuple of integers or None" if allows_several else "an integer"
        raise QuantalError(f"axis is {axis!r}, but must be {expected}.") from None
    if not all(-len(shape) <= index < len(shape) for index in axes):
        raise QuantalError(f"axis is {axis}, but the input of shape {shape} has {len(shape)} axes.")
    if len(distinct := {index % len(shape) for index in axes}) < len(axes):
        raise QuantalError(f"axis is {axis}, which names an axis twice.")
    return tuple(sorted(distinct))


def is_per_tensor(quantization: ParamsOperand) -> bool:
    """Whether one scale and one zero point, which is itself a code, describe unpacked integer codes."""
    scheme = quantization.scheme
    return (
        isinstance(scheme, Scheme)
        and scheme.dtype.is_integer
        and not (scheme.grid or scheme.dtype.is_packed or scheme.zero_point_dtype.is_float)
        and scheme.zero_point_fits
    )


def create_constant_format(dtype: DType, quantization: ParamsOperand | None) -> Format:
    """Return a format whose per-tensor parameters are constants of the kernel."""
    if quantization is None:
        return Format(dtype)
    params = quantization.params
    constants = argument(params.scale, FLOAT32), argument(params.zero_point, INT32)
    return Format(dtype, quantization.scheme, constants, params)


def get_input_format(name: str, x: TensorOperand, dtypes: Sequence[DType] | None = NARROW_INTEGERS) -> Format:
    """Validate the input of the operator `name`. With `dtypes` None, it may have any type that is not packed."""
    if x.quantization and not is_per_tensor(x.quantization):
        raise QuantalError(
            f"x has the parameters {x.params!r:.120}, but {name} takes integer codes of 8 bits or more, with one "
            "scale and a zero point that is a code. Convert it with qt.requantize."
        )
    if x.dtype.is_packed or (dtypes is not None and x.dtype not in dtypes):
        raise QuantalError(
            f"x is {x.dtype}, but {name} takes {', '.join(map(str, dtypes or NARROW_INTEGERS))} codes or arrays. "
            "Convert it with qt.quantize."
        )
    return create_constant_format(x.dtype, x.quantization)


class LayerOutput:
    """The result of a layer. The kernel stores elements of `format` in `destination`.

    For a target with several scales or packed codes, that is a float32 temporary, which `finish` quantizes.
    """

    def __init__(
        self,
        lowering: Lowering,
        shape: tuple[int, ...],
        like: Sequence[TensorOperand] = (),
        default_target: ParamsOperand | DType = FLOAT32,
        runtime: str | None = None,
    ) -> None:
        """The result's axes have the order in memory of those of the operand in `like`, whose rank is the same."""
        target, self._lowering = lowering.to or default_target, lowering
        like = [x.with_view(x.descriptor.view._replace(shape=shape)) for x in like]
        self._result = self.destination = lowering.create_output(shape, target, like=like)
        if isinstance(target, ParamsOperand) and not is_per_tensor(target):
            if runtime is not None:
                raise QuantalError(
                    f"to is {target.params!r:.120}, but runtime={runtime!r} needs integer codes with one scale."
                )
            self.destination = lowering.create_temporary(shape, FLOAT32, like=like)
        self.format = create_constant_format(self.destination.dtype, self.destination.quantization)

    def finish(self) -> TensorOperand:
        if self.destination is not self._result:
            self._lowering.launch_elementwise(convert_values, [self.destination], self._result)
        return self._result


def check_target(lowering: Lowering, inputs: Iterable[TensorOperand]) -> None:
    """Reject a `to` that no layer can produce from `inputs`."""
    if isinstance(lowering.to, ParamsOperand) and isinstance(lowering.to.scheme, BlockFormat):
        raise QuantalError(f"to is {lowering.to.scheme}, which only qt.quantize encodes. Apply that to the result.")
    if isinstance(lowering.to, DType) and lowering.to.is_integer and any(x.quantization for x in inputs):
        raise QuantalError(
            f"to is {lowering.to}, which could mean the values or the codes of a quantized input. "
            "Pass a qt.QParams as to, or pass t.codes to compute on the codes."
        )


def convert_values(x: Tensor, *, to: Format) -> Expr:
    return convert_tensor(x, to=to, rule="half_away")


def strip_params(operand: TensorOperand) -> TensorOperand:
    """Return the codes of an unpacked operand as a plain array."""
    return replace(operand, descriptor=replace(operand.descriptor, scheme=None), quantization=None)


def launch_copy(lowering: Lowering, source: TensorOperand, destination: TensorOperand) -> None:
    """Copy unpacked elements or codes as they are."""
    loops = _merge_axes(source.descriptor.view, destination.descriptor.view, range(len(source.shape)))
    if not lowering.backend.is_gpu and 2 <= len(loops) <= 3 and loops[-1][1:] == (1, 1) and 0 not in source.shape:
        # The row template starts a row in less time than an elementwise kernel does.
        row = RowProgramBuilder(get_input_storage(source.dtype).dtype)
        _launch_rows(lowering, row.build(row.element), source, loops[:-1], loops[-1], destination)
        return
    lowering.launch_elementwise(lambda x, to: x.element, [strip_params(source)], strip_params(destination))


class _MergedAxis(NamedTuple):
    extent: int
    input_stride: int
    output_stride: int


_UNIT_AXIS = _MergedAxis(1, 1, 1)


def _merge_axes(x: View, y: View, axes: Iterable[int]) -> list[_MergedAxis]:
    """Return `axes` as the fewest loops, from the largest input stride to the smallest. y may have extents of 1."""
    loops = [_MergedAxis(x.shape[a], x.strides[a], y.strides[a] * (y.shape[a] > 1)) for a in axes if x.shape[a] > 1]
    merged: list[_MergedAxis] = []
    for loop in sorted(loops, key=lambda loop: -abs(loop.input_stride)):
        if merged and merged[-1][1:] == (loop.extent * loop.input_stride, loop.extent * loop.output_stride):
            loop = loop._replace(extent=loop.extent * merged.pop().extent)
        merged.append(loop)
    return merged


def restore_axes(y: TensorOperand, axes: Sequence[int]) -> TensorOperand:
    """Return a view of y with new axes of extent 1 at the ascending positions `axes`."""
    view = y.descriptor.view
    shape, strides = list(view.shape), list(view.strides)
    for axis in axes:
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return y.with_view(View(tuple(shape), tuple(strides), view.offset))


def launch_row_reduction(
    lowering: Lowering, program: Program, x: TensorOperand, axes: Sequence[int], y: TensorOperand
) -> None:
    """Reduce x over `axes`. y has the shape of x or, for one result per row, extents of 1 on those axes."""
    if 0 in y.shape:
        return
    source, destination = x.descriptor.view, y.descriptor.view
    kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept, reduced = _merge_axes(source, destination, kept_axes), _merge_axes(source, destination, axes)
    if len(kept) > 2 or len(reduced) > 1:

        def create_dense(operand: TensorOperand) -> TensorOperand:
            view = View(operand.shape, compute_dense_strides(operand.shape, [*kept_axes, *axes]))
            return lowering.create_temporary(operand.shape, operand.dtype).with_view(view)

        dense_x, dense_y = create_dense(x), create_dense(y)
        launch_copy(lowering, x, dense_x)
        launch_row_reduction(lowering, program, dense_x, axes, dense_y)
        launch_copy(lowering, dense_y, y)
        return
    _launch_rows(lowering, program, x, kept, reduced[0] if reduced else _UNIT_AXIS, y)


def _launch_rows(
    lowering: Lowering,
    program: Program,
    x: TensorOperand,
    kept: Sequence[_MergedAxis],
    row: _MergedAxis,
    y: TensorOperand,
) -> None:
    outer, inner, *_ = *kept, _UNIT_AXIS, _UNIT_AXIS
    shape, input_strides, output_strides = zip(outer, row, inner, strict=True)
    template = RowReductionTemplate(
        View(shape, input_strides, x.descriptor.view.offset),
        View(shape, output_strides, y.descriptor.view.offset),
        program,
    )
    lowering.launch_template(template, x.data, y.data)


class Window(NamedTuple):
    """The taps of both spatial axes, and the layout of the images."""

    rows: AxisTaps
    columns: AxisTaps
    layout: str


def launch_window(
    lowering: Lowering, reduction: WindowReduction, x: TensorOperand, window: Window, y: TensorOperand
) -> None:
    """Apply `reduction` to every window of x."""
    source, destination = (
        View(reorder_to_nhwc(view.shape, window.layout), reorder_to_nhwc(view.strides, window.layout), view.offset)
        for view in (x.descriptor.view, y.descriptor.view)
    )
    rows, columns, _ = window
    is_vertical = columns.tap_count == 1 and np.array_equal(columns.indices.ravel(), range(source.shape[2]))
    if is_vertical and not (np.ptp(columns.divisors) or np.ptp(columns.weights)):
        # Columns are then independent, like channels. Where they are contiguous, they make one long vector.
        for batch_axes, lane_axes in (((0,), (2, 3)), ((0, 3), (2,))):
            batches, lanes = (_merge_axes(source, destination, axes) for axes in (batch_axes, lane_axes))
            if len(batches) <= 1 and len(lanes) == 1 and lanes[0][1:] == (1, 1) and lanes[0][0] >= _MIN_FLAT_ROW_LENGTH:
                batch = batches[0] if batches else _MergedAxis(1, 0, 0)
                source, destination = (
                    View(
                        (batch.extent, view.shape[1], 1, lanes[0].extent), (stride, view.strides[1], 0, 1), view.offset
                    )
                    for view, stride in zip((source, destination), batch[1:], strict=True)
                )
                columns = AxisTaps(*(table[:1] for table in columns))
                break
    program = reduction.trace(get_input_storage(x.dtype).dtype)
    template = WindowTemplate(source, destination, rows, columns, program, reduction.tap_order)
    lowering.launch_template(template, x.data, y.data)


def launch_separable_window(
    lowering: Lowering,
    reduction: WindowReduction,
    partial_reduction: WindowReduction,
    x: TensorOperand,
    window: Window,
    y: TensorOperand,
) -> None:
    """Like `launch_window`, in a horizontal and a vertical pass where that reads fewer taps.

    `partial_reduction` must combine accumulators of `reduction` as `reduction` combines elements.
    """
    rows, columns, layout = window
    height = reorder_to_nhwc(x.shape, layout)[1]
    # In the unit of one tap, storing and reloading an intermediate result costs about 1.
    two_pass_cost = height * (columns.tap_count + 1) + rows.output_size * rows.tap_count
    if np.prod(y.shape) < _MIN_TWO_PASS_SIZE or two_pass_cost >= rows.output_size * rows.tap_count * columns.tap_count:
        return launch_window(lowering, reduction, x, window, y)
    shape = list(y.shape)
    shape[layout.index("H")] = height
    like = [y.with_view(y.descriptor.view._replace(shape=tuple(shape)))]
    partial_results = lowering.create_temporary(tuple(shape), reduction.initial.dtype, like=like)
    horizontal = window._replace(rows=create_single_taps(np.arange(height)))
    launch_window(lowering, reduction._replace(finish=lambda total, _: total), x, horizontal, partial_results)
    same_columns = create_single_taps(np.arange(columns.output_size))._replace(divisors=columns.divisors)
    launch_window(lowering, partial_reduction, partial_results, window._replace(columns=same_columns), y)


def launch_weighted_sum(
    lowering: Lowering, formula: WeightedSum | WindowReduction, x: TensorOperand, window: Window, y: TensorOperand
) -> None:
    """Compute an average or an interpolation over every window of x."""
    if isinstance(formula, WindowReduction):
        return launch_window(lowering, formula, x, window, y)
    row_weight, column_weight = (int(taps.weights.sum(axis=1).max()) for taps in window[:2])
    dtype = select_sum_dtype(x.dtype, row_weight * column_weight)
    if not any((taps.divisors & taps.divisors - 1).any() for taps in window[:2]):
        formula = replace_division(formula)
    is_weighted = any((taps.weights != 1).any() for taps in window[:2])
    partial_reduction = create_sum_reduction(formula._replace(zero_point=0), dtype, is_weighted)
    launch_separable_window(
        lowering, create_sum_reduction(formula, dtype, is_weighted), partial_reduction, x, window, y
    )

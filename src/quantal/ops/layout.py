"""pad and concatenate: elementwise launches that each fill a region of the result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from quantal.dispatch import Call, Lowering, Operator, ParamsOperand, TensorOperand, operator_function
from quantal.dtypes import FLOAT32, UINT8, DType
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, encode
from quantal.formulas.pooling import convert_element, has_same_encoding
from quantal.formulas.runtimes.layers.layout import CONCATENATE_KERNELS, PAD_KERNELS, ConversionFormula
from quantal.formulas.runtimes.layers.selection import select_formula
from quantal.graph.expr import Expr, literal
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.layer_lowering import (
    LayerOutput,
    check_target,
    convert_values,
    create_constant_format,
    get_input_format,
    is_per_tensor,
    launch_copy,
    parse_axes,
    strip_params,
)
from quantal.params import QParams, Scheme
from quantal.reshaping import transpose_params
from quantal.slicing import View
from quantal.tensor import QTensor

type Widths = int | Sequence[int] | Sequence[Sequence[int]] | NDArray[np.integer[Any]]

_MAX_OVERWRITTEN_SIZE = 1 << 15  # Up to this size, filling the whole result is faster than filling each border.


def _select_region(operand: TensorOperand, axis: int, start: int, extent: int) -> TensorOperand:
    shape, strides, offset, _ = operand.descriptor.view
    return operand.with_view(View((*shape[:axis], extent, *shape[axis + 1 :]), strides, offset + start * strides[axis]))


def _launch_conversion(
    lowering: Lowering, x: TensorOperand, region: TensorOperand, formula: ConversionFormula = convert_element
) -> None:
    """Store x in a region of the result, whose parameters are per tensor."""
    if x.quantization and not is_per_tensor(x.quantization):
        return lowering.launch_elementwise(convert_values, [x], region)
    source, target = (create_constant_format(operand.dtype, operand.quantization) for operand in (x, region))
    if has_same_encoding(source, target):
        if not (target.scheme and target.scheme.code_range):
            return launch_copy(lowering, x, region)
        formula = convert_element
    lowering.launch_elementwise(lambda x, to: formula(x.element, x.format, to), [x], region, reads_params=True)


def _lower_pad(lowering: Lowering, x: TensorOperand, *, widths: Any, runtime: str | None) -> TensorOperand:
    pairs = _parse_widths(widths, x.shape)
    check_target(lowering, [x])
    if lowering.to is None and x.quantization and not _is_paddable(x.quantization, pairs):
        raise QuantalError(
            f"x has the parameters {x.params!r:.120}, which pad cannot keep. It keeps codes with one scale, and codes "
            "of at most 16 bits with scales along an axis that is not padded. Pass parameters or a type as to."
        )
    shape = tuple(before + extent + after for extent, (before, after) in zip(x.shape, pairs, strict=True))
    if lowering.to is None and runtime is None and x.quantization and not is_per_tensor(x.quantization):
        return _pad_codes(lowering, x, x.quantization, pairs, shape)
    y = LayerOutput(lowering, shape, [x], x.quantization or x.dtype, runtime)
    if runtime is not None:
        select_formula(PAD_KERNELS, "pad", runtime, get_input_format("pad", x, None), y.format)
    interior, borders = y.destination, []
    for axis, (before, after) in enumerate(pairs):
        borders += [
            _select_region(interior, axis, 0, before),
            _select_region(interior, axis, shape[axis] - after, after),
        ]
        interior = _select_region(interior, axis, before, x.shape[axis])
    borders = [border for border in borders if 0 not in border.shape]
    for border in [y.destination] if len(borders) > 1 and math.prod(shape) <= _MAX_OVERWRITTEN_SIZE else borders:
        lowering.launch_elementwise(lambda to: _encode_zero(y.format), [], strip_params(border))
    if lowering.to is None and (not x.quantization or is_per_tensor(x.quantization)):
        launch_copy(lowering, x, interior)
    else:
        _launch_conversion(lowering, x, interior)
    return y.finish()


def _pad_codes(
    lowering: Lowering, x: TensorOperand, params: ParamsOperand, pairs: Sequence[Sequence[int]], shape: tuple[int, ...]
) -> TensorOperand:
    """Fill the result with each channel's code for 0, then copy the codes of x. Requantizing could change them."""
    y = lowering.create_output(shape, params, like=[x.with_view(x.descriptor.view._replace(shape=shape))])
    lowering.launch_elementwise(_encode_zero, [], y)
    interior = unpacked = lowering.create_temporary(shape, UINT8) if y.dtype.is_packed else y
    for axis, (before, _) in enumerate(pairs):
        interior = _select_region(interior, axis, before, x.shape[axis])
    if y.dtype.is_packed:
        for source, destination in (y, unpacked), (x, interior), (unpacked, y):
            lowering.launch_elementwise(_get_low_byte, [source], destination)
    else:
        launch_copy(lowering, x, interior)
    return y


def _is_paddable(quantization: ParamsOperand, pairs: Sequence[Sequence[int]]) -> bool:
    """Whether the parameters also describe the padded tensor."""
    scheme = quantization.scheme
    if not isinstance(scheme, Scheme) or scheme.block or (scheme.axis is not None and any(pairs[scheme.axis])):
        return False
    return scheme.dtype.bits <= 16 or is_per_tensor(quantization)


def _encode_zero(to: Format) -> Expr:
    return encode(literal(0, FLOAT32), to, "half_away")


def _parse_widths(widths: Any, shape: tuple[int, ...]) -> list[list[int]]:
    try:
        pairs = np.broadcast_to(np.array(widths), (len(shape), 2))
        if pairs.dtype.kind in "iu" and (pairs >= 0).all():
            return list(pairs.tolist())
    except ValueError:
        pass
    raise QuantalError(
        f"widths is {widths!r:.120}, but x of shape {shape} takes a non-negative integer, (before, after), "
        f"or {len(shape)} such pairs."
    )


def _lower_concatenate(lowering: Lowering, *inputs: TensorOperand, axis: int, runtime: str | None) -> TensorOperand:
    first = inputs[0]
    (axis,) = parse_axes(axis, first.shape)
    for index, x in enumerate(inputs):
        if len(x.shape) != len(first.shape) or any(np.delete(x.shape, axis) != np.delete(first.shape, axis)):
            raise QuantalError(
                f"tensors[{index}] has shape {x.shape} and tensors[0] has {first.shape}, "
                f"but they may differ only along axis {axis}."
            )
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in inputs), *first.shape[axis + 1 :])
    like = [first.with_view(first.descriptor.view._replace(shape=shape))]

    def fill_regions(y: TensorOperand, launch: Callable[[TensorOperand, TensorOperand], None]) -> None:
        start = 0
        for x in inputs:
            launch(x, _select_region(y, axis, start, x.shape[axis]))
            start += x.shape[axis]

    if lowering.to is None and runtime is None:
        y = lowering.create_output(shape, _join_params(inputs, axis), like=like)
        if not y.dtype.is_packed:
            fill_regions(y, partial(launch_copy, lowering))
            return y
        # A byte of the result may hold codes of two inputs, so the codes are joined unpacked.
        unpacked = lowering.create_temporary(shape, UINT8)
        fill_regions(unpacked, lambda x, region: lowering.launch_elementwise(_get_low_byte, [x], region))
        lowering.launch_elementwise(_get_low_byte, [unpacked], y)
        return y
    check_target(lowering, inputs)
    output = LayerOutput(lowering, shape, like, first.quantization or first.dtype, runtime)

    def launch_conversion(x: TensorOperand, region: TensorOperand) -> None:
        formula: ConversionFormula = convert_element
        if runtime is not None:
            source = get_input_format("concatenate", x, None)
            if lowering.to is None and not has_same_encoding(source, output.format):
                raise QuantalError(f"The tensors' parameters differ, so runtime={runtime!r} needs to=.")
            formula = select_formula(CONCATENATE_KERNELS, "concatenate", runtime, source, output.format)
        _launch_conversion(lowering, x, region, formula)

    fill_regions(output.destination, launch_conversion)
    return output.finish()


def _get_low_byte(x: Tensor, *, to: Format) -> Expr:
    return x.element.cast(UINT8)


def _join_params(inputs: Sequence[TensorOperand], axis: int) -> ParamsOperand | QParams | DType:
    """Return the parameters under which the concatenated codes keep their values."""
    first, advice = inputs[0], "Pass the result's parameters or type as to."
    kinds = [f"{x.dtype} codes" if x.quantization else f"plain {x.dtype}" for x in inputs]
    if len(set(kinds)) > 1:
        raise QuantalError(f"tensors holds {' and '.join(dict.fromkeys(kinds))}, which make no common type. {advice}")
    if first.quantization is None:
        return first.dtype
    if any(not isinstance(x.descriptor.scheme, Scheme) or x.descriptor.starts for x in inputs):
        raise QuantalError(f"tensors holds a block format or a slice inside a block, which cannot be joined. {advice}")
    all_params: list[QParams] = [x.params for x in inputs]
    params, rank = all_params[0], len(first.shape)
    axes = {None if p.axis is None else p.axis % rank for p in all_params}
    blocks = {p.block for p in all_params}
    # The identity permutation makes a negative axis non-negative, so that equal parameters compare equal.
    if (
        blocks == {None}
        and axis not in axes
        and len({transpose_params(p, tuple(range(rank))) for p in all_params}) == 1
    ):
        return first.quantization
    code_range: dict[str, Any] = {"qmin": min(p.qmin for p in all_params), "qmax": max(p.qmax for p in all_params)}

    def join_grids(shapes: Sequence[tuple[int, ...]], grid_axis: int, **granularity: Any) -> QParams:
        scale, zero_point = (
            np.concatenate(list(map(np.broadcast_to, grids, shapes)), grid_axis)
            for grids in ([p.scale for p in all_params], [p.zero_point for p in all_params])
        )
        return QParams(params.dtype, scale, zero_point, **granularity, **({} if first.dtype.is_float else code_range))

    if blocks == {None} and axes <= {None, axis}:
        return join_grids([(x.shape[axis],) for x in inputs], 0, axis=axis)
    if params.block and len(blocks) == 1 and not any(x.shape[axis] % params.block[axis] for x in inputs[:-1]):
        return join_grids([p.scale.shape for p in all_params], axis, block=params.block)
    raise QuantalError(
        f"The tensors' scales cannot be joined along axis {axis}: that needs equal parameters, scales per tensor or "
        f"along that axis, or equal blocks that divide each tensor. {advice}"
    )


_configure_pad = Operator("pad", _lower_pad).create_configurer("widths", "runtime", "device")
_configure_concatenate = Operator("concatenate", _lower_concatenate).create_configurer("axis", "runtime", "device")


@overload
def pad(  # type: ignore[overload-overlap]
    x: QTensor[ResultArray], widths: Widths, *, to: None = None, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def pad(
    x: Input[ResultArray], widths: Widths, *, to: QParams, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def pad(
    x: Input[ResultArray], widths: Widths, *, to: PlainType = None, **options: Unpack[LayerOptions]
) -> ResultArray: ...
@operator_function
def pad(
    x: TensorLike,
    widths: Widths,
    *,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Surround x with the value 0, whose code is the zero point.

    Args:
        x: A QTensor or a plain array.
        widths: As for `np.pad`: an integer, (before, after), or such a pair for each axis.
        to: The result's QParams or type. By default it keeps the codes and the parameters of x.
        runtime: The profile to reproduce. Every runtime requires x's scale and zero point.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if the result has parameters, and otherwise an array.

    Raises:
        QuantalError: `widths` is invalid, x's scales do not fit the result, or the profile does not cover it.

    >>> pad(QTensor(np.uint8([1, 2]), QParams("uint8", scale=0.5, zero_point=128)), (1, 2)).codes.tolist()
    [128, 1, 2, 128, 128]
    """
    widths = widths.tolist() if hasattr(widths, "tolist") else widths
    return Call(_configure_pad(widths, runtime, device), (x,), to, out, 1)


@overload
def concatenate(  # type: ignore[overload-overlap]
    tensors: Sequence[QTensor[ResultArray]], axis: int = 0, *, to: None = None, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def concatenate(
    tensors: Sequence[Input[ResultArray]], axis: int = 0, *, to: QParams, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def concatenate(
    tensors: Sequence[Input[ResultArray]], axis: int = 0, *, to: PlainType = None, **options: Unpack[LayerOptions]
) -> ResultArray: ...
@operator_function
def concatenate(
    tensors: Sequence[TensorLike],
    axis: int = 0,
    *,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """Join tensors along an existing axis.

    Args:
        tensors: A list or tuple of QTensors or plain arrays, whose shapes differ only along `axis`.
            A plan is called with the tensors as separate arguments.
        axis: The axis along which they are joined.
        to: The result's QParams or type, to which each tensor is converted. By default the codes are kept: equal
            parameters stay as they are, and different ones are joined into scales along `axis`.
        runtime: The profile whose formula converts a tensor whose parameters differ from `to`.
        device: The device to run on. The default is that of the tensors.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if the result has parameters, and otherwise an array.

    Raises:
        QuantalError: The shapes differ, the parameters cannot be joined, or the profile does not cover the call.

    >>> a, b = QTensor(np.int8([1, 2]), QParams("int8", 0.5)), QTensor(np.int8([3]), QParams("int8", 2))
    >>> concatenate([a, b]).params.scale.tolist()
    [0.5, 0.5, 2.0]
    """
    if not isinstance(tensors, list | tuple) or not tensors:
        raise QuantalError(f"tensors is {tensors!r:.80}, but must be a list or tuple of at least one tensor.")
    return Call(_configure_concatenate(axis, runtime, device), tuple(tensors), to, out, len(tensors))

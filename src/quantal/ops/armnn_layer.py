"""Convolutions and matrix products as Arm NN's reference back end computes them.

It has no integer accumulator: it dequantizes both operands, and adds one product at a time in float32. The order of
those additions decides the result, so each is one elementwise launch over all outputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from quantal.dispatch import TensorOperand
from quantal.dtypes import FLOAT32, INT32
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, decode, encode
from quantal.formulas.runtimes import acl
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE
from quantal.graph.expr import Expr, fma, literal
from quantal.ops.layer_operands import LayerTensor
from quantal.params import QParams
from quantal.slicing import View
from quantal.tensor import describe_array

if TYPE_CHECKING:
    from quantal.ops.integer_layer import IntegerLayer

_VERIFIED_OPERANDS = acl.PROFILE.layers  # Both libraries are verified on the same types.


def lower_armnn_layer(layer: IntegerLayer) -> TensorOperand:
    """Add the launches of a validated layer, and return its result."""
    lowering, bias_scales = layer.lowering, _compute_bias_scales(layer)
    assert lowering.to is not None
    output = lowering.create_output(layer.shape, lowering.to)
    x, weights = (
        tensor._replace(operand=lowering.create_temporary(tensor.operand.shape, FLOAT32))
        for tensor in (layer.x, layer.weights)
    )
    sums = LayerTensor("sums", lowering.create_temporary(layer.shape, FLOAT32), layer.output_axes)
    for source, values in ((layer.x, x), (layer.weights, weights)):
        lowering.launch_elementwise(lambda tensor, to: decode(tensor), [source.operand], values.operand)
    lowering.launch_elementwise(lambda to: literal(0, FLOAT32), [], sums.operand)

    *_, height, width, channel_count = weights.view.shape
    for channel, row, column in itertools.product(range(channel_count), range(height), range(width)):
        if operands := _select_tap(layer, x, weights, sums, channel, (row, column)):
            lowering.launch_elementwise(_add_product, operands, operands[-1])

    bias = []
    if layer.other_inputs:
        scales = lowering.add_constant(bias_scales)
        channel_axis = layer.output_axes[-1]
        trailing = () if channel_axis is None else (1,) * (len(layer.shape) - 1 - channel_axis)
        for operand in layer.other_inputs[0], TensorOperand(describe_array(scales.layout), FLOAT32, scales):
            view = operand.descriptor.view
            plain = TensorOperand(describe_array(operand.data.layout), operand.dtype, operand.data)
            bias.append(
                plain.with_view(View((*view.shape[-1:], *trailing), (*view.strides[-1:], *trailing), view.offset))
            )
    lowering.launch_elementwise(_encode_sums, [sums.operand, *bias], output)
    return output


def _compute_bias_scales(layer: IntegerLayer) -> np.ndarray:
    """Raises QuantalError for operands that are not verified."""
    source, weights, to = (
        layer.x.operand.params,
        layer.weights.operand.params,
        getattr(layer.lowering.to, "params", None),
    )
    if (
        isinstance(source, QParams)
        and isinstance(weights, QParams)
        and isinstance(to, QParams)
        and all(bias.dtype is INT32 for bias in layer.other_inputs)
    ):
        for spec in _VERIFIED_OPERANDS:
            if layer.name in spec.operators and spec.admits(source, weights) and spec.admits_activations(to):
                return np.asarray(source.scale * weights.scale)
    verified = "; ".join(str(spec) for spec in _VERIFIED_OPERANDS if layer.name in spec.operators)
    raise QuantalError(
        f"runtime='armnn' has no verified {layer.name} for these operands. It has: {verified}. {DEFAULT_ADVICE}"
    )


def _select_tap(
    layer: IntegerLayer, x: LayerTensor, weights: LayerTensor, sums: LayerTensor, channel: int, tap: Sequence[int]
) -> list[TensorOperand] | None:
    """Views of the input, the weights and the sums for one term of all sums, without the outputs that read padding.

    Their axes are (*batch, rows, columns, groups, channels in a group).
    """
    x_view, weights_view, sums_view = x.view, weights.view, sums.view
    x_offset, sums_offset = channel * x_view.strides[-1], 0
    extents, x_strides = [], []
    for axis, position, stride, dilation, padding in zip(
        (-3, -2), tap, layer.stride, layer.dilation, layer.padding, strict=True
    ):
        origin = position * dilation - padding
        first, end = max(0, -(origin // stride)), min(sums_view.shape[axis], -((origin - x_view.shape[axis]) // stride))
        if end <= first:
            return None
        extents.append(end - first)
        x_strides.append(stride * x_view.strides[axis])
        x_offset += (origin + first * stride) * x_view.strides[axis]
        sums_offset += first * sums_view.strides[axis]
    group_size = sums_view.shape[-1] // layer.group_count
    shape = (*sums_view.shape[:-3], *extents, layer.group_count, group_size)
    batch_rank = len(shape) - 4
    weights_offset = int(np.dot((*tap, channel), weights_view.strides[-3:]))
    weights_batch = weights_view.strides[-4 - batch_rank : -4]
    views = (
        View(shape, (*x_view.strides[:-3], *x_strides, weights_view.shape[-1] * x_view.strides[-1], 0), x_offset),
        View(
            shape,
            (*weights_batch, 0, 0, group_size * weights_view.strides[-4], weights_view.strides[-4]),
            weights_offset,
        ),
        View(shape, (*sums_view.strides[:-1], group_size * sums_view.strides[-1], sums_view.strides[-1]), sums_offset),
    )
    return [tensor.operand.with_view(view) for tensor, view in zip((x, weights, sums), views, strict=True)]


def _add_product(x: Tensor, weight: Tensor, total: Tensor, *, to: Format) -> Expr:
    """Arm NN's build for 64-bit Arm fuses the multiplication."""
    return fma(x.number, weight.number, total.number)


def _encode_sums(total: Tensor, *bias: Tensor, to: Format) -> Expr:
    return encode(total.number + decode(bias[0]) * bias[1].number if bias else total.number, to, "half_away")

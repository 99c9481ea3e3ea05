"""Translates TFLite's operators to steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantal.errors import QuantalError
from quantal.executor import operators
from quantal.executor.steps import (
    StepBuilder,
    Tensor,
    allocate_tensor,
    clamp_params,
    get_elements,
    get_target,
    map_elements,
    require_quantized,
    wrap_elements,
)
from quantal.executor.xnnpack_delegation import check_delegation
from quantal.formulas.runtimes.xnnpack import is_broadcast, is_subtraction_delegated
from quantal.ops import functions
from quantal.ops.arithmetic import add, multiply, subtract
from quantal.ops.convert import dequantize, quantize, requantize
from quantal.ops.convolution import conv2d
from quantal.ops.layout import concatenate, pad
from quantal.ops.matmul import matmul
from quantal.ops.pooling import arg_max, avg_pool2d, max_pool2d, mean
from quantal.ops.rescale import rescale
from quantal.ops.resize import resize
from quantal.ops.softmax import softmax
from quantal.params import QParams
from quantal.tensor import QTensor

_ACTIVATION_RANGES = {"relu": (0, math.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}


class TFLiteStepBuilder(StepBuilder):
    def translate(self) -> Sequence[Tensor]:
        if self.node.domain or self.node.op not in _TRANSLATORS:
            raise QuantalError("Quantal does not have this operator.")
        if self.runtime_family == "xnnpack":
            check_delegation(self)
        outputs = _TRANSLATORS[self.node.op](self)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return [self._apply_spec(name, tensor) for name, tensor in zip(self.node.outputs, outputs, strict=True)]

    def use_reference_kernel(self) -> None:
        """For a node that XNNPACK does not run, and whose builtin kernel equals the reference one."""
        if self.runtime_family == "xnnpack":
            self.runtime = self.runtime_family = "litert_reference"

    def split_tail(self, tensor: Tensor, vector_length: int) -> tuple[Tensor, Tensor]:
        """The elements that a builtin kernel's vector loop computes, and the rest, which it rounds differently."""
        flat, end = self.reshape(tensor, [tensor.size]), tensor.size - tensor.size % vector_length
        return flat[:end], flat[end:]

    def _apply_spec(self, name: str, tensor: Tensor) -> Tensor:
        """The elements under the file's parameters. Operators that move data copy codes, whatever those are."""
        spec, elements = self.get_spec(name), get_elements(tensor)
        if (elements.shape, elements.dtype.name) != (spec.shape, spec.dtype):
            raise QuantalError(
                f"It computes {elements.dtype} of shape {elements.shape}, but the file has {spec!r:.160}."
            )
        return wrap_elements(elements, spec.params)

    def list_inputs(self) -> list[Tensor]:
        return list(map(self.get_tensor, self.node.inputs))

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.get_spec(self.node.outputs[0]).shape

    def create_output(self) -> Tensor:
        """The first output, whose parameters include the bounds of the fused activation."""
        spec, activation = self.get_spec(self.node.outputs[0]), self.attributes.get("activation")
        if activation is None:
            return allocate_tensor(spec.shape, spec.params or spec.dtype)
        if activation not in _ACTIVATION_RANGES or not isinstance(spec.params, QParams):
            raise QuantalError(f"Quantal has no fused activation {activation!r} for {spec.dtype} outputs.")
        self.activation_range = _ACTIVATION_RANGES[activation]
        bounds = [self._quantize_bound(bound, spec.params) for bound in self.activation_range]
        return allocate_tensor(spec.shape, clamp_params(spec.params, bounds))

    def _quantize_bound(self, bound: float, params: QParams) -> int | None:
        if math.isinf(bound):
            return None
        steps = np.clip(np.float64(bound) / params.scale, -(2**31), 2**31).astype(np.float32)
        dtypes = {self.get_spec(name).dtype for name in self.node.inputs if name}
        if self.runtime_family == "xnnpack" and dtypes.isdisjoint(("int4", "int16")):
            return round(float(steps + np.float32(params.zero_point)))
        return int(float(steps) + math.copysign(0.5, steps)) + int(params.zero_point)

    def select_attributes(self, *names: str) -> dict[str, Any]:
        return {name: self.attributes[name] for name in names}


def _translate_convolution(builder: TFLiteStepBuilder) -> Tensor:
    weights, options = builder.get_input(1), builder.select_attributes("stride", "padding", "dilation", "groups")
    x, bias = builder.get_input(0), builder.get_bias()
    if builder.node.op == "DEPTHWISE_CONV_2D":
        weights = weights.transpose(3, 1, 2, 0)
        if builder.runtime and bias is not None and (x.dtype, bias.dtype) == ("int16", "int32"):
            raise QuantalError(f"runtime={builder.runtime!r} takes its int16 input only with an int64 bias, not int32.")
    return builder.apply_layer(conv2d, x, weights, bias, builder.create_output(), **options)


def _translate_fully_connected(builder: TFLiteStepBuilder) -> Tensor:
    x, weights, output = require_quantized(builder.get_input(0)), builder.get_input(1), builder.create_output()
    if builder.attributes.get("weights_format", "default") != "default":
        raise QuantalError(f"Its weights have the format {builder.attributes['weights_format']!r}.")
    row_count = x.size // max(weights.shape[1], 1)
    rows, output_rows = (
        builder.reshape(x, (row_count, weights.shape[1])),
        builder.reshape(output, (row_count, weights.shape[0])),
    )
    bias, has_wide_sums = builder.get_bias(), builder.attributes.get("quantized_bias_type") == "int64"
    if bias is None and builder.runtime_family == "xnnpack" and x.dtype == "int16" and not has_wide_sums:
        bias = np.zeros(weights.shape[0], np.int32)  # The type of the bias selects the kernel.
    builder.apply_layer(matmul, rows, weights.T, bias, output_rows)
    return output


def _translate_batch_matmul(builder: TFLiteStepBuilder) -> Tensor:
    a, b = (
        x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if builder.attributes[name] else x
        for x, name in zip(builder.list_inputs(), ("transpose_a", "transpose_b"), strict=True)
    )
    if builder.runtime is None or not (isinstance(a, QTensor) and isinstance(b, QTensor)):
        return builder.apply_layer(matmul, a, b, None, builder.create_output())
    if builder.runtime not in ("litert_reference", "xnnpack") or a.params.dtype != "int8" or b.params.scale.ndim:
        raise QuantalError(
            "It is verified for int8 with one scale for each tensor, under litert_reference and xnnpack. "
            f"It has {a.params.dtype} codes and {b.params.scale.size} scales for its second input."
        )
    if b.params.zero_point:
        builder.use_reference_kernel()
    output = builder.create_output()
    # Unlike FULLY_CONNECTED, it rounds as a convolution does, and its second operand may have a zero point.
    sums = builder.add_step(
        matmul, a, b, output=allocate_tensor(output.shape, "int32"), to="accumulator", has_dynamic_weights=True
    )
    return builder.compute(rescale, sums, (a.params, QParams("int8", b.params.scale)), output=output)


def _translate_arithmetic(function: Callable[..., Any], builder: TFLiteStepBuilder) -> Tensor:
    (a, b), spec = builder.list_inputs(), builder.get_spec(builder.node.outputs[0])
    if function is subtract and spec.dtype == "int8":
        scales = (require_quantized(x).params.scale for x in (a, b, builder.create_output()))
        if not is_subtraction_delegated(*scales):
            builder.use_reference_kernel()
    output = builder.create_output()
    if not isinstance(output, QTensor):
        _check_plain_type(output, "float32", "int32", "int64")
        options = {"overflow": "wrap"} if output.dtype.kind == "i" else {}
        return builder.add_step(function, a, b, output=output, to=output.dtype.name, **options)
    if builder.runtime_family == "xnnpack":
        if function is multiply and output.dtype != "int16" and len(set(builder.node.inputs)) == 1:
            params = {"input_params": get_target(a), "output_params": output.params}
            return builder.add_step(operators.square_by_table, a, output=output, to=output.params, **params)
        if function is add and output.dtype == "int16" and not is_broadcast(a.shape, b.shape):
            return _add_with_scalar_tail(builder, a, b, output)
    return builder.compute(function, a, b, output=output)


def _add_with_scalar_tail(builder: TFLiteStepBuilder, a: Tensor, b: Tensor, output: Tensor) -> Tensor:
    """LiteRT's builtin int16 ADD, which computes the elements after its last vector as the reference kernel does."""
    heads, tails = zip(*(builder.split_tail(tensor, 16) for tensor in (a, b, output)), strict=True)
    builder.compute(add, *heads[:2], output=heads[2])
    builder.use_reference_kernel()
    builder.compute(add, *tails[:2], output=tails[2])
    return output


def _translate_float_function(function: Callable[..., Any], builder: TFLiteStepBuilder) -> Tensor:
    output = builder.create_output()
    _check_plain_type(output, "float32")
    builder.is_inexact = builder.runtime_family == "xnnpack" and builder.node.op == "SQRT"
    return builder.add_step(function, *builder.list_inputs(), output=output, to="float32")


def _translate_floor_div(builder: TFLiteStepBuilder) -> Tensor:
    output, divisor = builder.create_output(), builder.read_constant(1)
    _check_plain_type(output, "int32")
    if divisor.size != 1 or divisor.item() <= 0:
        raise QuantalError(f"Its divisor is {divisor!s:.80}, but it must be one positive number.")
    return builder.add_step(
        operators.floor_divide, builder.get_input(0), output=output, to="int32", divisor=divisor.item()
    )


def _check_plain_type(tensor: Tensor, *dtypes: str) -> None:
    if isinstance(tensor, QTensor) or tensor.dtype.name not in dtypes:
        raise QuantalError(f"Quantal has it only for plain {' and '.join(dtypes)}, not for {get_target(tensor)!r:.80}.")


def _translate_unary(function: Callable[..., Any], *attribute_names: str) -> Callable[[TFLiteStepBuilder], Tensor]:
    """The translator of an operator of one quantized input, whose attributes are the options of `function`."""

    def translate(builder: TFLiteStepBuilder) -> Tensor:
        x, options = require_quantized(builder.get_input(0)), builder.select_attributes(*attribute_names)
        return builder.compute(function, x, output=builder.create_output(), **options)

    return translate


def _translate_pooling(function: Callable[..., Any], builder: TFLiteStepBuilder) -> Tensor:
    options = builder.select_attributes("window", "stride", "padding")
    if function is avg_pool2d or any(map(operator.gt, options["stride"], options["window"])):
        builder.use_reference_kernel()
    return builder.compute(function, require_quantized(builder.get_input(0)), output=builder.create_output(), **options)


def _translate_prelu(builder: TFLiteStepBuilder) -> Tensor:
    return builder.compute(functions.leaky_relu, *builder.list_inputs(), output=builder.create_output())


def _translate_mean(builder: TFLiteStepBuilder) -> Tensor:
    x = builder.get_input(0)
    axes = tuple(sorted({axis % x.ndim for axis in builder.read_constant(1).ravel().tolist()}))
    return builder.compute(mean, x, output=builder.create_output(), axis=axes, keepdims=builder.attributes["keepdims"])


def _translate_resize(mode: str, builder: TFLiteStepBuilder) -> Tensor:
    size, options = (
        tuple(builder.read_constant(1).tolist()),
        builder.select_attributes("align_corners", "half_pixel_centers"),
    )
    return builder.compute(
        resize, builder.get_input(0), output=builder.create_output(), size=size, mode=mode, **options
    )


def _translate_quantize(builder: TFLiteStepBuilder) -> Tensor:
    x, output = builder.get_input(0), builder.create_output()
    if not isinstance(x, QTensor):
        if builder.runtime_family != "xnnpack" or output.dtype != "int16":
            return builder.compute(quantize, x, output=output)
        (head, tail), (head_codes, tail_codes) = (builder.split_tail(tensor, 8) for tensor in (x, output))
        builder.compute(quantize, head, output=head_codes)
        builder.add_step(operators.quantize_in_float64, tail, output=tail_codes, to=get_target(output))
        return output
    changes_sign = isinstance(output, QTensor) and {x.params.dtype, output.params.dtype} == {"int8", "uint8"}
    if not (builder.runtime_family == "xnnpack" and changes_sign):
        return builder.compute(requantize, x, output=output)
    # XNNPACK has no such kernel, so LiteRT runs its optimized one.
    multiplier = float(x.params.scale) / float(get_target(output).scale)
    if multiplier == 1:
        return builder.add_step(requantize, x, output=output, to=get_target(output))
    sources, destinations = (builder.split_tail(tensor, 16) for tensor in (x, output))
    for source, destination, rule in zip(sources, destinations, ("double_up", "double"), strict=True):
        options = {"to": get_target(output), "multiplier": multiplier, "rule_name": rule}
        builder.add_step(operators.requantize_in_fixed_point, source, output=destination, **options)
    return output


def _translate_dequantize(builder: TFLiteStepBuilder) -> Tensor:
    """Every runtime computes (q - z) * s."""
    return builder.add_step(dequantize, builder.get_input(0), output=builder.create_output(), to="float32")


def _translate_cast(builder: TFLiteStepBuilder) -> Tensor:
    source, output = get_elements(builder.get_input(0)), get_elements(builder.create_output())
    if output.dtype != np.float32 and not np.can_cast(source.dtype, output.dtype):
        raise QuantalError(f"Quantal has no narrowing cast from {source.dtype} to {output.dtype}.")
    return builder.copy(source, output)


def _translate_arg_max(builder: TFLiteStepBuilder) -> Tensor:
    output = builder.create_output()
    return builder.add_step(
        arg_max, builder.get_input(0), output=output, axis=builder.read_constant(1).item(), to=get_target(output)
    )


def _translate_concatenation(builder: TFLiteStepBuilder) -> Tensor:
    parts, axis, output = builder.list_inputs(), builder.attributes["axis"], builder.create_output()
    if all(get_target(part) == get_target(output) for part in parts):
        return builder.join(parts, axis, output)
    return builder.compute(concatenate, parts, output=output, axis=axis)


def _translate_pack(builder: TFLiteStepBuilder) -> Tensor:
    axis = builder.attributes["axis"]
    return builder.join(
        [np.expand_dims(get_elements(x), axis) for x in builder.list_inputs()], axis, builder.create_output()
    )


def _translate_unpack(builder: TFLiteStepBuilder) -> list[Tensor]:
    slices = np.moveaxis(get_elements(builder.get_input(0)), builder.attributes["axis"], 0)
    return [slices[index, ...] for index in range(len(slices))]


def _translate_split(builder: TFLiteStepBuilder) -> list[Tensor]:
    x_index, axis_index = (1, 0) if builder.node.op == "SPLIT" else (0, 2)
    axis = builder.read_constant(axis_index).item()
    return builder.split(
        builder.get_input(x_index), [builder.get_spec(name).shape[axis] for name in builder.node.outputs], axis
    )


def _translate_slice(builder: TFLiteStepBuilder) -> Tensor:
    ranges = zip(builder.read_constant(1).tolist(), builder.read_constant(2).tolist(), strict=True)
    return get_elements(builder.get_input(0))[
        tuple(slice(start, None if size < 0 else start + size) for start, size in ranges)
    ]


def _translate_strided_slice(builder: TFLiteStepBuilder) -> Tensor:
    def is_set(mask: str, position: int) -> bool:
        return bool(builder.attributes[f"{mask}_mask"] >> position & 1)

    entries: list[Any] = []
    limits = zip(*(builder.read_constant(index).tolist() for index in (1, 2, 3)), strict=True)
    for position, (start, stop, step) in enumerate(limits):
        stop += start * builder.attributes["offset"]
        if is_set("ellipsis", position) or is_set("new_axis", position):
            entries.append(... if is_set("ellipsis", position) else None)
        elif is_set("shrink_axis", position):
            entries.append(0 if is_set("begin", position) else start)
        else:
            entries.append(
                slice(None if is_set("begin", position) else start, None if is_set("end", position) else stop, step)
            )
    return get_elements(builder.get_input(0))[(*entries, *([] if ... in entries else [...]))]


def _translate_pad(builder: TFLiteStepBuilder) -> Tensor:
    x, widths = builder.get_input(0), tuple(map(tuple, builder.read_constant(1).tolist()))
    output = builder.create_output()  # The padding is the output's zero point, and the codes are copied.
    return builder.add_step(pad, wrap_elements(get_elements(x), get_target(output)), output=output, widths=widths)


def _translate_gather_nd(builder: TFLiteStepBuilder) -> Tensor:
    return builder.add_step(
        operators.gather_nd, *map(get_elements, builder.list_inputs()), output=builder.create_output()
    )


_TRANSLATORS: dict[str, Callable[[TFLiteStepBuilder], Any]] = {
    "ADD": partial(_translate_arithmetic, add),
    "ARG_MAX": _translate_arg_max,
    "AVERAGE_POOL_2D": partial(_translate_pooling, avg_pool2d),
    "BATCH_MATMUL": _translate_batch_matmul,
    "CAST": _translate_cast,
    "CONCATENATION": _translate_concatenation,
    "CONV_2D": _translate_convolution,
    "DEPTHWISE_CONV_2D": _translate_convolution,
    "DEQUANTIZE": _translate_dequantize,
    "DIV": partial(_translate_float_function, operators.divide),
    "FLOOR_DIV": _translate_floor_div,
    "FULLY_CONNECTED": _translate_fully_connected,
    "GATHER_ND": _translate_gather_nd,
    "HARD_SWISH": _translate_unary(functions.hard_swish),
    "LEAKY_RELU": _translate_unary(functions.leaky_relu, "alpha"),
    "LOGISTIC": _translate_unary(functions.logistic),
    "MAX_POOL_2D": partial(_translate_pooling, max_pool2d),
    "MEAN": _translate_mean,
    "MUL": partial(_translate_arithmetic, multiply),
    "PACK": _translate_pack,
    "PAD": _translate_pad,
    "PRELU": _translate_prelu,
    "QUANTIZE": _translate_quantize,
    "RELU": _translate_unary(functions.relu),
    "RELU6": _translate_unary(functions.relu6),
    "RESIZE_BILINEAR": partial(_translate_resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_translate_resize, "nearest"),
    "SLICE": _translate_slice,
    "SOFTMAX": _translate_unary(softmax, "beta"),
    "SPLIT": _translate_split,
    "SPLIT_V": _translate_split,
    "SQRT": partial(_translate_float_function, functions.sqrt),
    "STRIDED_SLICE": _translate_strided_slice,
    "SUB": partial(_translate_arithmetic, subtract),
    "TANH": _translate_unary(functions.tanh),
    "TRANSPOSE": lambda builder: map_elements(builder.get_input(0), lambda x: x.transpose(builder.read_constant(1))),
    "UNPACK": _translate_unpack,
    **dict.fromkeys(
        ("EXPAND_DIMS", "RESHAPE", "SQUEEZE"),
        lambda builder: builder.reshape(builder.get_input(0), builder.output_shape),
    ),
}

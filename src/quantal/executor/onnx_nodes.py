"""Translates ONNX's operators to steps. Images keep their NCHW shape, and have their channels last in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantal.dtypes import get_numpy_dtype
from quantal.errors import QuantalError
from quantal.executor import operators
from quantal.executor.onnx_groups import QOPERATORS, SUPPORTED_DOMAINS
from quantal.executor.onnx_pairs import read_conversion_params
from quantal.executor.steps import (
    StepBuilder,
    Tensor,
    allocate_tensor,
    clamp_params,
    find_buffer,
    get_elements,
    get_target,
    map_elements,
    remove_clamp,
    require_quantized,
    wrap_elements,
)
from quantal.formulas.runtimes.onnxruntime import is_broadcast_in_inner_loop
from quantal.ops import functions
from quantal.ops.arithmetic import add, multiply, subtract
from quantal.ops.convert import dequantize, quantize, requantize
from quantal.ops.convolution import conv2d
from quantal.ops.layout import concatenate, pad
from quantal.ops.matmul import matmul
from quantal.ops.pooling import arg_max, avg_pool2d, max_pool2d, mean
from quantal.ops.resize import resize_onnx
from quantal.ops.softmax import softmax
from quantal.ops.window_geometry import compute_window_geometry
from quantal.params import QParams
from quantal.tensor import QTensor


class OnnxStepBuilder(StepBuilder):
    """Takes the nodes of `normalize_integer_operators`."""

    channel_axis = 1

    @property
    def bias_scale_tolerance(self) -> float:  # type: ignore[override]
        """ONNX Runtime ignores a difference of up to 1%. The format itself allows only for a scale's rounding."""
        return 0.01 if self.runtime_family == "onnxruntime" else 2**-10

    def translate(self) -> Sequence[Tensor]:
        if self.node.domain in SUPPORTED_DOMAINS and self.node.op in QOPERATORS:
            self.model.graph.read_operand_params(self.node)  # Raises the error that prevented its normalization.
        if self.node.domain not in SUPPORTED_DOMAINS or self.node.op not in _TRANSLATORS:
            raise QuantalError("Quantal does not have this operator.")
        if self.attributes.get("layout", "NCHW") not in ("NCW", "NCHW"):
            raise QuantalError(f"It has the layout {self.attributes['layout']}, but Quantal runs only NCW and NCHW.")
        if self.attributes.get("is_inexact"):
            self.mark_as_computed_in_floats()
        outputs = _TRANSLATORS[self.node.op](self)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        if len(outputs) != len(self.node.outputs):
            raise QuantalError(f"It has {len(self.node.outputs)} outputs, but Quantal computes {len(outputs)}.")
        targets = self.attributes.get("output_params") or [None] * len(outputs)
        return [
            self._apply_params(remove_clamp(tensor), params) for tensor, params in zip(outputs, targets, strict=True)
        ]

    def _apply_params(self, tensor: Tensor, params: QParams | None) -> Tensor:
        """A group that only moves data keeps its input's parameters, so it may still have to requantize."""
        if params is None or get_target(tensor) == params:
            return tensor
        return self.compute(requantize, tensor, output=allocate_tensor(tensor.shape, params, channels_last=True))

    def get_input(self, index: int) -> Tensor:
        """An input, under the parameters that this node states for it."""
        params, name = self.attributes.get("input_params"), self.node.get_input(index)
        return self.get_codes(name, params[index]) if params and params[index] else self._get_stored_form(name)

    def _get_stored_form(self, name: str) -> Tensor:
        """Codes with several scales are a plain array, because a node that moves them may change their axis."""
        if (constant := self.model.graph.read_constant(name)) is not None:
            return constant
        tensor = self.get_tensor(name)
        return tensor.codes if isinstance(tensor, QTensor) and tensor.params.scale.ndim else tensor

    def get_codes(self, name: str, params: QParams) -> QTensor:
        codes = get_elements(self._get_stored_form(name))
        is_widened = params.dtype.endswith("int4")  # The graph gives a byte to each 4-bit code.
        return QTensor(codes.astype(get_numpy_dtype(params.dtype)) if is_widened else codes, params)

    def list_inputs(self) -> list[Tensor]:
        return [self.get_input(index) for index in range(len(self.node.inputs))]

    def convert_bias(self, x: Tensor, weights: Tensor) -> Tensor | None:
        """ONNX Runtime quantizes a stored float bias with ties to even."""
        bias = self.get_bias()
        is_stored_float = isinstance(bias, np.ndarray) and bias.dtype.kind == "f" and find_buffer(bias) is None
        if not is_stored_float or self.runtime_family != "onnxruntime":
            return bias
        scales = require_quantized(x).params.scale * require_quantized(weights).params.scale
        return quantize(np.asarray(np.divide(bias, scales)), QParams("int32", 1), rounding="half_even").codes

    def get_output_shape(self, index: int = 0) -> tuple[int, ...]:
        return self.get_spec(self.node.outputs[index]).shape

    def create_output(self, target: Any = None) -> Tensor:
        """The first output. By default it has the node's parameters, with the bounds of a fused activation."""
        if target is None:
            target = self.attributes.get("output_params", [None])[0] or self.get_spec(self.node.outputs[0]).dtype
        if bounds := self.attributes.get("activation_range"):
            self.activation_range = bounds
            codes = quantize(np.float32(bounds), target, rounding="half_even").codes
            clamped = clamp_params(target, codes.tolist())
            if clamped != target:  # ONNX Runtime fuses a group only if its activation changes no code.
                self.mark_as_computed_in_floats()
            target = clamped
        return allocate_tensor(self.get_output_shape(), target, channels_last=True)

    def mark_as_computed_in_floats(self) -> None:
        """ONNX Runtime computes this node in float32. The integer operator with exact sums is within one step."""
        if self.runtime_family == "onnxruntime":
            self.is_inexact, self.runtime = True, "onnxruntime"

    def select_window_options(self, x: Tensor, *names: str) -> dict[str, Any]:
        """The options for the image `x`. A node with one spatial axis gets a height of 1."""
        attributes = dict(self.attributes)
        if attributes.get("layout") == "NCW":
            for name, height in {"window": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}.items():
                if isinstance(attributes.get(name), tuple):
                    attributes[name] = height, *attributes[name]
        options = {name: attributes[name] for name in ("stride", "padding", *names) if name in attributes}
        if options["padding"] == "same_lower":
            window, dilation = attributes["window"], attributes["dilation"]
            geometry = compute_window_geometry(x.shape, window, options["stride"], "same", dilation, "NCHW")
            options["padding"] = tuple((axis.pad_after, axis.pad_before) for axis in (geometry.rows, geometry.columns))
        return options | {"layout": "NCHW"}


def _view_as_image(tensor: Tensor) -> Tensor:
    """An NCW tensor as NCHW, with a height of 1."""
    return tensor[:, :, None] if tensor.ndim == 3 else tensor


def _widen_weights(builder: OnnxStepBuilder, weights: Tensor) -> Tensor:
    """ONNX Runtime computes a layer with 4-bit weights in float32. Here it is the integer layer of the same codes."""
    if not isinstance(weights, QTensor) or not weights.params.dtype.endswith("int4") or weights.params.block:
        return weights
    builder.mark_as_computed_in_floats()
    params, dtype = weights.params, weights.params.dtype.replace("4", "8")
    return QTensor(
        builder.read_constant(1).astype(dtype), QParams(dtype, params.scale, params.zero_point, axis=params.axis)
    )


def _translate_convolution(builder: OnnxStepBuilder) -> Tensor:
    x, weights = map(_view_as_image, (builder.get_input(0), _widen_weights(builder, builder.get_input(1))))
    options, output = builder.select_window_options(x, "dilation", "groups"), builder.create_output()
    builder.apply_layer(conv2d, x, weights, builder.convert_bias(x, weights), _view_as_image(output), **options)
    return output


def _translate_matmul(builder: OnnxStepBuilder) -> Tensor:
    a, b, attributes = builder.get_input(0), _widen_weights(builder, builder.get_input(1)), builder.attributes
    if (attributes.get("alpha", 1), attributes.get("beta", 1)) != (1, 1):
        raise QuantalError(f"It has alpha={attributes['alpha']} and beta={attributes.get('beta')}, but both must be 1.")
    a, b = (x.T if attributes.get(name) else x for x, name in ((a, "transpose_a"), (b, "transpose_b")))
    return builder.apply_layer(matmul, a, b, builder.convert_bias(a, b), builder.create_output())


def _translate_elementwise(function: Callable[..., Any], is_exact_in_floats: bool, builder: OnnxStepBuilder) -> Tensor:
    inputs, options = (
        builder.list_inputs(),
        {"alpha": builder.attributes["alpha"]} if "alpha" in builder.attributes else {},
    )
    if "input_params" in builder.attributes:
        return builder.compute(function, *inputs, output=builder.create_output(), **options)
    if not is_exact_in_floats or any(isinstance(x, QTensor) or x.dtype != np.float32 for x in inputs):
        raise QuantalError("Quantal has it only in a QDQ group" + (" and for float32." if is_exact_in_floats else "."))
    return builder.add_step(function, *inputs, output=builder.create_output(), to="float32", **options)


def _translate_add(builder: OnnxStepBuilder) -> Tensor:
    """ONNX Runtime may move the channels of images last. The order of the operands follows their shapes."""
    output = _translate_elementwise(add, True, builder)
    if isinstance(output, QTensor) and output.ndim in (3, 4):
        shapes = [(1,) * (output.ndim - x.ndim) + x.shape for x in builder.list_inputs()]
        channels_last = [(shape[0], *shape[2:], shape[1]) for shape in shapes]
        changes_order = is_broadcast_in_inner_loop(*shapes) != is_broadcast_in_inner_loop(*channels_last)
        if changes_order and any("Conv" in node.op for node in builder.model.nodes):
            builder.is_inexact |= builder.runtime in ("onnxruntime", "onnxruntime_avx2")
    return output


def _translate_quantize(builder: OnnxStepBuilder) -> Tensor:
    params = read_conversion_params(builder.model, builder.node)
    if params.dtype.endswith("int4") or params.dtype.startswith("float"):
        raise QuantalError(f"It computes {params.dtype} codes, but activations must be integers of 8 bits or more.")
    return builder.compute(quantize, get_elements(builder.get_input(0)), output=builder.create_output(params))


def _translate_dequantize(builder: OnnxStepBuilder) -> Tensor:
    params, output = read_conversion_params(builder.model, builder.node), builder.create_output()
    codes = builder.get_codes(builder.node.inputs[0], params)
    return builder.add_step(dequantize, codes, output=output, to=get_target(output))


def _translate_max_pool(builder: OnnxStepBuilder) -> Tensor:
    """The maximum of the codes is the same in every runtime."""
    x = _view_as_image(builder.get_input(0))
    output = builder.create_output(get_target(x))
    options, codes = builder.select_window_options(x, "window", "dilation", "ceil_mode"), get_elements(x)
    builder.add_step(max_pool2d, codes, output=_view_as_image(get_elements(output)), to=codes.dtype.name, **options)
    return output


def _translate_average_pool(builder: OnnxStepBuilder) -> Tensor:
    x = _view_as_image(require_quantized(builder.get_input(0)))
    if set(builder.attributes["dilation"]) != {1}:
        raise QuantalError(f"It has the dilation {builder.attributes['dilation']}, but it must be 1.")
    options = builder.select_window_options(x, "window", "count_include_pad", "ceil_mode")
    output = builder.create_output()
    builder.compute(avg_pool2d, x, output=_view_as_image(output), **options)
    return output


def _translate_global_average_pool(builder: OnnxStepBuilder) -> Tensor:
    x = require_quantized(builder.get_input(0))
    return builder.compute(mean, x, output=builder.create_output(), axis=tuple(range(2, x.ndim)), keepdims=True)


def _translate_softmax(builder: OnnxStepBuilder) -> Tensor:
    x, axis = require_quantized(builder.get_input(0)), builder.attributes["axis"]
    if builder.node.version >= 13:
        return builder.compute(softmax, x, output=builder.create_output(), axis=axis)
    rows = builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))  # Earlier versions flatten.
    output = allocate_tensor(rows.shape, builder.attributes["output_params"][0])
    return builder.reshape(builder.compute(softmax, rows, output=output), x.shape)


def _translate_concat(builder: OnnxStepBuilder) -> Tensor:
    parts, axis = builder.list_inputs(), builder.attributes["axis"]
    targets = {get_target(part) for part in parts}
    if "input_params" not in builder.attributes:  # Elements are copied unchanged.
        return builder.join(parts, axis, builder.create_output(targets.pop() if len(targets) == 1 else None))
    return builder.compute(concatenate, parts, output=builder.create_output(), axis=axis)


def _translate_resize(builder: OnnxStepBuilder) -> Tensor:
    x, attributes, shape = builder.get_input(0), builder.attributes, builder.get_output_shape()
    is_simple = attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch" and "axes" not in attributes
    if attributes["mode"] != "nearest" or builder.node.version < 11 or shape[:2] != x.shape[:2] or not is_simple:
        raise QuantalError(
            'Quantal has it only from opset 11, with mode="nearest", for the height and width of images.'
        )
    scales = builder.read_constant(2).tolist()[2:] if builder.node.get_input(2) else []
    options = {
        "coordinate_mode": attributes["coordinate_transformation_mode"],
        "nearest_mode": attributes["nearest_mode"],
    }
    output = builder.create_output(get_target(x))
    builder.add_step(
        resize_onnx,
        get_elements(x),
        output=get_elements(output),
        size=shape[2:],
        scales=tuple(scales) or None,
        **options,
    )
    return output


def _translate_pad(builder: OnnxStepBuilder) -> Tensor:
    x, node = builder.get_input(0), builder.node
    if builder.attributes.get("mode", "constant") != "constant" or node.version < 11 or node.get_input(3):
        raise QuantalError('Quantal has it only from opset 11, with mode="constant" and without axes.')
    fill = builder.get_input(2) if node.get_input(2) else np.zeros(())
    if find_buffer(fill) is not None:
        raise QuantalError("Its constant_value must be a constant.")
    value = (dequantize(fill) if isinstance(fill, QTensor) else fill).item()
    output, widths = builder.create_output(get_target(x)), builder.read_constant(1).reshape(2, -1).T.tolist()
    source, destination = (x, output) if "input_params" in builder.attributes else map(get_elements, (x, output))
    if isinstance(source, np.ndarray) and source.dtype.name in ("int8", "uint8", "int16", "uint16"):
        params = QParams(source.dtype.name, 1, value)  # The value is a code, and `pad` stores the zero point.
        source, destination = (QTensor(get_elements(tensor), params) for tensor in (x, output))
    elif value != 0:
        raise QuantalError(f"Its constant_value is {value}, but must be 0 unless it pads codes.")
    builder.add_step(pad, source, output=destination, widths=widths)
    return output


def _translate_space_to_depth(builder: OnnxStepBuilder) -> Tensor:
    x, size = builder.get_input(0), builder.attributes["block_size"]
    batch_size, channel_count, height, width = x.shape
    blocks = get_elements(x).reshape((batch_size, channel_count, height // size, size, width // size, size), copy=False)
    source = blocks.transpose(0, 3, 5, 1, 2, 4)
    return builder.reshape(wrap_elements(source, get_target(x)), builder.get_output_shape())


def _translate_gather(builder: OnnxStepBuilder) -> Tensor:
    data, indices = builder.list_inputs()
    output = allocate_tensor(builder.get_output_shape(), get_target(data))
    return builder.add_step(
        operators.gather, get_elements(data), indices, output=output, axis=builder.attributes["axis"]
    )


def _translate_slice(builder: OnnxStepBuilder) -> Tensor:
    x, entries = builder.get_input(0), dict[int, slice]()
    starts, stops = builder.read_constant(1).tolist(), builder.read_constant(2).tolist()
    axes = builder.read_constant(3).tolist() if builder.node.get_input(3) else range(len(starts))
    steps = builder.read_constant(4).tolist() if builder.node.get_input(4) else [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        # With a negative step, ONNX clamps `start` to the first element, where Python gives an empty slice.
        entries[axis % x.ndim] = slice(max(start, -x.shape[axis]), stop, step)
    return map_elements(x, lambda array: array[tuple(entries.get(axis, slice(None)) for axis in range(x.ndim))])


def _translate_split(builder: OnnxStepBuilder) -> list[Tensor]:
    axis = builder.attributes["axis"]
    sizes = [builder.get_output_shape(index)[axis] for index in range(len(builder.node.outputs))]
    return builder.split(builder.get_input(0), sizes, axis)


def _translate_arg_max(builder: OnnxStepBuilder) -> Tensor:
    options = {name: builder.attributes.get(name, 0) for name in ("axis", "keepdims", "select_last_index")}
    return builder.add_step(
        arg_max, get_elements(builder.get_input(0)), output=builder.create_output(), to="int64", **options
    )


_TRANSLATORS: dict[str, Callable[[OnnxStepBuilder], Any]] = {
    "Add": _translate_add,
    "ArgMax": _translate_arg_max,
    "AveragePool": _translate_average_pool,
    "Concat": _translate_concat,
    "Conv": _translate_convolution,
    "DequantizeLinear": _translate_dequantize,
    "Div": partial(_translate_elementwise, operators.divide, True),
    "Gather": _translate_gather,
    "Gemm": _translate_matmul,
    "GlobalAveragePool": _translate_global_average_pool,
    "HardSwish": partial(_translate_elementwise, functions.hard_swish, False),
    "Identity": lambda builder: builder.get_input(0),
    "LeakyRelu": partial(_translate_elementwise, functions.leaky_relu, False),
    "MatMul": _translate_matmul,
    "MaxPool": _translate_max_pool,
    "Mul": partial(_translate_elementwise, multiply, True),
    "Pad": _translate_pad,
    "PRelu": partial(_translate_elementwise, functions.leaky_relu, False),
    "QuantizeLinear": _translate_quantize,
    "Relu": partial(_translate_elementwise, functions.relu, True),
    "Resize": _translate_resize,
    "Sigmoid": partial(_translate_elementwise, functions.logistic, False),
    "Slice": _translate_slice,
    "Softmax": _translate_softmax,
    "SpaceToDepth": _translate_space_to_depth,
    "Split": _translate_split,
    "Sqrt": partial(_translate_elementwise, functions.sqrt, True),
    "Sub": partial(_translate_elementwise, subtract, True),
    "Tanh": partial(_translate_elementwise, functions.tanh, False),
    "Transpose": lambda builder: map_elements(
        builder.get_input(0), lambda x: x.transpose(builder.attributes.get("perm"))
    ),
    **dict.fromkeys(
        ("Flatten", "Reshape", "Squeeze", "Unsqueeze"),
        lambda builder: builder.reshape(builder.get_input(0), builder.get_output_shape()),
    ),
}

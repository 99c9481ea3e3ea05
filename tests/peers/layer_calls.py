"""Convolutions and fully connected layers, run in each runtime."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import quantal as qt

from peers.runners import LiteTensor, Node, create_onnx_session
from peers.runtime_calls import get_elements, run_arm_operator, run_tflite_operator


class Layer(NamedTuple):
    """NHWC input and [out, height, width, in / groups] weights, or [rows, in] and [out, in] for "matmul"."""

    operator: str
    x: qt.QTensor
    weights: qt.QTensor
    bias: np.ndarray
    to: qt.QParams


def run_layer(runtime, layer):
    """The runtime's output codes, with stride 1 and no padding."""
    if runtime in ("acl", "armnn"):
        return _run_in_arm_library(runtime, layer)
    return _run_in_onnxruntime(layer) if runtime.startswith("onnxruntime") else _run_in_tflite(runtime, layer)


def _compute_output_shape(layer):
    x, weights = layer.x.shape, layer.weights.shape
    spatial = () if layer.operator == "matmul" else (x[1] - weights[1] + 1, x[2] - weights[2] + 1)
    return x[0], *spatial, weights[0]


def _run_in_arm_library(runtime, layer):
    operator, x, weights, bias, to = layer
    codes, scales = weights.codes, np.asarray(weights.params.scale)
    codes = codes.transpose(3, 1, 2, 0) if operator == "depthwise_conv2d" else codes
    params = qt.QParams(codes.dtype, scales.flat[0], int(np.max(weights.params.zero_point)))
    return run_arm_operator(
        runtime, operator, [x, qt.QTensor(codes, params), bias, scales], _compute_output_shape(layer), to
    )


def _run_in_tflite(runtime, layer):
    operator, x, weights, bias, to = layer
    codes, channel_axis, unit_strides = get_elements(weights), 0, {"strideW": 1, "strideH": 1}
    if operator == "matmul":
        name, options = "FULLY_CONNECTED", ("FullyConnectedOptions", {})
    else:
        name, options = "CONV_2D", ("Conv2DOptions", unit_strides)
    if operator == "depthwise_conv2d":
        name, options = "DEPTHWISE_CONV_2D", ("DepthwiseConv2DOptions", unit_strides | {"depthMultiplier": 1})
        codes, channel_axis = codes.transpose(3, 1, 2, 0), 3 * weights.params.scale.ndim
    if operator != "matmul":
        options[1]["padding"] = 1  # VALID
    tensors = [
        LiteTensor(x.shape, x.codes.dtype, x.params.scale, x.params.zero_point),
        LiteTensor(codes.shape, codes.dtype, weights.params.scale, weights.params.zero_point, channel_axis, codes),
        LiteTensor(bias.shape, bias.dtype, x.params.scale * weights.params.scale, constant=bias),
        LiteTensor(_compute_output_shape(layer), to.dtype, to.scale, to.zero_point),
    ]
    return run_tflite_operator(runtime, (name, [0, 1, 2], 3, options), tensors, [x.codes])


def _run_in_onnxruntime(layer):
    operator, x, weights, bias, to = layer
    constants = {"bias": bias}
    for name, params in (("x", x.params), ("w", weights.params), ("y", to)):
        constants[f"s{name}"], constants[f"z{name}"] = params.scale, np.asarray(params.zero_point, params.dtype)
    if operator == "matmul":
        node = Node("QGemm", "x sx zx w sw zw bias sy zy", attributes=(("transB", 1),))
        return create_onnx_session([node], {"x": x.codes}, constants | {"w": weights.codes}, to.dtype)()
    node = Node("QLinearConv", "x sx zx w sw zw sy zy bias", attributes=(("group", x.shape[3] // weights.shape[3]),))
    constants["w"], feeds = weights.codes.transpose(0, 3, 1, 2), {"x": x.codes.transpose(0, 3, 1, 2).copy()}
    return create_onnx_session([node], feeds, constants, to.dtype)().transpose(0, 2, 3, 1)

"""Seeded layers for each entry of each profile's layer table, with accumulators on both sides of rounding ties."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import quantal as qt

from peers.layer_calls import Layer
from peers.runtime_calls import get_elements
from runtime_cases import ROUND_SCALES

OPERATORS = ("conv2d", "depthwise_conv2d", "matmul")
ROW_COUNT, CHANNEL_COUNT, DEPTH = 128, 512, 9


class LayerCase(NamedTuple):
    runtime: str
    operator: str
    activations: str
    weights: str
    granularity: str  # "tensor", "channel", or "asymmetric" for weights with one scale and a zero point.
    bias: str = "int32"

    def __str__(self):
        return "-".join(self)


def _list_cases(runtime, operators, activations, weights, granularities, bias="int32"):
    return [LayerCase(runtime, op, activations, weights, kind, bias) for op in operators for kind in granularities]


_SYMMETRIC, _DENSE = ("tensor", "channel"), ("conv2d", "matmul")
LAYER_CASES = [
    *(
        case
        for runtime in ("litert_reference", "xnnpack", "tflite_micro")
        for case in (
            *_list_cases(runtime, OPERATORS, "int8", "int8", _SYMMETRIC),
            *_list_cases(runtime, OPERATORS[:2], "int8", "int4", _SYMMETRIC),
            *_list_cases(runtime, OPERATORS, "int16", "int8", _SYMMETRIC, "int64"),
            *_list_cases(runtime, _DENSE, "int16", "int8", _SYMMETRIC),
        )
    ),
    *_list_cases("litert_reference", ["matmul"], "int8", "int4", _SYMMETRIC),
    *_list_cases("tflite_micro", ["matmul"], "int8", "int4", ["tensor"]),
    *_list_cases("litert_reference", OPERATORS, "uint8", "uint8", ["asymmetric"]),
    *_list_cases("xnnpack", OPERATORS, "uint8", "uint8", ["asymmetric"]),
    *(
        case
        for runtime in ("acl", "armnn")
        for case in (
            *_list_cases(runtime, OPERATORS, "uint8", "uint8", ["asymmetric"]),
            *_list_cases(runtime, OPERATORS, "int8", "int8", ["tensor", "asymmetric"]),
            *_list_cases(runtime, OPERATORS[:2], "int8", "int8", ["channel"]),
        )
    ),
    *_list_cases("onnxruntime", OPERATORS, "uint8", "uint8", ["asymmetric"]),
    *_list_cases("onnxruntime", OPERATORS, "uint8", "int8", (*_SYMMETRIC, "asymmetric")),
    *_list_cases("onnxruntime", OPERATORS, "int8", "int8", (*_SYMMETRIC, "asymmetric")),
]


def make_layer(case, seed, max_weight=127):
    """A layer with 65,536 outputs. In even channels, consecutive rows have consecutive sums around a tie."""
    rng = np.random.default_rng(seed)

    def draw_scales(shape=(), spread=2):
        return np.float32(
            0.03 * 2 ** rng.uniform(-spread, spread, shape) if seed % 2 else rng.choice(ROUND_SCALES, shape)
        )

    codes, weight_codes = np.iinfo(case.activations), ml_dtypes.iinfo(getattr(ml_dtypes, case.weights, case.weights))
    zero_points = (
        [0, 0] if case.activations == "int16" else rng.integers(codes.min, codes.max - 127, 2) + np.array([0, 64])
    )
    source, to = (qt.QParams(case.activations, draw_scales(), zero_point) for zero_point in zero_points)
    is_per_channel = case.granularity == "channel"
    weight_scales = draw_scales((CHANNEL_COUNT,) * is_per_channel, 5) * np.float32(rng.choice([0.01, 0.01, 1]))
    weight_zero_point = weight_codes.min + int(rng.integers(100, 150)) if case.granularity == "asymmetric" else 0
    weight_params = qt.QParams(case.weights, weight_scales, weight_zero_point, axis=0 if is_per_channel else None)

    is_depthwise = case.operator == "depthwise_conv2d"
    x = rng.integers(codes.min, codes.max + 1, (ROW_COUNT, DEPTH, CHANNEL_COUNT if is_depthwise else 1))
    x[:, 0] = source.zero_point + np.arange(ROW_COUNT)[:, None]
    low, high = (
        (0, 255)
        if case.weights == "uint8"
        else (max(-weight_codes.max, -max_weight), min(weight_codes.max, max_weight))
    )
    weights = rng.integers(low, high + 1, (CHANNEL_COUNT, DEPTH))
    weights[::2] = weight_zero_point + (np.arange(DEPTH) == 0)
    ties = rng.integers(codes.min, codes.max, CHANNEL_COUNT) + 0.5 - to.zero_point
    limit = 2**40 if case.bias == "int64" else 2**30
    bias = (ties * to.scale / source.scale / weight_scales).clip(-limit, limit).astype(case.bias) - ROW_COUNT // 2

    if case.operator == "matmul":
        x = x[..., 0]
    elif is_depthwise:
        window = (3, 3) if seed % 4 < 2 else (1, DEPTH)
        x, weights = x.reshape(ROW_COUNT, *window, -1), weights.reshape(-1, *window, 1)
    else:
        window = (3, 3, 1) if seed % 4 < 2 else (1, 1, DEPTH)
        x, weights = x.reshape(ROW_COUNT, *window), weights.reshape(-1, *window)
    weights = qt.QTensor(weights.astype(weight_codes.dtype), weight_params)
    return Layer(case.operator, qt.QTensor(x.astype(case.activations), source), weights, bias, to)


def compute_accumulators(layer):
    """The exact sums, as [rows, channels], in the bias's type."""
    x = layer.x.codes.astype(np.int64).reshape(ROW_COUNT, DEPTH, -1) - layer.x.params.zero_point
    weights = get_elements(layer.weights).astype(np.int64).reshape(-1, DEPTH) - np.max(layer.weights.params.zero_point)
    return ((x * weights.T).sum(axis=1) + layer.bias).astype(layer.bias.dtype)


def run_quantal_layer(runtime, layer, device=None):
    operator, x, weights, bias, to = layer
    if operator == "matmul":
        return qt.matmul(x, weights.T, bias, to=to, runtime=runtime, device=device).codes
    return qt.conv2d(
        x, weights, bias, groups=x.shape[3] // weights.shape[3], to=to, runtime=runtime, device=device
    ).codes

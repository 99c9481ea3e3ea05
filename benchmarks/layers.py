"""Times matmul and conv2d against XNNPACK, LiteRT's reference kernels, ONNX Runtime, PyTorch and NumPy.

    python benchmarks/layers.py {layers,reference,threads,plain} [--models DIRECTORY] [--peers NAME ...] [--match TEXT]

The layers of models have their real weights, since the speed of AVX2 kernels depends on the weights' magnitudes.
"""

import argparse
import math
import os
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import describe_processor, measure_best_times, print_table

import quantal as qt

from peers.runners import LiteTensor, Node, create_litert_interpreter, create_onnx_session

TFLITE_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# File name -> a label, and indices into the list of its layers with weights.
MODEL_LAYERS = {
    "tf2_mobilenet_v2_1.0_224_ptq.tflite": ("MobileNet v2", [0, 1, 3, 4, 8, 13, 21, 23, 43, 44, 51, 52]),
    "mobilenet_v1_0.25_224_quant.tflite": ("MobileNet v1 0.25", [0, 1, 2, 14]),
    "ssd_mobilenet_v3_int8.tflite": ("SSD", [5, 17]),
    "deeplabv3_mnv2_dm05_pascal_quant.tflite": ("DeepLab v3", [3, 43, 44]),
    "pretrainedResnet_quant.tflite": ("ResNet-8", [1, 7]),
    "kws_ref_model.tflite": ("Keyword spotting", [0, 1, 2]),
    "ad01_int8.tflite": ("Autoencoder", [0]),
}
TRANSFORMER_SHAPES = [(1, 2048, 2048), (16, 768, 768), (128, 768, 768), (128, 768, 3072), (384, 3072, 768)]
PLAIN_SHAPES = [(256, 256, 256), (257, 300, 259), (512, 512, 512), (256, 2048, 256), (1024, 1024, 1024)]
PLAIN_SHAPES += [(1, 2048, 2048), (4, 2048, 2048), (1, 768, 768), (12, 768, 3072)]


class Layer(NamedTuple):
    """Weights are [out, height, width, in / groups], or [out, in] for a matrix product."""

    name: str
    x: qt.QTensor
    weights: qt.QTensor
    bias: np.ndarray
    to: qt.QParams
    output_shape: tuple
    stride: int = 1
    dilation: int = 1
    padding: str = "same"

    @property
    def groups(self):
        return self.x.shape[-1] // self.weights.shape[-1]

    @property
    def multiply_add_count(self):
        return math.prod(self.output_shape) * math.prod(self.weights.shape[1:])


def generate_input(shape, params):
    limits = np.iinfo(params.dtype)
    return qt.QTensor(np.random.default_rng(0).integers(limits.min, limits.max + 1, shape, params.dtype), params)


def load_layers(path, label, indices=None):
    model = qt.load(path)
    nodes = [node for node in model.nodes if node.op in TFLITE_OPERATORS]
    for node in nodes if indices is None else [nodes[index] for index in indices]:
        source, output = model.specs[node.inputs[0]], model.specs[node.outputs[0]]
        weights, bias = model[node.inputs[1]], np.array(model[node.inputs[2]].codes)
        if node.op == "FULLY_CONNECTED":
            x = generate_input((math.prod(source.shape) // weights.shape[1], weights.shape[1]), source.params)
            yield Layer(
                f"{label}: {x.shape[0]} x {x.shape[1]} x {bias.size}", x, weights, bias, output.params, output.shape
            )
            continue
        if is_depthwise := node.op == "DEPTHWISE_CONV_2D":
            weights = weights.transpose(3, 1, 2, 0)
        (stride, _), (dilation, _) = node.attributes["stride"], node.attributes["dilation"]
        window = f"{'depthwise ' * is_depthwise}{weights.shape[1]}x{weights.shape[2]}{f'/{stride}' * (stride > 1)}"
        name = f"{label}: {window}, {'x'.join(map(str, source.shape[1:]))}{f' to {bias.size}' * (not is_depthwise)}"
        x, padding = generate_input(source.shape, source.params), node.attributes["padding"]
        yield Layer(name, x, weights, bias, output.params, output.shape, stride, dilation, padding)


def generate_linear_layer(row_count, depth, column_count):
    """Normally distributed weights, with a scale for each output channel."""
    values = np.random.default_rng(0).standard_normal((column_count, depth), np.float32)
    weights = qt.quantize(values, qt.QParams("int8", np.abs(values).max(axis=1) / 127, axis=0))
    x, to = generate_input((row_count, depth), qt.QParams("int8", 0.02, 3)), qt.QParams("int8", 0.05 * depth**0.5, -5)
    name, bias = f"Transformer: {row_count} x {depth} x {column_count}", np.arange(column_count, dtype=np.int32)
    return Layer(name, x, weights, bias, to, (row_count, column_count))


def plan_quantal(layer, runtime):
    options = {"to": layer.to, "runtime": runtime, "out": np.empty(layer.output_shape, layer.to.dtype)}
    if layer.weights.ndim == 2:
        return qt.plan(qt.matmul, layer.x, layer.weights.T, layer.bias, **options)
    geometry = {"stride": layer.stride, "dilation": layer.dilation, "padding": layer.padding, "groups": layer.groups}
    return qt.plan(qt.conv2d, layer.x, layer.weights, layer.bias, **geometry, **options)


def prepare_litert(layer, resolver, expected=None):
    """The interpreter's `invoke`, after checking that it gives the codes `expected`."""
    x, weights, bias, to = layer[1:5]
    fields = dict.fromkeys(("strideH", "strideW"), layer.stride) | {"padding": int(layer.padding == "valid")}
    fields |= dict.fromkeys(("dilationHFactor", "dilationWFactor"), layer.dilation)
    name, options = "CONV_2D", ("Conv2DOptions", fields)
    if weights.ndim == 2:
        name, options = "FULLY_CONNECTED", ("FullyConnectedOptions", {})
    elif layer.groups > 1:
        name, options = "DEPTHWISE_CONV_2D", ("DepthwiseConv2DOptions", fields | {"depthMultiplier": 1})
        weights = weights.transpose(3, 1, 2, 0)
    params = weights.params
    tensors = [
        LiteTensor(x.shape, x.codes.dtype, x.params.scale, x.params.zero_point),
        LiteTensor(
            weights.shape, weights.codes.dtype, params.scale, params.zero_point, params.axis or 0, weights.codes
        ),
        LiteTensor(bias.shape, bias.dtype, x.params.scale * params.scale, constant=bias),
        LiteTensor(layer.output_shape, to.dtype, to.scale, to.zero_point),
    ]
    interpreter = create_litert_interpreter([(name, [0, 1, 2], 3, options)], tensors, [x.codes], resolver)
    if expected is not None:
        interpreter.invoke()
        assert np.array_equal(interpreter.get_tensor(3), expected), f"{layer.name} differs from LiteRT"
    return interpreter.invoke


def convert_codes(codes, zero_point, dtype):
    """The same values as codes of the other signedness, since ONNX Runtime and PyTorch are fastest on uint8 x int8."""
    offset = np.iinfo(dtype).min - np.iinfo(codes.dtype).min
    return (codes.astype(np.int16) + offset).astype(dtype), np.asarray(int(np.max(zero_point)) + offset, dtype)


def prepare_onnxruntime(layer):
    x, x_zero_point = convert_codes(layer.x.codes, layer.x.params.zero_point, np.uint8)
    weights, weights_zero_point = convert_codes(layer.weights.codes, layer.weights.params.zero_point, np.int8)
    constants = {"sx": layer.x.params.scale, "sw": layer.weights.params.scale, "sy": layer.to.scale, "bias": layer.bias}
    constants |= {"zx": x_zero_point, "zw": np.full(np.shape(constants["sw"]), weights_zero_point), "zy": np.uint8(128)}
    if weights.ndim == 2:
        nodes = [Node("QGemm", "x sx zx w sw zw bias sy zy", attributes=(("transB", 1),))]
        return create_onnx_session(nodes, {"x": x}, constants | {"w": weights}, np.uint8)
    attributes = {"group": layer.groups, "strides": [layer.stride] * 2, "dilations": [layer.dilation] * 2}
    nodes = [  # Its optimizer removes both transposes, since its kernels take channels last.
        Node("Transpose", "x", "planar", (("perm", (0, 3, 1, 2)),)),
        Node(
            "QLinearConv",
            "planar sx zx w sw zw sy zy bias",
            "result",
            (*attributes.items(), ("pads", compute_padding(layer) * 2)),
        ),
        Node("Transpose", "result", "y", (("perm", (0, 2, 3, 1)),)),
    ]
    return create_onnx_session(nodes, {"x": x}, constants | {"w": weights.transpose(0, 3, 1, 2)}, np.uint8)


def compute_padding(layer):
    """Symmetric padding, which gives the same amount of work as "same"."""
    return [(size - 1) // 2 * layer.dilation * (layer.padding == "same") for size in layer.weights.shape[1:3]]


def prepare_pytorch(layer):
    import torch

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*deprecated")
    x, x_zero_point = convert_codes(layer.x.codes, layer.x.params.zero_point, np.uint8)
    weights = convert_codes(layer.weights.codes, 0, np.int8)[0]
    if weights.ndim == 4:
        x, weights = x.transpose(0, 3, 1, 2), weights.transpose(0, 3, 1, 2).copy()
    scales = torch.from_numpy(np.broadcast_to(layer.weights.params.scale, len(weights)).astype(np.float64))
    zero_points = torch.zeros(len(weights), dtype=torch.int64)
    x = torch._make_per_tensor_quantized_tensor(torch.from_numpy(x), float(layer.x.params.scale), int(x_zero_point))
    weights = torch._make_per_channel_quantized_tensor(torch.from_numpy(weights.copy()), scales, zero_points, 0)
    operators, bias = torch.ops.quantized, torch.zeros(len(scales))
    if weights.ndim == 2:
        run, packed = operators.linear, operators.linear_prepack(weights, bias)
    else:
        geometry = [layer.stride] * 2, compute_padding(layer), [layer.dilation] * 2, layer.groups
        run, packed = operators.conv2d, operators.conv2d_prepack(weights, bias, *geometry)
    scale = float(layer.to.scale)
    return lambda: run(x, packed, scale, 128)


def print_ratios(header, rows, ratio_columns):
    """A table, and a summary of each column of ratios."""
    rows = list(rows)
    print_table(header, rows)
    for column in ratio_columns:
        ratios = [row[column] for row in rows]
        print(f"{header[column]}: geometric mean {statistics.geometric_mean(ratios):.2f}, minimum {min(ratios):.2f}")


def compare_layers(layers, peers):
    """A ratio is a peer's time over Quantal's. The last column is for Quantal's default definition."""

    def measure_layer(layer):
        calls = {"Quantal": plan_quantal(layer, "xnnpack"), "default": plan_quantal(layer, None)}
        factories = {
            "xnnpack": lambda: prepare_litert(layer, "AUTO", calls["Quantal"]().codes),
            "onnxruntime": lambda: prepare_onnxruntime(layer),
            "pytorch": lambda: prepare_pytorch(layer),
        }
        times = measure_best_times(calls | {peer: factories[peer]() for peer in peers})
        time = times["Quantal"]
        ratios = [times[name] / time for name in (*peers, "default")]
        return layer.name, time, layer.multiply_add_count / time / 1000, *ratios

    header = ["Layer", "Quantal, µs", "10⁹ multiply-adds/s", *peers, "Without runtime="]
    print_ratios(header, map(measure_layer, layers), range(3, len(header)))


def compare_reference_kernels(layers):
    def measure_layer(layer):
        step = plan_quantal(layer, "litert_reference")
        times = measure_best_times(
            {"Quantal": step, "LiteRT": prepare_litert(layer, "BUILTIN_REF", step().codes)}, rounds=3
        )
        return layer.name, *times.values(), times["LiteRT"] / times["Quantal"]

    print_ratios(["Layer", "Quantal, µs", "Reference kernels, µs", "Ratio"], map(measure_layer, layers), [3])


def compare_thread_counts(layers):
    def measure_layer(layer):
        step, times = plan_quantal(layer, "xnnpack"), {1: math.inf, 2: math.inf}
        for thread_count in (1, 2) * 3:
            qt.set_threads(thread_count)
            times[thread_count] = min(times[thread_count], measure_best_times({"": step}, 0.03, 1)[""])
        return layer.name, *times.values(), times[1] / times[2]

    print_ratios(["Layer", "One thread, µs", "Two threads, µs", "Ratio"], map(measure_layer, layers), [3])


def compare_plain_calls():
    """Set OPENBLAS_NUM_THREADS=1, so that NumPy uses one thread too."""

    def measure_layer(shape):
        _, x, weights, _, to, *_ = generate_linear_layer(*shape)
        row_major_weights = qt.QTensor(weights.codes.T.copy(), weights.T.params)
        a, b = qt.dequantize(x), qt.dequantize(row_major_weights)
        calls = {"b": lambda: qt.matmul(x, row_major_weights, to=to), "b.T": lambda: qt.matmul(x, weights.T, to=to)}
        times = measure_best_times(calls | {"NumPy": lambda: a @ b}, seconds=0.1)
        return " x ".join(map(str, shape)), *times.values(), times["NumPy"] / times["b"], times["NumPy"] / times["b.T"]

    header = ["M x K x N", "b, µs", "weights.T, µs", "NumPy float32, µs", "Ratio for b", "Ratio for weights.T"]
    print_ratios(header, map(measure_layer, PLAIN_SHAPES), [4, 5])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["layers", "reference", "threads", "plain"])
    parser.add_argument("--models", type=Path, default=os.environ.get("QUANTAL_MODELS"), help="the .tflite files")
    peers = ["xnnpack", "onnxruntime", "pytorch"]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--match", default="", help="only layers whose name contains this text")
    arguments = parser.parse_args()
    print(describe_processor())
    qt.set_threads(1)
    if arguments.table == "plain":
        return compare_plain_calls()
    layers = [generate_linear_layer(*shape) for shape in TRANSFORMER_SHAPES]
    if arguments.models:
        layers[:0] = [x for name, entry in MODEL_LAYERS.items() for x in load_layers(arguments.models / name, *entry)]
    layers = [layer for layer in layers if arguments.match in layer.name]
    if arguments.table == "layers":
        return compare_layers(layers, arguments.peers)
    if arguments.table == "reference":
        return compare_reference_kernels([layer for layer in layers if layer.multiply_add_count < 10**8])
    return compare_thread_counts([layer for layer in layers if layer.multiply_add_count >= 10**7])


if __name__ == "__main__":
    main()

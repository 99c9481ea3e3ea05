"""Small generated models against LiteRT and ONNX Runtime, for the operators that the real models lack."""

import numpy as np
import pytest

import quantal as qt

from model_files import write_onnx
from peers.model_calls import create_model_tracer
from peers.runners import LiteTensor, build_tflite_model
from runtime_cases import require_profile
from session_cases import generate_inputs, get_codes
from support import assert_same, import_peer

RNG = np.random.default_rng(0)
IMAGE = (2, 9, 7, 6)


def make_activation(shape=IMAGE, scale=0.037, zero_point=-5, dtype=np.int8):
    return LiteTensor(shape, dtype, scale, zero_point)


def make_integers(*values):
    array = np.int32(values)
    return LiteTensor(array.shape, np.int32, constant=array)


def make_weights(shape, scale=0.004, zero_point=0):
    return LiteTensor(shape, np.int8, scale, zero_point, constant=RNG.integers(-127, 128, shape, np.int8))


def make_unary(op, *constants, shape=IMAGE, scale=0.037, zero_point=-5, options=None):
    tensors = [make_activation(), *constants, make_activation(shape, scale, zero_point)]
    return [(op, list(range(len(tensors) - 1)), len(tensors) - 1, options)], tensors, 1


def make_padded_convolution(activation):
    bias = LiteTensor((8,), np.int32, 0.037 * 0.004, constant=RNG.integers(-999, 999, 8, np.int32))
    tensors = [make_activation(), make_integers((0, 0), (1, 2), (0, 1), (0, 0)), make_activation((2, 12, 8, 6))]
    tensors += [make_weights((8, 3, 3, 6)), bias, make_activation((2, 5, 6, 8), 0.08, 11)]
    options = "Conv2DOptions", {"padding": 1, "strideH": 2, "strideW": 1, "fusedActivationFunction": activation}
    return [("PAD", [0, 1], 2), ("CONV_2D", [2, 3, 4], 5, options)], tensors, 1


def make_batch_matmul(is_constant, transposes, zero_point=0):
    shape = (2, 9, 5, 6) if transposes else (2, 9, 6, 5)
    second = make_weights(shape) if is_constant else make_activation(shape, 0.02, zero_point)
    tensors = [make_activation(), second, make_activation((2, 9, 7, 5), 0.25 if not is_constant else 0.05, 3)]
    return [("BATCH_MATMUL", [0, 1], 2, ("BatchMatMulOptions", {"adjY": transposes}))], tensors, 2 - is_constant


def make_int16_graph(size):
    """With these scales, half of the sums are ties. Sizes that leave a remainder reach the kernels' scalar loops."""
    scales = 0.001, 0.003, 2**-15, 2**-15, 0.0007, 0.001, 0.002, 0.0004, 0.0003
    tensors = [LiteTensor((1, size), np.float32), *(make_activation((1, size), s, 0, np.int16) for s in scales)]
    operators = [("QUANTIZE", [0], 1), ("QUANTIZE", [0], 2), ("LOGISTIC", [1], 3), ("TANH", [2], 4), ("SUB", [3, 4], 5)]
    operators += [("LEAKY_RELU", [1], 6, ("LeakyReluOptions", {"alpha": 0.3})), ("ADD", [6, 2], 7), ("MUL", [7, 5], 8)]
    return [*operators, ("RELU6", [8], 9)], tensors, 1


def make_int16_dense_layer(**options):
    tensors = [make_activation((256, 32), 0.0005, 0, np.int16), make_weights((16, 32), 0.005)]
    tensors += [make_activation((256, 16), 0.0013, 0, np.int16)]
    return [("FULLY_CONNECTED", [0, 1, -1], 2, ("FullyConnectedOptions", options))], tensors, 1


def make_square(dtype, activation):
    tensors = [make_activation(IMAGE, 0.02, zero_point, dtype) for zero_point in (0, 5)]
    return [("MUL", [0, 0], 1, ("MulOptions", {"fusedActivationFunction": activation}))], tensors, 1


STRIDED = [make_integers(1, 7, 0, 2), make_integers(2, 0, 7, 3), make_integers(1, -2, 3, 1)]
POOL = {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 2, "fusedActivationFunction": 1}
TFLITE_CASES = {
    "prelu": make_unary("PRELU", make_weights((1, 1, 6), 0.003, 4), scale=0.03),
    "leaky_relu": make_unary("LEAKY_RELU", scale=0.02, options=("LeakyReluOptions", {"alpha": 0.2})),
    "tanh": make_unary("TANH", scale=1 / 128, zero_point=0),
    "relu6": make_unary("RELU6", scale=0.025),
    "transpose": make_unary("TRANSPOSE", make_integers(3, 0, 2, 1), shape=(6, 2, 7, 9)),
    "slice": make_unary("SLICE", make_integers(0, 2, 1, 3), make_integers(1, 4, -1, 2), shape=(1, 4, 6, 2)),
    "strided_slice": make_unary(
        "STRIDED_SLICE",
        *STRIDED,
        shape=(2, 4, 3),
        options=("StridedSliceOptions", {"beginMask": 1, "shrinkAxisMask": 8}),
    ),
    "nearest": make_unary(
        "RESIZE_NEAREST_NEIGHBOR",
        make_integers(13, 5),
        shape=(2, 13, 5, 6),
        options=("ResizeNearestNeighborOptions", {"halfPixelCenters": True}),
    ),
    "max_pool": make_unary("MAX_POOL_2D", shape=(2, 5, 4, 6), options=("Pool2DOptions", POOL)),
    "average_pool": make_unary("AVERAGE_POOL_2D", shape=(2, 5, 4, 6), options=("Pool2DOptions", POOL)),
    "split": (
        [("SPLIT", [1, 0], [2, 3], ("SplitOptions", {"numSplits": 2})), ("MUL", [2, 3], 4)],
        [make_activation(), make_integers(3)._replace(shape=()), *[make_activation((2, 9, 7, 3))] * 3],
        1,
    ),
    "swish": (
        [("LOGISTIC", [0], 1), ("MUL", [0, 1], 2)],
        [make_activation(), make_activation(IMAGE, 1 / 256, -128), make_activation(IMAGE, 0.02, -100)],
        1,
    ),
    "change_of_sign": (
        [("QUANTIZE", [0], 1)],
        [make_activation((31,), 0.25), make_activation((31,), 1, 128, np.uint8)],
        1,
    ),
    **{f"padded_convolution_{activation}": make_padded_convolution(activation) for activation in range(4)},
    "batch_matmul": make_batch_matmul(is_constant=False, transposes=False),
    "batch_matmul_transposed": make_batch_matmul(is_constant=False, transposes=True),
    "batch_matmul_constant": make_batch_matmul(is_constant=True, transposes=False),
    "batch_matmul_zero_point": make_batch_matmul(is_constant=False, transposes=True, zero_point=-7),
    "sparse_max_pool": (
        [("MAX_POOL_2D", [0], 1, ("Pool2DOptions", POOL | {"strideH": 4, "fusedActivationFunction": 3}))],
        [make_activation(IMAGE, 4, 1), make_activation((2, 3, 4, 6), 4, 1)],
        1,
    ),
    "square": make_square(np.int8, 0),
    "uint8_square_with_relu6": make_square(np.uint8, 3),
    "undelegated_sub_with_a_bound_at_a_tie": (
        [("SUB", [0, 1], 2, ("SubOptions", {"fusedActivationFunction": 3}))],
        [make_activation(IMAGE, scale, 1) for scale in (0.8, 0.8 / 3000, 0.8)],
        2,
    ),
    "int16_dense_without_bias": make_int16_dense_layer(),
    "int16_dense_with_int64_sums": make_int16_dense_layer(quantizedBiasType=4),
    **{f"int16_{size}": make_int16_graph(size) for size in (5, 16, 47)},
}


def check_model(path, runtime, device):
    session = qt.Session(qt.load(path), require_profile(runtime), device)
    trace_runtime = create_model_tracer(path, runtime)
    for seed in range(0, 40, 2):
        inputs = generate_inputs(session.model, seed)
        expected, outputs = trace_runtime(inputs), get_codes(session.run(*inputs))
        for name, actual in (*outputs.items(), *get_codes(session.trace(*inputs)).items()):
            if name in expected or name in outputs:
                assert_same(actual, expected[name])


@pytest.mark.parametrize("runtime", ["litert_reference", "xnnpack"])
@pytest.mark.parametrize("name", TFLITE_CASES)
def test_tflite_operator(name, runtime, tmp_path, device):
    require_profile(runtime)
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model(*TFLITE_CASES[name]))

    check_model(path, runtime, device)


def test_pad_fills_with_the_zero_point_of_its_output(tmp_path, device):
    require_profile("litert_reference")
    case = make_unary("PAD", make_integers((0, 0), (1, 2), (0, 1), (0, 0)), shape=(2, 12, 8, 6), zero_point=9)
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model(*case))

    check_model(path, "litert_reference", device)


def test_int16_quantize_has_a_scalar_tail(tmp_path, device):
    """Its ties round to even in the vector loop. After that they are no ties, or round away from zero."""
    require_profile("xnnpack")
    tensors = [LiteTensor((15,), np.float32), make_activation((15,), 0.1, 0, np.int16)]
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model([("QUANTIZE", [0], 1)], tensors, 1))
    session, trace_runtime = (
        qt.Session(qt.load(path), require_profile("xnnpack"), device),
        create_model_tracer(path, "xnnpack"),
    )

    for step in range(-40, 40):
        x = np.full(15, (step + 0.5) * np.float32(0.1), np.float32)
        assert_same(session.run(x)["1"].codes, trace_runtime([x])["1"])


def make_dense_layer(dynamic_index):
    """Tensor 1 is an input. It holds the weights or the bias."""
    weights, bias = make_weights((8, 6)), LiteTensor((8,), np.int32, 0.037 * 0.004, constant=np.zeros(8, np.int32))
    dynamic, stored = (weights, bias) if dynamic_index == 1 else (bias, weights)
    tensors = [make_activation((40, 6)), dynamic._replace(constant=None), stored, make_activation((40, 8))]
    return [("FULLY_CONNECTED", [0, dynamic_index, 3 - dynamic_index], 3, ("FullyConnectedOptions", {}))], tensors, 2


def make_depthwise(x=None, scale=0.004, axis=3, bias_factor=0.037, depth_multiplier=1):
    x = x or make_activation()
    channel_count = 6 * max(depth_multiplier, 1)
    weights = make_weights((1, 3, 3, channel_count), scale)._replace(axis=axis)
    bias = LiteTensor(
        (channel_count,), np.int32, scale * bias_factor, constant=np.arange(channel_count, dtype=np.int32)
    )
    options = "DepthwiseConv2DOptions", {"strideH": 1, "strideW": 1, "depthMultiplier": depth_multiplier}
    tensors = [x, weights, bias, x._replace(shape=(*IMAGE[:3], channel_count))]
    return [("DEPTHWISE_CONV_2D", [0, 1, 2], 3, options)], tensors, 1


@pytest.mark.parametrize("depth_multiplier", [1, 2])
def test_int16_depthwise_with_an_int32_bias_is_rejected(depth_multiplier, tmp_path):
    require_profile("litert_reference")
    case = make_depthwise(make_activation(zero_point=0, dtype=np.int16), depth_multiplier=depth_multiplier)
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model(*case))

    with pytest.raises(qt.QuantalError, match="only with an int64 bias"):
        qt.Session(qt.load(path), "tflite_micro")


UNDELEGATED_CASES = {
    "subnormal scale": make_depthwise(scale=np.array([1e-40] + [0.004] * 5)),
    "bias without a scale": make_depthwise(bias_factor=0),
    "axis of an activation": make_depthwise(make_activation()._replace(axis=3)),
    "depth_multiplier": make_depthwise(depth_multiplier=0),
    "weights": make_dense_layer(dynamic_index=1),
    "bias": make_dense_layer(dynamic_index=2),
    "rank": ([("MUL", [0, 0], 1)], [make_activation((2,) * 7)] * 2, 1),
}


@pytest.mark.parametrize("name", UNDELEGATED_CASES)
def test_node_that_xnnpack_does_not_run_is_rejected(name, tmp_path, device):
    require_profile("xnnpack")
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model(*UNDELEGATED_CASES[name]))
    model = qt.load(path)
    # NumPy reuses small blocks, so that uninitialized memory now holds a bias that overflows.
    blocks = [np.full(size, 2**31 - 1, np.int32) for size in range(1, 256) for _ in range(8)]
    del blocks
    session = qt.Session(model, "litert_reference", device)
    inputs = [x >> 16 if x.dtype == np.int32 else x for x in generate_inputs(model, seed=0)]

    with pytest.raises(qt.QuantalError, match="XNNPACK does not run it"):
        qt.Session(model, "xnnpack")
    for tensor_name, actual in get_codes(session.run(*inputs)).items():
        assert_same(actual, create_model_tracer(path, "litert_reference")(inputs)[tensor_name])


INVALID_TFLITE_CASES = {
    "CONV_2D": make_unary("CONV_2D", make_weights((6, 6)), options=("Conv2DOptions", {"strideH": 1, "strideW": 1})),
    "PAD": make_unary("PAD", make_integers(0, 0, 0, 0)),
    "SLICE": make_unary("SLICE", *[make_integers(1)._replace(shape=())] * 2),
}


@pytest.mark.parametrize("op", INVALID_TFLITE_CASES)
def test_operand_of_the_wrong_rank_is_attributed_to_its_node(op, tmp_path):
    require_profile("litert_reference")
    (path := tmp_path / "model.tflite").write_bytes(build_tflite_model(*INVALID_TFLITE_CASES[op]))

    with pytest.raises(qt.QuantalError, match=rf"{op} \(node 0\): Its operands are invalid"):
        qt.Session(qt.load(path))


# name: (the float nodes from "x" to "y" as (op, inputs, output, attributes), their constants, the scale of "y")
ONNX_CASES = {
    "conv_clip": (
        [("Conv", "x w b", "c", {"auto_pad": "SAME_LOWER", "strides": [2, 2]}), ("Relu", "c", "y", {})],
        (4, 6, 2, 2),
    ),
    "grouped_conv": ([("Conv", "x w b", "y", {"group": 2, "dilations": [2, 1], "pads": [1, 0, 2, 1]})], (4, 3, 3, 3)),
    "matmul": ([("MatMul", "x w", "y", {})], (7, 4)),
    "global_pool": ([("GlobalAveragePool", "x", "y", {})], None),
    "average_pool": (
        [("AveragePool", "x", "y", {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0], "count_include_pad": 1})],
        None,
    ),
    "max_pool": ([("MaxPool", "x", "y", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1})], None),
    "leaky_relu": ([("LeakyRelu", "x", "y", {"alpha": 0.3})], None),
    "softmax": ([("Softmax", "x", "y", {"axis": 1})], None),
    "transpose": ([("Transpose", "x", "y", {"perm": [0, 3, 1, 2]})], None),
    "concat": ([("Concat", "x x", "y", {"axis": 2})], None),
    "float_arithmetic": ([("Mul", "x x", "p", {}), ("Sqrt", "p", "r", {}), ("Sub", "r x", "y", {})], None),
}


@pytest.mark.parametrize("name", ONNX_CASES)
def test_onnx_qdq_group(name, tmp_path, device):
    make_node = import_peer("onnx").helper.make_node
    float_nodes, weights_shape = ONNX_CASES[name]
    output_scale = np.float32(1 / 256 if name == "softmax" else 0.043)
    constants = {
        "sx": np.float32(0.031),
        "zx": np.uint8(120),
        "sy": output_scale,
        "zy": np.uint8(0 if name in ("softmax", "conv_clip") else 99),
    }
    nodes = [make_node("DequantizeLinear", ["input", "sx", "zx"], ["x"])]
    if weights_shape:
        scales, axis = RNG.uniform(0.001, 0.004, 4).astype(np.float32), weights_shape.index(4)
        constants |= {"qw": RNG.integers(-127, 128, weights_shape, np.int8), "sw": scales, "zw": np.zeros(4, np.int8)}
        nodes.append(make_node("DequantizeLinear", ["qw", "sw", "zw"], ["w"], axis=axis))
    if "conv" in name:
        constants |= {"qb": RNG.integers(-999, 999, 4, np.int32), "sb": scales * constants["sx"]}
        nodes.append(make_node("DequantizeLinear", ["qb", "sb"], ["b"], axis=0))
    nodes += [make_node(op, inputs.split(), [output], **attributes) for op, inputs, output, attributes in float_nodes]
    nodes.append(make_node("QuantizeLinear", ["y", "sy", "zy"], ["output"]))
    write_onnx(tmp_path / "model.onnx", nodes, constants, [("input", "uint8", (2, 6, 9, 7))], ["output"])

    check_model(tmp_path / "model.onnx", "onnxruntime", device)

"""Make tiny.tflite: a small int8 image classifier with random weights, quantized as TFLite's converter would.

python examples/make_tiny_model.py examples/tiny.tflite    # needs ai-edge-litert
"""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import quantal as qt

TYPES = {"int8": schema.TensorType.INT8, "int32": schema.TensorType.INT32}
RELU = schema.ActivationFunctionType.RELU


class NetworkBuilder:
    def __init__(self):
        self.rng = np.random.RandomState(0)  # NumPy keeps this generator's stream the same in every version.
        self.graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self.model = schema.ModelT(version=3, subgraphs=[self.graph], buffers=[schema.BufferT()], operatorCodes=[])
        self.params = []

    def add_tensor(self, name, shape, params, values=None):
        scales = np.atleast_1d(params.scale)
        zero_points = np.broadcast_to(params.zero_point, scales.shape).astype(np.int64)
        quantization = schema.QuantizationParametersT(
            scale=scales, zeroPoint=zero_points, quantizedDimension=params.axis or 0
        )
        tensor = schema.TensorT(name=name, shape=list(shape), type=TYPES[params.dtype], quantization=quantization)
        if values is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(data=qt.quantize(values, params).codes.reshape(-1).view(np.uint8)))
        self.graph.tensors.append(tensor)
        self.params.append(params)
        return len(self.params) - 1

    def add_layer(self, name, operator, options, source, weight_shape, axis, output_shape, output_params):
        weight = self.rng.normal(0, (weight_shape[axis] / np.prod(weight_shape)) ** 0.5, weight_shape)
        channels = np.moveaxis(weight, axis, 0).reshape(weight_shape[axis], -1)
        weight_params = qt.QParams("int8", np.abs(channels).max(axis=1) / 127, axis=axis, qmin=-127)
        bias_params = qt.QParams("int32", self.params[source].scale * weight_params.scale, axis=0)
        inputs = [
            source,
            self.add_tensor(f"{name}/weights", weight_shape, weight_params, weight),
            self.add_tensor(f"{name}/bias", [len(channels)], bias_params, self.rng.normal(0, 0.1, len(channels))),
        ]
        output = self.add_tensor(name, output_shape, output_params)
        options_type = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.graph.operators.append(
            schema.OperatorT(len(self.model.operatorCodes), inputs, [output], options_type, options)
        )
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=operator, builtinCode=operator))
        return output


def build_model():
    network, operators, hidden_params = NetworkBuilder(), schema.BuiltinOperator, qt.QParams("int8", 4 / 255, -128)
    stride_2_relu = {"strideW": 2, "strideH": 2, "fusedActivationFunction": RELU}
    layers = [
        (
            "conv",
            operators.CONV_2D,
            schema.Conv2DOptionsT(**stride_2_relu),
            (8, 3, 3, 3),
            0,
            (1, 8, 8, 8),
            hidden_params,
        ),
        (
            *(
                "depthwise",
                operators.DEPTHWISE_CONV_2D,
                schema.DepthwiseConv2DOptionsT(depthMultiplier=1, **stride_2_relu),
            ),
            *((1, 3, 3, 8), 3, (1, 4, 4, 8), hidden_params),
        ),
        (
            *("logits", operators.FULLY_CONNECTED, schema.FullyConnectedOptionsT()),
            *((10, 128), 0, (1, 10), qt.QParams("int8", 1 / 64, 3)),
        ),
    ]
    tensor_index = network.add_tensor("image", (1, 16, 16, 3), qt.QParams("int8", 1 / 255, -128))
    network.graph.inputs = [tensor_index]
    for name, operator, options, *arguments in layers:
        tensor_index = network.add_layer(name, operator, options, tensor_index, *arguments)
    network.graph.outputs = [tensor_index]
    builder = flatbuffers.Builder()
    builder.Finish(network.model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(build_model())

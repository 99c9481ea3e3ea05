"""Minimal models built in memory, which make ONNX Runtime and LiteRT run single operators."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_STANDARD_OPS = ("QLinearConv", "QLinearMatMul")


class Node(NamedTuple):
    op: str
    inputs: str  # Space-separated names.
    output: str = "y"
    attributes: tuple = ()  # (name, value) pairs.


def create_onnx_session(nodes, feeds, constants, result_dtype, threads=1):
    """A call that returns "y". Constants that no node reads are omitted."""
    import onnx
    import onnxruntime

    graph = onnx.GraphProto(name="graph")
    for node in nodes:
        domain = "com.microsoft" if node.op.startswith(("QLinear", "QGemm")) and node.op not in _STANDARD_OPS else None
        message = onnx.helper.make_node(
            node.op, node.inputs.split(), [node.output], domain=domain, **dict(node.attributes)
        )
        graph.node.append(message)
    for name in {name for node in nodes for name in node.inputs.split()} & constants.keys():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[name]), name))
    signature = [(graph.input, name, array.dtype, array.shape) for name, array in feeds.items()]
    for value_infos, name, dtype, shape in [*signature, (graph.output, "y", np.dtype(result_dtype), None)]:
        value_infos.append(onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape))
    model = onnx.ModelProto(graph=graph, ir_version=10)
    for domain, version in (("", 21), ("com.microsoft", 1)):
        model.opset_import.add(domain=domain, version=version)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not feeds:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # No constant folding.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feeds)[0]


class LiteTensor(NamedTuple):
    shape: tuple
    dtype: type
    scale: float = 0  # Or an array, for the channels along `axis`.
    zero_point: int = 0
    axis: int = 0
    constant: np.ndarray | None = None


def build_tflite_model(operators, tensors, input_count):
    """A model's bytes. An operator is (name, input indices, output index, options).

    The options are optional: a table name of the schema and its fields, such as ("Pool2DOptions", {"strideW": 2}).
    The first `input_count` tensors are the inputs, and the last is the output.
    """
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def build_table(type_name, **fields):
        message = getattr(schema, type_name + "T")()
        vars(message).update(fields)
        return message

    def build_tensor(index, shape, dtype, scale, zero_point, axis, constant):
        type_name = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        message = build_table("Tensor", name=str(index), shape=list(shape), type=type_name)
        if np.any(scale):
            scales, zero_points = (values.tolist() for values in np.broadcast_arrays(np.ravel(scale), zero_point))
            message.quantization = build_table(
                "QuantizationParameters", scale=scales, zeroPoint=zero_points, quantizedDimension=axis
            )
        if constant is not None:
            if np.dtype(dtype).name == "int4":
                nibbles = np.append(constant.astype(np.uint8) & 15, np.uint8([0] * (constant.size % 2)))
                constant = nibbles[::2] | nibbles[1::2] << 4
            message.buffer = len(buffers)
            buffers.append(build_table("Buffer", data=np.frombuffer(constant.tobytes(), np.uint8)))
        return message

    def build_operator(index, name, inputs, output, options=None):
        message = build_table("Operator", opcodeIndex=index, inputs=inputs, outputs=np.ravel(output).tolist())
        if options is None and name in ("ADD", "SUB", "MUL"):
            options = f"{name.title()}Options", {}
        if options is None and name == "CONV_2D":
            options = "Conv2DOptions", {"strideW": 1, "strideH": 1}
        if options:
            type_name, fields = options
            message.builtinOptionsType, message.builtinOptions = (
                getattr(schema.BuiltinOptions, type_name),
                build_table(type_name, **fields),
            )
        return message

    buffers = [build_table("Buffer")]
    codes = [getattr(schema.BuiltinOperator, name) for name, *_ in operators]
    graph = build_table(
        "SubGraph",
        tensors=[build_tensor(index, *fields) for index, fields in enumerate(tensors)],
        operators=[build_operator(index, *fields) for index, fields in enumerate(operators)],
        inputs=list(range(input_count)),
        outputs=[len(tensors) - 1],
    )
    opcodes = [build_table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127)) for code in codes]
    model = build_table("Model", version=3, subgraphs=[graph], operatorCodes=opcodes, buffers=buffers)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def create_litert_interpreter(operators, tensors, feeds, resolver="AUTO", threads=1):
    """An interpreter, ready to invoke. The resolver AUTO means XNNPACK, and BUILTIN_REF the reference kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=build_tflite_model(operators, tensors, len(feeds)),
        num_threads=threads,
        experimental_op_resolver_type=OpResolverType[resolver],
    )
    interpreter.allocate_tensors()
    for index, array in enumerate(feeds):
        interpreter.set_tensor(index, array)
    return interpreter


def run_tflite_micro(operators, tensors, feeds):
    """The output of TensorFlow Lite for Microcontrollers."""
    from tflite_micro import runtime

    arena_size = 2**20 + 16 * sum(int(np.prod(tensor.shape)) for tensor in tensors)
    interpreter = runtime.Interpreter.from_bytes(
        build_tflite_model(operators, tensors, len(feeds)), arena_size=arena_size
    )
    for index, array in enumerate(feeds):
        interpreter.set_input(array, index)
    interpreter.invoke()
    return interpreter.get_output(0)

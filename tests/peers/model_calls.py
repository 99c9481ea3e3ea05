"""Whole models, run in LiteRT and ONNX Runtime, with every tensor observed."""

import tempfile
import warnings
from pathlib import Path

from peers.runtime_calls import get_resolver


def create_model_tracer(path, runtime):
    """A function from a list of input arrays to the runtime's tensors by name."""
    return _create_onnxruntime_tracer(path) if path.suffix == ".onnx" else _create_litert_tracer(path, runtime)


def create_litert_model(path, runtime, **options):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType[get_resolver(runtime)]
    interpreter = Interpreter(
        model_content=_read_tflite(path), num_threads=1, experimental_op_resolver_type=resolver, **options
    )
    interpreter.allocate_tensors()
    return interpreter


def _read_tflite(path):
    """An old converter gave per-channel biases the weights' axis, which current LiteRT rejects. Use axis 0."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    data = path.read_bytes()
    model = schema.ModelT.InitFromPackedBuf(data)
    tensors = [
        x
        for x in model.subgraphs[0].tensors
        if x.quantization and x.quantization.quantizedDimension and len(x.shape) == 1
    ]
    if not tensors:
        return data
    for tensor in tensors:
        tensor.quantization.quantizedDimension = 0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _create_litert_tracer(path, runtime):
    warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
    interpreter = create_litert_model(path, runtime, experimental_preserve_all_tensors=True)

    def trace_model(inputs):
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        outputs = {index for op in interpreter._get_ops_details() for index in op["outputs"].tolist()}
        details = interpreter.get_tensor_details()
        return {entry["name"]: interpreter.get_tensor(entry["index"]) for entry in details if entry["index"] in outputs}

    return trace_model


def create_onnxruntime_options(level, keeps_int8="1"):
    """Without `qdqisint8allowed`, the runtime computes some int8 QDQ groups in float32."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.add_session_config_entry("session.qdqisint8allowed", keeps_int8)
    return options


def _create_onnxruntime_tracer(path):
    """Outputs added to the original graph would prevent fusions, so they are added to the optimized one."""
    import onnx
    import onnxruntime

    with tempfile.TemporaryDirectory() as directory:
        options = create_onnxruntime_options("ORT_ENABLE_EXTENDED")
        options.optimized_model_filepath = str(Path(directory) / "optimized.onnx")
        onnxruntime.InferenceSession(onnx.load(path).SerializeToString(), options)
        model = onnx.load(options.optimized_model_filepath)
    declared = {output.name for output in model.graph.output}
    names = [name for node in model.graph.node for name in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    session = onnxruntime.InferenceSession(model.SerializeToString(), create_onnxruntime_options("ORT_DISABLE_ALL"))

    def trace_model(inputs):
        feeds = {entry.name: array for entry, array in zip(session.get_inputs(), inputs, strict=True)}
        return dict(zip(names, session.run(names, feeds), strict=True))

    return trace_model

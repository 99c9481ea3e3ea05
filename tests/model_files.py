"""Small model files for the tests and the fuzzer, made with each format's own library."""

import json
import struct
import sys
from pathlib import Path

import numpy as np

from support import import_peer

TINY_MODEL = Path(__file__).parent.parent / "examples" / "tiny.tflite"


def pack_nibbles(codes):
    """Pack two 4-bit codes into each byte, low nibble first."""
    flat = [int(code) & 15 for code in np.ravel(codes)] + [0]
    return np.uint8([low | high << 4 for low, high in zip(flat[:-1:2], flat[1::2], strict=True)])


def write_raw_safetensors(path, header, data=b""):
    """Write a safetensors file without validating `header`."""
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_checkpoint(directory, tensors, config):
    from safetensors.numpy import save_file

    directory.mkdir(exist_ok=True)
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def build_compressed_config(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, **weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}


def write_float_checkpoint(directory, dtype=np.float32, width=64, model_type="llama"):
    """Write two blocks with Linear layers, and other matrices that must not be quantized."""
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (50, width), "lm_head.weight": (50, width), "model.norm.weight": (width,)}
    for block in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{block}.attn.q_proj.weight": (20, width), f"{block}.attn.q_proj.bias": (20,)}
        shapes |= {f"{block}.mlp.down_proj.weight": (width, 2 * width), f"{block}.mlp.gate.weight": (4, width)}
    tensors = {name: rng.normal(0, 0.05, shape).astype(dtype) for name, shape in shapes.items()}
    tensors["model.position_ids"] = np.arange(8)
    write_checkpoint(directory, tensors, {"model_type": model_type, "dtype": np.dtype(dtype).name})
    (directory / "tokenizer.json").write_text("{}")
    return tensors


def build_gguf_bytes(tensors, metadata=b"", values=0):
    """Return an unvalidated GGUF file with 256 bytes of data. Each tensor is (name, dimensions, type, offset)."""
    header = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), values) + metadata
    for name, dimensions, type_id, offset in tensors:
        rank = len(dimensions)
        header += struct.pack(f"<Q{len(name)}sI{rank}QIQ", len(name), name, rank, *dimensions, type_id, offset)
    return header + bytes(-len(header) % 32) + np.arange(64, dtype=np.float32).tobytes()


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """`tensors` maps names to arrays, or to (bytes, the name of a block format)."""
    gguf = import_peer("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        data, type_id = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type_id and gguf.GGMLQuantizationType[type_id])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_onnx(path, nodes, constants, inputs=(), outputs=None, opset=21, functions=(), **options):
    """`constants` maps names to arrays; `inputs` is (name, dtype, shape) for each; `outputs` defaults to the last."""
    onnx = import_peer("onnx")
    helper = onnx.helper
    if outputs is None:
        outputs = nodes[-1].output[:1] if nodes else ()
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
            for name, dtype, shape in inputs
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value), name)
            for name, value in constants.items()
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    opsets += [helper.make_opsetid(domain, 1) for domain in {function.domain for function in functions}]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions), path, **options)
    return path


def run_onnx(model, outputs=None, **inputs):
    """Run a ModelProto or a file in ONNX Runtime, without graph optimizations."""
    runtime = import_peer("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return runtime.InferenceSession(source, options).run(outputs, inputs)


def create_interpreter(path, resolver="BUILTIN_REF"):
    litert = import_peer("ai_edge_litert.interpreter")
    interpreter = litert.Interpreter(
        str(path), experimental_op_resolver_type=litert.OpResolverType[resolver], num_threads=1
    )
    interpreter.allocate_tensors()
    return interpreter


def run_interpreter(interpreter, *inputs):
    """Return the first output of a LiteRT interpreter."""
    for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], values)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def count_traced_events(function):
    """Return the number of Python lines and calls that `function` executes, a deterministic measure of its cost."""
    event_count, previous_trace = 0, sys.gettrace()

    def count_event(frame, event, argument):
        nonlocal event_count
        event_count += 1
        return count_event

    sys.settrace(count_event)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return event_count


class TFLiteBuilder:
    """Builds a model through the classes that LiteRT generates from its schema."""

    def __init__(self):
        self.schema = import_peer("ai_edge_litert.schema_py_generated")
        self.model = self.schema.ModelT(version=3, subgraphs=[], buffers=[self.schema.BufferT()], operatorCodes=[])
        self.add_subgraph()

    def add_subgraph(self):
        self.graph = self.schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model.subgraphs.append(self.graph)

    def add_tensor(self, name, dtype, shape, data=None, scale=None, zero_point=None, axis=0, **fields):
        type_id = getattr(self.schema.TensorType, dtype.upper())
        tensor = self.schema.TensorT(name=name, type=type_id, shape=list(shape), **fields)
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(self.schema.BufferT(data=np.ravel(data).view(np.uint8)))
        if scale is not None:
            zero_point = [0] * len(scale) if zero_point is None else zero_point
            tensor.quantization = self.schema.QuantizationParametersT(
                scale=scale, zeroPoint=zero_point, quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_blockwise_tensor(self, name, codes, scales, zero_points=None, **blocks):
        scale = self.add_tensor(f"{name}/scales", scales.dtype.name, scales.shape, scales)
        zero_point_index = (
            -1 if zero_points is None else self.add_tensor(f"{name}/zero", "int8", zero_points.shape, zero_points)
        )
        details = self.schema.BlockwiseQuantizationT(scales=scale, zeroPoints=zero_point_index, **blocks)
        type_id = self.schema.QuantizationDetails.BlockwiseQuantization
        quantization = self.schema.QuantizationParametersT(detailsType=type_id, details=details)
        return self.add_tensor(name, "int4", codes.shape, pack_nibbles(codes), quantization=quantization)

    def create_sparsity(self, order, block_map, levels, index="Int32Vector"):
        """Each level is a dense size, or (segments, indices)."""
        schema, type_id = self.schema, getattr(self.schema.SparseIndexVector, index)
        vector = getattr(schema, f"{index}T")
        dimensions = [
            schema.DimensionMetadataT(denseSize=level)
            if isinstance(level, int)
            else schema.DimensionMetadataT(1, 0, type_id, vector(level[0]), type_id, vector(level[1]))
            for level in levels
        ]
        return schema.SparsityParametersT(order, block_map or None, dimensions)

    def add_operator(self, name, inputs, output, version=1, options=None):
        """`name` is a builtin operator's name or code, or a custom operator's name, whose `options` are bytes."""
        schema = self.schema
        code = name if isinstance(name, int) else getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, [output])
        if isinstance(options, bytes):
            operator.customOptions = list(options)
        elif hasattr(schema.BuiltinOptions, table := type(options).__name__.removesuffix("T")):
            operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, table), options
        elif options:
            operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, table), options
        self.graph.operators.append(operator)
        custom_code = name if code == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom_code, version, code))
        self.graph.outputs = [output]

    def serialize(self):
        import flatbuffers

        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def write(self, path):
        path.write_bytes(self.serialize())
        return path


def write_files(directory, names, text="x"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)

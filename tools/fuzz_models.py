"""Fuzz the model readers with atheris. Any exception other than QuantalError is a failure, and so is a warning.

    python tools/fuzz_models.py tflite|onnx|gguf|checkpoint [libFuzzer's options, such as -max_total_time=60]

It needs atheris, and the libraries that the tests create their files with: ai-edge-litert, onnx and gguf.
"""

import contextlib
import json
import math
import random
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

import quantal as qt

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import model_files

with atheris.instrument_imports(include=["quantal"]):
    from quantal.cli.inspect import describe_model
    from quantal.conversion.dequantization import create_float_tasks
    from quantal.models import safetensors_format
    from quantal.models.readers import gguf, onnx, onnx_inference, onnx_roles, safetensors, tflite  # noqa: F401
    from quantal.models.tensor_records import BITS

MAX_DECODED_ELEMENTS = 10_000  # Larger tensors are read, but not dequantized.
EDGE_INTEGERS = [0, 1, -1, -2, 2, 3, 4, 8, 22, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63)]
EDGE_JSON_VALUES = [None, True, *EDGE_INTEGERS, 2**70, 0.5, math.inf, "", [], {}, [0], [1, 4], [[1]]]
JSON_STRINGS = [*safetensors_format.DTYPES, "int4", "uint8", "qasymm8", "Q4_0", "fp8", "gptq", "w", "w.scale"]
ONNX_OPERATORS = sorted(
    {*onnx_roles.ROLES, *onnx_roles.OPERANDS, *onnx_inference.SUBSTITUTES, *onnx_inference.FOLDABLE_OPERATORS}
)
RUNTIME_DOMAIN = "com.microsoft"


def generate_tflite_seeds(path):
    from flatbuffers import flexbuffers

    yield model_files.TINY_MODEL.read_bytes()
    builder, codes = model_files.TFLiteBuilder(), np.ones((2, 4), np.int8)
    builder.add_blockwise_tensor("b", codes, np.ones((2, 2), np.float16), np.ones((2, 2), np.int8), blockSize=2)
    builder.add_blockwise_tensor("c", codes, np.ones((2, 1), np.float32), blockShape=[1, 2])
    yield builder.serialize()

    builder, schema = model_files.TFLiteBuilder(), builder.schema
    sparsity = builder.create_sparsity([0, 1, 2, 3], [0, 1], [2, ([0, 1, 2], [1, 0]), 2, 2])
    builder.graph.inputs = [builder.add_tensor("s", "int8", (4, 4), np.ones(8, np.int8), [0.5], sparsity=sparsity)]
    builder.add_tensor("e", "int8", (2,), scale=[0.5, 2], externalBuffer=1)
    builder.model.externalBuffers = [schema.ExternalBufferT(id=1, length=2)]
    builder.model.externalBufferGroups = [schema.ExternalBufferGroupT(name=path.name)]
    builder.model.metadata = [schema.MetadataT("min_runtime_version", 1)]
    yield builder.serialize()

    flexbuffer = bytes(flexbuffers.Dumps({"spec": "cint2_fp32_int4_e8m0_drq", "limit": 1.5}))
    for op, options in [
        ("FULLY_CONNECTED", schema.FullyConnectedOptionsT(quantSpec=list(flexbuffer))),
        ("FULLY_CONNECTED", schema.FullyConnectedOptionsT(weightsFormat=1)),
        ("TRANSPOSE_CONV", schema.TransposeConvOptionsT(1, 1, 1)),
        ("WHILE", schema.WhileOptionsT(1, 1)),
        ("STABLEHLO_TRANSPOSE", schema.StablehloTransposeOptionsT([1, 0])),
        ("Custom", flexbuffer),
    ]:
        builder = model_files.TFLiteBuilder()
        source = builder.add_tensor("x", "uint8", (1, 16), scale=[1], shapeSignature=[-1, 16])
        weights = builder.add_tensor("w", "uint8", (4, 16), np.ones(64, np.uint8), [1])
        builder.graph.inputs, bias = [source], builder.add_tensor("b", "int32", (4,), np.ones(4, np.int32))
        builder.add_operator(op, [source, weights, bias], builder.add_tensor("y", "float32", (1, 4)), 1, options)
        builder.add_subgraph()
        yield builder.serialize()

    builder = model_files.TFLiteBuilder()
    header_and_tables = np.uint8([0, 1, 0, 0, 1, 2, 4, *[0] * 9, *range(8)])
    inputs = [builder.add_tensor("w", "uint8", data.shape, data) for data in (np.uint8([27, 228]), header_and_tables)]
    builder.add_operator("TFLM_DECODE", inputs, builder.add_tensor("y", "int8", (2, 4), scale=[1, 2]))
    yield builder.serialize()


def generate_onnx_seeds(path):
    from onnx.helper import (
        make_empty_tensor_value_info,
        make_function,
        make_graph,
        make_node,
        make_opsetid,
        make_sparse_tensor,
        make_tensor,
    )

    codes, one, two = np.ones((2, 2), np.uint8), np.float32(0.5), np.float32([1, 2])
    sparse = make_sparse_tensor(make_tensor("v", 3, [1], [1]), make_tensor("i", 7, [1, 2], [0, 1]), [2, 2])
    graphs = [
        (
            [make_node("Transpose", ["w"], ["t"], perm=[1, 0]), make_node("DequantizeLinear", "tsz", "y", axis=0)],
            {"w": codes, "s": two, "z": codes[0]},
        ),
        (
            [make_node("DequantizeLinear", "ws", "y", block_size=2)],
            {"w": make_tensor("w", 22, [2, 2], [1] * 4), "s": two[:, None]},
        ),
        (
            [make_node("Constant", "", "w", sparse_value=sparse), make_node("QuantizeLinear", "xs", "y", block_size=1)],
            {"s": two},
        ),
        (
            [make_node("QGemm", "xazwszb", "y", domain=RUNTIME_DOMAIN, transB=1)],
            {"w": codes, "a": one, "s": two, "z": np.uint8(1), "b": np.int32([1, 2])},
        ),
        (
            [make_node("MatMulNBits", "xwszg", "y", domain=RUNTIME_DOMAIN, N=2, K=4, bits=4, block_size=2)],
            {"w": codes, "s": np.ones(4, "f2"), "z": codes[0], "g": np.int32([0, 1, 1, 0])},
        ),
        (
            [make_node("GatherBlockQuantized", "wxs", "y", domain=RUNTIME_DOMAIN, bits=2, block_size=8)],
            {"w": codes, "s": two},
        ),
        (
            [make_node("DynamicQuantizeLSTM", ["x", "w", *[""] * 6, "s"], "y", domain=RUNTIME_DOMAIN)],
            {"w": codes[None], "s": two},
        ),
        (
            [
                *(make_node("DynamicQuantizeLinear", "x", "qab"), make_node("MatMulInteger", "qwbz", "p")),
                *(make_node("Cast", "p", "f", to=1), make_node("Mul", "as", "m"), make_node("Mul", "fm", "y")),
            ],
            {"w": codes, "s": two, "z": codes[0]},
        ),
    ]
    dequantize = make_node("DequantizeLinear", "ts", "y", axis=0)
    branch = make_graph([make_node("Identity", "w", "b")], "branch", [], [make_empty_tensor_value_info("b")])
    parameters = {"w": codes, "s": two, "a": one, "z": np.uint8(1), "n": np.int64([2, -1]), "k": codes[None, None]}
    graphs += [
        (nodes, parameters)
        for nodes in (
            [make_node("Reshape", "wn", "r"), make_node("Cast", "r", "t", to=3), dequantize],
            [make_node("Gather", "wn", "g", axis=1), make_node("Concat", "gw", "t", axis=1), dequantize],
            [make_node("If", "x", "t", then_branch=branch, else_branch=branch), dequantize],
            [make_node("Function", "ws", "y", domain="local", axis=1)],
            [
                make_node("Shape", "s", "h"),
                make_node("ConstantOfShape", "h", "c"),
                make_node("Add", "cs", "e"),
                make_node("DequantizeLinear", "we", "y"),
            ],
            [
                make_node("QuantizeLinear", "xaz", "q"),
                make_node("QLinearConv", "qazkazaz", "c", pads=[1] * 4, strides=[1, 2], group=1),
                make_node("QLinearAveragePool", "cazaz", "y", domain=RUNTIME_DOMAIN, kernel_shape=[1, 1]),
            ],
            [make_node("DequantizePacked", "w", "y", format="gguf:q8_0", shape=[0, 32])],
        )
    ]
    functions = [make_function("local", "Function", "ts", "y", [dequantize], [make_opsetid("", 21)])]
    inputs = [("x", "f4", ("batch", 1, 2, 2))]
    for nodes, constants in graphs:
        used = {
            name: value for name, value in constants.items() if name == "w" or any(name in node.input for node in nodes)
        }
        yield model_files.write_onnx(
            path, nodes, used, inputs, functions=functions * (nodes[0].domain == "local")
        ).read_bytes()
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    yield model_files.write_onnx(path, *graphs[0], **external).read_bytes()


def generate_gguf_seeds(path):
    def add_metadata(writer):
        writer.add_token_list(["a", "b"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_custom_alignment(8)

    tensors = {"q": (np.ones((1, 18), np.uint8), "Q4_0"), "f": np.float16([[1, 2]]), "i": np.int8([1])}
    yield model_files.write_gguf(path, tensors, add_metadata).read_bytes()


def generate_checkpoint_seeds(path):
    """Nearly any mutation of a header's bytes is rejected early, so each seed is a JSON description of a file."""
    packed = {"l.weight_packed": ["I32", [2, 1], [7]], "l.weight_scale": ["BF16", [2, 2], [1]]}
    packed |= {"l.weight_shape": ["I64", [2], [2, 8]], "l.weight_zero_point": ["I32", [1, 2], [1]]}
    fp8 = {"l.weight": ["F8_E4M3", [3, 3], [1]], "l.weight_scale_inv": ["F32", [2, 2], [1]]}
    saved = {"w": ["U8", [2], [1]], "w.scale": ["F32", [1, 2], [1]], "z": ["I32", [], [1]], "q": ["U8", [18], [1]]}
    record = {"dtype": "int4", "shape": [1, 4], "axis": None, "block": [1, 2], "limits": [-7, 7]}
    records = {"w": record | {"scale": "w.scale", "zero_point": "z"}, "q": {"format": "Q4_0", "shape": [32]}}
    for tensors, config, metadata in [
        (packed, model_files.build_compressed_config(group_size=4), None),
        (packed | {"l.weight_g_idx": ["I32", [8], [0, 1]]}, model_files.build_compressed_config(group_size=4), None),
        (fp8, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 2]}}, None),
        (saved, {}, records),
    ]:
        yield json.dumps({"tensors": tensors, "config": config, "records": metadata}).encode()


def mutate_onnx(data, max_size, seed):
    """Change one field of the parsed model. Most mutations of a protobuf's bytes only make it unparsable."""
    from google.protobuf.message import DecodeError, Message
    from onnx import ModelProto

    rng, fields, strings = random.Random(seed), [], ["", RUNTIME_DOMAIN]
    try:
        pending = [model := ModelProto.FromString(data)]
    except DecodeError:
        return data
    while pending:
        message = pending.pop()
        for descriptor, value in message.ListFields():
            is_single = isinstance(value, Message | int | float | str | bytes)
            for index, item in [(None, value)] if is_single else enumerate(value):
                if isinstance(item, Message):
                    pending.append(item)
                strings += [item] * isinstance(item, str)
                fields.append((message, descriptor.name, index, item))
    if not fields or rng.random() < 0.1:
        return atheris.Mutate(data, max_size)
    message, name, index, item = rng.choice(fields)
    choices = ONNX_OPERATORS if name == "op_type" else strings if isinstance(item, str) else EDGE_INTEGERS
    value = atheris.Mutate(item, len(item)) if isinstance(item, bytes) and item else rng.choice(choices)
    with contextlib.suppress(AttributeError, TypeError, ValueError):  # The field cannot hold the value.
        if index is None:
            setattr(message, name, value)
        elif isinstance(item, Message) or rng.random() < 0.2:
            del getattr(message, name)[index]
        else:
            getattr(message, name)[index : index + rng.choice((0, 1, 1))] = [value]
    return model.SerializeToString()[:max_size]


def mutate_json(data, max_size, seed):
    """Replace or delete one value anywhere in the tree."""
    rng = random.Random(seed)
    try:
        root = json.loads(data)
    except ValueError:
        return data
    slots, pending = [], [root]
    while pending:
        parent = pending.pop()
        keys = list(parent) if isinstance(parent, dict) else range(len(parent)) if isinstance(parent, list) else ()
        slots += [(parent, key) for key in keys]
        pending += [parent[key] for key in keys]
    if slots:
        parent, key = rng.choice(slots)
        if rng.random() < 0.1:
            del parent[key]
        else:
            parent[key] = rng.choice(
                JSON_STRINGS if isinstance(parent[key], str) and rng.random() < 0.8 else EDGE_JSON_VALUES
            )
    return json.dumps(root).encode()[:max_size]


def write_described_checkpoint(path, data):
    description, header, body = json.loads(data), {}, b""
    for name, (dtype, shape, values) in description["tensors"].items():
        if not 0 <= (count := math.prod(map(int, shape))) <= MAX_DECODED_ELEMENTS:
            raise ValueError(shape)
        size = max(BITS[safetensors_format.DTYPES[dtype]] // 8, 1)
        stored = b"".join(values[index % len(values)].to_bytes(size, "little", signed=True) for index in range(count))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body := body + stored)]}
    if description["records"]:
        header["__metadata__"] = {"quantal.version": "1", "quantal.tensors": json.dumps(description["records"])}
    model_files.write_raw_safetensors(path, header, body)
    path.with_name("config.json").write_text(json.dumps(description["config"]))


def exercise_model(path):
    try:
        model = qt.load(path)
    except qt.QuantalError:
        return
    json.dumps(describe_model(model), allow_nan=False)
    with contextlib.suppress(qt.QuantalError):
        json.dumps(describe_model(model, with_nodes=bool(model.nodes), with_metadata=True), allow_nan=False)
        for node in model.nodes:
            model.graph.read_operand_params(node)
    for mapping in model.params, model.specs:
        for name in mapping:
            with contextlib.suppress(qt.QuantalError):
                mapping[name]
    for name, record in model.records.items():
        with contextlib.suppress(qt.QuantalError):
            model[name]
            if record.raw.size <= MAX_DECODED_ELEMENTS:
                (task,) = create_float_tasks(model, [name], "float32")
                assert sum(chunk.nbytes for _, chunk in task.generate_chunks()) == task.nbytes


TARGETS = {
    "tflite": (generate_tflite_seeds, None),
    "onnx": (generate_onnx_seeds, mutate_onnx),
    "gguf": (generate_gguf_seeds, None),
    "checkpoint": (generate_checkpoint_seeds, mutate_json),
}


def main(target, *options):
    generate_seeds, mutate = TARGETS[target]
    with tempfile.TemporaryDirectory() as directory:
        path, corpus = Path(directory, f"model.{target}"), Path(directory, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(generate_seeds(path)):
            (corpus / str(index)).write_bytes(seed)

        def test_input(data):
            try:
                write_described_checkpoint(path, data) if target == "checkpoint" else path.write_bytes(data)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                return  # The JSON describes no file.
            exercise_model(path)

        warnings.simplefilter("error")
        arguments = [sys.argv[0], "-timeout=5", "-rss_limit_mb=1500", *options, str(corpus)]
        atheris.Setup(arguments, test_input, **({"custom_mutator": mutate} if mutate else {}))
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

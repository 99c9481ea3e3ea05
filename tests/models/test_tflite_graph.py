"""The nodes and specs of TFLite files, and the operators that change how a stored tensor is decoded."""

import re

import flatbuffers
import numpy as np
import pytest
from flatbuffers import flexbuffers

import quantal as qt
from quantal.model_graph.cost import count_multiply_adds
from quantal.models.readers import tflite_schema

from model_files import TINY_MODEL, TFLiteBuilder, count_traced_events, create_interpreter, run_interpreter
from support import assert_same, import_peer

# The schema's name for each attribute that Quantal renames. A tuple lists the fields of each axis.
SCHEMA_FIELDS = {
    "activation": "fusedActivationFunction",
    "axes": "squeezeDims",
    "axis": "dimension",
    "dilation": ("dilationDFactor", "dilationHFactor", "dilationWFactor"),
    "keepdims": "keepNumDims",
    "perm": "permutation",
    "stride": ("strideD", "strideH", "strideW"),
    "subgraph_index": "subgraph",
    "transpose_a": "adjX",
    "transpose_b": "adjY",
    "window": ("filterHeight", "filterWidth"),
    "window_padding": "padding",
}


@pytest.fixture
def builder():
    return TFLiteBuilder()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.tflite"


def get_schema_value(options, name):
    """Return the field of a generated options object that corresponds to the attribute `name`."""
    fields = {field.lower(): value for field, value in vars(options).items()}
    if name.replace("_", "") in fields:
        return fields[name.replace("_", "")]
    if isinstance(field := SCHEMA_FIELDS[name], tuple):
        return tuple(getattr(options, part) for part in field if hasattr(options, part))
    return getattr(options, field)


def assert_attributes_equal_options(attributes, options):
    for name, actual in attributes.items():
        if name in ("layout", "groups") or (name == "window" and not hasattr(options, "filterWidth")):
            continue
        expected = get_schema_value(options, name)
        if isinstance(expected, int) and not isinstance(actual, int):  # An enumeration, checked by another test.
            assert any(members.get(expected, "") == actual for _, members in tflite_schema.ENUMERATIONS.values()), name
        elif isinstance(actual, tuple):
            assert actual == tuple(() if expected is None else expected), name
        else:
            assert (actual or None) == (expected.decode() if isinstance(expected, bytes) else expected or None), name


@pytest.mark.slow
def test_real_models_equal_litert(models):
    schema = import_peer("ai_edge_litert.schema_py_generated")
    litert = import_peer("ai_edge_litert.interpreter")
    paths = sorted(models.glob("*.tflite"))
    assert paths
    for path in paths:
        model, proto = qt.load(path), schema.ModelT.InitFromPackedBuf(path.read_bytes())
        content = path.read_bytes()
        if path.stem == "person_detect":  # LiteRT rejects the quantized_dimension of its biases.
            builder = TFLiteBuilder()
            builder.model = proto
            for tensor in proto.subgraphs[0].tensors:
                if len(tensor.shape) == 1 and tensor.quantization:
                    tensor.quantization.quantizedDimension = 0
            content = builder.serialize()
        interpreter = litert.Interpreter(model_content=content)
        details = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
        names = {index: tensor["name"] for index, tensor in details.items()} | {-1: ""}
        operators = zip(interpreter._get_ops_details(), proto.subgraphs[0].operators, strict=True)
        for node, (expected, operator) in zip(model.nodes, operators, strict=True):
            assert (node.index, node.op) == (expected["index"], expected["op_name"])
            assert node.inputs == tuple(names[index] for index in expected["inputs"])
            assert node.outputs == tuple(names[index] for index in expected["outputs"])
            if operator.builtinOptions:
                assert_attributes_equal_options(node.attributes, operator.builtinOptions)
        for tensor in filter(lambda tensor: tensor["name"], details.values()):
            spec, expected = model.specs[tensor["name"]], tensor["quantization_parameters"]
            assert spec.shape == tuple(tensor["shape"])
            if spec.dtype == "int4":  # LiteRT's Python API describes neither this type nor blocks.
                continue
            assert spec.dtype == np.dtype(tensor["dtype"]).name
            assert (spec.params is not None) == bool(expected["scales"].size)
            if spec.params:
                assert np.ravel(spec.params.scale).tolist() == expected["scales"].tolist()
                assert np.ravel(spec.params.zero_point).tolist() == expected["zero_points"].tolist()
                assert spec.params.axis == (expected["quantized_dimension"] if expected["scales"].size > 1 else None)
        assert not model.problems


def test_example_model_has_nodes_and_specs():
    model = qt.load(TINY_MODEL)
    convolution, depthwise, _ = model.nodes
    assert (convolution.op, convolution.inputs, convolution.outputs) == (
        "CONV_2D",
        ("image", "conv/weights", "conv/bias"),
        ("conv",),
    )
    assert depthwise.attributes == {
        **{"padding": "same", "stride": (2, 2), "dilation": (1, 1), "window": (3, 3), "groups": 8},
        **{"activation": "relu", "depth_multiplier": 1, "layout": "NHWC"},
    }
    assert model.specs["conv"] == qt.Spec((1, 8, 8, 8), qt.QParams("int8", 4 / 255, -128))


def list_members(enumeration):
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


def test_enumerations_equal_the_schema(builder):
    schema = builder.schema
    assert list_members(schema.BuiltinOperator) == tflite_schema.OPERATORS
    enumerations = {
        "Type": schema.TensorType,
        "Padding": schema.Padding,
        "Activation": schema.ActivationFunctionType,
        "WeightsFormat": schema.FullyConnectedOptionsWeightsFormat,
        "Projection": schema.LSHProjectionType,
        "LstmKernel": schema.LSTMKernelType,
        "Combiner": schema.CombinerType,
        "MirrorMode": schema.MirrorPadMode,
        "Direction": schema.StablehloComparisonDirection,
        "Comparison": schema.StablehloComparisonType,
        "RngAlgorithm": schema.RngAlgorithm,
        "Reduction": schema.ReduceWindowFunction,
    }
    for name, (_, members) in tflite_schema.ENUMERATIONS.items():
        expected = {
            value: re.sub("STABLEHLO_COMPARISON_[A-Z]+|_", "", member).lower()
            for value, member in list_members(enumerations[name]).items()
        }
        assert {value: str(member).lower().replace("_", "") for value, member in members.items()} == expected


def test_every_options_field_of_the_schema_is_read(builder, path):
    """Sets one field at a time, so that a field which is read from another's slot fails."""
    schema, cases = builder.schema, []
    for union, tables in (
        (schema.BuiltinOptions, tflite_schema.OPTIONS),
        (schema.BuiltinOptions2, tflite_schema.OPTIONS_2),
    ):
        operators = {index: ops.split()[0] for ops, (index, _) in tables.items()}
        for index, table in list_members(union).items():
            options_type = getattr(schema, f"{table}T", None)
            fields = list(vars(options_type())) if options_type else []
            assert bool(fields) == (index in operators), table
            required = {field: 1 for field in fields if re.fullmatch("stride[DHW]|filter(Height|Width)", field)}
            cases += [(operators[index], options_type(**required), None)] if fields else []
            for field in set(fields) - {
                "compositeAttributesFormat",
                "quantSpec",
                "compositeAttributes",
                "customAttributes",
            }:
                default = getattr(options := options_type(**required), field)
                is_vector = hasattr(getattr(schema, table), f"{field[0].upper()}{field[1:]}Length")
                value = (
                    [1, 0]
                    if is_vector
                    else b"text"
                    if default is None
                    else type(default)(not default)
                    if field not in required and "dilation" not in field
                    else 3
                )
                setattr(options, field, value)
                cases.append((operators[index], options, field))
    for op, options, _ in cases:
        builder.add_operator(op, [], builder.add_tensor("y", "float32", ()), options=options)
    builder.add_subgraph()
    for node, (op, options, field) in zip(qt.load(builder.write(path)).nodes, cases, strict=True):
        assert node.op == op
        assert_attributes_equal_options(node.attributes, options)
        if field is None:
            defaults = node.attributes
        else:
            assert node.attributes != defaults, (op, field)


def test_unknown_operators_and_omitted_inputs_are_listed(builder, path):
    source, middle, output = (builder.add_tensor(name, "float32", (1,)) for name in "xty")
    options = bytes(flexbuffers.Dumps({"max_detections": 10, "threshold": 0.5, "nested": [1]}))
    builder.add_operator("Detect", [-1, source], middle, version=2, options=options)
    builder.add_operator(999, [middle], output)
    custom, unknown = qt.load(builder.write(path)).nodes
    assert (custom.op, custom.domain, custom.version, custom.inputs) == ("Detect", "custom", 2, ("", "x"))
    assert custom.attributes == {"max_detections": 10, "threshold": 0.5}
    assert (unknown.op, unknown.domain) == ("BUILTIN_999", "unknown")


def test_metadata(builder, path):
    builder.model.description = "converted"
    for name, data in ("min_runtime_version", b"2.3.0\0\0\0"), ("blob", b"\1\xff\0"):
        builder.model.metadata = [
            *(builder.model.metadata or ()),
            builder.schema.MetadataT(name, len(builder.model.buffers)),
        ]
        builder.model.buffers.append(builder.schema.BufferT(data=list(data)))
    expected = {"description": "converted", "min_runtime_version": "2.3.0", "blob": b"\1\xff\0"}
    assert dict(qt.load(builder.write(path)).metadata) == expected


@pytest.mark.parametrize(
    "op, shapes, output_shape, expected",
    [
        ("TRANSPOSE_CONV", [(4,), (5, 3, 3, 2), (1, 4, 4, 2)], (1, 8, 8, 5), 4 * 4 * 2 * 3 * 3 * 5),
        ("BATCH_MATMUL", [(2, 3, 4), (2, 4, 5)], (2, 3, 5), 2 * 3 * 5 * 4),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", [(1, 7, 3), (4, 3), (4, 4)], (1, 7, 4), 7 * (12 + 16)),
        ("ADD", [(2,), (2,)], (2,), None),
    ],
)
def test_multiply_add_counts(builder, path, op, shapes, output_shape, expected):
    inputs = [builder.add_tensor("x", "float32", shape) for shape in shapes]
    options = builder.schema.TransposeConvOptionsT(strideW=2, strideH=2)  # The other operators ignore it.
    builder.add_operator(op, inputs, builder.add_tensor("y", "float32", output_shape), options=options)
    model = qt.load(builder.write(path))
    assert count_multiply_adds(model.nodes[0], lambda name: model.specs[name].shape) == expected


@pytest.mark.parametrize(
    "connections, message",
    [
        ([([1], 0), ([0], 1)], "cyclic"),
        ([([0], 0)], "cyclic"),
        ([([2], 0)], "tensor 2, but has only 2"),
        ([([0], -2)], "tensor -2"),
    ],
)
def test_cycles_and_dangling_indices_are_rejected(builder, path, connections, message):
    for name in "ab":
        builder.add_tensor(name, "float32", (1,))
    for inputs, output in connections:
        builder.add_operator("RELU", inputs, output)
    with pytest.raises(qt.QuantalError, match=message):
        qt.load(builder.write(path))


def test_dangling_operator_code_is_rejected(builder, path):
    builder.add_operator("RELU", [], builder.add_tensor("y", "float32", ()))
    builder.graph.operators[0].opcodeIndex = 1
    with pytest.raises(qt.QuantalError, match="operator code 1"):
        qt.load(builder.write(path))


@pytest.mark.parametrize(
    "op, table, fields, message",
    [
        ("CONV_2D", "Conv2D", {"strideW": 1}, r"stride=\(0, 1\)"),
        ("CONV_2D", "Conv2D", {"strideW": 1, "strideH": 1, "dilationWFactor": -1}, "dilation"),
        ("CONV_2D", "Add", {}, "stride"),
        ("MAX_POOL_2D", "Pool2D", {"padding": 2}, "padding=2"),
        ("ADD", "Add", {"fusedActivationFunction": 9}, "activation=9"),
        ("CONCATENATION", "Concatenation", {"axis": 4}, "axis=4"),
        ("WHILE", "While", {"bodySubgraphIndex": 1}, "body_subgraph_index=1"),
    ],
)
def test_invalid_options_are_rejected(builder, path, op, table, fields, message):
    source, output = (builder.add_tensor(name, "float32", (1, 2, 2, 1)) for name in "xy")
    builder.add_operator(op, [source], output, options=getattr(builder.schema, f"{table}OptionsT")(**fields))
    with pytest.raises(qt.QuantalError, match=message):
        _ = qt.load(builder.write(path)).nodes


def test_loading_cost_is_linear_in_the_node_count(path):
    def count_events(node_count):
        builder = TFLiteBuilder()
        weights = builder.add_tensor("w", "int8", (2,), np.int8([1, 2]), [0.5])
        for index in range(node_count):
            builder.add_operator("ADD", [index, weights], builder.add_tensor("t", "int8", (2,), scale=[0.5]))
        builder.write(path)
        return count_traced_events(lambda: (dict((model := qt.load(path)).specs), model.nodes))

    count_events(1)  # Imports the reader.
    assert count_events(200) < 4.2 * count_events(50)


def assert_weights_equal_litert(builder, path, weights, version=1, options=None, scale=1):
    """Multiply an identity matrix by the weights. LiteRT quantizes that input, to within float32's rounding."""
    output_count, input_count = builder.graph.tensors[weights].shape
    builder.graph.inputs = [source := builder.add_tensor("x", "float32", (input_count, input_count))]
    output = builder.add_tensor("y", "float32", (input_count, output_count))
    builder.add_operator("FULLY_CONNECTED", [source, weights, -1], output, version, options)
    interpreter = create_interpreter(builder.write(path), "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    expected = run_interpreter(interpreter, scale * np.eye(input_count, dtype=np.float32)).T / scale
    np.testing.assert_allclose(qt.dequantize(qt.load(path)["w"]), expected, rtol=1e-6)


def pack_int2(codes):
    return ((codes & 3).reshape(-1, 4) << [0, 2, 4, 6]).sum(axis=1).astype(np.uint8)


def create_quant_spec(builder, name):
    return builder.schema.FullyConnectedOptionsT(quantSpec=list(flexbuffers.Dumps({"spec": name, "act_dilation": 1.5})))


def test_trailing_bytes_of_a_buffer_are_ignored(builder, path):
    assert_weights_equal_litert(builder, path, builder.add_tensor("w", "int8", (3, 3), np.int8(range(1, 17)), [0.5]))


def test_hybrid_operator_reads_uint8_weights_as_int8(builder, path):
    weights = builder.add_tensor("w", "uint8", (2, 2), np.uint8([1, 200, 129, 127]), [0.5])
    assert_weights_equal_litert(builder, path, weights, version=3)


@pytest.mark.parametrize(
    "op, dtype, scale, zero_point, axis",
    [
        ("CONV_2D", "uint8", [1], [128], 0),
        ("CONV_2D", "int8", [1, 8], [3, -2], 0),
        ("TRANSPOSE_CONV", "int8", [1, 8], [0, 0], 3),
    ],
)
def test_hybrid_convolutions_ignore_some_declared_parameters(builder, path, op, dtype, scale, zero_point, axis):
    shape = (2, 1, 1, 2)
    builder.graph.inputs = [source := builder.add_tensor("x", "float32", shape)]
    weights = builder.add_tensor("w", dtype, shape, np.int8([1, -5, -7, 9]), scale, zero_point, axis)
    if op == "CONV_2D":
        bias = builder.add_tensor("b", "float32", (2,), np.zeros(2, np.float32))
        inputs, options = [source, weights, bias], builder.schema.Conv2DOptionsT(strideW=1, strideH=1)
    else:
        output_shape = builder.add_tensor("s", "int32", (4,), np.int32(shape))
        inputs, options = [output_shape, weights, source], builder.schema.TransposeConvOptionsT(strideW=1, strideH=1)
    builder.add_operator(op, inputs, builder.add_tensor("y", "float32", shape), 1, options)
    expected = run_interpreter(create_interpreter(builder.write(path)), np.eye(2, dtype="float32").reshape(shape))
    # LiteRT quantizes a float input, to within float32's rounding.
    np.testing.assert_allclose(qt.dequantize(qt.load(path)["w"]), expected.swapaxes(0, 3), rtol=1e-6)


@pytest.mark.parametrize("name", ["cint2_fp32_int4_e8m0_drq", "int2_fp32_int4_e8m0_drq"])
def test_quant_spec_may_center_int2_codes(builder, path, rng, name):
    weights = builder.add_tensor("w", "int2", (4, 32), pack_int2(rng.integers(-2, 2, 128)), [1, 2, 3, 4])
    assert_weights_equal_litert(builder, path, weights, 14, create_quant_spec(builder, name), scale=7)  # Exact in int4.


def test_unknown_quant_spec_is_a_problem(builder, path):
    inputs = [builder.add_tensor("x", "float32", (1, 2)), builder.add_tensor("w", "int8", (1, 2), np.int8([1, 2]), [1])]
    builder.add_operator(
        "FULLY_CONNECTED", inputs, builder.add_tensor("y", "float32", (1, 1)), 14, create_quant_spec(builder, "future")
    )
    assert "quant_spec 'future'" in qt.load(builder.write(path)).problems["w"]


@pytest.mark.parametrize("scale_shape, zero_point_shape", [((4, 2), (4, 1)), ((1, 2), (4, 2)), ((4, 1), (1, 1))])
def test_block_parameters_broadcast(builder, path, rng, scale_shape, zero_point_shape):
    scales, zero_points = (
        builder.add_tensor("p", "float32", shape, np.float32(rng.integers(1, 5, shape) / 2))
        for shape in (scale_shape, zero_point_shape)
    )
    details = builder.schema.BlockwiseQuantizationT(scales, zero_points, blockSize=16, blockShape=[1, 16])
    quantization = builder.schema.QuantizationParametersT(detailsType=2, details=details)
    weights = builder.add_tensor("w", "int2", (4, 32), pack_int2(rng.integers(-2, 2, 128)), quantization=quantization)
    assert_weights_equal_litert(builder, path, weights, 14)


def test_unset_block_zero_points_do_not_refer_to_tensor_0(builder, path, rng):
    weights = builder.add_blockwise_tensor(
        "w", rng.integers(-8, 8, (2, 64)), np.float16([[1, 2], [3, 4]]), blockSize=32
    )
    builder.graph.tensors[weights].quantization.details.zeroPoints = 0
    builder.graph.inputs = [indices := builder.add_tensor("i", "int32", (2,))]
    builder.add_operator("EMBEDDING_LOOKUP", [indices, weights], builder.add_tensor("y", "float32", (2, 64)))
    expected = run_interpreter(create_interpreter(builder.write(path)), np.int32([0, 1]))
    assert_same(qt.dequantize(qt.load(path)["w"]), expected)


def test_shuffled_weights_equal_litert(builder, path, rng):
    builder.graph.inputs = [source := builder.add_tensor("x", "uint8", (1, 32), scale=[1], zero_point=[128])]
    weights = builder.add_tensor("w", "uint8", (8, 32), rng.integers(-127, 128, 256, np.int8), [0.5], [128])
    bias = builder.add_tensor("b", "int32", (8,), np.zeros(8, np.int32), [0.5])
    output, workspace = (
        builder.add_tensor("y", "int16", (1, 8), scale=[0.5]),
        builder.add_tensor("t", "uint8", (1, 32), scale=[1]),
    )
    builder.add_operator(
        "FULLY_CONNECTED", [source, weights, bias], output, 2, builder.schema.FullyConnectedOptionsT(weightsFormat=1)
    )
    builder.graph.operators[0].outputs.append(workspace)
    interpreter = create_interpreter(builder.write(path))
    columns = [run_interpreter(interpreter, one_hot[None] + 128)[0] for one_hot in np.eye(32, dtype=np.uint8)]
    assert_same(qt.dequantize(qt.load(path)["w"]), np.float32(columns).T / 2)


def test_bias_without_parameters_has_the_accumulator_scale(builder, path):
    inputs = [
        builder.add_tensor("x", "int8", (1, 1), scale=[0.5]),
        builder.add_tensor("w", "int8", (2, 1), np.int8([1, 1]), [1, 4]),
        builder.add_tensor("b", "int32", (2,), np.int32([10, 10])),
    ]
    builder.add_operator("FULLY_CONNECTED", inputs, builder.add_tensor("y", "int8", (1, 2), scale=[1]))
    assert qt.dequantize(qt.load(builder.write(path))["b"]).tolist() == [5, 20]


@pytest.mark.filterwarnings("ignore:Compression of tensor")
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("bits", [2, 3])
def test_tflm_decode_equals_the_uncompressed_weights(builder, path, rng, axis, bits):
    compression = import_peer("tflite_micro.tensorflow.lite.micro.compression.compress")
    codes = rng.choice(np.int8([-100, -20, 30, 90]), (5, 7))
    builder.graph.inputs = [source := builder.add_tensor("x", "int8", (1, 7), scale=[1])]
    weights = builder.add_tensor("w", "int8", codes.shape, codes, [0.5])
    builder.add_operator("FULLY_CONNECTED", [source, weights], builder.add_tensor("y", "int8", (1, 5), scale=[1]))
    spec = compression.spec
    method = spec.LookUpTableCompression(
        index_bitwidth=bits, mode=spec.PerTensor() if axis is None else spec.PerChannel(axis)
    )
    path.write_bytes(compression.compress(builder.serialize(), [spec.Tensor(0, weights, [method])]))
    model = qt.load(path)
    assert list(model) == ["w"] and model.nodes[0].op == "TFLM_DECODE"
    assert_same(qt.dequantize(model["w"]), codes * np.float32(0.5))


def test_compression_metadata_marks_its_tensors_as_problems(builder, path):
    def add_table(slot, child):
        metadata.StartVector(4, 1, 4)
        metadata.PrependUOffsetTRelative(child)
        vector = metadata.EndVector()
        metadata.StartObject(slot + 1)
        metadata.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return metadata.EndObject()

    builder.add_tensor("plain", "int8", (2,), np.int8([1, 2]), [1])
    compressed = builder.add_tensor("w", "int8", (8,), np.uint8([27, 228]), [1])
    metadata = flatbuffers.Builder()
    metadata.StartObject(1)
    metadata.PrependInt32Slot(0, compressed, 0)
    metadata.Finish(add_table(1, add_table(0, metadata.EndObject())))
    builder.model.metadata = [builder.schema.MetadataT("COMPRESSION_METADATA", len(builder.model.buffers))]
    builder.model.buffers.append(builder.schema.BufferT(data=list(metadata.Output())))
    assert list(qt.load(builder.write(path)).problems) == ["w"]


@pytest.mark.parametrize(
    "dtype, scale, chain, is_plain",
    [
        ("uint8", None, [("ethos-u", "int8")], False),
        ("uint8", [1], [("ethos-u", "int8")], False),
        ("int32", None, [("VendorMatMul", "float32")], False),
        ("int8", None, [(999, "float32")], False),
        ("int8", None, [("DEQUANTIZE", "float32")], False),
        ("int8", None, [("RESHAPE", "int8"), ("FULLY_CONNECTED", "float32")], False),
        ("int8", None, [("CAST", "float32"), ("MUL", "float32")], False),
        ("int32", None, [("RIGHT_SHIFT", "int32"), ("CAST", "float32"), ("MUL", "float32")], False),
        ("int32", None, [("BITCAST", "int8")], False),
        ("float32", None, [("VendorMatMul", "float32")], True),
        ("int32", None, [("FlexRoll", "float32")], True),
        ("int32", None, [("MUL", "int32")], True),
        ("int32", None, [("CAST", "float32"), ("MUL", "float32"), ("CAST", "int32"), ("FILL", "float32")], True),
        ("uint8", None, [("CAST", "bool"), ("LOGICAL_NOT", "bool")], True),
        ("uint8", None, [("TRANSPOSE", "uint8")], True),
    ],
)
def test_tensor_is_plain_only_if_its_consumers_read_values(builder, path, dtype, scale, chain, is_plain):
    source = builder.add_tensor("w", dtype, (2,), np.array([1, 2], dtype), scale)
    for op, output_dtype in chain:
        builder.add_operator(op, [source], source := builder.add_tensor("t", output_dtype, (2,)))
    model = qt.load(builder.write(path))
    if is_plain:
        assert model["w"].tolist() == [1, 2]
    else:
        assert str(chain[-1][0]) in model.problems["w"]

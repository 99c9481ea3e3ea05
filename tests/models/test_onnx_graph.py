"""The nodes and specs of ONNX files, compared with ONNX's shape inference and with ONNX Runtime's results."""

import numpy as np
import pytest

import quantal as qt
from quantal.model_graph.cost import count_multiply_adds

from model_files import count_traced_events, run_onnx, write_onnx
from support import import_peer

onnx = import_peer("onnx")
make_node = onnx.helper.make_node
HALF, IMAGE = np.float32(0.5), [("x", "f4", (1, 4, 6, 6))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def make_function(name, inputs, nodes, attributes=()):
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("local", 1)]
    return onnx.helper.make_function("local", name, inputs, nodes[-1].output, nodes, opsets, attributes)


def assert_specs_equal_runtime_outputs(path):
    """Run the model with every tensor as an output."""
    model, proto = qt.load(path), onnx.load(path)
    names = [name for node in proto.graph.node for name in node.output]
    del proto.graph.output[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    inputs = {name: np.zeros(model.specs[name].shape, model.specs[name].dtype) for name in model.inputs}
    for name, array in zip(names, run_onnx(proto, **inputs), strict=True):
        assert (model.specs[name].shape, model.specs[name].dtype) == (array.shape, array.dtype.name), name


def test_real_models_equal_onnx_and_its_runtime(models):
    paths = sorted(models.glob("*.onnx"))
    assert paths
    for path in paths:
        model, graph = qt.load(path), onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
        expected = [(node.op_type, node.domain, tuple(node.input), tuple(node.output)) for node in graph.node]
        assert [(node.op, node.domain, node.inputs, node.outputs) for node in model.nodes] == expected
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.name in model.specs:  # Quantizers leave declarations of tensors that they have removed.
                tensor = value.type.tensor_type
                assert model.specs[value.name].shape == tuple(dimension.dim_value for dimension in tensor.shape.dim)
                assert model.specs[value.name].dtype == onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        assert_specs_equal_runtime_outputs(path)

        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in model.nodes:
            for name in node.outputs:
                assert (model.specs[name].params is None) == (model.specs[name].dtype == "float32"), name
            if node.op.startswith(("QLinear", "Quantize")):
                scale, zero_point = node.inputs[
                    {"QLinearConv": slice(6, 8), "QLinearConcat": slice(2)}.get(node.op, slice(-2, None))
                ]
                params = qt.QParams(constants[zero_point].dtype, constants[scale], constants[zero_point])
                assert (
                    model.specs[node.outputs[0]].params
                    == model.graph.read_operand_params(node)[node.outputs[0]]
                    == params
                )
        assert not model.problems


RUNTIME_OPERATORS = [
    ("QLinearAdd", "qszvszsz", {}),
    ("QLinearMul", "vszqszsz", {}),
    ("QLinearSigmoid", "qszsz", {}),
    ("QLinearLeakyRelu", "qszsz", {}),
    ("QLinearSoftmax", "qszsz", {"opset": 13}),
    ("QLinearConcat", "szqszqsz", {"axis": -1}),
    ("QLinearWhere", "cqszvszsz", {}),
    ("QLinearAveragePool", "qszsz", {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ("QLinearAveragePool", "qszsz", {"kernel_shape": [2, 3], "channels_last": 1}),
    ("QLinearGlobalAveragePool", "qszsz", {"channels_last": 0}),
    ("QLinearGlobalAveragePool", "qszsz", {"channels_last": 1}),
    ("QLinearConv", "qszkszsz", {"channels_last": 1, "pads": [1, 0, 0, 2]}),
    ("NhwcMaxPool", "q", {"kernel_shape": [2, 3]}),
    ("QGemm", "mszmszosz", {"transB": 1}),
    ("QGemm", "mszmsz", {"transA": 1}),
    ("MatMulIntegerToFloat", "qnss", {}),
    ("DynamicQuantizeMatMul", "xns", {}),
    ("DequantizeLinear", "qsz", {}),
    ("QuantizeLinear", "xs", {}),
    ("GatherBlockQuantized", "git", {"block_size": 16}),
    ("MatMulNBits", "xbt", {"N": 2, "K": 6, "block_size": 16}),
]


@pytest.mark.parametrize("op, inputs, attributes", RUNTIME_OPERATORS)
def test_specs_after_onnx_runtimes_own_operators(path, op, inputs, attributes):
    shapes = {"v": (6,), "k": (5, 6, 2, 2), "m": (2, 3), "n": (6, 3), "g": (2, 8), "b": (2, 1, 8), "z": ()}
    constants = {name: np.ones(shape, np.uint8) for name, shape in shapes.items()}
    constants |= {
        "s": HALF,
        "t": np.ones((2, 1), np.float32),
        "c": np.ones((4, 1, 1), bool),
        "i": np.int64([[0, 1, 1]]),
        "o": np.int32([0, 0]),
    }
    nodes = [make_node("QuantizeLinear", "xsz", "q"), make_node(op, inputs, "y", domain="com.microsoft", **attributes)]
    write_onnx(path, nodes, {name: value for name, value in constants.items() if name in inputs + "sz"}, IMAGE)
    assert_specs_equal_runtime_outputs(path)


def test_shapes_follow_shape_arithmetic_with_dynamic_axes_as_1(path):
    nodes = [
        make_node("Shape", "x", "a", end=1),
        make_node("Concat", "am", "b", axis=0),
        make_node("Reshape", "xb", "r"),
        make_node("NonZero", "r", "y"),
    ]
    model = qt.load(write_onnx(path, nodes, {"m": np.int64([-1])}, [("x", "f4", ("batch", 2, 3))]))
    assert (model.specs["r"], model.graph.get_dynamic_axes("x")) == (qt.Spec((1, 6), "float32"), (0,))
    assert model.graph.read_constant("b") is None
    with pytest.raises(qt.QuantalError, match="does not determine the type and shape of 'y'"):
        model.specs["y"]


@pytest.mark.parametrize(
    "attributes, expected",
    [
        ({}, {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}),
        (
            {"pads": [1, 2, 3, 4], "strides": [2, 1], "dilations": [1, 2]},
            {"stride": (2, 1), "dilation": (1, 2), "padding": ((1, 3), (2, 4))},
        ),
        ({"auto_pad": "SAME_UPPER"}, {"stride": (1, 1), "dilation": (1, 1), "padding": "same"}),
        ({"auto_pad": "SAME_LOWER"}, {"stride": (1, 1), "dilation": (1, 1), "padding": "same_lower"}),
    ],
)
def test_convolution_attributes_have_the_common_names(path, attributes, expected):
    nodes = [make_node("Conv", "xw", "y", "layer", group=2, **attributes)]
    model = qt.load(write_onnx(path, nodes, {"w": np.ones((6, 2, 3, 2), np.float32)}, IMAGE))
    (node,) = model.nodes
    assert (node.name, node.version) == ("layer", 21)
    assert node.attributes == expected | {"groups": 2, "window": (3, 2), "layout": "NCHW"}
    assert (
        count_multiply_adds(node, lambda name: model.specs[name].shape)
        == run_onnx(path, x=np.ones((1, 4, 6, 6), "f4"))[0].size * 12
    )


def test_gemm_has_its_defaults(path):
    model = qt.load(write_onnx(path, [make_node("Gemm", ["x", "x", ""], "y", transA=1)], {}, [("x", "f4", (5, 2))]))
    assert model.nodes[0].inputs == ("x", "x", "")
    assert model.nodes[0].attributes == {"alpha": 1, "beta": 1, "transpose_a": True, "transpose_b": False}
    assert count_multiply_adds(model.nodes[0], lambda name: model.specs[name].shape) == 2 * 2 * 5


def test_unknown_operator_keeps_its_name_and_its_declared_output(path):
    write_onnx(path, [make_node("Conv", "x", "t", domain="vendor", strides=0), make_node("Relu", "t", "y")], {}, IMAGE)
    with pytest.raises(qt.QuantalError, match="cannot infer the outputs of Conv"):
        qt.load(path).specs["y"]
    proto = onnx.load(path)
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, [3]))
    onnx.helper.set_model_props(proto, {"author": "someone"})
    onnx.save(proto, path)
    model = qt.load(path)
    assert (model.nodes[0].op, model.nodes[0].domain, model.nodes[0].attributes) == ("Conv", "vendor", {"strides": 0})
    assert (model.specs["y"], model.metadata) == (qt.Spec((3,), "float32"), {"author": "someone"})


def test_unsorted_nodes_are_listed_in_execution_order(path):
    nodes = [make_node("Neg", "b", "y"), make_node("Abs", "a", "b"), make_node("Relu", "x", "a")]
    model = qt.load(write_onnx(path, nodes, {}, IMAGE, outputs="y"))
    assert [(node.index, node.op) for node in model.nodes] == [(0, "Relu"), (1, "Abs"), (2, "Neg")]


def test_redefined_constant_has_its_last_value(path):
    nodes = [make_node("Constant", "", "c", value_float=value) for value in (1.0, 2.0)]
    assert qt.load(write_onnx(path, [*nodes, make_node("Identity", "c", "y")], {}))["c"] == run_onnx(path)[0] == 2


def test_functions_are_inlined_with_their_attributes(path):
    dequantize = make_node("DequantizeLinear", "ab", "o")
    dequantize.attribute.append(
        onnx.AttributeProto(name="axis", ref_attr_name="channels", type=onnx.AttributeProto.INT)
    )
    functions = [
        make_function("Inner", "ab", [dequantize], ["channels"]),
        make_function(
            "Outer",
            "b",
            [
                make_node("Constant", "", "w", value=onnx.numpy_helper.from_array(np.int32([[1, 2], [3, 4]]))),
                make_node("Inner", "wb", "o", domain="local", channels=0),
            ],
        ),
    ]
    nodes = [make_node("Outer", "s", "y", domain="local"), make_node("Outer", "t", "z", domain="local")]
    model = qt.load(write_onnx(path, nodes, {"s": np.float32([1, 10]), "t": HALF}, outputs="yz", functions=functions))
    assert [node.op for node in model.nodes] == ["Constant", "DequantizeLinear"] * 2
    assert list(model) == ["w", "w#2"]
    np.testing.assert_array_equal([qt.dequantize(tensor) for tensor in model.values()], run_onnx(path))


@pytest.mark.parametrize(
    "nodes, message",
    [
        ([make_node("Relu", "b", "a"), make_node("Relu", "a", "b")], "cyclic"),
        ([make_node("Add", "xa", "a")], "cyclic"),
        ([make_node("Relu", "q", "y")], "undefined tensor 'q'"),
        ([make_node("Relu", "x", "y"), make_node("Neg", "x", "y")], "'y' is defined twice"),
        ([make_node("Relu", "x", "x")], "'x' is defined twice"),
        ([make_node("Recursive", "x", "y", domain="local")], "recursive"),
        ([make_node("Level40", "x", "y", domain="local")], "the limit is 500,000"),
    ],
)
def test_invalid_graphs_are_rejected(path, nodes, message):
    functions = [make_function("Recursive", "a", [make_node("Recursive", "a", "o", domain="local")])]
    for level in range(41):  # Each level calls the next twice.
        calls = [make_node(f"Level{level - 1}", source, output, domain="local") for source, output in ("ab", "bo")]
        functions.append(make_function(f"Level{level}", "a", calls))
    with pytest.raises(qt.QuantalError, match=message):
        qt.load(write_onnx(path, nodes, {}, IMAGE, functions=functions))


@pytest.mark.parametrize(
    "op, attributes, message",
    [
        ("MaxPool", {"kernel_shape": [2, 2], "strides": [0, 1]}, r"stride=\(0, 1\)"),
        ("MaxPool", {"kernel_shape": [2, 2], "strides": [1]}, "same number of axes"),
        ("MaxPool", {"kernel_shape": [2, 2], "pads": [1, 1, 1]}, "two values for each axis"),
        ("MaxPool", {"kernel_shape": [2, 2], "auto_pad": "FULL"}, "auto_pad='FULL'"),
        ("Transpose", {"perm": [0, 0, 1, 2]}, "a permutation"),
        ("Softmax", {"axis": 1.5}, "requires the type INT"),
    ],
)
def test_invalid_attributes_are_rejected(path, op, attributes, message):
    model = qt.load(write_onnx(path, [make_node(op, "x", "y", **attributes)], {}, IMAGE))
    with pytest.raises(qt.QuantalError, match=message):
        _ = model.nodes
    with pytest.raises(qt.QuantalError, match=message):
        model.specs["y"]


@pytest.mark.parametrize(
    "node, message",
    [
        (make_node("Concat", "xx", "y", axis=4), "Shape inference fails for the Concat"),
        (make_node("Expand", ["x", "shape"], "y"), "the limit is 32"),
        (make_node("ConstantOfShape", ["shape"], "y"), "the limit is 32"),
    ],
)
def test_specs_report_a_node_that_contradicts_its_inputs(path, node, message):
    model = qt.load(write_onnx(path, [node], {}, [*IMAGE, ("shape", "i8", (2**40,))]))
    with pytest.raises(qt.QuantalError, match=message):
        model.specs["y"]


def create_fan_in_and_fan_out(count):
    constants = {f"c{index}": np.int32([1, 2]) for index in range(count)}
    consumers = [make_node("DequantizeLinear", ["all", "s"], [f"{name}/y"]) for name in constants]
    return [make_node("Concat", constants, ["all"], axis=0), *consumers], constants | {"s": HALF}


def create_activation_chain(count):
    copies = [make_node("Flatten", [f"t{index}"], [f"t{index + 1}"]) for index in range(count)]
    return [make_node("QuantizeLinear", "xs", ["t0"]), *copies], {"s": HALF}


def create_weight_diamonds(count):
    selections = [make_node("Where", ["c", f"t{index}", f"t{index}"], [f"t{index + 1}"]) for index in range(count)]
    constants = {"t0": np.int8([1, 2]), "c": np.array(True), "s": HALF}
    return [*selections, make_node("DequantizeLinear", [f"t{count}", "s"], "y")], constants


@pytest.mark.parametrize("create_graph", [create_fan_in_and_fan_out, create_activation_chain, create_weight_diamonds])
def test_loading_cost_is_linear_in_the_node_count(path, create_graph):
    def count_events(node_count):
        write_onnx(path, *create_graph(node_count), IMAGE)
        return count_traced_events(lambda: (dict((model := qt.load(path)).specs), model.nodes))

    count_events(1)  # Imports the reader.
    assert count_events(200) < 4.2 * count_events(50)


def test_depth_of_a_graph_is_not_limited_by_recursion(path):
    model = qt.load(write_onnx(path, *create_activation_chain(1500), IMAGE))
    assert model.specs["t1500"] == qt.Spec((1, 144), qt.QParams("uint8", 0.5))

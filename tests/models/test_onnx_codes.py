"""Stored codes in ONNX are decoded or listed as problems, whichever operators lie between them and their scales."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from model_files import run_onnx, write_onnx
from support import assert_same, import_peer

onnx = import_peer("onnx")
ReferenceEvaluator = import_peer("onnx.reference").ReferenceEvaluator
make_node, Type = onnx.helper.make_node, onnx.TensorProto
HALF, CODES = np.float32(0.5), np.int8([[10, -20], [30, 127]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def evaluate_model(path, outputs=None):
    return ReferenceEvaluator(str(path)).run(outputs, {})


def get_type_number(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class RandomGraph:
    """Passes stored codes through random operators, and tracks which stored element each element comes from."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants, self.weights = rng, [], {}, {}
        self.dtype = np.dtype(rng.choice(["int8", "uint8", "int16", "int32"]))
        self.name, self.origins = self.add_weights(rng.permutation([2, 3, 4, 4])[: rng.integers(1, 4)])

    def add_constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def add_weights(self, shape):
        """Return the name of new codes, and a unique number for each of their elements."""
        first = sum(origins.size for origins in self.weights.values())
        name = self.add_constant(self.rng.integers(-100 * (self.dtype.kind == "i"), 100, shape).astype(self.dtype))
        self.weights[name] = first + np.arange(np.prod(shape)).reshape(shape)
        return name, self.weights[name]

    def add_node(self, op, inputs, **attributes):
        self.nodes.append(make_node(op, inputs, [output := f"t{len(self.nodes)}"], **attributes))
        return output

    def apply_operator(self, op, origins, *constants, **attributes):
        self.name, self.origins = (
            self.add_node(op, [self.name, *map(self.add_constant, constants)], **attributes),
            origins,
        )

    def add_random_operator(self):
        rng, origins = self.rng, self.origins
        axis, perm = int(rng.integers(origins.ndim)), rng.permutation(origins.ndim)
        match rng.integers(13):
            case 0:
                self.apply_operator("Identity", origins)
            case 1 | 2:
                self.apply_operator("Transpose", origins.transpose(perm), perm=perm.tolist())
            case 3 | 4:
                extent = rng.choice([extent for extent in range(1, origins.size + 1) if origins.size % extent == 0])
                self.apply_operator("Reshape", origins.reshape(-1, extent), np.int64([-1, extent]))
            case 5:
                self.apply_operator("Unsqueeze", np.expand_dims(origins, axis), np.int64([axis]))
            case 6:
                indices = rng.integers(origins.shape[axis], size=[origins.shape[axis], 2][: rng.integers(1, 3)])
                self.apply_operator("Gather", origins.take(indices, axis), indices, axis=axis)
            case 7:
                self.apply_operator("Slice", np.flip(origins, axis), *np.int64([[-1], [-1000], [axis], [-1]]))
            case 8:
                repeats = 1 + (np.arange(origins.ndim) == axis)
                self.apply_operator("Tile", np.tile(origins, repeats), repeats)
            case 9:
                name, other = self.add_weights(origins.shape)
                self.name, self.origins = (
                    self.add_node("Concat", [self.name, name], axis=axis),
                    np.concatenate([origins, other], axis),
                )
            case 10 | 11:
                self.dtype = np.dtype(rng.choice(["int8", "uint8", "int16", "int32"]))
                self.apply_operator("Cast", origins, to=get_type_number(self.dtype))
            case 12:
                self.apply_operator(rng.choice(["Add", "Mul", "BitwiseXor", "Max"]), origins, np.array(3, self.dtype))

    def add_parameter(self, value):
        """Store `value` directly, or as a constant expression."""
        match self.rng.integers(4):
            case 0:
                return self.add_node(
                    "Cast", [self.add_constant(value.astype(np.float64))], to=get_type_number(value.dtype)
                )
            case 1:
                return self.add_node(
                    "Reshape", [self.add_constant(value.ravel()), self.add_constant(np.int64(value.shape))]
                )
        return self.add_constant(value)

    def add_scaling(self):
        rng, shape = self.rng, self.origins.shape
        axis, variant = (
            int(rng.integers(-len(shape), len(shape))),
            rng.choice(["tensor", "axis", "axis", "block", "float"]),
        )
        grid = {"axis": [shape[axis]], "block": list(shape)}.get(variant, [])
        if variant == "block":
            grid[axis] = -(-shape[axis] // 2)
        scale = self.add_parameter(np.array(rng.uniform(2, 9, grid), np.float32))
        if variant == "float":
            return self.add_node("Mul", [self.add_node("Cast", [self.name], to=Type.FLOAT), scale])
        zero_point = self.add_parameter(np.array(rng.integers(0, 5, grid), self.dtype))
        return self.add_node(
            "DequantizeLinear", [self.name, scale, zero_point], axis=axis, block_size=2 * (variant == "block")
        )


def test_random_graphs_equal_the_reference_evaluator_or_list_problems(path):
    decoded_count = problem_count = 0
    for seed in range(300):
        graph = RandomGraph(rng := np.random.default_rng(seed))
        for _ in range(rng.integers(5)):
            graph.add_random_operator()
        graph.add_scaling()
        model, (expected,) = qt.load(write_onnx(path, graph.nodes, graph.constants)), evaluate_model(path)
        for name, origins in graph.weights.items():
            if name in model.problems:
                problem_count += 1
                continue
            decoded_count += 1
            is_from_weights = np.isin(graph.origins, origins)
            actual = qt.dequantize(model[name]).ravel()[graph.origins[is_from_weights] - origins.min()]
            assert isinstance(model[name], qt.QTensor), f"seed {seed}"
            np.testing.assert_array_equal(actual, expected[is_from_weights], f"seed {seed}")
    assert decoded_count > 100 and problem_count > 50


@pytest.mark.parametrize(
    "stored, dtype",
    [("int8", "int8"), ("int8", "int32"), ("int64", "int8"), ("float32", "int16"), ("int4", "int8"), ("int8", "int4")],
)
def test_codes_pass_through_a_cast_that_preserves_them(path, stored, dtype):
    nodes = [make_node("Cast", "w", "c", to=get_type_number(dtype)), make_node("DequantizeLinear", "cs", "y")]
    model = qt.load(write_onnx(path, nodes, {"w": np.int8([[1, -8, 7]]).astype(stored), "s": HALF}))
    assert qt.dequantize(model["w"]).tolist() == [[0.5, -4, 3.5]]


def test_scales_for_the_rows_of_a_reshape_become_blocks(path, rng):
    nodes = [make_node("Reshape", "wn", "r"), make_node("DequantizeLinear", "rsz", "y", axis=0)]
    constants = {
        "w": rng.integers(-9, 9, (2, 6), np.int8),
        "n": np.int64([4, 3]),
        "s": np.float32([1, 2, 4, 8]),
        "z": np.int8([0, 1, 2, 3]),
    }
    tensor = qt.load(write_onnx(path, nodes, constants))["w"]
    assert tensor.params.block == (1, 3)
    assert_same(qt.dequantize(tensor), evaluate_model(path)[0].reshape(2, 6))


SCALE_EXPRESSIONS = {
    "e8m0": [make_node("Cast", "a", "s", to=24)],
    "float16": [make_node("Cast", "a", "h", to=Type.FLOAT16), make_node("CastLike", "ha", "s")],
    "product": [make_node("Mul", "aa", "p"), make_node("Reciprocal", "p", "s")],
    "quantized": [make_node("QuantizeLinear", "ab", "q"), make_node("DequantizeLinear", "qb", "s")],
}


@pytest.mark.parametrize("expression", SCALE_EXPRESSIONS)
def test_scales_may_be_constant_expressions(path, expression):
    nodes = [*SCALE_EXPRESSIONS[expression], make_node("DequantizeLinear", "ws", "y", axis=0, output_dtype=Type.FLOAT)]
    constants = {"w": CODES, "a": np.float32([0.1, 0.3]), "b": np.float32(0.07)}
    assert_same(qt.dequantize(qt.load(write_onnx(path, nodes, constants, opset=24))["w"]), evaluate_model(path)[0])


def test_constants_that_only_compute_parameters_are_not_listed(path):
    nodes = [
        make_node("ConstantOfShape", "n", "f", value=onnx.numpy_helper.from_array(np.float32([1]))),
        make_node("Cast", "f", "z", to=Type.INT8),
        make_node("DequantizeLinear", "wsz", "y"),
    ]
    model = qt.load(write_onnx(path, nodes, {"w": CODES, "s": np.float32([1, 2]), "n": np.int64([2])}))
    assert list(model) == ["w"]
    assert_same(qt.dequantize(model["w"]), run_onnx(path)[0])


@pytest.mark.parametrize(
    "nodes, message",
    [
        ([make_node("ConstantOfShape", "n", "f"), make_node("ReduceMax", "f", "s")], "exceeds the limit"),
        ([make_node("Size", "x", "i"), make_node("Cast", "i", "s", to=Type.FLOAT)], "computed at run time"),
        ([make_node("Gather", "an", "s")], "cannot be evaluated"),
        (
            [
                make_node("Neg", "a", ["t0"]),
                *(make_node("Neg", [f"t{index}"], [f"t{index + 1}"]) for index in range(40)),
                make_node("Neg", ["t40"], "s"),
            ],
            "32 operators deep",
        ),
    ],
)
def test_scale_that_cannot_be_evaluated_is_a_problem(path, nodes, message):
    constants = {"w": CODES, "a": np.float32([1]), "n": np.int64([2**40])}
    write_onnx(path, [*nodes, make_node("DequantizeLinear", "ws", "y")], constants, [("x", "f4", ("batch",))])
    assert message in qt.load(path).problems["w"]


def make_subgraph(nodes, inputs=()):
    make_value_info = onnx.helper.make_empty_tensor_value_info
    return onnx.helper.make_graph(
        nodes, "body", list(map(make_value_info, inputs)), [make_value_info(nodes[-1].output[0])]
    )


DEQUANTIZE, TO_FLOAT, MULTIPLY = (
    make_node("DequantizeLinear", "ts", "y"),
    make_node("Cast", "t", "f", to=1),
    make_node("Mul", "fs", "y"),
)
BRANCH = make_subgraph([make_node("Identity", "w", "b")])
CONSUMERS = {
    "Neg, then DequantizeLinear": ("int32", [make_node("Neg", "w", "t"), DEQUANTIZE]),
    "If, then DequantizeLinear": (
        "int32",
        [make_node("If", "x", "t", then_branch=BRANCH, else_branch=BRANCH), DEQUANTIZE],
    ),
    "Scan, then DequantizeLinear": (
        "int32",
        [make_node("Scan", "w", "o", body=make_subgraph([DEQUANTIZE], "t"), num_scan_inputs=1)],
    ),
    "Cast to uint8": ("int8", [make_node("Cast", "w", "t", to=Type.UINT8), DEQUANTIZE]),
    "also go to Mul": (
        "int8",
        [make_node("Identity", "w", "t"), TO_FLOAT, MULTIPLY, make_node("DequantizeLinear", "ws", "o")],
    ),
    "for Mul": ("int32", [make_node("BitwiseAnd", "ww", "t"), TO_FLOAT, MULTIPLY]),
    "for MatMul": ("float8_e4m3fn", [make_node("Identity", "w", "t"), TO_FLOAT, make_node("MatMul", "xf", "y")]),
    "for BitCast": ("int32", [make_node("BitCast", "w", "y", to=Type.FLOAT)]),
    "for QMoE": ("uint8", [make_node("QMoE", "xxws", "y", domain="com.microsoft")]),
    "for QuantLinear": ("int32", [make_node("QuantLinear", "xws", "y", domain="vendor")]),
    "for DequantizeLinear": ("int8", [make_node("DequantizeLinear", "ws", "y", domain="vendor")]),
    "axis of type='FLOAT'": ("int8", [make_node("DequantizeLinear", "ws", "y", axis=1.0)]),
    "IQ1_S|iq1_s": ("uint8", [make_node("DequantizePacked", "w", "y", format="gguf:iq1_s", shape=[256])]),
}


@pytest.mark.parametrize("message", CONSUMERS)
def test_undecodable_codes_are_listed_with_the_reason(path, message):
    dtype, nodes = CONSUMERS[message]
    model = qt.load(write_onnx(path, nodes, {"w": CODES.astype(dtype), "s": HALF}, [("x", "f4", ())]))
    assert list(model.problems) == ["w"]
    with pytest.raises(qt.QuantalError, match=message):
        model["w"]


@pytest.mark.parametrize(
    "dtype, nodes",
    [
        (
            "uint8",
            [
                make_node("Transpose", "w", "t"),
                make_node("Cast", "t", "b", to=Type.BOOL),
                make_node("Where", "bxx", "y"),
            ],
        ),
        ("uint8", [make_node("Cast", "w", "i", to=Type.INT64), make_node("Gather", "xi", "y")]),
        ("uint8", [make_node("MatMulInteger", ["x", "x", "", "w"], "y")]),
        ("int32", [make_node("Gather", "xw", "t"), TO_FLOAT, MULTIPLY]),
        ("int32", [make_node("Cast", "w", "f", to=1), MULTIPLY, make_node("Resize", ["x", "", "y"], "o")]),
        ("int32", [make_node("Attention", "xxxw", "y", domain="com.microsoft")]),
        ("int64", [make_node("Identity", "w", "t"), TO_FLOAT, MULTIPLY]),
        ("float32", [make_node("QuantizeLinear", "ws", "t"), DEQUANTIZE]),
        ("float16", [make_node("Anything", "w", "y", domain="vendor")]),
    ],
)
def test_masks_indices_and_floats_stay_plain(path, dtype, nodes):
    values = np.array([1, 2], dtype)
    assert_same(qt.load(write_onnx(path, nodes, {"w": values, "s": HALF}, [("x", "f4", ())]))["w"], values)


def test_zero_point_may_be_the_padding_value_of_tensors_with_different_scales(path):
    nodes = [
        make_node("QuantizeLinear", "xsz", "q"),
        make_node("Pad", "qnz", "p"),
        make_node("DequantizeLinear", "psz", "f"),
    ]
    nodes += [make_node("QuantizeLinear", "ftz", "r"), make_node("Pad", "rnz", "y")]
    constants = {"s": HALF, "t": np.float32(2), "z": np.int8(3), "n": np.int64([1, 1])}
    model = qt.load(write_onnx(path, nodes, constants, [("x", "f4", (3,))]))
    assert not model.problems and model.specs["y"] == qt.Spec((7,), qt.QParams("int8", 2, 3))


def test_activation_without_a_zero_point_has_the_dtype_of_its_producer(path):
    nodes = [make_node("Cast", "x", "t", to=Type.INT16), DEQUANTIZE]
    assert dict(qt.load(write_onnx(path, nodes, {"s": HALF}, [("x", "f4", (3,))])).params) == {
        "t": qt.QParams("int16", 0.5)
    }


@pytest.mark.parametrize("name", ["q8_0", "q4_1", "q6_k", "mxfp4"])
def test_dequantize_packed_equals_the_reference_evaluator(path, rng, name):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this version of onnx has no DequantizePacked")
    data = rng.integers(0, 120, 512 // qt.BlockFormat(name).block_size * qt.BlockFormat(name).block_bytes, np.uint8)
    nodes = [make_node("DequantizePacked", "w", "y", format=f"gguf:{name}", shape=[2, 256])]
    np.testing.assert_array_equal(
        qt.dequantize(qt.load(write_onnx(path, nodes, {"w": data}, opset=29))["w"]), evaluate_model(path)[0]
    )
    assert "are not gguf" in qt.load(write_onnx(path, nodes, {"w": data[1:]}, opset=29)).problems["w"]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize("block_size, grid", [(0, (2, 1)), (0, (1, 1)), (16, (1, 2)), (16, (2, 2))])
def test_gather_block_quantized_with_float_codes(path, rng, dtype, block_size, grid):
    constants = {"w": rng.normal(size=(2, 32)).astype(dtype), "i": np.int64([0, 1]), "s": rng.random(grid, np.float32)}
    nodes = [make_node("GatherBlockQuantized", "wis", "y", domain="com.microsoft", block_size=block_size)]
    np.testing.assert_array_equal(qt.dequantize(qt.load(write_onnx(path, nodes, constants))["w"]), run_onnx(path)[0])


def test_qlinear_matmul_scales_with_batch_axes(path):
    constants = {"w": np.arange(6, 18, dtype=np.uint8).reshape(2, 2, 3), "a": np.float32(1), "o": np.uint8(0)}
    constants |= {"s": np.float32([[[1, 2, 3]], [[4, 5, 6]]]), "z": np.arange(6, dtype=np.uint8).reshape(2, 1, 3)}
    write_onnx(path, [make_node("QLinearMatMul", "xaowszao", "y")], constants, [("x", "u1", (2, 2, 2))])
    np.testing.assert_array_equal(qt.dequantize(qt.load(path)["w"]), run_onnx(path, x=np.uint8([np.eye(2)] * 2))[0])


@pytest.mark.slow
@pytest.mark.parametrize("folds_constants", [True, False])
def test_pytorch_export_has_no_problems(path, folds_constants):
    torch = import_peer("torch")
    layers = [torch.nn.Conv2d(2, 3, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(12, 5)]
    with warnings.catch_warnings(action="ignore"):  # PyTorch deprecates both its quantized types and this exporter.
        network = torch.ao.quantization.QuantWrapper(torch.nn.Sequential(*layers)).eval()
        network.qconfig = torch.ao.quantization.get_default_qconfig()
        network = torch.ao.quantization.prepare(network)
        network(image := torch.linspace(-1, 1, 32).reshape(1, 2, 4, 4))
        network = torch.ao.quantization.convert(network)
        torch.onnx.export(network, (image,), path, dynamo=False, do_constant_folding=folds_constants)
    model = qt.load(path)
    assert not model.problems
    # Without constant folding, the file stores float biases and quantizes them as it runs.
    by_shape = {tensor.shape: qt.dequantize(tensor) for tensor in model.values() if isinstance(tensor, qt.QTensor)}
    assert set(by_shape) == {(3, 2, 3, 3), (5, 12)} | ({(3,), (5,)} if folds_constants else set())
    for layer in network.module[0], network.module[3]:
        expected = layer.weight().dequantize().numpy()
        assert_same(by_shape[expected.shape], expected)
    assert model.specs[model.outputs[0]] == qt.Spec((1, 5), "float32")

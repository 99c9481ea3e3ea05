"""ONNX files, compared with ONNX Runtime's results."""

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from model_files import pack_nibbles, run_onnx, write_onnx
from support import assert_same, import_peer

onnx = import_peer("onnx")
make_node = onnx.helper.make_node
RNG = np.random.default_rng(0)
HALF = np.float32(0.5)


def dequantize_with_runtime(tmp_path, codes, scale, zero_point, axis):
    nodes = [make_node("DequantizeLinear", ["w", "s", "z"], ["y"], axis=axis)]
    return run_onnx(write_onnx(tmp_path / "oracle.onnx", nodes, {"w": codes, "s": scale, "z": zero_point}))[0]


def read_initializers(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def assert_weights_equal_their_dequantize_nodes(path):
    model, proto = qt.load(path), onnx.load(path)
    constants = read_initializers(path)
    nodes = [node for node in proto.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in constants]
    assert nodes and not model.problems
    proto.graph.CopyFrom(onnx.helper.make_graph(nodes, "weights", [], [], proto.graph.initializer))
    proto.graph.output.extend(onnx.helper.make_empty_tensor_value_info(node.output[0]) for node in nodes)
    for node, expected in zip(nodes, run_onnx(proto), strict=True):
        assert_same(qt.dequantize(model[node.input[0]], expected.dtype), expected)


def assert_weights_match_named_parameters(path, tmp_path, axes):
    """ONNX Runtime's quantizer calls them X_quantized, X_scale and X_zero_point, which the reader never relies on."""
    model, constants = qt.load(path), read_initializers(path)
    stems = [name.removesuffix("_quantized") for name in constants if name.endswith("_quantized")]
    assert stems and not model.problems
    for stem in stems:
        codes, scale, zero_point = (constants.get(f"{stem}_{part}") for part in ("quantized", "scale", "zero_point"))
        if scale is None:  # A bias, whose parameters only some versions store.
            continue
        expected = dequantize_with_runtime(tmp_path, codes, scale, zero_point, axes[codes.ndim])
        assert_same(qt.dequantize(model[f"{stem}_quantized"]), expected)
    return len(stems)


@pytest.mark.parametrize("name", ["conv.int4_weights.qdq", "conv_qdq_external_ini"])
def test_real_qdq_models(models, name):
    assert_weights_equal_their_dequantize_nodes(models / f"{name}.onnx")


def test_real_qoperator_model(models, tmp_path):
    path = models / "micro_kws_m_static_qoperator.onnx"
    model, constants, checked = qt.load(path), read_initializers(path), set()
    for operator in onnx.load(path).graph.node:
        if operator.op_type in ("QLinearConv", "QLinearMatMul", "QLinearAdd"):
            values = [constants.get(name) for name in operator.input]
            weights = {operator.input[3]: values[3:6]}
            if len(values) == 9:
                weights[operator.input[8]] = values[8], values[1] * values[4], np.int32(0)
            for name, parts in weights.items():
                assert_same(qt.dequantize(model[name]), dequantize_with_runtime(tmp_path, *parts, axis=0))
            assert model.params[operator.output[0]] == qt.QParams("int8", *values[6:8])
            checked |= set(weights)
    assert checked == {name for name, tensor in model.items() if isinstance(tensor, qt.QTensor)}


@pytest.mark.slow
def test_minilm_with_dynamic_quantization(download, tmp_path):
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx") / "onnx" / "model_quantized.onnx"
    assert assert_weights_match_named_parameters(path, tmp_path, {2: 1}) == 39


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    nodes = [
        make_node("Conv", ["x", "filter", "filter_bias"], ["a"]),
        make_node("Flatten", ["a"], ["b"]),
        make_node("MatMul", ["b", "square"], ["c"]),
        make_node("Gemm", ["c", "head", "head_bias"], ["y"], transB=1),
    ]
    shapes = {"filter": (4, 2, 3, 3), "filter_bias": (4,), "square": (16, 16), "head": (5, 16), "head_bias": (5,)}
    weights = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    path = write_onnx(tmp_path_factory.mktemp("onnx") / "float.onnx", nodes, weights, [("x", "f4", (1, 2, 4, 4))])
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return path, weights


class CalibrationReader:
    def __init__(self):
        self.batches = ({"x": RNG.normal(size=(1, 2, 4, 4)).astype(np.float32)} for _ in range(4))

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights, activations", [("QInt8", "QUInt8"), ("QInt16", "QUInt16"), ("QInt4", "QUInt8")])
@pytest.mark.parametrize("contrib", [False, True])
def test_qdq_models_from_the_runtimes_quantizer(float_model, tmp_path, per_channel, weights, activations, contrib):
    quantization, path = import_peer("onnxruntime.quantization"), tmp_path / "m.onnx"
    types = {"weight_type": quantization.QuantType[weights], "activation_type": quantization.QuantType[activations]}
    options = {"per_channel": per_channel, "extra_options": {"UseQDQContribOps": contrib}}
    quantization.quantize_static(
        float_model[0], path, CalibrationReader(), quantization.QuantFormat.QDQ, **types, **options
    )
    assert_weights_equal_their_dequantize_nodes(path)


@pytest.mark.parametrize("per_channel", [False, True])
def test_qoperator_models_from_the_runtimes_quantizer(float_model, tmp_path, per_channel):
    quantization, path = import_peer("onnxruntime.quantization"), tmp_path / "m.onnx"
    options = {"per_channel": per_channel, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        float_model[0], path, CalibrationReader(), quantization.QuantFormat.QOperator, **options
    )
    model = qt.load(path)
    assert set(model) == {f"{name}_quantized" for name in float_model[1]}
    for name, original in float_model[1].items():
        tensor = model[f"{name}_quantized"]  # A wrong scale or axis would exceed half a quantization step.
        assert np.abs(qt.dequantize(tensor) - original).max() <= 0.501 * np.max(tensor.params.scale)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_dynamic_models_from_the_runtimes_quantizer(float_model, tmp_path, per_channel, fused):
    quantization, runtime, path = (
        import_peer("onnxruntime.quantization"),
        import_peer("onnxruntime"),
        tmp_path / "m.onnx",
    )
    quantization.quantize_dynamic(
        float_model[0], path, per_channel=per_channel, weight_type=quantization.QuantType.QUInt8
    )
    if fused:
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        runtime.InferenceSession(str(path), options)
        path = tmp_path / "fused.onnx"
        assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} & {node.op_type for node in onnx.load(path).graph.node}
    assert assert_weights_match_named_parameters(path, tmp_path, {2: 1, 4: 0}) == 3


def test_matmul_integer_to_float_on_a_square_matrix(tmp_path):
    nodes = [make_node("MatMulIntegerToFloat", ["a", "w", "one", "s", "", "z"], ["y"], domain="com.microsoft")]
    constants = {"w": RNG.integers(-9, 9, (3, 3), np.int8), "s": np.float32([1, 2, 4]), "z": np.int8([1, 0, -1])}
    path = write_onnx(tmp_path / "m.onnx", nodes, constants | {"one": np.float32(1)}, [("a", "u1", (3, 3))])
    assert_same(qt.dequantize(qt.load(path)["w"]), run_onnx(path, a=np.eye(3, dtype=np.uint8))[0])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("rows", [96, 75])
def test_matmul_nbits(tmp_path, bits, symmetric, rows):
    quantization = import_peer("onnxruntime.quantization.matmul_nbits_quantizer")
    weight = {"w": RNG.normal(size=(rows, 7)).astype(np.float32)}
    source = write_onnx(
        tmp_path / "f.onnx", [make_node("MatMul", ["x", "w"], ["y"])], weight, [("x", "f4", (rows, rows))]
    )
    quantizer = quantization.MatMulNBitsQuantizer(str(source), bits=bits, block_size=32, is_symmetric=symmetric)
    quantizer.process()
    onnx.save(quantizer.model.model, tmp_path / "m.onnx")
    (tensor,) = qt.load(tmp_path / "m.onnx").values()
    assert tensor.shape == (7, rows)
    np.testing.assert_array_equal(qt.dequantize(tensor).T, run_onnx(tmp_path / "m.onnx", x=np.eye(rows, dtype="f4"))[0])


@pytest.mark.parametrize("reordered", [False, True])
def test_matmul_nbits_with_float_zero_points(tmp_path, reordered):
    constants = {"w": RNG.integers(0, 256, (3, 2, 8), np.uint8), "s": np.float32([1, 2, 4, 8, 16, 32])}
    constants["z"] = np.float32([0.5, 1, 7.25, 3, 0, 15])
    if reordered:
        constants["g"] = RNG.permutation(32).astype(np.int32) // 16
    nodes = [
        make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", N=3, K=32, bits=4, block_size=16)
    ]
    path = write_onnx(tmp_path / "m.onnx", nodes, constants, [("x", "f4", (32, 32))])
    np.testing.assert_array_equal(qt.dequantize(qt.load(path)["w"]).T, run_onnx(path, x=np.eye(32, dtype="f4"))[0])


@pytest.mark.parametrize("dtype, width", [(np.uint8, 24), (ml_dtypes.uint4, 48), (ml_dtypes.int4, 48)])
@pytest.mark.parametrize("symmetric", [False, True])
def test_gather_block_quantized(tmp_path, dtype, width, symmetric):
    constants = {"w": RNG.integers(0, 256, (4, width)).astype(dtype), "i": np.arange(4)}
    constants["s"] = RNG.random((4, 3), np.float32)
    if not symmetric:
        constants["z"] = RNG.integers(0, 256, (4, 2 if dtype is np.uint8 else 3)).astype(dtype)
    nodes = [make_node("GatherBlockQuantized", list(constants), ["y"], domain="com.microsoft", block_size=16)]
    path = write_onnx(tmp_path / "m.onnx", nodes, constants)
    np.testing.assert_array_equal(qt.dequantize(qt.load(path)["w"]), run_onnx(path)[0])


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_lstm_from_the_runtimes_quantizer(tmp_path, per_channel):
    weights = {name: RNG.normal(size=(2, 16, size)).astype(np.float32) for name, size in (("w", 3), ("r", 4))}
    nodes = [make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=4, direction="bidirectional")]
    source = write_onnx(tmp_path / "f.onnx", nodes, weights, [("x", "f4", (5, 1, 3))])
    import_peer("onnxruntime.quantization").quantize_dynamic(source, tmp_path / "m.onnx", per_channel=per_channel)
    for name, original in weights.items():
        tensor = qt.load(tmp_path / "m.onnx")[f"{name}_quantized"]
        assert np.abs(qt.dequantize(tensor).swapaxes(1, 2) - original).max() <= 0.501 * np.max(tensor.params.scale)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("grid, block", [((), 0), ((3,), 0), ((2, 5), 2)])
def test_each_code_type_in_raw_and_typed_fields(tmp_path, dtype, raw, grid, block):
    codes = RNG.integers(0, 8, (3, 5)).astype(getattr(ml_dtypes, dtype, dtype))
    type_number = onnx.helper.np_dtype_to_tensor_dtype(codes.dtype)
    stored = (
        codes
        if raw
        else onnx.helper.make_tensor(
            "w",
            type_number,
            codes.shape,
            codes.astype(float).ravel().tolist() if "float" in dtype else codes.astype(int).ravel().tolist(),
        )
    )
    nodes = [make_node("DequantizeLinear", ["w", "s"], ["y"], axis=-2, block_size=block)]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"w": stored, "s": RNG.random(grid, np.float32)})
    expected = import_peer("onnx.reference").ReferenceEvaluator(str(path)).run(None, {})[0]
    assert_same(qt.dequantize(qt.load(path)["w"]), expected)


def test_inputs_and_outputs_have_parameters_through_reshapes(tmp_path):
    nodes = [
        make_node("Flatten", ["x"], ["flat"]),
        make_node("DequantizeLinear", ["flat", "s", "z"], ["real"]),
        make_node("Constant", [], ["step"], value_float=0.25),
        make_node("Identity", ["step"], ["same_step"]),
        make_node("QuantizeLinear", ["real", "same_step"], ["codes"]),
        make_node("Transpose", ["codes"], ["y"]),
    ]
    model = qt.load(write_onnx(tmp_path / "m.onnx", nodes, {"s": HALF, "z": np.int8(3)}, [("x", "i1", (1, 2, 2))]))
    assert (model.inputs, model.outputs, list(model)) == (("x",), ("y",), [])
    assert (model.params["x"], model.params["y"]) == (qt.QParams("int8", 0.5, 3), qt.QParams("uint8", 0.25))


@pytest.mark.parametrize("perm", [{}, {"perm": [1, 0]}])
def test_axis_follows_a_transpose(tmp_path, perm):
    nodes = [make_node("Transpose", ["w"], ["t"], **perm), make_node("DequantizeLinear", ["t", "s"], ["y"], axis=1)]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"w": np.int8([[1, 2], [3, 4]]), "s": np.float32([1, 10])})
    assert_same(qt.dequantize(qt.load(path)["w"]), run_onnx(path)[0].T)


def test_branches_may_reuse_a_name(tmp_path):
    def create_branch(code):
        weight = onnx.numpy_helper.from_array(np.int8([code]), "w")
        output = onnx.helper.make_empty_tensor_value_info("out")
        return onnx.helper.make_graph([make_node("DequantizeLinear", ["w", "s"], ["out"])], "b", [], [output], [weight])

    nodes = [make_node("If", ["c"], ["y"], else_branch=create_branch(2), then_branch=create_branch(4))]
    model = qt.load(write_onnx(tmp_path / "m.onnx", nodes, {"s": HALF}, [("c", "?", ())]))
    assert {name: qt.dequantize(tensor).item() for name, tensor in model.items()} == {"w": 1, "w#2": 2}


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer_is_dense(tmp_path, indices):
    path = write_onnx(tmp_path / "m.onnx", [make_node("DequantizeLinear", ["w", "s"], ["y"])], {"s": HALF})
    proto, array = onnx.load(path), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(array(np.int8([2, 4]), "w"), array(np.int64(indices)), (2, 3))
    proto.graph.sparse_initializer.append(sparse)
    onnx.save(proto, path)
    assert_same(qt.dequantize(qt.load(path)["w"]), run_onnx(path)[0])


def test_weight_with_a_scale_of_zero_is_zeros(tmp_path):
    constants = {"w": pack_nibbles([1, 2, 3, 4]), "s": np.float32(0)}
    model = qt.load(write_onnx(tmp_path / "m.onnx", [make_node("DequantizeLinear", ["w", "s"], ["y"])], constants))
    assert qt.dequantize(model["w"]).tolist() == [0, 0]


UNDECODABLE_GRAPHS = {
    "MatMulBnb4": [make_node("MatMulBnb4", ["x", "w", "s"], ["y"], domain="com.microsoft")],
    "a row for each": [
        make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", N=1, K=8, block_size=16)
    ],
    "Mul": [make_node("Cast", ["w"], ["f"], to=1), make_node("Mul", ["f", "s"], ["y"])],
    "MatMulInteger": [make_node("MatMulInteger", ["x", "w"], ["y"])],
    "DequantizeLinear": [make_node("DequantizeLinear", ["w", "x"], ["y"])],
    "Reshape": [make_node("Reshape", ["w", "x"], ["r"]), make_node("DequantizeLinear", ["r", "two"], ["y"])],
    "different parameters": [make_node("DequantizeLinear", ["w", scale], [f"y{scale}"]) for scale in ("s", "two")],
}


@pytest.mark.parametrize("message", UNDECODABLE_GRAPHS)
def test_codes_are_never_returned_as_values(tmp_path, message):
    constants = {"w": np.ones((2, 2), np.uint8), "s": HALF, "two": np.float32([1, 2]), "mask": np.uint8([0, 1])}
    model = qt.load(write_onnx(tmp_path / "m.onnx", UNDECODABLE_GRAPHS[message], constants, [("x", "f4", ())]))
    assert list(model.problems) == ["w"] and model["mask"].tolist() == [0, 1]
    with pytest.raises(qt.QuantalError, match=message):
        model["w"]


@pytest.fixture
def external_model(tmp_path):
    (tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "data.bin", "size_threshold": 0}
    nodes = [make_node("DequantizeLinear", ["w", "s"], ["y"])]
    return write_onnx(tmp_path / "model" / "m.onnx", nodes, {"s": HALF, "w": np.int8([2, 4])}, **options)


def test_external_data_may_be_a_symbolic_link_into_a_cache(external_model, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "0a"), ("data.bin", "1b")):
        (tmp_path / "snapshot" / name).symlink_to(external_model.with_name(name).rename(external_model.with_name(blob)))
    assert qt.dequantize(qt.load(tmp_path / "snapshot" / "m.onnx")["w"]).tolist() == [1, 2]


@pytest.mark.parametrize("location", ["../data.bin", "..\\data.bin", "{directory}/data.bin", "link.bin", ""])
def test_external_data_must_be_in_the_model_directory(external_model, tmp_path, location):
    external_model.with_name("link.bin").symlink_to(external_model.with_name("data.bin").rename(tmp_path / "data.bin"))
    proto = onnx.load(external_model, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location.format(directory=tmp_path)
    external_model.write_bytes(proto.SerializeToString())
    with pytest.raises(qt.QuantalError, match="the model's directory"):
        qt.load(external_model)


def test_external_data_that_is_truncated_or_missing(external_model):
    data = external_model.with_name("data.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(qt.QuantalError, match=r"'w', in 'data.bin', declares bytes 4 to 6"):
        qt.load(external_model)
    data.unlink()
    with pytest.raises(qt.QuantalError, match=r"No such file or directory: 'data.bin'"):
        qt.load(external_model)


def test_external_files_do_not_hold_descriptors(tmp_path, monkeypatch):
    resource, weights = import_peer("resource", "posix"), {f"w{index}": np.int16([index]) for index in range(600)}
    nodes = [make_node("DequantizeLinear", [name, "s"], [f"{name}/y"]) for name in weights]
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    write_onnx(tmp_path / "m.onnx", nodes, weights | {"s": HALF}, **options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        monkeypatch.chdir(tmp_path)
        model = qt.load("m.onnx")
        monkeypatch.chdir(tmp_path.parent)
        values = [qt.dequantize(tensor).item() for tensor in model.values()]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert values == [index / 2 for index in range(600)]

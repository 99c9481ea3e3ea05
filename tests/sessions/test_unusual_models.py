"""ONNX graphs that converters rarely write, against ONNX Runtime."""

import json

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main

from model_files import run_onnx, write_onnx
from peers.model_calls import create_onnxruntime_options
from runtime_cases import require_profile
from session_cases import generate_inputs, get_codes
from support import assert_same, import_peer

CONSTANTS = {
    "sx": np.float32(0.031),
    "zx": np.uint8(120),
    "sy": np.float32(0.043),
    "zy": np.uint8(99),
    "scales": np.float32([0.01, 0.02, 0.04, 0.08]),
    "zero_points": np.uint8([1, 20, 30, 90]),
    "codes": np.random.default_rng(0).integers(-127, 128, (4, 4), np.int8),
    "sw": np.float32(0.002),
    "zero": np.int64([0]),
    "minus_one": np.int64([-1]),
    "minus_nine": np.int64([-9]),
    "widths": np.int64([1, 0, 2, 3]),
    "half": np.float32(0.5),
    "filters": np.random.default_rng(1).integers(-60, 60, (4, 2, 3), np.int8),
    "large": np.int64([2**40 + 1, 3]),
}
ATTRIBUTES = {
    "AveragePool": {"kernel_shape": [3], "auto_pad": "SAME_LOWER", "strides": [2]},
    "Conv": {"pads": [2, 1], "dilations": [2]},
    "DequantizeLinear:last": {"axis": 2},
    "MaxPool": {"kernel_shape": [2], "pads": [1, 0]},
    "Pad:reflect": {"mode": "reflect"},
    "QLinearSigmoid": {"domain": "com.microsoft"},
    "MaxPool:ceil": {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1},
    "Split": {"num_outputs": 2},
}
MATRIX = [("x", "uint8", (4, 4))]
DEQUANTIZE, QUANTIZE = "DequantizeLinear x sx zx > a", "QuantizeLinear b sy zy > y"
DEQUANTIZE_PER_AXIS = "DequantizeLinear x scales zero_points > a"


def write_model(directory, lines, inputs=MATRIX, outputs=("y",), constants=CONSTANTS, **options):
    """Each line is "OPERATOR INPUTS > OUTPUTS", where OPERATOR may be a key of ATTRIBUTES."""
    make_node, nodes = import_peer("onnx").helper.make_node, []
    for line in lines:
        (op, *sources), results = (part.split() for part in line.split(">"))
        nodes.append(make_node(op.split(":")[0], sources, results, **ATTRIBUTES.get(op, {})))
    names = {*outputs, *(name for node in nodes for name in node.input)}
    stored = {name: value for name, value in constants.items() if name in names}
    return write_onnx(directory / "model.onnx", nodes, stored, inputs, outputs, **options)


# name: (the nodes, and optionally the inputs and the outputs)
CASES = {
    "transposed channels": ([DEQUANTIZE_PER_AXIS, "Transpose a > b", QUANTIZE],),
    "reversed channels": ([DEQUANTIZE_PER_AXIS, "Slice a minus_one minus_nine minus_one minus_one > b", QUANTIZE],),
    "transposed codes of channels": (
        ["QuantizeLinear x scales zero_points > q", "Transpose q > y"],
        [("x", "float32", (3, 4))],
    ),
    "reversed slice from before the start": (["Slice x minus_nine minus_nine zero minus_one > y"],),
    "outputs that are inputs or constants": (["Identity x > y"], MATRIX, ["y", "large", "x"]),
    "padded codes": (["Pad x widths zy > y"],),
    "padded floats": ([DEQUANTIZE, "Pad a widths > y"],),
    "padded group": ([DEQUANTIZE, "Pad a widths > b", QUANTIZE],),
    "empty tensor": ([DEQUANTIZE, "Add a a > b", QUANTIZE], [("x", "uint8", (0, 4))]),
    "gather between kernels": ([DEQUANTIZE, "Add a a > c", "Gather c minus_one > d", "Mul d a > b", QUANTIZE],),
    "window that starts in the padding": (["MaxPool:ceil x > y"], [("x", "uint8", (1, 2, 5))]),
    "channels after a slice": (["Slice x zero minus_one > s", "DequantizeLinear s scales zero_points > y"],),
    "scalar input": (
        [DEQUANTIZE, "DequantizeLinear v sx zx > c", "Mul a c > b", QUANTIZE],
        [*MATRIX, ("v", "uint8", ())],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_outputs_equal_onnxruntime(name, tmp_path, device):
    path = write_model(tmp_path, *CASES[name])
    session = qt.Session(qt.load(path), device=device)
    inputs = dict(zip(session.model.inputs, map(np.asarray, generate_inputs(session.model, seed=0)), strict=True))

    for actual, expected in zip(get_codes(session.run(inputs)).values(), run_onnx(path, **inputs), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("shape", [(256,), (256, 1), (1, 256, 1)], ids=str)
def test_table_keeps_the_operand_order_of_a_broadcast_add(shape, tmp_path):
    """ONNX Runtime's add swaps its operands by their shapes, which changes a few codes under these parameters."""
    x_params, c_params, to = (qt.QParams("int8", *pair) for pair in ((0.125, 113), (1 / 255, 2), (5 / 255, 50)))
    x = np.arange(256).astype(np.int8)
    a, b = qt.QTensor(np.tile(x, (256, 1)), x_params), qt.QTensor(np.tile(x, (256, 1)).T, c_params)
    depends_on_order = (
        qt.add(a, b, to=to, runtime="onnxruntime").codes != qt.add(b, a, to=to, runtime="onnxruntime").codes
    )
    constants = {"code": b.codes[depends_on_order][0]}
    for suffix, params in zip("xcy", (x_params, c_params, to), strict=True):
        constants |= {f"s{suffix}": params.scale, f"z{suffix}": np.int8(params.zero_point)}
    lines = [DEQUANTIZE, "DequantizeLinear code sc zc > c", "Add a c > sum", "QuantizeLinear sum sy zy > q"]
    lines += ["DequantizeLinear q sy zy > b", QUANTIZE]
    session = qt.Session(
        qt.load(write_model(tmp_path, lines, [("x", "int8", shape)], constants=constants)), "onnxruntime"
    )

    assert_same(session.run(x.reshape(shape))["y"].codes, session.trace(x.reshape(shape))["y"].codes)


def test_group_with_a_narrow_activation_is_inexact(tmp_path):
    """ONNX Runtime computes it in float32, so no pair of products saturates."""
    path = write_model(
        tmp_path, [DEQUANTIZE, "DequantizeLinear codes sw > w", "MatMul a w > c", "Relu c > b", QUANTIZE]
    )
    session, x = qt.Session(qt.load(path), "onnxruntime_avx2"), np.full((4, 4), 255, np.uint8)

    assert session.trace(x).inexact == {"y"}
    assert not session.verify(x, observed={"y": run_onnx(path, x=x)[0]}).mismatches


def test_add_with_vector_scales_is_inexact(tmp_path):
    """ONNX Runtime computes it in float32."""
    constants = CONSTANTS | {"sx": np.float32([0.05]), "zx": np.uint8([120]), "sy": np.float32(0.04)}
    path = write_model(tmp_path, [DEQUANTIZE, "Add a a > b", QUANTIZE], [("x", "uint8", (256,))], constants=constants)
    session, x = qt.Session(qt.load(path), "onnxruntime"), np.arange(256, dtype=np.uint8)

    assert session.trace(x).inexact == {"y"}
    assert not session.verify(x, observed={"y": run_onnx(path, x=x)[0]}).mismatches


@pytest.mark.parametrize(("runtime", "factor"), [(None, 1.005), ("onnxruntime", 1.015)])
def test_bias_in_another_scale_is_rejected(runtime, factor, tmp_path):
    lines = [DEQUANTIZE, "DequantizeLinear codes sw > w", "DequantizeLinear bias sb > c", "Gemm a w c > b", QUANTIZE]
    scale = CONSTANTS["sx"] * CONSTANTS["sw"]

    def create_session(bias_scale):
        constants = CONSTANTS | {"bias": np.int32([24000, 1, 2, 3]), "sb": np.float32(bias_scale)}
        return qt.Session(qt.load(write_model(tmp_path, lines, constants=constants)), runtime)

    create_session(scale * 1.0001)
    with pytest.raises(qt.QuantalError, match="scale of its sums"):
        create_session(scale * factor)


OPTIMIZER_CONSTANTS = CONSTANTS | {
    "one": np.float32(1),
    "s8": np.float32(0.1),
    "z8": np.int8(3),
    "point_filters": CONSTANTS["codes"][:, :, None, None],
    "offsets": CONSTANTS["codes"][:1, :, None, None],
    "single_filter": np.full((1, 1, 3), 127, np.int8),
    "stacked": np.stack([CONSTANTS["codes"]] * 2),
    "tie_bias": np.float32([40.5, 42.5, -44.5, 46.5]) * np.float32(2**-13),
    "small_codes": CONSTANTS["codes"] // 64,
    "s5": np.float32(2**-5),
    "s_weights": np.float32(2**-8),
    "s_sums": np.float32(2**-13),
}
PAIR = ["QuantizeLinear x sx zx > q", "DequantizeLinear q sx zx > a"]
# name: (the nodes, the input's type and shape, whether the result is inexact)
OPTIMIZER_CASES = {
    "two pairs": (
        [*PAIR, "Identity a > b", "QuantizeLinear b sy zy > r", "DequantizeLinear r sy zy > y"],
        "float32",
        (999,),
        False,
    ),
    "three pairs before a group": (
        [
            *(*PAIR, "QuantizeLinear a sy zy > r", "DequantizeLinear r sy zy > c", "QuantizeLinear c s5 zy > s"),
            *("DequantizeLinear s s5 zy > d", "Sigmoid d > b", QUANTIZE),
        ],
        "float32",
        (999,),
        False,
    ),
    "pair without a zero point": (
        [*PAIR, "QuantizeLinear a sy > r", "DequantizeLinear r sy > y"],
        "float32",
        (999,),
        False,
    ),
    "single channel": (
        [DEQUANTIZE, "DequantizeLinear single_filter sw > w", "Conv a w > b", QUANTIZE],
        "uint8",
        (1, 1, 99),
        False,
    ),
    "float bias at ties": (
        [
            *("DequantizeLinear x s5 zx > a", "DequantizeLinear small_codes s_weights > w"),
            *("Gemm a w tie_bias > b", "QuantizeLinear b s_sums zy > y"),
        ],
        "uint8",
        (99, 4),
        False,
    ),
    "batched weights per channel": (
        [DEQUANTIZE, "DequantizeLinear:last stacked scales > w", "MatMul a w > b", QUANTIZE],
        "uint8",
        (2, 99, 4),
        True,
    ),
    "product with a reciprocal": (["Div one x > r", "Mul r scales > y"], "float32", (99, 4), True),
    "offsets of channels": (
        [
            *("DequantizeLinear x s8 z8 > a", "DequantizeLinear point_filters sw > w", "Conv:point a w > c"),
            *("QuantizeLinear c s8 z8 > q", "DequantizeLinear q s8 z8 > d", "DequantizeLinear offsets sx z8 > e"),
            *("Add e d > b", "QuantizeLinear b sy z8 > y"),
        ],
        "int8",
        (1, 4, 9, 9),
        True,
    ),
}


@pytest.mark.parametrize("name", OPTIMIZER_CASES)
def test_rewrites_of_onnxruntime_are_followed_or_reported(name, tmp_path):
    lines, dtype, shape, is_inexact = OPTIMIZER_CASES[name]
    path = write_model(tmp_path, lines, [("x", dtype, shape)], constants=OPTIMIZER_CONSTANTS)
    session = qt.Session(qt.load(path), require_profile("onnxruntime"))
    (x,) = generate_inputs(session.model, seed=2)

    (expected,) = (
        import_peer("onnxruntime")
        .InferenceSession(path, create_onnxruntime_options("ORT_ENABLE_ALL"))
        .run(None, {"x": x})
    )

    assert ("y" in session.trace(x).inexact) == is_inexact
    assert not session.verify(x, observed={"y": expected}).mismatches
    if not is_inexact:
        assert_same(get_codes(session.run(x))["y"], expected)


def test_constant_that_is_quantized_twice_is_rejected(tmp_path):
    lines = ["QuantizeLinear scales sx zx > q", "DequantizeLinear q sx zx > b", "QuantizeLinear b sy zy > r"]
    path = write_model(tmp_path, [*lines, "DequantizeLinear r sy zy > c", "Sub x c > y"], [("x", "float32", (4,))])

    with pytest.raises(qt.QuantalError, match="'scales' is quantized twice"):
        qt.Session(qt.load(path), "onnxruntime")


def test_observed_index_out_of_range_is_a_mismatch(tmp_path):
    lines = ["Identity i > j", "Gather x j > g", "Identity g > h", "Transpose h > y"]
    session = qt.Session(qt.load(write_model(tmp_path, lines, [*MATRIX, ("i", "int64", (2,))])))
    inputs = np.eye(4, dtype=np.uint8), np.int64([1, 2])
    dump = session.trace(*inputs)

    report = session.verify(*inputs, observed={"j": dump["j"].byteswap(), "h": dump["h"], "y": dump["y"] + 1})

    assert [(tensor.tensor_name, tensor.mismatch_count) for tensor in report.tensors] == [("j", 2), ("y", 8)]
    assert report.first_mismatch.matches == ("big-endian byte order",)
    with pytest.raises(qt.QuantalError, match="has the index 9"):
        session.verify(inputs[0], np.int64([1, 9]), observed={"y": dump["y"]})


@pytest.mark.parametrize(
    ("line", "message"), [("Pad:reflect a widths > b", 'mode="constant"'), ("Pad a widths half > b", "is 0.5, but")]
)
def test_other_padding_is_rejected(line, message, tmp_path):
    with pytest.raises(qt.QuantalError, match=message):
        qt.Session(qt.load(write_model(tmp_path, [DEQUANTIZE, line, QUANTIZE])))


def test_layers_with_one_spatial_axis(tmp_path):
    lines = [DEQUANTIZE, "DequantizeLinear filters sw > w", "Conv a w > c", "QuantizeLinear c sx zx > q"]
    lines += ["MaxPool q > m", "DequantizeLinear m sx zx > d", "AveragePool d > b", QUANTIZE]
    path = write_model(tmp_path, lines, [("x", "uint8", (2, 2, 31))])
    session = qt.Session(qt.load(path), "onnxruntime")
    (x,) = generate_inputs(session.model, seed=0)
    codes = session.trace(x)["q"].codes

    assert_same(session.run(x)["y"].codes, run_onnx(path, x=x)[0])
    assert "zero point off by one" in session.verify(x, observed={"q": codes + 1}).first_mismatch.matches
    assert main(["trace", str(path), "--seed", "0", "--stats", "-o", str(tmp_path / "vectors")]) == 0
    layer = json.loads((tmp_path / "vectors/manifest.json").read_text())["layers"][0]
    assert layer["pad_widths"] == [[0, 0], [0, 0], [2, 1]] and layer["vectors"]["accumulators"]["shape"] == [2, 4, 30]


def test_scale_that_is_an_input_is_named(tmp_path):
    path = write_model(tmp_path, ["QLinearSigmoid x scale zx sy zy > y"], [*MATRIX, ("scale", "float32", ())])

    with pytest.raises(qt.QuantalError, match="'scale' is computed at run time"):
        qt.Session(qt.load(path))


def test_random_input_may_be_boolean(tmp_path, capsys):
    path = write_model(tmp_path, ["Identity x > y"], [("x", "bool", (64,))])

    assert main(["run", str(path), "--seed", "0", "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["outputs"]["y"]) == {False, True}


def test_manifest_has_the_parameters_of_each_output(tmp_path):
    lines = [DEQUANTIZE, "Split a > b c", QUANTIZE, "QuantizeLinear c sw zx > y2"]
    path = write_model(tmp_path, lines, outputs=["y", "y2"])

    assert main(["trace", str(path), "--seed", "0", "-o", str(tmp_path / "vectors")]) == 0

    (layer,) = json.loads((tmp_path / "vectors/manifest.json").read_text())["layers"]
    assert [layer["vectors"][role]["zero_point"] for role in ("output", "output1")] == [99, 120]


def test_output_never_replaces_external_weights(tmp_path):
    options = {"save_as_external_data": True, "location": "weights.npz", "size_threshold": 0}
    path, weights = write_model(tmp_path, [DEQUANTIZE], outputs=["a"], **options), tmp_path / "weights.npz"
    content = weights.read_bytes()

    assert main(["run", str(path), "--seed", "0", "-o", str(weights), "--force"]) == 1
    assert weights.read_bytes() == content

"""`quantal compare`."""

import json
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main

from model_files import TINY_MODEL, write_float_checkpoint, write_onnx
from support import import_peer

MARKUP_NAME = "$x_{$ <b>\x1b"


def run_compare(capsys, *arguments):
    capsys.readouterr()
    assert main(["compare", *map(str, arguments)]) == 0
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in arguments else output.splitlines()


@pytest.fixture
def model_paths(tmp_path):
    values, paths = np.float32([6, 8]), (tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    qt.save(paths[0], dict.fromkeys(["same", "near", MARKUP_NAME, "longer", "missing"], values))
    coarse = qt.QTensor([3, 9], qt.QParams("int8", 1, 1))
    qt.save(
        paths[1], {"same": values, "near": np.float32([6, 9]), MARKUP_NAME: coarse, "longer": np.float32([1, 2, 3])}
    )
    return paths


def test_tensors_are_ranked_by_error_and_all_are_reported(model_paths, capsys):
    report = run_compare(capsys, *model_paths, "--json")
    assert report["tensors"] == [
        {"name": MARKUP_NAME, "sqnr": pytest.approx(10 * np.log10(100 / 16)), "max_error": 4, "mean_error": 2},
        {"name": "near", "sqnr": pytest.approx(20), "max_error": 1, "mean_error": 0.5},
        {"name": "same", "sqnr": None, "max_error": 0, "mean_error": 0},
    ]
    assert (list(report["not_compared"]), report["only_in_a"], report["only_in_b"]) == (["longer"], ["missing"], [])
    lines = run_compare(capsys, *model_paths)
    assert lines[3].split() == ["near", "20.0", "1", "0.5"] and all(line.isprintable() for line in lines)
    assert "2 tensors differ and 1 are equal" in lines and lines[-1] == "1 only in A: missing"


def test_packed_weights_are_paired_with_their_originals(tmp_path, capsys):
    tensors = write_float_checkpoint(tmp_path / "a")
    assert main(["quantize", str(tmp_path / "a"), str(tmp_path / "b"), "--to", "int8"]) == 0
    for order in ("ab", "ba"):
        report = run_compare(capsys, *(tmp_path / name for name in order), "--json")
        assert len(report["tensors"]) == len(tensors)
        assert [tensor["sqnr"] > 40 for tensor in report["tensors"] if tensor["sqnr"]] == [True] * 4


def test_square_matmul_nbits_weight_is_compared_in_its_originals_order(tmp_path, capsys):
    node, codes = import_peer("onnx").helper.make_node, np.arange(256, dtype=np.uint8).reshape(16, 16)
    inputs = [("x", "f4", (1, 16))]
    original = write_onnx(
        tmp_path / "a.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": codes.T - np.float32(128)}, inputs
    )
    nodes = [node("MatMulNBits", ["x", "w_Q8", "s"], ["y"], domain="com.microsoft", N=16, K=16, bits=8, block_size=16)]
    quantized = write_onnx(tmp_path / "b.onnx", nodes, {"w_Q8": codes[:, None], "s": np.ones(16, np.float32)}, inputs)
    assert run_compare(capsys, original, quantized) == ["0 tensors differ and 1 are equal"]
    assert main(["dequantize", str(quantized), str(floats := tmp_path / "b.safetensors")]) == 0
    assert run_compare(capsys, quantized, floats) == ["0 tensors differ and 1 are equal"]


@pytest.mark.parametrize("variant", ["Gemm", "Gemm, not renamed", "QDQ", "QOperator", "LSTM"])
def test_square_weights_are_compared_after_the_runtimes_quantizer_transposes_them(tmp_path, capsys, rng, variant):
    onnx, quantization, quantized = import_peer("onnx"), import_peer("onnxruntime.quantization"), tmp_path / "b.onnx"
    if variant == "LSTM":
        node, shape = onnx.helper.make_node("LSTM", "xwr", "y", hidden_size=4), (1, 1, 16)
        shapes = {"w": (1, 16, 16), "r": (1, 16, 4)}
    else:
        node, shape, shapes = onnx.helper.make_node("Gemm", "xw", "y", transB=1), (1, 16), {"w": (16, 16)}
    weights = {name: rng.normal(size=size).astype(np.float32) for name, size in shapes.items()}
    original = write_onnx(tmp_path / "a.onnx", [node], weights, [("x", "f4", shape)])
    if variant in ("QDQ", "QOperator"):
        samples = SimpleNamespace(get_next=partial(next, iter([{"x": np.ones(shape, np.float32)}]), None))
        quantization.quantize_static(
            original,
            quantized,
            samples,
            quantization.QuantFormat[variant],
            activation_type=quantization.QuantType.QUInt8,
        )
    else:
        quantization.quantize_dynamic(original, quantized)
    if variant == "Gemm, not renamed":  # Older ONNX Runtime versions keep the weight's name.
        quantized.write_bytes(quantized.read_bytes().replace(b"w_Transposed", b"twelve_bytes"))
        node.input[1] = "twelve_bytes"
        write_onnx(original, [node], {"twelve_bytes": weights["w"]}, [("x", "f4", shape)])
    report = run_compare(capsys, original, quantized, "--json")
    assert [35 < tensor["sqnr"] < 50 for tensor in report["tensors"]] == [True] * len(weights)


def test_tensors_with_undefined_error_may_be_equal(tmp_path, capsys):
    same = {"mask": np.float32([0, -np.inf]), "unset": np.float32([np.nan]), "empty": np.float32([])}
    qt.save(tmp_path / "a", same | {"nan_in_b": np.float32([1])})
    qt.save(tmp_path / "b", same | {"nan_in_b": np.float32([np.nan])})
    report = run_compare(capsys, tmp_path / "a", tmp_path / "b", "--json")
    assert {tensor["name"]: tensor["max_error"] for tensor in report["tensors"]} == dict.fromkeys(same, 0)
    assert "NaN" in report["not_compared"]["nan_in_b"]


def test_unrelated_models_are_rejected(model_paths, capsys):
    assert main(["compare", str(model_paths[0]), str(TINY_MODEL)]) == 1
    assert "no tensor name in common" in capsys.readouterr().err


def test_plot_shows_names_as_text_and_does_not_overwrite_files(model_paths, tmp_path, capsys):
    import_peer("matplotlib")
    run_compare(capsys, *model_paths, "--plot", image_path := tmp_path / "errors.SVG")
    assert {r"$x_{$ <b>\x1b", "near", "20.0"} <= set(ElementTree.parse(image_path).getroot().itertext())
    for name, message in ((image_path, "--force"), (tmp_path / "errors.doc", "Use a path with the suffix")):
        assert main(["compare", *map(str, model_paths), "--plot", str(name)]) == 1
        assert message in capsys.readouterr().err


def test_plot_shows_a_tensor_that_was_all_zeros(tmp_path, capsys):
    import_peer("matplotlib")
    qt.save(tmp_path / "a", {"bias": np.float32([0])})
    qt.save(tmp_path / "b", {"bias": np.float32([1])})
    run_compare(capsys, tmp_path / "a", tmp_path / "b", "--plot", image_path := tmp_path / "errors.svg")
    assert {"bias", "-inf"} <= set(ElementTree.parse(image_path).getroot().itertext())


@pytest.mark.parametrize("order", [1, -1])
def test_npz_from_dequantize_equals_its_source(tmp_path, capsys, order):
    tensors = dict.fromkeys(["/a", "../b.npy", "c%2F", "d"], qt.QTensor([[1, 2], [3, 4]], qt.QParams("int4", 0.5)))
    qt.save(source := tmp_path / "m.safetensors", tensors)
    assert main(["dequantize", str(source), str(archive := tmp_path / "m.NPZ")]) == 0
    assert run_compare(capsys, *[source, archive][::order]) == ["0 tensors differ and 4 are equal"]


def test_npz_of_any_layout_is_compared_by_value_and_never_unpickled(tmp_path, capsys):
    values = np.float32([[1, 2], [3, 4]])
    arrays = {"fortran": np.asfortranarray(values), "big_endian": values.astype(">f8"), "offset": values + 1}
    np.savez_compressed(tmp_path / "b.npz", **arrays, objects=np.array([[1, 2], [3, 4]], object))
    qt.save(tmp_path / "a", dict.fromkeys([*arrays, "objects"], values))
    report = run_compare(capsys, tmp_path / "a", tmp_path / "b.npz", "--json")
    errors = {tensor["name"]: tensor["max_error"] for tensor in report["tensors"]}
    assert errors == {"fortran": 0, "big_endian": 0, "offset": 1}
    assert "object" in report["not_compared"]["objects"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-30],
        lambda data: data.replace(b"(2,)", b"(9,)"),
        lambda data: data.replace(b"descr", b"'(((("),
    ],
)
def test_corrupt_npz_is_rejected(tmp_path, capsys, corrupt):
    np.savez(path := tmp_path / "a.npz", w=np.float32([1, 2]))
    path.write_bytes(corrupt(path.read_bytes()))
    assert main(["compare", str(path), str(path)]) == 1
    assert "Cannot load" in capsys.readouterr().err

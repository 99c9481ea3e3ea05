"""`quantal inspect`, and how every command handles control characters and errors."""

import json
import os
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import quantal as qt
from quantal.cli import COMMANDS, main

from model_files import (
    TINY_MODEL,
    build_compressed_config,
    build_gguf_bytes,
    write_checkpoint,
    write_onnx,
    write_raw_safetensors,
)
from support import import_peer

UNPRINTABLE_NAME = "[bold]é\x1b[2J\r\n\x9b\u202e$x$"


def run_inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    output = capsys.readouterr().out
    return json.loads(output) if "--json" in arguments else output.splitlines()


def test_table_and_json_of_the_example_model(capsys):
    scales = qt.load(TINY_MODEL).params["depthwise/weights"].scale
    lines, description = run_inspect(capsys, TINY_MODEL), run_inspect(capsys, TINY_MODEL, "--json")
    assert lines[0].split() == ["name", "shape", "scheme", "axis", "scale", "range", "bytes"]
    row = f"depthwise/weights [1, 3, 3, 8] int8 per channel 3 {scales.min():.4g} to {scales.max():.4g} 168"
    assert lines[4].split() == row.split()
    assert lines[-1] == "output logits: int8, scale 0.015625, zero point 3"
    assert description["tensors"][2] == {
        **{"name": "depthwise/weights", "shape": [1, 3, 3, 8], "dtype": "int8", "granularity": "channel", "axis": 3},
        **{"block": None, "scale_range": [scales.min(), scales.max()], "bytes": 72 + 8 * (4 + 8), "problem": None},
    }
    assert description["inputs"][0]["zero_point"] == -128


def test_gguf_has_no_scale_range_and_a_type_without_a_decoder_has_its_reason(tmp_path, capsys):
    (path := tmp_path / "m.gguf").write_bytes(build_gguf_bytes([(b"a", [32], 8, 0), (b"b", [256], 200, 64)]))
    lines = run_inspect(capsys, path)
    assert lines[2].split() == ["a", "[32]", "Q8_0", "34"]
    assert lines[-2].startswith("GGUF: 2 stored tensors, 1 of them quantized and 1 unreadable, ")
    assert lines[-1].startswith("cannot read b: Quantal has no decoder for ")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "scales", [[1, 4, 2], [-1, -4, -2], [-1, 4, -2], [-0.0, 0, 3], [1, np.nan, -1], [1, -np.inf, 2]]
)
def test_the_range_of_scales_of_any_sign(tmp_path, capsys, dtype, scales):
    tensors = {"l.weight": np.ones((3, 2), np.int8), "l.weight_scale": np.array(scales, dtype)[:, None]}
    (tensor,) = run_inspect(capsys, write_checkpoint(tmp_path, tensors, build_compressed_config(num_bits=8)), "--json")[
        "tensors"
    ]
    if np.isfinite(scales).all():
        assert tensor["scale_range"] == [min(scales), max(scales)]
    else:
        assert "not finite" in tensor["problem"]


def test_control_characters_in_names_are_escaped(tmp_path, capsys):
    qt.save(path := tmp_path / "m.safetensors", {UNPRINTABLE_NAME: np.float32([1]), "007": np.float32([1])})
    lines = run_inspect(capsys, path)
    assert [line.split()[0] for line in lines[2:4]] == [r"[bold]é\x1b[2J\r\n\x9b\u202e$x$", "007"]
    assert run_inspect(capsys, path, "--json")["tensors"][0]["name"] == UNPRINTABLE_NAME
    ascii_environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "quantal", "inspect", path]
    assert rb"[bold]\xe9" in subprocess.run(command, env=ascii_environment, check=True, capture_output=True).stdout


def test_model_without_tensors(tmp_path, capsys):
    assert "0 stored tensors" in run_inspect(capsys, write_raw_safetensors(tmp_path / "m.safetensors", {}))[-1]


@pytest.mark.parametrize("defect", ["missing", "truncated"])
@pytest.mark.parametrize("arguments", ["inspect", "dequantize out.npz", "quantize out --to int8", "compare other"])
def test_invalid_file_gives_one_error_line_and_no_output(tmp_path, monkeypatch, capsys, defect, arguments):
    monkeypatch.chdir(tmp_path)
    if defect == "truncated":
        (tmp_path / "m\x1b\n.tflite").write_bytes(TINY_MODEL.read_bytes()[:2000])
    before, (command, *options) = list(tmp_path.iterdir()), arguments.split()
    assert main([command, "m\x1b\n.tflite", *options]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err[:-1].isprintable() and ("No such file" if defect == "missing" else "truncated") in err
    assert list(tmp_path.iterdir()) == before


@pytest.mark.parametrize("arguments", [[], ["inspekt"], ["inspect"], ["quantize", "a", "b", "--to", "int3"]])
def test_usage_error_is_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: quantal {command}" in capsys.readouterr().out


def test_option_may_come_between_positional_arguments(tmp_path, capsys):
    np.save(image := tmp_path / "image.npy", np.zeros((1, 16, 16, 3), np.int8))
    np.savez(dump := tmp_path / "dump.npz", logits=np.zeros((1, 10), np.int8))
    positionals = ["verify", str(TINY_MODEL), str(image), str(dump)]
    expected = main([*positionals, "--json"]), capsys.readouterr()
    for index in (2, 3):
        assert (main([*positionals[:index], "--json", *positionals[index:]]), capsys.readouterr()) == expected
    assert expected[0] == 3


def test_closed_pipe_gives_no_error_message():
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run(
        [sys.executable, "-m", "quantal", "inspect", TINY_MODEL], stdout=write_end, stderr=subprocess.PIPE
    )
    os.close(write_end)
    assert result.stderr == b""


@pytest.mark.parametrize("descriptor", [1, 2])
def test_closed_output_does_not_stop_the_command(tmp_path, descriptor):
    import_peer("resource", "posix")
    command = [sys.executable, "-m", "quantal", "dequantize", TINY_MODEL, tmp_path / "o.npz"]
    subprocess.run(command, preexec_fn=lambda: os.close(descriptor), check=True)
    assert len(np.load(tmp_path / "o.npz")) == 6


def test_totals_by_dtype(capsys):
    totals = run_inspect(capsys, TINY_MODEL, "--json")["totals"]
    # Each of the 26 channels has a float32 scale and an int64 zero point, for the weights and again for the bias.
    weight_count, parameter_bytes = 8 * 27 + 72 + 1280, 26 * 12
    assert totals["by_dtype"] == [
        {
            "dtype": "int8",
            "tensors": 3,
            "weights": weight_count,
            "bytes": weight_count + parameter_bytes,
            "bits_per_weight": 8 * (weight_count + parameter_bytes) / weight_count,
        },
        {"dtype": "int32", "tensors": 3, "weights": 26, "bytes": 26 * 4 + parameter_bytes, "bits_per_weight": 128},
    ]
    assert totals["bits_per_weight"] == 8 * (weight_count + 26 * 4 + 2 * parameter_bytes) / (weight_count + 26)


def test_nodes_of_the_example_model(capsys):
    description = run_inspect(capsys, TINY_MODEL, "--nodes", "--json")
    counts = [8 * 8 * 8 * 27, 4 * 4 * 8 * 9, 10 * 128]
    assert [node["multiply_adds"] for node in description["nodes"]] == counts
    assert description["totals"]["multiply_adds"] == sum(counts)
    first = description["nodes"][0]
    assert (first["op"], first["weights"], first["attributes"]["stride"]) == ("CONV_2D", 8 * 27 + 8, [2, 2])
    assert [(tensor["shape"], tensor["is_stored"]) for tensor in first["inputs"]] == [
        ([1, 16, 16, 3], False),
        ([8, 3, 3, 3], True),
        ([8], True),
    ]
    row = "2 FULLY_CONNECTED [1, 4, 4, 8] [1, 10] int8, scale 0.015625, zero point 3 1,290 1,280"
    assert run_inspect(capsys, TINY_MODEL, "--nodes")[4].split() == row.split()


def test_unknown_operator_is_listed_with_the_reason_for_its_unknown_shape(tmp_path, capsys):
    node = import_peer("onnx").helper.make_node(UNPRINTABLE_NAME, ["x", ""], ["y"], domain="vendor", limit=np.inf)
    path = write_onnx(tmp_path / "m.onnx", [node], {}, [("x", "f4", ("batch", 2))])
    (description,) = run_inspect(capsys, path, "--nodes", "--json")["nodes"]
    assert (description["op"], description["attributes"], description["inputs"][1]) == (
        UNPRINTABLE_NAME,
        {"limit": None},
        None,
    )
    lines = run_inspect(capsys, path, "--nodes")
    assert all(map(str.isprintable, lines)) and lines[2].split()[2:] == ["[1,", "2]", "?", "?"]
    assert "dynamic axes [0]" in lines[-3] and lines[-1].startswith("unknown: Quantal cannot infer")


def test_nodes_with_unknown_shapes_are_reported_with_one_cause(tmp_path, capsys):
    make_node = import_peer("onnx").helper.make_node
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Compress", ["a", "mask"], ["b"], axis=0)]
    nodes += [make_node("MatMul", ["b", "w"], ["c"]), make_node("MatMul", ["c", "w"], ["y"])]
    inputs = [("x", "f4", (2, 3)), ("mask", "?", (2,))]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"w": np.ones((3, 3), np.float32)}, inputs)
    lines = run_inspect(capsys, path, "--nodes")
    assert "4 nodes, 18 multiply-adds, and those of 2 nodes with unknown shapes" in lines
    causes = [line for line in lines if line.startswith("unknown")]
    assert causes == ["unknown: The file does not determine the type and shape of 'b'."]


def test_infinite_metadata_is_null_only_in_json(tmp_path, capsys):
    (path := tmp_path / "m.gguf").write_bytes(build_gguf_bytes([], struct.pack("<Q5sIf", 5, b"limit", 6, -np.inf), 1))
    assert run_inspect(capsys, path, "--metadata")[2].split() == ["limit", "-inf"]
    assert run_inspect(capsys, path, "--metadata", "--json")["metadata"] == {"limit": None}


def test_metadata_and_a_file_without_a_graph(tmp_path, capsys):
    path = write_raw_safetensors(tmp_path / "m.safetensors", {"__metadata__": {"license": UNPRINTABLE_NAME}})
    assert run_inspect(capsys, path, "--metadata", "--json")["metadata"] == {"license": UNPRINTABLE_NAME}
    assert run_inspect(capsys, path, "--metadata")[2].split() == ["license", r"[bold]é\x1b[2J\r\n\x9b\u202e$x$"]
    assert main(["inspect", str(path), "--nodes"]) == 1
    assert "has no graph" in capsys.readouterr().err

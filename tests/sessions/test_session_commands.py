"""quantal run, trace and verify."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main

from layer_simulator import simulate_layer
from model_files import TINY_MODEL
from session_cases import generate_inputs, get_codes
from support import assert_same, import_peer, require

MODEL = qt.load(TINY_MODEL)
(IMAGE,) = generate_inputs(MODEL, seed=0)
BENCHES = Path(__file__).parent


@pytest.fixture
def quantal(tmp_path, monkeypatch, capsys):
    """Runs a command on the shipped model in a directory with image.npy. Returns its status and its output."""
    monkeypatch.chdir(tmp_path)
    np.save("image.npy", IMAGE)

    def run_command(command, *arguments, model=TINY_MODEL):
        status = main([command, str(model), *arguments])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run_command


@pytest.fixture(scope="module")
def trace():
    return get_codes(qt.Session(MODEL, "litert_reference").trace(IMAGE))


def test_run_reads_each_input_format(quantal, trace):
    IMAGE.tofile("image.bin")
    np.savez("image.npz", image=IMAGE)
    np.save("floats.npy", qt.dequantize(qt.QTensor(IMAGE[0], MODEL.params["image"])))
    Path("image.hex").write_text(IMAGE.tobytes().hex(" "))
    np.save("flat.npy", IMAGE.ravel().astype(np.int64))

    for name in ("image.npy", "image.bin", "image.npz", "floats.npy", "image.hex", "flat.npy"):
        assert json.loads(quantal("run", name, "--json")[1])["outputs"] == {"logits": trace["logits"].tolist()}


def test_run_writes_codes_or_values(quantal, trace):
    assert quantal("run", "image.npy", "-o", "out.npz", "--tensor", "conv") == (0, "")
    assert_same(np.load("out.npz")["conv"], trace["conv"])
    assert "--force" in quantal("run", "image.npy", "-o", "out.npz")[1]
    quantal("run", "image.npy", "-o", "out.npz", "--force", "--dequantize")
    assert_same(np.load("out.npz")["logits"], (trace["logits"].astype(np.float32) - 3) / 64)


def test_seed_selects_the_random_input(quantal):
    assert quantal("run", "--seed", "1") == quantal("run", "--seed", "1") != quantal("run", "--seed", "2")


@pytest.mark.parametrize("file_format", ["npz", "bin", "hex"])
def test_verify_accepts_what_trace_writes(quantal, file_format):
    assert quantal("trace", "image.npy", "-o", "vectors", "--format", file_format)[0] == 0

    status, output = quantal("verify", "image.npy", "vectors")

    assert status == 0 and output.endswith("All 3 tensors match litert_reference.\n") and "Ignored" not in output


def test_vectors_of_a_layer_reproduce_its_output(quantal, trace):
    quantal("trace", "image.npy", "-o", "vectors", "--layer", "log*")

    (layer,) = json.loads(Path("vectors/manifest.json").read_text())["layers"]
    vectors = {role: np.load("vectors/vectors.npz")[entry["name"]] for role, entry in layer["vectors"].items()}

    steps = vectors["input"].reshape(1, -1).astype(np.int32) - layer["vectors"]["input"]["zero_point"]
    assert (layer["node"], layer["rounding"]) == (2, "float64")
    assert_same(vectors["accumulators"], steps @ vectors["weights"].T.astype(np.int32) + vectors["bias"])
    np.testing.assert_allclose(np.ldexp(vectors["multiplier"], vectors["shift"] - 31), vectors["scale"], rtol=2**-31)
    assert_same(vectors["output"], trace["logits"])


def test_force_replaces_only_earlier_vectors(quantal):
    quantal("trace", "image.npy", "-o", "vectors", "--format", "hex")
    Path("vectors/layer999_notes.hex").write_text("mine")

    assert quantal("trace", "image.npy", "-o", "vectors", "--force")[0] == 0

    assert {path.name for path in Path("vectors").iterdir()} == {"layer999_notes.hex", "manifest.json", "vectors.npz"}


def test_verify_names_the_layer_and_the_cause(quantal, trace):
    np.savez(
        "dump.npz",
        conv=trace["conv"],
        depthwise=simulate_layer(MODEL, MODEL.nodes[1], trace["conv"], "truncating shift"),
        other=0,
    )

    status, output = quantal("verify", "image.npy", "dump.npz")
    first = json.loads(quantal("verify", "image.npy", "dump.npz", "--json")[1])["first_mismatch"]

    assert status == 3 and "node 1 (DEPTHWISE_CONV_2D)" in output and "reproduced by: truncating shift" in output
    assert "Ignored 'other'" in output
    assert (first["node"], first["matches"], list(first["histogram"])) == (1, ["truncating shift"], ["-1"])
    assert quantal("verify", "image.npy", "dump.npz", "--tolerance", "1")[0] == 0


HEX_STYLES = {
    "upper case and CRLF": lambda words: "\r\n".join(words).upper(),
    "byte order mark": lambda words: "\ufeff" + "\n".join(words),
    "comments": lambda words: "// 0x00000000\n/* two\nlines */ " + " // word\n".join(words),
    "addresses": lambda words: "".join(
        f"@{0x400 + index:08x} {word}\n" for index, word in reversed(list(enumerate(words)))
    ),
    "prefixes and underscores": lambda words: " ".join(f"0x{word[0]}_{word[1]}" for word in words),
    "sign-extended": lambda words: " ".join("ffffff" * (word >= "80") + word for word in words),
    "no leading zeros": lambda words: "\t".join(f"{int(word, 16):x}" for word in words),
}


@pytest.mark.parametrize("style", HEX_STYLES)
def test_hex_dump_as_simulators_write_it(quantal, trace, style):
    Path("conv.hex").write_bytes(HEX_STYLES[style](trace["conv"].tobytes().hex(" ").split()).encode())

    assert quantal("verify", "image.npy", "conv.hex")[0] == 0


@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
@pytest.mark.parametrize(("name", "number_format"), [("conv.txt", "%d"), ("conv.txt", "%.18e"), ("conv.csv", "%4d")])
def test_decimal_dump_as_savetxt_writes_it(quantal, trace, name, number_format, encoding):
    np.savetxt(name, trace["conv"].reshape(-1, 8), number_format, ",", header="codes", encoding=encoding)

    assert quantal("verify", "image.npy", name)[0] == 0


def test_txt_dump_may_be_hexadecimal(quantal, trace):
    Path("conv.txt").write_text(trace["conv"].tobytes().hex("\n"))

    assert quantal("verify", "image.npy", "conv.txt")[0] == 0


def test_constants_in_a_dump_are_not_listed_as_ignored(quantal, trace):
    np.savez("dump.npz", **trace, **{"conv/weights": MODEL["conv/weights"].codes})

    status, output = quantal("verify", "image.npy", "dump.npz")

    assert status == 0 and "Ignored" not in output


def test_missing_argument_and_directory_as_input_are_named(quantal):
    Path("images").mkdir()

    assert "Pass INPUT and DUMP" in quantal("verify", "image.npy")[1]
    assert "directory" in quantal("run", "images")[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("logits.bin", bytes(40), "'logits.bin' has 40 bytes, but the tensor, int8 of shape (1, 10), takes 10"),
        ("logits.hex", b"00 " * 9, "'logits.hex' has 9 words, but the tensor, int8 of shape (1, 10), has 10"),
        ("logits.hex", b"ff7f " * 10, "which has 16 bits, but an element"),
        ("logits.txt", b"12 " * 10, "may be decimal or hexadecimal"),
        ("logits.txt", b"200 " * 10, "'logits.txt' holds 200, which is out of range"),
        ("logits.csv", b"0.5," * 10, "holds 0.5, but the tensor, int8 of shape (1, 10), holds integers"),
        ("logits.csv", b"index,code", "Cannot read 'logits.csv' as decimal numbers"),
        ("logits.csv", b"", "has 0 words"),
        ("logits.png", bytes(40), "Its suffix is unknown"),
        ("logits.hex", b"00 xx", "Word 1 of 'logits.hex' is 'xx', which has unknown bits"),
        ("logits.hex", b"00 " * 9 + b"@20 00", "span 33 words"),
        ("logits.hex", b"12 -5", "is '-5', which is not an unsigned hexadecimal number"),
        ("logits.npy", b"PK\3\4", "Cannot read 'logits.npy'"),
        ("logits.npy", b"text", "Cannot read 'logits.npy'"),
        ("logits.npz", b"text", "Cannot read 'logits.npz'"),
        ("unknown.bin", bytes(10), "holds no output"),
    ],
)
def test_invalid_dump_names_the_file_and_the_cause(quantal, name, content, message):
    Path(name).write_bytes(content)

    status, output = quantal("verify", "image.npy", name)

    assert status == 1 and message in output


def test_missing_dump_is_reported_as_missing(quantal):
    status, output = quantal("verify", "image.npy", "missing")

    assert status == 1 and "holds no output" not in output and "'missing'" in output


@pytest.mark.parametrize("name", ["layer001_depthwise.bin", "layer001_depthwise_out.bin", "depthwise.dat"])
def test_file_that_is_not_compared_is_listed(quantal, trace, name):
    Path("dump").mkdir()
    trace["conv"].tofile("dump/_conv_.bin")
    trace["depthwise"].tofile(f"dump/{name}")

    output = quantal("verify", "image.npy", "dump")[1]

    assert output.count("Ignored") == 1 and name in output and "All 1 tensors match" in output


def test_dump_of_another_type_names_both_sizes(quantal):
    np.save("logits.npy", np.zeros(10, np.float32))

    assert (
        "'logits.npy' holds 40 bytes of float32, but the tensor holds 10 of int8"
        in quantal("verify", "image.npy", "logits.npy")[1]
    )


def test_stats_equal_a_float64_computation(quantal, trace):
    np.save("again.npy", IMAGE)
    x, weights, bias = (
        qt.QTensor(trace["depthwise"], MODEL.params["depthwise"]),
        MODEL["logits/weights"],
        MODEL["logits/bias"],
    )
    real = np.float64(qt.dequantize(x)).reshape(1, -1) @ qt.dequantize(weights).T + qt.dequantize(bias)
    errors = (trace["logits"] - 3.0) / 64 - real

    layers = json.loads(quantal("trace", "image.npy", "again.npy", "--stats", "--json")[1])["layers"]

    (logits,) = (layer for layer in layers if layer["tensor"] == "logits")
    assert [layer["sqnr"] for layer in layers] == sorted(layer["sqnr"] for layer in layers) and len(layers) == 3
    # The command's reference is a float32.
    assert logits["sqnr"] == pytest.approx(10 * np.log10(np.sum(real**2) / np.sum(errors**2)), abs=1e-3)
    assert logits["clipped"] == np.mean(np.abs(errors) > 1 / 128)


def test_plot_names_the_layers(quantal):
    import_peer("matplotlib")

    assert quantal("trace", "--seed", "0", "--count", "3", "--plot", "layers.svg")[0] == 0

    assert "1: depthwise" in Path("layers.svg").read_text()


def test_a_rejected_plot_path_leaves_no_vectors(quantal):
    import_peer("matplotlib")
    Path("layers.svg").write_text("earlier")

    assert quantal("trace", "image.npy", "-o", "vectors", "--plot", "layers.svg")[0] == 1

    assert not Path("vectors").exists() and Path("layers.svg").read_text() == "earlier"


def test_the_plot_may_be_in_the_new_output_directory(quantal):
    import_peer("matplotlib")

    assert quantal("trace", "image.npy", "-o", "vectors", "--plot", "vectors/layers.svg")[0] == 0

    assert {path.name for path in Path("vectors").iterdir()} == {"layers.svg", "manifest.json", "vectors.npz"}


def test_run_prints_json_and_writes_the_output_file(quantal, trace):
    outputs = json.loads(quantal("run", "image.npy", "-o", "out.npz", "--json")[1])["outputs"]

    assert outputs["logits"] == np.load("out.npz")["logits"].tolist() == trace["logits"].tolist()


def run_program(*command):
    require(shutil.which(command[0]), command[0].replace("vvp", "iverilog"), f"{command[0]} is not installed")
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120).stdout


def test_c_program_reproduces_a_layer_from_the_header(quantal):
    quantal("trace", "image.npy", "-o", "vectors", "--format", "c")

    run_program(
        "gcc", "-std=c99", "-Wall", "-Werror", "-Wno-unused", "-Ivectors", BENCHES / "convolution_test.c", "-o", "test"
    )

    assert run_program("./test") == "0 of 512 accumulators and 0 outputs differ\n"


def test_verilog_bench_reproduces_a_layer_from_hex_files(quantal):
    quantal("trace", "image.npy", "-o", "vectors", "--format", "hex", "--layer", "0")

    run_program("iverilog", "-g2012", "-o", "bench", BENCHES / "convolution_bench.v")

    assert "0 of 512 outputs differ" in run_program("vvp", "bench")
    assert quantal("verify", "image.npy", "layer000_conv_output.hex")[0] == 0  # As $writememh has written it.


def test_tensor_names_stay_text(quantal):
    """Each replacement has the length of the original, so that the file stays valid."""
    data = TINY_MODEL.read_bytes().replace(b"depthwise\0", b"../*/\n\xc3\xa9?\0").replace(b"logits\0", b'"\\??/\x1b\0')
    Path("odd.tflite").write_bytes(data)

    for file_format in ("c", "hex"):
        assert quantal("trace", "image.npy", "-o", file_format, "--format", file_format, model="odd.tflite")[0] == 0
    status, output = quantal("verify", "image.npy", "hex", model="odd.tflite")

    assert status == 0 and "All 3 tensors" in output and "\x1b" not in output
    assert all(path.stem.isidentifier() and path.stem.isascii() for path in Path("hex").iterdir())
    assert json.loads(Path("c/manifest.json").read_text())["layers"][1]["vectors"]["output"]["tensor"] == "../*/\né?"
    run_program("gcc", "-std=c99", "-Wall", "-Werror", "-Wno-unused", "-fsyntax-only", "c/vectors.h")

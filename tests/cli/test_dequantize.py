"""`quantal dequantize`, and how every command writes its output."""

import json
import os
import shlex
import signal
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tqdm
from safetensors.numpy import load_file

import quantal as qt
from quantal.cli import main
from quantal.conversion import dequantization
from quantal.models import streaming

from model_files import TINY_MODEL, build_compressed_config, build_gguf_bytes, write_checkpoint
from support import assert_same, import_peer

CHECKPOINT = {
    "l.weight_packed": np.uint32([[0xFCBA9870]]).view(np.int32),
    "l.weight_scale": np.float16([[0.5]]),
    "l.weight_shape": np.int64([1, 8]),
    "l.input_scale": np.float16([1]),
    "position_ids": np.arange(3),
}


def run_dequantize(*arguments):
    return main(["dequantize", *map(str, arguments)])


def read_arrays(path):
    return dict(np.load(path)) if path.suffix.lower() == ".npz" else load_file(path)


@pytest.mark.parametrize(
    "name, dtype", [("é o.NPZ", np.float32), ("o.npz", np.float16), ("o.safetensors", ml_dtypes.bfloat16)]
)
@pytest.mark.parametrize("chunk_elements", [2**21, 100, 5])
def test_values_of_the_example_model(tmp_path, monkeypatch, name, dtype, chunk_elements):
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", chunk_elements)
    assert run_dequantize(TINY_MODEL, tmp_path / name, "--dtype", np.dtype(dtype).name) == 0
    actual, model = read_arrays(tmp_path / name), qt.load(TINY_MODEL)
    assert set(actual) == set(model) and [path.name for path in tmp_path.iterdir()] == [name]
    for key, tensor in model.items():
        scales = tensor.params.scale.reshape([-1 if axis == tensor.params.axis else 1 for axis in range(tensor.ndim)])
        assert_same(actual[key], (tensor.codes.astype(np.float32) * scales).astype(dtype))


def test_plain_tensors_become_floats_unless_that_would_change_their_integers(tmp_path):
    tensors = {
        "shape": np.int64([-1, 2**24]),
        "end": np.int64([2**24 + 1]),
        "mask": np.array(True),
        "none": np.int8([]),
    }
    tensors |= {"e8m0": np.array([4], ml_dtypes.float8_e8m0fnu), "complex": np.complex64([1j])}
    qt.save(tmp_path / "m.safetensors", tensors)
    assert run_dequantize(tmp_path / "m.safetensors", tmp_path / "o.npz") == 0
    for name, array in read_arrays(tmp_path / "o.npz").items():
        assert_same(array, tensors[name] if name in ("end", "complex") else tensors[name].astype(np.float32))


@pytest.mark.parametrize(
    "tensor, dtype",
    [
        (np.float32([-np.inf, 1, -65520]), "float16"),
        (qt.QTensor(np.int8([1, 100]), qt.QParams("int8", 1000)), "float16"),
        (np.float32([np.nan, 3.4e38]), "bfloat16"),
        (np.float64([1e39]), "float32"),
    ],
)
def test_overflow_of_the_dtype_is_rejected(tmp_path, capsys, tensor, dtype):
    qt.save(tmp_path / "m", {"large": tensor, "mask": np.float32([-np.inf, 1])})
    assert run_dequantize(tmp_path / "m", output := tmp_path / "o.safetensors", "--dtype", dtype) == 1
    assert "'large' holds" in capsys.readouterr().err and not output.exists()
    assert run_dequantize(tmp_path / "m", output, "--dtype", dtype, "--skip", "large") == 0
    assert read_arrays(output)["mask"].tolist() == [-np.inf, 1]


def test_npz_member_names_are_escaped(tmp_path):
    unescaped_names = ["a", "a/b;c", "é", "file", "allow_pickle", "%2Fa", "a..b"]
    names = [*unescaped_names, "/a", "../a", "a/../../b", "C:a", "a\\b", "a\0b", "a.npy", ""]
    qt.save(tmp_path / "m.safetensors", {name: np.float32(index) for index, name in enumerate(names)})
    assert run_dequantize(tmp_path / "m.safetensors", tmp_path / "o.npz") == 0
    actual = read_arrays(tmp_path / "o.npz")
    assert list(actual)[: len(unescaped_names)] == unescaped_names
    assert [array.item() for array in actual.values()] == list(range(len(names)))
    for member in zipfile.ZipFile(tmp_path / "o.npz").namelist():
        assert member.isprintable() and not {"", ".."} & set(member.split("/")) and not set(member) & set("\\:")


def test_directory_output_is_a_float_checkpoint(tmp_path):
    source = write_checkpoint(
        tmp_path / "in", CHECKPOINT, build_compressed_config() | {"dtype": "float16", "model_type": "m"}
    )
    (source / "tokenizer.json").write_text("{}")
    assert run_dequantize(source, tmp_path / "m-0.5B") == 0
    actual = read_arrays(tmp_path / "m-0.5B" / "model.safetensors")
    assert set(actual) == {"l.weight", "position_ids"} and (tmp_path / "m-0.5B" / "tokenizer.json").exists()
    assert_same(actual["l.weight"], np.float16([[-4, -0.5, 0, 0.5, 1, 1.5, 2, 3.5]]))
    assert_same(actual["position_ids"], CHECKPOINT["position_ids"])
    assert run_dequantize(source, tmp_path / "m-0.5B", "--dtype", "float32", "--force") == 0
    assert json.loads((tmp_path / "m-0.5B" / "config.json").read_text()) == {"dtype": "float32", "model_type": "m"}


def test_float_tensors_of_a_checkpoint_keep_their_dtype(tmp_path):
    tensors = {"attention.k_scale": np.float32([2]), "router.bias": np.float32([1.2345678])}
    source = write_checkpoint(tmp_path / "in", tensors, {"dtype": "bfloat16"})
    assert (
        run_dequantize(source, tmp_path / "same")
        == run_dequantize(source, tmp_path / "half", "--dtype", "float16")
        == 0
    )
    for name, array in tensors.items():
        assert_same(read_arrays(tmp_path / "same" / "model.safetensors")[name], array)
        assert_same(read_arrays(tmp_path / "half" / "model.safetensors")[name], array.astype(np.float16))


def test_the_working_directory_can_be_the_output(tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "in", CHECKPOINT, build_compressed_config())
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert run_dequantize(source, ".") == 0
    Path("model-00002-of-00002.safetensors").touch()
    assert run_dequantize(source, ".", "--force") == 0
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_tensor_without_a_decoder_fails_the_command_unless_skipped(tmp_path, capsys):
    (path := tmp_path / "m.gguf").write_bytes(build_gguf_bytes([(b"a", [2], 0, 0), (b"b", [256], 99, 64)]))
    assert run_dequantize(path, tmp_path / "o.npz") == 1
    assert "Pass --skip b." in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]
    assert run_dequantize(path, tmp_path / "o.npz", "--skip", "b") == 0
    assert list(read_arrays(tmp_path / "o.npz")) == ["a"]


def test_error_lists_patterns_for_all_unreadable_tensors(tmp_path, capsys):
    tensors = {f"layers.{index}.{leaf}": np.int64([1]) for index in range(12) for leaf in ("codes", "x[a]")}
    config = {"quantization_config": {"quant_method": "spqr"}}
    source = write_checkpoint(tmp_path / "in", tensors | {"norm.weight": np.float32([1])}, config)
    assert run_dequantize(source, tmp_path / "o.npz") == 1
    options = shlex.split(capsys.readouterr().err.rpartition(" Pass ")[2].removesuffix(".\n"))
    assert len(options) == 4 and run_dequantize(source, tmp_path / "o.npz", *options) == 0
    assert list(read_arrays(tmp_path / "o.npz")) == ["norm.weight"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("o.txt", "Use a path with the suffix"),
        ("o", "Use a path with the suffix"),
        ("missing/o.npz", "Create the directory"),
        ("o.npz --dtype bfloat16", "cannot hold"),
    ],
)
def test_unwritable_output_leaves_no_files(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert run_dequantize(TINY_MODEL, *arguments.split()) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_existing_output_is_replaced_only_with_force(tmp_path, capsys):
    (output := tmp_path / "o.npz").write_text("existing")
    assert run_dequantize(TINY_MODEL, output) == 1
    assert "--force" in capsys.readouterr().err and output.read_text() == "existing"
    assert run_dequantize(TINY_MODEL, output, "--force") == 0
    assert len(read_arrays(output)) == 6


@pytest.mark.parametrize("output", ["in", "in/model.safetensors", ".", "link", "documents", "documents/letter"])
def test_force_rejects_the_input_and_unrelated_directories(tmp_path, output):
    source = write_checkpoint(tmp_path / "in", CHECKPOINT, build_compressed_config())
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents" / "letter").write_text("Dear")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert run_dequantize(source, tmp_path / output, "--force") == 1
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("name", ["o.npz", "o.safetensors"])
def test_a_full_disk_keeps_the_old_output(tmp_path, name):
    resource = import_peer("resource", "posix")
    (output := tmp_path / name).write_text("old")
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2000, 2000))
    command = [sys.executable, "-B", "-m", "quantal", "dequantize", TINY_MODEL, output, "--force"]
    result = subprocess.run(command, preexec_fn=set_limit, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.endswith("File too large. Nothing was written.\n")
    assert len(result.stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "old"


OVERSIZED_HEADERS = {
    "declares bytes 8 to": (2**40).to_bytes(8, "little") + b"{}",
    "outside the valid range": build_gguf_bytes([(b"a", [2**20, 2**20], 0, 0)]),
    "A vector declares": TINY_MODEL.read_bytes().replace(b"\5\0\0\0image", b"\xff\xff\xff\x7fimage"),
}


@pytest.mark.parametrize("cause", OVERSIZED_HEADERS)
def test_oversized_length_is_rejected_under_a_memory_limit(tmp_path, cause):
    resource = import_peer("resource", "posix")
    (path := tmp_path / "m.safetensors").write_bytes(OVERSIZED_HEADERS[cause])
    set_limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (2**28, 2**28))
    command = [sys.executable, "-m", "quantal", "dequantize", path, tmp_path / "o.npz"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy reserves memory for each thread.
    result = subprocess.run(command, preexec_fn=set_limit, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and cause in result.stderr and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interruption_leaves_no_files(tmp_path, monkeypatch, signal_number):
    def send_signal(*arguments):
        assert list(tmp_path.rglob("new")), "The output has been created."
        signal.raise_signal(signal_number)

    monkeypatch.setattr(dequantization, "dequantize", send_signal)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        sys.exit(run_dequantize(TINY_MODEL, tmp_path / "o.npz"))
    signal.signal(signal.SIGINT, previous_handler)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(tmp_path, monkeypatch, capsys, is_terminal):
    original = tqdm.tqdm
    monkeypatch.setattr(
        tqdm, "tqdm", lambda **options: original(**options | {"delay": 0, "mininterval": 0, "miniters": 1})
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert run_dequantize(TINY_MODEL, tmp_path / "o.npz") == 0
    assert ("100%" in capsys.readouterr().err) == is_terminal

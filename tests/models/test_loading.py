"""qt.load for every format: paths, invalid files, and files that change after loading."""

import os
import shutil
import subprocess
import sys
import zipfile

import flatbuffers
import numpy as np
import pytest
from safetensors.numpy import save

import quantal as qt
from quantal.cli import main
from quantal.models import files

from model_files import TINY_MODEL, build_gguf_bytes, write_onnx
from support import assert_same, import_peer

SUFFIXES = ["tflite", "gguf", "safetensors", "onnx"]


@pytest.fixture(params=SUFFIXES)
def model_file(request, tmp_path):
    path = tmp_path / f"m.{request.param}"
    if request.param == "onnx":
        nodes = [import_peer("onnx").helper.make_node("DequantizeLinear", ["w", "s"], ["y"])]
        return write_onnx(path, nodes, {"w": np.int8([1, 2]), "s": np.float32(0.5)})
    contents = {
        "tflite": TINY_MODEL.read_bytes(),
        "gguf": build_gguf_bytes([(b"w", [8, 8], 0, 0)]),
        "safetensors": save({"w": np.float32([1, 2])}),
    }
    path.write_bytes(contents[request.param])
    return path


def load_values(path):
    return {name: qt.dequantize(tensor) for name, tensor in qt.load(path).items()}


@pytest.mark.parametrize("name", ["mon modèle (1).{}", "no extension", "wrong.bin", "[x]*.{}"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_file_opens_under_any_name(model_file, name, linked):
    expected, path = load_values(model_file), model_file.with_name(name.format(model_file.suffix[1:].upper()))
    path.symlink_to(model_file.name) if linked else model_file.rename(path)
    actual = load_values(str(path))
    assert list(actual) == list(expected)
    for key in expected:
        assert_same(actual[key], expected[key])


def test_truncated_file_is_rejected_or_decodes_equally(model_file):
    content, expected, rejected_count = model_file.read_bytes(), load_values(model_file), 0
    lengths = range(0, len(content), 1 + len(content) // 400)
    for length in lengths:
        (path := model_file.with_stem(str(length))).write_bytes(content[:length])
        try:
            actual = load_values(path)
        except qt.QuantalError as error:
            assert length < 8 or "truncated or corrupt" in str(error)
            rejected_count += 1
        else:
            assert {k: v.tobytes() for k, v in actual.items()} == {k: v.tobytes() for k, v in expected.items()}
    assert rejected_count > 0.95 * len(lengths)


def test_corrupt_byte_gives_values_or_an_error(model_file):
    content, outcomes = model_file.read_bytes(), set()
    for offset in range(min(len(content), 160)):
        (path := model_file.with_stem(str(offset))).write_bytes(content[:offset] + b"\xff" + content[offset + 1 :])
        try:
            load_values(path)
            outcomes.add("read")
        except qt.QuantalError:
            outcomes.add("rejected")
    assert outcomes == {"read", "rejected"}


def test_tflite_table_past_four_gigabytes_is_rejected(tmp_path):
    content = bytearray(TINY_MODEL.read_bytes())
    root = flatbuffers.Table(content, int.from_bytes(content[:4], "little"))
    first_subgraph = root.Vector(root.Offset(8))
    content[first_subgraph : first_subgraph + 4] = b"\xff" * 4
    (tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(qt.QuantalError, match="A table declares bytes 4,294"):
        qt.load(tmp_path / "m.tflite")


OTHER_FILE_TYPES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "a web page": b"<!DOCTYPE html><title>Sign in</title>",
    "a pickle": b"\x80\x02}q\x00.",
    "is JSON": b'{"error": "not found"}',
    "ZIP archive": zipfile.stringFileHeader + bytes(26),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("cause", OTHER_FILE_TYPES)
def test_error_names_the_actual_file_type(tmp_path, suffix, cause):
    (path := tmp_path / f"m.{suffix}").write_bytes(OTHER_FILE_TYPES[cause])
    with pytest.raises(qt.QuantalError, match=f"Cannot load '.*m.{suffix}'.*{cause}"):
        qt.load(path)


@pytest.mark.parametrize("length", [0x80, 0x280, 0x7B, 0x08])
def test_header_length_equal_to_the_magic_bytes_of_another_format(tmp_path, length):
    (path := tmp_path / "m").write_bytes(length.to_bytes(8, "little") + b"{}".ljust(length))
    assert qt.load(path).format == "safetensors"


def test_invalid_paths_are_rejected(tmp_path):
    (tmp_path / "text.txt").write_text("Some words.")
    causes = {
        "missing": "No such file",
        ".": "no .safetensors file",
        "text.txt": "not a TFLite, ONNX",
        "x" * 999: "too long",
    }
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        causes["pipe"] = "not a regular file"
    for name, cause in causes.items():
        with pytest.raises(qt.QuantalError, match=cause):
            qt.load(tmp_path / name)
    for path in (None, 3, b"TFL3", "a\0b"):
        with pytest.raises(qt.QuantalError, match="not a valid path"):
            qt.load(path)


def test_readers_and_their_dependencies_are_imported_lazily():
    program = f"""
import sys, quantal as qt
assert "quantal.models" not in sys.modules
qt.dequantize(qt.load({str(TINY_MODEL)!r})["conv/weights"])
print(*sorted({{"torch", "onnx", "ml_dtypes", "ai_edge_litert", "gguf"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout.strip() == b""


def read_codes(model):
    return [tensor.codes if isinstance(tensor, qt.QTensor) else tensor for tensor in model.values()]


CHANGES = {
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "truncated": lambda path: os.truncate(path, 0),
    "replaced": lambda path: os.replace(shutil.copyfile(TINY_MODEL, path.with_name("other")), path),
    "removed": os.remove,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_recent", [False, True])
def test_changed_file_raises_and_earlier_tensors_stay_valid(model_file, monkeypatch, change, is_recent):
    if not is_recent:
        monkeypatch.setattr(files, "MAX_BUFFERED_PAGES", 0)  # As for a large file, which has no snapshot.
    model = qt.load(model_file)
    earlier_codes = read_codes(model)
    expected = [array.tobytes() for array in earlier_codes]
    CHANGES[change](model_file)
    assert [array.tobytes() for array in earlier_codes] == expected
    try:
        actual = [array.tobytes() for array in read_codes(model)]
    except qt.QuantalError as error:
        assert "has changed" in str(error)
    else:  # ONNX is parsed into memory, and a write within one timestamp leaves the snapshot in use.
        assert actual == expected and (model.format == "ONNX" or (is_recent and change == "overwritten"))


@pytest.mark.parametrize("command", ["dequantize {0} {0}.npz", "compare {0} {0}", "inspect {0}"])
def test_command_fails_if_its_input_is_truncated_while_it_runs(tmp_path, monkeypatch, capsys, command):
    def truncate_and_read(file, start, size):
        if size == 12:  # The scales of the second tensor.
            os.truncate(path, 100)
        return original_read(file, start, size)

    tensors = {f"w{n}": qt.quantize(np.ones((n, 5)), qt.QParams("int8", np.ones(n), axis=0)) for n in (2, 3)}
    qt.save(path := tmp_path / "m.safetensors", tensors)
    method_name = "read_buffered" if command.startswith("inspect") else "read"
    original_read = getattr(files.SourceFile, method_name)
    monkeypatch.setattr(files.SourceFile, method_name, truncate_and_read)
    assert main([word.format(path) for word in command.split()]) == 1
    assert "has changed" in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]


def test_mmap_gives_views_of_the_file(tmp_path):
    qt.save(path := tmp_path / "m.safetensors", {"w": np.float32([1, 2])})
    copy, view = qt.load(path)["w"], qt.load(path, mmap=True)["w"]
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(3).tobytes())
    assert (copy.tolist(), view.tolist()) == ([1, 2], [1, 3]) and not view.flags.writeable


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="File descriptors cannot be listed.")
@pytest.mark.parametrize("mmap", [False, True] if sys.version_info >= (3, 13) else [False])
def test_models_and_tensors_hold_no_file_descriptors(model_file, mmap):
    read_codes(qt.load(model_file))
    descriptor_count = len(os.listdir("/dev/fd"))
    models = [qt.load(model_file, mmap=mmap) for _ in range(5)]
    tensors = list(map(read_codes, models))
    assert len(os.listdir("/dev/fd")) <= descriptor_count and all(tensors)

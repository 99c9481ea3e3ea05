"""Output is atomic and durable, replaces only its own files, and copies only a model's own files."""

import itertools
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main
from quantal.models.writers import checkpoint, safetensors
from quantal.models.writers.atomic import stage_output

from model_files import TINY_MODEL, write_checkpoint, write_files, write_float_checkpoint

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Needs permission bits, symbolic links and signals.")
COMMANDS = ["dequantize", "quantize --to int8"]


def run_command(command, *arguments):
    return main([*command.split(), *map(str, arguments)])


def stage_directory(path, replace=True):
    return stage_output(path, replace, list_obsolete_files=lambda directory: ())


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def source(tmp_path):
    write_float_checkpoint(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def old_output(tmp_path):
    return write_checkpoint(tmp_path / "out", {"old": np.float32([1])}, {"old": True})


@pytest.mark.parametrize("command", COMMANDS)
def test_force_replaces_only_the_files_of_the_checkpoint(source, old_output, command):
    user_files = [
        ".git/HEAD",
        "checkpoint-500/optimizer.pt",
        "train.py",
        "README.md",
        "lora.safetensors",
        "1_Pooling/a",
    ]
    obsolete = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "added_tokens.json", "recipe.yaml"]
    write_files(old_output, user_files + obsolete, "old")
    write_files(source, ["README.md", "1_Pooling/config.json"], "{}")
    assert run_command(command, source, old_output, "--force") == 0
    files = read_tree(old_output)
    assert set(files) == {*user_files, "config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json"}
    assert {files[name] for name in user_files} == {b"old"} and "old" not in qt.load(old_output)


def test_force_removes_the_shards_that_the_old_index_names(source, old_output):
    names = ["model.safetensors-00001-of-00001.safetensors", "notes.txt", "../other.safetensors"]
    write_files(old_output, names)
    write_files(old_output, ["model.safetensors.index.json"], json.dumps({"weight_map": dict(enumerate(names))}))
    assert run_command("dequantize", source, old_output, "--force") == 0
    assert [(old_output / name).exists() for name in names] == [False, True, True]


@pytest.mark.parametrize(
    "name, message",
    [
        ("file", "is a file, which a directory does not replace"),
        ("directory.npz", "is a directory, which a file does not replace"),
    ],
)
def test_destination_that_force_cannot_fix_is_rejected_without_suggesting_it(source, tmp_path, capsys, name, message):
    write_files(tmp_path, ["file", "directory.npz/a"])
    assert run_command("dequantize", source, tmp_path / name) == 1
    assert message in capsys.readouterr().err


def test_force_does_not_write_through_links_inside_a_directory(tmp_path, source, old_output):
    write_files(tmp_path, ["shared/tokenizer.json", "shared/config.json"], "shared")
    write_files(source, ["1_Pooling/config.json"], "{}")
    (old_output / "tokenizer.json").symlink_to(tmp_path / "shared" / "tokenizer.json")
    (old_output / "1_Pooling").symlink_to(tmp_path / "shared")
    assert run_command("dequantize", source, old_output, "--force") == 0
    assert set(read_tree(tmp_path / "shared").values()) == {b"shared"}
    assert (old_output / "1_Pooling" / "config.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["tokenizer.json/notes.txt", "adapter_model.safetensors"])
def test_force_fails_instead_of_removing_unrelated_files(source, old_output, name):
    write_files(old_output, [name])
    before = read_tree(old_output)
    assert run_command("dequantize", source, old_output, "--force") == 1
    assert read_tree(old_output) == before


def test_any_directory_is_merged_into_an_existing_one(tmp_path):
    write_files(tmp_path, ["a/replaced", "a/kept", "kept"], "old")
    with pytest.raises(qt.QuantalError, match="force=True"), stage_directory(tmp_path, replace=False):
        pass
    with stage_directory(tmp_path) as directory:
        write_files(directory, ["a/replaced", "b/added"], "new")
    assert read_tree(tmp_path) == {"a/replaced": b"new", "b/added": b"new", "a/kept": b"old", "kept": b"old"}


@pytest.mark.parametrize(
    "write_output",
    [lambda path: qt.save(path, {"w": np.ones(1)}), lambda path: run_command("dequantize --force", TINY_MODEL, path)],
)
def test_replaced_file_keeps_its_mode_and_its_links(tmp_path, write_output):
    qt.save(path := tmp_path / "w.safetensors", {"old": np.ones(1)})
    path.chmod(0o640)
    (link := tmp_path / "latest.safetensors").symlink_to(path.name)
    write_output(link)
    assert link.is_symlink() and get_mode(path) == 0o640 and "old" not in qt.load(path)


def test_new_shards_keep_the_mode_of_the_old_weights(source, old_output, monkeypatch):
    (old_output / "model.safetensors").chmod(0o600)
    monkeypatch.setattr(checkpoint, "MAX_SHARD_BYTES", 60_000)
    assert run_command("dequantize", source, old_output, "--force") == 0
    assert {get_mode(path) for path in old_output.glob("model-*.safetensors")} == {0o600}


@pytest.mark.parametrize("name", ["new.npz", "new", "out"])
def test_files_are_synced_before_they_are_visible_and_the_directory_after(
    tmp_path, source, old_output, monkeypatch, name
):
    output, syncs = tmp_path / name, []

    def list_output_inodes():
        paths = filter(Path.is_file, (output, *output.glob("[!.]*")))
        return {path.stat().st_ino for path in paths}

    monkeypatch.setattr(
        os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, list_output_inodes()))
    )
    assert run_command("dequantize", source, output, "--force") == 0
    assert list_output_inodes() <= {inode for inode, visible in syncs if inode not in visible}
    assert syncs[-1] == ((output if name == "out" else tmp_path).stat().st_ino, list_output_inodes())


@pytest.mark.parametrize("rename_count", range(6))
def test_interrupted_replacement_keeps_the_old_checkpoint(source, old_output, monkeypatch, rename_count):
    def rename_until_interrupted(old_path, new_path):
        os.rename(old_path, new_path)
        if next(counter) == rename_count:
            raise KeyboardInterrupt

    counter, before = itertools.count(), read_tree(old_output)
    monkeypatch.setattr(Path, "rename", rename_until_interrupted)
    assert run_command("dequantize", source, old_output, "--force") == 128 + signal.SIGINT
    assert read_tree(old_output) == before and len(os.listdir(old_output)) == len(before)


KILLED_WRITER = """
import itertools, os, signal, sys
from pathlib import Path
from quantal.models.writers.atomic import stage_output

def rename_until_killed(old_path, new_path, counter=itertools.count()):
    if next(counter) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    os.rename(old_path, new_path)

Path.rename = rename_until_killed
with stage_output(Path(sys.argv[1]), replace=True, list_obsolete_files=lambda directory: ()) as directory:
    directory.mkdir()
    for name in ("config.json", "weights"):
        (directory / name).write_text("new")
"""


@pytest.mark.parametrize("rename_count, expected", [(0, b"old"), (2, b"old"), (4, b"new")])
def test_next_write_recovers_from_a_killed_one(tmp_path, rename_count, expected):
    write_files(tmp_path, ["config.json", "weights"], "old")
    result = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path, str(rename_count)], timeout=300)
    assert result.returncode == -signal.SIGKILL and list(tmp_path.glob(".quantal-*"))
    with stage_output(tmp_path / "other", replace=False) as path:
        path.write_bytes(expected)
    assert read_tree(tmp_path) == dict.fromkeys(["config.json", "weights", "other"], expected)


def test_concurrent_write_keeps_its_workspace(tmp_path):
    with stage_directory(tmp_path) as first:
        write_files(first, ["first"])
        with stage_directory(tmp_path) as second:
            write_files(second, ["second"])
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


@pytest.mark.parametrize("command", COMMANDS)
def test_auxiliary_model_files_are_copied_and_other_files_are_reported(source, tmp_path, capsys, command):
    auxiliary_files = [
        "vocab.txt",
        "LICENSE",
        "spk_dict.pt",
        "projector.safetensors",
        "helpers.py",
        "1_Pooling/config.json",
    ]
    auxiliary_files += ["speech_tokenizer/config.json", "speech_tokenizer/model.safetensors"]
    unrelated_files = ["train_data.jsonl", "train.py", "optimizer.pt", "pytorch_model.bin", "speech_tokenizer/log.txt"]
    write_files(source, [*auxiliary_files, *unrelated_files, ".env", "checkpoint-500/config.json"], "{}")
    write_files(source, ["onnx/config.json"], '{"model_type": "llama"}')
    write_files(source, ["modeling_m.py"], 'from .helpers import load\nload("projector.safetensors", "optimizer.pt")')
    config = {"model_type": "llama", "auto_map": {"AutoModel": "modeling_m.Model"}, "data": "train_data.jsonl"}
    (source / "config.json").write_text(json.dumps(config), "utf-16")
    (source / "vocab.txt").chmod(0o400)
    assert run_command(command, source, tmp_path / "out") == 0
    expected = {*auxiliary_files, "modeling_m.py", "config.json", "model.safetensors", "tokenizer.json"}
    assert set(read_tree(tmp_path / "out")) == expected and get_mode(tmp_path / "out" / "vocab.txt") == 0o600
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Not copied"))
    assert set(line.partition(": ")[2].split(", ")) == {*unrelated_files, "checkpoint-500/", "onnx/"}


@pytest.mark.parametrize(
    "name, target", [("vocab.txt", "../private/vocab.txt"), ("vocab.txt", ".git/config"), ("1_Dense", "../private")]
)
def test_links_to_private_files_are_not_followed(source, tmp_path, capsys, name, target):
    write_files(tmp_path, ["private/vocab.txt", "in/.git/config"], "private")
    (source / name).symlink_to(target)
    assert run_command("dequantize", source, tmp_path / "out") == 0
    assert b"private" not in read_tree(tmp_path / "out").values()
    assert f"(resolves outside the source directory): {name}" in capsys.readouterr().out


@pytest.mark.parametrize("blob_directory", ["hub/models--m/blobs", "hub/blobs/ab"])
def test_links_of_the_hugging_face_cache_are_followed(source, tmp_path, blob_directory):
    write_files(source, ["1_Pooling/config.json"], "{}")
    snapshot, expected = tmp_path / "hub/models--m/snapshots/main", set(read_tree(source))
    (tmp_path / blob_directory).mkdir(parents=True)
    for index, name in enumerate(expected):
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((source / name).rename(tmp_path / blob_directory / str(index)))
    assert run_command("dequantize", snapshot, tmp_path / "out") == 0
    assert set(read_tree(tmp_path / "out")) == expected
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))

    for name in expected:  # `source` becomes a directory of links to the snapshot's links.
        (source / name).symlink_to(snapshot / name)
    assert run_command("dequantize", source, tmp_path / "from_links") == 0
    assert read_tree(tmp_path / "from_links") == read_tree(tmp_path / "out")


def test_output_inside_the_source_is_not_copied_into_itself(source):
    for _ in range(2):
        assert run_command("dequantize --force", source, source / "1_out") == 0
    assert set(read_tree(source / "1_out")) == {"config.json", "model.safetensors", "tokenizer.json"}


def test_output_past_a_limit_of_the_reader_is_rejected(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(safetensors, "MAX_TENSORS", len(qt.load(source)))
    monkeypatch.setattr(checkpoint, "MAX_SHARD_BYTES", 30_000)
    assert run_command("quantize --to int8", source, tmp_path / "out") == 1
    assert "qt.load reads at most" in capsys.readouterr().err
    packed = qt.QTensor(np.uint8([0]), qt.QParams("int4", 1), shape=[1] * 33)
    for tensors in ({"w": np.ones([1] * 33)}, {"w": packed}, {str(index): np.ones(1) for index in range(20)}):
        with pytest.raises(qt.QuantalError, match=r"qt\.load reads at most"):
            qt.save(tmp_path / "out", tensors)
    assert list(tmp_path.iterdir()) == [source]

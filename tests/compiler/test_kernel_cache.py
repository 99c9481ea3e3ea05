"""The kernel cache on disk: keys, corruption, permissions, the size limit and concurrent processes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantal.backends import kernel_cache
from quantal.backends.kernel_cache import load_or_compile

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTAL_CACHE_DIR", str(tmp_path))
    return tmp_path


def list_entries(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_an_entry_is_compiled_once_for_each_key():
    assert load_or_compile(["ab", "c"], lambda: b"first") == b"first"
    assert load_or_compile(["ab", "c"], lambda: b"second") == b"first"
    assert load_or_compile(["a", "bc"], lambda: b"third") == b"third"


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"\0", lambda data: data[:-1] + b"?"],
    ids=["empty", "truncated", "extended", "changed"],
)
def test_a_corrupt_entry_is_compiled_again_and_replaced(corrupt, cache_directory):
    load_or_compile(["key"], lambda: b"first")
    (entry,) = list_entries(cache_directory)
    entry.write_bytes(corrupt(entry.read_bytes()))

    assert load_or_compile(["key"], lambda: b"second") == b"second"
    assert load_or_compile(["key"], lambda: b"third") == b"second"


def test_a_valid_entry_of_another_key_is_rejected(cache_directory):
    load_or_compile(["a"], lambda: b"a")
    (first_entry,) = list_entries(cache_directory)
    load_or_compile(["b"], lambda: b"b")
    (second_entry,) = set(list_entries(cache_directory)) - {first_entry}
    second_entry.write_bytes(first_entry.read_bytes())

    assert load_or_compile(["b"], lambda: b"recompiled") == b"recompiled"


@needs_posix
def test_entries_are_private_and_world_writable_or_foreign_ones_are_rejected(cache_directory, monkeypatch):
    load_or_compile(["key"], lambda: b"first")
    assert not any(path.stat().st_mode & 0o077 for path in cache_directory.rglob("*"))

    list_entries(cache_directory)[0].chmod(0o666)
    assert load_or_compile(["key"], lambda: b"second") == b"second"
    other_user_id = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user_id)
    assert load_or_compile(["key"], lambda: b"third") == b"third"


def test_an_entry_above_the_size_limit_evicts_nothing(monkeypatch):
    monkeypatch.setattr(kernel_cache, "SHARD_COUNT", 1)
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 3 * 4096)
    load_or_compile(["small"], lambda: b"stored")

    assert load_or_compile(["large"], lambda: bytes(3 * 4096)) == bytes(3 * 4096)
    assert load_or_compile(["small"], lambda: b"compiled again") == b"stored"


def test_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(kernel_cache, "SHARD_COUNT", 1)
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 3 * 4096)
    for key in "abc":
        load_or_compile([key], key.encode)
    entries = list_entries(cache_directory)
    for entry in entries:
        os.utime(entry, (entry.read_bytes()[-1],) * 2)  # In the order of the keys, at any clock resolution.
    unrelated_file = entries[0].with_name("notes.txt")
    unrelated_file.write_bytes(bytes(10**5))

    load_or_compile(["a"], lambda: b"miss")
    load_or_compile(["d"], lambda: b"d")

    assert unrelated_file.exists()
    assert [load_or_compile([key], lambda: b"miss") for key in "acdb"] == [b"a", b"c", b"d", b"miss"]


@pytest.mark.parametrize("setting", ["", "off", "file/directory"])
def test_a_disabled_or_unusable_cache_only_compiles(setting, cache_directory, monkeypatch):
    monkeypatch.chdir(cache_directory)
    (cache_directory / "file").touch()
    monkeypatch.setenv("QUANTAL_CACHE_DIR", setting)

    assert [load_or_compile(["key"], code.encode) for code in "ab"] == [b"a", b"b"]
    assert list_entries(cache_directory) == [cache_directory / "file"]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's convention")
def test_the_default_directory_is_in_the_users_cache(cache_directory, monkeypatch):
    monkeypatch.delenv("QUANTAL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))

    assert kernel_cache.get_cache_directory() == str(cache_directory / "quantal" / "kernels")


def test_concurrent_writers_and_evictions_never_return_other_code(monkeypatch):
    monkeypatch.setattr(kernel_cache, "SHARD_COUNT", 1)
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 4 * 4096)
    keys = [str(index % 7) for index in range(400)]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda key: load_or_compile([key], lambda: key.encode() * 3000), keys))

    assert results == [key.encode() * 3000 for key in keys]


def test_a_second_process_compiles_nothing(cache_directory):
    script = "import quantal as qt; assert qt.dequantize(qt.quantize([1.2], qt.QParams('int8', 0.5))) == 1"

    for process in [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]:
        assert process.wait(timeout=120) == 0
    inodes = {entry: entry.stat().st_ino for entry in list_entries(cache_directory)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

    assert inodes
    assert {entry: entry.stat().st_ino for entry in list_entries(cache_directory)} == inodes

"""Compiled kernels on disk, shared between the processes of one user.

An entry is a checksum followed by the compiled code, in a file named after a hash of the key. It is written under a
temporary name and then renamed, so concurrent processes need no lock. Every I/O error counts as a cache miss.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

MAX_CACHE_BYTES = 128 << 20
SHARD_COUNT = 64  # Each subdirectory has an equal share of MAX_CACHE_BYTES, so an eviction lists only a few files.
_FILE_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 32
_ENTRY_NAME = r"[0-9a-f]{64}(\.[0-9a-f]{16})?"  # With the suffix of a temporary file.


def get_cache_directory() -> str | None:
    """The directory of the entries, or None if QUANTAL_CACHE_DIR is empty or "off", or the user has no home."""
    root = os.environ.get("QUANTAL_CACHE_DIR")
    if root is None:
        from platformdirs import user_cache_dir

        try:
            root = user_cache_dir("quantal", appauthor=False)
        except RuntimeError:  # HOME is unset and the user ID has no passwd entry, as in some containers.
            return None
        if not os.path.isabs(root):  # In that case, older versions of platformdirs return "~/.cache".
            return None
    return None if root.lower() in ("", "off") else os.path.join(os.path.expanduser(root), "kernels")


def load_or_compile(key: Sequence[str], compile_kernel: Callable[[], bytes]) -> bytes:
    """The cached code for `key`, or else the result of `compile_kernel`, which is then stored.

    `key` must hold everything that the code depends on: the source, the target, the options and the compiler's version.
    """
    directory = get_cache_directory()
    if directory is None:
        return compile_kernel()
    digest = hashlib.sha256(b"".join(hashlib.sha256(part.encode()).digest() for part in key)).digest()
    path = os.path.join(directory, f"{digest[0] % SHARD_COUNT:02x}", digest.hex())
    with suppress(OSError):
        if (code := _read_entry(path, digest)) is not None:
            return code
    code = compile_kernel()
    if len(code) + _CHECKSUM_BYTES > MAX_CACHE_BYTES // SHARD_COUNT:
        return code  # Storing it would evict every entry of its shard.
    with suppress(OSError):
        os.makedirs(directory, mode=0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        _write_entry(path, _compute_checksum(digest, code) + code)
        _evict_entries(os.path.dirname(path))
    return code


def _compute_checksum(key_digest: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key_digest + code).digest()


def _read_entry(path: str, key_digest: bytes) -> bytes | None:
    """None if the entry is corrupt, or if another user could have written it."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            return None
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    with suppress(OSError):
        os.utime(path)  # Eviction orders the entries by modification time.
    return code if checksum == _compute_checksum(key_digest, code) else None


def _write_entry(path: str, contents: bytes) -> None:
    """There is no fsync, since the checksum detects an entry that a crash has truncated."""
    temporary_path = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(contents)
        os.replace(temporary_path, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)


def _evict_entries(shard_directory: str) -> None:
    """Delete the least recently used entries that exceed the shard's size limit."""
    with os.scandir(shard_directory) as listing:
        entries = [entry for entry in listing if re.fullmatch(_ENTRY_NAME, entry.name)]
    total_bytes = 0
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
        total_bytes += -(-entry.stat().st_size // _FILE_BLOCK_BYTES) * _FILE_BLOCK_BYTES
        if total_bytes > MAX_CACHE_BYTES // SHARD_COUNT:
            os.unlink(entry.path)

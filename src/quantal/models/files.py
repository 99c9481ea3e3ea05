"""Reading model files: byte ranges, change detection, JSON, and references from one file to another."""

from __future__ import annotations

import json
import mmap
import os
import stat
import struct
import sys
import time
import weakref
from dataclasses import dataclass
from io import FileIO
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError

Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 100_000_000  # The same as safetensors' own limit.
MAX_TENSORS = 500_000
PAGE_BYTES = 2**14  # The unit of buffered reads.
MAX_BUFFERED_PAGES = 64
TIMESTAMP_RESOLUTION_SECONDS = 0.016  # File times advance once per timer interrupt.
LFS_POINTER = b"version https://git-lfs"
# By default a memory map keeps a duplicate of the file descriptor.
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) and os.name == "posix" else {}


class CorruptFileError(QuantalError):
    """A file is truncated or inconsistent."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. The file is truncated or corrupt: download or export it again.")


class SourceFile:
    """One version of a regular file. Each read opens the file, and raises if it is no longer that version."""

    def __init__(self, path: Path, use_mmap: bool) -> None:
        self.path, self._use_mmap = path.absolute(), use_mmap  # The working directory may change.
        try:
            status = path.stat()
        except OSError as error:
            raise QuantalError(f"{error.strerror}: {path.name!r}. Check the path and the file.") from None
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            raise QuantalError(f"{path.name!r} is not a regular file. Pass the path of a regular file.")
        if not status.st_size:
            raise QuantalError(f"{path.name!r} is empty. Download or export it again.")
        self.size, self.version = status.st_size, _get_version(status)
        self._pages: dict[int, bytes] = {}
        self._mapping: weakref.ref[mmap.mmap] | None = None
        self._snapshot: Bytes | None = None

        # A second write within the timestamp resolution would leave the version unchanged.
        if 0 <= (age := time.time() - status.st_ctime) < TIMESTAMP_RESOLUTION_SECONDS:
            if self.size <= PAGE_BYTES * MAX_BUFFERED_PAGES:
                self._snapshot = self._read_range(0, self.size)
            else:
                time.sleep(TIMESTAMP_RESOLUTION_SECONDS - age)
        if self._read_range(0, min(self.size, len(LFS_POINTER))).tobytes() == LFS_POINTER:
            raise QuantalError(f"{path.name!r} is a Git LFS pointer, not the data. Run `git lfs pull` to fetch it.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": {}, "_mapping": None}

    def read(self, start: int, size: int) -> Bytes:
        """A read-only array: a copy of the byte range, or with `use_mmap` a view of the file."""
        return self._read_range(start, size, self._use_mmap)

    def read_buffered(self, start: int, size: int) -> bytes:
        """A copy of the byte range. Short reads of nearby ranges share one system call."""
        page_index, offset = divmod(start, PAGE_BYTES)
        if offset + size > PAGE_BYTES:
            return self._read_range(start, size).tobytes()
        if (page := self._pages.get(page_index)) is None:
            if len(self._pages) >= MAX_BUFFERED_PAGES:
                self._pages.clear()
            page_start = start - offset
            page = self._read_range(page_start, min(PAGE_BYTES, self.size - page_start)).tobytes()
            self._pages[page_index] = page
        return page[offset : offset + size]

    def _read_range(self, start: int, size: int, is_view: bool = False) -> Bytes:
        """Checks the version last, which also detects a write that began during the read."""
        try:
            with FileIO(self.path, opener=_open_nonblocking) as file:
                data = self._map_file(file)[start : start + size] if is_view else self._copy_range(file, start, size)
                self._check_version(file)
        except FileNotFoundError:
            raise self._create_change_error() from None
        except OSError as error:
            raise QuantalError(f"{error.strerror}: {self.path.name!r}. Check the path and the file.") from None
        return data

    def _map_file(self, file: FileIO) -> Bytes:
        """A view of the whole file, which stays mapped while any view of it is alive."""
        if self._mapping is None or (mapping := self._mapping()) is None:
            self._check_version(file)  # An empty file cannot be mapped.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **_MMAP_OPTIONS)
            self._mapping = weakref.ref(mapping)
        return np.frombuffer(mapping, np.uint8)

    def _copy_range(self, file: FileIO, start: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        if self._snapshot is not None:
            data[:] = self._snapshot[start : start + size]
        else:
            file.seek(start)
            position = 0
            while position < size:
                if not (count := file.readinto(data.data[position:])):
                    raise self._create_change_error()
                position += count
        data.setflags(write=False)
        return data

    def _check_version(self, file: FileIO) -> None:
        if _get_version(os.fstat(file.fileno())) != self.version:
            raise self._create_change_error()

    def _create_change_error(self) -> FileChangedError:
        return FileChangedError(f"{str(self.path)!r} has changed or was removed since it was opened. Load it again.")


class FileChangedError(QuantalError):
    """A file was modified, replaced or removed after `qt.load` opened it."""


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    # A copy may preserve the modification time, but not the status change time. Windows has no such time.
    change_time = status.st_ctime_ns if os.name == "posix" else 0
    return status.st_ino, status.st_size, status.st_mtime_ns, change_time


def _open_nonblocking(path: str, flags: int) -> int:
    """The path may have been replaced by a pipe."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


@dataclass(frozen=True, slots=True)
class FileRegion:
    """A byte range of a file that has not been read yet. Calling it reads it, so it can be a RawTensor's `fetch`."""

    file: SourceFile
    start: int
    size: int

    def slice(self, start: int, size: int, description: str) -> FileRegion:
        """A part of this region. Raises CorruptFileError, which begins with `description`, if it is out of bounds."""
        _check_bounds(start, size, self.size, description)
        return FileRegion(self.file, self.start + start, size)

    def read(self) -> Bytes:
        """A read-only array that owns its memory, or under `qt.load(..., mmap=True)` a view of the file."""
        return self.file.read(self.start, self.size)

    def __call__(self) -> Bytes:
        return self.read()

    def read_bytes(self, start: int, size: int, description: str) -> bytes:
        """A buffered, bounds-checked read, for headers and other metadata."""
        _check_bounds(start, size, self.size, description)
        return self.file.read_buffered(self.start + start, size)

    def unpack(self, format: str, start: int, description: str) -> tuple[Any, ...]:
        """`struct.unpack_from` through `read_bytes`."""
        return struct.unpack(format, self.read_bytes(start, struct.calcsize(format), description))


class FileSet:
    """The files of one model. It holds no file descriptor."""

    def __init__(self, use_mmap: bool = False) -> None:
        self.use_mmap = use_mmap
        self._files: dict[Path, SourceFile] = {}

    @property
    def paths(self) -> set[Path]:
        """The absolute path of each file opened so far."""
        return {file.path for file in self._files.values()}

    def get_versions(self) -> dict[Path, tuple[int, ...]]:
        """For each of `paths`, a value that changes whenever the file does."""
        return {file.path: file.version for file in self._files.values()}

    def check_versions(self) -> None:
        """Raise FileChangedError if any file has changed, which a buffered read does not detect."""
        for file in self._files.values():
            file.read(0, 0)

    def open(self, path: Path) -> FileRegion:
        """The whole file, in the version that the first call for `path` found."""
        if (file := self._files.get(path)) is None:
            file = self._files[path] = SourceFile(path, self.use_mmap)
        return FileRegion(file, 0, file.size)

    def read_json(self, path: Path) -> dict[str, Any]:
        region = self.open(path)
        if region.size > MAX_HEADER_BYTES:
            raise QuantalError(
                f"{path.name!r} has {region.size:,} bytes, but the limit for JSON is {MAX_HEADER_BYTES:,}. "
                "Check that it is the intended file."
            )
        return parse_json_object(region.read().tobytes(), repr(path.name))


def resolve_data_file(model_path: Path, relative_path: str) -> Path:
    """The path of an external data file. Any file is valid raw data, so symlinks must resolve inside the model."""
    path = resolve_relative_path(model_path, relative_path)
    target = Path(os.path.realpath(path))
    directories = Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent
    if not any(map(target.is_relative_to, directories)) and not is_in_hub_cache(target, directories[0]):
        raise QuantalError(
            f"Its data file {relative_path!r} resolves outside the model's directory. Copy the file there."
        )
    return path.absolute()


def is_in_hub_cache(target: Path, directory: Path) -> bool:
    """Whether `directory` is in a Hugging Face snapshot, and `target` is a blob of its repository or of its cache."""
    snapshots = [parent for parent in directory.parents if parent.name == "snapshots"]
    return any(target.is_relative_to(root / "blobs") for parent in snapshots for root in parent.parents[:2])


def resolve_relative_path(model_path: Path, relative_path: object) -> Path:
    """The path of a file that a model refers to, which must be inside the model's directory."""
    if isinstance(relative_path, str) and relative_path and "\0" not in relative_path:
        parsed = PureWindowsPath(relative_path)  # Parses both separators, and drives.
        if not parsed.anchor and ".." not in parsed.parts:
            return model_path.parent.joinpath(*parsed.parts)
    raise QuantalError(
        f"It refers to {relative_path!r:.200}, which is not inside the model's directory. Move the file there."
    )


def _check_bounds(start: int, size: int, total_size: int, description: str) -> None:
    if not 0 <= start <= start + size <= total_size:
        raise CorruptFileError(
            f"{description} declares bytes {start:,} to {start + size:,}, outside the valid range 0 to {total_size:,}"
        )


def parse_json_object(text: bytes | str, description: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise QuantalError(f"{description} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise QuantalError(f"{description} holds a {type(value).__name__}, not a JSON object. Download it again.")
    return value


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise QuantalError(
            f"It declares {count:,} tensors, but the limit is {MAX_TENSORS:,}. Download or export it again."
        )


def decode_name(name: bytes | str) -> str:
    """A name from a file. Bytes that are not valid UTF-8 are escaped."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")

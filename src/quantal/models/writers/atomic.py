"""Atomic, durable output: a file or directory is written in a workspace, synced, and renamed to its destination."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Buffer, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import BufferedWriter, FileIO
from pathlib import Path
from tempfile import mkdtemp
from typing import IO

from quantal.errors import QuantalError
from quantal.models.option_errors import OptionError

WORKSPACE_PREFIX = ".quantal-"
# A workspace holds the output as NEW while it is written, and as READY once the entries that it replaces are in OLD.
NEW, READY, OLD, LOCK = "new", "ready", "old", "lock"
# Loaders start from this file. It is removed first and installed last, so that none loads a mixture of two outputs.
MANIFEST_NAME = "config.json"
WRITEBACK_BYTES = 2**24

type FileLister = Callable[[Path], Iterable[Path]]


@contextmanager
def stage_output(
    path: Path, replace: bool, sources: Iterable[Path] = (), list_obsolete_files: FileLister | None = None
) -> Iterator[Path]:
    """Yield a temporary path. The file or directory created there becomes `path` unless an exception is raised.

    A replaced file keeps its permissions, and if `path` is a symbolic link, its target is replaced. A directory is
    merged into an existing one, whose other entries stay.

    Args:
        path: The destination.
        replace: Whether `path` may be an existing file or a non-empty directory.
        sources: The input files, which `path` must neither be nor contain.
        list_obsolete_files: None if the output is a file. Given a non-empty destination directory, it returns the
            files of an earlier output that must be removed even if the new output has none of that name. It may raise
            to reject the directory.
    """
    target = Path(os.path.realpath(path))
    try:
        _check_sources(path, target, sources)
        if target.is_dir():
            _remove_abandoned_workspaces(target)
        _remove_abandoned_workspaces_once(target.parent, int(time.monotonic()))
        _check_destination(path, replace, list_obsolete_files)
        with _create_workspace(target if target.is_dir() else target.parent) as workspace:
            yield workspace / NEW
            _commit_output(workspace, target, _check_destination(path, replace, list_obsolete_files))
    except OSError as error:
        lacks_parent = isinstance(error, FileNotFoundError) and not target.parent.exists()
        advice = f"Create the directory {str(target.parent)!r} first." if lacks_parent else "Nothing was written."
        raise QuantalError(f"Cannot write {str(path)!r}: {error.strerror or error}. {advice}") from None


class WritebackFile(BufferedWriter):
    """A new file that the disk writes in the background, which shortens the final sync."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path, "w"))
        self._pending_bytes = 0

    def write(self, data: Buffer, /) -> int:
        self._pending_bytes += (size := super().write(data))
        if sys.platform == "linux" and self._pending_bytes >= WRITEBACK_BYTES:
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._pending_bytes = 0
        return size


def _check_sources(path: Path, target: Path, sources: Iterable[Path]) -> None:
    if not target.exists():
        return
    for source in sources:
        absolute_source = Path(os.path.abspath(source))
        if any(
            other.exists() and target.samefile(other)
            for other in (absolute_source, *absolute_source.parents, *absolute_source.resolve().parents)
        ):
            raise QuantalError(f"{str(path)!r} is the input, or contains it. Choose another output path.")


def _check_destination(path: Path, replace: bool, list_obsolete_files: FileLister | None) -> list[Path]:
    """Returns the obsolete files, relative to `path`."""
    if not os.path.lexists(path):
        return []
    if path.exists() and not path.is_file() and not path.is_dir():
        raise QuantalError(f"{str(path)!r} is a device, a pipe or a socket. Choose a file on a disk.")
    with suppress(FileNotFoundError):  # A dangling link is valid, but a cycle of links raises.
        if stat.S_ISDIR(path.stat().st_mode) != bool(list_obsolete_files):
            raise _create_file_type_error(path)
    obsolete_files = []
    if list_obsolete_files and path.is_dir():
        if all(entry.name.startswith(WORKSPACE_PREFIX) for entry in path.iterdir()):
            return []
        obsolete_files = [file.relative_to(path) for file in list_obsolete_files(path)]
    if not replace:
        raise OptionError(f"{str(path)!r} exists already, and would be replaced.", force=True)
    return obsolete_files


def _create_file_type_error(path: Path) -> QuantalError:
    existing, new = ("directory", "file") if path.is_dir() else ("file", "directory")
    return QuantalError(f"{str(path)!r} is a {existing}, which a {new} does not replace. Choose another output path.")


def _commit_output(workspace: Path, target: Path, obsolete_files: list[Path]) -> None:
    output = workspace / NEW
    _sync_tree(output)
    if target.is_dir():
        _merge_directory(workspace, target, obsolete_files)
        return
    if target.exists():
        _copy_permissions(target, output)
    output.replace(target)
    _sync_directory(target.parent)


def _merge_directory(workspace: Path, target: Path, obsolete_files: list[Path]) -> None:
    """Move the output's entries into `target`, which may be a mount point or a working directory."""
    entries = list(_list_entries_to_move(workspace / NEW, target))
    replaced = {entry for entry in (*entries, *obsolete_files) if os.path.lexists(target / entry)}
    for entry in entries:
        new, old = workspace / NEW / entry, target / entry
        if entry in replaced and not old.is_symlink() and old.is_dir() != new.is_dir():
            raise _create_file_type_error(old)
        # Shards change their names when their number changes.
        candidates = (target / other for other in (entry, *obsolete_files) if other.suffix == entry.suffix)
        if new.is_file() and (predecessor := next(filter(Path.is_file, candidates), None)):
            _copy_permissions(predecessor, new)

    moves = [(target / entry, workspace / OLD / entry) for entry in sorted(replaced, key=_is_manifest, reverse=True)]
    moves += [(workspace / NEW, workspace / READY)]
    moves += [(workspace / READY / entry, target / entry) for entry in entries]
    started = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
    for directory in {(target / entry).parent for entry in entries}:
        _sync_directory(directory)


def _list_entries_to_move(source: Path, target: Path) -> Iterator[Path]:
    """The relative paths to rename in order to merge `source` into `target`. Links in `target` are not followed."""
    for entry in sorted((Path(child.name) for child in source.iterdir()), key=_is_manifest):
        if all(path.is_dir() and not path.is_symlink() for path in (source / entry, target / entry)):
            yield from (entry / inner for inner in _list_entries_to_move(source / entry, target / entry))
        else:
            yield entry


def _is_manifest(entry: Path) -> bool:
    return entry == Path(MANIFEST_NAME)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, the access control list and, where the process may set them, the owner and the group."""
    status, mode_mask = source.stat(), 0o777
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(destination, status.st_uid, -1)
        try:
            os.chown(destination, -1, status.st_gid)
        except OSError:
            mode_mask &= ~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3  # Another group gets no extra access.
    shutil.copystat(source, destination)
    os.utime(destination)
    destination.chmod(status.st_mode & mode_mask)


def _sync_tree(path: Path) -> None:
    if not path.is_dir():
        _sync_path(path)
        return
    for child in path.iterdir():
        _sync_tree(child)
    _sync_directory(path)


def _sync_directory(path: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        _sync_path(path)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _create_workspace(directory: Path) -> Iterator[Path]:
    """A private directory that is locked for as long as this process uses it."""
    workspace = Path(mkdtemp(prefix=WORKSPACE_PREFIX, dir=directory))
    try:
        with (workspace / LOCK).open("ab") as lock_file:
            _try_lock(lock_file)
            try:
                yield workspace
            finally:
                _recover_workspace(workspace)
    finally:
        with suppress(OSError):  # Windows and NFS keep the lock file while it is open.
            (workspace / LOCK).unlink(missing_ok=True)
            workspace.rmdir()


def _try_lock(file: IO[bytes]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _recover_workspace(workspace: Path) -> None:
    """Complete an interrupted merge, or undo it if no new entry has been installed, and remove the workspace."""
    # After a complete merge READY holds only empty directories, and after an undone one OLD does.
    pending = workspace / READY if (workspace / READY).exists() else workspace / OLD
    if pending.is_dir() and not pending.is_symlink():
        for entry in list(_list_entries_to_move(pending, workspace.parent)):
            if not os.path.lexists(workspace.parent / entry):
                (pending / entry).rename(workspace.parent / entry)
    for name in (OLD, ""):  # OLD is removed first, so that it is never mistaken for entries to restore.
        shutil.rmtree(workspace / name, ignore_errors=True)


def _remove_abandoned_workspaces(directory: Path) -> None:
    """Recover the workspaces of killed processes. A workspace is locked before anything else is created in it."""
    with suppress(OSError):
        for workspace in list(directory.glob(WORKSPACE_PREFIX + "?" * 8)):
            with suppress(OSError):
                if workspace.is_symlink() or not any((workspace / name).exists() for name in (NEW, READY, OLD)):
                    continue
                with (workspace / LOCK).open("ab") as lock_file:
                    if _try_lock(lock_file):
                        _recover_workspace(workspace)


@lru_cache(maxsize=16)
def _remove_abandoned_workspaces_once(directory: Path, time_seconds: int) -> None:
    """At most once per second, so that saving many files to one directory does not list it for each."""
    _remove_abandoned_workspaces(directory)

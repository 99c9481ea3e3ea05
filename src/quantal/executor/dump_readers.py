"""Reads a model's inputs and a device's tensors from .npy, .npz, raw and text files."""

from __future__ import annotations

import os
import re
import stat
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.executor.steps import get_elements
from quantal.executor.text_dumps import TEXT_SUFFIXES, describe_tensor, read_text_array
from quantal.executor.translation import TranslatedGraph
from quantal.executor.vector_writers import MANIFEST_NAME
from quantal.executor.vectors import format_role, sanitize_name
from quantal.executor.verification import parse_observed, reshape_like
from quantal.models.writers.npz import escape_member_name

_DATA_SUFFIXES = (".npy", ".bin", ".raw", *TEXT_SUFFIXES)
_VECTOR_NAME = re.compile(r"layer(?P<node>\d+)(?:_.*)?_(?P<role>[a-z]+\d*)", re.IGNORECASE)
_OPERAND_ROLE = re.compile(r"input\d*|weights|bias|accumulators|multiplier|shift|scale")

type ArrayReader = Callable[[NDArray[Any]], NDArray[Any]]  # Takes an array of the expected shape and type.


def read_array_file(path: Path, like: NDArray[Any]) -> NDArray[Any]:
    """A .npy file as it is. A text or raw little-endian file has the shape and type of `like`."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with _translate_numpy_errors(path), path.open("rb") as file:
            return np.lib.format.read_array(file)
    if suffix in TEXT_SUFFIXES:
        return read_text_array(path, like)
    with path.open("rb") as file:  # Raises for a directory, which also has a size.
        size = file.seek(0, os.SEEK_END)
    if size != like.nbytes:
        hint = "" if suffix in _DATA_SUFFIXES else " Its suffix is unknown, so it is read as raw elements."
        raise QuantalError(f"{str(path)!r} has {size} bytes, but {describe_tensor(like)} takes {like.nbytes}.{hint}")
    return np.fromfile(path, like.dtype.newbyteorder("<")).reshape(like.shape)


def list_archive(path: Path) -> dict[str, ArrayReader]:
    """A reader for each array of a .npz file."""

    def read_member(key: str, like: NDArray[Any]) -> NDArray[Any]:
        with _translate_numpy_errors(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            return np.lib.format.read_array(file)

    with _translate_numpy_errors(path), zipfile.ZipFile(path) as members:
        keys = [name.removesuffix(".npy") for name in members.namelist() if name.endswith(".npy")]
    return {key: partial(read_member, key) for key in keys}


def read_dump(path: Path, graph: TranslatedGraph) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """The tensors in a file or a directory by name, and the files or keys that match no node's output."""
    sources: list[tuple[str, str, ArrayReader]] = []  # (name, description, reader)
    unmatched: list[str] = []
    for file in sorted(path.rglob("*")) if stat.S_ISDIR(path.stat().st_mode) else [path]:
        relative = file.relative_to(path) if file != path else Path(file.name)
        if any(part.startswith(".") for part in relative.parts) or file.is_dir():
            continue
        if file.suffix.lower() == ".npz":
            sources += [(key, f"{key!r} in {str(file)!r}", read) for key, read in list_archive(file).items()]
        elif file.suffix.lower() in _DATA_SUFFIXES or file == path:
            sources.append((relative.with_suffix("").as_posix(), repr(str(file)), partial(read_array_file, file)))
        elif file.name != MANIFEST_NAME:
            unmatched.append(repr(str(file)))

    resolve_name, tensors, origins = _create_name_resolver(graph), {}, dict[str, str]()
    for source_name, description, read in sources:
        if (name := resolve_name(source_name)) is None:
            unmatched.append(description)
        elif name in origins:
            raise QuantalError(f"Both {origins[name]} and {description} hold the tensor {name!r}. Keep one.")
        elif name:
            like = get_elements(graph.tensors[name])
            tensors[name], origins[name] = parse_observed(description, read(like), like), description
    if not tensors:
        example = graph.nodes[-1].outputs[0] if graph.nodes else ""
        raise QuantalError(
            f"{str(path)!r} holds no output of the model's nodes. Name each file or array as `quantal trace` does, "
            f"or after its tensor, such as {sanitize_name(example)!r}. "
            f"The suffixes are .npz, {', '.join(_DATA_SUFFIXES)}."
        )
    return tensors, unmatched


def _create_name_resolver(graph: TranslatedGraph) -> Callable[[str], str | None]:
    """From a file's stem or an array's key to a node's output, to "" for another known array, or to None."""
    outputs = [name for node in graph.nodes for name in node.outputs]
    by_role = {
        (node.index, format_role("output", n)): name for node in graph.nodes for n, name in enumerate(node.outputs)
    }
    sanitized: dict[str, str | None] = {}
    for name in outputs:
        sanitized[sanitize_name(name)] = None if sanitize_name(name) in sanitized else name  # None if ambiguous.
    not_computed = *graph.model.inputs, *graph.model.graph.constants
    exact = {key: "" for name in not_computed for key in (name, sanitize_name(name))} | sanitized
    exact |= {escape_member_name(name): name for name in outputs} | {name: name for name in outputs}

    def resolve_name(name: str) -> str | None:
        for key in (name, sanitize_name(name)):
            if key and key in exact:
                return exact[key]
        if match := _VECTOR_NAME.fullmatch(name):
            role = match["role"].lower()
            return "" if _OPERAND_ROLE.fullmatch(role) else by_role.get((int(match["node"]), role))
        return None

    return resolve_name


@contextmanager
def _translate_numpy_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise QuantalError(f"Cannot read {str(path)!r} as a {path.suffix} file: {error}") from None


def read_input_sets(paths: Sequence[Path], inputs: Mapping[str, NDArray[Any]]) -> Iterator[dict[str, NDArray[Any]]]:
    """The inputs of each run. A .npz file has them all by name, and other files hold one each, in the model's order."""
    if not inputs:
        raise QuantalError(f"The model has no inputs, but {len(paths)} input files were given.")
    pending: dict[str, NDArray[Any]] = {}
    for path in paths:
        if path.suffix.lower() == ".npz":
            readers = list_archive(path)
            if len(readers) == len(inputs) == 1:
                readers = dict(zip(inputs, readers.values(), strict=True))
            if missing := inputs.keys() - readers.keys():
                raise QuantalError(f"{str(path)!r} has no array named {min(missing)!r}. It has {list(readers)!r:.200}.")
            yield {name: _parse_input(path, readers[name](like), like) for name, like in inputs.items()}
            continue
        name = list(inputs)[len(pending)]
        pending[name] = _parse_input(path, read_array_file(path, inputs[name]), inputs[name])
        if len(pending) == len(inputs):
            yield pending
            pending = {}
    if pending:
        raise QuantalError(f"The model has {len(inputs)} inputs, but the last run has files for {len(pending)}.")


def _parse_input(path: Path, array: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """As in a dump, but floats are kept, since the session converts them."""
    return (reshape_like if array.dtype.kind == "f" else parse_observed)(repr(str(path)), array, like)

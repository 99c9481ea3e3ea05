"""Writes test vectors as .npz, raw .bin, `$readmemh` text or a C header, with a JSON manifest."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.executor.vectors import LayerVectors, Vector

VECTOR_FORMATS = ("npz", "bin", "hex", "c")
MANIFEST_NAME = "manifest.json"
_SINGLE_FILES = {"npz": "vectors.npz", "c": "vectors.h"}


def write_vectors(directory: Path, layers: Iterable[LayerVectors], file_format: str, header: Mapping[str, Any]) -> None:
    """Create `directory` with the vectors and a manifest, which starts with the entries of `header`."""
    directory.mkdir()
    layers = list(layers)
    named = {f"{layer.identifier}_{vector.role}": vector for layer in layers for vector in layer.vectors}
    if file_format == "npz":
        arrays: dict[str, Any] = {name: vector.array for name, vector in named.items()}
        np.savez(directory / _SINGLE_FILES["npz"], **arrays)
    elif file_format == "c":
        with (directory / _SINGLE_FILES["c"]).open("w", encoding="ascii") as file:
            file.writelines(f"{line}\n" for line in _generate_header(layers, header))
    else:
        for name, vector in named.items():
            data = _format_hex(vector) if file_format == "hex" else _to_little_endian(vector.array).tobytes()
            (directory / f"{name}.{file_format}").write_bytes(data)
    manifest = {**header, "format": file_format, "layers": [_describe_layer(layer, file_format) for layer in layers]}
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2, default=str) + "\n", encoding="ascii")


def list_vector_files(directory: Path) -> list[Path]:
    """The files that an earlier `write_vectors` left in `directory`."""
    patterns = "layer[0-9][0-9][0-9]*.bin", "layer[0-9][0-9][0-9]*.hex", *_SINGLE_FILES.values()
    try:
        layers = json.loads((directory / MANIFEST_NAME).read_bytes())["layers"]
        names = {vector["file"] for layer in layers for vector in layer["vectors"].values()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return [path for pattern in patterns for path in directory.glob(pattern) if path.name in names]


def _describe_layer(layer: LayerVectors, file_format: str) -> dict[str, Any]:
    def describe_vector(vector: Vector) -> dict[str, Any]:
        name = f"{layer.identifier}_{vector.role}"
        entry: dict[str, Any] = {"name": name, "file": _SINGLE_FILES.get(file_format, f"{name}.{file_format}")}
        entry |= {"tensor": vector.tensor_name or None, "dtype": vector.array.dtype.name, "shape": vector.array.shape}
        if params := vector.params:
            entry |= {"scale": params.scale.tolist(), "zero_point": np.asarray(params.zero_point).tolist()}
            entry |= {"axis": params.axis, "qmin": params.qmin, "qmax": params.qmax}
        return entry

    attributes = {
        name: value if value == value and value not in (math.inf, -math.inf) else str(value)
        for name, value in layer.node.attributes.items()
    }
    entry = {"node": layer.node.index, "op": layer.node.op, "name": layer.identifier, "attributes": attributes}
    vectors = {vector.role: describe_vector(vector) for vector in layer.vectors}
    return entry | {"rounding": layer.rounding, "pad_widths": layer.padding, "vectors": vectors}


def _to_little_endian(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(array.dtype.newbyteorder("<"), copy=False)


def _quote_for_comment(text: str) -> str:
    """A JSON string in ASCII that cannot end a comment, start one or form a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")


def _describe_in_comment(vector: Vector) -> str:
    name = f" {_quote_for_comment(vector.tensor_name)}" if vector.tensor_name else ""
    return f"{vector.role}{name}: {vector.array.dtype} {list(vector.array.shape)}"


def _format_hex(vector: Vector) -> bytes:
    """One element on each line, in two's complement or as a float's bits."""
    array = vector.array
    digits = array.astype(array.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize)
    return f"// {_describe_in_comment(vector)}\n{digits}\n".encode("ascii")


def _generate_header(layers: Iterable[LayerVectors], header: Mapping[str, Any]) -> Iterator[str]:
    entries = (f"{key} {_quote_for_comment(str(value))}" for key, value in header.items())
    yield f"/* Test vectors: {', '.join(entries)}. */"
    yield "#ifndef QUANTAL_VECTORS_H\n#define QUANTAL_VECTORS_H\n\n#include <math.h>\n#include <stdint.h>"
    for layer in layers:
        yield f"\n/* Node {layer.node.index}: {_quote_for_comment(layer.node.op)}, rounding {layer.rounding} */"
        window = {name: layer.node.attributes.get(name) for name in ("stride", "dilation", "window", "groups")}
        for name, value in (window | {"pad_widths": layer.padding}).items():
            if value is not None:
                yield _format_c_array(f"{layer.identifier}_{name}", np.array(value, np.int32))
        for vector in layer.vectors:
            name = f"{layer.identifier}_{vector.role}"
            yield f"/* {_describe_in_comment(vector)} */"
            yield _format_c_array(f"{name}_shape", np.array(vector.array.shape or (1,), np.int32))
            if params := vector.params:
                yield _format_c_array(f"{name}_scale", np.asarray(params.scale))
                yield _format_c_array(f"{name}_zero_point", np.array(params.zero_point, np.int32))
                yield _format_c_array(f"{name}_range", np.array([params.qmin, params.qmax], np.int64))
            yield _format_c_array(name, vector.array)
    yield "\n#endif"


def _format_c_array(name: str, array: NDArray[Any]) -> str:
    if array.dtype.kind == "f":
        c_type, special = (
            "double" if array.itemsize == 8 else "float",
            {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"},
        )
        items = [special.get(text := value.hex(), text) for value in array.ravel().tolist()]
    else:
        c_type = "uint8_t" if array.dtype == bool else f"{array.dtype}_t"
        items = ["INT64_MIN" if value == -(2**63) else str(int(value)) for value in array.ravel().tolist()]
    lines = [", ".join(batch) for batch in batched(items or ["0"], 16)]  # C has no empty arrays.
    body = lines[0] if len(lines) == 1 else "\n    " + ",\n    ".join(lines) + "\n"
    return f"static const {c_type} {name}[] = {{{body}}};"

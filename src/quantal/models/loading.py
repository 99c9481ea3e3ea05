"""qt.load: detect a file's format from its first bytes, and pass it to that format's reader."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path

from quantal.errors import QuantalError
from quantal.models.files import FileSet
from quantal.models.model import Model, ModelContents

# Each reader, with the offset and the bytes that identify its files. ONNX has only the tag of its usual first field.
MAGIC_BYTES = {"tflite": (4, b"TFL3"), "gguf": (0, b"GGUF"), "safetensors": (7, b"\0{"), "onnx": (0, b"\x08")}
UNSUPPORTED_MAGIC_BYTES = {
    b"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint or an .npz file",
    b"\x80\x02": "a pickle",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "compressed with gzip",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"{": "JSON",
}
INDEX_SUFFIX = ".safetensors.index.json"


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Model:
    """Open a model as a mapping of its stored tensors.

    Args:
        path: A TFLite, ONNX, GGUF or safetensors file, or a checkpoint directory.
        mmap: If false, each tensor is copied from the file when it is requested, and owns its memory. If true, tensors
            are views of the memory-mapped file, which must not be modified in place while any of them is alive.

    Returns:
        A Model. A quantized tensor is a QTensor, and any other a read-only array. Requesting a tensor raises
        QuantalError if its file has changed since this call.

    Raises:
        QuantalError: The file is missing, corrupt, over a size limit, or in an unsupported format.
    """
    model_path, files = parse_path(path), FileSet(use_mmap=mmap)
    try:
        file_path = _find_weights_file(model_path) if os.path.isdir(model_path) else model_path
        return Model(model_path, _read_contents(file_path, files), files)
    except QuantalError as error:
        raise QuantalError(f"Cannot load {str(model_path)!r}: {error}") from None


def parse_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise QuantalError(f"path is {path!r:.80}, which is not a valid path. Pass a str or a pathlib.Path.")
    return Path(os.fsdecode(path))


def _read_contents(path: Path, files: FileSet) -> ModelContents:
    is_index = path.name.lower().endswith(INDEX_SUFFIX)
    # Each reader, with its dependencies, is imported on first use.
    reader = import_module(f"quantal.models.readers.{'safetensors' if is_index else _detect_format(path, files)}")
    contents: ModelContents = (reader.read_index if is_index else reader.read)(path, files)
    return contents


def _detect_format(path: Path, files: FileSet) -> str:
    file = files.open(path)
    prefix = file.read_bytes(0, min(file.size, 32), "Its header")
    matches = [name for name, (offset, magic) in MAGIC_BYTES.items() if prefix.startswith(magic, offset)]
    suffix = path.suffix.lower().lstrip(".")
    # ONNX's single byte is too ambiguous to override another format's suffix.
    if matches and (matches != ["onnx"] or suffix not in MAGIC_BYTES):
        return matches[0]
    for magic, description in UNSUPPORTED_MAGIC_BYTES.items():
        if prefix.lower().startswith(magic.lower()):
            raise QuantalError(f"It is {description}. Quantal reads TFLite, ONNX, GGUF and safetensors.")
    if suffix in ("onnx", "safetensors"):
        return suffix
    raise QuantalError(f"It starts with {prefix[:8]!r}, so it is not a TFLite, ONNX, GGUF or safetensors file.")


def _find_weights_file(directory: Path) -> Path:
    """A checkpoint's index, or its only safetensors file."""
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise QuantalError(f"{error.strerror}. Check the directory's permissions.") from None
    standard = [
        path for name in ("model.safetensors", f"model{INDEX_SUFFIX}") for path in paths if path.name.lower() == name
    ]
    indexes, weights = (
        [path for path in paths if path.name.lower().endswith(suffix)] for suffix in (INDEX_SUFFIX, ".safetensors")
    )
    candidates = standard[:1] or indexes or weights
    if not candidates:
        raise QuantalError(
            "The directory contains no .safetensors file. Pass a model file, or save the model as safetensors."
        )
    if len(candidates) > 1:
        raise QuantalError(
            f"It contains {candidates[0].name!r} and {len(candidates) - 1} more, but no index. Pass one file."
        )
    return candidates[0]

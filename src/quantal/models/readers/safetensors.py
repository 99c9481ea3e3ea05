"""Reads safetensors: one file, or the shards of a checkpoint directory.

The safetensors library maps the whole file and does not expose tensor offsets, so the header is parsed here.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

from quantal.errors import QuantalError
from quantal.models.configs import Config, find_model_types, read_quantization_config
from quantal.models.files import (
    MAX_HEADER_BYTES,
    CorruptFileError,
    FileRegion,
    FileSet,
    check_tensor_count,
    parse_json_object,
    resolve_relative_path,
)
from quantal.models.model import ModelContents
from quantal.models.readers import checkpoint_schemes, saved
from quantal.models.safetensors_format import CONFIG_FILE, DTYPES, FORMAT_NAME, METADATA_KEY, VERSION_KEY
from quantal.models.tensor_records import FLOATS, RawTensor, parse_shape

LENGTH_FIELD = struct.Struct("<Q")


def read(path: Path, files: FileSet) -> ModelContents:
    tensors, metadata = read_file(path, files)
    if VERSION_KEY in metadata:
        return ModelContents(FORMAT_NAME, saved.create_records(tensors, metadata), metadata=metadata)
    return _create_checkpoint_contents(tensors, metadata, path.parent, files)


def read_index(path: Path, files: FileSet) -> ModelContents:
    weight_map = files.read_json(path).get("weight_map")
    if not weight_map or not _is_string_map(weight_map):
        raise QuantalError(f"{path.name!r} has no weight_map from tensor names to file names. Download it again.")
    check_tensor_count(len(weight_map))
    tensors: dict[str, RawTensor] = {}
    metadata: dict[str, str] = {}
    shard_paths = {file_name: resolve_relative_path(path, file_name) for file_name in set(weight_map.values())}
    for shard_path in sorted(set(shard_paths.values())):
        try:
            shard_tensors, shard_metadata = read_file(shard_path, files)
        except QuantalError as error:
            raise QuantalError(f"Shard {shard_path.name!r}: {error}") from None
        # If two shards contain a name, the index selects one.
        tensors |= {
            name: raw
            for name, raw in shard_tensors.items()
            if name not in weight_map or shard_paths[weight_map[name]] == shard_path
        }
        metadata |= {key: value for key, value in shard_metadata.items() if key not in metadata}
    if missing := next((name for name in weight_map if name not in tensors), None):
        raise QuantalError(
            f"Its index lists {missing!r} in {weight_map[missing]!r}, which lacks it. Download both again."
        )
    return _create_checkpoint_contents(tensors, metadata, path.parent, files)


def read_file(path: Path, files: FileSet) -> tuple[dict[str, RawTensor], dict[str, str]]:
    """The tensors and the metadata of one file."""
    file = files.open(path)
    (length,) = LENGTH_FIELD.unpack(file.slice(0, LENGTH_FIELD.size, "Its header").read().data)
    header_region = file.slice(LENGTH_FIELD.size, length, "Its header")
    if length > MAX_HEADER_BYTES:
        raise CorruptFileError(f"Its header declares {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    text = header_region.read().tobytes()
    check_tensor_count(text.count(b'"data_offsets"'))
    header = parse_json_object(text, "Its header")
    if not _is_string_map(metadata := header.pop(METADATA_KEY, None) or {}):
        raise CorruptFileError(f"Its {METADATA_KEY} is not a map from strings to strings")

    data_start = LENGTH_FIELD.size + length
    tensors = {name: _parse_tensor(name, fields, file, data_start) for name, fields in header.items()}
    position = 0
    for start, end in sorted(fields["data_offsets"] for fields in header.values()):
        if start != position:
            raise CorruptFileError(f"Its tensors overlap or leave a gap at data offset {min(start, position):,}")
        position = end
    if data_start + position != file.size:
        raise CorruptFileError(f"Its header describes {data_start + position:,} bytes, but it has {file.size:,}")
    return tensors, metadata


def _is_string_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _parse_tensor(name: str, fields: Any, file: FileRegion, data_start: int) -> RawTensor:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            is_unicode = name.isascii() or name.encode(errors="replace").decode() == name  # JSON allows surrogates.
            if is_unicode and set(map(type, (start, end, *shape))) == {int}:
                region = file.slice(data_start + start, end - start, f"Tensor {name!r}")
                dtype = DTYPES.get(dtype) or f"dtype {dtype!r:.40}"
                return RawTensor.from_bytes(name, dtype, parse_shape(shape, name), region)
    raise CorruptFileError(f"Its header has no valid name, dtype, shape and data_offsets for tensor {name!r}")


def _create_checkpoint_contents(
    tensors: dict[str, RawTensor], metadata: dict[str, str], directory: Path, files: FileSet
) -> ModelContents:
    config: Config = {}
    try:
        if (directory / CONFIG_FILE).is_file():
            config = files.read_json(directory / CONFIG_FILE)
        quantization_config = read_quantization_config(config, directory, files)
    except QuantalError:
        # Float weights without scales need no config, and the file may belong to another program.
        if not all(raw.dtype in FLOATS and name.endswith(("weight", "bias")) for name, raw in tensors.items()):
            raise
        quantization_config = {}
    records = checkpoint_schemes.create_records(tensors, quantization_config, set(find_model_types(config)))
    return ModelContents(FORMAT_NAME, records, metadata=metadata)

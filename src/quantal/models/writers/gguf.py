"""A streaming writer for GGUF version 3."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quantal.models.gguf_types import TENSOR_TYPES, UINT32_TYPE, compute_tensor_bytes
from quantal.models.writers.atomic import WritebackFile

_TYPE_IDS = {name: type_id for type_id, name in TENSOR_TYPES.items()}


class GgufTensor(NamedTuple):
    name: str
    dtype: str  # A plain type or a block format.
    shape: tuple[int, ...]


def encode_uint32(value: int) -> bytes:
    """A metadata value with its type."""
    return struct.pack("<II", UINT32_TYPE, value)


def _encode_string(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def write_gguf(
    path: Path,
    encoded_values: Mapping[bytes, bytes],
    tensors: Sequence[GgufTensor],
    chunks: Iterator[NDArray[Any]],
    alignment: int,
) -> None:
    """Write the header, and then each tensor chunk by chunk.

    Args:
        path: The file to create.
        encoded_values: Each metadata key's type and value, in the file's encoding.
        tensors: The tensors, in file order.
        chunks: The bytes of all tensors, in order. No chunk spans two tensors.
        alignment: The value of general.alignment in `encoded_values`, or its default.
    """
    sizes = [compute_tensor_bytes(tensor.dtype, tensor.shape) for tensor in tensors]
    with WritebackFile(path) as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(encoded_values)))
        for key, value in encoded_values.items():
            file.write(_encode_string(key) + value)
        offset = 0
        for (name, dtype, shape), size in zip(tensors, sizes, strict=True):
            file.write(_encode_string(name.encode()))
            file.write(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], _TYPE_IDS[dtype], offset))
            offset += size + -size % alignment
        file.write(bytes(-file.tell() % alignment))
        for size in sizes:
            remaining_size = size
            while remaining_size:
                remaining_size -= file.write(next(chunks).data)
            file.write(bytes(-size % alignment))

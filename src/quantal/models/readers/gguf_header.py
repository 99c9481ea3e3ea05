"""The header of a GGUF file, versions 2 and 3.

Metadata is decoded on lookup, since a vocabulary has hundreds of thousands of strings.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from quantal.errors import QuantalError
from quantal.models.files import MAX_HEADER_BYTES, CorruptFileError, FileRegion, check_tensor_count, decode_name
from quantal.models.gguf_types import ARRAY_TYPE, DEFAULT_ALIGNMENT, SCALAR_FORMATS, STRING_TYPE, TENSOR_TYPES
from quantal.models.tensor_records import parse_shape

MAX_VALUES = 100_000  # Of the metadata, including nested arrays. Real files have a few dozen.
MAX_NESTING_DEPTH = 32
_MIN_READ_BYTES = 2**16


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # In bytes, from the start of the data.


class Header(Mapping[str, Any]):
    """A file's tensor descriptions and, as a mapping, its metadata. Each value is a number, a string or a list."""

    def __init__(self, encoded_values: dict[bytes, bytes], tensors: list[TensorInfo], size: int) -> None:
        self.encoded_values = encoded_values  # Each key's type and value, as stored.
        self._keys = {decode_name(key): key for key in encoded_values}
        self.tensors = tensors
        alignment = self.get("general.alignment", DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise CorruptFileError(f"Its general.alignment is {alignment!r:.80}, which is not a power of two")
        self.alignment, self.data_start = alignment, size + -size % alignment

    def __getitem__(self, key: str) -> Any:
        parser = _HeaderParser(self.encoded_values[self._keys[key]])
        return parser.read_value(*parser.unpack("I"))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<GGUF metadata with the keys {list(self)}>"


class _HeaderParser:
    """Parses `data` sequentially. With a `file`, `data` is a prefix of it that grows on demand."""

    def __init__(self, data: bytes, file: FileRegion | None = None) -> None:
        self.data, self._file, self.position, self._value_count = data, file, 0, 0

    def _require_bytes(self, size: int) -> None:
        if (end := self.position + size) <= len(self.data):
            return
        assert self._file is not None
        if end > (limit := min(self._file.size, MAX_HEADER_BYTES)):
            bound = "the limit" if limit == MAX_HEADER_BYTES else "the end of the file"
            raise CorruptFileError(f"Its header declares {end:,} bytes or more, but {bound} is at {limit:,}")
        stop = min(max(end, 2 * len(self.data), _MIN_READ_BYTES), limit)
        self.data += self._file.read_bytes(len(self.data), stop - len(self.data), "Its header")

    def count_values(self, count: int) -> None:
        self._value_count += count
        if self._value_count > MAX_VALUES:
            raise CorruptFileError(
                f"Its metadata declares {self._value_count:,} values or more, and the limit is {MAX_VALUES:,}"
            )

    def _skip_bytes(self, size: int) -> None:
        self._require_bytes(size)
        self.position += size

    def read_bytes(self, size: int) -> bytes:
        self._skip_bytes(size)
        return self.data[self.position - size : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read_bytes(struct.calcsize(f"<{layout}")))

    def read_string(self) -> bytes:
        return self.read_bytes(*self.unpack("Q"))

    def read_value(self, value_type: int) -> Any:
        """Decode a value that `read_encoded_value` has validated."""
        if value_type == STRING_TYPE:
            return decode_name(self.read_string())
        if value_type != ARRAY_TYPE:
            return self.unpack(SCALAR_FORMATS[value_type])[0]
        item_type, count = self.unpack("IQ")
        if item_type in SCALAR_FORMATS:
            return list(self.unpack(f"{count}{SCALAR_FORMATS[item_type]}"))
        return [self.read_value(item_type) for _ in range(count)]

    def read_encoded_value(self) -> bytes:
        """The bytes of a type and its value."""
        start = self.position
        self._skip_values(self.unpack("I")[0], count=1, depth=0)
        return self.data[start : self.position]

    def _skip_values(self, value_type: int, count: int, depth: int) -> None:
        if value_type in SCALAR_FORMATS:
            self._skip_bytes(count * struct.calcsize(SCALAR_FORMATS[value_type]))
        elif value_type == STRING_TYPE:
            self._skip_strings(count)
        elif value_type != ARRAY_TYPE:
            raise CorruptFileError(f"Its metadata has a value of the unknown type {value_type}")
        elif depth == MAX_NESTING_DEPTH:
            raise CorruptFileError(f"Its metadata has arrays nested more than {MAX_NESTING_DEPTH} deep")
        else:
            self.count_values(count)
            for _ in range(count):
                item_type, item_count = self.unpack("IQ")
                self._skip_values(item_type, item_count, depth + 1)

    def _skip_strings(self, count: int) -> None:
        unpack_length = struct.Struct("<Q").unpack_from
        while count:
            self._require_bytes(8 * count)
            data, position, last_position = self.data, self.position, len(self.data) - 8
            while count and position <= last_position:
                position += 8 + unpack_length(data, position)[0]
                count -= 1
            self._skip_bytes(position - self.position)


def read_header(file: FileRegion) -> Header:
    """Parse and validate the header. Raises QuantalError if it is unsupported or inconsistent."""
    parser = _HeaderParser(b"", file)
    magic, version, tensor_count, value_count = parser.unpack("4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        actual = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise QuantalError(f"It is {actual}, and Quantal reads little-endian GGUF 2 and 3. Convert it with llama.cpp.")
    check_tensor_count(tensor_count)
    parser.count_values(value_count)
    encoded_values = {parser.read_string(): parser.read_encoded_value() for _ in range(value_count)}

    tensors = []
    for _ in range(tensor_count):
        name = decode_name(parser.read_string())
        dimensions = memoryview(parser.read_bytes(8 * parser.unpack("I")[0])).cast("Q")
        shape = parse_shape(dimensions[::-1], name)  # GGUF lists the innermost axis first.
        type_id, offset = parser.unpack("IQ")
        tensors.append(TensorInfo(name, TENSOR_TYPES.get(type_id, f"GGML type {type_id}"), shape, offset))
    return Header(encoded_values, tensors, parser.position)

"""Bounds-checked reading of flatbuffers, which the `flatbuffers` package's runtime does not provide."""

from __future__ import annotations

import struct
from typing import Any

from quantal.errors import QuantalError
from quantal.models.files import MAX_HEADER_BYTES, CorruptFileError, FileRegion, check_tensor_count, decode_name

NUMBER_COST_BYTES = 16  # The approximate memory of one number in a tuple.
MAX_FIELD_COUNT = 32  # More than any table of TFLite's schema has.
MAX_FLEXBUFFER_BYTES = 4096


class Flatbuffer:
    """A file that starts with a flatbuffer.

    Tables may share vectors, so a small file can describe any amount of data. This class limits the total that is read.
    """

    def __init__(self, file: FileRegion) -> None:
        self.file = file
        self._remaining_bytes = MAX_HEADER_BYTES
        self._field_offsets: dict[int, tuple[int, ...]] = {}

    def read_root(self) -> Table:
        return Table(self, self.follow_offset(0))

    def follow_offset(self, position: int) -> int:
        offset: int = self.file.unpack("<I", position, "An offset")[0]
        return position + offset

    def read_field_offsets(self, table_position: int) -> tuple[int, ...]:
        """Return the offset of each field of a table, or 0 for an absent one."""
        vtable_position = table_position - self.file.unpack("<i", table_position, "A table")[0]
        if (offsets := self._field_offsets.get(vtable_position)) is None:
            (size,) = self.file.unpack("<H", vtable_position, "A vtable")
            field_count = min(max(size // 2 - 2, 0), MAX_FIELD_COUNT)
            offsets = self.file.unpack(f"<{field_count}H", vtable_position + 4, "A vtable")
            self._field_offsets[vtable_position] = offsets
        return offsets

    def consume_budget(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise CorruptFileError(f"Its names, shapes and options exceed the limit of {MAX_HEADER_BYTES:,} bytes")


class Table:
    """A flatbuffer table. A `slot` is a field's index in the schema, and a `code` is a `struct` format character."""

    __slots__ = ("_buffer", "_field_offsets", "_position")

    def __init__(self, buffer: Flatbuffer, position: int) -> None:
        self._buffer, self._position, self._field_offsets = buffer, position, buffer.read_field_offsets(position)

    def _find_field(self, slot: int) -> int:
        offset = self._field_offsets[slot] if slot < len(self._field_offsets) else 0
        return offset and self._position + offset

    def read_number(self, slot: int, code: str, default: Any = 0) -> Any:
        position = self._find_field(slot)
        return self._buffer.file.unpack(f"<{code}", position, "A field")[0] if position else default

    def read_table(self, slot: int) -> Table | None:
        position = self._find_field(slot)
        return Table(self._buffer, self._buffer.follow_offset(position)) if position else None

    def find_vector(self, slot: int, item_size: int = 1) -> FileRegion:
        """Return the bytes of a vector without reading them. An absent vector is empty."""
        file = self._buffer.file
        if not (position := self._find_field(slot)):
            return file.slice(0, 0, "A vector")
        start = self._buffer.follow_offset(position)
        return file.slice(start + 4, file.unpack("<I", start, "A vector")[0] * item_size, "A vector")

    def read_numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        item_size = struct.calcsize(f"<{code}")
        vector = self.find_vector(slot, item_size)
        count = vector.size // item_size
        self._buffer.consume_budget(count * NUMBER_COST_BYTES)
        return vector.unpack(f"<{count}{code}", 0, "A vector") if count else ()

    def read_bytes(self, slot: int) -> bytes:
        vector = self.find_vector(slot)
        self._buffer.consume_budget(vector.size)
        return vector.read_bytes(0, vector.size, "A vector") if vector.size else b""

    def read_text(self, slot: int) -> str:
        return decode_name(self.read_bytes(slot))

    def count_tables(self, slot: int) -> int:
        return self.find_vector(slot, 4).size // 4

    def read_tables(self, slot: int) -> list[Table]:
        check_tensor_count(self.count_tables(slot))
        start = self.find_vector(slot, 4).start - self._buffer.file.start
        offsets = self.read_numbers(slot, "I")
        return [Table(self._buffer, start + 4 * index + offset) for index, offset in enumerate(offsets)]

    def read_flexbuffer_map(self, slot: int) -> dict[str, Any]:
        """Return the scalar and string entries of a small flexbuffer map, or {} if the bytes are anything else."""
        if not 0 < (size := self.find_vector(slot).size) <= MAX_FLEXBUFFER_BYTES:
            return {}
        from flatbuffers import flexbuffers

        data, entries = self.read_bytes(slot), {}
        try:
            mapping = flexbuffers.GetRoot(data).AsMap
            for index in range(min(len(mapping), size)):
                key, value = mapping.Keys[index].AsKey, mapping[index]
                if value.IsNumeric or value.IsBool or value.IsString:
                    entries[key] = value.Value
                    self._buffer.consume_budget(len(key) + len(str(entries[key])))
        except QuantalError:
            raise
        except Exception:  # The library validates nothing, so invalid bytes raise arbitrary exceptions.
            return {}
        return entries


def get_item[Item](items: list[Item], index: int, description: str) -> Item:
    """Return `items[index]` for an index that was read from a file."""
    if not 0 <= index < len(items):
        raise CorruptFileError(f"It refers to {description} {index}, but has only {len(items)}")
    return items[index]

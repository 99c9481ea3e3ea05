"""A sequence of C statements without branches. It eliminates common subexpressions and merges adjacent loads."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from quantal.backends.gpu.lowering import C_OPERATORS, format_c_literal, format_c_type, format_from_bits
from quantal.dtypes import INT64, DType
from quantal.graph.alignment import MAX_ALIGNMENT, propagate_alignment

MAX_ACCESS_BYTES = 16
_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "uint2", 16: "uint4"}


class Index(NamedTuple):
    """The int64 `base + offset`, where the C variable `base` is a multiple of `alignment`, a power of two.

    Adjacent elements keep a common `base` through the index arithmetic of a packed format, so their loads can merge.
    """

    base: str
    alignment: int = 1
    offset: int = 0


def create_constant_index(value: int) -> Index:
    return Index("", MAX_ALIGNMENT, value)


class _Load(NamedTuple):
    pointer: str
    byte_index: Index
    dtype: DType

    @property
    def byte_range(self) -> range:
        return range(self.byte_index.offset, self.byte_index.offset + self.dtype.size)


class BasicBlock:
    """Collects statements until `flush`. Variable names are unique across flushes."""

    def __init__(self, pointer_alignments: Mapping[str, int]) -> None:
        self._pointer_alignments = pointer_alignments  # The alignment that accesses may assume.
        self.required_alignments: dict[str, int] = defaultdict(lambda: 1)  # The alignment that they do assume.
        self._variables: dict[tuple[str, str | _Load], str] = {}
        self._stores: list[str] = []
        self._variable_count = 0

    def create_name(self, prefix: str = "v") -> str:
        self._variable_count += 1
        return f"{prefix}{self._variable_count}"

    def define(self, dtype: DType, expression: str | _Load) -> str:
        """Return the name of a variable that holds `expression`."""
        key = format_c_type(dtype), expression
        return self._variables.get(key) or self._variables.setdefault(key, self.create_name())

    def format_index(self, index: Index) -> str:
        if not index.base:
            return format_c_literal(index.offset, INT64)
        return self.define(INT64, f"{index.base} + {index.offset}") if index.offset else index.base

    def add_indices(self, a: Index, b: Index) -> Index:
        base = self.define(INT64, f"{a.base} + {b.base}") if a.base and b.base else a.base or b.base
        return Index(base, math.gcd(a.alignment, b.alignment), a.offset + b.offset)

    def apply_operator(self, op: str, index: Index, operand: int) -> Index | None:
        """Return `op(index, operand)` as an Index, or None if its alignment cannot be tracked."""
        if (result := propagate_alignment(op, (index.offset,), index.alignment, operand)) is None:
            return None
        if result.base_addend is None or not index.base:
            return create_constant_index(result.offsets[0])
        base = self.format_index(index._replace(offset=result.base_addend))
        if (op, operand) != ("mul", 1):
            base = self.define(INT64, f"{base} {C_OPERATORS[op]} {operand}")
        return Index(base, result.alignment, result.offsets[0])

    def load(self, pointer: str, byte_index: Index, dtype: DType) -> str:
        return self.define(dtype, _Load(pointer, byte_index, dtype))

    def get_access_alignment(self, pointer: str, byte_index: Index) -> int:
        return math.gcd(self._pointer_alignments[pointer], byte_index.alignment, byte_index.offset)

    def store(self, pointer: str, byte_index: Index, words: Sequence[str], width: int) -> None:
        """Write the first `width` bytes of the 32-bit `words` in one access."""
        value = words[0] if width <= 4 else f"make_{_ACCESS_TYPES[width]}({', '.join(words)})"
        self._stores.append(f"{self._format_access(pointer, byte_index.base, byte_index.offset, width)} = {value};")

    def _format_access(self, pointer: str, base: str, offset: int, width: int) -> str:
        self.required_alignments[pointer] = max(self.required_alignments[pointer], width)
        address = " + ".join(filter(None, (pointer, base, str(offset or ""))))
        return f"*(GLOBAL {_ACCESS_TYPES[width]} *)({address})"

    def flush(self) -> list[str]:
        """Return the statements and start a new block. All loads precede all stores, so an output may be an input."""
        statements = [*self._format_definitions(), *self._stores]
        self._variables, self._stores = {}, []
        return statements

    def _format_definitions(self) -> Iterator[str]:
        loaded_bytes: dict[tuple[str, str], set[int]] = defaultdict(set)
        for _, load in self._variables:
            if isinstance(load, _Load):
                loaded_bytes[load.pointer, load.byte_index.base].update(load.byte_range)
        access_names: dict[str, str] = {}
        for (type_name, expression), name in self._variables.items():
            if isinstance(expression, _Load):
                terms, (pointer, (base, alignment, first_byte), dtype) = [], expression
                alignment = min(alignment, self._pointer_alignments[pointer])
                for byte, start, width in _plan_accesses(expression.byte_range, loaded_bytes[pointer, base], alignment):
                    if (access := self._format_access(pointer, base, start, width)) not in access_names:
                        access_names[access] = self.create_name("m")
                        yield f"{_ACCESS_TYPES[width]} {access_names[access]} = {access};"
                    word = access_names[access] + ("." + "xyzw"[(byte - start) // 4]) * (width > 4)
                    term = f"{word} >> {(byte - start) % 4 * 8}".removesuffix(" >> 0")
                    shift = 8 * (byte - first_byte)
                    terms.append(f"(u{max(dtype.bits, 32)})({term}) << {shift}" if shift else term)
                expression = format_from_bits(" | ".join(terms), dtype)
            yield f"{type_name} {name} = {expression};"


def _plan_accesses(byte_range: range, loaded_bytes: set[int], alignment: int) -> Iterator[tuple[int, int, int]]:
    """Yield (first byte, access start, access width) for each word that holds part of `byte_range`.

    An access is as wide as `alignment` allows while it covers only `loaded_bytes`; other bytes may be out of bounds.
    """
    byte = byte_range.start
    while byte < byte_range.stop:
        width = min(alignment, MAX_ACCESS_BYTES)
        while not loaded_bytes.issuperset(range(start := byte - byte % width, start + width)):
            width //= 2
        yield byte, start, width
        byte += min(width, 4) - byte % min(width, 4)

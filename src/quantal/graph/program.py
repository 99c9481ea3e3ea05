"""A program: what to compute for one element, and how each operand stores its elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from quantal.dtypes import INT64, DType
from quantal.graph.expr import Expr, rewrite_graph, walk_graph


class StorageBlock(NamedTuple):
    """The bytes that hold a group of packed elements: a GGUF block, or a byte of two 4-bit codes."""

    start: Expr

    def load(self, dtype: DType, offset: Expr | int = 0) -> Expr:
        """The little-endian value at a byte offset, which needs no alignment."""
        return Expr("load", dtype, (self.start + offset,))


@dataclass(frozen=True, eq=False)
class StorageFormat:
    """How an operand holds elements of type `dtype`: in blocks of `size` bytes with `count` elements each.

    Where `count`, a power of two, exceeds 1, `fetch(block, index)` reads the block's element at int64 `index`.
    The only writable packed layout has two elements in a byte: the low 4 bits of each, low nibble first.
    """

    dtype: DType
    size: int
    count: int = 1
    fetch: Callable[[StorageBlock, Expr], Expr] | None = None

    @cached_property
    def element(self) -> Expr:
        """The element at `position`, as a graph whose leaves are that position and loads at byte offsets."""
        position = Expr("position", INT64)
        if self.fetch is None:
            return StorageBlock(position * self.size).load(self.dtype)
        block = StorageBlock((position >> self.count.bit_length() - 1) * self.size)
        return self.fetch(block, position & self.count - 1)


@cache
def get_plain_storage(dtype: DType) -> StorageFormat:
    return StorageFormat(dtype, dtype.size)


ReductionKind = Literal["add", "min", "max", "count"]


class Output(NamedTuple):
    """A value to store or, with `reduction`, to combine with the output's current element.

    With "count", `value` is an index relative to the output's position, and the element there is incremented.
    """

    value: Expr
    storage: StorageFormat
    reduction: ReductionKind | None = None


def get_reduction_identity(reduction: str, dtype: DType) -> float:
    """The initial value of a reduction's accumulator."""
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.low, dtype.high)
    return {"add": 0, "count": 0, "min": high, "max": low}[reduction]


class Program:
    """A kernel's operands are its inputs, then its outputs, then its constants: the graph's arguments and tables."""

    def __init__(self, inputs: Sequence[StorageFormat], outputs: Sequence[Output]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.nodes = walk_graph(output.value for output in outputs)
        self.constants = [node for node in self.nodes if node.op in ("argument", "lookup")]

    @property
    def storages(self) -> tuple[StorageFormat, ...]:
        return (*self.inputs, *(output.storage for output in self.outputs))

    @property
    def constant_arrays(self) -> list[NDArray[Any]]:
        return [node.array for node in self.constants]

    @cached_property
    def structure(self) -> tuple[object, ...]:
        """Equal for programs that differ only in the values of their constants, and so share a kernel."""
        indices = {node: index for index, node in enumerate(self.nodes)}
        instructions = [
            # repr distinguishes -0.0 from 0.0, and lets NaN equal itself.
            (
                node.op,
                node.dtype,
                node.op in ("argument", "lookup") or repr(node.attribute),
                *map(indices.get, node.args),
            )
            for node in self.nodes
        ]
        return self.inputs, *((indices[value], storage, kind) for value, storage, kind in self.outputs), *instructions

    def with_values(self, values: Sequence[Expr]) -> Program:
        return Program(self.inputs, [o._replace(value=v) for o, v in zip(self.outputs, values, strict=True)])

    def rewrite(self, rule: Callable[[Expr], Expr | None]) -> Program:
        return self.with_values(rewrite_graph([output.value for output in self.outputs], rule))


def read_input(slot: int, storage: StorageFormat) -> Expr:
    """The current element of an input."""
    return Expr("input", storage.dtype, (), slot)

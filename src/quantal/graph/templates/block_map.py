"""A template that maps each block of consecutive values to a fixed number of bytes.

The program is sequential code for one block, with counted loops and local arrays. A CPU runs one block in each vector
lane and a GPU one in each thread, so every sum has the same order on every device.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from quantal.dtypes import FLOAT32, INT64, DType
from quantal.graph.expr import Expr, literal, walk_graph
from quantal.graph.program import StorageFormat, get_plain_storage, read_input


@dataclass(frozen=True, eq=False)
class Array:
    """A local array of 32-bit elements. An index is the same for all blocks: a constant, or built from loop indices."""

    builder: BlockBuilder
    dtype: DType
    length: int

    def __getitem__(self, index: Expr | int) -> Expr:
        result = self.builder.create_register(self.dtype)
        self.builder.statements.append(Load(result.slot, self, _to_index(index)))
        return result

    def __setitem__(self, index: Expr | int, value: Expr) -> None:
        assert value.dtype is self.dtype
        self.builder.statements.append(Store(self, _to_index(index), value))

    def load_range(self, start: Expr | int = 0, count: int | None = None) -> list[Expr]:
        """`count` consecutive elements, by default all."""
        return [self[start + offset] for offset in range(self.length if count is None else count)]


def _to_index(index: Expr | int) -> Expr:
    return index if isinstance(index, Expr) else literal(index, INT64)


class Load(NamedTuple):
    """Defines the "input" node with this `slot` as an array element."""

    slot: int
    array: Array
    position: Expr


class Store(NamedTuple):
    array: Array
    position: Expr
    value: Expr


class Loop(NamedTuple):
    """Runs `body` with the "input" node of this `slot` set to each int64 in range(iteration_count)."""

    slot: int
    iteration_count: int
    body: Sequence[Statement]


class Write(NamedTuple):
    """Stores the first `size` bytes of little-endian uint32 `words` at a byte offset of the block's output."""

    offset: int
    size: int
    words: Sequence[Expr]


type Statement = Load | Store | Loop | Write


class BlockBuilder:
    """Collects the statements of a program. `values` holds the block's float32 inputs."""

    def __init__(self, block_size: int) -> None:
        self.statements: list[Statement] = []
        self.arrays: list[Array] = []
        self._slots = itertools.count()
        self.values = self.allocate(FLOAT32, block_size)

    def allocate(self, dtype: DType, length: int) -> Array:
        """A new, uninitialized array."""
        assert dtype.bits == 32
        self.arrays.append(Array(self, dtype, length))
        return self.arrays[-1]

    def create_register(self, dtype: DType) -> Expr:
        return read_input(next(self._slots), get_plain_storage(dtype))

    @contextmanager
    def loop(self, iteration_count: int) -> Iterator[Expr]:
        """Repeat the statements of the `with` body, and yield the loop index. Results leave it only through arrays."""
        index, outer_statements = self.create_register(INT64), self.statements
        self.statements = []
        yield index
        outer_statements.append(Loop(index.slot, iteration_count, self.statements))
        self.statements = outer_statements


def list_expressions(statements: Sequence[Statement]) -> list[Expr]:
    """The root of every graph in `statements`, including those in loops."""
    roots: list[Expr] = []
    for statement in statements:
        match statement:
            case Load(_, _, position):
                roots.append(position)
            case Store(_, position, value):
                roots += position, value
            case Loop(_, _, body):
                roots += list_expressions(body)
            case Write(_, _, words):
                roots += words
    return roots


def count_operations(statements: Sequence[Statement]) -> int:
    """An estimate of the operations that `statements` execute."""
    loops = [statement for statement in statements if isinstance(statement, Loop)]
    nodes = walk_graph(list_expressions([statement for statement in statements if not isinstance(statement, Loop)]))
    own_count = sum(bool(node.args) for node in nodes)
    return own_count + sum(loop.iteration_count * count_operations(loop.body) for loop in loops)


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """The code for one block. Its graphs have literals, but no arguments or lookup tables."""

    input_storage: StorageFormat  # Of plain elements.
    input_value: Expr  # Computes an element of `values` from the stored element, which is input 0.
    values: Array
    arrays: Sequence[Array]
    statements: Sequence[Statement]
    output_bytes: int


@dataclass(frozen=True)
class BlockMap:
    """Runs `program` on each block. The operands are the contiguous input and the contiguous output bytes."""

    kind: ClassVar[str] = "block_map"
    program: BlockProgram
    block_count: int

"""The record that describes a block format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from quantal.dtypes import FLOAT32
from quantal.graph.expr import Expr
from quantal.graph.program import StorageBlock, StorageFormat
from quantal.graph.templates.block_map import Array, BlockBuilder


@dataclass(frozen=True, eq=False)
class BlockCodec(ABC):
    """A format's sizes and decoder. A subclass adds the positions of its fields as attributes.

    The decoders of GGUF's formats perform llama.cpp's float operations in the same order, and give the same bits.
    """

    name: str
    gguf_type: int | None  # The tensor type in a GGUF file.
    block_size: int  # Values in a block.
    block_bytes: int

    @abstractmethod
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """The float32 value at an int64 index in a block."""

    def check_dependencies(self) -> None:
        """Raise QuantalError if decoding needs a package that is not installed."""
        return

    @cached_property
    def storage(self) -> StorageFormat:
        """The format as a kernel input."""
        return StorageFormat(FLOAT32, self.block_bytes, self.block_size, self.decode)


class EncodableCodec(BlockCodec):
    """A format that also has an encoder."""

    @property
    @abstractmethod
    def max_magnitude(self) -> float:
        """The greatest magnitude for which a block's scales are finite. Inputs are clipped to it."""

    @abstractmethod
    def encode(self, builder: BlockBuilder, values: Array) -> None:
        """Emit the statements that compute a block's bytes from its finite float32 `values`."""

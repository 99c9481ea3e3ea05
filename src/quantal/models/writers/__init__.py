"""Streaming writers: they take the names, dtypes and shapes first, and then the data chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quantal.models.tensor_records import count_bytes

type NamedChunk = tuple[str, NDArray[Any]]


class TensorMetadata(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class WriteTask(NamedTuple):
    """Tensors that are computed together. `generate_chunks` yields the chunks of each in C order, with its name."""

    tensors: dict[str, TensorMetadata]
    generate_chunks: Callable[[], Iterable[NamedChunk]]

    @classmethod
    def from_array(cls, name: str, array: NDArray[Any]) -> WriteTask:
        """A task that writes `array` in little-endian byte order."""
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("<")
        metadata = TensorMetadata(array.dtype.name, array.shape)
        return cls({name: metadata}, lambda: [(name, array.astype(dtype, copy=False))])

    @property
    def nbytes(self) -> int:
        return sum(count_bytes(*metadata) for metadata in self.tensors.values())

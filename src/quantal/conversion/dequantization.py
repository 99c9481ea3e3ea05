"""Write tasks that convert a model's tensors to floats."""

from __future__ import annotations

import glob
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import resolve_dtype
from quantal.models.files import FileRegion
from quantal.models.model import Model
from quantal.models.names import NameAllocator
from quantal.models.option_errors import OptionError
from quantal.models.packing import transpose_matrix
from quantal.models.safetensors_format import FORMAT_NAME
from quantal.models.streaming import read_chunks, read_row_chunks
from quantal.models.tensor_records import FLOATS, RawTensor, TensorRecord, is_integer
from quantal.models.writers import NamedChunk, TensorMetadata, WriteTask
from quantal.ops.convert import dequantize
from quantal.tensor import QTensor

COPY_CHUNK_BYTES = 2**22
MAX_LISTED_NAMES = 8


def create_float_tasks(model: Model, names: Collection[str], dtype: str) -> list[WriteTask]:
    """Each tensor as `dtype`. An unquantized one keeps its dtype if `dtype` cannot represent its integers."""
    if unreadable := [name for name in names if name in model.problems]:
        patterns = [glob.escape(name) for name in unreadable]
        if len(patterns) > MAX_LISTED_NAMES:  # One pattern covers a tensor in all numbered blocks.
            patterns = list(dict.fromkeys(re.sub(r"\d+", "*", pattern) for pattern in patterns))
        raise OptionError(
            f"Cannot read tensor {unreadable[0]!r}: {model.problems[unreadable[0]]} "
            f"Unreadable tensors, {len(unreadable)} in all, can be skipped.",
            skip=patterns,
        )
    output_names = _allocate_output_names(model, names)
    return [
        _create_float_task(model, name, output_names[name], dtype)
        if _is_convertible(model.records[name], dtype)
        else _create_copy_task(model, name)
        for name in names
    ]


def create_parameter_task(model: Model, name: str, dtype: str, converts_floats: bool) -> WriteTask:
    """A tensor of a float checkpoint, with the name and the axis order of the model's parameter.

    Quantized weights become `dtype`. Floats do only if `converts_floats`, since models intentionally keep some in a
    wider dtype.
    """
    record = model.records[name]
    if record.is_transposed:
        return _create_transposed_task(model, name, record.origin or name, dtype)
    if record.scaling or (converts_floats if record.raw.dtype in FLOATS else "float" in record.raw.dtype):
        return _create_float_task(model, name, record.origin or name, dtype)
    return _create_copy_task(model, name)


def _allocate_output_names(model: Model, names: Collection[str]) -> dict[str, str]:
    """Names are kept, except that a checkpoint's quantized weight is LAYER.weight."""
    allocator = NameAllocator(reserved=names)
    output_names = {name: allocator.claim(name) for name in names}
    for name in names if model.format == FORMAT_NAME else ():
        record = model.records[name]
        if record.origin and record.origin != name:
            lacks_suffix = record.is_transposed and not record.origin.endswith(".weight")
            output_names[name] = allocator.claim(record.origin + ".weight" * lacks_suffix)
    return output_names


def _is_convertible(record: TensorRecord, dtype: str) -> bool:
    if record.scaling or not record.raw.size or not is_integer(record.raw.dtype):
        return not record.raw.dtype.startswith("complex")
    return max(map(abs, record.raw.compute_min_max())) <= 2 << resolve_dtype(dtype).mantissa_bits


def _create_copy_task(model: Model, name: str) -> WriteTask:
    raw = model.records[name].raw
    # Integers narrower than a byte are widened.
    dtype = raw.dtype if hasattr(np, raw.dtype) or not is_integer(raw.dtype) else model[name].dtype.name

    def generate_chunks() -> Iterator[NamedChunk]:
        if dtype == raw.dtype and isinstance(region := raw.fetch, FileRegion):
            for start in range(0, region.size, COPY_CHUNK_BYTES):
                yield name, region.slice(start, min(COPY_CHUNK_BYTES, region.size - start), "A chunk").read()
        else:
            yield name, raw.fetch() if dtype == raw.dtype else model[name]

    return WriteTask({name: TensorMetadata(dtype, raw.shape)}, generate_chunks)


def _create_float_task(model: Model, name: str, output_name: str, dtype: str) -> WriteTask:
    def generate_chunks() -> Iterator[NamedChunk]:
        for chunk in read_chunks(model, name):
            yield output_name, _convert_chunk(name, chunk, dtype)

    return WriteTask({output_name: TensorMetadata(dtype, model.records[name].raw.shape)}, generate_chunks)


def _create_transposed_task(model: Model, name: str, output_name: str, dtype: str) -> WriteTask:
    """For a matrix, or a stack of matrices."""
    *batch_shape, row_count, column_count = model.records[name].raw.shape

    def generate_chunks() -> Iterator[NamedChunk]:
        for matrices in read_row_chunks(model, name) if batch_shape else [[model[name]]]:
            for matrix in matrices:
                yield output_name, transpose_matrix(_convert_chunk(name, matrix, dtype))

    return WriteTask({output_name: TensorMetadata(dtype, (*batch_shape, column_count, row_count))}, generate_chunks)


def _convert_chunk(name: str, chunk: Any, dtype: str) -> NDArray[Any]:
    """Raises if a finite value would become infinite."""
    if isinstance(chunk, np.ndarray) and chunk.dtype.name == dtype:
        return chunk
    values: NDArray[Any] = dequantize(chunk, dtype)
    is_narrowed = dtype != "float32" or (isinstance(chunk, np.ndarray) and chunk.dtype == np.float64)
    if is_narrowed and values.size and not all(map(math.isfinite, RawTensor.from_array(values).compute_min_max())):
        exact = dequantize(chunk) if isinstance(chunk, QTensor) else chunk
        if (overflowed := np.extract(np.isinf(values) & np.isfinite(exact), exact)).size:
            cause = f"Tensor {name!r} holds {float(overflowed[0]):.3g}, which is outside the range of {dtype}."
            if exact.dtype == np.float64 and np.abs(overflowed).max() > np.finfo(np.float32).max:
                raise OptionError(cause, skip=[glob.escape(name)])
            raise OptionError(cause, dtype="float32")
    return values

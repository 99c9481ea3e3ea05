"""Reads a stored tensor in chunks, so that memory does not grow with the tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from quantal.errors import QuantalError
from quantal.models.model import Model, add_error_context, widen_operand
from quantal.models.tensor_records import BITS, LazyQParams, RawTensor, TensorRecord
from quantal.params import BlockFormat

CHUNK_ELEMENTS = 2**21  # Large enough to amortize the cost of a call, and small enough to stay in the cache.


def read_row_chunks(model: Model, name: str, row_multiple: int = 1) -> Iterator[Any]:
    """The tensor `name` as QTensors or arrays of consecutive rows, in a dtype that the operators accept.

    Each chunk but the last has a multiple of `row_multiple` rows, and about CHUNK_ELEMENTS elements if rows allow.
    """
    record = model.records[name]
    try:
        for chunk in _split_rows(record, row_multiple):
            yield widen_operand(chunk.read(), record)
    except QuantalError as error:
        raise add_error_context(error, f"Cannot read tensor {name!r}") from None


def read_chunks(model: Model, name: str) -> Iterator[Any]:
    """Like `read_row_chunks`, but also splits long rows: the chunks, flattened, are the tensor in C order."""
    for rows in read_row_chunks(model, name):
        yield from (rows[index] if index else rows for index in _generate_chunk_indices(rows.shape))


def read_paired_chunks(first: Model, first_name: str, second: Model, second_name: str) -> Iterator[tuple[Any, Any]]:
    """`read_row_chunks` for two tensors of one shape, split at the same rows."""
    multiple = math.lcm(_get_row_multiple(first.records[first_name]), _get_row_multiple(second.records[second_name]))
    return zip(
        read_row_chunks(first, first_name, multiple), read_row_chunks(second, second_name, multiple), strict=True
    )


def _generate_chunk_indices(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    if math.prod(shape) <= CHUNK_ELEMENTS:
        yield ()
    elif step := CHUNK_ELEMENTS // math.prod(shape[1:]):
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _generate_chunk_indices(shape[1:]))


def _split_rows(record: TensorRecord, row_multiple: int) -> Iterator[TensorRecord]:
    raw, scaling = record.raw, record.scaling
    if record.problem or raw.size <= CHUNK_ELEMENTS:
        yield record
        return
    row_count, row_elements = raw.shape[0], math.prod(raw.shape[1:])
    rows_per_scale = _get_rows_per_scale(scaling, len(raw.shape)) if isinstance(scaling, LazyQParams) else None
    multiple = math.lcm(row_multiple, _get_row_multiple(record))
    step = max(CHUNK_ELEMENTS // row_elements // multiple, 1) * multiple

    raw = raw.prefetch()
    parameters = _prefetch_parameters(scaling) if isinstance(scaling, LazyQParams) and rows_per_scale else {}
    for start in range(0, row_count, step):
        stop = min(start + step, row_count)
        if isinstance(scaling, LazyQParams) and rows_per_scale:
            first, last = start // rows_per_scale, -(-stop // rows_per_scale)
            sliced: dict[str, Any] = {field: grid.slice_rows(first, last) for field, grid in parameters.items()}
            yield TensorRecord(raw.slice_rows(start, stop), replace(scaling, **sliced))
        else:
            yield TensorRecord(raw.slice_rows(start, stop), scaling)


def _get_row_multiple(record: TensorRecord) -> int:
    """Any multiple of this many rows starts at a byte boundary, at a storage block and at a block of scales."""
    shape, scaling = record.raw.shape, record.scaling
    if isinstance(scaling, BlockFormat):
        return scaling.block_size if len(shape) == 1 else 1
    row_multiple = 1 if math.prod(shape[1:]) % 8 == 0 else 8
    if scaling is None:
        return row_multiple
    has_packed_zero_points = isinstance(scaling.zero_point, RawTensor) and BITS.get(scaling.zero_point.dtype, 8) < 8
    return (_get_rows_per_scale(scaling, len(shape)) or 1) * (8 if has_packed_zero_points else row_multiple)


def _get_rows_per_scale(scaling: LazyQParams, rank: int) -> int | None:
    """None if the scales do not vary along axis 0."""
    if scaling.block is not None:
        return scaling.block[0] if scaling.scale.shape[0] > 1 else None
    return 1 if scaling.axis in (0, -rank) else None


def _prefetch_parameters(scaling: LazyQParams) -> dict[str, RawTensor]:
    parameters = {"scale": scaling.scale.prefetch()}
    if isinstance(zero_point := scaling.zero_point, RawTensor) and zero_point.size > 1:
        parameters["zero_point"] = zero_point.reshape(*scaling.scale.shape).prefetch()
    return parameters

"""TFLite weights whose bytes are not their codes in C order: sparse, shuffled, or indices into lookup tables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import get_numpy_dtype
from quantal.errors import QuantalError
from quantal.models.files import CorruptFileError, FileRegion
from quantal.models.readers.flatbuffer import Flatbuffer, Table
from quantal.models.readers.layouts import densify_sparse
from quantal.models.readers.tflite_graph import Tensor
from quantal.models.readers.tflite_schema import DIMENSION, SPARSE_INDEX_DTYPES, SPARSITY
from quantal.models.tensor_records import BITS, RawTensor, parse_shape

DECODE_HEADER_BYTES = 16


def densify_weights(values: RawTensor, sparsity: Table, shape: tuple[int, ...]) -> RawTensor:
    order = parse_shape(sparsity.read_numbers(SPARSITY.traversal_order, "i"), "traversal_order")
    blocked_axes = parse_shape(sparsity.read_numbers(SPARSITY.block_map, "i"), "block_map")
    if (
        sorted(order) != list(range(len(shape) + len(blocked_axes)))
        or sparsity.count_tables(SPARSITY.dimensions) != len(order)
        or not set(blocked_axes) <= set(range(len(shape)))
    ):
        raise CorruptFileError(f"Its sparse traversal {order} and block map {blocked_axes} do not fit shape {shape}")
    levels = sparsity.read_tables(SPARSITY.dimensions)
    return densify_sparse(values, shape, lambda: _compute_sparse_positions(order, blocked_axes, levels, shape))


def _compute_sparse_positions(
    order: tuple[int, ...], blocked_axes: tuple[int, ...], levels: list[Table], shape: tuple[int, ...]
) -> NDArray[np.int64]:
    """Return the flat index of each stored value. Each level of the traversal is dense, or compressed as in CSR."""
    # The axes after the tensor's own index the inside of a block, so a blocked axis has a stride of a whole block.
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked_axes:
        size = levels[order.index(len(extents))].read_number(DIMENSION.size, "i")
        if size < 1 or extents[axis] % size:
            raise CorruptFileError(f"Its sparse blocks of {size} do not divide shape {shape}")
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.read_number(DIMENSION.is_sparse, "B"):
            segments = _read_sparse_indices(level, DIMENSION.segments_type, DIMENSION.segments)
            indices = _read_sparse_indices(level, DIMENSION.indices_type, DIMENSION.indices)
            lengths = np.diff(segments)
            is_valid = lengths.size == positions.size and lengths.sum() == indices.size and (lengths >= 0).all()
            if not is_valid or ((indices < 0) | (indices >= extents[axis])).any():
                raise CorruptFileError(f"The sparse indices of its axis {axis} do not fit shape {shape}")
            positions = np.repeat(positions, lengths) + indices * strides[axis]
        elif max(positions.size, 1) * extents[axis] > math.prod(shape):
            raise CorruptFileError(f"Its sparse indices refer to more elements than shape {shape} has")
        else:
            positions = np.add.outer(positions, np.arange(extents[axis]) * strides[axis]).reshape(-1)
    return positions


def _read_sparse_indices(level: Table, type_slot: int, slot: int) -> NDArray[np.int64]:
    dtype, table = SPARSE_INDEX_DTYPES.get(level.read_number(type_slot, "B")), level.read_table(slot)
    if not dtype or not table:
        raise CorruptFileError("A sparse axis has no indices")
    return table.find_vector(0, np.dtype(dtype).itemsize).read().view(dtype).astype(np.int64)


def unshuffle_weights(raw: RawTensor) -> RawTensor:
    """Undo FULLY_CONNECTED's SHUFFLED4x16INT8: consecutive tiles of 4 rows by 16 columns, with the top bit flipped."""
    if raw.dtype != "uint8" or len(raw.shape) != 2 or raw.shape[0] % 4 or raw.shape[1] % 16:
        raise CorruptFileError(f"It declares the 4x16 shuffled format, but is {raw.dtype} of shape {raw.shape}")
    tiled_shape = (raw.shape[0] // 4, raw.shape[1] // 16, 4, 16)
    return RawTensor.from_callable(
        raw.dtype, raw.shape, raw.nbytes, lambda: raw.read_array().reshape(tiled_shape).swapaxes(1, 2) ^ 0x80
    )


def decode_lookup_indices(encoded: Tensor, ancillary: Tensor, decoded: Tensor, quantized_axis: int | None) -> RawTensor:
    """Evaluate TFLite Micro's TFLM_DECODE, where `ancillary` has a header and one table, or one for each channel."""
    header = ancillary.data.read_bytes(0, DECODE_HEADER_BYTES, "The header for TFLM_DECODE")
    method, header_version, table_version, table_size = header[0], header[1], header[4], header[6]
    axis, bits = header[5] >> 4, header[5] & 7
    if (method, header_version, table_version) != (0, 1, 1) or BITS.get(decoded.dtype, 0) < 8:
        raise QuantalError(
            f"It is {decoded.dtype} compressed for TFLM_DECODE with method {method}, version {header_version}. Quantal "
            "decodes only lookup tables of version 1. Use the uncompressed model."
        )
    shape, size, dtype = decoded.shape, math.prod(decoded.shape), get_numpy_dtype(decoded.dtype)
    table_count = (ancillary.data.size - DECODE_HEADER_BYTES) // max(table_size * dtype.itemsize, 1)
    # Early writers left `axis` at 0 and used the quantized axis, so two different axes are ambiguous.
    has_channel_tables = shape[axis : axis + 1] == (table_count,) and (axis or not quantized_axis)
    if (
        not bits
        or not table_size
        or encoded.data.size * 8 < size * bits
        or not (table_count == 1 or has_channel_tables)
    ):
        raise CorruptFileError(f"Its {bits}-bit indices and {table_count} lookup tables do not fit shape {shape}")

    def decode() -> NDArray[Any]:
        index_bits = np.unpackbits(encoded.data.read(), count=size * bits).reshape(size, bits)
        indices = (np.packbits(index_bits, axis=1) >> 8 - bits).reshape(shape)
        if indices.max(initial=0) >= table_size:
            raise CorruptFileError(f"It has index {indices.max()} for a lookup table of {table_size} entries")
        data = ancillary.data.read()[DECODE_HEADER_BYTES:][: table_count * table_size * dtype.itemsize]
        channels = np.arange(table_count).reshape(-1, *[1] * (len(shape) - axis - 1)) if table_count > 1 else 0
        return np.asarray(data.view(dtype).reshape(table_count, table_size)[channels, indices])

    return RawTensor.from_callable(decoded.dtype, shape, encoded.data.size + ancillary.data.size, decode)


def list_compressed_tensors(metadata: FileRegion) -> set[tuple[int, int]]:
    """Return the subgraph index and tensor index of each entry in TFLite Micro's older COMPRESSION_METADATA."""
    subgraphs_slot, tensors_slot, index_slot = 1, 0, 0
    return {
        (subgraph_index, entry.read_number(index_slot, "i"))
        for subgraph_index, subgraph in enumerate(Flatbuffer(metadata).read_root().read_tables(subgraphs_slot))
        for entry in subgraph.read_tables(tensors_slot)
    }

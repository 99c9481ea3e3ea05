"""The launch descriptor: the words that tell the launcher which function to run, and on which kind of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Layout
from quantal.backends.cpu.threads import get_thread_pool
from quantal.backends.llvm.builder import POINTER
from quantal.backends.llvm.jit import MachineCode
from quantal.backends.llvm.ndarray_abi import LaunchDescriptor
from quantal.dtypes import INT64, to_numpy_dtype
from quantal.graph.loop_nest import FLAT_EXTENT, LoopNest

IN_PLACE, MAY_FLUSH = 1, 2  # The flags of a launch.
# Special values of OperandField.RANK.
ANY_CONTIGUOUS = -1  # A C-contiguous array. All of them have one shape, whose size is the batch size.
RAW_ADDRESS = -2  # An int: the address of an array whose layout the caller has checked.
SCRATCH_ALIGNMENT = 64
# A range function processes the work items from `begin` to `end`. Its parameters are: the descriptor's parameters,
# the arrays' addresses, the thread's scratch memory, begin, end, and the flags.
RANGE_FUNCTION_PARAMETERS = (POINTER, POINTER, POINTER, INT64, INT64, INT64)

type Parameter = int | NDArray[Any] | MachineCode  # Arrays and code are passed by address.


class DescriptorField(IntEnum):
    """The header. A record for each operand follows, then the expected dimensions, and then the parameters.

    A dimension is an extent and a stride. An extent of -n stands for n times the batch size, which the first such array
    determines. Without one, the batch size is 1.
    """

    RANGE_FUNCTION = 0
    THREAD_POOL = 1
    OPERAND_COUNT = 2
    INPUT_COUNT = 3
    FLAGS = 4
    SCRATCH_SIZE = 5  # In bytes, for each thread.
    PARAMETERS_OFFSET = 6  # In words.
    MIN_BATCH_SIZE = 7
    # The fields of Partition.
    ITEM_COUNT = 8
    CHUNK_SIZE = 9
    MIN_ITEMS_PER_THREAD = 10
    MIN_LONG_CALL_ITEMS = 11


class OperandField(IntEnum):
    TYPE = 0
    DTYPE = 1  # The address of an ndarray's dtype, or a DLDataType.
    EXPORT_FUNCTION = 2  # This and the next are those of a NativeExport, or 0.
    REJECTS = 3
    RANK = 4
    SPAN_BEGIN = 5  # The range of the array's bytes, relative to its first element.
    SPAN_END = 6  # For a batch size of 0.
    SPAN_STEP = 7  # The increase of SPAN_END with the batch size.
    MAY_ALIAS_OUTPUT = 8  # Whether each element is read only in the iteration that writes the output at its address.


class Partition(NamedTuple):
    """How the work items are split into chunks and threads."""

    item_count: int  # For a batch size of 1.
    chunk_size: int  # 0 is all items on one thread, and a fraction of `min_items_per_thread` on several.
    min_items_per_thread: int
    min_long_call_items: int  # A shorter call keeps the GIL, and ignores MAY_FLUSH.


def build_launch_descriptor(
    range_function: MachineCode,
    layouts: Sequence[Layout],
    input_count: int,
    partition: Partition,
    parameters: Sequence[Parameter],
    flags: int = 0,
    scratch_size: int = 0,
    aliasable_slots: Sequence[int] = (),
    nest: LoopNest | None = None,
) -> LaunchDescriptor:
    """`nest` is that of an elementwise kernel."""
    owners: list[object] = [range_function, *parameters]
    records: list[int] = []
    dimensions: list[int] = []
    for slot, layout in enumerate(layouts):
        (adapter, dtype, shape, strides), rank = layout, len(layout.shape)
        is_new = nest is not None and nest.output_is_new and slot == len(layouts) - 1
        if adapter is NUMPY:
            owners.append(numpy_dtype := to_numpy_dtype(dtype))
            records += id(np.ndarray), id(numpy_dtype), 0, 0
            strides = tuple([stride * dtype.size for stride in strides])
        elif export := adapter.get_native_export(dtype, slot >= input_count, is_new):
            owners.append(export)
            rejects = id(export.rejects) if export.rejects else 0
            records += id(export.array_type), export.dtype_word, export.function_address, rejects
        else:
            records += id(int), 0, 0, 0
            rank = RAW_ADDRESS
        if nest and nest.shape == (FLAT_EXTENT,) and shape:
            records += ANY_CONTIGUOUS, 0, 0, dtype.size
        else:
            (begin, end), step = layout.span, 0
            if multiple := nest and nest.accesses[slot].batch_multiple:
                step = multiple * layout.strides[0] * dtype.size
                end, shape = end - shape[0] // multiple * step, (-multiple, *shape[1:])
            records += rank, begin, end, step
            for dimension in zip(shape, strides, strict=True) if rank != RAW_ADDRESS else ():
                dimensions += dimension
        records.append(int(slot in aliasable_slots))
    header = [
        range_function.address,
        get_thread_pool().address,
        len(layouts),
        input_count,
        flags,
        -(-scratch_size // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT,
        len(DescriptorField) + len(records) + len(dimensions),
        nest.batch_size if nest else 0,
        *partition,
    ]
    words = [*header, *records, *dimensions, *map(_encode_parameter, parameters)]
    descriptor = np.array(words, np.int64).view(LaunchDescriptor)
    descriptor.owners = tuple(owners)
    return descriptor


def _encode_parameter(parameter: Parameter) -> int:
    if isinstance(parameter, np.ndarray):
        return int(parameter.__array_interface__["data"][0])
    return parameter.address if isinstance(parameter, MachineCode) else parameter

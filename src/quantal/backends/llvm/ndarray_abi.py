"""The fields of an ndarray that generated code reads."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from quantal.errors import QuantalError

# Byte offsets in PyArrayObject. They are part of NumPy 2's ABI, and are checked when this module is imported.
TYPE_FIELD = object.__basicsize__ - 8
DATA_FIELD, RANK_FIELD, SHAPE_FIELD, STRIDES_FIELD, _, DTYPE_FIELD, FLAGS_FIELD = range(
    TYPE_FIELD + 8, TYPE_FIELD + 64, 8
)
WRITEABLE = 0x400


class LaunchDescriptor(np.ndarray[Any, np.dtype[np.int64]]):
    """The `self` argument of a native function: an array of 64-bit words."""

    owners: tuple[object, ...]  # Keeps alive the objects whose addresses the words hold.


def check_field_offsets() -> None:
    """Raise QuantalError unless the fields of a sample array are at the offsets above."""
    sample = np.zeros((3, 10), np.int16)[1:, ::2]

    def read_word(offset: int) -> int:
        return ctypes.c_int64.from_address(id(sample) + offset).value

    def read_int(offset: int) -> int:
        return ctypes.c_int.from_address(id(sample) + offset).value

    def read_dimensions(offset: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * sample.ndim).from_address(read_word(offset)))

    # The pointers are dereferenced only after the fields on both sides of them have matched.
    if not (
        read_word(TYPE_FIELD) == id(np.ndarray)
        and read_word(DATA_FIELD) == sample.__array_interface__["data"][0]
        and read_int(RANK_FIELD) == sample.ndim
        and read_word(DTYPE_FIELD) == id(sample.dtype)
        and read_int(FLAGS_FIELD) == sample.flags.num
        and sample.flags.num & WRITEABLE
        and read_dimensions(SHAPE_FIELD) == sample.shape
        and read_dimensions(STRIDES_FIELD) == sample.strides
    ):
        raise QuantalError(
            f"The ndarray of NumPy {np.__version__} has a memory layout that Quantal's kernels cannot read. "
            "Use NumPy 2 on a 64-bit build of CPython, or upgrade Quantal."
        )


check_field_offsets()

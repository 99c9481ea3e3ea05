"""The native function that launches a CUDA kernel. Through ctypes, that would take a quarter of a small call's time.

It is a METH_FASTCALL function whose `self` is a LaunchDescriptor. Its arguments are a stream and then the operands:
an int for each address, and a zero-dimensional ndarray for each value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from quantal.backends.base import Status
from quantal.backends.llvm import ndarray_abi as fields
from quantal.backends.llvm.builder import POINTER, Function, Value
from quantal.backends.llvm.native_function import NativeFunction, call_python, load_array_data
from quantal.backends.llvm.ndarray_abi import LaunchDescriptor
from quantal.backends.llvm.target_machine import create_target_machine
from quantal.dtypes import INT32, INT64

# Besides a Status, it returns one of these, or the negated code of the driver's error.
CAPTURED = 100  # The launch was captured in a CUDA graph.
OTHER_CONTEXT = 101  # Nothing was launched, since the thread is not in the kernel's context.
DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuLaunchKernel", "cuStreamIsCapturing")


class _DescriptorField(IntEnum):
    """The descriptor's first words. One follows for each parameter: an operand's value type, or a fixed argument."""

    GET_CONTEXT = 0
    LAUNCH = 1
    IS_CAPTURING = 2
    CONTEXT = 3
    FUNCTION = 4
    GROUP_COUNT = 5
    GROUP_SIZE = 6
    SHARED_BYTES = 7
    PARAMETER_COUNT = 8
    NDARRAY_TYPE = 9


def _build_launcher_ir() -> str:
    f = Function("launch_cuda_kernel", POINTER, [POINTER, POINTER, INT64])
    descriptor, arguments, argument_count = f.parameters
    words, operand_count, driver_result = load_array_data(descriptor), argument_count - 1, f.allocate("i64")

    def return_if(condition: Value, status: Value | int) -> None:
        with f.emit_if(condition):
            f.ret(call_python(f, "PyLong_FromSsize_t", POINTER, f.constant(0).coerce(status)))

    def call_driver(field: _DescriptorField, *args: Value) -> Value:
        return f.call(words.index_word(field).load(POINTER), INT32, *args).convert("sext", INT64)

    def convert_integer(argument: Value) -> Value:
        return call_python(f, "PyLong_AsUnsignedLongLongMask", INT64, argument)

    addresses, pointers = (f.emit(f"alloca i64, {words[_DescriptorField.PARAMETER_COUNT]}", POINTER) for _ in range(2))
    with f.emit_for_range(words[_DescriptorField.PARAMETER_COUNT]) as slot:
        pointers.index_word(slot).store(words.index_word(slot + len(_DescriptorField)))
    with f.emit_for_range(operand_count) as slot:
        argument, dtype = arguments.index_word(slot + 1).load(POINTER), words[slot + len(_DescriptorField)]
        with f.emit_if(dtype.equals(0)) as otherwise:
            addresses.index_word(slot).store(convert_integer(argument))
            pointers.index_word(slot).store(addresses.index_word(slot))
            otherwise()
            return_if(
                (argument + fields.TYPE_FIELD).load().not_equals(words[_DescriptorField.NDARRAY_TYPE]), Status.MISMATCH
            )
            has_axes = (argument + fields.RANK_FIELD).load(INT32).not_equals(0)
            return_if(has_axes | (argument + fields.DTYPE_FIELD).load().not_equals(dtype), Status.MISMATCH)
            pointers.index_word(slot).store(load_array_data(argument))

    driver_result.store(f.constant(0))
    call_driver(_DescriptorField.GET_CONTEXT, driver_result)
    return_if(driver_result.load().not_equals(words[_DescriptorField.CONTEXT]), OTHER_CONTEXT)
    stream, one = convert_integer(arguments.load(POINTER)), f.constant(1, INT32)
    group_count, size = (
        words[field].convert("trunc", INT32) for field in (_DescriptorField.GROUP_COUNT, _DescriptorField.GROUP_SIZE)
    )
    shape = group_count, one, one, size, one, one, words[_DescriptorField.SHARED_BYTES].convert("trunc", INT32)
    thread_state = call_python(f, "PyEval_SaveThread", POINTER)  # The launch may block on a full queue.
    error = call_driver(
        _DescriptorField.LAUNCH, words[_DescriptorField.FUNCTION], *shape, stream, pointers, f.constant(0)
    )
    call_python(f, "PyEval_RestoreThread", None, thread_state)
    return_if(error.not_equals(0) | stream.equals(0), -error)  # The default stream cannot be captured.
    error = call_driver(_DescriptorField.IS_CAPTURING, stream, driver_result)
    return_if(error.not_equals(0) | driver_result.load(INT32).equals(0), -error)
    f.ret(call_python(f, "PyLong_FromSsize_t", POINTER, f.constant(CAPTURED)))
    return str(f)


@cache
def _get_native_launcher() -> NativeFunction:
    return NativeFunction(create_target_machine(), _build_launcher_ir(), "launch_cuda_kernel")


def create_native_launcher(
    header: Sequence[int], value_types: Sequence[np.dtype[Any] | None], fixed_arguments: Sequence[int | bytes]
) -> Callable[..., int]:
    """`header` has the addresses of DRIVER_FUNCTIONS, the context, the function, and the launch's three sizes."""
    dtype_ids = [0 if dtype is None else id(dtype) for dtype in value_types]
    values = [
        int.from_bytes(argument, "little") if type(argument) is bytes else int(argument) for argument in fixed_arguments
    ]
    words = [*header, len(dtype_ids) + len(values), id(np.ndarray), *dtype_ids, *values]
    descriptor = np.array(words, np.uint64).view(LaunchDescriptor)
    descriptor.owners = (value_types,)
    return _get_native_launcher().bind_descriptor(descriptor)

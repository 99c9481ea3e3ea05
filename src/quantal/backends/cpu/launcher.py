"""The native function that Python calls for every CPU kernel: it checks the arrays and runs chunks on threads.

It is a METH_FASTCALL function whose `self` is a launch descriptor and whose arguments are the arrays. It reads each
array's address on every call, and rejects an array that does not match the descriptor before any work starts.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from quantal.arrays.adapter import MIN_ADDRESS
from quantal.arrays.dlpack import CPU_DEVICE, DLTensor
from quantal.backends.base import Status
from quantal.backends.cpu.launch_descriptor import (
    ANY_CONTIGUOUS,
    IN_PLACE,
    MAY_FLUSH,
    RAW_ADDRESS,
    SCRATCH_ALIGNMENT,
    DescriptorField,
    OperandField,
)
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.threads import PoolField, build_pool_functions
from quantal.backends.llvm import ndarray_abi as fields
from quantal.backends.llvm.builder import POINTER, Function, Value, Variable, format_module
from quantal.backends.llvm.native_function import call_python, load_array_data
from quantal.dtypes import BOOL, INT32, INT64

CHUNKS_PER_THREAD = 2  # The minimum number, so that other threads can claim the chunks of a delayed thread.


class _JobField(IntEnum):
    """The state of one call, on the calling thread's stack."""

    DESCRIPTOR = 0
    ADDRESSES = 1
    SCRATCH = 2
    FLAGS = 3
    ITEM_COUNT = 4
    CHUNK_SIZE = 5
    NEXT_CHUNK = 6


def generate_launcher_ir(target: Target) -> str:
    """A module whose function "launch" is the launcher."""
    run_chunks = _build_run_chunks(target)
    return format_module(*build_pool_functions(target), run_chunks, _LauncherBuilder(target, run_chunks).f)


def _build_run_chunks(target: Target) -> Function:
    """The task of each thread: claim chunks, and call the range function on them, until none is left."""
    f = Function("run_chunks", None, [POINTER, INT64])
    job, thread_index = f.parameters
    words, addresses = job.load_pointer(_JobField.DESCRIPTOR), job.load_pointer(_JobField.ADDRESSES)
    flags = job[_JobField.FLAGS]
    item_count, chunk_size = job[_JobField.ITEM_COUNT], job[_JobField.CHUNK_SIZE]
    scratch = job.load_pointer(_JobField.SCRATCH) + thread_index * words[DescriptorField.SCRATCH_SIZE]
    with f.emit_if(words[DescriptorField.SCRATCH_SIZE] > 0, is_rare=True):
        scratch.store(f.constant(0))
    chunk_index = Variable(f.constant(0))
    with target.set_float_mode(f, (flags & MAY_FLUSH).not_equals(0)), f.emit_loop() as continue_if:
        with f.emit_if(chunk_size < item_count, is_rare=True):
            chunk_index.set(job.index_word(_JobField.NEXT_CHUNK).update_atomic("add", 1))
        begin = chunk_index.get() * chunk_size
        continue_if(begin < item_count)
        end = (begin + chunk_size).minimum(item_count)
        _call_range_function(words, addresses, scratch, begin, end, flags)
        continue_if(end < item_count)
    f.ret()
    return f


def _call_range_function(words: Value, *arguments: Value) -> None:
    parameters = words.index_word(words[DescriptorField.PARAMETERS_OFFSET])
    words.f.call(words.load_pointer(DescriptorField.RANGE_FUNCTION), None, parameters, *arguments)


def _load_type(argument: Value) -> Value:
    return (argument + fields.TYPE_FIELD).load()


def _load_dimensions(array: Value, rank_offset: int, shape_offset: int, strides_offset: int) -> list[Value]:
    rank = (array + rank_offset).load(INT32).convert("sext", INT64)
    return [rank, (array + shape_offset).load(POINTER), (array + strides_offset).load(POINTER)]


class _ArrayView(NamedTuple):
    """What an ndarray and a DLTensor have in common."""

    address: Variable
    rank: Variable  # Negative until the first assignment.
    shape: Variable
    strides: Variable
    dense_stride: Variable  # Of the last axis of an ANY_CONTIGUOUS array, in the unit of `strides`.

    @classmethod
    def declare(cls, f: Function) -> _ArrayView:
        integer, pointer = f.constant(-1), Value(f, "null", POINTER)
        return cls(*map(Variable, (integer, integer, pointer, pointer, integer)))

    def assign(self, values: Sequence[Value]) -> None:
        for field, value in zip(self, values, strict=True):
            field.set(value)


class _LauncherBuilder:
    def __init__(self, target: Target, run_chunks: Function) -> None:
        self.f = f = Function("launch", POINTER, [POINTER, POINTER, INT64])
        descriptor, self.arguments, argument_count = f.parameters
        self.words = words = load_array_data(descriptor)
        self.operand_count = words[DescriptorField.OPERAND_COUNT]
        self.addresses = f.emit(f"alloca i64, {self.operand_count}", POINTER)
        self._return_if(argument_count.not_equals(self.operand_count), Status.MISMATCH)
        self.batch_size = self._check_arrays()
        self._require(self.batch_size >= words[DescriptorField.MIN_BATCH_SIZE])
        self.item_count = words[DescriptorField.ITEM_COUNT] * self.batch_size
        is_long_call = self.item_count >= words[DescriptorField.MIN_LONG_CALL_ITEMS]
        flags = is_long_call.select(words[DescriptorField.FLAGS], 0) | self._check_overlap()
        has_one_chunk = (self.item_count > 0) & (
            words[DescriptorField.CHUNK_SIZE] | words[DescriptorField.SCRATCH_SIZE]
        ).equals(0)
        with f.emit_if(has_one_chunk & ~is_long_call):  # A short call needs no job.
            with target.set_float_mode(f, f.constant(0, BOOL)):
                _call_range_function(
                    words, self.addresses, Value(f, "null", POINTER), f.constant(0), self.item_count, flags
                )
            self._return_status(Status.DONE)
        thread_count, chunk_size = self._partition_items()
        allocation = self._allocate_scratch(thread_count)
        scratch = allocation + (-allocation.to_integer() & SCRATCH_ALIGNMENT - 1)
        job = f.allocate_scratch(8 * len(_JobField))
        job_values = words, self.addresses, scratch, flags, self.item_count, chunk_size, f.constant(0)
        for field, value in zip(_JobField, job_values, strict=True):
            job.index_word(field).store(value)

        thread_state = Variable(job)
        with f.emit_if(is_long_call, is_rare=True):
            thread_state.set(call_python(f, "PyEval_SaveThread", POINTER))
        with f.emit_if(thread_count > 1, is_rare=True) as otherwise:
            pool = words.load_pointer(DescriptorField.THREAD_POOL)
            f.call("run_parallel", None, pool, run_chunks.get_pointer(), job, thread_count)
            otherwise()
            f.call(run_chunks.name, None, job, f.constant(0))
        with f.emit_if(is_long_call, is_rare=True):
            call_python(f, "PyEval_RestoreThread", None, thread_state.get())
        with f.emit_if(allocation.to_integer().not_equals(0), is_rare=True):
            call_python(f, "PyMem_Free", None, allocation)
        self._return_status(Status.DONE)

    def _return_status(self, status: Status) -> None:
        self.f.ret(call_python(self.f, "PyLong_FromSsize_t", POINTER, self.f.constant(status)))

    def _return_if(self, condition: Value, status: Status) -> None:
        with self.f.emit_if(condition, is_rare=True):
            self._return_status(status)

    def _get_record(self, slot: Value) -> Value:
        return self.words.index_word(slot * len(OperandField) + len(DescriptorField))

    def _require(self, condition: Value) -> None:
        self._return_if(~condition, Status.MISMATCH)

    def _check_arrays(self) -> Value:
        """Compare each argument with its record, and store its address. Returns the batch size."""
        f, expected = self.f, Variable(self._get_record(self.operand_count))
        batch_size = Variable(f.constant(-1))
        view, first_flat_view = _ArrayView.declare(f), _ArrayView.declare(f)
        with f.emit_for_range(self.operand_count) as slot:
            array, record = self.arguments.load_pointer(slot), self._get_record(slot)
            rank = record[OperandField.RANK]
            with f.emit_if(rank.equals(RAW_ADDRESS), is_rare=True) as if_array:
                self._require(_load_type(array).equals(record[OperandField.TYPE]))
                self.addresses.index_word(slot).store(call_python(f, "PyLong_AsUnsignedLongLongMask", INT64, array))
                if_array()
                with f.emit_if(record[OperandField.EXPORT_FUNCTION].equals(0)) as if_exported:
                    view.assign(self._read_ndarray(array, record, slot))
                    if_exported()
                    view.assign(self._export_array(array, record))
                self.addresses.index_word(slot).store(view.address.get())
                with f.emit_if(rank.equals(ANY_CONTIGUOUS)) as if_fixed:
                    with f.emit_if(first_flat_view.rank.get() < 0):
                        first_flat_view.assign([field.get() for field in view])
                    batch_size.set(self._check_flat_array(view, first_flat_view))
                    if_fixed()
                    self._check_dimensions(view, rank, expected, batch_size)
        return (batch_size.get() < 0).select(f.constant(1), batch_size.get())

    def _read_ndarray(self, array: Value, record: Value, slot: Value) -> list[Value]:
        """Check its type, and return the fields of an _ArrayView."""
        self._require(_load_type(array).equals(record[OperandField.TYPE]))
        self._require((array + fields.DTYPE_FIELD).load().equals(record[OperandField.DTYPE]))
        is_read_only = ((array + fields.FLAGS_FIELD).load(INT32) & fields.WRITEABLE).equals(0)
        self._return_if(is_read_only & (slot >= self.words[DescriptorField.INPUT_COUNT]), Status.READ_ONLY)
        dimensions = _load_dimensions(array, fields.RANK_FIELD, fields.SHAPE_FIELD, fields.STRIDES_FIELD)
        return [(array + fields.DATA_FIELD).load(), *dimensions, record[OperandField.SPAN_STEP]]

    def _export_array(self, array: Value, record: Value) -> list[Value]:
        """Like `_read_ndarray`, through DLPack. The general path reports why an array cannot be exported."""
        f, tensor = self.f, self.f.allocate_scratch(ctypes.sizeof(DLTensor))
        self._require(call_python(f, "PyType_IsSubtype", INT32, _load_type(array), record[OperandField.TYPE]) > 0)
        with f.emit_if(record[OperandField.REJECTS].not_equals(0)):
            result = call_python(f, "PyObject_CallOneArg", POINTER, record[OperandField.REJECTS], array)
            with f.emit_if(result.to_integer().equals(0), is_rare=True):
                f.ret(result)
            is_rejected = call_python(f, "PyObject_IsTrue", INT32, result)
            call_python(f, "Py_DecRef", None, result)
            self._require(is_rejected.equals(0))
        error = f.call(record.load_pointer(OperandField.EXPORT_FUNCTION), INT32, array, tensor)
        with f.emit_if(error.not_equals(0), is_rare=True):
            call_python(f, "PyErr_Clear", None)
            self._return_status(Status.MISMATCH)
        address = (tensor + DLTensor.data.offset).load() + (tensor + DLTensor.byte_offset.offset).load()
        dtype_word = (tensor + DLTensor.type_code.offset).load(INT32).convert("zext", INT64)
        is_on_cpu = (tensor + DLTensor.device.offset).load(INT32).equals(CPU_DEVICE)
        self._require(is_on_cpu & dtype_word.equals(record[OperandField.DTYPE]) & (address >= MIN_ADDRESS))
        dimensions = _load_dimensions(tensor, DLTensor.rank.offset, DLTensor.shape.offset, DLTensor.strides.offset)
        return [address, *dimensions, f.constant(1)]

    def _check_dimensions(self, view: _ArrayView, rank: Value, expected: Variable, batch_size: Variable) -> None:
        """Compare with the extents and strides at `expected`, and advance it past them."""
        self._require(view.rank.get().equals(rank))
        with self.f.emit_for_range(rank) as axis:
            extent = expected.get()[0]
            with self.f.emit_if((extent < 0) & (batch_size.get() < 0)):
                batch_size.set(view.shape.get()[axis] // -extent)
            self._check_axis(view, axis, (extent < 0).select(-extent * batch_size.get(), extent), expected.get()[1])
            expected.set(expected.get().index_word(2))

    def _check_flat_array(self, view: _ArrayView, reference: _ArrayView) -> Value:
        """Require C order and the shape of `reference`. Returns the number of elements."""
        rank, size = reference.rank.get(), Variable(self.f.constant(1))
        self._require(view.rank.get().equals(rank))
        with self.f.emit_for_range(rank) as index:
            axis = rank - 1 - index
            extent = reference.shape.get()[axis]
            self._check_axis(view, axis, extent, size.get() * view.dense_stride.get())
            size.set(size.get() * extent)
        return size.get()

    def _check_axis(self, view: _ArrayView, axis: Value, extent: Value, stride: Value) -> None:
        self._require(view.shape.get()[axis].equals(extent) & ((extent <= 1) | view.strides.get()[axis].equals(stride)))

    def _check_overlap(self) -> Value:
        """IN_PLACE if the last output is one of the inputs. Any other outputs are always newly allocated."""
        f, flags = self.f, Variable(self.f.constant(0))

        def get_span(slot: Value) -> tuple[Value, Value, Value]:
            address, record = self.addresses[slot], self._get_record(slot)
            end = record[OperandField.SPAN_END] + record[OperandField.SPAN_STEP] * self.batch_size
            return address, address + record[OperandField.SPAN_BEGIN], address + end

        output, output_begin, output_end = get_span(self.operand_count - 1)
        with f.emit_for_range(self.words[DescriptorField.INPUT_COUNT]) as slot:
            address, begin, end = get_span(slot)
            with f.emit_if((begin < output_end) & (output_begin < end), is_rare=True):
                may_alias = self._get_record(slot)[OperandField.MAY_ALIAS_OUTPUT]
                self._return_if(address.not_equals(output) | may_alias.equals(0), Status.OVERLAP)
                flags.set(f.constant(IN_PLACE))
        return flags.get()

    def _partition_items(self) -> tuple[Value, Value]:
        """The number of threads, and the number of items in a chunk."""
        f, words = self.f, self.words
        min_items, fixed_size = words[DescriptorField.MIN_ITEMS_PER_THREAD], words[DescriptorField.CHUNK_SIZE]
        thread_count, chunk_size = Variable(f.constant(1)), Variable(self.item_count)
        with f.emit_if(self.item_count >= min_items * 2, is_rare=True):
            thread_limit = words.load_pointer(DescriptorField.THREAD_POOL)[PoolField.THREAD_LIMIT]
            thread_count.set((self.item_count // min_items).minimum(thread_limit))
            chunk_size.set((thread_limit > 1).select((min_items // CHUNKS_PER_THREAD).maximum(1), self.item_count))
        return thread_count.get(), (fixed_size > 0).select(fixed_size, chunk_size.get())

    def _allocate_scratch(self, thread_count: Value) -> Value:
        """The scratch memory of all threads, or a null pointer if there is none. A failure raises MemoryError."""
        f, size = self.f, self.words[DescriptorField.SCRATCH_SIZE]
        allocation = Variable(Value(f, "null", POINTER))
        with f.emit_if(size > 0, is_rare=True):
            allocation.set(call_python(f, "PyMem_Malloc", POINTER, size * thread_count + SCRATCH_ALIGNMENT))
            with f.emit_if(allocation.get().to_integer().equals(0), is_rare=True):
                f.ret(call_python(f, "PyErr_NoMemory", POINTER))
        return allocation.get()

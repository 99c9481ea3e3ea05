"""Queues, events and the kinds of memory that pyopencl's arrays have."""

import numpy as np
import pytest

import quantal as qt

from support import assert_same, require_device

require_device("opencl")

import pyopencl as cl  # noqa: E402
import pyopencl.array  # noqa: E402
import pyopencl.tools  # noqa: E402

X = np.random.default_rng(0).standard_normal(4096, np.float32)


@pytest.fixture
def x(load_library):
    return load_library("pyopencl").from_numpy(X)


def test_result_has_the_queue_and_allocator_of_its_input(x):
    other = cl.CommandQueue(x.context)
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(other))

    for array in (x, x.with_queue(other), cl.array.to_device(other, X, pool), x):
        result = qt.relu(array)

        assert (result.queue, result.allocator) == (array.queue, array.allocator)
        assert_same(result.get(), qt.relu(X))


def test_a_kernel_waits_for_its_inputs_and_the_caller_does_not(x):
    other, user_event = cl.CommandQueue(x.context), cl.UserEvent(x.context)
    delayed = cl.array.zeros(other, X.shape, X.dtype)
    qt.add(x, delayed).finish()
    delayed.add_event(cl.enqueue_copy(other, delayed.data, x.data, wait_for=[user_event, *delayed.events]))

    result = qt.add(x, delayed)
    user_event.set_status(cl.command_execution_status.COMPLETE)
    x.queue.flush(), other.flush()

    assert_same(result.get(cl.CommandQueue(x.context)), X + X)


def test_overlap_through_a_sub_buffer(x):
    byte_offset = x.queue.device.mem_base_addr_align // 8
    length = X.size - byte_offset // 4
    sub_array = cl.array.Array(x.queue, length, X.dtype, data=x.data.get_sub_region(byte_offset, 4 * length))

    qt.relu(x[:length], out=sub_array)

    assert_same(sub_array.get(), qt.relu(X[:length]))


def test_a_buffer_over_unaligned_host_memory(x):
    buffer = cl.Buffer(x.context, cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_ONLY, hostbuf=X[1:])
    array = cl.array.Array(x.queue, X.size - 1, X.dtype, data=buffer)

    assert_same(qt.relu(array).get(), qt.relu(X[1:]))
    with pytest.raises(qt.QuantalError, match="read-only"):
        qt.relu(array, out=array)


def test_shared_virtual_memory(x):
    if not cl.characterize.has_coarse_grain_buffer_svm(x.queue.device):
        pytest.skip("The device has no shared virtual memory")
    array = cl.array.to_device(x.queue, X, cl.tools.SVMAllocator(x.context, queue=x.queue))

    assert_same(qt.relu(array[3:]).get(), qt.relu(X[3:]))


def test_invalid_arrays_raise(x):
    in_other_context = cl.array.to_device(cl.CommandQueue(cl.Context(x.context.devices)), X)
    with pytest.raises(qt.QuantalError, match="in one context"):
        qt.add(x, in_other_context)
    with pytest.raises(qt.QuantalError, match="with_queue"):
        qt.relu(x.with_queue(None))
    with pytest.raises(qt.QuantalError, match="not a multiple of its element size"):
        qt.relu(cl.array.Array(x.queue, 9, X.dtype, data=x.data, offset=2))

"""A pool of native worker threads, which never take the GIL. An idle worker spins briefly, and then sleeps on a lock.

`run_parallel(pool, task, job, thread_count)` calls `task(job, thread_index)` on the calling thread and on up to
`thread_count - 1` workers. A worker joins by taking a ticket. Before the caller returns, it withdraws the remaining
tickets and waits for the workers that took one, so no worker can access a job after its call has returned.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from quantal.backends.cpu.target import Target
from quantal.backends.cpu.thread_count import get_default_thread_count
from quantal.backends.llvm.builder import POINTER, Function, Value, Variable
from quantal.backends.llvm.native_function import call_python, make_immortal
from quantal.dtypes import INT32, INT64

MAX_THREAD_COUNT = 256
_SPIN_COUNT = 2000  # About 50 microseconds, which is what waking a sleeping thread takes.
_TICKET = 1 << 32
_ACTIVE_MASK = _TICKET - 1


class PoolField(IntEnum):
    """The first words of the pool. A record for each thread follows; record 0 is the caller's."""

    THREAD_LIMIT = 0
    IS_BUSY = 1  # Whether a call owns the workers. A concurrent call runs on its own thread alone.
    RECORD_COUNT = 2  # The records in use.
    STATE = 3  # The tickets left times _TICKET, plus the number of workers in the job.
    TASK = 4
    JOB = 5


class _ThreadField(IntEnum):
    POOL = 0
    IS_SLEEPING = 1  # The thread that clears it in another's record releases that record's lock.
    LOCK = 2


class ThreadPool:
    def __init__(self) -> None:
        self._words = np.zeros(len(PoolField) + MAX_THREAD_COUNT * len(_ThreadField), np.int64)
        self.address: int = self._words.__array_interface__["data"][0]
        self._thread_limit = 0
        self.set_thread_limit(get_default_thread_count())
        make_immortal(self)  # Workers run until the process exits.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._discard_workers)

    def set_thread_limit(self, thread_limit: int) -> int:
        """Returns the previous limit."""
        previous_limit, self._thread_limit = self._thread_limit, thread_limit
        self._words[PoolField.THREAD_LIMIT] = min(thread_limit, MAX_THREAD_COUNT)
        return previous_limit

    def _discard_workers(self) -> None:
        self._words[PoolField.IS_BUSY :] = 0


_pools: dict[None, ThreadPool] = {}


def get_thread_pool() -> ThreadPool:
    """The one pool of this process. `setdefault` is atomic, so concurrent first calls get the same one."""
    return _pools.get(None) or _pools.setdefault(None, ThreadPool())


def build_pool_functions(target: Target) -> list[Function]:
    """The function "run_parallel", and the workers' main function."""
    worker = _build_worker(target)
    return [_build_run_parallel(target, worker), worker]


def _get_record(pool: Value, index: Value | int) -> Value:
    return pool.index_word(index * len(_ThreadField) + len(PoolField))


def _emit_wait(target: Target, record: Value, is_ready: Callable[[], Value]) -> None:
    """Spin, and then sleep, until `is_ready` holds. The thread that makes it true must then use `_emit_wake`."""
    f, is_sleeping = record.f, record.index_word(_ThreadField.IS_SLEEPING)
    spin_count = Variable(f.constant(0))
    with f.emit_loop() as continue_if:
        continue_if(~is_ready())
        target.emit_spin_hint(f)
        spin_count.set(spin_count.get() + 1)
        with f.emit_if(spin_count.get() >= _SPIN_COUNT):
            is_sleeping.update_atomic("xchg", 1)
            with f.emit_if(is_ready()):
                # If the flag is already clear, another thread is releasing the lock, which must be acquired again.
                continue_if(is_sleeping.update_atomic("xchg", 0).equals(0))
            _emit_acquire(record.load_pointer(_ThreadField.LOCK))
            spin_count.set(f.constant(0))


def _emit_wake(record: Value) -> None:
    with record.f.emit_if(record.index_word(_ThreadField.IS_SLEEPING).update_atomic("xchg", 0).not_equals(0)):
        call_python(record.f, "PyThread_release_lock", None, record.load_pointer(_ThreadField.LOCK))


def _emit_acquire(lock: Value) -> None:
    call_python(lock.f, "PyThread_acquire_lock", INT32, lock, lock.f.constant(1, INT32))


def _build_worker(target: Target) -> Function:
    f = Function("run_worker", None, [POINTER])
    (record,) = f.parameters
    pool = record.load_pointer(_ThreadField.POOL)
    state = pool.index_word(PoolField.STATE)
    with f.emit_loop():
        _emit_wait(target, record, lambda: state.load_atomic() >= _TICKET)
        current = state.load_atomic()
        with f.emit_if(current >= _TICKET), f.emit_if(state.compare_exchange(current, current - (_TICKET - 1))):
            f.call(pool.load_pointer(PoolField.TASK), None, pool.load_pointer(PoolField.JOB), current >> 32)
            with f.emit_if(state.update_atomic("sub", 1).equals(1)):
                _emit_wake(_get_record(pool, 0))
    return f


def _build_run_parallel(target: Target, worker: Function) -> Function:
    f = Function("run_parallel", None, [POINTER, POINTER, POINTER, INT64])
    pool, task, job, thread_count = f.parameters
    is_busy, state = pool.index_word(PoolField.IS_BUSY), pool.index_word(PoolField.STATE)
    with f.emit_if(is_busy.update_atomic("xchg", 1).not_equals(0)):
        f.call(task, None, job, f.constant(0))
        f.ret()
    _emit_start_workers(pool, thread_count, worker)
    thread_count = thread_count.minimum(pool[PoolField.RECORD_COUNT]).maximum(1)
    pool.index_word(PoolField.TASK).store(task)
    pool.index_word(PoolField.JOB).store(job)
    state.update_atomic("xchg", (thread_count - 1) * _TICKET)
    with f.emit_for_range(thread_count, start=f.constant(1)) as index:
        _emit_wake(_get_record(pool, index))
    f.call(task, None, job, f.constant(0))
    state.update_atomic("and", _ACTIVE_MASK)
    _emit_wait(target, _get_record(pool, 0), lambda: state.load_atomic().equals(0))
    is_busy.update_atomic("xchg", 0)
    f.ret()
    return f


def _emit_start_workers(pool: Value, thread_count: Value, worker: Function) -> None:
    """Initialize records until there are `thread_count`, or until the system cannot start another thread."""
    f = pool.f
    with f.emit_loop() as continue_if:
        index = pool[PoolField.RECORD_COUNT]
        continue_if(index < thread_count)
        record = _get_record(pool, index)
        with f.emit_if(record[_ThreadField.LOCK].equals(0)):
            lock = call_python(f, "PyThread_allocate_lock", POINTER)
            continue_if(lock.to_integer().not_equals(0))
            _emit_acquire(lock)
            record.index_word(_ThreadField.LOCK).store(lock)
            record.index_word(_ThreadField.POOL).store(pool)
        with f.emit_if(index > 0):
            continue_if(call_python(f, "PyThread_start_new_thread", INT64, worker.get_pointer(), record).not_equals(-1))
        pool.index_word(PoolField.RECORD_COUNT).store(index + 1)

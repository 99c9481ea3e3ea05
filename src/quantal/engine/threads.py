"""How many threads the CPU's kernels may use."""

from __future__ import annotations

from quantal.errors import QuantalError
from quantal.params import parse_integer


def set_threads(count: int | None) -> int:
    """Limit the threads that a CPU kernel may use, including the calling thread. Results do not depend on it.

    Args:
        count: The limit. None restores the default: the smallest of the number of cores that the process may use (or
            PYTHON_CPU_COUNT), its container's CPU quota, and OMP_NUM_THREADS.

    Returns:
        The previous limit.

    Raises:
        QuantalError: If `count` is not an integer of at least 1.
    """
    from quantal.backends.cpu.thread_count import get_default_thread_count
    from quantal.backends.cpu.threads import get_thread_pool

    thread_count = get_default_thread_count() if count is None else parse_integer(count, "count")
    if thread_count < 1:
        raise QuantalError(f"count is {thread_count}. Pass 1 or more threads, or None for the default.")
    return get_thread_pool().set_thread_limit(thread_count)

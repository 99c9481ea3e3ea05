"""Threads, forks, signals, interpreter exit and memory use. Each test runs in its own interpreter."""

import os
import subprocess
import sys
import textwrap

import pytest

from support import require_device

PRELUDE = """
import numpy as np, quantal as qt
P = qt.QParams("int8", 0.5, 1)
LARGE = np.full(2**23, 3, np.float32)
qt.set_threads(3)
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


def run_script(script, prelude=PRELUDE):
    """Run `script` in a new interpreter. It must exit with status 0 before the timeout, and write nothing to stderr."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(script)]
    environment = os.environ | {"MALLOC_PERTURB_": "165"}  # glibc then overwrites freed memory.
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@needs_fork
def test_opencl_call_after_a_fork_raises():
    require_device("opencl")
    run_script("""
        import os
        qt.relu(LARGE[:4], device="opencl")
        if not os.fork():
            try:
                qt.relu(LARGE[:4], device="opencl")
            except qt.QuantalError as error:
                os._exit("forked" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
    """)


def test_concurrent_calls_during_compilation_and_specialization():
    run_script("""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        barrier, codes = threading.Barrier(8), np.arange(2**16).astype(np.int8)
        scaled = qt.fuse(lambda x, gain: x * gain)

        def run_operators(thread_index):
            barrier.wait()
            assert (qt.quantize(LARGE, qt.QParams("int8", 1, thread_index)).codes == 3 + thread_index).all()
            for iteration in range(60):  # Enough to trigger specialization.
                t = qt.QTensor(codes, qt.QParams("int8", 1))
                assert (qt.relu(t, to=t.params).codes == np.maximum(codes, 0)).all()
                assert scaled(t[:3], 1000 * thread_index + iteration)[2] == 2 * (1000 * thread_index + iteration)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run_operators, range(8)))
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux's mmap address selection")
def test_linking_when_the_free_pages_are_gigabytes_apart():
    """This happens after CUDA has reserved its address space."""
    run_script("""
        import ctypes, mmap
        libc, size, GAP_DISTANCE = ctypes.CDLL(None), ctypes.c_size_t, 3 << 30
        libc.mmap.restype = size
        def reserve_memory(count):
            return libc.mmap(size(0), size(count), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, size(0))

        qt.quantize([1.0], P)
        start = reserve_memory(16 * GAP_DISTANCE)
        for _ in range(100_000):  # Fill the gaps that would be used first.
            if reserve_memory(mmap.PAGESIZE) < start:
                break
        for gap in range(1, 16):
            libc.munmap(size(start + gap * GAP_DISTANCE), size(mmap.PAGESIZE))

        assert qt.relu6([7.0]).tolist() == [6] and qt.logistic([0.0]).tolist() == [0.5]
    """)


def test_evicted_kernels_are_freed_safely():
    run_script("""
        import gc
        from quantal.engine.devices import get_cpu_backend
        get_cpu_backend().kernels.capacity = 2
        gc.disable()  # Objects that survive a collection are reordered, which would hide a wrong order of finalizers.
        retained_plan = qt.plan(qt.relu, [-1, 2])
        for power in range(2, 20):
            assert qt.fuse(lambda x: x**power)(np.int8([2])) == 2**power  # A call on bytes is part of a cycle.
            if power % 6 == 0:
                for length in range(1100):  # Exceeds the capacity of the dispatch caches.
                    qt.dequantize(LARGE[:length])
                gc.collect()
        assert retained_plan().tolist() == [0, 2]
    """)


@needs_fork
def test_a_fork_after_threads_have_started_and_while_one_compiles():
    run_script("""
        import os, signal, threading
        qt.quantize(LARGE, P)
        is_done = False

        def compile_kernels():
            for power in range(2, 65):
                if not is_done:
                    qt.fuse(lambda x: x**power)(LARGE)

        thread = threading.Thread(target=compile_kernels)
        thread.start()
        for _ in range(6):
            if not os.fork():
                signal.alarm(60)
                os._exit(int(not (qt.quantize(LARGE, P, rounding="floor").codes == 7).all()))
            assert os.wait()[1] == 0
        is_done = True
        thread.join()
    """)


def test_tensors_and_operators_can_be_sent_to_another_process():
    run_script("""
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        t = qt.quantize([[1, 2, 3]], qt.QParams("int4", [[0.5, 1]], block=(1, 2)))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            assert pool.submit(qt.dequantize, t[:, 1:]).result().tolist() == [[2, 3]]
            assert pool.submit(qt.multiply, t, t, to=P).result().codes.tolist() == [[3, 9, 19]]
            assert pool.submit(qt.relu, t).result().tolist() == [[1, 2, 3]]
            assert isinstance(pool.submit(qt.quantize, 1).exception(), qt.QuantalError)
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer")
def test_keyboard_interrupt_stops_all_writes_and_the_next_call_works():
    run_script("""
        import signal, time
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        out = qt.quantize(LARGE, P).codes
        for attempt in range(1, 30):
            try:
                signal.setitimer(signal.ITIMER_REAL, attempt * 2e-4)
                while True:
                    qt.quantize(LARGE, P, out=out)
            except KeyboardInterrupt:
                out[:] = 0
                time.sleep(0.005)
                assert not out.any()
        assert (qt.quantize(LARGE, P).codes == 7).all()
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no interval timer")
def test_keyboard_interrupt_during_compilation_causes_no_later_crash():
    run_script("""
        import gc, os, signal
        qt.relu([1.0])
        os.environ["QUANTAL_CACHE_DIR"] = "off"
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def interrupt_compilation(power):
            try:
                signal.setitimer(signal.ITIMER_REAL, power * 5e-4)
                qt.fuse(lambda x: x**power)([1.0])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                last_error = error  # This makes a reference cycle with the frames that hold LLVM's objects.

        for power in range(2, 30):
            interrupt_compilation(power)
            gc.collect()
        assert qt.fuse(lambda x: x**3)([2.0]) == 8
    """)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_cached_kernel_uses_under_200_kilobytes():
    output = run_script("""
        import mmap, os, pathlib
        os.environ["QUANTAL_CACHE_DIR"] = "off"
        for power in range(2, 52):
            qt.fuse(lambda x: x**power)([1.0])
            if power in (11, 51):
                print(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
    """)

    first_size, last_size = map(int, output.split())
    assert (last_size - first_size) / 40 < 200_000


def test_exit_with_work_in_flight():
    output = run_script("""
        import atexit, threading
        has_started = threading.Event()

        def quantize_forever():
            while True:
                qt.quantize(LARGE, P)
                has_started.set()

        threading.Thread(target=quantize_forever, daemon=True).start()
        has_started.wait()
        qt.set_threads(5)
        atexit.register(lambda: print(qt.dequantize(qt.quantize(LARGE, P)).min()))
    """)

    assert output == "3.0\n"


def test_importing_loads_no_compiler_and_no_optional_library():
    output = run_script(
        "print(sorted({'llvmlite', 'ml_dtypes', 'torch', 'pyopencl', 'onnx'} & set(sys.modules)))",
        prelude="import sys, quantal\n",
    )

    assert output == "[]\n"

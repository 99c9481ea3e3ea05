"""The launcher and its thread pool, and the default number of threads."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantal as qt
from quantal.arrays import NUMPY
from quantal.backends.base import Status
from quantal.backends.cpu.template_function import TemplateFunction
from quantal.backends.cpu.thread_count import get_default_thread_count, read_cpu_quota
from quantal.backends.llvm import ndarray_abi
from quantal.dtypes import FLOAT32
from quantal.engine.devices import get_cpu_backend
from quantal.graph.program import Output, Program, get_plain_storage, read_input

from support import assert_same, import_peer

THREADED_SIZE = 1_500_000


def bind_counting_kernel(item_count, scratch_size=8):
    """A kernel that adds 1 to output[item, 0], and stores its scratch address in output[item, 1]."""
    backend = get_cpu_backend()

    def generate_ir():
        kernel = TemplateFunction(backend.target)
        with kernel.f.emit_for_range(kernel.end, kernel.begin) as item:
            record = kernel.get_address(1).index_word(item * 2)
            record.update_atomic("add", 1)
            record.index_word(1).store(kernel.scratch)
        kernel.f.ret()
        return str(kernel.f)

    code = backend.compile_kernel("counting kernel", generate_ir)
    layouts = [NUMPY.get_layout(np.empty((item_count, 2), np.int64))] * 2
    return backend.bind_kernel(code, layouts, item_count, 1000, scratch_size=scratch_size, chunk_size=7)


def test_each_item_runs_once_and_is_complete_when_the_call_returns(set_threads):
    kernel, source = bind_counting_kernel(3000), np.zeros((3000, 2), np.int64)
    set_threads(5)

    def call_repeatedly(_):
        output = np.zeros_like(source)
        for call_count in range(1, 300):
            assert kernel(source, output) == Status.DONE
            assert (output[:, 0] == call_count).all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call_repeatedly, range(3)))


def test_each_worker_has_its_own_scratch_memory(set_threads):
    kernel, source = bind_counting_kernel(10**6, scratch_size=100), np.zeros((10**6, 2), np.int64)
    output, deadline = np.zeros_like(source), time.monotonic() + 60
    set_threads(2)

    while output[:, 1].min() == output[:, 1].max():
        assert time.monotonic() < deadline
        kernel(source, output)

    assert (output[:, 1].min() % 64, np.ptp(output[:, 1])) == (0, 128)


def test_no_worker_writes_after_an_early_return(set_threads):
    kernel, source = bind_counting_kernel(3000), np.zeros((3000, 2), np.int64)
    output, memory, read_only = np.zeros_like(source), np.zeros((3001, 2), np.int64), np.zeros_like(source)
    read_only.setflags(write=False)
    set_threads(4)

    for _ in range(500):
        assert kernel(source, output) == Status.DONE  # This leaves the workers spinning.
        assert kernel(memory[1:], memory[:-1]) == Status.OVERLAP
        assert kernel(source, read_only) == Status.READ_ONLY
        assert kernel(source, memory) == kernel(source.view(float), memory[1:]) == kernel(source) == Status.MISMATCH
    time.sleep(0.01)

    assert not memory.any() and not read_only.any() and (output[:, 0] == 500).all()


def test_scratch_memory_that_cannot_be_allocated_raises():
    arrays = np.zeros((2, 10, 2), np.int64)

    with pytest.raises(MemoryError):
        bind_counting_kernel(10, scratch_size=2**60)(*arrays)


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_an_overlapping_out_on_threads(library, set_threads, rng):
    wrap_array = np.asarray if library == "numpy" else import_peer("torch").from_numpy
    source = rng.standard_normal((THREADED_SIZE // 1024, 1024), np.float32)
    expected = source - source[0]
    set_threads(3)

    for _ in range(25):
        x = wrap_array(source.copy())
        qt.subtract(x, x[0], out=x)
        assert np.array_equal(x, expected)


def test_a_flat_kernel_takes_any_common_contiguous_shape(set_threads, rng):
    storage, factor = get_plain_storage(FLOAT32), np.array(2, np.float32)
    program = Program([storage] * 2, [Output(read_input(0, storage) * read_input(1, storage), storage)])
    layouts = [NUMPY.get_layout(np.empty(shape, np.float32)) for shape in (3, (), 3)]
    kernel = get_cpu_backend().bind_flat(program, layouts, [False, True, False])
    set_threads(2)

    for shape in [(0,), (), (7, 9), (THREADED_SIZE + 1,)]:
        x = np.array(rng.random(shape), np.float32)
        expected = x * factor
        assert kernel(x, factor, x) == Status.DONE
        assert_same(x, expected)
    assert kernel(x[1:], factor, x[:-1]) == Status.OVERLAP
    assert kernel(x[:6], factor, x[6:12].reshape(2, 3)) == kernel(x[:6], factor, x[6:11]) == Status.MISMATCH
    assert kernel(x[:6:2], factor, x[6:9]) == Status.MISMATCH


@pytest.mark.parametrize("field", ["DATA_FIELD", "RANK_FIELD", "DTYPE_FIELD", "FLAGS_FIELD"])
def test_another_ndarray_layout_is_detected(field, monkeypatch):
    monkeypatch.setattr(ndarray_abi, field, ndarray_abi.TYPE_FIELD)

    with pytest.raises(qt.QuantalError, match="memory layout"):
        ndarray_abi.check_field_offsets()


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cpu_quota_of_a_container(membership, files, expected, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": f"5:memory:/other\n{membership}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    assert read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(
    "setting, quota, expected",
    [("3", None, 3), ("4,2", 6, 4), ("9", 5, 5), ("99", None, 16), ("0", None, 16), ("x", 2, 2)],
)
def test_the_default_thread_count_is_the_smallest_limit(setting, quota, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16, raising=False)
    monkeypatch.setattr("quantal.backends.cpu.thread_count.read_cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)

    assert get_default_thread_count() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_python_cpu_count_applies_before_python_3_13(monkeypatch):
    monkeypatch.delattr(os, "process_cpu_count", raising=False)
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")

    assert get_default_thread_count() == 1

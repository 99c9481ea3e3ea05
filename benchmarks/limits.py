"""Throughput relative to the memory's bandwidth, the speed-up from a second thread, and the cost of first use."""

from __future__ import annotations

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from timeit import timeit

import cv2
import numpy as np
import torch
from timing import describe_processor, measure_best_times, print_table

import quantal as qt
from quantal.backends.cpu.target_selection import get_host_target
from quantal.backends.llvm.jit import MachineCode

RNG = np.random.default_rng(2)
PARAMS, OUTPUT_PARAMS = qt.QParams("int8", 0.0213, -3), qt.QParams("int8", 0.047, 7)

# Reads and writes as much as a conversion does, with an integer resize in place of its arithmetic.
PLAIN_LOOP_IR = """
define void @loop(ptr %source, ptr %target, i64 %count) {{
entry:
  br label %step
step:
  %at = phi i64 [0, %entry], [%next, %step]
  %from = getelementptr i{0}, ptr %source, i64 %at
  %to = getelementptr i{1}, ptr %target, i64 %at
  %read = load <32 x i{0}>, ptr %from, align 1
  %resized = {2} <32 x i{0}> %read to <32 x i{1}>
  store <32 x i{1}> %resized, ptr %to, align 1
  %next = add i64 %at, 32
  %more = icmp ult i64 %next, %count
  br i1 %more, label %step, label %done
done:
  ret void
}}
"""

FIRST_USE_SCRIPT = """
import time, numpy as np
start = time.perf_counter()
import quantal as qt
x = np.ones(1000, np.float32)
t = qt.quantize(x, qt.QParams("int8", 0.1))
qt.dequantize(t)
for call in (lambda: 0, lambda: qt.multiply(t, t, to=t.params), lambda: qt.logistic(t), lambda: qt.gelu(x)):
    call()
    print(time.perf_counter() - start)
    start = time.perf_counter()
"""


def create_operations(size):
    """The operator, its input and its options, by name."""
    x = RNG.standard_normal(size, np.float32)
    tensor, int16_tensor = qt.quantize(x, PARAMS), qt.quantize(x, qt.QParams("int16", 0.001))
    return {
        "quantize": (qt.quantize, x, {"to": PARAMS}),
        "dequantize": (qt.dequantize, tensor, {}),
        "dequantize to float16": (qt.dequantize, tensor, {"to": "float16"}),
        "dequantize int16": (qt.dequantize, int16_tensor, {}),
        "requantize": (qt.requantize, tensor, {"to": OUTPUT_PARAMS}),
        "logistic, a table": (qt.logistic, tensor, {"to": OUTPUT_PARAMS}),
        "gelu of float32": (qt.gelu, x, {}),
    }


def get_array(tensor):
    return tensor.codes if isinstance(tensor, qt.QTensor) else tensor


def measure_bandwidth(size=2**24):
    for name, (operator, x, options) in list(create_operations(size).items())[:-1]:
        source, out = get_array(x), get_array(operator(x, **options))
        resize = {-1: "trunc", 0: "bitcast", 1: "zext"}[np.sign(out.itemsize - source.itemsize)]
        code = MachineCode(
            PLAIN_LOOP_IR.format(8 * source.itemsize, 8 * out.itemsize, resize), "loop", get_host_target().machine
        )
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(code.address)
        calls = {
            "quantal": qt.plan(operator, x, out=out, **options),
            "plain": partial(loop, source.ctypes.data, out.ctypes.data, size),
        }
        quantal_rate, plain_rate = (
            (source.nbytes + out.nbytes) / t / 1e3 for t in measure_best_times(calls, 0.4).values()
        )
        yield name, quantal_rate, plain_rate, quantal_rate / plain_rate


def measure_thread_scaling():
    for size in (30_000, 300_000, 600_000, 1_500_000, 3_000_000, 16_000_000):
        row = [f"{size:,}"]
        for name in ("quantize", "dequantize", "requantize", "gelu of float32"):
            operator, x, options = create_operations(size)[name]
            plan = qt.plan(operator, x, out=get_array(operator(x, **options)), **options)
            row.append(statistics.median(measure_median_time(plan, 1) / measure_median_time(plan, 2) for _ in range(7)))
        yield row


def measure_median_time(plan, threads):
    """The median time in seconds. The minimum would hide the wake-up latency of worker threads."""
    qt.set_threads(threads)
    times, deadline = [], time.perf_counter() + 0.04
    while (start := time.perf_counter()) < deadline:
        plan()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_first_use():
    def measure_processes(cache_directory):
        environment = os.environ | {"QUANTAL_CACHE_DIR": cache_directory}
        command = [sys.executable, "-c", FIRST_USE_SCRIPT]
        runs = [subprocess.check_output(command, text=True, env=environment).split() for _ in range(7)]
        return np.median(np.array(runs, float), axis=0) * 1e3

    with tempfile.TemporaryDirectory() as cache_directory:
        cold_times, warm_times = measure_processes("off"), measure_processes(cache_directory)
    names = ["import, quantize and dequantize", "then multiply", "then logistic", "then gelu"]
    return zip(names, cold_times, warm_times, strict=True)


def measure_new_shapes():
    """The median time of a call whose row count is new, and of the same call later. Each row has 64 elements."""
    x = RNG.standard_normal((512, 64), np.float32)
    tensor, channels = torch.from_numpy(x), qt.calibrate(x, axis=1)
    rows, weights = qt.quantize(x, qt.calibrate(x, axis=0)), qt.quantize(x[:64], PARAMS)
    calls = {
        "quantize": lambda count: qt.quantize(x[:count], PARAMS),
        "quantize a torch tensor": lambda count: qt.quantize(tensor[:count], PARAMS),
        "quantize by column": lambda count: qt.quantize(x[:count], channels),
        "add a row": lambda count: qt.add(x[:count], x[0]),
        "slice and dequantize by row": lambda count: qt.dequantize(rows[:count]),
        "quantize, runtime=xnnpack": lambda count: qt.quantize(x[:count], PARAMS, runtime="xnnpack"),
        "quantize_dynamic by row": lambda count: qt.quantize_dynamic(x[:count], axis=0),
        "matmul": lambda count: qt.matmul(rows[:count], weights, to=PARAMS),
    }
    for name, call in calls.items():
        times = [[timeit(partial(call, count), number=1) for count in range(32, 400)] for _ in range(2)]
        yield name, *(np.median(times, axis=1) * 1e6).tolist()


def measure_camera_frames():
    mean, deviation = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
    normalize = qt.fuse(lambda pixel: (pixel - mean) / deviation)
    table = normalize(np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3), to=PARAMS).codes
    for shape in ((224, 224, 3), (1080, 1920, 3)):
        frame, out = RNG.integers(0, 256, shape, np.uint8), np.empty(shape, np.int8)
        calls = {"quantal": qt.plan(normalize, frame, to=PARAMS, out=out), "lut": partial(cv2.LUT, frame, table, out)}
        quantal_time, opencv_time = measure_best_times(calls, 0.3).values()
        yield shape, quantal_time, opencv_time, opencv_time / quantal_time


if __name__ == "__main__":
    qt.set_threads(1)
    cv2.setNumThreads(1)
    print(describe_processor())
    print_table(["16 million elements", "Quantal, GB/s", "plain loop", "ratio"], measure_bandwidth())
    print_table(["150,000 elements", "Quantal, GB/s", "plain loop", "ratio"], measure_bandwidth(150_016))
    print_table(["camera frame", "Quantal, µs", "cv2.LUT", "ratio"], measure_camera_frames())
    print_table(["speed-up from two threads", "quantize", "dequantize", "requantize", "gelu"], measure_thread_scaling())
    print_table(["row count, µs", "new", "seen before"], measure_new_shapes())
    print_table(["first use, ms", "no cache", "warm cache"], measure_first_use())

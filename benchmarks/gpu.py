"""Quantal on a GPU, against a device copy and PyTorch: python benchmarks/gpu.py

It measures the devices that are present: CUDA needs PyTorch built for it, and OpenCL needs pyopencl.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from timing import describe_processor, print_table

import quantal as qt
from quantal.engine.devices import list_gpus

if importlib.util.find_spec("torch"):
    import torch
else:
    torch = None
warnings.filterwarnings("ignore", message=".*quantiz")  # PyTorch's quantized types are deprecated.


class Case(NamedTuple):
    name: str
    operator: Callable
    inputs: tuple  # A QParams for codes, and None for floats.
    to: qt.QParams | None
    formula: Callable = lambda x: x  # On PyTorch's floats.


@qt.fuse
def gate(a, b):
    return qt.hard_swish(a * b) + a


def generate_cases(rng):
    def generate_params(axis=None):
        size = None if axis is None else 256
        return qt.QParams("int8", rng.uniform(0.02, 0.05, size), rng.integers(-20, 20, size), axis=axis)

    granularities = {"per tensor": generate_params(), "NCHW": generate_params(1), "NHWC": generate_params(3)}
    yield from (Case(f"quantize, {name}", qt.quantize, (None,), p) for name, p in granularities.items())
    yield from (Case(f"dequantize, {name}", qt.dequantize, (p,), None) for name, p in granularities.items())
    yield Case("multiply", qt.multiply, (generate_params(), generate_params()), generate_params(), lambda a, b: a * b)
    yield Case("logistic", qt.logistic, (generate_params(),), qt.QParams("int8", 1 / 256, -128), lambda x: x.sigmoid())
    chain = lambda a, b: torch.nn.functional.hardswish(a * b) + a  # noqa: E731
    yield Case("hard_swish(a * b) + a", gate, (generate_params(), generate_params()), generate_params(), chain)


class Data:
    """Floats and two tensors of codes in one library, in the shape that each case needs."""

    def __init__(self, size, from_numpy):
        rng, random_count = np.random.default_rng(0), min(size, 2**22)
        arrays = rng.standard_normal(random_count, np.float32), *rng.integers(-128, 128, (2, random_count), np.int8)
        self.floats, *self.codes = (from_numpy(np.tile(array, size // random_count)) for array in arrays)
        self.size, self.side = size, 64 if size >= 2**20 else 4

    def get_shape(self, case):
        batch, axis = self.size // 256 // self.side**2, (case.to or case.inputs[0]).axis
        return (batch, self.side, self.side, 256) if axis == 3 else (batch, 256, self.side, self.side)

    def get_arrays(self, case):
        return [(self.codes[n] if p else self.floats).reshape(self.get_shape(case)) for n, p in enumerate(case.inputs)]

    def bind_quantal(self, case, run=partial, reuses_out=False):
        inputs = [qt.QTensor(x, p) if p else x for x, p in zip(self.get_arrays(case), case.inputs, strict=True)]
        if not reuses_out:
            return run(case.operator, *inputs, to=case.to)
        result = case.operator(*inputs, to=case.to)
        return run(case.operator, *inputs, to=case.to, out=result.codes if case.to else result)

    def build_float_function(self, case):
        """The case as PyTorch's float operations, to run as they are or to compile."""

        def get_parameters(p):
            if p.axis is None:
                return float(p.scale), p.zero_point
            grids = (np.float32(grid).reshape(-1, *[1] * (3 - p.axis)) for grid in (p.scale, p.zero_point))
            return [torch.tensor(grid, device=self.floats.device) for grid in grids]

        sources, target, formula = (
            [p and get_parameters(p) for p in case.inputs],
            case.to and get_parameters(case.to),
            case.formula,
        )

        def function(*arrays):
            y = formula(*((x.float() - p[1]) * p[0] if p else x for x, p in zip(arrays, sources, strict=True)))
            return (torch.round(y / target[0]) + target[1]).clamp(-128, 127).to(torch.int8) if target else y

        return function

    def bind_pytorch(self, case):
        """Its quantized kernel. On CUDA it has none for arithmetic, which therefore uses float kernels."""
        arrays, p = self.get_arrays(case), case.to or case.inputs[0]
        if case.operator not in (qt.quantize, qt.dequantize):
            return partial(self.build_float_function(case), *arrays)
        if p.axis is None:
            quantize, wrap = torch.quantize_per_tensor, torch._make_per_tensor_quantized_tensor
            parameters = float(p.scale), p.zero_point
        else:
            quantize, wrap = torch.quantize_per_channel, torch._make_per_channel_quantized_tensor
            grids = np.float64(p.scale), np.int64(p.zero_point)
            parameters = *(torch.tensor(grid, device=self.floats.device) for grid in grids), p.axis
        return (
            partial(quantize, *arrays, *parameters, torch.qint8) if case.to else wrap(*arrays, *parameters).dequantize
        )

    def bind_compiled_pytorch(self, case):
        torch.compiler.reset()
        return partial(torch.compile(self.build_float_function(case), dynamic=False), *self.get_arrays(case))


def measure_seconds(call, synchronize, repeat_count, includes_device=True):
    """The median over batches of calls. `synchronize` waits for the device."""
    times = []
    for _ in range(9):
        call(), synchronize()
        start = time.perf_counter()
        for _ in range(repeat_count):
            call()
        if includes_device:
            synchronize()
        times.append((time.perf_counter() - start) / repeat_count)
    return statistics.median(times)


def report_device(kind):
    try:
        print(f"{kind}: {list_gpus(kind)[0]}")
    except qt.QuantalError as error:
        print(f"{kind}: {error}")
        return False
    return True


def print_bandwidth(size, all_cases, has_cuda, has_opencl):
    columns, copies = {}, []
    if has_cuda:
        cuda, synchronize = Data(size, lambda array: torch.from_numpy(array).cuda()), torch.cuda.synchronize
        copies.append(measure_seconds(partial(torch.empty_like(cuda.floats).copy_, cuda.floats), synchronize, 20))
        columns["CUDA"] = cuda.bind_quantal, synchronize
    if has_opencl:
        import pyopencl as cl

        from quantal.arrays.opencl import list_devices

        queue = cl.CommandQueue(cl.Context(list_devices()[:1]))
        opencl = Data(size, partial(cl.array.to_device, queue))
        copy = partial(cl.enqueue_copy, queue, cl.array.empty_like(opencl.floats).data, opencl.floats.data)
        copies.append(measure_seconds(copy, queue.finish, 20))
        columns["OpenCL"] = partial(opencl.bind_quantal, reuses_out=True), queue.finish
    if has_cuda:
        columns |= {
            "PyTorch": (cuda.bind_pytorch, synchronize),
            "torch.compile": (cuda.bind_compiled_pytorch, synchronize),
        }
    copy_rate = 8 * size / min(copies)
    print(f"\n{size:,} elements. Bytes read and written, as a share of a copy's {copy_rate / 1e9:,.0f} GB/s.")

    def measure_row(case):
        byte_count = size * sum(1 if p else 4 for p in (*case.inputs, case.to))
        shares = [
            byte_count / measure_seconds(bind(case), synchronize, 20) / copy_rate
            for bind, synchronize in columns.values()
        ]
        ratios = [shares[0] / max(shares[-2:]), shares[0] / shares[-2]] if has_cuda else []
        return case.name, *(f"{share:.0%}" for share in shares), *ratios

    print_table(["", *columns, *["CUDA / faster peer", "CUDA / PyTorch"] * has_cuda], map(measure_row, all_cases))


def print_host_time(device, all_cases):
    data = Data(4096, lambda array: torch.from_numpy(array).to(device))
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    columns = {
        "call": data.bind_quantal,
        "with out=": partial(data.bind_quantal, reuses_out=True),
        "plan": partial(data.bind_quantal, run=qt.plan, reuses_out=True),
        "PyTorch": data.bind_pytorch,
    }

    def measure_row(case):
        calls = [bind(case) for bind in columns.values()]
        return case.name, *(
            min(measure_seconds(call, synchronize, 200, False) for _ in range(3)) * 1e6 for call in calls
        )

    print(f"\nMicroseconds of host time for 4,096 elements in PyTorch's tensors on {device}.")
    print_table(["", *columns], map(measure_row, all_cases))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=28, help="time 2**BITS elements")
    parser.add_argument("--seed", type=int, default=0, help="of the scales and zero points")
    arguments = parser.parse_args()
    all_cases = list(generate_cases(np.random.default_rng(arguments.seed)))
    print(f"cpu: {describe_processor()}\nPyTorch: {torch and torch.__version__}")
    has_cuda, has_opencl = report_device("cuda") and bool(torch) and torch.cuda.is_available(), report_device("opencl")
    for device in ["cuda"] * has_cuda + ["cpu"] * bool(torch):
        print_host_time(device, all_cases)
    if has_cuda or has_opencl:
        print_bandwidth(2**arguments.bits, all_cases, has_cuda, has_opencl)


if __name__ == "__main__":
    main()

"""Static and dynamic quantization of bfloat16 on CUDA, against a device copy: python benchmarks/gpu_formats.py"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from timing import print_table

import quantal as qt

STATIC_FORMATS = {
    "int8, per tensor": ("int8", {}),
    "int8, rows": ("int8", {"axis": 0, "symmetric": True}),
    "uint4, groups of 128": ("uint4", {"block": (1, 128)}),
    "int4, groups of 32": ("int4", {"block": (1, 32), "symmetric": True}),
    "fp8 e4m3, 128 x 128": ("float8_e4m3fn", {"block": (128, 128)}),
    "fp8 e5m2, rows": ("float8_e5m2", {"axis": 0}),
    "fp4, groups of 16": ("float4_e2m1fn", {"block": (1, 16)}),
    "nf4, groups of 64": ("nf4", {"block": (1, 64)}),
}
DYNAMIC_FORMATS = {
    "int8, rows": ("int8", {"axis": 0, "symmetric": True}),
    "fp8 e4m3, rows": ("float8_e4m3fn", {"axis": 0}),
    "int8, groups of 128": ("int8", {"block": (1, 128), "symmetric": True}),
    "fp8 e4m3, groups of 128": ("float8_e4m3fn", {"block": (1, 128)}),
    "uint4, groups of 128": ("uint4", {"block": (1, 128)}),
    "MXFP4, groups of 32": ("float4_e2m1fn", {"block": (1, 32), "scale_dtype": "float8_e8m0fnu"}),
    "fp8 e4m3, 128 x 128": ("float8_e4m3fn", {"block": (128, 128)}),
    "int8, per tensor": ("int8", {"symmetric": True}),
}
GGUF_FORMATS = ("Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4")


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    byte_count: int  # The minimum number of bytes that the call reads and writes.


def measure_seconds(call: Callable[[], object], repeat_count: int = 10) -> float:
    """The median time of a call on the device. A delay before each batch hides the launch overhead."""
    times = []
    call()
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(3_000_000)
        start.record()
        for _ in range(repeat_count):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / repeat_count)
    return statistics.median(times)


def measure_copy_rate(x: torch.Tensor) -> float:
    return 2 * x.nbytes / measure_seconds(partial(torch.empty_like(x).copy_, x))


def count_bytes(x: torch.Tensor, t: qt.QTensor) -> int:
    return x.nbytes + t.nbytes + sum(4 * math.prod(array.shape) for array in t.params.arrays)


def generate_static_cases(x: torch.Tensor) -> Iterator[Case]:
    for name, (dtype, options) in STATIC_FORMATS.items():
        t = qt.quantize(x, qt.calibrate(x, dtype, **options))
        yield Case(f"quantize {name}", partial(qt.quantize, x, t.params), count_bytes(x, t))
        yield Case(f"dequantize {name}", partial(qt.dequantize, t, torch.bfloat16), count_bytes(x, t))
    for name in GGUF_FORMATS:
        block_format = qt.BlockFormat(name)
        size = x.numel() // block_format.block_size * block_format.block_bytes
        t = qt.QTensor(torch.randint(256, (size,), dtype=torch.uint8, device="cuda"), block_format, shape=x.shape)
        yield Case(f"dequantize {name}", partial(qt.dequantize, t, torch.bfloat16), x.nbytes + size)


def generate_transposed_cases(x: torch.Tensor) -> Iterator[Case]:
    for name in ("int8, per tensor", "int8, rows", "uint4, groups of 128"):
        dtype, options = STATIC_FORMATS[name]
        t = qt.quantize(x.T.contiguous(), qt.calibrate(x.T, dtype, **options))
        size, out = count_bytes(x, t), torch.empty_like(x)
        yield Case(f"quantize {name}, transposed", partial(qt.quantize, x.T, t.params, out=t.codes), size)
        yield Case(f"dequantize {name}, transposed", partial(qt.dequantize, t.T, torch.bfloat16, out=out), size)


def generate_dynamic_cases(x: torch.Tensor) -> Iterator[Case]:
    for name, (dtype, options) in DYNAMIC_FORMATS.items():
        call = partial(qt.quantize_dynamic, x, dtype, **options)
        yield Case(name, call, count_bytes(x, call()))


def quantize_in_pytorch(x: torch.Tensor, block: tuple[int, int], dtype: str) -> tuple[torch.Tensor, ...]:
    """The same work in PyTorch's operations, for torch.compile. Its ties round to even."""
    blocks = x.float().view(x.shape[0] // block[0], block[0], x.shape[1] // block[1], block[1])
    if dtype == "uint4":
        low, high = blocks.amin((1, 3), keepdim=True).clamp(max=0), blocks.amax((1, 3), keepdim=True).clamp(min=0)
        scale = (high - low) / 15
        zero_point = (-low / scale).round()
        codes = ((blocks / scale).round() + zero_point).clamp(0, 15).to(torch.uint8)
        return codes[..., ::2] | codes[..., 1::2] << 4, scale, zero_point.int()
    limit = 127 if dtype == "int8" else 448
    scale = blocks.abs().amax((1, 3), keepdim=True) / limit
    steps = (blocks / scale).round() if dtype == "int8" else blocks / scale
    return steps.clamp(-limit, limit).to(getattr(torch, dtype)), scale


def measure_compiled_pytorch(x: torch.Tensor, name: str) -> float | None:
    dtype, options = DYNAMIC_FORMATS[name]
    if dtype == "float4_e2m1fn":  # PyTorch has no conversion to it.
        return None
    block = options.get("block") or (1 if "axis" in options else x.shape[0], x.shape[1])
    torch.compiler.reset()
    return measure_seconds(partial(torch.compile(quantize_in_pytorch, dynamic=False), x, block, dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 7168), help="multiples of 256")
    x = torch.randn(parser.parse_args().shape, dtype=torch.bfloat16, device="cuda")
    copy_rate = measure_copy_rate(x)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, shape {tuple(x.shape)}.")
    print(f"A device copy moves {copy_rate / 1e9:,.0f} GB/s.")

    def measure_row(case: Case) -> tuple[str, float, str]:
        seconds = measure_seconds(case.call)
        return case.name, seconds * 1e6, f"{case.byte_count / seconds / copy_rate:.0%}"

    def compare_row(case: Case) -> tuple[object, ...]:
        row, peer = measure_row(case), measure_compiled_pytorch(x, case.name)
        return *row, *((peer * 1e6, peer * 1e6 / row[1]) if peer else ("", ""))

    header = ["µs", "Share of a copy"]
    print_table(["Static", *header], map(measure_row, [*generate_static_cases(x), *generate_transposed_cases(x)]))
    print_table(["Dynamic", *header, "torch.compile, µs", "Ratio"], map(compare_row, generate_dynamic_cases(x)))
    t = qt.quantize_dynamic(x, axis=0)
    calls = {
        f"calibrate, {method}": partial(qt.calibrate, x, axis=0, method=method)
        for method in ("minmax", "percentile", "mse")
    }
    calls |= {"calibrate, per tensor": partial(qt.calibrate, x), "error": partial(qt.error, x, t)}
    print_table(["By rows", "µs"], ((name, measure_seconds(call, 2) * 1e6) for name, call in calls.items()))


if __name__ == "__main__":
    main()

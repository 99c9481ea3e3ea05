"""Dynamic quantization on one CPU thread, against PyTorch's fastest way: python benchmarks/dynamic.py"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from timing import describe_processor, measure_best_times, print_table

import quantal as qt

warnings.filterwarnings("ignore", message=".*quantiz")  # PyTorch's quantized types are deprecated.

type Calls = dict[str, Callable[[], object]]


def quantize_rows_in_pytorch(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().amax(dim=-1, keepdim=True) / 127
    return (x / scale).round_().to(torch.int8), scale


def generate_cases(x: np.ndarray) -> Iterator[tuple[str, Calls]]:
    tensor, groups, codes = torch.from_numpy(x), torch.from_numpy(x).view(-1, 32), np.empty(x.shape, np.int8)
    params = qt.QParams("int8", 0.05)
    # The memory traffic alone, as Quantal's own static kernel has it: one read of x, and one write of the codes.
    static = {"static quantize": partial(qt.quantize, x, params, out=codes)}
    cases: dict[str, tuple[Callable[[], object], Calls]] = {
        "uint8, per tensor": (
            partial(qt.quantize_dynamic, x, "uint8"),
            {"quantize_per_tensor_dynamic": partial(torch.quantize_per_tensor_dynamic, tensor, torch.quint8, False)},
        ),
        "symmetric int8, rows": (
            partial(qt.quantize_dynamic, x, "int8", axis=0, symmetric=True),
            {"tensor operations": partial(quantize_rows_in_pytorch, tensor)},
        ),
        "uint8, rows": (
            partial(qt.quantize_dynamic, x, "uint8", axis=0),
            {"embedding_bag_byte_prepack": partial(torch.ops.quantized.embedding_bag_byte_prepack, tensor)},
        ),
        "symmetric int8, groups of 32": (
            partial(qt.quantize_dynamic, x, "int8", block=(1, 32), symmetric=True),
            {"tensor operations": partial(quantize_rows_in_pytorch, groups)},
        ),
        "uint4, groups of 32": (
            partial(qt.quantize_dynamic, x, "uint4", block=(1, 32)),
            {"embedding_bag_4bit_prepack": partial(torch.ops.quantized.embedding_bag_4bit_prepack, groups)},
        ),
    }
    for name, (call, peer) in cases.items():
        yield name, {"Quantal": call} | peer | static


def measure_row(name: str, calls: Calls, seconds: float) -> tuple[object, ...]:
    for call in calls.values():
        call()
    (_, own_time), (peer, peer_time), (_, static_time) = measure_best_times(calls, seconds).items()
    return name, own_time, peer, peer_time, peer_time / own_time, static_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each measurement")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    qt.set_threads(1)
    print(f"{describe_processor()}, PyTorch {torch.__version__}")
    for shape in ((176, 768), (3900, 4096)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        header = [f"{x.size:,} float32", "Quantal, µs", "PyTorch's way", "µs", "Ratio", "Static quantize, µs"]
        print_table(header, (measure_row(*case, seconds) for case in generate_cases(x)))


if __name__ == "__main__":
    main()

"""Times qt.matmul and qt.conv2d on a CUDA device, against PyTorch: python benchmarks/gpu_layers.py

Each time is the median over replays of a CUDA graph, so it excludes the host. Quantal's layers have int8 inputs with a
zero point, int8 weights with a scale for each channel, a bias, and int8 results.
"""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from timing import print_table

import quantal as qt

CALLS_PER_GRAPH = 10
INPUT_PARAMS = qt.QParams("int8", 0.02, -3)
MATMUL_SHAPES = [(4096, 4096, 4096), (8192, 8192, 8192), (1024, 1024, 1024), (2048, 768, 3072), (32, 4096, 4096)]


class ConvolutionCase(NamedTuple):
    size: int  # The height and the width of each of 32 images.
    input_count: int
    output_count: int
    window: int
    stride: int = 1
    groups: int = 1
    layout: str = "NHWC"

    def __str__(self) -> str:
        kind = "depthwise " * (self.groups > 1)
        return (
            f"{kind}{self.window}x{self.window}, stride {self.stride}, {self.size}x{self.size}, "
            f"{self.input_count} to {self.output_count} channels, {self.layout}"
        )


CONVOLUTIONS = [
    ConvolutionCase(224, 3, 64, 7, stride=2),
    ConvolutionCase(56, 64, 64, 3),
    ConvolutionCase(56, 64, 256, 1),
    ConvolutionCase(28, 128, 128, 3),
    ConvolutionCase(14, 256, 256, 3),
    ConvolutionCase(7, 512, 512, 3),
    ConvolutionCase(56, 144, 144, 3, groups=144),
    ConvolutionCase(28, 128, 128, 3, layout="NCHW"),
]


def measure_microseconds(call: Callable[[], object]) -> float:
    call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    for _ in range(9):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1000 / CALLS_PER_GRAPH)
    return statistics.median(times)


def generate_codes(*shape: int) -> torch.Tensor:
    return torch.randint(-127, 128, shape, dtype=torch.int8, device="cuda")


def generate_weights(*shape: int) -> tuple[qt.QTensor, torch.Tensor, qt.QParams]:
    """Return weights whose first axis is the output channel, a bias, and output parameters that rarely saturate."""
    scales = np.random.default_rng(0).uniform(0.001, 0.002, shape[0]).astype(np.float32)
    weights = qt.QTensor(generate_codes(*shape), qt.QParams("int8", scales, axis=0))
    bias = torch.randint(-1000, 1000, shape[:1], dtype=torch.int32, device="cuda")
    return weights, bias, qt.QParams("int8", 0.005 * np.prod(shape[1:]) ** 0.5, 5)


def rescale(sums: torch.Tensor, bias: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    return (torch.round((sums + bias) * multipliers) + 5).clamp(-128, 127).to(torch.int8)


def measure_matmul(row_count: int, depth: int, column_count: int) -> list[object]:
    a, (weights, bias, to) = generate_codes(row_count, depth), generate_weights(column_count, depth)
    b, multipliers = weights.codes.T, torch.tensor(INPUT_PARAMS.scale * weights.params.scale / to.scale, device="cuda")
    arguments = qt.QTensor(a, INPUT_PARAMS), weights.T, bias
    folded_bias = bias - int(INPUT_PARAMS.zero_point) * b.sum(0, dtype=torch.int32)
    sums = qt.matmul(*arguments, to="accumulator").codes
    assert torch.equal(sums, torch._int_mm(a, b) + folded_bias)

    compiled_rescale = torch.compile(rescale, dynamic=False)
    own_time = measure_microseconds(qt.plan(qt.matmul, *arguments, to=to, out=generate_codes(*sums.shape)))
    peer_time = measure_microseconds(lambda: compiled_rescale(torch._int_mm(a, b), folded_bias, multipliers))
    product_time = measure_microseconds(partial(torch._int_mm, a, b))
    return [f"{row_count} x {depth} x {column_count}", own_time, product_time, peer_time, own_time / peer_time]


def measure_convolution(case: ConvolutionCase) -> list[object]:
    size, input_count, output_count, window, stride, groups, layout = case
    shapes = [(32, input_count, size, size), (output_count, input_count // groups, window, window)]
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    halves = [torch.randn(shape, device="cuda").half().contiguous(memory_format=memory_format) for shape in shapes]
    if layout == "NHWC":
        shapes = [(count, height, width, channel_count) for count, channel_count, height, width in shapes]
    x, (weights, bias, to) = qt.QTensor(generate_codes(*shapes[0]), INPUT_PARAMS), generate_weights(*shapes[1])
    own_time = measure_microseconds(qt.plan(qt.conv2d, x, weights, bias, to=to, layout=layout, **options))
    peer_time = measure_microseconds(partial(torch.nn.functional.conv2d, *halves, **options))
    return [case, own_time, peer_time, own_time / peer_time]


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Times are in microseconds.")
    header = ["M x K x N", "Quantal", "_int_mm", "_int_mm and compiled rescale", "Ratio"]
    print_table(header, (measure_matmul(*shape) for shape in MATMUL_SHAPES))
    header = ["Convolution of 32 images", "Quantal", "PyTorch float16, no bias", "Ratio"]
    print_table(header, map(measure_convolution, CONVOLUTIONS))


if __name__ == "__main__":
    main()

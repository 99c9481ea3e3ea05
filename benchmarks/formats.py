"""Block formats and calibration against llama.cpp, torchao, bitsandbytes, PyTorch and NumPy, on one thread.

    python benchmarks/formats.py [decoders] [encoders] [scaled] [minmax] [statistics]

"decoders" and "encoders" need QUANTAL_GGML, the path of llama.cpp's libggml-base. "encoders" and "scaled" download
SmolLM2-135M-Instruct and GPT-2. "scaled" needs torchao and bitsandbytes.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
from timing import describe_processor, measure_best_times, print_table

import quantal as qt
from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.formulas.block_formats.base import EncodableCodec

from peers import ggml

IN_CACHE_SHAPE, LARGE_SHAPE = (64, 1024), (4096, 4096)
Row = list[object]


def create_weights(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def compare_times(call: Callable[[], object], peer_call: Callable[[], object]) -> list[float]:
    call()  # Compiles.
    times = measure_best_times({"quantal": call, "peer": peer_call}, seconds=0.1)
    return [times["quantal"], times["peer"], times["peer"] / times["quantal"]]


def measure_decoders() -> Iterator[Row]:
    ratios, outputs = [], [np.zeros(shape, np.float32) for shape in (IN_CACHE_SHAPE, LARGE_SHAPE)]
    for name, codec in BLOCK_CODECS.items():
        if codec.gguf_type is None:
            continue
        if isinstance(codec, EncodableCodec):
            blocks = qt.quantize(create_weights(IN_CACHE_SHAPE), qt.BlockFormat(name)).codes
        else:
            size = outputs[0].size // codec.block_size * codec.block_bytes
            blocks = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        row: list[float] = []
        for out in outputs:
            data = np.tile(blocks, out.size // outputs[0].size)
            tensor = qt.QTensor(data, qt.BlockFormat(name), shape=out.shape)
            assert np.array_equal(qt.dequantize(tensor), ggml.dequantize(data, name, out), equal_nan=True)
            row += compare_times(partial(qt.dequantize, tensor, out=out), partial(ggml.dequantize, data, name, out))
        ratios.append((row[2], row[5]))
        yield [name, *row]
    small, large = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield ["geometric mean", "", "", small, "", "", large]


@cache
def load_weight_samples() -> list[Any]:
    """16,384 consecutive values from the middle of each matrix of two language models."""
    from huggingface_hub import hf_hub_download

    samples = []
    for repository in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        model = qt.load(hf_hub_download(repository, "model.safetensors"))
        for name in model:
            if name.endswith(".weight") and (weight := model[name]).ndim == 2:
                weight = weight.T if ".c_" in name else weight  # GPT-2 stores its layers transposed.
                samples.append(weight[len(weight) // 2 :][:32].ravel()[:16384].astype(np.float32).reshape(-1, 256))
    return samples


def measure_encoders() -> Iterator[Row]:
    samples = load_weight_samples()
    weights = np.concatenate(samples)
    for name, codec in BLOCK_CODECS.items():
        if not isinstance(codec, EncodableCodec):
            continue
        block_format = qt.BlockFormat(name)
        blocks, peer_blocks = qt.quantize(weights, block_format).codes, ggml.quantize(weights, name).ravel()
        error, peer_error = (
            np.square(qt.dequantize(qt.QTensor(data, block_format, weights.shape)) - weights)
            .reshape(len(samples), -1)
            .sum(axis=1)
            for data in (blocks, peer_blocks)
        )
        is_identical, ratios = np.array_equal(blocks, peer_blocks), error / peer_error
        row: Row = [name, "same bytes" if is_identical else f"{ratios.mean():.3f} / {ratios.max():.3f}"]
        for x in (weights[:16], weights[: 4096 if is_identical else 512]):
            out = ggml.quantize(x, name)
            row += compare_times(partial(qt.quantize, x, block_format, out=out), partial(ggml.quantize, x, name, out))
        yield row


def measure_scaled_formats() -> Iterator[Row]:
    """qt.calibrate and qt.quantize together, against each library's function for both steps."""
    import torch
    from bitsandbytes.functional import quantize_4bit
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    def encode(x: Any, dtype: str, block_size: int, scale_dtype: str) -> Any:
        x[0, 0] *= 1.0001  # Each call has a new maximum, as it would for each tensor of a model.
        return qt.quantize(x, qt.calibrate(x, dtype, block=(1, block_size), scale_dtype=scale_dtype)).codes

    def encode_mxfp4(x: Any) -> Any:
        return to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.EVEN)[1]

    def encode_nvfp4(x: Any) -> Any:
        return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))[1]

    def encode_nf4(x: Any) -> Any:
        return quantize_4bit(x, blocksize=64, quant_type="nf4")[0]

    torch.set_num_threads(1)
    for shape in ((256, 1024), (4096, 1024)):
        x = np.concatenate(load_weight_samples()).reshape(-1, 1024)[: shape[0]].copy()
        x[0, 0] = abs(x).max()
        for label, options, peer_name, encode_with_peer in [
            ("MXFP4", ("float4_e2m1fn", 32, "float8_e8m0fnu"), "torchao", encode_mxfp4),
            ("NVFP4", ("float4_e2m1fn", 16, "float8_e4m3fn"), "torchao", encode_nvfp4),
            ("NF4", ("nf4", 64, "float32"), "bitsandbytes", encode_nf4),
        ]:
            call, peer_call = partial(encode, x, *options), partial(encode_with_peer, torch.from_numpy(x))
            actual, expected = call(), peer_call().view(torch.uint8).numpy().ravel()
            expected = expected << 4 | expected >> 4 if label == "NF4" else expected  # It has the high nibble first.
            mismatch_count = np.count_nonzero(actual != expected)
            yield [label, f"{x.size:,}", peer_name, mismatch_count, *compare_times(call, peer_call)]


def measure_minmax() -> Iterator[Row]:
    """All of qt.calibrate, against the reduction alone."""
    import torch

    torch.set_num_threads(1)
    for shape in (IN_CACHE_SHAPE, (147, 1024), LARGE_SHAPE):
        x = torch.from_numpy(create_weights(shape))
        pixels = x.view(-1)[: x.numel() // 3 * 3].view(-1, 3)
        for label, data, options, view, dim in [
            ("per tensor", x.numpy(), {}, x, None),
            ("per tensor, given a torch tensor", x, {}, x, None),
            ("per tensor, bfloat16", x.numpy().astype(ml_dtypes.bfloat16), {}, x.bfloat16(), None),
            ("per row", x.numpy(), {"axis": 0}, x, 1),
            ("per column", x.numpy(), {"axis": 1}, x, 0),
            ("3 channels last", pixels.numpy(), {"axis": 1}, pixels, 0),
            ("blocks of 32", x.numpy(), {"block": (1, 32)}, x.view(-1, 32), 1),
            ("blocks of 8", x.numpy(), {"block": (1, 8)}, x.view(-1, 8), 1),
        ]:
            call = partial(qt.calibrate, data, "int8", **options)
            yield [label, f"{x.numel():,}", *compare_times(call, partial(torch.aminmax, view, dim=dim))]


def measure_statistics() -> Iterator[Row]:
    import torch
    from torch.ao.quantization import HistogramObserver

    torch.set_num_threads(1)
    x = create_weights((2048, 2048))
    batches, t = np.split(x, 8), qt.quantize(x, qt.calibrate(x, "int4", block=(1, 64)))

    def run_observer() -> object:
        observer = HistogramObserver()
        for batch in batches:
            observer(torch.from_numpy(batch))
        return observer.calculate_qparams()

    def compute_error_in_numpy() -> object:
        errors = abs(qt.dequantize(t) - x)
        return np.vdot(x, x) / np.vdot(errors, errors), errors.max(), errors.mean()

    def search_in_torch() -> object:
        """A conventional loop, over 20 scales."""
        groups = torch.from_numpy(x).view(-1, 64)
        scales = groups.abs().amax(1, keepdim=True) / 7 * torch.linspace(0.6, 1, 20).view(-1, 1, 1)
        errors = [((groups / s).round_().clamp_(-8, 7).mul_(s) - groups).square_().sum(1) for s in scales]
        return torch.stack(errors).argmin(0)

    percentile, mse = (partial(qt.calibrate, method=method) for method in ("percentile", "mse"))
    for label, call, peer, peer_call in [
        ("percentile", partial(percentile, x), "np.percentile", partial(np.percentile, x, [0.01, 99.99])),
        ("mse, 8 batches", partial(mse, batches), "PyTorch's HistogramObserver", run_observer),
        (
            "mse, int4 in 64s",
            partial(mse, x, "int4", block=(1, 64), symmetric=True),
            "20 scales in PyTorch",
            search_in_torch,
        ),
        ("error", partial(qt.error, x, t), "NumPy in float32", compute_error_in_numpy),
    ]:
        yield [label, peer, *compare_times(call, peer_call)]


TIME_COLUMNS = ["Quantal, µs", "peer, µs", "ratio"]
TABLES = {
    "decoders": (
        ["format", "65,536 values, µs", "llama.cpp", "ratio", "16.8 million, µs", "llama.cpp", "ratio"],
        measure_decoders,
    ),
    "encoders": (
        [
            "format",
            "relative squared error, mean / max",
            *("4,096 values, µs", "llama.cpp", "ratio"),
            *("large, µs", "llama.cpp", "ratio"),
        ],
        measure_encoders,
    ),
    "scaled": (["format", "values", "peer", "differing bytes", *TIME_COLUMNS], measure_scaled_formats),
    "minmax": (["min/max against torch.aminmax", "values", *TIME_COLUMNS], measure_minmax),
    "statistics": (["4.2 million values", "peer", *TIME_COLUMNS], measure_statistics),
}

if __name__ == "__main__":
    qt.set_threads(1)
    print(describe_processor())
    for table in sys.argv[1:] or TABLES:
        header, generate_rows = TABLES[table]
        print_table(header, generate_rows())

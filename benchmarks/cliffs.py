"""Irregular shapes, layouts and data: the cost of an element relative to the regular case, and views against NumPy."""

from __future__ import annotations

import argparse
import math
from functools import partial

import numpy as np
from timing import describe_processor, measure_best_times, print_table

import quantal as qt

RNG = np.random.default_rng(1)


def generate_irregular_cases(size):
    """(name, values, parameters), each contiguous and of about `size` elements."""

    def create_case(name, trailing, axis=None, block=None, values=None):
        shape = (size // math.prod(trailing), *trailing)
        grid = (
            [-(-n // b) for n, b in zip(shape, block, strict=True)] if block else None if axis is None else shape[axis]
        )
        params = qt.QParams("int8", RNG.uniform(0.02, 0.03, grid), 3, axis=axis, block=block)
        x = RNG.standard_normal(shape, np.float32)
        return name, values(x, params.scale) if values else x, params

    def copy_unaligned(x, _):
        unaligned = np.empty(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
        unaligned[...] = x
        return unaligned

    yield create_case("regular", (416,))
    yield create_case("3 channels last", (3,), axis=1)
    yield create_case("5 channels last", (5,), axis=1)
    yield create_case("50 channels last", (50,), axis=1)
    yield create_case("3x3 filters per channel", (1, 3, 3), axis=0)
    yield create_case("7x7 filters per channel", (1, 7, 7), axis=0)
    yield create_case("a middle axis", (24, 14, 14), axis=1)
    yield create_case("a middle axis, 4 after it", (96, 4), axis=1)
    yield create_case("one column", (1,))
    yield create_case("one column, a scale for each", (1,), axis=0)
    yield create_case("six dimensions", (3, 4, 5, 6, 7), axis=2)
    yield create_case("blocks of 16", (416,), block=(1, 16))
    yield create_case("blocks of 48", (480,), block=(1, 48))
    yield create_case("blocks of 128 x 128", (416,), block=(128, 128))
    yield create_case("an unaligned start", (416,), values=copy_unaligned)
    yield create_case("exact ties", (416,), values=lambda x, scale: (np.floor(x * 30) + np.float32(0.5)) * scale)
    yield create_case("subnormals", (416,), values=lambda x, _: x * np.float32(1e-39))


def measure_contiguous_cases(size):
    cases = list(generate_irregular_cases(size))
    calls = {}
    for name, x, params in cases:
        tensor = qt.quantize(x, params)
        calls[name, "quantize"] = partial(qt.quantize, x, params, out=tensor.codes)
        calls[name, "dequantize"] = partial(qt.dequantize, tensor, out=x if name == "an unaligned start" else x.copy())
    times = measure_best_times(calls, rounds=5)
    cost = {(name, op): times[name, op] / x.size for name, x, _ in cases for op in ("quantize", "dequantize")}
    return [
        [name, *(cost[name, op] / cost["regular", op] for op in ("quantize", "dequantize"))] for name, _, _ in cases[1:]
    ]


def measure_views(size):
    side_length, params = math.isqrt(size), qt.QParams("int8", 0.02, 3)
    x = RNG.standard_normal((side_length, 2 * side_length // 3 * 3), np.float32)
    views = {
        "transposed": lambda a: a[:, :side_length].T,
        "every second column": lambda a: a[:, ::2],
        "reversed": lambda a: a[::-1, side_length::-1],
        "a window": lambda a: a[1:, 5 : side_length + 5],
        "BGR to RGB": lambda a: a.reshape(side_length, -1, 3)[: side_length // 2, :, ::-1],
        "3 channels last to first": lambda a: a.reshape(side_length, -1, 3)[: side_length // 2].transpose(2, 0, 1),
        "3 channels first to last": lambda a: a.reshape(3, side_length, -1)[:, : side_length // 2].transpose(1, 2, 0),
        "every seventh element": lambda a: a.reshape(-1)[::7],
    }
    for name, view in views.items():
        values, tensor = view(x), qt.QTensor(view(qt.quantize(x, params).codes), params)
        for order in "KC" if name == "transposed" or "channels" in name else "K":
            floats, codes = (np.empty_like(values, dtype, order) for dtype in (np.float32, np.int8))
            times = measure_best_times(
                {
                    "quantize": partial(qt.quantize, values, params, out=codes),
                    "dequantize": partial(qt.dequantize, tensor, out=floats),
                    "NumPy quantize": partial(quantize_with_numpy, values, params, floats, codes),
                    "NumPy dequantize": partial(dequantize_with_numpy, tensor, floats),
                }
            )
            ratios = (times["NumPy " + op] / times[op] for op in ("quantize", "dequantize"))
            yield [name + ", into C order" * (order == "C"), *ratios]


def quantize_with_numpy(values, params, floats, codes):
    np.rint(np.divide(values, params.scale, floats), floats)
    floats += params.zero_point
    codes[...] = floats.clip(-128, 127, out=floats)


def dequantize_with_numpy(tensor, floats):
    np.subtract(tensor.codes, np.float32(tensor.params.zero_point), floats)
    floats *= tensor.params.scale


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, nargs="?", default=150_000, help="elements")
    size = parser.parse_args().size
    qt.set_threads(1)
    print(describe_processor())
    print_table(["cost of an element, regular = 1", "quantize", "dequantize"], measure_contiguous_cases(size))
    print_table(["view, times as fast as NumPy", "quantize", "dequantize"], measure_views(size))

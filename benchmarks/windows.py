"""Pooling, mean, softmax, resize, pad, concatenate and arg max as plans, against LiteRT and ONNX Runtime.

Usage: python benchmarks/windows.py [--threads N] [--seconds S] [PATTERN]

Each line compares a profile with its own runtime, whose bytes it first checks, and with the fastest peer.
"""

import argparse
import re
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from timing import describe_processor, measure_best_times, print_table

import quantal as qt
from quantal.ops.pooling import arg_max
from quantal.ops.resize import resize_onnx

from peers.window_calls import bind_window_call


class Layer(NamedTuple):
    operator: str
    shape: tuple[int, ...]
    options: dict
    dtype: str = "int8"

    def __str__(self):
        values = [name if value is True else str(value) for name, value in self.options.items()]
        return f"{self.operator} {self.dtype} {'x'.join(map(str, self.shape))} {' '.join(values)}"


def define_pooling(operator, shape, window, stride, padding="valid", **options):
    return Layer(
        operator, shape, {"window": (window, window), "stride": (stride, stride), "padding": padding, **options}
    )


def define_resize(shape, size, mode="bilinear", dtype="int8", **options):
    return Layer("resize", shape, {"size": (size, size), "mode": mode, **options}, dtype)


LAYERS = [
    define_pooling("max_pool2d", (1, 112, 112, 64), 3, 2, "same"),
    define_pooling("max_pool2d", (1, 56, 56, 128), 2, 2),
    define_pooling("max_pool2d", (1, 13, 13, 128), 13, 1, "same"),
    define_pooling("max_pool2d", (1, 224, 224, 3), 2, 2),
    define_pooling("max_pool2d", (1, 8, 8, 16), 2, 2),
    define_pooling("max_pool2d", (1, 64, 112, 112), 3, 2, "same", layout="NCHW"),
    define_pooling("avg_pool2d", (1, 35, 35, 192), 3, 1, "same"),
    define_pooling("avg_pool2d", (1, 56, 56, 128), 2, 2),
    define_pooling("avg_pool2d", (1, 80, 80, 16), 80, 1),
    define_pooling("avg_pool2d", (1, 20, 20, 240), 20, 1),
    define_pooling("avg_pool2d", (1, 3, 3, 256), 3, 2),
    define_pooling("avg_pool2d", (1, 64, 56, 56), 2, 2, layout="NCHW"),
    Layer("mean", (1, 7, 7, 1280), {"axis": (1, 2)}),
    Layer("mean", (1, 112, 112, 32), {"axis": (1, 2)}),
    Layer("mean", (1, 224, 224, 3), {"axis": (1, 2)}),
    Layer("mean", (1, 1280, 7, 7), {"axis": (2, 3)}),
    Layer("softmax", (1, 12), {}),
    Layer("softmax", (1, 1001), {}),
    Layer("softmax", (1536, 128), {}),
    Layer("softmax", (16384, 2), {}, "uint8"),
    Layer("softmax", (4096, 21), {}, "uint8"),
    Layer("softmax", (256, 128), {}, "int16"),
    define_resize((1, 6, 6, 64), 12, half_pixel_centers=True),
    define_resize((1, 24, 24, 24), 48, half_pixel_centers=True),
    define_resize((1, 33, 33, 21), 513, dtype="uint8", align_corners=True),
    define_resize((1, 1, 1, 256), 33, dtype="uint8", align_corners=True),
    define_resize((1, 480, 640, 3), 224, dtype="uint8", half_pixel_centers=True),
    define_resize((1, 32, 40, 40), 80, half_pixel_centers=True, layout="NCHW"),
    define_resize((1, 26, 26, 64), 52, "nearest"),
    define_resize((1, 64, 26, 26), 52, "nearest", layout="NCHW"),
    Layer("pad", (1, 224, 224, 3), {"widths": ((0, 0), (0, 1), (0, 1), (0, 0))}),
    Layer("pad", (1, 56, 56, 144), {"widths": ((0, 0), (1, 1), (1, 1), (0, 0))}),
    Layer("pad", (1, 7, 7, 64), {"widths": ((0, 0), (1, 1), (1, 1), (0, 0))}),
    Layer("concatenate", (1, 33, 33, 256), {"axis": 3}),
    Layer("concatenate", (1, 52, 52, 16), {"axis": 3}),
    Layer("concatenate", (1, 1, 17, 2), {"axis": 3}),
    Layer("arg_max", (1, 513, 513, 21), {"axis": 3}, "uint8"),
    Layer("arg_max", (1, 2304, 17), {"axis": 1}),
]


def convert_to_onnx(layer):
    """Return the layer's operator and options as ONNX Runtime takes them, or None if it has no such kernel."""
    options, layout = dict(layer.options), layer.options.get("layout", "NHWC")
    if layer.dtype == "int16" or (layer.operator == "max_pool2d" and layout == "NHWC"):
        return None
    if "padding" in options:
        total = options["window"][0] - options["stride"][0] if options["padding"] == "same" else 0
        options["padding"] = ((total // 2, total - total // 2),) * 2
    if layer.operator != "resize":
        return layer.operator, options | ({"keepdims": True} if layer.operator == "mean" else {})
    mode = (
        "align_corners"
        if options.get("align_corners")
        else "half_pixel"
        if len(options) > 2 + (layout == "NCHW")
        else "asymmetric"
    )
    options = {"size": options["size"], "mode": options["mode"], "layout": layout}
    return "resize_onnx", options | {"coordinate_mode": mode, "nearest_mode": "floor"}


def copy_aligned(array):
    """Return a copy that starts at a cache line, as the runtimes' own buffers do."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy = buffer[-buffer.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def bind_calls(layer, threads):
    """Return Quantal's plan and the peer's call for each runtime that has the layer, and the default's plan."""
    limits, rng = np.iinfo(layer.dtype), np.random.default_rng(0)
    to = params = qt.QParams(layer.dtype, 0.0003) if layer.dtype == "int16" else qt.QParams(layer.dtype, 0.047, 11)
    if layer.operator == "softmax":
        to = qt.QParams("int16", 2**-15) if layer.dtype == "int16" else qt.QParams(layer.dtype, 2**-8, limits.min)
    inputs = [
        qt.QTensor(copy_aligned(rng.integers(limits.min, limits.max + 1, layer.shape, layer.dtype)), params)
        for _ in range(1 + (layer.operator == "concatenate"))
    ]

    def create_plan(name, options, runtime):
        operator = {"arg_max": arg_max, "resize_onnx": resize_onnx}.get(name) or getattr(qt, name)
        options = options | ({"to": "int32"} if name == "arg_max" else {"to": to, "runtime": runtime})
        x = inputs if name == "concatenate" else inputs[0]
        result = operator(x, **options)
        out = copy_aligned(np.zeros_like(result if name == "arg_max" else result.codes))
        return qt.plan(operator, x, out=out, **options), out

    variants = dict.fromkeys(("xnnpack", "litert_reference"), (layer.operator, layer.options))
    variants = {} if layer.options.get("layout") == "NCHW" else variants
    calls = {"default": create_plan(layer.operator, layer.options, None)[0]}
    for runtime, variant in (variants | {"onnxruntime": convert_to_onnx(layer)}).items():
        if variant:
            (name, options), (plan, out) = variant, create_plan(*variant, runtime)
            peer = bind_window_call(
                runtime, name, inputs, None if name == "arg_max" else to, out.shape, threads, **options
            )
            plan()
            np.testing.assert_array_equal(out, peer.get_result())
            calls |= {runtime: peer.run, f"as {runtime}": plan}
    return calls


def print_results(layers, all_times):
    ratios = []

    def format_row(layer, times):
        runtimes = ("xnnpack", "litert_reference", "onnxruntime")
        fastest = min(("xnnpack", "onnxruntime"), key=lambda runtime: times.get(runtime, np.inf))
        ratios.append(times[fastest] / times[f"as {fastest}"])
        pairs = [f"{times[f'as {name}']:.4g} / {times[name]:.4g}" if name in times else "" for name in runtimes]
        return [layer, times["default"], *pairs, ratios[-1]]

    header = ["Layer", "Default, µs", "xnnpack: ours / its", "litert_reference", "onnxruntime", "Speedup"]
    print_table(header, map(format_row, layers, all_times))
    print(f"\nSpeedup over the fastest peer: geometric mean {geometric_mean(ratios):.2f}, minimum {min(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.03)
    arguments = parser.parse_args()
    qt.set_threads(arguments.threads)
    print(describe_processor())
    layers = [layer for layer in LAYERS if re.search(arguments.pattern, str(layer))]
    print_results(
        layers, (measure_best_times(bind_calls(layer, arguments.threads), arguments.seconds, 3) for layer in layers)
    )


if __name__ == "__main__":
    main()

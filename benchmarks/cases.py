"""The 18 cases: Quantal's call, and each peer's fastest equivalent, which reuses its buffers if possible."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import ml_dtypes
import numpy as np
import torch

import quantal as qt

from peers.runners import LiteTensor, Node, create_litert_interpreter, create_onnx_session

warnings.filterwarnings("ignore", module="torch|cases")  # Its quantized types are deprecated.


class Case(NamedTuple):
    name: str
    operator: Callable
    inputs: tuple
    options: dict
    peers: dict


@qt.fuse
def apply_gate(a, b):
    return qt.hard_swish(a * b) + a


class BenchmarkData:
    """Data of one `shape`, whose column count is a multiple of 32. `seed` 0 gives round scales, others random."""

    def __init__(self, shape, threads=1, seed=0):
        self.shape, self.threads, self.rng = shape, threads, np.random.default_rng(seed)
        for set_threads in (qt.set_threads, torch.set_num_threads, cv2.setNumThreads):
            set_threads(threads)
        scales = np.float32([0.02, 0.03, 0.05]) * (self.rng.uniform(0.7, 1.4, 3) if seed else 1)
        zero_points = self.rng.integers(-20, 20, 3) if seed else (-3, 5, 7)
        self.a_params, self.b_params, self.out_params = map(partial(qt.QParams, "int8"), scales, zero_points)
        self.x = self.rng.standard_normal(shape, np.float32)
        self.a, self.b = (
            qt.QTensor(self.rng.integers(-128, 128, shape, np.int8), params)
            for params in (self.a_params, self.b_params)
        )
        self.floats, self.codes = np.empty(shape, np.float32), np.empty(shape, np.int8)

    def create_onnx_call(self, nodes, result_dtype=np.int8, feeds="a", **extra_arrays):
        constants = {}
        for suffix, params in {"a": self.a_params, "b": self.b_params, "o": self.out_params}.items():
            constants |= {"s" + suffix: params.scale, "z" + suffix: np.int8(params.zero_point)}
        arrays = {"x": self.x, "a": self.a.codes, "b": self.b.codes} | extra_arrays
        return create_onnx_session(
            nodes, {name: arrays[name] for name in feeds}, constants | extra_arrays, result_dtype, self.threads
        )

    def create_litert_call(self, operators, tensor_params, *feeds):
        """`tensor_params` has a QParams for each tensor, or None for floats."""
        if not importlib.util.find_spec("ai_edge_litert"):
            return None
        tensor_types = [
            (params.dtype, float(params.scale), params.zero_point) if params else (np.float32,)
            for params in tensor_params
        ]
        tensors = [LiteTensor(self.shape, *tensor_type) for tensor_type in tensor_types]
        return create_litert_interpreter(operators, tensors, feeds, threads=self.threads).invoke

    def quantize_with_numpy(self, values, scale, zero_point=0):
        steps = np.divide(values, scale, out=self.floats.reshape(values.shape))
        np.rint(steps, out=steps)
        if zero_point:
            steps += zero_point
        self.codes[...] = self.floats.clip(-128, 127, out=self.floats)

    def generate_cases(self):
        yield from self.generate_per_tensor_cases()
        yield from self.generate_per_axis_cases(0)
        yield from self.generate_per_axis_cases(1)
        yield from self.generate_16_bit_cases()
        yield from self.generate_block_cases()
        yield from self.generate_code_to_code_cases()

    def generate_per_tensor_cases(self):
        x, a, params, torch_x = self.x, self.a.codes, self.a_params, torch.from_numpy(self.x)
        scale, zero_point, floats = float(params.scale), params.zero_point, self.floats
        s, z = params.scale, np.float32(zero_point)
        peers = {
            "NumPy": lambda: self.quantize_with_numpy(x, s, z),
            "PyTorch": lambda: torch.quantize_per_tensor(torch_x, scale, zero_point, torch.qint8),
            "ONNX Runtime": self.create_onnx_call([Node("QuantizeLinear", "x sa za")], feeds="x"),
            "LiteRT": self.create_litert_call([("QUANTIZE", [0], 1)], [None, params], x),
        }
        yield Case("quantize", qt.quantize, (x,), {"to": params}, peers)
        peers = {
            "NumPy": lambda: np.multiply(np.subtract(a, z, floats), s, floats),
            "PyTorch": to_torch_quint8(self.a).dequantize,
            "ONNX Runtime": self.create_onnx_call([Node("DequantizeLinear", "a sa za")], np.float32),
            "LiteRT": self.create_litert_call([("DEQUANTIZE", [0], 1)], [params, None], a),
        }
        yield Case("dequantize", qt.dequantize, (self.a,), {}, peers)

    def generate_per_axis_cases(self, axis):
        x, a, floats, name = self.x, self.a.codes, self.floats, ("first", "last")[axis]
        params = qt.QParams("int8", self.rng.uniform(0.01, 0.03, self.shape[axis]), axis=axis)
        scales, onnx_params = (
            np.expand_dims(params.scale, 1 - axis).copy(),
            {"s": params.scale, "z": params.zero_point.astype(np.int8)},
        )
        torch_x, torch_a, torch_floats, torch_scales = map(torch.from_numpy, (x, a, floats, scales))
        channels = torch_scales.flatten().double(), torch.zeros(scales.size, dtype=torch.int64), axis
        peers = {
            "NumPy": lambda: self.quantize_with_numpy(x, scales),
            "PyTorch": lambda: torch.quantize_per_channel(torch_x, *channels, torch.qint8),
            "ONNX Runtime": self.create_onnx_call(
                [Node("QuantizeLinear", "x s z", "y", [("axis", axis)])], feeds="x", **onnx_params
            ),
        }
        yield Case(f"quantize, {name} axis", qt.quantize, (x,), {"to": params}, peers)
        peers = {
            "NumPy": lambda: np.multiply(a, scales, floats),
            "PyTorch": lambda: torch_floats.copy_(torch_a).mul_(torch_scales),
            "ONNX Runtime": self.create_onnx_call(
                [Node("DequantizeLinear", "a s z", "y", [("axis", axis)])], np.float32, **onnx_params
            ),
        }
        yield Case(f"dequantize, {name} axis", qt.dequantize, (qt.QTensor(a, params),), {}, peers)

    def generate_16_bit_cases(self):
        params, floats, torch_halves = self.a_params, self.floats, torch.empty(self.shape, dtype=torch.float16)
        scale, zero_point, s, z = float(params.scale), params.zero_point, params.scale, np.float32(params.zero_point)
        torch_a, quantized, torch_floats = (
            torch.from_numpy(self.a.codes),
            to_torch_quint8(self.a),
            torch.from_numpy(floats),
        )
        peers = {
            "PyTorch": lambda: torch_halves.copy_(quantized.dequantize()),
            "PyTorch, plain": lambda: torch_halves.copy_(torch_a).sub_(zero_point).mul_(scale),
            "ONNX Runtime": self.create_onnx_call([Node("DequantizeLinear", "a s za")], np.float16, s=np.float16(s)),
        }
        yield Case("dequantize to float16", qt.dequantize, (self.a,), {"to": "float16"}, peers)
        int16_codes, int16_params = self.rng.integers(-(2**15), 2**15, self.shape, np.int16), qt.QParams("int16", s)
        peers = {
            "NumPy": lambda: np.multiply(int16_codes, s, floats),
            "ONNX Runtime": self.create_onnx_call([Node("DequantizeLinear", "w sa")], np.float32, "w", w=int16_codes),
            "LiteRT": self.create_litert_call([("DEQUANTIZE", [0], 1)], [int16_params, None], int16_codes),
        }
        yield Case("dequantize int16", qt.dequantize, (qt.QTensor(int16_codes, int16_params),), {}, peers)
        bfloat16_x, torch_bfloat16_x = self.x.astype(ml_dtypes.bfloat16), torch.from_numpy(self.x).bfloat16()
        peers = {
            "NumPy": lambda: self.quantize_with_numpy(bfloat16_x.astype(np.float32), s, z),
            "PyTorch": lambda: torch.quantize_per_tensor(
                torch_floats.copy_(torch_bfloat16_x), scale, zero_point, torch.qint8
            ),
        }
        yield Case("quantize from bfloat16", qt.quantize, (bfloat16_x,), {"to": params}, peers)

    def generate_block_cases(self):
        scales = self.rng.uniform(0.2, 0.5, (self.shape[0], self.shape[1] // 32)).astype(np.float32)
        nibbles, blocked = (self.a.codes >> 4).astype(ml_dtypes.int4), [("axis", 1), ("block_size", 32)]
        peers = {
            "ONNX Runtime": self.create_onnx_call(
                [Node("DequantizeLinear", "n s", "y", blocked)], "f4", "", n=nibbles, s=scales
            )
        }
        tensor = qt.QTensor(nibbles, qt.QParams("int4", scales, block=(1, 32)))
        yield Case("dequantize int4 blocks", qt.dequantize, (tensor,), {}, peers)
        grouped, zeros = self.x.reshape(*scales.shape, 32), np.zeros(scales.shape, np.int8)
        peers = {
            "NumPy": lambda: self.quantize_with_numpy(grouped, scales[..., None]),
            "ONNX Runtime": self.create_onnx_call(
                [Node("QuantizeLinear", "x s z", "y", blocked)], feeds="x", s=scales, z=zeros
            ),
        }
        yield Case(
            "quantize int8 blocks", qt.quantize, (self.x,), {"to": qt.QParams("int8", scales, block=(1, 32))}, peers
        )

    def generate_code_to_code_cases(self):
        a, b, a_params, b_params, out_params, ops = (
            self.a,
            self.b,
            self.a_params,
            self.b_params,
            self.out_params,
            torch.ops.quantized,
        )
        torch_a, torch_b, to, result = (
            to_torch_quint8(a),
            to_torch_quint8(b),
            {"to": out_params},
            (float(out_params.scale), out_params.zero_point + 128),
        )
        peers = {
            "ONNX Runtime": self.create_onnx_call(
                [Node("DequantizeLinear", "a sa za", "x"), Node("QuantizeLinear", "x so zo")]
            ),
            "LiteRT": self.create_litert_call([("QUANTIZE", [0], 1)], [a_params, out_params], a.codes),
        }
        yield Case("requantize", qt.requantize, (a,), to, peers)
        for operator, name in ((qt.multiply, "Mul"), (qt.add, "Add")):
            peers = {
                "PyTorch": partial(getattr(ops, name.lower()), torch_a, torch_b, *result),
                "ONNX Runtime": self.create_onnx_call([Node("QLinear" + name, "a sa za b sb zb so zo")], feeds="ab"),
                "LiteRT": self.create_litert_call(
                    [(name.upper(), [0, 1], 2)], [a_params, b_params, out_params], a.codes, b.codes
                ),
            }
            yield Case(operator.__name__, operator, (a, b), to, peers)
        a_pixels, b_pixels, pixels = (array.view(np.uint8) for array in (a.codes, b.codes, self.codes))
        peers = {"OpenCV": lambda: cv2.multiply(a_pixels, b_pixels, pixels, 1 / 255)}
        yield Case("multiply pixels, 1/255", qt.multiply, (a_pixels, b_pixels), {"scale": 1 / 255}, peers)
        logistic_params = qt.QParams("int8", 1 / 256, -128)
        peers = {
            "PyTorch": lambda: torch.sigmoid(torch_a),
            "ONNX Runtime": self.create_onnx_call(
                [Node("QLinearSigmoid", "a sa za s z")], s=logistic_params.scale, z=np.int8(-128)
            ),
            "LiteRT": self.create_litert_call([("LOGISTIC", [0], 1)], [a_params, logistic_params], a.codes),
        }
        yield Case("logistic", qt.logistic, (a,), {"to": logistic_params}, peers)
        peers = {
            "PyTorch": lambda: ops.hardswish(torch_a, *result),
            "LiteRT": self.create_litert_call([("HARD_SWISH", [0], 1)], [a_params, out_params], a.codes),
        }
        yield Case("hard_swish", qt.hard_swish, (a,), to, peers)
        chain = [("MUL", [0, 1], 2), ("HARD_SWISH", [2], 3), ("ADD", [3, 0], 4)]
        peers = {
            "PyTorch": lambda: ops.add(ops.hardswish(ops.mul(torch_a, torch_b, *result), *result), torch_a, *result),
            "LiteRT": self.create_litert_call(
                chain, [a_params, b_params, out_params, out_params, out_params], a.codes, b.codes
            ),
        }
        yield Case("hard_swish(a * b) + a", apply_gate, (a, b), to, peers)


def to_torch_quint8(tensor):
    """The same values as quint8, for which PyTorch has its fast kernels."""
    codes, params = torch.from_numpy(tensor.codes.view(np.uint8) ^ 0x80), tensor.params
    return torch._make_per_tensor_quantized_tensor(codes, float(params.scale), params.zero_point + 128)

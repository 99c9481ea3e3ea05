"""The calls of the wide benchmark: every elementwise operator and interface, each with its peers' fastest equivalents.

A call that allocates its result is compared with peers that allocate theirs. LiteRT always writes into its own
buffers, so it is a peer only of calls with `out=` and of plans.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import quantal as qt

from peers.runners import LiteTensor, Node, create_litert_interpreter, create_onnx_session

warnings.filterwarnings("ignore", message=".*quantize")  # PyTorch's quantized types are deprecated.

_VARIANT_COUNT = 10_000  # Of lengths and of scales: more than any of Quantal's caches holds.


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    peers: dict[str, Callable[[], object]]


class Operands:
    """Random operands of one shape, whose column count is a multiple of 32."""

    def __init__(self, shape, seed):
        self.shape, self.rng = shape, np.random.default_rng(seed)
        self.x, self.y = self.rng.standard_normal((2, *shape), np.float32)
        scales, zero_points = self.rng.uniform([0.015, 0.02, 0.04], [0.03, 0.04, 0.07]), self.rng.integers(-20, 20, 3)
        self.params, b_params, self.to = map(partial(qt.QParams, "int8"), scales, zero_points)
        self.a, self.b = (qt.QTensor(self.generate_integers(np.int8), params) for params in (self.params, b_params))
        self.scale, self.zero_point = float(self.params.scale), self.params.zero_point

    def generate_integers(self, dtype):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, self.shape, dtype, endpoint=True)

    def create_litert_call(self, operator, *tensors, output):
        """`output` is a QParams, or None for float32."""
        all_params = [*(getattr(tensor, "params", None) for tensor in tensors), output]
        types = [(p.dtype, float(p.scale), p.zero_point) if p else (np.float32,) for p in all_params]
        operators = [(operator, list(range(len(tensors))), len(tensors))]
        feeds = [getattr(tensor, "codes", tensor) for tensor in tensors]
        return create_litert_interpreter(operators, [LiteTensor(self.shape, *t) for t in types], feeds).invoke


def create_onnx_call(operator, result_dtype, *operands, **attributes):
    """The first operand and any others of its shape are fed, and the rest are constants."""
    arrays = {f"input{index}": np.asarray(operand) for index, operand in enumerate(operands)}
    feeds = {name: array for name, array in arrays.items() if array.shape == operands[0].shape}
    node = Node(operator, " ".join(arrays), attributes=tuple(attributes.items()))
    return create_onnx_session([node], feeds, {name: arrays[name] for name in arrays.keys() - feeds}, result_dtype)


def get_onnx_params(params):
    return params.scale, np.asarray(params.zero_point, params.dtype)


def convert_to_quint8(tensor):
    """The same values as quint8, for which PyTorch has its fast kernels."""
    codes, params = torch.from_numpy(tensor.codes.view(np.uint8) ^ 0x80), tensor.params
    return torch._make_per_tensor_quantized_tensor(codes, float(params.scale), params.zero_point + 128)


def quantize_with_numpy(x, scale, dtype=np.int8):
    steps = np.divide(x, scale, dtype=np.float32)
    return np.rint(steps, steps).clip(np.iinfo(dtype).min, np.iinfo(dtype).max, steps).astype(dtype)


def generate_interface_cases(operands):
    x, a, params, scale, zero_point = operands.x, operands.a, operands.params, operands.scale, operands.zero_point
    torch_x, torch_a, codes, floats = (
        torch.from_numpy(x),
        convert_to_quint8(a),
        np.empty_like(a.codes),
        np.empty_like(x),
    )
    peers = {
        "PyTorch": lambda: torch.quantize_per_tensor(torch_x, scale, zero_point, torch.qint8),
        "ONNX Runtime": create_onnx_call("QuantizeLinear", np.int8, x, *get_onnx_params(params)),
    }
    litert = {"LiteRT": operands.create_litert_call("QUANTIZE", x, output=params)}
    yield Case("quantize", lambda: qt.quantize(x, params), peers)
    yield Case("quantize, out=", lambda: qt.quantize(x, params, out=codes), peers | litert)
    yield Case("quantize, plan", qt.plan(qt.quantize, x, params, out=codes), peers | litert)
    step = qt.plan(qt.quantize, qt.Spec(x.shape, "float32"), params)
    yield Case("quantize, plan on new arrays", lambda: step(x), peers)
    yield Case("quantize, half_even", lambda: qt.quantize(x, params, rounding="half_even"), peers)
    yield Case("quantize, runtime=torch", lambda: qt.quantize(x, params, runtime="torch"), peers)
    yield Case("quantize a torch tensor", lambda: qt.quantize(torch_x, params), peers)

    peers = {
        "PyTorch": torch_a.dequantize,
        "ONNX Runtime": create_onnx_call("DequantizeLinear", np.float32, a.codes, *get_onnx_params(params)),
    }
    litert = {"LiteRT": operands.create_litert_call("DEQUANTIZE", a, output=None)}
    yield Case("dequantize", lambda: qt.dequantize(a), peers)
    yield Case("dequantize, out=", lambda: qt.dequantize(a, out=floats), peers | litert)
    yield Case("dequantize, plan", qt.plan(qt.dequantize, a, out=floats), peers | litert)
    wrapped = qt.QTensor(torch.from_numpy(a.codes), params)
    yield Case("dequantize a torch tensor", lambda: qt.dequantize(wrapped), peers)
    raw_codes, s, z = a.codes, params.scale, np.float32(zero_point)
    peers = {"NumPy": lambda: (raw_codes - z) * s, "ONNX Runtime": peers["ONNX Runtime"]}
    yield Case("wrap codes and dequantize", lambda: qt.dequantize(qt.QTensor(raw_codes, params)), peers)


def generate_changing_cases(operands):
    x, params, scale, zero_point = operands.x, operands.params, operands.scale, operands.zero_point
    torch_x, flat = torch.from_numpy(x), np.tile(x.ravel(), 2)
    views = [flat[:length] for length in operands.rng.integers(x.size // 2, x.size * 3 // 2, _VARIANT_COUNT)]
    arrays, tensors = itertools.cycle(views), itertools.cycle(map(torch.from_numpy, views))
    peers = {"PyTorch": lambda: torch.quantize_per_tensor(next(tensors), scale, zero_point, torch.qint8)}
    yield Case("quantize, changing lengths", lambda: qt.quantize(next(arrays), params), peers)
    yield Case("quantize torch tensors of changing lengths", lambda: qt.quantize(next(tensors), params), peers)
    scales = itertools.cycle(operands.rng.uniform(0.01, 0.03, _VARIANT_COUNT).tolist())
    peers = {"PyTorch": lambda: torch.quantize_per_tensor(torch_x, next(scales), 3, torch.qint8)}
    yield Case("quantize, changing scales", lambda: qt.quantize(x, qt.QParams("int8", next(scales), 3)), peers)
    halves, torch_halves = x.astype(np.float16), torch_x.half()
    peers = {
        "PyTorch": lambda: (
            torch.quantize_per_tensor(torch_x, scale, zero_point, torch.qint8),
            torch.quantize_per_tensor(torch_halves.float(), scale, zero_point, torch.qint8),
        )
    }
    yield Case("quantize, alternating types", lambda: (qt.quantize(x, params), qt.quantize(halves, params)), peers)
    row_scales = operands.rng.uniform(0.01, 0.03, 8).astype(np.float32)
    table_codes, rows = np.tile(operands.a.codes.ravel(), (8, 1)), itertools.cycle(range(8))
    table = qt.QTensor(table_codes, qt.QParams("int8", row_scales, axis=0))
    peers = {"NumPy": lambda: table_codes[row := next(rows)] * row_scales[row]}
    yield Case("dequantize a row of a table", lambda: qt.dequantize(table[next(rows)]), peers)


def generate_layout_cases(operands):
    x, a, params, scale, zero_point = operands.x, operands.a, operands.params, operands.scale, operands.zero_point
    s, z, torch_a = params.scale, np.float32(zero_point), convert_to_quint8(a)
    images = x.reshape(1, -1, 8, 4).transpose(0, 3, 1, 2)
    for name, view in {
        "every other column": x[:, ::2],
        "a transposed array": x.T,
        "NHWC viewed as NCHW": images,
    }.items():
        peers = {
            "NumPy": partial(quantize_with_numpy, view, s),
            "PyTorch": partial(torch.quantize_per_tensor, torch.from_numpy(view), scale, zero_point, torch.qint8),
        }
        yield Case(f"quantize {name}", partial(qt.quantize, view, params), peers)
    raw_codes, transposed, out = a.codes, a.T, np.empty(x.shape[::-1], np.float32)
    peers = {
        "NumPy": lambda: np.multiply(np.subtract(raw_codes.T, z, out), s, out),
        "PyTorch": lambda: torch_a.dequantize().T.contiguous(),
    }
    yield Case("dequantize transposed into C order", lambda: qt.dequantize(transposed, out=out), peers)
    peers = {"NumPy": lambda: (raw_codes[1:, 3:] - z) * s, "PyTorch": lambda: torch_a[1:, 3:].dequantize()}
    yield Case("slice and dequantize", lambda: qt.dequantize(a[1:, 3:]), peers)
    row, column, torch_x = operands.y[0].copy(), operands.y[:, :1].copy(), torch.from_numpy(x)
    for name, other in {"row": row, "column": column}.items():
        peers = {"NumPy": partial(np.add, x, other), "PyTorch": partial(torch.add, torch_x, torch.from_numpy(other))}
        yield Case(f"float32 add, broadcast {name}", partial(qt.add, x, other), peers)
    bias, to = qt.QTensor(operands.b.codes[0], operands.b.params), operands.to
    onnx_operands = raw_codes, *get_onnx_params(params), bias.codes, *get_onnx_params(bias.params), *get_onnx_params(to)
    peers = {
        "PyTorch": partial(torch.ops.quantized.add, torch_a, convert_to_quint8(bias), float(to.scale), 128),
        "ONNX Runtime": create_onnx_call("QLinearAdd", np.int8, *onnx_operands),
    }
    yield Case("int8 add, broadcast row", lambda: qt.add(a, bias, to=to), peers)


def generate_type_cases(operands):
    x, a, params, scale, zero_point = operands.x, operands.a, operands.params, operands.scale, operands.zero_point
    torch_x = torch.from_numpy(x)
    for name, dtype in {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float64": np.float64}.items():
        tensor, torch_a = torch_x.to(getattr(torch, name)), convert_to_quint8(a)
        peers = {"PyTorch": lambda t=tensor: torch.quantize_per_tensor(t.float(), scale, zero_point, torch.qint8)}
        yield Case(f"quantize from {name}", partial(qt.quantize, x.astype(dtype), params), peers)
        peers = {"PyTorch": lambda t=torch_a, dtype=tensor.dtype: t.dequantize().to(dtype)}
        yield Case(f"dequantize to {name}", partial(qt.dequantize, a, name), peers)
    int16_tensor = qt.QTensor(operands.generate_integers(np.int16), qt.QParams("int16", scale / 256))
    peers = {
        "NumPy": partial(quantize_with_numpy, x, int16_tensor.params.scale, np.int16),
        "ONNX Runtime": create_onnx_call("QuantizeLinear", np.int16, x, *get_onnx_params(int16_tensor.params)),
    }
    yield Case("quantize to int16", partial(qt.quantize, x, int16_tensor.params), peers)
    peers = {
        "NumPy": partial(np.multiply, int16_tensor.codes, int16_tensor.params.scale),
        "ONNX Runtime": create_onnx_call(
            "DequantizeLinear", np.float32, int16_tensor.codes, *get_onnx_params(int16_tensor.params)
        ),
    }
    yield Case("dequantize int16", partial(qt.dequantize, int16_tensor), peers)
    fp8 = qt.quantize(x, qt.QParams("float8_e4m3fn", scale))
    torch_fp8 = (torch_x / scale).to(torch.float8_e4m3fn)
    peers = {"PyTorch": lambda: (torch_x / scale).clamp_(-448, 448).to(torch.float8_e4m3fn)}
    yield Case("quantize to fp8", partial(qt.quantize, x, fp8.params), peers)
    yield Case("dequantize fp8", partial(qt.dequantize, fp8), {"PyTorch": lambda: torch_fp8.float().mul_(scale)})
    for axis, name in enumerate(["row", "column"]):
        channel_params = qt.QParams("int8", operands.rng.uniform(0.01, 0.03, x.shape[axis]), axis=axis)
        scales, onnx_params = np.expand_dims(channel_params.scale, 1 - axis), get_onnx_params(channel_params)
        peers = {
            "NumPy": partial(quantize_with_numpy, x, scales),
            "ONNX Runtime": create_onnx_call("QuantizeLinear", np.int8, x, *onnx_params, axis=axis),
        }
        yield Case(f"quantize by {name}", partial(qt.quantize, x, channel_params), peers)
        peers = {
            "NumPy": partial(np.multiply, a.codes, scales),
            "ONNX Runtime": create_onnx_call("DequantizeLinear", np.float32, a.codes, *onnx_params, axis=axis),
        }
        yield Case(f"dequantize by {name}", partial(qt.dequantize, qt.QTensor(a.codes, channel_params)), peers)


def generate_int8_cases(operands):
    a, b, to, out = operands.a, operands.b, operands.to, np.empty(operands.shape, np.int8)
    unit, signed_unit = qt.QParams("int8", 1 / 256, -128), qt.QParams("int8", 1 / 128)
    for function, name in [(qt.add, "ADD"), (qt.subtract, "SUB"), (qt.multiply, "MUL")]:
        peers = {"LiteRT": operands.create_litert_call(name, a, b, output=to)}
        yield Case(f"int8 {function.__name__}, out=", lambda f=function: f(a, b, to=to, out=out), peers)
    activations = [
        (qt.requantize, "QUANTIZE", to),
        (qt.relu, "RELU", to),
        (qt.relu6, "RELU6", to),
        (qt.hard_swish, "HARD_SWISH", to),
        (qt.logistic, "LOGISTIC", unit),
        (qt.tanh, "TANH", signed_unit),
        (qt.gelu, "GELU", to),
    ]
    for function, name, params in activations:
        peers = {"LiteRT": operands.create_litert_call(name, a, output=params)}
        yield Case(f"int8 {function.__name__}, out=", lambda f=function, p=params: f(a, to=p, out=out), peers)
    torch_a, torch_b, ops, result = (
        convert_to_quint8(a),
        convert_to_quint8(b),
        torch.ops.quantized,
        (float(to.scale), 128),
    )
    onnx_operands = a.codes, *get_onnx_params(a.params), *get_onnx_params(to)
    peers = {
        "PyTorch": lambda: ops.leaky_relu(torch_a, 0.1, False, *result),
        "ONNX Runtime": create_onnx_call("QLinearLeakyRelu", np.int8, *onnx_operands, alpha=0.1),
    }
    yield Case("int8 leaky_relu", lambda: qt.leaky_relu(a, alpha=0.1, to=to), peers)
    gate = qt.fuse(lambda a, b: qt.hard_swish(a * b) + a)
    peers = {"PyTorch": lambda: ops.add(ops.hardswish(ops.mul(torch_a, torch_b, *result), *result), torch_a, *result)}
    yield Case("int8 fused hard_swish(a * b) + a", lambda: gate(a, b, to=to), peers)
    sums, multiplier = operands.generate_integers(np.int32) >> 14, qt.fixed_point(0.00093)
    peers = {
        "NumPy": lambda: (
            ((sums * np.int64(multiplier.multiplier) >> 30 - multiplier.shift) + 1 >> 1).clip(-128, 127).astype(np.int8)
        )
    }
    yield Case("rescale", lambda: qt.rescale(sums, 0.00093, to="int8", rounding="single"), peers)


def generate_pixel_cases(operands):
    for dtype, scales in [(np.uint8, {"1/255": 1 / 255, "0.3": 0.3}), (np.int16, {"1/32768": 2**-15})]:
        a, b, name = operands.generate_integers(dtype), operands.generate_integers(dtype), np.dtype(dtype).name
        yield Case(f"{name} add", partial(qt.add, a, b), {"OpenCV": partial(cv2.add, a, b)})
        for label, scale in scales.items():
            peers = {"OpenCV": lambda a=a, b=b, scale=scale: cv2.multiply(a, b, None, scale)}
            yield Case(f"{name} multiply, scale {label}", lambda a=a, b=b, s=scale: qt.multiply(a, b, scale=s), peers)


def generate_float_cases(operands):
    x, y, magnitudes = operands.x, operands.y, np.abs(operands.x)
    torch_x, torch_y, mask = torch.from_numpy(x), torch.from_numpy(y), x > 0
    for function, name in [(qt.multiply, "multiply"), (qt.maximum, "maximum")]:
        peers = {"NumPy": partial(getattr(np, name), x, y), "PyTorch": partial(getattr(torch, name), torch_x, torch_y)}
        yield Case(f"float32 {name}", partial(function, x, y), peers)
    yield Case("float32 multiply by a number", lambda: qt.multiply(x, 0.7), {"NumPy": lambda: x * 0.7})
    peers = {"NumPy": lambda: x.clip(-1, 1), "PyTorch": lambda: torch_x.clamp(-1, 1)}
    yield Case("float32 clip", lambda: qt.clip(x, -1, 1), peers)
    yield Case("float32 where", partial(qt.where, mask, x, y), {"NumPy": partial(np.where, mask, x, y)})
    functions = [
        (qt.relu, x, torch.relu, "Relu"),
        (qt.logistic, x, torch.sigmoid, "Sigmoid"),
        (qt.tanh, x, torch.tanh, "Tanh"),
        (qt.exp, x, torch.exp, "Exp"),
        (qt.erf, x, torch.erf, "Erf"),
        (qt.gelu, x, functional.gelu, "Gelu"),
        (qt.silu, x, functional.silu, None),
        (qt.sqrt, magnitudes, torch.sqrt, "Sqrt"),
    ]
    for function, array, torch_function, onnx_operator in functions:
        peers = {"PyTorch": partial(torch_function, torch.from_numpy(array))}
        if onnx_operator:
            peers["ONNX Runtime"] = create_onnx_call(onnx_operator, np.float32, array)
        if hasattr(np, function.__name__):
            peers["NumPy"] = partial(getattr(np, function.__name__), array)
        yield Case(f"float32 {function.__name__}", partial(function, array), peers)


def generate_reduction_cases(operands):
    x, torch_x = operands.x, torch.from_numpy(operands.x)
    tensor = qt.quantize(x, operands.params)
    codes, s, z, flat = tensor.codes, tensor.params.scale, np.float32(operands.zero_point), x.ravel()

    def compute_error_with_numpy():
        difference = ((codes - z) * s - x).ravel()
        return difference @ difference, flat @ flat, np.abs(difference).max()

    def calibrate_with_numpy():
        low, high = min(float(x.min()), 0), max(float(x.max()), 0)
        return (high - low) / 255, round(-128 - low * 255 / (high - low))

    yield Case("error", lambda: qt.error(x, tensor), {"NumPy": compute_error_with_numpy})
    peers = {"NumPy": calibrate_with_numpy, "PyTorch": lambda: torch._choose_qparams_per_tensor(torch_x)}
    yield Case("calibrate", lambda: qt.calibrate(x, "int8"), peers)
    peers = {"PyTorch": lambda: torch.quantize_per_tensor_dynamic(torch_x, torch.qint8, False)}
    yield Case("quantize_dynamic", lambda: qt.quantize_dynamic(x, "int8"), peers)
    scale, zero_point, params = operands.scale, operands.zero_point, operands.params
    peers = {"PyTorch": lambda: torch.fake_quantize_per_tensor_affine(torch_x, scale, zero_point, -128, 127)}
    yield Case("fake_quantize", lambda: qt.fake_quantize(x, params), peers)


def generate_cases(shape, seed):
    operands = Operands(shape, seed)
    for generate in (
        generate_interface_cases,
        generate_changing_cases,
        generate_layout_cases,
        generate_type_cases,
        generate_int8_cases,
        generate_pixel_cases,
        generate_float_cases,
        generate_reduction_cases,
    ):
        yield from generate(operands)

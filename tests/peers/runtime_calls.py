"""One of Quantal's calls, made in the runtime that its profile reproduces. It uses none of Quantal's arithmetic."""

from __future__ import annotations

import os
import shlex
import subprocess
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import quantal as qt

from peers.runners import LiteTensor, Node, create_litert_interpreter, create_onnx_session, run_tflite_micro

ARM_RUNNER = "QUANTAL_ARM_RUNNER"  # Names the command that starts a build of tools/arm_runner.cpp.
_TFLITE_NAMES = {"requantize": "QUANTIZE", "multiply": "MUL", "subtract": "SUB"}
_DELEGATED_OPERATORS = ("quantize", "dequantize", "requantize", "multiply", "add")
_ONNX_FLOAT_OPERATORS = {
    "relu": "Relu",
    "relu6": "Clip",
    "tanh": "Tanh",
    "hard_swish": "HardSwish",
    "leaky_relu": "PRelu",
}


class BoundRuntimeCall(NamedTuple):
    run: Callable[[], object]  # The runtime's fastest interface for the call.
    get_result: Callable[[], np.ndarray]  # Runs it and returns values or codes, an array element for each.


class NotDelegatedError(Exception):
    """LiteRT would run its own kernels in place of XNNPACK's."""


def bind_runtime_call(runtime, operator, inputs, to, **options):
    """`runtime` is a profile's name, or "litert_optimized". The installed release and this processor run the call."""
    binders = {"onnxruntime": _bind_onnxruntime, "torch": _bind_torch, "acl": _bind_arm, "armnn": _bind_arm}
    return binders.get(runtime.partition("_")[0], _bind_tflite)(runtime, operator, inputs, to, **options)


def get_elements(x):
    """The codes of a QTensor, unpacked and in their own type. Any other `x` is returned unchanged."""
    if not isinstance(x, qt.QTensor):
        return x
    codes = x.codes
    if x.params.dtype.endswith("int4"):
        codes = np.stack([codes & 15, codes >> 4], axis=-1).ravel()[: x.size].reshape(x.shape)
    return codes.view(get_result_dtype(x.params))


def get_result_dtype(to):
    import ml_dtypes

    name = to.dtype if isinstance(to, qt.QParams) else to
    return np.dtype(getattr(ml_dtypes, name, name))


def _get_params(x):
    return x.params if isinstance(x, qt.QTensor) else None


def _compute_result_shape(inputs):
    return np.broadcast_shapes(*(x.shape for x in inputs))


def _bind_onnxruntime(runtime, operator, inputs, to, alpha=None):
    constants, dtype = {}, get_result_dtype(to)
    is_half = np.float16 in (dtype, getattr(inputs[0], "dtype", None))

    def add_params(name, params):
        constants[f"s{name}"] = np.asarray(params.scale, np.float16 if is_half else np.float32)
        constants[f"z{name}"] = np.asarray(params.zero_point).astype(get_result_dtype(params))
        return f"s{name} z{name}"

    def create_conversion(op, source, params, result):
        attributes = () if params.axis is None else (("axis", params.axis),)
        if params.block:
            attributes = (("axis", int(np.argmax(params.block))), ("block_size", max(params.block)))
        return Node(op, f"{source} {add_params(result, params)}", result, attributes)

    feeds = dict(zip("ab", map(get_elements, inputs), strict=False))
    if len(inputs) == 2:
        names = f"a {add_params('a', inputs[0].params)} b {add_params('b', inputs[1].params)} {add_params('y', to)}"
        nodes = [Node({"multiply": "QLinearMul", "add": "QLinearAdd"}[operator], names)]
    elif operator == "requantize":
        nodes = [
            create_conversion("DequantizeLinear", "a", inputs[0].params, "x"),
            create_conversion("QuantizeLinear", "x", to, "y"),
        ]
    elif operator == "quantize":
        nodes = [create_conversion("QuantizeLinear", "a", to, "y")]
    elif operator == "dequantize":
        nodes = [create_conversion("DequantizeLinear", "a", inputs[0].params, "y")]
    elif operator == "logistic" or isinstance(alpha, float):
        op, attributes = ("QLinearSigmoid", ()) if alpha is None else ("QLinearLeakyRelu", (("alpha", alpha),))
        nodes = [Node(op, f"a {add_params('a', inputs[0].params)} {add_params('y', to)}", "y", attributes)]
    else:
        nodes = [create_conversion("DequantizeLinear", "a", inputs[0].params, "x")]
        constants |= {"zero": np.float32(0), "six": np.float32(6)}
        if alpha is not None:
            constants["alpha"] = alpha.codes
            nodes.append(create_conversion("DequantizeLinear", "alpha", alpha.params, "slope"))
        operands = {"relu6": "x zero six", "leaky_relu": "x slope"}.get(operator, "x")
        nodes += [
            Node(_ONNX_FLOAT_OPERATORS[operator], operands, "f"),
            create_conversion("QuantizeLinear", "f", to, "y"),
        ]
    # Its Python interface accepts and returns only NumPy's built-in dtypes.
    if feeds["a"].dtype.type.__module__ != "numpy":
        constants["a"] = feeds.pop("a")
    if dtype.type.__module__ != "numpy":
        constants["one"] = np.float32(1)
        nodes = [nodes[0]._replace(output="q"), Node("DequantizeLinear", "q one")]
        run = create_onnx_session(nodes, feeds, constants, np.float32)
        return BoundRuntimeCall(run, lambda: run().astype(dtype))
    run = create_onnx_session(nodes, feeds, constants, dtype)
    return BoundRuntimeCall(run, run)


def _bind_torch(runtime, operator, inputs, to):
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It warns of each first operand that broadcasts.
    import torch

    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*quantize.*deprecated")

    def get_arguments(params):
        if params.axis is None:
            return float(params.scale), params.zero_point
        scales, zero_points = torch.tensor(params.scale.tolist(), dtype=torch.float64), params.zero_point.tolist()
        return scales, torch.tensor(zero_points), params.axis % len(inputs[0].shape)

    def convert_to_torch(x):
        if not isinstance(x, qt.QTensor):
            return torch.from_numpy(x)
        wrap = torch._make_per_tensor_quantized_tensor
        wrap = wrap if x.params.axis is None else torch._make_per_channel_quantized_tensor
        return wrap(torch.from_numpy(x.codes), *get_arguments(x.params))

    tensors = list(map(convert_to_torch, inputs))
    if operator == "dequantize":
        return BoundRuntimeCall(tensors[0].dequantize, lambda: tensors[0].dequantize().numpy())
    if operator == "quantize":
        function = torch.quantize_per_tensor if to.axis is None else torch.quantize_per_channel
        arguments = (*tensors, *get_arguments(to), getattr(torch, f"q{to.dtype}"))
    else:
        function, arguments = getattr(torch.ops.quantized, operator[:3]), (*tensors, *get_arguments(to))
    return BoundRuntimeCall(lambda: function(*arguments), lambda: function(*arguments).int_repr().numpy())


def _bind_tflite(runtime, operator, inputs, to, alpha=None):
    def describe_tensor(shape, dtype, params):
        if not isinstance(params, qt.QParams):
            return LiteTensor(shape, dtype)
        return LiteTensor(shape, dtype, params.scale, params.zero_point, (params.axis or 0) % (len(shape) or 1))

    feeds, shape = list(map(get_elements, inputs)), _compute_result_shape(inputs)
    tensors = [describe_tensor(x.shape, array.dtype, _get_params(x)) for x, array in zip(inputs, feeds, strict=True)]
    name, options = _TFLITE_NAMES.get(operator, operator.upper()), None
    if isinstance(alpha, qt.QTensor):
        name = "PRELU"
        tensors.append(describe_tensor(alpha.shape, alpha.codes.dtype, alpha.params)._replace(constant=alpha.codes))
    elif alpha is not None:
        options = "LeakyReluOptions", {"alpha": alpha}
    tensors.append(describe_tensor(shape, get_result_dtype(to), to))
    node = name, list(range(len(tensors) - 1)), len(tensors) - 1, options
    if runtime == "tflite_micro":
        run = partial(run_tflite_micro, [node], tensors, feeds)
        return BoundRuntimeCall(run, run)
    interpreter = create_litert_interpreter([node], tensors, feeds, get_resolver(runtime))
    has_int16 = any(tensor.dtype == np.int16 for tensor in tensors)  # XNNPACK has no such kernels.
    if (
        runtime.startswith("xnnpack")
        and operator in _DELEGATED_OPERATORS
        and not (has_int16 or is_delegated(interpreter))
    ):
        raise NotDelegatedError

    def compute_result():
        interpreter.invoke()
        return interpreter.get_tensor(len(tensors) - 1).reshape(shape)

    return BoundRuntimeCall(interpreter.invoke, compute_result)


def get_resolver(runtime):
    """The name of LiteRT's OpResolverType for a profile."""
    return {"litert_reference": "BUILTIN_REF", "litert_optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES"}.get(
        runtime, "AUTO"
    )


def run_tflite_operator(runtime, operator, tensors, feeds):
    """The output of a model of one operator, in LiteRT or TensorFlow Lite Micro."""
    if runtime == "tflite_micro":
        return run_tflite_micro([operator], tensors, feeds)
    interpreter = create_litert_interpreter([operator], tensors, feeds, get_resolver(runtime))
    interpreter.invoke()
    return interpreter.get_tensor(len(tensors) - 1)


def is_delegated(interpreter):
    return any(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())


@cache
def _start_arm_runner():
    return subprocess.Popen(shlex.split(os.environ[ARM_RUNNER]), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _bind_arm(runtime, operator, inputs, to, scale=1, overflow="saturate"):
    run = partial(run_arm_operator, runtime, operator, inputs, _compute_result_shape(inputs), to, scale, overflow)
    return BoundRuntimeCall(run, run)


def run_arm_operator(runtime, operator, inputs, shape, to, scale=1, overflow="saturate"):
    """The result of one request to tools/arm_runner.cpp."""

    def describe_operand(dtype, params, shape):
        numbers = (float(params.scale), params.zero_point) if isinstance(params, qt.QParams) else (0, 0)
        return [dtype, *numbers, len(shape), *shape]

    arrays, dtype, runner = list(map(get_elements, inputs)), get_result_dtype(to), _start_arm_runner()
    fields = [runtime, operator, float(np.float32(scale)), int(overflow == "wrap"), len(inputs) + 1]
    for x, array in zip(inputs, arrays, strict=True):
        fields += describe_operand(array.dtype, _get_params(x), x.shape)
    line = " ".join(map(str, [*fields, *describe_operand(dtype, to, shape)]))
    runner.stdin.write(b"".join([f"{line}\n".encode(), *(array.tobytes() for array in arrays)]))
    runner.stdin.flush()
    return np.frombuffer(runner.stdout.read(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)

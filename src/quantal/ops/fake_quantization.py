"""`fake_quantize`: quantization and dequantization in one pass, and its straight-through gradient."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib import import_module
from itertools import zip_longest
from typing import Any, cast, get_args

import numpy as np

from quantal.arrays import NUMPY, Array, Layout, normalize_array
from quantal.dispatch.call import Call, Operator
from quantal.dispatch.elementwise import resolve_rounding
from quantal.dispatch.inline_cache import run_elementwise
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.public_functions import bind_arguments
from quantal.dispatch.signature import TensorOperand
from quantal.dispatch.tracing import TracedValue
from quantal.dtypes import FLOAT32, FLOAT64, INT64, UINT8, to_numpy_dtype
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, decode, to_plain_element
from quantal.formulas.fake_quantization import compute_round_trip, fake_quantize_like_torch, is_in_code_range
from quantal.graph.expr import Expr, Rounding
from quantal.operator_types import Input, ResultArray
from quantal.ops.convert import dequantize
from quantal.ops.fuse import requires_gradient
from quantal.params import QParams, Scheme
from quantal.slicing import View
from quantal.tensor import QTensor, TensorDescriptor, wrap_storage


@lru_cache(maxsize=1024)
def _describe_placeholder(scheme: Scheme, shape: tuple[int, ...]) -> tuple[Array, TensorDescriptor]:
    if scheme.dtype is INT64:
        raise QuantalError("params has int64 codes, which can only be decoded. Use int32.")
    scheme.check_fits(shape)
    dtype = scheme.dtype if scheme.dtype.is_integer and not scheme.dtype.is_packed else UINT8
    descriptor = TensorDescriptor(Layout(NUMPY, dtype, (), ()), View(shape, (0,) * len(shape)), scheme)
    return np.zeros((), to_numpy_dtype(dtype)), descriptor


def create_params_placeholder(params: QParams, shape: tuple[int, ...]) -> QTensor:
    """Return a tensor of `shape` that repeats one code. As an input, it gives a formula each element's parameters."""
    if type(params) is not QParams:
        raise QuantalError(f"params is {params!r:.80}. Pass a qt.QParams, such as the result of qt.calibrate.")
    return wrap_storage(*_describe_placeholder(params.scheme, shape), params)


def _check_runtime(runtime: object, rounding: object) -> None:
    from quantal.formulas.runtimes import get_profile  # Most programs never need the profiles.

    if get_profile(runtime, rounding).name != "torch":
        raise QuantalError(f"runtime={runtime!r} has no verified fake_quantize. Use 'torch', or omit runtime=.")


def _compute_value(x: Expr, params: Format, *, rule: Rounding, runtime: str | None) -> Expr:
    return fake_quantize_like_torch(x, params)[0] if runtime else compute_round_trip(x, params, rule)


def _compute_mask(x: Expr, params: Format, rule: Rounding, runtime: str | None) -> Expr:
    return fake_quantize_like_torch(x, params)[1] if runtime else is_in_code_range(x, params, rule)


def _compute_gradient(x: Expr, params: Format, gradient: Tensor, *, rule: Rounding, runtime: str | None) -> Expr:
    return gradient.number * _compute_mask(x, params, rule, runtime).cast(gradient.number.dtype)


def _lower_fake_quantize(
    formula: Callable[..., Expr], lowering: Lowering, *inputs: TensorOperand, rounding: Any, runtime: Any
) -> TensorOperand:
    """The inputs are x, the placeholder of the parameters, and any further ones of `formula`."""
    x, placeholder = inputs[:2]
    dtype = x.dtype if x.dtype.is_float and x.quantization is None else FLOAT32
    if runtime is not None:
        _check_runtime(runtime, rounding)
        if dtype is FLOAT64:
            raise QuantalError(f"runtime={runtime!r} has no verified fake_quantize for float64. Pass float32.")
    rule = resolve_rounding(rounding, placeholder)

    def compute_element(tensor: Tensor, params: Tensor, *others: Tensor, to: Format) -> Expr:
        return to_plain_element(
            formula(decode(tensor), params.format, *others, rule=rule, runtime=runtime), dtype, rule
        )

    output = lowering.create_output(x.shape, dtype, like=[x])
    lowering.launch_elementwise(compute_element, inputs, output)
    return output


_get_operator, _get_gradient_operator = (
    Operator("fake_quantize", partial(_lower_fake_quantize, formula), is_elementwise=True).create_configurer(
        "rounding", "runtime", "device"
    )
    for formula in (_compute_value, _compute_gradient)
)


def fake_quantize(
    x: Input[ResultArray],
    params: QParams,
    *,
    rounding: Rounding | None = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Array | None = None,
) -> ResultArray:
    """Compute `dequantize(quantize(x, params))` in one pass. It also works inside a fused function.

    For a PyTorch tensor it has the straight-through gradient: 1 where the code is not clipped, and otherwise 0.

    Args:
        x: An array or a QTensor.
        params: The parameters of the codes.
        rounding: The rule for integer codes. By default, ties round away from zero.
        runtime: "torch" gives the values and gradients of `torch.fake_quantize_per_tensor_affine` and
            `torch.fake_quantize_per_channel_affine`.
        device: The device to run on, for an array on the host.
        out: The array for the result.

    Returns:
        An array of the float type of `x`, or of float32 if `x` is a list or holds integers or codes.

    Raises:
        QuantalError: If `params` does not fit the shape of `x`, or `runtime` is not verified for them.

    >>> fake_quantize(np.float16([0.3, -0.75, 99]), QParams("int4", scale=0.5)).tolist()
    [0.5, -1.0, 3.5]
    """
    values: Any = x
    if type(values) is not np.ndarray:
        if type(values) is TracedValue:
            arguments = params, create_params_placeholder, rounding, runtime, device, out
            return cast("ResultArray", record_fake_quantize(values, *arguments))
        if requires_gradient(values) or _has_tangent(values):
            return cast("ResultArray", _load_autograd_function().run(values, params, rounding, runtime, device, out))
        if isinstance(values, list | tuple):
            values = dequantize(values)
    inputs = values, create_params_placeholder(params, _get_shape(values))
    return run_elementwise(_get_operator(rounding, runtime, device), inputs, None, out)  # type: ignore[no-any-return]


def _has_tangent(value: Any) -> bool:
    """Whether `value` is a dual tensor of PyTorch's forward-mode differentiation."""
    module = sys.modules.get("torch.autograd.forward_ad") if hasattr(value, "requires_grad") else None
    return module is not None and module.unpack_dual(value).tangent is not None


def _build_call(*args: Any, **kwargs: Any) -> Call:
    """The call that `qt.plan` compiles."""
    x, params, rounding, runtime, device, out = bind_arguments(fake_quantize, args, kwargs).values()
    inputs = x, create_params_placeholder(params, _get_shape(x))
    return Call(_get_operator(rounding, runtime, device), inputs, None, out, input_count=1)


vars(fake_quantize)["build_call"] = _build_call


def compute_gradient(
    gradient: Array, x: Array, params: QParams, rounding: Rounding | None, runtime: str | None, out: Array | None = None
) -> Array:
    """Return the gradient for `x` from that for `fake_quantize(x, params)`."""
    inputs = x, create_params_placeholder(params, _get_shape(x)), gradient
    return run_elementwise(_get_gradient_operator(rounding, runtime, None), inputs, None, out)


def _get_shape(x: Any) -> tuple[int, ...]:
    return tuple(x.shape if hasattr(x, "shape") else normalize_array(x)[1].shape)


@cache
def _load_autograd_function() -> Any:
    """It is in a higher layer, and imports PyTorch."""
    return import_module("quantal.integrations.pytorch.autograd").FakeQuantizeFunction


def compute_fused_value(x: Expr, params: Format, *, rounding: Rounding | None, runtime: str | None) -> Expr:
    if runtime is not None:
        _check_runtime(runtime, rounding)
    if rounding not in (None, *(("half_away", "half_even") if params.dtype.is_float else get_args(Rounding))):
        raise QuantalError(f"rounding is {rounding!r}, which is not a rounding rule for {params.dtype} codes.")
    return _compute_value(x, params, rule=rounding or "half_away", runtime=runtime)


def compute_fused_mask(x: Expr, params: Format, *, rounding: Rounding | None, runtime: str | None) -> Expr:
    """The derivative of `compute_fused_value`."""
    return _compute_mask(x, params, rounding or "half_away", runtime)


def _infer_traced_shape(x: TracedValue) -> tuple[int, ...]:
    """Return the broadcast shape of the inputs on which `x` depends. The fused function's result may have more axes."""
    required_steps = {x.index}
    reversed_shape: list[int] = []
    for index in range(x.index, -1, -1):
        if index not in required_steps:
            continue
        step = x.tape.steps[index]
        if not isinstance(step, int):
            required_steps.update(step[1])
        elif step >= 0 and not isinstance(x.tape.inputs[step], (int, float)):
            pairs = zip_longest(reversed_shape, _get_shape(x.tape.inputs[step])[::-1], fillvalue=1)
            reversed_shape = [b if a == 1 else a for a, b in pairs]
    return tuple(reversed_shape[::-1])


def record_fake_quantize(
    x: TracedValue,
    params: QParams,
    create_placeholder: Callable[[QParams, tuple[int, ...]], Any],
    rounding: Rounding | None,
    runtime: str | None,
    device: str | None,
    out: Array | None,
) -> TracedValue:
    """Add `fake_quantize` to the tape of a fused function."""
    if device is not None or out is not None:
        raise QuantalError("In a fused function, fake_quantize takes no device= or out=. Pass them to that function.")
    tape = x.tape
    placeholder = tape.trace_format(create_placeholder(params, _infer_traced_shape(x)))
    return tape.record(compute_fused_value, (x, placeholder), (), (("rounding", rounding), ("runtime", runtime)))

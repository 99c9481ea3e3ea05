"""What torch.compile traces in place of the public functions. Each unpacks QTensor and QParams for its operator."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from quantal.arrays import NUMPY
from quantal.dispatch.tracing import Tape, TracedValue
from quantal.dtypes import DType
from quantal.errors import QuantalError
from quantal.integrations.pytorch import fused, operators
from quantal.integrations.pytorch.results import get_device_adapter, wrap_codes, wrap_computed_params
from quantal.ops import fuse
from quantal.ops.fake_quantization import record_fake_quantize
from quantal.ops.fuse import list_placeholder_inputs
from quantal.params import ARM_ASYMMETRIC, BlockFormat, QParams, Scheme
from quantal.tensor import QTensor, TensorDescriptor

if TYPE_CHECKING:
    torch: Any
    guard_scalar: Any
else:
    import torch
    from torch.fx.experimental.symbolic_shapes import guard_scalar

_ARM_NAMES = {dtype.name: name for name, dtype in ARM_ASYMMETRIC.items()}


class _Placeholder(NamedTuple):
    """The fields of the result of `create_params_placeholder`, which torch.compile cannot trace."""

    storage_params: QParams
    shape: tuple[int, ...]


def _check_no_placement(device: object, out: object) -> None:
    if device is not None or out is not None:
        raise QuantalError("Under torch.compile, Quantal's functions take no device= or out=. Omit them.")


def _get_type_name(dtype: Any) -> str:
    """`resolve_dtype(dtype).name` in a form that torch.compile traces. None is float32."""
    if isinstance(dtype, type | np.dtype):
        return np.dtype(dtype).name
    return dtype.name if isinstance(dtype, DType) else str(dtype or "float32").removeprefix("torch.")


def _specialize(value: Any) -> Any:
    """Make torch.compile treat an integer, or those of a sequence, as constants."""
    if isinstance(value, tuple | list):
        return tuple([guard_scalar(item) for item in value])
    return None if value is None else guard_scalar(value)


def _as_tensor(array: Any) -> Any:
    """Unlike `torch.as_tensor`, it ignores the default device."""
    return array if isinstance(array, torch.Tensor) else torch.as_tensor(array, device="cpu")


def _convert_params(params: QParams) -> tuple[Any, ...]:
    """The guards compare tensors by identity, so they are created once."""
    if not hasattr(params, "cached_tensors"):
        with torch.inference_mode(False):
            params.cached_tensors = tuple(map(_as_tensor, params.arrays))
    return params.cached_tensors


def _convert_storage(t: QTensor) -> Any:
    if not hasattr(t, "cached_tensor"):
        with torch.inference_mode(False):
            t.cached_tensor = _as_tensor(t.storage)
    return t.cached_tensor


# Under torch.inference_mode, torch.compile's guard on any ndarray fails at once. So it must see only tensors. It treats
# a property whose getter is a C instancemethod as a field, as for pybind11's classes, and does not trace the getter.
_create_instancemethod = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)
QParams.tensors = property(_create_instancemethod(_convert_params))  # type: ignore[attr-defined]
QTensor.tensor = property(_create_instancemethod(_convert_storage))  # type: ignore[attr-defined]


def _split_params(params: Any) -> tuple[Any, ...]:
    """Return the arguments of `build_params`."""
    if isinstance(params, BlockFormat):
        return None, None, params.name, None, None, None, None
    if not isinstance(params, QParams):
        raise QuantalError("The parameters are not a qt.QParams. Pass one, such as the result of qt.calibrate.")
    scheme = params.scheme
    name = scheme.dtype.name if scheme.zero_point_fits else _ARM_NAMES[scheme.dtype.name]
    qmin, qmax = _specialize(scheme.code_range) or (None, None)
    scale, zero_point = params.tensors if type(scheme) is Scheme else params.arrays  # type: ignore[attr-defined]
    return scale, zero_point, name, _specialize(scheme.axis), _specialize(scheme.block), qmin, qmax


def _get_codes(t: QTensor) -> Any:
    if t.descriptor.view.is_slice or t.descriptor.starts is not None:
        raise QuantalError(
            "A PyTorch operator cannot take a view of packed codes, or a slice that starts inside a block. "
            "Pass qt.QTensor(t.codes, t.params, t.shape)."
        )
    if (
        torch.compiler.is_compiling()
        and type(t.descriptor) is TensorDescriptor
        and t.descriptor.layout.adapter is NUMPY
    ):
        return t.tensor  # type: ignore[attr-defined]
    return _to_tensor(t.storage)


def _to_tensor(array: Any) -> Any:
    if not torch.compiler.is_compiling() and isinstance(array, np.ndarray):
        # from_numpy copies. Autograd saves the tensor for the backward pass, and cannot detect changes to an ndarray.
        contiguous = np.asarray(NUMPY.normalize_array(array), order="C")
        return get_device_adapter("cpu").from_numpy(contiguous)
    return _as_tensor(array)


def _to_values(x: Any) -> Any:
    return dequantize(x) if isinstance(x, QTensor) else x


def quantize(
    x: Any, to: Any = None, *, rounding: Any = None, runtime: Any = None, device: Any = None, out: Any = None
) -> QTensor:
    _check_no_placement(device, out)
    if runtime is not None and isinstance(x, QTensor):
        raise QuantalError("Under torch.compile, quantize takes no QTensor with runtime=. Pass a plain tensor.")
    x = _to_values(x).detach()
    return wrap_codes(operators.quantize(x, *_split_params(to), rounding, runtime), to, x.shape)


def dequantize(
    t: Any, to: Any = None, *, rounding: Any = None, runtime: Any = None, device: Any = None, out: Any = None
) -> Any:
    _check_no_placement(device, out)
    if isinstance(to, QParams):
        return quantize(t, to, rounding=rounding, runtime=runtime)
    if not isinstance(t, QTensor):
        raise QuantalError("Under torch.compile, dequantize takes only a QTensor. Convert a plain tensor with .to().")
    dtype, parameters = _get_type_name(to), _split_params(t.storage_params)[:5]
    return operators.dequantize(_get_codes(t), t.shape, dtype, *parameters, rounding, runtime)


def quantize_dynamic(x: Any, dtype: Any = "int8", *, device: Any = None, out: Any = None, **options: Any) -> QTensor:
    _check_no_placement(device, out)
    x, name = _to_values(x).detach(), _get_type_name(dtype)
    options["scale_dtype"] = _get_type_name(options.get("scale_dtype"))
    if options.get("global_scale") is not None:  # torch.compile passes a NumPy scalar as a tensor.
        options["global_scale"] = _as_tensor(options["global_scale"])
    axis, block, qmin, qmax = [_specialize(options.pop(key, None)) for key in ("axis", "block", "qmin", "qmax")]
    codes, scale, zero_point = operators.quantize_dynamic(x, name, axis, block, qmin=qmin, qmax=qmax, **options)
    return wrap_codes(codes, wrap_computed_params(scale, zero_point, name, axis, block, qmin, qmax), x.shape)


def fake_quantize(
    x: Any, params: Any, *, rounding: Any = None, runtime: Any = None, device: Any = None, out: Any = None
) -> Any:
    if isinstance(x, TracedValue):
        return record_fake_quantize(x, params, _Placeholder, rounding, runtime, device, out)
    _check_no_placement(device, out)
    return operators.fake_quantize(_to_values(x), *_split_params(params), rounding, runtime)


class _Operands:
    """The arguments of `fused.call_formula`, and the shapes and devices from which the result's are inferred."""

    def __init__(self, keeps_gradients: bool) -> None:
        self._keeps_gradients = keeps_gradients
        self.arrays: list[Any] = []
        self.parts: list[Any] = []
        self.numbers: list[float] = []
        self.extents: list[int] = []
        self.shapes: list[Sequence[int]] = []
        self.devices: list[Any] = []

    def add_values(self, value: Any) -> fused.OperandSpec:
        if isinstance(value, int | float):
            self.numbers.append(float(value))
            return "number", 0, ()
        array = _get_codes(value) if isinstance(value, QTensor) else _to_tensor(value)
        self.shapes.append(value.shape if isinstance(value, QTensor) else array.shape)
        self.devices.append(array.device)
        if not isinstance(value, QTensor):
            self.arrays.append(array if self._keeps_gradients else array.detach())
            return "array", 0, ()
        kind = "blocks" if isinstance(value.storage_params, BlockFormat) else "codes"
        spec = self.add_params(kind, value.storage_params, value.shape)
        self.parts.append(array)
        return spec

    def add_params(self, kind: str, params: Any, shape: Sequence[int]) -> fused.OperandSpec:
        scale, zero_point, *options = _split_params(params)
        self.parts += [] if scale is None else [scale, zero_point]
        self.extents += list(shape)
        return kind, len(shape), tuple(options)


def has_gradient(tape: Tape, to: Any) -> bool:
    """Whether a fused function calls `fake_quantize`, and returns floats."""
    is_float = not isinstance(to, QParams | BlockFormat) and "float" in _get_type_name(to)
    return is_float and bool(list_placeholder_inputs(tape))


def run_fused(name: str, result: TracedValue, to: Any, rounding: Any, runtime: Any, device: Any, out: Any) -> Any:
    """Run the steps of a fused function as one operator. Eager calls come here too if they need a gradient."""
    if runtime is not None or device is not None or out is not None or isinstance(to, BlockFormat):
        raise QuantalError(
            f"Under torch.compile or with a gradient, {name} takes no runtime=, device=, out= or BlockFormat. Omit it."
        )
    tape, specs = result.tape, []
    operands, placeholders = _Operands(has_gradient(tape, to)), list_placeholder_inputs(tape)
    for index, value in enumerate(tape.inputs):
        if index in placeholders:
            specs.append(operands.add_params("placeholder", value.storage_params, value.shape))
        else:
            specs.append(operands.add_values(value))
    to_spec = operands.add_params("params", to, ()) if isinstance(to, QParams) else None
    key = fused.register_formula(tuple(tape.steps), result.index, tuple(specs), to_spec, rounding)
    shape, dtype = torch.broadcast_shapes(*operands.shapes), to.dtype if to_spec else _get_type_name(to)
    device = ([device for device in operands.devices if device.type != "cpu"] or [torch.device("cpu")])[0]
    lists = operands.arrays, operands.parts, operands.numbers, operands.extents
    array = fused.call_formula(key, shape, dtype, device, *lists, [])
    return wrap_codes(array, to, shape) if to_spec else array


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Of Quantal's calls, only quantize, dequantize, quantize_dynamic, fake_quantize and fused functions can be "
    "part of a graph. Move this call out of the compiled function, or omit fullgraph=True."
)
def run_eagerly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _skip_public_frames() -> None:
    """After a graph break, torch.compile would spend a minute compiling Quantal's own dispatcher and code generator."""
    package, eval_frame = import_module("quantal"), import_module("torch._dynamo.eval_frame")
    skip_recursively = eval_frame.FrameExecStrategy(eval_frame.FrameAction.SKIP, eval_frame.FrameAction.SKIP)
    public = [fuse.run_fused, *(getattr(package, name) for name in package.__all__)]
    members = [member for value in public if isinstance(value, type) for member in vars(value).values()]
    for value in public + members:
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(function, FunctionType) and function.__module__.startswith("quantal."):
            eval_frame.set_code_exec_strategy(function.__code__, skip_recursively)


with suppress(AttributeError):  # Those names are private. Without them, results are the same.
    _skip_public_frames()

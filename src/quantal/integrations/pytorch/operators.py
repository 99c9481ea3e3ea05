"""The custom operators in `torch.ops.quantal`. They take and return plain tensors in place of QTensor and QParams.

`dtype` names a code type or, if `scale` is None, a block format. Codes of 4 bits and blocks are flat bytes.
"""

# torch.library infers each schema from the annotations, so they must be evaluated.
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from quantal.calibration.config import get_config
from quantal.calibration.dynamic import quantize_dynamic as quantize_dynamic_eagerly
from quantal.dtypes import resolve_dtype
from quantal.integrations.pytorch.parameters import build_params
from quantal.ops import convert, fake_quantization
from quantal.params import BlockFormat, resolve_code_type
from quantal.tensor import QTensor

if TYPE_CHECKING:
    torch: Any
    Tensor = Any
else:
    import torch
    from torch import Tensor


def define_operator(name: str, allocate_outputs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a function as `quantal::name`. `allocate_outputs` takes the same arguments, and needs no data."""

    def register(function: Callable[..., Any]) -> Any:
        operator = torch.library.custom_op(f"quantal::{name}", function, mutates_args=())
        operator.register_fake(allocate_outputs)
        return operator

    return register


def allocate_codes(x: Tensor, dtype: str, is_block_format: bool = False) -> Tensor:
    """Return the array for the codes of `x`."""
    if is_block_format:
        block_format = BlockFormat(dtype)
        return x.new_empty(x.numel() // block_format.block_size * block_format.block_bytes, dtype=torch.uint8)
    if (code_type := resolve_code_type(dtype)).is_packed:
        return x.new_empty((x.numel() + 1) // 2, dtype=torch.uint8)
    return torch.empty_like(x, dtype=getattr(torch, code_type.name))


def _allocate_quantized(x: Tensor, scale: Tensor | None, zero_point: Tensor | None, dtype: str, *_: Any) -> Tensor:
    return allocate_codes(x, dtype, is_block_format=scale is None)


@define_operator("quantize", _allocate_quantized)
def quantize(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: str,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    rounding: str | None = None,
    runtime: str | None = None,
) -> Tensor:
    params, codes = (
        build_params(scale, zero_point, dtype, axis, block, qmin, qmax),
        allocate_codes(x, dtype, scale is None),
    )
    options: dict[str, Any] = {"rounding": rounding, "runtime": runtime}
    convert.quantize(x, params, out=codes, **options)
    return codes


def _allocate_values(codes: Tensor, shape: Sequence[int], result_dtype: str, *_: Any) -> Tensor:
    dtype = getattr(torch, resolve_dtype(result_dtype).name)
    is_unpacked = tuple(codes.shape) == tuple(shape)
    return torch.empty_like(codes, dtype=dtype) if is_unpacked else codes.new_empty(shape, dtype=dtype)


@define_operator("dequantize", _allocate_values)
def dequantize(
    codes: Tensor,
    shape: Sequence[int],
    result_dtype: str,
    scale: Tensor | None,
    zero_point: Tensor | None,
    dtype: str,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    rounding: str | None = None,
    runtime: str | None = None,
) -> Tensor:
    tensor = QTensor(codes, build_params(scale, zero_point, dtype, axis, block), shape)
    options: dict[str, Any] = {"rounding": rounding, "runtime": runtime}
    return convert.dequantize(tensor, result_dtype, out=_allocate_values(codes, shape, result_dtype), **options)


def _allocate_dynamic(
    x: Tensor,
    dtype: str = "int8",
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool | None = None,
    method: str = "minmax",
    percentile: float | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    scale_dtype: str = "float32",
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    config = get_config(axis, block, method, percentile, dtype, symmetric, qmin, qmax, scale_dtype)
    grid = config.compute_grid(tuple(x.shape))
    zero_point = x.new_empty(() if config.is_symmetric else grid, dtype=torch.int32)
    return allocate_codes(x, dtype), x.new_empty(grid, dtype=torch.float32), zero_point


@define_operator("quantize_dynamic", _allocate_dynamic)
def quantize_dynamic(
    x: Tensor,
    dtype: str = "int8",
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool | None = None,
    method: str = "minmax",
    percentile: float | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    scale_dtype: str = "float32",
    global_scale: Tensor | None = None,
    rounding: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the float32 scales and the int32 zero points, all on the device of `x`."""
    options: dict[str, Any] = {"axis": axis, "block": block, "symmetric": symmetric, "qmin": qmin, "qmax": qmax}
    options |= {"method": method, "percentile": percentile, "scale_dtype": scale_dtype, "global_scale": global_scale}
    options["rounding"] = rounding
    codes = allocate_codes(x, dtype)
    params = quantize_dynamic_eagerly(x, dtype, out=codes, **options).storage_params
    # On the host they are NumPy's arrays, which may lack the alignment that compiled code assumes.
    scale, zero_point = (array if torch.is_tensor(array) else torch.tensor(array) for array in params.arrays)
    return codes, scale, zero_point


def _allocate_fake_quantized(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, dtype=x.dtype if x.is_floating_point() else torch.float32)


@define_operator("fake_quantize", _allocate_fake_quantized)
def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    dtype: str,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    rounding: str | None = None,
    runtime: str | None = None,
) -> Tensor:
    params = build_params(scale, zero_point, dtype, axis, block, qmin, qmax)
    options: dict[str, Any] = {"rounding": rounding, "runtime": runtime}
    return fake_quantization.fake_quantize(x.detach(), params, out=_allocate_fake_quantized(x), **options)


@define_operator("fake_quantize_backward", lambda gradient, x, *_: _allocate_fake_quantized(x))
def fake_quantize_backward(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    dtype: str,
    axis: int | None,
    block: Sequence[int] | None,
    qmin: int | None,
    qmax: int | None,
    rounding: str | None,
    runtime: str | None,
) -> Tensor:
    params = build_params(scale, zero_point, dtype, axis, block, qmin, qmax)
    options: tuple[Any, Any] = rounding, runtime
    return fake_quantization.compute_gradient(gradient, x, params, *options, out=_allocate_fake_quantized(x))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x_gradient = fake_quantize_backward(gradient, *ctx.saved_tensors, *ctx.options)
    return x_gradient, *[None] * (2 + len(ctx.options))


def _save_backward_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_inputs(ctx, inputs[1:], output)


def _compute_second_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """`fake_quantize_backward` is linear in its first argument, and piecewise constant in the others."""
    return *_compute_gradients(ctx, gradient), None


fake_quantize.register_autograd(_compute_gradients, setup_context=_save_inputs)
fake_quantize_backward.register_autograd(_compute_second_gradients, setup_context=_save_backward_inputs)

"""PyTorch's x86 engine: quantize_per_tensor, quantize_per_channel, dequantize, quantized::mul and quantized::add."""

from __future__ import annotations

from collections.abc import Callable

from quantal.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from quantal.formulas.codec import Format, Tensor, clip_code, round_to_code, to_plain_element
from quantal.formulas.runtimes.profile import (
    Profile,
    RuntimeKernelSpec,
    create_same_type_kernels,
    get_scale,
    require_codes,
    require_plain,
)
from quantal.formulas.runtimes.steps import clamp_nan_to_max, dequantize, multiply_centered_codes, round_to_nearest_code
from quantal.graph.expr import Expr, argument, fma, maximum, minimum, to_integer


def quantize_fused(x: Tensor, to: Format) -> Expr:
    """E(fma(x, 1 / s, z))"""
    code = fma(x.number, 1 / to.scale, to.zero_point.cast(FLOAT32))
    return clip_code(to_integer(clamp_nan_to_max(code), "half_even", INT16), to)


def quantize_unfused(x: Tensor, to: Format) -> Expr:
    """E(x * (1 / s) + z). NaN gives the lowest code."""
    code = x.number * (1 / to.scale) + to.zero_point.cast(FLOAT32)
    return clip_code(to_plain_element(minimum(maximum(code, to.dtype.low), to.dtype.high), to.dtype, "half_even"), to)


def quantize_before_zero_point(x: Tensor, to: Format) -> Expr:
    """E(x * (1 / s)) + z"""
    return round_to_code(x.number * (1 / to.scale), to, "half_even")


def multiply(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E(a' * b' * (sa * sb * (1 / so))) + zo"""
    gain = get_scale(a.format) * get_scale(b.format) * (1 / get_scale(to))
    return round_to_nearest_code(multiply_centered_codes(a, b) * argument(gain, FLOAT32), to)


def add(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E((fma(a, sa, -za * sa) + fma(b, sb, -zb * sb)) * (1 / so)) + zo"""

    def decode_fused(x: Tensor) -> Expr:
        return fma(x.number.cast(FLOAT32), x.format.scale, -x.format.zero_point.cast(FLOAT32) * x.format.scale)

    return round_to_nearest_code((decode_fused(a) + decode_fused(b)) * (1 / to.scale), to)


def _create_profile(name: str, per_tensor: Callable[..., Expr], per_channel: Callable[..., Expr]) -> Profile:
    """Releases differ in how they quantize to 8 bits."""
    kernels = [
        RuntimeKernelSpec("quantize", per_tensor, (require_plain(FLOAT32), require_codes(INT8, UINT8))),
        RuntimeKernelSpec("quantize", per_channel, (require_plain(FLOAT32), require_codes(INT8, UINT8, per="axis"))),
        RuntimeKernelSpec(
            "quantize",
            quantize_unfused,
            (require_plain(FLOAT32), require_codes(INT32, per="tensor/axis", symmetric=True)),
        ),
        RuntimeKernelSpec(
            "dequantize", dequantize, (require_codes(INT8, UINT8, per="tensor/axis"), require_plain(FLOAT32))
        ),
        RuntimeKernelSpec(
            "dequantize", dequantize, (require_codes(INT32, per="tensor/axis", symmetric=True), require_plain(FLOAT32))
        ),
        *create_same_type_kernels("multiply", multiply, require_codes(INT8, UINT8)),
        *create_same_type_kernels("add", add, require_codes(INT8, UINT8)),
    ]
    return Profile(name, kernels)


PROFILE = _create_profile("torch", quantize_before_zero_point, quantize_before_zero_point)
PROFILE_2_13 = _create_profile("torch_2.13", quantize_fused, quantize_unfused)._replace(base=PROFILE)

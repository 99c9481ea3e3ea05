"""ONNX Runtime: QuantizeLinear, DequantizeLinear and the QLinear operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from quantal.dtypes import (
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    INT16,
    INT32,
    UINT4,
    UINT8,
    UINT16,
)
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, decode, round_to_code
from quantal.formulas.fixed_point import shift_right_rounded
from quantal.formulas.runtimes import onnxruntime_activations
from quantal.formulas.runtimes.profile import (
    LAYER_OPERATORS,
    LayerSpec,
    Profile,
    RuntimeKernelSpec,
    check_range,
    create_activation_kernels,
    create_same_type_kernels,
    get_scale,
    require_codes,
    require_plain,
)
from quantal.formulas.runtimes.steps import dequantize, multiply_centered_codes, subtract_zero_point
from quantal.formulas.storage import encode_float_element
from quantal.graph.expr import Expr, argument, fma, is_nan, round_to_int32, where


def quantize(x: Tensor, to: Format) -> Expr:
    """E(x / s) + z. NaN gives the lowest integer code."""
    if to.dtype.is_float:
        return encode_float_element(x.number / to.scale, to.dtype)
    return round_to_code(where(is_nan(x.number), to.scale * -math.inf, x.number) / to.scale, to, "half_even")


def quantize_half(x: Tensor, to: Format) -> Expr:
    _check_half_scale(to)
    return quantize(x, to)


def dequantize_to_half(x: Tensor, to: Format) -> Expr:
    _check_half_scale(x.format)
    return dequantize(x, to)


def requantize(x: Tensor, to: Format) -> Expr:
    """DequantizeLinear, then QuantizeLinear."""
    return round_to_code(decode(x) / to.scale, to, "half_even")


def multiply(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E(a' * b' * (sa * sb / so) + zo), not fused."""
    gain = argument(get_scale(a.format) * get_scale(b.format) / get_scale(to), FLOAT32)
    return clip_code(round_to_int32(multiply_centered_codes(a, b) * gain + to.zero_point.cast(FLOAT32)), to)


def add(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E(fma(a, ra, fma(b, rb, zo - fma(ra, za, rb * zb))))"""
    if is_broadcast_in_inner_loop(a.shape, b.shape):
        a, b = b, a
    ra, rb = (argument(get_scale(x.format) / get_scale(to), FLOAT32) for x in (a, b))
    za, zb, zo = (operand.zero_point.cast(FLOAT32) for operand in (a.format, b.format, to))
    offset = zo - fma(ra, za, rb * zb)
    return clip_code(round_to_int32(fma(a.number.cast(FLOAT32), ra, fma(b.number.cast(FLOAT32), rb, offset))), to)


def multiply_fused(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E(fma(a' * b', sa * sb / so, zo))"""
    gain = argument(get_scale(a.format) * get_scale(b.format) / get_scale(to), FLOAT32)
    return clip_code(round_to_int32(fma(multiply_centered_codes(a, b), gain, to.zero_point.cast(FLOAT32))), to)


def add_in_fixed_point(a: Tensor, b: Tensor, to: Format) -> Expr:
    """A((a' * E(ra * 2**k) + b' * E(rb * 2**k)) / 2**k) + zo, for k = 21 - floor(log2(max(ra, rb)))."""
    ratios = [get_scale(x.format) / get_scale(to) for x in (a, b)]
    check_range("onnxruntime_arm64", "the smaller ratio of input to output scales", min(ratios), -14, 8)
    check_range("onnxruntime_arm64", "the larger ratio of input to output scales", max(ratios), -10, 8)
    shift = 22 - math.frexp(max(ratios))[1]
    ma, mb = (argument(round(np.ldexp(ratio, shift)), INT32) for ratio in ratios)
    total = subtract_zero_point(a) * ma + subtract_zero_point(b) * mb
    return clip_code(shift_right_rounded(total, argument(shift, INT32), "double") + to.zero_point, to)


def apply_activation(function: Callable[..., Expr], *operands: Any, **options: Any) -> Expr:
    """DequantizeLinear of each input, a float32 function, and QuantizeLinear to the last operand."""
    *inputs, to = operands
    return round_to_code(function(*map(decode, inputs), **options) / to.scale, to, "half_even")


def is_broadcast_in_inner_loop(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether the first operand is broadcast in the inner loop. The kernel then takes it as its second operand."""
    extents = zip(reversed(shape), reversed(other or (1,)), strict=False)
    return next((own == 1 for own, others in extents if max(own, others) > 1), True)


def _check_half_scale(operand: Format) -> None:
    scale = get_scale(operand)
    if scale > FLOAT16.largest or np.float16(scale) != scale:
        raise QuantalError(
            f"The scale {scale!s} is not a float16, but for float16 values onnxruntime has a float16 scale. "
            "Round the scale to float16, or use float32 values."
        )


_BYTES, _WORDS, _NIBBLES, _FLOATS = (INT8, UINT8), (INT16, UINT16), (INT4, UINT4), (FLOAT8_E4M3FN, FLOAT8_E5M2)
_CODES = require_codes(*_BYTES, *_WORDS, *_NIBBLES, *_FLOATS, per="tensor/axis/block")

PROFILE = Profile(
    "onnxruntime",
    [
        RuntimeKernelSpec("quantize", quantize, (require_plain(FLOAT32), _CODES)),
        RuntimeKernelSpec("quantize", quantize_half, (require_plain(FLOAT16), require_codes(*_BYTES))),
        RuntimeKernelSpec("dequantize", dequantize, (_CODES, require_plain(FLOAT32))),
        RuntimeKernelSpec(
            "dequantize", dequantize, (require_codes(INT32, per="tensor/axis", symmetric=True), require_plain(FLOAT32))
        ),
        RuntimeKernelSpec("dequantize", dequantize_to_half, (require_codes(*_BYTES), require_plain(FLOAT16))),
        RuntimeKernelSpec("requantize", requantize, (require_codes(*_BYTES, *_WORDS), require_codes(*_BYTES, *_WORDS))),
        *create_same_type_kernels("multiply", multiply, require_codes(*_BYTES)),
        *create_same_type_kernels("add", add, require_codes(*_BYTES)),
        *create_activation_kernels(
            require_codes(INT8, UINT8),
            prelu=partial(apply_activation, onnxruntime_activations.leaky_relu),
            **{
                name: partial(apply_activation, getattr(onnxruntime_activations, name))
                for name in ("relu", "relu6", "leaky_relu", "hard_swish", "logistic", "tanh")
            },
        ),
    ],
    [
        LayerSpec(LAYER_OPERATORS, activations, weights, "float32", "float32", allows_weight_zero_point=True)
        for activations, weights in ((UINT8, _BYTES), (INT8, (INT8,)))
    ],
)
PROFILE_AVX2 = PROFILE.derive(
    "onnxruntime_avx2",
    {},
    layers=[
        PROFILE.layers[0]._replace(operators=("conv2d", "matmul"), weights=(INT8,), saturates_pairs=True),
        *PROFILE.layers,
    ],
)
PROFILE_ARM64 = PROFILE.derive("onnxruntime_arm64", {multiply: multiply_fused, add: add_in_fixed_point})

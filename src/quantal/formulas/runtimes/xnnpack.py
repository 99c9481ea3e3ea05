"""XNNPACK on x86-64, which LiteRT's interpreter runs by default."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from quantal.dtypes import FLOAT32, INT4, INT8, INT16, INT32, INT64, UINT8, UINT16
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, get_zero_point, round_to_code
from quantal.formulas.fixed_point import multiply_fixed_point, to_fixed_point
from quantal.formulas.runtimes import litert_activations, litert_reference
from quantal.formulas.runtimes.profile import (
    CONVOLUTIONS,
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
from quantal.formulas.runtimes.steps import (
    clamp_nan_to_max,
    dequantize,
    multiply_centered_codes,
    round_to_nearest_code,
    subtract_zero_point,
)
from quantal.graph.expr import Expr, add_saturating, argument, clip, mul_high


def quantize(x: Tensor, to: Format) -> Expr:
    """E(x * (1 / s)) + z"""
    return round_to_code(clamp_nan_to_max(x.number * (1 / to.scale)), to, "half_even")


def requantize(x: Tensor, to: Format) -> Expr:
    """((x' * E(r * 2**k) + 2**(k - 1)) >> k) + zo, for r = si / so and k = min(15, 14 - floor(log2(r)))."""
    ratio = _compute_delegated_ratio(x, to)
    k = min(15, 15 - math.frexp(ratio)[1])
    multiplier = argument(min(round(np.ldexp(ratio, k)), INT16.high), INT16)  # 2**15 would give the same codes.
    # In 16 bits, x' is shifted left until the upper half of the product has a fraction to round.
    left_shift, steps = max(7, 17 - k), x.number.cast(INT16) - argument(get_zero_point(x.format), INT16)
    if left_shift > 7:  # What this clips would saturate.
        steps = clip(steps, -16, 16)
    fraction = k + left_shift - 16
    scaled = mul_high(steps << argument(left_shift, INT16), multiplier) + argument(2 ** (fraction - 1), INT16)
    return clip_code((scaled >> argument(fraction, INT16)) + argument(get_zero_point(to), INT16), to)


def requantize_with_8_fraction_bits(x: Tensor, to: Format) -> Expr:
    """((x' * E(256 * si / so) + 128) >> 8) + zo, a byte of the multiplier at a time so that 16 bits hold each step."""
    multiplier = round(256 * _compute_delegated_ratio(x, to))
    whole, fraction = divmod(multiplier, 256)
    offset, carry = divmod(128 - get_zero_point(x.format) * multiplier, 256)
    q = x.number.cast(INT16 if x.format.dtype is INT8 else UINT16)
    steps = q * argument(whole, q.dtype) + (q * argument(fraction, q.dtype) + argument(carry, q.dtype) >> 8)
    return clip_code(add_saturating(steps.cast(INT16), argument(offset + get_zero_point(to), INT16)), to)


def multiply(a: Tensor, b: Tensor, to: Format) -> Expr:
    """E(a' * b' * (sa * sb / so)) + zo"""
    return round_to_nearest_code(multiply_centered_codes(a, b) * argument(_compute_gain(a, b, to), FLOAT32), to)


def multiply_in_fixed_point(a: Tensor, b: Tensor, to: Format) -> Expr:
    """floor(a' * b' * (sa * sb / so) + 1/2) + zo. The ratio is a float32, and the rest is exact."""
    multiplier, shift = (argument(part, INT32) for part in to_fixed_point(float(_compute_gain(a, b, to))))
    product = subtract_zero_point(a) * subtract_zero_point(b)
    return clip_code(multiply_fixed_point(product, multiplier, shift, "single", amplifies=False) + to.zero_point, to)


def square(x: Tensor, to: Format) -> Expr:
    """What replaces a MUL whose inputs are one tensor."""
    _compute_gain(x, x, to)
    return litert_activations.apply_xnnpack_table(np.square, x, to)


def _compute_gain(a: Tensor, b: Tensor, to: Format) -> Any:
    gain = get_scale(a.format) * get_scale(b.format) / get_scale(to)
    _check_delegated("the ratio sa * sb / so", gain, -16, 8)
    return gain


def combine(sign: int, a: Tensor, b: Tensor, to: Format) -> Expr:
    """((a' * E(ra * 2**k) ± b' * E(rb * 2**k) + 2**(k - 1)) >> k) + zo, for k = 20 - floor(log2(max(ra, rb)))."""
    ra, rb = (get_scale(x.format) / get_scale(to) for x in (a, b))
    for ratio in (ra, rb):
        _check_delegated("a ratio of input to output scales", ratio, -10, 8)
    k = 21 - math.frexp(max(ra, rb))[1]
    ma, mb = round(np.ldexp(ra, k)), sign * round(np.ldexp(rb, k))
    bias = 2 ** (k - 1) - ma * get_zero_point(a.format) - mb * get_zero_point(b.format)
    total = a.number.cast(INT32) * argument(ma, INT32) + b.number.cast(INT32) * argument(mb, INT32)
    return clip_code((total + argument(bias, INT32) >> argument(k, INT32)) + to.zero_point, to)


def is_subtraction_delegated(a_scale: Any, b_scale: Any, output_scale: Any) -> bool:
    return all(2**-10 <= scale / output_scale < 2**8 for scale in (a_scale, b_scale))


def subtract(a: Tensor, b: Tensor, to: Format) -> Expr:
    """For ratios that XNNPACK rejects, LiteRT runs its builtin kernel, which for int8 is the reference one."""
    is_delegated = is_subtraction_delegated(get_scale(a.format), get_scale(b.format), get_scale(to))
    return (
        combine(-1, a, b, to)
        if is_delegated or to.dtype is not INT8
        else litert_reference.combine(operator.sub, a, b, to)
    )


def quantize_to_int16(x: Tensor, to: Format) -> Expr:
    """E(x * (1 / s)), in LiteRT's builtin vector loop."""
    return round_to_code(x.number * (1 / to.scale), to, "half_even")


def is_broadcast(a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> bool:
    return not math.prod(a_shape) == math.prod(b_shape) == math.prod(np.broadcast_shapes(a_shape, b_shape))


def add_int16(a: Tensor, b: Tensor, to: Format) -> Expr:
    """LiteRT's builtin vector loop, or for a broadcast its reference kernel."""
    return litert_reference.combine(operator.add, a, b, to, rounds_terms_once=not is_broadcast(a.shape, b.shape))


def apply_int16_table(formula: Callable[[Tensor, Format], Expr], max_shift: int, x: Tensor, to: Format) -> Expr:
    if litert_activations.find_exact_shift(x, max_shift) is not None:
        raise QuantalError(
            f"The input has the scale {get_scale(x.format)!s}, for which LiteRT's default interpreter runs a kernel "
            'that is not verified. Pass runtime="litert_reference".'
        )
    return formula(x, to)


def _compute_delegated_ratio(x: Tensor, to: Format) -> Any:
    ratio = get_scale(x.format) / get_scale(to)
    if ratio != 128:  # Only this range includes its upper end.
        _check_delegated("a ratio of input to output scales", ratio, -8, 7)
    return ratio


def _check_delegated(quantity: str, ratio: Any, low: int, high: int) -> None:
    advice = 'Outside it LiteRT runs other kernels. Change the scales, or pass runtime="litert_reference".'
    check_range("xnnpack", quantity, ratio, low, high, advice)


_BYTES, _WORDS = require_codes(INT8, UINT8), require_codes(INT16, symmetric=True)

PROFILE = Profile(
    "xnnpack",
    [
        RuntimeKernelSpec("quantize", quantize, (require_plain(FLOAT32), _BYTES)),
        RuntimeKernelSpec("dequantize", dequantize, (_BYTES, require_plain(FLOAT32))),
        *(
            RuntimeKernelSpec("requantize", requantize, (require_codes(dtype), require_codes(dtype)))
            for dtype in _BYTES.dtypes
        ),
        *create_same_type_kernels("multiply", multiply, _BYTES),
        *create_same_type_kernels("add", partial(combine, 1), _BYTES),
        *create_same_type_kernels("subtract", subtract, _BYTES),
        *create_activation_kernels(
            _BYTES,
            relu=litert_activations.relu,
            relu6=litert_activations.relu6,
            leaky_relu=litert_activations.apply_xnnpack_leaky_relu,
            prelu=litert_activations.prelu,
            hard_swish=litert_activations.hard_swish,
            logistic=partial(litert_activations.apply_xnnpack_table, lambda x: 1 / (1 + np.exp(-x))),
            tanh=partial(litert_activations.apply_xnnpack_table, np.tanh),
        ),
        # XNNPACK has no int16 kernels. Where LiteRT's builtin ones are not listed here, they equal the reference.
        RuntimeKernelSpec("quantize", quantize_to_int16, (require_plain(FLOAT32), _WORDS)),
        *create_same_type_kernels("add", add_int16, _WORDS),
        *create_activation_kernels(
            _WORDS,
            logistic=partial(apply_int16_table, litert_activations.logistic_int16, 0),
            tanh=partial(apply_int16_table, litert_activations.tanh_int16, 1),
        ),
        *(
            spec
            for spec in litert_reference.PROFILE.kernels
            if _WORDS in spec.constraints and spec.operator not in ("quantize", "add", "logistic", "tanh")
        ),
    ],
    [
        LayerSpec(LAYER_OPERATORS, INT8, (INT8,), "float32", "float32"),
        LayerSpec(LAYER_OPERATORS, UINT8, (UINT8,), "float32", "float32", **litert_reference.UINT8_WEIGHTS),
        *(spec for spec in litert_reference.PROFILE.layers if spec.bias is INT64),
        LayerSpec(("conv2d", "matmul"), INT16, (INT8,), "double_up", "float64"),
        LayerSpec(CONVOLUTIONS, INT8, (INT4,), "double_up", "float64"),
    ],
)
PROFILE_2_4 = PROFILE.derive("xnnpack_2.4", {requantize: requantize_with_8_fraction_bits}, layers=PROFILE.layers[:2])
PROFILE_2_4 = PROFILE_2_4._replace(kernels=[spec for spec in PROFILE_2_4.kernels if _WORDS not in spec.constraints])
PROFILE_ARM64 = PROFILE.derive(
    "xnnpack_arm64",
    {multiply: multiply_in_fixed_point},
    layers=[
        spec._replace(rule="single") if spec.activations is UINT8 else spec
        for spec in PROFILE.layers
        if spec.rule != "double_up"
    ],
)

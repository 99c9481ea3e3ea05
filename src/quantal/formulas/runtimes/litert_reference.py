"""LiteRT's reference kernels, in the default build, which rounds twice. D(x, real) is `multiply_double_rounded`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from quantal.dtypes import FLOAT32, INT4, INT8, INT16, INT32, INT64, UINT8
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, clip_code, encode
from quantal.formulas.runtimes import litert_activations
from quantal.formulas.runtimes.profile import (
    CONVOLUTIONS,
    DEFAULT_ADVICE,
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
from quantal.formulas.runtimes.steps import dequantize, multiply_double_rounded, subtract_zero_point
from quantal.graph.expr import Expr


def quantize(x: Tensor, to: Format) -> Expr:
    """A(x / s) + z"""
    return encode(x.number, to, "half_away")


def requantize(x: Tensor, to: Format) -> Expr:
    """D(x', si / so) + zo"""
    return clip_code(
        multiply_double_rounded(subtract_zero_point(x), _get_float64_scale(x.format) / _get_float64_scale(to))
        + to.zero_point,
        to,
    )


def multiply(a: Tensor, b: Tensor, to: Format) -> Expr:
    """D(a' * b', sa * sb / so) + zo"""
    gain = _get_float64_scale(a.format) * _get_float64_scale(b.format) / _get_float64_scale(to)
    return clip_code(multiply_double_rounded(subtract_zero_point(a) * subtract_zero_point(b), gain) + to.zero_point, to)


def combine(
    operation: Callable[[Expr, Expr], Expr], a: Tensor, b: Tensor, to: Format, *, rounds_terms_once: bool = False
) -> Expr:
    """D(D(a' << 20, sa / t) ± D(b' << 20, sb / t), t / (2**20 * so)) + zo, for t = 2 * max(sa, sb).

    With `rounds_terms_once`, the left shift is part of each term's multiplier, so that no right shift follows.
    """
    headroom = 15 if to.dtype is INT16 else 20
    common_scale = 2 * max(_get_float64_scale(a.format), _get_float64_scale(b.format))
    if to.dtype is INT16 and all(_is_near_power_of_two(_get_float64_scale(x)) for x in (a.format, b.format, to)):
        raise QuantalError(
            "All three int16 scales are powers of two, and there the kernel of litert_reference depends on "
            f"the model's pot_scale_int16 flag. {DEFAULT_ADVICE}"
        )
    terms = []
    for x in (a, b):
        steps, ratio = subtract_zero_point(x), _get_float64_scale(x.format) / common_scale
        if rounds_terms_once:
            check_range("xnnpack", "the ratio of the smaller input scale to the larger", 2 * ratio, -14, 1)
            terms.append(multiply_double_rounded(steps, ratio * 2**headroom))
        else:
            terms.append(multiply_double_rounded(steps << headroom, ratio))
    return clip_code(
        multiply_double_rounded(operation(*terms), common_scale / (2**headroom * _get_float64_scale(to)))
        + to.zero_point,
        to,
    )


def _is_near_power_of_two(scale: float) -> bool:
    return abs(math.remainder(math.log2(scale), 1)) < 0.002


def _get_float64_scale(operand: Format) -> float:
    """Multipliers are computed in float64."""
    return float(get_scale(operand))


_BYTES, _WORDS = require_codes(INT8, UINT8), require_codes(INT16, symmetric=True)
_CHANNELS = require_codes(INT8, UINT8, per="tensor/axis")
UINT8_WEIGHTS: dict[str, Any] = {"allows_per_channel": False, "allows_weight_zero_point": True}

PROFILE = Profile(
    "litert_reference",
    [
        *(
            RuntimeKernelSpec("quantize", quantize, (require_plain(FLOAT32), constraint))
            for constraint in (_CHANNELS, _WORDS)
        ),
        *(
            RuntimeKernelSpec("dequantize", dequantize, (constraint, require_plain(FLOAT32)))
            for constraint in (_CHANNELS, _WORDS)
        ),
        RuntimeKernelSpec("requantize", requantize, (_BYTES, _BYTES)),
        RuntimeKernelSpec("requantize", requantize, (_BYTES, _WORDS)),
        RuntimeKernelSpec("requantize", requantize, (_WORDS, require_codes(INT8))),
        RuntimeKernelSpec("requantize", requantize, (_WORDS, _WORDS)),
        *create_same_type_kernels("multiply", multiply, _BYTES),
        *create_same_type_kernels("add", partial(combine, operator.add), _BYTES),
        *create_same_type_kernels("subtract", partial(combine, operator.sub), _BYTES),
        *create_same_type_kernels("multiply", multiply, _WORDS),
        *create_same_type_kernels("add", partial(combine, operator.add), _WORDS),
        *create_same_type_kernels("subtract", partial(combine, operator.sub), _WORDS),
        *create_activation_kernels(
            _BYTES,
            **{
                name: getattr(litert_activations, name)
                for name in ("relu", "relu6", "leaky_relu", "prelu", "hard_swish", "logistic", "tanh")
            },
        ),
        *create_activation_kernels(
            _WORDS,
            relu=litert_activations.relu,
            relu6=litert_activations.relu6,
            leaky_relu=litert_activations.leaky_relu,
            logistic=litert_activations.logistic_int16,
            tanh=litert_activations.tanh_int16,
        ),
    ],
    [
        LayerSpec(CONVOLUTIONS, INT8, (INT8, INT4), "double", "float64"),
        LayerSpec(CONVOLUTIONS, UINT8, (UINT8,), "double", "float64", **UINT8_WEIGHTS),
        LayerSpec(CONVOLUTIONS, INT16, (INT8,), "single_16bit", "float64", INT64),
        LayerSpec(("conv2d",), INT16, (INT8,), "double", "float64"),
        LayerSpec(("matmul",), INT8, (INT8, INT4), "float64", "float64"),
        LayerSpec(("matmul",), UINT8, (UINT8,), "float64", "float64", **UINT8_WEIGHTS),
        *(LayerSpec(("matmul",), INT16, (INT8,), "float64", "float64", bias) for bias in (INT32, INT64)),
    ],
)

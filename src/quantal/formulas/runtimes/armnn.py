"""Arm NN's reference back end, whose decoders and encoders are the model for Quantal's own definitions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from quantal.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8
from quantal.formulas.codec import Format, Tensor, decode, encode
from quantal.formulas.runtimes.profile import (
    Profile,
    RuntimeKernelSpec,
    create_same_type_kernels,
    require_codes,
    require_plain,
)
from quantal.formulas.runtimes.steps import dequantize
from quantal.graph.expr import Expr


def quantize(x: Tensor, to: Format) -> Expr:
    """A(x / s) + z, after decoding x if it holds codes."""
    return encode(decode(x), to, "half_away")


def combine_codes(operation: Callable[[Expr, Expr], Expr], a: Tensor, b: Tensor, to: Format) -> Expr:
    """A(operation(a' * sa, b' * sb) / so) + zo"""
    return encode(operation(decode(a), decode(b)), to, "half_away")


_CODES = require_codes(INT8, UINT8, INT16)

PROFILE = Profile(
    "armnn",
    [
        RuntimeKernelSpec("quantize", quantize, (require_plain(FLOAT32), _CODES)),
        RuntimeKernelSpec("dequantize", dequantize, (_CODES, require_plain(FLOAT32))),
        RuntimeKernelSpec(
            "dequantize",
            dequantize,
            (require_codes(INT8, INT32, per="tensor/axis", symmetric=True), require_plain(FLOAT32)),
        ),
        RuntimeKernelSpec(
            "dequantize", dequantize, (require_plain(FLOAT32, FLOAT16, BFLOAT16, INT32, BOOL), require_plain(FLOAT32))
        ),
        RuntimeKernelSpec("requantize", quantize, (_CODES, _CODES)),
        *create_same_type_kernels("multiply", partial(combine_codes, operator.mul), _CODES),
        *create_same_type_kernels("add", partial(combine_codes, operator.add), _CODES),
        *create_same_type_kernels("subtract", partial(combine_codes, operator.sub), _CODES),
    ],
)

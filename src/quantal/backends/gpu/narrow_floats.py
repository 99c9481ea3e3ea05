"""Recognizes the conversions of `graph/floats.py` in a graph, and replaces them with cheaper ones for GPUs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from quantal.backends.gpu.dialects import Dialect
from quantal.dtypes import BFLOAT16, FLOAT4_E2M1FN, FLOAT8_E4M3FN, FLOAT8_E5M2, FLOAT32, INT32, UINT16, DType
from quantal.graph.expr import Expr, fma, from_half, is_nan, minimum, where
from quantal.graph.floats import narrow_float, round_to_bfloat16, widen_float

_NARROW_TYPES = (FLOAT8_E4M3FN, FLOAT8_E5M2, FLOAT4_E2M1FN)
_ROUNDING_BIAS = 2.0**23  # Adding it rounds to an integer, which is left in the low bits.


class _Pattern:
    """The graph that a function builds from one operand."""

    def __init__(self, build: Callable[[Expr], Expr], operand_dtype: DType) -> None:
        self._operand = Expr("input", operand_dtype, (), 0)
        self._root = build(self._operand)

    def match(self, root: Expr) -> Expr | None:
        """Return the operand from which the function builds a graph equal to `root`, or None."""
        bindings: dict[Expr, Expr] = {}
        pending = [(self._root, root)]
        while pending:
            pattern, node = pending.pop()
            if pattern in bindings:
                if bindings[pattern] is not node:
                    return None
                continue
            if pattern.dtype is not node.dtype:
                return None
            bindings[pattern] = node
            if pattern is not self._operand:
                if pattern.op != node.op or repr(pattern.attribute) != repr(node.attribute):
                    return None
                pending += zip(pattern.args, node.args, strict=True)
        return bindings[self._operand]


@cache
def _get_encoder_patterns() -> dict[DType, _Pattern]:
    patterns = {
        dtype: _Pattern(partial(narrow_float, dtype=dtype, saturating=True), FLOAT32) for dtype in _NARROW_TYPES
    }
    return patterns | {BFLOAT16: _Pattern(round_to_bfloat16, FLOAT32)}


@cache
def _get_decoder_patterns() -> dict[DType, _Pattern]:
    return {dtype: _Pattern(partial(widen_float, dtype=dtype), INT32) for dtype in _NARROW_TYPES}


def match_float_encoder(node: Expr) -> tuple[DType, Expr] | None:
    """If `node` is a float32 encoded as an element of a narrow float type, return that type and the float32."""
    code = node.args[0] if node.op == "cast" and node.dtype.bits == 8 else node
    for dtype, pattern in _get_encoder_patterns().items():
        if (x := pattern.match(code)) is not None:
            return dtype, x
    return None


def encode_float4(x: Expr) -> Expr:
    """Return the float4_e2m1fn code of `x` in the low 4 bits of an int32, as `narrow_float` does.

    The code is a concave function of the magnitude with three linear pieces, so it is the minimum of their values.
    """
    x = where(is_nan(x), 0, x)
    low, middle, high = (
        fma(abs(x), slope, _ROUNDING_BIAS + intercept).to_bits() for slope, intercept in ((2, 0), (1, 2), (0.5, 4))
    )
    magnitude = minimum(minimum(low, middle), minimum(high, 0x4B000007))  # The bits of _ROUNDING_BIAS + 7.
    return magnitude | (x.to_bits() >> 28 & 8)


def replace_float_decoder(node: Expr, dialect: Dialect) -> Expr | None:
    """If `node` is `widen_float` of a code, return a cheaper graph with the same value."""
    if node.op != "bitcast" or node.dtype is not FLOAT32:
        return None
    for dtype, pattern in _get_decoder_patterns().items():
        if (code := pattern.match(node)) is not None:
            return _decode_float(code, dtype, dialect)
    return None


def _decode_float(code: Expr, dtype: DType, dialect: Dialect) -> Expr | None:
    if dtype is FLOAT8_E5M2:
        return from_half((code << 8).cast(UINT16))
    if dtype is FLOAT8_E4M3FN:
        if not dialect.has_float8_conversions:
            return None
        return from_half(Expr("intrinsic", UINT16, (code.cast(UINT16),), "half_from_e4m3"))
    # In float32's fields the code has the value times 2**-126. GPUs multiply subnormals at full speed.
    return (code << 28 >> 6 & INT32.low + 0x01C00000).bitcast(FLOAT32) * 2.0**126

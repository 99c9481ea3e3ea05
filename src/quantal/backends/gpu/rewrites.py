"""Rewrites expression graphs, without changing results, into primitives that C has and that are fast on GPUs."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from quantal.backends.gpu.dialects import Dialect
from quantal.backends.gpu.narrow_floats import encode_float4, match_float_encoder, replace_float_decoder
from quantal.dtypes import (
    BFLOAT16,
    FLOAT4_E2M1FN,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    DType,
)
from quantal.graph.approximation import match_quantize_pattern
from quantal.graph.expr import (
    Expr,
    Flag,
    choose,
    clip,
    find_dependents,
    fma,
    is_nan,
    literal,
    maximum,
    minimum,
    rewrite_graph,
    round_float,
    to_integer,
    walk_graph,
    where,
)
from quantal.graph.floats import narrow_float
from quantal.graph.program import Output
from quantal.graph.quotient import correct_quotient

_EXPONENT_MASK, _MIN_NORMAL_BITS = 0x7F800000, 0x00800000


class StoredValue(NamedTuple):
    value: Expr
    pack_function: str | None = None  # Converts the values of one 32-bit word, if they are wider than the elements.


def optimize_output(output: Output, varying_slots: Collection[int], dialect: Dialect) -> StoredValue:
    """Return the value to store. `varying_slots` are the inputs that differ between the lanes of a vector.

    A final narrowing is left to the store if one instruction narrows and packs several values.
    """
    nodes = walk_graph([output.value])
    varying = find_dependents(nodes, lambda node: node.op == "input" and node.slot in varying_slots)
    if encoder := match_float_encoder(output.value):
        dtype, x = encoder
        if dtype is BFLOAT16:
            return StoredValue(x, "pack_bf16") if dialect.compute_capability >= 80 else StoredValue(output.value)
        x = _replace_division(x, varying, is_rounded=True)
        if dtype is FLOAT4_E2M1FN and output.storage.count == 2:
            return StoredValue(encode_float4(x).cast(UINT8))
        if dtype.bits == 8 and dialect.has_float8_conversions:
            return StoredValue(x, f"pack_e{7 - dtype.mantissa_bits}m{dtype.mantissa_bits}")
        return StoredValue(narrow_float(x, dtype, saturating=True).cast(output.value.dtype))
    value = _replace_division(output.value, varying)
    match value:
        case Expr("cast", [count]) if (index := _search_thresholds(count)) is not None:
            return StoredValue(index.cast(value.dtype))
        case Expr("to_half", [x]) if dialect.compute_capability >= 80:
            return StoredValue(x, "pack_f16")
        case Expr("saturate", [wider]) if value.dtype.bits == 8 and output.storage.count == 1:
            if wider.op == "add_saturating" and wider.dtype is INT16:
                return StoredValue(wider.args[0].cast(INT32) + wider.args[1].cast(INT32), _get_byte_packer(value))
            if wider.dtype in (INT16, UINT16, INT32):
                return StoredValue(wider.cast(INT32), _get_byte_packer(value))
    return StoredValue(rewrite_graph([value], _merge_clips)[0])


def _search_thresholds(count: Expr) -> Expr | None:
    """Replace a count of the 15 ascending literals that a float exceeds, as in a codebook, by a binary search."""
    thresholds, operands = list[float](), set[Expr]()
    while count.op == "add" and count.dtype is INT32:
        match count.args:
            case [count, Expr("cast", [Expr("lt", [Expr("literal") as threshold, x])])] if x.dtype is FLOAT32:
                thresholds.insert(0, threshold.value)
                operands.add(x)
            case _:
                return None
    if (
        count.op != "literal"
        or count.value
        or len(operands) != 1
        or len(thresholds) != 15
        or thresholds != sorted(thresholds)
    ):
        return None
    x, bits = operands.pop(), np.array(thresholds, np.float32).view(np.int32).tolist()
    index = where(x > thresholds[7], literal(8, INT32), 0)
    for step in (4, 2, 1):
        index = where(x > choose(index, bits[step - 1 :]).bitcast(FLOAT32), index + step, index)
    return index


def _get_byte_packer(value: Expr) -> str:
    return "pack_i8" if value.dtype is INT8 else "pack_u8"


def _merge_clips(node: Expr) -> Expr | None:
    """Clip a code once, in int32, instead of to int16, to 8 bits, and to its own range."""
    match node:
        case Expr("min", [high, Expr("max", [low, code])]) if pattern := match_quantize_pattern(code):
            zero_point = pattern.zero_point.cast(INT32)
            steps = to_integer(pattern.value, pattern.rule, INT32)
            return (clip(steps, low.cast(INT32) - zero_point, high.cast(INT32) - zero_point) + zero_point).cast(
                node.dtype
            )
    return None


def expand_primitives(value: Expr, dialect: Dialect) -> Expr:
    """Replace the primitives that C lacks. It repeats, since an expansion may contain another such primitive."""
    (value,) = rewrite_graph([value], lambda node: replace_float_decoder(node, dialect))
    while (expanded := rewrite_graph([value], _expand_primitive)[0]) is not value:
        value = expanded
    return value


def _expand_primitive(node: Expr) -> Expr | None:
    dtype = node.dtype
    match node.op, node.args:
        case "guarded", [_, _, exact]:
            return exact
        case "min", [Expr("fma") as a, Expr("literal") as b] if b.value > 0:
            return Expr("intrinsic", dtype, (a, b), "fmin")  # Both give `b` for a NaN in `a`.
        case "min", [a, b]:
            return where(a < b, a, b)
        case "max", [a, b]:
            return where(a > b, a, b)
        case "saturate", [x]:
            x = maximum(x, dtype.low) if x.dtype.low < dtype.low else x
            return (minimum(x, dtype.high) if x.dtype.high > dtype.high else x).cast(dtype)
        case "add_saturating", [a, b] if dtype.bits < 32:
            return Expr("saturate", dtype, (a.cast(INT32) + b.cast(INT32),))
        case "add_saturating", [a, b]:
            total = a + b
            return where((a ^ total) & (b ^ total) < 0, a >> dtype.bits - 1 ^ dtype.high, total)
        case "mul_high", [a, b]:
            return (a.cast(INT32) * b.cast(INT32) >> 16).cast(dtype)
        case "join", [Expr("choose", [index]) as low, Expr("choose", [other]) as high] if index is other:
            bits, pairs = low.dtype.bits, zip(low.entries, high.entries, strict=True)
            return Expr("choose", dtype, (index,), tuple(b << bits | a % 2**bits for a, b in pairs))
        case "join", [low, high]:
            half = low.dtype.bits
            return (_widen_arithmetic(high) << half | _widen_arithmetic(low) & (1 << half) - 1).cast(dtype)
        case "cast", [Expr("bitcast", [Expr("xor", [code, Expr("literal") as flip])]) as byte] if dtype.bits > 8:
            if (code.dtype, byte.dtype, flip.value) == (INT8, UINT8, -128):
                return code.cast(dtype) + 128  # Sign extension is free here, and this addition merges with the next.
        case "cast", [Expr("cast", [x]) as wider] if wider.dtype.is_integer and _can_represent(wider.dtype, x.dtype):
            return x.cast(dtype)
        case "nearest", [x]:
            return to_integer(x, "half_even", INT32)
        case "to_integer", [x]:
            return _expand_to_integer(x, node.rounding, dtype)
    return None


def _can_represent(dtype: DType, other: DType) -> bool:
    return other.is_integer and dtype.low <= other.low and other.high <= dtype.high


def _widen_arithmetic(x: Expr) -> Expr:
    """Return an int32 with the low bits of `x`. Narrower arithmetic costs a wrap after every operation."""
    return Expr(x.op, INT32, tuple(map(_widen_arithmetic, x.args))) if x.op in ("add", "sub", "mul") else x.cast(INT32)


def _expand_to_integer(x: Expr, rule: str, dtype: DType) -> Expr | None:
    """Only float32 to int32 saturates, and gives 0 for NaN, in one instruction everywhere."""
    if rule == "half_away":
        return to_integer(round_float(x, "half_away").args[0], "toward_zero", dtype)
    if x.dtype is FLOAT32 and dtype is not INT64:
        return None if dtype is INT32 else Expr("saturate", dtype, (Expr("to_integer", INT32, (x,), rule),))
    rounded = Expr("round", x.dtype, (where(is_nan(x), 0, x),), rule)
    is_too_large = rounded >= dtype.high + 1
    return where(is_too_large, dtype.high, where(is_too_large, 0, maximum(rounded, dtype.low)).cast(dtype))


def _replace_division(node: Expr, varying: set[Expr], is_rounded: bool = False) -> Expr:
    """Use `compute_quotient` if a program ends by rounding x / s to an integer and a vector's lanes share s."""
    if node.op == "div" and is_rounded and node.dtype is FLOAT32 and node.args[1] not in varying:
        return compute_quotient(node.args[0], node.args[1], is_bounded=node.flag is Flag.BOUNDED_DIVISOR)
    rounds = node.op == "nearest" or (node.op == "to_integer" and node.rounding != "floor")
    sets_sticky_bit = node.op == "or" and node.args[1].op == "literal" and node.args[1].value == 1
    is_transparent = node.op == "bitcast" or sets_sticky_bit
    varying_indices = [index for index, arg in enumerate(node.args) if arg in varying]
    if len(varying_indices) != 1 or not (
        is_transparent or rounds or node.op in ("saturate", "add_saturating", "min", "max")
    ):
        return node
    args = list(node.args)
    args[varying_indices[0]] = _replace_division(
        args[varying_indices[0]], varying, rounds or (is_rounded and is_transparent)
    )
    return node.with_args(args)


def compute_quotient(x: Expr, divisor: Expr, is_bounded: bool = False) -> Expr:
    """Compute x / divisor with multiplications. Magnitudes outside [2**-64, 2**64] are inexact, but stay outside.

    Both are first multiplied by the signed power of two that brings the divisor near 1, so no intermediate overflows.
    """
    for _ in range(1 if is_bounded else 2):  # A subnormal divisor needs a factor beyond float32's range.
        bits = divisor.to_bits()
        factor_bits = maximum(254 * _MIN_NORMAL_BITS - (bits & _EXPONENT_MASK), _MIN_NORMAL_BITS) | (bits & INT32.low)
        x, divisor = x * factor_bits.bitcast(FLOAT32), divisor * factor_bits.bitcast(FLOAT32)
    reciprocal = 1 / divisor
    residual, _, estimate = correct_quotient(x, divisor, reciprocal).args
    # With a zero or an infinity, the estimate is exact and the residual is NaN. The correction must then stay finite.
    return fma(minimum(residual, 2.0**100), -where(reciprocal < math.inf, reciprocal, 0), estimate)

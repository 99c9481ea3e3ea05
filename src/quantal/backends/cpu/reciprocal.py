"""Speculative division: quantize by multiplying with 1 / s, and divide only if a lane is near a tie.

The product is computed in fixed point, with 16 fraction bits, after adding z + 1/2. A code that is not clipped has
|x / s| < 256, so the roundings of the true quotient, the reciprocal, the sum and the conversion change it by at most
0.5 + 1 + 1 + 0.5 units in total. If it is at least 4 units from an integer, its floor is the code.
If x is itself a quotient, speculating on that one too adds 3 units, and the margin is 8.
NaN converts to a number whose fraction is 0, which fails the guard. Overflow does the same, or saturates.
"""

from __future__ import annotations

from collections.abc import Callable

from quantal.dtypes import FLOAT32
from quantal.graph.approximation import QuantizePattern, match_quantize_pattern
from quantal.graph.expr import Expr, Flag, clip, fma, rewrite_graph, round_to_int32, saturate, speculate, walk_graph
from quantal.graph.quotient import correct_quotient

FRACTION_BITS = 16
FIXED_POINT_ONE = 2**FRACTION_BITS
_EXACT_OPS = {"input", "literal", "cast", "bitcast", "shl", "from_half"}


def _match_quantized_quotient(value: Expr) -> tuple[Expr, QuantizePattern] | None:
    """The node at the end of a graph that quantizes a quotient, ignoring any later clipping of the codes."""
    while value.op in ("min", "max", "bitcast"):
        value = value.args[-1]
    pattern = match_quantize_pattern(value)
    return (value, pattern) if pattern and pattern.value.op == "div" else None


def find_divisors(value: Expr) -> list[Expr]:
    """The divisors that speculation can replace with reciprocals, outermost first."""
    if not (match := _match_quantized_quotient(value)):
        return []
    x, scale = (quotient := match[1].value).args
    return [scale, x.args[1]] if x.op == "div" and quotient.flag is Flag.BOUNDED_DIVISOR else [scale]


def ignores_subnormals(value: Expr) -> bool:
    """Whether flushing subnormals to 0 changes no result, as when an input is only quantized with a bounded scale."""
    if not (match := _match_quantized_quotient(value)):
        return False
    quotient = match[1].value
    return quotient.flag is Flag.BOUNDED_DIVISOR and all(node.op in _EXACT_OPS for node in walk_graph(quotient.args))


def speculate_division(value: Expr, reciprocal: Callable[[Expr], Expr | None], has_slow_division: bool = False) -> Expr:
    """`value` with a guarded fast path, if `reciprocal` returns FIXED_POINT_ONE / s for its outermost divisor s."""
    match, factors = _match_quantized_quotient(value), [reciprocal(divisor) for divisor in find_divisors(value)]
    if match is None or (factor := factors[0]) is None:
        return value
    slow_path, pattern = match
    (x, scale), margin = pattern.value.args, 4
    if has_slow_division and pattern.value.flag is Flag.BOUNDED_DIVISOR:
        quotient = compute_clipped_quotient(x, scale, factor * (1 / FIXED_POINT_ONE))
        slow_path = _replace_node(slow_path, pattern.value, quotient)
    if len(factors) == 2 and factors[1] is not None:
        x, factor, margin = x.args[0] * factors[1], factor * (1 / FIXED_POINT_ONE), 8
    offset = pattern.zero_point.cast(FLOAT32) * FIXED_POINT_ONE + (FIXED_POINT_ONE // 2 + margin)
    fixed_point = round_to_int32(fma(x, factor, offset))
    fast_path = saturate(fixed_point >> FRACTION_BITS, pattern.dtype)
    return _replace_node(value, match[0], speculate(fast_path, fixed_point, 2 * margin, slow_path))


def compute_clipped_quotient(x: Expr, scale: Expr, reciprocal: Expr) -> Expr:
    """A float that rounds to the same 8-bit code as x / scale, for a bounded scale.

    Near a tie it is x / scale itself: tools/prove_corrected_quotient.py checks every significand at every tie.
    """
    x = clip(x, abs(scale) * -1024, abs(scale) * 1024)
    return correct_quotient(x, scale, reciprocal)


def _replace_node(root: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite_graph([root], lambda node: new if node is old else None)[0]

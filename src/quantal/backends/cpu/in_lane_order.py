"""x86 widens and narrows fastest within each 128-bit lane of a register, which permutes the elements.

In a kernel from bytes to bytes the narrowing undoes what the widening did, so no permutation is needed in between.
"""

from __future__ import annotations

from collections.abc import Sequence

from quantal.dtypes import BOOL, INT8, INT16, INT32, UINT8, UINT16
from quantal.graph.approximation import match_scaled_byte
from quantal.graph.expr import Expr, Flag, add_saturating, find_dependents, minimum, walk_graph
from quantal.graph.program import Program


def apply_in_lane_order(program: Program, input_lane_counts: Sequence[int], lane_count: int) -> Program:
    """Flag every change of width as in-lane or, if one cannot be flagged, only those of the final quantization."""
    varying = _find_varying_nodes(program, input_lane_counts)
    inputs = {(s.dtype.bits, count) for s, count in zip(program.inputs, input_lane_counts, strict=True) if count > 1}
    has_only_bytes = inputs == {(8, lane_count)} and all(
        o.value.dtype.bits == 8 and not o.reduction for o in program.outputs
    )
    if has_only_bytes and (flagged := _flag_all_resizes(_fuse_dot_products(program, varying), input_lane_counts)):
        return flagged
    if lane_count not in input_lane_counts:
        return program

    def flag_final_quantization(node: Expr) -> Expr | None:
        match node:
            case Expr("saturate", [Expr("add_saturating", [Expr("saturate", [wide]), zero_point])]) if (
                wide.dtype is INT32
                and node.dtype.bits == 8
                and zero_point.dtype is INT16
                and varying.isdisjoint(walk_graph([zero_point]))
            ):
                narrow = Expr("saturate", INT16, (wide,), Flag.IN_LANE_ORDER)
                return Expr("saturate", node.dtype, (add_saturating(narrow, zero_point),), Flag.FROM_IN_LANE_ORDER)
        return None

    return program.rewrite(flag_final_quantization)


def _find_varying_nodes(program: Program, input_lane_counts: Sequence[int]) -> set[Expr]:
    return find_dependents(program.nodes, lambda node: node.op == "input" and input_lane_counts[node.slot] > 1)


def _fuse_dot_products(program: Program, varying: set[Expr]) -> Program:
    def fuse_node(node: Expr) -> Expr | None:
        terms = [match_scaled_byte(arg) for arg in node.args] if node.op == "add" else []
        match terms:
            case [(a, a_gain), (b, b_gain)] if a in varying and b in varying:
                return Expr("dot_bytes", INT32, (a, b, a_gain, b_gain))
        return None

    return program.rewrite(fuse_node)


def _flag_all_resizes(program: Program, input_lane_counts: Sequence[int]) -> Program | None:
    varying = _find_varying_nodes(program, input_lane_counts)
    rebuilt: dict[Expr, Expr] = {}
    widths: dict[Expr, int] = {}  # A comparison has the width of its operands.
    for node in program.nodes:
        rebuilt[node] = copy = node.with_args(rebuilt[arg] for arg in node.args)
        if node in varying:
            sources = {widths[arg] for arg in node.args if arg in varying}
            widths[node] = max(sources) if node.dtype is BOOL else node.dtype.bits
            if sources - {widths[node]}:
                if (resized := _flag_resize(copy)) is None:
                    return None
                rebuilt[node] = resized
    return program.with_values([rebuilt[output.value] for output in program.outputs])


def _flag_resize(node: Expr) -> Expr | None:
    x = node.args[0]
    if node.op == "dot_bytes":
        return node
    if node.op == "join" or (
        node.op == "saturate" and x.dtype in (INT16, INT32) and node.dtype in (INT8, UINT8, INT16)
    ):
        return Expr(node.op, node.dtype, node.args, Flag.IN_LANE_ORDER)
    if node.op == "saturate" and x.dtype is UINT16 and node.dtype.bits == 8:
        return Expr(node.op, node.dtype, (minimum(x, node.dtype.high).bitcast(INT16),), Flag.IN_LANE_ORDER)
    if node.op == "cast" and x.dtype in (UINT8, UINT16) and x.dtype.bits < node.dtype.bits <= 32:
        return Expr("cast", INT16 if node.dtype.bits == 16 else INT32, (x,), Flag.IN_LANE_ORDER).cast(node.dtype)
    return None

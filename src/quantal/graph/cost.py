"""A rough cost model for graphs. The unit is one vector instruction on 32-bit lanes."""

from __future__ import annotations

from collections.abc import Iterable

from quantal.graph.expr import Expr

_OP_COSTS = {"literal": 0, "argument": 0, "bitcast": 0, "input": 0, "div": 4, "sqrt": 8, "to_integer": 4}


def estimate_arithmetic_cost(nodes: Iterable[Expr], fma_cost: float = 1) -> float:
    """The total cost of `nodes`. A narrow type has more lanes in a vector, and costs proportionally less."""
    costs = _OP_COSTS | {"fma": fma_cost}
    return sum(
        cost * max([node.dtype.bits, *[arg.dtype.bits for arg in node.args]]) / 32
        for node in nodes
        if (cost := costs.get(node.op, 1))
    )

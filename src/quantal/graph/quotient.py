"""Division by multiplying with the reciprocal, with the same result."""

from __future__ import annotations

from quantal.graph.expr import Expr, fma


def correct_quotient(x: Expr, divisor: Expr, reciprocal: Expr) -> Expr:
    """x / divisor from the estimate x * reciprocal, provided that no intermediate overflows or underflows.

    `reciprocal` is the correctly rounded 1 / divisor. One correction by the remainder leaves an error under 2**-22 ulp
    before the final rounding, and the tests check every quotient that is so close to a rounding boundary.
    """
    estimate = x * reciprocal
    return fma(fma(estimate, divisor, -x), -reciprocal, estimate)  # These signs preserve -0.

"""Quantal's definition of softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import FLOAT32, INT64, UINT8, UINT16
from quantal.formulas.codec import Format, encode
from quantal.formulas.portable_math import compute_exp, round_to_float32
from quantal.graph.expr import Expr, lookup, round_to_int32
from quantal.graph.templates.row_reduction import RowProgramBuilder

_SUM_UNIT = 2.0**30


class SoftmaxOptions(NamedTuple):
    beta: float
    row_length: int
    runtime: str  # For error messages.


type SoftmaxFormula = Callable[[RowProgramBuilder, Format, Format, SoftmaxOptions], Expr]  # row, x, to, options


def list_distances(x: Format) -> NDArray[np.int64]:
    """Return every possible distance between two codes of x."""
    return np.arange(2**x.dtype.bits)


def look_up_distance(row: RowProgramBuilder, table: NDArray[Any], is_reversed: bool = False) -> Expr:
    """Return table[max(row) - code], or table[code - min(row)] if `is_reversed`."""
    extreme = row.reduce("min" if is_reversed else "max", row.element)
    distance = row.element - extreme if is_reversed else extreme - row.element
    return lookup(table, distance.bitcast(UINT8 if distance.dtype.bits == 8 else UINT16))


def compute_softmax(row: RowProgramBuilder, x: Format, to: Format, options: SoftmaxOptions) -> Expr:
    """encode(t * (2**30 / float32(S))), for t = float32(exp(beta * s * (q - max q))) and S = sum of E(t * 2**30).

    The sum is an integer, so it does not depend on the order of the terms.
    """
    gain = options.beta * (float(x.params.scale) if x.params else 1)
    table = round_to_float32(compute_exp(-abs(gain) * list_distances(x)))
    term = look_up_distance(row, table, is_reversed=gain < 0)
    total = row.reduce("add", round_to_int32(term * _SUM_UNIT).cast(INT64))
    return encode(term * (_SUM_UNIT / total.cast(FLOAT32)), to, "half_away")

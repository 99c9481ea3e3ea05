"""The sets of values, in units of the scale, that the codes of a block format can represent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from quantal.dtypes import FLOAT32, INT8, INT32
from quantal.formulas.storage import find_nearest_index
from quantal.graph.expr import Expr, choose, fma, literal, maximum, minimum, round_float, round_to_int32


class Levels(Protocol):
    """Ascending levels. The lowest one has the greatest magnitude, unless it is 0."""

    @property
    def low(self) -> int: ...

    @property
    def high(self) -> int: ...

    def round(self, x: Expr) -> Expr:
        """The level for a float32, as a float32. Searches use it, so near a midpoint it may be the second nearest."""

    def encode(self, x: Expr) -> Expr:
        """The int32 index of the level nearest to a float32."""

    def decode(self, code: Expr) -> Expr:
        """The float32 level with an index."""


@dataclass(frozen=True)
class IntegerLevels:
    """Every integer from `low` to `high`."""

    low: int
    high: int

    def _clip(self, x: Expr) -> Expr:
        return minimum(maximum(x, self.low), self.high)

    def round(self, x: Expr) -> Expr:
        return round_float(self._clip(x), "half_even")

    def encode(self, x: Expr) -> Expr:
        return round_to_int32(self._clip(x)) - self.low

    def decode(self, code: Expr) -> Expr:
        return (code.cast(INT32) + self.low if self.low else code).cast(FLOAT32)


class NonlinearLevels:
    """The 16 levels of IQ4_NL and IQ4_XS."""

    values = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    low, high = values[0], values[-1]
    # A least-squares fit that maps the midpoint between levels k and k + 1 to k + 0.5, highest degree first.
    _INDEX_POLYNOMIAL = (-1.49313e-06, -1.20307e-05, 0.0817424, 7.90389)

    def round(self, x: Expr) -> Expr:
        x, index = minimum(maximum(x, self.low), self.high), literal(self._INDEX_POLYNOMIAL[0], FLOAT32)
        for coefficient in self._INDEX_POLYNOMIAL[1:]:
            index = fma(index, x, coefficient)
        return self.decode(round_to_int32(index))

    def encode(self, x: Expr) -> Expr:
        return find_nearest_index(x, self.values)

    def decode(self, code: Expr) -> Expr:
        return choose(code.cast(INT8), self.values).cast(FLOAT32)

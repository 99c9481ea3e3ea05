"""Searches for the scale, or the scale and the offset, that minimize the weighted squared error of a group of values.

Each candidate maps the group's extremes to some position near the extreme levels, and rounds all values. The best
parameters for those levels, and their error, then follow from weighted least squares in closed form.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from quantal.dtypes import FLOAT32, INT32, UINT32
from quantal.formulas.block_formats.levels import Levels
from quantal.formulas.block_formats.writer import pack_bytes
from quantal.graph.expr import Expr, fma, from_half, literal, maximum, minimum, to_half, where
from quantal.graph.templates.block_map import Array, BlockBuilder

_UNROLL_COUNT = 4  # Values in one loop iteration. More would not fit the registers.


class Sweep(NamedTuple):
    """`step_count` evenly spaced numbers from `first` to `last`."""

    first: float
    last: float
    step_count: int

    def get_value(self, index: Expr) -> Expr:
        return index.cast(INT32).cast(FLOAT32) * ((self.last - self.first) / (self.step_count - 1)) + self.first


def compute_reciprocal(x: Expr) -> Expr:
    """1 / x, or 0 where that overflows."""
    return where(abs(x) > 2.0**-128, 1 / x, 0)


def round_to_half(x: Expr) -> Expr:
    """The nearest finite float16, as a float32."""
    return from_half(to_half(minimum(maximum(x, -65504), 65504)))


def find_peak(values: Sequence[Expr]) -> Expr:
    """The first value with the greatest magnitude."""
    peak, max_magnitude = values[0], abs(values[0])
    for value in values[1:]:
        magnitude = abs(value)
        peak, max_magnitude = where(magnitude > max_magnitude, value, peak), maximum(magnitude, max_magnitude)
    return peak


def compute_dot_product(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a, b, total)
    return total


def minimize(
    builder: BlockBuilder, candidate_count: int, default: Sequence[Expr], evaluate: Callable[[Expr], Sequence[Expr]]
) -> list[Expr]:
    """The parameters of the first candidate with the minimum error, or `default` if no error is finite.

    `evaluate(index)` returns a candidate's float32 error, followed by its float32 parameters.
    """
    best = builder.allocate(FLOAT32, 1 + len(default))
    for position, value in enumerate([literal(float("inf"), FLOAT32), *default]):
        best[position] = value
    with builder.loop(candidate_count) as index:
        candidate, previous = evaluate(index), best.load_range()
        is_better = candidate[0] < previous[0]
        for position, (new, old) in enumerate(zip(candidate, previous, strict=True)):
            best[position] = where(is_better, new, old)
    return best.load_range(1, len(default))


class Group:
    """`size` consecutive elements of `values`, from the index `start`, which share a scale.

    The squared error of a value x has the weight 1 + `peak_weight` * (x / peak)². Unweighted least squares would
    shrink the greatest values, which affect a model's output most.
    """

    def __init__(self, values: Array, start: Expr | int, size: int, levels: Levels, peak_weight: float) -> None:
        self._builder, self._values, self._start, self._levels = values.builder, values, start, levels
        self._weights = self._builder.allocate(FLOAT32, size)
        elements = values.load_range(start, size)
        self._low, self._high = reduce(minimum, elements), reduce(maximum, elements)
        self._peak_reciprocal = compute_reciprocal(where(self._high > -self._low, self._high, self._low))
        with self._builder.loop(size // _UNROLL_COUNT) as step:
            first = step * _UNROLL_COUNT
            for offset, value in enumerate(values.load_range(first + start, _UNROLL_COUNT)):
                relative = value * self._peak_reciprocal
                self._weights[first + offset] = fma(relative * peak_weight, relative, 1)

    def _accumulate(
        self, sum_count: int, compute_sums: Callable[[list[Expr], list[Expr]], Sequence[Expr]]
    ) -> list[Expr]:
        """The totals of `compute_sums(values, weights)` over consecutive parts of the group."""
        totals = self._builder.allocate(FLOAT32, sum_count)
        for position in range(sum_count):
            totals[position] = literal(0, FLOAT32)
        with self._builder.loop(self._weights.length // _UNROLL_COUNT) as step:
            first = step * _UNROLL_COUNT
            values = self._values.load_range(first + self._start, _UNROLL_COUNT)
            for position, term in enumerate(compute_sums(values, self._weights.load_range(first, _UNROLL_COUNT))):
                totals[position] += term
        return totals.load_range()

    def _sum_products(self, round_value: Callable[[Expr], Expr], sum_count: int) -> list[Expr]:
        """The first `sum_count` of the weighted sums of level * value, level², and level."""

        def compute_sums(values: list[Expr], weights: list[Expr]) -> Sequence[Expr]:
            levels = list(map(round_value, values))
            weighted = list(map(operator.mul, weights, levels))
            sums = compute_dot_product(weighted, values), compute_dot_product(weighted, levels)
            return (*sums, reduce(operator.add, weighted))[:sum_count]

        return self._accumulate(sum_count, compute_sums)

    def compute_error(self, scale: Expr, offset: Expr | None = None) -> Expr:
        """The weighted squared error if each value is represented as scale * level - offset."""
        reciprocal, negated_scale = compute_reciprocal(scale), -scale

        def compute_sums(values: list[Expr], weights: list[Expr]) -> Sequence[Expr]:
            shifted = values if offset is None else [value + offset for value in values]
            errors = [fma(self._levels.round(value * reciprocal), negated_scale, value) for value in shifted]
            return [compute_dot_product(list(map(operator.mul, weights, errors)), errors)]

        return self._accumulate(1, compute_sums)[0]

    def search_scale(self, peak_levels: Sequence[Sweep]) -> Expr:
        """The best scale, which may be negative. Each candidate maps the peak to a number from `peak_levels`."""

        def evaluate_candidate(index: Expr) -> Sequence[Expr]:
            position, first_index = peak_levels[0].get_value(index), peak_levels[0].step_count
            for sweep in peak_levels[1:]:
                position = where(index < first_index, position, sweep.get_value(index - first_index))
                first_index += sweep.step_count
            reciprocal = self._peak_reciprocal * position
            cross_sum, square_sum = self._sum_products(lambda value: self._levels.round(value * reciprocal), 2)
            scale = cross_sum / square_sum
            return -(scale * cross_sum), scale  # The error, less a term that all candidates share.

        candidate_count = sum(sweep.step_count for sweep in peak_levels)
        return minimize(self._builder, candidate_count, [literal(0, FLOAT32)], evaluate_candidate)[0]

    def search_scale_and_offset(self, margins: Sweep) -> list[Expr]:
        """The best scale and offset, both at least 0, for levels from 0 up.

        Each candidate maps the minimum and the maximum beyond the extreme levels, by two numbers from `margins`.
        """
        low, levels = minimum(self._low, 0), self._levels
        range_reciprocal = compute_reciprocal(self._high - low)
        total_weight, value_sum = self._accumulate(
            2, lambda values, weights: (reduce(operator.add, weights), compute_dot_product(weights, values))
        )
        weight_reciprocal = 1 / total_weight
        mean = value_sum * weight_reciprocal

        def evaluate_candidate(index: Expr) -> Sequence[Expr]:
            row = index / margins.step_count
            below, above = margins.get_value(row), margins.get_value(index - row * margins.step_count)
            reciprocal = range_reciprocal * (below + above + levels.high)
            shift = -fma(low, reciprocal, below)
            cross_sum, square_sum, level_sum = self._sum_products(lambda x: levels.round(fma(x, reciprocal, shift)), 3)
            mean_level = level_sum * weight_reciprocal
            variance = square_sum - level_sum * mean_level
            scale = (cross_sum - level_sum * mean) / variance
            offset = scale * mean_level - mean
            # A negative offset cannot be stored, and equal levels determine none. Both cases are fitted without one.
            has_offset = (offset >= 0) & (variance > 0.25)
            scale, offset = where(has_offset, scale, cross_sum / square_sum), where(has_offset, offset, 0)
            return where(scale >= 0, offset * value_sum - scale * cross_sum, float("inf")), scale, offset

        default = [(self._high - low) / levels.high, -low]
        return minimize(self._builder, margins.step_count**2, default, evaluate_candidate)


def encode_codes(
    builder: BlockBuilder,
    values: Array,
    levels: Levels,
    load_parameters: Callable[[Expr], tuple[Expr, Expr | None]],
    group_size: int,
) -> list[Expr]:
    """The code of the nearest level for every value, four to a word.

    `load_parameters(group_index)` returns a group's final scale, and its offset or None.
    """
    words, words_per_group = builder.allocate(UINT32, values.length // 4), group_size // 4
    with builder.loop(values.length // group_size) as group_index:
        scale, offset = load_parameters(group_index)
        reciprocal = compute_reciprocal(scale)
        with builder.loop(words_per_group) as index:
            word_index = group_index * words_per_group + index
            shifted = [value if offset is None else value + offset for value in values.load_range(word_index * 4, 4)]
            words[word_index] = pack_bytes([levels.encode(value * reciprocal) for value in shifted])[0]
    return words.load_range()

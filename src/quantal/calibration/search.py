"""Search for the range with the minimum squared error: a coarse sweep, then finer steps around the best candidate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import batched

from quantal.arrays import compute_dense_strides
from quantal.calibration.config import CalibrationConfig
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.reductions import BlockLowering
from quantal.dispatch.signature import Slot, TensorOperand
from quantal.dtypes import FLOAT32
from quantal.formulas.calibration import (
    QuantizedRange,
    RangeFactors,
    compute_binned_candidate_errors,
    compute_candidate_errors,
    compute_candidates,
    compute_exact_errors,
    compute_parameters,
    select_best_candidate,
    select_better_parameters,
)
from quantal.formulas.codec import decode
from quantal.graph.expr import literal

_CANDIDATES_PER_PASS = 4  # Candidates that share a pass over the data.
_SWEEP_LENGTH = 16


def launch_error_search(
    blocks: BlockLowering,
    x: TensorOperand,
    config: CalibrationConfig,
    scalars: Sequence[Slot],
    extremes: Sequence[Slot],
    parameters: Sequence[Slot],
) -> None:
    """Write the best scales and zero points of the search, or those of min/max for blocks that it does not improve."""
    dense_strides = compute_dense_strides(x.shape)
    axes = zip(x.shape, x.descriptor.view.strides, dense_strides, strict=True)
    if x.quantization or any(extent > 1 and stride != dense for extent, stride, dense in axes):
        # With one layout, the sums have one order.
        source, x = x, blocks.lowering.create_temporary(x.shape, FLOAT32)
        blocks.lowering.launch_elementwise(lambda tensor, to: decode(tensor), [source], x)
    compute_errors = partial(blocks.launch_reduction, partial(compute_candidate_errors, config.codes), [x])
    best = _launch_stages(blocks, compute_errors, config, scalars, extremes, math.prod(blocks.block))
    formula = config.bind_formula(compute_parameters)
    pairs = [grid for ends in (extremes, best) for grid in blocks.launch_map(formula, [*scalars, *ends])]
    errors = blocks.launch_reduction(partial(compute_exact_errors, config.scheme), [x], pairs)
    blocks.launch_map(select_better_parameters, [*errors, *pairs], parameters)


def launch_histogram_search(
    lowering: Lowering,
    config: CalibrationConfig,
    scalars: Sequence[Slot],
    extremes: Sequence[Slot],
    histogram: Sequence[TensorOperand],
    value_count: int,
) -> Sequence[Slot]:
    """Return the best range from a Histogram's counts, bin keys and first bins, for `value_count` values."""
    counts, bin_keys, first_bin = histogram
    blocks = BlockLowering(lowering, counts.shape, (1, *counts.shape[1:]))
    formula = partial(compute_binned_candidate_errors, config.codes)

    def compute_errors(candidates: Sequence[Slot]) -> Sequence[Slot]:
        return blocks.launch_reduction(formula, [counts, bin_keys], [first_bin.data, *extremes, *candidates])

    return _launch_stages(blocks, compute_errors, config, scalars, extremes, value_count)


def _launch_stages(
    blocks: BlockLowering,
    compute_errors: Callable[[Sequence[Slot]], Sequence[Slot]],
    config: CalibrationConfig,
    scalars: Sequence[Slot],
    extremes: Sequence[Slot],
    size: int,
) -> Sequence[Slot]:
    """Return the best range. `best` holds the grids of the best range so far and of its error."""
    best = blocks.launch_map(lambda low, high: (low, high, literal(math.inf, FLOAT32)), extremes)
    for stage in _build_stages(config.codes, size):
        start = best
        for factors in batched(stage, _CANDIDATES_PER_PASS):
            candidates = blocks.launch_map(config.bind_formula(compute_candidates, factors), [*scalars, *start[:2]])
            errors, previous = compute_errors(candidates), best
            grids = [*start[:2], *previous, *extremes, *candidates[:_CANDIDATES_PER_PASS], *errors]
            best = blocks.launch_map(partial(select_best_candidate, factors), grids)
            blocks.release([*candidates, *errors, *(previous if previous is not start else ())])
        blocks.release(start)
    return best[:2]


@lru_cache(maxsize=256)
def _build_stages(codes: QuantizedRange, size: int) -> list[tuple[RangeFactors, ...]]:
    """The range factors to evaluate for blocks of `size` elements. Each stage starts from the best previous range."""
    level_count = 2.0 ** (codes.dtype.mantissa_bits + 1) if codes.dtype.is_float else codes.half_range
    # Below the first bound, clipping the maximum exceeds the total rounding error. The second is below the data's RMS.
    min_factor = max(1 - math.sqrt(size / 12) / level_count, size**-0.5) * level_count / (level_count + 1)
    # Factors above 1 leave the largest float code unused, which may reduce the error.
    spacing = math.log((1.5 if codes.dtype.is_float else 1) / min_factor) / _SWEEP_LENGTH
    steps_above_one = round(math.log(1.5) / spacing) if codes.dtype.is_float else 0
    sweep = [math.exp(spacing * (steps_above_one - step)) for step in range(_SWEEP_LENGTH)]
    stages = [tuple((factor, factor) for factor in sweep)]
    if codes.fixed_zero_point is None:
        stages[0] += _vary_each_end(sweep[1::2])
        stages.append(_vary_each_end([math.exp(spacing * step) for step in (-4, -2, -1, 1, 2, 4)]))
    while len(stages) < 3 or spacing > 0.1 / level_count:
        spacing /= 3
        nearby = [math.exp(spacing * step) for step in (-2, -1, 1, 2)]
        stages.append(
            _vary_each_end(nearby) if codes.fixed_zero_point is None else tuple((factor, factor) for factor in nearby)
        )
    return stages


def _vary_each_end(factors: Sequence[float]) -> tuple[RangeFactors, ...]:
    return (*((factor, 1.0) for factor in factors), *((1.0, factor) for factor in factors))

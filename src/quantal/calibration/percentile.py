"""The range that excludes the tails of each block, found exactly by counting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from quantal.calibration.config import CalibrationConfig
from quantal.dispatch.reductions import BlockLowering
from quantal.dispatch.signature import Slot, TensorOperand
from quantal.dtypes import FLOAT32, INT32, INT64
from quantal.formulas.statistics import build_percentile_range, count_tail_values, refine_tail_bounds
from quantal.graph.expr import literal


def launch_percentile_range(
    blocks: BlockLowering, x: TensorOperand, config: CalibrationConfig, extremes: Sequence[Slot]
) -> Sequence[Slot]:
    """Return the smallest range that excludes at most the tail fraction at either end, or of the magnitudes.

    Each pass over the data finds the next two bits of the bounds.
    """
    count_dtype = INT32 if math.prod(blocks.block) <= INT32.high else INT64
    if int(math.prod(blocks.block) * config.tail_fraction) == 0:
        return extremes
    axes = list(zip(blocks.shape, blocks.block, strict=True))
    block_sizes: NDArray[np.int64] = np.array(math.prod(blocks.block))
    if any(extent % size for extent, size in axes):
        lengths = [np.minimum(size, np.arange(extent, 0, -size)) for extent, size in axes]
        block_sizes = np.ravel(reduce(np.multiply.outer, lengths))
    max_excluded = blocks.lowering.add_constant(np.asarray(block_sizes * config.tail_fraction).astype(count_dtype.name))
    side_count = 1 if config.is_symmetric else 2
    bounds = blocks.launch_map(lambda: [literal(0, INT32)] * side_count, [])
    is_plain_float = x.dtype.is_float and x.quantization is None
    zero_bit_count = max(0, FLOAT32.mantissa_bits - x.dtype.mantissa_bits) if is_plain_float else 0
    for shift in (max(shift, 0) for shift in range(29, zero_bit_count - 2, -2)):
        counts = blocks.launch_reduction(partial(count_tail_values, shift, count_dtype), [x], bounds)
        previous = [*bounds, *counts]
        bounds = blocks.launch_map(partial(refine_tail_bounds, shift, side_count), [max_excluded, *previous])
        blocks.release(previous)
    return blocks.launch_map(build_percentile_range, [*extremes, bounds[0], bounds[-1]])

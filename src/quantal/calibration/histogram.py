"""The distribution of each block's values over any number of batches, in fixed memory.

A bin holds the floats that agree in their first 16 bits. With several blocks, each keeps only the 16 binades below its
maximum magnitude. The counts depend neither on the order of the batches nor on their boundaries.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Array, to_numpy
from quantal.calibration.config import CalibrationConfig
from quantal.calibration.selection import create_block_lowering
from quantal.dispatch.call import Constant, Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.signature import TensorOperand
from quantal.dtypes import INT32, INT64
from quantal.errors import QuantalError
from quantal.formulas.statistics import BIN_SHIFT, count_histogram_bins
from quantal.tensor import QTensor

_ALL_BINS, _WINDOW_BINS = 255 * 128, 16 * 128  # For each sign.
_MAX_BLOCK_COUNT = 2**15  # At this block count, `Histogram.counts` takes 1 GiB.


class Range(NamedTuple):
    """Two float32 arrays with an element for each block, where low <= -0 and high >= +0."""

    low: NDArray[np.float32]
    high: NDArray[np.float32]

    def get_magnitude_bits(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The bits of -low and high. They sort like the floats, in any floating-point mode."""
        return self.low.view(np.int32) & INT32.high, self.high.view(np.int32)

    def merge(self, other: Range) -> Range:
        negative_bits, positive_bits = map(np.maximum, self.get_magnitude_bits(), other.get_magnitude_bits())
        return Range((negative_bits | INT32.low).view(np.float32), positive_bits.view(np.float32))


def _lower_histogram(
    lowering: Lowering, x: TensorOperand, first_bin: TensorOperand, *, config: CalibrationConfig, bin_count: int
) -> TensorOperand:
    """The counts are added to `out`, if the call has one."""
    blocks = create_block_lowering(lowering, x, config)
    counts = lowering.create_output((blocks.block_count, 2, bin_count), INT64)
    blocks.launch_reduction(
        partial(count_histogram_bins, bin_count),
        [x],
        [first_bin.data],
        into=[counts.data],
        initial_values=() if lowering.out_layout else None,
        bin_count=2 * bin_count,
    )
    return counts


_HISTOGRAM = Operator("calibrate", _lower_histogram)


class Histogram:
    """Bin counts for each block and sign."""

    def __init__(self, block_count: int) -> None:
        if block_count > _MAX_BLOCK_COUNT:
            raise QuantalError(
                f"data's batches have {block_count} channels or blocks, but this method keeps a histogram for at most "
                f'{_MAX_BLOCK_COUNT}. Use method="minmax", or pass one array.'
            )
        self.bin_count = _ALL_BINS if block_count == 1 else _WINDOW_BINS
        self.counts = np.zeros((block_count, 2, self.bin_count), np.int64)  # Negative values, then positive ones.
        self.first_bin = np.zeros(block_count, np.int32)  # The leading bits of each block's first bin.

    def add(self, batch: Array | QTensor, config: CalibrationConfig, extremes: Range) -> None:
        """`extremes` are those of all batches so far, this one included."""
        first_bin = np.maximum((np.maximum(*extremes.get_magnitude_bits()) >> BIN_SHIFT) - (self.bin_count - 1), 0)
        for block_index in np.flatnonzero(first_bin > self.first_bin):
            counts = self.counts[block_index]
            shift = min(first_bin[block_index] - self.first_bin[block_index], self.bin_count - 1)
            counts[:, 0] = counts[:, : shift + 1].sum(axis=1)
            counts[:, 1 : self.bin_count - shift] = counts[:, shift + 1 :]
            counts[:, self.bin_count - shift :] = 0
        self.first_bin = first_bin
        operator, inputs = (
            _HISTOGRAM.with_options(config=config, bin_count=self.bin_count),
            (batch, Constant(first_bin)),
        )
        if isinstance(getattr(batch, "storage", batch), np.ndarray):
            run_operator(operator, inputs, None, self.counts)
        else:
            self.counts += to_numpy(run_operator(operator, inputs, None, None))

    def create_bin_keys(self) -> NDArray[np.int32]:
        """Return each bin's index, with the sign bit of its values."""
        bin_indices = np.arange(self.bin_count, dtype=np.int32)
        return np.stack([bin_indices | INT32.low, bin_indices])

    def find_tail_bounds(self, fraction: float, symmetric: bool, extremes: Range) -> list[NDArray[np.int32]]:
        """Return the magnitude bits beyond which at most `fraction` of the negative and of the positive values lie.

        Each is the outer edge of a bin. The first bin counts as 0.
        """
        bin_indices = np.empty((2, len(self.counts)), np.int32)
        for block_index, counts in enumerate(self.counts):
            tail_counts = (counts.sum(axis=0, keepdims=True) if symmetric else counts)[:, ::-1].cumsum(axis=1)
            bin_indices[:, block_index] = (tail_counts > int(counts.sum() * fraction)).sum(axis=1) - 1
        edges = np.where(bin_indices > 0, (bin_indices + self.first_bin + 1 << BIN_SHIFT) - 1, 0)
        return list(map(np.minimum, edges.astype(np.int32), extremes.get_magnitude_bits()))

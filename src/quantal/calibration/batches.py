"""Calibration on an iterable of batches. Each is reduced on its own device, and the host merges the statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from quantal.arrays import CHECKED_TYPES, Array, normalize_array, to_numpy
from quantal.calibration.config import CalibrationConfig, create_non_finite_error
from quantal.calibration.histogram import Histogram, Range
from quantal.calibration.search import launch_histogram_search
from quantal.calibration.selection import create_block_lowering, launch_extremes, launch_global_scale
from quantal.dispatch.call import Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.reductions import BlockLowering, can_reduce_on_gpu
from quantal.dispatch.signature import Slot, TensorOperand
from quantal.dtypes import FLOAT32, INT32
from quantal.errors import QuantalError
from quantal.formulas.calibration import compute_parameters
from quantal.formulas.statistics import build_percentile_range
from quantal.params import QParams
from quantal.tensor import QTensor

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__")
_INFINITY_BITS = 0x7F800000


def is_batches(data: Any) -> bool:
    """True for a list of arrays, and for any other iterable that is not an array or a nested list of numbers."""
    if (
        type(data) in CHECKED_TYPES
        or any(map(partial(hasattr, data), _ARRAY_PROTOCOLS))
        or isinstance(data, memoryview)
    ):
        return False
    if isinstance(data, Mapping):
        raise QuantalError(f"data is a {type(data).__name__}. Pass one of its arrays, or its .values().")
    if isinstance(data, Sequence):
        return bool(data) and getattr(data[0], "ndim", 0) > 0
    return isinstance(data, Iterable)


def normalize_data(data: Any) -> Array | QTensor:
    """Return data that a GPU can reduce as it is, and any other in NumPy arrays, which kernels take fastest."""
    if isinstance(data, QTensor):
        return data if can_reduce_on_gpu(data.descriptor.layout) else data.to_host()
    array, layout = normalize_array(data)
    return array if can_reduce_on_gpu(layout) else to_numpy(array)


def _iterate_batches(batches: Iterable[Any]) -> Iterator[tuple[int, Array | QTensor]]:
    """Yield the index and the values of each non-empty batch. Raises QuantalError if there is none."""
    has_values = False
    for index, batch in enumerate(batches):
        if isinstance(batch, Mapping) or (isinstance(batch, list | tuple) and is_batches(batch)):
            raise QuantalError(
                f"Batch {index} of data is a {type(batch).__name__} of several arrays. "
                "Pass one array for each batch, as in (inputs for inputs, labels in loader)."
            )
        if 0 not in (values := normalize_data(batch)).shape:
            has_values = True
            yield index, values
    if not has_values:
        raise QuantalError("data has no batch with any values. If it is an iterator, check that it is not exhausted.")


def _lower_extremes(lowering: Lowering, x: TensorOperand, *, config: CalibrationConfig) -> tuple[TensorOperand, ...]:
    blocks = create_block_lowering(lowering, x, config)
    outputs = tuple(lowering.create_output((blocks.block_count,), FLOAT32) for _ in Range._fields)
    launch_extremes(blocks, x, [output.data for output in outputs])
    return outputs


def _lower_global_scale(lowering: Lowering, x: TensorOperand, *, config: CalibrationConfig) -> TensorOperand:
    output = lowering.create_output((), FLOAT32)
    launch_global_scale(lowering, x, config, output.data)
    return output


def _lower_parameters(
    lowering: Lowering, *operands: TensorOperand, config: CalibrationConfig, value_count: int
) -> tuple[TensorOperand, ...]:
    """The operands are the global scale if there is one, the extremes, and the method's own statistics."""
    scalars = [operand.data for operand in operands[: config.needs_global_scale]]
    low, high, *statistics = operands[len(scalars) :]
    blocks = BlockLowering(lowering, low.shape, (1,))
    selected: Sequence[Slot] = [low.data, high.data]
    outputs = tuple(lowering.create_output(low.shape, dtype) for dtype in (FLOAT32, INT32))
    if config.method == "mse":
        selected = launch_histogram_search(lowering, config, scalars, selected, statistics, value_count)
    elif config.method == "percentile":
        selected = blocks.launch_map(build_percentile_range, [*selected, *(bound.data for bound in statistics)])
    blocks.launch_map(config.bind_formula(compute_parameters), [*scalars, *selected], [out.data for out in outputs])
    return outputs


_EXTREMES = Operator("calibrate", _lower_extremes)
_GLOBAL_SCALE = Operator("calibrate_global_scale", _lower_global_scale)
_PARAMETERS = Operator("calibrate", _lower_parameters)


def accumulate_statistics(
    batches: Iterable[Any], config: CalibrationConfig
) -> tuple[tuple[int, ...], Range, Histogram | None]:
    """Return the shape of the scales, each block's extremes, and the histogram if the method needs one."""
    grid, extremes, histogram = None, None, None
    for index, batch in _iterate_batches(batches):
        batch_grid = config.compute_grid(batch.shape)
        if grid not in (None, batch_grid):
            raise QuantalError(
                f"data's batch {index} has shape {batch.shape} and needs scales of shape {batch_grid}, but earlier "
                f"batches need {grid}. Batches share their scales: calibrate other channels or blocks separately."
            )
        batch_range = Range(*map(to_numpy, run_operator(_EXTREMES.with_options(config=config), (batch,), None, None)))
        if max(bits.max() for bits in batch_range.get_magnitude_bits()) >= _INFINITY_BITS:
            raise create_non_finite_error()
        grid, extremes = batch_grid, batch_range if extremes is None else extremes.merge(batch_range)
        if not config.uses_extremes_only:
            histogram = histogram or Histogram(extremes.low.size)
            histogram.add(batch, config, extremes)
    assert grid is not None and extremes is not None
    return grid, extremes, histogram


def compute_default_global_scale(extremes: Range, config: CalibrationConfig) -> np.float32:
    value: np.float32 = run_operator(_GLOBAL_SCALE.with_options(config=config), (np.stack(extremes),), None, None)[()]
    return value


def calibrate_batches(batches: Iterable[Any], config: CalibrationConfig, global_scale: np.float32 | None) -> QParams:
    grid, extremes, histogram = accumulate_statistics(batches, config)
    inputs: list[Any] = [*extremes]
    value_count = 0
    if config.needs_global_scale:
        inputs.insert(0, global_scale or compute_default_global_scale(extremes, config))
    if histogram and config.method == "mse":
        inputs += histogram.counts, histogram.create_bin_keys(), histogram.first_bin
        value_count = int(histogram.counts.sum(axis=(1, 2)).max())
    elif histogram:
        inputs += histogram.find_tail_bounds(config.tail_fraction, config.is_symmetric, extremes)
    operator = _PARAMETERS.with_options(config=config, value_count=value_count)
    scale, zero_point = run_operator(operator, tuple(inputs), None, None)
    return config.build_params(scale.reshape(grid), zero_point.reshape(grid))

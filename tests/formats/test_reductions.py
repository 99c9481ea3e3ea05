"""Reductions on random shapes, blocks and layouts, with chunks and tiles so small that every path is taken."""

from functools import partial

import numpy as np
import pytest

from quantal.dispatch.call import Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.reductions import BlockLowering
from quantal.dtypes import FLOAT32, INT64
from quantal.engine import reductions
from quantal.formulas.statistics import create_reduction_output

from support import assert_same

BIN_COUNT = 8


def compute_sum_and_extremes(x, shift):
    return [create_reduction_output(reduction, x.number + shift) for reduction in ("add", "min", "max")]


def count_last_digits(x):
    return [create_reduction_output("count", x.number & BIN_COUNT - 1)]


def compute_float_sum(x):
    return [create_reduction_output("add", x.number.cast(FLOAT32))]


def lower_reduction(lowering, x, *grids, formula, dtypes, block, bin_count=1, follows_memory=False):
    blocks = BlockLowering(lowering, x.shape, block)
    outputs = tuple(lowering.create_output((blocks.block_count * bin_count,), dtype) for dtype in dtypes)
    slots, options = [output.data for output in outputs], {"bin_count": bin_count, "follows_memory": follows_memory}
    blocks.launch_reduction(formula, [x], [grid.data for grid in grids], into=slots, **options)
    return outputs


def run_reduction(formula, dtypes, *inputs, **options):
    operator = Operator("reduction", lower_reduction).with_options(formula=formula, dtypes=dtypes, **options)
    return run_operator(operator, inputs, None, None)


def generate_case(rng):
    shape = (10**6,)
    while np.prod(shape) > 60_000:
        shape = tuple(rng.choice([1, 2, 3, 15, 16, 17, 64, 100, 333, 2500], rng.integers(1, 5)).tolist())
    block = tuple(min(extent, int(rng.choice([1, 1, 2, 5, 16, 48, extent, extent]))) for extent in shape)
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
    base = rng.integers(-(10**9), 10**9, [shape[axis] * abs(steps[axis]) for axis in order])
    return base.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)], block


def compute_block_indices(shape, block):
    grid = [-(-extent // size) for extent, size in zip(shape, block, strict=True)]
    return np.ravel_multi_index([index // size for index, size in zip(np.indices(shape), block, strict=True)], grid)


@pytest.fixture
def small_chunks(monkeypatch):
    sizes = {"_CHUNK_SIZE": 256, "_CPU_PARTIAL_SIZE": 512, "_GPU_PARTIAL_SIZE": 128, "_PARTIAL_SUM_SIZE": 64}
    for name, value in (sizes | {"_MIN_PARTIAL_SIZE": 4, "_TILE_LENGTH": 32}).items():
        monkeypatch.setattr(reductions, name, value)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("follows_memory", [True, False])
def test_every_element_is_reduced_once_into_its_block(follows_memory, device):
    rng = np.random.default_rng(follows_memory)
    for _ in range(150 if device == "cpu" else 3):  # Most cases compile several GPU kernels.
        x, block = generate_case(rng)
        indices = compute_block_indices(x.shape, block)
        shifts = rng.integers(-1000, 1000, indices.max() + 1)
        expected = [np.full(shifts.size, initial) for initial in (0, 2**62, -(2**62))]
        for ufunc, results in zip((np.add, np.minimum, np.maximum), expected, strict=True):
            ufunc.at(results, indices.ravel(), (x + shifts[indices]).ravel())
        reduce_blocks = partial(run_reduction, block=block, follows_memory=follows_memory, device=device)

        actual = reduce_blocks(compute_sum_and_extremes, (INT64,) * 3, x, shifts)
        (counts,) = reduce_blocks(count_last_digits, (INT64,), x, bin_count=BIN_COUNT)

        np.testing.assert_array_equal(actual, expected, err_msg=f"{x.shape}, {x.strides}, {block}")
        bins = (indices * BIN_COUNT + x % BIN_COUNT).ravel()
        np.testing.assert_array_equal(counts, np.bincount(bins, minlength=BIN_COUNT * shifts.size))


@pytest.mark.usefixtures("small_chunks")
def test_float_sums_have_the_same_bits_for_every_layout_and_device(device):
    rng = np.random.default_rng(2)
    for _ in range(60 if device == "cpu" else 4):
        x, block = generate_case(rng)
        indices = compute_block_indices(x.shape, block).ravel()

        (actual,) = run_reduction(compute_float_sum, (FLOAT32,), x, block=block, device=device)

        assert_same(actual, run_reduction(compute_float_sum, (FLOAT32,), x.copy(), block=block)[0])
        # Rounding in float32 stays far below 1e-5 of the sum of magnitudes.
        assert (abs(actual - np.bincount(indices, x.ravel())) <= 1e-5 * np.bincount(indices, abs(x).ravel())).all()

"""Calls that reuse the kernel of another shape: their results, their errors, and how rarely they are lowered."""

import numpy as np
import pytest

import quantal as qt
from quantal.dispatch import dispatcher, inline_cache

import oracle
from guard_pages import GuardPages, needs_mprotect
from samples import generate_codes, generate_params, generate_tensor, generate_values, make_tensor
from support import assert_same

ROW_COUNTS = [*range(70, 0, -1), *range(1, 70, 3)]
GRANULARITIES = {
    "rows": lambda shape: {"axis": 0},
    "channels": lambda shape: {"axis": len(shape) - 1},
    "groups": lambda shape: {"block": (1,) * (len(shape) - 1) + (16,)},
    "blocks": lambda shape: {"block": (4,) * len(shape)},
}


@pytest.fixture
def lowered_calls(monkeypatch):
    calls, lower_call = [], dispatcher._lower_call
    monkeypatch.setattr(dispatcher, "_lower_call", lambda call: calls.append(call) or lower_call(call))
    return calls


@needs_mprotect
@pytest.mark.parametrize("row_shape", [(), (3,), (9,), (96,), (5, 7)], ids=str)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_each_row_count_equals_the_definition(granularity, row_shape, rng):
    guard_pages = GuardPages("after")
    for row_count in ROW_COUNTS:
        guard_pages.release_regions()
        shape = row_count, *row_shape
        params = guard_pages.relocate_params(generate_params(rng, "int8", shape, **GRANULARITIES[granularity](shape)))
        x = guard_pages.copy_array(generate_values(rng, shape))
        codes = oracle.quantize(x, params)

        t = qt.quantize(x, params)

        assert_same(t.codes, codes)
        assert t.params is params and t.shape == shape
        assert_same(qt.dequantize(t, out=x), oracle.dequantize(codes, params))


@pytest.mark.parametrize("name", ["int4", "uint8"])
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_slices_of_a_growing_tensor(name, granularity, rng):
    tensor, values = generate_tensor(rng, name, (150, 34), **GRANULARITIES[granularity]((150, 34)))
    for count in ROW_COUNTS:
        for index in (
            np.s_[:count],
            np.s_[count : 2 * count],
            np.s_[: 2 * count : 2],
            np.s_[:count, 3:],
            np.s_[:count, :8],
        ):
            assert_same(qt.dequantize(tensor[index]), values[index])


def test_broadcasts_and_views_alternate(rng):
    values = generate_values(rng, (140, 40))
    for count in ROW_COUNTS:
        x = values[:count, :20]
        for other in (x.copy(), x[0], x[:1], x[:, :1], x[::-1], values[: 2 * count : 2, ::2], np.asfortranarray(x)):
            assert_same(qt.subtract(x, other), x - other)
            assert_same(qt.subtract(other, x.copy()), other - x)


@pytest.mark.parametrize("width", [3, 200])
def test_row_counts_that_start_threads_and_hoist_reciprocals(width, rng, set_threads):
    set_threads(3)
    for size in (1_100_000, 1_400_001, 1_150_003):
        shape = size // width, width
        x = generate_values(rng, shape)
        for axis in (0, 1):
            params = generate_params(rng, "int8", shape, axis=axis)
            assert_same(qt.quantize(x, params).codes, oracle.quantize(x, params))


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("block_size", [2, 32, 48, 192])
def test_threads_split_a_single_loop_over_blocks(name, block_size, rng, set_threads):
    set_threads(3)
    for row_count in (1601, 2003):
        shape = row_count, 768
        x, params = generate_values(rng, shape), generate_params(rng, name, shape, block=(1, block_size))
        codes = oracle.quantize(x, params)

        tensor = qt.quantize(x, params)

        assert tensor == make_tensor(codes, params)
        assert_same(qt.multiply(tensor, x), oracle.dequantize(codes, params) * x)


def test_a_growing_sequence_is_lowered_once_for_each_power_of_two(rng, lowered_calls):
    params = generate_params(rng, "int8", (255, 52), axis=0)
    tensor, bias = make_tensor(generate_codes(rng, "int8", (255, 52)), params), generate_values(rng, 52)

    for count in range(64, 256):
        qt.add(tensor[:count], bias)

    assert len(lowered_calls) == 2


def test_shapes_that_do_not_fit_are_rejected_after_a_cached_call(rng):
    x, row_params = generate_values(rng, (15, 40)), generate_params(rng, "int8", (9, 40), axis=0)
    block_params = generate_params(rng, "int8", (9, 40), block=(10, 8))
    repeated = np.broadcast_to(x[0], (9, 40))
    calls = {
        "9 scales": lambda count: qt.quantize(x[:count], row_params),
        "one scale for each block": lambda count: qt.quantize(x[:count], block_params),
        "do not broadcast": lambda count: qt.add(x[:count], repeated),
        "out.shape": lambda count: qt.add(x[:9], x[0], out=np.empty((count, 40), np.float32)),
        "result's shape": lambda count: qt.add(repeated, x[0], out=np.empty((count, 40), np.float32)),
    }
    for message, call in calls.items():
        call(9)
        with pytest.raises(qt.QuantalError, match=message):
            call(15)


def test_a_list_may_determine_the_first_extent(rng):
    rows, params = generate_values(rng, (5, 40)), qt.QParams("int8", 0.25)
    for bias in (rows[0], rows[:1], rows) * 2:
        inline_cache._entries.clear()

        t = qt.add(rows.tolist(), bias, to=params, out=np.empty((5, 40), np.int8))

        assert_same(t.codes, oracle.quantize(rows + bias, params))
        assert t.shape == (5, 40)


def test_overlap_is_checked_over_all_rows(rng):
    values = generate_values(rng, (40, 40))
    bias = values[0].copy()
    qt.add(values[:8], bias, out=np.empty((8, 40), np.float32))
    expected = values[:15] + bias

    assert_same(qt.add(values[:15], bias, out=values[12:27]), expected)

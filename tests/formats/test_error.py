"""qt.error against float64 NumPy."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import quantal as qt
from quantal.backends.cpu.target_selection import list_host_targets

import oracle
from samples import generate_params, generate_values

CASES = [
    ("int8", (), {}, None),
    ("uint8", (700, 801), {}, None),
    ("int4", (7, 101), {"axis": 0}, 0),
    ("uint4", (9, 100), {"block": (2, 32)}, 1),
    ("int4", (5000, 3), {"block": (48, 1)}, -1),
    ("int4", (5000, 3), {"block": (64, 2)}, None),
    ("int8", (9000, 70), {"axis": 1}, 1),
    ("int16", (4, 5, 3, 3), {"axis": 1}, 0),
]


def list_figures(figures):
    return [np.asarray(value).tolist() for value in dataclasses.astuple(figures)[:4]]


def assert_figures(figures, x, values, clipped, axes):
    x, errors = x.astype(np.float64), abs(values.astype(np.float64) - x)
    # Sums in another order differ by a few ulp of float64.
    sqnr = 10 * np.log10((x**2).sum(axes) / (errors**2).sum(axes))
    np.testing.assert_allclose(figures.sqnr, sqnr, rtol=0, atol=1e-10)
    np.testing.assert_allclose(figures.mean_error, errors.mean(axes), rtol=1e-12)
    np.testing.assert_array_equal(figures.max_error, errors.max(axes))
    np.testing.assert_array_equal(figures.clipped, None if clipped is None else clipped.mean(axes))


@pytest.mark.parametrize("name, shape, granularity, axis", CASES)
def test_figures_overall_and_per_channel(name, shape, granularity, axis):
    rng = np.random.default_rng(1)
    x, params = (
        np.asarray(generate_values(rng, shape) + np.float32(0.001)),
        generate_params(rng, name, shape, **granularity),
    )
    scale, zero_point = (oracle.broadcast_grid(grid, params, shape) for grid in (params.scale, params.zero_point))
    unrounded_codes = x / scale + zero_point.astype(np.float64)
    clipped = (unrounded_codes < params.qmin - 0.5) | (unrounded_codes > params.qmax + 0.5)
    values = oracle.dequantize(oracle.quantize(x, params), params)

    figures = qt.error(x, qt.quantize(x, params), axis=axis)

    assert_figures(figures, x, values, clipped, None)
    if axis is None:
        assert figures.channels is None
    else:
        assert_figures(figures.channels, x, values, clipped, tuple(np.delete(range(x.ndim), axis)))


def test_the_channels_are_those_of_the_scales_by_default():
    x = np.float32([[1, 2, 0], [1.25, 900, 0]])
    channels = qt.error(x, qt.quantize(x, qt.QParams("int8", [1, 2, 1], axis=1))).channels
    assert list_figures(channels)[1:] == [[0.25, 646, 0], [0.125, 323, 0], [0, 0.5, 0]]
    assert channels.sqnr[2] == np.inf


@pytest.mark.parametrize("name, limit", [("float8_e4m3fn", 464), ("float8_e5m2", 61440), ("float4_e2m1fn", 7)])
def test_float_codes_clip_from_half_a_step_above_the_maximum(name, limit):
    x = np.float32([limit, -limit, limit + 0.25, -limit - 0.25, 0])
    assert qt.error(x, qt.quantize(x, qt.QParams(name, 1))).clipped == 0.4


def test_any_pair_of_tensors_and_slices():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(6, 256))
    blocks = np.hstack([np.full((48, 1), 0.01, np.float16).view(np.uint8), rng.integers(0, 256, (48, 32), np.uint8)])
    gguf = qt.QTensor(blocks, qt.BlockFormat("Q8_0"), shape=x.shape)
    t, index = qt.quantize(x, qt.calibrate(x, "int4", block=(1, 32))), np.s_[1:, 5:200]
    assert_figures(qt.error(x, x.astype(np.float16)), x, x.astype(np.float16), None, None)
    assert_figures(qt.error(t[index], gguf[index]), qt.dequantize(t)[index], qt.dequantize(gguf)[index], None, None)


def test_unpickled_tensors():
    x = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
    t = qt.quantize(x, qt.calibrate(x, axis=0))
    x_copy, t_copy = pickle.loads(pickle.dumps((x, t)))
    assert list_figures(qt.error(x_copy, t_copy)) == list_figures(qt.error(x, t))
    assert qt.calibrate(x_copy, axis=0) == t.params


def test_values_near_the_limits_of_float32():
    for magnitude in (3e38, 1e-40):
        x = np.float32([magnitude, -magnitude])
        assert qt.error(x, x / 2).sqnr == pytest.approx(20 * np.log10(2), abs=1e-3)  # Halving 1e-40 rounds.


@pytest.mark.parametrize("shape, axis", [((900, 1001), None), ((900, 1001), 0), ((9000, 101), 1), ((99_001, 5), 1)])
def test_the_bits_depend_on_neither_threads_nor_layout(shape, axis, set_threads):
    x = np.random.default_rng(3).normal(size=shape)
    codes, results = qt.quantize(x, qt.QParams("int8", 0.02)).codes, []
    for thread_count, order in [(1, "C"), (2, "C"), (5, "C"), (2, "F")]:
        set_threads(thread_count)
        t = qt.QTensor(codes.copy(order), qt.QParams("int8", 0.02))
        figures = qt.error(x.copy(order), t, axis=axis)
        results.append([list_figures(figures), figures.channels and list_figures(figures.channels)])
    assert all(result == results[0] for result in results)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_instruction_set():
    script = """if True:
        import numpy as np, quantal as qt
        x = np.random.default_rng(0).normal(size=(700, 801)).astype(np.float32)
        for data, options in [(x, {}), (x, {"block": (1, 50), "scale_dtype": "float16"}), ([x[:, :9]], {"axis": 1})]:
            params = qt.calibrate(data, "int4", method="mse", **options)
            print(params.scale.tobytes().hex(), np.sum(params.zero_point))
        print(qt.error(x, qt.quantize(x, qt.calibrate(x))))
    """
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "QUANTAL_ISA": target.name})
        for target in list_host_targets()
    }
    assert len(outputs) == 1


def test_no_float_copy_is_made():
    x = np.ones((1000, 1024), np.float16)
    t = qt.quantize(x, qt.calibrate(x, "int4", block=(1, 32)))
    qt.error(x, t, axis=0)
    tracemalloc.start()
    qt.error(x, t, axis=0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes / 10


@pytest.mark.parametrize(
    "reference, t, options, message",
    [
        ([1, 2], [1], {}, "one shape"),
        ([], [], {}, "empty"),
        ([1, np.nan], [1, 2], {}, "NaN"),
        ([1, 2], [1, np.inf], {}, "infinite"),
        ([1, 2], [1, 2], {"axis": 1}, "axis=1"),
    ],
)
def test_invalid_arguments_raise(reference, t, options, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.error(reference, t, **options)

"""qt.calibrate against its definitions, computed block by block in NumPy."""

import itertools
import tracemalloc
from collections import deque

import numpy as np
import pytest

import quantal as qt

import oracle
from support import assert_same, import_peer

f32 = np.float32
OTHER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
METHODS = ["minmax", "percentile", "mse"]
GRANULARITIES = [
    ((), {}),
    ((1000,), {}),
    ((700, 900), {}),
    ((7, 100), {"axis": 0}),
    ((9000, 70), {"axis": -1}),
    ((2, 300_000), {"axis": 0}),
    ((5000, 3), {"axis": 1}),
    ((4, 5, 3, 3), {"axis": 1}),
    ((6, 1), {"axis": 0}),
    ((5, 100), {"block": (1, 32)}),
    ((70, 41), {"block": (32, 1)}),
    ((300, 200), {"block": (128, 128)}),
    ((9001,), {"block": (4,)}),
    ((5, 7, 9), {"block": (2, 1000, 4)}),
    ((3, 4), {"block": (1, 1)}),
]


def create_weights(shape, seed=0):
    """Heavy-tailed values with a nonzero mean."""
    return np.asarray(np.random.default_rng(seed).standard_t(5, shape) + 0.3, f32)


def reduce_blocks(function, x, axis=None, block=None):
    if block is None:
        return np.array(function(x) if axis is None else [function(channel) for channel in np.moveaxis(x, axis, 0)])
    partitions = [
        [slice(start, start + size) for start in range(0, n, size)] for n, size in zip(x.shape, block, strict=True)
    ]
    return np.reshape(
        [function(x[index]) for index in itertools.product(*partitions)], [len(partition) for partition in partitions]
    )


def assert_covers(params, low, high):
    """ONNX's formula for a range."""
    low, high = np.minimum(low, f32(0)), np.maximum(high, f32(0))
    scale = (high - low) / f32(params.qmax - params.qmin)
    assert_same(params.scale, scale)
    np.testing.assert_array_equal(params.zero_point, np.rint(f32(params.qmin) - low / scale))


def compute_squared_errors(x, params):
    errors = oracle.dequantize(oracle.quantize(x, params), params).astype(np.float64) - x.astype(np.float64)
    return reduce_blocks(np.sum, errors**2, params.axis, params.block)


@pytest.mark.parametrize("shape, granularity", GRANULARITIES)
def test_minmax_in_any_layout(shape, granularity):
    x = create_weights(shape)
    low, high = (reduce_blocks(extreme, x, **granularity) for extreme in (np.min, np.max))
    for view in (x, x.copy(order="F"), np.flip(np.flip(x).copy()), np.stack([x, x * 9], axis=-1)[..., 0]):
        assert_covers(qt.calibrate(view, "int8", **granularity), low, high)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int16"])
def test_data_of_other_types_is_converted_to_float32(dtype):
    x = (create_weights((3, 500)) * 100).astype(oracle.get_numpy_type(dtype))
    for method in ("minmax", "percentile"):
        options = {"axis": 0, "method": method, "percentile": 97 if method == "percentile" else None}
        assert qt.calibrate(x, **options) == qt.calibrate(x.astype(f32), **options)


def test_qtensors_and_torch_tensors_are_data():
    t = qt.quantize(create_weights((4, 64)), qt.QParams("int4", np.full((4, 2), 0.5), block=(1, 32)))
    assert qt.calibrate(t, axis=0) == qt.calibrate(qt.dequantize(t), axis=0)
    x = import_peer("torch").tensor(create_weights((4, 64))).bfloat16()
    assert qt.calibrate(x) == qt.calibrate(list(x)) == qt.calibrate(x.float().numpy())


@pytest.mark.parametrize(
    "dtype, options, step_count, zero_point",
    [
        ("int8", {"symmetric": True}, 127, 0),
        ("qsymm16", {}, 32767, 0),
        ("int4", {"symmetric": True}, 7, 0),
        ("int32", {"symmetric": True}, 2**31, 0),
        ("uint8", {"symmetric": True}, 127, 128),
        ("int8", {"symmetric": True, "qmin": -4, "qmax": 3}, 3, 0),
        ("int8", {"symmetric": True, "qmin": 0}, 127, 0),
        ("float8_e4m3fn", {}, 448, 0),
        ("float8_e5m2", {}, 57344, 0),
        ("float4_e2m1fn", {}, 6, 0),
    ],
)
def test_symmetric_scales(dtype, options, step_count, zero_point):
    x = create_weights((9, 50))
    params = qt.calibrate(x, dtype, axis=0, **options)
    limits = {name: options[name] for name in ("qmin", "qmax") if name in options}
    assert params == qt.QParams(dtype, abs(x).max(axis=1) / f32(step_count), zero_point, axis=0, **limits)


@pytest.mark.parametrize("dtype, limits", [("uint4", {}), ("int16", {}), ("uint8", {"qmin": 2, "qmax": 9})])
def test_asymmetric_scales(dtype, limits):
    x = create_weights((9, 50))
    params = qt.calibrate(x, dtype, axis=0, **limits)
    assert (params.qmin, params.qmax) == (tuple(limits.values()) or oracle.get_limits(dtype))
    assert_covers(params, x.min(axis=1), x.max(axis=1))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["int4", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TYPES)])
def test_degenerate_data_gets_usable_parameters(dtype, method):
    max_float, min_subnormal = np.finfo(f32).max, np.finfo(f32).smallest_subnormal
    rows = [
        [0, -0.0],
        [3, 3],
        [-3, -3],
        [5, 6],
        [-max_float, max_float],
        [0, max_float],
        [-max_float, 1],
        [-3 * min_subnormal, min_subnormal],
        [0, 190 * min_subnormal],
    ]
    x = np.tile(f32(rows), 20)
    for data, symmetric in itertools.product((x, [x, x]), (None, True)):
        params = qt.calibrate(data, dtype, axis=0, method=method, symmetric=symmetric)
        decoded = qt.dequantize(qt.quantize(x, params)).astype(np.float64)
        assert (params.scale > 0).all() and not decoded[0].any() and params.scale[0] == 1
        tolerance = 0.17 if "4" in dtype or "float" in dtype else 0.01
        assert (abs(decoded - x).max(axis=1) <= tolerance * abs(x).max(axis=1) + min_subnormal).all()
        max_steps = np.maximum(params.qmax - params.zero_point.astype(float), params.zero_point - float(params.qmin))
        assert (max_steps * params.scale <= max_float).all()


@pytest.mark.parametrize("invalid_value", [np.nan, -np.nan, np.inf, -np.inf, 1e39])
@pytest.mark.parametrize("granularity", [{}, {"axis": 1}, {"block": (1, 16)}])
def test_non_finite_value_raises_at_any_index(invalid_value, granularity):
    for index in (0, 17, 149):
        x = np.ones((3, 50))
        x.flat[index] = invalid_value
        for data in (x, iter([np.ones((3, 50)), x])):
            with pytest.raises(qt.QuantalError, match="NaN"):
                qt.calibrate(data, **granularity)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ([], {}, "empty"),
        (np.zeros((3, 0)), {"block": (1, 8)}, "empty"),
        (iter([]), {}, "no batch"),
        ([np.zeros(0)], {}, "no batch"),
        ([np.ones((2, 3)), np.ones((2, 4))], {"axis": 1}, "batch 1"),
        (iter([(np.ones(2), np.ones(2))]), {}, "several arrays"),
        (iter([{"input": np.ones(2)}]), {}, "several arrays"),
        ({"input": np.ones(2)}, {}, "dict"),
        ([np.ones((1, 40_000))], {"axis": 1, "method": "mse"}, "histogram"),
        ("text", {}, "text or objects"),
        ([1], {"axis": 1}, "axis=1"),
        ([1], {"block": (1, 1)}, "each axis"),
        ([1], {"axis": 0, "block": (1,)}, "both"),
        ([1], {"dtype": "int64"}, "decoded"),
        ([1], {"dtype": "float32"}, "code type"),
        ([1], {"dtype": ["int8"]}, "code type"),
        ([1], {"dtype": "qsymm8", "symmetric": False}, "no zero point"),
        ([1], {"symmetric": "yes"}, "True or False"),
        ([1], {"qmin": 3, "qmax": 3}, "no step"),
        ([1], {"qmin": 3, "symmetric": True}, "no step"),
        ([1], {"method": "entropy"}, "entropy"),
        ([1], {"percentile": 99}, 'method="percentile"'),
        ([1], {"method": "percentile", "percentile": 0.999}, "50 to 100"),
        ([1], {"scale_dtype": "int8"}, "scale_dtype is int8"),
        ([1], {"method": "signed", "symmetric": False}, "no zero point"),
        ([1], {"method": "signed", "dtype": "nf4"}, "integer codes"),
        ([1], {"method": "signed", "qmin": 0}, "no step"),
        ([1e9], {"method": "signed", "scale_dtype": "float16"}, "65504"),
        ([1], {"global_scale": 2}, "no global scale"),
        ([1], {"scale_dtype": "float8_e4m3fn", "global_scale": -1}, "global_scale is -1"),
        ([np.nan], {"scale_dtype": "float8_e4m3fn"}, "NaN"),
        ([np.inf], {"dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"}, "NaN"),
        ([1e9], {"scale_dtype": "float16"}, "65504"),
        ([1e9], {"scale_dtype": "float16", "method": "mse"}, "65504"),
    ],
)
def test_invalid_arguments_raise(data, options, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.calibrate(data, **options)


def create_order_statistic(per_thousand):
    return lambda values: np.sort(values, axis=None)[-1 - values.size * per_thousand // 1000]


@pytest.mark.parametrize("shape, granularity", GRANULARITIES[1:-1])
def test_percentiles_are_values_of_the_data(shape, granularity):
    x = create_weights(shape)
    for percentile, per_thousand in [(99.9, 1), (90, 100), (100, 0)]:
        options = {"method": "percentile", "percentile": percentile, **granularity}
        below, above, max_magnitude = (
            reduce_blocks(create_order_statistic(per_thousand), v, **granularity) for v in (-x, x, abs(x))
        )
        assert_covers(qt.calibrate(x, "uint8", **options), -below, above)
        assert_same(qt.calibrate(x, "int8", symmetric=True, **options).scale, max_magnitude / f32(127))


def test_a_percentile_of_sparse_data_keeps_its_nonzero_values():
    x = np.zeros(100_000, f32)
    x[5] = 0.001
    assert qt.calibrate(x, method="percentile") == qt.calibrate([x], method="percentile") == qt.calibrate(x)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint16"])
def test_mse_is_never_worse_than_minmax_on_any_block(dtype, symmetric):
    x = create_weights((60, 150)) * f32(10) ** np.arange(-30, 30, dtype=f32)[:, None]
    x[::7] = qt.dequantize(qt.quantize(x[::7], qt.calibrate(x[::7], dtype, block=(1, 32), symmetric=symmetric)))
    minmax, searched = (qt.calibrate(x, dtype, block=(1, 32), symmetric=symmetric, method=m) for m in ("minmax", "mse"))
    minmax_errors, search_errors = compute_squared_errors(x, minmax), compute_squared_errors(x, searched)
    assert (search_errors <= minmax_errors).all() and (search_errors < minmax_errors).mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(200, 64), (2, 20_000)])
def test_mse_approximates_an_exhaustive_search(dtype, shape):
    x = create_weights(shape)
    minmax, searched = (qt.calibrate(x, dtype, axis=0, symmetric=True, method=m) for m in ("minmax", "mse"))
    candidates = [qt.QParams(dtype, minmax.scale * factor, axis=0) for factor in np.geomspace(0.1, 1.5, 150)]
    min_error = np.min(
        [((qt.dequantize(qt.quantize(x, params)) - x) ** 2).sum(axis=1) for params in candidates], axis=0
    )
    # The search evaluates a sixth as many scales. For 8-bit floats, a short block's error is not smooth in the scale.
    assert compute_squared_errors(x, searched).sum() < min_error.sum() * (1.15 if "8" in dtype else 1.02)
    assert (compute_squared_errors(x, searched) <= compute_squared_errors(x, minmax)).all()


def test_mse_adjusts_each_bound_independently():
    x = np.exp(create_weights(20_000).clip(-3, 4)) - f32(3)
    searched = qt.calibrate(x, "uint4", method="mse")
    candidates = [qt.QParams("uint4", scale, zero) for scale in np.geomspace(0.3, 4, 60) for zero in range(8)]
    min_error = min(((qt.dequantize(qt.quantize(x, params)) - x) ** 2).sum() for params in candidates)
    assert compute_squared_errors(x, searched) < min_error * 1.02


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_scales_are_exact_in_scale_dtype(scale_dtype, symmetric):
    x, scale_type = (
        create_weights((40, 128)) * f32(2) ** np.arange(-30, 10, dtype=f32)[:, None],
        oracle.get_numpy_type(scale_dtype),
    )
    options = {"dtype": "int4", "block": (1, 64), "symmetric": symmetric}
    exact_scale = qt.calibrate(x, **options).scale
    minmax, searched = (qt.calibrate(x, scale_dtype=scale_dtype, method=m, **options) for m in ("minmax", "mse"))
    for params in (minmax, searched):
        assert_same(params.scale.astype(scale_type).astype(f32), params.scale)
    next_below = (minmax.scale.astype(scale_type).view(np.uint16) - 1).view(scale_type).astype(f32)
    assert (next_below < exact_scale).all() and (exact_scale <= minmax.scale).all()
    minmax_errors, search_errors = compute_squared_errors(x, minmax), compute_squared_errors(x, searched)
    assert (search_errors <= minmax_errors).all() and np.median(search_errors[20:] / minmax_errors[20:]) < 0.95


@pytest.mark.parametrize("shape, granularity", [GRANULARITIES[n] for n in (2, 4, 5, 6, 11)])
def test_mse_depends_on_neither_threads_nor_layout(shape, granularity, set_threads):
    x, results = create_weights(shape), []
    for thread_count, view in [(1, x), (3, x), (2, np.asfortranarray(x))]:
        set_threads(thread_count)
        results.append(qt.calibrate(view, "int8", method="mse", symmetric=True, **granularity))
    assert results[0] == results[1] == results[2]


def create_growing_batches():
    """Later batches move the histograms' windows, by less and by more than their width."""
    factors = [[1, 1e-9, 0], [1, 1, 1], [3, 1, 1e-3], [1, 1.01, 1]]
    return [create_weights((2000 + 7 * n, 3), seed=n) * f32(factor) for n, factor in enumerate(factors)]


@pytest.mark.parametrize("axis", [None, 1])
def test_minmax_of_batches_equals_that_of_their_concatenation(axis):
    batches = create_growing_batches()
    expected = qt.calibrate(np.concatenate(batches), axis=axis)
    for data in (batches, tuple(batches), deque(batches), iter([np.zeros((0, 3)), *batches])):
        assert qt.calibrate(data, axis=axis) == expected


def test_batches_share_block_scales():
    batches = [create_weights((4, 100), seed) for seed in range(3)]
    for method in METHODS:
        concatenated = np.stack(batches, axis=-1).reshape(4, 300)
        from_batches, from_array = (
            qt.calibrate(data, block=(2, size), method=method) for data, size in [(batches, 32), ([concatenated], 96)]
        )
        assert_same(from_batches.scale, from_array.scale)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("axis", [None, 1])
def test_a_histogram_depends_on_neither_the_order_nor_the_batch_boundaries(method, axis):
    batches = create_growing_batches()
    partitions = batches, batches[::-1], [np.asfortranarray(np.concatenate(batches))]
    first, *others = (qt.calibrate(data, "int4", axis=axis, method=method) for data in partitions)
    assert others == [first, first]


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("percentile", [75, 99.9, 100])
def test_a_percentile_of_batches_is_at_most_one_bin_wider(axis, symmetric, percentile):
    batches, options = create_growing_batches(), {"axis": axis, "symmetric": symmetric, "percentile": percentile}
    binned, exact = (qt.calibrate(d, method="percentile", **options) for d in (batches, np.concatenate(batches)))
    assert np.all(exact.scale <= binned.scale) and np.all(binned.scale <= exact.scale * (1 + 2**-7))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "uint8", "int16", "float4_e2m1fn", "float8_e4m3fn"])
@pytest.mark.parametrize("axis", [None, 1])
def test_mse_of_batches_is_within_a_tenth_of_a_decibel(dtype, axis):
    batches = [create_weights((20_000, 2), seed) for seed in range(3)]
    x = np.concatenate(batches)
    binned, exact = (qt.calibrate(data, dtype, axis=axis, method="mse") for data in (batches, x))
    assert (compute_squared_errors(x, binned) <= compute_squared_errors(x, exact) * 10**0.01).all()


@pytest.mark.parametrize("method", METHODS)
def test_memory_does_not_grow_with_the_batches(method):
    def measure_peak_memory(batch_count):
        tracemalloc.start()
        qt.calibrate((np.full((500, 8), n, f32) for n in range(batch_count)), axis=1, method=method)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(200)  # Compiles.
    assert measure_peak_memory(200) < measure_peak_memory(10) + 200_000  # The batches take 3,200,000 bytes.

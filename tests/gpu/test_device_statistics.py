"""calibrate, error and quantize_dynamic on a GPU's arrays: bit-identical to the CPU, without a host copy."""

import numpy as np
import pytest

import quantal as qt
from quantal.arrays import get_adapter
from quantal.engine.devices import select_backend

from support import assert_same

X = np.random.default_rng(0).standard_normal((520, 544), np.float32)  # Large enough for partial results.
slow = pytest.mark.slow


@pytest.fixture(params=["pyopencl", "torch-cuda", "cupy"])
def library(request, load_library):
    return load_library(request.param)


@pytest.fixture
def x(library, monkeypatch):
    """X on the device. Downloading an array of that size fails the test."""
    array = library.from_numpy(X)
    adapter_type = type(get_adapter(array))

    def download_small_array(adapter, array, download=adapter_type.to_numpy):
        assert np.prod(array.shape) < X.size / 2
        return download(adapter, array)

    monkeypatch.setattr(adapter_type, "to_numpy", download_small_array)
    return array


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": 0},
        {"axis": 1, "method": "signed"},
        {"method": "percentile", "percentile": 99, "symmetric": True},
        pytest.param({"block": (100, 300), "method": "percentile", "percentile": 95}, marks=slow),
        pytest.param({"method": "mse", "symmetric": True}, marks=slow),
        pytest.param({"axis": 1, "method": "mse"}, marks=slow),
        pytest.param({"block": (1, 32), "method": "mse", "scale_dtype": "float8_e4m3fn"}, marks=slow),
    ],
    ids=str,
)
def test_calibrate_is_bit_identical_to_the_cpu(x, options):
    assert qt.calibrate(x, "int4", **options) == qt.calibrate(X, "int4", **options)


@pytest.mark.parametrize("method", ["minmax", "percentile", pytest.param("mse", marks=slow)])
def test_batches_may_be_on_any_device(x, method):
    assert qt.calibrate([x, X * 2, x], method=method) == qt.calibrate([X, X * 2, X], method=method)


@pytest.mark.parametrize("axis", [None, 0, pytest.param(1, marks=slow)])
def test_error_is_bit_identical_to_the_cpu(x, axis):
    params = qt.QParams("int8", 0.02, 3)

    actual, expected = (qt.error(data, qt.quantize(data, params), axis=axis) for data in (x, X))

    for name in ("sqnr", "max_error", "mean_error", "clipped", "signal_energy", "noise_energy"):
        assert getattr(actual, name) == getattr(expected, name)
        if axis is not None:
            assert_same(getattr(actual.channels, name), getattr(expected.channels, name))


def test_device_without_float64_computes_on_the_host(load_library, monkeypatch):
    x = load_library("pyopencl").from_numpy(X[:3])
    backend, _ = select_backend([get_adapter(x).get_layout(x)], None)
    monkeypatch.setattr(backend, "dialect", backend.dialect._replace(has_float64=False))

    assert qt.calibrate(x, method="mse") == qt.calibrate(X[:3], method="mse")
    assert qt.error(x, qt.relu(x)).sqnr == qt.error(X[:3], qt.relu(X[:3])).sqnr


def test_error_takes_a_reference_on_the_host(library):
    params = qt.QParams("int8", 0.02, 3)

    assert qt.error(X, qt.quantize(library.from_numpy(X), params)).sqnr == qt.error(X, qt.quantize(X, params)).sqnr


@pytest.mark.parametrize("options", [{}, {"axis": 0, "symmetric": True}, {"block": (1, 32)}], ids=str)
def test_dynamic_parameters_stay_on_the_device_until_they_are_read(library, x, options, monkeypatch):
    expected = qt.quantize_dynamic(X, **options)

    with monkeypatch.context() as patch:
        patch.delattr(type(get_adapter(x)), "to_numpy")
        actual = qt.quantize_dynamic(x, **options)
        values = qt.dequantize(actual)

    assert_same(library.to_numpy(actual.codes), expected.codes)
    assert_same(library.to_numpy(values), qt.dequantize(expected))
    assert actual.params == expected.params


@pytest.mark.parametrize("invalid_value", [np.nan, -np.inf])
@pytest.mark.parametrize("width", [64, 5])
def test_non_finite_block_gets_the_zero_point_and_raises_when_parameters_are_read(library, invalid_value, width):
    data = X[:9, :width].copy()
    expected = qt.quantize_dynamic(data, axis=0, symmetric=True).codes
    data[4, 2], expected[4] = invalid_value, 0

    t = qt.quantize_dynamic(library.from_numpy(data), axis=0, symmetric=True)

    assert_same(library.to_numpy(t.codes), expected)
    assert np.isnan(library.to_numpy(qt.dequantize(t))).all(axis=1).tolist() == [row == 4 for row in range(9)]
    with pytest.raises(qt.QuantalError, match="NaN"):
        _ = t.params.scale

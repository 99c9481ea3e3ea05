"""qt.quantize_dynamic against calibrate followed by quantize, and against its definition in NumPy."""

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from support import assert_same

CASES = {
    "tensor": ((1001,), "uint8", {}),
    "large tensor": ((601, 1001), "int8", {}),
    "scalar": ((), "int8", {}),
    "rows": ((37, 1000), "int8", {"axis": 0, "symmetric": True}),
    "odd rows": ((19, 3, 37), "int16", {"axis": 0}),
    "long rows": ((3, 11008), "float8_e4m3fn", {"axis": 0}),
    "columns": ((100, 67), "int8", {"axis": -1}),
    "groups of 16": ((33, 256), "float4_e2m1fn", {"block": (1, 16), "scale_dtype": "float8_e4m3fn"}),
    "groups of 32": ((3, 11, 256), "float4_e2m1fn", {"block": (1, 1, 32), "scale_dtype": "float8_e8m0fnu"}),
    "groups of 128": ((1100, 1024), "uint4", {"block": (1, 128), "scale_dtype": "float16"}),
    "partial groups": ((21, 148), "int4", {"block": (1, 64), "method": "signed"}),
    "short groups": ((21, 35), "int4", {"block": (1, 5), "symmetric": True}),
    "tiles": ((300, 400), "float8_e5m2", {"block": (128, 128)}),
    "stacked tiles": ((3, 32, 96), "int8", {"block": (1, 16, 32), "qmin": -100, "qmax": 90}),
    "codebook": ((40, 128), "nf4", {"block": (1, 64)}),
    "given global scale": (
        (9, 64),
        "float4_e2m1fn",
        {"block": (1, 16), "scale_dtype": "float8_e4m3fn", "global_scale": 90},
    ),
    "percentile": ((5, 1000), "int8", {"axis": 0, "method": "percentile", "percentile": 99}),
    "mse": ((5, 256), "int4", {"block": (1, 64), "method": "mse", "symmetric": True}),
}


def generate_data(shape, dtype=np.float32):
    """Rows have different magnitudes, and one is all zeros."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    if len(shape) > 1:
        x *= np.exp(rng.uniform(-4, 4, (*shape[:-1], 1)))
        x[1] = 0
    return x.astype(dtype)


def assert_same_tensor(actual, expected):
    assert actual.params == expected.params and actual.shape == expected.shape
    assert_same(actual.codes, expected.codes)


@pytest.mark.parametrize("input_dtype", [np.float32, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_equals_calibrate_then_quantize(case, input_dtype, device):
    shape, dtype, options = CASES[case]
    x = generate_data(shape, input_dtype)
    # A list of batches takes the general reductions instead of the single pass, but approximates these two methods.
    data = x if options.get("method") in ("percentile", "mse") or not shape else [x]

    actual = qt.quantize_dynamic(x, dtype, device=device, **options)

    assert_same_tensor(actual, qt.quantize(x, qt.calibrate(data, dtype, **options)))
    assert qt.calibrate(x, dtype, **options) == actual.params


@pytest.mark.parametrize("rounding", ["half_away", "half_even"])
def test_near_ties_follow_the_definition(rounding, device):
    scale = np.exp2(np.random.default_rng(0).uniform(-120, 119, (300, 1))).astype(np.float32)
    ties = ((np.arange(-126, 126, dtype=np.float32) + 0.5) * scale).view(np.int32)
    x = np.hstack([127 * scale, *((ties + step).view(np.float32) for step in (-1, 0, 1)), np.zeros((300, 11), "f4")])

    t = qt.quantize_dynamic(x, "int8", axis=0, symmetric=True, rounding=rounding, device=device)

    expected_scale = abs(x).max(axis=1) / np.float32(127)
    steps = (x / expected_scale[:, None]).astype(np.float64)
    expected = np.rint(steps) if rounding == "half_even" else np.trunc(steps + np.copysign(0.5, steps))
    assert_same(t.params.scale, expected_scale)
    assert_same(t.codes, expected.astype(np.int8))


@pytest.mark.parametrize("view", [np.transpose, lambda x: x[::2, 1:], lambda x: x.ravel()[1:].reshape(-1, 3, 21)])
def test_any_layout(view, device):
    x = view(generate_data((64, 64)))

    for options in ({"axis": 0}, {"axis": 1}, {"block": (16,) * x.ndim}):
        actual = qt.quantize_dynamic(x, device=device, **options)

        assert_same_tensor(actual, qt.quantize(x, qt.calibrate([x.copy()], **options)))


def test_repeated_calls_follow_their_data_and_keep_earlier_results():
    x = generate_data((16, 16))
    arrays = [x, x * 3, x.T, x.astype(">f4"), x.astype(">f4") * 5, x]

    results = [(qt.quantize_dynamic(array, axis=0), qt.calibrate(array, axis=0)) for array in arrays]

    for array, (tensor, params) in zip(arrays, results, strict=True):
        assert_same_tensor(tensor, qt.quantize(array, qt.calibrate([array], axis=0)))
        assert params == tensor.params


def test_input_may_be_quantized_or_integers():
    x = generate_data((8, 64))
    t = qt.quantize_dynamic(x, "int4", block=(1, 32))

    assert_same_tensor(qt.quantize_dynamic(t, axis=0), qt.quantize_dynamic(qt.dequantize(t), axis=0))
    assert_same_tensor(qt.quantize_dynamic(np.arange(99), "uint8"), qt.quantize_dynamic(np.arange(99.0), "uint8"))


def test_results_are_inputs_of_other_operators(device):
    x = generate_data((8, 64))
    actual, expected = qt.quantize_dynamic(x, axis=0, device=device), qt.quantize(x, qt.calibrate(x, axis=0))

    assert_same(qt.dequantize(actual, device=device), qt.dequantize(expected))
    assert_same(qt.dequantize(actual[2:, 5:].T), qt.dequantize(expected)[2:, 5:].T)
    assert_same_tensor(qt.quantize(x, actual.params, runtime="torch"), qt.quantize(x, expected.params, runtime="torch"))


def test_plan_follows_new_data_and_keeps_earlier_parameters(device):
    x, options = generate_data((9, 64)), {"block": (1, 32), "symmetric": True}
    plan = qt.plan(qt.quantize_dynamic, x, "int4", device=device, **options)

    first, second = plan(x), plan(x * 3)

    assert_same_tensor(first, qt.quantize(x, qt.calibrate(x, "int4", **options)))
    assert_same_tensor(second, qt.quantize(x * 3, qt.calibrate(x * 3, "int4", **options)))


@pytest.mark.parametrize("arguments", [(qt.quantize_dynamic, [1]), (qt.fake_quantize, [1], qt.QParams("int8", 1))])
def test_plan_names_an_unknown_option(arguments):
    with pytest.raises(TypeError, match=r"^got an unexpected keyword argument 'to'"):
        qt.plan(*arguments, to="int8")


def test_out_may_overlap_the_input(device):
    x = generate_data((64, 64))
    expected = qt.quantize_dynamic(x, axis=0)

    actual = qt.quantize_dynamic(x, axis=0, out=x.reshape(-1).view(np.int8)[-x.size :].reshape(x.shape), device=device)

    assert_same_tensor(actual, expected)
    assert np.shares_memory(actual.codes, x)


@pytest.mark.parametrize("invalid_value", [np.nan, -np.inf])
@pytest.mark.parametrize(
    "options", [{"axis": 0, "symmetric": True}, {"axis": 1}, {"method": "percentile", "percentile": 90}]
)
def test_non_finite_host_data_raises(invalid_value, options):
    x = generate_data((9, 64))
    x[8, 63] = invalid_value

    with pytest.raises(qt.QuantalError, match="NaN"):
        qt.quantize_dynamic(x, **options)


@pytest.mark.parametrize(
    "x, options, message",
    [
        ([], {}, "empty"),
        ([1], {"axis": 1}, "axis=1"),
        ([1e9], {"scale_dtype": "float16"}, "65504"),
        ([1], {"dtype": "float8_e5m2", "rounding": "floor"}, "rounding"),
        ([1], {"device": ["cpu"]}, "device"),
        ([1], {"out": np.empty(2, np.int8)}, "out.shape"),
    ],
)
def test_invalid_arguments_raise(x, options, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.quantize_dynamic(x, **options)

"""tie_inputs and identify."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from layer_cases import LayerCase, make_layer
from peers.layer_calls import run_layer
from runtime_cases import KernelCase, make_call, require_profile, run_peer

P = qt.QParams("int8", 0.02, -3)
GROUPS = {
    "onnxruntime": ("onnxruntime", "half_even"),
    "torch": ("torch", "xnnpack", "acl"),
    "litert_reference": ("litert_reference", "armnn", "tflite_micro", "half_away"),
    "xnnpack": ("torch", "xnnpack", "acl"),
}


@pytest.mark.parametrize("params", [P, qt.QParams("uint4", -0.3, 9), qt.QParams("int8", 7, 0.25, qmin=-9)], ids=str)
def test_tie_inputs_surround_every_tie(params):
    x = qt.tie_inputs(params)

    assert x.dtype == np.float32 and x.size % 64 == 0
    for code in range(params.qmin, params.qmax):
        tie = np.float32((code + Fraction(1, 2) - Fraction(params.zero_point)) * Fraction(float(params.scale)))
        assert np.isin((tie.view(np.int32) + np.arange(-3, 4, dtype=np.int32)).view(np.float32), x).all()


@pytest.mark.parametrize(
    "params",
    [
        *(qt.QParams("int8", [0.5, 2, 8], [0, 1, -7], axis=axis) for axis in (0, 2, -1, -3)),
        qt.QParams("int4", [[0.5, 2], [4, 8]], [[0, 1], [2, 3]], block=(2, 64)),
        qt.QParams("uint16", 0.5, 7),
        qt.QParams("int32", 0.25),
        qt.QParams("int32", 0.25, 2**20, qmin=2**20),
    ],
    ids=str,
)
def test_tie_inputs_fit_any_parameters(params):
    x = qt.tie_inputs(params)

    even, away = (qt.dequantize(qt.quantize(x, params, rounding=rule)) for rule in ("half_even", "half_away"))

    assert 0.04 < np.mean(even != away) < 0.11  # One in seven is a tie, and the rules differ on half of those.


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_tie_inputs_of_float_codes(dtype):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype)).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])

    assert np.isin(values[1:] + values[:-1], qt.tie_inputs(qt.QParams(dtype, 2))).all()


def test_tie_inputs_stay_finite_and_bounded():
    assert all(np.isfinite(qt.tie_inputs(qt.QParams("int8", scale))).all() for scale in (1e38, 1e-45))
    assert qt.tie_inputs(qt.QParams("int16", np.ones(500), axis=0)).size <= 2**24


@pytest.mark.parametrize("runtime", GROUPS)
@pytest.mark.parametrize("to", [P, qt.QParams("uint8", 0.1, 128), qt.QParams("int8", 0.0123456, 40)], ids=str)
def test_identify_finds_the_runtimes_group_and_no_other(runtime, to):
    x = qt.tie_inputs(to)

    result = qt.identify(qt.quantize, x, to=to, observed=run_peer(runtime, "quantize", [x], to))

    expected = tuple(name for name in GROUPS[runtime] if name != "tflite_micro" or to.dtype == "int8")
    assert result.matches == [expected] and result.telling_inputs is None


@pytest.mark.parametrize("runtime", GROUPS)
@pytest.mark.parametrize("operator", ["multiply", "add"])
def test_identify_finds_a_runtimes_arithmetic(runtime, operator):
    call = make_call(KernelCase(runtime, operator, "int8", "int8", "whole"), seed=2)
    observed = qt.QTensor(run_peer(runtime, operator, call.inputs, call.to), call.to)

    (names,) = qt.identify(getattr(qt, operator), *call.inputs, observed=observed).matches

    assert runtime in names


@pytest.mark.parametrize("operator", [qt.requantize, qt.quantize])
def test_identify_distinguishes_the_versions_of_xnnpack(operator):
    """LiteRT 2.4.1 gave these codes, and 2.5.1 one more in magnitude."""
    x, to = qt.QTensor(np.int8([-30, -6, 6, 30]), qt.QParams("int8", 0.0625)), qt.QParams("int8", 0.03)

    (current,) = qt.identify(operator, x, to, observed=[-63, -13, 13, 63]).matches

    assert "xnnpack" in current and "xnnpack_2.4" not in current
    assert ("xnnpack_2.4",) in qt.identify(operator, x, to, observed=[-62, -12, 12, 62]).matches


def test_identify_finds_nothing_for_a_wrong_kernel():
    to = qt.QParams("int8", 0.5, -3)
    x = qt.tie_inputs(to)
    observed = (np.floor(x / to.scale + np.float32(0.5)) - 3).clip(-128, 127).astype(np.int8)  # Wrong for 0.49999997.
    half_up = (np.floor((x / to.scale).astype(np.float64) + 0.5) - 3).clip(-128, 127)
    mismatch_indices = np.flatnonzero(half_up != observed)

    result = qt.identify(qt.quantize, x, to, observed=observed)

    assert result.matches == [] and "No profile or rule" in str(result)
    assert result.groups[0] == (("half_up",), mismatch_indices.size, ((mismatch_indices[0],), 0 - 3, 1 - 3))
    assert f"half_up: {mismatch_indices.size} of 1792 differ; at [{mismatch_indices[0]}] it gives -3, not -2" in str(
        result
    )


def test_formulas_that_these_parameters_make_equal_are_one_group():
    to = qt.QParams("int8", 0.5)
    x = qt.tie_inputs(to)

    result = qt.identify(qt.quantize, x, to=to, observed=np.rint(x * 2).clip(-128, 127).astype(np.int8))

    assert result.matches == [("onnxruntime", "torch", "xnnpack", "acl", "torch_2.13", "half_even")]


def make_zeros(dtype, scale, shape=(2,)):
    return qt.QTensor(np.zeros(shape, dtype), qt.QParams(dtype, scale))


LAYER = qt.QParams("int8", 0.02), qt.QParams("int8", [0.0031, 0.25], axis=0)
AMBIGUOUS_CALLS = {
    "quantize": (qt.quantize, [[0.0, 1.0]], P),
    "quantize a number": (qt.quantize, [1.0], P),
    "quantize float16": (qt.quantize, [np.float16([0, 1])], qt.QParams("int8", 0.25, 1)),
    "quantize per channel": (qt.quantize, [np.float32([[0, 3]])], qt.QParams("int8", [0.02, 0.3], 1, axis=1)),
    "quantize blocks": (qt.quantize, [np.ones((1, 64), np.float32)], qt.QParams("int4", [[0.2, 1]], block=(1, 32))),
    "requantize": (qt.requantize, [make_zeros("int8", 0.01)], P),
    "requantize int4": (qt.requantize, [qt.QTensor([0, 0], qt.QParams("int4", 0.01))], P),
    "requantize per channel": (qt.requantize, [qt.QTensor([0, 0], qt.QParams("int8", [0.01, 0.03], axis=0))], P),
    "add": (qt.add, [make_zeros("int8", 0.03), make_zeros("int8", 0.01)], P),
    "add a column": (qt.add, [make_zeros("int8", 0.03, (2, 1)), make_zeros("int8", 0.01)], P),
    "add a number": (qt.add, [make_zeros("int8", 0.03), 1.0], P),
    "multiply int16": (qt.multiply, [make_zeros("int16", 0.03), make_zeros("int16", 0.01)], qt.QParams("int16", 2)),
    "rescale": (qt.rescale, [np.zeros((3, 2), np.int32), LAYER], P),
}


@pytest.mark.parametrize("name", AMBIGUOUS_CALLS)
def test_ambiguous_data_yields_distinguishing_inputs(name):
    operator, inputs, to = AMBIGUOUS_CALLS[name]

    ambiguous = qt.identify(operator, *inputs, observed=operator(*inputs, to=to))
    resolved = qt.identify(operator, *ambiguous.telling_inputs, observed=operator(*ambiguous.telling_inputs, to=to))

    assert len(ambiguous.matches) > 1 and "cannot distinguish" in str(ambiguous)
    assert len(resolved.matches) == 1 and resolved.matches[0] in ambiguous.matches
    assert ("double" if operator is qt.rescale else "half_away") in resolved.matches[0]


def test_inputs_passed_by_name_are_probed_too():
    a = make_zeros("int8", 0.03)
    by_name = qt.identify(qt.add, a=a, b=a, observed=qt.add(a, a, to=P))

    assert len(by_name.matches) > 1
    assert by_name.groups == qt.identify(qt.add, a, a, observed=qt.add(a, a, to=P)).groups
    assert qt.identify(qt.rescale, accumulators=[1, 5], multiplier=0.25, to="int8", observed=[0, 1]).matches


@pytest.mark.parametrize("multiplier", [0.25, [0.25, 0.25, 0.5]])
def test_identify_finds_a_rescale_with_a_zero_point_for_each_channel(multiplier):
    to = qt.QParams("int8", [1, 1], [10, 20], axis=0)

    result = qt.identify(qt.rescale, [[1, -2, 0]] * 2, multiplier, to=to, observed=[[11, 9, 10], [21, 19, 20]])

    assert result.matches == [("double",)]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "litert_reference matmul"), ({"operator": "matmul"}, "litert_reference")]
)
def test_identify_finds_the_rounding_of_a_fully_connected_layer(options, expected):
    result = qt.identify(qt.rescale, [1, -2, 10], 0.25, to=qt.QParams("int8", 1), observed=[0, -1, 3], **options)

    assert result.matches == [(expected, "float64")]


@pytest.mark.parametrize("runtime", ["litert_reference", "xnnpack"])
@pytest.mark.parametrize("operator", ["conv2d", "matmul"])
def test_identify_finds_a_layer(runtime, operator):
    layer = make_layer(LayerCase(runtime, operator, "int8", "int8", "channel"), seed=0)
    require_profile(runtime)
    weights = layer.weights.T if operator == "matmul" else layer.weights

    result = qt.identify(
        getattr(qt, operator), layer.x, weights, layer.bias, to=layer.to, observed=run_layer(runtime, layer)
    )

    (names,) = result.matches
    assert {"litert_reference", "xnnpack"}.intersection(names) == {runtime}


def test_identify_finds_an_activation():
    call = make_call(KernelCase("litert_reference", "hard_swish", "int8", "int8", "tensor"), seed=1)
    require_profile("litert_reference")

    result = qt.identify(qt.hard_swish, *call.inputs, to=call.to, observed=call.run_runtime())

    assert result.matches == [("litert_reference", "xnnpack", "tflite_micro")]


def test_identify_lists_the_profiles_that_do_not_support_the_call():
    a = make_zeros("int8", 0.02)

    result = qt.identify(qt.subtract, a, a, to=P, observed=[-3, -3])

    assert list(result.refused) == ["onnxruntime", "torch"] and "no verified subtract" in result.refused["torch"]


def test_all_candidates_agree_on_dequantize():
    result = qt.identify(qt.dequantize, qt.QTensor([1, 2], qt.QParams("int8", 0.5)), observed=[0.5, 1])

    assert [len(names) for names in result.matches] == [12] and result.telling_inputs is None


INVALID_CALLS = {
    "to identify": lambda: qt.identify(qt.gelu, [1.0], observed=[1.0]),
    "does not take": lambda: qt.identify(qt.add, [1.0], observed=[1.0]),
    "identify sets": lambda: qt.identify(qt.quantize, [1.0], to=P, observed=[1], runtime="torch"),
    "no parameters": lambda: qt.identify(qt.quantize, [1.0], observed=[1]),
    r"observed has int8 outputs of shape \(2,\)": lambda: qt.identify(qt.quantize, [1.0], to=P, observed=[1, 2]),
    "uint8 codes": lambda: qt.identify(qt.quantize, [1.0], to=P, observed=np.uint8([1])),
    "int64 outputs": lambda: qt.identify(qt.multiply, np.uint8([1]), np.uint8([1]), observed=[257]),
    "axis=99": lambda: qt.tie_inputs(qt.QParams("int8", [1], axis=99)),
    "has no ties": lambda: qt.tie_inputs("int8"),
    "the limit is": lambda: qt.tie_inputs(qt.QParams("int8", [[1]], block=(2**20, 2**20))),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message):
    with pytest.raises(qt.QuantalError, match=message):
        INVALID_CALLS[message]()

"""Each invalid call raises a QuantalError that names its cause."""

import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

X = np.zeros((2, 3), np.float32)
UINT8_ARRAY = np.zeros((2, 3), np.uint8)
P = qt.QParams("int8", 0.5)
P4 = qt.QParams("int4", 0.5)
T = qt.QTensor(np.zeros((2, 3), np.int8), P)


def make_read_only(array):
    array.setflags(write=False)
    return array


def leak_traced_value():
    values = []
    qt.plan(qt.fuse(lambda x: values.append(x) or x), X)
    return values[0]


# (expected substring of the error message, call)
INVALID_PARAMETERS = [
    ("'int7', which is not a code type", lambda: qt.QParams("int7", 1)),
    ("not a code type", lambda: qt.QParams(np.float32, 1)),
    ("not a code type", lambda: qt.QParams(np.floating, 1)),
    ("scale of nan", lambda: qt.QParams("int8", np.nan)),
    ("scale of nan", lambda: qt.QParams("int8", [1, np.nan, 2], axis=0)),
    ("scale of -inf", lambda: qt.QParams("int8", [1, -np.inf], axis=0)),
    ("not finite in float32", lambda: qt.QParams("int8", 1e39)),
    ("scale of 0", lambda: qt.QParams("int8", -0.0)),
    ("as the scale", lambda: qt.QParams("int8", "0.5")),
    ("as the scale", lambda: qt.QParams("int8", None)),
    ("as the scale", lambda: qt.QParams("int8", 1j)),
    ("2 scales but neither axis= nor block=", lambda: qt.QParams("int8", [1, 2])),
    ("1-dimensional", lambda: qt.QParams("int8", 1, axis=0)),
    ("2-dimensional", lambda: qt.QParams("int8", [1, 2], block=(1, 32))),
    ("both axis= and block=", lambda: qt.QParams("int8", [1], axis=0, block=(1,))),
    ("for axis, which is not an integer", lambda: qt.QParams("int8", [1], axis=0.5)),
    ("positive size for each axis", lambda: qt.QParams("int8", [1], block=32)),
    ("positive size for each axis", lambda: qt.QParams("int8", [1], block=(0,))),
    ("zero point of 128, outside the range of int8", lambda: qt.QParams("int8", 1, 128)),
    ("zero point of -1, outside the range of uint4", lambda: qt.QParams("uint4", [1, 1], [0, -1], axis=0)),
    ("zero point of nan", lambda: qt.QParams("int8", 1, np.nan)),
    ("outside the range of int32", lambda: qt.QParams("qasymm8", 1, 2**31)),
    ("outside the range of int32", lambda: qt.QParams("int32", 1, 2**31 - 1.5)),
    ("16777217.0 is inexact in float32", lambda: qt.QParams("int32", [1, 1], [0.5, 2**24 + 1], axis=0)),
    ("qsymm8 is symmetric", lambda: qt.QParams("QSYMM8", 1, 1)),
    ("float8_e5m2 is symmetric", lambda: qt.QParams("float8_e5m2", 1, 1)),
    ("zero points of shape (3,)", lambda: qt.QParams("int8", [1, 2], [0, 0, 0], axis=0)),
    ("qmin=5 and qmax=4", lambda: qt.QParams("int8", 1, qmin=5, qmax=4)),
    ("qmax=128", lambda: qt.QParams("int8", 1, qmax=128)),
    ("narrow integer codes only", lambda: qt.QParams("float8_e5m2", 1, qmax=4)),
    ("no decoder for the format 'Q9_9'", lambda: qt.BlockFormat("Q9_9")),
    ("per-tensor QParams", lambda: qt.requantization_params(P, qt.QParams("int8", [1, 2], axis=0))),
    ("ratio overflows", lambda: qt.requantization_params(qt.QParams("int8", 1e-30), qt.QParams("int8", 1e30))),
    ("ratio overflows", lambda: qt.requantization_params(qt.QParams("int8", 1e30), qt.QParams("int8", 1e-30))),
]
INVALID_TENSORS = [
    ("uint8 codes with parameters for int8", lambda: qt.QTensor(UINT8_ARRAY, P)),
    ("use qt.quantize", lambda: qt.QTensor(X, P)),
    ("params is 0.5", lambda: qt.QTensor(UINT8_ARRAY, 0.5)),
    ("codes from 0 to 128", lambda: qt.QTensor([0, 128], P)),
    ("as int8 codes", lambda: qt.QTensor([0.5], P)),
    ("shape=(6,)", lambda: qt.QTensor(T.codes, P, shape=(6,))),
    ("shape=(4,)", lambda: qt.QTensor([1, 2, 3], P4, shape=(4,))),
    ("shape=(3,)", lambda: qt.QTensor(np.ones(4, ml_dtypes.int4), P4, shape=(3,))),
    ("int4 codes are packed", lambda: qt.QTensor(UINT8_ARRAY, P4)),
    ("6 bytes, but int4 of shape (13,) takes 7", lambda: qt.QTensor(UINT8_ARRAY, P4, shape=(13,))),
    ("negative dimension", lambda: qt.QTensor(UINT8_ARRAY, P4, shape=(-1, 4))),
    ("2 scales, but axis 1 of (2, 3) has 3", lambda: qt.QTensor(T.codes, qt.QParams("int8", [1, 2], axis=1))),
    ("axis=-3", lambda: qt.QTensor(T.codes, qt.QParams("int8", [1, 2], axis=-3))),
    ("one block size for each axis", lambda: qt.QTensor(T.codes, qt.QParams("int8", [1], block=(4,)))),
    ("has (2, 2) blocks", lambda: qt.QTensor(T.codes, qt.QParams("int8", [[1], [1]], block=(1, 2)))),
    ("index 2 for axis 0", lambda: T[2]),
    ("too many entries", lambda: T[0, 0, 0]),
    ("as an index", lambda: T[[0, 1]]),
    ("as an index", lambda: T[True]),
    ("as an index", lambda: T[::0]),
    ("qt.dequantize(t) for values", lambda: np.asarray(T)),
    ("'int7'", lambda: qt.Spec(3, "int7")),
    ("which is not an integer", lambda: qt.Spec((2.5,), "int8")),
]
INVALID_INPUTS = [
    ("'complex64'", lambda: qt.quantize(X.astype(np.complex64), P)),
    ("'object'", lambda: qt.quantize([1, None], P)),
    ("in place of numbers", lambda: qt.relu(None)),
    ("'str", lambda: qt.dequantize("weights")),
    ("not an array of numbers", lambda: qt.quantize([[1], [2, 3]], P)),
    ("masked array", lambda: qt.quantize(np.ma.masked_equal(X, 0), P)),
    ("qt.Spec, which has no data", lambda: qt.quantize(qt.Spec(3, "float32"), P)),
    ("plain array to requantize", lambda: qt.requantize(T.codes, P)),
    ("(2, 3) and (2,), which do not broadcast", lambda: qt.add(X, [1, 2])),
    ("3 scales, but axis 0", lambda: qt.quantize(X, qt.QParams("int8", [1, 2, 3], axis=0))),
    ("axis=2", lambda: qt.quantize(X, qt.QParams("int8", [1], axis=2))),
    ("integer of 65 bits", lambda: qt.add(UINT8_ARRAY, 2**64)),
    ("exceeds 128 bits", lambda: qt.multiply(UINT8_ARRAY.astype(np.uint64), UINT8_ARRAY.astype(np.uint64))),
    ("exceeds the limit", lambda: qt.add(np.broadcast_to(X[0, 0], (2**40, 1)), np.broadcast_to(X[0, 0], 2**40))),
    ("pass it as to=", lambda: qt.logistic(T, P)),
    ("Pass it as to=", lambda: qt.fuse(lambda a, b: a + b)(T, P)),
    ("relu takes (x)", lambda: qt.relu(X, X)),
    ("relu takes (x)", lambda: qt.relu()),
    ("leaky_relu takes (x, alpha)", lambda: qt.leaky_relu(X, slope=0.1)),
    ("clip takes (x, low, high)", lambda: qt.fuse(lambda x: qt.clip(x, 0))(X)),
    ("alpha='0.1'", lambda: qt.leaky_relu(X, alpha="0.1")),
]
INVALID_OPTIONS = [
    ("no parameters to quantize to", lambda: qt.quantize(X)),
    ("to=int8, which has no scale", lambda: qt.quantize(X, "int8")),
    ("'float'", lambda: qt.dequantize(T, "float")),
    ("can only be decoded", lambda: qt.quantize(X, qt.QParams("int64", 1))),
    ("cannot have a packed dtype", lambda: qt.relu(X, to="int4")),
    ("could mean its values or its codes", lambda: qt.multiply(T, T, to="int32")),
    ("the type \"['float32']\"", lambda: qt.dequantize(T, ["float32"])),
    ("rounding='nearest'", lambda: qt.quantize(X, P, rounding="nearest")),
    ("always round to nearest even", lambda: qt.quantize(X, qt.QParams("float8_e5m2", 1), rounding="floor")),
    ("runtime='abacus'", lambda: qt.quantize(X, P, runtime="abacus")),
    ("device='abacus'", lambda: qt.quantize(X, P, device="abacus")),
    ("scale=0", lambda: qt.multiply(X, X, scale=0)),
    ("scale=-1", lambda: qt.multiply(X, X, scale=-1)),
    ("scale=nan", lambda: qt.add(X, X, scale=np.nan)),
    ("scale=1000", lambda: qt.add(X, X, scale=10**400)),
    ("scale=Fraction(1000", lambda: qt.add(X, X, scale=Fraction(10**400, 3))),
    ("for scale=, which takes a single value", lambda: qt.multiply(X, X, scale=X)),
    ("overflow='clamp'", lambda: qt.multiply(UINT8_ARRAY, UINT8_ARRAY, overflow="clamp")),
    ("only plain integers wrap", lambda: qt.multiply(T, T, to=P, overflow="wrap")),
    ("only plain integers wrap", lambda: qt.multiply(X, X, overflow="wrap")),
    ("approximate='sigmoid'", lambda: qt.gelu(X, approximate="sigmoid")),
    ("approximate=", lambda: qt.gelu(X, approximate=True)),
    ("count is 0", lambda: qt.set_threads(0)),
]
INVALID_OUTS = [
    ("uint8 as out, but the result is int8", lambda: qt.quantize(X, P, out=UINT8_ARRAY)),
    ("out.shape is (3, 2)", lambda: qt.dequantize(T, out=X.T)),
    ("out.shape is (2, 3)", lambda: qt.dequantize(T[0], out=X)),
    ("read-only", lambda: qt.dequantize(T, out=make_read_only(X.copy()))),
    ("read-only", lambda: qt.quantize(X[0], P4, out=make_read_only(np.zeros(2, np.uint8)))),
    ("elements share memory", lambda: qt.dequantize(T, out=np.lib.stride_tricks.as_strided(X, strides=(4, 4)))),
    ("cannot be written in place", lambda: qt.dequantize(T, out=X.astype(">f4"))),
    ("cannot be written in place", lambda: qt.dequantize(T, "float64", out=X.tolist())),
    ("masked array", lambda: qt.dequantize(T, out=np.ma.array(X))),
    ("QTensor as out", lambda: qt.quantize(X, P, out=T)),
    ("qt.Spec", lambda: qt.dequantize(T, out=qt.Spec((2, 3), "float32"))),
    ("contiguous uint8 array of 3 bytes", lambda: qt.quantize(X, P4, out=UINT8_ARRAY)),
    ("contiguous uint8 array of 3 bytes", lambda: qt.quantize(X, P4, out=UINT8_ARRAY.reshape(-1)[::2])),
]
INVALID_FUNCTIONS = [
    ("qt.where", lambda: qt.fuse(lambda x: x if x > 0 else 0)(X)),
    ("qt.maximum", lambda: qt.fuse(lambda x: max(x, 0))(X)),
    ("has no data", lambda: qt.fuse(lambda x: float(x))(X)),
    ("has no data", lambda: qt.fuse(lambda x: np.where(x > 0, x, 0))(X)),
    ("Python's operators", lambda: qt.fuse(lambda x: qt.multiply(x, x))(X)),
    ("integer exponent", lambda: qt.fuse(lambda x: x**1.5)(X)),
    ("cannot be fused", lambda: qt.fuse(lambda x: np.exp(x))(X)),
    ("cannot be fused", lambda: qt.fuse(lambda x: x[0])(X)),
    ("cannot be fused", lambda: qt.fuse(lambda x: x.sum())(X)),
    ("cannot be fused", lambda: qt.fuse(lambda x: round(x))(X)),
    ("integer exponent", lambda: qt.fuse(lambda x: 2**x)(X)),
    ("returned NoneType", lambda: qt.fuse(lambda x: None)(X)),
    ("returned tuple", lambda: qt.fuse(lambda x: (x, x))(X)),
    ("at most 4096 steps", lambda: qt.fuse(lambda x: sum([x] * 5000))(X)),
    ("Pass them to the fused function", lambda: qt.fuse(lambda x: qt.relu(x, to=P))(X)),
    ("another call", lambda: qt.fuse(lambda x: x + leak_traced_value())(X)),
    ("Pass a function", lambda: qt.fuse(3)),
]
INVALID_PLANS = [
    ("to plan", lambda: qt.plan(np.add, X, X)),
    ("do not broadcast", lambda: qt.plan(qt.add, qt.Spec(2, P), qt.Spec(3, P))),
    ("as out", lambda: qt.plan(qt.dequantize, qt.Spec(2, P), out=qt.Spec(2, "float16"))),
    ("read-only", lambda: qt.plan(qt.dequantize, T, out=make_read_only(X.copy()))()),
    ("has no data", lambda: qt.plan(qt.relu, qt.Spec(2, P))()),
    ("has no data", lambda: qt.plan(qt.relu, X, out=qt.Spec((2, 3), "float32"))(qt.Spec((2, 3), "float32"))),
    ("Create a new plan", lambda: qt.plan(qt.relu, X)(X[0])),
    ("Create a new plan", lambda: qt.plan(qt.relu, X)(UINT8_ARRAY)),
    ("Create a new plan", lambda: qt.plan(qt.relu, T)(T.codes)),
    ("Create a new plan", lambda: qt.plan(qt.add, X, X)(X)),
    ("Create a new plan", lambda: qt.plan(qt.add, UINT8_ARRAY, 1)(UINT8_ARRAY, 0.5)),
    ("Create a new plan", lambda: qt.plan(qt.add, X, 0.5)(X, np.float64(0.5))),
    ("Pass its parameters as `to`", lambda: qt.plan(qt.relu, T, to=P, out=qt.Spec((2, 3), qt.QParams("int8", 3)))),
    ("Pass it as to=", lambda: qt.plan(qt.add, T, P)),
    ("cannot be pickled", lambda: pickle.dumps(qt.plan(qt.relu, X))),
]
INVALID_CALLS = [
    *INVALID_PARAMETERS,
    *INVALID_TENSORS,
    *INVALID_INPUTS,
    *INVALID_OPTIONS,
    *INVALID_OUTS,
    *INVALID_FUNCTIONS,
    *INVALID_PLANS,
]


@pytest.mark.parametrize("cause, call", INVALID_CALLS, ids=[cause for cause, _ in INVALID_CALLS])
def test_error_names_its_cause(cause, call):
    for _ in range(2):  # The second call may hit a cache.
        with pytest.raises(qt.QuantalError) as error:
            call()
        assert cause in str(error.value)


def test_an_error_leaves_out_unmodified(device):
    out = np.full(3, 9, np.int8)
    qt.quantize(X[0], P, out=out.copy(), device=device)

    with pytest.raises(qt.QuantalError, match="read-only"):
        qt.quantize(X[0], P, out=make_read_only(out[:]), device=device)

    assert out.tolist() == [9, 9, 9]


def test_callers_may_catch_builtin_exception_types():
    assert issubclass(qt.QuantalError, ValueError)
    with pytest.raises(IndexError):
        T[5]


def test_options_may_be_arrays():
    x = qt.quantize(np.arange(16).reshape(1, 4, 4, 1), qt.QParams("int8", 1))

    assert qt.max_pool2d(x, np.array([1, 2]), stride=np.array(2)).ravel().tolist() == [1, 3, 9, 11]


def test_a_plan_rejects_parameters_as_an_input():
    x, params = np.ones(3, np.float32), qt.QParams("int8", 1)

    with pytest.raises(qt.QuantalError, match="Pass only the tensors"):
        qt.plan(qt.fake_quantize, x, params)(x, params)

"""QParams, QTensor and Spec as values."""

import copy
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from support import assert_same

DISTINCT_PARAMS = [
    qt.QParams("int8", 0.5),
    qt.QParams("uint8", 0.5),
    qt.QParams("int8", 0.25),
    qt.QParams("int8", 0.5, 1),
    qt.QParams("int8", 0.5, 1.5),
    qt.QParams("int8", 0.5, qmin=-127),
    qt.QParams("int8", [0.5], axis=0),
    qt.QParams("int8", [0.5], axis=1),
    qt.QParams("int8", [0.5], block=(4,)),
    qt.QParams("int8", [0.5, 2], [1, 2], axis=0),
    qt.QParams("int4", [[0.5], [2]], block=(1, 32)),
    qt.QParams("int4", [[1 / 3000], [1e-40]], [[0.1], [1]], block=(1, 32)),
    qt.QParams("float8_e4m3fn", 0.5),
    qt.QParams("qasymm8", 0.5, 300),
]


def test_attributes_return_the_constructor_arguments():
    p = qt.QParams("int8", [[0.1, 2]], [[-3, 4]], block=[1, 32], qmin=-127)
    q = qt.QParams("uint16", [1, 2], 7, axis=-1, qmax=9)

    assert (p.dtype, p.zero_point.tolist(), p.axis, p.block, p.qmin, p.qmax) == (
        "int8",
        [[-3, 4]],
        None,
        (1, 32),
        -127,
        127,
    )
    assert (q.dtype, q.zero_point.tolist(), q.axis, q.block, q.qmin, q.qmax) == ("uint16", [7, 7], -1, None, 0, 9)
    assert_same(p.scale, np.float32([[0.1, 2]]))


@pytest.mark.parametrize(
    "alias, name",
    [
        *[("QASYMM8", "uint8"), ("qasymm8_signed", "int8"), ("QSymm8", "int8"), ("qsymm8_per_channel", "int8")],
        *[("qsymm16", "int16"), ("qasymm16", "uint16"), (np.int8, "int8"), (np.dtype("uint16"), "uint16")],
        (ml_dtypes.float8_e5m2, "float8_e5m2"),
    ],
)
def test_code_type_aliases(alias, name):
    assert qt.QParams(alias, 1) == qt.QParams(name, 1)


def test_parameters_differ_in_any_field():
    assert all(a != b for a, b in itertools.combinations(DISTINCT_PARAMS, 2))


@pytest.mark.parametrize("params", DISTINCT_PARAMS, ids=repr)
def test_parameters_round_trip_through_pickle_copy_and_repr(params):
    for duplicate in (
        pickle.loads(pickle.dumps(params)),
        copy.deepcopy(params),
        eval(repr(params), {"QParams": qt.QParams}),
    ):
        assert duplicate == params and hash(duplicate) == hash(params)


@pytest.mark.parametrize("p", DISTINCT_PARAMS[:-1], ids=repr)
def test_parameters_can_be_made_from_their_fields(p):
    assert qt.QParams(p.dtype, p.scale, p.zero_point, axis=p.axis, block=p.block, qmin=p.qmin, qmax=p.qmax) == p


def test_parameters_are_immutable():
    scales, zero_points = np.float32([1, 2]), np.int32([3, 4])
    params = qt.QParams("int8", scales, zero_points, axis=0)
    scales[0] = zero_points[0] = 9

    assert params == qt.QParams("int8", [1, 2], [3, 4], axis=0)
    with pytest.raises(AttributeError):
        params.axis = 1
    for grid in (params.scale, params.zero_point, pickle.loads(pickle.dumps(params)).scale):
        with pytest.raises(ValueError, match="read-only"):
            grid[0] = 5


def test_wrapping_copies_nothing():
    codes = np.zeros((2, 4), np.uint8)

    assert qt.QTensor(codes, qt.QParams("uint8", 1)).codes is codes
    assert qt.QTensor(codes, qt.QParams("int4", 1), shape=(16,)).codes is codes


def test_narrow_codes_from_lists_ml_dtypes_and_bytes():
    int4, fp8 = qt.QParams("int4", 2), qt.QParams("float8_e4m3fn", 2)

    assert qt.dequantize(qt.QTensor([[1, -8, 7]], int4)).tolist() == [[2, -16, 14]]
    assert qt.dequantize(qt.QTensor(np.array([[1, -8, 7]], ml_dtypes.int4), int4)).tolist() == [[2, -16, 14]]
    assert qt.dequantize(qt.QTensor(b"\x81\x07", int4, shape=(3,))).tolist() == [2, -16, 14]
    assert qt.dequantize(qt.QTensor(np.uint8([0x38, 0xFE]), fp8)).tolist() == [2, -896]


@pytest.mark.parametrize(
    "spec", [qt.Spec((2, 3), "float16"), qt.Spec(5, qt.QParams("int4", 1)), qt.Spec((), bool)], ids=repr
)
def test_a_spec_round_trips_through_pickle(spec):
    duplicate = pickle.loads(pickle.dumps(spec))

    assert duplicate == spec and hash(duplicate) == hash(spec) and duplicate != qt.Spec(7, "float16")


def test_a_spec_is_immutable():
    with pytest.raises(AttributeError):
        qt.Spec(3, "int8").shape = (4,)


def test_replace_changes_only_the_named_fields():
    params = qt.QParams("int8", [1, 2], 3, axis=0, qmin=-127)

    # `copy.replace`, from Python 3.13 on, calls this method.
    assert params.__replace__(axis=1) == qt.QParams("int8", [1, 2], 3, axis=1, qmin=-127)
    assert params.__replace__(scale=[1, 2, 3]) == qt.QParams("int8", [1, 2, 3], 3, axis=0, qmin=-127)
    assert qt.QParams("int8", 1).__replace__(dtype="int16") == qt.QParams("int16", 1)
    assert all(other.__replace__() == other for other in DISTINCT_PARAMS)
    with pytest.raises(qt.QuantalError, match="zero point of 300"):
        params.__replace__(zero_point=300)


@pytest.mark.parametrize("scale", [0.1, -0.3, 2.0**-60, 2.0**60, 1 + 2**-24, 1 + 3 * 2**-24, np.float32(0.7), 1e-30])
def test_a_python_float_gives_the_same_parameters_as_an_array(scale):
    params, expected = qt.QParams("INT8", scale, -3), qt.QParams("int8", np.array(scale), np.array(-3))

    assert params == expected and params.scheme is expected.scheme and params.key == expected.key

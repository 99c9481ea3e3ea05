"""A slice of a QTensor has the values of the same slice of its floats."""

import pickle

import numpy as np
import pytest

import quantal as qt

import oracle
from samples import generate_tensor
from support import assert_same, import_peer

SHAPE = (4, 5, 70)
INDICES = np.s_[
    1, -1, ..., 1:3, ::-1, ::2, 2:2, None,
    (1, 2), (1, 2, 3), (..., 5), (..., slice(5, 40)), (..., slice(32, 64)), (..., slice(33, 35)), (..., slice(69, 99)),
    (..., slice(None, None, -1)), (..., slice(3, None, 7)), (slice(None), slice(1, None), slice(1, None)),
    (slice(3, 0, -2), None, 4, slice(60, 2, -9)), (np.int64(2), ..., None), (0, slice(4, 1), slice(None)),
    (..., slice(5, 1, 2**70)), (..., slice(40, None, -(2**70))),
]  # fmt: skip
FORMATS = [
    ("int8", {}),
    ("int8", {"axis": 0}),
    ("int8", {"axis": -1}),
    ("int8", {"block": (2, 3, 32)}),
    ("int4", {}),
    ("int4", {"block": (1, 1, 32)}),
]


def decode_with_oracle(t):
    """Decoded by the oracle, using only the tensor's public fields."""
    codes = t.codes
    if t.params.dtype == "int4":
        codes = (np.stack([codes << 4, codes], axis=-1).view(np.int8) >> 4).reshape(-1)[: t.size].reshape(t.shape)
    return oracle.dequantize(codes, t.params)


@pytest.mark.parametrize("name, granularity", FORMATS, ids=str)
def test_a_slice_decodes_to_that_slice_of_the_values(name, granularity, device):
    t, values = generate_tensor(np.random.default_rng(0), name, SHAPE, **granularity)
    for index in INDICES:
        assert_same(qt.dequantize(t[index], device=device), values[index])


@pytest.mark.parametrize("name, granularity", FORMATS, ids=str)
def test_the_codes_and_parameters_of_a_slice_describe_it(name, granularity):
    t, values = generate_tensor(np.random.default_rng(1), name, SHAPE, **granularity)
    for index in INDICES:
        for part, expected in [(t[index], values[index]), (t[:, :, 1:][index], values[:, :, 1:][index])]:
            assert_same(decode_with_oracle(part), expected)
            assert_same(decode_with_oracle(pickle.loads(pickle.dumps(part))), expected)
            assert_same(decode_with_oracle(qt.QTensor(part.codes, part.params, shape=part.shape)), expected)


def test_a_slice_shares_its_codes():
    t, _ = generate_tensor(np.random.default_rng(2), "int8", SHAPE, axis=1)

    assert np.shares_memory(t[1:, ::2].codes, t.codes)


def test_a_tensor_of_indices_is_not_accepted_as_one_index():
    t, _ = generate_tensor(np.random.default_rng(2), "int8", SHAPE)

    with pytest.raises(qt.QuantalError, match="as an index"):
        t[import_peer("torch").tensor([1])]


def test_iteration_gives_the_rows():
    t, values = generate_tensor(np.random.default_rng(3), "int8", (3, 4), axis=0)

    assert_same([decode_with_oracle(row) for row in t], values)


def test_slices_as_both_inputs_and_as_out(device):
    rng = np.random.default_rng(4)
    (a, x), (b, y) = (
        generate_tensor(rng, "int4", (6, 70), block=(1, 32)),
        generate_tensor(rng, "uint8", (6, 70), axis=1),
    )
    out, expected = np.zeros((6, 70), np.float32), np.zeros((6, 70), np.float32)
    expected[2:5, 9:60] = x[1:4, 5:56] * y[5, 19:]

    qt.multiply(a[1:4, 5:56], b[5, 19:], out=out[2:5, 9:60], device=device)

    assert_same(out, expected)

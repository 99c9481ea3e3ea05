"""Files that release 0.1.0 stored keep loading."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import quantal as qt

from support import assert_same

DIRECTORY = Path(__file__).parents[1] / "stored_v1"
LOADERS = {"tensors.pickle": lambda path: pickle.loads(path.read_bytes()), "tensors.safetensors": qt.load}


@pytest.mark.parametrize("file_name", LOADERS)
def test_stored_tensors_have_their_expected_values(file_name):
    tensors = LOADERS[file_name](DIRECTORY / file_name)

    with np.load(DIRECTORY / "expected.npz") as expected:
        assert sorted(tensors) == sorted(expected)
        for name in expected:
            assert_same(qt.dequantize(tensors[name]), expected[name])

"""Checks for the tests' external dependencies: peers, devices and files."""

import importlib
import os
import re

import numpy as np
import pytest

from quantal import QuantalError
from quantal.engine.devices import list_gpus


def require(is_available, kind, reason):
    """Unless `is_available`, skip, or fail if QUANTAL_REQUIRE lists `kind` (such as peers, models or cuda)."""
    if is_available:
        return
    if kind in os.environ.get("QUANTAL_REQUIRE", "").split(","):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def import_peer(name, kind="peers"):
    """Import another library that serves as an oracle."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        require(False, kind, f"{name} is not installed: {error}")


def require_device(device):
    """The name of a device, if there is one of its kind."""
    kind = re.match(r"\w+", device)[0]
    try:
        if kind != "cpu":
            list_gpus(kind)
    except QuantalError as error:
        require(False, kind, str(error))
    return device


def assert_same(actual, expected):
    """The same type, shape and bits. Any NaN matches any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    differs = (actual.view(bits) != expected.view(bits)) & ~((actual != actual) & (expected != expected))
    if differs.any():
        first = tuple(np.argwhere(differs)[0].tolist())
        pytest.fail(f"{differs.sum()} of {differs.size} differ; at {first}: {actual[first]!r}, not {expected[first]!r}")

"""Test selection and device fixtures. A skip names the missing dependency, and fails if CI requires it."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import quantal as qt

from support import require, require_device


def pytest_configure(config):
    """Tests never use the user's kernel cache. Unless the variable is set, they share one in the build directory."""
    os.environ.setdefault("QUANTAL_CACHE_DIR", str(config.rootpath / "build" / "kernel-cache"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """With QUANTAL_EVERY=n, each test runs on its first set of parameters and on every nth one after it."""
    interval, counts, selected = int(os.environ.get("QUANTAL_EVERY", "1")), Counter(), []
    for item in items:
        test = item.nodeid.partition("[")[0]
        if counts[test] % interval == 0:
            selected.append(item)
        counts[test] += 1
    items[:] = selected


@pytest.fixture(scope="session")
def models():
    """The directory of real model files named by QUANTAL_MODELS."""
    directory = os.environ.get("QUANTAL_MODELS", "")
    require(
        directory and Path(directory).is_dir(), "models", "QUANTAL_MODELS is not set to a directory of real model files"
    )
    return Path(directory)


@pytest.fixture(params=os.environ.get("QUANTAL_DEVICES", "cpu").split(","))
def device(request):
    """Each backend named by QUANTAL_DEVICES, such as cpu,opencl,opencl+software-division,cuda."""
    return require_device(request.param)


@pytest.fixture
def set_threads():
    """qt.set_threads, undone after the test."""
    previous_count = qt.set_threads(None)
    yield qt.set_threads
    qt.set_threads(previous_count)


@pytest.fixture
def rng():
    return np.random.default_rng(0)

"""With new shapes and parameters in every call, nothing more is compiled and memory use is bounded."""

import gc
import sys

import numpy as np
import pytest

import quantal as qt
from quantal.engine.devices import get_cpu_backend


def run_iteration(index):
    x = np.ones((2, 1 + index), np.float32)
    params = qt.QParams("int8", 0.01 + index * 1e-6, index % 200 - 100)
    tensor = qt.quantize(x, params)
    qt.dequantize(qt.leaky_relu(qt.add(tensor, tensor, to=params), alpha=index, to=params))


@pytest.mark.slow
def test_new_shapes_and_parameters_use_bounded_memory():
    run_iteration(0)
    kernels = set(get_cpu_backend().kernels)
    block_counts = []
    for start in range(1, 4097, 512):  # Each batch fills the largest cache.
        for index in range(start, start + 512):
            run_iteration(index)
        gc.collect()
        block_counts.append(sys.getallocatedblocks())

    assert set(get_cpu_backend().kernels) <= kernels
    assert max(block_counts[5:]) < 1.02 * max(block_counts[:5])

"""acl and armnn against outputs that were recorded from Arm's libraries."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantal as qt

from layer_cases import LAYER_CASES, make_layer, run_quantal_layer
from runtime_cases import KERNELS, compute_checksum, compute_fingerprint, is_common, make_call
from support import assert_same
from test_golden import ARRAYS, CASES, run_case

OPERATORS = ("quantize", "dequantize", "decode", "requantize", "multiply", "add", "subtract")
CHECKSUMS = json.loads((Path(__file__).parent / "arm_checksums.json").read_text())


def parametrize_cases(library, *versions):
    cases = [c for c in CASES if c["source"]["library"] == library and c["source"]["version"] in versions]
    return pytest.mark.parametrize("case", [c for c in cases if c["op"] in OPERATORS], ids=lambda case: case["id"])


def compute_vector_loop_mask(case, shape):
    """Which elements a whole vector covers. A row is the whole tensor unless an operand broadcasts."""
    is_bytes = case["output"]["dtype"] in ("int8", "uint8")
    if case["op"] == "dequantize" or (len(case["inputs"]) == 2 and (is_bytes or case["output"]["dtype"] == "int32")):
        return np.ones(shape, bool)  # In these kernels the scalar tail equals the vector loop.
    lane_count = 8 if case["op"] in ("add", "subtract") else 16
    is_one_row = all(ARRAYS[spec["key"]].shape == shape for spec in case["inputs"])
    row_length = np.prod(shape) if is_one_row else shape[-1]
    return np.resize(np.arange(row_length) < row_length - row_length % lane_count, shape)


# Only a build of 24.09 had the float16 kernels.
@parametrize_cases("Arm Compute Library", "24.11", "24.09")
def test_acl(case):
    expected = ARRAYS[case["output"]["key"]]
    vector_loop_mask = compute_vector_loop_mask(case, expected.shape)

    assert_same(run_case(case, runtime="acl")[vector_loop_mask], expected[vector_loop_mask])


@parametrize_cases("Arm NN", "20.08", "23.08")
def test_armnn(case):
    assert_same(run_case(case, runtime="armnn"), ARRAYS[case["output"]["key"]])


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k.runtime == "acl" and is_common(k)], ids=str)
def test_each_device_agrees(kernel, device):
    """Seed 4 selects add's float32 kernel, and seed 6 multiply's. armnn's formulas are the default ones."""
    if device == "cpu":
        pytest.skip("QUANTAL_DEVICES names no other device to compare with the CPU")
    for seed in (1, 4, 6):
        call = make_call(kernel, seed)
        assert_same(call.run_quantal(device=device), call.run_quantal(device="cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [k for k in KERNELS if k.runtime in ("acl", "armnn")], ids=str)
def test_recorded_checksums(kernel, device):
    """These cover the kernels that the golden cases do not. tools/verify_runtimes.py --record writes them."""
    for seed, recorded in enumerate(CHECKSUMS[str(kernel)]):
        call = make_call(kernel, seed)
        call_checksum, result_checksum = recorded.split()
        assert compute_fingerprint(call) == call_checksum, "The seeded calls have changed. Record them again."
        assert compute_checksum(call.run_quantal(device=device)) == result_checksum


@pytest.mark.parametrize("case", [case for case in LAYER_CASES if case.runtime in ("acl", "armnn")], ids=str)
def test_recorded_layer_checksums(case, device):
    for seed, recorded in enumerate(CHECKSUMS[str(case)]):
        assert compute_checksum(run_quantal_layer(case.runtime, make_layer(case, seed), device)) == recorded


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_armnn_convolution_has_the_default_geometry(layout, rng, device):
    """With scales that are powers of two, float32 sums are exact, and so equal the integer ones."""
    x = qt.QTensor(rng.integers(-128, 128, (2, 7, 8, 4), np.int8), qt.QParams("int8", 0.5, 3))
    weights = qt.QTensor(
        rng.integers(-127, 128, (6, 3, 2, 2), np.int8), qt.QParams("int8", 2.0 ** np.arange(-9, -3), axis=0)
    )
    x, weights = (tensor.transpose([("NHWC").index(axis) for axis in layout]) for tensor in (x, weights))
    options = {"stride": (2, 1), "dilation": (1, 3), "padding": ((3, 1), (2, 4)), "groups": 2, "layout": layout}
    options |= {"bias": np.arange(6, dtype=np.int32) * 99, "to": qt.QParams("int8", 2, -4), "device": device}

    assert qt.conv2d(x, weights, runtime="armnn", **options) == qt.conv2d(x, weights, **options)

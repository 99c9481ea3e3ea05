"""Results equal the definitions, and are within each case's tolerance of the outputs of Arm's libraries."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from golden import reference
from support import assert_same

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
CASES = json.loads((GOLDEN_DIRECTORY / "cases.json").read_text())
ARRAYS = dict(np.load(GOLDEN_DIRECTORY / "arrays.npz"))


def make_params(spec):
    return qt.QParams(spec["dtype"], spec["scale"], spec["offset"], axis=spec["axis"])


def make_input(spec, is_plain=False):
    array = ARRAYS[spec["key"]]
    if spec["dtype"] == "bfloat16":
        return array.view(ml_dtypes.bfloat16)
    return array if is_plain or spec["scale"] in (None, 0) else qt.QTensor(array, make_params(spec))


def run_case(case, **options):
    op, output, case_options = case["op"], case["output"], case["params"]
    is_product_of_codes = op == "multiply" and output["scale"] is None
    inputs = [make_input(spec, is_product_of_codes) for spec in case["inputs"]]
    options["to"] = output["dtype"] if output["scale"] is None else make_params(output)
    if "runtime" not in options:
        options["rounding"] = case_options["rounding"]
    if op == "multiply":
        options |= {"scale": case_options["scale"], "overflow": case_options["overflow"] or "saturate"}
    if op == "leaky_relu":
        options["alpha"] = case_options["alpha"]
    result = getattr(qt, "dequantize" if op == "decode" else op)(*inputs, **options)
    return result.codes if isinstance(result, qt.QTensor) else result


@pytest.mark.parametrize("case", [c for c in CASES if c["op"] != "requantization_params"], ids=lambda case: case["id"])
def test_operator(case, device):
    result = run_case(case, device=device)

    with np.errstate(over="ignore", under="ignore"):
        assert_same(result, reference.evaluate_case(case, ARRAYS))
    distance = np.abs(reference.to_ordinal(result) - reference.to_ordinal(ARRAYS[case["output"]["key"]]))
    assert distance.max() <= case["tolerance"]
    assert np.count_nonzero(distance) <= case["mismatches"]


@pytest.mark.parametrize("case", [c for c in CASES if c["op"] == "requantization_params"], ids=lambda case: case["id"])
def test_requantization_params(case):
    result = qt.requantization_params(*map(make_params, case["inputs"]))

    assert result == (case["output"]["scale"], case["output"]["offset"])

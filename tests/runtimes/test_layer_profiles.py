"""Each profile's convolutions and matrix products against its runtime, with no tolerance."""

import pytest

import quantal as qt

from layer_cases import LAYER_CASES, compute_accumulators, make_layer, run_quantal_layer
from peers.installed import IS_ARM
from peers.layer_calls import run_layer
from runtime_cases import LIBRARIES, mark_arm64, require_profile
from support import assert_same

CASES = [case for case in LAYER_CASES if case.runtime in LIBRARIES]


def require_layer_profile(case):
    if (
        IS_ARM
        and case.runtime == "xnnpack"
        and (case.weights == "int4" or (case.activations, case.bias) == ("int16", "int32"))
    ):
        pytest.skip("xnnpack_arm64 rejects the layers that LiteRT runs through ruy")
    return require_profile(case.runtime)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rescale_of_exact_sums(case):
    """Weights within 60 keep ONNX Runtime's pairs of products from saturating."""
    runtime = require_layer_profile(case)
    for seed in range(2):
        layer = make_layer(case, seed, max_weight=60)
        sums, multiplier = compute_accumulators(layer), (layer.x.params, layer.weights.params)

        result = qt.rescale(sums, multiplier, to=layer.to, operator=case.operator, runtime=runtime)

        assert_same(result.codes, run_layer(case.runtime, layer).reshape(sums.shape))


@pytest.mark.parametrize("case", [mark_arm64(case) for case in CASES], ids=str)
def test_whole_layer(case, device):
    runtime, layer = require_layer_profile(case), make_layer(case, seed=2)

    assert_same(run_quantal_layer(runtime, layer, device), run_layer(case.runtime, layer))

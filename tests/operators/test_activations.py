"""Activations on every 8-bit code and on floats, and the accuracy of exp, tanh and erf."""

import hashlib

import numpy as np
import pytest

import quantal as qt

import oracle
import samples
from samples import assert_call_and_plan, generate_all_codes, generate_params, make_tensor
from support import assert_same

f32 = np.float32
REFERENCE_FUNCTIONS = {"exp": np.exp, "tanh": np.tanh, "erf": oracle.erf}
TRANSCENDENTAL_CASES = [("logistic", {}), ("tanh", {}), ("silu", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})]
# A prime stride covers every exponent and many mantissas. The rest covers the range where the functions change.
SWEEP = np.concatenate(
    [np.arange(0, 2**32, 65521).astype(np.uint32).view(f32), f32(np.arange(-(2**15), 2**15) * (105 / 2**15))]
)


def generate_parameter_pairs(name):
    rng = np.random.default_rng(5)
    typical_params = [
        qt.QParams(name, 1 / 256, oracle.get_limits(name)[0]),
        qt.QParams(name, 1 / 128, oracle.get_limits(name)[0] + 128),
    ]
    return [
        (generate_params(rng, name), to)
        for to in [*typical_params * 4, *(generate_params(rng, name) for _ in range(16))]
    ]


def assert_between(actual, first_bound, second_bound):
    is_inside = (np.minimum(first_bound, second_bound) <= actual) & (actual <= np.maximum(first_bound, second_bound))
    assert (is_inside | np.isnan(actual) & np.isnan(first_bound)).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("name", oracle.EXACT_ACTIVATIONS)
def test_every_code_through_an_exact_activation(name, dtype, device):
    codes = generate_all_codes(dtype)
    for index, (source_params, to) in enumerate(generate_parameter_pairs(dtype)):
        options = {"alpha": (0.01, 0.5, -3)[index % 3]} if name == "leaky_relu" else {}
        expected = oracle.quantize(
            oracle.EXACT_ACTIVATIONS[name](oracle.dequantize(codes, source_params), **options), to
        )
        assert_call_and_plan(
            expected, getattr(qt, name), make_tensor(codes, source_params), to=to, device=device, **options
        )


@pytest.mark.parametrize("name, options", TRANSCENDENTAL_CASES, ids=str)
def test_every_code_through_a_transcendental_activation(name, options, device):
    """The two bounds give the same code, and so leave no tolerance, unless they straddle a tie."""
    codes, straddled = generate_all_codes("int8"), []
    for source_params, to in generate_parameter_pairs("int8"):
        bounds = oracle.quantize(
            oracle.BOUNDED_ACTIVATIONS[name](oracle.dequantize(codes, source_params), **options), to
        )
        call_result, plan_result = samples.run_call_and_plan(
            getattr(qt, name), make_tensor(codes, source_params), to=to, device=device, **options
        )
        assert_between(call_result, *bounds)
        assert_same(plan_result, call_result)
        straddled.append(bounds[0] != bounds[1])
    assert np.mean(straddled) < 0.02


@pytest.mark.parametrize("name", oracle.EXACT_ACTIVATIONS)
def test_an_exact_activation_of_floats(name, device):
    x = np.concatenate([SWEEP, samples.SPECIAL_FLOATS, samples.add_neighbors(f32([-3, 3, 6]))])

    assert_same(getattr(qt, name)(x, device=device), oracle.EXACT_ACTIVATIONS[name](x))


@pytest.mark.parametrize("name, options", TRANSCENDENTAL_CASES, ids=str)
def test_a_transcendental_activation_of_floats(name, options, device):
    limits = {"logistic": [0, 1], "tanh": [-1, 1]}.get(name, [0, np.inf])
    function = getattr(qt, name)

    assert_between(function(SWEEP, device=device, **options), *oracle.BOUNDED_ACTIVATIONS[name](SWEEP, **options))
    assert function(f32([-np.inf, np.inf]), device=device, **options).tolist() == limits


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
@oracle.suppress_float_warnings
def test_the_ulp_bound(name, device):
    errors = oracle.compute_ulp_error(
        getattr(qt, name)(SWEEP, device=device), REFERENCE_FUNCTIONS[name](SWEEP.astype(np.float64))
    )

    assert errors.max() <= oracle.ULP_BOUND


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
def test_exact_at_zero_and_in_the_limits(name, device):
    x = f32([0, -0.0, np.inf, -np.inf, 3e38, -3e38, 200, -200, np.nan])
    with np.errstate(over="ignore"):
        expected = REFERENCE_FUNCTIONS[name](x.astype(np.float64)).astype(f32)

    assert_same(getattr(qt, name)(x, device=device), expected)


@pytest.mark.parametrize("name, digest", [("exp", "e4a9d4f9d1ff"), ("tanh", "6a69be432dc1"), ("erf", "2ae9fd2ee944")])
def test_every_device_gives_the_same_bits(name, digest, device):
    """A new formula changes its digest. Run tools/sweep.py before you accept a new one."""
    results = getattr(qt, name)(SWEEP[~np.isnan(SWEEP)], device=device)

    assert hashlib.sha256(results.tobytes()).hexdigest()[:12] == digest


@pytest.mark.parametrize(
    "source, target", [("int16", "int16"), ("uint4", "float16"), ("float8_e4m3fn", "int4"), ("uint8", "float32")]
)
def test_activations_accept_any_input_and_output_format(source, target, device):
    rng, codes = np.random.default_rng(6), generate_all_codes(source)
    source_params, to = generate_params(rng, source), generate_params(rng, target) if "int" in target else target
    expected = oracle.encode(oracle.EXACT_ACTIVATIONS["hard_swish"](oracle.dequantize(codes, source_params)), to)

    assert_call_and_plan(expected, qt.hard_swish, make_tensor(codes, source_params), to=to, device=device)


def test_alpha_may_differ_for_each_channel(device):
    assert qt.leaky_relu(f32([[-1, -1], [2, -2]]), alpha=f32([0.5, 4]), device=device).tolist() == [[-0.5, -4], [2, -8]]


def test_minimum_maximum_clip_and_where_propagate_nan(device):
    a, b = samples.generate_all_pairs(*[f32([-np.inf, -1, 0, 2, np.inf, np.nan])] * 2)

    assert_same(qt.minimum(a, b, device=device), np.minimum(a, b))
    assert_same(qt.maximum(a, b, device=device), np.maximum(a, b))
    assert_same(qt.clip(a, b, 1, device=device), np.clip(a, b, 1))
    assert_same(qt.where(a, b, 7, device=device), np.where(a, b, f32(7)))

"""Fast paths for larger tensors: hoisted reciprocals, speculative division, flushed subnormals and pooled memory."""

import gc

import numpy as np
import pytest

import quantal as qt

import oracle
from samples import EDGE_SCALES, SPECIAL_FLOATS, f32
from support import assert_same

SIZE = 70_000


@oracle.suppress_float_warnings
def generate_rare_ties(rng, shape, scale):
    """Values within 3 ulp of a tie are rare enough that most iterations take the fast path."""
    steps = rng.integers(-260, 260, shape) + np.where(rng.random(shape) < 0.01, 0.5, 0.25)
    x = (f32(steps * scale).view(np.int32) + rng.integers(-3, 4, shape, np.int32)).view(f32)
    x.flat[rng.choice(x.size, SPECIAL_FLOATS.size)] = SPECIAL_FLOATS
    return x


@pytest.mark.parametrize("trailing", [(3,), (333,), (96, 4), (700, 9), (50, 3), (200, 70)])
@pytest.mark.parametrize("scales", [EDGE_SCALES, (0, 0.3), (2**-60, 0.02, -1 / 3, 2**60)])
def test_few_scales_that_change_from_lane_to_lane(trailing, scales, rng, device):
    shape = (SIZE // np.prod(trailing), *trailing)
    params = qt.QParams("uint8", rng.choice(f32(scales), shape[1]), rng.integers(0, 256, shape[1]), axis=1)
    x = generate_rare_ties(rng, shape, oracle.broadcast_grid(params.scale, params, shape))

    for rule in ("half_away", "half_even"):
        assert_same(qt.quantize(x, params, rounding=rule, device=device).codes, oracle.quantize(x, params, rule))


@pytest.mark.parametrize("divisors", [[58.395, 57.12, 57.375], [0, np.inf, np.nan], [1e-40, 3e38, -1e-34], 255])
@pytest.mark.parametrize("scale", [0.018658448, 2**-60, 2**60, 1e-38])
def test_quantizing_a_quotient(divisors, scale, rng, device):
    divisors, params = f32(divisors), qt.QParams("int8", scale, -14)
    x = generate_rare_ties(rng, (SIZE // 3, 3), np.float64(params.scale) * divisors)

    result = qt.fuse(lambda x: x / divisors)(x, to=params, device=device)

    assert_same(result.codes, oracle.quantize(oracle.suppress_float_warnings(np.divide)(x, divisors), params))


def test_a_plan_recomputes_its_reciprocals_on_each_call(device):
    x, divisors, out = np.full((SIZE, 3), 12, f32), f32([1, 2, 3]), np.empty((SIZE, 3), np.int8)
    plan = qt.plan(qt.fuse(lambda x, d: x / d), x, divisors, to=qt.QParams("int8", 1), out=out, device=device)
    plan()
    divisors[:] = 3, 4, 6

    assert (plan().codes == [4, 3, 2]).all()


@pytest.mark.parametrize("scale", [1e-45, 1e-38, 2**-60, 0.02])
@pytest.mark.parametrize("rule", ["half_away", "floor"])
def test_subnormals_are_kept_wherever_they_change_a_code(scale, rule, rng, device):
    x, params = rng.integers(-(2**23), 2**23, SIZE) * 2.0**-149, qt.QParams("int8", scale)

    assert_same(qt.quantize(f32(x), params, rounding=rule, device=device).codes, oracle.quantize(x, params, rule))
    assert f32(1e-40) * f32(2) > 0  # The thread's own mode is restored.


def test_subnormals_are_kept_under_calibrated_parameters(rng, device):
    x = f32(rng.integers(-(2**23), 2**23, SIZE) * 2.0**-149)
    params = qt.calibrate(x, "int8")

    assert_same(qt.quantize(x, params, device=device).codes, oracle.quantize(x, params))


def test_subnormals_are_kept_in_a_formula_that_scales_them_up(device):
    x, params = np.full(SIZE, 1e-40, f32), qt.QParams("int8", 1e-3)

    assert (qt.multiply(x, 1e38, to=params, device=device).codes == 10).all()


def test_a_fused_function_too_long_for_llvms_optimizer(rng):
    def iterate_map(x):
        value = x
        for _ in range(700):
            value = value * x + 0.25
        return value

    x = rng.uniform(-1, 1, 100).astype(f32)

    assert_same(
        qt.fuse(iterate_map)(x, to=qt.QParams("int8", 0.1)).codes,
        oracle.quantize(iterate_map(x), qt.QParams("int8", 0.1)),
    )


def test_a_large_result_reuses_a_released_buffer_but_never_a_referenced_one():
    gc.collect()  # Otherwise an earlier test's result could be released in between, and replace the pooled buffer.
    tensor = qt.QTensor(np.ones(2**23, np.int8), qt.QParams("int8", 2))
    view = qt.dequantize(tensor)[5:]
    address = qt.dequantize(tensor).ctypes.data

    other = qt.dequantize(qt.QTensor(tensor.codes, qt.QParams("int8", 3)))

    assert other.ctypes.data == address
    assert (view == 2).all() and (other == 3).all()

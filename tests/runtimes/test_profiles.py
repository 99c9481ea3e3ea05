"""Each profile against the runtime that it reproduces, with no tolerance."""

import itertools

import numpy as np
import pytest

import quantal as qt
from quantal.formulas.runtimes import PROFILES

from peers.installed import IS_ARM
from peers.runtime_calls import NotDelegatedError, get_elements
from runtime_cases import (
    DTYPES_8_BIT,
    KERNELS,
    LAYOUTS,
    LIBRARIES,
    KernelCase,
    is_common,
    make_call,
    mark_arm64,
    require_profile,
    run_peer,
)
from support import assert_same

INSTALLED_KERNELS = [kernel for kernel in KERNELS if kernel.runtime in LIBRARIES]
COMMON_KERNELS = list(filter(is_common, INSTALLED_KERNELS))
EVERY_BYTE = np.arange(256).astype(np.int8)


def check_kernel(kernel, seeds, device):
    for seed in seeds:
        call = make_call(kernel, seed)
        assert_same(call.run_quantal(device=device), call.run_runtime())


@pytest.mark.arm64
@pytest.mark.parametrize("runtime", LIBRARIES)
def test_installed_release_has_a_profile(runtime):
    """In CI, a release that no profile is verified against is a failure."""
    assert require_profile(runtime) in PROFILES


@pytest.mark.parametrize("kernel", COMMON_KERNELS, ids=str)
def test_common_kernels(kernel, device):
    check_kernel(kernel, range(6), device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mark_arm64(kernel, kernel.runtime == "xnnpack" or not {*DTYPES_8_BIT}.isdisjoint(kernel[2:4]))
        for kernel in INSTALLED_KERNELS
    ],
    ids=str,
)
def test_every_kernel(kernel, device):
    check_kernel(kernel, range(10, 12 if IS_ARM else 14), device)


@pytest.mark.parametrize("kernel", COMMON_KERNELS, ids=str)
def test_plans_give_the_same_bytes(kernel, device):
    """A plan runs a table or a cheaper formula where there is one."""
    call = make_call(kernel, seed=2)

    options = {"to": call.to, "runtime": require_profile(kernel.runtime), "device": device, **call.options}

    plan = qt.plan(getattr(qt, call.operator), *call.inputs, **options)

    assert_same(get_elements(plan()), call.run_runtime())


@pytest.mark.parametrize("runtime", ["onnxruntime", "xnnpack"])
@pytest.mark.parametrize("to", [qt.QParams("int8", 0.5, -10), qt.QParams("uint8", 0.5, 133)], ids=str)
def test_nan_and_infinities_get_the_runtimes_codes(runtime, to, device):
    x = np.repeat(np.float32([np.nan, -np.nan, np.inf, -np.inf, 3e9, -3e9, 1e-45]), 64)

    assert_same(
        qt.quantize(x, to, runtime=require_profile(runtime), device=device).codes,
        run_peer(runtime, "quantize", [x], to),
    )


@pytest.mark.parametrize("runtime", ["litert_reference", "torch", "acl", "armnn"])
def test_undefined_inputs_saturate(runtime, device):
    x = np.float32([np.inf, -np.inf, 2**32, -(2**32), np.nan])

    result = qt.quantize(x, qt.QParams("uint8", 1, 133), runtime=runtime, device=device)

    assert result.codes.tolist() == [255, 0, 255, 0, 133]


@pytest.mark.skipif(IS_ARM, reason="its Arm kernel is symmetric")
def test_onnxruntime_adds_in_an_order_that_depends_on_the_shapes():
    a_params, b_params, to = (
        qt.QParams("int8", 0.125, 113),
        qt.QParams("int8", 1 / 255, 2),
        qt.QParams("int8", 5 / 255, 50),
    )
    a, b = (
        qt.QTensor(codes.copy(), p)
        for codes, p in zip(np.meshgrid(EVERY_BYTE, EVERY_BYTE), (a_params, b_params), strict=True)
    )
    depends_on_order = run_peer("onnxruntime", "add", [a, b], to) != run_peer("onnxruntime", "add", [b, a], to)
    a_code, b_code = a.codes[depends_on_order][0], b.codes[depends_on_order][0]
    shapes = [(), (1,), (3,), (1, 1), (3, 1), (1, 3), (3, 3), (3, 1, 1), (1, 3, 1)]

    for shape_a, shape_b in itertools.product(shapes, shapes):
        inputs = qt.QTensor(np.full(shape_a, a_code), a_params), qt.QTensor(np.full(shape_b, b_code), b_params)
        assert_same(qt.add(*inputs, to=to, runtime="onnxruntime").codes, run_peer("onnxruntime", "add", inputs, to))


@pytest.mark.parametrize(("operator", "low", "high"), [("requantize", -8, 7), ("add", -10, 8), ("multiply", -16, 8)])
def test_xnnpack_is_rejected_exactly_where_litert_does_not_use_it(operator, low, high):
    unit_params, outcomes = qt.QParams("int8", 1, 3), set()
    boundaries = np.float32([2.0**low, 2.0**high])

    for scale in (*boundaries, *np.nextafter(boundaries, 0), *np.nextafter(boundaries, np.inf)):
        inputs = [qt.QTensor(EVERY_BYTE, qt.QParams("int8", scale, -7))]
        inputs += [qt.QTensor(EVERY_BYTE[::-1].copy(), unit_params)] * (operator != "requantize")
        try:
            expected = run_peer("xnnpack", operator, inputs, unit_params)
        except NotDelegatedError:
            outcomes.add("rejected")
            with pytest.raises(qt.QuantalError, match="LiteRT runs other kernels"):
                getattr(qt, operator)(*inputs, to=unit_params, runtime="xnnpack")
        else:
            outcomes.add("delegated")
            assert_same(
                getattr(qt, operator)(*inputs, to=unit_params, runtime=require_profile("xnnpack")).codes, expected
            )

    assert outcomes == {"rejected", "delegated"}


@pytest.mark.arm64
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("factor", [1e-6, 3e-4, 300])
def test_xnnpack_subtracts_with_the_builtin_kernel_outside_its_range(layout, factor):
    for seed in range(6):
        _, (a, b), to, _ = make_call(KernelCase("xnnpack", "subtract", "int8", "int8", layout), seed)
        inputs = a, qt.QTensor(b.codes, qt.QParams("int8", to.scale * factor, b.params.zero_point))

        result = qt.subtract(*inputs, to=to, runtime=require_profile("xnnpack"))

        assert_same(result.codes, run_peer("xnnpack", "subtract", inputs, to))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("exponent", range(-7, 8))
def test_xnnpack_requantizes_at_each_shift(dtype, exponent, device):
    limits = np.iinfo(dtype)
    zero_points = (limits.min, limits.max), (limits.max, limits.min), (limits.max - 120, limits.max - 130)

    for fraction, (source, target) in itertools.product((0.5, 0.6375, 0.99999, 1), zero_points):
        x = qt.QTensor(EVERY_BYTE.astype(dtype), qt.QParams(dtype, fraction * 2.0**exponent, source))
        to = qt.QParams(dtype, 1, target)
        result = qt.requantize(x, to, runtime="xnnpack", device=device)
        assert_same(result.codes, run_peer("xnnpack", "requantize", [x], to))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("seed", range(6))
def test_xnnpack_2_4_requantizes_with_8_fraction_bits(dtype, seed, device):
    """One environment holds one LiteRT, so the oracle is the formula fitted to 2.4.1."""
    _, (x,), to, _ = make_call(KernelCase("xnnpack", "requantize", dtype, dtype, "tensor"), seed)
    multiplier = int(np.rint(256 * (x.params.scale / to.scale)))
    steps = (x.codes.astype(int) - x.params.zero_point) * multiplier + 128 >> 8

    result = qt.requantize(x, to, runtime="xnnpack_2.4", device=device)

    assert_same(result.codes, (steps + to.zero_point).clip(to.qmin, to.qmax).astype(dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("layout", ["tensor", "last axis"])
def test_torch_2_13_adds_the_zero_point_before_rounding(dtype, layout, device):
    """One environment holds one PyTorch, so the oracle is the formula fitted to 2.13.0."""
    _, (x,), to, _ = make_call(KernelCase("torch_2.13", "quantize", "float32", dtype, layout), seed=0)
    product_type = np.float64 if layout == "tensor" else np.float32  # Only the per-tensor kernel fuses.
    codes = np.rint(np.float32(x.astype(product_type) * (np.float32(1) / to.scale) + np.float32(to.zero_point)))

    result = qt.quantize(x, to, runtime="torch_2.13", device=device)

    assert_same(result.codes, codes.clip(to.qmin, to.qmax).astype(dtype))


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch", "litert_reference"])
@pytest.mark.parametrize("operator", ["multiply", "add"])
@pytest.mark.parametrize(("source", "target"), [(1, 2**-13.99), (1, 2**40), (2**-29.5, 2**-59.5), (2**29.5, 2**59.5)])
@pytest.mark.skipif(IS_ARM, reason="the ranges are those of the x86-64 profiles")
def test_limits_of_the_verified_range(runtime, operator, source, target):
    target = target if operator == "multiply" or source == 1 else source * 3
    code_grids = np.meshgrid(EVERY_BYTE, EVERY_BYTE)
    inputs = [
        qt.QTensor(codes, qt.QParams("int8", source, z)) for codes, z in zip(code_grids, (-128, 127), strict=True)
    ]
    to = qt.QParams("int8", target, -5)

    assert_same(getattr(qt, operator)(*inputs, to=to, runtime=runtime).codes, run_peer(runtime, operator, inputs, to))

"""Another library may enable flush-to-zero or change the rounding mode. That affects no result, and is preserved."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest

import quantal as qt

import oracle
import samples
from support import assert_same

f32 = np.float32
# The index of the control register in glibc's fenv_t, its flush-to-zero bits, and its round-toward-zero bits.
CONTROL_REGISTERS = {"x86_64": (7, 0x8040, 0x6000), "aarch64": (0, 1 << 24, 3 << 22)}
pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.machine() not in CONTROL_REGISTERS,
    reason="needs glibc's layout of fenv_t",
)


def has_default_float_mode():
    subnormal, one = np.uint32([1]).view(f32), f32([1])
    return bool((subnormal + subnormal).view(np.uint32) == 2) and bool(one + f32(1.5 * 2**-24) > 1)


@pytest.fixture(params=[1, 2], ids=["flush to zero", "round toward zero"])
def other_float_mode(request):
    @contextmanager
    def enable_mode():
        libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(saved)
        changed, control = (ctypes.c_uint32 * 8)(*saved), CONTROL_REGISTERS[platform.machine()]
        changed[control[0]] |= control[request.param]
        libm.fesetenv(changed)
        try:
            yield
            assert not has_default_float_mode()
        finally:
            libm.fesetenv(saved)
        assert has_default_float_mode()

    return enable_mode


@pytest.mark.parametrize("scale", [f32(1e-40), f32(0.1), f32([1e-40, 0.1, 0])], ids=str)
def test_quantize_and_dequantize(scale, other_float_mode, set_threads):
    arguments = {"dtype": "int8", "scale": scale, "zero_point": 3, "axis": 1 if scale.ndim else None}
    params = qt.QParams(**arguments)
    x = np.repeat(samples.generate_near_ties(qt.QParams("int8", scale.flat[0]))[:, None], 3, axis=1)
    codes = oracle.quantize(x, params)
    x, codes, values = (np.tile(array, (200, 1)) for array in (x, codes, oracle.dequantize(codes, params)))
    set_threads(2)

    with other_float_mode():
        t = qt.quantize(x, qt.QParams(**arguments))
        results = qt.dequantize(t), qt.dequantize(t[:, 0])

    assert_same(t.codes, codes)
    assert_same(results[0], values)
    assert_same(results[1], values[:, 0])


def test_tables_and_verified_approximations(other_float_mode):
    source_params, to, codes = qt.QParams("int8", 3e-41), qt.QParams("int8", 7e-41), samples.generate_all_codes("int8")
    t, x = qt.QTensor(codes, source_params), oracle.dequantize(codes, source_params)

    with other_float_mode():
        results = qt.plan(qt.relu, t, to=to)(), qt.plan(qt.add, t, t, to=to)()

    assert_same(results[0].codes, oracle.quantize(np.maximum(x, 0), to))
    assert_same(results[1].codes, oracle.quantize(x + x, to))

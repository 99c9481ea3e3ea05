"""Fused functions: each step is one float32 operation, in the order written."""

import operator

import numpy as np
import pytest

import quantal as qt
from quantal.backends.llvm import jit

import oracle
import samples
from samples import (
    assert_call_and_plan,
    generate_all_codes,
    generate_all_pairs,
    generate_params,
    generate_tensor,
    make_tensor,
)
from support import assert_same

f32 = np.float32
# Each is run on traced values and on NumPy's arrays.
EXPRESSIONS = {
    "arithmetic": lambda a, b: (a + b) * (a - b) / b,
    "no contraction": lambda a, b: a * a - b * b,
    "reflected": lambda a, b: (1 + a) * (2 - b) + 3 * a - 0.1 / b,
    "signs": lambda a, b: -a + abs(b) * +a,
    "order": lambda a, b: (a < b) * f32(1) + (a <= b) * f32(2) + (a > b) * f32(4) + (a >= b) * f32(8),
    "equality": lambda a, b: (a == b) * f32(1) + (a != b) * f32(2) + (a == 0) * f32(4),
    "logic": lambda a, b: ((a > 0) & (b > 0)) * f32(1) + ((a > 0) | ~(b > 0)) * f32(2) + ((a > 0) ^ (b > 0)) * f32(4),
}


@qt.fuse
def apply_gate(a, b):
    return qt.hard_swish(a * b) + a


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
@oracle.suppress_float_warnings
def test_python_operators(expression, device):
    a, b = generate_all_pairs(*[samples.generate_edge_values("float32")] * 2)

    assert_same(qt.fuse(expression)(a, b, device=device), expression(a, b))


@oracle.suppress_float_warnings
def test_powers(device):
    a = samples.generate_edge_values("float32")

    actual = qt.fuse(lambda a: a**5 + a**0.5 + a ** np.int8(-2) + a**0)(a, device=device)

    assert_same(actual, (a * a) * (a * a) * a + np.sqrt(a) + 1 / (a * a) + 1)


@pytest.mark.parametrize("operation", [operator.floordiv, operator.mod])
@oracle.suppress_float_warnings
def test_floor_division_and_remainder_equal_python(operation, device):
    tenths = samples.add_neighbors(f32(np.arange(-30, 30) / 10), 1)
    a, b = generate_all_pairs(*[np.concatenate([samples.generate_edge_values("float32"), tenths])] * 2)
    is_in_documented_range = np.isfinite(a) & ~(abs(a / b) >= 2**24) | (b == 0)
    a, b = a[is_in_documented_range], b[is_in_documented_range]

    assert_same(qt.fuse(operation)(a, b, device=device), f32(operation(np.float64(a), np.float64(b))))


def test_a_chain_on_all_pairs_of_codes(device):
    rng, codes = np.random.default_rng(0), generate_all_pairs(generate_all_codes("int8"), generate_all_codes("uint8"))
    for _ in range(10):
        *input_params, to = (generate_params(rng, name) for name in ("int8", "uint8", "int8"))
        a, b = map(oracle.dequantize, codes, input_params)
        expected = oracle.quantize(oracle.EXACT_ACTIVATIONS["hard_swish"](a * b) + a, to)
        assert_call_and_plan(expected, apply_gate, *map(make_tensor, codes, input_params), to=to, device=device)


def test_inputs_of_any_format_broadcast_together(device):
    rng = np.random.default_rng(1)
    (a, x), (b, y) = generate_tensor(rng, "int4", (6, 64), block=(1, 32)), generate_tensor(rng, "int16", (6, 1), axis=0)
    half = samples.generate_values(rng, 64).astype(np.float16)

    actual = qt.fuse(lambda a, b, c, d: qt.where(a > c, qt.clip(b, -d, d), qt.maximum(a, c)))(
        a, b, half, 2, device=device
    )

    assert_same(actual, np.where(x > half, np.clip(y, -2, 2), np.maximum(x, half)))


@pytest.mark.parametrize("to", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_clip_gives_nan_if_either_bound_is_nan(to, device):
    x, clip_values = f32([-3, -0.0, 0.5, 3, np.nan]), qt.fuse(qt.clip)

    for low, high in [(-1, 2), (2, -1), (np.nan, 1), (-1, np.nan)]:
        expected = np.clip(x, f32(low), f32(high)).astype(oracle.get_numpy_type(to))
        assert_same(clip_values(x, low, high, to=to, device=device), expected)


@pytest.mark.parametrize("options", [{"approximate": None}, {"approximate": 1}])
def test_a_string_option_rejects_other_types(options):
    with pytest.raises(qt.QuantalError, match="gelu takes a string"):
        qt.fuse(lambda x: qt.gelu(x, **options))([1])


def test_a_captured_value_is_never_stale(device):
    x, to, offsets = generate_all_codes("uint8"), qt.QParams("int8", 2), f32([0])
    fused = qt.fuse(lambda x: x * gain + offsets)
    for gain in (1, 0.5, -0.25, f32(0.75), 1):
        offsets += 3
        assert_same(fused(x, to=to, device=device).codes, oracle.quantize(x * f32(gain) + offsets, to))


def test_captured_control_flow_is_never_stale(device):
    fused = qt.fuse(lambda x: (qt.relu(x) if is_rectified else -x) ** power)
    for is_rectified, power, expected in [(True, 1, [0, 3]), (False, 1, [2, -3]), (False, 2, [4, 9])]:  # noqa: B007
        assert fused(f32([-2, 3]), device=device).tolist() == expected


def test_new_values_and_shapes_compile_nothing(monkeypatch):
    compilations, load_or_compile = [], jit.load_or_compile
    monkeypatch.setattr(jit, "load_or_compile", lambda *args: compilations.append(1) or load_or_compile(*args))

    def run_fused_function(gain, length):
        t = qt.QTensor(np.full(length, 3, np.int16), qt.QParams("int16", 1 / gain))
        return qt.fuse(lambda x: x * gain - 0.123 * x * 0)(t, to=qt.QParams("int8", 1, gain)).codes[0]

    assert run_fused_function(1, 100) == 4
    assert compilations
    compilations.clear()
    assert (run_fused_function(2, 100), run_fused_function(4, 777)) == (5, 7)
    assert not compilations


def test_fused_functions_nest_and_take_keywords(device):
    @qt.fuse
    def sum_gates(a, b, *, repeat_count=1):
        return sum(apply_gate(a, b) for _ in range(repeat_count))

    assert sum_gates([1.0], [3.0], repeat_count=2, device=device).tolist() == [8]


def test_a_tensor_passed_by_keyword_is_an_input_too(device):
    double_values, pixels = qt.fuse(lambda x: x * 2), np.uint8([200])
    step = qt.plan(double_values, x=pixels, device=device)

    assert double_values(x=pixels, device=device).tolist() == [400]
    assert qt.fuse(lambda x: double_values(x=x) + 1)(pixels, device=device).tolist() == [401]
    pixels[0] = 3
    assert step().tolist() == [6]


def test_a_zero_dimensional_tensor_is_traced_as_a_tensor(device):
    scale_values = qt.fuse(lambda x, gain: x * (gain * 2))

    for gain in (np.array(200, np.uint8), qt.QTensor(100, qt.QParams("int8", 2))):
        assert scale_values([1], gain=gain, device=device).tolist() == [400]


def test_an_error_of_the_function_itself_propagates_unchanged():
    with pytest.raises(TypeError, match="str"):
        qt.fuse(lambda x: x * ("a" + 1))([1])


def test_a_result_may_ignore_its_inputs_or_be_boolean(device):
    t = qt.QTensor(np.int8([-1, 2, 3]), qt.QParams("int8", 0.5))

    assert_call_and_plan(f32([7, 7, 7]), qt.fuse(lambda x: 7), t, device=device)
    assert_call_and_plan(np.int8([7, 7, 7]), qt.fuse(lambda x: 7), t, to=qt.QParams("int8", 1), device=device)
    assert_call_and_plan(f32([-0.5, 1, 1.5]), qt.fuse(lambda x: x), t, device=device)
    assert_call_and_plan(np.array([False, False, True]), qt.fuse(lambda x: x > 1), t, to="bool", device=device)


def test_a_nested_call_converts_its_arguments_like_a_direct_call():
    scale_by_difference = qt.fuse(lambda x, a, b: x * (a - b))
    select_second = qt.fuse(lambda x, a: a)
    x, a, b = np.float32([1, 1]), np.uint8([10, 200]), np.uint8([20, 100])

    assert qt.fuse(lambda x: scale_by_difference(x, a, b))(x).tolist() == [-10, 100]
    assert qt.fuse(lambda x: scale_by_difference(a=a, b=b, x=x))(x).tolist() == [-10, 100]
    assert qt.fuse(lambda x: select_second(x, a) - select_second(x, b))(x).tolist() == [-10, 100]


def test_a_plan_reads_the_arguments_of_a_nested_call_in_each_step():
    add_weights, weights = qt.fuse(lambda x, w: x + w * 2), np.float32([1, 2])
    step = qt.plan(qt.fuse(lambda x: add_weights(x, weights)), np.float32([1, 1]))
    weights[:] = 10

    assert step().tolist() == [21, 21]

"""quantize, dequantize and requantize, value by value."""

import numpy as np
import pytest

import quantal as qt

import oracle
import samples
from samples import EDGE_SCALES, assert_call_and_plan, generate_all_codes, generate_near_ties, make_tensor
from support import assert_same

f32 = np.float32
PLAIN_TYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
)


def generate_edge_params(name):
    low, high = (0, 0) if oracle.is_float(name) else oracle.get_limits("int32" if name == "int64" else name)
    for scale in EDGE_SCALES:
        for zero_point in sorted({low, 0, min(1, high), high // 2 + high % 2, high}):
            yield qt.QParams(name, scale, zero_point)


def check_quantize(x, params, rule, device):
    assert_same(qt.quantize(x, params, rounding=rule, device=device).codes, oracle.encode(x, params, rule))


@pytest.mark.parametrize("rule", oracle.RULES)
@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32"])
def test_quantize_near_every_tie(name, rule, device):
    for params in generate_edge_params(name):
        check_quantize(generate_near_ties(params), params, rule, device)


@pytest.mark.parametrize("name", ["uint16", "int4", "uint4", *samples.FLOAT_CODES])
def test_quantize_to_the_other_code_types_near_every_tie(name, device):
    for params in generate_edge_params(name):
        check_quantize(np.repeat(generate_near_ties(params), 2), params, "half_away", device)


@pytest.mark.parametrize("rule", ["half_away", "half_even"])
def test_quantize_with_one_near_tie_per_vector(rule, device):
    """A kernel that multiplies by 1 / s divides only if a lane fails its guard, so adjacent near-ties hide bugs."""
    rng = np.random.default_rng(0)
    for scale in [*EDGE_SCALES[:8], *rng.uniform(0.001, 3, 12)]:
        params = qt.QParams("int8", scale, rng.integers(-128, 128))
        ties = f32((np.arange(-129, 128) + 0.5 - params.zero_point) * float(params.scale))
        near_ties = np.concatenate([samples.add_neighbors(ties, 3), ties * f32(1 + 2**-17), samples.SPECIAL_FLOATS])
        x = np.zeros((len(near_ties), 67), f32)
        x[:, 0] = near_ties

        codes = qt.quantize(x, params, rounding=rule, device=device).codes

        assert_same(codes[:, 0], oracle.quantize(near_ties, params, rule))
        assert (codes[:, 1:] == params.zero_point).all()


@pytest.mark.parametrize("name", ["qasymm8", "qasymm16"])
def test_a_zero_point_outside_the_code_range(name, device):
    for zero_point in (-1, 65536, 2**24 + 1, -(2**31), 2**31 - 1):
        for scale in (1, 0.1):
            params = qt.QParams(name, scale, zero_point)
            codes = generate_all_codes(params.dtype)
            check_quantize(generate_near_ties(params), params, "half_away", device)
            assert_same(qt.dequantize(make_tensor(codes, params), device=device), oracle.dequantize(codes, params))


@pytest.mark.parametrize("name, qmin, qmax", [("int8", -127, 127), ("uint8", 3, 3), ("uint4", 0, 7), ("int16", 0, 999)])
def test_quantize_clips_to_a_narrowed_range(name, qmin, qmax, device):
    for scale in EDGE_SCALES:
        params = qt.QParams(name, scale, 2, qmin=qmin, qmax=qmax)
        check_quantize(np.repeat(generate_near_ties(params), 2), params, "half_away", device)


@pytest.mark.parametrize("rule", ["half_away", "half_even"])
def test_a_fractional_zero_point_is_added_before_rounding(rule, device):
    for zero_point in (12.5, 0.25, 254.9):
        params = qt.QParams("uint8", 0.25, zero_point)
        codes = generate_all_codes("uint8")
        check_quantize(generate_near_ties(params), params, rule, device)
        assert_call_and_plan(oracle.dequantize(codes, params), qt.dequantize, make_tensor(codes, params), device=device)


def test_an_integer_zero_point_is_added_after_rounding_when_another_is_fractional(device):
    params = qt.QParams("int8", [1, 1], [1, 0.5], axis=0)

    codes = qt.quantize(f32([[0.5, -0.5, 1.5]] * 2), params, rounding="half_even", device=device).codes

    assert codes.tolist() == [[1, 1, 3], [1, 0, 2]]


@pytest.mark.parametrize("name", ["int32", "int64"])
def test_wide_codes_stay_exact_when_one_zero_point_is_fractional(name, device):
    params = qt.QParams(name, [1, 1, 1], [-0.5, 1, 3], axis=0)
    t = qt.QTensor([[2**24 + 1], [2**24 + 1], [0]], params)

    assert qt.dequantize(t, device=device).tolist() == [[2**24 + 2], [2**24], [-3]]
    if name == "int32":
        assert qt.quantize([[1], [0], [2**25]], params, device=device).codes.tolist() == [[1], [1], [2**25 + 3]]


def test_a_zero_point_that_rounds_to_an_integer_in_float32_is_an_integer(device):
    params = qt.QParams("int8", 1, 1 + 1e-9)

    assert params == qt.QParams("int8", 1, 1)
    assert qt.quantize([0.5], params, rounding="half_even", device=device).codes.tolist() == [1]


@pytest.mark.parametrize("name", ["int8", "int32", "float8_e4m3fn"])
def test_channels_with_zero_negative_and_subnormal_scales(name, device):
    scales = [0, -0.0, *EDGE_SCALES]
    params = qt.QParams(name, scales, 0 if oracle.is_float(name) else np.arange(len(scales)) - 5, axis=0)
    x = np.tile(samples.SPECIAL_FLOATS, (len(scales), 1))

    check_quantize(x, params, "half_away", device)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2", "uint8", "int16"])
def test_quantize_every_value_of_a_narrow_type(name, device):
    for scale in (1, 2, 0.1, 2**-20):
        params, x = qt.QParams("int8", scale, 3), generate_all_codes(name)
        assert_call_and_plan(oracle.quantize(x, params), qt.quantize, x, to=params, device=device)


@pytest.mark.parametrize("name", ["float64", "int64", "uint64", "int32", "bool"])
def test_quantize_converts_a_wide_type_to_float32_first(name, device):
    for scale in (1, 2, 2.0**33):
        check_quantize(samples.generate_edge_values(name), qt.QParams("int32", scale, -1), "half_away", device)


@pytest.mark.parametrize(
    "x, expected",
    [(2.5, 3), (-3, -3), (True, 1), (f32(0.5), 1), (1e300, 127), (-(10**400), -128), ([[1, 2.5]], [[1, 3]]), ((), [])],
    ids=lambda value: type(value).__name__,
)
def test_quantize_takes_numbers_and_lists(x, expected, device):
    assert_same(qt.quantize(x, qt.QParams("int8", 1), device=device).codes, np.int8(expected))


@pytest.mark.parametrize("bits", [53, 60, 100])
def test_a_long_python_integer_is_rounded_once(bits, device):
    tie, params = 2**bits + 2 ** (bits - 24), qt.QParams("int32", 2.0 ** (bits - 23))
    for sign in (1, -1):
        codes = [qt.quantize(sign * x, params, device=device).codes for x in (tie - 1, tie, tie + 1)]
        assert codes == [sign * 2**23, sign * 2**23, sign * (2**23 + 1)]


@pytest.mark.parametrize("name", [*samples.CODE_TYPES, "int64"])
def test_dequantize_every_code(name, device):
    codes = samples.generate_edge_values(name) if name in ("int32", "int64") else generate_all_codes(name)
    for params in generate_edge_params(name):
        assert_same(qt.dequantize(make_tensor(codes, params), device=device), oracle.dequantize(codes, params))


@pytest.mark.parametrize("to", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("name", ["uint8", "int16"])
def test_dequantize_rounds_once_more_for_another_float_type(name, to, device):
    codes = generate_all_codes(name)
    for scale in (1, 2**-26, 2**-140, 0.1, 2.0009, 7e35):
        params = qt.QParams(name, scale, 7)
        expected = oracle.convert(oracle.dequantize(codes, params), to)
        assert_call_and_plan(expected, qt.dequantize, make_tensor(codes, params), to=to, device=device)


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
@oracle.suppress_float_warnings
def test_narrowing_float32_near_every_tie(to, device):
    values = generate_all_codes(to).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    x = np.concatenate([samples.add_neighbors(f32((values[1:] + values[:-1]) / 2), 1), samples.SPECIAL_FLOATS])
    x = np.append(
        x, np.uint32([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF]).view(f32)
    )  # NaNs that rounding could turn into infinity.

    assert_same(qt.dequantize(x, to, device=device), oracle.convert(x, to))


@pytest.mark.parametrize("name", PLAIN_TYPES)
def test_dequantize_converts_a_plain_array_by_value(name, device):
    x = generate_all_codes(name) if oracle.get_numpy_type(name).itemsize <= 2 else samples.generate_edge_values(name)

    assert_same(qt.dequantize(x, device=device), oracle.convert(x, "float32"))
    assert_same(qt.dequantize(x, name, device=device), oracle.convert(x, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", PLAIN_TYPES)
def test_every_plain_type_converts_to_every_other(name, device):
    x = samples.generate_edge_values(name)
    for to in PLAIN_TYPES:
        assert_same(qt.dequantize(x, to, device=device), oracle.convert(x, to))


@pytest.mark.slow
@pytest.mark.parametrize("rule", oracle.RULES[1:])
@pytest.mark.parametrize("name", ["float32", "float64"])
def test_floats_become_plain_integers_by_each_rule(name, rule, device):
    x = samples.generate_edge_values(name)
    for to in ("uint8", "int16", "int32", "int64", "uint64"):
        assert_same(qt.dequantize(x, to, rounding=rule, device=device), oracle.convert(x, to, rule))


def test_any_nonzero_byte_of_a_bool_is_one(device):
    assert_call_and_plan(f32([0, 1, 1, 1]), qt.dequantize, np.uint8([0, 1, 2, 255]).view(bool), device=device)


@pytest.mark.parametrize(
    "source, target, rule",
    [
        *(("uint8", "int8", rule) for rule in oracle.RULES),
        *(("int8", target, "half_away") for target in ("uint8", "int8", "int16", "int4", "float8_e4m3fn")),
        *((source, "uint8", "half_away") for source in ("uint8", "int16", "uint4", "float8_e5m2")),
    ],
)
def test_requantize_every_code(source, target, rule, device):
    rng, codes = np.random.default_rng(1), generate_all_codes(source)
    pairs = [(samples.generate_params(rng, source), samples.generate_params(rng, target)) for _ in range(30)]
    pairs += [(qt.QParams(source, a), qt.QParams(target, b)) for a in (3e38, -1e-45, 1) for b in (3e38, 1e-45, -2)]
    for source_params, target_params in pairs:
        expected = oracle.encode(oracle.dequantize(codes, source_params), target_params, rule)
        assert_call_and_plan(
            expected, qt.requantize, make_tensor(codes, source_params), to=target_params, rounding=rule, device=device
        )


def test_quantize_requantizes_a_qtensor(device):
    t = qt.QTensor(np.int8([1, 6, -6]), qt.QParams("int8", 1))

    assert qt.quantize(t, qt.QParams("int8", 4), device=device).codes.tolist() == [0, 2, -2]

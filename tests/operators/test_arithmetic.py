"""multiply, add and subtract, in every combination of types."""

import itertools
import operator

import numpy as np
import pytest

import quantal as qt

import oracle
import samples
from samples import (
    assert_call_and_plan,
    generate_all_codes,
    generate_all_pairs,
    generate_edge_values,
    generate_params,
    make_tensor,
)
from support import assert_same

f32 = np.float32
OPERATIONS = {"multiply": operator.mul, "add": operator.add, "subtract": operator.sub}
INTEGERS = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
# One scale for each code path: none, a shift, a shift past all bits, 1/255, and float64 with and without overflow.
SCALES = (1, 0.5, 2**-8, 2**-15, 2**-70, 1 / 255, float(f32(1 / 255)), 0.3, 1.5, 2, 1e9, 1e30)


def check_integers(name, a, b, to, device, scale=1, rule="half_away", overflow="saturate"):
    actual = getattr(qt, name)(a, b, to=to, scale=scale, rounding=rule, overflow=overflow, device=device)
    assert_same(actual, oracle.compute_integer_arithmetic(OPERATIONS[name], a, b, to, scale, rule, overflow))


@oracle.suppress_float_warnings
def compute_expected(name, x, y, to, scale=1, rule="half_away"):
    result = OPERATIONS[name](x, y)
    if isinstance(to, str):
        return oracle.convert(result * result.dtype.type(scale), to, rule)
    return oracle.pack_codes(oracle.quantize(result, to, rule, factor=scale), to.dtype)


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
@pytest.mark.parametrize("to", ["uint8", "int16"])
def test_pixel_products_of_all_pairs(to, overflow, device):
    a, b = generate_all_pairs(generate_all_codes("uint8"), generate_all_codes("uint8"))
    for scale in (1, 1 / 255, 0.5, 2**-7, 2**-15):
        expected = oracle.compute_integer_arithmetic(operator.mul, a, b, to, scale, overflow=overflow)
        assert_call_and_plan(expected, qt.multiply, a, b, to=to, scale=scale, overflow=overflow, device=device)


@pytest.mark.parametrize("rule", oracle.RULES)
def test_each_rule_at_each_scale(rule, device):
    a, b = generate_all_pairs(
        generate_edge_values("int16"), np.append(generate_edge_values("int16"), np.arange(-260, 260, dtype=np.int16))
    )
    for scale in (*SCALES[1:9], *(2.0**-n for n in range(2, 33, 3))):
        check_integers("multiply", a, b, "int16", device, scale, rule)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "types", ["uint8 uint8 uint8", "uint8 int16 int16", "int16 uint8 int16", "int16 int16 int32", "int32 int32 int32"]
)
def test_the_integer_type_combinations_of_arm(name, types, device):
    *inputs, to = types.split()
    a, b = generate_all_pairs(*map(generate_edge_values, inputs))
    check_integers(name, a, b, to, device)
    check_integers(name, a, b, to, device, 0.25, "toward_zero", "wrap")


@pytest.mark.slow
@pytest.mark.parametrize("first", INTEGERS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_pair_of_integer_types(name, first, device):
    """Each pair gets a random result type and random options, since all combinations would be 130,000 kernels."""
    rng = np.random.default_rng([INTEGERS.index(first), len(name)])
    for second in INTEGERS:
        a, b = generate_all_pairs(generate_edge_values(first), generate_edge_values(second))
        options = float(rng.choice(SCALES)), str(rng.choice(oracle.RULES)), str(rng.choice(["saturate", "wrap"]))
        if (name, first, second) != ("multiply", "uint64", "uint64"):  # Rejected: it needs 129 bits.
            check_integers(name, a, b, str(rng.choice(INTEGERS)), device, *options)


@pytest.mark.parametrize("scale", [1 / 255, 0.3, 1e9, 1e30, 3e-20])
@pytest.mark.parametrize("types", [("int32", "int32"), ("int64", "uint64")], ids=str)
def test_products_of_64_and_128_bits_scale_exactly(types, scale, device):
    rng = np.random.default_rng(5)
    a, b = generate_all_pairs(
        *(np.append(generate_edge_values(t), rng.integers(*oracle.get_limits(t), 40, t)) for t in types)
    )
    check_integers("multiply", a, b, "int64", device, scale)
    check_integers("multiply", a, b, "int64", device, scale, overflow="wrap")


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_floats_are_widened_and_rounded_once_at_the_end(name, dtype, device):
    a, b = generate_all_pairs(generate_edge_values(dtype), generate_edge_values(dtype))
    for scale in (1, 1 / 255, 0.25) if name == "multiply" else (1,):
        expected = compute_expected(name, a.astype(f32), b.astype(f32), dtype, scale)
        assert_same(getattr(qt, name)(a, b, scale=scale, device=device), expected)


@pytest.mark.parametrize(
    "types, working_type",
    [
        ("uint8 float32 uint8", "float32"),
        ("float16 int16 float32", "float32"),
        ("int16 int16 float16", "float32"),
        ("int32 int32 float32", "float64"),
        ("int32 float32 float64", "float64"),
        ("float64 float16 int32", "float64"),
        ("bool bfloat16 bfloat16", "float32"),
    ],
)
@oracle.suppress_float_warnings
def test_integers_mix_with_floats(types, working_type, device):
    *inputs, to = types.split()
    a, b = generate_all_pairs(*map(generate_edge_values, inputs))

    expected = compute_expected("multiply", a.astype(working_type), b.astype(working_type), to, 0.3)

    assert_same(qt.multiply(a, b, to=to, scale=0.3, device=device), expected)


def test_the_result_of_plain_arrays_has_numpys_type():
    types = ("bool", "uint8", "int8", "int32", "uint64", "float16", "float32", "float64")
    for a, b in [*itertools.combinations(types[:5], 2), *zip(types, types[::-1], strict=True)]:
        assert qt.add(np.ones(0, a), np.ones(0, b)).dtype == np.result_type(a, b)
    for dtype, number in itertools.product(types, (True, 2, 2.5)):
        assert qt.add(np.ones(0, dtype), number).dtype == np.result_type(dtype, number)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_python_number_keeps_the_type_of_a_narrow_float(dtype, device):
    x = np.array([1, 3], oracle.get_numpy_type(dtype))

    assert_same(qt.multiply(x, 0.5, device=device), np.array([0.5, 1.5], x.dtype))


def test_python_integers_keep_their_exact_value(device):
    pixels = np.uint8([0, 1, 200])

    assert qt.add(pixels, -1, device=device).tolist() == [0, 0, 199]
    assert qt.subtract(300, pixels, device=device).tolist() == [255, 255, 100]
    assert qt.add(pixels, 2**40 + 1, to="int64", device=device).tolist() == [2**40 + 1, 2**40 + 2, 2**40 + 201]


@pytest.mark.parametrize(
    "name, types, rule",
    [
        *((name, (dtype,) * 3, "half_away") for name in OPERATIONS for dtype in ("uint8", "int8")),
        *(("multiply", ("uint8", "int8", "uint8"), rule) for rule in oracle.RULES[1:]),
        ("add", ("int8", "uint8", "int8"), "half_even"),
    ],
    ids=str,
)
def test_all_pairs_of_codes(name, types, rule, device):
    rng = np.random.default_rng(2)
    codes = generate_all_pairs(*map(generate_all_codes, types[:2]))
    for _ in range(16):
        *input_params, to = (generate_params(rng, dtype) for dtype in types)
        scale = float(rng.choice([1, 1, 1 / 255, 0.125])) if name == "multiply" else 1
        expected = compute_expected(name, *map(oracle.dequantize, codes, input_params), to, scale, rule)
        options = {"to": to, "scale": scale, "rounding": rule, "device": device}
        assert_call_and_plan(expected, getattr(qt, name), *map(make_tensor, codes, input_params), **options)


@pytest.mark.parametrize("name", ["multiply", "add"])
def test_all_pairs_of_codes_whose_values_overflow_or_underflow(name, device):
    codes = generate_all_pairs(generate_all_codes("int8"), generate_all_codes("int8"))
    for scales in [(3e38, 3e38, 1), (3e38, -3e38, 3e38), (1e-45, 1e-45, 1e-45), (1, 1, 1e-30), (1e-20, 1e-20, 1e-40)]:
        for zero_point in (-128, 0, 127):
            *input_params, to = (qt.QParams("int8", scale, zero_point) for scale in scales)
            expected = compute_expected(name, *map(oracle.dequantize, codes, input_params), to)
            assert_call_and_plan(
                expected, getattr(qt, name), *map(make_tensor, codes, input_params), to=to, device=device
            )


@pytest.mark.parametrize("number", [3, -0.37, f32(0.5), np.uint8(7)], ids=repr)
def test_codes_with_a_number(number, device):
    rng, codes = np.random.default_rng(3), generate_all_codes("uint8")
    for _ in range(5):
        input_params, to = generate_params(rng, "uint8"), generate_params(rng, "uint8")
        expected = compute_expected("subtract", f32(number), oracle.dequantize(codes, input_params), to)
        assert_call_and_plan(expected, qt.subtract, number, make_tensor(codes, input_params), to=to, device=device)


@pytest.mark.parametrize("index", range(len(samples.CODE_TYPES)), ids=samples.CODE_TYPES)
def test_each_code_type_as_either_input_and_as_the_result(index, device):
    rng, name = np.random.default_rng(index), list(OPERATIONS)[index % 3]
    first, second, third = np.roll(samples.CODE_TYPES, -index)[[0, 3, 7]].tolist()
    (a, x), (b, y) = samples.generate_tensor(rng, first, (2000,)), samples.generate_tensor(rng, second, (2000,))
    to = generate_params(rng, third)

    assert_call_and_plan(compute_expected(name, x, y, to), getattr(qt, name), a, b, to=to, device=device)


def test_quantized_and_plain_inputs_mix(device):
    rng = np.random.default_rng(4)
    (t, values), x = samples.generate_tensor(rng, "int8", (999,)), samples.generate_values(rng, 999)
    pixels, to = samples.generate_codes(rng, "uint8", 999), generate_params(rng, "int16")

    assert_same(qt.multiply(t, x, device=device), values * x)
    assert_same(qt.add(pixels, t, to="float16", device=device), (pixels + values).astype(np.float16))
    assert_same(qt.multiply(pixels, x, to=to, device=device).codes, oracle.quantize(pixels * x, to))


@pytest.mark.parametrize("scale", [1e10, 1e300])
def test_a_scale_that_underflows_the_output_scale_saturates(scale, device):
    result = qt.multiply(f32([1, 0, -1]), 1, to=qt.QParams("int8", 1e-40, 5), scale=scale, device=device)

    assert result.codes.tolist() == [127, 5, -128]


def test_a_zero_scale_affects_only_its_channel_under_any_factor(device):
    tiny, fp8 = qt.QParams("int8", [0, 1e-45], axis=0), qt.QParams("float8_e5m2", [0, 1], axis=0)
    ones = np.ones(2, np.float32)

    assert qt.multiply(ones, ones, to=tiny, scale=4, device=device).codes.tolist() == [0, 127]
    assert qt.multiply(ones, ones, to=fp8, scale=1e-60, device=device).codes.tolist() == [0, 0]


def test_a_large_python_integer_is_converted_to_float_with_float_arrays(device):
    assert qt.add(np.float64([1e20]), 10**20, device=device).tolist() == [2e20]

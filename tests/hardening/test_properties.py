"""Random formats, shapes, layouts, slices and formulas against the oracle.

The examples are the same on every run. QUANTAL_EXAMPLES=5000 draws that many random examples for each property.
"""

import operator
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import quantal as qt

import oracle
import samples
from samples import assert_call_and_plan, generate_codes, generate_params, generate_values, make_tensor
from support import assert_same

f32 = np.float32
EXAMPLE_COUNT = os.environ.get("QUANTAL_EXAMPLES")
pytestmark = pytest.mark.slow
hypothesis_settings = settings(
    max_examples=int(EXAMPLE_COUNT or 100),
    derandomize=not EXAMPLE_COUNT,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

generators = st.integers(0, 2**32).map(np.random.default_rng)
extents = st.one_of(st.integers(1, 5), st.sampled_from([0, 8, 16, 31, 32, 48, 64, 65, 96, 130, 1030]))
shapes = st.lists(extents, max_size=4).map(tuple).filter(lambda shape: np.prod(shape) < 40_000)
code_types, rules = st.sampled_from(samples.CODE_TYPES), st.sampled_from(oracle.RULES)


@st.composite
def parameters(draw, shape):
    choices = [st.just({})]
    if shape:
        sizes = st.sampled_from([1, 1, 2, 3, 4, 16, 32, 64, 100])
        choices.append(st.fixed_dictionaries({"axis": st.integers(-len(shape), len(shape) - 1)}))
        choices.append(st.fixed_dictionaries({"block": st.tuples(*[sizes] * len(shape))}))
    return generate_params(draw(generators), draw(code_types), shape, **draw(st.one_of(choices)))


@st.composite
def strided_copies(draw, array):
    """The same values with their axes in any order, each at any step."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in order]
    memory = np.zeros([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype)
    view = memory[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order).tolist())
    view[...] = array
    return view


@st.composite
def tensors(draw, shape):
    """A QTensor and its values."""
    params = draw(parameters(shape))
    codes = draw(strided_copies(generate_codes(draw(generators), params.dtype, shape)))
    return make_tensor(codes, params), oracle.dequantize(codes, params)


@st.composite
def operands(draw, shape):
    """A QTensor or an array that broadcasts to `shape`, and its values."""
    operand_shape = tuple(
        draw(st.sampled_from([extent, extent, 1])) for extent in shape[draw(st.integers(0, len(shape))) :]
    )
    operand_shape = draw(st.sampled_from([shape, operand_shape]))
    if draw(st.integers(0, 3)):
        return draw(tensors(operand_shape))
    x = generate_values(draw(generators), operand_shape).astype(draw(st.sampled_from(["float32", "float16"])))
    return draw(strided_copies(x)), x.astype(f32)


def draw_rounding(data, to):
    return "half_away" if isinstance(to, str) or oracle.is_float(to.dtype) else data.draw(rules)


@hypothesis_settings
@given(shapes, generators, st.data())
def test_quantize(device, shape, rng, data):
    x, params = data.draw(strided_copies(generate_values(rng, shape))), data.draw(parameters(shape))
    rule = draw_rounding(data, params)
    expected = oracle.encode(x, params, rule)
    out = None if "4" in params.dtype.split("_")[0] else data.draw(st.none() | strided_copies(np.zeros_like(expected)))

    assert_same(qt.quantize(x, params, rounding=rule, out=out, device=device).codes, expected)


@hypothesis_settings
@given(st.floats(width=32, allow_nan=False, allow_infinity=False).filter(bool), st.integers(-128, 127), rules)
def test_quantize_near_ties_at_any_scale(device, scale, zero_point, rule):
    params = qt.QParams("int8", scale, zero_point)
    x = samples.generate_near_ties(params)

    assert_same(qt.quantize(x, params, rounding=rule, device=device).codes, oracle.quantize(x, params, rule))


@hypothesis_settings
@given(shapes, st.data())
def test_slices_and_transpositions_in_sequence(device, shape, data):
    t, values = data.draw(tensors(shape))
    for _ in range(2):
        index = data.draw(arrays.basic_indices(t.shape, allow_newaxis=True))
        t, values = t[index], np.asarray(values[index])
        axes = data.draw(st.permutations(range(t.ndim)))
        t, values = t.transpose(axes), values.transpose(axes)

    assert_same(qt.dequantize(t, device=device), values)
    assert_same(qt.dequantize(qt.QTensor(t.codes, t.params, t.shape), device=device), values)


@hypothesis_settings
@given(
    shapes, st.sampled_from([("multiply", operator.mul), ("add", operator.add), ("subtract", operator.sub)]), st.data()
)
def test_arithmetic(device, shape, operation, data):
    (a, x), (b, y) = data.draw(tensors(shape)), data.draw(operands(shape))
    to = data.draw(parameters(shape) | st.sampled_from(["float32", "bfloat16"]))
    rule = draw_rounding(data, to)
    expected = oracle.encode(oracle.suppress_float_warnings(operation[1])(x, y), to, rule)

    assert_call_and_plan(expected, getattr(qt, operation[0]), a, b, to=to, rounding=rule, device=device)


# A name, the number of operands, and the NumPy equivalent. Those without a name are Python's operators.
OPERATIONS = [
    *((None, 2, function) for function in (operator.add, operator.sub, operator.mul, operator.truediv)),
    *((None, 1, function) for function in (operator.neg, abs)),
    (None, 2, lambda a, b: (a < b) * f32(1)),
    *((name, 1, function) for name, function in oracle.EXACT_ACTIVATIONS.items()),
    ("minimum", 2, lambda a, b: np.where(np.isnan(b) | (b < a), b, a)),
    ("maximum", 2, lambda a, b: np.where(np.isnan(b) | (b > a), b, a)),
    ("where", 3, np.where),
]
# Each operation takes its operands from the values so far, counting back from the last.
formulas = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.tuples(*[st.integers(1, 4)] * 3)), min_size=1, max_size=8)
constants = st.sampled_from([0.5, -3, 0.1, 0]) | st.floats(width=32)


@oracle.suppress_float_warnings
def evaluate_formula(formula, values, is_traced):
    for (name, operand_count, numpy_function), distances in formula:
        function = getattr(qt, name) if is_traced and name else numpy_function
        values = [*values, function(*(values[-distance] for distance in distances[:operand_count]))]
    return values[-1]


def check_formula(formula, numbers, inputs, values, to, rule, device):
    fused = qt.fuse(lambda *traced: evaluate_formula(formula, traced, is_traced=True))
    result = evaluate_formula(formula, np.broadcast_arrays(*map(f32, numbers), *values), is_traced=False)

    assert_call_and_plan(oracle.encode(result, to, rule), fused, *numbers, *inputs, to=to, rounding=rule, device=device)


@hypothesis_settings
@given(formulas, constants, shapes, st.data())
def test_fused_formulas_over_any_formats(device, formula, number, shape, data):
    inputs, values = zip(data.draw(operands(shape)), data.draw(operands(shape)), data.draw(tensors(shape)), strict=True)
    to = data.draw(parameters(shape) | st.just("float32"))

    check_formula(formula, [number], inputs, values, to, draw_rounding(data, to), device)


@hypothesis_settings
@given(formulas, st.tuples(constants, constants), generators, rules)
def test_fused_formulas_on_all_pairs_of_codes(device, formula, numbers, rng, rule):
    codes = samples.generate_all_pairs(samples.generate_all_codes("int8"), samples.generate_all_codes("uint8"))
    *input_params, to = (generate_params(rng, name) for name in ("int8", "uint8", "int8"))
    inputs, values = (list(map(function, codes, input_params)) for function in (make_tensor, oracle.dequantize))

    check_formula(formula, numbers, inputs, values, to, rule, device)

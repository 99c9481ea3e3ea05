"""Each optimization pass applies to the formulas that it targets, and leaves a valid graph."""

import itertools

import numpy as np
import pytest

import quantal as qt
from quantal.backends.cpu import CpuBackend, generate_program_ir
from quantal.backends.cpu.accessors import direct, staged, transposed
from quantal.backends.cpu.kernel import configure_kernel
from quantal.backends.cpu.reciprocal import ignores_subnormals
from quantal.backends.cpu.reciprocal_hoisting import ReciprocalHoisting
from quantal.backends.cpu.target_selection import TARGETS
from quantal.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from quantal.engine.devices import get_cpu_backend
from quantal.graph.alignment import propagate_alignment
from quantal.graph.expr import Expr, literal
from quantal.graph.linear_fit import generate_linear_fits
from quantal.graph.printer import format_program
from quantal.graph.program import Output, Program, get_plain_storage, read_input
from quantal.graph.verifier import InvalidProgramError, verify_program

import oracle
from support import assert_same

TARGETS_BY_NAME = {target.name: target for target in TARGETS}
AVX2 = TARGETS_BY_NAME["avx2"]
SHAPE = (256, 256)
X = np.zeros(SHAPE, np.float32)
CODE_PAIRS = np.indices(SHAPE).astype(np.int8)
A, B = map(qt.QTensor, CODE_PAIRS, [qt.QParams("int8", 0.02137, -3), qt.QParams("int8", 0.03119, 5)])
TO = qt.QParams("int8", 0.04713, 7)


@pytest.fixture(autouse=True)
def use_avx2_costs(monkeypatch):
    """Specialization selects by cost, which would otherwise depend on the host."""
    monkeypatch.setattr(get_cpu_backend(), "estimate_lookup_cost", AVX2.estimate_lookup_cost)
    monkeypatch.setattr(get_cpu_backend(), "fma_cost", 1)


def schedule_call(operator, *inputs, **options):
    (scheduled,) = qt.plan(operator, *inputs, **options).programs
    return scheduled


def format_prepared(scheduled, target=AVX2):
    """The listing of the program after the target's passes."""
    config = configure_kernel(scheduled.program, scheduled.nest, target)
    prepared = target.prepare(scheduled.program, config.count_input_values(scheduled.program), config.lane_count)
    verify_program(scheduled.program)
    verify_program(prepared)
    return format_program(prepared)


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("rounding", ["half_away", "half_even"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4"])
def test_quantization_speculates_on_its_division(dtype, rounding, target):
    scheduled = schedule_call(qt.quantize, X, qt.QParams(dtype, 0.1, 1), rounding=rounding)

    assert "guarded[8]" in format_prepared(scheduled, TARGETS_BY_NAME[target])
    assert ignores_subnormals(scheduled.program.outputs[0].value)


def test_a_quantized_quotient_speculates_on_both_divisions():
    assert "guarded[16]" in format_prepared(schedule_call(qt.fuse(lambda x: x / 255), X, to=TO))


def test_the_avx512_slow_path_corrects_the_quotient_instead_of_dividing():
    scheduled = schedule_call(qt.quantize, X, TO)

    assert "div[bounded_divisor]" in format_prepared(scheduled)
    assert "div[bounded_divisor]" not in format_prepared(scheduled, TARGETS_BY_NAME["avx512"])


def test_reciprocals_are_hoisted_for_channels_last():
    scheduled = schedule_call(qt.quantize, X, qt.QParams("int8", np.arange(1, 257), axis=1))

    hoisted = ReciprocalHoisting(scheduled.program, scheduled.nest, AVX2).program

    verify_program(hoisted)
    assert len(hoisted.inputs) == len(scheduled.program.inputs) + 1 and "guarded" in format_program(hoisted)


def test_quantization_narrows_in_lane_order():
    assert "saturate[from_in_lane_order]" in format_prepared(schedule_call(qt.quantize, X, TO))


@pytest.mark.parametrize(
    "operator, segment_count, function",
    [
        (qt.requantize, 1, lambda x: x),
        (qt.relu, 1, lambda x: np.maximum(x, 0)),
        (qt.leaky_relu, 2, lambda x: np.where(x > 0, x, x * np.float32(0.01))),
    ],
)
def test_piecewise_linear_functions_become_linear_fits(operator, segment_count, function):
    listing = format_prepared(schedule_call(operator, A, to=TO))

    assert listing.count("mul_high") == listing.count("join[in_lane_order]") == segment_count
    assert "float32" not in listing
    expected = oracle.quantize(function(oracle.dequantize(A.codes, A.params)), TO)
    assert_same(qt.plan(operator, A, to=TO)().codes, expected)


def test_linear_fits_accept_degenerate_tables(rng):
    index = read_input(0, get_plain_storage(UINT8))
    for step_index, height in itertools.product([0, 1, 2, 3, 128, 253, 254, 255], [1, 2, 200]):
        table = np.where(np.arange(256) > step_index, height, 1).astype(np.uint8)
        for variant in (table, table + (np.arange(256) > step_index + 1), rng.permutation(table)):
            assert all(fit.dtype is UINT8 for fit in generate_linear_fits(variant, index, UINT8))


@pytest.mark.parametrize("operator", [qt.logistic, qt.tanh, qt.gelu, qt.hard_swish])
def test_activations_of_8_bit_codes_become_tables(operator):
    assert "lookup[256 entries]" in format_prepared(schedule_call(operator, A, to=qt.QParams("int8", 0.011)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("operator, function", [(qt.add, np.add), (qt.subtract, np.subtract)])
def test_a_sum_becomes_one_dot_product(operator, function, dtype):
    a, b = (qt.QTensor(t.codes.view(dtype), qt.QParams(dtype, t.params.scale, 9)) for t in (A, B))
    listing = format_prepared(schedule_call(operator, a, b, to=TO))

    assert (listing.count("dot_bytes"), listing.count("fma")) == (1, 1)
    expected = oracle.quantize(function(*(oracle.dequantize(t.codes, t.params) for t in (a, b))), TO)
    assert_same(qt.plan(operator, a, b, to=TO)().codes, expected)


def test_a_product_multiplies_in_16_bits_and_folds_its_scales():
    listing = format_prepared(schedule_call(qt.multiply, A, B, to=TO))

    assert "int16 = mul " in listing and listing.count("float32 = ") == 4  # Gain, offset, conversion and fma.


def test_a_product_with_ties_multiplies_by_a_split_reciprocal():
    a, b = qt.QTensor(A.codes, qt.QParams("int8", 0.02, -3)), qt.QTensor(B.codes, qt.QParams("int8", 0.03, 5))
    to = qt.QParams("int8", 0.05, 7)
    listing = format_prepared(schedule_call(qt.multiply, a, b, to=to))

    assert "div" not in listing and "join[in_lane_order]" in listing
    expected = oracle.quantize(oracle.dequantize(a.codes, a.params) * oracle.dequantize(b.codes, b.params), to)
    assert_same(qt.plan(qt.multiply, a, b, to=to)().codes, expected)


def test_a_scaled_product_of_pixels_needs_no_float64():
    a, b = CODE_PAIRS.view(np.uint8)

    assert "float64" not in format_prepared(schedule_call(qt.multiply, a, b, scale=0.3))
    expected = np.minimum(np.floor(a.astype(float) * b * 0.3 + 0.5), 255).astype(np.uint8)
    assert_same(qt.plan(qt.multiply, a, b, scale=0.3)(), expected)


@pytest.mark.parametrize(
    "x, granularity, slot, accessor_type, stride",
    [
        (X, {"axis": 0}, 1, direct.UniformAccessor, 0),
        (X, {"axis": 1}, 1, direct.ReusedAccessor, 0),
        (X, {"block": (1, 64)}, 1, direct.BlockedAccessor, 0),
        (np.zeros((99, 9), np.float32), {"axis": 0}, 1, direct.PermutedAccessor, 0),
        (np.zeros((99, 3), np.float32), {"axis": 1}, 1, staged.PeriodicAccessor, 0),
        (X[:, ::2], {"axis": 0}, 0, staged.StridedAccessor, 2),
        (X.T, {"axis": 0}, 0, transposed.TransposedAccessor, 0),
    ],
)
def test_each_layout_gets_its_accessor(x, granularity, slot, accessor_type, stride):
    grid = x.shape[granularity["axis"]] if "axis" in granularity else np.array(x.shape) // granularity["block"]
    params = qt.QParams("int8", np.arange(1, np.prod(grid) + 1).reshape(grid), **granularity)
    scheduled = schedule_call(qt.quantize, x, params, out=np.empty(x.shape, np.int8))

    pattern = configure_kernel(scheduled.program, scheduled.nest, AVX2).patterns[slot]

    assert (pattern.accessor_type, pattern.stride) == (accessor_type, stride)


def test_packed_codes_are_loaded_as_vectors():
    scheduled = schedule_call(qt.dequantize, qt.quantize(X, qt.QParams("int4", 1)))

    assert "load <16 x i8>" in generate_program_ir(scheduled.program, scheduled.nest, AVX2)


@pytest.mark.parametrize("target", [target for target in TARGETS if not target.base_name], ids=lambda t: t.name)
def test_every_target_compiles_its_own_primitives(target):
    filters = np.zeros((999, 9), np.float32), qt.QParams("int8", np.arange(1, 1000), axis=0)
    calls = [
        schedule_call(qt.quantize, *filters),
        schedule_call(qt.add, A, B, to=TO),
        schedule_call(qt.leaky_relu, A, to=TO),
        schedule_call(qt.logistic, A.T, to=TO, out=np.empty(SHAPE, np.int8)),
    ]
    for scheduled in calls:
        format_prepared(scheduled, target)
        assert "kernel" in CpuBackend(target).get_kernel_source(scheduled.program, scheduled.nest)


@pytest.mark.parametrize("op", ["mul", "shl", "shr", "and"])
def test_alignment_analysis_agrees_with_integer_arithmetic(op):
    function = {"mul": int.__mul__, "shl": int.__lshift__, "shr": int.__rshift__, "and": int.__and__}[op]
    checked_count = 0
    for offsets, alignment, operand in itertools.product([(0, 1, 3), (5,), (-2, -1), (6, 9)], [1, 4, 16], range(20)):
        if result := propagate_alignment(op, offsets, alignment, operand):
            for base in range(0, 40 * alignment, alignment):
                new_base = 0 if result.base_addend is None else function(base + result.base_addend, operand)
                assert new_base % result.alignment == 0
                assert [new_base + offset for offset in result.offsets] == [
                    function(base + o, operand) for o in offsets
                ]
            checked_count += 1
    assert checked_count > 100


INT8_STORAGE = get_plain_storage(INT8)
CODE = read_input(0, INT8_STORAGE)


def test_the_printer_lists_each_node_once():
    total = CODE + 1

    assert format_program(Program([INT8_STORAGE], [Output(total * total, INT8_STORAGE, "max")])).splitlines() == [
        "%0: int8 = input[0]",
        "%1: int8 = add %0, 1",
        "%2: int8 = mul %1, %1",
        "output[0] max= %2",
    ]


@pytest.mark.parametrize(
    "value, message",
    [
        (Expr("add", INT8, (CODE, literal(1, INT16))), r"add\(int8, int16\)"),
        (Expr("sqrt", INT8, (CODE,)), r"sqrt\(int8\)"),
        (Expr("add", INT8, (CODE,)), r"add\(int8\)"),
        (CODE / CODE, r"div\(int8, int8\)"),
        (read_input(1, INT8_STORAGE), "attribute 1"),
        (Expr("literal", INT8, (), 200), "attribute 200"),
        (Expr("to_integer", INT32, (CODE.cast(FLOAT32),), "up").cast(INT8), "attribute 'up'"),
        (CODE.cast(INT16), r"output\[0\] has type int16"),
    ],
)
def test_the_verifier_names_the_invalid_node(value, message):
    with pytest.raises(InvalidProgramError, match=message):
        verify_program(Program([INT8_STORAGE], [Output(value, INT8_STORAGE)]))

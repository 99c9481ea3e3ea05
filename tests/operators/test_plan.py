"""Plans, Specs, and repeated calls."""

import itertools

import numpy as np
import pytest

import quantal as qt

import oracle
from samples import generate_codes, generate_params, generate_tensor, generate_values, get_array
from support import assert_same

f32 = np.float32
TO = qt.QParams("int8", 0.7, -3)


def test_a_step_reads_and_writes_the_bound_buffers(rng, device):
    (a, _), (b, y), out = (
        generate_tensor(rng, "int8", (99,)),
        generate_tensor(rng, "int8", (99,)),
        np.empty(99, np.int8),
    )
    step = qt.plan(qt.multiply, a, b, to=TO, out=out, device=device)
    for _ in range(3):
        a.codes[:] = generate_codes(rng, "int8", 99)
        result = step()
        assert result.codes is out and result.params == TO
        assert_same(out, oracle.quantize(oracle.dequantize(a.codes, a.params) * y, TO))


def test_planning_writes_nothing(device):
    out = np.full(3, 9, np.int8)

    qt.plan(qt.quantize, f32([1, 2, 3]), TO, out=out, device=device)

    assert out.tolist() == [9, 9, 9]


def test_a_step_on_other_inputs_uses_their_parameters_and_does_not_write_the_bound_out(rng, device):
    (a, _), out = generate_tensor(rng, "int8", (99,)), np.zeros(99, np.int8)
    step = qt.plan(qt.requantize, a, to=TO, out=out, device=device)
    (b, y), other = generate_tensor(rng, "int8", (198,)), np.zeros(99, np.int8)

    assert_same(step(b[::2]).codes, oracle.quantize(y[::2], TO))
    assert step(b[:99], out=other).codes is other
    assert_same(other, oracle.quantize(y[:99], TO))
    assert not out.any()


def test_without_out_each_step_has_its_own_result(device):
    step = qt.plan(qt.relu, f32([-1, 2]), device=device)

    assert not np.shares_memory(step(), step())


@pytest.mark.parametrize(
    "x", [[1.0, 2.0], np.array([1, 2], ">f4"), np.zeros(2, "i1,f4")["f1"]], ids=["list", "big-endian", "field"]
)
def test_an_input_that_must_be_copied_is_read_again_by_each_step(x, device):
    step = qt.plan(qt.dequantize, x, out=np.empty(2, f32), device=device)
    x[0] = 7

    assert step()[0] == 7


def test_a_plan_freezes_captured_numbers(device):
    gain = 2
    step = qt.plan(qt.fuse(lambda x: x * gain), f32([1, 2]), device=device)
    gain = 3

    assert (step().tolist(), step(f32([5, 6])).tolist()) == ([2, 4], [10, 12])


def test_a_plan_whose_out_overlaps_its_input(device):
    x = np.arange(100, dtype=f32)
    step = qt.plan(qt.add, x[:-1], 10, out=x[1:], device=device)

    step()

    assert_same(x, f32([0, *range(10, 109)]))


def test_a_plan_from_specs_reports_its_result_and_runs_on_data(rng, device):
    (a, x), (b, y) = generate_tensor(rng, "int4", (4, 64), block=(1, 32)), generate_tensor(rng, "uint8", (64,))

    step = qt.plan(qt.add, qt.Spec(a.shape, a.params), qt.Spec(64, b.params), to=TO, device=device)

    assert step.spec == qt.Spec((4, 64), TO)
    assert_same(step(a, b).codes, oracle.quantize(x + y, TO))
    assert qt.plan(qt.add, qt.Spec(3, "uint8"), qt.Spec((2, 1), "int8"), device=device).spec == qt.Spec((2, 3), "int16")


@pytest.mark.parametrize(
    "to, out, dtype, shape",
    [("float8_e5m2", (4,), "float8_e5m2", (4,)), (qt.QParams("int4", 1), (2, 1), "uint8", (2,))],
    ids=["fp8", "int4"],
)
def test_a_new_result_does_not_depend_on_the_planned_out(to, out, dtype, shape, device):
    x = f32([1, 2, 3, 4])
    step = qt.plan(qt.relu, x, to=to, out=np.empty(out, np.uint8), device=device)

    result = get_array(step(x))

    assert (result.dtype.name, result.shape, step.spec) == (dtype, shape, qt.Spec(4, to))


def test_a_step_takes_any_number_that_keeps_the_result_type(device):
    pixels = np.uint8([1, 2])

    assert qt.plan(qt.add, f32(pixels), 1, device=device)(f32(pixels), 0.5).tolist() == [1.5, 2.5]
    assert qt.plan(qt.add, pixels, 1, to="float32", device=device)(pixels, 0.5).tolist() == [1.5, 2.5]
    assert_same(qt.plan(qt.add, pixels, 1, device=device)(pixels, 300), np.uint8([255, 255]))


def test_a_spec_allocates_no_memory(device):
    assert qt.plan(qt.quantize, qt.Spec((2**20, 2**20), "float16"), TO, device=device).spec.shape == (2**20, 2**20)


def test_the_code_of_a_specialized_plan_has_no_division():
    def has_division(operator, name, inputs=1):
        return "div" in qt.plan(operator, *[qt.Spec(999, qt.QParams(name, 0.0371, 2))] * inputs, to=TO).code()

    assert has_division(qt.logistic, "int16") and not has_division(qt.logistic, "int8")
    assert has_division(qt.multiply, "int16", 2) and not has_division(qt.multiply, "int8", 2)


@pytest.mark.parametrize("name, inputs", [("hard_swish", 1), ("requantize", 1), ("multiply", 2)])
def test_results_stay_the_same_after_specialization(name, inputs, rng, device):
    """Two sets of parameters alternate, so that using one's specialized kernel for the other would fail."""
    definition = {
        "hard_swish": oracle.EXACT_ACTIVATIONS["hard_swish"],
        "requantize": np.positive,
        "multiply": np.multiply,
    }
    cases = []
    for to in (generate_params(rng, "int8"), generate_params(rng, "int8")):
        tensors, values = zip(*(generate_tensor(rng, "int8", (2**18,)) for _ in range(inputs)), strict=True)
        cases.append((tensors, to, oracle.quantize(definition[name](*values), to)))
    for tensors, to, expected in cases * 40:
        assert_same(getattr(qt, name)(*tensors, to=to, device=device).codes, expected)


def test_calls_that_differ_in_one_property_have_separate_cache_entries(rng, device):
    """All have one shape and the same scales, so two collide if a cache key omits any other property."""
    x, scales = np.abs(generate_values(rng, (4, 4))) * 4, [0.5, 1, 2, 4]
    inputs = [x, x.T, x[::-1], x.astype(np.float16), x.astype(">f4"), x.astype(np.int32), x.astype(np.uint32)]
    targets = [
        *(qt.QParams(name, 0.5) for name in ("int8", "uint8")),
        qt.QParams("int8", 0.5, 1),
        qt.QParams("int8", 0.5, qmax=9),
        qt.QParams("int8", 0.5, qmax=10),
        *(qt.QParams("int8", scales, zero_point, axis=axis) for zero_point in (0, [0, 1, 2, 3]) for axis in (0, 1)),
    ]
    calls = [(array, targets[0], None) for array in inputs] + [(x, to, None) for to in targets]
    calls += [(x, targets[0], out) for out in (np.empty((4, 4), np.int8), np.empty((4, 4), np.int8).T)]
    for pair in itertools.permutations(calls, 2):
        for array, to, out in pair:
            assert_same(qt.quantize(array, to, out=out, device=device).codes, oracle.quantize(array, to))

"""The interface between operators and the dispatcher, tested with small operators of several launches."""

import gc
import math
import operator
import tracemalloc

import numpy as np
import pytest

import quantal as qt
from quantal.backends.base import Status
from quantal.caches import BoundedCache
from quantal.dispatch import Call, Operator, dispatcher, operator_function
from quantal.dtypes import FLOAT32
from quantal.formulas.codec import decode, encode
from quantal.slicing import View

import oracle
from samples import generate_tensor, generate_values
from support import assert_same, import_peer


def convert_element(x, *, to):
    return encode(decode(x), to, "half_away")


def define_operator(lower):
    definition = Operator(lower.__name__, lower)

    @operator_function
    def function(*inputs, to=None, out=None, **options):
        return Call(definition.with_options(**options), inputs, to, out)

    return function


@define_operator
def concatenate_vectors(lowering, a, b):
    output = lowering.create_output((a.shape[0] + b.shape[0],), lowering.to or a.quantization or FLOAT32)
    (stride,) = output.descriptor.view.strides
    for part, start in ((a, 0), (b, a.shape[0])):
        lowering.launch_elementwise(
            convert_element, [part], output.with_view(View(part.shape, (stride,), start * stride))
        )
    return output


def create_dot_operator(setup_calls):
    def pack_weights(weights, packed):
        setup_calls.append(weights)
        packed[...] = weights.T
        return Status.DONE

    def multiply(x, packed, out):
        out[...] = x @ packed
        return Status.DONE

    @define_operator
    def compute_dot(lowering, x, weights):
        packed = lowering.create_scratch(FLOAT32, weights.shape[::-1])
        output = lowering.create_output(weights.shape[:1], FLOAT32)
        lowering.launch(pack_weights, weights.data, packed, is_setup=True)
        lowering.launch(multiply, x.data, packed, output.data)
        return output

    return compute_dot


@define_operator
def quantize_rows(lowering, x):
    def compute_params(values, scale, zero_point):
        scale[...], zero_point[...] = np.abs(values).max(axis=1) / 127, 0
        return Status.DONE

    params = lowering.create_params(qt.QParams("int8", np.ones(x.shape[0]), axis=0).scheme)
    output = lowering.create_output(x.shape, params)
    lowering.launch(compute_params, x.data, params.scale, params.zero_point)
    lowering.launch_elementwise(convert_element, [x], output)
    return output


def test_launches_write_regions_of_one_output(device):
    a, b = qt.QTensor([2, 4], qt.QParams("int8", 0.5)), np.array([3, 4, 5], ">f4")

    result = concatenate_vectors(a, b, device=device)

    assert result.params is a.params and result.codes.tolist() == [2, 4, 6, 8, 10]


@pytest.mark.parametrize(
    "run_call", [operator.call, lambda *args, **kwargs: qt.plan(*args, **kwargs)()], ids=["call", "plan"]
)
def test_out_may_overlap_an_input_of_a_later_launch(run_call):
    x = np.arange(6, dtype=np.float32)

    assert run_call(concatenate_vectors, x[3:], x[:3], out=x) is x
    assert x.tolist() == [3, 4, 5, 0, 1, 2]


def test_a_plan_runs_setup_once_and_a_call_runs_it_each_time():
    setup_calls, weights, x = [], np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([1, 1])
    compute_dot = create_dot_operator(setup_calls)
    step = qt.plan(compute_dot, x, weights)

    assert [step().tolist(), step(2 * x).tolist(), step(x, weights).tolist()] == [[3, 7, 11], [6, 14, 22], [3, 7, 11]]
    assert len(setup_calls) == 1
    assert step(x, -weights).tolist() == compute_dot(x, -weights).tolist() == [-3, -7, -11]
    assert len(setup_calls) == 3


def test_a_layer_plan_keeps_its_packed_weights_for_inputs_with_new_scales(lowerings, rng):
    weights, _ = generate_tensor(rng, "int8", (8, 16), axis=0)
    first, second = (qt.quantize_dynamic(generate_values(rng, (4, 16)), "int8", axis=0, symmetric=True) for _ in "ab")
    step = qt.plan(qt.matmul, first, weights.T, to="float32")
    lowerings.clear()

    result = step(second)

    assert not lowerings
    assert_same(result, qt.matmul(second, weights.T, to="float32"))


def test_a_result_that_keeps_the_parameters_of_its_input_has_those_of_each_step():
    a, b, other = (qt.QTensor([2], qt.QParams("int16", scale)) for scale in (1, 2, 4))

    assert qt.plan(concatenate_vectors, a, b)(other, b) == qt.QTensor([2, 1], other.params)


def test_a_plan_from_specs_runs_setup_in_each_step():
    step = qt.plan(create_dot_operator([]), qt.Spec(2, "float32"), qt.Spec((1, 2), "float32"))

    assert [step(np.float32([1, 1]), np.float32([[1, n]])).item() for n in (2, 3)] == [3, 4]


def test_launches_of_a_plan_run_on_its_bound_arrays():
    x, weights, out = np.float32([1, 1]), np.float32([[1, 2]]), np.zeros(1, np.float32)
    step = qt.plan(create_dot_operator([]), x, weights, out=out)
    x[0], weights[0, 1] = 5, 10

    assert not any(map(operator.call, step.launches)) and out.item() == 7
    assert not any(map(operator.call, step.setup_launches + step.launches)) and out.item() == 15
    with pytest.raises(qt.QuantalError, match="no bound launches"):
        qt.plan(qt.relu, x).launches  # noqa: B018


def test_only_parameters_that_the_lowering_reads_cause_another_lowering():
    lowered_scales = []

    @define_operator
    def add_scale_of_b(lowering, a, b):
        lowered_scales.append(total := float(b.params.scale.sum()))
        output = lowering.create_output(a.shape, FLOAT32)
        lowering.launch_elementwise(lambda x, to: decode(x) + total, [a], output)
        return output

    def run_call(a_scale, b_scales):
        a, b = qt.QTensor([1], qt.QParams("int8", a_scale)), qt.QTensor([0, 0], qt.QParams("int8", b_scales, axis=0))
        return add_scale_of_b(a, b).item()

    assert [run_call(1, [1, 2]), run_call(2, [1, 2]), run_call(2, [1, 4]), run_call(1, [1, 2])] == [4, 5, 7, 4]
    assert lowered_scales == [3, 5]


def test_parameters_that_kernels_compute_work_like_any_others():
    x = np.float32([[127, 1], [-254, 2]])
    expected_params = qt.QParams("int8", [1, 2], axis=0)
    step = qt.plan(quantize_rows, x, out=np.empty((2, 2), np.int8))

    for result in (quantize_rows(x), step()):
        assert result.params == expected_params and hash(result.params) == hash(expected_params)
        assert_same(qt.dequantize(result), x)
        assert_same(qt.dequantize(result[1]), x[1])
        assert_same(qt.dequantize(result, runtime="onnxruntime"), x)
        assert qt.quantize(x, result.params).codes.tolist() == [[127, 1], [-127, 1]]
    assert qt.plan(qt.quantize, x, result.params).spec == qt.Spec((2, 2), expected_params)
    x *= 2
    assert (step().params.scale.tolist(), result.params.scale.tolist()) == ([2, 4], [1, 2])


def test_computed_scales_that_are_not_finite_raise_when_they_are_read():
    result = quantize_rows(np.float32([[np.inf, 1]]))

    with pytest.raises(qt.QuantalError, match="NaN or infinity"):
        result.params.scale  # noqa: B018


@pytest.fixture
def lowerings(monkeypatch):
    """The names of the operators that are lowered from now on."""
    names, lower_call = [], dispatcher._lower_call
    monkeypatch.setattr(dispatcher, "_lower_call", lambda call: names.append(call.operator.name) or lower_call(call))
    return names


def test_new_shapes_scales_and_rows_are_not_lowered_again(lowerings, rng):
    table, table_values = generate_tensor(rng, "int8", (9, 40), axis=0)
    for index, shape in enumerate([(50,), (51,), (3, 7), (1,), (2, 1, 300)]):
        x, params = generate_values(rng, shape), qt.QParams("int16", 0.01 * (index + 1), index)

        tensor = qt.quantize(x, params)

        assert_same(tensor.codes, oracle.quantize(x, params))
        assert_same(qt.dequantize(tensor), oracle.dequantize(tensor.codes, params))
        assert_same(qt.multiply(x, index + 0.5), x * np.float32(index + 0.5))
        assert_same(qt.dequantize(table[index]), table_values[index])
        assert not (index and lowerings)
        lowerings.clear()


@pytest.mark.slow
def test_torch_tensors_of_new_shapes_are_not_lowered(lowerings):
    torch, params = import_peer("torch"), qt.QParams("int8", 0.5, 1)
    for index, shape in enumerate([(40,), (41,), (42,), (3, 5), (1,), (2, 1, 9)]):
        x = torch.arange(math.prod(shape), dtype=torch.bfloat16).reshape(shape)

        tensor = qt.quantize(x, params)

        assert torch.equal(tensor.codes, (2 * x + 1).to(torch.int8))
        assert torch.equal(qt.dequantize(tensor), x.float()) and torch.equal(qt.multiply(x, 2), 2 * x)
        assert index < 2 or not lowerings  # The first call of a process also registers the tensor class.
        lowerings.clear()
    matrix = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    assert torch.equal(qt.multiply(matrix.T, 2), 2 * matrix.T) and lowerings == ["multiply"]
    assert all(qt.quantize(x, params) == tensor for _ in range(50)) and lowerings == ["multiply"]


@pytest.mark.slow
def test_a_kernel_for_any_shape_checks_each_torch_tensor(set_threads):
    torch = import_peer("torch")
    x = torch.arange(600_000, dtype=torch.float32).reshape(-1, 10)
    set_threads(2)
    qt.add(x[:9], x[:9]), qt.add(x[:9], x[:9], out=torch.empty(9, 10))

    negated = torch.complex(x[:1, :1], x[:1, 1:2]).conj().imag
    for a, b in [(x, x), (x[:5], x[1:6]), (x[:4].T, x[2:6].T), (x[:3], x[0]), (x[:1], x[:2]), (negated, negated)] * 2:
        assert torch.equal(qt.add(a, b), a + b)
    overlapping = x[:500].clone()
    qt.add(overlapping[:-99], overlapping[:-99], out=overlapping[99:])
    assert torch.equal(overlapping[99:], 2 * x[:401])
    for out in torch.empty(6, 10), torch.empty(7, 10, dtype=torch.int16), torch.empty(7, 10, requires_grad=True):
        with pytest.raises(qt.QuantalError, match="out"):
            qt.add(x[:7], x[:7], out=out)
    tensor = qt.quantize(x[:8], qt.QParams("int8", 1))
    qt.dequantize(tensor)
    tensor.codes.resize_(3)
    with pytest.raises(qt.QuantalError, match="shape"):
        qt.dequantize(tensor)


def test_a_kernel_for_any_shape_is_not_used_on_strided_or_broadcast_arrays():
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    qt.add(x, x)

    for a, b in [(x[:5], x[1:]), (x[:4].T, x[2:].T), (x[:3], x[0]), (x[:1], x[:2]), (x[:, ::2], x[:, 1::2])] * 2:
        assert_same(qt.add(a, b), a + b)
    with pytest.raises(qt.QuantalError, match="do not broadcast"):
        qt.add(x.reshape(5, 12), x.reshape(12, 5))


def test_specialization_counts_the_calls_of_all_shapes(lowerings, rng):
    (tensor, values), to = generate_tensor(rng, "int8", (2**18,)), qt.QParams("int8", 0.0123, -7)
    expected = oracle.quantize(oracle.EXACT_ACTIVATIONS["hard_swish"](values), to)

    for length in range(2**18 - 40, 2**18):
        assert_same(qt.hard_swish(tensor[:length], to=to).codes, expected[:length])

    assert len(lowerings) <= 1
    assert any(key[1] == (tensor.params.key, to.key) for key in dispatcher.variants_by_values)


def test_the_caches_do_not_keep_large_parameters_alive():
    def concatenate_new_tensors(first_scale):
        params = qt.QParams("int8", first_scale + np.arange(2**16), axis=0)
        tensor = qt.QTensor(np.zeros(2**16, np.int8), params)
        assert qt.concatenate([tensor, tensor]).params.scale[2**16] == first_scale

    concatenate_new_tensors(1)
    tracemalloc.start()
    for first_scale in range(2, 12):
        concatenate_new_tensors(first_scale)
    gc.collect()
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert retained_bytes < 2**18


def test_a_cache_evicts_the_least_recently_used_entries():
    cache = BoundedCache(8)
    cache.put("used", 1)
    cache.put("unused", 2)

    for key in range(20):
        assert cache.get("used") == 1
        cache.put(key, 3)

    assert [cache.get("unused"), cache.get(0), cache.get(19)] == [None, None, 3]

"""The gradient of fake_quantize, the operators in torch.ops.quantal, and torch.compile."""

import copy
import re
import runpy
import subprocess
import sys
from functools import partial, wraps
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from support import import_peer

torch = import_peer("torch")
slow = pytest.mark.slow
ROWS = qt.QParams("int8", np.linspace(0.01, 0.03, 6), np.arange(6) * 9 - 20, axis=0)
TENSOR = qt.QParams("uint8", 0.0371, 37, qmax=200)


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request, load_library):
    load_library(f"torch-{request.param}")
    torch.compiler.reset()
    torch.manual_seed(0)
    return request.param


def compile_fully(function, device, **options):
    """On the CPU, Inductor would spend seconds in a C++ compiler."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def assert_same_tensor(actual, expected):
    assert type(actual) is qt.QTensor and actual == expected
    assert torch.equal(qt.dequantize(actual), qt.dequantize(expected))


def compute_value_and_gradient(function, x, gradient):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y, x, gradient)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("params", [TENSOR, ROWS], ids=["tensor", "rows"])
def test_torch_profile_equals_pytorch_in_values_and_gradients(torch_device, params, dtype):
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * np.broadcast_to(params.scale, 6)[:, None]
    near_ties = [(ties.view(np.int32) + step).view(np.float32) for step in range(-3, 4)]
    x = np.hstack([*near_ties, np.tile(np.float32([0, -1e-9, 6e4, -6e4]), (6, 1))])
    x = torch.from_numpy(x).to(torch_device, getattr(torch, dtype))
    gradient, limits = torch.randn_like(x), (params.qmin, params.qmax)

    def fake_quantize_in_pytorch(x):
        if params.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, float(params.scale), params.zero_point, *limits)
        scale, zero_point = (torch.tensor(array, device=x.device) for array in (params.scale, params.zero_point))
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, *limits)

    actual = compute_value_and_gradient(lambda x: qt.fake_quantize(x, params, runtime="torch"), x, gradient)

    torch.testing.assert_close(
        actual, compute_value_and_gradient(fake_quantize_in_pytorch, x, gradient), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "params, rounding, inside, outside",
    [
        (qt.QParams("int4", 0.5, 1), None, [-4.74, 3.24], [-4.75, 3.25]),
        (qt.QParams("int4", 0.5, 1), "half_even", [-4.74, 3.25], [-4.75, 3.26]),
        (qt.QParams("uint8", 1, 0.25), "floor", [-0.25, 255.7], [-0.26, 255.75]),
        (qt.QParams("float4_e2m1fn", 2), None, [-14, 14], [-14.01, 14.01]),
    ],
)
def test_gradient_is_one_where_the_code_is_not_clipped(torch_device, params, rounding, inside, outside):
    x = torch.tensor([*inside, *outside, torch.nan], device=torch_device)

    _, gradient = compute_value_and_gradient(
        lambda x: qt.fake_quantize(x, params, rounding=rounding), x, torch.full_like(x, 3)
    )

    assert gradient.tolist() == [3, 3, 0, 0, 0]


def test_second_derivative_and_calls_without_a_gradient(torch_device):
    x, params = torch.tensor([1.1, 99], device=torch_device, requires_grad=True), qt.QParams("int4", 0.5)

    (first,) = torch.autograd.grad(qt.fake_quantize(x, params).square().sum(), x, create_graph=True)

    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [2, 0]
    with torch.no_grad():
        assert not qt.fake_quantize(x, params).requires_grad
    with pytest.raises(qt.QuantalError, match="cannot flow through out="):
        qt.fake_quantize(x, params, out=torch.empty_like(x))


F = torch.nn.functional
FINE_STEPS = qt.QParams("int8", 2**-4)  # Its range is -8 to 7.9375.
# For each formula over a and b, its PyTorch equivalent if that is spelled differently.
DIFFERENTIABLE_FORMULAS = [
    (lambda a, b: (+a - b) * -a / b + abs(a) + a % b, None),
    (lambda a, b: a * (a // b), lambda a, b: a * (a // b).detach()),
    (lambda a, b: a**3 + b**0.5 + b**-2 + b**-0.5 + a**1 + a**0, None),
    (lambda a, b: a * ((a > b) & ~(a <= 1) | (a == 0) ^ (b != 1)), None),
    (
        lambda a, b: qt.relu(a) + qt.relu6(a) * b + qt.hard_swish(a),
        lambda a, b: a.relu() + F.relu6(a) * b + F.hardswish(a),
    ),
    (lambda a, b: qt.leaky_relu(a) * qt.leaky_relu(alpha=b, x=a), lambda a, b: F.leaky_relu(a) * a.where(a > 0, a * b)),
    (lambda a, b: qt.logistic(a) + qt.tanh(b) + qt.silu(a), lambda a, b: a.sigmoid() + b.tanh() + F.silu(a)),
    (lambda a, b: qt.gelu(a) + qt.gelu(b, "tanh"), lambda a, b: F.gelu(a) + F.gelu(b, approximate="tanh")),
    (lambda a, b: qt.exp(b) + qt.erf(a) + qt.sqrt(b), lambda a, b: b.exp() + a.erf() + b.sqrt()),
    (lambda a, b: qt.minimum(a, b) + 2 * qt.maximum(a, b), lambda a, b: a.minimum(b) + 2 * a.maximum(b)),
    (lambda a, b: qt.where(a > 1, a, b) + qt.clip(a, -b, b), lambda a, b: a.where(a > 1, b) + a.maximum(-b).minimum(b)),
]


@slow
@pytest.mark.parametrize("formula, torch_formula", DIFFERENTIABLE_FORMULAS)
def test_fused_function_with_fake_quantize_has_pytorchs_gradients(torch_device, formula, torch_formula):
    """The two libraries round the steps of a gradient differently, hence the tolerance."""
    x = torch.tensor([[-9, -3.5, -1.02, 0, 0.7, 1, 2, 6, 7.9, 8]], device=torch_device).T.requires_grad_()
    b = torch.tensor([0.3, 1, 2], device=torch_device, requires_grad=True)
    actual = qt.fuse(lambda x, b: formula(qt.fake_quantize(x, FINE_STEPS), b))(x, b)
    expected = (torch_formula or formula)(torch.fake_quantize_per_tensor_affine(x, 2**-4, 0, -128, 127), b)
    gradient = torch.rand_like(actual)

    gradients = [torch.autograd.grad(y, (x, b), gradient, materialize_grads=True) for y in (actual, expected)]

    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize("dtype", [np.float32, ">f4", ml_dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("step", [1, -1])
def test_fused_function_with_a_gradient_copies_numpy_arrays(dtype, step):
    x, gains = torch.ones(2, requires_grad=True), np.array([3, 2][::step], dtype)[::step]

    result = scale_and_round(x, gains, params=FINE_STEPS)
    gains[:] = 0
    result.sum().backward()

    assert x.grad.tolist() == [9, 6]


@slow
def test_a_wrapper_of_an_operator_is_compiled_too():
    @wraps(qt.fake_quantize)
    def round_and_double(x, params):
        return 2 * qt.fake_quantize(x, params)

    params = qt.QParams("int8", 0.25)

    assert compile_fully(lambda x: round_and_double(x, params), "cpu")(torch.tensor([-1, 0.3])).tolist() == [-2, 0.5]


@slow
def test_every_function_has_a_gradient_rule():
    from quantal.integrations.pytorch import gradients
    from quantal.ops import functions

    names = {name for name, value in vars(functions).items() if hasattr(value, "build_call")}

    assert names <= {formula.__name__ for formula in gradients._RULES}


@slow
def test_second_derivative_of_a_fused_function_and_calls_without_a_gradient(torch_device):
    x = torch.tensor([1.1, 99], device=torch_device, requires_grad=True)
    cube = qt.fuse(lambda x: qt.fake_quantize(x, qt.QParams("int4", 0.5)) ** 2 * x)

    (first,) = torch.autograd.grad(cube(x, to="bfloat16").sum(), x, create_graph=True)

    assert first.tolist() == pytest.approx([3.2, 12.25])
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == pytest.approx([6.2, 0])
    assert not swish(x).requires_grad and cube(x, to=TENSOR) == cube(x.detach(), to=TENSOR)
    with torch.no_grad():
        assert not cube(x).requires_grad
    with pytest.raises(qt.QuantalError, match=r"with a gradient, .* takes no"):
        cube(x, out=torch.empty_like(x))


@slow
def test_operators_pass_opcheck(torch_device):
    from quantal.integrations.pytorch import fused

    x, operators = torch.randn(64, 6, device=torch_device).T, torch.ops.quantal
    rows = *(torch.tensor(array, device=torch_device) for array in ROWS.arrays), "int8", 0
    groups = torch.rand(6, 2) + 0.1, torch.tensor(3, dtype=torch.int32), "uint4", None, [1, 32]
    key = fused.register_formula((0,), 0, (("array", 0, ()),), None, None)
    calls = [
        (operators.quantize, x, *rows),
        (operators.quantize, x, *groups),
        (operators.dequantize, operators.quantize(x, *groups), x.shape, "bfloat16", *groups),
        (operators.dequantize, operators.quantize(x, *rows), x.shape, "float32", *rows),
        (operators.dequantize, operators.quantize(x, *groups).reshape(6, 32), x.shape, "float32", *groups),
        (operators.quantize_dynamic, x, "int8", 0),
        (operators.quantize_dynamic, x.contiguous(), "float4_e2m1fn", None, [1, 16]),
        (operators.fake_quantize, x.clone().requires_grad_(), *rows),
        (operators.fake_quantize_backward, x.clone().requires_grad_(), x, *rows, *[None] * 5),
        (operators.fused, key, x.shape, "float16", x.device, [x.clone().requires_grad_()], [], [], [], []),
    ]

    for operator, *arguments in calls:
        assert set(torch.library.opcheck(operator, tuple(arguments)).values()) == {"SUCCESS"}


@slow
@pytest.mark.parametrize(
    "params", [TENSOR, ROWS, qt.QParams("int4", 0.3), qt.BlockFormat("Q8_0")], ids=lambda p: str(p)[:16]
)
def test_compiled_quantize_and_dequantize(torch_device, params):
    def round_trip(x, earlier):
        t = qt.quantize(x * 2, params)
        return t, qt.dequantize(t, torch.bfloat16) + qt.dequantize(earlier), t.codes, t.shape

    compiled = compile_fully(round_trip, torch_device)

    for width in (32, 64, 96):  # The second width makes the shapes symbolic.
        x = torch.randn(6, width, device=torch_device)
        actual, expected = (function(x, qt.quantize(x, params)) for function in (compiled, round_trip))
        assert_same_tensor(actual[0], expected[0])
        torch.testing.assert_close(actual[1:], expected[1:], rtol=0, atol=0)


@slow
def test_new_scales_are_not_compiled_again(torch_device):
    compiled = compile_fully(lambda x, params: qt.dequantize(qt.quantize(x, params)), torch_device)
    x = torch.randn(6, 8, device=torch_device)

    for create_params in (
        lambda scale: qt.QParams("int8", scale, 3),
        lambda scale: qt.QParams("int8", [scale] * 6, axis=0),
    ):
        compiled(x, create_params(1.0))
        with torch.compiler.set_stance("fail_on_recompile"):
            for params in map(create_params, (0.1, 0.2, 0.3)):
                assert torch.equal(compiled(x, params), qt.fake_quantize(x, params))


@slow
@pytest.mark.parametrize("dtype, options", [("float8_e4m3fn", {"axis": 0}), ("uint4", {"block": (1, 32), "qmax": 7})])
def test_compiled_quantize_dynamic(torch_device, dtype, options):
    def round_trip(x):
        t = qt.quantize_dynamic(x, dtype, **options)
        return t, qt.dequantize(t)

    compiled = compile_fully(round_trip, torch_device)

    for row_count in (4, 5, 7):
        x = torch.randn(row_count, 64, device=torch_device, dtype=torch.bfloat16)
        (t, values), (expected, expected_values) = compiled(x), round_trip(x)
        assert torch.equal(values, expected_values)
        for derive in (lambda t: t, lambda t: t[1:], lambda t: t.T, copy.deepcopy):
            assert_same_tensor(derive(t), derive(expected))


@qt.fuse
def scale_and_round(a, b, *, params):
    return qt.fake_quantize(a * b, params) * 3


@slow
def test_compiled_training_step_has_the_eager_gradient(torch_device):
    def fake_quantize_twice(x):
        params = qt.quantize_dynamic(x, "int4", axis=0).params
        return qt.fake_quantize(x, ROWS) + qt.fake_quantize(x * 2, params) * scale_and_round(x[0], x, params=params)

    x, gradient = torch.randn(2, 6, 40, device=torch_device)

    actual = compute_value_and_gradient(compile_fully(fake_quantize_twice, torch_device), x, gradient)

    torch.testing.assert_close(actual, compute_value_and_gradient(fake_quantize_twice, x, gradient), rtol=0, atol=0)


@qt.fuse
def swish(x):
    return x * qt.logistic(x)


@slow
def test_compiled_fused_function(torch_device):
    bias = torch.randn(40, device=torch_device)

    @qt.fuse
    def gate(a, b, *, gain):
        product = qt.fake_quantize(qt.maximum(2 * swish(a) * b, bias), ROWS)
        return qt.where(a > 0, qt.clip(product, -1, 2), qt.leaky_relu(-b, alpha=0.3)) * gain

    def run(a, b):
        return gate(a, b, gain=1.5, to=TENSOR), gate(a + 1, a[0], gain=a[:, :1], to="float16")

    a, b = torch.randn(2, 6, 40, device=torch_device)
    b = qt.quantize_dynamic(b, "int4", block=(1, 8))

    actual, expected = compile_fully(run, torch_device)(a, b), run(a, b)

    assert_same_tensor(actual[0], expected[0])
    assert torch.equal(actual[1], expected[1])


@slow
def test_compiled_graph_holds_the_result_type_of_a_fused_function(torch_device):
    """Inductor's disk cache is keyed by the graph, and a formula's key has another meaning in each process."""
    graphs, x = [], torch.randn(4, device=torch_device)

    actual = torch.compile(swish, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x, to=np.half)

    assert torch.equal(actual, swish(x, to="float16")) and "'float16'" in graphs[0].code


@slow
def test_compiled_calls_take_numpy_types_and_scalars(torch_device):
    x = torch.randn(2, 32, device=torch_device)
    options = {"block": (1, 16), "scale_dtype": "float8_e4m3fn", "global_scale": qt.calibrate_global_scale(x)}

    def convert(x):
        t = qt.quantize_dynamic(x, "float4_e2m1fn", **options)
        return t, qt.dequantize(t, TENSOR), qt.quantize_dynamic(qt.dequantize(t, np.dtype("float16")), np.int8)

    assert compile_fully(convert, torch_device)(x) == convert(x)


@slow
def test_a_plan_distinguishes_the_parameters_of_compiled_calls(torch_device):
    compute_params = compile_fully(lambda x: qt.quantize_dynamic(x, axis=0).params, torch_device)
    first, second = (qt.quantize(x, compute_params(x)) for x in torch.randn(2, 3, 8, device=torch_device))

    assert torch.equal(qt.plan(qt.dequantize, first)(second), qt.dequantize(second))


@slow
def test_other_calls_end_the_graph_and_are_not_compiled(torch_device):
    graphs, x = [], torch.randn(3, 8, device=torch_device)

    def run(x):
        t = qt.quantize(x * 2, qt.calibrate(x, axis=0), out=torch.empty_like(x, dtype=torch.int8))
        return qt.add(t[1:].T, 1, to=qt.QParams("int8", 0.1))

    actual = torch.compile(run, backend=lambda graph, _: graphs.append(graph) or graph)(x)

    assert actual == run(x) and len(graphs) <= 3
    with pytest.raises(Exception, match="Move this call out of the compiled function"):
        compile_fully(lambda x: qt.relu(x), torch_device)(x)


@slow
def test_first_use_may_be_inside_a_compiled_function():
    script = """if True:
        import sys, quantal as qt
        assert "torch" not in sys.modules
        import torch
        round_trip = lambda x: qt.dequantize(qt.quantize_dynamic(x, symmetric=True))
        print(torch.compile(round_trip, fullgraph=True, backend="eager")(torch.tensor([0.6, 127])).tolist())
    """

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.0, 127.0]\n"


@slow
def test_training_example_recovers_the_accuracy(capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_quantized.py"), run_name="__main__")

    unquantized, rounded, trained = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert rounded + 5 < trained and unquantized - 2 < trained


def test_forward_mode_has_the_same_derivative(torch_device):
    x, tangent = torch.linspace(-9, 9, 50, device=torch_device), torch.randn(50, device=torch_device)
    _, expected = compute_value_and_gradient(lambda x: qt.fake_quantize(x, TENSOR), x, tangent)

    with torch.autograd.forward_ad.dual_level():
        y = qt.fake_quantize(torch.autograd.forward_ad.make_dual(x, tangent), TENSOR)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(y).tangent, expected)


def test_fused_gradient_keeps_the_layout_and_the_device(torch_device):
    activate = qt.fuse(lambda x: qt.fake_quantize(qt.relu(x), TENSOR))
    x = torch.randn(2, 3, 4, 5, device=torch_device).to(memory_format=torch.channels_last).requires_grad_()

    with torch.device("meta"):
        y = activate(x)

    assert (y.stride(), y.device) == (x.stride(), x.device) and torch.equal(y, activate(x.detach()))
    assert compile_fully(activate, torch_device)(x).stride() == x.stride()


def test_vmap_is_rejected():
    with pytest.raises(qt.QuantalError, match="no memory"):
        torch.vmap(qt.relu)(torch.ones(2, 3))


def test_compiled_function_takes_numpy_codes_in_inference_mode():
    compiled = compile_fully(lambda x, weights: x + qt.dequantize(weights), "cpu")
    with torch.inference_mode():
        for codes in ([1, 2, 3], [4, -6, 8]):
            weights = qt.QTensor(np.int8(codes), qt.QParams("int8", 0.5))
            assert compiled(torch.ones(3), weights).tolist() == [1 + code / 2 for code in codes]
        weights.codes[0] = 10
        assert compiled(torch.ones(3), weights).tolist() == [6, -2, 5]


def test_compiled_function_runs_in_inference_mode_with_changing_scales(torch_device):
    def round_trip(x, params):
        return qt.dequantize(qt.quantize(x, params)) + qt.fake_quantize(x, TENSOR)

    compiled, x = compile_fully(round_trip, torch_device), torch.randn(6, 9, device=torch_device)
    with torch.inference_mode():
        assert torch.equal(compiled(x, ROWS), round_trip(x, ROWS))
        with torch.compiler.set_stance("fail_on_recompile"):
            for factor in (2, 3):
                params = qt.QParams("int8", ROWS.scale * factor, ROWS.zero_point, axis=0)
                assert torch.equal(compiled(x, params), round_trip(x, params))

"""What the operator tests do not reach: long tensors, GPU-specific arithmetic, and unsupported devices."""

import ctypes

import numpy as np
import pytest

import quantal as qt
from quantal.backends.base import Status
from quantal.backends.gpu.cuda_launch import CAPTURED, OTHER_CONTEXT, create_native_launcher
from quantal.backends.gpu.dialects import CUDA, OPENCL
from quantal.backends.gpu.nest_kernels import render_nest_source
from quantal.backends.gpu.rewrites import compute_quotient
from quantal.engine.devices import select_backend
from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.ops.fuse import elementwise

from support import assert_same, import_peer, require, require_device

SOFTWARE_DIVISION = "opencl+software-division"
divide, divide_by_reciprocal = qt.fuse(lambda a, b: a / b), elementwise(compute_quotient)


def assert_matches_cpu(device, operator, *inputs, **options):
    """Check the plain call, which runs the definition, and a plan, which may run a specialization."""
    expected = operator(*inputs, **options)
    for result in (operator(*inputs, device=device, **options), qt.plan(operator, *inputs, device=device, **options)()):
        assert_same(*(t.codes if isinstance(t, qt.QTensor) else t for t in (result, expected)))


def generate_float_pairs(rng, count):
    """Two arrays with every pair of boundary values, followed by random bits."""
    boundary_bits = np.uint32(
        [0, 1, 2, 3, 0x7FFFFF, 0x800000, 0x800001, 0x3F800000, 0x7F000000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000]
    )
    pairs = np.meshgrid(*[np.concatenate([boundary_bits, boundary_bits | 0x80000000])] * 2)
    return [np.append(side, rng.integers(0, 2**32, count, np.uint32)).view(np.float32) for side in pairs]


def generate_near_midpoint_quotients(sample_step):
    """The significands a and b whose quotient is within 2**-22 ulp of a midpoint m of two floats.

    They solve a * 2**k = m * b + c for an odd m of 25 bits and |c| <= 8.
    """
    for zero_bit_count in range(4):
        odd = np.arange((2**23 >> zero_bit_count) + 1, 2**24 >> zero_bit_count, 2 * sample_step)
        inverse = odd
        for _ in range(4):
            inverse = inverse * (2 - odd * inverse % 2**25) % 2**25
        for c in range(-(8 >> zero_bit_count) | 1, (8 >> zero_bit_count) + 1, 2):
            for k in (24, 25):
                for multiple in range(0, 2**25, 2 ** (k - zero_bit_count)):
                    m = -c * inverse % 2 ** (k - zero_bit_count) + multiple
                    if multiple + 2 ** (k - zero_bit_count) > 2**24:
                        yield (
                            (m * odd + c >> k - zero_bit_count).astype(np.float32),
                            (odd << zero_bit_count).astype(np.float32),
                        )


@pytest.mark.parametrize("sample_step", [64, pytest.param(1, marks=pytest.mark.slow)])
def test_quotient_by_reciprocal_is_exact_near_every_midpoint(sample_step):
    naive_errors = 0
    for a, b in generate_near_midpoint_quotients(sample_step):
        assert np.array_equal(divide_by_reciprocal(a, b), a / b)
        naive_errors += np.count_nonzero(a * (1 / b) != a / b)
    assert naive_errors > 2**23 // sample_step


def test_the_quotient_by_reciprocal_at_every_magnitude():
    a, b = generate_float_pairs(np.random.default_rng(0), 2**20)

    with np.errstate(all="ignore"):
        assert_same(*(np.abs(q).clip(2.0**-64, 2.0**64) for q in (divide_by_reciprocal(a, b), a / b)))
        is_large = np.abs(a / b) > 2.0**-64
        assert_same(np.sign(divide_by_reciprocal(a, b))[is_large], np.sign(a / b)[is_large])


@pytest.mark.parametrize("device", ["opencl", SOFTWARE_DIVISION, "cuda"])
def test_division_and_square_root_are_correctly_rounded(device):
    rng = np.random.default_rng(0)
    near_midpoints = list(map(np.concatenate, zip(*generate_near_midpoint_quotients(2**9), strict=True)))
    # Subnormal quotients are the only ones that can be ties.
    tiny = rng.integers(0, 2**12, 2**16, np.uint32).view(np.float32), rng.integers(1, 64, 2**16).astype(np.float32)
    a, b = map(np.concatenate, zip(generate_float_pairs(rng, 2**20), near_midpoints, tiny, strict=True))
    one_to_four = np.arange(0x3F800000, 0x40800000, dtype=np.uint32).view(np.float32)

    with np.errstate(all="ignore"):
        assert_same(divide(a, b, device=require_device(device)), a / b)
        for x in (a, one_to_four):
            assert_same(qt.sqrt(x, device=device), np.sqrt(x))


@pytest.mark.parametrize("rounding", ["half_away", "half_even", "toward_zero", "floor"])
def test_near_ties_under_scales_of_every_magnitude(gpu, rounding):
    scale = generate_float_pairs(np.random.default_rng(1), 500)[0]
    scale = scale[np.isfinite(scale)]
    with np.errstate(all="ignore"):
        ties = (np.arange(-264, 264, dtype=np.float32) / 2 * scale[:, None]).view(np.int32)
    x = np.concatenate([ties + step for step in (-2, -1, 0, 1, 2)], axis=1).view(np.float32)
    x[:, :4] = np.nan, np.inf, -np.inf, -1e-45

    assert_matches_cpu(gpu, qt.quantize, x, to=qt.QParams("int8", scale, 3, axis=0), rounding=rounding)


def test_products_are_not_fused_with_sums(gpu):
    a, b, c = np.random.default_rng(0).standard_normal((3, 4096), np.float32)

    assert_same(qt.fuse(lambda a, b, c: a * b + c)(a, b, c, device=gpu), a * b + c)


LONG_LAYOUTS = {
    "odd length": ((2**20 + 1029,), {}),
    "NCHW": ((9, 31, 64, 64), {"axis": 1}),
    "NCHW of 7 by 7": ((343, 65, 7, 7), {"axis": 1}),
    "NHWC": ((3, 75, 75, 64), {"axis": 3}),
    "NHWC of 3": ((1, 601, 601, 3), {"axis": 3}),
    "tiles": ((1100, 1008), {"block": (128, 128)}),
    "partial blocks": ((1101, 1002), {"block": (1, 24)}),
}


def generate_params(name, shape, granularity, rng):
    grid = shape[granularity["axis"]] if "axis" in granularity else ()
    grid = -(-np.array(shape) // granularity["block"]) if "block" in granularity else grid
    zero_point = 0 if name.startswith("float") else rng.integers(0, 5, grid)
    return qt.QParams(name, rng.uniform(0.01, 0.3, grid), zero_point, **granularity)


@pytest.mark.parametrize("layout", LONG_LAYOUTS)
@pytest.mark.parametrize("name", ["int8", pytest.param("uint4", marks=pytest.mark.slow)])
def test_tensors_long_enough_to_unroll(gpu, name, layout):
    rng, (shape, granularity) = np.random.default_rng(0), LONG_LAYOUTS[layout]
    x, params = rng.standard_normal(shape, np.float32), generate_params(name, shape, granularity, rng)

    assert_matches_cpu(gpu, qt.quantize, x, to=params)
    assert_matches_cpu(gpu, qt.dequantize, qt.quantize(x, params))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_low_bit_codes_of_every_float16(gpu, name):
    x = np.tile(np.arange(2**16, dtype=np.uint16).view(np.float16), (17, 1))
    params = generate_params(name, x.shape, {"block": (1, 32)}, np.random.default_rng(0))

    assert_matches_cpu(gpu, qt.quantize, x, to=params)
    assert_matches_cpu(gpu, qt.dequantize, qt.quantize(x, params), to="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCK_CODECS)
def test_long_tensors_of_gguf_blocks(gpu, name):
    try:
        BLOCK_CODECS[name].check_dependencies()
    except qt.QuantalError as error:
        require(False, "peers", str(error))
    block_format, shape = qt.BlockFormat(name), (1025, 1024)
    data = np.random.default_rng(0).integers(
        0, 256, 1025 * 1024 // block_format.block_size * block_format.block_bytes, np.uint8
    )

    assert_matches_cpu(gpu, qt.dequantize, qt.QTensor(data, block_format, shape=shape), to="float16")


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_float_codes_near_every_rounding_boundary(gpu, name):
    """Each bfloat16 and its neighbours in float32, times scales of either sign and any magnitude."""
    steps = (np.arange(2**16, dtype=np.int32)[:, None] << 16) + np.int32([-1, 0, 1])
    scale = np.float32([1, -0.3, 7e-41, 3e30, 0])
    with np.errstate(all="ignore"):
        x = steps.view(np.float32).ravel() * np.where(scale, scale, 1)[:, None]
    params = qt.QParams(name, scale, axis=0)

    assert qt.quantize(x, params, device=gpu).codes.tobytes() == qt.quantize(x, params).codes.tobytes()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_every_float_code_decodes(gpu, name):
    t = qt.QTensor(bytes(range(256)), qt.QParams(name, 0.3), shape=(512 if name == "float4_e2m1fn" else 256,))

    assert_matches_cpu(gpu, qt.dequantize, t)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_narrow_float_outputs_are_bit_identical_to_the_cpu(gpu, name):
    x = generate_float_pairs(np.random.default_rng(0), 2**16 + 1)[0]
    x = np.concatenate([x, (x.view(np.uint32) & 0xFFFF9000).view(np.float32)])  # Many are ties.

    actual, expected = qt.dequantize(x, name, device=gpu), qt.dequantize(x, name)

    assert_same(actual, expected)
    assert name == "float16" or actual.tobytes() == expected.tobytes()  # bfloat16 has one NaN on every device.


@pytest.mark.parametrize(
    "shape, name, granularity",
    [
        ((272, 144), "int8", {"axis": 0}),
        ((3, 67, 35), "int8", {"axis": 2}),
        pytest.param((2, 72, 320), "uint4", {"block": (1, 8, 32)}, marks=pytest.mark.slow),
    ],
)
def test_transposed_inputs(gpu, shape, name, granularity):
    rng = np.random.default_rng(0)
    x, params = rng.standard_normal(shape).astype(np.float16), generate_params(name, shape, granularity, rng)
    t, transposed = qt.quantize(x, params), x.mT.copy().mT

    assert_same(qt.quantize(transposed, params, out=np.empty_like(t.codes), device=gpu).codes, t.codes)
    assert_same(qt.dequantize(t, "float16", out=transposed, device=gpu), qt.dequantize(t, "float16"))


def test_lookup_tables_and_verified_approximations(gpu):
    rng = np.random.default_rng(0)
    a, b = (qt.QTensor(rng.integers(-128, 128, 2**20 + 77, np.int8), qt.QParams("int8", s, 5)) for s in (0.021, 0.033))
    to = qt.QParams("uint8", 0.047, 120)

    assert_matches_cpu(gpu, qt.logistic, a, to=to)
    assert_matches_cpu(gpu, qt.multiply, a, b, to=to)
    assert_matches_cpu(gpu, qt.fuse(lambda a, b: qt.gelu(a) * qt.tanh(b)), a, b, to=to)


def test_specialization_does_not_depend_on_how_the_cpu_converts_nan(gpu):
    """x86 converts NaN to the minimum integer, which is this zero point. GPUs convert it to 0."""
    a, b = (qt.QTensor(codes, qt.QParams("int8", 1)) for codes in np.mgrid[-128:128, -128:128].astype(np.int8))

    assert_matches_cpu(gpu, qt.fuse(lambda a, b: qt.sqrt(a + b)), a, b, to=qt.QParams("int8", 0.37, -128))


@pytest.mark.parametrize("rounding", ["half_even", "toward_zero"])
def test_products_of_128_bits(gpu, rounding):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**63), 2**63, (2, 5000)) >> rng.integers(0, 64, (2, 5000))

    for shift in (1, 63, 64, 100):
        assert_matches_cpu(gpu, qt.multiply, a, b, scale=2.0**-shift, rounding=rounding)


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(gpu):
    rng, shape = np.random.default_rng(0), (2**15 + 3, 2**16)
    row, scale = rng.standard_normal(shape[1], np.float32), rng.uniform(0.01, 0.03, shape[0])
    params = qt.QParams("int8", scale, axis=0)

    t = qt.quantize(np.broadcast_to(row, shape), params, device=gpu)
    qt.add(t.codes, 1, overflow="wrap", out=t.codes, device=gpu)

    for first in range(0, shape[0], 2048):
        part = qt.QParams("int8", scale[first : first + 2048], axis=0)
        expected = qt.quantize(np.broadcast_to(row, (part.scale.size, row.size)), part).codes + np.int8(1)
        assert np.array_equal(t.codes[first : first + 2048], expected)


def render_source(dialect, operator, *inputs, **options):
    scheduled = qt.plan(operator, *inputs, **options).programs[0]
    return render_nest_source(scheduled.program, scheduled.nest, dialect)


def test_missing_float64_or_subnormals_raise_where_needed():
    mali, codes = OPENCL._replace(has_float64=False, has_exact_division=False), np.uint8([1, 2])

    assert "double" not in render_source(mali, qt.gelu, np.float32([1, 2]), to=qt.QParams("int32", 0.5))
    assert "double" not in render_source(mali, qt.multiply, codes, codes, scale=1 / 255)
    with pytest.raises(qt.QuantalError, match="needs float64, which this device lacks"):
        render_source(mali, qt.multiply, np.float64([1, 2]), np.float64([3, 4]))
    assert render_source(mali._replace(has_ieee_floats=False), qt.multiply, codes, codes)
    with pytest.raises(qt.QuantalError, match="flushes subnormals"):
        render_source(mali._replace(has_ieee_floats=False), qt.relu, codes)


def test_too_many_kernel_parameters_raise():
    with pytest.raises(qt.QuantalError, match="kernel parameters"):
        render_source(
            OPENCL._replace(max_parameter_bytes=1024), qt.fuse(lambda x: sum(x * n for n in range(200))), [1, 2]
        )


@pytest.mark.parametrize("architecture", ["75", "90"])
def test_nvrtc_compiles_the_kernels_without_a_gpu(architecture):
    import_peer("cuda.core")
    from quantal.backends.gpu.cuda import compile_cubin

    wide, half = np.int64([1, 2]), np.float16([1, 2])
    for text in (
        render_source(CUDA, qt.gelu, half, to=qt.QParams("uint8", 0.5)),
        render_source(CUDA, qt.multiply, wide, wide, scale=0.25),
        render_source(CUDA, qt.add, wide, half, to="float16"),
    ):
        assert compile_cubin(text, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture, advice", [("35", "opencl"), ("70", "cuda12"), ("990", "--upgrade")])
def test_architecture_unknown_to_nvrtc_raises_with_advice(architecture, advice):
    nvrtc = import_peer("cuda.bindings.nvrtc")
    from quantal.backends.gpu.cuda import compile_cubin

    if int(architecture) in nvrtc.nvrtcGetSupportedArchs()[1]:
        pytest.skip(f"This NVRTC supports sm_{architecture}")
    with pytest.raises(qt.QuantalError, match=f"architecture is sm_{architecture}.*Install .*{advice}"):
        compile_cubin(render_source(CUDA, qt.relu, np.float32([1, 2])), architecture)


@pytest.mark.parametrize("architecture", [75, pytest.param(90, marks=pytest.mark.slow)])
def test_nvrtc_compiles_reductions_and_float_conversions(architecture, monkeypatch):
    import_peer("cuda.core")
    from quantal.backends.gpu.cuda import compile_cubin

    x, kernels = np.ones((32, 4096), np.float16), []
    backend, _ = select_backend([], require_device("opencl"))
    monkeypatch.setattr(backend, "dialect", CUDA._replace(compute_capability=architecture))
    monkeypatch.setattr(backend, "bind_kernel", lambda kernel, *_: kernels.append(kernel))

    qt.plan(qt.quantize_dynamic, x, "float8_e4m3fn", axis=0, device="opencl")
    qt.plan(qt.quantize_dynamic, x, "float8_e5m2", axis=1, device="opencl")
    qt.plan(qt.dequantize, qt.quantize(x, qt.QParams("float8_e4m3fn", 1)), "bfloat16", device="opencl")

    assert all(any(name in kernel.source for kernel in kernels) for name in ("shuffle_xor", "BARRIER;"))
    assert all(compile_cubin(kernel.source, str(architecture)).startswith(b"\x7fELF") for kernel in kernels)


def test_the_native_launch_passes_each_argument_to_the_driver():
    launches, state, word = [], {"context": 7, "captures": 0, "error": 0}, ctypes.c_uint64

    def launch(function, groups, y, z, size, height, depth, shared, stream, pointers, extra):
        values = [ctypes.string_at(pointers[n], length) for n, length in enumerate((8, 4, 8, 2))]
        launches.append((function, groups, y, z, size, height, depth, shared, stream, extra, *values))
        return state["error"]

    launch_dimension_types = [ctypes.c_uint] * 7
    callbacks = [
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(word))(
            lambda pointer: pointer.__setitem__(0, state["context"]) or 0
        ),
        ctypes.CFUNCTYPE(ctypes.c_int, word, *launch_dimension_types, word, ctypes.POINTER(word), word)(launch),
        ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.POINTER(ctypes.c_int))(
            lambda stream, pointer: pointer.__setitem__(0, state["captures"]) or 0
        ),
    ]
    header = [*(ctypes.cast(call, ctypes.c_void_p).value for call in callbacks), 7, 11, 13, 128, 1024]
    launcher, one = create_native_launcher(header, [None, np.dtype("f4")], [2**63, b"ab"]), np.array(1, "f4")

    assert launcher(5, 2**40, one) == Status.DONE
    arguments = (2**40).to_bytes(8, "little"), one.tobytes(), (2**63).to_bytes(8, "little"), b"ab"
    assert launches == [(11, 13, 1, 1, 128, 1, 1, 1024, 5, 0, *arguments)]
    assert [launcher(5, 0, other) for other in (1.0, one[None], one.astype("i4"))] == [Status.MISMATCH] * 3
    for change, status in [({"captures": 1}, CAPTURED), ({"error": 700}, -700), ({"context": 8}, OTHER_CONTEXT)]:
        state |= change
        assert launcher(5, 0, one) == status

"""conv2d equals its definition for every shape, geometry and type, and rejects what it cannot compute."""

import numpy as np
import pytest

import quantal as qt

from convolution_oracle import Operand, compute_saturation_errors, convolve, generate_operand, rescale_by_default
from guard_pages import GuardPages, needs_mprotect
from support import assert_same

TYPE_PAIRS = [
    ("int8", "int8"),
    ("uint8", "uint8"),
    ("uint8", "int8"),
    ("int8", "uint8"),
    ("int16", "int8"),
    ("int8", "int4"),
    ("uint8", "uint4"),
]
GROUPINGS = ["dense", "depthwise", "multiplier", "grouped"]
CHANNEL_COUNTS = [1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 64, 70]


def generate_geometry(rng):
    """An input size, a window, and matching stride, padding and dilation."""
    window = rng.choice([1, 2, 3, 3, 3, 5], 2) if rng.random() < 0.8 else np.array([1, 1])
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, 7], 2), rng.choice([1, 1, 1, 1, 2, 3], 2)
    padding = rng.choice([0, 0, 1, 1, 2, 6], (2, 2)) * (rng.random() < 0.7)
    size = np.maximum((window - 1) * dilation + 1 - padding.sum(axis=1), 1) + rng.choice([0, 1, 4, 9, 22], 2)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return size.tolist(), window.tolist(), {name: value.tolist() for name, value in options.items()}


def generate_layer(rng, input_dtype, weights_dtype, grouping, channel_counts=CHANNEL_COUNTS):
    size, window, options = generate_geometry(rng)
    first, second = rng.choice(channel_counts, 2).tolist()
    groups, group_inputs, group_outputs = {
        "dense": (1, first, second),
        "depthwise": (first, 1, 1),
        "multiplier": (first, 1, int(rng.integers(2, 5))),
        "grouped": (int(rng.integers(2, 4)), first, second),
    }[grouping]
    x_distribution = rng.choice(["uniform", "extreme"])
    x = generate_operand(
        rng, input_dtype, (rng.integers(1, 3), *size, groups * group_inputs), None, False, x_distribution
    )
    weights = generate_operand(
        rng,
        weights_dtype,
        (groups * group_outputs, *window, group_inputs),
        axis=rng.choice([0, None]),
        is_symmetric=rng.random() < 0.5,
        distribution=rng.choice(["uniform", "extreme", "normal", "normal"]),
    )
    bias = rng.integers(-(10**5), 10**5, len(weights.codes), np.int32)
    return x, weights, bias, options | {"groups": groups}


def get_accumulator_dtype(x):
    return np.int64 if x.params.dtype == "int16" else np.int32


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(
    "input_dtype, weights_dtype",
    [pytest.param(*pair, marks=[pytest.mark.slow] * (index > 0)) for index, pair in enumerate(TYPE_PAIRS)],
)
def test_sums_equal_the_definition(input_dtype, weights_dtype, grouping, device):
    rng = np.random.default_rng([TYPE_PAIRS.index((input_dtype, weights_dtype)), GROUPINGS.index(grouping)])
    for _ in range(30 if input_dtype == weights_dtype == "int8" else 6):
        x, weights, bias, options = generate_layer(rng, input_dtype, weights_dtype, grouping)
        expected = (convolve(x.center_codes(), weights.center_codes(), **options) + bias).astype(
            get_accumulator_dtype(x)
        )
        arguments = x.to_tensor(), weights.to_tensor(), bias

        # A plan reads the weights at construction, so it may select another instruction than a plain call.
        planned = qt.plan(qt.conv2d, *arguments, to="accumulator", device=device, **options)()
        actual = qt.conv2d(*arguments, to="accumulator", device=device, **options)

        assert_same(actual.codes, expected)
        assert_same(planned.codes, expected)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_nchw_gives_the_transposed_result(grouping, device):
    rng = np.random.default_rng(GROUPINGS.index(grouping))
    for _ in range(6):
        x, weights, bias, options = generate_layer(rng, "int8", "int8", grouping)
        expected = convolve(x.center_codes(), weights.center_codes(), **options) + bias
        x, weights = (qt.QTensor(t.codes.transpose(0, 3, 1, 2).copy(), t.params) for t in (x, weights))

        actual = qt.conv2d(x, weights, bias, layout="NCHW", to="accumulator", device=device, **options)

        assert_same(actual.codes, expected.transpose(0, 3, 1, 2).astype(np.int32))


@pytest.mark.parametrize("groups", [1, 33])
def test_large_planar_images_are_transposed(groups, rng):
    x, weights = generate_operand(rng, "uint8", (2, 9, 11, 33)), generate_operand(rng, "int8", (33, 3, 3, 33 // groups))
    to, out = qt.QParams("int8", rng.uniform(0.1, 1, 33), 3, axis=1), np.zeros((2, 33, 9, 12), np.int8)
    sums = convolve(x.center_codes(), weights.center_codes(), padding=((1, 1), (1, 1)), groups=groups)
    tensors = (qt.QTensor(t.codes.transpose(0, 3, 1, 2).copy(), t.params) for t in (x, weights))

    qt.conv2d(*tensors, padding=1, groups=groups, layout="NCHW", to=to, out=out[..., 1:])

    expected = rescale_by_default(sums.transpose(0, 3, 1, 2), x.params.scale * weights.params.scale, to)
    assert_same(out, np.pad(expected, [(0, 0)] * 3 + [(1, 0)]))


@pytest.mark.parametrize("groups", [1, 24])
@pytest.mark.parametrize(
    "to",
    [
        qt.QParams("int8", 0.25, -3),
        qt.QParams("uint8", 0.125, 5, qmin=5, qmax=200),
        qt.QParams("int16", 2**-9),
        qt.QParams("int8", np.linspace(0.1, 0.3, 24), axis=3),
        qt.QParams("int4", 2.0, 1),
        "float32",
        "float16",
    ],
    ids=lambda to: to if isinstance(to, str) else f"{to.dtype}-{to.axis}",
)
def test_the_default_result_is_that_of_requantize_or_dequantize(to, groups, rng, device):
    # Scales that are powers of two put many results on ties.
    x = Operand(rng.integers(-9, 9, (1, 9, 11, 24), np.int8), qt.QParams("int8", 0.5, 2))
    scales = np.float32(rng.choice([1 / 8, 1 / 16, 0.03], 24))
    weights = Operand(rng.integers(-9, 9, (24, 3, 3, 24 // groups), np.int8), qt.QParams("int8", scales, axis=0))
    bias = qt.QTensor(rng.integers(-99, 99, 24, np.int32), qt.QParams("int32", scales * 0.5, axis=0))
    sums = convolve(x.center_codes(), weights.center_codes(), padding=((1, 1), (1, 1)), groups=groups) + bias.codes

    actual = qt.conv2d(x.to_tensor(), weights.to_tensor(), bias, padding="same", groups=groups, to=to, device=device)

    assert_same(actual if isinstance(to, str) else actual.codes, rescale_by_default(sums, scales * 0.5, to))


@pytest.mark.parametrize("zero_point", [-128, 3])
@pytest.mark.parametrize("runtime", ["litert_reference", "acl"])
def test_an_epilogue_equals_rescale_for_every_sum_in_range(runtime, zero_point, rng, device):
    """Epilogues compute fixed-point rules in float32 except near ties, so all sums are tried, not a sample."""
    scales = np.float32([*2 ** rng.uniform(-9, 1, 28), 2**-8, 2**-3, 0.5, 1])
    source, to = qt.QParams("int8", 1), qt.QParams("int8", 1, zero_point)
    sums = np.arange(-(2**17), 2**17, dtype=np.int32)
    # The channels of a pixel are the digits of its sum in base 127.
    digits = [sums % 127, sums // 127 % 127, *[sums // 127**2] * 127]
    x = qt.QTensor(np.stack(digits, axis=-1).astype(np.int8)[None, None], source)
    weights = qt.QTensor(np.tile(np.int8([1, *[127] * 128]), (32, 1, 1, 1)), qt.QParams("int8", scales, axis=0))
    expected = qt.rescale(np.repeat(sums[:, None], 32, axis=1), (source, weights.params), to=to, runtime=runtime)

    assert_same(qt.conv2d(x, weights, to=to, runtime=runtime, device=device).codes[0, 0], expected.codes)


def test_the_accumulator_has_the_product_of_the_scales(rng):
    x, weights = generate_operand(rng, "int8", (1, 4, 4, 3)), generate_operand(rng, "int8", (5, 3, 2, 2), axis=0)
    x = qt.QTensor(x.codes.transpose(0, 3, 1, 2), x.params)

    sums = qt.conv2d(x, weights.to_tensor(), layout="NCHW", to="accumulator")

    assert sums.params == qt.QParams("int32", x.params.scale * weights.params.scale, axis=1)


@pytest.mark.parametrize("grouping", ["dense", "multiplier", "grouped"])
def test_onnxruntime_avx2_saturates_pairs(grouping, device):
    rng, saturated_count = np.random.default_rng(GROUPINGS.index(grouping)), 0
    for _ in range(8):
        x, weights, bias, options = generate_layer(rng, "uint8", "int8", grouping, [2, 3, 5, 8])
        weights = weights._replace(params=qt.QParams("int8", 0.01, rng.choice([0, 0, -128, 9])))
        errors = compute_saturation_errors(x, weights, **options)
        sums = convolve(x.center_codes(), weights.center_codes(), **options) + bias + errors
        to = qt.QParams("uint8", np.abs(sums).max() * x.params.scale * 0.01 / 100, 128)
        multiplier = x.params.scale * weights.params.scale / to.scale
        saturated_count += np.count_nonzero(errors)

        actual = qt.conv2d(
            x.to_tensor(), weights.to_tensor(), bias, to=to, runtime="onnxruntime_avx2", device=device, **options
        )

        assert_same(actual.codes, (np.rint(sums.astype(np.float32) * multiplier) + 128).astype(np.uint8))
    assert saturated_count > 20


@pytest.mark.parametrize(
    "shape, weights_shape, groups", [((2, 61, 67, 24), (40, 3, 3, 24), 1), ((1, 150, 131, 40), (40, 3, 3, 1), 40)]
)
@pytest.mark.parametrize("stride", [1, 2])
def test_threads_and_blocks_do_not_change_the_result(shape, weights_shape, groups, stride, rng, device, set_threads):
    x, weights = generate_operand(rng, "int8", shape), generate_operand(rng, "int8", weights_shape, 0, True, "normal")
    options = {"stride": (stride, stride), "padding": ((1, 1), (1, 1)), "groups": groups}
    expected = convolve(x.center_codes(), weights.center_codes(), **options).astype(np.int32)
    for thread_count in (1, 3):
        set_threads(thread_count)
        step = qt.plan(qt.conv2d, x.to_tensor(), weights.to_tensor(), to="accumulator", device=device, **options)
        assert_same(step().codes, expected)


@pytest.mark.parametrize("groups", [1, 8])
def test_strided_inputs_and_outputs(groups, rng, device):
    x = rng.integers(-128, 128, (2, 14, 9, 16), np.int8)[::-1, ::2, ::-1, ::2]
    weights = rng.integers(-128, 128, (8 // groups, 2, 3, 8), np.int8).transpose(3, 1, 2, 0)[:, ::-1]
    buffer = np.zeros((2, 6, 7, 20), np.int32)

    qt.conv2d(x, weights, groups=groups, out=buffer[..., 3:11], device=device)

    assert_same(buffer, np.pad(convolve(x, weights, groups=groups), [(0, 0)] * 3 + [(3, 9)]).astype(np.int32))


@pytest.mark.parametrize("groups", [1, 8])
def test_huge_strides_dilations_and_padding_need_no_huge_scratch(groups, rng):
    x, weights = (
        rng.integers(-128, 128, (1, 1, 1, 8), np.int8),
        rng.integers(-128, 128, (8, 3, 3, 8 // groups), np.int8),
    )
    center = convolve(x, weights[:, 1:2, 1:2], groups=groups).astype(np.int32)

    dilated = qt.conv2d(x, weights, dilation=10**8, padding=10**8, groups=groups)
    strided = qt.conv2d(x, weights, stride=10**8, padding=10**8 + 1, groups=groups)

    assert_same(dilated, center)
    assert_same(strided, np.pad(center, [(0, 0), (1, 1), (1, 1), (0, 0)]))


@needs_mprotect
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_no_out_of_bounds_access(grouping, side):
    rng, guard_pages = np.random.default_rng(GROUPINGS.index(grouping)), GuardPages(side, region_size=2**23)
    for _ in range(15):
        guard_pages.release_regions()
        x, weights, bias, options = generate_layer(rng, "int8", "int8", grouping)
        expected = (convolve(x.center_codes(), weights.center_codes(), **options) + bias).astype(np.int32)
        tensors = [qt.QTensor(guard_pages.copy_array(operand.codes), operand.params) for operand in (x, weights)]
        out = guard_pages.copy_array(np.zeros_like(expected))

        qt.plan(qt.conv2d, *tensors, guard_pages.copy_array(bias), to="accumulator", out=out, **options)()

        assert_same(out, expected)


def test_an_output_may_overlap_the_input(rng):
    x, weights = rng.integers(-9, 9, (1, 8, 8, 8), np.int8), rng.integers(-1, 2, (8, 3, 3, 8), np.int8)
    expected = convolve(x, weights, padding=((1, 1), (1, 1))).clip(-128, 127).astype(np.int8)

    qt.conv2d(x, weights, padding=1, to="int8", out=x)

    assert_same(x, expected)


@pytest.mark.parametrize(
    "shape, weights_shape", [((0, 3, 3, 2), (4, 3, 3, 2)), ((1, 3, 3, 2), (0, 3, 3, 2)), ((1, 4, 3, 0), (4, 3, 3, 0))]
)
def test_empty_axes(shape, weights_shape, device):
    bias = np.arange(weights_shape[0], dtype=np.int32)

    actual = qt.conv2d(np.ones(shape, np.int8), np.ones(weights_shape, np.int8), bias, device=device)

    assert_same(actual, np.broadcast_to(bias, (shape[0], shape[1] - 2, 1, len(bias))))


def create_tensor(shape, dtype="int8", scale=0.5, **options):
    return qt.QTensor(np.ones(shape, dtype), qt.QParams(dtype, scale, **options))


X, WEIGHTS = create_tensor((1, 5, 5, 4)), create_tensor((6, 3, 3, 4))


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ((X[0], WEIGHTS), {}, r"x has shape \(5, 5, 4\).* 4 axes"),
        ((X, WEIGHTS[0]), {}, r"weights has shape \(3, 3, 4\).* 4 axes"),
        ((X, WEIGHTS[..., :3]), {}, "x has 4 channels and groups is 1, so in / groups must be 4"),
        ((X, WEIGHTS), {"groups": 3}, "groups is 3, but must be a positive divisor of the 4 channels"),
        ((X, WEIGHTS[..., :1]), {"groups": 4}, "groups is 4, which does not divide out"),
        ((X, WEIGHTS[:1]), {"groups": 4}, r"pass weights.transpose\(3, 1, 2, 0\)"),
        ((X, WEIGHTS), {"dilation": 3}, "window's height is 7"),
        ((X, WEIGHTS), {"stride": 0}, "stride is 0"),
        ((X, WEIGHTS), {"layout": "HWC"}, "layout is 'HWC'"),
        ((np.ones(X.shape, np.float32), WEIGHTS), {}, "x has type float32"),
        ((X, create_tensor(WEIGHTS.shape, "int16")), {}, "weights has type int16"),
        ((X.codes, WEIGHTS), {}, "weights is a QTensor, but x is a plain array"),
        ((create_tensor(X.shape, scale=[1, 2, 3, 4], axis=3), WEIGHTS), {}, "x .* axis=3.* per tensor"),
        ((X, create_tensor(WEIGHTS.shape, scale=[1, 2, 3, 4], axis=3)), {}, "per output channel"),
        ((create_tensor(X.shape, zero_point=0.5), WEIGHTS), {}, "zero point that is fractional"),
        ((X, WEIGHTS), {"padding": frozenset((1, 2))}, "padding is frozenset"),
        ((X, WEIGHTS, np.ones(5, np.int32)), {}, r"bias has shape \(5,\), but the result has 6 channels"),
        ((X, WEIGHTS, create_tensor(6, "int32")), {}, "bias has the scale 0.5, but the accumulator's.* is 0.25"),
        ((X, WEIGHTS, create_tensor(6, "int32", 0.25, zero_point=1)), {}, "bias has a zero point"),
        ((X, WEIGHTS, create_tensor(6, "int8", 0.25)), {}, "bias is a QTensor of int8"),
        ((X.codes, WEIGHTS.codes, np.ones(6)), {}, "bias is an array of float64"),
        ((X, WEIGHTS), {"to": "int8"}, "could mean values or codes"),
        ((X, WEIGHTS), {"to": "float32", "runtime": "xnnpack"}, "no verified conv2d"),
        ((X.codes, WEIGHTS.codes), {"runtime": "xnnpack"}, "x is a plain array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(arguments, options, message):
    with pytest.raises(qt.QuantalError, match=message):
        qt.conv2d(*arguments, **options)

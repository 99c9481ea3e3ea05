"""Pooling, mean, softmax, resize, pad, concatenate and arg max equal a NumPy oracle in random cases.

Inputs and outputs have random strides and lie next to guard pages. QUANTAL_WINDOW_CASES sets the cases per test.
"""

import os
import sys
from typing import NamedTuple

import numpy as np
import pytest

import quantal as qt
from quantal.ops.pooling import arg_max
from quantal.ops.resize import resize_onnx

import oracle
import window_oracle
from guard_pages import GuardPages
from samples import generate_params, generate_tensor, get_array
from support import assert_same

CASE_COUNT = int(os.environ.get("QUANTAL_WINDOW_CASES", "12"))
CHANNEL_COUNTS = (1, 2, 3, 7, 8, 16, 21, 32, 40, 64, 70)
FILL_BYTE = 0x5A
parametrize_seeds = pytest.mark.parametrize("seed", range(CASE_COUNT))


class Sample(NamedTuple):
    codes: np.ndarray
    params: qt.QParams | None

    @property
    def steps(self):
        return self.codes.astype(np.int64) - (self.params.zero_point if self.params else 0)

    @property
    def scale(self):
        return self.params.scale if self.params else 1

    @property
    def values(self):
        return oracle.dequantize(self.codes, self.params) if self.params else self.codes.astype(np.float32)

    def encode_average(self, steps, to):
        """Encode an average in steps of this sample's scale, which cancels if `to` has it too."""
        if self.params and isinstance(to, qt.QParams) and to.axis is None and to.scale == self.scale:
            return oracle.encode(steps, qt.QParams(to.dtype, 1, to.zero_point, qmin=to.qmin, qmax=to.qmax))
        return oracle.encode(steps * np.float32(self.scale), to)


class RandomCase:
    """Draws the arguments of one call, and checks its result."""

    def __init__(self, seed, device):
        self.rng, self.device = np.random.default_rng(seed), device
        self._guard_pages = GuardPages(self.draw_choice("before", "after"), region_size=2**25)

    def draw_choice(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_pair(self, low, high):
        return tuple(self.rng.integers(low, high + 1, 2).tolist())

    def draw_sample(self, shape):
        dtype = self.draw_choice("int8", "int8", "uint8", "uint8", "int16", "uint16")
        low, high = oracle.get_limits(dtype)
        is_extreme = self.rng.random() < 0.25
        codes = (
            self.rng.choice([low, high, self.draw_choice(low, high)], shape)
            if is_extreme
            else self.rng.integers(low, high + 1, shape)
        )
        params = generate_params(self.rng, dtype)
        negated = qt.QParams(dtype, -params.scale, self.draw_choice(low, high))
        return Sample(codes.astype(dtype), self.draw_choice(params, params, params, params, negated, None))

    def draw_image(self, min_size=(1, 1)):
        size = [
            low + extra for low, extra in zip(min_size, self.draw_pair(0, self.draw_choice(3, 12, 40)), strict=True)
        ]
        return self.draw_sample((self.draw_choice(1, 1, 2), *size, self.draw_choice(*CHANNEL_COUNTS)))

    def draw_target(self, sample, shape):
        other = generate_params(self.rng, self.draw_choice("int8", "uint8", "int16"))
        narrowed = qt.QParams("int8", other.scale, -20, qmin=-20, qmax=90)
        per_axis = generate_params(self.rng, "int8", shape, axis=-1) if shape else other
        same = sample.params or other
        return self.draw_choice(same, same, same, other, other, narrowed, per_axis, "float32", "float16")

    def _relocate(self, array, layout):
        """Return a buffer next to a guard page, and a view of it that equals `array`."""
        order, steps = layout
        shape = [max((extent - 1) * abs(step) + 1, 0) for extent, step in zip(array.shape, steps, strict=True)]
        buffer = np.full(np.prod(shape, dtype=int) * array.itemsize, FILL_BYTE, np.uint8)
        buffer = buffer if sys.platform == "win32" else self._guard_pages.copy_array(buffer)
        dense = buffer.view(array.dtype).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
        view = dense[(..., *(slice(None, None, step) for step in steps))]
        view[...] = array
        return buffer, view

    def _draw_layout(self, rank):
        steps, order = [1] * rank, list(range(rank))
        if rank == 4 and self.rng.random() < 0.3:
            order = [0, 3, 1, 2]
        elif rank and self.rng.random() < 0.25:
            order, steps[self.rng.integers(rank)] = (
                self.draw_choice(order, self.rng.permutation(rank)),
                self.draw_choice(-1, 2, -3),
            )
        return order, steps

    def create_input(self, sample, axes=None):
        """Return the sample as an input with random strides. `axes` transposes it."""
        self._input_layout = self._draw_layout(sample.codes.ndim)
        codes = self._relocate(sample.codes, self._input_layout)[1].transpose(axes or range(sample.codes.ndim))
        return qt.QTensor(codes, sample.params) if sample.params else codes

    def check_call(self, expected, operator, *arguments, axes=None, **options):
        """Check a call, and a plan whose `out` has random strides and must be all that it writes."""
        axes = axes or tuple(range(expected.ndim))
        assert_same(get_array(operator(*arguments, device=self.device, **options)), expected.transpose(axes))
        layout = self._draw_layout(expected.ndim)
        if len(self._input_layout[0]) == expected.ndim and self.rng.random() < 0.7:
            layout = self._input_layout
        buffer, out = self._relocate(np.zeros_like(expected), layout)
        qt.plan(operator, *arguments, device=self.device, out=out.transpose(axes), **options)()
        assert_same(buffer, self._relocate(expected, layout)[0])

    def check_values(self, values, sample, operator, *arguments, encode=oracle.encode, **options):
        to = self.draw_target(sample, values.shape)
        self.check_call(encode(values, to), operator, *arguments, to=to, **options)

    def check_image(self, values, sample, operator, encode=oracle.encode, **options):
        """Check an operator on NHWC images, in either layout."""
        layout, axes = self.draw_choice(("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2)))
        to = self.draw_target(sample, values.transpose(axes).shape)
        expected = encode(values.transpose(axes), to).transpose(np.argsort(axes))
        self.check_call(expected, operator, self.create_input(sample, axes), axes=axes, layout=layout, to=to, **options)

    def draw_geometry(self):
        window = self.draw_choice((2, 2), (3, 3), self.draw_pair(1, 3), self.draw_pair(1, 7))
        stride = self.draw_choice((1, 1), (2, 2), self.draw_pair(1, 5))
        padding = self.draw_choice(((0, 0), (0, 0)), tuple(self.draw_pair(0, size - 1) for size in window))
        return {
            "window": window,
            "stride": stride,
            "padding": padding,
            "ceil_mode": self.draw_choice(False, False, True),
        }


@pytest.fixture
def case(seed, device):
    return RandomCase(seed, device)


@parametrize_seeds
def test_max_pool2d(case):
    geometry = case.draw_geometry() | {"dilation": case.draw_choice((1, 1), (1, 1), (2, 3))}
    sample = case.draw_image(np.multiply(geometry["window"], geometry["dilation"]))
    case.check_image(window_oracle.compute_max_pool(sample.values, **geometry), sample, qt.max_pool2d, **geometry)


@parametrize_seeds
def test_avg_pool2d(case):
    geometry = case.draw_geometry() | {"count_include_pad": case.draw_choice(False, True)}
    sample = case.draw_image(geometry["window"])
    if case.rng.random() < 0.2:
        geometry |= {"window": sample.codes.shape[1:3], "padding": ((0, 0), (0, 0))}
    steps = window_oracle.compute_average_pool(sample.steps, **geometry)
    case.check_image(steps, sample, qt.avg_pool2d, sample.encode_average, **geometry)


@parametrize_seeds
def test_resize_bilinear(case):
    sample, coordinate_mode = case.draw_image(), case.draw_choice("asymmetric", "half_pixel", "align_corners")
    size = case.draw_choice(case.draw_pair(1, 50), tuple(2 * extent for extent in sample.codes.shape[1:3]))
    options = {
        "align_corners": coordinate_mode == "align_corners",
        "half_pixel_centers": coordinate_mode == "half_pixel",
    }
    steps = window_oracle.resize_bilinear(sample.steps, size, coordinate_mode)
    case.check_image(steps, sample, qt.resize, sample.encode_average, size=size, **options)


@parametrize_seeds
def test_resize_nearest(case):
    sample = case.draw_image()
    options = {
        "size": case.draw_choice(case.draw_pair(1, 50), tuple(2 * extent for extent in sample.codes.shape[1:3])),
        "coordinate_mode": case.draw_choice("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"),
        "nearest_mode": case.draw_choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    case.check_image(window_oracle.resize_nearest(sample.values, **options), sample, resize_onnx, **options)


def draw_rows(case):
    """Return a sample of rank 1 to 4, and the axis that may be long."""
    shape = [case.draw_choice(1, 2, 3, 5, 9, 17) for _ in range(case.draw_choice(1, 2, 2, 3, 4))]
    shape[-1] = case.draw_choice(*CHANNEL_COUNTS)
    axis = case.draw_choice(-1, int(case.rng.integers(len(shape))))
    shape[axis] = int(2 ** case.rng.uniform(0, 11 if len(shape) > 2 else 15))
    return case.draw_sample(shape), axis


@parametrize_seeds
def test_mean(case):
    (sample, axis), keepdims = draw_rows(case), case.draw_choice(False, True)
    rank = sample.codes.ndim
    axes = tuple({axis % rank, *(other for other in range(rank) if case.rng.random() < 0.3)})
    total = sample.steps.sum(axis=axes, keepdims=keepdims)
    steps = window_oracle.compute_average(total, sample.codes.size // total.size)
    case.check_values(
        steps, sample, qt.mean, case.create_input(sample), encode=sample.encode_average, axis=axes, keepdims=keepdims
    )


@parametrize_seeds
def test_softmax(case):
    (sample, axis), beta = draw_rows(case), case.draw_choice(1, 1, 0.01, -0.3, 0)
    values = window_oracle.compute_softmax(sample.steps, sample.scale, beta, axis)
    case.check_values(values, sample, qt.softmax, case.create_input(sample), axis=axis, beta=beta)


@parametrize_seeds
def test_arg_max(case):
    (sample, axis), dtype, selects_last = (
        draw_rows(case),
        case.draw_choice("int32", "int64"),
        case.draw_choice(False, True),
    )
    expected = sample.values.argmax(axis)
    if selects_last:
        expected = sample.codes.shape[axis] - 1 - np.flip(sample.values, axis).argmax(axis)
    options = {"axis": axis, "select_last_index": selects_last, "to": dtype}
    case.check_call(np.asarray(expected, dtype), arg_max, case.create_input(sample), **options)


@parametrize_seeds
def test_pad(case):
    sample = case.draw_image()
    widths = [case.draw_choice((0, 0), case.draw_pair(0, 3)) for _ in range(4)]
    zero_point = sample.params.zero_point if sample.params else 0
    case.check_call(np.pad(sample.codes, widths, constant_values=zero_point), qt.pad, case.create_input(sample), widths)
    case.check_values(np.pad(sample.values, widths), sample, qt.pad, case.create_input(sample), widths)


@parametrize_seeds
def test_concatenate(case):
    shape, axis = [case.draw_choice(1, 2, 5, 21, 40) for _ in range(3)], case.draw_choice(0, 1, -1)
    samples = []
    for _ in range(case.draw_choice(1, 2, 3)):
        shape[axis] = case.draw_choice(0, 1, 3, 16, 37)
        samples.append(case.draw_sample(shape))
    values = np.concatenate([sample.values for sample in samples], axis)
    if values.size:
        case.check_values(values, samples[0], qt.concatenate, list(map(case.create_input, samples)), axis=axis)
    else:
        assert qt.concatenate(list(map(case.create_input, samples)), axis, to="float32").shape == values.shape


@pytest.mark.parametrize("dtype", ["int8", "int4", "uint4", "int32", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "first, second, joined",
    [({}, {}, {"axis": 0}), ({"axis": 0}, {}, {"axis": 0}), ({"block": (1, 4)}, {"block": (1, 4)}, {"block": (1, 4)})],
    ids=["tensor", "axis", "block"],
)
def test_concatenate_keeps_codes_and_joins_parameters(dtype, first, second, joined, rng, device):
    (a, a_values), (b, b_values) = (
        generate_tensor(rng, dtype, (3, 7), **first),
        generate_tensor(rng, dtype, (2, 7), **second),
    )

    result = qt.concatenate([a, b], device=device)

    assert (result.params.dtype, result.params.axis, result.params.block) == (
        dtype,
        joined.get("axis"),
        joined.get("block"),
    )
    assert_same(qt.dequantize(result), np.concatenate([a_values, b_values]))


@pytest.mark.parametrize(
    "dtype, axis", [("int8", 0), ("int16", 0), ("int4", None), ("uint4", 0), ("float8_e5m2", None)]
)
def test_pad_keeps_other_parameters(dtype, axis, rng, device):
    x, values = generate_tensor(rng, dtype, (3, 7), axis=axis)
    result = qt.pad(x, [(0, 0), (1, 3)], device=device)
    assert result.params == x.params
    assert_same(qt.dequantize(result), np.pad(values, [(0, 0), (1, 3)]))


def test_concatenate_keeps_equal_parameters(rng, device):
    x, values = generate_tensor(rng, "int8", (3, 5), axis=1)
    result = qt.concatenate([x, x], device=device)
    assert result.params == x.params
    assert_same(qt.dequantize(result), np.tile(values, (2, 1)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "bool"])
def test_copying_operators_keep_plain_types(dtype, rng, device):
    x = rng.integers(0, 3, (1, 3, 5, 2)).astype(dtype)
    assert_same(qt.pad(x, 1, device=device), np.pad(x, 1))
    assert_same(qt.concatenate([x, x], 2, device=device), np.concatenate([x, x], 2))
    assert_same(qt.resize(x, (6, 10), "nearest", device=device), x.repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize("dtype, code, zero_point", [("int8", -128, 127), ("uint8", 255, 0), ("uint16", 65535, 0)])
@pytest.mark.parametrize("size", [(1, 127), (1, 129), (16, 16), (257, 1), (181, 181), (182, 182), (300, 300)])
def test_sums_of_extreme_codes_do_not_overflow(dtype, code, zero_point, size, device):
    x = qt.QTensor(np.full((1, size[0] + 1, size[1], 8), code, dtype), qt.QParams(dtype, 1, zero_point))
    count = size[0] * size[1]
    expected = window_oracle.compute_average(np.full((1, 2, 1, 8), (code - zero_point) * count), count)
    assert_same(qt.avg_pool2d(x, size, 1, device=device), expected)
    assert_same(qt.mean(x[:, 1:], keepdims=True, device=device), expected[:, 1:])


@pytest.mark.parametrize("axes, layout", [((0, 1, 2, 3), "NHWC"), ((0, 3, 1, 2), "NCHW")])
def test_large_images_on_threads(axes, layout, rng, device, set_threads):
    set_threads(3)
    sample = Sample(rng.integers(-128, 128, (2, 131, 150, 24), np.int8), qt.QParams("int8", 1, 9))
    x = qt.QTensor(np.ascontiguousarray(sample.codes.transpose(axes)), sample.params)
    geometry = {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1), (1, 1))}
    options, spatial_axes = {"layout": layout, "device": device}, (layout.index("H"), layout.index("W"))
    for actual, expected in [
        (qt.max_pool2d(x, **geometry, **options), window_oracle.compute_max_pool(sample.values, **geometry)),
        (qt.avg_pool2d(x, **geometry, **options), window_oracle.compute_average_pool(sample.steps, **geometry)),
        (qt.resize(x, (99, 64), **options), window_oracle.resize_bilinear(sample.steps, (99, 64), "asymmetric")),
        (
            qt.softmax(x, layout.index("C"), device=device),
            window_oracle.compute_softmax(sample.steps, x.params.scale, 1, 3),
        ),
        (
            qt.mean(x, spatial_axes, True, device=device),
            window_oracle.compute_average(sample.steps.sum((1, 2), keepdims=True), 131 * 150),
        ),
    ]:
        assert_same(actual, expected.transpose(axes))


def test_averages_round_ties_away_from_the_zero_point(device):
    params, first = qt.QParams("int8", 0.047, 11), np.arange(-128, 127)
    pairs = qt.QTensor(np.int8([first, first + 1]), params)
    assert_same(qt.mean(pairs, 0, to=params, device=device).codes, np.int8(first + (first >= 11)))


def test_softmax_is_near_the_real_function(rng):
    x, _ = generate_tensor(rng, "int8", (20, 1000))
    exact = np.exp(x.params.scale * x.codes.astype(np.float64))
    np.testing.assert_allclose(qt.softmax(x), exact / exact.sum(axis=1, keepdims=True), rtol=1e-6, atol=1e-37)


def test_empty_batches(device):
    x = np.zeros((0, 4, 4, 3), np.int8)
    assert qt.max_pool2d(x, 2, device=device).shape == qt.resize(x, 2, device=device).shape == (0, 2, 2, 3)
    assert qt.mean(x, device=device).shape == (0, 3)
    assert qt.softmax(x, 0, device=device).shape == x.shape
    assert_same(qt.pad(x, 1, device=device), np.zeros((2, 6, 6, 5), np.int8))


def test_output_may_be_the_input(rng, device):
    x, _ = generate_tensor(rng, "uint8", (1, 9, 9, 40))
    for operator, options in [(qt.softmax, {}), (qt.max_pool2d, {"window": 3, "stride": 1, "padding": "same"})]:
        expected = operator(x, to=x.params, **options).codes
        operator(x, to=x.params, out=x.codes, device=device, **options)
        assert_same(x.codes, expected)


IMAGE = qt.QTensor(np.zeros((1, 4, 6, 2), np.int8), qt.QParams("int8", 0.5, 1))
PER_AXIS = qt.QTensor(IMAGE.codes, qt.QParams("int8", [1, 2], axis=3))
OTHER_PARAMS = qt.QParams("int8", 0.25)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: qt.max_pool2d(IMAGE, 5), "window's height is 5.* 4"),
        (lambda: qt.max_pool2d(IMAGE[0], 2), r"shape \(4, 6, 2\).*4 axes"),
        (lambda: qt.max_pool2d(IMAGE, 2, 0), "stride is 0"),
        (lambda: qt.max_pool2d(IMAGE, 2.5), "window is 2.5"),
        (lambda: qt.max_pool2d(IMAGE, 2, padding="full"), "padding is 'full'"),
        (lambda: qt.max_pool2d(IMAGE, 2, padding=2), "holds no element"),
        (lambda: qt.max_pool2d(IMAGE, 2, layout="HWC"), "layout is 'HWC'"),
        (lambda: qt.max_pool2d(IMAGE, 2, to="int8"), "values or the codes"),
        (lambda: qt.avg_pool2d(PER_AXIS, 2), "one scale"),
        (lambda: qt.avg_pool2d(np.zeros((1, 2, 2, 1), np.float32), 2), "x is float32"),
        (lambda: qt.mean(IMAGE, (1, -3)), "twice"),
        (lambda: qt.mean(IMAGE[:, :0]), "no elements"),
        (lambda: qt.softmax(IMAGE, 4), "axis is 4"),
        (lambda: qt.softmax(IMAGE, beta=np.nan), "beta is nan"),
        (lambda: qt.softmax(IMAGE, beta=10**400), "beta is 1000"),
        (lambda: qt.resize(IMAGE, 0), "size is 0"),
        (lambda: qt.resize(IMAGE, 2, "cubic"), "mode is 'cubic'"),
        (lambda: qt.resize(IMAGE, 2, align_corners=True, half_pixel_centers=True), "exclude each other"),
        (lambda: qt.pad(IMAGE, -1), "widths is -1"),
        (lambda: qt.pad(IMAGE, [(1, 1)] * 3), "4 such pairs"),
        (lambda: qt.pad(PER_AXIS, 1), "not padded"),
        (lambda: qt.softmax(np.zeros(32, np.int8), to=qt.BlockFormat("Q8_0")), "only qt.quantize"),
        (lambda: qt.resize(IMAGE, 2, to=IMAGE.params, runtime=""), "has no profile"),
        (lambda: qt.concatenate([]), "at least one"),
        (lambda: qt.concatenate([IMAGE, IMAGE[:, 1:]]), r"tensors\[1\] has shape"),
        (lambda: qt.concatenate([IMAGE, IMAGE.codes]), "int8 codes and plain int8"),
        (lambda: qt.concatenate([IMAGE, PER_AXIS]), "cannot be joined"),
        (lambda: qt.softmax(IMAGE, to=IMAGE.params, runtime="acl"), "'acl' has no verified softmax"),
        (lambda: qt.softmax(IMAGE, to=IMAGE.params, runtime="xnnpack"), "scale 1/256"),
        (lambda: qt.softmax(IMAGE, beta=2, to=IMAGE.params, runtime="onnxruntime"), "no beta"),
        (lambda: qt.mean(IMAGE, runtime="xnnpack"), "to is plain float32"),
        (lambda: qt.mean(IMAGE, to=qt.QParams("uint8", 1), runtime="xnnpack"), "from int8 to uint8"),
        (lambda: qt.avg_pool2d(IMAGE, 2, to=OTHER_PARAMS, runtime="litert_reference"), "does not rescale"),
        (lambda: qt.avg_pool2d(IMAGE, 2, count_include_pad=True, to=IMAGE.params, runtime="xnnpack"), "padding"),
        (lambda: qt.concatenate([IMAGE], to=OTHER_PARAMS, runtime="litert_reference"), "does not rescale"),
    ],
)
def test_invalid_calls_name_the_cause(call, message):
    with pytest.raises(qt.QuantalError, match=message):
        call()

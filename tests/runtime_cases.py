"""Seeded calls for each kernel of each runtime's profile. tools/verify_runtimes.py uses more seeds than the tests."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from peers.installed import IS_ARM, find_installed_profile, get_distribution, get_release
from peers.runtime_calls import bind_runtime_call, get_elements, get_result_dtype
from support import import_peer, require

LIBRARIES = {
    "onnxruntime": ("onnx", "onnxruntime"),
    "torch": ("torch",),
    "litert_reference": ("ai_edge_litert",),
    "xnnpack": ("ai_edge_litert",),
    "tflite_micro": ("ai_edge_litert", "tflite_micro"),
}
ACTIVATIONS = ("relu", "relu6", "leaky_relu", "prelu", "hard_swish", "logistic", "tanh")
ROUND_SCALES = (0.02, 0.03, 0.05, 0.1, 0.01, 0.04, 0.2, 0.025, 0.5, 0.125, 0.0625, 1 / 255, 5 / 255)
DTYPES_8_BIT, DTYPES_16_BIT = ("int8", "uint8"), ("int16", "uint16")
NARROW_DTYPES = ("int4", "uint4", "float8_e4m3fn", "float8_e5m2")
CHANNEL_COUNT, COLUMN_COUNT, BLOCK_SIZE = 64, 1024, 32
LAYOUTS = ("whole", "first repeated", "second repeated")


class KernelCase(NamedTuple):
    """`layout` is the granularity of the parameters for one input, and the broadcasting pattern for two."""

    runtime: str
    operator: str
    source: str
    target: str
    layout: str

    def __str__(self):
        return "-".join(self).replace(" ", "_")


def _list_kernels(runtime, operators, sources, targets=None, layouts=("tensor",)):
    for operator in operators.split():
        for source in sources:
            for target in targets or [source]:
                yield from (KernelCase(runtime, operator, source, target, layout) for layout in layouts)


def _list_conversions(runtime, codes, layouts=("tensor",), float_dtype="float32"):
    yield from _list_kernels(runtime, "quantize", [float_dtype], codes, layouts)
    yield from _list_kernels(runtime, "dequantize", codes, [float_dtype], layouts)


_AXES, _ARITHMETIC = ("tensor", "first axis", "last axis"), "multiply add subtract"
_INT16_ACTIVATIONS = "relu relu6 leaky_relu logistic tanh"
KERNELS = [
    *_list_conversions("onnxruntime", DTYPES_8_BIT + DTYPES_16_BIT + NARROW_DTYPES, (*_AXES, "block")),
    *_list_conversions("onnxruntime", DTYPES_8_BIT, float_dtype="float16"),
    *_list_kernels("onnxruntime", "dequantize", ["int32"], ["float32"], _AXES),
    *_list_kernels("onnxruntime", "requantize", DTYPES_8_BIT + DTYPES_16_BIT, DTYPES_8_BIT + DTYPES_16_BIT),
    *_list_kernels("onnxruntime", "multiply add", DTYPES_8_BIT, layouts=LAYOUTS),
    *_list_conversions("torch", (*DTYPES_8_BIT, "int32"), _AXES),
    *_list_kernels("torch", "multiply add", DTYPES_8_BIT, layouts=LAYOUTS),
    *_list_conversions("litert_reference", DTYPES_8_BIT, _AXES),
    *_list_conversions("litert_reference", ["int16"]),
    *_list_kernels("litert_reference", "requantize", DTYPES_8_BIT, (*DTYPES_8_BIT, "int16")),
    *_list_kernels("litert_reference", "requantize", ["int16"], ["int8", "int16"]),
    *_list_kernels("litert_reference", _ARITHMETIC, (*DTYPES_8_BIT, "int16"), layouts=LAYOUTS),
    *_list_conversions("xnnpack", DTYPES_8_BIT),
    *_list_kernels("xnnpack", "requantize", DTYPES_8_BIT),
    *_list_kernels("xnnpack", _ARITHMETIC, DTYPES_8_BIT, layouts=LAYOUTS),
    *(
        case
        for runtime in ("onnxruntime", "litert_reference", "xnnpack")
        for case in _list_kernels(runtime, " ".join(ACTIVATIONS), DTYPES_8_BIT)
    ),
    *_list_conversions("xnnpack", ["int16"]),
    *_list_kernels("xnnpack", "requantize", DTYPES_8_BIT, ["int16"]),
    *_list_kernels("xnnpack", "requantize", ["int16"], ["int8", "int16"]),
    *_list_kernels("xnnpack", _ARITHMETIC, ["int16"], layouts=LAYOUTS),
    *_list_kernels("xnnpack", _INT16_ACTIVATIONS, ["int16"]),
    *_list_kernels("litert_reference", _INT16_ACTIVATIONS, ["int16"]),
    *_list_kernels("tflite_micro", "leaky_relu", ["int16"]),
    *_list_conversions("tflite_micro", ["int8", "int16"]),
    *_list_kernels("tflite_micro", "requantize", ["int8", "int16"], ["int8", "int16"]),
    *_list_kernels("tflite_micro", _ARITHMETIC, ["int8", "int16"], layouts=LAYOUTS),
    *_list_kernels("tflite_micro", "leaky_relu prelu hard_swish", ["int8"]),
    *_list_kernels("acl", "quantize", ["float32"], (*DTYPES_8_BIT, "uint16")),
    *_list_kernels("acl", "dequantize", (*DTYPES_8_BIT, "int16"), ["float32"]),
    *_list_kernels("acl", "requantize", DTYPES_8_BIT, (*DTYPES_8_BIT, "uint16")),
    *_list_kernels("acl", _ARITHMETIC, DTYPES_8_BIT, layouts=LAYOUTS),
    *_list_kernels("acl", _ARITHMETIC, ["int16"], layouts=["whole"]),
    *_list_kernels("acl", "add subtract", ["int16"], layouts=["second repeated"]),
    *_list_kernels("acl", "subtract", ["int16"], layouts=["first repeated"]),
    *_list_kernels("acl", "multiply", ["uint8"], ["uint8"], ["plain"]),
    *_list_kernels("acl", "multiply", ["uint8", "int16", "uint8 int16", "int16 uint8"], ["int16"], ["plain"]),
    *_list_kernels("acl", "multiply", ["int32", "float32"], layouts=["plain"]),
    *_list_conversions("armnn", (*DTYPES_8_BIT, "int16")),
    *_list_kernels("armnn", "requantize", (*DTYPES_8_BIT, "int16"), (*DTYPES_8_BIT, "int16")),
    *_list_kernels("armnn", _ARITHMETIC, (*DTYPES_8_BIT, "int16"), layouts=LAYOUTS),
]


def is_common(kernel):
    return {kernel.source, kernel.target} in ({"int8"}, {"int8", "float32"}) and kernel.layout in ("tensor", "whole")


class RuntimeCall(NamedTuple):
    kernel: KernelCase
    inputs: tuple
    to: object
    options: dict

    @property
    def operator(self):
        return "leaky_relu" if self.kernel.operator == "prelu" else self.kernel.operator

    def run_quantal(self, **options):
        runtime = self.kernel.runtime
        runtime = require_profile(runtime) if runtime in LIBRARIES else runtime
        function = getattr(qt, self.operator)
        return get_elements(function(*self.inputs, to=self.to, runtime=runtime, **self.options, **options))

    def run_runtime(self):
        return bind_runtime_call(self.kernel.runtime, self.operator, self.inputs, self.to, **self.options).get_result()


def require_profile(runtime):
    """The profile that describes the installed release of a runtime on this processor."""
    if IS_ARM and runtime in ("torch", "tflite_micro"):
        pytest.skip(f"{runtime} has no profile for Arm")
    for library in LIBRARIES[runtime]:
        import_peer(library)
    distribution, profile = get_distribution(runtime), find_installed_profile(runtime)
    require(profile, "peers", f"no profile is verified against {distribution} {get_release(distribution)}")
    return profile


def mark_arm64(case, condition=True):
    """A test parameter that CI also runs against the runtime's Arm build, if that has a profile."""
    has_arm_profile = condition and case.runtime in ("xnnpack", "onnxruntime")
    return pytest.param(case, marks=[pytest.mark.arm64] * has_arm_profile)


def run_peer(runtime, operator, inputs, to):
    """The runtime's result. The test is skipped if the runtime is not installed."""
    require_profile(runtime)
    return bind_runtime_call(runtime, operator, inputs, to).get_result()


def compute_checksum(*arrays):
    return f"{zlib.crc32(b''.join(np.asarray(array).tobytes() for array in arrays)):08x}"


def compute_fingerprint(call):
    """A checksum of all that a call's result depends on."""
    params = [p for p in (call.to, *(getattr(x, "params", None) for x in call.inputs)) if isinstance(p, qt.QParams)]
    numbers = [np.float64([p.scale, p.zero_point]) for p in params]
    return compute_checksum(*map(get_elements, call.inputs), *numbers, *call.options.values())


def make_call(kernel, seed):
    """65,536 elements: every pair of bytes, every code, or values of which half are within 3 ulp of a tie.

    Even seeds have round scales, which produce exact ties, and odd ones have random scales of very different sizes.
    """
    generator = _CallGenerator(kernel, seed)
    kind = (
        "activation"
        if kernel.operator in ACTIVATIONS
        else "plain_product"
        if kernel.layout == "plain"
        else kernel.operator
    )
    make_operands = getattr(generator, f"make_{kind}", generator.make_arithmetic)
    return RuntimeCall(kernel, *make_operands(), generator.options)


def get_limits(dtype):
    if dtype.startswith("float"):
        return -float(ml_dtypes.finfo(get_result_dtype(dtype)).max), float(ml_dtypes.finfo(get_result_dtype(dtype)).max)
    return int(ml_dtypes.iinfo(get_result_dtype(dtype)).min), int(ml_dtypes.iinfo(get_result_dtype(dtype)).max)


class _CallGenerator:
    def __init__(self, kernel, seed):
        self.kernel, self.rng, self.is_round, self.options = kernel, np.random.default_rng(seed), seed % 2 == 0, {}

    def draw_scales(self, shape=(), spread=6):
        round_scales = self.rng.choice(ROUND_SCALES, shape)
        return np.float32(round_scales if self.is_round else 0.03 * 2 ** self.rng.uniform(-spread, spread, shape))

    def draw_params(self, dtype, scale=None, layout="tensor"):
        grid, granularity = {
            "first axis": ((CHANNEL_COUNT,), {"axis": 0}),
            "last axis": ((COLUMN_COUNT,), {"axis": -1}),
            "block": ((CHANNEL_COUNT, COLUMN_COUNT // BLOCK_SIZE), {"block": (1, BLOCK_SIZE)}),
        }.get(layout, ((), {}))
        scale = self.draw_scales(grid) if scale is None else scale
        if grid:  # Real files contain negative per-channel scales.
            scale = scale * self.rng.choice([1, 1, 1, -1], grid)
        if "float16" in self.kernel:
            scale = np.float16(scale)
        has_zero_point = "int" in dtype and dtype not in ("int16", "int32")
        has_zero_point |= dtype == "int16" and self.kernel.runtime in ("onnxruntime", "armnn")
        zero_point = self.rng.integers(*get_limits(dtype), grid, endpoint=True) if has_zero_point else 0
        return qt.QParams(dtype, scale, zero_point, **granularity)

    def draw_numbers(self, dtype, shape):
        """Every code repeated to fill `shape`, or for wider types a sample of all magnitudes."""
        size, bits = int(np.prod(shape)), 4 if dtype.endswith("int4") else 8 * get_result_dtype(dtype).itemsize
        if dtype == "float32":
            return self.rng.standard_normal(shape, np.float32)
        if 2**bits > size:
            return (self.rng.integers(*get_limits(dtype), shape) >> self.rng.integers(0, bits - 4, shape)).astype(dtype)
        patterns = self.rng.permutation(size).astype(f"u{max(bits // 8, 1)}") & 2**bits - 1
        return patterns.reshape(shape).view(get_result_dtype(dtype))

    def draw_tensor(self, params):
        return qt.QTensor(self.draw_numbers(params.dtype, (CHANNEL_COUNT, COLUMN_COUNT)), params)

    def make_quantize(self):
        to, shape = self.draw_params(self.kernel.target, layout=self.kernel.layout), (CHANNEL_COUNT, COLUMN_COUNT)
        scale, zero_point = (_expand_grid(values, to) for values in (to.scale, to.zero_point))
        low, high = np.clip(get_limits(to.dtype), -(2**22), 2**22)
        codes = self.rng.uniform(1.05 * low - 2, 1.05 * high + 2, shape)
        halves = np.floor(codes) + 0.5
        if to.dtype.startswith("float"):
            values = np.unique(np.nan_to_num(self.draw_numbers(to.dtype, (256,)).astype(np.float32)).clip(low, high))
            halves = self.rng.choice((values[1:] + values[:-1].astype(np.float64)) / 2, shape)
        float_dtype = np.dtype(self.kernel.source)
        ties = ((halves - zero_point) * scale).astype(float_dtype).view(f"i{float_dtype.itemsize}")
        near_ties = (ties + self.rng.integers(-3, 4, shape, ties.dtype)).view(float_dtype)
        return (
            np.where(self.rng.random(shape) < 0.5, near_ties, ((codes - zero_point) * scale).astype(float_dtype)),
        ), to

    def make_dequantize(self):
        return (self.draw_tensor(self.draw_params(self.kernel.source, layout=self.kernel.layout)),), self.kernel.target

    def make_requantize(self):
        source, target = (self.draw_params(dtype, self.draw_scales(spread=3.4)) for dtype in self.kernel[2:4])
        if not self.is_round:  # Spread the results over the range of the codes.
            widening = get_limits(target.dtype)[1] / get_limits(source.dtype)[1] if target.dtype in DTYPES_16_BIT else 1
            target = self.draw_params(target.dtype, target.scale / widening**0.5)
        return (self.draw_tensor(source),), target

    def make_arithmetic(self):
        dtype, operator, layout = self.kernel.source, self.kernel.operator, self.kernel.layout
        a, b = (self.draw_params(dtype, self.draw_scales(spread=2)) for _ in range(2))
        scale = self.draw_scales(spread=2.9)
        if operator == "multiply":
            min_exponent, max_exponent = (-10, 20) if dtype == "int16" else (-2, 12)
            scale = scale if self.is_round else a.scale * b.scale * 2 ** self.rng.uniform(min_exponent, max_exponent)
        if (self.kernel.runtime, operator) == ("acl", "multiply"):
            self.options["scale"] = self.rng.choice([1, 1, 1, 1 / 2, 1 / 16, 1 / 255]).item()
        elif self.kernel.runtime == "acl" and layout == "first repeated":
            scale = max(scale, a.scale / 14, b.scale / 14)  # Beyond 15, its kernel has a defect.
        elif self.kernel.runtime == "acl" and dtype in DTYPES_8_BIT and self.rng.random() < 0.4:
            scale /= 20  # This selects another kernel.
        if dtype == "int16" and all(np.frexp(s)[0] == 0.5 for s in (a.scale, b.scale, scale)):
            scale *= 0.75  # LiteRT has a separate kernel for these.
        column, row = self.draw_numbers(dtype, (256, 1)), self.draw_numbers(dtype, (256,))
        codes = {"first repeated": (column, row), "second repeated": (row, column)}.get(layout)
        codes = codes or [np.ascontiguousarray(square) for square in np.broadcast_arrays(column, row)]
        return (qt.QTensor(codes[0], a), qt.QTensor(codes[1], b)), self.draw_params(dtype, scale)

    def make_plain_product(self):
        first, second = (self.kernel.source.split() * 2)[:2]
        factors = [2.0**-n for n in range(16)] + [1 / 255] * 8 * (first != "int32")
        overflows = ["saturate"] + ["wrap"] * (first != "float32")
        self.options = {"scale": self.rng.choice(factors).item(), "overflow": self.rng.choice(overflows).item()}
        squares = np.broadcast_arrays(self.draw_numbers(first, (256, 1)), self.draw_numbers(second, (256,)))
        return tuple(map(np.ascontiguousarray, squares)), self.kernel.target

    def make_activation(self):
        dtype, operator = self.kernel.source, self.kernel.operator
        source, to = (self.draw_params(dtype, self.draw_scales(spread=2.5)) for _ in range(2))
        if dtype == "int16" and operator in ("logistic", "tanh"):
            exact_scales = [2**-12, 2**-11] * (
                self.kernel.runtime == "litert_reference"
            )  # They have their own formula.
            scale = self.rng.choice([2**-13, 2**-10, *exact_scales]) if self.is_round else self.draw_scales() / 128
            source, to = qt.QParams(dtype, scale), qt.QParams(dtype, 2**-15)
        elif operator == "logistic" and self.kernel.runtime != "onnxruntime":
            to = qt.QParams(dtype, 1 / 256, get_limits(dtype)[0])
        elif operator in ("logistic", "tanh"):
            to = self.draw_params(dtype, to.scale / 4)
        elif operator == "leaky_relu":
            self.options["alpha"] = float(self.rng.choice([0.1, 0.2, 0.25, 0.5, 1.5]))
        elif operator == "prelu":
            self.options["alpha"] = qt.QTensor(
                self.draw_numbers(dtype, (COLUMN_COUNT,)), self.draw_params(dtype, self.draw_scales(spread=2) / 4)
            )
        return (self.draw_tensor(source),), to


def _expand_grid(values, params):
    """Scales or zero points, expanded to broadcast against the tensor."""
    return np.repeat(values, BLOCK_SIZE, axis=1) if params.block else values[:, None] if params.axis == 0 else values

"""What `runtime=` accepts and rejects, and values from users' reports. These need no runtime."""

import numpy as np
import pytest

import quantal as qt

from support import assert_same

RUNTIMES = ("onnxruntime", "torch", "litert_reference", "xnnpack", "acl", "armnn")
P = qt.QParams("int8", 0.02, -3)
X = np.float32([[0.5, 1.5], [2.5, -0.5]])


def make_tensor(scale=0.02, dtype="int8", zero_point=0, shape=(2, 2), **granularity):
    return qt.QTensor(np.ones(shape, dtype), qt.QParams(dtype, scale, zero_point, **granularity))


def test_only_torch_2_13_adds_the_zero_point_before_rounding():
    x, to = [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 2.7], qt.QParams("int8", 1, 1)

    assert qt.quantize(x, to, runtime="torch_2.13").codes.tolist() == [2, 2, 4, 0, 0, -2, 4]
    for runtime in ("torch", "torch_2.14", "torch_2.16", "onnxruntime"):
        assert qt.quantize(x, to, runtime=runtime).codes.tolist() == [1, 3, 3, 1, -1, -1, 4]


def test_xnnpack_multiplies_by_the_reciprocal():
    to = qt.QParams("int8", np.float32(5) / np.float32(255))

    assert qt.quantize(-2.5, to, runtime="xnnpack").codes == -128
    assert qt.quantize(-2.5, to, runtime="onnxruntime").codes == -127


@pytest.mark.parametrize("operator", [qt.requantize, qt.quantize])
def test_litert_reference_rounds_twice(operator):
    t = qt.QTensor([1, 5, 9, -1, -5, 2, 6, -2], qt.QParams("int8", 1))

    result = operator(t, qt.QParams("int8", 4), runtime="litert_reference")

    assert result.codes.tolist() == [1, 2, 3, 0, -1, 1, 2, -1]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_multiplier_of_exactly_one(runtime):
    unit_params = qt.QParams("uint8", 1)

    result = qt.multiply(
        qt.QTensor([100, 5], unit_params), qt.QTensor([3, 3], unit_params), to=unit_params, runtime=runtime
    )

    assert result.codes.tolist() == [255, 15]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_tail_elements_match_the_vector_loop(runtime):
    codes = qt.quantize(np.full(67, 0.5, np.float32), qt.QParams("int8", 1, 1), runtime=runtime).codes

    assert codes.tolist() == [1 if runtime in ("onnxruntime", "torch", "xnnpack", "acl") else 2] * 67


@pytest.mark.parametrize("runtime", [name for name in RUNTIMES if name != "torch"])
def test_requantizing_to_the_same_parameters_changes_no_code(runtime):
    t = qt.QTensor(np.arange(256, dtype=np.uint8), qt.QParams("uint8", 0.010688383, 115))

    assert_same(qt.requantize(t, t.params, runtime=runtime).codes, t.codes)


def test_acl_rounds_negative_products_up_at_one_255th():
    assert qt.multiply(np.int16([-255]), np.int16([1]), scale=1 / 255, runtime="acl") == 0


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_narrowed_range_clips_the_runtimes_codes(runtime):
    x, relu = qt.tie_inputs(P), qt.QParams("int8", 0.02, -3, qmin=-3, qmax=100)
    t = qt.quantize(x, P, runtime=runtime)

    assert_same(qt.quantize(x, relu, runtime=runtime).codes, t.codes.clip(-3, 100))
    full_range, narrowed = (qt.add(t, t, to=to, runtime=runtime).codes for to in (P, relu))
    assert_same(narrowed, full_range.clip(-3, 100))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("operator", [qt.multiply, qt.add])
def test_new_scales_need_no_new_kernel(runtime, operator):
    plans = [
        qt.plan(operator, make_tensor(s), make_tensor(0.07), to=make_tensor(0.1).params, runtime=runtime)
        for s in (0.02, 0.11)
    ]

    assert plans[0].code() == plans[1].code()


@pytest.mark.parametrize("name", ["litert", "tflite", "TFLite"])
def test_bare_litert_name_is_ambiguous(name):
    with pytest.raises(qt.QuantalError, match=r'"xnnpack".*"litert_reference"'):
        qt.quantize(X, P, runtime=name)


@qt.fuse
def add(a, b):
    return a + 2 * b


def call_binary(operator, runtime, a=None, b=None, **options):
    a = make_tensor() if a is None else a
    return operator(a, a if b is None else b, runtime=runtime, **({"to": getattr(a, "params", None)} | options))


INT16_MATRIX, INT16_COLUMN = make_tensor(dtype="int16"), make_tensor(dtype="int16", shape=(2, 1))
INVALID_CALLS = {
    "'tensorrt' has no profile": lambda: qt.quantize(X, P, runtime="tensorrt"),
    "runtime=3": lambda: qt.quantize(X, P, runtime=3),
    "Omit one of them": lambda: qt.quantize(X, P, runtime="torch", rounding="half_even"),
    "has no verified gelu": lambda: qt.gelu(make_tensor(), to=P, runtime="xnnpack"),
    "add has no such profile": lambda: call_binary(add, "xnnpack"),
    "'onnxruntime' has no verified subtract": lambda: call_binary(qt.subtract, "onnxruntime"),
    "'torch' has no verified subtract": lambda: call_binary(qt.subtract, "torch"),
    "'torch' has no verified requantize": lambda: qt.requantize(make_tensor(), P, runtime="torch"),
    "for int8 codes per tensor to uint8": lambda: qt.requantize(
        make_tensor(), qt.QParams("uint8", 1), runtime="xnnpack"
    ),
    "for float32 to int8 codes per axis": lambda: qt.quantize(X, qt.QParams("int8", [1, 2], axis=0), runtime="xnnpack"),
    "for float16 to": lambda: qt.quantize(X.astype(np.float16), P, runtime="xnnpack"),
    "per tile": lambda: qt.quantize(X, qt.QParams("int8", [[1]], block=(2, 2)), runtime="onnxruntime"),
    "int8 codes per tensor to float32": lambda: call_binary(qt.add, "torch", to="float32"),
    "per tensor and float32": lambda: call_binary(qt.add, "armnn", b=2.0),
    "and uint8 codes": lambda: call_binary(qt.add, "acl", b=make_tensor(dtype="uint8")),
    "GGUF": lambda: qt.dequantize(qt.QTensor(np.zeros(34, np.uint8), qt.BlockFormat("Q8_0"), (32,)), runtime="armnn"),
    "for asymmetric int16": lambda: qt.dequantize(make_tensor(dtype="int16", zero_point=1), runtime="litert_reference"),
    "a float16 scale": lambda: qt.quantize(X.astype(np.float16), P, runtime="onnxruntime"),
    "a scale in .* it is -0.5": lambda: qt.quantize(X, qt.QParams("int8", -0.5), runtime="torch"),
    "it is 9.9999": lambda: qt.quantize(X, qt.QParams("int8", 1e-40), runtime="xnnpack"),
    "a scale of 0": lambda: qt.quantize(X, qt.QParams("int8", [1, 0], axis=0), runtime="torch"),
    "zero_point=12.5": lambda: qt.quantize(X, qt.QParams("int8", 1, 12.5), runtime="onnxruntime"),
    "zero_point=300": lambda: qt.quantize(X, qt.QParams("qasymm8", 1, 300), runtime="acl"),
    "output scales in .* it is 20000": lambda: call_binary(qt.add, "torch", to=qt.QParams("int8", 1e-6)),
    "has no scale=0.5": lambda: call_binary(qt.multiply, "xnnpack", scale=0.5),
    "has no overflow='wrap'": lambda: call_binary(qt.add, "acl", overflow="wrap"),
    "overflow='wrap', but": lambda: call_binary(qt.multiply, "acl", overflow="wrap"),
    "scale=0.3, but": lambda: call_binary(qt.multiply, "acl", scale=0.3),
    "1/255 for int32": lambda: call_binary(qt.multiply, "acl", np.int32([1]), scale=1 / 255),
    "multiplies only int32 so": lambda: call_binary(qt.multiply, "acl", np.uint8([1]), np.uint8([1, 2])),
    "does not multiply them": lambda: call_binary(qt.multiply, "acl", INT16_MATRIX, INT16_COLUMN),
    "int16 codes with the first operand": lambda: call_binary(qt.add, "acl", INT16_COLUMN, INT16_MATRIX),
    "over 15": lambda: call_binary(qt.add, "acl", make_tensor(shape=(2, 1)), make_tensor(1)),
    "pot_scale_int16": lambda: call_binary(qt.add, "litert_reference", make_tensor(0.4999, "int16")),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message):
    with pytest.raises(qt.QuantalError, match=message):
        INVALID_CALLS[message]()


def test_cached_call_still_rejects_zero_points():
    qt.dequantize(make_tensor([1, 2], axis=0), runtime="acl")

    with pytest.raises(qt.QuantalError, match="symmetric int8 codes per axis"):
        qt.dequantize(make_tensor([1, 2], zero_point=5, axis=0), runtime="acl")

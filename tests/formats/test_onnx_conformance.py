"""ONNX's test cases for QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear, except for 2-bit types."""

from functools import cache

import numpy as np

import quantal as qt

import oracle
from support import assert_same, import_peer


@cache
def load_cases(operator):
    """Each case's name, attributes, inputs and outputs."""
    onnx = import_peer("onnx")
    import_peer(f"onnx.backend.test.case.node.{operator.lower()}")  # Importing it builds the cases.
    cases = []
    for case in import_peer("onnx.backend.test.case.node")._NodeTestCases:
        node, *others = case.model.graph.node
        if node.op_type == operator and not others and not case.name.endswith("int2"):
            attributes = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
            inputs, outputs = (
                [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a) for a in arrays]
                for arrays in case.data_sets[0]
            )
            cases.append((case.name, attributes, inputs, outputs))
    return cases


def create_params(codes, attributes, scale, zero_point=0):
    axis, zero_point = attributes.get("axis", 1), np.asarray(zero_point).astype(np.int64)
    if "block_size" in attributes:
        block = [attributes["block_size"] if index == axis else 1 for index in range(codes.ndim)]
        return qt.QParams(codes.dtype, scale, zero_point, block=block)
    return qt.QParams(codes.dtype, scale, zero_point, axis=axis if scale.ndim else None)


def test_quantize_linear(device):
    assert len(load_cases("QuantizeLinear")) >= 11
    for name, attributes, (x, *parameters), (expected,) in load_cases("QuantizeLinear"):
        t = qt.quantize(x, create_params(expected, attributes, *parameters), rounding="half_even", device=device)
        if "float4" in name:  # This case has +0 for -0, where ml_dtypes keeps the sign.
            expected = np.copysign(expected.astype(np.float32), x).astype(expected.dtype)
        assert_same(t.codes, oracle.pack_codes(expected, expected.dtype.name))


def test_dequantize_linear(device):
    assert len(load_cases("DequantizeLinear")) >= 12
    for _, attributes, (codes, *parameters), (expected,) in load_cases("DequantizeLinear"):
        t = qt.QTensor(codes, create_params(codes, attributes, *parameters))
        assert_same(qt.dequantize(t, expected.dtype, device=device), expected)


def test_dynamic_quantize_linear(device):
    assert len(load_cases("DynamicQuantizeLinear")) >= 3
    for _, _, (x,), (codes, scale, zero_point) in load_cases("DynamicQuantizeLinear"):
        params = qt.calibrate(x, "uint8")
        assert params == qt.QParams("uint8", scale, zero_point)
        assert_same(qt.quantize(x, params, rounding="half_even", device=device).codes, codes)

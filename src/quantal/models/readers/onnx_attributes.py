"""An ONNX node's attributes as plain Python values, under the names that all formats share."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import onnx

from quantal.model_graph import Node
from quantal.model_graph.attributes import check_attributes, create_attribute_error
from quantal.models.files import decode_name
from quantal.models.readers.onnx_graph import OnnxNode
from quantal.models.readers.onnx_tensors import get_dtype_name

MAX_OPSET_VERSION = 2**31 - 1
RENAMED_ATTRIBUTES = {
    "blocksize": "block_size",
    "group": "groups",
    "transA": "transpose_a",
    "transB": "transpose_b",
}
BOOLEAN_ATTRIBUTES = {"ceil_mode", "channels_last", "count_include_pad", "keepdims", "transpose_a", "transpose_b"}
DTYPE_ATTRIBUTES = {"dtype", "output_dtype", "to"}
PADDING_MODES = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
# Operator -> the index of the input whose shape gives the window, or None for a pooling operator.
WINDOW_OPERATORS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "FusedConv"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose"), 3),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool", "NhwcMaxPool", "QLinearAveragePool"), None),
}
# The defaults of ONNX Runtime's own operators, for which the onnx package has no schema.
RUNTIME_DEFAULTS: dict[str, dict[str, Any]] = {
    "DequantizeLinear": {"axis": 1},
    "FusedConv": {"groups": 1},
    "GatherBlockQuantized": {"gather_axis": 0, "quantize_axis": 1, "block_size": 128, "bits": 4},
    "MatMulNBits": {"bits": 4, "accuracy_level": 0},
    "QGemm": {"alpha": 1.0, "transpose_a": False, "transpose_b": False},
    "QLinearAveragePool": {"ceil_mode": False, "count_include_pad": False},
    "QLinearConv": {"groups": 1},
    "QLinearLeakyRelu": {"alpha": 0.009999999776482582},  # 0.01 in float32.
    "QLinearSoftmax": {"axis": -1},
    "QuantizeLinear": {"axis": 1},
}
_Type = onnx.AttributeProto
_VALUE_READERS: dict[int, Callable[[Any], Any]] = {
    _Type.INT: lambda attribute: attribute.i,
    _Type.FLOAT: lambda attribute: attribute.f,
    _Type.STRING: lambda attribute: decode_name(attribute.s),
    _Type.INTS: lambda attribute: tuple(attribute.ints),
    _Type.FLOATS: lambda attribute: tuple(attribute.floats),
    _Type.STRINGS: lambda attribute: tuple(map(decode_name, attribute.strings)),
    _Type.GRAPH: lambda attribute: decode_name(attribute.g.name),
}


@lru_cache(maxsize=1024)
def find_schema(op: str, domain: str, version: int) -> Any:
    """Return the onnx package's OpSchema for an operator, or None."""
    try:
        return onnx.defs.get_schema(op, min(max(version, 0), MAX_OPSET_VERSION), domain)
    except onnx.defs.SchemaError:
        return None


@lru_cache(maxsize=1024)
def _read_schema_attributes(op: str, domain: str, version: int) -> tuple[dict[str, int], dict[str, Any]]:
    """Return each attribute's type, and the AttributeProto of each default."""
    schema = find_schema(op, domain, version)
    declared = schema.attributes if schema else {}
    defaults = {name: attribute.default_value for name, attribute in declared.items() if attribute.default_value.type}
    return {name: attribute.type.value for name, attribute in declared.items()}, defaults


def convert_node(index: int, node: OnnxNode, get_shape: Callable[[str], tuple[int, ...] | None]) -> Node:
    """Return the format-neutral node, without tensor attributes. Raises QuantalError for an invalid attribute."""
    expected_types, defaults = _read_schema_attributes(node.op, node.domain, node.version)
    attributes = dict(RUNTIME_DEFAULTS.get(node.known_op, {})) if node.domain else {}
    # The value of a Constant is its output, a stored tensor.
    for name, attribute in {**defaults, **node.attributes}.items() if node.known_op != "Constant" else ():
        if attribute.type != (expected_type := expected_types.get(name, attribute.type)):
            actual, expected = map(_Type.AttributeType.Name, (attribute.type, expected_type))
            raise create_attribute_error(node.op, f"{name} of type", actual, f"the type {expected}")
        if read_value := _VALUE_READERS.get(attribute.type):
            attributes.update(
                [_normalize_attribute(name, read_value(attribute))]
                if node.known_op
                else [(name, read_value(attribute))]
            )

    converted = Node(index, node.op, node.inputs, node.outputs, attributes, node.domain, node.name, node.version)
    if node.known_op in WINDOW_OPERATORS:
        _convert_window(node, attributes, get_shape)
    if node.known_op in (*WINDOW_OPERATORS, "GlobalAveragePool", "GlobalMaxPool", "QLinearGlobalAveragePool"):
        is_channels_last = attributes.pop("channels_last", False) or "nhwc" in (node.domain + node.op).lower()
        spatial_axes = {1: "W", 3: "DHW"}.get(len(attributes.get("window", "HW")), "HW")
        attributes["layout"] = f"N{spatial_axes}C" if is_channels_last else f"NC{spatial_axes}"
    if node.known_op:
        check_attributes(converted)
    return converted


def _normalize_attribute(name: str, value: Any) -> tuple[str, Any]:
    name = RENAMED_ATTRIBUTES.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if name in DTYPE_ATTRIBUTES and isinstance(value, int):
        return name, get_dtype_name(value) if value else None
    if name == "activation" and isinstance(value, str):
        return name, value.lower()
    return name, bool(value) if name in BOOLEAN_ATTRIBUTES else value


def _convert_window(
    node: OnnxNode, attributes: dict[str, Any], get_shape: Callable[[str], tuple[int, ...] | None]
) -> None:
    window, stride, dilation, pads = map(node.get_integers, names := ("kernel_shape", "strides", "dilations", "pads"))
    for name in (*names, "auto_pad"):
        attributes.pop(name, None)
    weights_index = WINDOW_OPERATORS[node.op]
    if not window and weights_index and (weights := node.get_input(weights_index)):
        window = (get_shape(weights) or ())[2:]
    if len(pads) % 2:
        raise create_attribute_error(node.op, "pads", pads, "two values for each axis")
    if (mode := node.get_text("auto_pad") or "NOTSET") not in ("NOTSET", *PADDING_MODES):
        raise create_attribute_error(node.op, "auto_pad", mode, f"NOTSET or one of {', '.join(PADDING_MODES)}")

    axis_count = len(window or stride or dilation) or len(pads) // 2
    explicit_padding = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    attributes["stride"], attributes["dilation"] = (values or (1,) * axis_count for values in (stride, dilation))
    attributes["padding"] = PADDING_MODES.get(mode) or explicit_padding or ((0, 0),) * axis_count
    if window:
        attributes["window"] = window

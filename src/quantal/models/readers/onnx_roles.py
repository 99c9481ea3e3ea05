"""What each ONNX operator does with its inputs: which are codes, scales and zero points, and which are only copied."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from quantal.model_graph.scaling_analysis import Connections, Role, assign_role, get_cast_role
from quantal.models.readers.onnx_graph import OnnxNode

OUTPUT = -1


class OperandIndices(NamedTuple):
    """The inputs of an operator that hold a tensor's codes, its scale and its zero point."""

    codes: int  # Or OUTPUT.
    scale: int
    zero_point: int
    axis: int | None = None  # Set if the operator allows a scale for each channel.


_FIRST, _SECOND, _RESULT = OperandIndices(0, 1, 2), OperandIndices(3, 4, 5), OperandIndices(OUTPUT, 6, 7)
_UNARY = (_FIRST, OperandIndices(OUTPUT, 3, 4))
OPERANDS = {
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearReduceMean"), _UNARY),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), _UNARY),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (_FIRST, _SECOND, _RESULT)),
    "DequantizeLinear": (_FIRST._replace(axis=1),),
    "DynamicQuantizeLSTM": (OperandIndices(1, 8, 9), OperandIndices(2, 10, 11)),
    "DynamicQuantizeMatMul": (OperandIndices(1, 2, 3, axis=-1),),
    "GatherBlockQuantized": (OperandIndices(0, 2, 3),),
    "MatMulIntegerToFloat": (OperandIndices(0, 2, 4, axis=-2), OperandIndices(1, 3, 5, axis=-1)),
    "MatMulNBits": (OperandIndices(1, 2, 3),),
    "QAttention": (OperandIndices(0, 3, 6), OperandIndices(1, 4, 7, axis=-1)),
    "QEmbedLayerNormalization": tuple(OperandIndices(table, table + 6, table + 11) for table in range(2, 7)),
    "QGemm": (_FIRST, _SECOND._replace(axis=1), OperandIndices(OUTPUT, 7, 8)),
    "QLinearConv": (_FIRST, _SECOND._replace(axis=0), _RESULT),
    "QLinearConvTranspose": (_FIRST, _SECOND._replace(axis=1), _RESULT),
    "QLinearMatMul": (_FIRST._replace(axis=-2), _SECOND._replace(axis=-1), _RESULT),
    "QLinearWhere": (OperandIndices(1, 2, 3), OperandIndices(4, 5, 6), OperandIndices(OUTPUT, 7, 8)),
    "QuantizeLinear": (OperandIndices(OUTPUT, 1, 2, axis=1),),
}
# The index of an int32 input whose scale is the product of the first two operands' scales.
BIAS_INDICES = {"QLinearConv": 8, "QLinearConvTranspose": 8, "QGemm": 6}
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
CASTS = ("Cast", "CastLike")

# Operator -> (role, the inputs that have it, or None for all). The other inputs are indices, shapes or parameters.
ROLES = {
    **assign_role(
        "Cast CastLike CenterCropPad Compress DepthToSpace Dropout Expand ExpandDims Flatten Gather GatherElements "
        "GatherND GlobalMaxPool Identity MaxPool MaxUnpool MemcpyFromHost MemcpyToHost NhwcMaxPool Pad ReduceMax "
        "ReduceMin Reshape Resize ReverseSequence SequenceAt Slice SpaceToDepth Split Squeeze Tile TopK Transpose "
        "Trilu Unsqueeze Upsample",
        Role.COPY,
        (0,),
    ),
    **assign_role("Scatter ScatterElements ScatterND", Role.COPY, (0, 2)),
    **assign_role("Where", Role.COPY, (1, 2)),
    **assign_role("Concat", Role.COPY, None),
    **assign_role("OneHot", Role.ADJUST, (2,)),
    **assign_role("SequenceInsert TensorScatter", Role.ADJUST, (0, 1)),
    **assign_role("ConcatFromSequence Pack SplitToSequence Unique Unpack", Role.ADJUST, (0,)),
    **assign_role(
        "Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Clip If Loop Max Min Mod Neg Optional "
        "OptionalGetElement Relu Scan SequenceConstruct SequenceMap Sum",
        Role.ADJUST,
        None,
    ),
    **assign_role("Div Einsum Gemm MatMul Mean Mul Pow PRelu Sub", Role.ARITHMETIC, None),
    **assign_role(
        "ArgMax ArgMin ConstantOfShape Equal EyeLike Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual NonZero Shape "
        "Size",
        Role.INDEX,
        None,
    ),
    **assign_role("DynamicQuantizeLinear QuantizeLinear", Role.OTHER, (0,)),
    **assign_role("ConvInteger MatMulInteger MatMulInteger16", Role.CODES, (0, 1)),
    **assign_role("DequantizePacked", Role.CODES, (0,)),
    **assign_role("BitCast EPContext Snpe", Role.OPAQUE, None),
}


def list_operands(op: str, input_count: int) -> tuple[OperandIndices, ...]:
    if op == "QLinearConcat":
        inputs = (OperandIndices(index, index + 1, index + 2) for index in range(2, input_count, 3))
        return OperandIndices(OUTPUT, 0, 1), *inputs
    return OPERANDS.get(op, ())


def describe_connections(node: OnnxNode, get_cast_dtype: Callable[[OnnxNode], str]) -> Connections:
    op = node.known_op
    role = get_cast_role(get_cast_dtype(node)) if op in CASTS else None if _copies_elements(node) else Role.ADJUST
    roles = _list_roles(op, len(node.inputs), role) + (Role.ADJUST,) * len(node.subgraph_outputs)
    return Connections(node.op, node.inputs + node.subgraph_outputs, roles, node.outputs)


@lru_cache(maxsize=256)
def _list_roles(op: str, input_count: int, role_override: Role | None) -> tuple[Role, ...]:
    if not op:
        return (Role.OPAQUE,) * input_count
    if op not in ROLES and (operands := list_operands(op, input_count)):
        known = {index: Role.INDEX for operand in operands for index in (operand.scale, operand.zero_point)}
        known |= dict.fromkeys((*(operand.codes for operand in operands), BIAS_INDICES.get(op, OUTPUT)), Role.CODES)
        return tuple(known.get(index, Role.OTHER) for index in range(input_count))
    role, indices = ROLES.get(op, (Role.ARITHMETIC, (0,)))
    role, remaining_role = role_override or role, Role.INDEX if op in ROLES else Role.OTHER
    return tuple(role if indices is None or index in indices else remaining_role for index in range(input_count))


def _copies_elements(node: OnnxNode) -> bool:
    """Return False if an attribute makes a copying operator interpolate or accumulate."""
    if node.op in ("Resize", "Upsample") or node.op.startswith("Scatter"):
        attribute = node.attributes.get("reduction" if node.op.startswith("Scatter") else "mode")
        return attribute is None or attribute.s in (b"nearest", b"none")
    return True

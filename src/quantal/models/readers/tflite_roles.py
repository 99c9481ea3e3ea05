"""What each TFLite operator does with its inputs, for the analysis that separates plain tensors from codes."""

from __future__ import annotations

from quantal.model_graph.scaling_analysis import Connections, Role, assign_role, get_cast_role
from quantal.models.readers.tflite_graph import Operator, list_names

# Operator -> (role, the inputs that have it, or None for all). The other inputs are indices or shapes.
ROLES = {
    **assign_role(
        "BATCH_TO_SPACE_ND BROADCAST_TO CAST DENSIFY DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MATRIX_DIAG "
        "MAX_POOL_2D MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR "
        "REVERSE_SEQUENCE REVERSE_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT_V SQUEEZE STRIDED_SLICE TILE "
        "TRANSPOSE UNPACK STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_GATHER "
        "STABLEHLO_RESHAPE STABLEHLO_SLICE STABLEHLO_TRANSPOSE",
        Role.COPY,
        (0,),
    ),
    **assign_role("EMBEDDING_LOOKUP FILL SCATTER_ND SPLIT", Role.COPY, (1,)),
    **assign_role("DYNAMIC_UPDATE_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD", Role.COPY, (0, 1)),
    **assign_role("PADV2", Role.COPY, (0, 2)),
    **assign_role("SELECT SELECT_V2 STABLEHLO_SELECT", Role.COPY, (1, 2)),
    **assign_role("ONE_HOT SPARSE_TO_DENSE", Role.COPY, (2, 3)),
    **assign_role("CONCATENATION MATRIX_SET_DIAG PACK STABLEHLO_CONCATENATE", Role.COPY, None),
    **assign_role(
        "ABS ADD ADD_N BITWISE_XOR FLOOR_MOD MAXIMUM MINIMUM NEG RIGHT_SHIFT STABLEHLO_ADD STABLEHLO_AND "
        "STABLEHLO_CLAMP STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_OR STABLEHLO_SHIFT_LEFT",
        Role.ADJUST,
        None,
    ),
    **assign_role(
        "BATCH_MATMUL DIV FLOOR_DIV MUL POW PRELU SQUARED_DIFFERENCE SUB STABLEHLO_CONVOLUTION STABLEHLO_DIVIDE "
        "STABLEHLO_DOT_GENERAL STABLEHLO_MULTIPLY STABLEHLO_SUBTRACT",
        Role.ARITHMETIC,
        None,
    ),
    **assign_role(
        "ARG_MAX ARG_MIN BROADCAST_ARGS EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL RANDOM_STANDARD_NORMAL "
        "RANDOM_UNIFORM RANK SHAPE STABLEHLO_COMPARE WHERE ZEROS_LIKE",
        Role.INDEX,
        None,
    ),
    **assign_role("CONV_3D_TRANSPOSE TRANSPOSE_CONV", Role.ARITHMETIC, (1, 2, 3)),
    **assign_role(
        "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED LSTM "
        "RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN",
        Role.ARITHMETIC,
        None,
    ),
    **assign_role("EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP IF QUANTIZE STABLEHLO_COMPOSITE WHILE", Role.OTHER, None),
    **assign_role("DEQUANTIZE", Role.CODES, None),
    **assign_role("BITCAST DELEGATE STABLEHLO_CUSTOM_CALL", Role.OPAQUE, None),
}
# Custom operators that read wide integers as values: TensorFlow's, and those that LiteRT ships.
KNOWN_CUSTOM_PREFIXES = ("Flex", "TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc")
# Custom operators whose inputs are compiled or encoded for one runtime, even if they still have scales.
PRIVATE_DATA_PREFIXES = (
    *("ethos-u", "edgetpu-custom-op", "DISPATCH_OP", "NeutronGraph", "NeutronOp", "vsi-npu", "XC_", "Lce"),
    "TFLM_DECODE",
)


def describe_connections(operator: Operator) -> Connections:
    inputs = operator.inputs
    if operator.domain:
        roles = [Role.OTHER if operator.op.startswith(KNOWN_CUSTOM_PREFIXES) else Role.OPAQUE] * len(inputs)
    else:
        role, indices = ROLES.get(operator.op, (Role.ARITHMETIC, (0,)))
        output = operator.outputs[0] if operator.outputs else None
        if operator.op in ("CAST", "STABLEHLO_CONVERT") and output:
            role = get_cast_role(output.dtype)
        if role in (Role.COPY, Role.CONVERT, Role.ADJUST, Role.ARITHMETIC) and output and output.quantization:
            role = Role.CODES
        remaining_role = Role.INDEX if operator.op in ROLES else Role.OTHER
        roles = [role if indices is None or index in indices else remaining_role for index in range(len(inputs))]
    return Connections(operator.op, list_names(inputs), roles, list_names(operator.outputs))

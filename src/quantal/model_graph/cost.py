"""The number of multiply-adds in a node."""

from __future__ import annotations

import math
from collections.abc import Callable

from quantal.model_graph.graph import Node

Shape = tuple[int, ...]

# Operator -> (index of the weights, their output channel axis). Each output element reads one channel of the weights.
WEIGHTED_OPERATORS = {
    **dict.fromkeys(("CONV_2D", "FULLY_CONNECTED", "Conv", "ConvInteger", "FusedConv", "MatMulNBits"), (1, 0)),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "CONV_3D"), (1, -1)),
    "QLinearConv": (3, 0),
}
# Operator -> (input index, weights index, input channel axis of the weights). Each input element reads one channel.
TRANSPOSED_CONVOLUTIONS = {"TRANSPOSE_CONV": (2, 1, -1), "CONV_3D_TRANSPOSE": (2, 1, -1), "ConvTranspose": (0, 1, 0)}
MATRIX_PRODUCTS = {
    *("BATCH_MATMUL", "MatMul", "MatMulInteger", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
    *("Gemm", "QGemm", "FusedGemm", "FusedMatMul"),
}
# Operator -> indices of the weights. Each is applied once to every vector of input 0.
RECURRENT_OPERATORS = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (*range(1, 9), 16)),
    **dict.fromkeys(("RNN", "GRU", "DynamicQuantizeLSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"), (1, 2)),
}
COUNTED_OPERATORS = {*WEIGHTED_OPERATORS, *TRANSPOSED_CONVOLUTIONS, *MATRIX_PRODUCTS, *RECURRENT_OPERATORS}


def count_multiply_adds(node: Node, get_shape: Callable[[str], Shape | None]) -> int | None:
    """Count the multiply-adds of a convolution, matrix product or recurrent layer, including those with padding.

    Returns None for any other operator, or if `get_shape` returns None for a tensor that the count depends on.
    """

    def get_input_shape(index: int) -> Shape | None:
        return get_shape(name) if (name := node.get_input(index)) else None

    source, output = get_input_shape(0), get_shape(node.outputs[0]) if node.outputs and node.outputs[0] else None
    if node.op in WEIGHTED_OPERATORS:
        weights_index, axis = WEIGHTED_OPERATORS[node.op]
        return _count_channel_reads(output, get_input_shape(weights_index), axis)
    if node.op in TRANSPOSED_CONVOLUTIONS:
        source_index, weights_index, axis = TRANSPOSED_CONVOLUTIONS[node.op]
        return _count_channel_reads(get_input_shape(source_index), get_input_shape(weights_index), axis)
    if node.op in MATRIX_PRODUCTS and source and output is not None:
        return math.prod(output) * source[-2 if node.attributes.get("transpose_a") and len(source) > 1 else -1]
    if node.op in RECURRENT_OPERATORS and source:
        # ONNX's LSTM shares TFLite's name. It has rank-3 weights, followed by matrices that are not weights.
        rank = len(get_input_shape(2) or ())
        indices = (1, 2) if rank == 3 else RECURRENT_OPERATORS[node.op]
        shapes = [shape for index in indices if (shape := get_input_shape(index)) and len(shape) > 1]
        return math.prod(source[:-1]) * sum(map(math.prod, shapes))
    return None


def _count_channel_reads(activation: Shape | None, weights: Shape | None, axis: int) -> int | None:
    if activation is None or not weights:
        return None
    return math.prod(activation) * math.prod(weights) // max(weights[axis], 1)

"""Rewrites ONNX's two representations of an integer operator, QOperator nodes and QDQ groups, to one form.

That form is the float operator's node, reading and writing codes, with the attributes `input_params` and
`output_params`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from quantal.errors import QuantalError
from quantal.executor.onnx_pairs import read_conversion_params
from quantal.model_graph import Node
from quantal.models.model import Model
from quantal.params import QParams

# Each QOperator's float operator, and the positions of its data inputs.
QOPERATORS: dict[str, tuple[str, Sequence[int] | slice]] = {
    "QGemm": ("Gemm", (0, 3, 6)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearConv": ("Conv", (0, 3, 8)),
    **{f"QLinear{op}": (op, (0, 3)) for op in ("Add", "MatMul", "Mul")},
    **{f"QLinear{op}": (op, (0,)) for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")},
}
# The operators that copy codes, which is valid only under per-tensor parameters.
_COPYING_OPERATORS = (
    *("Flatten", "MaxPool", "Pad", "Reshape", "Resize"),
    *("Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
)
# The float operators that form QDQ groups, with how many leading inputs must be dequantized. None means all.
_GROUP_OPERATORS: dict[str, int | None] = {
    **dict.fromkeys(("Add", "Conv", "Gemm", "MatMul", "Mul", "PRelu"), 2),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "Softmax"), 1),
    **dict.fromkeys(("HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"), 1),
    **dict.fromkeys(_COPYING_OPERATORS, 1),
    "Concat": None,
}
_FUSES_ACTIVATION = ("Add", "Conv", "Gemm", "MatMul", "Mul")
SUPPORTED_DOMAINS = ("", "com.microsoft")


def normalize_integer_operators(model: Model, nodes: Sequence[Node], outputs: Collection[str]) -> list[Node]:
    """`nodes`, with each integer operator in the common form. No group absorbs one of `outputs`."""
    grouper = _Grouper(model, nodes, outputs)
    rewritten: dict[int, Node] = {}
    for node in nodes:
        if node.domain in SUPPORTED_DOMAINS and node.index not in grouper.absorbed:
            with suppress(QuantalError):  # The node stays as it is, and its translation reports the cause.
                if node.op in QOPERATORS:
                    rewritten[node.index] = _convert_qoperator(model, node)
                elif node.op in _GROUP_OPERATORS and (group := grouper.find_group(node)):
                    rewritten[node.index] = group
                elif node.op == "Mul" and any(map(grouper.is_reciprocal, node.inputs)):  # It becomes one Div.
                    rewritten[node.index] = replace(node, attributes={"is_inexact": True})
    return [rewritten.get(node.index, node) for node in nodes if node.index not in grouper.absorbed]


def _convert_qoperator(model: Model, node: Node) -> Node:
    op, positions = QOPERATORS[node.op]
    params = model.graph.read_operand_params(node)
    inputs = node.inputs[positions] if isinstance(positions, slice) else tuple(map(node.get_input, positions))
    input_params, output_params = (tuple(map(params.get, names)) for names in (inputs, node.outputs))
    attributes = {**node.attributes, "input_params": input_params, "output_params": output_params}
    return replace(node, op=op, inputs=inputs, attributes=attributes, version=attributes.get("opset", node.version))


class _Grouper:
    def __init__(self, model: Model, nodes: Sequence[Node], outputs: Collection[str]) -> None:
        self._model, self._outputs = model, set(outputs)
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._consumers: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for name in node.inputs:
                self._consumers[name].append(node)
        self.absorbed: set[int] = set()  # The indices of the nodes that follow a group's operator in that group.

    def find_group(self, node: Node) -> Node | None:
        sources = [self._find_dequantized_source(name) for name in node.inputs]
        if not all(params for _, params in sources[: _GROUP_OPERATORS[node.op]]):
            return None
        attributes, outputs, absorbed = dict(node.attributes), node.outputs, []
        activation = self._find_only_consumer(outputs[0], "Relu", "Clip") if node.op in _FUSES_ACTIVATION else None
        if activation and (bounds := self._read_bounds(activation)):
            attributes["activation_range"], outputs, absorbed = bounds, activation.outputs, [activation]
        quantizers = [quantizer for name in outputs if (quantizer := self._find_only_consumer(name, "QuantizeLinear"))]
        if len(quantizers) != len(outputs):
            return None
        input_params = tuple(params for _, params in sources)
        output_params = tuple(read_conversion_params(self._model, quantizer) for quantizer in quantizers)
        if node.op in _COPYING_OPERATORS and any(p and p.scale.ndim for p in (*input_params, *output_params)):
            return None
        attributes |= {"input_params": input_params, "output_params": output_params}
        attributes["is_inexact"] = self._is_unfused(node, quantizers)
        self.absorbed.update(member.index for member in (*absorbed, *quantizers))
        inputs, outputs = tuple(name for name, _ in sources), tuple(quantizer.outputs[0] for quantizer in quantizers)
        return replace(node, inputs=inputs, outputs=outputs, attributes=attributes)

    def is_reciprocal(self, name: str) -> bool:
        if (producer := self._producers.get(name)) is None or producer.op != "Div":
            return False
        numerator = self._model.graph.read_constant(producer.inputs[0])
        return numerator is not None and numerator.ravel().tolist() == [1]

    def _is_unfused(self, node: Node, quantizers: Sequence[Node]) -> bool:
        """Whether the ranks of a group's scales and zero points make ONNX Runtime compute it in float32."""

        def list_ranks(conversion: Node) -> list[int]:
            return [len(self._model.infer_type(name).shape or ()) for name in conversion.inputs[1:] if name]

        if node.op in ("Add", "Mul"):
            conversions = *(self._producers[name] for name in node.inputs), *quantizers
            return any(map(any, map(list_ranks, conversions)))
        if node.op == "MatMul":
            weights_rank = len(self._model.infer_type(node.inputs[1]).shape or ())
            return (
                weights_rank > 2 and read_conversion_params(self._model, self._producers[node.inputs[1]]).scale.size > 1
            )
        return node.op == "Gemm" and len(set(list_ranks(self._producers[node.inputs[1]]))) > 1

    def _find_dequantized_source(self, name: str) -> tuple[str, QParams | None]:
        producer = self._producers.get(name)
        if producer is None or producer.op != "DequantizeLinear" or producer.domain not in SUPPORTED_DOMAINS:
            return name, None
        return producer.inputs[0], read_conversion_params(self._model, producer)

    def _find_only_consumer(self, name: str, *ops: str) -> Node | None:
        consumers = [] if name in self._outputs else self._consumers[name]
        is_match = len(consumers) == 1 and consumers[0].op in ops and consumers[0].inputs[0] == name
        return consumers[0] if is_match and consumers[0].domain in SUPPORTED_DOMAINS else None

    def _read_bounds(self, activation: Node) -> tuple[float, float] | None:
        """None if a bound is not constant."""
        if activation.op == "Relu":
            return 0, math.inf
        bounds = [activation.attributes.get("min", -math.inf), activation.attributes.get("max", math.inf)]
        for position, name in enumerate(activation.inputs[1:3]):
            if name:
                if (constant := self._model.graph.read_constant(name)) is None or constant.size != 1:
                    return None
                bounds[position] = constant.item()
        return bounds[0], bounds[1]

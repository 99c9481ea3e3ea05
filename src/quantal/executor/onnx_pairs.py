"""Merges consecutive pairs of QuantizeLinear and DequantizeLinear, as ONNX Runtime's optimizer does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quantal.errors import QuantalError
from quantal.model_graph import Node
from quantal.models.model import Model
from quantal.params import QParams

_MERGED_DTYPES = ("int8", "uint8", "int16", "uint16")


def read_conversion_params(model: Model, node: Node) -> QParams:
    """The parameters of the codes that a QuantizeLinear writes or a DequantizeLinear reads."""
    name = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    params: QParams | None = node.attributes.get("merged_params") or model.graph.read_operand_params(node).get(name)
    if params is None:
        raise QuantalError(f"The scale and zero point of {name!r:.80} must be constants.")
    return params


def merge_conversion_pairs(model: Model, outputs: Collection[str]) -> list[Node]:
    """The model's nodes, with each Q, DQ, Q, DQ replaced by one pair for the range that both pairs cover."""
    nodes, protected = {node.index: node for node in model.nodes}, {*outputs, *model.outputs}
    consumers: dict[str, list[int]] = defaultdict(list)
    for node in model.nodes:
        for name in node.inputs:
            consumers[name].append(node.index)

    def list_consumers(node: Node, op: str) -> list[Node]:
        """Empty unless all are `op` and have a zero point. An Identity is skipped."""
        found = [] if node.outputs[0] in protected else [nodes[index] for index in consumers[node.outputs[0]]]
        if [other.op for other in found] == ["Identity"]:
            return list_consumers(found[0], op)
        return found if all(other.op == op and other.get_input(2) for other in found) else []

    def merge_next_pair(first: Node) -> bool:
        if not first.get_input(2):
            return False
        chain = [first]
        for op in "DequantizeLinear", "QuantizeLinear":
            if len(found := list_consumers(chain[-1], op)) != 1:
                return False
            chain += found
        if not (readers := list_consumers(chain[-1], "DequantizeLinear")):
            return False
        try:
            a, a_reader, b, *b_readers = (read_conversion_params(model, node) for node in (*chain, *readers))
        except QuantalError:  # The node's translation reports the cause.
            return False
        is_per_tensor = a.scale.size == b.scale.size == 1 and a.dtype == b.dtype in _MERGED_DTYPES
        if not is_per_tensor or a != a_reader or any(params != b for params in b_readers):
            return False
        if a != b and model.graph.read_constant(first.inputs[0]) is not None:  # The graph folds it, unmerged.
            raise QuantalError(
                f"The constant {first.inputs[0]!r:.80} is quantized twice, which is not verified for ONNX Runtime. "
                "Store its codes, or omit runtime=."
            )
        merged = {"merged_params": a if a == b else _intersect_ranges(a, b)}
        nodes[first.index] = replace(first, outputs=chain[-1].outputs, attributes={**first.attributes, **merged})
        nodes.update({node.index: replace(node, attributes={**node.attributes, **merged}) for node in readers})
        del nodes[chain[1].index], nodes[chain[2].index]
        return True

    for node in model.nodes:
        while node.op == "QuantizeLinear" and node.index in nodes and merge_next_pair(nodes[node.index]):
            pass
    return list(nodes.values())


def _intersect_ranges(a: QParams, b: QParams) -> QParams:
    codes = np.float32([a.qmin, a.qmax])
    lows, highs = zip(*((codes - np.float32(p.zero_point)) * p.scale for p in (a, b)), strict=True)
    scale = (min(highs) - max(lows)) / (codes[1] - codes[0])
    if scale == 0:
        raise QuantalError(f"A tensor is quantized with {a!r} and then with {b!r}, whose ranges share only 0.")
    zero_point = float(codes[0] - max(lows) / scale)
    return QParams(a.dtype, scale, int(zero_point + math.copysign(0.5, zero_point)))

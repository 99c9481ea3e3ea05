"""Test vectors: the operands and results of each node, under names that suit files, C and Verilog."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.executor.layers import find_integer_layer
from quantal.executor.steps import Step, Tensor, get_elements, get_target
from quantal.executor.tracer import Tracer
from quantal.formulas.fixed_point import to_fixed_point
from quantal.model_graph import Node
from quantal.ops.convert import dequantize
from quantal.params import QParams
from quantal.tensor import QTensor

_MAX_NAME_LENGTH = 40  # Of the part of an identifier that comes from a tensor's name.


class Vector(NamedTuple):
    """One array of a layer, in C order and in the shape that the model gives it."""

    role: str  # Such as "input", "weights" or "output".
    array: NDArray[Any]
    tensor_name: str = ""  # Empty for an array that the model does not name.
    params: QParams | None = None


class LayerVectors(NamedTuple):
    node: Node
    vectors: list[Vector]
    rounding: str | None = None  # For a convolution or a matrix product: its rule in `qt.rescale`.
    padding: Sequence[tuple[int, int]] | None = None  # For a convolution: before and after each axis of its input.

    @property
    def identifier(self) -> str:
        return format_layer_identifier(self.node.index, self.vectors[-1].tensor_name)


def sanitize_name(name: str) -> str:
    """`name` in ASCII letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")


def format_layer_identifier(index: int, output_name: str) -> str:
    """A file name and a C identifier that is unique in its model, also where letter case is ignored."""
    return f"layer{index:03}_{sanitize_name(output_name)[-_MAX_NAME_LENGTH:].lstrip('_')}".rstrip("_")


def format_role(kind: str, position: int) -> str:
    """Such as "input", "input1", "input2"."""
    return f"{kind}{position or ''}"


def generate_vectors(tracer: Tracer, inputs: Sequence[Any], node_indices: Collection[int]) -> Iterator[LayerVectors]:
    """Run the model, and yield the vectors of the chosen nodes."""
    graph = tracer.graph
    for node in tracer.run_nodes(inputs):
        if node.index not in node_indices:
            continue
        steps, builder = graph.steps[node.index], graph.create_builder(node, graph.runtime)
        layer = find_integer_layer(steps)
        roles = ("input", "weights", "bias") if layer else [format_role("input", n) for n in range(len(node.inputs))]
        vectors = [
            _create_vector(role, builder.get_input(position), name)
            for position, (role, name) in enumerate(zip(roles, node.inputs, strict=False))
            if name
        ]
        output_steps = steps if len(node.outputs) == 1 else []
        outputs = [
            _create_vector(format_role("output", position), graph.tensors[name], name, output_steps)
            for position, name in enumerate(node.outputs)
        ]
        if layer is None:
            yield LayerVectors(graph.model.nodes[node.index], [*vectors, *outputs])
            continue
        rule, reals = layer.resolve_rule()
        multiplier, shift = to_fixed_point(np.atleast_1d(reals).astype(np.float64))
        vectors += [
            Vector("accumulators", np.ascontiguousarray(layer.compute_sums()).reshape(outputs[0].array.shape)),
            Vector("multiplier", multiplier),
            Vector("shift", shift),
            *[Vector("scale", np.atleast_1d(reals))] * rule.startswith("float"),
        ]
        padding = layer.compute_pad_widths() if layer.is_convolution else None
        if padding and outputs[0].array.ndim == 3:
            del padding[2]  # The step has a height of 1, which the model lacks.
        rounding = rule if graph.runtime else None
        yield LayerVectors(graph.model.nodes[node.index], [*vectors, *outputs], rounding, padding)


def _create_vector(role: str, tensor: Tensor, name: str, steps: Sequence[Step] = ()) -> Vector:
    """A sole output has the parameters of its last step, which include the bounds of a fused activation."""
    params = steps[-1].options.get("to") if steps else None
    params = params if isinstance(params, QParams) else get_target(tensor)
    if isinstance(params, QParams) and params.dtype.endswith("int4"):  # One code in each byte.
        array = dequantize(QTensor(get_elements(tensor), QParams(params.dtype, 1), tensor.shape)).astype(
            params.dtype.replace("4", "8")
        )
    else:
        array = get_elements(tensor).copy()
    return Vector(role, array, name, params if isinstance(params, QParams) else None)

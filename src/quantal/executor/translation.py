"""Translates the part of a model's graph that some outputs need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantal.errors import QuantalError
from quantal.executor.onnx_groups import normalize_integer_operators
from quantal.executor.onnx_nodes import OnnxStepBuilder
from quantal.executor.onnx_pairs import merge_conversion_pairs
from quantal.executor.steps import (
    Step,
    StepBuilder,
    Tensor,
    allocate_tensor,
    find_buffer,
    get_elements,
    get_runtime_family,
    get_target,
)
from quantal.executor.tflite_nodes import TFLiteStepBuilder
from quantal.model_graph import Node
from quantal.models.model import Model

_BUILDERS: dict[str, type[StepBuilder]] = {"TFLite": TFLiteStepBuilder, "ONNX": OnnxStepBuilder}


class UnsupportedModelError(QuantalError):
    """A model has nodes that a Session cannot run. Its arguments are a summary, and a line for each reason."""

    @property
    def lines(self) -> tuple[str, ...]:
        return self.args

    def __str__(self) -> str:
        return "\n".join(self.args)


@dataclass
class TranslatedGraph:
    """The steps of each node, and the activations that they read and write, each in a buffer of its own."""

    model: Model
    runtime: str | None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    steps: dict[int, list[Step]] = field(default_factory=dict)  # By node index.
    inexact_nodes: set[int] = field(default_factory=set)
    problems: dict[int, str] = field(default_factory=dict)

    @property
    def channel_axis(self) -> int:
        return _BUILDERS[self.model.format].channel_axis

    def create_builder(self, node: Node, runtime: str | None) -> StepBuilder:
        return _BUILDERS[self.model.format](self.model, runtime, node, self.tensors)

    def raise_for_problems(self) -> None:
        if not self.problems:
            return
        nodes, problems = self.model.nodes, dict(sorted(self.problems.items()))
        by_reason: dict[tuple[str, str], list[str]] = {}
        for index, reason in problems.items():
            by_reason.setdefault((nodes[index].op, reason), []).append(str(index))
        lines = [f"  {op:.80} (node {', '.join(indices)}): {reason}" for (op, reason), indices in by_reason.items()]
        summary = f"Cannot run {len(problems)} of the nodes of {self.model.path.name!r} with runtime={self.runtime!r}."
        advice = "To run only the part before them, name its last tensors as the outputs."
        raise UnsupportedModelError(f"{summary} {advice}", *lines)


def translate_graph(
    model: Model, runtime: str | None, outputs: Sequence[str], *, allows_views: bool
) -> TranslatedGraph:
    """Translate the nodes that `outputs` depend on. Those that fail are listed in the result's `problems`.

    Without `allows_views`, each node writes its outputs, even where they could be views of its inputs.
    """
    if model.format not in _BUILDERS:
        raise QuantalError(f"model is a {model.format} file, which has no graph. Pass a TFLite or ONNX model.")
    graph = TranslatedGraph(model, runtime)
    for name in model.inputs:
        spec = model.specs[name]
        graph.tensors[name] = allocate_tensor(spec.shape, spec.params or spec.dtype)
    for name in outputs:
        if name in model.graph.constants and name not in model.inputs:
            graph.tensors[name] = model[name] if name in model else np.asarray(model.graph.read_constant(name))
    nodes: Sequence[Node] = model.nodes
    if model.format == "ONNX":
        if get_runtime_family(runtime) == "onnxruntime":
            nodes = merge_conversion_pairs(model, outputs)
        nodes = normalize_integer_operators(model, nodes, outputs)
    for node in _select_nodes(model, nodes, outputs):
        builder = graph.create_builder(node, runtime)
        try:
            results = builder.translate()
            if not allows_views:
                results = [_materialize(builder, tensor) for tensor in results]
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:  # A file may have any rank or index.
            is_described = isinstance(error, QuantalError)
            graph.problems[node.index] = str(error) if is_described else f"Its operands are invalid: {error!r:.200}."
            _add_placeholders(graph, node)
            continue
        graph.tensors.update(zip(node.outputs, results, strict=True))
        graph.nodes.append(node)
        graph.steps[node.index] = builder.steps
        if builder.is_inexact:
            graph.inexact_nodes.add(node.index)
    return graph


def _select_nodes(model: Model, nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    computed = {name for node in nodes for name in node.outputs}
    for name in outputs:
        if name not in computed and name not in model.inputs and name not in model.graph.constants:
            raise QuantalError(f"outputs has {name!r:.80}, which no node computes. model.nodes lists their outputs.")
    required, selected = set(outputs), []
    for node in reversed(nodes):
        names = required.intersection(node.outputs)
        if any(name in outputs or model.graph.read_constant(name) is None for name in names):
            selected.append(node)
            required.update(name for name in node.inputs if name)
    return selected[::-1]


def _materialize(builder: StepBuilder, tensor: Tensor) -> Tensor:
    buffer = find_buffer(tensor)
    if buffer is not None and any(find_buffer(step.output) is buffer for step in builder.steps):
        return tensor
    return builder.copy(tensor, allocate_tensor(get_elements(tensor).shape, get_target(tensor)))


def _add_placeholders(graph: TranslatedGraph, node: Node) -> None:
    """Give the outputs of a failed node their declared types, so that later nodes can be validated too."""
    for name in node.outputs:
        try:
            spec = graph.model.specs[name]
            graph.tensors[name] = allocate_tensor(spec.shape, spec.params or spec.dtype)
        except QuantalError:
            continue

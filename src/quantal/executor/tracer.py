"""Runs a graph one node at a time, and keeps every tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from quantal.executor.inputs import InputBuffers
from quantal.executor.launching import compile_steps, run_launches
from quantal.executor.translation import TranslatedGraph
from quantal.model_graph import Node


class Tracer:
    def __init__(self, graph: TranslatedGraph, device: str | None) -> None:
        self.graph = graph
        self.inputs = InputBuffers({name: graph.tensors[name] for name in graph.model.inputs})
        self._launches = {index: compile_steps(steps, device, graph.problems) for index, steps in graph.steps.items()}
        graph.raise_for_problems()

    def run_node(self, node: Node) -> None:
        """Compute its outputs from the current contents of `graph.tensors`."""
        run_launches(self._launches[node.index])

    def run_nodes(self, inputs: Sequence[Any]) -> Iterator[Node]:
        """Yield each node after it has run."""
        self.inputs.store(inputs)
        for node in self.graph.nodes:
            self.run_node(node)
            yield node

"""The error and clipping that each layer's own output quantization adds, over many inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantal.executor.steps import Step
from quantal.executor.tracer import Tracer
from quantal.model_graph import Node
from quantal.ops.convert import dequantize, quantize, requantize
from quantal.ops.functions import clip
from quantal.ops.rescale import rescale
from quantal.tensor import QTensor


@dataclass
class LayerStatistics:
    """Sums over all runs. The reference is the layer's float32 result on the same quantized inputs."""

    node: Node
    tensor_name: str
    element_count: int = 0
    clipped_count: int = 0
    signal_energy: float = 0
    error_energy: float = 0
    max_error: float = 0

    @property
    def sqnr(self) -> float:
        """In dB."""
        if not (self.error_energy and self.signal_energy):
            return -math.inf if self.error_energy else math.inf
        return 10 * math.log10(self.signal_energy / self.error_energy)

    @property
    def clipped_fraction(self) -> float:
        return self.clipped_count / max(self.element_count, 1)

    def add_step(self, step: Step, output: QTensor) -> None:
        function: Callable[..., Any] = dequantize if step.function in (quantize, requantize) else step.function
        unquantized = function(*step.inputs, **{**step.options, "to": "float32", "runtime": None})
        reference = clip(unquantized, *step.activation_range).astype(np.float64)  # Excludes the activation.
        errors, params = np.abs(dequantize(output) - reference), output.params
        steps = reference / params.scale + params.zero_point
        self.element_count += reference.size
        self.clipped_count += int(np.count_nonzero((steps < params.qmin - 0.5) | (steps > params.qmax + 0.5)))
        self.signal_energy += float(np.square(reference).sum())
        self.error_energy += float(np.square(errors).sum())
        self.max_error = max(self.max_error, float(errors.max(initial=0)))


def measure_layers(tracer: Tracer, input_sets: Iterable[Sequence[Any]]) -> list[LayerStatistics]:
    """The statistics of each node that quantizes its result per tensor, lowest SQNR first."""
    graph, statistics = tracer.graph, dict[int, LayerStatistics]()
    for inputs in input_sets:
        for node in tracer.run_nodes(inputs):
            for step in graph.steps[node.index][-1:]:
                if (
                    "runtime" in step.options
                    and step.function is not rescale
                    and isinstance(step.output, QTensor)
                    and not step.output.params.scale.ndim
                ):
                    empty = LayerStatistics(graph.model.nodes[node.index], node.outputs[0])
                    statistics.setdefault(node.index, empty).add_step(step, step.output)
    return sorted(statistics.values(), key=lambda layer: layer.sqnr)

"""Compares a device's tensors with a session's, node by node."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.executor.diagnosis import find_matching_causes
from quantal.executor.inputs import require_array
from quantal.executor.steps import get_elements
from quantal.executor.tracer import Tracer
from quantal.executor.translation import TranslatedGraph
from quantal.model_graph import Node
from quantal.params import parse_integer

# The differences that are allowed for a node that the runtime itself only approximates.
_APPROXIMATION_ULPS, _APPROXIMATION_STEPS = 8, 1
_MAX_CHANCE = 1e-3  # A pattern is reported only if uniformly scattered mismatches are less likely to show it.


@dataclass(frozen=True)
class TensorComparison:
    """One observed tensor compared with the one that its node computes from the observed inputs.

    Attributes:
        node: The node that computes it.
        tensor_name: Its name.
        size: Its number of elements.
        mismatch_count: How many differ by more than the tolerance.
        histogram: For each nonzero difference, observed minus expected, how many elements have it. The unit is one
            step for codes, and one ulp for floats.
        channels: The channels that hold the mismatches, if they are concentrated in a few. Otherwise empty.
        is_at_border: Whether the mismatches are confined to the border of the image.
        matches: The profiles, rounding rules and common mistakes that reproduce a tensor with mismatches.
        unobserved_nodes: The indices of the nodes between the last observed tensors and `node`. Any of them may be
            the cause of a mismatch.
    """

    node: Node
    tensor_name: str
    size: int
    mismatch_count: int
    histogram: Mapping[int, int]
    channels: tuple[int, ...] = ()
    is_at_border: bool = False
    matches: tuple[str, ...] = ()
    unobserved_nodes: tuple[int, ...] = ()

    def describe(self) -> str:
        """A few lines on where the tensor differs, by how much, and why."""
        most_common = sorted(sorted(self.histogram.items(), key=lambda item: -item[1])[:6])
        differences = ", ".join(f"{difference:+} ({count})" for difference, count in most_common)
        differences += ", ..." * (len(self.histogram) > len(most_common))
        lines = [
            f"node {self.node.index} ({self.node.op}), tensor {self.tensor_name!r}",
            f"  {self.mismatch_count} of {self.size} differ, by {differences}",
            *[f"  mostly in channels {', '.join(map(str, self.channels))}"] * bool(self.channels),
            *["  only at the border"] * self.is_at_border,
            f"  reproduced by: {', '.join(self.matches)}" if self.matches else "  no known cause reproduces it",
        ]
        if self.unobserved_nodes and not self.matches:
            lines.append(
                f"  the cause may be in any node from {self.unobserved_nodes[0]}: its inputs were not observed"
            )
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class VerificationReport:
    """The result of `Session.verify`.

    Attributes:
        tensors: A comparison for each observed tensor, in execution order.
    """

    tensors: tuple[TensorComparison, ...]

    @property
    def mismatches(self) -> list[TensorComparison]:
        return [comparison for comparison in self.tensors if comparison.mismatch_count]

    @property
    def first_mismatch(self) -> TensorComparison | None:
        return next(iter(self.mismatches), None)

    def __repr__(self) -> str:
        if not (mismatches := self.mismatches):
            return f"All {len(self.tensors)} observed tensors match."
        summary = f"{len(mismatches)} of {len(self.tensors)} observed tensors differ."
        return "\n".join([summary, *(comparison.describe() for comparison in mismatches)])


def verify_nodes(
    tracer: Tracer, inputs: Sequence[Any], observed: Mapping[str, Any], tolerance: int
) -> VerificationReport:
    graph, comparisons = tracer.graph, list[TensorComparison]()
    if parse_integer(tolerance, "tolerance") < 0:
        raise QuantalError(f"tolerance is {tolerance}. Pass a number of steps that is not negative.")
    if not isinstance(observed, Mapping):
        raise QuantalError(f"observed is {observed!r:.80}. Pass a mapping from tensor names to codes.")
    if unknown := observed.keys() - graph.model.specs.keys():
        raise QuantalError(f"observed has {unknown.pop()!r:.80}, which is not a tensor of the model. See model.specs.")
    names = [name for node in graph.nodes for name in node.outputs if name in observed]
    if not names:
        raise QuantalError("observed has none of the tensors that the session computes. session.trace lists them.")
    actual = {
        name: parse_observed(f"observed[{name!r}]", observed[name], get_elements(graph.tensors[name])) for name in names
    }
    tracer.inputs.store(inputs)
    undefined = set[str]()  # Tensors that depend on an invalid observed value, such as an index out of range.
    unobserved_sources: dict[str, set[int]] = {}  # For a tensor that was not observed, the nodes that it depends on.
    for node in graph.nodes:
        is_defined = undefined.isdisjoint(node.inputs)
        try:
            if is_defined:
                tracer.run_node(node)
        except QuantalError:
            if not any(comparison.histogram for comparison in comparisons):
                raise
            is_defined = False
        sources = {index for name in node.inputs for index in unobserved_sources.get(name, ())}
        for name in node.outputs:
            if name in actual:
                if is_defined:
                    comparison = _compare_tensor(graph, node, name, actual[name], tolerance)
                    comparisons.append(replace(comparison, unobserved_nodes=tuple(sorted(sources))))
                get_elements(graph.tensors[name])[...] = actual[name]
            elif is_defined:
                unobserved_sources[name] = {node.index, *sources}
            else:
                undefined.add(name)
    return VerificationReport(tuple(comparisons))


def _compare_tensor(
    graph: TranslatedGraph, node: Node, name: str, actual: NDArray[Any], tolerance: int
) -> TensorComparison:
    if node.index in graph.inexact_nodes:
        tolerance = max(tolerance, _APPROXIMATION_ULPS if actual.dtype.kind == "f" else _APPROXIMATION_STEPS)
    differences = _subtract_in_steps(actual, get_elements(graph.tensors[name]))
    values, counts = np.unique(differences[differences != 0], return_counts=True)
    histogram, is_mismatch = dict(zip(values.tolist(), counts.tolist(), strict=True)), np.abs(differences) > tolerance
    comparison = TensorComparison(graph.model.nodes[node.index], name, actual.size, int(is_mismatch.sum()), histogram)
    if not comparison.mismatch_count:
        return comparison
    channels_last = np.moveaxis(is_mismatch, graph.channel_axis if actual.ndim > 1 else -1, -1)
    return replace(
        comparison,
        channels=_find_channels(channels_last),
        is_at_border=_is_at_border(channels_last, node),
        matches=tuple(find_matching_causes(graph, node, node.outputs.index(name), actual)),
    )


def parse_observed(description: str, value: Any, expected: NDArray[Any]) -> NDArray[Any]:
    """`value` in the shape and type of `expected`. It may be flattened, or hold the codes in a wider type."""
    array = reshape_like(description, require_array(description, getattr(value, "codes", value)), expected)
    if array.dtype.name != expected.dtype.name:
        if not (array.dtype.kind in "iu" and expected.dtype.kind in "iu" and array.itemsize > expected.itemsize):
            raise QuantalError(
                f"{description} holds {array.nbytes} bytes of {array.dtype}, "
                f"but the tensor holds {expected.nbytes} of {expected.dtype}."
            )
        if (is_out_of_range := array.astype(expected.dtype) != array).any():
            raise QuantalError(
                f"{description} holds {array[is_out_of_range][0]}, which is out of range for the tensor's type, "
                f"{expected.dtype}."
            )
    return array.astype(expected.dtype, copy=False)


def reshape_like(description: str, array: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
    """`array` in the shape of `expected`. It may be flattened, or differ in axes of extent 1."""
    if array.size != expected.size or np.squeeze(array).shape not in (np.squeeze(expected).shape, (array.size,)):
        raise QuantalError(
            f"{description} has {array.size} elements in the shape {array.shape}, "
            f"but the tensor has {expected.size} in {expected.shape}."
        )
    return array.reshape(expected.shape)


def _subtract_in_steps(actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.int64]:
    def count_steps(array: NDArray[Any]) -> Any:
        if array.dtype.kind != "f":
            return array.astype(np.int64)
        magnitudes = np.abs(np.where(np.isnan(array), np.nan, array)).astype(array.dtype).view(f"i{array.itemsize}")
        return np.where(array < 0, -magnitudes, magnitudes).astype(np.int64)

    return np.array(count_steps(actual) - count_steps(expected), ndmin=1)


def _find_channels(is_mismatch: NDArray[np.bool_]) -> tuple[int, ...]:
    """The channels, on the last axis, that hold nine tenths of the mismatches, if they are at most a quarter of all."""
    counts = is_mismatch.reshape(-1, is_mismatch.shape[-1]).sum(axis=0)
    order = np.argsort(-counts, kind="stable")
    cumulative = np.cumsum(counts[order])
    count = int(np.searchsorted(cumulative, 0.9 * cumulative[-1])) + 1
    log_chance = math.log(math.comb(counts.size, count)) + cumulative[count - 1] * math.log(count / counts.size)
    is_concentrated = 4 * count <= counts.size and log_chance < math.log(_MAX_CHANCE)
    return tuple(sorted(order[:count].tolist())) if is_concentrated else ()


def _is_at_border(is_mismatch: NDArray[np.bool_], node: Node) -> bool:
    """For NHWC. The border holds the outputs whose windows may reach the padding."""
    if is_mismatch.ndim != 4:
        return False
    window, stride, dilation = (node.attributes.get(name, (1, 1)) for name in ("window", "stride", "dilation"))
    rows, columns = (
        max(1, math.ceil((size // 2) * rate / step)) for size, step, rate in zip(window, stride, dilation, strict=True)
    )
    interior = is_mismatch[:, rows:-rows, columns:-columns]
    return not interior.any() and (1 - interior.size / is_mismatch.size) ** int(is_mismatch.sum()) < _MAX_CHANCE

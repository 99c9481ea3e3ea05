"""Node, and the interface that a reader implements to describe a model's graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.params import QParams


@dataclass(frozen=True)
class Node:
    """One operator of a model.

    Attributes:
        index: The position in execution order.
        op: The operator's name in its file format, such as "CONV_2D" or "QLinearConv".
        inputs: Tensor names in the operator's order. An omitted optional input is "".
        outputs: Tensor names.
        attributes: The options as plain Python values, with defaults filled in. docs/model-files.md lists the names
            that are common to all formats.
        domain: "" for the format's standard operators, "custom" for TFLite's custom ones, or else the ONNX domain.
        name: The node's own name, if the format has one.
        version: TFLite's operator version, or the ONNX opset version of `domain`.
    """

    index: int
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict, hash=False)
    domain: str = ""
    name: str = ""
    version: int = 1

    def get_input(self, index: int) -> str:
        """Return the name of input `index`, or "" if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""


class TensorType(NamedTuple):
    """A tensor's element type and shape. Either is None if it is unknown, and `problem` then gives the reason."""

    dtype: str | None
    shape: tuple[int, ...] | None
    problem: str = ""


class ModelGraph:
    """A model's graph. This base class is the empty graph of the formats that store only tensors."""

    constants: Collection[str] = ()  # The names of all stored tensors, including scales and zero points.

    def read_nodes(self) -> tuple[Node, ...]:
        """Return the nodes of the main graph in execution order. Raises QuantalError for an invalid attribute."""
        return ()

    def list_tensors(self) -> Collection[str]:
        """Return the names of all tensors: constants, inputs and node outputs."""
        return ()

    def infer_type(self, name: str) -> TensorType:
        """Return the type of tensor `name`. Every dynamic axis of the model's inputs is given the extent 1."""
        raise QuantalError(f"The graph has no tensor named {name!r}.")

    def get_dynamic_axes(self, name: str) -> tuple[int, ...]:
        """Return the axes of the model input `name` whose extent is dynamic."""
        return ()

    def read_constant(self, name: str) -> NDArray[Any] | None:
        """Return the elements of a stored tensor or constant expression, not dequantized, or None for any other."""
        return None

    def get_declared_axis(self, name: str) -> int | None:
        """Return TFLite's quantized_dimension, or None for a tensor that declares no parameters."""
        return None

    def read_operand_params(self, node: Node) -> dict[str, QParams]:
        """Return, by tensor name, the parameters that `node` itself states for its inputs and outputs.

        They take precedence over `model.params`, because two ONNX operators may read one tensor with different scales.
        """
        return {}

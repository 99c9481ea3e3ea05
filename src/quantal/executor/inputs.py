"""Validates the inputs of a session, and stores them in its buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from numpy import ndarray
from numpy.typing import NDArray

from quantal.arrays import to_numpy
from quantal.errors import QuantalError
from quantal.executor.steps import Tensor, get_elements, get_target
from quantal.ops.convert import dequantize, quantize
from quantal.tensor import QTensor


class InputBuffers:
    """The tensors that a graph reads its inputs from."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._sole_array = get_elements(*tensors.values()) if len(tensors) == 1 else None

    def store(self, inputs: Sequence[Any]) -> None:
        """Store positional values, or those of one mapping by name."""
        if len(inputs) == 1:
            x, array = inputs[0], self._sole_array
            if type(x) is ndarray and array is not None and x.dtype is array.dtype and x.shape == array.shape:
                array[...] = x  # The general path takes a tenth of a small model's time.
                return
            if isinstance(x, Mapping):
                if set(x) != set(self._tensors):
                    raise QuantalError(
                        f"The inputs are named {list(x)!r:.200}, but the model's are {list(self._tensors)}."
                    )
                inputs = [x[name] for name in self._tensors]
        if len(inputs) != len(self._tensors):
            raise QuantalError(
                f"Got {len(inputs)} inputs, but the model has {len(self._tensors)}: {list(self._tensors)}."
            )
        for value, (name, tensor) in zip(inputs, self._tensors.items(), strict=True):
            _convert_input(name, value, tensor)


def require_array(description: str, value: Any) -> NDArray[Any]:
    """`value` in NumPy, if it holds numbers."""
    array = to_numpy(value)
    if array.dtype.kind in "OSU":
        raise QuantalError(f"{description} is {value!r:.80}. Pass an array or a QTensor.")
    return array


def _convert_input(name: str, value: Any, destination: Tensor) -> None:
    """Copy codes or values of the destination's type, and convert a QTensor or floats."""
    elements = get_elements(destination)
    value = value.to_host() if isinstance(value, QTensor) else require_array(f"Input {name!r}", value)
    if value.shape != elements.shape:
        raise QuantalError(f"Input {name!r} has the shape {value.shape}, but the model's has {elements.shape}.")
    if isinstance(value, QTensor) and value.params == get_target(destination):
        value = value.codes
    if not isinstance(value, QTensor) and value.dtype is elements.dtype:
        elements[...] = value
        return
    is_real = isinstance(value, QTensor) or "float" in value.dtype.name
    if is_real and isinstance(destination, QTensor):
        quantize(value, destination.params, out=elements)
    elif is_real and elements.dtype.kind == "f":
        dequantize(value, elements.dtype.name, out=elements)
    elif not is_real and value.dtype.name == elements.dtype.name:
        elements[...] = value
    else:
        floats = ", or floats for real values" if isinstance(destination, QTensor) else ""
        actual = "a QTensor" if isinstance(value, QTensor) else f"an array of {value.dtype}"
        raise QuantalError(f"Input {name!r} is {actual}. Pass an array of {elements.dtype}{floats}.")

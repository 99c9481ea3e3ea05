"""Steps: the operator calls that a model's nodes translate to, and the tensors between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import get_numpy_dtype
from quantal.errors import QuantalError
from quantal.formulas.runtimes import get_profile
from quantal.model_graph import Node
from quantal.models.model import Model
from quantal.ops.convert import dequantize
from quantal.params import QParams
from quantal.tensor import QTensor, wrap_storage

type Tensor = QTensor | NDArray[Any]

MAX_TENSOR_BYTES = 2**32
UNBOUNDED = -math.inf, math.inf


class Buffer(np.ndarray[Any, np.dtype[np.uint8]]):
    """The memory of an activation. Each activation is a view of one, and any other array is a constant."""


@dataclass(frozen=True, eq=False)
class Step:
    """`function(*inputs, out=get_elements(output), **options)`, which implements part of `node`."""

    node: Node
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    output: Tensor
    options: Mapping[str, Any] = field(default_factory=dict)
    has_dynamic_weights: bool = False  # A plan would treat them as constant.
    activation_range: tuple[float, float] = UNBOUNDED  # The real bounds of a fused activation.

    @property
    def is_operator(self) -> bool:
        """False for a function that computes in NumPy, such as a gather."""
        return hasattr(self.function, "build_call")

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Step:
        """The same step, with `function` applied to its output and to each tensor among its inputs."""

        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            return function(value) if isinstance(value, QTensor | np.ndarray) else value

        return replace(self, inputs=tuple(map(convert, self.inputs)), output=function(self.output))

    def list_input_tensors(self) -> Iterator[Tensor]:
        for value in self.inputs:
            yield from (
                x for x in (value if isinstance(value, list) else [value]) if isinstance(x, QTensor | np.ndarray)
            )

    def run(self) -> None:
        self.function(*self.inputs, out=get_elements(self.output), **self.options)


def get_elements(tensor: Tensor) -> NDArray[Any]:
    """The codes of a QTensor, or the array itself."""
    elements: NDArray[Any] = tensor.codes if isinstance(tensor, QTensor) else tensor
    return elements


def get_target(tensor: Tensor) -> Any:
    """The `to=` that produces a tensor like this one."""
    return tensor.params if isinstance(tensor, QTensor) else tensor.dtype.name


def map_elements(tensor: Tensor, function: Callable[[NDArray[Any]], NDArray[Any]]) -> Tensor:
    """A tensor with the same per-tensor parameters, whose array is `function` of this one's."""
    return wrap_elements(function(get_elements(tensor)), get_target(tensor))


def wrap_elements(elements: NDArray[Any], target: object) -> Tensor:
    return QTensor(elements, target) if isinstance(target, QParams) else elements


def create_copier(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that copies the tensor's current elements to a new array in C order."""
    if not isinstance(tensor, QTensor):
        return tensor.copy
    copy_codes, params = tensor.codes.copy, tensor.params
    descriptor = QTensor(copy_codes(), params).descriptor
    return lambda: wrap_storage(copy_codes(), descriptor, params)


def require_quantized(tensor: Tensor) -> QTensor:
    if not isinstance(tensor, QTensor):
        raise QuantalError(f"It has plain {tensor.dtype} operands, and Quantal runs this layer only on quantized ones.")
    return tensor


def find_buffer(tensor: Tensor) -> Buffer | None:
    """The buffer that a tensor is a view of, or None for a constant."""
    array: Any = tensor.storage if isinstance(tensor, QTensor) else tensor
    while isinstance(array, np.ndarray) and not isinstance(array, Buffer):
        array = array.base
    return array if isinstance(array, Buffer) else None


def allocate_tensor(shape: Sequence[int], target: Any, *, channels_last: bool = False) -> Tensor:
    """An activation in a new buffer. With `channels_last`, axis 1 of four is innermost in memory."""
    dtype = get_numpy_dtype(target.dtype if isinstance(target, QParams) else target)
    if (size := math.prod(shape) * dtype.itemsize) > MAX_TENSOR_BYTES:
        raise QuantalError(f"A tensor of shape {tuple(shape)} takes {size} bytes, but the limit is 2^32.")
    if channels_last and len(shape) == 4:
        batch_size, channel_count, height, width = shape
        array = np.ndarray((batch_size, height, width, channel_count), dtype, Buffer(size, np.uint8))
        return wrap_elements(array.transpose(0, 3, 1, 2), target)
    return wrap_elements(np.ndarray(shape, dtype, Buffer(size, np.uint8)), target)


def get_runtime_family(runtime: str | None) -> str | None:
    """The name of the profile that `runtime` derives from, or its own."""
    return None if runtime is None else ((profile := get_profile(runtime)).base or profile).name


class StepBuilder:
    """Collects the steps of one node. A subclass for each file format translates that format's operators."""

    channel_axis = -1
    bias_scale_tolerance = 0.02  # Relative. The format adds a bias's codes as they are, and LiteRT allows this much.

    def __init__(self, model: Model, runtime: str | None, node: Node, tensors: Mapping[str, Tensor]) -> None:
        self.model, self.runtime, self.node, self._tensors = model, runtime, node, tensors
        self.runtime_family = get_runtime_family(runtime)
        self.attributes, self.get_spec = node.attributes, cache(model.specs.__getitem__)
        self.steps: list[Step] = []
        self.is_inexact = False  # Whether the runtime computes only an approximation of this node.
        self.activation_range = UNBOUNDED

    def translate(self) -> Sequence[Tensor]:
        """Add the node's steps, and return its outputs. Raises QuantalError if the node is not supported."""
        raise NotImplementedError

    def get_input(self, index: int) -> Tensor:
        return self.get_tensor(self.node.get_input(index))

    def get_bias(self) -> Tensor | None:
        return self.get_input(2) if self.node.get_input(2) else None

    def get_tensor(self, name: str) -> Tensor:
        """An activation that an earlier node has computed, or a constant."""
        if name in self._tensors:
            return self._tensors[name]
        constant = self.model[name] if name in self.model else self.model.graph.read_constant(name)
        if constant is None:
            raise QuantalError(f"Its input {name!r:.80} is neither stored nor computed by an earlier node.")
        return constant

    def read_constant(self, index: int, node: Node | None = None) -> NDArray[Any]:
        """The elements of input `index`, which must not depend on the model's inputs."""
        name = (node or self.node).get_input(index)
        if (constant := self.model.graph.read_constant(name) if name else None) is None:
            raise QuantalError(f"Its input {index}, {name!r:.80}, must be a constant.")
        return constant

    def add_step(self, function: Callable[..., Any], *inputs: Any, output: Tensor, **options: Any) -> Tensor:
        is_dynamic = options.pop("has_dynamic_weights", False)
        self.steps.append(step := Step(self.node, function, inputs, output, options, is_dynamic, self.activation_range))
        if is_dynamic:  # No plan will validate it. Zeros pass the checks that depend on the values.
            step.map_tensors(lambda x: x if find_buffer(x) is None else map_elements(x, np.zeros_like)).run()
        return output

    def compute(self, function: Callable[..., Any], *inputs: Any, output: Tensor, **options: Any) -> Tensor:
        """Add a step that computes `output` in the profile's bytes."""
        return self.add_step(function, *inputs, output=output, to=get_target(output), runtime=self.runtime, **options)

    def apply_layer(
        self,
        function: Callable[..., Any],
        x: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        """Add a convolution or a matrix product of quantized tensors."""
        x, weights, output = map(require_quantized, (x, weights, output))
        if isinstance(bias, QTensor):
            _check_bias_scale(x.params, weights.params, bias.params, self.bias_scale_tolerance)
        inputs = (x, weights) if bias is None else (x, weights, get_elements(bias))
        is_dynamic = any(find_buffer(tensor) is not None for tensor in inputs[1:])
        return self.compute(function, *inputs, output=output, has_dynamic_weights=is_dynamic, **options)

    def copy(self, source: Tensor, destination: Tensor) -> Tensor:
        """Add a step that converts the elements of `source` by value, and stores them in `destination`."""
        elements = get_elements(destination)
        self.add_step(dequantize, get_elements(source), output=elements, to=elements.dtype.name)
        return destination

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view if the strides allow one, and otherwise a copy."""
        if math.prod(shape) != tensor.size:
            raise QuantalError(f"Its input of shape {tensor.shape} cannot have the shape {tuple(shape)}.")
        if not get_elements(tensor).flags.c_contiguous:
            tensor = self.copy(tensor, allocate_tensor(tensor.shape, get_target(tensor)))
        return map_elements(tensor, lambda array: array.reshape(shape))

    def join(self, parts: Sequence[Tensor], axis: int, output: Tensor) -> Tensor:
        """Copy the elements of `parts` into consecutive ranges of `axis`."""
        ends = np.cumsum([part.shape[axis] for part in parts])
        for part, region in zip(parts, np.split(get_elements(output), ends[:-1], axis), strict=True):
            self.copy(part, region)
        return output

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        regions = np.split(get_elements(tensor), np.cumsum(sizes)[:-1], axis)
        return [wrap_elements(region, get_target(tensor)) for region in regions]


def clamp_params(params: QParams, bounds: Sequence[int | None]) -> QParams:
    """Per-tensor parameters whose codes also stay within `bounds`, as a fused activation requires."""
    low, high = (
        limit if bound is None else min(max(bound, params.qmin), params.qmax)
        for bound, limit in zip(bounds, (params.qmin, params.qmax), strict=True)
    )
    return QParams(params.dtype, params.scale, params.zero_point, qmin=low, qmax=high)


def remove_clamp(tensor: Tensor) -> Tensor:
    """The same codes under parameters that span their whole type."""
    if not isinstance(tensor, QTensor) or tensor.params.scale.ndim:
        return tensor
    return QTensor(tensor.codes, QParams(tensor.params.dtype, tensor.params.scale, tensor.params.zero_point))


def _check_bias_scale(source: QParams, weights: QParams, bias: QParams, tolerance: float) -> None:
    """The layer adds the bias's codes as they are."""
    expected = np.float64(source.scale) * weights.scale
    if bias.scale.size not in (1, expected.size) and expected.size != 1:
        raise QuantalError(f"Its bias has {bias.scale.size} scales, but its weights have {expected.size}.")
    if not np.allclose(bias.scale, expected, rtol=tolerance, atol=1e-12) or np.any(bias.zero_point):
        raise QuantalError(f"Its bias has {bias!r:.120}, but the scale of its sums is {expected!s:.80}.")

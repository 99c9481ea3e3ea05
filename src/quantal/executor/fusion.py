"""Merges steps whose intermediate results `Session.run` need not keep. No merge changes a byte of any result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.executor import operators
from quantal.executor.steps import Step, Tensor, find_buffer, get_elements, get_target, wrap_elements
from quantal.ops import functions
from quantal.ops.arithmetic import add, multiply, subtract
from quantal.ops.convert import dequantize, quantize, requantize
from quantal.ops.convolution import conv2d
from quantal.ops.layout import pad
from quantal.tensor import QTensor

_ELEMENTWISE_FUNCTIONS = frozenset(
    (
        *(add, multiply, subtract, dequantize, quantize, requantize, operators.divide),
        *(
            getattr(functions, name)
            for name in ("hard_swish", "leaky_relu", "logistic", "relu", "relu6", "sqrt", "tanh")
        ),
    )
)


def fuse_steps(steps: Sequence[Step], outputs: Iterable[Tensor]) -> list[Step]:
    """Fewer steps that compute the same `outputs`."""
    return _remove_unused_steps(_merge_padding(_merge_into_tables(steps)), outputs)


def _identify_view(tensor: Tensor) -> tuple[object, ...]:
    elements = get_elements(tensor)
    return id(find_buffer(tensor)), elements.ctypes.data, elements.shape, elements.strides


def _merge_into_tables(steps: Sequence[Step]) -> list[Step]:
    """Replace each chain of elementwise steps from one 8-bit tensor to another by a table, such as x * sigmoid(x)."""
    # For each result that is a function of one 8-bit source: the source, its 256 values, and the chain's length.
    derived: dict[tuple[object, ...], tuple[NDArray[Any], NDArray[Any], int]] = {}
    merged = []
    for step in steps:
        if (table := _tabulate_step(step, derived)) is not None:
            derived[_identify_view(step.output)] = source, values, length = table
            if length > 1 and values.itemsize == 1:
                options = {"to": values.dtype.name, "table": values.tobytes()}
                step = Step(step.node, operators.look_up, (source,), get_elements(step.output), options)
        merged.append(step)
    return merged


def _tabulate_step(
    step: Step, derived: dict[tuple[object, ...], tuple[NDArray[Any], NDArray[Any], int]]
) -> tuple[NDArray[Any], NDArray[Any], int] | None:
    if step.function not in _ELEMENTWISE_FUNCTIONS or getattr(get_target(step.output), "axis", None) is not None:
        return None
    if step.output.size <= 1:
        return None
    # The table keeps the rank and the inner axis, since a profile's formula may depend on how its operands broadcast.
    inner_axis = max(axis for axis, extent in enumerate(step.output.shape) if extent > 1)
    table_shape = [256 if axis == inner_axis else 1 for axis in range(step.output.ndim)]
    sources, inputs, length = {}, [], 1
    for tensor in step.inputs:
        elements = get_elements(tensor)
        if getattr(get_target(tensor), "axis", None) is not None:
            return None
        if find_buffer(tensor) is None and elements.size == 1:
            inputs.append(tensor)
            continue
        if (entry := derived.get(_identify_view(tensor))) is None and elements.itemsize == 1:
            entry = elements, np.arange(256, dtype=np.uint8).view(elements.dtype), 0
        if entry is None or elements.shape != step.output.shape:
            return None
        sources[_identify_view(entry[0])], length = entry[0], max(length, entry[2] + 1)
        inputs.append(wrap_elements(entry[1].reshape(table_shape), get_target(tensor)))
    if len(sources) != 1:
        return None
    return sources.popitem()[1], get_elements(step.function(*inputs, **step.options)), length


def _merge_padding(steps: Sequence[Step]) -> list[Step]:
    """Let a convolution without padding read the input of the `pad` step before it."""
    pads = {_identify_view(step.output): step for step in steps if step.function is pad}
    merged = []
    for step in steps:
        if (
            step.function is conv2d
            and step.options["padding"] == "valid"
            and step.options.get("layout", "NHWC") == "NHWC"
        ):
            x, producer = step.inputs[0], pads.get(_identify_view(step.inputs[0]))
            if producer and isinstance(x, QTensor) and get_target(producer.inputs[0]) == x.params:
                batch, rows, columns, channels = producer.options["widths"]
                if batch == channels == (0, 0):
                    options = {**step.options, "padding": (rows, columns)}
                    step = replace(step, inputs=(producer.inputs[0], *step.inputs[1:]), options=options)
        merged.append(step)
    return merged


def _remove_unused_steps(steps: Sequence[Step], outputs: Iterable[Tensor]) -> list[Step]:
    live, used = {id(find_buffer(tensor)) for tensor in outputs}, []
    for step in reversed(steps):
        if id(find_buffer(step.output)) in live:
            used.append(step)
            live.update(id(find_buffer(tensor)) for tensor in step.list_input_tensors())
    return used[::-1]

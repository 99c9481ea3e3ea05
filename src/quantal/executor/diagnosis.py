"""Looks for the profile, rounding rule or common mistake that reproduces an observed tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.executor.layers import IntegerLayer, find_integer_layer
from quantal.executor.steps import UNBOUNDED, Step, get_elements, get_target, remove_clamp
from quantal.executor.translation import TranslatedGraph
from quantal.formulas.fixed_point import FixedPoint, round_multiplier_to_int16
from quantal.formulas.rescaling import compute_layer_multipliers
from quantal.formulas.runtimes import PROFILES
from quantal.model_graph import Node
from quantal.ops.rescale import fixed_point
from quantal.params import QParams
from quantal.tensor import QTensor

type Candidate = tuple[str, Callable[[], Any]]  # A name, and a function that computes the tensor under it.

_ROUNDING_RULES = ("double", "double_up", "single", "float32", "float64")


def find_matching_causes(graph: TranslatedGraph, node: Node, position: int, observed: NDArray[Any]) -> list[str]:
    """The names of the candidates that give `observed` as output `position` of `node`, which has just run."""
    candidates: list[Candidate] = [
        (runtime or "default", partial(_run_under_profile, graph, node, position, runtime))
        for runtime in (*PROFILES, None)
        if runtime != graph.runtime
    ]
    candidates += _list_dump_mistakes(get_elements(graph.tensors[node.outputs[position]]), graph.channel_axis)
    steps = graph.steps[node.index]
    if steps and "runtime" in steps[-1].options and isinstance(steps[-1].output, QTensor):
        candidates += _list_parameter_mistakes(steps[-1])
        if layer := find_integer_layer(steps):
            candidates += _list_layer_candidates(layer)
    matches: dict[str, None] = {}
    for name, compute in candidates:
        with suppress(QuantalError):  # The candidate does not apply to these operands.
            if name not in matches and np.array_equal(get_elements(compute()).reshape(observed.shape), observed):
                matches[name] = None
    return list(matches)


def _run_under_profile(graph: TranslatedGraph, node: Node, position: int, runtime: str | None) -> Any:
    builder = graph.create_builder(node, runtime)
    outputs = builder.translate()
    for step in builder.steps:
        step.run()
    return outputs[position]


def _list_dump_mistakes(expected: NDArray[Any], channel_axis: int) -> Iterator[Candidate]:
    """The same values in another representation."""
    if expected.ndim == 4:
        name, axes = ("NHWC order", (0, 2, 3, 1)) if channel_axis == 1 else ("NCHW order", (0, 3, 1, 2))
        yield name, partial(np.transpose, expected, axes)
    if expected.dtype.name in ("int8", "uint8"):
        yield "codes offset by 128", lambda: np.asarray(expected.view(np.uint8) ^ 0x80).view(expected.dtype)
    elif expected.itemsize > 1:
        yield "big-endian byte order", expected.byteswap


def _list_parameter_mistakes(step: Step) -> Iterator[Candidate]:
    """The mistakes that any quantized operator can have."""

    def run_with(inputs: tuple[Any, ...] = step.inputs, to: QParams = step.options["to"]) -> Any:
        return step.function(*inputs, **{**step.options, "to": to})

    def run_with_offset(index: int | None, offset: int) -> Any:
        if index is None:
            return run_with(to=_add_to_zero_point(step.options["to"], offset))
        return run_with(
            (*step.inputs[:index], _shift_zero_point(step.inputs[index], offset), *step.inputs[index + 1 :])
        )

    yield "missing ReLU", partial(run_with, to=get_target(remove_clamp(step.output)))
    for index in (None, *(index for index, x in enumerate(step.inputs) if isinstance(x, QTensor))):
        yield from (("zero point off by one", partial(run_with_offset, index, offset)) for offset in (-1, 1))


def _add_to_zero_point(params: QParams, offset: int) -> QParams:
    return QParams(
        params.dtype, params.scale, params.zero_point + offset, axis=params.axis, qmin=params.qmin, qmax=params.qmax
    )


def _shift_zero_point(x: QTensor, offset: int) -> QTensor:
    return QTensor(x.codes, _add_to_zero_point(x.params, offset), x.shape)


def _list_layer_candidates(layer: IntegerLayer) -> Iterator[Candidate]:
    sums = layer.compute_sums()
    to, multipliers = layer.to, fixed_point((layer.x.params, layer.weights.params), to=layer.to)
    rescale_sums = partial(layer.rescale, sums)

    yield from ((rule, partial(rescale_sums, rounding=rule)) for rule in _ROUNDING_RULES)
    yield from (("truncating shift", partial(rescale_sums, rounding=rule)) for rule in ("truncate", "double_truncate"))
    mistakes = {
        "16-bit multiplier": [
            FixedPoint(high_bits << 16, multipliers.shift)
            for high_bits in (round_multiplier_to_int16(multipliers.multiplier), multipliers.multiplier >> 16)
        ],
        "float32 multiplier": [
            fixed_point(compute_layer_multipliers(layer.x.params, layer.weights.params, to, precision))
            for precision in ("float32", "mixed")
        ],
    }
    for name, variants in mistakes.items():
        for rule in ("double", "double_up", "single"):
            # Omit a variant whose result equals that of the rule alone.
            correct = rescale_sums(rounding=rule).codes
            for variant in variants:
                result = rescale_sums(multiplier=variant, rounding=rule)
                if not np.array_equal(result.codes, correct):
                    yield name, partial(get_elements, result)

    yield from (
        ("wrapping in place of saturation", partial(_wrap_codes, layer, sums, clamps)) for clamps in (False, True)
    )
    for offset in (-1, 1):
        yield from (
            ("zero point off by one", partial(_run_with_offset, layer, operand, offset))
            for operand in ("x", "weights", "to")
        )
    if layer.is_convolution:
        yield "padding with code 0", partial(_pad_with_code_zero, layer)
    yield "int16 saturation of product pairs", partial(_saturate_pairs, layer)


def _wrap_codes(layer: IntegerLayer, sums: NDArray[Any], keeps_activation: bool) -> NDArray[Any]:
    to, (low, high) = layer.to, layer.step.activation_range if keeps_activation else UNBOUNDED
    qmin, qmax = to.qmin if np.isfinite(low) else None, to.qmax if np.isfinite(high) else None
    wide = layer.rescale(sums, to=QParams("int32", to.scale, to.zero_point, qmin=qmin, qmax=qmax))
    return get_elements(wide).astype(to.dtype)


def _run_with_offset(layer: IntegerLayer, operand: str, offset: int) -> QTensor:
    """A profile rejects a zero point for int8 weights and for int16 codes, but the sums exist for any."""
    if operand == "to":
        return layer.rescale(layer.compute_sums(), to=_add_to_zero_point(layer.to, offset))
    return layer.rescale(
        layer.compute_sums(**{operand: _shift_zero_point(getattr(layer, operand), offset)}, runtime=None)
    )


def _pad_with_code_zero(layer: IntegerLayer) -> QTensor:
    padded = QTensor(np.pad(layer.x.codes, layer.compute_pad_widths()), layer.x.params)
    return layer.rescale(layer.compute_sums(x=padded, padding="valid"))


def _saturate_pairs(layer: IntegerLayer) -> QTensor:
    """x86's instruction multiplies unsigned activations, so kernels add 128 to signed ones."""
    x = layer.x
    if x.params.dtype == "int8":
        x = QTensor(x.codes.view(np.uint8) ^ 0x80, QParams("uint8", x.params.scale, x.params.zero_point + 128))
    return layer.rescale(layer.compute_sums(x=x, runtime="onnxruntime_avx2"))

"""The error between the tensors that two models have in common."""

from __future__ import annotations

import math
from typing import Any
from urllib.parse import unquote

import numpy as np

from quantal.analysis.error_metrics import ErrorFigures, error
from quantal.errors import QuantalError
from quantal.models.model import Model, load_operand
from quantal.models.streaming import read_paired_chunks
from quantal.ops.convert import dequantize
from quantal.tensor import QTensor

NO_ERROR = ErrorFigures(sqnr=math.inf, max_error=0.0, mean_error=0.0, clipped=None)


def pair_names(reference: Model, other: Model) -> dict[str, str]:
    """Map each name in `other` to the name of the same tensor in `reference`, if there is one."""
    by_alias = {alias: name for name in reference for alias in _list_aliases(reference, name)}
    by_alias |= {name: name for name in reference}
    pairs = {}
    for name in other:
        if (alias := next(filter(by_alias.__contains__, _list_aliases(other, name)), None)) is not None:
            pairs[name] = by_alias[alias]
    return pairs


def _list_aliases(model: Model, name: str) -> list[str]:
    """Return the names that a tensor may have in another form of its model, starting with its own."""
    record = model.records[name]
    aliases = [name, unquote(name)] if model.format == "NPZ" else [name]
    if record.origin:
        # `quantal dequantize` appends ".weight" for a checkpoint's transposed experts.
        aliases += [record.origin, f"{record.origin}.weight"] if record.is_transposed else [record.origin]
    return aliases


def compute_tensor_error(reference: Model, reference_name: str, other: Model, name: str) -> ErrorFigures:
    """Return the error of `other[name]`. Raises QuantalError if either is unreadable, or if their shapes differ."""
    first, second = reference.records[reference_name], other.records[name]
    # An ONNX tensor that keeps its name keeps its layout, in whichever format it was saved.
    keeps_layout = name == reference_name and "ONNX" in (reference.format, other.format)
    may_be_transposed = first.is_transposed != second.is_transposed and not keeps_layout
    if not may_be_transposed and first.raw.shape == second.raw.shape and not (first.problem or second.problem):
        pairs = read_paired_chunks(reference, reference_name, other, name)
        return _combine_errors([(_compute_error(*pair), pair[0].size) for pair in pairs])
    expected, actual = load_operand(reference, reference_name), load_operand(other, name)
    candidates = [expected]
    if may_be_transposed and expected.ndim > 1:
        transposed = _to_values(expected).swapaxes(-1, -2)
        # Only a graph specifies the layout. Otherwise it is inferred from the shape, or if square from the error.
        candidates = [transposed] if reference.format == other.format == "ONNX" else [expected, transposed]
    errors = [_compute_error(candidate, actual) for candidate in candidates if candidate.shape == actual.shape]
    if not errors:
        raise QuantalError(f"Its shape is {first.raw.shape} in A and {second.raw.shape} in B.")
    return max(errors, key=lambda figures: figures.sqnr)


def _compute_error(expected: Any, actual: Any) -> ErrorFigures:
    try:
        return error(expected, actual)
    except QuantalError:  # The error is undefined for empty tensors and for infinities, but they may be equal.
        if np.array_equal(_to_values(expected), _to_values(actual), equal_nan=True):
            return NO_ERROR
        raise


def _combine_errors(chunks: list[tuple[ErrorFigures, int]]) -> ErrorFigures:
    """Return the error of a tensor, given the error and the element count of each of its chunks."""
    if len(chunks) == 1:
        return chunks[0][0]
    errors, counts = zip(*chunks, strict=True)
    signal = sum(figures.signal_energy or 0.0 for figures in errors)
    noise = sum(figures.noise_energy or 0.0 for figures in errors)
    with np.errstate(divide="ignore"):
        sqnr = float(10 * np.log10(signal / noise)) if noise else math.inf
    mean_error = float(np.average([figures.mean_error for figures in errors], weights=counts))
    return ErrorFigures(sqnr, max(figures.max_error for figures in errors), mean_error, clipped=None)


def _to_values(tensor: Any) -> Any:
    return dequantize(tensor) if isinstance(tensor, QTensor) else tensor

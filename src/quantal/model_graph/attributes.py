"""Validation of the attributes that have the same name and meaning in every format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from quantal.errors import QuantalError
from quantal.model_graph.graph import Node

PADDING_MODES = ("valid", "same", "same_lower")
WINDOW_ATTRIBUTES = ("stride", "dilation", "window", "padding")


def _is_integer_tuple(value: object, minimum: int) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, int) and item >= minimum for item in value)


def _is_padding(value: object) -> bool:
    if isinstance(value, tuple):
        return all(_is_integer_tuple(pair, 0) and len(pair) == 2 for pair in value)
    return value in PADDING_MODES


_POSITIVE_INTEGERS = ("positive integers", lambda value: _is_integer_tuple(value, 1))
_CONSTRAINTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "stride": _POSITIVE_INTEGERS,
    "dilation": _POSITIVE_INTEGERS,
    "window": _POSITIVE_INTEGERS,
    "padding": (f"one of {PADDING_MODES}, or a pair of non-negative integers for each axis", _is_padding),
    "groups": ("a positive integer", lambda value: _is_integer_tuple((value,), 1)),
    "axis": ("an integer", lambda value: isinstance(value, int)),
    "perm": ("a permutation", lambda value: _is_integer_tuple(value, 0) and sorted(value) == [*range(len(value))]),
}


def check_attributes(node: Node) -> None:
    """Raise QuantalError if a common attribute of `node` has a value that no runtime accepts."""
    for name, value in node.attributes.items():
        if name in _CONSTRAINTS and not _CONSTRAINTS[name][1](value):
            raise create_attribute_error(node.op, name, value, _CONSTRAINTS[name][0])
    per_axis = {name: value for name in WINDOW_ATTRIBUTES if isinstance(value := node.attributes.get(name), tuple)}
    if len(set(map(len, per_axis.values()))) > 1:
        raise create_attribute_error(node.op, "attributes", per_axis, "the same number of axes in each")


def create_attribute_error(op: str, name: str, value: object, expected: str) -> QuantalError:
    return QuantalError(f"{op:.80} has {name}={value!r:.200}, but requires {expected}. Export the model again.")

"""Finds a kernel for a shape that has not been lowered, among the calls that differ from it only in shape.

A flat kernel takes contiguous arrays of any one shape. A batch kernel takes any extent of the first axis within a
factor of two, as when a sequence grows. Both validate their arrays, so a key only needs to cover what they cannot see.
"""

from __future__ import annotations

import math
from typing import Any

from quantal.arrays import SHAPE_TYPES
from quantal.caches import BoundedCache
from quantal.dispatch.dispatcher import Key
from quantal.dispatch.prepared_call import PreparedCall
from quantal.engine.scheduled_program import MAX_FLAT_SIZE
from quantal.params import Scheme, replace_granularity
from quantal.tensor import TensorDescriptor

type Shape = tuple[int, ...]

_flat_calls: BoundedCache[PreparedCall] = BoundedCache(512)  # By the key without shapes.
_batch_calls: BoundedCache[PreparedCall] = BoundedCache(1024)  # By the key without first extents.
_has_batch_calls: BoundedCache[bool] = BoundedCache(512)  # By the key without shapes. It saves building the other key.


def find_call(key: Key) -> tuple[PreparedCall, Shape] | None:
    """A call whose kernel probably accepts the arrays of the inline cache's `key`, and the shape of its result."""
    flat_key, shapes = _remove_shapes(key)
    if not shapes:
        return None
    if _has_batch_calls[flat_key] and (prepared := _batch_calls[_compute_batch_key(key, flat_key, shapes)]):
        shape = _get_batch_size(shapes), *prepared.descriptor.view.shape[1:]
    else:
        prepared, shape = _flat_calls[flat_key], tuple(shapes[0])
    return (prepared, shape) if prepared and 0 < math.prod(shape) < MAX_FLAT_SIZE else None


def add_call(key: Key, prepared: PreparedCall) -> None:
    """Record a call that is one kernel, if that kernel takes other shapes."""
    program = prepared.launches[0].program
    if program is None or prepared.guards or not (program.is_flat or program.batch_nest):
        return
    (flat_key, shapes), shape = _remove_shapes(key), prepared.descriptor.view.shape
    if (len(shape), shape[0]) not in [(len(other), other[0]) for other in shapes]:
        return  # The first extent comes from an input whose shape stays in the key, such as a list.
    if not program.is_flat:
        _has_batch_calls.put(flat_key, True)
    elif _flat_calls[flat_key] is None:
        _flat_calls.put(flat_key, prepared)
    if _has_batch_calls[flat_key]:  # A flat call replaces a batch kernel that has rejected its strides.
        _batch_calls.put(_compute_batch_key(key, flat_key, shapes), prepared)


def _remove_shapes(key: Key) -> tuple[Key, list[Shape]]:
    """The key without shapes, and those of its shapes that have an axis."""
    parts: list[Any] = []
    shapes: list[Any] = []
    for part in key:
        if type(part) in SHAPE_TYPES:
            shapes.append(part)
        elif type(part) is TensorDescriptor:
            parts += _remove_grid(part.scheme), part.layout.adapter
            shapes.append(part.view.shape)
        else:
            parts.append(_remove_grid(part) if type(part) is Scheme else part)
    return tuple(parts), [shape for shape in shapes if shape]


def _remove_grid(scheme: Any) -> Any:
    """A kernel compares the shapes of the scales with those of its arrays, unless a block spans several rows."""
    if type(scheme) is not Scheme or not scheme.grid or (scheme.block and scheme.block[0] > 1):
        return scheme
    return replace_granularity(scheme, scheme.axis, scheme.block, ())


def _get_batch_size(shapes: list[Shape]) -> int:
    """The first extent of the broadcast shape."""
    return max([(len(shape), shape[0]) for shape in shapes])[1]


def _compute_batch_key(key: Key, flat_key: Key, shapes: list[Shape]) -> Key:
    views = [(part.view[1:], part.starts) for part in key if type(part) is TensorDescriptor]
    return flat_key, _get_batch_size(shapes).bit_length(), *[shape[1:] for shape in shapes], *views

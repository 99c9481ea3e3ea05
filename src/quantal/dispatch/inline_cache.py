"""The fast path of a call that is one elementwise kernel. Small calls spend most of their time here.

Its key omits strides and the layout of `out`, since the kernel checks those faster than Python hashes them. Any call
that misses the cache, or that the kernel rejects, takes the general path in `dispatcher`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from types import NoneType
from typing import Any

import numpy as np
from numpy import ndarray

from quantal.arrays import CHECKED_TYPES, Array
from quantal.caches import BoundedCache
from quantal.dispatch import shape_cache
from quantal.dispatch.call import Call, Operator
from quantal.dispatch.dispatcher import Key, dispatch_call, find_variant, flatten_arguments, variants_by_values
from quantal.dispatch.prepared_call import PreparedCall
from quantal.params import QParams
from quantal.tensor import QTensor, describe_contiguous, wrap_storage

# The kernel, the output's allocator, the output's descriptor if it is quantized, and the PreparedCall if the kernel
# must be looked up by the values of the call.
_Entry = tuple[Any, Callable[[], Array], Any, PreparedCall | None]


class _InlineCache(BoundedCache[_Entry]):
    def __missing__(self, key: Any) -> _Entry | None:
        """A kernel for other shapes may reject these arrays. The general path then replaces the entry."""
        if (entry := BoundedCache.__missing__(self, key)) or not (match := shape_cache.find_call(key)):
            return entry
        (prepared, shape), scheme = match, key[2]
        adapter, dtype, _, _ = prepared.descriptor.layout
        descriptor = prepared.descriptor.scheme and describe_contiguous(adapter, dtype, shape, scheme)
        root = prepared if prepared.depends_on_values else None
        return self.put(key, (prepared.kernel, adapter.create_flat_allocator(dtype, shape), descriptor, root))


_entries = _InlineCache(2048)
_HASHABLE_TARGET_TYPES = {NoneType, str, type}
_new = object.__new__


def run_elementwise(operator: Operator, inputs: tuple[Any, ...], to: Any, out: Any) -> Any:
    """Run a call to an elementwise operator."""
    key, values, arrays = flatten_arguments(operator, inputs, to, out)
    try:
        entry = _entries[key]
    except TypeError:  # `to` is not hashable, which the general path reports.
        return dispatch_call(Call(operator, inputs, to, out), key, values, arrays)[0]
    if entry is not None:
        kernel, allocate, descriptor, root = entry
        array = allocate() if out is None else out
        if root is not None:
            variant = variants_by_values[root, values]
            if variant is None and not root.guards:
                size = math.prod(array.shape)
                variant = find_variant(root, Call(operator, inputs, to, out), values, arrays, size)
            kernel = variant and variant.kernel
        if kernel and not kernel(*arrays, array):
            return array if descriptor is None else wrap_storage(array, descriptor, to)
    result, prepared = dispatch_call(Call(operator, inputs, to, out), key, values, arrays)
    if prepared is not None:
        _add_entry(key, prepared, type(out))
    return result


def run_unary(operator: Operator, x: Any, to: Any, out: Any) -> Any:
    """`run_elementwise` for one input, with `flatten_arguments` inlined for the common types."""
    x_type, is_quantized = type(x), type(to) is QParams
    if not is_quantized and type(to) not in _HASHABLE_TARGET_TYPES:
        return run_elementwise(operator, (x,), to, out)
    if x_type is QTensor:
        params = x.storage_params
        entry = _entries[operator, type(out), to.scheme if is_quantized else to, x.descriptor]
        arrays = (x.storage,) + params.arrays  # noqa: RUF005  # Unpacking takes twice as long.
    elif x_type is ndarray or x_type in CHECKED_TYPES:
        entry = _entries[operator, type(out), to.scheme if is_quantized else to, x_type, x.dtype, x.shape]
        arrays = (x,)
    else:
        entry = None
    if entry is not None:
        kernel, allocate, descriptor, root = entry
        if root is not None:
            values = ((params.key,) if x_type is QTensor else ()) + ((to.key,) if is_quantized else ())
            kernel = (variant := variants_by_values[root, values]) and variant.kernel
        array = allocate() if out is None else out
        if kernel and not kernel(*(arrays + to.arrays + (array,) if is_quantized else arrays + (array,))):  # noqa: RUF005
            if not is_quantized:
                return array
            tensor = _new(QTensor)
            tensor.storage, tensor.descriptor, tensor.storage_params = array, descriptor, to
            return tensor
    return run_elementwise(operator, (x,), to, out)


def run_binary(operator: Operator, a: Any, b: Any, to: Any, out: Any) -> Any:
    """`run_elementwise` for two inputs, with `flatten_arguments` inlined for the common types."""
    if type(a) is type(b) is ndarray and to is None:
        entry = _entries[operator, type(out), None, ndarray, a.dtype, a.shape, ndarray, b.dtype, b.shape]
        if entry and entry[3] is None and not entry[0](a, b, array := entry[1]() if out is None else out):
            return array
    elif type(a) is ndarray and type(b) is float and b and to is None:  # A cache would confuse 0.0 with -0.0.
        scalar = _convert_scalar(operator, a.dtype, b)
        entry = _entries[operator, type(out), None, ndarray, a.dtype, a.shape, float, scalar.dtype]
        if entry and entry[3] is None and not entry[0](a, scalar, array := entry[1]() if out is None else out):
            return array
    elif type(a) is type(b) is QTensor and (type(to) is QParams or to is None):
        entry = _entries[operator, type(out), to and to.scheme, a.descriptor, b.descriptor]
        if entry is not None:
            (kernel, allocate, descriptor, root), a_params, b_params = entry, a.storage_params, b.storage_params
            if root is not None:
                values = (a_params.key, b_params.key, to.key) if to else (a_params.key, b_params.key)
                kernel = (variant := variants_by_values[root, values]) and variant.kernel
            array, to_arrays = allocate() if out is None else out, to.arrays if to else ()
            if kernel and not kernel(a.storage, *a_params.arrays, b.storage, *b_params.arrays, *to_arrays, array):
                return wrap_storage(array, descriptor, to) if to else array
    return run_elementwise(operator, (a, b), to, out)


@lru_cache(maxsize=256)
def _convert_scalar(operator: Operator, other_dtype: np.dtype[Any], number: float) -> Array:
    return operator.convert_scalar(number, (np.empty(0, other_dtype), number))


def _add_entry(key: Key, prepared: PreparedCall, out_type: type) -> None:
    # A call without elements runs no kernel that could check its strides, and other types of `out` need normalizing.
    if not (prepared.kernel and prepared.size and (out_type in (NoneType, ndarray) or out_type in CHECKED_TYPES)):
        return
    descriptor = prepared.descriptor if prepared.descriptor.scheme else None
    root = prepared if prepared.depends_on_values else None
    _entries.put(key, (prepared.kernel, prepared.allocate_output, descriptor, root))
    shape_cache.add_call(key, prepared)

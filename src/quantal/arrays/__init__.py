"""Adapters for array libraries. Each is imported when the first of its arrays is passed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays.adapter import Array, ArrayAdapter, Layout, compute_dense_strides
from quantal.arrays.host import NUMPY

__all__ = [
    "CHECKED_TYPES",
    "NUMPY",
    "SHAPE_TYPES",
    "Array",
    "ArrayAdapter",
    "Layout",
    "compute_dense_strides",
    "get_adapter",
    "normalize_array",
    "to_numpy",
]

# The module of this package for each library's array class.
_ADAPTERS = {
    "pytorch": ("torch", "Tensor"),
    "cupy": ("cupy", "ndarray"),
    "opencl": ("pyopencl.array", "Array"),
    "device_memory": (f"{__name__}.device_memory", "DeviceArray"),
}

# The array classes passed so far. A back end validates such an array completely, so it needs no normalization.
CHECKED_TYPES: set[type] = set()
SHAPE_TYPES: set[type] = {tuple}  # The types of their shapes.


@lru_cache(maxsize=256)
def _find_adapter_getter(array_type: type) -> Callable[[Array], ArrayAdapter] | None:
    for name, (module, class_name) in _ADAPTERS.items():
        if issubclass(array_type, getattr(sys.modules.get(module), class_name, ())):
            adapter_module = import_module(f"{__name__}.{name}")
            CHECKED_TYPES.add(array_type)
            SHAPE_TYPES.add(getattr(adapter_module, "SHAPE_TYPE", tuple))
            break
    else:
        if issubclass(array_type, np.ndarray | np.generic) or not hasattr(array_type, "__dlpack_device__"):
            return None
        adapter_module = import_module(f"{__name__}.dlpack")
    getter: Callable[[Array], ArrayAdapter] = adapter_module.get_adapter
    return getter


def get_adapter(array: Array) -> ArrayAdapter:
    array_type: type = type(array)
    getter = None if array_type is np.ndarray else _find_adapter_getter(array_type)
    return getter(array) if getter else NUMPY


def normalize_array(array: Array) -> tuple[Array, Layout]:
    """The array as kernels can read it, and its layout."""
    adapter = get_adapter(array)
    array = adapter.normalize_array(array)
    return array, adapter.get_layout(array)


def to_numpy(array: Array) -> NDArray[Any]:
    return get_adapter(array).to_numpy(array)

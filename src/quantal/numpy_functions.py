"""The NumPy functions that accept a QTensor, through `__array_function__`."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from quantal.errors import QuantalError


def _create_placeholder(shape: tuple[int, ...]) -> Any:
    """An array without memory, on which NumPy validates the arguments and computes the result's shape."""
    return np.broadcast_to(False, shape)


def _wrap_transpose(function: Callable[..., Any]) -> Callable[..., Any]:
    def transpose(a: Any, *args: Any, **kwargs: Any) -> Any:
        return a.transpose(function(_create_placeholder(tuple(range(a.ndim))), *args, **kwargs).shape)

    return transpose


def _wrap_reshape(function: Callable[..., Any]) -> Callable[..., Any]:
    def reshape(a: Any, *args: Any, copy: bool | None = None, **kwargs: Any) -> Any:
        order = kwargs.get("order", next((arg for arg in args if isinstance(arg, str)), None))
        _reject_options(function, order=None if order == "C" else order, copy=copy)
        return a.reshape(function(_create_placeholder(a.shape), *args, **kwargs).shape)

    return reshape


def _reject_options(function: Callable[..., Any], **options: Any) -> None:
    """Raise unless every option is None."""
    for name, value in options.items():
        if value is not None:
            raise QuantalError(f"np.{function.__name__} does not take {name}={value!r:.80} with a QTensor. Omit it.")


def _wrap_shape_query(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, *args, **kwargs: function(_create_placeholder(a.shape), *args, **kwargs)


def _compare_tensors(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    if type(a1) is not type(a2):
        raise QuantalError(
            "np.array_equal got a QTensor and an array. Use qt.dequantize(t) for values, t.codes for codes."
        )
    return bool(a1 == a2)


def _concatenate_tensors(tensors: Any, axis: int | None = 0, out: Any = None, **options: Any) -> Any:
    _reject_options(np.concatenate, out=out, **options)
    if len({*map(type, tensors)}) > 1:
        raise QuantalError("np.concatenate got QTensors and arrays. Use qt.concatenate with to=.")
    if axis is None:
        tensors, axis = [tensor.reshape(-1) for tensor in tensors], 0
    return get_operator("concatenate")(list(tensors), axis=axis)


def _create_zeros(
    a: Any, dtype: Any = None, order: Any = None, subok: Any = None, shape: Any = None, **options: Any
) -> Any:
    """The codes are in C order, and in the library and on the device of those of `a`."""
    is_same_type = dtype is None or a.dtype == (dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    order = None if order in ("C", "K", "A") else order
    _reject_options(np.zeros_like, dtype=None if is_same_type else dtype, order=order, **options)
    zeros = a.descriptor.layout.adapter.from_numpy(np.zeros(a.shape if shape is None else shape, np.float32))
    return get_operator("quantize")(zeros, a.params)


def get_operator(name: str) -> Any:
    """The operators are in a higher layer, so they are looked up by name when they are needed."""
    return getattr(import_module("quantal"), name)


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    np.array_equal: _compare_tensors,
    np.concatenate: _concatenate_tensors,
    np.zeros_like: _create_zeros,
    **{function: _wrap_shape_query(function) for function in (np.shape, np.ndim, np.size)},
    **{
        function: _wrap_transpose(function)
        for function in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.linalg.matrix_transpose)
    },
    **{function: _wrap_reshape(function) for function in (np.reshape, np.ravel, np.squeeze, np.expand_dims)},
}


def call_numpy_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apply a NumPy function to arguments among which is a QTensor."""
    if function not in _IMPLEMENTATIONS:
        raise QuantalError(
            f"np.{function.__name__} does not take a QTensor. Use qt.dequantize(t) for values, t.codes for codes."
        )
    return _IMPLEMENTATIONS[function](*args, **kwargs)

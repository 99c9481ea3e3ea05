"""Builds a QTensor or a QParams while torch.compile traces, when shapes are symbolic and nothing can be interned.

Their descriptor and scheme hold only what traced code reads. If they leave the compiled function, they compute their
other fields on demand, and are equal to the interned objects, so the dispatcher's caches recognize them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from quantal.arrays import Layout, get_adapter
from quantal.dtypes import CODE_TYPES, INT32, resolve_dtype
from quantal.packed_codes import get_packing
from quantal.params import ARM_ASYMMETRIC, ARM_SYMMETRIC, QParams, Scheme, intern_scheme
from quantal.slicing import View
from quantal.tensor import QTensor, TensorDescriptor, describe_array

if TYPE_CHECKING:
    torch: Any
else:
    import torch

_CODE_TYPES = {dtype.name: dtype for dtype in CODE_TYPES} | ARM_ASYMMETRIC | ARM_SYMMETRIC


def get_device_adapter(device: Any) -> Any:
    return get_adapter(torch.empty(0, device=device))


class _UniqueKey:
    """Replaces the serial number in `QParams.key`, which a compiled function would turn into a constant."""


class _TracedScheme(Scheme):
    device: Any

    @cached_property
    def adapter(self) -> Any:
        return get_device_adapter(self.device)

    @cached_property
    def interned(self) -> Scheme:
        return intern_scheme(*[getattr(self, field.name) for field in fields(Scheme)])

    def __hash__(self) -> int:
        return hash(self.interned)

    def __eq__(self, other: object) -> bool:
        return self.interned is getattr(other, "interned", other)


class _TracedDescriptor(TensorDescriptor):
    array_fields: tuple[Any, ...]  # The device, the type, the shape and the strides of the codes' array.

    def __getattr__(self, name: str) -> Any:
        if name != "layout":
            raise AttributeError(name)
        device, dtype, shape, strides = self.array_fields
        self.layout = Layout(get_device_adapter(device), resolve_dtype(dtype), shape, strides)
        return self.layout

    @cached_property
    def interned(self) -> TensorDescriptor:
        scheme = getattr(self.scheme, "interned", self.scheme)
        return describe_array(self.layout, scheme, self.view.shape if get_packing(scheme) else None)

    def __hash__(self) -> int:
        return hash(self.interned)

    def __eq__(self, other: object) -> bool:
        return self.interned is getattr(other, "interned", other)


def wrap_codes(codes: Any, params: Any, shape: Sequence[int]) -> QTensor:
    """Return the QTensor of `shape` for the result of an operator."""
    scheme, strides = params.scheme, tuple(codes.stride())
    descriptor = object.__new__(_TracedDescriptor)
    descriptor.array_fields = codes.device, codes.dtype, tuple(codes.shape), strides
    if get_packing(scheme):
        strides = tuple([math.prod([max(extent, 1) for extent in shape[axis + 1 :]]) for axis in range(len(shape))])
    descriptor.view, descriptor.scheme, descriptor.starts = View(tuple(shape), strides, 0, False), scheme, None
    tensor = object.__new__(QTensor)
    tensor.storage, tensor.descriptor, tensor.storage_params = codes, descriptor, params
    return tensor


def wrap_computed_params(
    scale: Any, zero_point: Any, dtype: str, axis: int | None, block: Any, qmin: int | None, qmax: int | None
) -> QParams:
    """Return the QParams for the results of `quantize_dynamic`."""
    code_type, code_range = _CODE_TYPES[dtype.lower()], None
    if code_type.is_integer:
        code_range = code_type.low if qmin is None else qmin, code_type.high if qmax is None else qmax
        code_range = None if code_range == (code_type.low, code_type.high) else code_range
    values = {"dtype": code_type, "axis": axis, "block": block, "code_range": code_range, "device": scale.device}
    values |= {"grid": tuple(scale.shape), "zero_point_grid": tuple(zero_point.shape), "zero_point_dtype": INT32}
    values["zero_point_fits"] = True
    scheme = object.__new__(_TracedScheme)
    for name, value in values.items():
        object.__setattr__(scheme, name, value)
    params = object.__new__(QParams)
    params.scheme, params.arrays, params.key = scheme, (scale, zero_point), object.__new__(_UniqueKey)
    return params

"""The signature of a call: the slot of each array that its kernels use, and the values that its lowering depends on.

Slots are numbered in this order: for each input its data, scales and zero points; the scales and zero points of `to`;
the first output; then constants, scratch buffers and further outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantal.arrays import Array, Layout, normalize_array
from quantal.dispatch.call import NUMBERS, Call, Constant, normalize_input
from quantal.dtypes import FLOAT32, INT64, DType, resolve_dtype
from quantal.engine.operands import get_parameter_layouts
from quantal.errors import QuantalError
from quantal.params import BlockFormat, QParams, Scheme
from quantal.slicing import View
from quantal.spec import Spec
from quantal.tensor import QTensor, TensorDescriptor, describe_array

TO = -1  # The argument index of `to`. Inputs have their position.
_MAX_KEY_BYTES = 1 << 14  # A cache key holds a digest of more scales than that, in place of a copy.


class HostParamsRequiredError(Exception):
    """The lowering cannot use parameters that a kernel computed until they have been copied to the host."""


class Slot(NamedTuple):
    """One array of a call."""

    position: int
    layout: Layout


class Guard(NamedTuple):
    """A lowering is valid only while `compute_key` gives the same result for the argument at `argument_index`."""

    argument_index: int
    compute_key: Callable[[Any], Hashable]

    def evaluate(self, call: Call) -> Hashable:
        return self.compute_key(get_argument_value(call, self.argument_index))


def get_argument_value(call: Call, argument_index: int) -> Any:
    """The parameters of `to` or of a quantized input, or else the input itself."""
    argument = call.to if argument_index == TO else call.inputs[argument_index]
    return argument.storage_params if isinstance(argument, QTensor | Spec) else argument


def _compute_value_key(params: QParams) -> Hashable:
    if params.arrays[0].nbytes <= _MAX_KEY_BYTES:
        return tuple([array.tobytes() for array in params.arrays])
    from hashlib import sha256  # It is slow to import.

    return tuple([sha256(array.data).digest() for array in params.arrays])


def _compute_summary_key(params: QParams) -> Hashable:
    return not params.arrays[1].any() if params.scheme.grid else params.key


@dataclass(frozen=True, eq=False)
class ParamsOperand:
    """Quantization parameters during lowering."""

    scheme: Any  # A Scheme, or a BlockFormat, which has no slots.
    slots: tuple[Slot, ...]
    argument_index: int | None = None  # None for parameters that the operator made.
    read_params: Callable[[Callable[[Any], Hashable]], Any] | None = None  # None for those that its kernels write.
    starts: tuple[int, ...] | None = None  # As in TensorDescriptor.

    @property
    def dtype(self) -> DType:
        """The code type. The elements of a block format are read as float32."""
        return self.scheme.dtype if isinstance(self.scheme, Scheme) else FLOAT32

    @property
    def scale(self) -> Slot:
        return self.slots[0]

    @property
    def zero_point(self) -> Slot:
        return self.slots[1]

    @property
    def params(self) -> Any:
        """The QParams. Reading it adds a guard, so that other values are lowered again."""
        return self.read_params(_compute_value_key) if self.read_params else None

    @property
    def summary_params(self) -> Any:
        """The QParams with a weaker guard: the values if per tensor, and otherwise only whether it is symmetric."""
        return self.read_params(_compute_summary_key) if self.read_params else None


@dataclass(frozen=True, eq=False)
class TensorOperand:
    """A tensor or a plain array during lowering."""

    descriptor: TensorDescriptor
    dtype: DType  # Of the codes or values. `data.layout` has the type of the array that holds them.
    data: Slot
    quantization: ParamsOperand | None = None
    argument_index: int | None = None
    scalar_type: type | None = None  # Set for a Python number, whose type is weak in type promotion.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.descriptor.view.shape

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The data, then the scales and zero points if there are any."""
        return (self.data, *self.quantization.slots) if self.quantization else (self.data,)

    @property
    def params(self) -> Any:
        """`quantization.params`, or None for a plain array."""
        return self.quantization.params if self.quantization else None

    def with_view(self, view: View) -> TensorOperand:
        """Other elements of the same array. The scales must describe `view.shape`."""
        return replace(self, descriptor=replace(self.descriptor, view=view))


class Signature:
    """The arguments of a call as operands. It assigns their slots, and records the guards that a lowering adds."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.arrays: list[Array] = []  # By slot. None for the data of a Spec.
        self.layouts: list[Layout] = []
        self.scalar_slots: set[int] = set()  # Of scalars and per-tensor parameters, on which kernels may specialize.
        self.guards: dict[Guard, None] = {}  # An ordered set.
        self.inputs = [self._add_input(index, value) for index, value in enumerate(call.inputs)]
        self.to = self._add_target(call.to)

    def _add_slot(self, array: Array, layout: Layout, is_scalar: bool = False) -> Slot:
        slot = Slot(len(self.arrays), layout)
        self.arrays.append(array)
        self.layouts.append(layout)
        if is_scalar:
            self.scalar_slots.add(slot.position)
        return slot

    def _add_input(self, index: int, value: Any) -> TensorOperand:
        if isinstance(value, QTensor | Spec | Constant):
            descriptor = value.descriptor
            data = self._add_slot(value.storage, descriptor.layout)
            if descriptor.scheme is None:
                return TensorOperand(descriptor, descriptor.layout.dtype, data, None, index)
            quantization = self._add_params(index, descriptor.starts)
            return TensorOperand(descriptor, quantization.dtype, data, quantization, index)
        scalar_type = type(value) if type(value) in NUMBERS else None
        array, layout = normalize_array(normalize_input(self._call.operator, value, self._call.inputs)[0])
        data = self._add_slot(array, layout, is_scalar=bool(scalar_type) or isinstance(value, np.generic))
        return TensorOperand(describe_array(layout), layout.dtype, data, None, index, scalar_type)

    def _add_target(self, to: Any) -> ParamsOperand | DType | None:
        if isinstance(to, QParams) and to.scheme.dtype is INT64:
            raise QuantalError("Got int64 parameters as `to`, but int64 codes can only be decoded. Use int32.")
        if isinstance(to, QParams | BlockFormat):
            return self._add_params(TO)
        return None if to is None else resolve_dtype(to)

    def _add_params(self, argument_index: int, starts: tuple[int, ...] | None = None) -> ParamsOperand:
        params = get_argument_value(self._call, argument_index)
        scheme = params.scheme
        is_scalar = isinstance(scheme, Scheme) and not (scheme.grid or scheme.adapter)
        pairs = zip(params.arrays, get_parameter_layouts(scheme), strict=True)
        slots = tuple([self._add_slot(array, layout, is_scalar) for array, layout in pairs])
        return ParamsOperand(
            scheme, slots, argument_index, partial(_read_params, params, argument_index, self.guards), starts
        )


def _read_params(
    params: Any, argument_index: int, guards: dict[Guard, None], compute_key: Callable[[Any], Hashable]
) -> Any:
    """It does not refer to the Signature, so that an operand never keeps the arrays of a call alive."""
    if isinstance(params, QParams):
        if params.scheme.adapter:
            raise HostParamsRequiredError
        guards[Guard(argument_index, compute_key)] = None
    return params

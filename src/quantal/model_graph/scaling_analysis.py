"""A backward dataflow analysis that finds the stored tensors which may hold codes, although they have no parameters.

A tensor counts as plain values only if every operator that it reaches is known to read it as such.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from functools import reduce
from typing import NamedTuple

from quantal.errors import QuantalError

VALUE_DTYPES = ("bfloat16", "float16", "float32", "float64", "complex64", "complex128", "bool", "string")


class Role(IntEnum):
    """What an operator does with one of its inputs."""

    INDEX = auto()  # Reads it as an index, a shape, a condition or a quantization parameter.
    CODES = auto()  # Dequantizes it.
    COPY = auto()  # Copies its elements to the outputs.
    CONVERT = auto()  # Casts it to floats or to narrow integers.
    ADJUST = auto()  # Passes it to the outputs, offset, clipped or masked, but not scaled.
    ARITHMETIC = auto()  # Passes it to the outputs, possibly scaled.
    OTHER = auto()  # A known operator that reads wide integers as values, but may scale narrow ones.
    OPAQUE = auto()  # An unknown operator.


def assign_role(
    ops: str, role: Role, indices: tuple[int, ...] | None
) -> dict[str, tuple[Role, tuple[int, ...] | None]]:
    """Return table entries that give `role` to the inputs `indices`, or to all inputs, of each operator in `ops`."""
    return dict.fromkeys(ops.split(), (role, indices))


def get_cast_role(dtype: str) -> Role:
    """Return the role of the input of a cast to `dtype`."""
    if dtype == "bool":
        return Role.INDEX
    return Role.COPY if dtype in ("int32", "uint32", "int64", "uint64") else Role.CONVERT


class Connections(NamedTuple):
    """A node, reduced to what the analysis reads."""

    op: str
    inputs: Sequence[str]
    roles: Sequence[Role]  # One for each input.
    outputs: Sequence[str]


class Consumers(NamedTuple):
    """The first operator of each kind that a tensor reaches, or "" for none."""

    dequantizer: str = ""  # Dequantizes its elements.
    indirect_dequantizer: str = ""  # Dequantizes the result of a computation on them.
    scaler: str = ""  # May scale it.
    scaler_after_cast: str = ""  # May scale it after Role.CONVERT, or is unknown.
    is_index: bool = False  # True if it affects only indices, shapes, conditions and parameters.

    def merge(self, other: Consumers) -> Consumers:
        return Consumers(
            self.dequantizer or other.dequantizer,
            self.indirect_dequantizer or other.indirect_dequantizer,
            self.scaler or other.scaler,
            self.scaler_after_cast or other.scaler_after_cast,
            self.is_index and other.is_index,
        )


NO_CONSUMERS, INDEX_CONSUMERS = Consumers(), Consumers(is_index=True)


def find_consumers(nodes: Sequence[Connections], model_outputs: Iterable[str]) -> dict[str, Consumers]:
    """Return the consumers of each tensor that `nodes`, which are in execution order, read. Takes linear time."""
    consumers = dict.fromkeys(model_outputs, NO_CONSUMERS)
    for node in reversed(nodes):
        read_outputs = [consumers[name] for name in node.outputs if name in consumers]
        downstream = reduce(Consumers.merge, read_outputs) if read_outputs else NO_CONSUMERS
        for name, role in zip(node.inputs, node.roles, strict=True):
            if name:
                propagated = _propagate_consumers(node.op or "an unnamed operator", role, downstream)
                consumers[name] = (
                    propagated if (known := consumers.get(name, propagated)) is propagated else propagated.merge(known)
                )
    return consumers


def _propagate_consumers(op: str, role: Role, downstream: Consumers) -> Consumers:
    match role:
        case Role.INDEX:
            return INDEX_CONSUMERS
        case Role.CODES:
            return Consumers(dequantizer=op)
        case Role.OPAQUE:
            return Consumers(scaler_after_cast=op)
        case _ if role is Role.COPY or downstream.is_index:
            return downstream
        case Role.OTHER:
            return Consumers(scaler=op)
        case Role.CONVERT:
            return downstream._replace(scaler_after_cast=downstream.scaler or downstream.scaler_after_cast)
    indirect = f"{op}, then {downstream.dequantizer}" if downstream.dequantizer else downstream.indirect_dequantizer
    return Consumers("", indirect, op if role is Role.ARITHMETIC else downstream.scaler, downstream.scaler_after_cast)


def check_holds_values(dtype: str, shape: tuple[int, ...], consumers: Consumers) -> None:
    """Raise QuantalError if a stored tensor without parameters may hold codes or an operator's private data."""
    if dtype in VALUE_DTYPES or shape in ((), (1,)):  # Scalars are offsets, bounds and shift counts.
        return
    op = consumers.dequantizer or consumers.indirect_dequantizer
    if dtype not in ("int64", "uint64"):
        op = op or consumers.scaler_after_cast
        if dtype not in ("int32", "uint32"):
            op = op or consumers.scaler
    if op:
        raise QuantalError(
            f"Its {dtype} elements are codes or private data for {op:.200}, and Quantal cannot determine their scales. "
            "Use the model's runtime for it."
        )

"""Type aliases and protocols for the signatures of the public operators."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from quantal.params import QParams
from quantal.tensor import QTensor


class SupportsDLPack(Protocol):
    """An array of PyTorch, CuPy or another library."""

    def __dlpack_device__(self) -> Any: ...


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


# The array type of an operator's result, which is that of its first input. It is NumPy's for a list or a number.
if TYPE_CHECKING:
    import typing_extensions  # Type checkers include it. TypeVar has no defaults before Python 3.13.

    ResultArray = typing_extensions.TypeVar("ResultArray", bound=SupportsDLPack, default=NDArray[Any])
else:
    ResultArray = TypeVar("ResultArray")

type Input[A] = QTensor[A] | NDArray[Any] | A | np.generic | Sequence[Any] | float
type TensorLike = QTensor | ArrayLike | SupportsDLPack
type PlainType = DTypeLike | TorchDType | None
type Rounding = Literal["half_away", "half_even", "half_up", "toward_zero", "floor"]
type Overflow = Literal["saturate", "wrap"]


class LayerOptions(TypedDict, total=False):
    """The keyword arguments that every layer takes, apart from `to`."""

    runtime: str | None
    device: str | None
    out: Any


class Options(LayerOptions, total=False):
    """The keyword arguments that every elementwise operator takes, apart from `to`."""

    rounding: Rounding | None


class ArithmeticOptions(Options, total=False):
    scale: float
    overflow: Overflow


class ArithmeticFunction(Protocol):
    """`multiply`, `add` or `subtract`."""

    __name__: str

    @overload
    def __call__(
        self, a: Input[ResultArray], b: TensorLike, *, to: QParams, **options: Unpack[ArithmeticOptions]
    ) -> QTensor[ResultArray]: ...
    @overload
    def __call__(
        self, a: Input[ResultArray], b: TensorLike, *, to: PlainType = None, **options: Unpack[ArithmeticOptions]
    ) -> ResultArray: ...


class UnaryFunction(Protocol):
    """An activation with one input."""

    __name__: str

    @overload
    def __call__(self, x: Input[ResultArray], *, to: QParams, **options: Unpack[Options]) -> QTensor[ResultArray]: ...
    @overload
    def __call__(self, x: Input[ResultArray], *, to: PlainType = None, **options: Unpack[Options]) -> ResultArray: ...


class ElementwiseFunction(Protocol):
    """A fused function, or a function with several inputs or with parameters of its own."""

    __name__: str

    @overload
    def __call__(
        self,
        first: Input[ResultArray] = ...,
        /,
        *inputs: TensorLike,
        to: QParams,
        rounding: Rounding | None = None,
        runtime: str | None = None,
        device: str | None = None,
        **arguments: Any,
    ) -> QTensor[ResultArray]: ...
    @overload
    def __call__(
        self,
        first: Input[ResultArray] = ...,
        /,
        *inputs: TensorLike,
        to: PlainType = None,
        rounding: Rounding | None = None,
        runtime: str | None = None,
        device: str | None = None,
        **arguments: Any,
    ) -> ResultArray: ...


# The part of a docstring that every elementwise operator shares. It follows the operator's own arguments.
_COMMON_DOCUMENTATION = """\
        to: A `QParams` for a quantized result, or the type of a plain array.
        rounding: How values become integers: "half_away" (the default), "half_even", "half_up", "toward_zero", "floor".
        runtime: The name of a runtime whose bytes to reproduce, such as "xnnpack".
        device: The device to run on, such as "cpu" or "cuda". The default is the device of the inputs.
        out: The array that receives the values or the codes. It may overlap an input.

    Returns:
        A QTensor if `to` is a `QParams`, and otherwise an array of the inputs' library.

    Raises:
        QuantalError: If an argument is invalid, the shapes do not broadcast, or `runtime` has no such kernel."""


def complete_docstring(docstring: str | None, own_arguments: str) -> str:
    """Insert the sections on arguments, result and errors before the examples of an operator's docstring."""
    description, marker, examples = inspect.cleandoc(docstring or "").partition("\n\n>>>")
    sections = inspect.cleandoc(f"\n    Args:\n{textwrap.indent(own_arguments, ' ' * 8)}\n{_COMMON_DOCUMENTATION}")
    return f"{description}\n\n{sections}{marker}{examples}"

"""Operators, and calls to them that have not run yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Array, Layout, normalize_array
from quantal.dtypes import FLOAT32_OVERFLOW
from quantal.errors import QuantalError
from quantal.params import QParams
from quantal.spec import Spec
from quantal.tensor import QTensor, describe_array

NUMBERS = (float, int, bool)
_FLOAT32 = np.dtype(np.float32)
_MAX_OPTION_LENGTH = 64  # NumPy's limit for the number of axes.
_SPEC_HAS_NO_DATA = "Got a qt.Spec, which has no data. Pass it to qt.plan, or pass an array here."

ScalarConverter = Callable[[Any, Sequence[object]], NDArray[Any]]  # Takes a Python number and all inputs of its call.


def convert_to_float32(number: float, inputs: Sequence[object]) -> NDArray[Any]:
    """The default ScalarConverter."""
    return np.asarray(number if abs(number) < 2.0**53 else _round_to_odd(number), _FLOAT32)


def _round_to_odd(number: float) -> float:
    """A float64 with the same nearest float32. NumPy would warn of overflow, and would round an integer twice."""
    if abs(number) >= FLOAT32_OVERFLOW:
        return math.inf if number > 0 else -math.inf
    if isinstance(number, int):
        excess_bits = number.bit_length() - 53
        quotient, remainder = divmod(number, 1 << excess_bits)
        return math.ldexp(quotient | bool(remainder), excess_bits)
    return number


@final
class Operator:
    """A lowering function and its named options. Caches compare operators by identity.

    `lower(lowering, *operands, **options)` gets a `Lowering`, a `TensorOperand` for each input, and every option but
    `device`. It validates them, adds kernel launches, and returns its output operand or a tuple of them.
    """

    __slots__ = ("convert_scalar", "is_elementwise", "lower", "name", "options")

    def __init__(
        self,
        name: str,
        lower: Callable[..., Any],
        convert_scalar: ScalarConverter = convert_to_float32,
        options: Mapping[str, Any] = MappingProxyType({}),
        *,
        is_elementwise: bool = False,
    ) -> None:
        self.name, self.lower, self.convert_scalar, self.options = name, lower, convert_scalar, options
        self.is_elementwise = is_elementwise  # Whether its calls should try the inline cache.

    def with_options(self, /, **options: Any) -> Operator:
        """The operator with these options. Equal options give the same object. Lists are converted to tuples."""
        try:
            return _configure_operator(self, None, **options)
        except TypeError:
            options = {name: _make_hashable(name, value) for name, value in options.items()}
            exact_key = repr(options) if any(map(_has_ambiguous_item, options.values())) else None
            return _configure_operator(self, exact_key, **options)

    def create_configurer(self, *names: str) -> Callable[..., Operator]:
        """A faster `with_options`, which takes the values of the options `names` by position."""

        @lru_cache(maxsize=256, typed=True)
        def get_operator(*values: Any) -> Operator:
            return _configure_operator(self, None, **dict(zip(names, values, strict=True)))

        def configure(*values: Any) -> Operator:
            try:
                return get_operator(*values)
            except TypeError:
                return self.with_options(**dict(zip(names, values, strict=True)))

        return configure


@lru_cache(maxsize=1024, typed=True)
def _configure_operator(operator: Operator, exact_key: str | None, /, **options: Any) -> Operator:
    """`typed` does not apply inside tuples, so an entry for (2.0, 2.0) would also serve (2, 2).

    Such options raise TypeError, as unhashable ones do, unless `exact_key` distinguishes them.
    """
    if exact_key is None and any(map(_has_ambiguous_item, options.values())):
        raise TypeError
    options = {**operator.options, **options}
    return Operator(
        operator.name, operator.lower, operator.convert_scalar, options, is_elementwise=operator.is_elementwise
    )


def _has_ambiguous_item(value: object) -> bool:
    """Whether `value` is a tuple that holds a float or a bool, which may equal an integer."""
    return isinstance(value, tuple) and any(
        isinstance(item, float | bool | np.floating | np.bool_) or _has_ambiguous_item(item) for item in value
    )


def _make_hashable(name: str, value: Any) -> Any:
    """The value of the option `name`, with tuples in place of lists and short arrays."""
    if isinstance(value, np.ndarray) and value.ndim <= 1 and value.size <= _MAX_OPTION_LENGTH:
        value = value.tolist()
    if type(value) in (list, tuple):
        return tuple(_make_hashable(name, item) for item in value)
    try:
        hash(value)
    except TypeError:
        raise QuantalError(f"Got {value!r:.80} for {name}=, which takes a single value. Pass one.") from None
    return value


@final
class Constant:
    """An input that an operator derives from its other arguments, such as the multipliers of `rescale`.

    Its array must never change. It does not affect the choice of device, and a GPU uploads it once.
    """

    __slots__ = ("descriptor", "storage")

    def __init__(self, array: NDArray[Any]) -> None:
        self.storage = NUMPY.normalize_array(array)
        self.descriptor = describe_array(NUMPY.get_layout(self.storage))


class Call(NamedTuple):
    """A call to an operator that has not run yet."""

    operator: Operator
    inputs: tuple[Any, ...]
    to: Any = None
    out: Any = None
    input_count: int | None = None  # How many leading inputs a plan is called with, if not its positional arguments.


def normalize_input(operator: Operator, value: Any, inputs: Sequence[object]) -> tuple[Array, object, bytes]:
    """For an input that is not a QTensor: its array, the cache key of its structure, and a scalar's bytes."""
    if type(value) is Constant:
        return value.storage, value.descriptor.layout, b""
    if (is_number := type(value) in NUMBERS) or isinstance(value, np.generic):
        array = operator.convert_scalar(value, inputs) if is_number else np.asarray(value)
        return array, array.dtype, array.tobytes()
    if isinstance(value, Spec):
        raise QuantalError(_SPEC_HAS_NO_DATA)
    if isinstance(value, QParams):
        raise QuantalError(f"Got a qt.QParams as an input of {operator.name}. Pass it as to=, if it is the result's.")
    return *normalize_array(value), b""


def normalize_output(out: Any) -> tuple[Array, Layout]:
    """`out` as kernels can write it, and its layout."""
    if isinstance(out, Spec):
        raise QuantalError(_SPEC_HAS_NO_DATA)
    if isinstance(out, QTensor):
        raise QuantalError("Got a QTensor as out. Pass its array, t.codes, and its parameters as `to`.")
    array, layout = normalize_array(out)
    is_copy = array is not out and (layout.adapter is not NUMPY or (array.size and not _shares_memory(array, out)))
    if is_copy:
        raise QuantalError(
            f"out has type {type(out).__name__} and cannot be written in place. "
            "Pass an array in the machine's byte order, whose strides are whole elements."
        )
    return array, layout


def _shares_memory(array: Array, out: Any) -> bool:
    return not isinstance(out, list | tuple | np.generic) and bool(np.may_share_memory(array, NUMPY.to_numpy(out)))

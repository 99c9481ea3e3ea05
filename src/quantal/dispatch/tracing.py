"""The values inside a fused function. Their operations are recorded on a tape, which is cheap enough for each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from quantal.dtypes import BOOL, FLOAT32
from quantal.errors import QuantalError
from quantal.formulas.codec import Tensor, decode
from quantal.graph.expr import Expr, copysign, fma, literal, round_float, sqrt, where

Formula = Callable[..., Expr]
# A formula, the step indices of its operands, the keywords of the last ones, and its options.
# Or the index of an input, whose values it represents, or the complement of that index for the input's Format.
Step = tuple[Formula, tuple[int, ...], tuple[str, ...], tuple[tuple[str, Any], ...]] | int

SUPPORTED_OPERATIONS = (
    "Use Python's operators on it, the activations, and qt.where, minimum, maximum, clip, exp and sqrt."
)
_MAX_EXPONENT = 64
_EXPONENT_TYPES = (int, float, np.integer, np.floating)


class Tape:
    """The inputs and the steps of one call of a fused function."""

    __slots__ = ("inputs", "steps")

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.steps: list[Step] = []

    def trace_operand(self, operand: Any) -> TracedValue:
        """Any other operand becomes an input, so that constants and captured arrays are never part of a kernel."""
        if type(operand) is not TracedValue:
            value = TracedValue()
            value.tape, value.index = self, len(self.steps)
            self.steps.append(len(self.inputs))
            self.inputs.append(operand)
            return value
        if operand.tape is not self:
            raise QuantalError("Got a value from another call of a fused function. Return it from there instead.")
        return operand

    def trace_format(self, tensor: Any) -> TracedValue:
        """Add a QTensor as an input whose `Format` a formula takes in place of its values."""
        value = self.trace_operand(tensor)
        self.steps[-1] = ~(len(self.inputs) - 1)
        return value

    def record(
        self, formula: Formula, operands: Sequence[Any], keywords: tuple[str, ...] = (), options: Any = ()
    ) -> TracedValue:
        """Add a step. The last operands are passed by `keywords`, and `options` are (name, value) pairs."""
        indices: tuple[int, ...] = ()
        for operand in operands:
            is_traced = type(operand) is TracedValue and operand.tape is self
            indices += (operand.index if is_traced else self.trace_operand(operand).index,)
        value = TracedValue()
        value.tape, value.index = self, len(self.steps)
        self.steps.append((formula, indices, keywords, options))
        return value


def evaluate_formula(formula: Formula, values: Sequence[Expr], keywords: tuple[str, ...], options: Any) -> Expr:
    """A boolean result is converted to 0 or 1, since all values are float32."""
    split = len(values) - len(keywords)
    return formula(*values[:split], **dict(zip(keywords, values[split:], strict=True)), **dict(options)).cast(FLOAT32)


def replay_tape(steps: Sequence[Step], inputs: Sequence[Tensor]) -> list[Any]:
    """The graph node of each step."""
    values: list[Any] = []
    for step in steps:
        if isinstance(step, int):
            values.append(decode(inputs[step]) if step >= 0 else inputs[~step].format)
        else:
            formula, indices, keywords, options = step
            values.append(evaluate_formula(formula, [values[index] for index in indices], keywords, options))
    return values


def _create_method(formula: Formula) -> Callable[..., TracedValue]:
    return lambda self, *others: self.tape.record(formula, (self, *others))


def _create_reflected_method(formula: Formula) -> Callable[..., TracedValue]:
    return lambda self, other: self.tape.record(formula, (other, self))


def _create_method_pair(formula: Formula) -> tuple[Callable[..., TracedValue], Callable[..., TracedValue]]:
    return _create_method(formula), _create_reflected_method(formula)


def _compute_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's, for quotients under 2**24. a / b may round up to an integer, which the remainder's sign shows."""
    quotient = round_float(a / b, "floor")
    remainder = where(quotient.equals(0), a, fma(-quotient, b, a))
    is_too_large = remainder.not_equals(0) & ((remainder < 0) ^ (b < 0))
    return where(is_too_large, quotient - 1, quotient), copysign(abs(where(is_too_large, remainder + b, remainder)), b)


def _compute_power(x: Expr, exponent: float) -> Expr:
    if exponent == 0.5:
        return sqrt(x)
    if exponent < 0:
        return 1 / _compute_power(x, -exponent)
    if exponent < 2:
        return x if exponent else literal(1, FLOAT32)
    square = _compute_power(x * x, exponent // 2)
    return square * x if exponent % 2 else square


def _create_exponent_error(exponent: Any) -> QuantalError:
    description = "a traced value" if type(exponent) is TracedValue else f"{exponent!r:.80}"
    return QuantalError(
        f"The exponent is {description}, but ** in a fused function takes a constant integer exponent from "
        f"-{_MAX_EXPONENT} to {_MAX_EXPONENT}, 0.5 or -0.5. Capture the exponent or pass it by keyword, "
        "and use qt.exp for other powers."
    )


class TracedValue:
    """One float32 for each element."""

    __slots__ = ("index", "tape")
    tape: Tape
    index: int  # Of the step that computes it.
    __array_ufunc__ = None  # Makes NumPy defer `array * value` to __rmul__.

    __add__, __radd__ = _create_method_pair(Expr.__add__)
    __sub__, __rsub__ = _create_method_pair(Expr.__sub__)
    __mul__, __rmul__ = _create_method_pair(Expr.__mul__)
    __truediv__, __rtruediv__ = _create_method_pair(Expr.__truediv__)
    __floordiv__, __rfloordiv__ = _create_method_pair(lambda a, b: _compute_divmod(a, b)[0])
    __mod__, __rmod__ = _create_method_pair(lambda a, b: _compute_divmod(a, b)[1])
    __and__, __rand__ = _create_method_pair(lambda a, b: a.cast(BOOL) & b.cast(BOOL))
    __or__, __ror__ = _create_method_pair(lambda a, b: a.cast(BOOL) | b.cast(BOOL))
    __xor__, __rxor__ = _create_method_pair(lambda a, b: a.cast(BOOL) ^ b.cast(BOOL))
    __invert__ = _create_method(lambda a: ~a.cast(BOOL))
    __neg__, __pos__, __abs__ = _create_method(Expr.__neg__), _create_method(lambda a: a), _create_method(Expr.__abs__)
    __lt__, __gt__ = _create_method_pair(Expr.__lt__)
    __le__, __ge__ = _create_method_pair(Expr.__le__)
    __eq__, __ne__ = _create_method(Expr.equals), _create_method(Expr.not_equals)  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> TracedValue:
        is_small = isinstance(exponent, _EXPONENT_TYPES) and -_MAX_EXPONENT <= exponent <= _MAX_EXPONENT
        if not is_small or (exponent % 1 and abs(exponent) != 0.5):
            raise _create_exponent_error(exponent)
        return self.tape.record(_compute_power, (self,), (), (("exponent", exponent),))

    def __rpow__(self, base: Any) -> NoReturn:
        raise _create_exponent_error(self)

    def __bool__(self) -> NoReturn:
        raise QuantalError(
            "A value in a fused function represents every element, so Python cannot branch on it. "
            "Use qt.where(condition, a, b), qt.minimum or qt.maximum, and & or | for `and` and `or`."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise QuantalError(f"A value in a fused function has no data. {SUPPORTED_OPERATIONS}")

    __float__ = __int__ = __array__

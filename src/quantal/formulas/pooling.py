"""Quantal's definitions for operators that select an element or average several: pooling, mean and resize."""

from collections.abc import Callable
from typing import NamedTuple

from quantal.dtypes import FLOAT32, INT16, INT32, INT64, DType
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import convert_tensor
from quantal.formulas.codec import Format, Tensor, clip_code, encode, get_zero_point
from quantal.graph.approximation import round_to_nearest
from quantal.graph.expr import Expr, add_saturating, argument, literal, maximum, minimum, rewrite_graph
from quantal.graph.program import Program
from quantal.graph.templates.row_reduction import RowProgramBuilder
from quantal.graph.templates.window import WindowReduction


class WeightedSum(NamedTuple):
    """The exact sum of weight * (code - zero_point), and the function that turns it into an output element."""

    finish: Callable[[Expr, Expr], Expr]  # (sum in int16, int32 or int64, float32 divisor) -> output element
    zero_point: int = 0


def has_negative_scale(operand: Format) -> bool:
    return operand.params is not None and bool(operand.params.scale < 0)


def has_same_encoding(x: Format, to: Format) -> bool:
    """Whether every element means the same value in both formats. Their qmin and qmax may differ."""
    if x.params is None or to.params is None:
        return x.dtype is to.dtype and x.scheme is to.scheme is None
    return x.dtype is to.dtype and bool(x.params.scale == to.params.scale) and get_zero_point(x) == get_zero_point(to)


def convert_element(element: Expr, x: Format, to: Format) -> Expr:
    """Convert a selected element as `requantize` or `dequantize` does."""
    if has_same_encoding(x, to):
        return clip_code(element, to) if to.scheme and to.scheme.code_range else element
    return convert_tensor(Tensor(element, x, (), x.scheme is not None), to=to, rule="half_away")


def create_average(x: Format, to: Format) -> WeightedSum:
    """encode((float32(sum of weight * (q - z)) / divisor) * s). Where `to` has the scale s too, s cancels."""

    def finish(total: Expr, divisor: Expr) -> Expr:
        steps = total.cast(FLOAT32) / divisor
        if x.params and to.params and x.params.scale == to.params.scale:
            # In float32, steps * s / s would move some of the many exact ties to either side.
            rounded = round_to_nearest("half_away", steps)
            return clip_code(
                rounded + to.zero_point if to.dtype.bits < 32 else add_saturating(rounded, to.zero_point), to
            )
        return encode(steps * x.scale if x.scheme else steps, to, "half_away")

    return WeightedSum(finish, get_zero_point(x))


def replace_division(formula: WeightedSum) -> WeightedSum:
    """Return the same formula for divisors that are powers of two, whose reciprocals are exact."""

    def finish(total: Expr, divisor: Expr) -> Expr:
        def replace_quotient(node: Expr) -> Expr | None:
            return node.args[0] * (1 / divisor) if node.op == "div" and node.args[1] is divisor else None

        return rewrite_graph([formula.finish(total, divisor)], replace_quotient)[0]

    return formula._replace(finish=finish)


def select_sum_dtype(element_dtype: DType, total_weight: int) -> DType:
    """Return the narrowest type that holds any sum of weight * (code - zero_point) for `total_weight`."""
    for dtype in (INT16, INT32, INT64):
        if (element_dtype.high - element_dtype.low + 1) * total_weight <= dtype.high:
            return dtype
    raise QuantalError(f"A sum of {total_weight} elements of {element_dtype} may overflow int64. Use a smaller size.")


def create_sum_reduction(formula: WeightedSum, dtype: DType, is_weighted: bool) -> WindowReduction:
    """Return the reduction that computes `formula` in `dtype`. Unless `is_weighted`, every weight is taken as 1."""
    zero_point = argument(formula.zero_point, dtype)

    def add_tap(total: Expr, element: Expr, row_weight: Expr, column_weight: Expr) -> Expr:
        term = element.cast(dtype) - zero_point if formula.zero_point else element.cast(dtype)
        return total + (term * (row_weight * column_weight) if is_weighted else term)

    return WindowReduction(literal(0, dtype), add_tap, formula.finish)


def create_maximum_reduction(x: Format, to: Format) -> WindowReduction:
    """Return the reduction that selects the largest value, which is the smallest code if the scale is negative."""
    select, initial = (minimum, x.dtype.high) if has_negative_scale(x) else (maximum, x.dtype.low)
    return WindowReduction(
        literal(initial, x.dtype),
        lambda extremum, element, *_: select(extremum, element),
        lambda extremum, _: convert_element(extremum, x, to),
    )


def create_copy_reduction(element_dtype: DType, x: Format, to: Format) -> WindowReduction:
    """Return the reduction for a window of one tap."""
    return WindowReduction(
        literal(0, element_dtype), lambda _, element, *__: element, lambda element, _: convert_element(element, x, to)
    )


def trace_arg_max(x: Format, row_length: int, index_dtype: DType, selects_last: bool) -> Program:
    """Find the index of the largest value as the maximum of keys that hold the code above the index."""
    index_bits = 8 if x.dtype.bits == 8 and row_length <= 2**8 else 16 if row_length <= 2**16 else 31
    key_dtype = next(dtype for dtype in (INT16, INT32, INT64) if x.dtype.bits + index_bits <= dtype.bits)
    row, index_mask = RowProgramBuilder(x.dtype, key_dtype), 2**index_bits - 1
    code = (~row.element if has_negative_scale(x) else row.element).cast(key_dtype)
    flip = 0 if selects_last else index_mask
    sign_offset = (x.dtype.high + 1) // 2 if x.dtype.low == 0 else 0
    key = row.reduce("max", (code - sign_offset << index_bits) | (row.index ^ flip))
    return row.build((key & index_mask ^ flip).cast(index_dtype))

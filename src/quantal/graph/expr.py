"""Typed elementwise primitives. Each has the same bit-exact semantics on every device.

Float arithmetic is IEEE 754, rounded to nearest even at every step. Integer arithmetic wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import BOOL, FLOAT32, FLOAT64, INT16, INT32, INT64, UINT16, DType, resolve_dtype

Op = Literal[
    "input", "literal", "argument", "position", "load", "lookup", "choose",
    "add", "sub", "mul", "div", "fma", "neg", "abs", "sqrt", "min", "max", "add_saturating", "mul_high",
    "intrinsic",  # A call that only one back end creates and lowers. The attribute is its name.
    "dot_bytes",  # (a << 8) * a_gain + (b << 8) * b_gain for int8 a and b. Only the x86 targets create it.
    "and", "or", "xor", "shl", "shr", "lt", "le", "eq", "ne", "where",
    "cast", "bitcast", "saturate", "join", "round", "to_integer", "nearest", "from_half", "to_half", "guarded",
]  # fmt: skip
Rounding = Literal["half_away", "half_even", "half_up", "toward_zero", "floor"]
type ExprLike = "Expr | float"


class Flag(Enum):
    """A precondition or a lowering hint on one node."""

    BOUNDED_DIVISOR = "bounded_divisor"  # On "div": 2**-60 <= abs(divisor) <= 2**60.
    IN_LANE_ORDER = "in_lane_order"  # On x86: the node widens or narrows within each 128-bit lane.
    FROM_IN_LANE_ORDER = "from_in_lane_order"  # On x86: the last narrowing, which restores the element order.


type Attribute = int | float | NDArray[Any] | tuple[int, ...] | str | Flag | None


class Expr:
    """One value for each element. A Python number used as an operand becomes a literal of the other operand's type.

    `attribute` holds what a node needs besides its operands. Read it through the typed property for the node's `op`.
    """

    __slots__ = ("args", "attribute", "dtype", "op")
    __match_args__ = ("op", "args")

    def __init__(self, op: Op, dtype: DType, args: tuple[Expr, ...] = (), attribute: Attribute = None) -> None:
        self.op, self.dtype, self.args, self.attribute = op, dtype, args, attribute

    @property
    def value(self) -> float:
        """The number of a "literal"."""
        assert self.op == "literal" and isinstance(self.attribute, int | float)
        return self.attribute

    @property
    def integer_value(self) -> int:
        """The number of a "literal" of an integer type."""
        assert self.op == "literal" and isinstance(self.attribute, int)
        return self.attribute

    @property
    def array(self) -> NDArray[Any]:
        """The zero-dimensional array of an "argument", or the table of a "lookup"."""
        assert isinstance(self.attribute, np.ndarray)
        return self.attribute

    @property
    def slot(self) -> int:
        """The operand index of an "input"."""
        assert self.op == "input" and isinstance(self.attribute, int)
        return self.attribute

    @property
    def rounding(self) -> Rounding:
        """The rounding rule of a "round" or a "to_integer"."""
        assert self.op in ("round", "to_integer")
        return cast("Rounding", self.attribute)

    @property
    def intrinsic_name(self) -> str:
        assert self.op == "intrinsic" and isinstance(self.attribute, str)
        return self.attribute

    @property
    def entries(self) -> tuple[int, ...]:
        """The values of a "choose"."""
        assert isinstance(self.attribute, tuple)
        return self.attribute

    @property
    def guard_limit(self) -> int:
        """The threshold of a "guarded" node's guard."""
        assert self.op == "guarded" and isinstance(self.attribute, int)
        return self.attribute

    @property
    def flag(self) -> Flag | None:
        return self.attribute if isinstance(self.attribute, Flag) else None

    def with_args(self, args: Iterable[Expr]) -> Expr:
        """The same operation on other operands. Returns `self` if they are unchanged."""
        args = tuple(args)
        return self if args == self.args else Expr(self.op, self.dtype, args, self.attribute)

    def __add__(self, other: ExprLike) -> Expr:
        return _create_node("add", self, other)

    def __sub__(self, other: ExprLike) -> Expr:
        return _create_node("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return _create_node("sub", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return _create_node("mul", self, other)

    def __truediv__(self, other: ExprLike) -> Expr:
        """Correctly rounded for floats. For integers it truncates, and the divisor is a positive literal."""
        return _create_node("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return _create_node("div", other, self)

    def __neg__(self) -> Expr:
        return Expr("neg", self.dtype, (self,)) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Expr:
        return Expr("abs", self.dtype, (self,)) if self.dtype.is_float else maximum(self, -self)

    def __and__(self, other: ExprLike) -> Expr:
        return _create_node("and", self, other)

    def __or__(self, other: ExprLike) -> Expr:
        return _create_node("or", self, other)

    def __xor__(self, other: ExprLike) -> Expr:
        return _create_node("xor", self, other)

    def __invert__(self) -> Expr:
        return self ^ (self.dtype.high if self.dtype.low == 0 else -1)

    def __lshift__(self, bits: ExprLike) -> Expr:
        """The count must be less than the type's width, here and in `>>`."""
        return _create_node("shl", self, bits)

    def __rshift__(self, bits: ExprLike) -> Expr:
        """Rounds toward minus infinity."""
        return _create_node("shr", self, bits)

    def __lt__(self, other: ExprLike) -> Expr:
        return _create_comparison("lt", self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return _create_comparison("le", self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return _create_comparison("lt", other, self)

    def __ge__(self, other: ExprLike) -> Expr:
        return _create_comparison("le", other, self)

    def equals(self, other: ExprLike) -> Expr:
        return _create_comparison("eq", self, other)

    def not_equals(self, other: ExprLike) -> Expr:
        return _create_comparison("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("An Expr has one value for each element, so it cannot be converted to bool. Use where().")

    __radd__ = __add__
    __rmul__ = __mul__

    def cast(self, dtype: DType) -> Expr:
        """Integers wrap, floats round to nearest even, and a float must fit an integer that it is truncated to."""
        if dtype is self.dtype:
            return self
        if self.op == "cast" and self.args[0].dtype is BOOL:
            return self.args[0].cast(dtype)
        return self.not_equals(0) if dtype is BOOL else Expr("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Expr:
        assert dtype.bits == self.dtype.bits
        return self if dtype is self.dtype else Expr("bitcast", dtype, (self,))

    def to_bits(self) -> Expr:
        """A float's bits, as a signed integer."""
        return self.bitcast(INT32 if self.dtype is FLOAT32 else INT64)


def literal(value: float, dtype: DType) -> Expr:
    """A compile-time constant: a different `value` compiles a different kernel."""
    if dtype.is_float:
        return Expr("literal", dtype, (), float(value if dtype is FLOAT64 else np.float32(value)))
    assert value == int(value) and dtype.low <= value <= dtype.high, f"value {value} is not representable in {dtype}"
    return Expr("literal", dtype, (), int(value))


def argument(value: float, dtype: DType) -> Expr:
    """A run-time constant: a different `value` reuses the same kernel."""
    if dtype.bits > 64:
        return (argument(int(value) >> 62, INT64).cast(dtype) << 62) + argument(int(value) % 2**62, INT64).cast(dtype)
    with np.errstate(over="ignore"):
        return Expr("argument", dtype, (), np.array(value, dtype.name))


def lookup(table: NDArray[Any], index: Expr) -> Expr:
    """table[index], for a table with an entry for every value of an unsigned index. It is passed like an argument."""
    assert table.shape == (index.dtype.high + 1,) and index.dtype.kind == "uint"
    return Expr("lookup", resolve_dtype(table.dtype), (index,), table)


def choose(index: Expr, values: Sequence[int]) -> Expr:
    """values[index], for literal `values` and an index that is in range. The result has the index's type.

    With an 8-bit index there are 16 bytes, which fit a register. With an int32 index there may be any number of int32.
    """
    assert index.dtype is INT32 or (len(values) == 16 and index.dtype.bits == 8)
    return Expr("choose", index.dtype, (index,), tuple(values))


def divide_by_bounded(x: Expr, divisor: Expr) -> Expr:
    """x / divisor, with the precondition 2**-60 <= |divisor| <= 2**60."""
    return Expr("div", x.dtype, _unify_types(x, divisor), Flag.BOUNDED_DIVISOR)


def fma(a: ExprLike, b: ExprLike, c: ExprLike) -> Expr:
    """a * b + c, rounded once."""
    return _create_node("fma", a, b, c)


def sqrt(x: Expr) -> Expr:
    return Expr("sqrt", x.dtype, (x,))


def minimum(a: ExprLike, b: ExprLike) -> Expr:
    """a if a < b else b. A NaN in `b` propagates; a NaN in `a` does not."""
    return _create_node("min", a, b)


def maximum(a: ExprLike, b: ExprLike) -> Expr:
    """a if a > b else b."""
    return _create_node("max", a, b)


def clip(x: Expr, low: ExprLike, high: ExprLike) -> Expr:
    """`x` limited to [low, high]. NaN propagates."""
    return minimum(high, maximum(low, x))


def add_saturating(a: Expr, b: ExprLike) -> Expr:
    """The sum of signed integers, clipped to their type."""
    return _create_node("add_saturating", a, b)


def mul_high(a: Expr, b: ExprLike) -> Expr:
    """The upper half of the exact product of two int16, which must not both be -32768."""
    return _create_node("mul_high", a, b)


def join(low: ExprLike, high: ExprLike) -> Expr:
    """The signed integer of twice the width that has these halves."""
    halves = _unify_types(low, high)
    return Expr("join", {8: INT16, 16: INT32}[halves[0].dtype.bits], halves)


def where(condition: Expr, if_true: ExprLike, if_false: ExprLike) -> Expr:
    assert condition.dtype is BOOL
    choices = _unify_types(if_true, if_false)
    return Expr("where", choices[0].dtype, (condition, *choices))


def is_nan(x: Expr) -> Expr:
    return x.not_equals(x)


def copysign(magnitude: ExprLike, sign: Expr) -> Expr:
    """`magnitude` with the sign bit of `sign`. The sign bit of `magnitude` must be clear."""
    bits = sign.to_bits()
    return (_unify_types(magnitude, sign)[0].to_bits() | (bits & bits.dtype.low)).bitcast(sign.dtype)


def saturate(x: Expr, dtype: DType) -> Expr:
    """An integer, clipped to another integer type."""
    fits = dtype.low <= x.dtype.low and x.dtype.high <= dtype.high
    return x.cast(dtype) if fits else Expr("saturate", dtype, (x,))


def round_float(x: Expr, rule: Rounding) -> Expr:
    """`x` rounded to an integer by `rule`, in the same float type."""
    if rule == "half_away":
        # The largest float below 0.5. Adding 0.5 instead would round that value up to 1.
        predecessor_of_half = 0.5 - 2.0 ** -(x.dtype.mantissa_bits + 2)
        return round_float(x + copysign(predecessor_of_half, x), "toward_zero")
    if rule == "half_up":
        below = round_float(x, "floor")
        return where(x - below >= 0.5, below + 1, below)
    return Expr("round", x.dtype, (x,), rule)


def to_integer(x: Expr, rule: Rounding, dtype: DType) -> Expr:
    """A float rounded by `rule` and clipped to int16, int32 or int64. NaN gives 0."""
    if rule == "half_up":
        x, rule = round_float(x, rule), "half_even"
    return Expr("to_integer", dtype, (x,), rule)


def round_to_int32(x: Expr) -> Expr:
    """The int32 nearest to a float, ties to even. Cheaper than `to_integer`, but only for values that fit."""
    return Expr("nearest", INT32, (x,))


def from_half(bits: Expr) -> Expr:
    """The value of a float16, given as uint16."""
    return Expr("from_half", FLOAT32, (bits,))


def to_half(x: Expr) -> Expr:
    """The uint16 bits of the float16 nearest to a float32."""
    return Expr("to_half", UINT16, (x,))


def speculate(fast_path: Expr, guard_value: Expr, guard_limit: int, slow_path: Expr) -> Expr:
    """`slow_path`, which `fast_path` equals unless the low 16 bits of `guard_value` are below `guard_limit`.

    `guard_limit` is a power of two. A back end may skip `slow_path` for a vector in which no lane fails the guard.
    """
    return Expr("guarded", slow_path.dtype, (fast_path, guard_value, slow_path), guard_limit)


def _unify_types(*operands: ExprLike) -> tuple[Expr, ...]:
    types = {operand.dtype for operand in operands if isinstance(operand, Expr)} or {FLOAT32}
    assert len(types) == 1, f"The operands' types differ: {types}"
    dtype = types.pop()
    return tuple([operand if isinstance(operand, Expr) else literal(operand, dtype) for operand in operands])


def _create_node(op: Op, *operands: ExprLike) -> Expr:
    args = _unify_types(*operands)
    return Expr(op, args[0].dtype, args)


def _create_comparison(op: Op, a: ExprLike, b: ExprLike) -> Expr:
    return Expr(op, BOOL, _unify_types(a, b))


def walk_graph(
    roots: Iterable[Expr], is_done: Callable[[Expr], bool] | None = None, opaque: Op | None = None
) -> list[Expr]:
    """Each node under `roots` once, after its operands. It skips nodes that are done, and the operands of `opaque`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, has_operands = stack.pop()
        if has_operands:
            order.append(node)
        elif node not in seen and not (is_done and is_done(node)):
            seen.add(node)
            stack.append((node, True))
            if node.op != opaque:
                stack.extend([(arg, False) for arg in reversed(node.args)])
    return order


def find_dependents(nodes: Iterable[Expr], is_source: Callable[[Expr], bool]) -> set[Expr]:
    """The sources among `nodes`, which must be in topological order, and every node that depends on a source."""
    dependents: set[Expr] = set()
    for node in nodes:
        if is_source(node) or not dependents.isdisjoint(node.args):
            dependents.add(node)
    return dependents


def rewrite_graph(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rebuild the graph bottom-up, replacing each node for which `rule` returns an Expr."""
    rebuilt: dict[Expr, Expr] = {}
    for node in walk_graph(roots):
        copy = node.with_args([rebuilt[arg] for arg in node.args])
        replacement = rule(copy)
        rebuilt[node] = copy if replacement is None else replacement
    return [rebuilt[root] for root in roots]

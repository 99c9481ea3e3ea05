"""A small builder of LLVM's textual IR, with Python's operators and structured control flow."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

from quantal.dtypes import BOOL, INT32, INT64, DType

POINTER = DType("ptr", "uint", 64)
type Number = "Value | int"

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
_SIGNED = {"div": "sdiv", "rem": "srem", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
_UNSIGNED = {"div": "udiv", "rem": "urem", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "lt": "fcmp olt", "le": "fcmp ole"}
_INSTRUCTIONS = {
    **{kind: {**ops, "eq": "icmp eq", "ne": "icmp ne"} for kind, ops in [("int", _SIGNED), ("uint", _UNSIGNED)]},
    "bool": {"eq": "icmp eq", "ne": "icmp ne"},
    "float": {**_FLOAT, "eq": "fcmp oeq", "ne": "fcmp une"},
}


@cache
def format_type(dtype: DType, lane_count: int = 1) -> str:
    scalar = "ptr" if dtype is POINTER else _FLOAT_NAMES[dtype.bits] if dtype.is_float else f"i{dtype.bits}"
    return scalar if lane_count == 1 else f"<{lane_count} x {scalar}>"


def _format_constant(number: float, dtype: DType) -> str:
    return "0x" + struct.pack(">d", number).hex() if dtype.is_float else str(int(number))


@lru_cache(maxsize=512)
def _format_shuffle_mask(lanes: tuple[int, ...]) -> str:
    entries = f"<{', '.join([f'i32 {lane}' for lane in lanes])}>" if any(lanes) else "zeroinitializer"
    return f"<{len(lanes)} x i32> {entries}"


class Value:
    """A scalar or a vector. Each operation appends an instruction to the function `f`."""

    __slots__ = ("dtype", "f", "lane_count", "name")

    def __init__(self, f: Function, name: str, dtype: DType, lane_count: int = 1) -> None:
        self.f, self.name, self.dtype, self.lane_count = f, name, dtype, lane_count

    def __str__(self) -> str:
        return f"{format_type(self.dtype, self.lane_count)} {self.name}"

    def coerce(self, other: Value | float) -> Value:
        """`other` itself if it is a Value, or else a constant of this value's type."""
        return other if isinstance(other, Value) else self.f.constant(other, self.dtype)

    def emit_binary(self, op: str, other: Value | float) -> Value:
        a, b = self, self.coerce(other)
        if a.lane_count != b.lane_count:
            a, b = match_lane_counts(a, b)
        dtype = BOOL if op in ("lt", "le", "eq", "ne") else a.dtype
        return self.f.emit(f"{_INSTRUCTIONS[a.dtype.kind].get(op, op)} {a}, {b.name}", dtype, a.lane_count)

    def __add__(self, other: Number) -> Value:
        """For a pointer, the address offset by `other` bytes."""
        if self.dtype is POINTER:
            offset = other if isinstance(other, Value) else self.f.constant(other)
            return self.f.emit(f"getelementptr i8, {self}, {offset}", POINTER)
        return self.emit_binary("add", other)

    def __sub__(self, other: Number) -> Value:
        return self.emit_binary("sub", other)

    def __neg__(self) -> Value:
        return self.coerce(0) - self

    def __mul__(self, other: Number) -> Value:
        return self.emit_binary("mul", other)

    def __floordiv__(self, other: Number) -> Value:
        """For operands that are not negative, as is `%`."""
        return self if other == 1 else self.emit_binary("udiv", other)

    def __mod__(self, other: Number) -> Value:
        return self.coerce(0) if other == 1 else self.emit_binary("urem", other)

    def __and__(self, other: Number) -> Value:
        return self.emit_binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self.emit_binary("or", other)

    def __invert__(self) -> Value:
        return self.emit_binary("xor", -1)

    def __rshift__(self, other: Number) -> Value:
        return self.emit_binary("shr", other)

    def __lt__(self, other: Number) -> Value:
        return self.emit_binary("lt", other)

    def __le__(self, other: Number) -> Value:
        return self.emit_binary("le", other)

    def __gt__(self, other: Number) -> Value:
        return self.coerce(other) < self

    def __ge__(self, other: Number) -> Value:
        return self.coerce(other) <= self

    def equals(self, other: Number) -> Value:
        return self.emit_binary("eq", other)

    def not_equals(self, other: Number) -> Value:
        return self.emit_binary("ne", other)

    def minimum(self, other: Number) -> Value:
        return (self < other).select(self, self.coerce(other))

    def maximum(self, other: Number) -> Value:
        return (self > other).select(self, self.coerce(other))

    def select(self, if_true: Value, if_false: Number) -> Value:
        condition, a, b = match_lane_counts(self, if_true, if_true.coerce(if_false))
        return self.f.emit(f"select {condition}, {a}, {b}", a.dtype, a.lane_count)

    def convert(self, instruction: str, dtype: DType, lane_count: int | None = None) -> Value:
        lane_count = lane_count or self.lane_count
        return self.f.emit(f"{instruction} {self} to {format_type(dtype, lane_count)}", dtype, lane_count)

    def reinterpret(self, dtype: DType) -> Value:
        """The same bits as a vector of `dtype`. The lane count changes with the element width."""
        return self.convert("bitcast", dtype, self.lane_count * self.dtype.bits // dtype.bits)

    def to_integer(self) -> Value:
        return self.convert("ptrtoint", INT64)

    def shuffle(self, shuffle_mask: Sequence[int], other: Value | None = None) -> Value:
        """The lanes that `shuffle_mask` selects from the concatenation of this vector and `other`."""
        if other is None and list(shuffle_mask) == list(range(self.lane_count)):
            return self
        if len(shuffle_mask) == 1:
            return self.f.emit(f"extractelement {self}, i32 {shuffle_mask[0]}", self.dtype)
        vector_type, first = f"<{self.lane_count} x {format_type(self.dtype)}>", self
        if self.lane_count == 1:
            first = self.f.emit(f"insertelement {vector_type} poison, {self}, i32 0", self.dtype)
        mask = _format_shuffle_mask(tuple(shuffle_mask))
        operands = f"{vector_type} {first.name}, {vector_type} {other.name if other else 'poison'}"
        return self.f.emit(f"shufflevector {operands}, {mask}", self.dtype, len(shuffle_mask))

    def broadcast_lanes(self, lane_count: int) -> Value:
        """Each lane repeated, to give `lane_count` lanes."""
        return (
            self
            if lane_count == self.lane_count
            else self.shuffle([lane * self.lane_count // lane_count for lane in range(lane_count)])
        )

    def split(self, lane_count: int) -> list[Value]:
        return [self.shuffle(range(first, first + lane_count)) for first in range(0, self.lane_count, lane_count)]

    def load(self, dtype: DType = INT64, lane_count: int = 1) -> Value:
        return self.f.emit(f"load {format_type(dtype, lane_count)}, {self}, align 1", dtype, lane_count)

    def store(self, value: Value) -> None:
        self.f.emit_statement(f"store {value}, {self}, align 1")

    def load_atomic(self) -> Value:
        return self.f.emit(f"load atomic i64, {self} seq_cst, align 8", INT64)

    def update_atomic(self, op: str, operand: Number) -> Value:
        """Apply an `atomicrmw` operation to the 64-bit word at this address. Returns the previous value."""
        return self.f.emit(f"atomicrmw {op} {self}, {self.f.constant(0).coerce(operand)} seq_cst", INT64)

    def compare_exchange(self, expected: Value, replacement: Value) -> Value:
        """Atomically replace the word at this address if it equals `expected`. Returns whether it did."""
        pair = self.f.emit(f"cmpxchg {self}, {expected}, {replacement} seq_cst seq_cst", INT64)
        return self.f.emit(f"extractvalue {{ i64, i1 }} {pair.name}, 1", BOOL)

    def index_word(self, index: Number) -> Value:
        """The address of an entry in an array of 64-bit words."""
        return self + index * 8

    def load_pointer(self, index: Number) -> Value:
        """The pointer in an entry of an array of 64-bit words."""
        return self.index_word(index).load(POINTER)

    def __getitem__(self, index: Number) -> Value:
        return self.index_word(index).load()


def match_lane_counts(*values: Value) -> list[Value]:
    lane_count = max([value.lane_count for value in values])
    return [value if value.lane_count == lane_count else value.broadcast_lanes(lane_count) for value in values]


def concatenate(parts: Sequence[Value]) -> Value:
    """One vector with the lanes of all `parts`, which are equally long vectors or scalars."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lane_count > 1:
        half = len(parts) // 2
        return concatenate(parts[:half]).shuffle(range(first.lane_count * len(parts)), concatenate(parts[half:]))
    vector = Value(first.f, "poison", first.dtype, len(parts))
    for lane, part in enumerate(parts):
        vector = first.f.emit(f"insertelement {vector}, {part}, i32 {lane}", first.dtype, len(parts))
    return vector


class Variable:
    """A mutable value. LLVM promotes it to a register."""

    def __init__(self, initial: Value) -> None:
        self._dtype, self._lane_count = initial.dtype, initial.lane_count
        self._address = initial.f.allocate(format_type(initial.dtype, initial.lane_count))
        self.set(initial)

    def get(self) -> Value:
        return self._address.load(self._dtype, self._lane_count)

    def set(self, value: Value) -> None:
        self._address.store(value)


class Function:
    """One function under construction, by convention in a variable named `f`. `str` gives its module's text."""

    def __init__(self, name: str, result: DType | None, parameters: Sequence[DType], attributes: str = "") -> None:
        self.name = name
        self.parameters = [Value(self, f"%p{number}", dtype) for number, dtype in enumerate(parameters)]
        result_name = format_type(result) if result else "void"
        self._head = [f"define {result_name} @{name}({', '.join(map(str, self.parameters))}) nounwind {attributes} {{"]
        self._body: list[str] = []
        self.declarations: dict[str, str] = {}
        self._table_names: dict[str, str] = {}
        self._label_count = 0

    def __str__(self) -> str:
        return format_module(self)

    def format_definition(self) -> str:
        return "\n".join([*self._head, *self._body, "unreachable\n}\n"])

    def get_pointer(self) -> Value:
        """The function's address, for use in any function of the same module."""
        return Value(self, f"@{self.name}", POINTER)

    def create_label(self) -> str:
        self._label_count += 1
        return f"v{self._label_count}"

    def emit_statement(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, instruction: str, dtype: DType, lane_count: int = 1) -> Value:
        name = "%" + self.create_label()
        self._body.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lane_count)

    def constant(self, number: float, dtype: DType = INT64) -> Value:
        return Value(self, _format_constant(number, dtype), dtype)

    def constant_vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        prefix = format_type(dtype) + " "
        return Value(
            self, f"<{', '.join([prefix + _format_constant(n, dtype) for n in numbers])}>", dtype, len(numbers)
        )

    def define_table(self, numbers: Sequence[float], dtype: DType) -> Value:
        """The address of a constant array in the module. Equal tables share it."""
        entries = ", ".join([f"{format_type(dtype)} {_format_constant(number, dtype)}" for number in numbers])
        initializer = f"[{len(numbers)} x {format_type(dtype)}] [{entries}]"
        name = self._table_names.setdefault(initializer, f"{self.name}.table{len(self._table_names)}")
        self.declarations[name] = f"@{name} = private constant {initializer}, align 64"
        return Value(self, f"@{name}", POINTER)

    def allocate(self, type_name: str, alignment: int = 0) -> Value:
        name = "%" + self.create_label()
        self._head.append(f"{name} = alloca {type_name}" + (f", align {alignment}" if alignment else ""))
        return Value(self, name, POINTER)

    def allocate_scratch(self, size: int) -> Value:
        return self.allocate(f"[{size} x i8]", alignment=64)

    def call(self, callee: str | Value, result: DType | None, *args: Value, lane_count: int = 1) -> Value:
        """Call a function, an intrinsic or a pointer."""
        result_name = format_type(result, lane_count) if result else "void"
        if isinstance(callee, str):
            types = ", ".join(format_type(arg.dtype, arg.lane_count) for arg in args)
            self.declarations[callee] = f"declare {result_name} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {result_name} {name}({', '.join(map(str, args))})"
        if result:
            return self.emit(instruction, result, lane_count)
        self.emit_statement(instruction)
        return Value(self, "undef", BOOL)

    def call_intrinsic(self, name: str, *args: Value) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        first, *others = match_lane_counts(*args)
        return self.call(
            f"llvm.{name}.{mangle_type(first.dtype, first.lane_count)}",
            first.dtype,
            first,
            *others,
            lane_count=first.lane_count,
        )

    def copy_memory(self, target: Value, source: Value, size: Value) -> None:
        self.call("llvm.memcpy.p0.p0.i64", None, target, source, size, self.constant(0, BOOL))

    def prefetch_data(self, address: Value, locality: int = 3) -> None:
        """Prefetch a cache line for reading. `locality` is 3 for all cache levels, and 2 to skip the first."""
        self.call("llvm.prefetch.p0", None, address, *(self.constant(hint, INT32) for hint in (0, locality, 1)))

    def ret(self, value: Value | None = None) -> None:
        self.emit_statement(f"ret {value or 'void'}\n{self.create_label()}:")

    def start_block(self, label: str) -> None:
        self.emit_statement(f"br label %{label}\n{label}:")

    def branch_if(self, condition: Value, label: str, is_likely: bool | None = None) -> None:
        next_label, ratio = self.create_label(), {True: "2000, i32 1", False: "1, i32 2000", None: ""}[is_likely]
        weights = ratio and f', !prof !{{!"branch_weights", i32 {ratio}}}'
        self.emit_statement(f"br {condition}, label %{label}, label %{next_label}{weights}\n{next_label}:")

    @contextmanager
    def emit_if(self, condition: Value, is_rare: bool = False) -> Iterator[Callable[[], None]]:
        """Run the body if `condition` holds. Calling the yielded function starts the else branch."""
        otherwise, end = pending = [self.create_label(), self.create_label()]
        self.branch_if(~condition, otherwise, is_likely=is_rare or None)

        def start_next_block() -> None:
            self.emit_statement(f"br label %{end}\n{pending.pop(0)}:")

        yield start_next_block
        while pending:
            start_next_block()

    @contextmanager
    def emit_loop(self) -> Iterator[Callable[[Value], None]]:
        """Repeat the body. The yielded function leaves the loop unless its argument holds."""
        top, end = self.create_label(), self.create_label()
        self.start_block(top)
        yield lambda condition: self.branch_if(~condition, end)
        self.emit_statement(f"br label %{top}\n{end}:")

    @contextmanager
    def emit_for_range(self, stop: Value, start: Value | None = None, step: int = 1) -> Iterator[Value]:
        """Repeat the body for each index in range(start, stop, step)."""
        counter = Variable(start or self.constant(0))
        with self.emit_loop() as continue_if:
            index = counter.get()
            continue_if(index < stop)
            yield index
            counter.set(index + step)

    @contextmanager
    def emit_for_vectors(self, start: Value, stop: Value, lane_count: int) -> Iterator[Value]:
        """Repeat the body for each vector in a range of at least `lane_count`. The last overlaps its predecessor."""
        position, last = Variable(start), stop - lane_count
        with self.emit_loop() as continue_if:
            current = position.get()
            yield current.minimum(last)
            continue_if(current < last)
            position.set(current + lane_count)


def format_module(*functions: Function) -> str:
    """The text of a module with these functions, which may call each other by name."""
    declarations = {name: text for function in functions for name, text in function.declarations.items()}
    for function in functions:
        declarations.pop(function.name, None)
    return "\n".join([*declarations.values(), *(function.format_definition() for function in functions)])


def mangle_type(dtype: DType, lane_count: int) -> str:
    """A type as it appears in the names of overloaded intrinsics."""
    return f"{f'v{lane_count}' if lane_count > 1 else ''}{'f' if dtype.is_float else 'i'}{dtype.bits}"

"""Builds the C source of one kernel from statements and expression graphs, for either dialect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from itertools import batched
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quantal.backends.gpu import routines
from quantal.backends.gpu.basic_block import BasicBlock, Index, create_constant_index
from quantal.backends.gpu.dialects import Dialect
from quantal.backends.gpu.lowering import (
    emit_expression,
    format_c_literal,
    format_c_type,
    format_from_bits,
    format_to_bits,
)
from quantal.backends.gpu.rewrites import expand_primitives
from quantal.dtypes import FLOAT64, INT64, UINT32, DType
from quantal.errors import QuantalError
from quantal.graph.expr import Expr, walk_graph
from quantal.graph.program import StorageFormat

KERNEL_NAME = "quantal"

type IntegerArguments = dict[str, tuple[DType, int]]  # The type and the value of each parameter, by name.


class KernelSignature(NamedTuple):
    """How a kernel receives its operands, which are named a0, a1, and so on."""

    dialect: Dialect
    alignments: tuple[int, ...]  # The alignment that each operand's address may be assumed to have.
    value_sizes: tuple[int, ...]  # The size in bytes of each operand that is passed by value; 0 for a pointer.
    is_aligned: bool  # Whether every alignment is MAX_ACCESS_BYTES, rather than the element size.


class Kernel(NamedTuple):
    """A kernel's source and launch geometry. Its parameters are the operands, then `constants`, then `integers`."""

    source: str
    group_size: int
    group_count: int
    required_alignments: tuple[int, ...]  # Of each operand's address.
    constants: Sequence[NDArray[Any]]  # Tables are uploaded once; zero-dimensional arrays are passed by value.
    integers: IntegerArguments
    dynamic_shared_bytes: int = 0  # The size of an `extern __shared__` array, on CUDA.


def compute_divisor_arguments(name: str, divisor: int, dtype: DType) -> IntegerArguments:
    """Return the arguments for n / divisor = (mul_hi(n, magic) + n) >> shift, valid for n < 2**(dtype.bits - 1)."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    magic = ((1 << shift) - divisor << dtype.bits) // divisor + 1
    return {name: (dtype, divisor), f"{name}_magic": (dtype, magic), f"{name}_shift": (UINT32, shift)}


@lru_cache(maxsize=64)
def _linearize(root: Expr, dialect: Dialect) -> list[Expr]:
    return walk_graph([expand_primitives(root, dialect)])


class KernelBuilder:
    """Appends the statements of one work item.

    Statements may use the macros and the types of `dialects.py`. An array operand is a `GLOBAL u8 *` to its first
    element. Methods that return a string return the name of a C variable, which is valid in the current scope.
    """

    def __init__(self, signature: KernelSignature, group_size: int | None = None) -> None:
        self.signature, self.dialect = signature, signature.dialect
        self.group_size = group_size or self.dialect.group_size
        self.block = BasicBlock({f"a{slot}": alignment for slot, alignment in enumerate(signature.alignments)})
        self.integers: IntegerArguments = {}  # Only those that a statement names become parameters.
        self.declarations: list[str] = []  # C text that precedes the kernel, such as a FUNCTION.
        self._constants: dict[str, Expr] = {}
        self._constant_names: dict[int, str] = {}  # By the id of the node's array, which rewrites preserve.
        self._table_names: dict[tuple[int, ...], str] = {}
        self._statements: list[str] = []
        self._depth = 1

    def add_integer(self, name: str, value: int, dtype: DType = INT64) -> str:
        """Add a run-time parameter, so that another `value` needs no new compilation."""
        self.integers[name] = dtype, value
        return name

    def add_divisor(self, name: str, value: int, dtype: DType = UINT32) -> str:
        """Add a run-time parameter for `divide` and `compute_remainder`. `dtype` is UINT32 or UINT64."""
        self.integers |= compute_divisor_arguments(name, value, dtype)
        return name

    def add_constant(self, node: Expr) -> str:
        """Return the parameter that holds an "argument" node's value or a "lookup" node's table."""
        return self._constant_names.get(id(node.array)) or self.append_constant(node)

    def append_constant(self, node: Expr) -> str:
        """Add a parameter for `node`, even if another holds the same array."""
        self._constants[name := f"c{len(self._constants)}"] = node
        return self._constant_names.setdefault(id(node.array), name)

    def require_alignment(self, slot: int, alignment: int) -> None:
        """Record that a statement passed to `emit` accesses operand `slot` in units of `alignment` bytes."""
        assert alignment <= self.signature.alignments[slot]
        self.block.required_alignments[f"a{slot}"] = max(self.block.required_alignments[f"a{slot}"], alignment)

    def emit(self, *statements: str) -> None:
        """Append C statements. This ends the basic block within which loads are merged."""
        self._statements += ["    " * self._depth + line for line in (*self.block.flush(), *statements)]

    @contextmanager
    def open_scope(self, header: str) -> Iterator[None]:
        """Enclose statements in braces after `header`, such as "for (...)", "if (...)" or "else"."""
        self.emit(f"{header} {{")
        self._depth += 1
        yield
        self.emit()
        self._depth -= 1
        self.emit("}")

    def define(self, dtype: DType, expression: str) -> str:
        """Compute a C expression once in this basic block."""
        return self.block.define(dtype, expression)

    def declare(self, dtype: DType, initial_value: str) -> str:
        """Declare a variable that statements may assign to."""
        name = self.block.create_name("r")
        self.emit(f"{format_c_type(dtype)} {name} = {initial_value};")
        return name

    def declare_local_array(self, dtype: DType, length: int) -> str:
        """Declare an array that the work group shares. OpenCL requires that in the kernel's outermost scope."""
        name = self.block.create_name("shared")
        self._statements.insert(0, f"    LOCAL {format_c_type(dtype)} {name}[{length}];")
        return name

    def _declare_table(self, entries: tuple[int, ...]) -> str:
        if entries not in self._table_names:
            self._table_names[entries] = name = self.block.create_name("table")
            self.declarations.append(f"TABLE u32 {name}[] = {{{', '.join(hex(entry % 2**32) for entry in entries)}}};")
        return self._table_names[entries]

    def divide(self, dividend: str, divisor: str) -> str:
        """Divide a variable by a parameter from `add_divisor`. The top bit of `dividend` must be clear."""
        dtype = self.integers[divisor][0]
        return self.define(dtype, f"(mul_hi({dividend}, {divisor}_magic) + {dividend}) >> {divisor}_shift")

    def compute_remainder(self, dividend: str, divisor: str) -> str:
        return self.define(self.integers[divisor][0], f"{dividend} - {self.divide(dividend, divisor)} * {divisor}")

    def _to_index(self, position: str | Index) -> Index:
        return position if isinstance(position, Index) else Index(self.define(INT64, position))

    def load(self, slot: int, storage: StorageFormat, position: str | Index) -> str:
        """Read the element of operand `slot` at `position`, counted in elements from its first.

        Loads at `Index(base, alignment, offset)` with the same `base` merge into wide accesses.
        """
        index = self._to_index(position)
        return self._evaluate_graph(storage.element, lambda node: index, slot)

    def evaluate(self, value: Expr, inputs: Sequence[str] | Mapping[int, str]) -> str:
        """Compute an expression graph in which `read_input(slot, ...)` is the C variable `inputs[slot]`."""
        return self._evaluate_graph(value, lambda node: inputs[node.slot])

    def _evaluate_graph(self, root: Expr, lower_leaf: Callable[[Expr], str | Index], slot: int = 0) -> str:
        block, lowered = self.block, dict[Expr, str | Index]()

        def get_name(node: Expr) -> str:
            value = lowered[node]
            return block.format_index(value) if isinstance(value, Index) else value

        def get_index(node: Expr) -> Index:
            value = lowered[node]
            if isinstance(value, Index):
                return value
            return create_constant_index(node.integer_value) if node.op == "literal" else Index(value)

        def lower_node(node: Expr) -> str | Index:
            match node.op, node.args:
                case "input" | "position", _:
                    return lower_leaf(node)
                case "literal", _:
                    return format_c_literal(node.value, node.dtype)
                case "argument", _:
                    return self.add_constant(node)
                case "lookup", [entry]:
                    table = f"(GLOBAL {format_c_type(node.dtype)} *){self.add_constant(node)}"
                    return block.define(node.dtype, f"({table})[{get_name(entry)}]")
                case "choose", [entry]:
                    return block.define(node.dtype, f"{self._declare_table(node.entries)}[{get_name(entry)}]")
                case "load", _ if self.signature.value_sizes[slot]:
                    return block.define(node.dtype, format_from_bits(f"a{slot}", node.dtype))
                case "load", [offset]:
                    return block.load(f"a{slot}", get_index(offset), node.dtype)
                case op, [a, b] if Index in (type(lowered[a]), type(lowered[b])):
                    if op == "add":
                        return block.add_indices(get_index(a), get_index(b))
                    if b.op == "literal" and (result := block.apply_operator(op, get_index(a), b.integer_value)):
                        return result
            return block.define(node.dtype, emit_expression(node, [get_name(arg) for arg in node.args], self.dialect))

        nodes = _linearize(root, self.dialect)
        for node in nodes:
            _check_type_is_exact(node.dtype, self.dialect)
            lowered[node] = lower_node(node)
        return get_name(nodes[-1])

    def store(
        self,
        slot: int,
        storage: StorageFormat,
        position: str | Index,
        values: Sequence[str],
        pack_function: str | None = None,
    ) -> None:
        """Write consecutive elements from `position` on, in the widest accesses that its alignment allows.

        `len(values)` is a power of two, and fills whole bytes. `pack_function` is that of their StoredValue.
        """
        op, operand = ("shr", 1) if storage.count == 2 else ("mul", storage.size)
        byte_index = self.block.apply_operator(op, self._to_index(position), operand)
        assert byte_index is not None
        alignment = max(self.block.get_access_alignment(f"a{slot}", byte_index), storage.size)
        width = min(alignment, len(values) * storage.size // storage.count)
        for chunk in batched(values, width * storage.count // storage.size):
            if pack_function:
                count = 4 // storage.size
                words = [f"{pack_function}({', '.join([*word, *'000'][:count])})" for word in batched(chunk, count)]
            else:
                fields = [format_to_bits(value, storage.dtype) for value in chunk]
                words = _pack_fields(fields, 8 * storage.size // storage.count)
            self.block.store(f"a{slot}", byte_index, words, width)
            byte_index = byte_index._replace(offset=byte_index.offset + width)

    def build(self, group_count: int) -> Kernel:
        """Return the kernel, to be launched as `group_count` groups of `group_size` work items."""
        self.emit()
        dialect, parameters, prologue = self.dialect, [], []
        value_types = {
            f"a{slot}": f"u{8 * size}" if size else None for slot, size in enumerate(self.signature.value_sizes)
        }
        for name, node in self._constants.items():
            value_types[name] = format_c_type(node.dtype) if node.op == "argument" else None
        for name, value_type in value_types.items():
            parameters.append(f"{value_type} {name}" if value_type else f"GLOBAL u8 *{name}")
            if dialect.passes_offsets and not value_type:
                parameters.append(f"i64 {name}_offset")
                prologue.append(f"    {name} += {name}_offset;")
        body = "\n".join(prologue + self._statements)
        identifiers = set(re.findall(r"\w+", body))
        integers = {name: argument for name, argument in self.integers.items() if name in identifiers}
        parameters += [f"{format_c_type(dtype)} {name}" for name, (dtype, _) in integers.items()]
        if 8 * len(parameters) > dialect.max_parameter_bytes:
            raise QuantalError(
                f"The call's inputs, constants and strides need {len(parameters)} kernel parameters, but this device "
                f"accepts {dialect.max_parameter_bytes // 8}. Split the formula, or run it on the CPU."
            )
        sections = [dialect.header]
        sections += [routines.EXACT_DIVISION] * bool(identifiers & {"exact_divide", "exact_sqrt"})
        sections += [routines.INT128_ARITHMETIC] * ("i128" in identifiers)
        sections += [text for name, text in routines.FUNCTIONS.items() if name in identifiers]
        sections += self.declarations
        sections.append(f"KERNEL({self.group_size}) {KERNEL_NAME}({', '.join(parameters)}) {{\n{body}\n}}\n")
        alignments = [self.block.required_alignments[f"a{slot}"] for slot in range(len(self.signature.alignments))]
        constants = [node.array for node in self._constants.values()]
        return Kernel("\n".join(sections), self.group_size, group_count, tuple(alignments), constants, integers)


def _pack_fields(fields: list[str], bits: int) -> list[str]:
    """Concatenate unsigned fields of `bits` bits into 32-bit words, least significant first."""
    if bits == 64:
        return [half for field in fields for half in (f"(u32){field}", f"(u32)({field} >> 32)")]
    if bits == 4:  # One funnel shift for each field, with no mask.
        return [
            reduce(lambda word, field: f"({word} >> 4 | (u32){field} << 28)", group, "0u")
            + f" >> {32 - 4 * len(group)}"
            for group in batched(fields, 8)
        ]
    shifted = [f"(u32){field} << {bits * index % 32}".removesuffix(" << 0") for index, field in enumerate(fields)]
    return [" | ".join(word) for word in batched(shifted, 32 // bits)]


def _check_type_is_exact(dtype: DType, dialect: Dialect) -> None:
    if dtype is FLOAT64 and not dialect.has_float64:
        raise QuantalError(
            "The call's exact result needs float64, which this device lacks. "
            "Pass float32 instead of float64, scale integers by 1/2**n or 1/255, or run it on the CPU."
        )
    if dtype.is_float and not dialect.has_ieee_floats:
        raise QuantalError(
            f"The call computes in {dtype}, but this device flushes subnormals or does not round to nearest, "
            "so its result would differ from the CPU's. Run it on another device."
        )

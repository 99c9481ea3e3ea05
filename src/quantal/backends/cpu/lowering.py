"""The graph's primitives as vector instructions.

A value has as few lanes as it needs: one if it is constant for the iteration, two if it changes halfway through.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from quantal.backends.cpu.target import Target, gather, resize_integer
from quantal.backends.llvm.builder import Function, Value, Variable, concatenate
from quantal.dtypes import FLOAT16, FLOAT32, INT32, INT64, UINT8, UINT16, DType
from quantal.graph.alignment import propagate_alignment
from quantal.graph.expr import Expr, rewrite_graph, walk_graph
from quantal.graph.program import StorageFormat

_BINARY_OPS = {"add", "sub", "mul", "div", "and", "or", "xor", "shl", "shr", "lt", "le", "eq", "ne"}
_BROADCASTING_OPS = {"add", "sub", "mul", "fma", "min", "max", "add_saturating"}
_INTRINSICS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "add_saturating": "sadd.sat"}
_ROUNDINGS = {"half_even": "roundeven", "toward_zero": "trunc", "floor": "floor"}
_NODES_PER_BLOCK = 128  # Instruction selection is superlinear in a basic block's size. Optimization merges the blocks.
_SKIPPED_ITERATIONS = 24


class Ramp(NamedTuple):
    """An int64 vector whose lanes are `base` plus offsets that are known at compile time.

    `base` is a multiple of `alignment`, a power of two. A load at such positions is a contiguous load and a shuffle,
    which vectorizes packed formats.
    """

    base: Value
    offsets: tuple[int, ...]
    alignment: int

    def to_vector(self, dtype: DType = INT64) -> Value:
        return resize_integer(self.base, dtype) + self.base.f.constant_vector(_collapse_repeats(self.offsets), dtype)

    def apply_operator(self, op: str, operand: int) -> Ramp | None:
        """The result of an operation with a literal, if that is a ramp too."""
        base, offsets, alignment = self
        if op in ("add", "sub"):
            return Ramp(base.emit_binary(op, operand), offsets, math.gcd(alignment, operand))
        if (result := propagate_alignment(op, offsets, alignment, operand)) is None:
            return None
        if result.base_addend is None:
            return Ramp(base.coerce(0), result.offsets, result.alignment)
        base = base + result.base_addend if result.base_addend else base
        return Ramp(base.emit_binary(op, operand), result.offsets, result.alignment)

    def add_ramp(self, other: Ramp) -> Ramp:
        offsets = tuple(map(operator.add, self.offsets, other.offsets))
        return Ramp(self.base + other.base, offsets, math.gcd(self.alignment, other.alignment))

    def load(self, address: Value, dtype: DType) -> Value:
        offsets, start = _collapse_repeats(self.offsets), address + self.base
        low, distinct = min(offsets), sorted(set(offsets))
        span = (distinct[-1] - low) // dtype.size + 1
        if span <= 4 * len(distinct) and not any((offset - low) % dtype.size for offset in distinct):
            return (start + low).load(dtype, span).shuffle([(offset - low) // dtype.size for offset in offsets])
        loaded = {offset: (start + offset).load(dtype) for offset in distinct}
        return concatenate([loaded[offset] for offset in offsets])


class DeferredShuffle(NamedTuple):
    """A shuffle of one register. Arithmetic with scalars is applied to the register, before the shuffle."""

    register: Value
    shuffle_mask: Value


def _collapse_repeats(offsets: tuple[int, ...]) -> tuple[int, ...]:
    while len(offsets) > 1 and offsets[::2] == offsets[1::2]:
        offsets = offsets[::2]
    return offsets


class Lowering:
    """Emits each node once. `read_leaf` loads an input or argument, and `get_address` locates a table or load."""

    def __init__(
        self,
        f: Function,
        target: Target,
        lane_count: int,
        read_leaf: Callable[[Expr], Value | DeferredShuffle],
        get_address: Callable[[Expr], Value],
    ) -> None:
        self.f, self.target, self.lane_count = f, target, lane_count
        self.read_leaf, self.get_address = read_leaf, get_address
        self.skip_count = Variable(f.constant(0))
        self.known: dict[Expr, Value | Ramp | DeferredShuffle] = {}
        self._registers: dict[Expr, Value] = {}
        self.tables: dict[Expr, Sequence[Value]] = {}

    def load_tables(self, nodes: Sequence[Expr]) -> None:
        """Load the 256-byte tables into registers. Call it before the loops."""
        for node in nodes:
            if node.op == "lookup" and node.dtype.bits == node.args[0].dtype.bits == 8:
                self.tables[node] = self.target.load_byte_table(self.get_address(node))

    def hoist_invariants(self, nodes: Sequence[Expr], uniform_slots: Collection[int]) -> None:
        """Emit the nodes that depend only on constants and on the inputs in `uniform_slots`."""
        for node in nodes:
            if (node.op != "input" or node.slot in uniform_slots) and all(arg in self.known for arg in node.args):
                self.emit(node)

    def broadcast_invariants(self, nodes: Sequence[Expr]) -> None:
        """Broadcast the hoisted scalars that vector arithmetic uses.

        Under register pressure, LLVM would repeat each broadcast in the loop. A spilled vector is a memory operand.
        """
        for node in nodes:
            if node.op in _BROADCASTING_OPS and node not in self.known:
                for arg in node.args:
                    value = self.known.get(arg)
                    if isinstance(value, Value) and value.lane_count == 1 and arg.op != "literal":
                        self._registers[arg] = value.broadcast_lanes(self.target.vector_bytes // arg.dtype.size)

    def _get_operands(self, node: Expr) -> list[Value]:
        operands = list(map(self._materialize_vector, node.args))
        if self._registers and node.op in _BROADCASTING_OPS:
            lane_count = max(operand.lane_count for operand in operands)
            for index, register in enumerate(map(self._registers.get, node.args)):
                if register and register.lane_count <= lane_count:
                    operands[index] = concatenate([register] * (lane_count // register.lane_count))
        return operands

    def emit(self, root: Expr) -> Value:
        # A guarded node's operands are left for `_emit_guarded` to emit, each in its own branch.
        for node in walk_graph([root], self.known.__contains__, opaque="guarded"):
            if node in self.known:
                continue
            if len(self.known) % _NODES_PER_BLOCK == _NODES_PER_BLOCK - 1:
                self.f.start_block(self.f.create_label())
            if node.op == "guarded":
                self.known[node] = self._emit_guarded(node)
            elif node.op in ("input", "argument"):
                self.known[node] = self.read_leaf(node)
            else:
                self.known[node] = (
                    self._emit_on_ramp(node)
                    or self._defer_shuffle(node)
                    or self._emit_node(node, *self._get_operands(node))
                )
        return self._materialize_vector(root)

    def _materialize_vector(self, node: Expr) -> Value:
        value = self.known[node]
        if isinstance(value, DeferredShuffle):
            return self.target.permute(*value)
        return value.to_vector() if isinstance(value, Ramp) else value

    def _defer_shuffle(self, node: Expr) -> DeferredShuffle | None:
        """The result of a node whose operands are scalars and one deferred shuffle."""
        args = [self.known[arg] for arg in node.args]
        shuffles = [arg for arg in args if isinstance(arg, DeferredShuffle)]
        scalars = [arg for arg in args if isinstance(arg, Value) and arg.lane_count == 1]
        if len(shuffles) != 1 or len(scalars) != len(args) - 1 or node.dtype.bits != 32:
            return None
        (register, shuffle_mask), remaining_scalars = shuffles[0], iter(scalars)
        operands = (register if arg is shuffles[0] else next(remaining_scalars) for arg in args)
        return DeferredShuffle(self._emit_node(node, *operands), shuffle_mask)

    def _emit_guarded(self, node: Expr) -> Value:
        """If several lanes fail the guard, as in data with many ties, skip the fast path until `skip_count` is 0."""
        f, (fast_path, guard_value, slow_path) = self.f, node.args
        slow_nodes = set(walk_graph([slow_path]))
        for shared in walk_graph([fast_path, guard_value], self.known.__contains__):
            if shared in slow_nodes and shared.op != "input":  # Loading twice is cheaper than occupying registers.
                self.emit(shared)
        result, dominating = Variable(f.constant(0, node.dtype).broadcast_lanes(self.lane_count)), dict(self.known)
        slow_label, end_label = f.create_label(), f.create_label()
        f.branch_if(self.skip_count.get() > 0, slow_label, is_likely=False)
        result.set(self.emit(fast_path).broadcast_lanes(self.lane_count))
        registers = self.emit(guard_value).broadcast_lanes(self.lane_count).split(self.target.vector_bytes // 4)
        while len(registers) > 1:  # A tree has a shorter dependency chain than a sequence.
            first, second, *registers = registers
            registers.append(emit_min_max("min", first.reinterpret(UINT16), second.reinterpret(UINT16)))
        f.branch_if(self.target.passes_guard(registers[0].reinterpret(UINT16), node.guard_limit), end_label, True)
        failures = (registers[0].reinterpret(INT32) & 2**16 - node.guard_limit).equals(0)
        failure_count = f.call_intrinsic("ctpop", failures.reinterpret(DType("mask", "uint", failures.lane_count)))
        self.skip_count.set((failure_count > 1).select(f.constant(_SKIPPED_ITERATIONS), 0))
        f.start_block(slow_label)
        self.known = dict(dominating)
        self.skip_count.set(self.skip_count.get() - 1)
        result.set(self.emit(slow_path).broadcast_lanes(self.lane_count))
        f.start_block(end_label)
        self.known = dominating
        return result.get()

    def _emit_on_ramp(self, node: Expr) -> Value | Ramp | None:
        """The result of a node that has a ramp as an operand, or None if it needs the general lowering."""
        args = node.args[::-1] if node.op in ("add", "mul") and node.args[0].op == "literal" else node.args
        ramp = self.known[args[0]] if args else None
        if not isinstance(ramp, Ramp):
            return None
        if node.op == "load":
            return ramp.load(self.get_address(node), node.dtype)
        if node.op == "cast" and node.dtype.is_integer:
            return ramp.to_vector(node.dtype)
        if len(args) == 2 and args[1].op == "literal":
            return ramp.apply_operator(node.op, args[1].integer_value)
        if node.op == "add" and isinstance(other := self.known[args[1]], Ramp):
            return ramp.add_ramp(other)
        if node.op == "add" and (shift := self._materialize_vector(args[1])).lane_count == 1:
            return Ramp(ramp.base + shift, ramp.offsets, 1)
        return None

    def _emit_node(self, node: Expr, *args: Value) -> Value:
        f, target, dtype = self.f, self.target, node.dtype
        match node.op, args:
            case "literal", _:
                return f.constant(node.value, dtype)
            case "load", [offsets]:
                return gather(self.get_address(node), offsets, dtype)
            case "lookup", [index] if node in self.tables:
                return target.lookup_bytes(self.tables[node], index).reinterpret(dtype)
            case "lookup", [index]:
                return gather(self.get_address(node), index, dtype, dtype.size)
            case "choose", [index] if dtype is INT32:
                return gather(f.define_table(node.entries, dtype), index, dtype, dtype.size)
            case "choose", [index]:
                return target.shuffle_bytes(f.constant_vector(node.entries, UINT8), index)
            case op, [a, b] if op in _BINARY_OPS:
                return a.emit_binary(op, b)
            case "min" | "max", [a, b] if (
                dtype.is_float and node.args[0].op == "literal" and abs(node.args[0].value) > 0
            ):
                return target.emit_bound(node.op, a, b)
            case "min" | "max", [a, b]:
                return emit_min_max(node.op, a, b)
            case op, _ if op in _INTRINSICS:
                return f.call_intrinsic(_INTRINSICS[op], *args)
            case "neg", [x]:
                return f.emit(f"fneg {x}", dtype, x.lane_count)
            case "where", [condition, if_true, if_false]:
                return condition.select(if_true, if_false)
            case "cast", [x] if node.flag:
                return target.widen(x, dtype)
            case "cast", [x]:
                return _emit_cast(x, dtype)
            case "bitcast", [x]:
                return x.reinterpret(dtype)
            case "saturate", [x]:
                return target.saturate(x.broadcast_lanes(target.vector_bytes) if node.flag else x, dtype, node.flag)
            case "join", [low, high]:
                return target.join(low, high, dtype, node.flag)
            case "dot_bytes", _:
                return target.dot_bytes(*args)
            case "mul_high", [a, b]:
                return target.mul_high(a, b)
            case "round", [x]:
                return f.call_intrinsic(_ROUNDINGS[node.rounding], x)
            case "to_integer", [x]:
                return target.to_integer(x, node.rounding, dtype)
            case "nearest", [x]:
                return target.round_to_int32(x)
            case "from_half", [bits] if bits.lane_count == 1:
                # Without the fence, LLVM inserts it into an arbitrary register, which is a false dependency.
                register = concatenate([resize_integer(bits, INT32), *[f.constant(0, INT32)] * 3]).reinterpret(FLOAT32)
                halves = f.call_intrinsic("arithmetic.fence", register).reinterpret(FLOAT16)
                return halves.convert("fpext", FLOAT32).shuffle([0])
            case "from_half", [bits]:
                return bits.reinterpret(FLOAT16).convert("fpext", FLOAT32)
            case "to_half", [x]:
                return x.convert("fptrunc", FLOAT16).reinterpret(dtype)
        raise AssertionError(f"No lowering for {node.op}")


def emit_min_max(op: str, a: Value, b: Value) -> Value:
    """The graph's "min" or "max"."""
    if a.dtype.is_float:
        return a.minimum(b) if op == "min" else a.maximum(b)
    return a.f.call_intrinsic(("s" if a.dtype.kind == "int" else "u") + op, a, b)


def pack_nibbles(codes: Value) -> Value:
    """One byte from the low 4 bits of each pair of bytes. The first of a pair is the low nibble."""
    pairs = codes.reinterpret(UINT16)
    return (pairs & 0x0F | pairs >> 4 & 0xF0).convert("trunc", UINT8)


def _emit_cast(x: Value, dtype: DType) -> Value:
    if x.dtype.is_float and dtype.is_float:
        return x.convert("fpext" if dtype.bits > x.dtype.bits else "fptrunc", dtype)
    if x.dtype.is_float:
        return x.convert("fptosi" if dtype.kind == "int" else "fptoui", dtype)
    if dtype.is_float:
        return x.convert("sitofp" if x.dtype.kind == "int" else "uitofp", dtype)
    return resize_integer(x, dtype)


def emit_element_load(target: Target, storage: StorageFormat, address: Value, position: Value | Ramp) -> Value:
    """The element at a position of an operand, or the elements at a ramp of positions."""
    (element,) = rewrite_graph([storage.element], target.expand)
    lowering = Lowering(address.f, target, 1, lambda _: address, lambda _: address)
    lowering.known = {node: position for node in walk_graph([element]) if node.op == "position"}
    return lowering.emit(element)

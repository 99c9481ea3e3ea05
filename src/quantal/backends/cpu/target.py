"""An instruction set. This base class has the portable lowering of each primitive that targets may override."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from quantal.backends.cpu.reciprocal import FIXED_POINT_ONE, speculate_division
from quantal.backends.llvm.builder import Function, Value, concatenate, mangle_type
from quantal.backends.llvm.target_machine import TargetMachine, get_host_triple, is_arm_host
from quantal.dtypes import FLOAT64, INT32, INT64, UINT8, DType
from quantal.graph.expr import Expr, Flag, find_dependents, literal, round_float
from quantal.graph.program import Program


@dataclass(frozen=True, eq=False)
class Target(ABC):
    name: str
    vector_bytes: int  # The register width, and the usual number of elements in one loop iteration.
    cpu: str
    features: frozenset[str]
    base_name: str | None = None  # The target with the same elementwise code, if this one only adds a dot product.

    attributes = ""  # Of every generated function.
    has_streaming_stores = False
    max_unroll_factor = 1  # A cheap kernel may process this many times `vector_bytes` elements in an iteration.

    @property
    def machine(self) -> TargetMachine:
        """If the host has another architecture, the code can be listed but not run."""
        triple = get_host_triple()
        if ("neon" in self.features) != is_arm_host():
            triple = f"{'aarch64' if 'neon' in self.features else 'x86_64'}-unknown-linux-gnu"
        return TargetMachine(triple, self.cpu, tuple(sorted(self.features)))

    @property
    def has_fma(self) -> bool:
        return not self.features.isdisjoint(("fma", "neon"))

    def prepare(self, program: Program, input_lane_counts: Sequence[int], lane_count: int) -> Program:
        """An equivalent program, rewritten for this target's instructions.

        `input_lane_counts` has the number of distinct values that an iteration reads from each input.
        """
        inputs = zip(program.inputs, input_lane_counts, strict=True)
        varying_bits = [storage.dtype.bits for storage, count in inputs if count > 1]
        # 8-bit codes with one scale each produce exact ties too often for speculation to be faster.
        if self.has_fma and varying_bits not in ([8], [8, 8]) and lane_count >= self.vector_bytes // 4:
            # Computing a reciprocal for more than a quarter of the lanes takes as long as the divisions do.
            max_count = max(self.vector_bytes, lane_count) // 4
            wide_nodes = find_dependents(
                program.nodes, lambda node: node.op == "input" and input_lane_counts[node.slot] > max_count
            )
            program = self.speculate_divisions(
                program, lambda divisor: None if divisor in wide_nodes else self.compute_reciprocal(divisor)
            )
        return program.rewrite(self.expand)

    def compute_reciprocal(self, divisor: Expr) -> Expr:
        return literal(FIXED_POINT_ONE, divisor.dtype) / divisor

    def speculate_divisions(self, program: Program, reciprocal: Callable[[Expr], Expr | None]) -> Program:
        has_slow_division = self.vector_bytes == 64  # Intel's widest division takes as long as two of half the width.
        return program.with_values(
            [speculate_division(output.value, reciprocal, has_slow_division) for output in program.outputs]
        )

    def expand(self, node: Expr) -> Expr | None:
        """Rewrite a primitive that this target lacks in terms of those it has. None if `node` needs no rewrite."""
        if node.op == "nearest" and node.args[0].dtype is FLOAT64:
            return (node.args[0] + 1.5 * 2**52).to_bits().cast(INT32)  # The sum has the integer in its low bits.
        if node.op == "to_integer" and node.rounding != "toward_zero":
            return Expr("to_integer", node.dtype, (round_float(node.args[0], node.rounding),), "toward_zero")
        return None

    def to_integer(self, x: Value, rule: str, dtype: DType) -> Value:
        name = f"llvm.fptosi.sat.{mangle_type(dtype, x.lane_count)}.{mangle_type(x.dtype, x.lane_count)}"
        return x.f.call(name, dtype, x, lane_count=x.lane_count)

    @abstractmethod
    def round_to_int32(self, x: Value) -> Value: ...

    def join(self, low: Value, high: Value, dtype: DType, order: Flag | None = None) -> Value:
        low, high = (half.broadcast_lanes(max(low.lane_count, high.lane_count, 2)) for half in (low, high))
        return low.shuffle(
            [lane + half for lane in range(low.lane_count) for half in (0, low.lane_count)], high
        ).reinterpret(dtype)

    def widen(self, x: Value, dtype: DType) -> Value:
        """A widening cast that `prepare` has flagged."""
        return resize_integer(x, dtype)

    def dot_bytes(self, a: Value, b: Value, a_gain: Value, b_gain: Value) -> Value:
        """Only a target whose `prepare` creates this primitive implements it."""
        raise NotImplementedError

    def passes_guard(self, words: Value, limit: int) -> Value:
        """Whether every even lane of a register of uint16 is at least `limit`, a power of two."""
        failures = (words.reinterpret(INT32) & 2**16 - limit).equals(0)
        return failures.reinterpret(DType("mask", "uint", failures.lane_count)).equals(0)

    def emit_bound(self, op: str, bound: Value, x: Value) -> Value:
        """The graph's "min" or "max" on floats, where `bound` is neither zero nor NaN."""
        return bound.minimum(x) if op == "min" else bound.maximum(x)

    def mul_high(self, a: Value, b: Value) -> Value:
        return resize_integer(resize_integer(a, INT32) * resize_integer(b, INT32) >> 16, a.dtype)

    def saturate(self, x: Value, dtype: DType, order: Flag | None = None) -> Value:
        if x.dtype.low < dtype.low:
            x = x.f.call_intrinsic("smax", x, x.coerce(dtype.low))
        if x.dtype.high > dtype.high:
            x = x.f.call_intrinsic("smin" if x.dtype.kind == "int" else "umin", x, x.coerce(dtype.high))
        return resize_integer(x, dtype)

    @abstractmethod
    def shuffle_bytes(self, table: Value, index: Value) -> Value:
        """table[index] for a vector of 16 bytes."""

    def permute(self, register: Value, index: Value) -> Value:
        """register[index] for a register of 32-bit values. Only the low bits of an index are used."""
        shuffle_mask = ((index & 3) * 0x04040404 + 0x03020100).reinterpret(UINT8)
        return self.shuffle_bytes(register.reinterpret(UINT8), shuffle_mask).reinterpret(register.dtype)

    def load_byte_table(self, address: Value) -> Sequence[Value]:
        """A table of 256 bytes, in the registers that `lookup_bytes` takes."""
        return [(address + first).load(UINT8, self.vector_bytes) for first in range(0, 256, self.vector_bytes)]

    @abstractmethod
    def lookup_bytes(self, rows: Sequence[Value], index: Value) -> Value: ...

    @abstractmethod
    def estimate_lookup_cost(self, index: DType, entry: DType) -> float: ...

    @abstractmethod
    def emit_spin_hint(self, f: Function) -> None:
        """A short delay for one iteration of a spin-wait loop."""

    @abstractmethod
    def set_float_mode(self, f: Function, may_flush: Value) -> AbstractContextManager[None]:
        """In the body, round to nearest and, unless `may_flush`, keep subnormals, whatever the thread's mode is."""


def resize_integer(x: Value, dtype: DType) -> Value:
    """An integer in another width, wrapped."""
    if dtype.bits == x.dtype.bits:
        return Value(x.f, x.name, dtype, x.lane_count)
    return x.convert("trunc" if dtype.bits < x.dtype.bits else "sext" if x.dtype.kind == "int" else "zext", dtype)


def map_registers(x: Value, lane_count: int, operation: Callable[[Value], Value]) -> Value:
    """Apply an instruction that takes exactly `lane_count` lanes to a vector of any length."""
    if x.lane_count < lane_count:
        return operation(x.shuffle([lane % x.lane_count for lane in range(lane_count)])).shuffle(range(x.lane_count))
    return concatenate([operation(part) for part in x.split(lane_count)])


def interleave_in_lane(a: Value, b: Value) -> list[Value]:
    """Interleave the low halves, and the high halves, of each 128-bit lane of two vectors."""
    lane_length = 16 // a.dtype.size
    return [
        a.shuffle(
            [
                lane_start + half + index + source
                for lane_start in range(0, a.lane_count, lane_length)
                for index in range(lane_length // 2)
                for source in (0, a.lane_count)
            ],
            b,
        )
        for half in (0, lane_length // 2)
    ]


def gather(base: Value, offsets: Value, dtype: DType, scale: int = 1) -> Value:
    """Load each lane from its own offset, in units of `scale` bytes."""
    return concatenate([(base + resize_integer(offset, INT64) * scale).load(dtype) for offset in offsets.split(1)])

"""64-bit Arm's Advanced SIMD."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantal.backends.cpu.target import Target, map_registers
from quantal.backends.llvm.builder import Function, Value, concatenate, match_lane_counts
from quantal.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from quantal.graph.expr import Expr, Flag, find_dependents
from quantal.graph.program import Program

# Each rounds by its rule, saturates, and turns NaN into 0.
_CONVERSIONS = {"half_away": "fcvtas", "half_even": "fcvtns", "toward_zero": "fcvtzs", "floor": "fcvtms"}


class NeonTarget(Target):
    # In-order cores need independent instructions to be interleaved, which does not slow out-of-order cores.
    attributes = '"tune-cpu"="cortex-a55"'
    max_unroll_factor = 4

    def prepare(self, program: Program, input_lane_counts: Sequence[int], lane_count: int) -> Program:
        varying = find_dependents(program.nodes, lambda node: node.op == "input" and input_lane_counts[node.slot] > 1)

        def use_widening_add(node: Expr) -> Expr | None:
            """There is an instruction for int32 + int16, and none for int16 - int32."""
            match node:
                case Expr("sub", [Expr("cast", [code]), zero_point]) if node.dtype is INT32:
                    if code.dtype in (INT8, UINT8, INT16) and zero_point.op == "input" and zero_point not in varying:
                        return -zero_point + code.cast(INT16).cast(INT32)
            return None

        return super().prepare(program.rewrite(use_widening_add), input_lane_counts, lane_count)

    def expand(self, node: Expr) -> Expr | None:
        is_native = node.op == "to_integer" and node.args[0].dtype is FLOAT32 and node.dtype is not INT64
        return None if is_native else super().expand(node)

    def compute_reciprocal(self, divisor: Expr) -> Expr:
        """NaN on overflow, since an infinite product would saturate in the conversion and pass the guard."""
        reciprocal = super().compute_reciprocal(divisor)
        return reciprocal + reciprocal * 0

    def to_integer(self, x: Value, rule: str, dtype: DType) -> Value:
        if x.dtype is not FLOAT32 or dtype is INT64:
            return super().to_integer(x, rule, dtype)
        name = f"llvm.aarch64.neon.{_CONVERSIONS[rule]}.v4i32.v4f32"
        return self.saturate(map_registers(x, 4, lambda part: x.f.call(name, INT32, part, lane_count=4)), dtype)

    def round_to_int32(self, x: Value) -> Value:
        return self.to_integer(x, "half_even", INT32)

    def saturate(self, x: Value, dtype: DType, order: Flag | None = None) -> Value:
        if x.dtype not in (INT16, INT32) or dtype.bits >= x.dtype.bits:
            return super().saturate(x, dtype)
        half, lanes = dtype if 2 * dtype.bits == x.dtype.bits else INT16, 128 // x.dtype.bits
        name = f"llvm.aarch64.neon.{'sqxtn' if half in (INT8, INT16) else 'sqxtun'}.v{lanes}i{half.bits}"
        narrowed = map_registers(x, lanes, lambda part: x.f.call(name, half, part, lane_count=lanes))
        return self.saturate(narrowed, dtype)

    def mul_high(self, a: Value, b: Value) -> Value:
        a, b = match_lane_counts(a, b)
        if a.lane_count < 8:
            return super().mul_high(a, b)
        name, pairs = "llvm.aarch64.neon.sqdmulh.v8i16", zip(a.split(8), b.split(8), strict=True)
        return concatenate([a.f.call(name, INT16, *pair, lane_count=8) for pair in pairs]) >> 1

    def passes_guard(self, words: Value, limit: int) -> Value:
        even_lanes = words.shuffle(range(0, 8, 2))
        return words.f.call("llvm.vector.reduce.umin.v4i16", words.dtype, even_lanes) >= limit

    def emit_bound(self, op: str, bound: Value, x: Value) -> Value:
        return x.f.call_intrinsic(f"{op}imum", bound, x)

    def shuffle_bytes(self, table: Value, index: Value) -> Value:
        name = "llvm.aarch64.neon.tbl1.v16i8"
        return map_registers(index, 16, lambda part: index.f.call(name, index.dtype, table, part, lane_count=16))

    def lookup_bytes(self, rows: Sequence[Value], index: Value) -> Value:
        def lookup_register(part: Value) -> Value:
            # tbx keeps the lanes whose index is outside its 64 bytes.
            entries = part.f.call("llvm.aarch64.neon.tbl4.v16i8", part.dtype, *rows[:4], part, lane_count=16)
            for first in (4, 8, 12):
                operands = entries, *rows[first : first + 4], part - 16 * first
                entries = part.f.call("llvm.aarch64.neon.tbx4.v16i8", part.dtype, *operands, lane_count=16)
            return entries

        return map_registers(index, 16, lookup_register)

    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        return 4 if index.bits == entry.bits == 8 else 24

    def emit_spin_hint(self, f: Function) -> None:
        f.call("llvm.aarch64.isb", None, f.constant(15, INT32))

    @contextmanager
    def set_float_mode(self, f: Function, may_flush: Value) -> Iterator[None]:
        saved = f.call("llvm.aarch64.get.fpcr", INT64)
        with f.emit_if(saved.not_equals(0), is_rare=True):
            f.call("llvm.aarch64.set.fpcr", None, f.constant(0))
        yield
        with f.emit_if(saved.not_equals(0), is_rare=True):
            f.call("llvm.aarch64.set.fpcr", None, saved)

"""SSE 4.2, AVX2 and AVX-512."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from quantal.backends.cpu.in_lane_order import apply_in_lane_order
from quantal.backends.cpu.target import Target, interleave_in_lane, map_registers
from quantal.backends.llvm.builder import Function, Value, concatenate
from quantal.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, DType
from quantal.graph.approximation import round_to_nearest
from quantal.graph.expr import Expr, Flag, clip, is_nan, minimum, round_float, round_to_int32, saturate, where
from quantal.graph.floats import narrow_float, widen_float
from quantal.graph.program import Program

_DEFAULT_CONTROL, _FLUSH_TO_ZERO_BITS, _STATUS_FLAGS = 0x1F80, 0x8040, 0x3F  # In the MXCSR register.


class X86Target(Target):
    attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
    has_streaming_stores = True

    def prepare(self, program: Program, input_lane_counts: Sequence[int], lane_count: int) -> Program:
        program = super().prepare(program, input_lane_counts, lane_count)
        return (
            apply_in_lane_order(program, input_lane_counts, lane_count) if lane_count == self.vector_bytes else program
        )

    def expand(self, node: Expr) -> Expr | None:
        if node.op == "to_integer" and node.dtype is not INT64:
            return _expand_to_integer(node)
        if node.op == "fma" and node.dtype is FLOAT32 and not self.has_fma:
            return _emulate_fma(*node.args)
        if node.op == "from_half" and "f16c" not in self.features:
            return widen_float(node.args[0], FLOAT16)
        if node.op == "to_half" and "f16c" not in self.features:
            return narrow_float(node.args[0], FLOAT16, saturating=False).cast(UINT16)
        return super().expand(node)

    def _call_instruction(self, name: str, result: DType, *args: Value) -> Value:
        """An instruction that SSE, AVX2 and AVX-512 all have, on full registers."""
        generation = "ssse3" if name == "pshuf.b" else "sse2"
        names_by_width = {
            16: f"{generation}.{name}" + ".128" * (name not in ("pmulh.w", "pmadd.wd")),
            32: f"avx2.{name}",
            64: f"avx512.{name}.512",
        }
        return args[0].f.call(
            f"llvm.x86.{names_by_width[self.vector_bytes]}",
            result,
            *args,
            lane_count=self.vector_bytes * 8 // result.bits,
        )

    def round_to_int32(self, x: Value) -> Value:
        """NaN and out-of-range values give the minimum int32."""

        def convert_register(part: Value) -> Value:
            if self.vector_bytes < 64:
                name = "sse2.cvtps2dq" if self.vector_bytes == 16 else "avx.cvt.ps2dq.256"
                return x.f.call(f"llvm.x86.{name}", INT32, part, lane_count=part.lane_count)
            unmasked = x.f.constant_vector([0] * 16, INT32), x.f.constant(-1, INT16), x.f.constant(4, INT32)
            return x.f.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, part, *unmasked, lane_count=16)

        return map_registers(x, self.vector_bytes // 4, convert_register)

    def join(self, low: Value, high: Value, dtype: DType, order: Flag | None = None) -> Value:
        if order is not Flag.IN_LANE_ORDER:
            return super().join(low, high, dtype)
        width = self.vector_bytes // low.dtype.size
        registers = (half.broadcast_lanes(self.vector_bytes).split(width) for half in (low, high))
        parts = [part for pair in zip(*registers, strict=True) for part in interleave_in_lane(*pair)]
        return concatenate([part.reinterpret(dtype) for part in parts])

    def dot_bytes(self, a: Value, b: Value, a_gain: Value, b_gain: Value) -> Value:
        zeros = a.coerce(0).broadcast_lanes(self.vector_bytes)
        gains = concatenate([a_gain, b_gain]).reinterpret(INT32).broadcast_lanes(self.vector_bytes // 4)
        pairs = [words for pair in interleave_in_lane(a, b) for words in interleave_in_lane(zeros, pair)]
        name = "pmaddw.d" if self.vector_bytes == 64 else "pmadd.wd"
        operands = [(words.reinterpret(INT16), gains.reinterpret(INT16)) for words in pairs]
        return concatenate([self._call_instruction(name, INT32, *pair) for pair in operands])

    def passes_guard(self, words: Value, limit: int) -> Value:
        if self.vector_bytes != 32:
            return super().passes_guard(words, limit)
        # The sum's sign bit is set in the lanes that pass. That is one vector instruction less than a comparison.
        total = words.f.call_intrinsic("uadd.sat", words, words.coerce(2**15 - limit)).reinterpret(INT8)
        return (~words.f.call("llvm.x86.avx2.pmovmskb", INT32, total) & 0x22222222).equals(0)

    def widen(self, x: Value, dtype: DType) -> Value:
        if dtype.bits == 2 * x.dtype.bits:
            return self.join(x, x.coerce(0), dtype, Flag.IN_LANE_ORDER)
        masks = [
            [0x80 if byte % 4 else first + byte % 16 // 4 for byte in range(self.vector_bytes)]
            for first in (0, 4, 8, 12)
        ]
        return concatenate(
            [self._call_instruction("pshuf.b", UINT8, x, x.f.constant_vector(mask, UINT8)) for mask in masks]
        ).reinterpret(dtype)

    def mul_high(self, a: Value, b: Value) -> Value:
        lane_count = max(a.lane_count, b.lane_count)
        if lane_count < self.vector_bytes // 2:
            return super().mul_high(a, b)
        registers = (x.broadcast_lanes(lane_count).split(self.vector_bytes // 2) for x in (a, b))
        return concatenate([self._call_instruction("pmulh.w", INT16, *pair) for pair in zip(*registers, strict=True)])

    def permute(self, register: Value, index: Value) -> Value:
        if self.vector_bytes == 16:
            return super().permute(register, index)
        name, words = "avx2.permd" if self.vector_bytes == 32 else "avx512.permvar.si.512", register.reinterpret(INT32)
        parts = [
            index.f.call(f"llvm.x86.{name}", INT32, words, part, lane_count=part.lane_count)
            for part in index.split(words.lane_count)
        ]
        return concatenate(parts).reinterpret(register.dtype)

    def saturate(self, x: Value, dtype: DType, order: Flag | None = None) -> Value:
        if order is Flag.IN_LANE_ORDER:
            return self._pack_registers(x, dtype)
        if order is not Flag.FROM_IN_LANE_ORDER and (
            x.dtype is not INT32 or dtype.bits != 8 or x.lane_count != self.vector_bytes
        ):
            return super().saturate(x, dtype)
        # One permutation undoes both rounds of packing.
        shuffle_mask = [4 * block + register for register in range(4) for block in range(self.vector_bytes // 16)]
        return self._pack_registers(x, dtype).reinterpret(INT32).shuffle(shuffle_mask).reinterpret(dtype)

    def _pack_registers(self, x: Value, dtype: DType) -> Value:
        """Narrow with saturation. Pairs of registers are interleaved in 128-bit lanes."""
        if x.dtype is INT32:
            a, b, c, d = x.split(self.vector_bytes // 4)
            x = concatenate(
                [self._call_instruction("packssdw", INT16, a, b), self._call_instruction("packssdw", INT16, c, d)]
            )
        if dtype is INT16:
            return x
        return self._call_instruction(
            "packsswb" if dtype is INT8 else "packuswb", dtype, *x.split(self.vector_bytes // 2)
        )

    def shuffle_bytes(self, table: Value, index: Value) -> Value:
        repeated = self._repeat_in_lanes(table)
        return map_registers(
            index, self.vector_bytes, lambda part: self._call_instruction("pshuf.b", index.dtype, repeated, part)
        )

    def load_byte_table(self, address: Value) -> Sequence[Value]:
        if "avx512vbmi" in self.features:
            return super().load_byte_table(address)
        # In each quarter, row k is stored XORed with row k - 1, and is selected by all indices from 16 * k on.
        rows = [(address + first).load(UINT8, 16) for first in range(0, 256, 16)]
        return [self._repeat_in_lanes(_emit_xor(row, rows[k - 1]) if k % 4 else row) for k, row in enumerate(rows)]

    def lookup_bytes(self, rows: Sequence[Value], index: Value) -> Value:
        lane_count = index.lane_count
        index = index.shuffle([lane % lane_count for lane in range(self.vector_bytes)])
        if "avx512vbmi" in self.features:
            name = "llvm.x86.avx512.vpermi2var.qi.512"
            low, high = (index.f.call(name, UINT8, rows[k], index, rows[k + 1], lane_count=64) for k in (0, 2))
        else:
            offsets = [(index & 63) - 16 * k for k in range(4)]
            shuffle = partial(self._call_instruction, "pshuf.b", UINT8)
            a, b, c, d = (reduce(_emit_xor, map(shuffle, rows[k : k + 4], offsets)) for k in range(0, 16, 4))
            is_odd_quarter = (index + index).reinterpret(INT8) < 0
            low, high = is_odd_quarter.select(b, a), is_odd_quarter.select(d, c)
        return (index.reinterpret(INT8) < 0).select(high, low).shuffle(range(lane_count))

    def _repeat_in_lanes(self, table: Value) -> Value:
        return table.shuffle([lane % 16 for lane in range(self.vector_bytes)])

    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        if index.bits == entry.bits == 8:
            return 2 if "avx512vbmi" in self.features else 7
        return self.vector_bytes

    def emit_spin_hint(self, f: Function) -> None:
        f.call("llvm.x86.sse2.pause", None)

    @contextmanager
    def set_float_mode(self, f: Function, may_flush: Value) -> Iterator[None]:
        saved, requested = f.allocate("i32"), f.allocate("i32")
        f.call("llvm.x86.sse.stmxcsr", None, saved)
        # On Intel's cores, multiplying a subnormal takes a hundred times as long.
        control = may_flush.select(f.constant(_DEFAULT_CONTROL | _FLUSH_TO_ZERO_BITS, INT32), _DEFAULT_CONTROL)
        is_changed = (saved.load(INT32) & ~_STATUS_FLAGS).not_equals(control)
        with f.emit_if(is_changed, is_rare=True):
            requested.store(control)
            f.call("llvm.x86.sse.ldmxcsr", None, requested)
        yield
        with f.emit_if(is_changed, is_rare=True):
            f.call("llvm.x86.sse.ldmxcsr", None, saved)


def _emit_xor(a: Value, b: Value) -> Value:
    return a.emit_binary("xor", b)


def _emulate_fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """The product is exact in float64. The sum is rounded to odd, so the second rounding to float32 is correct."""
    product, addend = a.cast(FLOAT64) * b.cast(FLOAT64), c.cast(FLOAT64)
    total = product + addend
    error = (product - (total - (total - product))) + (addend - (total - product))
    toward_zero = total.to_bits() + ((total.to_bits() ^ error.to_bits()) >> 63)
    return where(abs(error) > 0, (toward_zero | 1).bitcast(FLOAT64), total).cast(FLOAT32)


def _expand_to_integer(node: Expr) -> Expr:
    """x86's conversions give the minimum integer for NaN and for overflow in either direction."""
    x, rule, dtype = where(is_nan(node.args[0]), 0, node.args[0]), node.rounding, node.dtype
    if x.dtype is not FLOAT32:
        return saturate(round_float(clip(x, dtype.low, dtype.high), rule).cast(INT32), dtype)
    if dtype is INT32:
        return where(x >= 2.0**31, INT32.high, round_to_int32(x if rule == "half_even" else round_float(x, rule)))
    match node.args[0]:
        case Expr("min", [_, bound]) if bound.op == "literal" and bound.value <= dtype.high:
            x = node.args[0]  # It is neither NaN nor too large.
        case _:
            x = minimum(x, dtype.high)
    return saturate(round_to_nearest(rule, x if rule in ("half_away", "half_even") else round_float(x, rule)), dtype)

"""The dot-product primitive, and the instructions that implement it on each target."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from quantal.backends.cpu.target import Target, resize_integer
from quantal.backends.llvm.builder import Value
from quantal.dtypes import INT8, INT16, INT32, UINT8, DType


class DotProduct(NamedTuple):
    """Adds to each int32 lane the products of `group_size` adjacent inputs and weights."""

    emit: Callable[[Value, Value, Value], Value]  # Takes the accumulators, the inputs and the weights.
    input_dtype: DType
    weights_dtype: DType
    group_size: int
    cycles: float  # The reciprocal throughput on a typical core.
    reserved_register_count: int = 0  # For intermediate results and constants.
    saturates_pairs: bool = False  # Whether it clips each sum of two products to int16.

    @property
    def group_bytes(self) -> int:
        """The size of one lane's inputs, which is also that of its weights."""
        return self.group_size * self.input_dtype.size


def _emit_x86_multiply_add(name: str, result_dtype: DType, a: Value, b: Value) -> Value:
    bits = a.lane_count * a.dtype.bits
    intrinsics = {
        "pmaddwd": {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"},
        "pmaddubsw": {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"},
    }
    return a.f.call(f"llvm.x86.{intrinsics[name][bits]}", result_dtype, a, b, lane_count=bits // result_dtype.bits)


def _emit_pmaddwd(sums: Value, inputs: Value, weights: Value) -> Value:
    return sums + _emit_x86_multiply_add("pmaddwd", INT32, inputs, weights)


def _emit_pmaddubsw(sums: Value, inputs: Value, weights: Value) -> Value:
    pairs = _emit_x86_multiply_add("pmaddubsw", INT16, inputs, weights)
    return _emit_pmaddwd(sums, pairs, pairs.coerce(1).broadcast_lanes(pairs.lane_count))


def _emit_vnni(name: str, sums: Value, inputs: Value, weights: Value) -> Value:
    operands = sums, inputs.reinterpret(INT32), weights.reinterpret(INT32)
    return sums.f.call(f"llvm.x86.avx512.{name}.{32 * sums.lane_count}", INT32, *operands, lane_count=sums.lane_count)


def _emit_sdot(sums: Value, inputs: Value, weights: Value) -> Value:
    return sums.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", INT32, sums, inputs, weights, lane_count=4)


def _emit_smlal(sums: Value, inputs: Value, weights: Value) -> Value:
    return sums + sums.f.call("llvm.aarch64.neon.smull.v4i32", INT32, inputs, weights, lane_count=4)


def _emit_saturating_pairs(sums: Value, inputs: Value, weights: Value) -> Value:
    products = resize_integer(inputs, INT32) * resize_integer(weights, INT32)
    even, odd = (products.shuffle(range(first, products.lane_count, 2)) for first in (0, 1))
    return sums + (even + odd).maximum(INT16.low).minimum(INT16.high)


PMADDWD = DotProduct(_emit_pmaddwd, INT16, INT16, 2, cycles=0.59, reserved_register_count=1)
PMADDUBSW = DotProduct(_emit_pmaddubsw, UINT8, INT8, 4, cycles=0.98, reserved_register_count=2, saturates_pairs=True)
VPDPWSSD = DotProduct(partial(_emit_vnni, "vpdpwssd"), INT16, INT16, 2, cycles=0.5)
VPDPBUSD = DotProduct(partial(_emit_vnni, "vpdpbusd"), UINT8, INT8, 4, cycles=0.5)
SMLAL = DotProduct(_emit_smlal, INT16, INT16, 1, cycles=0.5)
SDOT = DotProduct(_emit_sdot, INT8, INT8, 4, cycles=0.5)
# Portable, and used only to reproduce pmaddubsw where that instruction is missing or would pair other taps.
SATURATING_PAIRS = DotProduct(
    _emit_saturating_pairs, INT16, INT16, 2, cycles=1.5, reserved_register_count=3, saturates_pairs=True
)


def select_dot_products(target: Target) -> tuple[DotProduct, DotProduct | None]:
    """The target's best instruction for 16-bit operands, and that for 8-bit operands if it has one."""
    if "neon" in target.features:
        return SMLAL, SDOT if "dotprod" in target.features else None
    if target.features.isdisjoint(("avxvnni", "avx512vnni")):
        return PMADDWD, PMADDUBSW
    return VPDPWSSD, VPDPBUSD

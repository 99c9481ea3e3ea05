"""The instruction sets that Quantal generates code for, and the choice among them."""

from __future__ import annotations

import os
from functools import cache

from quantal.backends.cpu.neon import NeonTarget
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.x86 import X86Target
from quantal.backends.llvm.jit import get_host_features
from quantal.errors import QuantalError

_SSE = frozenset({"sse4.2", "popcnt"})
_AVX2 = _SSE | {"avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_VNNI = _AVX512 | {"avx512vnni"}
# Best first. Each lists every feature that its code may use, so it behaves the same on any processor that has them.
TARGETS = (
    X86Target("avx512vbmi_vnni", 64, "x86-64-v4", _AVX512_VNNI | {"avx512vbmi"}, base_name="avx512vbmi"),
    X86Target("avx512vnni", 64, "x86-64-v4", _AVX512_VNNI, base_name="avx512"),
    X86Target("avx512vbmi", 64, "x86-64-v4", _AVX512 | {"avx512vbmi"}),
    X86Target("avx512", 64, "x86-64-v4", _AVX512),
    X86Target("avxvnni", 32, "x86-64-v3", _AVX2 | {"avxvnni"}, base_name="avx2"),
    X86Target("avx2", 32, "x86-64-v3", _AVX2),
    X86Target("sse", 16, "x86-64-v2", _SSE),
    NeonTarget("neon_dotprod", 16, "generic", frozenset({"neon", "dotprod"}), base_name="neon"),
    NeonTarget("neon", 16, "generic", frozenset({"neon"})),
)


def list_host_targets() -> list[Target]:
    """The instruction sets that this processor supports, best first."""
    return [target for target in TARGETS if target.features <= get_host_features()]


def list_elementwise_targets() -> list[Target]:
    """The host's targets whose elementwise code differs, which excludes those that only add a dot product."""
    return [target for target in list_host_targets() if target.base_name is None]


@cache
def get_host_target() -> Target:
    """The best instruction set, or the one that QUANTAL_ISA names."""
    targets = {target.name: target for target in list_host_targets()}
    if not targets:
        raise QuantalError("This processor has neither SSE 4.2 nor NEON, so Quantal cannot generate code for it.")
    name = os.environ.get("QUANTAL_ISA") or next(iter(targets))
    if name not in targets:
        raise QuantalError(f"QUANTAL_ISA is {name!r}, which this processor lacks. Use one of: {', '.join(targets)}.")
    return targets[name]

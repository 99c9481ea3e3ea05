"""The processor that LLVM generates code for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm


class TargetMachine(NamedTuple):
    """LLVM's target triple and CPU name, and the features that generated code may use."""

    triple: str
    cpu: str
    features: tuple[str, ...]


@cache
def get_host_triple() -> str:
    return str(llvm.get_process_triple())


def is_arm_host() -> bool:
    return get_host_triple().startswith(("aarch64", "arm64"))


def create_target_machine() -> TargetMachine:
    """A machine whose code runs on every processor of the host's architecture."""
    return TargetMachine(get_host_triple(), "generic" if is_arm_host() else "x86-64", ())

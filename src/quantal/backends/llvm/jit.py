"""Compiles LLVM's textual IR to object code, through the disk cache, and links it into the process."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from quantal.backends.kernel_cache import load_or_compile
from quantal.backends.llvm.target_machine import TargetMachine, get_host_triple, is_arm_host

# Part of the cache key. Change it with any change to how `_prepare_module` compiles the same text.
_PIPELINE_VERSION = "1"

# A fork waits for LLVM to be idle: the child would inherit LLVM's locks, held by a thread that it does not have.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_library_ids = itertools.count()
_unused_libraries: list[Any] = []  # The next link unloads them, since a finalizer may run in the middle of one.


def _call_llvm[T](function: Callable[[], T]) -> T:
    """Call `function` under the lock, on a thread on which no signal handler runs.

    A KeyboardInterrupt between two llvmlite calls would leave the garbage collector to free LLVM's objects, in an
    order that crashes. After an interrupt, the call runs to completion in the background.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def call_locked() -> None:
        try:
            with _lock:
                results.append(function())
        except BaseException as error:
            errors.append(error)

    if threading.current_thread() is threading.main_thread():
        thread = threading.Thread(target=call_locked, name="quantal-compiler")
        try:
            thread.start()
        except RuntimeError:  # The interpreter is shutting down, or the process has reached its thread limit.
            call_locked()
        else:
            thread.join()
    else:
        call_locked()
    if errors:
        raise errors.pop()
    return results[0]


@cache
def _initialize_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@cache
def _get_linker() -> Any:
    """JITLink allocates an object's code and constants together, as the small code model requires."""
    _initialize_llvm()
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def get_host_features() -> frozenset[str]:
    """LLVM's names of the instruction set extensions that this processor has."""
    if not is_arm_host():
        return frozenset(name for name, is_present in _call_llvm(llvm.get_host_cpu_features).items() if is_present)
    # On Arm, LLVM does not detect the dot-product extension.
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return frozenset({"neon", "dotprod"} if __cpu_features__.get("ASIMDDP") else {"neon"})


@contextmanager
def _prepare_module(text: str, target: TargetMachine, optimization_level: int) -> Iterator[tuple[Any, Any]]:
    """The optimized module and its LLVM target machine. Both are freed on exit, the module before its context."""
    _initialize_llvm()
    if target.triple != get_host_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in target.features)
    with (
        llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=features, opt=optimization_level, codemodel="small", reloc="pic"
        ) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        # The text is already optimized, so only its variables need to be promoted to registers.
        with (
            llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)) as pass_builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, pass_builder)
        yield module, machine


class MachineCode:
    """A compiled function, which stays in memory as long as this object does.

    `text` refers to the functions of the process by name and embeds no address, so that its object code can be cached.
    """

    def __init__(self, text: str, name: str, target: TargetMachine, optimization_level: int = 2) -> None:
        def compile_object() -> bytes:
            with _prepare_module(text, target, optimization_level) as (module, machine):
                return bytes(machine.emit_object(module))

        def link_object() -> int:
            compiler = f"llvmlite {llvmlite.__version__} {llvm.llvm_version_info} {_PIPELINE_VERSION}"
            object_code = load_or_compile([text, repr(target), compiler, str(optimization_level)], compile_object)
            while _unused_libraries:
                _unused_libraries.pop().close()
            builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(name)
            library = builder.link(_get_linker(), f"quantal{next(_library_ids)}")
            weakref.finalize(self, _unused_libraries.append, library).atexit = False
            return int(library[name])

        self.address = _call_llvm(link_object)


def emit_assembly(text: str, target: TargetMachine) -> str:
    """The assembly listing of `text`. `target` may have another architecture than the host."""

    def compile_listing() -> str:
        with _prepare_module(text, target, 2) as (module, machine):
            return str(machine.emit_assembly(module))

    return _call_llvm(compile_listing)

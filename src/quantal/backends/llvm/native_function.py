"""Generated functions that CPython calls directly, by its METH_FASTCALL convention."""

from __future__ import annotations

import ctypes

from quantal.backends.base import BoundKernel
from quantal.backends.llvm import ndarray_abi as fields
from quantal.backends.llvm.builder import POINTER, Function, Value
from quantal.backends.llvm.jit import MachineCode
from quantal.backends.llvm.ndarray_abi import LaunchDescriptor
from quantal.backends.llvm.target_machine import TargetMachine
from quantal.dtypes import DType

_METH_FASTCALL = 0x80


def call_python(f: Function, name: str, result: DType | None, *args: Value) -> Value:
    """Call a function of CPython's stable ABI. The linker resolves `name`, so the code stays cacheable."""
    return f.call(name, result, *args)


def load_array_data(array: Value) -> Value:
    return (array + fields.DATA_FIELD).load(POINTER)


class _MethodDef(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class NativeFunction:
    """A builtin function for each launch descriptor, all with the same machine code."""

    def __init__(self, target: TargetMachine, text: str, name: str) -> None:
        """`text` is the IR of the function `name`, which takes the descriptor, the arguments and their count."""
        self._code = MachineCode(text, name, target, optimization_level=1)
        self._method = _MethodDef(name.encode(), self._code.address, _METH_FASTCALL, None)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))
        make_immortal(self)  # Bound functions may be called or freed at any time.

    def bind_descriptor(self, descriptor: LaunchDescriptor) -> BoundKernel:
        kernel: BoundKernel = self._new_function(ctypes.addressof(self._method), descriptor, None)
        return kernel


def make_immortal(owner: object) -> None:
    """Keep `owner` alive for the life of the process, including interpreter shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))

"""The graph's primitives as C expressions, each for one element."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantal.backends.gpu.dialects import Dialect
from quantal.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT128, UINT32, UINT64, DType
from quantal.errors import QuantalError
from quantal.graph.expr import Expr

C_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
C_OPERATORS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "from_half": "from_half", "to_half": "to_half"}
_ROUNDINGS = {"half_even": "rint", "toward_zero": "trunc", "floor": "floor"}
_OTHER_TYPES = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}


def format_c_type(dtype: DType) -> str:
    return _OTHER_TYPES.get(dtype) or f"{dtype.kind[0]}{dtype.bits}"


def format_c_literal(value: float, dtype: DType) -> str:
    if dtype is INT128:
        return (
            f"make_i128({', '.join(format_c_literal(int(value) >> shift & UINT64.high, UINT64) for shift in (0, 64))})"
        )
    if not dtype.is_float:
        if dtype is INT32 and value >= 0:
            return str(value)
        return f"({format_c_type(dtype)})" + (str(value) if abs(value) < 2**31 else hex(int(value) % 2**dtype.bits))
    array = np.array(value, dtype.name)
    if not math.isfinite(value):
        return format_from_bits(hex(array.view(f"u{dtype.size}").item()), dtype)
    text = str(array[()]) + "f" * (dtype is FLOAT32)
    return f"({text})" if text[0] == "-" else text


def format_from_bits(bits: str, dtype: DType) -> str:
    """Reinterpret the low bits of an integer expression as `dtype`."""
    return (
        f"as_{format_c_type(dtype)}((u{dtype.bits})({bits}))" if dtype.is_float else f"({format_c_type(dtype)})({bits})"
    )


def format_to_bits(value: str, dtype: DType) -> str:
    """Reinterpret a value of `dtype` as an unsigned integer."""
    if dtype.is_float:
        return f"as_{'uint' if dtype is FLOAT32 else 'ulong'}({value})"
    return f"(u{dtype.bits}){value}"


def emit_expression(node: Expr, args: Sequence[str], dialect: Dialect) -> str:
    """Return the C expression for `node` with the operands `args`. Assigning it to the node's type wraps an integer."""
    op, dtype, source = node.op, node.dtype, node.args[-1].dtype
    if INT128 in (dtype, source):
        return _emit_int128_expression(node, args)
    if op in ("div", "sqrt") and dtype is FLOAT32 and not dialect.has_exact_division:
        return f"exact_{'divide' if op == 'div' else op}({', '.join(args)})"
    if op in ("add", "sub", "mul", "shl") and dtype.is_integer:  # C leaves signed overflow undefined.
        unsigned = format_c_type(UINT32 if dtype.bits <= 32 else UINT64)
        args = [f"({unsigned}){arg}" for arg in args]
    if op in C_OPERATORS:
        return f"{args[0]} {C_OPERATORS[op]} {args[1]}"
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}({', '.join(args)})"
    match op:
        case "intrinsic":
            return f"{node.intrinsic_name}({', '.join(args)})"
        case "neg":
            return f"-{args[0]}"
        case "where":
            return "{} ? {} : {}".format(*args)
        case "cast":
            return f"({format_c_type(dtype)}){args[0]}"
        case "bitcast":
            return format_from_bits(format_to_bits(args[0], source), dtype)
        case "round":
            return f"{_ROUNDINGS[node.rounding]}({args[0]})"
        case "to_integer":
            return f"int_by_{_ROUNDINGS[node.rounding]}({args[0]})"
    raise AssertionError(f"No C lowering for the primitive {op!r}")


def _emit_int128_expression(node: Expr, args: Sequence[str]) -> str:
    source = node.args[0].dtype
    if node.op == "div" or node.dtype.is_float or source.is_float:
        raise QuantalError(
            "The call divides a 128-bit integer or converts one to a float, which only the CPU back end supports."
        )
    if node.op != "cast":
        return f"i128_{node.op}({', '.join(args)})"
    if source is INT128:
        return f"{args[0]}.low"
    return f"make_i128({args[0]}, {f'(i64){args[0]} >> 63' if source.low else 0})"

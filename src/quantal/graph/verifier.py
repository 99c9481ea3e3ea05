"""Checks the invariants of a program that back ends rely on: operand counts, types and attributes."""

from __future__ import annotations

from typing import get_args

import numpy as np

from quantal.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT16
from quantal.graph.expr import Expr, Flag, Rounding
from quantal.graph.printer import format_program
from quantal.graph.program import Program

_FLAGS_BY_OP = {
    "div": (Flag.BOUNDED_DIVISOR,),
    "cast": (Flag.IN_LANE_ORDER,),
    "join": (Flag.IN_LANE_ORDER,),
    "saturate": (Flag.IN_LANE_ORDER, Flag.FROM_IN_LANE_ORDER),
}
_OPS_WITH_DATA = {"input", "literal", "argument", "lookup", "choose", "round", "to_integer", "guarded", "intrinsic"}


class InvalidProgramError(AssertionError):
    """A formula or an optimization pass has built an invalid graph. That is a bug in Quantal, not a user error."""


def verify_program(program: Program) -> None:
    """Raise InvalidProgramError, with the program's text, for the first invalid node or output of `program`."""
    for node in program.nodes:
        if not (_has_valid_types(node) and _has_valid_attribute(node, program)):
            operand_types = ", ".join(arg.dtype.name for arg in node.args)
            description = f"{node.op}({operand_types}) -> {node.dtype.name} with attribute {node.attribute!r:.80}"
            raise InvalidProgramError(f"The node {description} is invalid, in:\n{format_program(program)}")
    for index, (value, storage, _) in enumerate(program.outputs):
        if (value.dtype.bits, value.dtype.is_float) != (storage.dtype.bits, storage.dtype.is_float):
            raise InvalidProgramError(
                f"output[{index}] has type {value.dtype.name}, but its storage holds {storage.dtype.name}, "
                f"in:\n{format_program(program)}"
            )


def _has_valid_types(node: Expr) -> bool:
    dtype, types = node.dtype, [arg.dtype for arg in node.args]
    is_uniform = all(operand_type is dtype for operand_type in types)
    match node.op, types:
        case (("input" | "literal" | "argument" | "position"), []) | (("cast" | "choose"), [_]):
            return True
        case (("add" | "sub" | "mul" | "min" | "max"), [_, _]):
            return is_uniform
        case "div", [_, _]:
            return is_uniform and (dtype.is_float or (node.args[1].op == "literal" and node.args[1].value > 0))
        case (("neg" | "abs" | "sqrt" | "round"), [_]) | ("fma", [_, _, _]):
            return is_uniform and dtype.is_float
        case (("and" | "or" | "xor" | "shl" | "shr"), [_, _]):
            return is_uniform and not dtype.is_float
        case "add_saturating", [_, _]:
            return is_uniform and dtype.kind == "int"
        case "mul_high", [_, _]:
            return is_uniform and dtype is INT16
        case (("lt" | "le" | "eq" | "ne"), [a, b]):
            return a is b and dtype is BOOL
        case "where", [condition, if_true, if_false]:
            return condition is BOOL and if_true is if_false is dtype
        case "guarded", [fast_path, guard_value, slow_path]:
            return guard_value is INT32 and fast_path is slow_path is dtype
        case "bitcast", [source]:
            return source.bits == dtype.bits
        case "saturate", [source]:
            return not (source.is_float or dtype.is_float)
        case "join", [low, high]:
            return low is high and dtype.kind == "int" and dtype.bits == 2 * low.bits
        case "to_integer", [source]:
            return source.is_float and dtype in (INT16, INT32, INT64)
        case "nearest", [source]:
            return source.is_float and dtype is INT32
        case "intrinsic", _:
            return True
        case "lookup", [index]:
            return index.kind == "uint"
        case "load", [offset]:
            return offset is INT64
    signatures = {
        "from_half": [UINT16, FLOAT32],
        "to_half": [FLOAT32, UINT16],
        "dot_bytes": [INT8, INT8, INT16, INT16, INT32],
    }
    return signatures.get(node.op) == [*types, dtype]


def _has_valid_attribute(node: Expr, program: Program) -> bool:
    if node.op not in _OPS_WITH_DATA:
        return node.attribute is None or node.flag in _FLAGS_BY_OP.get(node.op, ())
    match node.op, node.attribute:
        case "input", int(slot):
            return 0 <= slot < len(program.inputs) and program.inputs[slot].dtype.bits == node.dtype.bits
        case "literal", float():
            return node.dtype.is_float
        case "literal", int(value):
            return not node.dtype.is_float and node.dtype.low <= value <= node.dtype.high
        case (("argument" | "lookup"), np.ndarray() as array):
            shape = (node.args[0].dtype.high + 1,) if node.op == "lookup" else ()
            return array.shape == shape and array.itemsize == node.dtype.size
        case "choose", tuple(entries):
            return node.args[0].dtype is node.dtype and (node.dtype is INT32 or len(entries) == 16)
        case (("round" | "to_integer"), str(rounding)):
            return rounding in get_args(Rounding)
        case "intrinsic", str():
            return True
        case "guarded", int(limit):
            return limit.bit_count() == 1 and limit < 2**16
    return False

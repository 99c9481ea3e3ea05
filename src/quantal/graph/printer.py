"""A program as text, with one line for each node."""

from __future__ import annotations

from quantal.graph.expr import Expr
from quantal.graph.program import Program


def format_program(program: Program) -> str:
    """The nodes in evaluation order, followed by the outputs. Literals appear inline.

    >>> from quantal.dtypes import INT8
    >>> from quantal.graph.program import Output, get_plain_storage, read_input
    >>> storage = get_plain_storage(INT8)
    >>> print(format_program(Program([storage], [Output(read_input(0, storage) + 1, storage)])))
    %0: int8 = input[0]
    %1: int8 = add %0, 1
    output[0] = %1
    """
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for node in program.nodes:
        if node.op == "literal":
            names[node] = repr(node.value)
            continue
        names[node] = f"%{len(lines)}"
        operands = ", ".join(names[arg] for arg in node.args)
        lines.append(f"{names[node]}: {node.dtype.name} = {node.op}{_format_attribute(node)} {operands}".rstrip())
    for index, output in enumerate(program.outputs):
        lines.append(f"output[{index}] {output.reduction or ''}= {names[output.value]}")
    return "\n".join(lines)


def _format_attribute(node: Expr) -> str:
    if node.op in ("lookup", "choose"):
        return f"[{len(node.array if node.op == 'lookup' else node.entries)} entries]"
    if node.attribute is None:
        return ""
    return f"[{node.flag.value if node.flag else node.attribute}]"

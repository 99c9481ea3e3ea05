"""The row-reduction template: one or more reductions along a row, then a result for the row or for each element."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from quantal.dtypes import INT32, DType
from quantal.graph.expr import Expr, find_dependents
from quantal.graph.program import Output, Program, get_plain_storage, read_input
from quantal.slicing import View

ELEMENT_SLOT, INDEX_SLOT, FIRST_RESULT_SLOT = range(3)


class RowProgramBuilder:
    """Records the reductions of a formula. A later reduction may use the results of earlier ones."""

    def __init__(self, element_dtype: DType, index_dtype: DType = INT32) -> None:
        self._inputs = [get_plain_storage(element_dtype), get_plain_storage(index_dtype)]
        self._reductions: list[Output] = []
        self.element = read_input(ELEMENT_SLOT, self._inputs[ELEMENT_SLOT])
        self.index = read_input(INDEX_SLOT, self._inputs[INDEX_SLOT])

    def reduce(self, reduction: Literal["add", "min", "max"], term: Expr) -> Expr:
        """Return the reduction of `term` over the row. Floats are added one by one, in the order of the row."""
        storage = get_plain_storage(term.dtype)
        self._reductions.append(Output(term, storage, reduction))
        self._inputs.append(storage)
        return read_input(len(self._inputs) - 1, storage)

    def build(self, result: Expr) -> Program:
        """Return a program whose outputs are the reductions, in order, and then `result`."""
        return Program(self._inputs, [*self._reductions, Output(result, get_plain_storage(result.dtype))])


def find_element_dependents(program: Program) -> set[Expr]:
    """Return the nodes whose value differs between the elements of one row."""
    return find_dependents(program.nodes, lambda node: node.op == "input" and node.slot < FIRST_RESULT_SLOT)


def is_ordered_sum(output: Output) -> bool:
    """Whether the result depends on the order of the terms, so that a kernel must not split the row."""
    return output.reduction == "add" and output.value.dtype.is_float


@dataclass(frozen=True, eq=False)
class RowReductionTemplate:
    """Mean, softmax and arg max. Its operands are the input and the output.

    Both views have the shape (outer, row length, inner). With one result per row, the output ignores its second stride.
    """

    kind: ClassVar[str] = "row_reduction"

    input: View
    output: View
    program: Program  # From `RowProgramBuilder.build`.

    @property
    def stores_each_element(self) -> bool:
        return self.program.outputs[-1].value in find_element_dependents(self.program)

"""The loop template that computes each block's parameters from its elements, and then encodes them while cached."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from quantal.graph.program import Program

MIN_BLOCK_WIDTH = 16  # Of every block, including a partial one at the end of a row.


@dataclass(frozen=True)
class DynamicQuantizationTemplate:
    """Blocks of a contiguous matrix.

    The operands are the matrix, any scalar inputs of `parameters`, one array for each output of `parameters`, and the
    codes. A parameter array has one element for each block in C order, or is zero-dimensional if all blocks share it.
    """

    kind: ClassVar[str] = "dynamic_quantization"
    shape: tuple[int, int]
    block: tuple[int, int]
    statistics: Program  # From an element to 32-bit integers, of which each block takes the maximum.
    parameters: Program  # From those maxima and the scalar inputs to 32-bit parameters.
    encoder: Program | None  # From an element and its block's parameters to its code. None if there are no codes.
    has_new_outputs: bool  # Whether they come directly from their allocator, and so need no validation.

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.shape[0] / self.block[0]), math.ceil(self.shape[1] / self.block[1])

    @property
    def scalar_slots(self) -> range:
        return range(1, 1 + len(self.parameters.inputs) - len(self.statistics.outputs))

    @property
    def parameter_slots(self) -> range:
        return range(self.scalar_slots.stop, self.scalar_slots.stop + len(self.parameters.outputs))

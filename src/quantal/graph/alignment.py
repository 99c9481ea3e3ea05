"""Alignment analysis: index arithmetic on `base + offset`, where only the alignment of `base` is known at compile time.

Neighbouring elements keep a common base through the index arithmetic of a packed format, so their loads can merge.
"""

from __future__ import annotations

from typing import NamedTuple

MAX_ALIGNMENT = 2**62  # The alignment of a base that is zero.


class AlignedResult(NamedTuple):
    """The values `new_base + offset`, where `new_base` is a multiple of `alignment`, a power of two.

    `new_base` is `op(base + base_addend, operand)`, or 0 if `base_addend` is None.
    """

    base_addend: int | None
    offsets: tuple[int, ...]
    alignment: int


def propagate_alignment(op: str, offsets: tuple[int, ...], alignment: int, operand: int) -> AlignedResult | None:
    """Split `op(base + offset, operand)` for each of `offsets`. None if the results share no base.

    `base` is a multiple of `alignment`, a power of two, and `operand` is a literal.
    """
    if op in ("mul", "shl") and operand > 0:
        factor = operand if op == "mul" else 1 << operand
        scaled_alignment = min(alignment * (factor & -factor), MAX_ALIGNMENT)
        return AlignedResult(0, tuple(offset * factor for offset in offsets), scaled_alignment)
    if op == "shr" and alignment >> operand:
        return AlignedResult(0, tuple(offset >> operand for offset in offsets), alignment >> operand)
    if op == "and" and 0 <= operand < alignment:
        return AlignedResult(None, tuple(offset & operand for offset in offsets), MAX_ALIGNMENT)
    # Offsets within one aligned block have no bit in common with the start of that block.
    block_start = offsets[0] - offsets[0] % alignment
    if all(0 <= offset - block_start < alignment for offset in offsets):
        if op == "shr":
            return AlignedResult(block_start, (0,) * len(offsets), 1)
        if op == "and":
            return AlignedResult(block_start, tuple(offset - block_start & operand for offset in offsets), alignment)
    return None

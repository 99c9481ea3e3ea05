"""The iteration model: a loop nest, and for each operand a map from the loop indices to an element's position."""

from __future__ import annotations

import math
from typing import NamedTuple


class Axis(NamedTuple):
    """How an operand follows one loop: index i adds stride * ((i + start) // block % period) to its position.

    Positions count elements. A period of 0 means none.
    """

    stride: int
    block: int = 1
    start: int = 0
    period: int = 0


BROADCAST = Axis(0)


class IndexMap(NamedTuple):
    """Maps the indices of a loop nest to the position of one operand's element."""

    axes: tuple[Axis, ...]
    offset: int = 0
    is_tensor: bool = True  # False for scales, zero points and scalars.
    batch_multiple: int = 0  # In a batch nest, the array's first extent over the batch size. 0 if that extent is fixed.


FLAT = IndexMap((Axis(1),))  # Contiguous elements, in a nest of one loop.
FLAT_EXTENT = 2**62  # The extent of a loop whose real extent is only known at run time.


class LoopNest(NamedTuple):
    """Loops, outermost first, with an index map for each input and then each output."""

    shape: tuple[int, ...]
    accesses: tuple[IndexMap, ...]
    chunk: int = 0  # For reductions: the number of elements that one thread combines in order.
    output_is_new: bool = False  # Whether the output comes directly from its allocator, and so needs no checks.
    batch_size: int = 0  # Set in a batch nest. Its outermost loop may be extended to any larger batch size.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

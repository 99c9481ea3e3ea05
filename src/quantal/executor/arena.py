"""Assigns all buffers to one block of memory, in which those that are never live together may overlap."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from quantal.executor.steps import Buffer, Step, Tensor, find_buffer, map_elements

ALIGNMENT = 64


def assign_offsets(sizes: Sequence[int], lifetimes: Sequence[tuple[int, int]]) -> list[int]:
    """An aligned offset for each buffer. `lifetimes` has the first and last step of each, sorted by the first."""
    offsets: list[int] = []
    live: list[tuple[int, int, int]] = []  # (offset, end, last step), by offset.
    for size, (first, last) in zip(sizes, lifetimes, strict=True):
        live, offset = [entry for entry in live if entry[2] >= first], 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        bisect.insort(live, (offset, offset + -(-size // ALIGNMENT) * ALIGNMENT, last))
        offsets.append(offset)
    return offsets


def move_to_arena(
    steps: Sequence[Step], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> tuple[list[Step], dict[str, Tensor], dict[str, Tensor]]:
    """The same steps, inputs and outputs, with every activation a view of one new buffer."""
    uses = [[*inputs.values()], *([*step.list_input_tensors(), step.output] for step in steps), [*outputs.values()]]
    buffers: dict[int, Buffer] = {}
    lifetimes: dict[int, tuple[int, int]] = {}
    for time, tensors in enumerate(uses):
        for buffer in map(find_buffer, tensors):
            if buffer is not None:
                buffers[id(buffer)], lifetimes[id(buffer)] = buffer, (lifetimes.get(id(buffer), (time,))[0], time)
    sizes = [buffer.size for buffer in buffers.values()]
    offsets = dict(zip(buffers, assign_offsets(sizes, list(lifetimes.values())), strict=True))
    arena = Buffer(
        max((offsets[key] + buffer.size for key, buffer in buffers.items()), default=0) + ALIGNMENT, np.uint8
    )
    base_offset = -arena.ctypes.data % ALIGNMENT

    def relocate(value: Tensor) -> Tensor:
        if (buffer := find_buffer(value)) is None or not value.size:
            return value
        displacement = base_offset + offsets[id(buffer)] - buffer.ctypes.data
        return map_elements(
            value, lambda x: np.ndarray(x.shape, x.dtype, arena, x.ctypes.data + displacement, x.strides)
        )

    moved = [step.map_tensors(relocate) for step in steps]
    return moved, {name: relocate(x) for name, x in inputs.items()}, {name: relocate(x) for name, x in outputs.items()}

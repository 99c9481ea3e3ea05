"""The window template: each output element reduces a grid of taps from one channel of an image."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import FLOAT32, DType, to_numpy_dtype
from quantal.graph.expr import Expr
from quantal.graph.program import Output, Program, get_plain_storage, read_input
from quantal.slicing import View

MAX_UNROLLED_TAPS = 3  # Along an axis with more taps, kernels have a loop.

# The (row, column) of each tap of an unrolled window, for a float sum that is not in row-major order. Else empty.
type TapOrder = tuple[tuple[int, int], ...]


class AxisTaps(NamedTuple):
    """What each output index reads along one spatial axis."""

    indices: NDArray[np.int64]  # [output size, tap count], all inside the input.
    weights: NDArray[Any]  # The same shape. A tap in the padding repeats another index, with weight 0.
    divisors: NDArray[Any]  # [output size]

    @property
    def output_size(self) -> int:
        return len(self.indices)

    @property
    def tap_count(self) -> int:
        return int(self.indices.shape[1])


def create_single_taps(indices: NDArray[np.int64]) -> AxisTaps:
    """Return taps with which output i reads the input at indices[i] only."""
    return AxisTaps(indices[:, None], np.ones((len(indices), 1), np.int64), np.ones(len(indices), np.int64))


class WindowInput(IntEnum):
    """The input slots of a window's program."""

    ACCUMULATOR = 0
    ELEMENT = 1
    ROW_WEIGHT = 2
    COLUMN_WEIGHT = 3
    ROW_DIVISOR = 4
    COLUMN_DIVISOR = 5


class WindowReduction(NamedTuple):
    """The arithmetic of a window."""

    initial: Expr  # A literal: the accumulator before the first tap.
    step: Callable[[Expr, Expr, Expr, Expr], Expr]  # (accumulator, element, row weight, column weight) -> accumulator
    finish: Callable[[Expr, Expr], Expr]  # (accumulator, float32 product of both divisors) -> output element
    tap_order: TapOrder = ()

    def trace(self, element_dtype: DType) -> Program:
        """Return a program with the inputs of `WindowInput` and the outputs initial, step and finish."""
        dtype = self.initial.dtype
        storages = list(map(get_plain_storage, (dtype, element_dtype, dtype, dtype, FLOAT32, FLOAT32)))
        accumulator, element, row_weight, column_weight, row_divisor, column_divisor = (
            read_input(slot, storage) for slot, storage in enumerate(storages)
        )
        step = self.step(accumulator, element, row_weight, column_weight)
        values = self.initial, step, self.finish(accumulator, row_divisor * column_divisor)
        return Program(storages, [Output(value, get_plain_storage(value.dtype)) for value in values])


@dataclass(frozen=True, eq=False)
class WindowTemplate:
    """Pooling and resizing. Its operands are the input and the output, whose views have the axis order NHWC."""

    kind: ClassVar[str] = "window"

    input: View
    output: View
    rows: AxisTaps
    columns: AxisTaps
    program: Program  # From `WindowReduction.trace`.
    tap_order: TapOrder

    @property
    def is_channels_last(self) -> bool:
        """Whether the output's channels are closer to each other in memory than its columns."""
        (_, _, width, channel_count), (_, _, column_stride, channel_stride) = self.output.shape, self.output.strides
        return channel_count > 1 and (width == 1 or abs(channel_stride) < abs(column_stride))

    def get_typed_tables(self, taps: AxisTaps) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """Return the weights and divisors of `taps` in the types that the program reads."""
        weight_dtype = to_numpy_dtype(self.program.inputs[WindowInput.ROW_WEIGHT].dtype)
        return np.ascontiguousarray(taps.weights, weight_dtype), np.ascontiguousarray(taps.divisors, np.float32)

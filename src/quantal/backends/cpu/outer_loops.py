"""The range function of every elementwise kernel: it runs a loop nest's outer loops, and calls the kernel on rows."""

from __future__ import annotations

from enum import IntEnum

from quantal.backends.cpu.launch_descriptor import RANGE_FUNCTION_PARAMETERS, Parameter
from quantal.backends.llvm.builder import POINTER, Function, Value, Variable
from quantal.backends.llvm.jit import MachineCode
from quantal.graph.loop_nest import BROADCAST, FLAT_EXTENT, Axis, LoopNest
from quantal.graph.program import Program

AXIS_WORDS = len(Axis._fields)
COLUMN_ALIGNMENT = 64  # An iteration of any kernel may start at a multiple of this.


class _NestField(IntEnum):
    """The first parameters.

    After them come the loops' extents, each operand's offset, each loop's Axis for each operand,
    and the addresses of the program's constants.
    """

    KERNEL = 0
    OPERAND_COUNT = 1
    RANK = 2
    HAS_ROW_BLOCKS = 3  # Whether any operand has a block or a period in the loop over rows.


def encode_loop_nest(kernel: MachineCode, program: Program, nest: LoopNest) -> list[Parameter]:
    """The parameters with which the range function runs `kernel` over `nest`."""
    shape, accesses = (FLAT_EXTENT, *nest.shape[1:]) if nest.batch_size else nest.shape, nest.accesses
    axes = list(zip(*(access.axes for access in accesses), strict=True))
    if len(shape) == 1:
        shape, axes = (1, *shape), [(BROADCAST,) * len(accesses), *axes]
    return [
        kernel,
        len(accesses),
        len(shape),
        int(any(axis.block > 1 or axis.period for axis in axes[-2])),
        *shape,
        *[access.offset for access in accesses],
        *[word for loop in axes for axis in loop for word in axis],
        *program.constant_arrays,
    ]


def generate_outer_loops_ir() -> str:
    """A module whose function "run_outer_loops" is the range function."""
    return str(_OuterLoopBuilder().f)


class _OuterLoopBuilder:
    def __init__(self) -> None:
        self.f = f = Function("run_outer_loops", None, RANGE_FUNCTION_PARAMETERS)
        self.words, addresses, _, begin, end, flags = f.parameters
        self.operand_count, self.rank = self.words[_NestField.OPERAND_COUNT], self.words[_NestField.RANK]
        self.shape = self.words.index_word(len(_NestField))
        self.offsets = self.shape.index_word(self.rank)
        row_axes, column_axes, constants = (self._get_axes(self.rank + loop) for loop in (-2, -1, 0))
        kernel, width = self.words.load_pointer(_NestField.KERNEL), self.shape[self.rank - 1]
        # Most small calls are one call of the kernel, which needs no index arithmetic. Chunks start aligned.
        is_one_row = width.equals(FLAT_EXTENT)
        row_count = Variable(f.constant(1))
        with f.emit_if(~is_one_row):
            row_count.set(end // width)
        is_matrix = self.rank.equals(2) & self.words[_NestField.HAS_ROW_BLOCKS].equals(0)
        with f.emit_if(is_one_row | is_matrix & begin.equals(0) & end.equals(row_count.get() * width)):
            operands = addresses, self.offsets, row_axes, column_axes, constants
            f.call(kernel, None, *operands, row_count.get(), begin, end.minimum(width), flags)
            f.ret()
        self.positions = f.emit(f"alloca i64, {self.operand_count}", POINTER)
        # Adjacent chunks round their common boundary down to the same column.
        row, column = Variable(begin // width), Variable(begin % width & -COLUMN_ALIGNMENT)
        end_row, end_column = end // width, end % width & -COLUMN_ALIGNMENT
        with f.emit_loop() as continue_if:
            first_column, full_rows = column.get(), end_row - row.get()
            stop_column = (full_rows > 0).select(width, end_column)
            continue_if(first_column < stop_column)
            self._store_positions(row.get())
            is_full_row = first_column.equals(0) & (full_rows > 0)
            count = is_full_row.select(full_rows.minimum(self._count_strided_rows(row.get())), 1)
            operands = addresses, self.positions, row_axes, column_axes, constants
            f.call(kernel, None, *operands, count, first_column, stop_column, flags)
            continue_if(full_rows > 0)
            row.set(row.get() + count)
            column.set(f.constant(0))
        f.ret()

    def _get_axes(self, loop: Value) -> Value:
        return self.offsets.index_word((loop * AXIS_WORDS + 1) * self.operand_count)

    def _store_positions(self, row: Value) -> None:
        """Set each operand's position to the start of `row`."""
        f = self.f
        with f.emit_for_range(self.operand_count) as slot:
            self.positions.index_word(slot).store(self.offsets[slot])
        outer_index, loop = Variable(row), Variable(self.rank - 2)
        with f.emit_loop() as continue_if:
            continue_if(outer_index.get() > 0)  # Index 0 adds nothing, since `start` is inside the first block.
            index, axes = outer_index.get() % self.shape[loop.get()], self._get_axes(loop.get())
            with f.emit_for_range(self.operand_count) as slot:
                stride, block, start, period = (axes[slot * AXIS_WORDS + word] for word in range(AXIS_WORDS))
                block_index = Variable(index)
                with f.emit_if((block > 1) | (period > 0)):
                    block_index.set((index + start) // block % (period > 0).select(period, -1))
                self.positions.index_word(slot).store(self.positions[slot] + block_index.get() * stride)
            outer_index.set(outer_index.get() // self.shape[loop.get()])
            loop.set(loop.get() - 1)

    def _count_strided_rows(self, row: Value) -> Value:
        """The number of rows from `row` that are a constant stride apart: up to the end of their loop or block."""
        f, extent, axes = self.f, self.shape[self.rank - 2], self._get_axes(self.rank - 2)
        index = row % extent
        row_count = Variable(extent - index)
        with (
            f.emit_if(self.words[_NestField.HAS_ROW_BLOCKS].not_equals(0)),
            f.emit_for_range(self.operand_count) as slot,
        ):
            _, block, start, period = (axes[slot * AXIS_WORDS + word] for word in range(AXIS_WORDS))
            with f.emit_if((block > 1) | (period > 0)):
                row_count.set(row_count.get().minimum(block - (index + start) % block))
        return row_count.get()

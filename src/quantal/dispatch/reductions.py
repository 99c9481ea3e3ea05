"""Lowers formulas to reductions over the blocks of a tensor, and to elementwise maps over the resulting grids."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from quantal.arrays import Layout
from quantal.dispatch.kernel_inputs import KernelInputs
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.signature import Slot, TensorOperand
from quantal.dtypes import INT32, UINT32, DType
from quantal.engine.devices import select_backend
from quantal.engine.operands import KernelOperand
from quantal.engine.reductions import create_grid_index_map, plan_reduction
from quantal.graph.expr import Expr, literal
from quantal.graph.loop_nest import BROADCAST, FLAT, IndexMap, LoopNest
from quantal.graph.program import Output, Program, get_plain_storage, get_reduction_identity, read_input
from quantal.params import check_axis, compute_grid_shape


def get_channel_block(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    """Return the block that is one index of `axis`, or the whole tensor if `axis` is None."""
    if axis is not None:
        check_axis(shape, axis)
    return tuple(1 if axis in (index, index - len(shape)) else extent for index, extent in enumerate(shape))


def can_reduce_on_gpu(layout: Layout) -> bool:
    """Whether an array is on a GPU that runs every reduction exactly. Some need float64 or int64 arrays.

    A library that is reached only through DLPack, such as JAX, may be unable to allocate those.
    """
    if layout.adapter.device == "cpu" or not layout.adapter.has_streams:
        return False
    backend: Any = select_backend([layout], None)[0]
    return bool(backend.dialect.has_float64 and backend.dialect.has_ieee_floats)


def _get_array_dtype(output: Output) -> DType:
    """Not every array library has uint32."""
    return INT32 if output.storage.dtype is UINT32 else output.storage.dtype


class BlockLowering:
    """Adds launches that compute grids: contiguous arrays with one element for each block of a shape, in C order.

    A zero-dimensional grid holds one value for all blocks.
    """

    def __init__(self, lowering: Lowering, shape: tuple[int, ...], block: tuple[int, ...]) -> None:
        self.lowering, self.shape, self.block = lowering, shape, block
        self.block_count = math.prod(compute_grid_shape(shape, block))
        self._free_slots: dict[tuple[DType, int], list[Slot]] = defaultdict(list)

    def create_grid(self, dtype: DType, size: int | None = None) -> Slot:
        """Return an uninitialized scratch array, by default with one element for each block."""
        free_slots = self._free_slots[dtype, size or self.block_count]
        return free_slots.pop() if free_slots else self.lowering.create_scratch(dtype, (size or self.block_count,))

    def release(self, grids: Sequence[Slot]) -> None:
        """Let later launches overwrite these results of `create_grid`."""
        for grid in grids:
            self._free_slots[grid.layout.dtype, grid.layout.shape[0]].append(grid)

    def launch_map(
        self, formula: Callable[..., Sequence[Expr]], grids: Sequence[Slot], into: Sequence[Slot] | None = None
    ) -> Sequence[Slot]:
        """Compute `formula(*elements of grids)` for each block, into new grids unless `into` is given."""
        storages = [get_plain_storage(grid.layout.dtype) for grid in grids]
        values = formula(*(read_input(slot, storage) for slot, storage in enumerate(storages)))
        results = into or [self.create_grid(value.dtype) for value in values]
        inputs = [FLAT if grid.layout.shape else IndexMap((BROADCAST,)) for grid in grids]
        # An output's size is 1 for a value that all blocks share.
        sizes = [math.prod(result.layout.shape) for result in results]
        for size in dict.fromkeys(sizes):
            pairs = [
                (value, result) for value, result, other in zip(values, results, sizes, strict=True) if other == size
            ]
            program = Program(storages, [Output(value, get_plain_storage(value.dtype)) for value, _ in pairs])
            nest = LoopNest((size,), (*inputs, *[FLAT] * len(pairs)))
            self._launch(program, nest, [*grids, *(result for _, result in pairs)])
        return results

    def launch_reduction(
        self,
        formula: Callable[..., Sequence[Output]],
        tensors: Sequence[TensorOperand],
        grids: Sequence[Slot] = (),
        *,
        into: Sequence[Slot] | None = None,
        initial_values: Sequence[float] | None = None,
        follows_memory: bool = True,
        bin_count: int = 1,
    ) -> Sequence[Slot]:
        """Reduce each output of `formula(*tensors, *elements of grids)` over each block.

        Args:
            into: The grids for the results, by default new ones. Their types need only have the outputs' sizes.
                A single array holds several outputs as its rows, and a narrower output fills the start of its row.
            initial_values: One for each output, by default its reduction's identity. If it is empty, the reduction
                continues from the values in `into`.
            follows_memory: See `plan_reduction`.
            bin_count: The number of counters for each block of a "count" output.
        """
        inputs, rank = KernelInputs(len(self.shape)), len(self.shape)
        arguments: list[object] = [inputs.add_tensor(tensor.descriptor) for tensor in tensors]
        for grid in grids:
            index_map = (
                create_grid_index_map(self.shape, self.block) if grid.layout.shape else IndexMap((BROADCAST,) * rank)
            )
            arguments.append(
                inputs.add_operand(KernelOperand(get_plain_storage(grid.layout.dtype), grid.layout, index_map))
            )
        program = Program([operand.storage for operand in inputs.operands], formula(*arguments))
        size, outputs = self.block_count * bin_count, program.outputs
        results = into or [self.create_grid(output.storage.dtype, size) for output in outputs]
        is_stacked = len(results) < len(outputs)
        targets = [
            (results[0], index * size * results[0].layout.dtype.size // output.storage.size)
            if is_stacked
            else (results[index], 0)
            for index, output in enumerate(outputs)
        ]
        self._initialize_results(outputs, targets, size, initial_values)
        slots = [*(slot for tensor in tensors for slot in tensor.slots), *grids]
        index_maps = [operand.access for operand in inputs.operands]
        self._launch_passes(program, slots, index_maps, targets, self.shape, self.block, follows_memory, bin_count)
        return results

    def _launch_passes(
        self,
        program: Program,
        slots: Sequence[Slot],
        index_maps: Sequence[IndexMap],
        targets: Sequence[tuple[Slot, int]],
        shape: tuple[int, ...],
        block: tuple[int, ...],
        follows_memory: bool = True,
        bin_count: int = 1,
    ) -> None:
        """`targets` holds the array and the offset of each output's results."""
        is_gpu, outputs, input_count = self.lowering.backend.is_gpu, program.outputs, len(slots)
        passes = plan_reduction(
            program, index_maps, shape, block, follows_memory=follows_memory, bin_count=bin_count, is_gpu=is_gpu
        )
        for nest, partial_count in passes:
            if not partial_count:
                accesses = [
                    access._replace(offset=access.offset + offset)
                    for access, (_, offset) in zip(nest.accesses[input_count:], targets, strict=True)
                ]
                nest = nest._replace(accesses=(*nest.accesses[:input_count], *accesses))
                self._launch(program, nest, [*slots, *(slot for slot, _ in targets)])
                continue
            size = partial_count * self.block_count
            partials = [self.create_grid(_get_array_dtype(output), size) for output in outputs]
            self._initialize_results(outputs, [(slot, 0) for slot in partials], size)
            self._launch(program, nest, [*slots, *partials])
            combined = [output._replace(value=read_input(slot, output.storage)) for slot, output in enumerate(outputs)]
            partial_shape = partial_count, self.block_count
            self._launch_passes(
                Program([output.storage for output in outputs], combined),
                partials,
                [create_grid_index_map(partial_shape, (1, 1))] * len(partials),
                targets,
                partial_shape,
                (partial_count, 1),
            )
            self.release(partials)

    def _initialize_results(
        self,
        outputs: Sequence[Output],
        targets: Sequence[tuple[Slot, int]],
        size: int,
        values: Sequence[float] | None = None,
    ) -> None:
        if values is None:
            values = [get_reduction_identity(output.reduction or "add", output.storage.dtype) for output in outputs]
        if values:
            stores = [
                Output(literal(value, out.storage.dtype), out.storage)
                for out, value in zip(outputs, values, strict=True)
            ]
            nest = LoopNest((size,), tuple(FLAT._replace(offset=offset) for _, offset in targets))
            self._launch(Program([], stores), nest, [slot for slot, _ in targets])

    def _launch(self, program: Program, nest: LoopNest, slots: Sequence[Slot]) -> None:
        backend = self.lowering.backend
        # Results in host arrays are uploaded before a GPU accumulates into them, unless they are marked as new.
        nest = nest._replace(output_is_new=self.lowering.adapter.device != "cpu")
        kernel = backend.bind(program, nest, [slot.layout for slot in slots])
        self.lowering.launch(kernel, *slots, get_source=lambda: backend.get_kernel_source(program, nest))

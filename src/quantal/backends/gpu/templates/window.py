"""The window template on GPUs. A work item computes adjacent channels of one pixel, or else one element."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES, Index
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.lowering import format_c_type
from quantal.dtypes import INT64, UINT32, UINT64, resolve_dtype
from quantal.graph.expr import Expr
from quantal.graph.templates.window import MAX_UNROLLED_TAPS, AxisTaps, WindowInput, WindowTemplate
from quantal.slicing import View

_MIN_ITEM_COUNT = 1 << 15  # Below it, fewer lanes for each work item keep more of the device busy.
_AXIS_NAMES = ("batch", "row", "column", "channel")


def bind_template(backend: GpuBackend, template: WindowTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    return KernelBinding(backend, lambda signature: [build_kernel(template, signature)], layouts).run


def build_kernel(template: WindowTemplate, signature: KernelSignature) -> Kernel:
    return _WindowKernel(template, signature).generate()


class _WindowKernel(KernelBuilder):
    def __init__(self, template: WindowTemplate, signature: KernelSignature) -> None:
        super().__init__(signature)
        self._template, self._program = template, template.program
        self._lane_count = self._select_lane_count() if signature.is_aligned else 1

    def _select_lane_count(self) -> int:
        views = self._template.input, self._template.output
        if any(view.strides[3] != 1 for view in views):
            return 1
        element_size = max(self._program.inputs[WindowInput.ELEMENT].size, self._program.outputs[-1].storage.size)
        max_lane_count = MAX_ACCESS_BYTES // element_size
        if math.prod(views[1].shape) < max_lane_count * _MIN_ITEM_COUNT:
            max_lane_count = min(max_lane_count, 4)
        strides = [s for view in views for s, extent in zip(view.strides[:3], view.shape, strict=False) if extent > 1]
        return math.gcd(max_lane_count, views[1].shape[3], *strides, *(view.offset for view in views))

    def generate(self) -> Kernel:
        template, lanes = self._template, range(self._lane_count)
        initial, step, finish = self._program.outputs
        extents = dict(zip(_AXIS_NAMES, template.output.shape, strict=True))
        extents["channel"] //= self._lane_count
        item_count = math.prod(extents.values())
        counter_dtype = UINT32 if item_count < 2**31 else UINT64
        self.add_integer("item_count", item_count, counter_dtype)
        rest = self.declare(counter_dtype, f"({format_c_type(counter_dtype)})GROUP_ID * {self.group_size} + LOCAL_ID")
        with self.open_scope(f"if ({rest} < item_count)"):
            indices = {}
            for name in ("channel", "column", "row") if template.is_channels_last else ("column", "row", "channel"):
                divisor = self.add_divisor(f"{name}_count", extents[name], counter_dtype)
                indices[name], rest = self.compute_remainder(rest, divisor), self.divide(rest, divisor)
            indices |= {"batch": rest, "channel": f"{indices['channel']} * {self._lane_count}"}
            source = self._locate("input", template.input, {name: indices[name] for name in ("batch", "channel")})
            accumulators = [self.declare(initial.value.dtype, self.evaluate(initial.value, [])) for _ in lanes]
            for (row_offset, row_weight), (column_offset, column_weight) in self._iterate_window(indices):
                base = self.define(INT64, f"{source} + {row_offset} + {column_offset}")
                storage = self._program.inputs[WindowInput.ELEMENT]
                elements = [self.load(0, storage, Index(base, self._lane_count, lane)) for lane in lanes]
                pairs = zip(accumulators, elements, strict=True)
                self.emit(*[f"{a} = {self.evaluate(step.value, [a, x, row_weight, column_weight])};" for a, x in pairs])
            divisors: dict[int, str] = {
                slot: self._read_table(template.get_typed_tables(taps)[1], indices[name])
                for slot, name, taps in (
                    (WindowInput.ROW_DIVISOR, "row", template.rows),
                    (WindowInput.COLUMN_DIVISOR, "column", template.columns),
                )
            }
            results = [
                self.evaluate(finish.value, {WindowInput.ACCUMULATOR: accumulator, **divisors})
                for accumulator in accumulators
            ]
            self.store(1, finish.storage, Index(self._locate("output", template.output, indices), len(lanes)), results)
        return self.build(-(-item_count // self.group_size))

    def _locate(self, role: str, view: View, indices: dict[str, str]) -> str:
        terms = [
            f"(i64)({indices[name]}) * {self.add_integer(f'{role}_{name}_stride', stride)}"
            for name, stride in zip(_AXIS_NAMES, view.strides, strict=True)
            if name in indices
        ]
        return self.define(INT64, " + ".join([self.add_integer(f"{role}_offset", view.offset), *terms]))

    def _iterate_window(self, indices: dict[str, str]) -> Iterator[tuple[list[str], list[str]]]:
        """Yield the tap of each axis, for every tap of the window."""
        row_taps = self._iterate_taps("row", self._template.rows, indices["row"])
        if (tap_order := self._template.tap_order) or self._template.columns.tap_count <= MAX_UNROLLED_TAPS:
            columns = list(self._iterate_taps("column", self._template.columns, indices["column"]))
            if tap_order:
                rows = list(row_taps)
                return ((rows[row], columns[column]) for row, column in tap_order)
            return ((row, column) for row in row_taps for column in columns)
        iterate_columns = partial(self._iterate_taps, "column", self._template.columns, indices["column"])
        return ((row, column) for row in row_taps for column in iterate_columns())

    def _iterate_taps(self, name: str, taps: AxisTaps, index: str) -> Iterator[list[str]]:
        """Emit the taps of one axis, unrolled or as a loop, and yield the offset and the weight of each."""
        offsets = taps.indices * self._template.input.strides[_AXIS_NAMES.index(name)]
        weights = self._template.get_typed_tables(taps)[0]
        if (tap_count := offsets.shape[1]) <= MAX_UNROLLED_TAPS:
            for tap in range(tap_count):
                yield [self._read_table(table, f"(i64){index} * {tap_count} + {tap}") for table in (offsets, weights)]
            return
        count = self.add_integer(f"{name}_tap_count", tap_count, UINT32)
        with self.open_scope(f"for (u32 {name}_tap = 0; {name}_tap < {count}; {name}_tap++)"):
            yield [self._read_table(table, f"(i64){index} * {count} + {name}_tap") for table in (offsets, weights)]

    def _read_table(self, table: NDArray[Any], index: str) -> str:
        dtype = resolve_dtype(table.dtype)
        name = self.add_constant(Expr("lookup", dtype, (), table))
        return self.define(dtype, f"((GLOBAL {format_c_type(dtype)} *){name})[{index}]")

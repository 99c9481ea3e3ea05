"""The row-reduction template on GPUs. A team of work items shares a row, and combines its results in local memory.

Where alignment allows, a work item reads several adjacent elements at once: of one row, or else of adjacent rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES, Index
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.lowering import format_c_literal, format_c_type
from quantal.dtypes import INT64, UINT32, UINT64
from quantal.graph.program import Output, get_reduction_identity
from quantal.graph.templates.row_reduction import ELEMENT_SLOT, INDEX_SLOT, RowReductionTemplate, is_ordered_sum

_MAX_GROUP_SIZE = 256
_MAX_ROWS_PER_TEAM = 4
_MIN_ELEMENTS_PER_ITEM = 4
_SATURATING_ITEM_COUNT = 1 << 18  # So many work items keep a large GPU busy.
_COALESCED_BYTES = 128
_COMBINATIONS = {"add": "{0} + {1}", "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"}


class _Lane(NamedTuple):
    """One of the elements that a work item reads at once."""

    row: int  # Among the rows of the team.
    inputs: list[str]  # The element and its index.


def bind_template(backend: GpuBackend, template: RowReductionTemplate, layouts: Sequence[Layout]) -> BoundKernel:
    return KernelBinding(backend, lambda signature: [build_kernel(template, signature)], layouts).run


def build_kernel(template: RowReductionTemplate, signature: KernelSignature) -> Kernel:
    return _RowKernel(template, signature).generate()


class _RowKernel(KernelBuilder):
    def __init__(self, template: RowReductionTemplate, signature: KernelSignature) -> None:
        super().__init__(signature, 1 << min(signature.dialect.max_group_size, _MAX_GROUP_SIZE).bit_length() - 1)
        self._template, self._program = template, template.program
        self._is_contiguous = abs(template.input.strides[1]) == 1
        self._step_length = self._select_lane_count(1) if self._is_contiguous else 1
        self._rows_per_team = 1 if self._is_contiguous else min(self._select_lane_count(2), _MAX_ROWS_PER_TEAM)
        self._results: list[list[str]] = [[] for _ in range(self._rows_per_team)]  # Of the reductions so far.

    def _select_lane_count(self, axis: int) -> int:
        """Return how many elements along `axis` one aligned access can cover, in every array that a loop accesses."""
        template, shape = self._template, self._template.input.shape
        views = [template.input, template.output][: 1 + (template.stores_each_element or axis == 2)]
        if not self.signature.is_aligned or any(view.strides[axis] != 1 for view in views):
            return 1
        strides = [view.strides[other] for view in views for other in range(3) if other != axis and shape[other] > 1]
        max_lane_count = MAX_ACCESS_BYTES // self._program.inputs[ELEMENT_SLOT].size
        return math.gcd(max_lane_count, shape[axis], *strides, *(view.offset for view in views))

    def _select_team_size(self, team_count: int, length: int) -> int:
        max_size = min(self.group_size, length // max(self._step_length, _MIN_ELEMENTS_PER_ITEM))
        coalescing_size = min(_COALESCED_BYTES // self._step_length, 32) if self._is_contiguous else 1
        size = 1
        while 2 * size <= max_size and (team_count * size < _SATURATING_ITEM_COUNT or size < coalescing_size):
            size *= 2
        return size

    def generate(self) -> Kernel:
        template, (outer_count, length, inner_count) = self._template, self._template.input.shape
        team_count = outer_count * inner_count // self._rows_per_team
        team_size = self._select_team_size(team_count, length)
        teams_per_group = self.group_size // team_size
        counter_dtype = UINT32 if team_count < 2**31 else UINT64
        self.add_integer("team_count", team_count, counter_dtype)
        self.add_integer("length", length, UINT32 if length < 2**31 else UINT64)
        self.add_integer("team_size", team_size, UINT32)
        self.add_integer("teams_per_group", teams_per_group, UINT32)
        # Neighbouring work items read neighbouring addresses: in one row if it is contiguous, else in adjacent rows.
        self.add_integer("member_distance", 1 if self._is_contiguous else teams_per_group, UINT32)
        self.add_integer("team_distance", team_size if self._is_contiguous else 1, UINT32)
        self.emit(
            "u32 member = (LOCAL_ID / member_distance) & (team_size - 1);",
            "u32 leader = LOCAL_ID - member * member_distance;",
            f"{format_c_type(counter_dtype)} team = (u64)GROUP_ID * teams_per_group + leader / team_distance;",
            "bool is_active = team < team_count;",
            "team = is_active ? team : 0;",  # Every work item must reach the barriers.
        )
        divisor = self.add_divisor("inner_count", inner_count // self._rows_per_team, counter_dtype)
        outer, inner = (
            self.divide("team", divisor),
            f"(i64){self.compute_remainder('team', divisor)} * {self._rows_per_team}",
        )
        for role, view in (("input", template.input), ("output", template.output)):
            for name, value in zip(("outer", "element", "inner"), view.strides, strict=True):
                self.add_integer(f"{role}_{name}_stride", value)
            offset = self.add_integer(f"{role}_offset", view.offset)
            self.emit(f"i64 {role}_start = {offset} + {outer} * {role}_outer_stride + {inner} * {role}_inner_stride;")
        *reductions, result = self._program.outputs
        for reduction in reductions:
            self._emit_reduction(reduction)
        if template.stores_each_element:
            with self.open_scope("if (is_active)"), self.open_scope(self._format_loop()):
                lanes = self._load_lanes()
                self._store_results(result, "output_start + index * output_element_stride", lanes)
        else:
            with self.open_scope("if (is_active && member == 0)"):
                self._store_results(
                    result, "output_start", [_Lane(row, ["", ""]) for row in range(self._rows_per_team)]
                )
        return self.build(-(-team_count // teams_per_group))

    def _format_loop(self, first_step: str = "member", step_count: str = "team_size") -> str:
        counter = f"{format_c_type(self.integers['length'][0])} index = {first_step} * {self._step_length}"
        return f"for ({counter}; index < length; index += {step_count} * {self._step_length})"

    def _load_lanes(self) -> list[_Lane]:
        base, inputs = self.define(INT64, "input_start + index * input_element_stride"), self._program.inputs
        lane_count = self._step_length * self._rows_per_team
        return [
            _Lane(
                lane % self._rows_per_team,
                [
                    self.load(0, inputs[ELEMENT_SLOT], Index(base, lane_count, lane)),
                    self.define(inputs[INDEX_SLOT].dtype, f"index + {lane % self._step_length}"),
                ],
            )
            for lane in range(lane_count)
        ]

    def _evaluate_lane(self, output: Output, lane: _Lane) -> str:
        return self.evaluate(output.value, [*lane.inputs, *self._results[lane.row]])

    def _store_results(self, result: Output, position: str, lanes: Sequence[_Lane]) -> None:
        values = [self._evaluate_lane(result, lane) for lane in lanes]
        self.store(1, result.storage, Index(self.define(INT64, position), len(lanes)), values)

    def _emit_reduction(self, output: Output) -> None:
        """Reduce each row of the team, and give every member the results."""
        dtype, reduction, is_ordered = output.value.dtype, str(output.reduction), is_ordered_sum(output)
        combine = _COMBINATIONS[reduction].format
        identity = format_c_literal(get_reduction_identity(reduction, dtype), dtype)
        totals = [self.declare(dtype, identity) for _ in self._results]
        self.emit(*(f"LOCAL {format_c_type(dtype)} {total}_shared[{self.group_size}];" for total in totals))
        with self.open_scope("if (member == 0) " + self._format_loop("0", "1") if is_ordered else self._format_loop()):
            terms = [(totals[lane.row], self._evaluate_lane(output, lane)) for lane in self._load_lanes()]
            self.emit(*(f"{total} = {combine(total, term)};" for total, term in terms))
        self.emit(*(f"{total}_shared[LOCAL_ID] = {total};" for total in totals), "BARRIER;")
        if not is_ordered:
            with self.open_scope("for (u32 width = team_size / 2; width > 0; width /= 2)"):
                for total in totals:
                    combined = combine(total, f"{total}_shared[LOCAL_ID + width * member_distance]")
                    self.emit(f"if (member < width) {total}_shared[LOCAL_ID] = {total} = {combined};")
                self.emit("BARRIER;")
        for results, total in zip(self._results, totals, strict=True):
            self.emit(f"{total} = {total}_shared[leader];")
            results.append(total)

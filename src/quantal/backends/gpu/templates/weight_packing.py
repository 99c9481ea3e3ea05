"""Packs a convolution's weights on a GPU, in the format that its `Schedule` describes."""

from collections.abc import Sequence

from quantal.arrays import Array, Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.templates.convolution.layer_kernel import IndexingKernel
from quantal.backends.gpu.templates.convolution.schedule import CHUNK_BYTES, Method, create_schedule
from quantal.dtypes import INT8, INT32, INT64, UINT8, UINT32
from quantal.graph.program import get_plain_storage
from quantal.graph.templates.convolution import WeightPacking

_WEIGHTS_SLOT, _ZERO_POINT_SLOT, _WORKSPACE_SLOT = range(3)
_GROUP_FILTER_COUNT = 8  # Adjacent work items have adjacent filters, so that transposed weights share cache lines too.


def bind_template(backend: GpuBackend, template: WeightPacking, layouts: Sequence[Layout]) -> BoundKernel:
    run = KernelBinding(
        backend, lambda signature: [build_kernel(template, signature)], layouts, outputs_are_new=True
    ).run

    def pack_weights(*arrays: Array) -> int:
        # The convolution uploads a workspace in host memory only once, so its previous copy is now stale.
        backend.uploaded_constants.pop(id(arrays[_WORKSPACE_SLOT]), None)
        return run(*arrays)

    return pack_weights


def build_kernel(template: WeightPacking, signature: KernelSignature) -> Kernel:
    schedule = create_schedule(template.convolution, signature.dialect)
    kernel = _PackingKernel(schedule, signature, schedule.tile.group_size)
    return kernel.generate_int16_packing() if schedule.method is Method.DIRECT else kernel.generate_int8_packing()


class _PackingKernel(IndexingKernel):
    def _locate_filter(self, filter_index: str) -> tuple[str, str]:
        """Return the offset of a filter's first weight, and its zero point."""
        template, weights = self.template, self.template.weights
        batch, channel = self.split_index(filter_index, "channel_count", template.output.shape[-1])
        indices = self.unravel_index(batch, self.schedule.weights_batch_axes)
        start = self.compute_offset("weights", weights.strides, indices | {self.row_axis: channel}, weights.offset)
        offset = self.compute_offset(
            "zero_point", template.weights_zero_point_strides, indices | {self.channel_axis: channel}
        )
        return start, self.load(_ZERO_POINT_SLOT, get_plain_storage(INT32), offset)

    def _load_weight(self, start: str, tap: str) -> str:
        offset = self.compute_offset("tap", self.template.weights.strides[-3:], dict(enumerate(self.split_tap(tap))))
        return self.load(_WEIGHTS_SLOT, self.template.weights_storage, self.format_signed(f"{start} + {offset}"))

    def generate_int16_packing(self) -> Kernel:
        """A work item writes one weight."""
        item_count = self.schedule.filter_count * self.schedule.tap_count
        item = self.define_index(f"({self.index_type})GROUP_ID * {self.group_size} + LOCAL_ID")
        with self.open_scope(f"if ({item} < {self.add_size('item_count', item_count)})"):
            rest, channel = self.split_index(item, "channel_count", self.template.output.shape[-1])
            batch, tap = self.split_index(rest, "tap_count", self.schedule.tap_count)
            start, zero_point = self._locate_filter(self.define_index(f"{batch} * channel_count + {channel}"))
            self.emit(f"((GLOBAL i16 *)a{_WORKSPACE_SLOT})[{item}] = {self._load_weight(start, tap)} - {zero_point};")
        return self.build(-(-item_count // self.group_size))

    def generate_int8_packing(self) -> Kernel:
        """The work items of a filter write alternating chunks, and then add their sums in local memory."""
        schedule, workspace = self.schedule, f"a{_WORKSPACE_SLOT}"
        partial_sums = self.declare_local_array(INT64, self.group_size)
        item = self.define_index(
            f"({self.index_type})GROUP_ID * {_GROUP_FILTER_COUNT} + LOCAL_ID % {_GROUP_FILTER_COUNT}"
        )
        # Work items after the last filter read that filter, and write nothing.
        filter_index = self.define_index(f"min({item}, {self.add_size('filter_count', schedule.filter_count)} - 1)")
        start, zero_point = self._locate_filter(filter_index)
        type_offset = -INT8.low if self.template.weights_storage.dtype is UINT8 else 0
        is_centered = self.add_integer("is_centered", schedule.is_centered, UINT32)
        code_offset = self.define(INT32, f"{is_centered} ? {zero_point} : {type_offset}")
        tap_count = self.add_size("tap_count", schedule.tap_count)
        pitch = self.add_size("padded_tap_count", schedule.padded_tap_count)
        code_sum = self.declare(INT64, "0")
        first_tap = f"LOCAL_ID / {_GROUP_FILTER_COUNT} * {CHUNK_BYTES}"
        step = self.group_size // _GROUP_FILTER_COUNT * CHUNK_BYTES
        with self.open_scope(f"for ({self.index_type} tap = {first_tap}; tap < {tap_count}; tap += {step})"):
            self.emit(f"u32 words[{CHUNK_BYTES // 4}] = {{0}};")
            with self.open_scope(self.format_unrolled_loop("byte", CHUNK_BYTES)):
                weight = self._load_weight(start, self.define_index(f"min(tap + byte, {tap_count} - 1)"))
                code = self.define(INT32, f"tap + byte < {tap_count} ? {weight} - {code_offset} : 0")
                self.emit(f"words[byte / 4] |= (u32)(u8){code} << byte % 4 * 8;", f"{code_sum} += {code};")
            target = f"*(GLOBAL uint4 *)({workspace} + {item} * {pitch} + tap)"
            self.emit(f"if ({item} == {filter_index}) {target} = make_uint4(words[0], words[1], words[2], words[3]);")
        self.emit(f"{partial_sums}[LOCAL_ID] = {code_sum};", "BARRIER;")
        with self.open_scope(f"if (LOCAL_ID < {_GROUP_FILTER_COUNT} && {item} == {filter_index})"):
            terms_offset = self.add_size("terms_offset", schedule.terms_offset)
            self.emit(
                f"for (u32 i = LOCAL_ID + {_GROUP_FILTER_COUNT}; i < {self.group_size}; i += {_GROUP_FILTER_COUNT})",
                f"    {code_sum} += {partial_sums}[i];",
                f"GLOBAL i64 *terms = (GLOBAL i64 *)({workspace} + {terms_offset}) + 2 * {item};",
                f"terms[1] = {zero_point} - {code_offset};",
                f"terms[0] = {code_sum} - terms[1] * (i64){tap_count};",
            )
        return self.build(-(-schedule.filter_count // _GROUP_FILTER_COUNT))

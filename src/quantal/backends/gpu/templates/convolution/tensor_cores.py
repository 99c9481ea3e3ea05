"""Multiplies 8-bit tiles on NVIDIA's tensor cores, while cp.async copies the operands of later steps.

Both instructions leave the sums of a warp in fragments of 16 pixels by 8 channels. A thread has four of each: the
channels 2 * (lane % 4) and the next, of the pixel lane / 4 and then of the pixel 8 after it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import product

from quantal.backends.gpu.builder import Kernel
from quantal.backends.gpu.dialects import WARP_SIZE
from quantal.backends.gpu.templates.convolution.dot_product import format_ptx_type
from quantal.backends.gpu.templates.convolution.schedule import CHUNK_BYTES, WARPGROUP_SIZE
from quantal.backends.gpu.templates.convolution.tiled_kernel import OperandTile, TiledKernel
from quantal.dtypes import UINT32

_FRAGMENT_PIXEL_COUNT, _FRAGMENT_CHANNEL_COUNT, _FRAGMENT_TAP_COUNT = 16, 8, 32
_WARPGROUP_PIXEL_COUNT = 64
_SWIZZLE_MODES = {128: 1, 64: 2}  # In a matrix descriptor, by the bytes of a row.
_DECLARATIONS = r"""extern __shared__ __align__(1024) uint4 tiles[];
FUNCTION void copy_async(u32 target, const u8 *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(target), "l"(source) : "memory");
}
FUNCTION uint4 load_matrices(u32 row_address) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(row_address) : "memory");
    return m;
}
"""


def _format_asm(instruction: str, updated: Sequence[str] = (), inputs: Sequence[str] = ()) -> str:
    """`updated` has the names of 32-bit variables, and `inputs` has operands with their constraints."""
    outputs = ", ".join(f'"+r"({name})' for name in updated)
    return f'asm volatile("{instruction}" : {outputs} : {", ".join(inputs)} : "memory");'


class _TensorCoreKernel(TiledKernel):
    _pending_step_count: int  # How many earlier steps may still be reading their stages when a step starts.

    def generate(self) -> Kernel:
        return super().generate()._replace(dynamic_shared_bytes=self.local_bytes)

    def format_chunk_copy(self, local_offset: str, source: str) -> str:
        return f"copy_async(tiles_address + {local_offset}, {source});"

    @abstractmethod
    def _multiply_stage(self, stage_address: str) -> None:
        """Wait at a barrier for the copies of the other threads, and then start multiplying."""

    def _finish_step(self) -> None:
        """Wait until at most `_pending_step_count` steps are incomplete."""

    def _emit_pipeline(self) -> None:
        stage_count, commit = self.tile.stage_count, _format_asm("cp.async.commit_group;")
        distance = stage_count - 1 - self._pending_step_count
        self.declarations.append(_DECLARATIONS)
        self.emit("u32 tiles_address = (u32)__cvta_generic_to_shared(tiles);")
        with self.open_scope(f"for (u32 step = 0; step < {distance}; step++)"):
            with self.open_scope(f"if (step < {self.step_count})"):
                self.copy_step("step", f"step * {self.stage_bytes}")
            self.emit(commit)
        self.emit("#pragma unroll 1")
        with self.open_scope(f"for ({self.index_type} step = 0; step < {self.step_count}; step++)"):
            self.emit(_format_asm(f"cp.async.wait_group {distance - 1};"))
            self._multiply_stage(self.define(UINT32, f"tiles_address + step % {stage_count} * {self.stage_bytes}"))
            with self.open_scope(f"if (step + {distance} < {self.step_count})"):
                stage_offset = self.define(UINT32, f"(step + {distance}) % {stage_count} * {self.stage_bytes}")
                self.copy_step(f"(step + {distance})", stage_offset)
            self.emit(commit)
            self._finish_step()

    def _declare_fragment(self) -> list[str]:
        return [self.declare(UINT32, "0") for _ in range(4)]

    def _store_fragment(self, fragment: Sequence[str], first_pixel: str, first_channel: str) -> None:
        for half in range(2):
            pixel = f"{first_pixel} + LOCAL_ID % {WARP_SIZE} / 4 + {8 * half}"
            self.emit(
                *(
                    f"{self.format_sum(pixel, f'{first_channel} + LOCAL_ID % 4 * 2 + {index}')} = {value};"
                    for index, value in enumerate(fragment[2 * half :][:2])
                )
            )


class WarpMmaKernel(_TensorCoreKernel):
    """The warps form a grid with two columns. Each loads its operands to registers with ldmatrix."""

    _pending_step_count = 0

    def multiply_tiles(self) -> None:
        tile = self.tile
        pixel_count, channel_count = tile.pixel_count * 2 * WARP_SIZE // self.group_size, tile.channel_count // 2
        self._warp_pixel = self.define(UINT32, f"LOCAL_ID / {2 * WARP_SIZE} * {pixel_count}")
        self._warp_channel = self.define(UINT32, f"LOCAL_ID / {WARP_SIZE} % 2 * {channel_count}")
        self._pixels = range(0, pixel_count, _FRAGMENT_PIXEL_COUNT)
        self._channels = range(0, channel_count, _FRAGMENT_CHANNEL_COUNT)
        self._fragments = {key: self._declare_fragment() for key in product(self._pixels, self._channels)}
        self._input_sums = {} if self.schedule.is_centered else {p: self._declare_fragment() for p in self._pixels}
        self._emit_pipeline()
        self.emit("BARRIER;")
        for (pixel, channel), fragment in self._fragments.items():
            self._store_fragment(fragment, f"{self._warp_pixel} + {pixel}", f"{self._warp_channel} + {channel}")
        with self.open_scope(f"if ({self._warp_channel} == 0 && LOCAL_ID % 4 == 0)"):
            for (pixel, fragment), half in product(self._input_sums.items(), range(2)):
                row = f"{self._warp_pixel} + LOCAL_ID % {WARP_SIZE} / 4 + {pixel + 8 * half}"
                self.emit(f"{self.format_sum(row, tile.channel_count)} = {fragment[2 * half]};")

    def _load_matrices(self, stage_address: str, tile: OperandTile, row: str, chunk: str, skipped_rows: int) -> str:
        """Lanes 8 * i to 8 * i + 7 give the rows of matrix i. Skipping a multiple of 8 rows preserves the swizzle."""
        name = self.block.create_name("matrices")
        address = f"{stage_address} + {tile.format_offset(row, chunk)} + {skipped_rows * tile.row_bytes}"
        self.emit(f"uint4 {name} = load_matrices({address});")
        return name

    def _multiply_stage(self, stage_address: str) -> None:
        self.emit("BARRIER;")
        input_row = f"{self._warp_pixel} + LOCAL_ID % 16"
        weights_row = f"{self._warp_channel} + LOCAL_ID % 8 + LOCAL_ID / 16 % 2 * 8"
        for chunk in range(0, self.weights_tile.chunk_count, _FRAGMENT_TAP_COUNT // CHUNK_BYTES):
            input_chunk, weights_chunk, weights = f"{chunk} + LOCAL_ID / 16 % 2", f"{chunk} + LOCAL_ID / 8 % 2", {}
            for channel in self._channels[::2]:
                name = self._load_matrices(stage_address, self.weights_tile, weights_row, weights_chunk, channel)
                weights[channel] = f"{name}.x", f"{name}.y"
                weights[channel + _FRAGMENT_CHANNEL_COUNT] = f"{name}.z", f"{name}.w"
            for pixel in self._pixels:
                inputs = self._load_matrices(stage_address, self.input_tile, input_row, input_chunk, pixel)
                for channel in self._channels:
                    self._emit_mma(self._fragments[pixel, channel], inputs, weights[channel])
                if self._input_sums:
                    self._emit_mma(self._input_sums[pixel], inputs, ["0x01010101u"] * 2)

    def _emit_mma(self, fragment: Sequence[str], inputs: str, weights: Sequence[str]) -> None:
        opcode = f"mma.sync.aligned.m16n8k32.row.col.s32.{format_ptx_type(self.template.input_dtype)}.s8.s32"
        operands = [f'"r"({word})' for word in (*(f"{inputs}.{field}" for field in "xyzw"), *weights)]
        instruction = f"{opcode} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
        self.emit(_format_asm(instruction, fragment, operands))


class WarpgroupMmaKernel(_TensorCoreKernel):
    """Each group of four warps has 64 pixels and all channels. wgmma reads its operands from local memory itself."""

    _pending_step_count = 1

    def multiply_tiles(self) -> None:
        assert self.tile.pixel_count * WARPGROUP_SIZE == self.group_size * _WARPGROUP_PIXEL_COUNT
        channels = range(0, self.tile.channel_count, _FRAGMENT_CHANNEL_COUNT)
        fragments = [self._declare_fragment() for _ in channels]
        self._sums = [name for fragment in fragments for name in fragment]
        self._emit_pipeline()
        self.emit(_format_asm("wgmma.wait_group.sync.aligned 0;", self._sums), "BARRIER;")
        for channel, fragment in zip(channels, fragments, strict=True):
            self._store_fragment(fragment, f"LOCAL_ID / {WARP_SIZE} * {_FRAGMENT_PIXEL_COUNT}", str(channel))

    def _multiply_stage(self, stage_address: str) -> None:
        count, row_bytes = len(self._sums), self.tile.tap_count
        shape = f"m{_WARPGROUP_PIXEL_COUNT}n{self.tile.channel_count}k{_FRAGMENT_TAP_COUNT}"
        opcode = f"wgmma.mma_async.sync.aligned.{shape}.s32.{format_ptx_type(self.template.input_dtype)}.s8"
        instruction = f"{opcode} {{{', '.join(f'%{index}' for index in range(count))}}}, %{count}, %{count + 1}, 1;"
        # A matrix descriptor has the swizzle mode, the distance between groups of 8 rows, a leading dimension that is
        # unused with a swizzle, and the address. Distances and addresses are in chunks.
        descriptor = _SWIZZLE_MODES[row_bytes] << 62 | 8 * row_bytes // CHUNK_BYTES << 32 | 1 << 16
        starts = f"LOCAL_ID / {WARPGROUP_SIZE} * {_WARPGROUP_PIXEL_COUNT * row_bytes}", self.weights_tile.start
        self.emit(_format_asm("fence.proxy.async.shared::cta;"), "BARRIER;")
        self.emit(_format_asm("wgmma.fence.sync.aligned;", self._sums))
        for tap in range(0, row_bytes, _FRAGMENT_TAP_COUNT):
            operands = [
                f'"l"({descriptor:#x}ull | ({stage_address} + {start} + {tap}) / {CHUNK_BYTES} & 0x3fff)'
                for start in starts
            ]
            self.emit(_format_asm(instruction, self._sums, operands))
        self.emit(_format_asm("wgmma.commit_group.sync.aligned;"))

    def _finish_step(self) -> None:
        self.emit(_format_asm(f"wgmma.wait_group.sync.aligned {self._pending_step_count};"))

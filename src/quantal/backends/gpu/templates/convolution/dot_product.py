"""Multiplies tiles with a dot product of four taps: dp4a or dp2a where PTX is available, and otherwise plain C."""

from quantal.backends.gpu.dialects import Dialect
from quantal.backends.gpu.templates.convolution.schedule import CHUNK_BYTES
from quantal.backends.gpu.templates.convolution.tiled_kernel import TiledKernel
from quantal.dtypes import INT8, INT16, UINT32, DType
from quantal.graph.templates.convolution import Convolution

_BLOCK_SIZE = 4  # A work item has this many pixels and this many channels.
_MIN_DP4A_COMPUTE_CAPABILITY = 61


def format_ptx_type(dtype: DType) -> str:
    return f"{'s' if dtype.low else 'u'}{dtype.bits}"


def _define_dot_product(template: Convolution, dialect: Dialect) -> str:
    """Return the C function dot4(x0, [x1,] w, sum), whose words hold four inputs and four int8 weights."""
    dtype = template.input_dtype
    weights = [f"(i8)(w >> {8 * tap})" for tap in range(4)]
    if dialect.compute_capability >= _MIN_DP4A_COMPUTE_CAPABILITY:
        opcodes = ["dp2a.lo.s32", "dp2a.hi.s32"] if dtype is INT16 else [f"dp4a.{'s' if dtype.low else 'u'}32"]
        statements = [
            f'asm("{opcode}.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x{word}), "r"(w));'
            for word, opcode in enumerate(opcodes)
        ]
    else:
        positions = [divmod(tap * dtype.bits, 32) for tap in range(4)]
        statements = [
            f"sum += ({dtype.kind[0]}{dtype.bits})(x{word} >> {shift}) * {weight};"
            for (word, shift), weight in zip(positions, weights, strict=True)
        ]
    if template.saturates_pairs:  # Add the error of clipping each pair, in which the input codes are unsigned.
        unsigned = "(x0 ^ 0x80808080u)" if dtype is INT8 else "x0"
        products = [f"(u8)({unsigned} >> {8 * tap}) * {weight}" for tap, weight in enumerate(weights)]
        for pair in (" + ".join(products[:2]), " + ".join(products[2:])):
            statements.append(f"{{ i32 pair = {pair}; sum += min(max(pair, {INT16.low}), {INT16.high}) - pair; }}")
    inputs = ", ".join(f"u32 x{word}" for word in range(dtype.size))
    return "\n    ".join([f"FUNCTION i32 dot4({inputs}, u32 w, i32 sum) {{", *statements, "return sum;"]) + "\n}"


def _define_chunk_product(element_size: int) -> str:
    """Return the C function dot16(x0, [x1,] w), for one chunk of weights."""
    words = [f"x{chunk}.{field}" for chunk in range(element_size) for field in "xyzw"]
    value = "0"
    for index, field in enumerate("xyzw"):
        value = f"dot4({', '.join(words[index * element_size :][:element_size])}, w.{field}, {value})"
    inputs = ", ".join(f"uint4 x{chunk}" for chunk in range(element_size))
    return f"FUNCTION i32 dot16({inputs}, uint4 w) {{ return {value}; }}"


class DotProductKernel(TiledKernel):
    def format_chunk_copy(self, local_offset: str, source: str) -> str:
        return f"LOCAL_AT(uint4, {local_offset}) = *(GLOBAL uint4 *)({source});"

    def multiply_tiles(self) -> None:
        tile, element_size, sum_type = self.tile, self.template.input_dtype.size, self.sum_type
        has_input_sums = not self.schedule.is_centered
        self.declarations += _define_dot_product(self.template, self.dialect), _define_chunk_product(element_size)
        column_count, row_count = tile.channel_count // _BLOCK_SIZE, tile.pixel_count // _BLOCK_SIZE
        pixel = f"{self.define(UINT32, f'LOCAL_ID / {column_count}')} + i * {row_count}"
        channel = f"{self.define(UINT32, f'LOCAL_ID % {column_count}')} + j * {column_count}"
        for_pixels, for_channels = (self.format_unrolled_loop(name, _BLOCK_SIZE) for name in "ij")
        for_chunks = self.format_unrolled_loop("chunk", self.weights_tile.chunk_count)
        self.emit(
            f"LOCAL uint4 tiles[{-(-self.local_bytes // CHUNK_BYTES)}];",
            f"{sum_type} sums[{_BLOCK_SIZE}][{_BLOCK_SIZE}] = {{{{0}}}}, input_sums[{_BLOCK_SIZE}] = {{0}};",
        )
        with self.open_scope(f"for ({self.index_type} step = 0; step < {self.step_count}; step++)"):
            self.copy_step("step", "0")
            self.emit("BARRIER;")
            with self.open_scope(for_chunks), self.open_scope(for_pixels):
                for index in range(element_size):
                    offset = self.input_tile.format_offset(pixel, f"chunk * {element_size} + {index}")
                    self.emit(f"uint4 x{index} = LOCAL_AT(uint4, {offset});")
                inputs = ", ".join(f"x{index}" for index in range(element_size))
                weights = f"LOCAL_AT(uint4, {self.weights_tile.format_offset(channel, 'chunk')})"
                self.emit(f"{for_channels} sums[i][j] += dot16({inputs}, {weights});")
                if has_input_sums:
                    self.emit(f"input_sums[i] += dot16({inputs}, make_uint4({', '.join(['0x01010101u'] * 4)}));")
            self.emit("BARRIER;")
        with self.open_scope(for_pixels):
            self.emit(f"{for_channels} {self.format_sum(pixel, channel)} = sums[i][j];")
            if has_input_sums:
                input_sum = self.format_sum(pixel, tile.channel_count)
                self.emit(f"if (LOCAL_ID % {column_count} == 0) {input_sum} = input_sums[i];")

"""Block formats that the checkpoint readers repack into, where (code - zero_point) * scale would round differently."""

from __future__ import annotations

from dataclasses import dataclass

from quantal.dtypes import FLOAT32, INT32, UINT8
from quantal.formulas.block_formats.base import BlockCodec
from quantal.formulas.block_formats.fields import SignedBytes
from quantal.graph.expr import Expr
from quantal.graph.program import StorageBlock


@dataclass(frozen=True, eq=False)
class _Affine(BlockCodec):
    code_bits: int

    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """MLX's affine mode: unsigned codes as a little-endian bit stream; a float32 scale; a float32 offset."""
        first_bit, scale_offset = index * self.code_bits, 4 * self.code_bits
        bits = block.load(UINT8, first_bit >> 3).cast(INT32)
        if 8 % self.code_bits:  # A code may continue in the next byte.
            bits |= block.load(UINT8, (first_bit >> 3) + 1).cast(INT32) << 8
        code = bits >> (first_bit & 7).cast(INT32) & (1 << self.code_bits) - 1
        return code.cast(FLOAT32) * block.load(FLOAT32, scale_offset) + block.load(FLOAT32, scale_offset + 4)


class _BitsAndBytesInt8(BlockCodec):
    def decode(self, block: StorageBlock, index: Expr) -> Expr:
        """bitsandbytes' LLM.int8: the row's maximum magnitude as a float32; int8 codes."""
        return SignedBytes(4).read_float(block, index) * block.load(FLOAT32) * (1 / 127)


CODECS = (
    *(_Affine(f"AFFINE{bits}", None, 32, 4 * bits + 8, bits) for bits in (2, 3, 4, 5, 6, 8)),
    _BitsAndBytesInt8("BNB_INT8", None, 32, 36),
)

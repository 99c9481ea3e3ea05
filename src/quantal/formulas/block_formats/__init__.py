"""Formats that store each block of codes together with its scales. Each is one `BlockCodec`."""

from quantal.formulas.block_formats import checkpoint_formats, codebook_formats, flat_formats, grouped_formats
from quantal.formulas.block_formats.base import BlockCodec

BLOCK_CODECS: dict[str, BlockCodec] = {
    codec.name: codec
    for module in (flat_formats, grouped_formats, codebook_formats, checkpoint_formats)
    for codec in module.CODECS
}

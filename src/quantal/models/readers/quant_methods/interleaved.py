"""Weights whose formula is not (code - zero_point) * scale, as block formats with the parameters in each block."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantal.models.files import Bytes
from quantal.models.tensor_records import RawTensor, TensorRecord
from quantal.params import BlockFormat


def create_block_record(
    format_name: str, shape: tuple[int, ...], fields: Sequence[RawTensor], codes: RawTensor
) -> TensorRecord:
    """Each block holds `fields` in order: its bytes of `codes`, and one float32 of each other field.

    Each field other than `codes` has one element for each run of consecutive blocks.
    """
    block_format = BlockFormat(format_name)

    def fetch() -> Bytes:
        blocks = np.empty((raw.size // block_format.block_size, block_format.block_bytes // 4), np.uint32)
        position = 0
        for field in fields:
            if field is codes:
                words = field.fetch().view(np.uint32).reshape(len(blocks), -1)
            else:
                values = field.read_array().astype(np.float32).view(np.uint32)
                words = np.repeat(values, len(blocks) // values.size)[:, None]
            blocks[:, position : position + words.shape[1]] = words
            position += words.shape[1]
        return blocks.reshape(-1).view(np.uint8)

    raw = RawTensor(format_name, shape, sum(field.nbytes for field in fields), fetch)
    return TensorRecord(raw, block_format)

"""The type numbers of the GGUF file format, which its reader and its writer share."""

from __future__ import annotations

import math

from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.models.tensor_records import count_bytes

TENSOR_TYPES = {
    **{0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"},
    **{9: "Q8_1", 15: "Q8_K"},  # llama.cpp uses these for activations only, and Quantal has no decoder for them.
    **{codec.gguf_type: name for name, codec in BLOCK_CODECS.items() if codec.gguf_type is not None},
}

# The types of metadata values. Each scalar type has its character in the `struct` module.
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
UINT32_TYPE, STRING_TYPE, ARRAY_TYPE = 4, 8, 9
DEFAULT_ALIGNMENT = 32


def compute_tensor_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    """The size of a tensor of a plain type or a block format."""
    if codec := BLOCK_CODECS.get(dtype):
        return math.prod(shape) // codec.block_size * codec.block_bytes
    return count_bytes(dtype, shape)

"""llama.cpp's reference encoders and decoders, from the libggml-base that QUANTAL_GGML names."""

import ctypes
import os
from functools import cache

import numpy as np


def has_library():
    return os.path.isfile(os.environ.get("QUANTAL_GGML", ""))


@cache
def load_library():
    library = ctypes.CDLL(os.environ["QUANTAL_GGML"])
    library.ggml_row_size.restype = ctypes.c_size_t
    return library


def get_type_id(name):
    import gguf

    return int(gguf.GGMLQuantizationType[name])


def to_pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def quantize(values, name, out=None):
    """The bytes of a contiguous float32 matrix, without an importance matrix."""
    library, type_id = load_library(), get_type_id(name)
    row_count, column_count = map(ctypes.c_int64, values.shape)
    if out is None:
        out = np.empty((len(values), library.ggml_row_size(type_id, column_count)), np.uint8)
    start = ctypes.c_int64(0)
    library.ggml_quantize_chunk(type_id, to_pointer(values), to_pointer(out), start, row_count, column_count, None)
    return out


def dequantize(blocks, name, out):
    """Decode `blocks` into the float32 array `out`."""
    decode = load_library()["dequantize_row_" + name.lower().replace("_k", "_K")]
    decode(to_pointer(blocks), to_pointer(out), ctypes.c_int64(out.size))
    return out

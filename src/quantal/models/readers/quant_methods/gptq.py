"""GPTQ and AWQ: integer codes in int32 words, stored with the input axis first."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.models.configs import Config, parse_flag, parse_size
from quantal.models.files import Bytes
from quantal.models.packing import count_packed_words, transpose_matrix, unpack_bits, view_as_bytes
from quantal.models.readers.layouts import regroup_scales, unpack_rows
from quantal.models.readers.quant_methods import (
    Decoder,
    StoredWeight,
    check_tensor,
    create_mismatch_error,
    create_unsupported_error,
)
from quantal.models.tensor_records import FLOATS, LazyQParams, RawTensor, TensorRecord

GPTQ_BITS = (2, 3, 4, 8)
AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of 8 consecutive outputs, its nibble in the word.
WORD = ("int32",)
EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings?|wte)$")


def create_gptq_decoder(config: Config) -> Decoder:
    return Decoder(_is_qweight, partial(_create_gptq_record, config))


def create_awq_decoder(config: Config) -> Decoder:
    return Decoder(_is_qweight, partial(_create_awq_record, config))


def _is_qweight(weight: StoredWeight) -> bool:
    return weight.leaf == "qweight"


def _create_gptq_record(config: Config, weight: StoredWeight) -> TensorRecord:
    """qweight [K * bits / 32, N], qzeros [groups, N * bits / 32], scales [groups, N] and g_idx [K]."""
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or parse_flag(config.get("is_marlin_format"), default=False):
        raise create_unsupported_error(f"GPTQ in the Marlin layout or checkpoint_format {layout!r:.40}")
    if EMBEDDING.search(weight.module):
        raise create_unsupported_error("a GPTQ embedding, packed along the other axis")
    codes = check_tensor(weight.codes, "qweight", WORD, (-1, -1))
    word_count, row_count = codes.shape
    scales = weight.get_parameter("scales", FLOATS, (-1, row_count))
    group_count = scales.shape[0]
    zeros = weight.get_parameter("qzeros", WORD, (group_count, -1))

    # `dynamic` overrides the settings of some layers, whose shapes then determine them.
    has_overrides = bool(config.get("dynamic"))
    bits = zeros.shape[1] * 32 // row_count if has_overrides else parse_size(config.get("bits"))
    if bits not in GPTQ_BITS:
        raise create_unsupported_error(f"GPTQ with bits={config.get('bits')!r:.20}")
    check_tensor(zeros, "qzeros", shape=(group_count, count_packed_words(row_count, bits)))
    group_index = None
    if weight.has_parameter("g_idx") or parse_flag(config.get("desc_act"), default=False):
        group_index = weight.get_parameter("g_idx", ("int32", "int64"), (-1,))
    column_count = group_index.size if group_index else word_count * 32 // bits
    check_tensor(codes, "qweight", shape=(count_packed_words(column_count, bits), row_count))
    group_size = parse_size(config.get("group_size", 128)) or column_count  # -1 means one group.
    if has_overrides and -(-column_count // group_size) != group_count and column_count % group_count == 0:
        group_size = column_count // group_count

    def unpack_zeros() -> Bytes:
        words = zeros.read_array().view(np.uint32)
        # Version 1 stores each zero point minus 1. GPTQModel adds it back to whole words, unless fields cross words.
        if layout == "gptq" and 32 % bits == 0:
            words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        fields = unpack_bits(words.view(np.uint8), bits, row_count)
        return fields + np.uint8(1) & (1 << bits) - 1 if layout == "gptq" and 32 % bits else fields

    scaling = _create_scaling(bits, scales, zeros, unpack_zeros, column_count, group_size)
    if group_index and not np.array_equal(group_index.read_array(), np.arange(column_count) // group_size):
        scaling = regroup_scales(scaling, group_index)
    rows = _create_transposed_tensor(codes, "int32", codes.shape, codes.read_array)
    return TensorRecord.create_quantized(unpack_rows(rows, f"uint{bits}", (row_count, column_count)), scaling)


def _create_awq_record(config: Config, weight: StoredWeight) -> TensorRecord:
    """qweight [K, N / 8], qzeros [groups, N / 8] and scales [groups, N]."""
    version, bits = (
        str(config.get("version") or config.get("format") or "gemm"),
        config.get("bits", config.get("w_bit")),
    )
    if version.lower() != "gemm" or parse_size(bits or 4) != 4:
        raise create_unsupported_error(f"AWQ with version={version!r:.40} and bits={bits!r:.20}")
    codes = check_tensor(weight.codes, "qweight", WORD, (-1, -1))
    column_count, row_count = codes.shape[0], codes.shape[1] * 8
    scales = weight.get_parameter("scales", FLOATS, (-1, row_count))
    zeros = weight.get_parameter("qzeros", WORD, (scales.shape[0], codes.shape[1]))
    if column_count % 2:
        raise create_unsupported_error(f"AWQ with an odd number of inputs, {column_count}")

    def unpack_zeros() -> Bytes:
        fields = unpack_bits(zeros.read_array().view(np.uint8), 4, row_count)
        return fields.reshape(-1, 8)[:, AWQ_NIBBLE_ORDER].reshape(-1, row_count)

    def fetch_codes() -> Bytes:
        """Joins the nibbles of two consecutive inputs into a byte, then transposes the bytes."""
        stored = codes.read_array().view(np.uint8)
        even, odd = stored[0::2], stored[1::2]
        result = np.empty((row_count // 8, 8, column_count // 2), np.uint8)
        for half, pairs in enumerate((even & 15 | odd * np.uint8(16), even >> 4 | odd & 0xF0)):
            outputs = [AWQ_NIBBLE_ORDER.index(2 * byte + half) for byte in range(4)]
            result[:, outputs] = transpose_matrix(pairs).reshape(row_count // 8, 4, -1)
        return view_as_bytes(result)

    group_size = parse_size(config.get("group_size", config.get("q_group_size", 128))) or column_count
    scaling = _create_scaling(4, scales, zeros, unpack_zeros, column_count, group_size)
    return TensorRecord.create_quantized(
        RawTensor("uint4", (row_count, column_count), codes.nbytes, fetch_codes), scaling
    )


def _create_scaling(
    bits: int,
    scales: RawTensor,
    zeros: RawTensor,
    unpack_zeros: Callable[[], Bytes],
    column_count: int,
    group_size: int,
) -> LazyQParams:
    if -(-column_count // group_size) != scales.shape[0]:
        raise create_mismatch_error(
            f"It has {scales.shape[0]} groups of scales for {column_count} inputs and group_size={group_size}"
        )
    return LazyQParams(
        f"uint{bits}",
        _create_transposed_tensor(scales, scales.dtype, scales.shape, scales.read_array),
        _create_transposed_tensor(zeros, "uint8", scales.shape, unpack_zeros),
        block=(1, group_size),
    )


def _create_transposed_tensor(
    stored: RawTensor, dtype: str, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]
) -> RawTensor:
    """The transpose of the matrix that `read` returns."""
    return RawTensor.from_callable(dtype, shape[::-1], stored.nbytes, lambda: transpose_matrix(read()))

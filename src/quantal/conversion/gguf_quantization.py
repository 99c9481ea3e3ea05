"""Quantization of a GGUF file to one of llama.cpp's presets, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quantal.conversion.gguf_presets import GGUF_PRESETS, select_formats
from quantal.errors import QuantalError
from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.formulas.block_formats.base import EncodableCodec
from quantal.models.files import Bytes, FileRegion
from quantal.models.gguf_types import compute_tensor_bytes
from quantal.models.model import Model
from quantal.models.names import match_names
from quantal.models.option_errors import OptionError
from quantal.models.readers.gguf import locate_stored_tensors
from quantal.models.readers.gguf_header import Header
from quantal.models.tensor_records import BITS, FLOATS, RawTensor, TensorRecord
from quantal.models.writers.gguf import GgufTensor, encode_uint32, write_gguf
from quantal.ops.convert import dequantize, quantize
from quantal.params import BlockFormat

_CHUNK_ELEMENTS = 2**20  # A multiple of every block size.
_QUANTIZATION_VERSION = 2


def quantize_gguf(model: Model, output_path: Path, preset_name: str, skip: Sequence[str] = ()) -> dict[str, str]:
    """Write a quantized copy of a GGUF model as one file, with all its metadata.

    Args:
        model: A GGUF model. Tensors that are already quantized are decoded and encoded again.
        output_path: The file to create.
        preset_name: A key of `GGUF_PRESETS`.
        skip: Patterns for the names of tensors to copy unchanged.

    Returns:
        The block format of each tensor that was converted.

    Raises:
        QuantalError: If `model` is not a whole GGUF model, has no matrix to quantize, or has a weight that is not
            finite, exceeds its format's range or cannot be decoded.
    """
    if not isinstance(header := model.metadata, Header):
        raise QuantalError(
            f"{preset_name} is a GGUF preset, but {str(model.path)!r} is in the {model.format} format. "
            "Convert it with llama.cpp's convert_hf_to_gguf.py first."
        )
    preset = GGUF_PRESETS[preset_name]
    tensors = locate_stored_tensors(model.path, model.files, header)
    if header.get("split.no"):
        raise QuantalError(f"{str(model.path)!r} is a later part of a split model. Pass the first part.")
    if unknown := [name for name, raw in tensors.items() if raw.dtype not in BITS and raw.dtype not in BLOCK_CODECS]:
        raise QuantalError(f"Cannot convert tensor {unknown[0]!r}: {model.problems[unknown[0]]}")
    skipped = match_names(tensors, skip, "tensor")
    selected = select_formats(preset, {name: raw.shape for name, raw in tensors.items()}, header)
    formats = {
        name: block_format
        for name, block_format in selected.items()
        if name not in skipped and tensors[name].dtype in {*FLOATS, *BLOCK_CODECS} - {block_format.name}
    }
    if not formats:
        raise QuantalError(
            f"{str(model.path)!r} has no tensor to convert to {preset_name}: each one is skipped, already has its "
            "format, or is not a weight matrix with rows of a multiple of 32 values. Use the file as it is."
        )

    values = {key: value for key, value in header.encoded_values.items() if not key.startswith(b"split.")}
    values[b"general.file_type"] = encode_uint32(preset.file_type)
    values[b"general.quantization_version"] = encode_uint32(_QUANTIZATION_VERSION)
    outputs = [
        GgufTensor(name, formats[name].name if name in formats else raw.dtype, raw.shape)
        for name, raw in tensors.items()
    ]
    chunks = (chunk for name, raw in tensors.items() for chunk in _convert_tensor(name, raw, formats.get(name)))
    write_gguf(output_path, values, outputs, chunks, header.alignment)
    return {name: block_format.name for name, block_format in formats.items()}


def _convert_tensor(name: str, raw: RawTensor, block_format: BlockFormat | None) -> Iterator[Bytes]:
    """The bytes of a stored tensor in `block_format`, or unchanged, chunk by chunk."""
    assert isinstance(raw.fetch, FileRegion)
    for start in range(0, raw.size, _CHUNK_ELEMENTS):
        shape = (min(_CHUNK_ELEMENTS, raw.size - start),)
        offset, size = compute_tensor_bytes(raw.dtype, (start,)), compute_tensor_bytes(raw.dtype, shape)
        chunk = RawTensor(raw.dtype, shape, size, raw.fetch.slice(offset, size, f"Tensor {name!r}"))
        if block_format is None:
            yield chunk.fetch()
        else:
            yield quantize(_read_encodable_values(name, chunk, block_format), block_format).codes


def _read_encodable_values(name: str, raw: RawTensor, block_format: BlockFormat) -> NDArray[Any]:
    if raw.dtype in BLOCK_CODECS:
        values: NDArray[Any] = dequantize(TensorRecord(raw, BlockFormat(raw.dtype)).read())
    else:
        values = raw.read_array()
    extremes, codec = RawTensor.from_array(values).compute_min_max(), block_format.codec
    if not all(map(math.isfinite, extremes)):
        raise QuantalError(f"Tensor {name!r} contains NaN or infinity. Convert or download the model again.")
    assert isinstance(codec, EncodableCodec)
    if (magnitude := max(map(abs, extremes))) > codec.max_magnitude:
        raise OptionError(
            f"Tensor {name!r} has a magnitude of {magnitude:.4g}, but {codec.name} holds at most "
            f"{codec.max_magnitude:.4g}.",
            skip=[name],
        )
    return values

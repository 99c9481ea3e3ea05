"""The reader for GGUF files, including models that are split into several."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.formulas.block_formats import BLOCK_CODECS
from quantal.models.files import CorruptFileError, FileRegion, FileSet
from quantal.models.gguf_types import compute_tensor_bytes
from quantal.models.model import ModelContents
from quantal.models.readers.gguf_header import Header, TensorInfo, read_header
from quantal.models.tensor_records import BITS, FLOATS, RawTensor, TensorRecord
from quantal.ops.arithmetic import multiply
from quantal.ops.convert import dequantize
from quantal.params import BlockFormat


def read(path: Path, files: FileSet) -> ModelContents:
    """The tensors and the metadata of a file. A weight with a separate scale tensor is multiplied by it."""
    header = read_header(files.open(path))
    tensors = locate_stored_tensors(path, files, header)
    records = {name: _create_record(raw) for name, raw in tensors.items()}
    for name, weight in tensors.items():
        scale_name = name.removesuffix(".weight") + ".scale"
        # The scale of a router multiplies its input elementwise, like the weight of a norm.
        if name.endswith(".weight") and scale_name in tensors and not name.endswith(".ffn_gate_inp.weight"):
            records[name] = _apply_scale(records[name], scale_name, tensors[scale_name])
            if not records[name].problem and weight.size:
                del records[scale_name]
    return ModelContents("GGUF", records, metadata=header)


def locate_stored_tensors(path: Path, files: FileSet, first_header: Header) -> dict[str, RawTensor]:
    """The tensors of `path` and of its later parts, exactly as they are stored."""
    parts = [(path, first_header)]
    parts += [(part, read_header(files.open(part))) for part in _list_later_parts(path, first_header)]
    tensors: dict[str, RawTensor] = {}
    for part, header in parts:
        for info, raw in zip(header.tensors, _locate_tensors(files.open(part), header), strict=True):
            if tensors.setdefault(info.name, raw) is not raw:
                raise CorruptFileError(f"It has two tensors named {info.name!r}")
    return tensors


def _list_later_parts(path: Path, metadata: Header) -> Iterator[Path]:
    """The other files of a model that llama.cpp split, if `path` is its first."""
    count = metadata.get("split.count")
    if not isinstance(count, int) or count < 2 or metadata.get("split.no"):
        return
    if (suffix := f"00001-of-{count:05}") not in path.name:
        raise QuantalError(
            f"It is the first of {count} parts, but its name lacks {suffix}, which locates the others. Rename it."
        )
    for number in range(2, count + 1):
        yield path.with_name(path.name.replace(suffix, f"{number:05}-of-{count:05}"))


def _locate_tensors(file: FileRegion, header: Header) -> list[RawTensor]:
    """The byte range of each of `header.tensors`. One of an unknown type extends to the next tensor."""
    tensors, end = {}, file.size - header.data_start
    by_offset = sorted(enumerate(header.tensors), key=lambda item: (item[1].offset, all(item[1].shape)))
    for index, info in reversed(by_offset):
        size = _compute_size(info)
        size = max(end - info.offset, 0) if size is None else size
        region = file.slice(header.data_start + info.offset, size, f"Tensor {info.name!r}")
        if info.offset + size > end or info.offset % header.alignment:
            raise CorruptFileError(
                f"Tensor {info.name!r}, at offset {info.offset:,}, overlaps the next or is not aligned"
            )
        tensors[index], end = RawTensor.from_bytes(info.name, info.dtype, info.shape, region), info.offset
    return [tensors[index] for index in range(len(tensors))]


def _compute_size(info: TensorInfo) -> int | None:
    """The size of a tensor in bytes, or None if its type is unknown."""
    codec = BLOCK_CODECS.get(info.dtype)
    if codec and (not info.shape or info.shape[-1] % codec.block_size):
        raise CorruptFileError(
            f"Tensor {info.name!r} declares shape {info.shape}, "
            f"but rows of {info.dtype} are whole blocks of {codec.block_size}"
        )
    return compute_tensor_bytes(info.dtype, info.shape) if codec or info.dtype in BITS else None


def _create_record(raw: RawTensor) -> TensorRecord:
    if raw.dtype not in BLOCK_CODECS:
        return TensorRecord.create_plain(raw)

    def create_block_record() -> TensorRecord:
        BLOCK_CODECS[raw.dtype].check_dependencies()
        return TensorRecord(raw, BlockFormat(raw.dtype))

    return TensorRecord.try_decode(raw, create_block_record)


def _apply_scale(weight: TensorRecord, scale_name: str, scale: RawTensor) -> TensorRecord:
    """A float32 record for `weight` times `scale`, which has one element, or one for each expert."""
    shape = weight.raw.shape
    if weight.problem or not weight.raw.size:
        return weight
    is_per_expert = len(shape) == 3 and scale.shape == shape[:1]
    if scale.dtype not in FLOATS or not (scale.size == 1 or is_per_expert):
        return TensorRecord(
            weight.raw,
            problem=f"Its scale tensor {scale_name!r} is {scale.dtype} of shape {scale.shape}, but a weight of shape "
            f"{shape} takes one float, or one for each expert. Use the format's own library for it.",
        )

    def compute_values() -> NDArray[Any]:
        factors = dequantize(scale.read_array(), "float32").reshape((-1, 1, 1) if is_per_expert else ())
        values: NDArray[Any] = multiply(weight.read(), factors, to="float32")
        return values

    return TensorRecord(RawTensor.from_callable("float32", shape, weight.nbytes + scale.nbytes, compute_values))

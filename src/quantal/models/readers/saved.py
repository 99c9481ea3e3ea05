"""Reads the files of `qt.save`: safetensors whose metadata says which tensors are codes, scales and zero points."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from quantal.errors import QuantalError
from quantal.models.files import CorruptFileError, parse_json_object
from quantal.models.safetensors_format import TENSORS_KEY, VERSION, VERSION_KEY
from quantal.models.tensor_records import LazyQParams, RawTensor, TensorRecord, check_size, parse_shape
from quantal.params import BlockFormat, parse_block_sizes, resolve_code_type
from quantal.spec import Spec


def create_records(tensors: dict[str, RawTensor], metadata: dict[str, str]) -> dict[str, TensorRecord]:
    if (version := metadata[VERSION_KEY]) != VERSION:
        raise QuantalError(f"It has format version {version!r:.20}, and this Quantal reads {VERSION}. Upgrade Quantal.")
    records = {name: TensorRecord.create_plain(raw) for name, raw in tensors.items()}
    for name, fields in parse_json_object(metadata.get(TENSORS_KEY, ""), TENSORS_KEY).items():
        try:
            records[name] = _parse_record(name, fields, tensors)
            for role in ("scale", "zero_point"):
                records.pop(fields.get(role), None)
        except QuantalError:
            raise
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise CorruptFileError(f"Its record of tensor {name!r} is incomplete ({error!r:.80})") from None
    return records


def _parse_record(name: str, fields: dict[str, Any], tensors: dict[str, RawTensor]) -> TensorRecord:
    codes, shape = tensors[name], parse_shape(fields["shape"], name)
    if "format" in fields:
        block_format = BlockFormat(fields["format"])
        Spec(shape, block_format)  # Checks that the rows are whole blocks.
        raw = replace(codes, dtype=block_format.name, shape=shape)
        check_size(name, "uint8", (raw.size // block_format.block_size, block_format.block_bytes), raw.nbytes)
        return TensorRecord(raw, block_format)
    block = None if fields["block"] is None else parse_block_sizes(fields["block"])
    axis = None if fields["axis"] is None else int(fields["axis"])
    limits = None if fields["limits"] is None else (int(fields["limits"][0]), int(fields["limits"][1]))
    scaling = LazyQParams(
        str(fields["dtype"]), tensors[fields["scale"]], tensors[fields["zero_point"]], axis, block, limits
    )
    dtype = resolve_code_type(scaling.dtype).name
    check_size(name, dtype, shape, codes.nbytes)
    return TensorRecord.create_quantized(replace(codes, dtype=dtype, shape=shape), scaling)

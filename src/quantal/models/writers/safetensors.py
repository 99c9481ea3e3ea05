"""Writes safetensors. The library's own writer needs every tensor in memory at once."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantal.errors import QuantalError
from quantal.models.files import MAX_HEADER_BYTES, MAX_TENSORS
from quantal.models.packing import view_as_bytes
from quantal.models.safetensors_format import DTYPES, METADATA_KEY
from quantal.models.tensor_records import BITS, MAX_ELEMENTS, MAX_RANK, count_bytes, is_supported_shape
from quantal.models.writers import WriteTask
from quantal.models.writers.atomic import WritebackFile

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if BITS[dtype] >= 8}
TORCH_METADATA = {"format": "pt"}  # transformers requires it.


def check_tensors(tasks: Sequence[WriteTask]) -> None:
    """Reject what safetensors cannot store, or `qt.load` would not read."""
    if (count := sum(len(task.tensors) for task in tasks)) > MAX_TENSORS:
        raise QuantalError(
            f"The output would have {count:,} tensors, including scales, and qt.load reads at most {MAX_TENSORS:,}. "
            "Split the model."
        )
    for name, (dtype, shape) in (item for task in tasks for item in task.tensors.items()):
        if name == METADATA_KEY:
            raise QuantalError(f"A tensor is named {METADATA_KEY!r}, which safetensors reserves. Rename it.")
        if dtype not in DTYPE_NAMES:
            raise QuantalError(f"Tensor {name!r} has dtype {dtype}, which safetensors does not support. Convert it.")
        check_shape(name, shape)


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if not is_supported_shape(shape):
        raise QuantalError(
            f"Tensor {name!r} has shape {shape}, and qt.load reads at most {MAX_RANK} axes and "
            f"{MAX_ELEMENTS:,} elements. Reshape it."
        )


def write_safetensors(path: Path, tasks: Sequence[WriteTask], metadata: dict[str, str]) -> None:
    check_tensors(tasks)
    tensors = {name: tensor for task in tasks for name, tensor in task.tensors.items()}
    # Wider dtypes come first, so that each tensor is aligned without padding, which the format forbids.
    offsets, end = {}, 0
    for name in sorted(tensors, key=lambda name: -BITS[tensors[name].dtype]):
        offsets[name] = [end, end := end + count_bytes(*tensors[name])]
    fields: dict[str, Any] = {METADATA_KEY: metadata} | {
        name: {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets[name]}
        for name, (dtype, shape) in tensors.items()
    }
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)
    if len(header) > MAX_HEADER_BYTES:
        raise QuantalError(
            f"The header takes {len(header):,} bytes, and safetensors' limit is {MAX_HEADER_BYTES:,}. "
            "Write fewer tensors."
        )

    with WritebackFile(path) as file:
        data_start = file.write(struct.pack("<Q", len(header)) + header)
        for task in tasks:
            for name, chunk in task.generate_chunks():
                file.seek(data_start + offsets[name][0])
                offsets[name][0] += file.write(view_as_bytes(chunk).data)
    assert all(position == end for position, end in offsets.values()), "The chunk sizes differ from the tensor sizes."

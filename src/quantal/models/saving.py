"""qt.save: QTensors and arrays in one safetensors file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quantal.arrays import to_numpy
from quantal.errors import QuantalError
from quantal.models.files import FileSet
from quantal.models.loading import parse_path
from quantal.models.names import NameAllocator
from quantal.models.safetensors_format import TENSORS_KEY, VERSION, VERSION_KEY
from quantal.models.writers import WriteTask
from quantal.models.writers.atomic import stage_output
from quantal.models.writers.safetensors import check_shape, write_safetensors
from quantal.params import ARM_ASYMMETRIC, BlockFormat
from quantal.tensor import QTensor

_ARM_SCHEME_NAMES = {dtype: name for name, dtype in ARM_ASYMMETRIC.items()}


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any], *, force: bool = False) -> None:
    """Write QTensors and arrays to a safetensors file, from which `qt.load` restores them with their parameters.

    The write is atomic, and is synced to the disk. A replaced file keeps its permissions, and if `path` is a symbolic
    link, its target is replaced.

    Args:
        path: The file to write.
        tensors: A mapping from names to QTensors or arrays, such as a dict or a loaded Model.
        force: Whether to replace a file that `qt.save` did not write.

    Raises:
        QuantalError: A name or a dtype cannot be stored, or `path` cannot be written. The old file is unchanged.
    """
    target = parse_path(path)
    if not isinstance(tensors, Mapping):
        raise QuantalError(f"tensors is a {type(tensors).__name__}. Pass a dict of names to QTensors or arrays.")
    if os.path.isdir(target):
        raise QuantalError(f"path {str(target)!r} is a directory. Pass the name of a file.")
    if not force and os.path.lexists(target) and not _is_replaceable(target):
        raise QuantalError(f"{str(target)!r} exists, and qt.save did not write it. Pass force=True to replace it.")

    allocator, arrays, records = NameAllocator(reserved=tensors), {}, {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name.encode(errors="replace").decode() != name:
            raise QuantalError(f"tensors has the key {name!r:.80}. A tensor's name must be a string of Unicode text.")
        arrays[name] = to_numpy(tensor.codes if isinstance(tensor, QTensor) else tensor)
        if isinstance(tensor, QTensor):
            check_shape(name, tensor.shape)
            records[name], parameters = _describe_tensor(tensor)
            for role, values in parameters.items():
                records[name][role] = key = _allocate_parameter_name(f"{name}.{role}", tensors, allocator)
                arrays[key] = values
    tasks = [WriteTask.from_array(name, array) for name, array in arrays.items()]
    with stage_output(target, replace=True) as temporary_path:
        write_safetensors(temporary_path, tasks, {VERSION_KEY: VERSION, TENSORS_KEY: json.dumps(records)})


def _allocate_parameter_name(name: str, tensors: Mapping[str, Any], allocator: NameAllocator) -> str:
    key = allocator.claim(name)
    return allocator.claim(name) if key in tensors else key


def _is_replaceable(path: Path) -> bool:
    """Whether `qt.save` wrote the file, it is empty like a new temporary file, or `path` is a dangling link."""
    from quantal.models.readers.safetensors import read_file  # Like every reader, it is imported on first use.

    try:
        return not path.stat().st_size or VERSION_KEY in read_file(path, FileSet())[1]
    except (OSError, QuantalError) as error:
        return isinstance(error, FileNotFoundError)


def _describe_tensor(tensor: QTensor) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """A tensor's metadata record, and the arrays that are stored with its codes."""
    params = tensor.params
    if isinstance(params, BlockFormat):
        return {"format": params.name, "shape": tensor.shape}, {}
    params = params.to_host()
    scheme, (scale, zero_point) = params.scheme, params.arrays
    # Only Arm's scheme names allow a zero point outside the range of the codes.
    dtype = params.dtype if scheme.zero_point_fits else _ARM_SCHEME_NAMES[scheme.dtype]
    record = {"dtype": dtype, "shape": tensor.shape, "axis": params.axis, "block": params.block}
    return record | {"limits": scheme.code_range}, {"scale": scale, "zero_point": zero_point}

"""Writes NumPy's .npz. np.savez needs every tensor in memory at once."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantal.errors import QuantalError
from quantal.models.names import NameAllocator
from quantal.models.packing import view_as_bytes
from quantal.models.writers import WriteTask
from quantal.models.writers.atomic import WritebackFile

# Characters that would make a name a path outside the archive or truncate it, and the suffix that np.load removes.
UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\\]|^/|(?<=^[A-Za-z]):|(?:^|(?<=/))\.(?=\.(?:/|$))|\.(?=npy$)")
MAX_NAME_BYTES = 65_000  # ZIP stores the length in 16 bits.


def write_npz(path: Path, tasks: Sequence[WriteTask]) -> None:
    """Each task must hold one tensor."""
    names = [name for task in tasks for name in task.tensors]
    allocator = NameAllocator(reserved=names)
    keys = {name: allocator.claim(name) for name in names if not UNSAFE_CHARACTERS.search(name)}
    with WritebackFile(path) as file, zipfile.ZipFile(file, "w") as archive:
        for task in tasks:
            ((name, (dtype, shape)),) = task.tensors.items()
            key = keys.get(name) or allocator.claim(escape_member_name(name))
            if len(key.encode()) > MAX_NAME_BYTES:
                raise QuantalError(f"The name {name!r:.80}... is too long for a ZIP archive. Write .safetensors.")
            if not hasattr(np, dtype):
                raise QuantalError(f"An .npz file cannot hold {dtype}. Write .safetensors, or choose another dtype.")
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for _, chunk in task.generate_chunks():
                    member.write(view_as_bytes(chunk).data)


def escape_member_name(name: str) -> str:
    """Percent-encode the characters of `name` that are unsafe in an archive.

    >>> escape_member_name("conv/weights;1"), escape_member_name("/../x.npy")
    ('conv/weights;1', '%2F%2E./x%2Enpy')
    """
    return UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", name)

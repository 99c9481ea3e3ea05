"""NumPy's .npz as a model of plain arrays, so that `quantal compare` can read what `quantal dequantize` writes."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.models.files import CorruptFileError, FileRegion, FileSet, check_tensor_count
from quantal.models.model import Model, ModelContents
from quantal.models.tensor_records import BITS, RawTensor, TensorRecord, check_size, parse_shape

# What zipfile and NumPy's header parser raise for invalid data.
FORMAT_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, TokenError),
)


@contextmanager
def open_npz(path: Path) -> Iterator[Model]:
    """Yield a Model whose arrays are read on demand. Pickled object arrays are listed as problems and never loaded."""
    files = FileSet()
    try:
        file = files.open(path)
        with _translate_errors(file):
            archive = zipfile.ZipFile(path)
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            check_tensor_count(len(members))
            records = {member.filename[:-4]: _create_record(file, archive, member) for member in members}
    except QuantalError as error:
        raise QuantalError(f"Cannot load {str(path)!r}: {error}") from None
    with archive:
        yield Model(path, ModelContents("NPZ", records), files)


@contextmanager
def _translate_errors(file: FileRegion) -> Iterator[None]:
    try:
        yield
    except QuantalError:
        raise
    except FORMAT_ERRORS as error:
        file.slice(0, 0, "").read()  # Raises FileChangedError if that is the cause.
        raise CorruptFileError(f"It is not a valid .npz file ({error!s:.200})") from None


def _create_record(file: FileRegion, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> TensorRecord:
    with archive.open(member) as stream:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        dimensions, _, dtype = read_header(stream)
        size = member.file_size - stream.tell()
    shape = parse_shape(dimensions, member.filename)
    check_size(member.filename, dtype.name, shape, size)
    if dtype.name not in BITS:
        return TensorRecord.create_plain(RawTensor(dtype.name, shape, size, file.read))
    read_array = partial(_read_array, file, archive, member)
    return TensorRecord.create_plain(RawTensor.from_callable(dtype.name, shape, size, read_array))


def _read_array(file: FileRegion, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with _translate_errors(file), archive.open(member) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)

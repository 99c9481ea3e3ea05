"""ONNX's stored tensors: raw, in typed fields, in external files, or sparse."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.models.files import CorruptFileError, FileSet, resolve_data_file
from quantal.models.packing import view_as_bytes
from quantal.models.readers.layouts import densify_sparse
from quantal.models.tensor_records import BITS, RawTensor, check_size, count_bytes, is_integer, parse_shape

DTYPES = dict(
    enumerate(
        (
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "float64"),
            *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"),
            *("float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
            *("float6_e2m3fn", "float6_e3m2fn"),
        ),
        start=1,
    )
)
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
# The field and item type of a tensor without raw_data. Every other dtype has its bits in int32_data.
TYPED_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", "f4")),
    **dict.fromkeys(("float64", "complex128"), ("double_data", "f8")),
    **{"int64": ("int64_data", "i8"), "uint64": ("uint64_data", "u8"), "uint32": ("uint64_data", "u4")},
}


def get_dtype_name(type_number: int) -> str:
    return DTYPES.get(type_number, f"ONNX type {type_number}")


def read_dense_tensor(tensor: Any, name: str, model_path: Path, files: FileSet) -> RawTensor:
    """Describe a TensorProto without decoding its data."""
    dtype, shape = get_dtype_name(tensor.data_type), parse_shape(tensor.dims, name)
    if tensor.data_location == tensor.EXTERNAL:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file = files.open(resolve_data_file(model_path, fields.get("location", "")))
        try:
            offset, size = int(fields.get("offset", 0)), int(fields.get("length", 0))
        except ValueError:
            raise CorruptFileError(f"The offset or length of tensor {name!r} is not an integer") from None
        size = size or (count_bytes(dtype, shape) if dtype in BITS else 0)
        region = file.slice(offset, size, f"Tensor {name!r}, in {fields['location']!r},")
        return RawTensor.from_bytes(name, dtype, shape, region)
    if tensor.HasField("raw_data") or dtype not in BITS:
        check_size(name, dtype, shape, size := len(tensor.raw_data))
        return RawTensor(dtype, shape, size, lambda: np.frombuffer(tensor.raw_data, np.uint8))

    field, item_type = TYPED_FIELDS.get(dtype, ("int32_data", f"u{max(BITS[dtype] // 8, 1)}"))
    values = getattr(tensor, field)
    size = len(values) * np.dtype(item_type).itemsize
    if BITS[dtype] == 6:  # These have one element in each item, unlike the packed 2-bit and 4-bit types.
        check_size(name, "uint8", shape, size)
        return RawTensor.from_callable(dtype, shape, size, lambda: np.array(values).astype(np.uint8))
    check_size(name, dtype, shape, size)
    return RawTensor(dtype, shape, size, lambda: view_as_bytes(np.array(values).astype(item_type)))


def densify_tensor(values: RawTensor, indices: RawTensor, shape: tuple[int, ...]) -> RawTensor:
    """Expand a SparseTensorProto, whose `indices` are flat or have one column for each axis."""

    def compute_positions() -> NDArray[Any]:
        try:
            if not is_integer(indices.dtype):
                raise ValueError(indices.dtype)
            array = indices.read_array()
            return array.reshape(-1) if array.ndim < 2 else np.ravel_multi_index(tuple(array.T), shape).ravel()
        except (TypeError, ValueError):
            raise CorruptFileError(f"Its sparse indices do not fit shape {shape}") from None

    return densify_sparse(values, shape, compute_positions)

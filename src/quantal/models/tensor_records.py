"""The format-neutral records that readers produce: raw tensors, and their quantization parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import CODE_TYPES, DTYPES_BY_NAME, DType, get_numpy_dtype
from quantal.errors import QuantalError
from quantal.models.files import PAGE_BYTES, Bytes, CorruptFileError, FileChangedError, FileRegion
from quantal.models.packing import pack_bits, unpack_bits, view_as_bytes
from quantal.params import BlockFormat, QParams, check_grid, compute_grid_shape, parse_block_sizes, resolve_code_type
from quantal.tensor import QTensor

MAX_RANK = 32
MAX_ELEMENTS = 2**48

# The width of each dtype that files contain, by its name in NumPy, ml_dtypes or Quantal.
BITS: dict[str, int] = {
    **{name: dtype.bits for name, dtype in DTYPES_BY_NAME.items()},
    "bool": 8,  # Files store one in each byte.
    # The dtypes that the operators do not accept.
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (1, 2, 3, 5, 6, 7)},
    **{"float8_e4m3fnuz": 8, "float8_e5m2fnuz": 8, "float6_e2m3fn": 6, "float6_e3m2fn": 6},
    **{"complex64": 64, "complex128": 128},
}
FLOATS = ("bfloat16", "float16", "float32", "float64")
_CODE_TYPES = {dtype.name for dtype in CODE_TYPES}


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint")) and dtype in BITS


def count_bytes(dtype: str, shape: Sequence[int]) -> int:
    return (math.prod(shape) * BITS[dtype] + 7) // 8


def is_supported_shape(shape: Sequence[int]) -> bool:
    is_bounded = len(shape) <= MAX_RANK and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    return is_bounded and min(shape, default=0) >= 0


def parse_shape(dimensions: Any, name: str) -> tuple[int, ...]:
    """Validate the shape that a file declares for the tensor `name`."""
    if len(dimensions) > MAX_RANK:
        raise CorruptFileError(f"Tensor {name!r} declares {len(dimensions):,} axes, and the limit is {MAX_RANK}")
    shape = tuple(map(int, dimensions))
    if not is_supported_shape(shape):
        raise CorruptFileError(f"Tensor {name!r} declares the invalid shape {shape}")
    return shape


def _create_fetch(data: Bytes | FileRegion) -> Callable[[], Bytes]:
    return data if isinstance(data, FileRegion) else lambda: data


@dataclass(frozen=True)
class RawTensor:
    """Elements in C order. Sub-byte elements are packed from the lowest bit up, with no padding between rows."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int  # The size in the file, whose layout may differ from what `fetch` returns.
    fetch: Callable[[], Bytes]

    @classmethod
    def from_bytes(cls, name: str, dtype: str, shape: tuple[int, ...], data: Bytes | FileRegion) -> RawTensor:
        check_size(name, dtype, shape, data.size)
        return cls(dtype, shape, data.size, _create_fetch(data))

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> RawTensor:
        return cls(array.dtype.name, array.shape, array.nbytes, lambda: view_as_bytes(array))

    @classmethod
    def from_callable(
        cls, dtype: str, shape: tuple[int, ...], nbytes: int, compute: Callable[[], NDArray[Any]]
    ) -> RawTensor:
        """A tensor whose `fetch` calls `compute`, which returns one array item for each element."""

        def fetch() -> Bytes:
            if BITS[dtype] < 8:
                return pack_bits(compute().reshape(-1), BITS[dtype])
            return view_as_bytes(np.asarray(compute(), get_numpy_dtype(dtype)))

        return cls(dtype, shape, nbytes, fetch)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: int) -> RawTensor:
        if math.prod(shape) != self.size:
            raise QuantalError(f"Its parameters or codes have shape {self.shape}, expected {shape}. Export it again.")
        return self if shape == self.shape else replace(self, shape=shape)

    def prefetch(self) -> RawTensor:
        """An equal tensor for which `slice_rows` takes time proportional to the slice."""
        if isinstance(self.fetch, FileRegion):
            return self
        data = self.fetch()
        return replace(self, fetch=lambda: data)

    def buffer_reads(self) -> RawTensor:
        """An equal tensor that, if it is small, is read through the file's page buffer. For metadata and summaries."""
        if isinstance(region := self.fetch, FileRegion) and region.size < PAGE_BYTES:
            data = region.read_bytes(0, region.size, "A tensor")
            return RawTensor(self.dtype, self.shape, self.nbytes, lambda: np.frombuffer(data, np.uint8))
        return self

    def slice_rows(self, start: int, stop: int) -> RawTensor:
        """Indices `start` to `stop` of axis 0. Row `start` must begin at a byte and at a storage block."""
        source = self.fetch if isinstance(self.fetch, FileRegion) else self.fetch()
        total_bits = self.size * BITS[self.dtype] if self.dtype in BITS else source.size * 8
        start_byte = start * total_bits // (8 * self.shape[0])
        stop_byte = -(-stop * total_bits // (8 * self.shape[0]))
        rows = (
            source.slice(start_byte, stop_byte - start_byte, "A slice")
            if isinstance(source, FileRegion)
            else source[start_byte:stop_byte]
        )
        return RawTensor(self.dtype, (stop - start, *self.shape[1:]), rows.size, _create_fetch(rows))

    def read_array(self) -> NDArray[Any]:
        """The elements, with one array item for each."""
        if self.dtype not in BITS:
            raise QuantalError(f"It holds {self.dtype}, which Quantal does not decode. Use the format's own library.")
        if (bits := BITS[self.dtype]) >= 8:
            return self.fetch().view(get_numpy_dtype(self.dtype)).reshape(self.shape)
        fields = unpack_bits(self.fetch(), bits, self.size).reshape(self.shape)
        if self.dtype.startswith("int"):
            return np.asarray(np.asarray(fields << 8 - bits).view(np.int8) >> 8 - bits)
        return fields if self.dtype.startswith("uint") else fields.view(get_numpy_dtype(self.dtype))

    def compute_min_max(self) -> tuple[float, float]:
        """The minimum and the maximum of a non-empty tensor."""
        if self.dtype in ("bfloat16", "float16"):
            # Floats of one sign are in the order of their bits, which NumPy compares many times faster.
            bits = self.fetch().view(np.uint16)
            candidates = np.array([bits.min(), bits.max()])
            if candidates[1] >> 15:
                candidates = np.append(candidates, bits.view(np.int16).max().astype(np.uint16))
            values = (
                candidates.view(np.float16)
                if self.dtype == "float16"
                else (candidates.astype("u4") << 16).view(np.float32)
            )
        else:
            values = self.read_array()
        with np.errstate(invalid="ignore"):
            return float(values.min()), float(values.max())


@dataclass(frozen=True)
class LazyQParams:
    """A QParams whose scales and zero points have not been read yet."""

    dtype: str  # Of the codes.
    scale: RawTensor
    zero_point: RawTensor | int = 0
    axis: int | None = None
    block: tuple[int, ...] | None = None
    limits: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.scale.dtype not in BITS or "float" not in self.scale.dtype:
            raise QuantalError(f"Its scales are {self.scale.dtype}, not floats, a scheme that Quantal does not decode.")
        if self.block is not None:
            parse_block_sizes(self.block)

    @classmethod
    def create_per_axis(
        cls, dtype: str, scale: RawTensor, zero_point: RawTensor | int, axis: int | None
    ) -> LazyQParams:
        """One scale for each index of `axis`. A single scale is per tensor, regardless of `axis`."""
        if scale.size == 1:
            return cls(dtype, scale.reshape(), zero_point)
        if axis is None:
            raise QuantalError(f"It has {scale.size} scales, but its operator requires 1. Export it again.")
        return cls(dtype, scale.reshape(scale.size), zero_point, axis)

    @classmethod
    def create_per_block(
        cls, dtype: str, scale: RawTensor, zero_point: RawTensor | int, shape: tuple[int, ...], axis: int, size: int
    ) -> LazyQParams:
        """One scale for every `size` elements along `axis`."""
        if size < 1 or not -len(shape) <= axis < len(shape):
            raise CorruptFileError(f"It declares blocks of {size} along axis {axis} of shape {shape}")
        block = tuple(size if index == axis % len(shape) else 1 for index in range(len(shape)))
        return cls(dtype, scale.reshape(*compute_grid_shape(shape, block)), zero_point, block=block)

    @property
    def code_type(self) -> DType:
        """Integer widths that QParams does not support are widened to 8 bits."""
        if self.dtype not in _CODE_TYPES and is_integer(self.dtype) and BITS[self.dtype] < 8:
            return resolve_code_type(f"{self.dtype[:-1]}8")
        return resolve_code_type(self.dtype)

    def compute_scale_range(self) -> tuple[float, float] | None:
        scale_range = self.scale.buffer_reads().compute_min_max() if self.scale.size else None
        if not all(map(math.isfinite, scale_range or ())):
            raise CorruptFileError("Some of its scales are not finite")
        return scale_range

    def read_params(self) -> QParams:
        scale, zero_point = self.scale.read_array(), self.zero_point
        zero_points = zero_point.read_array() if isinstance(zero_point, RawTensor) else np.array(zero_point)
        if zero_points.size == scale.size:
            zero_points = zero_points.reshape(scale.shape)
        dtype, (low, high) = self.dtype, self.limits or (None, None)
        if BITS.get(dtype, 8) < self.code_type.bits:
            low = -(1 << BITS[dtype] - 1) if dtype.startswith("int") else 0
            dtype, high = self.code_type.name, low + (1 << BITS[dtype]) - 1
        return QParams(dtype, scale, zero_points, axis=self.axis, block=self.block, qmin=low, qmax=high)


@dataclass(frozen=True)
class TensorRecord:
    """A stored tensor. One with a `problem` is listed, but cannot be read."""

    raw: RawTensor
    scaling: LazyQParams | BlockFormat | None = None
    problem: str | None = None
    origin: str | None = None  # The name of the float tensor that was quantized, if it differs.
    is_transposed: bool = False  # Whether its last two axes are swapped relative to that float tensor.

    @classmethod
    def create_plain(cls, raw: RawTensor) -> TensorRecord:
        if raw.dtype in BITS:
            return cls(raw)
        return cls(raw, problem=f"Quantal has no decoder for {raw.dtype}. Use the format's own library for it.")

    @classmethod
    def create_quantized(cls, raw: RawTensor, scaling: LazyQParams) -> TensorRecord:
        if raw.dtype not in _CODE_TYPES and not (is_integer(raw.dtype) and BITS[raw.dtype] < 8):
            raise QuantalError(f"Quantal has no decoder for {raw.dtype} codes. Use the format's own library.")
        check_grid(raw.shape, scaling.scale.shape, scaling.axis, scaling.block)
        if raw.size and raw.shape and not scaling.scale.shape and not scaling.scale.fetch().any():
            # QParams rejects a per-tensor scale of 0, which here means all zeros. A single block is equivalent.
            scaling = replace(scaling, scale=scaling.scale.reshape(*[1] * len(raw.shape)), block=raw.shape)
        return cls(raw, scaling)

    @classmethod
    def try_decode(cls, raw: RawTensor, decode: Callable[[], TensorRecord]) -> TensorRecord:
        """The result of `decode`, or a record with its error as the `problem`, so that other tensors stay readable."""
        try:
            return decode()
        except FileChangedError:
            raise
        except QuantalError as error:
            return cls(raw, problem=str(error))

    @property
    def nbytes(self) -> int:
        """The size in the file, including scales and zero points."""
        parts = (self.scaling.scale, self.scaling.zero_point) if isinstance(self.scaling, LazyQParams) else ()
        return self.raw.nbytes + sum(part.nbytes for part in parts if isinstance(part, RawTensor))

    def read(self) -> QTensor | NDArray[Any]:
        if self.problem:
            raise QuantalError(self.problem)
        if self.scaling is None:
            return self.raw.read_array()
        if isinstance(self.scaling, BlockFormat):
            return QTensor(self.raw.fetch(), self.scaling, self.raw.shape)
        code_type = self.scaling.code_type
        if code_type.is_packed:
            return QTensor(self.raw.fetch(), self.scaling.read_params(), self.raw.shape)
        return QTensor(self.raw.read_array(), self.scaling.read_params())


def check_size(name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
    if dtype in BITS and nbytes != (expected := count_bytes(dtype, shape)):
        raise CorruptFileError(f"Tensor {name!r} has {nbytes:,} bytes, but {dtype} of shape {shape} takes {expected:,}")

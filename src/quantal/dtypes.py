"""Number formats as data. Everything else about a format is derived from these fields."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np

from quantal.errors import QuantalError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type. There is one instance for each, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    mantissa_bits: int = 0  # Stored bits only; the leading 1 is not counted.
    has_infinity: bool = True
    has_nan: bool = True  # Without an infinity, the only NaN is the code of all ones.
    has_sign: bool = True  # Whether a float has a sign bit.
    codebook: tuple[float, ...] = ()  # If not empty, the value of each code.

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_dtype, (self.name,)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_packed(self) -> bool:
        return self.bits == 4

    @property
    def size(self) -> int:
        """The number of bytes that hold one value."""
        return -(-self.bits // 8)

    @property
    def low(self) -> int:
        """The minimum integer code."""
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def high(self) -> int:
        """The maximum integer code."""
        return self.low + (1 << self.bits) - 1

    @property
    def bias(self) -> int:
        """A float's exponent bias."""
        return (1 << self.bits - self.has_sign - self.mantissa_bits - 1) - 1

    @property
    def largest_code(self) -> int:
        """The bits of a float's maximum finite value."""
        reserved = 1 << self.mantissa_bits if self.has_infinity else int(self.has_nan)
        return (1 << self.bits - self.has_sign) - 1 - reserved

    @property
    def largest(self) -> float:
        """A float's maximum finite value."""
        if self.codebook:
            return max(self.codebook)
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 + mantissa * 2.0**-self.mantissa_bits) * 2.0 ** (exponent - self.bias)


BOOL = DType("bool", "bool", 1)
INT4, INT8, INT16, INT32, INT64, INT128 = (DType(f"int{bits}", "int", bits) for bits in (4, 8, 16, 32, 64, 128))
UINT4, UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{bits}", "uint", bits) for bits in (4, 8, 16, 32, 64))
FLOAT16 = DType("float16", "float", 16, mantissa_bits=10)
BFLOAT16 = DType("bfloat16", "float", 16, mantissa_bits=7)
FLOAT32 = DType("float32", "float", 32, mantissa_bits=23)
FLOAT64 = DType("float64", "float", 64, mantissa_bits=52)
FLOAT8_E4M3FN = DType("float8_e4m3fn", "float", 8, mantissa_bits=3, has_infinity=False)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8, mantissa_bits=2)
FLOAT4_E2M1FN = DType("float4_e2m1fn", "float", 4, mantissa_bits=1, has_infinity=False, has_nan=False)
FLOAT8_E8M0FNU = DType("float8_e8m0fnu", "float", 8, has_infinity=False, has_sign=False)

# The 4-bit types of bitsandbytes. `mantissa_bits` only approximates their resolution.
_NF4_CODEBOOK = np.array([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
], np.float32)  # fmt: skip
_BNB_FP4_CODEBOOK = np.array([sign * n for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)], np.float32) / 12
NF4, BNB_FP4 = (
    DType(name, "float", 4, mantissa_bits=2, has_infinity=False, has_nan=False, codebook=tuple(codebook.tolist()))
    for name, codebook in [("nf4", _NF4_CODEBOOK), ("bnb_fp4", _BNB_FP4_CODEBOOK)]
)

FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # The smallest magnitude that rounds to infinity.

CODE_TYPES = (
    UINT8,
    INT8,
    UINT16,
    INT16,
    INT32,
    INT64,
    INT4,
    UINT4,
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT4_E2M1FN,
    NF4,
    BNB_FP4,
)
DTYPES_BY_NAME = {
    t.name: t for t in (*CODE_TYPES, BOOL, UINT32, UINT64, FLOAT8_E8M0FNU, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
}


def resolve_dtype(dtype: object) -> DType:
    """The DType for a name, a NumPy type or a PyTorch type."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "OSU":
        raise QuantalError(
            f"Got text or objects, which NumPy reads as {dtype.name!r}, in place of numbers. "
            "Pass an array, a number, or a list of numbers of up to 64 bits."
        )
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic | int | float)):
        with suppress(TypeError):  # Such as np.integer, which is abstract.
            dtype = np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES_BY_NAME:
        raise QuantalError(
            f"Got the type {name[:80]!r}, which Quantal does not have. Use one of {', '.join(DTYPES_BY_NAME)}."
        )
    return DTYPES_BY_NAME[name]


dtype_of = resolve_dtype  # Pickles of release 0.1.0 refer to it by this name.


def can_hold(array_type: DType, dtype: DType) -> bool:
    """Whether an array may hold elements of `dtype`. Not every library has fp8, so its bits may come as uint8."""
    return array_type is dtype or (array_type is UINT8 and dtype.is_float and dtype.bits == 8)


@cache
def to_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of an array that holds values of `dtype`."""
    return get_numpy_dtype("uint8" if dtype.is_packed else dtype.name)


def get_numpy_dtype(name: str) -> np.dtype[Any]:
    """One of NumPy's own types, or of those that ml_dtypes adds."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Slow to import, and most programs never need it.

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)

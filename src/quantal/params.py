"""The parameters that map codes to values: QParams, and the GGUF block formats that carry their own scales."""

from __future__ import annotations

import itertools
import math
import operator
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Any, ClassVar, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantal.arrays import Array, ArrayAdapter, to_numpy
from quantal.dtypes import (
    CODE_TYPES,
    FLOAT32,
    FLOAT32_OVERFLOW,
    INT8,
    INT16,
    INT32,
    UINT8,
    UINT16,
    DType,
    resolve_dtype,
)
from quantal.errors import QuantalError

ARM_ASYMMETRIC = {"qasymm8": UINT8, "qasymm8_signed": INT8, "qasymm16": UINT16}
ARM_SYMMETRIC = {"qsymm8": INT8, "qsymm8_per_channel": INT8, "qsymm16": INT16}
_FLOAT_TYPES = {float, np.float32, np.float64}
_FLOAT32 = np.dtype(np.float32)
_pack_scalars = struct.Struct("fi").pack  # The key of per-tensor parameters.
_serial_numbers = itertools.count()
_new = object.__new__


@dataclass(frozen=True, eq=False)
class Scheme:
    """All of a QParams but the values of its scales and zero points: the part that kernels depend on."""

    dtype: DType
    axis: int | None
    block: tuple[int, ...] | None
    grid: tuple[int, ...]  # The shape of the scales.
    zero_point_grid: tuple[int, ...]  # The same, or () if all scales share one zero point.
    zero_point_dtype: DType  # int32, or float32 where one is fractional.
    zero_point_fits: bool  # Whether every zero point is in the type's range. Arm's scheme names allow any int32.
    code_range: tuple[int, int] | None  # (qmin, qmax), if that is narrower than the type's range.
    has_zero_scale: bool = False  # True if a scale may be 0. Testing for that in every kernel would cost 10%.
    has_bounded_scales: bool = False  # True only if every abs(scale) is in [2^-60, 2^60]; enables division fast paths.
    adapter: ArrayAdapter | None = None  # Set if kernels write the values, unchecked, into arrays of this adapter.

    @property
    def holds_for_subsets(self) -> bool:
        """Whether any subset of the scales and zero points has this scheme too, apart from its grid."""
        return self.zero_point_fits and self.zero_point_dtype is INT32 and not self.has_zero_scale

    def check_fits(self, shape: tuple[int, ...]) -> None:
        check_grid(shape, self.grid, self.axis, self.block)


def check_axis(shape: tuple[int, ...], axis: int) -> None:
    if not -len(shape) <= axis < len(shape):
        raise QuantalError(f"Got axis={axis}, but shape {shape} has {len(shape)} axes. Pass the index of one of them.")


def compute_grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The number of blocks along each axis."""
    if len(block) != len(shape):
        raise QuantalError(f"Got block={block} for shape {shape}. Give one block size for each axis.")
    return tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))


def check_grid(shape: tuple[int, ...], grid: tuple[int, ...], axis: int | None, block: tuple[int, ...] | None) -> None:
    """Raise unless scales of shape `grid` describe a tensor of `shape`."""
    if axis is not None:
        check_axis(shape, axis)
        if shape[axis] != grid[0]:
            raise QuantalError(
                f"Got {grid[0]} scales, but axis {axis} of {shape} has {shape[axis]} channels. "
                f"Pass {shape[axis]} scales, or set axis= to the dimension that your scales describe."
            )
    elif block is not None and (blocks := compute_grid_shape(shape, block)) != grid:
        raise QuantalError(
            f"Got scales of shape {grid}, but shape {shape} has {blocks} blocks of {block}. "
            "Pass one scale for each block."
        )


# Equal schemes are one object, which is hashed by identity. An evicted one only costs a cache miss.
intern_scheme = lru_cache(maxsize=4096)(Scheme)


@lru_cache(maxsize=1024)
def replace_granularity(
    scheme: Scheme, axis: int | None, block: tuple[int, ...] | None, grid: tuple[int, ...]
) -> Scheme:
    """The scheme of the same values, or of a subset of them, in another grid."""
    fields = scheme.dtype, axis, block, grid, grid if scheme.zero_point_grid else (), scheme.zero_point_dtype
    flags = scheme.zero_point_fits, scheme.code_range, scheme.has_zero_scale, scheme.has_bounded_scales
    return intern_scheme(*fields, *flags, scheme.adapter) if scheme.adapter else intern_scheme(*fields, *flags)


@final
class QParams:
    """value = (code - zero_point) * scale, with one scale for the tensor, each index of `axis`, or each `block`.

    Immutable, hashable and picklable. `copy.replace` makes a modified copy.

    Args:
        dtype: The code type, such as "int8", or one of Arm's scheme names.
        scale: A finite number, or an array with one for each channel or block.
        zero_point: One number, or one for each scale.
        axis: The axis that has one scale for each index.
        block: The shape of the blocks that have one scale each.
        qmin: The minimum code that quantizing produces, if it is above the type's.
        qmax: The maximum code that quantizing produces, if it is below the type's.

    Raises:
        QuantalError: If a value is out of range, or the shapes of `scale` and `zero_point` do not match.

    >>> QParams("int8", scale=0.02, zero_point=-3)
    QParams('int8', scale=0.02, zero_point=-3)
    >>> QParams("qsymm8_per_channel", scale=[0.5, 2], axis=0).scale.tolist()
    [0.5, 2.0]
    """

    # The internal interface: these attributes and `to_host`.
    __slots__ = ("arrays", "cached_tensors", "key", "scheme")
    arrays: tuple[Array, Array]  # Scales and zero points as kernels read them: NumPy's, unless `scheme.adapter` is set.
    cached_tensors: tuple[Array, ...]  # `arrays` in PyTorch. Unset until a custom operator needs them.
    key: Hashable  # Equal keys and schemes imply equal values: their bytes if per tensor, else a serial number.
    scheme: Scheme

    def __new__(
        cls,
        dtype: object,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        *,
        axis: int | None = None,
        block: Sequence[int] | None = None,
        qmin: float | None = None,
        qmax: float | None = None,
    ) -> QParams:
        if type(scale) in _FLOAT_TYPES and type(zero_point) is int and axis is block is qmin is qmax is None:
            number: Any = scale
            cached = _find_per_tensor_scheme(dtype, zero_point) if type(dtype) is str else None
            if cached and is_bounded_scale(abs(float(number))):  # A fast path that skips the array checks.
                params, key = _new(cls), _pack_scalars(number, zero_point)
                params.scheme, params.arrays, params.key = cached[0], (np.asarray(number, _FLOAT32), cached[1]), key
                return params
        name = dtype.lower() if isinstance(dtype, str) else dtype
        code_type = resolve_code_type(name)
        axis, sizes = parse_granularity(axis, block)
        scales = _check_scales(scale, axis, sizes)
        zero_points = _check_zero_points(zero_point, scales.shape, code_type, str(name))
        return assemble(code_type, scales, zero_points, axis, sizes, parse_code_range(code_type, qmin, qmax))

    @property
    def dtype(self) -> str:
        """The name of the code type."""
        return self.scheme.dtype.name

    @property
    def scale(self) -> NDArray[np.float32]:
        """A read-only float32 array, or a NumPy scalar if there is one scale for the tensor."""
        scale: NDArray[np.float32] = self.to_host().arrays[0][()]
        if scale.ndim:
            scale.setflags(write=False)
        return scale

    @property
    def zero_point(self) -> Any:
        """A number, or a read-only array in the shape of `scale`."""
        grid, zero_point = self.scheme.grid, self.to_host().arrays[1]
        return np.broadcast_to(zero_point, grid) if grid else zero_point.item()

    @property
    def axis(self) -> int | None:
        return self.scheme.axis

    @property
    def block(self) -> tuple[int, ...] | None:
        return self.scheme.block

    @property
    def qmin(self) -> float:
        """The minimum code that quantizing produces."""
        dtype = self.scheme.dtype
        return -dtype.largest if dtype.is_float else (self.scheme.code_range or (dtype.low, 0))[0]

    @property
    def qmax(self) -> float:
        """The maximum code that quantizing produces."""
        dtype = self.scheme.dtype
        return dtype.largest if dtype.is_float else (self.scheme.code_range or (0, dtype.high))[1]

    def to_host(self) -> QParams:
        """These parameters in NumPy arrays. Values that a kernel computed are downloaded and checked by each call."""
        scheme = self.scheme
        if scheme.adapter is None:
            return self
        scale, zero_point = (np.array(scheme.adapter.to_numpy(array)) for array in self.arrays)
        if not np.isfinite(scale).all():
            raise QuantalError(
                "The scales were computed from data that holds NaN or infinity. Replace those values in the input."
            )
        return assemble(scheme.dtype, scale, zero_point, scheme.axis, scheme.block, scheme.code_range)

    def _get_comparison_key(self) -> tuple[object, ...]:
        params = self.to_host()
        scheme, (scale, zero_point) = params.scheme, params.arrays
        values = scale.tobytes(), np.broadcast_to(zero_point, scheme.grid).tobytes() if scheme.grid else params.key
        return scheme.dtype, scheme.axis, scheme.block, scheme.grid, scheme.code_range, scheme.zero_point_dtype, *values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QParams) and self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def __replace__(self, /, **changes: Any) -> QParams:
        scale, zero_point = self.to_host().arrays
        fields = {"dtype": self._get_type_name(), "scale": scale, "zero_point": _collapse_uniform(zero_point)}
        fields |= {"axis": self.axis, "block": self.block}
        if self.scheme.code_range:
            fields |= {"qmin": self.qmin, "qmax": self.qmax}
        return QParams(**fields | changes)

    def _get_type_name(self) -> str:
        """Only one of Arm's scheme names accepts a zero point that is not a code."""
        arm_names = (name for name, dtype in ARM_ASYMMETRIC.items() if dtype is self.scheme.dtype)
        return self.dtype if self.scheme.zero_point_fits else next(arm_names, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return assemble, (self.scheme.dtype, *self.to_host().arrays, self.axis, self.block, self.scheme.code_range)

    def __repr__(self) -> str:
        scheme, (scale, zero_point) = self.scheme, self.to_host().arrays
        fields = [repr(self._get_type_name()), f"scale={_format_array(scale)}"]
        fields.append(f"zero_point={_format_array(_collapse_uniform(zero_point))}")
        fields += [f"{key}={value}" for key in ("axis", "block") if (value := getattr(self, key)) is not None]
        if scheme.code_range:
            fields.append(f"qmin={self.qmin}, qmax={self.qmax}")
        return f"QParams({', '.join(fields)})"


@lru_cache(maxsize=1024)
def _find_per_tensor_scheme(name: str, zero_point: int) -> tuple[Scheme, NDArray[np.int32]]:
    """The scheme for a bounded scale, and the zero point as an array."""
    example = QParams(name, 1, zero_point)
    return example.scheme, example.arrays[1]


@dataclass(frozen=True)
class BlockFormat:
    """One of GGUF's formats, whose scales sit inside the bytes of each block.

    >>> BlockFormat("Q4_K").block_bytes
    144
    """

    name: str
    arrays: ClassVar[tuple[()]] = ()  # The internal interface of QParams.
    key: ClassVar[None] = None

    def __post_init__(self) -> None:
        codecs = _load_block_codecs()
        if not isinstance(self.name, str) or self.name.upper() not in codecs:
            raise QuantalError(f"Quantal has no decoder for the format {self.name!r}. It has {', '.join(codecs)}.")
        object.__setattr__(self, "name", self.name.upper())

    @property
    def codec(self) -> Any:
        """The format's `BlockCodec`: its layout, decoder and encoder. Part of the internal interface."""
        return _load_block_codecs()[self.name]

    @property
    def scheme(self) -> BlockFormat:
        """The format itself, since it has no scale arrays."""
        return self

    @property
    def block_size(self) -> int:
        """The number of values in a block."""
        return int(self.codec.block_size)

    @property
    def block_bytes(self) -> int:
        return int(self.codec.block_bytes)


# torch.compile traces through functools.cache and cannot trace import_module, so the cache is explicit.
_block_codecs: Any = None


def _load_block_codecs() -> Any:
    """The registry of block formats. Its records contain formulas, so it is in a higher layer and loaded by name."""
    global _block_codecs
    if _block_codecs is None:
        _block_codecs = import_module("quantal.formulas.block_formats").BLOCK_CODECS
    return _block_codecs


def assemble(
    dtype: DType,
    scale: NDArray[np.float32],
    zero_point: NDArray[Any],
    axis: int | None,
    block: tuple[int, ...] | None,
    code_range: tuple[int, int] | None,
) -> QParams:
    """A QParams from parts that are known to be valid, and that nothing else writes to."""
    low, high = _find_extremes(zero_point)
    if low == high and zero_point.ndim:
        zero_point = np.array(low, zero_point.dtype)
    is_fractional = zero_point.dtype.kind == "f" and bool((zero_point % 1).any())
    scale = _convert_to_writable(scale, np.float32)
    zero_point = _convert_to_writable(zero_point, np.float32 if is_fractional else np.int32)
    fits = dtype.low <= low and high <= dtype.high
    min_scale, max_scale = _find_extremes(np.abs(scale)) if scale.ndim else (abs(scale.item()),) * 2
    zero_point_dtype = FLOAT32 if is_fractional else INT32
    scheme = intern_scheme(
        dtype,
        axis,
        block,
        scale.shape,
        zero_point.shape,
        zero_point_dtype,
        fits,
        code_range,
        min_scale == 0,
        is_bounded_scale(min_scale) and is_bounded_scale(max_scale),
    )
    return create_params(scheme, scale, zero_point)


def _convert_to_writable(values: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    """A C-contiguous array. It is never written to, but torch.compile rejects a read-only one as a graph input."""
    array = np.asarray(values, dtype, order="C")
    return array if array.flags.writeable else array.copy()


def _collapse_uniform(zero_point: NDArray[Any]) -> NDArray[Any]:
    """Return `zero_point`, as a zero-dimensional array if all its values are equal."""
    low, high = _find_extremes(zero_point)
    return np.array(low, zero_point.dtype) if low == high else zero_point


def is_bounded_scale(magnitude: float) -> bool:
    return 2.0**-60 <= magnitude <= 2.0**60


def create_params(scheme: Scheme, scale: Array, zero_point: Array) -> QParams:
    """A QParams from arrays that match `scheme` exactly, and that nothing else writes to. Nothing is checked."""
    params = _new(QParams)
    params.scheme, params.arrays = scheme, (scale, zero_point)
    params.key = next(_serial_numbers) if scheme.grid or scheme.adapter else scale.tobytes() + zero_point.tobytes()
    return params


def resolve_code_type(name: object) -> DType:
    """The code type for a type or for one of Arm's scheme names."""
    arm_type = (ARM_ASYMMETRIC.get(name.lower()) or ARM_SYMMETRIC.get(name.lower())) if isinstance(name, str) else None
    try:
        dtype = arm_type or resolve_dtype(name)
    except QuantalError:
        dtype = None
    if dtype not in CODE_TYPES:
        names = ", ".join([*map(str, CODE_TYPES), *ARM_ASYMMETRIC, *ARM_SYMMETRIC])
        raise QuantalError(f"dtype is {name!r:.80}, which is not a code type. Use one of {names}.")
    return dtype


def parse_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise QuantalError(f"Got {value!r} for {name}, which is not an integer. Pass an int.") from None


def parse_granularity(axis: object, block: object) -> tuple[int | None, tuple[int, ...] | None]:
    """Validate axis= and block=."""
    if axis is not None and block is not None:
        raise QuantalError(
            "Got both axis= and block=. Pass axis= for a scale per channel, or block= for one per block."
        )
    return None if axis is None else parse_integer(axis, "axis"), None if block is None else parse_block_sizes(block)


def parse_block_sizes(block: object) -> tuple[int, ...]:
    sizes = tuple(parse_integer(size, "a block size") for size in block) if isinstance(block, tuple | list) else ()
    if not sizes or not all(0 < size < 2**62 for size in sizes):
        raise QuantalError(f"Got block={block!r}. Pass a positive size for each axis, as in block=(1, 32).")
    return sizes


def parse_code_range(dtype: DType, qmin: float | None, qmax: float | None) -> tuple[int, int] | None:
    """The minimum and maximum codes, or None where they are the type's own."""
    if qmin is None and qmax is None:
        return None
    if dtype.is_float:
        if isinstance(qmin, float) and isinstance(qmax, float) and -qmin == qmax == dtype.largest:
            return None  # The values of another QParams' qmin and qmax.
        raise QuantalError(f"Got qmin= or qmax= for {dtype}, but they narrow integer codes only. Omit them.")
    low = dtype.low if qmin is None else parse_integer(qmin, "qmin")
    high = dtype.high if qmax is None else parse_integer(qmax, "qmax")
    if not dtype.low <= low <= high <= dtype.high:
        raise QuantalError(
            f"Got qmin={low} and qmax={high}. For {dtype}, keep {dtype.low} <= qmin <= qmax <= {dtype.high}."
        )
    return None if (low, high) == (dtype.low, dtype.high) else (low, high)


def _format_array(values: NDArray[Any]) -> str:
    """Format `values` on one line, with enough digits to identify each float32."""
    return " ".join(np.array2string(values, separator=", ", threshold=6, formatter={"all": str}).split())


def _find_extremes(values: NDArray[Any]) -> tuple[Any, Any]:
    if values.size > 1:
        return values.min().item(), values.max().item()
    value = values.item() if values.size else 0
    return value, value


def _convert_numbers(values: ArrayLike, name: str) -> NDArray[Any]:
    array = to_numpy(values)
    if array.dtype.kind not in "iuf" and not np.can_cast(array.dtype, np.float32):
        raise QuantalError(f"Got {values!r:.80} as the {name}. Pass a real number, or an array of them.")
    return array


def _check_scales(scale: ArrayLike, axis: int | None, block: tuple[int, ...] | None) -> NDArray[np.float32]:
    values = _convert_numbers(scale, "scale")
    for extreme in _find_extremes(values if values.dtype.kind in "iuf" else values.astype(np.float32)):
        if not abs(extreme) < FLOAT32_OVERFLOW:
            raise QuantalError(f"Got a scale of {extreme}, which is not finite in float32. Pass finite scales.")
    scales = values.astype(np.float32, order="C")
    if axis is None and block is None:
        if scales.size != 1:
            raise QuantalError(f"Got {scales.size} scales but neither axis= nor block=. Pass one of those options.")
        if scales.tobytes() in (b"\0\0\0\0", b"\0\0\0\x80"):
            raise QuantalError(
                'Got a per-tensor scale of 0, which runtimes report for "not quantized" and for per-channel tensors. '
                "Use the array as it is, or pass its per-channel scales with axis=."
            )
        return scales.reshape(())
    if scales.ndim != (rank := 1 if block is None else len(block)):
        option = f"axis={axis}" if block is None else f"block={block}"
        raise QuantalError(f"Got scales of shape {scales.shape} with {option}. Pass a {rank}-dimensional array.")
    return scales


def _check_zero_points(zero_point: ArrayLike, grid: tuple[int, ...], dtype: DType, name: str) -> NDArray[Any]:
    values = _convert_numbers(zero_point, "zero point")
    points = values.copy() if values.dtype.kind in "iu" else _round_zero_points(values)
    if points.size == 1:
        points = points.reshape(())
    elif points.shape != grid:
        raise QuantalError(f"Got zero points of shape {points.shape} for scales of shape {grid}. Pass one for each.")
    limits = INT32 if name in ARM_ASYMMETRIC or dtype.bits > 32 else dtype
    for extreme in _find_extremes(points):
        if extreme and (name in ARM_SYMMETRIC or dtype.is_float):
            raise QuantalError(f"Got a zero point of {extreme}, but {name} is symmetric. Omit zero_point.")
        if not math.isfinite(extreme) or not limits.low <= extreme <= limits.high:
            raise QuantalError(
                f"Got a zero point of {extreme}, outside the range of {limits}, {limits.low} to {limits.high}. "
                "Check that the code type has the right sign and width."
            )
    return points


def _round_zero_points(values: NDArray[Any]) -> NDArray[np.float64]:
    """Round fractional zero points to float32. One that becomes an integer is then added after rounding."""
    with np.errstate(all="ignore"):
        exact, rounded = values.astype(np.float64), values.astype(np.float32)
        points = np.asarray(np.where(exact == np.floor(exact), exact, rounded) + 0.0)  # -0 becomes 0.
        if (is_inexact := points != rounded).any() and (points % 1 > 0).any():
            raise QuantalError(
                f"zero_point {points[is_inexact][0]} is inexact in float32, which is required if any zero point is "
                "fractional. Pass only integer zero points, or use a separate QParams for those channels."
            )
    return points

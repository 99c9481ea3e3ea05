"""QTensor: codes together with the parameters that give them their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, SupportsIndex, TypeVar, final

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Array, ArrayAdapter, Layout, compute_dense_strides, normalize_array, to_numpy
from quantal.dtypes import UINT8, DType, can_hold, to_numpy_dtype
from quantal.errors import QuantalError
from quantal.numpy_functions import call_numpy_function, get_operator
from quantal.packed_codes import (
    NIBBLES,
    check_packed_shape,
    check_whole_blocks,
    compute_packed_size,
    get_packing,
    pack_nibbles,
    repack_view,
)
from quantal.params import BlockFormat, QParams, Scheme, parse_integer
from quantal.reshaping import (
    are_params_equivalent,
    parse_new_shape,
    parse_permutation,
    reshape_params,
    transpose_params,
)
from quantal.slicing import (
    View,
    align_blocks,
    create_row_selector,
    index_params,
    parse_index,
    slice_packed,
    slice_params,
)

__all__ = [
    "NIBBLES",
    "QTensor",
    "TensorDescriptor",
    "check_packed_shape",
    "compute_packed_size",
    "create_layout_change_error",
    "describe_array",
    "describe_contiguous",
    "get_packing",
    "pack_nibbles",
    "parse_tensor_shape",
    "wrap_storage",
]

if TYPE_CHECKING:
    import typing_extensions  # Type checkers include it. TypeVar has no defaults before Python 3.13.

    CodesArray = typing_extensions.TypeVar("CodesArray", default=Any, covariant=True)
else:
    CodesArray = TypeVar("CodesArray")

_REPR_VALUE_COUNT = 6
_new, _new_tuple = object.__new__, tuple.__new__  # They bypass constructors that are written in Python.


@dataclass(eq=False, slots=True)
class TensorDescriptor:
    """All that a kernel depends on in a tensor or a plain array: everything but data and parameter values."""

    layout: Layout
    view: View
    scheme: Scheme | BlockFormat | None = None
    starts: tuple[int, ...] | None = None  # For each axis of a slice, its offset within its first block of scales.


# Equal descriptors are one object, which is hashed by identity. An evicted one only costs a cache miss.
_intern_descriptor = lru_cache(maxsize=2048)(TensorDescriptor)


def describe_array(
    layout: Layout,
    scheme: Scheme | BlockFormat | None = None,
    shape: tuple[int, ...] | None = None,
    starts: tuple[int, ...] | None = None,
) -> TensorDescriptor:
    """The descriptor of a whole array. `shape` is that of the tensor packed in it, if there is one."""
    view = View(layout.shape, layout.strides) if shape is None else View(shape, compute_dense_strides(shape))
    return _intern_descriptor(layout, view, scheme, starts)


def describe_contiguous(
    adapter: ArrayAdapter, dtype: DType, shape: tuple[int, ...], scheme: Scheme | BlockFormat | None
) -> TensorDescriptor:
    """A faster `describe_array` for unpacked elements in C order."""
    strides = compute_dense_strides(shape)
    layout, view = _new_tuple(Layout, (adapter, dtype, shape, strides)), _new_tuple(View, (shape, strides, 0, False))
    return _intern_descriptor(layout, view, scheme, None)


@final
class QTensor(Generic[CodesArray]):  # noqa: UP046
    """Codes and their parameters. Wrapping an array copies nothing.

    Args:
        codes: An array of the code type, a list of integers, or raw little-endian `bytes`. 4-bit codes and GGUF blocks
            come as packed bytes.
        params: A `QParams` or a `BlockFormat`.
        shape: The tensor's shape. Packed codes require it, and raw bytes are otherwise one-dimensional.

    Raises:
        QuantalError: If the type, size or shape of `codes` does not match `params` and `shape`.

    >>> t = QTensor(np.int8([[1, 2], [3, 4]]), QParams("int8", scale=[0.5, 2], axis=0))
    >>> t[1]
    QTensor([6.0, 8.0], shape=(2,), params=QParams('int8', scale=2.0, zero_point=0))
    >>> t.T.params.axis
    1
    """

    # The internal interface: these attributes, `to_host` and `with_host_params`.
    __slots__ = ("cached_tensor", "descriptor", "storage", "storage_params")
    storage: Array  # The array that holds the codes. For a packed slice, the bytes that it touches.
    cached_tensor: Array  # A view of a NumPy `storage` in PyTorch. Unset until torch.compile needs it.
    descriptor: TensorDescriptor
    storage_params: Any  # For a slice, the parameters of the blocks that it touches.

    def __init__(
        self, codes: Array, params: QParams | BlockFormat, shape: Sequence[SupportsIndex] | None = None
    ) -> None:
        self.storage_params = params
        if type(codes) is np.ndarray and type(params) is QParams and shape is None:
            descriptor = _describe_codes(codes.dtype, codes.shape, codes.strides, params.scheme)
            if descriptor is not None and codes.dtype is to_numpy_dtype(descriptor.layout.dtype):
                self.storage, self.descriptor = codes, descriptor
                return
        if not isinstance(params, QParams | BlockFormat):
            raise QuantalError(f"params is {params!r:.80}. Pass a qt.QParams or a qt.BlockFormat.")
        scheme, extents = params.scheme, None if shape is None else parse_tensor_shape(shape)
        array, layout, is_unpacked = _normalize_codes(codes, scheme, extents)
        if is_unpacked:
            _check_codes_shape(layout, extents)
            extents = layout.shape
            array, layout = normalize_array(pack_nibbles(array.view(np.uint8)))
        if packing := get_packing(scheme):
            extents = check_packed_shape(layout, scheme, packing, extents)
            if not layout.is_contiguous:
                array, layout = normalize_array(layout.adapter.from_numpy(np.ascontiguousarray(to_numpy(array))))
        elif isinstance(scheme, Scheme):
            _check_code_type(layout, scheme.dtype)
            _check_codes_shape(layout, extents)
        self.storage, self.descriptor = array, describe_array(layout, scheme, extents if packing else None)
        if isinstance(scheme, Scheme):
            scheme.check_fits(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.descriptor.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        """The name of the code type, or of the block format."""
        params = self.storage_params
        return params.name if isinstance(params, BlockFormat) else str(params.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the codes in bytes. The scales and zero points of a QParams are not counted."""
        packing = get_packing(self.descriptor.scheme)
        return compute_packed_size(self.shape, packing or (1, self.descriptor.layout.dtype.size))

    @property
    def params(self) -> QParams | Any:
        """The QParams or BlockFormat. A slice that starts inside a block gets smaller blocks with the same values."""
        starts = self.descriptor.starts
        return self.storage_params if starts is None else align_blocks(self.storage_params, starts, self.shape)

    @property
    def codes(self) -> CodesArray:
        """The codes as a plain array, or their bytes if they are packed. A view of packed codes may be copied."""
        view = self.descriptor.view
        codes: CodesArray = self.storage
        if not view.is_slice or not (packing := get_packing(self.descriptor.scheme)):
            return codes
        if view.offset or self.size % packing[0] or not _is_in_order(view):
            data = np.ascontiguousarray(to_numpy(self._get_checked_storage()))
            codes = self.descriptor.layout.adapter.from_numpy(repack_view(data, view, packing))
        return codes

    @property
    def T(self) -> QTensor[CodesArray]:
        """The tensor with its axes reversed."""
        return self.transpose()

    def transpose(self, *axes: SupportsIndex | Iterable[SupportsIndex] | None) -> QTensor[CodesArray]:
        """A view with permuted axes, as from `ndarray.transpose`. The scales follow their axes.

        Raises:
            QuantalError: If `axes` is not a permutation of the tensor's axes.
        """
        permutation = parse_permutation(axes, self.ndim)

        def permute(items: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([items[axis] for axis in permutation])

        storage, (params, view, starts) = self._get_checked_storage(), self._get_metadata()
        if view is None:
            storage = self.descriptor.layout.adapter.transpose(storage, permutation)
        else:
            view = View(permute(view.shape), permute(view.strides), view.offset, is_slice=True)
        if isinstance(params, QParams):
            params = transpose_params(params, permutation)
        return _rebuild(storage, params, view, starts and permute(starts))

    def reshape(self, *shape: SupportsIndex | Iterable[SupportsIndex]) -> QTensor[CodesArray]:
        """The same elements in C order with another shape, as from `ndarray.reshape`. It is a view where possible.

        Per-axis scales become per-block scales if their axis is merged with a later one.

        Raises:
            QuantalError: If the sizes differ, or if no axis or blocks of the new shape describe the scales.
        """
        new_shape, params, view = parse_new_shape(shape, self.shape), self.params, self.descriptor.view
        if isinstance(params, QParams):
            params = reshape_params(params, view.shape, new_shape)
        storage = self._get_checked_storage()
        if not get_packing(params.scheme):
            return _rebuild(self.descriptor.layout.adapter.reshape(storage, new_shape), params, None, None)
        check_whole_blocks(params.scheme, new_shape)
        if not _is_in_order(view):
            return QTensor(self.codes, params, new_shape)
        return _rebuild(storage, params, view._replace(shape=new_shape, strides=compute_dense_strides(new_shape)), None)

    def __getitem__(self, index: Any) -> QTensor[CodesArray]:
        descriptor, params = self.descriptor, self.storage_params
        if type(index) is int and (row := _describe_row(descriptor)) and -row.row_count <= index < row.row_count:
            storage = self.storage
            if storage.shape == row.storage_shape and storage.dtype is row.storage_dtype:
                tensor = _new(QTensor)
                tensor.storage, tensor.storage_params = row.select(storage, params, index)
                tensor.descriptor = row.descriptor
                return tensor
        elif (view_tensor := _slice_unpacked(self, index if type(index) is tuple else (index,))) is not None:
            return view_tensor
        storage, selections = self._get_checked_storage(), parse_index(index, self.shape)
        if packing := get_packing(descriptor.scheme):
            storage, view = slice_packed(storage, descriptor.view, packing, selections)
        else:
            storage, view = descriptor.layout.adapter.select(storage, tuple([s.entry for s in selections])), None
        starts = None
        if isinstance(params, QParams):
            params, starts = slice_params(params.to_host(), descriptor.starts, selections)
        return _rebuild(storage, params, view, starts)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A zero-dimensional QTensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[QTensor[CodesArray]]:
        return map(self.with_host_params().__getitem__, range(len(self)))

    def __float__(self) -> float:
        if self.size != 1:
            raise TypeError(f"float() takes a QTensor with one element, but its shape is {self.shape}.")
        return float(self._decode().item())

    def __eq__(self, other: object) -> bool:
        """Whether the shapes, the parameters of each block and the bits of the codes are all equal."""
        if not isinstance(other, QTensor):
            return NotImplemented
        if self.shape != other.shape or not are_params_equivalent(self.params, other.params, self.shape):
            return False
        return bool(np.array_equal(self._get_comparable_bits(), other._get_comparable_bits()))

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))  # The codes are mutable.

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise QuantalError("Got a QTensor in place of an array. Use qt.dequantize(t) for values, t.codes for codes.")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_numpy_function(function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self.with_host_params()
        return _rebuild, (tensor._get_checked_storage(), *tensor._get_metadata())

    def __repr__(self) -> str:
        try:
            return f"QTensor({self._format_values()}, shape={self.shape}, params={self.params})"
        except QuantalError as error:
            return f"<QTensor of {self.dtype} and shape {self.shape}: {error}>"

    def _format_values(self) -> str:
        """The first values as a nested list, in which an ellipsis replaces the others."""
        if not self.size:
            return "[]"
        counts: list[int] = []
        for extent in reversed(self.shape):
            counts.insert(0, min(extent, max(1, _REPR_VALUE_COUNT // math.prod(counts))))

        def format_nested(values: NDArray[Any], shape: tuple[int, ...]) -> str:
            if not shape:
                return str(values)
            items = [format_nested(item, shape[1:]) for item in values]
            return f"[{', '.join(items + ['...'] * (len(items) < shape[0]))}]"

        return format_nested(self[tuple(map(slice, counts))]._decode(), self.shape)

    def _decode(self) -> NDArray[np.float32]:
        return to_numpy(get_operator("dequantize")(self.to_host()))

    def _get_comparable_bits(self) -> NDArray[Any]:
        """A block format's view may have no codes of its own, so its values are compared."""
        if isinstance(self.storage_params, BlockFormat):
            return self._decode().view(np.uint32)
        tensor = self.to_host()
        if packing := get_packing(tensor.descriptor.scheme):  # Repacking clears the unused half of the last byte.
            return repack_view(np.ascontiguousarray(tensor.storage), tensor.descriptor.view, packing)
        bits: NDArray[Any] = tensor.storage.view(f"u{tensor.storage.itemsize}")
        return bits

    def _get_checked_storage(self) -> Array:
        """If the array was resized in place, a tensor derived from it would read outside it or outside its scales."""
        expected = self.descriptor.layout
        layout = expected.adapter.get_layout(self.storage)
        if layout.shape != expected.shape or layout.dtype is not expected.dtype:
            raise create_layout_change_error(layout, expected)
        return self.storage

    def _get_metadata(self) -> tuple[Any, View | None, tuple[int, ...] | None]:
        """The arguments of `_rebuild` after the array. Unless it is packed, a copy of that may have other strides."""
        descriptor = self.descriptor
        return self.storage_params, descriptor.view if get_packing(descriptor.scheme) else None, descriptor.starts

    def to_host(self) -> QTensor:
        """This tensor with its codes and parameters in NumPy arrays."""
        return _rebuild(to_numpy(self._get_checked_storage()), *self.with_host_params()._get_metadata())

    def with_host_params(self) -> QTensor:
        """This tensor with its parameters in NumPy arrays. The codes stay on their device."""
        params = self.storage_params
        if not isinstance(params, QParams) or params.scheme.adapter is None:
            return self
        return _rebuild(self._get_checked_storage(), params.to_host(), *self._get_metadata()[1:])


def wrap_storage(storage: Array, descriptor: TensorDescriptor, params: QParams | BlockFormat) -> QTensor:
    """A QTensor from parts that are known to match. Nothing is checked."""
    tensor = _new(QTensor)
    tensor.storage, tensor.descriptor, tensor.storage_params = storage, descriptor, params
    return tensor


def _rebuild(array: Array, params: QParams | BlockFormat, view: View | None, starts: tuple[int, ...] | None) -> QTensor:
    """Like `wrap_storage`, and derives the descriptor. Only packed codes have a `view`. Pickles name this function."""
    array, layout = normalize_array(array)
    view = view or View(layout.shape, layout.strides)
    return wrap_storage(array, _intern_descriptor(layout, view, params.scheme, starts), params)


@lru_cache(maxsize=1024)
def _describe_codes(
    dtype: np.dtype[Any], shape: tuple[int, ...], byte_strides: tuple[int, ...], scheme: Scheme
) -> TensorDescriptor | None:
    """The descriptor of a NumPy array that holds unpacked codes as kernels read them, or else None."""
    if scheme.dtype.is_packed or not scheme.dtype.is_integer or dtype != to_numpy_dtype(scheme.dtype):
        return None
    if any(stride % dtype.itemsize for stride in byte_strides):
        return None
    scheme.check_fits(shape)
    return describe_array(NUMPY.create_layout(scheme.dtype, shape, byte_strides), scheme)


class _RowDescriptor(NamedTuple):
    """What `tensor[index]` gives for every integer index."""

    row_count: int
    storage_shape: tuple[int, ...]
    storage_dtype: np.dtype[Any]
    descriptor: TensorDescriptor
    select: Callable[[Array, Any, int], tuple[Array, Any]]  # Gives the row's storage and parameters.


@lru_cache(maxsize=256)
def _describe_row(descriptor: TensorDescriptor) -> _RowDescriptor | None:
    """None if the rows of such a tensor differ in structure, or are not in a NumPy array."""
    layout, view, scheme = descriptor.layout, descriptor.view, descriptor.scheme
    if layout.adapter is not NUMPY or not view.shape or 0 in view.shape or descriptor.starts or scheme is None:
        return None
    row_shape, packing = view.shape[1:], get_packing(scheme)
    if packing and (view.is_slice or math.prod(row_shape) % packing[0]):
        return None
    row_size = compute_packed_size(row_shape, packing) if packing else 0
    if (selector := create_row_selector(scheme, view.shape, row_size)) is None:
        return None
    row_scheme, select = selector
    if packing:
        row = describe_array(Layout(NUMPY, layout.dtype, (row_size,), (1,)), row_scheme, row_shape)
    else:
        row = describe_array(Layout(NUMPY, layout.dtype, row_shape, layout.strides[1:]), row_scheme)
    return _RowDescriptor(view.shape[0], layout.shape, to_numpy_dtype(layout.dtype), row, select)


def _slice_unpacked(tensor: QTensor, index: tuple[Any, ...]) -> QTensor | None:
    """The fast path for an index of only slices, into integer codes in NumPy with per-tensor or per-axis scales."""
    storage, params, layout = tensor.storage, tensor.storage_params, tensor.descriptor.layout
    scheme = params.scheme
    if (
        type(storage) is not np.ndarray
        or type(scheme) is not Scheme
        or scheme.block
        or scheme.dtype is not layout.dtype
    ):
        return None
    if {*map(type, index)} != {slice} or storage.shape != layout.shape or scheme.adapter:
        return None
    try:
        storage = storage[index]
    except (IndexError, TypeError, ValueError):  # The general path reports it.
        return None
    if scheme.axis is not None and (axis := scheme.axis % storage.ndim) < len(index):
        params = index_params(params, [index[axis]], axis, None)
    descriptor = _describe_codes(storage.dtype, storage.shape, storage.strides, params.scheme)
    return wrap_storage(storage, descriptor, params) if descriptor else None


def _is_in_order(view: View) -> bool:
    return Layout(NUMPY, UINT8, view.shape, view.strides).is_contiguous


def create_layout_change_error(layout: Layout, expected: Layout) -> QuantalError:
    new, old = (f"{x.dtype}, shape {x.shape} and strides {x.strides}" for x in (layout, expected))
    return QuantalError(f"Got an array of {new} that had {old} when it was wrapped or planned. Wrap or plan it again.")


def parse_tensor_shape(shape: Sequence[SupportsIndex] | SupportsIndex) -> tuple[int, ...]:
    items: Any = shape if np.iterable(shape) else [shape]
    extents = tuple(parse_integer(extent, "a dimension") for extent in items)
    if any(extent < 0 for extent in extents):
        raise QuantalError(f"Got the shape {extents}, which has a negative dimension. Pass every dimension's size.")
    return extents


def _normalize_codes(
    codes: Array, scheme: Scheme | BlockFormat, shape: tuple[int, ...] | None
) -> tuple[Array, Layout, bool]:
    """Their array, its layout, and whether it has a byte for each 4-bit code, as lists and ml_dtypes do."""
    if isinstance(scheme, Scheme) and isinstance(codes, list | tuple | int):
        return *normalize_array(_convert_integers(codes, scheme.dtype)), scheme.dtype.is_packed
    is_buffer = isinstance(codes, memoryview) and codes.format == "B" and codes.ndim == 1 and codes.contiguous
    if is_buffer or isinstance(codes, bytes | bytearray):
        codes = np.frombuffer(codes, np.uint8)
        if isinstance(scheme, Scheme) and not scheme.dtype.is_packed:
            codes = _reinterpret_bytes(codes, scheme.dtype, shape)
    array, layout = normalize_array(codes)
    has_code_type = isinstance(scheme, Scheme) and layout.dtype is scheme.dtype
    return array, layout, has_code_type and layout.dtype.is_packed and layout.adapter is NUMPY


def _reinterpret_bytes(data: NDArray[np.uint8], dtype: DType, shape: tuple[int, ...] | None) -> NDArray[Any]:
    shape = (-(-data.size // dtype.size),) if shape is None else shape
    if (expected_size := math.prod(shape) * dtype.size) != data.size:
        raise QuantalError(f"Got {data.size} bytes, but {dtype} of shape {shape} takes {expected_size}.")
    return data.view(to_numpy_dtype(dtype) if dtype.is_integer else np.uint8).reshape(shape)


def _convert_integers(numbers: Any, dtype: DType) -> NDArray[Any]:
    """Codes written as Python integers, one for each element. Those of 4 bits get a byte each."""
    codes = to_numpy(numbers)
    if not dtype.is_integer or (codes.size and codes.dtype.kind not in "iu"):
        raise QuantalError(f"Got {numbers!r:.80} as {dtype} codes. Pass an array of that type.")
    if codes.size and not dtype.low <= int(codes.min()) <= int(codes.max()) <= dtype.high:
        raise QuantalError(
            f"Got codes from {codes.min()} to {codes.max()}, but the range of {dtype} is {dtype.low} to {dtype.high}."
        )
    return codes.astype(to_numpy_dtype(dtype))


def _check_code_type(layout: Layout, dtype: DType) -> None:
    if not can_hold(layout.dtype, dtype):
        raise QuantalError(
            f"Got {layout.dtype} codes with parameters for {dtype}. "
            "Give the parameters the type of the codes, or use qt.quantize if these are values."
        )


def _check_codes_shape(layout: Layout, shape: tuple[int, ...] | None) -> None:
    if shape not in (None, layout.shape):
        raise QuantalError(f"Got shape={shape} for codes of shape {layout.shape}. Omit shape=, or reshape the codes.")

"""Spec: a tensor without its data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantal.arrays import NUMPY, Layout, compute_dense_strides
from quantal.dtypes import UINT8, resolve_dtype
from quantal.params import BlockFormat, QParams
from quantal.tensor import check_packed_shape, compute_packed_size, describe_array, get_packing, parse_tensor_shape


class Spec:
    """A shape with a dtype or with parameters, which replaces a tensor in `qt.plan`.

    Args:
        shape: The tensor's shape.
        dtype_or_params: The type of a plain array, or the `QParams` or `BlockFormat` of a QTensor.

    Raises:
        QuantalError: If the type is unknown, or the scales do not match `shape`.

    >>> Spec((2, 3), "float16")
    Spec((2, 3), 'float16')
    """

    __slots__ = ("descriptor", "storage_params")  # The internal interface of QTensor.
    storage = None

    def __init__(self, shape: Sequence[int] | int, dtype_or_params: object) -> None:
        shape = parse_tensor_shape(shape)
        self.storage_params: Any = dtype_or_params if isinstance(dtype_or_params, QParams | BlockFormat) else None
        scheme: Any = self.storage_params.scheme if self.storage_params else None
        if isinstance(self.storage_params, QParams):
            scheme.check_fits(shape)
        if packing := get_packing(scheme):
            layout = Layout(NUMPY, UINT8, (compute_packed_size(shape, packing),), (1,))
            self.descriptor = describe_array(layout, scheme, check_packed_shape(layout, scheme, packing, shape))
        else:
            dtype = scheme.dtype if scheme else resolve_dtype(dtype_or_params)
            self.descriptor = describe_array(Layout(NUMPY, dtype, shape, compute_dense_strides(shape)), scheme)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.descriptor.view.shape

    @property
    def params(self) -> Any:
        """The QParams or BlockFormat, or None for a plain array."""
        return self.storage_params

    @property
    def dtype(self) -> str:
        """The name of the type of the values or the codes."""
        if isinstance(self.storage_params, BlockFormat):
            return self.storage_params.name
        return str(self.storage_params.dtype) if self.storage_params else self.descriptor.layout.dtype.name

    def _get_arguments(self) -> tuple[tuple[int, ...], Any]:
        return self.shape, self.storage_params or self.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._get_arguments() == other._get_arguments()

    def __hash__(self) -> int:
        return hash(self._get_arguments())

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, self._get_arguments()

    def __repr__(self) -> str:
        return f"Spec{self._get_arguments()}"

"""Python numbers among the inputs of arithmetic. As in NumPy, their type is weak: an array's takes precedence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, normalize_array
from quantal.dispatch.call import NUMBERS, Constant, convert_to_float32
from quantal.dispatch.signature import TensorOperand
from quantal.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, UINT64, DType, resolve_dtype, to_numpy_dtype
from quantal.errors import QuantalError
from quantal.spec import Spec
from quantal.tensor import QTensor

_INTEGER_RANGES = [(dtype.low, dtype.high, to_numpy_dtype(dtype)) for dtype in (INT16, INT32, INT64, UINT64)]


def promote_scalar(number: float, inputs: Sequence[Any]) -> NDArray[Any]:
    """A number as an array of the type in which arithmetic with the other inputs is computed."""
    has_float64 = False
    for value in inputs:
        if type(value) is np.ndarray:
            dtype = NUMPY.get_layout(value).dtype
        elif type(value) in NUMBERS:
            continue
        elif isinstance(value, QTensor | Spec):
            dtype = FLOAT32 if value.descriptor.scheme else value.descriptor.layout.dtype
        else:
            dtype = value.descriptor.layout.dtype if type(value) is Constant else normalize_array(value)[1].dtype
        if dtype is FLOAT64:
            has_float64 = True
        elif dtype.is_float:
            return convert_to_float32(number, inputs)
    if isinstance(number, float) or (has_float64 and abs(number) <= FLOAT64.largest):
        return np.array(number, np.float64)
    for low, high, numpy_dtype in _INTEGER_RANGES:
        if low <= number <= high:
            return np.array(number, numpy_dtype)
    raise QuantalError(
        f"Got an integer of {int(number).bit_length()} bits, outside the int64 and uint64 ranges. Pass a float."
    )


def infer_result_type(inputs: Sequence[TensorOperand]) -> DType:
    """NumPy's type for arithmetic on plain arrays, and float32 where an input is quantized."""
    if any(operand.quantization for operand in inputs):
        return FLOAT32
    types = [
        to_numpy_dtype(operand.descriptor.layout.dtype) if operand.scalar_type is None else operand.scalar_type()
        for operand in inputs
    ]
    if any(operand.scalar_type is None and operand.descriptor.layout.dtype.is_float for operand in inputs):
        # Some versions of ml_dtypes promote to float64 if another operand is a Python float.
        types = [item for item in types if isinstance(item, np.dtype)]
    try:
        return resolve_dtype(np.result_type(*types))
    except TypeError:  # NumPy has no common type for some, such as float16 and bfloat16.
        return FLOAT32

"""matmul: the exact product of integer matrices, and its rescaling."""

from typing import Any, Literal, Unpack, overload

import numpy as np

from quantal.dispatch import Call, Lowering, Operator, TensorOperand, operator_function
from quantal.errors import QuantalError
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.integer_layer import IntegerLayer, convert_layer_scalar, create_layer_call
from quantal.ops.layer_operands import LayerTensor
from quantal.params import QParams
from quantal.tensor import QTensor


def _lower_matmul(
    lowering: Lowering, a: TensorOperand, b: TensorOperand, *others: TensorOperand, **options: Any
) -> TensorOperand:
    a_rank, b_rank = len(a.shape), len(b.shape)
    shapes = f"a has shape {a.shape} and b has shape {b.shape}"
    if not a_rank or not b_rank:
        raise QuantalError(f"{shapes}, but matmul takes vectors and matrices. Use qt.multiply for a scalar.")
    # As in NumPy, a vector is one row of a or one column of b, and the result lacks that axis.
    row_axis, column_axis = (a_rank - 2 if a_rank > 1 else None), (b_rank - 1 if b_rank > 1 else None)
    b_reduction_axis = max(b_rank - 2, 0)
    if a.shape[-1] != b.shape[b_reduction_axis]:
        hint = " For weights of shape [out, in], pass b.T." if a.shape[-1] == b.shape[-1] else ""
        raise QuantalError(f"{shapes}, but the {a.shape[-1]} columns of a must equal the rows of b.{hint}")
    try:
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise QuantalError(f"{shapes}, whose axes before the last two do not broadcast.") from None
    batch_rank = len(batch_shape)
    shape = (*batch_shape, *a.shape[-2:-1], *(b.shape[-1:] if b_rank > 1 else ()))

    def map_batch_axes(rank: int) -> list[int | None]:
        count = max(rank - 2, 0)
        return [*[None] * (batch_rank - count), *range(count)]

    # The rows of a are the pixels of a 1 x M image, and the columns of b are 1 x 1 filters.
    x = LayerTensor("a", a, (*map_batch_axes(a_rank), None, row_axis, a_rank - 1))
    weights = LayerTensor("b", b, (*map_batch_axes(b_rank), column_axis, None, None, b_reduction_axis))
    matrix_axes = None if row_axis is None else batch_rank, None if column_axis is None else len(shape) - 1
    output_axes = (*range(batch_rank), None, *matrix_axes)
    return IntegerLayer(lowering, "matmul", x, weights, others, shape, output_axes, **options).lower()


_MATMUL = Operator("matmul", _lower_matmul, convert_layer_scalar)


@overload
def matmul(  # type: ignore[overload-overlap]  # "accumulator" is a str, as the names of types are.
    a: Input[ResultArray],
    b: TensorLike,
    bias: TensorLike | None = None,
    *,
    to: QParams | Literal["accumulator"],
    **options: Unpack[LayerOptions],
) -> QTensor[ResultArray]: ...
@overload
def matmul(
    a: Input[ResultArray],
    b: TensorLike,
    bias: TensorLike | None = None,
    *,
    to: PlainType = None,
    **options: Unpack[LayerOptions],
) -> ResultArray: ...
@operator_function
def matmul(
    a: TensorLike,
    b: TensorLike,
    bias: TensorLike | None = None,
    *,
    to: QParams | Literal["accumulator"] | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """The matrix product of quantized tensors: the exact sum of (a - za) * (b - zb) plus the bias, rescaled to `to`.

    Args:
        a: An int8, uint8 or int16 QTensor with scales per tensor or per row. Shapes follow `np.matmul`.
        b: An int8, uint8, int4 or uint4 QTensor with scales per tensor or per column. For weights of shape [out, in],
            pass `weights.T`. If `a` and `b` are plain integer arrays, the result has their plain sums.
        bias: One value for each column: integers in the accumulator's scale, or floats, which are quantized to it.
        to: A QParams, a float type (float32 by default), or "accumulator" for the sums as a QTensor.
        runtime: The profile whose rescaling to reproduce, such as "xnnpack".
        device: The device to run on, such as "cuda". The default is that of the operands.
        out: An array to write the result's codes or values to.

    Returns:
        A QTensor for a QParams or "accumulator", and otherwise an array.

    Raises:
        QuantalError: The shapes, types or scales are incompatible, or a sum could overflow the accumulator.

    >>> a = QTensor(np.int8([[1, 2]]), QParams("int8", scale=0.5))
    >>> b = QTensor(np.int8([[3], [4]]), QParams("int8", scale=0.25))
    >>> matmul(a, b).tolist(), matmul(a, b, to="accumulator").codes.tolist()
    ([[1.375]], [[11]])
    """
    return create_layer_call(_MATMUL, (a, b), bias, to, out, runtime=runtime, device=device)

"""softmax of quantized or plain integer logits."""

from numbers import Real
from typing import Any, Unpack, cast, overload

from quantal.dispatch import Call, Lowering, Operator, TensorOperand, operator_function
from quantal.dtypes import FLOAT32_OVERFLOW
from quantal.errors import QuantalError
from quantal.formulas.runtimes.layers.selection import select_formula
from quantal.formulas.runtimes.layers.softmax import SOFTMAX_KERNELS
from quantal.formulas.softmax import SoftmaxFormula, SoftmaxOptions, compute_softmax
from quantal.graph.templates.row_reduction import RowProgramBuilder
from quantal.operator_types import Input, LayerOptions, PlainType, ResultArray, TensorLike
from quantal.ops.layer_lowering import (
    LayerOutput,
    check_target,
    get_input_format,
    launch_row_reduction,
    parse_axes,
)
from quantal.params import QParams
from quantal.tensor import QTensor


def _lower_softmax(lowering: Lowering, x: TensorOperand, *, axis: int, beta: Any, runtime: str | None) -> TensorOperand:
    axes, source = parse_axes(axis, x.shape), get_input_format("softmax", x)
    if not isinstance(beta, Real) or not -FLOAT32_OVERFLOW < cast(float, beta) < FLOAT32_OVERFLOW:
        raise QuantalError(f"beta is {beta!r}, but must be a number that is finite in float32.")
    check_target(lowering, [x])
    y = LayerOutput(lowering, x.shape, [x], runtime=runtime)
    formula: SoftmaxFormula = compute_softmax
    if runtime is not None:
        formula = select_formula(SOFTMAX_KERNELS, "softmax", runtime, source, y.format)
    row = RowProgramBuilder(x.dtype)
    result = formula(row, source, y.format, SoftmaxOptions(float(beta), max(x.shape[axes[0]], 1), str(runtime)))
    launch_row_reduction(lowering, row.build(result), x, axes, y.destination)
    return y.finish()


_configure_softmax = Operator("softmax", _lower_softmax).create_configurer("axis", "beta", "runtime", "device")


@overload
def softmax(
    x: Input[ResultArray], axis: int = -1, beta: float = 1, *, to: QParams, **options: Unpack[LayerOptions]
) -> QTensor[ResultArray]: ...
@overload
def softmax(
    x: Input[ResultArray], axis: int = -1, beta: float = 1, *, to: PlainType = None, **options: Unpack[LayerOptions]
) -> ResultArray: ...
@operator_function
def softmax(
    x: TensorLike,
    axis: int = -1,
    beta: float = 1,
    *,
    to: QParams | PlainType = None,
    runtime: str | None = None,
    device: str | None = None,
    out: Any = None,
) -> Call:
    """exp(beta * x), divided by its sum along `axis`, and quantized to `to`.

    Args:
        x: A per-tensor QTensor or a plain array, of 8-bit or 16-bit integers.
        axis: The axis along which the results add up to 1.
        beta: The inverse temperature.
        to: The result's QParams or type. It defaults to float32.
        runtime: The profile whose formula to use. LiteRT's require scale 1/256 and the lowest code as zero point.
        device: The device to run on. The default is that of x.
        out: An array for the result's codes or values.

    Returns:
        A QTensor if `to` is a QParams, and otherwise an array.

    Raises:
        QuantalError: An argument is invalid, or the profile does not cover the call.

    >>> import numpy as np, quantal as qt
    >>> logits = qt.QTensor(np.int8([10, 10, -128]), qt.QParams("int8", scale=0.25))
    >>> softmax(logits, to=qt.QParams("uint8", scale=1 / 256)).codes.tolist()
    [128, 128, 0]
    """
    return Call(_configure_softmax(axis, beta, runtime, device), (x,), to, out, 1)

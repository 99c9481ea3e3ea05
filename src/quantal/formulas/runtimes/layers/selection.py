"""Finds a runtime's formula for a layer, or rejects the call."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantal.dtypes import INT8, INT16, UINT8, DType
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, get_zero_point
from quantal.formulas.pooling import has_same_encoding
from quantal.formulas.runtimes import get_profile
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE, check_range, get_scale
from quantal.graph.expr import Expr, fma

BYTES = (INT8, UINT8)
BYTES_AND_INT16 = (INT8, UINT8, INT16)
SIGNED = (INT8, INT16)

LITERT_DEFAULT = ("xnnpack", "xnnpack_arm64")
LITERT = ("litert_reference", *LITERT_DEFAULT)
ONNXRUNTIME_X86 = ("onnxruntime", "onnxruntime_avx2")
ONNXRUNTIME = (*ONNXRUNTIME_X86, "onnxruntime_arm64")

_SCALE_EXPONENT = 60


class LayerKernel[Formula](NamedTuple):
    """A formula, and the profiles and types for which it has been verified."""

    profiles: tuple[str, ...]
    dtypes: tuple[DType, ...]  # Of the input's codes.
    formula: Formula
    rescales: bool = True  # False if the kernel computes on raw codes, so that `to` must equal x's parameters.
    output_dtypes: Mapping[DType, tuple[DType, ...]] = {}  # By input type, where the output may have another.
    ratio_exponent: float = math.inf  # The ratio of input to output scales lies within 2**±ratio_exponent.


def multiply_add(a: Expr, b: Expr, c: Expr, is_fused: bool) -> Expr:
    """a * b + c. The Arm builds of the runtimes round it once, and the x86-64 builds twice."""
    return fma(a, b, c) if is_fused else a * b + c


def select_formula[Formula](
    kernels: Sequence[LayerKernel[Formula]], operator: str, runtime: object, x: Format, to: Format
) -> Formula:
    """Return the formula of the kernel that `runtime` uses for these formats."""
    name = get_profile(runtime).name
    candidates = [kernel for kernel in kernels if name in kernel.profiles]
    if not candidates:
        names = ", ".join(sorted({profile for kernel in kernels for profile in kernel.profiles}))
        raise QuantalError(f"runtime={name!r} has no verified {operator}. These have: {names}. {DEFAULT_ADVICE}")
    for role, operand in (("x", x), ("to", to)):
        if operand.params is None:
            raise QuantalError(
                f"{role} is plain {operand.dtype}, but {name}'s {operator} maps codes to codes. "
                f"Pass a qt.QTensor as x and a per-tensor qt.QParams as to. {DEFAULT_ADVICE}"
            )
        check_range(name, f"{role}'s scale", get_scale(operand), -_SCALE_EXPONENT, _SCALE_EXPONENT)
        if operand.dtype is INT16 and get_zero_point(operand) and operator != "softmax":
            raise QuantalError(
                f"{role} has int16 codes with zero point {get_zero_point(operand)}, but {name} requires 0. "
                + DEFAULT_ADVICE
            )
    for kernel in candidates:
        if x.dtype in kernel.dtypes and to.dtype in kernel.output_dtypes.get(x.dtype, (x.dtype,)):
            if not (kernel.rescales or has_same_encoding(x, to)):
                raise QuantalError(
                    f"to is {to.params!r}, but {name}'s {operator} does not rescale {x.dtype} codes. "
                    f"Pass to={x.params!r}. {DEFAULT_ADVICE}"
                )
            ratio, limit = float(get_scale(x)) / float(get_scale(to)), kernel.ratio_exponent
            check_range(name, "a ratio of input to output scales", ratio, -limit, limit)
            return kernel.formula
    dtypes = "/".join(str(dtype) for kernel in candidates for dtype in kernel.dtypes)
    raise QuantalError(
        f"runtime={name!r} has no verified {operator} from {x.dtype} to {to.dtype}. "
        f"It takes {dtypes} codes, and keeps their type. {DEFAULT_ADVICE}"
    )

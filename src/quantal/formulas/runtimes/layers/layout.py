"""Each runtime's pad, concatenate and arg max. Only concatenate has arithmetic, where parameters differ."""

from collections.abc import Callable
from functools import partial

from quantal.dtypes import FLOAT32, INT8, INT16, UINT8
from quantal.formulas.codec import Format, Tensor, get_zero_point, round_to_code
from quantal.formulas.pooling import convert_element
from quantal.formulas.runtimes.layers.selection import (
    BYTES,
    BYTES_AND_INT16,
    LITERT,
    ONNXRUNTIME,
    SIGNED,
    LayerKernel,
    multiply_add,
)
from quantal.formulas.runtimes.onnxruntime import requantize
from quantal.formulas.runtimes.profile import get_scale
from quantal.graph.expr import Expr, argument

type ConversionFormula = Callable[[Expr, Format, Format], Expr]  # element, x, to


def _convert_litert(code: Expr, x: Format, to: Format, *, is_fused: bool = False) -> Expr:
    """A(q * r - zi * r) + zo, for r = si * (1 / so)."""
    ratio = get_scale(x) * (1 / get_scale(to))
    offset = argument(-get_zero_point(x) * ratio, FLOAT32)
    steps = multiply_add(code.cast(FLOAT32), argument(ratio, FLOAT32), offset, is_fused)
    return round_to_code(steps, to, "half_away")


def _convert_onnxruntime(code: Expr, x: Format, to: Format) -> Expr:
    """QLinearConcat dequantizes, and then quantizes."""
    return requantize(Tensor(code, x, (), is_quantized=True), to)


PAD_KERNELS = (
    LayerKernel(LITERT, BYTES_AND_INT16, None, rescales=False),
    LayerKernel(("tflite_micro",), SIGNED, None, rescales=False),
    LayerKernel(ONNXRUNTIME, BYTES, None, rescales=False),
)
CONCATENATE_KERNELS: tuple[LayerKernel[ConversionFormula], ...] = (
    LayerKernel(("litert_reference", "xnnpack"), (UINT8,), _convert_litert, ratio_exponent=14),
    LayerKernel(("xnnpack_arm64",), (UINT8,), partial(_convert_litert, is_fused=True), ratio_exponent=14),
    LayerKernel((*LITERT, "tflite_micro"), (INT8, INT16), convert_element, rescales=False),
    LayerKernel(ONNXRUNTIME, BYTES, _convert_onnxruntime, ratio_exponent=30),
)

"""Formulas for quantization followed by dequantization, and for the elements that it does not clip."""

from __future__ import annotations

from quantal.dtypes import FLOAT32, FLOAT64, INT8, INT32
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, decode, encode
from quantal.formulas.statistics import is_clipped
from quantal.graph.expr import Expr, Rounding, argument, is_nan, maximum, minimum, round_float, where


def compute_round_trip(x: Expr, params: Format, rule: Rounding) -> Expr:
    """decode(encode(x))"""
    code = encode(x, params, rule)
    if params.dtype.is_packed and params.dtype.is_integer:
        code = code.bitcast(INT8)
    return decode(Tensor(code, params, (), is_quantized=True))


def is_in_code_range(x: Expr, params: Format, rule: Rounding) -> Expr:
    """Whether x rounds to a code without being clipped. False for NaN."""
    assert params.scheme is not None
    if params.dtype.is_float:
        return ~(is_clipped(x, params) | is_nan(x))
    steps, zero_point = x / params.scale, params.zero_point
    if zero_point.dtype.is_float:  # As in `round_to_code`, a fractional zero point is added before rounding.
        is_integer = zero_point.equals(round_float(zero_point, "floor"))
        code = where(is_integer, round_float(steps, rule) + zero_point, round_float(steps + zero_point, rule))
    else:
        wide = FLOAT64 if params.dtype is INT32 else FLOAT32
        code = round_float(steps, rule).cast(wide) + zero_point.cast(wide)
    low, high = params.scheme.code_range or (params.dtype.low, params.dtype.high)
    return (code >= argument(low, code.dtype)) & (code <= argument(high, code.dtype))


def fake_quantize_like_torch(x: Expr, params: Format) -> tuple[Expr, Expr]:
    """The value and the gradient's mask in torch.fake_quantize_per_tensor_affine and per_channel_affine.

    The code is clip(E(x * (1 / s)) + z), where E rounds ties to even. NaN gives the lowest code.
    """
    scheme, dtype = params.scheme, params.dtype
    assert scheme is not None
    is_verified = dtype.is_integer and dtype.bits <= 16 and scheme.block is None and scheme.zero_point_fits
    if not is_verified or scheme.zero_point_dtype.is_float:
        raise QuantalError(
            f"runtime='torch' has no verified fake_quantize for {dtype} with block={scheme.block}. It has integer "
            "codes of up to 16 bits, per tensor or per axis, with zero points that are codes. Omit runtime=."
        )
    low, high = (argument(limit, FLOAT32) for limit in scheme.code_range or (dtype.low, dtype.high))
    zero_point = params.zero_point.cast(FLOAT32)
    code = round_float(x * (1 / params.scale), "half_even") + zero_point
    return (minimum(maximum(code, low), high) - zero_point) * params.scale, (code >= low) & (code <= high)

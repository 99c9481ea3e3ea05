"""The operators' definitions in NumPy and Python's exact integers. Nothing here imports Quantal.

`params` is anything with the public fields of a QParams. Codes have an element each until `pack_codes` packs them.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

f32 = np.float32
RULES = ("half_away", "half_even", "half_up", "toward_zero", "floor")
ULP_BOUND = 4  # Of exp, tanh and erf.


def suppress_float_warnings(function):
    """Overflow and NaN are part of the definitions, so they raise no warning."""
    return np.errstate(all="ignore")(function)


def get_numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype):
    return "float" in str(dtype)


def get_limits(name):
    if name == "bool":
        return 0, 1
    info = ml_dtypes.iinfo(get_numpy_type(name))
    return int(info.min), int(info.max)


def get_code_type(name):
    """The type that holds one code."""
    return np.dtype({"int4": "int8", "uint4": "uint8"}.get(name) or get_numpy_type(name))


def pack_codes(codes, name):
    """Codes in their storage format: 4-bit codes are packed two per byte, low nibble first, in flat C order."""
    if name not in ("int4", "uint4", "float4_e2m1fn"):
        return codes
    nibbles = np.append(np.ravel(codes).view(np.uint8) % 16, np.zeros(codes.size % 2, np.uint8))
    return nibbles[0::2] + 16 * nibbles[1::2]


def broadcast_grid(grid, params, shape):
    """Scales or zero points in a form that broadcasts to `shape`."""
    grid = np.asarray(grid)
    if params.axis is not None:
        return grid.reshape([-1 if axis == params.axis % len(shape) else 1 for axis in range(len(shape))])
    if params.block is not None:
        return grid[np.ix_(*(np.arange(extent) // size for extent, size in zip(shape, params.block, strict=True)))]
    return grid


def _rounds_away_from_zero(rule, is_negative, is_odd, is_integer, is_tie, is_past_half):
    return {
        "half_away": is_past_half | is_tie,
        "half_even": is_past_half | is_tie & is_odd,
        "half_up": is_past_half | is_tie & ~is_negative,
        "toward_zero": is_integer & False,
        "floor": is_negative & ~is_integer,
    }[rule]


@suppress_float_warnings
def round_floats(x, rule):
    """Integers in float64. Splitting off the fraction is exact, so no intermediate value is rounded."""
    fraction, integer_part = np.modf(np.abs(np.asarray(x, np.float64)))
    away = _rounds_away_from_zero(
        rule, np.less(x, 0), integer_part % 2 == 1, fraction == 0, fraction == 0.5, fraction > 0.5
    )
    return np.copysign(integer_part + away, x)


def round_quotient(numerator, denominator, rule):
    integer_part, remainder = abs(numerator) // denominator, abs(numerator) % denominator
    conditions = (
        numerator < 0,
        integer_part % 2 == 1,
        remainder == 0,
        2 * remainder == denominator,
        2 * remainder > denominator,
    )
    return (integer_part + _rounds_away_from_zero(rule, *conditions)) * np.where(numerator < 0, -1, 1)


def narrow_integers(integers, name, overflow="saturate"):
    """Exact integers in an integer type."""
    if name == "bool":
        return np.asarray(integers != 0)
    low, high = get_limits(name)
    if high >= 2**63 - 1:
        integers = np.array(integers, object, ndmin=1)
    if overflow == "wrap":
        return ((integers - low) % (high - low + 1) + low).astype(name)
    return np.where(integers < low, low, np.where(integers > high, high, integers)).astype(name)


def _convert_to_python_integers(rounded_floats):
    return np.frompyfunc(int, 1, 1)(np.nan_to_num(rounded_floats))


@suppress_float_warnings
def convert(x, name, rule="half_away"):
    """A plain array by value. Floats narrower than float32 are reached through float32, and fp8 and fp4 saturate."""
    x = np.asarray(x)
    if name == "bool":
        return x.astype(np.float64) != 0
    if name == "float64":
        return x.astype(bool).astype(name) if x.dtype == bool else x.astype(name)
    if is_float(name):
        x, dtype = x.astype(f32), get_numpy_type(name)
        if dtype.itemsize == 1:
            max_value = f32(ml_dtypes.finfo(dtype).max)
            x = np.clip(np.where(np.isnan(x), 0, x) if name == "float4_e2m1fn" else x, -max_value, max_value)
        return np.asarray(x).astype(dtype)
    flat = x.reshape(-1)
    integers = (
        _convert_to_python_integers(round_floats(flat.astype(np.float64), rule))
        if is_float(x.dtype)
        else flat.astype(object)
    )
    return narrow_integers(integers, name).reshape(x.shape)


@suppress_float_warnings
def quantize(x, params, rule="half_away", factor=1):
    """clip(round(x / s) + z). `factor` is the scale= of multiply, which divides s."""
    x = np.asarray(x).astype(f32)
    scale, zero_point = (broadcast_grid(grid, params, x.shape) for grid in (params.scale, params.zero_point))
    steps = np.where(scale == 0, f32(0), x / (scale / f32(factor)))
    if is_float(params.dtype):
        return convert(steps, params.dtype)
    steps = np.where(np.isnan(steps), f32(0), steps)
    codes = round_floats(steps, rule) + zero_point
    if (zero_point % 1).any():
        codes = np.where(zero_point % 1, round_floats(steps + zero_point.astype(f32), rule), codes)
    return np.asarray(np.clip(codes, params.qmin, params.qmax)).astype(get_code_type(params.dtype))


@suppress_float_warnings
def dequantize(codes, params):
    """float32(q - z) * s."""
    scale, zero_point = (broadcast_grid(grid, params, codes.shape) for grid in (params.scale, params.zero_point))
    if is_float(params.dtype):
        steps = codes.astype(f32)
    elif params.dtype == "int64":
        steps = narrow_integers(codes.astype(object) - zero_point.astype(object), "int64").reshape(codes.shape)
    else:
        steps = codes.astype(np.float64) - zero_point
    return np.asarray(np.asarray(steps).astype(f32) * scale)


def encode(x, to, rule="half_away"):
    """Real values as an operator's result: stored codes for parameters, an array for a type's name."""
    return convert(x, to, rule) if isinstance(to, str) else pack_codes(quantize(x, to, rule), to.dtype)


@suppress_float_warnings
def compute_integer_arithmetic(operation, a, b, name, scale=1, rule="half_away", overflow="saturate"):
    """The exact result, scaled and rounded once."""
    exact = Fraction(1, 255) if f32(scale) == f32(1 / 255) else Fraction(scale)
    is_small = max(a.itemsize, b.itemsize) < 4 and exact.denominator < 2**60
    result = operation(*(operand.astype(np.int64 if is_small else object) for operand in (a, b)))
    if exact.numerator == 1 and (exact.denominator == 255 or exact.denominator.bit_count() == 1):
        return narrow_integers(round_quotient(result, exact.denominator, rule), name, overflow)
    return narrow_integers(
        _convert_to_python_integers(round_floats(result.astype(np.float64) * scale, rule)), name, overflow
    )


erf = np.vectorize(math.erf, otypes=[np.float64])


@suppress_float_warnings
def compute_ulp_error(actual, reference):
    """The distance between `actual` and the float64 `reference`, in float32 ulp."""
    infinity_position = 2.0**128  # Where infinity would be, if the spacing continued.
    actual, reference = (
        np.clip(actual.astype(np.float64), -infinity_position, infinity_position),
        np.clip(reference, -infinity_position, infinity_position),
    )
    exponent = np.clip(np.frexp(reference)[1] - 1, -126, 127)
    error = np.abs(actual - reference) / np.ldexp(1.0, np.where(reference == 0, -126, exponent) - 23)
    return np.where(
        np.isnan(actual) | np.isnan(reference), np.where(np.isnan(actual) == np.isnan(reference), 0, np.inf), error
    )


def _compute_ulp_bounds(function, x, low, high):
    """The minimum and maximum float32 within ULP_BOUND of function(x), stacked on a new axis."""
    lower = upper = function(x.astype(np.float64)).astype(f32)
    for _ in range(ULP_BOUND):
        lower, upper = np.nextafter(lower, f32(-np.inf)), np.nextafter(upper, f32(np.inf))
    return np.clip([lower, upper], low, high)


def _compute_exp_bounds(x):
    return _compute_ulp_bounds(np.exp, x, 0, np.inf)


def _compute_tanh_bounds(x):
    return _compute_ulp_bounds(np.tanh, x, -1, 1)


def _compute_gelu_bounds(x, approximate="none"):
    if approximate == "tanh":
        return (
            x * f32(0.5) * (1 + _compute_tanh_bounds(f32(math.sqrt(2 / math.pi)) * (x + f32(0.044715) * (x * x * x))))
        )
    return x * f32(0.5) * (1 + _compute_ulp_bounds(erf, x * f32(math.sqrt(0.5)), -1, 1))


EXACT_ACTIVATIONS = {
    "relu": lambda x: np.where(x < 0, f32(0), x),
    "relu6": lambda x: np.where(x < 0, f32(0), np.where(x > 6, f32(6), x)),
    "leaky_relu": suppress_float_warnings(lambda x, alpha=0.01: np.where(x > 0, x, x * f32(alpha))),
    "hard_swish": suppress_float_warnings(lambda x: x * (np.clip(x + f32(3), f32(0), f32(6)) * f32(1 / 6))),
    "sqrt": suppress_float_warnings(lambda x: np.sqrt(x)),
}
# Each returns two bounds on the correct result.
BOUNDED_ACTIVATIONS = {
    "logistic": suppress_float_warnings(lambda x: 1 / (1 + _compute_exp_bounds(-x))),
    "silu": suppress_float_warnings(lambda x: x / (1 + _compute_exp_bounds(-x))),
    "tanh": suppress_float_warnings(_compute_tanh_bounds),
    "gelu": suppress_float_warnings(_compute_gelu_bounds),
}

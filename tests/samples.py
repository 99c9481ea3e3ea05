"""Inputs that are likely to expose a bug, and the comparison of a result with the oracle's."""

import ml_dtypes
import numpy as np

import quantal as qt

import oracle
from support import assert_same

f32 = np.float32
INTEGER_CODES = ("uint8", "int8", "uint16", "int16", "int32", "int4", "uint4")
FLOAT_CODES = ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
CODE_TYPES = (*INTEGER_CODES, *FLOAT_CODES)
# Powers of two produce exact ties. The others have a reciprocal that is inexact, overflows, or is subnormal.
EDGE_SCALES = (1, 0.25, 3, 0.1, f32(5) / f32(255), 0.010688383, -0.37, 1.9999999, 1e-40, 1e-45, 1e-34, 7e35, 3e38)
_EDGES = [0, 1e-45, 1e-40, 1.1754944e-38, 0.49999997, 0.5, 65504, 65520, 2**23 - 0.5, 2**23 + 1, 3.4028235e38, np.inf]
_EDGES += [2.0**bits * factor for bits in (15, 16, 24, 31, 32, 33, 63, 64) for factor in (1 - 2**-24, 1, 1 + 2**-23)]
SPECIAL_FLOATS = f32([*_EDGES, *np.negative(_EDGES), np.nan, -np.nan])


def add_neighbors(x, ulp_count=2):
    """Each float, and its neighbors up to `ulp_count` steps above and below it."""
    rows = [x, x]
    for _ in range(ulp_count):
        rows += np.nextafter(rows[-2], -np.inf), np.nextafter(rows[-1], np.inf)
    return np.concatenate(rows[1:])


@oracle.suppress_float_warnings
def generate_near_ties(params):
    """Values at and near each threshold where a rule changes its code, for per-tensor parameters."""
    if oracle.is_float(params.dtype):
        values = np.unique(generate_all_codes(params.dtype).astype(np.float64))
        steps = np.concatenate([values, (values[1:] + values[:-1]) / 2, values * 1.04])
    else:
        centers = params.qmin, params.zero_point, params.qmax, (params.qmin + 2 * params.qmax) // 3
        steps = np.unique(np.add.outer(np.floor(centers), np.arange(-260, 260, 0.5))) - params.zero_point
    return np.concatenate([add_neighbors(f32(steps * float(params.scale))), SPECIAL_FLOATS])


def generate_all_codes(name):
    """All codes of a type of up to 16 bits."""
    if oracle.is_float(name):
        dtype = oracle.get_numpy_type(name)
        return np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    low, high = oracle.get_limits(name)
    return np.arange(low, high + 1).astype(oracle.get_code_type(name))


def generate_all_pairs(a, b):
    """Two arrays that hold each pairing of a value of `a` with one of `b`."""
    return np.repeat(a, len(b)), np.tile(b, len(a))


@oracle.suppress_float_warnings
def generate_edge_values(name):
    """A plain type's extremes, and values that put products and sums near ties and limits."""
    if oracle.is_float(name):
        halves = np.arange(-4, 4.5, 0.5), [127.5, -128.5, 255.5, 32767.5, -32768.5, 0.1, 1 / 3, 300]
        wide = np.concatenate([SPECIAL_FLOATS, add_neighbors(f32(np.concatenate(halves)), 1)])
        if name == "float64":
            return np.concatenate([wide, add_neighbors(np.array([0.5, -0.5, 2.5, 2**31 - 0.5, 2.0**63, 1e300]), 1)])
        return wide.astype(oracle.get_numpy_type(name))
    low, high = oracle.get_limits(name)
    magnitudes = {3, 5, 6, 85, 382, 383, 1000003} | {
        2**k + d for k in (0, 7, 8, 15, 16, 24, 31, 32, 53) for d in (-1, 0, 1)
    }
    values = {low, low + 1, high - 1, high, high // 3} | magnitudes | {-m for m in magnitudes}
    return np.array(sorted(value for value in values if low <= value <= high), name)


def generate_codes(rng, name, shape):
    if name in ("int32", "int64"):
        return np.asarray(rng.integers(*oracle.get_limits(name), shape, name) >> rng.integers(0, 31, shape, name))
    return np.asarray(rng.choice(generate_all_codes(name), shape))


def generate_params(rng, name, shape=(), axis=None, block=None):
    """Half of the scales are powers of two, so that ties are common."""
    grid = () if axis is None else (shape[axis],)
    if block is not None:
        grid = tuple(-(-extent // size) for extent, size in zip(shape, block, strict=True))
    scale = 2.0 ** rng.integers(-6, 1, grid) * np.where(rng.random(grid) < 0.5, 1, rng.uniform(1, 2, grid))
    low, high = (0, 0) if oracle.is_float(name) else oracle.get_limits(name)
    return qt.QParams(name, scale, rng.integers(max(low, -300), min(high, 300) + 1, grid), axis=axis, block=block)


def generate_values(rng, shape):
    """Multiples of 1/128, which are ties for many of the results of `generate_params`, over several magnitudes."""
    return np.asarray(rng.integers(-300, 300, shape) * 2.0 ** rng.integers(-7, -1, shape), f32)


def make_tensor(codes, params):
    """A QTensor of unpacked codes."""
    return qt.QTensor(oracle.pack_codes(codes, params.dtype), params, shape=codes.shape)


def generate_tensor(rng, name, shape, **granularity):
    """A QTensor and its values."""
    codes, params = generate_codes(rng, name, shape), generate_params(rng, name, shape, **granularity)
    return make_tensor(codes, params), oracle.dequantize(codes, params)


def get_array(result):
    return result.codes if isinstance(result, qt.QTensor) else result


def run_call_and_plan(operator, *inputs, **options):
    """The result of a call, which runs the definition, and of a plan, which may run a table or a cheaper formula."""
    return get_array(operator(*inputs, **options)), get_array(qt.plan(operator, *inputs, **options)())


def assert_call_and_plan(expected, operator, *inputs, **options):
    for result in run_call_and_plan(operator, *inputs, **options):
        assert_same(result, expected)

"""The definitions that the golden cases are compared with, in NumPy."""

import numpy as np

f32 = np.float32


def round_to_integer(t, rule):
    """Round float32 values. Done in float64, where adding 0.5 does not change the rounded result."""
    t = np.asarray(t, np.float64)
    if rule == "half_away":
        return np.trunc(t + np.copysign(0.5, t))
    if rule == "half_up":
        return np.floor(t + 0.5)
    return {"half_even": np.rint, "toward_zero": np.trunc, "floor": np.floor}[rule](t)


def narrow_integers(v, dtype, overflow="saturate"):
    if overflow == "saturate":
        v = np.clip(v, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return v.astype(np.int64).astype(dtype)


def get_scale_offset(spec, ndim):
    s, z = np.asarray(spec["scale"], f32), np.asarray(spec["offset"], np.int64)
    if spec["axis"] is None:
        return s, z
    shape = [-1 if d == spec["axis"] else 1 for d in range(ndim)]
    return s.reshape(shape), z.reshape(shape)


def quantize(x, spec, rule):
    s, z = get_scale_offset(spec, x.ndim)
    t = np.nan_to_num(round_to_integer(x.astype(f32) / s, rule))  # NaN gives z; infinities saturate
    return narrow_integers(t + z, spec["dtype"])


def dequantize(q, spec):
    s, z = get_scale_offset(spec, q.ndim)
    return (q.astype(np.int64) - z).astype(f32) * s


def decode(v, spec):
    if spec["dtype"] == "bfloat16":
        return (v.astype(np.uint32) << 16).view(f32)
    if spec["scale"] is None or (spec["dtype"] == "int32" and spec["scale"] == 0):
        return v.astype(f32)
    return dequantize(v, spec)


def multiply_integers(a, b, scale, dtype, overflow):
    p = a.astype(np.int64) * b.astype(np.int64)
    if f32(scale) == f32(1 / 255):
        return narrow_integers((2 * p + 255) // 510, dtype, overflow)  # nearest; 255 is odd, so no ties
    return narrow_integers(np.sign(p) * (np.abs(p) // round(1 / scale)), dtype, overflow)


def multiply(a, b, sa, sb, out, params):
    k = f32(params["scale"])
    if a.dtype.kind == "f":
        return (a.astype(f32) * b.astype(f32) * k).astype(out["dtype"])
    if out["scale"] is None:  # plain integers, or the raw product of two 16-bit codes
        return multiply_integers(a, b, params["scale"], out["dtype"], params["overflow"])
    folded = dict(out, scale=f32(out["scale"]) / k)
    return quantize(dequantize(a, sa) * dequantize(b, sb), folded, params["rounding"])


def compute_exp32(x):
    return np.exp(x.astype(np.float64)).astype(f32)


def apply_activation(op, x, alpha):
    if op == "hard_swish":
        return x * (np.clip(x + f32(3), f32(0), f32(6)) * f32(1 / 6))
    if op == "leaky_relu":
        return np.where(x > 0, x, x * f32(alpha))
    return f32(1) / (f32(1) + compute_exp32(-x))


def evaluate_case(case, arrays):
    op, specs, out, params = case["op"], case["inputs"], case["output"], case["params"]
    data = [arrays[s["key"]] for s in specs]
    if op == "quantize":
        return quantize(data[0], out, params["rounding"])
    if op == "dequantize":
        return dequantize(data[0], specs[0]).astype(out["dtype"])
    if op == "decode":
        return decode(data[0], specs[0])
    if op == "multiply":
        return multiply(*data, *specs, out, params)
    x = dequantize(data[0], specs[0])
    if op == "add":
        x = x + dequantize(data[1], specs[1])
    elif op == "subtract":
        x = x - dequantize(data[1], specs[1])
    elif op in ("hard_swish", "leaky_relu", "logistic"):
        x = apply_activation(op, x, params["alpha"])
    elif op != "requantize":
        raise ValueError(op)
    return quantize(x, out, params["rounding"])


def to_ordinal(v):
    """Integers unchanged; floats as their rank among the values of their type (-0 just below +0)."""
    if v.dtype.kind != "f":
        return v.astype(np.int64)
    bits = v.view(f"i{v.itemsize}").astype(np.int64)
    return np.where(bits < 0, -1 - (bits & (2 ** (8 * v.itemsize - 1) - 1)), bits)

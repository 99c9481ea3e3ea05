"""matmul and conv2d by their definitions, in NumPy's int64, and seeded random operands for them."""

from typing import NamedTuple

import numpy as np

import quantal as qt

import oracle

CODE_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}


class Operand(NamedTuple):
    """Codes, one to an element, with their parameters."""

    codes: np.ndarray
    params: qt.QParams

    def to_tensor(self):
        if self.params.dtype in ("int4", "uint4"):
            return qt.QTensor(oracle.pack_codes(self.codes, self.params.dtype), self.params, self.codes.shape)
        return qt.QTensor(self.codes, self.params)

    def broadcast(self, grid):
        return np.broadcast_to(oracle.broadcast_grid(grid, self.params, self.codes.shape), self.codes.shape)

    def center_codes(self):
        return self.codes.astype(np.int64) - self.broadcast(self.params.zero_point)


def generate_operand(rng, dtype, shape, axis=None, is_symmetric=False, distribution="uniform"):
    """`distribution` is "uniform", "extreme" (only the type's bounds) or "normal" (as trained weights are)."""
    low, high = CODE_RANGES[dtype]
    grid = () if axis is None else (shape[axis],)
    midpoint = (low + high + 1) // 2
    zero_point = midpoint if is_symmetric else rng.choice([low, high, *rng.integers(low, high + 1, 3)], grid)
    codes = {
        "uniform": lambda: rng.integers(low, high + 1, shape),
        "extreme": lambda: rng.choice([low, high], shape),
        "normal": lambda: np.rint(rng.normal(midpoint, (high - low) / 9, shape)).clip(low, high),
    }[distribution]()
    params = qt.QParams(dtype, 2 ** rng.uniform(-7, -5, grid), zero_point, axis=axis)
    return Operand(codes.astype(oracle.get_code_type(dtype)), params)


def extract_windows(x, window, stride, padding, dilation, fill=0):
    """An NHWC array as [batch, output row, output column, window row, window column, channel]."""
    padded = np.pad(x, ((0, 0), *padding, (0, 0)), constant_values=fill)
    extents = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, extents, axis=(1, 2))
    return windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]].transpose(0, 1, 2, 4, 5, 3)


def _group_taps(windows, weights, groups):
    """Windows as [group, pixel, tap], and weights as [group, tap, output channel]."""
    pixel_count = np.prod(windows.shape[:3])
    taps = windows.reshape(pixel_count, -1, groups, weights.shape[3]).transpose(2, 0, 1, 3)
    return taps.reshape(groups, pixel_count, -1), weights.reshape(groups, len(weights) // groups, -1).swapaxes(1, 2)


def convolve(x, weights, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """The sums for NHWC arrays from which the zero points have been subtracted."""
    windows = extract_windows(x.astype(np.int64), weights.shape[1:3], stride, padding, dilation)
    taps, filters = _group_taps(windows, weights.astype(np.int64), groups)
    return (taps @ filters).swapaxes(0, 1).reshape(*windows.shape[:3], len(weights))


def compute_saturation_errors(x, weights, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    """The error in each sum of `x` and `weights` from saturating each pair of raw products to int16."""
    codes = x.codes.astype(np.int64)
    windows = extract_windows(codes, weights.codes.shape[1:3], stride, padding, dilation, x.params.zero_point)
    taps, filters = _group_taps(windows, weights.codes.astype(np.int64), groups)
    products = taps[..., None] * filters[:, None]
    pairs = products[:, :, :-1:2] + products[:, :, 1::2]
    errors = (pairs.clip(-32768, 32767) - pairs).sum(axis=2)
    return errors.swapaxes(0, 1).reshape(*windows.shape[:3], len(weights.codes))


def rescale_by_default(sums, scales, to):
    """The result of dequantize or requantize for the accumulators `sums` with `scales`."""
    return oracle.encode(sums.astype(np.float32) * scales, to)

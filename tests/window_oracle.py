"""Pooling, softmax and resize in NumPy, from the definitions in docs/pooling.md. Images are NHWC."""

import math
from fractions import Fraction

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

f32 = np.float32


def extract_windows(image, window, stride, padding, fill, dilation=(1, 1), ceil_mode=False, overhang_fill=None):
    """Return [batch, row, column, channel, tap row, tap column]. ceil_mode pads further with `overhang_fill`."""
    extents = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    padded = np.pad(image, [(0, 0), *padding, (0, 0)], constant_values=fill)
    counts = []
    for axis in (0, 1):
        count = (math.ceil if ceil_mode else math.floor)((padded.shape[1 + axis] - extents[axis]) / stride[axis]) + 1
        starts_in_padding = (count - 1) * stride[axis] >= image.shape[1 + axis] + padding[axis][0]
        counts.append(count - (ceil_mode and starts_in_padding))
    overhang = [(0, 0), (0, stride[0]), (0, stride[1]), (0, 0)]
    padded = np.pad(padded, overhang, constant_values=fill if overhang_fill is None else overhang_fill)
    windows = sliding_window_view(padded, extents, axis=(1, 2))[:, :: stride[0], :: stride[1]]
    return windows[:, : counts[0], : counts[1], :, :: dilation[0], :: dilation[1]]


def compute_max_pool(values, **geometry):
    return extract_windows(values, fill=-np.inf, **geometry).max(axis=(4, 5))


def compute_average(total, count):
    """The average, in steps of the input's scale, for an exact sum of codes minus their zero point."""
    return np.asarray(np.asarray(total).astype(f32) / np.asarray(count).astype(f32))


def compute_average_pool(steps, count_include_pad=False, **geometry):
    total = extract_windows(steps, fill=0, **geometry).sum(axis=(4, 5))
    is_counted = extract_windows(np.ones_like(steps), fill=int(count_include_pad), overhang_fill=0, **geometry)
    return compute_average(total, is_counted.sum(axis=(4, 5)))


def compute_softmax(steps, scale, beta, axis):
    gain = beta * float(scale)
    extremum = (steps.max if gain >= 0 else steps.min)(axis=axis, keepdims=True)
    terms = np.exp(gain * (steps - extremum)).astype(f32)
    total = np.rint(terms.astype(np.float64) * 2**30).astype(np.int64).sum(axis=axis, keepdims=True)
    return terms * (f32(2**30) / total.astype(f32))


def list_positions(input_size, output_size, coordinate_mode):
    """Where each output index samples the input, as exact fractions."""
    ratio, half = Fraction(input_size, output_size), Fraction(1, 2)
    compute_position = {
        "asymmetric": lambda i: i * ratio,
        "half_pixel": lambda i: (i + half) * ratio - half,
        "pytorch_half_pixel": lambda i: (i + half) * ratio - half if output_size > 1 else Fraction(0),
        "align_corners": lambda i: Fraction(i * (input_size - 1), max(output_size - 1, 1)),
    }[coordinate_mode]
    return [min(max(compute_position(i), Fraction(0)), Fraction(input_size - 1)) for i in range(output_size)]


def resize_nearest(values, size, coordinate_mode, nearest_mode):
    round_position = {
        "floor": math.floor,
        "ceil": math.ceil,
        "round_prefer_floor": lambda position: math.ceil(position - Fraction(1, 2)),
        "round_prefer_ceil": lambda position: math.floor(position + Fraction(1, 2)),
    }[nearest_mode]
    for axis in (1, 2):
        positions = list_positions(values.shape[axis], size[axis - 1], coordinate_mode)
        values = values.take(list(map(round_position, positions)), axis)
    return values


def resize_bilinear(steps, size, coordinate_mode):
    matrices, divisor = [], 1
    for axis in (1, 2):
        positions = list_positions(steps.shape[axis], size[axis - 1], coordinate_mode)
        denominator = math.lcm(*(position.denominator for position in positions))
        numerators = np.array([int(position * denominator) for position in positions])
        matrices.append(
            np.maximum(denominator - abs(numerators[:, None] - np.arange(steps.shape[axis]) * denominator), 0)
        )
        divisor *= denominator
    return compute_average(np.einsum("yh,xw,nhwc->nyxc", *matrices, steps, optimize=True), divisor)

"""A TFLite convolution in NumPy, as LiteRT's reference kernels compute it or with one common mistake."""

import numpy as np

MISTAKES = (
    "truncating shift",
    "16-bit multiplier",
    "float32 multiplier",
    "padding with code 0",
    "zero point off by one",
    "missing ReLU",
    "wrapping in place of saturation",
    "int16 saturation of product pairs",
)


def simulate_layer(model, node, x, mistake=None):
    """The output codes of a CONV_2D or DEPTHWISE_CONV_2D node with "same" padding or a 1x1 window."""
    weights, bias = (model[name] for name in node.inputs[1:])
    source, to = model.params[node.inputs[0]], model.params[node.outputs[0]]
    zero_point = source.zero_point + (mistake == "zero point off by one")
    windows = _extract_windows(
        x, weights.shape[1:3], node.attributes["stride"], 0 if mistake == "padding with code 0" else zero_point
    )
    filters = weights.codes.astype(np.int64) - np.max(weights.params.zero_point)
    if node.op == "DEPTHWISE_CONV_2D":
        sums = np.einsum(
            "nhwijc,ijc->nhwc", np.repeat(windows - zero_point, filters.shape[3] // x.shape[3], -1), filters[0]
        )
    else:
        windows, filters = windows.reshape(*windows.shape[:3], -1), filters.reshape(len(filters), -1)
        sums = (windows - zero_point) @ filters.T
        if mistake == "int16 saturation of product pairs" and x.dtype == np.int8:
            products = (windows[..., None, :] + 128) * filters
            pairs = np.add.reduceat(products, np.arange(0, filters.shape[1], 2), axis=-1)
            sums += (pairs.clip(-(2**15), 2**15 - 1) - pairs).sum(axis=-1)
    precision = np.float32 if mistake == "float32 multiplier" else np.float64
    codes = (
        _rescale(sums + bias.codes, precision(source.scale) * weights.params.scale / to.scale, mistake, x.itemsize > 1)
        + to.zero_point
    )
    if node.attributes["activation"] and mistake != "missing ReLU":
        codes = codes.clip(
            to.zero_point, to.zero_point + round(6 / to.scale) if node.attributes["activation"] == "relu6" else None
        )
    return (codes if mistake == "wrapping in place of saturation" else codes.clip(to.qmin, to.qmax)).astype(x.dtype)


def _extract_windows(x, window, stride, pad_code):
    totals = [
        max((-(-extent // step) - 1) * step + size - extent, 0)
        for extent, size, step in zip(x.shape[1:3], window, stride, strict=True)
    ]
    widths = [(0, 0), *((total // 2, total - total // 2) for total in totals), (0, 0)]
    padded = np.pad(x.astype(np.int64), widths, constant_values=pad_code)
    windows = np.lib.stride_tricks.sliding_window_view(padded, window, axis=(1, 2))[:, :: stride[0], :: stride[1]]
    return np.moveaxis(windows, 3, -1)


def _rescale(sums, real_multiplier, mistake, is_16_bit):
    fraction, exponent = np.frexp(np.float64(real_multiplier))
    multiplier, shift = np.floor(fraction * 2**31 + 0.5).astype(np.int64), -exponent.astype(np.int64)
    if mistake == "truncating shift":
        return sums * multiplier >> 31 + shift
    if is_16_bit or mistake == "16-bit multiplier":
        multiplier = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1) << 16
    if is_16_bit:
        return (sums * multiplier + (1 << 30 + shift)) >> 31 + shift
    high_half = (sums * multiplier + 2**30) >> 31
    return np.sign(high_half) * ((np.abs(high_half) + (1 << shift >> 1)) >> shift)

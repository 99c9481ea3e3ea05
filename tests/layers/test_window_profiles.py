"""The profiles of pooling, mean, softmax, resize, pad, concatenate and arg max equal their runtimes.

QUANTAL_PROFILE_VALUES sets the minimum number of output values that each case compares.
"""

import os
import re
from typing import NamedTuple

import numpy as np
import pytest

import quantal as qt
from quantal.ops.pooling import arg_max
from quantal.ops.resize import resize_onnx

from peers.window_calls import bind_window_call
from runtime_cases import ROUND_SCALES, mark_arm64, require_profile
from samples import get_array
from support import assert_same

VALUE_COUNT = int(os.environ.get("QUANTAL_PROFILE_VALUES", "20000"))
MIN_CALL_COUNT = max(6, VALUE_COUNT // 8000)
INTERNAL_OPERATORS = {"arg_max": arg_max, "resize_onnx": resize_onnx}


class Case(NamedTuple):
    runtime: str
    layer: str
    dtype: str

    def __str__(self):
        return "-".join(self)


LAYERS = ("max_pool2d", "avg_pool2d", "mean", "softmax", "nearest", "bilinear", "pad", "concatenate", "arg_max")
DTYPES = {
    "litert_reference": ("int8", "uint8", "int16"),
    "xnnpack": ("int8", "uint8", "int16"),
    "tflite_micro": ("int8", "int16"),
    "onnxruntime": ("int8", "uint8"),
}
CASES = [
    *(
        Case(runtime, layer, dtype)
        for runtime, dtypes in DTYPES.items()
        for layer in LAYERS
        for dtype in dtypes
        if (layer, dtype) != ("arg_max", "int16") and (runtime, layer, dtype) != ("tflite_micro", "bilinear", "int16")
    ),
    Case("litert_reference", "softmax_to_int16", "int8"),
    Case("tflite_micro", "softmax_to_int16", "int8"),
]


def draw_choice(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def generate_params(rng, dtype):
    """Half of the scales are round numbers, whose ratios make ties."""
    scale = draw_choice(rng, *rng.choice(ROUND_SCALES, 3), *2 ** rng.uniform(-7, -1, 2), 2 ** rng.uniform(-17, 8))
    limits = np.iinfo(dtype)
    if dtype == "int16":
        return qt.QParams(dtype, scale / 128)
    return qt.QParams(dtype, scale, rng.integers(limits.min, limits.max + 1))


def generate_tensor(rng, shape, params):
    """Each index of the last axis has a range of its own, so that averages are not all near the middle."""
    limits = np.iinfo(params.dtype)
    bounds = np.sort(rng.integers(limits.min, limits.max + 1, (2, shape[-1])), axis=0)
    low, high = bounds if rng.random() < 0.5 else (limits.min, limits.max)
    return qt.QTensor(rng.integers(low, high + 1, shape).astype(params.dtype), params)


def generate_image(rng, params, layout, size):
    channel_count, batch_size = draw_choice(rng, 3, 16, 21, 40, 64), draw_choice(rng, 1, 4)
    shape = (batch_size, *size, channel_count) if layout == "NHWC" else (batch_size, channel_count, *size)
    return generate_tensor(rng, shape, params)


def generate_pooling(rng, case, params):
    window, stride = draw_pair(rng, 1, draw_choice(rng, 3, 3, 8)), draw_pair(rng, 1, 3)
    options, size, to = {"window": window, "stride": stride}, draw_pair(rng, 8, 20), params
    if case.runtime == "onnxruntime":
        options["padding"] = tuple(draw_pair(rng, 0, extent // 2) for extent in window)
        options |= {"ceil_mode": draw_choice(rng, False, True), "layout": "NCHW"}
        if case.layer == "avg_pool2d":
            options |= {"count_include_pad": draw_choice(rng, False, True), "layout": draw_choice(rng, "NHWC", "NCHW")}
            to = draw_choice(rng, params, generate_params(rng, case.dtype))
        else:
            options["dilation"] = draw_choice(rng, (1, 1), (1, 2)) if max(window) <= 3 else (1, 1)
    else:
        options["padding"] = draw_choice(rng, "same", "valid")
    if rng.random() < 0.2:
        size = draw_pair(rng, 1, draw_choice(rng, 9, 90))
        options = {"window": size, "layout": options.get("layout", "NHWC")}
    return case.layer, [generate_image(rng, params, options.get("layout", "NHWC"), size)], to, options


def generate_mean(rng, case, params):
    rank, axis = 4, draw_choice(rng, (1, 2), (2, 3))
    if case.runtime != "onnxruntime" and rng.random() < 0.6:
        rank = int(rng.integers(2, 5))
        axis = tuple(sorted(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()))
    max_extent = 8000 ** (1 / max(rank - len(axis), 1))
    shape = [int(rng.integers(1, 9) if index in axis else rng.uniform(0.5, 1) * max_extent) for index in range(rank)]
    if rng.random() < 0.2:
        shape[axis[-1]] *= 10
    elif rng.random() < 0.05 and case.dtype != "int16":  # Sums beyond 2**24 are rounded in float32.
        shape = [round(150_000 ** (1 / len(axis))) if index in axis else 3 for index in range(rank)]
    x, to = generate_tensor(rng, shape, params), draw_choice(rng, params, generate_params(rng, case.dtype))
    return "mean", [x], to, {"axis": axis, "keepdims": case.runtime == "onnxruntime" or draw_choice(rng, False, True)}


def generate_softmax(rng, case, params):
    # LiteRT's reference kernel aborts where 512 or more elements of a row are near its maximum.
    is_reference = case.runtime in ("litert_reference", "tflite_micro") and case.dtype != "int16"
    length = int(2 ** rng.uniform(0, 9 if is_reference and params.scale < 0.1 else 11))
    x, options = (
        generate_tensor(rng, (8000 // length, length), params),
        {"beta": draw_choice(rng, 1, 1, 0.7, 2.5)},
    )
    dtype = "int16" if case.layer == "softmax_to_int16" else case.dtype
    to = qt.QParams(dtype, 1 / 2 ** np.iinfo(dtype).bits, np.iinfo(dtype).min)
    if case.dtype == "int16":
        to = qt.QParams(dtype, 1 / 32768)
    elif case.runtime == "onnxruntime":
        to = draw_choice(
            rng, to, qt.QParams(dtype, 1 / 255, to.zero_point), qt.QParams(dtype, rng.uniform(1e-3, 1e-2), 3)
        )
        options = {"axis": draw_choice(rng, -1, -1, 0)}
    elif case == ("xnnpack", "softmax", "uint8"):
        to = draw_choice(rng, to, qt.QParams(dtype, rng.uniform(1e-3, 1e-2)))
    return "softmax", [x], to, options


def generate_resize(rng, case, params):
    input_size = draw_pair(rng, 1, 24)
    options = {"mode": case.layer, "size": draw_choice(rng, draw_pair(rng, 1, 40), tuple(2 * n for n in input_size))}
    if rng.random() < 0.3:  # The rounding errors of positions grow with the size.
        step = draw_choice(rng, 1, -1)
        input_size, options["size"] = ((int(rng.integers(30, 1500)), 1)[::step] for _ in range(2))
    if case.runtime != "onnxruntime":
        options |= draw_choice(rng, {}, {"align_corners": True}, {"half_pixel_centers": True})
        return "resize", [generate_image(rng, params, "NHWC", input_size)], params, options
    options["coordinate_mode"] = draw_choice(rng, "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
    options["nearest_mode"] = draw_choice(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    options["layout"] = draw_choice(rng, "NCHW", "NHWC")
    if rng.random() < 0.3:
        scales = np.float32(rng.uniform(1, draw_choice(rng, 2.5, 2.5, 1.08), 2))
        options |= {"scales": scales.tolist(), "size": (scales * np.float32(input_size)).astype(int).tolist()}
    return "resize_onnx", [generate_image(rng, params, options["layout"], input_size)], params, options


def generate_pad(rng, case, params):
    x = generate_image(rng, params, "NHWC", draw_pair(rng, 1, 30))
    return "pad", [x], params, {"widths": [draw_choice(rng, (0, 0), draw_pair(rng, 0, 3)) for _ in range(4)]}


def generate_concatenation(rng, case, params):
    shape, axis, inputs = rng.integers(4, 20, 3), int(rng.integers(3)), []
    rescales = case.runtime == "onnxruntime" or case.dtype == "uint8"
    for _ in range(rng.integers(2, 8)):
        shape[axis] = rng.integers(1, 30)
        inputs.append(
            generate_tensor(
                rng, shape, draw_choice(rng, params, generate_params(rng, case.dtype) if rescales else params)
            )
        )
    return "concatenate", inputs, params, {"axis": axis}


def generate_arg_max(rng, case, params):
    shape, axis = [100, 60, 3], draw_choice(rng, 1, 2)
    shape[axis], shape[3 - axis] = rng.integers(1, 60), 60
    return "arg_max", [generate_tensor(rng, shape, params)], None, {"axis": axis}


GENERATORS = {
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), generate_pooling),
    **dict.fromkeys(("softmax", "softmax_to_int16"), generate_softmax),
    **dict.fromkeys(("nearest", "bilinear"), generate_resize),
    "mean": generate_mean,
    "pad": generate_pad,
    "concatenate": generate_concatenation,
    "arg_max": generate_arg_max,
}


def generate_calls(rng, case, profile):
    """Yield the arguments of `bind_window_call`, and Quantal's result. Calls beyond a profile's limits are skipped."""
    value_count = call_count = rejection_count = 0
    while value_count < VALUE_COUNT or call_count < MIN_CALL_COUNT:
        name, inputs, to, options = GENERATORS[case.layer](rng, case, generate_params(rng, case.dtype))
        operator = INTERNAL_OPERATORS.get(name) or getattr(qt, name)
        target = {"to": to, "runtime": profile} if to else {"to": "int64" if "onnx" in profile else "int32"}
        try:
            result = get_array(operator(inputs if name == "concatenate" else inputs[0], **options, **target))
        except qt.QuantalError as error:
            rejection_count += 1
            assert (
                re.search("is verified for|reads outside|for NCHW", str(error)) and rejection_count < 3 + call_count / 4
            )
            continue
        yield (case.runtime, name, inputs, to, result.shape), options, result
        value_count, call_count = value_count + result.size, call_count + 1


@pytest.mark.slow
@pytest.mark.parametrize("case", [mark_arm64(case, case.dtype == "uint8") for case in CASES], ids=str)
def test_profile_equals_runtime(case, rng):
    for arguments, options, actual in generate_calls(rng, case, require_profile(case.runtime)):
        print(arguments, options)  # Shown if the test fails.
        assert_same(actual, bind_window_call(*arguments, **options).get_result())

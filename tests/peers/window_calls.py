"""Pooling, mean, softmax, resize, pad, concatenate and arg max as single-operator models for each runtime.

Each function takes the arguments of Quantal's operator of the same name.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from peers.runners import LiteTensor, Node, create_litert_interpreter, create_onnx_session, run_tflite_micro

_RESOLVERS = {"xnnpack": "AUTO", "litert_reference": "BUILTIN_REF"}


class PeerCall(NamedTuple):
    run: Callable  # The call that benchmarks time.
    get_result: Callable


def bind_window_call(runtime, operator, inputs, to, output_shape, threads=1, **options):
    """Bind `runtime`'s operator to the QTensors `inputs`. `to` is the result's QParams, or None for indices."""
    if runtime == "onnxruntime":
        run = _create_onnx_call(operator, inputs, to, threads, **options)
        return PeerCall(run, run)
    name, constants, table = _describe_litert_operator(operator, **options)
    tensors = [LiteTensor(x.shape, x.codes.dtype, x.params.scale, x.params.zero_point) for x in inputs]
    tensors += [LiteTensor(array.shape, array.dtype, constant=array) for array in map(np.int32, constants)]
    output = LiteTensor(output_shape, to.dtype, to.scale, to.zero_point) if to else LiteTensor(output_shape, np.int32)
    model = [(name, list(range(len(tensors))), len(tensors), table)], [*tensors, output], [x.codes for x in inputs]
    if runtime == "tflite_micro":
        run = partial(run_tflite_micro, *model)
        return PeerCall(run, run)
    interpreter = create_litert_interpreter(*model, _RESOLVERS[runtime], threads)
    return PeerCall(interpreter.invoke, lambda: interpreter.invoke() or interpreter.get_tensor(len(tensors)))


def _describe_litert_operator(operator, **options):
    """Return the operator's name, its constant inputs and its options table."""
    if operator.endswith("pool2d"):
        window, stride = options["window"], options.get("stride", options["window"])
        fields = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), (*window, *stride), strict=True))
        fields["padding"] = ("same", "valid").index(options.get("padding", "valid"))
        return "MAX_POOL_2D" if operator == "max_pool2d" else "AVERAGE_POOL_2D", [], ("Pool2DOptions", fields)
    if operator == "resize":
        fields = {
            "alignCorners": options.get("align_corners", False),
            "halfPixelCenters": options.get("half_pixel_centers", False),
        }
        if options["mode"] == "nearest":
            return "RESIZE_NEAREST_NEIGHBOR", [options["size"]], ("ResizeNearestNeighborOptions", fields)
        return "RESIZE_BILINEAR", [options["size"]], ("ResizeBilinearOptions", fields)
    axis = options.get("axis")
    return {
        "mean": ("MEAN", [axis], ("ReducerOptions", {"keepDims": options.get("keepdims", False)})),
        "softmax": ("SOFTMAX", [], ("SoftmaxOptions", {"beta": options.get("beta", 1)})),
        "pad": ("PAD", [options.get("widths")], ("PadOptions", {})),
        "concatenate": ("CONCATENATION", [], ("ConcatenationOptions", {"axis": axis})),
        "arg_max": ("ARG_MAX", [[axis]], ("ArgMaxOptions", {"outputType": 2})),
    }[operator]


def _create_onnx_call(operator, inputs, to, threads, **options):
    feeds, constants = {f"x{index}": x.codes for index, x in enumerate(inputs)}, {}
    for name, params in [*zip(feeds, (x.params for x in inputs), strict=True), ("y", to or inputs[0].params)]:
        constants |= {f"{name}_scale": params.scale, f"{name}_zero": np.array(params.zero_point, params.dtype)}
    quantized_inputs, attributes = "x0 x0_scale x0_zero y_scale y_zero", {}
    is_channels_last = options.get("layout", "NHWC") == "NHWC"
    if operator.endswith("pool2d"):
        (top, bottom), (left, right) = options.get("padding", ((0, 0), (0, 0)))
        attributes = {
            "kernel_shape": options["window"],
            "strides": options.get("stride", options["window"]),
            "pads": (top, left, bottom, right),
            "ceil_mode": int(options.get("ceil_mode", False)),
        }
    match operator:
        case "max_pool2d":
            assert not is_channels_last
            name, names = "MaxPool", "x0"
            attributes["dilations"] = options.get("dilation", (1, 1))
        case "avg_pool2d":
            name, names = "QLinearAveragePool", quantized_inputs
            attributes["count_include_pad"] = int(options.get("count_include_pad", False))
            attributes["channels_last"] = int(is_channels_last)
        case "mean":
            name, names = "QLinearGlobalAveragePool", quantized_inputs
            attributes["channels_last"] = int(options["axis"] == (1, 2))
        case "softmax":
            name, names, attributes = "QLinearSoftmax", quantized_inputs, {"axis": options.get("axis", -1), "opset": 13}
        case "resize_onnx":
            name, names = "Resize", "x0 no_roi factors" if options.get("scales") else "x0 no_roi no_roi factors"
            factors = np.ones(4, np.float32) if options.get("scales") else np.int64(inputs[0].shape)
            factors[slice(1, 3) if is_channels_last else slice(2, 4)] = options.get("scales") or options["size"]
            constants |= {"no_roi": np.float32([]), "factors": factors}
            attributes = {
                "mode": options["mode"].removeprefix("bi"),
                "coordinate_transformation_mode": options["coordinate_mode"],
                "nearest_mode": options["nearest_mode"],
            }
        case "pad":
            name, names, constants["pads"] = "Pad", "x0 pads x0_zero", np.int64(options["widths"]).T.ravel()
        case "concatenate":
            name, attributes = "QLinearConcat", {"axis": options["axis"]}
            names = " ".join(["y_scale y_zero", *(f"{feed} {feed}_scale {feed}_zero" for feed in feeds)])
        case "arg_max":
            name, names, attributes = "ArgMax", "x0", {"axis": options["axis"], "keepdims": 0}
    node = Node(name, names, attributes=tuple(attributes.items()))
    return create_onnx_session([node], feeds, constants, to.dtype if to else np.int64, threads)

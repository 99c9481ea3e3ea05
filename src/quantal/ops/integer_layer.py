"""The lowering that matmul and conv2d share: exact integer sums, and an epilogue that rescales them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.backends.base import Status
from quantal.dispatch import Call, Lowering, Operator, ParamsOperand, Slot, TensorOperand
from quantal.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, encode, to_plain_element
from quantal.formulas.rescaling import Rescaling, select_layer_rescaling
from quantal.formulas.storage import decode_element, get_input_storage, get_output_storage
from quantal.graph.expr import Expr, is_nan, round_float, where
from quantal.graph.program import Output, Program, get_plain_storage, read_input
from quantal.graph.templates.convolution import Convolution, Strides, UnpackedProduct, WeightPacking
from quantal.ops.armnn_layer import lower_armnn_layer
from quantal.ops.layer_lowering import launch_copy
from quantal.ops.layer_operands import (
    INPUT_DTYPES,
    WEIGHTS_DTYPES,
    LayerTensor,
    WeightsReader,
    check_bias,
    check_bias_params,
    check_codes,
    create_channels_last,
    is_transposition_faster,
    read_parameter,
)
from quantal.ops.layer_overflow import OverflowCheck
from quantal.params import QParams, Scheme
from quantal.slicing import View

_SAMPLE_CHANNEL_COUNT = 16


def convert_layer_scalar(number: float, inputs: Sequence[object]) -> NDArray[Any]:
    """A Python number keeps its kind, so that an integer bias means codes, as in an array."""
    return np.asarray(number)


def create_layer_call(
    operator: Operator, inputs: tuple[Any, Any], bias: Any, to: Any, out: Any, **options: Any
) -> Call:
    """A call to matmul or conv2d, with to="accumulator" turned into an option."""
    if returns_accumulator := isinstance(to, str) and to == "accumulator":
        to = None
    operator = operator.with_options(returns_accumulator=returns_accumulator, **options)
    return Call(operator, inputs if bias is None else (*inputs, bias), to, out)


def _compute_zero_point_bounds(params: QParams) -> tuple[int, int]:
    zero_points = params.arrays[1]
    return (int(zero_points.min()), int(zero_points.max())) if np.count_nonzero(zero_points) else (0, 0)


class _EpilogueInputs:
    """Numbers the inputs of an epilogue after the accumulator."""

    def __init__(self, accumulator_dtype: DType) -> None:
        self.storages = [get_plain_storage(accumulator_dtype)]
        self.accumulator = read_input(0, self.storages[0])
        self.slots: list[Slot] = []
        self.strides: list[Strides] = []

    def add(self, slot: Slot, strides: Strides, dtype: DType | None = None) -> Expr:
        self.storages.append(get_input_storage(dtype or slot.layout.dtype))
        self.slots.append(slot)
        self.strides.append(strides)
        return read_input(len(self.slots), self.storages[-1])

    def add_format(self, tensor: LayerTensor, reads_params: bool) -> Format:
        operand = tensor.operand
        if operand.quantization is None:
            return Format(operand.dtype)
        strides = tensor.compute_parameter_strides()
        if strides is None:
            raise QuantalError(f"{tensor.name} has scales for blocks, which no runtime's layer has. Pass one scale.")
        parameters = tuple(map(self.add, operand.quantization.slots, strides))
        return Format(operand.dtype, operand.quantization.scheme, parameters, operand.params if reads_params else None)


@dataclass
class IntegerLayer:
    """Lowers one call. The operator has checked the shapes and mapped each tensor's axes to the template's."""

    lowering: Lowering
    name: str  # "matmul" or "conv2d".
    x: LayerTensor
    weights: LayerTensor
    other_inputs: Sequence[TensorOperand]  # The bias, if there is one.
    shape: tuple[int, ...]  # Of the result.
    output_axes: tuple[int | None, ...]
    runtime: str | None
    returns_accumulator: bool
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    group_count: int = 1

    def __post_init__(self) -> None:
        self._bias = self.other_inputs[0] if self.other_inputs else None
        self._is_quantized = self.x.operand.quantization is not None
        self._template_shape = tuple(1 if axis is None else self.shape[axis] for axis in self.output_axes)
        self._tap_count = math.prod(self.weights.view.shape[-3:])
        self._check_operands()

    def _check_operands(self) -> None:
        x, weights = self.x, self.weights
        check_codes(x, INPUT_DTYPES, self.name)
        check_codes(weights, WEIGHTS_DTYPES, self.name)
        if self._is_quantized != (weights.operand.quantization is not None):
            quantized, plain = (x, weights) if self._is_quantized else (weights, x)
            raise QuantalError(
                f"{quantized.name} is a QTensor, but {plain.name} is a plain array, which has no scale. "
                f"Wrap {plain.name} in a qt.QTensor, or pass {quantized.name}.codes."
            )
        x_strides, weights_strides = x.compute_parameter_strides(), weights.compute_parameter_strides()
        if x_strides is None or any(x_strides[0][-1:] if self.name == "matmul" else x_strides[0]):
            expected = "per tensor or per row" if self.name == "matmul" else "per tensor"
            raise QuantalError(self._describe_scales(x, expected))
        if weights_strides is None or any(weights_strides[0][-3:]):
            raise QuantalError(self._describe_scales(weights, "per tensor or per output channel"))
        self._x_scale_strides, self._x_zero_point_strides = x_strides
        self._weights_scale_strides, self._weights_zero_point_strides = (
            (*strides[:-4], 0, 0, strides[-4]) for strides in weights_strides
        )
        if self._bias:
            check_bias(self._bias, self._template_shape[-1], self._is_quantized)
            if self._bias.quantization and 0 not in self.shape:
                check_bias_params(self._bias.params, self._accumulator_scales)
        if self.runtime is not None and not self._is_quantized:
            raise QuantalError(f"runtime is {self.runtime!r}, but {x.name} is a plain array. Pass QTensors.")
        if self.runtime is not None and any(self._weights_scale_strides[:-1]):
            raise QuantalError(
                f"runtime is {self.runtime!r}, but {weights.name} has scales along a batch axis, which no runtime has. "
                "Pass scales per tensor or per column."
            )

    def _describe_scales(self, tensor: LayerTensor, expected: str) -> str:
        scheme = tensor.operand.descriptor.scheme
        assert isinstance(scheme, Scheme)
        granularity = f"block={scheme.block}" if scheme.block else f"axis={scheme.axis}"
        return (
            f"{tensor.name} of shape {tensor.operand.shape} has scales with {granularity}, but {self.name} takes them "
            f"{expected}, so that all terms of a sum have one scale. Convert it with qt.requantize."
        )

    @cached_property
    def _accumulator_scales(self) -> NDArray[np.float32]:
        """With the template's axes. Reading it makes the lowering depend on the values of the scales."""
        x_scales, weights_scales = (
            read_parameter(tensor.operand.params.arrays[0], strides, self._template_shape)
            for tensor, strides in ((self.x, self._x_scale_strides), (self.weights, self._weights_scale_strides))
        )
        with np.errstate(over="ignore", under="ignore"):
            scales: NDArray[np.float32] = x_scales * weights_scales
        return scales

    @cached_property
    def _weights_zero_point_bounds(self) -> tuple[int, int]:
        """The lowering depends only on these bounds, so it also serves weights with other scales."""
        quantization = self.weights.operand.quantization
        if quantization is None or quantization.read_params is None:
            return 0, 0
        return _compute_zero_point_bounds(quantization.read_params(_compute_zero_point_bounds))

    @property
    def _weights_range(self) -> tuple[int, int]:
        """The bounds of weights - zero point."""
        dtype, (min_zero_point, max_zero_point) = self.weights.operand.dtype, self._weights_zero_point_bounds
        return dtype.low - max_zero_point, dtype.high - min_zero_point

    @property
    def _max_sum(self) -> int:
        """A bound on the magnitude of any sum without its bias."""
        x_dtype = self.x.operand.dtype
        return self._tap_count * (x_dtype.high - x_dtype.low) * max(map(abs, self._weights_range))

    def _select_accumulator_dtype(self) -> DType:
        if self.x.operand.dtype.bits > 8:
            return INT64
        if self._stores_accumulator:
            return INT32
        is_widened = self.lowering.to is INT64 or (self._max_sum > INT32.high and self.runtime is None)
        return INT64 if is_widened else INT32

    def _create_accumulator_target(self, dtype: DType) -> QParams | DType:
        if not self._is_quantized:
            return dtype
        scales = self._accumulator_scales
        order = [self.output_axes.index(axis) for axis in range(len(self.shape))]
        grid = scales.transpose([*order, *(axis for axis in range(scales.ndim) if axis not in order)])
        grid = grid.reshape(grid.shape[: len(order)])
        varying_axes = [axis for axis, count in enumerate(grid.shape) if count != 1]
        if len(varying_axes) > 1:
            block = [1 if axis in varying_axes else max(extent, 1) for axis, extent in enumerate(self.shape)]
            return QParams(dtype.name, grid, block=block)
        return QParams(dtype.name, grid.ravel(), axis=varying_axes[0] if varying_axes else None)

    def lower(self) -> TensorOperand:
        """Add the launches, and return the result."""
        # Whichever kernels follow, a plan treats the weights as constant, so that its runs may omit them.
        self.lowering.launch(lambda weights: Status.DONE, self.weights.operand.data, is_setup=True)
        if self.runtime == "armnn":  # It sums in float32.
            return lower_armnn_layer(self)
        lowering, dtype = self.lowering, self._select_accumulator_dtype()
        target: Any = lowering.to
        if target is None:
            target = self._create_accumulator_target(dtype) if self._stores_accumulator else FLOAT32
        elif isinstance(target, DType) and target.is_integer and self._is_quantized:
            raise QuantalError(
                f"to is {target}, but the operands are quantized, so it could mean values or codes. "
                'Pass a qt.QParams, or to="accumulator".'
            )
        if isinstance(target, ParamsOperand) and not isinstance(target.scheme, Scheme):
            raise QuantalError(f"to is {target.scheme}, but {self.name} takes a qt.QParams. Use qt.quantize on floats.")
        output = lowering.create_output(self.shape, target)
        tensor = LayerTensor("to", output, self.output_axes)
        if self.runtime is None and (output.dtype.is_packed or tensor.compute_parameter_strides() is None):
            # The epilogue writes whole elements with a scale for each, so a second kernel encodes the values.
            values = lowering.create_temporary(self.shape, FLOAT32)
            self._launch(tensor._replace(operand=values), dtype)
            lowering.launch_elementwise(lambda x, to: encode(x.number, to, "half_away"), [values], output)
        elif (output.dtype.size == 1 or self.group_count > 1) and is_transposition_faster(lowering, tensor, 8):
            temporary = create_channels_last(lowering, tensor, output.quantization or output.dtype)
            self._launch(temporary, dtype)
            launch_copy(lowering, temporary.operand, output)
        else:
            self._launch(tensor, dtype)
        return output

    @property
    def _stores_accumulator(self) -> bool:
        return self.lowering.to is None and (self.returns_accumulator or not self._is_quantized)

    @property
    def _has_default_rescaling(self) -> bool:
        return self.runtime is None and not self._stores_accumulator

    @cached_property
    def _widens_bias(self) -> bool:
        """Whether the epilogue adds the bias in a wider type, so that the host need not check it for overflow."""
        bias = self._bias
        if not (bias and self._is_quantized and self._has_default_rescaling):
            return False
        # Checking integers on each run would wait for a GPU. On the CPU, the check is faster than the wider sum.
        waits_for_device = self.lowering.backend.is_gpu and self.lowering.read_constant(self.weights.operand) is None
        return bias.dtype.is_float or (waits_for_device and bias.dtype.bits <= 32)

    def _get_channel_strides(self, value_count: int) -> Strides:
        return (*[0] * (len(self.output_axes) - 1), int(value_count > 1))

    def _get_bias_strides(self, bias: TensorOperand) -> Strides:
        *zeros, varies = self._get_channel_strides(math.prod(bias.shape))
        return *zeros, bias.descriptor.view.strides[-1] if varies else 0

    def _build_epilogue(self, inputs: _EpilogueInputs, output: LayerTensor) -> tuple[Expr, bool]:
        """The output element, and whether the runtime saturates pairs of products."""
        sums, scale = inputs.accumulator, None
        bias = self._bias if self._bias and (self._bias.dtype.is_float or self._widens_bias) else None
        if self._is_quantized and (self._has_default_rescaling or bias):
            x_scale, weights_scale = (tensor.operand.slots[1] for tensor in (self.x, self.weights))
            scale = inputs.add(x_scale, self._x_scale_strides) * inputs.add(weights_scale, self._weights_scale_strides)
            if bias:
                element = inputs.add(bias.data, self._get_bias_strides(bias), bias.dtype)
                sums = self._add_bias(sums, decode_element(element, bias.dtype), scale)
        if self._stores_accumulator:
            return sums, self.runtime is not None and self._select_rescaling(None).saturates_pairs
        to = inputs.add_format(output, reads_params=self.runtime is not None)
        if self.runtime is None:
            return encode(sums if scale is None else sums.cast(FLOAT32) * scale, to, "half_away"), False
        rescaling = self._select_rescaling(to.params or to.dtype)
        factors = [
            inputs.add(self.lowering.add_constant(factor), self._get_channel_strides(factor.size))
            for factor in rescaling.factors
        ]
        return rescaling.apply_in_epilogue(sums, factors, to), rescaling.saturates_pairs

    def _add_bias(self, sums: Expr, bias: Expr, scale: Expr) -> Expr:
        """A float bias is first quantized to the accumulator's scale, as by `quantize`."""
        if bias.dtype.is_integer:
            return sums.cast(INT64) + bias.cast(INT64)
        steps = bias.cast(FLOAT32) / scale
        steps = where(is_nan(steps) | scale.equals(0), 0, steps)
        if self._has_default_rescaling:  # float64 holds this sum exactly, even where int32 would overflow.
            return sums.cast(FLOAT64) + round_float(steps, "half_away").cast(FLOAT64)
        return sums + to_plain_element(steps, sums.dtype, "half_away")

    def _select_rescaling(self, to: QParams | DType | None) -> Rescaling:
        """The runtime's rescaling. Without `to`, only its accumulation matters, which no output scale affects."""
        x_params, bias = self.x.operand.params, self._bias
        is_depthwise = self.name == "conv2d" and self.group_count == self.x.view.shape[-1] == self._template_shape[-1]
        is_depthwise &= self.group_count > 1 or self.x.operand.dtype.bits == 8  # One channel is so for ONNX Runtime.
        return select_layer_rescaling(
            self.runtime,
            "depthwise_conv2d" if is_depthwise else self.name,
            x_params,
            self.weights.operand.params,
            to or QParams(x_params.dtype, np.finfo(np.float32).max),
            None if bias is None or bias.dtype.is_float else bias.dtype,
        )

    def _launch(self, output: LayerTensor, accumulator_dtype: DType) -> None:
        lowering, x, weights = self.lowering, self.x, self.weights.operand
        inputs = _EpilogueInputs(accumulator_dtype)
        element, saturates_pairs = self._build_epilogue(inputs, output)
        if 0 in self.shape:
            return
        zero, broadcast = lowering.add_constant(np.zeros((), np.int32)), self._get_channel_strides(1)
        bias = self._bias if self._bias and self._bias.dtype.is_integer and not self._widens_bias else None
        x_slots, weights_slots = (
            (t.data, t.quantization.zero_point if t.quantization else zero) for t in (x.operand, weights)
        )
        if is_transposition_faster(lowering, x, 8 if self.group_count > 1 else 32):
            x = create_channels_last(lowering, x, x.operand.dtype)
            launch_copy(lowering, self.x.operand, x.operand)
            x_slots = x.operand.data, x_slots[1]
        batch_shape = self._template_shape[:-3]
        x_view, weights_view = (
            view._replace(shape=(*batch_shape, *view.shape[len(batch_shape) :])) for view in (x.view, self.weights.view)
        )
        weights_range, weights_zero_point_strides = self._weights_range, self._weights_zero_point_strides
        if self._tap_count == 0:  # An empty sum equals a sum with one weight of 0.
            x_view, weights_view = (View((*v.shape[:-1], 1), (0,) * len(v.shape)) for v in (x_view, weights_view))
            x_slots, weights_slots = (zero, x_slots[1]), (zero, zero)
            weights_range, weights_zero_point_strides = (0, 0), broadcast
        template = Convolution(
            input=x_view,
            weights=weights_view,
            output=output.view,
            input_dtype=x.operand.dtype,
            weights_storage=get_input_storage(weights.dtype),
            accumulator_dtype=accumulator_dtype,
            bias_dtype=bias.dtype if bias else INT32,
            input_zero_point_strides=self._x_zero_point_strides,
            weights_zero_point_strides=weights_zero_point_strides,
            bias_strides=self._get_bias_strides(bias) if bias else broadcast,
            epilogue=Program(inputs.storages, [Output(element, get_output_storage(output.operand.dtype))]),
            epilogue_strides=tuple(inputs.strides),
            weights_range=weights_range,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            group_count=self.group_count if self._tap_count else 1,
            saturates_pairs=saturates_pairs,
            has_weights_zero_point=any(self._weights_zero_point_bounds),
            weights_sample=self._sample_weights(),
        ).merge_pixel_axes()

        self._launch_overflow_check(accumulator_dtype, x_slots[1], weights_slots[1])
        other_slots = bias.data if bias else zero, *inputs.slots, output.operand.data
        product = UnpackedProduct(template)
        if not lowering.backend.is_gpu and product.is_supported and product.is_faster_than_packing:
            lowering.launch_template(product, x_slots[0], weights_slots[0], x_slots[1], weights_slots[1], *other_slots)
            return
        packed = lowering.create_scratch(UINT8, (lowering.backend.compute_workspace_size(template),))
        lowering.launch_template(WeightPacking(template), *weights_slots, packed, is_setup=True)
        lowering.launch_template(template, x_slots[0], packed, x_slots[1], *other_slots)

    @cached_property
    def _weights_reader(self) -> WeightsReader:
        view = self.weights.view
        strides = *self._weights_zero_point_strides[:-3], self._weights_zero_point_strides[-1], 0, 0, 0
        return WeightsReader(self.weights.operand.dtype, self.weights.axes, view, strides)

    def _sample_weights(self) -> NDArray[Any] | None:
        constant = self.lowering.read_constant(self.weights.operand)
        *batch_shape, channel_count = self.weights.view.shape[:-3]
        if constant is None or self._tap_count == 0:
            return None
        first = max(0, channel_count - _SAMPLE_CHANNEL_COUNT) // 2
        index = (0,) * len(batch_shape) + (slice(first, first + _SAMPLE_CHANNEL_COUNT),)
        storage, zero_points = constant, np.zeros(1, np.int32)
        if self._is_quantized:
            storage, zero_points = constant.storage, constant.storage_params.arrays[1]
        return self._weights_reader.read(storage, zero_points, index).reshape(-1, self._tap_count)

    def _launch_overflow_check(self, dtype: DType, x_zero_point: Slot, weights_zero_point: Slot) -> None:
        bias = None if self._widens_bias else self._bias
        max_bias = 0 if bias is None else math.inf if bias.dtype.is_float else bias.dtype.high + 1
        if self._max_sum + max_bias <= dtype.high:
            return
        bias_scales = self._accumulator_scales if bias and bias.dtype.is_float else None
        slots = [self.weights.operand.data, weights_zero_point, x_zero_point, *([bias.data] if bias else [])]
        layouts = [slot.layout for slot in slots]
        check = OverflowCheck(
            self.name, self.x.operand.dtype, dtype, self._max_sum, self._weights_reader, bias_scales, layouts
        )
        self.lowering.launch(check.run, *slots, is_setup=True)

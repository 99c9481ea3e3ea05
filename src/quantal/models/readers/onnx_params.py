"""The parameters that each of ONNX's quantized operators gives to a tensor of codes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from quantal.errors import QuantalError
from quantal.models.files import CorruptFileError
from quantal.models.readers.derived_params import create_bias_params, create_broadcast_params
from quantal.models.readers.layouts import regroup_scales, unpack_rows
from quantal.models.readers.onnx_graph import FlatGraph, OnnxNode
from quantal.models.readers.onnx_inference import GraphEvaluator
from quantal.models.readers.onnx_roles import BIAS_INDICES, INTEGER_PRODUCTS, OUTPUT, OperandIndices, list_operands
from quantal.models.tensor_records import BITS, LazyQParams, RawTensor, is_integer, parse_shape
from quantal.params import BlockFormat, compute_grid_shape

PACKED_OPERATORS = ("MatMulNBits", "GatherBlockQuantized")
GROUP_INDEX_INPUT = 4  # MatMulNBits' g_idx.


class Encoding(NamedTuple):
    """How the elements of a tensor encode values."""

    params: LazyQParams | BlockFormat
    codes: RawTensor | None = None  # The logical codes, if the operator defines its own layout for the tensor.


class Use(NamedTuple):
    """A tensor that an operator reads or writes as codes."""

    name: str
    read_encoding: Callable[[], Encoding]
    parameter_inputs: tuple[tuple[OnnxNode, int], ...]  # The node inputs that hold its scale and zero point.


class UseFinder:
    def __init__(self, graph: FlatGraph, evaluator: GraphEvaluator) -> None:
        self._graph, self._evaluator = graph, evaluator

    def list_uses(self, node: OnnxNode) -> Iterator[Use]:
        op = node.known_op
        for operand in list_operands(op, len(node.inputs)):
            name = node.output if operand.codes == OUTPUT else node.get_input(operand.codes)
            inputs = (node, operand.scale), (node, operand.zero_point)
            if op in PACKED_OPERATORS:
                read_encoding = partial(self._read_packed_encoding, node, operand)
                yield Use(name, read_encoding, (*inputs, (node, GROUP_INDEX_INPUT)))
            elif node.get_input(operand.scale):
                yield Use(name, partial(self._read_operand_encoding, node, operand, name), inputs)
        if op in BIAS_INDICES:
            yield Use(node.get_input(BIAS_INDICES[op]), partial(self._read_bias_encoding, node), ((node, 1), (node, 4)))
        elif op in INTEGER_PRODUCTS:
            yield from self._list_integer_product_uses(node)
        elif op == "DequantizePacked":
            yield Use(node.get_input(0), partial(self._read_block_format_encoding, node), ())

    def _read_parameter(self, node: OnnxNode, index: int) -> RawTensor:
        try:
            return self._evaluator.get_constant(node.get_input(index))
        except QuantalError as error:
            raise QuantalError(f"Quantal cannot determine its parameters in {node.op}. {error}") from None

    def _read_zero_point(self, node: OnnxNode, index: int) -> RawTensor | None:
        return self._read_parameter(node, index) if node.get_input(index) else None

    def _require_shape(self, name: str) -> tuple[int, ...]:
        if (tensor_type := self._evaluator.infer_type(name)).shape is None:
            raise QuantalError(tensor_type.problem)
        return tensor_type.shape

    def _read_operand_encoding(self, node: OnnxNode, operand: OperandIndices, name: str) -> Encoding:
        scale, zero_point = self._read_parameter(node, operand.scale), self._read_zero_point(node, operand.zero_point)
        if node.op == "DynamicQuantizeLSTM":
            return Encoding(_create_lstm_params(self._evaluator.get_constant(name), scale, zero_point or 0))
        axis = operand.axis
        if node.op in ("QuantizeLinear", "DequantizeLinear"):
            axis = node.get_integer("axis", 1)
            if block_size := node.get_integer("block_size"):
                return Encoding(self._create_block_params(name, scale, zero_point, axis, block_size))
        elif node.op == "QGemm" and axis is not None:
            axis = 0 if node.get_integer("transB") else 1
        elif axis is not None and "MatMul" in node.op and any(extent > 1 for extent in scale.shape[:-2]):
            return Encoding(self._create_batch_params(name, scale, zero_point))
        return Encoding(self._create_axis_params(name, scale, zero_point, axis))

    def _infer_code_dtype(self, name: str, zero_point: RawTensor | None) -> str:
        if zero_point and name not in self._graph.constants:
            return zero_point.dtype
        if (tensor_type := self._evaluator.infer_type(name)).dtype is None:
            raise QuantalError(tensor_type.problem)
        return tensor_type.dtype

    def _create_axis_params(
        self, name: str, scale: RawTensor, zero_point: RawTensor | None, axis: int | None
    ) -> LazyQParams:
        dtype = self._infer_code_dtype(name, zero_point)
        if zero_point and zero_point.size not in (1, scale.size):
            if scale.size != 1:
                raise QuantalError(f"It has {scale.size} scales but {zero_point.size} zero points. Export it again.")
            scale = create_broadcast_params(dtype, scale.reshape(), 0, (zero_point.size,), (1,)).scale
        return LazyQParams.create_per_axis(dtype, scale, zero_point or 0, axis)

    def _create_block_params(
        self, name: str, scale: RawTensor, zero_point: RawTensor | None, axis: int, block_size: int
    ) -> LazyQParams:
        dtype = self._infer_code_dtype(name, zero_point)
        if name in self._graph.constants:
            return LazyQParams.create_per_block(
                dtype, scale, zero_point or 0, self._require_shape(name), axis, block_size
            )
        rank = len(scale.shape)
        block = tuple(block_size if index in (axis, axis + rank) else 1 for index in range(rank))
        return LazyQParams(dtype, scale, zero_point or 0, block=block)

    def _create_batch_params(self, name: str, scale: RawTensor, zero_point: RawTensor | None) -> LazyQParams:
        """A matrix product's scales may have batch axes, as in [batch, 1, N]."""
        shape = self._require_shape(name)
        grid = (1,) * (len(shape) - len(scale.shape)) + scale.shape
        block = tuple(1 if count > 1 else max(extent, 1) for extent, count in zip(shape, grid, strict=False))
        return create_broadcast_params(self._infer_code_dtype(name, zero_point), scale, zero_point or 0, shape, block)

    def _read_bias_encoding(self, node: OnnxNode) -> Encoding:
        input_scale, weight_scale = self._read_parameter(node, 1), self._read_parameter(node, 4)
        return Encoding(create_bias_params("int32", input_scale, weight_scale, node.get_float("alpha", 1)))

    def _list_integer_product_uses(self, node: OnnxNode) -> Iterator[Use]:
        """Dynamic quantization scales the product: Cast, then Mul by the product of both operands' scales."""
        weight_index, other_index = (1, 0) if node.get_input(1) in self._evaluator.constant_names else (0, 1)
        cast = self._find_consumer(node, "Cast") or self._find_consumer(self._find_consumer(node, "Add"), "Cast")
        scaled = self._find_consumer(cast, "Mul")
        if node.get_input(weight_index) not in self._evaluator.constant_names or not cast or not scaled:
            return
        factor = self._graph.producers.get(scaled.get_input(int(scaled.get_input(0) == cast.output)))
        quantizer = self._graph.producers.get(node.get_input(other_index))
        if not factor or factor.known_op != "Mul" or not quantizer:
            return
        other_scale = quantizer.get_input(1) if quantizer.op == "QuantizeLinear" else "".join(quantizer.outputs[1:2])
        if other_scale and other_scale in factor.inputs:
            scale_index = int(factor.get_input(0) == other_scale)
            read_encoding = partial(self._read_integer_product_encoding, node, weight_index, factor, scale_index)
            yield Use(node.get_input(weight_index), read_encoding, ((factor, scale_index), (node, weight_index + 2)))

    def _find_consumer(self, node: OnnxNode | None, op: str) -> OnnxNode | None:
        consumers = self._graph.consumers[node.output] if node and node.output else ()
        return next((consumer for consumer in consumers if consumer.known_op == op), None)

    def _read_integer_product_encoding(
        self, node: OnnxNode, weight_index: int, factor: OnnxNode, scale_index: int
    ) -> Encoding:
        name, scale = node.get_input(weight_index), self._read_parameter(factor, scale_index)
        # The scales broadcast against the product, so they must lie along the axis that the weights give it.
        if node.op == "ConvInteger":
            axis, trailing_axes = 0, len(self._require_shape(name)) - 2
        else:
            axis, trailing_axes = (-1, 0) if weight_index else (-2, 1)
        is_aligned = scale.size == 1 or scale.shape[-1 - trailing_axes :] == (scale.size, *[1] * trailing_axes)
        zero_point = self._read_zero_point(node, weight_index + 2)
        return Encoding(self._create_axis_params(name, scale, zero_point, axis if is_aligned else None))

    def _read_block_format_encoding(self, node: OnnxNode) -> Encoding:
        """DequantizePacked reads a vector of bytes as GGUF blocks."""
        name, identifier = node.get_input(0), node.get_text("format")
        if not identifier.startswith("gguf:"):
            raise QuantalError(f"DequantizePacked has the unknown format={identifier!r:.80}. Use ONNX's evaluator.")
        block_format, shape = (
            BlockFormat(identifier.removeprefix("gguf:")),
            parse_shape(node.get_integers("shape"), name),
        )
        data, size = self._evaluator.get_constant(name), block_format.block_size
        has_whole_blocks = shape and shape[-1] % size == 0 and data.dtype == "uint8"
        if not has_whole_blocks or data.size != math.prod(shape) // size * block_format.block_bytes:
            raise CorruptFileError(f"Its {data.size:,} {data.dtype} elements are not {identifier} of shape {shape}")
        return Encoding(block_format, replace(data, dtype=block_format.name, shape=shape))

    def _read_packed_encoding(self, node: OnnxNode, operand: OperandIndices) -> Encoding:
        name = node.get_input(operand.codes)
        codes, scale = self._evaluator.get_constant(name), self._read_parameter(node, operand.scale)
        zero_point = self._read_zero_point(node, operand.zero_point)
        is_byte_packed = node.op == "MatMulNBits" or codes.dtype == "uint8"
        if is_byte_packed:
            codes = _unpack_codes(node, name, codes)

        axis, block_size = node.get_integer("quantize_axis", 1), node.get_integer("block_size", 128)
        if "float" in codes.dtype and -len(codes.shape) <= axis < len(codes.shape):
            # Only float codes allow broadcast scales, and block_size=0 for the whole axis.
            block = [1] * len(codes.shape)
            block[axis] = block_size or max(codes.shape[axis], 1)
            return Encoding(create_broadcast_params(codes.dtype, scale, 0, codes.shape, tuple(block)), codes)
        params = LazyQParams.create_per_block(codes.dtype, scale, zero_point or 0, codes.shape, axis, block_size)
        # Codes in bytes have zero points that are packed likewise, and by default in the middle of their range.
        if is_byte_packed and not zero_point:
            params = replace(params, zero_point=1 << BITS[codes.dtype] - 1)
        elif is_byte_packed and zero_point and is_integer(zero_point.dtype):
            params = replace(params, zero_point=unpack_rows(zero_point, codes.dtype, params.scale.shape))
        if node.get_input(GROUP_INDEX_INPUT):
            params = regroup_scales(params, self._read_parameter(node, GROUP_INDEX_INPUT))
        return Encoding(params, codes)


def _unpack_codes(node: OnnxNode, name: str, packed: RawTensor) -> RawTensor:
    if (bits := node.get_integer("bits", 4)) not in range(2, 9) or node.get_integer("weight_prepacked"):
        raise QuantalError(f"It has bits={bits}, or is prepacked for a GPU. Export it in {node.op}'s plain layout.")
    if node.op == "GatherBlockQuantized":
        shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits) if packed.shape else ()
    else:
        shape = parse_shape([node.get_integer(extent) for extent in "NK"], name)
        # Some exporters put the blocks outermost, which the operator does not define.
        if packed.shape[:1] != shape[:1]:
            raise QuantalError(
                f"It has shape {packed.shape}, not a row for each of {shape[0]} outputs. Export it again."
            )
    return unpack_rows(replace(packed, nbytes=packed.size * BITS.get(packed.dtype, 0) // 8), f"uint{bits}", shape)


def _create_lstm_params(weights: RawTensor, scale: RawTensor, zero_point: RawTensor | int) -> LazyQParams:
    """The weights are [direction, input, gate], with a scale for each direction, or for each direction and gate."""
    if len(weights.shape) != 3 or not weights.size:
        raise CorruptFileError(f"It has shape {weights.shape}, but an LSTM's weights have 3 non-empty axes")
    direction_count, input_count, gate_count = weights.shape
    block = (1, input_count, gate_count if scale.size == direction_count else 1)
    return LazyQParams(weights.dtype, scale.reshape(*compute_grid_shape(weights.shape, block)), zero_point, block=block)


def move_params(
    params: LazyQParams, node: OnnxNode, source: str, get_shape: Callable[[str], tuple[int, ...] | None]
) -> LazyQParams:
    """Return the parameters of `source`, whose elements `node` copies to an output with `params`."""
    if not params.scale.shape or node.op in ("Identity", "Cast", "CastLike"):
        return params
    source_shape, shape = get_shape(source), get_shape(node.output)
    if source_shape is not None and shape and (moved := _move_grid(params, node, source_shape, shape)):
        return moved
    raise QuantalError(f"Its channels or blocks pass through {node.op}, which Quantal does not follow.")


def _move_grid(
    params: LazyQParams, node: OnnxNode, source_shape: tuple[int, ...], shape: tuple[int, ...]
) -> LazyQParams | None:
    rank = len(shape)
    if node.op == "Transpose":
        perm = node.get_integers("perm") or tuple(reversed(range(rank)))
        if sorted(perm) != list(range(rank)):
            return None
        if params.block and len(params.block) == rank:
            inverse = tuple(map(perm.index, range(rank)))
            transpose = partial(_transpose_grid, grid=params.scale.shape, axes=inverse)
            zero_point = transpose(params.zero_point) if isinstance(params.zero_point, RawTensor) else params.zero_point
            block = tuple(params.block[axis] for axis in inverse)
            return replace(params, scale=transpose(params.scale), zero_point=zero_point, block=block)
    if params.axis is None or not -rank <= params.axis < rank or params.scale.size != shape[params.axis]:
        return None

    axis = params.axis % rank
    match node.op:
        case "Transpose":
            return replace(params, axis=perm[axis])
        case "Concat" | "Split" if node.get_integer("axis") % rank != axis:
            return params
        case "Gather" if source_shape:
            gathered_axis = node.get_integer("axis") % len(source_shape)
            source_axis = axis if axis < gathered_axis else axis - rank + len(source_shape)
            return replace(params, axis=source_axis) if axis < gathered_axis or source_axis > gathered_axis else None
        case "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" if math.prod(shape) == math.prod(source_shape) > 0:
            outer_size, run_length = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            for source_axis, extent in enumerate(source_shape):
                if (math.prod(source_shape[:source_axis]), extent) == (outer_size, shape[axis]):
                    return replace(params, axis=source_axis)
            if outer_size == 1 and source_shape[-1] % run_length == 0:  # Each channel is one block of a source row.
                block = (*[1] * (len(source_shape) - 1), run_length)
                scale = params.scale.reshape(*compute_grid_shape(source_shape, block))
                return replace(params, scale=scale, axis=None, block=block)
    return None


def _transpose_grid(parameter: RawTensor, grid: tuple[int, ...], axes: tuple[int, ...]) -> RawTensor:
    if parameter.size == 1 and parameter.shape != grid:
        return parameter
    source, shape = parameter.reshape(*grid), tuple(grid[axis] for axis in axes)
    return RawTensor.from_callable(source.dtype, shape, source.nbytes, lambda: source.read_array().transpose(axes))

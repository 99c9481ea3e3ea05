"""The TFLite (LiteRT) reader. A tensor has its own parameters, but the operator that reads it may reinterpret them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantal.errors import QuantalError
from quantal.model_graph.scaling_analysis import NO_CONSUMERS, check_holds_values, find_consumers
from quantal.models.files import CorruptFileError, FileRegion, FileSet
from quantal.models.model import LazyMapping, ModelContents
from quantal.models.readers.derived_params import create_bias_params, create_broadcast_params
from quantal.models.readers.flatbuffer import Table
from quantal.models.readers.tflite_encodings import (
    decode_lookup_indices,
    densify_weights,
    list_compressed_tensors,
    unshuffle_weights,
)
from quantal.models.readers.tflite_graph import Operator, Subgraph, Tensor, TFLiteGraph
from quantal.models.readers.tflite_roles import PRIVATE_DATA_PREFIXES, describe_connections
from quantal.models.readers.tflite_schema import BLOCKWISE, QUANTIZATION, QUANTIZATION_SCHEMES
from quantal.models.tensor_records import BITS, FLOATS, LazyQParams, RawTensor, TensorRecord, count_bytes, parse_shape


class LayerInputs(NamedTuple):
    """The input indices of an operator whose input 1 is weights."""

    source: int
    bias: int
    channel_axis: int  # The kernel applies the weights' scales along it, regardless of quantized_dimension.


LAYERS = {
    "FULLY_CONNECTED": LayerInputs(0, 2, 0),
    "CONV_2D": LayerInputs(0, 2, 0),
    "DEPTHWISE_CONV_2D": LayerInputs(0, 2, 3),
    "TRANSPOSE_CONV": LayerInputs(2, 3, 0),
}
# With float activations, these operators read 8-bit weights as symmetric int8, even if the file declares uint8.
HYBRID_OPERATORS = {
    *("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP", "SVDF", "RNN", "LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"),
    *("UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_LSTM"),
}
# FULLY_CONNECTED's quant_spec -> the zero point that it implies for the weights.
QUANT_SPEC_ZERO_POINTS = {"cint2_fp32_int4_e8m0_drq": -0.5, "int2_fp32_int4_e8m0_drq": 0.0}


class Interpretation(NamedTuple):
    """An operator's overrides of the type and parameters that a stored tensor declares."""

    dtype: str | None = None
    zero_point: float | None = None
    axis: int | None = None
    is_shuffled: bool = False


def read(path: Path, files: FileSet) -> ModelContents:
    graph = TFLiteGraph(path, files)
    main = graph.subgraphs[0]
    entries: dict[str, str | FileRegion] = {"description": graph.description} if graph.description else {}
    entries |= graph.metadata
    metadata = LazyMapping(entries, lambda key: _read_metadata_value(entries[key]), "The metadata has no key {}.")
    contents = ModelContents("TFLite", {}, {}, main.inputs, main.outputs, metadata, graph)

    compression = graph.metadata.get("COMPRESSION_METADATA")
    compressed = {*(list_compressed_tensors(compression) if compression else ())}
    for subgraph_index, subgraph in enumerate(graph.subgraphs):
        tensors = {tensor for index, tensor in enumerate(subgraph.tensors) if (subgraph_index, index) in compressed}
        _SubgraphReader(subgraph, tensors).add_tensors(contents, graph.constants)
    return contents


def _read_metadata_value(value: str | FileRegion) -> str | bytes:
    if isinstance(value, str):
        return value
    data = value.read().tobytes()
    text = data.rstrip(b"\0").decode(errors="surrogateescape")
    return text if text.isprintable() else data


class _SubgraphReader:
    def __init__(self, subgraph: Subgraph, compressed: set[Tensor]) -> None:
        self._subgraph, self._compressed = subgraph, compressed
        self._readers: dict[Tensor, list[tuple[Operator, int]]] = defaultdict(list)
        for operator in subgraph.operators:
            for index, tensor in enumerate(operator.inputs):
                if tensor and tensor.is_stored:
                    self._readers[tensor].append((operator, index))
        self._consumers = find_consumers(list(map(describe_connections, subgraph.operators)), subgraph.outputs)
        self._constants = {tensor: self._create_raw_tensor(tensor) for tensor in subgraph.tensors if tensor.is_stored}
        self._parameter_tensors: set[Tensor] = set()  # They are part of another tensor's record.

    def add_tensors(self, contents: ModelContents, constants: dict[str, RawTensor]) -> None:
        for tensor in self._subgraph.tensors:
            if raw := self._constants.get(tensor):
                record = TensorRecord.try_decode(raw, partial(self._create_record, tensor))
                contents.records[tensor.name], constants[tensor.name] = record, record.raw
            elif tensor.quantization:
                contents.activations[tensor.name] = partial(self._read_params, tensor)
        for tensor in self._parameter_tensors:
            if not tensor.quantization:
                del contents.records[tensor.name]

    def _create_raw_tensor(self, tensor: Tensor) -> RawTensor:
        dtype, shape, data = tensor.dtype, tensor.shape, tensor.data
        if tensor in self._compressed:
            return RawTensor(dtype, shape, data.size, data.read)
        if tensor.sparsity:
            shape = (data.size * 8 // BITS.get(dtype, 8),)
        if dtype in BITS and (size := count_bytes(dtype, shape)) < data.size:  # LiteRT ignores trailing bytes.
            data = data.slice(0, size, tensor.name)
        return RawTensor.from_bytes(tensor.name, dtype, shape, data)

    def _create_record(self, tensor: Tensor) -> TensorRecord:
        raw, readers = self._constants[tensor], self._readers[tensor]
        if tensor in self._compressed:
            raise QuantalError("It holds indices for TFLite Micro's COMPRESSION_METADATA. Use the uncompressed model.")
        if readers and all(operator.op == "TFLM_DECODE" and index % 2 == 0 for operator, index in readers):
            return self._create_decoded_record(tensor, *readers[0])
        for operator, _ in readers:
            if operator.domain and operator.op.startswith(PRIVATE_DATA_PREFIXES) and tensor.dtype not in FLOATS:
                raise QuantalError(f"It is private data of {operator.op:.80}. Use the model before it was compiled.")
        if tensor.sparsity:
            raw = densify_weights(raw, tensor.sparsity, tensor.shape)
        if tensor.quantization:
            return self._create_quantized_record(tensor, raw)
        if params := self._derive_bias_params(tensor):
            return TensorRecord.create_quantized(raw, params)
        if raw.dtype in BITS:
            check_holds_values(raw.dtype, raw.shape, self._consumers.get(tensor.name, NO_CONSUMERS))
        return TensorRecord.create_plain(raw)

    def _create_quantized_record(self, tensor: Tensor, raw: RawTensor) -> TensorRecord:
        params = self._read_params(tensor)
        interpretations = {
            _interpret_input(operator, index, tensor, params) for operator, index in self._readers[tensor]
        }
        if len(interpretations) > 1:
            raise QuantalError("Several operators read its codes in different ways. Give each its own copy.")
        dtype, zero_point, axis, is_shuffled = interpretations.pop() if interpretations else Interpretation()
        if is_shuffled:
            raw = unshuffle_weights(raw)
        if dtype:
            raw, params = replace(raw, dtype=dtype), replace(params, dtype=dtype)
        if zero_point is not None:
            params = replace(params, zero_point=RawTensor.from_callable("float32", (), 0, lambda: np.array(zero_point)))
        return TensorRecord.create_quantized(raw, params if axis is None else replace(params, axis=axis))

    def _create_decoded_record(self, tensor: Tensor, operator: Operator, index: int) -> TensorRecord:
        """TFLM_DECODE takes pairs of encoded and ancillary tensors, and has one output for each pair."""
        ancillary = operator.get_input(index + 1)
        decoded = operator.outputs[index // 2] if index // 2 < len(operator.outputs) else None
        if not ancillary or not ancillary.is_stored or not decoded:
            raise CorruptFileError("It is an input of TFLM_DECODE without stored ancillary data or an output")
        params = self._read_params(decoded) if decoded.quantization else None
        raw = decode_lookup_indices(tensor, ancillary, decoded, params.axis if params else None)
        self._parameter_tensors.add(ancillary)
        if params:
            return TensorRecord.create_quantized(raw, params)
        check_holds_values(raw.dtype, raw.shape, self._consumers.get(decoded.name, NO_CONSUMERS))
        return TensorRecord.create_plain(raw)

    def _derive_bias_params(self, tensor: Tensor) -> LazyQParams | None:
        """A layer adds an integer bias to its accumulator, so one without parameters has the accumulator's scale."""
        if tensor.dtype not in ("int32", "int64") or len(self._readers[tensor]) != 1:
            return None
        ((operator, index),) = self._readers[tensor]
        if operator.domain or not (layer := LAYERS.get(operator.op)) or index != layer.bias:
            return None
        source, weights = operator.inputs[layer.source], operator.inputs[1]
        if not source or not weights or not source.quantization or not weights.quantization:
            return None
        return create_bias_params(tensor.dtype, self._read_params(source).scale, self._read_params(weights).scale)

    def _read_params(self, tensor: Tensor) -> LazyQParams:
        quantization = tensor.quantization
        assert quantization
        if scheme_index := quantization.read_number(QUANTIZATION.details_type, "B"):
            scheme = QUANTIZATION_SCHEMES.get(scheme_index, f"quantization scheme {scheme_index}")
            if scheme == "BlockwiseQuantization" and (details := quantization.read_table(QUANTIZATION.details)):
                return self._read_block_params(tensor, details)
            raise QuantalError(f"It uses TFLite's {scheme}, which Quantal does not decode. Use LiteRT for it.")
        scale = _find_raw_vector(quantization, QUANTIZATION.scale, "float32")
        zero_point = _find_raw_vector(quantization, QUANTIZATION.zero_point, "int64")
        # Old converters gave a bias the quantized dimension of its weights.
        axis = 0 if len(tensor.shape) == 1 else quantization.read_number(QUANTIZATION.dimension, "i")
        return LazyQParams.create_per_axis(tensor.dtype, scale, zero_point if zero_point.size else 0, axis)

    def _read_block_params(self, tensor: Tensor, details: Table) -> LazyQParams:
        block = parse_shape(details.read_numbers(BLOCKWISE.block_shape, "i"), "block_shape")
        scale = self._get_parameter(details.read_number(BLOCKWISE.scales, "i"))
        # The index's default is 0. Writers from before block_shape left it unset, and had no zero points.
        index = details.read_number(BLOCKWISE.zero_points, "i")
        is_unset = index == 0 and not (block and self._subgraph.tensors[0].is_stored)
        zero_point = 0 if index == -1 or is_unset else self._get_parameter(index)
        if block and not tensor.is_stored:  # No data bounds its shape, so its parameters must not be expanded.
            return LazyQParams(tensor.dtype, scale, zero_point, block=block)
        if block:
            return create_broadcast_params(tensor.dtype, scale, zero_point, tensor.shape, block)
        # Kernels take blocks along the last axis, regardless of quantized_dimension.
        block_size = details.read_number(BLOCKWISE.block_size, "i")
        return LazyQParams.create_per_block(tensor.dtype, scale, zero_point, tensor.shape, -1, block_size)

    def _get_parameter(self, index: int) -> RawTensor:
        tensors = self._subgraph.tensors
        if not 0 <= index < len(tensors) or not tensors[index].is_stored or tensors[index] in self._compressed:
            raise QuantalError(f"Its block parameters are tensor {index}, which is not stored. Export it again.")
        self._parameter_tensors.add(tensors[index])
        return self._constants[tensors[index]]


def _find_raw_vector(table: Table, slot: int, dtype: str) -> RawTensor:
    data = table.find_vector(slot, BITS[dtype] // 8)
    return RawTensor(dtype, (data.size * 8 // BITS[dtype],), data.size, data.read)


def _has_zero_points(params: LazyQParams) -> bool:
    return isinstance(params.zero_point, RawTensor) and bool(params.zero_point.fetch().any())


def _interpret_input(operator: Operator, index: int, tensor: Tensor, params: LazyQParams) -> Interpretation:
    """Return how `operator` reads `tensor`, its input `index`."""
    interpretation = Interpretation()
    if operator.domain:
        return interpretation
    output = operator.outputs[0] if operator.outputs else None
    has_float_output = output and output.dtype in FLOATS
    is_hybrid = has_float_output and operator.op in HYBRID_OPERATORS and index > 0
    # With float activations, convolutions ignore the weights' zero points. Other operators reject any that is not 0.
    is_convolution = has_float_output and index == 1 and operator.op in LAYERS and operator.op != "FULLY_CONNECTED"
    if is_hybrid and tensor.dtype == "uint8" and not params.block and (is_convolution or not _has_zero_points(params)):
        interpretation = Interpretation("int8", 0)
    elif is_convolution and tensor.dtype.startswith("int") and _has_zero_points(params):
        interpretation = Interpretation(zero_point=0)
    if index != 1 or operator.op not in LAYERS:
        return interpretation

    if params.axis not in (None, channel_axis := LAYERS[operator.op].channel_axis):
        interpretation = interpretation._replace(axis=channel_axis)
    if operator.op == "FULLY_CONNECTED":
        if operator.options["weights_format"] != "default":
            return interpretation._replace(is_shuffled=True)
        if (quant_spec := operator.options["quant_spec"]) is not None:
            if (name := quant_spec.get("spec")) not in QUANT_SPEC_ZERO_POINTS:
                raise QuantalError(f"FULLY_CONNECTED reads it with the unknown quant_spec {name!r:.80}. Use LiteRT.")
            return interpretation._replace(zero_point=QUANT_SPEC_ZERO_POINTS[name])
    return interpretation

"""The tensors and operators of a TFLite file."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from quantal.errors import QuantalError
from quantal.model_graph import ModelGraph, Node, TensorType
from quantal.model_graph.attributes import check_attributes, create_attribute_error
from quantal.models.files import CorruptFileError, FileRegion, FileSet, check_tensor_count, resolve_data_file
from quantal.models.names import NameAllocator
from quantal.models.readers.flatbuffer import Flatbuffer, Table, get_item
from quantal.models.readers.tflite_options import read_options
from quantal.models.readers.tflite_schema import (
    BUFFER,
    DTYPES,
    EXTERNAL_BUFFER,
    METADATA,
    MODEL,
    OPERATOR,
    OPERATOR_CODE,
    OPERATORS,
    QUANTIZATION,
    SUBGRAPH,
    TENSOR,
)
from quantal.models.tensor_records import FLOATS, RawTensor, parse_shape


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: FileRegion  # Empty for an activation.
    quantization: Table | None  # None if it is not quantized.
    sparsity: Table | None
    table: Table

    @property
    def is_stored(self) -> bool:
        return bool(self.data.size or self.sparsity)


@dataclass(frozen=True, eq=False)
class Operator:
    op: str
    domain: str  # "" for a builtin operator, "custom", or "unknown" for a code that is newer than Quantal.
    version: int
    inputs: tuple[Tensor | None, ...]  # None for an omitted one.
    outputs: tuple[Tensor | None, ...]
    table: Table

    def get_input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @cached_property
    def options(self) -> dict[str, Any]:
        if self.domain:
            return self.table.read_flexbuffer_map(OPERATOR.custom_options)
        return read_options(self.op, self.table)


@dataclass(frozen=True)
class Subgraph:
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class TFLiteGraph(ModelGraph):
    """Parses a TFLite file, and validates its indices and its execution order."""

    def __init__(self, path: Path, files: FileSet) -> None:
        self._path, self._files, self._file = path, files, files.open(path)
        model = Flatbuffer(self._file).read_root()
        self._buffers, self._buffer_groups = model.read_tables(MODEL.buffers), model.read_tables(MODEL.groups)
        self._external_buffers = {
            table.read_number(EXTERNAL_BUFFER.id, "I"): table for table in model.read_tables(MODEL.external_buffers)
        }
        self._operator_codes = [_read_operator_code(table) for table in model.read_tables(MODEL.codes)]
        self.description = model.read_text(MODEL.description)
        self.metadata = {
            table.read_text(METADATA.name): self._find_buffer(table.read_number(METADATA.buffer, "I"), "Its metadata")
            for table in model.read_tables(MODEL.metadata)
        }

        if not (subgraphs := model.read_tables(MODEL.subgraphs)):
            raise CorruptFileError("It has no subgraph")
        for slot in SUBGRAPH.tensors, SUBGRAPH.operators:
            check_tensor_count(sum(subgraph.count_tables(slot) for subgraph in subgraphs))
        tensor_tables = [subgraph.read_tables(SUBGRAPH.tensors) for subgraph in subgraphs]
        file_names = [[table.read_text(TENSOR.name) for table in tables] for tables in tensor_tables]
        allocator = NameAllocator(reserved=(name for names in file_names for name in names))
        self.subgraphs = [
            self._read_subgraph(subgraph, list(map(self._read_tensor, tables, map(allocator.claim, names))))
            for subgraph, tables, names in zip(subgraphs, tensor_tables, file_names, strict=True)
        ]
        self._tensors = {tensor.name: tensor for subgraph in self.subgraphs for tensor in subgraph.tensors}
        self.constants: dict[str, RawTensor] = {}  # The reader fills it.

    def read_nodes(self) -> tuple[Node, ...]:
        return tuple(self._create_node(index, operator) for index, operator in enumerate(self.subgraphs[0].operators))

    def list_tensors(self) -> Collection[str]:
        return self._tensors

    def infer_type(self, name: str) -> TensorType:
        return TensorType(self._tensors[name].dtype, self._tensors[name].shape)

    def get_dynamic_axes(self, name: str) -> tuple[int, ...]:
        signature = self._tensors[name].table.read_numbers(TENSOR.signature, "i")
        return tuple(axis for axis, extent in enumerate(signature) if extent < 0)

    def get_declared_axis(self, name: str) -> int | None:
        quantization = self._tensors[name].quantization
        return quantization.read_number(QUANTIZATION.dimension, "i") if quantization else None

    def read_constant(self, name: str) -> NDArray[Any] | None:
        return self.constants[name].read_array() if name in self.constants else None

    def _read_tensor(self, table: Table, name: str) -> Tensor:
        type_index = table.read_number(TENSOR.type, "B")
        dtype = DTYPES.get(type_index, f"TFLite type {type_index}")
        data, sparsity = self._find_data(table, f"Tensor {name!r}"), table.read_table(TENSOR.sparsity)
        extents = table.read_numbers(TENSOR.shape, "i")
        if not data.size:  # Old converters wrote -1 for an activation's dynamic axis.
            extents = tuple(1 if extent == -1 else extent for extent in extents)
        return Tensor(name, dtype, parse_shape(extents, name), data, _read_quantization(table, dtype), sparsity, table)

    def _find_data(self, tensor: Table, description: str) -> FileRegion:
        """A tensor's bytes are in the flatbuffer, after it, or in another file."""
        if not (identifier := tensor.read_number(TENSOR.external_buffer, "I")):
            return self._find_buffer(tensor.read_number(TENSOR.buffer, "I"), description)
        if not (buffer := self._external_buffers.get(identifier)):
            raise CorruptFileError(f"{description} refers to external buffer {identifier}, which is not listed")
        if packing := buffer.read_text(EXTERNAL_BUFFER.packing):
            raise QuantalError(f"{description} is in another file with packing={packing!r:.80}. Export it unpacked.")
        group = get_item(self._buffer_groups, buffer.read_number(EXTERNAL_BUFFER.group, "I"), "buffer group")
        offset, size = (buffer.read_number(slot, "Q") for slot in (EXTERNAL_BUFFER.offset, EXTERNAL_BUFFER.length))
        return self._files.open(resolve_data_file(self._path, group.read_text(0))).slice(offset, size, description)

    def _find_buffer(self, index: int, description: str) -> FileRegion:
        if not index:
            return self._file.slice(0, 0, description)
        buffer = get_item(self._buffers, index, "buffer")
        if (offset := buffer.read_number(BUFFER.offset, "Q")) > 1:  # Writers use 1 as a placeholder.
            return self._file.slice(offset, buffer.read_number(BUFFER.size, "Q"), description)
        return buffer.find_vector(BUFFER.data)

    def _read_subgraph(self, subgraph: Table, tensors: list[Tensor]) -> Subgraph:
        def read_tensors(table: Table, slot: int) -> tuple[Tensor | None, ...]:
            indices = table.read_numbers(slot, "i")
            return tuple(None if index == -1 else get_item(tensors, index, "tensor") for index in indices)

        operators = [
            Operator(
                *get_item(self._operator_codes, table.read_number(OPERATOR.code_index, "I"), "operator code"),
                read_tensors(table, OPERATOR.inputs),
                read_tensors(table, OPERATOR.outputs),
                table,
            )
            for table in subgraph.read_tables(SUBGRAPH.operators)
        ]
        inputs, outputs = (
            tuple(tensor.name for tensor in read_tensors(subgraph, slot) if tensor)
            for slot in (SUBGRAPH.inputs, SUBGRAPH.outputs)
        )
        _check_execution_order(operators, inputs)
        return Subgraph(tensors, operators, inputs, outputs)

    def _create_node(self, index: int, operator: Operator) -> Node:
        attributes = dict(operator.options)
        inputs, outputs = list_names(operator.inputs), list_names(operator.outputs)
        node = Node(index, operator.op, inputs, outputs, attributes, operator.domain, version=operator.version)
        if not operator.domain:
            if "stride" in attributes:
                attributes["layout"] = "NDHWC" if "3D" in operator.op else "NHWC"
            if operator.op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                attributes |= _compute_convolution_attributes(operator)
            check_attributes(node)
            self._check_references(operator)
        return node

    def _check_references(self, operator: Operator) -> None:
        """Check the options that refer to a subgraph or to an axis."""
        # The axis of PACK, ONE_HOT and CONCATENATION is one of the output.
        tensors = operator.outputs if operator.op in ("PACK", "ONE_HOT", "CONCATENATION") else operator.inputs
        rank = len(tensors[0].shape) if tensors and tensors[0] else 0  # Also 0 if the rank is unknown.
        for name, value in operator.options.items():
            if name == "axis" and rank and not -rank <= value < rank:
                raise create_attribute_error(operator.op, name, value, f"one of the {rank} axes of its tensor")
            indices = (
                (value,) if name.endswith("subgraph_index") else value if name.endswith("subgraph_indices") else ()
            )
            if not all(0 <= index < len(self.subgraphs) for index in indices):
                raise create_attribute_error(operator.op, name, value, f"an index below {len(self.subgraphs)}")


def list_names(tensors: tuple[Tensor | None, ...]) -> tuple[str, ...]:
    return tuple(tensor.name if tensor else "" for tensor in tensors)


def _read_operator_code(table: Table) -> tuple[str, str, int]:
    """Return the operator's name, domain and version."""
    code = max(table.read_number(OPERATOR_CODE.deprecated_code, "b"), table.read_number(OPERATOR_CODE.code, "i"))
    version = table.read_number(OPERATOR_CODE.version, "i", default=1)
    if code not in OPERATORS:
        return f"BUILTIN_{code}", "unknown", version
    if OPERATORS[code] == "CUSTOM":
        return table.read_text(OPERATOR_CODE.custom_code), "custom", version
    return OPERATORS[code], "", version


def _read_quantization(tensor: Table, dtype: str) -> Table | None:
    """Converters give a tensor that is not quantized an empty table, or a scale of 0."""
    if dtype in (*FLOATS, "bool", "string") or not (quantization := tensor.read_table(TENSOR.quantization)):
        return None
    scales = quantization.find_vector(QUANTIZATION.scale, 4)
    has_scales = scales.size > 4 or (scales.size and scales.unpack("<I", 0, "A scale")[0])
    return quantization if has_scales or quantization.read_number(QUANTIZATION.details_type, "B") else None


def _check_execution_order(operators: list[Operator], subgraph_inputs: tuple[str, ...]) -> None:
    """TFLite runs operators in file order, so in any cycle one of them reads a tensor before it is written."""
    pending = {tensor.name for operator in operators for tensor in operator.outputs if tensor and not tensor.is_stored}
    pending.difference_update(subgraph_inputs)
    for index, operator in enumerate(operators):
        for tensor in operator.inputs:
            if tensor and tensor.name in pending and not tensor.table.read_number(TENSOR.is_variable, "?"):
                raise CorruptFileError(
                    f"Its graph is cyclic or out of order: node {index} reads {tensor.name!r} before it is computed"
                )
        pending.difference_update(list_names(operator.outputs))


def _compute_convolution_attributes(operator: Operator) -> dict[str, Any]:
    """TFLite derives the window and the number of groups from the shapes."""
    source, weights = operator.get_input(0), operator.get_input(1)
    if not source or not weights or len(source.shape) != 4 or len(weights.shape) != 4:
        return {}
    group_size = 1 if operator.op == "DEPTHWISE_CONV_2D" else max(weights.shape[3], 1)
    return {"window": weights.shape[1:3], "groups": max(source.shape[3] // group_size, 1)}

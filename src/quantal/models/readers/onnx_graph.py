"""An ONNX file as one flat, sorted graph, with its local functions inlined and its subgraphs' names made unique."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from quantal.errors import QuantalError
from quantal.model_graph.attributes import create_attribute_error
from quantal.models.files import CorruptFileError, FileRegion, FileSet, check_tensor_count, decode_name
from quantal.models.names import NameAllocator
from quantal.models.readers.onnx_tensors import densify_tensor, read_dense_tensor
from quantal.models.tensor_records import RawTensor, parse_shape

MAX_PROTOBUF_BYTES = 2**31 - 1
MAX_NESTING_DEPTH = 64  # Of subgraphs and function calls.
FIELDS_PER_NODE = 32  # A node counts toward the size limit once more for each such number of inputs and attributes.
# ONNX's own domains, ONNX Runtime's, and that of TensorRT's QuantizeLinear and DequantizeLinear.
KNOWN_DOMAINS = {
    *("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training"),
    *("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc", "trt"),
}
# The attributes of Constant that hold numbers: name -> (AttributeProto field, dtype).
CONSTANT_ATTRIBUTES = {
    "value_float": ("f", "float32"),
    "value_floats": ("floats", "float32"),
    "value_int": ("i", "int64"),
    "value_ints": ("ints", "int64"),
}


@dataclass(slots=True, eq=False)
class OnnxNode:
    op: str
    domain: str
    version: int
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # AttributeProto by name.
    is_top_level: bool  # False inside a subgraph.
    subgraph_outputs: tuple[str, ...] = ()

    @property
    def known_op(self) -> str:
        """`op`, or "" in an unknown domain, where the same name may mean anything."""
        return self.op if self.domain in KNOWN_DOMAINS else ""

    @property
    def output(self) -> str:
        return self.outputs[0] if self.outputs else ""

    def get_input(self, index: int) -> str:
        """Return the name of an input, or "" if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get_integer(self, name: str, default: int = 0) -> int:
        return int(self._get_attribute(name, "INT").i) if name in self.attributes else default

    def get_integers(self, name: str) -> tuple[int, ...]:
        return tuple(self._get_attribute(name, "INTS").ints) if name in self.attributes else ()

    def get_float(self, name: str, default: float) -> float:
        return float(self._get_attribute(name, "FLOAT").f) if name in self.attributes else default

    def get_text(self, name: str) -> str:
        return decode_name(self._get_attribute(name, "STRING").s) if name in self.attributes else ""

    def _get_attribute(self, name: str, expected_type: str) -> Any:
        attribute = self.attributes[name]
        if attribute.type != getattr(attribute, expected_type):
            actual_type = attribute.AttributeType.Name(attribute.type)
            raise create_attribute_error(self.op, f"{name} of type", actual_type, f"the type {expected_type}")
        return attribute


@dataclass(frozen=True)
class _Scope:
    names: Mapping[Any, str]  # The unique name for each name in the file.
    opsets: Mapping[str, int]
    arguments: Mapping[str, Any]  # The attributes of the enclosing function call.
    is_top_level: bool

    def resolve_name(self, name: Any) -> str:
        try:
            return name and self.names[name]
        except KeyError:
            raise CorruptFileError(f"Its graph refers to undefined tensor {decode_name(name)!r:.200}") from None


class FlatGraph:
    """Parses an ONNX file, and validates that each tensor has one definition and that there is no cycle."""

    def __init__(self, path: Path, files: FileSet) -> None:
        self._path, self._files, self._allocator = path, files, NameAllocator()
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, RawTensor] = {}
        self.problems: dict[str, str] = {}  # Of the sparse constants that cannot be expanded.
        self.declared_types: dict[str, Any] = {}  # TypeProto by name.
        self.producers: dict[str, OnnxNode] = {}

        self.proto = model = _parse_model(files.open(path))
        self._functions = {
            (function.domain, function.name, getattr(function, "overload", "")): function
            for function in model.functions
        }
        self._function_sizes: dict[Any, tuple[int, int]] = {}
        self._measure_nodes(model.graph.node, len(model.graph.initializer), depth=0)
        inputs, self.outputs = self._add_graph(model.graph, _Scope({}, _read_opsets(model), {}, is_top_level=True))
        self.inputs = tuple(name for name in inputs if name not in self.constants)
        self._sort_nodes()
        self.consumers: dict[str, list[OnnxNode]] = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                self.consumers[name].append(node)

    def _find_function(self, node: Any) -> Any:
        return self._functions and self._functions.get((node.domain, node.op_type, getattr(node, "overload", "")))

    def _measure_nodes(self, nodes: Any, size: int, depth: int) -> tuple[int, int]:
        """Return the size and nesting height after inlining, which can be exponential in the size of the file."""
        size, height = size + len(nodes), 0
        check_tensor_count(size)
        if depth > MAX_NESTING_DEPTH:
            raise CorruptFileError(f"Its functions are recursive, or nest more than {MAX_NESTING_DEPTH} levels deep")
        for node in nodes if self._functions else ():
            graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            children = [self._measure_nodes(graph.node, len(graph.initializer), depth + 1) for graph in graphs]
            if function := self._find_function(node):
                if id(function) not in self._function_sizes:
                    self._function_sizes[id(function)] = self._measure_nodes(function.node, 0, depth + 1)
                children.append(self._function_sizes[id(function)])
            size += (len(node.input) + len(node.output) + len(node.attribute)) // FIELDS_PER_NODE
            for child_size, child_height in children:
                size, height = size + child_size, max(height, child_height + 1)
        check_tensor_count(size)
        if height > MAX_NESTING_DEPTH:
            raise CorruptFileError(f"Its functions nest more than {MAX_NESTING_DEPTH} levels deep")
        return size, height

    def _allocate_names(self, names: Iterable[Any]) -> dict[Any, str]:
        return {name: self._allocator.claim(decode_name(name)) for name in dict.fromkeys(names) if name}

    def _add_graph(self, graph: Any, outer: _Scope) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Add the main graph or a subgraph, and return the names of its inputs and its outputs."""
        check_tensor_count(len(self.nodes) + len(self.constants) + len(graph.node) + len(graph.initializer))
        defined = [value.name for value in (*graph.input, *graph.initializer)]
        defined += [sparse.values.name for sparse in graph.sparse_initializer]
        computed = [name for node in graph.node for name in node.output]
        names = self._allocate_names(defined + computed)
        scope = replace(outer, names=ChainMap(names, outer.names) if outer.names else names)  # type: ignore[arg-type]

        for tensor in graph.initializer:
            self._add_dense(tensor, names.get(tensor.name) or self._allocator.claim(""))
        for sparse in graph.sparse_initializer:
            self._add_sparse(sparse, names.get(sparse.values.name) or self._allocator.claim(""))
        for value in (*graph.value_info, *graph.output, *graph.input):
            if value.name in names and value.type.ByteSize():
                self.declared_types[names[value.name]] = value.type
        for node in graph.node:
            self._add_node(node, scope)
        for name in filter(None, defined):
            self._check_not_computed(names[name])
        inputs, outputs = ([value.name for value in values] for values in (graph.input, graph.output))
        return tuple(map(scope.resolve_name, inputs)), tuple(map(scope.resolve_name, outputs))

    def _add_node(self, proto: Any, scope: _Scope) -> None:
        attributes = {}
        for attribute in proto.attribute:
            if value := scope.arguments.get(reference) if (reference := attribute.ref_attr_name) else attribute:
                attributes[decode_name(attribute.name)] = value
        inputs, outputs = tuple(map(scope.resolve_name, proto.input)), tuple(map(scope.resolve_name, proto.output))
        if function := self._find_function(proto):
            self._inline_function(function, inputs, outputs, attributes, scope)
            return

        op, domain, name = decode_name(proto.op_type), _normalize_domain(proto.domain), decode_name(proto.name)
        node = OnnxNode(op, domain, scope.opsets.get(domain, 1), name, inputs, outputs, attributes, scope.is_top_level)
        for attribute in attributes.values():
            if attribute.HasField("g"):
                self._add_subgraph(node, attribute.g, scope)
        self._append_node(node)
        if node.known_op == "Constant" and node.output:
            self._add_constant(node)

    def _append_node(self, node: OnnxNode) -> None:
        self.nodes.append(node)
        for name in filter(None, node.outputs):
            self._check_not_computed(name, node)
            self.producers[name] = node

    def _check_not_computed(self, name: str, node: OnnxNode | None = None) -> None:
        """ONNX Runtime allows a constant to be defined again, and uses the last value."""
        if (earlier := self.producers.get(name)) and not earlier.op == (node or earlier).op == "Constant":
            raise CorruptFileError(f"Its tensor {name!r:.200} is defined twice")

    def _add_subgraph(self, parent: OnnxNode, graph: Any, scope: _Scope) -> None:
        inputs, outputs = self._add_graph(graph, replace(scope, is_top_level=False))
        parent.subgraph_outputs += outputs
        # Loop and Scan pass their last inputs to the body's last inputs. A node for each pair makes that explicit.
        for outer_name, inner_name in zip(reversed(parent.inputs), reversed(inputs), strict=False):
            link = OnnxNode(parent.op, parent.domain, parent.version, "", (outer_name,), (inner_name,), {}, False)
            self._append_node(link)

    def _inline_function(
        self, function: Any, inputs: tuple[str, ...], outputs: tuple[str, ...], arguments: dict[str, Any], outer: _Scope
    ) -> None:
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        computed = dict.fromkeys(name for node in function.node for name in node.output)
        if any(name in names for name in computed if name) or not all(name in computed for name in function.output):
            raise CorruptFileError(f"Its function {function.name!r:.200} redefines an input or lacks an output")
        names |= {formal: actual for formal, actual in zip(function.output, outputs, strict=False) if actual}
        names |= self._allocate_names(name for name in computed if name not in names)
        arguments = {decode_name(attribute.name): attribute for attribute in function.attribute_proto} | arguments
        scope = _Scope(names, {**outer.opsets, **_read_opsets(function)}, arguments, outer.is_top_level)
        for node in function.node:
            self._add_node(node, scope)

    def _add_constant(self, node: OnnxNode) -> None:
        for name, attribute in node.attributes.items():
            if attribute.HasField("sparse_tensor"):  # ONNX Runtime also accepts one under the name "value".
                self._add_sparse(attribute.sparse_tensor, node.output)
            elif name == "value":
                self._add_dense(attribute.t, node.output)
            elif name in CONSTANT_ATTRIBUTES:
                field, dtype = CONSTANT_ATTRIBUTES[name]
                self.constants[node.output] = RawTensor.from_array(np.array(getattr(attribute, field), dtype))

    def _add_dense(self, tensor: Any, name: str) -> None:
        self.constants[name] = read_dense_tensor(tensor, name, self._path, self._files)

    def _add_sparse(self, sparse: Any, name: str) -> None:
        values, indices = (
            read_dense_tensor(tensor, name, self._path, self._files) for tensor in (sparse.values, sparse.indices)
        )
        shape = parse_shape(sparse.dims, name)
        try:
            self.constants[name] = densify_tensor(values, indices, shape)
        except QuantalError as error:
            self.constants[name], self.problems[name] = values, str(error)

    def list_dependencies(self, node: OnnxNode) -> list[OnnxNode]:
        """Return the nodes whose outputs `node` or its subgraphs read."""
        return [self.producers[name] for name in (*node.inputs, *node.subgraph_outputs) if name in self.producers]

    def _sort_nodes(self) -> None:
        """The specification requires sorted nodes, but ONNX Runtime accepts any order."""
        earlier: set[OnnxNode] = set()
        for node in self.nodes:
            if not earlier.issuperset(self.list_dependencies(node)):
                break
            earlier.add(node)
        else:
            return
        sorter = TopologicalSorter({node: self.list_dependencies(node) for node in self.nodes})
        try:
            self.nodes = list(sorter.static_order())
        except CycleError as error:
            raise CorruptFileError(f"Its graph is cyclic: {error.args[1][0].output!r:.200} depends on itself") from None


def _normalize_domain(domain: Any) -> str:
    return "" if domain == "ai.onnx" else decode_name(domain)


def _read_opsets(proto: Any) -> dict[str, int]:
    return {_normalize_domain(opset.domain): opset.version for opset in proto.opset_import}


def _parse_model(file: FileRegion) -> Any:
    if file.size > MAX_PROTOBUF_BYTES:
        raise QuantalError(f"It has {file.size:,} bytes, but ONNX's limit is 2 GiB. Export it with external data.")
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise QuantalError("Reading ONNX needs the onnx package. Install quantal[onnx].") from None
    try:
        model = onnx.ModelProto.FromString(file.read().data)  # A memoryview avoids a copy.
    except DecodeError:
        raise CorruptFileError("It does not parse as an ONNX model") from None
    # Writers put the operator sets after the graph, so a file that is truncated between the two still parses.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise CorruptFileError("It lacks the graph or the operator sets of an ONNX model")
    return model

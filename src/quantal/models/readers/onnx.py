"""The ONNX reader. A tensor's parameters are inputs of the operators that use it, possibly far from the tensor."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import get_numpy_dtype
from quantal.errors import QuantalError
from quantal.model_graph import ModelGraph, Node, TensorType
from quantal.model_graph.scaling_analysis import NO_CONSUMERS, Role, check_holds_values, find_consumers
from quantal.models.files import FileChangedError, FileSet, decode_name
from quantal.models.model import ModelContents
from quantal.models.readers.onnx_attributes import convert_node
from quantal.models.readers.onnx_graph import FlatGraph, OnnxNode
from quantal.models.readers.onnx_inference import GraphEvaluator, is_dynamic_dimension, read_elements
from quantal.models.readers.onnx_params import Encoding, Use, UseFinder, move_params
from quantal.models.readers.onnx_roles import CASTS, describe_connections
from quantal.models.readers.onnx_tensors import get_dtype_name
from quantal.models.tensor_records import BITS, LazyQParams, RawTensor, TensorRecord
from quantal.params import BlockFormat, QParams

QUANTIZER_SUFFIX = re.compile(r"(_Transposed(_\d+)?)?_(quantized|Q\d)$")  # ONNX Runtime appends it to a name.
COPYING_ROLES = (Role.COPY, Role.CONVERT)
METADATA_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


class StoredUse(NamedTuple):
    """The encoding of a stored tensor, merged over all operators that its elements are copied to."""

    encoding: Encoding | None
    problem: str = ""  # Set if `encoding` is None.
    cast_dtypes: tuple[str, ...] = ()  # The types that they are cast to. The first is that of the codes.


class CopyChain(NamedTuple):
    """A linked list of the copying operators between an activation and the operator that has its parameters."""

    use: Use
    node: OnnxNode | None = None
    source: str = ""  # The input of `node`, or "" if the parameters move forward, from that input to the output.
    rest: CopyChain | None = None


def read(path: Path, files: FileSet) -> ModelContents:
    flat = FlatGraph(path, files)
    graph = OnnxGraph(flat)
    reader = _Reader(flat, graph.evaluator, graph.use_finder)
    metadata = {name: value for name in METADATA_FIELDS if (value := getattr(flat.proto, name))}
    metadata |= {decode_name(entry.key): entry.value for entry in flat.proto.metadata_props}
    return ModelContents(
        "ONNX", reader.create_records(), reader.find_activations(), flat.inputs, flat.outputs, metadata, graph
    )


class OnnxGraph(ModelGraph):
    def __init__(self, flat: FlatGraph) -> None:
        self._flat, self.evaluator = flat, GraphEvaluator(flat)
        self.constants, self.use_finder = flat.constants, UseFinder(flat, self.evaluator)

    @cached_property
    def _top_level_nodes(self) -> list[OnnxNode]:
        return [node for node in self._flat.nodes if node.is_top_level]

    def read_nodes(self) -> tuple[Node, ...]:
        nodes = enumerate(self._top_level_nodes)
        return tuple(convert_node(index, node, self.evaluator.get_shape) for index, node in nodes)

    def list_tensors(self) -> Collection[str]:
        return [*self._flat.inputs, *self._flat.constants, *self._flat.producers]

    def infer_type(self, name: str) -> TensorType:
        return self.evaluator.infer_type(name)

    def get_dynamic_axes(self, name: str) -> tuple[int, ...]:
        declared = self._flat.declared_types.get(name)
        dimensions = declared.tensor_type.shape.dim if declared else ()
        return tuple(axis for axis, dimension in enumerate(dimensions) if is_dynamic_dimension(dimension))

    def read_constant(self, name: str) -> NDArray[Any] | None:
        return self.evaluator.get_constant(name).read_array() if name in self.evaluator.constant_names else None

    def read_operand_params(self, node: Node) -> dict[str, QParams]:
        operand_params: dict[str, QParams] = {}
        for use in self.use_finder.list_uses(self._top_level_nodes[node.index]):
            if use.name and isinstance(lazy_params := use.read_encoding().params, LazyQParams):
                params = lazy_params.read_params()
                if operand_params.setdefault(use.name, params) != params:
                    raise QuantalError(f"Node {node.index} ({node.op}) reads {use.name!r} with two sets of parameters.")
        return operand_params


class _Reader:
    def __init__(self, graph: FlatGraph, evaluator: GraphEvaluator, use_finder: UseFinder) -> None:
        self._graph, self._evaluator = graph, evaluator
        self._uses = {node: [use for use in use_finder.list_uses(node) if use.name] for node in graph.nodes}
        self._constant_uses = [
            use
            for uses in self._uses.values()
            for use in uses
            if evaluator.constant_names.issuperset(filter(None, starmap(OnnxNode.get_input, use.parameter_inputs)))
        ]
        connections = [describe_connections(node, self._get_cast_dtype) for node in graph.nodes]
        self._consumers = find_consumers(connections, graph.outputs)
        # The inputs whose elements each node copies, or casts, to its outputs.
        self._copied_inputs = {
            node: names
            for node, (_, inputs, roles, _) in zip(graph.nodes, connections, strict=True)
            if (names := [name for name, role in zip(inputs, roles, strict=True) if name and role in COPYING_ROLES])
        }
        self._stored_uses = self._propagate_stored_uses()
        self._transposed = {node.get_input(index) for node in graph.nodes for index in _list_transposed_inputs(node)}

    def _get_cast_dtype(self, node: OnnxNode) -> str:
        if node.op == "CastLike":
            return (self._evaluator.infer_type(node.get_input(1)).dtype if node.get_input(1) else None) or "unknown"
        return get_dtype_name(node.get_integer("to")) if node.version >= 6 else "unknown"

    # Stored tensors.

    def create_records(self) -> dict[str, TensorRecord]:
        is_parameter = self._find_parameters()
        return {
            name: TensorRecord.try_decode(raw, partial(self._create_record, name, raw))
            for name, raw in self._graph.constants.items()
            if name in self._stored_uses or not is_parameter.get(name)
        }

    def _find_parameters(self) -> dict[str, bool]:
        """Return, for each constant that is read, whether it serves only to compute scales and zero points."""
        constant_names, is_parameter = self._evaluator.constant_names, dict.fromkeys(self._graph.outputs, False)
        parameter_inputs = {node_input for use in self._constant_uses for node_input in use.parameter_inputs}
        for node in reversed(self._graph.nodes):
            computes_parameter = node.output in constant_names and all(map(is_parameter.get, node.outputs))
            for index, name in enumerate(node.inputs + node.subgraph_outputs):
                if name in constant_names and is_parameter.get(name, True):
                    is_parameter[name] = computes_parameter or (node, index) in parameter_inputs
        return is_parameter

    def _propagate_stored_uses(self) -> dict[str, StoredUse]:
        """Move each operator's parameters backward, through copying operators, to the stored tensors."""
        has_stored_elements = set(self._graph.constants)
        for node, names in self._copied_inputs.items():
            if not has_stored_elements.isdisjoint(names):
                has_stored_elements.update(_list_copied_outputs(node))

        stored_uses: dict[str, StoredUse] = {}

        def add_use(name: str, create_use: Callable[[], StoredUse]) -> None:
            try:
                stored_uses[name] = _merge_uses(stored_uses.get(name), create_use())
            except FileChangedError:
                raise
            except QuantalError as error:
                stored_uses[name] = StoredUse(None, str(error))

        for node in reversed(self._graph.nodes):
            for use in self._uses[node]:
                if use.name in has_stored_elements:
                    add_use(use.name, partial(lambda use: StoredUse(use.read_encoding()), use))
            for name in has_stored_elements.intersection(self._copied_inputs.get(node, ())):
                for output in _list_copied_outputs(node):
                    if output in stored_uses:
                        add_use(name, partial(self._move_stored_use, stored_uses[output], node, name))
        return stored_uses

    def _move_stored_use(self, use: StoredUse, node: OnnxNode, source: str) -> StoredUse:
        if use.encoding is None or node.op == "Identity":
            return use
        params, codes = use.encoding
        if codes or isinstance(params, BlockFormat):
            if node.op in CASTS and self._evaluator.infer_type(source).dtype == self._get_cast_dtype(node):
                return use
            raise QuantalError(f"Its packed codes pass through {node.op}, which Quantal does not follow.")
        if node.op in CASTS:
            return use._replace(cast_dtypes=tuple(dict.fromkeys((*use.cast_dtypes, self._get_cast_dtype(node)))))
        return use._replace(encoding=Encoding(move_params(params, node, source, self._evaluator.get_shape)))

    def _create_record(self, name: str, raw: RawTensor) -> TensorRecord:
        if name in self._graph.problems:
            raise QuantalError(self._graph.problems[name])
        consumers, is_transposed = self._consumers.get(name, NO_CONSUMERS), self._is_transposed(name)
        if not (use := self._stored_uses.get(name)):
            if raw.dtype in BITS:
                check_holds_values(raw.dtype, raw.shape, consumers)
            return replace(TensorRecord.create_plain(raw), is_transposed=is_transposed)
        if use.encoding is None:
            raise QuantalError(use.problem)
        if other_op := consumers.indirect_dequantizer or consumers.scaler_after_cast:
            raise QuantalError(f"Its codes also go to {other_op:.200}, which may scale them differently.")

        params, codes = use.encoding.params, use.encoding.codes or _cast_codes(raw, use.cast_dtypes)
        if isinstance(params, BlockFormat):
            record = TensorRecord(codes, params)
        else:
            if params.axis is not None and -len(codes.shape) <= params.axis < 0:
                params = replace(params, axis=params.axis + len(codes.shape))
            record = TensorRecord.create_quantized(codes, replace(params, dtype=codes.dtype))
        return replace(record, origin=QUANTIZER_SUFFIX.sub("", name), is_transposed=is_transposed)

    def _is_transposed(self, name: str) -> bool:
        """Return whether weights have a row for each output. Quantizers transpose them as they replace operators."""
        decoded = (node.output for node in self._graph.consumers[name] if node.op == "DequantizeLinear")
        return name in self._transposed or not self._transposed.isdisjoint(decoded)

    # Activations.

    def find_activations(self) -> dict[str, Callable[[], LazyQParams]]:
        """Give each activation the parameters of its producer, else of its first consumer, else of a copy of it."""
        chains: dict[str, CopyChain] = {}
        for use in self._constant_uses:
            if use.name not in chains and use.parameter_inputs:
                chains[use.name] = CopyChain(use)
        copies = {node: names for node, names in self._copied_inputs.items() if node.op not in CASTS}
        for node, names in reversed(copies.items()):
            if chain := next(filter(None, map(chains.get, _list_copied_outputs(node))), None):
                for name in names:
                    chains.setdefault(name, CopyChain(chain.use, node, name, chain))
        for node in self._graph.nodes:
            # Interpolation also preserves the parameters.
            names = list(node.inputs[:1]) if node.known_op in ("Resize", "Upsample") else copies.get(node, [])
            if len(names) == 1 and (chain := chains.get(names[0])):
                for name in _list_copied_outputs(node):
                    chains.setdefault(name, CopyChain(chain.use, node, "", chain))
        return {
            name: partial(self._read_activation_params, chain)
            for name, chain in chains.items()
            if name not in self._graph.constants
        }

    def _read_activation_params(self, chain: CopyChain) -> LazyQParams:
        params = chain.use.read_encoding().params
        assert isinstance(params, LazyQParams)
        for node, source in reversed(list(_iterate_chain(chain))) if params.scale.shape else ():
            if source:
                params = move_params(params, node, source, self._evaluator.get_shape)
            elif node.op != "Identity":
                raise QuantalError(f"Its channels or blocks pass through {node.op}, which Quantal does not follow.")
        return params


def _iterate_chain(chain: CopyChain) -> Iterator[tuple[OnnxNode, str]]:
    while chain.node and chain.rest:
        yield chain.node, chain.source
        chain = chain.rest


def _list_copied_outputs(node: OnnxNode) -> list[str]:
    """The second output of MaxPool, TopK and Dropout holds indices or a mask."""
    return [name for name in (node.outputs if node.op == "Split" else node.outputs[:1]) if name]


def _list_transposed_inputs(node: OnnxNode) -> tuple[int, ...]:
    if node.op in ("Gemm", "QGemm"):
        is_transposed = "transB" in node.attributes and node.attributes["transB"].i
        return (1 if node.op == "Gemm" else 3,) if is_transposed else ()
    return {"MatMulNBits": (1,), "LSTM": (1, 2)}.get(node.op, ())


def _merge_uses(first: StoredUse | None, second: StoredUse) -> StoredUse:
    if first is None or second.encoding is None:
        return second
    if first.encoding is None:
        return first
    if first.encoding != second.encoding and _describe_encoding(first.encoding) != _describe_encoding(second.encoding):
        raise QuantalError("Several operators read its codes with different parameters. Give each its own copy.")
    return first._replace(cast_dtypes=tuple(dict.fromkeys(first.cast_dtypes + second.cast_dtypes)))


def _describe_encoding(encoding: Encoding) -> tuple[object, ...]:
    params, codes = encoding
    return params if isinstance(params, BlockFormat) else params.read_params(), codes and (codes.dtype, codes.shape)


def _cast_codes(raw: RawTensor, dtypes: tuple[str, ...]) -> RawTensor:
    """Return `raw` as `dtypes[0]`, provided that a cast to each of `dtypes` preserves every element."""
    for dtype in dtypes:
        if dtype != raw.dtype and not _is_cast_exact(raw, dtype):
            raise QuantalError(f"Its {raw.dtype} codes pass through a Cast to {dtype} that changes some of them.")
    if not dtypes or dtypes[0] == raw.dtype:
        return raw
    return RawTensor.from_callable(
        dtypes[0],
        raw.shape,
        raw.nbytes,
        lambda: _cast_array(raw.read_array(), dtypes[0]).view(_get_bits_dtype(dtypes[0])),
    )


def _get_bits_dtype(dtype: str) -> np.dtype[Any]:
    """RawTensor packs the low bits of each byte for a type narrower than a byte."""
    return np.dtype(np.uint8) if BITS[dtype] < 8 else get_numpy_dtype(dtype)


def _cast_array(array: NDArray[Any], dtype: str) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return array.astype(np.float64).astype(get_numpy_dtype(dtype))


def _is_cast_exact(raw: RawTensor, dtype: str) -> bool:
    if any(name not in BITS or name.startswith("complex") for name in (raw.dtype, dtype)):
        return False
    if hasattr(np, raw.dtype) and hasattr(np, dtype) and np.can_cast(raw.dtype, dtype):
        return True
    values = read_elements(raw).astype(np.float64)
    return bool(np.array_equal(_cast_array(values, dtype).astype(np.float64), values))

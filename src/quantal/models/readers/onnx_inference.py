"""Types, shapes and constant values of an ONNX graph's tensors, computed on demand, one node at a time.

The onnx package infers and evaluates each node. One of ONNX Runtime's own operators is first replaced by the standard
operator with the same output shape.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from quantal.dtypes import get_numpy_dtype
from quantal.errors import QuantalError
from quantal.model_graph import TensorType
from quantal.models.readers.onnx_attributes import convert_node, find_schema
from quantal.models.readers.onnx_graph import FlatGraph, OnnxNode
from quantal.models.readers.onnx_tensors import DTYPES, TYPE_NUMBERS
from quantal.models.tensor_records import BITS, MAX_ELEMENTS, MAX_RANK, RawTensor

FOLDABLE_OPERATORS = {
    *("Abs", "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Clip"),
    *("Concat", "ConstantOfShape", "DequantizeLinear", "Div", "Equal", "Exp", "Expand", "Flatten", "Floor", "Gather"),
    *("Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "QuantizeLinear", "Range"),
    *("Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Round", "Shape", "Size", "Slice"),
    *("Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where"),
}
MAX_EXPRESSION_DEPTH = 32
MAX_FOLDED_ELEMENTS = 2**24  # In all constant expressions together, beyond 4 for each stored byte.
MAX_INFERENCE_ELEMENTS = 1024  # Of an input whose values determine a shape.
# Their output shapes depend on the values of inputs that need not be int64.
VALUE_DEPENDENT_OPERATORS = ("OneHot", "Range", "Resize", "Slice", "Upsample")


class Substitute(NamedTuple):
    """A standard operator with the same output shape as one of ONNX Runtime's."""

    op: str
    inputs: slice
    dtype_inputs: tuple[int, ...]  # The output has the dtype of the first of these that is present.
    default_dtype: str = "float32"


_FIRST, _FIRST_TWO, _QUANTIZED_PAIR = slice(1), slice(2), slice(0, 4, 3)
SUBSTITUTE_OPSET = 17
SUBSTITUTES = {
    **dict.fromkeys(
        (
            *("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", "BiasGelu", "FastGelu", "Gelu", "QuickGelu"),
            *("RotaryEmbedding", "SimplifiedLayerNormalization", "SkipLayerNormalization"),
            *("SkipSimplifiedLayerNormalization", "MatMulNBits", "MatMulBnb4"),
        ),
        Substitute("Identity", _FIRST, (0,)),
    ),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), Substitute("Add", _QUANTIZED_PAIR, (0,))),
    "DequantizeLinear": Substitute("Identity", _FIRST, (1,)),
    "DynamicQuantizeMatMul": Substitute("MatMul", _FIRST_TWO, (0,)),
    "FusedConv": Substitute("Conv", _FIRST_TWO, (0,)),
    "FusedGemm": Substitute("Gemm", _FIRST_TWO, (0,)),
    "GatherBlockQuantized": Substitute("Gather", _FIRST_TWO, (2,)),
    "MatMulIntegerToFloat": Substitute("MatMul", _FIRST_TWO, (2,)),
    "NhwcMaxPool": Substitute("MaxPool", _FIRST, (0,)),
    "QGemm": Substitute("Gemm", _QUANTIZED_PAIR, (8,)),
    "QLinearAveragePool": Substitute("AveragePool", _FIRST, (0,)),
    "QLinearConcat": Substitute("Concat", slice(2, None, 3), (2,)),
    "QLinearConv": Substitute("Conv", _QUANTIZED_PAIR, (7,)),
    "QLinearGlobalAveragePool": Substitute("GlobalAveragePool", _FIRST, (0,)),
    "QLinearReduceMean": Substitute("ReduceMean", _FIRST, (0,)),
    "QLinearWhere": Substitute("Sum", slice(0, 5), (1,)),  # The scales and zero points in between are scalars.
    "QuantizeLinear": Substitute("Identity", _FIRST, (2,), "uint8"),
}


class GraphEvaluator:
    def __init__(self, graph: FlatGraph) -> None:
        self._graph = graph
        self._visited: set[OnnxNode] = set()
        self._types: dict[str, Any] = {}  # TypeProto by name.
        self._problems: dict[str, str] = {}  # Why a type is incomplete.
        self._values = {name: raw for name, raw in graph.constants.items() if name not in graph.problems}
        self._depths: dict[str, int] = {}
        self._remaining_elements = MAX_FOLDED_ELEMENTS + 4 * sum(raw.nbytes for raw in graph.constants.values())
        # Excludes what depends on the shape of an input, since a dynamic axis is only assumed to be 1.
        self.constant_names = set(self._values)
        for node in graph.nodes:
            if _is_foldable(node) and self.constant_names.issuperset(_list_value_inputs(node)):
                self.constant_names.update(filter(None, node.outputs))

    def infer_type(self, name: str) -> TensorType:
        if raw := self._graph.constants.get(name):
            return TensorType(raw.dtype, raw.shape)
        self._visit_ancestors(name)
        dtype, shape = _parse_type(self._get_type(name))
        problem = self._problems.get(name) or _describe_unknown_type(name)
        return TensorType(dtype, shape, "" if dtype and shape is not None else problem)

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        return self.infer_type(name).shape

    def get_constant(self, name: str) -> RawTensor:
        """Return a stored tensor or a constant expression. Raises QuantalError for any other tensor."""
        if name not in self.constant_names:
            raise QuantalError(f"{name!r:.200} is computed at run time. Evaluate it with ONNX Runtime.")
        if name not in self._values:
            self._visit_ancestors(name)
        if name not in self._values:
            reason = self._problems.get(name, f"Its expression is more than {MAX_EXPRESSION_DEPTH} operators deep.")
            raise QuantalError(f"Cannot evaluate {name!r:.200}: {reason}")
        return self._values[name]

    def _visit_ancestors(self, name: str) -> None:
        """An iterative postorder traversal, since a graph may be deeper than Python's recursion limit."""
        stack = [(self._graph.producers[name], False)] if name in self._graph.producers else []
        while stack:
            node, is_ready = stack.pop()
            if is_ready:
                self._visit_node(node)
            elif node not in self._visited:
                self._visited.add(node)
                stack.append((node, True))
                stack += [(dependency, False) for dependency in self._graph.list_dependencies(node)]

    def _get_type(self, name: str) -> Any:
        if name not in self._types:
            if raw := self._graph.constants.get(name):
                self._types[name] = _create_type(raw.dtype, raw.shape)
            else:
                self._types[name] = _copy_type(self._graph.declared_types.get(name), name in self._graph.inputs)
        return self._types[name]

    def _visit_node(self, node: OnnxNode) -> None:
        if node.output in self._graph.constants:
            return
        inherited = next((self._problems[name] for name in node.inputs if name in self._problems), "")
        try:
            types, problem = self._infer_outputs(node), inherited
        except QuantalError as error:
            types, problem = [], inherited or str(error)
        for name, inferred in zip(node.outputs, [*types, *[None] * len(node.outputs)], strict=False):
            if name:
                # An inferred type takes precedence, since quantizers do not update declared types.
                candidates = [_copy_type(inferred), self._get_type(name)]
                self._types[name] = max(candidates, key=lambda proto: [part is not None for part in _parse_type(proto)])
                if None in _parse_type(self._types[name]):
                    self._problems[name] = problem or _describe_unknown_type(name)
        if _is_foldable(node) and types:
            self._fold_node(node)

    def _infer_outputs(self, node: OnnxNode) -> list[Any]:
        if node.known_op == "Identity" or (node.known_op == "Cast" and node.version >= 6):
            # Exporters wrap many parameters in these, and the first use of a schema takes tens of milliseconds.
            output = _copy_type(self._get_type(node.get_input(0)))
            if node.op == "Cast":
                output.tensor_type.elem_type = TYPE_NUMBERS.get(DTYPES.get(node.get_integer("to"), ""), 0)
            return [output]
        if node.known_op == "If":
            types = [self._get_type(name) for name in node.subgraph_outputs]
            return [
                first if first == second else None
                for first, second in zip(types, types[len(node.outputs) :], strict=False)
            ]
        layout = convert_node(0, node, self.get_shape).attributes.get("layout", "")  # Also validates the attributes.
        schema = _find_inference_schema(node.op, node.domain, node.version)
        if schema and not node.subgraph_outputs and node.known_op not in ("Loop", "Scan", "SequenceMap"):
            types = [self._get_type(name) if name else None for name in node.inputs]
            return _run_inference(schema, node, types, self._read_shape_inputs(node), len(node.outputs))
        if node.known_op in SUBSTITUTES:
            return [self._infer_substitute(node, is_channels_last=layout.endswith("C"))]
        raise QuantalError(f"Quantal cannot infer the outputs of {node.op:.80}, and the file does not declare them.")

    def _read_shape_inputs(self, node: OnnxNode) -> dict[int, NDArray[Any]]:
        values = {}
        for index, name in enumerate(node.inputs):
            raw = self._values.get(name)
            if raw and raw.size <= MAX_INFERENCE_ELEMENTS and BITS.get(raw.dtype, 0) >= 8:
                if raw.dtype == "int64" or node.op in VALUE_DEPENDENT_OPERATORS:
                    values[index] = raw.read_array()
            elif node.op in ("ConstantOfShape", "Expand", "Reshape") and index == len(node.inputs) - 1:
                # The onnx package would allocate one dimension for each element of this shape.
                axis_count = math.prod(self.get_shape(name) or ()) if name else 0
                if axis_count > MAX_RANK:
                    raise QuantalError(f"{node.op} has a shape of {axis_count:,} axes, and the limit is {MAX_RANK}.")
        return values

    def _infer_substitute(self, node: OnnxNode, is_channels_last: bool) -> Any:
        substitute = SUBSTITUTES[node.op]
        dtype_input = next(filter(None, map(node.get_input, substitute.dtype_inputs)), "")
        dtype = self.infer_type(dtype_input).dtype if dtype_input else substitute.default_dtype
        shapes = [self.get_shape(name) if name else () for name in node.inputs[substitute.inputs]]
        if None in shapes or not shapes:
            return _create_type(dtype, None)
        source, *others = [shape or () for shape in shapes]
        if is_channels_last:
            source = (*source[:1], *source[-1:], *source[1:-1])
        if node.op in ("MatMulNBits", "MatMulBnb4"):
            source = (*source[:-1], node.get_integer("N"))
        types = [_create_type("float32", shape) for shape in (source, *others)]
        if node.op == "GatherBlockQuantized":
            if source and self.infer_type(node.inputs[0]).dtype == "uint8":
                source = (*source[:-1], source[-1] * 8 // max(node.get_integer("bits", 4), 1))
            types = [_create_type("float32", source), *(_create_type("int64", shape) for shape in others)]

        (output,) = _run_inference(_find_inference_schema(substitute.op, "", SUBSTITUTE_OPSET), node, types, {}, 1)
        shape = _parse_type(output)[1]
        return _create_type(dtype, (*shape[:1], *shape[2:], *shape[1:2]) if shape and is_channels_last else shape)

    def _fold_node(self, node: OnnxNode) -> None:
        """Record the outputs of `node` as lazy values, if its inputs have values."""
        if node.op in ("Shape", "Size"):
            if node.output and node.get_input(0) and (shape := self.get_shape(node.inputs[0])) is not None:
                # convert_node has validated the attributes.
                extents = shape[node.get_integer("start") : node.get_integer("end", len(shape))]
                array = np.array(extents if node.op == "Shape" else math.prod(shape), np.int64)
                self._values[node.output] = RawTensor.from_array(array)
            return
        names = _list_value_inputs(node)
        depth = 1 + max((self._depths.get(name, 0) for name in names), default=0)
        types = [_parse_type(self._types[name]) if name else (None, None) for name in node.outputs]
        outputs = [(dtype, shape) for dtype, shape in types if dtype in BITS and dtype and shape is not None]
        if not all(name in self._values for name in names) or not outputs or len(outputs) < len(types):
            return
        if node.op in ("Identity", "Cast", "CastLike") and names and self._values[names[0]].dtype == outputs[0][0]:
            self._values[node.output], self._depths[node.output] = self._values[names[0]], depth - 1
        elif depth <= MAX_EXPRESSION_DEPTH:
            evaluate = cache(partial(self._evaluate_node, node, outputs))
            nbytes = sum(self._graph.constants[name].nbytes for name in names if name in self._graph.constants)
            for index, (name, (dtype, shape)) in enumerate(zip(node.outputs, outputs, strict=True)):
                read_output = partial(lambda index: evaluate()[index], index)
                self._values[name], self._depths[name] = (
                    RawTensor.from_callable(dtype, shape, nbytes, read_output),
                    depth,
                )

    def _evaluate_node(self, node: OnnxNode, outputs: list[tuple[str, tuple[int, ...]]]) -> list[NDArray[Any]]:
        element_count = sum(math.prod(shape) for _, shape in outputs)
        if element_count > self._remaining_elements:
            raise QuantalError(f"A constant {node.op} has {element_count:,} elements, which exceeds the limit.")
        self._remaining_elements -= element_count
        inputs = {name: read_elements(self._values[name]) for name in _list_value_inputs(node)}
        dtypes = [get_numpy_dtype(dtype) for dtype, _ in outputs]
        if node.op == "CastLike":
            inputs.setdefault(node.get_input(1), np.empty(0, dtypes[0]))
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                if node.op == "Cast" and np.can_cast((source := inputs[node.inputs[0]]).dtype, dtypes[0]):
                    results = [source]
                else:
                    results = _run_reference(node, inputs)
                return [
                    np.asarray(result, dtype).reshape(shape)
                    for result, dtype, (_, shape) in zip(results, dtypes, outputs, strict=True)
                ]
        except Exception as error:  # The reference operators raise arbitrary types for invalid inputs.
            raise QuantalError(f"A constant {node.op} cannot be evaluated: {error!s:.200}") from None


def read_elements(raw: RawTensor) -> NDArray[Any]:
    """Return the elements of `raw` in its exact dtype, where `read_array` widens integers to bytes."""
    array = raw.read_array()
    return array.astype(get_numpy_dtype(raw.dtype), copy=False)


def _describe_unknown_type(name: str) -> str:
    return f"The file does not determine the type and shape of {name!r:.200}."


def _is_foldable(node: OnnxNode) -> bool:
    return node.op in FOLDABLE_OPERATORS and not node.domain


def _list_value_inputs(node: OnnxNode) -> list[str]:
    return [name for name in (node.inputs[:1] if node.op == "CastLike" else node.inputs) if name]


def _create_type(dtype: str | None, shape: tuple[int, ...] | None) -> Any:
    is_valid = shape is not None and all(0 <= extent <= MAX_ELEMENTS for extent in shape)
    return onnx.helper.make_tensor_type_proto(TYPE_NUMBERS.get(dtype or "", 0), shape if is_valid else None)


def _copy_type(proto: Any, is_model_input: bool = False) -> Any:
    """Copy a TypeProto without any invalid extent. A model input's dynamic axes get the extent 1."""
    copy = onnx.TypeProto()
    if proto is not None and len(proto.tensor_type.shape.dim) <= MAX_RANK:
        copy.CopyFrom(proto)
    for dimension in copy.tensor_type.shape.dim:
        if is_dynamic_dimension(dimension):
            dimension.Clear()
            if is_model_input:
                dimension.dim_value = 1
    return copy


def is_dynamic_dimension(dimension: Any) -> bool:
    return not dimension.HasField("dim_value") or dimension.dim_value < 0


def _parse_type(proto: Any) -> tuple[str | None, tuple[int, ...] | None]:
    tensor = proto.tensor_type
    shape = tuple(-1 if is_dynamic_dimension(dimension) else dimension.dim_value for dimension in tensor.shape.dim)
    is_known = (
        tensor.HasField("shape") and -1 not in shape and math.prod(extent or 1 for extent in shape) <= MAX_ELEMENTS
    )
    return DTYPES.get(tensor.elem_type), shape if is_known else None


def _find_inference_schema(op: str, domain: str, version: int) -> Any:
    """Runtimes omit a pooling window that starts in the padding. The onnx package does so only from opset 22."""
    return find_schema(op, domain, max(version, 22) if op in ("AveragePool", "MaxPool") and not domain else version)


def _create_node_proto(node: OnnxNode, schema: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    proto, declared = (
        onnx.NodeProto(op_type=schema.name, domain=schema.domain, input=inputs, output=outputs),
        schema.attributes,
    )
    for name, attribute in node.attributes.items():
        if (name := "axis" if name == "gather_axis" else name) in declared:
            proto.attribute.add().CopyFrom(attribute)
            proto.attribute[-1].name = name  # A function's argument has another name.
    return proto


def _run_inference(
    schema: Any, node: OnnxNode, types: list[Any], values: dict[int, NDArray[Any]], output_count: int
) -> list[Any]:
    """Return the TypeProto of each output, for the inputs `types`, where None is an omitted input."""
    inputs = ["" if proto is None else f"input{index}" for index, proto in enumerate(types)]
    outputs = [f"output{index}" for index in range(output_count)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema,
            _create_node_proto(node, schema, inputs, outputs),
            {name: proto for name, proto in zip(inputs, types, strict=True) if name},
            {inputs[index]: onnx.numpy_helper.from_array(array) for index, array in values.items()},
            opset_imports=[onnx.helper.make_opsetid(schema.domain, schema.since_version)],
        )
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,
        RuntimeError,
        IndexError,
    ) as error:
        reason = " ".join(str(error).split())
        raise QuantalError(f"Shape inference fails for the {node.op} of {node.output!r:.200}: {reason:.300}") from None
    return [inferred.get(name, onnx.TypeProto()) for name in outputs]


def _run_reference(node: OnnxNode, inputs: dict[str, NDArray[Any]]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and few models need it.

    proto = _create_node_proto(node, find_schema(node.op, "", node.version), node.inputs, node.outputs)
    describe = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([proto], node.op, list(map(describe, inputs)), list(map(describe, node.outputs)))
    return list(ReferenceEvaluator(graph, opsets={"": node.version}).run(None, inputs))

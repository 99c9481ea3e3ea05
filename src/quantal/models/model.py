"""Model: the lazy mapping that `qt.load` returns for every format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantal.errors import QuantalError
from quantal.model_graph import ModelGraph, Node, TensorType
from quantal.models.files import FileChangedError, FileSet
from quantal.models.tensor_records import LazyQParams, TensorRecord
from quantal.params import BlockFormat, QParams
from quantal.spec import Spec

# Plain array dtypes that the operators do not accept. float32 represents each of their values exactly.
DTYPES_TO_WIDEN = (
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)


class UnknownNameError(QuantalError, KeyError):
    """A tensor name that the model does not contain."""

    __str__ = QuantalError.__str__  # KeyError.__str__ would quote the message.


@dataclass(frozen=True)
class ModelContents:
    """The result of a format reader."""

    format: str
    records: dict[str, TensorRecord]
    activations: dict[str, Callable[[], LazyQParams]] = field(default_factory=dict)  # Quantized activations only.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)  # May be a lazy mapping.
    graph: ModelGraph = field(default_factory=ModelGraph)


class LazyMapping[Value](Mapping[str, Value]):
    """Computes a value on each lookup, and adds the key to any error."""

    def __init__(self, keys: Collection[str], read_value: Callable[[str], Value], missing_key_message: str) -> None:
        self._keys, self._read_value, self._missing_key_message = keys, read_value, missing_key_message

    def __getitem__(self, name: str) -> Value:
        if name not in self._keys:
            raise UnknownNameError(self._missing_key_message.format(repr(name)))
        try:
            return self._read_value(name)
        except QuantalError as error:
            raise add_error_context(error, f"Cannot read tensor {name!r}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<mapping with the keys {list(self)}>"


class Model(LazyMapping[Any]):
    """A model file's stored tensors by name: a QTensor for each quantized one, otherwise a read-only array.

    `qt.load` creates it. A pickled Model holds only its path, and fails to unpickle if its files have changed.

    Attributes:
        path: The path that `qt.load` was given.
        format: "TFLite", "ONNX", "GGUF" or "safetensors".
        params: The parameters of every quantized tensor, including activations.
        inputs: The names of the model's inputs.
        outputs: The names of the model's outputs.
        metadata: The file's key-value pairs.
        problems: The error message of each stored tensor that cannot be decoded.
    """

    path: Path
    format: str
    params: Mapping[str, QParams | BlockFormat]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: Mapping[str, Any]
    problems: Mapping[str, str]

    # The internal interface, for Quantal's own commands, converters and executor.
    records: Mapping[str, TensorRecord]
    files: FileSet
    graph: ModelGraph

    def __init__(self, path: Path, contents: ModelContents, files: FileSet) -> None:
        records = contents.records
        super().__init__(
            records,
            lambda name: records[name].read(),
            "The model stores no tensor named {}. list(model) gives the names, and .params has the activations.",
        )
        self.path, self.format, self.inputs, self.outputs = path, contents.format, contents.inputs, contents.outputs
        self.records, self.files, self.graph, self.metadata = records, files, contents.graph, contents.metadata
        self.problems = {name: record.problem for name, record in records.items() if record.problem}
        sources = contents.activations | {name: record.scaling for name, record in records.items() if record.scaling}
        self._params_sources = sources
        self.params = LazyMapping(
            sources,
            lambda name: _read_params(sources[name]),
            "The model has no parameters for {}: it is not quantized, or not a name in the model. See list(.params).",
        )
        self._absolute_path = path.absolute()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The operators of the main graph in execution order. Raises QuantalError if an attribute is invalid."""
        try:
            return self.graph.read_nodes()
        except QuantalError as error:
            raise add_error_context(error, f"Cannot read the nodes of {str(self.path)!r}") from None

    @property
    def specs(self) -> Mapping[str, Spec]:
        """The Spec of every tensor, including activations. A dynamic axis of an input has the extent 1."""
        return LazyMapping(self._tensor_names, self._create_spec, "The model has no tensor named {}. See list(.specs).")

    def infer_type(self, name: str) -> TensorType:
        """Return the dtype and shape of any tensor, even one that a Spec cannot describe."""
        if record := self.records.get(name):
            return TensorType(record.raw.dtype, record.raw.shape)
        return self.graph.infer_type(name)

    @cached_property
    def _tensor_names(self) -> Collection[str]:
        return dict.fromkeys((*self.graph.list_tensors(), *self.records))

    def _create_spec(self, name: str) -> Spec:
        dtype, shape, problem = self.infer_type(name)
        if name in self.problems or shape is None or dtype is None:
            raise QuantalError(self.problems.get(name, problem))
        try:
            return Spec(shape, _read_params(self._params_sources[name]) if name in self.params else dtype)
        except QuantalError:
            if self.format != "ONNX" or name in self.records:
                raise
            return Spec(shape, dtype)  # In ONNX, parameters belong to nodes, and an activation need not have any.

    def __reduce__(self) -> tuple[Any, ...]:
        return _reload_model, (self._absolute_path, self.files.use_mmap, self.files.get_versions())

    def __repr__(self) -> str:
        return f"<{self.format} model {str(self.path)!r} with {len(self)} stored tensors>"


def load_operand(model: Model, name: str) -> Any:
    """Read the stored tensor `name`, widened to float32 if the operators do not accept its dtype."""
    return widen_operand(model[name], model.records[name])


def widen_operand(tensor: Any, record: TensorRecord) -> Any:
    """Return `tensor`, which was read from `record`, as float32 if the operators do not accept its dtype."""
    return tensor.astype(np.float32) if not record.scaling and record.raw.dtype in DTYPES_TO_WIDEN else tensor


def add_error_context(error: QuantalError, context: str) -> QuantalError:
    """Return `error` with `context` before its message. A FileChangedError keeps its type."""
    error_type = FileChangedError if isinstance(error, FileChangedError) else QuantalError
    return error_type(f"{context}: {error}")


def _read_params(source: LazyQParams | BlockFormat | Callable[[], LazyQParams]) -> QParams | BlockFormat:
    if isinstance(source, BlockFormat):
        return source
    return (source if isinstance(source, LazyQParams) else source()).read_params()


def _reload_model(path: Path, use_mmap: bool, versions: Mapping[Path, object]) -> Model:
    from quantal.models.loading import load  # That module imports this one.

    model = load(path, mmap=use_mmap)
    for file_path, version in model.files.get_versions().items():
        if versions.get(file_path) != version:
            raise FileChangedError(f"{str(file_path)!r} has changed since the model was pickled. Use qt.load again.")
    return model

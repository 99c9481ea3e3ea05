"""Session: a model's graph, compiled for one runtime's bytes and one device."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

from quantal.arrays.device_memory import DeviceMemory
from quantal.engine.devices import select_backend
from quantal.errors import QuantalError
from quantal.executor.arena import move_to_arena
from quantal.executor.device_arena import DeviceArena
from quantal.executor.fusion import fuse_steps
from quantal.executor.inputs import InputBuffers
from quantal.executor.launching import compile_steps, run_launches
from quantal.executor.steps import create_copier
from quantal.executor.tracer import Tracer
from quantal.executor.translation import translate_graph
from quantal.executor.verification import VerificationReport, verify_nodes
from quantal.formulas.runtimes import get_profile
from quantal.models.model import Model


class Trace(dict[str, Any]):
    """The outputs of every node by name, in execution order.

    Attributes:
        inexact: The tensors that may differ from the runtime's, because it approximates them or one of their sources.
    """

    inexact: frozenset[str] = frozenset()


def _parse_output_names(outputs: Any) -> tuple[str, ...]:
    names = tuple(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else (outputs,)
    if not all(isinstance(name, str) for name in names):
        raise QuantalError(f"outputs is {outputs!r:.80}. Pass a list of tensor names.")
    return names


class Session:
    """Runs a TFLite or ONNX model with integer layers. Threads may share it; their calls are serialized.

    Args:
        model: The result of `qt.load`.
        runtime: The profile whose bytes every node gives. By default, each follows Quantal's own definition.
        device: Where the kernels run. The default is the CPU.
        outputs: The names of the tensors to compute, by default the model's outputs. Only the nodes that they
            depend on are validated and run.

    Raises:
        QuantalError: If a node is not supported, or is not verified for `runtime`. The message lists all such nodes.
    """

    def __init__(
        self,
        model: Model,
        runtime: str | None = None,
        device: str | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise QuantalError(f"model is {model!r:.80}. Pass the result of qt.load.")
        self.model, self.runtime, self.device = model, None if runtime is None else get_profile(runtime).name, device
        self.outputs = tuple(model.outputs) if outputs is None else _parse_output_names(outputs)
        backend, _ = select_backend([], device)  # Raises once for a missing device, not for each node.
        graph = translate_graph(model, self.runtime, self.outputs, allows_views=True)
        steps = [step for node_steps in graph.steps.values() for step in node_steps]
        if graph.problems:
            compile_steps(steps, device, graph.problems)  # So that the error lists the nodes that this rejects too.
            graph.raise_for_problems()
        inputs, results = ({name: graph.tensors[name] for name in names} for names in (model.inputs, self.outputs))
        with suppress(QuantalError):  # Compiling the original steps attributes it to its node.
            steps = fuse_steps(steps, results.values())
        steps, inputs, results = move_to_arena(steps, inputs, results)
        self._inputs = InputBuffers(inputs)
        self._output_copiers = [(name, create_copier(tensor)) for name, tensor in results.items()]
        if backend.is_gpu:
            arena = DeviceArena(cast(DeviceMemory, backend))
            self._launches = arena.compile_steps(steps, inputs.values(), results.values(), device, graph.problems)
        else:
            self._launches = compile_steps(steps, device, graph.problems)
        graph.raise_for_problems()
        self._lock = threading.Lock()

    def run(self, *inputs: Any) -> dict[str, Any]:
        """Compute the outputs.

        Args:
            *inputs: One for each of `model.inputs`, or one mapping by name. Each is a QTensor, an array of the
                input's own type, or floats, which are quantized with the input's parameters.

        Returns:
            A new QTensor or array for each name in `outputs`.

        Raises:
            QuantalError: If an input is missing, or has another shape or type.
        """
        with self._lock:
            self._inputs.store(inputs)
            run_launches(self._launches)
            return {name: copy_output() for name, copy_output in self._output_copiers}

    def trace(self, *inputs: Any) -> Trace:
        """Like `run`, but return the outputs of every node."""
        trace, inexact = Trace(), set[str]()
        with self._lock:
            tracer = self.tracer
            for node in tracer.run_nodes(inputs):
                trace.update((name, create_copier(tracer.graph.tensors[name])()) for name in node.outputs)
                if node.index in tracer.graph.inexact_nodes or not inexact.isdisjoint(node.inputs):
                    inexact.update(node.outputs)
        trace.inexact = frozenset(inexact)
        return trace

    def verify(self, *inputs: Any, observed: Mapping[str, Any], tolerance: int = 0) -> VerificationReport:
        """Compare a device's tensors with this session's, and look for the cause of each difference.

        Each node runs on the observed values of its inputs where there are any, so that one error neither hides nor
        causes the next.

        Args:
            *inputs: As for `run`.
            observed: Codes by tensor name, in the tensor's shape or flattened. Tensors may be left out.
            tolerance: The largest difference, in steps, that is not a mismatch.

        Raises:
            QuantalError: If `observed` is empty, or has an unknown name, or a tensor of another size or type.
        """
        with self._lock:
            return verify_nodes(self.tracer, inputs, observed, tolerance)

    @cached_property
    def tracer(self) -> Tracer:
        """Internal: the unfused graph, which is compiled on first use."""
        return Tracer(translate_graph(self.model, self.runtime, self.outputs, allows_views=False), self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.model, self.runtime, self.device, self.outputs)

    def __repr__(self) -> str:
        return f"<Session of {self.model.path.name!r} with runtime={self.runtime!r}>"

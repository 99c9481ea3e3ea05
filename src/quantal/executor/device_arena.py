"""Keeps a session's activations and weights on a GPU, so that a run copies only its inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from quantal.arrays.device_memory import DeviceArray, DeviceArrayAdapter, DeviceMemory
from quantal.executor.launching import Launch, compile_steps
from quantal.executor.steps import Buffer, Step, Tensor, find_buffer, get_elements
from quantal.tensor import QTensor, wrap_storage


class DeviceArena:
    """Each buffer on the host has a copy on the device, in which an activation has the same offset and strides."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._adapter = DeviceArrayAdapter(memory)
        self._copies: dict[int, tuple[Buffer, DeviceArray]] = {}  # By the id of the host's buffer.

    def compile_steps(
        self,
        steps: Sequence[Step],
        inputs: Iterable[Tensor],
        outputs: Iterable[Tensor],
        device: str | None,
        problems: dict[int, str],
    ) -> list[Launch]:
        """Like `launching.compile_steps`. The launches read `inputs` from the host, and write `outputs` to it."""
        upload, download = self._adapter.upload_span, self._adapter.download_span
        launches = self._bind_copies(upload, inputs)
        for step in steps:
            if step.is_operator:
                launches += compile_steps([step.map_tensors(self._move_tensor)], device, problems)
            else:  # The output may be a region of a tensor, whose other elements must be preserved.
                launches += self._bind_copies(download, [*step.list_input_tensors(), step.output])
                launches += [step.run, *self._bind_copies(upload, [step.output])]
        return launches + self._bind_copies(download, outputs)

    def _bind_copies(
        self, copy: Callable[[DeviceArray, NDArray[Any]], None], tensors: Iterable[Tensor]
    ) -> list[Launch]:
        activations = [get_elements(tensor) for tensor in tensors if find_buffer(tensor) is not None]
        return [partial(copy, self._move_array(array), array) for array in activations]

    def _move_array(self, array: NDArray[Any]) -> DeviceArray:
        if (buffer := find_buffer(array)) is None:
            return self._adapter.from_numpy(array)
        if id(buffer) not in self._copies:
            self._copies[id(buffer)] = buffer, self._adapter.from_numpy(buffer)
        return self._adapter.create_view(self._copies[id(buffer)][1], array.ctypes.data - buffer.ctypes.data, array)

    def _move_tensor(self, tensor: Tensor) -> Any:
        if not isinstance(tensor, QTensor):
            return self._move_array(tensor)
        storage = self._move_array(tensor.storage)
        return wrap_storage(storage, replace(tensor.descriptor, layout=storage.layout), tensor.storage_params)

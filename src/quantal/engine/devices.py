"""Which back end runs a call, and which array library its result belongs to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from quantal.arrays import NUMPY, ArrayAdapter, Layout
from quantal.backends.base import Backend
from quantal.errors import QuantalError

# Each kind of GPU back end, with the error message for its missing dependency.
GPU_KINDS = {
    "cuda": "cuda-core is missing. Install quantal[cuda13], or quantal[cuda12] for a driver older than 580.",
    "opencl": "pyopencl is missing. Install quantal[opencl].",
}
_DEVICE_PATTERN = r"(?P<kind>cuda|opencl)(?::(?P<selector>[^+]+))?(?P<software>\+software-division)?"


class _DeviceRequest(NamedTuple):
    kind: str
    indices: Sequence[int]  # Of the devices that match the name.
    divides_in_software: bool = False


@cache
def get_cpu_backend() -> Backend:
    from quantal.backends.cpu import CpuBackend  # LLVM is slow to load, and inspecting a model does not need it.
    from quantal.backends.cpu.target_selection import get_host_target

    return CpuBackend(get_host_target())


@cache
def _get_zero_copy_backend() -> Backend:
    from quantal.backends.cpu.zero_copy import ZeroCopyCpuBackend

    return ZeroCopyCpuBackend(get_cpu_backend())


def _import_gpu_module(kind: str) -> Any:
    try:
        return import_module(f"quantal.backends.gpu.{kind}")
    except ImportError as error:
        raise QuantalError(GPU_KINDS[kind]) from error


@cache
def list_gpus(kind: str) -> list[str]:
    """A description of each device of one kind. If there is none, it raises an error that says what to install."""
    descriptions: list[str] = _import_gpu_module(kind).describe_devices()
    return descriptions


def _parse_device(device: object) -> _DeviceRequest:
    if (name := str(device)) == "cpu":
        return _DeviceRequest("cpu", [0])
    match = re.fullmatch(_DEVICE_PATTERN, name)
    if match is None or (match["software"] and match["kind"] != "opencl"):
        raise QuantalError(
            f"Got device={device!r:.80}, which is not known. "
            'Use "cpu", "cuda", "opencl", or a name from `quantal devices`.'
        )
    kind, selector = match["kind"], (match["selector"] or "").lower()
    try:
        descriptions = list_gpus(kind)
    except QuantalError as error:
        raise QuantalError(f"Device {name!r} is not available. {error}") from error
    indices = [
        index
        for index, description in enumerate(descriptions)
        if (selector == str(index) if selector.isdigit() else selector in description.lower())
    ]
    if not indices:
        choices = "; ".join(f"{kind}:{index} is {description}" for index, description in enumerate(descriptions))
        raise QuantalError(f"device={name!r:.80} matches no available device. Select by index or name: {choices}.")
    return _DeviceRequest(kind, indices, bool(match["software"]))


def select_adapter(layouts: Sequence[Layout]) -> ArrayAdapter:
    """The result's adapter. Any other library takes precedence over NumPy, and host scalars go to any device."""
    adapters = [layout.adapter for layout in layouts if layout.shape or layout.adapter.device != "cpu"]
    adapters = adapters or [layout.adapter for layout in layouts]
    first = next((adapter for adapter in adapters if adapter is not NUMPY), NUMPY)
    for other in adapters:
        if other.device != first.device or (first.device != "cpu" and not first.is_compatible_with(other)):
            raise QuantalError(
                f"Got a {first.name} array on {first.device} and a {other.name} array on {other.device}, which a "
                "single kernel cannot safely read. Move the inputs and out to one library, "
                "on one device and in one context."
            )
    return first


def select_backend(
    input_layouts: Sequence[Layout], device: object, out: Layout | None = None
) -> tuple[Backend, ArrayAdapter]:
    """The back end of a call and its result's adapter. `input_layouts` omits parameters and Python scalars."""
    layouts = [*input_layouts, out] if out else input_layouts
    adapter = select_adapter(layouts)
    if out and out.adapter.device != adapter.device:
        raise QuantalError(
            f"out is on {out.adapter.device}, but the inputs are on {adapter.device}. Pass an array on that device."
        )
    kind, indices, divides_in_software = _parse_device(adapter.device if device is None else device)
    index = indices[0]
    if adapter.device != "cpu":
        index = int(adapter.device.partition(":")[2])
        if adapter.device != f"{kind}:{index}" or index not in indices:
            raise QuantalError(
                f"Got device={device!r} for arrays on {adapter.device}. "
                "Omit device=, or move the arrays to that device."
            )
    if kind == "cpu":
        is_numpy = all(layout.adapter is NUMPY for layout in layouts)
        return get_cpu_backend() if is_numpy else _get_zero_copy_backend(), adapter
    if kind == "cuda":
        return _import_gpu_module(kind).get_backend(index), adapter
    queue = None if adapter.device == "cpu" else adapter.get_stream()
    return _import_gpu_module(kind).get_backend(index, queue, divides_in_software), adapter

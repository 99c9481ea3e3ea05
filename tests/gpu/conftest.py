"""The GPUs and the array libraries that these tests run on. Their oracle is the CPU, on NumPy's arrays."""

import os
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from support import import_peer, require, require_device

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.


@pytest.fixture(params=[name for name in os.environ.get("QUANTAL_DEVICES", "opencl").split(",") if name != "cpu"])
def gpu(request):
    return require_device(request.param)


class Library(NamedTuple):
    name: str
    from_numpy: Callable  # Makes a copy.
    to_numpy: Callable


def _create_pytorch_converters(device):
    torch = import_peer("torch", "peers" if device == "cpu" else "cuda")
    require(device == "cpu" or torch.cuda.is_available(), "cuda", "PyTorch has no CUDA device")

    def from_numpy(array):
        bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        return bits.view(getattr(torch, array.dtype.name)).to(device)

    def to_numpy(tensor):
        assert isinstance(tensor, torch.Tensor) and tensor.device.type == device
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
        return bits.view(str(tensor.dtype).removeprefix("torch."))

    return from_numpy, to_numpy


def _create_cupy_converters():
    cupy = import_peer("cupy", "cuda")
    return cupy.array, cupy.ndarray.get


def _create_pyopencl_converters():
    import pyopencl as cl
    import pyopencl.array

    from quantal.arrays.opencl import list_devices

    queue = cl.CommandQueue(cl.Context(list_devices()[:1]))

    def to_numpy(array):
        assert array.queue == queue
        if not array.size:
            return np.empty(array.shape, array.dtype)
        memory = np.empty(array.base_data.size, np.uint8)
        cl.enqueue_copy(queue, memory, array.base_data)
        return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)

    return lambda array: cl.array.to_device(queue, array.copy()), to_numpy


def _create_jax_converters():
    jax = import_peer("jax", "cuda")

    def to_numpy(array):
        assert isinstance(array, jax.Array) and array.device.platform == "gpu"
        return np.asarray(array)

    return jax.numpy.array, to_numpy


class Exporter:
    """A minimal array library: DLPack, slicing, and the array API's creation functions."""

    device = "here"

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return _NAMESPACE

    def __getitem__(self, index):
        return Exporter(self.array[index])

    def reshape(self, shape):
        return Exporter(self.array.reshape(shape))


class _Namespace(SimpleNamespace):
    __hash__ = object.__hash__


_NAMESPACE = _Namespace(
    __name__="exporter",
    empty=lambda shape, dtype, device: Exporter(np.empty(shape, dtype)),
    asarray=lambda array, dtype, device: Exporter(np.array(array, dtype)),
    permute_dims=lambda x, axes: Exporter(x.array.transpose(axes)),
    **{name: np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "int32", "float16", "float32", "float64")},
)

_LIBRARIES = {
    "torch-cpu": ("cpu", lambda: _create_pytorch_converters("cpu")),
    "dlpack-cpu": ("cpu", lambda: (lambda array: Exporter(array.copy()), lambda exporter: exporter.array)),
    "pyopencl": ("opencl", _create_pyopencl_converters),
    "torch-cuda": ("cuda", lambda: _create_pytorch_converters("cuda")),
    "cupy": ("cuda", _create_cupy_converters),
    "jax-cuda": ("cuda", _create_jax_converters),
}


@cache
def _load_library(name):
    device, create_converters = _LIBRARIES[name]
    require_device(device)
    return Library(name, *create_converters())


@pytest.fixture(params=_LIBRARIES)
def library(request):
    return _load_library(request.param)


@pytest.fixture(params=["torch-cpu", "pyopencl", "torch-cuda", "cupy"])
def library_with_views(request):
    """A library whose slices share memory and can be written to."""
    return _load_library(request.param)


@pytest.fixture
def load_library():
    return _load_library

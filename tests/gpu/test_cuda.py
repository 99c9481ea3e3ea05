"""Streams, graphs and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantal as qt

from support import assert_same, import_peer, require_device

require_device("cuda")
torch, cupy = import_peer("torch", "cuda"), import_peer("cupy", "cuda")
X = np.random.default_rng(0).standard_normal((67, 1001), np.float32)
CYCLES_PER_SECOND = 2 * 10**9  # Approximate, for the GPU's clock.


def create_channel_params(seed, name="int8"):
    return qt.QParams(name, np.random.default_rng(seed).uniform(0.01, 0.2, len(X)), axis=0)


def run_pipeline(x, seed):
    """New and computed scales, a table, a temporary for odd 4-bit rows, and an out that overlaps its input."""
    y = qt.dequantize(qt.quantize(x, create_channel_params(seed, "int4")))
    y = qt.dequantize(qt.quantize_dynamic(y, axis=0))
    y = qt.dequantize(qt.quantize_dynamic(y, axis=1, method="percentile", percentile=90))
    y = qt.plan(qt.tanh, qt.quantize(y, qt.QParams("int8", 0.02 + seed / 1000)))()
    qt.add(y[1:], y[:-1], out=y[1:])
    sums = qt.quantize(y, create_channel_params(seed, "int32")).codes
    return qt.rescale(sums, create_channel_params(seed).scale, axis=0, to="int8")


def test_calls_use_the_current_pytorch_stream_without_synchronizing():
    source, x, stream = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        run_pipeline(x, 0), x.copy_(x * 0)
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * CYCLES_PER_SECOND)
        x.copy_(source)
        result = run_pipeline(x, 1)
        assert not stream.query()
    stream.synchronize()

    assert_same(result.cpu().numpy(), run_pipeline(X, 1))


def test_calls_use_the_current_cupy_stream_without_synchronizing():
    source, x = cupy.array(X), cupy.zeros(X.shape, X.dtype)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        run_pipeline(x, 0)
        stream.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(2 * CYCLES_PER_SECOND)
        x.data.copy_from_device_async(source.data, x.nbytes, stream)
        result = run_pipeline(x, 1)
        assert not stream.done
    stream.synchronize()

    assert_same(result.get(), run_pipeline(X, 1))


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_graph_replays_on_new_data_and_outlives_its_parameters(warms_up):
    x, graph = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph()
    if warms_up:
        run_pipeline(x, 2)
    with torch.cuda.graph(graph):
        result = run_pipeline(x, 2)
    gc.collect()
    for seed in range(1100):  # Enough that unreferenced scales are freed, and their memory is used again.
        qt.quantize(x, create_channel_params(seed + 3))

    x.copy_(torch.from_numpy(X))
    graph.replay()

    assert_same(result.cpu().numpy(), run_pipeline(X, 2))


def test_scales_are_uploaded_once_and_freed(monkeypatch):
    from quantal.backends.gpu.cuda import get_backend

    backend, x, uploads = get_backend(0), torch.from_numpy(X).cuda(), []
    monkeypatch.setattr(backend, "upload", lambda data, upload=backend.upload: uploads.append(1) or upload(data))
    params, constant_count = create_channel_params(0), len(backend.uploaded_constants)

    for _ in range(3):
        qt.dequantize(qt.quantize(x, params))
    del params

    assert (len(uploads), len(backend.uploaded_constants)) == (1, constant_count)


def test_threads_that_have_no_context_yet():
    x, codes = torch.from_numpy(X).cuda(), torch.empty((8, *X.shape), dtype=torch.int8, device="cuda")

    def quantize_repeatedly(seed):
        params = qt.QParams("int8", 0.01 * (seed + 1))
        for _ in range(200):
            qt.quantize(x, params, out=codes[seed])
        return qt.quantize(X, params).codes

    with ThreadPoolExecutor(8) as pool:
        expected = np.stack(list(pool.map(quantize_repeatedly, range(8))))

    assert_same(codes.cpu().numpy(), expected)


def test_arrays_of_two_libraries_raise():
    with pytest.raises(qt.QuantalError, match="PyTorch array on cuda:0 and a CuPy array"):
        qt.add(torch.from_numpy(X).cuda(), cupy.array(X))

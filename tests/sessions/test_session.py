"""Session's interface, on the shipped model."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantal as qt
from quantal.engine.devices import select_backend
from quantal.executor.arena import assign_offsets

from layer_simulator import simulate_layer
from model_files import TINY_MODEL
from session_cases import generate_inputs, get_codes
from support import assert_same


@pytest.fixture(scope="module")
def session():
    return qt.Session(qt.load(TINY_MODEL), "litert_reference")


@pytest.fixture(scope="module")
def image(session):
    return generate_inputs(session.model, seed=0)[0]


def test_gpu_run_copies_only_the_input_and_the_output(session, image, device, monkeypatch):
    backend, _ = select_backend([], device)
    if not backend.is_gpu:
        pytest.skip("The CPU computes in host memory")
    gpu_session, calls = qt.Session(session.model, session.runtime, device), []
    gpu_session.run(image[:, ::-1])  # It uploads the scales.
    for name in ("allocate", "upload", "upload_to", "download"):
        method = getattr(backend, name)
        monkeypatch.setattr(type(backend), name, lambda _, *args, f=method: calls.append(f.__name__) or f(*args))

    outputs = get_codes(gpu_session.run(image))

    assert calls == ["upload_to", "download"]
    for name, expected in get_codes(session.run(image)).items():
        assert_same(outputs[name], expected)


def test_convolutions_equal_a_numpy_simulation(session, image, device):
    trace = qt.Session(session.model, "litert_reference", device).trace(image)

    assert list(trace) == ["conv", "depthwise", "logits"] and not trace.inexact
    assert_same(trace["conv"].codes, simulate_layer(session.model, session.model.nodes[0], image))
    assert_same(trace["depthwise"].codes, simulate_layer(session.model, session.model.nodes[1], trace["conv"].codes))
    assert trace["logits"].params == session.model.params["logits"]


def test_each_form_of_input_gives_the_same_output(session, image):
    params, expected = session.model.params["image"], session.trace(image)["logits"]
    tensor = qt.QTensor(image, params)
    values = qt.dequantize(tensor)
    wide = qt.QTensor(image.astype(np.int16) + 128, qt.QParams("int16", params.scale))

    for value in (
        image,
        {"image": image},
        tensor,
        wide,
        values,
        values.astype(np.float64).tolist(),
        np.asfortranarray(image),
    ):
        assert session.run(value) == {"logits": expected}


def test_results_are_not_overwritten(session, image):
    results = session.run(image), session.trace(image)
    copies = [{name: codes.copy() for name, codes in get_codes(result).items()} for result in results]

    assert session.run(~image) != results[0] and session.trace(~image) != results[1]

    for result, copy in zip(results, copies, strict=True):
        for name, codes in copy.items():
            assert_same(result[name].codes, codes)


def test_outputs_limit_the_nodes(session, image):
    partial = qt.Session(session.model, "litert_reference", outputs=["conv", "depthwise"])

    assert partial.run(image) == partial.trace(image) == {name: session.trace(image)[name] for name in partial.outputs}


def test_threads_may_share_a_session(session):
    inputs = [generate_inputs(session.model, seed)[0] for seed in range(200)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(session.run, inputs)) == list(map(session.run, inputs))


def test_pickled_session_gives_the_same_output(session, image):
    assert pickle.loads(pickle.dumps(session)).run(image) == session.run(image)


INVALID_CALLS = {
    "Pass the result of qt.load": lambda session, image: qt.Session(TINY_MODEL),
    "ambiguous": lambda session, image: qt.Session(session.model, "tflite"),
    r"Cannot run 3 of the nodes(.|\n)*FULLY_CONNECTED \(node 2\)": lambda session, image: qt.Session(
        session.model, "torch"
    ),
    "device='tpu'": lambda session, image: qt.Session(session.model, device="tpu"),
    "no node computes": lambda session, image: qt.Session(session.model, outputs=["missing"]),
    "outputs is 3": lambda session, image: qt.Session(session.model, outputs=3),
    "Input 'image' is 'image.npy'": lambda session, image: session.run("image.npy"),
    "'conv'. is None": lambda session, image: session.verify(image, observed={"conv": None}),
    "holds 200, which is out": lambda session, image: session.verify(image, observed={"logits": [200] * 10}),
    "Got 2 inputs": lambda session, image: session.run(image, image),
    r"the model's are \['image'\]": lambda session, image: session.run({"picture": image}),
    r"shape \(16, 16, 3\)": lambda session, image: session.run(image[0]),
    "array of uint8. Pass an array of int8": lambda session, image: session.run(image.view(np.uint8)),
    "not a tensor of the model": lambda session, image: session.verify(image, observed={"missing": image}),
    "none of the tensors": lambda session, image: session.verify(image, observed={}),
    "768 elements .* has 512": lambda session, image: session.verify(image, observed={"conv": image}),
    "of uint8, but": lambda session, image: session.verify(image, observed={"logits": np.zeros(10, np.uint8)}),
    "tolerance is -1": lambda session, image: session.verify(image, observed=session.run(image), tolerance=-1),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message, session, image):
    with pytest.raises(qt.QuantalError, match=message):
        INVALID_CALLS[message](session, image)


def test_file_without_a_graph_is_rejected(tmp_path):
    qt.save(tmp_path / "tensors.safetensors", {"x": np.zeros(3)})

    with pytest.raises(qt.QuantalError, match="has no graph"):
        qt.Session(qt.load(tmp_path / "tensors.safetensors"))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5), st.integers(1, 300)), max_size=30))
def test_buffers_that_are_live_together_do_not_overlap(buffers):
    buffers = [(first, first + duration, size) for first, duration, size in sorted(buffers)]

    offsets = assign_offsets([size for *_, size in buffers], [(first, last) for first, last, _ in buffers])

    for time in range(26):
        live = sorted(
            (offset, offset + size)
            for (first, last, size), offset in zip(buffers, offsets, strict=True)
            if first <= time <= last
        )
        assert all(end <= start for (_, end), (start, _) in pairwise(live))


def test_arena_reuses_memory():
    assert assign_offsets([64] * 4, [(0, 1), (1, 2), (2, 3), (3, 4)]) == [0, 64, 0, 64]

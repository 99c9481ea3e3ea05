"""Session.verify, on dumps with planted faults."""

import functools

import numpy as np
import pytest

import quantal as qt

from layer_simulator import MISTAKES, simulate_layer
from model_files import TINY_MODEL
from session_cases import generate_inputs, get_codes

MODELS = "pretrainedResnet_quant.tflite", "kws_ref_model.tflite", "person_detect.tflite", "ds_cnn_quantized.tflite"


@functools.cache
def create_session(path):
    return qt.Session(qt.load(path), "litert_reference")


def plant_mistake(models, mistake, rng):
    """Try random layers and inputs until the mistake changes a code. Returns the session, inputs, node and dump."""
    for _ in range(3000):
        session = create_session(models / rng.choice(MODELS))
        node = rng.choice([node for node in session.model.nodes if node.op.endswith("CONV_2D")])
        inputs = generate_inputs(session.model, rng.integers(1000))
        dump = get_codes(session.trace(*inputs))
        x = dump.get(node.inputs[0], inputs[0])
        faulty = simulate_layer(session.model, node, x, mistake)
        if not np.array_equal(faulty, dump[node.outputs[0]]):
            assert np.array_equal(simulate_layer(session.model, node, x), dump[node.outputs[0]])
            return session, inputs, node, dump | {node.outputs[0]: faulty}
    pytest.fail(f"no layer shows the mistake {mistake!r}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mistake", MISTAKES)
def test_planted_mistake_is_named(mistake, seed, models):
    session, inputs, node, dump = plant_mistake(models, mistake, np.random.default_rng(seed))

    first = session.verify(*inputs, observed=dump).first_mismatch

    assert (first.node, first.tensor_name) == (node, node.outputs[0]) and mistake in first.matches
    assert first.mismatch_count == np.count_nonzero(
        dump[first.tensor_name] != session.trace(*inputs)[first.tensor_name].codes
    )


@pytest.fixture
def tiny():
    session = create_session(TINY_MODEL)
    (image,) = generate_inputs(session.model, seed=0)
    return session, image, get_codes(session.trace(image))


def test_correct_dump_has_no_mismatch(tiny):
    session, image, dump = tiny

    for observed in (dump, session.trace(image), {"depthwise": dump["depthwise"].ravel().tolist()}):
        report = session.verify(image, observed=observed)
        assert report.first_mismatch is None and repr(report) == f"All {len(observed)} observed tensors match."


def test_one_error_neither_causes_nor_hides_the_next(tiny):
    session, image, _ = tiny
    model = session.model
    conv = simulate_layer(model, model.nodes[0], image, "padding with code 0")

    for second_mistake in (None, "truncating shift"):
        dump = {"conv": conv, "depthwise": simulate_layer(model, model.nodes[1], conv, second_mistake)}
        first, *others = session.verify(image, observed=dump).mismatches
        assert first.matches == ("padding with code 0",) and first.is_at_border and not first.channels
        assert [other.matches for other in others] == [(second_mistake,)] * bool(second_mistake)


def test_histogram_channels_and_tolerance(tiny):
    session, image, dump = tiny
    faulty = dump["conv"].copy()
    faulty[..., 5] = np.where(faulty[..., 5] > 0, faulty[..., 5] - 1, faulty[..., 5] + 2)
    positive_count = np.count_nonzero(dump["conv"][..., 5] > 0)

    first = session.verify(image, observed={"conv": faulty}).first_mismatch

    assert first.histogram == {step: count for step, count in ((-1, positive_count), (2, 64 - positive_count)) if count}
    assert (first.mismatch_count, first.channels, first.is_at_border, first.matches) == (64, (5,), False, ())
    assert session.verify(image, observed={"conv": faulty}, tolerance=2).first_mismatch is None


def test_another_representation_is_named(tiny):
    session, image, dump = tiny
    shifted = (dump["conv"].astype(int) + 128).astype(np.uint8).view(np.int8)

    for cause, codes in ("NCHW order", np.moveaxis(dump["conv"], 3, 1).ravel()), ("codes offset by 128", shifted):
        assert session.verify(image, observed={"conv": codes}).first_mismatch.matches == (cause,)


def test_mismatch_after_unobserved_nodes_names_them(tiny):
    session, image, dump = tiny
    observed = {"logits": dump["logits"] ^ 1}

    first = session.verify(image, observed=observed).first_mismatch

    assert first.unobserved_nodes == (0, 1) and "any node from 0" in first.describe()
    assert session.verify(image, observed=observed | {"conv": dump["conv"]}).first_mismatch.unobserved_nodes == (1,)
    assert "any node" not in session.verify(image, observed=dump | observed).first_mismatch.describe()


def test_another_runtime_is_named(models):
    session = create_session(models / MODELS[0])
    inputs = generate_inputs(session.model, seed=1)

    report = session.verify(*inputs, observed=qt.Session(session.model, "xnnpack").trace(*inputs))

    assert len(report.mismatches) > 3 and all("xnnpack" in tensor.matches for tensor in report.mismatches)

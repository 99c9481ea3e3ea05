"""Every tensor of real models against the runtimes."""

import numpy as np
import pytest

import quantal as qt

from peers.installed import IS_ARM
from peers.model_calls import create_model_tracer
from runtime_cases import require_profile
from session_cases import ONNX_MODELS, TFLITE_MODELS, generate_inputs, get_codes
from support import assert_same

CASES = [
    *((name, runtime) for name in TFLITE_MODELS for runtime in ("litert_reference", "xnnpack")),
    *((name, "onnxruntime") for name in ONNX_MODELS),
]
SMALL_MODELS = {
    "kws_ref_model.tflite": "xnnpack",
    "mobilenet_v1_0.25_224_quant.tflite": "xnnpack",
    "pretrainedResnet_quant.tflite": "xnnpack",
    "micro_kws_m_static_qoperator.onnx": "onnxruntime",
}
# The nodes that a runtime only approximates, or computes in float32.
INEXACT_OPERATORS = {
    ("movenet_single_pose_lightning_ptq.tflite", "xnnpack"): {"SQRT"},
    ("conv.int4_weights.qdq.onnx", "onnxruntime"): {"Conv"},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "runtime"),
    [pytest.param(*case, marks=[pytest.mark.arm64] * (SMALL_MODELS.get(case[0]) == case[1])) for case in CASES],
)
def test_every_tensor_equals_the_runtimes(name, runtime, models):
    session = qt.Session(qt.load(models / name), require_profile(runtime))
    trace_runtime = create_model_tracer(models / name, runtime)

    for seed in range(2 if IS_ARM else 10):
        inputs = generate_inputs(session.model, seed)
        trace, expected = session.trace(*inputs), trace_runtime(inputs)
        actual = get_codes(trace)

        assert actual.keys() <= expected.keys() or runtime == "onnxruntime"  # Its optimizer removes some tensors.
        assert len(actual.keys() & expected.keys()) >= 0.8 * len(actual) and set(session.outputs) <= expected.keys()
        for tensor_name in actual.keys() & expected.keys() - trace.inexact:
            assert_same(actual[tensor_name], expected[tensor_name])
        for tensor_name, output in get_codes(session.run(*inputs)).items():
            assert_same(output, actual[tensor_name])
        report = session.verify(*inputs, observed={key: expected[key] for key in actual if key in expected})
        differing_operators = {tensor.node.op for tensor in report.tensors if tensor.histogram}
        assert report.first_mismatch is None and differing_operators <= INEXACT_OPERATORS.get((name, runtime), set())
        assert bool(trace.inexact) == ((name, runtime) in INEXACT_OPERATORS)


@pytest.mark.parametrize(("name", "runtime"), SMALL_MODELS.items())
def test_each_device_gives_the_same_bytes(name, runtime, models, device):
    model = qt.load(models / name)
    inputs, session = generate_inputs(model, seed=1), qt.Session(model, runtime, device)
    expected = get_codes(qt.Session(model, runtime, "cpu").trace(*inputs))

    for tensor_name, actual in (*get_codes(session.trace(*inputs)).items(), *get_codes(session.run(*inputs)).items()):
        assert_same(actual, expected[tensor_name])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dtln_noise_suppression.tflite", r"Cannot run 2 .*\n  UNIDIRECTIONAL_SEQUENCE_LSTM \(node 0, 1\)"),
        ("face_detection_short_range.tflite", r"CONV_2D \(node \d+, .*plain float32"),
        ("qwen_fc_blockwise_quantized.tflite", r"FULLY_CONNECTED \(node 0\).*plain float32"),
    ],
)
def test_unsupported_nodes_are_all_listed(name, expected, models):
    with pytest.raises(qt.QuantalError, match=expected):
        qt.Session(qt.load(models / name), "xnnpack")


def test_default_definitions_stay_close_to_a_runtime(models):
    """Each node runs on the runtime's inputs, so only its own rounding differs."""
    model = qt.load(models / "pretrainedResnet_quant.tflite")
    inputs = generate_inputs(model, seed=1)

    report = qt.Session(model).verify(*inputs, observed=qt.Session(model, "litert_reference").trace(*inputs))

    assert report.mismatches and {abs(step) for tensor in report.tensors for step in tensor.histogram} == {1}
    assert all("litert_reference" in tensor.matches for tensor in report.mismatches)


def test_threads_give_the_same_bytes(models, set_threads):
    model = qt.load(models / "tf2_mobilenet_v2_1.0_224_ptq.tflite")
    session, inputs, results = qt.Session(model, "xnnpack"), generate_inputs(model, seed=1), []

    for thread_count in (1, 4):
        set_threads(thread_count)
        results.append(np.concatenate([x.ravel() for x in get_codes(session.trace(*inputs)).values()]))

    assert_same(*results)

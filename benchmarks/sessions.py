"""Whole models on one thread: `Session.run` against the runtime that it reproduces. A ratio above 1 favors Quantal.

Both sides copy the input in and the outputs out.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from timing import describe_processor, measure_best_times, print_table

import quantal as qt

from peers.installed import find_installed_profile
from peers.model_calls import create_litert_model, create_onnxruntime_options
from session_cases import ONNX_MODELS, TFLITE_MODELS, generate_inputs

_START_UP_SCRIPT = """
import sys, time
import quantal as qt
model, Session = qt.load(sys.argv[1]), qt.Session
start = time.perf_counter()
Session(model, runtime="xnnpack")
print(time.perf_counter() - start)
"""


def bind_litert(path, runtime, inputs):
    interpreter = create_litert_model(path, runtime)
    input_indices, output_indices = (
        [entry["index"] for entry in details]
        for details in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run_model():
        for index, array in zip(input_indices, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run_model


def bind_onnxruntime(path, runtime, inputs):
    """The faster of its default settings, which may saturate, and those that keep int8 groups in int8."""
    import onnxruntime

    calls = []
    for keeps_int8 in "01":
        options = create_onnxruntime_options("ORT_ENABLE_ALL", keeps_int8)
        session = onnxruntime.InferenceSession(str(path), options)
        feeds = {entry.name: array for entry, array in zip(session.get_inputs(), inputs, strict=True)}
        calls.append(lambda session=session, feeds=feeds: session.run(None, feeds))
    times = measure_best_times(dict(enumerate(calls)), 0.05, rounds=2)
    return calls[min(times, key=times.get)]


def measure_model(path, runtime, seconds):
    model = qt.load(path)
    session, inputs = qt.Session(model, find_installed_profile(runtime)), generate_inputs(model, seed=1)
    peer = (bind_onnxruntime if runtime == "onnxruntime" else bind_litert)(path, runtime, inputs)
    times = measure_best_times({"quantal": lambda: session.run(*inputs), "peer": peer}, seconds, rounds=10)
    return path.name, times["quantal"], times["peer"], times["peer"] / times["quantal"]


def measure_start_up(path):
    """Seconds until a Session is ready in a new process, with an empty kernel cache and then with a warm one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "QUANTAL_CACHE_DIR": cache_directory}
        times = [
            float(subprocess.check_output([sys.executable, "-c", _START_UP_SCRIPT, path], env=environment))
            for _ in range(4)
        ]
    return times[0], min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the directory of the model files")
    parser.add_argument("--runtime", nargs="*", default=["xnnpack", "litert_reference", "onnxruntime"])
    parser.add_argument("--only", default="", help="part of a file's name")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each side of each model")
    parser.add_argument("--start-up", action="store_true", help="also time the creation of MobileNet v2's session")
    arguments = parser.parse_args()
    qt.set_threads(1)
    print(describe_processor())
    for runtime in arguments.runtime:
        names = [
            name for name in (ONNX_MODELS if runtime == "onnxruntime" else TFLITE_MODELS) if arguments.only in name
        ]
        rows = [measure_model(arguments.models / name, runtime, arguments.seconds) for name in names]
        if rows:
            mean = "geometric mean", "", "", statistics.geometric_mean(row[-1] for row in rows)
            print_table(["model", "Quantal, µs", f"{runtime}, µs", "ratio"], [*rows, mean])
    if arguments.start_up:
        print(
            "Session ready in {:.2f} s cold, {:.2f} s warm".format(
                *measure_start_up(arguments.models / TFLITE_MODELS[-1])
            )
        )


if __name__ == "__main__":
    main()

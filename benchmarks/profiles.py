"""Each `runtime=` profile against the runtime that it reproduces, on one thread. A ratio above 1 favors Quantal.

Arm's libraries do not run here, so acl and armnn are compared with Quantal's default definition.
"""

from __future__ import annotations

import argparse
from functools import partial

import numpy as np
from timing import describe_processor, measure_best_times, print_table

import quantal as qt

from peers.runtime_calls import bind_runtime_call

_CONVERSIONS, _ARITHMETIC = ("quantize", "dequantize", "requantize"), ("multiply", "add", "subtract")
_PER_CHANNEL = ("quantize per channel", "dequantize per channel")
CASES = {
    "onnxruntime": (*_CONVERSIONS, *_PER_CHANNEL, "multiply", "add"),
    "torch": ("quantize", "dequantize", *_PER_CHANNEL, "multiply", "add"),
    "litert_reference": (*_CONVERSIONS, *_PER_CHANNEL, *_ARITHMETIC),
    "xnnpack": (*_CONVERSIONS, *_ARITHMETIC),
    "acl": (*_CONVERSIONS, *_ARITHMETIC),
    "armnn": (*_CONVERSIONS, *_ARITHMETIC),
}


def make_operands(case, dtype, shape, seed):
    """Round scales for seed 0, and random ones for any other."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    scales = rng.uniform(0.01, 0.1, 3) if seed else (0.02, 0.03, 0.05)
    a_params, b_params, to = (qt.QParams(dtype, scale, limits.min + rng.integers(100, 156)) for scale in scales)
    if case in _PER_CHANNEL:
        a_params = qt.QParams(dtype, rng.uniform(0.01, 0.03, shape[0]), a_params.zero_point, axis=0)
    a, b = (
        qt.QTensor(rng.integers(limits.min, limits.max + 1, shape, dtype), params) for params in (a_params, b_params)
    )
    if case.startswith("quantize"):
        return [rng.standard_normal(shape, np.float32)], a_params
    return ([a, b], to) if case in _ARITHMETIC else ([a], to if case == "requantize" else "float32")


def make_plan(operator, inputs, to, runtime):
    result = operator(*inputs, to=to, runtime=runtime)
    return qt.plan(operator, *inputs, to=to, runtime=runtime, out=getattr(result, "codes", result))


def measure_case(runtime, case, arguments):
    name = case.split()[0]
    dtype = "uint8" if runtime == "torch" else "int8"  # The usual type of its activations.
    operator, (inputs, to) = getattr(qt, name), make_operands(case, dtype, arguments.shape, arguments.seed)
    # For equal work: LiteRT runs on bound buffers, while ONNX Runtime and PyTorch allocate each result.
    quantal = make_plan(operator, inputs, to, runtime)
    if runtime in ("onnxruntime", "torch"):
        quantal = partial(operator, *inputs, to=to, runtime=runtime)
    is_arm = runtime in ("acl", "armnn")
    peer = make_plan(operator, inputs, to, None) if is_arm else bind_runtime_call(runtime, name, inputs, to).run
    times = measure_best_times({"quantal": quantal, "peer": peer}, arguments.seconds, rounds=10)
    return (
        runtime,
        case,
        times["quantal"],
        "our default" if is_arm else runtime,
        times["peer"],
        times["peer"] / times["quantal"],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=lambda text: tuple(map(int, text.split("x"))), default=(392, 384))
    parser.add_argument("--seed", type=int, default=0, help="0 has round scales, any other random ones")
    parser.add_argument("--only", default="", help='part of a name, such as "xnnpack add"')
    parser.add_argument("--seconds", type=float, default=0.2, help="measurement time for each implementation and case")
    arguments = parser.parse_args()
    qt.set_threads(1)
    selected_cases = [
        (name, case) for name, cases in CASES.items() for case in cases if arguments.only in f"{name} {case}"
    ]
    print(describe_processor())
    rows = (measure_case(runtime, case, arguments) for runtime, case in selected_cases)
    print_table([f"profile, {arguments.shape}", "operator", "µs", "peer", "µs", "ratio"], rows)


if __name__ == "__main__":
    main()

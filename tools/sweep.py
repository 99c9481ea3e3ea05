"""Check exp, tanh, erf or quantize on every float32. It needs a C compiler, and takes a few minutes.

Usage: python tools/sweep.py [exp] [tanh] [erf] [quantize]
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import quantal as qt

FUNCTIONS = ("exp", "tanh", "erf")
ULP_BOUND = 4
# Scales whose reciprocal is maximally inexact, is huge, or overflows. Zero points that make the sum's error largest.
QUANTIZATIONS = [
    (np.float32(5) / np.float32(255), -128, "half_away"),
    (0.010688383, 127, "half_even"),
    (1.9999999, -128, "half_away"),
    (-3, 127, "half_away"),
    (3e38, 1, "half_even"),
    (2.1e-34, -128, "half_away"),
    (1e-40, 0, "half_away"),
]
MAX_LANE_COUNT = 64


def load_oracle():
    with tempfile.TemporaryDirectory() as directory:
        library, source = Path(directory) / "sweep.so", Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-fno-trapping-math", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        oracle = ctypes.CDLL(str(library))
    floats, codes = np.ctypeslib.ndpointer(np.float32, flags="C"), np.ctypeslib.ndpointer(np.int8, flags="C")
    oracle.find_max_error.argtypes = ctypes.c_int, floats, floats, ctypes.c_int64, floats
    oracle.count_wrong_codes.argtypes = floats, codes, ctypes.c_int64, ctypes.c_float, ctypes.c_int, ctypes.c_int
    oracle.find_max_error.restype, oracle.count_wrong_codes.restype = ctypes.c_double, ctypes.c_int64
    return oracle


def generate_all_floats(stride=1):
    """One array for each sign and exponent. An odd stride shuffles its mantissas."""
    mantissas = np.arange(2**23, dtype=np.uint32) * np.uint32(stride) % 2**23
    for top_bits in range(512):
        yield (mantissas | top_bits << 23).view(np.float32)


def sweep_function(oracle, name):
    max_error, worst_input = (0.0, 0.0), np.zeros(1, np.float32)
    for x in generate_all_floats():
        error = oracle.find_max_error(FUNCTIONS.index(name), x, getattr(qt, name)(x), x.size, worst_input)
        max_error = max(max_error, (error, float(worst_input[0])))
    print(f"{name}: at most {max_error[0]:.3f} ulp, at {max_error[1]:.9g}", flush=True)
    return max_error[0] <= ULP_BOUND


def sweep_quantize(oracle, scale, zero_point, rule):
    """One lane that fails the guard makes its vector divide, so each value near a tie runs again among zeros."""
    params = qt.QParams("int8", scale, zero_point)

    def count_mismatches(x):
        codes = qt.quantize(x, params, rounding=rule).codes
        return oracle.count_wrong_codes(x, codes, x.size, params.scale, zero_point, rule == "half_even")

    mismatch_count = isolated_count = 0
    for x in generate_all_floats(stride=5184443):
        mismatch_count += count_mismatches(x)
        min_quotient = abs(float(x[0]) / float(params.scale))
        if min_quotient < 512 and (min_quotient > 1 / 8 or x[0] == 0):
            quotients = np.abs(x / np.float64(params.scale))
            near_ties = x[(np.abs(quotients % 1 - 0.5) < 2**-10) & (quotients < 512)]
            mismatch_count += count_mismatches(np.pad(near_ties[:, None], [(0, 0), (0, MAX_LANE_COUNT - 1)]))
            isolated_count += near_ties.size
    print(
        f"quantize, {params}, {rule}: {mismatch_count} mismatches of 2**32, and of {isolated_count} isolated values",
        flush=True,
    )
    return not mismatch_count


def main(names):
    if unknown := set(names) - {*FUNCTIONS, "quantize"}:
        sys.exit(f"Unknown sweep names: {', '.join(unknown)}.\n{__doc__}")
    oracle = load_oracle()
    passed = [sweep_function(oracle, name) for name in FUNCTIONS if name in names]
    if "quantize" in names:
        passed += [sweep_quantize(oracle, *case) for case in QUANTIZATIONS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(sys.argv[1:] or [*FUNCTIONS, "quantize"])

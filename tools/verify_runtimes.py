"""Compare every kernel of every profile with its installed runtime, at full size. Exits with 1 on any mismatch.

acl and armnn are included where QUANTAL_ARM_RUNNER holds a command that starts a build of tools/arm_runner.cpp.
"""

import argparse
import json
import math
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "benchmarks"))
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from timing import describe_processor, print_table

import quantal as qt

from layer_cases import LAYER_CASES, LayerCase, make_layer, run_quantal_layer
from peers.installed import find_installed_profile
from peers.layer_calls import run_layer
from peers.runtime_calls import ARM_RUNNER
from runtime_cases import KERNELS, LIBRARIES, compute_checksum, compute_fingerprint, make_call


def find_profile(runtime):
    """The profile of an available runtime, or None."""
    if runtime in LIBRARIES:
        return find_installed_profile(runtime)
    return runtime if ARM_RUNNER in os.environ else None


def run_quantal_and_runtime(case, seed):
    """Quantal's result, and the runtime's."""
    if isinstance(case, LayerCase):
        layer = make_layer(case, seed)
        return run_quantal_layer(find_profile(case.runtime), layer), run_layer(case.runtime, layer)
    call = make_call(case, seed)
    return call.run_quantal(), call.run_runtime()


def verify_cases(cases, arguments):
    """Compare at least `arguments.values` values in total, and `arguments.sets` parameter sets for each case."""
    totals = Counter()
    for case in cases:
        for seed in range(max(arguments.sets, math.ceil(arguments.values / 2**16 / len(cases)))):
            try:
                actual, expected = run_quantal_and_runtime(case, seed)
            except qt.QuantalError:
                totals.update(rejected=1)
                continue
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            bits, are_both_nan = f"u{actual.itemsize}", (actual != actual) & (expected != expected)
            mismatch_count = np.count_nonzero((actual.view(bits) != expected.view(bits)) & ~are_both_nan)
            totals.update(sets=1, values=actual.size, mismatches=mismatch_count)
            if mismatch_count:
                print(f"{case}, seed {seed}: {mismatch_count} of {actual.size} differ", file=sys.stderr)
    return totals


def record_checksums(path):
    """Write checksums of the results of Arm's libraries, for the tests to use without them."""
    checksums = {}
    for kernel in (k for k in KERNELS if k.runtime not in LIBRARIES):
        calls = (make_call(kernel, seed) for seed in range(8))
        checksums[str(kernel)] = [f"{compute_fingerprint(c)} {compute_checksum(c.run_runtime())}" for c in calls]
    for case in (case for case in LAYER_CASES if case.runtime not in LIBRARIES):
        checksums[str(case)] = [compute_checksum(run_layer(case.runtime, make_layer(case, seed))) for seed in range(4)]
    lines = (json.dumps({name: values}) for name, values in checksums.items())
    path.write_text("{\n" + ",\n".join(line[1:-1] for line in lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of a kernel's name, such as xnnpack-add")
    parser.add_argument("--values", type=int, default=10**7, help="the minimum for each runtime and operator")
    parser.add_argument("--sets", type=int, default=50, help="the minimum number of parameter sets for each kernel")
    parser.add_argument("--record", type=Path, help="write tests/runtimes/arm_checksums.json here instead")
    arguments, groups, failures = parser.parse_args(), defaultdict(list), []
    if arguments.record:
        return record_checksums(arguments.record)
    for case in (*KERNELS, *LAYER_CASES):
        profile = find_profile(case.runtime)
        if profile and any(part in str(case) for part in arguments.only or [""]):
            groups[profile, case.operator].append(case)
    columns = "sets", "rejected", "values", "mismatches"

    def generate_rows():
        for names, cases in groups.items():
            totals = verify_cases(cases, arguments)
            failures.append(totals["mismatches"] or not totals["sets"])
            yield *names, len(cases), *(f"{totals[column]:,}" for column in columns)

    print(describe_processor())
    print_table(["runtime", "operator", "kernels", *columns], generate_rows())
    return int(any(failures) or not groups)


if __name__ == "__main__":
    sys.exit(main())

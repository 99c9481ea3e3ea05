"""Estimate the cycles per element of the NEON kernels with llvm-mca. It runs on any host, and needs no Arm hardware.

The figures are a model's estimates for data in the first-level cache, and not measurements. Each is compared with a
bound: the modelled cycles of the necessary loads, stores and arithmetic, listed by hand below, without dependencies.
LLVM has a model of the Neoverse N1 from version 17; earlier versions substitute the Cortex-A57.
"""

import argparse
import re
import subprocess
from unittest import mock

import ml_dtypes
import numpy as np
from tabulate import tabulate

import quantal as qt
from quantal.backends.cpu import CpuBackend
from quantal.backends.cpu.target_selection import TARGETS
from quantal.engine.devices import get_cpu_backend

PROCESSORS = ("cortex-a55", "neoverse-n1")
ITERATION_COUNT = 100
INSTRUCTIONS = {
    "load": "ldr q{0}, [x0]",
    "load_pair": "ldp q{0}, q{1}, [x0]",
    "store": "str q0, [x1]",
    "store_pair": "stp q0, q1, [x1]",
    "shuffle": "zip1 v{0}.16b, v1.16b, v2.16b",
    "integer": "add v{0}.8h, v1.8h, v2.8h",
    "widen": "sshll v{0}.4s, v1.4h, #0",
    "subtract_long": "ssubl v{0}.8h, v1.8b, v2.8b",
    "multiply_long": "smull v{0}.4s, v1.4h, v2.4h",
    "multiply_high": "sqdmulh v{0}.8h, v1.8h, v2.8h",
    "narrow": "sqxtn v{0}.4h, v1.4s",
    "shift_narrow": "sqshrn v{0}.8b, v1.8h, #6",
    "to_float": "scvtf v{0}.4s, v1.4s",
    "to_integer": "fcvtns v{0}.4s, v1.4s",
    "to_half": "fcvtn v{0}.4h, v1.4s",
    "float": "fmul v{0}.4s, v1.4s, v2.4s",
    "lookup": "tbl v{0}.16b, {{v4.16b, v5.16b, v6.16b, v7.16b}}, v1.16b",
    "lookup_extend": "tbx v{0}.16b, {{v4.16b, v5.16b, v6.16b, v7.16b}}, v1.16b",
}
# The necessary instructions for 16 elements. Exact quantization needs the check for ties, or a far slower division.
QUANTIZE = "2 load_pair, 4 float, 4 to_integer, 4 shuffle, 2 integer, 2 narrow, 1 store"
DEQUANTIZE = "1 load, 2 subtract_long, 4 widen, 4 to_float, 4 float"
REQUANTIZE_PRODUCT = "4 to_float, 4 float, 4 to_integer, 6 narrow, 1 store"
LOOKUP = "1 load, 1 lookup, 3 lookup_extend, 3 integer, 1 store"


def generate_cases():
    """Yield (name, operator, inputs, options, necessary instructions)."""
    rng, shape = np.random.default_rng(0), (256, 512)
    a_params, b_params, to = (qt.QParams("int8", *pair) for pair in [(0.02137, -3), (0.03119, 5), (0.04713, 7)])
    x = rng.standard_normal(shape, np.float32)
    a, b = (qt.QTensor(rng.integers(-128, 128, shape, np.int8), params) for params in (a_params, b_params))
    rows, columns = (qt.QParams("int8", rng.uniform(0.01, 0.03, shape[axis]), axis=axis) for axis in (0, 1))
    block_scales = rng.uniform(0.2, 0.5, (shape[0], shape[1] // 32))
    to_floats = f"{DEQUANTIZE}, 2 store_pair"
    yield "quantize", qt.quantize, [x], {"to": a_params}, QUANTIZE
    yield "dequantize", qt.dequantize, [a], {}, to_floats
    yield "quantize, first axis", qt.quantize, [x], {"to": rows}, QUANTIZE
    yield "dequantize, first axis", qt.dequantize, [qt.QTensor(a.codes, rows)], {}, to_floats
    yield "quantize, last axis", qt.quantize, [x], {"to": columns}, f"{QUANTIZE}, 2 load_pair"
    yield "dequantize, last axis", qt.dequantize, [qt.QTensor(a.codes, columns)], {}, f"{to_floats}, 2 load_pair"
    yield "dequantize to float16", qt.dequantize, [a], {"to": "float16"}, f"{DEQUANTIZE}, 4 to_half, 1 store_pair"
    words = qt.QTensor(a.codes.astype(np.int16), qt.QParams("int16", 0.1))
    yield (
        "dequantize int16",
        qt.dequantize,
        [words],
        {},
        "1 load_pair, 4 subtract_long, 4 to_float, 4 float, 2 store_pair",
    )
    necessary = QUANTIZE.replace("2 load_pair", "1 load_pair, 4 shuffle")
    yield "quantize from bfloat16", qt.quantize, [x.astype(ml_dtypes.bfloat16)], {"to": a_params}, necessary
    nibbles = qt.QTensor((a.codes >> 4).astype(ml_dtypes.int4), qt.QParams("int4", block_scales, block=(1, 32)))
    yield "dequantize int4 blocks", qt.dequantize, [nibbles], {}, f"{to_floats}, 2 integer, 1 shuffle"
    yield "quantize int8 blocks", qt.quantize, [x], {"to": qt.QParams("int8", block_scales, block=(1, 32))}, QUANTIZE
    necessary = "1 load, 2 shuffle, 2 multiply_high, 2 integer, 2 shift_narrow, 1 store"
    yield "requantize", qt.requantize, [a], {"to": to}, necessary
    yield "multiply", qt.multiply, [a, b], {"to": to}, f"2 load, 4 subtract_long, 4 multiply_long, {REQUANTIZE_PRODUCT}"
    yield "add", qt.add, [a, b], {"to": to}, f"2 load, 4 shuffle, 8 multiply_long, {REQUANTIZE_PRODUCT}"
    pixels = [a.codes.view(np.uint8), b.codes.view(np.uint8)]
    necessary = "2 load, 2 multiply_long, 2 widen, 2 shift_narrow, 1 store"
    yield "multiply pixels, 1/255", qt.multiply, pixels, {"scale": 1 / 255}, necessary
    yield "logistic", qt.logistic, [a], {"to": qt.QParams("int8", 1 / 256, -128)}, LOOKUP
    yield "hard_swish", qt.hard_swish, [a], {"to": to}, LOOKUP
    necessary = f"2 load, 4 subtract_long, 4 multiply_long, 4 widen, 4 to_float, 20 float, {REQUANTIZE_PRODUCT}"
    yield "hard_swish(a * b) + a", qt.fuse(lambda a, b: qt.hard_swish(a * b) + a), [a, b], {"to": to}, necessary


def generate_listing(operator, inputs, options):
    """The NEON assembly of a plan, specialized with NEON's costs."""
    neon = CpuBackend(next(target for target in TARGETS if target.name == "neon"))
    with mock.patch.object(get_cpu_backend(), "estimate_lookup_cost", neon.estimate_lookup_cost):
        (scheduled,) = qt.plan(operator, *inputs, **options).programs
    return neon.get_kernel_source(scheduled.program, scheduled.nest), scheduled.program.outputs[0].storage.size


def extract_inner_loop(listing):
    """The instructions of the shortest cycle that stores a vector outside the stack and has no vector division."""
    lines = [line.strip() for line in listing.splitlines() if re.match(r"\.LBB|\s+[a-z]", line)]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}

    def list_successors(index):
        mnemonic, *operands = lines[index].replace(",", " ").split()
        targets = [labels[operand] for operand in operands if operand in labels]
        return targets if mnemonic in ("b", "ret") else [index + 1, *targets]

    def find_shortest_cycle(start):
        paths, visited = [[start]], set()
        for path in paths:
            for index in list_successors(path[-1]):
                if index == start:
                    return path
                if index not in visited and not re.match(r"fdiv\s+v", lines[index]):
                    visited.add(index)
                    paths.append([*path, index])
        return []

    cycles = [find_shortest_cycle(index) for index, line in enumerate(lines) if count_stored_bytes(line)]
    cycle = min(filter(None, cycles), key=len)
    first = cycle.index(min(cycle))
    return [lines[index] for index in cycle[first:] + cycle[:first] if not lines[index].endswith(":")]


def count_stored_bytes(instruction):
    match = re.match(r"st(r|ur|p)\s+q.*\[x", instruction)
    return 0 if not match else 32 if match[1] == "p" else 16


def list_independent_instructions(necessary):
    """The instructions in order of kind, each with its own destination registers."""
    kinds = [kind for count, kind in map(str.split, necessary.split(",")) for _ in range(int(count))]
    return [INSTRUCTIONS[kind].format(8 + 2 * index % 24, 9 + 2 * index % 24) for index, kind in enumerate(kinds)]


def run_mca(executable, processor, instructions):
    command = [executable, "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={ITERATION_COUNT}"]
    report = subprocess.run(command, input="\n".join(instructions), capture_output=True, text=True, check=True).stdout
    return float(re.search(r"Total Cycles:\s+([\d.]+)", report)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the executable, such as llvm-mca-19")
    parser.add_argument("--only", default="", help="part of a case's name")
    parser.add_argument("--listing", action="store_true", help="print each inner loop")
    arguments, rows = parser.parse_args(), []
    for name, operator, inputs, options, necessary in generate_cases():
        if arguments.only not in name:
            continue
        listing, element_size = generate_listing(operator, inputs, options)
        loop = extract_inner_loop(listing)
        if arguments.listing:
            print(name, *loop, sep="\n    ")
        element_count = ITERATION_COUNT * sum(map(count_stored_bytes, loop)) / element_size
        minimal = list_independent_instructions(necessary)
        rows.append([name])
        for processor in PROCESSORS:
            cycles = run_mca(arguments.mca, processor, loop) / element_count
            bound = run_mca(arguments.mca, processor, minimal) / (ITERATION_COUNT * 16)
            rows[-1] += [cycles, bound, cycles / bound]
    headers = ["Case", *(title for processor in PROCESSORS for title in (processor, "bound", "ratio"))]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()

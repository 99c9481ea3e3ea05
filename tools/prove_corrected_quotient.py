"""Checks that `compute_clipped_quotient` is x / s for every significand of s, within 3 ulp of every tie of 8-bit codes.

Signs and bounded exponents do not affect the result. Further from a tie, its error of about an ulp cannot reach one.
"""

import sys

import numpy as np

from quantal.arrays import NUMPY
from quantal.backends.cpu.reciprocal import compute_clipped_quotient
from quantal.dtypes import FLOAT32, INT32
from quantal.engine.devices import get_cpu_backend
from quantal.graph.loop_nest import BROADCAST, Axis, IndexMap, LoopNest
from quantal.graph.program import Output, Program, get_plain_storage, read_input

floats = get_plain_storage(FLOAT32)
scale, tie = read_input(0, floats), read_input(1, floats)
mismatches = 0
for ulps in range(-3, 4):
    x = ((tie * scale).to_bits() + ulps).bitcast(FLOAT32)
    mismatches = compute_clipped_quotient(x, scale, 1 / scale).not_equals(x / scale).cast(INT32) + mismatches

scales = np.arange(0x3F800000, 0x40000000, dtype=np.int32).view(np.float32)
value, counts = np.zeros((), np.float32), np.empty(scales.size, np.int32)
nest = LoopNest(scales.shape, tuple(IndexMap((axis,)) for axis in (Axis(1), BROADCAST, Axis(1))))
program = Program([floats, floats], [Output(mismatches, get_plain_storage(INT32))])
run, total = get_cpu_backend().bind(program, nest, [NUMPY.get_layout(array) for array in (scales, value, counts)]), 0
for value[...] in np.arange(257) + 0.5:
    assert not run(scales, value, counts)
    total += int(counts.sum())
print(f"{total} of {257 * 7 * scales.size:,} quotients differ")
sys.exit(total > 0)

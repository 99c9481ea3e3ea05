"""Specialization of a program on the values of its parameters.

With at most 16 bits of varying input, a program can be evaluated exhaustively. The results are a lookup table, and
they verify that a cheaper approximation gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY
from quantal.backends.base import Backend
from quantal.dtypes import UINT8, UINT16, DType
from quantal.engine.devices import get_cpu_backend
from quantal.engine.scheduled_program import ScheduledProgram
from quantal.graph.cost import estimate_arithmetic_cost
from quantal.graph.expr import Expr, find_dependents, lookup, walk_graph
from quantal.graph.loop_nest import BROADCAST, FLAT, IndexMap, LoopNest
from quantal.graph.program import Output, Program, get_plain_storage, read_input

ConstantInputs = Mapping[int, NDArray[Any]]  # The values of the scalar inputs, by slot.
_SEARCH_COSTS = {1: 2**24, 2: 2**26}  # By the number of inputs that vary, in elements times their cost.
MIN_COUNTED_SIZE = 2**14  # A smaller call counts as this many elements, for its fixed costs.


def compute_specialization_threshold(scheduled: ScheduledProgram, constant_slots: Collection[int]) -> int:
    """The number of elements that take as long as the search for a specialization. 0 if none can exist."""
    program, value = scheduled.program, scheduled.program.outputs[0].value
    slots = _find_varying_slots(program, constant_slots)
    is_enumerable = len(slots) in _SEARCH_COSTS and all(program.inputs[slot].dtype.bits == 8 for slot in slots)
    if scheduled.size < scheduled.backend.min_specialization_size or not is_enumerable:
        return 0
    cost = _estimate_cost(value, scheduled.backend)
    table_cost = scheduled.backend.estimate_lookup_cost((UINT8, UINT16)[len(slots) - 1], value.dtype)
    may_be_linear = (len(slots), value.dtype.bits) == (1, 8)
    if not cost or not (cost > table_cost or may_be_linear or _may_be_approximated(value)):
        return 0
    return math.ceil(_SEARCH_COSTS[len(slots)] * scheduled.backend.speed / cost)


def _may_be_approximated(value: Expr) -> bool:
    if value.dtype.is_float:
        return False
    from quantal.graph.approximation import match_quantize_pattern  # It is slow to import, and often not needed.

    return bool(match_quantize_pattern(value))


def _find_varying_slots(program: Program, constant_slots: Collection[int]) -> list[int]:
    return [slot for slot in range(len(program.inputs)) if slot not in constant_slots]


def specialize_program(program: Program, constant_inputs: ConstantInputs, backend: Backend) -> Program:
    """The cheapest program that gives the same bits for these values of the constant inputs."""
    from quantal.graph.approximation import generate_approximations
    from quantal.graph.linear_fit import generate_linear_fits

    value, slots = program.outputs[0].value, _find_varying_slots(program, constant_inputs)
    table = _evaluate_exhaustively(value, program, constant_inputs, slots)
    low_byte, *high_byte = (read_input(slot, program.inputs[slot]).bitcast(UINT8) for slot in slots)
    index = high_byte[0].cast(UINT16) << 8 | low_byte.cast(UINT16) if high_byte else low_byte
    cost, table_cost = _estimate_cost(value, backend), backend.estimate_lookup_cost(index.dtype, value.dtype)
    candidates = generate_approximations(value, {slot: array.item() for slot, array in constant_inputs.items()})
    for candidate in chain(
        () if high_byte else generate_linear_fits(table, low_byte, program.inputs[slots[0]].dtype), candidates
    ):
        is_cheaper = _estimate_cost(candidate, backend) < min(cost, table_cost)
        if is_cheaper and np.array_equal(
            _evaluate_exhaustively(backend.emulate_on_cpu(candidate), program, constant_inputs, slots), table
        ):
            return program.with_values([candidate])
    return program.with_values([lookup(table, index)]) if table_cost < cost else program


def _estimate_cost(value: Expr, backend: Backend) -> float:
    """Omits the nodes that depend only on parameters, since they are evaluated once."""
    varying = find_dependents(walk_graph([value]), lambda node: node.op == "input" and node.dtype.bits == 8)
    return estimate_arithmetic_cost(varying, backend.fma_cost)


def _evaluate_exhaustively(
    value: Expr, program: Program, constant_inputs: ConstantInputs, slots: list[int]
) -> NDArray[Any]:
    results = np.empty(256 ** len(slots), value.dtype.name)
    inputs = dict(constant_inputs)
    for byte_index, slot in enumerate(slots):
        inputs[slot] = _extract_index_bytes(byte_index, results.size, program.inputs[slot].dtype)
    arrays = [*(inputs[slot] for slot in range(len(program.inputs))), results]
    nest = LoopNest(results.shape, tuple(FLAT if array.ndim else IndexMap((BROADCAST,)) for array in arrays))
    kernel = get_cpu_backend().bind(
        Program(program.inputs, [Output(value, get_plain_storage(value.dtype))]),
        nest,
        list(map(NUMPY.get_layout, arrays)),
    )
    status = kernel(*arrays)
    assert not status
    results.setflags(write=False)
    return results


@cache
def _extract_index_bytes(byte_index: int, size: int, dtype: DType) -> NDArray[Any]:
    return (np.arange(size) >> 8 * byte_index).astype(dtype.name)

"""Compiles steps to kernel launches, and runs those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

from quantal.dispatch.plan import plan
from quantal.errors import QuantalError
from quantal.executor.steps import Step, get_elements

type Launch = Callable[[], object]  # Returns a false value on success.


def compile_steps(steps: Iterable[Step], device: str | None, problems: dict[int, str]) -> list[Launch]:
    """The launches of all steps. A step that is rejected adds the reason to `problems`, under its node's index."""
    launches: list[Launch] = []
    for step in steps:
        try:
            launches += _compile_step(step, device)
        except QuantalError as error:
            problems.setdefault(step.node.index, str(error))
    return launches


def _compile_step(step: Step, device: str | None) -> Sequence[Launch]:
    if not step.is_operator:
        return [step.run]
    output = get_elements(step.output)
    if not step.has_dynamic_weights:
        return plan(step.function, *step.inputs, out=output, device=device, **step.options).launches

    def launch() -> None:
        step.function(*step.inputs, out=output, device=device, **step.options)

    return [launch]


def run_launches(launches: Sequence[Launch]) -> None:
    """The loop runs in C, so no Python code runs between two native kernels."""
    if any(map(operator.call, launches)):
        raise AssertionError("A kernel rejected the arrays that it was bound to.")

"""Shared benchmark utilities: a timer that interleaves the calls that it compares, and a table printer."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

_BATCH_SECONDS = 0.001


def measure_best_times(
    calls: Mapping[str, Callable[[], object]], seconds: float = 0.06, rounds: int = 6
) -> dict[str, float]:
    """Each call's best time in microseconds. The calls are interleaved, so that background load affects all equally."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            deadline, repeat_count = time.perf_counter() + seconds / rounds, 1
            while True:
                start = time.perf_counter()
                for _ in range(repeat_count):
                    call()
                end = time.perf_counter()
                best[name] = min(best[name], (end - start) / repeat_count * 1e6)
                if end > deadline:
                    break
                repeat_count = max(1, int(_BATCH_SECONDS * 1e6 / best[name]))
    return best


def warm_up(call: Callable[[], object], seconds: float = 0.02) -> None:
    """Repeat `call` until it has had time to reach its steady state, which includes specialization."""
    call()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        call()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is available."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(_format_cell, row)) + " |", flush=True)


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def describe_processor() -> str:
    """The processor's name, and the instruction set that Quantal uses on it."""
    from quantal.backends.cpu.target_selection import get_host_target

    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.processor())
    return f"{name} (family {fields.get('cpu family')}, model {fields.get('model')}), {get_host_target().name}"

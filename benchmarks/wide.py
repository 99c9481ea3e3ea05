"""The wide benchmark: ordinary calls on one thread, each against its fastest peer. A ratio above 1 favors Quantal."""

from __future__ import annotations

import argparse
from statistics import geometric_mean

import cv2
import torch
from timing import describe_processor, measure_best_times, print_table
from wide_cases import generate_cases

import quantal as qt

_WARMUP_CALL_COUNT = 1000  # Enough for a call that repeats its parameters to be specialized.


def measure_case(case, seconds):
    """A table row: the name, Quantal's time, the fastest peer, its time, and the ratio."""
    times = measure_best_times({"Quantal": case.call, **case.peers}, seconds)
    peer = min(case.peers, key=times.get)
    return [case.name, times["Quantal"], peer, times[peer], times[peer] / times["Quantal"]]


def prepare_cases(shape, seed, name_filter):
    cases = [case for case in generate_cases(shape, seed) if name_filter in case.name]
    for case in cases:
        for _ in range(_WARMUP_CALL_COUNT if "int8 " in case.name else 1):
            case.call()
    return cases


def print_results(shape, rows):
    mean = ["geometric mean", "", "", "", geometric_mean(row[-1] for row in rows)]
    print_table([f"{len(rows)} calls, {shape}", "Quantal, µs", "fastest peer", "µs", "ratio"], [*rows, mean])


def use_one_thread():
    for set_threads in (qt.set_threads, torch.set_num_threads, cv2.setNumThreads):
        set_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", default=["11x96", "301x448"], help="ROWSxCOLUMNS; COLUMNS a multiple of 32"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="part of a case's name")
    parser.add_argument("--seconds", type=float, default=0.06, help="for each library in each case")
    arguments = parser.parse_args()
    use_one_thread()
    print(describe_processor())
    for text in arguments.shapes:
        shape = tuple(map(int, text.split("x")))
        cases = prepare_cases(shape, arguments.seed, arguments.only)
        print_results(shape, [measure_case(case, arguments.seconds) for case in cases])


if __name__ == "__main__":
    main()

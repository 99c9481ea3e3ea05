"""Quantal against the fastest peer of each case, through each interface. A ratio above 1 means that Quantal is faster.

`cpu.py medium --quick` takes a few seconds.
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean

from cases import BenchmarkData
from timing import describe_processor, measure_best_times, print_table, warm_up

import quantal as qt

SHAPES = {"small": (11, 96), "medium": (361, 416), "large": (3900, 4288)}
QUICK_CASES = "quantize|dequantize|requantize|multiply|add|logistic"
INTERFACES = {"small": ("allocating", "plan"), "medium": ("out",), "large": ("out", "allocating")}


def create_quantal_calls(case):
    operator, inputs, options = case.operator, case.inputs, case.options
    result = operator(*inputs, **options)
    out = result.codes if isinstance(result, qt.QTensor) else result
    plan = qt.plan(operator, *inputs, out=out, **options)
    # Explicit arguments, as in user code: unpacking them would add 10% to the time of a small call.
    names = {"operator": operator, "out": out, **{f"x{n}": x for n, x in enumerate(inputs)}, **options}
    arguments = ", ".join([*(f"x{n}" for n in range(len(inputs))), *(f"{name}={name}" for name in options)])
    return {
        "allocating": eval(f"lambda: operator({arguments})", names),
        "out": eval(f"lambda: operator({arguments}, out=out)", names),
        "plan": plan,
    }


def measure_cases(size, shape, arguments):
    for case in BenchmarkData(shape, arguments.threads, arguments.seed).generate_cases():
        if not re.search(arguments.only, case.name):
            continue
        quantal_calls = {
            interface: call for interface, call in create_quantal_calls(case).items() if interface in INTERFACES[size]
        }
        peers = {name: call for name, call in case.peers.items() if call}
        for call in quantal_calls.values():
            warm_up(call)
        times = measure_best_times(quantal_calls | peers, seconds=arguments.seconds * (4 if size == "large" else 1))
        for interface in quantal_calls:
            # LiteRT cannot allocate its result, so it is not compared with a call that does.
            fastest_peer = min((name for name in peers if (name, interface) != ("LiteRT", "allocating")), key=times.get)
            row = {
                "size": size,
                "call": interface,
                "case": case.name,
                "quantal_time": times[interface],
                "peer": fastest_peer,
            }
            yield row | {"peer_time": times[fastest_peer], "ratio": times[fastest_peer] / times[interface]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=list(SHAPES), help=f"{', '.join(SHAPES)}, or one as medium=ROWSxCOLUMNS"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="0 has round scales, any other random ones")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--seconds", type=float, default=0.09, help="for each call in each case")
    parser.add_argument("--json", type=Path, help="where to save the rows")
    parser.add_argument("--quick", action="store_true", help=f"run {QUICK_CASES}, for less time")
    arguments, rows = parser.parse_args(), []
    if arguments.quick:
        arguments.only, arguments.seconds = f"^({QUICK_CASES})$", arguments.seconds / 3
    print(describe_processor())
    for size, _, shape in (choice.partition("=") for choice in arguments.sizes):
        shape = tuple(map(int, shape.split("x"))) if shape else SHAPES[size]
        rows += measure_cases(size, shape, arguments)
        for interface in INTERFACES[size]:
            group = [list(row.values())[2:] for row in rows if (row["size"], row["call"]) == (size, interface)]
            mean = ["geometric mean", "", "", "", geometric_mean(row[-1] for row in group)]
            print_table([f"{shape}, {interface}", "Quantal, µs", "fastest peer", "µs", "ratio"], [*group, mean])
    if arguments.json:
        arguments.json.write_text(json.dumps({"processor": describe_processor(), "rows": rows}))


if __name__ == "__main__":
    main()

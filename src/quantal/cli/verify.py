"""Compare a device's dump with a runtime's bytes, and name the first layer that differs and its likely cause."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantal.cli.options import add_json_option
from quantal.cli.session_options import add_session_arguments, create_session, read_single_input_set
from quantal.cli.terminal import print_json, print_line, print_table, shorten_name
from quantal.errors import QuantalError

if TYPE_CHECKING:
    from quantal.executor import TensorComparison, VerificationReport

MISMATCH_STATUS = 3  # Errors have the status 1, and usage errors 2.


def configure(parser: ArgumentParser) -> None:
    add_session_arguments(parser)
    parser.add_argument(
        "dump", type=Path, metavar="DUMP", help="a .npz file, or a directory of .npy, .bin or .hex files"
    )
    parser.add_argument("--tolerance", type=int, default=0, metavar="STEPS", help="the largest difference to accept")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    from quantal.executor.dump_readers import read_dump

    if not arguments.inputs and arguments.seed is None:
        raise QuantalError(f"Got only {str(arguments.dump)!r} after MODEL. Pass INPUT and DUMP, or --seed and DUMP.")
    session = create_session(arguments)
    inputs = read_single_input_set(session, arguments)
    observed, unmatched = read_dump(arguments.dump, session.tracer.graph)
    report = session.verify(*inputs, observed=observed, tolerance=arguments.tolerance)
    if arguments.json:
        first = report.first_mismatch
        summary = {"runtime": session.runtime, "first_mismatch": first and _describe_comparison(first)}
        print_json(summary | {"tensors": list(map(_describe_comparison, report.tensors)), "ignored": unmatched})
    else:
        _print_report(report, session.runtime or "default", unmatched)
    return MISMATCH_STATUS if report.first_mismatch else 0


def _describe_comparison(comparison: TensorComparison) -> dict[str, Any]:
    fields = "tensor_name", "size", "mismatch_count", "histogram", "channels", "is_at_border", "matches"
    return {"node": comparison.node.index, "op": comparison.node.op} | {
        name: getattr(comparison, name) for name in (*fields, "unobserved_nodes")
    }


def _print_report(report: VerificationReport, runtime: str, unmatched: list[str]) -> None:
    rows = [
        (
            tensor.node.index,
            tensor.node.op,
            shorten_name(tensor.tensor_name),
            tensor.size,
            tensor.mismatch_count,
            max(map(abs, tensor.histogram), default=0),
        )
        for tensor in report.tensors
    ]
    headers = "node", "operator", "tensor", "elements", "differ", "max steps"
    print_table(headers, rows, numeric=(headers[0], *headers[3:]))
    print_line()
    for description in unmatched:
        print_line(f"Ignored {description}: its name matches no node's output, or its suffix is unknown.")
    if first := report.first_mismatch:
        for line in f"First difference from {runtime}: {first.describe()}".split("\n"):
            print_line(line)
    else:
        print_line(f"All {len(report.tensors)} tensors match {runtime}.")

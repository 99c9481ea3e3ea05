"""Rank the tensors of model B by their error against model A."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from quantal.analysis.error_metrics import ErrorFigures
from quantal.analysis.model_comparison import compute_tensor_error, pair_names
from quantal.cli.options import MODEL_HELP, add_force_option, add_json_option, stage_command_output
from quantal.cli.plot import check_plot, draw_sqnr_plot
from quantal.cli.terminal import create_progress_bar, print_json, print_line, print_table, shorten_name, to_json_number
from quantal.errors import QuantalError
from quantal.models import Model, load
from quantal.models.files import FileChangedError

MAX_LISTED_NAMES = 3


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("reference", metavar="A", help=f"the reference: {MODEL_HELP}, or an .npz file")
    parser.add_argument("other", metavar="B", help="the model to compare with it, in any of those formats")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the errors, as .png, .svg or .pdf")
    add_json_option(parser)
    add_force_option(parser)


def run(arguments: Namespace) -> None:
    with ExitStack() as stack:
        reference, other = _open_model(arguments.reference, stack), _open_model(arguments.other, stack)
        if not (pairs := pair_names(reference, other)):
            raise QuantalError("The models have no tensor name in common. Compare two versions of one model.")
        if arguments.plot:  # Validate the output before the comparison, which may be slow.
            image_format, sources = check_plot(arguments.plot), reference.files.paths | other.files.paths
            image_path = stack.enter_context(stage_command_output(arguments.plot, arguments.force, sources))
        errors, failures = _compute_errors(reference, other, pairs)
        if arguments.plot:
            sqnr = {name: figures.sqnr for name, figures in errors.items() if figures.max_error}
            draw_sqnr_plot(image_path, image_format, sqnr)

    ranked, paired = sorted(errors.items(), key=lambda item: item[1].sqnr), set(pairs.values())
    only_in_a = [name for name in reference if name not in paired]
    only_in_b = [name for name in other if name not in pairs]
    if arguments.json:
        tensors = [
            {
                "name": name,
                "sqnr": to_json_number(figures.sqnr),
                "max_error": figures.max_error,
                "mean_error": figures.mean_error,
            }
            for name, figures in ranked
        ]
        print_json({"tensors": tensors, "not_compared": failures, "only_in_a": only_in_a, "only_in_b": only_in_b})
    else:
        _print_report(ranked, failures, {"A": only_in_a, "B": only_in_b})


def _open_model(path: str, stack: ExitStack) -> Model:
    if not path.lower().endswith(".npz"):
        return load(path)
    from quantal.models.readers.npz import open_npz  # Every command imports this module, and zipfile is slow to import.

    return stack.enter_context(open_npz(Path(path)))


def _compute_errors(
    reference: Model, other: Model, pairs: dict[str, str]
) -> tuple[dict[str, ErrorFigures], dict[str, str]]:
    """Return the error of each tensor that can be compared, and the reason for each that cannot."""
    errors, failures = {}, {}
    with create_progress_bar(sum(other.records[name].nbytes for name in pairs)) as bar:
        for name, reference_name in pairs.items():
            try:
                errors[name] = compute_tensor_error(reference, reference_name, other, name)
            except FileChangedError:
                raise
            except QuantalError as error:
                failures[name] = str(error)
            bar.update(other.records[name].nbytes)
    if not errors:
        name, reason = next(iter(failures.items()))
        raise QuantalError(f"None of the {len(pairs)} tensors in common can be compared. For {name!r}: {reason}")
    return errors, failures


def _print_report(
    ranked: list[tuple[str, ErrorFigures]], failures: dict[str, str], unpaired: dict[str, list[str]]
) -> None:
    headers = ("name", "SQNR dB", "largest error", "mean error")
    rows = [
        (shorten_name(name), f"{figures.sqnr:.1f}", f"{figures.max_error:.3g}", f"{figures.mean_error:.3g}")
        for name, figures in ranked
        if figures.max_error
    ]
    if rows:
        print_table(headers, rows, numeric=headers[1:])
        print_line()
    print_line(f"{len(rows)} tensors differ and {len(ranked) - len(rows)} are equal")
    for name, reason in failures.items():
        print_line(f"not compared {shorten_name(name)}: {reason}")
    for label, names in unpaired.items():
        if names:
            listed = ", ".join(map(shorten_name, names[:MAX_LISTED_NAMES])) + ", ..." * (len(names) > MAX_LISTED_NAMES)
            print_line(f"{len(names)} only in {label}: {listed}")

"""Write test vectors for a model's layers, or rank the layers by their quantization error."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quantal.cli.options import add_force_option, add_json_option, stage_command_output
from quantal.cli.plot import check_plot, draw_sqnr_plot
from quantal.cli.session_options import (
    add_session_arguments,
    create_session,
    generate_input_sets,
    list_source_files,
    read_single_input_set,
)
from quantal.cli.terminal import print_json, print_line, print_table, shorten_name, to_json_number
from quantal.errors import QuantalError

if TYPE_CHECKING:
    from quantal.executor import Session
    from quantal.executor.layer_statistics import LayerStatistics


def configure(parser: ArgumentParser) -> None:
    add_session_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="DIRECTORY", help="the directory for the test vectors")
    parser.add_argument(
        "--format", choices=("npz", "bin", "hex", "c"), default="npz", help="the file format (default: npz)"
    )
    parser.add_argument(
        "--layer",
        action="append",
        default=[],
        metavar="INDEX_OR_PATTERN",
        help="only this node, or those whose output's name matches, with * and ? as in a shell; may be repeated",
    )
    parser.add_argument("--stats", action="store_true", help="rank the layers by error, over all INPUT files")
    parser.add_argument("--count", type=int, default=1, help="with --stats and --seed, the number of random inputs")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw --stats in a .png, .svg or .pdf file")
    add_force_option(parser)
    add_json_option(parser)


def run(arguments: Namespace) -> None:
    has_statistics = arguments.stats or arguments.plot
    if not (arguments.output or has_statistics):
        raise QuantalError("Pass --output DIRECTORY for test vectors, or --stats for each layer's error.")
    if arguments.count < 1:
        raise QuantalError(f"--count is {arguments.count}. Pass 1 or more.")
    plot_format = arguments.plot and check_plot(arguments.plot)
    session = create_session(arguments)
    node_indices = _select_nodes(session, arguments.layer)
    sources = list_source_files(session, arguments)
    layers = _measure_layers(session, node_indices, arguments) if has_statistics else []
    is_plot_in_output = (
        plot_format and arguments.output and arguments.plot.resolve().parent == arguments.output.resolve()
    )
    with ExitStack() as outputs:  # An error in either output leaves neither.
        if plot_format and not is_plot_in_output:
            plot_path = outputs.enter_context(stage_command_output(arguments.plot, arguments.force, sources))
        if arguments.output:
            directory = outputs.enter_context(_stage_vectors(session, node_indices, sources, arguments))
        if plot_format:
            sqnr = {f"{layer.node.index}: {layer.tensor_name}": layer.sqnr for layer in layers if layer.error_energy}
            draw_sqnr_plot(directory / arguments.plot.name if is_plot_in_output else plot_path, plot_format, sqnr)
    if has_statistics:
        _print_statistics(session, layers, arguments)


def _select_nodes(session: Session, layers: list[str]) -> set[int]:
    from quantal.models.names import match_names

    indices = {name: node.index for node in session.tracer.graph.nodes for name in node.outputs}
    selected = {int(layer) for layer in layers if layer.isdecimal()}
    if unknown := selected - set(indices.values()):
        raise QuantalError(f"--layer is {min(unknown)}, but no such node runs. See `inspect --nodes`.")
    names = match_names(indices, [layer for layer in layers if not layer.isdecimal()], "tensor")
    return selected | {indices[name] for name in names} if layers else set(indices.values())


@contextmanager
def _stage_vectors(
    session: Session, node_indices: set[int], sources: list[Path], arguments: Namespace
) -> Iterator[Path]:
    """Write the vectors to a temporary directory, which becomes the output on exit."""
    from quantal.executor.vector_writers import list_vector_files, write_vectors
    from quantal.executor.vectors import generate_vectors

    layers = generate_vectors(session.tracer, read_single_input_set(session, arguments), node_indices)
    header = {"model": arguments.model.name, "runtime": session.runtime or "default"}
    with stage_command_output(arguments.output, arguments.force, sources, list_vector_files) as directory:
        write_vectors(directory, layers, arguments.format, header)
        yield directory
    if not arguments.json:
        print_line(f"Wrote {len(node_indices)} layers of {header['runtime']} to {arguments.output}.")


def _measure_layers(session: Session, node_indices: set[int], arguments: Namespace) -> list[LayerStatistics]:
    from quantal.executor.layer_statistics import measure_layers

    layers = measure_layers(session.tracer, generate_input_sets(session, arguments, arguments.count))
    return [layer for layer in layers if layer.node.index in node_indices]


def _print_statistics(session: Session, layers: list[LayerStatistics], arguments: Namespace) -> None:
    if arguments.json:
        entries = [
            {"node": layer.node.index, "op": layer.node.op, "tensor": layer.tensor_name}
            | {"sqnr": to_json_number(layer.sqnr), "max_error": layer.max_error, "clipped": layer.clipped_fraction}
            for layer in layers
        ]
        print_json({"runtime": session.runtime, "layers": entries})
        return
    rows = [
        (
            layer.node.index,
            layer.node.op,
            shorten_name(layer.tensor_name),
            f"{layer.sqnr:.1f}",
            f"{layer.max_error:.3g}",
            f"{layer.clipped_fraction:.2%}",
        )
        for layer in layers
    ]
    headers = "node", "operator", "tensor", "SQNR dB", "max error", "clipped"
    print_table(headers, rows, numeric=(headers[0], *headers[3:]))

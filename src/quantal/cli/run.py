"""Run a model, and print its outputs or write them to a .npz file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from quantal.cli.options import add_force_option, add_json_option, stage_command_output
from quantal.cli.session_options import add_session_arguments, create_session, list_source_files, read_single_input_set
from quantal.cli.terminal import print_json, print_line, to_json_value
from quantal.errors import QuantalError
from quantal.ops.convert import dequantize
from quantal.tensor import QTensor


def configure(parser: ArgumentParser) -> None:
    add_session_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="a .npz file for the outputs")
    parser.add_argument("--dequantize", action="store_true", help="output real values instead of codes")
    add_force_option(parser)
    add_json_option(parser)


def run(arguments: Namespace) -> None:
    if arguments.output and arguments.output.suffix.lower() != ".npz":
        raise QuantalError(f"--output is {str(arguments.output)!r}. Use a path with the suffix .npz.")
    session = create_session(arguments)
    tensors = session.run(*read_single_input_set(session, arguments))
    arrays = {
        name: (dequantize(tensor) if arguments.dequantize else tensor.codes) if isinstance(tensor, QTensor) else tensor
        for name, tensor in tensors.items()
    }
    if arguments.output:
        _write_arrays(arrays, list_source_files(session, arguments), arguments)
    if arguments.json:
        print_json(
            {"runtime": session.runtime, "outputs": {name: to_json_value(x.tolist()) for name, x in arrays.items()}}
        )
    elif not arguments.output:
        for name, array in arrays.items():
            has_codes = isinstance(tensors[name], QTensor) and not arguments.dequantize
            print_line(
                f"{name}: {array.dtype} {list(array.shape)}" + (f", {tensors[name].params}" if has_codes else "")
            )
            print(np.array2string(array, threshold=200))


def _write_arrays(arrays: dict[str, Any], sources: list[Path], arguments: Namespace) -> None:
    from quantal.models.writers import WriteTask
    from quantal.models.writers.npz import write_npz

    with stage_command_output(arguments.output, arguments.force, sources) as path:
        write_npz(path, [WriteTask.from_array(name, array) for name, array in arrays.items()])

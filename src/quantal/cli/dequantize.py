"""Write a model's tensors as floats: to .npz, to .safetensors, or as a checkpoint directory."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from quantal.cli.conversion_output import FILE_SUFFIXES, print_omitted_files, track_progress, write_checkpoint_directory
from quantal.cli.options import (
    MODEL_HELP,
    add_force_option,
    add_skip_option,
    stage_command_output,
    translate_option_errors,
)
from quantal.cli.terminal import format_size, print_line
from quantal.conversion.checkpoints import is_checkpoint, map_float_parameters, read_config
from quantal.errors import QuantalError
from quantal.models import load
from quantal.models.configs import create_float_config, get_declared_dtype
from quantal.models.names import match_names
from quantal.models.writers import WriteTask
from quantal.models.writers.npz import write_npz
from quantal.models.writers.safetensors import TORCH_METADATA, write_safetensors

FILE_WRITERS: dict[str, Callable[[Path, list[WriteTask]], None]] = {
    ".npz": write_npz,
    ".safetensors": partial(write_safetensors, metadata=TORCH_METADATA),
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("output", type=Path, help="an .npz or .safetensors file; or, for a checkpoint, a directory")
    parser.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="the dtype of the values (default: float32; for a directory, the dtype in the checkpoint's config)",
    )
    add_skip_option(parser, "tensors to omit")
    add_force_option(parser)


@translate_option_errors()
def run(arguments: Namespace) -> None:
    from quantal.conversion.dequantization import create_float_tasks, create_parameter_task  # Imports the engine.

    model, output = load(arguments.model), arguments.output
    skipped = match_names(model, arguments.skip, "tensor")
    if write_file := FILE_WRITERS.get(output.suffix.lower()):
        tasks = create_float_tasks(model, [name for name in model if name not in skipped], arguments.dtype or "float32")
        with stage_command_output(output, arguments.force, model.files.paths) as path, track_progress(tasks) as tracked:
            write_file(path, tracked)
        _print_summary(tasks, output)
    elif is_checkpoint(model) and output.suffix.lower() not in FILE_SUFFIXES:
        config = read_config(model)
        dtype = arguments.dtype or get_declared_dtype(config) or "float32"
        names = [name for name in map_float_parameters(model, config).values() if name not in skipped]
        tasks = [create_parameter_task(model, name, dtype, converts_floats=bool(arguments.dtype)) for name in names]
        companions = write_checkpoint_directory(
            model, output, arguments.force, tasks, create_float_config(config, dtype)
        )
        _print_summary(tasks, output)
        print_omitted_files(companions)
    else:
        raise QuantalError(
            f"Cannot infer the output format of {str(output)!r}. Use a path with the suffix .npz or .safetensors; "
            "only a Hugging Face checkpoint can be written as a directory."
        )


def _print_summary(tasks: list[WriteTask], output: Path) -> None:
    dtype_counts = Counter(tensor.dtype for task in tasks for tensor in task.tensors.values())
    counts = ", ".join(f"{count} {dtype}" for dtype, count in dtype_counts.most_common()) or "no"
    print_line(f"Wrote {counts} tensors to {output} ({format_size(sum(task.nbytes for task in tasks))})")

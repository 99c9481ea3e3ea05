"""Options that several commands share."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantal.errors import QuantalError
from quantal.models.option_errors import OptionError
from quantal.models.writers.atomic import FileLister, stage_output

MODEL_HELP = "a .tflite, .onnx, .gguf or .safetensors file, or a checkpoint directory"


def add_force_option(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def add_skip_option(parser: ArgumentParser, purpose: str) -> None:
    help = f"{purpose}: a name, or dot-separated components of one, with * and ? as in a shell; may be repeated"
    parser.add_argument("--skip", action="append", default=[], metavar="PATTERN", help=help)


@contextmanager
def translate_option_errors() -> Iterator[None]:
    """Format the suggested options of an OptionError as command-line flags."""
    try:
        yield
    except OptionError as error:
        raise QuantalError(error.format_message(_format_flag)) from None


@contextmanager
def stage_command_output(
    path: Path, replace: bool, sources: Iterable[Path] = (), list_obsolete_files: FileLister | None = None
) -> Iterator[Path]:
    """`stage_output`, with errors that name command-line flags."""
    with translate_option_errors(), stage_output(path, replace, sources, list_obsolete_files) as temporary_path:
        yield temporary_path


def _format_flag(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in (value if isinstance(value, list) else [value]))

"""The `quantal` command."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from quantal.cli.terminal import escape_control_characters
from quantal.errors import QuantalError

# Each is a module of this package with `configure(parser)` and `run(arguments)`. Its docstring is its help.
COMMANDS = (
    "inspect",
    "run",
    "trace",
    "verify",
    "dequantize",
    "quantize",
    "compare",
    "devices",
)
GC_THRESHOLD = 100_000  # Allocations between collections. Modules and tensor records stay alive until the exit.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_control_characters(message)}. See `{self.prog} --help`.\n")


class _VersionAction(argparse.Action):
    """Reads the version only on request, since that slows start-up."""

    def __call__(self, parser: argparse.ArgumentParser, *arguments: object, **options: object) -> NoReturn:
        print(f"quantal {import_module('quantal').__version__}")
        parser.exit()


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="quantal", description="Inspect, run, verify and convert quantized models.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:  # Importing the others takes time.
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    if argv and argv[0] in COMMANDS:  # Only a parser without subparsers accepts options between positional arguments.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns the exit status. An error is reported on standard error, with the status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM or SIGHUP unwinds the stack as Ctrl-C does, which removes temporary files.
    stop_signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handlers = {
        stop_signal: signal.signal(stop_signal, _exit_on_signal)
        for stop_signal in stop_signals
        if signal.getsignal(stop_signal) is signal.SIG_DFL
    }
    if argv is None:  # The command is the whole process.
        argv = sys.argv[1:]
        gc.set_threshold(GC_THRESHOLD)
        atexit.register(gc.freeze)  # Skips the collections at exit, which visit every imported object.
    try:
        arguments = _parse_arguments(argv)
        status: int = arguments.run(arguments) or 0
        print(end="", flush=True)  # Unlike sys.stdout.flush(), it allows for a closed output.
    except BrokenPipeError:  # As after `| head`. Python would raise again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (QuantalError, OSError) as error:
        return _report_error(*getattr(error, "lines", [str(error)]))
    except MemoryError:
        return _report_error("Out of memory. Free some, or raise the process's limit.")
    except KeyboardInterrupt:
        return _report_error("Interrupted.", status=128 + signal.SIGINT)
    finally:
        for stop_signal, handler in handlers.items():
            signal.signal(stop_signal, handler)
    return status


def _exit_on_signal(signal_number: int, frame: object) -> NoReturn:
    sys.exit(128 + signal_number)


def _report_error(*lines: str, status: int = 1) -> int:
    print("quantal:", "\n".join(map(escape_control_characters, lines)), file=sys.stderr)
    return status

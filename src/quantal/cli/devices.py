"""List the CPU's instruction set and each GPU, with the names that device= takes."""

from __future__ import annotations

import argparse

from quantal.cli.terminal import escape_control_characters
from quantal.engine.devices import GPU_KINDS, list_gpus
from quantal.errors import QuantalError


def configure(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> None:
    from quantal.backends.cpu.target_selection import get_host_target  # Other commands start faster without LLVM.

    target = get_host_target()
    print(f"{'cpu':<10}{target.name}, vectors of {8 * target.vector_bytes} bits")
    for kind in GPU_KINDS:
        try:
            for index, description in enumerate(list_gpus(kind)):
                print(f"{f'{kind}:{index}':<10}{escape_control_characters(description)}")
        except QuantalError as error:
            print(f"{kind:<10}not available: {error}")

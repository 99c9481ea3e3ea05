"""The arguments that `run`, `trace` and `verify` share: a model, its inputs, and how to run it."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from quantal.errors import QuantalError

if TYPE_CHECKING:
    from quantal.executor import Session

_DEFAULT_RUNTIMES = {"TFLite": "litert_reference", "ONNX": "onnxruntime"}


def add_session_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a .tflite or .onnx file")
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="*",
        metavar="INPUT",
        help="a .npy, raw or hex file for each input of the model, or a .npz file with all of them by name",
    )
    parser.add_argument("--seed", type=int, help="use a random input instead of INPUT")
    parser.add_argument(
        "--runtime",
        help="the profile to reproduce, such as xnnpack, or 'default' for Quantal's own definitions; "
        "unless given, litert_reference for TFLite and onnxruntime for ONNX",
    )
    parser.add_argument("--device", help="cpu, cuda, opencl, or a name from `quantal devices`")
    parser.add_argument(
        "--tensor",
        action="append",
        metavar="NAME",
        help="compute this tensor instead of the model's outputs; may be repeated",
    )


def create_session(arguments: Namespace) -> Session:
    from quantal.executor import Session  # The other commands start faster without this import.
    from quantal.models import load

    if bool(arguments.inputs) == (arguments.seed is not None):
        raise QuantalError("Pass either INPUT files, or --seed for a random input.")
    if (arguments.seed or 0) < 0:
        raise QuantalError(f"--seed is {arguments.seed}. Pass a non-negative integer.")
    model = load(arguments.model)
    runtime = arguments.runtime or _DEFAULT_RUNTIMES.get(model.format)
    return Session(model, None if runtime == "default" else runtime, arguments.device, arguments.tensor)


def generate_input_sets(session: Session, arguments: Namespace, random_count: int = 1) -> Iterator[list[Any]]:
    """The arguments of `session.run`, for each run."""
    from quantal.executor.dump_readers import read_input_sets

    specs = {name: session.model.specs[name] for name in session.model.inputs}
    templates = {name: np.empty(spec.shape, spec.dtype) for name, spec in specs.items()}
    if arguments.seed is None:
        yield from ([inputs] for inputs in read_input_sets(arguments.inputs, templates))
        return
    rng = np.random.default_rng(arguments.seed)
    for _ in range(random_count):
        yield [_generate_random_input(rng, template) for template in templates.values()]


def _generate_random_input(rng: np.random.Generator, template: NDArray[Any]) -> Any:
    if "float" in template.dtype.name:
        return rng.standard_normal(template.shape).astype(template.dtype)
    low, high = (0, 1) if template.dtype == bool else (np.iinfo(template.dtype).min, np.iinfo(template.dtype).max)
    return rng.integers(low, high, template.shape, template.dtype, endpoint=True)


def list_source_files(session: Session, arguments: Namespace) -> list[Path]:
    """The files that no output may replace, which include a model's external weights."""
    return [*session.model.files.paths, *arguments.inputs]


def read_single_input_set(session: Session, arguments: Namespace) -> list[Any]:
    inputs, *others = islice(generate_input_sets(session, arguments), 2)
    if others:
        raise QuantalError(f"INPUT has {len(arguments.inputs)} files, which is more than one run of this model takes.")
    return inputs

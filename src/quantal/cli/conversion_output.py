"""Progress reporting and checkpoint output for `quantize` and `dequantize`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantal.cli.options import stage_command_output
from quantal.cli.terminal import create_progress_bar, print_line
from quantal.conversion.checkpoints import get_model_directory
from quantal.models.configs import Config
from quantal.models.model import Model
from quantal.models.writers import NamedChunk, WriteTask
from quantal.models.writers.checkpoint import keep_existing_documents, list_checkpoint_files, write_checkpoint
from quantal.models.writers.companion_files import CompanionFiles, select_companion_files

# A directory name may contain a dot, as in Qwen2.5. These suffixes always mean a file.
FILE_SUFFIXES = (
    *(".safetensors", ".safetensor", ".npz", ".npy", ".pt", ".pth", ".bin", ".h5"),
    *(".onnx", ".tflite", ".gguf", ".json", ".txt", ".csv", ".zip"),
)


@contextmanager
def track_progress(tasks: Sequence[WriteTask]) -> Iterator[list[WriteTask]]:
    """Yield the same tasks, wrapped so that they advance a progress bar."""

    def wrap_task(task: WriteTask) -> WriteTask:
        def generate_chunks() -> Iterator[NamedChunk]:
            for name, chunk in task.generate_chunks():
                yield name, chunk
                progress_bar.update(chunk.nbytes)

        return task._replace(generate_chunks=generate_chunks)

    with create_progress_bar(sum(task.nbytes for task in tasks)) as progress_bar:
        yield [wrap_task(task) for task in tasks]


def write_checkpoint_directory(
    model: Model, destination: Path, replace: bool, tasks: Sequence[WriteTask], config: Config
) -> CompanionFiles:
    """Write `tasks` and `config` with the companion files of `model`, and return the selected and omitted files."""
    companions = select_companion_files(get_model_directory(model), config, model.files.paths, destination)
    companions = keep_existing_documents(companions, destination)
    with (
        stage_command_output(destination, replace, model.files.paths, list_checkpoint_files) as temporary_path,
        track_progress(tasks) as tracked_tasks,
    ):
        write_checkpoint(temporary_path, tracked_tasks, config, companions)
    return companions


def print_omitted_files(companions: CompanionFiles) -> None:
    names_by_reason = defaultdict(list)
    for path, reason in companions.omitted.items():
        names_by_reason[reason].append(path.as_posix() + "/" * (companions.directory / path).is_dir())
    for reason, names in names_by_reason.items():
        print_line(f"Not copied ({reason}): {', '.join(names)}")

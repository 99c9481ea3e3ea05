"""Writes a Hugging Face checkpoint: shards, their index, the config and the companion files."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantal.errors import QuantalError
from quantal.models.files import MAX_HEADER_BYTES, FileSet
from quantal.models.safetensors_format import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from quantal.models.writers import WriteTask
from quantal.models.writers.companion_files import (
    LOADER_FILES,
    RECIPE_FILES,
    SHARD_FILES,
    CompanionFiles,
    is_document,
    matches_any,
)
from quantal.models.writers.safetensors import TORCH_METADATA, check_tensors, write_safetensors

MAX_SHARD_BYTES = 5 * 10**9


def write_checkpoint(
    directory: Path, tasks: Sequence[WriteTask], config: dict[str, Any], companions: CompanionFiles
) -> None:
    check_tensors(tasks)
    shards = _split_into_shards(tasks)
    directory.mkdir()
    _write_json(directory / CONFIG_FILE, config)
    if len(shards) > 1:
        weight_map = {name: file_name for file_name, shard in shards.items() for task in shard for name in task.tensors}
        total_size = sum(task.nbytes for task in tasks)
        _write_json(directory / INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    for path in companions.selected:
        _copy_file(companions.directory / path, directory / path)
    for file_name, shard in shards.items():
        write_safetensors(directory / file_name, shard, TORCH_METADATA)


def list_checkpoint_files(directory: Path) -> list[Path]:
    """The files that a loader would mix with a new checkpoint in `directory`. Raises if it is not a checkpoint."""
    visible = [path for path in directory.iterdir() if not path.name.startswith(".")]
    is_checkpoint = (directory / CONFIG_FILE).is_file() and any(directory.glob("*.safetensors"))
    if not is_checkpoint and not all(map(is_document, visible)):
        raise QuantalError(f"Directory {str(directory)!r} contains other files and no checkpoint. Choose a new one.")
    # An adapter is the result of training, which no conversion can recreate.
    if adapter := next((path for path in visible if path.name.startswith("adapter_model.")), None):
        raise QuantalError(f"{str(adapter)!r} would be applied to the new weights. Choose a new output directory.")
    patterns = (CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE, *SHARD_FILES, *LOADER_FILES, *RECIPE_FILES)
    shard_names = _list_shard_names(directory / INDEX_FILE)
    return [
        path for path in visible if (path.name in shard_names or matches_any(path.name, patterns)) and not path.is_dir()
    ]


def _list_shard_names(index_path: Path) -> set[str]:
    """The safetensors files that an index names, which may be non-standard; none if it is missing or invalid."""
    with suppress(QuantalError):
        if isinstance(weight_map := FileSet().read_json(index_path).get("weight_map"), dict):
            return {name for name in map(str, weight_map.values()) if name.endswith(".safetensors")}
    return set()


def keep_existing_documents(companions: CompanionFiles, destination: Path) -> CompanionFiles:
    """`companions` without the model card and license files that `destination` has already."""
    existing = [path for path in companions.selected if is_document(path) and os.path.lexists(destination / path)]
    return companions._replace(
        selected=[path for path in companions.selected if path not in existing],
        omitted=companions.omitted | dict.fromkeys(existing, "the output directory keeps its own"),
    )


def _split_into_shards(tasks: Sequence[WriteTask]) -> dict[str, list[WriteTask]]:
    shards: list[list[WriteTask]] = [[]]
    shard_bytes = 0
    for task in tasks:
        if shards[-1] and shard_bytes + task.nbytes > MAX_SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(task)
        shard_bytes += task.nbytes
    if len(shards) == 1:
        return {WEIGHTS_FILE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, start=1)}


def _copy_file(source: Path, destination: Path) -> None:
    """Copy the content, following links. The copy is writable, and readable by no more users than `source` is."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copyfile(source, destination)
    except (FileNotFoundError, PermissionError) as error:
        raise QuantalError(f"Cannot copy {str(source)!r}: {error.strerror}. Check that file.") from None
    destination.chmod(destination.stat().st_mode & (source.stat().st_mode | 0o700))


def _write_json(path: Path, value: dict[str, Any]) -> None:
    text = json.dumps(value, indent=2) + "\n"
    if len(text) > MAX_HEADER_BYTES:
        raise QuantalError(
            f"{path.name} would have {len(text):,} bytes, and qt.load reads at most {MAX_HEADER_BYTES:,}. "
            "Split the model."
        )
    path.write_text(text, encoding="utf-8", newline="\n")

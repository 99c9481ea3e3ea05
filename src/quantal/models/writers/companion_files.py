"""Selects the files that a loader needs with a checkpoint's weights: tokenizer, processors, code and sub-models."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from quantal.errors import QuantalError
from quantal.models.files import MAX_HEADER_BYTES, FileSet, is_in_hub_cache
from quantal.models.safetensors_format import CONFIG_FILE, INDEX_FILE, QUANTIZATION_CONFIG_FILES, WEIGHTS_FILE

# The files that transformers, sentence-transformers and PEFT open by name.
LOADER_FILES = (
    *(f"{kind}_config.json" for kind in ("generation", "tokenizer", "audio_tokenizer", "processor", "*preprocessor")),
    *("tokenizer.json", "tokenizer.model", "*.tokenizer", "*.tiktoken", "tiktoken.model", "tekken.json", "*.spm"),
    *("tokenizer.model.v[0-9]", "tokenizer.model.v[0-9][0-9]", "tokenizer.model.v[0-9]m[0-9]"),
    *("sentencepiece*.model", "spiece.model", "spm*.model", "vocab.txt", "vocab.json", "vocab-???.json", "merges.txt"),
    *("entity_vocab.json", "target_vocab.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("bpe.codes", "dict.txt", "emoji.json", "byte_maps.json", "word_pronunciation.json", "word_shape.json"),
    *("chat_template.json", "chat_template.jinja", "spk_dict.pt", "speaker_embeddings_path.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
)
# The model card and licenses. Only an uppercase LICENSE may have a qualifier, which excludes license_plates.txt.
DOCUMENT_NAME = re.compile(
    r"((?i:licen[cs]e|notice|copying|use_policy)|LICEN[CS]E([-_][A-Za-z\d]+|\.[A-Z\d]+)+)"
    r"(?i:\.(txt|md|rst|pdf|html|docx))?|(?i:readme\.md)"
)
SHARD_FILES = tuple(f"model-{'[0-9]' * 5}-of-{'[0-9]' * digit_count}.safetensors" for digit_count in (5, 6))
WEIGHT_FILES = (
    *(WEIGHTS_FILE, INDEX_FILE, "model-*-of-*.safetensors"),
    *("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)
# They describe the source's quantization, not the output's.
RECIPE_FILES = (*QUANTIZATION_CONFIG_FILES, "quantization_config.json", "recipe.yaml")
# Files that are copied if a config or code names them. Text and tables are excluded, since they may be training data.
MODEL_PART_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".npy", ".npz", ".model", ".jinja")
COMPONENT_DIRECTORIES = ("[0-9]_*", "[0-9][0-9]_*", "additional_chat_templates")
COMPONENT_MARKERS = ("tokenizer_config.json", "preprocessor_config.json")
TRAINING_STATE = ("checkpoint-*", "optimizer*", "scheduler.*", "rng_state*", "training_args*", "trainer_state.json")

QUOTED_NAME = re.compile(r"""["']([\w./-]{1,255})["']""")
RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)|from\s+\.\s+import\s+([\w, ]+))", re.MULTILINE)
EXTERNAL_LINK = "resolves outside the source directory"
NOT_NEEDED = "no loader is known to need it"


class CompanionFiles(NamedTuple):
    """Paths are relative to `directory`."""

    directory: Path
    selected: list[Path]
    omitted: dict[Path, str]  # With the reason.


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def is_document(path: Path) -> bool:
    """Whether `path` has the name of a model card or a license."""
    return bool(DOCUMENT_NAME.fullmatch(path.name))


def select_companion_files(
    directory: Path, config: dict[str, Any], model_files: Collection[Path], destination: Path
) -> CompanionFiles:
    """Decide which entries of the checkpoint `directory` go with its converted weights.

    `model_files` are the files that the model was read from. They, `destination` and hidden entries are not reported.
    """
    result = CompanionFiles(directory, [], {})
    weight_paths = [path for path in model_files if path.suffix == ".safetensors"][:1] or [directory / CONFIG_FILE]
    if not _is_safe_source(directory / CONFIG_FILE, directory, weight_paths[0]) and "model_type" not in config:
        raise QuantalError(f"{str(directory / CONFIG_FILE)!r} {EXTERNAL_LINK}. Replace the link with a copy.")
    real_destination, converted = os.path.realpath(destination), {Path(os.path.abspath(path)) for path in model_files}

    def visit_directory(current: Path, inherited_names: set[str]) -> None:
        is_root = current == directory
        entries = [
            path
            for path in sorted(current.iterdir())
            if not path.name.startswith(".") and os.path.realpath(path) != real_destination
        ]
        readable = {path.name: path for path in entries if _is_safe_source(path, directory, weight_paths[0])}
        patterns = (*LOADER_FILES, CONFIG_FILE, *(() if is_root else (*WEIGHT_FILES, "*.jinja")))
        needed = {path.name for path in entries if matches_any(path.name, patterns) or is_document(path)}
        referenced = inherited_names | _find_references(needed, readable)
        for path in entries:
            name, relative_path = path.name, path.relative_to(directory)
            if is_root and (name in (CONFIG_FILE, *RECIPE_FILES) or Path(os.path.abspath(path)) in converted):
                continue
            is_model_part = name in referenced and not matches_any(name, (*TRAINING_STATE, *WEIGHT_FILES))
            if name not in readable:
                result.omitted[relative_path] = EXTERNAL_LINK
            elif path.is_dir() and not path.is_symlink() and _is_component(path, config, is_model_part):
                visit_directory(path, referenced)
            elif path.is_file() and (
                name in needed or (is_model_part and path.suffix in (*MODEL_PART_SUFFIXES, ".py"))
            ):
                result.selected.append(relative_path)
            else:
                result.omitted[relative_path] = NOT_NEEDED

    visit_directory(directory, set())
    return result


def _is_safe_source(path: Path, directory: Path, weights_path: Path) -> bool:
    """Whether `path` is not a link, or links to a visible file of the model or into Hugging Face's cache."""
    if not path.is_symlink():
        return True
    target, root = Path(os.path.realpath(path)), Path(os.path.realpath(directory))
    if target.is_relative_to(root):
        parts = target.relative_to(root).parts
        return parts[:2] == (".git", "annex") or not any(part.startswith(".") for part in parts)
    # A directory of links to the files of another checkpoint, which may be in the cache, is followed too.
    is_mirror = target.name == path.name and target.parent == Path(os.path.realpath(weights_path)).parent
    linked_weights = weights_path.parent / weights_path.readlink() if weights_path.is_symlink() else weights_path
    return is_mirror or any(
        is_in_hub_cache(target, Path(os.path.realpath(source))) for source in (directory, linked_weights.parent)
    )


def _find_references(names: set[str], readable: dict[str, Path]) -> set[str]:
    """The file and directory names that the configs among `names` mention, and that their custom code does."""
    references: set[str] = set()
    pending = [name for name in names if name.endswith("config.json") or name == "modules.json"]
    while pending:
        path = readable.get(pending.pop())
        if not path or not path.is_file() or path.stat().st_size > MAX_HEADER_BYTES:
            continue
        data = path.read_bytes()
        if path.suffix == ".py":
            text = data.decode(errors="replace")
            strings = QUOTED_NAME.findall(text)
            modules = {name for match in RELATIVE_IMPORT.findall(text) for name in re.findall(r"\w+", " ".join(match))}
        else:
            strings = _list_strings(data)
            # Entries such as `auto_map` name a class as MODULE.CLASS.
            modules = {string.partition(".")[0] for string in strings if re.fullmatch(r"[\w-]+\.[A-Z]\w*", string)}
        new_modules = {f"{module}.py" for module in modules} - references
        pending += new_modules
        parts = {part for string in strings if not string.startswith("/") for part in string.split("/")}
        references |= new_modules | {part for part in parts if not part.endswith(".py")}
    return references


def _list_strings(data: bytes) -> list[str]:
    """The string values of a JSON document; none if it is invalid."""
    strings, pending = [], []
    with suppress(ValueError, RecursionError):
        pending.append(json.loads(data))
    while pending:
        if isinstance(value := pending.pop(), str):
            strings.append(value)
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return strings


def _is_component(path: Path, config: dict[str, Any], is_referenced: bool) -> bool:
    """Whether a subdirectory is a part of the model, rather than training state or another copy of the model."""
    if matches_any(path.name, TRAINING_STATE) or not os.access(path, os.R_OK | os.X_OK):
        return False
    names = {entry.name for entry in path.iterdir()}
    if "trainer_state.json" in names:
        return False
    if CONFIG_FILE in names:
        model_type = None
        with suppress(QuantalError):
            model_type = FileSet().read_json(path / CONFIG_FILE).get("model_type")
        if model_type and model_type == config.get("model_type") and not is_referenced:
            return False
        # Any program may have a config.json, so the file alone does not identify a model.
        if model_type or is_referenced or any(matches_any(name, WEIGHT_FILES) for name in names):
            return True
    return matches_any(path.name, COMPONENT_DIRECTORIES) or not names.isdisjoint(COMPONENT_MARKERS)

"""Files whose names only resemble a checkpoint's are neither copied to the output nor removed from it."""

import pytest

from quantal.models.writers.checkpoint import list_checkpoint_files
from quantal.models.writers.companion_files import select_companion_files

from model_files import write_files


def select_names(directory):
    companions = select_companion_files(directory, {"model_type": "llama"}, [], directory / "output")
    return {path.as_posix() for path in companions.selected}, {path.as_posix() for path in companions.omitted}


def test_only_licenses_and_tokenizers_are_copied(tmp_path):
    expected = {"LICENSE", "License.txt", "LICENSE-MODEL", "LICENSE_weights.md", "LICENSE.APACHE", "LICENSE-2.0.txt"}
    expected |= {"NOTICE.md", "README.md", "tokenizer.model", "tokenizer.model.v3", "tokenizer.model.v7m1"}
    unrelated = {"licensed_corpus.jsonl", "license_plates.txt", "LICENSE_PLATES.csv", "license.key", "LICENSE.key"}
    unrelated |= {"tokenizer.model.corpus"}
    write_files(tmp_path, expected | unrelated)
    assert select_names(tmp_path) == (expected, unrelated)


def test_config_of_another_program_is_not_copied(tmp_path):
    write_files(tmp_path, ["deploy/config.json"], '{"password": "example"}')
    write_files(tmp_path, ["encoder/config.json"], '{"model_type": "bert"}')
    with_weights = ["codec/config.json", "codec/model.safetensors"]
    write_files(tmp_path, [*with_weights, "codec/model.safetensors.backup"])
    expected_omitted = {"deploy", "codec/model.safetensors.backup"}
    assert select_names(tmp_path) == ({"encoder/config.json", *with_weights}, expected_omitted)


@pytest.mark.parametrize("shard_count", ["00002", "000163"])
def test_backups_are_not_removed_with_a_checkpoint(tmp_path, shard_count):
    expected = {"config.json", "tokenizer.model", f"model-00001-of-{shard_count}.safetensors"}
    write_files(tmp_path, [*expected, "tokenizer.model.backup", f"model-00001-of-{shard_count}.backup.safetensors"])
    assert {path.name for path in list_checkpoint_files(tmp_path)} == expected

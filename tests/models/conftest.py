"""Models from the Hugging Face hub."""

from pathlib import Path

import pytest

from support import import_peer, require


@pytest.fixture(scope="session")
def download():
    """A function that downloads the files of a model that match some patterns, and returns their directory."""
    hub = import_peer("huggingface_hub", "hub")

    def download_files(name, *patterns):
        try:
            patterns = patterns or ["*.json", "*.txt", "*.model", "model.safetensors"]
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
        except OSError as error:
            require(False, "hub", f"{name} cannot be downloaded: {error}")

    return download_files

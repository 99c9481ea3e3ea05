"""SmolLM2's perplexity in transformers after `quantal quantize`, compared with the compressed-tensors package's result.

The text is the language reference that ships with Python, unless --text names another. The model runs in float32.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from quantize_with_peer import main as quantize_with_peer
from timing import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW_TOKENS = 512
WEIGHT_ONLY_SCHEMES = ("int8", "fp8", "int4 --group-size 64", "int4 --group-size 32 --asymmetric")
PRESETS = ("FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "NVFP4A16", "MXFP4A16", "MXFP4")
# FP8_BLOCK has activation scales too, but SmolLM2's rows are not multiples of its 128.
QUANTIZED_ACTIVATIONS = ("FP8_DYNAMIC", "W8A8", "MXFP4")
PEER = "compressed-tensors"


def measure_perplexity(directory: Path, windows: torch.Tensor, scheme: str | None = None) -> str:
    options = {}
    if scheme:
        options["quantization_config"] = transformers.CompressedTensorsConfig(
            dequantize=scheme not in QUANTIZED_ACTIVATIONS
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, **options)
    with torch.no_grad():
        if scheme == "MXFP4":  # The package decodes fp4 weights to bfloat16, which represents them exactly.
            model.hf_quantizer.compressor.decompress_model(model)
            torch.nn.Module.float(model)
        losses = [model(window[None], labels=window[None]).loss.item() for window in windows]
    return f"{math.exp(sum(losses) / len(losses)):.3f}"


def is_applicable(method: str, scheme: str) -> bool:
    if scheme in PRESETS:
        return method in (PEER, "minmax")
    return method != "signed" or not (scheme == "fp8" or "asymmetric" in scheme)


def measure_scheme(source: Path, windows: torch.Tensor, scheme: str, methods: list[str]) -> Iterator[str]:
    for method in methods:
        if not is_applicable(method, scheme):
            yield ""
            continue
        with tempfile.TemporaryDirectory() as directory:
            arguments = [str(source), f"{directory}/model", "--to", *scheme.split()]
            if method == PEER:
                quantize_with_peer(arguments)
            else:
                command = [sys.executable, "-m", "quantal", "quantize", *arguments, "--method", method]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            yield measure_perplexity(Path(directory, "model"), windows, scheme)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--schemes", nargs="+", default=[*WEIGHT_ONLY_SCHEMES, *PRESETS])
    parser.add_argument("--methods", nargs="+", default=[PEER, "minmax", "mse", "signed"])
    options = parser.parse_args()

    source = Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    )
    text = options.text.read_text("utf-8") if options.text else " ".join(" ".join(topics.values()).split())
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens[: len(tokens) // WINDOW_TOKENS * WINDOW_TOKENS].view(-1, WINDOW_TOKENS)
    windows = windows[torch.linspace(0, len(windows) - 1, options.tokens // WINDOW_TOKENS).long()]  # Evenly spaced.
    print(f"{MODEL} on {windows.numel()} tokens; not quantized: {measure_perplexity(source, windows)}")
    rows = (
        [f"`--to {scheme}`", *measure_scheme(source, windows, scheme, options.methods)] for scheme in options.schemes
    )
    print_table(["scheme", *options.methods], rows)


if __name__ == "__main__":
    main()

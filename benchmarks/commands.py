"""Time each command, as a whole process, on small and large inputs, with its peak memory.

It downloads SmolLM2 and generates the large inputs, which takes 6 GB in the temporary directory. Files are in the
page cache. Memory is the peak resident set size. Each time includes syncing the output to the disk.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import print_table

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_SHAPES = {"q_proj": (4096, 4096), "k_proj": (1024, 4096), "v_proj": (1024, 4096), "o_proj": (4096, 4096)}
LLAMA_SHAPES |= {"gate_proj": (14336, 4096), "up_proj": (14336, 4096), "down_proj": (4096, 14336)}
PEER = "compressed-tensors: "

# A command, whose arguments may name an input or `out`. With `keep=NAME`, its output is a later command's input.
CASES = (
    "inspect tiny.tflite",
    "dequantize tiny.tflite out.npz",
    "compare tiny.tflite tiny.tflite",
    "inspect 5GB.gguf",
    "inspect 5GB-bfloat16",
    "inspect 5GB-int4",
    "inspect 20000-tensors",
    "quantize SmolLM2 out --to int8",
    f"{PEER}SmolLM2 out --to int8",
    "quantize SmolLM2 out --to fp8",
    "quantize SmolLM2 out --to int4 keep=SmolLM2-int4",
    "quantize SmolLM2 out --to NVFP4A16",
    f"{PEER}SmolLM2 out --to NVFP4A16",
    "dequantize SmolLM2-int4 out",
    "dequantize SmolLM2-int4 out.npz",
    "compare SmolLM2 SmolLM2-int4",
    "quantize 2.7GB out --to int8 keep=2.7GB-int8",
    "dequantize 2.7GB-int8 out",
    "compare 2.7GB 2.7GB-int8",
    "quantize 2.7GB out --to FP8_BLOCK",
    "quantize 2.7GB out --to NVFP4A16",
    "dequantize GPTQ out",
    "dequantize GPTQ-reordered out",
    "dequantize AWQ out",
    "quantize GPTQ out --to W8A8",
    "quantize 20000-tensors out --to int8 keep=20000-int8",
    "dequantize 20000-int8 out.npz",
    "compare 20000-tensors 20000-int8",
)


def write_checkpoint(directory: Path, tensors: dict[str, tuple[str, tuple[int, ...], bytes]], config: dict) -> None:
    """Each tensor is filled with its byte pattern. An empty pattern leaves a sparse range in the file."""
    header, end = {}, 0
    for name, (dtype, shape, _) in tensors.items():
        size = shape[0] * (shape[1] if len(shape) > 1 else 1) * int(dtype.lstrip("BFI")) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    with (directory / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
        for name, (_, _, pattern) in tensors.items():
            start, stop = header[name]["data_offsets"]
            file.seek(8 + len(text) + start)
            file.write(pattern and (pattern * -(-(stop - start) // len(pattern)))[: stop - start])


def write_gguf(path: Path, block_count: int) -> None:
    """Q4_K, with a vocabulary the size of Llama 3's."""

    def encode_string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    header, end = struct.pack("<4sIQQ", b"GGUF", 3, block_count * len(LLAMA_SHAPES), 2), 0
    for key, count in (("tokens", 128_256), ("merges", 280_147)):
        header += (
            encode_string(f"tokenizer.ggml.{key}") + struct.pack("<IIQ", 9, 8, count) + encode_string("a token") * count
        )
    for name, (rows, columns) in list_layers(block_count):
        header += encode_string(name) + struct.pack("<IQQIQ", 2, columns, rows, 12, end)
        end += rows * columns // 256 * 144
    with path.open("wb") as file:
        file.truncate(file.write(header + bytes(-len(header) % 32)) + end)


def list_layers(block_count: int) -> list[tuple[str, tuple[int, int]]]:
    return [
        (f"model.layers.{block}.{name}.weight", shape)
        for block in range(block_count)
        for name, shape in LLAMA_SHAPES.items()
    ]


def write_gptq_or_awq(directory: Path, codes: bytes, config: dict) -> None:
    """One block of 4-bit layers, in the layout that the directory's name gives."""
    is_awq, is_reordered = directory.name == "AWQ", directory.name.endswith("reordered")
    tensors = {}
    for name, (rows, columns) in list_layers(1):
        prefix, group_count = name.removesuffix("weight"), columns // 128
        tensors[f"{prefix}qweight"] = "I32", (columns, rows // 8) if is_awq else (columns // 8, rows), codes
        tensors[f"{prefix}qzeros"] = "I32", (group_count, rows // 8), codes
        tensors[f"{prefix}scales"] = "F16", (group_count, rows), b"\x20\x1c\x40\x1c"
        if is_reordered:
            tensors[f"{prefix}g_idx"] = "I32", (columns,), struct.pack(f"<{group_count}i", *range(group_count))
    settings = {"quant_method": "awq" if is_awq else "gptq", "bits": 4, "group_size": 128, "desc_act": is_reordered}
    write_checkpoint(directory, tensors, config | {"quantization_config": settings})


def create_inputs(directory: Path) -> None:
    import numpy as np
    from huggingface_hub import snapshot_download

    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    (directory / "SmolLM2").symlink_to(source)
    shutil.copy(BENCHMARKS_DIRECTORY.parent / "examples" / "tiny.tflite", directory)
    weights = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float32).view(np.uint16)[1::2].tobytes()
    config = {"model_type": "llama", "dtype": "bfloat16"}
    large_tensors = {name: ("BF16", shape, weights) for name, shape in list_layers(6)} | {
        "lm_head.weight": ("BF16", (10240, 4096), weights)
    }
    write_checkpoint(directory / "2.7GB", large_tensors, config)
    write_checkpoint(
        directory / "5GB-bfloat16", {name: ("BF16", shape, b"") for name, shape in list_layers(12)}, config
    )
    small_tensors = {f"model.layers.{index}.up_proj.weight": ("BF16", (32, 64), weights) for index in range(20_000)}
    write_checkpoint(directory / "20000-tensors", small_tensors, config)
    packed = {}
    for name, (rows, columns) in list_layers(45):
        packed[f"{name}_packed"] = "I32", (rows, columns // 8), b""
        packed[f"{name}_scale"] = "BF16", (rows, columns // 128), b"\x20\x3c\x40\x3c"
        packed[f"{name}_shape"] = "I64", (2,), struct.pack("<2q", rows, columns)
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 128}}}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    write_checkpoint(directory / "5GB-int4", packed, config | {"quantization_config": settings})
    for name in ("GPTQ", "GPTQ-reordered", "AWQ"):
        write_gptq_or_awq(directory / name, weights, config)
    write_gguf(directory / "5GB.gguf", block_count=41)


def measure_command(command: list[str], directory: Path) -> tuple[float, int]:
    """Seconds and peak megabytes."""
    for output in directory.glob("out*"):
        shutil.rmtree(output) if output.is_dir() else output.unlink()
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) // 10**6


def generate_rows(directory: Path, only: str, repeats: int) -> Iterator[tuple[str, float, int]]:
    for index, case in enumerate(CASES):
        arguments, _, kept_name = case.partition(" keep=")
        is_needed = kept_name and any(only in later and kept_name in later.split() for later in CASES[index + 1 :])
        if only in arguments or is_needed:
            program = (
                [str(BENCHMARKS_DIRECTORY / "quantize_with_peer.py")]
                if arguments.startswith(PEER)
                else ["-m", "quantal"]
            )
            seconds, memory = zip(
                *(
                    measure_command([*program, *arguments.removeprefix(PEER).split()], directory)
                    for _ in range(repeats)
                ),
                strict=True,
            )
            yield f"`{arguments}`", min(seconds), max(memory)
            if kept_name:
                (directory / "out").rename(directory / kept_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the commands that contain this text")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command; the shortest time is reported")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        # In a separate process, since a child's peak memory starts from that of its parent.
        process = multiprocessing.Process(target=create_inputs, args=(Path(directory),))
        process.start()
        process.join()
        print_table(("command", "seconds", "peak MB"), generate_rows(Path(directory), options.only, options.repeats))


if __name__ == "__main__":
    main()

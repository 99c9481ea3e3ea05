"""`quantal quantize` against llama.cpp's llama-quantize: time, peak memory, size, perplexity and KL divergence.

    python benchmarks/gguf_files.py MODEL.gguf [--presets Q4_K_M Q8_0] [--windows 16]

MODEL.gguf is a float model from llama.cpp's convert_hf_to_gguf.py. llama-quantize and llama-perplexity must be on the
PATH. The text is the language reference that ships with Python. Perplexity is skipped with --windows 0, and for two
files whose tensors are identical.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from timing import describe_processor, print_table

PRESETS = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS"]
WINDOW_TOKENS = 256
THREAD_COUNT = str(os.cpu_count())
COMPARE_TENSORS = """
import sys, numpy as np, quantal as qt
first, second = (qt.load(path).records for path in sys.argv[1:])
sys.exit(not all(np.array_equal(first[name].raw.fetch(), second[name].raw.fetch()) for name in first))
"""


def measure_command(command: list[str], output: Path, repeat_count: int) -> tuple[float, int]:
    """The minimum time in seconds, and the peak resident memory in megabytes."""
    times, peak_bytes = [], 0
    for _ in range(repeat_count):
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        times.append(time.perf_counter() - start)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise SystemExit(f"{command} failed")
        peak_bytes = max(peak_bytes, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    return min(times), peak_bytes // 10**6


def write_text(path: Path) -> None:
    """Write excerpts of the language reference to `path`, shuffled so that any prefix samples all of it."""
    words = " ".join(topics.values()).split()
    starts = (index * 37 % 256 * (len(words) // 256) for index in range(256))
    path.write_text(" ".join(word for start in starts for word in words[start : start + 150]), "utf-8")


def run_perplexity_tool(model: Path, directory: Path, *options: str | Path) -> str:
    """The output of llama-perplexity, which writes or reads the float model's logits in `directory`."""
    command = ["llama-perplexity", "-m", model, "--kl-divergence-base", directory / "logits", *options]
    command += ["-c", str(WINDOW_TOKENS), "-b", "1024", "-ub", "1024", "-t", THREAD_COUNT]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")


def measure_quality(model: Path, directory: Path) -> list[str]:
    """The perplexity, and the mean KL divergence from the float model."""
    output = run_perplexity_tool(model, directory, "--kl-divergence")
    return [re.findall(rf"Mean +{label} *: +([\d.]+)", output)[-1] for label in (r"PPL\(Q\)", "KLD")]


def compare_preset(arguments: argparse.Namespace, preset: str, directory: Path) -> list[object]:
    source, outputs = str(arguments.model), [directory / "quantal.gguf", directory / "peer.gguf"]
    commands = [
        [sys.executable, "-m", "quantal", "quantize", source, str(outputs[0]), "--to", preset],
        ["llama-quantize", source, str(outputs[1]), preset, THREAD_COUNT],
    ]
    measure_command(commands[0], outputs[0], 1)  # Fills the kernel cache and the page cache.
    (seconds, megabytes), (peer_seconds, peer_megabytes) = (
        measure_command(command, output, arguments.repeats) for command, output in zip(commands, outputs, strict=True)
    )
    size, peer_size = (output.stat().st_size for output in outputs)
    row = [preset, seconds, peer_seconds, peer_seconds / seconds, megabytes, peer_megabytes, f"{size / peer_size:.4f}"]
    # In another process, since a child's peak memory includes that of its parent.
    if not subprocess.run([sys.executable, "-c", COMPARE_TENSORS, *outputs], check=False).returncode:
        return [*row, "identical tensors", "", "", ""]
    if not arguments.windows:
        return [*row, "", "", "", ""]
    (perplexity, divergence), (peer_perplexity, peer_divergence) = (measure_quality(p, directory) for p in outputs)
    return [*row, perplexity, peer_perplexity, divergence, peer_divergence]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--windows", type=int, default=16, help=f"windows of {WINDOW_TOKENS} tokens for perplexity")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command, of which the fastest is reported")
    arguments = parser.parse_args()
    header = ["preset", "s", "peer s", "ratio", "MB", "peer MB", "relative size", "PPL", "peer PPL", "KL", "peer KL"]
    with tempfile.TemporaryDirectory() as name:
        if arguments.windows:
            write_text(text := Path(name) / "text")
            run_perplexity_tool(arguments.model, Path(name), "-f", text, "--chunks", str(arguments.windows))
        print_table(header, (compare_preset(arguments, preset, Path(name)) for preset in arguments.presets))
    print(f"\n{describe_processor()}, {THREAD_COUNT} threads")


if __name__ == "__main__":
    main()

"""Quantize a Hugging Face checkpoint to a compressed-tensors checkpoint, or a GGUF file to another GGUF file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from statistics import median

from quantal.cli.conversion_output import FILE_SUFFIXES, print_omitted_files, write_checkpoint_directory
from quantal.cli.options import add_force_option, add_skip_option, stage_command_output, translate_option_errors
from quantal.cli.terminal import format_size, print_line, print_table
from quantal.conversion.checkpoints import read_config
from quantal.conversion.gguf_presets import GGUF_PRESETS
from quantal.conversion.recipes import SCHEMES, Recipe
from quantal.errors import QuantalError
from quantal.models import Model, load
from quantal.models.option_errors import OptionError

WORST_LAYER_COUNT = 5
SCHEME_NAMES = {name.lower(): name for name in (*SCHEMES, *GGUF_PRESETS)}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a directory with config.json and .safetensors files, or a .gguf file")
    parser.add_argument("destination", type=Path, help="the directory to write; for a GGUF source, the file")
    parser.add_argument(
        "--to",
        required=True,
        type=lambda text: SCHEME_NAMES.get(text.lower(), text),
        choices=SCHEME_NAMES.values(),
        metavar="SCHEME",
        help=f"for a checkpoint: {', '.join(SCHEMES)}; for GGUF: {', '.join(GGUF_PRESETS)}",
    )
    parser.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="weights that share a scale; 0 for a whole row (default: 0; for int4, 128, 64 or 32)",
    )
    parser.add_argument("--asymmetric", action="store_true", default=None, help="give each scale a zero point")
    parser.add_argument(
        "--method",
        choices=("minmax", "mse", "signed"),
        help="how scales are chosen (default: minmax; for asymmetric int4, mse)",
    )
    add_skip_option(parser, "layers to leave unquantized")
    add_force_option(parser)


@translate_option_errors()
def run(arguments: Namespace) -> None:
    model = load(arguments.source)
    (_quantize_gguf if model.format == "GGUF" else _quantize_checkpoint)(model, arguments)


def _check_scheme(name: str, valid_names: Collection[str], source_description: str) -> None:
    if name not in valid_names:
        raise QuantalError(
            f"--to {name} is not a scheme for {source_description}. Use one of {', '.join(valid_names)}."
        )


def _quantize_checkpoint(model: Model, arguments: Namespace) -> None:
    from quantal.conversion.quantization import CheckpointQuantizer  # Imports the engine.

    read_config(model)  # The advice below holds only for a checkpoint.
    destination = arguments.destination
    if destination.suffix.lower() == ".gguf":
        raise QuantalError(
            f"Quantal writes GGUF only from GGUF. Convert {arguments.source!r} with llama.cpp's convert_hf_to_gguf.py, "
            "then run `quantal quantize model.gguf out.gguf --to Q4_K_M`. For a checkpoint, name a directory."
        )
    if destination.suffix.lower() in FILE_SUFFIXES:
        raise QuantalError(
            f"A checkpoint is written as a directory, but {str(destination)!r} names a file. "
            f"Remove its suffix {destination.suffix}."
        )
    _check_scheme(arguments.to, SCHEMES, "a checkpoint")
    recipe = Recipe(arguments.to, arguments.method, arguments.asymmetric, arguments.group_size, arguments.skip)
    quantizer = CheckpointQuantizer(model, recipe)
    tasks, selection = quantizer.tasks, quantizer.selection
    companions = write_checkpoint_directory(model, destination, arguments.force, tasks, quantizer.config)

    layer_count, input_size = len(selection.layers), sum(record.nbytes for record in model.records.values())
    print_line(f"Quantized {layer_count} layers to {quantizer.recipe}; kept {len(tasks) - layer_count} other tensors")
    if selection.towers:
        print_line(f"Kept the encoders {', '.join(selection.towers)} in float")
    if experts := selection.stacked_experts:
        print_line(f"Kept the stacked experts of {len(experts)} modules in float, such as {experts[0]}")
    if layers := quantizer.partial_group_layers:
        print_line(
            f"{len(layers)} layers, such as {layers[0]}, end in a partial block. transformers loads them, but servers "
            "need whole blocks: for those, use --to FP8_DYNAMIC"
        )
    output_size = sum(task.nbytes for task in tasks)
    print_line(f"Wrote {destination}: {format_size(output_size)} of weights, from {format_size(input_size)}")
    print_omitted_files(companions)
    print_line(f"Median SQNR {median(quantizer.sqnr.values()):.1f} dB")
    print_line()
    worst = sorted(quantizer.sqnr.items(), key=lambda item: item[1])[:WORST_LAYER_COUNT]
    print_table(("worst layers", "SQNR dB"), [(layer, f"{sqnr:.1f}") for layer, sqnr in worst], numeric=["SQNR dB"])


def _quantize_gguf(model: Model, arguments: Namespace) -> None:
    from quantal.conversion.gguf_quantization import quantize_gguf  # Imports the engine.

    _check_scheme(preset_name := arguments.to, GGUF_PRESETS, "a GGUF file")
    if rejected_options := [
        name for name in ("group_size", "asymmetric", "method") if getattr(arguments, name) is not None
    ]:
        raise OptionError(f"{preset_name} defines its own blocks and scales.", **dict.fromkeys(rejected_options))
    destination = arguments.destination
    if destination.is_dir() or destination.suffix.lower() in set(FILE_SUFFIXES) - {".gguf", ".bin"}:
        raise QuantalError(
            f"A GGUF file is quantized to a GGUF file, not to {str(destination)!r}. Use a path with the suffix .gguf."
        )
    with stage_command_output(destination, arguments.force, model.files.paths) as temporary_path:
        types = quantize_gguf(model, temporary_path, preset_name, skip=arguments.skip)

    counts = ", ".join(f"{count} {name}" for name, count in Counter(types.values()).most_common()) or "none"
    input_size = sum(path.stat().st_size for path in model.files.paths)
    print_line(
        f"Quantized {len(types)} tensors to {preset_name} ({counts}); kept {len(model) - len(types)} other tensors"
    )
    print_line(f"Wrote {destination}: {format_size(destination.stat().st_size)}, from {format_size(input_size)}")

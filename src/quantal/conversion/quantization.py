"""Write tasks that convert a checkpoint to a compressed-tensors checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantal import calibration
from quantal.analysis.error_metrics import error
from quantal.conversion.checkpoints import map_float_parameters, read_config
from quantal.conversion.dequantization import create_parameter_task
from quantal.conversion.layer_selection import (
    ArchitectureOverrides,
    LayerSelection,
    Shapes,
    group_fused_layers,
    select_layers,
)
from quantal.conversion.recipes import E8M0, CheckpointScheme, Recipe, build_quantization_config, resolve_recipe
from quantal.errors import QuantalError
from quantal.models.configs import Config, create_float_config, get_declared_dtype
from quantal.models.model import Model, add_error_context
from quantal.models.option_errors import OptionError
from quantal.models.packing import count_packed_words, pack_bits, unpack_bits, view_as_bytes
from quantal.models.streaming import read_row_chunks
from quantal.models.tensor_records import FLOATS, RawTensor
from quantal.models.writers import NamedChunk, TensorMetadata, WriteTask
from quantal.ops.convert import dequantize, quantize
from quantal.params import QParams, compute_grid_shape
from quantal.tensor import QTensor

PARAMETER_SUFFIXES = ("_scale", "_packed", "_shape", "_zero_point", "_global_scale")


class CheckpointQuantizer:
    """The write tasks and the config of a quantized checkpoint. Running the tasks fills `sqnr`.

    A quantized source is decoded chunk by chunk. Its weights that are not selected are written as floats.
    """

    def __init__(self, model: Model, recipe: Recipe) -> None:
        config = read_config(model)
        if not isinstance(model_type := config.get("model_type"), str):
            raise QuantalError(
                "Its config.json has no model_type, so it is not a transformers model, and its own library would not "
                "load a compressed-tensors checkpoint. Use that library's tools."
            )
        self._model, self._sources = model, map_float_parameters(model, config)
        self._declared_dtype = get_declared_dtype(config)
        records = {name: model.records[source] for name, source in self._sources.items()}
        shapes = {
            name: record.raw.shape for name, record in records.items() if record.scaling or record.raw.dtype in FLOATS
        }
        overrides = ArchitectureOverrides.from_config(config)
        self.selection, self.recipe = _resolve_or_suggest_options(recipe, shapes, overrides, model_type)
        self.sqnr: dict[str, float] = {}
        self._scheme = self.recipe.scheme
        self._fused_layers = {layer: group for group in group_fused_layers(self.selection.layers) for layer in group}
        self._global_scales: dict[str, np.float32] = {}

        layers = {f"{layer}.weight": layer for layer in self.selection.layers}
        for name in (weight + suffix for weight in layers for suffix in PARAMETER_SUFFIXES):
            if name in self._sources:
                raise QuantalError(f"Its tensor {name!r} exists already. Start from the float checkpoint.")
        self.tasks = [
            self._create_layer_task(layers[name])
            if name in layers
            else create_parameter_task(model, source, self._declared_dtype or "float32", converts_floats=False)
            for name, source in self._sources.items()
        ]
        # Activations are quantized in whole groups only, by transformers and by servers.
        group_size = self._scheme.activation_group_size or 1
        self.partial_group_layers = [layer for name, layer in layers.items() if shapes[name][1] % group_size]
        is_compressed = self._scheme.is_preset and _runs_compressed(self._scheme, config, overrides)
        dequantizes_on_load = not is_compressed or bool(self.partial_group_layers)
        settings = build_quantization_config(self.recipe, self.selection.ignore, dequantizes_on_load)
        self.config = create_float_config(config, None) | {"quantization_config": settings}

    def _create_layer_task(self, layer: str) -> WriteTask:
        scheme, raw = self._scheme, self._model.records[self._sources[f"{layer}.weight"]].raw
        row_count, column_count = raw.shape
        grid = compute_grid_shape(raw.shape, scheme.block or (1, column_count))
        # A loader casts the scales to the model's dtype, so they are chosen among that dtype's values.
        model_dtype = self._declared_dtype or (raw.dtype if raw.dtype in ("bfloat16", "float16") else "float32")
        scale_dtype = scheme.scale_dtype or model_dtype
        tensors = {"weight_scale": TensorMetadata("uint8" if scale_dtype == E8M0 else scale_dtype, grid)}
        if scheme.has_packed_words:
            tensors["weight_packed"] = TensorMetadata(
                "int32", (row_count, count_packed_words(column_count, scheme.bits))
            )
            tensors["weight_shape"] = TensorMetadata("int64", (2,))
        elif scheme.bits == 4:
            tensors["weight_packed"] = TensorMetadata("uint8", (row_count, column_count // 2))
        else:
            tensors["weight"] = TensorMetadata(scheme.code_type, raw.shape)
        if self.recipe.asymmetric:
            tensors["weight_zero_point"] = TensorMetadata(
                "int32", (count_packed_words(row_count, scheme.bits), grid[1])
            )
        if scheme.has_global_scale:
            tensors["weight_global_scale"] = TensorMetadata("float32", (1,))
        return WriteTask(
            {f"{layer}.{leaf}": metadata for leaf, metadata in tensors.items()},
            partial(self._generate_chunks, layer, scale_dtype),
        )

    def _generate_chunks(self, layer: str, scale_dtype: str) -> Iterator[NamedChunk]:
        try:
            yield from ((f"{layer}.{leaf}", chunk) for leaf, chunk in self._quantize_layer(layer, scale_dtype))
        except QuantalError as cause:
            raise add_error_context(cause, f"Cannot quantize {layer!r}") from None

    def _quantize_layer(self, layer: str, scale_dtype: str) -> Iterator[NamedChunk]:
        scheme = self._scheme
        global_scale = self._get_global_scale(layer) if scheme.has_global_scale else None
        signal_energy = noise_energy = 0.0
        zero_points = []
        for rows in self._read_rows(layer):
            params = self._calibrate_rows(rows, scale_dtype, global_scale)
            tensor = quantize(rows, params, rounding="half_even")
            figures = error(rows, tensor)
            signal_energy += figures.signal_energy
            noise_energy += figures.noise_energy
            yield "weight_scale", dequantize(params.scale * global_scale if global_scale else params.scale, scale_dtype)
            if scheme.has_packed_words:
                yield "weight_packed", _pad_rows_to_words(tensor, scheme.bits)
            else:
                yield "weight_packed" if scheme.bits == 4 else "weight", tensor.codes
            if self.recipe.asymmetric:
                zero_points.append(params.zero_point.reshape(len(rows), -1).astype(np.uint8))

        self.sqnr[layer] = 10 * math.log10(signal_energy / noise_energy) if noise_energy else math.inf
        if scheme.has_packed_words:
            yield "weight_shape", np.array(self._model.records[self._sources[f"{layer}.weight"]].raw.shape, np.int64)
        if zero_points:
            columns = pack_bits(np.concatenate(zero_points).T, scheme.bits, word_bytes=4)
            yield "weight_zero_point", view_as_bytes(columns).view(np.int32).reshape(len(columns), -1).T
        if global_scale:
            yield "weight_global_scale", np.array([global_scale], np.float32)

    def _read_rows(self, layer: str) -> Iterator[NDArray[Any]]:
        row_multiple = self._scheme.block[0] if self._scheme.block else 1
        for rows in read_row_chunks(self._model, self._sources[f"{layer}.weight"], row_multiple):
            yield dequantize(rows) if isinstance(rows, QTensor) else rows

    def _calibrate_rows(self, rows: NDArray[Any], scale_dtype: str, global_scale: np.float32 | None) -> QParams:
        options: dict[str, Any] = {"block": self._scheme.block} if self._scheme.block else {"axis": 0}
        options |= {"symmetric": not self.recipe.asymmetric, "method": self.recipe.method, "scale_dtype": scale_dtype}
        if global_scale:
            options["global_scale"] = global_scale
        return calibration.calibrate(rows, self._scheme.code_type, **options)

    def _get_global_scale(self, layer: str) -> np.float32:
        """Servers apply one global scale to layers that they fuse."""
        group = self._fused_layers[layer]
        if group[0] not in self._global_scales:
            chunks = (rows for member in group for rows in self._read_rows(member))
            ranges = np.array([RawTensor.from_array(rows).compute_min_max() for rows in chunks], np.float32)
            self._global_scales[group[0]] = calibration.calibrate_global_scale(ranges)
        return self._global_scales[group[0]]


def _runs_compressed(scheme: CheckpointScheme, config: Config, overrides: ArchitectureOverrides) -> bool:
    """Whether transformers can defer decoding to the model's first call. Only then does it quantize activations."""
    # generate() calls the encoder before the model, and the deferred decoder returns fp4 weights as bfloat16.
    is_dtype_kept = scheme.bits == 8 or get_declared_dtype(config) == "bfloat16"
    return is_dtype_kept and not overrides.is_unpackable and not config.get("is_encoder_decoder")


def _resolve_or_suggest_options(
    recipe: Recipe, shapes: Shapes, overrides: ArchitectureOverrides, model_type: str
) -> tuple[LayerSelection, Recipe]:
    """The layers and the resolved recipe. An OptionError lists all the changes that are needed, not only the first."""
    first_cause: str | None = None
    changes: dict[str, Any] = {}
    while True:
        try:
            attempt = replace(recipe, **changes)
            selection = select_layers(shapes, overrides, attempt.skip or (), model_type)
            resolved = resolve_recipe(attempt, {layer: shapes[f"{layer}.weight"] for layer in selection.layers})
        except OptionError as option_error:
            assert changes | option_error.changes != changes, "The suggested options fail in the same way."
            first_cause, changes = first_cause or option_error.cause, changes | option_error.changes
            continue
        if first_cause:
            raise OptionError(first_cause, **changes)
        return selection, resolved


def _pad_rows_to_words(tensor: QTensor, bits: int) -> NDArray[Any]:
    """The codes, with each row padded to whole int32 words."""
    codes: NDArray[Any] = tensor.codes
    if tensor.shape[1] * bits % 32 == 0:
        return codes
    return pack_bits(unpack_bits(codes.reshape(-1), bits, tensor.size).reshape(tensor.shape), bits, word_bytes=4)

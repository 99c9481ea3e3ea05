"""A model as a Hugging Face checkpoint: its config, and the tensors of the float model that it represents."""

from __future__ import annotations

import re
from pathlib import Path

from quantal.errors import QuantalError
from quantal.models.configs import Config, read_quantization_config
from quantal.models.loading import INDEX_SUFFIX
from quantal.models.model import Model
from quantal.models.safetensors_format import CONFIG_FILE, FORMAT_NAME

ONE_OF_SEVERAL_SHARDS = re.compile(r"-of-(?!0*1\.)\d+\.safetensors$")
# The quantization parameters of activations and of the key-value cache, which a float model does not have.
ACTIVATION_PARAMETER = re.compile(
    r"\.((input|output|k|v)_(scale|zero_point)|input_global_scale|input_scale_ub|scale_input|qscale_act)$"
    r"|[._]activation_scale$"
)
# Parameters that change a layer's result, and that no decoder has applied if they are still listed.
UNAPPLIED_PARAMETER = re.compile(
    r"\.(weight_(scale|scale_inv|zero_point|global_scale)|pre_quant_scale|(act|gelu\w*)\.scales)$"
)
# Entries of a quantization config that change the model in ways that the weights do not record.
TRANSFORM_KEYS = ("transform_config", "rotation", "adapter")


def get_model_directory(model: Model) -> Path:
    return model.path if model.path.is_dir() else model.path.parent


def is_checkpoint(model: Model) -> bool:
    return model.format == FORMAT_NAME and (get_model_directory(model) / CONFIG_FILE).is_file()


def read_config(model: Model) -> Config:
    """The config.json of `model`, which must be a complete checkpoint."""
    if not is_checkpoint(model):
        raise QuantalError(
            f"{str(model.path)!r} is not a Hugging Face checkpoint. "
            f"Pass a directory with {CONFIG_FILE} and .safetensors files."
        )
    names = [path.name.lower() for path in model.files.paths]
    if any(map(ONE_OF_SEVERAL_SHARDS.search, names)) and not any(name.endswith(INDEX_SUFFIX) for name in names):
        raise QuantalError(
            f"{str(model.path)!r} is one shard of a checkpoint. Pass a directory with all shards and their index."
        )
    return model.files.read_json(get_model_directory(model) / CONFIG_FILE)


def map_float_parameters(model: Model, config: Config) -> dict[str, str]:
    """For each parameter of the float model, the name of the stored tensor that it is decoded or copied from.

    Raises unless decoding these tensors applies the whole quantization config, since the output will not have it.
    """
    settings = read_quantization_config(config, get_model_directory(model), model.files)
    for name, problem in model.problems.items():
        raise QuantalError(f"Cannot read tensor {name!r}: {problem}")
    names = [name for name in model if not (settings and ACTIVATION_PARAMETER.search(name))]
    if settings and (cause := _find_unapplied_setting(model, names, settings)):
        raise QuantalError(
            f"{cause}, so its weights as floats would be a different model. Use the library that wrote it, or "
            "dequantize to a .safetensors file to get the stored weights."
        )
    sources: dict[str, str] = {}
    for name in names:
        if (other := sources.setdefault(model.records[name].origin or name, name)) != name:
            raise QuantalError(f"Tensors {other!r} and {name!r} are the same weight. Remove one of them.")
    return sources


def _find_unapplied_setting(model: Model, names: list[str], settings: Config) -> str | None:
    if key := next((key for key in TRANSFORM_KEYS if settings.get(key)), None):
        return f"Its weights were rotated or adapted ({key} in its quantization config)"
    if not model.params:
        return f"It is quantized with {settings['quant_method']}, which applies to none of its tensors as stored"
    origins = (model.records[name].origin or name for name in model.params)
    quantized_modules = {origin.removesuffix(".weight") for origin in origins if origin.endswith(".weight")}
    for name in names:
        is_extra = name.rpartition(".")[0] in quantized_modules and not name.endswith("bias")
        if name not in model.params and (is_extra or UNAPPLIED_PARAMETER.search(name)):
            return f"Its tensor {name!r} is a quantization parameter that Quantal does not apply"
    return None

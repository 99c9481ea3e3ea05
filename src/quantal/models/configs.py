"""A Hugging Face checkpoint's config.json, and its quantization config."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantal.models.files import FileSet
from quantal.models.safetensors_format import QUANTIZATION_CONFIG_FILES

type Config = dict[str, Any]

COMPRESSED_TENSORS = "compressed-tensors"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


def read_quantization_config(config: Config, directory: Path, files: FileSet) -> Config:
    """The quantization config from `config` or a file in `directory`, with `quant_method` set; or an empty dict."""
    sections = [section for section in (config, config.get("text_config")) if isinstance(section, dict)]
    candidates = [section.get(key) for section in sections for key in QUANTIZATION_KEYS]
    # MLX's own key overrides the config of a checkpoint that it was converted from.
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
        return {"quant_method": "mlx"} | mlx
    if settings := next((candidate for candidate in candidates if isinstance(candidate, dict) and candidate), None):
        return settings | {"quant_method": _infer_method(settings)}
    for path in (directory / name for name in QUANTIZATION_CONFIG_FILES):
        if path.is_file() and (settings := files.read_json(path)):
            settings = settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings
            return settings | {"quant_method": _infer_method(settings)}
    return {}


def _infer_method(settings: Config) -> str:
    """Older writers omit `quant_method`."""
    if method := settings.get("quant_method"):
        return str(method).lower()[:80]
    characteristic_keys = {"quant_algo": "modelopt", "load_in_8bit": "bitsandbytes", "desc_act": "gptq", "w_bit": "awq"}
    return next((method for key, method in characteristic_keys.items() if key in settings), "an unnamed method")


def parse_size(value: object) -> int:
    """A size in a config, which loaders also accept as 4.0 or "4"; 0 for anything else."""
    digits = re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip())
    return int(digits[1]) if digits else 0


def parse_flag(value: object, default: bool) -> bool:
    """A boolean in a config, which loaders also accept as 0, 1 or text."""
    return default if value is None else str(value).strip().lower() not in ("false", "0", "0.0", "no", "off", "f", "n")


def find_model_types(config: Config) -> Iterator[str]:
    """The `model_type` of a model and of each model nested in it."""
    pending = [config]
    while pending:
        section = pending.pop()
        pending += [value for value in section.values() if isinstance(value, dict)]
        if isinstance(model_type := section.get("model_type"), str):
            yield model_type


def get_declared_dtype(config: Config) -> str | None:
    """The dtype in which a checkpoint's model is loaded."""
    dtype = config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in ("bfloat16", "float16", "float32") else None


def create_float_config(config: Config, dtype: str | None) -> Config:
    """`config` without its quantization config, for the same model in `dtype`, or in the declared dtype if None."""
    result = {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}
    if isinstance(result.get("text_config"), dict):
        result["text_config"] = create_float_config(result["text_config"], dtype)
    return result | {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in result}

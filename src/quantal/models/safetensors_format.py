"""The names that the safetensors reader and writers share."""

from __future__ import annotations

FORMAT_NAME = "safetensors"
METADATA_KEY = "__metadata__"
DTYPES = {
    **{
        f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}

# The files of a Hugging Face checkpoint.
CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE = "config.json", "model.safetensors", "model.safetensors.index.json"
# Where ModelOpt, AutoGPTQ and AutoAWQ put a quantization config that config.json may lack.
QUANTIZATION_CONFIG_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

# The metadata of the files of `qt.save`.
VERSION_KEY, TENSORS_KEY = "quantal.version", "quantal.tensors"
VERSION = "1"

"""Which profiles describe the runtimes that are installed on this processor."""

import importlib.metadata
import platform
from pathlib import Path

IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_ARCHITECTURE = "_arm64" if IS_ARM else ""
_CPU_FLAGS = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
_ONNXRUNTIME_VARIANT = _ARCHITECTURE or ("" if "vnni" in _CPU_FLAGS else "_avx2")

# For each distribution, the profiles that are verified against each release.
VERIFIED_RELEASES = {
    "ai-edge-litert": {"2.5": ("litert_reference", f"xnnpack{_ARCHITECTURE}")},
    "onnxruntime": {"1.32": (f"onnxruntime{_ONNXRUNTIME_VARIANT}",)},
    "tflite-micro": {"0.dev20261023182759": ("tflite_micro",)},
    "torch": {} if IS_ARM else {"2.13": ("torch_2.13",), "2.14": ("torch",), "2.16": ("torch",)},
}
_DISTRIBUTIONS = {"litert": "ai-edge-litert", "xnnpack": "ai-edge-litert", "tflite": "tflite-micro"}


def get_release(distribution):
    """The first two parts of the installed version, or None."""
    found = next(iter(importlib.metadata.distributions(name=distribution)), None)
    return found and ".".join(found.version.split(".")[:2])


def get_distribution(runtime):
    family = runtime.partition("_")[0]
    return _DISTRIBUTIONS.get(family, family)


def find_installed_profile(runtime):
    """The variant of a bare profile name, such as xnnpack_arm64 for xnnpack, that is installed here, or None."""
    distribution = get_distribution(runtime)
    profiles = VERIFIED_RELEASES[distribution].get(get_release(distribution), ())
    return next((name for name in profiles if name.startswith(runtime)), None)

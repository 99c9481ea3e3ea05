"""What each runtime computes. docs/runtimes.md has the formulas side by side."""

from __future__ import annotations

from quantal.errors import QuantalError
from quantal.formulas.runtimes import acl, armnn, litert_reference, onnxruntime, tflite_micro, torch, xnnpack
from quantal.formulas.runtimes.profile import Profile

PROFILES: dict[str, Profile] = {
    profile.name: profile
    for profile in (
        *(module.PROFILE for module in (onnxruntime, torch, litert_reference, xnnpack, acl, armnn, tflite_micro)),
        onnxruntime.PROFILE_AVX2,
        onnxruntime.PROFILE_ARM64,
        torch.PROFILE_2_13,
        xnnpack.PROFILE_2_4,
        xnnpack.PROFILE_ARM64,
    )
}
# Names that pin a verified release whose formulas are still those of the latest.
RELEASE_ALIASES = {
    "litert_reference_2.5": "litert_reference",
    "onnxruntime_1.32": "onnxruntime",
    "torch_2.14": "torch",
    "torch_2.16": "torch",
    "xnnpack_2.5": "xnnpack",
}


def get_profile(runtime: object, rounding: object = None) -> Profile:
    """The profile that a call's `runtime=` names."""
    if str(runtime).lower() in ("litert", "tflite"):
        raise QuantalError(
            f"runtime={runtime!r} is ambiguous: it has two sets of kernels that round differently. "
            'Pass "xnnpack" for what its interpreter runs by default, '
            'or "litert_reference" for its reference kernels, as with OpResolverType.BUILTIN_REF.'
        )
    if not isinstance(runtime, str) or (name := RELEASE_ALIASES.get(runtime, runtime)) not in PROFILES:
        names = ", ".join(sorted([*PROFILES, *RELEASE_ALIASES]))
        raise QuantalError(f"runtime={runtime!r:.80} has no profile. Use one of {names}.")
    if rounding is not None:
        raise QuantalError(
            f"runtime={runtime!r} has its own rounding rules, so it excludes rounding={rounding!r}. Omit one of them."
        )
    return PROFILES[name]

"""The SQNR gain of method="mse" on a real model's Linear weights, measured in NumPy. Run with -s to print it."""

import numpy as np
import pytest

import quantal as qt

from support import import_peer, require


def compute_group_errors(groups, scale):
    scale = scale.reshape(-1, 1)
    errors = np.rint(groups / scale).clip(-8, 7) * scale - groups
    return np.einsum("ij,ij->i", errors, errors, dtype=np.float64)


@pytest.mark.slow
def test_mse_on_smollm2_in_groups_of_64():
    try:
        path = import_peer("huggingface_hub", "hub").hf_hub_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"
        )
    except OSError as error:
        require(False, "hub", f"SmolLM2 cannot be downloaded: {error}")
    model, sqnr = qt.load(path), []
    for weight in (model[name] for name in model if name.endswith("_proj.weight")):
        groups = weight.astype(np.float32).reshape(-1, 64)
        conventional = compute_group_errors(groups, abs(groups).max(axis=1) / np.float32(7.5))
        options = {"block": (1, 64), "symmetric": True, "scale_dtype": "bfloat16"}
        minmax, searched = (
            compute_group_errors(groups, qt.calibrate(weight, "int4", method=method, **options).scale)
            for method in ("minmax", "mse")
        )
        assert (searched <= minmax).all()
        signal = np.einsum("ij,ij", groups, groups, dtype=np.float64)
        sqnr.append([10 * np.log10(signal / errors.sum()) for errors in (minmax, conventional, searched)])

    minmax, conventional, searched = np.median(sqnr, axis=0)
    print(
        f"Median SQNR of {len(sqnr)} weights: minmax {minmax:.2f}, max / 7.5 {conventional:.2f}, mse {searched:.2f} dB"
    )
    assert len(sqnr) == 210 and searched >= conventional + 0.6

"""The profiles of the window layers are bit-identical on every device, and their kernels compile for CUDA."""

import numpy as np
import pytest

import quantal as qt
from quantal.backends.gpu.builder import KernelSignature
from quantal.backends.gpu.dialects import CUDA
from quantal.dispatch import Lowering

from support import assert_same, import_peer

PARAMS = qt.QParams("uint8", 0.05, 120)
PROBABILITIES = qt.QParams("uint8", 1 / 256)
CALLS = {
    "max_pool2d": (qt.max_pool2d, {"window": 3, "stride": 2, "padding": "same", "to": PARAMS}),
    "avg_pool2d": (qt.avg_pool2d, {"window": (2, 5), "stride": 1, "padding": "same", "to": PARAMS}),
    "mean": (qt.mean, {"to": qt.QParams("uint8", 0.01, 7)}),
    "softmax": (qt.softmax, {"to": PROBABILITIES}),
    "softmax_strided": (qt.softmax, {"axis": 1, "to": PROBABILITIES}),
    "resize": (qt.resize, {"size": (13, 20), "half_pixel_centers": True, "to": PARAMS}),
}
PROFILES = ("litert_reference", "xnnpack", "xnnpack_arm64", "onnxruntime", "onnxruntime_arm64")


@pytest.fixture
def image(rng):
    return qt.QTensor(rng.integers(0, 256, (2, 9, 11, 48), np.uint8), PARAMS)


@pytest.mark.parametrize("runtime", PROFILES)
@pytest.mark.parametrize("name", CALLS)
def test_profile_gives_the_same_bytes_on_the_device_as_per_image_on_the_cpu(name, runtime, image, device):
    operator, options = CALLS[name]
    expected = np.concatenate([operator(image[i : i + 1], runtime=runtime, **options).codes for i in range(2)])
    assert_same(operator(image, runtime=runtime, device=device, **options).codes, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_nvrtc_compiles_the_kernels_without_a_gpu(name, image, monkeypatch):
    import_peer("cuda.core")
    from quantal.backends.gpu.cuda import compile_cubin
    from quantal.backends.gpu.templates import row_reduction, window

    (operator, options), templates = CALLS[name], []
    monkeypatch.setattr(Lowering, "launch_template", lambda _, template, *slots: templates.append(template))
    qt.plan(operator, image, runtime="litert_reference", **options)

    assert templates
    for template in templates:
        generator = {"window": window, "row_reduction": row_reduction}[template.kind]
        kernel = generator.build_kernel(template, KernelSignature(CUDA, (16, 16), (0, 0), is_aligned=True))
        assert compile_cubin(kernel.source, "90").startswith(b"\x7fELF")

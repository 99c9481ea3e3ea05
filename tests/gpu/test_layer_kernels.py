"""The GPU kernels that large matmul and conv2d calls select. tests/layers covers those of small calls."""

from typing import NamedTuple

import numpy as np
import pytest

import quantal as qt
from quantal.backends.base import Backend, Status
from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES
from quantal.backends.gpu.builder import KernelSignature
from quantal.backends.gpu.dialects import CUDA
from quantal.backends.gpu.templates import convolution, weight_packing
from quantal.backends.gpu.templates.convolution import schedule
from quantal.engine.devices import select_backend

from convolution_oracle import compute_saturation_errors, convolve, generate_operand, rescale_by_default
from support import assert_same, import_peer, require


class Layer(NamedTuple):
    shape: tuple  # NHWC.
    weights_shape: tuple
    options: dict
    input_dtype: str = "int8"
    weights_dtype: str = "int8"
    is_symmetric: bool = True
    layout: str = "NHWC"

    def generate_operands(self, rng):
        x = generate_operand(rng, self.input_dtype, self.shape)
        weights = generate_operand(rng, self.weights_dtype, self.weights_shape, 0, self.is_symmetric)
        return x, weights, rng.integers(-(10**5), 10**5, self.weights_shape[0], np.int32)

    def run_plan(self, x, weights, bias, **options):
        """Return the codes of the result as NHWC."""
        tensors = x.to_tensor(), weights.to_tensor()
        if self.layout == "NCHW":
            tensors = [qt.QTensor(t.codes.transpose(0, 3, 1, 2).copy(), t.params) for t in (x, weights)]
        codes = qt.plan(qt.conv2d, *tensors, bias, layout=self.layout, **self.options, **options)().codes
        return codes.transpose(0, 2, 3, 1) if self.layout == "NCHW" else codes


PADDED = {"padding": ((1, 2), (2, 1))}
LAYERS = {
    "pointwise": Layer((1, 3, 67, 1168), (300, 1, 1, 1168), {}),
    "padded": Layer((2, 11, 13, 48), (136, 3, 3, 48), PADDED, "uint8"),
    "depthwise": Layer((2, 9, 11, 24), (24, 3, 3, 1), PADDED | {"groups": 24}, is_symmetric=False),
    "one-step": Layer((1, 15, 19, 16), (40, 1, 1, 16), {}),
    "long-window": Layer((1, 12, 13, 128), (160, 3, 3, 128), PADDED),
    "asymmetric": Layer((2, 11, 13, 32), (72, 3, 3, 32), PADDED, "uint8", "uint8", is_symmetric=False),
    "asymmetric-odd": Layer((1, 1, 150, 333), (35, 1, 1, 333), {}, is_symmetric=False),
    "three-channels": Layer((2, 23, 21, 3), (32, 7, 7, 3), PADDED | {"stride": (2, 2)}),
    "words": Layer((1, 14, 15, 20), (70, 2, 3, 20), PADDED | {"dilation": (2, 3)}, "uint8", "int4", False),
    "grouped": Layer((2, 9, 9, 96), (72, 3, 3, 32), PADDED | {"groups": 3}, weights_dtype="uint8"),
    "planar": Layer((2, 11, 13, 24), (130, 3, 3, 24), PADDED, layout="NCHW"),
    "planar-pointwise": Layer((3, 7, 9, 80), (48, 1, 1, 80), {}, layout="NCHW"),
    "planar-depthwise": Layer((2, 9, 11, 6), (12, 3, 3, 1), PADDED | {"groups": 6}, layout="NCHW"),
    "int16": Layer((1, 9, 11, 24), (68, 3, 3, 24), PADDED, "int16", is_symmetric=False),
    "huge-stride": Layer((1, 2, 2, 16), (8, 2, 2, 16), {"stride": (1, 2**31 - 1)}),
}
LAYER_PARAMETERS = [pytest.param(name, marks=[pytest.mark.slow] * (index > 2)) for index, name in enumerate(LAYERS)]


@pytest.fixture(autouse=True)
def specialize_small_layers(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_SPECIALIZED_PRODUCT_COUNT", 0)
    monkeypatch.setattr(schedule, "MIN_TILE_COUNT", 0)
    monkeypatch.setattr(schedule, "USES_TENSOR_CORES", True)


@pytest.fixture(params=["default", "small-tiles", "mma", "mma-small-tiles", "dp4a"])
def device_variant(request, gpu, monkeypatch):
    """A device that generates its own kernels, or those of an older CUDA device."""
    if request.param != "default" and not gpu.startswith("cuda"):
        pytest.skip(f"Only CUDA has the variant {request.param}")
    if request.param.endswith("small-tiles"):
        monkeypatch.setattr(schedule, "MIN_TILE_COUNT", 2**31)
    if limit := {"mma": 80, "mma-small-tiles": 80, "dp4a": 75}.get(request.param):
        backend, _ = select_backend([], gpu)
        require(backend.dialect.compute_capability >= limit, "tensor-cores", f"{gpu} is older than sm_{limit}")
        monkeypatch.setattr(backend, "dialect", backend.dialect._replace(compute_capability=limit))
    return gpu


@pytest.mark.parametrize("name", LAYER_PARAMETERS)
def test_specialized_kernels_equal_the_definition(name, device_variant, rng):
    layer = LAYERS[name]
    x, weights, bias = layer.generate_operands(rng)
    expected = convolve(x.center_codes(), weights.center_codes(), **layer.options) + bias

    actual = layer.run_plan(x, weights, bias, to="accumulator", device=device_variant)

    assert_same(actual, expected.astype(np.int64 if layer.input_dtype == "int16" else np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointwise", "depthwise", "planar"])
def test_specialized_kernels_rescale(name, device_variant, rng):
    layer = LAYERS[name]
    x, weights, bias = layer.generate_operands(rng)
    sums, scales = (
        convolve(x.center_codes(), weights.center_codes(), **layer.options) + bias,
        x.params.scale * weights.params.scale,
    )
    to = qt.QParams("int8", np.std(sums * scales) / 50, -3)

    assert_same(layer.run_plan(x, weights, bias, to=to, device=device_variant), rescale_by_default(sums, scales, to))


@pytest.mark.slow
def test_specialized_kernels_saturate_pairs(gpu, rng):
    layer = LAYERS["padded"]
    x, weights, bias = layer.generate_operands(rng)
    errors = compute_saturation_errors(x, weights, **layer.options)
    expected = convolve(x.center_codes(), weights.center_codes(), **layer.options) + bias + errors

    actual = layer.run_plan(x, weights, bias, to="accumulator", runtime="onnxruntime_avx2", device=gpu)

    assert errors.any()
    assert_same(actual, expected.astype(np.int32))


@pytest.mark.slow
def test_batched_weights_with_zero_points_for_each_row(device_variant, rng):
    a, b = generate_operand(rng, "uint8", (2, 3, 70, 96), 2), generate_operand(rng, "int8", (3, 96, 44), 2, True)

    sums = qt.plan(qt.matmul, a.to_tensor(), b.to_tensor(), to="accumulator", device=device_variant)()

    assert_same(sums.codes, (a.center_codes() @ b.center_codes()).astype(np.int32))


@pytest.mark.parametrize("start", [0, pytest.param(1, marks=pytest.mark.slow)], ids=["aligned", "unaligned"])
def test_device_arrays_stay_on_the_device(start, library_with_views, rng):
    library = library_with_views
    a, b = rng.integers(-128, 128, (70, 112), np.int8), rng.integers(-128, 128, (96, 40), np.int8)
    step = qt.plan(qt.matmul, library.from_numpy(a)[:, start : start + 96], library.from_numpy(b))

    assert_same(library.to_numpy(step()), a[:, start : start + 96].astype(np.int32) @ b.astype(np.int32))


def test_setup_launches_replace_the_uploaded_weights(gpu, rng):
    a, b = rng.integers(-128, 128, (70, 96), np.int8), rng.integers(-128, 128, (96, 40), np.int8)
    step = qt.plan(qt.matmul, a, b, out=np.empty((70, 40), np.int32), device=gpu)
    step()

    b[...] = b[::-1]
    assert not any(launch() for launch in step.setup_launches)

    assert_same(step(), a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize(
    "architecture, name, instruction",
    [
        (90, "pointwise", "wgmma.mma_async"),
        pytest.param(80, "asymmetric", "mma.sync", marks=pytest.mark.slow),
        pytest.param(75, "three-channels", "dp4a", marks=pytest.mark.slow),
        pytest.param(90, "int16", "dp2a", marks=pytest.mark.slow),
    ],
)
def test_nvrtc_compiles_the_layer_kernels_without_a_gpu(architecture, name, instruction, rng, monkeypatch):
    import_peer("cuda.core")
    from quantal.backends.gpu.cuda import compile_cubin

    sources, dialect = [], CUDA._replace(compute_capability=architecture)

    def record_source(backend, template, layouts):
        value_sizes = tuple(0 if layout.shape else layout.dtype.size for layout in layouts)
        signature = KernelSignature(dialect, (MAX_ACCESS_BYTES,) * len(layouts), value_sizes, True)
        generator = convolution if template.kind == "convolution" else weight_packing
        sources.append(generator.build_kernel(template, signature).source)
        return lambda *arrays: Status.DONE

    monkeypatch.setattr(Backend, "bind_template", record_source)
    LAYERS[name].run_plan(*LAYERS[name].generate_operands(rng), to=qt.QParams("int8", 0.3))

    assert instruction in sources[-1]
    for source in sources:
        assert compile_cubin(source, str(architecture)).startswith(b"\x7fELF")

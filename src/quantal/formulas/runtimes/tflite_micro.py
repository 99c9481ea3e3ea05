"""TensorFlow Lite for Microcontrollers, with the portable kernels of its Python wheel."""

from __future__ import annotations

from quantal.dtypes import INT4, INT8, INT16, INT64, UINT8
from quantal.formulas.runtimes import litert_reference
from quantal.formulas.runtimes.profile import CONVOLUTIONS, LAYER_OPERATORS, LayerSpec, Profile

_SHARED_OPERATORS = ("quantize", "dequantize", "requantize", "multiply", "add", "subtract", "leaky_relu", "hard_swish")

PROFILE = Profile(
    "tflite_micro",
    [
        spec._replace(
            constraints=tuple(c.restrict(excluded=UINT8, granularity="tensor") for c in spec.constraints),
        )
        for spec in litert_reference.PROFILE.kernels
        if spec.operator in _SHARED_OPERATORS and all(c.dtypes != (UINT8,) for c in spec.constraints)
    ],
    [
        LayerSpec(LAYER_OPERATORS, INT8, (INT8,), "double", "float64"),
        LayerSpec(CONVOLUTIONS, INT8, (INT4,), "double", "float64"),
        LayerSpec(("matmul",), INT8, (INT4,), "double", "float64", allows_per_channel=False),
        LayerSpec(LAYER_OPERATORS, INT16, (INT8,), "single_16bit", "float64", INT64),
        LayerSpec(("conv2d", "matmul"), INT16, (INT8,), "double", "float64"),
    ],
)

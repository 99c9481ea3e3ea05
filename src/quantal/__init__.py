"""Exact, fast quantized tensors on CPU vector units and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantal import integrations
from quantal.dispatch.plan import Plan, plan
from quantal.engine.threads import set_threads
from quantal.errors import OutOfMemoryError, OutOfRangeError, QuantalError
from quantal.ops.arithmetic import add, multiply, subtract
from quantal.ops.convert import dequantize, quantize, requantization_params, requantize
from quantal.ops.functions import (
    clip,
    erf,
    exp,
    gelu,
    hard_swish,
    leaky_relu,
    logistic,
    maximum,
    minimum,
    relu,
    relu6,
    silu,
    sqrt,
    tanh,
    where,
)
from quantal.ops.fuse import fuse
from quantal.params import BlockFormat, QParams
from quantal.spec import Spec
from quantal.tensor import QTensor

__version__ = "0.2.0"

# These names are imported on first use, which keeps `import quantal` fast.
if TYPE_CHECKING:
    from quantal.analysis.error_metrics import ErrorFigures, error
    from quantal.analysis.probe_inputs import tie_inputs
    from quantal.analysis.runtime_identification import Identification, identify
    from quantal.calibration import calibrate, calibrate_global_scale
    from quantal.calibration.dynamic import quantize_dynamic
    from quantal.executor import Session, TensorComparison, Trace, VerificationReport
    from quantal.formulas.fixed_point import FixedPoint
    from quantal.model_graph import Node
    from quantal.models import Model, load, save
    from quantal.ops.convolution import conv2d
    from quantal.ops.fake_quantization import fake_quantize
    from quantal.ops.layout import concatenate, pad
    from quantal.ops.matmul import matmul
    from quantal.ops.pooling import avg_pool2d, max_pool2d, mean
    from quantal.ops.rescale import fixed_point, rescale
    from quantal.ops.resize import resize
    from quantal.ops.softmax import softmax
else:
    _LAZY_NAMES = {
        "analysis.error_metrics": ["ErrorFigures", "error"],
        "analysis.probe_inputs": ["tie_inputs"],
        "analysis.runtime_identification": ["Identification", "identify"],
        "calibration": ["calibrate", "calibrate_global_scale"],
        "calibration.dynamic": ["quantize_dynamic"],
        "executor": ["Session", "TensorComparison", "Trace", "VerificationReport"],
        "formulas.fixed_point": ["FixedPoint"],
        "model_graph": ["Node"],
        "models": ["Model", "load", "save"],
        "ops.convolution": ["conv2d"],
        "ops.fake_quantization": ["fake_quantize"],
        "ops.layout": ["concatenate", "pad"],
        "ops.matmul": ["matmul"],
        "ops.pooling": ["avg_pool2d", "max_pool2d", "mean"],
        "ops.rescale": ["fixed_point", "rescale"],
        "ops.resize": ["resize"],
        "ops.softmax": ["softmax"],
    }

    # Type checkers must not see this function, or they would accept any attribute.
    def __getattr__(name: str) -> Any:
        for module_name, names in _LAZY_NAMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"quantal.{module_name}"), name)
                integrations.enable_compilation(name, value)
                return value
        raise AttributeError(f"module 'quantal' has no attribute {name!r}")


__all__ = [
    "BlockFormat",
    "ErrorFigures",
    "FixedPoint",
    "Identification",
    "Model",
    "Node",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Plan",
    "QParams",
    "QTensor",
    "QuantalError",
    "Session",
    "Spec",
    "TensorComparison",
    "Trace",
    "VerificationReport",
    "add",
    "avg_pool2d",
    "calibrate",
    "calibrate_global_scale",
    "clip",
    "concatenate",
    "conv2d",
    "dequantize",
    "erf",
    "error",
    "exp",
    "fake_quantize",
    "fixed_point",
    "fuse",
    "gelu",
    "hard_swish",
    "identify",
    "leaky_relu",
    "load",
    "logistic",
    "matmul",
    "max_pool2d",
    "maximum",
    "mean",
    "minimum",
    "multiply",
    "pad",
    "plan",
    "quantize",
    "quantize_dynamic",
    "relu",
    "relu6",
    "requantization_params",
    "requantize",
    "rescale",
    "resize",
    "save",
    "set_threads",
    "silu",
    "softmax",
    "sqrt",
    "subtract",
    "tanh",
    "tie_inputs",
    "where",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

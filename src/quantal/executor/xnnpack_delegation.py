"""The conditions under which LiteRT gives an 8-bit node to XNNPACK."""

from __future__ import annotations

import numpy as np

from quantal.errors import QuantalError
from quantal.executor.steps import StepBuilder
from quantal.params import QParams

_MAX_RANK = 6
# The operators whose 8-bit kernels differ between XNNPACK and LiteRT, and the inputs that XNNPACK needs stored.
_OPERATORS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MEAN", "RESIZE_BILINEAR"), slice(1, None)),
    **dict.fromkeys(("ADD", "BATCH_MATMUL", "LEAKY_RELU", "LOGISTIC", "MUL", "QUANTIZE", "SUB", "TANH"), slice(0)),
}


def check_delegation(builder: StepBuilder) -> None:
    """Reject an 8-bit node for which LiteRT runs its builtin kernel, whose bytes depend on the shapes."""
    node = builder.node
    if node.op not in _OPERATORS or builder.get_spec(node.outputs[0]).dtype not in ("int8", "uint8"):
        return
    if reason := _find_rejection_reason(builder):
        raise QuantalError(
            f"It {reason}, so XNNPACK does not run it, and the kernel that LiteRT runs instead is not verified. "
            'Pass runtime="litert_reference".'
        )


def _find_rejection_reason(builder: StepBuilder) -> str | None:
    model, node = builder.model, builder.node
    specs = {name: builder.get_spec(name) for name in (*node.inputs, *node.outputs) if name}
    if max(len(spec.shape) for spec in specs.values()) > _MAX_RANK:
        return f"has more than {_MAX_RANK} axes"
    if computed := [name for name in node.inputs[_OPERATORS[node.op]] if name and name not in model]:
        return f"reads {computed[0]!r:.80}, which is not a stored constant"
    if node.op.endswith("CONV_2D") and not node.get_input(2):
        return "has no bias"
    if node.op == "DEPTHWISE_CONV_2D" and node.attributes["depth_multiplier"] <= 0:
        return f"has depth_multiplier={node.attributes['depth_multiplier']}"
    for name, spec in specs.items():
        if not isinstance(spec.params, QParams):
            continue
        if (axis := model.graph.get_declared_axis(name)) is None:
            return f"reads {name!r:.80}, which has no scale"
        if axis and (spec.dtype == "uint8" or name not in model):
            return f"has quantized_dimension={axis} for {name!r:.80}"
        if spec.dtype != "int32" and spec.params.scale.min() < np.finfo(np.float32).smallest_normal:
            return f"has a scale of {spec.params.scale.min()!s} for {name!r:.80}"
    return None

"""The gradient of `fake_quantize` outside torch.compile. It keeps the QParams, which a custom operator cannot take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from quantal.errors import QuantalError
from quantal.ops.fake_quantization import compute_gradient, fake_quantize
from quantal.params import QParams

if TYPE_CHECKING:
    torch: Any
else:
    import torch


class FakeQuantizeFunction(torch.autograd.Function):  # type: ignore[misc]
    @classmethod
    def run(cls, x: Any, params: QParams, rounding: Any, runtime: Any, device: Any, out: Any) -> Any:
        if out is not None:
            raise QuantalError("x requires a gradient, which cannot flow through out=. Omit out=, or pass x.detach().")
        return cls.apply(x, params, rounding, runtime, device)

    @staticmethod
    def forward(context: Any, x: Any, params: QParams, rounding: Any, runtime: Any, device: Any) -> Any:
        context.save_for_backward(x)
        context.save_for_forward(x)
        context.options = params, rounding, runtime
        return fake_quantize(x, params, rounding=rounding, runtime=runtime, device=device)

    @staticmethod
    def jvp(context: Any, tangent: Any, *_: None) -> Any:
        return compute_gradient(tangent, *context.saved_tensors, *context.options)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (x,) = context.saved_tensors
        if gradient.requires_grad:  # A second derivative needs this product in the graph.
            return gradient * compute_gradient(torch.ones_like(x), x, *context.options), None, None, None, None
        return compute_gradient(gradient, x, *context.options), None, None, None, None

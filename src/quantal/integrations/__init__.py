"""Connections to other libraries. Importing this package imports none of them.

When torch.compile reaches a function that has the attribute `_torchdynamo_inline`, it traces that attribute's function
instead. The replacements call a custom operator or end the graph, and cost other callers nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from quantal.dispatch.inline_cache import run_binary, run_elementwise, run_unary
from quantal.dispatch.plan import Plan, plan
from quantal.ops.convert import dequantize, quantize
from quantal.ops.fuse import run_fused
from quantal.params import QParams
from quantal.tensor import QTensor

_COMPILED_NAMES = ("quantize", "dequantize", "quantize_dynamic", "fake_quantize", "run_fused")
_UNTRACEABLE_METHODS = ("__new__", "__init__", "__call__", "__getitem__", "transpose", "reshape", "run", "trace")
_UNTRACEABLE_CLASSES = ("Plan", "QParams", "QTensor", "Session")


class _FunctionAttributes(dict[str, Any]):
    """Hides the replacement from `functools.wraps`. With a copy of it, torch.compile would skip a user's wrapper."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name != "_torchdynamo_inline")

    def keys(self) -> Any:
        return list(self)


def enable_compilation(name: str, value: Any) -> None:
    """Make torch.compile call the custom operator of the function or class `name`, or else run it outside the graph."""

    def call_operator(*args: Any, **kwargs: Any) -> Any:
        from quantal.integrations.pytorch import tracing

        return getattr(tracing, name)(*args, **kwargs)

    def call_outside_graph(*args: Any, **kwargs: Any) -> Any:
        from quantal.integrations.pytorch import tracing

        return tracing.run_eagerly(value, args, kwargs)

    if not isinstance(value, type):
        value.__dict__ = _FunctionAttributes(vars(value))
        value._torchdynamo_inline = call_operator if name in _COMPILED_NAMES else call_outside_graph
    elif name in _UNTRACEABLE_CLASSES:
        for method_name in vars(value).keys() & _UNTRACEABLE_METHODS:
            enable_compilation(method_name, getattr(value, method_name))


# The activations are traced inside fused functions. Elsewhere they end the graph at the dispatcher.
for _value in (quantize, dequantize, run_fused, run_unary, run_binary, run_elementwise, plan, Plan, QParams, QTensor):
    enable_compilation(_value.__name__, _value)

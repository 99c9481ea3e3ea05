"""Reverse-mode differentiation of the tape of a fused function. Subgradients are chosen as in PyTorch."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from quantal.dispatch.tracing import Formula, Tape, TracedValue
from quantal.ops import functions as f
from quantal.ops.fake_quantization import compute_fused_mask, compute_fused_value

# Takes the gradient g of a step's result y, then y, the operands and the options. Returns each operand's gradient.
type Rule = Callable[..., tuple[Any, ...]]

_RULES: dict[Formula, Rule | None] = {}  # None for a formula that is piecewise constant.


def _add_rule(function: Callable[..., Any], operand_count: int, rule: Rule | None) -> None:
    """Register `rule` for the formula that `function` records."""
    tape = Tape()
    step: Any = tape.steps[function(*map(tape.trace_operand, range(operand_count))).index]
    _RULES[step[0]] = rule


def _split_maximum(g: Any, a: Any, b: Any) -> tuple[Any, Any]:
    shared = f.where(a == b, g / 2, g)
    return f.where(a < b, 0, shared), f.where(a > b, 0, shared)


def _differentiate_clip(g: Any, y: Any, x: Any, low: Any, high: Any) -> tuple[Any, ...]:
    maximum_gradient, high_gradient = _split_maximum(g, high, f.maximum(x, low))
    return *_split_maximum(maximum_gradient, x, low), high_gradient


def _differentiate_power(g: Any, y: Any, x: Any, *, exponent: float) -> tuple[Any]:
    return (g * exponent * (x ** (exponent - 1) if exponent > 0 else y / x) if exponent else 0,)


def _differentiate_gelu(g: Any, y: Any, x: Any, approximate: str = "none") -> tuple[Any]:
    if approximate == "none":
        return (g * (0.5 + 0.5 * f.erf(x * math.sqrt(0.5)) + x * f.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),)
    factor = math.sqrt(2 / math.pi)
    t = f.tanh(factor * (x + 0.044715 * x**3))
    return (g * 0.5 * (1 + t + x * (1 - t * t) * factor * (1 + 3 * 0.044715 * x * x)),)


def _differentiate_fake_quantize(g: Any, y: Any, x: Any, params: Any, **options: Any) -> tuple[Any, ...]:
    return g * x.tape.record(compute_fused_mask, (x, params), (), tuple(options.items())), 0


_RULES |= {compute_fused_value: _differentiate_fake_quantize, compute_fused_mask: None}
for _name in ("floordiv", "and_", "or_", "xor", "lt", "le", "eq", "ne"):
    _add_rule(getattr(operator, _name), 2, None)
_add_rule(operator.invert, 1, None)
_add_rule(operator.pos, 1, lambda g, y, x: (g,))
_add_rule(operator.neg, 1, lambda g, y, x: (-g,))
_add_rule(operator.abs, 1, lambda g, y, x: (g * ((x > 0) - (x < 0)),))
_add_rule(operator.add, 2, lambda g, y, a, b: (g, g))
_add_rule(operator.sub, 2, lambda g, y, a, b: (g, -g))
_add_rule(operator.mul, 2, lambda g, y, a, b: (g * b, g * a))
_add_rule(operator.truediv, 2, lambda g, y, a, b: (g / b, -g * (y / b)))
_add_rule(operator.mod, 2, lambda g, y, a, b: (g, -g * (a // b)))
_add_rule(lambda x: x**2, 1, _differentiate_power)
_add_rule(f.relu, 1, lambda g, y, x: (f.where(x > 0, g, 0),))
_add_rule(f.relu6, 1, lambda g, y, x: (f.where((x > 0) & (x < 6), g, 0),))
_add_rule(f.leaky_relu, 2, lambda g, y, x, alpha=0.01: (f.where(x > 0, g, g * alpha), f.where(x > 0, 0, g * x)))
_add_rule(f.hard_swish, 1, lambda g, y, x: (f.where(x <= -3, 0, f.where(x < 3, g * (x / 3 + 0.5), g)),))
_add_rule(f.logistic, 1, lambda g, y, x: (g * (1 - y) * y,))
_add_rule(f.tanh, 1, lambda g, y, x: (g * (1 - y * y),))
_add_rule(f.silu, 1, lambda g, y, x: (g * f.logistic(x) * (1 + x - y),))
_add_rule(f.gelu, 1, _differentiate_gelu)
_add_rule(f.exp, 1, lambda g, y, x: (g * y,))
_add_rule(f.erf, 1, lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * f.exp(-x * x),))
_add_rule(f.sqrt, 1, lambda g, y, x: (g / (2 * y),))
_add_rule(f.where, 3, lambda g, y, condition, *_: (0, f.where(condition, g, 0), f.where(condition, 0, g)))
_add_rule(f.maximum, 2, lambda g, y, a, b: _split_maximum(g, a, b))
_add_rule(f.minimum, 2, lambda g, y, a, b: _split_maximum(g, b, a))
_add_rule(f.clip, 3, _differentiate_clip)


def record_gradient(result: TracedValue, x: TracedValue, result_gradient: TracedValue) -> TracedValue:
    """Append the steps that compute the gradient for `x` from that for `result`, before any sum over broadcast axes."""
    tape, gradients = result.tape, {result.index: result_gradient}
    values = [TracedValue() for _ in range(result.index + 1)]
    dependent_steps = {x.index}
    for index, (value, step) in enumerate(zip(values, tape.steps, strict=False)):
        value.tape, value.index = tape, index
        if not isinstance(step, int) and _RULES[step[0]] and not dependent_steps.isdisjoint(step[1]):
            dependent_steps.add(index)
    for index in sorted(dependent_steps, reverse=True):
        if isinstance(step := tape.steps[index], int) or index not in gradients or not (rule := _RULES[step[0]]):
            continue
        formula, indices, keywords, options = step
        split = len(indices) - len(keywords)
        by_keyword = dict(zip(keywords, indices[split:], strict=True))
        operands = inspect.signature(formula).bind_partial(*indices[:split], **by_keyword).args
        terms = rule(gradients[index], values[index], *[values[operand] for operand in operands], **dict(options))
        for operand, term in zip(operands, terms, strict=False):
            if operand in dependent_steps and type(term) is TracedValue:
                gradients[operand] = gradients[operand] + term if operand in gradients else term
    return gradients[x.index] if x.index in gradients else tape.trace_operand(0)

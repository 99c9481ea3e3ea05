"""Decorators that connect a public function to its operator, so that `qt.plan` accepts it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from quantal.dispatch.call import Call, Operator
from quantal.dispatch.dispatcher import run_call
from quantal.dispatch.inline_cache import run_elementwise

_get_signature = functools.cache(inspect.signature)


def bind_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The value of each parameter of `function` by name, defaults included, in the order of its signature."""
    bound = _get_signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def operator_function[**P](build_call: Callable[P, Call]) -> Callable[P, Any]:
    """Turn a function that returns a `Call` into one that runs it."""

    @functools.wraps(build_call)
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        call = build_call(*args, **kwargs)
        operator, inputs, to, out, _ = call
        return run_elementwise(operator, inputs, to, out) if operator.is_elementwise else run_call(call)

    signature = inspect.signature(build_call).replace(return_annotation="QTensor | Array")
    vars(function).update(build_call=build_call, __signature__=signature)
    return function


def forwards_to[F: Callable[..., Any]](operator: Operator) -> Callable[[F], F]:
    """Mark a function that runs `operator` itself, which saves a small call 0.5 µs.

    Apart from `to` and `out`, its positional parameters must be the inputs and its keyword-only ones the options.
    """

    def decorate(function: F) -> F:
        def build_call(*args: Any, **kwargs: Any) -> Call:
            arguments = bind_arguments(function, args, kwargs)
            inputs = tuple(arguments.pop(name) for name in input_names)
            to, out = arguments.pop("to"), arguments.pop("out")
            return Call(operator.with_options(**arguments), inputs, to, out, len(inputs))

        code = function.__code__
        input_names = [name for name in code.co_varnames[: code.co_argcount] if name != "to"]
        vars(function)["build_call"] = build_call
        return function

    return decorate

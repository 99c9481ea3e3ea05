"""Formulas over real values as operators: the user's, and the built-in ones."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, cast, overload

import numpy as np

from quantal.caches import BoundedCache
from quantal.dispatch.call import NUMBERS, Call, Operator
from quantal.dispatch.elementwise import create_elementwise_operator
from quantal.dispatch.inline_cache import run_binary, run_elementwise, run_unary
from quantal.dispatch.tracing import (
    SUPPORTED_OPERATIONS,
    Formula,
    Step,
    Tape,
    TracedValue,
    evaluate_formula,
    replay_tape,
)
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor, decode, encode
from quantal.graph.expr import Expr, Rounding
from quantal.operator_types import ElementwiseFunction, UnaryFunction, complete_docstring
from quantal.tensor import QTensor

_MAX_STEP_COUNT = 4096
_NON_TENSOR_TYPES = (np.generic, np.dtype, type)  # They have a `shape` attribute too.
_OPTION_TYPES = (*NUMBERS, str, np.generic)
_DATA_TYPES = {np.ndarray, QTensor}
_NO_OPTIONS = None, None, None
_COMMON_OPTIONS = {
    "to": "QParams | PlainType",
    "rounding": "Rounding | None",
    "runtime": "str | None",
    "device": "str | None",
    "out": "Array | None",
}
_fused_operators: BoundedCache[tuple[Operator, bool]] = BoundedCache(512)  # By tape.


def fuse(function: Callable[..., Any]) -> ElementwiseFunction:
    """Make a formula over real values an operator that takes one pass over memory.

    The function is traced on every call, so the variables that it captures are never stale. If it calls
    `fake_quantize`, its float result has a gradient for PyTorch tensors.

    Args:
        function: The formula. Its positional arguments and its tensors arrive as float32 values. Other keyword
            arguments arrive unchanged, except those of every operator, such as `to` and `out`.

    Returns:
        The operator.

    Raises:
        QuantalError: If `function` is not callable. A call raises it if the formula cannot be traced.

    >>> import quantal as qt
    >>> @fuse
    ... def gate(a, b):
    ...     return qt.relu(a * b) + a
    >>> gate([1, 2], [3, -4], to=qt.QParams("int8", scale=0.5)).codes.tolist()
    [8, 4]
    """
    if not callable(function):
        raise QuantalError(f"Got {function!r:.80} to fuse. Pass a function.")
    name = getattr(function, "__name__", "a fused function")

    def build_call(*inputs: Any, to: Any = None, out: Any = None, **keywords: Any) -> Call:
        options = {option: keywords.pop(option) for option in _COMMON_OPTIONS if option in keywords}
        tape = Tape()
        operator, _ = _find_operator(name, _record_call(tape, function, name, inputs, keywords))
        return Call(operator.with_options(**options), tuple(tape.inputs), to, out)

    @functools.wraps(function)
    def fused(
        *inputs: Any,
        to: Any = None,
        rounding: Rounding | None = None,
        runtime: str | None = None,
        device: str | None = None,
        out: Any = None,
        **keywords: Any,
    ) -> Any:
        for value in (*inputs, *keywords.values()) if keywords else inputs:
            if type(value) is TracedValue:
                _check_no_options(name, to, rounding, runtime, device, out)
                return _record_call(value.tape, function, name, inputs, keywords)
        result = _record_call(Tape(), function, name, inputs, keywords)
        return run_fused(name, result, to, rounding, runtime, device, out)

    vars(fused)["build_call"] = build_call
    return cast("ElementwiseFunction", fused)


def run_fused(name: str, result: TracedValue, to: Any, rounding: Any, runtime: Any, device: Any, out: Any) -> Any:
    """Compute `result` from the inputs of its tape. torch.compile traces a replacement for this function."""
    operator, is_differentiable = _find_operator(name, result)
    inputs = result.tape.inputs
    if is_differentiable and any(map(requires_gradient, inputs)):
        tracing = import_module("quantal.integrations.pytorch.tracing")  # It is in a higher layer.
        if tracing.has_gradient(result.tape, to):
            return tracing.run_fused(name, result, to, rounding, runtime, device, out)
    if not rounding is runtime is device is None:
        operator = operator.with_options(rounding=rounding, runtime=runtime, device=device)
    if len(inputs) == 2:
        return run_binary(operator, inputs[0], inputs[1], to, out)
    return run_elementwise(operator, tuple(inputs), to, out)


def _find_operator(name: str, result: TracedValue) -> tuple[Operator, bool]:
    """The operator that computes `result`, and whether its tape has a step of `fake_quantize`."""
    tape = result.tape
    key = name, result.index, *tape.steps
    return _fused_operators[key] or _fused_operators.put(
        key, (_create_fused_operator(name, tape.steps, result.index), bool(list_placeholder_inputs(tape)))
    )


def list_placeholder_inputs(tape: Tape) -> list[int]:
    """The indices of the inputs that only supply the parameters of `fake_quantize`."""
    return [~step for step in tape.steps if isinstance(step, int) and step < 0]


def requires_gradient(value: Any) -> bool:
    """Whether `value` is a PyTorch tensor whose operations autograd is recording."""
    return getattr(value, "requires_grad", False) and bool(sys.modules["torch"].is_grad_enabled())


def _record_call(
    tape: Tape, function: Callable[..., Any], name: str, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> TracedValue:
    """Call `function` with traced values in place of its inputs, whether the call is nested or not."""
    arguments = list(map(tape.trace_operand, inputs))
    for keyword, value in keywords.items():
        # An untraced tensor would compute by the rules of its own library. torch.compile cannot trace isinstance here.
        if hasattr(value, "requires_grad") or (hasattr(value, "shape") and not isinstance(value, _NON_TENSOR_TYPES)):
            keywords[keyword] = tape.trace_operand(value)
    try:
        result = function(*arguments, **keywords)
    except (TypeError, AttributeError) as error:
        if re.search(rf"\b{TracedValue.__name__}\b", str(error)):  # As from np.exp(x), x[0] or x.sum().
            raise QuantalError(
                f"{name} uses an operation that cannot be fused: {error}. {SUPPORTED_OPERATIONS}"
            ) from error
        raise
    if result is None or type(result) is tuple or len(tape.steps) > _MAX_STEP_COUNT:
        raise QuantalError(
            f"{name} returned {type(result).__name__} after {len(tape.steps)} steps. "
            f"A fused function returns one value, in at most {_MAX_STEP_COUNT} steps."
        )
    return tape.trace_operand(result)


def _create_fused_operator(name: str, steps: list[Step], result_index: int) -> Operator:
    def formula(*tensors: Tensor, to: Format, rule: Rounding) -> Expr:
        return encode(replay_tape(steps, tensors)[result_index], to, rule)

    return create_elementwise_operator(name, formula)


@overload
def elementwise(formula: Callable[[Any, Any], Expr] | Callable[[Any, Any, Any], Expr]) -> ElementwiseFunction: ...
@overload
def elementwise(formula: Callable[[Expr], Expr]) -> UnaryFunction: ...
def elementwise(formula: Formula) -> Callable[..., Any]:
    """Make a formula over the graph's float32 values an operator that also works in fused functions and in formulas.

    An argument whose default is a string reaches the formula unchanged, and must be last. All others are inputs.
    """

    def encode_formula(
        *tensors: Tensor, to: Format, rule: Rounding, keywords: tuple[str, ...] = (), strings: Any = ()
    ) -> Expr:
        return encode(evaluate_formula(formula, [decode(tensor) for tensor in tensors], keywords, strings), to, rule)

    name, signature = formula.__name__, inspect.signature(formula)
    # A user's formula must not select a runtime's kernel by having the same name.
    has_profiles = formula.__module__.startswith("quantal.")
    operator = create_elementwise_operator(name, encode_formula, has_profiles=has_profiles)
    defaults = {key: p.default for key, p in signature.parameters.items() if p.default is not p.empty}
    required_count = len(signature.parameters) - len(defaults)

    configure = operator.create_configurer("rounding", "runtime", "device")
    configure_formula = operator.create_configurer("rounding", "runtime", "device", "keywords", "strings")
    configure_profile = operator.create_configurer("rounding", "runtime", "device", *defaults)

    def bind_arguments(
        inputs: tuple[Any, ...], arguments: dict[str, Any], *options: Any
    ) -> tuple[Operator, tuple[Any, ...]]:
        """`options` are `rounding`, `runtime` and `device`."""
        all_inputs, keywords, strings = _split_arguments(formula, inputs, dict(arguments))
        if options[1] is None or not has_profiles:
            return configure_formula(*options, keywords, strings), all_inputs
        # A profile gets optional numbers and strings by name, and tensors in the order of the formula's parameters.
        values = defaults | dict(zip(signature.parameters, inputs, strict=False)) | arguments
        if all(isinstance(values[key], _OPTION_TYPES) for key in defaults):
            configured = configure_profile(*options, *map(values.pop, defaults))
        else:
            configured = configure(*options)
        return configured, tuple([values[key] for key in signature.parameters if key in values])

    def build_call(*inputs: Any, to: Any = None, out: Any = None, **arguments: Any) -> Call:
        options = _pop_common_options(arguments)
        return Call(*bind_arguments(inputs, arguments, *options), to, out)

    def run_or_trace(inputs: tuple[Any, ...], to: Any, out: Any, arguments: dict[str, Any]) -> Any:
        options = _pop_common_options(arguments) if arguments else _NO_OPTIONS
        is_simple = not arguments and len(inputs) == required_count
        for value in (*inputs, *arguments.values()) if arguments else inputs:
            if type(value) is TracedValue:
                if not (to is out is None and options is _NO_OPTIONS):
                    _check_no_options(name, to, out, *options)
                if is_simple:
                    return value.tape.record(formula, inputs)
                return value.tape.record(formula, *_split_arguments(formula, inputs, arguments))
            if type(value) is Expr:
                return evaluate_formula(formula, *_split_arguments(formula, inputs, arguments))
        if is_simple and options is _NO_OPTIONS:
            return run_elementwise(operator, inputs, to, out)
        if is_simple and not defaults:
            configured = configure(*options)
        else:
            configured, inputs = bind_arguments(inputs, arguments, *options)
        if len(inputs) == 1:
            return run_unary(configured, inputs[0], to, out)
        return run_elementwise(configured, inputs, to, out)

    @functools.wraps(formula, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def function(*inputs: Any, to: Any = None, out: Any = None, **arguments: Any) -> Any:
        if not arguments and len(inputs) == required_count and type(inputs[-1]) in _DATA_TYPES:
            if required_count == 1:
                return run_unary(operator, inputs[0], to, out)
            if required_count == 2 and type(inputs[0]) in _DATA_TYPES:
                return run_binary(operator, inputs[0], inputs[1], to, out)
        return run_or_trace(inputs, to, out, arguments)

    del function.__wrapped__
    inputs = ", ".join(key for key in signature.parameters if not isinstance(defaults.get(key), str))
    function.__doc__ = complete_docstring(
        formula.__doc__, f"{inputs}: A QTensor, an array or a number, read as float32."
    )
    vars(function).update(build_call=build_call, __signature__=_create_public_signature(signature))
    return function


def _pop_common_options(arguments: dict[str, Any]) -> tuple[Any, Any, Any]:
    return arguments.pop("rounding", None), arguments.pop("runtime", None), arguments.pop("device", None)


def _create_public_signature(formula_signature: inspect.Signature) -> inspect.Signature:
    """The formula's parameters, followed by the options of every operator."""
    own = [
        parameter.replace(annotation="str" if isinstance(parameter.default, str) else "TensorLike")
        for parameter in formula_signature.parameters.values()
    ]
    common = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _COMMON_OPTIONS.items()
    ]
    return inspect.Signature([*own, *common], return_annotation="QTensor | Array")


def _split_arguments(
    formula: Formula, inputs: tuple[Any, ...], arguments: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[str, ...], tuple[tuple[str, str], ...]]:
    """The inputs, the keywords of the last ones, and the string options by name."""
    string_parameters, positional_strings = _find_string_parameters(formula, len(inputs), tuple(arguments))
    for name in positional_strings[::-1]:
        *others, arguments[name] = inputs
        inputs = tuple(others)
    keywords: tuple[str, ...] = ()
    strings: tuple[tuple[str, str], ...] = ()
    for name, value in arguments.items():
        if (is_string := isinstance(value, str)) != (name in string_parameters):
            expected = "a number or a tensor" if is_string else "a string"
            raise QuantalError(f"Got {name}={value!r:.80}, but {formula.__name__} takes {expected} for it.")
        if is_string:
            strings += ((name, value),)
        else:
            inputs, keywords = (*inputs, value), (*keywords, name)
    return inputs, keywords, strings


@functools.lru_cache(maxsize=256)
def _find_string_parameters(
    formula: Formula, positional_count: int, keywords: tuple[str, ...]
) -> tuple[list[str], list[str]]:
    """Validate a call's arguments. Returns the parameters whose defaults are strings, and those passed by position."""
    signature = inspect.signature(formula)
    try:
        # torch.compile traces this spelling correctly, unlike range() and dict.fromkeys().
        signature.bind(*[None] * positional_count, **{keyword: None for keyword in keywords})  # noqa: C420
    except TypeError as error:
        raise QuantalError(
            f"{formula.__name__} takes ({', '.join(signature.parameters)}), but this call does not fit: {error}. "
            "If one argument describes the result, pass it as to=."
        ) from None
    names = [name for name, parameter in signature.parameters.items() if isinstance(parameter.default, str)]
    return names, [name for name in list(signature.parameters)[:positional_count] if name in names]


def _check_no_options(name: str, *options: Any) -> None:
    if any(option is not None for option in options):
        raise QuantalError(
            f"In a fused function, {name} gives real values and takes no to=, rounding=, runtime=, device= or out=. "
            "Pass them to the fused function."
        )

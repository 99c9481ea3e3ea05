"""`identify`: finds the runtime profiles and rounding rules that reproduce an operator's observed outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from quantal.analysis.probe_inputs import generate_probe_inputs, generate_random_like, generate_tie_accumulators
from quantal.arrays import to_numpy
from quantal.dtypes import resolve_dtype
from quantal.errors import QuantalError
from quantal.formulas.runtimes import PROFILES
from quantal.formulas.runtimes.profile import Profile
from quantal.graph.expr import Rounding
from quantal.ops.convert import dequantize
from quantal.ops.rescale import RESCALE_RULES, compute_real_multipliers, rescale
from quantal.params import QParams
from quantal.tensor import QTensor

_ELEMENTWISE_OPERATORS = tuple(
    dict.fromkeys(spec.operator for profile in PROFILES.values() for spec in profile.kernels)
)
_WEIGHTED_OPERATORS = ("conv2d", "matmul")
_LAYER_OPERATORS = (*_WEIGHTED_OPERATORS, "avg_pool2d", "concatenate", "max_pool2d", "mean", "pad", "resize", "softmax")
_OPERATORS = (*_ELEMENTWISE_OPERATORS, "rescale", *_LAYER_OPERATORS)


class Difference(NamedTuple):
    position: tuple[int, ...]
    computed: Any
    observed: Any


class CandidateGroup(NamedTuple):
    """Profiles and rounding rules that give the same results for these types and parameters."""

    names: tuple[str, ...]
    mismatches: int
    first: Difference | None


@dataclass(frozen=True, repr=False, eq=False)
class Identification:
    """The result of `identify`. Its repr is a report with one line for each group."""

    groups: tuple[CandidateGroup, ...]  # Sorted by their mismatch counts.
    size: int
    refused: dict[str, str]  # The candidates that reject this call, each with its error message.
    telling_inputs: tuple[Any, ...] | None  # Where several groups match: inputs on which they all differ.

    @property
    def matches(self) -> list[tuple[str, ...]]:
        """The names in each group that reproduces every output."""
        return [group.names for group in self.groups if not group.mismatches]

    def __repr__(self) -> str:
        lines = [] if self.matches else ["No profile or rule reproduces these outputs."]
        for names, mismatches, first in self.groups:
            summary = f"all {self.size} match"
            if first:
                summary = f"{mismatches} of {self.size} differ; at {list(first.position)} it gives {first.computed!s}"
                summary += f", not {first.observed!s}"
            lines.append(f"{' = '.join(names)}: {summary}")
        if self.refused:
            lines.append(f"Rejected the call (see .refused): {', '.join(self.refused)}")
        if self.telling_inputs:
            lines.append(f"These data cannot distinguish {len(self.matches)} formulas. Those in .telling_inputs can.")
        return "\n".join(lines)


def identify(operator: Callable[..., Any], /, *inputs: Any, observed: Any, **options: Any) -> Identification:
    """Compare `observed` with operator(*inputs, **options) under every profile and every rounding rule.

    Args:
        operator: One of Quantal's operators that takes `runtime=`.
        *inputs: Its inputs.
        observed: An array of codes or values, or a QTensor, whose parameters are then the default for `to`.
        **options: Its options, other than `rounding`, `runtime` and `out`.

    Returns:
        The candidates, grouped by formula, with each group's mismatches.

    Raises:
        QuantalError: If the call is invalid, or if `observed` has another type or shape than its result.

    >>> import quantal as qt
    >>> identify(qt.quantize, [0.5, 1.5], to=QParams("int8", scale=1, zero_point=1), observed=[2, 2]).matches
    [('torch_2.13',)]
    """
    name = getattr(operator, "__name__", None)
    if name not in _OPERATORS or not operator.__module__.startswith("quantal."):
        names = ", ".join(f"qt.{known}" for known in _OPERATORS)
        raise QuantalError(f"operator is {operator!r:.80}, which has no profiles to identify. Pass one of {names}.")
    if reserved := options.keys() & {"rounding", "runtime", "out"}:
        raise QuantalError(f"identify sets {min(reserved)}= for each candidate. Omit it.")
    inputs, options = _normalize_arguments(operator, inputs, options)
    if isinstance(observed, QTensor) and "to" in inspect.signature(operator).parameters:
        options.setdefault("to", observed.params)

    default_result = operator(*inputs, **options)  # Raises for an invalid call.
    actual, probes = _parse_observed(observed, default_result), _generate_probes(name, inputs, options)
    classes: list[tuple[list[str], list[NDArray[Any]]]] = []  # Names, and results on the inputs and on the probes.
    rejections = {}
    for candidate, function in _list_candidates(operator, inputs, options):
        try:
            results = [_get_elements(function(*arguments, **options)) for arguments in (inputs, probes)]
        except QuantalError as error:
            rejections[candidate] = str(error)
            continue
        for members, class_results in classes:
            if not any(_find_mismatches(a, b).any() for a, b in zip(results, class_results, strict=True)):
                members.append(candidate)
                break
        else:
            classes.append(([candidate], results))

    groups = [_compare_results(tuple(members), results[0], actual) for members, results in classes]
    is_ambiguous = sum(not group.mismatches for group in groups) > 1
    groups.sort(key=lambda group: group.mismatches)
    return Identification(tuple(groups), actual.size, rejections, tuple(probes) if is_ambiguous else None)


def _normalize_arguments(
    operator: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The required arguments by position, and all others by name."""
    signature = inspect.signature(operator)
    try:
        named = dict(signature.bind(*inputs, **options).arguments)
    except TypeError as error:
        raise QuantalError(f"qt.{operator.__name__} does not take these arguments: {error}.") from None
    required = [name for name, parameter in signature.parameters.items() if parameter.default is parameter.empty]
    return tuple([named.pop(name) for name in required]), named


def _list_candidates(
    operator: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]
) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each candidate's name, with a function that takes the operator's arguments."""
    name = "requantize" if operator.__name__ == "quantize" and isinstance(inputs[0], QTensor) else operator.__name__
    profiles = [profile for profile in PROFILES.values() if _differs_from_base(profile, name)]
    yield from ((profile.name, partial(operator, runtime=profile.name)) for profile in profiles)
    if name == "rescale":
        for profile in profiles * ("operator" not in options):
            rules = [{spec.rule for spec in profile.layers if kind in spec.operators} for kind in _WEIGHTED_OPERATORS]
            if rules[1] - rules[0]:
                yield f"{profile.name} matmul", partial(rescale, runtime=profile.name, operator="matmul")
        yield from ((rule, partial(rescale, rounding=rule)) for rule in RESCALE_RULES)
    elif name in _ELEMENTWISE_OPERATORS:
        yield from ((rule, partial(operator, rounding=rule)) for rule in get_args(Rounding))
    else:
        yield "default", operator
        if name in _WEIGHTED_OPERATORS:
            yield from ((rule, partial(_run_with_rescale_rule, operator, rule)) for rule in RESCALE_RULES)


def _differs_from_base(profile: Profile, operator: str) -> bool:
    """False for another release or processor that is known to have the same formulas for `operator`."""
    if profile.base is None or operator in _LAYER_OPERATORS:
        return True
    if operator == "rescale":
        return not {(spec.activations, spec.rule) for spec in profile.layers} <= {
            (spec.activations, spec.rule) for spec in profile.base.layers
        }
    return any(spec.operator == operator and spec not in profile.base.kernels for spec in profile.kernels)


def _run_with_rescale_rule(layer: Callable[..., Any], rule: Any, x: Any, weights: Any, **options: Any) -> Any:
    if not isinstance(x, QTensor) or not isinstance(weights, QTensor):
        raise QuantalError(f"rounding={rule!r} applies only to a layer whose input and weights are QTensors.")
    sums = layer(x, weights, **options | {"to": "accumulator"})
    axis = 1 if options.get("layout") == "NCHW" else -1
    return rescale(sums.codes, (x.params, weights.params), to=options.get("to"), axis=axis, rounding=rule)


def _generate_probes(operator: str, inputs: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    to = options.get("to")
    if operator == "rescale":
        sums, multiplier = inputs
        shape = np.shape(sums) if isinstance(sums, list | tuple | int) else tuple(sums.shape)
        ties = generate_tie_accumulators(compute_real_multipliers(multiplier, to), to, options.get("axis", -1), shape)
        return [ties.astype(np.int64) if "64" in str(getattr(sums, "dtype", "")) else ties, multiplier]
    if operator == "concatenate":
        return [list(map(generate_random_like, inputs[0])), *inputs[1:]]
    if operator in _LAYER_OPERATORS or getattr(options.get("alpha"), "ndim", 0) > 0:
        return [generate_random_like(inputs[0]), *inputs[1:]]
    return generate_probe_inputs(inputs, to)


def _get_elements(result: Any) -> NDArray[Any]:
    """Values or codes, one for each element."""
    if not isinstance(result, QTensor):
        return to_numpy(result)
    dtype = resolve_dtype(result.params.dtype)
    if not (dtype.is_packed or dtype.is_float):
        return to_numpy(result.codes)
    numbers = to_numpy(dequantize(QTensor(result.codes, QParams(dtype, scale=1), shape=result.shape)))
    return numbers if dtype.is_float else numbers.astype(np.int8)


def _parse_observed(observed: Any, result: Any) -> NDArray[Any]:
    expected = _get_elements(result)
    if isinstance(result, QTensor) and not isinstance(observed, QTensor):
        observed = QTensor(observed, result.params, shape=result.shape if _is_packed(result) else None)
    actual = np.asarray(observed, expected.dtype) if _is_representable(observed, expected) else _get_elements(observed)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise QuantalError(
            f"observed has {actual.dtype} outputs of shape {actual.shape}, but the result is {expected.dtype} of shape "
            f"{expected.shape}. Pass the outputs for these inputs, and set `to` to their type or parameters."
        )
    return actual


def _is_packed(tensor: QTensor) -> bool:
    return resolve_dtype(tensor.params.dtype).is_packed


def _is_representable(observed: Any, expected: NDArray[Any]) -> bool:
    """Whether a list, which has no type of its own, can be read in the type of the results."""
    if not isinstance(observed, list | int | float) or (numbers := to_numpy(observed)).dtype.kind not in "iuf":
        return False
    if expected.dtype.kind not in "iu":
        return True
    return numbers.dtype.kind != "f" and bool((numbers.astype(expected.dtype) == numbers).all())


def _find_mismatches(a: NDArray[Any], b: NDArray[Any]) -> Any:
    return (a != b) & ((a == a) | (b == b))


def _compare_results(names: tuple[str, ...], results: NDArray[Any], actual: NDArray[Any]) -> CandidateGroup:
    is_mismatch = _find_mismatches(results, actual)
    if not is_mismatch.any():
        return CandidateGroup(names, 0, None)
    position = tuple(map(int, np.unravel_index(is_mismatch.argmax(), is_mismatch.shape)))
    return CandidateGroup(names, int(is_mismatch.sum()), Difference(position, results[position], actual[position]))

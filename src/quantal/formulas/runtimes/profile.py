"""A profile: a runtime's kernels, each with its formula and the operands for which the formula is verified."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from quantal.dtypes import FLOAT32, INT32, DType
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor
from quantal.graph.expr import Expr
from quantal.params import QParams

RescaleRule = Literal[
    "double", "double_up", "single", "single_16bit", "truncate", "double_truncate", "float32", "float64"
]
# Of si * sw / so. "mixed" multiplies in float32 and divides in float64.
Precision = Literal["float32", "float64", "mixed"]
CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
LAYER_OPERATORS = (*CONVOLUTIONS, "matmul")

# Within these limits, no product of two scales leaves float32's normal range and no result leaves int32's.
_SCALE_EXPONENT, _GAIN_EXPONENT = 60, 14
_DEFAULT_OPTIONS = {"scale": 1, "overflow": "saturate"}
DEFAULT_ADVICE = "Omit runtime= for Quantal's own definition."


class OperandConstraint(NamedTuple):
    """The types and parameters that one operand of a runtime's kernel may have."""

    dtypes: tuple[DType, ...]
    granularities: tuple[str, ...] = ()  # Empty for plain arrays.
    is_symmetric: bool | None = None  # None if any zero point is allowed.

    def admits(self, operand: Format) -> bool:
        has_granularity = _get_granularity(operand) in (self.granularities or (None,))
        return operand.dtype in self.dtypes and has_granularity and not (self.is_symmetric and _has_zero_point(operand))

    def restrict(self, excluded: DType, granularity: str) -> OperandConstraint:
        """The constraint without one type, and with codes of one granularity only."""
        dtypes = tuple(dtype for dtype in self.dtypes if dtype is not excluded)
        return self._replace(dtypes=dtypes, granularities=self.granularities and (granularity,))

    def __str__(self) -> str:
        types = "/".join(map(str, self.dtypes))
        symmetry = {None: "", True: "symmetric ", False: "asymmetric "}[self.is_symmetric]
        return f"{symmetry}{types} codes per {'/'.join(self.granularities)}" if self.granularities else types


def require_plain(*dtypes: DType) -> OperandConstraint:
    return OperandConstraint(dtypes)


def require_codes(*dtypes: DType, per: str = "tensor", symmetric: bool = False) -> OperandConstraint:
    return OperandConstraint(dtypes, tuple(per.split("/")), symmetric or None)


class RuntimeKernelSpec(NamedTuple):
    """One elementwise kernel of a runtime."""

    operator: str
    formula: Callable[..., Expr]  # Takes a Tensor for each input, then the result's Format, then the options by name.
    constraints: tuple[OperandConstraint, ...]  # Of each input, then of the result.
    takes_options: bool = False

    def __str__(self) -> str:
        *inputs, result = self.constraints
        return f"{result} throughout" if inputs == [result] * 2 else f"{' and '.join(map(str, inputs))} to {result}"


def create_same_type_kernels(
    operator: str,
    formula: Callable[..., Expr],
    constraint: OperandConstraint,
    takes_options: bool = False,
    input_count: int = 2,
) -> list[RuntimeKernelSpec]:
    """A kernel for each of the constraint's types, whose inputs have the type of its result."""
    return [
        RuntimeKernelSpec(operator, formula, (constraint._replace(dtypes=(dtype,)),) * (input_count + 1), takes_options)
        for dtype in constraint.dtypes
    ]


def create_activation_kernels(
    constraint: OperandConstraint, **formulas: Callable[..., Expr]
) -> list[RuntimeKernelSpec]:
    """Kernels that keep the type. `prelu` is leaky_relu with a quantized alpha."""
    kernels = []
    for name, formula in formulas.items():
        operator, input_count = ("leaky_relu", 2) if name == "prelu" else (name, 1)
        kernels += create_same_type_kernels(operator, formula, constraint, name == "leaky_relu", input_count)
    return kernels


class LayerSpec(NamedTuple):
    """How a runtime rescales the accumulators of some layers, and the operands for which that is verified."""

    operators: tuple[str, ...]
    activations: DType  # Of the input and the output, each per tensor. int16 codes are symmetric.
    weights: tuple[DType, ...]
    rule: RescaleRule
    precision: Precision
    bias: DType = INT32
    allows_per_channel: bool = True
    allows_weight_zero_point: bool = False  # If so, it is the same for all channels.
    saturates_pairs: bool = False

    def admits_activations(self, params: QParams) -> bool:
        dtype, zero_point = self.activations, params.zero_point
        if params.dtype != dtype.name or not isinstance(zero_point, int):
            return False
        return dtype.low <= zero_point <= dtype.high and not (dtype.bits > 8 and zero_point)

    def admits(self, source: QParams, weights: QParams) -> bool:
        zero_points = np.ravel(weights.zero_point)
        expected_zero_point = zero_points[:1].astype(int) if self.allows_weight_zero_point else 0
        return (
            self.admits_activations(source)
            and any(weights.dtype == dtype.name for dtype in self.weights)
            and weights.block is None
            and (self.allows_per_channel or weights.axis is None)
            and bool((zero_points == expected_zero_point).all())
        )

    def __str__(self) -> str:
        symmetry = "" if self.allows_weight_zero_point else "symmetric "
        granularity = "tensor or channel" if self.allows_per_channel else "tensor"
        weights = f"{symmetry}{'/'.join(map(str, self.weights))} weights per {granularity}"
        return f"{self.activations} activations with {weights} and {self.bias} sums"


class Profile(NamedTuple):
    name: str
    kernels: Sequence[RuntimeKernelSpec]
    layers: Sequence[LayerSpec] = ()
    base: Profile | None = None  # The same runtime in its latest release on x86-64, for a derived profile.

    def derive(self, name: str, formulas: Mapping[Any, Callable[..., Expr]], **fields: Any) -> Profile:
        """The profile of another release or processor, in which `formulas` maps old formulas to new ones."""
        kernels = [spec._replace(formula=formulas.get(spec.formula, spec.formula)) for spec in self.kernels]
        return self._replace(name=name, kernels=kernels, base=self, **fields)

    def trace(self, operator: str, inputs: Sequence[Tensor], to: Format, **options: Any) -> Expr:
        """The runtime's formula for a call. Raises QuantalError if the call is not verified."""
        if operator == "quantize" and inputs[0].is_quantized:
            operator = "requantize"
        elif operator == "quantize" and not _is_narrow_float(inputs[0].format.dtype):  # Such as a list's float64.
            inputs = [Tensor(inputs[0].number.cast(FLOAT32), Format(FLOAT32), inputs[0].shape, is_quantized=False)]
        kernel = self._find_kernel(operator, inputs, to)
        if not kernel.takes_options:
            for name, value in options.items():
                if value != _DEFAULT_OPTIONS[name]:
                    raise QuantalError(f"The {operator} of {self.name} has no {name}={value!r}. {DEFAULT_ADVICE}")
            options = {}
        formats = [*(tensor.format for tensor in inputs), to]
        for operand in formats:
            self._check_parameters(operand)
        if to.scheme and to.scheme.has_zero_scale:
            raise QuantalError(
                f"to={to.params!r:.120} has a scale of 0, which {self.name} divides by. {DEFAULT_ADVICE}"
            )
        if all(_get_granularity(operand) == "tensor" for operand in formats):
            *scales, result_scale = (float(get_scale(operand)) for operand in formats)
            gain = (math.prod(scales) if operator == "multiply" else max(scales)) / result_scale
            check_range(self.name, "a ratio of input to output scales", gain, -math.inf, _GAIN_EXPONENT)
        with np.errstate(under="ignore"):
            return kernel.formula(*inputs, to, **options)

    def _find_kernel(self, operator: str, inputs: Sequence[Tensor], to: Format) -> RuntimeKernelSpec:
        kernels = [kernel for kernel in self.kernels if kernel.operator == operator]
        if not kernels:
            known = ", ".join(dict.fromkeys(kernel.operator for kernel in self.kernels))
            raise QuantalError(f"runtime={self.name!r} has no verified {operator}. It has {known}. {DEFAULT_ADVICE}")
        if any(tensor.is_quantized and not tensor.format.scheme for tensor in inputs):
            raise QuantalError(f"An input holds GGUF blocks, which {self.name} does not read. {DEFAULT_ADVICE}")
        formats = [*(tensor.format for tensor in inputs), to]
        for kernel in kernels:
            if len(kernel.constraints) == len(formats) and all(
                map(OperandConstraint.admits, kernel.constraints, formats)
            ):
                return kernel
        requested = RuntimeKernelSpec(operator, kernels[0].formula, tuple(map(_describe_operand, formats)))
        raise QuantalError(
            f"runtime={self.name!r} has no verified {operator} for {requested}. "
            f"It has: {'; '.join(map(str, kernels))}. {DEFAULT_ADVICE}"
        )

    def _check_parameters(self, operand: Format) -> None:
        if operand.scheme and (operand.scheme.zero_point_dtype.is_float or not operand.scheme.zero_point_fits):
            raise QuantalError(
                f"runtime={self.name!r} needs zero points that are codes, but an operand has {operand.params!r:.120}. "
                + DEFAULT_ADVICE
            )
        if _get_granularity(operand) == "tensor":
            check_range(self.name, "a scale", get_scale(operand), -_SCALE_EXPONENT, _SCALE_EXPONENT)


def check_range(
    runtime: str, quantity: str, value: Any, min_exponent: float, max_exponent: float, advice: str = DEFAULT_ADVICE
) -> None:
    """Raise unless 2**min_exponent <= value < 2**max_exponent."""
    if not 2.0**min_exponent <= value < 2.0**max_exponent:
        interval = f"[{'0' if min_exponent == -math.inf else f'2^{min_exponent}'}, 2^{max_exponent})"
        raise QuantalError(
            f"runtime={runtime!r} is verified for {quantity} in {interval}, but it is {value:.7g}. {advice}"
        )


def get_scale(operand: Format) -> Any:
    """A per-tensor scale as NumPy's float32, so that arithmetic on it rounds as a runtime's does."""
    assert operand.params is not None
    return operand.params.scale


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits < 32


def _get_granularity(operand: Format) -> str | None:
    if (scheme := operand.scheme) is None:
        return None
    if scheme.block:
        return "block" if sum(size > 1 for size in scheme.block) <= 1 else "tile"
    return "tensor" if scheme.axis is None else "axis"


def _describe_operand(operand: Format) -> OperandConstraint:
    granularity = _get_granularity(operand)
    is_symmetric = False if _has_zero_point(operand) else None
    return OperandConstraint((operand.dtype,), (granularity,) if granularity else (), is_symmetric)


def _has_zero_point(operand: Format) -> bool:
    return operand.params is not None and bool(np.any(operand.params.zero_point))

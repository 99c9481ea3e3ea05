"""The last step of an integer layer: from accumulators to codes, by a rounding rule or a runtime's profile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, DType, resolve_dtype
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, clip_code, round_to_code, to_plain_element
from quantal.formulas.fixed_point import (
    FixedPoint,
    FixedRounding,
    multiply_fixed_point,
    round_multiplier_to_int16,
    to_fixed_point,
)
from quantal.formulas.runtimes import PROFILES, get_profile
from quantal.formulas.runtimes.profile import DEFAULT_ADVICE, LayerSpec, Precision, Profile, RescaleRule, check_range
from quantal.graph.expr import Expr, add_saturating, clip, round_to_int32, saturate, speculate, to_integer, where
from quantal.params import QParams

_MAX_RUNTIME_EXPONENT = 8  # The profiles are verified for multipliers under 2**8.


class RescaleFormula(NamedTuple):
    """All that a kernel's code depends on in a rescaling."""

    rule: FixedRounding | str  # Or "float32" or "float64".
    amplifies: bool = False  # Whether any multiplier is 1 or more, or any shift positive.

    def apply(self, accumulator: Expr, factors: Sequence[Expr], to: Format) -> Expr:
        """clip(round(accumulator * multiplier) + z), for an int32 or int64 accumulator."""
        match self.rule:
            case "float32":
                steps = accumulator.cast(FLOAT32) * factors[0]
                if _has_byte_codes(accumulator, to):
                    # The product is finite, and without amplification it fits int32.
                    rounded = round_to_int32(clip(steps, INT16.low, INT16.high) if self.amplifies else steps)
                    return clip_code(add_saturating(saturate(rounded, INT16), to.zero_point.cast(INT16)), to)
                if to.scheme:
                    return round_to_code(steps, to, "half_even")
                return to_plain_element(steps, to.dtype, "half_even")
            case "float64":
                scaled = to_integer(accumulator.cast(FLOAT64) * factors[0], "half_away", _get_sum_type(to))
            case "double" | "double_up" | "single" | "truncate" | "double_truncate" as rule:
                if self.amplifies:
                    accumulator = accumulator.cast(max(accumulator.dtype, _get_sum_type(to), key=lambda t: t.bits))
                scaled = multiply_fixed_point(accumulator, factors[0], factors[1], rule, amplifies=self.amplifies)
        if to.scheme is None:
            return saturate(scaled, to.dtype)
        if scaled.dtype is INT64:
            return clip_code(saturate(clip(scaled, -(2**33), 2**33) + to.zero_point.cast(INT64), INT32), to)
        return clip_code(add_saturating(scaled, to.zero_point), to)


def _has_byte_codes(accumulator: Expr, to: Format) -> bool:
    """Whether int32 sums become 8-bit codes, whose zero point is a code too."""
    return accumulator.dtype is INT32 and to.dtype.bits == 8 and to.scheme is not None and to.scheme.zero_point_fits


def _speculate_fixed_point(
    accumulator: Expr, multiplier: Expr, shift: Expr, rule: str, to: Format, exact: Expr
) -> Expr:
    """`exact`, an 8-bit code, computed in float32 except near the ties.

    For y = accumulator * multiplier, the rounded product is floor(y + 1/2 + d). Rounding the high half first gives
    d = 2**(shift - 1) for a negative shift, with the sign of y under "double". The sum with z is taken with 16 fraction
    bits. Where the code is not clipped, each of its six roundings is off by at most 1 unit.
    """
    one, margin = 2**16, 8
    power = ((shift + 127) << 23).bitcast(FLOAT32)  # 2**shift
    offset = to.zero_point.cast(FLOAT32) * one + (one // 2 + margin)
    if rule != "single":
        excess = where(shift < 0, power * (one // 2), 0)
        offset = where(accumulator < 0, offset - excess, offset + excess) if rule == "double" else offset + excess
    fixed = round_to_int32(accumulator.cast(FLOAT32) * (multiplier.cast(FLOAT32) * power * (one / 2**31)) + offset)
    return speculate(saturate(fixed >> 16, to.dtype), fixed, 2 * margin, exact)


def _get_sum_type(to: Format) -> DType:
    """int64 where a product beyond int32 may be in range once the zero point is added."""
    return INT64 if to.scheme and (to.dtype is INT32 or not to.scheme.zero_point_fits) else INT32


class Rescaling(NamedTuple):
    """A formula with the values of its multipliers."""

    formula: RescaleFormula
    factors: tuple[NDArray[Any], ...]  # Each is zero-dimensional, or has one value for each output channel.
    saturates_pairs: bool = False  # Whether the runtime clips each sum of two raw products to int16.

    def apply(self, accumulator: Expr, factors: Sequence[Expr], to: Format) -> Expr:
        """The output element, given the current element of each of `self.factors`."""
        return self.formula.apply(accumulator, factors, to)

    def apply_in_epilogue(self, accumulator: Expr, factors: Sequence[Expr], to: Format) -> Expr:
        """The same as `apply`, and faster in a kernel that computes what depends only on `factors` outside its loop."""
        rule = self.formula.rule
        if rule not in ("double", "double_up", "single") or not _has_byte_codes(accumulator, to):
            return self.apply(accumulator, factors, to)
        assert to.scheme is not None
        if rule == "double" and to.params and not to.scheme.grid and to.params.zero_point <= to.params.qmin:
            rule = "double_up"  # The two differ only below the zero point, where all results are clipped.
        exact = self.apply(accumulator, factors, to._replace(scheme=replace(to.scheme, code_range=None)))
        return clip_code(_speculate_fixed_point(accumulator, factors[0], factors[1], rule, to, exact), to)


def create_rescaling(rule: RescaleRule, multiplier: NDArray[Any] | FixedPoint) -> Rescaling:
    """The rescaling by real multipliers or, under a fixed-point rule, by multipliers and shifts."""
    if rule in ("float32", "float64"):
        reals = np.asarray(multiplier, rule)
        return Rescaling(RescaleFormula(rule, bool((reals >= 1).any())), (reals,))
    if not isinstance(multiplier, FixedPoint):
        multiplier = to_fixed_point(multiplier.astype(np.float64))
    multipliers, shifts = multiplier
    if rule == "single_16bit":
        rule, multipliers = "single", round_multiplier_to_int16(multipliers) << 16
    return Rescaling(RescaleFormula(rule, bool((shifts > 0).any())), (np.asarray(multipliers), np.asarray(shifts)))


def compute_layer_multipliers(source: QParams, weights: QParams, to: QParams, precision: Precision) -> NDArray[Any]:
    """si * sw / so, for the tensor or for each output channel."""
    product_type = np.float64 if precision == "float64" else np.float32
    quotient_type = np.float32 if precision == "float32" else np.float64
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(quotient_type(product_type(source.scale) * weights.scale) / to.scale)


def find_layer_spec(
    profile: Profile, operator: str, to: object, bias_type: DType, layer: tuple[QParams, QParams] | None
) -> LayerSpec:
    """How `profile` rescales a layer. `layer` has the parameters of its input and weights, where they are known."""
    if not profile.layers:
        known = ", ".join(name for name, other in PROFILES.items() if other.layers)
        raise QuantalError(f"runtime={profile.name!r} has no verified {operator}. Use one of {known}.")
    specs = [spec for spec in profile.layers if operator in spec.operators]
    if isinstance(to, QParams):
        for spec in specs:
            if spec.admits_activations(to) and bias_type is spec.bias and (not layer or spec.admits(*layer)):
                return spec
    operands = f"input {layer[0]!r:.80}, weights {layer[1]!r:.80}, " if layer else ""
    raise QuantalError(
        f"runtime={profile.name!r} has no verified {operator} for {operands}{bias_type} sums and to={to!r:.80}. "
        f"It has: {'; '.join(map(str, specs))}. {DEFAULT_ADVICE}"
    )


def check_runtime_multipliers(runtime: str, multipliers: NDArray[Any]) -> None:
    for extreme in (multipliers.min(initial=0), multipliers.max(initial=0)):
        check_range(runtime, "the multiplier si * sw / so", extreme, -math.inf, _MAX_RUNTIME_EXPONENT)


def select_layer_rescaling(
    runtime: object, operator: str, input_params: QParams, weights_params: QParams, to: object, bias_dtype: object
) -> Rescaling:
    """The rescaling of a runtime's "conv2d", "depthwise_conv2d" or "matmul".

    `bias_dtype` is None for a layer without a bias. Raises QuantalError for operands that are not verified.
    """
    profile = get_profile(runtime)
    has_wide_input = resolve_dtype(input_params.dtype).bits > 8
    bias_type = INT32 if not has_wide_input else INT64 if bias_dtype is None else resolve_dtype(bias_dtype)
    spec = find_layer_spec(profile, operator, to, bias_type, (input_params, weights_params))
    assert isinstance(to, QParams)
    multipliers = compute_layer_multipliers(input_params, weights_params, to, spec.precision)
    check_runtime_multipliers(profile.name, multipliers)
    return create_rescaling(spec.rule, multipliers)._replace(saturates_pairs=spec.saturates_pairs)

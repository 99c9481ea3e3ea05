"""Cheaper approximations of a graph. A caller may use one only after verifying it on every input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from quantal.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, DType
from quantal.graph.expr import (
    Expr,
    Rounding,
    add_saturating,
    argument,
    fma,
    join,
    literal,
    rewrite_graph,
    round_to_int32,
    saturate,
    walk_graph,
)

_TO_NEAREST = ("half_away", "half_even")


class QuantizePattern(NamedTuple):
    """saturate(to_integer(value) + zero_point), with rounding to nearest, for 8-bit codes."""

    value: Expr
    zero_point: Expr
    rule: Rounding
    dtype: DType


def match_quantize_pattern(node: Expr) -> QuantizePattern | None:
    match node:
        case Expr("saturate", [Expr("add_saturating", [Expr("to_integer", [value]) as rounded, zero_point])]):
            if node.dtype.bits == 8 and value.dtype is FLOAT32 and rounded.rounding in _TO_NEAREST:
                return QuantizePattern(value, zero_point, rounded.rounding, node.dtype)
        case Expr("saturate", [Expr("nearest", [value])]) if node.dtype.bits == 8 and value.dtype is FLOAT64:
            match value:  # The two forms that `round_to_nearest` returns.
                case Expr("bitcast", [Expr("or", [Expr("bitcast", [original]), _])]):
                    return QuantizePattern(original, literal(0, INT16), "half_away", node.dtype)
            return QuantizePattern(value, literal(0, INT16), "half_even", node.dtype)
    return None


def _scale_byte(byte: Expr, gain: int) -> Expr:
    return join(0, byte).cast(INT32) * argument(gain, INT16).cast(INT32)


def match_scaled_byte(node: Expr) -> tuple[Expr, Expr] | None:
    """The int8 `byte` and the int16 `gain` of a node that computes (byte << 8) * gain."""
    match node:
        case Expr("mul", [Expr("cast", [Expr("join", [Expr("literal") as low, byte])]), Expr("cast", [gain])]):
            if (low.value, byte.dtype, gain.dtype, gain.op, node.dtype) == (0, INT8, INT16, "argument", INT32):
                return byte, gain
    return None


def round_to_nearest(rule: Rounding, x: Expr) -> Expr:
    """`round_to_int32` with ties broken by `rule`, for a float64, or a float32 with a magnitude below 2**22.

    There the last bit of a tie is 0. Setting it moves a tie away from zero, and moves no other value across a tie.
    """
    return round_to_int32((x.to_bits() | 1).bitcast(x.dtype) if rule == "half_away" else x)


class _AffineForm(NamedTuple):
    """offset + the sum of gain * term, as a real number."""

    gains: tuple[tuple[Expr, float], ...]
    offset: float

    def scale_by(self, factor: float) -> _AffineForm:
        return _AffineForm(tuple((term, gain * factor) for term, gain in self.gains), self.offset * factor)

    def add_form(self, other: _AffineForm) -> _AffineForm:
        gains = dict(self.gains)
        for term, gain in other.gains:
            gains[term] = gains.get(term, 0) + gain
        return _AffineForm(tuple(gains.items()), self.offset + other.offset)

    def to_expr(self) -> Expr:
        total = argument(self.offset, FLOAT32)
        for term, gain in self.gains:
            total = fma(term, argument(gain, FLOAT32), total)
        return total

    def factor_gain(self) -> tuple[float, Expr]:
        """A gain and a value whose product is this form. For decoded codes the value is q - z, and so exact."""
        if len(self.gains) != 1 or not self.gains[0][1]:
            return 1, self.to_expr()
        term, gain = self.gains[0]
        return gain, term + argument(self.offset / gain, FLOAT32) if self.offset else term


def _create_constant(value: float) -> _AffineForm:
    return _AffineForm((), value)


def _to_unsigned(byte: Expr) -> Expr:
    """An 8-bit integer minus the minimum of its type, which can be widened by zero extension."""
    return (byte ^ byte.dtype.low if byte.dtype.low else byte).bitcast(UINT8)


def _multiply_codes(*factors: _AffineForm) -> _AffineForm | None:
    """(a - za) * (b - zb) in 16-bit arithmetic, or None if that could overflow."""
    differences, gain, bounds = [], 2.0**-16, [1]
    for factor in factors:
        match factor:
            case _AffineForm([(Expr("cast", [byte]), scale)], offset) if byte.dtype is UINT8 and _is_small_multiple(
                offset, scale
            ):
                shift = round(offset / scale)
                differences.append(byte.cast(INT16) + argument(shift, INT16))
                gain, bounds = gain * scale, [bound * end for bound in bounds for end in (shift, 255 + shift)]
            case _:
                return None
    if max(map(abs, bounds)) > INT16.high:
        return None
    return _AffineForm(((join(0, differences[0] * differences[1]).cast(FLOAT32), gain),), 0)


def _is_small_multiple(offset: float, scale: float) -> bool:
    return abs(offset) < 256 * abs(scale) < math.inf and abs(math.remainder(offset / scale, 1)) < 1e-9


def _subtract_as_floats(node: Expr) -> Expr | None:
    """float32(q - z) for an 8-bit q, without a conversion: q becomes the low bits of the float 2**23."""
    match node:
        case Expr("cast", [Expr("sub", [Expr("cast", [code]), zero_point]) as difference]):
            if code.dtype in (INT8, UINT8) and difference.dtype is INT32 and node.dtype is FLOAT32:
                biased_code = join(join(_to_unsigned(code), 0), 0x4B00).bitcast(FLOAT32)
                return biased_code - (zero_point + (2**23 - code.dtype.low)).cast(FLOAT32)
    return None


def fold_affine_constants(root: Expr, constant_inputs: Mapping[int, float]) -> _AffineForm:
    """Fold the scales and zero points of a graph into gains and an offset, as if its arithmetic were exact."""
    forms: dict[Expr, _AffineForm] = {}
    values: dict[Expr, Expr] = {}  # The nodes that do not fold, rebuilt on their folded operands.

    def get_value(node: Expr) -> Expr:
        return values[node] if node in values else forms[node].to_expr()

    for node in walk_graph([root]):
        form: _AffineForm | None
        if node.op == "input" and node.slot in constant_inputs:
            form = _create_constant(float(constant_inputs[node.slot]))
        elif node.op in ("literal", "argument"):
            form = _create_constant(float(node.value if node.op == "literal" else node.array))
        else:
            form = _fold_node(node, [forms[arg] for arg in node.args])
        if node.op == "input" and form is None:
            form = _AffineForm(((_to_unsigned(node).cast(FLOAT32), 1),), node.dtype.low)
        if node.dtype is not FLOAT32 or not node.args:
            values[node] = node
        elif form is None:
            values[node] = node.with_args(map(get_value, node.args))
        forms[node] = _AffineForm(((values[node].cast(FLOAT32), 1),), 0) if form is None else form
    return forms[root]


def _fold_node(node: Expr, args: list[_AffineForm]) -> _AffineForm | None:
    match node.op, args:
        case "cast", [x] if node.dtype is FLOAT32 or node.dtype.bits >= node.args[0].dtype.bits or not x.gains:
            return x
        case "add", [a, b]:
            return a.add_form(b)
        case "sub", [a, b]:
            return a.add_form(b.scale_by(-1))
        case ("mul", [x, _AffineForm((), factor)]) | ("mul", [_AffineForm((), factor), x]):
            return x.scale_by(factor)
        case "mul", [a, b] if (product := _multiply_codes(a, b)) is not None:
            return product
        case "mul", [a, b]:
            (gain_a, value_a), (gain_b, value_b) = a.factor_gain(), b.factor_gain()
            return _AffineForm(((value_a * value_b, gain_a * gain_b),), 0)
        case "div", [x, _AffineForm((), divisor)] if divisor and node.dtype is FLOAT32:
            return x.scale_by(1 / divisor)
        case "ne", [_AffineForm((), a_value), _AffineForm((), b_value)]:
            return _create_constant(a_value != b_value)
        case "where", [_AffineForm((), condition), if_true, if_false]:
            return if_true if condition else if_false
    return None


# Rounding errors put a few inputs on the other side of a tie. Each (gain, offset) moves them by a few ulp.
_PERTURBATIONS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (3, 0), (1, 1), (1, -1), (-1, 1), (-1, -1), (0, 2), (0, -2))


def generate_approximations(value: Expr, constant_inputs: Mapping[int, float]) -> Iterator[Expr]:
    """Candidates for a graph that ends in a quantization, cheapest first. `constant_inputs` has values by slot."""
    if (pattern := match_quantize_pattern(value)) is None:
        return
    folded = fold_affine_constants(pattern.value, constant_inputs)
    zero_point = fold_affine_constants(pattern.zero_point, constant_inputs)
    for form in (*_generate_dot_products(folded), folded):
        for gain, offset in _PERTURBATIONS:
            perturbed = (
                form.scale_by(1 + gain * 2**-23).add_form(zero_point).add_form(_create_constant(offset * 2**-17))
            )
            yield saturate(round_to_int32(perturbed.to_expr()), pattern.dtype)
    if pattern.value.dtype is not FLOAT32:
        return
    # The definition itself, without its handling of NaN and overflow.
    (exact,) = rewrite_graph([pattern.value], _subtract_as_floats)
    for quotient in (*_generate_split_reciprocals(exact, constant_inputs), exact):
        rounded = saturate(round_to_nearest(pattern.rule, quotient), INT16)
        yield saturate(add_saturating(rounded, pattern.zero_point), pattern.dtype)


def _generate_dot_products(form: _AffineForm) -> Iterator[_AffineForm]:
    """A weighted sum of two bytes as gain * (m * a + n * b), where m / n approximates the ratio of the weights.

    That needs one conversion to float instead of two. With 16-bit m and n, the ratio is usually accurate to 2**-28.
    """
    from fractions import Fraction  # Importing it takes 2 ms, which most programs can avoid.

    match sorted(form.gains, key=lambda term: abs(term[1])):
        case [(Expr("cast", [a]), a_gain), (Expr("cast", [b]), b_gain)] if a.dtype is b.dtype is UINT8:
            if math.isfinite(a_gain) and 0 < abs(b_gain) < math.inf:
                m, n = Fraction(a_gain / b_gain).limit_denominator(INT16.high).as_integer_ratio()
                total = _scale_byte(_to_signed(a), m) + _scale_byte(_to_signed(b), n)
                yield _AffineForm(((total.cast(FLOAT32), b_gain / n / 256),), form.offset + 128 * (a_gain + b_gain))


def _to_signed(byte: Expr) -> Expr:
    """A uint8 minus 128. It undoes `_to_unsigned`."""
    match byte:
        case Expr("bitcast", [Expr("xor", [signed, Expr("literal") as mask])]) if mask.value == INT8.low:
            return signed
    return (byte ^ 128).bitcast(INT8)


def _generate_split_reciprocals(quotient: Expr, constant_inputs: Mapping[int, float]) -> Iterator[Expr]:
    """x / s as x * high + x * low, where high + low is 1 / s. That is the rounded quotient for nearly every x."""
    if quotient.op == "div":
        divisor = fold_affine_constants(quotient.args[1], constant_inputs)
        if divisor.offset and not divisor.gains:
            x, high = quotient.args[0], argument(1 / divisor.offset, FLOAT32)
            yield fma(x, high, x * argument(1 / divisor.offset - float(high.array), FLOAT32))

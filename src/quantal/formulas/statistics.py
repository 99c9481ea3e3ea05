"""Formulas for the statistics of a tensor: its extremes, its distribution, and its distance from another."""

from __future__ import annotations

from collections.abc import Sequence

from quantal.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from quantal.formulas.codec import Format, Tensor, decode
from quantal.graph.expr import Expr, ExprLike, argument, clip, literal, maximum, where
from quantal.graph.program import Output, ReductionKind, get_plain_storage

BIN_SHIFT = 16  # A histogram's bin holds the floats that agree in all but this many bits: 128 bins in a binade.
EMPTY_RANGE_BITS = 0x80000000, 0  # The bits of -0 and +0.


def create_reduction_output(reduction: ReductionKind, value: Expr) -> Output:
    return Output(value, get_plain_storage(value.dtype), reduction)


def compute_extremes(x: Tensor) -> Sequence[Output]:
    """The bits of the minimum and the maximum, for reductions that start from EMPTY_RANGE_BITS.

    Negative floats are the greatest unsigned integers, and positive ones the greatest signed. NaN exceeds infinity.
    """
    value = decode(x)
    return create_reduction_output("max", value.bitcast(UINT32)), create_reduction_output("max", value.to_bits())


def compute_max_magnitude(x: Tensor) -> Sequence[Output]:
    """The bits of the greatest magnitude."""
    return [create_reduction_output("max", decode(x).to_bits() & INT32.high)]


def build_range(*statistics: Expr) -> tuple[Expr, Expr]:
    """The range that includes 0, from the results of `compute_extremes` or of `compute_max_magnitude`."""
    if len(statistics) == 1:
        return literal(-0.0, FLOAT32), statistics[0].bitcast(FLOAT32)
    low, high = (
        maximum(bits, empty).bitcast(FLOAT32) for bits, empty in zip(statistics, EMPTY_RANGE_BITS, strict=True)
    )
    return low, high


def _list_candidate_bounds(shift: int, bounds: Sequence[Expr]) -> list[Expr]:
    return [bound | argument(digit << shift, INT32) for digit in (1, 2, 3) for bound in bounds]


def count_tail_values(shift: int, count_dtype: DType, x: Tensor, *bounds: Expr) -> Sequence[Output]:
    """Count the magnitudes at or above each bound, if its two bits at `shift` are set to 1, 2 or 3.

    A bound is the bits of a magnitude. One bound applies to all values, and two to the negative and the positive ones.
    """
    bits = decode(x).to_bits()
    sides = [bits & INT32.high] if len(bounds) == 1 else [bits ^ INT32.low, bits]
    return [
        create_reduction_output("add", (sides[index % len(sides)] >= candidate).cast(count_dtype))
        for index, candidate in enumerate(_list_candidate_bounds(shift, bounds))
    ]


def refine_tail_bounds(shift: int, side_count: int, max_excluded: Expr, *values: Expr) -> Sequence[Expr]:
    """The greatest candidates that more than `max_excluded` values reach. `values` are the bounds and the counts."""
    bounds, counts = list(values[:side_count]), values[side_count:]
    for index, (candidate, count) in enumerate(zip(_list_candidate_bounds(shift, bounds), counts, strict=True)):
        bounds[index % side_count] = where(count > max_excluded, candidate, bounds[index % side_count])
    return bounds


def build_percentile_range(low: Expr, high: Expr, below: Expr, above: Expr) -> Sequence[Expr]:
    """The range with the magnitude bits `below` and `above`, unless it is empty or the extremes are not finite."""
    max_bits = maximum(low.to_bits() & INT32.high, high.to_bits())
    keeps_extremes = (below | above).equals(0) | (max_bits >= 0x7F800000)
    clipped_low, clipped_high = (below | INT32.low).bitcast(FLOAT32), above.bitcast(FLOAT32)
    return where(keeps_extremes, low, clipped_low), where(keeps_extremes, high, clipped_high)


def count_histogram_bins(bin_count: int, x: Tensor, first_bin: Expr) -> Sequence[Output]:
    """Counts magnitudes in `bin_count` bins for each sign, negatives first. `first_bin` includes all smaller ones."""
    bits = decode(x).to_bits()
    index = clip(((bits & INT32.high) >> BIN_SHIFT) - first_bin, 0, argument(bin_count - 1, INT32))
    return [create_reduction_output("count", (index + (~(bits >> 31) & argument(bin_count, INT32))).cast(INT64))]


def compute_error_sums(count_dtype: DType, reference: Tensor, tensor: Tensor) -> Sequence[Output]:
    """The float64 sums of x², error² and |error|, the maximum |error|, and the number of clipped values."""
    x = _decode_exactly(reference)
    error = abs(_decode_exactly(tensor) - x)
    outputs = [
        create_reduction_output("add", x * x),
        create_reduction_output("add", error * error),
        create_reduction_output("add", error),
        create_reduction_output("max", error),
    ]
    if tensor.format.scheme:
        outputs.append(create_reduction_output("add", is_clipped(decode(reference), tensor.format).cast(count_dtype)))
    return outputs


def _decode_exactly(tensor: Tensor) -> Expr:
    return (decode(tensor) if tensor.is_quantized else tensor.number).cast(FLOAT64)


def is_clipped(x: Expr, to: Format) -> Expr:
    """Whether x lies more than half a step beyond the last code."""
    assert to.scheme is not None
    dtype, steps = to.dtype, x / to.scale
    low: ExprLike
    high: ExprLike
    if dtype.codebook:
        lowest, second_lowest, *_, second_highest, highest = sorted(dtype.codebook)
        low, high = lowest - (second_lowest - lowest) / 2, highest + (highest - second_highest) / 2
    elif dtype.is_float:
        last_step = 2.0 ** ((dtype.largest_code >> dtype.mantissa_bits) - dtype.bias - dtype.mantissa_bits)
        low, high = -dtype.largest - last_step / 2, dtype.largest + last_step / 2
    else:
        min_code, max_code = to.scheme.code_range or (dtype.low, dtype.high)
        low, high = (
            argument(limit, FLOAT32) - to.zero_point.cast(FLOAT32) for limit in (min_code - 0.5, max_code + 0.5)
        )
    return abs(clip(steps, low, high) - steps) > 0  # One comparison is cheaper than combining two masks.

"""Rejects the weights and biases with which some input would overflow a layer's accumulator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import Layout, normalize_array, to_numpy
from quantal.backends.base import Status
from quantal.dtypes import DType
from quantal.errors import QuantalError
from quantal.ops.layer_operands import WeightsReader


class OverflowCheck(NamedTuple):
    """A launch that runs on the host. It reads the weights only where a bound from their type is not enough."""

    operator_name: str
    input_dtype: DType
    accumulator_dtype: DType
    max_sum: int  # A bound on the magnitude of any sum without its bias.
    weights_reader: WeightsReader
    bias_scales: NDArray[np.float32] | None  # Set for a float bias. Its last axis is that of the channels.
    layouts: Sequence[Layout]  # Of the arguments of `run`.

    def run(self, weights: Any, weights_zero_point: Any, input_zero_point: Any, bias: Any = None) -> int:
        dtype, bias_codes = self.accumulator_dtype, self._read_bias_codes(bias)
        if max(-int(bias_codes.min()), int(bias_codes.max())) + self.max_sum <= dtype.high:
            return Status.DONE
        for array, layout in zip((weights, weights_zero_point, input_zero_point, bias), self.layouts, strict=False):
            if normalize_array(array)[1] != layout:
                return Status.MISMATCH
        low, high = (
            bound.astype(object) + bias_codes.astype(object)  # Python's integers cannot overflow.
            for bound in self._compute_sum_bounds(
                self.weights_reader.read(weights, weights_zero_point), to_numpy(input_zero_point)
            )
        )
        extreme = int(high.max() if high.max() > dtype.high else low.min())
        if not dtype.low <= extreme <= dtype.high:
            raise QuantalError(
                f"With these weights and this bias, a sum of {self.operator_name} can reach {extreme}, which overflows "
                f"{dtype}. Check the bias, or pass an int16 input, whose sums are int64."
            )
        return Status.DONE

    def _read_bias_codes(self, bias: Any) -> NDArray[Any]:
        """For a float bias, these are rounded away from zero."""
        codes = np.zeros(1, np.int32) if bias is None else to_numpy(bias).reshape(-1)
        if self.bias_scales is None:
            return codes if codes.dtype.kind in "iu" else np.zeros(1, np.int32)  # The kernel reports the other type.
        with np.errstate(all="ignore"):
            steps = np.where(self.bias_scales == 0, 0, codes.astype(np.float32) / self.bias_scales)
        magnitudes: NDArray[Any] = np.ceil(np.nan_to_num(np.abs(steps)))
        return np.where(steps < 0, -magnitudes, magnitudes)

    def _compute_sum_bounds(
        self, centered: NDArray[Any], input_zero_points: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """The minimum and maximum sums over all inputs, by output channel. `centered` is weights - zero point."""
        positive, negative = (
            np.sum(centered, axis=(-3, -2, -1), dtype=np.int64, where=mask)[..., None, None, :]
            for mask in (centered > 0, centered < 0)
        )
        low = self.input_dtype.low - int(input_zero_points.max())
        high = self.input_dtype.high - int(input_zero_points.min())
        return low * positive + high * negative, high * positive + low * negative

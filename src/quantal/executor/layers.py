"""A step that is a convolution or a matrix product, split into its sums and their rescaling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from quantal.dtypes import resolve_dtype
from quantal.executor.steps import Step
from quantal.formulas.rescaling import compute_layer_multipliers, find_layer_spec
from quantal.formulas.runtimes import get_profile
from quantal.formulas.runtimes.profile import Precision, RescaleRule
from quantal.ops.convolution import conv2d
from quantal.ops.matmul import matmul
from quantal.ops.rescale import rescale
from quantal.ops.window_geometry import compute_window_geometry
from quantal.params import QParams
from quantal.tensor import QTensor


@dataclass(frozen=True)
class IntegerLayer:
    step: Step

    @property
    def x(self) -> QTensor:
        x: QTensor = self.step.inputs[0]
        return x

    @property
    def weights(self) -> QTensor:
        weights: QTensor = self.step.inputs[1]
        return weights

    @property
    def to(self) -> QParams:
        to: QParams = self.step.options["to"]
        return to

    @property
    def is_convolution(self) -> bool:
        return self.step.function is conv2d

    @property
    def layout(self) -> Any:
        return self.step.options.get("layout", "NHWC")

    def resolve_rule(self) -> tuple[RescaleRule, NDArray[Any]]:
        """The profile's rounding rule, and its real multipliers. Without a profile, LiteRT's reference rule."""
        rule: RescaleRule = "double"
        precision: Precision = "float64"
        if runtime := self.step.options["runtime"]:
            bias_type = resolve_dtype(self.step.inputs[2].dtype if len(self.step.inputs) > 2 else "int64")
            sum_type = bias_type if self.x.params.dtype == "int16" else resolve_dtype("int32")
            operator = "conv2d" if self.is_convolution else "matmul"
            spec = find_layer_spec(
                get_profile(runtime), operator, self.to, sum_type, (self.x.params, self.weights.params)
            )
            rule, precision = spec.rule, spec.precision
        return rule, compute_layer_multipliers(self.x.params, self.weights.params, self.to, precision)

    def compute_sums(self, x: QTensor | None = None, weights: QTensor | None = None, **options: Any) -> NDArray[Any]:
        """The accumulators with the bias added. Arguments replace those of the step."""
        inputs = self.x if x is None else x, self.weights if weights is None else weights, *self.step.inputs[2:]
        sums: NDArray[Any] = self.step.function(*inputs, **{**self.step.options, "to": "accumulator", **options}).codes
        return sums

    def rescale(
        self, sums: NDArray[Any], multiplier: Any = None, to: QParams | None = None, rounding: Any = None
    ) -> QTensor:
        """Rescale `sums` as the step does. Arguments replace its multiplier, output parameters and rule."""
        if rounding is None:
            rounding, multiplier = self.resolve_rule()
        elif multiplier is None:
            multiplier = self.x.params, self.weights.params
        axis = 1 if self.layout == "NCHW" else -1
        result: QTensor = rescale(sums, multiplier, to=to or self.to, axis=axis, rounding=rounding)
        return result

    def compute_pad_widths(self) -> list[tuple[int, int]]:
        """A convolution's padding, for each axis of its input."""
        first_axis = self.layout.index("H")
        options = {name: self.step.options[name] for name in ("stride", "padding", "dilation")}
        window = self.weights.shape[first_axis : first_axis + 2]
        geometry = compute_window_geometry(self.x.shape, window, layout=self.layout, **options)
        spatial = [(axis.pad_before, axis.pad_after) for axis in (geometry.rows, geometry.columns)]
        return [*[(0, 0)] * first_axis, *spatial, *[(0, 0)] * (2 - first_axis)]


def find_integer_layer(steps: Sequence[Step]) -> IntegerLayer | None:
    """The layer among the steps of one node, if it is the last of them."""
    return IntegerLayer(steps[-1]) if steps and steps[-1].function in (conv2d, matmul) else None

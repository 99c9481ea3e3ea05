"""The geometry of a sliding window over an image, shared by convolution and pooling."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal

from quantal.errors import QuantalError

type ImageLayout = Literal["NHWC", "NCHW"]
type PairLike = int | Sequence[int]
type PaddingLike = Literal["valid", "same"] | int | Sequence[int] | Sequence[Sequence[int]]

MAX_EXTENT = 2**31 - 1
"""The largest window, stride, dilation or padding: kernels compute coordinates in int32."""


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """The window along one spatial axis.

    Tap k of output i reads the input at ``i * stride - pad_before + k * dilation``. An index
    outside [0, input_size) is padding.
    """

    input_size: int
    output_size: int
    window: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int


@dataclasses.dataclass(frozen=True)
class WindowGeometry:
    """A window over a batch of images."""

    layout: ImageLayout
    batch_size: int
    channel_count: int
    rows: WindowAxis
    columns: WindowAxis

    def get_output_shape(self, channel_count: int | None = None) -> tuple[int, ...]:
        """Return the result's shape in `layout`. `channel_count` defaults to the input's."""
        channel_count = self.channel_count if channel_count is None else channel_count
        return build_image_shape(
            self.layout,
            self.batch_size,
            self.rows.output_size,
            self.columns.output_size,
            channel_count,
        )


def reorder_to_nhwc(values: Sequence[int], layout: str) -> tuple[int, int, int, int]:
    """Return a shape, or strides, given in `layout`, in the order batch, height, width, channel."""
    batch, first, second, third = values
    return (batch, first, second, third) if layout == "NHWC" else (batch, second, third, first)


def build_image_shape(layout: str, batch_size: int, height: int, width: int, channel_count: int) -> tuple[int, ...]:
    """Return the shape of a batch of images in `layout`."""
    if layout == "NHWC":
        return batch_size, height, width, channel_count
    return batch_size, channel_count, height, width


def parse_image_shape(shape: Sequence[int], layout: str) -> tuple[int, int, int, int]:
    """Validate `layout` and the rank of x, and return its batch size, height, width, channels."""
    if not isinstance(layout, str) or layout not in ("NHWC", "NCHW"):
        raise QuantalError(f'layout is {layout!r}, but must be "NHWC" or "NCHW".')
    if len(shape) != 4:
        hint = " Add a batch axis with x[None]." if len(shape) == 3 else ""
        raise QuantalError(f"x has shape {tuple(shape)}, but layout {layout} has 4 axes.{hint}")
    return reorder_to_nhwc(shape, layout)


def parse_pair(name: str, value: Any, minimum: int = 1) -> tuple[int, int]:
    """Return the argument `name`, an integer or a pair of integers, as a pair."""
    try:
        items = value if isinstance(value, tuple | list) else (value, value)
        first, second = (operator.index(item) for item in items)
    except (TypeError, ValueError):
        raise QuantalError(f"{name} is {value!r}, but must be an integer or a pair of integers.") from None
    if min(first, second) < minimum or max(first, second) > MAX_EXTENT:
        raise QuantalError(f"{name} is {value!r}, but must be from {minimum} to {MAX_EXTENT}.")
    return first, second


def compute_window_geometry(
    input_shape: Sequence[int],
    window: PairLike,
    stride: PairLike = 1,
    padding: PaddingLike = "valid",
    dilation: PairLike = 1,
    layout: ImageLayout = "NHWC",
    ceil_mode: bool = False,
) -> WindowGeometry:
    """Validate the arguments of a convolution or a pooling operator, and compute its output size.

    Args:
        input_shape: The shape of x, in `layout`.
        window: The number of taps, as an integer or (height, width).
        stride: The distance between windows, as an integer or (height, width).
        padding: "valid" (none), "same" (the output size is the input size divided by the stride,
            rounded up, and an odd padding element is added at the end), an integer for all four sides,
            (height, width) for both sides of each axis, or ((top, bottom), (left, right)).
        dilation: The distance between taps, as an integer or (height, width).
        layout: "NHWC" or "NCHW".
        ceil_mode: Round the output size up, as ONNX and PyTorch do: the last window may extend
            beyond `pad_after`, but starts before the end of the input.

    Raises:
        QuantalError: An argument is invalid, or the window exceeds the padded input.
    """
    batch_size, height, width, channel_count = parse_image_shape(input_shape, layout)
    rows, columns = (
        _compute_axis(*arguments)
        for arguments in zip(
            ("height", "width"),
            (height, width),
            parse_pair("window", window),
            parse_pair("stride", stride),
            parse_pair("dilation", dilation),
            _parse_padding(padding),
            (ceil_mode, ceil_mode),
            strict=True,
        )
    )
    return WindowGeometry(layout, batch_size, channel_count, rows, columns)


def _parse_padding(padding: Any) -> list[tuple[int, int] | None]:
    """Return (before, after) for each spatial axis, or None for "same"."""
    if isinstance(padding, str):
        if padding.lower() in ("valid", "same"):
            return [(0, 0) if padding.lower() == "valid" else None] * 2
    elif not isinstance(padding, tuple | list):
        return [parse_pair("padding", padding, minimum=0)] * 2
    elif len(padding) == 2:
        return [parse_pair(f"padding[{axis}]", padding[axis], minimum=0) for axis in (0, 1)]
    raise QuantalError(
        f'padding is {padding!r}, but must be "valid", "same", an integer, (height, width) '
        "or ((top, bottom), (left, right))."
    )


def _compute_axis(
    axis_name: str,
    input_size: int,
    window: int,
    stride: int,
    dilation: int,
    padding: tuple[int, int] | None,
    ceil_mode: bool,
) -> WindowAxis:
    extent = (window - 1) * dilation + 1
    if padding is None:
        total = max((input_size - 1) // stride * stride + extent - input_size, 0)
        padding = (total // 2, total - total // 2)
    padded_size = input_size + sum(padding)
    if input_size == 0 or padded_size > MAX_EXTENT:
        raise QuantalError(
            f"The {axis_name} of x is {input_size}, and {padded_size} with padding. "
            f"Both must be from 1 to {MAX_EXTENT}."
        )
    output_size = (padded_size - extent) // stride + 1
    has_partial_window = ceil_mode and (padded_size - extent) % stride != 0
    if has_partial_window and 0 <= output_size * stride < input_size + padding[0]:
        output_size += 1
    if output_size < 1:
        dilated = f" ({window} taps with dilation {dilation})" if dilation > 1 else ""
        raise QuantalError(
            f"The window's {axis_name} is {extent}{dilated}, but the {axis_name} of x is "
            f"{padded_size}, padding included. Pass a smaller window or more padding, "
            "and check layout."
        )
    return WindowAxis(input_size, output_size, window, stride, dilation, *padding)

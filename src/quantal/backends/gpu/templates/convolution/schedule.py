"""Selects a convolution's kernel and tile size, and the format of the packed weights."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from quantal.backends.gpu.dialects import WARP_SIZE, Dialect
from quantal.dtypes import INT8, INT16, INT32, INT64
from quantal.graph.templates.convolution import Convolution
from quantal.slicing import View

CHUNK_BYTES = 16  # The unit in which tiles are copied: one uint4.
WARPGROUP_SIZE = 4 * WARP_SIZE
# Layers with fewer products take as long as a launch, so they share the most general kernels to avoid compilations.
MIN_SPECIALIZED_PRODUCT_COUNT = 2**21
_MIN_TILED_GROUP_SIZE = 8  # In output channels.
MIN_TILE_COUNT = 128  # About one for each multiprocessor of a large GPU.
# The tensor-core kernels have not run on a GPU yet. Enable them once tests/gpu/test_layer_kernels.py passes on one.
USES_TENSOR_CORES = False


class Method(Enum):
    DIRECT = auto()
    DOT_PRODUCT = auto()
    WARP_MMA = auto()  # mma.sync, from compute capability 8.0 on.
    WARPGROUP_MMA = auto()  # wgmma, on compute capability 9.0 only.


class Tile(NamedTuple):
    """The outputs of one work group, and how it steps through their taps."""

    pixel_count: int
    channel_count: int
    group_size: int  # In work items.
    tap_count: int = 64  # In one step.
    stage_count: int = 1  # The number of steps whose operands local memory holds.


@dataclass(frozen=True)
class Schedule:
    """A convolution as matrix products of [pixel, tap] by [tap, channel], one for each group and each weights batch.

    For DIRECT, the workspace holds int16 weights - zero point as [weights batch, tap, channel].

    Otherwise it holds int8 codes as [weights batch, channel, tap], with zeros up to `padded_tap_count`. Two int64 for
    each filter follow at `terms_offset`: the sum of its weights - zero point, and the zero point of its packed codes.
    """

    template: Convolution
    method: Method
    tile: Tile
    is_specialized: bool  # Whether the kernel's source may depend on the strides and the window.
    is_centered: bool  # Whether the packed codes are weights - zero point, so that their own zero point is 0.

    @property
    def weights_batch_axes(self) -> list[int]:
        return _list_weights_batch_axes(self.template)

    @property
    def pixel_axes(self) -> list[int]:
        """The output axes along which the weights are the same. They end with the height and the width."""
        *batch_axes, row_axis, column_axis = range(len(self.template.output.shape) - 1)
        shape, excluded = self.template.output.shape, self.weights_batch_axes
        return [*(axis for axis in batch_axes if shape[axis] > 1 and axis not in excluded), row_axis, column_axis]

    @property
    def filter_count(self) -> int:
        return _count_weights_batches(self.template) * self.template.output.shape[-1]

    @property
    def tap_count(self) -> int:
        return math.prod(self.template.weights.shape[-3:])

    @property
    def padded_tap_count(self) -> int:
        return self.tap_count + -self.tap_count % CHUNK_BYTES

    @property
    def terms_offset(self) -> int:
        return self.filter_count * self.padded_tap_count

    @property
    def workspace_size(self) -> int:
        if self.method is Method.DIRECT:
            return self.filter_count * self.tap_count * INT16.size
        return self.terms_offset + self.filter_count * 2 * INT64.size


def _list_weights_batch_axes(template: Convolution) -> list[int]:
    return [
        axis
        for axis, extent in enumerate(template.output.shape[:-3])
        if extent > 1 and (template.weights.strides[axis] or template.weights_zero_point_strides[axis])
    ]


def _count_weights_batches(template: Convolution) -> int:
    return math.prod(template.output.shape[axis] for axis in _list_weights_batch_axes(template))


def compute_channel_alignment(view: View, channel_count: int, max_alignment: int) -> int:
    """Return how many adjacent channels one aligned access can cover, within runs of `channel_count` channels."""
    if view.strides[-1] != 1:
        return 1
    strides = [stride for stride, extent in zip(view.strides[:-1], view.shape, strict=False) if extent > 1]
    return math.gcd(max_alignment, channel_count, view.offset, *strides)


def count_tiles(template: Convolution, tile: Tile) -> tuple[int, int, int]:
    """Return the number of matrix products, and that of the tiles along the pixels and along the channels of each."""
    batch_count = _count_weights_batches(template)
    pixel_count = math.prod(template.output.shape[:-1]) // batch_count
    channel_count = template.output.shape[-1] // template.group_count
    return (
        batch_count * template.group_count,
        -(-pixel_count // tile.pixel_count),
        -(-channel_count // tile.channel_count),
    )


def create_schedule(template: Convolution, dialect: Dialect) -> Schedule:
    tap_count = math.prod(template.weights.shape[-3:])
    is_specialized = math.prod(template.output.shape) * tap_count >= MIN_SPECIALIZED_PRODUCT_COUNT
    low, high = template.weights_range
    is_centered = is_specialized and INT8.low <= low and high <= INT8.high
    if template.saturates_pairs and template.has_weights_zero_point:
        is_centered = False
    is_narrow = template.group_count > 1 and template.output.shape[-1] < _MIN_TILED_GROUP_SIZE * template.group_count
    has_int32_sums = template.accumulator_dtype is INT32
    has_tensor_cores = USES_TENSOR_CORES and dialect.compute_capability >= 80 and not dialect.passes_offsets
    is_empty_sum = template.weights_range == (0, 0)  # Its input is one scalar, which has no address to copy from.

    if is_empty_sum or tap_count == 1 or (is_narrow and not template.saturates_pairs):
        method, tile = Method.DIRECT, Tile(1, 1, dialect.group_size)
    elif has_tensor_cores and is_specialized and has_int32_sums and not template.saturates_pairs:
        method = Method.WARPGROUP_MMA if dialect.compute_capability == 90 and is_centered else Method.WARP_MMA
        tile = _select_tensor_core_tile(template, method)
    else:
        # The sums of a tile must fit the 32 KiB of local memory that OpenCL guarantees.
        group_size = min(256 if has_int32_sums else 128, 1 << dialect.max_group_size.bit_length() - 1)
        method, tile = Method.DOT_PRODUCT, Tile(group_size // 4, 64, group_size)
    return Schedule(template, method, tile, is_specialized, is_centered)


def _select_tensor_core_tile(template: Convolution, method: Method) -> Tile:
    """Return the largest tile that the channels fill, and of which there are enough to occupy the device."""
    tap_count, channel_count = math.prod(template.weights.shape[-3:]), template.output.shape[-1] // template.group_count
    is_gathered = compute_channel_alignment(template.input, template.weights.shape[-1], CHUNK_BYTES) < CHUNK_BYTES
    if method is Method.WARP_MMA:  # These fit the 99 KiB of shared memory that every such device has.
        tiles = [Tile(128, 128, 256, 64, 4), Tile(128, 64, 256, 64, 4), Tile(64, 64, 128, 64, 4)]
    else:
        tiles = [Tile(128, 256, 256, 128, 4)] if tap_count >= 1024 and not is_gathered else []
        tiles += [Tile(128, 128, 256, 64, 4), Tile(128, 64, 256, 64, 4), Tile(64, 64, 128, 64, 4)]
    for tile in tiles:
        if tile.channel_count < 2 * channel_count and math.prod(count_tiles(template, tile)) >= MIN_TILE_COUNT:
            return tile
    return tiles[-1]

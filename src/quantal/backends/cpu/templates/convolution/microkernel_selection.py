"""Chooses the dot-product instruction, the vector width and the tile of accumulators for a convolution."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.backends.cpu.target import Target
from quantal.backends.cpu.templates.convolution.dot_product import (
    PMADDUBSW,
    SATURATING_PAIRS,
    DotProduct,
    select_dot_products,
)
from quantal.dtypes import INT8, INT32
from quantal.graph.templates.convolution import Convolution

# (pixels, vectors of channels), by the number of vector registers. Each shape in use costs a compilation.
_TILE_SHAPES = {
    16: ((6, 2), (5, 2), (3, 3), (2, 4), (8, 1), (1, 4), (1, 1)),
    32: ((6, 4), (5, 4), (8, 3), (8, 2), (8, 1), (1, 4), (1, 1)),
}
_EPILOGUE_CYCLES = {1: 1.7, 2: 1.7, 3: 3.0, 4: 1.3}  # For each accumulator, by the number of vectors in a panel.
_MAX_FIRST_LEVEL_PANEL_BYTES = 20 << 10
_MAX_GATHERED_VECTOR_COUNT = 1  # Channels that are loaded or stored one by one increase the code size.


class StepInputs(Enum):
    """Which staged inputs one step multiplies. Packing lists each step's offsets, or its offset and shuffle mask."""

    ADJACENT = auto()  # Those that follow one offset.
    SHUFFLED = auto()  # Any of the 16 bytes that follow one offset, so that packing can choose the pairs.
    GATHERED = auto()  # One at each offset, so that a pair can span two rows of the window.


class Microkernel(NamedTuple):
    """The inner loop. It computes a tile of `pixel_count` pixels by one panel of `panel_width` output channels.

    One step of the loop applies `dot_product` to each accumulator of the tile.
    """

    target: Target  # Its vectors may be narrower than the processor's.
    dot_product: DotProduct
    step_inputs: StepInputs
    pixel_count: int
    vector_count: int
    is_depthwise: bool
    is_contiguous: bool  # Whether a panel's channels are adjacent elements of each operand, and all of them exist.
    splits_weights: bool  # Whether packing spreads weights over several steps where the instruction would overflow.

    @property
    def lane_count(self) -> int:
        return self.target.vector_bytes // 4

    @property
    def panel_width(self) -> int:
        return self.vector_count * self.lane_count

    @property
    def interleave_bytes(self) -> int:
        """The size of the parts in which depthwise staging interleaves the rows of a panel."""
        return math.gcd(self.panel_width * self.dot_product.input_dtype.size, self.target.vector_bytes)

    @property
    def channel_order(self) -> Sequence[int]:
        """The channel of a panel in each lane of its vectors.

        x86 interleaves and narrows within 16-byte blocks. In this order, depthwise staging, or else the narrowing of
        four vectors to bytes, needs no permutation between blocks.
        """
        if self.is_depthwise:
            block_count, part_count = self.interleave_bytes // 16, self.dot_product.group_size
        else:
            block_count, part_count = self.lane_count // 4, self.vector_count
        if block_count < 2 or (part_count != 4 and not self.is_depthwise):
            return range(self.panel_width)
        channels = np.arange(self.panel_width).reshape(-1, block_count, part_count, 4)
        return list(map(int, channels.swapaxes(1, 2).flat))


def count_group_channels(template: Convolution, is_depthwise: bool) -> int:
    """The number of output channels that are divided into panels together."""
    return template.output.shape[-1] // (1 if is_depthwise else template.group_count)


def compute_run_shape(template: Convolution, is_depthwise: bool) -> tuple[int, int]:
    """A window as runs of taps whose inputs one step can read together: their number, and the length of each."""
    height, width, channel_count = template.weights.shape[-3:]
    return (width, height) if is_depthwise else (height, width * channel_count)


def compute_max_split(template: Convolution, dot_product: DotProduct) -> int:
    """An upper bound on the number of steps into which packing splits one step."""
    if dot_product.weights_dtype is not INT8:
        return 1
    low, high = template.weights_range
    factor = 2 if dot_product.saturates_pairs else 1
    return max(1, math.ceil(factor * high / INT8.high), math.ceil(factor * low / INT8.low))


def _estimate_overflow_rate(template: Convolution, dot_product: DotProduct) -> float:
    """The fraction of steps that must be split in a panel of one channel."""
    if compute_max_split(template, dot_product) == 1:
        return 0
    if (sample := template.weights_sample) is None:
        return 1 if dot_product.saturates_pairs else 0.01
    overflows: NDArray[np.bool_] = (sample > INT8.high) | (sample < INT8.low)
    if dot_product.saturates_pairs:
        pair_sums: NDArray[np.int16] = sample[:, :-1:2] + sample[:, 1::2]
        magnitudes: NDArray[np.int16] = abs(pair_sums)
        saturates: NDArray[np.bool_] = magnitudes > -INT8.low
        overflows[:, 1::2] |= saturates
    return 1 - (1 - np.count_nonzero(overflows) / overflows.size) ** dot_product.group_size


@cache
def _narrow_target(target: Target, vector_bytes: int) -> Target:
    if vector_bytes == target.vector_bytes:
        return target
    return replace(target, vector_bytes=vector_bytes, features=target.features - {"avx512vbmi"})


def _list_instructions(template: Convolution, target: Target) -> list[tuple[DotProduct, StepInputs]]:
    word_dot_product, byte_dot_product = select_dot_products(target)
    if template.saturates_pairs:
        height, width, channel_count = template.weights.shape[-3:]
        pairs_are_aligned = height == 1 or width * channel_count % 2 == 0
        is_native = "neon" not in target.features and pairs_are_aligned and not template.has_weights_zero_point
        return [(PMADDUBSW, StepInputs.ADJACENT) if is_native else (SATURATING_PAIRS, StepInputs.GATHERED)]
    instructions = [(word_dot_product, StepInputs.ADJACENT)]
    if byte_dot_product is None or template.input_dtype.bits > 8 or template.accumulator_dtype is not INT32:
        return instructions
    if byte_dot_product.saturates_pairs and template.is_depthwise:  # Staging four rows costs more than pmaddubsw gains.
        return instructions
    instructions.append((byte_dot_product, StepInputs.ADJACENT))
    low, high = template.weights_range
    is_packed_once = template.weights_sample is not None  # The search for pairs takes too long for every call.
    if byte_dot_product.saturates_pairs and is_packed_once and low >= INT8.low and high <= INT8.high:
        instructions.append((byte_dot_product, StepInputs.SHUFFLED))
    return instructions


def _generate_candidates(
    template: Convolution, target: Target, dot_product: DotProduct, step_inputs: StepInputs
) -> Iterator[Microkernel]:
    is_depthwise = template.is_depthwise and not template.saturates_pairs
    channel_count = count_group_channels(template, is_depthwise)
    channel_strides = [strides[-1] for strides in (template.bias_strides, *template.epilogue_strides)]
    has_unit_strides = template.output.strides[-1] == 1 and set(channel_strides) <= {0, 1}
    if is_depthwise:
        has_unit_strides &= template.input.strides[-1] == 1 and template.input.shape[-1] == channel_count
    vector_bytes = target.vector_bytes
    while vector_bytes > 16 and vector_bytes // 4 > channel_count:
        vector_bytes //= 2
    register_count = 32 if not target.features.isdisjoint(("neon", "avx512f")) else 16
    reserved_count = 1 + dot_product.reserved_register_count + (step_inputs is StepInputs.SHUFFLED)
    for pixel_count, vector_count in _TILE_SHAPES[register_count]:
        if is_depthwise and vector_count == 3:  # Its rows would be interleaved in parts of less than a register.
            continue
        is_contiguous = has_unit_strides and vector_count * vector_bytes // 4 <= channel_count
        required_register_count = (pixel_count + 1) * vector_count + reserved_count
        if required_register_count <= register_count and (is_contiguous or vector_count <= _MAX_GATHERED_VECTOR_COUNT):
            narrow_target, splits_weights = _narrow_target(target, vector_bytes), not template.saturates_pairs
            yield Microkernel(
                narrow_target,
                dot_product,
                step_inputs,
                pixel_count,
                vector_count,
                is_depthwise,
                is_contiguous,
                splits_weights,
            )


def _estimate_step_count(template: Convolution, microkernel: Microkernel, overflow_rate: float) -> float:
    """The steps for one output after packing. The coefficients are fitted to the layers of MobileNet v2."""
    run_count, run_length = compute_run_shape(template, microkernel.is_depthwise)
    run_step_count = math.ceil(run_length / microkernel.dot_product.group_size)
    if microkernel.step_inputs is StepInputs.SHUFFLED:
        conflict_rate: float = 1 - (1 - overflow_rate) ** (8 * (microkernel.panel_width / 16) ** 0.6)
        return run_count * (run_step_count * (1 + 0.9 * conflict_rate**7) + 0.6 * conflict_rate)
    return run_count * run_step_count * (2 - (1 - overflow_rate) ** microkernel.panel_width)


def _estimate_cycles(template: Convolution, microkernel: Microkernel, overflow_rate: float) -> float:
    """The time for one image and group. The coefficients were measured on Zen 3, and serve only to rank candidates."""
    pixel_count, vector_count = microkernel.pixel_count, microkernel.vector_count
    accumulator_count = pixel_count * vector_count
    step_count = _estimate_step_count(template, microkernel, overflow_rate)
    step_bytes = microkernel.panel_width * microkernel.dot_product.group_bytes
    if microkernel.is_depthwise:
        load_count, input_cycles = vector_count + accumulator_count, 0.0
    else:
        load_count = vector_count + pixel_count
        input_cycles = pixel_count * (0.45 if microkernel.step_inputs is StepInputs.SHUFFLED else 0.28)
    step_cycles = max(accumulator_count * microkernel.dot_product.cycles + input_cycles, load_count / 2, 1.8) + 0.5
    if step_count * step_bytes > _MAX_FIRST_LEVEL_PANEL_BYTES:
        step_cycles = max(step_cycles, step_bytes / 24)
    epilogue_cycles = accumulator_count * _EPILOGUE_CYCLES[vector_count]
    store_cycles = pixel_count * (1 if microkernel.is_contiguous else microkernel.panel_width)
    if vector_count == 4 and template.output.strides[-2] % microkernel.panel_width:  # Stores cross cache lines.
        store_cycles += 2 * pixel_count
    tile_cycles = step_count * step_cycles + epilogue_cycles + store_cycles + 5
    if microkernel.is_depthwise:  # Staging.
        tile_cycles += pixel_count * math.prod(template.stride) * (1 + vector_count)
    tile_count = math.ceil(template.output.shape[-3] * template.output.shape[-2] / pixel_count)
    # The first tile reads the panel from an outer cache.
    panel_cycles = 30 + step_count * max(0, step_bytes / 12 - step_cycles / 2)
    panel_count = math.ceil(count_group_channels(template, microkernel.is_depthwise) / microkernel.panel_width)
    return panel_count * (panel_cycles + tile_count * tile_cycles)


def select_microkernel(template: Convolution, target: Target) -> tuple[Microkernel, float]:
    """The fastest microkernel by a cost model, and the estimated cycles for one image and group."""
    estimates = []
    for dot_product, step_inputs in _list_instructions(template, target):
        overflow_rate = 0 if template.saturates_pairs else _estimate_overflow_rate(template, dot_product)
        for microkernel in _generate_candidates(template, target, dot_product, step_inputs):
            estimates.append((microkernel, _estimate_cycles(template, microkernel, overflow_rate)))
    return min(estimates, key=lambda estimate: estimate[1])

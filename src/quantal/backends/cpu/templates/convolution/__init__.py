"""The CPU's generator for the convolution template."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu.launch_descriptor import Parameter
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.templates.convolution.blocking import Blocking, varies_between_pixels
from quantal.backends.cpu.templates.convolution.kernel import (
    SPILL_BYTES,
    KernelParameters,
    KernelVariant,
    OperandPattern,
    generate_convolution_ir,
)
from quantal.backends.cpu.templates.convolution.microkernel_selection import select_microkernel
from quantal.backends.cpu.templates.convolution.packed_layout import PackedLayout
from quantal.backends.cpu.templates.convolution.staging import SCRATCH_SLACK_BYTES, compute_staging_parameters
from quantal.dtypes import INT32
from quantal.errors import QuantalError
from quantal.graph.templates.convolution import Convolution

if TYPE_CHECKING:
    from quantal.backends.cpu import CpuBackend

CYCLES_PER_MICROSECOND = 3000


class Schedule(NamedTuple):
    """The blocking and the packed layout, which a convolution and its weight packing share."""

    blocking: Blocking
    packed_layout: PackedLayout
    cycles: float


@lru_cache(maxsize=4)  # Binding one convolution requests the same schedule three times.
def create_schedule(template: Convolution, target: Target) -> Schedule:
    microkernel, cycles = select_microkernel(template, target)
    blocking = Blocking(template, microkernel)
    if blocking.block_bytes > INT32.high:
        raise QuantalError(
            f"weights has {math.prod(template.weights.shape[-3:])} elements for each output channel, so its input "
            "block exceeds 2 GiB. Split the operation along the input channels."
        )
    return Schedule(
        blocking, PackedLayout(blocking), cycles * math.prod(template.output.shape[:-3]) * blocking.group_count
    )


def compute_workspace_size(backend: CpuBackend, template: Convolution) -> int:
    """The size of the packed weights in bytes."""
    return create_schedule(template, backend.target).packed_layout.size


def describe_variant(template: Convolution, target: Target) -> tuple[KernelVariant, list[list[int]]]:
    """The kernel for a template, and the strides in bytes of each of its output operands."""
    dtypes = [INT32, template.bias_dtype, *(storage.dtype for storage in template.epilogue.storages[1:])]
    strides = [
        template.input_zero_point_strides,
        template.bias_strides,
        *template.epilogue_strides,
        template.output.strides,
    ]
    operands = list(zip(dtypes, strides, strict=True))
    patterns = tuple(OperandPattern(dtype, varies_between_pixels(s), s[-1] != 0) for dtype, s in operands)
    microkernel = create_schedule(template, target).blocking.microkernel
    byte_strides = [[stride * dtype.size for stride in strides] for dtype, strides in operands]
    return KernelVariant(microkernel, template.input_dtype, template.accumulator_dtype, patterns), byte_strides


def bind_template(backend: CpuBackend, template: Convolution, layouts: Sequence[Layout]) -> BoundKernel:
    blocking, packed, cycles = create_schedule(template, backend.target)
    variant, operand_strides = describe_variant(template, backend.target)
    code = backend.compile_kernel(
        (variant, template.epilogue.structure), lambda: generate_convolution_ir(variant, template.epilogue)
    )
    panel_bytes = packed.step_count * packed.step_bytes
    items, pixel_tables = blocking.build_tables(operand_strides, packed.strides, panel_bytes, cycles)
    parameters: list[Parameter] = [
        *KernelParameters(
            template.input.offset * template.input_dtype.size,
            template.output.offset * variant.operands[-1].dtype.size,
            blocking.channel_count,
            packed.panel_bytes,
            packed.weights_offset,
        ),
        *compute_staging_parameters(blocking),
        *(strides[-1] for strides in operand_strides),
        items,
        pixel_tables,
        *template.epilogue.constant_arrays,
    ]
    scratch_size = SPILL_BYTES + blocking.block_bytes + SCRATCH_SLACK_BYTES
    return backend.bind_kernel(code, layouts, len(items), cycles / CYCLES_PER_MICROSECOND, parameters, scratch_size)

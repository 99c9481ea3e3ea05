"""Lowers the selection of parameters for one tensor. No launch reads a result on the host, so none has to wait."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial

from quantal.arrays import compute_dense_strides
from quantal.calibration.config import CalibrationConfig
from quantal.calibration.percentile import launch_percentile_range
from quantal.calibration.search import launch_error_search
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.reductions import BlockLowering
from quantal.dispatch.signature import Slot, TensorOperand
from quantal.dtypes import FLOAT32, INT32, DType
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import convert_tensor
from quantal.formulas.calibration import compute_global_scale, compute_parameters
from quantal.formulas.codec import Format, Tensor
from quantal.formulas.statistics import EMPTY_RANGE_BITS, build_range, compute_extremes, compute_max_magnitude
from quantal.formulas.storage import get_input_storage, get_output_storage
from quantal.graph.expr import Rounding
from quantal.graph.program import Output, Program, get_plain_storage, read_input
from quantal.graph.templates.dynamic_quantization import MIN_BLOCK_WIDTH, DynamicQuantizationTemplate
from quantal.params import Scheme, replace_granularity

# The elements of a block that fit in the registers of a GPU's work group, and in a CPU's cache.
_MAX_GPU_BLOCK_SIZE = 2**15
_MAX_CPU_BLOCK_SIZE = 2**18


def create_block_lowering(lowering: Lowering, x: TensorOperand, config: CalibrationConfig) -> BlockLowering:
    if 0 in x.shape:
        raise QuantalError(f"The data is empty: its shape is {x.shape}. Pass at least one value.")
    return BlockLowering(lowering, x.shape, config.get_block(x.shape))


def launch_extremes(blocks: BlockLowering, x: TensorOperand, into: Sequence[Slot] | None = None) -> Sequence[Slot]:
    """Return each block's range, extended to include 0. An end is NaN if the block holds NaN."""
    into = into or [blocks.create_grid(FLOAT32) for _ in EMPTY_RANGE_BITS]
    return blocks.launch_reduction(compute_extremes, [x], into=into, initial_values=EMPTY_RANGE_BITS)


def launch_global_scale(
    lowering: Lowering, x: TensorOperand, config: CalibrationConfig, into: Slot | None = None
) -> Slot:
    """Return the default global scale, as a zero-dimensional array."""
    tensor, result = BlockLowering(lowering, x.shape, x.shape), into or lowering.create_scratch(FLOAT32, ())
    statistics = tensor.launch_reduction(compute_max_magnitude, [x])
    tensor.launch_map(lambda bits: [compute_global_scale(config.codes, bits.bitcast(FLOAT32))], statistics, [result])
    return result


def launch_selection(
    blocks: BlockLowering,
    x: TensorOperand,
    config: CalibrationConfig,
    global_scale: Sequence[TensorOperand],
    parameters: Sequence[Slot],
    output: TensorOperand | None = None,
    rule: Rounding = "half_away",
) -> None:
    """Write the scales and zero points for `x` to `parameters`, and its codes to `output` if there is one.

    `global_scale` holds the caller's value, if there is one.
    """
    lowering, scalars = blocks.lowering, [operand.data for operand in global_scale]
    if config.needs_global_scale and not scalars:
        scalars = [launch_global_scale(lowering, x, config)]
    if config.uses_extremes_only and (geometry := _collapse_to_matrix(blocks, x, output)):
        scheme = output and output.descriptor.scheme
        encoder = _trace_encoder(x.dtype, replace_granularity(scheme, None, None, ()), rule) if scheme else None
        programs = _trace_selection(x.dtype, config, len(scalars))
        template = DynamicQuantizationTemplate(*geometry, *programs, encoder, lowering.out_layout is None)
        lowering.launch_template(template, x.data, *scalars, *parameters, *([output.data] if output else []))
        return
    selected = extremes = launch_extremes(blocks, x)
    if config.method == "mse":
        launch_error_search(blocks, x, config, scalars, extremes, parameters)
    else:
        if config.method == "percentile":
            selected = launch_percentile_range(blocks, x, config, extremes)
        blocks.launch_map(config.bind_formula(compute_parameters), [*scalars, *selected], parameters)
    if output:
        lowering.launch_elementwise(partial(convert_tensor, rule=rule), [x], output)


def _collapse_to_matrix(
    blocks: BlockLowering, x: TensorOperand, output: TensorOperand | None
) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Return the shape and the block of a contiguous matrix with the same blocks, if the template supports them."""
    view, is_gpu = x.descriptor.view, blocks.lowering.backend.is_gpu
    order = sorted((axis for axis, extent in enumerate(x.shape) if extent > 1), key=lambda axis: -view.strides[axis])
    dense_strides = compute_dense_strides(tuple(x.shape[axis] for axis in order))
    for operand_view in (view, (output or x).descriptor.view):
        if operand_view.offset or tuple(operand_view.strides[axis] for axis in order) != dense_strides:
            return None
    grid_axes = [axis for axis in order if blocks.block[axis] < x.shape[axis]]
    if x.quantization or grid_axes != sorted(grid_axes):
        return None
    axes = [(1, 1)]  # Pairs of an extent and a block size.
    for extent, size in ((x.shape[axis], blocks.block[axis]) for axis in order):
        outer_extent, outer_size = axes[-1]
        if size == extent or (outer_size == 1 and (outer_extent == 1 or not extent % size)):
            axes[-1] = outer_extent * extent, outer_size * size
        else:
            axes.append((extent, size))
    *_, (row_count, block_height), (width, block_width) = (1, 1), *axes
    is_supported = (
        len(axes) <= 2
        and (width % block_width or block_width) >= MIN_BLOCK_WIDTH
        and block_height * block_width <= (_MAX_GPU_BLOCK_SIZE if is_gpu else _MAX_CPU_BLOCK_SIZE)
        and not (output and output.dtype.is_packed and math.gcd(width, block_width) % 2)
        and not (
            is_gpu and max(row_count, width if width % block_width or row_count > 1 else 0, blocks.block_count) >= 2**31
        )
    )
    return ((row_count, width), (block_height, block_width)) if is_supported else None


def _read_element(dtype: DType) -> Tensor:
    return Tensor(read_input(0, get_input_storage(dtype)), Format(dtype), (), is_quantized=False)


# The programs do not depend on the shape, and tracing them takes half of the time of a call with a new one.
@lru_cache(maxsize=64)
def _trace_selection(dtype: DType, config: CalibrationConfig, scalar_count: int) -> tuple[Program, Program]:
    """Return the template's programs for the statistics and for the parameters."""
    needs_signs = not config.is_symmetric or config.codes.has_signed_scale
    outputs = (compute_extremes if needs_signs else compute_max_magnitude)(_read_element(dtype))
    storages = [*(output.storage for output in outputs), *[get_plain_storage(FLOAT32)] * scalar_count]
    inputs, count = list(map(read_input, range(len(storages)), storages)), len(outputs)
    values = config.bind_formula(compute_parameters)(*inputs[count:], *build_range(*inputs[:count]))
    parameters = Program(storages, [Output(value, get_plain_storage(value.dtype)) for value in values])
    return Program([get_input_storage(dtype)], outputs), parameters


@lru_cache(maxsize=64)
def _trace_encoder(dtype: DType, scheme: Scheme, rule: Rounding) -> Program:
    storages = [get_input_storage(dtype), get_plain_storage(FLOAT32), get_plain_storage(INT32)]
    to = Format(scheme.dtype, scheme, (read_input(1, storages[1]), read_input(2, storages[2])))
    code = convert_tensor(_read_element(dtype), to=to, rule=rule)
    return Program(storages, [Output(code, get_output_storage(scheme.dtype))])

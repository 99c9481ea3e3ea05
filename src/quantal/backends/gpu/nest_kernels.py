"""Builds the kernel for a program over a loop nest. Its source is cached across shapes and constant values."""

from __future__ import annotations

from quantal.backends.gpu.basic_block import MAX_ACCESS_BYTES
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.dialects import Dialect
from quantal.backends.gpu.elementwise import ElementwiseEmitter, compute_elementwise_geometry
from quantal.backends.gpu.reduction import (
    ReductionSchedule,
    compute_reduction_geometry,
    emit_reduction_kernel,
    select_reduction_schedule,
)
from quantal.backends.gpu.schedule import Schedule, select_schedule
from quantal.caches import BoundedCache
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program

_RENDERED_KERNELS: BoundedCache[Kernel] = BoundedCache(512)


def build_nest_kernel(program: Program, nest: LoopNest, signature: KernelSignature) -> Kernel:
    dialect = signature.dialect
    schedule: Schedule | ReductionSchedule
    if program.outputs[0].reduction in (None, "count"):
        schedule = select_schedule(program, nest, signature.is_aligned)
        integers, group_count = compute_elementwise_geometry(program, nest, schedule, dialect.group_size)
    else:
        schedule = select_reduction_schedule(program, nest, dialect, signature.is_aligned)
        integers, group_count = compute_reduction_geometry(nest, schedule, dialect.group_size)
    if (kernel := _RENDERED_KERNELS.get(key := (program.structure, schedule, signature))) is None:
        builder = KernelBuilder(signature)
        builder.integers |= integers
        for node in program.constants:
            builder.append_constant(node)
        if isinstance(schedule, Schedule):
            ElementwiseEmitter(builder, program, schedule).emit_kernel()
        else:
            emit_reduction_kernel(builder, program, schedule)
        kernel = _RENDERED_KERNELS.put(key, builder.build(group_count)._replace(constants=()))
    integers = {name: integers[name] for name in kernel.integers}
    return kernel._replace(group_count=group_count, constants=program.constant_arrays, integers=integers)


def render_nest_source(program: Program, nest: LoopNest, dialect: Dialect) -> str:
    """Return the source of the kernel for aligned arrays, with scalar parameters passed by value."""
    value_sizes = [
        0 if access.is_tensor or any(axis.stride for axis in access.axes) else storage.size
        for storage, access in zip(program.inputs, nest.accesses, strict=False)
    ]
    value_sizes += [0] * len(program.outputs)
    signature = KernelSignature(dialect, (MAX_ACCESS_BYTES,) * len(value_sizes), tuple(value_sizes), is_aligned=True)
    return build_nest_kernel(program, nest, signature).source

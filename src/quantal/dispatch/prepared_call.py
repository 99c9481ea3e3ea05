"""A lowered call: its launches, and how to allocate its buffers and build its result."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantal.arrays import NUMPY, Array, Layout
from quantal.arrays.adapter import MismatchError
from quantal.backends.base import BoundKernel, Status
from quantal.dispatch.call import Call
from quantal.dispatch.lowering import Launch, Lowering
from quantal.dispatch.signature import TensorOperand, get_argument_value
from quantal.engine.specialization import compute_specialization_threshold, specialize_program
from quantal.params import BlockFormat, create_params
from quantal.tensor import TensorDescriptor, wrap_storage

# The caches count entries, so they must not hold large ones. Such a call takes longer to run than to lower.
_MAX_CACHED_CONSTANT_BYTES = 1 << 18


class OutputSpec(NamedTuple):
    """The slot, descriptor and parameters of one result."""

    position: int
    descriptor: TensorDescriptor
    is_out: bool  # Whether it is the first output, which `out` receives.
    get_params: Callable[[Call, Sequence[Array]], Any] | None  # Takes the arrays by slot. None for a plain array.

    def build(self, call: Call, arrays: Sequence[Array]) -> Any:
        position, descriptor, is_out, get_params = self
        if get_params is not None:
            return wrap_storage(arrays[position], descriptor, get_params(call, arrays))
        return call.out if is_out and call.out is not None else arrays[position]


def _describe_output(output: TensorOperand, is_out: bool) -> OutputSpec:
    describe, params = partial(OutputSpec, output.data.position, output.descriptor, is_out), output.quantization
    if params is None:
        return describe(None)
    if (index := params.argument_index) is not None:
        return describe(lambda call, arrays: get_argument_value(call, index))
    if (constant := params.params) is not None:
        return describe(lambda call, arrays: constant)
    scheme, scale, zero_point = params.scheme, params.scale.position, params.zero_point.position
    return describe(lambda call, arrays: create_params(scheme, arrays[scale], arrays[zero_point]))


class PreparedCall:
    """Runs every call that has the structure of the lowered one, and passes its guards. It keeps no argument alive."""

    def __init__(self, lowering: Lowering, call: Call) -> None:
        signature = lowering.signature
        options = {name: value for name, value in call.operator.options.items() if name != "device"}
        returned = call.operator.lower(lowering, *signature.inputs, **options)
        output = lowering.output
        assert output is not None, f"{call.operator.name} created no output"
        self._returns_tuple = isinstance(returned, tuple)
        self._outputs = [
            _describe_output(item, item.data == output.data)
            for item in (returned if self._returns_tuple else [returned])
        ]
        computes_params = output.quantization is not None and output.quantization.read_params is None
        self.has_several_outputs = len(self._outputs) > 1 or computes_params
        self.output_position, self.descriptor = output.data.position, output.descriptor
        self.size = math.prod(output.shape)
        self.layouts = [*signature.layouts, output.data.layout]  # Of the arguments and the first output.
        self.allocate_output = _create_allocator(output.data.layout)
        self.buffer_factories = [
            _create_allocator(buffer) if type(buffer) is Layout else partial(np.asarray, buffer)
            for buffer in lowering.buffers
        ]
        constant_bytes = sum(buffer.nbytes for buffer in lowering.buffers if type(buffer) is not Layout)
        self.is_cacheable = constant_bytes <= _MAX_CACHED_CONSTANT_BYTES
        self.launches, self.guards = lowering.launches, tuple(signature.guards)
        self._scalar_slots = signature.scalar_slots
        self._input_positions = [operand.data.position for operand in signature.inputs]

        # One elementwise kernel that takes all slots in order checks their layouts and their overlap itself.
        is_direct = (
            len(self.launches) == 1
            and self.launches[0].program is not None
            and self.launches[0].positions == tuple(range(len(self.layouts)))
            and output.quantization is (lowering.to if self._outputs[0].get_params else None)
            and not (self._returns_tuple or isinstance(output.descriptor.scheme, BlockFormat))
        )
        self.kernel: BoundKernel | None = self.launches[0].kernel if is_direct else None
        # The number of elements, in calls with equal scalars, that amortizes a specialization. 0 if none applies.
        self.specialization_threshold = max(map(self._compute_threshold, self.launches), default=0)
        self.depends_on_values = bool(self.guards or self.specialization_threshold)

    def _find_scalar_operands(self, launch: Launch) -> list[int]:
        return [index for index, position in enumerate(launch.positions) if position in self._scalar_slots]

    def _compute_threshold(self, launch: Launch) -> int:
        if launch.program is None or launch.is_setup:
            return 0
        return compute_specialization_threshold(launch.program, self._find_scalar_operands(launch))

    def specialize(self, arrays: Sequence[Array]) -> PreparedCall:
        """A copy with the fastest kernels for the values of the scalars and per-tensor parameters in `arrays`."""
        specialized = copy.copy(self)
        specialized.launches = [self._specialize_launch(launch, arrays) for launch in self.launches]
        specialized.kernel = self.kernel and specialized.launches[0].kernel
        return specialized

    def _specialize_launch(self, launch: Launch, arrays: Sequence[Array]) -> Launch:
        if launch.program is None or not self._compute_threshold(launch):
            return launch
        scheduled = copy.copy(launch.program)
        scalars = {index: arrays[launch.positions[index]] for index in self._find_scalar_operands(launch)}
        scheduled.program = specialize_program(scheduled.program, scalars, scheduled.backend)
        return launch._replace(kernel=scheduled.bind(scheduled.program), program=scheduled)

    def allocate_buffers(self) -> list[Array]:
        """The arrays of the slots after the first output's."""
        return list(map(operator.call, self.buffer_factories))

    def check_overlap(self, arrays: Sequence[Array]) -> Status:
        """OVERLAP if the first output may share memory with an input and the kernels do not check that."""
        if self.kernel is not None:
            return Status.DONE
        out, out_layout = arrays[self.output_position], self.layouts[-1]
        try:
            overlaps = any(_may_overlap(arrays[p], self.layouts[p], out, out_layout) for p in self._input_positions)
        except MismatchError:
            return Status.MISMATCH
        return Status.OVERLAP if overlaps else Status.DONE

    def build_result(self, call: Call, arrays: Sequence[Array]) -> Any:
        if self._returns_tuple:
            return tuple([output.build(call, arrays) for output in self._outputs])
        return self._outputs[0].build(call, arrays)

    def replace_output(self, result: Any, call: Call, arrays: Sequence[Array]) -> Any:
        """`result`, which was computed into a temporary array, with `call.out` as the array of its first output."""

        def replace(output: OutputSpec, item: Any) -> Any:
            if not output.is_out:
                return item
            if output.get_params is None:
                return call.out
            return wrap_storage(arrays[output.position], output.descriptor, item.storage_params)

        return tuple(map(replace, self._outputs, result)) if self._returns_tuple else replace(self._outputs[0], result)


def run_launches(launches: Iterable[Launch], arrays: Sequence[Array]) -> int:
    """Run launches on the arrays by slot. Returns the first Status that is not DONE."""
    for launch in launches:
        if status := launch.kernel(*map(arrays.__getitem__, launch.positions)):
            return status
    return Status.DONE


def _create_allocator(layout: Layout) -> Callable[[], Array]:
    return layout.adapter.create_allocator(layout)


def _may_overlap(a: Array, a_layout: Layout, b: Array, b_layout: Layout) -> bool:
    if a_layout.adapter is b_layout.adapter is NUMPY:
        return bool(np.may_share_memory(a, b))
    if a_layout.adapter.device != b_layout.adapter.device or 0 in a_layout.shape + b_layout.shape:
        return False
    a_address, b_address = (
        layout.adapter.create_address_getter(layout, writes=False)(array)
        for array, layout in ((a, a_layout), (b, b_layout))
    )
    (a_low, a_high), (b_low, b_high) = a_layout.span, b_layout.span
    return b_low - a_high < a_address - b_address < b_high - a_low

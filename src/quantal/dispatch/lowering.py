"""Lowering: how an operator turns a call into buffers and kernel launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantal.arrays import NUMPY, Array, ArrayAdapter, Layout, compute_dense_strides
from quantal.backends.base import BoundKernel
from quantal.dispatch.call import Call, Constant
from quantal.dispatch.kernel_inputs import KernelInputs
from quantal.dispatch.signature import HostParamsRequiredError, ParamsOperand, Signature, Slot, TensorOperand
from quantal.dtypes import UINT8, DType, can_hold
from quantal.engine.devices import select_adapter, select_backend
from quantal.engine.operands import create_element_operand, get_parameter_layouts
from quantal.engine.scheduled_program import ScheduledProgram
from quantal.errors import OutOfMemoryError, QuantalError
from quantal.formulas.storage import get_output_storage
from quantal.graph.expr import Expr
from quantal.graph.program import Output, Program
from quantal.graph.templates import Template
from quantal.params import BlockFormat, QParams, Scheme
from quantal.spec import Spec
from quantal.tensor import check_packed_shape, compute_packed_size, describe_array, get_packing

Target = ParamsOperand | QParams | BlockFormat | DType  # The parameters or the plain type of a new tensor.
_MAX_ELEMENT_COUNT = 2**56
_MIN_PROBED_BYTES = 2**32


class Launch(NamedTuple):
    """A bound kernel and the slots of its arguments."""

    kernel: BoundKernel
    positions: tuple[int, ...]
    is_setup: bool = False
    program: ScheduledProgram | None = None  # Set for an elementwise kernel, which may be specialized.
    get_source: Callable[[], str] | None = None


class Lowering:
    """Collects the buffers and launches of one call.

    Its result is cached for all calls with the same shapes, strides, types and options. Reading the `params` of an
    operand adds their values to that key.
    """

    def __init__(self, call: Call, out_layout: Layout | None, is_plan: bool) -> None:
        self._call, self.out_layout, self.is_plan = call, out_layout, is_plan
        self.signature = signature = Signature(call)
        self.to = signature.to
        self._input_layouts = [
            operand.data.layout
            for operand, value in zip(signature.inputs, call.inputs, strict=True)
            if operand.scalar_type is None and type(value) is not Constant
        ]
        self.backend, self.adapter = select_backend(
            self._input_layouts, call.operator.options.get("device"), out_layout
        )
        self._scratch_adapter = NUMPY if self.adapter.device == "cpu" else self.adapter
        for params in (signature.to, *(operand.quantization for operand in signature.inputs)):
            adapter = getattr(params.scheme, "adapter", None) if isinstance(params, ParamsOperand) else None
            if adapter not in (None, self._scratch_adapter):
                raise HostParamsRequiredError
        self.launches: list[Launch] = []
        self.output: TensorOperand | None = None  # The first output, which is `out` if the call has one.
        self.default_output_layout: Layout | None = None  # Its layout in a call without `out`.
        self.buffers: list[Array] = []  # For each slot after the first output's: a constant array, or a Layout.
        self.constant_inputs: set[int] = set()  # The indices of the inputs that were passed to `read_constant`.

    def _add_buffer(self, layout: Layout, array: Array = None) -> Slot:
        self.buffers.append(layout if array is None else array)
        return Slot(len(self.signature.arrays) + len(self.buffers), layout)

    def add_constant(self, array: NDArray[Any]) -> Slot:
        """A slot for a host array that never changes."""
        array = NUMPY.normalize_array(array)
        return self._add_buffer(NUMPY.get_layout(array), array)

    def create_scratch(self, dtype: DType, shape: tuple[int, ...], *, host: bool = False) -> Slot:
        """A slot for an uninitialized, contiguous array on the device of the result, or with `host` in NumPy."""
        return self._add_buffer(
            Layout(NUMPY if host else self._scratch_adapter, dtype, shape, compute_dense_strides(shape))
        )

    def create_params(self, scheme: Scheme) -> ParamsOperand:
        """Parameters whose scales and zero points the launches write. `scheme` must hold for any values they write."""
        scheme = _bind_scheme(scheme, self._scratch_adapter)
        return ParamsOperand(scheme, tuple(map(self._add_buffer, get_parameter_layouts(scheme))))

    def read_constant(self, operand: TensorOperand) -> Any:
        """In a plan with data, the input of `operand`, which the plan then treats as constant. Otherwise None."""
        index = operand.argument_index
        if not self.is_plan or index is None or isinstance(self._call.inputs[index], Spec):
            return None
        self.constant_inputs.add(index)
        return self._call.inputs[index] if operand.quantization else self.signature.arrays[operand.data.position]

    def create_output(
        self, shape: tuple[int, ...], target: Target, *, like: Sequence[TensorOperand] = ()
    ) -> TensorOperand:
        """An output. The first is the call's `out`, with any strides, if it has one.

        A new array is in C order, or in the axis order of the first operand in `like` that has the same shape.
        """
        if self.output is not None:
            return self._create_tensor(shape, target, self.adapter, like, self._add_buffer)

        def create_slot(layout: Layout) -> Slot:
            self.default_output_layout = layout._replace(adapter=select_adapter(self._input_layouts))
            if self.out_layout:
                _check_out(self.out_layout, layout, shape, is_packed=_is_packed(target))
            elif layout.adapter.device == "cpu" and not self._call.operator.is_elementwise:
                _check_host_memory(layout, shape)
            return Slot(len(self.signature.arrays), self.out_layout or layout)

        self.output = self._create_tensor(shape, target, self.adapter, like, create_slot)
        return self.output

    def create_temporary(
        self, shape: tuple[int, ...], target: Target, *, like: Sequence[TensorOperand] = ()
    ) -> TensorOperand:
        """An intermediate tensor in scratch memory."""
        return self._create_tensor(shape, target, self._scratch_adapter, like, self._add_buffer)

    def _create_tensor(
        self,
        shape: tuple[int, ...],
        target: Target,
        adapter: ArrayAdapter,
        like: Sequence[TensorOperand],
        create_slot: Callable[[Layout], Slot],
    ) -> TensorOperand:
        if math.prod(shape) > _MAX_ELEMENT_COUNT:
            raise QuantalError(
                f"The result has shape {shape}, which exceeds the limit of {_MAX_ELEMENT_COUNT:,} elements. "
                "Check the input shapes."
            )
        if isinstance(target, DType):
            if target.is_packed:
                raise QuantalError(f"to is {target}, but a plain array cannot have a packed dtype. Pass a qt.QParams.")
            data = create_slot(_infer_layout(adapter, target, shape, like))
            return TensorOperand(describe_array(data.layout), target, data)
        params = target if isinstance(target, ParamsOperand) else self._add_constant_params(target)
        scheme = params.scheme
        if isinstance(scheme, Scheme) and params.starts is None:
            scheme.check_fits(shape)
        if packing := get_packing(scheme):
            layout = Layout(adapter, UINT8, (compute_packed_size(shape, packing),), (1,))
            check_packed_shape(layout, scheme, packing, shape)
        else:
            layout = _infer_layout(adapter, params.dtype, shape, like)
        data = create_slot(layout)
        descriptor = describe_array(data.layout, scheme, shape if packing else None, params.starts)
        return TensorOperand(descriptor, params.dtype, data, params)

    def _add_constant_params(self, params: QParams | BlockFormat) -> ParamsOperand:
        return ParamsOperand(params.scheme, tuple(map(self.add_constant, params.arrays)), None, lambda _: params)

    def launch(
        self, kernel: BoundKernel, *slots: Slot, is_setup: bool = False, get_source: Callable[[], str] | None = None
    ) -> None:
        """Run `kernel`, which takes the arrays in `slots` and returns a Status.

        A plan runs a setup launch once, and treats the inputs whose data it reads as constant. A setup launch writes
        only scratch memory. `get_source` gives the kernel's text for `Plan.code`.
        """
        self.launches.append(Launch(kernel, tuple([slot.position for slot in slots]), is_setup, None, get_source))

    def launch_template(self, template: Template, *slots: Slot, is_setup: bool = False) -> None:
        """Bind a loop template to the layouts of `slots` and run it, unless the last slot has no elements."""
        if 0 not in slots[-1].layout.shape:
            self.launch(
                self.backend.bind_template(template, [slot.layout for slot in slots]), *slots, is_setup=is_setup
            )

    def launch_elementwise(
        self,
        formula: Callable[..., Expr],
        inputs: Sequence[TensorOperand],
        output: TensorOperand,
        *,
        reads_params: bool = False,
        is_setup: bool = False,
    ) -> None:
        """Store `formula(*tensors, to=format)` in `output`, to whose shape the inputs are broadcast.

        With `reads_params`, each `Format` has the `summary_params` of its operand.
        """

        def get_params(operand: TensorOperand) -> QParams | None:
            params = operand.quantization.summary_params if reads_params and operand.quantization else None
            return params if isinstance(params, QParams) else None

        shape, kernel_inputs = output.shape, KernelInputs(len(output.shape))
        tensors = [kernel_inputs.add_tensor(operand.descriptor, get_params(operand)) for operand in inputs]
        value = formula(*tensors, to=kernel_inputs.add_format(output.descriptor, output.dtype, get_params(output)))
        storage = get_output_storage(output.dtype)
        program = Program([operand.storage for operand in kernel_inputs.operands], [Output(value, storage)])
        operands = [*kernel_inputs.operands, create_element_operand(output.descriptor, storage, len(shape))]
        # A back end may discard the contents of a new array, so `is_new` is false if the launch writes only a region.
        is_whole = compute_packed_size(shape, get_packing(output.descriptor.scheme) or (1, 1)) == math.prod(
            output.data.layout.shape
        )
        is_new = is_whole and (output.data.position > len(self.signature.arrays) or self.out_layout is None)
        # A plan relies on its kernels to reject other shapes. No kernel checks that blocks of rows fit another shape.
        block = getattr(output.descriptor.scheme, "block", None) or (1,)
        prefers_flat = self._call.operator.is_elementwise and not (self.is_plan or reads_params) and block[0] == 1
        scheduled = ScheduledProgram(
            program, operands, shape, self.backend, allocates=is_new, prefers_flat=prefers_flat
        )
        slots = [*(slot for operand in inputs for slot in operand.slots), *output.slots[1:], output.data]
        positions = tuple([slot.position for slot in slots])
        self.launches.append(Launch(scheduled.bind(program), positions, is_setup, scheduled))


@lru_cache(maxsize=256)
def _bind_scheme(scheme: Scheme, adapter: ArrayAdapter) -> Scheme:
    return replace(scheme, adapter=adapter)


def _is_packed(target: Target) -> bool:
    return not isinstance(target, DType) and get_packing(target.scheme) is not None


def _infer_layout(adapter: ArrayAdapter, dtype: DType, shape: tuple[int, ...], like: Sequence[TensorOperand]) -> Layout:
    """As in NumPy, the result has the axis order of an input, so that both are accessed sequentially."""
    view = next((operand.descriptor.view for operand in like if operand.shape == shape), None)
    if view is None or any(extent > 1 and not stride for extent, stride in zip(shape, view.strides, strict=True)):
        return Layout(adapter, dtype, shape, compute_dense_strides(shape))
    long_axes = iter(sorted((a for a, extent in enumerate(shape) if extent > 1), key=lambda a: -abs(view.strides[a])))
    order = [next(long_axes) if extent > 1 else axis for axis, extent in enumerate(shape)]
    # As in the adapters' layouts, an axis of extent 1 has its stride in C order.
    strides = zip(shape, compute_dense_strides(shape, order), compute_dense_strides(shape), strict=True)
    return Layout(
        adapter, dtype, shape, tuple([stride if extent > 1 else c_stride for extent, stride, c_stride in strides])
    )


def _check_host_memory(layout: Layout, shape: tuple[int, ...]) -> None:
    """Fail before the lowering builds tables that grow with the result. The probe touches no page."""
    if (size := layout.span[1]) < _MIN_PROBED_BYTES:
        return
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise OutOfMemoryError(
            f"The result has shape {shape} and needs {size:,} bytes, which cannot be allocated. "
            "Check the shapes and the options, or process one slice at a time."
        ) from None


def _check_out(out: Layout, expected: Layout, shape: tuple[int, ...], is_packed: bool) -> None:
    if is_packed:
        if out.dtype is not UINT8 or (math.prod(out.shape),) != expected.shape or not out.is_contiguous:
            raise QuantalError(
                f"out is {out.dtype} of shape {out.shape}, but the result's codes of shape {shape} are packed. "
                f"Pass a contiguous uint8 array of {expected.shape[0]} bytes."
            )
        return
    if not can_hold(out.dtype, expected.dtype):
        raise QuantalError(
            f"Got an array of {out.dtype} as out, but the result is {expected.dtype}. Change out, or pass to=."
        )
    if out.shape != shape:
        raise QuantalError(
            f"out.shape is {out.shape}, but the result's shape is {shape}. Pass an array of that shape, or omit out."
        )
    max_offset = 0
    for stride, extent in sorted((abs(s), n) for s, n in zip(out.strides, shape, strict=True) if n > 1):
        if stride <= max_offset:
            raise QuantalError("out's elements share memory, as a broadcast array's do. Pass a copy of it.")
        max_offset += stride * (extent - 1)

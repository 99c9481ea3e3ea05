"""Plans: validate, compile and bind once, then run many times."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from numpy import generic, ndarray

from quantal.arrays import CHECKED_TYPES, NUMPY, Array, Layout, normalize_array
from quantal.dispatch.call import NUMBERS, Call, Constant, normalize_output
from quantal.dispatch.dispatcher import move_params_to_host, run_call, run_prepared_call
from quantal.dispatch.lowering import Launch, Lowering
from quantal.dispatch.prepared_call import PreparedCall, run_launches
from quantal.dispatch.signature import HostParamsRequiredError, TensorOperand, get_argument_value
from quantal.engine.scheduled_program import ScheduledProgram
from quantal.errors import QuantalError
from quantal.params import QParams
from quantal.spec import Spec
from quantal.tensor import QTensor, TensorDescriptor, wrap_storage

_NO_MATCH = object()


class _ExpectedInput(NamedTuple):
    """What an input must be for the plan's own kernels to run on it."""

    type: type | None  # None if only the planned object itself is accepted, which `key` then holds.
    position: int
    descriptor: TensorDescriptor | None  # Set for a QTensor.
    key: object  # Of a QTensor's parameters.


def _create_expected_input(value: Any, operand: TensorOperand, is_constant: bool) -> _ExpectedInput:
    position, layout = operand.data
    if operand.quantization and not is_constant:
        return _ExpectedInput(QTensor, position, value.descriptor, value.storage_params.key)
    if is_constant or not layout.shape:  # The kernels may be specialized for a scalar, or take it by value.
        return _ExpectedInput(None, position, None, value)
    return _ExpectedInput(_get_array_type(value, layout), position, None, _NO_MATCH)


def _get_array_type(value: Any, layout: Layout) -> type | None:
    """The type of the arrays that can replace `value` without normalization."""
    if type(value) in CHECKED_TYPES:
        return type(value)
    return ndarray if layout.adapter is NUMPY else None


class Plan:
    """A compiled call, made by `qt.plan`.

    Call it without inputs to run on the bound arrays, or with other inputs of the same shapes and types.
    """

    def __init__(self, call: Call, input_count: int) -> None:
        """The first `input_count` inputs may be replaced in a run. The others, such as captured arrays, stay bound."""
        out, out_layout = _normalize_planned_out(call.out, call.to)
        lowering = Lowering(call, out_layout, is_plan=True)
        self._planned_call, self._inputs, self._to = call, call.inputs[:input_count], call.to
        self._operands, self._arrays = lowering.signature.inputs, [*lowering.signature.arrays, out]
        self._prepared = prepared = PreparedCall(lowering, call).specialize(self._arrays)
        self._output, self._kernel = lowering.output, prepared.kernel
        self._result_descriptor = prepared.descriptor if prepared.descriptor.scheme else None
        # The plan's kernels can fill a new array only if it has the layout of the planned out.
        may_allocate = out_layout is None or _is_same_layout(out_layout, lowering.default_output_layout)
        self._allocate = prepared.allocate_output if may_allocate else None
        self._out_type = _get_array_type(call.out, prepared.layouts[-1])
        self._prepare_constants(lowering.constant_inputs)
        is_bindable = [index in self._constant_inputs or _is_bindable(x) for index, x in enumerate(call.inputs)]
        self._describe_expected_inputs(is_bindable)
        self._bound_arrays: list[Array] | None = None
        self._run_bound_launches: Callable[[], int] | None = None
        if out is not None and all(is_bindable) and _is_bindable(call.out) and not prepared.check_overlap(self._arrays):
            self._bound_arrays = self._add_buffers(self._arrays)
            self._result = prepared.build_result(call, self._bound_arrays)
            if not prepared.has_several_outputs:  # Otherwise each run needs new arrays for the others.
                launches = self.launches
                self._run_bound_launches = launches[0] if len(launches) == 1 else partial(_run_in_order, launches)

    def _prepare_constants(self, inspected_inputs: set[int]) -> None:
        """Run the setup launches now, unless they need the data of a Spec. The inputs that they read are constant."""
        launches = self._prepared.launches
        setup = [launch for launch in launches if launch.is_setup]
        self._setup_positions = {position for launch in setup for position in launch.positions}
        positions = {index: operand.data.position for index, operand in enumerate(self._operands)}
        constants = inspected_inputs | {index for index in positions if positions[index] in self._setup_positions}
        self._min_input_count = max(1, min([len(self._inputs), *constants]))
        has_data = all(self._arrays[positions[index]] is not None for index in constants)
        self._setup = setup if has_data else []
        self._launches = [launch for launch in launches if not (launch.is_setup and has_data)]
        self._constant_inputs = constants if has_data else inspected_inputs
        self._setup_buffers: dict[int, Array] = {}  # By slot.
        if self._setup:
            arrays = self._arrays + self._prepared.allocate_buffers()
            if run_launches(setup, arrays):
                raise QuantalError(
                    "The codes of an input have changed shape or type since they were wrapped. Wrap them again."
                )
            self._setup_buffers = {p: arrays[p] for p in self._setup_positions if p >= len(self._arrays)}

    def _describe_expected_inputs(self, is_bindable: Sequence[bool]) -> None:
        """Record which other inputs the plan's own kernels can run on."""
        prepared, operands = self._prepared, self._operands
        self._expected_types = list(map(_describe_input, self._inputs))
        # Plain tuples unpack faster.
        self._expected_inputs: list[Any] = [
            tuple(_create_expected_input(value, operand, is_constant=index in self._constant_inputs))
            for index, (value, operand) in enumerate(zip(self._inputs, operands, strict=False))
        ]
        guarded_inputs = {guard.argument_index for guard in prepared.guards}
        self._replaceable_params = {
            index
            for index, operand in enumerate(operands)
            if not (index in guarded_inputs or prepared.specialization_threshold)
            and self._setup_positions.isdisjoint(slot.position for slot in operand.slots)
        }
        self._checked_positions = [
            *(operand.data.position for index, operand in enumerate(operands) if index not in self._constant_inputs),
            prepared.output_position,
        ]
        # Other inputs are checked only by the kernels, and a call without elements runs none.
        counts = range(self._min_input_count, len(self._inputs) + 1) if prepared.size else ()
        self._input_counts = {count for count in counts if all(is_bindable[count:])}

    def _add_buffers(self, arrays: list[Array]) -> list[Array]:
        """`arrays`, followed by the results of the setup launches and new arrays for the other slots."""
        setup_buffers, factories = self._setup_buffers, enumerate(self._prepared.buffer_factories, len(arrays))
        return arrays + [
            setup_buffers[position] if position in setup_buffers else create() for position, create in factories
        ]

    @property
    def spec(self) -> Spec:
        """The Spec of the result. If each run computes the scales, it has only the type of the codes."""
        output = self._output
        assert output is not None
        if output.quantization and (index := output.quantization.argument_index) is not None:
            return Spec(output.shape, get_argument_value(self._planned_call, index))
        return Spec(output.shape, output.params or output.dtype)

    @property
    def launches(self) -> list[Callable[[], int]]:
        """The kernel launches of one run on the bound arrays. Each takes no arguments, and returns 0 on success."""
        return self._bind_launches(self._launches)

    @property
    def setup_launches(self) -> list[Callable[[], int]]:
        """The launches that ran once to prepare constant inputs, such as weights. Run them again if those change."""
        return self._bind_launches(self._setup)

    @property
    def programs(self) -> list[ScheduledProgram]:
        """Internal: the programs of the elementwise launches."""
        return [launch.program for launch in self._prepared.launches if launch.program]

    def _bind_launches(self, launches: Sequence[Launch]) -> list[Callable[[], int]]:
        if (arrays := self._bound_arrays) is None:
            raise QuantalError(
                "This plan has no bound launches. Make it from arrays, with an out= that overlaps none of them."
            )
        return [partial(launch.kernel, *[arrays[position] for position in launch.positions]) for launch in launches]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Run the plan.

        Args:
            *inputs: Replacements for the planned inputs, with the same shapes and types. Trailing constant inputs,
                such as weights, may be omitted. Without any, the plan runs on its bound inputs.
            out: The array that receives the result. A run on the bound inputs defaults to the bound `out`.

        Raises:
            QuantalError: If the shapes or types of the inputs differ from the planned ones.
        """
        if not inputs:
            if out is None and (run := self._run_bound_launches) is not None:
                return self._rerun_with_checks() if run() else self._result
            inputs, out = self._inputs, self._planned_call.out if out is None else out
        if len(inputs) not in self._input_counts:
            return self._run_through_dispatcher(inputs, out)
        arrays = self._arrays.copy()
        for index, value in enumerate(inputs):
            value_type, position, descriptor, key = self._expected_inputs[index]
            if type(value) is not value_type:
                if value is not key or value_type is not None:
                    return self._run_through_dispatcher(inputs, out)
            elif descriptor is None:
                arrays[position] = value
            elif value.descriptor is descriptor and (params := value.storage_params).key == key:
                arrays[position] = value.storage
            elif value.descriptor is descriptor and index in self._replaceable_params:
                arrays[position : position + 3] = value.storage, *params.arrays
            else:
                return self._run_through_dispatcher(inputs, out)
        if out is None and self._allocate:
            array = arrays[-1] = self._allocate()
        elif type(out) is self._out_type:
            array = arrays[-1] = out
        else:
            return self._run_through_dispatcher(inputs, out)
        kernel, descriptor = self._kernel, self._result_descriptor
        if kernel is None:
            return self._run_launches(arrays, inputs, out)
        if kernel(*arrays):
            return self._run_through_dispatcher(inputs, out)
        return array if descriptor is None else wrap_storage(array, descriptor, self._to)

    def _rerun_with_checks(self) -> Any:
        return run_prepared_call(self._prepared, self._planned_call, self._arrays)

    def _run_launches(self, arrays: list[Array], inputs: tuple[Any, ...], out: Any) -> Any:
        """Unlike a single elementwise kernel, other launches may not validate their arrays."""
        prepared = self._prepared
        for position in self._checked_positions:
            array = arrays[position]
            if array is None or normalize_array(array)[1] != prepared.layouts[position]:
                return self._run_through_dispatcher(inputs, out)
        arrays = self._add_buffers(arrays)
        if (out is not None and prepared.check_overlap(arrays)) or run_launches(self._launches, arrays):
            return self._run_through_dispatcher(inputs, out)
        call = self._planned_call
        return prepared.build_result(Call(call.operator, inputs + call.inputs[len(inputs) :], call.to, out), arrays)

    def _run_through_dispatcher(self, inputs: tuple[Any, ...], out: Any) -> Any:
        call, count = self._planned_call, len(inputs)
        inputs += call.inputs[count if count >= self._min_input_count else len(self._inputs) :]
        if any(isinstance(value, Spec) for value in inputs):
            raise QuantalError("This plan was made from a qt.Spec, so it has no data. Pass it the inputs.")
        types = list(map(_describe_input, inputs[:count]))
        if types == self._expected_types[: max(count, self._min_input_count)]:
            result = run_call(Call(call.operator, inputs, call.to, None if isinstance(out, Spec) else out))
            # With plain integer arrays, a Python number's type determines the result's type.
            is_promoted = out is None and call.to is None and any(type(value) in NUMBERS for value in inputs)
            if not is_promoted or _describe_input(result) == _describe_input(self.spec):
                return result
            types = [*types, f"a result of {result.dtype}"]
        raise QuantalError(f"The inputs are {types}, but the plan expects {self._expected_types}. Create a new plan.")

    def code(self) -> str:
        """The code that the plan runs: assembly for a CPU, source for a GPU."""
        return "\n".join(map(_get_launch_source, self._launches))

    def __reduce__(self) -> NoReturn:
        raise QuantalError("A plan holds machine code and buffers, so it cannot be pickled. Make it where it runs.")

    def __repr__(self) -> str:
        return f"<plan of {self._planned_call.operator.name} to {self.spec}>"


def _run_in_order(launches: Sequence[Callable[[], int]]) -> bool:
    return any(map(operator.call, launches))


def _get_launch_source(launch: Launch) -> str:
    if scheduled := launch.program:
        return scheduled.backend.get_kernel_source(scheduled.program, scheduled.nest)
    return launch.get_source() if launch.get_source else ""


def _describe_input(value: Any) -> object:
    """An input's shape and type."""
    if type(value) in NUMBERS:
        return (), "number"
    if isinstance(value, QParams):
        raise QuantalError("Got a qt.QParams as an input, but a plan keeps its own. Pass only the tensors.")
    if not isinstance(value, QTensor | Spec | Constant):
        layout = normalize_array(value)[1]
        return layout.shape, layout.dtype
    descriptor = value.descriptor
    if descriptor.scheme is None:
        return descriptor.view.shape, descriptor.layout.dtype
    return descriptor.view.shape, "codes", getattr(descriptor.scheme, "dtype", descriptor.scheme)


def _is_same_layout(out: Layout, default: Layout | None) -> bool:
    return default is not None and out.is_contiguous and out._replace(strides=default.strides) == default


def _is_bindable(value: Any) -> bool:
    """False for an argument that must be copied to be read, such as a list: a bound copy would become stale."""
    if isinstance(value, QTensor | Constant | int | float | generic):
        return True
    return not isinstance(value, Spec) and normalize_array(value)[0] is value


def _normalize_planned_out(out: Any, to: object) -> tuple[Array, Layout | None]:
    if not isinstance(out, Spec):
        return (None, None) if out is None else normalize_output(out)
    if out.params not in (None, to):
        raise QuantalError(f"Got {out!r:.120} as out, but to={to!r:.120}. Pass its parameters as `to`.")
    return None, out.descriptor.layout


def plan(operator: Callable[..., Any], *inputs: Any, **options: Any) -> Plan:
    """Validate, compile and bind a call to an operator or a fused function.

    Args:
        operator: One of Quantal's operators, or a `qt.fuse` function.
        *inputs: Its positional arguments. A `qt.Spec` may replace any tensor.
        **options: Its keyword arguments. Without `out`, each run allocates its result.

    Returns:
        A `Plan`. Calling it runs the operator on the bound inputs, or on new ones of the same shapes and types.

    Raises:
        QuantalError: If the call itself would.

    >>> import numpy as np, quantal as qt
    >>> x, codes = np.float32([1, 2]), np.empty(2, np.int8)
    >>> step = plan(qt.quantize, x, to=qt.QParams("int8", scale=0.5), out=codes)
    >>> x[0] = 7
    >>> step().codes.tolist()
    [14, 4]
    """
    call = operator.build_call(*inputs, **options) if hasattr(operator, "build_call") else None
    if not isinstance(call, Call):
        raise QuantalError(f"Got {operator!r:.80} to plan. Pass one of Quantal's operators, or a @qt.fuse function.")
    tensor_count = sum(type(value) is not Constant for value in call.inputs)
    input_count = call.input_count or min(len(inputs), tensor_count)
    try:
        return Plan(call, input_count)
    except HostParamsRequiredError:
        return Plan(move_params_to_host(call), input_count)

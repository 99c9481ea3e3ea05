"""The general path of a call: find or make the PreparedCall for its structure and values, and run it.

Calls are cached by structure, so new scales are neither lowered nor compiled again unless a guard depends on them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from quantal.arrays import CHECKED_TYPES, Array, Layout, compute_dense_strides, normalize_array
from quantal.backends.base import Status
from quantal.caches import BoundedCache
from quantal.dispatch.call import Call, Operator, normalize_input, normalize_output
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.prepared_call import PreparedCall, run_launches
from quantal.dispatch.signature import Guard, HostParamsRequiredError
from quantal.engine.specialization import MIN_COUNTED_SIZE
from quantal.errors import QuantalError
from quantal.params import QParams
from quantal.tensor import QTensor, create_layout_change_error

Key = tuple[object, ...]

_by_structure: BoundedCache[PreparedCall] = BoundedCache(2048)
# The variants of a PreparedCall that depends on values: by the keys of its guards, and by the keys of all values.
_by_guards: BoundedCache[PreparedCall] = BoundedCache(1024)
variants_by_values: BoundedCache[PreparedCall] = BoundedCache(1024)
_element_counts: BoundedCache[int] = BoundedCache(1024)  # By the same key, until the call is specialized.


def flatten_arguments(operator: Operator, inputs: Sequence[Any], to: Any, out: Any) -> tuple[Key, Key, list[Array]]:
    """A call's key without strides, the key of its parameter and scalar values, and its arrays in slot order."""
    key: Key = operator, type(out), to.scheme if type(to) is QParams else to
    values: Key = ()
    arrays: list[Array] = []
    for value in inputs:
        value_type = type(value)
        if value_type is QTensor:
            params = value.storage_params
            key += (value.descriptor,)
            values += (params.key,)
            arrays.append(value.storage)
            arrays += params.arrays
        elif value_type is ndarray or value_type in CHECKED_TYPES:
            key += value_type, value.dtype, value.shape
            arrays.append(value)
        else:
            array, structure, scalar_bytes = normalize_input(operator, value, inputs)
            key += value_type, structure
            values += (scalar_bytes,)
            arrays.append(array)
    if type(to) is QParams:
        values += (to.key,)
        arrays += to.arrays
    return key, values, arrays


def find_prepared_call(call: Call, key: Key) -> PreparedCall:
    """The first PreparedCall that was lowered for this structure. `key` is that of `flatten_arguments`."""
    for array in call.inputs:
        if type(array) is ndarray:
            key += (array.strides,)
        elif type(array) in CHECKED_TYPES:
            key += (normalize_array(array)[1],)
    if (out := call.out) is not None:
        key += (out.dtype, out.shape, out.strides) if type(out) is ndarray else (normalize_output(out)[1],)
    try:
        prepared = _by_structure[key]
    except TypeError:  # `to` is not hashable, which the lowering reports.
        prepared = None
    if prepared is None:
        prepared = _store_if_cacheable(_by_structure, key, _lower_call(call))
    return prepared


def _store_if_cacheable(cache: BoundedCache[PreparedCall], key: Key, prepared: PreparedCall) -> PreparedCall:
    return cache.put(key, prepared) if prepared.is_cacheable else prepared


def _lower_call(call: Call) -> PreparedCall:
    out_layout = None if call.out is None else normalize_output(call.out)[1]
    prepared = PreparedCall(Lowering(call, out_layout, is_plan=False), call)
    return (
        _store_if_cacheable(_by_guards, _compute_guard_key(prepared, call), prepared) if prepared.guards else prepared
    )


def _compute_guard_key(prepared: PreparedCall, call: Call) -> Key:
    return prepared, *[guard.evaluate(call) for guard in prepared.guards]


def find_variant(root: PreparedCall, call: Call, values: Key, arrays: Sequence[Array], size: int) -> PreparedCall:
    """The variant of `root` whose guards these values pass. It is specialized once they have been used enough."""
    key = root, values
    if variant := variants_by_values[key]:
        return variant
    variant = root
    guards: tuple[Guard, ...] = ()
    while variant.guards != guards:  # With other values, the lowering may have added other guards.
        guards, guard_key = variant.guards, _compute_guard_key(variant, call)
        variant = _by_guards[guard_key] or _store_if_cacheable(_by_guards, guard_key, _lower_call(call))
        if not variant.is_cacheable:
            return variant
    if variant.specialization_threshold:
        element_count = _element_counts.put(key, (_element_counts[key] or 0) + max(size, MIN_COUNTED_SIZE))
        if element_count < variant.specialization_threshold:
            return variant
        variant = variant.specialize(arrays)
    return _store_if_cacheable(variants_by_values, key, variant)


def dispatch_call(call: Call, key: Key, values: Key, arrays: list[Array]) -> tuple[Any, PreparedCall | None]:
    """Run a call whose arguments are flattened. Returns its result, and the PreparedCall for `key` if it used one."""
    try:
        prepared = root = find_prepared_call(call, key)
        if root.depends_on_values and root.is_cacheable:  # Otherwise it was just lowered for these values.
            prepared = find_variant(root, call, values, arrays, root.size)
    except HostParamsRequiredError:
        return run_call(move_params_to_host(call)), None
    out = call.out
    if out is None:
        out = prepared.allocate_output()
    elif type(out) is not ndarray and type(out) not in CHECKED_TYPES:
        out = normalize_output(out)[0]
    return run_prepared_call(prepared, call, [*arrays, out]), root


def run_call(call: Call) -> Any:
    """Run any call."""
    return dispatch_call(call, *flatten_arguments(call.operator, call.inputs, call.to, call.out))[0]


def run_operator(operator: Operator, inputs: tuple[Any, ...], to: Any, out: Any) -> Any:
    """`run_call` for an operator without a public function."""
    return run_call(Call(operator, inputs, to, out))


def move_params_to_host(call: Call) -> Call:
    """The same call with every QParams in NumPy arrays."""
    inputs = tuple(value.with_host_params() if isinstance(value, QTensor) else value for value in call.inputs)
    return call._replace(inputs=inputs, to=call.to.to_host() if isinstance(call.to, QParams) else call.to)


def run_prepared_call(prepared: PreparedCall, call: Call, arrays: list[Array]) -> Any:
    """Run a call on the arrays of its arguments and its first output. Handles every Status."""
    if prepared.buffer_factories:
        arrays = arrays + prepared.allocate_buffers()
    status = _run_unless_overlapping(prepared, call, arrays)
    return _handle_status(status, prepared, call, arrays) if status else prepared.build_result(call, arrays)


def _run_unless_overlapping(prepared: PreparedCall, call: Call, arrays: Sequence[Array]) -> int:
    return (call.out is not None and prepared.check_overlap(arrays)) or run_launches(prepared.launches, arrays)


def _handle_status(status: int, prepared: PreparedCall, call: Call, arrays: list[Array]) -> Any:
    """Complete a call that a kernel rejected, or raise the error that explains why."""
    position = prepared.output_position
    if status == Status.MISMATCH:  # Such as a big-endian input, or one whose dtype object came from a pickle.
        pairs = [*map(normalize_array, arrays[:position]), normalize_output(arrays[position])]
        _check_arrays(pairs, prepared.layouts)
        status = _run_unless_overlapping(prepared, call, [array for array, _ in pairs] + arrays[position + 1 :])
    if status == Status.READ_ONLY:
        raise QuantalError("Got a read-only array as out. Pass a writable array, or omit out=.")
    if status == Status.OVERLAP:
        layout = prepared.descriptor.layout
        temporary = layout.adapter.create_allocator(layout._replace(strides=compute_dense_strides(layout.shape)))()
        result = run_call(call._replace(out=temporary))
        layout.adapter.assign(arrays[position], temporary)
        return prepared.replace_output(result, call, arrays)
    assert status == Status.DONE, f"{call.operator.name} ended with {Status(status).name}"
    return prepared.build_result(call, arrays)


def _check_arrays(pairs: Sequence[tuple[Array, Layout]], expected_layouts: Sequence[Layout]) -> None:
    for (array, layout), expected in zip(pairs, expected_layouts, strict=True):
        if layout != expected:
            raise create_layout_change_error(layout, expected)
        if 0 not in layout.shape:
            layout.adapter.create_address_getter(layout, writes=False)(array)  # Raises if the array has no memory.

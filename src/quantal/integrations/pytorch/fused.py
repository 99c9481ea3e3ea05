"""The custom operator that runs a fused function. A key represents its recorded steps and the kinds of its inputs."""

# torch.library infers the schema from the annotations, so they must be evaluated.
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from quantal.dispatch.tracing import Step, TracedValue
from quantal.dtypes import resolve_dtype
from quantal.integrations.pytorch.gradients import record_gradient
from quantal.integrations.pytorch.operators import allocate_codes, define_operator
from quantal.integrations.pytorch.parameters import build_params
from quantal.ops.fake_quantization import create_params_placeholder
from quantal.ops.fuse import fuse
from quantal.tensor import QTensor

if TYPE_CHECKING:
    torch: Any
    Tensor = Any
else:
    import torch
    from torch import Tensor

# The kind of an input or of `to`, its rank, and for quantized ones the arguments of `build_params` after the tensors.
type OperandSpec = tuple[str, int, tuple[Any, ...]]


class _Formula(NamedTuple):
    steps: tuple[Step, ...]
    result_index: int
    inputs: tuple[OperandSpec, ...]
    to: OperandSpec | None  # None for a plain result.
    rounding: Any


_keys: dict[_Formula, int] = {}  # Compiled code may refer to any entry, so none is evicted.
_formulas: list[_Formula] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register_formula(*fields: Any) -> int:
    """Return the key for the fields of a _Formula. torch.compile calls this while it traces."""
    formula = _Formula(*fields)
    if formula not in _keys:
        _keys[formula] = len(_formulas)
        _formulas.append(formula)
    return _keys[formula]


def _replay_formula(
    formula: _Formula, inputs: Sequence[Any], derivatives: Sequence[tuple[int, Tensor]], first_input: TracedValue
) -> TracedValue:
    """Record the steps again, and differentiate them. The first input is already traced, and is the first step."""
    tape, values = first_input.tape, [first_input]
    for step in formula.steps[1:]:
        if isinstance(step, int):
            values.append(tape.trace_operand(inputs[step]) if step >= 0 else tape.trace_format(inputs[~step]))
        else:
            values.append(tape.record(step[0], [values[index] for index in step[1]], *step[2:]))
    result = values[formula.result_index]
    if derivatives:
        arrays = [values[formula.steps.index(index)] for index, spec in enumerate(formula.inputs) if spec[0] == "array"]
        for array_index, gradient in derivatives:
            arrays.append(tape.trace_operand(gradient))
            result = record_gradient(result, arrays[array_index], arrays[-1])
    return result


def _unpack_operand(
    spec: OperandSpec,
    arrays: Iterator[Tensor],
    parts: Iterator[Tensor],
    numbers: Iterator[float],
    extents: Iterator[int],
) -> Any:
    kind, rank, options = spec
    if kind in ("number", "array"):
        return next(numbers if kind == "number" else arrays)
    shape = tuple(islice(extents, rank))
    params = build_params(*((None, None) if kind == "blocks" else islice(parts, 2)), *options)
    if kind in ("params", "placeholder"):
        return params if kind == "params" else create_params_placeholder(params, shape)
    return QTensor(next(parts), params, shape)


def _allocate_result(
    key: int, shape: Sequence[int], dtype: str, device: Any, arrays: Sequence[Tensor], *_: Any
) -> Tensor:
    """The result must not depend on `key`: keys are per process, and processes share Inductor's disk cache."""
    if resolve_dtype(dtype).is_packed:
        return allocate_codes(torch.empty(shape, device=device, dtype=torch.uint8), dtype)
    for array in arrays:
        if tuple(array.shape) == tuple(shape):
            return torch.empty_like(array, device=device, dtype=getattr(torch, dtype))
    return torch.empty(shape, device=device, dtype=getattr(torch, dtype))


@define_operator("fused", _allocate_result)
def call_formula(
    key: int,
    shape: Sequence[int],
    dtype: str,
    device: torch.device,
    arrays: Sequence[Tensor],
    parts: Sequence[Tensor],
    numbers: Sequence[float],
    extents: Sequence[int],
    derivatives: Sequence[int],
) -> Tensor:
    """`shape`, `dtype` and `device` are the result's. `parts` are the tensors of the quantized inputs and of `to`.

    Each of `derivatives` is the index of an array with respect to which the formula is differentiated in turn. The
    gradients of those results follow the inputs in `arrays`.
    """
    formula, iterators = _formulas[key], (iter(arrays), iter(parts), iter(numbers), iter(extents))
    inputs = [_unpack_operand(spec, *iterators) for spec in formula.inputs]
    to = _unpack_operand(formula.to, *iterators) if formula.to else dtype
    replay = partial(_replay_formula, formula, inputs, list(zip(derivatives, iterators[0], strict=True)))
    result = _allocate_result(key, shape, dtype, device, arrays)
    with torch.no_grad():
        fuse(replay)(inputs[0], to=to, rounding=formula.rounding, out=result)
    return result


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.shape, _, ctx.device, arrays, parts, *ctx.lists = inputs
    ctx.array_count = len(arrays)
    ctx.save_for_backward(*arrays, *parts)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tensors, (numbers, extents, derivatives) = list(ctx.saved_tensors), ctx.lists
    arrays, parts = tensors[: ctx.array_count], tensors[ctx.array_count :]
    call = partial(
        call_formula, ctx.key, ctx.shape, "float32", ctx.device, [*arrays, gradient], parts, numbers, extents
    )
    gradients = [
        call([*derivatives, index]).sum_to_size(array.shape).to(array.device, array.dtype) if is_needed else None
        for index, (array, is_needed) in enumerate(zip(arrays, ctx.needs_input_grad[4], strict=True))
    ]
    # PyTorch treats any empty list as a list of tensors, and expects a list of gradients for it.
    others = [[None] * len(item) if isinstance(item, list) else None for item in ctx.needs_input_grad]
    return *others[:4], gradients, *others[5:]


call_formula.register_autograd(_compute_gradients, setup_context=_save_inputs)

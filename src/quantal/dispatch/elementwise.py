"""The lowering of elementwise operators: broadcast the inputs, and evaluate one formula for each element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from quantal.dispatch.call import Operator, ScalarConverter, convert_to_float32
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.signature import ParamsOperand, TensorOperand
from quantal.dtypes import FLOAT32, DType
from quantal.engine.operands import broadcast_shapes
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor
from quantal.graph.expr import Expr, Rounding
from quantal.params import BlockFormat

TypeInference = Callable[[Sequence[TensorOperand]], DType]


def create_elementwise_operator(
    name: str,
    formula: Callable[..., Expr],
    *,
    infer_dtype: TypeInference = lambda inputs: FLOAT32,
    convert_scalar: ScalarConverter = convert_to_float32,
    has_profiles: bool = False,
    encodes_blocks: bool = False,
) -> Operator:
    """An operator that takes the options `rounding`, `runtime` and `device`, and those of its formula.

    Args:
        name: The name in error messages and in runtime profiles.
        formula: Takes a `Tensor` for each input, then `to`, `rule` and its own options by keyword.
        infer_dtype: Gives the result's type in a call without `to`.
        convert_scalar: Converts a Python number among the inputs to an array.
        has_profiles: Whether `runtime=` replaces `formula` with that of the runtime's profile.
        encodes_blocks: Whether `to` may be a BlockFormat, whose encoder then replaces `formula`.
    """

    def lower(
        lowering: Lowering, *inputs: TensorOperand, rounding: Any = None, runtime: Any = None, **options: Any
    ) -> TensorOperand:
        if encodes_blocks and isinstance(lowering.to, ParamsOperand) and isinstance(lowering.to.scheme, BlockFormat):
            from quantal.dispatch.block_encoding import lower_block_encoding  # Few programs need it.

            return lower_block_encoding(lowering, *inputs, rounding=rounding, runtime=runtime)
        output = create_broadcast_output(lowering, inputs, infer_dtype)
        if runtime is None:
            bound_formula = partial(formula, rule=resolve_rounding(rounding, output), **options)
        elif has_profiles:
            bound_formula = partial(_trace_profile, name, runtime, rounding, options)
        else:
            raise QuantalError(f"Got runtime={runtime!r}, but {name} has no such profile. Omit runtime=.")
        lowering.launch_elementwise(bound_formula, inputs, output, reads_params=runtime is not None)
        return output

    return Operator(name, lower, convert_scalar, is_elementwise=True)


def create_broadcast_output(
    lowering: Lowering, inputs: Sequence[TensorOperand], infer_dtype: TypeInference
) -> TensorOperand:
    """The output in the inputs' broadcast shape."""
    shape, target = broadcast_shapes([operand.shape for operand in inputs]), lowering.to or infer_dtype(inputs)
    if isinstance(target, ParamsOperand):
        if isinstance(target.scheme, BlockFormat):
            raise QuantalError(
                f"Got to={target.scheme}, but only qt.quantize encodes GGUF blocks. "
                "Quantize the result in a second call, or use a qt.QParams with block=."
            )
    elif target.is_integer and not target.is_packed and any(operand.quantization for operand in inputs):
        raise QuantalError(
            f"Got a quantized input with to={target}, which could mean its values or its codes. "
            "Pass a qt.QParams as `to`, or pass t.codes to compute on the codes."
        )
    return lowering.create_output(shape, target, like=inputs)


def resolve_rounding(rounding: Any, output: TensorOperand) -> Rounding:
    """Validate `rounding=` for the type of `output`, and apply its default."""
    if rounding not in (None, *get_args(Rounding)):
        raise QuantalError(
            f"Got rounding={rounding!r}, which is not a rounding rule. Use one of {', '.join(get_args(Rounding))}."
        )
    if output.quantization and output.dtype.is_float and rounding not in (None, "half_away", "half_even"):
        raise QuantalError(
            f"Got rounding={rounding!r}, but {output.dtype} codes always round to nearest even. Omit rounding=."
        )
    return rounding or "half_away"


def _trace_profile(name: str, runtime: Any, rounding: Any, options: Any, *tensors: Tensor, to: Format) -> Expr:
    from quantal.formulas.runtimes import get_profile  # Most programs never need the profiles.

    return get_profile(runtime, rounding).trace(name, tensors, to=to, **options)

"""multiply, add and subtract."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from quantal.dispatch.elementwise import create_elementwise_operator
from quantal.dispatch.inline_cache import run_binary
from quantal.dispatch.public_functions import forwards_to
from quantal.dispatch.type_promotion import infer_result_type, promote_scalar
from quantal.errors import QuantalError
from quantal.formulas.arithmetic import combine_tensors
from quantal.formulas.codec import Format, Tensor
from quantal.graph.expr import Expr, Rounding
from quantal.operator_types import ArithmeticFunction, Overflow, PlainType, TensorLike, complete_docstring
from quantal.params import QParams

# Compared by identity, which is safe for any argument. An equal value only takes the slower path.
_DEFAULT_SCALE, _DEFAULT_OVERFLOW = 1, "saturate"
_ARGUMENTS = """\
a, b: QTensors, arrays or numbers.
scale: A positive factor, which is applied before rounding.
overflow: Whether a plain integer result saturates or wraps."""


def _parse_scale(scale: object) -> float:
    with suppress(OverflowError):
        if isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf:
            return float(scale)
    raise QuantalError(f"Got scale={scale!r:.80}. Pass a positive, finite number.")


def _create_arithmetic_function(name: str, operation: Callable[[Any, Any], Any], docstring: str) -> ArithmeticFunction:
    def trace_formula(a: Tensor, b: Tensor, *, to: Format, rule: Rounding, scale: Any, overflow: str) -> Expr:
        if overflow not in ("saturate", "wrap"):
            raise QuantalError(f'Got overflow={overflow!r}. Use "saturate" or "wrap".')
        return combine_tensors(operation, a, b, to=to, rule=rule, scale=_parse_scale(scale), wraps=overflow == "wrap")

    definition = create_elementwise_operator(
        name, trace_formula, infer_dtype=infer_result_type, convert_scalar=promote_scalar, has_profiles=True
    ).with_options(scale=1, overflow="saturate")
    configure = definition.create_configurer("scale", "overflow", "rounding", "runtime", "device")

    @forwards_to(definition)
    def function(
        a: TensorLike,
        b: TensorLike,
        *,
        to: QParams | PlainType = None,
        scale: float = 1,
        overflow: Overflow = "saturate",
        rounding: Rounding | None = None,
        runtime: str | None = None,
        device: str | None = None,
        out: Any = None,
    ) -> Any:
        if rounding is runtime is device is None and scale is _DEFAULT_SCALE and overflow is _DEFAULT_OVERFLOW:
            return run_binary(definition, a, b, to, out)
        return run_binary(configure(scale, overflow, rounding, runtime, device), a, b, to, out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = complete_docstring(docstring, _ARGUMENTS)
    return cast("ArithmeticFunction", function)


multiply = _create_arithmetic_function(
    "multiply",
    operator.mul,
    """a * b * scale, with broadcasting.

    Plain integers give the exact product, scaled, rounded once, and then saturated or wrapped. 1/2**n and 1/255 are
    exact; any other scale is applied in float64. Quantized inputs are dequantized and multiplied in float32.

    >>> import numpy as np
    >>> multiply(np.uint8([255, 128]), np.uint8([255, 3]), scale=1 / 255).tolist()
    [255, 2]
    """,
)
add = _create_arithmetic_function(
    "add",
    operator.add,
    """(a + b) * scale, by the rules of `multiply`.

    >>> import numpy as np
    >>> add(np.uint8([200]), 100).tolist(), add(np.uint8([200]), 100, overflow="wrap").tolist()
    ([255], [44])
    """,
)
subtract = _create_arithmetic_function(
    "subtract",
    operator.sub,
    """(a - b) * scale, by the rules of `multiply`.

    >>> import numpy as np
    >>> subtract(np.uint8([1]), np.uint8([3]), to="int16").tolist()
    [-2]
    """,
)

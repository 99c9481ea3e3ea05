"""From a call to its kernel launches: validation, lowering, caches and plans. These names define an operator."""

from quantal.dispatch.call import Call, Constant, Operator
from quantal.dispatch.dispatcher import run_operator
from quantal.dispatch.lowering import Lowering
from quantal.dispatch.public_functions import operator_function
from quantal.dispatch.signature import ParamsOperand, Slot, TensorOperand

__all__ = [
    "Call",
    "Constant",
    "Lowering",
    "Operator",
    "ParamsOperand",
    "Slot",
    "TensorOperand",
    "operator_function",
    "run_operator",
]

"""The inputs of one kernel, as the graph nodes that formulas take."""

from __future__ import annotations

from quantal.dtypes import FLOAT32, DType
from quantal.engine.operands import KernelOperand, create_element_operand, create_parameter_operands
from quantal.errors import QuantalError
from quantal.formulas.codec import Format, Tensor
from quantal.formulas.storage import get_input_storage
from quantal.graph.expr import Expr
from quantal.graph.program import read_input
from quantal.params import BlockFormat, QParams, Scheme
from quantal.tensor import TensorDescriptor


class KernelInputs:
    """Numbers the inputs of a kernel whose iteration space has `rank` axes, and gives their graph nodes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.operands: list[KernelOperand] = []

    def add_tensor(self, descriptor: TensorDescriptor, params: QParams | None = None) -> Tensor:
        """Add a tensor's data, then its scales and zero points, in the order of `TensorOperand.slots`."""
        scheme = descriptor.scheme
        if isinstance(scheme, BlockFormat):
            dtype, storage = FLOAT32, scheme.codec.storage
        else:
            dtype = scheme.dtype if scheme else descriptor.layout.dtype
            storage = get_input_storage(dtype)
            if dtype.is_packed and not scheme:
                raise QuantalError(f"Got a plain array of {dtype}. Wrap it in a qt.QTensor, or convert it to 8 bits.")
        element = self.add_operand(create_element_operand(descriptor, storage, self.rank))
        return Tensor(element, self.add_format(descriptor, dtype, params), descriptor.view.shape, scheme is not None)

    def add_format(self, descriptor: TensorDescriptor, dtype: DType, params: QParams | None = None) -> Format:
        """Add only a tensor's scales and zero points, as for an output."""
        parameters = tuple(map(self.add_operand, create_parameter_operands(descriptor, self.rank)))
        return Format(dtype, descriptor.scheme if isinstance(descriptor.scheme, Scheme) else None, parameters, params)

    def add_operand(self, operand: KernelOperand) -> Expr:
        self.operands.append(operand)
        return read_input(len(self.operands) - 1, operand.storage)

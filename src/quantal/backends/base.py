"""The interface between the engine and the back ends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from importlib import import_module
from types import ModuleType

from quantal.arrays import Layout
from quantal.arrays.adapter import MismatchError, ReadOnlyError
from quantal.dtypes import DType
from quantal.graph.expr import Expr
from quantal.graph.loop_nest import LoopNest
from quantal.graph.program import Program
from quantal.graph.templates import Template


class Status(IntEnum):
    """The result of a kernel launch. Unless it is DONE, nothing was written."""

    DONE = 0
    MISMATCH = 1  # An array does not have the layout that the kernel was bound to.
    READ_ONLY = 2
    OVERLAP = 3  # An output shares memory with an input, other than element for element.


BoundKernel = Callable[..., int]  # Takes the input arrays and then the output arrays. Returns a Status.


def get_error_status(error: MismatchError | ReadOnlyError) -> Status:
    """The Status for an error of an adapter's address getter."""
    return Status.MISMATCH if isinstance(error, MismatchError) else Status.READ_ONLY


def list_aliasable_inputs(program: Program, nest: LoopNest) -> list[int]:
    """The slots of the inputs that may be the last output itself, since both are accessed element for element."""
    output = program.outputs[-1].storage
    return [
        slot
        for slot, (storage, access) in enumerate(zip(program.inputs, nest.accesses, strict=False))
        if (storage.size, storage.count, access) == (output.size, output.count, nest.accesses[-1])
    ]


class Backend(ABC):
    """Compiles and launches kernels on one device."""

    merge_threshold: int  # An inner loop shorter than this is merged with the next one, at the cost of a division.
    min_inner_extent: int  # An inner loop shorter than this is interchanged with a longer, strided one.
    template_package: str  # The package with a code generator for each kind of loop template.
    is_gpu = False
    fma_cost = 1  # In the unit of `estimate_arithmetic_cost`.
    speed = 1  # The throughput relative to one CPU core. It scales the work that justifies a specialization.
    min_specialization_size = 1  # In elements. Below it, every kernel takes the same time.

    @abstractmethod
    def bind(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel:
        """Compile `program` unless it is cached, and return a kernel that takes arrays with these layouts."""

    def bind_flat(self, program: Program, layouts: Sequence[Layout], output_is_new: bool) -> BoundKernel | None:
        """Like `bind`, but the kernel reads the shape at run time. None if the back end does not support that.

        Operands without an axis keep their layouts. The others, including the output, may be any C-contiguous arrays
        of their layouts' library and types that all have the same shape.
        """
        return None

    def bind_batch(self, program: Program, nest: LoopNest, layouts: Sequence[Layout]) -> BoundKernel | None:
        """Like `bind` for a batch nest, whose batch size the kernel reads at run time. None if it cannot."""
        return None

    def bind_template(self, template: Template, layouts: Sequence[Layout]) -> BoundKernel:
        """Like `bind`, for a loop template."""
        kernel: BoundKernel = self._import_generator(template).bind_template(self, template, layouts)
        return kernel

    def compute_workspace_size(self, template: Template) -> int:
        """The size of the buffer in which this back end keeps the template's packed operand."""
        size: int = self._import_generator(template).compute_workspace_size(self, template)
        return size

    def _import_generator(self, template: Template) -> ModuleType:
        return import_module(f"{self.template_package}.{template.kind}")

    @abstractmethod
    def get_kernel_source(self, program: Program, nest: LoopNest) -> str:
        """The generated code of the kernel that `bind` returns."""

    @abstractmethod
    def estimate_lookup_cost(self, index: DType, entry: DType) -> float:
        """The cost of a table lookup, in the unit of `estimate_arithmetic_cost`."""

    def emulate_on_cpu(self, value: Expr) -> Expr:
        """A graph whose result on the CPU equals that of `value` here, even if `round_to_int32` overflows."""
        return value

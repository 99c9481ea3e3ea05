"""GPU code for `BlockMap`: one block in each work item."""

from __future__ import annotations

from collections.abc import Sequence

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.gpu.basic_block import Index
from quantal.backends.gpu.binding import KernelBinding
from quantal.backends.gpu.builder import Kernel, KernelBuilder, KernelSignature
from quantal.backends.gpu.device import GpuBackend
from quantal.backends.gpu.lowering import format_c_type
from quantal.dtypes import INT64, UINT8, UINT16, UINT32
from quantal.graph.program import get_plain_storage
from quantal.graph.templates.block_map import BlockMap, Load, Loop, Statement, Store, Write

_LOAD_WIDTH = 8  # Elements that are loaded together, so that their loads merge into wide ones.


def bind_template(backend: GpuBackend, template: BlockMap, layouts: Sequence[Layout]) -> BoundKernel:
    """Compile the program unless it is cached, and bind it to the operands' layouts."""
    return KernelBinding(backend, lambda signature: [_BlockKernel(template, signature).build()], layouts).run


class _BlockKernel:
    def __init__(self, template: BlockMap, signature: KernelSignature) -> None:
        self.template, self.program, self.builder = template, template.program, KernelBuilder(signature)
        self.array_names = {array: f"array{index}" for index, array in enumerate(self.program.arrays)}
        self.registers: dict[int, str] = {}

    def build(self) -> Kernel:
        builder, block_count = self.builder, self.template.block_count
        builder.add_integer("block_count", block_count)
        builder.emit(f"i64 block = (i64)GROUP_ID * {builder.group_size} + LOCAL_ID;")
        with builder.open_scope("if (block < block_count)"):
            for array, name in self.array_names.items():
                builder.emit(f"{format_c_type(array.dtype)} {name}[{array.length}];")
            self._load_values()
            self._emit_statements(self.program.statements)
        return builder.build(-(-block_count // builder.group_size))

    def _load_values(self) -> None:
        builder, program, length = self.builder, self.program, self.program.values.length
        with builder.open_scope(f"for (i32 first = 0; first < {length}; first += {_LOAD_WIDTH})"):
            base = builder.define(INT64, f"block * {length} + first")
            elements = [builder.load(0, program.input_storage, Index(base, _LOAD_WIDTH, n)) for n in range(_LOAD_WIDTH)]
            values = [builder.evaluate(program.input_value, [element]) for element in elements]
            name = self.array_names[program.values]
            builder.emit(*(f"{name}[first + {offset}] = {value};" for offset, value in enumerate(values)))

    def _emit_statements(self, statements: Sequence[Statement]) -> None:
        builder, registers = self.builder, self.registers
        for statement in statements:
            match statement:
                case Load(slot, array, position):
                    element = f"{self.array_names[array]}[{builder.evaluate(position, registers)}]"
                    registers[slot] = builder.declare(array.dtype, element)
                case Store(array, position, value):
                    element = f"{self.array_names[array]}[{builder.evaluate(position, registers)}]"
                    builder.emit(f"{element} = {builder.evaluate(value, registers)};")
                case Loop(slot, iteration_count, body):
                    index = registers[slot] = f"index{slot}"
                    with builder.open_scope(f"for (i64 {index} = 0; {index} < {iteration_count}; {index}++)"):
                        self._emit_statements(body)
                case Write():
                    self._emit_write(statement)

    def _emit_write(self, write: Write) -> None:
        builder, output_bytes = self.builder, self.program.output_bytes
        # The widest unit at which every store is aligned, given the alignment of the output's address.
        dtype = next(
            dtype
            for dtype in (UINT32, UINT16, UINT8)
            if not (output_bytes | write.offset | write.size | builder.signature.alignments[1]) % dtype.size
        )
        builder.require_alignment(1, dtype.size)
        words = [builder.evaluate(word, self.registers) for word in write.words]
        for offset in range(0, write.size, dtype.size):
            position = f"block * {output_bytes // dtype.size} + {(write.offset + offset) // dtype.size}"
            value = builder.define(dtype, f"{words[offset // 4]} >> {offset % 4 * 8}")
            builder.store(1, get_plain_storage(dtype), position, [value])

"""CPU code for `BlockMap`: one block in each vector lane, with a transposition of the inputs and of the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched

from quantal.arrays import Layout
from quantal.backends.base import BoundKernel
from quantal.backends.cpu import CpuBackend
from quantal.backends.cpu.lowering import Lowering
from quantal.backends.cpu.target import Target
from quantal.backends.cpu.template_function import TemplateFunction
from quantal.backends.llvm.builder import Value, concatenate
from quantal.dtypes import UINT8, UINT32
from quantal.graph.expr import Expr, rewrite_graph, walk_graph
from quantal.graph.templates.block_map import (
    Array,
    BlockMap,
    BlockProgram,
    Load,
    Loop,
    Statement,
    Store,
    Write,
    count_operations,
    list_expressions,
)

_OPERATIONS_PER_MICROSECOND = 8000  # Vector instructions.
_PREFETCH_DISTANCE = 4096  # The minimum, in bytes.


def bind_template(backend: CpuBackend, template: BlockMap, layouts: Sequence[Layout]) -> BoundKernel:
    """Compile the program unless it is cached. A work item is one block for each vector lane."""
    program, lane_count = template.program, backend.target.vector_bytes // 4
    kernel = backend.compile_kernel(program, lambda: str(_KernelBuilder(program, backend.target).f))
    item_count = -(-template.block_count // lane_count)
    microseconds = item_count * _estimate_item_microseconds(program)
    return backend.bind_kernel(kernel, layouts, item_count, microseconds, [template.block_count])


@lru_cache(maxsize=64)
def _estimate_item_microseconds(program: BlockProgram) -> float:
    return (count_operations(program.statements) + 8 * program.values.length) / _OPERATIONS_PER_MICROSECOND


def _transpose_tiles(rows: Sequence[Value]) -> list[Value]:
    """Transposes the 4 x 4 tile that four registers of 32-bit elements hold in each 128-bit lane."""
    lane_count = rows[0].lane_count

    def interleave(first: Value, second: Value, pattern: Sequence[int]) -> Value:
        mask = [tile + index % 4 + index // 4 * lane_count for tile in range(0, lane_count, 4) for index in pattern]
        return first.shuffle(mask, second)

    pairs = [[interleave(a, b, pattern) for a, b in batched(rows, 2)] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [interleave(low, high, pattern) for low, high in pairs for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]


class _KernelBuilder:
    def __init__(self, program: BlockProgram, target: Target) -> None:
        function = TemplateFunction(target)
        self.f = f = function.f
        self.program, self.target, self.lane_count = program, target, target.vector_bytes // 4
        self.array_addresses = {
            array: f.allocate_scratch(array.length * target.vector_bytes) for array in program.arrays
        }
        roots = [program.input_value, *list_expressions(program.statements)]
        self.expanded = dict(zip(roots, rewrite_graph(roots, target.expand), strict=True))
        self.registers: dict[int, Value] = {}
        self.lowering = self._create_lowering(self.registers)
        source, self.destination = function.get_address(0), function.get_address(1)
        last_block = function.get_parameter(0) - 1
        with f.emit_for_range(function.end, function.begin) as item:
            # Lanes past the end repeat the last block, and store the same bytes again.
            self.blocks = [(item * self.lane_count + lane).minimum(last_block) for lane in range(self.lane_count)]
            self._load_values(source)
            self._emit_statements(program.statements)
        f.ret()

    def _create_lowering(self, registers: dict[int, Value]) -> Lowering:
        def read_register(node: Expr) -> Value:
            return registers[node.slot]

        return Lowering(self.f, self.target, self.lane_count, read_register, read_register)

    def _load_values(self, source: Value) -> None:
        """Fills `program.values`, so that element i of the array holds element i of each block."""
        f, program, storage = self.f, self.program, self.program.input_storage
        block_bytes = program.values.length * storage.size
        starts = [source + block * block_bytes for block in self.blocks]
        prefetch_distance = max(_PREFETCH_DISTANCE, block_bytes * self.lane_count)
        with f.emit_for_range(f.constant(program.values.length // 4)) as tile:
            offset, tile_bytes = tile * (4 * storage.size), 4 * storage.size * self.lane_count
            for line in range(0, tile_bytes, 64):
                address = starts[0] + (tile * tile_bytes + (prefetch_distance + line))
                f.prefetch_data(address)
            rows = []
            for row in range(4):
                elements = concatenate([(start + offset).load(storage.dtype, 4) for start in starts[row::4]])
                rows.append(self._create_lowering({0: elements}).emit(self.expanded[program.input_value]))
            for column, value in enumerate(_transpose_tiles(rows)):
                (self.array_addresses[program.values] + (tile * 4 + column) * self.target.vector_bytes).store(value)

    def _get_address(self, array: Array, position: Expr) -> Value:
        # LLVM keeps an array in registers only if every offset into it is a constant.
        index = position.integer_value if position.op == "literal" else self._evaluate(position)
        return self.array_addresses[array] + index * self.target.vector_bytes

    def _evaluate(self, root: Expr) -> Value:
        return self.lowering.emit(self.expanded[root])

    def _emit_statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Load(slot, array, position):
                    address = self._get_address(array, position)
                    self.registers[slot] = address.load(array.dtype, self.lane_count)
                case Store(array, position, value):
                    vector = self._evaluate(value).broadcast_lanes(self.lane_count)
                    self._get_address(array, position).store(vector)
                case Loop():
                    self._emit_loop(statement)
                case Write():
                    self._emit_write(statement)

    def _emit_loop(self, loop: Loop) -> None:
        nodes = walk_graph(self.expanded[root] for root in list_expressions(loop.body))
        self.lowering.hoist_invariants(nodes, self.registers)
        outer_values = dict(self.lowering.known)
        with self.f.emit_for_range(self.f.constant(loop.iteration_count)) as index:
            self.registers[loop.slot] = index
            self._emit_statements(loop.body)
        self.lowering.known = outer_values

    def _emit_write(self, write: Write) -> None:
        starts = [self.destination + block * self.program.output_bytes for block in self.blocks]
        for tile, words in enumerate(batched(write.words, 4)):
            columns = [self._evaluate(word).broadcast_lanes(self.lane_count) for word in words]
            padding = [self.f.constant(0, UINT32).broadcast_lanes(self.lane_count)] * (4 - len(columns))
            rows = [row.split(4) for row in _transpose_tiles(columns + padding)]
            size = min(16, write.size - 16 * tile)
            for lane, start in enumerate(starts):
                data = rows[lane % 4][lane // 4].reinterpret(UINT8).shuffle(range(size))
                (start + (write.offset + 16 * tile)).store(data)

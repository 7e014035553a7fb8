"""A kernel while it is being written: its arguments, and the steps that all kernels share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuprox._backends.cpu.arguments import JobArguments, Scratch, Step
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.ir import BITS, LLVM_TYPES, Code, Pointer, Value
from gpuprox._backends.cpu.lower import Layout, Operands, vector_lanes
from gpuprox._backends.cpu.rows import DenseRows, Panel, SparseRows
from gpuprox._backends.cpu.target import Target
from gpuprox._backends.cpu.transpose import transposer
from gpuprox._compiler.graph import Node
from gpuprox._compiler.program import Program


class Batch(NamedTuple):
    """One turn of the loop over the batches."""

    number: Value
    x: Any  # `DenseRows` or `SparseRows`
    y: Any
    layout: Layout


class KernelBuilder:
    """Owns the code of one kernel, a function of (job, step, scratch address, rows in a block of y)."""

    def __init__(self, program: Program, layout_type: type[Layout], target: Target) -> None:
        self.program = program
        self.layout_type = layout_type
        self.target = target
        self.compute_type = LLVM_TYPES[program.compute_dtype]
        self.storage_type = LLVM_TYPES[program.storage_dtype]
        self.lanes = vector_lanes(program, target.vector_bytes)
        self.code = Code(target, ["i64", "i64"], len(Scratch._fields))
        job, step = self.code.pointers
        self.job = JobArguments(*(job[k] for k in range(len(JobArguments._fields))))
        self.step = Step(*(step[k] for k in range(len(Step._fields))))
        self.scratch = Scratch(*self.code.integers)
        table = self.integers(self.job.pair_table)
        self._pair_table = {leaf: [table[4 * n + k] for k in range(4)] for n, leaf in enumerate(program.pair_leaves)}
        self._scalars = Pointer((job + len(JobArguments._fields)).address, "double")

    def compile(self) -> Compiled:
        return Compiled(self.code)

    def floats(self, address: Value) -> Pointer:
        return self.code.pointer(address, self.compute_type)

    def results(self, address: Value) -> Pointer:
        return self.code.pointer(address, LLVM_TYPES[self.program.result_dtype])

    def integers(self, address: Value) -> Pointer:
        return self.code.pointer(address, "i64")

    def _rows(self, values: Value, stats: Value, stat_count: Value, first_row: Value) -> DenseRows | SparseRows:
        if self.layout_type.is_sparse:
            data, indices, indptr = (self.integers(values)[k] for k in range(3))
            return SparseRows(
                self.floats(data), self.integers(indices), self.integers(indptr), self.floats(stats), stat_count
            )
        whole = DenseRows(self.code.pointer(values, self.storage_type), self.floats(stats), self.job.width, stat_count)
        return DenseRows(*whole.row(first_row), self.job.width, stat_count)

    def batches(self) -> Iterator[Batch]:
        job = self.job
        for number in self.code.range(self.step.batch_start, self.step.batch_stop):
            x_batch, y_batch, operands_batch = (self.integers(job.batch_table)[3 * number + k] for k in range(3))
            columns = self.floats(job.column_operands) + operands_batch * job.column_operand_count * job.width
            operands = Operands(job.width, columns, self._scalars)
            yield Batch(
                number,
                self._rows(job.x, job.x_stats, job.x_stat_count, x_batch * job.x_count),
                self._rows(job.y, job.y_stats, job.y_stat_count, y_batch * job.y_count),
                self.layout_type(self.code, self.program, self.lanes, operands),
            )

    def pair_places(self, batch: Batch, i: Value, j: Value) -> dict[Node, Pointer]:
        """Where each pair operand has its value for row i of x and row j of y."""
        return {
            leaf: self.floats(start) + (batch.number * batch_step + i * i_step) + j * j_step
            for leaf, (start, batch_step, i_step, j_step) in self._pair_table.items()
        }

    def pair_operands(self, batch: Batch, i: Value, j: Value, j_stop: Value) -> dict[Node, Value]:
        """Their values in a cell of row i of x against the rows of y from j. Lanes from `j_stop` on hold 0."""
        lanes = batch.layout.pairs_per_cell
        places = self.pair_places(batch, i, j)
        return {leaf: place.load(lanes, self.code.first_lanes(j_stop - j, lanes)) for leaf, place in places.items()}

    def listed_row(self, index: Value, place: Value) -> Value:
        """The row that an index lists at a place, or with no index the place itself."""
        has_index = index != 0
        readable = has_index.select(index + 8 * place, self.job.batch_table)  # any valid address, to avoid a branch
        return has_index.select(self.integers(readable)[0], place)

    def transpose(
        self,
        source: Pointer,
        out: Pointer,
        *,
        index: Pointer | None = None,
        rows: Value,
        padded_rows: Value | int,
        columns: Value,
        source_stride: Value,
        out_stride: Value | int,
    ) -> None:
        """Call `transposer`."""
        bits = BITS[source.kind]
        address = transposer(bits, self.target).address
        sizes = map(self.code.index, (rows, padded_rows, columns, source_stride, out_stride))
        self.code.call_compiled(f"transpose_{bits}", address, source, index or "ptr null", out, *sizes)

    def panel(self, rows: DenseRows, first_row: Value | int, size: int, vector: Value | int = 0) -> Panel:
        """One vector of the panel of `size` rows that starts at this row of the scratch space."""
        row_bytes = rows.width * (BITS[self.storage_type] // 8) + rows.stat_count * (BITS[self.compute_type] // 8)
        values = self.code.pointer(self.scratch.address + first_row * row_bytes, self.storage_type)
        stats = Pointer((values + size * rows.width).address, self.compute_type)
        return Panel(values + vector * self.lanes, stats + vector * self.lanes, size, self.lanes)

    def fill_panel(self, panel: Panel, rows: DenseRows, start: Value, stop: Value, index: Value) -> None:
        """Transpose the rows from `start` into a panel, or those that `index` lists there. None is past `stop`."""
        has_index = index != 0
        listed = self.integers(has_index.select(index + 8 * start, 0))
        first = rows.row(has_index.select(0, start))
        count = (stop - start).at_most(panel.stride)
        for source, out, width in (first.values, panel.values, rows.width), (first.stats, panel.stats, rows.stat_count):
            with self.code.when(width > 0):
                self.transpose(
                    source,
                    out,
                    index=listed,
                    rows=count,
                    padded_rows=panel.stride,
                    columns=width,
                    source_stride=width,
                    out_stride=panel.stride,
                )

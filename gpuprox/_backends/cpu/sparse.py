"""Kernels for sparse rows. Merging two rows is always exact, and most pairs need only the columns that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.cpu.arguments import address
from gpuprox._backends.cpu.ir import Code, Pointer, Value, Variable
from gpuprox._backends.cpu.kernels import AllPairs, Tile
from gpuprox._backends.cpu.launch import Launch
from gpuprox._backends.cpu.lower import Cell, ColumnStep, Layout, Operands, Total
from gpuprox._backends.cpu.rows import SparseRow
from gpuprox._backends.job import Csr, Job, Rows
from gpuprox._compiler.graph import Node, X
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program
from gpuprox._compiler.sparse import sparse_programs_of
from gpuprox._inputs.limits import Share
from gpuprox._types import Array

_MERGE_STEP_WORK = 24  # vector instructions that would take as long
_MIN_SCATTERED_ROWS = 4  # of x, that pay for scattering y


class _Cursor:
    """A place in a sparse row, during a merge."""

    def __init__(self, row: SparseRow) -> None:
        self.row = row
        self.place = Variable(row.start)

    def has_more(self) -> Value:
        return self.place.get() < self.row.stop

    def _readable_place(self) -> Value:
        """A row that has ended reads the matrix's first entry in vain, which is quicker than a branch."""
        return self.has_more().select(self.place.get(), 0)

    def next_column(self, width: Value) -> Value:
        return self.has_more().select(self.row.indices[self._readable_place()], width)

    def take_if(self, is_here: Value) -> Value:
        """The entry, which is then passed, or else 0."""
        value = is_here.select(self.row.data[self._readable_place()], 0)
        self.place.set(self.place.get() + is_here.to("i64"))
        return value


class MergeLayout(Layout):
    """One pair at a time, over the columns that either row stores."""

    is_sparse = True
    has_one_pair = True

    def __init__(self, code: Code, program: Program, lanes: int, operands: Operands) -> None:
        super().__init__(code, program, 1, operands)

    def column_loop(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[ColumnStep]:
        code, width = self.code, self.operands.width
        x, y = _Cursor(cells[0].x), _Cursor(cells[0].y)
        steps = Variable(code.index(0))
        with code.repeat(lambda: x.has_more() | y.has_more()):
            x_column, y_column = x.next_column(width), y.next_column(width)
            column = x_column.at_most(y_column)
            values = {"x": x.take_if(x_column == column), "y": y.take_if(y_column == column)}
            yield (lambda leaf, _: self.column_operand(leaf)[column] if leaf.op == "column" else values[leaf.op]), None
            steps.set(steps.get() + 1)
            with code.when(steps.get() & (PLAIN_SUM_TERMS - 1) == 0, rare=True):
                for total in totals:
                    total.compensate()


class ScatteredPanel(NamedTuple):
    """Rows of y as a dense panel of the columns that they store. Other columns map to its first line, of zeros."""

    line_of_column: Pointer
    values: Pointer
    stats: Pointer
    stride: int
    lanes: int

    def line(self, column: Value) -> Pointer:
        return self.values + self.line_of_column[column].to("i64") * self.stride

    def at(self, column: Value) -> Value:
        return self.line(column).load(self.lanes)

    def stat(self, k: int) -> Value:
        return (self.stats + k * self.stride).load(self.lanes)


class ScatterLayout(Layout):
    """Each lane is another row of y, and the loop is over the columns that one row of x stores."""

    is_sparse = True

    def _read_entry(self, place: Value, leaf: Node, cell: Cell) -> Value:
        return cell.x.data[place] if leaf is X else self.reader(cell.x.indices[place])(leaf, cell)

    def column_loop(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[ColumnStep]:
        x = cells[0].x
        for place in self.code.range(x.start, x.stop):
            yield partial(self._read_entry, place), None


class ScatteredPairs(AllPairs):
    """Writes the kernel for a `SparsePrograms.pair` that can scatter. A block of y is one tile wide."""

    def y_rows(self, j: Value, vector: Any) -> ScatteredPanel:
        kernel, lanes = self.kernel, self.pairs_per_cell
        stats = kernel.floats(kernel.scratch.address)
        line_of_column = Pointer((stats + self.tile_width * self.batch.y.stat_count).address, "i32")
        whole_cache_lines = (kernel.job.width + 15) & -16
        values = Pointer((line_of_column + whole_cache_lines).address, kernel.compute_type)
        return ScatteredPanel(line_of_column, values + vector * lanes, stats + vector * lanes, self.tile_width, lanes)

    def _entries(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over what the block of y stores: each entry's row in the block, its column and its value."""
        for j in self.code.range(self.y_start, self.y_stop):
            row = self.batch.y.row(j)
            for place in self.code.range(row.start, row.stop):
                yield j - self.y_start, row.indices[place], row.data[place]

    def load_y_block(self) -> None:
        code, panel = self.code, self.y_rows(self.y_start, 0)
        lines_used = Variable(code.constant("i32", 0))
        for lane, column, value in self._entries():
            with code.when(panel.line_of_column[column] == 0):
                lines_used.set(lines_used.get() + 1)
                panel.line_of_column[column] = lines_used.get()
                panel.line(column).store(code.constant(self.kernel.compute_type, 0, self.tile_width))
            panel.line(column)[lane] = value
        stat_count = self.batch.y.stat_count
        self.kernel.transpose(
            self.batch.y.row(self.y_start).stats,
            panel.stats,
            rows=self.y_stop - self.y_start,
            padded_rows=self.tile_width,
            columns=stat_count,
            source_stride=stat_count,
            out_stride=self.tile_width,
        )

    def release_y_block(self) -> None:
        line_of_column = self.y_rows(self.y_start, 0).line_of_column
        for _, column, _ in self._entries():
            line_of_column[column] = self.code.constant("i32", 0)

    def finished(self, cell: Cell, j: Value) -> Value:
        code, layout = self.code, self.batch.layout
        condition, slow_path, fast_path = self.kernel.program.outputs[0].args
        result = Variable(layout.value(fast_path, cell))
        needs_fallback = layout.value(condition, cell)
        with code.when(needs_fallback.any(), rare=True):
            merging = MergeLayout(code, self.kernel.program, 1, layout.operands)
            for lane in code.true_lanes(needs_fallback & code.first_lanes(self.y_stop - j, self.pairs_per_cell)):
                value = merging.value(slow_path, Cell(cell.x, self.batch.y.row(j + lane), {}))
                result.set(result.get().with_lane(lane, value[0]))
        return result.get().to(layout.result_type)


def _mean_length(rows: Rows) -> float:
    return int(rows.values.indptr[-1] - rows.values.indptr[0]) / max(1, rows.count)


class SparseLaunch(Launch):
    def __init__(self, job: Job) -> None:
        self._kept_alive: list[np.ndarray] = []
        super().__init__(job)
        self.layout_type = MergeLayout
        self.pair_cost = np.inf  # so that a symmetric matrix is always mirrored
        merge_steps = 1 + _mean_length(job.x) + _mean_length(job.y)
        self.pair_work = _MERGE_STEP_WORK * len(job.program.passes) * merge_steps

    def rows_address(self, values: Array) -> int:
        # A cursor reads the first entry even of a matrix that has none.
        arrays = [a if a.size else np.zeros(1, np.int64) for a in (values.data, values.indices, values.indptr)]
        addresses = np.array([address(array) for array in arrays])
        self._kept_alive += [*arrays, addresses]
        return address(addresses)

    def _job_with_stats(self) -> Job:
        programs = sparse_programs_of(self.job.program)

        def with_stats(rows: Rows) -> Rows:
            job = self.job.unreported()._replace(program=programs.row_stats, x=rows, y=rows, x_index=None)
            return SparseLaunch(job).map_rows()

        x = with_stats(self.job.x)
        y = x if self.job.y is self.job.x else with_stats(self.job.y)
        return self.job._replace(program=programs.pair, x=x, y=y)

    def listed_pairs(self) -> np.ndarray:
        self.bind(self._job_with_stats())
        return super().listed_pairs()

    def choose_tile(self) -> Tile:
        can_scatter = sparse_programs_of(self.job.program).can_scatter
        job, tile = self._job_with_stats(), Tile(1, 1)
        self.y_block_rows = max(1, self.m)
        if can_scatter and self.n >= _MIN_SCATTERED_ROWS:
            job, tile = self._scatter_if_it_fits(job)
        self.bind(job)
        return tile

    def _scatter_if_it_fits(self, job: Job) -> tuple[Job, Tile]:
        if job.column_operands is None and self.width > 4 * (job.x.values.data.size + job.y.values.data.size):
            job = self._without_empty_columns(job)
        indptr = job.y.values.indptr
        for vectors in (4, 1):
            block_rows = vectors * self.lanes
            block_entries = indptr[np.minimum(np.arange(self.m) + block_rows, self.m)] - indptr[:-1]
            lines = 1 + min(self.width, int(block_entries.max()))
            scratch_bytes = block_rows * self.dtype.itemsize * (lines + job.y.stat_count) + 4 * self.width + 64
            if scratch_bytes <= job.limits.bytes_for(Share.SCRATCH) / 2:  # so that two threads can work
                self.writer = ScatteredPairs
                self.layout_type = ScatterLayout
                self.y_block_rows = block_rows
                self.scratch_bytes = scratch_bytes
                self.pair_work = ((1 + _mean_length(job.x)) * (2 + job.program.term_cost) + 64) / self.lanes
                return job, Tile(1, vectors)
        return job, Tile(1, 1)

    def _without_empty_columns(self, job: Job) -> Job:
        used = np.union1d(job.x.values.indices, job.y.values.indices)
        self.width = max(1, len(used))

        def renumbered(rows: Rows) -> Rows:
            csr = rows.values
            return rows._replace(values=Csr(csr.data, np.searchsorted(used, csr.indices), csr.indptr, self.width))

        return job._replace(x=renumbered(job.x), y=renumbered(job.y))

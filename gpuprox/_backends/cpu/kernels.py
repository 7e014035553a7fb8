"""The three kernels: over all the pairs of x and y, over a list of pairs, and over single rows."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from gpuprox._backends.cpu.builder import KernelBuilder
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.ir import LLVM_TYPES, Pointer, Value
from gpuprox._backends.cpu.lower import Cell, ColumnsInLanes, Layout
from gpuprox._backends.cpu.schedule import X_BLOCK_ROWS
from gpuprox._backends.cpu.sinks import CondensedSink, MatrixSink, Sink
from gpuprox._backends.cpu.target import Target
from gpuprox._compiler.graph import Node, constant, loop_inputs, rows_read
from gpuprox._compiler.program import Program

KEPT_KERNELS = 1024
_REGISTERS_FOR_TERMS = 8  # which hold values of the rows, constants and the steps of a term


class Tile(NamedTuple):
    """Pairs whose totals stay in registers: `rows` of x by `vectors` of rows of y."""

    rows: int
    vectors: int


_TILES = [Tile(6, 4), Tile(4, 4), Tile(4, 3), Tile(4, 2), Tile(3, 2), Tile(2, 2), Tile(2, 1)]


@lru_cache(maxsize=KEPT_KERNELS)
def largest_tile(program: Program, target: Target) -> Tile:
    totals = max(map(len, program.passes), default=1)
    cells = (target.registers - _REGISTERS_FOR_TERMS) // totals
    # A long term needs more of them itself, and hides the time of its loads anyway.
    if program.term_cost >= 7 * totals:
        cells //= 2 if program.term_cost < 25 else 4
    max_vectors = 2 if target.registers == 16 else 4
    fitting = (tile for tile in _TILES if tile.rows * tile.vectors <= cells and tile.vectors <= max_vectors)
    return next(fitting, Tile(1, 1))


class AllPairs:
    """Writes the kernel for every row of x against every row of y.

    It takes a block of y at a time, which stays in the cache. Against that it takes a block of x, a tile at a time.
    """

    def __init__(self, kernel: KernelBuilder, sink: Sink, tile: Tile) -> None:
        self.kernel = kernel
        self.code = kernel.code
        self.sink = sink
        self.tile = tile
        self.reads_in_place = kernel.layout_type.has_one_pair  # else rows of y are transposed into panels
        self.pairs_per_cell = 1 if self.reads_in_place else kernel.lanes
        self.tile_width = tile.vectors * self.pairs_per_cell

    def write(self) -> Compiled:
        step, block_rows = self.kernel.step, self.kernel.scratch.y_block_rows
        for batch in self.kernel.batches():
            self.batch = batch
            for y_start in self.code.range(step.y_start, step.y_stop, block_rows):
                self.y_start = y_start
                self.y_stop = (y_start + block_rows).at_most(step.y_stop)
                self.load_y_block()
                self._against_y_block()
                self.release_y_block()
        return self.kernel.compile()

    def _against_y_block(self) -> None:
        code, step = self.code, self.kernel.step
        upper_half_only = (step.mirrors != 0) | isinstance(self.sink, CondensedSink)
        last_x = upper_half_only.select(step.x_stop.at_most(self.y_stop), step.x_stop)
        for x_start in code.range(step.x_start, last_x, X_BLOCK_ROWS):
            x_stop = (x_start + X_BLOCK_ROWS).at_most(step.x_stop)
            below_diagonal = (x_start - self.y_start).at_least(0) // self.tile_width * self.tile_width
            first_y = self.y_start + upper_half_only.select(below_diagonal, 0)
            for i in code.range(x_start, x_stop, self.tile.rows):
                for j in code.range(first_y, self.y_stop, self.tile_width):
                    self._finish_tile(i, x_stop, j, self._reduce_tile(i, x_stop, j))
            if isinstance(self.sink, MatrixSink):
                self._mirror(x_start, x_stop)

    def load_y_block(self) -> None:
        if not self.reads_in_place:
            for j in self.code.range(self.y_start, self.y_stop, self.tile_width):
                self.kernel.fill_panel(self.y_rows(j, 0), self.batch.y, j, self.y_stop, self.kernel.job.y_index)

    def release_y_block(self) -> None:
        pass

    def y_rows(self, j: Value, vector: Any) -> Any:
        """The rows of y in one vector of the tile that starts at row j."""
        if self.reads_in_place:
            return self.batch.y.row((j + vector).at_most(self.y_stop - 1))
        return self.kernel.panel(self.batch.y, j - self.y_start, self.tile_width, vector)

    def finished(self, cell: Cell, j: Value) -> Value:
        return self.batch.layout.output(cell)

    def _pair_operands(self, i: Value, j: Value, vector: Any) -> dict[Node, Value]:
        return self.kernel.pair_operands(self.batch, i, j + vector * self.pairs_per_cell, self.y_stop)

    def _reduce_tile(self, i: Value, x_stop: Value, j: Value) -> dict[Node, Pointer]:
        """Reduce in registers, with the last row standing in for any past the edge. The totals go to the stack."""
        x_numbers = [(i + r).at_most(x_stop - 1) for r in range(self.tile.rows)]
        x_rows = [self.batch.x.row(number) for number in x_numbers]
        y_rows = [self.y_rows(j, vector) for vector in range(self.tile.vectors)]
        cells = [
            Cell(x, y, self._pair_operands(number, j, vector))
            for number, x in zip(x_numbers, x_rows)
            for vector, y in enumerate(y_rows)
        ]
        self.batch.layout.reduce_all(cells)
        totals = {}
        for reduction in self.kernel.program.reductions:
            totals[reduction] = self.code.array(self.kernel.compute_type, len(cells) * self.pairs_per_cell)
            for place, cell in enumerate(cells):
                (totals[reduction] + place * self.pairs_per_cell).store(cell.known[reduction])
        return totals

    def _finish_tile(self, i: Value, x_stop: Value, j: Value, totals: dict[Node, Pointer]) -> None:
        """In loops, so that the finish and its slow path are compiled only once."""
        code, lanes = self.code, self.pairs_per_cell

        def cell_at(r: Value, vector: Any) -> Cell:
            place = (r * self.tile.vectors + vector) * lanes
            known = {reduction: (array + place).load(lanes) for reduction, array in totals.items()}
            return Cell(self.batch.x.row(i + r), self.y_rows(j, vector), known | self._pair_operands(i + r, j, vector))

        vector_count = ((self.y_stop - j + lanes - 1) // lanes).at_most(self.tile.vectors)
        for r in code.range(0, (x_stop - i).at_most(self.tile.rows)):
            for vector in self._vectors_to_finish(i + r, vector_count, partial(cell_at, r)):
                first = j + vector * lanes
                values = self.finished(cell_at(r, vector), first)
                self.sink.store(self.kernel, self.batch, i + r, first, self.y_stop, values)

    def _vectors_to_finish(self, i: Value, count: Value, cell_at: Callable[[int], Cell]) -> Iterator[Value]:
        """A loop over the vectors of one row of a tile. In a search, one quick test dismisses most rows."""
        code = self.code
        bound = self.sink.bound(self.kernel, self.batch, i) if self.kernel.layout_type is Layout else None
        if bound is None:
            yield from code.range(0, count)
            return
        output = self.kernel.program.outputs[0]
        if bound.kind != self.kernel.compute_type:  # a value a little above it may round to it
            bound = bound.to(self.kernel.compute_type)
            bound += abs(bound) * 1e-7 + 1e-44
        masks = [self._may_be_within(output, bound, cell_at(vector)) for vector in range(self.tile.vectors)]
        with code.when(reduce(operator.or_, masks).any(), rare=True):
            chosen = reduce(operator.or_, (mask.any().to("i64") << vector for vector, mask in enumerate(masks)))
            yield from code.set_bits(chosen & ((count.like(1) << count) - 1))

    def _may_be_within(self, n: Node, bound: Value, cell: Cell) -> Value:
        layout = self.batch.layout
        if n.op == "repair":
            needs_fallback, _, fast_path = n.args
            return layout.value(needs_fallback, cell) | self._may_be_within(fast_path, bound, cell)
        if n.op == "where" and n.args[2] is constant(math.nan):  # as for a filter by labels
            return layout.value(n.args[0], cell) & self._may_be_within(n.args[1], bound, cell)
        if n.op == "maximum":
            return self._may_be_within(n.args[0], bound, cell) & self._may_be_within(n.args[1], bound, cell)
        if n.op == "sqrt":  # the bound is widened, since several squares share a root
            return self._may_be_within(n.args[0], bound * bound * (1 + 1e-6) + 1e-37, cell)
        return layout.value(n, cell).to(layout.compute_type) <= bound

    def _mirror(self, x_start: Value, x_stop: Value) -> None:
        """Copy what this block of x has just given above the diagonal to its place below."""
        step = self.kernel.step
        first_y = self.y_start.at_least(x_stop)
        with self.code.when((step.mirrors != 0) & (first_y < self.y_stop)):
            out = self.kernel.results(step.out) + self.batch.number * step.out_batch_stride
            self.kernel.transpose(
                out + (x_start * step.out_row_stride + first_y),
                out + (first_y * step.out_row_stride + x_start),
                rows=x_stop - x_start,
                padded_rows=x_stop - x_start,
                columns=self.y_stop - first_y,
                source_stride=step.out_row_stride,
                out_stride=step.out_row_stride,
            )


@lru_cache(maxsize=KEPT_KERNELS)
def all_pairs(
    writer: type[AllPairs], program: Program, sink: Sink, tile: Tile, layout_type: type[Layout], target: Target
) -> Compiled:
    return writer(KernelBuilder(program, layout_type, target), sink, tile).write()


@lru_cache(maxsize=KEPT_KERNELS)
def listed_pairs(program: Program, layout_type: type[Layout], target: Target) -> Compiled:
    """Listed rows of x against listed rows of y, with the very arithmetic of `all_pairs`."""
    kernel = KernelBuilder(program, layout_type, target)
    job, step, lanes = kernel.job, kernel.step, kernel.lanes
    rows = rows_read(program.outputs[0])  # a gradient's coefficients may read neither
    for batch in kernel.batches():
        for p in kernel.code.range(step.x_start, step.x_stop, batch.layout.pairs_per_cell):
            if layout_type.has_one_pair:
                x = batch.x.row(kernel.listed_row(job.x_index, p))
                y = batch.y.row(kernel.listed_row(job.y_index, p))
            else:
                x = kernel.panel(batch.x, 0, lanes)
                y = kernel.panel(batch.y, lanes, lanes)
                if "x" in rows:
                    kernel.fill_panel(x, batch.x, p, step.x_stop, job.x_index)
                if "y" in rows:
                    kernel.fill_panel(y, batch.y, p, step.x_stop, job.y_index)
            cell = Cell(x, y, kernel.pair_operands(batch, p, p, step.x_stop))
            batch.layout.reduce_all([cell])
            MatrixSink().store(kernel, batch, kernel.code.index(0), p, step.x_stop, batch.layout.output(cell))
    return kernel.compile()


@lru_cache(maxsize=KEPT_KERNELS)
def single_rows(program: Program, out_dtype: str, layout_type: type[Layout], target: Target) -> Compiled:
    """Maps each row of x. An output per column goes to `out`, and the others to `out_stats`."""
    kernel = KernelBuilder(program, layout_type, target)
    code, step = kernel.code, kernel.step
    stats = [output for output in program.outputs if not output.per_column]
    for batch in kernel.batches():
        layout = batch.layout
        for i in code.range(step.x_start, step.x_stop):
            row = batch.x.row(kernel.listed_row(kernel.job.x_index, i))
            cell = Cell(row, row, {})
            layout.reduce_all([cell])
            place = batch.number * step.out_batch_stride + i  # in rows
            for k, stat in enumerate(stats):
                (kernel.floats(step.out_stats) + (place * len(stats) + k)).store(layout.value(stat, cell))
            for output in (output for output in program.outputs if output.per_column):
                assert isinstance(layout, ColumnsInLanes)
                known = {n: layout.value(n, cell).broadcast(layout.lanes) for n in loop_inputs([output])}
                out = code.pointer(step.out, LLVM_TYPES[out_dtype]) + place * step.out_row_stride
                for column, read, mask in layout.vectors():
                    values = layout.value(output, cell._replace(known=dict(known)), read)
                    (out + column).store(values.to(out.kind), mask)
    return kernel.compile()

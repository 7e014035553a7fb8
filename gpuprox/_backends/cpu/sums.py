"""The kernel of `SumOverY`. Each lane is a column, so rows are read in place, and pair operands with any strides."""

from __future__ import annotations

from functools import lru_cache

from gpuprox._backends.cpu.builder import Batch, KernelBuilder
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.ir import Value
from gpuprox._backends.cpu.kernels import KEPT_KERNELS, Tile
from gpuprox._backends.cpu.lower import Cell, ColumnsInLanes, Total
from gpuprox._backends.cpu.target import Target
from gpuprox._compiler.graph import X, Y, node
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program

_MAX_CHEAP_COST = 20  # a longer term needs the registers itself
_MAX_ROWS = 6  # each needs an integer register for its pair operands


def _add_tile(
    kernel: KernelBuilder, batch: Batch, tile: Tile, top: Value, left: Value, y_rows: tuple[Value, Value]
) -> None:
    """Add the terms of these rows of y to the tile of the result whose first row is `top` and first column `left`."""
    code, step, layout, lanes = kernel.code, kernel.step, batch.layout, kernel.lanes
    assert isinstance(layout, ColumnsInLanes)
    x_rows = [(top + r).at_most(step.x_stop - 1) for r in range(tile.rows)]  # the last stands in past the edge
    columns = [left + vector * lanes for vector in range(tile.vectors)]
    masks = [code.first_lanes(kernel.job.width - column, lanes) for column in columns]
    readers = [layout.vector_reader(column, mask) for column, mask in zip(columns, masks)]
    totals = [[Total(kernel.program.outputs[0], layout) for _ in columns] for _ in x_rows]
    # LLVM does not move a masked load out of a loop.
    x_values = [[{X: read(X, Cell(batch.x.row(i), None, {}))} for read in readers] for i in x_rows]

    for j in code.range(*y_rows):
        y = batch.y.row(j)
        y_values = [{Y: read(Y, Cell(None, y, {}))} for read in readers]
        for i, of_row, totals_of_row in zip(x_rows, x_values, totals):
            operands = {leaf: place.load().broadcast(lanes) for leaf, place in kernel.pair_places(batch, i, j).items()}
            for read, a, b, total in zip(readers, of_row, y_values, totals_of_row):
                cell = Cell(None, None, operands | a | b)
                total.add([layout.value(operand, cell, read) for operand in total.operands], None)

    for r, totals_of_row in enumerate(totals):
        with code.when(top + r < step.x_stop):
            out = kernel.floats(step.out) + (batch.number * step.out_batch_stride + top + r) * kernel.job.width
            for column, mask, total in zip(columns, masks, totals_of_row):
                (out + column).store((out + column).load(lanes, mask) + total.result(lanes), mask)


@lru_cache(maxsize=KEPT_KERNELS)
def sum_over_y(program: Program, tile: Tile, is_paired: bool, target: Target) -> Compiled:
    """Adds to `out`, a run of rows of y at a time, which stays in the cache. A paired tile has one row."""
    kernel = KernelBuilder(program.with_outputs(node("sum", *program.outputs)), ColumnsInLanes, target)
    code, step = kernel.code, kernel.step
    y_count = code.index(1) if is_paired else kernel.job.y_count
    for batch in kernel.batches():
        for y_start in code.range(0, y_count, PLAIN_SUM_TERMS):
            for top in code.range(step.x_start, step.x_stop, tile.rows):
                y_rows = (top, top + 1) if is_paired else (y_start, (y_start + PLAIN_SUM_TERMS).at_most(y_count))
                for left in code.range(0, kernel.job.width, tile.vectors * kernel.lanes):
                    _add_tile(kernel, batch, tile, top, left, y_rows)
    return kernel.compile()


def summing_tile(program: Program, vectors_per_row: int, is_paired: bool, target: Target) -> Tile:
    """Each cell takes two registers, for its total and its value of x. The others hold y and the term."""
    cells = target.registers * 3 // 8
    if program.term_cost > _MAX_CHEAP_COST:
        cells //= 3
    vectors = min(2, vectors_per_row)
    return Tile(1 if is_paired else min(_MAX_ROWS, cells // vectors), vectors)

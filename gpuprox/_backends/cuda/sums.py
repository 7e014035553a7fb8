"""The kernel of `SumOverY`: a thread keeps a tile of the result in registers, and loops over rows of y.

The result has few values for the work that it takes, so the rows of y are also shared out, in blocks whose sums a
second launch adds up. Neighbouring threads read neighbouring columns and the same pair operands, through the cache.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import tuning
from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.kernels import KEPT_KERNELS, Kernel
from gpuprox._backends.cuda.lower import TermWriter
from gpuprox._backends.cuda.transpile import ArgumentsType, Call, Range, not_unrolled, registers, source_of, unrolled
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program

_THREADS = 128  # in a thread block
_WANTED_THREADS = 2**16  # enough for the largest card. It is not the card's own count, so that all give the same bits
_MIN_BLOCK_ROWS = 32  # of y. Fewer would not pay for storing their sums
_MIN_WIDE_COLUMNS = 16

add_term = Call("add_term")
twice_unrolled = Range(2)  # so that one row of y is loaded while another is used


class SumTile(NamedTuple):
    """A thread's own rows of x, and its columns."""

    rows: int
    columns: int

    def needed_for(self, n: int, width: int) -> int:
        """How many cover one batch of the result."""
        return -(-n // self.rows) * -(-width // self.columns)


def summing_tile(program: Program, width: int, is_paired: bool) -> SumTile:
    """A cell takes registers for its two sums and its value of x. The largest tile loads 12 values for 32 terms."""
    if is_paired:
        return SumTile(1, 1)
    if program.term_cost > tuning.MAX_CHEAP_COST:
        return SumTile(2, 1)
    is_light = program.compute_dtype == "float32" and program.term_cost <= tuning.MAX_LARGE_TILE_COST
    rows = 8 if is_light else 4
    return SumTile(rows, 4 if width >= _MIN_WIDE_COLUMNS else 1)


def y_block_rows(tiles: int, m: int, max_blocks: float) -> int:
    blocks = max(1, int(min(_WANTED_THREADS / tiles, max_blocks)))
    return max(_MIN_BLOCK_ROWS, -(-m // blocks))


@lru_cache(maxsize=KEPT_KERNELS)
def sum_over_y(program: Program, tile: SumTile, is_paired: bool) -> Kernel:
    """Fills `out`, of shape (batch, block of y, row of x, column). An item is a thread's tile for one block of y."""
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)
    compute_type = np.dtype(program.compute_dtype).type
    cells = tile.rows * tile.columns

    def kernel(all_batches: Any) -> None:
        item = np.int64(jit.blockIdx.x) * _THREADS + np.int64(jit.threadIdx.x)
        if item >= all_batches.total_items:
            return
        tiles_across = (all_batches.width + (tile.columns - 1)) // tile.columns
        tiles_down = (all_batches.n + (tile.rows - 1)) // tile.rows
        y_blocks = (all_batches.m + all_batches.y_block_rows - 1) // all_batches.y_block_rows
        left = item % tiles_across
        top = item // tiles_across % tiles_down * tile.rows
        matrix = item // (tiles_across * tiles_down)
        o = in_batch(all_batches, matrix // y_blocks)
        y_start = matrix % y_blocks * o.y_block_rows
        y_stop = min(y_start + o.y_block_rows, o.m)
        if is_paired:
            y_start = top
            y_stop = top + 1

        # The last row and column stand in for any past the edge.
        rows = registers(np.int64, tile.rows)
        columns = registers(np.int64, tile.columns)
        for r in unrolled(tile.rows):
            rows[r] = min(top + r, o.n - 1)
        for c in unrolled(tile.columns):
            columns[c] = min(left + c * tiles_across, o.width - 1)
        a = registers(compute_type, cells)
        for cell in unrolled(cells):
            a[cell] = o.x[rows[cell // tile.columns] * o.width + columns[cell % tile.columns]]

        totals = registers(compute_type, cells)
        run = registers(compute_type, cells)  # summed apart, so that rounding grows slowly with the rows of y
        for cell in unrolled(cells):
            totals[cell] = 0
        for run_start in not_unrolled(y_start, y_stop, PLAIN_SUM_TERMS):
            for cell in unrolled(cells):
                run[cell] = 0
            for j in twice_unrolled(run_start, min(run_start + PLAIN_SUM_TERMS, y_stop)):
                for cell in unrolled(cells):
                    k = columns[cell % tile.columns]
                    add_term(run + cell, o, rows[cell // tile.columns], j, k, a[cell], o.y[j * o.width + k])
            for cell in unrolled(cells):
                totals[cell] += run[cell]

        for cell in unrolled(cells):
            i = top + cell // tile.columns
            k = left + cell % tile.columns * tiles_across
            if i < o.n and k < o.width:
                o.out[(matrix * o.n + i) * o.width + k] = totals[cell]

    source = source_of(kernel, [arguments_type], TermWriter(program).source())
    return Kernel(source, _THREADS, threads=_THREADS)

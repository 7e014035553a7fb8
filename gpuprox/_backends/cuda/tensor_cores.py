"""The tiled kernel for rows of bytes, which multiplies them on tensor cores and finishes each pair in registers.

A row may have several slices, from the most significant down. A pair then has a total for each order: the sum of the
products of those slices whose numbers add up to it. Slices take turns in memory, every `MATRIX_BYTES`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import tile_steps, tiles, tuning
from gpuprox._backends.cuda.intrinsics import MATRIX_BYTES, WARP, count_in_block, load_matrices, multiply_bytes
from gpuprox._backends.cuda.kernels import KEPT_KERNELS, Kernel
from gpuprox._backends.cuda.lower import TensorWriter
from gpuprox._backends.cuda.stores import Store
from gpuprox._backends.cuda.tile_steps import thread
from gpuprox._backends.cuda.tiling import LANES_ACROSS, LANES_DOWN, Tile, plain_tile_like
from gpuprox._backends.cuda.transpile import Call, device_rawkernel, not_unrolled, registers, unrolled
from gpuprox._compiler.program import Program

_WORDS = MATRIX_BYTES // 4  # of each row and slice, in one product
_MATRICES = 4  # in one load: two halves of the words, for 16 rows


def _multiplier(tile: Tile, slices: int) -> Any:
    """Adds the products of one step's bytes to the totals. Its warp's first threads are at `down` and `across`."""
    x, y = tile_steps.places_of(tile)
    x_cell_pitch, y_cell_pitch = tile.x.threads * tile.pitch, tile.y.threads * tile.pitch
    y_words = tile.y.cells  # of one slice: each two cells share two words

    @device_rawkernel
    def multiply(totals: Any, buffer: Any, down: Any, across: Any) -> None:
        # Each lane points at one row of one of the four matrices.
        row = thread() % LANES_DOWN
        matrix = thread() % WARP // LANES_DOWN
        x_rows = buffer + (x.slot(down + row, matrix % 2) * tile.pitch + matrix // 2 * (_WORDS // 2))
        y_slot = y.slot(across + row // 2, matrix // 2 * 2 + row % 2)
        y_rows = buffer + (y_slot * tile.pitch + matrix % 2 * (_WORDS // 2))
        a = registers(np.int32, _MATRICES)
        b = registers(np.int32, slices * y_words)

        for start in unrolled(0, tile.columns, slices * _WORDS):
            for t in unrolled(slices):
                for c in unrolled(0, tile.y.cells, _MATRICES):
                    load_matrices(b + (t * y_words + c), y_rows + (c * y_cell_pitch + start + t * _WORDS))
            for r in unrolled(0, tile.x.cells, 2):
                for s in unrolled(slices):
                    load_matrices(a, x_rows + (r * x_cell_pitch + start + s * _WORDS))
                    for t in unrolled(slices - s):
                        for c in unrolled(0, tile.y.cells, 2):
                            upper = totals + ((s + t) * tile.cells + r * tile.y.cells + c)
                            multiply_bytes(upper, upper + tile.y.cells, a, b + (t * y_words + c))

    return multiply


def _estimator(program: Program, tile: Tile) -> Any:
    """Fills in the values of a thread's cells, and gives those that need a fallback."""
    slices = program.slice_count
    loader = tile_steps.loader(tile)
    multiply = _multiplier(tile, slices)
    finish_cells = tile_steps.finisher(tile, Call(f"estimate<{tile.cells}>", program.result_dtype), 1)

    @device_rawkernel
    def estimate_cells(o: Any, values: Any, down: Any, across: Any) -> Any:
        totals = registers(np.int32, slices * tile.cells)
        loader.begin(o.byte_words, 1)
        for cell in unrolled(slices * tile.cells):
            totals[cell] = 0
        for step in not_unrolled(np.int32(o.byte_words) // tile.columns):
            buffer = loader.next_columns(o.byte_words, 1, step)
            multiply(totals, buffer, down - down % LANES_DOWN, across - across % LANES_ACROSS)
        return finish_cells(o, totals, values, down, across)

    return estimate_cells


@lru_cache(maxsize=KEPT_KERNELS)
def tensor_kernel(estimate: Program, exact: Program | None, tile: Tile, store: Store, compensates: bool) -> Kernel:
    """`exact` measures the pairs for which `estimate` needs a fallback, if there can be any."""
    writer = TensorWriter(estimate, exact, compensates)
    list_rows = tile_steps.row_lister(tile)
    estimate_cells = _estimator(estimate, tile)
    storer = tile_steps.storer(tile, store, estimate.result_dtype)
    result_type = np.dtype(estimate.result_dtype).type
    warps_across = tile.y.threads // LANES_ACROSS
    all_cells = tile_steps.all_cells_of(tile)
    max_remeasuring = int(tuning.MAX_REMEASURING_SHARE * tile.threads)

    has_fallback = exact is not None
    plain_tile = plain_tile_like(tile, exact) if exact else tile
    measure_exactly = tiles.tile_measurer(writer, plain_tile, store) if exact else None

    @device_rawkernel
    def measure_tile(o: Any, batch: Any, top: Any, left: Any) -> None:
        warp = thread() // WARP
        lane = thread() % WARP
        down = warp // warps_across * LANES_DOWN + lane // LANES_ACROSS
        across = warp % warps_across * LANES_ACROSS + lane % LANES_ACROSS
        list_rows(o, o.x_bytes, o.y_bytes, o.byte_words, top, left)
        values = registers(result_type, tile.cells)
        waiting = estimate_cells(o, values, down, across)
        if not has_fallback:
            storer.store_all(o, batch, top, left, down, across, values, waiting)
        elif count_in_block(waiting != np.uint64(0)) <= max_remeasuring:
            storer.store_all(o, batch, top, left, down, across, values, waiting)
            storer.remeasure(o, batch, top, left, down, across, waiting)
        else:
            # Settled pairs keep their estimates, so that a pair's value does not depend on the others in its tile.
            measure_exactly(o, batch, top, left)  # type: ignore[misc]
            jit.syncthreads()
            storer.store_some(o, batch, top, left, down, across, values, all_cells & ~waiting)

    return tiles.kernel_of(measure_tile, writer, tile, store, max(tile.shared_bytes, plain_tile.shared_bytes))

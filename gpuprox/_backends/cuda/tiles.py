"""The tiled kernel: a block of threads measures a tile of pairs, from columns that it loads to shared memory."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import intrinsics, tile_steps, tuning
from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.kernels import KEPT_KERNELS, Kernel
from gpuprox._backends.cuda.lower import TileWriter
from gpuprox._backends.cuda.stores import Store, store_condensed
from gpuprox._backends.cuda.tile_steps import thread
from gpuprox._backends.cuda.tiling import Tile
from gpuprox._backends.cuda.transpile import (
    ArgumentsType,
    Call,
    device_rawkernel,
    not_unrolled,
    registers,
    source_of,
    unrolled,
)
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program

begin_pass = Call("begin_pass")
add_terms = Call("add_terms")
compensate = Call("compensate")
end_pass = Call("end_pass")


def _column_adder(writer: TileWriter, tile: Tile, count: int) -> Any:
    """Adds the terms of `count` columns of a buffer, from its column k, to each of a thread's pairs."""
    x, y = tile_steps.places_of(tile)
    load = intrinsics.load_vector(count)
    storage_type = np.dtype(tile.dtype).type
    slots = writer.slot_count

    @device_rawkernel
    def add_columns(o: Any, number: Any, totals: Any, buffer: Any, down: Any, across: Any, start: Any, k: Any) -> None:
        a = registers(storage_type, count)
        b = registers(storage_type, tile.y.cells * count)
        for c in unrolled(tile.y.cells):
            load(b + c * count, buffer + (y.slot(across, c) * tile.pitch + k))
        for r in unrolled(tile.x.cells):
            load(a, buffer + (x.slot(down, r) * tile.pitch + k))
            for v in unrolled(count):
                for c in unrolled(tile.y.cells):
                    pair = totals + (r * tile.y.cells + c) * slots
                    add_terms(number, pair, o, x.row(down, r), y.row(across, c), start + k + v, a[v], b[c * count + v])

    return add_columns


def _summer(writer: TileWriter, tile: Tile) -> Any:
    """Makes one pass over the columns. Each pair's terms are added in the order of the columns, whatever the tile."""
    loader = tile_steps.loader(tile)
    add_vector, add_column = _column_adder(writer, tile, tile.vector), _column_adder(writer, tile, 1)
    slot_type = np.dtype(writer.slot_dtype).type
    slots = writer.slot_count
    reads_vectors = writer.program.term_cost <= tuning.MAX_CHEAP_COST  # otherwise that only takes longer to compile

    @device_rawkernel
    def sum_columns(o: Any, number: Any, totals: Any, down: Any, across: Any) -> None:
        earlier_runs = registers(slot_type, tile.cells * slots)
        loader.begin(o.width, o.is_aligned)
        for cell in unrolled(tile.cells):
            begin_pass(number, totals + cell * slots, earlier_runs + cell * slots)
        for step in range(np.int32((o.width + (tile.columns - 1)) // tile.columns)):
            buffer = loader.next_columns(o.width, o.is_aligned, step)
            start = np.int64(step) * tile.columns
            if step != 0 and step % (PLAIN_SUM_TERMS // tile.columns) == 0:
                for cell in unrolled(tile.cells):
                    compensate(number, totals + cell * slots, earlier_runs + cell * slots)
            columns = np.int32(min(o.width - start, np.int64(tile.columns)))
            in_vectors = np.int32(0)
            if reads_vectors:
                in_vectors = columns - columns % tile.vector
                for k in not_unrolled(0, in_vectors, tile.vector):
                    add_vector(o, number, totals, buffer, down, across, start, k)
            for k in not_unrolled(in_vectors, columns):
                add_column(o, number, totals, buffer, down, across, start, k)
        for cell in unrolled(tile.cells):
            end_pass(number, totals + cell * slots, earlier_runs + cell * slots)

    return sum_columns


def tile_measurer(writer: TileWriter, tile: Tile, store: Store) -> Any:
    """`measure_tile(o, batch, top, left)` measures and stores the pairs of a tile."""
    program = writer.program
    list_rows = tile_steps.row_lister(tile)
    sum_columns = _summer(writer, tile)
    storer = tile_steps.storer(tile, store, program.result_dtype)
    finish_cells = tile_steps.finisher(tile, Call("finish", program.result_dtype), writer.slot_count)
    slot_type, result_type = np.dtype(writer.slot_dtype).type, np.dtype(program.result_dtype).type
    slots, pass_count = writer.slot_count, len(program.passes)
    threads_across = 1 if tile.is_paired else tile.y.threads

    @device_rawkernel
    def measure_tile(o: Any, batch: Any, top: Any, left: Any) -> None:
        down = thread() // threads_across
        across = thread() % tile.y.threads
        list_rows(o, o.x, o.y, o.width, top, left)
        totals = registers(slot_type, tile.cells * slots)
        for number in unrolled(pass_count):
            if number != 0:
                jit.syncthreads()
            sum_columns(o, number, totals, down, across)
        values = registers(result_type, tile.cells)
        waiting = finish_cells(o, totals, values, down, across)
        storer.store_all(o, batch, top, left, down, across, values, waiting)
        storer.remeasure(o, batch, top, left, down, across, waiting)

    return measure_tile


def kernel_of(measure_tile: Any, writer: TileWriter, tile: Tile, store: Store, shared_bytes: int) -> Kernel:
    """A kernel in which each block finds its tile. Blocks go down a group of tiles of x before they move along y."""
    arguments_type = ArgumentsType(fields_of(writer.program))
    in_batch = Call("in_batch", arguments_type)
    is_condensed = store is store_condensed

    def kernel(o: Any) -> None:
        batch = o.first_batch + np.int64(jit.blockIdx.z)
        group = np.int32(o.tiles_per_group)
        left = np.int64(np.int32(jit.blockIdx.x) // group) * tile.y.rows
        top = o.first_row + np.int64(np.int32(jit.blockIdx.y) * group + np.int32(jit.blockIdx.x) % group) * tile.x.rows
        if tile.is_paired:
            top = left
        is_not_needed = left + tile.y.rows <= top and (is_condensed or o.mirrors != 0)
        if top < o.row_stop and not is_not_needed:
            measure_tile(in_batch(o, batch), batch, top, left)

    source = source_of(kernel, [arguments_type], writer.source(), (tile.threads, tile.blocks))
    return Kernel(source, tile.x.rows, tile.y.rows, tile.threads, shared_bytes, goes_by_groups=True)


@lru_cache(maxsize=KEPT_KERNELS)
def plain_kernel(program: Program, tile: Tile, store: Store, compensates: bool) -> Kernel:
    writer = TileWriter(program, compensates)
    return kernel_of(tile_measurer(writer, tile, store), writer, tile, store, tile.shared_bytes)


@lru_cache(maxsize=KEPT_KERNELS)
def listed_kernel(program: Program, tile: Tile, store: Store, compensates: bool) -> Kernel:
    """The first axis of its grid goes along a list of pairs of leaves, and the others over the tiles of one pair."""
    writer = TileWriter(program, compensates)
    measure_tile = tile_measurer(writer, tile, store)

    def kernel(o: Any) -> None:
        leaves = o.tiles + 2 * np.int64(jit.blockIdx.x)
        top = leaves[0] * tuning.LEAF_ROWS + np.int64(jit.blockIdx.y) * tile.x.rows
        left = leaves[1] * tuning.LEAF_ROWS + np.int64(jit.blockIdx.z) * tile.y.rows
        measure_tile(o, np.int64(0), top, left)

    source = source_of(kernel, [ArgumentsType(fields_of(program))], writer.source(), (tile.threads, tile.blocks))
    return Kernel(source, tile.x.rows, tile.y.rows, tile.threads, tile.shared_bytes)

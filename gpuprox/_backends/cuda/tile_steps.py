"""The steps that every tiled kernel takes, whichever way it multiplies: load a tile's rows, and store its pairs.

Each function here builds device functions for one shape of tile. In those, `top` and `left` are the places of the
tile's first rows of x and of y, `down` and `across` are the thread's place in the tile, and a cell is one of its pairs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda import intrinsics
from gpuprox._backends.cuda.intrinsics import address_of, end_group_of_copies, first_bit, latest, row_at, store_vector
from gpuprox._backends.cuda.stores import Store, store_if_within, store_in_matrix
from gpuprox._backends.cuda.tiling import Side, Tile
from gpuprox._backends.cuda.transpile import (
    Call,
    Range,
    device_rawkernel,
    not_unrolled,
    registers,
    unrolled,
)

_row_numbers = intrinsics.shared_at("int64")


@device_rawkernel
def thread() -> Any:
    return np.int32(jit.threadIdx.x)


@device_rawkernel
def bit(cell: Any) -> Any:
    return np.uint64(1) << np.uint64(cell)


@device_rawkernel
def _interleaved(thread_number: Any, cell: Any, threads: Any, run: Any) -> Any:
    """Where a thread's cell lies, if the threads take turns to have a run of places."""
    return cell // run * run * threads + thread_number * run + cell % run


class Places(NamedTuple):
    """Device functions of (thread, cell) for one side of a tile."""

    place: Any  # of the row, counted from the tile's first
    slot: Any  # of the row in shared memory
    row: Any  # its number in x or y


def _places(side: Side, first_slot: int) -> Places:
    @device_rawkernel
    def place(thread_number: Any, cell: Any) -> Any:
        return _interleaved(thread_number, cell, side.threads, side.run)

    @device_rawkernel
    def slot(thread_number: Any, cell: Any) -> Any:
        return first_slot + _interleaved(thread_number, cell, side.threads, side.slot_run)

    @device_rawkernel
    def row(thread_number: Any, cell: Any) -> Any:
        return _row_numbers(0)[slot(thread_number, cell)]

    return Places(place, slot, row)


def places_of(tile: Tile) -> tuple[Places, Places]:
    return _places(tile.x, 0), _places(tile.y, tile.x.rows)


def _addresses(tile: Tile) -> Any:
    """A device function that gives the table of where each row starts in global memory."""

    @device_rawkernel
    def addresses() -> Any:
        return _row_numbers(0) + tile.rows

    return addresses


def _side_lister(tile: Tile, side: Side, places: Places) -> Any:
    addresses = _addresses(tile)

    @device_rawkernel
    def list_side(rows: Any, width: Any, index: Any, first: Any, count: Any) -> None:
        for item in not_unrolled(thread(), side.rows, tile.threads):
            owner = item % side.threads
            cell = item // side.threads
            row = row_at(index, min(first + places.place(owner, cell), count - 1))  # the last stands in past the edge
            _row_numbers(0)[places.slot(owner, cell)] = row
            addresses()[places.slot(owner, cell)] = address_of(rows + row * width)

    return list_side


def row_lister(tile: Tile) -> Any:
    """`list_rows(o, x, y, width, top, left)` writes the number and address of the tile's rows to shared memory."""
    x_places, y_places = places_of(tile)
    list_x, list_y = _side_lister(tile, tile.x, x_places), _side_lister(tile, tile.y, y_places)

    @device_rawkernel
    def list_rows(o: Any, x: Any, y: Any, width: Any, top: Any, left: Any) -> None:
        list_x(x, width, o.x_index, top, o.x_count)
        list_y(y, width, o.y_index, left, o.y_count)
        jit.syncthreads()

    return list_rows


def _copier(tile: Tile, count: int, turns: Range) -> Any:
    """The block starts to copy a step's columns of the tile's rows, `count` values at a time."""
    addresses = _addresses(tile)
    start_copy = intrinsics.start_copy(count)
    copies_per_row = tile.columns // count
    rows_per_turn = tile.threads // copies_per_row

    @device_rawkernel
    def copy_columns(buffer: Any, width: Any, start: Any) -> None:
        k = thread() % copies_per_row * count
        first_slot = thread() // copies_per_row
        if start + k < width and first_slot < rows_per_turn:
            for turn in turns(0, tile.rows, rows_per_turn):
                slot = first_slot + turn
                if slot < tile.rows:
                    start_copy(buffer + (slot * tile.pitch + k), addresses()[slot], start + k)

    return copy_columns


class Loader(NamedTuple):
    """Loads the columns of later steps while the block works on those of this one.

    Both functions take `(width, is_aligned)`, and `next_columns` also the number of the step. It gives the buffer that
    holds that step's columns.
    """

    begin: Any
    next_columns: Any


def loader(tile: Tile) -> Loader:
    buffers = intrinsics.shared_at(tile.dtype)
    copy_vectors, copy_values = _copier(tile, tile.vector, unrolled), _copier(tile, 1, Range(4))
    steps_ahead = tile.stages - 1
    wait_for_oldest = intrinsics.wait_for_copies(steps_ahead - 1)

    @device_rawkernel
    def buffer_of(step: Any) -> Any:
        return buffers(tile.buffers_offset) + step % tile.stages * (tile.rows * tile.pitch)

    @device_rawkernel
    def start_loading(width: Any, is_aligned: Any, step: Any) -> None:
        start = np.int64(step) * tile.columns
        if is_aligned != 0:
            copy_vectors(buffer_of(step), width, start)
        else:
            copy_values(buffer_of(step), width, start)
        end_group_of_copies()

    @device_rawkernel
    def begin(width: Any, is_aligned: Any) -> None:
        for step in unrolled(steps_ahead):
            start_loading(width, is_aligned, step)

    @device_rawkernel
    def next_columns(width: Any, is_aligned: Any, step: Any) -> Any:
        wait_for_oldest()
        jit.syncthreads()  # after this, no thread reads the buffer that is filled next
        start_loading(width, is_aligned, step + steps_ahead)
        return buffer_of(step)

    return Loader(begin, next_columns)


def all_cells_of(tile: Tile) -> np.uint64:
    return np.uint64(2**tile.cells - 1)


def finisher(tile: Tile, finish: Call, cell_step: int) -> Any:
    """`finish_cells(o, totals, values, down, across)` fills in the values, and gives the cells that need a fallback.

    Those wait for a loop of their own, so that the slow path is compiled once.
    """
    x, y = places_of(tile)

    @device_rawkernel
    def finish_cells(o: Any, totals: Any, values: Any, down: Any, across: Any) -> Any:
        needs_fallback = registers(np.int32, 1)
        waiting = np.uint64(0)
        for cell in unrolled(tile.cells):
            i = x.row(down, cell // tile.y.cells)
            j = y.row(across, cell % tile.y.cells)
            needs_fallback[0] = 0
            values[cell] = finish(totals + cell * cell_step, o, i, j, needs_fallback)
            if needs_fallback[0] != 0:
                waiting |= bit(cell)
        return waiting

    return finish_cells


class Storer(NamedTuple):
    """Functions of `(o, batch, top, left, down, across, values, cells)`, where `cells` has a bit for each."""

    store_all: Any  # but those given, which it may fill with anything
    store_some: Any
    remeasure: Any  # those given, each by one thread alone. It takes no `values`


def storer(tile: Tile, store_function: Store, dtype: str) -> Storer:
    x, y = places_of(tile)
    store = device_rawkernel(store_function)
    whole_pair = Call("whole_pair", dtype)
    value_type = np.dtype(dtype).type
    all_cells = all_cells_of(tile)

    @device_rawkernel
    def store_cell(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, cell: Any, value: Any) -> None:
        i = top + x.place(down, cell // tile.y.cells)
        j = left + y.place(across, cell % tile.y.cells)
        if i < o.x_count and j < o.y_count:
            store(o, batch, i, j, value)

    @device_rawkernel
    def store_some(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, values: Any, cells: Any) -> None:
        if cells != np.uint64(0):
            # Registers cannot be picked by a number that is not known until now, so this copy is in memory.
            copies = registers(value_type, tile.cells)
            for cell in unrolled(tile.cells):
                copies[cell] = values[cell]
            while cells != np.uint64(0):
                store_cell(o, batch, top, left, down, across, first_bit(cells), copies[first_bit(cells)])
                cells &= cells - np.uint64(1)

    @device_rawkernel
    def remeasure(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, cells: Any) -> None:
        while cells != np.uint64(0):
            cell = first_bit(cells)
            value = whole_pair(o, x.row(down, cell // tile.y.cells), y.row(across, cell % tile.y.cells))
            store_cell(o, batch, top, left, down, across, cell, value)
            cells &= cells - np.uint64(1)

    def store_each(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, values: Any, skipped: Any) -> None:
        for cell in unrolled(tile.cells):
            store_cell(o, batch, top, left, down, across, cell, values[cell])

    def store_runs(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, values: Any, skipped: Any) -> None:
        if o.mirrors != 0 and left < top + tile.x.rows:  # a run could cross the diagonal
            store_some(o, batch, top, left, down, across, values, all_cells)
            return
        matrix = o.out + batch * o.x_count * o.y_count
        for cell in unrolled(0, tile.cells, tile.y.run):
            i = top + x.place(down, cell // tile.y.cells)
            j = left + y.place(across, cell % tile.y.cells)
            if i < o.x_count and j < o.y_count:
                store_vector(matrix + (i * o.y_count + j), values + cell, 1)
        if o.mirrors != 0:
            for r in unrolled(0, tile.x.cells, tile.x.run):
                for c in unrolled(tile.y.cells):
                    i = top + x.place(down, r)
                    j = left + y.place(across, c)
                    if i < o.x_count and j < o.y_count:
                        store_vector(matrix + (j * o.y_count + i), values + (r * tile.y.cells + c), tile.y.cells)

    def list_within(o: Any, batch: Any, top: Any, left: Any, down: Any, across: Any, values: Any, skipped: Any) -> None:
        within = np.uint64(0)
        for r in unrolled(tile.x.cells):
            bound = o.bounds[batch * o.x_count + min(top + x.place(down, r), o.x_count - 1)]
            for cell in unrolled(r * tile.y.cells, (r + 1) * tile.y.cells):
                if values[cell] <= bound:
                    within |= bit(cell)
        if within != np.uint64(0) and latest(o.pair_count) <= o.max_counted:
            store_some(o, batch, top, left, down, across, values, within & ~skipped)

    if store_function is store_if_within:
        return Storer(device_rawkernel(list_within), store_some, remeasure)
    if store_function is store_in_matrix and tile.y.run > 1:
        return Storer(device_rawkernel(store_runs), store_some, remeasure)
    return Storer(device_rawkernel(store_each), store_some, remeasure)

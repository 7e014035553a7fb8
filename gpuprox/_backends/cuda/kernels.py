"""The kernels, in Python for `cupyx.jit`. Each takes the struct of `arguments.py`, and calls what `lower.py` writes."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.lower import WARP, PairWriter, RowWriter, TileWriter
from gpuprox._backends.cuda.sparse_lower import SplitPairWriter
from gpuprox._backends.cuda.transpile import ArgumentsType, Call, device_function, registers, source_of
from gpuprox._compiler.program import PLAIN_SUM_TERMS, Program

THREADS = 256  # in a thread block
_THREADS_PER_SIDE = 16  # which the tiled kernel takes as a square
_TILE_COLUMNS = 16  # in shared memory at a time: one for each thread along a side
_PADDING = 4  # keeps the lines of shared memory aligned, and on different banks
_KEPT_KERNELS = 512

begin_pass = Call("begin_pass")
add_terms = Call("add_terms")
compensate = Call("compensate")
end_pass = Call("end_pass")
map_row = Call("map_row")
divide = Call("divide", "int64")
next_place = Call("next_place", "int64")


class Kernel(NamedTuple):
    """A kernel's source, and the rows of x and of y that one thread block takes. A list has only rows of x."""

    source: str
    x_rows: int
    y_rows: int = 1


# The kernel's side of each reduction: what it does with the value of a pair.
Store = Callable[[Any, Any, Any, Any, Any], None]


def store_in_matrix(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    o.out[(batch * o.n + i) * o.m + j] = value
    if o.mirrors != 0:
        o.out[(batch * o.n + j) * o.m + i] = value


def store_condensed(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    if j > i:
        pairs_above = (i * (2 * o.n - i - 1)) >> 1
        o.out[batch * ((o.n * (o.n - 1)) >> 1) + pairs_above + j - i - 1] = value


def store_if_within(o: Any, batch: Any, i: Any, j: Any, value: Any) -> None:
    if value <= o.bounds[batch * o.n + i] and j != i + o.diagonal:
        place = next_place(o.pair_count)
        if place < o.capacity:
            o.out_i[place] = batch * o.n + i
            o.out_j[place] = j
            o.out[place] = value


def _pairs_per_thread_side(writer: TileWriter) -> int:
    """The side of a thread's own square of pairs: the largest whose totals and terms leave registers to spare."""
    registers_per_pair = writer.slot_count * np.dtype(writer.slot_dtype).itemsize // 4
    if registers_per_pair == 1 and 0 < writer.program.term_cost <= 6:
        return 8
    return 4 if registers_per_pair <= 4 and len(writer.program.passes) == 1 else 2


@lru_cache(maxsize=_KEPT_KERNELS)
def all_pairs(program: Program, store_function: Store, compensates: bool) -> Kernel:
    """A thread block measures a square tile of pairs, from columns of its rows that it loads to shared memory."""
    writer = TileWriter(program, compensates)
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)
    finish = Call("finish", program.result_dtype)
    whole_pair = Call("whole_pair", program.result_dtype)
    store = device_function(store_function)
    is_condensed = store_function is store_condensed
    storage_type = np.dtype(program.storage_dtype).type
    slot_type = np.dtype(writer.slot_dtype).type
    slots = writer.slot_count
    pass_count = len(program.passes)

    side = _pairs_per_thread_side(writer)
    side_bits = side.bit_length() - 1
    cell_count = side * side
    tile_rows = _THREADS_PER_SIDE * side
    pitch = tile_rows + _PADDING
    run = min(side, 4)

    def row_of_thread(thread: Any, r: Any) -> Any:
        # A thread's rows come in runs of up to four, which it loads from shared memory as one vector.
        return (r & -run) * _THREADS_PER_SIDE + thread * run + (r & (run - 1))

    row_in_tile = device_function(row_of_thread)

    def kernel(arguments: Any) -> None:
        top = arguments.first_row + np.int64(jit.blockIdx.y) * tile_rows
        left = np.int64(jit.blockIdx.x) * tile_rows
        if left < top and (is_condensed or arguments.mirrors != 0):
            return
        batch = arguments.first_batch + np.int64(jit.blockIdx.z)
        o = in_batch(arguments, batch)
        x_tile = jit.shared_memory(storage_type, _TILE_COLUMNS * pitch, alignment=16)
        y_tile = jit.shared_memory(storage_type, _TILE_COLUMNS * pitch, alignment=16)
        totals = registers(slot_type, cell_count * slots)
        a = registers(storage_type, side)
        b = registers(storage_type, side)
        across = np.int32(jit.threadIdx.x) & (_THREADS_PER_SIDE - 1)
        down = np.int32(jit.threadIdx.x) >> 4

        for number in jit.range(pass_count, unroll=True):
            for cell in jit.range(cell_count, unroll=True):
                begin_pass(number, totals + cell * slots)
            for start in range(np.int64(0), o.width, np.int64(_TILE_COLUMNS)):
                # Load. The last row and column stand in for any past the edge.
                column = min(start + across, o.width - 1)
                for r in jit.range(side, unroll=True):
                    row = down + _THREADS_PER_SIDE * r
                    x_tile[across * pitch + row] = o.x[min(top + row, o.n - 1) * o.width + column]
                    y_tile[across * pitch + row] = o.y[min(left + row, o.m - 1) * o.width + column]
                if start != 0 and (start & (PLAIN_SUM_TERMS - 1)) == 0:
                    for cell in jit.range(cell_count, unroll=True):
                        compensate(number, totals + cell * slots)
                jit.syncthreads()

                # Accumulate.
                for k in range(np.int32(min(o.width - start, np.int64(_TILE_COLUMNS)))):
                    for r in jit.range(side, unroll=True):
                        a[r] = x_tile[k * pitch + row_in_tile(down, r)]
                        b[r] = y_tile[k * pitch + row_in_tile(across, r)]
                    for r in jit.range(side, unroll=True):
                        i = min(top + row_in_tile(down, r), o.n - 1)
                        for c in jit.range(side, unroll=True):
                            j = min(left + row_in_tile(across, c), o.m - 1)
                            add_terms(number, totals + (r * side + c) * slots, o, i, j, start + k, a[r], b[c])
                jit.syncthreads()
            for cell in jit.range(cell_count, unroll=True):
                end_pass(number, totals + cell * slots)

        # Store. Pairs that need a fallback wait for a loop of their own, so that the slow path is compiled once.
        needs_fallback = registers(np.int32, 1)
        waiting_cells = np.uint64(0)
        for cell in jit.range(cell_count, unroll=True):
            i = top + row_in_tile(down, cell >> side_bits)
            j = left + row_in_tile(across, cell & (side - 1))
            if i < o.n and j < o.m:
                needs_fallback[0] = 0
                value = finish(totals + cell * slots, o, i, j, needs_fallback)
                if needs_fallback[0] == 0:
                    store(o, batch, i, j, value)
                else:
                    waiting_cells |= np.uint64(1) << np.uint64(cell)
        cell = 0
        while waiting_cells != np.uint64(0):
            if (waiting_cells & np.uint64(1)) != np.uint64(0):
                i = top + row_in_tile(down, cell >> side_bits)
                j = left + row_in_tile(across, cell & (side - 1))
                store(o, batch, i, j, whole_pair(o, i, j))
            waiting_cells >>= np.uint64(1)
            cell += 1

    return Kernel(source_of(kernel, [arguments_type], writer.source()), tile_rows, tile_rows)


@lru_cache(maxsize=_KEPT_KERNELS)
def all_sparse_pairs(program: Program, store_function: Store) -> Kernel:
    """A thread for each pair."""
    whole_pair = Call("whole_pair", program.result_dtype)
    store = device_function(store_function)
    is_condensed = store_function is store_condensed

    def kernel(o: Any) -> None:
        i = o.first_row + np.int64(jit.blockIdx.y)
        j = np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)
        if j < i and (is_condensed or o.mirrors != 0):
            return
        if j < o.m:
            store(o, np.int64(0), i, j, whole_pair(o, i, j))

    source = source_of(kernel, [ArgumentsType(fields_of(program))], SplitPairWriter(program).source())
    return Kernel(source, 1, THREADS)


@lru_cache(maxsize=_KEPT_KERNELS)
def listed_pairs(program: Program, is_sparse: bool, compensates: bool, has_indices: bool) -> Kernel:
    """A thread for each pair of a list. It adds terms in the order of the other kernels, and gives the same bits."""
    writer = SplitPairWriter(program) if is_sparse else PairWriter(program, compensates)
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)
    whole_pair = Call("whole_pair", program.result_dtype)

    def kernel(o: Any) -> None:
        item = np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)
        if item < o.total_items:
            batch = divide(item, o.batch_items)
            place = item - batch * o.batch_items
            if has_indices:
                o.out[item] = whole_pair(in_batch(o, batch), o.x_index[place], o.y_index[place])
            else:
                o.out[item] = whole_pair(in_batch(o, batch), place, place)

    return Kernel(source_of(kernel, [arguments_type], writer.source()), THREADS)


@lru_cache(maxsize=_KEPT_KERNELS)
def single_rows(program: Program) -> Kernel:
    """A warp for each row of x."""
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)

    def kernel(o: Any) -> None:
        item = divide(np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x), np.int64(WARP))
        if item < o.total_items:
            batch = divide(item, o.batch_items)
            map_row(in_batch(o, batch), item - batch * o.batch_items, item)

    return Kernel(source_of(kernel, [arguments_type], RowWriter(program).source()), THREADS // WARP)

"""The kernels that make a pair of sparse rows cost what they overlap.

The rows of y are cut into tiles, and each tile has an inverted index: for each column, a list of the rows that store
it. A warp takes one row of x and one tile, with a total for each pair in shared memory. It walks the lists of its
row's columns in order. A row is in a list only once, so no additions race, and the order within a list changes no bit.

The index is a hash table, so that its size follows the stored values and not the width. A column's high bits are its
tag, and the tag shifts its low bits to give its bucket. The two together name the column. An entry's key holds the tag
and the row's place in the tile. Bucket b of all the tiles' buckets has the entries from `index_starts[b]` to the next.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.intrinsics import WARP, first_bit
from gpuprox._backends.cuda.kernels import KEPT_KERNELS
from gpuprox._backends.cuda.sparse_lower import OverlapWriter, RowStatsWriter, split
from gpuprox._backends.cuda.stores import Store, store_condensed
from gpuprox._backends.cuda.transpile import ArgumentsType, Call, device_rawkernel, registers, source_of, unrolled
from gpuprox._compiler.program import Program

ROW_THREADS = 128  # in a thread block of the kernels that take single rows
# Of a tile's totals. With no more than this, a multiprocessor holds its limit of 32 thread blocks beside some L1.
_TILE_BYTES = 4096
_MAX_TILE_ROWS = 32 * WARP  # a lane has a pair for each bit of its mask of fallbacks
_PLACE_BITS = 11  # of a key: enough for a tile's rows and its spare totals
TAG_BITS = 31 - _PLACE_BITS
_LOADS_AHEAD = 4  # entries of a long list that a lane loads before it adds any, to hide the wait for memory
_TAG_MULTIPLIER = 2654435761  # 2^32 over the golden ratio, which spreads consecutive tags over the buckets
_ALL_LANES = np.uint32(0xFFFFFFFF)

write_row_stats = Call("write_row_stats")
begin_totals = Call("begin_totals")
add_overlap = Call("add_overlap")
atomic_add = Call("atomicAdd", "int32")
ballot = Call("__ballot_sync", "uint32")
shuffle = Call("__shfl_sync", "int32")


def tile_rows_of(program: Program) -> int:
    """The rows of y in a tile: a power of two."""
    pair_bytes = len(split(program).pair.reductions) * np.dtype(program.compute_dtype).itemsize
    rows = min(max(_TILE_BYTES // pair_bytes, WARP), _MAX_TILE_ROWS)
    return 1 << (rows.bit_length() - 1)


def _bucket_of(o: Any, tile: Any, column: Any) -> Any:
    tag = column >> o.index_bucket_bits
    in_tile = (column + tag * _TAG_MULTIPLIER) & ((np.int64(1) << o.index_bucket_bits) - 1)
    return (tile << o.index_bucket_bits) + in_tile


def _first_key_of(o: Any, column: Any) -> Any:
    """The key that the first row of a tile would have in this column."""
    return np.int32(column >> o.index_bucket_bits) << _PLACE_BITS


_bucket = device_rawkernel(_bucket_of)
_first_key = device_rawkernel(_first_key_of)


@lru_cache(maxsize=KEPT_KERNELS)
def row_stats(program: Program) -> str:
    """A thread for each row of x."""

    def kernel(o: Any) -> None:
        i = np.int64(jit.blockIdx.x) * ROW_THREADS + np.int64(jit.threadIdx.x)
        if i < o.n:
            write_row_stats(o, i)

    return source_of(kernel, [ArgumentsType(fields_of(program))], RowStatsWriter(program).source())


@lru_cache(maxsize=KEPT_KERNELS)
def index_entries(program: Program, tile_rows: int, only_counts: bool) -> str:
    """The two passes of a counting sort, with a warp for each row of y. The grid's second axis is the tile.

    The first counts each bucket's entries. The second is given each bucket's end, and fills it down to its start.
    """
    indexed_value = Call("indexed_value", program.compute_dtype)
    rows_per_block = ROW_THREADS // WARP
    warp_bits = WARP.bit_length() - 1

    def kernel(o: Any) -> None:
        tile = np.int64(jit.blockIdx.y)
        place = np.int32(jit.blockIdx.x) * rows_per_block + (np.int32(jit.threadIdx.x) >> warp_bits)
        lane = np.int32(jit.threadIdx.x) & (WARP - 1)
        j = o.index_first_row + tile * tile_rows + place
        if j >= o.m:
            return
        for stored in range(o.y_starts[j] + lane, o.y_stops[j], np.int64(WARP)):
            column = o.y_indices[stored]
            counter = o.index_starts + _bucket(o, tile, column)
            if only_counts:
                atomic_add(counter, np.int32(1))
            else:
                entry = atomic_add(counter, np.int32(-1)) - 1
                o.index_keys[entry] = _first_key(o, column) + place
                o.index_values[entry] = indexed_value(o, j, column, o.y[stored])

    return source_of(kernel, [ArgumentsType(fields_of(program))], OverlapWriter(program).source())


@lru_cache(maxsize=KEPT_KERNELS)
def overlapping_pairs(program: Program, tile_rows: int, store_function: Store) -> str:
    """A thread block of one warp. The grid's first axis is the row of x, so that a tile's index stays in the cache."""
    writer = OverlapWriter(program)
    finish = Call("finish", program.result_dtype)
    whole_pair = Call("whole_pair", program.result_dtype)
    store = device_rawkernel(store_function)
    is_condensed = store_function is store_condensed
    compute_type = np.dtype(program.compute_dtype).type
    stride = tile_rows + WARP  # each lane has a spare total past the tile
    total_count = len(writer.reductions) * stride
    stat_count = writer.stat_count

    def add_one_entry(
        o: Any, totals: Any, x_stats: Any, i: Any, left: Any, column: Any, a: Any, key: Any, value: Any
    ) -> None:
        # An entry of another column goes to the spare total. With a branch, its value's load would wait for its key's.
        place = min(key ^ _first_key(o, column), tile_rows + np.int32(jit.threadIdx.x))
        add_overlap(totals + place, stride, x_stats, o, i, left + (key & (tile_rows - 1)), column, a, value)

    add_entry = device_rawkernel(add_one_entry)

    def add_bucket(o: Any, totals: Any, x_stats: Any, i: Any, left: Any, stored: Any, start: Any, stop: Any) -> None:
        """Add this lane's share of the bucket that holds the column of one stored value of x."""
        column = o.x_indices[stored]
        a = o.x[stored]
        keys = registers(np.int32, _LOADS_AHEAD)
        values = registers(compute_type, _LOADS_AHEAD)
        entry = start + np.int32(jit.threadIdx.x)
        while entry + (_LOADS_AHEAD - 1) * WARP < stop:
            for k in unrolled(_LOADS_AHEAD):
                keys[k] = (o.index_keys + entry)[k * WARP]
                values[k] = (o.index_values + entry)[k * WARP]
            for k in unrolled(_LOADS_AHEAD):
                add_entry(o, totals, x_stats, i, left, column, a, keys[k], values[k])
            entry += _LOADS_AHEAD * WARP
        for _ in unrolled(_LOADS_AHEAD - 1):
            if entry < stop:
                add_entry(o, totals, x_stats, i, left, column, a, o.index_keys[entry], o.index_values[entry])
                entry += WARP

    add_entries = device_rawkernel(add_bucket)

    def kernel(o: Any) -> None:
        i = o.first_row + np.int64(jit.blockIdx.x)
        tile = np.int64(jit.blockIdx.y)
        left = o.index_first_row + tile * tile_rows
        first_place = np.int32(0)
        if is_condensed or o.mirrors != 0:
            if left + tile_rows <= i:
                return
            first_place = np.int32(max(i - left, np.int64(0)))
        lane = np.int32(jit.threadIdx.x)
        row_count = np.int32(min(o.m - left, np.int64(tile_rows)))
        totals = jit.shared_memory(compute_type, total_count) + 0
        for place in range(lane, row_count, WARP):
            begin_totals(totals + place, stride)
        x_stats = registers(compute_type, stat_count)
        for k in unrolled(stat_count):
            x_stats[k] = o.x_stats[k * o.n + i]
        jit.syncthreads()

        # Accumulate. Each lane looks up one column, and then the warp walks the buckets that are not empty.
        x_stop = o.x_stops[i]
        for first_stored in range(o.x_starts[i], x_stop, np.int64(WARP)):
            start = np.int32(0)
            stop = np.int32(0)
            if first_stored + lane < x_stop:
                bucket = _bucket(o, tile, o.x_indices[first_stored + lane])
                start = o.index_starts[bucket]
                stop = o.index_starts[bucket + 1]
            waiting_lanes = ballot(_ALL_LANES, start < stop)
            while waiting_lanes != np.uint32(0):
                owner = first_bit(waiting_lanes)
                waiting_lanes &= waiting_lanes - np.uint32(1)
                owner_start = shuffle(_ALL_LANES, start, owner)
                owner_stop = shuffle(_ALL_LANES, stop, owner)
                add_entries(o, totals, x_stats, i, left, first_stored + owner, owner_start, owner_stop)
                jit.syncthreads()

        # Store. Pairs that need a fallback wait for a loop of their own, in which the lanes merge rows side by side.
        needs_fallback = registers(np.int32, 1)
        waiting_pairs = np.uint32(0)
        bit = np.uint32(1)
        for place in range(first_place + lane, row_count, WARP):
            value = finish(totals + place, stride, x_stats, o, i, left + place, needs_fallback)
            if needs_fallback[0] == 0:
                store(o, np.int64(0), i, left + place, value)
            else:
                waiting_pairs |= bit
            bit <<= np.uint32(1)
        while waiting_pairs != np.uint32(0):
            j = left + first_place + lane + first_bit(waiting_pairs) * WARP
            waiting_pairs &= waiting_pairs - np.uint32(1)
            store(o, np.int64(0), i, j, whole_pair(o, i, j))

    return source_of(kernel, [ArgumentsType(fields_of(program))], writer.source())

"""The kernels that need no tile, in Python for `cupyx.jit`.

Each takes the struct of `arguments.py`, and calls what `lower.py` writes.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda.arguments import fields_of
from gpuprox._backends.cuda.intrinsics import WARP, row_at
from gpuprox._backends.cuda.lower import PairWriter, RowWriter
from gpuprox._backends.cuda.sparse_lower import SplitPairWriter
from gpuprox._backends.cuda.stores import Store, store_condensed
from gpuprox._backends.cuda.transpile import ArgumentsType, Call, device_rawkernel, source_of
from gpuprox._compiler.program import Program

THREADS = 256  # in a thread block
KEPT_KERNELS = 512

map_row = Call("map_row")


class Kernel(NamedTuple):
    """A kernel's source, and the rows of x and of y that one thread block takes. A list has only rows of x."""

    source: str
    x_rows: int
    y_rows: int = 1
    threads: int = THREADS
    shared_bytes: int = 0
    goes_by_groups: bool = False  # whether the first axis of its grid also counts the tiles of x within a group


@lru_cache(maxsize=KEPT_KERNELS)
def all_sparse_pairs(program: Program, store_function: Store) -> Kernel:
    """A thread for each pair."""
    whole_pair = Call("whole_pair", program.result_dtype)
    store = device_rawkernel(store_function)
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


@lru_cache(maxsize=KEPT_KERNELS)
def listed_pairs(program: Program, is_sparse: bool, compensates: bool) -> Kernel:
    """A thread for each pair of a list. It adds terms in the order of the other kernels, and gives the same bits."""
    writer = SplitPairWriter(program) if is_sparse else PairWriter(program, compensates)
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)
    whole_pair = Call("whole_pair", program.result_dtype)

    def kernel(o: Any) -> None:
        item = np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)
        if item < o.total_items:
            batch = item // o.x_count
            place = item - batch * o.x_count
            o.out[item] = whole_pair(in_batch(o, batch), row_at(o.x_index, place), row_at(o.y_index, place))

    return Kernel(source_of(kernel, [arguments_type], writer.source()), THREADS)


@lru_cache(maxsize=KEPT_KERNELS)
def single_rows(program: Program, gives_bytes: bool) -> Kernel:
    """A warp for each row of x."""
    arguments_type = ArgumentsType(fields_of(program))
    in_batch = Call("in_batch", arguments_type)

    def kernel(o: Any) -> None:
        item = (np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)) // WARP
        if item < o.total_items:
            batch = item // o.x_count
            map_row(in_batch(o, batch), row_at(o.x_index, item - batch * o.x_count), item)

    return Kernel(source_of(kernel, [arguments_type], RowWriter(program, gives_bytes).source()), THREADS // WARP)

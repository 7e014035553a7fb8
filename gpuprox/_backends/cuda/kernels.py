"""The kernels, in Python for `cupyx.jit`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from cupyx import jit

from gpuprox._backends.cuda.lower import WARP, MergeWriter, RowWriter, Writer
from gpuprox._backends.cuda.transpile import Call, device_function, registers, source_of
from gpuprox._compiler.graph import SUM_BLOCK, Program, term_cost

THREADS = 256
MATRIX, CONDENSED, WITHIN, PAIRED = range(4)
_DEPTH = 16  # attributes in shared memory at a time
_PADDING = 4  # keeps rows of shared memory aligned, and on different banks

operands, claim, divide = Call("operands", "operands"), Call("claim", "int64"), Call("divide", "int64")
begin, add_term, carry, close_sums, map_row = map(Call, ("begin", "add_term", "carry", "close_sums", "map_row"))


class Kernel(NamedTuple):
    source: str
    rows: int  # of x, for each block
    columns: int


def _thread_side(writer: Writer) -> int:
    """The side of a thread's own square: the largest whose totals and terms leave registers to spare."""
    size = writer.slots * np.dtype(writer.slot).itemsize // 4
    if size == 1 and 0 < term_cost(writer.program.outputs) <= 6:
        return 8
    return 4 if size <= 4 and len(writer.stages) == 1 else 2


def sink_function(sink: int) -> Any:
    """Where a value goes. `special` says whether a matrix is mirrored, or which diagonal a search skips."""

    def put(
        value: Any, out: Any, found: Any, bounds: Any, batch: Any, i: Any, j: Any, n: Any, m: Any, special: Any
    ) -> None:
        if sink == MATRIX:
            out[(batch * n + i) * m + j] = value
            if special != 0:
                out[(batch * n + j) * m + i] = value
        elif sink == PAIRED:
            out[j] = value
        elif sink == CONDENSED:
            if j > i:
                out[batch * ((n * (n - 1)) >> 1) + ((i * (2 * n - i - 1)) >> 1) + j - i - 1] = value
        elif value <= bounds[batch * n + i] and j != i + special:
            place = claim(found)  # `found` holds a count, a capacity, and then pairs of row and column
            if place < found[1]:
                found[2 * place + 2] = batch * n + i
                found[2 * place + 3] = j
                out[place] = value

    return device_function(put)


def parameters(program: Program, *rows: str) -> list[str]:
    reals = f"{program.real}*"
    return [*rows, reals, reals, "int64*", reals, "int64*", reals, *["int64"] * 5]


@lru_cache(maxsize=512)
def tiled(program: Program, sink: int, carries: bool) -> Kernel:
    """A block of 16 × 16 threads measures a square of pairs, from tiles in shared memory."""
    writer, put = Writer(program, carries), sink_function(sink)
    word, slot = np.dtype(program.word).type, np.dtype(writer.slot).type
    finish, whole_pair = Call("finish", program.real), Call("whole_pair", program.real)
    own, slots, stage_count = _thread_side(writer), writer.slots, len(writer.stages)
    side, pitch = 16 * own, 16 * own + _PADDING
    # A thread's rows come in runs of up to four, which it loads from shared memory as one vector.
    run, own_shift = min(own, 4), own.bit_length() - 1

    def placed(thread: Any, r: Any) -> Any:
        return (r & -run) * 16 + thread * run + (r & (run - 1))

    place = device_function(placed)

    def kernel(
        x: Any, y: Any, x_notes: Any, y_notes: Any, columns: Any, scalars: Any, owners: Any,
        out: Any, found: Any, bounds: Any, n: Any, m: Any, width: Any, first_row: Any, special: Any,
    ) -> None:  # fmt: skip
        top = first_row + np.int64(jit.blockIdx.y) * side
        left = np.int64(jit.blockIdx.x) * side
        if left < top and (sink == CONDENSED or (sink == MATRIX and special != 0)):
            return
        own_batch = owners + 4 * np.int64(jit.blockIdx.z)
        x = x + own_batch[0] * n * width
        y = y + own_batch[1] * m * width
        o = operands(
            x, y, x_notes + own_batch[0] * n, y_notes + own_batch[1] * m, columns + own_batch[2], scalars, width
        )
        xs = jit.shared_memory(word, _DEPTH * pitch, alignment=16)
        ys = jit.shared_memory(word, _DEPTH * pitch, alignment=16)
        totals = registers(slot, own * own * slots)
        a = registers(word, own)
        b = registers(word, own)
        tx = np.int32(jit.threadIdx.x) & 15
        ty = np.int32(jit.threadIdx.x) >> 4

        for stage in jit.range(stage_count, unroll=True):
            for cell in jit.range(own * own, unroll=True):
                begin(stage, totals + cell * slots)
            for start in range(np.int64(0), width, np.int64(_DEPTH)):
                # Load a tile. The last row and attribute stand in for any past the edge.
                for r in jit.range(own, unroll=True):
                    xs[tx * pitch + ty + 16 * r] = x[min(top + ty + 16 * r, n - 1) * width + min(start + tx, width - 1)]
                    ys[tx * pitch + ty + 16 * r] = y[
                        min(left + ty + 16 * r, m - 1) * width + min(start + tx, width - 1)
                    ]
                if start != 0 and (start & (SUM_BLOCK - 1)) == 0:
                    for cell in jit.range(own * own, unroll=True):
                        carry(stage, totals + cell * slots)
                jit.syncthreads()
                # Accumulate.
                for k in range(np.int32(min(width - start, np.int64(_DEPTH)))):
                    for r in jit.range(own, unroll=True):
                        a[r] = xs[k * pitch + place(ty, r)]
                        b[r] = ys[k * pitch + place(tx, r)]
                    for r in jit.range(own, unroll=True):
                        i = min(top + place(ty, r), n - 1)
                        for c in jit.range(own, unroll=True):
                            j = min(left + place(tx, c), m - 1)
                            add_term(stage, totals + (r * own + c) * slots, o, i, j, start + k, a[r], b[c])
                jit.syncthreads()
            for cell in jit.range(own * own, unroll=True):
                close_sums(stage, totals + cell * slots)

        # Store. Doubtful pairs wait for a loop of their own, so that the long way round is compiled once.
        doubt = registers(np.int32, 1)
        doubtful = np.uint64(0)
        for cell in jit.range(own * own, unroll=True):
            i = top + place(ty, cell >> own_shift)
            j = left + place(tx, cell & (own - 1))
            if i < n and j < m:
                doubt[0] = 0
                value = finish(totals + cell * slots, o, i, j, doubt)
                if doubt[0] == 0:
                    put(value, out, found, bounds, own_batch[3], i, j, n, m, special)
                else:
                    doubtful |= np.uint64(1) << np.uint64(cell)
        cell = 0
        while doubtful != np.uint64(0):
            if (doubtful & np.uint64(1)) != np.uint64(0):
                i = top + place(ty, cell >> own_shift)
                j = left + place(tx, cell & (own - 1))
                put(whole_pair(o, i, j), out, found, bounds, own_batch[3], i, j, n, m, special)
            doubtful >>= np.uint64(1)
            cell += 1

    types = parameters(program, *[f"{program.word}*"] * 2, *[f"{program.real}*"] * 2)
    return Kernel(source_of(kernel, types, writer.functions()), side, side)


def _list_parameters(program: Program) -> list[str]:
    words, reals = f"{program.word}*", f"{program.real}*"
    return [words, words, *[reals] * 4, "int64*", reals, "int64*", "int64*", *["int64"] * 5]


@lru_cache(maxsize=512)
def listed(program: Program, carries: bool, has_indices: bool) -> Kernel:
    """A thread for each pair of a list. It adds terms in the order of the tiled kernel, and so gives the same bits."""
    whole_pair = Call("whole_pair", program.real)

    def kernel(
        x: Any, y: Any, x_notes: Any, y_notes: Any, columns: Any, scalars: Any, owners: Any,
        out: Any, x_index: Any, y_index: Any, n: Any, m: Any, width: Any, count: Any, total: Any,
    ) -> None:  # fmt: skip
        place = np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)
        if place < total:
            batch = divide(place, count)
            own_batch = owners + 4 * batch
            i = place - batch * count
            j = i
            if has_indices:
                j = y_index[i]
                i = x_index[i]
            o = operands(x, y, x_notes, y_notes, columns + own_batch[2], scalars, width)
            out[place] = whole_pair(o, own_batch[0] * n + i, own_batch[1] * m + j)

    return Kernel(source_of(kernel, _list_parameters(program), Writer(program, carries).functions()), THREADS, 1)


@lru_cache(maxsize=512)
def row_wise(program: Program) -> Kernel:
    """A warp for each row of x, which it maps to new values or to a note."""

    def kernel(
        x: Any, y: Any, x_notes: Any, y_notes: Any, columns: Any, scalars: Any, owners: Any,
        out: Any, x_index: Any, y_index: Any, n: Any, m: Any, width: Any, count: Any, total: Any,
    ) -> None:  # fmt: skip
        place = divide(np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x), np.int64(WARP))
        if place < total:
            own_batch = owners + 4 * divide(place, count)
            map_row(operands(x, y, x_notes, y_notes, columns + own_batch[2], scalars, width), place, out)

    source = source_of(kernel, _list_parameters(program), RowWriter(program, True).functions())
    return Kernel(source, THREADS // WARP, 1)


@lru_cache(maxsize=512)
def merging(program: Program, sink: int) -> Kernel:
    """A thread for each pair of sparse rows."""
    put, whole_pair = sink_function(sink), Call("whole_pair", program.real)

    def kernel(
        x: Any, x_columns: Any, x_starts: Any, y: Any, y_columns: Any, y_starts: Any, columns: Any, scalars: Any,
        owners: Any, out: Any, found: Any, bounds: Any, n: Any, m: Any, width: Any, first_row: Any, special: Any,
    ) -> None:  # fmt: skip
        j = np.int64(jit.blockIdx.x) * THREADS + np.int64(jit.threadIdx.x)
        i = first_row + np.int64(jit.blockIdx.y)
        if sink == PAIRED:
            i = j
        if j < m and (j >= i or sink == WITHIN or (sink == MATRIX and special == 0)):
            o = operands(x, x_columns, x_starts, y, y_columns, y_starts, columns, scalars, width)
            put(whole_pair(o, i, j), out, found, bounds, owners[3], i, j, n, m, special)

    types = parameters(program, *[f"{program.real}*", "int64*", "int64*"] * 2)
    return Kernel(source_of(kernel, types, MergeWriter(program, True).functions()), 1, THREADS)

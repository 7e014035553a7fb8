"""The products of long columns, x.mT @ y, in the arrays' own precision and accurate for any number of rows.

The error of a plain sum grows with its length, so no sum runs down a whole column. In float32 a plain sum must be so
short that cuBLAS would spend its time on partial results. Our kernel compensates instead, never uses TF32, and computes
only half of a symmetric product. float64 goes to cuBLAS, which can use tensor cores for it.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas
from cupyx import jit

from gpuprox._backends.cuda import intrinsics
from gpuprox._backends.cuda.device import MAX_LAUNCH_WORK, Device
from gpuprox._backends.cuda.elementwise import sum_of_parts
from gpuprox._backends.cuda.tile_steps import thread
from gpuprox._backends.cuda.transpile import Call, device_rawkernel, jit_type, registers, source_of, unrolled
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_THREADS = 256  # in a block
_THREADS_PER_SIDE = 16  # of the square that they form
_ROWS_PER_STEP = 16  # in shared memory at a time
_PLAIN_FLOAT32_ROWS = 64  # a plain sum of these is within 64 · 2^−24 = 3.8e-6 of the size of its terms
_PLAIN_FLOAT64_ROWS = 4096  # and of these, within 4.6e-13
_CUBLAS_GEMM_DEFAULT = -1

# These estimates choose the tiles and the splits. Their keys are the sides of a thread's own square of pairs.
_TIME_PER_ROW = {1: 8, 2: 12, 4: 24, 8: 76}  # in a small square, loads from shared memory outweigh the products
_OVERLAPPING_BLOCKS = {1: 6, 2: 4, 4: 2, 8: 1}  # a multiprocessor with fewer than these waits for memory
_ROWS_PER_STORE = 128  # which take as long as storing a partial result and reading it back
_MAX_BLOCKS_PER_MULTIPROCESSOR = 8  # more splits could gain no more than the last, part-filled round of blocks
_MAX_PARTS_PER_INPUT = 3  # the size of the partial results, against that of the input

_fma = Call("fmaf", "float32")


@cache
def _source(side: int) -> str:
    """A block of threads sums a square tile of pairs of columns, over one split of the rows."""
    tile_width = _THREADS_PER_SIDE * side
    cell_count = side * side
    rows_per_load = _THREADS // tile_width
    run = min(side, 4)

    @device_rawkernel
    def column_in_tile(thread_number: Any, cell: Any) -> Any:
        # A thread's columns come in runs of up to four, which it loads from shared memory as one vector.
        # With the factor `run` taken out, as in `tile_steps.py`, the largest tile would spill registers.
        return cell // run * run * _THREADS_PER_SIDE + thread_number * run + cell % run

    @device_rawkernel
    def load(loaded: Any, column: Any, width: Any, start: Any, stop: Any) -> None:
        # A thread's share of one step. Zeros stand in for rows past the end.
        first = start + np.int64(thread() // tile_width)
        for r in unrolled(side):
            row = first + r * rows_per_load
            loaded[r] = column[row * width] if row < stop else np.float32(0)

    def kernel(
        x: Any, y: Any, out: Any, n: Any, x_width: Any, y_width: Any,
        rows_per_split: Any, splits: Any, first_block: Any, is_symmetric: Any,
    ) -> None:  # fmt: skip
        x_tiles = (x_width + tile_width - 1) // tile_width
        y_tiles = (y_width + tile_width - 1) // tile_width
        block = first_block + np.int64(jit.blockIdx.x)
        part = block // (x_tiles * y_tiles)
        tile = block % (x_tiles * y_tiles)
        top = tile // y_tiles * tile_width
        left = tile % y_tiles * tile_width
        if is_symmetric != 0 and left < top:
            return
        batch = part // splits
        start = part % splits * rows_per_split
        stop = min(start + rows_per_split, n)

        across = thread() % _THREADS_PER_SIDE
        down = thread() // _THREADS_PER_SIDE
        # The last column stands in for any past the edge.
        x_column = x + (batch * n * x_width + min(top + thread() % tile_width, x_width - 1))
        y_column = y + (batch * n * y_width + min(left + thread() % tile_width, y_width - 1))
        x_tile = jit.shared_memory(np.float32, _ROWS_PER_STEP * tile_width, alignment=16)
        y_tile = jit.shared_memory(np.float32, _ROWS_PER_STEP * tile_width, alignment=16)
        x_next = registers(np.float32, side)
        y_next = registers(np.float32, side)
        a = registers(np.float32, side)
        b = registers(np.float32, side)
        recent = registers(np.float32, cell_count)
        earlier = registers(np.float32, cell_count)
        for cell in unrolled(cell_count):
            recent[cell] = 0
            earlier[cell] = 0

        load(x_next, x_column, x_width, start, stop)
        load(y_next, y_column, y_width, start, stop)
        for row in range(start, stop, np.int64(_ROWS_PER_STEP)):
            # Share this step's rows, and start to load the next step's.
            for r in unrolled(side):
                x_tile[r * _THREADS + thread()] = x_next[r]
                y_tile[r * _THREADS + thread()] = y_next[r]
            jit.syncthreads()
            load(x_next, x_column, x_width, row + _ROWS_PER_STEP, stop)
            load(y_next, y_column, y_width, row + _ROWS_PER_STEP, stop)

            # Accumulate.
            for k in unrolled(_ROWS_PER_STEP):
                for r in unrolled(side):
                    a[r] = x_tile[k * tile_width + column_in_tile(down, r)]
                    b[r] = y_tile[k * tile_width + column_in_tile(across, r)]
                for r in unrolled(side):
                    for c in unrolled(side):
                        recent[r * side + c] = _fma(a[r], b[c], recent[r * side + c])
            jit.syncthreads()

            # Compensate: add the recent terms to the earlier ones, and go on from what rounding lost.
            if ((row + _ROWS_PER_STEP) & (_PLAIN_FLOAT32_ROWS - 1)) == 0:
                for cell in unrolled(cell_count):
                    after = earlier[cell] + recent[cell]
                    recent[cell] -= after - earlier[cell]
                    earlier[cell] = after

        # Store.
        matrix = out + part * x_width * y_width
        for r in unrolled(side):
            i = top + column_in_tile(down, r)
            for c in unrolled(side):
                j = left + column_in_tile(across, c)
                if i < x_width and j < y_width:
                    total = earlier[r * side + c] + recent[r * side + c]
                    matrix[i * y_width + j] = total
                    if is_symmetric != 0 and left != top:
                        matrix[j * y_width + i] = total

    return source_of(kernel, [jit_type("float32*")] * 3 + [jit_type("int64")] * 7, intrinsics.SOURCE)


def _tile_count(side: int, x_width: int, y_width: int, upper_only: bool) -> int:
    x_tiles = -(-x_width // (_THREADS_PER_SIDE * side))
    y_tiles = -(-y_width // (_THREADS_PER_SIDE * side))
    return math.comb(x_tiles + 1, 2) if upper_only else x_tiles * y_tiles


class _Layout(NamedTuple):
    """How the work is shared among blocks. Layouts sort by their estimated time."""

    time: int
    side: int
    rows_per_split: int


@lru_cache(maxsize=256)
def _layout(multiprocessors: int, batches: int, n: int, x_width: int, y_width: int, is_symmetric: bool) -> _Layout:
    """With few tiles, the rows must be split among blocks too, or most of the card is idle."""
    input_width = x_width if is_symmetric else x_width + y_width
    affordable_splits = _MAX_PARTS_PER_INPUT * n * input_width // (x_width * y_width)
    layouts = []
    for side, time_per_row in _TIME_PER_ROW.items():
        tiles = batches * _tile_count(side, x_width, y_width, is_symmetric)
        for blocks_each in range(_MAX_BLOCKS_PER_MULTIPROCESSOR + 1):
            splits = max(1, min(blocks_each * multiprocessors // tiles, affordable_splits))
            rows_per_split = _PLAIN_FLOAT32_ROWS * -(-n // (splits * _PLAIN_FLOAT32_ROWS))
            blocks = tiles * -(-n // rows_per_split)
            rounds = max(-(-blocks // multiprocessors), _OVERLAPPING_BLOCKS[side])
            layouts.append(_Layout(rounds * (rows_per_split + _ROWS_PER_STORE) * time_per_row, side, rows_per_split))
    return min(layouts)


def _float32_parts(gpu: Device, x: Array, y: Array) -> Array:
    *batch_shape, n, x_width = x.shape
    y_width = y.shape[-1]
    batches = math.prod(batch_shape)
    _, side, rows_per_split = _layout(gpu.multiprocessors, batches, n, x_width, y_width, y is x)
    splits = -(-n // rows_per_split)
    parts = cupy.empty((*batch_shape, splits, x_width, y_width), np.float32)

    block_count = batches * splits * _tile_count(side, x_width, y_width, upper_only=False)
    launches = blocks_of(block_count, MAX_LAUNCH_WORK / (rows_per_split * _THREADS * side * side))
    for start, stop in launches:
        arguments = x, y, parts, n, x_width, y_width, rows_per_split, splits, start, int(y is x)
        gpu.launch(_source(side), (stop - start, 1, 1), _THREADS, arguments)
        if len(launches) > 1:
            gpu.wait()
    return parts


def _multiply_splits(x: Array, y: Array, parts: Array) -> None:
    """Fill each part with the product of an equal share of the rows. cuBLAS takes these arrays as their transposes."""
    count, x_width, y_width = parts.shape
    rows = x.shape[0] // count
    one = np.ones(1)
    zero = np.zeros(1)
    float64 = cupy.cuda.runtime.CUDA_R_64F
    cublas.gemmStridedBatchedEx(
        cupy.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T, y_width, x_width, rows,
        one.ctypes.data,
        y.data.ptr, float64, y_width, rows * y_width,
        x.data.ptr, float64, x_width, rows * x_width,
        zero.ctypes.data,
        parts.data.ptr, float64, y_width, x_width * y_width,
        count, float64, _CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip


def _float64_parts(x: Array, y: Array) -> Array:
    n, x_width = x.shape
    y_width = y.shape[1]
    rows_per_split = max(_PLAIN_FLOAT64_ROWS, min(x_width, y_width))  # so the parts are no larger than the input
    whole_splits, rest = divmod(n, rows_per_split)
    parts = cupy.empty((whole_splits + bool(rest), x_width, y_width), np.float64)
    if whole_splits:
        _multiply_splits(x[: n - rest], y[: n - rest], parts[:whole_splits])
    if rest:
        _multiply_splits(x[n - rest :], y[n - rest :], parts[whole_splits:])
    return parts


def column_products(gpu: Device, x: Array, y: Array) -> Array:
    """See `Backend.column_products`."""
    is_float32 = x.dtype == y.dtype == np.float32
    has_batches = max(x.ndim, y.ndim) > 2
    if not (x.size and y.size) or (has_batches and not is_float32):
        return x.mT @ y

    def in_c_order(array: Array) -> Array:
        if x.shape[:-2] != y.shape[:-2]:
            array = cupy.broadcast_to(array, (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), *array.shape[-2:]))
        return cupy.ascontiguousarray(array, np.float32 if is_float32 else np.float64)

    left = in_c_order(x)
    right = left if y is x else in_c_order(y)
    parts = _float32_parts(gpu, left, right) if is_float32 else _float64_parts(left, right)
    return sum_of_parts(gpu, parts)

"""Transposition in vector registers. It is compiled once, and linked to the kernels that call it."""

from __future__ import annotations

import numpy as np

from gpuprox._backends.cpu import target, threads
from gpuprox._backends.cpu.arguments import address
from gpuprox._backends.cpu.compiled import Compiled, compiled_once
from gpuprox._backends.cpu.ir import Code, Value, Variable
from gpuprox._backends.cpu.target import Target
from gpuprox._inputs.limits import Limits
from gpuprox._ranges import Block, blocks_of

_MIN_NUMBERS = 2**16  # for fewer, NumPy's copy is as quick
_STEP_NUMBERS, _STEP_COLUMNS = 2**18, 1024  # in one thread's step
_CALL_COLUMNS = 256  # the rows of the result that are written side by side
_FEW_ROWS = 16


def _transposed(vectors: list[Value]) -> list[Value]:
    """Exchange ever larger groups of lanes between pairs of vectors."""
    lanes, size = len(vectors), 1
    while size < lanes:
        low = [lanes + k - size if k & size else k for k in range(lanes)]
        high = [k + size for k in low]
        for first in (k for k in range(lanes) if not k & size):
            a, b = vectors[first], vectors[first + size]
            vectors[first] = a.shuffle(b, low)
            vectors[first + size] = a.shuffle(b, high)
        size *= 2
    return vectors


@compiled_once
def transposer(bits: int, target: Target) -> Compiled:
    """out[c, r] = source[index[r], c], for each r below `padded_rows`. The last row stands in for any past `rows`."""
    kind, lanes = f"i{bits}", 8 * target.vector_bytes // bits
    code = Code(target, [kind, "i64", kind], 5)
    source, index, out = code.pointers
    rows, padded_rows, columns, source_stride, out_stride = code.integers
    starts = code.array("i64", lanes)
    for r in code.range(0, padded_rows, lanes):
        for lane in code.range(0, lanes):
            row = Variable((r + lane).at_most(rows - 1))
            with code.when(index.is_given):
                row.set(index[row.get()])
            starts[lane] = row.get() * source_stride

        # Fetch the next rows early if they are evenly spaced, and in the order of memory if they are adjacent.
        spacing = starts[1] - starts[0]
        is_even = starts[lanes - 1] - starts[0] == (lanes - 1) * spacing
        ahead = source + (starts[0] + is_even.select(lanes * spacing, 0))
        are_adjacent = spacing == columns
        ahead_per_column = are_adjacent.select(lanes, spacing.like(1))
        ahead_per_lane = are_adjacent.select(lanes, spacing)

        for c in code.range(0, columns, lanes):
            is_whole = (c + lanes <= columns) & (r + lanes <= padded_rows)
            with code.when(is_whole):
                tile = [(source + (starts[k] + c)).load(lanes) for k in range(lanes)]
                for k in range(lanes):
                    (ahead + (c * ahead_per_column + k * ahead_per_lane)).prefetch()
                for k, vector in enumerate(_transposed(tile)):
                    (out + ((c + k) * out_stride + r)).store(vector)
            with code.when(~is_whole):
                column_mask = code.first_lanes(columns - c, lanes)
                tile = _transposed([(source + (starts[k] + c)).load(lanes, column_mask) for k in range(lanes)])
                for row_mask in code.whole_or_masked(padded_rows - r, lanes):
                    for k, vector in enumerate(tile):
                        with code.when(c + k < columns):
                            (out + ((c + k) * out_stride + r)).store(vector, row_mask)
    return Compiled(code)


def is_worth_transposing(array: np.ndarray) -> bool:
    """Whether `transposed_copy` can take this array, and would beat NumPy."""
    if array.ndim != 2 or array.itemsize not in (4, 8) or array.size <= _MIN_NUMBERS or array.flags.f_contiguous:
        return False
    return array.strides[1] == array.itemsize and array.strides[0] % array.itemsize == 0


def transposed_copy(array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """In C order. NumPy's own copy misses the cache at every element."""
    rows, columns = array.shape
    if out is None:
        out = np.empty((columns, rows), array.dtype)
    step_columns, call_columns = _STEP_COLUMNS, _CALL_COLUMNS
    if rows <= _FEW_ROWS:  # the result is then written in order anyway
        step_columns = call_columns = _STEP_NUMBERS // _FEW_ROWS
    transpose = transposer(8 * array.itemsize, target.host()).run
    stride = array.strides[0] // array.itemsize

    def copy(_: int, step: tuple[Block, Block]) -> None:
        (top, bottom), (left, right) = step
        height = bottom - top
        for j in range(left, right, call_columns):
            width = min(call_columns, right - j)
            transpose(address(array[top:, j:]), None, address(out[j:, top:]), height, height, width, stride, rows)

    step_rows = _STEP_NUMBERS // min(columns, step_columns) // 16 * 16  # whole vectors
    tasks = [[(i, j)] for j in blocks_of(columns, step_columns) for i in blocks_of(rows, step_rows)]
    threads.run(copy, tasks, Limits())
    return out

"""The shapes of tiles: which pairs each thread of a block measures, and how their rows lie in shared memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuprox._backends.cuda import tuning
from gpuprox._backends.cuda.intrinsics import MATRIX_BYTES, VECTOR_BYTES, WARP
from gpuprox._compiler.program import Program

BYTE_COLUMNS = 64  # rows of bytes are padded to a multiple of this, so that tensor cores meet no ragged edge

_BYTES_BESIDE_A_ROW = 16  # its number and its address
_STEP_BYTES = 64  # of each row, loaded at a time
_STREAMING_STEP_BYTES = 128  # where each row is used only once: a whole line of the cache
_THREADS_ACROSS = 16
_THIN_THREADS = 128
_PAIRED_THREADS = 64


class Side(NamedTuple):
    """The rows of x, or of y, in a tile. Each of `threads` has `cells` of them.

    A thread's rows come in runs of consecutive ones: of `run` in the result, and of `slot_run` in shared memory.
    """

    threads: int
    cells: int
    run: int = 1
    slot_run: int = 1

    @property
    def rows(self) -> int:
        return self.threads * self.cells


class Tile(NamedTuple):
    """A thread measures each of its rows of x against each of its rows of y: these pairs are its cells.

    Shared memory holds the number and address of each row, and then `stages` buffers with `columns` of each row.
    """

    x: Side
    y: Side
    dtype: str
    columns: int
    stages: int = 2
    blocks: int = 1  # that must fit on a multiprocessor together, which limits each thread's registers
    is_paired: bool = False  # each thread has its own row of x and of y, rather than a place in a grid

    @property
    def threads(self) -> int:
        return self.x.threads if self.is_paired else self.x.threads * self.y.threads

    @property
    def cells(self) -> int:
        return self.x.cells * self.y.cells

    @property
    def rows(self) -> int:
        return self.x.rows + self.y.rows

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // np.dtype(self.dtype).itemsize

    @property
    def pitch(self) -> int:
        """An odd number of vectors, which puts the same column of neighbouring rows on different banks."""
        return self.columns + self.vector

    @property
    def buffers_offset(self) -> int:
        return self.rows * _BYTES_BESIDE_A_ROW

    @property
    def shared_bytes(self) -> int:
        return self.buffers_offset + self.stages * self.rows * self.pitch * np.dtype(self.dtype).itemsize


def _columns(program: Program, size: int) -> int:
    return size // np.dtype(program.storage_dtype).itemsize


def _vector_run(program: Program, stores_vectors: bool) -> int:
    return VECTOR_BYTES // np.dtype(program.result_dtype).itemsize if stores_vectors else 1


def _registers_per_pair(program: Program) -> int:
    registers_per_total = 1 if program.counts_bits else np.dtype(program.compute_dtype).itemsize // 4
    return max(1, len(program.reductions)) * registers_per_total


def _square_tile(program: Program, side: Side) -> Tile:
    """While one block waits at a barrier or stores its results, a second keeps the multiprocessor busy."""
    fits_twice = _registers_per_pair(program) <= 2 and program.term_cost <= tuning.MAX_CHEAP_COST
    return Tile(side, side, program.storage_dtype, _columns(program, _STEP_BYTES), blocks=2 if fits_twice else 1)


def _largest_side(program: Program) -> int:
    """The side of a thread's own square of pairs: the largest whose totals and terms leave registers to spare."""
    registers_per_pair = _registers_per_pair(program)
    has_narrow_words = np.dtype(program.storage_dtype).itemsize == 4
    if registers_per_pair == 1 and has_narrow_words and 0 < program.term_cost <= tuning.MAX_LARGE_TILE_COST:
        return 8
    return 4 if registers_per_pair <= 4 and len(program.passes) == 1 else 2


def _thin_cells(program: Program, rows: int) -> int:
    cells = next(cells for cells in (1, 4, tuning.MAX_THIN_ROWS) if cells >= rows)
    return min(cells, _largest_side(program) ** 2)


def small_tile(program: Program, n: int, m: int) -> Tile:
    """For n rows of x against m of y. It leaves room in shared memory for a value of each pair, on any card."""
    if min(n, m) <= tuning.MAX_THIN_ROWS and max(n, m) >= tuning.MIN_THIN_LENGTH:
        few, many = Side(1, _thin_cells(program, min(n, m))), Side(_THIN_THREADS, 1)
        sides = (few, many) if n < m else (many, few)
        return Tile(*sides, program.storage_dtype, _columns(program, _STREAMING_STEP_BYTES))
    return _square_tile(program, Side(_THREADS_ACROSS, min(_largest_side(program), 4)))


def plain_tile(program: Program, n: int, m: int, batches: int, multiprocessors: int, stores_vectors: bool) -> Tile:
    """The tile for n rows of x against m of y."""
    cells = _largest_side(program)
    large = Side(_THREADS_ACROSS, cells, _vector_run(program, stores_vectors and cells >= 4))
    large_tiles = batches * -(-n // large.rows) * -(-m // large.rows)
    if large_tiles >= tuning.LARGE_TILES_PER_MULTIPROCESSOR * multiprocessors and 2 * min(n, m) > large.rows:
        return _square_tile(program, large)
    return small_tile(program, n, m)


def leaf_tile(program: Program) -> Tile:
    """It covers a leaf of a tree, or an equal part of one, on each side."""
    return _square_tile(
        program, Side(_THREADS_ACROSS, min(_largest_side(program), tuning.LEAF_ROWS // _THREADS_ACROSS))
    )


def paired_tile(program: Program) -> Tile:
    side = Side(_PAIRED_THREADS, 1)
    return Tile(side, side, program.storage_dtype, _columns(program, _STREAMING_STEP_BYTES), is_paired=True)


class _TensorShape(NamedTuple):
    warps_down: int
    warps_across: int
    x_cells: int
    y_cells: int
    columns: int  # of each slice, loaded at a time
    stages: int
    blocks: int


# By the number of slices. A pair has a total for each, so three slices leave registers for fewer pairs.
_TENSOR_SHAPES = {
    1: _TensorShape(2, 4, 8, 8, BYTE_COLUMNS, stages=2, blocks=2),
    3: _TensorShape(2, 2, 4, 8, MATRIX_BYTES, stages=3, blocks=3),
}
# The lanes of a warp, as tensor cores share out a product among them.
LANES_DOWN, LANES_ACROSS = 8, WARP // 8


def tensor_tile(program: Program, stores_vectors: bool) -> Tile:
    """For a program on rows of bytes, which are held four to a word."""
    shape = _TENSOR_SHAPES[program.slice_count]
    run = _vector_run(program, stores_vectors)
    x = Side(LANES_DOWN * shape.warps_down, shape.x_cells, run)
    y = Side(LANES_ACROSS * shape.warps_across, shape.y_cells, run, slot_run=2)
    return Tile(x, y, "int32", program.slice_count * shape.columns // 4, shape.stages, shape.blocks)


def plain_tile_like(tile: Tile, program: Program) -> Tile:
    """A tile of the same rows and threads as one for tensor cores, by which its pairs are measured again."""
    threads_down = tile.threads // _THREADS_ACROSS
    x = Side(threads_down, tile.x.rows // threads_down, tile.x.run)
    y = Side(_THREADS_ACROSS, tile.y.rows // _THREADS_ACROSS, tile.y.run)
    return Tile(x, y, program.storage_dtype, _columns(program, _STEP_BYTES))

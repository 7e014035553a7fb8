"""Results that hold a value for every pair: the matrix, whole, condensed or in blocks, and paired distances."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.downloads import Arrival, Downloads
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.compose import MeasurePrograms
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Condensed, Matrix, Paired
from gpuprox._inputs.limits import Share
from gpuprox._messages import warn
from gpuprox._numerics.condensed import condensed_offset
from gpuprox._numerics.missing import may_have_nan
from gpuprox._pairwise.comparison import BlockPair, Collector, Comparison, Part
from gpuprox._pairwise.slices import with_estimate
from gpuprox._ranges import Block, blocks_of
from gpuprox._types import Array

_SMALLER_JOBS = "use knn or radius_neighbors, go through blocks, or pass a memory-mapped array as out"
_MIN_BLOCK_HEIGHT = 256  # rows of x in a block of a result, if it has room for a square of that side
_BYTES_PER_COPY = 2**20  # that one thread copies to the result. One thread alone is slower than the bus from a GPU


def checked_out(comparison: Comparison, out: Array, shape: tuple[int, ...]) -> Array:
    """The caller's `out` as an array of the route's storage, if results can be written to it."""
    if tuple(out.shape) != shape:
        raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
    out = comparison.route.to_writable(out)
    if hasattr(out, "flags"):  # NumPy's or CuPy's, whose memory kernels will write to
        if not out.flags.c_contiguous:
            raise ValueError("out must be contiguous, in C order")
        inputs = [comparison.x, comparison.y]
        if comparison.fit.dtypes.sparse:
            inputs = [array for rows in inputs for array in (rows.data, rows.indices, rows.indptr)]
        if any(comparison.route.storage.xp.may_share_memory(out, array) for array in inputs):
            raise ValueError("out must not share memory with the input")
    return out


def _result_array(comparison: Comparison, shape: tuple[int, ...], out: Array | None) -> Array | None:
    """Where a result is to go, once it is known to fit. None leaves it to the one job to make the array."""
    storage = comparison.route.storage
    if out is not None:
        return out if tuple(out.shape) == shape else storage.xp.reshape(out, shape, copy=False)
    storage.ensure_room(math.prod(shape) * comparison.itemsize, shape, _SMALLER_JOBS)
    return None if comparison.is_one_job else np.empty(shape, comparison.fit.dtypes.result)


def warn_of_undefined_pairs(comparison: Comparison, result: Array) -> None:
    """Under "omit", two rows that are sound by themselves can be undefined on the columns that they share."""
    fit, storage = comparison.fit, comparison.route.storage
    if not (fit.programs.omits_missing and fit.measure.undefined) or comparison.has_warned:
        return
    xp = storage.xp
    if storage.can_read_values and may_have_nan(storage, result):
        first = tuple(int(places[0]) for places in xp.nonzero(xp.isnan(result)))
        warn(
            f"{fit.measure.name} is NaN for pairs of rows that {fit.measure.undefined} on the columns that both have, "
            f"or have none in common: first at {list(first)}"
        )


def _small_blocks(comparison: Comparison, blocks: BlockPair, downloads: Downloads) -> Iterator[BlockPair]:
    """Split a job so that the parts' results that exist at a time keep to their share of `memory`."""
    pair_bytes = comparison.itemsize * max(1, math.prod(comparison.batch_shape))
    pairs = comparison.limits.bytes_for(Share.OUTPUT) / (pair_bytes * downloads.blocks_held)
    n, m = blocks.job.x.count, blocks.job.y.count
    min_height = min(max(1, n), _MIN_BLOCK_HEIGHT, math.isqrt(int(pairs)) + 1)
    length = max(1, min(m, pairs // min_height))
    for x_block in blocks_of(n, pairs / length):
        for y_block in blocks_of(m, length):
            yield blocks.block(x_block, y_block)


def _download(
    comparison: Comparison, downloads: Downloads, blocks: BlockPair, matrix_of: Callable[[Job], Array]
) -> list[Arrival]:
    """Run a small job, and give the blocks that have arrived. Each one's place is its rows of x and of y."""
    job = blocks.job.unreported()  # a job that reports its progress waits for its kernel
    arrivals = downloads.push((blocks.x_rows, blocks.y_rows), matrix_of(job))
    comparison.limits.report(math.prod(job.batch_shape) * job.x.count * job.y.count)
    return arrivals


class _FillingCollector(Collector):
    """Each job writes its own part of `out`, so there is nothing to merge."""

    out: Array | None
    _comparison: Comparison
    _downloads: Downloads

    def _open(self, comparison: Comparison, *sizes: int) -> None:
        self.out = _result_array(comparison, (*comparison.batch_shape, *sizes), self.out)
        self._comparison = comparison
        self._downloads = comparison.route.downloads()

    @abstractmethod
    def _copy_to_out(self, matrix: Array, x_rows: slice, y_rows: slice) -> None: ...

    def _store(self, arrivals: list[Arrival]) -> None:
        for (x_rows, y_rows), matrix in arrivals:
            if self._comparison.route.streams:
                self._copy_on_threads(matrix, x_rows, y_rows)
            else:
                self._copy_to_out(matrix, x_rows, y_rows)

    def _copy_on_threads(self, matrix: Array, x_rows: slice, y_rows: slice) -> None:
        def copy(block: Block) -> None:
            start, stop = block
            self._copy_to_out(matrix[..., start:stop, :], slice(x_rows.start + start, x_rows.start + stop), y_rows)

        comparison, height = self._comparison, matrix.shape[-2]
        blocks = blocks_of(height, height * _BYTES_PER_COPY / max(1, matrix.nbytes))
        comparison.route.storage.for_each(copy, blocks, comparison.limits.unreported)

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        return ()

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        return ()

    def finish(self, backend: Backend, part: Part, row_count: int) -> Array:
        self._store(self._downloads.drain())
        return self.out


class MatrixCollector(_FillingCollector):
    """`is_whole` says that no other comparison makes a part of this matrix, which would have to agree to the bit."""

    def __init__(self, is_similarity: bool = False, is_whole: bool = False) -> None:
        self.is_similarity = is_similarity
        self.is_whole = is_whole
        self.out = None

    def program(self, programs: MeasurePrograms) -> Program:
        return programs.similarity if self.is_similarity else programs.distance

    def start(self, comparison: Comparison) -> None:
        self._open(comparison, comparison.n, comparison.m)

    def matrix_of(self, comparison: Comparison, job: Job, out: Array | None = None) -> Array:
        backend, fit = comparison.backend, comparison.fit
        matrix = backend.run(job, Matrix(out))
        if fit.measure.reflexive and fit.programs.omits_missing and job.diagonal is not None:
            matrix = backend.fill_diagonal(matrix, job.diagonal, float(self.is_similarity))
            if out is not None and matrix is not out:
                out[...] = matrix
        return matrix

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        if comparison.is_one_job:
            job = with_estimate(comparison, blocks.job, self.is_similarity) if self.is_whole else blocks.job
            self.out = self.matrix_of(comparison, job, self.out)
            return ()
        assert self.out is not None
        if not comparison.route.streams:
            self.matrix_of(comparison, blocks.job, self.out[..., blocks.x_rows, blocks.y_rows])
            return ()
        for small in _small_blocks(comparison, blocks, self._downloads):
            self._store(_download(comparison, self._downloads, small, partial(self.matrix_of, comparison)))
        return ()

    def _copy_to_out(self, matrix: Array, x_rows: slice, y_rows: slice) -> None:
        assert self.out is not None
        self.out[..., x_rows, y_rows] = matrix


class CondensedCollector(_FillingCollector):
    def __init__(self, out: Array | None = None) -> None:
        self.out = out

    def pair_count(self, comparison: Comparison) -> int:
        return comparison.n * (comparison.n - 1) // 2

    def start(self, comparison: Comparison) -> None:
        self._open(comparison, self.pair_count(comparison))

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        if comparison.is_one_job:
            self.out = comparison.backend.run(with_estimate(comparison, blocks.job), Condensed(self.out))
            return ()
        matrix_of = partial(comparison.backend.run, reduction=Matrix())
        for small in _small_blocks(comparison, blocks, self._downloads):
            if small.x_start < small.y_rows.stop - 1:
                self._store(_download(comparison, self._downloads, small, matrix_of))
        return ()

    def _copy_to_out(self, matrix: Array, x_rows: slice, y_rows: slice) -> None:
        """Only what is above the diagonal."""
        assert self.out is not None
        for i in range(x_rows.start, min(x_rows.stop, y_rows.stop - 1)):
            first = max(i + 1, y_rows.start)
            offset = condensed_offset(i, self._comparison.n)
            self.out[..., offset + first : offset + y_rows.stop] = matrix[..., i - x_rows.start, first - y_rows.start :]


def matrix_blocks(comparison: Comparison) -> Iterator[tuple[slice, slice, Array]]:
    """The matrix of distances, a small block at a time. The caller enters the comparison's scope for each."""
    matrix_of = partial(MatrixCollector().matrix_of, comparison)
    downloads = comparison.route.downloads()

    def kept(arrivals: list[Arrival]) -> list[tuple[slice, slice, Array]]:
        return [(x_rows, y_rows, downloads.keep(matrix)) for (x_rows, y_rows), matrix in arrivals]

    with comparison.showing_progress(comparison.n * comparison.m) as comparison.limits:
        for x_start, x in comparison.x_blocks():
            for blocks in comparison.block_pairs(comparison.fit.programs.distance, x_start, x):
                for small in _small_blocks(comparison, blocks, downloads):
                    yield from kept(_download(comparison, downloads, small, matrix_of))
        yield from kept(downloads.drain())
    comparison.emit_warnings()


def paired_count(comparison: Comparison) -> int:
    n, m = comparison.n, comparison.m
    if n != m and 1 not in (n, m):
        raise ValueError(f"X and Y must have as many rows as each other, or one, got {n} and {m}")
    return m if n == 1 else n


def paired(comparison: Comparison, out: Array | None = None) -> Array:
    """Each row of x against the same row of the reference. A single row stands against all those of the other."""
    count = paired_count(comparison)
    out = _result_array(comparison, (*comparison.batch_shape, count), out)
    longer = comparison.y if comparison.n == 1 else comparison.x
    blocks = [(0, count)] if comparison.is_one_job else comparison.input_blocks(longer)
    with comparison.scope(), comparison.showing_progress(count) as comparison.limits:
        values = (comparison.route.download(_paired_block(comparison, *block)) for block in blocks)
        result = comparison.route.storage.concat_blocks(values, count, -1, out)
    comparison.emit_warnings()
    return result


def paired_job(comparison: Comparison, program: Program, start: int, stop: int) -> Job:
    """For these pairs. A side that has one row keeps only that."""

    def prepared(array: Array, argument: str) -> Rows:
        if array.shape[-2] in (1, stop - start):
            return comparison.prepare(array, argument, 0)
        return comparison.prepare(array[..., start:stop, :], argument, start)

    x = prepared(comparison.x, "X")
    y = x if comparison.y is comparison.x else prepared(comparison.y, "Y")
    return comparison.fit.job(program, x, y, comparison.limits)


def _paired_block(comparison: Comparison, start: int, stop: int) -> Array:
    backend = comparison.backend
    job = paired_job(comparison, comparison.fit.programs.distance, start, stop)
    if job.x.count == job.y.count:
        return backend.run(job, Paired())
    return backend.xp.reshape(backend.run(job, Matrix()), (*comparison.batch_shape, stop - start))

"""One call: rows of x against a fitted reference, in one loop over blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.compose import MeasurePrograms
from gpuprox._compiler.program import Program
from gpuprox._inputs.limits import Limits, Share, progress_bar
from gpuprox._pairwise.cache import FittedReference
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.preparation import Preparer, SparsePreparer
from gpuprox._ranges import Block, blocks_of, blocks_or_empty
from gpuprox._types import Array, broadcast_shapes

_BYTES_PER_NUMBER = 8  # of a block of input, at most
_MIN_ROWS_TO_CHECK_UNDERFLOW = 256  # against fewer, a pass over the rows is not small beside the job

# What a collector holds for some pairs: arrays of the backend.
Part = tuple[Array, ...]


class BlockPair(NamedTuple):
    """A job, and where its rows start among those of the comparison."""

    job: Job
    x_start: int
    y_start: int

    @property
    def x_rows(self) -> slice:
        return slice(self.x_start, self.x_start + self.job.x.count)

    @property
    def y_rows(self) -> slice:
        return slice(self.y_start, self.y_start + self.job.y.count)

    def block(self, x_block: Block, y_block: Block) -> BlockPair:
        return BlockPair(self.job.block(x_block, y_block), self.x_start + x_block[0], self.y_start + y_block[0])


class Collector(Protocol):
    """The driver's side of a reduction. It owns the result of one call while that is being built."""

    def program(self, programs: MeasurePrograms) -> Program:
        return programs.distance

    def start(self, comparison: Comparison) -> None:
        """Refuse what cannot be done, before any work."""
        return

    def pair_count(self, comparison: Comparison) -> int:
        """In each batch, for the progress bar."""
        return comparison.n * comparison.m

    def max_x_rows(self, comparison: Comparison) -> float:
        return math.inf

    def max_y_rows(self, comparison: Comparison) -> float:
        return math.inf

    def reduce(self, comparison: Comparison, blocks: BlockPair) -> Part:
        """Run one job."""

    def merge(self, backend: Backend, parts: list[Part], x_block: Block) -> Part:
        """Join what several blocks of y gave for the same block of x."""

    def complete(self, backend: Backend, part: Part, x_block: Block) -> Part:
        """The last step for a block of x, once it has met every block of y."""
        return part

    def join(self, backend: Backend, parts: list[Part]) -> Part:
        """Join what consecutive blocks of x gave."""

    def finish(self, backend: Backend, part: Part, row_count: int) -> Any:
        """The result."""


def _shapes(x: Array, y: Array) -> str:
    return f"shapes {tuple(x.shape)} and {tuple(y.shape)}"


def batch_shape_of(x: Array, y: Array) -> tuple[int, ...]:
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"X and Y must have the same number of columns, got {_shapes(x, y)}")
    if x.ndim == y.ndim == 2:
        return ()
    try:
        return broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of X and Y must broadcast, got {_shapes(x, y)}") from None


def _cut(blocks: Iterable[tuple[int, Rows]], count: int, max_rows: float) -> Iterable[tuple[int, Rows]]:
    """Blocks of `count` rows in all, each with where it starts, cut into blocks of at most `max_rows`."""
    if max_rows == math.inf or count <= max_rows:
        return blocks
    return (
        (first + start, rows.block(start, stop))
        for first, rows in blocks
        for start, stop in blocks_of(rows.count, max_rows)
    )


class Comparison:
    """Owns one call's view of x and the reference: how they are cut into blocks, prepared, and made into jobs.

    `x` and the results are arrays of the route's storage. In a self-join, x is the reference, or another block of the
    same rows. `offsets` says where x and the reference start, if they are blocks of larger arrays.
    """

    def __init__(
        self,
        reference: FittedReference,
        x: Array,
        limits: Limits,
        is_self_join: bool = False,
        offsets: tuple[int, int] = (0, 0),
    ) -> None:
        self.reference = reference
        self.fit = fit = reference.fit
        self.route = fit.route
        self.backend = fit.backend
        self.x = x
        self.y = reference.array
        self.limits = limits
        self.is_self_join = is_self_join
        self.x_offset, self.y_offset = offsets
        self.batch_shape = batch_shape_of(x, self.y)
        if fit.batch_shape:
            self.batch_shape = broadcast_shapes(self.batch_shape, fit.batch_shape)
        self.n = x.shape[-2]
        self.m = self.y.shape[-2]
        self.itemsize = 4 if fit.dtypes.result == "float32" else 8
        self._x_is_read_in_blocks = self._is_read_in_blocks(x)
        self.y_is_read_in_blocks = self._is_read_in_blocks(self.y)
        # Whether one job has all the pairs, and can write the result where the caller will find it.
        self.is_one_job = not (self.route.streams or self._x_is_read_in_blocks or self.y_is_read_in_blocks)
        preparer_type = SparsePreparer if fit.dtypes.sparse else Preparer
        self._preparer = preparer_type(fit, reference.integer_origin, limits.unreported)

    # The loop.

    def run(self, collector: Collector) -> Any:
        with self.scope():
            return collector.finish(self.route.storage, self.collect(collector), self.n)

    def collect(self, collector: Collector) -> Part:
        """All the pairs, reduced but not finished, so that a Dask task's part can be merged. Call it within `scope`."""
        collector.start(self)
        program = collector.program(self.fit.programs)
        parts = []
        with self.showing_progress(collector.pair_count(self)) as self.limits:
            for x_start, x in self.x_blocks(collector.max_x_rows(self)):
                part: Part | None = None
                for blocks in self.block_pairs(program, x_start, x, collector.max_y_rows(self)):
                    new = collector.reduce(self, blocks)
                    if part is not None:
                        new = collector.merge(self.backend, [part, new], (x_start, x_start + x.count))
                    part = new
                assert part is not None
                part = collector.complete(self.backend, part, (x_start, x_start + x.count))
                parts.append(tuple(map(self.route.download, part)))
        self.emit_warnings()
        return parts[0] if len(parts) == 1 else collector.join(self.route.storage, parts)

    def scope(self) -> Any:
        return self.route.scope(self.limits.threads)

    def showing_progress(self, pair_count: int) -> Any:
        return progress_bar(self.limits, math.prod(self.batch_shape) * pair_count)

    @property
    def has_warned(self) -> bool:
        return bool(self._preparer.warnings.messages_given)

    def emit_warnings(self) -> None:
        self._preparer.emit_warnings()

    # Blocks of prepared rows.

    def _is_read_in_blocks(self, array: Array) -> bool:
        """Whether an array is prepared a block at a time, and never held whole."""
        if self.fit.dtypes.sparse or not self.route.reads_in_blocks(array):
            return False
        return _BYTES_PER_NUMBER * math.prod(array.shape) > self.limits.memory * Share.INPUT

    def input_blocks(self, array: Array) -> list[Block]:
        row_bytes = array.shape[-1] if self.fit.dtypes.packed else _BYTES_PER_NUMBER * self.fit.width
        one_side = self.limits.bytes_for(Share.INPUT) / 2
        return blocks_or_empty(array.shape[-2], one_side / max(1, row_bytes * math.prod(self.batch_shape)))

    def prepare(self, array: Array, argument: str, first_row: int) -> Rows:
        return self._preparer.prepare(self.route.upload(array), argument, first_row)

    def reference_rows(self) -> Rows:
        reference = self.reference
        if reference.rows is None:
            prepare = partial(self.prepare, self.y, reference.argument, self.y_offset)
            reference.rows = reference.index.get("rows", prepare)
        return reference.rows

    def _read_in_blocks(self, array: Array, argument: str, offset: int) -> Iterator[tuple[int, Rows]]:
        blocks = self.input_blocks(array)
        uploaded = self.route.upload_each(array[..., start:stop, :] for start, stop in blocks)
        for (start, _), block in zip(blocks, uploaded):
            yield start, self._preparer.prepare(block, argument, offset + start)

    def x_blocks(self, max_rows: float = math.inf) -> Iterable[tuple[int, Rows]]:
        """Prepared rows, and where they start."""
        argument = self.reference.argument if self.is_self_join else "X"
        blocks: Iterable[tuple[int, Rows]]
        if self._x_is_read_in_blocks:
            blocks = self._read_in_blocks(self.x, argument, self.x_offset)
        elif self.x is self.y:
            blocks = [(0, self.reference_rows())]
        else:
            blocks = [(0, self.prepare(self.x, argument, self.x_offset))]
        return _cut(blocks, self.n, max_rows)

    def _y_blocks(self, max_rows: float) -> Iterable[tuple[int, Rows]]:
        if self.y_is_read_in_blocks:
            return _cut(self._read_in_blocks(self.y, self.reference.argument, self.y_offset), self.m, max_rows)
        return _cut([(0, self.reference_rows())], self.m, max_rows)

    # Jobs.

    def block_pairs(self, program: Program, x_start: int, x: Rows, max_y_rows: float = math.inf) -> Iterator[BlockPair]:
        """One block of x against each block of the reference."""
        for y_start, y in self._y_blocks(max_y_rows):
            diagonal = (self.x_offset + x_start) - (self.y_offset + y_start) if self.is_self_join else None
            yield BlockPair(self._job(program, x, y, diagonal), x_start, y_start)

    def whole_job(self, program: Program) -> Job:
        """The self-join of the reference, which is prepared whole however large it is."""
        rows = self.reference_rows()
        return self._job(program, rows, rows, diagonal=0)

    def _job(self, program: Program, x: Rows, y: Rows, diagonal: int | None) -> Job:
        job = self.fit.job(program, x, y, self.limits, diagonal)
        if not self._cannot_underflow(x, y):
            return job
        # A total of 0 then means equal rows, which need no fallback.
        smallest = float(np.finfo(program.compute_dtype).tiny)
        return job._replace(scalars={**job.scalars, "underflow_from": smallest})

    def index_of(self, job: Job) -> Index:
        """Only what is built for the whole of the reference can be kept."""
        return self.reference.index if job.y is self.reference.rows else Index(self.backend, is_kept=False)

    @cached_property
    def own_index(self) -> Index:
        """For what is built from the whole reference, but serves only this call."""
        return Index(self.backend, is_kept=True)

    def _cannot_underflow(self, x: Rows, y: Rows) -> bool:
        fit, reference = self.fit, self.reference
        if not (fit.has_plain_rows and fit.programs.repairs_underflow):
            return False
        if x.count < _MIN_ROWS_TO_CHECK_UNDERFLOW or y.count < _MIN_ROWS_TO_CHECK_UNDERFLOW:
            return False
        if fit.column_operands is not None and fit.column_operands.ndim > 2:  # x may lack their batch axes
            return False
        unchecked = [y] if x is y else [x, y]
        if reference.cannot_underflow:
            unchecked = [rows for rows in unchecked if rows is not reference.rows]
        if unchecked and self._has_tiny_terms(unchecked):
            return False
        reference.cannot_underflow |= y is reference.rows
        return True

    def _has_tiny_terms(self, blocks: list[Rows]) -> bool:
        watch = self.backend.nan_watch()
        for rows in blocks:
            watch.map_rows(self.fit.job(self.fit.programs.nan_if_tiny_terms, rows, rows, self.limits.unreported))
        return watch.saw_nan()

"""One call: rows measured against a plan's reference, whole or a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuprox._backends.base import Job, Limits, Rows, ensure_room, progress_bar, spans
from gpuprox._compiler.graph import Program
from gpuprox._pairwise.fitting import Plan
from gpuprox._pairwise.row_warnings import Notices
from gpuprox._types import Array

_FEWEST_ROWS_TO_SURVEY = 256  # against fewer, a pass over the rows is not small beside the job
_SMALLER_JOBS = "use knn or radius_neighbors, go through blocks, or pass a memory-mapped array as out"


class Query:
    """`x` is None for the reference against itself. Results are arrays of the engine, or of the host if streamed."""

    def __init__(self, plan: Plan, x: Array | None, limits: Limits, y_name: str = "Y") -> None:
        self.plan, self.engine, self.limits, self.y_name = plan, plan.engine, limits, y_name
        self.own, self.y = x is None, plan.reference
        self.x = self.y if x is None else x
        self.n, self.m, self.notices = self.x.shape[-2], self.y.shape[-2], Notices()
        self.firsts: dict[str, int] = {}  # where each argument starts, if it is a block of a larger one
        self.batch = batch_of(self.x, self.y)
        self.itemsize = 4 if plan.types.real == "float32" else 8
        self.whole = not (plan.route.streams or plan.is_streamed(self.x) or plan.is_streamed(self.y))

    def prepared(self, array: Array, argument: str, start: int = 0, stop: int | None = None) -> Rows:
        array = array if stop is None else array[..., start:stop, :]
        array = self.engine.upload(array) if self.plan.route.streams else array
        return self.plan.rows(array, argument, start + self.firsts.get(argument, 0), self.limits.quiet, self.notices)

    def held(self) -> Rows:
        if self.plan.held is None:
            self.plan.held = self.prepared(self.y, self.y_name)
        return self.plan.held

    def _piece_spans(self, array: Array) -> list[tuple[int, int]]:
        row_bytes = math.prod(self.batch) * (array.shape[-1] if self.plan.types.packed else 8 * self.plan.width)
        return spans(array.shape[-2], self.limits.memory / 8 / max(1, row_bytes)) or [(0, 0)]

    def pieces(self, array: Array, argument: str) -> Iterator[tuple[int, Rows]]:
        """Prepared rows and where they start: all at once, unless they are streamed."""
        if not self.plan.is_streamed(array):
            yield 0, self.held() if array is self.y else self.prepared(array, argument)
            return
        ranges = self._piece_spans(array)
        parts = (array[..., start:stop, :] for start, stop in ranges)
        for (start, _), part in zip(ranges, self.engine.uploads(parts) if self.plan.route.streams else parts):
            yield start, self.plan.rows(part, argument, start, self.limits.quiet, self.notices)

    def x_pieces(self) -> Iterator[tuple[int, Rows]]:
        return self.pieces(self.x, self.y_name if self.own else "X")

    def jobs(self, program: Program, x: Rows) -> Iterator[tuple[int, Job]]:
        for start, y in self.pieces(self.y, self.y_name):
            yield start, self.job(program, x, y)

    def job(self, program: Program, x: Rows, y: Rows) -> Job:
        job = self.plan.job(program, x, y, self.limits)
        if (
            min(x.count, y.count) >= _FEWEST_ROWS_TO_SURVEY
            and self.plan.measure.rescale
            and self._cannot_underflow(job)
        ):
            # A total of 0 then means equal rows, which need no second look.
            job = job._replace(scalars=(job.scalars[0], float(np.finfo(program.real).tiny), *job.scalars[2:]))
        return job

    def _cannot_underflow(self, job: Job) -> bool:
        if not self.plan.is_surveyable:
            return False
        survey = job._replace(program=self.plan.formula.least_term, limits=self.limits.quiet)
        sides = [job.x] if job.x is job.y else [job.x, job.y]
        notes = (self.engine.rows(survey._replace(x=rows, y=rows)).notes for rows in sides)
        return all(bool(self.engine.xp.all(note <= -float(np.finfo(job.program.real).tiny))) for note in notes)

    @contextmanager
    def running(self, pairs: int) -> Iterator[None]:
        with self.scope(), progress_bar(self.limits, math.prod(self.batch) * pairs) as self.limits:
            yield
        self.notices.give()

    def home(self, array: Array) -> Array:
        return self.engine.download(array) if self.plan.route.streams else array

    def scope(self) -> Any:
        return self.engine.scope(self.limits.threads)

    def leave(self, array: Array) -> Array:
        return self.plan.route.leave(array)

    def entered_out(self, out: Array, shape: tuple[int, ...]) -> Array:
        if tuple(out.shape) != shape:
            raise ValueError(f"out must have shape {shape}, got {tuple(out.shape)}")
        out = self.plan.route.enter(out)
        if hasattr(out, "flags"):  # kernels will write to its memory
            xp = np if isinstance(out, np.ndarray) else self.engine.xp
            if not out.flags.c_contiguous:
                raise ValueError("out must be contiguous, in C order")
            if any(xp.may_share_memory(out, rows) for rows in (self.x, self.y) if hasattr(rows, "flags")):
                raise ValueError("out must not share memory with the input")
        return out

    def _result(self, shape: tuple[int, ...], out: Array | None) -> Array | None:
        """Check the room for a result. One that is filled in pieces is made here."""
        size = math.prod(shape) * self.itemsize
        if out is None:
            ensure_room(None if self.plan.route.streams else self.engine, size, shape, _SMALLER_JOBS)
        elif tuple(out.shape) != shape:
            out = out.reshape(shape) if hasattr(out, "flags") else self.engine.xp.reshape(out, shape, copy=False)
        return np.empty(shape, self.plan.types.real) if out is None and not self.whole else out

    def _program(self, similarity: bool) -> Program:
        return self.plan.formula.similarity if similarity else self.plan.formula.distance

    def _matrix(self, job: Job, similarity: bool, offset: int, out: Array | None = None) -> Array:
        """`offset` is the number of the first row less that of the first column."""
        block = self.engine.matrix(job, out)
        if self.own and "gaps" in self.plan.measure.accepts and self.plan.formula.form.omit:
            # A row equals itself, even when it has no attribute to compare.
            block = self.engine.with_diagonal(block, offset, float(similarity))
            if out is not None and block is not out:
                out[...] = block
        return block

    def matrix(self, similarity: bool = False, out: Array | None = None) -> Array:
        out, program = self._result((*self.batch, self.n, self.m), out), self._program(similarity)
        with self.running(self.n * self.m):
            if self.whole:
                y = self.held()
                x = y if self.x is self.y else self.prepared(self.x, "X")
                return self._matrix(self.job(program, x, y), similarity, 0, out)
            assert out is not None
            for rows, columns, job in self._block_jobs(program, self.plan.route.streams):
                place, offset = out[..., rows, columns], rows.start - columns.start
                if self.plan.route.streams:
                    place[...] = self.home(self._matrix(job, similarity, offset))
                else:
                    self._matrix(job, similarity, offset, place)
            return out

    def _block_jobs(self, program: Program, bounded: bool) -> Iterator[tuple[slice, slice, Job]]:
        """Jobs that cover the matrix. If `bounded`, each result takes at most a quarter of `memory`."""
        room = self.limits.memory / 4 / self.itemsize / max(1, math.prod(self.batch)) if bounded else 2**62
        for i, x in self.x_pieces():
            for j, job in self.jobs(program, x):
                breadth = max(1, min(job.y.count, room // min(max(1, x.count), 256, math.isqrt(int(room)) + 1)))
                for top, bottom in spans(x.count, room / breadth):
                    for left, right in spans(job.y.count, breadth):
                        mirrored = job.mirrored and (top, bottom) == (left, right)
                        part = job._replace(x=x(top, bottom), y=job.y(left, right), mirrored=mirrored)
                        yield slice(i + top, i + bottom), slice(j + left, j + right), part

    def blocks(self) -> Iterator[tuple[slice, slice, Array]]:
        with progress_bar(self.limits, math.prod(self.batch) * self.n * self.m) as self.limits:
            jobs = self._block_jobs(self._program(False), True)
            while True:
                with self.scope():  # not held while the caller's own code runs
                    if (step := next(jobs, None)) is None:
                        break
                    rows, columns, job = step
                    block = self.home(self._matrix(job, False, rows.start - columns.start))
                yield rows, columns, block
        self.notices.give()

    def condensed(self, out: Array | None = None) -> Array:
        n = self.n
        out = self._result((*self.batch, n * (n - 1) // 2), out)
        with self.running(n * (n - 1) // 2):
            if self.whole:
                return self.engine.condensed(self.job(self._program(False), self.held(), self.held()), out)
            assert out is not None
            for rows, columns, job in self._block_jobs(self._program(False), True):
                if rows.start < columns.stop - 1:
                    block = self.home(self.engine.matrix(job))
                    for i in range(rows.start, min(rows.stop, columns.stop - 1)):
                        first, base = max(i + 1, columns.start), i * (2 * n - i - 1) // 2 - i - 1
                        line = block[..., i - rows.start, first - columns.start :]
                        out[..., base + first : base + columns.stop] = line
            return out

    def paired(self, out: Array | None = None) -> Array:
        if self.n != self.m and 1 not in (self.n, self.m):
            raise ValueError(f"X and Y must have as many rows as each other, or one, got {self.n} and {self.m}")
        count = self.m if self.n == 1 else self.n
        out = self._result((*self.batch, count), out)
        with self.running(count):
            ranges = [(0, count)] if self.whole else self._piece_spans(self.y if self.n == 1 else self.x)
            result = self.engine.joined((self._paired(*span) for span in ranges), count, -1, out)
        return result

    def _paired(self, start: int, stop: int) -> Array:
        x, y = (
            self.prepared(array, name, *((start, stop) if array.shape[-2] > 1 and not self.whole else ()))
            for array, name in ((self.x, "X"), (self.y, "Y"))
        )
        job = self.plan.job(self._program(False), x, y, self.limits)
        if x.count == y.count:
            return self.home(self.engine.pairs(job))
        return self.home(self.engine.xp.reshape(self.engine.matrix(job), (*self.batch, stop - start)))

    def from_origin(self) -> Array:
        """The distance of each prepared row from zero."""
        xp, out = self.engine.xp, self._result((*self.batch, self.n), None)

        def norms(x: Rows) -> Array:
            origin = xp.zeros((1, self.plan.width), dtype=x.values.dtype, device=self.engine.device)
            return self.home(self.engine.matrix(self.job(self._program(False), x, Rows(origin, origin[:, :1])))[..., 0])

        with self.running(self.n):
            return self.engine.joined((norms(x) for _, x in self.x_pieces()), self.n, -1, out)


def batch_of(x: Array, y: Array) -> tuple[Any, ...]:
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"X and Y must have the same number of columns, got shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if x.ndim == y.ndim == 2:
        return ()
    try:
        return np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of X and Y must broadcast, got shapes {tuple(x.shape)} and {tuple(y.shape)}"
        ) from None

"""Run jobs on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from gpuprox._backends.base import NO_SKIP, Csr, Found, Job, Limits, Rows, Tally, spans, spans_of_work
from gpuprox._backends.cuda import kernels, loops, namespace
from gpuprox._backends.cuda.device import Card, checked_number
from gpuprox._backends.portable.backend import Portable
from gpuprox._compiler.graph import SUM_BLOCK, term_cost
from gpuprox._compiler.loops import kinds_of
from gpuprox._types import Array

_LARGEST_GRID = 65535  # along its second and third axes
_LAUNCH_WORK = 2e12  # instructions: about a tenth of a second, so that Ctrl-C is seen
_LEAST_MIRRORED_COST = 128  # below this, scattered stores cost more than measuring again
_LONGEST_PLAIN_SUM = {"float32": SUM_BLOCK, "float64": 4096}
_MOST_WARPS = 8192
_FIRST_COLUMNS, _GROWTH = 512, 4


def _length(rows: Rows) -> float:
    """The attributes that a pair visits, or as many as would take as long."""
    return 64 * rows.values.data.size / rows.count if isinstance(rows.values, Csr) else rows.values.shape[-1]


def _carries(job: Job) -> bool:
    return job.x.values.shape[-1] > _LONGEST_PLAIN_SUM[job.program.real]


class Cuda(Portable):
    fused = True

    def __init__(self, card: Card) -> None:
        super().__init__(namespace, card.device)
        self.card, self.upload, self.download = card, card.upload, card.download

    def scope(self, threads: int | None = None) -> Any:
        return self.card.scope()

    def free_bytes(self) -> float:
        return self.card.free_bytes()

    def uploads(self, pieces: Iterable[Array]) -> Iterable[Array]:
        return self.card.uploads(pieces)

    def dense(self, array: Array, word: str) -> Array:
        array = self.xp.ascontiguousarray(array, dtype=word)
        if array.data.ptr % array.itemsize:  # as for packed bytes, viewed as words
            return array.view("uint8").copy().view(word)
        return array

    def _kernel(self, job: Job, sink: int) -> tuple[kernels.Kernel, list[Array]]:
        """The kernel for a job, and its first arguments."""
        if isinstance(job.x.values, Csr):
            arrays = [
                array for rows in (job.x.values, job.y.values) for array in (rows.data, rows.columns, rows.starts)
            ]
            return kernels.merging(job.program, sink), arrays
        return kernels.tiled(job.program, sink, _carries(job)), self._dense_rows(job)

    def _dense_rows(self, job: Job) -> list[Array]:
        x, y = job.x.contiguous(self.xp), job.y.contiguous(self.xp)
        return [x.values, y.values, x.notes, y.notes]

    def _shared_operands(self, job: Job) -> tuple[Array, Array]:
        """The scalars, and for each batch of the result those of x and y, the start of its columns, and itself."""
        with np.errstate(over="ignore"):
            scalars = np.array([*job.scalars, 0], job.program.real)
        column_size = 0 if job.columns is None else math.prod(job.columns.shape[-2:])
        owners = np.column_stack([job.owners() * [1, 1, column_size], np.arange(math.prod(job.batch))])
        return self.upload(scalars), self.upload(owners)

    def _run_list(self, job: Job, kernel: kernels.Kernel, out: Array, count: int, i: Array, j: Array) -> Array:
        """A kernel over `count` pairs or rows in each batch."""
        total = count * math.prod(job.batch)
        if total:
            scalars, owners = self._shared_operands(job)
            arrays = [*self._dense_rows(job), job.columns, scalars, owners, out, i, j]
            sizes = [job.x.count, job.y.count, job.x.values.shape[-1], count, total]
            arguments = [*(0 if array is None else array for array in arrays), *sizes]
            self.card.launch(kernel.source, (-(-total // kernel.rows), 1, 1), kernels.THREADS, arguments)
        return out

    def _run(self, job: Job, sink: int, out: Array, special: int, found: Array = None, bounds: Array = None) -> None:
        n, m, width, batches = job.x.count, job.y.count, job.x.values.shape[-1], math.prod(job.batch)
        if not n * m * batches:
            return
        kernel, rows = self._kernel(job, sink)
        scalars, owners = self._shared_operands(job)
        tiles = _LAUNCH_WORK / (kernel.rows * m * (_length(job.y) * term_cost(job.program.outputs) + 1))
        row_spans = spans(n, kernel.rows * max(1, int(min(tiles, _LARGEST_GRID))))
        batch_spans = spans(batches, min(tiles * kernel.rows / max(n, kernel.rows), _LARGEST_GRID))
        for first, last in batch_spans:
            for top, bottom in row_spans:
                arrays = [*rows, job.columns, scalars, owners[first:last], out, found, bounds]
                grid = -(-m // kernel.columns), -(-(bottom - top) // kernel.rows), last - first
                arguments = [*(scalars if array is None else array for array in arrays), n, m, width, top, special]
                self.card.launch(kernel.source, grid, kernels.THREADS, arguments)
                if len(row_spans) * len(batch_spans) > 1 or job.limits.advance:
                    self.card.wait()
                if job.limits.advance:
                    job.limits.advance((last - first) * (bottom - top) * m)

    def _empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.xp.empty(shape, dtype=dtype, device=self.device)

    def matrix(self, job: Job, out: Array | None = None) -> Array:
        out = self._empty((*job.batch, job.x.count, job.y.count), job.program.real) if out is None else out
        cost = job.x.values.shape[-1] * term_cost(job.program.outputs)
        self._run(job, kernels.MATRIX, out, int(job.mirrored and cost >= _LEAST_MIRRORED_COST))
        return out

    def condensed(self, job: Job, out: Array | None = None) -> Array:
        n = job.x.count
        out = self._empty((*job.batch, n * (n - 1) // 2), job.program.real) if out is None else out
        self._run(job, kernels.CONDENSED, out, 0)
        return out

    def pairs(self, job: Job, i: Array | None = None, j: Array | None = None) -> Array:
        if not isinstance(job.x.values, Csr):
            count = job.x.count if i is None else i.shape[0]
            kernel = kernels.listed(job.program, _carries(job), i is not None)
            return self._run_list(job, kernel, self._empty((*job.batch, count), job.program.real), count, i, j)
        out = self._empty((job.x.count,), job.program.real)
        self._run(job._replace(x=job.x(0, 1)), kernels.PAIRED, out, 0)
        return out

    def _listed_within(self, job: Job, bounds: Array, skip: int | None, room: int) -> tuple[int, Found]:
        """How many pairs are within the bounds, and a list of them that is whole if they are at most `room`."""
        found, values = self._empty((1 + room, 2), "int64"), self._empty((room,), job.program.real)
        found[0] = self.upload(np.array([0, room]))
        self._run(job, kernels.WITHIN, values, NO_SKIP if skip is None else skip, found, bounds)
        count = int(found[0, 0])
        return count, Found(found[1 : 1 + count, 0], found[1 : 1 + count, 1], values[:count])

    def within(self, job: Job, bounds: Array, skip: int | None, tally: Tally) -> Found:
        room = max(1, min(job.x.count * job.y.count, job.limits.memory // 64))
        count, found = self._listed_within(job, bounds, skip, room)
        tally.add(count)
        found = found if count <= room else self._listed_within(job, bounds, skip, count)[1]
        return Found(*(part.copy() for part in found))

    def nearest(self, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
        room = job.limits.memory // 128
        step = room / (2 * _GROWTH * k * max(1, math.prod(job.batch)))
        parts = [
            self._nearest(job._replace(x=job.x(start, stop), mirrored=False), k, None if skip is None else skip + start)
            for start, stop in spans(job.x.count, step) or [(0, 0)]
        ]
        return self.xp.concat([d for d, _ in parts], axis=-2), self.xp.concat([i for _, i in parts], axis=-2)

    def _nearest(self, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
        """Sort the first columns. Then list only what beats each row's k-th best, in ever larger ranges."""
        xp, done = self.xp, max(_FIRST_COLUMNS, _GROWTH * k)
        distances, indices = super().nearest(job._replace(y=job.y(0, done)), k, skip)
        count = distances.size // k
        rows, size = self.arange(count * k) // k, _GROWTH * done
        while count and done < job.y.count:
            worst = distances[..., -1].ravel()  # a later index must be strictly nearer
            bounds = xp.where(xp.isnan(worst), math.inf, xp.nextafter(worst, xp.full_like(worst, -math.inf)))
            part, room = job._replace(y=job.y(done, done + size)), 2 * _GROWTH * k * count + 1024
            total, new = self._listed_within(part, bounds, None if skip is None else skip - done, room)
            if total > room:  # the columns are ordered from far to near
                size = max(1, size * room // total // 2)
                continue
            lists = (rows, new.rows), (indices.ravel(), new.columns + done), (distances.ravel(), new.values)
            values, columns, starts = self.ordered(Found(*map(xp.concat, lists)), count, job.limits)
            best = (starts[:-1, None] + self.arange(k)).reshape(distances.shape)
            distances, indices, done, size = values[best], columns[best], done + size, _GROWTH * size
        return distances, indices

    def loop(
        self, body: Callable[..., None], jobs: np.ndarray, room: int, arguments: Sequence[Any], limits: Limits
    ) -> Array:
        """Run a body of `loops`, with a warp for each job at a time. The last column of `jobs` is its work."""
        source, table = loops.source(body, kinds_of(arguments)), self.upload(jobs)
        warps = max(1, min(len(jobs), _MOST_WARPS, limits.memory // (16 * room)))
        scratch = self.xp.zeros(warps * room, dtype="int64", device=self.device)
        stopped = self.xp.zeros(1, dtype="int64", device=self.device)
        for start, stop in spans_of_work(jobs[:, -1], _LAUNCH_WORK / 100):
            first = [table[start:stop], stop - start, scratch, room, stopped]
            self.card.launch(source, (min(warps, stop - start), 1, 1), loops.LANES, [*first, *arguments])
            self.card.wait()
        return scratch[:room]

    def rows(self, job: Job) -> Rows:
        gives_values = job.program.outputs[0].wide
        out = self._empty((*job.batch, job.x.count, job.x.values.shape[-1] if gives_values else 1), job.program.real)
        self._run_list(job, kernels.row_wise(job.program), out, job.x.count, None, None)
        return Rows(out) if gives_values else Rows(job.x.values, out)


@cache
def _engine(number: int) -> Cuda:
    return Cuda(Card(number))


def engine_on(number: int | None) -> Cuda:
    return _engine(checked_number(number))

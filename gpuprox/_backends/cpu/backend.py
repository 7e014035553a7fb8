"""Run jobs on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gpuprox._backends.base import NO_SKIP, Csr, Found, Job, Limits, Rows, Tally, spans, spans_of_work
from gpuprox._backends.cpu import helpers, kernels, sinks, target, threads
from gpuprox._backends.cpu.frame import Step
from gpuprox._backends.cpu.heaps import Heaps
from gpuprox._backends.cpu.launch import Launch, address, aligned, grid_tasks
from gpuprox._backends.cpu.lower import Across
from gpuprox._backends.cpu.schedule import MOST_WORK, step_work
from gpuprox._backends.cpu.sparse import SparseLaunch
from gpuprox._backends.cpu.threads import at_most
from gpuprox._backends.portable.backend import Portable
from gpuprox._compiler.loops import kinds_of
from gpuprox._pairwise import kd_tree as boxes
from gpuprox._pairwise import screening
from gpuprox._types import Array

_SMALL_ARRAY = 2**16  # numbers, for which NumPy is as quick
_LEAST_MIRRORED_COST = 96  # below this, measuring a pair again is quicker than copying it


def _launch(job: Job) -> Launch:
    return SparseLaunch(job) if type(job.x.values) is Csr else Launch(job)


class Cpu(Portable):
    fused = True

    def __init__(self) -> None:
        super().__init__(np, "cpu", on_host=True)

    def scope(self, threads: int | None = None) -> AbstractContextManager[Any]:
        return at_most(threads) if threads else nullcontext()

    def dense(self, array: Array, word: str) -> Array:
        if array.ndim == 2 and array.flags.f_contiguous and array.size > _SMALL_ARRAY and array.itemsize in (4, 8):
            array = self.transposed(array.T)
        if array.dtype == word and array.flags.c_contiguous:
            return array
        with np.errstate(over="ignore"):
            return array.astype(word, order="C")

    def transposed(self, array: Array) -> Array:
        """In C order. NumPy's own copy misses the cache at every element."""
        plain = array.ndim == 2 and array.itemsize in (4, 8) and array.strides[1] == array.itemsize
        if not plain or array.size <= _SMALL_ARRAY or array.strides[0] % array.itemsize or array.T.flags.c_contiguous:
            return np.ascontiguousarray(array.mT)
        (rows, columns), out = array.shape, np.empty(array.shape[::-1], array.dtype)
        run, stride = helpers.transposer(8 * array.itemsize, target.host()).run, array.strides[0] // array.itemsize

        def copy(_: int, block: tuple[int, ...]) -> None:
            top, bottom, left, right = block
            for j in range(left, right, 256):
                source, place = address(array[top:, j:]), address(out[j:, top:])
                run(source, None, place, bottom - top, bottom - top, min(256, right - j), stride, rows)

        height = max(256, 2**18 // min(columns, 1024) // 16 * 16)
        threads.run(copy, [[(*i, *j)] for j in spans(columns, 1024) for i in spans(rows, height)], Limits())
        return out

    def unsorted(self, values: Array, order: Array) -> Array:
        out = np.empty_like(values, order="C")
        starts = order.shape[-1] * np.arange(math.prod(order.shape[:-1])).reshape(*order.shape[:-1], 1)
        out.reshape(-1)[order + starts] = values
        return out

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], limits: Limits) -> Iterator[Any]:
        for start, stop in spans(len(items), 4 * threads.thread_count(limits)):
            results = dict.fromkeys(range(start, stop))
            threads.run(lambda _, k, into=results: into.update({k: function(items[k])}), [[k] for k in results], limits)  # type: ignore[misc]
            yield from results.values()

    def loop(
        self, body: Callable[..., None], jobs: np.ndarray, room: int, arguments: Sequence[Any], limits: Limits
    ) -> Array:
        """Run a body of `loops` over jobs whose last column is their work. Returns one thread's scratch."""
        from gpuprox._backends.cpu.loops import compiled

        run = compiled(body, kinds_of(arguments))
        given = [a if isinstance(a, int) else address(a) for a in arguments]
        spaces: dict[int, np.ndarray] = {}
        stopped = np.zeros(1, np.int64)

        def work(worker: int, span: tuple[int, int]) -> None:
            if worker not in spaces:
                spaces[worker] = aligned(8 * room)
            run(address(jobs[span[0] :]), span[1] - span[0], address(spaces[worker]), room, address(stopped), *given)

        count = min(threads.thread_count(limits), max(1, limits.memory // (8 * room)))
        steps = spans_of_work(jobs[:, -1], step_work(float(jobs[:, -1].sum()), count))
        interrupt = (lambda: stopped.fill(1)) if jobs[:, -1].max() > MOST_WORK else None
        threads.run(work, [[step] for step in steps], limits._replace(threads=count), interrupt)
        return spaces.popitem()[1][: 8 * room].view(np.int64)

    def matrix(self, job: Job, out: Array | None = None) -> Array:
        """`out` may have any strides but the last."""
        launch = _launch(job)
        if out is None:
            out = np.empty((*launch.batch, launch.n, launch.m), launch.real)
        if out.size:
            mirrored = job.mirrored and launch.cost >= _LEAST_MIRRORED_COST
            strides = out.strides[-2] // out.itemsize, out.strides[-3] // out.itemsize if launch.batch else 0
            launch.run(grid_tasks(launch.choose_grid(sinks.matrix), address(out), *strides, 0, mirrored))
        return out

    def condensed(self, job: Job, out: Array | None = None) -> Array:
        launch = _launch(job)
        if out is None:
            out = np.empty((*launch.batch, launch.n * (launch.n - 1) // 2), launch.real)
        if out.size:
            launch.run(grid_tasks(launch.choose_grid(sinks.condensed), address(out), 0, out.shape[-1]))
        return out

    def pairs(self, job: Job, i: Array | None = None, j: Array | None = None) -> Array:
        launch = _launch(job)
        count = launch.n if i is None else len(i)
        out = np.empty((*launch.batch, count), launch.real)
        kernel = kernels.pairs(job.program, launch.kind, launch.target)
        scratch = 2 * launch.lanes * launch.row_bytes if launch.kind is Across else 0
        launch.run_list(
            kernel, count, scratch, out=address(out), batch_stride=count, x_index=address(i), y_index=address(j)
        )
        return out

    def rows(self, job: Job, index: Array | None = None, into: Array | None = None) -> Rows:
        """Map the rows of x, or those listed, to new values and notes. `into` takes the values, in its own dtype."""
        return _launch(job).map_rows(index, into)

    def nearest(self, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
        if boxes.suits(job, k):
            return boxes.nearest(self, job, k, skip)
        shape = (*job.batch, job.x.count, k)
        heaps = Heaps(k * np.arange(math.prod(shape[:-1]) + 1), job.program.real)
        if screening.suits(job, k):
            screening.Screening(self, job, skip).nearest(heaps, k)
        else:
            self.offer(job, heaps, k, skip)
        distances, indices = heaps.in_order(job.limits)
        return distances.reshape(shape), indices.reshape(shape)

    def offer(self, job: Job, heaps: Heaps, k: int, skip: int | None, index: Array | None = None) -> None:
        """Offer the rows of y to the heaps: all, or those in an ascending list."""
        launch, tasks = _launch(job), []
        launch.m = launch.m if index is None else len(index)
        split = launch.choose_grid(sinks.nearest)
        others = [Heaps(heaps.starts, job.program.real) for _ in split.parts[1:]]  # no two threads share one
        for part, own in zip(split.parts, [heaps, *others]):
            fields = address(own.distances), k, 0, address(own.indices), 0, NO_SKIP if skip is None else skip
            tasks += grid_tasks(split._replace(parts=[part]), *fields, y_index=address(index))
        launch.run(tasks)
        for other in others:
            heaps.add(Found(np.arange(other.indices.size) // k, other.indices, other.distances))

    def within(self, job: Job, bounds: Array, skip: int | None, tally: Tally) -> Found:
        if screening.suits(job, 0):
            return screening.Screening(self, job, skip).within(bounds, tally)
        return self.listed_within(job, bounds, skip, tally)

    def listed_within(
        self, job: Job, bounds: Array, skip: int | None, tally: Tally, index: Array | None = None
    ) -> Found:
        launch, capacity = _launch(job), 2**12
        launch.m = launch.m if index is None else len(index)
        parts = [[np.empty(0, dtype) for dtype in (np.int64, np.int64, launch.real)]]

        def perform(call: Callable[[Step], None], step: Step) -> None:
            nonlocal capacity
            room, count = -1, capacity
            while count > room:
                room = count + 2 * launch.lanes
                places, values = np.empty(1 + 2 * room, np.int64), np.empty(room, launch.real)
                places[0] = 0
                call(step._replace(out=address(values), stride=room, second_out=address(places)))
                if (count := int(places[0])) > room:
                    tally.check(count)
            tally.add(count)
            capacity = max(capacity, count + count // 2)
            parts.append([part[:count].copy() for part in (places[1:], places[1 + room :], values)])

        if launch.n * launch.m:
            split, skip = launch.choose_grid(sinks.within), NO_SKIP if skip is None else skip
            capacity = max(capacity, min(job.limits.memory // 256, split.rows[0][1] * 256))
            launch.run(grid_tasks(split, bounds=address(bounds), skip=skip, y_index=address(index)), perform)
        return Found(*map(np.concatenate, zip(*parts)))

    def ordered(self, found: Found, count: int, limits: Limits) -> tuple[Array, Array, Array]:
        starts = np.cumulative_sum(np.bincount(found.rows, minlength=count), include_initial=True)
        heaps = Heaps(starts, found.values.dtype.name)
        heaps.add(found)
        return *heaps.in_order(limits), starts

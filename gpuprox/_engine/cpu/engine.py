"""Run jobs on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gpuprox._engine.cpu import kernels, sinks
from gpuprox._engine.cpu.frame import NO_SKIP, Step
from gpuprox._engine.cpu.heaps import Heaps
from gpuprox._engine.cpu.launch import Launch, address, grid_tasks
from gpuprox._engine.job import Found, Job, Limits, Rows, Tally, free_host_bytes
from gpuprox._types import Array

_LEAST_MIRRORED_COST = 96  # below this, measuring a pair again is quicker than copying it


class Cpu:
    """Every method takes rows in C order."""

    xp = np
    device = "cpu"
    packs_bits = True
    eager = True
    gradients = False
    launch = Launch

    def free_bytes(self) -> float:
        return free_host_bytes()

    def matrix(self, job: Job, out: Array | None = None) -> Array:
        """`out` may have any strides but the last."""
        launch = self.launch(job)
        if out is None:
            out = np.empty((*launch.batch, launch.n, launch.m), launch.real)
        if out.size:
            mirrored = job.mirrored and launch.cost >= _LEAST_MIRRORED_COST
            strides = out.strides[-2] // out.itemsize, out.strides[-3] // out.itemsize if launch.batch else 0
            launch.run(grid_tasks(launch.choose_grid(sinks.matrix), address(out), *strides, 0, mirrored))
        return out

    def condensed(self, job: Job, out: Array | None = None) -> Array:
        launch = self.launch(job)
        if out is None:
            out = np.empty((*launch.batch, launch.n * (launch.n - 1) // 2), launch.real)
        if out.size:
            launch.run(grid_tasks(launch.choose_grid(sinks.condensed), address(out), 0, out.shape[-1]))
        return out

    def pairs(self, job: Job, i: Array | None = None, j: Array | None = None) -> Array:
        """Row i[p] of x against row j[p] of y, for each p. With no list, p itself."""
        launch = self.launch(job)
        count = launch.n if i is None else len(i)
        out = np.empty((*launch.batch, count), launch.real)
        kernel = kernels.pairs(job.program, launch.along, launch.target)
        scratch = 0 if launch.along else 2 * launch.lanes * launch.row_bytes
        launch.run_list(kernel, count, scratch, out=address(out), batch_stride=count, x_index=address(i), y_index=address(j))
        return out

    def rows(self, job: Job, index: Array | None = None, into: Array | None = None) -> Rows:
        """Map the rows of x, or those listed, to new values and notes. `into` takes the values, in its own dtype."""
        launch, wide = self.launch(job), sum(output.wide for output in job.program.outputs)
        shape = (*launch.batch, launch.n if index is None else len(index))
        values = np.empty((*shape, launch.width * wide), launch.real) if into is None else into
        notes = np.empty((*shape, len(job.program.outputs) - wide), launch.real)
        kernel = kernels.rows(job.program, values.dtype.name, launch.target)
        places = {"out": address(values), "second_out": address(notes), "x_index": address(index)}
        launch.run_list(kernel, shape[-1], 0, stride=values.shape[-1], batch_stride=shape[-1], **places)
        return Rows(values, notes)

    def nearest(self, job: Job, k: int, skip: int | None) -> tuple[Array, Array]:
        """Each row's k nearest, in order. An empty place has the distance NaN."""
        launch = self.launch(job)
        split = launch.choose_grid(sinks.nearest)
        starts, tasks = k * np.arange(launch.batches * launch.n + 1), []
        heaps = [Heaps(starts, job.program.real) for _ in split.parts]
        for part, own in zip(split.parts, heaps):
            fields = address(own.distances), k, 0, address(own.indices), 0, NO_SKIP if skip is None else skip
            tasks += grid_tasks(split._replace(parts=[part]), *fields)
        launch.run(tasks)
        for other in heaps[1:]:
            heaps[0].add(Found(np.arange(other.indices.size) // k, other.indices, other.distances))
        distances, indices = heaps[0].in_order(job.limits)
        return distances.reshape(*launch.batch, launch.n, k), indices.reshape(*launch.batch, launch.n, k)

    def within(self, job: Job, bounds: Array, skip: int | None, tally: Tally) -> Found:
        """The pairs whose value is at most their row's bound, in no order."""
        launch, parts = self.launch(job), []
        capacity = 2**14

        def perform(call: Callable[[Step], None], step: Step) -> None:
            nonlocal capacity
            room, count = -1, capacity
            while count > room:
                room = count
                places, values = np.empty(1 + 2 * room, np.int64), np.empty(room, launch.real)
                places[0] = 0
                call(step._replace(out=address(values), stride=room, second_out=address(places)))
                if (count := int(places[0])) > room:
                    tally.check(count)
            tally.add(count)
            capacity = max(capacity, count + count // 2)
            parts.append([part[:count].copy() for part in (places[1:], places[1 + room :], values)])

        split = launch.choose_grid(sinks.within)
        launch.run(grid_tasks(split, bounds=address(bounds), skip=NO_SKIP if skip is None else skip), perform)
        return Found(*map(np.concatenate, zip(*parts)))

    def ordered(self, found: Found, count: int, most: int | None, limits: Limits) -> tuple[Array, Array, Array]:
        """The values and columns of each row's nearest `most`, in order, and where each row starts."""
        starts = np.cumulative_sum(np.bincount(found.rows, minlength=count).clip(max=most), include_initial=True)
        heaps = Heaps(starts, found.values.dtype.name)
        heaps.add(found)
        return *heaps.in_order(limits), starts

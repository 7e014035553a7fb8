"""Bind a job's arrays to a kernel, and run it on the threads."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import c_int64
from typing import Any

import numpy as np

from gpuprox._backends.base import Job, Rows
from gpuprox._backends.cpu import kernels, sinks, target, threads
from gpuprox._backends.cpu.frame import Step, pack_operands, pack_step
from gpuprox._backends.cpu.kernels import Tile
from gpuprox._backends.cpu.lower import Across, Along
from gpuprox._backends.cpu.schedule import LEAST_WORK, Split, split_grid, split_list
from gpuprox._compiler.graph import term_cost
from gpuprox._types import Array

_STRIP_BYTES = 384 * 1024  # well within the second-level cache
_WIDE_STRIP_BYTES = 2**22  # of rows that are read in place, from the last-level cache
WIDEST_PANEL = 4096  # wider rows would not leave one panel there
_FINISH_COST = 24
_ONE_BATCH = np.zeros(3, np.int64)


def address(array: Array | None) -> int:
    """The pointer that follows the object's header, as NumPy's C interface lays it out. `.ctypes` is far slower."""
    return 0 if array is None else c_int64.from_address(id(array) + object.__basicsize__).value


def aligned(size: int, zeroed: bool = True) -> np.ndarray:
    space = (np.zeros if zeroed else np.empty)(size + 64, np.uint8)
    return space[-address(space) % 64 :]


class Launch:
    """A job's operands as kernels read them, and the measures by which its work is split."""

    loops = kernels.Grid
    place: Any = staticmethod(address)

    def __init__(self, job: Job) -> None:
        self.batch, self.target, self.real = job.batch, target.host(), np.dtype(job.program.real)
        if self.batch:  # a range of rows is then not contiguous
            job = job._replace(x=job.x.contiguous(np), y=job.y.contiguous(np))
        x, y = job.x, job.y
        self.batches, self.n, self.m, self.width = math.prod(self.batch), x.count, y.count, x.values.shape[-1]
        self.lanes = self.target.vector_bytes // max(self.real.itemsize, x.values.itemsize)
        self.kind: Any = Along if self.width > WIDEST_PANEL else Across
        self.cost: float = self.width * term_cost(job.program.outputs)
        self.pair_work = (self.cost + _FINISH_COST) / self.lanes
        self.row_bytes = self.width * x.values.itemsize + max(x.note_count, y.note_count) * self.real.itemsize
        self.bind(job)

    def bind(self, job: Job) -> None:
        self.job, self.owners, columns = job, job.owners() if self.batch else _ONE_BATCH, job.columns
        x = self.place(job.x.values), address(job.x.notes), job.x.note_count, job.x.count
        y = self.place(job.y.values), address(job.y.notes), job.y.note_count, job.y.count
        shared = address(columns), 0 if columns is None else columns.shape[-2], address(self.owners)
        self.operands = pack_operands((*x, *y, self.width, *shared), job.scalars)

    def choose_tile(self) -> Tile:
        """Also sets the size of a strip, and of the scratch space that holds it."""
        tile, lanes = kernels.largest_tile(self.job.program, self.target), self.lanes if self.kind is Across else 1
        if self.batches * self.n * self.m * self.pair_work > LEAST_WORK / 16:  # else a second kernel cannot pay
            if self.n < min(tile.rows, 3):
                tile = Tile(1, tile.cells)
            elif self.m <= lanes:
                tile = Tile(tile.rows, 1)
        unit, room = tile.cells * lanes, _STRIP_BYTES if tile.rows > 1 else _STRIP_BYTES // 16
        room = min(room, self.job.limits.memory // 8) if self.kind is Across else _WIDE_STRIP_BYTES
        self.strip = unit * max(1, min(room // (unit * self.row_bytes), -(-self.m // unit)))
        self.scratch_bytes = self.strip * self.row_bytes if self.kind is Across else 0
        return tile

    def choose_grid(self, sink: sinks.Sink) -> Split:
        """Compile the kernel whose tile suits the shape, and split the work for it."""
        tile = self.choose_tile()
        self.kernel = kernels.grid(self.loops, self.job.program, sink, tile, self.kind, self.target)
        unit_rows, unit = kernels.BAND if self.job.mirrored else tile.rows, tile.cells * self.lanes
        return split_grid(
            self.batches, self.n, self.m, self.pair_work, unit_rows, unit, threads.thread_count(self.job.limits)
        )

    def run(
        self, tasks: list[list[Step]], perform: Callable[[Callable[[Step], None], Step], None] | None = None
    ) -> None:
        """Run each step with its thread's scratch space, directly or through `perform(call, step)`."""
        spaces: dict[int, np.ndarray] = {}

        def work(worker: int, step: Step) -> int:
            if worker not in spaces:
                spaces[worker] = aligned(self.scratch_bytes, self.kind.sparse)

            def call(step: Step) -> None:
                self.kernel.run(self.operands, pack_step(*step[:-2], address(spaces[worker]), self.strip))

            perform(call, step) if perform else call(step)
            return (step.b1 - step.b0) * (step.i1 - step.i0) * max(1, step.j1 - step.j0)

        limits = self.job.limits
        if self.scratch_bytes * len(tasks) > limits.memory:
            limits = limits._replace(
                threads=min(threads.thread_count(limits), limits.memory // self.scratch_bytes or 1)
            )
        threads.run(work, tasks, limits)

    def map_rows(self, index: Array | None = None, into: Array | None = None) -> Rows:
        program = self.job.program
        wide = sum(output.wide for output in program.outputs)
        shape = (*self.batch, self.n if index is None else len(index))
        values = np.empty((*shape, self.width * wide), self.real) if into is None else into
        notes = np.empty((*shape, len(program.outputs) - wide), self.real)
        kind: Any = self.kind if self.kind.sparse else Along
        stored = program.real if into is None else into.dtype.name
        kernel = kernels.rows(program, stored, kind, self.target)
        places = {"out": address(values), "second_out": address(notes), "x_index": address(index)}
        self.run_list(kernel, shape[-1], 0, stride=values.shape[-1], batch_stride=shape[-1], **places)
        return Rows(values, notes)

    def run_list(self, kernel: target.Compiled, count: int, scratch_bytes: int, **fields: int) -> None:
        self.kernel, self.strip, self.scratch_bytes = kernel, 0, scratch_bytes
        steps = split_list(self.batches, count, 8 * self.pair_work + 32, threads.thread_count(self.job.limits))
        self.run([[Step(*ranges, **fields)] for ranges in steps])


def grid_tasks(split: Split, *fields: int, **named: Any) -> list[list[Step]]:
    return [
        [Step(*b, *i, *j, *fields, **named) for j in part]
        for b in split.batches
        for i in split.rows
        for part in split.parts
    ]

"""Kernels for sparse rows. Merging two rows is always exact; most pairs need only the columns that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Csr, Job, Rows
from gpuprox._backends.cpu.ir import Pointer, Value, Variable
from gpuprox._backends.cpu.kernels import Grid, Tile
from gpuprox._backends.cpu.launch import Launch, address
from gpuprox._backends.cpu.lower import Across, Cell, Reader, Total
from gpuprox._compiler.graph import (
    SUM_BLOCK,
    Program,
    X,
    stages,
    term_cost,
)
from gpuprox._compiler.sparse import rewriting_of
from gpuprox._types import Array

_MERGE_COST = 24  # vector instructions that would take as long as one step of a merge
_FEWEST_SCATTERED = 4  # rows of x that pay for spreading y out


class Merge(Across):
    """One pair at a time, over the columns that either row stores."""

    sparse, lanes = True, 1

    def __init__(self, code: Any, program: Program, vector: int, *operands: Any) -> None:
        super().__init__(code, program, 1, *operands)

    def attributes(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[tuple[Reader, Value | None]]:
        code, rows = self.code, {"x": cells[0].x, "y": cells[0].y}
        places = {side: Variable(row.start) for side, row in rows.items()}
        steps = Variable(code.index(0))
        with code.repeat(lambda: (places["x"].get() < rows["x"].stop) | (places["y"].get() < rows["y"].stop)):
            # A row that has ended reads the matrix's first entry in vain, which is quicker than a branch.
            safe = {side: (places[side].get() < row.stop).select(places[side].get(), 0) for side, row in rows.items()}
            ahead = {
                side: (places[side].get() < row.stop).select(row.columns[safe[side]], self.width)
                for side, row in rows.items()
            }
            k = ahead["x"].at_most(ahead["y"])
            values = {side: (ahead[side] == k).select(row.data[safe[side]], 0) for side, row in rows.items()}
            yield (
                (lambda leaf, _: values[leaf.op] if leaf.op in values else self.columns[leaf.value * self.width + k]),
                None,
            )
            for side, place in places.items():
                place.set(place.get() + (ahead[side] == k).to("i64"))
            steps.set(steps.get() + 1)
            with code.when(steps.get() & (SUM_BLOCK - 1) == 0, rare=True):
                for total in totals:
                    total.carry()


class Spread(NamedTuple):
    """Rows of y as a dense panel of the columns that they store. Other columns map to its first line, of zeros."""

    lines: Pointer  # the line of each column
    values: Pointer
    notes: Pointer
    stride: int
    lanes: int

    def at(self, column: Value) -> Value:
        return (self.values + self.lines[column].to("i64") * self.stride).load(self.lanes)

    def note(self, k: int) -> Value:
        return (self.notes + k * self.stride).load(self.lanes)


class Scatter(Across):
    """Each lane is another row of y, and the loop is over what one row of x stores."""

    sparse = True

    def attributes(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[tuple[Reader, Value | None]]:
        x = cells[0].x
        for place in self.blocks(x.start, x.stop, 1, totals):
            dense = self.reader(x.columns[place])
            yield (lambda leaf, cell, dense=dense, place=place: x.data[place] if leaf is X else dense(leaf, cell)), None  # type: ignore[misc]


class ScatterGrid(Grid):
    """For a program of three outputs: a quick value, when to doubt it, and its repair."""

    def y_rows(self, j: Value, part: Any) -> Spread:
        frame = self.frame
        notes = frame.reals(frame.step.scratch)
        lines = Pointer((notes + self.columns * self.y.note_count).address, "i32")
        values = Pointer((lines + ((frame.job.width + 15) & -16)).address, frame.real)
        return Spread(lines, values + part * self.lanes, notes + part * self.lanes, self.columns, self.lanes)

    def _entries(self) -> Iterator[tuple[Value, Value, Value]]:
        for j in self.code.range(self.start, self.end):
            row = self.y.row(j)
            for place in self.code.range(row.start, row.stop):
                yield j - self.start, row.columns[place], row.data[place]

    def load_strip(self) -> None:
        code, panel, count = self.code, self.y_rows(self.start, 0), self.y.note_count
        used = Variable(code.constant("i32", 0))
        zeros = code.constant(self.frame.real, 0, self.columns)
        for lane, column, value in self._entries():
            with code.when(panel.lines[column] == 0):
                used.set(used.get() + 1)
                panel.lines[column] = used.get()
                (panel.values + used.get().to("i64") * self.columns).store(zeros)
            panel.values[panel.lines[column].to("i64") * self.columns + lane] = value
        notes = self.y.row(self.start).notes
        self.frame.transpose(notes, None, panel.notes, self.end - self.start, self.columns, count, count, self.columns)

    def release_strip(self) -> None:
        lines = self.y_rows(self.start, 0).lines
        for _, column, _ in self._entries():
            lines[column] = self.code.constant("i32", 0)

    def finished(self, cell: Cell, i: Value, j: Value) -> Value:
        (quick, doubt, repair), layout = self.frame.program.outputs, self.layout
        result, doubtful = Variable(layout.value(quick, cell)), layout.value(doubt, cell)
        with self.code.when(doubtful.any(), rare=True):
            merge = Merge(self.code, self.frame.program, 1, layout.width, layout.columns, layout.scalars)
            for lane in self.code.lanes_of(doubtful & self.code.first(self.end - j, self.lanes)):
                value = merge.value(repair.args[1], Cell(cell.x, self.y.row(j + lane), {}))
                result.set(result.get().with_lane(lane, value[0]))
        return result.get()


def _stored(rows: Csr) -> int:
    return int(rows.starts[-1] - rows.starts[0])


class SparseLaunch(Launch):
    def __init__(self, job: Job) -> None:
        self._places: list[np.ndarray] = []
        super().__init__(job)
        self.kind, self.cost = Merge, np.inf  # so that a symmetric matrix is always mirrored
        self.length = 1 + _stored(job.x.values) / max(1, self.n)
        passes = len(stages(job.program.outputs))
        self.pair_work = _MERGE_COST * passes * (self.length + _stored(job.y.values) / max(1, self.m))

    def place(self, values: Array) -> int:
        arrays = (
            array if array.size else np.zeros(1, np.int64) for array in (values.data, values.columns, values.starts)
        )
        self._places += [kept := list(arrays), np.array([address(array) for array in kept])]  # type: ignore[list-item]
        return address(self._places[-1])

    def choose_tile(self) -> Tile:
        job, rewriting = self.job, rewriting_of(self.job.program)
        quiet = job._replace(program=rewriting.note, limits=job.limits.quiet)
        x, y = (
            rows._replace(notes=SparseLaunch(quiet._replace(x=rows, y=rows)).map_rows().notes)
            for rows in (job.x, job.y)
        )
        job = job._replace(program=rewriting.exact, x=x, y=y)
        self.strip, self.scratch_bytes, tile = max(1, self.m), 0, Tile(1, 1)
        if rewriting.scattered and self.n >= _FEWEST_SCATTERED:
            job, tile = self._scattered(job, rewriting.scattered)
        self.bind(job)
        return tile

    def _scattered(self, job: Job, program: Program) -> tuple[Job, Tile]:
        if job.columns is None and self.width > 4 * (job.x.values.data.size + job.y.values.data.size):
            job = self._renumbered(job)
        starts = job.y.values.starts
        for cells in (4, 1):
            size = cells * self.lanes
            lines = min(self.width, int((starts[np.minimum(np.arange(self.m) + size, self.m)] - starts[:-1]).max()))
            room = size * self.real.itemsize * (1 + lines + job.y.note_count) + 4 * self.width + 64
            if room <= job.limits.memory / 4:
                self.loops, self.kind, self.strip, self.scratch_bytes = ScatterGrid, Scatter, size, room
                self.pair_work = (self.length * (2 + term_cost(program.outputs)) + 64) / self.lanes
                return job._replace(program=program), Tile(1, cells)
        return job, Tile(1, 1)

    def _renumbered(self, job: Job) -> Job:
        """Leave out the columns that no row stores."""
        used = np.union1d(job.x.values.columns, job.y.values.columns)
        self.width = max(1, len(used))
        x, y = (
            Rows(
                Csr(rows.values.data, np.searchsorted(used, rows.values.columns), rows.values.starts, self.width),
                rows.notes,
            )
            for rows in (job.x, job.y)
        )
        return job._replace(x=x, y=y)

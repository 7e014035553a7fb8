"""The three loops: over a grid of pairs, over a list of pairs, and over single rows."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from gpuprox._backends.cpu import sinks
from gpuprox._backends.cpu.frame import Frame
from gpuprox._backends.cpu.ir import KINDS, Value
from gpuprox._backends.cpu.lower import Across, Cell
from gpuprox._backends.cpu.target import Compiled, Target
from gpuprox._compiler.graph import Node, Program, narrow_inputs, stages, term_cost

# Rows that are mirrored together: whole tiles of any height, and whole cache lines.
BAND = 48


class Tile(NamedTuple):
    """Pairs whose totals stay in registers: `rows` of x by `cells` vectors of y."""

    rows: int
    cells: int


@lru_cache(maxsize=1024)
def largest_tile(program: Program, target: Target) -> Tile:
    totals = max((len(stage) for stage in stages(program.outputs)), default=1)
    cost = term_cost(program.outputs)
    # Three quarters of the registers hold totals. A long term needs them itself, and hides its loads anyway.
    room = target.registers * 3 // 4 // totals // (1 if cost < 7 * totals else 2 if cost < 25 else 4)
    shapes = [Tile(6, 4), Tile(4, 4), Tile(4, 3), Tile(4, 2), Tile(3, 2), Tile(2, 2), Tile(2, 1)]
    usable = shapes[3:] if target.registers == 16 else shapes
    return next((tile for tile in usable if tile.rows * tile.cells <= room), Tile(1, 1))


def _reduce_all(layout: Across, program: Program, cells: list[Cell]) -> None:
    for stage in stages(program.outputs):
        layout.reduce(stage, cells)


class Grid:
    """Every row of x against every row of y, a strip of y at a time so that it stays in the cache."""

    def __init__(self, frame: Frame, sink: sinks.Sink, tile: Tile) -> None:
        self.frame, self.sink, self.tile, self.code = frame, sink, tile, frame.code
        self.lanes = 1 if frame.along else frame.vector
        self.columns = tile.cells * self.lanes

    def write(self) -> Compiled:
        code, step = self.code, self.frame.step
        upper = (step.mirrored != 0) | (self.sink is sinks.condensed)
        for batch in self.frame.batches():
            self.batch, self.x, self.y, self.layout = batch
            for self.start in code.range(step.j0, step.j1, step.strip):
                self.end = (self.start + step.strip).at_most(step.j1)
                self.load_strip()
                for band in code.range(step.i0, upper.select(step.i1.at_most(self.end), step.i1), BAND):
                    band_end = (band + BAND).at_most(step.i1)
                    skipped = upper.select((band - self.start).at_least(0) // self.columns * self.columns, 0)
                    for i in code.range(band, band_end, self.tile.rows):
                        for j in code.range(self.start + skipped, self.end, self.columns):
                            self.run_tile(i, band_end, j)
                    if self.sink is sinks.matrix:
                        self.mirror(band, band_end)
                self.release_strip()
        return Compiled(code, self.frame.target)

    def load_strip(self) -> None:
        if not self.frame.along:
            for j in self.code.range(self.start, self.end, self.columns):
                self.frame.fill(
                    self.frame.panel(self.y, j - self.start, self.columns), self.y, j, self.end, self.frame.step.y_index
                )

    def release_strip(self) -> None:
        pass

    def finished(self, cell: Cell, i: Value, j: Value) -> Value:
        return self.layout.value(self.frame.program.outputs[0], cell).to(self.frame.real)

    def y_rows(self, j: Value, part: Any) -> Any:
        if self.frame.along:
            return self.y.row((j + part).at_most(self.end - 1))
        return self.frame.panel(self.y, j - self.start, self.columns, part)

    def run_tile(self, i: Value, i_end: Value, j: Value) -> None:
        """Reduce in registers, with the last row standing in for any past the edge. Then finish in a loop."""
        code, program, (height, breadth) = self.code, self.frame.program, self.tile
        xs = [self.x.row((i + r).at_most(i_end - 1)) for r in range(height)]
        ys = [self.y_rows(j, part) for part in range(breadth)]
        cells = [Cell(x, y, {}) for x in xs for y in ys]
        _reduce_all(self.layout, program, cells)
        stash = {n: code.array(self.frame.real, len(cells) * self.lanes) for s in stages(program.outputs) for n in s}
        for place, cell in enumerate(cells):
            for n, array in stash.items():
                (array + place * self.lanes).store(cell.known[n])
        for r in code.range(0, (i_end - i).at_most(height)):
            take, x = self.sink(self.frame, self.batch, i + r), self.x.row(i + r)

            def cell_at(part: Any, r: Value = r, x: Any = x) -> Cell:
                known = {n: (array + (r * breadth + part) * self.lanes).load(self.lanes) for n, array in stash.items()}
                return Cell(x, self.y_rows(j, part), known)

            with self.worth_finishing(i + r, cell_at):
                for part in code.range(0, ((self.end - j + self.lanes - 1) // self.lanes).at_most(breadth)):
                    column = j + part * self.lanes
                    take(column, self.end, self.finished(cell_at(part), i + r, column))

    def worth_finishing(self, i: Value, cell_at: Callable[[int], Cell]) -> AbstractContextManager[None]:
        """In a search, one quick test dismisses most rows of a tile."""
        outputs = self.frame.program.outputs
        if self.sink not in sinks.BOUNDS or self.frame.along or len(outputs) > 1:
            return nullcontext()
        bound = sinks.BOUNDS[self.sink](self.frame, self.batch, i)
        flags = (self.may_be_within(outputs[0], bound, cell_at(part)) for part in range(self.tile.cells))
        return self.code.when(reduce(operator.or_, flags).any(), rare=True)

    def may_be_within(self, n: Node, bound: Value, cell: Cell) -> Value:
        if n.op == "repair":
            return self.layout.value(n.args[0], cell) | self.may_be_within(n.args[2], bound, cell)
        if n.op == "sqrt":  # several squares share a root
            return self.may_be_within(n.args[0], bound * bound * (1 + 1e-6) + 1e-37, cell)
        return self.layout.value(n, cell).to(self.frame.real) <= bound

    def mirror(self, band: Value, band_end: Value) -> None:
        step, first = self.frame.step, self.start.at_least(band_end)
        with self.code.when((step.mirrored != 0) & (first < self.end)):
            out, rows = self.frame.reals(step.out) + self.batch * step.batch_stride, band_end - band
            source, image = out + (band * step.stride + first), out + (first * step.stride + band)
            self.frame.transpose(source, None, image, rows, rows, self.end - first, step.stride, step.stride)


@lru_cache(maxsize=1024)
def grid(
    loops: type[Grid], program: Program, sink: sinks.Sink, tile: Tile, kind: type[Across], target: Target
) -> Compiled:
    return loops(Frame(program, kind, target), sink, tile).write()


@lru_cache(maxsize=1024)
def pairs(program: Program, kind: type[Across], target: Target) -> Compiled:
    """Listed rows of x against listed rows of y, with the very arithmetic of `grid`."""
    frame = Frame(program, kind, target)
    step = frame.step
    for batch, x, y, layout in frame.batches():
        take = sinks.matrix(frame, batch, frame.code.index(0))
        for p in frame.code.range(step.i0, step.i1, layout.lanes):
            if frame.along:
                cell = Cell(x.row(frame.listed(step.x_index, p)), y.row(frame.listed(step.y_index, p)), {})
            else:
                cell = Cell(frame.panel(x, 0, frame.vector), frame.panel(y, frame.vector, frame.vector), {})
                frame.fill(cell.x, x, p, step.i1, step.x_index)
                frame.fill(cell.y, y, p, step.i1, step.y_index)
            _reduce_all(layout, program, [cell])
            take(p, step.i1, layout.value(program.outputs[0], cell).to(frame.real))
    return Compiled(frame.code, target)


@lru_cache(maxsize=1024)
def rows(program: Program, stored: str, kind: type[Across], target: Target) -> Compiled:
    """Map each row of x. An output per attribute goes to `out` in the dtype `stored`; the others are notes."""
    frame = Frame(program, kind, target)
    code, step = frame.code, frame.step
    wide, notes = ([n for n in program.outputs if n.wide == is_wide] for is_wide in (True, False))
    for batch, x, _, layout in frame.batches():
        for i in code.range(step.i0, step.i1):
            row, place = x.row(frame.listed(step.x_index, i)), batch * step.batch_stride + i
            cell = Cell(row, row, {})
            _reduce_all(layout, program, [cell])
            for k, note in enumerate(notes):
                (frame.reals(step.second_out) + (place * len(notes) + k)).store(layout.value(note, cell))
            for output in wide:
                given = {n: layout.value(n, cell).spread(layout.vector) for n in narrow_inputs(wide)}
                out = code.pointer(step.out, KINDS[stored]) + place * step.stride
                for k, read, mask in layout.vectors():
                    (out + k).store(layout.value(output, cell._replace(known=dict(given)), read).to(out.kind), mask)
    return Compiled(code, frame.target)

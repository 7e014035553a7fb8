"""The two kernels of a fold, which keep the order that `segments.py` describes.

Both measure tiles as `AllPairs` does. The transformed distances of a run wait in a buffer in the first-level cache,
and are then folded with the state in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuprox._backends.cpu.builder import Batch, KernelBuilder
from gpuprox._backends.cpu.ir import Pointer, Value, Variable
from gpuprox._backends.cpu.kernels import AllPairs, Tile
from gpuprox._backends.cpu.lower import Cell, Layout
from gpuprox._backends.cpu.sinks import Sink
from gpuprox._backends.cpu.sparse import ScatteredPairs
from gpuprox._compiler.folds import TERM, TracedFold
from gpuprox._compiler.graph import Node, on_fast_path, rewrite, with_args

State = Sequence[Value]

_PREFETCHED_BYTES = (0, 64, 128)  # the first lines of the cache that a row takes


class FoldArguments(NamedTuple):
    """What a step's `fold` points at. Its `out` has the shape (parts of the state, batch, slot, column, query)."""

    order: Any
    values: Any
    columns: Any
    run_rows: Any
    segments: Any
    segments_of_runs: Any
    part_stride: Any


@dataclass(frozen=True)
class FoldSink(Sink):
    """All that a fold's kernel depends on, beside its program."""

    fold: TracedFold
    has_values: bool
    is_self_join: bool


@dataclass(frozen=True)
class _Buffer(Sink):
    """Holds the values from row `top` of x and row `left` of y on."""

    start: Pointer
    width: int
    top: Value
    left: Value

    def at(self, i: Value, j: Value) -> Pointer:
        return self.start + ((i - self.top) * self.width + (j - self.left))

    def store(self, kernel: KernelBuilder, batch: Batch, i: Value, j: Value, j_stop: Value, values: Value) -> None:
        self.at(i, j).store(values)


def _without_repairs(root: Node) -> tuple[Node, list[Node]]:
    """The fast path of a pair's value, and the conditions on which that is not enough."""
    conditions = []

    def rule(old: Node, args: list[Node]) -> Node:
        if old.op != "repair":
            return with_args(old, args)
        needs_fallback, _, fast_path = args
        conditions.append(needs_fallback)
        return fast_path

    return rewrite(root, rule, lambda n: () if n.is_reduction else on_fast_path(n)), conditions


class _Folding(AllPairs):
    """The steps that both kernels take."""

    def __init__(self, kernel: KernelBuilder, sink: FoldSink, tile: Tile) -> None:
        super().__init__(kernel, sink, tile)
        self.fold = sink.fold
        self.has_values = sink.has_values
        self.is_self_join = sink.is_self_join
        table = kernel.integers(kernel.step.fold)
        self.arguments = FoldArguments(*(table[k] for k in range(len(FoldArguments._fields))))
        self.lanes = self.pairs_per_cell

    def buffer(self, top: Value, left: Value, height: int, width: int) -> _Buffer:
        return _Buffer(self.code.array(self.kernel.compute_type, height * width), width, top, left)

    def measure_tile(self, i: Value, x_stop: Value, j: Value, buffer: _Buffer) -> None:
        self.sink = buffer
        totals = self._reduce_tile(i, x_stop, j)
        # With no totals, as on a sphere, a repair is another formula and is taken too often to finish twice.
        if self.kernel.layout_type is not Layout or not totals:
            self._finish_tile(i, x_stop, j, totals)
            return
        with self.code.when(self._finish_without_repairs(i, x_stop, j, totals, buffer), rare=True):
            self._finish_tile(i, x_stop, j, totals)

    def _finish_without_repairs(
        self, i: Value, x_stop: Value, j: Value, totals: dict[Node, Pointer], buffer: _Buffer
    ) -> Value:
        """With no branch, a row's vectors overlap. Gives whether any pair needs a fallback."""
        layout = self.batch.layout
        fast_path, conditions = _without_repairs(self.kernel.program.outputs[0])
        fallbacks = Variable(self.code.index(0))
        for r in self.code.range(0, (x_stop - i).at_most(self.tile.rows)):
            for vector in range(self.tile.vectors):
                place = (r * self.tile.vectors + vector) * self.lanes
                known = {reduction: (array + place).load(self.lanes) for reduction, array in totals.items()}
                cell = Cell(self.batch.x.row(i + r), self.y_rows(j, vector), known)
                buffer.at(i + r, j + vector * self.lanes).store(layout.value(fast_path, cell).to(layout.compute_type))
                for condition in conditions:
                    fallbacks.set(fallbacks.get() | layout.value(condition, cell).bitmask())
        return fallbacks.get() != 0

    def new_state(self) -> list[Variable]:
        return [Variable(self.code.constant(self.kernel.compute_type, value, self.lanes)) for value in self.fold.init]

    def _evaluated(self, roots: Sequence[Node], known: dict[Node, Value]) -> State:
        cell = Cell(None, None, known)
        return [self.batch.layout.value(root, cell) for root in roots]

    def update(self, state: list[Variable], terms: Value, mask: Value | None) -> None:
        before = [part.get() for part in state]
        after = self._evaluated(self.fold.update, dict(zip(self.fold.state, before)) | {TERM: terms})
        for part, old, new in zip(state, before, after):
            part.set(new if mask is None else mask.select(new, old))

    def merged(self, state: State, other: State) -> State:
        return self._evaluated(self.fold.merge, dict(zip((*self.fold.state, *self.fold.other), (*state, *other))))

    def other_lanes(self, lane: Value) -> Value:
        """A mask of all the lanes but this one, which may be out of range."""
        return self.code.vector("i32", range(self.lanes)) != lane.at_least(-1).at_most(self.lanes).to("i32")

    def segments_of(self, run_start: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the segments that a run meets: the start, stop and slot of each."""
        bounds = self.kernel.integers(self.arguments.segments_of_runs) + 2 * (run_start // self.arguments.run_rows)
        for segment in self.code.range(bounds[0], bounds[1]):
            entry = self.kernel.integers(self.arguments.segments) + 3 * segment
            yield entry[0], entry[1], entry[2]

    def merge_into_out(self, state: State, out_row: Value, query: Value, count: Value, is_first: Value) -> None:
        """Merge the first `count` lanes into the states from this query on. A segment's first run finds none there."""
        step = self.kernel.step
        offset = self.batch.number * step.out_batch_stride + out_row * step.out_row_stride + query
        places = [self.kernel.floats(step.out) + (offset + k * self.arguments.part_stride) for k in range(len(state))]
        mask = self.code.first_lanes(count, self.lanes)
        stored = [place.load(self.lanes, mask & ~is_first) for place in places]
        for place, merged, alone in zip(places, self.merged(stored, state), state):
            place.store(is_first.select(alone, merged), mask)


class ReferenceInLanes(_Folding):
    """For one group and one column, however few the queries. A block of y is a run, whose lanes are merged last."""

    MAX_RUN_VECTORS = 64  # a longer buffer would not leave the first-level cache to the rows

    def _against_y_block(self) -> None:
        code, step, height = self.code, self.kernel.step, self.tile.rows
        for start, _, slot in self.segments_of(self.y_start):
            for top in code.range(step.x_start, step.x_stop, height):
                buffer = self.buffer(top, self.y_start, height, self.MAX_RUN_VECTORS * self.lanes)
                for j in code.range(self.y_start, self.y_stop, self.tile_width):
                    self.measure_tile(top, step.x_stop, j, buffer)
                for i in code.range(top, step.x_stop.at_most(top + height)):
                    state = self._merged_lanes(self._folded_row(buffer, i))
                    self.merge_into_out(state, slot, i, code.index(1), start == self.y_start)

    def _folded_row(self, buffer: _Buffer, i: Value) -> State:
        code, state = self.code, self.new_state()
        skipped = i + self.kernel.job.diagonal

        def update(j: Value, mask: Value | None) -> None:
            terms = buffer.at(i, j).load(self.lanes)
            if self.has_values:
                terms *= (self.kernel.floats(self.arguments.values) + j).load(self.lanes, mask)
            self.update(state, terms, mask)

        # Masks are needed only from the vector that holds the row itself, or the end of y.
        is_in_run = (skipped >= self.y_start) & (skipped < self.y_stop)
        masked_from = is_in_run.select(skipped, self.y_stop) & -self.lanes
        for j in code.range(self.y_start, masked_from, self.lanes):
            update(j, None)
        for j in code.range(masked_from, self.y_stop, self.lanes):
            update(j, code.first_lanes(self.y_stop - j, self.lanes) & self.other_lanes(skipped - j))
        return [part.get() for part in state]

    def _merged_lanes(self, state: State) -> State:
        """The first lane has the state of them all."""
        apart = self.lanes
        while apart := apart // 2:
            state = self.merged(state, [part.shuffle(part, [k ^ apart for k in range(self.lanes)]) for part in state])
        return state


class _InOrder(NamedTuple):
    """Rows by their place in an order, if there is one."""

    kernel: KernelBuilder
    rows: Any
    order: Value

    def row(self, place: Value) -> Any:
        return self.rows.row(self.kernel.listed_row(self.order, place))


class QueriesInLanes(_Folding):
    """For any groups and columns. Its job is mirrored: x is the reference, and each lane is another query."""

    RUN_ROWS = 48  # whole tiles of any height

    def _against_y_block(self) -> None:
        code, step = self.code, self.kernel.step
        self.batch = self.batch._replace(x=_InOrder(self.kernel, self.batch.x, self.arguments.order))
        for run_start in code.range(step.x_start, step.x_stop, self.RUN_ROWS):
            run_stop = (run_start + self.RUN_ROWS).at_most(step.x_stop)
            self._prefetch(run_stop)
            for left in code.range(self.y_start, self.y_stop, self.tile_width):
                buffer = self.buffer(run_start, left, self.RUN_ROWS, self.tile_width)
                for i in code.range(run_start, run_stop, self.tile.rows):
                    self.measure_tile(i, run_stop, left, buffer)
                self._fold_buffer(buffer, run_stop)

    def _prefetch(self, run_start: Value) -> None:
        """The processor cannot foresee rows that are taken in another order. It follows each once it has begun."""
        if self.kernel.layout_type.is_sparse:
            return
        with self.code.when(self.arguments.order != 0):
            for i in self.code.range(run_start, (run_start + self.RUN_ROWS).at_most(self.kernel.step.x_stop)):
                row = Pointer(self.batch.x.row(i).values.address, "i8")
                for offset in _PREFETCHED_BYTES:
                    (row + offset).prefetch()

    def _fold_buffer(self, buffer: _Buffer, run_stop: Value) -> None:
        queries = [buffer.left + vector * self.lanes for vector in range(self.tile.vectors)]
        run_start, columns = buffer.top, self.arguments.columns
        for start, stop, slot in self.segments_of(run_start):
            for column in self.code.range(0, columns):
                states = [self.new_state() for _ in queries]
                for i in self.code.range(start.at_least(run_start), stop.at_most(run_stop)):
                    for j, state in zip(queries, states):
                        self.update(state, self._terms(buffer, i, j, column), self._counted_lanes(i, j))
                for j, state in zip(queries, states):
                    parts = [part.get() for part in state]
                    self.merge_into_out(parts, slot * columns + column, j, self.y_stop - j, start >= run_start)

    def _terms(self, buffer: _Buffer, i: Value, j: Value, column: Value) -> Value:
        terms = buffer.at(i, j).load(self.lanes)
        if not self.has_values:
            return terms
        return terms * self.kernel.floats(self.arguments.values)[i * self.arguments.columns + column]

    def _counted_lanes(self, i: Value, j: Value) -> Value | None:
        if not self.is_self_join:
            return None
        return self.other_lanes(self.kernel.listed_row(self.arguments.order, i) + self.kernel.job.diagonal - j)


class ScatteredQueriesInLanes(QueriesInLanes, ScatteredPairs):
    """The same for sparse rows."""

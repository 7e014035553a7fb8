"""The kernel that takes one query at a time down a tree. A vector holds the boxes below a node, or a leaf's rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpuprox._backends.cpu.builder import Batch, KernelBuilder
from gpuprox._backends.cpu.compiled import Compiled
from gpuprox._backends.cpu.ir import BITS, LLVM_TYPES, Code, Pointer, Value, Variable
from gpuprox._backends.cpu.kernels import KEPT_KERNELS
from gpuprox._backends.cpu.lower import Cell, ColumnStep, Layout, Operands, Total
from gpuprox._backends.cpu.rows import Panel, Row
from gpuprox._backends.cpu.sorting import Entry, is_before
from gpuprox._backends.cpu.target import Target
from gpuprox._backends.cpu.tree_sinks import QuerySink, SinkMaker, sink_maker
from gpuprox._backends.tree import FAN_OUT
from gpuprox._compiler.graph import Node, on_fast_path, rows_read, walk
from gpuprox._compiler.program import Program

_MAX_LEVELS = 8  # enough for 32-bit indices
_MAX_UNROLLED_WIDTH = 8
# A query's row and its list lie anywhere in their arrays, so they are fetched ahead.
_QUERIES_AHEAD, _FETCHED_ENTRIES = 8, 16
_FETCHED_COLUMNS = 3  # of a leaf. The processor fetches any further ones by itself
_LINE_BITS = 512


class Level(NamedTuple):
    """An entry of a tree's table. The first has the rows, and each later one the boxes around the one before."""

    panels: Value  # for each group of `FAN_OUT`, their columns. Boxes have the low corner, the high one, and the spread
    first_indices: Value  # 32-bit
    size: Value


class NearestPoints(NamedTuple):
    """The point of each box that is nearest to a query, as a program reads the rows of y."""

    query: Row
    low: Panel
    high: Panel

    def at(self, column: Value | int) -> Value:
        return self.query.at(column).at_least(self.low.at(column)).at_most(self.high.at(column))

    def stat(self, k: int) -> Value:
        return self.query.stat(k).at_least(self.low.stat(k)).at_most(self.high.stat(k))


class UnrolledLayout(Layout):
    """For a width that is known when the kernel is written."""

    def __init__(self, code: Code, program: Program, operands: Operands, width: int) -> None:
        super().__init__(code, program, FAN_OUT, operands)
        self.width = width

    def column_loop(self, cells: Sequence[Cell], totals: Sequence[Total]) -> Iterator[ColumnStep]:
        for column in range(self.width):
            yield self.reader(self.code.index(column)), None


def _parts_of_query_alone(value: Node) -> list[Node]:
    """What is the same for every leaf, such as the cosine of a query's latitude."""
    return [n for n in walk([value], on_fast_path) if not n.per_column and rows_read(n) == {"x"}]


class _Descent:
    """Writes the search for one query. The program's outputs are a pair's value, and the bound on a box."""

    def __init__(self, kernel: KernelBuilder, batch: Batch, layout: Layout, i: Value, sink: QuerySink) -> None:
        self.kernel = kernel
        self.code = kernel.code
        self.layout = layout
        self.sink = sink
        self.query = batch.x.row(i)
        self.skipped = (i + kernel.job.diagonal).at_least(-1).at_most(2**31 - 1).to("i32")
        self.table = kernel.integers(kernel.step.tree)
        self.columns = kernel.job.width + kernel.job.x_stat_count
        self.of_query: dict[Node, Value] = {}
        for part in _parts_of_query_alone(kernel.program.outputs[0]):
            layout.value(part, Cell(self.query, None, self.of_query))

    def _level(self, number: Value | int) -> Level:
        fields = len(Level._fields)
        return Level(*(self.table[number * fields + k] for k in range(fields)))

    def _panel(self, start: Pointer) -> Panel:
        return Panel(start, start + self.kernel.job.width * FAN_OUT, FAN_OUT, FAN_OUT)

    def _first_indices(self, level: Level, group: Value) -> Value:
        return (self.code.pointer(level.first_indices, "i32") + group * FAN_OUT).load(FAN_OUT)

    def _exists(self, level: Level, group: Value) -> Value:
        return self.code.first_lanes(level.size - group * FAN_OUT, FAN_OUT)

    def _value(self, output: Node, cell: Cell) -> Value:
        return self.layout.value(output, cell).to(self.layout.compute_type).to(self.layout.result_type)

    def _bounds(self, level: Level, group: Value) -> Value:
        start = self.kernel.floats(level.panels) + group * (2 * self.columns + 1) * FAN_OUT
        low, high = self._panel(start), self._panel(start + self.columns * FAN_OUT)
        bound = self.kernel.program.outputs[1]
        spreads = {}
        for leaf in (n for n in walk([bound]) if n.op == "spread"):
            if leaf.value is None:
                spreads[leaf] = low.at(2 * self.columns)
            else:
                spreads[leaf] = high.stat(leaf.value) - low.stat(leaf.value)
        bounds = self._value(bound, Cell(self.query, NearestPoints(self.query, low, high), spreads))
        return self._exists(level, group).select(bounds, math.nan)

    def _visit_leaf(self, leaf: Value) -> None:
        level = self._level(0)
        rows = self._panel(self.kernel.floats(level.panels) + leaf * self.columns * FAN_OUT)
        entries = (
            self._value(self.kernel.program.outputs[0], Cell(self.query, rows, dict(self.of_query))),
            self._first_indices(level, leaf),
        )
        is_wanted = is_before(entries, self.sink.worst()) & (entries[1] != self.skipped)
        self.sink.add(entries, is_wanted & self._exists(level, leaf))

    def _fetch_another_leaf(self, group: Value, open_lanes: Value) -> None:
        """One that may be visited next, so that its rows arrive while this one is measured."""
        level = self._level(0)
        leaf = group * FAN_OUT + (open_lanes.lowest_set_bit() & (FAN_OUT - 1))
        (self.code.pointer(level.first_indices, "i32") + leaf * FAN_OUT).prefetch()
        panel = self.kernel.floats(level.panels) + leaf * self.columns * FAN_OUT
        for place in range(0, _FETCHED_COLUMNS * FAN_OUT, _LINE_BITS // BITS[panel.kind]):
            (panel + place).prefetch()

    def _next_lane(self, bounds: Value, is_open: Value) -> Value:
        if not self.sink.wants_nearest_first:
            return is_open.bitmask().lowest_set_bit()
        # The lane takes the place of a bound's last bits, so that one minimum finds both.
        leading_bits = (bounds.view() >> (BITS[bounds.kind] - 32)).to("i32")
        keys = is_open.select((leading_bits & -FAN_OUT) | self.code.vector("i32", range(FAN_OUT)), 2**31 - 1)
        least = self.code.call(f"llvm.vector.reduce.smin.{keys.suffix}", "i32", 0, keys)
        return (least & (FAN_OUT - 1)).to("i64")

    def write(self, place: Value) -> None:
        """Depth first. Each level keeps the bounds of its group of boxes, with NaN for those that were entered.

        If the queries are the tree's own rows, each starts beside its own leaf, and tests higher boxes on its way up.
        """
        code, step = self.code, self.kernel.step
        top, lanes = step.tree_top, code.vector("i32", range(FAN_OUT))
        kept_bounds = code.array(self.layout.result_type, (_MAX_LEVELS + 1) * FAN_OUT)
        starts_at_leaf = step.queries_are_rows != 0
        level = Variable(starts_at_leaf.select(1, top))
        group = Variable(starts_at_leaf.select(place // FAN_OUT**2, 0))
        highest_tested, lane_left = Variable(level.get()), Variable(code.constant("i32", -1))
        with code.repeat(lambda: level.get() <= top):
            bounds = self._bounds(self._level(level.get()), group.get())
            kept_bounds[level.get() * FAN_OUT] = (lanes == lane_left.get()).select(math.nan, bounds)
            is_tested = Variable(code.constant("i1", True))
            with code.repeat(is_tested.get):
                here, kept = level.get(), kept_bounds + level.get() * FAN_OUT
                boxes: Entry = kept.load(FAN_OUT), self._first_indices(self._level(here), group.get())
                is_open = is_before(boxes, self.sink.worst())
                with code.when(is_open.any()):
                    lane = self._next_lane(boxes[0], is_open)
                    kept.store((lanes == lane.to("i32")).select(math.nan, boxes[0]))
                    child = group.get() * FAN_OUT + lane
                    with code.when(here == 1):
                        self._fetch_another_leaf(group.get(), is_open.bitmask() & ~(lane.like(1) << lane))
                        self._visit_leaf(child)
                    with code.when(here != 1):
                        level.set(here - 1)
                        group.set(child)
                        lane_left.set(code.constant("i32", -1))
                        is_tested.set(code.constant("i1", False))
                with code.when(~is_open.any()):
                    level.set(here + 1)
                    lane_left.set((group.get() & (FAN_OUT - 1)).to("i32"))
                    group.set(group.get() // FAN_OUT)
                    is_tested.set(here < highest_tested.get())
                    highest_tested.set(highest_tested.get().at_least(here + 1))
        self.sink.finish()


def _fetch_ahead(kernel: KernelBuilder, batch: Batch, place: Value) -> None:
    step, queries = kernel.step, kernel.integers(kernel.job.x_index)
    later, soon = (queries[(place + ahead).at_most(step.x_stop - 1)] for ahead in (_QUERIES_AHEAD, _QUERIES_AHEAD // 2))
    starts = kernel.integers(step.out_i)
    for address in (*batch.x.row(later), kernel.results(step.bounds) + later, starts + later):
        address.prefetch()
    first = Variable(soon * step.k)
    with kernel.code.when(starts.is_given):
        first.set(starts[soon])
    for lists in kernel.results(step.out), kernel.integers(step.out_j):
        for entry in range(0, _FETCHED_ENTRIES + 1, _LINE_BITS // BITS[lists.kind]):
            (lists + (first.get() + entry)).prefetch()


@lru_cache(maxsize=KEPT_KERNELS)
def _compiled(program: Program, sink_for: SinkMaker, width: int | None, target: Target) -> Compiled:
    kernel = KernelBuilder(program, Layout, target)
    for batch in kernel.batches():
        layout = Layout(kernel.code, program, FAN_OUT, batch.layout.operands)
        if width:
            layout = UnrolledLayout(kernel.code, program, batch.layout.operands, width)
        for place in kernel.code.range(kernel.step.x_start, kernel.step.x_stop):
            _fetch_ahead(kernel, batch, place)
            i = kernel.integers(kernel.job.x_index)[place]
            _Descent(kernel, batch, layout, i, sink_for(kernel, i)).write(place)
    return kernel.compile()


def descent_kernel(program: Program, k: int | None, width: int, target: Target) -> Compiled:
    """For the k nearest or, with no k, for all the pairs that are wanted."""
    sink_for = sink_maker(k, 8 * target.vector_bytes // BITS[LLVM_TYPES[program.result_dtype]])
    return _compiled(program, sink_for, width if width <= _MAX_UNROLLED_WIDTH else None, target)

"""Share MIC's two steps out as jobs for the compiled loops of `_mic_loops.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import LoopRunner
from gpuprox._compiler.loops import NumberedJobs
from gpuprox._inputs.limits import Share
from gpuprox._numerics.ranks import Sorted
from gpuprox._ranges import blocks_by_work, blocks_of
from gpuprox._types import Array
from gpuprox.association import _mic_loops as loops
from gpuprox.association._counting import fixed_point_table
from gpuprox.association._mic_missing_loops import shared_orderings
from gpuprox.association._ordering_loops import ordering_size
from gpuprox.association._orderings import Ordered
from gpuprox.association._partitions import Partitioner, Pass
from gpuprox.association._variables import Setting

# The unit of work is one addition and minimum of the recurrence.
_WORK_PER_POINT = 24
_WORK_PER_COUNT = 16
_WORK_PER_LOOKUP = 4

# On a GPU, a long recurrence is spread over many warps.
_MAX_WORKSPACE_BYTES = 2**30  # the tables of enough pairs to fill any GPU
_WORKSPACE_SHARE = Share.SCRATCH / 2  # the rest is for the labels, and for the workers' lines of points


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(sizes) - sizes


class _Passes(NamedTuple):
    """Some passes, with an entry for each in every field."""

    place: np.ndarray
    bins: np.ndarray
    max_clumps: np.ndarray
    max_columns: np.ndarray
    first_grid: np.ndarray

    @staticmethod
    def of(passes: Sequence[Pass]) -> _Passes:
        bins, max_clumps, max_columns = np.array(passes, np.int64).T
        return _Passes(np.arange(len(passes)), bins, max_clumps, max_columns, _starts(max_columns - 1))

    def chosen(self, index: Any) -> _Passes:
        return _Passes(*(field[index] for field in self))

    @property
    def tables_size(self) -> np.ndarray:
        return loops.tables_size(self.bins, self.max_clumps, self.max_columns)

    @property
    def panels(self) -> np.ndarray:
        return self.max_clumps // loops.PANEL_EDGES + 1

    @property
    def line_groups(self) -> np.ndarray:
        return (self.max_columns - 2) // loops.GROUP_LINES + 1

    def counting_work(self, n: int) -> np.ndarray:
        return _WORK_PER_POINT * n + _WORK_PER_COUNT * self.max_clumps * self.bins

    @property
    def recurrence_work(self) -> np.ndarray:
        """With two columns, only the last edge is tried."""
        columns_tried = np.where(self.max_columns > 2, self.max_clumps**2 / 2, 0)
        return columns_tried * (_WORK_PER_LOOKUP * self.bins + self.max_columns)

    def stages(self, pair_count: int) -> NumberedJobs:
        """The jobs of `recurrence_stage`."""
        stage_counts = self.panels + self.line_groups - 1
        # Only the last passes can drop out without changing the numbers of other jobs.
        stage_counts = np.maximum.accumulate(stage_counts[::-1])[::-1]
        is_running = np.arange(stage_counts[0])[:, None] < stage_counts
        lines = np.minimum(self.max_columns, loops.GROUP_LINES)
        work = loops.PANEL_EDGES**2 * (_WORK_PER_LOOKUP * self.bins + lines)
        return NumberedJobs(is_running * self.panels * self.line_groups * pair_count, work)

    def table(self) -> np.ndarray:
        panels, line_groups = self.panels, self.line_groups
        spreading = _starts(self.tables_size), panels, line_groups, _starts(panels * line_groups)
        return np.column_stack(loops.PassTable(*self, *spreading))


def _for_each_pass(count: int, work: np.ndarray) -> NumberedJobs:
    return NumberedJobs(np.full((1, len(work)), count), work)


class _Tile(NamedTuple):
    """What the loops read of a tile of pairs, in the order of their arguments."""

    labels: Array
    orderings: Array
    x_log_x: Array
    n: int
    height: int
    width: int
    shift: int


class LoopPartitioner(Partitioner):
    """By compiled loops. It owns their table of m·log m."""

    def __init__(self, setting: Setting, n: int, run_loop: LoopRunner) -> None:
        self.backend = setting.backend
        self.xp = setting.xp
        self.limits = setting.limits.unreported
        self.n = n
        self.run_loop = run_loop
        self.points_size = loops.pitch_of(n)  # two lines of 32-bit integers
        table, self.unit = fixed_point_table(n)
        self.x_log_x = self.xp.asarray(np.concatenate([table[::-1], np.zeros(n, np.int64)]))[n:]

    def scratch_bytes(self, one: Pass) -> int:
        return 8 * (self.points_size + loops.tables_size(*one))

    def _orderings(self, variables: Sorted) -> Array:
        orderings = self.xp.empty((variables.order.shape[0], 3, self.n), dtype=self.xp.int32)
        for line, values in enumerate(variables):
            orderings[:, line, :] = values
        return orderings

    def on_shared_rows(self, x: Ordered, y: Ordered, i: Array, j: Array) -> tuple[Sorted, Sorted]:
        n = x.row_count
        x_out, y_out = self.xp.empty((2, len(i), 3, self.n), dtype=self.xp.int32)
        jobs = NumberedJobs(np.array([[len(i)]]), np.array([_WORK_PER_POINT * n]), are_sequential=True)
        arguments = i, j, x.orderings, y.orderings, n, x_out, y_out, self.n
        self.run_loop(shared_orderings, jobs, ordering_size(n), arguments, self.limits)
        return Sorted(*x_out.swapaxes(0, 1)), Sorted(*y_out.swapaxes(0, 1))

    def rows(self, variables: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        xp = self.xp
        count = variables.order.shape[0]
        labels = xp.empty((len(passes), count, self.n), dtype=xp.int32)
        row_counts = xp.empty((len(passes), count), dtype=xp.int64)
        bins = xp.asarray(np.array([one.bins for one in passes], np.int64))
        jobs = _for_each_pass(count, np.full(len(passes), _WORK_PER_POINT * self.n))
        arguments = bins, self._orderings(variables), self.n, count, labels, row_counts
        self.run_loop(loops.label_rows, jobs, self.points_size, arguments, self.limits)
        return labels, row_counts

    def _is_spread(self, passes: _Passes, pair_count: int) -> np.ndarray:
        """Whether one worker would be at a pass for too long, or for long after the others have ended."""
        tuning = self.backend.tuning
        work = passes.recurrence_work
        even_share = pair_count * np.sum(work + passes.counting_work(self.n)) / tuning.loop_workers
        return work > min(max(even_share, tuning.min_spread_work), tuning.max_unspread_work)

    def _run_whole(self, passes: _Passes, tile: _Tile, gains: Array) -> Array:
        """Give each pass of a pair to one worker. Returns the tables of a worker."""
        jobs = _for_each_pass(tile.height * tile.width, passes.counting_work(self.n) + passes.recurrence_work)
        scratch_size = self.points_size + int(passes.tables_size.max())
        arguments = self.xp.asarray(passes.table()), *tile, gains
        return self.run_loop(loops.best_columns, jobs, scratch_size, arguments, self.limits)[self.points_size :]

    def _run_spread(self, passes: _Passes, tile: _Tile, gains: Array) -> Array:
        """Take as many passes and pairs at a time as there is room for. Returns the tables of the last."""
        pair_count = tile.height * tile.width
        sizes = passes.tables_size
        wanted = min(8 * pair_count * int(sizes.sum()), _MAX_WORKSPACE_BYTES)
        room = int(self.backend.workspace_bytes(self.limits, wanted, _WORKSPACE_SHARE)) // 8
        for start, stop in blocks_by_work(sizes, max(1, room)):
            workspace = None  # freed before the next is made
            workspace = self._run_stages(passes.chosen(slice(start, stop)), tile, gains, room)
        return workspace

    def _run_stages(self, passes: _Passes, tile: _Tile, gains: Array, room: int) -> Array:
        pair_count = tile.height * tile.width
        pair_size = int(passes.tables_size.sum())
        blocks = blocks_of(pair_count, room // pair_size)
        workspace = self.xp.empty(blocks[0][1] * pair_size, dtype=self.xp.int64)
        table = self.xp.asarray(passes.table())
        for start, stop in blocks:
            block = stop - start, workspace, pair_size
            jobs = _for_each_pass(stop - start, passes.counting_work(self.n))
            self.run_loop(loops.fill_tables, jobs, self.points_size, (table, *tile, start, *block), self.limits)
            arguments = table, len(table), self.x_log_x, *block, gains.reshape(-1)[start:], pair_count
            self.run_loop(loops.recurrence_stage, passes.stages(stop - start), 0, arguments, self.limits)
        return workspace

    def _run(
        self, labels: Array, columns: Sorted, passes: Sequence[Pass], is_listed: bool = False
    ) -> tuple[Array, Array]:
        """The gains in fixed point and, if there is one pass and one pair, its tables."""
        height = labels.shape[1]
        width = 1 if is_listed else columns.order.shape[0]
        labels = self.backend.contiguous(labels, "int32")
        tile = _Tile(labels, self._orderings(columns), self.x_log_x, self.n, height, width, int(is_listed))
        gains = self.xp.empty((sum(one.max_columns - 1 for one in passes), height, width), dtype=self.xp.int64)
        every = _Passes.of(passes)
        is_spread = self._is_spread(every, height * width)
        for run, is_chosen in ((self._run_spread, is_spread), (self._run_whole, ~is_spread)):
            if is_chosen.any():
                tables = None  # freed before the next are made
                tables = run(every.chosen(is_chosen), tile, gains)
        return gains, tables

    def gains(self, labels: Array, columns: Sorted, passes: Sequence[Pass], is_listed: bool = False) -> Array:
        return self._run(labels, columns, passes, is_listed)[0] * self.unit

    def tables(self, labels: Array, columns: Sorted, one: Pass) -> tuple[Array, Array]:
        _, tables = self._run(labels[None], columns, [one])
        edge_count = int(tables[0]) + 1
        pitch = loops.pitch_of(one.max_clumps)
        best_end = loops.HEADER + one.max_columns * pitch
        best = tables[loops.HEADER : best_end].reshape(1, -1, pitch)
        counts = tables[best_end:].view("int32")[pitch : (one.bins + 1) * pitch].reshape(1, -1, pitch)
        return counts[..., :edge_count].mT * 1.0, best[..., :edge_count] * self.unit

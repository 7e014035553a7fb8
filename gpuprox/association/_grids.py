"""The search over grids that gives MIC's characteristic matrix, for a tile of pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuprox._inputs.arrays import number_of
from gpuprox._messages import one_of
from gpuprox._numerics.binning import cuts_at
from gpuprox._numerics.ranks import Sorted
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association._mic_jobs import LoopPartitioner
from gpuprox.association._orderings import Ordered
from gpuprox.association._partitions import ArrayPartitioner, Partitioner, Pass, column_costs
from gpuprox.association._variables import Setting

MIN_POINTS = 4
_BYTES_PER_LABEL = 16  # a point's row in one pass, with room left for the loops' scratch
_MCN_TOLERANCE = 0.0001  # as in minepy
_ROUNDING = 1e-12  # of a score: closer ones tie


class Parameters(NamedTuple):
    alpha: float = 0.6
    c: float = 15
    estimator: str = "approx"

    def checked(self) -> Parameters:
        one_of("estimator", self.estimator, ("approx", "e"))
        alpha = number_of(self.alpha, "alpha")
        c = number_of(self.c, "c")
        if not (0 < alpha <= 1 or alpha >= 4):
            raise ValueError(f"alpha must be an exponent in (0, 1], or a number of cells of at least 4, got {alpha}")
        if not c > 0:
            raise ValueError(f"c must be greater than 0, got {c}")
        return Parameters(alpha, c, self.estimator)

    def cells(self, n: int) -> int:
        return int(max(float(n) ** self.alpha, 4) if self.alpha <= 1 else min(self.alpha, n))

    def grid_count(self, n: int) -> int:
        """The entries of the characteristic matrix."""
        cells = self.cells(n)
        return int(np.sum(cells // np.arange(2, cells // 2 + 1) - 1))

    def one_pass(self, n: int, bins: int) -> Pass:
        max_columns = self.cells(n) // bins
        max_clumps = int(min(max(1, self.c * max_columns), n))
        return Pass(bins, max_clumps, min(bins, max_columns) if self.estimator == "e" else max_columns)


class Layout(NamedTuple):
    """The entries of the characteristic matrix as a flat list, and where the passes give their scores."""

    passes: list[Pass]
    # For each grid that the passes search, in their order:
    searched_pass: np.ndarray
    searched_columns: np.ndarray
    # For each entry:
    rows: np.ndarray  # its bins of y
    columns: np.ndarray  # its bins of x
    with_y_equal: np.ndarray  # the searched grid that scores it with y equipartitioned
    with_x_equal: np.ndarray
    mirror: np.ndarray  # the entry with its rows and columns exchanged


@lru_cache(maxsize=256)
def layout_of(parameters: Parameters, n: int) -> Layout:
    cells = parameters.cells(n)
    row_counts = range(2, cells // 2 + 1)
    passes = [parameters.one_pass(n, bins) for bins in row_counts]
    entries = [(rows, columns) for rows in row_counts for columns in range(2, cells // rows + 1)]
    searched = [(one.bins, columns) for one in passes for columns in range(2, one.max_columns + 1)]
    entry_places = {grid: k for k, grid in enumerate(entries)}
    searched_places = {grid: k for k, grid in enumerate(searched)}
    return Layout(
        passes=passes,
        searched_pass=np.array([bins - 2 for bins, _ in searched]),
        searched_columns=np.array([columns for _, columns in searched]),
        rows=np.array([rows for rows, _ in entries]),
        columns=np.array([columns for _, columns in entries]),
        # The estimator "e" equipartitions only the axis with more bins, so it reads just one of these two.
        with_y_equal=np.array([searched_places.get(grid, 0) for grid in entries]),
        with_x_equal=np.array([searched_places.get(grid[::-1], 0) for grid in entries]),
        mirror=np.array([entry_places[grid[::-1]] for grid in entries]),
    )


def _partitioner_for(setting: Setting, n: int) -> Partitioner:
    run_loop = setting.backend.run_loop
    return ArrayPartitioner(setting, n) if run_loop is None else LoopPartitioner(setting, n, run_loop)


def search_sizes(setting: Setting, parameters: Parameters, point_counts: np.ndarray) -> np.ndarray:
    """For pairs with so many points, the size of the `GridSearch` that takes each, or 0 if they are too few.

    Loops take together all the pairs that have the same grids.
    """
    sizes = np.arange(point_counts.max() + 1)
    if setting.backend.run_loop:
        counts = np.flatnonzero(np.bincount(point_counts))
        cells = np.array([parameters.cells(count) for count in counts.tolist()])
        sizes[counts] = counts[np.searchsorted(cells, cells, side="right") - 1]
    sizes[:MIN_POINTS] = 0
    return sizes[point_counts]


class GridSearch:
    """Owns what the search needs for one number of points: its passes, and the partitioner that runs them."""

    def __init__(self, setting: Setting, parameters: Parameters, n: int) -> None:
        self.setting = setting
        self.backend = setting.backend
        self.xp = setting.xp
        self.parameters = parameters
        self.n = n
        self.partitioner = _partitioner_for(setting, n)
        self._check_room()
        self.layout = layout_of(parameters, n)

    def _check_room(self) -> None:
        """One grid's scratch cannot be split, so it may take the whole of `memory`."""
        parameters = self.parameters
        cells = parameters.cells(self.n)
        need = max(self.partitioner.scratch_bytes(parameters.one_pass(self.n, bins)) for bins in (2, cells // 2))
        memory = int(self.backend.workspace_bytes(self.setting.limits, need, share=1))
        if need > memory:
            raise MemoryError(
                f"grids of {cells:,} cells on {self.n:,} points need {need:,} bytes, and memory is "
                f"{memory:,}: lower alpha from {parameters.alpha:g}, lower c, or raise memory"
            )

    def _take(self, array: Array, places: np.ndarray) -> Array:
        return self.xp.take(array, self.setting.indices(places), axis=0)

    def _cell_counts(self) -> Array:
        return self.setting.indices(self.layout.rows * self.layout.columns)

    def _scores(self, equal: Sorted, free: Sorted, is_listed: bool = False) -> Array:
        """Normalised information, as (searched grids, equipartitioned variable, variable with free columns)."""
        xp, layout = self.xp, self.layout
        pass_bytes = _BYTES_PER_LABEL * equal.order.shape[0] * self.n
        room = self.backend.workspace_bytes(self.setting.limits, pass_bytes * len(layout.passes))
        gains = []
        row_counts = []
        for start, stop in blocks_of(len(layout.passes), room / pass_bytes):
            passes = layout.passes[start:stop]
            labels, counts = self.partitioner.rows(equal, passes)
            gains.append(self.partitioner.gains(labels, free, passes, is_listed))
            row_counts.append(counts)
        rows = self._take(xp.concat(row_counts), layout.searched_pass)
        columns = self.setting.indices(layout.searched_columns)[:, None]
        fewer_bins = xp.astype(xp.minimum(rows, columns), self.setting.widest_float)
        point_counts = xp.astype(equal.end[:, -1], self.setting.widest_float)
        scale = xp.where(fewer_bins > 1, 1 / (point_counts * xp.log(fewer_bins)), 0.0)
        all_gains = gains[0] if len(gains) == 1 else xp.concat(gains)
        return xp.clip(all_gains * scale[:, :, None], min=0, max=1)

    def directions(self, x: Sorted, y: Sorted) -> tuple[Array, Array]:
        """The scores with x equipartitioned, and with y."""
        x_equal = self._scores(x, y)
        return x_equal, x_equal if y is x else self._scores(y, x)

    def listed_directions(self, x: Ordered, y: Ordered, i: Array, j: Array) -> tuple[Array, Array]:
        """As `directions` for a tile of one column, which holds variables i[p] and j[p] on the rows that they share."""
        a, b = self.partitioner.on_shared_rows(x, y, i, j)
        return self._scores(a, b, is_listed=True), self._scores(b, a, is_listed=True).mT

    def _candidates(self, x_equal: Array, y_equal: Array) -> tuple[Array, Array, Array]:
        """Each entry's score in both directions, and whether that with y equipartitioned is taken."""
        layout = self.layout
        by_x = self._take(x_equal, layout.with_x_equal)
        by_y = self._take(y_equal, layout.with_y_equal).mT
        if self.parameters.estimator == "e":
            return by_x, by_y, (self.setting.indices(layout.rows - layout.columns) > 0)[:, None, None]
        return by_x, by_y, by_y > by_x

    def matrices(self, x_equal: Array, y_equal: Array) -> Array:
        """The characteristic matrices, as (entries, variable of x, variable of y)."""
        by_x, by_y, uses_y = self._candidates(x_equal, y_equal)
        return self.xp.where(uses_y, by_y, by_x)

    def statistics(self, matrices: Array, wanted: Sequence[str]) -> Array:
        xp, layout = self.xp, self.layout
        mic = xp.max(matrices, axis=0)

        def mev() -> Array:
            on_edge = np.flatnonzero((layout.rows == 2) | (layout.columns == 2))
            return xp.max(self._take(matrices, on_edge), axis=0)

        def mcn() -> Array:
            cells = xp.astype(self._cell_counts(), matrices.dtype)[:, None, None]
            return xp.log2(xp.min(xp.where(matrices + _MCN_TOLERANCE >= mic, cells, math.inf), axis=0))

        formulas = {
            "mic": lambda: mic,
            "mas": lambda: xp.max(matrices - self._take(matrices, layout.mirror), axis=0),
            "mev": mev,
            "mcn": mcn,
            "tic": lambda: xp.sum(matrices, axis=0),
        }
        return xp.stack([formulas[name]() for name in wanted])

    # For two vectors.

    def as_square(self, entries: Array) -> Array:
        """One pair's entries by rows and columns from 2, with NaN for a grid of too many cells."""
        xp, layout = self.xp, self.layout
        side = len(layout.passes)
        places = np.full((side, side), len(layout.rows))
        places[layout.rows - 2, layout.columns - 2] = np.arange(len(layout.rows))
        padded = xp.concat([entries, xp.full_like(entries[:1], math.nan)])
        return xp.reshape(self._take(padded, places.ravel()), places.shape)

    def one_pair(self, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """The entries for two variables of shape (1, n), and the inner edges of their best grid on each."""
        xp = self.xp
        x_sorted = Sorted.of(self.backend, x)
        y_sorted = Sorted.of(self.backend, y)
        directions = self.directions(x_sorted, y_sorted)
        matrix = self.matrices(*directions)
        # Of the grids that tie for best, the one with fewest cells.
        is_best = matrix[:, 0, 0] >= xp.max(matrix) - _ROUNDING
        entry = int(xp.argmin(xp.where(is_best, self._cell_counts(), self.n + 1)))
        x_bins = int(self.layout.columns[entry])
        y_bins = int(self.layout.rows[entry])
        *_, uses_y = self._candidates(*directions)
        if bool(uses_y[entry, 0, 0]):
            y_edges, x_edges = self._grid_edges(y_sorted, y_bins, x_sorted, x_bins)
        else:
            x_edges, y_edges = self._grid_edges(x_sorted, x_bins, y_sorted, y_bins)
        return matrix, self._cuts(x, x_edges), self._cuts(y, y_edges)

    def _grid_edges(self, equal: Sorted, rows: int, free: Sorted, columns: int) -> tuple[Array, Array]:
        """The number of points before each edge of the equal rows, and of the best columns."""
        xp = self.xp
        one = self.layout.passes[rows - 2]._replace(max_columns=columns)
        labels, _ = self.partitioner.rows(equal, [one])
        counts, best = (table[0, ...] for table in self.partitioner.tables(labels[0, ...], free, one))
        path = [counts.shape[0] - 1]
        for fewer in reversed(range(columns - 1)):  # follow the recurrence back
            if end := path[-1]:
                totals = best[fewer, :end] + column_costs(xp, counts[:end, :], counts[end : end + 1, :])
                is_least = totals <= xp.min(totals) + _ROUNDING * self.n
                path.append(int(xp.argmax(xp.astype(is_least, xp.int8))))
        return xp.cumulative_sum(counts[-1, :]), self._take(xp.sum(counts, axis=-1), np.array(path))

    def _cuts(self, values: Array, edges: Array) -> Array:
        xp, backend = self.xp, self.backend
        n = xp.full((1, 1), self.n, dtype=backend.index_dtype, device=backend.device)
        places = xp.astype(edges, backend.index_dtype)[None, :]
        cuts = cuts_at(backend, xp.sort(values * 1, axis=-1), places, n)[0, :]
        return xp.sort(xp.unique_values(cuts[cuts < math.inf]))

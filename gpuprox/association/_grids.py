"""The search over grids that gives MIC's characteristic matrix, for blocks of pairs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuprox._inputs.arrays import number_of
from gpuprox._messages import one_of
from gpuprox._numerics.binning import cuts_at
from gpuprox._numerics.ranks import Sorted
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association import _partitions as partitions
from gpuprox.association._partitions import Pass
from gpuprox.association._variables import Setting

FEWEST_POINTS = 4


class Parameters(NamedTuple):
    alpha: float = 0.6
    c: float = 15
    estimator: str = "approx"

    def checked(self) -> Parameters:
        one_of("estimator", self.estimator, ("approx", "e"))
        alpha, c = number_of(self.alpha, "alpha"), number_of(self.c, "c")
        if not (0 < alpha <= 1 or alpha >= 4):
            raise ValueError(f"alpha must be an exponent in (0, 1], or a number of cells of at least 4, got {alpha}")
        if not c > 0:
            raise ValueError(f"c must be greater than 0, got {c}")
        return Parameters(alpha, c, self.estimator)

    def cells(self, n: int) -> int:
        return int(max(float(n) ** self.alpha, 4) if self.alpha <= 1 else min(self.alpha, n))

    def one_pass(self, n: int, bins: int) -> Pass:
        most = self.cells(n) // bins
        return Pass(bins, int(min(max(1, self.c * most), n)), min(bins, most) if self.estimator == "e" else most)


class Layout(NamedTuple):
    """The entries of the matrix, with `rows` bins of y and `columns` of x, and where a search has their scores."""

    passes: list[Pass]
    rows: np.ndarray
    columns: np.ndarray
    searched_pass: np.ndarray
    searched_columns: np.ndarray
    with_y_equal: np.ndarray
    with_x_equal: np.ndarray
    mirror: np.ndarray


@cache
def layout_of(parameters: Parameters, n: int) -> Layout:
    cells = parameters.cells(n)
    passes = [parameters.one_pass(n, bins) for bins in range(2, cells // 2 + 1)]
    entries = {
        grid: k for k, grid in enumerate((a, b) for a in range(2, cells // 2 + 1) for b in range(2, cells // a + 1))
    }
    searched = {grid: k for k, grid in enumerate((one.bins, b) for one in passes for b in range(2, one.levels + 1))}
    # The estimator "e" equipartitions only the axis with more bins, and x when they are equal.
    places = [(searched.get((a, b), 0), searched.get((b, a), 0), entries[b, a]) for a, b in entries]
    bins, columns = np.array(list(searched)).T
    heights, widths = np.array(list(entries)).T
    return Layout(passes, heights, widths, bins - 2, columns, *np.array(places).T)


class Search:
    def __init__(self, setting: Setting, parameters: Parameters, n: int) -> None:
        self.setting, self.backend, self.xp, self.n, self.parameters = (
            setting,
            setting.backend,
            setting.xp,
            n,
            parameters,
        )
        self.primitives = (partitions.Fused if setting.backend.run_loop is not None else partitions.Portable)(
            setting, n
        )
        cells, memory = parameters.cells(n), setting.limits.memory
        need = max(self.primitives.scratch_bytes(parameters.one_pass(n, bins)) for bins in (2, cells // 2))
        if need > memory:
            raise MemoryError(
                f"grids of {cells:,} cells on {n:,} points need {need:,} bytes, and memory is "
                f"{memory:,}: lower alpha from {parameters.alpha:g}, lower c, or raise memory"
            )
        self.layout = layout_of(parameters, n)

    def constant(self, values: np.ndarray) -> Array:
        return self.xp.asarray(values.copy(), dtype=self.backend.index_dtype, device=self.backend.device)

    def block_side(self) -> float:
        """Variables along each side of a block of pairs."""
        memory = self.setting.limits.memory
        room = self.backend.block_bytes(self.setting.limits) / 64
        return min((room / len(self.layout.rows)) ** 0.5, memory / 256 / self.n)

    def _groups(self, variables: int) -> Iterator[Sequence[Pass]]:
        passes = self.layout.passes
        return (passes[a:b] for a, b in blocks_of(len(passes), self.setting.limits.memory / 32 / (variables * self.n)))

    def _scores(self, equal: Sorted, free: Sorted) -> Array:
        """Normalised information, as (searched grids, equipartitioned variable, variable with free columns)."""
        xp, gains, made = self.xp, [], []
        for passes in self._groups(equal.order.shape[0]):
            labels, counts = self.primitives.rows(equal, passes)
            gains.append(self.primitives.gains(labels, free, passes))
            made.append(counts)
        rows = xp.take(xp.concat(made), self.constant(self.layout.searched_pass), axis=0)
        fewer = xp.astype(
            xp.minimum(rows, self.constant(self.layout.searched_columns)[:, None]), self.setting.widest_float
        )
        scale = xp.where(fewer > 1, 1 / (self.n * xp.log(fewer)), 0.0)
        return xp.clip((gains[0] if len(gains) == 1 else xp.concat(gains)) * scale[:, :, None], min=0, max=1)

    def directions(self, x: Sorted, y: Sorted) -> tuple[Array, Array]:
        """The scores with x equipartitioned, and with y."""
        first = self._scores(x, y)
        return first, first if y is x else self._scores(y, x)

    def _candidates(self, x_equal: Array, y_equal: Array) -> tuple[Array, Array, Array]:
        """Each entry's score either way, and whether that with y equipartitioned is taken."""
        xp, layout = self.xp, self.layout
        by_x = xp.take(x_equal, self.constant(layout.with_x_equal), axis=0)
        by_y = xp.take(y_equal, self.constant(layout.with_y_equal), axis=0).mT
        taller = (self.constant(layout.rows) > self.constant(layout.columns))[:, None, None]
        return by_x, by_y, taller if self.parameters.estimator == "e" else by_y > by_x

    def matrices(self, x_equal: Array, y_equal: Array) -> Array:
        """The characteristic matrices, as (entries, variable of x, variable of y)."""
        by_x, by_y, uses_y = self._candidates(x_equal, y_equal)
        return self.xp.where(uses_y, by_y, by_x)

    def statistics(self, matrices: Array, wanted: Sequence[str]) -> Array:
        xp, layout = self.xp, self.layout
        mic = xp.max(matrices, axis=0)

        def entries(places: np.ndarray) -> Array:
            return xp.take(matrices, self.constant(places), axis=0)

        def mcn() -> Array:
            cells = xp.astype(self.constant(layout.rows * layout.columns), matrices.dtype)[:, None, None]
            return xp.log2(xp.min(xp.where(matrices + 0.0001 >= mic, cells, xp.inf), axis=0))

        formulas = {
            "mic": lambda: mic,
            "mas": lambda: xp.max(matrices - entries(layout.mirror), axis=0),
            "mev": lambda: xp.max(entries(np.flatnonzero((layout.rows == 2) | (layout.columns == 2))), axis=0),
            "mcn": mcn,
            "tic": lambda: xp.sum(matrices, axis=0),
        }
        return xp.stack([formulas[name]() for name in wanted])

    def one_pair(self, x: Array, y: Array) -> tuple[Array, Array, Array]:
        """The matrix of two variables of shape (1, n), and the inner edges of its best grid on each."""
        xp, layout, values = self.xp, self.layout, (x, y)
        ordered = [Sorted.of(self.backend, own) for own in values]
        directions = self.directions(*ordered)
        matrix = self.matrices(*directions)
        # Of the grids that tie for best, the one with fewest cells.
        near = matrix[:, 0, 0] >= xp.max(matrix) - 1e-12
        entry = int(xp.argmin(xp.where(near, self.constant(layout.rows * layout.columns), self.n + 1)))
        equal = int(bool(self._candidates(*directions)[2][entry, 0, 0]))
        shape = int(layout.columns[entry]), int(layout.rows[entry])
        one = layout.passes[shape[equal] - 2]._replace(levels=shape[1 - equal])
        labels = self.primitives.rows(ordered[equal], [one])[0][0, ...]
        counts, best = (table[0, ...] for table in self.primitives.tables(labels, ordered[1 - equal], one))
        edges = {equal: xp.cumulative_sum(counts[-1, :]), 1 - equal: self._best_edges(counts, best)}
        n = xp.full((1, 1), self.n, dtype=self.backend.index_dtype, device=self.backend.device)
        places = (xp.astype(edges[axis], self.backend.index_dtype)[None, :] for axis in (0, 1))
        cuts = [cuts_at(self.backend, xp.sort(own * 1, axis=-1), at, n)[0, :] for own, at in zip(values, places)]
        return matrix, *(xp.sort(xp.unique_values(own[own < xp.inf])) for own in cuts)

    def _best_edges(self, counts: Array, best: Array) -> Array:
        """Follow the recurrence back, giving the number of points before each edge."""
        xp, path = self.xp, [counts.shape[0] - 1]
        for level in reversed(range(best.shape[0] - 1)):
            if end := path[-1]:
                totals = best[level, :end] + partitions.column_costs(xp, counts[:end, :], counts[end : end + 1, :])
                path.append(int(xp.argmax(xp.astype(totals <= xp.min(totals) + 1e-12 * self.n, xp.int8))))
        return xp.take(xp.sum(counts, axis=-1), self.constant(np.array(path)))

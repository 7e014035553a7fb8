"""The maximal information coefficient, and the other statistics of its characteristic matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import to_host
from gpuprox._inputs.limits import Share
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._numerics.missing import may_have_nan
from gpuprox._numerics.ranks import Sorted
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association._call import ColumnCall
from gpuprox.association._grids import MIN_POINTS, GridSearch, Parameters, search_sizes
from gpuprox.association._listed import BYTES_PER_PAIR, PairList
from gpuprox.association._orderings import Ordered, ordered
from gpuprox.association._shared_rows import shared_row_counts
from gpuprox.association._statistic import Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, has_rows_to_omit, running

Estimator = Literal["approx", "e"]
_ALL_STATISTICS = ("mic", "mas", "mev", "mcn", "tic")
_BYTES_PER_VALUE = 64  # transposed, sorted, and copied for the loops
_BYTES_PER_LISTED_VALUE = 128  # of a pair on its shared rows: two orderings and their copies, and room for labels
_BYTES_PER_GRID = 48  # of a pair: its score in both directions, and the copies that choose between them
_MAX_TILE_BYTES = 2**30  # the launches around a larger tile would cost no less, and progress would seldom be reported


@dataclass(frozen=True)
class Mine:
    """The result of `mine`. The last three fields are for two vectors only.

    `matrix[i, j]` is the score of the best grid with i + 2 bins of y and j + 2 bins of x, or NaN if that has too many
    cells. `x_edges` and `y_edges` are the inner edges of the grid that gives MIC.

    >>> gp.mine([1, 2, 3, 4], [1, 1, 7, 7]).y_edges
    array([4.])
    """

    mic: Array
    mas: Array
    mev: Array
    mcn: Array
    tic: Array
    matrix: Array | None = None
    x_edges: Array | None = None
    y_edges: Array | None = None


class GridStatistics(Statistic):
    """One statistic of the characteristic matrix, given by name, or several, stacked along a first axis."""

    requirements = Requirements("MIC", MIN_POINTS)

    def __init__(self, parameters: Parameters, wanted: str | Sequence[str]) -> None:
        self.parameters = parameters
        self.is_symmetric = parameters.estimator == "approx"
        self._is_stacked = not isinstance(wanted, str)
        self._wanted = [wanted] if isinstance(wanted, str) else wanted

    def wanted_memory(self, setting: Setting, x: Columns, y: Columns) -> float:
        pair_bytes = _BYTES_PER_GRID * self.parameters.grid_count(x.row_count)
        return min(memory_for_one_tile(x, y, _BYTES_PER_VALUE, pair_bytes), _MAX_TILE_BYTES / Share.OUTPUT)

    def plan(self, setting: Setting, x: Columns, y: Columns) -> Plan:
        def as_rows(columns: Columns) -> Array:
            return setting.backend.transposed(columns.loaded(setting.xp).values)

        prepare: Callable[[Columns], Any] = as_rows
        pair_bytes = _BYTES_PER_GRID * self.parameters.grid_count(x.row_count)
        if not has_rows_to_omit(setting, x, y):
            search = partial(self._on_all_rows, GridSearch(setting, self.parameters, x.row_count))
        elif setting.backend.can_read_values:
            prepare = partial(ordered, setting)
            search = partial(self._on_shared_rows, setting)
            pair_bytes += BYTES_PER_PAIR + _BYTES_PER_GRID * len(self._wanted)
        else:
            raise TypeError("MIC with nan_policy='omit' cannot run under jit, since its grids depend on the gaps")

        def unstacked(values: Array) -> Array:
            return values if self._is_stacked else values[0, ...]

        def measure(a: Array, b: Array) -> Array:
            return unstacked(search(a, b, both_ways=False)[0, ...])

        def measure_both_ways(a: Array, b: Array) -> tuple[Array, Array]:
            values = search(a, b, both_ways=True)
            return unstacked(values[0, ...]), unstacked(values[1, ...]).mT

        column_bytes = _BYTES_PER_VALUE * x.row_count
        return Plan(prepare, measure, column_bytes, pair_bytes, None if self.is_symmetric else measure_both_ways)

    def _statistics(self, search: GridSearch, x_equal: Array, y_equal: Array, both_ways: bool) -> Array:
        """As (direction, statistic, variable of x, of y). The second direction takes y as its x."""
        directions = [search.statistics(search.matrices(x_equal, y_equal), self._wanted)]
        if both_ways:
            directions.append(search.statistics(search.matrices(y_equal, x_equal), self._wanted).mT)
        return search.xp.stack(directions)

    def _on_all_rows(self, search: GridSearch, x: Array, y: Array, both_ways: bool) -> Array:
        """For variables as rows. See `_statistics`."""
        xp = search.xp
        x_sorted = Sorted.of(search.backend, x)
        y_sorted = x_sorted if y is x else Sorted.of(search.backend, y)
        values = self._statistics(search, *search.directions(x_sorted, y_sorted), both_ways)
        search.setting.limits.report(x.shape[0] * y.shape[0])
        if not (may_have_nan(search.backend, x) or may_have_nan(search.backend, y)):
            return values
        has_nan = xp.any(xp.isnan(x), axis=1)[:, None] | xp.any(xp.isnan(y), axis=1)
        return xp.where(has_nan, math.nan, values)

    def _on_shared_rows(self, setting: Setting, x: Ordered, y: Ordered, both_ways: bool) -> Array:
        """The grids depend on the number of shared rows, so the pairs are listed, and grouped by that."""
        xp = setting.xp
        pairs = PairList.of(x.shape, y.shape, is_mirrored=y is x)
        counts = to_host(shared_row_counts(setting, x.is_present, y.is_present))[pairs.i, pairs.j]
        sizes = search_sizes(setting, self.parameters, counts.astype(np.int64))
        fills_lower_half = y is x and not self.is_symmetric
        groups = []
        values: list[Array] = []
        for size in np.flatnonzero(np.bincount(sizes)).tolist():
            groups.append(np.flatnonzero(sizes == size))
            i, j = pairs.i[groups[-1]], pairs.j[groups[-1]]
            values += self._of_list(setting, x, y, i, j, size, both_ways or fills_lower_half)
        tiles = pairs.reordered(np.concatenate(groups)).as_tile(setting, xp.concat(values, axis=-1))
        if not fills_lower_half:
            return tiles
        places = setting.backend.arange(x.shape[0])
        return xp.where(places[:, None] <= places, tiles[:1, ...], tiles[1:, ...])

    def _of_list(
        self, setting: Setting, x: Ordered, y: Ordered, i: np.ndarray, j: np.ndarray, size: int, both_ways: bool
    ) -> Iterator[Array]:
        """Blocks of (direction, statistic, pair), for pairs that have one of the `search_sizes`."""
        backend = setting.backend
        if not size:
            shape = (1 + both_ways, len(self._wanted), i.size)
            yield setting.xp.full(shape, math.nan, dtype=setting.widest_float, device=backend.device)
            return
        search = GridSearch(setting, self.parameters, size)
        pair_bytes = _BYTES_PER_LISTED_VALUE * x.row_count
        room = backend.workspace_bytes(setting.limits, min(pair_bytes * i.size, _MAX_TILE_BYTES))
        for start, stop in blocks_of(i.size, room / pair_bytes):
            directions = search.listed_directions(x, y, setting.indices(i[start:stop]), setting.indices(j[start:stop]))
            setting.limits.report((stop - start) * (1 + (y is x)))
            yield self._statistics(search, *directions, both_ways)[..., 0]


def mine_statistic(name: str, *, alpha: float = 0.6, c: float = 15, estimator: str = "approx") -> Statistic:
    return GridStatistics(Parameters(alpha, c, estimator).checked(), name)


@on_data_device
def mic(
    X: Array,
    Y: Array | None = None,
    *,
    alpha: float = 0.6,
    c: float = 15,
    estimator: Estimator = "approx",
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Array:
    """The maximal information coefficient of each column of `X` with each column of `Y`, which by default is `X`.

    Args:
        alpha: Grids have at most n^alpha cells. A value of 4 or more is the number of cells itself.
        c: The search keeps at most this many candidate edges for each column of a grid.
        estimator: "approx" is the original. "e" is MICe, which is not symmetric: the column of `X` is its x.

    >>> x = np.linspace(-1, 1, 200)
    >>> gp.mic(np.column_stack([x**2, np.sin(9 * x)]), x).round(3)
    array([1., 1.])
    """
    statistic = mine_statistic("mic", alpha=alpha, c=c, estimator=estimator)
    call = ColumnCall(X, Y, nan_policy, resources, "order")
    call.need_rows(MIN_POINTS, "MIC")
    return call.shaped(call.compute(statistic.result))


@on_data_device
def mine(
    X: Array,
    Y: Array | None = None,
    *,
    alpha: float = 0.6,
    c: float = 15,
    estimator: Estimator = "approx",
    nan_policy: NanPolicy = "propagate",
    **resources: Unpack[Resources],
) -> Mine:
    """MIC, its asymmetry MAS, edge value MEV and cell number MCN, and TIC, the sum of its matrix. See `mic`.

    >>> x = np.linspace(-1, 1, 200)
    >>> result = gp.mine(x, x**2)
    >>> round(float(result.mas), 2), result.x_edges.round(1)
    (0.69, array([-0.5,  0.5]))
    """
    parameters = Parameters(alpha, c, estimator).checked()
    call = ColumnCall(X, Y, nan_policy, resources, "order")
    call.need_rows(MIN_POINTS, "MIC")
    if call.is_dask:
        raise TypeError("mine does not take Dask arrays: use mic, or compute them first")
    if call.x.is_vector and call.y.is_vector and (result := _one_pair(parameters, call)):
        return result
    results = call.compute(GridStatistics(parameters, _ALL_STATISTICS).result, len(_ALL_STATISTICS))
    return Mine(**{name: call.shaped(results[k, ...]) for k, name in enumerate(_ALL_STATISTICS)})


def _one_pair(parameters: Parameters, call: ColumnCall) -> Mine | None:
    """With the matrix and the best grid. None if the pair has no value, or if their shapes cannot be known."""
    setting, x_column, y_column = call.to_backend()
    if not setting.backend.can_read_values:
        return None
    xp = setting.xp
    from_backend = setting.route.from_backend
    with running(setting, 1) as setting:
        x = x_column.loaded(xp).values.mT
        y = y_column.loaded(xp).values.mT
        is_shared = ~(xp.isnan(x) | xp.isnan(y))
        n = int(xp.count_nonzero(is_shared))
        if n < MIN_POINTS or (n < x.shape[1] and not setting.omits_missing):
            return None
        search = GridSearch(setting, parameters, n)
        entries, x_edges, y_edges = search.one_pair(x[is_shared][None, :], y[is_shared][None, :])
        statistics = setting.as_result(search.statistics(entries, _ALL_STATISTICS))
        return Mine(
            **{name: call.shaped(from_backend(statistics[k, ...])) for k, name in enumerate(_ALL_STATISTICS)},
            matrix=from_backend(setting.as_result(search.as_square(entries[:, 0, 0]))),
            x_edges=from_backend(x_edges),
            y_edges=from_backend(y_edges),
        )

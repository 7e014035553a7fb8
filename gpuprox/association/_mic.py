"""The maximal information coefficient, and the other statistics of its characteristic matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Unpack

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.limits import Share
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._numerics.missing import may_have_nan
from gpuprox._numerics.ranks import Sorted
from gpuprox._numerics.tiles import FilledTile, Tile, assemble, tiles_of
from gpuprox._ranges import Block
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.association._call import ColumnCall
from gpuprox.association._grids import MIN_POINTS, GridSearch, Parameters
from gpuprox.association._statistic import Plan, Statistic, memory_for_one_tile
from gpuprox.association._undefined import Requirements
from gpuprox.association._variables import Columns, Setting, has_rows_to_omit, running

Estimator = Literal["approx", "e"]
_ALL_STATISTICS = ("mic", "mas", "mev", "mcn", "tic")
_BYTES_PER_VALUE = 64  # transposed, sorted, and copied for the loops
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


class _Groups(NamedTuple):
    """Variables, grouped by which samples they have. Each group is a block of `order`."""

    order: np.ndarray
    is_present: dict[Block, np.ndarray]

    @staticmethod
    def of(setting: Setting, rows: Array) -> _Groups:
        is_present = ~to_host(setting.xp.isnan(rows))
        members: dict[bytes, list[int]] = {}
        for k, mask in enumerate(is_present):
            members.setdefault(mask.tobytes(), []).append(k)
        order: list[int] = []
        masks = {}
        for group in members.values():
            masks[len(order), len(order) + len(group)] = is_present[group[0]]
            order += group
        return _Groups(np.array(order), masks)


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
        if not has_rows_to_omit(setting, x, y):
            search = partial(self._propagating, GridSearch(setting, self.parameters, x.row_count))
        elif setting.backend.can_read_values:
            search = partial(self._on_shared_samples, setting)
        else:
            raise TypeError("MIC with nan_policy='omit' cannot run under jit, since its grids depend on the gaps")

        def prepare(columns: Columns) -> Array:
            return setting.backend.transposed(columns.loaded(setting.xp).values)

        def unstacked(values: Array) -> Array:
            return values if self._is_stacked else values[0, ...]

        def measure(a: Array, b: Array) -> Array:
            return unstacked(search(a, b, both_ways=False)[0, ...])

        def measure_both_ways(a: Array, b: Array) -> tuple[Array, Array]:
            values = search(a, b, both_ways=True)
            return unstacked(values[0, ...]), unstacked(values[1, ...]).mT

        column_bytes = _BYTES_PER_VALUE * x.row_count
        pair_bytes = _BYTES_PER_GRID * self.parameters.grid_count(x.row_count)
        return Plan(prepare, measure, column_bytes, pair_bytes, None if self.is_symmetric else measure_both_ways)

    def _complete(self, search: GridSearch, x: Array, y: Array, both_ways: bool) -> Array:
        """For variables as rows: (direction, statistic, variable of x, of y). The second direction takes y as its x."""
        x_sorted = Sorted.of(search.backend, x)
        y_sorted = x_sorted if y is x else Sorted.of(search.backend, y)
        x_equal, y_equal = search.directions(x_sorted, y_sorted)
        directions = [search.statistics(search.matrices(x_equal, y_equal), self._wanted)]
        if both_ways:
            directions.append(search.statistics(search.matrices(y_equal, x_equal), self._wanted).mT)
        search.setting.limits.report(x.shape[0] * y.shape[0])
        return search.xp.stack(directions)

    def _propagating(self, search: GridSearch, x: Array, y: Array, both_ways: bool) -> Array:
        xp = search.xp
        values = self._complete(search, x, y, both_ways)
        if not (may_have_nan(search.backend, x) or may_have_nan(search.backend, y)):
            return values
        has_nan = xp.any(xp.isnan(x), axis=1)[:, None] | xp.any(xp.isnan(y), axis=1)
        return xp.where(has_nan, math.nan, values)

    def _on_shared_samples(self, setting: Setting, x: Array, y: Array, both_ways: bool) -> Array:
        """The grids depend on the number of samples, so only variables with the same ones are searched together."""
        xp, backend = setting.xp, setting.backend
        x_groups = _Groups.of(setting, x)
        y_groups = x_groups if y is x else _Groups.of(setting, y)

        def chosen(rows: Array, variables: np.ndarray, samples: np.ndarray) -> Array:
            return xp.take(xp.take(rows, setting.indices(variables), axis=0), setting.indices(samples), axis=1)

        def fill(tile: Tile) -> FilledTile:
            samples = np.flatnonzero(x_groups.is_present[tile.rows] & y_groups.is_present[tile.columns])
            x_variables = x_groups.order[slice(*tile.rows)]
            y_variables = y_groups.order[slice(*tile.columns)]
            if samples.size < MIN_POINTS:
                shape = (1 + both_ways, len(self._wanted), x_variables.size, y_variables.size)
                return FilledTile(tile, xp.full(shape, math.nan, dtype=setting.widest_float, device=backend.device))
            a = chosen(x, x_variables, samples)
            b = a if tile.is_diagonal else chosen(y, y_variables, samples)
            search = GridSearch(setting, self.parameters, samples.size)
            if tile.is_mirrored and not self.is_symmetric:
                values = self._complete(search, a, b, both_ways=True)
                return FilledTile(tile, values[:1, ...], values[1:, ...].mT)
            return FilledTile(tile, self._complete(search, a, b, both_ways))

        tiles = tiles_of(list(x_groups.is_present), list(y_groups.is_present), upper_only=y is x)
        grouped = assemble(backend, (x.shape[0], y.shape[0]), map(fill, tiles))
        rows_in_order = xp.take(grouped, setting.indices(np.argsort(x_groups.order)), axis=2)
        return xp.take(rows_in_order, setting.indices(np.argsort(y_groups.order)), axis=3)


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

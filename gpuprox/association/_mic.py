"""The maximal information coefficient, and the other statistics of its characteristic matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.options import NanPolicy, Resources
from gpuprox._numerics.ranks import Sorted
from gpuprox._ranges import blocks_of
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.association._call import Variables
from gpuprox.association._grids import FEWEST_POINTS, Parameters, Search
from gpuprox.association._variables import Columns, Setting, Statistic, enter, has_nan

Estimator = Literal["approx", "e"]
_ALL = ("mic", "mas", "mev", "mcn", "tic")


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


def _complete(parameters: Parameters, wanted: Sequence[str], setting: Setting, x: Array, y: Array) -> Array:
    """The statistics of variables as rows, as (statistic, variable of x, variable of y)."""
    backend, search = setting.backend, Search(setting, parameters, x.shape[1])
    side = search.block_side()
    of_x = [Sorted.of(backend, x[start:stop, :]) for start, stop in blocks_of(x.shape[0], side)]
    breadth = min(side * side / min(side, x.shape[0]), setting.limits.memory / 256 / x.shape[1])
    of_y = of_x if y is x else [Sorted.of(backend, y[start:stop, :]) for start, stop in blocks_of(y.shape[0], breadth)]
    mirrored: dict[tuple[int, int], Array] = {}

    def block(i: int, j: int) -> Array:
        if (i, j) in mirrored:
            return mirrored.pop((i, j))
        x_equal, y_equal = search.directions(of_x[i], of_y[j])
        result = search.statistics(search.matrices(x_equal, y_equal), wanted)
        if y is x and i < j:
            other = search.matrices(y_equal, x_equal) if parameters.estimator == "e" else None
            mirrored[j, i] = result.mT if other is None else search.statistics(other, wanted)
        setting.limits.report(math.prod(result.shape[1:]) * (1 + (y is x and i < j)))
        return result

    bands = (backend.concat_blocks((block(i, j) for j in range(len(of_y))), y.shape[0], -1) for i in range(len(of_x)))
    return backend.concat_blocks(bands, x.shape[0], -2)


def _by_pattern(xp: Any, rows: Array) -> list[tuple[np.ndarray, np.ndarray]]:
    """The variables that share each pattern of gaps, and the samples that they have."""
    patterns, which = np.unique(~to_host(xp.isnan(rows)), axis=0, return_inverse=True)
    return [(np.flatnonzero(which == k), pattern) for k, pattern in enumerate(patterns)]


def _with_gaps(parameters: Parameters, wanted: Sequence[str], setting: Setting, x: Array, y: Array) -> Array:
    """The grids depend on the number of samples, so pairs are searched together only if they have the same gaps."""
    xp, backend = setting.xp, setting.backend

    def index(places: np.ndarray) -> Array:
        return xp.asarray(places, dtype=backend.index_dtype, device=backend.device)

    def block(i: int, j: int) -> Array:
        (these, has_x), (those, has_y) = of_x[i], of_y[j]
        if len(samples := np.flatnonzero(has_x & has_y)) < FEWEST_POINTS:
            return xp.full(
                (len(wanted), len(these), len(those)), math.nan, dtype=setting.widest_float, device=backend.device
            )
        a, b = (
            xp.take(xp.take(rows, index(own), axis=0), index(samples), axis=1) for rows, own in ((x, these), (y, those))
        )
        return _complete(parameters, wanted, setting, a, a if y is x and i == j else b)

    of_x, of_y, done = _by_pattern(xp, x), _by_pattern(xp, y), {}  # type: ignore[var-annotated]
    for i, j in np.ndindex(len(of_x), len(of_y)):
        done[i, j] = done[j, i].mT if y is x and j < i and parameters.estimator == "approx" else block(i, j)
    result = xp.concat([xp.concat([done[i, j] for j in range(len(of_y))], axis=2) for i in range(len(of_x))], axis=1)
    for axis, groups in ((1, of_x), (2, of_y)):
        result = xp.take(result, index(np.argsort(np.concatenate([own for own, _ in groups]))), axis=axis)
    return result


def _statistics(parameters: Parameters, wanted: Sequence[str], setting: Setting, x: Columns, y: Columns) -> Array:
    xp, backend = setting.xp, setting.backend
    a, gaps = backend.transposed(x.values), (has_nan(xp, x.values), has_nan(xp, y.values))
    b = a if y is x else backend.transposed(y.values)
    if backend.can_read_values and not any(bool(xp.any(flags)) for flags in gaps):
        return _complete(parameters, wanted, setting, a, b)
    if not setting.omits_missing:
        return xp.where(gaps[0][:, None] | gaps[1], math.nan, _complete(parameters, wanted, setting, a, b))
    if not backend.can_read_values:
        raise TypeError("MIC with nan_policy='omit' cannot run under jit, since its grids depend on the gaps")
    return _with_gaps(parameters, wanted, setting, a, b)


def _one_statistic(parameters: Parameters, name: str, setting: Setting, x: Columns, y: Columns) -> Array:
    return _statistics(parameters, [name], setting, x, y)[0, ...]


def mine_statistic(name: str, *, alpha: float = 0.6, c: float = 15, estimator: str = "approx") -> Statistic:
    return partial(_one_statistic, Parameters(alpha, c, estimator).checked(), name)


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
    variables = Variables(X, Y, nan_policy, resources, "order")
    variables.need_rows(FEWEST_POINTS, "MIC")
    return variables.shaped(variables.compute(statistic))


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
    variables = Variables(X, Y, nan_policy, resources, "order")
    variables.need_rows(FEWEST_POINTS, "MIC")
    if variables.is_dask:
        raise TypeError("mine does not take Dask arrays: use mic, or compute them first")
    if variables.x.is_vector and variables.y.is_vector:
        setting, x, y = enter(variables.x, variables.y, nan_policy, variables.limits)
        with setting.backend.scope(setting.limits.threads), np.errstate(all="ignore"):
            if setting.backend.can_read_values and (fields := _one_pair(parameters, setting, x.values.mT, y.values.mT)):
                return Mine(*(variables.shaped(field) for field in fields[:5]), *fields[5:])
    results = variables.compute(partial(_statistics, parameters, _ALL))
    return Mine(*(variables.shaped(results[k, ...]) for k in range(len(_ALL))))


def _one_pair(parameters: Parameters, setting: Setting, x: Array, y: Array) -> list[Array] | None:
    xp, present = setting.xp, ~(setting.xp.isnan(x) | setting.xp.isnan(y))
    n = int(xp.count_nonzero(present))
    if n < FEWEST_POINTS or (n < x.shape[1] and not setting.omits_missing):
        return None
    search = Search(setting, parameters, n)
    entries, *edges = search.one_pair(x[present][None, :], y[present][None, :])
    statistics, layout = search.statistics(entries, _ALL), search.layout
    places = np.full((len(layout.passes),) * 2, len(layout.rows))
    places[layout.rows - 2, layout.columns - 2] = np.arange(len(layout.rows))
    padded = xp.concat([entries[:, 0, 0], xp.full_like(entries[:1, 0, 0], math.nan)])
    matrix = xp.reshape(xp.take(padded, search.constant(places.ravel())), places.shape)
    scores = [
        xp.astype(a, getattr(xp, setting.result_dtype)) for a in (*(statistics[k, ...] for k in range(5)), matrix)
    ]
    return [setting.route.from_backend(array) for array in (*scores, *edges)]

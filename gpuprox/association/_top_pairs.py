"""The strongest pairs of columns, and how likely they are by chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._inputs.arrays import count_of
from gpuprox._inputs.limits import progress_bar
from gpuprox._inputs.options import NanPolicy, Resources, refuse_others
from gpuprox._messages import one_of
from gpuprox._ranges import blocks_of
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.association._call import Variables
from gpuprox.association._information import information_statistic
from gpuprox.association._linear import pearson, spearman
from gpuprox.association._mic import mine_statistic
from gpuprox.association._variables import Columns, Setting, Statistic, enter
from gpuprox.measure import keywords_of

STATISTICS: dict[str, Any] = {
    "mic": partial(mine_statistic, "mic"),
    "tic": partial(mine_statistic, "tic"),
    "mutual_information": information_statistic,
    "pearson": lambda: pearson,
    "spearman": lambda: spearman,
}
_BYTES_PER_PAIR = 256
_GRID = 4096  # thresholds at which the pairs that are not kept are counted


class TopPairs(NamedTuple):
    """The result of `top_pairs`: columns by index, or by name for a table. Without permutations, `p` and `q` are None.

    >>> gp.top_pairs([[1, 5, 2], [2, 9, 4], [3, 1, 6]], measure="spearman", k=1)
    TopPairs(first=array([0]), second=array([2]), score=array([1.]), p=None, q=None)
    """

    first: Array
    second: Array
    score: Array
    p: Array | None = None
    q: Array | None = None


def _scores(statistic: Statistic, setting: Setting, x: Columns, y: Columns) -> Iterator[tuple[Array, Array]]:
    """The scores of the pairs that have one, a block at a time, and their places in the flat matrix."""
    xp, arange, side = setting.xp, setting.backend.arange, max(2, math.isqrt(setting.limits.memory // _BYTES_PER_PAIR))
    for top, bottom in blocks_of(x.count, side):
        rows = x(top, bottom)
        for left, right in blocks_of(y.count, side)[top // side if y is x else 0 :]:
            block = statistic(setting, rows, rows if y is x and left == top else y(left, right))
            i, j = arange(top, bottom)[:, None], arange(left, right)
            tested = ~xp.isnan(block) & (i < j) if y is x else ~xp.isnan(block)
            yield xp.astype(block[tested], getattr(xp, setting.result_dtype)), (i * y.count + j)[tested]


class _Strongest:
    """The best `k` by size and then by place."""

    def __init__(self, setting: Setting, k: int) -> None:
        self.xp, self.k, self.places = setting.xp, k, setting.backend.arange(0)
        self.scores = self.xp.astype(self.places, getattr(self.xp, setting.result_dtype))

    def add(self, scores: Array, places: Array) -> None:
        xp = self.xp
        scores, places = xp.concat([self.scores, scores]), xp.concat([self.places, places])
        if scores.shape[0] > self.k:
            kept = xp.abs(scores) >= xp.sort(xp.abs(scores), stable=False)[-self.k]
            scores, places = scores[kept], places[kept]
        order = xp.argsort(places)
        order = xp.take(order, xp.argsort(-xp.abs(xp.take(scores, order)), stable=True))[: min(self.k, order.shape[0])]
        self.scores, self.places = xp.take(scores, order), xp.take(places, order)


def _reaching(xp: Any, scores: Array, thresholds: Array) -> np.ndarray:
    """How many scores are at least as large as each threshold, allowing for rounding."""
    lowered = thresholds * (1 - 64 * float(xp.finfo(thresholds.dtype).eps))
    return scores.shape[0] - to_host(xp.searchsorted(xp.sort(xp.abs(scores), stable=False), lowered))


def _shuffled(setting: Setting, columns: Columns, generator: np.random.Generator) -> Columns:
    order = generator.permuted(np.broadcast_to(np.arange(columns.values.shape[0]), columns.values.shape[::-1]), axis=1)
    order = setting.xp.asarray(order.T.copy(), dtype=setting.backend.index_dtype, device=setting.backend.device)
    return columns._replace(values=setting.xp.take_along_axis(columns.values, order, axis=0))


def _screen(
    statistic: Statistic, setting: Setting, x: Columns, y: Columns, k: int, permutations: int, seed: Any
) -> list[Any]:
    xp = setting.xp
    # A q-value depends on every weaker pair too. Those that memory cannot hold are counted at a grid of thresholds.
    best = _Strongest(setting, max(k, setting.limits.memory // _BYTES_PER_PAIR // 4) if permutations else k)
    grid, above_grid, tested = best.scores, np.zeros(0, int), 0
    for scores, places in _scores(statistic, setting, x, y):
        if permutations and not tested and scores.shape[0]:
            grid = xp.sort(xp.abs(scores))[:: 1 + scores.shape[0] // _GRID] * 1
            above_grid = np.zeros(grid.shape[0], int)
        above_grid += _reaching(xp, scores, grid) if permutations else 0
        tested += scores.shape[0]
        best.add(scores, places)
    top = min(k, tested)
    found = [best.places[:top] // max(1, y.count), best.places[:top] % max(1, y.count), best.scores[:top]]
    if not permutations:
        return found
    thresholds, generator = xp.concat([xp.abs(best.scores), grid]), np.random.default_rng(seed)
    by_chance, drawn = np.zeros(thresholds.shape[0], int), 0
    for _ in range(permutations):
        shuffled = _shuffled(setting, y, generator)
        for scores, _ in _scores(statistic, setting, shuffled if y is x else x, shuffled):
            by_chance, drawn = by_chance + _reaching(xp, scores, thresholds), drawn + scores.shape[0]
    p, kept = (1 + by_chance) / (1 + drawn), best.scores.shape[0]
    rates = p * tested / np.concatenate([np.arange(1, kept + 1), above_grid])
    beyond = rates[kept:][above_grid >= kept].min(initial=1)
    q = np.minimum.accumulate(rates[:kept][::-1])[::-1].clip(max=beyond)
    return [
        *found,
        *(xp.asarray(values[:top].astype(setting.result_dtype), device=setting.backend.device) for values in (p, q)),
    ]


@on_data_device
def top_pairs(
    X: Array,
    Y: Array | None = None,
    measure: str = "mic",
    *,
    k: int,
    permutations: int = 0,
    seed: int | None = 0,
    nan_policy: NanPolicy = "propagate",
    **options: Any,
) -> TopPairs:
    """The `k` most strongly associated pairs of columns, strongest first, without holding the whole matrix.

    Args:
        measure: "mic", "tic", "mutual_information", "pearson" or "spearman". Correlations rank by their size.
        permutations: How many times to shuffle the columns and score every pair again. The pooled scores give
            p-values, and Benjamini-Hochberg q-values over all the pairs tested.
        **options: Those of `mic` or `mutual_information`, and `memory`, `threads` and `progress`.

    >>> table = np.random.default_rng(1).normal(size=(60, 20))
    >>> table[:, 7] = table[:, 3] ** 2
    >>> found = gp.top_pairs(table, k=2, permutations=20)
    >>> int(found.first[0]), int(found.second[0]), found.q < 0.1
    (3, 7, array([ True, False]))
    """
    one_of("measure", measure, STATISTICS)
    own = keywords_of(STATISTICS[measure])
    refuse_others(options, (*own, *Resources.__annotations__), measure)
    statistic = STATISTICS[measure](**{name: options.pop(name) for name in own if name in options})
    k, permutations = count_of(k, "k"), count_of(permutations, "permutations", 0)
    variables = Variables(X, Y, nan_policy, options, "labels" if measure == "mutual_information" else "order")
    variables.need_rows(4 if measure in ("mic", "tic") else 2, measure)
    if variables.is_dask:
        raise TypeError("top_pairs does not take Dask arrays: compute them first")
    setting, x, y = enter(variables.x, variables.y, nan_policy, variables.limits)
    if not setting.backend.can_read_values:
        raise TypeError("top_pairs cannot run under jit, since the size of its result depends on the values")
    total = (1 + permutations) * x.count * y.count
    with (
        setting.backend.scope(setting.limits.threads),
        progress_bar(setting.limits, total) as limits,
        np.errstate(all="ignore"),
    ):
        found = _screen(statistic, setting._replace(limits=limits), x, y, k, permutations, seed)
    for side, columns in enumerate((x, y)):
        found[side] = found[side] if columns.table is None else np.fromiter(columns.names, object)[found[side]]
    return TopPairs(*map(setting.route.from_backend, found))

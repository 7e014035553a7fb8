"""The strongest pairs of columns, and how likely they are by chance."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.devices import on_data_device
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.arrays import count_of
from gpuprox._inputs.limits import Share
from gpuprox._inputs.options import NanPolicy, Resources, refuse_others
from gpuprox._messages import one_of
from gpuprox._results import to_host
from gpuprox._types import Array
from gpuprox.association._call import ColumnCall
from gpuprox.association._mic import mine_statistic
from gpuprox.association._mutual_information import information_statistic
from gpuprox.association._products import PEARSON
from gpuprox.association._significance import Pools, Tally, p_value_on_shared_rows, q_values, shuffled
from gpuprox.association._spearman import SPEARMAN
from gpuprox.association._statistic import Statistic, filled_tiles
from gpuprox.association._variables import Columns, Setting, running, warn_of_doubtful_labels
from gpuprox.measure import keywords_of

STATISTICS: dict[str, Callable[..., Statistic]] = {
    "mic": partial(mine_statistic, "mic"),
    "tic": partial(mine_statistic, "tic"),
    "mutual_information": information_statistic,
    "pearson": lambda: PEARSON,
    "spearman": lambda: SPEARMAN,
}
_BYTES_PER_SCORE = 32  # of a tile: its place, its size and its key
_BYTES_PER_KEPT_PAIR = 128  # in the list of the best, and in the tally of shuffled scores
_MAX_CHECKPOINTS = 4096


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


class _Scores(NamedTuple):
    """Some pairs, with their places in the flat matrix."""

    values: Array
    places: Array


class _Strongest:
    """The best `k` by size and then by place, as the neighbours of one row. An index is a place and a sign."""

    def __init__(self, setting: Setting, k: int) -> None:
        self._xp = setting.xp
        self._best = setting.backend.top_k((1,), k, setting.result_dtype)

    def add(self, scores: _Scores) -> None:
        xp = self._xp
        distances = -xp.abs(scores.values)
        can_enter = distances <= self._best.bounds()
        is_negative = xp.astype(scores.values[can_enter] < 0, scores.places.dtype)
        indices = 2 * scores.places[can_enter] + is_negative
        self._best.add(Pairs(xp.zeros_like(indices), indices, distances[can_enter]))

    def result(self) -> _Scores:
        xp = self._xp
        distances, indices = self._best.result()
        is_filled = ~xp.isnan(distances)
        sizes = xp.abs(distances[is_filled])
        indices = indices[is_filled]
        return _Scores(xp.where(indices % 2 == 1, -sizes, sizes), indices // 2)


class _PairSearch:
    """Owns one call's columns, and scores all their pairs: once as they are, and once for each shuffle."""

    def __init__(self, setting: Setting, statistic: Statistic, x: Columns, y: Columns) -> None:
        self.setting = setting
        self.quiet = setting._replace(doubtful_labels=None)
        self.statistic = statistic
        self.x = x
        self.y = y
        self.pair_count = max(1, math.comb(x.count, 2) if y is x else x.count * y.count)

    def scores(self, seed: int | None = None) -> Iterator[_Scores]:
        """Of the pairs that have one, a tile at a time. With a seed, the columns of y are shuffled."""
        setting = self.setting if seed is None else self.quiet
        y = self.y if seed is None else shuffled(setting, self.y, seed)
        x = y if self.y is self.x else self.x
        setting = setting.with_workspace(self.statistic.wanted_memory(setting, x, y))
        plan = self.statistic.plan(setting, x, y)
        plan = plan._replace(pair_bytes=plan.pair_bytes + _BYTES_PER_SCORE, measure_both_ways=None)
        for tile, values, _ in filled_tiles(setting, plan, x, y, Share.INPUT):
            i = setting.backend.arange(*tile.rows)[:, None]
            j = setting.backend.arange(*tile.columns)
            is_tested = ~setting.xp.isnan(values)
            if tile.is_diagonal:
                is_tested = is_tested & (i < j)
            yield _Scores(setting.as_result(values[is_tested]), (i * y.count + j)[is_tested])

    def _top(self, scores: _Scores, k: int) -> TopPairs:
        count = min(k, scores.values.shape[0])
        places = scores.places[:count]
        return TopPairs(places // self.y.count, places % self.y.count, scores.values[:count] * 1)

    def strongest(self, k: int) -> TopPairs:
        best = _Strongest(self.setting, min(k, self.pair_count))
        for scores in self.scores():
            best.add(scores)
        return self._top(best.result(), k)

    def _columns_of(self, places: Array) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(to_host(places), self.y.count)

    def _count(self, tally: Tally, pools: Pools, scores: _Scores) -> None:
        numbers = None if pools.is_single else pools.of(*self._columns_of(scores.places))
        tally.add(self.setting.xp.abs(scores.values), numbers)

    def _thresholds(self, pools: Pools, scores: _Scores) -> _Thresholds:
        return _Thresholds(np.abs(to_host(scores.values)), pools.of(*self._columns_of(scores.places)))

    def _observe(self, pools: Pools, capacity: int) -> _Observed:
        """Keep the best pairs. If that is not all, count the others against a sample of their scores."""
        best = _Strongest(self.setting, min(capacity, self.pair_count))
        checkpoints = _Thresholds(np.zeros(0, self.setting.result_dtype), np.zeros(0, np.int64))
        tally = Tally(self.setting, *checkpoints)
        tested = 0
        for scores in self.scores():
            count = scores.values.shape[0]
            if count and not tested and capacity < self.pair_count:
                step = 1 + count // _MAX_CHECKPOINTS
                checkpoints = self._thresholds(pools, _Scores(scores.values[::step], scores.places[::step])).in_order()
                tally = Tally(self.setting, *checkpoints)
            self._count(tally, pools, scores)
            best.add(scores)
            tested += count
        return _Observed(best.result(), tested, checkpoints, tally.reaching())

    def tested(self, k: int, permutations: int, seed: int | None) -> TopPairs:
        """A q-value depends on every other pair too, so more than k are kept."""
        setting = self.setting
        *seeds, own_rows_seed = np.random.default_rng(seed).integers(2**63, size=permutations + 1).tolist()
        pools = Pools(self.quiet, self.statistic, self.x, self.y)
        observed = self._observe(pools, max(k, int(setting.limits.bytes_for(Share.INDEX) / _BYTES_PER_KEPT_PAIR)))
        kept = self._thresholds(pools, observed.kept)
        by_chance = Tally(setting, *map(np.concatenate, zip(kept, observed.checkpoints)))
        for shuffle_seed in seeds:
            for scores in self.scores(shuffle_seed):
                self._count(by_chance, pools, scores)
        p = by_chance.p_values()
        top = self._top(observed.kept, k)
        i, j = to_host(top.first), to_host(top.second)
        for place in np.flatnonzero(pools.needs_own_rows(i, j)):
            x = self.x(int(i[place]), int(i[place]) + 1)
            y = self.y(int(j[place]), int(j[place]) + 1)
            arguments = kept.sizes[place], permutations, own_rows_seed + int(i[place]) * self.y.count + int(j[place])
            p[place] = p_value_on_shared_rows(self.quiet.unreported, self.statistic, x, y, *arguments)
        weights = np.concatenate([np.ones(kept.sizes.size, np.int64), _checkpoint_weights(observed, kept)])
        q = q_values(p, weights, observed.tested)

        def of_top(values: np.ndarray) -> Array:
            return setting.xp.asarray(values[: i.size].astype(setting.result_dtype), device=setting.backend.device)

        return top._replace(p=of_top(p), q=of_top(q))


class _Thresholds(NamedTuple):
    """The sizes of some scores, and their pools, on the host."""

    sizes: np.ndarray
    pools: np.ndarray

    def in_order(self) -> _Thresholds:
        """By pool, and then by falling size."""
        order = np.lexsort((-self.sizes, self.pools))
        return _Thresholds(self.sizes[order], self.pools[order])


class _Observed(NamedTuple):
    kept: _Scores
    tested: int
    checkpoints: _Thresholds
    reaching: np.ndarray  # for each checkpoint, the scores of its pool that reach it


def _checkpoint_weights(observed: _Observed, kept: _Thresholds) -> np.ndarray:
    """For each checkpoint, the pairs that are not kept, and reach it but not the one before it in its pool.

    Their p-values are at most the checkpoint's, so counting them at that can only raise a q-value.
    """
    pools = observed.checkpoints.pools
    kept_pools = np.sort(kept.pools)
    kept_counts = np.searchsorted(kept_pools, pools, side="right") - np.searchsorted(kept_pools, pools)
    others = (observed.reaching - kept_counts).clip(min=0)  # the kept pairs of a pool are its strongest
    starts_pool = np.diff(pools, prepend=-1) != 0
    return np.where(starts_pool, others, np.diff(others, prepend=0))


def _labelled(columns: Columns, indices: Array) -> Array:
    return indices if columns.table is None else np.fromiter(columns.names, object)[indices]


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
        permutations: How many times to shuffle the columns and score every pair again. A pair's p-value comes from
            the shuffled scores of the pairs that are like it in their shared rows and ties, or else from its own.
            The q-values are Benjamini-Hochberg's, over all the pairs tested.
        **options: Those of `mic` or `mutual_information`, and `memory`, `threads` and `progress`.

    >>> table = np.random.default_rng(1).normal(size=(60, 20))
    >>> table[:, 7] = table[:, 3] ** 2
    >>> found = gp.top_pairs(table, k=2, permutations=20)
    >>> int(found.first[0]), int(found.second[0]), found.q < 0.1
    (3, 7, array([ True, False]))
    """
    one_of("measure", measure, STATISTICS)
    keywords = keywords_of(STATISTICS[measure])
    refuse_others(options, (*keywords, *Resources.__annotations__), measure)
    statistic = STATISTICS[measure](**{name: options.pop(name) for name in keywords if name in options})
    k = count_of(k, "k")
    permutations = count_of(permutations, "permutations", 0)
    call = ColumnCall(X, Y, nan_policy, options, "labels" if measure == "mutual_information" else "order")
    call.need_rows(max(2, statistic.requirements.min_rows), measure)
    if call.is_dask:
        raise TypeError("top_pairs does not take Dask arrays: compute them first")
    setting, x, y = call.to_backend()
    if not setting.backend.can_read_values:
        raise TypeError("top_pairs cannot run under jit, since the size of its result depends on the values")
    with running(setting, (1 + permutations) * x.count * y.count) as setting:
        search = _PairSearch(setting, statistic, x, y)
        count = min(k, search.pair_count)
        setting.backend.ensure_room(count * _BYTES_PER_KEPT_PAIR, (count,), "lower k")
        found = search.tested(k, permutations, seed) if permutations else search.strongest(k)
    warn_of_doubtful_labels(setting)
    found = found._replace(first=_labelled(x, found.first), second=_labelled(y, found.second))
    return TopPairs(*(None if array is None else setting.route.from_backend(array) for array in found))

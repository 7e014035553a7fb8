"""The pairs that `top_pairs` returns, with p-values from permutations. See `_significance.py`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuprox._inputs.arrays import to_host
from gpuprox._types import Array
from gpuprox.association._pair_search import PairSearch, Scores, Strongest, Tested, Wanted
from gpuprox.association._significance import Pools, Tally, p_value_on_shared_rows, q_values

_MAX_CHECKPOINTS = 4096
_CAPACITY_GROWTH = 8  # each time that more pairs are significant than were kept


class _Thresholds(NamedTuple):
    """The sizes of some scores, and their pools, on the host."""

    sizes: np.ndarray
    pools: np.ndarray

    def in_order(self) -> _Thresholds:
        """By pool, and then by falling size."""
        order = np.lexsort((-self.sizes, self.pools))
        return _Thresholds(self.sizes[order], self.pools[order])


class _Observed(NamedTuple):
    kept: Scores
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


class PermutationTest:
    """Owns the pools of one search, and the seeds of its shuffles."""

    def __init__(self, search: PairSearch, permutations: int, seed: int | None) -> None:
        self.search = search
        self.setting = search.setting
        self.statistic = search.statistic
        self.pools = Pools(search.quiet, search.statistic, search.x, search.y)
        *self.seeds, self.own_rows_seed = np.random.default_rng(seed).integers(2**63, size=permutations + 1).tolist()

    def _columns_of(self, places: Array) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(to_host(places), self.search.y.count)

    def _count(self, tally: Tally, scores: Scores) -> None:
        numbers = None if self.pools.is_single else self.pools.of(*self._columns_of(scores.places))
        tally.add(self.statistic.sizes(scores.values), numbers)

    def _thresholds(self, scores: Scores) -> _Thresholds:
        sizes = self.statistic.sizes(to_host(scores.values))
        return _Thresholds(sizes, self.pools.of(*self._columns_of(scores.places)))

    def _observe(self, capacity: int) -> _Observed:
        """Keep the best pairs. If that is not all, count the others against a sample of their scores."""
        best = Strongest(self.setting, self.statistic, capacity)
        checkpoints = _Thresholds(np.zeros(0, self.setting.result_dtype), np.zeros(0, np.int64))
        tally = Tally(self.setting, *checkpoints)
        tested = 0
        for scores in self.search.scores():
            count = scores.values.shape[0]
            if count and not tested and capacity < self.search.pair_count:
                step = 1 + count // _MAX_CHECKPOINTS
                checkpoints = self._thresholds(Scores(scores.values[::step], scores.places[::step])).in_order()
                tally = Tally(self.setting, *checkpoints)
            self._count(tally, scores)
            best.add(scores)
            tested += count
        return _Observed(best.result(), tested, checkpoints, tally.reaching())

    def _on_own_rows(self, place: int) -> float:
        search = self.search
        i, j = divmod(place, search.y.count)
        columns = search.x(i, i + 1), search.y(j, j + 1)
        setting = search.quiet.unreported
        return p_value_on_shared_rows(setting, self.statistic, *columns, len(self.seeds), self.own_rows_seed + place)

    def _among_strongest(self, wanted: Wanted, capacity: int) -> tuple[Tested, bool]:
        """The wanted pairs among so many, and whether any of the others is significant."""
        dtype = self.setting.result_dtype
        observed = self._observe(capacity)
        kept = self._thresholds(observed.kept)
        by_chance = Tally(self.setting, *map(np.concatenate, zip(kept, observed.checkpoints)))
        for seed in self.seeds:
            for scores in self.search.scores(seed):
                self._count(by_chance, scores)
        p = by_chance.p_values()
        places = to_host(observed.kept.places)
        count = places.size
        weights = np.concatenate([np.ones(count, np.int64), _checkpoint_weights(observed, kept)])
        needs_own_rows = self.pools.needs_own_rows(*self._columns_of(places))
        while True:  # a p-value on its own rows can change which pairs are chosen
            q = q_values(p, weights, observed.tested)
            chosen = wanted.among(q[:count], dtype)
            pending = chosen[needs_own_rows[chosen]]
            if not pending.size:
                break
            p[pending] = [self._on_own_rows(place) for place in places[pending].tolist()]
            needs_own_rows[pending] = False
        has_more = wanted.level is not None and wanted.among(q[count:][weights[count:] > 0], dtype).size > 0
        return Tested(to_host(observed.kept.values), places, p, q).at(chosen), has_more

    def pairs(self, wanted: Wanted) -> Tested:
        """A q-value depends on every other pair too, so more are kept than are returned."""
        capacity = max(wanted.k or 0, self.search.capacity)
        while True:
            found, has_more = self._among_strongest(wanted, self.search.with_room_for(capacity, "lower q"))
            if not has_more or found.places.size == wanted.k:
                return found
            capacity *= _CAPACITY_GROWTH

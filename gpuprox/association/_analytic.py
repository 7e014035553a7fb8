"""The pairs that `top_pairs` returns, with p-values from a formula.

A pair's evidence is a number that rises as its p-value falls. Where all pairs have one null distribution, that is the
size of its score, so that most pairs need no p-value and never leave their device. Otherwise it is −p.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuprox._inputs.arrays import to_host
from gpuprox._types import Array
from gpuprox.association._pair_search import PairSearch, Scores, Tested, Wanted
from gpuprox.association._significance import q_values
from gpuprox.association._statistic import AnalyticTest

# The pairs that are not kept are counted between edges of evidence, from one edge to the next of which p falls by 2%
# or, for the size of a significant correlation, by about as little.
_EDGES_OF_P = -(2.0 ** (-np.arange(4096) / 32))
_EDGES_OF_SIZE = np.linspace(0, 1, 4096) ** 2
_ROUNDING = 1e-6  # of a q-value that is compared in float32


class _Pairs(NamedTuple):
    values: Array
    places: Array
    evidence: Array

    def at(self, index: Array) -> _Pairs:
        return _Pairs(*(field[index] for field in self))


class _Shortlist:
    """Owns, on the host, the `capacity` pairs that have the greatest keys. Among equals the first places win."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._bound = -math.inf
        self._keys: list[np.ndarray] = []
        self._pairs: list[_Pairs] = []

    def add(self, keys: Array, pairs: _Pairs) -> None:
        can_enter = keys >= self._bound
        self._keys.append(to_host(keys[can_enter]))
        self._pairs.append(_Pairs(*map(to_host, pairs.at(can_enter))))
        if sum(map(len, self._keys)) > 1.5 * self._capacity:
            self.result()

    def result(self) -> _Pairs:
        """In no order."""
        keys = np.concatenate(self._keys)
        pairs = _Pairs(*map(np.concatenate, zip(*self._pairs)))
        if keys.size > self._capacity:
            self._bound = float(np.partition(keys, -self._capacity)[-self._capacity])
            is_kept = keys > self._bound
            equals = np.flatnonzero(keys == self._bound)
            is_kept[equals[np.argsort(pairs.places[equals])[: self._capacity - np.count_nonzero(is_kept)]]] = True
            keys = keys[is_kept]
            pairs = pairs.at(is_kept)
        self._keys = [keys]
        self._pairs = [pairs]
        return pairs


class _Observed(NamedTuple):
    strongest: _Pairs
    surest: _Pairs
    others: np.ndarray  # for each edge, the pairs that are not among the surest, and lie from it to the next edge


class FormulaTest:
    """Owns the formula of one search, and the edges at which it counts pairs."""

    def __init__(self, search: PairSearch, test: AnalyticTest) -> None:
        self.search = search
        self.test = test
        self.xp = np if test.has_parameters else search.setting.xp
        self.edges = _EDGES_OF_P if test.has_parameters else _EDGES_OF_SIZE.astype(search.setting.result_dtype)

    def _with_evidence(self, scores: Scores) -> _Pairs:
        if not self.test.has_parameters:
            return _Pairs(scores.values, scores.places, self.search.statistic.sizes(scores.values))
        values = to_host(scores.values)
        p = self.test.p_values(values, *(to_host(line).astype(float, copy=False) for line in scores.parameters))
        return _Pairs(values, to_host(scores.places), -p)

    def _p_values(self, evidence: np.ndarray) -> np.ndarray:
        if self.test.has_parameters:
            return -evidence
        distinct, places = np.unique(evidence, return_inverse=True)
        return self.test.p_values(distinct)[places]

    def _between_edges(self, evidence: Array, xp: Array) -> np.ndarray:
        edges = self.edges if xp is np else xp.asarray(self.edges, device=self.search.setting.backend.device)
        below = to_host(xp.searchsorted(xp.sort(evidence, stable=False), edges))
        return np.diff(below, append=evidence.shape[0])

    def _observe(self, k: int, capacity: int) -> _Observed:
        strongest = _Shortlist(k)
        surest = _Shortlist(capacity)
        keeps_all = capacity == self.search.pair_count
        others = np.zeros(self.edges.size, np.int64)
        for scores in self.search.scores(planner=self.test.plan):
            pairs = self._with_evidence(scores)
            strongest.add(self.search.statistic.sizes(pairs.values), pairs)
            surest.add(pairs.evidence, pairs)
            if not keeps_all:
                others += self._between_edges(pairs.evidence, self.xp)
        kept = surest.result()
        if not keeps_all:
            others -= self._between_edges(kept.evidence, np)
        return _Observed(strongest.result(), kept, others)

    def _tested(self, observed: _Observed) -> tuple[Tested, Tested]:
        """The strongest and the surest. A pair that is not kept counts at the p of its edge, which can only raise q."""
        strongest, surest, others = observed
        has_others = others > 0
        p = self._p_values(np.concatenate([strongest.evidence, surest.evidence, self.edges[has_others]]))
        weights = np.concatenate([np.zeros_like(strongest.places), np.ones_like(surest.places), others[has_others]])
        q = q_values(p, weights, int(weights.sum()))
        first = slice(strongest.places.size)
        second = slice(first.stop, first.stop + surest.places.size)
        return (
            Tested(strongest.values, strongest.places, p[first], q[first]),
            Tested(surest.values, surest.places, p[second], q[second]),
        )

    def _may_be_significant(self, observed: _Observed, level: float) -> int:
        """How many of the surest pairs must be kept, if every pair had the least p between its edges."""
        ranks = observed.surest.places.size + np.cumsum(observed.others[::-1])[::-1]
        least_p = np.append(self._p_values(self.edges[1:]), 0)
        may_pass = (observed.others > 0) & (least_p * ranks[0] <= level * (1 + _ROUNDING) * ranks)
        return int(ranks[may_pass].max(initial=0))

    def _chosen(self, pairs: Tested, wanted: Wanted) -> Tested:
        dtype = self.search.setting.result_dtype
        pairs = pairs.at(wanted._replace(k=None).among(pairs.q, dtype))
        return pairs.at(np.lexsort((pairs.places, -self.search.statistic.sizes(pairs.values)))[: wanted.k])

    def pairs(self, wanted: Wanted) -> Tested:
        """The pairs are scored a second time only if more may be significant than `memory` first allowed for."""
        search = self.search
        k = min(wanted.k or 1, search.pair_count)
        observed = self._observe(k, min(max(k, search.capacity), search.pair_count))
        strongest, surest = self._tested(observed)
        found = self._chosen(strongest, wanted)
        if wanted.level is None or found.places.size == wanted.k:
            return found
        if needed := self._may_be_significant(observed, wanted.level):
            _, surest = self._tested(self._observe(1, search.with_room_for(needed, "lower q, or give k")))
        return self._chosen(surest, wanted)

"""k-means in one dimension. A partition of sorted values is given by its edges: 0, where bins start, and the length.

Dynamic programming finds the best partition among some candidate edges, and Lloyd's steps then refine it. The work
on candidates is small and sequential, so it is done on the host.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._inputs.arrays import to_host
from gpuprox._numerics.exact import difference
from gpuprox._types import Array, Namespace

_CANDIDATE_KINDS = 3  # at equal steps of rank, at equal steps of value, and at the widest gaps
_MIN_CANDIDATES = 128  # of each kind
_CANDIDATES_PER_BIN = 2  # of each kind
_MAX_FULL_SEARCH = 512  # candidates among which every partition is tried, at their square for each bin
_SEARCH_RADIUS = 64  # with more, how many candidates an edge may move from where greedy merging puts it
_MERGE_FRACTION = 1 / 8  # of the surplus edges that one round of merging may remove
_MAX_LLOYD_STEPS = 300


def kmeans_edges(backend: Backend, ordered: Array, run_edges: Array, bins: int) -> Array:
    """Those of `run_edges` that cut sorted values into bins with the least scatter."""
    xp = backend.xp
    if run_edges.shape[0] <= bins + 1:
        return run_edges
    values = _normalized(xp, ordered)
    sums = xp.cumulative_sum(values, include_initial=True)
    candidates = _candidate_edges(backend, values, run_edges, bins)
    chosen = _best_partition(to_host(candidates), to_host(xp.take(sums, candidates)), bins)
    return _lloyd(xp, values, sums, xp.take(candidates, xp.asarray(chosen, device=backend.device)))


def _normalized(xp: Namespace, ordered: Array) -> Array:
    """Centred on the median and scaled into [−1, 1], so that sums neither cancel nor overflow."""
    median = ordered[ordered.shape[0] // 2 :][:1]
    values = difference(xp, ordered, median)
    if bool(xp.isinf(values[0]) | xp.isinf(values[-1])):
        values = difference(xp, ordered / 2, median / 2)
    return values / xp.maximum(-values[0], values[-1])


def _candidate_edges(backend: Backend, values: Array, run_edges: Array, bins: int) -> Array:
    xp = backend.xp
    count = max(_MIN_CANDIDATES, _CANDIDATES_PER_BIN * bins)
    if run_edges.shape[0] <= _CANDIDATE_KINDS * count:
        return run_edges
    by_rank = run_edges[:: run_edges.shape[0] // count]
    steps = xp.linspace(float(values[0]), float(values[-1]), count, dtype=values.dtype, device=backend.device)
    by_value = xp.searchsorted(values, steps)
    by_gap = 1 + xp.argsort(values[1:] - values[:-1], stable=False)[-count:]
    return xp.sort(xp.unique_values(xp.concat([by_rank, by_value, by_gap, run_edges[-1:]])))


def _greedy_partition(positions: np.ndarray, sums: np.ndarray, bins: int) -> list[int]:
    """Ward's method: merge the neighbouring bins that add the least scatter, many at a time."""
    kept = np.arange(len(positions))
    while (surplus := len(kept) - (bins + 1)) > 0:
        sizes = np.diff(positions[kept]).astype(float)
        means = np.diff(sums[kept]) / sizes
        costs = np.diff(means) ** 2 * sizes[1:] * sizes[:-1] / (sizes[1:] + sizes[:-1])
        is_cheap = np.zeros(len(kept), bool)
        is_cheap[1 + np.argsort(costs, kind="stable")[: math.ceil(surplus * _MERGE_FRACTION)]] = True
        # Removing an edge changes its neighbours' costs, so of two cheap neighbours only the even one goes.
        is_alone = ~np.roll(is_cheap, 1) & ~np.roll(is_cheap, -1)
        is_even = np.arange(len(kept)) % 2 == 0
        kept = kept[~(is_cheap & (is_alone | is_even))]
    return kept.tolist()


def _search_windows(positions: np.ndarray, sums: np.ndarray, bins: int) -> list[range]:
    """The candidates to try for each of the `bins` + 1 edges. Their bounded size keeps the search linear in `bins`."""
    count = len(positions)
    if count <= _MAX_FULL_SEARCH:
        inner = [range(count)] * (bins - 1)
    else:
        guesses = _greedy_partition(positions, sums, bins)[1:-1]
        inner = [range(max(0, guess - _SEARCH_RADIUS), min(count, guess + _SEARCH_RADIUS)) for guess in guesses]
    return [range(1), *inner, range(count - 1, count)]


def _best_partition(positions: np.ndarray, sums: np.ndarray, bins: int) -> list[int]:
    """The candidates that maximise Σ sum² / size over the bins, which minimises the scatter within them."""
    positions = positions.astype(float)

    @lru_cache(maxsize=1)  # a full search has the same windows for every bin
    def gains(starts: range, stops: range) -> np.ndarray:
        sizes = positions[stops.start : stops.stop, None] - positions[starts.start : starts.stop]
        totals = sums[stops.start : stops.stop, None] - sums[starts.start : starts.stop]
        return np.where(sizes > 0, totals**2 / np.maximum(sizes, 1), -math.inf)

    windows = _search_windows(positions, sums, bins)
    best_gain = np.zeros(1)
    best_starts = []  # for each bin, and each stop in its window
    for starts, stops in pairwise(windows):
        total_gains = best_gain + gains(starts, stops)
        choices = total_gains.argmax(axis=1)
        best_gain = total_gains[np.arange(len(stops)), choices]
        best_starts.append(starts.start + choices)

    edges = [len(positions) - 1]
    for stops, best_start in zip(reversed(windows), reversed(best_starts)):
        edges.append(int(best_start[edges[-1] - stops.start]))
    return edges[::-1]


def _lloyd(xp: Namespace, values: Array, sums: Array, edges: Array) -> Array:
    """Move each edge to the midpoint of its two means, until none moves or a bin would be empty."""
    for _ in range(_MAX_LLOYD_STEPS):
        means = xp.diff(xp.take(sums, edges)) / xp.astype(xp.diff(edges), values.dtype)
        inner = xp.searchsorted(values, (means[1:] + means[:-1]) / 2, side="right")
        moved = xp.concat([edges[:1], inner, edges[-1:]])
        if bool(xp.all(moved == edges)) or bool(xp.any(xp.diff(moved) == 0)):
            break
        edges = moved
    return edges

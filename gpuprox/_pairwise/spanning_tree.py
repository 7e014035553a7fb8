"""The minimum spanning tree by Borůvka's rounds, in each of which components of rows take their least edge outward.

Edges are ordered by (distance, lower row, higher row), so the tree is unique. One search gives each row a short list of
candidates. A later round searches, among the rows of other components, only for the rows whose list may have missed
their component's least edge. The bookkeeping is on the host.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuprox._backends.job import Job
from gpuprox._backends.native import cpu_backend
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Paired, Pairs
from gpuprox._inputs.arrays import to_host
from gpuprox._messages import MAX_LISTED, listed
from gpuprox._pairwise import pruning
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.labels import LabelFilter, LabelRule, with_stats
from gpuprox._pairwise.search_job import SearchJob, at_least_floors
from gpuprox._types import Array

_SPARE_NEIGHBOURS = 7  # in a row's list, beyond those that give its core distance
_MIN_SETTLED_SHARE = 1 / 4  # of the components. If so many know their edge, a round leaves the others for later
_PILOT_STEP = 64  # one of so many rows is searched first, if their component has no edge yet to bound the search
_NO_EDGE = np.iinfo(np.int64).max


class Edges(NamedTuple):
    first: Array
    second: Array
    distances: Array


@lru_cache(maxsize=256)
def _mutual_reachability(program: Program, core_stat: int) -> Program:
    return program.with_outputs(at_least_floors(program.outputs[0], core_stat))


class _Searcher:
    """Owns the rows on the backend, and what searches build from them. It takes and gives arrays on the host."""

    def __init__(self, comparison: Comparison) -> None:
        self.backend = backend = comparison.backend
        self.job = job = comparison.whole_job(comparison.fit.programs.distance)
        self.core_distances: Array | None = None
        built = Index(backend, is_kept=True)
        self._search = SearchJob(job, job.program, comparison.fit, LabelRule(), math.inf, built, built, 2 * job.x.count)

    def _on_backend(self, array: np.ndarray) -> Array:
        dtype = self.backend.index_dtype if array.dtype.kind == "i" else None
        return self.backend.xp.asarray(array, dtype=dtype, device=self.backend.device)

    def nearest(self, k: int, core_rank: int) -> tuple[np.ndarray, np.ndarray]:
        """With a `core_rank`, later searches are by mutual reachability: at least both rows' distances of that rank."""
        distances, indices = pruning.nearest(self._search, k)
        job = self.job.unreported()._replace(diagonal=None, is_symmetric=False)
        if core_rank:
            core_stat = job.x.stat_count
            self.core_distances = distances[:, core_rank - 1]
            as_stats = to_host(self.core_distances)[:, None].astype(job.program.compute_dtype)
            rows = with_stats(self.backend, job.x, self._on_backend(as_stats))
            job = job._replace(program=_mutual_reachability(job.program, core_stat), x=rows, y=rows)
            self._search = self._search._replace(floor_stat=core_stat)
        self._search = self._search._replace(job=job)
        return to_host(distances), to_host(indices).astype(np.int64, copy=False)

    def outward_search(self, components: np.ndarray) -> SearchJob:
        job, labels = LabelFilter(None, (components, components)).applied(self.backend, self._search.job, 0, 0)
        return self._search._replace(job=job, labels=labels, built_trees=Index(self.backend, is_kept=True))

    def nearest_outside(self, search: SearchJob, rows: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For some rows, the nearest in another component. It may be left out, as NaN, if it is beyond the limit."""
        job = search.job._replace(x=search.job.x.take(self.backend.xp, self._on_backend(rows)))
        found = pruning.nearest(search._replace(job=job, query_count=len(rows), max_values=self._on_backend(limits)), 1)
        distances, indices = (to_host(array)[:, 0] for array in found)
        return distances, indices

    def on_backend(self, edges: Edges) -> Edges:
        """If gradients are wanted, the edges are measured again."""
        backend, xp = self.backend, self.backend.xp
        first, second, distances = map(self._on_backend, edges)
        if backend.needs_gradients and len(edges.first):
            x, y = self.job.x.take(xp, first), self.job.y.take(xp, second)
            distances = backend.run(Job(self.job.program, x, y, self.job.column_operands, self.job.scalars), Paired())
            if self.core_distances is not None:
                cores = (xp.take(self.core_distances, rows) for rows in (first, second))
                distances = xp.maximum(distances, xp.maximum(*cores))
        return Edges(first, second, distances)


class _Forest:
    """Owns each row's component, and its least known edge to another one: the `target` at a `distance`.

    Any edge outward that is not in a row's list is at least as long as the row's `floor`.
    """

    def __init__(self, distances: np.ndarray, indices: np.ndarray, floors: np.ndarray) -> None:
        self.row_count = self.count = len(distances)
        self.components = np.arange(self.row_count)
        self.floors = floors
        self.edges: list[Edges] = []
        self._list_distances, self._list_indices = distances.ravel(), indices.ravel()
        self._list_length = distances.shape[1]
        self._used = np.zeros(self.row_count, np.int64)  # of each list
        self.distances = np.full(self.row_count, math.nan, distances.dtype)
        self.targets = np.arange(self.row_count)
        self._take_next_candidates(np.arange(self.row_count))

    def _take_next_candidates(self, rows: np.ndarray) -> None:
        """For rows whose target is in their own component. One whose list has run out is left with NaN."""
        self.distances[rows] = math.nan
        while len(rows := rows[self._used[rows] < self._list_length]):
            places = rows * self._list_length + self._used[rows]
            self._used[rows] += 1
            targets = self._list_indices[places]
            is_outward = self.components[targets] != self.components[rows]
            (chosen,) = is_outward.nonzero()
            self.distances[rows[chosen]] = self._list_distances[places[chosen]]
            self.targets[rows[chosen]] = targets[chosen]
            rows = rows.compress(~is_outward)
        self.least = np.full(self.count, math.inf, self.distances.dtype)  # of the known edges of each component
        np.minimum.at(self.least, self.components, np.fmin(self.distances, math.inf))

    def rows_in_doubt(self) -> np.ndarray:
        """Those that may have an edge which is less than the least known one of their component."""
        return np.flatnonzero(self.floors <= self.least.take(self.components))

    def record(self, rows: np.ndarray, limits: np.ndarray, distances: np.ndarray, targets: np.ndarray) -> None:
        """Take what a search found within the limits."""
        is_found = ~np.isnan(distances)
        # If nothing was found with no limit, nothing can be.
        beyond_limits = np.where(limits < math.inf, np.nextafter(limits, math.inf), math.nan)
        self.floors[rows] = np.where(is_found, distances, beyond_limits)
        found = rows[is_found]
        self.distances[found], self.targets[found] = distances[is_found], targets[is_found]
        self._used[found] = self._list_length
        np.minimum.at(self.least, self.components[found], self.distances[found])

    def merge(self, is_settled: np.ndarray) -> None:
        """Join each settled component to the one at the end of its least edge, if it has an edge."""
        rows = np.flatnonzero(self.distances == np.where(is_settled, self.least, math.nan).take(self.components))
        targets = self.targets[rows]
        keys = np.full(self.count, _NO_EDGE)
        np.minimum.at(
            keys, self.components[rows], np.minimum(rows, targets) * self.row_count + np.maximum(rows, targets)
        )
        (joining,) = (keys != _NO_EDGE).nonzero()
        first, second = np.divmod(keys[joining], self.row_count)
        other_ends = self.components[first] + self.components[second] - joining
        # Two components that chose the same edge add it once, and the lower stays a root.
        (adds,) = ((keys[other_ends] != keys[joining]) | (other_ends < joining)).nonzero()
        self.edges.append(Edges(first[adds], second[adds], self.least[joining[adds]]))

        parents = np.arange(self.count)
        parents[joining[adds]] = other_ends[adds]
        numbers = np.cumsum(parents == np.arange(self.count)) - 1
        while not np.array_equal(grandparents := parents[parents], parents):
            parents = grandparents
        self.components = numbers[parents][self.components]
        self.count = int(numbers[-1]) + 1
        is_inward = (self.components[self.targets] == self.components) & ~np.isnan(self.distances)
        self._take_next_candidates(np.flatnonzero(is_inward))

    def sorted_edges(self) -> Edges:
        edges = Edges(*map(np.concatenate, zip(*self.edges)))
        order = np.argsort(edges.distances)  # several times as quick as a stable sort, so only ties get one
        distances = edges.distances[order]
        (repeats,) = (distances[1:] == distances[:-1]).nonzero()
        tied = np.union1d(repeats, repeats + 1)
        keys = (edges.first * self.row_count + edges.second)[order[tied]]
        order[tied] = order[tied][np.lexsort([keys, distances[tied]])]
        return Edges(*(array[order] for array in edges))


def _first_forest(searcher: _Searcher, core_rank: int) -> _Forest:
    row_count = searcher.job.x.count
    k = min(core_rank + _SPARE_NEIGHBOURS, row_count - 1)
    distances, indices = searcher.nearest(k, core_rank)
    floors = distances[:, -1].copy()  # NaN if the list has all the row's edges
    rows = np.arange(row_count)
    if np.isnan(floors).any():
        others = f"fewer than {core_rank} other rows" if core_rank > 1 else "no other row"
        _refuse(np.isnan(distances[:, max(0, core_rank - 1)]), others)
        # An empty place becomes an edge from the row to itself, which never leads outward.
        is_empty = np.isnan(distances)
        distances, indices = np.where(is_empty, math.inf, distances), np.where(is_empty, rows[:, None], indices)
    if core_rank:
        cores = distances[:, core_rank - 1].copy()
        reachabilities = np.maximum(np.maximum(distances, cores[:, None]), cores.take(indices))
        pairs = Pairs(rows.repeat(k), indices.ravel(), reachabilities.ravel())
        distances, indices, _ = cpu_backend().sort_pairs(pairs, row_count, searcher.job.limits.unreported)
    return _Forest(distances.reshape(row_count, k), indices.reshape(row_count, k), floors)


def _refuse(is_apart: np.ndarray, others: str) -> None:
    if is_apart.any():
        rows = listed("row", np.flatnonzero(is_apart)[: MAX_LISTED + 1].tolist())
        raise ValueError(
            f"X has {rows} that can be compared with {others}, since the distances are NaN: "
            "drop rows that have missing values or that the measure leaves undefined, or try nan_policy='omit'"
        )


def _settled_components(searcher: _Searcher, forest: _Forest) -> np.ndarray:
    """Which components know their least edge, after a search if too few do."""
    rows = forest.rows_in_doubt()
    doubts = np.bincount(forest.components[rows], minlength=forest.count)
    is_settled = (doubts == 0) & (forest.least < math.inf)
    if is_settled.mean() >= _MIN_SETTLED_SHARE:
        return is_settled
    # The others can reach the component that would cost the most.
    is_settled = np.arange(forest.count) != doubts.argmax()
    rows = rows[is_settled[forest.components[rows]]]
    search = searcher.outward_search(forest.components)
    is_pilot = np.zeros(len(rows), bool)
    is_pilot[np.flatnonzero(forest.least[forest.components[rows]] == math.inf)[::_PILOT_STEP]] = True
    for some in (rows[is_pilot], rows[~is_pilot]):
        if len(some):
            limits = forest.least[forest.components[some]]
            forest.record(some, limits, *searcher.nearest_outside(search, some, limits))
    return is_settled


def _check(comparison: Comparison, min_samples: int) -> None:
    fit, row_count = comparison.fit, comparison.m
    if not comparison.backend.can_read_values:
        raise TypeError("spanning_tree cannot run under jit or vmap, since its rounds depend on the values")
    if comparison.batch_shape:
        raise ValueError(f"spanning_tree takes no batch axes, got {comparison.batch_shape}: call it for each batch")
    if not fit.programs.is_symmetric:
        raise ValueError(f"a spanning tree needs a symmetric measure, and {fit.measure.name} is not known to be one")
    if not row_count:
        raise ValueError("X must have at least one row, got none")
    if min_samples > row_count:
        raise ValueError(f"min_samples must be at most the {row_count} rows of X, got {min_samples}")


def spanning_edges(comparison: Comparison, min_samples: int) -> Edges:
    """Arrays of the route's storage, shortest first. `min_samples` counts the row itself."""
    _check(comparison, min_samples)
    row_count = comparison.m
    with comparison.scope(), comparison.showing_progress(2 * row_count**2) as comparison.limits:
        searcher = _Searcher(comparison)
        comparison.emit_warnings()
        edges = Edges(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, searcher.job.program.result_dtype))
        if row_count > 1:
            forest = _first_forest(searcher, min_samples - 1)
            while (count := forest.count) > 1:
                forest.merge(_settled_components(searcher, forest))
                if forest.count == count:
                    _refuse(forest.components != np.bincount(forest.components).argmax(), "none of the largest group")
                comparison.limits.report((count - forest.count) * row_count)
            edges = forest.sorted_edges()
        return Edges(*map(comparison.route.download, searcher.on_backend(edges)))

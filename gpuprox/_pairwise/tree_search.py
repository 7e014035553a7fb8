"""Decide from the data whether a k-d tree makes a search quicker, and prepare the queries for it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._backends.tree import Descent, Tree, bounds_between, table_of
from gpuprox._compiler.graph import Node
from gpuprox._compiler.reductions import Matrix, Nearest
from gpuprox._numerics.blocks import map_fitting_rows
from gpuprox._pairwise.box_bounds import EMBEDDING_ERROR, box_bound
from gpuprox._pairwise.comparison import Comparison
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.kd_tree import Points, kd_order, tree_of
from gpuprox._pairwise.labels import with_stats
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._types import Array, Namespace

_MIN_ROWS = 512
_MAX_ROWS = 2**31 - 1  # for 32-bit indices
_NARROW = 4  # columns, in which a tree prunes well whatever the data. So it does in more, if the rows are many
_LEAST_NEIGHBOURS = 10  # fewer do not let a query visit many fewer leaves
_MAX_WIDTH = 1024
_ORDERING_SHARE = 3 / 4  # of the cost of building
_BUILD_COST_PER_COLUMN = 1 / 16  # of a row's own
_ROW_COPIES, _BYTES_BESIDE_A_ROW = 3, 48  # while a tree is built
_LARGEST_COORDINATE = 1e37  # that rows are split by, so that differences are finite
_EMBEDDING_ROUNDING = 16  # units in the last place, of an embedded row and of the exact measure together
_ORDERED_RUN = 64  # of near queries, which are put together since they read the same leaves

# A trial on a sample, for wider rows.
_MAX_TRIAL_COST = 1 / 32  # of the search with no tree
_TRIAL_SIZES = range(2048, 2**14)
_TRIAL_QUERIES, _TRIAL_LEAVES = 32, 128
_CONTRAST_ROWS, _MAX_NEAR_SHARE = 1024, 0.55  # of the median distance, that the nearest of so many may have
_TRIAL_COST_IN_ROWS = 4096  # beside that of its tree


class _Built(NamedTuple):
    """A tree of y, and what queries need to know of it."""

    stored: Any
    order: Array
    column_scales: Array | None
    largest_value: float


def _bytes_per_row(width: int) -> int:
    return _BYTES_BESIDE_A_ROW + _ROW_COPIES * 8 * width


def max_y_rows(comparison: Comparison) -> float:
    """If a `memory` is given that a tree of narrow rows would not fit in, each block of y gets its own tree."""
    fit, limits = comparison.fit, comparison.limits
    if not limits.is_memory_given or fit.width > _NARROW or comparison.reference.index.is_kept:
        return math.inf
    rows = limits.memory / _bytes_per_row(fit.width)
    return rows if rows >= _MIN_ROWS and comparison.backend.tuning.trees else math.inf


class _Planner:
    """Owns the steps towards one `Descent`."""

    def __init__(self, search: SearchJob, bound: Node) -> None:
        self.search = search
        self.job = search.job
        self.bound = bound
        self.backend = search.backend
        self.xp = search.backend.xp
        self.limits = search.job.limits.unreported
        self.embedding = search.fit.measure.embedding
        self._orders = Index(self.backend, is_kept=False) if search.labels.same else search.built
        assert search.backend.tuning.trees
        self.tuning = search.backend.tuning.trees

    # Rows.

    def embedded(self, rows: Rows) -> Rows:
        if not self.embedding:
            return rows
        points = map_fitting_rows(self.backend, partial(self.embedding.coordinates, self.xp), rows.values, self.limits)
        return with_stats(self.backend, rows, points)

    def _comparable(self, rows: Rows) -> tuple[Array | None, float]:
        """The rows with no NaN, or None for all. Also the largest finite magnitude, or inf if it is very large."""
        xp = self.xp
        largest = float(xp.maximum(rows.values.max(), -rows.values.min()))
        if largest < _LARGEST_COORDINATE:
            return None, largest
        is_missing = xp.isnan(table_of(xp, rows)).any(axis=1)
        sizes = xp.abs(rows.values[~is_missing])
        return xp.flatnonzero(~is_missing), float(sizes.max()) if len(sizes) else 0

    def _column_scales(self) -> Array | None:
        """How much a step along each column counts, if they have weights or units. This only shapes the tree."""
        job, xp = self.job, self.xp
        if job.column_operands is None:
            return None
        sample = xp.sort(xp.nan_to_num(_spread_sample(job.y.values, _TRIAL_SIZES.start)), axis=0)
        steps = sample[len(sample) * 9 // 10] - sample[len(sample) // 10]
        steps = xp.where(steps > 0, steps, 1).astype(sample.dtype)
        moved = xp.concat([xp.diag(steps), xp.diag(steps) / 2])
        program = job.program.with_outputs(self.search.fit.programs.complete_distance)
        of_steps = Job(program, Rows(xp.zeros_like(moved[:1])), Rows(moved), job.column_operands, job.scalars)
        whole, half = self.backend.run(of_steps, Matrix()).reshape(2, -1).astype(float)
        power = xp.log2(whole.max() / half.max())  # by which the measure grows with a step
        scales = xp.nan_to_num((whole / whole.max()) ** (1 / power), nan=1) / steps
        return scales.astype(sample.dtype)

    def _order(self, rows: Rows, column_scales: Array | None, leaf_rows: int) -> tuple[Array, float]:
        """The `kd_order` of the comparable rows, and their largest magnitude."""
        xp, same = self.xp, self.search.labels.same
        coordinates = rows.stats[:, -self.embedding.width :] if self.embedding else rows.values
        if column_scales is not None:
            coordinates = coordinates * column_scales
        points = Points(
            xp.ascontiguousarray(coordinates), xp.ascontiguousarray(rows.stats[:, same[-1]]) if same else None
        )
        chosen, largest = self._comparable(rows)
        if chosen is None:
            return kd_order(self.backend, points, leaf_rows, self.limits), largest
        points = points.take(xp, chosen)
        points.coordinates.clip(-_LARGEST_COORDINATE, _LARGEST_COORDINATE, out=points.coordinates)
        return chosen[kd_order(self.backend, points, leaf_rows, self.limits)], largest

    def _tree(self, rows: Rows, order: Array) -> Tree:
        return tree_of(self.backend, table_of(self.xp, rows), order, self.tuning.leaf_rows)

    def build(self, y: Rows) -> _Built | None:
        """The order depends on no labels but those of `same`, so it may outlive the tree."""
        column_scales = self._orders.get("column scales", self._column_scales)
        order, largest = self._orders.get("order", partial(self._order, y, column_scales, self.tuning.leaf_rows))
        if not len(order):
            return None
        return _Built(self.backend.stored_tree(self._tree(y, order), y.width), order, column_scales, largest)

    # The choice.

    def _has_contrast(self, trial: Job, k: int) -> bool:
        """Whether neighbours are much nearer than other rows. Most wide data fails this, and it needs no tree."""
        xp, program = self.xp, trial.program.with_outputs(self.search.fit.programs.complete_distance)
        distances = self.backend.run(trial._replace(program=program, y=_sampled(xp, trial.y, _CONTRAST_ROWS)), Matrix())
        distances = xp.sort(distances, axis=1)
        near = distances[:, 1].clip(None, self.search.max_distance) if k else self.search.max_distance
        return float((near > _MAX_NEAR_SHARE * distances[:, distances.shape[1] // 2]).mean()) < 0.5

    def _share_visited(self, k: int, sample_rows: int) -> float:
        """An estimate of the share of its leaves that a query visits, from a tree of a sample."""
        job, xp = self.job, self.xp
        x, y = _sampled(xp, job.x, _TRIAL_QUERIES), _sampled(xp, job.y, sample_rows)
        trial = Job(job.program, x, y, job.column_operands, job.scalars, self.limits)
        if not self._has_contrast(trial, k):
            return 1
        order, _ = self._order(y, self._column_scales(), self.tuning.leaf_rows)
        if len(order) <= self.tuning.leaf_rows:
            return 1
        reach = xp.full(x.count, self.search.max_distance)
        if k:
            itself = job.diagonal is not None
            best = self.backend.top_k((x.count,), 1 + k * y.count // job.y.count + itself, job.program.result_dtype)
            self.backend.run(trial, Nearest(best))
            reach = xp.minimum(reach, best.bounds())
        leaves = self._tree(y, order).levels[0]
        low, high = (_spread_sample(corners, _TRIAL_LEAVES) for corners in (leaves.low, leaves.high))
        queries = table_of(xp, trial.x)[:, None]
        bounds = bounds_between(self.backend, trial, self.bound, (queries, queries), (low, high))
        leaf_count = len(leaves.first)
        visits = max(1, float((bounds <= reach[:, None]).mean()) * leaf_count)
        # Visits are taken to grow as the same power of the leaves. In truth that power falls, so this errs upwards.
        return (job.y.count / self.tuning.leaf_rows) ** (math.log(visits) / math.log(leaf_count) - 1)

    def is_quicker(self, k: int, scan_cost: float) -> bool:
        """Costs are for each row of y, and are counted in plain pairs."""
        search, job = self.search, self.job
        queries = search.query_count
        pair_terms = job.x.width * job.program.term_cost + job.program.finish_cost
        if job.x.count * job.y.count * pair_terms < self.tuning.min_terms:
            return False
        row_cost = self.tuning.build_terms_per_row * (1 + job.x.width * _BUILD_COST_PER_COLUMN) / pair_terms
        build_cost = row_cost + self.tuning.build_terms / (pair_terms * job.y.count)
        if "order" in self._orders:
            build_cost *= 1 - _ORDERING_SHARE
        if "tree" in search.built_trees:
            build_cost = 0
        scan_cost *= 1 + self.tuning.reading_cost / job.x.count
        entering_share = k * math.log(1 + job.y.count / max(1, k)) / job.y.count  # of a scan's pairs, into a list
        saving = queries * (scan_cost + entering_share * self.tuning.entry_terms / pair_terms) - build_cost
        rows_per_corner = job.y.count / 2.0 ** min(job.x.width, 64)
        is_narrow = job.x.width <= _NARROW or rows_per_corner >= self.tuning.pair_cost * max(k, _LEAST_NEIGHBOURS)
        if saving <= 0 or is_narrow:
            return saving > 0
        affordable_rows = int(_MAX_TRIAL_COST * queries * scan_cost * job.y.count / row_cost) - _TRIAL_COST_IN_ROWS
        if affordable_rows < _TRIAL_SIZES.start:
            return False
        trial = partial(self._share_visited, k, min(affordable_rows, _TRIAL_SIZES.stop))
        kind = "share visited", k.bit_length(), math.frexp(search.max_distance)[1]
        return queries * search.built_trees.get(kind, trial) * self.tuning.pair_cost < saving

    # The queries.

    def descent(self) -> tuple[Job, Descent] | None:
        job, xp = self.job, self.xp
        x = self.embedded(job.x)
        built = self.search.built_trees.get("tree", lambda: self.build(x if job.y is job.x else self.embedded(job.y)))
        if built is None:
            return None
        if job.y is job.x:
            queries, largest = built.order, built.largest_value
        elif min(x.count, job.y.count) >= self.tuning.min_ordered_rows:
            queries, largest = self._order(x, built.column_scales, max(_ORDERED_RUN, self.tuning.leaf_rows))
        else:
            queries, largest = self._comparable(x)
        if self.embedding:
            size = 1 + self.embedding.unit * max(largest, built.largest_value)
            error = _EMBEDDING_ROUNDING * float(np.finfo(job.program.compute_dtype).eps) * size
            job = job._replace(x=x, scalars={**job.scalars, EMBEDDING_ERROR: error})
        if queries is None:
            queries = self.backend.arange(x.count)
        max_values = self.search.max_values
        if max_values is None:
            max_values = xp.full(x.count, self.search.max_distance, dtype=job.program.result_dtype)
        return job, Descent(built.stored, self.bound, queries, max_values)


def _spread_sample(array: Array | None, size: int) -> Array:
    return None if array is None else array[:: -(-len(array) // size)]


def _sampled(xp: Namespace, rows: Rows, size: int) -> Rows:
    return Rows(*(_spread_sample(array, size) for array in rows)).contiguous(xp)


def descent_if_quicker(search: SearchJob, k: int, scan_cost: float) -> tuple[Job, Descent] | None:
    """The job and its way through a tree, for the k nearest or, if k is 0, for all within the largest distance.

    `scan_cost` is that of a pair with no tree, where measuring it in the plain kernel costs 1.
    """
    job, fit, limits = search.job, search.fit, search.job.limits
    if not (search.backend.tuning.trees and _MIN_ROWS <= job.y.count <= _MAX_ROWS and job.x.count):
        return None
    if not search.has_plain_rows or fit.dtypes.storage != fit.dtypes.compute or fit.width > _MAX_WIDTH:
        return None
    if limits.is_memory_given and not search.built.is_kept and job.y.count * _bytes_per_row(fit.width) > limits.memory:
        return None
    bound = search.built_trees.get("bound", partial(box_bound, search))
    if bound is None or (not k and search.max_distance == math.inf):
        return None
    planner = _Planner(search, bound)
    with np.errstate(all="ignore"):
        return planner.descent() if planner.is_quicker(k, scan_cost) else None

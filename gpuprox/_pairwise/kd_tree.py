"""Prune a Euclidean search of narrow rows. Both sides are split into the leaves of a k-d tree, and a leaf of queries
is measured only against the leaves of y whose bounding boxes are within its reach."""

from __future__ import annotations

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.reductions import Nearest
from gpuprox._pairwise.bounds import SLACK, EuclideanBound
from gpuprox._types import Array

_X_LEAF_ROWS, _Y_LEAF_ROWS = 640, 64  # at most
_MIN_X_LEAVES, _MIN_Y_LEAVES = 8, 200  # that pay for building the trees
_SAMPLED_ROWS = 32  # of a node, to find its longest side


def is_quicker(backend: Backend, job: Job, k: int) -> bool:
    if job.x.width > backend.tuning.max_tree_width or job.x.count < _MIN_X_LEAVES * _X_LEAF_ROWS:
        return False
    has_enough_rows = job.y.count >= _Y_LEAF_ROWS * max(_MIN_Y_LEAVES, k)
    return has_enough_rows and all(np.isfinite(rows.values).all() for rows in (job.x, job.y))


class Leaves:
    """Owns the leaves of a tree over some rows: their `rows`, and the `low` and `high` corners of their boxes.

    All leaves are equally large. To that end, indices past the last row stand for the first rows again.
    """

    def __init__(self, values: np.ndarray, max_rows: int) -> None:
        self.row_count = len(values)
        leaf_count = 2 ** ((self.row_count - 1) // max_rows).bit_length()
        nodes = np.arange(leaf_count * -(-self.row_count // leaf_count))[None, :]
        columns = np.ascontiguousarray(values[nodes[0] % self.row_count].T)
        while len(nodes) < leaf_count:  # halve each node across its longest side
            size = nodes.shape[1]
            sample = columns[:, nodes[:, :: max(1, size // _SAMPLED_ROWS)]]
            longest_sides = np.ptp(sample, axis=2).argmax(axis=0)
            halves = np.argpartition(columns[longest_sides[:, None], nodes], size // 2, axis=1)
            nodes = np.take_along_axis(nodes, halves, axis=1).reshape(2 * len(nodes), -1)
        self.rows = nodes
        inside = np.take(columns, nodes, axis=1)
        self.low = inside.min(axis=2).astype(float)
        self.high = inside.max(axis=2).astype(float)

    def rows_in(self, chosen_leaves: np.ndarray) -> np.ndarray:
        """In ascending order, and each only once."""
        rows = np.sort(self.rows[chosen_leaves], axis=None)
        return rows[rows < self.row_count]


def nearest(backend: Backend, job: Job, k: int, bound: EuclideanBound) -> tuple[Array, Array]:
    distances = np.empty((job.x.count, k), job.program.result_dtype)
    indices = np.empty((job.x.count, k), np.int64)
    # A leaf's queries are not consecutive, so in a self-join each finds itself too, and drops that afterwards.
    list_size = k if job.diagonal is None else k + 1
    of_leaves = job.unreported()._replace(diagonal=None, is_symmetric=False)

    def search(leaf: int) -> None:
        queries = x_leaves.rows[leaf] % job.x.count
        of_leaf = of_leaves._replace(x=Rows(job.x.values[queries]))
        best = backend.top_k(queries.shape, list_size, job.program.result_dtype)

        def scan(chosen_leaves: np.ndarray) -> None:
            backend.run(of_leaf._replace(y_index=y_leaves.rows_in(chosen_leaves)), Nearest(best))

        # No pair is nearer than the widest gap between its two boxes along one axis.
        low, high = x_leaves.low[:, leaf, None], x_leaves.high[:, leaf, None]
        gaps = np.maximum(y_leaves.low - high, low - y_leaves.high).max(axis=0)
        enough_leaves = 2 * list_size // y_leaves.rows.shape[1] + 4
        is_near = gaps <= max(0, np.partition(gaps, enough_leaves)[enough_leaves])
        scan(is_near)
        reach = bound.reach(best.bounds().max(keepdims=True)) * (1 + SLACK)
        if (is_in_reach := ~is_near & (gaps <= reach)).any():
            scan(is_in_reach)

        lists = best.result()
        if job.diagonal is not None:
            lists = _without_self(*lists, queries + job.diagonal)
        distances[queries], indices[queries] = lists
        job.limits.report(len(queries) * job.y.count)

    with np.errstate(over="ignore"):
        x_leaves = Leaves(job.x.values, _X_LEAF_ROWS)
        y_leaves = Leaves(job.y.values, _Y_LEAF_ROWS)
        backend.for_each(search, range(len(x_leaves.rows)), job.limits)
    return distances, indices


def _without_self(distances: np.ndarray, indices: np.ndarray, own_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop from each list the row itself, or else its last entry."""
    moves_up = np.logical_or.accumulate(indices[:, :-1] == own_rows[:, None], axis=1)
    return np.where(moves_up, distances[:, 1:], distances[:, :-1]), np.where(moves_up, indices[:, 1:], indices[:, :-1])

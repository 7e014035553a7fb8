"""Searches through a k-d tree. Queries go in leaves too, and the tiled kernel visits the pairs of leaves in reach."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import cupy

from gpuprox._backends.base import Backend
from gpuprox._backends.cuda import search, tuning
from gpuprox._backends.cuda.device import Device
from gpuprox._backends.cuda.top_k import GpuTopK
from gpuprox._backends.job import Job
from gpuprox._backends.tree import FAN_OUT, Corners, Descent, NearestInTree, WithinInTree, bounds_between, filled_up
from gpuprox._compiler.reductions import Pairs, Within
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_BYTES_PER_CORNER_VALUE = 96  # of the temporaries for the bound between two boxes
_FOLLOWED_NODES = 4  # at least, at each level, on the way to the leaves that give the first bounds


def _in_leaves(array: Array) -> Array:
    """With the rows of a leaf along the first axis."""
    return filled_up(cupy, array, tuning.LEAF_ROWS)


class _Walk:
    """Owns the leaves of some queries, and how far each can still reach. A tile is a leaf of x with a leaf of y."""

    def __init__(self, backend: Backend, gpu: Device, job: Job, descent: Descent, queries: Array) -> None:
        self.backend = backend
        self.gpu = gpu
        self.descent = descent
        self.levels = descent.tree.levels
        self.job = job._replace(x_index=queries, y_index=descent.tree.order, limits=job.limits.unreported)
        self.max_values = descent.max_values[queries]
        rows = _in_leaves(cupy.concatenate([array[queries] for array in job.x if array is not None], axis=1))
        self.low, self.high, self.middle = rows.min(axis=0), rows.max(axis=0), rows[len(rows) // 2]
        self.reach = _in_leaves(self.max_values).max(axis=0)
        self.last_index = cupy.full(len(self.reach), job.y.count)  # that a row at the very reach may have
        node_bytes = _BYTES_PER_CORNER_VALUE * FAN_OUT * rows.shape[-1]
        wanted = node_bytes * len(self.reach) * tuning.OPEN_NODES_PER_LEAF
        self.nodes_at_once = backend.workspace_bytes(job.limits, wanted) / node_bytes

    def _children(self, level: int, parents: Array) -> tuple[Array, Array]:
        """The nodes of a level below each of these, and whether they exist. Those that do not repeat the last."""
        count = len(self.levels[level].first)
        children = parents[..., None] * FAN_OUT + cupy.arange(FAN_OUT)
        return cupy.minimum(children, count - 1), children < count

    def _bounds(self, x_corners: Corners, level: int, nodes: Array) -> Array:
        boxes = self.levels[level]
        return bounds_between(
            self.backend, self.job, self.descent.bound, x_corners, (boxes.low[nodes], boxes.high[nodes])
        )

    def nearest_leaves(self, count: int) -> Array:
        """For each leaf of x, about the nearest `count` of y to its middle row. −1 stands for none."""
        middle = self.middle[:, None, None]
        nodes = cupy.zeros((len(middle), 1), "int64")
        is_node = cupy.ones(nodes.shape, bool)
        for level in reversed(range(len(self.levels))):
            children, exists = self._children(level, nodes)
            exists &= is_node[..., None]
            bounds = cupy.where(exists, self._bounds((middle, middle), level, children), math.nan)
            children, exists, bounds = (array.reshape(len(middle), -1) for array in (children, exists, bounds))
            followed = max(count, _FOLLOWED_NODES) if level else count
            order = self.backend.xp.argsort(bounds, axis=1, stable=True)[:, :followed]
            nodes, is_node = (cupy.take_along_axis(array, order, axis=1) for array in (children, exists))
        return cupy.where(is_node, nodes, -1)

    def tiles_in_reach(self) -> Iterator[tuple[Array, Array]]:
        """Lists of leaves of x and of y. Each is tested against the reach as it then is."""
        x_leaves = cupy.arange(len(self.reach))
        return self._tiles_below(len(self.levels) - 1, x_leaves, cupy.zeros_like(x_leaves))

    def _tiles_below(self, level: int, x_leaves: Array, parents: Array) -> Iterator[tuple[Array, Array]]:
        for start, stop in blocks_of(len(parents), self.nodes_at_once):
            leaves = x_leaves[start:stop, None]
            nodes, exists = self._children(level, parents[start:stop])
            bounds, reach = self._bounds((self.low[leaves], self.high[leaves]), level, nodes), self.reach[leaves]
            wins_tie = (bounds == reach) & (self.levels[level].first[nodes] <= self.last_index[leaves])
            places, lanes = cupy.nonzero(exists & ((bounds < reach) | wins_tie))
            if level:
                yield from self._tiles_below(level - 1, leaves[places, 0], nodes[places, lanes])
            else:
                yield leaves[places, 0], nodes[places, lanes]

    def add_nearer(self, best: GpuTopK, tiles: Array, capacity: int) -> None:
        """Add the pairs of these tiles that beat their query's k-th best, and shorten the reach."""
        if not len(tiles):
            return
        bounds = cupy.minimum(best.bounds(), self.max_values)
        if not search.add_nearer(self.gpu, self.job, best, capacity, bounds, tiles=cupy.ascontiguousarray(tiles)):
            self.add_nearer(best, tiles[::2], capacity)
            self.add_nearer(best, tiles[1::2], capacity)
        self.reach = _in_leaves(cupy.minimum(best.bounds(), self.max_values)).max(axis=0)
        self.last_index = _in_leaves(best.bound_labels()).max(axis=0)


def _nearest_of(walk: _Walk, k: int, first_count: int) -> tuple[Array, Array]:
    best = cast(GpuTopK, walk.backend.top_k((walk.job.x_count,), k, walk.job.program.result_dtype))
    capacity = len(walk.reach) * first_count * tuning.LEAF_ROWS**2
    first_leaves = walk.nearest_leaves(first_count)
    x_leaves, places = cupy.nonzero(first_leaves >= 0)
    walk.add_nearer(best, cupy.stack([x_leaves, first_leaves[x_leaves, places]], axis=1), capacity)
    for x_leaves, y_leaves in walk.tiles_in_reach():
        is_new = (first_leaves[x_leaves] != y_leaves[:, None]).all(axis=1)
        walk.add_nearer(best, cupy.stack([x_leaves, y_leaves], axis=1)[is_new], capacity)
    return best.result()


def nearest(backend: Backend, gpu: Device, job: Job, reduction: NearestInTree) -> tuple[Array, Array]:
    descent, k = reduction.descent, reduction.k
    distances = cupy.full((job.x.count, k), math.nan, job.program.result_dtype)
    indices = cupy.zeros((job.x.count, k), "int64")
    first_count = 1 + 2 * k // tuning.LEAF_ROWS
    leaf_bytes = first_count * tuning.LEAF_ROWS**2 * tuning.BYTES_PER_LISTED_PAIR
    wanted = leaf_bytes * (1 + len(descent.queries) // tuning.LEAF_ROWS)
    leaves_at_once = max(1, backend.workspace_bytes(job.limits, wanted) // leaf_bytes)
    for start, stop in blocks_of(len(descent.queries), leaves_at_once * tuning.LEAF_ROWS):
        queries = descent.queries[start:stop]
        distances[queries], indices[queries] = _nearest_of(_Walk(backend, gpu, job, descent, queries), k, first_count)
        job.limits.report(len(queries) * job.y.count)
    return distances, indices


def within(backend: Backend, gpu: Device, job: Job, reduction: WithinInTree) -> tuple[Array, Array, Array]:
    queries = reduction.descent.queries
    found = [Pairs(queries[:0], queries[:0], reduction.descent.max_values[:0])]
    if len(queries):
        walk = _Walk(backend, gpu, job, reduction.descent, queries)
        for leaves in walk.tiles_in_reach():
            tiles = cupy.stack(leaves, axis=1)
            pairs = search.within(gpu, walk.job, Within(walk.max_values, reduction.counter), tiles=tiles)
            found.append(pairs._replace(i=queries[pairs.i]))
    job.limits.report(job.x.count * job.y.count)
    return backend.sort_pairs(Pairs.joined(backend.xp, found), job.x.count, job.limits)

"""A k-d tree, and the searches that a backend makes through one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import Node, node, replaced
from gpuprox._compiler.reductions import PairCounter, Paired, Reduction
from gpuprox._types import Array

FAN_OUT = 16  # the nodes below a node, which fill the lanes of a vector

Corners = tuple[Array, Array]  # the low and the high one of each box


class Boxes(NamedTuple):
    """The nodes of one level. A corner holds a row's values, and then its statistics."""

    low: Array
    high: Array
    first: Array  # the lowest index of a row in each, which settles ties


class Tree(NamedTuple):
    """Leaf p has the p-th run of rows in `order`, and node p of each later level the p-th run of `FAN_OUT` nodes."""

    order: Array
    leaves: Array  # (rows in a leaf, leaves, values and statistics). The last row fills up the last leaf
    levels: list[Boxes]  # from the leaves up. The last has at most `FAN_OUT` nodes


def filled_up(xp: Any, array: Array, size: int) -> Array:
    """Runs of `size` along the first axis, as (size, runs, ...). The last entry fills up the last run."""
    missing = -len(array) % size
    if missing:
        array = xp.concat([array, xp.broadcast_to(array[-1:], (missing, *array.shape[1:]))])
    return array.reshape(-1, size, *array.shape[1:]).swapaxes(0, 1)


def table_of(xp: Any, rows: Rows) -> Array:
    """The values of each row, and then its statistics."""
    return rows.values if rows.stats is None else xp.concat(rows, axis=1)


class Descent(NamedTuple):
    """How some rows of x go down a tree of y.

    `bound` is at most the program's value for any pair of a query and a row in a box, or NaN if all those are NaN.
    It reads the box's nearest point to the query as y, with its statistics. A leaf "spread" is positive if the box's
    rows differ: in the statistic that it names or, if it names none, in their values.
    """

    tree: Any  # as `Backend.stored_tree` gave it
    bound: Node
    queries: Array  # the rows of x to search for, best with near ones together. The others find nothing
    max_values: Array  # for each row of x, the largest value that is wanted


@dataclass(slots=True)
class NearestInTree(Reduction[tuple[Array, Array]]):
    """Lists as `TopK.result` gives them."""

    descent: Descent
    k: int


@dataclass(slots=True)
class WithinInTree(Reduction[tuple[Array, Array, Array]]):
    """All the pairs that are wanted, as `Backend.sort_pairs` gives them."""

    descent: Descent
    counter: PairCounter


@lru_cache(maxsize=256)
def _with_spreads_as_stats(bound: Node, stat_count: int) -> Node:
    spreads = [node("spread", value=k) for k in (*range(stat_count), None)]
    return replaced(bound, {leaf: node("y_stat", value=stat_count + k) for k, leaf in enumerate(spreads)})


def bounds_between(backend: Backend, job: Job, bound: Node, x_corners: Corners, y_corners: Corners) -> Array:
    """A `Descent`'s bound for boxes of queries against boxes of y. The arrays of their corners broadcast."""
    xp, width = backend.xp, job.x.width
    (x_low, x_high), (y_low, y_high) = x_corners, y_corners
    x_nearest = xp.minimum(xp.maximum(y_low, x_low), x_high)
    y_nearest = xp.minimum(xp.maximum(x_nearest, y_low), y_high)
    is_spread = (x_low != x_high) | (y_low != y_high)
    spreads = [is_spread[..., width:], is_spread[..., :width].any(axis=-1, keepdims=True)]
    shape, stat_count = x_nearest.shape[:-1], x_nearest.shape[-1] - width

    def rows_at(points: Array) -> Rows:
        stats = xp.concat([points[..., width:], *spreads], axis=-1)
        return Rows(points[..., :width].reshape(-1, width), stats.reshape(-1, stats.shape[-1])).contiguous(xp)

    program = job.program.with_outputs(_with_spreads_as_stats(bound, stat_count))
    of_boxes = Job(program, rows_at(x_nearest), rows_at(y_nearest), job.column_operands, job.scalars)
    return backend.run(of_boxes, Paired()).reshape(shape)

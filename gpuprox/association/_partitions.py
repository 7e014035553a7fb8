"""MIC's two steps: equal rows on one variable, and the best columns on another. Rows and columns are a grid's here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpuprox._backends.base import Backend
from gpuprox._inputs.limits import Share
from gpuprox._numerics.binning import equipartition
from gpuprox._numerics.ranks import Sorted, run_bounds
from gpuprox._ranges import blocks_of
from gpuprox._types import Array, Namespace
from gpuprox.association._counting import x_log_x
from gpuprox.association._orderings import Ordered, Side, gather, shared_sides
from gpuprox.association._variables import Setting

_BYTES_PER_COUNT = 32  # of array code: a count of points, and the temporaries of its cost


class Pass(NamedTuple):
    """One search, for all the grids that have `bins` rows. A clump is a run of points that no column's edge splits."""

    bins: int
    max_clumps: int
    max_columns: int


def column_costs(xp: Namespace, before: Array, after: Array) -> Array:
    """Points times entropy, for the columns between cumulated counts. The rows of the grid are the last axis."""
    inside = xp.clip(after - before, min=0)
    return x_log_x(xp, xp.sum(inside, axis=-1)) - xp.sum(x_log_x(xp, inside), axis=-1)


class Partitioner(Protocol):
    """The two steps, for variables of one number of points."""

    def scratch_bytes(self, one: Pass) -> int:
        """For one pair."""

    def on_shared_rows(self, x: Ordered, y: Ordered, i: Array, j: Array) -> tuple[Sorted, Sorted]:
        """Variables i[p] of x and j[p] of y, for each p. The last `end` of each is its number of points.

        Loops take pairs that share fewer rows than their number of points too.
        """

    def rows(self, variables: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        """Each point's row, as (passes, variables, points), and how many rows each variable has."""

    def gains(self, labels: Array, columns: Sorted, passes: Sequence[Pass], is_listed: bool = False) -> Array:
        """n times the most information in nats, as (columns from 2 for each pass in turn, row and column variable).

        If `is_listed`, each row variable has one column variable: that in the same place.
        """

    def tables(self, labels: Array, columns: Sorted, one: Pass) -> tuple[Array, Array]:
        """For one pair: the cumulated histogram, and the least cost of at most 1, 2, … columns up to each edge."""


def _edges(backend: Backend, first: Array, end: Array, bins: int) -> Array:
    xp = backend.xp

    def run_at(places: Array) -> tuple[Array, Array]:
        return xp.take_along_axis(first, places, axis=-1), xp.take_along_axis(end, places, axis=-1)

    return equipartition(backend, run_at, xp.full_like(first[..., :1], first.shape[-1]), bins)


class ArrayPartitioner(Partitioner):
    """In array operations, on a list of pairs at a time."""

    def __init__(self, setting: Setting, n: int) -> None:
        self.setting = setting
        self.backend = setting.backend
        self.xp = setting.xp
        self.n = n

    def scratch_bytes(self, one: Pass) -> int:
        return _BYTES_PER_COUNT * ((one.max_clumps + 1) ** 2 + self.n) * one.bins

    def on_shared_rows(self, x: Ordered, y: Ordered, i: Array, j: Array) -> tuple[Sorted, Sorted]:
        a, b = shared_sides(self.backend, x, y, i, j)

        def numbered_by_x(side: Side) -> Sorted:
            lines = gather(self.xp, a.place, side.order), side.first, side.end
            return Sorted(*(line[:, : self.n] for line in lines))

        return numbered_by_x(a), numbered_by_x(b)

    def rows(self, variables: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        xp, backend = self.xp, self.backend
        sorted_labels = []
        for one in passes:
            edges = _edges(backend, variables.first, variables.end, one.bins)
            is_past = edges[:, :, None] <= backend.arange(self.n)
            sorted_labels.append(xp.sum(xp.astype(is_past, backend.index_dtype), axis=1))
        labels = xp.stack([backend.unsort(of_pass, variables.order) for of_pass in sorted_labels])
        return labels, xp.stack(sorted_labels)[..., -1] + 1

    def _clump_edges(self, rows: Array, columns: Sorted, max_clumps: int) -> Array:
        """From 0 to n, padded with n. Tied points that lie in several rows are a clump by themselves."""
        xp, backend = self.xp, self.backend
        _, first, end = columns
        places = backend.arange(self.n)
        row_changes = rows != xp.roll(rows, 1, axis=-1)
        starts_tie = first == places
        changes_in_ties = xp.cumulative_sum(xp.astype(row_changes & ~starts_tie, backend.index_dtype), axis=-1)
        at_tie_end = xp.take_along_axis(changes_in_ties, end - 1, axis=-1)
        is_mixed = at_tie_end > xp.take_along_axis(changes_in_ties, first, axis=-1)
        starts_clump = (starts_tie & (row_changes | is_mixed | xp.roll(is_mixed, 1, axis=-1))) | (places == 0)
        edges = xp.sort(xp.where(starts_clump, places, self.n), axis=-1)[:, 1:max_clumps]
        has_too_many = xp.count_nonzero(starts_clump, axis=-1, keepdims=True) > max_clumps
        if max_clumps < self.n and backend.may_be_true(xp.any(has_too_many)):
            edges = xp.where(has_too_many, _edges(backend, *run_bounds(backend, starts_clump), max_clumps), edges)
        return xp.concat([first[:, :1], edges, end[:, -1:]], axis=-1)

    def _histograms(self, labels: Array, columns: Sorted, one: Pass) -> Array:
        """The points of each row before each edge between clumps."""
        xp = self.xp
        rows = xp.take_along_axis(labels, columns.order, axis=-1)
        edges = self._clump_edges(rows, columns, one.max_clumps)
        is_in_row = rows[:, None, :] == self.backend.arange(one.bins)[:, None]
        counts = xp.cumulative_sum(xp.astype(is_in_row, self.setting.widest_float), axis=-1, include_initial=True)
        edges = xp.broadcast_to(edges[:, None, :], (*counts.shape[:2], edges.shape[-1]))
        return xp.take_along_axis(counts, edges, axis=-1).mT

    def tables(self, labels: Array, columns: Sorted, one: Pass) -> tuple[Array, Array]:
        xp = self.xp
        counts = self._histograms(labels, columns, one)
        edges = self.backend.arange(counts.shape[1])
        costs = column_costs(xp, counts[:, :, None, :], counts[:, None, :, :])
        costs = xp.where(edges[:, None] <= edges, costs, math.inf)
        best = [costs[:, 0, :]]
        for _ in range(1, one.max_columns):
            best.append(xp.min(best[-1][:, :, None] + costs, axis=1))
        return counts, xp.stack(best, axis=1)

    def gains(self, labels: Array, columns: Sorted, passes: Sequence[Pass], is_listed: bool = False) -> Array:
        gains = [self._gains_of_pass(labels[k, ...], columns, one, is_listed) for k, one in enumerate(passes)]
        return self.xp.concat(gains)

    def _gains_of_pass(self, labels: Array, columns: Sorted, one: Pass, is_listed: bool) -> Array:
        xp = self.xp
        height = labels.shape[0]
        width = 1 if is_listed else columns.order.shape[0]
        max_pairs = self.setting.limits.bytes_for(Share.SCRATCH) / self.scratch_bytes(one)
        gains = []
        for block in blocks_of(height * width, max_pairs):
            pairs = self.backend.arange(*block)
            chosen = Sorted(*(xp.take(array, pairs if is_listed else pairs % width, axis=0) for array in columns))
            _, best = self.tables(xp.take(labels, pairs // width, axis=0), chosen, one)
            gains.append(best[:, :1, -1] - best[:, 1:, -1])
        return xp.reshape(xp.concat(gains).mT, (one.max_columns - 1, height, width))

"""MIC's two primitives, each in array operations and fused: equal rows on one variable, the best columns on another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._numerics.binning import equipartition
from gpuprox._numerics.ranks import Sorted, run_bounds
from gpuprox._ranges import blocks_of
from gpuprox._types import Array
from gpuprox.association import _mic_loops as loops
from gpuprox.association._counting import fixed_point_table, x_log_x
from gpuprox.association._variables import Setting


class Pass(NamedTuple):
    """One number of rows, with the most clumps to keep and the most columns to try."""

    bins: int
    cap: int
    levels: int

    def work(self, n: int) -> int:
        return 24 * n + self.cap**2 * (2 * self.bins + self.levels // 2) * (self.levels > 2) + 16 * self.cap * self.bins


def _edges(backend: Backend, first: Array, end: Array, bins: int) -> Array:
    xp, n = backend.xp, first.shape[-1]

    def run_at(places: Array) -> tuple[Array, Array]:
        return xp.take_along_axis(first, places, axis=-1), xp.take_along_axis(end, places, axis=-1)

    return equipartition(backend, run_at, xp.full_like(first[..., :1], n), bins)


def column_costs(xp: Any, before: Array, after: Array) -> Array:
    """Points times entropy, for the columns between cumulated counts. The rows of the grid are the last axis."""
    inside = xp.clip(after - before, min=0)
    return x_log_x(xp, xp.sum(inside, axis=-1)) - xp.sum(x_log_x(xp, inside), axis=-1)


class Portable:
    def __init__(self, setting: Setting, n: int) -> None:
        self.setting, self.backend, self.xp, self.n = setting, setting.backend, setting.xp, n

    def scratch_bytes(self, one: Pass) -> int:
        return 32 * ((one.cap + 1) ** 2 + self.n) * one.bins

    def rows(self, variables: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        """Each point's row, as (passes, variables, points), and how many rows each variable has."""
        xp, backend, labels = self.xp, self.backend, []
        for one in passes:
            edges = _edges(backend, variables.first, variables.end, one.bins)
            labels.append(xp.sum(xp.astype(edges[:, :, None] <= backend.arange(self.n), backend.index_dtype), axis=1))
        return xp.stack([backend.unsort(own, variables.order) for own in labels]), xp.stack(labels)[..., -1] + 1

    def _histograms(self, labels: Array, columns: Sorted, one: Pass) -> Array:
        """For a list of pairs, the points of each row before each edge between clumps."""
        xp, backend, (order, first, end) = self.xp, self.backend, columns
        rows, places = xp.take_along_axis(labels, order, axis=-1), backend.arange(self.n)
        changes, starts = rows != xp.roll(rows, 1, axis=-1), first == places
        inner = xp.cumulative_sum(xp.astype(changes & ~starts, backend.index_dtype), axis=-1)
        mixed = xp.take_along_axis(inner, end - 1, axis=-1) > xp.take_along_axis(inner, first, axis=-1)
        starts = (starts & (changes | mixed | xp.roll(mixed, 1, axis=-1))) | (places == 0)
        edges = xp.sort(xp.where(starts, places, self.n), axis=-1)[:, 1 : one.cap]
        many = xp.count_nonzero(starts, axis=-1, keepdims=True) > one.cap
        if one.cap < self.n and (not backend.can_read_values or bool(xp.any(many))):
            edges = xp.where(many, _edges(backend, *run_bounds(backend, starts), one.cap), edges)
        edges = xp.concat([first[:, :1], edges, end[:, -1:]], axis=-1)
        points = xp.astype(rows[:, None, :] == backend.arange(one.bins)[:, None], self.setting.widest_float)
        counts = xp.cumulative_sum(points, axis=-1, include_initial=True)
        return xp.take_along_axis(
            counts, xp.broadcast_to(edges[:, None, :], (*counts.shape[:2], edges.shape[-1])), axis=-1
        ).mT

    def tables(self, labels: Array, columns: Sorted, one: Pass) -> tuple[Array, Array]:
        """The histograms, and the least cost of at most 1, 2, … columns that end at each edge."""
        xp, counts = self.xp, self._histograms(labels, columns, one)
        edges = self.backend.arange(counts.shape[1])
        costs = xp.where(
            edges[:, None] <= edges, column_costs(xp, counts[:, :, None, :], counts[:, None, :, :]), math.inf
        )
        best = [costs[:, 0, :]]
        for _ in range(1, one.levels):
            best.append(xp.min(best[-1][:, :, None] + costs, axis=1))
        return counts, xp.stack(best, axis=1)

    def gains(self, labels: Array, columns: Sorted, passes: Sequence[Pass]) -> Array:
        """n times the most information in nats, as (columns from 2 for each pass in turn, row and column variable)."""
        xp, p, q, parts = self.xp, labels.shape[1], columns.order.shape[0], []
        for k, one in enumerate(passes):
            own = []
            for span in blocks_of(p * q, self.setting.limits.memory / 2 / self.scratch_bytes(one)):
                pairs = self.backend.arange(*span)
                chosen = Sorted(*(xp.take(part, pairs % q, axis=0) for part in columns))
                best = self.tables(xp.take(labels[k, ...], pairs // q, axis=0), chosen, one)[1][:, :, -1]
                own.append(best[:, :1] - best[:, 1:])
            parts.append(xp.reshape(xp.concat(own).mT, (one.levels - 1, p, q)))
        return xp.concat(parts)


class Fused(Portable):
    def __init__(self, setting: Setting, n: int) -> None:
        super().__init__(setting, n)
        assert setting.backend.run_loop
        self.run_loop = setting.backend.run_loop
        table, self.unit = fixed_point_table(n)
        self.table, self.limits = self.xp.asarray(table), setting.limits.unreported

    def scratch_bytes(self, one: Pass) -> int:
        return 8 * loops.best_columns_room(self.n, *one)[0]

    def _ordering(self, variables: Sorted) -> tuple[Array, Array]:
        return self.backend.contiguous(variables.order, "int32"), self.backend.contiguous(variables.end, "int32")

    def rows(self, variables: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        xp, p, n = self.xp, variables.order.shape[0], self.n
        labels = xp.empty((len(passes), p, n), dtype=xp.int32)
        made = xp.empty((len(passes), p), dtype=xp.int64)
        places, bins = np.arange(made.size), np.repeat([one.bins for one in passes], p)
        jobs = np.stack([places % p, bins, places, np.full_like(places, 24 * n)], axis=1)
        self.run_loop(loops.label_rows, jobs, n + 2, (*self._ordering(variables), n, labels, made), self.limits)
        return labels, made

    def _run(self, labels: Array, columns: Sorted, passes: Sequence[Pass]) -> tuple[Array, Array]:
        p, q, table = labels.shape[1], columns.order.shape[0], np.array(passes)
        work = np.array([one.work(self.n) for one in passes])
        firsts = np.cumsum(table[:, 2] - 1) - (table[:, 2] - 1)
        step = int(np.clip(self.backend.tuning.loop_job_work // work.max(), 1, q))
        k, i, j = (
            axis.ravel()
            for axis in np.meshgrid(np.arange(len(passes)), np.arange(p), np.arange(0, q, step), indexing="ij")
        )
        last = np.minimum(j + step, q)
        jobs = np.column_stack([k * p + i, table[k], j, last, (firsts[k] * p + i) * q, work[k] * (last - j)])
        gains = self.xp.empty((int(np.sum(table[:, 2] - 1)), p, q), dtype=self.xp.int64)
        arguments = self.backend.contiguous(labels, "int32"), *self._ordering(columns), self.table, self.n, p * q, gains
        room = max(map(self.scratch_bytes, passes)) // 8
        return gains, self.run_loop(loops.best_columns, jobs, room, arguments, self.limits)

    def gains(self, labels: Array, columns: Sorted, passes: Sequence[Pass]) -> Array:
        return self._run(labels, columns, passes)[0] * self.unit

    def tables(self, labels: Array, columns: Sorted, one: Pass) -> tuple[Array, Array]:
        """For one pair: they are what its job leaves in the scratch space."""
        scratch = self._run(labels[None], columns, [one])[1]
        _, pitch, start = loops.best_columns_room(self.n, *one)
        lines = scratch[start:][: (one.levels + one.bins) * pitch].reshape(1, -1, pitch)[
            ..., : int(scratch[self.n]) + 1
        ]
        return lines[:, one.levels :].mT * 1.0, lines[:, : one.levels] * self.unit

"""Searches over the pieces of a query, and the merging of what each piece finds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpuprox._backends.base import Found, Job, Rows, Screen, Tally, ensure_room, free_host_bytes, spans
from gpuprox._backends.portable.backend import smallest
from gpuprox._compiler.graph import Program
from gpuprox._pairwise.comparison import Query
from gpuprox._types import Array, Namespace

_BYTES_PER_PAIR = 80  # of a radius search, at the moment when its pairs are put in order
Best = tuple[Array, Array]
Lists = tuple[Array, Array, Array]


def merged(xp: Namespace, parts: Sequence[Best], k: int) -> Best:
    """The best k of several lists, given in the order of their indices."""
    distances, indices = (xp.concat(arrays, axis=-1) for arrays in zip(*parts))
    distances, order = smallest(xp, distances, k)
    return distances, xp.take_along_axis(indices, order, axis=-1)


def marked_empty(xp: Namespace, distances: Array, indices: Array) -> Best:
    empty = xp.isnan(distances)
    return xp.where(empty, math.inf, distances), xp.where(empty, -1, indices)


class Search:
    """Finds pairs within `radius`, or those of at least `min_similarity`. `offset` is as in `Query._matrix`."""

    def __init__(
        self, query: Query, radius: float = math.inf, min_similarity: float | None = None, offset: int | None = None
    ) -> None:
        self.query, self.engine, self.xp = query, query.engine, query.engine.xp
        self.min_similarity, self.offset = min_similarity, 0 if query.own else offset
        with np.errstate(over="ignore"):
            self.radius = float(np.dtype(query.plan.types.real).type(radius))
        formula = query.plan.formula
        self.program: Program = formula.distance if min_similarity is None else formula.if_similar
        self.home = np if query.plan.route.streams else self.xp

    def _jobs(self, i: int, x: Rows) -> Iterator[tuple[int, Job, int | None]]:
        plan = self.query.plan
        for j, job in self.query.jobs(self.program, x):
            if self.min_similarity is not None:
                job = job._replace(scalars=(*job.scalars, self.min_similarity))
            if plan.measure.to_euclidean and plan.is_surveyable and plan.columns is None:
                reach = self.radius if self.min_similarity is None else 1 - self.min_similarity + 1e-5
                job = job._replace(
                    screen=Screen(plan.measure.to_euclidean, reach, plan.derived if job.y is plan.held else None)
                )
            yield j, job, None if self.offset is None else self.offset + i - j

    def _nearest(self, i: int, x: Rows, k: int) -> Best:
        best: list[Best] = []
        for j, job, skip in self._jobs(i, x):
            distances, indices = self.engine.nearest(job, min(k, job.y.count), skip)
            best.append((distances, indices + j if j else indices))
            best = [merged(self.xp, best, k)] if len(best) > 1 else best
        return best[0]

    def nearest(self, k: int) -> Best:
        """Each row's k nearest, in order. An empty place has the distance NaN."""
        query = self.query
        shape = (*query.batch, query.n, k)
        ensure_room(
            self.engine, 2 * math.prod(shape) * (query.itemsize + 8), shape, "lower k, or search fewer rows at a time"
        )
        with query.running(query.n * query.m):
            parts = [[query.home(array) for array in self._nearest(i, x, k)] for i, x in query.x_pieces()]
        distances, indices = parts[0] if len(parts) == 1 else (self.home.concat(a, axis=-2) for a in zip(*parts))
        return distances, indices

    def within(self, most: int | None) -> Lists:
        """Distances and indices, row after row and in order, and where each row starts."""
        query = self.query
        if not self.engine.eager:
            raise TypeError(
                "radius_neighbors cannot run under jit, since the size of its result depends on the values: use knn"
            )
        if query.batch:
            raise ValueError(
                f"radius_neighbors takes no batch axes, got {query.batch}: call it for each batch, or use knn"
            )
        free = free_host_bytes() if query.plan.route.streams else self.engine.free_bytes()
        tally, parts = Tally(free / _BYTES_PER_PAIR), []
        with query.running(query.n * query.m):
            for i, x in query.x_pieces():
                lists = [self._all(i, x, tally)] if most is None or most >= query.m else self._capped(i, x, most, tally)
                parts += [[query.home(array) for array in part] for part in lists]
        return joined_lists(self.home, parts)

    def _all(self, i: int, x: Rows, tally: Tally) -> Lists:
        real = getattr(self.xp, self.program.real)
        bounds, parts = self.xp.full((x.count,), self.radius, dtype=real, device=self.engine.device), []
        for j, job, skip in self._jobs(i, x):
            found = self.engine.within(job, bounds, skip, tally)
            parts.append(found._replace(columns=found.columns + j) if j else found)
        found = parts[0] if len(parts) == 1 else Found(*map(self.xp.concat, zip(*parts)))
        return self.engine.ordered(found, x.count, self.query.limits.quiet)

    def _capped(self, i: int, x: Rows, most: int, tally: Tally) -> Iterator[Lists]:
        xp = self.xp
        for start, stop in spans(x.count, self.query.limits.memory / 64 / most) or [(0, 0)]:
            distances, indices = self._nearest(i + start, x(start, stop), most)
            kept = distances <= self.radius
            counts = xp.sum(xp.astype(kept, self.engine.index), axis=1)
            tally.add(int(xp.sum(counts)))
            yield distances[kept], indices[kept], xp.cumulative_sum(counts, include_initial=True)


def joined_lists(xp: Namespace, parts: Sequence[Sequence[Array]]) -> Lists:
    """The lists of consecutive ranges of rows, as one."""
    distances, indices, starts = zip(*parts)
    if len(parts) == 1:
        return distances[0], indices[0], starts[0]
    counts = xp.concat([own[1:] - own[:-1] for own in starts])
    return xp.concat(distances), xp.concat(indices), xp.cumulative_sum(counts, include_initial=True)

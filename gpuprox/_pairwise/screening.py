"""Prune a Euclidean search on 8-bit copies of the rows, and measure only the surviving pairs exactly."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.reductions import Matrix, Nearest, PairCounter, Paired, Pairs, TopK, Within
from gpuprox._inputs.limits import Share
from gpuprox._pairwise.bounds import EuclideanBound
from gpuprox._pairwise.screen import Frame, QuantizedQueries, quantize
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_MIN_QUERIES = 48  # that pay for making the copy of y
_MIN_KEPT_NUMBERS = 2**22  # in y, for which a kept copy pays even for one query
_MIN_Y_ROWS = 4096
_FEW_QUERIES = 16  # for which a round costs more to start than it saves
_EXACT_ROWS_PER_NEIGHBOUR = 200  # measured before the bounds are tight enough to screen
_MAX_SURVIVING_SHARE = 1 / 24  # of the pairs, beyond which measuring the survivors costs more than measuring all
_SAMPLED_QUERIES, _SAMPLED_ROWS = 48, 512  # to estimate that share
_BYTES_PER_SURVIVOR = 64
BYTES_PER_NEIGHBOUR = 8 * _BYTES_PER_SURVIVOR  # a round finds about k new neighbours, among several times as many pairs
_BYTES_BESIDE_A_COPY = 48  # a row's statistics and index


def is_quicker(backend: Backend, job: Job, k: int, bound: EuclideanBound) -> bool:
    n, m, width = job.x.count, job.y.count, job.x.width
    if width not in backend.tuning.screened_widths or m < max(_MIN_Y_ROWS, 8 * _EXACT_ROWS_PER_NEIGHBOUR * k):
        return False
    if n * m * width < backend.tuning.min_screened_terms:
        return False
    return n >= _MIN_QUERIES or (n > 0 and bound.search_index is not None and m * width >= _MIN_KEPT_NUMBERS)


def _where(pairs: Pairs, mask: Array) -> Pairs:
    return Pairs(*(array[mask] for array in pairs))


class Screening:
    """Owns the copies of x for one search. Those of y are kept in the bound's index, if it has one."""

    def __init__(self, backend: Backend, job: Job, bound: EuclideanBound) -> None:
        self.backend = backend
        self.job = job
        self.bound = bound
        self.limits = job.limits.unreported
        self.is_kept = bound.search_index is not None
        self.index = {} if bound.search_index is None else bound.search_index
        if "frame" not in self.index:
            self.index["frame"] = Frame.of(backend.xp, job.y.values)
        self.x = QuantizedQueries(backend, self.index["frame"], job.x, self.limits)
        most_bytes = _BYTES_PER_SURVIVOR * job.x.count * job.y.count
        self.max_survivors = backend.workspace_bytes(self.limits, most_bytes) / _BYTES_PER_SURVIVOR
        row_bytes = job.y.width + _BYTES_BESIDE_A_COPY
        self.block_rows = backend.workspace_bytes(self.limits, row_bytes * job.y.count, Share.INDEX) / row_bytes

    def _y_copies(self, first: int, step: int) -> Iterator[tuple[Array, Rows]]:
        """The indices and the copies of the rows `first::step` of y: all at once if they are kept, else in blocks."""
        y = self.job.y
        for start, stop in blocks_of(len(range(first, y.count, step)), math.inf if self.is_kept else self.block_rows):
            copies = self.index.get((first, step))
            if copies is None:
                y_index = self.backend.arange(first + step * start, first + step * stop, step)
                copies = y_index, quantize(self.backend, self.x.frame, y, y_index, True, self.limits)
            if self.is_kept:
                self.index[first, step] = copies
            yield copies

    def _too_many_would_survive(self, excess: Job, bounds: Array) -> bool:
        step = -(-excess.x.count // _SAMPLED_QUERIES)
        queries = Rows(*(self.backend.xp.ascontiguousarray(array[::step]) for array in excess.x))
        sample = self.backend.run(excess._replace(x=queries, y=excess.y.block(0, _SAMPLED_ROWS)), Matrix())
        return (sample <= bounds[::step, None]).mean() > _MAX_SURVIVING_SHARE

    def _survivors(self, y_index: Array, y_copies: Rows, max_distances: Array) -> Pairs | None:
        """The exact values of all pairs that may be within these distances, or None if they are too many."""
        job, pair_count = self.job, self.job.x.count * y_copies.count
        with np.errstate(all="ignore"):
            excess, bounds = self.x.excess_job(y_copies, self.bound.reach(max_distances), self.limits)
        if job.x.count > self.backend.tuning.max_unsampled_queries and self._too_many_would_survive(excess, bounds):
            return None
        limit = min(2 * _MAX_SURVIVING_SHARE * pair_count, self.max_survivors)
        try:
            i, places, _ = self.backend.run(excess, Within(bounds, PairCounter(limit)))
        except MemoryError:
            return None
        j = y_index[places]
        values = self.backend.run(job._replace(x_index=i, y_index=j, limits=self.limits), Paired())
        if job.diagonal is not None:
            values = self.backend.xp.where(j == i + job.diagonal, math.nan, values)
        job.limits.report(pair_count)
        return Pairs(i, j, values)

    def _scan(self, y_index: Array, best: TopK) -> None:
        self.backend.run(self.job._replace(y_index=y_index), Nearest(best))

    def nearest(self, best: TopK) -> None:
        """Each round takes the rows halfway between those seen, so the bounds tighten whatever the order of y."""
        m = self.job.y.count
        step = 2 ** int(math.log2(m / (_EXACT_ROWS_PER_NEIGHBOUR * best.k)))
        self._scan(self.backend.arange(0, m, step), best)
        if self.job.x.count <= _FEW_QUERIES and self.is_kept:
            survivors = self._survivors(*next(self._y_copies(0, 1)), best.bounds())
            if survivors is not None:
                best.add(_where(survivors, survivors.j % step != 0))
                return
        while step > 1:
            for y_index, y_copies in self._y_copies(step // 2, step):
                survivors = self._survivors(y_index, y_copies, best.bounds())
                if survivors is None:
                    self._scan(y_index, best)
                else:
                    best.add(survivors)
            step //= 2

    def within(self, reduction: Within) -> Pairs:
        found = []
        for y_index, y_copies in self._y_copies(0, 1):
            survivors = self._survivors(y_index, y_copies, reduction.bounds)
            if survivors is None:
                found.append(self.backend.run(self.job._replace(y_index=y_index), reduction))
            else:
                found.append(_where(survivors, survivors.values <= reduction.bounds[survivors.i]))
                reduction.counter.add(len(found[-1].i))
        return Pairs(*map(self.backend.xp.concat, zip(*found)))

"""Prune a search on 8-bit copies of the rows, and measure only the surviving pairs exactly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.reductions import Matrix, Nearest, PairCounter, Pairs, TopK, Within
from gpuprox._inputs.limits import Share
from gpuprox._pairwise.screen import screen_type
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_MIN_KEPT_NUMBERS = 2**22  # in y, for which a kept copy pays even for one query
_MIN_Y_ROWS = 4096
_FEW_QUERIES = 16  # for which a round costs more to start than it saves
_EXACT_ROWS_PER_NEIGHBOUR = 200  # measured before the bounds are tight enough to screen
_MAX_SURVIVING_SHARE = 1 / 24  # of the pairs, beyond which measuring the survivors costs more than measuring all
_SAMPLED_QUERIES, _SAMPLED_ROWS = 48, 512  # to estimate that share
_BYTES_PER_SURVIVOR = 64
_SURVIVORS_PER_NEIGHBOUR = 8  # a round finds about k new neighbours, among up to so many times as many pairs
BYTES_PER_NEIGHBOUR = _SURVIVORS_PER_NEIGHBOUR * _BYTES_PER_SURVIVOR
_BYTES_BESIDE_A_COPY = 48  # a row's statistics and index
_SPANS_PER_SHUFFLE = 16  # rows that lie at equal steps are fetched ahead by the processor
_GOLDEN_SECTION = 2654435761  # of 2^32. Its multiples are spread evenly


def is_quicker(search: SearchJob, k: int) -> bool:
    """For the k nearest or, if k is 0, for a radius."""
    tuning, job = search.backend.tuning, search.job
    n, m, width = job.x.count, job.y.count, job.x.width
    if width not in tuning.screened_widths or m < max(_MIN_Y_ROWS, 8 * _EXACT_ROWS_PER_NEIGHBOUR * k):
        return False
    if n * m * width < tuning.min_screened_terms or not screen_type(search):
        return False
    return n >= tuning.min_screened_queries or (n > 0 and search.built.is_kept and m * width >= _MIN_KEPT_NUMBERS)


def pair_cost(search: SearchJob, k: int) -> float:
    """Of a pair in a scan, as a share of measuring it."""
    return search.backend.tuning.screened_pair_cost if is_quicker(search, k) else 1


class _Subset(NamedTuple):
    """One of every `step` rows of y, which is a power of two: the one at `offset`, after a shuffle.

    A shuffle moves rows within each `span`. It changes along y, so that if rows of a few kinds take turns, all the
    kinds are among the first seen.
    """

    offset: int
    step: int
    span: int

    def row_at(self, place: Any) -> Any:
        start = place * self.step
        shuffle = (start // (self.span * _SPANS_PER_SHUFFLE) * _GOLDEN_SECTION & 0xFFFFFFFF) * self.span >> 32
        return start + ((self.offset ^ shuffle) & (self.step - 1))

    def size(self, row_count: int) -> int:
        whole_steps = row_count // self.step
        return whole_steps + (self.row_at(whole_steps) < row_count)

    def indices(self, backend: Backend, start: int, stop: int) -> Array:
        return self.row_at(backend.arange(start, stop)) if self.step > 1 else backend.arange(start, stop)


_ALL_ROWS = _Subset(0, 1, 1)


def spread_rows(backend: Backend, count: int, step: int) -> Array:
    """One of every `step` of so many rows, which is a power of two."""
    rows = _Subset(0, step, span=step)
    return rows.indices(backend, 0, rows.size(count))


class Screening:
    """Owns the copies of x for one search. Those of y are kept in the search's index, if it is kept."""

    def __init__(self, search: SearchJob) -> None:
        self.search = search
        self.backend = backend = search.backend
        self.job = job = search.job
        self.limits = job.limits.unreported
        self.is_kept = search.built.is_kept
        screen = screen_type(search)
        assert screen
        self.screen = screen(search)
        most_bytes = _BYTES_PER_SURVIVOR * job.x.count * job.y.count
        self.max_survivors = backend.workspace_bytes(self.limits, most_bytes) / _BYTES_PER_SURVIVOR
        row_bytes = job.y.width + _BYTES_BESIDE_A_COPY
        self.block_rows = backend.workspace_bytes(self.limits, row_bytes * job.y.count, Share.INDEX) / row_bytes

    def _copies_of(self, rows: _Subset, start: int, stop: int) -> tuple[Array, Rows]:
        y_index = rows.indices(self.backend, start, stop)
        return y_index, self.screen.y_copies(y_index)

    def _y_copies(self, rows: _Subset) -> Iterator[tuple[Array, Rows]]:
        """The indices and the copies of some rows of y: all at once if they are kept, else in blocks."""
        for block in blocks_of(rows.size(self.job.y.count), math.inf if self.is_kept else self.block_rows):
            yield self.search.built.get(rows, partial(self._copies_of, rows, *block))

    def _too_many_would_survive(self, excess: Job, bounds: Array) -> bool:
        step = -(-excess.x.count // _SAMPLED_QUERIES)
        queries = Rows(*(self.backend.xp.ascontiguousarray(array[::step]) for array in excess.x))
        sample = self.backend.run(excess._replace(x=queries, y=excess.y.block(0, _SAMPLED_ROWS)), Matrix())
        return (sample <= bounds[::step, None]).mean() > _MAX_SURVIVING_SHARE

    def _survivors(self, y_index: Array, y_copies: Rows, max_distances: Array, k: int = 0) -> Pairs | None:
        """The exact values of all pairs that may be within these distances, or None if they are too many."""
        job, pair_count = self.job, self.job.x.count * y_copies.count
        excess, bounds = self.screen.excess_job(y_index, y_copies, max_distances)
        if job.x.count > self.backend.tuning.max_unsampled_queries and self._too_many_would_survive(excess, bounds):
            return None
        limit = min(2 * _MAX_SURVIVING_SHARE * pair_count, self.max_survivors)
        expected = _SURVIVORS_PER_NEIGHBOUR * k * job.x.count
        try:
            i, places, _ = self.backend.run(excess, Within(bounds, PairCounter(limit), expected))
        except MemoryError:
            return None
        survivors = self.search.measured(i, y_index[places])
        job.limits.report(pair_count)
        return survivors

    def _scan(self, y_index: Array, best: TopK) -> None:
        self.backend.run(self.job._replace(y_index=y_index), Nearest(best))

    def nearest(self, best: TopK) -> None:
        """Each round doubles the rows seen, which are spread over y, so the bounds tighten whatever its order."""
        m = self.job.y.count
        step = 2 ** int(math.log2(m / (_EXACT_ROWS_PER_NEIGHBOUR * best.k)))
        scanned = _Subset(0, step, span=step)
        first_rows = self.search.built.get(("first", step), partial(spread_rows, self.backend, m, step))
        self._scan(first_rows, best)
        if self.job.x.count <= _FEW_QUERIES and self.is_kept:
            survivors = self._survivors(*next(self._y_copies(_ALL_ROWS)), best.bounds(), best.k)
            if survivors is not None:
                best.add(survivors.where(survivors.j != scanned.row_at(survivors.j // step)))
                return
        while step > 1:
            for y_index, y_copies in self._y_copies(_Subset(step // 2, step, scanned.span)):
                survivors = self._survivors(y_index, y_copies, best.bounds(), best.k)
                if survivors is None:
                    self._scan(y_index, best)
                else:
                    best.add(survivors)
            step //= 2

    def within(self, reduction: Within) -> Pairs:
        found = []
        for y_index, y_copies in self._y_copies(_ALL_ROWS):
            survivors = self._survivors(y_index, y_copies, reduction.bounds)
            if survivors is None:
                found.append(self.backend.run(self.job._replace(y_index=y_index), reduction))
            else:
                found.append(reduction.kept_of(survivors))
        return Pairs.joined(self.backend.xp, found)

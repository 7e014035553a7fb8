"""Skip pairs of packed rows whose counts of set bits alone rule them out: they share at most the smaller count."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpuprox._backends.job import Job, Rows
from gpuprox._compiler.graph import X, Y, node, replaced
from gpuprox._compiler.over import X_STAT, Y_STAT
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Matrix, Pairs, Within
from gpuprox._inputs.arrays import to_host
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._ranges import blocks_of
from gpuprox._types import Array

_MIN_Y_ROWS = 4096
_MIN_QUERIES = 48  # that pay for sorting y. A group has at least as many, to pay for gathering its rows of y
_MAX_GROUPS = 32
_MAX_COUNTS = 2**12  # between the least and the most. More would make too large a table
_MAX_KEPT_SHARE = 0.8  # of the pairs, beyond which reading y in order is quicker


class _ByCount(NamedTuple):
    """Rows in order of their counts. A row with a missing value is left out."""

    order: Array
    counts: np.ndarray  # each that occurs
    starts: np.ndarray  # of its rows in the order, and then their end

    @staticmethod
    def of(search: SearchJob, rows: Rows) -> _ByCount:
        xp = search.backend.xp
        (complete,) = xp.nonzero(~xp.isnan(rows.stats[:, 0]))
        counts = rows.stats[complete, 0].astype(np.min_scalar_type(search.fit.width))  # short keys sort quickly
        sizes = to_host(xp.bincount(counts)) if len(counts) else np.zeros(0, int)
        starts = np.cumulative_sum(sizes[sizes > 0], include_initial=True)
        return _ByCount(complete[xp.argsort(counts, stable=True)], np.flatnonzero(sizes), starts)


@lru_cache(maxsize=256)
def _at_most_overlap(program: Program) -> Program:
    most = node("minimum", X_STAT.node, Y_STAT.node)
    return program.with_outputs(replaced(program.outputs[0], {node("common_bits", X, Y): most}))


def _may_be_within(search: SearchJob, x_counts: np.ndarray, y_counts: np.ndarray, radius: float) -> np.ndarray:
    """For each count of x with each of y."""
    xp, program = search.backend.xp, _at_most_overlap(search.unfiltered_program)

    def rows_of(counts: np.ndarray) -> Rows:
        stats = xp.asarray(counts[:, None].astype(program.compute_dtype))
        return Rows(xp.zeros(stats.shape, dtype=program.storage_dtype), stats)

    best_cases = Job(program, rows_of(x_counts), rows_of(y_counts), scalars=search.job.scalars)
    return to_host(search.backend.run(best_cases, Matrix()) <= radius)


def _is_worth_trying(search: SearchJob) -> bool:
    job = search.job
    if not (search.fit.dtypes.packed and search.fit.measure.falls_with_overlap) or job.y.count < _MIN_Y_ROWS:
        return False
    has_enough_queries = job.x.count >= (1 if search.built.is_kept else _MIN_QUERIES)
    return has_enough_queries and job.x.count * job.y.count * job.x.width >= search.backend.tuning.min_screened_terms


def within_if_quicker(search: SearchJob, radius: float, reduction: Within) -> Pairs | None:
    """Queries are taken in groups of like counts, each against the rows of y whose counts may suit it."""
    if not _is_worth_trying(search):
        return None
    backend, job, xp = search.backend, search.job, search.backend.xp
    y = search.built.get("by count", partial(_ByCount.of, search, job.y))
    x = y if job.x is job.y else _ByCount.of(search, job.x)
    if not 0 < len(x.counts) * len(y.counts) <= _MAX_COUNTS**2:
        return None
    may_be_within = _may_be_within(search, x.counts, y.counts, radius)
    groups = []
    for start, stop in blocks_of(len(x.order), max(_MIN_QUERIES, len(x.order) / _MAX_GROUPS)):
        first, last = np.searchsorted(x.starts, [start, stop - 1], side="right") - 1
        suitable = np.flatnonzero(may_be_within[first : last + 1].any(axis=0))
        y_start, y_stop = (y.starts[suitable[0]], y.starts[suitable[-1] + 1]) if len(suitable) else (0, 0)
        groups.append((x.order[start:stop], y.order[y_start:y_stop]))
    if sum(len(queries) * len(y_index) for queries, y_index in groups) > _MAX_KEPT_SHARE * job.x.count * job.y.count:
        return None

    found = []
    for queries, y_index in groups:
        of_group = job._replace(x=job.x.take(xp, queries), y_index=y_index, diagonal=None, is_symmetric=False)
        i, j, values = backend.run(of_group, Within(reduction.bounds[queries], reduction.counter))
        pairs = Pairs(queries[i], j, values)
        found.append(pairs if job.diagonal is None else pairs.where(j != pairs.i + job.diagonal))
        job.limits.report(len(queries) * (job.y.count - len(y_index)))
    return Pairs.joined(xp, found)

"""One job of a search, with all that lets it skip pairs."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuprox._backends.base import Backend
from gpuprox._backends.job import Job
from gpuprox._compiler.graph import Node, node
from gpuprox._compiler.program import Program
from gpuprox._compiler.reductions import Paired, Pairs
from gpuprox._pairwise.comparison import BlockPair, Comparison
from gpuprox._pairwise.fitting import Fit
from gpuprox._pairwise.index import Index
from gpuprox._pairwise.labels import LabelFilter, LabelRule
from gpuprox._ranges import Block
from gpuprox._types import Array

_KEPT_QUERIES = 2**16  # that a kept reference is taken to serve


def at_least_floors(value: Node, floor_stat: int) -> Node:
    return node("maximum", value, node("maximum", node("x_stat", value=floor_stat), node("y_stat", value=floor_stat)))


class SearchJob(NamedTuple):
    job: Job  # its program gives NaN for a pair that the labels forbid
    unfiltered_program: Program
    fit: Fit
    labels: LabelRule
    max_distance: float  # no pair beyond this is wanted
    built: Index  # from the values of y
    built_trees: Index  # which also depend on the labels. They last at least as long as the call
    query_count: int  # that a tree of this y would serve
    floor_stat: int | None = None  # if the program gives at least this statistic of each row
    max_values: Array | None = None  # for each query, a value beyond which its neighbours may be left out

    @property
    def backend(self) -> Backend:
        return self.fit.backend

    @property
    def has_plain_rows(self) -> bool:
        return self.fit.has_plain_rows and not self.job.batch_shape

    def block(self, x_block: Block) -> SearchJob:
        return self._replace(job=self.job.block(x_block), max_values=None)

    def on(self, job: Job) -> SearchJob:
        """The same search on other rows, of which nothing has been built."""
        built = Index(self.backend, is_kept=False)
        return self._replace(job=job, built=built, built_trees=built, query_count=job.x.count, max_values=None)

    def measured(self, i: Array, j: Array) -> Pairs:
        """Some pairs with their values. In a self-join, a row's pair with itself has NaN."""
        job = self.job
        values = self.backend.run(job.unreported()._replace(x_index=i, y_index=j), Paired())
        if job.diagonal is not None:
            values = self.backend.xp.where(j == i + job.diagonal, math.nan, values)
        return Pairs(i, j, values)


def search_job(comparison: Comparison, blocks: BlockPair, labels: LabelFilter | None, max_distance: float) -> SearchJob:
    job, rule = blocks.job, LabelRule()
    built = built_trees = comparison.index_of(job)
    is_whole_reference = job.y is comparison.reference.rows
    if is_whole_reference and (labels or not built.is_kept):
        built_trees = comparison.own_index
    if labels:
        starts = comparison.x_offset + blocks.x_start, comparison.y_offset + blocks.y_start
        job, rule = labels.applied(comparison.backend, job, *starts)
    query_count = comparison.n if is_whole_reference else job.x.count
    if built.is_kept and not labels:
        query_count = max(query_count, _KEPT_QUERIES)
    return SearchJob(job, blocks.job.program, comparison.fit, rule, max_distance, built, built_trees, query_count)

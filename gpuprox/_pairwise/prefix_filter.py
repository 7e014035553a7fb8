"""Find similar sparse rows through the rare columns that they must share.

Put each row's entries in order, from the rarest column to the commonest. An entry's tail is the share of the row's
squared length that lies in it and after it. The squared cosine of two rows is at most the product of their tails at
the first column that they share. So only a row's prefix, whose tails are large, is indexed or looked up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuprox._backends.job import Rows
from gpuprox._compiler.monotone import SLACK
from gpuprox._compiler.reductions import Pairs
from gpuprox._inputs.arrays import to_host
from gpuprox._inputs.limits import Share
from gpuprox._pairwise.search_job import SearchJob
from gpuprox._ranges import block_of_each_row, blocks_by_work, rows_of_blocks
from gpuprox._types import Array, Namespace

# Costs, in pairs of the plain kernel.
_ENTRY_COST = 150  # of finding a row's prefix
_CANDIDATE_COST = 200
_TERMS_PER_PAIR, _MIN_TERMS = 64, 2**24  # the plain kernel does this in the time that it takes to start

_TAIL_LEVELS = 256
_BYTES_PER_CANDIDATE = 96
_THRESHOLD_STEP = 0.05  # a kept index serves all the thresholds of one step
_LARGEST_SIZE = 1e150  # of a value or its inverse, so that its square is a normal float64
_COLUMN_BUCKETS = 2**22  # in which columns are counted. Those that share one only seem commoner
_NO_COLUMN = -1  # the one entry of an empty row, since two of those may be equal


class _Prefixes(NamedTuple):
    rows: Array
    columns: Array
    tails: Array

    def take(self, places: Array) -> _Prefixes:
        return _Prefixes(*(array[places] for array in self))


def _entries(xp: Namespace, rows: Rows) -> tuple[Array, Array, Array]:
    """The row, the column and the magnitude of each entry that is finite and not 0."""
    csr = rows.values
    first, stop = int(csr.indptr[0]), int(csr.indptr[-1])
    sizes = xp.abs(csr.data[first:stop]).astype(float)
    entries = block_of_each_row(xp, csr.indptr - first, stop - first), csr.indices[first:stop], sizes
    counts = (sizes > 0) & (sizes < math.inf)
    return entries if counts.all() else (entries[0][counts], entries[1][counts], sizes[counts])


def _column_counts(xp: Namespace, y: Rows) -> Array:
    return xp.bincount(y.values.indices % _COLUMN_BUCKETS, minlength=min(y.width, _COLUMN_BUCKETS))


def _prefixes(xp: Namespace, of: Rows, column_counts: Array, least_tail: float) -> _Prefixes | None:
    """In order of row. None if some value is too large or too small to square."""
    rows, columns, sizes = _entries(xp, of)
    if not len(sizes) or sizes.max() > _LARGEST_SIZE or sizes.min() < 1 / _LARGEST_SIZE:
        return None
    counts = column_counts[columns % _COLUMN_BUCKETS]
    order = xp.argsort(rows * (int(counts.max()) + 1) + counts, stable=True)  # columns that tie stay in their order
    columns, squares = columns[order], sizes[order] ** 2
    squared_lengths = xp.bincount(rows, squares, minlength=of.count)
    shares = squares / squared_lengths[rows]
    shares_so_far = xp.cumsum(shares)
    last_of_row = xp.cumsum(xp.bincount(rows)) - 1
    tails = shares_so_far[last_of_row][rows] - shares_so_far + shares + SLACK
    prefixes = _Prefixes(rows, columns, tails).take(tails >= least_tail)
    (empty,) = xp.nonzero(squared_lengths == 0)
    of_empty = _Prefixes(empty, xp.full_like(empty, _NO_COLUMN), xp.ones(len(empty)))
    together = _Prefixes(*map(xp.concat, zip(prefixes, of_empty)))
    return together.take(xp.argsort(together.rows, stable=True)) if len(empty) else together


def _keys(xp: Namespace, columns: Array, tails: Array) -> Array:
    """They order by column, and then from the largest tail down."""
    return (columns - _NO_COLUMN) * _TAIL_LEVELS + ((1 - tails.clip(0, 1)) * (_TAIL_LEVELS - 1)).astype("int64")


def _inverted_index(xp: Namespace, prefixes: _Prefixes | None) -> tuple[Array, Array] | None:
    """The keys in order, and the row of each."""
    if prefixes is None:
        return None
    keys = _keys(xp, prefixes.columns, prefixes.tails)
    order = xp.argsort(keys, stable=False)
    return keys[order], prefixes.rows[order]


def _is_worth_trying(search: SearchJob) -> bool:
    job, fit = search.job, search.fit
    if not (fit.dtypes.sparse and fit.measure.is_at_most_cosine and search.max_distance <= 1 - 2 * _THRESHOLD_STEP):
        return False
    if fit.programs.omits_missing or fit.column_operands is not None or job.x.width >= 2**63 // _TAIL_LEVELS - 1:
        return False
    pair_count = job.x.count * job.y.count
    entries_to_order = job.x.values.data.size + (0 if search.built.is_kept else job.y.values.data.size)
    is_large = pair_count * _TERMS_PER_PAIR >= max(_MIN_TERMS, search.backend.tuning.min_screened_terms)
    return is_large and _ENTRY_COST * entries_to_order < pair_count


def _measured(search: SearchJob, rows: Array, starts: Array, lengths: Array, indexed_rows: Array) -> Pairs:
    """The distinct pairs of these rows of x with their runs of the index."""
    job, xp = search.job, search.backend.xp
    runs, places = rows_of_blocks(xp, starts, xp.cumulative_sum(lengths, include_initial=True))
    pairs = xp.sort(rows[runs] * job.y.count + indexed_rows[places], stable=False)
    pairs = xp.concat([pairs[:1], pairs[1:][pairs[1:] != pairs[:-1]]])
    return search.measured(pairs // job.y.count, pairs % job.y.count)


def candidates_if_quicker(search: SearchJob) -> Iterator[Pairs] | None:
    """Blocks of measured pairs, among which are all those within the search's largest distance."""
    if not _is_worth_trying(search):
        return None
    job, xp, built = search.job, search.backend.xp, search.built
    least_cosine = 1 - search.max_distance - SLACK
    steps = math.floor(least_cosine / _THRESHOLD_STEP)
    column_counts = built.get("column counts", partial(_column_counts, xp, job.y))
    prefixes_of = partial(_prefixes, xp, column_counts=column_counts, least_tail=(steps * _THRESHOLD_STEP) ** 2)
    x = prefixes_of(job.x)
    index = built.get(("prefixes", steps), lambda: _inverted_index(xp, x if job.y is job.x else prefixes_of(job.y)))
    if x is None or index is None:
        return None
    keys, indexed_rows = index
    x = x.take(x.tails >= least_cosine**2)
    starts = xp.searchsorted(keys, _keys(xp, x.columns, xp.ones_like(x.tails)))
    lengths = xp.searchsorted(keys, _keys(xp, x.columns, least_cosine**2 / x.tails), side="right") - starts
    host_lengths = to_host(lengths)
    if _CANDIDATE_COST * int(host_lengths.sum()) > job.x.count * job.y.count:
        return None

    # A row's entries stay in one block, so that a pair is found only once.
    row_starts = to_host(xp.searchsorted(x.rows, search.backend.arange(job.x.count + 1)))
    row_candidates = np.diff(np.cumulative_sum(host_lengths, include_initial=True)[row_starts])
    block_size = job.limits.bytes_for(Share.SCRATCH) / _BYTES_PER_CANDIDATE

    def each_block() -> Iterator[Pairs]:
        for start, stop in blocks_by_work(row_candidates + 1, block_size):
            entries = slice(row_starts[start], row_starts[stop])
            yield _measured(search, x.rows[entries], starts[entries], lengths[entries], indexed_rows)
            job.limits.report((stop - start) * job.y.count)

    return each_block()

"""MIC's irregular loops, which are compiled for the CPU and the GPU. See `_compiler/loops.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.loops import LANES, ONE, ZERO, first_job, job_step, lane, offset, sync

UNREACHABLE = np.int64(2**61)  # no cost is near it, and twice it does not wrap
PAD = 32  # a run of this many minima is whole vectors on any processor


class RowJobs(NamedTuple):
    """The columns of the table of jobs for `label_rows`."""

    variable: np.ndarray
    bins: np.ndarray
    place: np.ndarray  # in the result
    work: np.ndarray


class ColumnJobs(NamedTuple):
    """The columns of the table of jobs for `best_columns`. A job has one row of labels and a block of variables."""

    label_row: np.ndarray
    bins: np.ndarray
    max_clumps: np.ndarray
    max_columns: np.ndarray
    first_variable: np.ndarray
    end_variable: np.ndarray
    result_start: np.ndarray
    work: np.ndarray


ROW_JOB_SIZE = len(RowJobs._fields)
VARIABLE, ROW_BINS, PLACE, _ = range(ROW_JOB_SIZE)
COLUMN_JOB_SIZE = len(ColumnJobs._fields)
LABEL_ROW, BINS, MAX_CLUMPS, MAX_COLUMNS, FIRST_VARIABLE, END_VARIABLE, RESULT_START, _ = range(COLUMN_JOB_SIZE)


def equipartition(edges: Any, groups: Any, bins: Any) -> Any:
    """Merge the groups between `edges` into at most `bins` runs of about equal size, in place. Returns how many."""
    n = edges[groups]
    opened = ZERO
    closed = ZERO
    for g in range(ONE, groups):
        start = edges[g]
        opens = np.int64((start + edges[g + 1] - 2 * opened) * (bins - closed) >= 2 * (n - opened))
        edges[closed + 1] = start
        opened += opens * (start - opened)
        closed += opens
    edges[closed + 1] = n
    return closed + 1


def label_rows(
    jobs: Any, job_count: Any, scratch: Any, scratch_size: Any, stop: Any,
    order: Any, ends: Any, n: Any, labels: Any, row_counts: Any,
) -> None:  # fmt: skip
    """Equipartition variables: give each point its row, and count the rows."""
    edges = offset(scratch, first_job() * scratch_size)
    for number in range(first_job(), job_count, job_step()):
        job = offset(jobs, ROW_JOB_SIZE * number)
        first = job[VARIABLE] * n
        place = job[PLACE]
        if lane() == 0:
            groups = ZERO
            edges[0] = 0
            while edges[groups] < n:
                edges[groups + 1] = ends[first + edges[groups]]
                groups += 1
            row_counts[place] = equipartition(edges, groups, job[ROW_BINS])
        sync()
        for row in range(row_counts[place]):
            for k in range(edges[row] + lane(), edges[row + 1], LANES):
                labels[place * n + order[first + k]] = row
        sync()


def clump(rows: Any, ends: Any, n: Any, edges: Any) -> Any:
    """Edges between runs of points in one row. Tied points that lie in several rows are a run by themselves."""
    clumps = ZERO
    previous = -ONE
    k = ZERO
    while k < n:
        end = np.int64(ends[k])
        kind = rows[k]
        if end > k + 1:
            differs = ZERO
            for tied in range(k + 1, end):
                differs |= rows[tied] ^ kind
            if differs != 0:
                kind = -2 - k
        edges[clumps] = k
        clumps += np.int64(kind != previous)
        previous = kind
        k = end
    edges[clumps] = n
    return clumps


def tabulate(rows: Any, n: Any, edges: Any, clumps: Any, bins: Any, counts: Any, pitch: Any) -> None:
    """The 2-D histogram, cumulated: counts[row, t] points of a row lie before edge t."""
    for row in range(bins + 1):
        for t in range(clumps + 1):
            counts[row * pitch + t] = 0
    inside = ZERO
    for k in range(n):
        inside += np.int64(k == edges[inside])
        counts[rows[k] * pitch + inside] += 1
    for row in range(bins):
        total = ZERO
        for t in range(clumps + 1):
            total += counts[row * pitch + t]
            counts[row * pitch + t] = total


def column_costs(
    edges: Any, counts: Any, pitch: Any, bins: Any, table: Any, t: Any, start_count: Any, cost: Any
) -> None:
    """Points times entropy, for each column from one of the first edges to edge t. Rows are taken two at a time."""
    whole = offset(table, edges[t])
    for row in range(ZERO, bins, 2 * ONE):
        upper_counts = offset(counts, row * pitch)
        lower_counts = offset(upper_counts, pitch)
        upper = offset(table, upper_counts[t])
        lower = offset(table, lower_counts[t])
        if row == 0:
            for s in range(lane(), start_count, LANES):
                cost[s] = whole[-edges[s]] - upper[-upper_counts[s]] - lower[-lower_counts[s]]
        else:
            for s in range(lane(), start_count, LANES):
                cost[s] -= upper[-upper_counts[s]] + lower[-lower_counts[s]]


def best_columns(
    jobs: Any, job_count: Any, scratch: Any, scratch_size: Any, stop: Any,
    labels: Any, order: Any, ends: Any, table: Any, n: Any, pair_count: Any, gains: Any,
) -> None:  # fmt: skip
    """The most information that 2, 3, … columns on one variable hold about the rows of another, times n.

    `table` holds m·log m in fixed point. `rows[n]` passes the number of clumps from the first lane to the others.
    """
    rows = offset(scratch, first_job() * scratch_size)
    for number in range(first_job(), job_count, job_step()):
        job = offset(jobs, COLUMN_JOB_SIZE * number)
        row_labels = offset(labels, job[LABEL_ROW] * n)
        bins = job[BINS]
        max_clumps = job[MAX_CLUMPS]
        max_columns = job[MAX_COLUMNS]
        pitch = (max_clumps + 2 * PAD) & -PAD
        cost = offset(rows, (n + PAD) & -PAD)
        best = offset(cost, pitch)
        counts = offset(best, max_columns * pitch)
        edges = offset(counts, (bins + 1) * pitch)
        for j in range(job[FIRST_VARIABLE], job[END_VARIABLE]):
            for k in range(lane(), n, LANES):
                rows[k] = row_labels[order[j * n + k]]
            sync()
            if lane() == 0:
                rows[n] = clump(rows, offset(ends, j * n), n, edges)
                if rows[n] > max_clumps:
                    rows[n] = equipartition(edges, rows[n], max_clumps)
                tabulate(rows, n, edges, rows[n], bins, counts, pitch)
                for line in range(max_columns):
                    for t in range(ONE + np.int64(rows[n] > PAD) * (rows[n] + PAD - 1)):
                        best[line * pitch + t] = 0
            sync()
            clumps = rows[n]
            # best[line, t] is the least cost of at most line + 1 columns that end at edge t.
            for t in range(ONE, clumps + 1):
                line_count = max_columns - np.int64(t < clumps)
                start_count = t
                if line_count == 1:
                    start_count = 1
                column_costs(edges, counts, pitch, bins, table, t, start_count, cost)
                if start_count > PAD:
                    start_count = (t + PAD - 1) & -PAD
                    for s in range(t + lane(), start_count, LANES):
                        cost[s] = UNREACHABLE
                sync()
                for line in range(ONE + lane(), line_count, LANES):
                    before = offset(best, (line - 1) * pitch)
                    least = UNREACHABLE
                    for s in range(start_count):
                        least = min(least, before[s] + cost[s])
                    best[line * pitch + t] = least
                if lane() == 0:
                    best[t] = cost[0]
                sync()
                if stop[0] != 0:
                    return
            for line in range(ONE + lane(), max_columns, LANES):
                place = job[RESULT_START] + (line - 1) * pair_count + j
                gains[place] = best[clumps] - best[line * pitch + clumps]


class ScratchLayout(NamedTuple):
    """Of `best_columns`, in 64-bit integers."""

    size: int
    pitch: int  # from one line of a table to the next
    tables_start: int  # of the best costs, which the histogram follows


def scratch_layout(n: int, bins: int, max_clumps: int, max_columns: int) -> ScratchLayout:
    pitch = (max_clumps + 2 * PAD) & -PAD
    costs_start = (n + PAD) & -PAD
    return ScratchLayout(costs_start + pitch * (max_columns + bins + 2) + n + 1, pitch, costs_start + pitch)

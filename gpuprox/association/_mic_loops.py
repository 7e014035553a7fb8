"""MIC's irregular loops, which are compiled for the CPU and the GPU. See `_compiler/loops.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import LANES, ONE, ZERO, first_job, job_step, lane, offset, sync

UNREACHABLE = np.int64(2**61)  # no cost is near it, and twice it does not wrap
PAD = 32  # a run of this many minima is whole vectors on any processor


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
    jobs: Any, count: Any, scratch: Any, room: Any, stop: Any, order: Any, ends: Any, n: Any, labels: Any, made: Any
) -> None:
    """Equipartition variables. A job is (variable, bins, place in the result, work)."""
    edges = offset(scratch, first_job() * room)
    for job in range(first_job(), count, job_step()):
        first = jobs[4 * job] * n
        place = jobs[4 * job + 2]
        if lane() == 0:
            groups = ZERO
            edges[0] = 0
            while edges[groups] < n:
                edges[groups + 1] = ends[first + edges[groups]]
                groups += 1
            made[place] = equipartition(edges, groups, jobs[4 * job + 1])
        sync()
        for row in range(made[place]):
            for k in range(edges[row] + lane(), edges[row + 1], LANES):
                labels[place * n + order[first + k]] = row
        sync()


def clump(rows: Any, ends: Any, n: Any, edges: Any) -> Any:
    """Edges between runs of points in one row. Tied points that span several rows are a run by themselves."""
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


def column_costs(edges: Any, counts: Any, pitch: Any, bins: Any, table: Any, t: Any, span: Any, cost: Any) -> None:
    """Points times entropy, for each column from an edge below `span` to edge t. Rows are taken two at a time."""
    whole = offset(table, edges[t])
    for row in range(ZERO, bins, 2 * ONE):
        these = offset(counts, row * pitch)
        those = offset(these, pitch)
        upper = offset(table, these[t])
        lower = offset(table, those[t])
        if row == 0:
            for s in range(lane(), span, LANES):
                cost[s] = whole[-edges[s]] - upper[-these[s]] - lower[-those[s]]
        else:
            for s in range(lane(), span, LANES):
                cost[s] -= upper[-these[s]] + lower[-those[s]]


def best_columns(
    jobs: Any, count: Any, scratch: Any, room: Any, stop: Any,
    labels: Any, order: Any, ends: Any, table: Any, n: Any, stride: Any, gains: Any,
) -> None:  # fmt: skip
    """The most information that 2, 3, … columns on one variable hold about the rows of another, times n.

    A job is (row of labels, bins, most clumps, most columns, first variable, last, place in the result, work).
    `table` holds m·log m in fixed point.
    """
    rows = offset(scratch, first_job() * room)
    for job in range(first_job(), count, job_step()):
        own = offset(labels, jobs[8 * job] * n)
        bins = jobs[8 * job + 1]
        cap = jobs[8 * job + 2]
        levels = jobs[8 * job + 3]
        pitch = (cap + 2 * PAD) & -PAD
        cost = offset(rows, (n + PAD) & -PAD)
        best = offset(cost, pitch)
        counts = offset(best, levels * pitch)
        edges = offset(counts, (bins + 1) * pitch)
        for j in range(jobs[8 * job + 4], jobs[8 * job + 5]):
            for k in range(lane(), n, LANES):
                rows[k] = own[order[j * n + k]]
            sync()
            if lane() == 0:
                rows[n] = clump(rows, offset(ends, j * n), n, edges)
                if rows[n] > cap:
                    rows[n] = equipartition(edges, rows[n], cap)
                tabulate(rows, n, edges, rows[n], bins, counts, pitch)
                for level in range(levels):
                    for t in range(ONE + np.int64(rows[n] > PAD) * (rows[n] + PAD - 1)):
                        best[level * pitch + t] = 0
            sync()
            clumps = rows[n]
            # best[l, t] is the least cost of at most l + 1 columns that end at edge t.
            for t in range(ONE, clumps + 1):
                top = levels - np.int64(t < clumps)
                span = t
                if top == 1:
                    span = 1
                column_costs(edges, counts, pitch, bins, table, t, span, cost)
                if span > PAD:
                    span = (t + PAD - 1) & -PAD
                    for s in range(t + lane(), span, LANES):
                        cost[s] = UNREACHABLE
                sync()
                for level in range(ONE + lane(), top, LANES):
                    before = offset(best, (level - 1) * pitch)
                    least = UNREACHABLE
                    for s in range(span):
                        least = min(least, before[s] + cost[s])
                    best[level * pitch + t] = least
                if lane() == 0:
                    best[t] = cost[0]
                sync()
                if stop[0] != 0:
                    return
            for level in range(ONE + lane(), levels, LANES):
                gains[jobs[8 * job + 6] + (level - 1) * stride + j] = best[clumps] - best[level * pitch + clumps]


def best_columns_room(n: int, bins: int, cap: int, levels: int) -> tuple[int, int, int]:
    """The scratch that a job needs, the pitch of its tables, and where they start."""
    pitch, start = (cap + 2 * PAD) & -PAD, (n + PAD) & -PAD
    return start + pitch * (levels + bins + 2) + n + 1, pitch, start + pitch

"""MIC's irregular loops, which are compiled for the CPU and the GPU. See `_compiler/loops.py`.

For each pass and pair, the points are cut into clumps and counted, and a recurrence finds the best columns. Both steps
work in the pair's tables, whose lines have an entry for each edge between clumps:

    best[line, t]     the least cost of at most line + 1 columns that end at edge t. Cost is points times entropy
    edges[t]          the points before edge t
    counts[row, t]    those of them that lie in a row. A row of zeros follows, since rows are taken two at a time

Lines are padded by repeating the last edge. In `best_columns` one worker takes a pair from start to end. To spread a
pair over many workers, `fill_tables` is followed by the stages of `recurrence_stage`.

A variable's `ordering` is three lines of one length: its order, and where the run of ties at each place starts and
ends. It may have fewer points than that, and its very last entry is their number. `x_log_x` holds m·log m in fixed
point at index −m, and 0 at the indices from 1 to n.

A tile of pairs has `height` variables for rows, each with `width` variables for columns. Those start `shift` later for
each next variable of rows: 0 for all pairs, and 1 for a list.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.loops import (
    CHUNK,
    LANES,
    ONE,
    ZERO,
    as_int32,
    at_difference,
    broadcast_chunk,
    chunk_length,
    count_earlier_lanes,
    count_lanes,
    empty_chunk,
    first_job,
    first_lane,
    increment,
    job_step,
    lane,
    offset,
    sync,
)
from gpuprox._numerics.binning_loops import ends_before

PAD = 32  # a run of this many values is whole vectors on any processor, and one warp
HEADER = PAD  # of a pair's tables. Its first entry is the number of clumps

# One job of a spread recurrence.
PANEL_EDGES = 32  # a multiple of a warp. Wider panels mean fewer launches, but fewer jobs in each
GROUP_LINES = 32  # each group computes the costs of columns again, but its lines are taken one after another


class PassTable(NamedTuple):
    """The columns of the table of passes. The last four are only for passes that are spread."""

    place: np.ndarray  # of its labels
    bins: np.ndarray
    max_clumps: np.ndarray
    max_columns: np.ndarray
    first_grid: np.ndarray  # of its gains
    tables_start: np.ndarray  # among the tables of one pair
    panels: np.ndarray
    line_groups: np.ndarray
    jobs_before: np.ndarray  # in the passes before it, for one pair


PASS_SIZE = len(PassTable._fields)
PLACE, BINS, MAX_CLUMPS, MAX_COLUMNS, FIRST_GRID, TABLES_START, PANELS, LINE_GROUPS, JOBS_BEFORE = range(PASS_SIZE)


def pitch_of(last: Any) -> Any:
    """From one line to the next, if their entries are numbered up to `last`."""
    return (last + PAD) & -PAD


def tables_size(bins: Any, max_clumps: Any, max_columns: Any) -> Any:
    """In 64-bit integers. Edges and counts have 32 bits."""
    pitch = pitch_of(max_clumps)
    return HEADER + max_columns * pitch + (bins + 2) * (pitch >> 1)


def padded(count: Any) -> Any:
    """Rounded up to whole vectors, unless it is so small that this would be mostly waste."""
    if count <= PAD:
        return count
    return pitch_of(count - 1)


def point_count(ordering: Any, length: Any) -> Any:
    return np.int64(ordering[3 * length - 1])


# Rows and clumps.


def marked_edges(marks: Any, n: Any) -> Any:
    """Replace marks on the points that start a group by the edges of the groups, from 0 to n. Returns how many."""
    groups = ONE
    first = ONE
    while first < n:  # unlike `range`, this lets the CPU drop the tests of k
        k = first + lane()
        is_marked = (k < n) & (marks[min(k, n - 1)] != 0)
        place = groups + count_earlier_lanes(is_marked)
        marks[place * np.int64(is_marked)] = k  # other points go to entry 0, since a branch would be mispredicted
        groups += count_lanes(is_marked)
        first += LANES
    sync()
    marks[0] = 0
    marks[groups] = n
    sync()
    return groups


def equipartition(edges: Any, groups: Any, bins: Any) -> Any:
    """Merge the groups between `edges` into at most `bins` runs of about equal size, in place. Returns how many.

    The lanes try the next groups, and the first of them that should open a run does so.
    """
    n = np.int64(edges[groups])
    opened = ZERO
    closed = ZERO
    g = ONE
    while g < groups:
        tried = min(g + lane(), groups - 1)
        opens = ends_before(np.int64(edges[tried]), edges[tried + 1], opened, n, bins - closed)
        g = min(g + first_lane(opens), groups - 1)
        any_opens = np.int64(count_lanes(opens) != 0)
        start = np.int64(edges[g])
        if lane() == 0:
            edges[closed + 1] = start
        opened += any_opens * (start - opened)
        closed += any_opens
        g += 1
    sync()
    edges[closed + 1] = n
    sync()
    return closed + 1


def label_rows(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    bins: Any, orderings: Any, n: Any, variable_count: Any, labels: Any, row_counts: Any,
) -> None:  # fmt: skip
    """Equipartition variables: give each point its row, and count the rows. A job is a pass and a variable."""
    edges = as_int32(offset(scratch, first_job() * scratch_size))
    for number in range(first_number + first_job(), end_number, job_step()):
        place = number // variable_count
        order = offset(orderings, (number - place * variable_count) * 3 * n)
        tie_starts = offset(order, n)
        count = point_count(order, n)
        for k in range(lane(), count, LANES):
            edges[k] = tie_starts[k] == k
        sync()
        row_count = equipartition(edges, marked_edges(edges, count), bins[place])
        row_counts[number] = row_count
        for row in range(row_count):
            for k in range(edges[row] + lane(), np.int64(edges[row + 1]), LANES):
                labels[number * n + order[k]] = row
        sync()


def clump(rows: Any, tie_starts: Any, tie_ends: Any, n: Any, edges: Any) -> Any:
    """Edges between runs of points in one row. Tied points that lie in several rows are a run by themselves."""
    splits_ties = ZERO
    for k in range(ONE + lane(), n, LANES):
        changes = rows[k] != rows[k - 1]
        edges[k] = changes & (tie_starts[k] == k)
        splits_ties |= np.int64(changes & (tie_starts[k] != k))
    sync()
    if splits_ties != 0:
        k = ONE + lane()
        while k < n:
            if (rows[k] - rows[k - 1]) * (k - tie_starts[k]) != 0:  # one branch to mispredict, rather than two
                edges[tie_starts[k]] = 1
                edges[tie_ends[k]] = 1
                k += (tie_ends[k] - k - 1) & -LANES  # to this lane's last point among the ties
            k += LANES
    sync()
    return marked_edges(edges, n)


def tabulate(rows: Any, n: Any, edges: Any, clumps: Any, bins: Any, counts: Any, pitch: Any, length: Any) -> None:
    """The 2-D histogram, cumulated. It spoils `rows`, where it flips the bits of the first point of each clump."""
    for row in range(bins + 1):
        for t in range(lane(), length, LANES):
            counts[row * pitch + t] = 0
    for t in range(lane(), clumps, LANES):
        rows[edges[t]] = ~rows[edges[t]]
    sync()
    opened = ZERO
    first = ZERO
    while first < n:
        k = first + lane()
        marked_row = np.int64(rows[min(k, n - 1)])
        opens = marked_row < 0
        inside = opened + count_earlier_lanes(opens) + np.int64(opens)
        opened += count_lanes(opens)
        if k < n:
            increment(counts, max(marked_row, ~marked_row) * pitch + inside)
        first += LANES
    sync()
    for row in range(lane(), bins, LANES):
        total = ZERO
        for t in range(length):
            total += counts[row * pitch + t]
            counts[row * pitch + t] = total
    sync()


def start_tables(one: Any, labels: Any, ordering: Any, x_log_x: Any, line_length: Any, rows: Any, tables: Any) -> None:
    """Fill a pair's tables for one pass: the counts, the first line of `best`, and upper bounds in its other lines."""
    n = point_count(ordering, line_length)
    bins = one[BINS]
    pitch = pitch_of(one[MAX_CLUMPS])
    best = offset(tables, HEADER)
    edges = as_int32(offset(best, one[MAX_COLUMNS] * pitch))
    counts = offset(edges, pitch)
    clump_edges = offset(rows, pitch_of(n))
    for k in range(lane(), n, LANES):
        rows[k] = labels[ordering[k]]
    sync()
    clumps = clump(rows, offset(ordering, line_length), offset(ordering, 2 * line_length), n, clump_edges)
    if clumps > one[MAX_CLUMPS]:
        clumps = equipartition(clump_edges, clumps, one[MAX_CLUMPS])
    tables[0] = clumps
    length = padded(max(clumps + 1, LANES))
    tabulate(rows, n, clump_edges, clumps, bins, counts, pitch, length)
    for t in range(lane(), length, LANES):
        edges[t] = clump_edges[min(t, clumps)]
        cost = x_log_x[-edges[t]]
        for row in range(bins):
            cost -= x_log_x[-counts[row * pitch + t]]
        best[t] = cost
    max_cost = x_log_x[-n]
    for line in range(ONE, one[MAX_COLUMNS]):
        for t in range(lane(), length, LANES):
            best[line * pitch + t] = max_cost * np.int64(t > 0)
    sync()


# The recurrence.


def column_costs(
    edges: Any, pitch: Any, bins: Any, x_log_x: Any, first_start: Any, start_count: Any, t: Any, costs: Any
) -> None:
    """For the columns from each of a chunk of starts to edge t. One that starts past its end costs 0."""
    starts = offset(edges, first_start)
    end = edges[t]
    for s in range(start_count):
        costs[s] = at_difference(x_log_x, starts[s], end)
    for row in range(ONE, bins + 1, 2 * ONE):
        upper = offset(starts, row * pitch)
        lower = offset(upper, pitch)
        upper_end = edges[row * pitch + t]
        lower_end = edges[(row + 1) * pitch + t]
        for s in range(start_count):
            costs[s] -= at_difference(x_log_x, upper[s], upper_end) + at_difference(x_log_x, lower[s], lower_end)


def relax(
    one: Any, tables: Any, x_log_x: Any, first_edge: Any, first_start: Any, end_start: Any,
    first_line: Any, end_line: Any,
) -> None:  # fmt: skip
    """Lower some lines of `best` at one edge for each lane, by trying a range of starts for the last column.

    A lane computes the costs of a chunk of starts once, and uses them for every line. A start past its edge does no
    harm, because more points never cost less.
    """
    pitch = pitch_of(one[MAX_CLUMPS])
    best = offset(tables, HEADER)
    edges = as_int32(offset(best, one[MAX_COLUMNS] * pitch))
    t = first_edge + lane()
    clumps = tables[0]
    end_start = min(end_start, min(first_edge + LANES - 1, clumps))
    if first_edge + LANES <= clumps:  # the last line is needed only at the last edge
        end_line = min(end_line, one[MAX_COLUMNS] - 1)
    if end_line <= first_line:
        return
    costs = empty_chunk()
    for start in range(first_start, end_start, CHUNK):
        start_count = chunk_length(end_start - start)
        padded_count = chunk_length(padded(end_start - start))
        column_costs(edges, pitch, one[BINS], x_log_x, start, start_count, t, costs)
        for s in range(start_count, padded_count):
            costs[s] = 0
        for line in range(first_line, end_line):
            least = best[line * pitch + t]
            before = broadcast_chunk(offset(best, (line - 1) * pitch + start))
            for s in range(padded_count):
                least = min(least, before[s] + costs[s])
            best[line * pitch + t] = least


def store_gains(one: Any, tables: Any, first_line: Any, end_line: Any, gains: Any, pair_count: Any) -> None:
    """What each number of columns saves over a single one. `gains` points at the pair's entry for the first grid."""
    pitch = pitch_of(one[MAX_CLUMPS])
    at_last_edge = offset(tables, HEADER + tables[0])
    sync()
    for line in range(first_line + lane(), end_line, LANES):
        gains[(one[FIRST_GRID] + line - 1) * pair_count] = at_last_edge[0] - at_last_edge[line * pitch]
    sync()


def best_columns(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    passes: Any, labels: Any, orderings: Any, x_log_x: Any, n: Any, height: Any, width: Any, shift: Any, gains: Any,
) -> None:  # fmt: skip
    """The most information that 2, 3, … columns on one variable hold about the rows of another, times n.

    A job is a pass and a pair. The scratch holds two lines of points, and then the tables.
    """
    points = offset(scratch, first_job() * scratch_size)
    tables = offset(points, pitch_of(n))
    for number in range(first_number + first_job(), end_number, job_step()):
        k = number // (height * width)
        one = offset(passes, k * PASS_SIZE)
        pair = number - k * height * width
        i = pair // width
        row_labels = offset(labels, (one[PLACE] * height + i) * n)
        ordering = offset(orderings, (pair - i * (width - shift)) * 3 * n)
        start_tables(one, row_labels, ordering, x_log_x, n, as_int32(points), tables)
        for first_edge in range(ZERO, tables[0] + 1, LANES):
            relax(one, tables, x_log_x, first_edge, ZERO, n, ONE, one[MAX_COLUMNS])
            if stop[0] != 0:
                return
        store_gains(one, tables, ONE, one[MAX_COLUMNS], offset(gains, pair), height * width)


# One pair over many workers.


def fill_tables(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    passes: Any, labels: Any, orderings: Any, x_log_x: Any, n: Any, height: Any, width: Any, shift: Any,
    first_pair: Any, block_size: Any, workspace: Any, pair_size: Any,
) -> None:  # fmt: skip
    """Start the tables of a block of pairs, each in `pair_size` of the workspace. A job is a pass and a pair."""
    points = as_int32(offset(scratch, first_job() * scratch_size))
    for number in range(first_number + first_job(), end_number, job_step()):
        k = number // block_size
        one = offset(passes, k * PASS_SIZE)
        in_block = number - k * block_size
        i = (first_pair + in_block) // width
        row_labels = offset(labels, (one[PLACE] * height + i) * n)
        ordering = offset(orderings, (first_pair + in_block - i * (width - shift)) * 3 * n)
        tables = offset(workspace, in_block * pair_size + one[TABLES_START])
        start_tables(one, row_labels, ordering, x_log_x, n, points, tables)


def pass_of_job(passes: Any, pass_count: Any, job: Any) -> Any:
    """The row of the pass that holds one of a pair's jobs, by bisection."""
    low = ZERO
    high = pass_count
    while high - low > 1:
        middle = (low + high) >> 1
        if passes[middle * PASS_SIZE + JOBS_BEFORE] <= job:
            low = middle
        else:
            high = middle
    return offset(passes, low * PASS_SIZE)


def recurrence_stage(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    passes: Any, pass_count: Any, x_log_x: Any, block_size: Any, workspace: Any, pair_size: Any,
    gains: Any, pair_count: Any,
) -> None:  # fmt: skip
    """One stage of a wavefront over `best`. A job is a pass, a panel of edges, a group of lines and a pair.

    Group g finishes panel p at stage g + p, one stage after the lines above it. At that stage, panel p and all those
    after it try the starts in panel p − 1, which is finished. Panel p goes on to try its own. No job reads what another
    of its stage writes.
    """
    for number in range(first_number + first_job(), end_number, job_step()):
        job = number // block_size
        in_block = number - job * block_size
        one = pass_of_job(passes, pass_count, job)
        tables = offset(workspace, in_block * pair_size + one[TABLES_START])
        panels_ahead = (job - one[JOBS_BEFORE]) // one[LINE_GROUPS]
        group = job - one[JOBS_BEFORE] - panels_ahead * one[LINE_GROUPS]
        front = (stage - group) * PANEL_EDGES
        panel_start = front + panels_ahead * PANEL_EDGES
        if (front < 0) | (panel_start > tables[0]):
            continue
        first_start = max(front - PANEL_EDGES, ZERO)
        end_start = front + PANEL_EDGES * np.int64(panels_ahead == 0)
        first_line = 1 + group * GROUP_LINES
        end_line = min(first_line + GROUP_LINES, one[MAX_COLUMNS])
        for first_edge in range(panel_start, min(panel_start + PANEL_EDGES, tables[0] + 1), LANES):
            relax(one, tables, x_log_x, first_edge, first_start, end_start, first_line, end_line)
        if end_start > tables[0]:
            store_gains(one, tables, first_line, end_line, offset(gains, in_block), pair_count)

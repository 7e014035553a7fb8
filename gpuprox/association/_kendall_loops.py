"""The loop of Kendall's tau. See `_ordering_loops.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import FLOAT_ZERO, ONE, ZERO, as_int32, choose, count_bits, first_job, job_step, offset
from gpuprox.association._ordering_loops import (
    END,
    FIRST,
    HAS_TIES,
    ORDER,
    PLACES,
    after_rooms,
    break_ties,
    count_of,
    line_of,
    on_shared_rows,
    ordering_at,
    room_for,
)

SUM_COUNT = 6
MAX_CELLS_PER_ROW = 8  # of a contingency table that is quicker to fill than a tree
WORD_BITS = 6  # of a rank: they give its place in a word of 64 marks
# A node with four children has a field for each of the first three, of the marks in the children above it.
FIELD_BITS = 21
FIELD_MASK = np.int64(2**FIELD_BITS - 1)
FIELD_ONES = np.int64(1 + 2**FIELD_BITS + 4**FIELD_BITS)
MAX_WIDE_LEVELS = np.int64(7)  # a field of any higher node could overflow


def scratch_size_for(n: Any) -> Any:
    """Three lines of 32-bit integers, with room for four, and the marks and the tree of `inversions`."""
    return 2 * n + 4 * ((n >> WORD_BITS) + 1)


def inversions(ranks: Any, count: Any, tree: Any) -> Any:
    """The pairs of a permutation that are out of order.

    Each rank that has been seen is marked by a bit. The words of marks are the leaves of a tree, whose nodes count the
    marks in their upper children: the lower nodes have four children, and the others two. All paths have one length,
    so no branch is mispredicted.
    """
    depth = ZERO
    while (ONE << (depth + WORD_BITS)) < count:
        depth += 1
    leaves = ONE << depth
    for k in range(ZERO, 2 * leaves):
        tree[k] = ZERO
    total = ZERO
    for k in range(ZERO, count):
        rank = np.int64(ranks[k])
        node = leaves + (rank >> WORD_BITS)
        mark = ONE << (rank & 63)
        total += count_bits(tree[node] & ~(mark - 1))
        tree[node] |= mark
        for _ in range(ZERO, min(depth >> 1, MAX_WIDE_LEVELS)):
            shift = FIELD_BITS * (node & 3)
            node >>= 2
            fields = tree[node]
            total += fields >> shift & FIELD_MASK
            tree[node] = fields + (FIELD_ONES & ~(-ONE << shift))
        while node > 1:
            is_upper = node & 1
            node >>= 1
            above = tree[node]
            total += above & (is_upper - 1)
            tree[node] = above + is_upper
    return total


def store_ties(ordering: Any, n: Any, sums: Any) -> Any:
    """Write the pairs of rows that are tied, and the ordered triples. Returns the number of distinct values."""
    end = line_of(ordering, n, END)
    levels = count_of(ordering)
    pairs = FLOAT_ZERO
    triples = FLOAT_ZERO
    k = ZERO
    while k < count_of(ordering) * ordering[HAS_TIES]:
        size = np.float64(end[k] - k)
        pairs += size * (size - 1) / 2
        triples += size * (size - 1) * (size - 2)
        levels -= end[k] - k - 1
        k = np.int64(end[k])
    sums[0] = pairs
    sums[1] = triples
    return levels


def rank_with_ties(x: Any, y: Any, n: Any, rows: Any, cursors: Any, ranks: Any) -> Any:
    """Write the ranks in y of rows that are in order of x and then of y. Tied values take rising ranks.

    Returns the pairs of rows that are tied in both variables.
    """
    x_first = line_of(x, n, FIRST)
    y_first = line_of(y, n, FIRST)
    y_place = line_of(y, n, PLACES)
    for k in range(ZERO, count_of(x)):
        cursors[k] = k
        ranks[k] = y_first[y_place[rows[k]]]
    total = ZERO
    earlier = ZERO
    previous = -ONE
    for k in range(ZERO, count_of(x)):
        y_run = ranks[k]
        ranks[k] = cursors[y_run]
        cursors[y_run] += 1
        cell = x_first[k] * n + y_run
        earlier = choose(cell == previous, earlier + 1, ZERO)
        total += earlier
        previous = cell
    return total


def excess_by_inversions(x: Any, y: Any, n: Any, tied: Any, room: Any) -> Any:
    """The concordant less the discordant pairs. `tied` adds the pairs that are tied in x to those tied in y.

    Once each variable's ties follow the other, the discordant pairs are the inversions.
    """
    count = count_of(x)
    ranks = as_int32(room)
    cursors = offset(ranks, n)
    rows = line_of(x, n, ORDER)
    if x[HAS_TIES] != 0:
        rows = offset(ranks, 2 * n)
        break_ties(x, n, line_of(y, n, ORDER), cursors, rows)
    untied = count * (count - 1) // 2 - tied
    if y[HAS_TIES] != 0:
        untied += rank_with_ties(x, y, n, rows, cursors, ranks)
    else:
        for k in range(ZERO, count):
            ranks[k] = line_of(y, n, PLACES)[rows[k]]
    return untied - 2 * inversions(ranks, count, offset(room, 2 * n))


def excess_by_table(x: Any, y: Any, n: Any, room: Any) -> Any:
    """As `excess_by_inversions`, from the contingency table. One line of that is counted at a time."""
    count = count_of(x)
    y_levels = as_int32(room)  # by row
    in_line = offset(y_levels, n)
    in_earlier_lines = offset(y_levels, 2 * n)
    level_count = ZERO
    start = ZERO
    while start < count:
        stop = np.int64(line_of(y, n, END)[start])
        for k in range(start, stop):
            y_levels[line_of(y, n, ORDER)[k]] = level_count
        in_line[level_count] = ZERO
        in_earlier_lines[level_count] = ZERO
        level_count += 1
        start = stop
    excess = ZERO
    start = ZERO
    while start < count:
        stop = np.int64(line_of(x, n, END)[start])
        for k in range(start, stop):
            in_line[y_levels[line_of(x, n, ORDER)[k]]] += 1
        below = ZERO
        for level in range(ZERO, level_count):
            above = start - below - in_earlier_lines[level]
            excess += in_line[level] * (below - above)
            below += in_earlier_lines[level]
            in_earlier_lines[level] += in_line[level]
            in_line[level] = ZERO
        start = stop
    return excess


def kendall_sums(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    i: Any, j: Any, x_orderings: Any, y_orderings: Any, n: Any, all_sums: Any,
) -> None:  # fmt: skip
    """See `KendallSums`."""
    own = offset(scratch, first_job() * scratch_size)
    for pair in range(first_number + first_job(), end_number, job_step()):
        whole_x = ordering_at(x_orderings, i[pair], n)
        whole_y = ordering_at(y_orderings, j[pair], n)
        x = on_shared_rows(whole_x, whole_y, n, room_for(own, ZERO, n))
        y = on_shared_rows(whole_y, whole_x, n, room_for(own, ONE, n))
        sums = offset(all_sums, pair * SUM_COUNT)
        sums[0] = count_of(x)
        cells = store_ties(x, n, offset(sums, 2)) * store_ties(y, n, offset(sums, 4))
        if cells <= MAX_CELLS_PER_ROW * count_of(x):
            sums[1] = excess_by_table(x, y, n, after_rooms(own, n))
        else:
            sums[1] = excess_by_inversions(x, y, n, sums[2] + sums[4], after_rooms(own, n))

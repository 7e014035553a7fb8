"""A variable's order, as loops read it, and its restriction to the rows of a pair. See `_compiler/loops.py`.

An `ordering` of a variable with n rows is a header and then four lines of n 32-bit integers:

    order[k]      the row at place k, from the least value up. Missing values come last
    first[k]      where the run of equal values at place k starts
    end[k]        where it ends
    place[row]    the inverse of the order
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import ONE, ZERO, as_int32, choose, offset

HEADER = 2
PRESENT, HAS_TIES = range(HEADER)
ORDER, FIRST, END, PLACES = range(4)
POINTS_PER_CHECK = 2**16  # of the flag that asks a loop to stop


def ordering_size(n: Any) -> Any:
    """In 32-bit integers. It is even, so that two fill as many 64-bit ones."""
    return HEADER + 4 * n


def line_of(ordering: Any, n: Any, which: Any) -> Any:
    return offset(ordering, HEADER + which * n)


def count_of(ordering: Any) -> Any:
    return np.int64(ordering[PRESENT])


def restrict(ordering: Any, n: Any, marks: Any, limit: Any, out: Any) -> None:
    """Write the ordering of the rows whose marks are below a limit. They keep their numbers."""
    order = line_of(ordering, n, ORDER)
    first = line_of(ordering, n, FIRST)
    new_order = line_of(out, n, ORDER)
    new_first = line_of(out, n, FIRST)
    new_end = line_of(out, n, END)
    new_place = line_of(out, n, PLACES)
    count = ZERO
    for k in range(ZERO, count_of(ordering)):
        row = order[k]  # one that is left out is overwritten, since a branch would be mispredicted
        new_order[count] = row
        new_end[count] = first[k]  # until the runs are known, this tells them apart
        new_place[row] = count
        count += np.int64(marks[row] < limit)
    out[PRESENT] = count
    out[HAS_TIES] = ZERO
    if ordering[HAS_TIES] != 0:
        find_runs(count, new_first, new_end, out)
    else:
        for k in range(ZERO, count):
            new_first[k] = k
            new_end[k] = k + 1


def find_runs(count: Any, first: Any, end: Any, out: Any) -> None:
    """At first `end` holds any numbers that are equal within a run."""
    start = ZERO
    has_ties = ZERO
    first[0] = ZERO
    for k in range(ONE, count):
        is_tied = end[k] == end[k - 1]
        start = choose(is_tied, start, k)
        first[k] = start
        has_ties |= np.int64(is_tied)
    stop = count
    for back in range(ONE, count + 1):
        k = count - back
        end[k] = stop
        stop = choose(first[k] == k, k, stop)
    out[HAS_TIES] = has_ties


def ordering_at(orderings: Any, variable: Any, n: Any) -> Any:
    return offset(orderings, variable * ordering_size(n))


def on_shared_rows(ordering: Any, other: Any, n: Any, room: Any) -> Any:
    """The ordering on the rows that another variable has too. It is written to `room`, unless it stays as it is."""
    shared = ordering
    if count_of(other) < n:
        restrict(ordering, n, line_of(other, n, PLACES), count_of(other), room)
        shared = room
    return shared


def room_for(scratch: Any, side: Any, n: Any) -> Any:
    """A worker's scratch starts with room for an ordering of side 0, and one of side 1."""
    return ordering_at(as_int32(scratch), side, n)


def after_rooms(scratch: Any, n: Any) -> Any:
    return offset(scratch, ordering_size(n))


def break_ties(ordering: Any, n: Any, rows: Any, cursors: Any, out: Any) -> None:
    """Write the order of a variable in which tied rows come as they do in `rows`."""
    first = line_of(ordering, n, FIRST)
    place = line_of(ordering, n, PLACES)
    count = count_of(ordering)
    for k in range(ZERO, count):
        cursors[k] = k
    for k in range(ZERO, count):
        row = rows[k]
        run = first[place[row]]
        out[cursors[run]] = row
        cursors[run] += 1


def sorted_values(ordering: Any, n: Any, values: Any, centre: Any, out: Any) -> None:
    """Write at least one value in order, as shares of the range, so that no square overflows.

    They are measured from the point of the range that is nearest to `centre`.
    """
    order = line_of(ordering, n, ORDER)
    count = count_of(ordering)
    low = values[order[0]] / 2  # halves, whose range cannot overflow
    high = values[order[count - 1]] / 2
    origin = smaller(larger(centre / 2, low), high)
    extent = high - low
    if extent == 0:
        extent += 1
    for k in range(ZERO, count):
        out[k] = (values[order[k]] / 2 - origin) / extent


# Unlike `min` and `max`, these need not look for NaN.


def smaller(a: Any, b: Any) -> Any:
    return a if a < b else b


def larger(a: Any, b: Any) -> Any:
    return a if a > b else b

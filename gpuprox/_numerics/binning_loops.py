"""The rule for bins of equal frequency, and the loop that applies it on a GPU. See `_compiler/loops.py`.

Bins are filled in turn along a sorted row of n values. Each aims at an equal share of what is left, and ends before or
after the run of equal values at its aim. The rule is plain arithmetic, so that it serves arrays and loops alike.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import ZERO, first_job, job_step, lane, offset

INFINITY = np.float32(np.inf)


def aim_of(opened: Any, n: Any, bins_left: Any, has_many_runs: Any) -> Any:
    """For a bin that starts at `opened`. `has_many_runs` is 1, or 0 if there are enough bins to give each run one."""
    return opened + has_many_runs * ((n - opened) // bins_left)


def ends_before(first: Any, end: Any, opened: Any, n: Any, bins_left: Any) -> Any:
    """Whether a bin that is not empty leaves out a run, because with it the bin would be no nearer to its share."""
    return (first + end - 2 * opened) * bins_left >= 2 * (n - opened)


def count_below(row: Any, length: Any, value: Any, or_equal: Any) -> Any:
    """By a binary search. NaN comes last in a sorted row, and is below nothing."""
    low = ZERO
    high = length
    while low < high:
        middle = (low + high) >> 1
        if row[middle] < value or (or_equal and row[middle] == value):
            low = middle + 1
        else:
            high = middle
    return low


def run_start(row: Any, place: Any) -> Any:
    if place == 0 or row[place - 1] != row[place]:
        return place
    return count_below(row, place, row[place], False)


def run_end(row: Any, place: Any, n: Any) -> Any:
    if place + 1 == n or row[place + 1] != row[place]:
        return place + 1
    return count_below(row, n, row[place], True)


def has_more_runs(row: Any, n: Any, bins: Any) -> Any:
    place = ZERO
    for _ in range(ZERO, bins):
        if place < n:
            place = run_end(row, place, n)
    return place < n


def frequency_edges(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    ordered: Any, width: Any, bins: Any, all_edges: Any,
) -> None:  # fmt: skip
    """Where each bin ends. A job is a sorted row, whose last edge is its number of values that are not NaN."""
    if lane() != 0:
        return
    for number in range(first_number + first_job(), end_number, job_step()):
        row = offset(ordered, number * width)
        n = count_below(row, width, INFINITY, True)
        has_many_runs = np.int64(has_more_runs(row, n, bins))
        opened = ZERO
        for k in range(ZERO, bins):
            if opened < n:
                aim = min(aim_of(opened, n, bins - k, has_many_runs), n - 1)
                first = run_start(row, aim)
                end = run_end(row, aim, n)
                opened = first if first > opened and ends_before(first, end, opened, n, bins - k) else end
            all_edges[number * bins + k] = opened

"""The loop of Chatterjee's xi. See `_ordering_loops.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import FLOAT_ZERO, ONE, ZERO, as_float64, first_job, job_step, offset
from gpuprox.association._distance_loops import distance_variance, fill_row_sums
from gpuprox.association._ordering_loops import (
    END,
    HAS_TIES,
    ORDER,
    PLACES,
    after_rooms,
    count_of,
    line_of,
    on_shared_rows,
    ordering_at,
    room_for,
)

SUM_COUNT = 4


def rank_jumps(x: Any, n: Any, y: Any) -> Any:
    """How far the rank of y moves in all, along the order of x. Tied values take the last of their ranks."""
    order = line_of(x, n, ORDER)
    place = line_of(y, n, PLACES)
    end = line_of(y, n, END)
    total = ZERO
    previous = np.int64(end[place[order[0]]])
    for k in range(ONE, count_of(x)):
        rank = np.int64(end[place[order[k]]])
        total += max(rank - previous, previous - rank)
        previous = rank
    return total


def rank_spread(y: Any, n: Any) -> Any:
    """For each row, the values of y below it times the others, in all."""
    count = np.float64(count_of(y))
    if y[HAS_TIES] == 0:
        return count * (count * count - 1) / 6
    end = line_of(y, n, END)
    total = FLOAT_ZERO
    k = ZERO
    while k < count:
        total += (count - k) * k * (end[k] - k)
        k = np.int64(end[k])
    return total


def rank_variance(y: Any, n: Any, ranks: Any) -> Any:
    count = count_of(y)
    end = line_of(y, n, END)
    for k in range(ZERO, count):
        ranks[k] = end[k] - end[count >> 1]
    row_sums = offset(ranks, n)
    return distance_variance(ranks, count, row_sums, fill_row_sums(ranks, count, row_sums))


def xi_sums(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    i: Any, j: Any, x_orderings: Any, y_orderings: Any, n: Any, all_sums: Any, is_tested: Any,
) -> None:  # fmt: skip
    """See `XiSums`. For a test, the scratch has two lines of floats."""
    own = offset(scratch, first_job() * scratch_size)
    for pair in range(first_number + first_job(), end_number, job_step()):
        whole_x = ordering_at(x_orderings, i[pair], n)
        whole_y = ordering_at(y_orderings, j[pair], n)
        x = on_shared_rows(whole_x, whole_y, n, room_for(own, ZERO, n))
        y = on_shared_rows(whole_y, whole_x, n, room_for(own, ONE, n))
        if count_of(x) == 0:
            continue
        sums = offset(all_sums, pair * SUM_COUNT)
        sums[0] = count_of(x)
        sums[1] = rank_jumps(x, n, y)
        sums[2] = rank_spread(y, n)
        # A constant x says nothing, whatever the order of its ties.
        if line_of(x, n, END)[0] == count_of(x):
            sums[2] = FLOAT_ZERO
        if is_tested != 0:
            sums[3] = rank_variance(y, n, as_float64(after_rooms(own, n)))

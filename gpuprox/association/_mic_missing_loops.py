"""The loop that restricts a pair of columns to the rows where neither is missing, in the form that MIC's loops read."""

from __future__ import annotations

from typing import Any

from gpuprox._compiler.loops import ONE, ZERO, first_job, job_step, offset
from gpuprox.association._ordering_loops import (
    END,
    FIRST,
    ORDER,
    PLACES,
    count_of,
    line_of,
    on_shared_rows,
    ordering_at,
    room_for,
)


def copy_ordering(shared: Any, numbers: Any, row_count: Any, ordering: Any, length: Any) -> None:
    """From the form of `_ordering_loops.py`, with new numbers for the rows."""
    count = count_of(shared)
    for k in range(ZERO, count):
        ordering[k] = numbers[line_of(shared, row_count, ORDER)[k]]
        ordering[length + k] = line_of(shared, row_count, FIRST)[k]
        ordering[2 * length + k] = line_of(shared, row_count, END)[k]
    ordering[3 * length - 1] = count


def shared_orderings(
    stage: Any, first_number: Any, end_number: Any, scratch: Any, scratch_size: Any, stop: Any,
    i: Any, j: Any, x_orderings: Any, y_orderings: Any, row_count: Any, x_out: Any, y_out: Any, length: Any,
) -> None:  # fmt: skip
    """The orderings of pairs on their shared rows, which are numbered in order of x. A job is a pair."""
    own = offset(scratch, first_job() * scratch_size)
    for pair in range(first_number + first_job(), end_number, job_step()):
        whole_x = ordering_at(x_orderings, i[pair], row_count)
        whole_y = ordering_at(y_orderings, j[pair], row_count)
        x = on_shared_rows(whole_x, whole_y, row_count, room_for(own, ZERO, row_count))
        y = on_shared_rows(whole_y, whole_x, row_count, room_for(own, ONE, row_count))
        numbers = line_of(x, row_count, PLACES)
        copy_ordering(x, numbers, row_count, offset(x_out, 3 * length * pair), length)
        copy_ordering(y, numbers, row_count, offset(y_out, 3 * length * pair), length)

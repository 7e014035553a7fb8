"""The loop that finds the edges of bins of equal frequency. See `_compiler/loops.py`, and `binning.py` for the rule."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import ONE, ZERO, first_job, job_step, lane, offset

JOB_SIZE = 2  # a row, and its work


def present_count(row: Any, width: Any) -> Any:
    """NaN comes last in a sorted row."""
    low = ZERO
    high = width
    while low < high:
        middle = (low + high) >> 1
        if row[middle] == row[middle]:
            low = middle + 1
        else:
            high = middle
    return low


def run_start(row: Any, place: Any) -> Any:
    if place == 0 or row[place - 1] != row[place]:
        return place
    low = ZERO
    high = place
    while low < high:
        middle = (low + high) >> 1
        if row[middle] < row[place]:
            low = middle + 1
        else:
            high = middle
    return low


def run_end(row: Any, place: Any, n: Any) -> Any:
    low = place + 1
    if low == n or row[low] != row[place]:
        return low
    high = n
    while low < high:
        middle = (low + high) >> 1
        if row[middle] == row[place]:
            low = middle + 1
        else:
            high = middle
    return low


def frequency_edges(
    jobs: Any, job_count: Any, scratch: Any, scratch_size: Any, stop: Any,
    ordered: Any, width: Any, bins: Any, all_edges: Any,
) -> None:  # fmt: skip
    """For each sorted row, where each of its bins ends. The last edge is its number of values that are not NaN."""
    for number in range(first_job(), job_count * (ONE if lane() == 0 else ZERO), job_step()):
        row = offset(ordered, jobs[JOB_SIZE * number] * width)
        edges = offset(all_edges, jobs[JOB_SIZE * number] * bins)
        n = present_count(row, width)

        # A bin for each distinct value, which stands if it takes in them all.
        opened = ZERO
        for k in range(ZERO, bins):
            if opened < n:
                opened = run_end(row, opened, n)
            edges[k] = opened

        if opened < n:
            opened = ZERO
            for k in range(ZERO, bins):
                bins_left = bins - k
                if opened < n:
                    share = np.int64(np.float64(n - opened) / np.float64(bins_left))  # a GPU's loops have no //
                    aim = min(opened + share, n - 1)
                    first = run_start(row, aim)
                    end = run_end(row, aim, n)
                    stops_before = first > opened and (first + end - 2 * opened) * bins_left >= 2 * (n - opened)
                    opened = first if stops_before else end
                edges[k] = opened

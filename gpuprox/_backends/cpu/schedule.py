"""Split a job into steps: enough to keep every thread busy, each short enough for Ctrl-C."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpuprox._backends.base import spans
from gpuprox._backends.cpu.kernels import BAND

# Work is counted in vector instructions. Waking a thread takes about as long as the least, the most about 50 ms.
LEAST_WORK, MOST_WORK = 1e6, 3e8
# A step transposes its rows of y anew, which costs as much as measuring about six rows of x.
_FEWEST_ROWS, _AMPLE_ROWS = 4 * BAND, 32 * BAND
_STEPS_PER_THREAD = 4

Span = tuple[int, int]


class Split(NamedTuple):
    batches: list[Span]
    rows: list[Span]
    parts: list[list[Span]]  # of the columns: each part is a task, and each of its spans a step


def _rounded_up(size: float, unit: int) -> int:
    return unit * max(1, math.ceil(size / unit))


def step_work(total: float, threads: int) -> float:
    return min(max(total / (threads * _STEPS_PER_THREAD if threads > 1 else 1), LEAST_WORK), MOST_WORK)


def split_grid(batches: int, n: int, m: int, pair_work: float, unit_rows: int, unit: int, threads: int) -> Split:
    """Prefer whole batches, then ranges of rows. Columns are shared out, in multiples of `unit`, if rows are few."""
    work = (n + 6) * m * pair_work
    step = step_work(batches * work, threads)
    if work <= step:
        return Split(spans(batches, step // work), [(0, n)], [[(0, m)]])
    even = batches * n / (threads * _STEPS_PER_THREAD)
    count = math.ceil(n / max(_FEWEST_ROWS, n * step / work, min(even, _AMPLE_ROWS)))
    rows = spans(n, _rounded_up(n / (_rounded_up(count, threads) if count > threads else count), unit_rows))
    columns = spans(m, _rounded_up(MOST_WORK / (rows[0][1] * pair_work), unit))
    shares = math.ceil(2 * threads / (batches * len(rows))) if threads > 1 else 1
    if len(columns) < shares:
        columns = spans(m, _rounded_up(m / shares, unit))
    return Split(spans(batches, 1), rows, [columns[k::shares] for k in range(min(shares, len(columns)))])


def split_list(batches: int, n: int, item_work: float, threads: int) -> list[tuple[int, int, int, int]]:
    step = step_work(batches * n * item_work, threads) / item_work
    return [(*b, *i) for b in spans(batches, step // max(n, 1)) for i in spans(n, _rounded_up(step, 16))]

"""The loop that counts joint labels. See `_compiler/loops.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuprox._compiler.loops import ZERO, first_job, job_step, lane, offset


class CountingJob(NamedTuple):
    """A row of the table of jobs: one variable of x against a block of those of y."""

    x_variable: int
    y_start: int
    y_stop: int
    result_start: int
    work: int


JOB_SIZE = len(CountingJob._fields)
X_VARIABLE, Y_START, Y_STOP, RESULT_START, _ = range(JOB_SIZE)


def joint_sums(
    jobs: Any, job_count: Any, scratch: Any, scratch_size: Any, stop: Any,
    order: Any, ends: Any, present: Any, codes: Any, steps: Any, n: Any, sums: Any,
) -> None:  # fmt: skip
    """Σ c·log c over the joint counts, one level of x at a time, so that the table is one line long.

    `steps[c]` is what the sum gains as a count goes from c to c + 1. A missing code is −1.
    """
    counts = offset(scratch, first_job() * scratch_size + 1)
    for number in range(first_job(), job_count, job_step()):
        job = offset(jobs, JOB_SIZE * number)
        first = job[X_VARIABLE] * n
        for j in range(job[Y_START], job[Y_STOP] * np.int64(lane() == 0)):
            y_codes = offset(codes, j * n)
            total = ZERO
            k = n - present[job[X_VARIABLE]]
            while k < n:
                end = np.int64(ends[first + k])
                for m in range(k, end):
                    code = y_codes[order[first + m]]
                    total += steps[counts[code]]
                    counts[code] += np.int64(code >= 0)
                if end - k < scratch_size:
                    for m in range(k, end):
                        counts[y_codes[order[first + m]]] = 0
                else:
                    for m in range(scratch_size - 1):
                        counts[m] = 0
                k = end
            sums[job[RESULT_START] + j] = total

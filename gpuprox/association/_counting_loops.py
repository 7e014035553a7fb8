"""The loop that counts joint labels. See `_compiler/loops.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuprox._compiler.loops import ZERO, first_job, job_step, lane, offset


def joint_sums(
    jobs: Any, count: Any, scratch: Any, room: Any, stop: Any,
    order: Any, ends: Any, present: Any, codes: Any, steps: Any, n: Any, sums: Any,
) -> None:  # fmt: skip
    """Σ c·log c over the joint counts, one level of x at a time, so that the table is one line long.

    A job is (variable of x, first variable of y, last, place in the result, work). A missing code is −1.
    """
    seen = offset(scratch, first_job() * room + 1)
    for job in range(first_job(), count, job_step()):
        first = jobs[5 * job] * n
        for j in range(jobs[5 * job + 1], jobs[5 * job + 2] * np.int64(lane() == 0)):
            own = offset(codes, j * n)
            total = ZERO
            k = n - present[jobs[5 * job]]
            while k < n:
                end = np.int64(ends[first + k])
                for m in range(k, end):
                    code = own[order[first + m]]
                    total += steps[seen[code]]
                    seen[code] += np.int64(code >= 0)
                if end - k < room:
                    for m in range(k, end):
                        seen[own[order[first + m]]] = 0
                else:
                    for m in range(room - 1):
                        seen[m] = 0
                k = end
            sums[jobs[5 * job + 3] + j] = total

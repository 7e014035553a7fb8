"""A call launches few kernels and seldom waits for the GPU, whatever the order of its rows."""

import pytest

from bench.gpu_counts import COUNTS


@pytest.mark.parametrize("count", COUNTS, ids=lambda count: count.name)
def test_launches_and_blocking_reads(gpu, simulator, count):
    got = count.measure()
    assert got[0] > 0 and all(number <= limit for number, limit in zip(got, count.limits, strict=True)), got

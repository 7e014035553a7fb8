"""The kernel launches and blocking reads of a second call, counted in the simulator, so they need no card.

The inputs are small, and the GPU's thresholds are lowered so that they take the routes of large ones.
"""

import sys
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import gpuprox as gp
from bench.harness import cupy, peer

gpusim, tuning, device = map(peer, ["gpusim", "gpuprox._backends.cuda.tuning", "gpuprox._backends.cuda.device"])


class Count(NamedTuple):
    name: str
    measure: Callable[[], tuple[float, ...]]
    limits: tuple[float, ...]


@contextmanager
def as_if_large():
    large = tuning.tuning_of(90)._replace(min_screened_terms=0, min_sliced_terms=0)
    with mock.patch.multiple("gpuprox._backends.cuda.tuning", FIRST_ROUND_PAIRS=2**14, tuning_of=lambda _: large):
        yield


def second_call(function, *arguments, **options):
    with as_if_large():
        function(*arguments, **options)
        before = gpusim.counts()
        function(*arguments, **options)
    counts = gpusim.counts() - before
    return counts.launches, counts.synchronizations


def rows(*shape, seed=0):
    return cupy.asarray(np.random.default_rng(seed).standard_normal(shape, "float32"))


def matrix(name, width):
    return second_call(gp.cdist, rows(260, width), rows(270, width, seed=1), name)


def one_query(name):
    return second_call(gp.Reference(rows(16_000, 8), name).knn, rows(1, 8, seed=1), k=10)


def ordered_over_shuffled(name, order):
    steps = rows(17_000, 8).get()
    if order == "drifting":
        y = steps + np.linspace(0, 60, len(steps), dtype="float32")[:, None]
    else:
        y = steps[np.argsort(steps[:, 0])]
    queries, shuffled = cupy.asarray(y[-48:]), np.random.default_rng(0).permutation(y)
    launches = [second_call(gp.knn, queries, cupy.asarray(each), name, k=2)[0] for each in (y, shuffled)]
    return (launches[0] / launches[1],)


def of_columns(function, **options):
    return second_call(function, rows(1000, 20), **options)[:1]


COUNTS = [
    *(
        Count(f"`cdist`, {name}, {width} wide", partial(matrix, name, width), (6, 1))
        for name in ("euclidean", "cosine", "correlation")
        for width in (8, 128)
    ),
    *(
        Count(f"one query against a kept `Reference`, {name}", partial(one_query, name), (12, 2))
        for name in ("euclidean", "cosine")
    ),
    *(
        Count(f"`knn`, {name}, {order} over shuffled rows", partial(ordered_over_shuffled, name, order), (2,))
        for name in ("euclidean", "cityblock")
        for order in ("sorted", "drifting")
    ),
    Count("Pearson", partial(of_columns, gp.correlation), (25,)),
    Count("mutual information, 10 bins", partial(of_columns, gp.mutual_information, bins=10), (60,)),
    Count("`squareform`", lambda: second_call(gp.squareform, gp.pdist(rows(300, 2)))[:1], (12,)),
]


def mic_warps(n, columns):
    """In flight, on average over the jobs of MIC's loops. No kernel is run, since launches do not depend on results."""
    warps, jobs = [], []

    def record(gpu, source, grid, threads, arguments, *_):
        if "loop_lane" in source:
            _, start, stop, *_ = arguments
            warps.append(min(grid[0] * threads // 32, 32 * gpu.multiprocessors))
            jobs.append(stop - start)

    with mock.patch.object(device.Device, "launch", record):
        gp.mic(rows(n, columns))
    return int(np.average(warps, weights=jobs))


def main():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    gpusim.install()
    print("| second call | launches; blocking reads | at most |\n| --- | --- | --- |")
    for name, measure, limits in COUNTS:
        got, most = ("; ".join(f"{number:.3g}" for number in numbers) for numbers in (measure(), limits))
        print(f"| {name} | {got} | {most} |", flush=True)
    print("\n| MIC, all pairs | warps in flight | at least |\n| --- | --- | --- |")
    for n, columns in ((1000, 60), (10_000, 16)):
        print(f"| {columns} columns of {n:,} rows | {mic_warps(n, columns):,} | 4,000 |", flush=True)

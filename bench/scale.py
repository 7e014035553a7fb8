"""Time and peak memory as the data grows. `SPELLMAN_CSV` names a file with a variable on each line, after its name."""

import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import gpuprox as gp
from bench.harness import distance, duration


def report(name, run, check):
    check(run())
    tracemalloc.start()
    start = time.perf_counter()
    run()
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"| {name} | {duration(seconds)} | {peak / 2**20:.0f} MiB |", flush=True)


def search(name, x, y, metric, **options):
    def check(found):
        first = np.concatenate([distance.cdist(x[:1], part, metric)[0] for part in np.array_split(y, 100)])
        np.testing.assert_allclose(found.distances[0], np.sort(first)[:10], rtol=1e-5)

    report(name, lambda: gp.knn(x, y, metric, k=10, **options), check)


def main():
    print("\n### scale\n\n| work | time | peak memory beyond the input |\n| --- | --- | --- |")
    rng = np.random.default_rng(0)
    x, y = rng.random((2000, 128), "float32"), rng.random((4_000_000, 128), "float32")
    for metric in ("euclidean", "cityblock"):
        for m in (400_000, 4_000_000):
            search(f"knn {metric}, 2,000 queries in {m:,} rows, `memory` 64 MiB", x, y[:m], metric, memory=2**26)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), y)
        y = np.load(Path(folder, "rows.npy"), mmap_mode="r")
        search("knn cosine in a memory-mapped file of 1.9 GiB, `memory` 256 MiB", x, y, "cosine")

    if "SPELLMAN_CSV" in os.environ:
        genes = np.genfromtxt(os.environ["SPELLMAN_CSV"], delimiter=",")[1:, 1:].T

        def check(found):
            np.testing.assert_allclose(found.score[-1], gp.mic(genes[:, found.first[-1]], genes[:, found.second[-1]]))

        report(
            "MIC of all 9.6 million Spellman pairs", lambda: gp.mic(genes), lambda m: np.testing.assert_equal(m, m.T)
        )
        report("the same, keeping the top 100", lambda: gp.top_pairs(genes, k=100), check)
    a, b = rng.random((2, 100_000))
    report(
        "MIC of one pair, n = 100,000", lambda: gp.mic(a, b), lambda score: np.testing.assert_array_less(score, 0.03)
    )

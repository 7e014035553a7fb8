"""Whole processes, from their start to their exit, beside one that only imports NumPy."""

import os
import subprocess
import sys
import tempfile
import time

from bench.harness import duration

RUNS = 9
FOUR_MEASURES = """
import numpy as np, gpuprox as gp
x = np.sin(np.arange({rows} * 32.0)).reshape(-1, 32)
for name in ("euclidean", "cityblock", "cosine", "chebyshev"):
    assert gp.{call}
"""
SMALL = FOUR_MEASURES.format(rows=100, call="cdist(x, x[:50], name)[1, 0] > 0")
THREADED = FOUR_MEASURES.format(rows=1000, call="cdist(x, x[:500], name)[1, 0] > 0")
SEARCHES = FOUR_MEASURES.format(rows=1000, call="knn(x[:500], x, name, k=5).indices[1, 0] == 1")
TARGET = 3.3


def seconds_of(script, cache_folder):
    environment = os.environ | {"GPUPROX_CACHE_DIR": cache_folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    return time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            ("`import numpy`", "import numpy", folder, None),
            ("`import gpuprox`", "import gpuprox", folder, None),
            ("four measures, `cdist` of 100 × 50 rows", SMALL, folder, TARGET),
            ("four measures, `cdist` of 1,000 × 500 rows", THREADED, folder, TARGET),
            ("four measures, `knn` of 500 rows in 1,000", SEARCHES, folder, TARGET),
            ("four measures, `cdist` of 100 × 50 rows, with no cache", SMALL, "", None),
        ]
        # They take turns, so that a busy spell slows them all.
        rounds = [[seconds_of(script, cache) for _, script, cache, _ in processes] for _ in range(RUNS)]
    times = [min(of_process) for of_process in zip(*rounds)]
    print("\n### startup\n\n| process | time | times NumPy's | at most |\n| --- | --- | --- | --- |")
    for (name, _, _, target), seconds in zip(processes, times):
        ratio = seconds / times[0]
        verdict = "" if target is None else f"{target:g}" + " **short**" * (ratio > target)
        print(f"| {name} | {duration(seconds)} | {ratio:.1f} | {verdict} |")

"""MIC and mutual information on noise. `MINEPY_PYTHON` names an interpreter that has minepy."""

import json
import os
import subprocess
from itertools import combinations, islice

import numpy as np

import gpuprox as gp
from bench.harness import Case, Missing, Part, Timed, agree, metrics

MINEPY = """
import json, sys, time, minepy, numpy
rows = numpy.array(json.load(sys.stdin))
start = time.perf_counter()
scores = minepy.pstats(rows)[0]
json.dump([scores.tolist(), time.perf_counter() - start], sys.stdout)
"""


def minepy(x, count):
    """All pairs of the first `count` columns, on the one core that minepy uses."""

    def run():
        if "MINEPY_PYTHON" not in os.environ:
            raise Missing("minepy")
        command, given = [os.environ["MINEPY_PYTHON"], "-c", MINEPY], json.dumps(x[:, :count].T.tolist())
        return Timed(
            *json.loads(subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout)
        )

    return Part(run, count * (count - 1) / (x.shape[1] * (x.shape[1] - 1)))


def same_corner(count):
    return lambda ours, theirs: agree(ours[:count, :count][np.triu_indices(count, 1)], theirs, 1e-9)


def by_bincount(a, b, levels):
    table = np.bincount(a * levels + b, minlength=levels**2).reshape(levels, levels) / len(a)
    joint, rows, columns = (-(p[p > 0] @ np.log(p[p > 0])) for p in (table, table.sum(0), table.sum(1)))
    return rows + columns - joint


def cases():
    rng = np.random.default_rng(0)
    for n, columns, count in ((23, 1000, 250), (200, 150, 16), (1000, 40, 6), (5000, 12, 3)):
        x = rng.random((n, columns))
        yield Case(
            f"MIC, all pairs, n = {n:,}", lambda: gp.mic(x), {"minepy": minepy(x, count)}, 30, agree=same_corner(count)
        )
    x = rng.random((1000, 2))
    yield Case("MIC, one pair, n = 1,000", lambda: gp.mic(x[:, 0], x[:, 1]), {"minepy": minepy(x, 2)}, 15)

    loops = {
        8: ("scikit-learn", metrics.mutual_info_score, 1000),
        200: ("bincount", lambda a, b: by_bincount(a, b, 200), 1),
    }
    for levels, (name, score, target) in loops.items():
        x = rng.integers(0, levels, (10_000, 200))
        rows = np.ascontiguousarray(x.T)
        loop = Part(lambda: [score(a, b) for a, b in islice(combinations(rows, 2), 199)], 1 / 100)
        yield Case(
            f"mutual information, {levels} levels",
            lambda: gp.mutual_information(x, base=np.e),
            {name: loop},
            target,
            agree=lambda ours, theirs: agree(ours[0, 1:], theirs, 1e-10),
        )

"""SciPy-style functions of two rows, which SciPy calls for each pair."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, distance

FUNCTIONS = {
    "Manhattan": lambda u, v: np.abs(u - v).sum(),
    "relative error": lambda u, v: np.sqrt(np.mean((u - v) ** 2)) / (1 + np.max(np.abs(u))),
    "dot product": lambda u, v: np.dot(u, v),
}


def cases():
    rng = np.random.default_rng(0)
    for width in (14, 128, 768):
        x, y = rng.normal(size=(900, width)), rng.normal(size=(1100, width))
        for name, function in FUNCTIONS.items():
            theirs = {"SciPy": Part(lambda: distance.cdist(x[:9], y, function), 0.01)}
            yield Case(f"{name}, {width} columns", lambda: gp.cdist(x, y, function), theirs, 100)

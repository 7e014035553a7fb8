"""Calls that have gradients, for the tests of both PyTorch and JAX."""

import numpy as np
from references import MEASURES, OPTIONS, sample, soergel

import gpuprox as gp

# Measures of codes, bits and ranks are flat in the rows.
SMOOTH = [name for name in MEASURES if gp.measures()[name].reads in ("numbers", "mixed") and name != "spearman"]

FUNCTIONS = {
    "cdist": lambda x, y: gp.cdist(x, y),
    "self-join": lambda x, y: gp.cdist(x, "cityblock") * y[0, 0],
    "pdist": lambda x, y: gp.pdist(x * y[0], "minkowski", p=3),
    "similarity": lambda x, y: gp.similarity(x, y),
    "paired": lambda x, y: gp.paired_distances(x, y[:1] * x**2),
    "knn": lambda x, y: gp.knn(x, y, k=2).distances,
    "aggregate": lambda x, y: gp.aggregate(x, y, how="logsumexp", values=y[:, :2]),
    "own measure": lambda x, y: gp.cdist(x, y, soergel),
}

# Rows and options whose distance overflows or underflows on the way in float32.
EXTREMES = [
    ([[300, 400], [0, 0]], {"metric": "minkowski", "p": 17}),
    ([[3e20, 4e20], [0, 0]], {}),
    ([[3e-25, 4e-25], [0, 0]], {}),
]


def rows(*counts, width=3):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 2, (count, width)) for count in counts]


def measure_case(name, rng):
    """A function of x, y and perhaps the weights, and arguments that are away from its kinks."""
    arguments = [sample(rng, name, count, 3) for count in (3, 6)]
    if name not in ("haversine", "great_circle"):
        arguments = [array + rng.uniform(0.05, 0.1, array.shape) for array in arguments]
    if "w" in gp.measures()[name].accepts:
        arguments.append(rng.uniform(0.5, 2, 3))
    return lambda x, y, w=None: gp.cdist(x, y, name, w=w, **OPTIONS.get(name, {})), arguments


def norm_and_slope(extreme_rows, options):
    """Of the first row, in float64."""
    row, p = np.array(extreme_rows[0], float), options.get("p", 2)
    norm = np.linalg.norm(row, p)
    return norm, (row / norm) ** (p - 1)

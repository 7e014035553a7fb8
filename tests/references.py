"""Slow, obvious answers, and data to ask them about."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import distance
from scipy.stats import entropy
from sklearn.metrics.pairwise import haversine_distances

import gpuprox as gp

MEASURES = list(gp.measures())
OUTSIDE = Path(__file__).parents[2] / "shared" / "reference"
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
OPTIONS = {"minkowski": {"p": 1.7}, "tversky": {"alpha": 0.3, "beta": 0.9}}
soergel = gp.Measure(
    "soergel", term=lambda xp, a, b: (xp.abs(a - b), xp.maximum(a, b)), finish=lambda xp, apart, top: apart / top
)
HALF_TURNS = {"haversine": np.pi, "great_circle": 180}  # of the measures on the sphere


def outside_file(name):
    """Third-party data is not in the repository. Tests that need it look beside the checkout."""
    path = OUTSIDE / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def stored_cases(name):
    """Generated inputs with another tool's answers, and those on third-party data if they are at hand."""
    paths = [Path(__file__).parent / "data" / name, OUTSIDE / name]
    cases = {case["name"]: case for path in paths if path.exists() for case in json.loads(path.read_text())["cases"]}
    return [pytest.param(case, id=name) for name, case in cases.items()]


def accepting(option):
    return [name for name, measure in gp.measures().items() if option in measure.accepts]


def close(got, expected, real="float64", scale=1):
    tolerance = TOLERANCE[real] * scale
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    assert np.shape(got) == np.shape(expected)


def sample(rng, name, n, width=11, real="float64"):
    """Rows in the measure's domain, with some zeros and ties."""
    measure = gp.measures()[name]
    if name in HALF_TURNS:
        return (rng.uniform(-1, 1, (n, 2)) * [0.5, 1] * HALF_TURNS[name]).astype(real)
    if measure.reads in ("presence", "codes"):
        return rng.integers(0, 3, (n, width)).astype(real)
    rows = rng.normal(size=(n, width)) * (rng.random((n, width)) > 0.2 * (name != "kl_divergence"))
    return (abs(rows) if measure.check or name == "braycurtis" else rows).astype(real)


def _pair(name, a, b, w, options):
    p, q = (row / (w @ row) if name in ("hellinger", "kl_divergence", "jensenshannon") else None for row in (a, b))
    match name:
        case "tanimoto":
            return 1 - w @ (a * b) / (w @ (a * a + b * b - a * b))
        case "dot":
            return -w @ (a * b)
        case "hellinger":
            return np.sqrt(w @ (np.sqrt(p) - np.sqrt(q)) ** 2 / 2)
        case "kl_divergence":
            return entropy(w * p, w * q)
        case "jensenshannon":
            return np.nan_to_num(distance.jensenshannon(w * p, w * q))
        case "spearman":
            return distance.correlation(weighted_ranks(a, w), weighted_ranks(b, w), w)
        case "seuclidean":
            return np.sqrt(w @ ((a - b) ** 2 / options["V"]))
        case "gower":
            return w @ np.minimum(abs(a - b) / options["ranges"], 1) / w.sum()
        case "tversky":
            a, b = a != 0, b != 0
            against = options["alpha"] * w @ (a & ~b) + options["beta"] * w @ (b & ~a)
            return against and against / (against + w @ (a & b))
    if gp.measures()[name].reads == "presence":
        a, b = a != 0, b != 0
        if name != "russellrao" and (a == b).all():
            return 0
    return getattr(distance, name)(a, b, w=w, **options)


def expected(name, x, y, w=None, omit=False, **options):
    x, y = np.asarray(x, float), np.asarray(y, float)
    if name == "haversine":
        return haversine_distances(x, y)
    if name == "great_circle":
        return 6371.0088 * haversine_distances(np.radians(x), np.radians(y))
    if name.endswith("mahalanobis"):
        return distance.cdist(x, y, "mahalanobis", VI=np.linalg.inv(np.cov(y.T))) ** (1 + name.startswith("sq"))
    w = np.ones(x.shape[1]) if w is None else np.asarray(w, float)
    fitted = {"V": np.nanvar(y, 0, ddof=1)} if name == "seuclidean" else {}
    fitted = {"ranges": np.nanmax(y, 0) - np.nanmin(y, 0)} if name == "gower" else fitted
    out = np.full((len(x), len(y)), np.nan)
    for i, j in np.ndindex(out.shape):
        kept = ~np.isnan(x[i] + y[j])
        if kept.all() or (omit and kept.any()):
            growth = w.sum() / w[kept].sum() if gp.measures()[name].grows else 1
            own = {key: value[kept] for key, value in fitted.items()}
            with np.errstate(all="ignore"):
                out[i, j] = _pair(name, x[i, kept], y[j, kept], w[kept] * growth, options | own)
    return out


def weighted_ranks(values, w):
    """The weight below each value, and half of the weight at it."""
    return (values[:, None] > values) @ w + (values[:, None] == values) @ w / 2

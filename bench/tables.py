"""Fitted measures, mixed tables, correlation and missing values."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, distance, gower, metrics, pandas, peer

gower_exp = peer("gower_exp")


def mixed_table(rng, n):
    frame = pandas.DataFrame(rng.random((n, 12)), columns=[f"number {k}" for k in range(12)])
    for k in range(8):
        frame[f"text {k}"] = pandas.Series(rng.choice(list("abcdef"), n), dtype=object)
    return frame


def cases():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 2000, 64)) @ (np.eye(64) + rng.random((64, 64)) / 8)
    scipy = Part(lambda: distance.cdist(x[:200], y, "mahalanobis", VI=np.linalg.inv(np.cov(y.T))), 0.1)
    yield Case("Mahalanobis, fit included", lambda: gp.cdist(x, y, "mahalanobis"), {"SciPy": scipy}, 50)

    frame = mixed_table(rng, 3000)
    # gower_exp is slower with more jobs than its default of one.
    yield Case(
        "Gower, from a DataFrame",
        lambda: gp.cdist(frame, metric="gower"),
        {"gower": lambda: gower.gower_matrix(frame), "gower_exp": lambda: gower_exp.gower_matrix(frame)},
        2,
    )

    whole = pandas.DataFrame(rng.normal(size=(2000, 500)))
    gaps = whole.mask(rng.random(whole.shape) < 0.1)
    yield Case("Pearson, a tenth missing", lambda: gp.correlation(gaps, nan_policy="omit"), {"pandas": gaps.corr}, 8)
    yield Case(
        "Spearman, none missing",
        lambda: gp.correlation(whole, method="spearman"),
        {"pandas": lambda: whole.corr("spearman")},
        3,
    )
    for n in (2000, 10_000):
        x = rng.normal(size=(n, 2000))
        yield Case(
            f"Pearson, 2,000 columns of {n:,} rows", lambda: gp.correlation(x), {"NumPy": lambda: np.corrcoef(x.T)}, 1
        )

    x, y = np.where(rng.random((2, 3000, 128)) < 0.1, np.nan, rng.random((2, 3000, 128)))
    theirs = {"scikit-learn": lambda: metrics.nan_euclidean_distances(x, y)}
    yield Case("Euclidean with omit", lambda: gp.cdist(x, y, nan_policy="omit"), theirs, 3)

"""Kendall, distance correlation, xi and continuous mutual information, against loops over their peers."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, agree, pandas, peer

stats, dcor, selection = map(peer, ["scipy.stats", "dcor", "sklearn.feature_selection"])


def complete(score):
    """The peer on the rows that both columns have."""

    def on_shared_rows(x, y):
        shared = ~np.isnan(x + y)
        return score(x[shared], y[shared])

    return on_shared_rows


def correlation(method):
    return lambda *columns: gp.correlation(*columns, method=method, nan_policy="omit")


# For each measure: our call, its peers for one pair, and the target for all pairs.
MEASURES = {
    "Kendall": (correlation("kendall"), {"SciPy": lambda x, y: stats.kendalltau(x, y).statistic}, 20),
    "distance correlation": (
        correlation("distance"),
        {
            "dcor": lambda x, y: dcor.distance_correlation(x, y, method="mergesort"),
            "dcor's AVL": lambda x, y: dcor.distance_correlation(x, y, method="avl"),
        },
        15,
    ),
    "xi": (correlation("xi"), {"SciPy": lambda x, y: stats.chatterjeexi(x, y).statistic}, 100),
    "nearest-neighbour information": (
        lambda *columns: gp.mutual_information(*columns, base=np.e, nan_policy="omit"),
        {"scikit-learn": lambda x, y: selection.mutual_info_regression(x[:, None], y, random_state=0)[0]},
        25,
    ),
}


def tables(rng):
    """Each with the columns on which the peers are timed, against the first."""

    def related(n, columns):
        return rng.normal(size=(n, columns)) + rng.normal(size=(n, 1))

    yield "1,000 × 100", related(1000, 100), 20
    yield "30 × 600", related(30, 600), 20
    yield "20,000 × 20", related(20_000, 20), 2
    yield "1,000 × 100, rounded", related(1000, 100).round(1), 20
    yield "1,000 × 100, a tenth missing", np.where(rng.random((1000, 100)) < 0.1, np.nan, related(1000, 100)), 20


def all_pairs(name, shape, x, count):
    ours, peers, target = MEASURES[name]
    first, *others = np.ascontiguousarray(x[:, : 1 + count].T)
    pairs = x.shape[1] * (x.shape[1] - 1) / (1 if name == "xi" else 2)
    if np.isnan(x).any():
        peers = {label: complete(score) for label, score in peers.items()}
    loops = {
        label: Part(lambda score=score: [score(first, y) for y in others], count / pairs)
        for label, score in peers.items()
    }
    # These two peers break ties in another way than we do.
    tolerance = 0.08 if "rounded" in shape and name in ("xi", "nearest-neighbour information") else 1e-5
    return Case(f"{name}, {shape}", lambda: ours(x), loops, target, agree=lambda a, b: agree(a[0, 1:], b, tolerance))


def cases():
    rng = np.random.default_rng(0)
    for shape, x, count in tables(rng):
        yield from (all_pairs(name, shape, x, count) for name in MEASURES)

    x = rng.normal(size=(1000, 100))
    yield Case(
        "Kendall of a DataFrame, 1,000 × 100",
        lambda: gp.correlation(pandas.DataFrame(x), method="kendall").to_numpy(),
        {"pandas": Part(lambda: pandas.DataFrame(x[:, :30]).corr("kendall").to_numpy(), 30 * 31 / (100 * 101))},
        10,
        agree=lambda ours, theirs: agree(ours[:30, :30], theirs, 1e-12),
    )
    labels = (x[:, 0] + x[:, 1]).round().clip(-1, 1)
    yield Case(
        "nearest-neighbour information with labels, 1,000 × 100",
        lambda: gp.mutual_information(x, labels, base=np.e),
        {"scikit-learn": lambda: selection.mutual_info_classif(x, labels, random_state=0)},
        25,
        agree=lambda ours, theirs: agree(ours, theirs, 1e-5),
    )

    x, noise = rng.normal(size=(2, 10**6))
    y = x + noise
    for name, (ours, peers, _) in MEASURES.items():
        theirs = {label: lambda score=score: score(x, y) for label, score in peers.items()}
        yield Case(
            f"{name}, one pair of a million", lambda: ours(x, y), theirs, 1, agree=lambda a, b: agree(a, b, 1e-5)
        )

    for n, columns in ((23, 600), (200, 60), (1000, 20)):
        x = rng.random((n, columns))
        gaps = np.where(rng.random(x.shape) < 0.05, np.nan, x)
        yield Case(
            f"MIC with scattered missing values, {n:,} × {columns}",
            lambda: gp.mic(gaps, nan_policy="omit"),
            {"with none": lambda: (gp.mic(x), None)[1]},
            0.33,
            check=lambda got: agree(got[0, :9], [complete(gp.mic)(gaps[:, 0], y) for y in gaps.T[:9]], 1e-12),
        )

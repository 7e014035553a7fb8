"""The rest of the sweep: pruned searches, aggregates, spanning trees and association, at sizes of their own."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, agree, distance, faiss, metrics, neighbors, pandas, peer, torch
from bench.trees import points, spatial, unit_vectors
from gpuprox import features

hierarchy, stats, selection = map(peer, ["scipy.cluster.hierarchy", "scipy.stats", "sklearn.feature_selection"])
dcor, quitefastmst = peer("dcor"), peer("quitefastmst")


def awkward_points(rng, n, width):
    uniform = rng.random((n, width))
    return {
        "sorted": np.sort(uniform, axis=0),
        "a track": np.cumsum(uniform - 0.5, axis=0),
        "on a grid": np.round(30 * uniform),
        "heavy tails": rng.standard_cauchy((n, width)),
        "with flags": np.where(np.arange(width) < 2, uniform, uniform < 0.05),
    }


def searches(rng):
    def by_tree(x, y, k, **options):
        return {"cKDTree": lambda: spatial.cKDTree(y).query(x, k, workers=-1, **options)[0]}

    for label, y in awkward_points(rng, 70_000, 5).items():
        yield Case(f"knn, 70,000 × 5, {label}", lambda: gp.knn(y, y, k=7).distances, by_tree(y, y, 7))
    for n, m, width, k in ((900, 900, 2, 3), (700, 330_000, 3, 1), (330_000, 700, 3, 1), (31_000, 45_000, 2, 150)):
        x, y = rng.normal(size=(n, width)), rng.normal(size=(m, width))
        yield Case(f"knn, {n:,} in {m:,} × {width}, k = {k}", lambda: gp.knn(x, y, k=k).distances, by_tree(x, y, k))
    yield Case("knn, Chebyshev, narrow", lambda: gp.knn(x, y, "chebyshev", k=4).distances, by_tree(x, y, 4, p=np.inf))
    yield Case("knn, p = 3, narrow", lambda: gp.knn(x, y, "minkowski", p=3, k=4).distances, by_tree(x, y, 4, p=3))
    theirs = {"cKDTree": lambda: spatial.cKDTree(y).query_ball_point(x, 0.03, workers=-1, return_length=True)}
    yield Case("radius_neighbors, narrow", lambda: np.diff(gp.radius_neighbors(x, y, radius=0.03).indptr), theirs)

    def graph():
        nearest = neighbors.kneighbors_graph(y, 6, mode="distance", n_jobs=-1)
        return nearest.maximum(nearest.T).sum(axis=1).A1

    yield Case("a symmetric graph", lambda: gp.knn(y, k=6).to_sparse(True).sum(axis=1), {"scikit-learn": graph})
    shops, homes = (points(rng, "clustered", n, 2, "float64") + np.array([40, -90]) for n in (3000, 150_000))
    theirs = {"cKDTree": lambda: spatial.cKDTree(unit_vectors(shops)).query(unit_vectors(homes), workers=-1)[1]}
    yield Case("great_circle, the nearest shop", lambda: gp.knn(homes, shops, "great_circle", k=1).indices, theirs)

    x, y = (
        rng.standard_normal((n, 200), "float32") * rng.lognormal(0, 0.3, (n, 1)).astype("float32")
        for n in (700, 60_000)
    )
    for k in (5, 300):
        theirs = {"faiss": lambda: -faiss.knn(x, y, k, faiss.METRIC_INNER_PRODUCT)[0]}
        yield Case(f"knn dot, 200 wide, k = {k}", lambda: gp.knn(x, y, "dot", k=k).distances, theirs)
    for n in (300, 5000):
        rows, labels = torch.asarray(y[:n]), torch.arange(n) % 37
        theirs = {"PyTorch": lambda: torch.cdist(rows, rows).masked_fill_(labels[:, None] == labels, np.inf).amin(1)}
        yield Case(f"hard negatives of {n:,}", lambda: gp.knn(rows, k=1, different=labels).distances, theirs)


def reductions(rng):
    for n, width, clusters in ((400, 6, 3), (7000, 300, 25), (13_000, 2, 140)):
        x, labels = rng.normal(size=(n, width)), rng.integers(0, clusters, n)
        theirs = {"scikit-learn": lambda: metrics.silhouette_samples(x, labels)}
        yield Case(f"silhouette, {n:,} × {width}", lambda: gp.silhouette(x, labels), theirs)
    for n, m in ((90, 130), (3300, 4700)):
        x, y = rng.normal(size=(n, 21)), rng.normal(size=(m, 21))
        theirs = {"PyTorch": lambda: (-torch.cdist(torch.asarray(x), torch.asarray(y))).logsumexp(1)}
        yield Case(
            f"logsumexp, {n:,} × {m:,}", lambda: gp.aggregate(x, y, how="logsumexp", transform=lambda xp, d: -d), theirs
        )
    x, y = rng.normal(size=(2, 170_000, 14))
    yield Case("contributions", lambda: gp.contributions(x, y, "cityblock"), {"NumPy": lambda: np.abs(x - y)})
    for n, width in ((300, 4), (3300, 150), (27_000, 7), (260_000, 2)):
        rows = rng.normal(size=(n, width))
        theirs = {"quitefastmst": lambda: quitefastmst.mst_euclid(rows)[0]}
        if n < 5000:
            theirs["SciPy"] = lambda: hierarchy.linkage(rows, "single")[:, 2]
        yield Case(f"spanning_tree, {n:,} × {width}", lambda: gp.spanning_tree(rows).distances, theirs)
    x, y = x[:900], y[:1100]

    def weighted(u, v):
        return np.sqrt(np.mean((u - v) ** 2)) / (1 + np.max(np.abs(u)))

    theirs = {"SciPy": Part(lambda: distance.cdist(x[:9], y, weighted), 0.01)}
    yield Case("cdist, a function of two rows", lambda: gp.cdist(x, y, weighted), theirs)


def association(rng):
    for n, columns in ((45, 9), (2700, 33)):
        x = rng.normal(size=(n, columns)) + rng.normal(size=(n, 1))
        label, first, others = f"{n:,} × {columns}", x[:, 0].copy(), x[:, 1:].copy()
        frame = pandas.DataFrame(x)
        theirs = {"pandas": lambda: frame.corr("kendall").to_numpy()}
        yield Case(f"Kendall, {label}", lambda: gp.correlation(frame, method="kendall").to_numpy(), theirs)
        theirs = {"SciPy": lambda: stats.chatterjeexi(first[:, None], others, axis=0).statistic}
        yield Case(f"xi with a vector, {label}", lambda: gp.correlation(first, others, "xi"), theirs)
        theirs = {"dcor": lambda: [dcor.distance_correlation(first, other) for other in others.T]}
        yield Case(
            f"distance correlation with a vector, {label}", lambda: gp.correlation(first, others, "distance"), theirs
        )
        theirs = {"scikit-learn": lambda: selection.mutual_info_regression(others, first, random_state=0)}
        yield Case(f"continuous information, {label}", lambda: gp.mutual_information(others, first, base=np.e), theirs)

        def by_scipy():
            p = stats.spearmanr(x).pvalue[np.triu_indices(columns, 1)]
            return np.array((stats.false_discovery_control(p) <= 0.05).sum())

        def significant():
            return np.array(len(gp.top_pairs(x, measure="spearman", q=0.05).first))

        yield Case(f"top_pairs up to a q-value, {label}", significant, {"SciPy": by_scipy})
        best = selection.SelectKBest(selection.mutual_info_regression, k=3)
        yield Case(
            f"Selector, {label}",
            lambda: features.Selector(3).fit_transform(others, first),
            {"scikit-learn": lambda: best.fit_transform(others, first)},
            agree=lambda a, b: agree(np.array(a.shape), np.array(b.shape)),
        )

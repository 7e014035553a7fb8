"""Every function through each way in, on awkward shapes, against the tool that a user would otherwise pick."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, agree, distance, faiss, jax, metrics, neighbors, pandas, peer, polars, torch
from bench.sweep_groups import association, reductions, searches
from gpuprox import features

sparse, stats, pywt, da = peer("scipy.sparse"), peer("scipy.stats"), peer("pywt"), peer("dask.array")
preprocessing, decomposition = peer("sklearn.preprocessing"), peer("sklearn.decomposition")


def ours_only(run):
    """For a peer whose answer is laid out or signed in its own way."""
    return lambda: (run(), None)[1]


def matrix_peers(x, y, name):
    found = {
        "SciPy": Part(lambda: distance.cdist(x[:150], y, name), min(1, 150 / len(x))),
        "scikit-learn": lambda: metrics.pairwise_distances(x, y, name),
    }
    if name != "cosine" and x.dtype.kind == "f":
        found["PyTorch"] = lambda: torch.cdist(torch.asarray(x), torch.asarray(y), 1 + (name == "euclidean"))
    return found


def shapes(rng):
    sizes = {
        "tiny": (7, 9, 5),
        "small": (150, 130, 30),
        "tall": (400_000, 7, 19),
        "one query": (1, 300_000, 70),
        "wide": (210, 190, 40_000),
        "narrow": (2500, 2700, 3),
    }
    for label, (n, m, width) in sizes.items():
        for real in ("float32", "float64"):
            x, y = rng.random((n, width), real), rng.random((m, width), real)
            for name in ("euclidean", "cosine", "cityblock"):
                yield Case(f"cdist {name}, {label}, {real}", lambda: gp.cdist(x, y, name), matrix_peers(x, y, name))
    for shape in ((20_000, 6, 5), (60, 200, 48)):
        batch = rng.random(shape, "float32")
        yield Case(
            f"cdist, batches {shape}",
            lambda: gp.cdist(batch),
            {"PyTorch": lambda: torch.cdist(*[torch.asarray(batch)] * 2)},
            agree=lambda a, b: agree(a, b, 0.01),
        )


def ways_in(rng):
    x, y = rng.random((2, 2100, 90))
    ways = {
        "integers": lambda a: (a * 99).astype(int),
        "bytes": lambda a: (a * 99).astype("uint8"),
        "Fortran order": np.asfortranarray,
        "duplicates": lambda a: x[np.arange(len(a)) % 3],
        "pandas": lambda a: pandas.DataFrame(a),
        "Polars": lambda a: polars.DataFrame(a),
        "sparse": lambda a: sparse.csr_array(a * (a < 0.1)),
    }
    for label, convert in ways.items():
        a, b = convert(x), convert(y)
        yield Case(
            f"cdist, {label}", lambda: gp.cdist(a, b), {"scikit-learn": lambda: metrics.pairwise_distances(a, b)}
        )
        theirs = {"scikit-learn": lambda: neighbors.NearestNeighbors(n_neighbors=7).fit(b).kneighbors(a)[0]}
        yield Case(f"knn, {label}", lambda: gp.knn(a, b, k=7).distances, theirs)
    a, b = (torch.asarray(own.astype("float32")) for own in (x, y))
    yield Case("cdist, PyTorch", lambda: gp.cdist(a, b), {"PyTorch": lambda: torch.cdist(a, b)})

    def gradient(function, z):
        return torch.autograd.grad(function(z).mean(), z)[0] * len(z)

    z = a[:700].clone().requires_grad_()
    for p in (2, 1):
        theirs = {"PyTorch": lambda: gradient(lambda z: torch.cdist(z, b, p), z)}
        yield Case(
            f"gradient of cdist, p = {p}", lambda: gradient(lambda z: gp.cdist(z, b, "minkowski", p=p), z), theirs
        )
    u, v = jax.numpy.asarray(x), jax.numpy.asarray(y)
    plain, ours = jax.jit(lambda u, v: jax.numpy.linalg.norm(u[:, None] - v, axis=-1)), jax.jit(gp.cdist)
    theirs = {"JAX": lambda: plain(u, v).block_until_ready()}
    yield Case("cdist, JAX", lambda: gp.cdist(u, v).block_until_ready(), theirs)
    yield Case("cdist, JAX under jit", lambda: ours(u, v).block_until_ready(), theirs)
    p, q = da.from_array(x, (700, -1)), da.from_array(y, (700, -1))
    lazy = da.blockwise(metrics.pairwise_distances, "ij", p, "ik", q, "jk", concatenate=True, dtype=float)
    yield Case("cdist, Dask", lambda: gp.cdist(p, q).compute(), {"scikit-learn by blocks": lazy.compute})


def other_rows(rng):
    x, y = rng.random((2, 500_000, 13))
    yield Case(
        "paired_distances",
        lambda: gp.paired_distances(x, y),
        {"scikit-learn": lambda: metrics.pairwise.paired_distances(x, y)},
    )

    def by_numpy():
        centred = x - x.mean(0)
        return np.sqrt(np.einsum("ij,ij->i", centred @ np.linalg.inv(np.cov(x.T)), centred))

    yield Case("mahalanobis", lambda: gp.mahalanobis(x), {"NumPy": by_numpy})
    some, places, flags = x[:2600], x[:2600, :2].copy(), rng.random((2600, 300)) < 0.3
    line = gp.pdist(some)
    square = gp.squareform(line)
    yield Case("pdist", lambda: gp.pdist(some), {"SciPy": lambda: distance.pdist(some)})
    yield Case("squareform, to a matrix", lambda: gp.squareform(line), {"SciPy": lambda: distance.squareform(line)})
    yield Case(
        "squareform, from a matrix", lambda: gp.squareform(square), {"SciPy": lambda: distance.squareform(square)}
    )
    yield Case(
        "haversine",
        lambda: gp.cdist(places, None, "haversine"),
        {"scikit-learn": lambda: metrics.pairwise.haversine_distances(places)},
    )
    yield Case(
        "jaccard of booleans", lambda: gp.pdist(flags, "jaccard"), {"SciPy": lambda: distance.pdist(flags, "jaccard")}
    )
    yield Case(
        "spearman between rows",
        lambda: gp.similarity(some, None, "spearman"),
        {"SciPy": lambda: np.corrcoef(stats.rankdata(some, axis=1))},
    )
    yield Case("to_similarity", lambda: gp.to_similarity(square), {"NumPy": lambda: 1 / (1 + square)})
    for n, width in ((60_000, 2), (30_000, 8)):
        points = x[:n, :width].copy()
        tree = neighbors.NearestNeighbors(n_jobs=-1)
        yield Case(
            f"knn, {n:,} rows {width} wide",
            lambda: gp.knn(points, k=5).distances,
            {"scikit-learn": lambda: tree.fit(points).kneighbors()[0]},
        )
    points = rng.random((20_000, 40), "float32")
    theirs = {
        "scikit-learn": ours_only(lambda: neighbors.radius_neighbors_graph(points, 1.9, mode="distance", n_jobs=-1))
    }
    yield Case("radius_neighbors", lambda: gp.radius_neighbors(points, radius=1.9), theirs)
    yield Case(
        "knn, k = 500",
        lambda: gp.knn(points[:900], points, k=500).distances,
        {"faiss": lambda: faiss.knn(points[:900], points, 500)[0] ** 0.5},
        agree=lambda a, b: agree(a, b, 0.01),
    )


def columns(rng):
    for label, shape in {"small": (90, 8), "tall": (700_000, 12), "wide": (60, 2500)}.items():
        x = rng.normal(size=shape)
        yield Case(f"covariance, {label}", lambda: gp.covariance(x), {"NumPy": lambda: np.cov(x.T)})
        yield Case(f"correlation, {label}", lambda: gp.correlation(x), {"NumPy": lambda: np.corrcoef(x.T)})
        yield Case(
            f"Spearman, {label}", lambda: gp.correlation(x, None, "spearman"), {"SciPy": lambda: stats.spearmanr(x)[0]}
        )
        gaps = pandas.DataFrame(x[:, :200]).mask(rng.random(x[:, :200].shape) < 0.2)
        for method in ("pearson", "spearman")[: 1 + (label != "tall")]:
            yield Case(
                f"{method} with gaps, {label}",
                lambda: gp.correlation(gaps, None, method, nan_policy="omit"),
                {"pandas": lambda: gaps.corr(method)},
            )
    for levels in (5, 3000):
        a, b = rng.integers(0, levels, (2, 900_000))
        yield Case(
            f"mutual information, one pair, {levels} levels",
            lambda: gp.mutual_information(a, b, base=np.e),
            {"scikit-learn": lambda: metrics.mutual_info_score(a, b)},
        )
        yield Case(
            f"entropy, {levels} levels",
            lambda: gp.entropy(a, base=np.e),
            {"SciPy": lambda: stats.entropy(np.unique_counts(a).counts)},
        )


def attributes(rng):
    for label, shape in {"tall": (300_000, 9), "wide": (300, 6000), "square": (2200, 1900)}.items():
        x = rng.normal(size=shape) * np.geomspace(9, 1, shape[1]) ** 2
        pairs = [
            (features.Standardizer(), preprocessing.StandardScaler()),
            (features.Standardizer(robust=True), preprocessing.RobustScaler()),
            (features.RangeScaler(), preprocessing.MinMaxScaler()),
            (features.PCA(6), decomposition.PCA(6)),
            (features.TruncatedSVD(6), decomposition.TruncatedSVD(6)),
            (features.Discretizer(), preprocessing.KBinsDiscretizer(encode="ordinal")),
            (features.Discretizer("width"), preprocessing.KBinsDiscretizer(encode="ordinal", strategy="uniform")),
        ]
        if label == "tall":
            pairs.append(
                (features.Discretizer("kmeans"), preprocessing.KBinsDiscretizer(encode="ordinal", strategy="kmeans"))
            )
        for ours, theirs in pairs:
            yield Case(
                f"{ours}, {label}",
                lambda: ours.fit_transform(x),
                {"scikit-learn": ours_only(lambda: theirs.fit_transform(x))},
            )
    x = rng.normal(size=(9000, 512))
    yield Case("fourier", lambda: features.fourier(x), {"NumPy": ours_only(lambda: np.fft.rfft(x))})
    yield Case("wavelet", lambda: features.wavelet(x), {"PyWavelets": lambda: np.hstack(pywt.wavedec(x, "haar"))})


def cases():
    for group in (shapes, ways_in, other_rows, searches, reductions, columns, association, attributes):
        yield from group(np.random.default_rng(7))

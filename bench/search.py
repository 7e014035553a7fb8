"""The 10 nearest of 100,000 float32 rows, for 2,000 queries unless the name says otherwise."""

import numpy as np

import gpuprox as gp
from bench.harness import Case, Part, agree, distance, faiss, neighbors, peer

sparse, text, topn = peer("scipy.sparse"), peer("sklearn.feature_extraction.text"), peer("sparse_dot_topn")


def rows(rng, kind, n, width):
    if kind == "uniform":
        return rng.random((n, width), "float32")
    centres = np.random.default_rng(1).uniform(-10, 10, (100, width)).astype("float32")
    return centres[rng.integers(0, 100, n)] + rng.standard_normal((n, width), "float32")


def by_faiss(x, y, name):
    if name == "cosine":
        x, y = x.copy(), y.copy()
        faiss.normalize_L2(x), faiss.normalize_L2(y)
        return 1 - faiss.knn(x, y, 10, faiss.METRIC_INNER_PRODUCT)[0]
    return faiss.knn(x, y, 10, faiss.METRIC_L1)[0] if name == "cityblock" else faiss.knn(x, y, 10)[0] ** 0.5


def by_sklearn(x, y, name):
    return neighbors.NearestNeighbors(n_neighbors=10, algorithm="brute", metric=name, n_jobs=-1).fit(y).kneighbors(x)[0]


def nearest(x, y, name, label, target):
    def check(got):
        np.testing.assert_allclose(got[::500], np.sort(distance.cdist(x[::500], y, name))[:, :10], rtol=1e-5, atol=1e-6)

    some = 200 if name == "cityblock" else len(x)
    peers = {"faiss": Part(lambda: by_faiss(x[:some], y, name), some / len(x))}
    if name != "cityblock":
        peers["scikit-learn"] = Part(lambda: by_sklearn(x[:500], y, name), 1 / 4)
    return Case(label, lambda: gp.knn(x, y, name, k=10).distances, peers, target, check)


def documents(rng, n=20_000, words=50_000, length=100):
    """Word counts that follow Zipf's law, weighted by TF-IDF."""
    shares = 1 / np.arange(10, 10 + words)
    drawn = rng.choice(words, n * length, p=shares / shares.sum())
    counts = sparse.csr_matrix((np.ones(n * length, "float32"), (np.arange(n * length) // length, drawn)), (n, words))
    return text.TfidfTransformer().fit_transform(counts)


def fingerprints(rng):
    y = np.frombuffer(rng.bytes(256_000_000), np.uint8).reshape(-1, 256) & np.frombuffer(
        rng.bytes(256_000_000), np.uint8
    ).reshape(-1, 256)
    x = y[::1000] & np.packbits(rng.random((1000, 2048)) < 0.9, axis=1)

    def hamming():
        return faiss.knn_hamming(x[:200], y, 10)[1][:, 0]

    def ours():
        return gp.radius_neighbors(x, y, "tanimoto", bits=2048, min_similarity=0.7).indices

    return Case(
        "Tanimoto ≥ 0.7 in a million",
        ours,
        {"faiss": Part(hamming, 0.2)},
        2,
        lambda got: agree(got, np.arange(0, 10**6, 1000), 0),
    )


def cases():
    rng = np.random.default_rng(0)
    for width in (16, 128, 768):
        for kind in ("uniform", "clustered"):
            x, y = rows(rng, kind, 2000, width), rows(rng, kind, 100_000, width)
            for name in ("euclidean", "cosine"):
                yield nearest(x, y, name, f"knn {name}, {width} wide, {kind}", 2)
            if width == 128:
                yield nearest(x, y, "cityblock", f"knn cityblock, {width} wide, {kind}", 4)
            reference = gp.Reference(y)
            theirs = {"faiss": lambda: by_faiss(x[:1], y, "euclidean")}
            yield Case(f"one query, {width} wide, {kind}", lambda: reference.knn(x[:1], k=10).distances, theirs, 2)
    yield fingerprints(rng)

    x = documents(rng)

    def by_topn():
        return 1 - topn.sp_matmul_topn(x, x.T, 10, sort=True, n_threads=-1).data

    for name, other, target in (
        ("scikit-learn", Part(lambda: by_sklearn(x[:4000], x, "cosine"), 0.2), 3),
        ("sparse_dot_topn", by_topn, None),
    ):
        label = "knn sparse cosine" + ", against a sparse product" * (target is None)
        yield Case(label, lambda: gp.knn(x, x, "cosine", k=10).distances, {name: other}, target)

"""A call of every public function, for tests that hold a way of storing arrays to NumPy's answers."""

import dataclasses

import numpy as np
import pytest
from scipy import sparse

import gpuprox as gp
from gpuprox import features
from gpuprox._inputs.arrays import to_host

_rng = np.random.default_rng(0)
ROWS = _rng.random((24, 5)).astype("float32")
CLASSES = (ROWS[:, 1] + ROWS[:, 3] > 1).astype("int32")
CODES = (4 * ROWS).astype("int32")
FLAGS = ROWS > 0.5
SQUARE = gp.cdist(ROWS[:6])


def _round_trip(transformer, rows):
    return transformer.inverse_transform(transformer.fit_transform(rows))


def _reference(to):
    reference = gp.Reference(to(ROWS), "mahalanobis")
    searches = reference.knn(k=2), reference.radius_neighbors(to(ROWS[:3]), radius=2)
    return reference.cdist(), reference.covariance, searches, gp.Reference(to(ROWS), "cosine").similarity()


# Each takes the function that moves a NumPy array. A name's first word is the public name that it covers.
CALLS = {
    "Measure": lambda to: gp.cdist(to(ROWS), None, gp.Measure("own", lambda xp, a, b: xp.abs(a - 2 * b))),
    "Mine": lambda to: gp.mine(to(ROWS[:, 0]), to(ROWS[:, 1])),
    "Neighbors": lambda to: gp.knn(to(ROWS), k=2).valid,
    "Neighbors graph": lambda to: gp.knn(to(ROWS), k=2).to_sparse(),
    "Neighbors pairs": lambda to: list(gp.knn(to(ROWS), k=2, different=to(CLASSES)).pairs().values()),
    "RadiusNeighbors": lambda to: gp.radius_neighbors(to(ROWS), radius=0.6).valid,
    "RadiusNeighbors graph": lambda to: gp.radius_neighbors(to(ROWS), radius=0.6).to_sparse(),
    "Reference": _reference,
    "SpanningTree": lambda to: gp.spanning_tree(to(ROWS), "cityblock", min_samples=3),
    "TopPairs": lambda to: gp.top_pairs(to(ROWS), None, "pearson", k=3, permutations=2),
    "aggregate": lambda to: gp.aggregate(to(ROWS), how="mean", values=to(ROWS[:, :2]), by=to(CLASSES)),
    "blocks": lambda to: [block for _, _, block in gp.blocks(to(ROWS), memory=4000)],
    "cdist": lambda to: gp.cdist(to(ROWS), to(ROWS[:7]), "gower", w=to(ROWS[0])),
    "cdist of a list": lambda to: gp.cdist([to(row) for row in ROWS[:3]], to(ROWS)),
    "cdist of booleans": lambda to: gp.cdist(to(FLAGS), None, "jaccard"),
    "check_distance": lambda to: gp.check_distance(to(SQUARE**2)).triangle.counterexample,
    "check_similarity": lambda to: gp.check_similarity(to(SQUARE)).unit_diagonal.counterexample,
    "combine": lambda to: gp.combine([to(SQUARE), to(SQUARE**2)], [1, 2]),
    "conditional_entropy": lambda to: gp.conditional_entropy(to(CODES), to(FLAGS)),
    "contributions": lambda to: gp.contributions(to(ROWS), to(ROWS[0]), "gower", ranges=[1] * 5),
    "correlation": lambda to: gp.correlation(to(ROWS), None, "spearman", nan_policy="raise"),
    "correlation of booleans": lambda to: gp.correlation(to(FLAGS)),
    "covariance": lambda to: gp.covariance(to(ROWS)),
    "entropy": lambda to: gp.entropy(to(FLAGS)),
    "entropy of a list": lambda to: gp.entropy([to(row) for row in CODES]),
    "entropy of counts": lambda to: gp.entropy(counts=to(CODES)),
    "inverse_covariance": lambda to: gp.inverse_covariance(to(ROWS)),
    "joint_entropy": lambda to: gp.joint_entropy(to(CODES)),
    "knn": lambda to: gp.knn(to(ROWS[0]), to(ROWS), k=3),
    "mahalanobis": lambda to: gp.mahalanobis(to(ROWS)),
    "mic": lambda to: gp.mic(to(ROWS)),
    "mine": lambda to: gp.mine(to(ROWS)),
    "mutual_information": lambda to: gp.mutual_information(to(ROWS), bins=3),
    "paired_distances": lambda to: gp.paired_distances(to(ROWS), to(ROWS**2), "cosine"),
    "pdist": lambda to: gp.pdist(to(CODES), "hamming"),
    "radius_neighbors": lambda to: gp.radius_neighbors(to(ROWS), radius=0.6, max_neighbors=2),
    "rescale": lambda to: gp.rescale(to(SQUARE)),
    "silhouette": lambda to: gp.silhouette(to(ROWS), to(CLASSES)),
    "similarity": lambda to: gp.similarity(to(ROWS), None, "correlation"),
    "spanning_tree": lambda to: gp.spanning_tree(to(ROWS)),
    "squareform": lambda to: gp.squareform(gp.squareform(to(SQUARE))),
    "squash": lambda to: gp.squash(D=to(SQUARE)),
    "symmetrize": lambda to: gp.symmetrize(to(ROWS[:5])),
    "to_dissimilarity": lambda to: gp.to_dissimilarity(to(ROWS), "log"),
    "to_similarity": lambda to: gp.to_similarity(to(SQUARE)),
    "top_pairs": lambda to: gp.top_pairs(to(ROWS), None, "spearman", k=3),
    "Discretizer": lambda to: features.Discretizer("entropy").fit_transform(to(ROWS), to(CLASSES)),
    "PCA": lambda to: _round_trip(features.PCA(2), to(ROWS)),
    "RangeScaler": lambda to: features.RangeScaler().fit_transform(to(FLAGS)),
    "Standardizer": lambda to: _round_trip(features.Standardizer(robust=True), to(ROWS)),
    "TruncatedSVD": lambda to: _round_trip(features.TruncatedSVD(2), to(ROWS)),
    "attribute_weights": lambda to: features.attribute_weights(to(ROWS), to(CLASSES)),
    "construct": lambda to: features.construct(to(ROWS), ["log"]),
    "fourier": lambda to: features.fourier(to(ROWS)),
    "select": lambda to: features.select(to(ROWS), to(CLASSES), 2),
    "Selector": lambda to: features.Selector(2).fit_transform(to(ROWS), to(CLASSES)),
    "wavelet": lambda to: features.wavelet(to(ROWS)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def leaves(result):
    """The arrays and numbers that a result holds."""
    if dataclasses.is_dataclass(result):
        result = list(vars(result).values())
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in leaves(part)]
    if hasattr(result, "indptr"):
        on_host = result if sparse.issparse(result) else result.get()
        return [on_host.data, on_host.indices, on_host.indptr]
    return [] if result is None else [result]


def assert_like_numpy(result, call, download=to_host):
    for got, answer in zip(leaves(result), leaves(call(np.asarray)), strict=True):
        np.testing.assert_allclose(download(got), answer, rtol=1e-4, atol=1e-5)

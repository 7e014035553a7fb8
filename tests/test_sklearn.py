"""The neighbour graph gives scikit-learn's estimators what their own search gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.manifold import TSNE
from sklearn.neighbors import (
    KNeighborsClassifier,
    KNeighborsTransformer,
    LocalOutlierFactor,
    RadiusNeighborsTransformer,
)
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuprox as gp
from gpuprox import features
from gpuprox.sklearn import NeighborsTransformer

X, Y = make_blobs(150, 4, cluster_std=3, random_state=0)


class Manhattan:
    """A function's repr has its address, which would give a test another name in each process."""

    def __call__(self, u, v):
        return np.abs(u - v).sum()

    def __repr__(self):
        return "Manhattan()"


ESTIMATORS = [
    NeighborsTransformer(),
    NeighborsTransformer(radius=1.0),
    NeighborsTransformer(mode="connectivity", metric=Manhattan()),
    features.Discretizer(),
    features.PCA(),
    features.RangeScaler(),
    features.Selector(1),
    features.Standardizer(),
    features.Standardizer(robust=True),
    features.TruncatedSVD(1),
]


@parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_every_transformer_is_checked():
    transformers = {name for name in features.__all__ if hasattr(getattr(features, name), "fit")}
    assert transformers <= {type(estimator).__name__ for estimator in ESTIMATORS}


def test_not_fitted_error_is_also_scikit_learns():
    with pytest.raises(NotFittedError) as caught:
        features.PCA().transform(X)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, NotFittedError) and isinstance(error, features.NotFittedError)
        assert "call fit first" in str(error)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("config", [{}, {"sparse_interface": "sparray"}])
def test_the_graph_is_scikit_learns(mode, config):
    if not config.keys() <= sklearn.get_config().keys():
        pytest.skip("this scikit-learn has only sparse matrices")
    pairs = [
        (NeighborsTransformer(4, mode=mode), KNeighborsTransformer(n_neighbors=4, mode=mode)),
        (NeighborsTransformer(radius=4, mode=mode), RadiusNeighborsTransformer(radius=4, mode=mode)),
    ]
    for ours, theirs in pairs:
        with sklearn.config_context(**config):
            got, answer = ours.fit_transform(X), theirs.fit_transform(X)
        assert (type(got), got.nnz) == (type(answer), answer.nnz)
        np.testing.assert_allclose(got.toarray(), answer.toarray())


def test_an_unknown_mode():
    with pytest.raises(ValueError, match="mode must be one of"):
        NeighborsTransformer(mode="distances").fit(X)


def test_dbscan():
    answer = DBSCAN(4).fit_predict(X)
    for graph in (NeighborsTransformer(radius=4).fit_transform(X), gp.radius_neighbors(X, radius=4).to_sparse()):
        assert (DBSCAN(4, metric="precomputed").fit_predict(graph) == answer).all()


def test_local_outlier_factor():
    answer = LocalOutlierFactor(9).fit(X).negative_outlier_factor_
    for graph in (NeighborsTransformer(9).fit_transform(X), gp.knn(X, k=9).to_sparse()):
        np.testing.assert_allclose(
            LocalOutlierFactor(9, metric="precomputed").fit(graph).negative_outlier_factor_, answer
        )


def test_classifier():
    pipeline = make_pipeline(NeighborsTransformer(metric="cityblock"), KNeighborsClassifier(metric="precomputed"))
    answer = KNeighborsClassifier(p=1).fit(X[:99], Y[:99]).predict_proba(X[99:])
    assert (pipeline.fit(X[:99], Y[:99]).predict_proba(X[99:]) == answer).all()


def test_tsne():
    options = {"perplexity": 5, "init": "random", "random_state": 0, "max_iter": 250}
    got = TSNE(metric="precomputed", **options).fit_transform(NeighborsTransformer(16).fit_transform(X[:50]))
    np.testing.assert_allclose(got, TSNE(**options).fit_transform(X[:50]), atol=1e-3)


def test_mixed_tables():
    frame = pd.DataFrame({"size": [1, 2, None], "kind": ["a", "b", "b"]})
    assert NeighborsTransformer(1, metric="gower").fit_transform(frame)[2, 1] == pytest.approx(0)


@pytest.mark.parametrize(
    ("rows", "metric", "options"),
    [
        (np.ma.masked_equal([[1.0, -999], [2, 2], [4, 3]], -999), "cityblock", {"nan_policy": "omit"}),
        (np.array([["01"], ["1"], ["001"]], object), "hamming", {}),
        ([["red", 1], ["red", 2], ["blue", 5]], "gower", {}),
        (pd.DataFrame({"embedding": list(np.eye(3))}), "euclidean", {}),
        ([[1, np.nan], [2, 2], [4, 3]], gp.Reference([[0, 0], [3, 4]], nan_policy="omit"), {}),
    ],
)
def test_data_is_read_as_cdist_reads_it(rows, metric, options):
    graph = NeighborsTransformer(2, metric=metric, metric_params=options).fit_transform(rows)
    np.testing.assert_allclose(graph.toarray(), gp.cdist(rows, rows, metric, **options))

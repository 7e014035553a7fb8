"""Preparing attributes."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
import pywt
from references import close, stored_cases
from scipy import sparse, stats
from sklearn import datasets, decomposition, preprocessing
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import gpuprox as gp
from gpuprox.features import (
    PCA,
    Discretizer,
    RangeScaler,
    Standardizer,
    TruncatedSVD,
    attribute_weights,
    construct,
    fourier,
    select,
    wavelet,
)
from gpuprox.features import _spectra as spectra

CLASSES = [Standardizer(), RangeScaler(), PCA(2), TruncatedSVD(2), Discretizer()]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Standardizer(), preprocessing.StandardScaler()), (RangeScaler(), preprocessing.MinMaxScaler())],
)
def test_scalers(each, ours, theirs, real, rng):
    x = (rng.normal(size=(30, 4)) * [1, 50, 0, 1] + 0.1).astype(real)
    x[3, 0] = np.nan
    scaled = each.call(ours.fit_transform, x)
    close(scaled, theirs.fit_transform(x.astype(float)), real)
    close(each.call(lambda x: ours.inverse_transform(ours.fit_transform(x)), x), x, real, 10)
    assert scaled.dtype == real and not scaled[:, 2].any()


def test_robust_scaling_and_ddof(each, rng):
    x = rng.normal(size=(30, 3))
    x[4, 1] = np.nan
    answer = (x - np.nanmedian(x, 0)) / stats.median_abs_deviation(x, nan_policy="omit")
    close(each.call(Standardizer(robust=True).fit_transform, x), answer)
    close(each.call(Standardizer(ddof=1).fit_transform, x), stats.zscore(x, ddof=1, nan_policy="omit"))


@pytest.mark.parametrize("start", [np.float32(2**24), np.float64(2**53), np.int64(2**62)])
def test_centring_loses_nothing(each, start):
    assert each.call(Standardizer().fit_transform, start + np.array([[0], [2]], start.dtype)).tolist() == [[-1], [1]]


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("shape", [(60, 7), (7, 60)])
def test_pca(eager, shape, whiten, rng):
    x = rng.normal(size=shape) * np.arange(1, 1 + shape[1]) + 9
    ours, theirs = PCA(4, whiten), decomposition.PCA(4, whiten=whiten, svd_solver="full")
    scores = eager.call(ours.fit_transform, x)
    close(scores, theirs.fit_transform(x), scale=1000)
    close(eager.call(ours.inverse_transform, scores), theirs.inverse_transform(scores), scale=1000)
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_"):
        close(eager.home(getattr(ours, name)), getattr(theirs, name), scale=1000)
    assert eager.call(PCA(0.8).fit_transform, x).shape == decomposition.PCA(0.8).fit_transform(x).shape


def test_pca_centres_before_it_multiplies(eager):
    x = np.repeat(np.float32([[2, 0], [-2, 0], [0, 1], [0, -1]]), 25, axis=0) + 10_000
    pca = PCA().fit(eager.asarray(x))
    close(eager.home(pca.explained_variance_), [200 / 99, 50 / 99], "float32")
    close(eager.home(pca.components_), np.eye(2), "float32")


def test_a_few_components_of_a_large_matrix(real, rng, spy):
    iterations = spy(spectra.DenseSolver, "_by_iteration")
    x = (rng.normal(size=(900, 850)) * np.linspace(1, 3, 850) ** 3 + 100).astype(real)
    ours, theirs = PCA(3).fit(x), decomposition.PCA(3, svd_solver="full").fit(x.astype(float))
    close(ours.explained_variance_, theirs.explained_variance_, real)
    np.testing.assert_allclose(ours.components_, theirs.components_, atol=1e-3 if real == "float32" else 1e-8)
    assert (PCA(3).fit(x).components_ == ours.components_).all()
    assert len(iterations) == 2


@pytest.mark.parametrize("shape", [(90, 30), (30, 90)])
def test_truncated_svd(engine, shape, rng):
    x = rng.random(shape) * (rng.random(shape) < 0.2)
    theirs = decomposition.TruncatedSVD(4, algorithm="arpack").fit(x)
    for given in (engine.asarray(x), sparse.csr_array(x)):
        ours = TruncatedSVD(4).fit(given)
        np.testing.assert_allclose(engine.home(ours.transform(given)), theirs.transform(x), atol=1e-7)
        np.testing.assert_allclose(
            engine.home(ours.explained_variance_ratio_), theirs.explained_variance_ratio_, atol=1e-8
        )
    assert TruncatedSVD(0.7).fit(sparse.csr_array(x)).n_components_ == TruncatedSVD(0.7).fit(x).n_components_


def binned(backend, values, *arguments):
    return backend.call(Discretizer(*arguments).fit_transform, np.array(values)[:, None])[:, 0]


def test_equal_frequency_and_width(eager, rng):
    close(binned(eager, [2] * 7 + [6, 9], "frequency", 2), [0] * 7 + [1, 1])
    close(binned(eager, np.arange(1, 9) * 1e-10, "frequency", 4), np.repeat(range(4), 2))
    close(binned(eager, [1, np.nan, 2] + [3] * 50, "frequency", 3), [0, np.nan, 1] + [2] * 50)
    close(binned(eager, np.float32([1, np.nextafter(np.float32(1), 2)]), "frequency", 2), [0, 1])
    x = rng.normal(size=300)
    close(binned(eager, x, "frequency", 30), stats.rankdata(x, "ordinal").__sub__(1) // 10)
    theirs = preprocessing.KBinsDiscretizer(7, encode="ordinal", strategy="uniform")
    close(binned(eager, x, "width", 7), theirs.fit_transform(x[:, None])[:, 0])
    for method in ("frequency", "width", "kmeans"):
        close(binned(eager, [4, 4, np.nan], method), [0, 0, np.nan])
        close(binned(eager, [np.nan, np.nan], method), [np.nan, np.nan])


def scatter(x, labels):
    return sum(x[labels == k].var() * (labels == k).sum() for k in set(labels))


def test_kmeans_bins(engine, rng):
    x = np.sort(rng.exponential(size=14))
    least = min(scatter(x, np.digitize(np.arange(14), cuts)) for cuts in combinations(range(1, 14), 3))
    close(scatter(x, binned(engine, x, "kmeans", 4)), least)
    x = rng.lognormal(size=3000)
    theirs = preprocessing.KBinsDiscretizer(6, encode="ordinal", strategy="kmeans").fit_transform(x[:, None])[:, 0]
    assert scatter(x, binned(engine, x, "kmeans", 6)) <= scatter(x, theirs) * (1 + 1e-12)


@pytest.mark.parametrize("case", stored_cases("mdlp.json"))
def test_entropy_bins(eager, case):
    x, labels = np.array([column["values"] for column in case["columns"]], float).T.copy(), np.array(case["labels"])
    fitted = Discretizer("entropy").fit(eager.asarray(x), case["labels"])
    for values, column, cuts, entropies in zip(x.T, case["columns"], fitted.cuts_, fitted.entropies_):
        close(eager.home(cuts), column["cuts"])
        table = pd.crosstab(np.searchsorted(column["cuts"], values), labels)
        close(eager.home(entropies), stats.entropy(table, base=2, axis=1))


def planted(rng):
    """Columns 1 and 4 matter, 2 is a copy of 1, and 0 numbers the rows, which are sorted by class."""
    x = rng.normal(size=(300, 6))
    x[:, 2] = x[:, 1]
    y = (x[:, 1] + 0.8 * x[:, 4] > 0).astype(int)
    x, y = x[np.argsort(y)], np.sort(y)
    x[:, 0] = np.arange(300)
    return x, y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score": "mic"},
        {"score": "correlation"},
        {"method": "wrapper"},
        {"method": "wrapper", "direction": "backward"},
        {"method": "exhaustive"},
    ],
    ids=str,
)
def test_selection_drops_an_id_and_a_duplicate(engine, options, rng):
    assert sorted(engine.call(select, *planted(rng), 2, **options)) == [1, 4]


def test_xor_is_found(eager, rng):
    x = rng.normal(size=(200, 6))
    y = (x[:, 2] > 0) ^ (x[:, 5] > 0)
    assert sorted(eager.call(select, x, y, 2, "wrapper")) == [2, 5]
    weights = eager.call(attribute_weights, x, y)
    assert weights[[2, 5]].sum() > 0.8 and weights.min() >= 0 and gp.cdist(x, w=weights).shape == (200, 200)


def test_relieff_against_a_plain_loop(rng):
    x, y = rng.random((40, 3)), rng.integers(0, 3, 40)
    x[:, :2] += y[:, None] * [1, 0.3]
    x, merit = preprocessing.minmax_scale(x), 0
    for i, row in enumerate(x):
        for label in range(3):
            apart = abs(x[(y == label) & (np.arange(40) != i)] - row)
            share = -1 if label == y[i] else (y == label).sum() / (y != y[i]).sum()
            merit += share * apart[np.argsort(apart.sum(1))[:4]].mean(0)
    close(attribute_weights(x, y, neighbors=4), merit.clip(0) / merit.clip(0).sum())


def test_selection_on_tables_models_and_own_scores(rng):
    x, y = planted(rng)
    frame = pd.DataFrame(
        {"id": [f"r{k}" for k in range(300)], "noise": x[:, 3], "sign": np.where(x[:, 1] > 0, "up", "down")}
    )
    assert select(frame, y, 3).tolist() == [2, 1, 0] and select(frame, y, 1, "wrapper").tolist() == [2]
    assert attribute_weights(frame, y, "mutual_information").argmax() == 2
    assert select(frame, y, 1, "wrapper", lambda columns, y: "noise" in columns).tolist() == [1]
    assert select(x, x[:, 5] ** 2, 1).tolist() == [5]
    assert select(x, y, 1, "embedded", model=RandomForestClassifier(9, random_state=0).fit(x, y)).tolist() == [0]
    with pytest.raises(ValueError, match="30,045,015 subsets"):
        select(rng.random((9, 30)), y[:9], 10, "exhaustive")


def test_construct(each):
    x = np.array([[1.0, -2], [4, 3]])
    got = each.call(
        construct, x, operations=[("power", 0, 0.5), ("log", 0), "abs", ("exp", 1), "product", ("ratio", 1, 0)]
    )
    close(got, np.column_stack([x, [1, 2], np.log([1, 4]), abs(x), np.exp([-2, 3]), [-2, 12], [-2, 0.75]]))


def test_construct_names_columns():
    frame = pl.DataFrame({"a": [1, 0], "b": [2, 3], "text": ["x", "y"]})
    assert construct(frame, [("product", "a", "b"), ("log", "b")]).columns == ["a", "b", "text", "a*b", "log(b)"]
    for operation in (("log", "a"), ("ratio", "b", "a"), ("power", "a", -1)):
        with pytest.raises(ValueError, match=r"'a' is not finite in row 1"):
            construct(frame, [operation])


@pytest.mark.parametrize("length", [1, 2, 7, 12, 33])
@pytest.mark.parametrize("transform", [fourier, wavelet, lambda x, **k: wavelet(x, "daubechies4", **k)])
def test_signal_transforms_are_orthonormal(engine, transform, length):
    basis = engine.call(transform, np.eye(length))
    close(basis @ basis.T, np.eye(length))
    close(engine.call(transform, np.eye(length), k=1), basis[:, :1])


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("name", ["haar", "db2", "db4"])
def test_wavelets_against_pywavelets(each, name, rng):
    x = rng.normal(size=(3, 32))
    close(each.call(wavelet, x, name), np.hstack(pywt.wavedec(x, name, "periodization", level=5)), scale=10)


def test_fourier_recovers_two_sines(each, rng):
    time = 2 * np.pi * np.arange(256) / 256
    got = each.call(fourier, np.sin(7 * time) + np.sin(17 * time) + rng.normal(size=256))
    assert sorted(np.argsort(-got)[:2]) == [14, 34]


@pytest.mark.parametrize("transformer", CLASSES, ids=repr)
def test_misuse(transformer, rng):
    frame = pd.DataFrame(rng.random((9, 3)), columns=list("abc"))
    with pytest.raises(ValueError, match="not fitted"):
        clone(transformer).transform(frame)
    fitted = pickle.loads(pickle.dumps(clone(transformer).fit(frame)))
    close(fitted.transform(frame[list("cab")]), fitted.transform(frame.to_numpy()))
    for other, message in ((frame.rename(columns={"a": "z"}), "lacks column 'a'"), (np.ones((2, 4)), "expecting 3")):
        with pytest.raises(ValueError, match=message):
            fitted.transform(other)


def test_inside_a_pipeline():
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(Standardizer(), PCA(), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}, cv=3).fit(x, y)
    assert search.best_score_ > 0.9 and list(search.best_estimator_[:-1].get_feature_names_out()) == [
        "pca0",
        "pca1",
        "pca2",
    ]
    assert list(make_pipeline(RangeScaler(), Discretizer()).set_output(transform="pandas").fit_transform(x)) == list(x)


@pytest.mark.parametrize("units", [[1e9, 1, 1, 1], 1e-170, 1e160])
def test_pca_keeps_small_components_in_any_units(engine, units, rng):
    x = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4)) * units
    np.testing.assert_allclose(np.cov(engine.call(PCA(whiten=True).fit_transform, x).T), np.eye(4), atol=1e-6)


def test_whitening_does_not_inflate_rounding(real, rng):
    x = (rng.normal(size=(200, 2)) @ rng.normal(size=(2, 3))).astype(real)
    close(PCA(whiten=True).fit_transform(x).std(0, ddof=1), [1, 1, 0], real, 10)


def test_truncated_svd_far_from_the_origin(rng):
    x = rng.normal(size=(60, 4)) + 1e8
    np.testing.assert_allclose(TruncatedSVD(4).fit(x).singular_values_, np.linalg.svd(x)[1], rtol=1e-6)


@pytest.mark.parametrize("method", ["frequency", "width", "kmeans"])
def test_bins_of_integers_that_no_float_holds(engine, method):
    close(binned(engine, 2**60 + np.arange(8), method, 4), np.repeat(range(4), 2))

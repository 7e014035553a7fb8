"""Preparing attributes from sparse rows, near the limits of a float, and with many bins or classes."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy import sparse, stats
from sklearn import decomposition

import gpuprox as gp
from gpuprox.features import (
    PCA,
    Discretizer,
    RangeScaler,
    Standardizer,
    TruncatedSVD,
    _sparse_spectra,
    _weighting,
    attribute_weights,
    construct,
    fourier,
    select,
)

ROWS = np.array([[0.0, 1], [3, 4], [6, 9], [2, 0]])


def sparse_on(backend, rows):
    if backend.name == "cupy":
        return require("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(rows))
    return sparse.csr_array(rows)


def mostly_zero(rng, shape):
    return rng.random(shape) * (rng.random(shape) < 0.2) * np.linspace(1, 4, shape[1])


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("mean", [0, 2.0**40])
@pytest.mark.parametrize(("shape", "n_components"), [((90, 30), 4), ((30, 90), 0.7), ((40, 6), None)])
def test_sparse_pca(fused, shape, n_components, mean, whiten, rng):
    x = np.round(mostly_zero(rng, shape) * 64) / 64  # so that adding the mean is exact
    new_rows = np.round(mostly_zero(rng, (5, shape[1])) * 64) / 64
    shift = mean * (np.arange(shape[1]) % 5 == 0)
    theirs = decomposition.PCA(n_components, whiten=whiten, svd_solver="full").fit(x)
    ours = PCA(n_components, whiten).fit(sparse_on(fused, x + shift))
    for name in ("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"):
        np.testing.assert_allclose(fused.home(getattr(ours, name)), getattr(theirs, name), atol=1e-7)
    np.testing.assert_allclose(fused.home(ours.mean_), theirs.mean_ + shift)
    for given in (sparse_on(fused, new_rows + shift), fused.asarray(new_rows + shift)):
        np.testing.assert_allclose(fused.home(ours.transform(given)), theirs.transform(new_rows), atol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.parametrize("layout", [sparse.csc_matrix, sparse.coo_array])
def test_sparse_pca_of_any_dtype_and_layout(layout, dtype, rng):
    x = (mostly_zero(rng, (50, 8)) * 30).astype(dtype)
    theirs = decomposition.PCA(3).fit_transform(x.astype(float))
    for ours in (PCA(3).fit_transform(layout(x)), PCA(3).fit(x).transform(layout(x))):
        assert ours.dtype == ("float32" if dtype == "float32" else "float64")
        np.testing.assert_allclose(ours, theirs, atol=1e-3 if dtype == "float32" else 1e-8)


@pytest.mark.parametrize("units", [[1e9, 1e4] + [1] * 38, 1e-170, 1e160], ids=["mixed", "tiny", "huge"])
def test_sparse_pca_keeps_small_components_in_any_units(units, rng):
    x = mostly_zero(rng, (200, 40)) * units
    ours = PCA(5, whiten=True).fit(sparse.csr_array(x))
    np.testing.assert_allclose(ours.singular_values_, np.linalg.svd(x - x.mean(0))[1][:5], rtol=1e-6)
    np.testing.assert_allclose(np.cov(ours.transform(sparse.csr_array(x)).T), np.eye(5), atol=1e-6)


def test_sparse_whitening_does_not_inflate_rounding(rng):
    x = mostly_zero(rng, (60, 2))
    x = np.column_stack([x, x.sum(1), np.full(60, 0.1), np.zeros(60)])
    close(PCA(whiten=True).fit_transform(sparse.csr_array(x)).std(0, ddof=1), [1, 1, 0, 0, 0], scale=100)
    assert not PCA(2, whiten=True).fit_transform(sparse.csr_array((5, 3))).any()


def test_sparse_pca_of_integers_that_no_float_holds(rng):
    x = rng.integers(0, 9, (30, 3))
    ours = PCA(2).fit_transform(sparse.csr_array(x + np.array([2**60, 0, 0])))
    np.testing.assert_allclose(ours, decomposition.PCA(2).fit_transform(x), atol=1e-8)


def test_sparse_rows_in_many_blocks(monkeypatch, rng):
    monkeypatch.setattr(_sparse_spectra, "_BYTES_PER_SCORE", 2**30)
    x = mostly_zero(rng, (50, 7)) * [1e5, 1, 1, 1, 1, 1, 1] + [0, 9, 0, 0, 0, 0, 0]
    given = sparse.csr_array(x)
    for transformer in (PCA(4), TruncatedSVD(4)):
        answer = transformer.fit_transform(x)
        variances = transformer.explained_variance_
        np.testing.assert_allclose(transformer.fit_transform(given), answer, atol=1e-7)
        np.testing.assert_allclose(transformer.explained_variance_, variances)
    assert (given.toarray() == x).all()


def test_sparse_rows_stay_sparse(rng):
    x = sparse.random_array((40_000, 2_000), density=1e-3, rng=rng, format="csr") @ sparse.diags_array(
        1 / np.arange(1, 2_001)
    )
    x = sparse.hstack([x, 1e6 + rng.random((40_000, 1))], format="csr")
    assert peak_bytes(lambda: PCA(3).fit_transform(x)) < 8 * np.prod(x.shape) / 10


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("transformer", [PCA(1), PCA(2, whiten=True), TruncatedSVD(1)], ids=repr)
def test_projections_refuse_nan_and_inf(eager, transformer, bad):
    """The first column has no weight in the first component."""
    transformer.fit(eager.asarray(ROWS * [0, 1]))
    with pytest.raises(ValueError, match="NaN or inf in column 0"):
        transformer.transform(eager.asarray(np.array([[1, 2], [bad, 1]])))
    with pytest.raises(ValueError, match="NaN or inf in column"):
        transformer.inverse_transform(eager.asarray(np.full((1, transformer.n_components), bad)))


@pytest.mark.parametrize("transformer", [PCA(1), TruncatedSVD(1)], ids=repr)
def test_sparse_projections_refuse_nan(fused, transformer):
    bad = sparse_on(fused, np.array([[0, np.nan], [1, 0]]))
    for method in (transformer.fit(sparse_on(fused, ROWS)).transform, transformer.fit):
        with pytest.raises(ValueError, match="NaN or inf in column 1"):
            method(bad)


def test_under_jit_a_refused_value_gives_nan():
    jax = require("jax")
    pca = PCA(1).fit(jax.numpy.asarray(ROWS))
    assert np.isnan(jax.jit(pca.transform)(jax.numpy.asarray([[np.inf, 1], [0, 1]]))[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("transformer", [PCA(1), TruncatedSVD(1), Standardizer(), RangeScaler()], ids=repr)
def test_a_range_that_overflows_is_refused_with_advice_that_works(engine, transformer):
    x = np.array([[1.7e308], [-1.7e308], [0]])
    with pytest.raises(ValueError, match="would overflow float64: divide"):
        transformer.fit(engine.asarray(x))
    assert np.isfinite(engine.call(transformer.fit_transform, x / 1e10)).all()


def test_projections_that_overflow_are_refused():
    with pytest.raises(ValueError, match="singular values of X would overflow float32"):
        PCA(1).fit(np.float32([[1e38], [-1e38]] * 50))
    with pytest.raises(ValueError, match="would overflow float64"):
        PCA(1).fit(sparse.csr_array([[1.7e308], [-1.7e308], [0]]))
    with pytest.raises(ValueError, match="result would overflow float64"):
        PCA(1).fit(ROWS).transform([[1.7e308, 1.7e308]])


@pytest.mark.parametrize(
    ("scaler", "answer"), [(Standardizer(), -9), (Standardizer(robust=True), -9), (RangeScaler(), -4)], ids=repr
)
def test_scaling_across_the_range_of_a_float(eager, scaler, answer):
    scaler.fit(eager.asarray(np.array([[1e308, 1], [1.5e308, 3]])))
    scaled = eager.call(scaler.transform, np.array([[-1e308, 3]]))
    close(scaled, [[answer, 1]], scale=10)
    np.testing.assert_allclose(eager.call(scaler.inverse_transform, scaled), [[-1e308, 3]])


@pytest.mark.parametrize("method", ["frequency", "width", "kmeans"])
def test_bins_across_the_range_of_a_float(method):
    x = np.array([-1.7, -1.69, -0.6, -0.59, 0.59, 0.6, 1.69, 1.7])[:, None] * 1e308
    close(Discretizer(method, 4).fit_transform(x)[:, 0], np.repeat(range(4), 2))


def test_weights_across_the_range_of_a_float(rng):
    x = rng.uniform(-1, 1, (60, 3))
    y = x[:, 1] > 0
    close(attribute_weights(x * [1, 1.7e308, 1], y), attribute_weights(x, y), scale=10)


def least_scatter(x, bins):
    """The textbook dynamic programme, over every edge."""
    x = np.sort(x - x.mean())
    sums = np.cumulative_sum(x, include_initial=True)
    sizes = np.arange(len(sums)) - np.arange(len(sums))[:, None]
    gains = np.where(sizes > 0, (sums - sums[:, None]) ** 2 / sizes.clip(1), -np.inf)
    best = gains[0]
    for _ in range(bins - 1):
        best = (best[:, None] + gains).max(0)
    return x @ x - best[-1]


@pytest.mark.parametrize("kind", ["uniform", "heavy tail", "clusters", "evenly spaced"])
def test_many_kmeans_bins_are_nearly_optimal(fused, kind, rng):
    x = {
        "uniform": rng.random(900),
        "heavy tail": rng.lognormal(0, 2, 900),
        "clusters": rng.integers(0, 30, 900) ** 2 + rng.normal(size=900) / 9,
        "evenly spaced": np.arange(900.0),
    }[kind]
    labels = fused.call(Discretizer("kmeans", 130).fit_transform, x[:, None])[:, 0]
    assert len(set(labels)) == 130
    assert ((x - pd.Series(x).groupby(labels).transform("mean")) ** 2).sum() <= 1.03 * least_scatter(x, 130)


def plain_entropy_cuts(x, y):
    """Fayyad and Irani's recursion, for sorted x."""

    def entropy(labels):
        return stats.entropy(np.bincount(labels), base=2)

    n = len(x)
    splits = np.flatnonzero(np.diff(x)) + 1
    if not len(splits):
        return []
    costs = np.array([k * entropy(y[:k]) + (n - k) * entropy(y[k:]) for k in splits])
    k = splits[np.argmax(costs <= costs.min() + 1e-9)]
    whole, left, right = (len(set(labels)) * entropy(labels) for labels in (y, y[:k], y[k:]))
    if n * entropy(y) - costs.min() <= np.log2(n - 1) + np.log2(3.0 ** len(set(y)) - 2) - whole + left + right:
        return []
    return [*plain_entropy_cuts(x[:k], y[:k]), (x[k - 1] + x[k]) / 2, *plain_entropy_cuts(x[k:], y[k:])]


def test_entropy_bins_with_many_classes(engine, rng):
    x = np.sort(rng.integers(0, 90, 600)).astype(float)
    y = (x / 3 + rng.random(600)).astype(int)
    answer = plain_entropy_cuts(x, y)
    order = rng.permutation(600)
    assert len(answer) > 9
    close(engine.home(Discretizer("entropy").fit(engine.asarray(x[order, None]), y[order]).cuts_[0]), answer)


def test_entropy_bins_take_memory_for_the_rows_alone(rng):
    x, y = rng.random((20_000, 1)), rng.integers(0, 1_000, 20_000)
    Discretizer("entropy").fit(x[:9], y[:9])  # imports and compiles
    assert peak_bytes(lambda: Discretizer("entropy").fit(x, y)) < 40 * x.nbytes


def test_relieff_with_many_small_classes(engine, rng, spy):
    searches = spy(_weighting, "knn")
    y = np.repeat(range(12), [1, 2, 3, 7] * 3)
    x = rng.random((len(y), 3)) + y[:, None] * [0.2, 0.05, 0]
    scaled = (x - x.min(0)) / np.ptp(x, axis=0)
    merit = 0
    for i, row in enumerate(scaled):
        for label in range(12):
            differences = abs(scaled[(y == label) & (np.arange(len(y)) != i)] - row)
            share = -1 if label == y[i] else (y == label).sum() / (y != y[i]).sum()
            if len(differences):
                merit += share * differences[np.argsort(differences.sum(1))[:4]].mean(0)
    close(engine.call(attribute_weights, x, y, neighbors=4), merit.clip(0) / merit.clip(0).sum())
    assert len(searches) <= 2 * 12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: PCA(1.5).fit(x), "n_components"),
        (lambda x: PCA(seed=-1).fit(x), "seed"),
        (lambda x: Standardizer(ddof=-1).fit(x), "ddof"),
        (lambda x: Discretizer(bins=1).fit_transform(x), "bins"),
        (lambda x: select(x, x, 0), "k must"),
        (lambda x: select(x, x, 1, score="chi2"), "score"),
        (lambda x: select(x, x, 1, "embedded", model=object()), "model"),
        (lambda x: attribute_weights(x, x, neighbors=0), "neighbors"),
        (lambda x: fourier(x, 0), "k must"),
        (lambda x: gp.check_distance(x, tolerance=-1), "tolerance"),
    ],
)
def test_parameters_are_refused_before_the_data_are_read(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call("not data")


@pytest.mark.parametrize(
    "call",
    [
        Standardizer().fit_transform,
        Discretizer().fit_transform,
        fourier,
        gp.squash,
        lambda x: construct(x, ["abs"]),
        lambda x: select(x, [0, 0, 1, 1], 1),
        lambda x: attribute_weights(x, [0, 0, 1, 1]),
    ],
)
def test_the_advice_for_sparse_rows_works(call):
    x = sparse.csr_array(ROWS)
    with pytest.raises(TypeError, match=r"pass \w\.toarray\(\)"):
        call(x)
    call(x.toarray())


def test_the_advice_for_a_vector_and_for_inf_works():
    for vector, as_column in ((ROWS[:, 0], lambda x: x.reshape(-1, 1)), (pd.Series(ROWS[:, 0]), pd.Series.to_frame)):
        with pytest.raises(ValueError, match=r"reshape\(-1, 1\).*to_frame\(\)"):
            RangeScaler().fit(vector)
        close(RangeScaler().fit_transform(as_column(vector))[:, 0], ROWS[:, 0] / 6)
    for transformer in (Standardizer(), RangeScaler(), Discretizer("width"), Discretizer("kmeans")):
        with pytest.raises(ValueError, match="inf is in column 0: replace it with NaN"):
            transformer.fit([[1], [2], [np.inf]])
        transformer.fit([[1], [2], [np.nan]])


@pytest.mark.parametrize(("mass", "size"), [("mass", "size"), (1, 0)])
def test_construct_finds_the_columns_of_a_series_by_label(mass, size):
    assert gp.features.construct(pd.Series({mass: 8.0, size: 2.0}), [("ratio", mass, size)]).tolist() == [8, 2, 4]


def test_a_new_fit_leaves_nothing_of_the_last():
    rows = [[0.0], [3.0]]
    refitted = Standardizer().fit(rows).set_params(robust=True).fit(rows)
    assert hasattr(refitted, "center_") and not hasattr(refitted, "mean_")

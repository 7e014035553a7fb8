"""Under `jit`, values are the same as outside it, and what would raise because of a value gives NaN."""

import numpy as np
import pytest
from backends import jax_32_bit, require
from references import OPTIONS, close

import gpuprox as gp
from gpuprox import features

ROWS = np.array([[1.0, 2], [4, 3], [2, 7], [6, 5]])
WITH_NAN = np.array([[np.nan, 2], [4, 3], [2, 7]])
WITH_INF = np.array([[np.inf, 2], [4, 3], [2, 7]])
DEGREES = np.array([[48.2, 16.4], [-33.9, 151.2]])
# Unix times that are seconds apart, in groups that are decades apart.
TIMES = np.int32([[1_700_000_003, 5], [1_700_000_010, 6], [1_700_000_057, 9], [-900_000_001, 2], [-900_000_004, 6]])

# Each is a function and an argument for which it raises.
REFUSED = {
    "degrees": (lambda x: gp.pdist(x, "haversine"), DEGREES),
    "whole degrees": (lambda x: gp.pdist(x, "haversine"), DEGREES.astype(int)),
    "negative mass": (lambda x: gp.cdist(x[:1], x[1:], "hellinger", nan_policy="omit"), ROWS - 1.5),
    "NaN in rows": (lambda x: gp.cdist(x[:1], x[1:], "gower", nan_policy="raise"), WITH_NAN),
    "NaN in columns": (lambda x: gp.correlation(x[:, 0], x[:, 1], "spearman", nan_policy="raise"), WITH_NAN),
    "negative weight": (lambda w: gp.pdist(ROWS + 0 * w, "chebyshev", w=w), [1.0, -1]),
    "negative weight of codes": (lambda w: gp.pdist((ROWS + 0 * w).astype(int), "hamming", w=w), [3.0, -1]),
    "negative weight of integers": (lambda w: gp.pdist((ROWS + 0 * w).astype(int), "chebyshev", w=w), [3.0, -1]),
    "negative p": (lambda p: gp.pdist(ROWS + p, "minkowski", p=p), -1.0),
    "zero p of integers": (lambda p: gp.pdist((ROWS + p).astype(int), "minkowski", p=p), 0.0),
    "negative beta": (lambda b: gp.pdist(ROWS + b, "tversky", beta=b), -1.0),
    "negative overlap": (lambda share: gp.pdist(ROWS + share, "gower", min_overlap=share), -1.0),
    "zero weights": (lambda w: gp.pdist(ROWS + w, w=w), [0.0, 0]),
    "zero variance": (lambda v: gp.pdist(ROWS + v, "seuclidean", V=v), [1.0, 0]),
    "infinite range": (lambda x: gp.pdist(x, "gower"), WITH_INF),
    "asymmetric VI": (lambda m: gp.pdist(ROWS + m[0], "mahalanobis", VI=m), [[2.0, 1], [0, 2]]),
    "indefinite VI": (lambda m: gp.pdist(ROWS + m[0], "mahalanobis", VI=m), [[1.0, 2], [2, 1]]),
    "indefinite cov": (lambda m: gp.pdist(ROWS + m[0], "mahalanobis", cov=m, allow_singular=True), [[1.0, 2], [2, 1]]),
    "singular": (gp.inverse_covariance, ROWS[:, [0, 0]]),
    "fractions": (lambda x: gp.entropy(x, nan_policy="omit"), [1, 2, 2.5]),
    "no counts": (lambda x: gp.entropy(counts=x), [0.0, 0]),
    "asymmetric square": (gp.squareform, [[0.0, 1], [2, 0]]),
    "empty interval": (lambda x: gp.rescale(x, low=9), ROWS),
    "negative share": (lambda w: gp.combine([w, 2 * w], w), [2.0, -1]),
    "log of zero": (lambda x: features.construct(x, ["log"])[:, 1], [[0.0]]),
    "scaling inf": (lambda x: features.RangeScaler().fit_transform(x)[:, 0], WITH_INF),
    "standardizing inf": (lambda x: features.Standardizer().fit_transform(x)[:, 0], WITH_INF),
}


@pytest.fixture
def jax():
    return require("jax")


@pytest.mark.parametrize(("function", "argument"), REFUSED.values(), ids=REFUSED)
def test_what_would_raise_gives_nan(jax, function, argument):
    argument = jax.numpy.asarray(argument)
    with pytest.raises(ValueError):
        function(argument)
    assert np.isnan(jax.jit(function)(argument)).all()


@pytest.mark.parametrize("rows", [ROWS, WITH_NAN, WITH_INF], ids=["finite", "NaN", "inf"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_traced_p_may_be_infinite(jax, rows, dtype):
    x = rows.astype(dtype)
    got = jax.jit(lambda x, p: gp.cdist(x, x[1:], "minkowski", p=p))(x, np.inf)
    np.testing.assert_allclose(got, gp.cdist(x, x[1:], "chebyshev"), rtol=1e-6)


def test_a_wrong_shape_still_raises(jax):
    with pytest.raises(ValueError, match="two columns"):
        jax.jit(lambda x: gp.pdist(x, "haversine"))(np.zeros((3, 4)))


def test_nearly_opposite_points(jax):
    places = np.float32([[0.3, 1], [-0.3, 1 - np.pi], [-0.301, 1 - np.pi], [-0.2, -2]])
    close(jax.jit(lambda x: gp.pdist(x, "haversine"))(places), gp.pdist(places.astype(float), "haversine"), "float32")


def test_a_singular_precision(jax):
    got = jax.jit(lambda x, m: gp.pdist(x, "mahalanobis", VI=m))(ROWS, np.ones((2, 2)))
    close(got, gp.pdist(ROWS.sum(axis=1, keepdims=True)), scale=100)


@pytest.mark.parametrize("name", ["euclidean", "cityblock", "chebyshev", "minkowski", "seuclidean"])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_32_bit_integers_are_subtracted_before_they_are_rounded(jax, name, dtype):
    times = TIMES.astype(dtype)

    def distances(x):
        return gp.pdist(x, name, **OPTIONS.get(name, {}))

    with jax_32_bit():
        np.testing.assert_allclose(jax.jit(distances)(times), distances(times), rtol=1e-5)


@pytest.mark.parametrize("name", ["euclidean", "seuclidean", "mahalanobis"])
@pytest.mark.parametrize("dtype", ["float32", "uint32"])
def test_32_bit_integers_against_another_dtype(jax, name, dtype):
    times = TIMES[:3]
    others = np.array([[1_700_000_000, 5], [1_700_000_128, 1], [1_700_000_512, 4]], dtype)
    with jax_32_bit():
        for x, y in (times, others), (others, times):
            close(jax.jit(lambda x, y: gp.cdist(x, y, name))(x, y), gp.cdist(x, y, name), "float32", scale=100)


def test_64_bit_integers_are_subtracted_before_they_are_rounded(jax):
    assert jax.jit(gp.pdist)(2**62 + np.array([[0], [3], [10]])).tolist() == [3, 10, 7]


CENTRING = {
    "gower": lambda x: gp.pdist(x, "gower"),
    "mahalanobis": lambda x: gp.pdist(x, "mahalanobis"),
    "correlation of rows": lambda x: gp.pdist(x.T, "correlation"),
    "covariance": gp.covariance,
    "correlation": gp.correlation,
    "correlation of shared rows": lambda x: gp.correlation(x, nan_policy="omit"),
    "mutual_information": lambda x: gp.mutual_information(x, bins=2),
    "Standardizer": lambda x: features.Standardizer().fit_transform(x),
    "RangeScaler": lambda x: features.RangeScaler().fit_transform(x),
    "PCA": lambda x: features.PCA(1).fit_transform(x),
}


@pytest.mark.parametrize("function", CENTRING.values(), ids=CENTRING)
def test_centring_32_bit_integers_loses_nothing(jax, function):
    times = 1_700_000_000 + ROWS.astype("int32")
    with jax_32_bit():
        close(jax.jit(function)(times), function(ROWS), "float32")

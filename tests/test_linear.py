"""Covariance and correlation between columns."""

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy.spatial import distance
from sklearn.metrics.pairwise import nan_euclidean_distances

import gpuprox as gp


@pytest.mark.parametrize("n", [9, 17_000])
def test_against_pandas(each, n, real, rng):
    x = (rng.normal(size=(n, 5)) @ rng.normal(size=(5, 5))).round(1).astype(real)
    frame = pd.DataFrame(x.astype(float))
    close(each.covariance(x), frame.cov(), real, 4)
    for method in ("pearson", "spearman"):
        got = each.correlation(x, None, method)
        close(got, frame.corr(method), real)
        assert got.dtype == real and (got == got.T).all() and (got.diagonal() == 1).all()
        close(each.correlation(x[:, :2], x[:, 2:], method), got[:2, 2:], real)


@pytest.mark.parametrize("n", [30, 4200])
def test_missing_values(eager, n, rng):
    x = rng.normal(size=(n, 5)).round(1)
    x[:, :4][rng.random((n, 4)) < 0.2] = np.nan
    frame = pd.DataFrame(x)
    close(eager.covariance(x, nan_policy="omit"), frame.cov())
    for method in ("pearson", "spearman"):
        close(eager.correlation(x, None, method, nan_policy="omit"), frame.corr(method))
        close(eager.correlation(x[:, :2], x[:, 2:], method, nan_policy="omit"), frame.corr(method).iloc[:2, 2:])
        assert np.isnan(eager.correlation(x, None, method)).sum() == 24
    with pytest.raises(ValueError, match="NaN in column 0"):
        eager.correlation(x, nan_policy="raise")


def test_omit_is_exact_where_the_shared_rows_are_far_from_the_rest(engine):
    x = np.array([[0, np.nan], [1e12, 1], [1e12 + 1, 2], [1e12 + 3, 4]])
    close(engine.correlation(x, nan_policy="omit")[0, 1], 1)


def test_euclidean_with_omit(each, rng):
    x = np.where(rng.random((12, 9)) < 0.2, np.nan, rng.normal(size=(12, 9)))
    close(each.cdist(x, nan_policy="omit"), nan_euclidean_distances(x), scale=10)


@pytest.mark.parametrize("copies", [1, 4000])
def test_distant_and_constant_columns(eager, copies):
    x = np.tile([0.0, 1, 1, 0, 1], copies)
    close(eager.correlation(x, 2**52 + x), 1)
    close(eager.covariance(x, 2**52 + x), x.var(ddof=1))
    with pytest.warns(RuntimeWarning, match="column 1 of X"):
        assert np.isnan(eager.correlation(np.column_stack([x, 0 * x + 0.1]))).sum() == 3


def test_shapes_and_batches(each, rng):
    x = rng.normal(size=(2, 8, 3))
    close(each.covariance(x), [np.cov(own.T) for own in x])
    close(each.inverse_covariance(x), [np.linalg.inv(np.cov(own.T)) for own in x], scale=100)
    close(each.covariance(x[0], x[0, :, 1]), np.cov(x[0].T)[1])


def test_inversion_of_ill_scaled_and_nearly_singular_data(each, rng):
    plain = rng.normal(size=(200, 4))
    plain[:, 3] = plain[:, 0] + 1e-4 * plain[:, 3]
    units = np.array([1e-9, 1, 1e9, 1e3])
    got = each.inverse_covariance(plain * units) * np.outer(units, units)
    np.testing.assert_allclose(got @ np.cov(plain.T), np.eye(4), atol=1e-6)


def test_mahalanobis_to_a_distribution(each, rng):
    x, y = rng.normal(size=(5, 3)), rng.normal(size=(40, 3)) + 7
    inverse = np.linalg.inv(np.cov(y.T))
    close(each.mahalanobis(x, y), distance.cdist(x, [y.mean(0)], "mahalanobis", VI=inverse)[:, 0])
    close(each.cdist(x, y, "mahalanobis", VI=inverse), distance.cdist(x, y, "mahalanobis", VI=inverse))
    close(np.mean(each.mahalanobis(y) ** 2), 3 * 39 / 40)


def test_summaries_of_chunks_add_up(rng):
    y = rng.normal(size=(100_000, 3)) * [1, 1e-170, 1e150] + [5, 0, 0]
    y[:50_000, 0] += 3
    y[70_000, 1] = np.nan
    plain = np.delete(y, 70_000, axis=0) / [1, 1e-170, 1e150]
    close(
        gp.cdist(y[:4], y, "mahalanobis")[:, :4],
        distance.cdist(plain[:4], plain[:4], "mahalanobis", VI=np.linalg.inv(np.cov(plain.T))),
    )


def test_bad_input():
    for call, message in [
        (lambda: gp.covariance([[1, 2]]), "too few rows"),
        (lambda: gp.correlation([1, 2], [1, 2, 3]), "same number of rows"),
        (lambda: gp.correlation([1, 2], method="kendal"), "method must be one of"),
        (
            lambda: gp.inverse_covariance(pd.DataFrame({"a": [1, 2, 4, 3], "b": [2, 4, 8, 6], "c": [0, 1, 0, 5]})),
            "'a' and 'b'",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("n", [4000, 20_000])
def test_large_values_do_not_overflow(n, rng):
    x = rng.normal(size=(n, 2)) @ [[1, 1], [0, 1]]
    close(gp.covariance(np.float32(x * 1e18)) / np.float32(1e36), np.cov(x.T), "float32")
    close(gp.correlation(x * 1e306), np.corrcoef(x.T))


def test_gradient_of_a_constant_column():
    x = require("torch").tensor([[1.0, 1], [1, 2], [1, 6]], requires_grad=True)
    gp.covariance(x)[0, 1].backward()
    close(x.grad, [[-1, 0], [-0.5, 0], [1.5, 0]], "float32")


@pytest.mark.parametrize("function", [gp.correlation, gp.inverse_covariance, gp.mic, gp.mutual_information])
def test_a_result_that_cannot_fit_is_refused(function):
    with pytest.raises(MemoryError, match="top_pairs"):
        function(np.zeros((4, 10**6), "int8"))

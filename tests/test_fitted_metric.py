"""A `Reference` as the metric: other rows are compared as its own rows fitted the measure."""

import pickle

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy.spatial import distance

import gpuprox as gp


def settings(name, rows):
    """The options that give what the measure would fit on these rows."""
    return {
        "seuclidean": {"V": rows.var(axis=0, ddof=1)},
        "mahalanobis": {"VI": np.linalg.inv(np.cov(rows.T))},
        "gower": {"ranges": np.ptp(rows, axis=0)},
    }[name]


@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis", "gower"])
def test_in_every_function(engine, name, rng):
    rows = rng.normal(size=(40, 3))
    x, y, fitted = rows[:6], rows[6:12], gp.Reference(engine.asarray(rows), name)
    matrix = gp.cdist(x, y, name, **settings(name, rows))
    close(engine.cdist(x, y, fitted), matrix)
    close(engine.paired_distances(x, y, fitted), np.diag(matrix))
    close(engine.pdist(x, fitted), gp.pdist(x, name, **settings(name, rows)))
    close(engine.knn(x, y, k=2, metric=fitted).distances, np.sort(matrix)[:, :2])
    radius = float(np.median(matrix))
    close(engine.radius_neighbors(x, y, radius=radius, metric=fitted).indptr[1:], (matrix <= radius).sum(1).cumsum())


def test_with_dask(rng):
    rows = rng.normal(size=(40, 3))
    lazy = require("dask.array").from_array(rows[:9], (4, 3))
    expected = distance.cdist(rows[:9], rows[:9], "seuclidean", **settings("seuclidean", rows))
    close(gp.cdist(lazy, lazy, gp.Reference(rows, "seuclidean")).compute(), expected)


def test_rows_are_assigned_to_their_medoids(rng):
    people = pd.DataFrame({"age": rng.normal(40, 12, 80), "pay": rng.normal(50, 20, 80), "town": list("ab") * 40})
    medoids = [int(np.argmin(abs(people.age - age) + abs(people.pay - 50))) for age in (36, 40, 44)]
    with pytest.warns(UserWarning, match="many Gower terms are capped"):
        gp.knn(people, people.iloc[medoids], k=1, metric="gower")
    fitted = pickle.loads(pickle.dumps(gp.Reference(people, "gower")))
    found = gp.knn(people[["town", "pay", "age"]], people.iloc[medoids], k=1, metric=fitted)
    close(found.indices[:, 0], gp.cdist(people, metric="gower")[:, medoids].argmin(axis=1))
    assert fitted.ranges == pytest.approx({"age": np.ptp(people.age), "pay": np.ptp(people.pay)})


def test_its_options_cannot_be_changed(rng):
    rows = rng.random((9, 2))
    with pytest.raises((TypeError, ValueError), match="Reference"):
        gp.pdist(rows, gp.Reference(rows, "seuclidean"), V=[1, 1])


@pytest.mark.parametrize("name", ["seuclidean", "gower"])
def test_an_array_has_the_fitted_columns(name, rng):
    table = pd.DataFrame(rng.random((9, 2)) * [1, 50], columns=["a", "b"])
    close(gp.cdist(table[["b", "a"]], table.to_numpy(), gp.Reference(table, name)), gp.cdist(table, metric=name))

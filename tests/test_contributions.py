"""Each column's part in a distance."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from backends import require
from references import MEASURES, OPTIONS, close, sample, soergel
from scipy import sparse
from test_large import mapped

import gpuprox as gp

SUMS = "cityblock sqeuclidean canberra hamming gower dot kl_divergence"
ROOTS = "euclidean minkowski seuclidean hellinger jensenshannon"
ACCEPTED = [*SUMS.split(), *ROOTS.split()]
PEOPLE = {"age": [20.0, 30, 60], "plan": ["a", "b", "a"], "income": [1.0, None, 5]}


def test_on_every_backend(each, real, rng):
    x, y = rng.normal(size=(2, 6, 4)).astype(real)
    x[0] = y[0]
    got = each.contributions(x, y, "cityblock")
    assert got.dtype == real and (got == abs(x - y)).all()
    squares = (x - y).astype(float) ** 2
    close(each.contributions(x, y), squares / np.sqrt(squares.sum(axis=1, keepdims=True)).clip(1e-9), real)
    close(each.contributions(x > 0, y > 0, "hamming", dtype=real), ((x > 0) != (y > 0)) / 4, real)


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.parametrize("omit", [False, True])
def test_they_add_up_with_weights_and_gaps(name, omit, rng):
    x, y = sample(rng, name, 9), sample(rng, name, 9)
    x[2, 3] = np.nan
    w = np.append(0, rng.uniform(0.5, 2, 10))
    options = {"w": w, "nan_policy": "omit" if omit else "propagate", **OPTIONS.get(name, {})}
    if name == "gower":
        options["ranges"] = [9] * 11
    got = gp.contributions(x, y, name, **options)
    close(got.sum(axis=1), gp.paired_distances(x, y, name, **options))
    assert (got[3:, 0] == 0).all()
    assert got[2, 3] == 0 if omit else np.isnan(got[2]).all()


def test_each_column_has_its_own_term():
    close(gp.contributions([1, 0, 3], [3, 0, 3], "canberra"), [0.5, 0, 0])
    close(gp.contributions([1, 2], [0, 0], "minkowski", p=3), np.array([1, 8]) / 9 * 9 ** (1 / 3))
    close(gp.contributions([1, 2], [2, -1], "dot"), [-2, 2])
    close(gp.contributions([np.inf, 2], [0, 0], "cityblock"), [np.inf, 2])
    close(gp.contributions([1, 2], [0, 0], gp.Measure("own", lambda xp, a, b: (a - b) ** 4)), [1, 16])


@pytest.mark.parametrize("unit", [1e20, 1e-25])
def test_overflow_and_underflow(eager, unit):
    x = np.array([[3 * unit, 4 * unit], [3, 4]], "float32")
    np.testing.assert_allclose(eager.contributions(x, x[0] * 0), [[1.8 * unit, 3.2 * unit], [1.8, 3.2]], rtol=1e-5)


@pytest.mark.parametrize(
    "metric",
    [
        *(name for name in MEASURES if name not in ACCEPTED),
        soergel,
        gp.Measure("shifted", lambda xp, a, b: a * b, finish=lambda xp, total: 1 - total),
    ],
)
def test_other_measures_refuse(metric, rng):
    with pytest.raises(ValueError, match="is not a sum of one term for each column"):
        gp.contributions(rng.random((9, 2)), rng.random((9, 2)), metric)


def test_any_way_of_holding_rows(rng, tmp_path):
    x, y = rng.normal(size=(2, 50, 12)).clip(0)
    close(gp.contributions(sparse.csr_array(x), sparse.csr_array(y), "cityblock"), abs(x - y))
    close(gp.contributions(mapped(tmp_path, x), y[0], "cityblock", memory=20_000), abs(x - y[0]))
    close(gp.contributions(np.stack([x, y]), y, "cityblock"), abs(np.stack([x, y]) - y))
    packed = [np.packbits(rows > 0, axis=1) for rows in (x, y)]
    close(gp.contributions(*packed, "hamming", bits=12), ((x > 0) != (y > 0)) / 12)
    assert gp.contributions(x[:0], y[:0]).shape == (0, 12)


def test_streaming_through_the_gpu(gpu, rng):
    x, y = rng.random((2, 30, 4))
    close(gp.contributions(x, y, "sqeuclidean", device="cuda", memory=10_000), (x - y) ** 2)


@pytest.mark.parametrize("table_of", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_gives_a_table(table_of):
    people = table_of(PEOPLE)
    first = table_of({name: PEOPLE[name][:1] for name in reversed(PEOPLE)})
    got = gp.contributions(first, people, "gower")
    assert type(got) is type(people)
    expected = {"income": [0, 0, 1 / 3], "plan": [0, 0.5, 0], "age": [0, 0.125, 1 / 3]}
    assert list(getattr(got, "column_names", got.columns)) == list(expected)
    close(np.array([np.asarray(got[name]) for name in expected]), list(expected.values()))


def test_pandas_labels_are_kept():
    people = pd.DataFrame(PEOPLE, index=["ann", "bo", "cy"])
    fitted = gp.Reference(people, "gower")
    assert gp.contributions(people.loc["ann"], people, fitted).index.tolist() == ["ann", "bo", "cy"]
    assert gp.contributions(people.loc["ann"], people.loc["bo"], fitted).to_dict() == pytest.approx(
        {"age": 0.125, "plan": 0.5, "income": 0}
    )


def test_bad_shapes():
    with pytest.raises(ValueError, match="as many rows as each other, or one, got 3 and 2"):
        gp.contributions(np.ones((3, 2)), np.ones((2, 2)))
    with pytest.raises(TypeError, match="Y must be an array or a table, got 'gower'"):
        gp.contributions(np.ones((3, 2)), "gower")


def test_gradients(rng):
    torch = require("torch")
    x, y = (torch.tensor(rows, requires_grad=True) for rows in rng.random((2, 3, 4)))
    assert torch.autograd.gradcheck(gp.contributions, (x, y))
    assert (torch.autograd.grad(gp.contributions(x, x.detach()).sum(), x)[0] == 0).all()

"""`same` and `different` give what sorting the allowed pairs gives, on every route of a search."""

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy import sparse
from test_fast_paths import screened, surviving_shares  # noqa: F401
from test_neighbors import by_sorting, same, within
from test_trees import descents, places, points  # noqa: F401

import gpuprox as gp
from gpuprox._pairwise import labels as label_filters
from gpuprox._pairwise import pruning, screening, tree_search

FILTERS = [("same",), ("different",), ("same", "different")]


def labelled(rng, kinds, n, m=None, levels=3):
    """The options of a search, and the pairs that they allow. With no m, it is a self-join."""
    options, allowed = {}, np.ones((n, m), bool) if m else ~np.eye(n, dtype=bool)
    for kind in kinds:
        x_labels = rng.integers(0, levels, n)
        y_labels = rng.integers(0, levels, m) if m else x_labels
        options[kind] = (x_labels, y_labels) if m else x_labels
        allowed &= (x_labels[:, None] == y_labels) == (kind == "same")
    return options, allowed


def check_filtered(library, rng, kinds, x, y, name, k=4, levels=3, **options):
    matrix = library.cdist(x, y, name, **options)
    filters, allowed = labelled(rng, kinds, len(matrix), None if y is None else matrix.shape[1], levels)
    same(library.knn(x, y, name, k=k, **filters, **options), by_sorting(np.where(allowed, matrix, np.nan), k))
    radius = float(np.sort(matrix[1])[9])
    found = library.radius_neighbors(x, y, name, radius=radius, **filters, **options)
    same(found, within(matrix, allowed & (matrix <= radius)))


@pytest.mark.parametrize("kinds", FILTERS, ids="+".join)
def test_on_every_backend(each, kinds, rng):
    x, y = rng.integers(0, 4, (9, 3)).astype(float), rng.integers(0, 4, (21, 3)).astype(float)
    for queries, rows in ((x, y), (y, None)):
        filters, allowed = labelled(rng, kinds, len(queries), None if rows is None else len(rows))
        matrix = np.where(allowed, gp.cdist(queries, y, "cityblock"), np.nan)
        same(each.knn(queries, rows, "cityblock", k=6, **filters), by_sorting(matrix, 6))


@pytest.mark.parametrize("name", ["cosine", "jaccard", "hamming", "gower"])
def test_with_other_statistics_beside_the_rows(engine, name, rng):
    rows = rng.integers(0, 3, (25, 7)).astype("float32")
    rows[:, 0], rows[3, 2] = 1 + np.arange(25) % 2, np.nan
    check_filtered(engine, rng, ("same", "different"), rows, None, name, levels=2)


@pytest.mark.parametrize("name", ["cosine", "cityblock", "correlation"])
def test_sparse_rows(fused, name, rng):
    dense = rng.normal(size=(40, 12)).clip(0) + np.eye(12)[np.arange(40) % 12]
    library = sparse if fused.name == "numpy" else require("cupyx.scipy.sparse")
    rows = library.csr_matrix(fused.asarray(dense))
    check_filtered(fused, rng, ("different",), rows, None, name)


@pytest.mark.parametrize("levels", [2, 40, 600])
@pytest.mark.parametrize("kind", ["clustered", "duplicates", "wild"])
@pytest.mark.parametrize("kinds", FILTERS, ids="+".join)
def test_through_a_tree(descents, kinds, kind, levels, rng):  # noqa: F811
    x, y = (points(rng, kind, n, 2).astype("float32") for n in (150, 701))
    check_filtered(gp, rng, kinds, x, y, "euclidean", levels=levels)
    check_filtered(gp, rng, kinds, places(rng, "globe", 500), None, "great_circle", levels=levels)
    assert len(descents) == 4


def test_through_a_tree_on_a_gpu(gpu, descents, rng):  # noqa: F811
    check_filtered(gpu, rng, ("same", "different"), points(rng, "grid", 400, 2).astype("float32"), None, "cityblock")
    assert len(descents) == 2


@pytest.mark.parametrize("levels", [2, 300])
@pytest.mark.parametrize("name", ["euclidean", "dot"])
@pytest.mark.parametrize("kinds", FILTERS, ids="+".join)
def test_screened(screened, kinds, name, levels, rng):  # noqa: F811
    x, y = (rng.normal(size=(n, 20)).astype("float32") for n in (60, 9000))
    check_filtered(gp, rng, kinds, x, y, name, levels=levels)
    assert 0 < len(surviving_shares(screened)) == len(screened)


@pytest.mark.parametrize("name", ["euclidean", "dot"])
def test_screened_on_a_gpu(gpu, gpu_tuning, spy, name, rng):
    gpu_tuning(min_screened_terms=0)
    rounds = spy(screening.Screening, "_survivors")
    x, y = (rng.normal(size=(n, 12)).astype("float32") for n in (48, 4100))
    check_filtered(gpu, rng, ("different",), x, y, name, k=2)
    assert 0 < len(surviving_shares(rounds)) == len(rounds)


@pytest.mark.parametrize("name", ["euclidean", "jaccard"])
def test_a_search_for_each_of_a_few_labels(fused, monkeypatch, spy, name, rng):
    monkeypatch.setattr(pruning, "_LABELS_SHARE", 1e12)
    searches, rows = spy(pruning, "_nearest_by_label"), rng.integers(0, 2, (60, 5)).astype("float32")
    check_filtered(fused, rng, ("same", "different"), rows, None, name, k=15)
    check_filtered(fused, rng, ("same",), rows[:9], rows[:12], name, levels=9)
    assert len(searches) == 2


def test_blocks_batches_and_dask(rng, tmp_path):
    rows = rng.integers(0, 9, (300, 6)).astype(float)
    filters, allowed = labelled(rng, ("different",), 300)
    matrix = np.where(allowed, gp.cdist(rows), np.nan)
    np.save(tmp_path / "rows.npy", rows)
    same(gp.knn(np.load(tmp_path / "rows.npy", mmap_mode="r"), k=3, memory=20_000, **filters), by_sorting(matrix, 3))
    same(gp.radius_neighbors(rows, radius=6, max_neighbors=2, memory=9000, **filters), within(matrix, matrix <= 6, 2))
    same(gp.knn(np.stack([rows, 2 * rows]), k=3, **filters), by_sorting(np.stack([matrix, 2 * matrix]), 3))
    lazy = require("dask.array").from_array(rows, chunks=(70, 6))
    same(require("dask").compute(*gp.knn(lazy, k=3, **filters)), by_sorting(matrix, 3))


def test_a_reference_takes_other_labels_in_each_call(descents, rng):  # noqa: F811
    x, y = rng.random((30, 2)), rng.random((200, 2))
    reference = gp.Reference(y)
    for kinds in (*FILTERS, ()):
        filters, allowed = labelled(rng, kinds, 30, 200)
        same(reference.knn(x, k=3, **filters), by_sorting(np.where(allowed, gp.cdist(x, y), np.nan), 3))


def test_labels_as_users_hold_them():
    x, y = [[0.0], [10]], [[1.0], [2], [9]]
    for x_labels, y_labels in (
        (["b", "a"], pd.Series(["a", "b", "b"], dtype="category")),
        (pd.Series([2**60 + 1, 2**60], dtype="Int64"), np.array([2**60, 2**60 + 1, 2**60 + 1])),
        ([True, False], [False, True, True]),
    ):
        assert gp.knn(x, y, k=2, same=(x_labels, y_labels)).indices.tolist() == [[1, 2], [0, -1]]
    assert gp.knn([0.0], y, k=1, different=("a", ["a", "a", "z"])).indices.tolist() == [2]
    assert gp.knn(x, k=1, different=["a", "b"]).indices.tolist() == [[1], [0]]


@pytest.mark.parametrize("kind", ["dates", "tensors"])
def test_one_query_takes_one_label_of_any_kind(kind):
    labels = pd.to_datetime(["2020", "2021", "2020"]) if kind == "dates" else require("torch").tensor([4, 5, 4])
    assert gp.knn([0.0], [[1.0], [2], [9]], k=1, same=(labels[1], labels)).indices.tolist() == [1]
    assert gp.knn([[0.0], [1]], k=1, different=[labels[0], labels[1]]).indices.tolist() == [[1], [0]]


def test_more_labels_than_a_float_counts(monkeypatch, rng):
    monkeypatch.setattr(label_filters, "_DIGIT_BASE", 3)
    check_filtered(gp, rng, ("same", "different"), rng.random((90, 2)), None, "euclidean", levels=8)


def test_hard_negatives_have_gradients(rng):
    torch = require("torch")
    rows, labels = torch.tensor(rng.random((12, 3)), requires_grad=True), torch.arange(12) % 3
    (ours,) = torch.autograd.grad(gp.knn(rows, k=1, different=labels).distances.sum(), rows)
    nearest = torch.cdist(rows, rows).masked_fill(labels[:, None] == labels, np.inf).min(dim=1).values
    close(ours, torch.autograd.grad(nearest.sum(), rows)[0])


@pytest.mark.parametrize(
    ("y", "labels", "error", "message"),
    [
        (None, [0, 1], ValueError, "one label for each of the 3 rows"),
        (None, [0, 1, None], ValueError, "no label in row 2"),
        ([[0]], [0, 1, 1], TypeError, "must be a pair"),
        ([[0]], ([0, 1, 1], [0, 1]), ValueError, r"same\[1\] must have one label for each of the 1 rows of Y"),
        ([[0]], ([0, 1, 1], ["0"]), TypeError, "of one kind"),
    ],
)
def test_bad_labels(y, labels, error, message):
    with pytest.raises(error, match=message):
        gp.knn([[0], [1], [2]], y, k=1, same=labels)


def test_large_labels_get_a_tree_each(spy, rng):
    x, y = rng.random((2, 70_000, 2))
    x_labels, y_labels = rng.integers(0, 2, (2, 70_000))
    trees = spy(tree_search._Planner, "build")
    found = gp.knn(x, y, k=3, same=(x_labels, y_labels))
    assert sorted(len(tree.result.order) for tree in trees) == sorted(np.bincount(y_labels))
    matrix = np.where(x_labels[:50, None] == y_labels, gp.cdist(x[:50], y), np.nan)
    same([found.distances[:50], found.indices[:50]], by_sorting(matrix, 3))

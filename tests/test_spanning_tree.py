"""The spanning tree is the one that Kruskal's algorithm gives, and its hierarchy is SciPy's and scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from backends import require
from references import close
from scipy import sparse
from scipy.cluster import hierarchy
from sklearn.cluster import HDBSCAN
from test_fast_paths import screened  # noqa: F401
from test_neighbors import same
from test_trees import descents, places, points  # noqa: F401

import gpuprox as gp
from gpuprox._pairwise import spanning_tree


def by_kruskal(matrix, min_samples=None):
    if min_samples and min_samples > 1:
        others = np.where(np.eye(len(matrix), dtype=bool), np.nan, matrix)
        cores = np.sort(others)[:, min_samples - 2]
        matrix = np.maximum(matrix, np.maximum(cores[:, None], cores))
    first, second = np.triu_indices(len(matrix), 1)
    order = np.argsort(matrix[first, second], kind="stable")
    components, edges = np.arange(len(matrix)), []
    for some in np.array_split(order, 1 + len(order) // 500):
        for edge in some[components[first[some]] != components[second[some]]]:
            a, b = components[first[edge]], components[second[edge]]
            if a != b:
                components[components == a] = b
                edges.append(edge)
    return first[edges], second[edges], matrix[first[edges], second[edges]]


def check_tree(library, x, name="euclidean", min_samples=None, **options):
    expected = by_kruskal(library.cdist(x, None, name, **options), min_samples)
    same(library.spanning_tree(x, name, min_samples=min_samples, **options), expected)


@pytest.mark.parametrize("min_samples", [None, 4])
def test_on_every_backend(eager, min_samples, rng):
    check_tree(eager, np.round(100 * points(rng, "clustered", 130, 2)), "cityblock", min_samples)


@pytest.mark.parametrize("min_samples", [None, 2, 9])
@pytest.mark.parametrize("kind", ["normal", "clustered", "sorted", "duplicates", "grid", "distant", "tiny"])
def test_through_a_tree(descents, kind, min_samples, real, rng):  # noqa: F811
    check_tree(gp, points(rng, kind, 400, 2).astype(real), "euclidean", min_samples)
    assert descents


@pytest.mark.parametrize("spare", [1, 7])
@pytest.mark.parametrize("seed", range(20))
def test_small_tables_of_ties(monkeypatch, spare, seed):
    monkeypatch.setattr(spanning_tree, "_SPARE_NEIGHBOURS", spare)
    rng = np.random.default_rng(seed)
    n = rng.integers(2, 60)
    check_tree(gp, rng.integers(0, 2 + seed, (n, 1 + seed % 3)), "chebyshev", int(rng.integers(1, min(n, 6) + 1)))


@pytest.mark.parametrize("min_samples", [None, 5])
def test_places_and_a_tree_on_a_gpu(fused, descents, min_samples, rng):  # noqa: F811
    check_tree(fused, places(rng, "date line", 150), "great_circle", min_samples)
    assert len(descents) > 1


@pytest.mark.parametrize("min_samples", [None, 3])
def test_screened(screened, min_samples, rng):  # noqa: F811
    rows = (rng.normal(size=(4200, 12)) + 6 * np.eye(12)[rng.integers(0, 4, 4200)]).astype("float32")
    matrix = gp.cdist(rows)
    if min_samples:
        cores = np.partition(matrix, 2)[:, 2]
        matrix = np.maximum(matrix, np.maximum(cores[:, None], cores))
    tree = gp.spanning_tree(rows, min_samples=min_samples)
    assert (tree.distances == hierarchy.linkage(matrix[np.triu_indices(4200, 1)], "single")[:, 2]).all()
    assert (tree.distances == matrix[tree.first, tree.second]).all()
    assert screened


def test_other_kinds_of_rows(rng, tmp_path):
    rows = rng.normal(size=(90, 6)).clip(0) + np.eye(6)[np.arange(90) % 6] * 5
    np.save(tmp_path / "rows.npy", rows)
    check_tree(gp, np.load(tmp_path / "rows.npy", mmap_mode="r"), "mahalanobis", memory=5000)
    check_tree(gp, sparse.csr_array(rows), "cosine", 3)
    check_tree(gp, rows > 0.5, "jaccard", 3)
    check_tree(gp, rows, "dot")
    check_tree(gp, rows, "euclidean", 3, dtype="float32")
    check_tree(gp, pd.DataFrame({"size": rows[:, 0], "kind": rng.choice(["a", "b", None], 90)}), "gower")
    same(gp.Reference(rows, "cityblock").spanning_tree(min_samples=4), by_kruskal(gp.cdist(rows, "cityblock"), 4))


def test_host_rows_on_a_gpu(gpu, rng):
    rows = np.round(100 * points(rng, "clustered", 130, 2))
    tree = gp.spanning_tree(rows, "cityblock", device="cuda")
    assert isinstance(tree.first, np.ndarray)
    same(tree, by_kruskal(gp.cdist(rows, "cityblock")))


def test_the_linkage_is_scipys(rng):
    rows = points(rng, "clustered", 300, 3)
    ours, theirs = gp.spanning_tree(rows).linkage(), hierarchy.linkage(rows, "single")
    close(ours, theirs)
    assert hierarchy.is_valid_linkage(gp.spanning_tree(np.round(rows)).linkage())
    assert len(set(hierarchy.fcluster(ours, 0.1, "distance"))) == 12


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("min_samples", [1, 2, 7])
def test_the_heights_are_those_of_hdbscan(min_samples, rng):
    rows = points(rng, "clustered", 300, 3)
    theirs = HDBSCAN(min_samples=min_samples).fit(rows)._single_linkage_tree_["value"]
    close(gp.spanning_tree(rows, min_samples=min_samples).distances, theirs)


def test_one_row_and_infinite_distances():
    tree = gp.spanning_tree([[3.0]])
    assert [len(array) for array in tree] == [0, 0, 0] and tree.linkage().shape == (0, 4)
    same(gp.spanning_tree([[0], [np.inf], [1]]), ([0, 0], [2, 1], [1, np.inf]))


def test_the_lengths_have_gradients(rng):
    torch = require("torch")
    rows = torch.tensor(rng.random((9, 2)), requires_grad=True)
    for min_samples in (None, 3):
        assert torch.autograd.gradcheck(
            lambda x, m=min_samples: gp.spanning_tree(x, min_samples=m).distances.sum(), rows
        )


def test_rows_that_cannot_be_compared():
    with pytest.raises(ValueError, match="X has row 1 that can be compared with no other row"):
        gp.spanning_tree([[0], [np.nan], [1]])
    two_groups = [[0, np.nan], [1, np.nan], [2, np.nan], [np.nan, 0], [np.nan, 1]]
    with pytest.raises(ValueError, match="rows 3 and 4 that can be compared with none of the largest group"):
        gp.spanning_tree(two_groups, nan_policy="omit")
    with pytest.raises(ValueError, match="rows 3 and 4 that can be compared with fewer than 2 other rows"):
        gp.spanning_tree(two_groups, nan_policy="omit", min_samples=3)
    assert len(gp.spanning_tree([*two_groups, [5, 5]], nan_policy="omit").first) == 5


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (np.ones((3, 2)), {"min_samples": 4}, ValueError, "at most the 3 rows"),
        (np.ones((3, 2)), {"min_samples": 0}, ValueError, "at least 1"),
        (np.ones((3, 2)), {"min_samples": 1.5}, TypeError, "whole number"),
        (np.ones((3, 2)), {"metric": "kl_divergence"}, ValueError, "symmetric"),
        (np.ones((2, 3, 2)), {}, ValueError, "no batch axes"),
        (np.ones((0, 2)), {}, ValueError, "at least one row"),
        (np.ones(3), {}, ValueError, "got a vector"),
    ],
)
def test_bad_input(rows, options, error, message):
    with pytest.raises(error, match=message):
        gp.spanning_tree(rows, **options)

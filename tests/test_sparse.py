"""Sparse rows give what the same rows give dense."""

import numpy as np
import pytest
from backends import GPUS
from references import OPTIONS, accepting, close, sample, soergel
from scipy import sparse
from test_neighbors import by_sorting

import gpuprox as gp


def run(backend, function, *arguments, **options):
    def compressed(rows):
        if backend.name not in GPUS:
            return sparse.csr_array(rows)
        from cupyx.scipy.sparse import csr_matrix

        with backend.asarray(np.zeros(1)).device:
            return csr_matrix(sparse.csr_matrix(rows))

    return backend.home(function(*(compressed(a) if isinstance(a, np.ndarray) else a for a in arguments), **options))


def thin(rng, name, n, real="float64"):
    rows = sample(rng, name, n, 40, real) * (rng.random((n, 40)) < 0.3)
    rows[np.arange(n), rng.integers(0, 40, n)] = 2
    return rows


@pytest.mark.parametrize("name", [*accepting("sparse"), soergel], ids=str)
def test_matrices(fused, name, real, rng):
    like = name if isinstance(name, str) else "braycurtis"
    x, y, options = thin(rng, like, 9, real), thin(rng, like, 70, real), OPTIONS.get(like, {})
    x[0], x[1], x[2, 5] = y[66], y[3] * (1 + 1e-3 * np.arange(40)), np.nan
    got = run(fused, gp.cdist, x, y, name, **options)
    close(
        got ** (1 + (name == "jensenshannon")),
        fused.cdist(x, y, name, **options) ** (1 + (name == "jensenshannon")),
        real,
    )
    assert got.dtype == real and (got[0, 66] == 0 or name in ("dot", "russellrao"))


@pytest.mark.parametrize("name", ["euclidean", "chebyshev", "cosine", "correlation", "hamming", "jaccard", "yule"])
@pytest.mark.second_gpu
def test_options_and_other_functions(fused, name, rng):
    x, w = thin(rng, name, 30), rng.random(40)
    w[7] = 0
    matrix = run(fused, gp.cdist, x, None, name)
    assert (matrix == matrix.T).all() and (matrix == run(fused, gp.cdist, x, x.copy(), name)).all()
    close(run(fused, gp.pdist, x, name), fused.pdist(x, name))
    close(run(fused, gp.paired_distances, x, x[::-1], name), fused.paired_distances(x, x[::-1], name))
    assert (run(fused, gp.knn, x, None, name, k=4).indices == by_sorting(matrix, 4, own=True)[1]).all()
    assert (
        run(fused, gp.radius_neighbors, x, None, name, radius=matrix[0, 1]).indptr[-1]
        == (matrix <= matrix[0, 1]).sum() - 30
    )
    x[3, 2] = np.nan
    close(
        run(fused, gp.cdist, x, None, name, w=w, nan_policy="omit"), fused.cdist(x, None, name, w=w, nan_policy="omit")
    )


@pytest.mark.parametrize("name", ["cosine", "correlation", "hellinger"])
def test_empty_rows_are_undefined(fused, name, rng):
    x = thin(rng, name, 6)
    x[2] = 0
    with pytest.warns(RuntimeWarning, match="row 2 of X"):
        assert (np.isnan(run(fused, gp.cdist, x, None, name)).sum(1) == [1, 1, 6, 1, 1, 1]).all()


def test_formats_duplicates_and_dense_partners(rng):
    x = thin(rng, "cosine", 8)
    rows, columns = np.nonzero(x)
    doubled = sparse.csr_matrix(
        (np.repeat(x[rows, columns] / 2, 2), np.repeat(columns, 2), 2 * sparse.csr_array(x).indptr)
    )
    for given in (doubled, sparse.coo_array(x), sparse.csc_matrix(x), sparse.lil_array(x)):
        close(gp.similarity(given, x), gp.similarity(x))
        close(gp.Reference(given).cdist(x[0]), gp.cdist(x[0], x))
    assert doubled.nnz == 2 * len(rows)
    assert not gp.cdist(sparse.csr_array((5, 3))).any()


def test_cost_follows_the_stored_values(rng):
    x = thin(rng, "cosine", 20)
    narrow = sparse.csr_array(x)
    wide = sparse.csr_array((narrow.data, narrow.indices.astype(int) * 2**34, narrow.indptr), shape=(20, 2**40))
    close(gp.cdist(wide, None, "cosine"), gp.cdist(x, None, "cosine"))


def test_far_from_the_origin_and_tiny():
    x = np.float32([[30000, 30000], [30003, 30004], [3e-25, 0], [0, 4e-25]])
    np.testing.assert_allclose(gp.pdist(sparse.csr_array(x))[[0, -1]], [5, 5e-25], rtol=1e-6)


def test_measures_that_need_dense_rows():
    with pytest.raises(ValueError, match="does not take sparse rows"):
        gp.cdist(sparse.eye_array(9, 2), None, "mahalanobis")


@pytest.mark.parametrize("w", [None, [0.1, 0.7, 0.3, 0.9, 1.3]])
def test_centring_loses_nothing(fused, w):
    x = np.array([[0.0, 1, 1, 0, 1]])
    close(run(fused, gp.cdist, x, 2**52 + x, "correlation", w=w), [[0]])


def test_a_maximum_whose_term_is_constant_against_zero(fused):
    measure = gp.Measure("one less the product", term=lambda xp, a, b: 1 - a * b, reduce="max")
    x, y = np.array([[0.5, 0], [0.5, 0.5], [0, 0], [-2, 0]]), np.array([[0.5, 0.5], [0.5, 0]])
    assert run(fused, gp.cdist, x, y, measure).tolist() == [[1, 1], [0.75, 1], [1, 1], [2, 2]]


def test_integers_that_no_float_holds_are_refused():
    with pytest.raises(ValueError, match="cannot hold these integers"):
        gp.pdist(sparse.csr_array(np.array([[2**60], [2**60 + 1]])), "hamming")


def test_an_undefined_factor_gives_nan_in_both_orders():
    measure = gp.Measure("product of roots", term=lambda xp, a, b: xp.sqrt(a) * xp.sqrt(b))
    x = np.tile([[-1.0, 0, 1], [0, 1, 1], [0, 4, 1], [0, 0, 1]], (10, 1))
    with np.errstate(invalid="ignore"):
        answer = np.sqrt(x) @ np.sqrt(x).T
    np.testing.assert_array_equal(gp.cdist(sparse.csr_array(x), sparse.csr_array(x), measure), answer)


@pytest.mark.parametrize("name", ["cosine", "tanimoto", "correlation", "dot"])
def test_a_least_similarity_gives_the_very_distances_of_the_matrix(name, real, rng):
    rows = sparse.csr_array((rng.normal(size=(60, 9)).clip(0) + np.eye(9)[np.arange(60) % 9]).astype(real))
    matrix, similarities = gp.cdist(rows, name), gp.similarity(rows, name)
    for threshold in np.sort(similarities[0])[30::5]:
        found = gp.radius_neighbors(rows, rows, name, min_similarity=threshold).pairs()
        assert (found["distance"] == matrix[found["query"], found["neighbor"]]).all()
        assert len(found["query"]) == (similarities >= threshold).sum()


@pytest.mark.parametrize(
    "term",
    [
        lambda xp, a, b: xp.abs(a - b) / (a + b),
        lambda xp, a, b: 1 / (a + b),
        lambda xp, a, b: xp.log(a + b),
        lambda xp, a, b: (a + b) * xp.log(a + b),
    ],
    ids=["0 / 0", "1 / 0", "log 0", "0 · log 0"],
)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_term_that_is_not_finite_at_zero_spoils_only_the_pairs_that_share_a_zero(term, reduce):
    x = np.array([[1.0, 2, 3], [0, 2, 1], [4, 0, 0], [0, 0, 5]])
    with np.errstate(all="ignore"):
        expected = getattr(np, reduce)(term(np, x[:, None], x), axis=-1)
    close(gp.cdist(sparse.csr_array(x), metric=gp.Measure("own", term, reduce)), expected)

"""Values at the edges of a dtype, and inputs that would read outside memory."""

import numpy as np
import pytest
from references import close
from scipy import sparse
from scipy.spatial import distance
from test_sparse import run

import gpuprox as gp


def test_whole_weights_repeat_columns_in_spearman(engine, rng):
    rows, w = rng.integers(5, size=(6, 9)).astype(float), np.array([2, 0, 1, 3, 1, 0, 4, 1, 2])
    close(engine.pdist(rows, "spearman", w=w), gp.pdist(rows.repeat(w, axis=1), "spearman"))


@pytest.mark.parametrize("name", ["euclidean", "seuclidean", "spearman", "gower", "cosine", "jensenshannon"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, -1])
def test_a_column_of_no_weight_may_hold_anything(engine, name, junk, rng):
    rows = rng.random((6, 4))
    close(engine.pdist(np.c_[rows, np.full(6, junk)], name, w=[1, 1, 1, 1, 0]), gp.pdist(rows, name))


def test_infinity_is_beyond_gowers_ranges(engine):
    close(engine.cdist([[-np.inf], [np.inf]], [[0.0], [1], [np.inf]], "gower", ranges=[1]), [[1, 1, 1], [1, 1, 0]])


def test_an_outlier_leaves_mahalanobis_exact(engine, rng):
    rows = rng.normal(size=(30, 4)).astype("float32")
    rows[0] = 1e8
    factor = rng.normal(size=(4, 4))
    VI = factor @ factor.T + np.eye(4)
    close(engine.pdist(rows, "mahalanobis", VI=VI), distance.pdist(rows, "mahalanobis", VI=VI), "float32")


@pytest.mark.parametrize("dtype", ["float64", "int64", "int32"])
def test_a_float32_result_is_rounded_last(engine, dtype, rng):
    offsets = rng.integers(50, size=(40, 3))
    rows, expected = (1_900_000_000 + offsets).astype(dtype), distance.cdist(offsets, offsets)
    matrix = engine.cdist(rows, rows, dtype="float32")
    assert matrix.dtype == "float32"
    close(matrix, expected, "float32")
    assert (engine.knn(rows, rows, k=5, dtype="float32").distances == np.sort(matrix)[:, :5]).all()
    close(gp.cdist(rows, rows, out=np.empty((40, 40), "float32")), expected, "float32")


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_gower_tells_large_codes_apart(engine, dtype):
    codes = np.array([[0], [2**30], [2**30 + 1], [2**30]], dtype)
    close(engine.pdist(codes, "gower", kinds=["nominal"], dtype="float32"), [1, 1, 1, 1, 0, 1])


def test_gower_tells_64_bit_codes_apart():
    codes = np.array([[0], [2**60], [2**60 + 1]])
    close(gp.cdist(codes[1:], codes, "gower", kinds=["nominal"]), [[1, 0, 1], [1, 1, 0]])


def test_integers_too_far_apart_for_float64():
    with pytest.warns(RuntimeWarning, match=r"more than 2\^53 apart in column 1"):
        gp.pdist([[0, 0], [1, 2**60], [2, 2**60 + 1]])


def test_parts_that_overflow_when_the_whole_does_not(engine):
    x, y = np.float32([[3e19, 3e19]]), np.float32([[3e19, -2.9e19]])
    close(engine.similarity(x, y, "dot") / 3e37, [[1]], "float32", scale=100)
    close(engine.cdist(np.float32([[3e38]]), np.float32([[-2e38]]), "cityblock", w=[0.5]) / 2.5e38, [[1]], "float32")


@pytest.mark.parametrize("name", ["euclidean", "cosine", "cityblock"])
def test_long_sparse_rows_give_the_same_bits_both_ways(fused, name, real, rng):
    rows = (rng.random((9, 700)) * (rng.random((9, 700)) < 0.6)).astype(real)
    matrix = run(fused, gp.cdist, rows, rows.copy(), name)
    assert (matrix == matrix.T).all()
    close(matrix, distance.cdist(rows, rows, name), real)
    assert (run(fused, gp.cdist, rows[:1], rows, name) == matrix[:1]).all()


def test_sparse_infinity_is_symmetric(fused):
    matrix = run(fused, gp.similarity, np.array([[np.inf, 0], [0, 2], [0, 3], [1, 0]]), None, "dot")
    np.testing.assert_array_equal(matrix, matrix.T)


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("index", [3, 10**9, -1])
def test_sparse_indices_outside_the_matrix(layout, index):
    with pytest.raises(ValueError, match="ind"):
        gp.cdist(layout(([1.0, 1, 1], [0, 1, index], [0, 1, 2, 3]), shape=(3, 3)))


def test_out_may_not_be_the_sparse_rows():
    values = np.ones((2, 2))
    rows = sparse.csr_array((values.ravel(), [0, 1, 0, 1], [0, 2, 4]), copy=False)
    with pytest.raises(ValueError, match="out"):
        gp.cdist(rows, out=values)
    assert (values == 1).all()


@pytest.mark.parametrize(
    ("prepare", "message"),
    [(lambda xp, a, over: a / a[..., 3], "3"), (lambda xp, a, over: over.sum(a), "prepare")],
)
def test_prepare_stays_within_the_row(engine, prepare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine.pdist(np.ones((2, 3)), gp.Measure("mine", lambda xp, a, b: abs(a - b), prepare=prepare))


def test_a_number_beyond_float32_counts_as_infinite(fused):
    x = np.float32([[0], [3]])
    capped = gp.Measure("capped", lambda xp, a, b: xp.minimum(xp.abs(a - b), 1e300))
    assert fused.cdist(x, None, capped).tolist() == [[0, 3], [3, 0]]
    assert fused.aggregate(x, transform=lambda xp, d: xp.minimum(d, 1e300)).tolist() == [3, 3]

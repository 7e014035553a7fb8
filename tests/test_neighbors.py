"""Searches give what sorting the matrix gives."""

import numpy as np
import pytest
from backends import require
from references import MEASURES, OPTIONS, close, sample, soergel

import gpuprox as gp
from gpuprox._pairwise import searches


def by_sorting(matrix, k, own=False):
    matrix = np.where(np.eye(*matrix.shape[-2:], dtype=bool) & own, np.nan, matrix)
    order = np.argsort(matrix, axis=-1, kind="stable")[..., :k]
    distances = np.take_along_axis(matrix, order, axis=-1)
    return np.where(np.isnan(distances), np.inf, distances), np.where(np.isnan(distances), -1, order)


def same(got, answer):
    for mine, theirs in zip(got, answer, strict=True):
        np.testing.assert_array_equal(mine, theirs)


def within(matrix, kept, most=None):
    distances, indices = by_sorting(np.where(kept, matrix, np.nan), most)
    return distances[indices >= 0], indices[indices >= 0], np.r_[0, np.cumsum((indices >= 0).sum(1))]


@pytest.mark.parametrize("name", [*MEASURES, soergel], ids=str)
def test_every_measure(engine, name, rng):
    like = name if isinstance(name, str) else "braycurtis"
    x, y, options = sample(rng, like, 9), sample(rng, like, 560 if like in MEASURES[::4] else 40), OPTIONS.get(like, {})
    matrix = engine.cdist(x, y, name, **options)
    same(engine.knn(x, y, name, k=5, **options), by_sorting(matrix, 5))
    radius = np.sort(matrix[0])[6]
    same(engine.radius_neighbors(x, y, name, radius=radius, **options), within(matrix, matrix <= radius))


def test_ties_and_self_joins(each):
    assert each.knn([[0.0]], np.tile([[1.0], [-1]], (20, 1)), k=3)[1].tolist() == [[0, 1, 2]]
    assert each.knn([[4.0], [4], [4], [9]], k=1)[1].ravel().tolist() == [1, 0, 0, 0]


def test_nan_is_never_a_neighbour_but_inf_is(each):
    distances, indices = each.knn([[0.0]], [[np.nan], [np.inf], [2.0]], k=3)
    assert distances.tolist() == [[2, np.inf, np.inf]] and indices.tolist() == [[2, 1, -1]]


@pytest.mark.parametrize("k", [1, 7, 700])
@pytest.mark.second_gpu
def test_many_ties_in_far_to_near_order(engine, k, rng):
    y = np.sort(rng.integers(0, 300, (700, 1)), axis=0)[::-1].astype("float32")
    same(engine.knn(y[-9:], y, k=k), by_sorting(engine.cdist(y[-9:], y), k))
    same(engine.knn(y, k=k, memory=2**22), by_sorting(abs(y - y.T), k, own=True))


def test_batches_and_single_queries(each, rng):
    x, y = rng.random((2, 3, 4)), rng.random((2, 600, 4))
    assert (each.knn(x, y, k=3)[1] == by_sorting(gp.cdist(x, y), 3)[1]).all()
    assert each.knn(x[0, 0], y[0], k=3)[1].shape == (3,)
    assert each.knn(x[0, :0], y[0], k=3)[1].shape == (0, 3)


@pytest.mark.parametrize(("shared", "total"), [(7, 10), (11, 20)])
def test_similarity_thresholds_are_inclusive(eager, shared, total, real):
    x, y = np.ones((1, total), real), (np.arange(total) < np.c_[[shared - 1, shared]]).astype(real)
    for name in ("jaccard", "tanimoto"):
        assert eager.radius_neighbors(x, y, name, min_similarity=shared / total).indices.tolist() == [1]


@pytest.mark.parametrize("most", [None, 3, 99])
def test_max_neighbors(engine, most, rng):
    x = rng.normal(size=(40, 3))
    matrix, others = engine.cdist(x, None, "cosine"), ~np.eye(40, dtype=bool)
    same(
        engine.radius_neighbors(x, None, "cosine", radius=0.3, max_neighbors=most),
        within(matrix, others & (matrix <= 0.3), most),
    )
    similar = others & (engine.similarity(x) >= 0.7)
    same(
        engine.radius_neighbors(x, None, "cosine", min_similarity=0.7, max_neighbors=most, memory=2000),
        within(matrix, similar, most),
    )


@pytest.mark.second_gpu
def test_dense_results_outgrow_their_first_buffer(fused, rng):
    x = rng.random((300, 2))
    matrix = fused.cdist(x, x)
    same(fused.radius_neighbors(x, x, radius=0.9, memory=2**16), within(matrix, matrix <= 0.9))


def test_bad_searches():
    x = np.eye(3)
    for call, message in [
        (lambda: gp.knn(x, k=4), "at most the reference's 3 rows"),
        (lambda: gp.knn(x, k=0), "at least 1"),
        (lambda: gp.radius_neighbors(x), "exactly one"),
        (lambda: gp.radius_neighbors(x, radius=-1), "at least 0"),
        (lambda: gp.radius_neighbors(x, min_similarity=0.5), "no similarity"),
        (lambda: gp.radius_neighbors(x[None], radius=1), "batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_radius_search_is_refused_under_jit():
    with pytest.raises(TypeError, match="jit"):
        require("jax").jit(lambda x: gp.radius_neighbors(x, radius=1))(np.eye(3))


def test_output_that_outgrows_memory(engine, monkeypatch):
    monkeypatch.setattr(searches, "_BYTES_PER_FOUND_PAIR", 2**30)
    with pytest.raises(MemoryError, match="max_neighbors"):
        engine.radius_neighbors(np.zeros((99, 1)), radius=1)


def test_to_sparse_keeps_zeros_and_starts_with_the_row_itself():
    x = [[4.0], [4], [9], [np.nan]]
    for found in (gp.knn(x, k=2), gp.radius_neighbors(x, radius=5)):
        graph = found.to_sparse()
        assert graph.indices.tolist() == [0, 1, 2, 1, 0, 2, 2, 0, 1, 3] and graph.indices.dtype == np.int32
        close(graph.data, [0, 0, 5, 0, 0, 5, 0, 5, 5, 0])
    assert gp.knn(x, k=2).valid.sum() == 6
    assert gp.knn([[8.0]], x, k=1).to_sparse().toarray().tolist() == [[0, 0, 1, 0]]


def test_pairs_are_columns_in_the_results_library(eager):
    x = eager.asarray(np.array([[4.0], [4], [9], [np.nan], [20]]))
    for found in (gp.knn(x[:4, :], k=3), gp.radius_neighbors(x, radius=5)):
        columns = {name: eager.home(column, x).tolist() for name, column in found.pairs().items()}
        assert columns == {"query": [0, 0, 1, 1, 2, 2], "neighbor": [1, 2, 0, 2, 0, 1], "distance": [0, 5, 0, 5, 5, 5]}


def test_pairs_of_one_query_of_none_and_of_batches():
    y = [[0], [3], [1]]
    assert require("pandas").DataFrame(gp.knn([0], y, k=2).pairs()).values.tolist() == [[0, 0, 0], [0, 2, 1]]
    assert [len(column) for column in gp.radius_neighbors([[9]], y, radius=1).pairs().values()] == [0, 0, 0]
    with pytest.raises(ValueError, match="pairs takes the result for one batch"):
        gp.knn(np.zeros((2, 3, 1)), k=1).pairs()


@pytest.mark.parametrize("name", ["euclidean", "kl_divergence"])
def test_a_symmetric_graph_is_the_union_of_both_directions(fused, name, rng):
    x = rng.random((30, 3))
    x[7] = x[3]
    found = gp.knn(fused.asarray(x), None, name, k=3)
    graph = found.to_sparse(symmetric=True)
    distances, indices, starts = fused.home((graph.data, graph.indices, graph.indptr))
    matrix = np.full((30, 30), np.inf)
    np.put_along_axis(matrix, fused.home(found.indices), fused.home(found.distances), axis=1)
    np.fill_diagonal(matrix, -1)  # so that a row comes before its copy
    matrix = np.minimum(matrix, matrix.T)
    expected = within(matrix, np.isfinite(matrix))
    same((distances, indices, starts), (expected[0].clip(0), *expected[1:]))
    assert (distances == 0).sum() == 32
    with pytest.raises(ValueError, match="search with no Y"):
        gp.knn(x, x[::-1], k=1).to_sparse(symmetric=True)

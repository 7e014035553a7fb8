"""Sparse rows on a GPU go through an inverted index, which changes the cost and no bit of the result."""

import numpy as np
import pytest
from backends import require
from references import close, soergel
from scipy import sparse
from scipy.spatial import distance
from test_fuzz import assert_close, random_measure
from test_fuzz import rows as random_rows
from test_neighbors import by_sorting, same
from test_sparse import run

import gpuprox as gp


@pytest.fixture
def plans(gpu, spy):
    """The calls that choose between an index and merging."""
    return spy(require("gpuprox._backends.cuda.sparse"), "plan_index")


@pytest.fixture
def small_tiles(gpu, monkeypatch):
    """Of at most 64 rows, so that few rows cross many edges."""
    monkeypatch.setattr("gpuprox._backends.cuda.sparse_kernels._TILE_BYTES", 256)


def documents(rng, count, words=12, width=300, dtype="float32"):
    """Dense rows, in which a few columns are common and most are rare."""
    shares = 1 / np.arange(1, width + 1)
    rows = np.zeros((count, width), dtype)
    for row in rows:
        row[rng.choice(width, words, p=shares / shares.sum())] = 0.1 + rng.random(words)
    return rows


def on_gpu(matrix):
    return require("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(matrix))


@pytest.mark.second_gpu
@pytest.mark.parametrize("name", ["cosine", "jaccard", "euclidean", "cityblock", "chebyshev", "braycurtis"])
def test_every_function_agrees_across_tiles(gpu, small_tiles, plans, name, rng):
    x = documents(rng, 140)
    x[70], x[139] = x[3], x[3]
    matrix = run(gpu, gp.cdist, x, x.copy(), name)
    rows = x > 0 if name == "jaccard" else x.astype(float)
    close(matrix, distance.cdist(rows, rows, name), "float32")
    assert (matrix == matrix.T).all() and not matrix.diagonal().any() and not matrix[3, [70, 139]].any()
    assert (run(gpu, gp.cdist, x, None, name) == matrix).all()
    assert (run(gpu, gp.pdist, x, name) == distance.squareform(matrix)).all()
    same(run(gpu, gp.knn, x, None, name, k=5), by_sorting(matrix, 5, own=True))
    radius = np.sort(matrix[0])[20]
    within = run(gpu, gp.radius_neighbors, x[:9], x, name, radius=radius)
    assert (np.diff(within.indptr) == (matrix[:9] <= radius).sum(axis=1)).all()
    assert plans and all(call.result for call in plans)


@pytest.mark.second_gpu
@pytest.mark.parametrize("name", ["cosine", "cityblock", soergel], ids=str)
def test_an_index_gives_the_bits_of_merging(gpu, plans, name, real, rng):
    """Some lists are long enough to be loaded ahead, and some rows of x need a compensated sum."""
    x, y, w = documents(rng, 5, words=900, dtype=real), documents(rng, 300, dtype=real), rng.random(300)
    matrix = run(gpu, gp.cdist, x, y, name, w=w)
    close(matrix, gp.cdist(x, y, name, w=w), real)
    assert (run(gpu, gp.cdist, x[:1], y, name, w=w) == matrix[:1]).all()
    assert (run(gpu, gp.cdist, x, y, name, w=w, memory=20_000) == matrix).all()
    assert [bool(call.result) for call in plans] == [True, False, False]
    assert (run(gpu, gp.paired_distances, x, y[:5], name, w=w) == matrix.diagonal()).all()


@pytest.mark.parametrize("seed", range(200, 216))
def test_users_random_measures(gpu, seed):
    x = random_rows(seed, 9, 7)
    measure, answer = random_measure(seed, x)
    assert_close(run(gpu, gp.cdist, x, None, measure), answer, measure)


def test_a_search_of_blocks_of_the_reference(gpu, rng):
    x, y = documents(rng, 6), documents(rng, 2700)
    same(run(gpu, gp.knn, x, y, "cosine", k=7), by_sorting(run(gpu, gp.cdist, x, y, "cosine"), 7))


def test_each_pair_of_a_full_tile_can_need_a_fallback(gpu, rng):
    x, y = (np.float32(30_000 + rng.integers(0, 9, (n, 2))) for n in (4, 1100))
    close(run(gpu, gp.cdist, x, y), distance.cdist(x, y), "float32")


@pytest.mark.second_gpu
def test_columns_that_share_a_bucket_stay_apart(gpu, plans, rng):
    x = documents(rng, 40, words=150, width=3000)
    narrow, width = sparse.csr_matrix(x), 2**31 - 1
    columns = np.sort(rng.choice(width, 3000, replace=False))
    with gpu.asarray(np.zeros(1)).device:
        wide = on_gpu(sparse.csr_matrix((narrow.data, columns[narrow.indices], narrow.indptr), shape=(40, width)))
    close(gp.cdist(wide, None, "cosine").get(), distance.cdist(x, x, "cosine"), "float32")
    close(gp.cdist(wide, None, "hellinger").get(), gp.cdist(x, None, "hellinger"), "float32")
    assert all(call.result.bucket_bits < 14 for call in plans)


def test_stored_zeros_change_no_statistic(gpu, rng):
    x = documents(rng, 4, words=40)
    padded = sparse.csr_matrix(np.ones_like(x))
    padded.data[:] = x.ravel()
    assert not gp.cdist(on_gpu(padded), on_gpu(x), "cosine").diagonal().any()


def test_missing_and_infinite_values_and_empty_rows(gpu, rng):
    x = documents(rng, 8)
    x[1, 200], x[2, 201], x[3] = np.nan, np.inf, 0
    for name in ("cityblock", "chebyshev", "dot"):
        close(run(gpu, gp.cdist, x, x[::-1], name), gp.cdist(x, x[::-1], name), "float32")
    assert not run(gpu, gp.cdist, np.zeros((5, 3)), np.zeros((2, 3))).any()


def test_an_undefined_factor_gives_nan_against_zero(gpu):
    measure = gp.Measure("product of roots", term=lambda xp, a, b: xp.sqrt(a) * xp.sqrt(b))
    x = np.array([[-1.0, 0, 1], [0, 1, 1], [0, 4, 1], [0, 0, 1]])
    nan = np.nan
    answer = [[nan, nan, nan, nan], [nan, 2, 3, 1], [nan, 3, 5, 1], [nan, 1, 1, 1]]
    np.testing.assert_array_equal(run(gpu, gp.cdist, x, x.copy(), measure), answer)


def test_the_index_keeps_to_memory(gpu, small_tiles, spy, rng):
    built = spy(require("gpuprox._backends.cuda.sparse"), "_build_index")
    x, y, memory = documents(rng, 5), documents(rng, 700), 2**19
    close(run(gpu, gp.cdist, x, y, memory=memory), distance.cdist(x, y), "float32")
    sizes = [sum(getattr(field, "nbytes", 0) for field in call.result.values()) for call in built]
    assert len(sizes) > 2 and max(sizes) <= memory / 8


def test_long_work_is_launched_in_parts(gpu, small_tiles, monkeypatch, rng):
    monkeypatch.setattr("gpuprox._backends.cuda.sparse.MAX_LAUNCH_WORK", 1e6)
    x = documents(rng, 100)
    close(run(gpu, gp.pdist, x), distance.pdist(x), "float32")


@pytest.mark.parametrize("name", ["cosine", "jaccard", "euclidean", "cityblock", "chebyshev"])
def test_a_pair_costs_its_overlap(gpu, simulator, name, rng):
    """Merging would read the 60 columns and the 60 values of each pair."""

    def scattered(count):
        columns = np.sort(rng.integers(0, 500, (count, 30)) * 30 + np.arange(30)).ravel()
        parts = rng.random(columns.size, "float32"), columns, 30 * np.arange(count + 1)
        return sparse.csr_matrix(parts, shape=(count, 15_000))

    def reads(queries):
        queries = on_gpu(queries)
        before = simulator.counts()
        gp.knn(queries, reference, name, k=1)
        return (simulator.counts() - before).global_reads

    x, y = scattered(60), scattered(2000)
    reference = on_gpu(y)
    further_pairs = 40 * 2000
    assert reads(x) - reads(x[:20]) < 20 * further_pairs

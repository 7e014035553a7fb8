"""Each route of a search on the GPU gives what sorting the matrix gives."""

import numpy as np
import pytest
from backends import require
from test_fast_paths import KINDS, awkward, check_screened_searches, surviving_shares
from test_neighbors import by_sorting, same

import gpuprox as gp
from gpuprox._pairwise import pruning, screen, screening, searches


@pytest.fixture
def rounds(gpu_tuning, spy):
    """The rounds after the first, which is made as short as it can be."""
    gpu_tuning(FIRST_ROUND_PAIRS=1)
    return spy(require("gpuprox._backends.cuda.search"), "_list_pairs")


@pytest.fixture
def screened(gpu_tuning, spy):
    gpu_tuning(min_screened_terms=0)
    return spy(screening.Screening, "_survivors")


@pytest.mark.second_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_rounds_change_nothing(gpu, rounds, kind, real, rng):
    x, y = (awkward(rng, kind, n, 6).astype(real) for n in (20, 900))
    same(gpu.knn(x, y, "cityblock", k=3), by_sorting(gpu.cdist(x, y, "cityblock"), 3))
    assert len(rounds) == 2


@pytest.mark.parametrize("most_selected", [1024, 1])
def test_rounds_with_many_ties_batches_and_self_joins(gpu, gpu_tuning, rounds, most_selected, rng):
    gpu_tuning(MAX_SELECTED=most_selected)
    rows = rng.integers(0, 2, (2, 300, 2)).astype("float32")
    rows[0, 9:290] = np.nan
    rows[1, 5:] = np.inf
    same(gpu.knn(rows, k=4), by_sorting(gpu.cdist(rows), 4, own=True))
    equal = np.zeros((300, 1), "float32")
    same(gpu.knn(equal, k=4), by_sorting(np.zeros((300, 300)), 4, own=True))
    assert rounds and all(call.result[0] <= call.arguments[2] for call in rounds), "a list overflowed"


def test_a_round_that_finds_too_many_is_taken_from_the_matrix(gpu, rounds, monkeypatch, rng):
    monkeypatch.setattr("gpuprox._backends.cuda.search._spread_order", lambda job: gpu.asarray(np.arange(job.y_count)))
    x, far_to_near = rng.random((9, 1)), np.linspace(900, 1, 900)[:, None]
    assert (gpu.knn(x, far_to_near, "cityblock", k=2).indices == [899, 898]).all()
    assert any(call.result[0] > call.arguments[2] for call in rounds)


def test_sparse_rows_from_far_to_near_overflow_no_list(gpu, rounds, rng):
    sparse = require("cupyx.scipy.sparse")
    x, y = np.float32(rng.random((9, 2))), np.float32(np.linspace(1900, 1, 1900)[:, None] * [1, 0])
    found = gp.knn(*(sparse.csr_matrix(gpu.asarray(rows)) for rows in (x, y)), "cityblock", k=2)
    assert (found.indices.get() == [1899, 1898]).all()
    assert rounds and all(call.result[0] <= call.arguments[2] for call in rounds)


def test_a_radius_that_finds_too_many_stops_counting(gpu, spy, monkeypatch):
    monkeypatch.setattr(searches, "_BYTES_PER_FOUND_PAIR", 2**23)
    listed = spy(require("gpuprox._backends.cuda.search"), "_list_pairs")
    with pytest.raises(MemoryError, match="max_neighbors"):
        gpu.radius_neighbors(np.ones((2000, 1), "float32"), radius=1)
    assert listed[0].result[0] < 2000**2 / 2 or not require("gpusim").installed()  # a card takes many tiles at once


def test_similar_pairs_are_not_measured_twice(gpu, simulator, rng):
    x, reads = gpu.asarray(rng.random((128, 64), "float32")), []
    for least in (0.99, 0.01):
        before = simulator.counts()
        gp.radius_neighbors(x, None, "tanimoto", min_similarity=least, max_neighbors=1)
        reads.append((simulator.counts() - before).global_reads)
    assert reads[1] < 2 * reads[0]


@pytest.mark.second_gpu
@pytest.mark.parametrize("k", [1, 129, 1024, 1025])
def test_selection_from_long_rows(gpu, k, real, rng):
    x, y = np.zeros((2, 1), real), rng.integers(0, 3000, (12_000, 1)).astype(real)
    x[1] = 4000
    y[:6000] = np.sort(y[:6000], axis=0)
    y[::7] = np.nan
    same(gpu.knn(x, y, "cityblock", k=k), by_sorting(abs(x - y.T), k))


@pytest.mark.filterwarnings("ignore:.*is NaN for rows")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["euclidean", "cosine"])
def test_screening_changes_nothing(gpu, screened, name, kind, real, rng):
    x, y = awkward(rng, kind, 50, 30).astype(real), awkward(rng, kind, 4900, 30).astype(real)
    check_screened_searches(gpu, screened, x, y, name)
    if kind in ("normal", "duplicates"):
        assert max(surviving_shares(screened)) < 0.01


@pytest.mark.second_gpu
def test_screening_of_ragged_self_joins_and_kept_references(gpu, screened, monkeypatch, spy, rng):
    monkeypatch.setattr(screening, "_MIN_Y_ROWS", 0)
    monkeypatch.setattr(screening, "_EXACT_ROWS_PER_NEIGHBOUR", 40)
    rows = rng.normal(size=(333, 70)).astype("float32")
    matrix = gpu.cdist(rows)
    same(gpu.knn(rows, k=1), by_sorting(matrix, 1, own=True))
    assert len(surviving_shares(screened)) == len(screened) == 3

    reference, copies = gp.Reference(gpu.asarray(rows)), spy(screen.Screen, "y_copies")
    for _ in range(2):
        same(gpu.home(reference.knn(gpu.asarray(rows[:60]), k=1)), by_sorting(matrix[:60], 1))
    assert len(copies) == 3


def test_tight_distant_clusters_fall_back_on_the_plain_kernel(gpu, screened, rng):
    x, y = (np.float32(1e4 * rng.integers(0, 2, (n, 1)) + rng.normal(size=(n, 16))) for n in (50, 4900))
    same(gpu.knn(x, y, k=2), by_sorting(gpu.cdist(x, y), 2))
    assert screened and not surviving_shares(screened)


def test_queries_are_taken_in_blocks_that_keep_to_memory(gpu, spy, rng):
    rows, blocks = rng.normal(size=(4100, 12)).astype("float32"), spy(pruning, "_nearest_at_once")
    same(gpu.knn(rows[:99], rows, k=2, memory=2**17), by_sorting(gpu.cdist(rows[:99], rows), 2))
    assert len(blocks) == 2

"""The shortcuts for a large k, for counts of bits and for sparse rows change no result, and are really taken."""

import numpy as np
import pytest
from backends import require
from scipy import sparse
from test_fast_paths import KINDS, awkward
from test_label_filters import check_filtered
from test_neighbors import by_sorting, same, within

import gpuprox as gp
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._pairwise import bit_counts, prefix_filter, pruning

pytestmark = pytest.mark.filterwarnings("ignore:.*is NaN for rows")


@pytest.fixture
def guesses(monkeypatch, spy):
    monkeypatch.setattr(Cpu, "tuning", Cpu().tuning._replace(trees=None))
    return spy(pruning, "_nearest_by_radii")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["euclidean", "cityblock", "dot"])
def test_guessed_radii_change_nothing(guesses, name, kind, rng):
    x, y = (awkward(rng, kind, n, 14).astype("float32") for n in (60, 6000))
    same(gp.knn(x, y, name, k=70), by_sorting(gp.cdist(x, y, name), 70))
    same(gp.knn(y[:900], None, name, k=30), by_sorting(gp.cdist(y[:900], name), 30, own=True))
    assert len(guesses) == 2
    if kind in ("normal", "clustered"):
        assert all(call.result for call in guesses)


@pytest.mark.parametrize("safety", [1.2, -1])
def test_queries_whose_guess_was_too_small_are_searched_again(guesses, monkeypatch, spy, safety, rng):
    monkeypatch.setattr(pruning, "_SAFETY", safety)
    scans, rows = spy(pruning, "_nearest_by_scan"), rng.normal(size=(1500, 8))
    same(gp.knn(rows, k=80), by_sorting(gp.cdist(rows), 80, own=True))
    assert scans[-1].arguments[0].job.x.count == (1 if safety > 0 else 1500)


def test_guessed_radii_with_ties_and_with_too_few_rows_allowed(guesses, rng):
    same(gp.knn(np.zeros((900, 2)), k=30), by_sorting(np.zeros((900, 900)), 30, own=True))
    check_filtered(gp, rng, ("same",), rng.random((900, 3)), None, "euclidean", k=30, levels=30)
    assert [call.result is None for call in guesses] == [True, False]


def fingerprints(rng, n):
    return rng.random((n, 70)) < rng.random((n, 1)) ** 2


@pytest.mark.parametrize("name", [name for name, measure in gp.measures().items() if measure.falls_with_overlap])
def test_sharing_more_bits_never_moves_rows_apart(name):
    first = np.arange(12) < np.arange(1, 13)[:, None]
    if name in ("correlation", "spearman"):
        first = first[:-1]
    shifted = np.stack([np.roll(np.pad(first, [(0, 0), (0, 12)]), step, axis=1) for step in range(13)])
    assert (np.diff(gp.cdist(shifted[0], shifted, name), axis=0) >= -1e-12).all()


@pytest.mark.parametrize("name", ["jaccard", "tanimoto", "hamming", "cosine", "tversky"])
def test_counts_of_bits_change_nothing(spy, name, rng):
    y = fingerprints(rng, 4200)
    x, filters = y[:300] ^ (rng.random((300, 70)) < 0.02), spy(bit_counts, "within_if_quicker")
    matrix, similarities = gp.cdist(x, y, name), gp.similarity(x, y, name)
    same(gp.radius_neighbors(x, y, name, min_similarity=0.9), within(matrix, similarities >= 0.9))
    same(gp.Reference(y, name).radius_neighbors(x[7:8], radius=0.1), within(matrix[7:8], matrix[7:8] <= 0.1))
    assert [call.result is not None for call in filters] == [True, True]


def test_counts_of_bits_in_a_self_join_with_missing_values_and_labels(spy, rng):
    rows, filters = fingerprints(rng, 4200).astype("float32"), spy(bit_counts, "within_if_quicker")
    rows[::9, 3] = np.nan
    labels, matrix = np.arange(4200) % 2, gp.cdist(rows, "dice")
    is_kept = (matrix <= 0.05) & (labels[:, None] == labels) & ~np.eye(4200, dtype=bool)
    found = gp.radius_neighbors(rows, "dice", radius=0.05, same=labels).pairs()
    assert sorted(zip(found["query"], found["neighbor"])) == list(zip(*np.nonzero(is_kept)))
    assert filters[0].result


def test_counts_of_bits_on_a_gpu(gpu, gpu_tuning, monkeypatch, spy, rng):
    gpu_tuning(min_screened_terms=0)
    monkeypatch.setattr(bit_counts, "_MIN_Y_ROWS", 1)
    x, y, filters = fingerprints(rng, 150), fingerprints(rng, 200), spy(bit_counts, "within_if_quicker")
    matrix = gp.cdist(x, y, "jaccard")
    same(gpu.radius_neighbors(x, y, "jaccard", radius=0.2), within(matrix, matrix <= 0.2))
    assert filters[0].result


def short_rows(rng, n):
    """Near copies of a few short documents, with negative values, stored zeros and empty rows."""
    originals = rng.normal(size=(40, 300)) * (rng.random((40, 300)) < 2 / np.arange(4, 304))
    rows = sparse.csr_array(originals[rng.integers(0, 40, n)])
    rows.data *= rng.choice([0, 1, 1, 1, 1.2, 2], rows.nnz)
    return sparse.vstack([rows[:-3], sparse.csr_array((3, 300))], format="csr")


@pytest.fixture
def prefixes(monkeypatch, spy):
    for name in ("_ENTRY_COST", "_CANDIDATE_COST", "_MIN_TERMS"):
        monkeypatch.setattr(prefix_filter, name, 0)
    return spy(prefix_filter, "_measured")


@pytest.mark.parametrize("threshold", [0.3, 0.9, 1])
@pytest.mark.parametrize("name", [name for name, measure in gp.measures().items() if measure.is_at_most_cosine])
def test_prefixes_change_nothing(prefixes, name, threshold, real, rng):
    y = short_rows(rng, 400).astype(real)
    y.data[[5, 50]] = np.nan, np.inf
    matrix, is_similar = gp.cdist(y, name), gp.similarity(y, name) >= threshold
    same(gp.radius_neighbors(y[:90], y, name, min_similarity=threshold), within(matrix[:90], is_similar[:90]))
    assert len(prefixes[0].result.i) < 90 * 400 * (0.1 if threshold > 0.5 else 0.6)
    np.fill_diagonal(is_similar, False)
    capped = gp.radius_neighbors(y, name, min_similarity=threshold, max_neighbors=2, memory=10**5)
    same(capped, within(matrix, is_similar, 2))
    assert len(prefixes) > 2


def test_prefixes_of_a_kept_reference_and_of_extreme_values(prefixes, rng):
    y = short_rows(rng, 300)
    matrix, reference = gp.cdist(y, "cosine"), gp.Reference(y, "cosine")
    for radius in (0.11, 0.14, 0.5, 0):
        same(reference.radius_neighbors(y[4:5], radius=radius), within(matrix[4:5], matrix[4:5] <= radius))
    assert len(prefixes) == 4
    for other, name in ((y * 1e200, "cosine"), (y, "correlation")):
        matrix = gp.cdist(other, name)
        same(gp.radius_neighbors(other, other, name, radius=0.1), within(matrix, matrix <= 0.1))
    assert len(prefixes) == 4


def test_prefixes_on_a_gpu(gpu, gpu_tuning, prefixes, rng):
    gpu_tuning(min_screened_terms=0)
    rows = require("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(short_rows(rng, 120).astype("float32")))
    matrix = gpu.cdist(rows, "cosine")
    same(gpu.radius_neighbors(rows, rows, "cosine", radius=0.1), within(matrix, matrix <= 0.1))
    assert prefixes

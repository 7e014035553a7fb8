"""Each shortcut changes no result, and is really taken on the input that it is for."""

import numpy as np
import pytest
from references import close
from scipy import sparse
from scipy.spatial import distance
from test_information import by_loop
from test_neighbors import by_sorting, same, within

import gpuprox as gp
from gpuprox._backends.cpu import sparse as sparse_kernels
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._numerics import bits
from gpuprox._pairwise import screening
from gpuprox._pairwise.comparison import Comparison
from gpuprox.association import _counting as counting

KINDS = ["normal", "clustered", "duplicates", "distant", "tiny", "wild"]


def awkward(rng, kind, n, width):
    rows = rng.normal(size=(n, width))
    if kind == "clustered":
        rows += 9 * np.random.default_rng(1).normal(size=(40, width))[np.sort(rng.integers(0, 40, n))]
    elif kind == "duplicates":
        rows = np.random.default_rng(1).normal(size=(300, width))[rng.integers(0, 300, n)]
    elif kind == "distant":
        rows += 1e4
    elif kind == "tiny":
        rows *= 1e-25
    elif kind == "wild":
        rows *= 10 ** rng.choice([0, 0, 0, 0, 0, 1, -30, 20], (n, 1)).astype(float)
        rows[::50, 3], rows[7::90, 5] = np.nan, np.inf
    return rows


@pytest.fixture
def screened(monkeypatch, spy):
    """The rounds of screening, which is turned on even where the processor would gain nothing by it."""
    usual = Cpu.tuning.fget
    changes = {"screened_widths": range(12, 4096), "min_screened_queries": 48, "trees": None}
    monkeypatch.setattr(Cpu, "tuning", property(lambda cpu: usual(cpu)._replace(**changes)))
    return spy(screening.Screening, "_survivors")


def surviving_shares(rounds):
    """For each round that did not fall back on the plain kernel, the share of its pairs that were measured."""
    pruned = [(*call.arguments[:2], call.result) for call in rounds if call.result is not None]
    return [len(found.i) / (len(index) * search.job.x.count) for search, index, found in pruned]


def check_screened_searches(library, screened, x, y, name, **radius_options):
    """Both searches are screened, and agree with the matrix. `screened` is left with the radius search's rounds."""
    matrix = library.cdist(x, y, name)
    same(library.knn(x, y, name, k=3), by_sorting(matrix, 3))
    assert screened
    screened.clear()
    radius = np.sort(matrix[1])[4]
    same(library.radius_neighbors(x, y, name, radius=radius, **radius_options), within(matrix, matrix <= radius))
    assert screened


@pytest.mark.filterwarnings("ignore:.*is NaN for rows")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean", "cosine", "correlation", "dot"])
def test_screening_changes_nothing(screened, name, kind, real, rng):
    x, y = awkward(rng, kind, 60, 30).astype(real), awkward(rng, kind, 9000, 30).astype(real)
    check_screened_searches(gp, screened, x, y, name, memory=2**20)
    if kind in ("normal", "clustered", "duplicates"):
        assert len(surviving_shares(screened)) == len(screened)


def test_screening_prunes_self_joins_and_single_queries(screened, rng):
    y = rng.normal(size=(40_000, 130)).astype("float32")
    same(gp.Reference(y).knn(y[5:6], k=4), by_sorting(gp.cdist(y[5:6], y), 4))
    same(gp.knn(y[:4200, :20], k=2), by_sorting(gp.cdist(y[:4200, :20]), 2, own=True))
    shares = surviving_shares(screened)
    assert len(shares) == len(screened) >= 3 and max(shares) < 0.03


def test_screening_at_each_vector_width(on_cpu, screened, real, rng):
    """Each multiplies bytes in its own way."""
    x, y = (rng.normal(size=(n, 21)).astype(real) for n in (60, 9000))
    same(on_cpu.knn(x, y, k=3), by_sorting(on_cpu.cdist(x, y), 3))
    assert 0 < max(surviving_shares(screened)) < 0.03


@pytest.mark.parametrize("name", ["euclidean", "dot"])
def test_screening_rows_whose_bytes_are_all_extreme(on_cpu, screened, name, rng):
    """Their products would saturate 16 bits."""
    x, y = (rng.choice(np.float32([-1, 1]), (n, 64)) for n in (60, 9000))
    check_screened_searches(on_cpu, screened, x, y, name)
    assert 0 < max(surviving_shares(screened)) < 0.03


def test_sparse_rows_are_compared_on_their_shared_columns(on_cpu, real, rng, spy):
    x, y = (rng.normal(size=(n, 21)).clip(0).astype(real) for n in (60, 200))
    launches = spy(sparse_kernels.SparseLaunch, "_scatter_if_it_fits")
    found = gp.knn(sparse.csr_array(x), sparse.csr_array(y), "cosine", k=3)
    close(found.distances, np.sort(distance.cdist(x, y, "cosine"))[:, :3], real)
    assert [launch.arguments[0].layout_type for launch in launches] == [sparse_kernels.ScatterLayout]


def test_booleans_are_compared_as_words(fused, rng, spy):
    x, packings = rng.random((9, 70)) < 0.5, spy(bits, "packed_words")
    close(fused.pdist(x, "jaccard"), distance.pdist(x, "jaccard"))
    assert [packing.result.shape for packing in packings] == [(9, 2)]


@pytest.mark.parametrize(("size", "is_safe"), [(1, True), (1e-25, False)])
def test_equal_rows_skip_the_repair_only_where_nothing_can_underflow(fused, size, is_safe, rng, spy):
    x, surveys = np.float32(size * rng.integers(0, 2, (260, 2))), spy(Comparison, "_cannot_underflow")
    np.testing.assert_allclose(fused.cdist(x), distance.cdist(x, x), rtol=1e-6)
    assert [survey.result for survey in surveys] == [is_safe]


@pytest.mark.parametrize(
    ("path", "levels", "columns"),
    [("_by_popcount", 5, 9), ("_by_histogram", 25, 3), ("_by_counting", 60, 9), ("_by_sorting", 60, 3)],
)
def test_each_way_to_count_joint_labels(path, levels, columns, rng, spy):
    x, counts = rng.integers(0, levels, (300, columns)), spy(counting, path)
    close(gp.mutual_information(x, base=np.e), by_loop(x, x))
    assert (columns, columns) in [count.result.shape for count in counts]


@pytest.mark.filterwarnings("ignore:.*is NaN for rows")
@pytest.mark.parametrize("trouble", ["kinds in turn", "sentinel", "undefined rows"])
def test_screening_prunes_despite(screened, trouble, rng):
    x, y = (rng.normal(size=(n, 30)).astype("float32") for n in (64, 9001))
    if trouble == "kinds in turn":
        for rows in (x, y):
            rows[:, :8] += 9 * np.eye(8)[np.arange(len(rows)) % 8]
    elif trouble == "sentinel":
        y[0, 0] = -99999
    else:
        x[::9], y[::9] = np.nan, np.nan
    same(gp.knn(x, y, k=2), by_sorting(gp.cdist(x, y), 2))
    assert len(surviving_shares(screened)) == len(screened) == 4


def test_screening_assumes_nothing_of_a_users_similarity(screened, rng):
    measure = gp.Measure(
        "closeness",
        term=lambda xp, a, b: (a - b) ** 2,
        finish=lambda xp, total: xp.sqrt(total),
        similarity=lambda xp, total: 1 / (1 + xp.sqrt(total)),
        to_euclidean=lambda distance: distance,
    )
    x, y = (rng.normal(size=(n, 12)) for n in (60, 5000))
    found = gp.radius_neighbors(x, y, measure, min_similarity=0.25)
    assert len(found.indices) == (distance.cdist(x, y) <= 3).sum() > 0

"""A search through a k-d tree gives what sorting the matrix gives, and skips most pairs."""

import numpy as np
import pytest
from backends import require
from test_neighbors import by_sorting, same, within

import gpuprox as gp
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._backends.tree import bounds_between
from gpuprox._compiler.reductions import PairCounter
from gpuprox._pairwise import searches, tree_search

KINDS = ["normal", "clustered", "sorted", "duplicates", "grid", "distant", "tiny", "huge", "wild"]
pytestmark = pytest.mark.filterwarnings("ignore:.*is NaN for rows")


def points(rng, kind, n, width):
    rows = rng.normal(size=(n, width))
    centres = np.random.default_rng(1).normal(size=(12, width))[rng.integers(0, 12, n)]
    if kind == "wild":
        rows *= 10 ** rng.choice([0, 0, 0, 0, 0, 1, -30, 20, 37], (n, 1)).astype(float)
        rows[::50, 0], rows[7::90, -1], rows[9::90, 0] = np.nan, np.inf, -np.inf
    changed = {
        "clustered": centres + rows / 100,
        "sorted": np.sort(rows, axis=0),
        "duplicates": centres,
        "grid": np.round(2 * rows),
        "distant": rows + 3e6,
        "tiny": rows * 1e-25,
        "huge": rows * 1e25,
    }
    return changed.get(kind, rows)


def places(rng, kind, n):
    """Latitudes and longitudes in degrees."""
    rows = rng.uniform(-1, 1, (n, 2))
    signs = np.sign(rows)
    return {
        "globe": rows * [90, 180],
        "poles": np.where([True, False], 90 * signs - rows / 1000, 180 * rows),
        "date line": np.where([True, False], rows / 1000, 180 * signs - rows / 1000),
        "whole degrees": np.round(rows * [2, 1]) * [45, 180] + [0, 180],
        "one street": rows / 10_000 + [48, 300],
        "missing": np.where(rows > 0.9, np.nan, rows * 90),
    }[kind]


@pytest.fixture
def descents(monkeypatch, spy):
    """The searches through a tree, which is chosen wherever the measure allows one. Subtrees are made small."""
    monkeypatch.setattr(tree_search._Planner, "is_quicker", lambda *_: True)
    monkeypatch.setattr(tree_search, "_MIN_ROWS", 1)
    tuning = Cpu().tuning
    trees = tuning.trees._replace(subtree_rows=256, min_ordered_rows=100)
    monkeypatch.setattr(Cpu, "tuning", tuning._replace(trees=trees))
    return spy(tree_search._Planner, "descent")


def check_searches(library, descents, x, y, metric, k=5, **options):
    matrix = library.cdist(x, y, metric, **options)
    expected = by_sorting(matrix, k, own=y is None)
    same(library.knn(x, y, metric, k=k, **options), expected)
    if y is None:
        np.fill_diagonal(matrix, np.nan)
    radius = float(np.nan_to_num(np.sort(expected[0][:, -1])[len(x) // 3]))
    same(library.radius_neighbors(x, y, metric, radius=radius, **options), within(matrix, matrix <= radius))
    assert len(descents) == 2
    descents.clear()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("euclidean", 3, {}),
        ("sqeuclidean", 1, {}),
        ("cityblock", 2, {"w": [1e-3, 50]}),
        ("chebyshev", 3, {"w": [1, 0, 2]}),
        ("minkowski", 2, {"p": 2.7}),
        ("cosine", 3, {}),
    ],
)
def test_the_tree_changes_nothing(descents, name, width, options, kind, real, rng):
    x, y = (points(rng, kind, n, width).astype(real) for n in (150, 701))
    check_searches(gp, descents, x, y, name, **options)
    check_searches(gp, descents, y, None, name, **options)


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("minkowski", 3, {"p": 3}),
        ("minkowski", 3, {"p": 0.5}),
        ("minkowski", 2, {"p": 150}),
        ("seuclidean", 3, {}),
        ("mahalanobis", 3, {}),
        ("correlation", 4, {}),
        ("hellinger", 3, {}),
        ("euclidean", 9, {"dtype": "float32"}),
        ("euclidean", 300, {}),
    ],
)
def test_other_measures_and_widths(descents, name, width, options, rng):
    check_searches(gp, descents, np.abs(points(rng, "grid", 600, width)) + 1, None, name, **options)


@pytest.mark.parametrize("k", [1, 10, 16, 17, 40, 100, 129, 599])
def test_each_kind_of_list_at_each_vector_width(on_cpu, descents, k, real, rng):
    check_searches(on_cpu, descents, points(rng, "grid", 600, 3).astype(real), None, "cityblock", k=k)


def test_powers_in_leaves_that_are_wider_than_the_vectors(on_cpu, descents, real, rng):
    check_searches(on_cpu, descents, points(rng, "grid", 600, 3).astype(real), None, "minkowski", p=2.7)


@pytest.mark.parametrize("count", [2, 15, 16, 17, 256, 257, 4097])
def test_any_number_of_rows(descents, count, rng):
    check_searches(gp, descents, rng.random((9, 2)), rng.random((count, 2)), "euclidean", k=2)


@pytest.mark.parametrize("kind", ["globe", "poles", "date line", "whole degrees", "one street", "missing"])
@pytest.mark.parametrize(("name", "unit"), [("great_circle", 1), ("haversine", np.pi / 180)])
def test_places_on_the_sphere(descents, name, unit, kind, real, rng):
    x, y = ((unit * places(rng, kind, n)).astype(real) for n in (150, 701))
    check_searches(gp, descents, y, None, name)
    check_searches(gp, descents, x * np.array([-1, 1], real), y, name)


def own_measure(term, finish=None, reduce="sum"):
    return gp.Measure("own", term, reduce, finish)


GROWING = {
    "lorentzian": own_measure(lambda xp, a, b: xp.log1p(xp.abs(a - b))),
    "capped": own_measure(lambda xp, a, b: xp.minimum(xp.abs(b - a), 0.3)),
    "clipped": own_measure(lambda xp, a, b: xp.clip((2 * (a - b)) ** 2, 0.01, 1), reduce="max"),
    "gaussian": own_measure(lambda xp, a, b: (a - b) ** 2, lambda xp, total: 1 - xp.exp(-total / 2)),
    "inverse": own_measure(lambda xp, a, b: xp.abs(a - b), lambda xp, total: -1 / (1 + total)),
    "logarithm": own_measure(lambda xp, a, b: xp.abs(a - b), lambda xp, total: xp.log(total) + 20),
    "steps": own_measure(lambda xp, a, b: xp.abs(a - b) > 0.1),
    "by position": own_measure(lambda xp, a, b: xp.abs(a[..., 0] - b[..., 0]) + 9 * (a[..., 1] - b[..., 1]) ** 2),
}
NOT_GROWING = {
    "canberra": "canberra",
    "dot": "dot",
    "signed": own_measure(lambda xp, a, b: a - b),
    "periodic": own_measure(lambda xp, a, b: xp.abs(xp.sin(a - b))),
    "falling": own_measure(lambda xp, a, b: -xp.abs(a - b)),
    "ring": own_measure(lambda xp, a, b: (xp.abs(a - b) - 1) ** 2),
    "wrapped": own_measure(lambda xp, a, b: xp.minimum(xp.abs(a - b), 6 - xp.abs(a - b))),
    "crossed": own_measure(lambda xp, a, b: xp.abs(a[..., 0] - b[..., 1])),
    "shifted": own_measure(lambda xp, a, b: xp.abs(a - b + 1)),
    "two at once": own_measure(lambda xp, a, b: xp.abs((a[..., 0] - b[..., 0]) * (a[..., 1] - b[..., 1]) - 1)),
    "pole": own_measure(lambda xp, a, b: xp.abs(a - b), lambda xp, total: 1 / (1 - total)),
    "dropped": own_measure(lambda xp, a, b: xp.where(xp.abs(a - b) < 1, xp.abs(a - b), 0)),
    "by a parameter": gp.Measure("own", lambda xp, a, b, *, c: c * xp.abs(a - b), parameters={"c": -0.3}),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_users_measure_that_grows_with_differences_gets_a_tree(descents, name, rng):
    rows = points(rng, "clustered", 600, 2).astype("float32")
    rows[::70, 0] = np.nan
    if name == "inverse":
        same(gp.knn(rows, None, GROWING[name], k=5), by_sorting(gp.cdist(rows, GROWING[name]), 5, own=True))
        assert descents
    else:
        check_searches(gp, descents, rows, None, GROWING[name])


@pytest.mark.parametrize("name", NOT_GROWING)
def test_no_other_measure_does(descents, name, rng):
    gp.knn(rng.random((40, 2)), None, NOT_GROWING[name], k=1)
    assert not descents


def test_thresholds_on_similarity_and_on_the_number_kept(descents, real, rng):
    rows = points(rng, "grid", 700, 3).astype(real)
    matrix, is_other = gp.cdist(rows, "cosine"), ~np.eye(700, dtype=bool)
    is_similar = (gp.similarity(rows) >= 0.98) & is_other
    same(gp.radius_neighbors(rows, "cosine", min_similarity=0.98), within(matrix, is_similar))
    same(gp.radius_neighbors(rows, "cosine", min_similarity=0.98, max_neighbors=3), within(matrix, is_similar, 3))
    same(gp.radius_neighbors(rows, "cosine", radius=0, max_neighbors=3), within(matrix, (matrix == 0) & is_other, 3))
    assert len(descents) == 3


def test_blocks_of_y_get_trees_that_keep_to_memory(descents, rng):
    rows = points(rng, "grid", 2000, 2)
    matrix = gp.cdist(rows)
    same(gp.knn(rows, k=4, memory=60_000), by_sorting(matrix, 4, own=True))
    assert len(descents) == 4
    same(gp.radius_neighbors(rows[:300], rows, radius=1, memory=60_000), within(matrix[:300], matrix[:300] <= 1))


def test_too_many_pairs_are_refused_before_they_are_all_counted(descents, monkeypatch, spy):
    monkeypatch.setattr(searches, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(Cpu, "free_bytes", lambda _: 10**6)
    checks = spy(PairCounter, "room_for")
    with pytest.raises(MemoryError, match="tighten the threshold"):
        gp.radius_neighbors(np.zeros((30_000, 2)), radius=1, threads=1)
    assert len(descents) == 1
    assert checks[-1].arguments[1] < 30_000**2 / 2


def test_dask_blocks_get_trees(descents, rng):
    rows = points(rng, "grid", 900, 2)
    matrix, lazy = gp.cdist(rows), require("dask.array").from_array(rows, chunks=(500, 2))
    same(require("dask").compute(*gp.knn(lazy, k=4)), by_sorting(matrix, 4, own=True))
    same(gp.radius_neighbors(lazy, rows, radius=1), within(matrix, matrix <= 1))
    assert len(descents) == 6


def test_a_reference_builds_its_tree_once(spy, rng):
    builds, y = spy(tree_search._Planner, "build"), rng.random((3000, 3))
    reference = gp.Reference(y)
    for x in (y[:1] / 2, y[:200] / 2, np.full((2, 3), np.nan)):
        same(reference.knn(x, k=3), by_sorting(gp.cdist(x, y), 3))
    same(reference.radius_neighbors(y[:9], radius=0.1), within(gp.cdist(y[:9], y), gp.cdist(y[:9], y) <= 0.1))
    assert len(builds) == 1


def test_the_data_decides(spy, rng):
    chosen = spy(tree_search._Planner, "descent")
    wide = rng.normal(size=(30_000, 24)).astype("float32")
    gp.knn(wide, k=5)
    gp.knn(wide[:20, :2], wide[:, :2], k=5)
    assert not chosen
    gp.knn(wide[:, :2] @ wide[:2], k=5)  # a plane among 24 columns
    gp.knn(wide, k=5, w=[1, 1, *[1e-6] * 22])
    assert len(chosen) == 2


@pytest.mark.parametrize("kind", [*KINDS, "equal", "one stretched", "outliers", "flags"])
def test_no_kind_of_data_makes_a_search_quadratic(spy, kind, rng):
    """A query must visit the leaves whose bound and first index come before its k-th neighbour."""
    rows = points(rng, kind, 20_000, 3).astype("float32")
    options = {"V": [1, 1e12, 1]} if kind == "one stretched" else {"V": [1, 1, 1]}
    if kind == "equal":
        rows[:] = 1
    elif kind == "one stretched":
        rows[:, 1] *= 1e6
    elif kind == "flags":
        rows[:, 1:] = 20 * (rows[:, 1:] > 1.7)
    elif kind == "outliers":
        rows[::100, 0] = -1e30
    trees, descents = spy(tree_search, "tree_of"), spy(tree_search._Planner, "descent")
    queries = rows[3::200]
    found = gp.Reference(rows, "seuclidean", **options).knn(queries, k=5)
    leaves, (job, descent) = trees[0].result.levels[0], descents[0].result
    bounds = bounds_between(Cpu(), job, descent.bound, [queries[:, None]] * 2, leaves[:2])
    reach, last_index = found.distances[:, -1:], found.indices[:, -1:]
    is_visited = (bounds < reach) | ((bounds == reach) & (leaves.first <= last_index))
    assert 0 < np.median(is_visited.sum(axis=1)) <= 12 and is_visited.mean() < 0.05


@pytest.mark.parametrize(("name", "kind"), [("euclidean", "wild"), ("cityblock", "duplicates"), ("euclidean", "grid")])
def test_on_a_gpu_the_leaves_give_the_tiles(gpu, descents, name, kind, rng):
    x, y = (points(rng, kind, n, 2).astype("float32") for n in (70, 1100))
    check_searches(gpu, descents, x, y, name)


@pytest.mark.second_gpu
def test_a_self_join_on_a_gpu_skips_most_tiles(gpu, descents, spy, rng):
    launches, rows = spy(require("gpuprox._backends.cuda.launch").Launch, "launch"), places(rng, "globe", 1500)
    found = gpu.knn(rows, None, "great_circle", k=3, memory=2**21)
    expected = gp.knn(rows, None, "great_circle", k=3)
    assert (found.indices == expected.indices).all() and np.allclose(found.distances, expected.distances, rtol=1e-12)
    listed = [call.arguments[2][0] for call in launches if call.arguments[1].y_rows > 1]
    assert 24 <= sum(listed) < 0.6 * 24**2


def test_a_list_that_overflows_on_a_gpu_is_split(gpu, descents, spy, rng):
    attempts = spy(require("gpuprox._backends.cuda.search"), "add_nearer")
    x, y = rng.random((64, 1), "float32"), rng.random((900, 1), "float32")
    x[32] = 9  # the first leaf is then far from most of the queries
    x[33:] += 20
    x[:32] -= 20
    same(gpu.knn(x, y, k=2), by_sorting(gpu.cdist(x, y), 2))
    assert not all(attempt.result for attempt in attempts)

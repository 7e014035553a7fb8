"""Every shape of tile gives the same bits, at ragged edges and any alignment."""

import numpy as np
import pytest
from backends import require
from references import OPTIONS, close, expected, sample
from scipy.spatial import distance
from test_neighbors import same, within

import gpuprox as gp


@pytest.fixture
def tiles(gpu, spy):
    """The tiles that a test has launched since it last asked, as (rows of x, rows of y, values in a store)."""
    calls = spy(require("gpuprox._backends.cuda.tiles"), "plain_kernel")

    def taken():
        shapes = {(tile.x.rows, tile.y.rows, tile.y.run) for _, tile, *_ in (call.arguments for call in calls)}
        calls.clear()
        return shapes

    return taken


@pytest.mark.second_gpu
@pytest.mark.parametrize(("m", "width"), [(132, 20), (131, 3), (136, 261)])
def test_the_large_tile_at_ragged_edges(gpu, gpu_tuning, tiles, m, width, rng):
    x, y = (rng.normal(size=(n, width)).astype("float32") for n in (140, m))
    y[5], y[70] = x[3], 1e30  # these need a repair
    small = gpu.cdist(x, y), gpu.cdist(y), gpu.pdist(y)
    assert tiles() == {(64, 64, 1)}
    close(small[0], distance.cdist(x, y), "float32")
    gpu_tuning(LARGE_TILES_PER_MULTIPROCESSOR=0)
    same((gpu.cdist(x, y), gpu.cdist(y)), small[:2])
    assert tiles() == {(128, 128, 1 if m % 4 else 4)}
    same([gpu.pdist(y)], small[2:])
    radius = np.sort(small[0][0])[9]
    same(gpu.radius_neighbors(x, y, radius=radius), within(small[0], small[0] <= radius))


@pytest.mark.parametrize("name", ["cityblock", "canberra", "tanimoto", "hamming", "jaccard", "gower", "haversine"])
def test_other_measures_in_large_and_thin_tiles(gpu, gpu_tuning, tiles, name, real, rng):
    x, y, options = sample(rng, name, 70, real=real), sample(rng, name, 132, real=real), OPTIONS.get(name, {})
    matrix = gpu.cdist(x, y, name, **options)
    close(matrix, expected(name, x, y), real)
    gpu_tuning(LARGE_TILES_PER_MULTIPROCESSOR=0, MIN_THIN_LENGTH=100)
    same([gpu.cdist(x, y, name, **options), gpu.cdist(x[:3], y, name, **options)], [matrix, matrix[:3]])
    assert (4, 128, 1) in tiles()


@pytest.mark.second_gpu
@pytest.mark.parametrize("few", [1, 3, 16])
def test_thin_and_paired_tiles_at_ragged_edges(gpu, gpu_tuning, tiles, few, real, rng):
    x, y = (rng.normal(size=(n, 150)).astype(real) for n in (few, 300))
    matrix = gpu.cdist(x, y)
    close(matrix, distance.cdist(x, y), real)
    tiles()
    gpu_tuning(MIN_THIN_LENGTH=100)
    same([gpu.cdist(x, y), gpu.cdist(y, x).T], [matrix, matrix])
    assert {max(shape) for shape in tiles()} == {128}
    same([gpu.paired_distances(np.repeat(x[:1], 300, axis=0), y)], [matrix[0]])
    assert tiles() == {(64, 64, 1)}


def test_rows_and_results_that_start_between_vectors(gpu, gpu_tuning, rng):
    gpu_tuning(LARGE_TILES_PER_MULTIPROCESSOR=0)
    numbers = gpu.asarray(rng.random(1 + 80 * 8, "float32"))
    rows, out = numbers[1:].reshape(80, 8), gpu.asarray(np.zeros(1 + 80 * 80, "float32"))[1:].reshape(80, 80)
    close(gp.cdist(rows, rows.copy(), out=out).get(), distance.cdist(rows.get(), rows.get()), "float32")


def test_groups_of_tiles_and_several_launches_take_each_pair_once(gpu, gpu_tuning, monkeypatch, rng):
    gpu_tuning(TILES_PER_GROUP=2)
    monkeypatch.setattr("gpuprox._backends.cuda.launch.MAX_LAUNCH_WORK", 3.5 * 64 * 70 * 5)
    x, y = rng.random((600, 2), "float32"), rng.random((70, 2), "float32")
    matrix = gpu.cdist(x, y)
    close(matrix, distance.cdist(x, y), "float32")
    same(gpu.radius_neighbors(x, y, radius=0.25), within(matrix, matrix <= 0.25))


@pytest.mark.parametrize("large_tiles", [0, 2])
def test_a_mirrored_matrix_is_symmetric_even_where_rounding_is_not(gpu, gpu_tuning, large_tiles, rng):
    gpu_tuning(LARGE_TILES_PER_MULTIPROCESSOR=large_tiles)
    term = lambda xp, a, b: (a - b) * xp.log(a / b)  # noqa: E731
    rows = 0.1 + rng.random((68, 8), "float32")
    matrix = gpu.cdist(rows, None, gp.Measure("jeffreys", term, axioms=frozenset({"symmetric"})))
    upper = np.triu(gpu.cdist(rows, rows.copy(), gp.Measure("jeffreys", term)))
    assert (matrix == upper + upper.T).all()

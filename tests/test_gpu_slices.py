"""Matrices from 8-bit slices keep the tolerance, exact zeros and exact symmetry."""

import numpy as np
import pytest
from backends import require
from references import close
from scipy.spatial import distance
from test_fast_paths import awkward

import gpuprox as gp
from gpuprox._pairwise import slices


@pytest.fixture
def sliced(gpu_tuning, spy):
    """The calls that were given slices."""
    gpu_tuning(min_sliced_terms=0)
    return spy(slices, "_sliced_rows")


def rows_of(rng, kind, n, width):
    if kind == "tight clusters":
        rows = 50 * np.random.default_rng(1).normal(size=(3, width))[rng.integers(0, 3, n)] + rng.random((n, width))
    elif kind == "near copies":  # at every distance, on both sides of the one that slices settle
        rows = rng.normal(size=(n, width))
        rows[1::2] = rows[: n - 1 : 2] + np.geomspace(1e-6, 3, n // 2)[:, None] * rows[1::2]
    elif kind == "sentinels":
        rows = rng.normal(10, 1, (n, width))
        rows[0, 0], rows[15] = -99999, np.nan
    elif kind == "spiky":
        rows = rng.standard_t(1.5, (n, width))
    elif kind == "aligned errors":  # the slices that are left out are as large as can be, and all of one sign
        rows = (rng.integers(-20, 20, (n, width)) + 127 / 256 + 127 / 65536) * np.resize([1, -1], (n, 1))
        rows[1::2] = -rows[: n - 1 : 2]
        rows[:, 0] = np.resize([127, -127], n)
    else:
        rows = awkward(rng, kind, n, width)
    return rows.astype("float32")


KINDS = ["normal", "distant", "duplicates", "tiny", "wild", "tight clusters", "near copies", "spiky", "aligned errors"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["euclidean", "sqeuclidean"])
def test_the_tolerance_is_relative_for_every_pair(gpu, sliced, name, kind, rng):
    rows = rows_of(rng, kind, 140, 70)
    got = gpu.cdist(rows, rows.copy(), name)
    with np.errstate(over="ignore"):
        answer = distance.cdist(rows, rows, name).astype("float32")
    np.testing.assert_allclose(got, answer, rtol=1e-5, atol=2e-38)
    np.testing.assert_array_equal(got, got.T)
    assert sliced


@pytest.mark.parametrize("kind", ["normal", "distant", "near copies", "tight clusters"])
@pytest.mark.parametrize("name", ["cosine", "correlation"])
def test_directions(gpu, sliced, name, kind, rng):
    rows = rows_of(rng, kind, 132, 70)
    answer = distance.cdist(rows, rows, name)
    distances, similarities = gpu.cdist(rows, None, name), gpu.similarity(rows, rows.copy(), name)
    close(distances, answer, "float32")
    close(similarities, 1 - answer, "float32")
    assert (distances.diagonal() == 0).all() and (similarities.diagonal() == 1).all()
    assert (distances == distances.T).all() and (similarities == similarities.T).all()
    assert len(sliced) == 2


@pytest.mark.second_gpu
@pytest.mark.parametrize("kind", ["near copies", "tight clusters"])
@pytest.mark.parametrize(("n", "width"), [(131, 65), (196, 300)])
def test_ragged_halves_agree_with_the_whole(gpu, sliced, n, width, kind, rng):
    rows = rows_of(rng, kind, n, width)
    matrix = gpu.cdist(rows, rows.copy())
    np.testing.assert_allclose(matrix, distance.cdist(rows, rows), rtol=1e-5)
    assert (gpu.cdist(rows) == matrix).all()
    assert (gpu.pdist(rows) == matrix[np.triu_indices(n, 1)]).all()
    assert (gpu.cdist(rows[:1:-1].copy(), rows) == matrix[:1:-1]).all(), "a pair depends on the others in its tile"
    assert len(sliced) == 4


@pytest.mark.parametrize(
    ("kind", "least_share"), [("normal", 0.99), ("distant", 0.99), ("sentinels", 0.96), ("tight clusters", 0.6)]
)
def test_slices_settle_most_pairs(gpu, sliced, spy, kind, least_share, rng):
    from gpuprox._backends.cuda.backend import Cuda

    runs = spy(Cuda, "run")
    gpu.cdist(rows_of(rng, kind, 140, 200))
    backend, job, reduction = runs[-1].arguments
    # Measured by differences, rows of zeros give 0. So only the settled pairs do not.
    zeros = job.x._replace(values=0 * job.x.values)
    settled = backend.run(job._replace(x=zeros, y=zeros), reduction).get() > 0
    assert settled.mean() > least_share


def test_other_calls_are_measured_by_differences(gpu, sliced, rng):
    rows = rows_of(rng, "normal", 130, 64)
    gpu.cdist(rows.astype("float64")), gpu.cdist(rows, w=np.arange(64)), gpu.cdist(rows, None, "cityblock")
    gpu.cdist(rows, nan_policy="omit"), gpu.cdist(rows[None]), gpu.cdist(rows, memory=2**14)
    gp.cdist(rows, device="cuda")
    assert not sliced


def test_a_kept_reference_is_sliced_once(gpu, sliced, rng):
    rows = gpu.asarray(rows_of(rng, "normal", 130, 64))
    reference = gp.Reference(rows)
    assert (reference.cdist(rows + 1) == reference.cdist(rows + 1)).all()
    assert sliced[0].result[1] is sliced[1].result[1]


def test_a_kept_reference_serves_another_stream_at_once(gpu, sliced, rng):
    cupy, rows = require("cupy"), gpu.asarray(rows_of(rng, "normal", 130, 64))
    reference, matrices = gp.Reference(rows, "cosine"), []
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]:
        with stream:
            matrices.append(reference.cdist(rows))
    cupy.cuda.Device().synchronize()
    assert (matrices[0] == matrices[1]).all() and len(sliced) == 2


def test_a_users_function_of_the_squared_distance(gpu, sliced, rng):
    measure = gp.Measure(
        "bounded",
        term=lambda xp, a, b: (a - b) ** 2,
        finish=lambda xp, total: total / (100 + total),
        similarity=lambda xp, total: 1 / (1 + xp.sqrt(total)),
    )
    rows = rows_of(rng, "near copies", 130, 64)
    squares = distance.cdist(rows, rows, "sqeuclidean")
    np.testing.assert_allclose(gpu.cdist(rows, None, measure), squares / (100 + squares), rtol=1e-5)
    np.testing.assert_allclose(gpu.similarity(rows, None, measure), 1 / (1 + squares**0.5), rtol=1e-5)
    assert len(sliced) == 2

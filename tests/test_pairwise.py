"""Shapes, batches, output arrays and bad input."""

import pickle

import numpy as np
import pytest
from backends import require
from references import close, expected, soergel
from scipy.spatial import distance

import gpuprox as gp

EDGES = [(1, 1, 1), (5, 17, 2), (7, 63, 15), (13, 65, 17), (49, 129, 33), (97, 31, 129), (130, 3, 260), (3, 5, 4100)]


@pytest.mark.parametrize(("n", "m", "width"), EDGES)
@pytest.mark.second_gpu
def test_ragged_sizes(each, n, m, width, real, rng):
    x, y = rng.random((n, width)).astype(real), rng.random((m, width)).astype(real)
    close(each.cdist(x, y), distance.cdist(x, y), real)
    close(each.cdist(x), distance.cdist(x, x), real)
    close(each.pdist(x), distance.pdist(x), real)
    close(each.paired_distances(x, x[::-1].copy()), np.linalg.norm(x - x[::-1].astype(float), axis=1), real)


@pytest.mark.parametrize(("n", "m", "width"), [(1, 30_000, 40), (30_000, 2, 40), (700, 700, 100), (60, 70, 5000)])
def test_work_split_over_threads(n, m, width, rng):
    x, y = rng.random((n, width)), rng.random((m, width))
    close(gp.cdist(x, y, "cityblock", threads=3), distance.cdist(x, y, "cityblock"))
    close(gp.cdist(y[:700], None, "cityblock", threads=5), distance.cdist(y[:700], y[:700], "cityblock"))
    close(gp.pdist(y[:700], "cityblock", threads=5), distance.pdist(y[:700], "cityblock"))


@pytest.mark.parametrize("name", ["cosine", "seuclidean", "mahalanobis", "hamming"])
@pytest.mark.second_gpu
def test_batches_broadcast(each, name, rng):
    x, y = rng.integers(1, 9, (2, 1, 5, 3)) * 1.0, rng.integers(1, 9, (3, 9, 3)) * 1.0
    answer = [[expected(name, a[0], b) for b in y] for a in x]
    close(each.cdist(x, y, name), answer)
    close(each.pdist(y, name), [expected(name, b, b)[np.triu_indices(9, 1)] for b in y])
    close(each.paired_distances(y[::-1].copy(), y, name), [expected(name, a, b).diagonal() for a, b in zip(y[::-1], y)])


def test_a_vector_loses_its_axis(each):
    rows = np.eye(3)
    assert each.cdist(rows[0], rows).shape == each.cdist(rows, rows[0]).shape == (3,)
    assert each.cdist(rows[0], rows[1]).shape == each.paired_distances(rows[0], rows[1]).shape == ()
    close(each.paired_distances(rows, rows[0], "cityblock"), [0, 2, 2])


@pytest.mark.parametrize("name", ["euclidean", "cosine", "jaccard"])
def test_no_rows(each, name):
    none, some = np.ones((0, 3)), np.ones((2, 3))
    assert each.cdist(none, some, name).shape == (0, 2) and each.cdist(some, none, name).shape == (2, 0)
    assert each.pdist(none, name).shape == each.pdist(some[:1], name).shape == (0,)
    assert each.paired_distances(none, none, name).shape == (0,)


@pytest.mark.parametrize("n", [1, 2, 5, 300])
def test_squareform(each, n, rng):
    condensed = rng.random(n * (n - 1) // 2)
    assert (each.squareform(condensed) == distance.squareform(condensed)).all()
    assert (each.squareform(distance.squareform(condensed)) == condensed).all()


def test_squareform_refuses_what_it_would_lose():
    for matrix, message in [([[0, 1], [2, 0]], "symmetric"), ([[1, 1], [1, 0]], "diagonal"), ([1, 2], "n − 1")]:
        with pytest.raises(ValueError, match=message):
            gp.squareform(matrix)


@pytest.mark.second_gpu
def test_out(eager, rng):
    if eager.name in ("jax", "torch-grad"):
        return
    x = rng.random((5, 3), np.float32)
    square, line = eager.asarray(np.zeros((5, 5))), eager.asarray(np.zeros(10))
    assert gp.cdist(eager.asarray(x), out=square) is square and gp.pdist(eager.asarray(x), out=line) is line
    close(eager.home(square), distance.cdist(x, x))
    close(eager.home(line), distance.pdist(x))


@pytest.mark.second_gpu
def test_blocks_cover_the_matrix(engine, rng):
    x, y = rng.random((2, 23, 4)), rng.random((31, 4))
    got = np.full((2, 23, 31), -1.0)
    for rows, columns, block in gp.blocks(engine.asarray(x), engine.asarray(y), "cosine", memory=6400):
        assert (got[:, rows, columns] == -1).all() and engine.home(block).nbytes <= 6400
        got[:, rows, columns] = engine.home(block)
    close(got, [distance.cdist(a, y, "cosine") for a in x])


@pytest.mark.parametrize("metric", ["mahalanobis", soergel])
def test_a_reference_is_its_own_and_pickles(metric, rng):
    x, y = rng.random((4, 3)), rng.random((9, 3))
    reference, answer = gp.Reference(y, metric), gp.cdist(x, y, metric)
    y[:] = 0
    assert (reference.cdist(x) == answer).all()
    assert (pickle.loads(pickle.dumps(reference)).cdist(x) == answer).all()


def test_progress(capsys, rng):
    gp.cdist(rng.random((50, 3)), progress=True)
    assert "100%" in capsys.readouterr().err


ROWS = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((ROWS, np.ones((2, 3))), {}, ValueError, r"same number of columns.*\(3, 2\) and \(2, 3\)"),
        ((np.ones((2, 3, 2)), np.ones((4, 3, 2))), {}, ValueError, "batch axes"),
        ((ROWS * 1j,), {}, TypeError, "X is complex"),
        ((ROWS, [["a", "b"]]), {}, TypeError, "Y must hold numbers, got text"),
        (([[1, 2], [3]],), {}, ValueError, "equal length"),
        ((3.0,), {}, ValueError, "single number"),
        ((None,), {}, TypeError, "X must hold numbers, got None"),
        ((np.ones((3, 0)),), {}, ValueError, "no columns"),
        ((ROWS, None, "euclidian"), {}, ValueError, "did you mean 'euclidean'"),
        ((np.uint64([[2**64 - 1]]), [[-1]], "hamming"), {}, TypeError, "one dtype"),
        ((ROWS, None, 3), {}, TypeError, "Measure"),
        ((ROWS,), {"p": 3}, TypeError, "euclidean takes no option 'p'"),
        ((ROWS,), {"thread": 3}, TypeError, "did you mean 'threads'"),
        ((ROWS,), {"w": [1, -1]}, ValueError, "w must be finite and not negative"),
        ((ROWS,), {"w": [1, np.nan]}, ValueError, "w must be finite"),
        ((ROWS,), {"w": [1, 2, 3]}, ValueError, "each of 2 columns"),
        ((ROWS,), {"w": [0, 0]}, ValueError, "only zeros"),
        ((ROWS,), {"threads": 0}, ValueError, "threads must be at least 1"),
        ((ROWS,), {"dtype": int}, ValueError, "float32 or float64"),
        ((ROWS,), {"nan_policy": "skip"}, ValueError, "nan_policy must be one of"),
        (([[1, 2], [np.nan, 1]],), {"nan_policy": "raise"}, ValueError, "NaN in row 1"),
        ((ROWS, None, "spearman"), {"nan_policy": "omit"}, ValueError, "whole rows"),
        ((ROWS, None, "minkowski"), {"p": 0}, ValueError, "greater than 0"),
        ((ROWS, None, "jaccard"), {"bits": 16}, TypeError, "uint8"),
        ((np.uint8(ROWS), None, "jaccard"), {"bits": 17}, ValueError, "3 bytes"),
        ((ROWS, None, "haversine"), {}, ValueError, "radians"),
        ((ROWS[:2], None, "mahalanobis"), {}, ValueError, "too few rows"),
        ((ROWS, None, "mahalanobis"), {"VI": [[1, 2], [0, 1]]}, ValueError, "not symmetric"),
        ((ROWS, None, "mahalanobis"), {"cov": [[1, 2], [2, 1]]}, ValueError, "positive definite"),
        ((ROWS * [1, 0], None, "seuclidean"), {}, ValueError, "column 1"),
        ((ROWS,), {"out": np.zeros((3, 2))}, ValueError, r"shape \(3, 3\)"),
        ((ROWS,), {"out": np.zeros((3, 3), order="F")}, ValueError, "C order"),
        ((ROWS,), {"out": np.zeros((3, 3), int)}, TypeError, "float32 or float64"),
        ((ROWS[:2],), {"out": ROWS[:2]}, ValueError, "share memory"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        gp.cdist(*arguments, **options)


def test_mismatched_libraries_and_devices():
    xp = require("array_api_strict")
    with pytest.raises(TypeError, match="share a library"):
        gp.cdist(ROWS, xp.asarray(ROWS))
    with pytest.raises(ValueError, match="share a device"):
        gp.cdist(xp.asarray(ROWS), xp.asarray(ROWS, device=xp.Device("device1")))


def test_a_measure_with_no_similarity():
    with pytest.raises(ValueError, match="to_similarity"):
        gp.similarity(ROWS, metric="euclidean")

"""A folding reduction is one declaration, which every backend, streaming and Dask can run."""

import numpy as np
import pytest
from backends import require
from references import close
from scipy import sparse, special
from scipy.spatial import distance
from test_large import mapped

import gpuprox as gp
from gpuprox._calls import call_of
from gpuprox._compiler.folds import Fold

MEAN = Fold(
    init=(0.0, 0.0),
    update=lambda xp, state, d: (state[0] + d, state[1] + 1),
    merge=lambda xp, a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda xp, state: state[0] / state[1],
)


def _merge_exponentials(xp, a, b):
    """A state is the largest exponent, and the sum in units of its exponential."""
    largest = xp.maximum(a[0], b[0])
    return largest, a[1] * xp.exp(a[0] - largest) + b[1] * xp.exp(b[0] - largest)


SOFT_MINIMUM = Fold(
    init=(-1e30, 0.0),
    update=lambda xp, state, d: _merge_exponentials(xp, state, (-d, 1.0)),
    merge=_merge_exponentials,
    finish=lambda xp, state: -(state[0] + xp.log(state[1])),
)


def folded(X, Y, fold, metric="cityblock", **options):
    return call_of(X, Y, metric, options).fold(fold)


def mean_of_the_others(matrix):
    return matrix.sum(axis=1) / (len(matrix) - 1)


def test_on_every_backend(each, real, rng):
    x, y = (900 * rng.random((n, 5)).astype(real) for n in (9, 71))
    matrix = distance.cdist(x, y, "cityblock")
    got = each.call(folded, x, y, MEAN)
    assert got.dtype == real
    close(got, matrix.mean(axis=1), real)
    close(each.call(folded, x, y, SOFT_MINIMUM), -special.logsumexp(-matrix, axis=1), real)


def test_a_self_join_leaves_out_the_row_itself(each, rng):
    x = rng.random((37, 3))
    close(each.call(folded, x, None, MEAN), mean_of_the_others(distance.cdist(x, x, "cityblock")))


def test_batches_vectors_and_no_rows(each, rng):
    x, y = rng.random((2, 4, 3)), rng.random((20, 3))
    close(each.call(folded, x, y, MEAN), gp.cdist(x, y, "cityblock").mean(axis=-1))
    close(each.call(folded, x[0, 0], y, MEAN), gp.cdist(x[0, 0], y, "cityblock").mean())
    assert each.call(folded, x[0, :0], y, MEAN).shape == (0,)
    assert np.isnan(each.call(folded, x, y[:0], MEAN)).all()


def test_threads_and_other_queries_change_no_bit(rng):
    x, y = rng.random((300, 40), "float32"), rng.random((20_000, 40), "float32")
    got = folded(x, y, MEAN, threads=1)
    close(got, distance.cdist(x, y, "cityblock").mean(axis=1), "float32")
    assert (folded(x, y, MEAN, threads=5) == got).all() and folded(x[7], y, MEAN) == got[7]


@pytest.mark.parametrize("metric", ["cityblock", "correlation", "jaccard"])
def test_any_way_of_holding_rows(metric, rng, tmp_path):
    x = rng.normal(size=(90, 12)).clip(0)
    answer = mean_of_the_others(gp.cdist(x, None, metric))
    close(folded(sparse.csr_array(x), None, MEAN, metric), answer)
    close(folded(mapped(tmp_path, x), None, MEAN, metric, memory=4000), answer)
    lazy = require("dask.array").from_array(x, (17, 12))
    close(folded(lazy, None, MEAN, metric).compute(scheduler="synchronous"), answer)


def test_very_wide_rows(rng):
    x = rng.random((7, 5000))
    close(folded(x, None, MEAN), mean_of_the_others(distance.cdist(x, x, "cityblock")))


def test_streaming_through_the_gpu(gpu, rng):
    x = rng.random((70, 9))
    close(folded(x, None, MEAN, device="cuda", memory=9000), mean_of_the_others(distance.cdist(x, x, "cityblock")))


def test_gradients():
    x = require("torch").tensor([[0.0], [1], [5]], requires_grad=True)
    folded(x, None, MEAN)[0].backward()
    assert x.grad.tolist() == [[-1], [0.5], [0.5]]

"""A SciPy-style function of two rows gives what SciPy gives by calling it on each pair, or else a clear error."""

import math
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from backends import require
from scipy.cluster.hierarchy import linkage
from scipy.spatial import distance
from sklearn.metrics import silhouette_samples

import gpuprox as gp
from gpuprox._backends.cpu.backend import Cpu
from gpuprox._compiler.trace import TraceError

WIDTH = 7
W = np.linspace(0.3, 2.1, WIDTH)
X, Y = (np.random.default_rng(count).normal(size=(count, WIDTH)) for count in (9, 21))


def weighted(u, v):
    return np.sqrt(np.sum(W * (u - v) ** 2)) / (1.3 + np.max(np.abs(u)))


def pearson(u, v):
    a, b = u - u.mean(), v - np.mean(v)
    return 1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


def looped(u, v):
    total = 0
    for k in range(len(u)):
        total += W[k] * abs(u[k] - v[k])
    return total


def in_place(u, v):
    d = u - v
    alias, copy = d, d.copy()
    d *= 2
    d[d < 0] = 0.25
    d[u > 0] *= v[u > 0]
    return alias.sum() + copy.max()


def sliced(u, v):
    return np.linalg.norm((u[:3] - v[:3]) * W[:3]) + (u[3:] > v[3:]).mean() + u[-1] * v[0]


def on_shared_values(u, v):
    shared = ~np.isnan(u) & ~np.isnan(v)
    return np.abs(u[shared] - v[shared]).mean()


ON_EVERY_BACKEND = [weighted, pearson, sliced, looped, on_shared_values]
FUNCTIONS = [
    in_place,
    lambda u, v: np.abs(u - v).sum(),
    lambda u, v: sum(abs(a - b) for a, b in zip(u, v)) / u.shape[0],
    lambda u, v: np.min(u * v) - np.ptp(u - v) + np.add.reduce(v, axis=0),
    lambda u, v: sum(np.linalg.norm(u - v, order) for order in (0, 1, 2, 3, 2.7, np.inf, -np.inf)),
    lambda u, v: np.dot(W, u - v) + np.dot(2, u).dot(v) + np.inner(u, list(W)) + (pd.Series(W) * v).sum(),
    lambda u, v: np.var(u - v, ddof=1) + u.std() + np.average(abs(u - v), weights=W),
    lambda u, v: np.count_nonzero(u > v) + 2 * (u > v + 2).any() + 4 * np.all(u < v + 1),
    lambda u, v: ((u > 0) + (v > 0)).sum() + np.dot(u > 0, v > 0) + (np.where(u > v, u > 0, v > 1) + (v < 0)).sum(),
    lambda u, v: np.sum(((u - v + 0.5) % 1 - 0.5) ** 2 + u // 0.5 + np.fmod(v, 0.7)),
    lambda u, v: np.sum(np.logaddexp(u, v) + np.cbrt(u) + np.exp2(v) + np.heaviside(u, 0.5) + np.radians(v)),
    lambda u, v: np.sum(np.clip(u - v, -0.5, W) + v.clip(min=0) + np.round(u, 1) + (3 * v).astype(int)),
    lambda u, v: np.isclose(u, v, atol=0.5).sum() + round(np.sum(np.arctan2(u, v) + np.sign(u) * np.fabs(v)), 2),
    lambda u, v: abs(u - v)[[0, 2, 5]][1:].max() + (u * W)[W > 1].sum() + (u * W)[2:][1],
    lambda u, v: np.sum(u**0 * 0.3) + np.sum(np.ones_like(u) * v[0]) + np.sum(u[0] * W) + np.zeros_like(v).max(),
    lambda u, v: np.where(W > 1, u, v).sum() + (u - v)[u > v].size,
    lambda u, v: np.hypot(u[0] - v[0], u[1] - v[1]),
    lambda u, v: 0.3,
]


@pytest.mark.parametrize("function", ON_EVERY_BACKEND)
def test_on_every_backend(each, function):
    np.testing.assert_allclose(each.cdist(X, Y, function), distance.cdist(X, Y, function), rtol=1e-12)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_can_be_traced(engine, function):
    np.testing.assert_allclose(engine.cdist(X, Y, function), distance.cdist(X, Y, function), atol=1e-12)


@pytest.mark.parametrize("function", [weighted, sliced, lambda u, v: abs(u - v) @ W])
def test_in_every_reduction(engine, function):
    answer = distance.cdist(X, Y, function)
    np.testing.assert_allclose(engine.pdist(X, function), distance.pdist(X, function))
    np.testing.assert_allclose(engine.cdist(X, function), distance.cdist(X, X, function))
    np.testing.assert_allclose(engine.paired_distances(X, Y[: len(X)], function), np.diag(answer))
    np.testing.assert_array_equal(engine.knn(X, Y, function, k=3).indices, np.argsort(answer)[:, :3])
    np.testing.assert_allclose(engine.aggregate(X, Y, function, how="mean"), answer.mean(axis=1))
    assert len(engine.radius_neighbors(X, Y, function, radius=2).indices) == np.sum(answer <= 2)


def test_clustering():
    def manhattan(u, v):
        return abs(u - v).sum()

    labels = Y[:, 0] > 0
    np.testing.assert_allclose(gp.silhouette(Y, labels, manhattan), silhouette_samples(Y, labels, metric=manhattan))
    np.testing.assert_allclose(gp.spanning_tree(Y, manhattan).linkage(), linkage(Y, "single", manhattan))


def test_float32_and_batches(fused):
    got = fused.cdist(np.float32([X, 2 * X]), np.float32([Y, Y]), weighted)
    assert got.dtype == "float32"
    np.testing.assert_allclose(got[1], distance.cdist(2 * X, Y, weighted), rtol=1e-5)


@pytest.mark.parametrize("scale", [1, np.array([3.0, -0.5])])
@pytest.mark.parametrize("sign", [1.7, -1.7])
def test_searches_that_could_be_pruned(rng, scale, sign):
    rows = rng.normal(size=(6000, 2))
    got = gp.knn(rows, metric=lambda u, v: sign * np.sum(((u - v) * scale) ** 2), k=1).distances[:50, 0]
    answer = sign * distance.cdist(rows[:50] * scale, rows * scale, "sqeuclidean")
    np.fill_diagonal(answer, np.inf)
    np.testing.assert_allclose(got, answer.min(axis=1))


def test_dask():
    da = require("dask.array")
    x, y = da.from_array(X, (4, -1)), da.from_array(Y, (8, -1))
    answer = distance.cdist(X, Y, weighted)
    np.testing.assert_allclose(gp.cdist(x, y, weighted).compute(), answer)
    np.testing.assert_array_equal(gp.knn(x, y, weighted, k=2).indices.compute(), np.argsort(answer)[:, :2])


@pytest.mark.parametrize(
    "function", [weighted, pearson, on_shared_values, lambda u, v: np.min(u - v) + np.mean(u == v) + np.sum(u**0)]
)
def test_sparse_rows(fused, function):
    x, y = np.where(X > -0.2, X, 0), np.where(Y > -0.2, Y, 0)
    sparse = require("cupyx.scipy.sparse") if fused.name == "cupy" else scipy.sparse
    got = gp.cdist(sparse.csr_matrix(fused.asarray(x)), sparse.csr_matrix(fused.asarray(y)), function)
    np.testing.assert_allclose(fused.home(got), distance.cdist(x, y, function), atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda u, v: np.sum(u / v),
        lambda u, v: np.sum(0.3 / v),
        lambda u, v: np.sum(u / (v + 0)),
        lambda u, v: np.sum(u * np.log(u)),
        lambda u, v: np.nanmean(u * np.log(1 - v)),
        lambda u, v: u[0] - v[0],
    ],
)
def test_sparse_rows_are_refused_where_their_zeros_would_change_the_result(function):
    with pytest.raises(ValueError, match="does not take sparse rows"):
        gp.cdist(scipy.sparse.csr_array(X), Y, function)


@pytest.mark.parametrize(
    "function",
    [
        weighted,
        on_shared_values,
        lambda u, v: np.max(u - v),
        lambda u, v: np.minimum(u, v).sum(),
        lambda u, v: np.nansum(u - v) + np.nanmax(u * v) + np.nanmin(v) + np.nanmean(u),
        lambda u, v: np.sum(np.fmax(u, v) > 0) + np.nan_to_num(u - v, nan=3).sum(),
        lambda u, v: abs(u[0] - v[0]),
    ],
)
def test_the_function_decides_what_nan_gives(eager, function):
    x, y = X.copy(), Y.copy()
    x[1, 2] = y[3, 2] = y[4, 6] = np.nan
    np.testing.assert_allclose(eager.cdist(x, y, function), distance.cdist(x, y, function), atol=1e-12)


def test_nan_policy():
    x = [[1, np.nan], [2, 5]]
    assert gp.pdist(x, on_shared_values) == [1]
    assert np.isnan(gp.pdist(x, on_shared_values, nan_policy="propagate"))
    with pytest.raises(ValueError, match="NaN in row 0"):
        gp.pdist(x, on_shared_values, nan_policy="raise")
    with pytest.raises(ValueError, match="nansum"):
        gp.pdist(x, on_shared_values, nan_policy="omit")


def test_boolean_rows_follow_numpy(engine):
    def function(u, v):
        return (u * v).sum() / (u + v).sum() + (u ^ ~v).mean()

    np.testing.assert_allclose(engine.cdist(X > 0, Y > -1, function), distance.cdist(X > 0, Y > -1, function))
    with pytest.raises(TypeError, match="booleans, but X holds float64"):
        engine.cdist(X, Y > 0, function)


def test_options_go_to_the_function():
    def function(u, v, w, p=2):
        return np.sum(w * abs(u - v) ** p) ** (1 / p)

    answer = distance.cdist(X, Y, "minkowski", w=W, p=3)
    np.testing.assert_allclose(gp.cdist(X, Y, function, w=W, p=3, threads=1), answer)
    np.testing.assert_allclose(gp.cdist(X, Y, partial(function, w=W, p=3)), answer)
    with pytest.raises(TypeError, match="unexpected keyword argument 'w'"):
        gp.cdist(X, Y, pearson, w=W)


def test_each_call_reads_current_values_and_reuses_its_program(spy):
    state = {"scale": 0.3, "weights": W.copy()}

    def function(u, v):
        return state["scale"] * np.sum(state["weights"] * abs(u - v))

    runs = spy(Cpu, "run")
    for _ in range(2):
        np.testing.assert_allclose(gp.cdist(X, Y, function), distance.cdist(X, Y, function))
        state["scale"] += 1
        state["weights"][0] += 1
    assert runs[0].arguments[1].program is runs[-1].arguments[1].program


def test_a_reference_keeps_the_values_that_it_was_made_with():
    weights = W.copy()
    reference = gp.Reference(Y, lambda u, v: abs(u - v) @ weights)
    weights[:] = 0
    answer = distance.cdist(X, Y, "cityblock", w=W)
    np.testing.assert_allclose(reference.cdist(X), answer)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(reference)).cdist(X), answer)
    np.testing.assert_allclose(gp.cdist(X, X, reference), distance.cdist(X, X, "cityblock", w=W))
    with pytest.raises(TraceError, match="pass the function or its Reference"):
        gp.cdist(X, Y, reference.measure)


def test_contributions():
    y = Y[: len(X)]
    np.testing.assert_allclose(gp.contributions(X, y, lambda u, v: np.mean(W * abs(u - v))), W * abs(X - y) / WIDTH)
    np.testing.assert_allclose(gp.contributions(X, y, lambda u, v: np.sum(u > v)), y < X)
    with pytest.raises(ValueError, match="no contributions"):
        gp.contributions(X, y, pearson)


def test_weights_on_the_device(eager):
    weights = eager.asarray(W)
    got = eager.cdist(X, Y, lambda u, v: np.sum(abs(u - v) * weights))
    np.testing.assert_allclose(got, distance.cdist(X, Y, "cityblock", w=W))


def _with_learnt_values(w, p):
    return lambda u, v: np.sum(w * abs(u - v - u.mean()) ** p) + (w * u)[1]


def _loss_by_broadcasting(x, y, w, p):
    terms = w * abs(x[:, None] - y - x.mean(1)[:, None, None]) ** p
    return (terms.sum(-1) + (w * x)[:, 1:2]).sum()


def test_pytorch_gradients():
    torch = require("torch")
    x, y, w, p = inputs = [torch.tensor(value, requires_grad=True) for value in (X, Y, W, np.array(1.7))]
    got = torch.autograd.grad(gp.cdist(x, y, _with_learnt_values(w, p)).sum(), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(_loss_by_broadcasting(*inputs), inputs))


def test_jax_gradients():
    jax = require("jax")
    inputs = [jax.numpy.asarray(value) for value in (X, Y, W, 1.7)]
    gradient = jax.grad(lambda x, y, w, p: gp.cdist(x, y, _with_learnt_values(w, p)).sum(), range(4))
    for got, answer in zip(jax.jit(gradient)(*inputs), jax.grad(_loss_by_broadcasting, range(4))(*inputs)):
        np.testing.assert_allclose(got, answer)


def writes_to_a_row(u, v):
    u -= v
    return u.sum()


def writes_through_a_slice(u, v):
    d = u - v
    head = d[:2]
    head *= 2
    return d.sum()


def hides_a_refusal(u, v):
    try:
        return float(u @ v)
    except TypeError:
        return 0


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda u, v: u[0] if u[0] > v[0] else v[0], "`if`"),
        (lambda u, v: max(abs(u - v)), "`max`"),
        (lambda u, v: math.sqrt(u @ u), "`math`"),
        (lambda u, v: W[int(u[0])], r"int\(\)"),
        (lambda u, v: np.median(u - v), "numpy.median"),
        (lambda u, v: np.cumsum(u - v).max(), "numpy.cumsum"),
        (lambda u, v: u.argmax(), r"\.argmax"),
        (lambda u, v: scipy.special.rel_entr(u, v).sum(), "rel_entr"),
        (lambda u, v: np.asarray(u).sum(), "np.asarray"),
        (lambda u, v: np.sum(u, where=v > 0), "numpy.sum .* 'where'"),
        (lambda u, v: np.divide(u, v, where=v > 0).sum(), "numpy.divide with where="),
        (lambda u, v: (u - v) @ np.eye(WIDTH) @ (u - v), r"shape \(7, 7\).*mahalanobis"),
        (lambda u, v: (u * W[:3]).sum(), r"shape \(3,\)"),
        (lambda u, v: (u[1:] - v[:-1]).sum(), "different columns"),
        (lambda u, v: (u[::-1] - v).sum(), "indexing by slice"),
        (lambda u, v: len(u[u > v]), r"len\(\)"),
        (lambda u, v: len(set(u) & set(v)), "a set"),
        (lambda u, v: (u & v).sum(), "&, .* on numbers"),
        (lambda u, v: u - v, "one number, got a vector"),
        (lambda u, v: None, "one number, got NoneType"),
        (writes_to_a_row, "writing to a row"),
        (writes_through_a_slice, "sliced vector"),
        (hides_a_refusal, "a caught exception"),
        (lambda u, v: u @ v + np.random.default_rng().uniform(0, 1e6), "random numbers"),
        (lambda u, v: u @ v if isinstance(u, np.ndarray) else 0, "the rows' type"),
    ],
)
def test_what_cannot_be_traced_is_named(function, named):
    with pytest.raises(TraceError, match=f"in the metric '{function.__name__}', .*{named}"):
        gp.cdist(X, Y, function)


def test_a_loop_has_a_limit():
    def function(u, v):
        return sum((u - v) ** 2)

    assert gp.pdist(np.eye(2, 64), function) == [2]
    with pytest.raises(TraceError, match="more than 64 columns"):
        gp.pdist(np.eye(2, 65), function)


def test_an_index_past_the_width():
    with pytest.raises(IndexError, match="index 7"):
        gp.cdist(X, Y, lambda u, v: u[WIDTH])

"""Measures inside a training loop: autocast, tensors that change, and gradients at awkward points."""

import numpy as np
import pytest
from backends import require
from public_calls import assert_like_numpy, every_call
from references import OPTIONS, accepting, close, sample

import gpuprox as gp

SMOOTH_IN_WEIGHTS = [name for name in accepting("w") if name not in ("chebyshev", "spearman")]


@pytest.fixture
def torch():
    return require("torch")


def slopes_in_torch(function, point):
    point = require("torch").tensor(point, requires_grad=True)
    function(point).sum().backward()
    return point.grad.numpy()


def slopes_in_jax(function, point):
    jax = require("jax")
    return np.asarray(jax.jit(jax.grad(lambda point: function(point).sum()))(point))


def like(array, values):
    """NumPy's values in the library of an array."""
    return array.new_tensor(values) if hasattr(array, "new_tensor") else require("jax").numpy.asarray(values)


in_each_framework = pytest.mark.parametrize("slopes", [slopes_in_torch, slopes_in_jax], ids=["torch", "jax"])


@every_call
def test_autocast_changes_nothing(torch, call):
    def to(array):
        return torch.tensor(array, requires_grad=array.dtype.kind == "f")

    with torch.autocast("cpu", torch.bfloat16):
        result = call(to)
        assert torch.is_autocast_enabled("cpu")
    assert_like_numpy(result, call)


@pytest.mark.parametrize("learnt", ["Y", "w", "fitted on"])
def test_a_reference_follows_a_tensor_that_is_being_learnt(torch, learnt, rng):
    x, y, w = (torch.tensor(rng.random(shape)) for shape in [(3, 4), (6, 4), 4])
    parameter = (w if learnt == "w" else y).requires_grad_()

    def fitted():
        reference = gp.Reference(y, "seuclidean", w=w)
        return gp.Reference(x, reference) if learnt == "fitted on" else reference

    reference = fitted()
    with torch.no_grad():
        reference.cdist(x)
        parameter.square_()
        close(reference.cdist(x), fitted().cdist(x))


@pytest.mark.parametrize("name", SMOOTH_IN_WEIGHTS)
def test_the_slope_at_a_weight_of_zero(name, rng):
    x, w, step = sample(rng, name, 4, 9), np.arange(9.0), 1e-7

    def total(x, w):
        return gp.pdist(x, name, w=w, **OPTIONS.get(name, {})).sum()

    got = slopes_in_torch(lambda w: total(like(w, x), w), w)
    from_above = (total(x, w + step * (w == 0)) - total(x, w)) / step
    np.testing.assert_allclose(got[0], from_above, rtol=1e-3, atol=1e-6)


@in_each_framework
@pytest.mark.parametrize("name", ["euclidean", "correlation", "hellinger", "seuclidean", "gower"])
def test_a_column_of_weight_zero_may_hold_anything_while_weights_are_learnt(slopes, name, rng):
    x = rng.random((4, 4))
    odd = np.column_stack([x, [np.nan, np.inf, -1e300, 2]])
    got = slopes(lambda w: gp.pdist(like(w, odd), name, w=w), np.array([1.0, 2, 3, 4, 0]))
    close(got[:4], slopes_in_torch(lambda w: gp.pdist(like(w, x), name, w=w), np.array([1.0, 2, 3, 4])), scale=100)


@in_each_framework
def test_gradients_within_the_subspace_of_a_singular_covariance(slopes, rng):
    x = rng.normal(size=(6, 2))
    embedding = np.array([[1.0, 0, 2, 0, 0], [0, 1, 3, 0, 0]])  # a dependent column, and two constant ones
    got = slopes(lambda x: gp.pdist(x @ like(x, embedding), "mahalanobis", allow_singular=True), x)
    close(got, slopes_in_torch(lambda x: gp.pdist(x, "mahalanobis"), x), scale=1e7)


@in_each_framework
def test_gradients_of_a_precision_of_low_rank(slopes, rng):
    x, factor = rng.normal(size=(5, 4)), rng.normal(size=(4, 2))
    factor[3] = 0
    got = slopes(lambda factor: gp.pdist(like(factor, x), "mahalanobis", VI=factor @ factor.T), factor)
    close(got, slopes_in_torch(lambda factor: gp.pdist(like(factor, x) @ factor), factor), scale=1e5)


def test_second_derivatives_where_eigenvalues_are_equal(torch):
    x = torch.tensor([[2.0, 0], [-2, 0], [0, 2], [0, -2]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: gp.inverse_covariance(x, allow_singular=True), x)


@in_each_framework
def test_gradients_on_a_sphere_are_finite(slopes, real):
    pole = np.pi / 2
    places = np.array([[0, 0], [0, 0], [0, np.pi], [pole, 0], [pole, 2], [-pole, 1], [0.4, 1], [-0.4, 1 - np.pi]], real)
    assert np.isfinite(slopes(lambda x: gp.cdist(x, "haversine"), places)).all()
    close(slopes(lambda x: gp.pdist(x, "haversine"), np.array([[0, 0], [0, 3.1]], real)), [[0, -1], [0, 1]], real, 10)


@in_each_framework
def test_an_arccosine_has_no_slope_at_its_ends(slopes):
    angle = gp.Measure("angle", lambda xp, a, b: a * b, finish=lambda xp, total: xp.acos(total))
    assert not slopes(lambda x: gp.cdist(x, angle), np.array([[1.0, 0], [-1, 0]])).any()
